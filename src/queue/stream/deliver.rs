//! A stream's consumers take turns, each for one run. One that is behind the tail gets its messages from the store.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::place::{StreamPlace, UNSETTLED_MAX};
use super::{Asker, Cache, StreamQueue};
use crate::collections::SlotMap;
use crate::ids::QueueConsumerKey;
use crate::message::{RUN_MAX, Run, StreamAnswer, StreamFilter, StreamQuery};
use crate::queue::command::{CREDIT, ConsumerEvent, ConsumerOptions, Delivery, DeliveryNumber, Recipient};
use crate::queue::effects::{PrefetchSlot, QueueEffects};
use crate::queue::lag::Lag;
use crate::time::Time;

/// How many messages a consumer may pass over in one turn.
const LOOKED_AT_MAX: usize = 2 * RUN_MAX;
const READ_BYTES_MIN: usize = if cfg!(test) { 1 } else { 8 << 10 };
const READ_BYTES_MAX: usize = 512 << 10;
/// After the disk has failed.
pub(super) const READ_RETRY: Duration = Duration::from_secs(1);

/// What a subscription waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Waits {
    Turn,
    /// It has had all that is safe.
    Messages,
    /// A settlement, credit, or the store's answer.
    News,
}

#[derive(Debug)]
pub(super) struct Subscription {
    pub options: ConsumerOptions,
    /// It may go below zero, since a message of any size is sent while some credit is left.
    pub credit: isize,
    pub waits_for_global_prefetch: bool,
    filter: Option<Arc<StreamFilter>>,
    waits: Waits,
    /// All that it wants from its place up to `read_end`.
    ahead: Cache,
    read_end: u64,
    /// It is among the readers, or the store has its query.
    is_reading: bool,
}

#[derive(Debug)]
pub(super) struct Consumer {
    pub recipient: Recipient,
    pub place: StreamPlace,
    deliveries: u64,
    timeout: Option<Duration>,
    /// It outlives this for as long as it has something to settle.
    pub subscription: Option<Subscription>,
}

/// Each list may name consumers that have gone.
#[derive(Debug)]
pub(super) struct Consumers {
    pub all: SlotMap<QueueConsumerKey, Consumer>,
    pub subscribed: u32,
    pub has_exclusive: bool,
    /// The sums over all of them.
    pub unsettled: usize,
    pub ahead_bytes: usize,
    turns: VecDeque<QueueConsumerKey>,
    at_end: VecDeque<QueueConsumerKey>,
    /// How many of that list are subscribed.
    subscribed_at_end: u32,
    /// Those that wait to ask the store.
    readers: VecDeque<QueueConsumerKey>,
    /// No delivery times out before this.
    pub next_timeout_check: Time,
    /// The indexes of the consumers with which a check of timeouts, and giving memory back, go on.
    next_to_check: Option<usize>,
    next_to_evict: usize,
}

impl Default for Consumers {
    fn default() -> Self {
        Self {
            all: SlotMap::default(),
            subscribed: 0,
            has_exclusive: false,
            unsettled: 0,
            ahead_bytes: 0,
            turns: VecDeque::new(),
            at_end: VecDeque::new(),
            subscribed_at_end: 0,
            readers: VecDeque::new(),
            next_timeout_check: Time::NEVER,
            next_to_check: None,
            next_to_evict: 0,
        }
    }
}

impl Consumers {
    /// `deliveries` is how many it has had from earlier leaders.
    pub fn add(
        &mut self,
        recipient: Recipient,
        place: StreamPlace,
        deliveries: u64,
        options: Option<ConsumerOptions>,
    ) -> QueueConsumerKey {
        let (timeout, is_subscribed) = (options.as_ref().and_then(|options| options.timeout), options.is_some());
        self.unsettled += place.unsettled.len();
        self.subscribed += u32::from(is_subscribed);
        self.has_exclusive |= options.as_ref().is_some_and(|options| options.exclusive);
        let subscription = options.map(|options| Subscription {
            credit: (CREDIT - options.withheld_credit) as isize,
            filter: options.stream.as_ref().and_then(|stream| stream.filter.clone()),
            options,
            waits_for_global_prefetch: false,
            waits: Waits::Turn,
            ahead: Cache::default(),
            read_end: 0,
            is_reading: false,
        });
        let key = self.all.insert(Consumer { recipient, place, deliveries, timeout, subscription });
        self.turns.extend(is_subscribed.then_some(key));
        key
    }

