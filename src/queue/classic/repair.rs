//! Takes chosen messages out of the queue for an operator's repair, from any depth.
//!
//! They are *held* until the repair knows what has become of each, and count as unacknowledged meanwhile. The store
//! hears only of their removal. So one that is put back is exactly as it was, and so are all after a crash.

use std::task::Poll;

use super::ClassicQueue;
use super::ready::Place;
use crate::message::{Entry, Message};
use crate::queue::effects::QueueEffects;
use crate::queue::paging::{self, MEMORY_MAX};
use crate::queue::survey::{self, Located, MessageState};
use crate::time::Time;

/// How many pages are being loaded for it at a time.
const LOADS_MAX: usize = 8;

#[derive(Debug)]
pub(super) struct Taking {
    state: MessageState,
    /// Those that have not been found yet.
    wanted: Vec<Located>,
    /// The names of the pages that may have them. No later page can, since each is caught when it enters memory.
    pages: Vec<u64>,
    held: Vec<Entry>,
}

/// The disk takes no pages, so the entries that share a page with a wanted one would pile up in memory.
#[derive(Debug)]
pub struct CannotSpill;

impl ClassicQueue {
    /// Begins to take ready or delayed messages, which are in their order. False if it is busy with something else.
    pub fn begin_taking(&mut self, state: MessageState, wanted: Vec<Located>, now: Time) -> bool {
        if self.taking.is_some() || self.requests.is_deleting() {
            return false;
        }
        self.last_used = now;
        let pages = survey::covering(self.pages(state), &wanted).iter().map(|page| page.first_seq).collect();
        self.taking = Some(Box::new(Taking { state, wanted, pages, held: Vec::new() }));
        self.hold_wanted();
        true
    }

    /// Asks for the pages that it needs. When there are none left, it has the sequence numbers of all that it holds. The
    /// other messages have left meanwhile.
    pub fn continue_taking(&mut self, effects: &mut impl QueueEffects) -> Poll<Result<Vec<u64>, CannotSpill>> {
        let Some(taking) = &self.taking else { return Poll::Ready(Ok(Vec::new())) };
        let mut pages = survey::covering(self.pages(taking.state), &taking.wanted);
        pages.retain(|page| taking.pages.contains(&page.first_seq));
        if pages.is_empty() {
            return Poll::Ready(Ok(taking.held.iter().map(|entry| entry.seq).collect()));
        }
        if !effects.may_spill() && self.memory_bytes() > MEMORY_MAX {
            return Poll::Ready(Err(CannotSpill));
        }
        if !self.requests.is_purge_waiting() {
            for page in pages.iter().take(LOADS_MAX) {
                match page.due {
                    Some(_) => self.delayed.load_once(page, effects),
                    None => self.ready.load_once(page, effects),
                }
            }
        }
        Poll::Pending
    }

    /// They count as unacknowledged, though no consumer has them.
    pub(super) fn held_entries(&self) -> &[Entry] {
        self.taking.as_ref().map_or(&[], |taking| &taking.held)
    }

    /// It must follow each page's arrival, or its entries could be spilled again before they are taken.
    pub(super) fn take_from_page(&mut self, first_seq: u64) {
        if let Some(taking) = &mut self.taking {
            taking.pages.retain(|name| *name != first_seq);
            self.hold_wanted();
        }
    }

    fn hold_wanted(&mut self) {
        let Some(Taking { state, wanted, held, .. }) = self.taking.as_deref_mut() else { return };
        wanted.retain(|Located { position, seq, .. }| {
            let found = match state {
                MessageState::Ready => self.ready.remove_if_in_memory(Place::at(*position)),
                MessageState::Delayed => self.delayed.remove((Time(position.0), *seq)),
                MessageState::Unacked => None,
            };
            let Some(entry) = found else { return true };
            self.unacked.add_entry(&entry);
            self.unacked_bytes += entry.message.as_ref().map_or(0, Message::memory_bytes);
            held.push(entry);
            false
        });
    }

    /// Removes the held messages that have these sequence numbers, which are sorted, and puts the others back.
    pub fn end_taking(&mut self, removed: &[u64], effects: &mut impl QueueEffects) {
        let Some(taking) = self.taking.take() else { return };
        for entry in taking.held {
            self.unacked.subtract_entry(&entry);
            self.unacked_bytes -= entry.message.as_ref().map_or(0, Message::memory_bytes);
            if removed.binary_search(&entry.seq).is_ok() {
                paging::forget(&entry, effects);
            } else if taking.state == MessageState::Delayed {
                self.delay(entry);
            } else {
                self.reinsert(entry);
            }
        }
    }
}
