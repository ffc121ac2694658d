//! The commands that have answers, and the queue's deletion.
//!
//! Requests are served in order, and only while no settlement is under way. Otherwise a client that requeues its
//! messages and then counts or gets them would miss some.
//!
//! A queue cannot delete itself, since every reactor must forget it. It asks for that, and until it has an answer it
//! holds all requests and publishes: an `if-empty` that it has just checked must stay true. In a cluster the answer may
//! never come, and the deletion still take effect later. The queue then refuses everything until it is gone.

use std::collections::VecDeque;
use std::mem;
use std::task::Poll;
use std::time::Duration;

use super::deliver::Fetched;
use super::{ClassicQueue, Purged};
use crate::amqp::ReplyCode;
use crate::catalog::QueueType;
use crate::ids::QueueConsumerKey;
use crate::queue::command::{
    Answer, ConsumerEvent, ConsumerOptions, EnqueueResult, GetAckMode, Publish, Recipient, ReplyTo, Request,
};
use crate::queue::effects::{Lease, QueueEffects};
use crate::queue::properties_max::PropertiesMax;
use crate::time::Time;

/// In a cluster a deletion can take seconds, so a queue holds only this many bytes of publishes meanwhile.
const HELD_BYTES_MAX: usize = if cfg!(test) { 4 << 10 } else { 4 << 20 };
/// A queue that could not ask to be deleted looks again after this.
const DELETE_RETRY: Duration = Duration::from_millis(500);

type DeleteReply = Option<(ReplyTo, Answer)>;

/// The state of a queue that has asked to be deleted.
#[derive(Debug, Default)]
struct Deleting {
    /// Each is a run of one.
    publishes: Vec<Publish>,
    bytes: usize,
    is_in_doubt: bool,
}

#[derive(Debug, Default)]
pub struct Requests {
    waiting: VecDeque<(ReplyTo, Request)>,
    /// How many messages the first request has removed, if it is a purge that has begun.
    purged: Option<u64>,
    deleting: Option<Box<Deleting>>,
    /// It was due to go by `x-expires` or auto-delete, and could not ask for that. It looks again at this time.
    pub delete_retry_at: Option<Time>,
    /// The reply to a deletion that waits for the queue's dead letters to leave. They would be lost with it.
    deferred_delete: Option<Box<DeleteReply>>,
    /// An auto-delete queue goes only after it has had a consumer.
    pub has_had_consumer: bool,
}

impl Requests {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn shrink(&mut self) {
        self.waiting.shrink_to_fit();
    }

    /// A purge is next. It must wait for the disk to answer, so no more is asked of that.
    #[inline]
    pub fn is_purge_waiting(&self) -> bool {
        matches!(self.waiting.front(), Some((_, Request::Purge))) && self.purged.is_none()
    }

    #[inline]
    pub fn is_deleting(&self) -> bool {
        self.deleting.is_some()
    }

    /// Takes one message off a run. A replicated queue must answer `in_order`, since it remembers only how far it has
    /// answered each sender.
    #[cold]
    pub fn hold_publish(&mut self, publish: &mut Publish, in_order: bool, effects: &mut impl QueueEffects) {
        let first = publish.split_first().expect("a run has a message");
        let deleting = self.deleting.as_mut().expect("the queue is being deleted");
        // In a cluster the deletion may well fail, so a dead letter's queue is to try again.
        let is_alone = effects.lease() == Lease::NotNeeded;
        // The deletion waits for room among the dead letters that are under way, and this one takes some of that.
        let holds_up_deletion = first.origin.is_republish() && self.deferred_delete.is_some();
        if !holds_up_deletion && !deleting.is_in_doubt && (is_alone || deleting.bytes < HELD_BYTES_MAX) {
            deleting.bytes += first.messages.memory_bytes();
            return deleting.publishes.push(first);
        }
        if in_order {
            deleting.publishes.drain(..).for_each(|held| effects.enqueued(held.origin, EnqueueResult::Unavailable));
        }
        effects.enqueued(first.origin, if is_alone { EnqueueResult::NoTarget } else { EnqueueResult::Unavailable });
    }

    fn end_deleting(&mut self) -> Vec<Publish> {
        self.deleting.take().map(|deleting| deleting.publishes).unwrap_or_default()
    }
}

/// How far serving a request has got.
enum Served {
    Answer(Answer),
    AnswerWhenStored(Answer),
    /// It is answered once the queue has been deleted.
    Delete(Answer),
    /// It has come a step further, and stays first.
    Progress(Request),
    /// It stays first until something else has happened.
    Blocked(Request),
}

