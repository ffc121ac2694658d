//! A ready message goes to a consumer, or to a get.

use std::num::NonZeroU32;
use std::task::Poll;
use std::time::Duration;

use super::ClassicQueue;
use super::consumers::{Chosen, Consumer, Unacked};
use super::ready::{InMemory, Next};
use crate::catalog::QueueType;
use crate::ids::QueueConsumerKey;
use crate::message::{Entry, Message, Run};
use crate::queue::command::{ConsumerEvent, ConsumerOptions, Delivery, DeliveryNumber};
use crate::queue::effects::QueueEffects;
use crate::queue::paging;
use crate::queue::properties_max::{PropertiesMax, TooLarge};
use crate::queue::totals::MessageTotals;
use crate::time::Time;

/// Of every three messages that a quorum queue delivers, one is of normal priority, if there is one.
const HIGH_PRIORITY_RUN_MAX: u8 = 2;

/// What a get finds.
pub enum Fetched {
    /// With how long it had waited.
    Message(Delivery, Duration),
    Nothing,
    TooLarge(TooLarge),
}

/// For a delivery that needs no settling. The message has left the queue for good.
#[inline(always)]
fn give_away(entry: Entry, effects: &mut impl QueueEffects) -> Message {
    paging::forget(&entry, effects);
    entry.message.expect("the message is in memory")
}

/// For a delivery that stays with its consumer until that settles it. It gets the consumer's next number.
#[inline(always)]
fn lend(
    entry: Entry,
    to: &mut Consumer,
    totals: &mut MessageTotals,
    now: Time,
    effects: &mut impl QueueEffects,
) -> Message {
    let message = entry.loaded_message().clone();
    totals.add_entry(&entry);
    effects.lent(to.recipient, entry.seq, DeliveryNumber::MIN.saturating_add(to.deliveries));
    to.deliveries += 1;
    to.unacked.push(to.deliveries, Unacked { entry, delivered_at: now });
    message
}

impl ClassicQueue {
    /// Delivers the next ready message. False if there is none, or no consumer for it.
    #[inline]
    pub(super) fn deliver_next(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        if self.consumers.subscribed() == 0 || self.closing_consumers > 0 || self.is_stopped {
            return false;
        }
        let Some(next) = self.deliverable(now) else {
            // A message that nobody can take would only be evicted again, and then read again.
            if self.next_on_disk().is_some() && !self.requests.is_purge_waiting() && self.consumers.has_taker() {
                self.fetch(now, effects);
            }
            return false;
        };
        let Some(consumer) = self.consumers.choose(effects) else { return false };
        let entry = self.take(next, now, effects);
        self.deliver(consumer, entry, |_, _| None, now, effects);
        true
    }

    /// Delivers an entry. If the consumer would also be chosen for those that `next` gives, they join it in one run.
    /// They must have come with it in one publish, and fit the limit that `next` is given.
    #[inline(always)]
    pub(super) fn deliver<E: QueueEffects>(
        &mut self,
        chosen: Chosen,
        mut entry: Entry,
        mut next: impl FnMut(PropertiesMax, &mut E) -> Option<Entry>,
        now: Time,
        effects: &mut E,
    ) {
        let mut count = self.delivery_count(&entry);
        let consumer = self.consumers.all.get_mut(chosen.key).expect("it has just been chosen");
        let subscription = consumer.subscription.as_mut().expect("only a subscribed consumer is chosen");
        let recipient = subscription.recipient;
        if !subscription.options.properties_max.surely_fits(entry.loaded_message()) {
            match subscription.options.properties_max.check(entry.loaded_message(), count) {
                Ok(fitting) => count = fitting,
                Err(too_large) => {
                    // The consumer's channel closes on this, which also ends its global prefetch.
                    effects.notify(recipient, ConsumerEvent::TooLarge(too_large));
                    self.cancel(chosen.key, now);
                    return self.reinsert(entry);
                }
            }
        }
        let ConsumerOptions { no_ack, prefetch, properties_max, .. } = subscription.options;
        let (waited, redelivered, credit) = (now - entry.enqueued, entry.redelivered, subscription.credit);
        let number = DeliveryNumber::new(consumer.deliveries + 1).filter(|_| !no_ack);
        let mut room = match chosen.is_alone {
            false => 1,
            true if no_ack || prefetch == 0 => usize::MAX,
            true => usize::from(prefetch) - consumer.unacked.len(),
        };
        let (mut messages, mut bytes) = (Run::default(), 0);
        loop {
            (bytes, room) = (bytes + entry.loaded_message().memory_bytes(), room - 1);
            messages.push(if no_ack {
                give_away(entry, effects)
            } else {
                lend(entry, consumer, &mut self.unacked, now, effects)
            });
            if room == 0 || bytes as isize >= credit {
                break;
            }
            let Some(following) = next(properties_max, effects) else { break };
            entry = following;
        }
        consumer.subscription.iter_mut().for_each(|subscription| subscription.credit -= bytes as isize);
        if !no_ack {
            if let Some(limit) = consumer.timeout.or(self.message_settings.consumer_timeout) {
                self.next_timeout_check = self.next_timeout_check.min(now + limit);
            }
            self.unacked_bytes += bytes;
            self.last_delivery = now;
        }
        let has_prefetch_slot = chosen.has_prefetch_slot;
        effects.deliver(
            recipient,
            Delivery { message: messages, number, count, redelivered, has_prefetch_slot },
            waited,
        );
    }

