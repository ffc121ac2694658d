//! What the connections and the queues of one shard have in common: the time, the catalog, and the way to send commands.
//!
//! A connection never touches a queue, nor a queue a connection. They send each other [`Command`]s, in the same way
//! whether the receiver is on this reactor or on another.

mod backpressure;
mod budget;
mod cluster;
mod command;
pub mod events;
mod global_prefetch;
mod local_commands;
pub mod meters;
mod outboxes;
mod secrets;
pub mod times;

pub use self::backpressure::{Alarms, Backpressure, PausedPublishers};
pub use self::budget::{Slice, Stopwatch, TURN_BUDGET, TURN_TIME, TurnBudget};
pub use self::cluster::{Claim, Claimant, ClusterCommand, ClusterContext, Counted, CounterName};
pub use self::command::{
    ChannelEvent, Command, ConnectionEvent, DirectReply, DirectReplyContent, Fence, MigrationStep, PauseReason,
    PendingDefinition, SessionsCommand,
};
pub use self::global_prefetch::GlobalPrefetch;
use self::meters::Meters;
pub use self::outboxes::{Outboxes, REACTORS_MAX, ReactorSet};
use self::secrets::Secrets;
use crate::catalog::Catalog;
use crate::ids::NodeNumber;
use crate::message::Rewriter;
use crate::queue::Lease;
use crate::store::groups;
use crate::time::Time;

pub struct ShardContext {
    /// When this turn began. All that happens in a turn counts as happening then.
    pub now: Time,
    pub budget: TurnBudget,
    /// This reactor's own copy.
    pub catalog: Catalog,
    pub outboxes: Outboxes,
    pub backpressure: Backpressure,
    pub meters: Meters,
    pub rewriter: Rewriter,
    pub secrets: Secrets,
    pub is_stopping: bool,
    pub cluster: Option<Box<ClusterContext>>,
    /// It has one while the event exchange is on.
    pub events: Option<events::EventSink>,
    /// Tells a single node from others of the same cluster name, for as long as it runs.
    pub instance_id: u64,
    /// Only a shard in a test has none.
    pub group_store: Option<groups::Client>,
}

impl ShardContext {
    pub fn new(reactor: u16, reactors: u16, secret: [u8; 32], now: Time) -> Self {
        Self {
            now,
            budget: TurnBudget::default(),
            catalog: Catalog::default(),
            outboxes: Outboxes::new(reactor, reactors),
            backpressure: Backpressure::default(),
            meters: Meters::default(),
            rewriter: Rewriter::default(),
            secrets: Secrets::new(secret),
            is_stopping: false,
            cluster: None,
            events: None,
            instance_id: 0,
            group_store: None,
        }
    }

    /// For code that only a cluster runs, like the next.
    #[inline]
    pub fn cluster(&self) -> &ClusterContext {
        self.cluster.as_ref().expect("this node is in a cluster")
    }

    #[inline]
    pub fn cluster_mut(&mut self) -> &mut ClusterContext {
        self.cluster.as_mut().expect("this node is in a cluster")
    }

    /// It has none outside a cluster.
    pub fn node_number(&self) -> Option<NodeNumber> {
        self.cluster.as_ref()?.view.identity.number
    }

    /// In a cluster it reads a clock.
    pub fn lease(&self) -> Lease {
        match &self.cluster {
            None => Lease::NotNeeded,
            Some(cluster) if cluster.status.has_lease() => Lease::Held,
            Some(_) => Lease::Lapsed,
        }
    }

    /// The index of this shard's reactor.
    #[inline]
    pub fn reactor(&self) -> u16 {
        self.outboxes.reactor()
    }
}
