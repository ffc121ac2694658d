//! The life of a page: spilled, committed, loaded, and forgotten when its last entry goes.
//!
//! A spill does not wait for the disk. The entries' earlier records go on backing them until the segment is synced.
//! Then the page is *committed*: the log names it, and it backs them from there on.
//!
//! Each entry holds one reference to its body, whether it is tracked or in a page, so spilling and loading change no
//! count. But only the page itself says which bodies those are. So the pager has to *scan* a page that is dropped, to
//! let go of its bodies, and each page of an earlier run, to count them. Both happen in the background.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::mem;
use std::num::NonZeroU32;
use std::sync::Arc;

use super::Engine;
use super::entries::Tracked;
use crate::ids::QueueId;
use crate::message::{Entry, Page};
use crate::store::paging::jobs::{Body, Job, PageContents};
use crate::store::record::{ENTRY_BYTES, Location, PAGE_BYTES, Place, Records, StoredPage};
use crate::store::wal::usage::{Backing, INHERITED, PageKey};
use crate::time::Time;

/// An open page is sparse when it backs only about one in this many of the entries that it gave.
const SPARSE_RATIO: usize = 16;
/// A scan counts as at least this large, so that small pages do not crowd out the reads that queues wait for.
const SCAN_BYTES_MIN: u64 = 4096;

pub enum State {
    /// Only the process knows of it. These are its durable entries, by rising number, and what backs them.
    Written(Vec<(u64, Backing)>),
    /// The log file of this generation names it.
    Committed { generation: u32 },
    /// It was loaded after its commit, and still backs `remaining` of the entries that it gave.
    Open { generation: u32, seqs: Vec<u64>, remaining: usize },
    /// Its entries are gone, and it waits to be scanned.
    Dropped,
}

impl State {
    fn list_bytes(&self) -> usize {
        match self {
            Self::Written(backings) => size_of_val(backings.as_slice()),
            Self::Open { seqs, .. } => size_of_val(seqs.as_slice()),
            Self::Committed { .. } | Self::Dropped => 0,
        }
    }
}

/// Whether the references of a page's entries to their bodies are in the counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum References {
    Counted,
    /// Until they are, nothing that earlier runs wrote may be freed.
    Awaited,
    /// They are counted only if the page is loaded. Its bodies are kept by other means until then.
    Skipped,
}

pub struct PageState {
    pub stored: StoredPage,
    pub state: State,
    references: References,
    /// The queue's name for it, while the pager is reading it for the queue.
    loading_as: Option<u64>,
}

#[derive(Default)]
pub struct Pages {
    pub all: BTreeMap<PageKey, PageState>,
    /// The pages that can be loaded or dropped, by their queue and first number.
    pub names: BTreeMap<(QueueId, u64), PageKey>,
    last_key: u32,
    /// The pages that await their commit, in order, with where each is and the oldest generation that it depends on.
    /// This list and the next two may name pages that have gone.
    uncommitted: VecDeque<(PageKey, Location, u32)>,
    unscanned: VecDeque<PageKey>,
    pub(super) failed_scans: Vec<PageKey>,
    pub(super) sparse: BTreeSet<PageKey>,
    /// The size of the pages that the pager is scanning.
    scanning_bytes: u64,
    /// How many pages are [`References::Awaited`].
    awaited: usize,
    list_bytes: usize,
}

impl Pages {
    fn add(&mut self, stored: StoredPage, state: State, references: References) -> PageKey {
        let key = loop {
            self.last_key = self.last_key.wrapping_add(1);
            if let Some(key) = NonZeroU32::new(self.last_key).map(PageKey).filter(|key| !self.all.contains_key(key)) {
                break key;
            }
        };
        self.list_bytes += state.list_bytes();
        self.all.insert(key, PageState { stored, state, references, loading_as: None });
        key
    }

    fn get(&mut self, key: PageKey) -> &mut PageState {
        self.all.get_mut(&key).expect("the page was just found")
    }

    fn set_state(&mut self, key: PageKey, state: State) -> State {
        self.list_bytes += state.list_bytes();
        let old = mem::replace(&mut self.get(key).state, state);
        self.list_bytes -= old.list_bytes();
        old
    }

    fn set_references(&mut self, key: PageKey, references: References) -> References {
        let old = mem::replace(&mut self.get(key).references, references);
        self.awaited -= usize::from(old == References::Awaited);
        old
    }

    /// Takes away the names of a queue's pages, and returns the pages.
    pub fn take_names(&mut self, queue: QueueId) -> Vec<PageKey> {
        self.names.extract_if((queue, 0)..=(queue, u64::MAX), |_, _| true).map(|(_, key)| key).collect()
    }

