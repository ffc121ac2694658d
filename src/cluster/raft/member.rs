//! One participant of a group: the crate's state machine, behind the checks that it needs.
//!
//! It drives the crate's `Raft` directly. `RawNode` would hand out all committed entries at once, and hold the response
//! to a heartbeat behind entries that are still being synced.

use std::collections::VecDeque;
use std::mem;

use bytes::Bytes;
use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfChangeV2, Entry, HardState, Message, MessageType};
use raft::{Config, INVALID_ID, ProgressState, Raft, RaftState, ReadOnlyOption, StateRole};

use super::convert::{
    from_crate_entry, from_crate_message, member_id, to_crate_entry, to_crate_members, to_crate_message,
    to_crate_snapshot,
};
use super::log::Log;
use super::message::COUNTER_MAX;
use super::{Members, MessageKind, NotProposed, RaftMessage, Read, Role, StepError, Stored, Violation, Write, require};
use crate::ids::MemberId;
use crate::store::{LogEntry, Position, Vote};

const ELECTION_TICKS: std::ops::Range<usize> = 5..9;
const APPEND_BYTES_MAX: u64 = 256 << 10;
const APPENDS_IN_FLIGHT: usize = 16;
const TWO_LEADERS: &str = "another member claims to lead this leader's term";

pub struct Member {
    raft: Raft<Log>,
    group: u64,
    id: MemberId,
    seed: u64,
    members: Members,
    /// The members have been as they are at least since this index.
    members_since: u64,
    /// The last committed entry that the owner has taken.
    taken: u64,
    last_read: u64,
    writes: Writes,
    sendable: Vec<RaftMessage>,
    /// Each waits for the write of that number.
    held: Vec<(u64, RaftMessage)>,
}

/// What is on its way to the disk. Writes are numbered from 1.
#[derive(Default)]
struct Writes {
    last_taken: u64,
    last_stored: u64,
    /// The number and the last index of each that has been taken and not stored.
    outstanding: VecDeque<(u64, u64)>,
    /// The term and the member voted for, as the crate last had them, and the write that has them.
    vote: (u64, u64),
    vote_write: u64,
    /// For the next write: the first entry that has changed, and the snapshot before it.
    first_index: Option<u64>,
    snapshot: Option<Position>,
    has_failed: bool,
}

impl Writes {
    fn has_next(&self) -> bool {
        self.vote_write > self.last_taken || self.first_index.is_some()
    }

    /// The write after which all that the member has now is on disk.
    fn latest(&self) -> u64 {
        self.last_taken + u64::from(self.has_next())
    }

    /// Notes that the entries after `kept` are being replaced. An outstanding write no longer counts for those, even if
    /// the same entries come back, since a write behind it may take them off the disk again.
    fn replace_after(&mut self, kept: u64) {
        self.outstanding.iter_mut().for_each(|(_, last_index)| *last_index = kept.min(*last_index));
        self.first_index = Some(self.first_index.map_or(kept + 1, |first| first.min(kept + 1)));
    }
}