impl ClassicQueue {
    #[inline(never)]
    pub(super) fn take_request(
        &mut self,
        reply_to: ReplyTo,
        request: Request,
        now: Time,
        effects: &mut impl QueueEffects,
    ) {
        if !self.requests.deleting.as_ref().is_some_and(|deleting| deleting.is_in_doubt) {
            return self.requests.waiting.push_back((reply_to, request));
        }
        if let Request::Cancel(consumer) = request {
            self.cancel(consumer, now);
            return effects.answer(reply_to, Answer::Done);
        }
        let reason = format!("{} is being deleted", self.definition);
        effects.answer(reply_to, Answer::Refused(ReplyCode::NotFound.because(reason)));
    }

    #[inline]
    pub(in crate::queue) fn serve_request(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        !self.requests.is_empty()
            && !self.requests.is_deleting()
            && self.is_consistent()
            && self.serve_first(now, effects)
    }

    #[inline]
    pub(in crate::queue) fn has_request(&self) -> bool {
        !self.requests.is_empty()
    }

    fn serve_first(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        let Some((reply_to, request)) = self.requests.waiting.pop_front() else { return false };
        match self.serve(request, now, effects) {
            Served::Answer(answer) => effects.answer(reply_to, answer),
            Served::AnswerWhenStored(answer) => effects.answer_when_stored(reply_to, answer),
            Served::Delete(answer) => self.begin_delete(Some((reply_to, answer)), effects),
            Served::Progress(request) => self.requests.waiting.push_front((reply_to, request)),
            Served::Blocked(request) => {
                self.requests.waiting.push_front((reply_to, request));
                return false;
            }
        }
        true
    }

    fn serve(&mut self, request: Request, now: Time, effects: &mut impl QueueEffects) -> Served {
        let refuse = |code: ReplyCode, reason: String| Served::Answer(Answer::Refused(code.because(reason)));
        let needs_no_consumers = match &request {
            Request::Consume(_, options) => options.exclusive,
            Request::Delete { if_unused, .. } => *if_unused,
            _ => false,
        };
        if needs_no_consumers && self.requests_wait_until(now).is_some() && !self.is_stopped {
            return Served::Blocked(request);
        }
        match request {
            Request::Count => {
                self.last_used = now;
                Served::Answer(Answer::Counts { messages: self.ready_count(), consumers: self.consumers.subscribed() })
            }
            Request::Get(mode, properties_max) => self.serve_get(mode, properties_max, now, effects),
            Request::Consume(recipient, options) => match self.subscribe(recipient, *options) {
                Some(key) => Served::Answer(Answer::Consuming(key)),
                None => refuse(ReplyCode::AccessRefused, format!("{} in exclusive use", self.definition)),
            },
            Request::Cancel(consumer) => {
                self.cancel(consumer, now);
                let is_last = self.must_auto_delete() && self.may_delete_itself(now, effects);
                if is_last { Served::Delete(Answer::Done) } else { Served::Answer(Answer::Done) }
            }
            Request::Purge => self.serve_purge(),
            Request::Sync => Served::Answer(Answer::Done),
            Request::Delete { if_unused, if_empty } => {
                // A repair puts back what its destination refuses.
                let count = self.ready_count() + self.delayed.totals().count + self.held_entries().len() as u64;
                if if_unused && (self.consumers.subscribed() > 0 || self.has_detached()) {
                    refuse(ReplyCode::PreconditionFailed, format!("{} in use", self.definition))
                } else if if_empty && count > 0 {
                    refuse(ReplyCode::PreconditionFailed, format!("{} not empty", self.definition))
                } else {
                    Served::Delete(Answer::Removed(count))
                }
            }
        }
    }

    /// `None` if the new consumer's exclusiveness, or another's, stands in the way.
    pub(super) fn subscribe(&mut self, recipient: Recipient, options: ConsumerOptions) -> Option<QueueConsumerKey> {
        if !self.admits(&options) || (options.exclusive && self.has_detached()) {
            return None;
        }
        let key = self.consumers.add(Some(recipient));
        self.give_subscription(key, options, false);
        Some(key)
    }

    pub(super) fn admits(&self, options: &ConsumerOptions) -> bool {
        let single_active = self.settings.single_active;
        let is_taken = self.consumers.has_exclusive() || (self.consumers.reserved.is_some() && !single_active);
        !is_taken && !(options.exclusive && (self.consumers.subscribed() > 0 || single_active))
    }