    pub fn cancel(&mut self, key: QueueConsumerKey) {
        let Some(subscription) = self.all.get_mut(key).and_then(|consumer| consumer.subscription.take()) else {
            return;
        };
        self.subscribed -= 1;
        self.subscribed_at_end -= u32::from(subscription.waits == Waits::Messages);
        self.has_exclusive &= !subscription.options.exclusive;
        self.ahead_bytes -= subscription.ahead.bytes;
        // A sweep for each cancel would make cancelling them all take quadratic time.
        if self.at_end.len() > 2 * self.subscribed_at_end as usize {
            self.at_end.retain(|key| self.all.get(*key).is_some_and(|consumer| consumer.subscription.is_some()));
        }
    }

    fn subscription(&mut self, key: QueueConsumerKey) -> Option<&mut Subscription> {
        self.all.get_mut(key)?.subscription.as_mut()
    }

    /// Changes a subscription in a way that may let it take messages again. It may have been cancelled meanwhile.
    pub fn update(&mut self, key: QueueConsumerKey, change: impl FnOnce(&mut Subscription)) {
        let Some(subscription) = self.subscription(key) else { return };
        change(subscription);
        if subscription.waits == Waits::News {
            subscription.waits = Waits::Turn;
            self.turns.push_back(key);
        }
    }

    pub fn wake_those_at_end(&mut self) {
        self.subscribed_at_end = 0;
        while let Some(key) = self.at_end.pop_front() {
            if let Some(subscription) = self.subscription(key) {
                subscription.waits = Waits::Turn;
                self.turns.push_back(key);
            }
        }
    }

    pub fn are_all_at_end(&self) -> bool {
        self.subscribed_at_end == self.subscribed
    }

    pub fn has_readers(&self) -> bool {
        !self.readers.is_empty()
    }

    /// Drops what the next consumer has read ahead, and returns how many messages that was. One whose turn is near keeps
    /// it, or it might never get a message.
    pub fn evict_next(&mut self) -> usize {
        self.next_to_evict = (self.next_to_evict + 1) % self.all.index_limit().max(1);
        let key = self.all.at(self.next_to_evict).map(|(key, _)| key);
        let Some(subscription) = key.and_then(|key| self.subscription(key)) else { return 0 };
        if subscription.waits == Waits::Turn || subscription.ahead.messages.is_empty() {
            return 0;
        }
        subscription.read_end = 0;
        let ahead = mem::take(&mut subscription.ahead);
        self.ahead_bytes -= ahead.bytes;
        ahead.messages.len()
    }

    pub fn shrink(&mut self) {
        [&mut self.turns, &mut self.at_end, &mut self.readers].into_iter().for_each(VecDeque::shrink_to_fit);
    }
}

impl StreamQueue {
    /// What one consumer asks of the store at a time. It asks again when it has less than that left.
    fn read_bytes(&self, effects: &impl QueueEffects) -> usize {
        let behind = (self.consumers.subscribed - self.consumers.subscribed_at_end).max(1) as usize;
        (effects.read_ahead() / 2 / behind).clamp(READ_BYTES_MIN, READ_BYTES_MAX)
    }

    fn tail_start(&self) -> u64 {
        self.offsets.end - self.tail.messages.len() as u64
    }

