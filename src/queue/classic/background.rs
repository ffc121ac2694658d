//! What a queue does a step at a time: settle, expire, trim, deliver and free.

use super::ready::{InMemory, Next};
use super::{ClassicQueue, Purged};
use crate::message::DeathReason;
use crate::queue::command::{ConsumerEvent, Settlement};
use crate::queue::effects::QueueEffects;
use crate::time::Time;

/// How many pages of a purge may be on their way out. Each brings a list of its entries into memory.
const DROPS_MAX: usize = if cfg!(test) { 2 } else { 32 };

impl ClassicQueue {
    #[inline]
    pub(in crate::queue) fn work(&mut self, now: Time, steps: &mut usize, effects: &mut impl QueueEffects) -> bool {
        while *steps > 0 {
            // Delivery comes after the others. It would otherwise overtake a message that is being requeued, or hand
            // out one that is about to expire or be dropped.
            let has_stepped = self.settle_next(now, effects)
                || self.send_dead_letter(now, effects)
                || (self.expiry.is_in_use && (self.release_next(now, effects) || self.expire_next(now, effects)))
                || (!self.ready.is_empty() && (self.drop_head(now, effects) || self.deliver_next(now, effects)))
                || self.discard_next(effects)
                || self.check_next_timeout(now, effects);
            if has_stepped {
                *steps -= 1;
                continue;
            }
            match self.limit_memory(now, effects) {
                0 => return false,
                spilled => *steps = steps.saturating_sub(1 + spilled / 4),
            }
        }
        true
    }

    #[inline]
    pub(in crate::queue) fn memory_if_idle(&self) -> Option<usize> {
        let has_no_messages = self.ready.is_empty() && self.delayed.totals().count == 0 && self.outgoing.is_unused();
        let has_no_work = self.settlements.is_empty() && self.purged.is_empty() && self.requests.is_empty();
        let has_no_deadline =
            self.next_timeout_check == Time::NEVER && self.next_to_check.is_none() && self.unused_at() == Time::NEVER;
        (has_no_messages && has_no_work && has_no_deadline).then_some(self.unacked_bytes)
    }

    #[inline]
    pub(in crate::queue) fn next_deadline(&self, now: Time, may_read: bool) -> Time {
        let deadline = self.next_timeout_check.min(self.unused_at()).min(self.outgoing.next_deadline());
        if !self.expiry.is_in_use {
            return deadline;
        }
        let expiry =
            self.ready.next_to_expire(may_read && self.may_load_to_kill()).map_or(Time::NEVER, |it| it.expires);
        let load =
            if may_read && !self.requests.is_purge_waiting() { self.delayed.next_load(now) } else { Time::NEVER };
        deadline.min(expiry).min(self.delayed.next_due()).min(load)
    }

    #[inline]
    fn send_dead_letter(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        !self.outgoing.is_unused() && (self.outgoing.send_next(now, effects) || self.delete_if_all_sent(effects))
    }

    /// Ends the wait of a retry, or asks for the page of the next ones.
    fn release_next(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        let Some(mut entry) = self.delayed.pop_due(now) else {
            return !self.requests.is_purge_waiting() && self.delayed.load_next(now, effects);
        };
        if let Some(reason) = entry.death {
            self.dead_letter(entry, reason, now, effects);
        } else {
            entry.due = Time::EARLIEST;
            self.reinsert(entry);
        }
        true
    }

    fn expire_next(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        let Some(next) = self.ready.next_to_expire(self.may_load_to_kill()).filter(|next| next.expires <= now) else {
            return false;
        };
        // While a page must wait for its turn at the disk, what is in memory goes on expiring.
        self.kill(next, DeathReason::Expired, now, effects) || {
            let in_memory = self.ready.next_to_expire(false).filter(|next| next.expires <= now);
            in_memory.is_some_and(|next| self.kill(next, DeathReason::Expired, now, effects))
        }
    }

    #[inline]
    pub(super) fn must_drop_head(&self) -> bool {
        let ready = self.ready.totals();
        self.message_settings.may_drop_head && self.settings.is_exceeded(ready.count, ready.body_bytes)
    }

    #[inline]
    fn drop_head(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        if !self.must_drop_head() || self.delayed.waits_for_page(now) {
            return false;
        }
        let head = self.ready.heads().next();
        head.is_some_and(|head| self.kill(head, DeathReason::Overflowed, now, effects))
    }

    /// Whether a page may be read merely to expire or drop its messages. While dead letters are not getting through,
    /// that would only move a backlog from the disk into memory.
    fn may_load_to_kill(&self) -> bool {
        !self.ready.is_loading() && !self.is_stopped && self.outgoing.has_room() && !self.requests.is_purge_waiting()
    }

