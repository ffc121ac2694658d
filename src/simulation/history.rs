//! A record of all that the clients saw of the tracked queues, and the checks that no message was lost, repeated or
//! reordered.
//!
//! A client cannot tell at the time whether the broker has closed its channel. So the history is checked at the end,
//! and what a channel held or settled counts only if the broker answered a later request on it.
//!
//! A message's *path* is the nodes that can come to hold it: the homes of its queue, of those that its dead letters
//! reach, and of the delayed exchange if it waits there. A queue that may be replicated counts as being on every node.
//! Once it is known to be, only the faults of a client's own node and long outages excuse anything.

use std::collections::BTreeMap;

use super::faults::{Fault, Faults, Nodes, Period, Tick, since};
use super::topology::{Place, Topology};
use crate::queue::Disposition;
use crate::time::Time;

/// One channel, from its opening to its end.
#[derive(Debug, Default)]
pub struct ChannelRecord {
    /// The node that its client is connected to.
    pub node: usize,
    pub opened_at: Tick,
    /// When the last request that was answered had been sent.
    pub alive_at: Tick,
    /// When the broker answered its close.
    pub closed_at: Option<Tick>,
    /// The tracked queues that it has asked for messages, and when it first did.
    pub requested: BTreeMap<usize, Tick>,
}

#[derive(Debug, Default)]
pub struct Publish {
    pub channel_id: usize,
    pub at: Tick,
    pub size: usize,
    pub priority: u8,
    pub is_persistent: bool,
    /// A delayed message may not come before this.
    pub due: Option<Time>,
    /// It is in a transaction whose commit has not been sent.
    pub is_uncommitted: bool,
    pub confirmed_at: Option<Tick>,
    /// Whether it must come back to its publisher. That is unknown if it may reach an untracked queue, which may also
    /// be full and refuse it.
    pub must_return: Option<bool>,
    pub was_returned: bool,
    /// For each tracked queue that it is routed to, the deliveries of that copy, there or as a dead letter.
    pub copies: BTreeMap<usize, Vec<usize>>,
}

impl Publish {
    /// One that is routed to this tracked queue alone.
    pub fn to(queue: usize) -> Self {
        Self { copies: [(queue, Vec::new())].into(), must_return: Some(false), ..Self::default() }
    }
}

#[derive(Debug, Default)]
pub struct Delivery {
    pub publish: usize,
    pub channel_id: usize,
    pub queue: usize,
    /// When the consume or the get was sent.
    pub asked_at: Tick,
    pub at: Tick,
    pub is_redelivered: bool,
    /// The client had already given it back, by a close or a recover that was on its way.
    pub is_already_requeued: bool,
    pub settled: Option<(Tick, Disposition)>,
    /// The publishes of the commit that settled it, while that has no answer.
    pub in_doubt: Option<Vec<usize>>,
}

#[derive(Default)]
pub struct History {
    pub channels: Vec<ChannelRecord>,
    pub publishes: Vec<Publish>,
    pub deliveries: Vec<Delivery>,
    pub faults: Faults,
    tick: Tick,
}

impl History {
    pub fn tick(&mut self) -> Tick {
        self.tick += 1;
        self.tick
    }

    pub fn record_fault(&mut self, fault: Fault) {
        let at = self.tick();
        self.faults.record(fault, at);
    }

    pub fn begin_fault(&mut self, fault: Fault) {
        let at = self.tick();
        self.faults.begin(fault, at);
    }

    pub fn end_faults(&mut self, ends: impl Fn(Fault) -> bool) {
        let at = self.tick();
        self.faults.end(at, ends);
    }

    /// Whether a channel may have lost its session with a tracked queue, or the queue may have been deleted.
    pub fn may_be_away(&self, channel_id: usize, queue: usize, during: &Period, topology: &Topology) -> bool {
        let node = Nodes::only(self.channels[channel_id].node);
        self.may_be_apart(node, &topology.queues[queue].place, during) || self.faults.is_missing(queue, during)
    }

    fn may_be_apart(&self, node: Nodes, place: &Place, during: &Period) -> bool {
        place.may_be_replicated && self.faults.cut_off(node, during)
            || !place.is_replicated_at(*during.start()) && self.faults.separated(node, place.hosts(), during)
    }

    /// Whether a publish may have reached no queue, though it was meant for one.
    pub fn may_be_unroutable(&self, publish: &Publish) -> bool {
        !publish.copies.is_empty() && publish.copies.keys().all(|it| self.faults.is_missing(*it, &since(publish.at)))
    }

