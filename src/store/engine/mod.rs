//! The half of a store that carries out batches and owns the log.
//!
//! It knows where every tracked entry's body is, and where every page is. It does no I/O on segments: it sends jobs to
//! the pager, and takes in the pager's reports before each batch and each step of upkeep.

mod bodies;
pub mod entries;
mod pages;
pub mod table;
mod upkeep;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver};
use std::{io, mem};

use self::entries::{Entries, Tracked};
use self::pages::Pages;
use super::batch::{Batch, Loaded, Op};
use super::definitions::Definitions;
use super::error::{Error, FULL};
use super::faults::Faults;
use super::id_files::LoggedIds;
use super::paging::files::Files;
use super::paging::jobs::{Body, Gauges, Job, Release, Report};
use super::paging::pager::Pager;
use super::paging::segments::Segments;
use super::record::single_copy_bytes;
use super::replication::{Replicate, SnapshotPart, SnapshotRead};
use super::shared::Shared;
use super::wal::log::Log;
use super::wal::usage::LogUsage;
use crate::ids::QueueId;
use crate::message::{Entry, Message};

/// One reactor's share of the storage. Its halves work on different threads, and come together again to be closed.
pub struct Store {
    pub engine: Engine,
    pub pager: Pager,
}

impl Store {
    pub(super) fn new(shared: Arc<Shared>, files: Arc<Files>, index: usize) -> Self {
        let (faults, gauges) = (Arc::new(Faults::new(shared.clone())), Arc::<Gauges>::default());
        let ((jobs, inbox), (outbox, reports)) = (mpsc::channel(), mpsc::channel());
        let pager = Pager::new(shared.clone(), files, faults.clone(), gauges.clone(), (inbox, outbox));
        let engine = Engine {
            log: Log::new(shared.layout.clone(), shared.epochs.identity, shared.epochs.current, index),
            usage: LogUsage::new(),
            entries: Entries::default(),
            pages: Pages::default(),
            ids: LoggedIds::default(),
            may_free_ids: true,
            segments: Segments::new(shared.clone(), jobs, gauges.clone()),
            reports,
            write_fault: None,
            is_write_fault_new: false,
            unevicted: VecDeque::new(),
            failed_releases: Vec::new(),
            released: Vec::new(),
            moving: Vec::new(),
            are_inherited_logs_retired: false,
            stalled: false,
            omits_clean_stop: false,
            shared,
            faults,
            gauges,
        };
        Self { engine, pager }
    }

    /// Does on this thread the jobs that the pager has been given, and drops its answers.
    pub(super) fn finish_jobs(&mut self) {
        self.engine.publish();
        while self.pager.step(&mut drop) {}
    }

    /// Stops cleanly, so that the next start marks no message as redelivered that [`Op::Return`] did not name.
    pub fn close(mut self) {
        // Pages that cannot be synced here come back from the log, as entries.
        self.engine.segments.retry_writes();
        self.engine.segments.request_sync();
        self.finish_jobs();
        self.engine.take_reports();
        self.engine.upkeep_after_batch(0);
        self.finish_jobs();
        match self.engine.log.close() {
            Ok(_) if self.engine.omits_clean_stop => {}
            Ok(end) => self.engine.shared.store_closed(end),
            Err(error) => drop(self.engine.faults.write_failed("the log", &error)),
        }
    }
}

pub struct Engine {
    shared: Arc<Shared>,
    faults: Arc<Faults>,
    gauges: Arc<Gauges>,
    log: Log,
    pub(super) usage: LogUsage,
    pub(super) entries: Entries,
    pub(super) pages: Pages,
    pub(super) ids: LoggedIds,
    /// Some file of ids may have become unnecessary.
    may_free_ids: bool,
    pub(super) segments: Segments,
    reports: Receiver<Report>,
    /// Why the pager's writes are held up.
    write_fault: Option<String>,
    /// No batch has told the reactor of it yet.
    is_write_fault_new: bool,
    /// Evicted entries whose bodies the disk could not take. Some may have gone since.
    unevicted: VecDeque<(QueueId, u64)>,
    failed_releases: Vec<Release>,
    /// Messages for the reactor to drop. During a batch this is the batch's own list.
    released: Vec<Message>,
    /// The entries that are being logged again, with their new sizes.
    pub(super) moving: Vec<(QueueId, u64, u32)>,
    are_inherited_logs_retired: bool,
    /// Upkeep failed, or waits for disk space or for another store.
    stalled: bool,
    omits_clean_stop: bool,
}

