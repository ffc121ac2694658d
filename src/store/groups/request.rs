//! What a reactor asks of the group store, and what it hears back. These are plain values.

use std::num::NonZeroU64;
use std::sync::Arc;

use bytes::Bytes;

use super::decision::{ClockOffset, Flags, Holder, Refusal, Sender};
use super::stream_state::StreamState;
use crate::ids::{MemberId, QueueId};
use crate::message::{Entry, Page, StreamQuery, TakenIds};
use crate::store::batch::PagerAnswer;
use crate::store::replication::{LogEntry, Position, Vote};

/// Each is about one queue, and comes from the reactor that has that queue's member.
///
/// The *changes* of a queue take effect in their order: Write, Commit, Delete, Forget and AbandonSnapshot. The other
/// requests keep their own order, and may overtake a change that has not been answered.
#[derive(Debug)]
pub enum Request {
    /// Answered by [`Answer::Written`] once it is safe, however long that takes.
    Write(Write),
    /// The entries up to this index are committed. It must not come before a Write that replaces one of them.
    Commit(u64),
    /// Drops the member and its data, and leaves a mark that the store has had the queue.
    Delete,
    /// The queue is gone for good, so the member and the mark both go.
    Forget,
    /// The answer of a group's only voter to [`Answer::Damaged`]. Until the process ends, what cannot be read counts as
    /// lost, and is not reported again.
    KeepReadable,

    /// Begins a leadership, in place of any earlier one. `term` is any number that tells it from those.
    /// [`Answer::Image`] comes once `index` has been applied.
    Lead {
        term: u64,
        index: u64,
    },
    /// Carried out in order, each once `after` has been applied. One for a leadership that has ended does nothing.
    Page {
        term: u64,
        after: u64,
        paging: Paging,
    },
    /// Drops the leadership's pages and requests.
    StopLeading,

    /// Begins to send the state as it is now. The reactor chooses the number, and does not use it again.
    OpenSnapshot {
        snapshot: u64,
    },
    /// Asks for one more [`Answer::SnapshotPart`]. Several may be asked for at once, and those past the end get no
    /// answer. The snapshot does not end before the index `ends_from`.
    NextSnapshotPart {
        snapshot: u64,
        ends_from: u64,
    },
    /// The last part and a failure close it too.
    CloseSnapshot {
        snapshot: u64,
    },

    /// Begins to receive a state, beside the one that the queue has. [`Start::snapshot`] puts it in that one's place.
    BeginSnapshot {
        snapshot: u64,
    },
    /// A part from another store, or from an [`Encoder`](super::Encoder). Appends may then be in any order, but are best
    /// about in that of their numbers, and none may come twice. It is answered by [`Answer::SnapshotPartTaken`].
    AddSnapshotPart {
        snapshot: u64,
        part: Bytes,
    },
    AbandonSnapshot {
        snapshot: u64,
    },
}

impl Request {
    pub(super) fn is_change(&self) -> bool {
        matches!(self, Self::Write(_) | Self::Commit(_) | Self::Delete | Self::Forget | Self::AbandonSnapshot { .. })
    }

    /// About what it holds in memory.
    pub(super) fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Write(write) => write.entries.iter().map(|entry| size_of::<LogEntry>() + entry.data.len()).sum(),
                Self::AddSnapshotPart { part, .. } => part.len(),
                _ => 0,
            }
    }
}

#[derive(Clone, Debug)]
pub struct Write {
    pub member: MemberId,
    /// It only comes back in the answer.
    pub number: u64,
    /// The first write under a member id must have one. It takes effect before the rest.
    pub start: Option<Box<Start>>,
    /// Its commit index acts as a [`Request::Commit`].
    pub vote: Vote,
    pub offset: ClockOffset,
    /// If there are entries, they replace any that are stored from this index on.
    pub first_index: u64,
    pub entries: Vec<LogEntry>,
}

/// Gives a queue's member its id and its place in the log. All entries after that place go.
#[derive(Clone, Debug)]
pub struct Start {
    /// The node's member id in the catalog group. The store only keeps it.
    pub node_member: MemberId,
    pub position: Position,
    /// The group's members at `position`. The data of each later entry that changes members takes their place.
    pub members: Bytes,
    /// A snapshot, all of whose parts have been taken, which becomes the state. Without one, a queue that has no member
    /// starts empty, and one that has a member keeps its state and applies its log up to `position`.
    pub snapshot: Option<u64>,
}

