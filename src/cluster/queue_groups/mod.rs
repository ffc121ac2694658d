//! One reactor's members of the groups of replicated queues. "Groups" in `docs/replication.md` says how they behave.
//!
//! It knows nothing of queues, sockets or files. Rows, views, messages, the group store's answers and the time go in.
//! They only mark groups for a poll, and [`QueueGroups::step`] does a small piece of that work. What comes of it is left
//! as [`Output`]s and messages. A group that sleeps is on none of the lists here, and costs no work.
//!
//! - `group` is one queue's member, and `shared` is what all of them share.
//! - `peers` says which nodes are up, and `roster` which have members.
//! - `message` is what members say, and `links` takes that to other nodes.
//! - `stalls` reports slow commits and elections.

mod group;
mod links;
mod message;
#[cfg(test)]
pub mod observation;
mod peers;
mod report;
mod roster;
mod shared;
mod stalls;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::ops::Bound::{self, Excluded, Unbounded};
use std::time::Duration;

use bytes::Bytes;

use self::group::{Group, TRANSFERS_MAX};
pub use self::links::GroupLinks;
pub use self::message::Envelope;
use self::message::Message;
#[cfg(any(test, fuzzing))]
pub use self::message::fuzz;
pub use self::report::{GroupReport, Leader, MemberReport};
pub use self::shared::Output;
use self::shared::{Condition, Own, Shared};
use super::raft::MessageKind;
use super::{View, Violation};
use crate::catalog::Replication;
use crate::collections::Timers;
use crate::ids::{NodeNumber, QueueId, QueueKey};
use crate::stalls::StallSink;
use crate::store::groups::{Answer, Paging, RecoveredGroups, RecoveredMember, Request};
use crate::time::Time;

/// The logs in memory get a quarter of the reactor's memory budget, up to this.
const RETAINED_BYTES_MAX: usize = 128 << 20;
/// How long a clean stop waits for the last commits and the handovers.
const STOP_TIME: Duration = Duration::from_secs(4);
/// About what a member takes besides its log, most of it in the `raft` crate.
const MEMBER_BYTES: usize = 3 << 10;
/// What a poll and a look at a group cost, in steps of a turn's budget.
const POLL_COST: usize = 24;
const LOOK_COST: usize = 2;

struct Slot {
    group: Group,
    is_to_poll: bool,
    is_committing: bool,
    armed: Time,
    retained_bytes: usize,
}

/// A queue whose row is to be read from the catalog.
#[derive(Clone, Copy)]
pub struct ChangedRow {
    pub key: QueueKey,
    first_snapshot: Option<u64>,
}

pub struct QueueGroups {
    slots: BTreeMap<QueueId, Box<Slot>>,
    shared: Shared,
    changed_rows: VecDeque<ChangedRow>,
    /// What the store had at the start, until the queues' rows have been read.
    recovered: BTreeMap<QueueId, RecoveredMember>,
    /// The queues that this node has had a member of, and has none of now. It must not start as a first member again.
    left: BTreeSet<QueueId>,

    to_poll: VecDeque<QueueId>,
    timers: Timers<QueueId>,
    /// Where the walk stands that shows each group a change among the nodes.
    review: Option<Bound<QueueId>>,
    /// Another change has come since that walk began.
    needs_review: bool,

    /// The groups that keep entries for other members, and the last that was made to drop some.
    retaining: BTreeSet<QueueId>,
    last_dropped: Bound<QueueId>,
    retained_bytes: usize,
    retained_max: usize,

    stop: Option<Stop>,
}

struct Stop {
    deadline: Time,
    is_overdue: bool,
    awaited: BTreeSet<QueueId>,
}

impl Default for QueueGroups {
    fn default() -> Self {
        Self {
            slots: BTreeMap::new(),
            shared: Shared::default(),
            changed_rows: VecDeque::new(),
            recovered: BTreeMap::new(),
            left: BTreeSet::new(),
            to_poll: VecDeque::new(),
            timers: Timers::default(),
            review: None,
            needs_review: false,
            retaining: BTreeSet::new(),
            last_dropped: Unbounded,
            retained_bytes: 0,
            retained_max: RETAINED_BYTES_MAX,
            stop: None,
        }
    }
}

/// For the catalog, the leader's queue, the sessions and the API.
impl QueueGroups {
    /// A queue has got its row of members, or that has changed.
    pub fn on_row_changed(&mut self, key: QueueKey) {
        self.changed_rows.push_back(ChangedRow { key, first_snapshot: None });
    }