    pub(super) fn give_subscription(&mut self, key: QueueConsumerKey, mut options: ConsumerOptions, was_active: bool) {
        let single_active = self.settings.single_active;
        // As on RabbitMQ, only a quorum queue chooses its single active consumer by priority.
        if single_active && self.settings.kind == QueueType::Classic {
            options.priority = 0;
        }
        self.consumers.subscribe(key, options, single_active, was_active);
        self.requests.has_had_consumer = true;
        self.definition.set_consumer_count(self.consumers.subscribed());
    }

    fn serve_get(
        &mut self,
        mode: GetAckMode,
        properties_max: PropertiesMax,
        now: Time,
        effects: &mut impl QueueEffects,
    ) -> Served {
        let consumer = match mode {
            GetAckMode::NewConsumer(recipient) if !self.ready.is_empty() => Some(self.consumers.add(recipient)),
            GetAckMode::Consumer(key) => Some(key),
            GetAckMode::NewConsumer(_) | GetAckMode::NoAck => None,
        };
        let answer = match self.get(consumer, properties_max, now, effects) {
            Poll::Ready(Fetched::Message(delivery, waited)) => {
                effects.count_get(Some((&delivery, waited)));
                let remaining = self.ready_count().try_into().unwrap_or(u32::MAX);
                return Served::Answer(Answer::Got { consumer, delivery, remaining });
            }
            Poll::Ready(Fetched::TooLarge(too_large)) => Answer::TooLarge(too_large),
            Poll::Ready(Fetched::Nothing) => Answer::Empty,
            // The page may never be readable, and the connection cannot close until it has its answer.
            Poll::Pending if self.is_stopped => Answer::Empty,
            Poll::Pending => {
                return Served::Blocked(Request::Get(consumer.map_or(mode, GetAckMode::Consumer), properties_max));
            }
        };
        effects.count_get(None);
        consumer.into_iter().for_each(|key| self.remove_if_unknown(key));
        Served::Answer(answer)
    }

    /// Removes the consumer of a get if it never got anything. Its channel does not know it, and would never close it.
    fn remove_if_unknown(&mut self, key: QueueConsumerKey) {
        if self.consumers.all.get(key).is_some_and(|consumer| consumer.deliveries == 0) {
            self.consumers.all.remove(key);
        }
    }

    fn serve_purge(&mut self) -> Served {
        let Some(count) = self.requests.purged else {
            let Poll::Ready(count) = self.purge() else { return Served::Blocked(Request::Purge) };
            self.requests.purged = Some(count);
            return Served::Progress(Request::Purge);
        };
        // The store must hear of every purged message before the answer, or a restart could bring some back.
        if !self.purged.is_empty() {
            return Served::Blocked(Request::Purge);
        }
        self.requests.purged = None;
        let answer = Answer::Removed(count);
        if count > 0 && self.is_durable { Served::AnswerWhenStored(answer) } else { Served::Answer(answer) }
    }

    /// Takes out the ready and delayed messages and the dead letters' retries, and counts them. Pending while any of
    /// them is being read.
    pub(super) fn purge(&mut self) -> Poll<u64> {
        let waits = self.ready.waits_for_disk() || self.delayed.is_loading() || self.outgoing.retries_wait_for_disk();
        if waits { Poll::Pending } else { Poll::Ready(self.take_all()) }
    }

    pub(super) fn take_all(&mut self) -> u64 {
        let (ready, delayed) = (mem::take(&mut self.ready), mem::take(&mut self.delayed));
        let retries = self.outgoing.take_retries();
        let count = ready.totals().count + delayed.totals().count + retries.totals().count;
        self.purged.push(Purged { ready, delayed, retries });
        count
    }

    /// The unsent dead letters could not be read, and may never be. They must not hold up a deletion.
    pub(super) fn stop_deferring_delete(&mut self, effects: &mut impl QueueEffects) {
        self.requests.deferred_delete.take().into_iter().for_each(|reply| effects.begin_delete(*reply));
    }

    /// Something could not be read, and may never be. A get that waited for it would hold up its connection, and all the
    /// requests behind it.
    pub(super) fn refuse_waiting_get(&mut self, now: Time, effects: &mut impl QueueEffects) {
        let waits_for_page =
            self.is_consistent() && (self.next_on_disk().is_some() || self.delayed.waits_for_page(now));
        let is_get = |(_, request): &mut (ReplyTo, Request)| waits_for_page && matches!(request, Request::Get(..));
        let Some((reply_to, Request::Get(mode, _))) = self.requests.waiting.pop_front_if(is_get) else { return };
        if let GetAckMode::Consumer(key) = mode {
            self.remove_if_unknown(key);
        }
        let reason = format!("{} cannot read its messages from disk; see the broker's log", self.definition);
        effects.answer(reply_to, Answer::Refused(ReplyCode::InternalError.because(reason)));
    }

