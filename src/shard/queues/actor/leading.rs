//! What an actor does only for a replicated queue: it is made from an image, and keeps its recorder and its queue in step.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::time::Duration;

use super::{QueueActor, Role};
use crate::catalog::DefinitionCommand;
use crate::context::PendingDefinition;
use crate::context::tracer::{Action, Awaited};
use crate::ids::{ConnectionId, QueueConsumerKey};
use crate::queue::{ConsumerOptions, Origin, QueueCommand, Recipient, StreamPlace};
use crate::shard::queues::copy::FirstCopy;
use crate::shard::queues::effects::Effects;
use crate::shard::queues::recorder::Recorder;
use crate::shard::queues::services::Context;
use crate::store::groups::{Holder, Image};
use crate::time::Time;

const COPY_REPORT_INTERVAL: Duration = Duration::from_secs(2);
const HAS_CONSUMERS: &str = "a delay queue has no consumers";

impl QueueActor {
    pub fn recorder(&mut self) -> &mut Recorder {
        self.info.recorder.as_mut().expect("it is a leader's queue")
    }

    /// Makes a new actor a leader's. The caller then configures it.
    pub fn lead(&mut self, image: Image, cx: &mut Context<'_>) {
        let Image { offset, next_seq, entries, pages, mut holders, senders, active, flags, stream, ids } = image;
        let (now, mut recorder) = (cx.shard.now, Recorder::new(offset, senders, flags, &mut cx.services.recorders));
        cx.shard.budget.spend(16 + entries.len() + pages.len());
        if self.is_first_copy_open() {
            recorder.next_copy_report = now;
        }
        self.info.restore_ids(ids, offset, cx);
        self.role = Role::Leading;
        self.queue.replicate();
        self.queue.restore(next_seq, entries, pages);
        self.restore_stream(stream, next_seq);
        if let Some(stream) = self.queue.stream_mut().filter(|_| flags.is_closed) {
            self.info.recorder = Some(Box::new(recorder));
            return stream.resume_delete(&mut Effects::<true>::new(&mut self.info, cx));
        }
        let Some(queue) = self.queue.visible_mut() else { return self.info.recorder = Some(Box::new(recorder)) };
        if let Some(idle) = active.filter(|active| holders.iter().all(|(holder, _)| holder != active)) {
            holders.push((idle, Vec::new()));
        }
        for (holder, deliveries) in holders {
            cx.shard.budget.spend(1 + deliveries.len());
            let key = queue.restore_consumer(deliveries, active == Some(holder), now);
            recorder.add_detached(holder, key, now);
            if active == Some(holder) {
                recorder.restore_active(key);
            }
        }
        if flags.has_had_consumer {
            queue.expect_consumers(now);
        }
        self.info.recorder = Some(Box::new(recorder));
        if flags.is_closed {
            queue.resume_delete(&mut Effects::<true>::new(&mut self.info, cx));
        }
    }

    pub fn begin_copy(&mut self, holders: BTreeMap<QueueConsumerKey, Holder>, cx: &mut Context<'_>) {
        debug_assert_eq!(self.role, Role::Unreplicated);
        (self.role, self.copy) = (Role::Frozen, Some(Box::new(FirstCopy::new(holders, cx.shard.now))));
    }

    pub fn copy(&mut self) -> Option<&mut FirstCopy> {
        self.copy.as_deref_mut()
    }

    pub fn is_copy_advancing(&self, now: Time) -> bool {
        self.copy.as_ref().is_some_and(|copy| copy.is_advancing(now))
    }

    /// The answers to its own deletion are all that reaches it without a gateway. It gives any other command back.
    #[inline(never)]
    pub fn handle_if_about_deletion(&mut self, command: QueueCommand, cx: &mut Context<'_>) -> Option<QueueCommand> {
        match command {
            QueueCommand::AbortDelete | QueueCommand::DeleteInDoubt if self.role == Role::Frozen => {}
            QueueCommand::AbortDelete | QueueCommand::DeleteInDoubt => self.handle_rare(command, cx),
            _ => return Some(command),
        }
        None
    }

    #[inline(never)]
    pub(super) fn run_replicated(&mut self, cx: &mut Context<'_>) {
        if self.role == Role::Leading {
            return self.run_after::<true>(1, cx);
        }
        let Some(copy) = &mut self.copy else { return self.announce_decisions(cx) };
        let next = copy.step(&self.queue, &mut self.info, cx);
        if next <= cx.shard.now {
            self.schedule(cx.services);
        } else {
            cx.services.timers.arm(self.info.key, &mut self.armed, next);
        }
    }

    /// It must follow each call of a leader's queue. It does nothing for another.
    pub fn announce_decisions(&mut self, cx: &mut Context<'_>) {
        let Some(recorder) = &mut self.info.recorder else { return };
        let mut deadline = recorder.next_deadline();
        if let Some(queue) = self.queue.visible() {
            let active = queue.active_key().map(|key| (key, queue.recipient_of(key)));
            recorder.note_consumers(queue.has_had_consumer(), active);
            if let Some(until) = queue.requests_wait_until(cx.shard.now).filter(|_| self.queue.has_request()) {
                deadline = deadline.min(until);
            }
        }
        recorder.announce(self.info.id, &mut cx.services.recorders, &mut cx.shard.cluster_mut().groups);
        if self.role == Role::Leading && !cx.shard.is_stopping {
            cx.services.timers.arm(self.info.key, &mut self.armed, deadline);
        }
    }

