//! A member's log, wholly in memory, as the crate reads it.
//!
//! It holds entries from the moment that they are appended, stored or not. No read of it can fail, and none copies data.

use std::collections::VecDeque;

use raft::eraftpb::{Entry, Snapshot};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};

use super::Members;
use super::convert::{to_crate_entry, to_crate_snapshot};
use super::message::ENTRY_HEADER_BYTES;
use crate::store::{LogEntry, Position};

pub(super) struct Log {
    /// The entry before the first.
    start: Position,
    /// Each has the sum of the data's lengths up to its own end, counted from `bytes_at_start`.
    entries: VecDeque<(LogEntry, u64)>,
    bytes_at_start: u64,
    /// The crate reads it once, when it is made.
    initial_state: RaftState,
}

impl Log {
    pub fn new(start: Position, initial_state: RaftState) -> Self {
        Self { start, entries: VecDeque::new(), bytes_at_start: 0, initial_state }
    }

    pub fn start(&self) -> Position {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start.index + self.entries.len() as u64
    }

    fn slot(&self, index: u64) -> Option<&(LogEntry, u64)> {
        self.entries.get(index.checked_sub(self.start.index + 1)? as usize)
    }

    pub fn entry(&self, index: u64) -> &LogEntry {
        &self.slot(index).expect("the index is in the log").0
    }

    pub fn term_at(&self, index: u64) -> Option<u64> {
        if index == self.start.index { Some(self.start.term) } else { Some(self.slot(index)?.0.term) }
    }

    fn bytes_up_to(&self, index: u64) -> u64 {
        self.slot(index.min(self.end())).map_or(self.bytes_at_start, |&(_, sum)| sum)
    }

    pub fn bytes_after(&self, index: u64) -> u64 {
        self.bytes_up_to(self.end()) - self.bytes_up_to(index)
    }

    pub fn push(&mut self, entry: LogEntry) {
        let sum = self.bytes_up_to(self.end()) + entry.data.len() as u64;
        self.entries.push_back((entry, sum));
    }

    pub fn drop_after(&mut self, index: u64) {
        self.entries.truncate((index - self.start.index) as usize);
    }

    pub fn drop_up_to(&mut self, index: u64) {
        let term = self.term_at(index).expect("the index is in the log");
        self.bytes_at_start = self.bytes_up_to(index);
        self.entries.drain(..(index - self.start.index) as usize);
        self.start = Position { index, term };
    }

    /// A long log is left as it is, since shrinking would copy it.
    pub fn shrink(&mut self) {
        if self.entries.len() <= 64 {
            self.entries.shrink_to_fit();
        }
    }

    pub fn restart_at(&mut self, start: Position) {
        self.entries.clear();
        self.start = start;
    }
}

impl Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial_state.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.start.index {
            return Err(StorageError::Compacted.into());
        }
        let max_size = max_size.into().unwrap_or(u64::MAX);
        let (mut entries, mut size) = (Vec::new(), 0);
        for index in low..high {
            let entry = self.entry(index);
            size += ENTRY_HEADER_BYTES + entry.data.len() as u64;
            if size > max_size && index > low {
                break;
            }
            entries.push(to_crate_entry(index, entry.clone()));
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        let error = if index < self.start.index { StorageError::Compacted } else { StorageError::Unavailable };
        self.term_at(index).ok_or(error.into())
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.start.index + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.end())
    }

    /// The member's owner sends the real snapshot. This one only makes the crate wait for that.
    fn snapshot(&self, _request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        match self.start.index {
            0 => Err(StorageError::SnapshotTemporarilyUnavailable.into()),
            _ => Ok(to_crate_snapshot(self.start, &Members::default())),
        }
    }
}
