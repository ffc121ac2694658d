//! Tests of the whole store, and the rig that they share.

mod bodies;
mod cluster;
mod crashes;
mod damage;
mod faults;
mod fixture;
mod ids;
mod model;
mod real_disk;
mod restarts;
mod space;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::ids::QueueId;
use crate::message::{DeathReason, Entry, Envelope, Message};
use crate::store::paging::jobs::{Body, WantedBody};
use crate::store::{
    Batch, Directory, Error, FakeDisk, FileSystem, Loaded, Op, PagerAnswer, RecoveredQueue, Returned, Sizes, Store,
};
use crate::time::Time;

const A: QueueId = QueueId(1);
const B: QueueId = QueueId(2);
const CHUNK_BYTES: u64 = Sizes::TINY.chunk_bytes as u64;
const FILE_BYTES: u64 = Sizes::TINY.file_bytes;
/// The file in use and two spares, each of which may overshoot by a batch.
const IDLE_LOG_BYTES: u64 = 5 * FILE_BYTES;

fn body(seq: u64) -> String {
    format!("the body of message {seq:06}")
}

fn message(seq: u64) -> Message {
    Message::new(Envelope { routing_key: b"key", ..Envelope::default() }, body(seq).as_bytes())
}

fn entry(seq: u64) -> Entry {
    entry_of(seq, message(seq))
}

fn entry_of(seq: u64, message: Message) -> Entry {
    Entry {
        body_len: message.body().len() as u32,
        message: Some(message),
        seq,
        enqueued: Time(seq),
        expires: Time::NEVER,
        due: Time(0),
        returns: 0,
        level: 0,
        redelivered: false,
        durable: true,
        is_tracked: true,
        death: None,
    }
}

fn appends(queue: QueueId, seqs: Range<u64>) -> impl Iterator<Item = Op> {
    seqs.map(move |seq| Op::Append { queue, entry: entry(seq) })
}

fn removes(queue: QueueId, seqs: Range<u64>) -> impl Iterator<Item = Op> {
    seqs.map(move |seq| Op::Remove { queue, seq })
}

fn spill(queue: QueueId, seqs: Range<u64>) -> Op {
    Op::Spill { queue, entries: seqs.map(entry).collect() }
}

fn evicts(queue: QueueId, seqs: Range<u64>) -> impl Iterator<Item = Op> {
    seqs.map(move |seq| Op::Evict { queue, seq, message: message(seq) })
}

fn load(queue: QueueId, first_seq: u64) -> Op {
    Op::Load { queue, first_seq, with_bodies: true }
}

fn define(key: &str, value: Option<&str>) -> Op {
    Op::Define(vec![(key.into(), value.map(Into::into))])
}

fn seqs(entries: &[Entry]) -> Vec<u64> {
    entries.iter().map(|entry| entry.seq).collect()
}

fn open(disk: &FakeDisk) -> Result<Directory, Error> {
    Directory::open_with(Arc::new(disk.clone()), Path::new("/data"), Sizes::TINY)
}

fn contents(disk: &FakeDisk, path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    super::fs::read_at_most(&*disk.open(path).unwrap(), 0, u64::MAX, &mut bytes).unwrap();
    bytes
}

/// Gives tracked entries their bodies without running a batch, which would start the store's upkeep.
fn fill_in_bodies(store: &mut Store, queue: QueueId, entries: &mut [Entry]) {
    let mut wanted = store.engine.wanted_bodies(queue, entries.iter().map(|entry| entry.seq));
    store.pager.reader.bodies(queue, &mut wanted, false).unwrap();
    entries.iter_mut().zip(wanted).for_each(|(entry, wanted)| entry.message = wanted.into_message());
}

/// Reads a page with its bodies and leaves it as it is, which [`Op::Load`] would not.
fn peek(store: &mut Store, queue: QueueId, first_seq: u64) -> Vec<Entry> {
    let (pages, reader) = (&store.engine.pages, &mut store.pager.reader);
    let entries = reader.page(&pages.all[&pages.names[&(queue, first_seq)]].stored, None).unwrap().entries;
    let want =
        |(entry, body): &(Entry, _)| WantedBody { seq: entry.seq, body_len: entry.body_len, body: Body::Disk(*body) };
    let mut wanted: Vec<_> = entries.iter().map(want).collect();
    reader.bodies(queue, &mut wanted, false).unwrap();
    entries
        .into_iter()
        .zip(wanted)
        .map(|((entry, _), wanted)| Entry { message: wanted.into_message(), ..entry })
        .collect()
}

/// Runs both halves of each store until none has anything left to do.
fn run_until_idle(stores: &mut [Store], answer: &mut impl FnMut(PagerAnswer)) {
    stores.iter_mut().for_each(|store| store.engine.retry());
    while stores.iter_mut().fold(false, |busy, store| busy | store.engine.maintain() | store.pager.step(answer)) {}
}

