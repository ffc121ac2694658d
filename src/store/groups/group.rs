//! What the store has of each member, which is the same whether it comes from the log thread or from a replay.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;

use bytes::Bytes;

use super::block_files::BlockFiles;
use super::decision::{ClockOffset, Invalid, decode, read_part};
use super::request::{RecoveredMember, Request, Start, Write};
use super::state::{Dropped, Source, State};
use super::stream_state::LOCAL_MEMBER;
use crate::ids::{MemberId, QueueId};
use crate::store::replication::{LogEntry, Position, Vote};

/// Stands for entries that a damaged log has lost. It is no part of any batch, so the batch that it ends up in is invalid.
const LOST: Bytes = Bytes::from_static(&[u8::MAX]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Sound,
    /// Nothing is applied or read.
    Damaged,
    /// What cannot be read counts as lost.
    KeepsReadable,
}

#[derive(Debug)]
pub struct Group {
    pub member: MemberId,
    pub node_member: MemberId,
    pub vote: Vote,
    pub offset: ClockOffset,
    /// It is never within a batch.
    pub applied: Position,
    pub members: Bytes,
    /// The entries after `applied`.
    pub log: VecDeque<LogEntry>,
    pub state: State,
    pub health: Health,
    /// The last checkpoint has all but its blocks as it is.
    pub is_saved: bool,
}

fn has_decisions(entry: &LogEntry) -> bool {
    !entry.changes_members && !entry.data.is_empty()
}

impl Group {
    pub fn new(member: MemberId, Start { node_member, position, members, .. }: Start, mut state: State) -> Self {
        let is_local = member == LOCAL_MEMBER;
        if is_local {
            state.stream.get_or_insert_default();
        }
        Self {
            member,
            node_member,
            vote: Vote { term: position.term, voted_for: None, commit: position.index },
            offset: ClockOffset::default(),
            applied: position,
            members,
            log: VecDeque::new(),
            state,
            // No other member has what it cannot read.
            health: if is_local { Health::KeepsReadable } else { Health::Sound },
            is_saved: false,
        }
    }

    fn last_index(&self) -> u64 {
        self.applied.index + self.log.len() as u64
    }

    /// Keeps the state under a new id. The entries up to the new place are applied as usual, but change no members.
    fn restart(&mut self, member: MemberId, Start { node_member, position, members, .. }: Start) {
        let empty = LogEntry { term: position.term, changes_members: false, data: Bytes::new() };
        let count = position.index.saturating_sub(self.applied.index);
        // After damage the place can be any distance past the log's end. One empty entry stands for all that are missing.
        let kept = count.min(self.log.len() as u64 + 1);
        self.log.resize(kept as usize, empty.clone());
        self.applied.index += count - kept;
        for entry in self.log.iter_mut().filter(|entry| entry.changes_members) {
            *entry = LogEntry { term: entry.term, ..empty.clone() };
        }
        (self.member, self.node_member, self.members) = (member, node_member, members);
        self.vote.commit = self.last_index();
    }

    fn write(&mut self, Write { vote, offset, first_index, entries, .. }: Write) {
        self.vote = Vote { commit: vote.commit.max(self.vote.commit), ..vote };
        (self.offset, self.is_saved) = (offset, false);
        for (index, entry) in (first_index..).zip(entries) {
            if index > self.last_index() + 1 {
                self.log = [LogEntry { term: entry.term, changes_members: false, data: LOST }].into();
                self.applied.index = index - 2;
            }
            // An entry that has been applied is committed, so it can only be replaced by itself.
            if let Some(kept) = index.checked_sub(self.applied.index + 1) {
                self.log.truncate(kept as usize);
                self.log.push_back(entry);
            }
        }
    }

    /// How many committed entries take effect together next, and whether they end a batch.
    fn next_entries(&self) -> Option<(usize, bool)> {
        let committed = self.vote.commit.saturating_sub(self.applied.index) as usize;
        let first = self.log.front().filter(|_| committed > 0)?;
        if !has_decisions(first) {
            return Some((1, false));
        }
        self.log.iter().take(committed).enumerate().find_map(|(number, entry)| {
            // The leader that began the batch is gone, and so is the rest of it.
            if entry.term != first.term {
                return Some((number, false));
            }
            (has_decisions(entry) && matches!(read_part(&entry.data), Ok((_, true)))).then_some((number + 1, true))
        })
    }

    fn join(&self, count: usize) -> Result<Bytes, Invalid> {
        if count == 1 {
            return Ok(self.log[0].data.slice(1..));
        }
        let parts = self.log.iter().take(count).filter(|entry| has_decisions(entry));
        let parts = parts.map(|entry| Ok(read_part(&entry.data)?.0)).collect::<Result<Vec<_>, Invalid>>()?;
        Ok(parts.concat().into())
    }