    /// Whether a fault allows the nack of a publish.
    pub fn excuses_nack(&self, publish: &Publish, topology: &Topology) -> bool {
        let (node, during) = (Nodes::only(self.channels[publish.channel_id].node), &since(publish.at));
        let is_excused = |place: &Place| {
            let homes = place.only_copies(publish.at);
            self.faults.hit(Fault::Disk, homes, during)
                || self.faults.hit(Fault::DataLoss, homes, during)
                || self.may_be_apart(node, place, during)
        };
        let has_excuse = match publish.due {
            Some(_) => is_excused(&topology.delayed_place),
            None => publish.copies.keys().any(|queue| is_excused(&topology.queues[*queue].place)),
        };
        let reaches_no_queue = publish.copies.is_empty() || self.may_be_unroutable(publish);
        has_excuse || reaches_no_queue && self.faults.hit(Fault::NoLease, node, during)
    }

    pub fn check(&self, topology: &Topology) {
        for (id, publish) in self.publishes.iter().enumerate() {
            for (&queue, deliveries) in &publish.copies {
                if publish.confirmed_at.is_some() && self.must_survive(publish, queue, topology) {
                    let is_accounted_for =
                        deliveries.iter().any(|delivery| self.accounts_for_it(&self.deliveries[*delivery], topology));
                    assert!(is_accounted_for, "message {id} was confirmed into queue {queue}, and lost: {publish:?}");
                }
                for (position, later) in deliveries.iter().map(|delivery| &self.deliveries[*delivery]).enumerate() {
                    let may_be_stored =
                        publish.is_persistent || topology.chain(queue).any(|it| topology.queues[it].is_quorum);
                    assert!(
                        may_be_stored || !self.has_outlived_restart(later, topology.path(queue, publish.due.is_some())),
                        "transient message {id} outlived a restart"
                    );
                    deliveries[..position]
                        .iter()
                        .for_each(|earlier| self.check_pair(&self.deliveries[*earlier], later, queue, topology));
                }
            }
        }
        self.check_order(topology);
    }

    /// Whether the message was certainly in a process that ended before the delivery was asked for.
    fn has_outlived_restart(&self, delivery: &Delivery, path: Nodes) -> bool {
        let publish = &self.publishes[delivery.publish];
        let is_local = path.single() == Some(self.channels[publish.channel_id].node);
        let arrived_by = if is_local { Some(publish.at) } else { path.single().and(publish.confirmed_at) };
        arrived_by.is_some_and(|at| self.faults.hit(Fault::ProcessEnd, path, &(at..=delivery.asked_at)))
    }

    fn must_survive(&self, publish: &Publish, queue: usize, topology: &Topology) -> bool {
        let (places, during) = (topology.places(queue, publish.due.is_some()), &since(publish.at));
        let path = places.fold(Nodes::default(), |path, place| path | place.only_copies(publish.at));
        let is_stored = publish.is_persistent && topology.queues[queue].is_durable;
        topology.queues[queue].is_safe
            && (is_stored || !self.faults.hit(Fault::ProcessEnd, path, during))
            && !self.faults.hit(Fault::DataLoss, path, during)
            && !topology.chain(queue).any(|it| self.faults.is_missing(it, during))
    }

    /// An acknowledgement in an unanswered commit may take effect only if the commit's publishes did.
    fn accounts_for_it(&self, delivery: &Delivery, topology: &Topology) -> bool {
        let has_arrived = |publish: &Publish| {
            publish
                .copies
                .iter()
                .all(|(queue, deliveries)| !deliveries.is_empty() || !self.must_survive(publish, *queue, topology))
        };
        matches!(delivery.settled, Some((_, Disposition::Ack)))
            && delivery.in_doubt.iter().flatten().all(|id| has_arrived(&self.publishes[*id]))
    }

    fn was_alive(&self, channel_id: usize, at: Tick) -> bool {
        self.channels[channel_id].alive_at >= at
    }

    /// The earliest that a delivery can have left its queue.
    fn sent_after(&self, delivery: &Delivery) -> Tick {
        delivery.asked_at.max(self.publishes[delivery.publish].at)
    }

    /// Whether the session that carried a delivery may have been lost by the tick `until`.
    fn may_be_cut_off(&self, delivery: &Delivery, until: Tick, topology: &Topology) -> bool {
        self.may_be_away(delivery.channel_id, delivery.queue, &(self.sent_after(delivery)..=until), topology)
    }

