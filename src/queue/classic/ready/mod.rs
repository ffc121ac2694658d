//! The messages that wait for a consumer: their order across priority levels, and their deadlines.
//!
//! [`spilling`] decides which of them leave memory, and [`reading`] brings them back in time.

mod level;
mod reading;
mod spilling;

use std::collections::BTreeSet;

use self::level::{Head, PriorityLevel};
use self::reading::Reading;
#[cfg(test)]
pub use self::spilling::REREAD_INTERVAL;
pub use self::spilling::SpillRequest;
use self::spilling::Spilling;
use crate::message::{Entry, Page};
use crate::queue::effects::QueueEffects;
use crate::queue::paging;
use crate::queue::piece::{PIECE_ENTRIES, Piece};
use crate::queue::survey::Position;
use crate::queue::totals::MessageTotals;
use crate::time::Time;

/// Names an entry or a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub seq: u64,
    pub level: u8,
}

impl Place {
    /// No message comes before it.
    pub const FIRST: Self = Self { seq: 0, level: u8::MAX };

    #[inline]
    pub fn of(entry: &Entry) -> Self {
        Self { seq: entry.seq, level: entry.level }
    }

    pub fn at(Position(rank, seq): Position) -> Self {
        Self { seq, level: u8::MAX - rank as u8 }
    }

    fn of_page(page: &Page) -> Self {
        Self { seq: page.first_seq, level: page.level }
    }
}

/// How much of a message is in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InMemory {
    All,
    Entry,
    /// It is the first of a page.
    Nothing,
}

/// A message that is next to be delivered or to expire.
#[derive(Clone, Copy)]
pub struct Next {
    pub place: Place,
    pub expires: Time,
    pub in_memory: InMemory,
}

#[derive(Debug, Default)]
pub struct Ready {
    /// The levels that have been used, highest first.
    levels: Vec<PriorityLevel>,
    totals: MessageTotals,
    memory_bytes: usize,
    /// How many of the messages are not in memory, with or without their entries.
    absent: u64,
    /// The pages that expire, and the entries that came while deadlines were scattered. The other entries expire at the
    /// head of their level, and need no index.
    deadlines: BTreeSet<(Time, Place)>,
    reading: Reading,
    spilling: Spilling,
}

impl Ready {
    #[inline]
    pub fn totals(&self) -> MessageTotals {
        self.totals
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.totals.count == 0
    }

    /// The memory that the entries and their messages take.
    #[inline]
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn page_count(&self) -> usize {
        self.levels.iter().map(|level| level.pages.len()).sum()
    }

    pub fn count_in_pages(&self) -> u64 {
        self.levels.iter().flat_map(|level| level.pages.values()).map(|page| u64::from(page.count)).sum()
    }

    /// In the order of their first entries.
    pub fn pages(&self) -> impl Iterator<Item = &Page> {
        self.levels.iter().flat_map(|level| level.pages.values().map(Box::as_ref))
    }

    pub fn page_mut(&mut self, page: &Page) -> Option<&mut Page> {
        let level = self.levels.iter_mut().find(|level| level.level == page.level)?;
        level.pages.get_mut(&page.first_seq).map(Box::as_mut)
    }

    pub fn count_above_lowest_level(&self) -> u64 {
        self.levels.iter().filter(|level| level.level > 0).map(PriorityLevel::count).sum()
    }

    #[inline]
    fn level(&mut self, level: u8) -> &mut PriorityLevel {
        let position = self.levels.partition_point(|other| other.level > level);
        if self.levels.get(position).is_none_or(|other| other.level != level) {
            self.levels.reserve_exact(1);
            self.levels.insert(position, PriorityLevel::new(level));
        }
        &mut self.levels[position]
    }

    #[inline]
    fn count_in(&mut self, entry: &Entry) -> &mut PriorityLevel {
        self.totals.add_entry(entry);
        self.absent += u64::from(entry.message.is_none());
        self.memory_bytes += entry.memory_bytes();
        let level = self.level(entry.level);
        level.memory_bytes += entry.memory_bytes();
        level
    }

    /// Adds the newest entry. `is_scattered` says that entries do not expire in their order.
    #[inline]
    pub fn push(&mut self, entry: Entry, is_scattered: bool) {
        if is_scattered { self.insert(entry, true) } else { self.count_in(&entry).push(entry) }
    }

    /// Puts an entry in its place.
    pub fn insert(&mut self, entry: Entry, is_scattered: bool) {
        // A damaged log can bring an entry back twice.
        if self.level(entry.level).get_mut(entry.seq).is_some() {
            return;
        }
        if is_scattered {
            self.deadlines.insert((entry.expires, Place::of(&entry)));
        }
        self.count_in(&entry).insert(entry);
    }

    /// Takes out an entry that is not in a page.
    #[inline]
    pub fn remove(&mut self, place: Place) -> Entry {
        let level = self.level(place.level);
        let entry = level.remove(place.seq).expect("the entry is ready, and in memory");
        level.memory_bytes -= entry.memory_bytes();
        self.memory_bytes -= entry.memory_bytes();
        self.totals.subtract_entry(&entry);
        self.absent -= u64::from(entry.message.is_none());
        if !self.deadlines.is_empty() {
            self.deadlines.remove(&(entry.expires, place));
        }
        entry
    }

