//! The half of a store that writes, reads and frees segments, so that the log's sync never waits for those.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};

use super::files::Files;
use super::jobs::{Body, Gauges, Item, Job, Jobs, PageContents, Release, Report, WantedBody, Write, WriteJob};
use super::reader::Reader;
use super::writer::Writer;
use crate::ids::QueueId;
use crate::message::Entry;
use crate::store::batch::{Loaded, PagerAnswer};
use crate::store::faults::Faults;
use crate::store::fs::{File, unlink};
use crate::store::lock;
use crate::store::record::{Location, StoredPage};
use crate::store::shared::Shared;
use crate::store::wal::usage::PageKey;

/// How many other jobs a step does before it looks for new writes. Bodies take memory until they are written.
const JOBS_PER_STEP: usize = 8;
/// A job counts once more for each time that it reads this many entries or bodies.
const ENTRIES_PER_JOB: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Writing {
    Normal,
    /// A write has failed, and waits until the engine asks for another try.
    Failed,
    Retrying,
}

pub struct Pager {
    files: Arc<Files>,
    faults: Arc<Faults>,
    gauges: Arc<Gauges>,
    inbox: Receiver<Jobs>,
    reports: Sender<Report>,
    writer: Writer,
    writing: Writing,
    pub(in crate::store) reader: Reader,
    jobs: VecDeque<Job>,
    has_last_jobs: bool,
    /// It turns false when the file system is found to lack them.
    has_holes: bool,
}

impl Pager {
    pub(in crate::store) fn new(
        shared: Arc<Shared>,
        files: Arc<Files>,
        faults: Arc<Faults>,
        gauges: Arc<Gauges>,
        (inbox, reports): (Receiver<Jobs>, Sender<Report>),
    ) -> Self {
        Self {
            reader: Reader::new(files.clone()),
            files,
            faults,
            gauges,
            inbox,
            reports,
            writer: Writer::new(shared),
            writing: Writing::Normal,
            jobs: VecDeque::new(),
            has_last_jobs: false,
            has_holes: true,
        }
    }

    /// Blocks until the engine sends jobs. Returns false instead once the engine has stopped the pager.
    pub fn wait(&mut self) -> bool {
        !self.has_last_jobs && self.inbox.recv().map(|jobs| self.accept(jobs)).is_ok()
    }

    fn accept(&mut self, Jobs { writes, others, retry, is_last }: Jobs) {
        self.writer.queue.extend(writes);
        self.jobs.extend(others);
        self.has_last_jobs |= is_last;
        if retry {
            self.retry();
        }
    }

    fn retry(&mut self) {
        if self.writing == Writing::Failed {
            self.writing = Writing::Retrying;
        }
    }

    /// Does all the writes that wait, and a few other jobs. Returns whether there was anything to do. If so, the engine
    /// may have work as well, and should be woken.
    pub fn step(&mut self, answer: &mut impl FnMut(PagerAnswer)) -> bool {
        while let Ok(jobs) = self.inbox.try_recv() {
            self.accept(jobs);
        }
        let mut has_worked = self.write(answer);
        let mut done = 0;
        while done < JOBS_PER_STEP {
            // The reactor is woken for a step's answers when the step ends, so they must not wait for a slow job.
            let Some(job) = self.jobs.pop_front_if(|job| done == 0 || !job.frees_space()) else { break };
            done += 1 + job.entries() / ENTRIES_PER_JOB;
            self.run(job, answer);
            has_worked = true;
        }
        if has_worked {
            if self.jobs.is_empty() {
                self.reader.rest();
                self.jobs.shrink_to(64);
            }
            let bytes = self.reader.memory_bytes() + self.writer.records.memory_bytes();
            self.gauges.pager_bytes.store(bytes, Ordering::Relaxed);
        }
        has_worked
    }

    /// Whether bodies or pages wait to be written. A batch, and so its confirms, may be held back until they are.
    pub fn has_unwritten_bytes(&self) -> bool {
        self.gauges.unwritten_bytes() > 0
    }

    fn report(&self, report: Report) {
        // The engine is gone only if its thread has panicked.
        let _ = self.reports.send(report);
    }