    pub fn are_all_counted(&self) -> bool {
        self.awaited == 0
    }

    /// Whether a page may await its commit that depends on the log file of this generation.
    pub fn has_uncommitted_for(&self, generation: u32) -> bool {
        self.uncommitted.iter().any(|(.., oldest)| *oldest <= generation)
    }

    pub fn memory_bytes(&self) -> usize {
        // The nodes of a B-tree that is filled in order are about half full.
        2 * (self.all.len() * size_of::<(PageKey, PageState)>()
            + self.names.len() * size_of::<(QueueId, u64, PageKey)>())
            + self.uncommitted.capacity() * size_of::<(PageKey, Location, u32)>()
            + self.unscanned.capacity() * size_of::<PageKey>()
            + self.list_bytes
    }

    pub fn shrink(&mut self) {
        self.uncommitted.shrink_to(2 * self.uncommitted.len());
        self.unscanned.shrink_to(2 * self.unscanned.len());
    }
}

/// What a page looks like after a restart, when only its durable entries count. `None` if it has none.
fn summarize(entries: &[Entry]) -> Option<Page> {
    let durable = entries.iter().filter(|entry| entry.durable);
    let first = durable.clone().next()?;
    let is_delayed = entries.iter().all(|entry| entry.due != Time::EARLIEST);
    Some(Page {
        first_seq: first.seq,
        level: first.level,
        count: durable.clone().count() as u32,
        body_bytes: durable.clone().map(|entry| u64::from(entry.body_len)).sum(),
        enqueued: durable.clone().map(|entry| entry.enqueued).min()?,
        expires: durable.clone().map(|entry| entry.expires).min()?,
        due: durable.map(|entry| entry.due.min(entry.expires)).min().filter(|_| is_delayed),
        end: Page::UNKNOWN_END,
    })
}

impl Engine {
    /// Returns false if no entry was left to make a page of.
    pub(super) fn spill(&mut self, queue: QueueId, first_seq: u64, entries: &mut Vec<Entry>) -> bool {
        let (mut records, mut backings) = (Records::new(0), Vec::new());
        entries.retain_mut(|entry| {
            let (body, backing) = match (self.entries.remove(queue, entry.seq), &entry.message) {
                (Some(Tracked { body, backing, .. }), _) => (body, backing),
                (None, Some(message)) => (Body::Memory(message.clone()), None),
                // Damage brought it back twice, and the other copy has been removed.
                (None, None) => return false,
            };
            entry.durable = backing.is_some();
            let location = match body {
                Body::Disk(location) => location,
                Body::Memory(message) => {
                    let own_clones = 1 + usize::from(entry.message.is_some());
                    let location = self.segments.add_body(&message, entry.durable, own_clones);
                    self.released.push(message);
                    location
                }
            };
            records.entry(queue, entry, location);
            backings.extend(backing.map(|backing| (entry.seq, backing)));
            true
        });
        if entries.is_empty() {
            return false;
        }
        // The page comes after its bodies, so the sync that makes it safe covers them too.
        let location @ Location { epoch, number, offset, len, .. } =
            self.segments.add_page(records.into_bytes(), !backings.is_empty());
        let never = Time::NEVER;
        let nothing =
            Page { first_seq, level: 0, count: 0, body_bytes: 0, enqueued: never, expires: never, due: None, end: 0 };
        let (place, summary) = (Place { queue, epoch, number, offset }, summarize(entries).unwrap_or(nothing));
        let stored = StoredPage { place, len, summary, redelivered: false, is_format_1: false };
        let oldest = backings.iter().map(|(_, backing)| backing.generation).min();
        backings.sort_unstable_by_key(|(seq, _)| *seq);
        backings.shrink_to_fit();
        let key = self.pages.add(stored, State::Written(backings), References::Counted);
        self.pages.uncommitted.extend(oldest.map(|oldest| (key, location, oldest)));
        self.name_page(queue, first_seq, key);
        true
    }

    /// Only damage can give two pages one name. The queue then knows only of the later.
    pub(in crate::store) fn name_page(&mut self, queue: QueueId, first_seq: u64, key: PageKey) {
        if let Some(earlier) = self.pages.names.insert((queue, first_seq), key) {
            self.discard_page(earlier);
        }
    }

    /// Takes over a page that the inherited logs name.
    pub(in crate::store) fn inherit_page(&mut self, stored: StoredPage) -> PageKey {
        // A page of format 1 holds its bodies itself.
        let references = if stored.is_format_1 { References::Skipped } else { References::Awaited };
        let key = self.pages.add(stored, State::Committed { generation: INHERITED }, references);
        if references == References::Awaited {
            self.pages.awaited += 1;
            self.pages.unscanned.push_back(key);
        }
        self.segments.space.add_reference(stored.extent());
        self.usage.add(INHERITED, PAGE_BYTES);
        self.usage.generation(INHERITED).pages.push(key);
        key
    }

