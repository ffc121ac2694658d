//! The queues that live on this reactor.
//!
//! Each [`crate::queue::Queue`] is wrapped in an [`actor`], which gives it its commands and its share of each turn.
//! The queue acts through [`effects`], on the [`services`] that all of the reactor's queues share.
//! [`replicated`] has what sessions and groups ask of the leaders' queues, whose [`recorder`]s make the decisions.

mod access;
mod actor;
mod allowance;
mod copy;
mod deduplication;
mod deduplicator;
mod disk_reads;
mod effects;
mod info;
mod local_streams;
mod memory;
mod recorder;
mod replicated;
mod republish;
mod services;
mod streams;
mod wait_list;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::access::{QueueAccess, QueueInstance};
pub use self::actor::{QueueActor, Role, SLICE};
use self::memory::ReclaimStep;
use self::services::{Admission, Context, QueueServices};
use super::journal::Journal;
use crate::catalog::{Node, QueueType};
use crate::cluster::{PeerState, View};
use crate::collections::SecondaryMap;
use crate::context::tracer::{Action, Awaited};
use crate::context::{GlobalPrefetch, SessionsCommand, ShardContext};
use crate::ids::{ChannelId, QueueKey, RepublishKey, VhostKey};
use crate::message::IdMemory;
use crate::queue::{DiskAnswer, EnqueueResult, QueueCommand, Reader};
use crate::store::{Batch, Op, PagerAnswer, RecoveredQueue};
use crate::time::Time;

#[derive(Default)]
pub struct Queues {
    actors: SecondaryMap<QueueKey, QueueActor>,
    /// Deleted queues that have yet to send dead letters, each with the vhost that those are for.
    dead_lettering: BTreeMap<QueueKey, (VhostKey, Box<QueueActor>)>,
    /// Deleted queues whose messages are being freed.
    #[expect(clippy::vec_box, reason = "they come boxed, and are too large to move")]
    deleted: Vec<Box<QueueActor>>,
    services: QueueServices,
}

impl Queues {
    pub fn actors(&self) -> &SecondaryMap<QueueKey, QueueActor> {
        &self.actors
    }

    pub fn get_mut(&mut self, key: QueueKey) -> Option<&mut QueueActor> {
        self.actors.get_mut(key)
    }

    pub fn index_limit(&self) -> usize {
        self.actors.index_limit()
    }

    #[inline]
    pub fn journal(&self) -> &Journal {
        &self.services.journal
    }

    #[inline]
    pub fn journal_mut(&mut self) -> &mut Journal {
        &mut self.services.journal
    }

    pub fn share_id_memory(&mut self, memory: Arc<IdMemory>) {
        self.services.ids.memory = memory;
    }

    pub fn id_memory(&self) -> &IdMemory {
        &self.services.ids.memory
    }

    pub fn set_global_prefetch(&mut self, channel: ChannelId, slots: Option<Arc<GlobalPrefetch>>) {
        match slots {
            Some(slots) => self.services.global_prefetches.insert(channel, slots),
            None => self.services.global_prefetches.remove(&channel),
        };
    }

    pub fn global_prefetch(&self, channel: ChannelId) -> Option<&GlobalPrefetch> {
        self.services.global_prefetches.get(&channel).map(|slots| &**slots)
    }

    #[inline]
    pub fn memory_budget(&self) -> usize {
        self.services.memory.limit()
    }

    /// Takes a cluster's view. Returns whether the queues may now run for the first time, or a sender may have
    /// ended: each must then be configured.
    pub fn set_view(&mut self, before: &View, view: &View) -> bool {
        let is_up_in = |view: &View, name: &str| view.peer_named(name).is_some_and(|peer| peer.state == PeerState::Up);
        if before.peers.iter().any(|peer| peer.state == PeerState::Up && !is_up_in(view, &peer.name)) {
            self.services.republisher.allowance.count_anew();
        }
        let admission = match view.own_node() {
            _ if !view.queues_run => Admission::NotRunning,
            Some(node) if node.leaving.is_some() => Admission::OwnDeadLetters,
            _ => Admission::All,
        };
        let has_ended = |node: &Arc<Node>| node.is_alive && recorder::has_ended(node.number, node.incarnation, view);
        (std::mem::replace(&mut self.services.admission, admission) == Admission::NotRunning && view.queues_run)
            || (self.services.recorders.has_any() && before.nodes.iter().any(has_ended))
    }