/// The same as the [`Op`](crate::store::Op)s of these names, with the same [`PagerAnswer`]s. Entries have this node's
/// times.
#[derive(Debug)]
pub enum Paging {
    /// The answer has every number. An entry that the state lacks counts as lost.
    Read(Vec<u64>),
    /// The entries need no messages. It never fails: see [`Answer::SpillFailed`].
    Spill(Vec<Entry>),
    Load {
        first_seq: u64,
        with_bodies: bool,
    },
    Look {
        first_seq: u64,
        wanted: Option<Arc<[u64]>>,
    },
    /// Answered by [`Answer::PageDropped`], unless the page was loaded first.
    DropPage {
        first_seq: u64,
    },
    /// Only a stream asks this, and nothing else.
    Stream(StreamQuery),
}

#[derive(Debug)]
pub enum Answer {
    /// This write is safe, and so are the queue's earlier ones.
    Written {
        queue: QueueId,
        number: u64,
    },
    /// For every reactor: the log cannot be written. The store tries again each second.
    Failing,
    /// For every reactor: all that had failed is safe now.
    Working,
    /// For every reactor: [`Client::is_behind`](super::Client::is_behind) has said yes, and may now say no.
    CaughtUp,
    /// For every reactor: some of the queue's state cannot be read. Nothing more is applied, and no image or snapshot is
    /// given, until [`Request::KeepReadable`] or a new state.
    Damaged {
        queue: QueueId,
    },

    Image {
        queue: QueueId,
        term: u64,
        image: Box<Image>,
    },
    Paged {
        queue: QueueId,
        term: u64,
        answer: PagerAnswer,
    },
    /// The entries that a dropped page had. They stay in the state until decisions remove them.
    PageDropped {
        queue: QueueId,
        term: u64,
        seqs: Vec<u64>,
    },
    /// The disk has refused a page. The store keeps it in memory, so more spills would gain little for a while.
    SpillFailed {
        queue: QueueId,
        term: u64,
    },

    /// The last part has an `end`.
    SnapshotPart {
        queue: QueueId,
        snapshot: u64,
        part: Bytes,
        end: Option<SnapshotEnd>,
    },
    SnapshotPartTaken {
        queue: QueueId,
        snapshot: u64,
    },
    /// One that was being sent or received is gone.
    SnapshotFailed {
        queue: QueueId,
        snapshot: u64,
        cause: String,
    },
}

/// Where a snapshot's receiver is once it has all parts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotEnd {
    pub position: Position,
    pub members: Bytes,
}

/// A state, for a new leader's queue. Times are by this node's clock, and no entry has its message.
#[derive(Debug, Default)]
pub struct Image {
    /// The offset that the times were moved by, which is that of the last write.
    pub offset: ClockOffset,
    pub next_seq: u64,
    /// These two have what no holder has, as in a [`RecoveredQueue`](crate::store::RecoveredQueue), sorted by number.
    pub entries: Vec<Entry>,
    pub pages: Vec<Page>,
    /// Each with its entries, in the order of their delivery numbers.
    pub holders: Vec<(Holder, Vec<(NonZeroU64, Entry)>)>,
    pub senders: Vec<SenderAnswers>,
    pub active: Option<Holder>,
    pub flags: Flags,
    /// A stream's state and the bytes of its bodies, unless it has never had a message or a name. It has no entries or pages.
    pub stream: Option<(StreamState, u64)>,
    /// Their times stay by the queue clock.
    pub ids: TakenIds,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SenderAnswers {
    pub sender: Sender,
    pub handled: u64,
    pub received_below: u64,
    /// In their order.
    pub refusals: Vec<Refusal>,
}

/// What one reactor starts with.
#[derive(Debug, Default)]
pub struct RecoveredGroups {
    pub members: Vec<RecoveredMember>,
    /// The queues whose members were deleted here.
    pub deleted: Vec<QueueId>,
    pub local_streams: Vec<RecoveredStream>,
}

#[derive(Debug)]
pub struct RecoveredMember {
    pub queue: QueueId,
    pub member: MemberId,
    /// If this is not the node's member id any more, the member may have lost votes and entries.
    pub node_member: MemberId,
    /// Its commit index is at least the applied one, and at most the log's last.
    pub vote: Vote,
    pub offset: ClockOffset,
    pub applied: Position,
    /// As of `applied`.
    pub members: Bytes,
    /// The entries after `applied`.
    pub log: Vec<LogEntry>,
    /// It stands for an [`Answer::Damaged`].
    pub is_damaged: bool,
}

/// A stream that has no group. All whole batches of its log have been applied.
#[derive(Debug)]
pub struct RecoveredStream {
    pub queue: QueueId,
    pub applied: u64,
    pub image: Image,
}