    /// A consumer whose next message is only in the store counts by what it has not settled.
    pub(in crate::queue) fn lag(&self, from: usize) -> Lag {
        let waiting_since = |consumer: &Consumer| {
            let subscription = consumer.subscription.as_ref().filter(|it| it.waits != Waits::Messages)?;
            let in_tail = || {
                let next = consumer.place.next.max(subscription.read_end);
                self.tail.messages.get(next.checked_sub(self.tail_start())? as usize)
            };
            Some(subscription.ahead.messages.front().or_else(in_tail)?.arrived)
        };
        Lag::of_consumers(from..self.consumers.all.index_limit(), |index| match self.consumers.all.at(index) {
            Some((_, it)) => [waiting_since(it), it.place.unsettled.front().map(|(_, oldest)| oldest.delivered_at)],
            None => [None; 2],
        })
    }

    /// Gives the next consumer its turn, and returns what that cost in steps.
    pub(super) fn serve_next_consumer(&mut self, now: Time, effects: &mut impl QueueEffects) -> Option<usize> {
        let key = self.consumers.turns.pop_front().filter(|_| !self.is_stopped)?;
        let (tail_start, read_bytes, too_old) = (self.tail_start(), self.read_bytes(effects), self.age_limit(now));
        let Some(consumer) = self.consumers.all.get_mut(key) else { return Some(1) };
        let Consumer { recipient, place, deliveries, timeout, subscription: Some(subscription) } = consumer else {
            return Some(1);
        };
        let ConsumerOptions { prefetch, properties_max, uses_global_prefetch, .. } = subscription.options;
        let room = if prefetch == 0 { UNSETTLED_MAX } else { prefetch.into() }.saturating_sub(place.unsettled.len());
        subscription.waits = Waits::News;
        if room == 0 || subscription.credit <= 0 || subscription.waits_for_global_prefetch {
            return Some(1);
        }

        // Each delivery under a global prefetch has terms of its own.
        let room = if uses_global_prefetch { 1 } else { room.min(RUN_MAX) };
        let (number, had_ahead) = (DeliveryNumber::new(*deliveries + 1), subscription.ahead.bytes);
        let (mut run, mut looked_at, mut arrived) = (Run::default(), 0, now);
        let (mut has_prefetch_slot, mut too_large) = (false, None);
        place.next = place.next.max(self.offsets.start);
        subscription.waits = loop {
            if run.len() == room || looked_at == LOOKED_AT_MAX || subscription.credit <= 0 {
                break Waits::Turn;
            }
            let is_ahead = !subscription.ahead.messages.is_empty();
            let next = match subscription.ahead.messages.front() {
                Some(next) => next,
                None => {
                    place.next = place.next.max(subscription.read_end);
                    match place.next.checked_sub(tail_start) {
                        _ if place.next >= self.safe_end => break Waits::Messages,
                        Some(index) => &self.tail.messages[index as usize],
                        None => break Waits::News,
                    }
                }
            };
            let is_wanted = next.offset >= place.next
                && next.arrived >= too_old
                && (is_ahead || subscription.filter.as_ref().is_none_or(|it| it.takes(next.message.envelope())));
            if is_wanted {
                if let Err(len) = properties_max.check(&next.message, None) {
                    too_large = Some(len);
                    break Waits::News;
                }
                if uses_global_prefetch {
                    let slot = effects.take_prefetch_slot(recipient.channel, false);
                    if slot == PrefetchSlot::Full {
                        subscription.waits_for_global_prefetch = true;
                        effects.notify(*recipient, ConsumerEvent::WaitsForGlobalPrefetch);
                        break Waits::News;
                    }
                    has_prefetch_slot = slot == PrefetchSlot::Taken;
                }
                *deliveries += 1;
                place.deliver(*deliveries, next.offset, now);
                subscription.credit -= next.message.memory_bytes() as isize;
                arrived = arrived.min(next.arrived);
                run.push(next.message.clone());
            }
            place.next = place.next.max(next.offset + 1);
            looked_at += 1;
            if is_ahead {
                subscription.ahead.drop_first();
            }
        };

        let is_behind = place.next.max(subscription.read_end) < tail_start.min(self.safe_end);
        if is_behind && subscription.ahead.bytes < read_bytes && !mem::replace(&mut subscription.is_reading, true) {
            self.consumers.readers.push_back(key);
        }
        self.consumers.ahead_bytes -= had_ahead - subscription.ahead.bytes;
        match subscription.waits {
            Waits::Turn => self.consumers.turns.push_back(key),
            Waits::Messages => {
                subscription.ahead.messages.shrink_to_fit();
                self.consumers.at_end.push_back(key);
                self.consumers.subscribed_at_end += 1;
            }
            Waits::News => {}
        }
        self.names.advance(place, effects);
        let recipient = *recipient;
        if !run.is_empty() {
            if let Some(limit) = timeout.or(self.settings.consumer_timeout) {
                self.consumers.next_timeout_check = self.consumers.next_timeout_check.min(now + limit);
            }
            (self.consumers.unsettled, self.last_delivery) = (self.consumers.unsettled + run.len(), now);
            let delivery = Delivery { message: run, number, count: None, redelivered: false, has_prefetch_slot };
            effects.deliver(recipient, delivery, now - arrived);
        }
        if let Some(len) = too_large {
            effects.notify(recipient, ConsumerEvent::TooLarge(len));
            self.cancel(key);
        }
        Some(1 + looked_at / 4)
    }

