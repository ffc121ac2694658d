//! What a reactor asks of its store, and what it hears back.
//!
//! An *entry* is one message in one queue, named by the queue's id and a sequence number. It is *durable* if it must
//! outlive the process. Its *body* is its whole [`Message`]. A *page* is a group of entries that has left memory.
//!
//! The store *tracks* an entry from [`Op::Append`], [`Op::Evict`] or [`Op::Load`] until [`Op::Remove`], [`Op::Spill`]
//! or [`Op::DropQueue`]. Only the store knows where the body of a tracked entry is on disk.

use std::sync::Arc;

use super::replication::{Replicate, RowEdit, SnapshotPart, SnapshotRead};
use crate::ids::QueueId;
use crate::message::{DeathReason, Entry, Message, Millis, StreamAnswer, TakenId};
use crate::time::Time;

/// The part of an entry that can change while it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Returned {
    pub returns: u32,
    pub due: Time,
    pub death: Option<DeathReason>,
}

impl Returned {
    pub fn of(entry: &Entry) -> Self {
        Self { returns: entry.returns, due: entry.due, death: entry.death }
    }
}

/// One change or request. A store carries them out in order.
#[derive(Debug)]
pub enum Op {
    /// A durable entry, with its body, joins a queue. The copies of one publish are next to each other.
    Append { queue: QueueId, entry: Entry },
    /// The queue took this id with the entry of the [`Op::Append`] just before. Both are stored, or neither.
    TakeId { queue: QueueId, id: TakenId },
    /// The ids that the queue took up to this time need not be kept.
    ForgetIds { queue: QueueId, up_to: Millis },
    /// A tracked, durable entry was given back: it is now redelivered, and in this state.
    Return { queue: QueueId, seq: u64, state: Returned },
    /// Some entries have been delivered, and no [`Op::Return`] will name them. The coming stop is to count as a crash.
    OmitCleanStop,
    /// A tracked entry is gone for good.
    Remove { queue: QueueId, seq: u64 },
    /// The queue keeps an entry and drops its body. The store writes the body, unless it has it on disk already.
    /// If the disk refuses, the store keeps the body in memory and tries again.
    Evict { queue: QueueId, seq: u64, message: Message },
    /// Asks for the bodies of tracked entries. The answer is [`PagerAnswer::Read`] or [`PagerAnswer::ReadFailed`].
    Read { queue: QueueId, seqs: Vec<u64> },
    /// Entries leave memory as the page named by the first one's number. Those without a body must be tracked.
    ///
    /// They are either ready entries of one level in rising order, or delayed entries, which all have `due` set, in
    /// any order. They come back in the same order.
    Spill { queue: QueueId, entries: Vec<Entry> },
    /// A page comes back into memory. The answer is [`PagerAnswer::Loaded`] or [`PagerAnswer::LoadFailed`].
    Load { queue: QueueId, first_seq: u64, with_bodies: bool },
    /// Shows a page, which stays as it is. The answer is [`PagerAnswer::Looked`]. It has all entries without their bodies,
    /// or those with the `wanted` numbers, which are sorted, with theirs.
    Look { queue: QueueId, first_seq: u64, wanted: Option<Arc<[u64]>> },
    /// Every entry of a page is gone for good. If the page was asked for, the answer still comes, and the queue must do
    /// nothing with its entries but remove them.
    DropPage { queue: QueueId, first_seq: u64 },
    /// The queue is gone, and its definition with it.
    DropQueue { queue: QueueId },
    /// Sets each key to its value, or deletes it. The definitions of one batch take effect together or not at all.
    Define(Vec<RowEdit>),
    /// One synced transaction of a cluster's log and rows. If it fails, it comes back in [`Batch::unreplicated`].
    Replicate(Box<Replicate>),
    /// The answer is in [`Batch::snapshot_parts`].
    ReadSnapshot(SnapshotRead),
}

/// The entries of a page. There are fewer than were spilled only if the disk lost some.
#[derive(Debug)]
pub struct Loaded {
    pub queue: QueueId,
    pub first_seq: u64,
    pub entries: Vec<Entry>,
}

/// What the pager tells the reactor. Reads and loads are answered in the order in which they were asked, whenever
/// they are done: before or after their batch has come back.
#[derive(Debug)]
pub enum PagerAnswer {
    /// The bodies, in the order of the request. `None` is one that was lost to damage, whose entry should be removed.
    /// Entries that were not tracked at the time of the request are left out.
    Read { queue: QueueId, bodies: Vec<(u64, Option<Message>)> },
    /// The disk failed for now. Nothing has changed, and the queue can ask again.
    ReadFailed { queue: QueueId },
    /// The page is gone, and its entries are tracked.
    Loaded(Loaded),
    /// The disk failed for now. The page is as before: it can be asked for again, or dropped.
    LoadFailed { queue: QueueId, first_seq: u64 },
    /// It keeps its order with the reads. There are no entries if the disk failed, or there is no such page by now.
    Looked { queue: QueueId, entries: Option<Vec<Entry>> },
    /// Only the group store gives it.
    Stream { queue: QueueId, answer: StreamAnswer },
    /// Bodies that have been written, for the reactor to drop. See [`Batch::released`].
    Released(Vec<Message>),
}

/// Goes to the storage thread full, and comes back with its outcome, to be cleared and used again.
#[derive(Debug, Default)]
pub struct Batch {
    pub ops: Vec<Op>,
    /// Somebody waits for the removals to be safe. Appends and definitions are always synced.
    pub sync: bool,

    /// The spills that were refused, with their entries as they were. There is no such page: a load or a drop of it
    /// that was already on its way does nothing, and gets no answer.
    pub unspilled: Vec<Loaded>,
    /// Why the appends and removals may not be safe on disk.
    pub log_fault: Option<String>,
    /// Why a spill was refused, or an evicted body is still in memory. More of them will be, for a while.
    pub spill_fault: Option<String>,
    /// Why none of the definitions took effect, or why there is something in `unreplicated`.
    pub definitions_fault: Option<String>,
    /// The transaction that failed, and those after it, which were not tried. They must be written again in this order,
    /// before any other.
    pub unreplicated: Vec<Replicate>,
    /// The parts that were asked for, each with its snapshot's number, or why that snapshot has failed.
    pub snapshot_parts: Vec<(u64, Result<SnapshotPart, String>)>,
    /// Messages that the store has let go of. The reactor drops them, so that its pool gets them back.
    pub released: Vec<Message>,
}
