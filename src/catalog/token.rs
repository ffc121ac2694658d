//! What a verified OAuth 2 token lets its holder do. The module `oauth` makes these, and none is ever stored.
//!
//! A holder's rights come from the token alone. A stored user of the same name is somebody else.

use serde::{Deserialize, Serialize};

use super::Right;
use crate::time::WallTime;

/// The most bytes that a JWT may have. It must fit in a frame before the login.
pub const JWT_LEN_MAX: usize = 32 << 10;

/// Whether a password has the form of a signed JWT: three parts in base64url, of which the first begins with `{`.
pub fn is_jwt(text: &[u8]) -> bool {
    text.starts_with(b"e")
        && text.iter().filter(|byte| **byte == b'.').count() == 2
        && text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
}

/// The name that a refused login gave, as a log may show it. A client may have put its token there by mistake.
pub fn claimed_name(name: &[u8]) -> &[u8] {
    if name.starts_with(b"eyJ") && is_jwt(name) { b"(a token)" } else { &name[..name.len().min(255)] }
}

/// It does not hold the JWT, so it is no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    /// Never empty, since that name stands for the broker itself.
    pub user: String,
    pub tags: Vec<String>,
    pub scopes: Vec<Scope>,
    /// In nanoseconds since 1970.
    pub expiry: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub right: Right,
    pub vhost: Wildcard,
    /// Of a queue or an exchange.
    pub name: Wildcard,
    /// The routing keys on a topic exchange. Without it, the scope allows none there.
    pub key: Option<Wildcard>,
}

/// A pattern for whole names, as the texts before, between and after its `*`s.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wildcard(pub Vec<Literal>);

/// A text without `*`, as the pieces before, between and after each `{vhost}` in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Literal(pub Vec<Vec<u8>>);

impl Literal {
    /// What is left of `name`, if that begins with this text.
    fn strip<'a>(&self, name: &'a [u8], vhost: &[u8]) -> Option<&'a [u8]> {
        let (first, others) = self.0.split_first()?;
        others
            .iter()
            .try_fold(name.strip_prefix(&first[..])?, |rest, it| rest.strip_prefix(vhost)?.strip_prefix(&it[..]))
    }

    fn ends(&self, name: &[u8], vhost: &[u8]) -> bool {
        let len = self.0.iter().map(Vec::len).sum::<usize>() + self.0.len().saturating_sub(1) * vhost.len();
        name.len().checked_sub(len).is_some_and(|start| self.strip(&name[start..], vhost).is_some())
    }
}

impl Wildcard {
    /// Each text is taken where it first fits, which leaves most room for the others. So nothing is tried twice.
    pub fn matches(&self, name: &[u8], vhost: &[u8]) -> bool {
        match &self.0[..] {
            [] => false,
            [whole] => whole.strip(name, vhost).is_some_and(<[u8]>::is_empty),
            [first, middle @ .., last] => {
                let mut rest = first.strip(name, vhost);
                for text in middle {
                    rest = rest.and_then(|rest| (0..=rest.len()).find_map(|start| text.strip(&rest[start..], vhost)));
                }
                rest.is_some_and(|rest| last.ends(rest, vhost))
            }
        }
    }
}

impl Token {
    pub fn expires_at(&self) -> WallTime {
        WallTime(self.expiry)
    }

    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|own| own == tag)
    }

    pub fn opens(&self, vhost: &[u8]) -> bool {
        self.scopes.iter().any(|scope| scope.vhost.matches(vhost, vhost))
    }

    fn scopes_for(&self, right: Right, vhost: &[u8], name: &[u8]) -> impl Iterator<Item = &Scope> {
        self.scopes
            .iter()
            .filter(move |it| it.right == right && it.vhost.matches(vhost, vhost) && it.name.matches(name, vhost))
    }

    pub fn grants(&self, right: Right, vhost: &[u8], name: &[u8]) -> bool {
        self.scopes_for(right, vhost, name).next().is_some()
    }

    pub fn grants_topic(&self, right: Right, vhost: &[u8], exchange: &[u8], key: &[u8]) -> bool {
        self.scopes_for(right, vhost, exchange).any(|scope| scope.key.as_ref().is_some_and(|it| it.matches(key, vhost)))
    }
}
