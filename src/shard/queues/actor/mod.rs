//! Runs one queue on its reactor: gives it its commands and slices of time, and keeps its timer and its meters.
//!
//! After anything that may have given the queue work, the actor lets it do one *slice*. If there is more, the queue is
//! *scheduled*, and gets further slices in turn with the other such queues.
//!
//! The methods on a message's path come twice, by their `MAY_LEAD`, so that replication costs other queues nothing.

mod leading;
mod stream;
mod times;
mod tracing;

use std::mem;

use super::copy::FirstCopy;
use super::effects::Effects;
use super::info::QueueInfo;
use super::republish::Outcome;
use super::services::{Admission, Context, QueueServices};
use crate::amqp::ReplyCode;
use crate::catalog::QueueRecord;
use crate::context::meters::{BacklogTime, Stat};
use crate::ids::QueueKey;
use crate::message::StreamAnswer;
use crate::queue::{
    Answer, ClassicQueue, DiskAnswer, EnqueueResult, Origin, Publish, Queue, QueueCommand, Reader, Settlement,
};
use crate::store::groups::ClockOffset;
use crate::store::{Op, RecoveredQueue};
use crate::time::Time;

/// The steps of one slice. It ends sooner if the budget does.
pub const SLICE: usize = if cfg!(test) { 8 } else { 256 };
/// What a slice costs even if it finds nothing to do. Its queue has a backlog, and is seldom in the processor's cache.
const SLICE_COST: usize = 2;
/// A scheduled queue does just enough to keep up with its commands, and otherwise waits its turn. It takes this many
/// steps for each message that a command brings or acknowledges.
const SLICE_WHILE_SCHEDULED: usize = 4;
/// The budget is looked at after this many steps of the queue's, since their effects cost too.
const STEPS_AT_ONCE: usize = 16;

/// How a queue stands in the budget's list of those that hold memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holding {
    Unlisted,
    /// Its memory has changed since it was last visited for shrinking.
    Changed,
    Unchanged,
    Shrunk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Unreplicated,
    /// It is the leader's queue of a replicated queue. Only gateways reach it.
    Leading,
    /// It takes no command and does no work, until it is thrown away. Either its leader is handing over, or it has become
    /// replicated and is being copied.
    Frozen,
}

pub struct QueueActor {
    pub role: Role,
    /// While it is being copied into its group's first snapshot.
    copy: Option<Box<FirstCopy>>,
    pub queue: Queue,
    pub info: QueueInfo,
    pub backlog: BacklogTime,
    /// It is in the set of queues to sample. With this flag, a message need not touch that set.
    pub has_changed: bool,
    is_scheduled: bool,
    armed: Time,
    /// What it last told the reactor of its memory.
    memory_bytes: usize,
    holding: Holding,
    /// Messages were waiting in it after its last slice.
    has_backlog: bool,
    /// While it has histograms, how many times it had recorded when they were last reviewed.
    recorded_at_review: Option<u64>,
}

impl QueueActor {
    pub(super) fn new(key: QueueKey, record: &QueueRecord, now: Time) -> Self {
        Self {
            role: Role::Unreplicated,
            copy: None,
            queue: Queue::new(record, now),
            info: QueueInfo::new(key, record.definition.clone()),
            backlog: BacklogTime::default(),
            has_changed: false,
            is_scheduled: false,
            armed: Time::NEVER,
            memory_bytes: 0,
            holding: Holding::Unlisted,
            has_backlog: false,
            recorded_at_review: None,
        }
    }

    pub(super) fn restore(
        &mut self,
        RecoveredQueue { next_seq, entries, pages, ids, .. }: RecoveredQueue,
        cx: &mut Context<'_>,
    ) {
        self.queue.restore(next_seq, entries, pages);
        self.info.restore_ids(ids, ClockOffset(0), cx);
        if cx.services.admission != Admission::NotRunning {
            self.schedule(cx.services);
        }
    }