    /// Checks that the later of two deliveries was allowed. Both are of the copy that was routed to `queue`.
    fn check_pair(&self, earlier: &Delivery, later: &Delivery, queue: usize, topology: &Topology) {
        let publish = &self.publishes[later.publish];
        let (path, life) = (topology.path(queue, publish.due.is_some()), &(publish.at..=later.at));
        // A delayed message that still waits for another node's queue at a stop goes to all its queues again.
        let waited_for_other = publish.due.is_some()
            && self.faults.hit(Fault::ProcessEnd, path, life)
            && publish
                .copies
                .iter()
                .any(|(other, _)| self.faults.separated(path, topology.queues[*other].place.hosts(), life));
        // A crash, a failed write or a lost link can repeat the step from one queue to the next.
        let may_repeat = waited_for_other
            || self.faults.hit(Fault::Crash, path, life)
            || self.faults.hit(Fault::Disk, path, life)
            || self.faults.separated(path, path, life)
            || path == Nodes::ALL && self.faults.had_new_leader(life);
        let has_moved = publish.due.is_some() || earlier.queue != queue || later.queue != queue;
        if later.is_already_requeued || !self.was_alive(later.channel_id, later.at) || has_moved && may_repeat {
            return;
        }
        let is_same_queue = earlier.queue == later.queue;
        // The one that was read later may have been sent first, and been taken back when its session was lost.
        let may_be_swapped =
            (earlier.is_redelivered || !is_same_queue) && self.may_be_cut_off(later, earlier.at, topology);
        if may_be_swapped {
            return;
        }
        assert!(later.is_redelivered || !is_same_queue, "not marked as redelivered: {later:?} after {earlier:?}");
        // A crash can undo a settlement. A lost session can lose one, and requeues what its consumers hold.
        let between = &(self.sent_after(earlier)..=later.at);
        let homes = topology.queues[earlier.queue].place.only_copies(*between.start());
        if earlier.is_already_requeued
            || self.faults.hit(Fault::Crash, homes, between)
            || self.may_be_cut_off(earlier, later.at, topology)
        {
            return;
        }
        match earlier.settled.filter(|(at, _)| *at < later.at) {
            None => assert!(!self.was_alive(earlier.channel_id, later.at), "two owners: {earlier:?} and {later:?}"),
            Some((at, verdict)) => {
                let is_final = verdict == Disposition::Ack || verdict == Disposition::Discard && is_same_queue;
                assert!(!(is_final && self.was_alive(earlier.channel_id, at)), "{later:?} came after {earlier:?}");
            }
        }
    }

    /// Messages from one channel to one queue, with one priority, must first reach each consuming channel in order.
    fn check_order(&self, topology: &Topology) {
        let mut latest = BTreeMap::new();
        for (index, delivery) in self.deliveries.iter().enumerate() {
            let publish = &self.publishes[delivery.publish];
            let is_first =
                publish.copies.get(&delivery.queue).is_some_and(|deliveries| deliveries.first() == Some(&index));
            if !is_first || publish.due.is_some() || delivery.is_redelivered && topology.queues[delivery.queue].retries
            {
                continue;
            }
            let before =
                latest.entry((delivery.channel_id, delivery.queue, publish.channel_id, publish.priority)).or_insert(0);
            assert!(
                *before <= delivery.publish || self.may_have_come_back(delivery, publish, topology),
                "message {before} overtook {delivery:?}"
            );
            *before = delivery.publish.max(*before);
        }
    }

    /// Whether the message may have been on its way to a channel when that one ended, or lost its session.
    fn may_have_come_back(&self, delivery: &Delivery, publish: &Publish, topology: &Topology) -> bool {
        let place = &topology.queues[delivery.queue].place;
        let homes = place.hosts();
        self.channels.iter().enumerate().any(|(index, other)| {
            let Some(&asked_at) = other.requested.get(&delivery.queue).filter(|at| **at < delivery.at) else {
                return false;
            };
            // What a process had sent when it ended is back in its place before the next one delivers anything.
            let has_ended_with_home = homes.single() == Some(other.node)
                && self.faults.hit(Fault::ProcessEnd, homes, &(other.opened_at..=delivery.asked_at));
            let may_have_closed = index != delivery.channel_id
                && !has_ended_with_home
                && other.closed_at.is_none_or(|at| at > publish.at)
                && (delivery.is_redelivered || !self.was_alive(index, delivery.at));
            let during = &(asked_at.max(publish.at)..=delivery.at);
            let may_have_resumed = place.may_be_replicated
                && (self.faults.had_new_leader(during) || self.faults.separated(homes, homes, during));
            may_have_closed
                || delivery.is_redelivered
                    && (may_have_resumed || self.may_be_away(index, delivery.queue, during, topology))
        })
    }
}
