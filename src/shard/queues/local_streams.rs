//! The streams that have no group, which are those of a broker that is in no cluster.
//!
//! The group store keeps them as it does a member, so there is one way to store a stream. In place of Raft, the reactor
//! writes each turn's decisions as entries that are committed already.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use bytes::Bytes;

use crate::amqp::Name;
use crate::context::{Outboxes, PauseReason, PausedPublishers, ShardContext};
use crate::ids::{QueueId, QueueKey};
use crate::message::{Entry, StreamQuery};
use crate::queue::{EnqueueResult, Origin};
use crate::store::groups::{
    Client, ClockOffset, Decision, Encoder, LOCAL_MEMBER, Paging, RecoveredStream, Request, Start, Write,
};
use crate::store::{LogEntry, Position, Vote};

const TERM: u64 = 1;

fn store(shard: &mut ShardContext) -> &mut Client {
    shard.group_store.as_mut().expect("a broker with streams has a group store")
}

/// What a reactor's local streams share.
pub struct LocalStreams {
    pub keys: BTreeMap<QueueId, QueueKey>,
    /// What the store had at the start, until each stream has taken its own.
    pub recovered: BTreeMap<QueueId, RecoveredStream>,
    /// The streams that have decided something in this turn.
    pub unwritten: Vec<QueueKey>,
    /// How many writes the store has yet to answer.
    writes: usize,
    pub is_failing: bool,
    /// The publishers that wait for the store to catch up.
    pub paused: PausedPublishers,
}

impl Default for LocalStreams {
    fn default() -> Self {
        let (keys, recovered, unwritten) = Default::default();
        let paused = PausedPublishers::new(PauseReason::Backlog);
        Self { keys, recovered, unwritten, writes: 0, is_failing: false, paused }
    }
}

impl LocalStreams {
    /// Nobody waits for a write that can still succeed.
    pub fn is_still(&self) -> bool {
        self.unwritten.is_empty() && (self.writes == 0 || self.is_failing)
    }
}

/// One stream's side of the store. A write is known by the index of its first entry.
pub struct LocalLog {
    id: QueueId,
    key: QueueKey,
    encoder: Encoder,
    /// The stored offsets that have changed since the last write. They go with the next, and start one themselves only
    /// when none is under way. Nothing slows acknowledgements, so they would otherwise pile up before a disk that fails.
    offsets: BTreeMap<Name, Option<u64>>,
    /// It is among the unwritten.
    is_listed: bool,
    next_index: u64,
    /// The offset after the last message that has been appended.
    end: u64,
    /// The writes that are not safe yet, each with the stream's end after it.
    writes: VecDeque<(u64, u64)>,
    /// Each with the write that it waits for.
    publishers: VecDeque<(u64, Origin)>,
    is_in_store: bool,
    /// The store answers queries only within a leadership.
    has_leadership: bool,
}

impl LocalLog {
    pub fn open(id: QueueId, key: QueueKey, recovered: Option<&RecoveredStream>, all: &mut LocalStreams) -> Self {
        all.keys.insert(id, key);
        Self {
            id,
            key,
            encoder: Encoder::default(),
            offsets: BTreeMap::new(),
            is_listed: false,
            next_index: recovered.map_or(0, |it| it.applied) + 1,
            end: 0,
            writes: VecDeque::new(),
            publishers: VecDeque::new(),
            is_in_store: recovered.is_some(),
            has_leadership: false,
        }
    }

    #[inline]
    fn plan_write(&mut self, all: &mut LocalStreams) {
        if !mem::replace(&mut self.is_listed, true) {
            all.unwritten.push(self.key);
        }
    }

    #[inline]
    fn encoder(&mut self, all: &mut LocalStreams) -> &mut Encoder {
        self.plan_write(all);
        &mut self.encoder
    }

    #[inline]
    pub fn append(&mut self, entry: &Entry, all: &mut LocalStreams) {
        self.encoder(all).append(entry, entry.loaded_message(), ClockOffset(0));
        self.end = entry.seq + 1;
    }

    pub fn push(&mut self, decision: &Decision<'_>, all: &mut LocalStreams) {
        self.encoder(all).push(decision);
    }

    pub fn store_offset(&mut self, name: &Name, offset: Option<u64>, all: &mut LocalStreams) {
        self.offsets.insert(name.clone(), offset);
        if self.writes.is_empty() {
            self.plan_write(all);
        }
    }