    /// Gives the queue its settings from its arguments and the policies as they now are.
    pub(super) fn configure(&mut self, cx: &mut Context<'_>) {
        let definition = &self.info.definition;
        let vhost = cx.shard.catalog.vhost_named(&definition.vhost).expect("a vhost outlasts its queues");
        let settings = self.queue.configure(|| cx.services.share_settings(vhost.settings(definition)), cx.shard.now);
        self.info.dead_letter_target = settings.and_then(|settings| settings.dead_letter.clone()).map(Box::new);
        self.info.set_deduplication_window(settings.and_then(|settings| settings.deduplication_window), cx);
        if cx.shard.is_stopping {
            self.queue.stop();
        }
        if self.role == Role::Leading {
            self.review_senders(cx);
        }
        // A leader knows from its own log whether its deletion is under way.
        if cx.services.admission != Admission::NotRunning || self.role == Role::Leading {
            self.run(cx);
        }
    }

    #[inline(always)]
    pub(super) fn handle<const MAY_LEAD: bool>(&mut self, command: QueueCommand, cx: &mut Context<'_>) {
        let now = cx.shard.now;
        match command {
            QueueCommand::Publish(publish) => self.publish::<MAY_LEAD>(publish, cx),
            QueueCommand::Settle(_, Settlement::Close { .. }) => self.handle_rare(command, cx),
            QueueCommand::Settle(..) => {
                let before = self.info.stats[Stat::Acknowledged];
                self.queue.handle(command, now, &mut Effects::<MAY_LEAD>::new(&mut self.info, cx));
                let count = (self.info.stats[Stat::Acknowledged] - before) as usize;
                cx.shard.budget.spend(count / 2);
                self.run_after::<MAY_LEAD>(count.max(1), cx);
            }
            _ => self.handle_rare(command, cx),
        }
    }

    #[inline(never)]
    fn publish<const MAY_LEAD: bool>(&mut self, mut publish: Publish, cx: &mut Context<'_>) {
        if !MAY_LEAD && cx.services.admission != Admission::All && !cx.services.admission.admits(publish.origin) {
            return cx.shard.outboxes.enqueued(publish.origin, EnqueueResult::Unavailable);
        }
        let (now, count) = (cx.shard.now, publish.messages.len());
        let (unwritten, held) = (cx.services.journal.open_bytes(), self.memory_bytes);
        self.info.stats.add(Stat::Published, count as u64);
        cx.shard.budget.spend(count);
        if cx.shard.tracer.is_on() {
            self.publish_traced(&mut publish, cx);
        }
        while let before @ 1.. = publish.messages.len() {
            self.queue.publish(&mut publish, now, &mut Effects::<MAY_LEAD>::new(&mut self.info, cx));
            self.run_after::<MAY_LEAD>(before - publish.messages.len(), cx);
        }
        if MAY_LEAD {
            self.pace_sender(publish.origin, cx);
        }
        let Origin::Channel(channel, _) = publish.origin else { return };
        // Only a publisher that adds to the disk's work waits for the disk.
        let journal = &mut cx.services.journal;
        if journal.is_behind() && journal.open_bytes() > unwritten {
            journal.pause(channel.connection(), &mut cx.shard.outboxes);
        }
        if self.has_backlog && self.memory_bytes > held {
            cx.services.memory.on_growth(channel.connection(), now, &mut cx.shard.outboxes);
        }
    }

    #[inline(never)]
    pub(super) fn handle_rare(&mut self, mut command: QueueCommand, cx: &mut Context<'_>) {
        if let Some(recorder) = &mut self.info.recorder {
            if matches!(command, QueueCommand::AbortDelete) && !recorder.reopen(cx.shard.now) {
                if !recorder.will_retry_deletion() {
                    return self.run(cx);
                }
                // Requests must not wait for that: the retries may go on for long, and there are none during a stop.
                command = QueueCommand::DeleteInDoubt;
            }
        } else if let (Admission::NotRunning, QueueCommand::Request(reply_to, _)) = (cx.services.admission, &command) {
            let reason = format!("{} is on a node that has not joined its cluster yet", self.info.definition);
            return cx.shard.outboxes.answer(*reply_to, Answer::Refused(ReplyCode::NotFound.because(reason)));
        }
        // Another reactor may close its consumers before the stop has come round to this queue.
        if cx.shard.is_stopping {
            self.queue.stop();
        }
        self.queue.handle(command, cx.shard.now, &mut Effects::<true>::new(&mut self.info, cx));
        self.run(cx);
    }