    pub fn on_queue_deleted(&mut self, queue: QueueId) {
        #[cfg(test)]
        self.shared.observe(queue, || observation::Observation::Deleted);
        let was_known = self.recovered.remove(&queue).is_some() | self.left.remove(&queue);
        match self.slots.get_mut(&queue) {
            Some(slot) => {
                slot.group.leave(Some(Request::Forget), &mut self.shared);
                self.remove(queue);
            }
            None if was_known => self.shared.store(queue, Request::Forget),
            None => {}
        }
    }

    /// The leader's queue has made decisions, or somebody has begun to wait for them.
    pub fn on_decisions(&mut self, queue: QueueId, is_awaited: bool) {
        self.with(queue, |group, shared| group.on_decisions(is_awaited, shared));
    }

    /// Passes a request of the leader's queue to the store, to be carried out after all its decisions so far.
    pub fn page(&mut self, queue: QueueId, paging: Paging) {
        self.with(queue, |group, shared| group.page(paging, shared));
    }

    /// Whether the queue's group exists, as far as this node's store shows.
    pub fn has_data(&self, queue: QueueId) -> bool {
        self.slots.contains_key(&queue) || self.recovered.contains_key(&queue) || self.left.contains(&queue)
    }

    /// A number for a snapshot. The groups use no such number themselves.
    pub fn next_number(&mut self) -> u64 {
        self.shared.next_number()
    }

    /// The store has taken all parts of a queue's first snapshot. It is safe once the queue is told to lead.
    pub fn start_from_first_snapshot(&mut self, key: QueueKey, snapshot: u64) {
        self.changed_rows.push_back(ChangedRow { key, first_snapshot: Some(snapshot) });
    }

    pub fn leader(&self, queue: QueueId) -> Leader {
        self.slots.get(&queue).map_or(Leader::NoMember, |slot| slot.group.leader())
    }

    /// The node that was named as the leader's has said that it does not lead.
    pub fn doubt_leader(&mut self, queue: QueueId) {
        self.with(queue, Group::doubt_leader);
    }

    pub fn report(&self, queue: QueueId) -> Option<GroupReport> {
        self.slots.get(&queue)?.group.report(&self.shared)
    }

    /// How many queues have a member here, or are about to.
    pub fn member_count(&self) -> usize {
        self.slots.len() + self.recovered.len()
    }

    /// The entries that are not applied yet are counted by the store, which shares them.
    pub fn memory_bytes(&self) -> usize {
        self.slots.len() * (size_of::<Slot>() + MEMBER_BYTES) + self.retained_bytes + self.shared.deferred_bytes
    }
}

/// For the shard.
impl QueueGroups {
    /// The seed must differ in each process and reactor, since member ids are drawn from it.
    pub fn set_seed(&mut self, seed: u64) {
        self.shared.seed = seed;
    }

    pub fn report_stalls_to(&mut self, sink: StallSink) {
        self.shared.stalls.sink = sink;
    }

    /// It comes before any row.
    pub fn restore(&mut self, recovered: RecoveredGroups) {
        self.recovered = recovered.members.into_iter().map(|member| (member.queue, member)).collect();
        self.left = recovered.deleted.into_iter().collect();
    }

    /// Call it in each turn before anything else here.
    #[inline]
    pub fn set_time(&mut self, now: Time) {
        self.shared.now = now;
    }

    #[inline]
    pub fn set_store_behind(&mut self, is_behind: bool) {
        self.shared.is_store_behind = is_behind;
    }

    pub fn set_memory_budget(&mut self, bytes: usize) {
        self.retained_max = (bytes / 4).min(RETAINED_BYTES_MAX);
    }

    /// No group starts before the node's queues run. Only then have the others accepted its member id as current.
    pub fn set_view(&mut self, view: &View) {
        let identity = view.identity;
        if let Some((node, member)) = identity.number.zip(identity.member).filter(|_| view.queues_run) {
            self.shared.own.get_or_insert(Own { node, member, has_recovered: identity.has_recovered() });
        }
        self.shared.peers.set_view(view, self.shared.now);
        self.shared.stalls.set_view(view, self.shared.now);
        self.shared.condition.is_drained = view.is_drained();
        self.needs_review = true;
    }

    pub fn set_alarms(&mut self, has_memory_alarm: bool, has_disk_alarm: bool) {
        self.set_condition(Condition { has_memory_alarm, has_disk_alarm, ..self.shared.condition });
    }

    fn set_condition(&mut self, condition: Condition) {
        self.needs_review |= mem::replace(&mut self.shared.condition, condition) != condition;
    }