    pub fn remove_if_in_memory(&mut self, place: Place) -> Option<Entry> {
        self.level(place.level).get_mut(place.seq)?;
        Some(self.remove(place))
    }

    /// Only a damaged log brings two pages with one name. The store then keeps the later, and so does this.
    pub fn restore_page(&mut self, page: Page) {
        self.remove_page(page.first_seq);
        self.insert_page(page);
    }

    pub fn insert_page(&mut self, page: Page) {
        self.totals.add_page(&page);
        self.absent += u64::from(page.count);
        if page.expires != Time::NEVER {
            self.deadlines.insert((page.expires, Place::of_page(&page)));
        }
        self.level(page.level).pages.insert(page.first_seq, Box::new(page));
    }

    fn remove_page(&mut self, first_seq: u64) -> Option<Page> {
        let page = self.levels.iter_mut().find_map(|level| level.pages.remove(&first_seq)).map(|page| *page)?;
        self.totals.subtract_page(&page);
        self.absent -= u64::from(page.count);
        self.deadlines.remove(&(page.expires, Place::of_page(&page)));
        Some(page)
    }

    /// The next message of each level that has any, highest level first.
    #[inline]
    pub fn heads(&self) -> impl Iterator<Item = Next> {
        self.levels.iter().filter_map(|level| {
            let (seq, expires, in_memory) = match level.head()? {
                Head::Entry(entry) if entry.message.is_some() => (entry.seq, entry.expires, InMemory::All),
                Head::Entry(entry) => (entry.seq, entry.expires, InMemory::Entry),
                Head::Page(page) => (page.first_seq, page.expires, InMemory::Nothing),
            };
            Some(Next { place: Place { seq, level: level.level }, expires, in_memory })
        })
    }

    fn page(&self, place: Place) -> Option<&Page> {
        self.levels[self.levels.partition_point(|other| other.level > place.level)]
            .pages
            .get(&place.seq)
            .map(Box::as_ref)
    }

    /// What expires next. Pages count only if one `may_load`, since nothing could be done about them otherwise.
    pub fn next_to_expire(&self, may_load: bool) -> Option<Next> {
        let indexed = self.deadlines.first().map(|&(expires, place)| {
            let in_memory = if self.page(place).is_some() { InMemory::Nothing } else { InMemory::Entry };
            Next { place, expires, in_memory }
        });
        let candidates = self.heads().chain(indexed).filter(|next| next.in_memory != InMemory::Nothing || may_load);
        candidates.min_by_key(|next| (next.expires, next.place))
    }

    /// When the oldest message was enqueued.
    pub fn oldest(&self) -> Option<Time> {
        let enqueued = |head| match head {
            Head::Entry(entry) => entry.enqueued,
            Head::Page(page) => page.enqueued,
        };
        self.levels.iter().filter_map(PriorityLevel::head).map(enqueued).min()
    }

    /// The entries in memory, in the order of delivery, from a place on.
    pub fn entries_from(&self, from: Place) -> impl Iterator<Item = &Entry> {
        let levels = self.levels.iter().filter(move |level| level.level <= from.level);
        levels.flat_map(move |level| level.entries_from(if level.level == from.level { from.seq } else { 0 }))
    }

    /// The first entries or the first page from a place on, and the place after that.
    pub fn piece_from(&self, from: Place) -> Option<(Piece, Place)> {
        self.levels.iter().filter(|level| level.level <= from.level).find_map(|level| {
            let seq = if level.level == from.level { from.seq } else { 0 };
            let page = level.pages.range(seq..).next().map(|(_, page)| **page);
            let ahead = level.entries_from(seq).take_while(|entry| page.is_none_or(|page| entry.seq < page.first_seq));
            let entries: Vec<_> = ahead.take(PIECE_ENTRIES).cloned().collect();
            let (last, piece) = match entries.last() {
                Some(last) => (last.seq, Piece::Entries(entries)),
                None => (page?.first_seq, Piece::Page(page?, Vec::new())),
            };
            Some((piece, Place { seq: last + 1, level: level.level }))
        })
    }

    /// Gives back the room that an earlier backlog took.
    pub fn shrink(&mut self) {
        self.levels.retain(|level| !level.is_empty());
        self.levels.iter_mut().for_each(PriorityLevel::shrink);
        self.levels.shrink_to_fit();
        self.reading.shrink();
    }

    /// Frees one entry or page of a set that was purged. False when nothing is left.
    pub fn discard_one(&mut self, effects: &mut impl QueueEffects) -> bool {
        let Some(level) = self.levels.last() else { return false };
        match level.head() {
            Some(Head::Entry(entry)) => paging::forget(&self.remove(Place::of(entry)), effects),
            Some(Head::Page(&Page { first_seq, .. })) => {
                self.remove_page(first_seq);
                effects.drop_page(first_seq);
            }
            None => drop(self.levels.pop()),
        }
        true
    }
}
