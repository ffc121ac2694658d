//! What the engine asks of the pager, and what the pager reports back.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::ids::QueueId;
use crate::message::{Entry, Message};
use crate::store::fs::File;
use crate::store::layout::FileId;
use crate::store::record::{ENTRY_BYTES, Location, StoredPage};
use crate::store::wal::usage::PageKey;

/// A store's memory. Any thread can read it, at the cost of a load.
#[derive(Debug, Default)]
pub struct Gauges {
    pub(in crate::store) engine_bytes: AtomicUsize,
    pub(super) pager_bytes: AtomicUsize,
    pub(super) unwritten_bytes: AtomicUsize,
}

impl Gauges {
    /// What the store's tables and buffers take. Messages are not included.
    pub fn memory_bytes(&self) -> usize {
        self.engine_bytes.load(Ordering::Relaxed) + self.pager_bytes.load(Ordering::Relaxed)
    }

    /// What the bodies and pages take that wait to be written.
    pub fn unwritten_bytes(&self) -> usize {
        self.unwritten_bytes.load(Ordering::Relaxed)
    }
}

/// A point in the segments of one store in this run. Later points are greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub number: u32,
    pub offset: u32,
}

#[derive(Clone, Debug)]
pub enum Body {
    Memory(Message),
    Disk(Location),
}

/// A body that a queue has asked for. Reading it turns it from [`Body::Disk`] into [`Body::Memory`].
pub struct WantedBody {
    pub seq: u64,
    pub body_len: u32,
    pub body: Body,
}

impl WantedBody {
    /// `None` if it could not be read.
    pub fn into_message(self) -> Option<Message> {
        match self.body {
            Body::Memory(message) => Some(message),
            Body::Disk(_) => None,
        }
    }
}

pub enum Item {
    Body(Message),
    /// Entry records without their checksums.
    Page(Vec<u8>),
}

/// Items that follow each other in a segment.
pub struct Write {
    pub start: Position,
    pub len: u32,
    /// The segment will be synced.
    pub is_durable: bool,
    /// Each with its offset.
    pub items: Vec<(u32, Item)>,
    /// Its part of [`Gauges::unwritten_bytes`].
    pub memory_bytes: usize,
}

/// These are carried out strictly in order. One that fails holds up the rest until it is tried again.
pub enum WriteJob {
    Write(Write),
    /// Makes the durable segments safe up to `end`. `is_last` says that this segment gets no more writes.
    Sync {
        end: Position,
        is_last: bool,
    },
}

/// For each chunk of an inherited file, how many stores have not released it.
pub type Sharers = Arc<Mutex<Vec<u16>>>;

/// Chunks of a file that this store will never read again.
pub struct Release {
    pub file: FileId,
    pub chunks: Vec<Range<u32>>,
    /// The store has no other chunks of the file.
    pub is_last: bool,
    /// Other stores may still need the chunks.
    pub sharers: Option<Sharers>,
}

/// These are carried out in order too, so a release never overtakes a read of the same bytes.
pub enum Job {
    Read {
        queue: QueueId,
        bodies: Vec<WantedBody>,
    },
    /// `first_seq` is the queue's name for the page.
    Load {
        key: PageKey,
        page: StoredPage,
        first_seq: u64,
        with_bodies: bool,
    },
    /// See [`Op::Look`](crate::store::Op::Look). Without a page it only answers, in its turn.
    Look {
        queue: QueueId,
        page: Option<StoredPage>,
        wanted: Option<Arc<[u64]>>,
    },
    /// Reads a page only to tell the engine which bodies it refers to.
    Scan {
        key: PageKey,
        page: StoredPage,
    },
    Release(Release),
    /// Frees the blocks of a log file that has been removed.
    FreeLog(Arc<dyn File>),
    /// Hands messages to the reactor to drop.
    Return(Vec<Message>),
}

impl Job {
    /// About how many entries or bodies it reads.
    pub fn entries(&self) -> usize {
        match self {
            Self::Read { bodies, .. } => bodies.len(),
            Self::Load { page, .. } | Self::Scan { page, .. } => (page.len / ENTRY_BYTES) as usize,
            Self::Look { page, .. } => page.map_or(0, |page| (page.len / ENTRY_BYTES) as usize),
            Self::Release(_) | Self::FreeLog(_) | Self::Return(_) => 0,
        }
    }

    pub fn frees_space(&self) -> bool {
        matches!(self, Self::Release(_) | Self::FreeLog(_))
    }
}

/// All that the engine sends at one time. The writes go first, since the other jobs may read what they write.
#[derive(Default)]
pub struct Jobs {
    pub writes: Vec<WriteJob>,
    pub others: Vec<Job>,
    /// Try the write that failed again.
    pub retry: bool,
    /// Nothing will follow.
    pub is_last: bool,
}

/// What could be read of a page.
pub struct PageContents {
    /// The entries have no `message`.
    pub entries: Vec<(Entry, Location)>,
    pub is_damaged: bool,
}

pub enum Report {
    Synced {
        end: Position,
        is_last: bool,
    },
    WriteFailed(String),
    /// All that a failed write held up has been written.
    WritesResumed,
    /// `lost` are the entries whose bodies were asked for and are damaged. The queue was not given those.
    Loaded {
        key: PageKey,
        contents: PageContents,
        lost: Vec<u64>,
    },
    LoadFailed {
        key: PageKey,
    },
    Scanned {
        key: PageKey,
        len: u32,
        outcome: std::io::Result<PageContents>,
    },
    ReleaseFailed(Release),
}