    pub(super) fn must_auto_delete(&self) -> bool {
        let has_lost_its_consumers = self.requests.has_had_consumer && self.consumers.subscribed() == 0;
        self.definition.flags.auto_delete && has_lost_its_consumers && !self.requests.is_deleting() && !self.is_stopped
    }

    /// Without a lease the node cannot tell whether clients of other nodes want the queue, so it looks again later.
    /// So does a leader whose consumers may come back.
    pub(super) fn may_delete_itself(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        let must_wait = effects.lease() == Lease::Lapsed || self.may_regain_consumers(now);
        self.requests.delete_retry_at = must_wait.then(|| now + DELETE_RETRY);
        self.requests.delete_retry_at.is_none()
    }

    /// When the queue will have gone unused for as long as `x-expires` allows, or is to try its deletion again.
    #[inline]
    pub(super) fn unused_at(&self) -> Time {
        let may_expire =
            self.message_settings.has_expires && self.consumers.subscribed() == 0 && !self.requests.is_deleting();
        let limit = if may_expire { self.settings.expires } else { None };
        self.requests.delete_retry_at.unwrap_or_else(|| limit.map_or(Time::NEVER, |limit| self.last_used + limit))
    }

    pub(in crate::queue) fn delete_if_unused(&mut self, now: Time, effects: &mut impl QueueEffects) {
        let is_retry = self.requests.delete_retry_at.take_if(|at| *at <= now).is_some();
        let is_due = self.unused_at() <= now || (is_retry && self.must_auto_delete());
        if is_due && self.may_delete_itself(now, effects) {
            self.begin_delete(None, effects);
        }
    }

    pub(super) fn begin_delete(&mut self, reply: Option<(ReplyTo, Answer)>, effects: &mut impl QueueEffects) {
        debug_assert!(!self.requests.is_deleting());
        self.requests.deleting = Some(Box::default());
        self.requests.deferred_delete = Some(Box::new(reply));
        self.delete_if_all_sent(effects);
    }

    /// An earlier leader has asked for the deletion, which may still take effect.
    pub fn resume_delete(&mut self, effects: &mut impl QueueEffects) {
        self.requests.deleting = Some(Box::default());
        effects.begin_delete(None);
    }

    /// Returns whether it has now asked for a deletion that had to wait.
    pub(super) fn delete_if_all_sent(&mut self, effects: &mut impl QueueEffects) -> bool {
        let may_go = self.outgoing.unsent_count() == 0 || self.is_stopped;
        self.requests.deferred_delete.take_if(|_| may_go).map(|reply| effects.begin_delete(*reply)).is_some()
    }

    #[inline(never)]
    pub(super) fn abort_delete(&mut self, now: Time, effects: &mut impl QueueEffects) {
        self.last_used = now;
        if effects.lease() != Lease::NotNeeded {
            self.requests.delete_retry_at = Some(now + DELETE_RETRY);
        }
        for mut publish in self.requests.end_deleting() {
            self.publish(&mut publish, now, effects);
        }
    }

    /// If it went on serving, a late `if-empty` deletion could take confirmed messages with it.
    #[inline(never)]
    pub(super) fn doubt_delete(&mut self, now: Time, effects: &mut impl QueueEffects) {
        for Publish { origin, .. } in self.requests.end_deleting() {
            effects.enqueued(origin, EnqueueResult::Unavailable);
        }
        self.requests.deleting = Some(Box::new(Deleting { is_in_doubt: true, ..Deleting::default() }));
        for (reply_to, request) in mem::take(&mut self.requests.waiting) {
            self.take_request(reply_to, request, now, effects);
        }
    }

    pub(in crate::queue) fn on_deleted(&mut self, effects: &mut impl QueueEffects) {
        for (recipient, _) in self.consumers.subscriptions() {
            effects.notify(recipient, ConsumerEvent::QueueDeleted);
        }
        for Publish { origin, .. } in self.requests.end_deleting() {
            effects.enqueued(origin, EnqueueResult::NoTarget);
        }
        if let Some((reply_to, _)) = self.requests.deferred_delete.take().and_then(|reply| *reply) {
            effects.answer(reply_to, Answer::Gone);
        }
        self.requests.waiting.drain(..).for_each(|(reply_to, _)| effects.answer(reply_to, Answer::Gone));
    }
}