    /// The leaders commit what they have decided, and hand over.
    pub fn begin_stop(&mut self) {
        self.set_condition(Condition { is_stopping: true, ..self.shared.condition });
        self.stop = Some(Stop { deadline: self.shared.now + STOP_TIME, is_overdue: false, awaited: BTreeSet::new() });
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_some()
    }

    pub fn has_stopped(&self) -> bool {
        let is_idle = self.to_poll.is_empty() && self.review.is_none() && !self.needs_review;
        self.stop.as_ref().is_some_and(|stop| stop.is_overdue || (is_idle && stop.awaited.is_empty()))
    }

    pub fn next_changed_row(&mut self) -> Option<ChangedRow> {
        self.shared.own.and_then(|_| self.changed_rows.pop_front())
    }

    /// Takes the row of a queue whose address names this reactor.
    pub fn set_row(&mut self, changed: ChangedRow, queue: QueueId, row: &Replication) {
        if self.slots.contains_key(&queue) {
            debug_assert!(changed.first_snapshot.is_none(), "a queue was copied although it has a group");
            self.with(queue, |group, shared| group.set_row(row.clone(), shared));
            return;
        }
        let (own, shared) = (self.shared.own(), &mut self.shared);
        let (recovered, is_new) = (self.recovered.remove(&queue), !self.left.contains(&queue));
        let is_first = is_new && row.first_members.contains(&(own.node, own.member));
        let may_join = row.wants(own.node) && !row.began_unreplicated;
        if recovered.is_none() && changed.first_snapshot.is_none() && !is_first && !may_join {
            return;
        }
        let mut group = Group::new(changed.key, queue, row.clone(), shared);
        match (recovered, changed.first_snapshot) {
            (Some(recovered), _) => group.begin_from_store(recovered, shared),
            (None, Some(snapshot)) => group.begin_from_first_snapshot(snapshot, shared),
            (None, None) if is_first => group.begin_as_first_member(shared),
            (None, None) => group.begin_joining(shared),
        }
        let slot = Slot { group, is_to_poll: false, is_committing: false, armed: Time::NEVER, retained_bytes: 0 };
        self.slots.insert(queue, Box::new(slot));
        self.with(queue, |_, _| ());
    }

    /// Gives the message back if this reactor has no member of that queue.
    pub fn receive(&mut self, envelope: Envelope) -> Result<Option<Envelope>, Violation> {
        if !self.slots.contains_key(&envelope.queue) {
            return Ok(Some(envelope));
        }
        self.with(envelope.queue, |group, shared| group.receive(envelope, shared)).transpose().map(|_| None)
    }

    /// Takes a message that [`QueueGroups::receive`] gave back, for a queue whose address names this reactor.
    pub fn receive_without_member(&mut self, envelope: Envelope, row: &Replication) {
        // A member may be about to start from a row that has not been read, or from the queue's first copy.
        let is_certain = self.shared.own.is_some() && self.changed_rows.is_empty() && !row.began_unreplicated;
        if is_certain && matches!(envelope.message, Message::Wake { .. } | Message::Admit { .. }) {
            self.shared.outbox.push(Envelope { message: Message::Absent, ..envelope });
        }
    }

    pub fn on_store_answer(&mut self, answer: Answer) {
        match answer {
            Answer::Written { queue, number } => _ = self.with(queue, |it, shared| it.on_written(number, shared)),
            Answer::Failing => self.set_condition(Condition { is_failing: true, ..self.shared.condition }),
            Answer::Working => self.set_condition(Condition { is_failing: false, ..self.shared.condition }),
            Answer::CaughtUp => {
                for queue in mem::take(&mut self.shared.awaiting_store) {
                    self.with(queue, |group, _| group.on_store_caught_up());
                }
            }
            Answer::Damaged { queue } => {
                self.recovered.get_mut(&queue).into_iter().for_each(|member| member.is_damaged = true);
                self.with(queue, Group::on_damaged);
            }
            Answer::Image { queue, term, image } => _ = self.with(queue, |it, shared| it.on_image(term, image, shared)),
            Answer::Paged { queue, term, .. }
            | Answer::PageDropped { queue, term, .. }
            | Answer::SpillFailed { queue, term } => {
                if self.slots.get(&queue).is_some_and(|slot| slot.group.is_lead(term)) {
                    self.shared.outputs.push_back(Output::Answer(queue, answer));
                }
            }
            Answer::SnapshotPart { queue, snapshot, part, end } => {
                self.with(queue, |group, shared| group.on_part_read(snapshot, part, end, shared));
            }
            // A queue that has no group yet is being copied into its first snapshot.
            Answer::SnapshotPartTaken { queue, .. } | Answer::SnapshotFailed { queue, .. }
                if !self.slots.contains_key(&queue) =>
            {
                self.shared.outputs.push_back(Output::Answer(queue, answer));
            }
            Answer::SnapshotPartTaken { queue, snapshot } => {
                self.with(queue, |group, shared| group.on_part_taken(snapshot, shared));
            }
            Answer::SnapshotFailed { queue, snapshot, cause } => {
                self.with(queue, |group, shared| group.on_snapshot_failed(snapshot, &cause, shared));
            }
        }
    }

