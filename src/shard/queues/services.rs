//! What all of a reactor's queues share. No connection can reach any of it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use super::deduplicator::IdServices;
use super::disk_reads::{DiskReads, ReadBy};
use super::info::QueueInfo;
use super::local_streams::LocalStreams;
use super::memory::MemoryBudget;
use super::recorder::Recorders;
use super::republish::Republisher;
use crate::catalog::Settings;
use crate::collections::Timers;
use crate::context::{GlobalPrefetch, ShardContext};
use crate::ids::{ChannelId, QueueKey};
use crate::message::StreamQuery;
use crate::queue::Origin;
use crate::shard::journal::Journal;
use crate::store::Op;
use crate::store::groups::Paging;
use crate::time::Time;

const RECENT_SETTINGS_MAX: usize = 8;

/// Which publishes the queues take. Outside a cluster they take all.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Admission {
    #[default]
    All,
    /// The node has not registered since its start, and a deletion from its last run may still take effect. Its queues
    /// do not run: they take no publish, and nothing in them expires.
    NotRunning,
    /// The node is being removed, and its queues must become empty.
    OwnDeadLetters,
}

impl Admission {
    #[cold]
    pub fn admits(self, origin: Origin) -> bool {
        self == Self::All || (self == Self::OwnDeadLetters && matches!(origin, Origin::Republish { .. }))
    }
}

#[derive(Default)]
pub struct QueueServices {
    pub admission: Admission,
    pub journal: Journal,
    pub disk_reads: DiskReads,
    pub memory: MemoryBudget,
    pub republisher: Republisher,
    pub recorders: Recorders,
    pub local_streams: LocalStreams,
    pub copy_turns: CopyTurns,
    pub ids: IdServices,
    pub timers: Timers<QueueKey>,
    /// The queues that had more work than their last slice.
    pub scheduled: VecDeque<QueueKey>,
    /// The queues that keep histograms of their times, each with when it is next asked whether it still needs them.
    pub histogram_reviews: VecDeque<(Time, QueueKey)>,
    /// Of the channels that have one, and that consume a queue here.
    pub global_prefetches: HashMap<ChannelId, Arc<GlobalPrefetch>>,
    /// The settings that queues were last given, the latest first.
    recent_settings: VecDeque<Arc<Settings>>,
}

impl QueueServices {
    /// Finds equal settings of another queue, if it can, since most queues are set up in one of a few ways.
    pub fn share_settings(&mut self, settings: Settings) -> Arc<Settings> {
        let found = self.recent_settings.iter().position(|recent| **recent == settings);
        let shared = found.and_then(|index| self.recent_settings.remove(index)).unwrap_or_else(|| settings.into());
        self.recent_settings.truncate(RECENT_SETTINGS_MAX - 1);
        self.recent_settings.push_front(shared.clone());
        shared
    }

    #[inline]
    pub fn has_room_to_read(&self) -> bool {
        self.memory.has_room_to_read(self.disk_reads.bytes())
    }

    /// Asks whichever store has a queue's messages for some of them, which will take about `bytes`.
    pub fn read(&mut self, queue: &mut QueueInfo, by: ReadBy, seqs: Vec<u64>, bytes: usize) {
        self.disk_reads.expect_messages(queue.id, by, &seqs, bytes, queue.recorder.is_some());
        match &mut queue.recorder {
            Some(recorder) => recorder.page(Paging::Read(seqs)),
            None => self.journal.log(Op::Read { queue: queue.id, seqs }),
        }
    }

    pub fn ask_stream(&mut self, queue: &mut QueueInfo, by: ReadBy, query: StreamQuery, shard: &mut ShardContext) {
        let bytes = if let StreamQuery::Read { bytes, .. } = query { bytes } else { 0 };
        self.disk_reads.expect_messages(queue.id, by, &[], bytes, true);
        match &mut queue.local_log {
            Some(log) => log.ask(query, shard),
            None => queue.recorder.as_mut().expect("a stream is local or led").page(Paging::Stream(query)),
        }
    }

    pub fn is_disk_behind(&self) -> bool {
        self.journal.is_behind() || self.memory.waits_for_disk()
    }

    #[inline]
    pub fn has_room_to_republish(&self) -> bool {
        self.republisher.has_room(self.memory.dead_letters_max())
    }
}

/// All that a queue's actor works with, beside its own state.
pub struct Context<'a> {
    pub shard: &'a mut ShardContext,
    pub services: &'a mut QueueServices,
}

/// Gives the queues that are being copied a turn for one piece each, in the order in which they asked. A policy can start
/// thousands of copies.
#[derive(Default)]
pub struct CopyTurns {
    pub given: BTreeSet<QueueKey>,
    pub waiting: VecDeque<QueueKey>,
}

impl CopyTurns {
    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.given.is_empty() && self.waiting.is_empty()
    }
}