    fn write(&mut self, answer: &mut impl FnMut(PagerAnswer)) -> bool {
        let has_work =
            self.writing == Writing::Retrying || (self.writing == Writing::Normal && !self.writer.queue.is_empty());
        while self.writing != Writing::Failed
            && let Some(outcome) = self.writer.step()
        {
            match outcome {
                Ok(WriteJob::Write(write)) => self.let_go(write, answer),
                Ok(WriteJob::Sync { end, is_last }) => self.report(Report::Synced { end, is_last }),
                Err(error) => {
                    self.writing = Writing::Failed;
                    self.report(Report::WriteFailed(self.faults.write_failed("a segment", &error)));
                }
            }
        }
        if self.writing == Writing::Retrying {
            self.writing = Writing::Normal;
            self.report(Report::WritesResumed);
        }
        has_work
    }

    fn let_go(&self, write: Write, answer: &mut impl FnMut(PagerAnswer)) {
        self.gauges.unwritten_bytes.fetch_sub(write.memory_bytes, Ordering::Relaxed);
        let bodies = write.items.into_iter().filter_map(|(_, item)| match item {
            Item::Body(message) => Some(message),
            Item::Page(_) => None,
        });
        let messages: Vec<_> = bodies.collect();
        if !messages.is_empty() {
            answer(PagerAnswer::Released(messages));
        }
    }

    fn run(&mut self, job: Job, answer: &mut impl FnMut(PagerAnswer)) {
        match job {
            Job::Read { queue, mut bodies } => answer(match self.read_bodies(queue, &mut bodies) {
                Ok(()) => PagerAnswer::Read {
                    queue,
                    bodies: bodies.into_iter().map(|it| (it.seq, it.into_message())).collect(),
                },
                Err(error) => {
                    self.faults.read_failed(&error);
                    PagerAnswer::ReadFailed { queue }
                }
            }),
            Job::Load { key, page, first_seq, with_bodies } => {
                let queue = page.place.queue;
                // The engine hears of it before the queue does, so it is ready for whatever the queue does next.
                answer(match self.load(key, &page, with_bodies) {
                    Ok(entries) => PagerAnswer::Loaded(Loaded { queue, first_seq, entries }),
                    Err(error) => {
                        self.faults.read_failed(&error);
                        self.report(Report::LoadFailed { key });
                        PagerAnswer::LoadFailed { queue, first_seq }
                    }
                });
            }
            Job::Look { queue, page, wanted } => {
                let outcome = page.map(|page| self.look(&page, wanted.as_deref()));
                let entries = outcome.and_then(|it| it.inspect_err(|error| self.faults.read_failed(error)).ok());
                answer(PagerAnswer::Looked { queue, entries });
            }
            Job::Scan { key, page } => {
                let outcome = self.read_page(&page).inspect_err(|error| self.faults.read_failed(error));
                self.report(Report::Scanned { key, len: page.len, outcome });
            }
            Job::Release(release) => self.release(release, answer),
            Job::FreeLog(file) => self.free_log(&*file),
            Job::Return(messages) => answer(PagerAnswer::Released(messages)),
        }
    }

    fn read_page(&mut self, page: &StoredPage) -> io::Result<PageContents> {
        match self.writer.unwritten(page.extent()) {
            Some(Item::Page(records)) => self.reader.page(page, Some(records)),
            _ => self.reader.page(page, None),
        }
    }

    fn read_bodies(&mut self, queue: QueueId, wanted: &mut [WantedBody]) -> io::Result<()> {
        for WantedBody { body, .. } in wanted.iter_mut() {
            if let Body::Disk(location) = body
                && let Some(Item::Body(message)) = self.writer.unwritten(location.extent(queue))
            {
                *body = Body::Memory(message.clone());
            }
        }
        self.reader.bodies(queue, wanted, !self.jobs.is_empty())
    }