    /// Takes the next message for a get. Pending while it is being read from disk, or must first expire or be dropped.
    pub(super) fn get(
        &mut self,
        consumer: Option<QueueConsumerKey>,
        properties_max: PropertiesMax,
        now: Time,
        effects: &mut impl QueueEffects,
    ) -> Poll<Fetched> {
        self.last_used = now;
        // The consumer's channel may have closed while the request waited.
        if self.ready.is_empty() || consumer.is_some_and(|key| self.consumers.all.get(key).is_none()) {
            return Poll::Ready(Fetched::Nothing);
        }
        let Some(next) = self.deliverable(now) else {
            self.fetch(now, effects);
            return Poll::Pending;
        };
        let entry = self.take(next, now, effects);
        let count = match properties_max.check(entry.loaded_message(), self.delivery_count(&entry)) {
            Ok(count) => count,
            Err(too_large) => {
                self.reinsert(entry);
                return Poll::Ready(Fetched::TooLarge(too_large));
            }
        };
        let (waited, redelivered) = (now - entry.enqueued, entry.redelivered);
        let fetched = |message, number| {
            Poll::Ready(Fetched::Message(
                Delivery { message, number, count, redelivered, has_prefetch_slot: false },
                waited,
            ))
        };
        let Some(consumer) = consumer.and_then(|key| self.consumers.all.get_mut(key)) else {
            return fetched(give_away(entry, effects), None);
        };
        if let Some(limit) = self.message_settings.consumer_timeout {
            self.next_timeout_check = self.next_timeout_check.min(now + limit);
        }
        self.unacked_bytes += entry.loaded_message().memory_bytes();
        fetched(lend(entry, consumer, &mut self.unacked, now, effects), DeliveryNumber::new(consumer.deliveries))
    }

    /// The value for `x-delivery-count`. Only a queue that counts deliveries sets it, and not on the first.
    #[inline]
    fn delivery_count(&self, entry: &Entry) -> Option<NonZeroU32> {
        let is_counted = || self.settings.kind == QueueType::Quorum || self.settings.delivery_limit.is_some();
        NonZeroU32::new(entry.returns).filter(|_| is_counted())
    }

    /// The message whose turn it is, in memory or not.
    #[inline]
    pub(super) fn next(&self) -> Option<Next> {
        let mut heads = self.ready.heads();
        let highest = heads.next()?;
        Some(if self.high_priority_run >= HIGH_PRIORITY_RUN_MAX { heads.next().unwrap_or(highest) } else { highest })
    }

    /// The message whose turn it is, if it is in memory and is not about to expire, be dropped or be overtaken by a retry.
    #[inline]
    fn deliverable(&self, now: Time) -> Option<Next> {
        let next = self.next().filter(|next| next.in_memory == InMemory::All && next.expires > now)?;
        (!self.must_drop_head() && !self.delayed.waits_for_page(now)).then_some(next)
    }

    /// Whether all that keeps a consumer from its next message is that this is on disk.
    pub fn is_reading_for(&self, consumer: QueueConsumerKey) -> bool {
        self.next_on_disk().is_some() && self.consumers.all.get(consumer).is_some_and(Consumer::can_take)
    }

    pub(super) fn next_on_disk(&self) -> Option<Next> {
        self.next().filter(|next| next.in_memory != InMemory::All)
    }

    /// Asks the disk for the message whose turn it is, because somebody waits.
    fn fetch(&mut self, now: Time, effects: &mut impl QueueEffects) {
        let Some(next) = self.next_on_disk() else { return };
        // One that is dying is loaded in the course of that, unless retries fill the memory, as on a full disk. Consumers
        // must get past it even then.
        let is_dying = next.expires <= now || self.must_drop_head();
        if !is_dying || (next.in_memory == InMemory::Nothing && self.outgoing.is_full_of_retries()) {
            self.ready.fetch(next, self.expiry.is_scattered, effects);
        }
    }

    #[inline]
    fn take(&mut self, next: Next, now: Time, effects: &mut impl QueueEffects) -> Entry {
        let entry = self.ready.remove(next.place);
        self.last_delivery = now;
        if self.message_settings.kind == QueueType::Quorum {
            self.high_priority_run = if entry.level > 0 { self.high_priority_run.saturating_add(1) } else { 0 };
        }
        if self.ready.count_taken() && !self.requests.is_purge_waiting() {
            self.ready.look_ahead(entry.level, self.expiry.is_scattered, effects);
        }
        entry
    }
}