    /// Lets the pages that are safe take over from the records of their entries.
    pub(super) fn commit_pages(&mut self) {
        let generation = self.log.generation();
        while let Some((key, ..)) = self.pages.uncommitted.pop_front_if(|(_, at, _)| self.segments.is_safe(*at)) {
            let Some(&PageState { stored, state: State::Written(_), .. }) = self.pages.all.get(&key) else { continue };
            let State::Written(backings) = self.pages.set_state(key, State::Committed { generation }) else {
                unreachable!("the state was just checked")
            };
            self.log.records.page(&stored, backings.iter().map(|(seq, _)| *seq));
            self.usage.add(generation, PAGE_BYTES);
            self.usage.generation(generation).pages.push(key);
            backings.iter().for_each(|(_, backing)| self.usage.release(*backing));
            // One sync can commit 100,000 entries, while a batch waits. Neighbours mostly came from the same page.
            for run in backings.chunk_by(|(_, a), (_, b)| a.page == b.page) {
                if let Some(page) = run[0].1.page {
                    self.release_open_page(page, run.len());
                }
            }
        }
    }

    /// There is no such page if its spill was refused.
    pub(super) fn load(&mut self, queue: QueueId, first_seq: u64, with_bodies: bool) {
        let Some(&key) = self.pages.names.get(&(queue, first_seq)) else { return };
        let page = self.pages.get(key);
        if page.loading_as.replace(first_seq).is_none() {
            self.segments.push(Job::Load { key, page: page.stored, first_seq, with_bodies });
        }
    }

    #[cold]
    pub(super) fn look(&mut self, queue: QueueId, first_seq: u64, wanted: Option<Arc<[u64]>>) {
        let page = self.pages.names.get(&(queue, first_seq)).map(|key| self.pages.all[key].stored);
        self.segments.push(Job::Look { queue, page, wanted });
    }

    pub(super) fn load_failed(&mut self, key: PageKey) {
        let Some(page) = self.pages.all.get_mut(&key) else { return };
        page.loading_as = None;
        if matches!(page.state, State::Dropped) {
            self.pages.unscanned.push_back(key);
        }
    }

    /// The page may have been dropped while the pager read it.
    pub(super) fn page_loaded(&mut self, key: PageKey, contents: PageContents, lost: &[u64]) {
        let Some(page) = self.pages.all.get_mut(&key) else { return };
        if matches!(page.state, State::Dropped) {
            return self.release_bodies(key, contents);
        }
        let (queue, first_seq) = (page.stored.place.queue, page.loading_as.take().expect("the page was asked for"));
        self.pages.names.remove(&(queue, first_seq));
        self.track_entries_of(key, &contents.entries);
        lost.iter().for_each(|seq| self.remove(queue, *seq));
    }

    /// Tracks what was read of a page that is written or committed.
    pub(in crate::store) fn track_entries_of(&mut self, key: PageKey, entries: &[(Entry, Location)]) {
        let stored = self.pages.get(key).stored;
        let queue = stored.place.queue;
        if self.pages.set_references(key, References::Counted) != References::Counted {
            entries.iter().for_each(|(_, body)| self.segments.space.add_reference(body.extent(queue)));
        }
        match self.pages.set_state(key, State::Dropped) {
            State::Written(backings) => {
                let mut backings: BTreeMap<_, _> = backings.into_iter().collect();
                for (entry, body) in entries {
                    self.track(queue, entry.seq, Tracked::new(entry, Body::Disk(*body), backings.remove(&entry.seq)));
                }
                // The queue has lost the rest, so no purge or acknowledgement would ever reach their records.
                self.remove_records(queue, backings);
                self.forget_page(key);
            }
            State::Committed { generation } => {
                self.log.records.open_page(stored.place);
                let seqs: Vec<_> = entries.iter().filter(|(it, _)| it.durable).map(|(entry, _)| entry.seq).collect();
                // It counts one entry too many for now, so that it stays open even if the first is a duplicate.
                self.pages.set_state(key, State::Open { generation, remaining: seqs.len() + 1, seqs });
                for (entry, body) in entries {
                    let backing = entry.durable.then(|| self.usage.back(generation, ENTRY_BYTES, Some(key)));
                    self.track(queue, entry.seq, Tracked::new(entry, Body::Disk(*body), backing));
                }
                self.release_open_page(key, 1);
            }
            State::Open { .. } | State::Dropped => unreachable!("such a page has no name to be loaded by"),
        }
    }

