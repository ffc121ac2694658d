//! What all of a reactor's groups share: what they know of their node, and the lists in which they leave their results.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use super::message::Envelope;
#[cfg(test)]
use super::observation::Observation;
use super::peers::Peers;
use super::stalls::Stalls;
use crate::ids::{MemberId, NodeNumber, QueueId, QueueKey};
use crate::store::Position;
use crate::store::groups::{Answer, Image, Request};
use crate::time::Time;

/// What the shard is to do, in this order.
#[derive(Debug)]
pub enum Output {
    Store(QueueId, Request),
    StartLeading(QueueKey, Box<Image>),
    /// The queue is to decide nothing more. One more batch is taken, and then it is stopped.
    Freeze(QueueKey),
    StopLeading(QueueKey),
    /// Answer it at once, with [`QueueGroups::propose`](super::QueueGroups::propose).
    TakeBatch(QueueKey, QueueId),
    /// The batches up to this number are committed.
    Committed(QueueKey, u64),
    LeaderChanged(QueueKey),
    /// The group has no leader until the operator acts. This node's log ends there, if it has one.
    MajorityLost(QueueKey, Option<Position>),
    BecameOnlyVoter(QueueKey),
    /// An answer of the group store's that is for the queue itself.
    Answer(QueueId, Answer),
}

/// This node. It does not change while the reactor runs.
#[derive(Clone, Copy)]
pub struct Own {
    pub node: NodeNumber,
    /// Its member id in the catalog group.
    pub member: MemberId,
    /// It got that id from `leveret cluster recover`.
    pub has_recovered: bool,
}

/// The reasons for which a node would rather not lead.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Condition {
    pub is_stopping: bool,
    pub is_drained: bool,
    pub has_disk_alarm: bool,
    pub has_memory_alarm: bool,
    /// The group store cannot write.
    pub is_failing: bool,
}

#[derive(Default)]
pub struct Shared {
    pub now: Time,
    /// It is set once the node's queues run. There are no groups before.
    pub own: Option<Own>,
    pub condition: Condition,
    pub peers: Peers,
    pub is_store_behind: bool,
    /// How many leaders had uncommitted batches at their last poll.
    pub committing_leaders: usize,
    pub outputs: VecDeque<Output>,
    pub outbox: Vec<Envelope>,
    pub stalls: Stalls,

    /// The groups to poll when the store has caught up, and when there is room for another snapshot.
    pub awaiting_store: Vec<QueueId>,
    pub awaiting_transfer: VecDeque<QueueId>,
    /// How many snapshots are being sent.
    pub transfers: usize,
    /// The bytes of the appends that wait for the store to catch up.
    pub deferred_bytes: usize,

    pub seed: u64,
    pub last_number: u64,

    #[cfg(test)]
    pub observations: Option<Vec<(QueueId, Observation)>>,
}

impl Shared {
    pub fn own(&self) -> Own {
        self.own.expect("there are no groups before the node's queues run")
    }

    pub fn is_up(&self, node: NodeNumber) -> bool {
        node == self.own().node || self.peers.is_up(node)
    }

    pub fn store(&mut self, queue: QueueId, request: Request) {
        self.outputs.push_back(Output::Store(queue, request));
    }

    /// For writes, snapshots and leaderships, so that a late answer is never taken for that to a later request.
    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    #[cfg(test)]
    pub fn observe(&mut self, queue: QueueId, observation: impl FnOnce() -> Observation) {
        if let Some(observations) = &mut self.observations {
            observations.push((queue, observation()));
        }
    }

    pub fn random(&mut self) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(&self.next_number().to_be_bytes(), self.seed)
    }

    pub fn draw_member_id(&mut self) -> MemberId {
        MemberId(NonZeroU64::new(self.random()).unwrap_or(NonZeroU64::MIN))
    }
}