/// A batch that has been run, and the answers that it led to.
#[derive(Default)]
struct Outcome {
    batch: Batch,
    loaded: Vec<Loaded>,
    unloaded: Vec<(QueueId, u64)>,
    read: Vec<Vec<(u64, Option<Message>)>>,
    unread: Vec<QueueId>,
}

impl std::ops::Deref for Outcome {
    type Target = Batch;

    fn deref(&self) -> &Batch {
        &self.batch
    }
}

/// One store with the queues `A` and `B`.
struct Rig {
    disk: FakeDisk,
    store: Store,
    a: RecoveredQueue,
    b: RecoveredQueue,
}

impl Rig {
    fn new() -> Self {
        Self::start(FakeDisk::new(1))
    }

    fn start(disk: FakeDisk) -> Self {
        let (mut store, mut queues) =
            open(&disk).unwrap().recover(1, &BTreeMap::from([(A, 0), (B, 0)])).unwrap().remove(0);
        assert!(queues.iter().flat_map(|queue| &queue.entries).all(|entry| entry.message.is_none()));
        queues.iter_mut().for_each(|queue| fill_in_bodies(&mut store, queue.id, &mut queue.entries));
        let [a, b] = queues.try_into().unwrap();
        Self { disk, store, a, b }
    }

    fn stop(self) -> FakeDisk {
        self.store.close();
        self.disk
    }

    fn restart(self) -> Self {
        Self::start(self.stop())
    }

    fn crash(self) -> Self {
        self.disk.cut_power();
        Self::start(self.disk)
    }

    fn attempt(&mut self, ops: impl IntoIterator<Item = Op>) -> Outcome {
        let batch = Batch { ops: ops.into_iter().collect(), sync: true, ..Batch::default() };
        let mut outcome = Outcome { batch, ..Outcome::default() };
        self.store.engine.run(&mut outcome.batch);
        while self.store.pager.step(&mut |answer| match answer {
            PagerAnswer::Read { bodies, .. } => outcome.read.push(bodies),
            PagerAnswer::ReadFailed { queue } => outcome.unread.push(queue),
            PagerAnswer::Loaded(loaded) => outcome.loaded.push(loaded),
            PagerAnswer::LoadFailed { queue, first_seq } => outcome.unloaded.push((queue, first_seq)),
            PagerAnswer::Looked { .. } => unreachable!("these tests look at no page"),
            PagerAnswer::Released(messages) => outcome.batch.released.extend(messages),
            PagerAnswer::Stream { .. } => unreachable!("only the group store has streams"),
        }) {
            self.store.engine.poll();
        }
        outcome
    }

    #[track_caller]
    fn run(&mut self, ops: impl IntoIterator<Item = Op>) -> Outcome {
        let batch = self.attempt(ops);
        assert_eq!([&batch.log_fault, &batch.spill_fault, &batch.definitions_fault], [&None; 3]);
        batch
    }

    /// Publishes pages of ten messages, and spills each.
    fn backlog(&mut self, queue: QueueId, pages: Range<u64>) {
        for first in pages.map(|page| page * 10) {
            self.run(appends(queue, first..first + 10).chain([spill(queue, first..first + 10)]));
        }
    }

    /// Publishes and removes messages, ten at a time.
    fn flow(&mut self, queue: QueueId, seqs: Range<u64>) {
        for first in seqs.step_by(10) {
            self.run(appends(queue, first..first + 10));
            self.run(removes(queue, first..first + 10));
        }
    }

    fn load(&mut self, queue: QueueId, first_seq: u64) -> Vec<Entry> {
        self.run([load(queue, first_seq)]).loaded.remove(0).entries
    }

    fn idle(&mut self) {
        run_until_idle(std::slice::from_mut(&mut self.store), &mut drop);
    }

    /// Syncs the segments, which commits their pages.
    fn commit_pages(&mut self) {
        self.store.engine.segments.request_sync();
        self.run([]);
        self.run([]);
    }

    /// Checks that reading these entries gives their bodies.
    #[track_caller]
    fn assert_readable(&mut self, queue: QueueId, seqs: Range<u64>) {
        let bodies: Vec<_> = seqs.clone().map(|seq| (seq, Some(message(seq)))).collect();
        assert_eq!(self.run([Op::Read { queue, seqs: seqs.collect() }]).read, [bodies]);
    }

    /// The numbers of all that `A` came up with, in memory or not.
    fn all_of_a(&mut self) -> Vec<u64> {
        let mut entries = self.a.entries.clone();
        for page in self.a.pages.clone() {
            entries.extend(self.load(A, page.first_seq));
        }
        entries.sort_by_key(|entry| entry.seq);
        assert!(entries.iter().all(|found| found.message == entry(found.seq).message));
        seqs(&entries)
    }
}
