//! What one copy of the catalog keeps for each vhost, exchange and queue, around the definition that all copies share.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::access::{Permission, TopicPermission, User};
use super::bindings::Bindings;
use super::definition::{Exchange, Queue, Vhost};
use super::mirroring::Mirroring;
use super::node_settings::NodeSettings;
use super::policy::Policy;
use super::queue_settings::{SettingSources, Settings};
use super::replication::Replication;
use crate::amqp::{Name, Table, Value};
use crate::collections::SplitMap;
use crate::ids::{ExchangeKey, QueueAddress, VhostKey};
use crate::routing::Router;

#[derive(Debug, Default)]
pub struct VhostRecord {
    pub definition: Arc<Vhost>,
    pub exchanges: BTreeMap<Name, ExchangeKey>,
    pub queues: BTreeMap<Name, QueueAddress>,
    /// The same queues, for the default exchange. A search of the tree compares tens of names, and this compares one.
    pub(super) queues_by_hash: SplitMap<Name, QueueAddress>,
    /// By user.
    pub permissions: BTreeMap<Name, Arc<Permission>>,
    /// By user, then by exchange.
    pub topic_permissions: BTreeMap<Name, BTreeMap<Name, Arc<TopicPermission>>>,
    /// By whether it is an operator policy, then by name.
    pub policies: BTreeMap<(bool, Name), Arc<Policy>>,
    pub node_settings: Arc<NodeSettings>,
}

impl VhostRecord {
    /// Whether the user has permissions here, even if they allow nothing.
    pub fn has_member(&self, user: &User) -> bool {
        match &user.token {
            Some(token) => token.opens(&self.definition.name),
            None => self.permissions.contains_key(&user.name),
        }
    }

    /// The policy in force for an exchange. Operator policies do not apply to exchanges.
    pub fn exchange_policy(&self, name: &[u8]) -> Option<&Arc<Policy>> {
        self.highest_policy(|policy| !policy.is_operator && policy.applies_to_exchange(name))
    }

    /// The policy and the operator policy in force for a queue.
    pub fn queue_policies(&self, queue: &Queue) -> [Option<&Arc<Policy>>; 2] {
        [false, true].map(|is_operator| {
            self.highest_policy(|policy| {
                policy.is_operator == is_operator && policy.applies_to_queue(&queue.name, queue.kind)
            })
        })
    }

    fn highest_policy(&self, applies: impl Fn(&Policy) -> bool) -> Option<&Arc<Policy>> {
        self.policies.values().filter(|policy| applies(policy)).max_by_key(|policy| policy.priority)
    }

    pub fn settings(&self, queue: &Queue) -> Settings {
        let [policy, operator_policy] =
            self.queue_policies(queue).map(|policy| policy.map_or(Table::default(), |it| it.definition.view()));
        let sources = SettingSources { arguments: queue.arguments.view(), policy, operator_policy };
        let settings = Settings::resolve(queue.kind, sources);
        Settings { consumer_timeout: settings.consumer_timeout.or(self.node_settings.consumer_timeout), ..settings }
    }

    /// An operator policy wins over an ordinary one.
    pub(super) fn mirroring(&self, queue: &Queue) -> Option<Mirroring<'_>> {
        if !self.policies.values().any(|policy| policy.has_ha_mode()) {
            return None;
        }
        self.queue_policies(queue).into_iter().rev().flatten().find_map(|policy| policy.mirroring().ok()?)
    }

    /// The name of the exchange that gets what this one cannot route. An argument wins over a policy.
    pub fn alternate_name(&self, exchange: &Exchange) -> Option<Name> {
        let by_policy = || self.exchange_policy(&exchange.name)?.definition.view().get("alternate-exchange");
        let value = exchange.arguments.view().get("alternate-exchange").or_else(by_policy);
        // The default exchange has no alternate, and cannot be one.
        value.and_then(Value::as_str).filter(|name| !name.is_empty() && !exchange.name.is_empty()).map(Name::from)
    }
}

/// What a binding leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Destination {
    Queue(QueueAddress),
    Exchange(ExchangeKey),
}

/// The answer of [`VhostRecord::alternate_name`], which takes matching every policy's pattern.
#[derive(Debug)]
pub(super) struct CachedAlternate {
    pub policy_version: u64,
    pub name: Option<Name>,
}

#[derive(Debug)]
pub struct ExchangeRecord {
    pub definition: Arc<Exchange>,
    pub vhost: VhostKey,
    /// The bindings that have it as their source, and those that have it as their destination.
    pub outgoing: Bindings,
    pub incoming: Bindings,
    /// Where a delayed exchange's messages wait until they are due.
    pub delay_queue: Option<QueueAddress>,
    /// The messages that this reactor's channels published to it, and how many queues those reached.
    pub published_in: u64,
    pub published_out: u64,
    pub(super) router: Router<Destination>,
    /// How many of its outgoing bindings lead to exchanges.
    pub(super) exchange_bindings: usize,
    /// It has no delay queue and no binding to an exchange, and is not the default exchange, which routes by the names
    /// of queues. So what its router matches is the whole answer.
    pub(super) is_plain: bool,
    /// The router's answer to that question, which never changes and is needed for every message.
    pub(super) depends_only_on_key: bool,
    pub(super) alternate: Option<CachedAlternate>,
}

impl ExchangeRecord {
    /// Must follow each change of the fields that `is_plain` depends on.
    pub(super) fn update_is_plain(&mut self) {
        self.is_plain = self.exchange_bindings == 0 && self.delay_queue.is_none() && !self.definition.name.is_empty();
    }
}

#[derive(Debug)]
pub struct QueueRecord {
    pub definition: Arc<Queue>,
    pub vhost: VhostKey,
    /// The bindings that have it as their destination.
    pub incoming: Bindings,
    /// The exchange whose delay queue this is. Such a queue is not among its vhost's names, so no client can reach it.
    pub delayed_exchange: Option<ExchangeKey>,
}

impl QueueRecord {
    pub fn replication(&self) -> Option<&Replication> {
        self.definition.replication()
    }
}
