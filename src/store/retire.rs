//! Background work: frees log files and segments by moving what is live in them.

use std::io;

use super::engine::Store;
use super::ledger::{INHERITED, PageKey};
use super::paging::{Spilled, State};
use super::record::PAGE_BYTES;
use crate::message::Message;

/// Under load the log may hold this many files of dead records before anything is moved, since most entries
/// die or spill by themselves if given a moment.
const SLACK_FILES: u64 = 4;
/// Spilled pages are committed once they fill this many files. After a crash the others come back into memory.
const UNCOMMITTED_FILES: u64 = 2;
/// Each of them holds a file descriptor.
const UNSYNCED_SEGMENTS_MAX: usize = 256;

impl Store {
    /// Does one bounded step of background work. Returns whether to call it again before the next batch.
    pub fn maintain(&mut self) -> bool {
        self.shared.reserve.restore();
        self.idle_step().unwrap_or_else(|error| {
            self.fault("the log or a segment", &error);
            false
        })
    }

    fn idle_step(&mut self) -> io::Result<bool> {
        self.log.write()?;
        Ok(self.remove_segment()?
            || self.retire(0)?
            || self.empty_sparse_segment()?
            || (!self.shared.reserve.is_spent() && self.log.prewrite()?))
    }

    /// The work that cannot wait for an idle moment, in proportion to the `written` bytes of the last batch.
    pub(super) fn keep_pace(&mut self, written: u64) {
        if let Err(error) = self.busy_steps(written) {
            self.fault("the log or a segment", &error);
        }
    }

    fn busy_steps(&mut self, written: u64) -> io::Result<()> {
        let sizes = self.shared.layout.sizes;
        for _ in 0..2 + 2 * written / sizes.step_bytes {
            if !(self.remove_segment()? | self.retire(SLACK_FILES * sizes.file_bytes)?) {
                break;
            }
        }
        if self.pages.uncommitted_bytes > UNCOMMITTED_FILES * sizes.file_bytes
            || self.segments.unsynced_files() > UNSYNCED_SEGMENTS_MAX
        {
            self.commit_pages()?;
        }
        Ok(())
    }

    /// Moves all that is live out of the logs of earlier runs, as far as the disk allows.
    pub(super) fn settle_in(&mut self) {
        while self.ledger.oldest() == INHERITED {
            match self.retire(0) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return drop(self.fault("the log", &error)),
            }
        }
    }

    fn remove_segment(&mut self) -> io::Result<bool> {
        if !self.segments.has_doomed() {
            return Ok(false);
        }
        self.log.sync()?;
        self.segments.remove_doomed().map(|()| true)
    }

    /// One step towards freeing the oldest log file, if it is dead or the log is mostly so. False if there is none.
    fn retire(&mut self, slack: u64) -> io::Result<bool> {
        let (oldest, newest) = (self.ledger.oldest(), self.log.generation());
        // The store's own files say what became of the inherited records, so they must outlast them.
        if oldest != INHERITED && !self.shared.remove_inherited()? || oldest == newest {
            return Ok(false);
        }
        let live_bytes = self.ledger.generation(oldest).live_bytes;
        if live_bytes == 0 {
            self.log.sync()?;
            match oldest {
                INHERITED => self.shared.store_settled(),
                _ => self.log.release_oldest()?,
            }
            self.ledger.forget_oldest();
            return Ok(true);
        }
        let wasteful = self.log.sealed_bytes() > 2 * self.ledger.live_bytes_before(newest) + slack;
        if !(wasteful || oldest == INHERITED) || !self.shared.reserve.allows_moving(live_bytes) {
            return Ok(false);
        }
        if self.pages.uncommitted.iter().any(|(_, generation)| *generation == oldest) {
            return self.commit_pages().map(|()| true);
        }
        Ok(self.move_pages(oldest)? || self.move_entries(oldest)?)
    }

    /// Names the pages of the oldest file again. Those that are open go by way of their entries.
    fn move_pages(&mut self, oldest: u64) -> io::Result<bool> {
        let newest = self.log.generation();
        let mut moved = false;
        while self.log.unsynced_bytes() < self.shared.layout.sizes.step_bytes || !moved {
            let Some(key) = self.ledger.generation(oldest).pages.pop() else { break };
            moved = true;
            match self.pages.all.get_mut(&key) {
                Some(Spilled { stored, state: State::Committed { generation } }) => {
                    *generation = newest;
                    self.log.records.page(stored, []);
                    self.ledger.credit(oldest, PAGE_BYTES);
                    self.ledger.charge(newest, PAGE_BYTES);
                    self.ledger.generation(newest).pages.push(key);
                }
                Some(Spilled { stored, state: State::Open { seqs, .. } }) => {
                    let queue = stored.place.segment.queue;
                    self.ledger.generation(oldest).entries.extend(seqs.iter().map(|seq| (queue, *seq)));
                }
                _ => {}
            }
        }
        if self.log.unsynced_bytes() >= self.shared.layout.sizes.step_bytes {
            self.log.sync()?;
        }
        Ok(moved)
    }

    /// Appends some entries of the oldest file again.
    fn move_entries(&mut self, oldest: u64) -> io::Result<bool> {
        let (mut examined, mut bytes) = (0, 0);
        let mut previous: Option<&Message> = None;
        self.moving.clear();
        for &(queue, seq) in &self.ledger.generation(oldest).entries {
            let live = self.queues.get(&queue).and_then(|stored| stored.live.get(&seq));
            if let Some(live) = live.filter(|live| live.backing.generation == oldest) {
                if bytes >= self.shared.layout.sizes.step_bytes
                    && !previous.is_some_and(|it| it.is_same(&live.entry.message))
                {
                    break;
                }
                let size = self.log.records.entry(queue, &live.entry, previous.replace(&live.entry.message));
                self.moving.push((queue, seq, size));
                bytes += u64::from(size);
            }
            examined += 1;
        }
        self.finish_moving()?;
        self.ledger.generation(oldest).entries.drain(..examined);
        Ok(examined > 0)
    }

    /// Appends again the few entries that keep a whole segment on the disk.
    fn empty_sparse_segment(&mut self) -> io::Result<bool> {
        let Some((keys, bytes)) = self.segments.take_sparse() else { return Ok(false) };
        if self.shared.reserve.allows_moving(bytes) {
            // Entries that were spilled again let go of it this way.
            self.commit_pages()?;
            self.moving.clear();
            keys.into_iter().for_each(|key| self.append_remainder(key));
            self.finish_moving()?;
        }
        Ok(true)
    }

    fn append_remainder(&mut self, key: PageKey) {
        let Some(Spilled { stored, state: State::Open { seqs, .. } }) = self.pages.all.get(&key) else { return };
        let queue = stored.place.segment.queue;
        let lives = seqs.iter().filter_map(|seq| self.queues.get(&queue)?.live.get(seq));
        for live in lives.filter(|live| live.backing.page == Some(key)) {
            self.moving.push((queue, live.entry.seq, self.log.records.entry(queue, &live.entry, None)));
        }
    }

    /// The entries that were appended again let go of their old backing, once the new one is safe.
    fn finish_moving(&mut self) -> io::Result<()> {
        let generation = self.log.generation();
        self.log.sync()?;
        for index in 0..self.moving.len() {
            let (queue, seq, bytes) = self.moving[index];
            let backing = self.ledger.logged(generation, queue, seq, bytes);
            let old = self.live(queue, seq).map_or(backing, |live| std::mem::replace(&mut live.backing, backing));
            self.release(old);
        }
        Ok(())
    }
}
