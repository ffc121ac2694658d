//! The *definitions*: vhosts, users, permissions, policies, parameters, exchanges, queues and bindings.
//!
//! A [`Catalog`] holds them all, indexed for lookups and for routing. Each reactor has a copy of its own, so routing
//! reads nothing that another thread writes. The management API and the writer have a copy too.
//!
//! No copy is changed directly. Whoever wants a change sends a [`DefinitionCommand`] to the one [`DefinitionsWriter`],
//! which checks it and turns it into [`Change`]s. Every copy applies the same changes in the same order, so all hand
//! out the same keys, and a key that one reactor sends is valid on any other that has reached the same version.
//!
//! In a cluster the changes travel through a log, and each node has a [`Replica`] in place of the writer.
//!
//! A definition is an immutable value that all copies share. A *record* is what one copy keeps around it, such as
//! an exchange's bindings and router.

mod access;
mod apply;
mod authorizer;
mod bindings;
mod changes;
mod codec;
mod definition;
mod memory;
mod mirroring;
mod node;
mod node_settings;
mod pattern;
mod pcre;
mod policy;
mod queue_arguments;
mod queue_settings;
mod records;
mod replica;
mod replication;
mod right;
mod route;
#[cfg(test)]
mod rows;
#[cfg(any(test, fuzzing))]
pub mod samples;
mod sharding;
#[cfg(test)]
mod tests;
mod token;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;

pub use self::access::{Hashing, LimitCounter, LimitPermit, Password, Permission, TopicPermission, User};
pub use self::authorizer::Authorizer;
pub use self::changes::Changes;
pub use self::codec::{load, stored_queues};
pub use self::definition::{
    Binding, Change, DELAYED_TYPE, Definition, EVENT_EXCHANGE, Exchange, Flags, LinkGrant, Owner, Parameter, Queue,
    TRACE_EXCHANGE, Vhost,
};
pub use self::memory::{MemoryLimit, copy_count};
pub use self::node::{Cluster, Leaving, Members, NODES_MAX, Node, Role, is_node_address, is_node_name};
pub use self::node_settings::NodeSettings;
pub use self::pattern::Pattern;
pub use self::policy::{ApplyTo, Policy};
pub use self::queue_arguments::{check_arguments, check_policy_key};
#[cfg(test)]
pub use self::queue_settings::Retry;
pub use self::queue_settings::{DeadLetterTarget, Locator, Overflow, QueueType, Settings, parse_age};
pub use self::records::{ExchangeRecord, QueueRecord, VhostRecord};
#[cfg(any(test, fuzzing))]
pub use self::replica::fuzz_replica;
pub use self::replica::{
    JOB_BYTES_MAX, JobEncoder, JobId, Join, LogCommit, Planned, Replica, Snapshot, founding_rows, load_in_cluster,
    put_outcome, read_outcome, recovery_writes,
};
pub use self::replication::{LeaderRequest, MEMBERS_MAX, Replication};
pub use self::right::Right;
pub use self::route::Routed;
pub use self::route::{Routing, RoutingInput};
pub use self::token::{JWT_LEN_MAX, Literal, Scope, Token, Wildcard, claimed_name, is_jwt};
pub use self::writer::homes::NodeFacts;
pub use self::writer::{
    DefinitionCommand, DefinitionsWriter, DryRun, Expected, Job, MemberAction, MemberChange, NewNode, Outcome, Refusal,
    RefusalKind, Registration,
};
use crate::amqp::Name;
use crate::collections::SlotMap;
use crate::ids::{ExchangeKey, QueueId, QueueKey, VhostKey};

/// The name of a broker that is no part of a cluster.
pub const NODE: &str = sharding::SINGLE_NODE_LABEL;
/// The global parameter that gives a broker or a cluster another name.
pub const CLUSTER_NAME: &str = "cluster_name";

