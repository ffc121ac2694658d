//! Entries that wait for a time: a delayed exchange's messages, and a classic queue's retries.
//!
//! They are spilled by a *sweep*, which goes through those in memory in the order of their times, and cuts a page from
//! each stretch. So a page holds entries that are due close together, and is loaded once, just before they are needed.
//! New entries keep arriving ahead of the sweep, which starts over when it reaches the end.

use std::collections::BTreeMap;
use std::time::Duration;

use super::effects::QueueEffects;
use super::paging::{self, MEMORY_MAX, SOON, SORTED_PAGE_ENTRIES};
use super::totals::MessageTotals;
use crate::message::{Entry, Page};
use crate::time::Time;

/// A page is asked for this long before it is due, so that the disk makes nothing late.
const LOAD_AHEAD: Duration = Duration::from_millis(100);
const LOADS_MAX: usize = 32;
/// A page with more than this comes without its messages, since many pages may be loaded at once.
const PAGE_WITH_MESSAGES_MAX: u64 = 128 << 10;

/// The place of a delayed entry: when its wait ends, then its sequence number, so that ties keep their order.
pub type DelayedPlace = (Time, u64);

/// An entry's wait ends when it is due, or when it expires if that is sooner.
fn place_of(entry: &Entry) -> DelayedPlace {
    (entry.due.min(entry.expires), entry.seq)
}

fn first_place<T>(map: &BTreeMap<DelayedPlace, T>) -> Option<DelayedPlace> {
    map.first_key_value().map(|(place, _)| *place)
}

#[derive(Debug, Default)]
struct Waiting {
    entries: BTreeMap<DelayedPlace, Entry>,
    /// By the place of their first entries: the pages that have not been asked for, and those that have.
    pages: BTreeMap<DelayedPlace, Page>,
    loading: BTreeMap<DelayedPlace, Page>,
    /// The sweep goes on from here.
    sweep: DelayedPlace,
    /// Overdue entries have had to be spilled, so loading ahead of need would only send more of them back.
    is_short_of_memory: bool,
}

static NONE_WAITING: Waiting = Waiting {
    entries: BTreeMap::new(),
    pages: BTreeMap::new(),
    loading: BTreeMap::new(),
    sweep: (Time::EARLIEST, 0),
    is_short_of_memory: false,
};

#[derive(Debug, Default)]
pub struct Delayed {
    /// It is made for the first entry, since most queues never delay one.
    waiting: Option<Box<Waiting>>,
    totals: MessageTotals,
    memory_bytes: usize,
}

impl Delayed {
    fn waiting(&self) -> &Waiting {
        self.waiting.as_deref().unwrap_or(&NONE_WAITING)
    }

    fn waiting_mut(&mut self) -> &mut Waiting {
        self.waiting.get_or_insert_default()
    }

    #[inline]
    pub fn totals(&self) -> MessageTotals {
        self.totals
    }

    #[inline]
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn page_count(&self) -> usize {
        self.waiting().pages.len() + self.waiting().loading.len()
    }

    pub fn is_loading(&self) -> bool {
        !self.waiting().loading.is_empty()
    }

    pub fn insert(&mut self, entry: Entry) {
        self.totals.add_entry(&entry);
        self.memory_bytes += entry.memory_bytes();
        // A damaged log can bring an entry back twice.
        if let Some(twin) = self.waiting_mut().entries.insert(place_of(&entry), entry) {
            self.count_out(&twin);
        }
    }

    pub fn insert_page(&mut self, page: Page) {
        self.totals.add_page(&page);
        if let Some(twin) =
            self.waiting_mut().pages.insert((page.due.expect("it is a page of delayed entries"), page.first_seq), page)
        {
            self.totals.subtract_page(&twin);
        }
    }

    /// Takes up to `count` entries out of memory, from a place on.
    fn take(&mut self, from: DelayedPlace, count: usize) -> Vec<Entry> {
        let mut entries = Vec::with_capacity(count.min(self.waiting().entries.len()));
        entries.extend(self.waiting_mut().entries.extract_if(from.., |_, _| true).take(count).map(|(_, entry)| entry));
        entries.iter().for_each(|entry| self.count_out(entry));
        entries
    }

