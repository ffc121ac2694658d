//! Brings ready messages back from the disk, shortly before consumers get to them.

use std::mem;

use super::{InMemory, Next, Place, Ready};
use crate::message::{Entry, Page};
use crate::queue::effects::{Messages, QueueEffects, Reader};
use crate::queue::paging;

/// Bounds the work of one look ahead, and of taking in what it asked for.
const LOOK_AHEAD_MAX: usize = if cfg!(test) { 8 } else { 1536 };

#[derive(Debug, Default)]
pub struct Reading {
    /// The pages that have been asked for. Only a merge and a repair ask for more than one.
    pages: Vec<Place>,
    /// The entries whose messages have been asked for.
    entries: Vec<Place>,
    /// The next look ahead comes when half of what the last one saw has been taken.
    takes_until_look: usize,
}

impl Reading {
    pub fn shrink(&mut self) {
        self.pages.shrink_to_fit();
    }
}

impl Ready {
    pub fn is_loading(&self) -> bool {
        !self.reading.pages.is_empty()
    }

    pub fn waits_for_disk(&self) -> bool {
        self.is_loading() || !self.reading.entries.is_empty()
    }

    /// Asks for a page. Its messages come with it if they are `wanted`, and fit in what the queue may read ahead.
    pub fn load(&mut self, place: Place, wanted: bool, effects: &mut impl QueueEffects) {
        let page = self.page(place).expect("the page is on disk");
        effects.load(page, wanted && page.body_bytes <= effects.read_ahead() as u64);
        self.reading.pages.push(place);
    }

    /// Asks for a page without its messages, unless it is on its way.
    pub fn load_once(&mut self, page: &Page, effects: &mut impl QueueEffects) {
        if !self.reading.pages.contains(&Place::of_page(page)) {
            self.load(Place::of_page(page), false, effects);
        }
    }

    /// Asks for the next message, which a consumer is waiting for, unless it is on its way.
    #[cold]
    pub fn fetch(&mut self, next: Next, is_scattered: bool, effects: &mut impl QueueEffects) {
        let must_wait =
            if next.in_memory == InMemory::Entry { !self.reading.entries.is_empty() } else { self.is_loading() };
        if !must_wait {
            self.look_ahead(next.place.level, is_scattered, effects);
        }
    }

    /// A message of this level has been taken. Returns whether it is time for [`Ready::look_ahead`].
    #[inline]
    pub fn count_taken(&mut self) -> bool {
        self.reading.takes_until_look = self.reading.takes_until_look.saturating_sub(1);
        self.absent > 0 && self.reading.takes_until_look == 0
    }

    /// Asks for what is missing among the next messages, from a level on, as far as the queue may read ahead.
    pub fn look_ahead(&mut self, from_level: u8, is_scattered: bool, effects: &mut impl QueueEffects) {
        if !effects.may_read() {
            return;
        }
        let (allowed, mut seen, mut seen_bytes) = (effects.read_ahead(), 0, 0);
        let (mut missing, mut missing_bytes, mut page) = (Vec::new(), 0, None);
        'levels: for level in self.levels.iter().filter(|level| level.level <= from_level) {
            let first_page = level.pages.values().next().map(|page| Place::of_page(page));
            for entry in level.entries_from(0).take_while(|entry| first_page.is_none_or(|page| entry.seq < page.seq)) {
                seen_bytes += entry.loaded_bytes();
                if seen > 0 && (seen_bytes > allowed || seen == LOOK_AHEAD_MAX) {
                    break 'levels;
                }
                seen += 1;
                if entry.message.is_none() {
                    missing.push(Place::of(entry));
                    missing_bytes += entry.loaded_bytes();
                }
            }
            if first_page.is_some() {
                page = first_page;
                break;
            }
        }
        self.reading.takes_until_look = seen / 2;
        if !missing.is_empty() && self.reading.entries.is_empty() {
            effects.read(Reader::Ready, missing.iter().map(|place| place.seq).collect(), missing_bytes);
            self.reading.entries = missing;
        }
        // A page that was cut by deadlines has messages from all over the queue, and most are not needed yet.
        if let Some(page) = page.filter(|_| !self.is_loading()) {
            self.load(page, !is_scattered, effects);
        }
    }

    /// Takes the answer to a read, which is nothing if that failed. An entry may have left meanwhile.
    pub fn on_messages(&mut self, messages: Option<Messages>, effects: &mut impl QueueEffects) {
        let mut asked = mem::take(&mut self.reading.entries).into_iter();
        for (seq, message) in messages.into_iter().flatten() {
            let place = asked.find(|place| place.seq == seq).expect("they come in the order of the request");
            let level = self.level(place.level);
            let Some(entry) = level.get_mut(seq).filter(|entry| entry.message.is_none()) else { continue };
            let Some(message) = message else {
                paging::forget(&self.remove(place), effects);
                continue;
            };
            let bytes = entry.message.insert(message).memory_bytes();
            level.memory_bytes += bytes;
            self.memory_bytes += bytes;
            self.absent -= 1;
        }
    }

    /// The page has come, or could not be read for now.
    pub fn end_load(&mut self, first_seq: u64) {
        self.reading.pages.retain(|page| page.seq != first_seq);
    }

    /// Replaces a page by its entries, unless it is not one of these pages.
    pub fn on_page(&mut self, first_seq: u64, entries: &mut Vec<Entry>, is_scattered: bool) {
        self.end_load(first_seq);
        if self.remove_page(first_seq).is_some() {
            entries.drain(..).for_each(|entry| self.insert(entry, is_scattered));
            self.reading.takes_until_look = 0;
        }
    }
}
