//! Which of a queue's messages leave memory, and what is done with those that come back.

use super::ClassicQueue;
use super::ready::{Place, SpillRequest};
use crate::message::{Entry, Message};
use crate::queue::depth::QueueMemory;
use crate::queue::effects::{DiskAnswer, QueueEffects, Reader};
use crate::queue::paging::{self, KEPT_BYTES_MIN, MEMORY_MAX, PAGE_BYTES};
use crate::time::Time;

/// Ready messages spill once they are this far over what they may take, so that pages are not tiny.
const SPILL_SLACK: usize = 256 << 10;
const LAZY_SPILL_SLACK: usize = 64 << 10;
/// What a lazy queue with consumers keeps. What they are about to take is not worth a trip to the disk.
const LAZY_MEMORY_MAX: usize = 4 << 20;

impl ClassicQueue {
    #[inline]
    pub fn memory_bytes(&self) -> usize {
        self.ready.memory_bytes() + self.unacked_bytes + self.delayed.memory_bytes() + self.outgoing.memory_bytes()
    }

    pub(super) fn memory(&self) -> QueueMemory {
        let pages = self.ready.page_count() + self.delayed.page_count() + self.outgoing.page_count();
        QueueMemory {
            ready: self.ready.memory_bytes() as u64,
            unacked: self.unacked_bytes as u64 + self.unacked.count * Entry::BYTES as u64,
            delayed: self.delayed.memory_bytes() as u64,
            dead_letters: self.outgoing.memory_bytes() as u64,
            pages: (PAGE_BYTES * pages) as u64,
        }
    }

    pub(in crate::queue) fn last_delivery(&self) -> Time {
        self.last_delivery
    }

    /// The next ready entry stays in memory while somebody may be waiting for it. It could otherwise leave again each
    /// time between being loaded and getting its message.
    fn kept_entry(&self) -> Option<Place> {
        self.next().map(|next| next.place).filter(|_| self.consumers.subscribed() > 0 || !self.requests.is_empty())
    }

    fn spill_request(&self, kept: usize, now: Time) -> SpillRequest {
        SpillRequest {
            excess: self.ready.memory_bytes().saturating_sub(kept),
            keep: self.kept_entry(),
            is_scattered: self.expiry.is_scattered,
            is_consumed: now < self.last_delivery + paging::SOON && self.ready.memory_bytes() <= MEMORY_MAX,
            is_total: false,
        }
    }

    fn spill_ready(&mut self, kept: usize, now: Time, effects: &mut impl QueueEffects) -> usize {
        self.ready.spill(self.spill_request(kept, now), now, effects)
    }

    /// Spills what is over the queue's own limits, or merges pages. Returns how many entries it worked on.
    #[inline]
    pub(super) fn limit_memory(&mut self, now: Time, effects: &mut impl QueueEffects) -> usize {
        let may_be_over = self.memory_bytes() - self.unacked_bytes > LAZY_SPILL_SLACK;
        if may_be_over || self.ready.is_merging() { self.spill_if_over_max(now, effects) } else { 0 }
    }

    fn spill_if_over_max(&mut self, now: Time, effects: &mut impl QueueEffects) -> usize {
        if !effects.may_spill() {
            return 0;
        }
        let (kept, slack) = match self.settings.lazy {
            false => (MEMORY_MAX, SPILL_SLACK),
            true if self.consumers.subscribed() > 0 || now < self.last_delivery + paging::SOON => {
                (LAZY_MEMORY_MAX, SPILL_SLACK)
            }
            true => (0, LAZY_SPILL_SLACK),
        };
        // A lone message is the next to go, however large it is. So is one that has just been read for a get.
        let must_stay = (self.ready_count() == 1 && kept > 0) || !self.requests.is_empty();
        let mut count = self.ready.continue_merge(self.kept_entry(), self.next_seq, effects);
        if count == 0 && self.ready.memory_bytes() > kept + slack && !must_stay {
            count = self.spill_ready(kept, now, effects);
        }
        if count == 0 && self.delayed.memory_bytes() > MEMORY_MAX {
            count = self.delayed.spill(now, effects);
        }
        if count == 0 && self.outgoing.is_over_max() {
            count = self.outgoing.spill(now, effects);
        }
        count
    }

    /// What is needed last goes first. The messages that are next for a consumer go last, since only they would have to
    /// be read again at once. Unacked ones are seldom needed again at all.
    pub(in crate::queue) fn give_back(&mut self, kept: usize, now: Time, effects: &mut impl QueueEffects) -> usize {
        let ready_kept = kept.saturating_sub(self.memory_bytes() - self.ready.memory_bytes());
        let mut count = self.delayed.spill(now, effects);
        if count == 0 && self.ready.memory_bytes() > 4 * effects.read_ahead() {
            count = self.spill_ready(ready_kept.max(2 * effects.read_ahead()), now, effects);
        }
        if count == 0 {
            count = self.outgoing.spill(now, effects);
        }
        // What a repair holds cannot be evicted, and looking for it among the consumers would never end.
        let held = self.held_entries().iter().filter_map(|entry| entry.message.as_ref());
        if count == 0 && self.unacked_bytes > held.map(Message::memory_bytes).sum() {
            let (looked_at, bytes) = self.consumers.evict_unacked(effects);
            self.unacked_bytes -= bytes;
            count = looked_at;
        }
        if count == 0 {
            let request = SpillRequest { is_total: kept <= KEPT_BYTES_MIN, ..self.spill_request(ready_kept, now) };
            count = self.ready.spill(request, now, effects);
        }
        count
    }

    pub(in crate::queue) fn shrink(&mut self) {
        self.ready.shrink();
        self.consumers.all.iter_mut().for_each(|(_, consumer)| consumer.unacked.shrink());
        self.settlements.shrink_to_fit();
        self.requests.shrink();
    }

    pub(in crate::queue) fn on_disk_answer(&mut self, answer: DiskAnswer, now: Time, effects: &mut impl QueueEffects) {
        match answer {
            DiskAnswer::Page(first_seq, mut entries) => {
                self.ready.on_page(first_seq, &mut entries, self.expiry.is_scattered);
                self.delayed.on_page(first_seq, &mut entries);
                self.outgoing.on_page(first_seq, &mut entries);
                self.take_from_page(first_seq);
                // What nobody has taken was purged before the disk refused it.
                entries.iter().for_each(|entry| paging::forget(entry, effects));
            }
            DiskAnswer::Messages(Reader::Ready, messages) => self.ready.on_messages(Some(messages), effects),
            DiskAnswer::Messages(reader, messages) => self.outgoing.on_messages(reader, Some(messages), effects),
            DiskAnswer::LoadFailed(first_seq) => {
                self.ready.end_load(first_seq);
                self.delayed.on_load_failed(first_seq);
                if self.outgoing.on_load_failed(first_seq) {
                    self.stop_deferring_delete(effects);
                }
                self.refuse_waiting_get(now, effects);
            }
            DiskAnswer::Stream(_) => unreachable!("only a stream asks that"),
            DiskAnswer::ReadFailed(Reader::Ready) => {
                self.ready.on_messages(None, effects);
                self.refuse_waiting_get(now, effects);
            }
            DiskAnswer::ReadFailed(reader) => {
                self.outgoing.on_messages(reader, None, effects);
                if reader == Reader::UnsentDeadLetters {
                    self.stop_deferring_delete(effects);
                }
                self.refuse_waiting_get(now, effects);
            }
        }
        // A purge gets in before the next request to the disk, or there might always be one.
        if self.requests.is_purge_waiting() {
            self.serve_request(now, effects);
        }
    }
}