    fn remove_records(&mut self, queue: QueueId, backings: impl IntoIterator<Item = (u64, Backing)>) {
        for (seq, backing) in backings {
            self.log.records.remove(queue, seq);
            self.release(backing);
        }
    }

    /// There is no such page if its spill was refused, or if it has just been loaded.
    pub(super) fn drop_page(&mut self, queue: QueueId, first_seq: u64) {
        if let Some(key) = self.pages.names.remove(&(queue, first_seq)) {
            self.discard_page(key);
        }
    }

    /// Removes the entries of a page that has lost its name.
    pub(super) fn discard_page(&mut self, key: PageKey) {
        let &mut PageState { stored, references, loading_as, .. } = self.pages.get(key);
        match self.pages.set_state(key, State::Dropped) {
            State::Written(backings) => self.remove_records(stored.place.queue, backings),
            State::Committed { generation } => self.log_drop(stored.place, generation),
            State::Open { .. } | State::Dropped => unreachable!("such a page has no name to be dropped by"),
        }
        if references != References::Counted {
            self.forget_page(key);
        } else if loading_as.is_none() {
            self.pages.unscanned.push_back(key);
        }
    }

    fn log_drop(&mut self, place: Place, generation: u32) {
        self.log.records.drop_page(place);
        self.usage.subtract(generation, PAGE_BYTES);
    }

    fn release_bodies(&mut self, key: PageKey, contents: PageContents) {
        let queue = self.pages.get(key).stored.place.queue;
        contents.entries.iter().for_each(|(_, body)| self.segments.space.remove_reference(body.extent(queue)));
        self.forget_page(key);
    }

    fn forget_page(&mut self, key: PageKey) {
        self.pages.set_references(key, References::Skipped);
        let PageState { stored, state, .. } = self.pages.all.remove(&key).expect("the page was just found");
        self.pages.list_bytes -= state.list_bytes();
        self.pages.sparse.remove(&key);
        self.segments.space.remove_reference(stored.extent());
    }

    /// An entry no longer needs this backing. The record that says why must be in the log already.
    #[inline]
    pub(super) fn release(&mut self, backing: Backing) {
        self.usage.release(backing);
        if let Some(key) = backing.page {
            self.release_open_page(key, 1);
        }
    }

    /// The page backs `count` entries fewer.
    fn release_open_page(&mut self, key: PageKey, count: usize) {
        let PageState { stored, state: State::Open { generation, seqs, remaining }, .. } = self.pages.get(key) else {
            unreachable!("a page stays open while it backs an entry")
        };
        *remaining -= count;
        if *remaining == 0 {
            let (place, generation) = (stored.place, *generation);
            self.log_drop(place, generation);
            self.forget_page(key);
        } else if (*remaining..*remaining + count).contains(&seqs.len().div_ceil(SPARSE_RATIO)) {
            self.pages.sparse.insert(key);
        }
    }

    /// Keeps the pager supplied with a few pages to scan.
    pub(super) fn start_scans(&mut self) {
        while self.pages.scanning_bytes < self.shared.layout.sizes.step_bytes
            && let Some(key) = self.pages.unscanned.pop_front()
        {
            if let Some(page) = self.pages.all.get(&key)
                && (page.references == References::Awaited || matches!(page.state, State::Dropped))
            {
                self.pages.scanning_bytes += SCAN_BYTES_MIN.max(page.stored.len.into());
                self.segments.push(Job::Scan { key, page: page.stored });
            }
        }
    }

    /// The page may have been loaded or dropped while the pager read it.
    pub(super) fn page_scanned(&mut self, key: PageKey, len: u32, outcome: io::Result<PageContents>) {
        self.pages.scanning_bytes -= SCAN_BYTES_MIN.max(len.into());
        let Some(page) = self.pages.all.get(&key) else { return };
        let (queue, is_dropped) = (page.stored.place.queue, matches!(page.state, State::Dropped));
        match outcome {
            Ok(contents) if is_dropped => self.release_bodies(key, contents),
            Ok(contents) if page.references == References::Awaited => {
                contents.entries.iter().for_each(|(_, body)| self.segments.space.add_reference(body.extent(queue)));
                // The next read of a damaged page may give other entries, which would let go of references that they
                // never had. So these references stay until the next start, and a load counts its own.
                self.pages
                    .set_references(key, if contents.is_damaged { References::Skipped } else { References::Counted });
            }
            Ok(_) => {}
            // Nobody will put the file back for a page that is dropped. Its bodies stay until the next start.
            Err(error) if is_dropped && error.kind() == ErrorKind::NotFound => self.forget_page(key),
            Err(_) => self.pages.failed_scans.push(key),
        }
    }

    pub(super) fn retry_scans(&mut self) {
        self.pages.unscanned.extend(mem::take(&mut self.pages.failed_scans));
    }
}