impl Member {
    /// The seed decides the election timeouts.
    pub fn new(group: u64, id: MemberId, stored: Stored, seed: u64) -> Result<Self, Violation> {
        check_stored(&stored)?;
        let Stored { vote, log_start, entries, applied, members } = stored;
        let voted_for = vote.voted_for.map_or(INVALID_ID, |id| id.0.get());
        let hard_state =
            HardState { term: vote.term, vote: voted_for, commit: vote.commit.max(applied), ..HardState::default() };
        let mut log = Log::new(log_start, RaftState::new(hard_state, to_crate_members(&members)));
        entries.into_iter().for_each(|entry| log.push(entry));
        let config = Config {
            id: id.0.get(),
            applied,
            heartbeat_tick: 1,
            election_tick: ELECTION_TICKS.start,
            max_election_tick: ELECTION_TICKS.end,
            max_size_per_msg: APPEND_BYTES_MAX,
            max_inflight_msgs: APPENDS_IN_FLIGHT,
            check_quorum: true,
            pre_vote: true,
            read_only_option: ReadOnlyOption::Safe,
            ..Config::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let mut member = Self {
            raft: Raft::new(&config, log, &logger).expect("the settings and the members are valid"),
            group,
            id,
            seed,
            members,
            members_since: applied,
            taken: applied,
            last_read: 0,
            writes: Writes { vote: (vote.term, voted_for), ..Writes::default() },
            sendable: Vec::new(),
            held: Vec::new(),
        };
        member.collect();
        Ok(member)
    }

    pub fn id(&self) -> MemberId {
        self.id
    }

    pub fn role(&self) -> Role {
        match self.raft.state {
            StateRole::Follower => Role::Follower,
            StateRole::PreCandidate | StateRole::Candidate => Role::Candidate,
            StateRole::Leader => Role::Leader,
        }
    }

    pub fn leader(&self) -> Option<MemberId> {
        member_id(self.raft.leader_id)
    }

    pub fn term(&self) -> u64 {
        self.raft.term
    }

    pub fn last_index(&self) -> u64 {
        self.log().end()
    }

    pub fn commit(&self) -> u64 {
        self.raft.raft_log.committed
    }

    pub fn applied(&self) -> u64 {
        self.raft.raft_log.applied
    }

    /// The entry before the first that is kept.
    pub fn log_start(&self) -> Position {
        self.log().start()
    }

    pub fn term_at(&self, index: u64) -> Option<u64> {
        self.log().term_at(index)
    }

    /// The length of the data in the entries after this one.
    pub fn bytes_after(&self, index: u64) -> u64 {
        self.log().bytes_after(index)
    }

    /// The index must be in the log.
    pub fn entry(&self, index: u64) -> &LogEntry {
        self.log().entry(index)
    }

    pub fn vote(&self) -> Vote {
        Vote { term: self.term(), voted_for: member_id(self.raft.vote), commit: self.commit() }
    }

    /// Whether it asks for pre-votes, and has not raised its term yet.
    pub fn is_pre_candidate(&self) -> bool {
        self.raft.state == StateRole::PreCandidate
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    pub fn has_committed_in_term(&self) -> bool {
        self.commit() > 0 && self.raft.commit_to_current_term()
    }

    pub fn is_handing_over(&self) -> bool {
        self.raft.lead_transferee.is_some()
    }

    /// How far a member has stored this leader's log. Only a leader knows.
    pub fn matched(&self, member: MemberId) -> Option<u64> {
        self.raft.prs().get(member.0.get()).filter(|_| self.leads()).map(|progress| progress.matched)
    }

    fn log(&self) -> &Log {
        self.raft.store()
    }

    fn leads(&self) -> bool {
        self.raft.state == StateRole::Leader
    }

    /// Until its first snapshot a member stores nothing, so it may promise nothing: neither a vote nor an entry.
    fn is_joining(&self) -> bool {
        self.members.voters.is_empty()
    }

    fn has_unstored_entries(&self) -> bool {
        self.raft.raft_log.persisted < self.last_index()
    }

    /// The crate asserts that a new leader's whole log is stored, and a sole voter wins as soon as it campaigns.
    fn would_win_too_early(&self) -> bool {
        self.members.voters == [self.id] && self.has_unstored_entries()
    }

    pub fn tick(&mut self) {
        if !self.writes.has_failed && (self.leads() || !self.would_win_too_early()) {
            self.raft.tick();
            self.collect();
        }
    }

    /// For an owner that keeps time itself, and never ticks.
    pub fn heartbeat(&mut self) {
        self.raft.ping();
        self.collect();
    }

    /// Followers then learn of a commit from the next append or heartbeat, which halves the messages of a lone entry.
    pub fn skip_commit_broadcasts(&mut self) {
        self.raft.skip_bcast_commit(true);
    }

    /// Frees the buffers that a member with nothing to do has no use for.
    pub fn shrink(&mut self) {
        self.raft.maybe_free_inflight_buffers();
        self.raft.raft_log.unstable.entries.shrink_to_fit();
        self.raft.mut_store().shrink();
        self.writes.outstanding.shrink_to_fit();
        self.held.shrink_to_fit();
    }

    /// Takes a peer's message. The caller has checked that it came from the member that it names.
    pub fn step(&mut self, message: RaftMessage) -> Result<(), StepError> {
        require(message.group == self.group && message.to == self.id, "a Raft message is for another member")?;
        message.check()?;
        // The crate looks at no more than the term of a message from an earlier one.
        if message.term >= self.term() {
            self.check_against_state(&message)?;
        }
        if self.must_ignore(&message) {
            return Ok(());
        }
        let from = message.from.0.get();
        let is_rejection = message.kind == MessageKind::AppendResponse && message.reject;
        self.step_crate(to_crate_message(message));
        // A rejection that comes late can set the next index back past what the follower has acknowledged since.
        if is_rejection && let Some(progress) = self.raft.mut_prs().get_mut(from) {
            progress.next_idx = progress.next_idx.max(progress.matched + 1);
        }
        Ok(())
    }

    fn check_against_state(&self, message: &RaftMessage) -> Result<(), StepError> {
        let leads_that_term = self.leads() && message.term == self.term();
        match message.kind {
            MessageKind::Append | MessageKind::Heartbeat if leads_that_term => Err(Violation::from(TWO_LEADERS).into()),
            MessageKind::Heartbeat if message.commit > self.last_index() => Err(StepError::Forgotten),
            MessageKind::Append => {
                let terms = [message.log_term].into_iter().chain(message.entries.iter().map(|entry| entry.term));
                let mut entries = (message.index..).zip(terms).map(|(index, term)| Position { index, term });
                Ok(entries.try_for_each(|entry| self.check_against_committed(entry))?)
            }
            MessageKind::AppendResponse if leads_that_term => {
                Ok(require(message.index <= self.last_index(), "a follower answers for entries that were never sent")?)
            }
            _ => Ok(()),
        }
    }

    fn check_against_committed(&self, entry: Position) -> Result<(), Violation> {
        let agrees = entry.index > self.commit() || self.term_at(entry.index).is_none_or(|term| term == entry.term);
        require(agrees, "the leader contradicts a committed entry")
    }

    fn must_ignore(&self, message: &RaftMessage) -> bool {
        let is_from_stranger = || self.raft.prs().get(message.from.0.get()).is_none();
        self.writes.has_failed
            || match message.kind {
                MessageKind::Heartbeat => false,
                // Only an append at the very start could match an empty log. It rejects others, which asks for a snapshot.
                MessageKind::Append => self.is_joining() && message.index == 0,
                MessageKind::PreVote | MessageKind::Vote => self.is_joining(),
                MessageKind::AppendResponse | MessageKind::HeartbeatResponse => is_from_stranger(),
                // Requests leave only when the log is stored, so this answers no current one. It must not make a leader.
                MessageKind::PreVoteResponse | MessageKind::VoteResponse => {
                    is_from_stranger() || self.has_unstored_entries()
                }
                MessageKind::TimeoutNow => self.would_win_too_early(),
            }
    }

    fn step_crate(&mut self, message: Message) {
        self.raft.step(message).expect("the crate refuses only proposals, and those are checked first");
        self.collect();
    }

    /// Gives a leader a message of its own about a member. A follower would forward some of these.
    fn tell_leader(&mut self, msg_type: MessageType, about: MemberId, reject: bool) {
        if self.leads() {
            self.step_crate(Message { msg_type, from: about.0.get(), reject, ..Message::default() });
        }
    }

    /// Takes out of the crate what the last call left there. Every call that changes the crate ends with this.
    fn collect(&mut self) {
        let key = [self.id.0.get().to_be_bytes(), self.term().to_be_bytes()];
        let hash = xxhash_rust::xxh3::xxh3_64_with_seed(key.as_flattened(), self.seed);
        self.raft.set_randomized_election_timeout(ELECTION_TICKS.start + (hash % ELECTION_TICKS.len() as u64) as usize);
        if !self.leads() {
            self.raft.read_states.clear();
        }
        self.collect_vote();
        self.collect_entries();
        self.collect_messages();
    }

    fn collect_vote(&mut self) {
        let vote = (self.raft.term, self.raft.vote);
        if vote == self.writes.vote || self.is_joining() {
            return;
        }
        if vote.0 != self.writes.vote.0 {
            // They may acknowledge entries that the new term replaces before they are ever stored.
            self.held.clear();
        }
        self.writes.vote = vote;
        self.writes.vote_write = self.writes.last_taken + 1;
    }

    fn collect_entries(&mut self) {
        let raft_log = &mut self.raft.raft_log;
        let (unstable, log) = (&mut raft_log.unstable, &mut raft_log.store);
        if let Some(last) = unstable.entries.last() {
            let (index, term) = (last.index, last.term);
            log.drop_after(unstable.offset - 1);
            self.writes.replace_after(unstable.offset - 1);
            unstable.entries.iter().for_each(|entry| log.push(from_crate_entry(entry)));
            unstable.stable_entries(index, term);
        }
    }

    /// Store, then send: a power cut must not take back a vote, or an entry that a majority was counted on.
    fn collect_messages(&mut self) {
        for message in mem::take(&mut self.raft.msgs) {
            // The owner learns of it from `snapshots_needed`.
            if message.msg_type == MessageType::MsgSnapshot {
                continue;
            }
            let message = from_crate_message(self.group, message);
            let write = match message.kind {
                // These promise no entry. A sole voter leads before its term is stored, and could lead it twice.
                MessageKind::Append
                | MessageKind::Heartbeat
                | MessageKind::HeartbeatResponse
                | MessageKind::TimeoutNow => self.writes.vote_write,
                _ => self.writes.latest(),
            };
            if write <= self.writes.last_stored {
                self.sendable.push(message);
            } else {
                self.held.push((write, message));
            }
        }
    }

    pub fn has_messages(&self) -> bool {
        !self.sendable.is_empty()
    }

    /// The messages that may be sent now.
    pub fn take_messages(&mut self) -> Vec<RaftMessage> {
        mem::take(&mut self.sendable)
    }

    pub fn check_proposal(&self, changes_members: bool) -> Result<(), NotProposed> {
        if !self.leads() {
            Err(NotProposed::NotLeader)
        } else if self.is_handing_over() {
            Err(NotProposed::HandingOver)
        } else if changes_members && (self.raft.has_pending_conf() || !self.has_committed_in_term()) {
            // Until this leader has committed, a change of its predecessor's that it never saw could still win.
            Err(NotProposed::MembersChanging)
        } else {
            Ok(())
        }
    }

    /// Appends an entry, and returns its index.
    pub fn propose(&mut self, data: Bytes, changes_members: bool) -> Result<u64, NotProposed> {
        self.check_proposal(changes_members)?;
        let entry = to_crate_entry(self.last_index() + 1, LogEntry { term: self.term(), changes_members, data });
        self.step_crate(Message {
            msg_type: MessageType::MsgPropose,
            entries: vec![entry].into(),
            ..Message::default()
        });
        Ok(self.last_index())
    }

    /// A change of the commit index alone is not worth a write, since the leader tells it again.
    pub fn has_write(&self) -> bool {
        self.writes.has_next()
    }

    /// All that has changed since the last write was taken. That one need not have been stored yet.
    pub fn take_write(&mut self) -> Option<Write> {
        if !self.has_write() {
            return None;
        }
        let last_index = self.last_index();
        let first_index = self.writes.first_index.take().unwrap_or(last_index + 1);
        self.writes.last_taken += 1;
        self.writes.outstanding.push_back((self.writes.last_taken, last_index));
        Some(Write {
            number: self.writes.last_taken,
            vote: self.vote(),
            snapshot: self.writes.snapshot.take(),
            first_index,
            entries: (first_index..=last_index).map(|index| self.log().entry(index).clone()).collect(),
        })
    }

    /// The write of this number has been synced, and all before it.
    pub fn on_stored(&mut self, number: u64) {
        assert!(number <= self.writes.last_taken, "only a write that was taken can have been stored");
        self.writes.has_failed = false;
        self.writes.last_stored = self.writes.last_stored.max(number);
        while let Some((_, index)) = self.writes.outstanding.pop_front_if(|&mut (write, _)| write <= number) {
            // A snapshot may have replaced that entry.
            if let Some(term) = self.term_at(index) {
                self.raft.on_persist_entries(index, term);
            }
        }
        let released = self.held.extract_if(.., |&mut (write, _)| write <= number);
        self.sendable.extend(released.map(|(_, message)| message));
        self.collect();
    }

    /// The member takes no part in the group until the owner has repeated the write, and reports it stored.
    pub fn on_write_failed(&mut self) {
        self.writes.has_failed = true;
        self.become_follower();
    }

    /// For an owner that can prove that no leader will replace the entries up to this one. The log must have it.
    pub fn commit_to(&mut self, index: u64) {
        self.raft.raft_log.commit_to(index);
    }

    /// Whether an entry is committed, stored here and not yet taken.
    pub fn has_committed(&self) -> bool {
        self.taken < self.commit().min(self.raft.raft_log.persisted)
    }

    /// The next entry to apply, and its index.
    pub fn take_committed(&mut self) -> Option<(u64, LogEntry)> {
        self.has_committed().then(|| {
            self.taken += 1;
            (self.taken, self.log().entry(self.taken).clone())
        })
    }

    /// Reports the entries up to this one as applied. Each that changes members is reported by itself, with the members
    /// that it makes. An index that a snapshot has overtaken is ignored.
    pub fn on_applied(&mut self, index: u64, members: Option<&Members>) -> Result<(), Violation> {
        assert!(index <= self.taken, "only an entry that was taken can have been applied");
        if index <= self.applied() {
            return Ok(());
        }
        let first_change = (self.applied() + 1..=index).find(|&index| self.log().entry(index).changes_members);
        let is_reported = first_change.is_none_or(|change| change == index && members.is_some());
        require(is_reported, "a change of members was applied without its members")?;
        if let Some(members) = members.filter(|&members| *members != self.members) {
            members.check()?;
            self.change_members(members);
            self.members_since = index;
        }
        self.raft.commit_apply(index);
        self.collect();
        Ok(())
    }

    fn change_members(&mut self, members: &Members) {
        // The crate lets a removed leader go on leading, and a removed candidate win. Both then panic.
        if !members.voters.contains(&self.id) && self.role() != Role::Follower {
            self.become_follower();
        }
        let old = mem::replace(&mut self.members, members.clone());
        // New voters come first, since the crate refuses a step that leaves none.
        let voters = members.voters.iter().filter(|id| !old.voters.contains(id));
        let learners = members.learners.iter().filter(|id| !old.learners.contains(id));
        let removed = old.all().filter(|&id| members.all().all(|kept| kept != id));
        let steps = (voters.map(|&id| (ConfChangeType::AddNode, id)))
            .chain(learners.map(|&id| (ConfChangeType::AddLearnerNode, id)))
            .chain(removed.map(|id| (ConfChangeType::RemoveNode, id)));
        for (change_type, id) in steps {
            let step = ConfChangeSingle { change_type, node_id: id.0.get(), ..ConfChangeSingle::default() };
            let change = ConfChangeV2 { changes: vec![step].into(), ..ConfChangeV2::default() };
            self.raft.apply_conf_change(&change).expect("one member changes, and a voter remains");
        }
    }

    /// Asks a majority whether this member still leads, and returns the read's number. The crate would drop a read
    /// before the leader has committed in its term.
    pub fn start_read(&mut self) -> Option<u64> {
        if !self.leads() || !self.has_committed_in_term() {
            return None;
        }
        self.last_read += 1;
        // With the term, it differs from those of earlier processes, whose responses may still be on their way.
        let data = [self.term().to_be_bytes(), self.last_read.to_be_bytes()].concat().into();
        let entries = vec![Entry { data, ..Entry::default() }].into();
        self.step_crate(Message { msg_type: MessageType::MsgReadIndex, entries, ..Message::default() });
        Some(self.last_read)
    }

    /// Reads finish in their order. Those of a member that stops leading never do.
    pub fn take_finished_read(&mut self) -> Option<Read> {
        if self.raft.read_states.is_empty() {
            return None;
        }
        let read = self.raft.read_states.remove(0);
        let number = read.request_ctx.last_chunk().expect("`start_read` made the context");
        Some(Read { number: u64::from_be_bytes(*number), index: read.index })
    }

    /// For a follower whose leader is known to be down. It would otherwise ignore pre-votes for a whole timeout.
    pub fn forget_leader(&mut self) {
        if self.role() == Role::Follower && self.leader().is_some() {
            self.become_follower();
        }
    }

    pub fn abandon_pre_vote(&mut self) {
        if self.is_pre_candidate() {
            self.become_follower();
        }
    }

    pub fn step_down(&mut self) {
        if self.leads() {
            self.become_follower();
        }
    }

    fn become_follower(&mut self) {
        self.raft.become_follower(self.term(), INVALID_ID);
        self.collect();
    }

    /// Asks for pre-votes now, if this member is a voter that can.
    pub fn campaign(&mut self) {
        if self.raft.promotable() && !self.writes.has_failed && !self.would_win_too_early() {
            self.step_crate(Message { msg_type: MessageType::MsgHup, ..Message::default() });
        }
    }

    /// Asks another voter to take over, and returns whether that is under way. It is given up after an election timeout.
    pub fn hand_over(&mut self, to: MemberId) -> bool {
        if to != self.id {
            self.tell_leader(MessageType::MsgTransferLeader, to, false);
        }
        self.raft.lead_transferee == Some(to.0.get())
    }

    pub fn cancel_hand_over(&mut self) {
        self.raft.abort_leader_transfer();
    }

    /// A message to that member was dropped.
    pub fn on_unreachable(&mut self, member: MemberId) {
        self.tell_leader(MessageType::MsgUnreachable, member, false);
    }

    /// The members that need entries which this leader no longer has, each with the lowest index that its snapshot may
    /// have. An older one might not list that member, which would then ignore it.
    pub fn snapshots_needed(&self) -> Vec<(MemberId, u64)> {
        let lowest_index = self.members_since.max(self.log_start().index);
        self.members.all().filter(|&member| self.needs_snapshot(member)).map(|member| (member, lowest_index)).collect()
    }

    fn needs_snapshot(&self, member: MemberId) -> bool {
        let progress = self.raft.prs().get(member.0.get());
        self.leads() && progress.is_some_and(|progress| progress.state == ProgressState::Snapshot)
    }

    /// That member has taken a snapshot, and gets the entries after its index.
    pub fn on_snapshot_sent(&mut self, member: MemberId, index: u64) {
        if self.needs_snapshot(member) {
            let index = index.min(self.commit());
            self.raft.mut_prs().get_mut(member.0.get()).expect("it needs a snapshot").pending_snapshot = index;
            self.tell_leader(MessageType::MsgSnapStatus, member, false);
        }
    }

    /// That member will be found to need one again, after its next response to a heartbeat.
    pub fn on_snapshot_failed(&mut self, member: MemberId) {
        self.tell_leader(MessageType::MsgSnapStatus, member, true);
    }

    /// Offers a snapshot that has arrived whole. If it is taken, the next write has it, and `at` counts as applied. It is
    /// not if its leader has been deposed, if the log has that entry already, or if it does not list this member.
    pub fn restore(&mut self, from: MemberId, term: u64, at: Position, members: Members) -> Result<bool, Violation> {
        require(from != self.id, "a snapshot is from its own receiver")?;
        let is_in_range = (1..=COUNTER_MAX).contains(&at.index) && (1..=term).contains(&at.term) && term <= COUNTER_MAX;
        require(is_in_range, "a snapshot's term or index is out of range")?;
        members.check()?;
        if term < self.term() || self.writes.has_failed {
            return Ok(false);
        }
        require(!self.leads() || term > self.term(), TWO_LEADERS)?;
        self.check_against_committed(at)?;

        let committed = self.commit();
        let (msg_type, from, to) = (MessageType::MsgSnapshot, from.0.get(), self.id.0.get());
        let mut message = Message { msg_type, from, to, term, ..Message::default() };
        message.set_snapshot(to_crate_snapshot(at, &members));
        self.raft.step(message).expect("the crate refuses only proposals");
        let is_taken = self.raft.snap().is_some();
        if is_taken {
            self.raft.raft_log.stable_snap(at.index);
            self.raft.mut_store().restart_at(at);
            // `commit_apply` would refuse an index that is not stored yet.
            self.raft.raft_log.applied = at.index;
            (self.members, self.members_since, self.taken) = (members, at.index, at.index);
            self.writes.replace_after(committed);
            (self.writes.snapshot, self.writes.first_index) = (Some(at), Some(at.index + 1));
        }
        self.collect();
        Ok(is_taken)
    }

    /// Drops the entries up to this index, but none that is not applied. Returns the new start of the log.
    pub fn compact(&mut self, index: u64) -> Position {
        let index = index.min(self.applied());
        if index > self.log_start().index {
            self.raft.mut_store().drop_up_to(index);
        }
        self.log_start()
    }
}

fn check_stored(stored: &Stored) -> Result<(), Violation> {
    let Stored { vote, log_start, entries, applied, members } = stored;
    require(log_start.index <= COUNTER_MAX && vote.term <= COUNTER_MAX, "a stored term or index is out of range")?;
    let last_index = log_start.index + entries.len() as u64;
    if last_index > 0 || *members != Members::default() {
        members.check()?;
    }
    require((log_start.index..=last_index).contains(applied), "the applied index is outside the stored log")?;
    require(vote.commit <= last_index, "the commit index is past the stored log")?;
    let terms = [log_start.term].into_iter().chain(entries.iter().map(|entry| entry.term)).chain([vote.term]);
    let have_terms = (log_start.index == 0) == (log_start.term == 0) && entries.iter().all(|entry| entry.term > 0);
    require(have_terms && terms.is_sorted(), "the terms of the stored log fall, or pass that of the vote")
}