    /// The caller then runs it.
    pub(super) fn take_disk_answer(&mut self, answer: DiskAnswer, cx: &mut Context<'_>) {
        cx.shard.budget.spend(match &answer {
            DiskAnswer::Page(_, entries) => 8 + 2 * entries.len(),
            DiskAnswer::Messages(_, messages) => 8 + messages.len(),
            DiskAnswer::Stream(StreamAnswer::Read { messages, .. }) => 8 + messages.len() / 8,
            DiskAnswer::LoadFailed(_) | DiskAnswer::ReadFailed(_) | DiskAnswer::Stream(_) => 8,
        });
        let answer = match &mut self.copy {
            Some(copy) => copy.take_disk_answer(answer),
            // The queue may have been deleted while it was being copied.
            None if matches!(answer, DiskAnswer::Messages(Reader::Copy, _) | DiskAnswer::ReadFailed(Reader::Copy)) => {
                None
            }
            None => Some(answer),
        };
        let Some(answer) = answer else { return };
        self.queue.on_disk_answer(answer, cx.shard.now, &mut Effects::<true>::new(&mut self.info, cx));
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// What it takes without any message or consumer.
    pub fn fixed_bytes(&self) -> usize {
        size_of::<Self>() + self.queue.visible().map_or(0, ClassicQueue::settings_bytes)
    }

    /// Takes one step towards holding only `kept` bytes. Returns whether another may follow.
    pub(super) fn give_back(&mut self, kept: usize, cx: &mut Context<'_>) -> bool {
        if self.role == Role::Frozen {
            return false;
        }
        let count = self.queue.give_back(kept, cx.shard.now, &mut Effects::<true>::new(&mut self.info, cx));
        cx.shard.budget.spend(1 + count / 4);
        self.run(cx);
        count > 0 && self.memory_bytes > kept
    }

    /// Shrinks the queue's collections once it has been left alone. Returns whether it is still to be listed.
    pub(super) fn shrink_if_unchanged(&mut self, cx: &mut Context<'_>) -> bool {
        match self.holding {
            Holding::Changed => {
                self.holding = Holding::Unchanged;
                cx.services.memory.plan_shrink(cx.shard.now);
            }
            Holding::Unchanged => {
                cx.shard.budget.spend(16);
                self.queue.shrink();
                self.info.recorder.iter_mut().for_each(|recorder| recorder.shrink());
                self.info.local_log.iter_mut().for_each(|log| log.shrink());
                self.holding = if self.memory_bytes == 0 { Holding::Unlisted } else { Holding::Shrunk };
            }
            // The list may have the key of an earlier leader's queue.
            Holding::Shrunk | Holding::Unlisted => {}
        }
        self.holding != Holding::Unlisted
    }

    pub(super) fn on_republished(&mut self, outcome: Outcome, cx: &mut Context<'_>) {
        if outcome.source.leadership != self.info.leadership() || self.copy.as_ref().is_some_and(|it| it.has_letters())
        {
            return;
        }
        if let Some((recorder, seq)) = self.info.recorder.as_mut().zip(outcome.removed) {
            recorder.remove(seq);
        }
        outcome.stat.into_iter().for_each(|stat| self.info.stats.add(stat, 1));
        self.queue.on_republished(outcome.status, outcome.is_retry, cx.shard.now);
        self.run(cx);
    }

    pub(super) fn on_timer(&mut self, cx: &mut Context<'_>) {
        self.armed = Time::NEVER;
        // Expiry could otherwise keep a stop from ever ending. It goes on after the next start.
        if cx.shard.is_stopping {
            return;
        }
        if self.role == Role::Leading {
            self.on_leader_timer(cx);
        }
        if self.role != Role::Frozen {
            let (now, alarms) = (cx.shard.now, cx.shard.backpressure.alarms);
            self.queue.on_deadline(now, alarms.disk, &mut Effects::<true>::new(&mut self.info, cx));
        }
        self.run(cx);
    }

    pub(super) fn sweep_ids(&mut self, cx: &mut Context<'_>) {
        self.info.sweep_ids(self.role != Role::Frozen && !cx.shard.is_stopping, cx);
        self.announce_decisions(cx);
    }

    pub(super) fn schedule(&mut self, services: &mut QueueServices) {
        if !mem::replace(&mut self.is_scheduled, true) {
            services.scheduled.push_back(self.info.key);
        }
    }

    /// Its turn among the scheduled queues has come. The caller then runs it.
    pub(super) fn unschedule(&mut self) {
        self.is_scheduled = false;
    }

    /// Does a slice of whatever the queue has to do, and arranges for the rest.
    #[inline(always)]
    pub(super) fn run(&mut self, cx: &mut Context<'_>) {
        if self.role == Role::Unreplicated { self.run_after::<false>(1, cx) } else { self.run_replicated(cx) }
    }

    /// The same, after a command that was about this many messages.
    #[inline(always)]
    fn run_after<const MAY_LEAD: bool>(&mut self, messages: usize, cx: &mut Context<'_>) {
        match self.queue.memory_if_idle().filter(|_| !self.has_backlog) {
            Some(bytes) => self.set_memory(bytes, cx),
            None => self.run_slice::<MAY_LEAD>(messages, cx),
        }
        if MAY_LEAD {
            self.announce_decisions(cx);
        }
        if self.recorded_at_review.is_none() && (self.info.waits.holds_memory() || self.info.acks.holds_memory()) {
            self.review_histograms(cx);
        }
        if !self.has_changed {
            self.note_change(cx);
        }
    }

    #[cold]
    fn note_change(&mut self, cx: &mut Context<'_>) {
        self.has_changed = true;
        cx.shard.meters.changed_queues.insert(self.info.key);
    }

    fn run_slice<const MAY_LEAD: bool>(&mut self, messages: usize, cx: &mut Context<'_>) {
        let now = cx.shard.now;
        cx.shard.budget.spend(SLICE_COST);
        // A request comes after a whole slice, so that its answer does not count a few messages that are due to go.
        let has_request = self.queue.has_request();
        let slice = if self.is_scheduled && !has_request { SLICE.min(messages * SLICE_WHILE_SCHEDULED) } else { SLICE };
        let (end, at_once) = (cx.shard.budget.spent() + slice, slice.min(STEPS_AT_ONCE));
        loop {
            let mut steps = at_once;
            let has_more = self.queue.work(now, &mut steps, &mut Effects::<MAY_LEAD>::new(&mut self.info, cx));
            // The short slice of a scheduled queue is never cut, or the queue could fall behind its commands.
            let is_cut = has_more && !self.is_scheduled && !has_request && cx.shard.budget.is_spent();
            let is_last = is_cut || cx.shard.budget.spent() + at_once >= end;
            // A request waits for the queue's other work, but not for ever.
            let has_served = (!has_more || is_last)
                && self.queue.serve_request(now, &mut Effects::<MAY_LEAD>::new(&mut self.info, cx));
            cx.shard.budget.spend(at_once - steps + usize::from(has_served));
            if !has_more && !has_served {
                break;
            }
            if is_last {
                self.schedule(cx.services);
                break;
            }
        }
        if !self.is_scheduled {
            let may_read = !self.info.waits_to_read && !cx.shard.is_stopping;
            cx.services.timers.arm(self.info.key, &mut self.armed, self.queue.next_deadline(now, may_read));
        }
        self.has_backlog = self.queue.has_backlog();
        self.backlog.update(self.has_backlog, now);
        self.set_memory(self.queue.memory_bytes(), cx);
    }

    #[inline]
    fn set_memory(&mut self, bytes: usize, cx: &mut Context<'_>) {
        if bytes != self.memory_bytes {
            cx.services.memory.update(mem::replace(&mut self.memory_bytes, bytes), bytes);
            if self.holding != Holding::Changed {
                self.note_memory_change(cx);
            }
        }
    }

    #[cold]
    fn note_memory_change(&mut self, cx: &mut Context<'_>) {
        if mem::replace(&mut self.holding, Holding::Changed) == Holding::Unlisted {
            cx.services.memory.add_holder(self.info.key);
        }
        cx.services.memory.plan_shrink(cx.shard.now);
    }

    /// The queue has left the catalog. It may still send dead letters, until [`QueueActor::release`].
    pub(super) fn on_deleted(&mut self, cx: &mut Context<'_>) {
        if let Some((reply_to, _)) = self.info.recorder.as_mut().and_then(|recorder| recorder.take_deletion_reply()) {
            cx.shard.outboxes.answer(reply_to, Answer::Gone);
        }
        self.retire(cx);
        self.queue.on_deleted(&mut Effects::<true>::new(&mut self.info, cx));
    }

    /// Ends the queue's part in the reactor, and tells no client.
    pub(super) fn retire(&mut self, cx: &mut Context<'_>) {
        self.info.is_deleted = true;
        self.collect_times(cx.shard);
        // The sampler must hear that the queue no longer runs here.
        self.note_change(cx);
        self.copy.take().into_iter().for_each(|copy| copy.end(&mut self.info, cx));
        if let Some(recorder) = &mut self.info.recorder {
            recorder.end(&mut cx.services.recorders, &mut cx.shard.outboxes);
            cx.shard.tracer.on_leadership_ended(self.info.id);
        }
        cx.services.timers.disarm(self.info.key, &mut self.armed);
        self.info.retire_ids(&mut cx.services.ids);
        self.set_memory(0, cx);
        // Its place among the holders is given up at the next visit.
        cx.services.memory.plan_shrink(cx.shard.now);
    }

    /// What a deleted queue does in place of [`QueueActor::run`].
    pub(super) fn send_last_dead_letters(&mut self, cx: &mut Context<'_>) {
        let mut steps = STEPS_AT_ONCE;
        if self.queue.send_last_dead_letters(cx.shard.now, &mut steps, &mut Effects::<true>::new(&mut self.info, cx)) {
            self.schedule(cx.services);
        }
        cx.shard.budget.spend(1 + STEPS_AT_ONCE - steps);
    }

    /// Gives up what a deleted queue has on disk, and what it has borrowed. [`QueueActor::free_some`] frees the rest.
    pub(super) fn release(&mut self, cx: &mut Context<'_>) {
        if let Some(log) = self.info.local_log.take() {
            log.end(&mut cx.services.local_streams, cx.shard);
            cx.services.disk_reads.forget(self.info.id, self.info.key);
        } else if self.info.recorder.is_none()
            && (cx.services.disk_reads.unregister(self.info.id) || self.info.definition.is_stored())
        {
            cx.services.journal.log(Op::DropQueue { queue: self.info.id });
        }
        if self.role != Role::Unreplicated {
            cx.services.disk_reads.forget(self.info.id, self.info.key);
        }
    }

    /// Returns whether there is more to free.
    pub(super) fn free_some(&mut self, cx: &mut Context<'_>) -> bool {
        let mut steps = SLICE;
        let has_more = self.queue.free_some(&mut steps, &mut Effects::<true>::new(&mut self.info, cx))
            || self.info.free_ids(&mut steps);
        cx.shard.budget.spend(8 + SLICE - steps);
        has_more
    }
}

/// The allocator would round a byte more up to 1,280. What only some queues need belongs in a box.
#[test]
fn an_idle_queue_stays_small() {
    assert!(size_of::<QueueActor>() <= 1024, "{} bytes", size_of::<QueueActor>());
}