    /// Returns whether a consumer was waiting to ask the store, and may.
    pub(super) fn ask_for_next_reader(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        if !self.consumers.has_readers() || now < self.next_read || !effects.may_read() {
            return false;
        }
        let key = self.consumers.readers.pop_front().expect("there is one");
        let (end, bytes) = (self.tail_start().min(self.safe_end), self.read_bytes(effects));
        let Some(Consumer { place, subscription: Some(subscription), .. }) = self.consumers.all.get_mut(key) else {
            return true;
        };
        let start = place.next.max(subscription.read_end);
        if start < end {
            effects.ask_stream(StreamQuery::Read { offsets: start..end, bytes, filter: subscription.filter.clone() });
            self.asked.push_back(Asker::Consumer(key));
        } else {
            self.consumers.update(key, |subscription| subscription.is_reading = false);
        }
        true
    }

    pub(super) fn on_read(&mut self, key: QueueConsumerKey, answer: StreamAnswer, now: Time) {
        let Some(Consumer { place, subscription: Some(subscription), .. }) = self.consumers.all.get_mut(key) else {
            return;
        };
        let start = place.next.max(subscription.read_end);
        match answer {
            // What was read before it has been dropped meanwhile.
            StreamAnswer::Read { looked_at, .. } if looked_at.start > start => {}
            StreamAnswer::Read { looked_at, messages } => {
                let before = subscription.ahead.bytes;
                messages.into_iter().filter(|it| it.offset >= start).for_each(|it| subscription.ahead.push(it));
                subscription.read_end = start.max(looked_at.end);
                self.consumers.ahead_bytes += subscription.ahead.bytes - before;
            }
            _ => self.next_read = now + READ_RETRY,
        }
        self.consumers.update(key, |subscription| subscription.is_reading = false);
    }

    /// Looks at one consumer's oldest delivery, if a check is due or under way. Returns whether it is.
    pub(super) fn check_next_timeout(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        let consumers = &mut self.consumers;
        let index = match consumers.next_to_check {
            Some(index) => index,
            None if consumers.next_timeout_check > now => return false,
            None => {
                // The check finds the next time anew, and deliveries that are made meanwhile add theirs.
                consumers.next_timeout_check = Time::NEVER;
                0
            }
        };
        consumers.next_to_check = Some(index + 1).filter(|next| *next < consumers.all.index_limit());
        if let Some((_, consumer)) = consumers.all.at(index)
            && let Some(limit) = consumer.timeout.or(self.settings.consumer_timeout)
            && let Some((_, oldest)) = consumer.place.unsettled.front()
        {
            match oldest.delivered_at + limit {
                deadline if deadline > now => consumers.next_timeout_check = consumers.next_timeout_check.min(deadline),
                _ => effects.notify(consumer.recipient, ConsumerEvent::TimedOut(limit)),
            }
        }
        true
    }
}
