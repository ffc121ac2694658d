//! Who may log in, and what they may touch.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fancy_regex::{Assertion, Expr, Regex, RegexBuilder};
use sha2::{Digest, Sha256, Sha512};

use crate::amqp::{Name, text};

const SALT_LEN: usize = 4;
/// A match that needs more steps than this counts as none.
const BACKTRACK_MAX: usize = 10_000;
const PATTERN_LEN_MAX: usize = 16 << 10;
const COMPILED_SIZE_MAX: usize = 10 << 20;

/// At most how many automata of some size an expression becomes. Only one that needs backtracking is split up.
fn automata(expression: &Expr) -> usize {
    fn pieces(part: &Expr) -> usize {
        let own = matches!(part, Expr::Any { .. } | Expr::Delegate { .. } | Expr::Repeat { .. });
        usize::from(own) + part.children_iter().map(pieces).sum::<usize>()
    }
    let is_plain = |part: &Expr| match part {
        Expr::Assertion(assertion) => matches!(assertion, Assertion::StartText | Assertion::EndText),
        Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => true,
        _ => matches!(part, Expr::Concat(_) | Expr::Alt(_) | Expr::Group(_) | Expr::Repeat { .. }),
    };
    if expression.has_descendant_or_self(|part| !is_plain(part)) { pieces(expression).max(1) } else { 1 }
}

/// A regular expression that may match anywhere in a name, as RabbitMQ's do.
#[derive(Clone)]
pub struct Pattern {
    source: Arc<str>,
    regex: Arc<Regex>,
}

impl Pattern {
    pub fn new(source: &str) -> Result<Self, String> {
        Self::expanded(source, source)
    }

    /// A topic permission's pattern, in which `{vhost}` and `{username}` stand for those names.
    pub fn for_topic(source: &str, vhost: &[u8], user: &[u8]) -> Result<Self, String> {
        let quote = |name| fancy_regex::escape(&text(name)).into_owned();
        Self::expanded(source, &source.replace("{vhost}", &quote(vhost)).replace("{username}", &quote(user)))
    }

    fn expanded(source: &str, expression: &str) -> Result<Self, String> {
        if expression.len() > PATTERN_LEN_MAX {
            return Err(format!("a regular expression may have {PATTERN_LEN_MAX} bytes, got {}", expression.len()));
        }
        let invalid = |error| format!("'{source}' is not a valid regular expression: {error}");
        let tree = Expr::parse_tree(expression).map_err(invalid)?.expr;
        // Compiling copies a group into each of its calls, which takes exponential time and memory.
        if tree.has_descendant_or_self(|part| matches!(part, Expr::SubroutineCall(_))) {
            return Err(format!("'{source}' has a subroutine call or recursion, which is not supported"));
        }
        let size_max = COMPILED_SIZE_MAX / automata(&tree);
        let regex = RegexBuilder::new(expression).backtrack_limit(BACKTRACK_MAX).delegate_size_limit(size_max).build();
        let regex = regex.map_err(invalid)?;
        Ok(Self { source: source.into(), regex: regex.into() })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        &*self.source == ".*" || self.regex.is_match(&*text(name)).unwrap_or(false)
    }

    /// In a permission, the empty pattern allows nothing.
    pub fn permits(&self, name: &[u8]) -> bool {
        !self.source.is_empty() && self.matches(name)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hashing {
    #[default]
    Sha256,
    Sha512,
}

/// A password in RabbitMQ's form: four bytes of salt, then the hash of the salt and the password.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Password {
    pub hashing: Hashing,
    /// Empty for a user who cannot log in with a password.
    pub salted_hash: Vec<u8>,
}

impl Password {
    pub fn new(hashing: Hashing, salt: [u8; SALT_LEN], password: &[u8]) -> Self {
        let mut salted_hash = salt.to_vec();
        match hashing {
            Hashing::Sha256 => salted_hash.extend(Sha256::new().chain_update(salt).chain_update(password).finalize()),
            Hashing::Sha512 => salted_hash.extend(Sha512::new().chain_update(salt).chain_update(password).finalize()),
        }
        Self { hashing, salted_hash }
    }

    pub fn accepts(&self, password: &[u8]) -> bool {
        self.salted_hash.first_chunk().is_some_and(|salt| {
            let given = Self::new(self.hashing, *salt, password).salted_hash;
            subtle::ConstantTimeEq::ct_eq(&given[..], &self.salted_hash[..]).into()
        })
    }
}

/// A count of open things, over all reactors. It is no part of a definition's value.
#[derive(Clone, Debug, Default)]
pub struct Usage(Arc<AtomicU64>);

/// One of the things that a [`Usage`] counts, until it is dropped.
#[derive(Debug)]
pub struct Seat(Arc<AtomicU64>);

impl Usage {
    /// Fails with the limit, if it has been reached.
    pub fn take(&self, limit: Option<u64>) -> Result<Seat, u64> {
        let limit = limit.unwrap_or(u64::MAX);
        let taken = self.0.fetch_update(Relaxed, Relaxed, |used| (used < limit).then_some(used + 1));
        taken.map(|_| Seat(self.0.clone())).map_err(|_| limit)
    }
}

impl PartialEq for Usage {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct User {
    pub name: Name,
    pub password: Password,
    pub tags: Vec<String>,
    pub max_connections: Option<u64>,
    pub max_channels: Option<u64>,
    pub connections: Usage,
    pub channels: Usage,
}

impl User {
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|own| own == tag)
    }

    /// The well-known default user is safe only because it cannot log in from elsewhere.
    pub fn is_loopback_only(&self) -> bool {
        &*self.name == b"guest"
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Configure,
    Write,
    Read,
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Configure => "configure",
            Self::Write => "write",
            Self::Read => "read",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Permission {
    pub vhost: Name,
    pub user: Name,
    pub configure: Pattern,
    pub write: Pattern,
    pub read: Pattern,
}

impl Permission {
    pub fn grants(&self, right: Right, name: &[u8]) -> bool {
        match right {
            Right::Configure => self.configure.permits(name),
            Right::Write => self.write.permits(name),
            Right::Read => self.read.permits(name),
        }
    }
}

/// The routing keys that a user may publish and bind with, on one topic exchange.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicPermission {
    pub vhost: Name,
    pub user: Name,
    pub exchange: Name,
    pub write: Pattern,
    pub read: Pattern,
}