    /// The dead letters that are under way may be for long, and are not to hold up others.
    pub fn count_dead_letters_anew(&mut self) {
        self.services.republisher.allowance.count_anew();
    }

    /// How many dead letters and due messages have left this reactor's queues.
    pub fn republished(&self) -> u64 {
        self.services.republisher.sent
    }

    /// Runs `action` on a queue, unless that has been deleted.
    #[inline(always)]
    fn with(
        &mut self,
        key: QueueKey,
        shard: &mut ShardContext,
        action: impl FnOnce(&mut QueueActor, &mut Context<'_>),
    ) {
        if let Some(actor) = self.actors.get_mut(key) {
            action(actor, &mut Context { shard, services: &mut self.services });
        }
    }

    /// Tells a queue of something that it has waited for, and lets it work. A deleted queue may be waiting too.
    fn resume(
        &mut self,
        key: QueueKey,
        shard: &mut ShardContext,
        tell: impl FnOnce(&mut QueueActor, &mut Context<'_>),
    ) {
        let cx = &mut Context { shard, services: &mut self.services };
        if let Some(actor) = self.actors.get_mut(key) {
            tell(actor, cx);
            actor.run(cx);
        } else if let Some((vhost, actor)) = self.dead_lettering.get_mut(&key) {
            tell(actor, cx);
            // Dead letters find their vhost by its name, and must not get into a new one that has the same.
            if cx.shard.catalog.vhosts.get(*vhost).is_none() {
                actor.info.dead_letter_target = None;
                return self.end_dead_lettering(key, shard);
            }
            actor.send_last_dead_letters(cx);
            // Nothing is read during a stop.
            if cx.shard.is_stopping || !actor.queue.has_dead_letters_to_send() {
                self.end_dead_lettering(key, shard);
            }
        }
    }

    fn end_dead_lettering(&mut self, key: QueueKey, shard: &mut ShardContext) {
        if let Some((_, actor)) = self.dead_lettering.remove(&key) {
            self.release(actor, shard);
        }
    }

    fn release(&mut self, mut actor: Box<QueueActor>, shard: &mut ShardContext) {
        let cx = &mut Context { shard, services: &mut self.services };
        actor.release(cx);
        if actor.free_some(cx) {
            self.deleted.push(actor);
        }
    }

    /// The catalog has a new queue. Nothing is done if it lives on another reactor or node.
    pub fn create(&mut self, key: QueueKey, shard: &mut ShardContext) {
        let record = shard.catalog.queues.get(key).expect("it has just been added");
        let must_copy =
            record.definition.is_first_copy_here() && !shard.cluster().groups.has_data(record.definition.id());
        if record.definition.reactor() == shard.reactor() && (record.definition.is_local() || must_copy) {
            let is_stream = record.definition.kind == QueueType::Stream;
            self.actors.insert(key, Box::new(QueueActor::new(key, record, shard.now)));
            shard.meters.churn.queues_created += u64::from(!must_copy);
            if must_copy {
                self.with(key, shard, |actor, cx| actor.begin_copy(BTreeMap::new(), cx));
            } else if is_stream {
                self.with(key, shard, QueueActor::open_local_stream);
            }
            self.with(key, shard, QueueActor::configure);
        }
    }

    /// A queue has left the catalog, or has moved to another node. It may have lived on another reactor.
    pub fn delete(&mut self, key: QueueKey, shard: &mut ShardContext) {
        self.delete_actor(key, shard);
        if shard.cluster.is_some() {
            shard.outboxes.local().push(SessionsCommand::QueueLeft(key).into());
        }
    }

    fn delete_actor(&mut self, key: QueueKey, shard: &mut ShardContext) {
        let Some(mut actor) = self.actors.remove(key) else { return };
        let is_leader = actor.info.recorder.is_some();
        shard.meters.churn.queues_deleted += u64::from(actor.info.definition.replication().is_none());
        actor.on_deleted(&mut Context { shard, services: &mut self.services });
        // A leader has sent its dead letters before it asked for the deletion, and could read none now.
        if actor.queue.has_dead_letters_to_send() && !shard.is_stopping && !is_leader {
            let vhost = shard.catalog.vhost_keys.get(&actor.info.definition.vhost);
            actor.schedule(&mut self.services);
            self.dead_lettering.insert(key, (*vhost.expect("a vhost outlasts its queues"), actor));
        } else {
            self.release(actor, shard);
        }
    }

    pub fn restore(&mut self, recovered: Vec<RecoveredQueue>, shard: &mut ShardContext) {
        let keys: BTreeMap<_, _> =
            shard.catalog.queues.iter().map(|(key, queue)| (queue.definition.id(), key)).collect();
        for queue in recovered {
            let key = keys[&queue.id];
            if let Some(actor) = self.actors.get_mut(key) {
                actor.restore(queue, &mut Context { shard, services: &mut self.services });
                continue;
            }
            // The last run ended after the queue's first snapshot was safe, and before it had dropped the old copy.
            let is_copied = shard.catalog.queues.get(key).is_some_and(|record| record.definition.is_first_copy_here());
            assert!(is_copied, "the store recovers a queue on its own reactor");
            self.services.journal.log(Op::DropQueue { queue: queue.id });
        }
    }

    /// Shows the queue at an index the policies as they now are. Returns whether there is one.
    pub fn configure_at(&mut self, index: usize, shard: &mut ShardContext) -> bool {
        let key = self.actors.at(index).map(|(key, _)| key);
        key.map(|key| self.with(key, shard, QueueActor::configure)).is_some()
    }

    /// Tells the queue at an index, if there is one, that the broker is stopping.
    pub fn stop_at(&mut self, index: usize) {
        let key = self.actors.at(index).map(|(key, _)| key);
        if let Some(actor) = key.and_then(|key| self.actors.get_mut(key))
            && (actor.queue.stop() || actor.copy().is_some())
        {
            actor.schedule(&mut self.services);
        }
    }

    /// Gives the command back if its queue is not here, or is replicated.
    #[inline(always)]
    pub fn handle(&mut self, key: QueueKey, command: QueueCommand, shard: &mut ShardContext) -> Option<QueueCommand> {
        let Some(actor) = self.actors.get_mut(key) else { return Some(command) };
        let cx = &mut Context { shard, services: &mut self.services };
        if actor.role != Role::Unreplicated {
            return actor.handle_if_about_deletion(command, cx);
        }
        actor.handle::<false>(command, cx);
        None
    }

    pub fn on_republished(
        &mut self,
        key: RepublishKey,
        target: QueueKey,
        result: EnqueueResult,
        shard: &mut ShardContext,
    ) {
        let QueueServices { republisher, journal, .. } = &mut self.services;
        if let Some(outcome) = republisher.on_result(key, target, result, journal, shard) {
            self.with(outcome.source.key, shard, |actor, cx| actor.on_republished(outcome, cx));
        }
    }

    pub fn is_republishing(&self) -> bool {
        !self.services.republisher.is_idle()
    }

    #[inline]
    pub fn has_internal_publishes(&self) -> bool {
        self.services.republisher.has_unsent()
    }

    /// Sends one copy of a dead letter to its queue, or goes on routing one. False if nothing waits.
    pub fn send_internal_publish(&mut self, shard: &mut ShardContext) -> bool {
        let QueueServices { republisher, journal, .. } = &mut self.services;
        if !republisher.send_next(shard)
            && let Some(outcome) = republisher.continue_routing(journal, shard)
        {
            self.with(outcome.source.key, shard, |actor, cx| actor.on_republished(outcome, cx));
        }
        self.has_internal_publishes()
    }

    /// The next batch for the storage thread, unless that has one or there is nothing to write.
    #[inline]
    pub fn take_batch(&mut self, shard: &mut ShardContext) -> Option<Batch> {
        self.services.journal.take_batch(&mut shard.outboxes).inspect(|_| {
            self.services.memory.on_batch_taken();
            self.services.ids.on_batch_taken();
            shard.tracer.batches += 1;
        })
    }

    /// What the queues have given back, and the store has not yet taken.
    pub fn leaving_bytes(&self) -> usize {
        self.services.memory.leaving()
    }

    pub fn on_batch_done(&mut self, mut batch: Batch, shard: &mut ShardContext) {
        self.services.memory.on_batch_done(&mut shard.outboxes);
        self.services.ids.on_batch_done(batch.log_fault.is_some());
        if shard.tracer.is_on() {
            let action = if batch.log_fault.is_some() { Action::StoreFailed } else { Action::Stored };
            shard.tracer.on_done(Awaited::Journal, shard.tracer.batches, &action);
        }
        let has_refusals = !batch.unspilled.is_empty();
        for page in batch.unspilled.drain(..) {
            // A leader may have taken the place of the queue that spilled it, and would take its entries for purged ones.
            let actor = self.services.disk_reads.key_of(page.queue).and_then(|key| self.actors.get(key));
            if actor.is_none_or(|actor| actor.info.recorder.is_none()) {
                self.services.disk_reads.on_loaded(page);
            }
        }
        if batch.spill_fault.is_some() {
            self.services.memory.on_spill_failed(shard.now, &mut shard.outboxes);
        }
        self.services.journal.on_written(batch, has_refusals);
    }

    pub fn on_store_answer(&mut self, answer: PagerAnswer, now: Time) {
        self.services.disk_reads.on_answer(answer, false, now);
    }

    #[inline]
    pub fn has_store_results(&self) -> bool {
        self.services.journal.has_written() || self.services.disk_reads.has_work()
    }

    /// Answers a few of those who waited for the disk, and gives a few queues what they have asked of it. Returns whether
    /// there is more.
    pub fn take_store_results(&mut self, shard: &mut ShardContext) -> bool {
        const STEPS: usize = SLICE / 4;
        if !self.services.ids.unstored.is_empty() && self.take_ids_back(STEPS, shard) {
            return true;
        }
        self.services.journal.finish_written(STEPS, &mut shard.outboxes);
        self.services.disk_reads.drop_released(2 * STEPS);
        shard.budget.spend(STEPS);
        let end = shard.budget.spent() + STEPS;
        while shard.budget.spent() < end
            && let Some((key, answer)) = self.services.disk_reads.next_answer()
        {
            shard.budget.spend(1);
            self.resume(key, shard, |actor, cx| actor.take_disk_answer(answer, cx));
        }
        if !self.services.disk_reads.has_answers() {
            self.services.journal.on_refusals_taken();
        }
        self.has_store_results()
    }

    /// Takes back some ids of failed batches, which comes before their nacks. Returns whether there are more.
    #[cold]
    fn take_ids_back(&mut self, count: usize, shard: &mut ShardContext) -> bool {
        for _ in 0..count {
            let Some((key, id)) = self.services.ids.unstored.pop_front() else { return false };
            self.with(key, shard, |actor, cx| actor.info.take_id_back(id, cx.shard, &cx.services.ids));
        }
        true
    }

    /// What the queues together may hold in messages that could go to disk.
    pub fn set_memory_budget(&mut self, bytes: usize) {
        self.services.memory.set_limit(bytes);
        self.services.journal.set_memory_budget(bytes);
    }

    /// While the disk is behind, reclaiming would only move memory from the queues to the journal.
    fn must_reclaiming_wait(&self) -> bool {
        self.services.memory.is_reclaiming() && self.services.journal.is_behind()
    }

    #[inline]
    pub fn next_reclaim(&self) -> Time {
        let due = self.services.memory.next_reclaim();
        if due == Time::NEVER || self.must_reclaiming_wait() { Time::NEVER } else { due }
    }

    /// Has queues move messages to disk, until they are within their memory budget or the turn's budget is spent.
    pub fn reclaim(&mut self, shard: &mut ShardContext) {
        while !shard.budget.is_spent() && !self.must_reclaiming_wait() {
            match self.services.memory.next_step(shard.now, &mut shard.outboxes) {
                ReclaimStep::Visit(key) => {
                    shard.budget.spend(1);
                    if let Some(actor) = self.actors.get(key) {
                        self.services.memory.consider(
                            key,
                            actor.memory_bytes(),
                            shard.now - actor.queue.last_delivery(),
                        );
                    }
                }
                ReclaimStep::GiveBack(key, kept) => {
                    let cx = &mut Context { shard, services: &mut self.services };
                    if !self.actors.get_mut(key).is_some_and(|actor| actor.give_back(kept, cx)) {
                        self.services.memory.move_on();
                    }
                }
                ReclaimStep::Done => return,
            }
        }
    }

    fn may_wake_reader(&self) -> bool {
        !self.services.disk_reads.waiting.is_empty() && self.services.has_room_to_read()
    }

    fn may_wake_republisher(&self) -> bool {
        !self.services.republisher.waiting.is_empty() && self.services.has_room_to_republish()
    }

    #[inline]
    pub fn may_wake(&self) -> bool {
        self.may_wake_reader()
            || self.may_wake_republisher()
            || self.services.republisher.allowance.may_release(self.services.memory.dead_letters_max())
    }

    /// Gives a turn to the queues that have waited longest to read from the disk, or to send dead letters.
    pub fn wake(&mut self, shard: &mut ShardContext) {
        while !shard.budget.is_spent() && self.may_wake() {
            shard.budget.spend(2);
            if let Some(key) = self.may_wake_reader().then(|| self.services.disk_reads.waiting.wake_first()).flatten() {
                self.resume(key, shard, |actor, _| actor.info.waits_to_read = false);
                self.services.disk_reads.waiting.woken = None;
            }
            if let Some(key) =
                self.may_wake_republisher().then(|| self.services.republisher.waiting.wake_first()).flatten()
            {
                self.resume(key, shard, |actor, _| actor.info.waits_to_republish = false);
                self.services.republisher.waiting.woken = None;
            }
            if let Some(key) = self.services.republisher.allowance.release(self.services.memory.dead_letters_max()) {
                self.resume(key, shard, |_, _| {});
            }
        }
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        let QueueServices { timers, disk_reads, histogram_reviews, memory, ids, .. } = &self.services;
        let review = histogram_reviews.front().map_or(Time::NEVER, |(time, _)| *time);
        let upkeep = review.min(memory.next_shrink()).min(ids.sweeps.next_deadline());
        timers.next_deadline().min(disk_reads.next_deadline()).min(upkeep)
    }

    /// Runs one timer that is due.
    pub fn run_timer(&mut self, shard: &mut ShardContext) {
        let (services, now) = (&mut self.services, shard.now);
        if let Some((key, failure)) = services.disk_reads.next_failure(now) {
            // A dead letter that could not be read may never be, and a deleted queue must not stay for that.
            if !matches!(failure, DiskAnswer::ReadFailed(Reader::Ready | Reader::DeadLetterRetries)) {
                self.end_dead_lettering(key, shard);
            }
            self.resume(key, shard, |actor, cx| actor.take_disk_answer(failure, cx));
        } else if let Some(key) = services.memory.next_to_shrink(now) {
            let cx = &mut Context { shard, services };
            if self.actors.get_mut(key).is_some_and(|actor| actor.shrink_if_unchanged(cx)) {
                services.memory.add_holder(key);
            }
        } else if let Some((_, key)) = services.histogram_reviews.pop_front_if(|(time, _)| *time <= now) {
            self.with(key, shard, QueueActor::review_histograms);
        } else if let Some(key) = services.timers.pop_due(now) {
            self.with(key, shard, QueueActor::on_timer);
        } else if let Some(key) = services.ids.sweeps.pop_due(now) {
            self.with(key, shard, QueueActor::sweep_ids);
        }
    }

    #[inline]
    pub fn has_unfinished(&self) -> bool {
        !self.services.scheduled.is_empty() || !self.deleted.is_empty()
    }

    /// Gives a slice to a deleted queue, and to the queue that has waited longest for one. Returns whether there is more.
    pub fn run_unfinished(&mut self, shard: &mut ShardContext) -> bool {
        self.deleted.pop_if(|actor| !actor.free_some(&mut Context { shard, services: &mut self.services }));
        if let Some(key) = self.services.scheduled.pop_front() {
            shard.budget.spend(1);
            self.resume(key, shard, |actor, _| actor.unschedule());
        }
        self.has_unfinished()
    }

    /// No queue has anything to do or to write, unless it gets a command.
    pub fn is_still(&self) -> bool {
        let QueueServices { scheduled, disk_reads, journal, republisher, local_streams, .. } = &self.services;
        scheduled.is_empty()
            && local_streams.is_still()
            && disk_reads.is_still()
            && journal.is_idle()
            && !republisher.has_unsent()
    }
}

/// What the simulation checks. See [`super::inspect`].
#[cfg(test)]
impl Queues {
    fn visible(&self) -> impl Iterator<Item = &crate::queue::ClassicQueue> {
        (0..self.index_limit()).filter_map(|index| self.actors.at(index)?.1.queue.visible())
    }

    pub fn is_idle_until(&self, time: Time) -> bool {
        let QueueServices { timers, disk_reads, .. } = &self.services;
        timers.next_deadline().min(disk_reads.next_deadline()).min(self.next_reclaim()) > time
            && self.services.ids.sweeps.next_deadline() > time
            && !self.is_republishing()
    }

    pub fn has_detached_consumers(&self) -> bool {
        self.visible().any(|queue| queue.has_detached())
    }

    pub fn check_at_rest(&self) {
        self.visible().for_each(|queue| queue.check_at_rest());
        let queues = (0..self.index_limit()).filter_map(|index| Some(&self.actors.at(index)?.1.queue));
        assert_eq!(self.services.memory.used(), queues.map(|queue| queue.memory_bytes()).sum::<usize>());
        self.services.memory.check_at_rest(self.actors.len());
        self.services.recorders.check_at_rest();
        for (_, actor) in (0..self.index_limit()).filter_map(|index| self.actors.at(index)) {
            assert_ne!(actor.role, Role::Frozen, "{} is frozen", actor.info.definition);
            actor.info.recorder.iter().for_each(|recorder| recorder.check_at_rest());
        }
        assert!(self.services.journal.is_idle() && !self.is_republishing() && self.dead_lettering.is_empty());
    }

    pub fn check_has_no_clients(&self) {
        self.visible().for_each(|queue| queue.check_has_no_clients());
        assert!(self.services.global_prefetches.is_empty(), "a channel's global prefetch is left");
    }

    pub fn check_is_empty(&self) {
        assert!(self.actors.is_empty() && self.dead_lettering.is_empty() && self.deleted.is_empty());
        assert!(self.services.memory.is_empty() && self.services.disk_reads.is_empty());
        assert!(!self.services.recorders.has_any() && self.services.copy_turns.is_empty());
    }
}
