//! The ready messages of one priority level, in memory and on disk, in one order.

use std::collections::BTreeMap;

use crate::collections::ChunkedSeqMap;
use crate::message::{Entry, Page};

/// What comes next in a level.
pub enum Head<'a> {
    Entry(&'a Entry),
    Page(&'a Page),
}

/// Three sequences, which are merged by sequence number as they are read.
#[derive(Debug, Default)]
pub struct PriorityLevel {
    pub level: u8,
    /// The entries that joined at the back and will leave at either end, which is cheap. The chunks are short, since
    /// all the queues of a fan-out grow at the same moment.
    pushed: ChunkedSeqMap<Entry, 256>,
    /// Those that may join or leave anywhere: they came back from a consumer or the disk, or have scattered deadlines.
    inserted: BTreeMap<u64, Entry>,
    /// They are boxed because a node has room for eleven, and most levels have one or two.
    pub pages: BTreeMap<u64, Box<Page>>,
    pub memory_bytes: usize,
    /// The entries up to this number have been through a sweep.
    pub swept_to: u64,
}

impl PriorityLevel {
    pub fn new(level: u8) -> Self {
        Self { level, ..Self::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pushed.is_empty() && self.inserted.is_empty() && self.pages.is_empty()
    }

    pub fn count(&self) -> u64 {
        let in_pages: u64 = self.pages.values().map(|page| u64::from(page.count)).sum();
        (self.pushed.len() + self.inserted.len()) as u64 + in_pages
    }

    /// Adds the newest entry.
    #[inline]
    pub fn push(&mut self, entry: Entry) {
        self.pushed.push(entry.seq, entry);
    }

    /// Puts an entry in its place.
    pub fn insert(&mut self, entry: Entry) {
        self.inserted.insert(entry.seq, entry);
    }

    #[inline]
    pub fn head(&self) -> Option<Head<'_>> {
        let pushed = self.pushed.front().map(|(_, entry)| entry);
        if self.inserted.is_empty() && self.pages.is_empty() {
            return pushed.map(Head::Entry);
        }
        let entry = pushed.into_iter().chain(self.inserted.values().next()).min_by_key(|entry| entry.seq);
        match self.pages.values().next() {
            Some(page) if entry.is_none_or(|entry| page.first_seq < entry.seq) => Some(Head::Page(page)),
            _ => entry.map(Head::Entry),
        }
    }

    pub fn get_mut(&mut self, seq: u64) -> Option<&mut Entry> {
        self.inserted.get_mut(&seq).or_else(|| self.pushed.get_mut(seq))
    }

    #[inline]
    pub fn remove(&mut self, seq: u64) -> Option<Entry> {
        if !self.inserted.is_empty()
            && let Some(entry) = self.inserted.remove(&seq)
        {
            return Some(entry);
        }
        self.pushed.remove(seq)
    }

    /// The entries in memory from `seq` on, in order.
    pub fn entries_from(&self, seq: u64) -> impl Iterator<Item = &Entry> {
        let mut pushed = self.pushed.iter_from(seq).map(|(_, entry)| entry).peekable();
        let mut inserted = self.inserted.range(seq..).map(|(_, entry)| entry).peekable();
        std::iter::from_fn(move || {
            let next_inserted = inserted.peek().map_or(u64::MAX, |entry| entry.seq);
            pushed.next_if(|entry| entry.seq < next_inserted).or_else(|| inserted.next())
        })
    }

    /// The entries in memory, last first.
    pub fn entries_from_back(&self) -> impl Iterator<Item = &Entry> {
        let mut pushed = self.pushed.iter_from(0).rev().map(|(_, entry)| entry).peekable();
        let mut inserted = self.inserted.values().rev().peekable();
        std::iter::from_fn(move || {
            let next_inserted = inserted.peek().map_or(0, |entry| entry.seq);
            pushed.next_if(|entry| entry.seq > next_inserted).or_else(|| inserted.next())
        })
    }

    pub fn shrink(&mut self) {
        self.pushed.shrink();
        // A tree that has been emptied keeps its last node.
        if self.inserted.is_empty() {
            self.inserted = BTreeMap::new();
        }
    }
}