    /// Whether its senders must wait. If so, [`QueueActor::resume_senders`] is called when that may have changed.
    #[inline]
    fn must_senders_wait(&mut self, cx: &mut Context<'_>) -> bool {
        if self.recorder().is_full(&cx.services.recorders, cx.services.memory.limit()) {
            return true;
        }
        let is_behind = cx.shard.group_store.as_ref().is_some_and(|store| store.is_behind());
        if is_behind {
            cx.services.recorders.waiting_for_store.insert(self.info.key);
        }
        is_behind
    }

    pub(super) fn pace_sender(&mut self, origin: Origin, cx: &mut Context<'_>) {
        if let Origin::Channel(channel, _) | Origin::RemoteRepublish(channel, _) = origin
            && self.must_senders_wait(cx)
        {
            self.recorder().paused().pause(channel.connection(), &mut cx.shard.outboxes);
        }
    }

    pub fn resume_senders(&mut self, cx: &mut Context<'_>) {
        if !self.recorder().paused().is_empty() && !self.must_senders_wait(cx) {
            self.recorder().paused().resume(usize::MAX, &mut cx.shard.outboxes);
        }
    }

    pub fn on_committed(&mut self, number: u64, cx: &mut Context<'_>) {
        self.recorder().on_committed(number, &mut cx.services.recorders);
        if cx.shard.tracer.is_on() {
            cx.shard.tracer.on_done(Awaited::Commit(self.info.id), number, &Action::Replicated);
        }
        self.resume_senders(cx);
        self.submit_deletion_if_due(cx);
    }

    fn submit_deletion_if_due(&mut self, cx: &mut Context<'_>) {
        if self.role == Role::Leading && self.recorder().is_deletion_due(cx.shard.now) {
            let reply = self.recorder().take_deletion_reply();
            self.info.submit_deletion(reply, cx.shard);
        }
    }

    fn is_first_copy_open(&self) -> bool {
        self.info.definition.replication().is_some_and(|row| row.began_unreplicated)
    }

    /// Until the catalog knows that the group exists, the group admits nobody. A home that lost its disk would otherwise
    /// copy an empty queue into a second group.
    fn report_first_copy(&mut self, cx: &mut Context<'_>) {
        self.recorder().next_copy_report = Time::NEVER;
        if self.is_first_copy_open() {
            cx.shard.outboxes.define(DefinitionCommand::EndFirstCopy(self.info.id), PendingDefinition::Nobody);
            self.recorder().next_copy_report = cx.shard.now + COPY_REPORT_INTERVAL;
        }
    }

    pub(super) fn on_leader_timer(&mut self, cx: &mut Context<'_>) {
        if self.recorder().next_copy_report <= cx.shard.now {
            self.report_first_copy(cx);
        }
        self.submit_deletion_if_due(cx);
        if self.recorder().next_review <= cx.shard.now {
            self.review_senders(cx);
        }
    }

    /// The caller then runs it.
    pub(super) fn review_senders(&mut self, cx: &mut Context<'_>) {
        let ended = self.recorder().review(&cx.shard.cluster().view, cx.shard.now);
        self.close_all(ended, true, cx);
    }

    fn close_all(
        &mut self,
        detached: impl IntoIterator<Item = QueueConsumerKey>,
        may_have_seen: bool,
        cx: &mut Context<'_>,
    ) {
        for key in detached {
            cx.shard.budget.spend(1);
            let (queue, now) = (self.queue.visible_mut().expect(HAS_CONSUMERS), cx.shard.now);
            queue.close_detached(key, may_have_seen, now, &mut Effects::<true>::new(&mut self.info, cx));
        }
    }

    /// It does not deliver yet, since more consumers may follow with deliveries to requeue.
    pub fn attach(
        &mut self,
        (recipient, number): (Recipient, NonZeroU64),
        options: Option<ConsumerOptions>,
        place: Option<Box<StreamPlace>>,
        seen: u64,
        cx: &mut Context<'_>,
    ) -> (QueueConsumerKey, bool) {
        let holder = self.recorder().bind_holder(recipient, number);
        let (detached, now) = (self.recorder().take_detached(holder), cx.shard.now);
        let effects = &mut Effects::<true>::new(&mut self.info, cx);
        let attached = match self.queue.stream_mut() {
            Some(stream) => stream.attach(recipient, place, options, seen, now, effects),
            None => {
                self.queue.visible_mut().expect(HAS_CONSUMERS).attach(detached, recipient, options, seen, now, effects)
            }
        };
        self.announce_decisions(cx);
        self.schedule(cx.services);
        attached
    }

    pub fn detach(&mut self, key: QueueConsumerKey, cx: &mut Context<'_>) {
        if let Some(stream) = self.queue.stream_mut() {
            stream.close(key);
            return self.schedule(cx.services);
        }
        let recipient = self.queue.visible().and_then(|queue| queue.recipient_of(key));
        // The consumer may have been closed already.
        let Some(holder) = recipient.and_then(|recipient| self.recorder().unbind_holder(recipient)) else { return };
        self.queue.visible_mut().expect(HAS_CONSUMERS).detach(key, cx.shard.now);
        let earlier = self.recorder().add_detached(holder, key, cx.shard.now);
        self.close_all(earlier, false, cx);
        self.announce_decisions(cx);
        // It delivers only when the session's other consumers have been detached too.
        self.schedule(cx.services);
    }

    pub fn close_detached(&mut self, gateway: ConnectionId, cx: &mut Context<'_>) {
        let detached = self.recorder().take_detached_of(gateway);
        self.close_all(detached, false, cx);
        self.announce_decisions(cx);
        self.schedule(cx.services);
    }
}
