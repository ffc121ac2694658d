//! Messages join the queue, or are refused. If a consumer is waiting, a message goes straight on to it.

use std::time::Duration;

use super::ClassicQueue;
use crate::catalog::Overflow;
use crate::message::{DeathReason, Entry, Expiration, Fingerprint, Message, PublishOptions};
use crate::queue::command::{EnqueueResult, Origin, Publish};
use crate::queue::deduplication;
use crate::queue::effects::QueueEffects;
use crate::time::Time;

/// What the entries of one run have in common.
#[derive(Clone, Copy)]
pub(super) struct EntryTerms {
    expires: Time,
    level: u8,
    durable: bool,
}

#[inline(always)]
pub(super) fn new_entry(message: Message, terms: EntryTerms, next_seq: &mut u64, now: Time) -> Entry {
    let EntryTerms { expires, level, durable } = terms;
    *next_seq += 1;
    Entry {
        body_len: message.body().len() as u32,
        message: Some(message),
        seq: *next_seq - 1,
        enqueued: now,
        expires,
        due: Time::EARLIEST,
        returns: 0,
        level,
        redelivered: false,
        death: None,
        durable,
        is_tracked: durable,
    }
}

/// This comes before the delivery, since one without an acknowledgement removes the entry from the store again.
#[inline(always)]
fn store(entry: &Entry, effects: &mut impl QueueEffects) {
    if entry.durable {
        effects.append(entry);
    }
}

#[inline]
fn accept(origin: Origin, terms: EntryTerms, effects: &mut impl QueueEffects) {
    if terms.durable { effects.enqueued_when_stored(origin) } else { effects.enqueued(origin, EnqueueResult::Accepted) }
}

impl ClassicQueue {
    /// See [`Queue::publish`](crate::queue::Queue::publish).
    #[inline]
    pub(in crate::queue) fn publish(&mut self, publish: &mut Publish, now: Time, effects: &mut impl QueueEffects) {
        if self.requests.is_deleting() {
            return self.requests.hold_publish(publish, self.replicated.is_some(), effects);
        }
        if deduplication::applies(self.message_settings.has_deduplication_window, publish.options) {
            return self.publish_unless_duplicate(publish, now, effects);
        }
        self.enqueue(publish, None, now, effects);
    }

    #[inline(never)]
    fn publish_unless_duplicate(&mut self, publish: &mut Publish, now: Time, effects: &mut impl QueueEffects) {
        if let Some((mut first, id)) = deduplication::check_first(publish, effects) {
            self.enqueue(&mut first, id, now, effects);
        }
    }

    /// Only a run of one has an `id`.
    #[inline(always)]
    fn enqueue(&mut self, publish: &mut Publish, id: Option<Fingerprint>, now: Time, effects: &mut impl QueueEffects) {
        let (terms, is_immediate) = (self.entry_terms(publish.options, now), publish.options.immediate);
        let may_refuse = self.message_settings.may_refuse;
        let may_deliver = self.is_consistent() && !self.is_stopped && !self.delayed.waits_for_page(now);
        let count = publish.messages.len();
        let refusal = loop {
            let Some(message) = publish.messages.next() else { return accept(publish.origin, terms, effects) };
            let entry = new_entry(message, terms, &mut self.next_seq, now);
            if may_refuse && self.has_no_room_for(&entry) {
                self.refuse(entry, publish.origin, now, effects);
                break Some(EnqueueResult::QueueFull);
            }
            let consumer = if may_deliver && self.ready.is_empty() { self.consumers.choose(effects) } else { None };
            if is_immediate && consumer.is_none() {
                break Some(EnqueueResult::NoTarget);
            }
            if self.expiry.is_in_use {
                self.note_deadline(terms.expires);
            }
            store(&entry, effects);
            if let Some(id) = id {
                effects.take_id(id, entry.durable);
            }
            let Some(consumer) = consumer else {
                self.ready.push(entry, self.expiry.is_scattered);
                if terms.expires <= now || self.must_drop_head() {
                    break None;
                }
                continue;
            };
            let mut next_seq = self.next_seq;
            self.deliver(
                consumer,
                entry,
                #[inline(always)]
                |properties_max, effects| {
                    let message =
                        publish.messages.next_if(|message| !may_refuse && properties_max.surely_fits(message))?;
                    let entry = new_entry(message, terms, &mut next_seq, now);
                    store(&entry, effects);
                    Some(entry)
                },
                now,
                effects,
            );
            self.next_seq = next_seq;
        };
        if let accepted @ 1.. = count - publish.messages.len() - usize::from(refusal.is_some()) {
            accept(publish.origin.take_first(accepted), terms, effects);
        }
        refusal.into_iter().for_each(|result| effects.enqueued(publish.origin.take_first(1), result));
    }

    fn note_deadline(&mut self, expires: Time) {
        if self.ready.totals().count + self.unacked.count + self.delayed.totals().count == 0 {
            (self.expiry.latest, self.expiry.is_scattered) = (Time::EARLIEST, false);
        }
        self.expiry.is_scattered |= expires < self.expiry.latest;
        self.expiry.latest = self.expiry.latest.max(expires);
    }

    #[inline]
    pub(super) fn entry_terms(&mut self, options: PublishOptions, now: Time) -> EntryTerms {
        let is_expiring = options.expiration.is_some() || self.message_settings.has_message_ttl;
        EntryTerms {
            expires: if is_expiring { self.deadline(options.expiration, now) } else { Time::NEVER },
            level: self.message_settings.level(options.priority),
            durable: self.is_durable && (options.persistent || self.stores_transient),
        }
    }

    /// As on RabbitMQ, the deadline is fixed when a message arrives, and a later policy does not move it.
    fn deadline(&mut self, expiration: Option<Expiration>, now: Time) -> Time {
        self.expiry.is_in_use = true;
        let after = |lifetime: Option<Duration>| lifetime.map_or(Time::NEVER, |lifetime| now + lifetime);
        after(expiration.map(Expiration::duration)).min(after(self.settings.message_ttl))
    }

    fn has_no_room_for(&self, entry: &Entry) -> bool {
        let held = self.ready.totals() + self.outgoing.retry_totals();
        self.settings.is_exceeded(held.count + 1, held.body_bytes + u64::from(entry.body_len))
    }

    #[cold]
    fn refuse(&mut self, entry: Entry, origin: Origin, now: Time, effects: &mut impl QueueEffects) {
        if self.settings.overflow != Overflow::RejectPublishDlx {
            return effects.turned_away(entry.loaded_message(), origin);
        }
        // A replicated queue can only move to disk what it has stored, and a dead letter may have to wait there.
        let is_stored = self.replicated.is_some() && self.settings.dead_letter.is_some();
        let death = is_stored.then_some(DeathReason::Overflowed);
        let entry = Entry { durable: is_stored, is_tracked: is_stored, death, ..entry };
        store(&entry, effects);
        self.dead_letter(entry, DeathReason::Overflowed, now, effects);
    }
}
