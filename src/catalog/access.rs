//! Users, their passwords and their permissions, and the counters behind limits on connections and channels.
//!
//! These are only the values. `authorizer.rs` says which permission each operation needs.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use md5::Md5;
use sha2::{Digest, Sha256, Sha512};

use super::{Pattern, Right, Token};
use crate::amqp::Name;

const SALT_LEN: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hashing {
    #[default]
    Sha256,
    Sha512,
    /// What RabbitMQ used before 3.6. Such hashes are imported, and never made.
    Md5,
}

impl Hashing {
    pub const ALL: [Self; 3] = [Self::Sha256, Self::Sha512, Self::Md5];

    /// The algorithm whose salted hashes have the length of this one.
    pub fn of_salted_hash(salted_hash: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|it| Password::new(*it, [0; SALT_LEN], b"").salted_hash.len() == salted_hash.len())
    }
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
            Hashing::Md5 => salted_hash.extend(Md5::new().chain_update(salt).chain_update(password).finalize()),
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
pub struct LimitCounter(Arc<AtomicU64>);

/// One of the things that a [`LimitCounter`] counts, until it is dropped.
#[derive(Debug)]
pub struct LimitPermit(Arc<AtomicU64>);

impl LimitCounter {
    /// Fails with the limit, if it has been reached.
    pub fn take(&self, limit: Option<i64>) -> Result<LimitPermit, u64> {
        let limit = limit.and_then(|limit| limit.try_into().ok()).unwrap_or(u64::MAX);
        let taken = self.0.fetch_update(Relaxed, Relaxed, |used| (used < limit).then_some(used + 1));
        taken.map(|_| LimitPermit(self.0.clone())).map_err(|_| limit)
    }

    pub fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl PartialEq for LimitCounter {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Drop for LimitPermit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct User {
    pub name: Name,
    /// Tells it from an earlier user of that name. Only a cluster's leader gives one.
    pub id: Option<u64>,
    pub password: Password,
    pub tags: Vec<String>,
    /// A negative limit sets none. It is kept, since tools read back what they wrote.
    pub max_connections: Option<i64>,
    pub max_channels: Option<i64>,
    pub connections: LimitCounter,
    pub channels: LimitCounter,
    /// Only the holder of a token has one, and is never in a catalog.
    pub token: Option<Arc<Token>>,
}

impl User {
    /// The user that the HTTP API takes the holder of a token for.
    pub fn holding(token: Arc<Token>) -> Self {
        Self { name: token.user.as_str().into(), tags: token.tags.clone(), token: Some(token), ..Self::default() }
    }

    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|own| own == tag)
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
    pub fn for_everything(vhost: Name, user: Name) -> Self {
        static ALL: LazyLock<Pattern> = LazyLock::new(|| Pattern::new(".*").expect("it is valid"));
        Self { vhost, user, configure: ALL.clone(), write: ALL.clone(), read: ALL.clone() }
    }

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