impl Engine {
    pub fn gauges(&self) -> Arc<Gauges> {
        self.gauges.clone()
    }

    #[cfg(test)]
    pub fn revision(&self) -> u64 {
        self.shared.revision()
    }

    /// Does all that the storage thread does for one batch.
    #[cfg(test)]
    pub fn run(&mut self, batch: &mut Batch) {
        let appended_bytes = self.apply(batch);
        self.upkeep_after_batch(appended_bytes);
        self.poll();
    }

    /// Carries out the batch's ops, definitions first, and adds the outcome to it. Returns the bytes that its appends
    /// took, for [`Engine::upkeep_after_batch`]. That must follow, but the batch need not wait for it.
    pub fn apply(&mut self, batch: &mut Batch) -> u64 {
        self.shared.reserve.restore();
        if let Err(fault) = self.define(&batch.ops) {
            batch.definitions_fault = Some(fault);
        }
        mem::swap(&mut self.released, &mut batch.released);
        // The reactor may have heard of a loaded page already, and the batch may be about its entries.
        self.take_reports();
        let (refusal, paging_refusal) = (self.refusal(), self.paging_refusal());
        let mut was_paging_refused = mem::take(&mut self.is_write_fault_new);
        let (mut appended, mut written, mut log_fault) = (false, 0, None);
        let (mut previous, generation) = (None, self.log.generation());
        for op in &mut batch.ops {
            let before = previous.take();
            match op {
                Op::Append { queue, entry } => {
                    let message = entry.message.as_ref().expect("an entry is appended with its body");
                    // A large commit goes in parts, or the buffer and the file would take all of it. The copies of
                    // one publish stay together, to share their body.
                    if self.log.unsynced_bytes() > self.shared.layout.sizes.file_bytes
                        && !before.is_some_and(|before: &Message| before.is_same(message))
                    {
                        self.log.note_revision(self.shared.revision());
                        log_fault = self.flush(true).err().or(log_fault);
                    }
                    written += self.append(*queue, entry, message, before, refusal.is_some());
                    (appended, previous) = (true, Some(message));
                }
                &mut Op::TakeId { queue, id } => {
                    previous = before;
                    if refusal.is_none() {
                        self.log.records.note_id_taken();
                        self.ids.in_batch.push((queue, id));
                    }
                }
                &mut Op::ForgetIds { queue, up_to } => self.ids.forgotten.push((queue, Some(up_to))),
                &mut Op::Return { queue, seq, state } => {
                    if let Some(tracked) = self.entries.get_mut(queue, seq).filter(|it| it.backing.is_some()) {
                        tracked.apply(state);
                        self.log.records.returned(queue, seq, state);
                    }
                }
                Op::OmitCleanStop => self.omits_clean_stop = true,
                &mut Op::Remove { queue, seq } => self.remove(queue, seq),
                Op::Evict { queue, seq, message } => {
                    was_paging_refused |= !self.evict(*queue, *seq, message, paging_refusal.is_none());
                }
                Op::Read { queue, seqs } => self.read(*queue, seqs),
                Op::Spill { queue, entries } => {
                    let first_seq = entries.first().expect("a page has entries").seq;
                    if paging_refusal.is_some() || !self.spill(*queue, first_seq, entries) {
                        batch.unspilled.push(Loaded { queue: *queue, first_seq, entries: mem::take(entries) });
                        was_paging_refused = true;
                    }
                }
                &mut Op::Load { queue, first_seq, with_bodies } => self.load(queue, first_seq, with_bodies),
                Op::Look { queue, first_seq, wanted } => self.look(*queue, *first_seq, wanted.take()),
                &mut Op::DropPage { queue, first_seq } => self.drop_page(queue, first_seq),
                &mut Op::DropQueue { queue } => self.drop_queue(queue),
                Op::Define(_) => {}
                Op::Replicate(write) => self.replicate(write, &mut batch.unreplicated, &mut batch.definitions_fault),
                &mut Op::ReadSnapshot(read) => self.read_snapshot(read, &mut batch.snapshot_parts),
            }
        }
        mem::swap(&mut self.released, &mut batch.released);
        batch.spill_fault = paging_refusal.filter(|_| was_paging_refused);
        // The pager works while the log is synced.
        self.segments.send();
        if appended {
            self.log.note_revision(self.shared.revision());
        }
        let sync = batch.sync || appended || self.log.unsynced_bytes() > self.shared.layout.sizes.step_bytes;
        if let Some(error) = self.flush(sync).err().or(log_fault) {
            batch.log_fault = Some(self.faults.write_failed("the log", &error));
        }
        if appended && refusal.is_some() {
            batch.log_fault = refusal;
        }
        self.ids.end_batch(generation, batch.log_fault.is_none());
        written
    }

