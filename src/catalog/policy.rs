//! Policies: settings for every queue or exchange whose name matches a pattern.
//!
//! Of the policies that match, only the one with the highest priority is in force. An *operator policy* is a second kind,
//! which sets limits on queues that neither an argument nor an ordinary policy can raise.

use super::mirroring::Mirroring;
use super::{Members, Pattern, QueueType, check_policy_key};
use crate::amqp::{Name, OwnedTable, Value, text};

pub const SHARDS_MAX: i64 = 1024;

/// Keys that RabbitMQ has or had, for features that are not here. They are kept, so that definitions move both ways.
/// In a cluster, `ha-mode` and `ha-params` do have an effect.
const INERT_KEYS: &[&str] = &[
    "consumer-disconnected-timeout",
    "ha-mode",
    "ha-params",
    "ha-promote-on-failure",
    "ha-promote-on-shutdown",
    "ha-sync-batch-size",
    "ha-sync-mode",
    "max-in-memory-bytes",
    "max-in-memory-length",
    "queue-version",
    "stream-filter-size-bytes",
    "stream-max-segment-size-bytes",
    "target-group-size",
];

/// The keys of one type of queue. `delivery-limit` is not among them, since classic queues have it too.
const CLASSIC_KEYS: &[&str] = &[
    "queue-mode",
    "queue-master-locator",
    "ha-mode",
    "ha-params",
    "ha-promote-on-failure",
    "ha-promote-on-shutdown",
    "ha-sync-batch-size",
    "ha-sync-mode",
];
const QUORUM_KEYS: &[&str] =
    &["dead-letter-strategy", "max-in-memory-length", "max-in-memory-bytes", "target-group-size"];
const STREAM_KEYS: &[&str] = &["max-age", "stream-max-segment-size-bytes", "initial-cluster-size"];
/// The keys that streams lack, besides those of one other type.
const QUEUE_KEYS: &[&str] = &[
    "message-ttl",
    "expires",
    "max-length",
    "overflow",
    "dead-letter-exchange",
    "dead-letter-routing-key",
    "delivery-limit",
];

/// Each chooses the upstreams of what the policy applies to. In an operator policy they have no effect.
const FEDERATION_KEYS: &[&str] = &["federation-upstream", "federation-upstream-pattern", "federation-upstream-set"];

/// The limits that an operator may impose.
const OPERATOR_KEYS: &[&str] = &[
    "message-ttl",
    "expires",
    "max-length",
    "max-length-bytes",
    "delivery-limit",
    "overflow",
    "queue-master-locator",
    "deduplication-window",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ApplyTo {
    #[default]
    All,
    Exchanges,
    Queues,
    ClassicQueues,
    QuorumQueues,
    Streams,
}

impl ApplyTo {
    pub const ALL: [Self; 6] =
        [Self::All, Self::Exchanges, Self::Queues, Self::ClassicQueues, Self::QuorumQueues, Self::Streams];

    pub fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Exchanges => "exchanges",
            Self::Queues => "queues",
            Self::ClassicQueues => "classic_queues",
            Self::QuorumQueues => "quorum_queues",
            Self::Streams => "streams",
        }
    }

    pub fn parse(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|target| target.name().as_bytes() == name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub vhost: Name,
    pub name: Name,
    pub is_operator: bool,
    pub pattern: Pattern,
    pub apply_to: ApplyTo,
    pub priority: i64,
    pub definition: OwnedTable,
}

impl Policy {
    /// What is wrong with the definition. Each mistake names the key and what was expected.
    pub fn mistakes(&self) -> Vec<String> {
        if self.definition.view().is_empty() {
            return vec!["a policy's definition needs at least one key".into()];
        }
        let mistake = |(key, value)| Some(format!("policy key '{}': {}", text(key), self.check_key(key, value).err()?));
        self.definition.view().iter().filter_map(mistake).collect()
    }