    /// Accepts a run once all that has been decided so far is safe.
    pub fn confirm(&mut self, origin: Origin, all: &mut LocalStreams, shard: &mut ShardContext) {
        let write = if self.encoder.is_empty() { self.writes.back().map(|it| it.0) } else { Some(self.next_index) };
        match write {
            _ if matches!(origin, Origin::Channel(_, None)) => {}
            Some(write) => self.publishers.push_back((write, origin)),
            None => shard.outboxes.enqueued(origin, EnqueueResult::Accepted),
        }
        if let Origin::Channel(channel, _) = origin
            && !shard.is_stopping
            && store(shard).is_behind()
        {
            all.paused.pause(channel.connection(), &mut shard.outboxes);
        }
    }

    /// The write that will have what is decided now.
    pub fn next_write(&self) -> u64 {
        self.next_index
    }

    /// The query must be about what is safe.
    pub fn ask(&mut self, query: StreamQuery, shard: &mut ShardContext) {
        if !mem::replace(&mut self.has_leadership, true) {
            store(shard).push(self.id, Request::Lead { term: TERM, index: 0 });
        }
        store(shard).push(self.id, Request::Page { term: TERM, after: 0, paging: Paging::Stream(query) });
    }

    /// Gives the store this turn's decisions, of which there are some.
    pub fn write(&mut self, all: &mut LocalStreams, shard: &mut ShardContext) {
        store(shard).push(self.id, Request::Write(self.take_write(all)));
    }

    fn take_write(&mut self, all: &mut LocalStreams) -> Write {
        self.is_listed = false;
        while let Some((name, offset)) = self.offsets.pop_first() {
            self.encoder.push(&Decision::StoreOffset(name, offset));
        }
        let entry = |data| LogEntry { term: TERM, changes_members: false, data };
        let entries: Vec<_> = self.encoder.finish().map(entry).collect();
        let first_index = self.next_index;
        self.next_index += entries.len() as u64;
        let start = (!mem::replace(&mut self.is_in_store, true)).then(|| {
            let position = Position { index: 0, term: TERM };
            Box::new(Start { node_member: LOCAL_MEMBER, position, members: Bytes::new(), snapshot: None })
        });
        let (vote, offset) = (Vote { term: TERM, voted_for: None, commit: self.next_index - 1 }, ClockOffset(0));
        self.writes.push_back((first_index, self.end));
        all.writes += 1;
        Write { member: LOCAL_MEMBER, number: first_index, start, vote, offset, first_index, entries }
    }

    fn finish_writes(&mut self, number: u64, all: &mut LocalStreams) -> u64 {
        let mut safe_end = 0;
        while let Some((_, end)) = self.writes.pop_front_if(|(write, _)| *write <= number) {
            (safe_end, all.writes) = (end, all.writes - 1);
        }
        if self.writes.is_empty() && !self.offsets.is_empty() {
            self.plan_write(all);
        }
        safe_end
    }

    /// Returns the offset below which all messages are now safe.
    pub fn on_written(&mut self, number: u64, all: &mut LocalStreams, shard: &mut ShardContext) -> u64 {
        let safe_end = self.finish_writes(number, all);
        while let Some((_, origin)) = self.publishers.pop_front_if(|(write, _)| *write <= number) {
            shard.budget.spend(1);
            shard.outboxes.enqueued(origin, EnqueueResult::Accepted);
        }
        safe_end
    }

    /// Answers all who wait. The store tries a failed write again, so their messages may still be stored.
    pub fn give_up(&mut self, result: EnqueueResult, outboxes: &mut Outboxes) {
        self.publishers.drain(..).for_each(|(_, origin)| outboxes.enqueued(origin, result));
    }

    pub fn shrink(&mut self) {
        self.writes.shrink_to_fit();
        self.publishers.shrink_to_fit();
    }

    /// The stream has been deleted.
    pub fn end(mut self, all: &mut LocalStreams, shard: &mut ShardContext) {
        self.give_up(EnqueueResult::NoTarget, &mut shard.outboxes);
        all.keys.remove(&self.id);
        all.writes -= self.writes.len();
        if self.is_in_store {
            store(shard).push(self.id, Request::Forget);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::test_key;

    #[test]
    fn acknowledgements_during_a_write_become_one_decision_after_it() {
        let (all, name) = (&mut LocalStreams::default(), Name::from("billing"));
        let mut log = LocalLog::open(QueueId(1), test_key(0), None, all);
        log.store_offset(&name, Some(0), all);
        assert!(all.unwritten.pop().is_some());
        let first = log.take_write(all);

        (1..=1000).for_each(|offset| log.store_offset(&name, Some(offset), all));
        assert!(all.unwritten.is_empty() && !all.is_still());
        log.finish_writes(first.number, all);
        assert!(all.unwritten.pop().is_some());
        let (second, mut expected) = (log.take_write(all), Encoder::default());
        expected.push(&Decision::StoreOffset(name, Some(1000)));
        assert!(second.entries.into_iter().map(|entry| entry.data).eq(expected.finish()));

        log.finish_writes(second.number, all);
        assert!(all.is_still());
    }
}