    /// Applies what is committed, and shows each batch to `on_batch`.
    pub fn apply(&mut self, files: &mut BlockFiles, mut on_batch: impl FnMut(&[u8])) -> io::Result<()> {
        while self.health != Health::Damaged
            && let Some((count, ends_batch)) = self.next_entries()
        {
            self.is_saved = false;
            if ends_batch {
                let batch = self.join(count);
                let is_lost = self.health == Health::KeepsReadable
                    && !batch.as_ref().is_ok_and(|batch| decode(batch).all(|decision| decision.is_ok()));
                if !is_lost {
                    let batch = batch?;
                    self.state.apply(&batch, Source::Log, files)?;
                    on_batch(&batch);
                }
            }
            for entry in self.log.drain(..count) {
                self.applied = Position { index: self.applied.index + 1, term: entry.term };
                if entry.changes_members {
                    // It may be a slice of a link's buffer.
                    self.members = Bytes::copy_from_slice(&entry.data);
                }
            }
        }
        Ok(())
    }

    pub fn log_bytes(&self) -> usize {
        self.log.iter().map(|entry| entry.data.len()).sum::<usize>() + self.log.capacity() * size_of::<LogEntry>()
    }

    /// About what it takes without its loose entries.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.members.len() + self.log_bytes() + self.state.memory_bytes()
    }

    pub fn recovered(&self, queue: QueueId) -> RecoveredMember {
        let Self { member, node_member, offset, applied, .. } = *self;
        let mut vote = Vote { commit: self.vote.commit.clamp(applied.index, self.last_index()), ..self.vote };
        let last_term = self.log.back().map_or(applied.term, |entry| entry.term);
        if vote.term < last_term {
            (vote.term, vote.voted_for) = (last_term, None);
        }
        let (members, log) = (self.members.clone(), self.log.iter().cloned().collect());
        let is_damaged = self.health == Health::Damaged;
        RecoveredMember { queue, member, node_member, vote, offset, applied, members, log, is_damaged }
    }
}

#[derive(Debug, Default)]
pub struct Groups {
    pub members: BTreeMap<QueueId, Box<Group>>,
    /// The queues whose members were deleted.
    pub deleted: BTreeSet<QueueId>,
    /// The queues that have lost their member or their mark since the last checkpoint.
    pub removed: BTreeSet<QueueId>,
    /// The blocks of the states that have been deleted or replaced since then.
    pub dropped: Vec<(QueueId, Dropped)>,
}

impl Groups {
    /// Takes a Write, a Commit, a Delete or a Forget. `snapshot` is the state that a Write installs.
    pub fn change(&mut self, queue: QueueId, request: Request, snapshot: Option<State>) {
        match request {
            Request::Write(mut write) => {
                if let Some(start) = write.start.take() {
                    if snapshot.is_some() {
                        // Until a checkpoint has the new state, a crash brings the old one back.
                        self.remove(queue, false);
                    }
                    self.deleted.remove(&queue);
                    match self.members.get_mut(&queue) {
                        Some(group) => group.restart(write.member, *start),
                        None => {
                            let group = Group::new(write.member, *start, snapshot.unwrap_or_default());
                            self.members.insert(queue, Box::new(group));
                        }
                    }
                }
                // A write can still come for a member that has just been deleted.
                if let Some(group) = self.members.get_mut(&queue).filter(|group| group.member == write.member) {
                    group.write(write);
                }
            }
            Request::Commit(index) => {
                self.members.entry(queue).and_modify(|group| group.vote.commit = group.vote.commit.max(index));
            }
            Request::Delete => {
                self.remove(queue, true);
                self.deleted.insert(queue);
            }
            Request::Forget => {
                self.remove(queue, true);
                self.deleted.remove(&queue);
            }
            _ => unreachable!("no other request changes a member"),
        }
    }

    fn remove(&mut self, queue: QueueId, is_consumed: bool) {
        self.removed.insert(queue);
        if let Some(group) = self.members.remove(&queue) {
            let State { blocks, dropped, .. } = group.state;
            let earlier = dropped.into_iter().map(|it| Dropped { is_consumed: is_consumed || it.is_consumed, ..it });
            let all = earlier.chain(blocks.iter().map(|block| Dropped::of(block, is_consumed)));
            self.dropped.extend(all.map(|dropped| (queue, dropped)));
        }
    }

    /// The blocks that the last checkpoint may have, and memory has not.
    pub fn all_dropped(&self) -> impl Iterator<Item = (QueueId, &Dropped)> {
        let of_members = self.members.iter().flat_map(|(queue, it)| it.state.dropped.iter().map(|it| (*queue, it)));
        self.dropped.iter().map(|(queue, dropped)| (*queue, dropped)).chain(of_members)
    }
}