    /// Takes in what the pager has reported, and gives it the jobs that follow from that.
    pub fn poll(&mut self) {
        self.take_reports();
        self.write_unevicted();
        self.start_scans();
        self.publish();
    }

    /// Whether so much waits to be written that the last batch should not go back to the reactor yet. That slows the
    /// reactor's publishers to the speed of the disk. It changes with the pager's steps, and with [`Engine::poll`].
    pub fn is_pager_behind(&self) -> bool {
        self.write_fault.is_none() && self.segments.unwritten_bytes() as u64 > self.shared.layout.sizes.file_bytes
    }

    /// Makes [`Pager::wait`] return false, once the pager has the jobs that were sent before.
    pub fn stop_pager(&mut self) {
        self.segments.set_last();
        self.segments.send();
    }

    fn take_reports(&mut self) {
        while let Ok(report) = self.reports.try_recv() {
            match report {
                Report::Synced { end, is_last } => {
                    self.segments.synced(end, is_last);
                    self.commit_pages();
                }
                Report::WriteFailed(fault) => (self.write_fault, self.is_write_fault_new) = (Some(fault), true),
                Report::WritesResumed => self.write_fault = None,
                Report::Loaded { key, contents, lost } => self.page_loaded(key, contents, &lost),
                Report::LoadFailed { key } => self.load_failed(key),
                Report::Scanned { key, len, outcome } => self.page_scanned(key, len, outcome),
                Report::ReleaseFailed(release) => self.failed_releases.push(release),
            }
        }
    }

    /// Sends the pager its jobs, and updates the gauge.
    fn publish(&mut self) {
        if !self.released.is_empty() {
            self.segments.push(Job::Return(mem::take(&mut self.released)));
        }
        self.segments.send();
        let tables = self.entries.memory_bytes() + self.pages.memory_bytes() + self.segments.space.memory_bytes();
        let lists = self.usage.memory_bytes()
            + self.ids.memory_bytes()
            + self.unevicted.capacity() * size_of::<(QueueId, u64)>()
            + self.moving.capacity() * size_of::<(QueueId, u64, u32)>();
        self.gauges.engine_bytes.store(tables + lists + self.log.records.memory_bytes(), Ordering::Relaxed);
    }

    /// Returns the reason, if no message can be confirmed now.
    fn refusal(&mut self) -> Option<String> {
        // A delete that was refused could still take effect at the next start, and its queue's messages with it.
        match self.shared.repair_definitions() {
            Err(error) => Some(self.faults.write_failed("the definitions", &error)),
            Ok(()) => self.shared.reserve.is_released().then(|| FULL.into()),
        }
    }

    /// Returns the reason, if no body or page can leave memory now.
    fn paging_refusal(&self) -> Option<String> {
        self.write_fault.clone().or_else(|| self.shared.reserve.is_released().then(|| FULL.into()))
    }

    fn flush(&mut self, sync: bool) -> io::Result<()> {
        let attempt = |log: &mut Log| if sync { log.sync() } else { log.write() };
        attempt(&mut self.log).inspect_err(|error| {
            // The batch has failed, whatever comes next. But its removals should not wait for another one.
            self.shared.reserve.release_if_full(error);
            let _ = attempt(&mut self.log);
        })
    }