    /// Entries of a page, each with its message unless that is lost.
    fn with_bodies(&mut self, queue: QueueId, entries: &[(Entry, Location)]) -> io::Result<Vec<Entry>> {
        let want = |(entry, body): &(Entry, _)| WantedBody {
            seq: entry.seq,
            body_len: entry.body_len,
            body: Body::Disk(*body),
        };
        let mut wanted: Vec<_> = entries.iter().map(want).collect();
        self.read_bodies(queue, &mut wanted)?;
        let read = entries.iter().zip(wanted);
        Ok(read.map(|((entry, _), wanted)| Entry { message: wanted.into_message(), ..entry.clone() }).collect())
    }

    fn look(&mut self, page: &StoredPage, wanted: Option<&[u64]>) -> io::Result<Vec<Entry>> {
        let mut entries = self.read_page(page)?.entries;
        let Some(wanted) = wanted else { return Ok(entries.into_iter().map(|(entry, _)| entry).collect()) };
        entries.retain(|(entry, _)| wanted.binary_search(&entry.seq).is_ok());
        self.with_bodies(page.place.queue, &entries)
    }

    fn load(&mut self, key: PageKey, page: &StoredPage, with_bodies: bool) -> io::Result<Vec<Entry>> {
        let contents = self.read_page(page)?;
        let (mut entries, mut lost) = (Vec::new(), Vec::new());
        if with_bodies {
            entries = self.with_bodies(page.place.queue, &contents.entries)?;
            lost.extend(entries.extract_if(.., |entry| entry.message.is_none()).map(|entry| entry.seq));
        } else {
            entries.extend(contents.entries.iter().map(|(entry, _)| entry.clone()));
        }
        self.report(Report::Loaded { key, contents, lost });
        Ok(entries)
    }

    fn release(&mut self, mut release: Release, answer: &mut impl FnMut(PagerAnswer)) {
        if let Some(sharers) = release.sharers.take() {
            let mut sharers = lock(&sharers);
            let mut unused: Vec<Range<u32>> = Vec::new();
            for chunk in release.chunks.drain(..).flatten() {
                sharers[chunk as usize] -= 1;
                match unused.last_mut() {
                    _ if sharers[chunk as usize] > 0 => {}
                    Some(last) if last.end == chunk => last.end += 1,
                    _ => unused.push(chunk..chunk + 1),
                }
            }
            release.is_last &= sharers.iter().all(|count| *count == 0);
            release.chunks = unused;
        } else if release.is_last {
            self.writer.forget(release.file).into_iter().for_each(|write| self.let_go(write, answer));
            // The write that failed may have been for this file.
            self.retry();
        }
        match self.free(&release) {
            Ok(()) => {}
            // Another store has removed the file, or its first write has not worked yet.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                self.has_holes = false;
                tracing::warn!(
                    "the file system of {:?} cannot free a part of a file, so a few old messages can keep much disk \
                     space: ext4, XFS, Btrfs, ZFS and APFS can",
                    self.files.layout.root
                );
            }
            Err(error) => {
                self.faults.write_failed("a segment", &error);
                self.report(Report::ReleaseFailed(release));
            }
        }
    }

    fn free_log(&self, file: &dyn File) {
        let layout = &self.files.layout;
        // If a power cut brought the name back, the next start would take the shortened file for a damaged one.
        if layout.fs.sync_dir(&layout.logs()).is_ok() {
            file.free_gradually(layout.sizes.step_bytes);
        }
    }

    /// None of this needs a sync. If a power cut undoes it, the next start does it again.
    fn free(&self, release: &Release) -> io::Result<()> {
        let layout = &self.files.layout;
        let path = self.files.path(release.file).expect("only files that exist are counted");
        if self.files.must_keep(release.file) {
            return Ok(());
        }
        if release.is_last {
            unlink(&*layout.fs, &path)?.inspect(|file| file.free_gradually(layout.sizes.step_bytes));
            return Ok(());
        }
        if release.chunks.is_empty() || !self.has_holes {
            return Ok(());
        }
        let file = layout.fs.open(&path)?;
        let offset = |chunk: u32| u64::from(chunk) * u64::from(layout.sizes.chunk_bytes);
        release.chunks.iter().try_for_each(|chunks| file.punch_hole(offset(chunks.start)..offset(chunks.end)))
    }
}