    fn pop_first(&mut self) -> Option<Entry> {
        self.waiting.as_mut()?.entries.pop_first().map(|(_, entry)| entry).inspect(|entry| self.count_out(entry))
    }

    pub fn remove(&mut self, place: DelayedPlace) -> Option<Entry> {
        self.waiting.as_mut()?.entries.remove(&place).inspect(|entry| self.count_out(entry))
    }

    fn count_out(&mut self, entry: &Entry) {
        self.totals.subtract_entry(entry);
        self.memory_bytes -= entry.memory_bytes();
    }

    fn first_page(&self) -> Option<DelayedPlace> {
        first_place(&self.waiting().pages).into_iter().chain(first_place(&self.waiting().loading)).min()
    }

    /// The first of all the entries, if that is in memory.
    fn first_entry(&self) -> Option<DelayedPlace> {
        first_place(&self.waiting().entries).filter(|entry| self.first_page().is_none_or(|page| *entry < page))
    }

    /// Whether some entry is due that is still on disk.
    #[inline]
    pub fn waits_for_page(&self, now: Time) -> bool {
        self.totals.count > 0 && self.first_page().is_some_and(|(due, _)| due <= now)
    }

    /// When [`Delayed::pop_due`] will have an entry, unless a page must come first.
    pub fn next_due(&self) -> Time {
        self.first_entry().map_or(Time::NEVER, |(due, _)| due)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Entry> {
        self.first_entry().filter(|(due, _)| *due <= now).and_then(|_| self.pop_first())
    }

    /// Whether an entry in memory should have left a while ago.
    fn is_overdue(&self, now: Time) -> bool {
        first_place(&self.waiting().entries).is_some_and(|(due, _)| due + SOON < now)
    }

    /// Whether entries have come due faster than they could leave. The rest are better kept on disk until their turn.
    fn is_behind(&self, now: Time) -> bool {
        self.waiting().entries.len() > LOADS_MAX * SORTED_PAGE_ENTRIES && self.is_overdue(now)
    }

    /// When [`Delayed::load_next`] will ask for a page.
    pub fn next_load(&self, now: Time) -> Time {
        let Some((due, _)) = first_place(&self.waiting().pages).filter(|_| self.waiting().loading.len() < LOADS_MAX)
        else {
            return Time::NEVER;
        };
        let (is_behind, is_over_max) = (self.is_behind(now), self.memory_bytes > MEMORY_MAX * 3 / 2);
        // Once nothing can leave without a page, many are asked for together if there is room. A trip to the disk can
        // wait for a sync, so a queue that made one for each page would never catch up.
        let is_needed = || {
            let has_room = !is_over_max && !self.waiting().is_short_of_memory;
            self.first_entry().is_none() && (has_room || self.waiting().loading.is_empty())
        };
        if !(is_behind || is_over_max) || is_needed() {
            Time(due.0.saturating_sub(LOAD_AHEAD.as_nanos() as u64))
        } else {
            Time::NEVER
        }
    }

    /// Asks for the next page, if it is time. Returns whether it did.
    pub fn load_next(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        if self.next_load(now) > now || !effects.may_read() {
            return false;
        }
        if !self.is_behind(now) {
            self.waiting_mut().is_short_of_memory = false;
        }
        let (place, page) = self.waiting_mut().pages.pop_first().expect("it has a time to be loaded");
        effects.load(&page, page.body_bytes <= PAGE_WITH_MESSAGES_MAX);
        self.waiting_mut().loading.insert(place, page);
        true
    }

    /// Asks for a page without its messages, unless it is on its way.
    pub fn load_once(&mut self, page: &Page, effects: &mut impl QueueEffects) {
        if let Some((place, page)) =
            page.due.and_then(|due| self.waiting.as_mut()?.pages.remove_entry(&(due, page.first_seq)))
        {
            effects.load(&page, false);
            self.waiting_mut().loading.insert(place, page);
        }
    }

    fn take_loading(&mut self, first_seq: u64) -> Option<(DelayedPlace, Page)> {
        self.waiting.as_mut()?.loading.extract_if(.., |_, page| page.first_seq == first_seq).next()
    }

    pub fn on_load_failed(&mut self, first_seq: u64) {
        if let Some((place, page)) = self.take_loading(first_seq) {
            self.waiting_mut().pages.insert(place, page);
        }
    }

    /// Replaces a page by its entries, unless it is not one of these pages.
    pub fn on_page(&mut self, first_seq: u64, entries: &mut Vec<Entry>) {
        let asked = self.take_loading(first_seq).map(|(_, page)| page);
        // A page that could not be written comes back unasked.
        let Some(page) = asked.or_else(|| self.waiting.as_mut()?.pages.remove(&place_of(entries.first()?))) else {
            return;
        };
        self.totals.subtract_page(&page);
        entries.drain(..).for_each(|entry| self.insert(entry));
    }

    /// Spills the sweep's next page. Returns how many entries went, which is none if all are due soon.
    pub fn spill(&mut self, now: Time, effects: &mut impl QueueEffects) -> usize {
        if self.waiting().entries.is_empty() {
            return 0;
        }
        let start = (now + SOON, 0);
        let resumed = self.waiting().sweep.max(start);
        let is_near_end = self.waiting().entries.range(resumed..).nth(SORTED_PAGE_ENTRIES / 4 - 1).is_none();
        let mut entries = self.take(if is_near_end { start } else { resumed }, SORTED_PAGE_ENTRIES);
        // Entries that are overdue cannot leave for now. The first stays, or it would be loaded again at once.
        if entries.is_empty()
            && self.is_overdue(now)
            && let Some(&from) = self
                .waiting()
                .entries
                .keys()
                .rev()
                .take(SORTED_PAGE_ENTRIES.min(self.waiting().entries.len() - 1))
                .next_back()
        {
            entries = self.take(from, SORTED_PAGE_ENTRIES);
            self.waiting_mut().is_short_of_memory = true;
        }
        let (Some((due, _)), Some(last)) = (entries.first().map(place_of), entries.last().map(place_of)) else {
            return 0;
        };
        self.waiting_mut().sweep = last;
        let count = entries.len();
        self.insert_page(paging::spill(entries, Some(due), effects));
        count
    }

    /// Frees one entry or page for good. False when none is left.
    pub fn discard_one(&mut self, effects: &mut impl QueueEffects) -> bool {
        if let Some(entry) = self.pop_first() {
            paging::forget(&entry, effects);
        } else if let Some((_, page)) =
            self.waiting.as_mut().and_then(|it| it.pages.pop_first().or_else(|| it.loading.pop_first()))
        {
            self.totals.subtract_page(&page);
            effects.drop_page(page.first_seq);
        } else {
            return false;
        }
        true
    }

    /// The entries in memory, from a place on.
    pub fn iter_from(&self, from: DelayedPlace) -> impl Iterator<Item = (DelayedPlace, &Entry)> {
        self.waiting().entries.range(from..).map(|(place, entry)| (*place, entry))
    }

    /// In the order of their first entries, whether they have been asked for or not.
    pub fn pages(&self) -> impl Iterator<Item = &Page> {
        let (mut waiting, mut loading) =
            (self.waiting().pages.iter().peekable(), self.waiting().loading.iter().peekable());
        std::iter::from_fn(move || {
            let next_loading = loading.peek().map(|(place, _)| **place);
            let first = waiting.next_if(|(place, _)| next_loading.is_none_or(|other| **place < other));
            first.or_else(|| loading.next()).map(|(_, page)| page)
        })
    }

    pub fn page_mut(&mut self, page: &Page) -> Option<&mut Page> {
        let (place, Waiting { pages, loading, .. }) = ((page.due?, page.first_seq), self.waiting.as_deref_mut()?);
        pages.get_mut(&place).or_else(|| loading.get_mut(&place))
    }

    /// The first page from a place on, of those that have not been asked for.
    pub fn page_from(&self, from: DelayedPlace) -> Option<(DelayedPlace, Page)> {
        self.waiting().pages.range(from..).next().map(|(place, page)| (*place, *page))
    }
}