    fn define(&mut self, ops: &[Op]) -> Result<(), String> {
        let changes = ops.iter().flat_map(|op| if let Op::Define(edits) = op { &edits[..] } else { &[] });
        let changes = changes.map(|(key, value)| (key.as_slice(), value.as_deref()));
        if changes.clone().next().is_none() {
            return Ok(());
        }
        let deletes = changes.clone().any(|(_, value)| value.is_none());
        let shared = Arc::clone(&self.shared);
        if shared.reserve.is_released() && !deletes {
            return Err(FULL.into());
        }
        let commit = |definitions: &mut Definitions| definitions.change(changes.clone());
        let mut outcome = shared.with_definitions(commit);
        if outcome.as_ref().is_err_and(|error| shared.reserve.release_if_full_for(error)) && deletes {
            outcome = shared.with_definitions(commit);
        }
        outcome.map_err(|error| self.definitions_failed(error))
    }

    #[cold]
    fn replicate(&self, write: &mut Replicate, unreplicated: &mut Vec<Replicate>, fault: &mut Option<String>) {
        if unreplicated.is_empty() {
            match self.shared.replicate(write) {
                Ok(()) => return,
                Err(error) => *fault = Some(self.definitions_failed(error)),
            }
        }
        unreplicated.push(mem::take(write));
    }

    #[cold]
    fn read_snapshot(&self, read: SnapshotRead, parts: &mut Vec<(u64, Result<SnapshotPart, String>)>) {
        let answer = self.shared.with_definitions(|definitions| definitions.read_snapshot(read));
        parts.extend(answer.map(|(id, part)| (id, part.map_err(|error| self.faults.report(error.to_string())))));
    }

    /// Reports it, and returns the text for the client.
    fn definitions_failed(&self, error: Error) -> String {
        match error {
            Error::Io { cause, .. } => self.faults.write_failed("the definitions", &cause),
            other => self.faults.report(other.to_string()),
        }
    }

    /// An entry that is refused, or whose write fails, is tracked all the same, because its queue may keep it.
    #[inline]
    fn append(
        &mut self,
        queue: QueueId,
        entry: &Entry,
        message: &Message,
        previous: Option<&Message>,
        refused: bool,
    ) -> u64 {
        let bytes =
            if refused { single_copy_bytes(message) } else { self.log.records.copy(queue, entry, message, previous) };
        let backing = self.usage.logged(self.log.generation(), queue, entry.seq, bytes);
        self.track(queue, entry.seq, Tracked::new(entry, Body::Memory(message.clone()), Some(backing)));
        bytes.into()
    }

    /// Damage to a log can bring an entry back twice. The later copy then counts.
    #[inline]
    fn track(&mut self, queue: QueueId, seq: u64, tracked: Tracked) {
        if let Some(duplicate) = self.entries.insert(queue, seq, tracked) {
            self.forget(queue, duplicate);
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, queue: QueueId, seq: u64) {
        if let Some(tracked) = self.entries.remove(queue, seq) {
            if tracked.backing.is_some() {
                self.log.records.remove(queue, seq);
            }
            self.forget(queue, tracked);
        }
    }

    /// Lets go of all that an entry needed. The record that says why must be in the log already.
    #[inline]
    fn forget(&mut self, queue: QueueId, tracked: Tracked) {
        if let Some(backing) = tracked.backing {
            self.release(backing);
        }
        match tracked.body {
            Body::Memory(message) => self.released.push(message),
            Body::Disk(location) => self.segments.space.remove_reference(location.extent(queue)),
        }
    }

    fn drop_queue(&mut self, queue: QueueId) {
        self.ids.forgotten.push((queue, None));
        let (entries, pages) = (self.entries.remove_queue(queue), self.pages.take_names(queue));
        // Without a definition, the next start passes over the queue's records anyway.
        if entries.capacity() > 0 || !pages.is_empty() {
            self.log.records.drop_queue(queue);
        }
        entries.into_values().for_each(|tracked| self.forget(queue, tracked));
        pages.into_iter().for_each(|key| self.discard_page(key));
    }
}