    /// No write from now on has a lower number.
    pub fn next_write(&self) -> u64 {
        self.shared.last_number + 1
    }

    /// The answer to [`Output::TakeBatch`]: the batch's number and its entries, unless there were no decisions after all.
    pub fn propose(&mut self, queue: QueueId, batch: Option<(u64, Vec<Bytes>)>) {
        let slot = self.slots.get_mut(&queue).expect("a batch is taken only for a leader");
        slot.group.propose(batch, &mut self.shared);
        self.with(queue, |_, _| ());
    }

    #[inline]
    pub fn next_output(&mut self) -> Option<Output> {
        self.shared.outputs.pop_front()
    }

    #[inline]
    pub fn next_due(&self) -> Time {
        let shared = &self.shared;
        let has_results = !shared.outputs.is_empty() || !shared.outbox.is_empty();
        let has_rows = shared.own.is_some() && !self.changed_rows.is_empty();
        if has_results || has_rows || self.has_groups_to_visit() {
            return Time::EARLIEST;
        }
        let stop = self.stop.as_ref().filter(|stop| !stop.is_overdue).map_or(Time::NEVER, |stop| stop.deadline);
        self.timers.next_deadline().min(stop)
    }

    #[inline]
    fn has_groups_to_visit(&self) -> bool {
        !self.to_poll.is_empty()
            || self.review.is_some()
            || self.needs_review
            || self.retained_bytes > self.retained_max
            || (self.shared.transfers < TRANSFERS_MAX && !self.shared.awaiting_transfer.is_empty())
    }

    /// Does a small piece of each kind of work that is due, and returns its cost, if there was any. Take all outputs
    /// before the next call.
    pub fn step(&mut self) -> Option<usize> {
        let (now, mut cost) = (self.shared.now, 0);
        self.stop.iter_mut().for_each(|stop| stop.is_overdue |= now >= stop.deadline);
        if let Some(queue) = self.timers.pop_due(now) {
            self.slots.get_mut(&queue).expect("a group takes its timer with it").armed = Time::NEVER;
            self.with(queue, |_, _| ());
        }
        if self.shared.transfers < TRANSFERS_MAX
            && let Some(queue) = self.shared.awaiting_transfer.pop_front()
        {
            self.with(queue, |group, _| group.on_room_for_transfer());
            cost += LOOK_COST;
        }
        if self.review.is_some() || self.needs_review {
            self.review_next();
            cost += LOOK_COST;
        }
        if self.retained_bytes > self.retained_max {
            self.drop_retained();
            cost += POLL_COST;
        }
        if let Some(queue) = self.to_poll.pop_front() {
            self.poll(queue);
            cost += POLL_COST;
        }
        (cost > 0).then_some(cost)
    }
}

/// For the links.
impl QueueGroups {
    fn take_outbox(&mut self) -> Vec<Envelope> {
        mem::take(&mut self.shared.outbox)
    }

    fn return_outbox(&mut self, outbox: Vec<Envelope>) {
        debug_assert!(self.shared.outbox.is_empty() && outbox.is_empty());
        self.shared.outbox = outbox;
    }

    /// A message was dropped before it left this node.
    fn on_dropped(&mut self, queue: QueueId, message: &Message) {
        match message {
            Message::Raft(message, _) if message.kind == MessageKind::Append => {
                self.slots.get_mut(&queue).into_iter().for_each(|slot| slot.group.on_unreachable(message.to));
            }
            // The transfer would otherwise wait for an answer until it times out.
            Message::SnapshotPart(part) => {
                self.slots.get_mut(&queue).into_iter().for_each(|slot| slot.group.on_part_dropped(part.snapshot));
            }
            _ => {}
        }
    }

    fn on_link_lost(&mut self, node: NodeNumber) {
        self.shared.peers.on_link_lost(node);
        self.needs_review = true;
    }
}

impl QueueGroups {
    /// Runs `action` on a group, unless that has gone, and marks it for a poll.
    #[inline]
    fn with<T>(&mut self, queue: QueueId, action: impl FnOnce(&mut Group, &mut Shared) -> T) -> Option<T> {
        let slot = self.slots.get_mut(&queue)?;
        if !mem::replace(&mut slot.is_to_poll, true) {
            self.to_poll.push_back(queue);
        }
        Some(action(&mut slot.group, &mut self.shared))
    }