    fn check_key(&self, key: &[u8], value: Value<'_>) -> Result<(), String> {
        let is_among = |keys: &[&str]| keys.iter().any(|known| known.as_bytes() == key);
        if self.is_operator && ![OPERATOR_KEYS, STREAM_KEYS, INERT_KEYS, FEDERATION_KEYS].into_iter().any(is_among) {
            return Err("an operator policy cannot set it".into());
        }
        check_policy_key(key, value).unwrap_or_else(|| match (key, value) {
            (b"alternate-exchange" | b"routing-key", Value::Str(name)) if name.len() <= 255 => Ok(()),
            (b"alternate-exchange" | b"routing-key", _) => {
                Err(format!("expected a string of at most 255 bytes, got {value}"))
            }
            (b"shards-per-node", Value::Int(0..=SHARDS_MAX)) => Ok(()),
            (b"shards-per-node", _) => Err(format!("expected an integer from 0 to {SHARDS_MAX}, got {value}")),
            _ if is_among(FEDERATION_KEYS) => self.check_federation_key(key, value),
            _ if is_among(INERT_KEYS) => Ok(()),
            _ => Err("it is not a recognised policy setting".into()),
        })
    }

    fn check_federation_key(&self, key: &[u8], value: Value<'_>) -> Result<(), String> {
        if FEDERATION_KEYS.iter().filter(|key| self.definition.view().get(key).is_some()).count() > 1 {
            return Err(format!("a policy can have only one of {}", FEDERATION_KEYS.join(", ")));
        }
        let name = value.as_str().ok_or_else(|| format!("expected a string, got {value}"))?;
        if key.ends_with(b"pattern") { Pattern::new(&text(name)).map(drop) } else { Ok(()) }
    }

    /// The keys of the definition that have no effect here.
    pub fn inert_keys(&self, members: &Members) -> impl Iterator<Item = &'static str> + use<'_> {
        let mirrors = !members.nodes.is_empty() && self.mirroring().is_ok_and(|it| it.is_some());
        let is_inert = move |key: &&str| !(mirrors && matches!(*key, "ha-mode" | "ha-params"));
        let all = INERT_KEYS.iter().chain(if self.is_operator { FEDERATION_KEYS } else { &[] });
        all.copied().filter(is_inert).filter(|key| self.definition.view().get(key).is_some())
    }

    pub(super) fn mirroring(&self) -> Result<Option<Mirroring<'_>>, String> {
        Mirroring::of(self.definition.view())
    }

    pub(super) fn check_mirroring(&self) -> Result<(), String> {
        Mirroring::check(self.definition.view())
    }

    pub(super) fn has_ha_mode(&self) -> bool {
        self.definition.view().get("ha-mode").is_some()
    }

    pub fn applies_to_exchange(&self, name: &[u8]) -> bool {
        matches!(self.apply_to, ApplyTo::All | ApplyTo::Exchanges) && self.pattern.matches(name)
    }

    pub fn applies_to_queue(&self, name: &[u8], kind: QueueType) -> bool {
        self.is_for(kind) && self.pattern.matches(name)
    }

    /// Whether it applies to the queues of this type that its pattern matches.
    pub fn is_for(&self, kind: QueueType) -> bool {
        let is_named = matches!(
            (self.apply_to, kind),
            (ApplyTo::All | ApplyTo::Queues, _)
                | (ApplyTo::ClassicQueues, QueueType::Classic)
                | (ApplyTo::QuorumQueues, QueueType::Quorum)
                | (ApplyTo::Streams, QueueType::Stream)
        );
        is_named && self.has_only_keys_for(kind)
    }

    /// RabbitMQ passes over a whole policy that has a key of another type of queue, and takes the next that matches.
    fn has_only_keys_for(&self, kind: QueueType) -> bool {
        let other_keys: &[&[&str]] = match kind {
            QueueType::Classic => &[QUORUM_KEYS, STREAM_KEYS],
            QueueType::Quorum => &[CLASSIC_KEYS, STREAM_KEYS],
            QueueType::Stream => &[CLASSIC_KEYS, QUORUM_KEYS, QUEUE_KEYS],
        };
        other_keys.iter().copied().flatten().all(|key| self.definition.view().get(key).is_none())
    }
}