/// One copy of all definitions.
#[derive(Debug, Default)]
pub struct Catalog {
    /// How many changes have been applied. Whatever is cached from the catalog holds while this stays the same.
    pub version: u64,
    pub vhost_keys: BTreeMap<Name, VhostKey>,
    pub users: BTreeMap<Name, Arc<User>>,
    /// By vhost, component and name.
    pub parameters: BTreeMap<(Name, Name, Name), Arc<Parameter>>,
    pub vhosts: SlotMap<VhostKey, VhostRecord>,
    /// These records are boxed, since a slab is copied when it grows, and keeps its size after its values have gone.
    pub exchanges: SlotMap<ExchangeKey, Box<ExchangeRecord>>,
    pub queues: SlotMap<QueueKey, Box<QueueRecord>>,
    pub members: Members,
    /// They are set before any change is applied.
    pub node_settings: Arc<NodeSettings>,
    /// The queues of a cluster, whose nodes name them to each other by id. It is empty on a single node.
    queue_keys: BTreeMap<QueueId, QueueKey>,
    /// How many changes of policies have been applied.
    policy_version: u64,
    memory: memory::MemoryUse,
    /// Scratch space for routing: what one router has just matched, and the state of the last message's routing.
    matched: Vec<records::Destination>,
    finished_routing: Option<Box<Routing>>,
}

impl Catalog {
    pub fn new(node_settings: Arc<NodeSettings>) -> Self {
        Self { node_settings, ..Self::default() }
    }

    #[inline]
    pub fn vhost(&self, key: VhostKey) -> Option<&VhostRecord> {
        self.vhosts.get(key)
    }

    pub fn vhost_named(&self, name: &[u8]) -> Option<&VhostRecord> {
        self.vhosts.get(*self.vhost_keys.get(name)?)
    }

    #[inline]
    pub fn exchange(&self, key: ExchangeKey) -> Option<&ExchangeRecord> {
        self.exchanges.get(key).map(|record| &**record)
    }

    pub fn exchange_named(&self, vhost: &[u8], name: &[u8]) -> Option<&ExchangeRecord> {
        self.exchange(*self.vhost_named(vhost)?.exchanges.get(name)?)
    }

    pub fn queue_named(&self, vhost: &[u8], name: &[u8]) -> Option<&QueueRecord> {
        self.queues.get(self.vhost_named(vhost)?.queues.get(name)?.key).map(|record| &**record)
    }

    /// Finds a queue or a delay queue, in a cluster only.
    pub fn queue_with_id(&self, id: QueueId) -> Option<(QueueKey, &QueueRecord)> {
        let key = *self.queue_keys.get(&id)?;
        Some((key, self.queues.get(key).expect("an id and its queue go together")))
    }

    /// Makes a binding share the names of its vhost, source and destination with those, where they exist. That saves a
    /// third of its memory.
    pub fn share_names(&self, binding: &mut Arc<Binding>) {
        let Some(vhost) = self.vhost_named(&binding.vhost) else { return };
        let exchange = |name| vhost.exchanges.get_key_value::<Name>(name).map(|(name, _)| name);
        let queue = |name| vhost.queues.get_key_value::<Name>(name).map(|(name, _)| name);
        let destination =
            if binding.to_exchange { exchange(&binding.destination) } else { queue(&binding.destination) };
        let (Some(source), Some(destination)) = (exchange(&binding.source), destination) else { return };
        let shared = [&vhost.definition.name, source, destination];
        let own = [&binding.vhost, &binding.source, &binding.destination];
        // A binding that its command still holds would be copied, so one that shares them already is left alone.
        if shared.map(|name| name.as_ptr()) != own.map(|name| name.as_ptr()) {
            let Binding { vhost, source, destination, .. } = Arc::make_mut(binding);
            [*vhost, *source, *destination] = shared.map(Name::clone);
        }
    }

    /// A global parameter's value, if it is set and has the expected type.
    pub fn global_parameter<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(&self.parameters.get(&(Name::default(), Name::default(), name.into()))?.json).ok()
    }

    /// Until one is set, it is that of the oldest node, and so the same on all.
    pub fn cluster_name(&self) -> String {
        let oldest = self.members.nodes.iter().min_by_key(|node| node.number);
        self.global_parameter(CLUSTER_NAME).unwrap_or_else(|| oldest.map_or(NODE, |node| &node.label).into())
    }

    /// The empty name is no user's. It stands for the broker itself, which may do anything.
    pub fn is_administrator(&self, user: &Name) -> bool {
        user.is_empty() || self.users.get(user).is_some_and(|user| user.has_tag("administrator"))
    }

    pub fn has_binding(&self, binding: &Arc<Binding>) -> bool {
        self.exchange_named(&binding.vhost, &binding.source).is_some_and(|source| source.outgoing.contains(binding))
    }
}