    fn poll(&mut self, queue: QueueId) {
        // The queue may have been deleted since it was marked.
        let Some(slot) = self.slots.get_mut(&queue) else { return };
        slot.group.poll(&mut self.shared);
        if slot.group.has_left() {
            self.left.insert(queue);
            return self.remove(queue);
        }
        slot.is_to_poll = slot.group.has_entries_to_handle();
        self.to_poll.extend(slot.is_to_poll.then_some(queue));
        self.timers.arm(queue, &mut slot.armed, slot.group.next_due());
        self.shared.committing_leaders -= usize::from(slot.is_committing);
        slot.is_committing = slot.group.is_committing();
        self.shared.committing_leaders += usize::from(slot.is_committing);
        if let Some(stop) = &mut self.stop {
            _ = if slot.group.holds_up_stop() { stop.awaited.insert(queue) } else { stop.awaited.remove(&queue) };
        }
        let retained_bytes = slot.group.retained_bytes();
        let before = mem::replace(&mut slot.retained_bytes, retained_bytes);
        self.count_retained(queue, before, retained_bytes);
    }

    fn count_retained(&mut self, queue: QueueId, before: usize, now: usize) {
        self.retained_bytes = self.retained_bytes - before + now;
        match (before, now) {
            (0, 1..) => _ = self.retaining.insert(queue),
            (1.., 0) => _ = self.retaining.remove(&queue),
            _ => {}
        }
    }

    fn remove(&mut self, queue: QueueId) {
        let mut slot = self.slots.remove(&queue).expect("the caller has found it");
        self.timers.disarm(queue, &mut slot.armed);
        self.shared.committing_leaders -= usize::from(slot.is_committing);
        self.stop.iter_mut().for_each(|stop| _ = stop.awaited.remove(&queue));
        self.count_retained(queue, slot.retained_bytes, 0);
    }

    /// A walk is always finished. If each change began it anew, frequent ones would keep it from the last groups.
    fn review_next(&mut self) {
        let from = self.review.take().unwrap_or_else(|| {
            self.needs_review = false;
            Unbounded
        });
        let Some((&queue, slot)) = self.slots.range_mut((from, Unbounded)).next() else { return };
        self.review = Some(Excluded(queue));
        if slot.group.review(&mut self.shared) {
            self.with(queue, |_, _| ());
        }
    }

    /// The groups take turns, and those that keep little are spared. So one busy queue forces no snapshots on idle ones.
    fn drop_retained(&mut self) {
        let next = self.retaining.range((self.last_dropped, Unbounded)).next().or(self.retaining.first());
        let queue = *next.expect("some group keeps those bytes");
        self.last_dropped = Excluded(queue);
        let slot = self.slots.get_mut(&queue).expect("a group that has gone keeps nothing");
        if slot.retained_bytes >= self.retained_bytes / self.retaining.len() {
            slot.group.drop_retained();
            let retained_bytes = slot.group.retained_bytes();
            let before = mem::replace(&mut slot.retained_bytes, retained_bytes);
            self.count_retained(queue, before, retained_bytes);
        }
    }
}

/// What the simulation checks.
#[cfg(test)]
impl QueueGroups {
    /// Nothing is noted before the first call.
    pub fn take_observations(&mut self) -> Vec<(QueueId, observation::Observation)> {
        self.shared.observations.replace(Vec::new()).unwrap_or_default()
    }

    /// Whether this node's part in a group is all that the queue's row asks for, and knows a leader.
    pub fn is_whole(&self, queue: QueueId, row: &Replication) -> bool {
        let Some(own) = self.shared.own.filter(|_| !row.began_unreplicated) else { return false };
        self.slots.get(&queue).map_or(!row.wants(own.node), |slot| slot.group.is_whole(row))
    }

    pub fn are_all_asleep(&self) -> bool {
        self.slots.values().all(|slot| slot.group.next_due() == Time::NEVER)
    }

    pub fn check_at_rest(&self) {
        self.slots.values().for_each(|slot| slot.group.check_at_rest());
        assert_eq!((self.shared.transfers, self.shared.deferred_bytes), (0, 0));
    }

    /// Every queue was deleted long ago.
    pub fn check_is_empty(&self) {
        assert!(self.slots.is_empty() && self.recovered.is_empty() && self.left.is_empty());
        assert!(self.retaining.is_empty() && self.retained_bytes == 0);
    }
}