    /// Makes a dead letter of a ready message, or asks for its page. False if neither can be done now.
    fn kill(&mut self, next: Next, reason: DeathReason, now: Time, effects: &mut impl QueueEffects) -> bool {
        if next.in_memory != InMemory::Nothing {
            let entry = self.ready.remove(next.place);
            // The next leader would find by itself that it has expired, but not that it was once over the limit.
            if reason == DeathReason::Overflowed && self.replicated.is_some() {
                self.reject(entry, reason, now, effects);
            } else {
                self.dead_letter(entry, reason, now, effects);
            }
        } else if self.may_load_to_kill() && effects.may_read() {
            self.ready.load(next.place, self.settings.dead_letter.is_some() && !self.expiry.is_scattered, effects);
            self.ready.note_expiring_load(now);
        } else {
            return false;
        }
        true
    }

    /// Frees one thing that a purge has taken out. False if there is none.
    #[inline]
    fn discard_next(&mut self, effects: &mut impl QueueEffects) -> bool {
        let Some(Purged { ready, delayed, retries }) = self.purged.last_mut() else { return false };
        if effects.pages_being_dropped() >= DROPS_MAX {
            return false;
        }
        if !delayed.discard_one(effects) && !ready.discard_one(effects) && !retries.discard_one(effects) {
            // The purge is answered when this list is empty, and all its entries must have been removed by then.
            if effects.pages_being_dropped() > 0 {
                return false;
            }
            self.purged.pop();
        }
        true
    }

    /// Looks at one consumer's oldest delivery, if a check is due or under way. Returns whether it is.
    #[inline]
    fn check_next_timeout(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        let index = match self.next_to_check {
            Some(index) => index,
            None if self.next_timeout_check > now => return false,
            None => {
                // The check finds the next time anew, and deliveries that are made meanwhile add theirs.
                self.next_timeout_check = Time::NEVER;
                0
            }
        };
        self.next_to_check = Some(index + 1).filter(|next| (*next as usize) < self.consumers.all.index_limit());
        self.check_timeout(index as usize, now, effects);
        true
    }

    fn check_timeout(&mut self, index: usize, now: Time, effects: &mut impl QueueEffects) {
        let Some((_, consumer)) = self.consumers.all.at(index) else { return };
        let Some(limit) = consumer.timeout.or(self.settings.consumer_timeout) else { return };
        match consumer.unacked.front().map(|(_, oldest)| oldest.delivered_at + limit) {
            Some(deadline) if deadline > now => self.next_timeout_check = self.next_timeout_check.min(deadline),
            Some(_) => consumer.recipient.into_iter().for_each(|to| effects.notify(to, ConsumerEvent::TimedOut(limit))),
            None => {}
        }
    }

    /// Whether it has dead letters to send, or settlements that could make some.
    pub(in crate::queue) fn has_dead_letters_to_send(&self) -> bool {
        self.settings.dead_letter.is_some() && (self.outgoing.unsent_count() > 0 || !self.settlements.is_empty())
    }

    /// All the work that is left once the queue has been deleted. Returns whether there may be more to do at once.
    pub(in crate::queue) fn send_last_dead_letters(
        &mut self,
        now: Time,
        steps: &mut usize,
        effects: &mut impl QueueEffects,
    ) -> bool {
        while *steps > 0 {
            if !self.settle_next(now, effects) && !self.outgoing.send_next(now, effects) {
                return false;
            }
            *steps -= 1;
        }
        true
    }

    pub(in crate::queue) fn free_some(&mut self, steps: &mut usize, effects: &mut impl QueueEffects) -> bool {
        while *steps > 0 {
            *steps -= 1;
            if self.discard_next(effects) || self.outgoing.free_one(effects) {
                continue;
            }
            if !self.ready.is_empty() || self.delayed.totals().count > 0 {
                self.take_all();
            } else if let Some(&(key, _)) = self.settlements.front() {
                if self.consumers.all.get_mut(key).and_then(|consumer| consumer.unacked.pop_front()).is_none() {
                    self.consumers.all.remove(key);
                    self.settlements.pop_front();
                }
            } else if self.consumers.all.is_empty() {
                return false;
            } else {
                // The list of settlements serves as the list of consumers that have yet to be emptied.
                let close = Settlement::Close { last_seen: None };
                self.settlements.extend(self.consumers.all.iter().map(|(key, _)| (key, close)));
            }
        }
        true
    }
}
