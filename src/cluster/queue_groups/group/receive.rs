//! Takes the messages of a group's other members.

use super::handover::HandoverRequest;
use super::{Followed, Group};
use crate::cluster::Violation;
use crate::cluster::queue_groups::message::{Envelope, LeaderNote, Message};
use crate::cluster::queue_groups::shared::Shared;
use crate::cluster::raft::{MessageKind, RaftMessage, Role, StepError};
use crate::ids::{MemberId, NodeNumber};

/// How many appends one group keeps while the store is behind, and how many bytes all do. The leader sends others again.
const DEFERRED_MAX: usize = 32;
const DEFERRED_BYTES_MAX: usize = if cfg!(test) { 4 << 10 } else { 16 << 20 };

fn bytes_of(append: &RaftMessage) -> usize {
    size_of::<RaftMessage>() + append.entries.iter().map(|entry| entry.data.len()).sum::<usize>()
}

impl Group {
    pub fn receive(&mut self, envelope: Envelope, shared: &mut Shared) -> Result<(), Violation> {
        let Envelope { node, reactor, message, .. } = envelope;
        if let Some(reactor) = reactor {
            match self.reactors.iter_mut().find(|(known, _)| *known == node) {
                Some((_, known)) => *known = reactor,
                None => self.reactors.push((node, reactor)),
            }
        }
        if self.install.is_some() {
            return Ok(());
        }
        match message {
            Message::Raft(message, note) => return self.on_raft(node, message, note, shared),
            Message::Wake { from, term, leader, cut_off } => self.on_wake((node, from), term, leader, cut_off, shared),
            Message::Admit { id, former } => self.on_admit(node, Some(id), former, shared),
            Message::Absent => self.on_admit(node, None, None, shared),
            Message::Removed { id, index } => self.on_removed(id, index, shared),
            Message::SnapshotPart(part) => self.on_snapshot_part(node, *part, shared),
            Message::SnapshotReply { snapshot, outcome } => self.on_snapshot_reply(node, snapshot, outcome, shared),
        }
        Ok(())
    }

    fn on_raft(
        &mut self,
        node: NodeNumber,
        message: RaftMessage,
        note: Option<LeaderNote>,
        shared: &mut Shared,
    ) -> Result<(), Violation> {
        // It is for a member that this node had before.
        if message.to != self.id() {
            return Ok(());
        }
        let (from, term, commit) = (message.from, message.term, message.commit);
        match self.roster.get(from) {
            Some(listed) if listed.node != node => return Err("a member's message comes from another node".into()),
            Some(_) => {}
            None => self.note_stranger(node, from),
        }
        match message.kind {
            // A member that cannot store promises nothing, and one that is stopping must not become the leader.
            MessageKind::Append | MessageKind::PreVote | MessageKind::Vote | MessageKind::TimeoutNow
                if shared.condition.is_failing =>
            {
                return Ok(());
            }
            MessageKind::TimeoutNow if shared.condition.is_stopping => return Ok(()),
            MessageKind::TimeoutNow => {
                // Raft would ignore it while a change of members is not applied, which may be this one's promotion.
                self.apply_committed(shared);
                self.last_handover = Some(shared.now);
            }
            MessageKind::PreVote if self.leadership.is_some() => self.on_member_searching(node, from, shared),
            MessageKind::PreVote => self.before_pre_vote(&message, node, shared),
            MessageKind::Vote if self.is_leader_lost(shared) => self.forget_leader(),
            MessageKind::AppendResponse | MessageKind::HeartbeatResponse => self.on_response(from, shared),
            MessageKind::Append if self.must_defer(&message, shared) => {
                self.defer(message, shared);
                return Ok(());
            }
            _ => {}
        }
        let committed = self.raft.commit();
        self.step(message, shared)?;
        if let Some(leadership) = self.leadership.as_mut().filter(|_| self.raft.commit() > committed) {
            leadership.committed_by = Some(node);
        }
        if let Some(note) = note.filter(|_| self.raft.leader() == Some(from) && self.raft.term() == term) {
            self.on_leader_heard(node, note, commit, shared);
        }
        Ok(())
    }

    fn step(&mut self, message: RaftMessage, shared: &mut Shared) -> Result<(), Violation> {
        match self.raft.step(message) {
            Ok(()) => self.follow_role(shared),
            Err(StepError::Violation(violation)) => return Err(violation),
            Err(StepError::Forgotten) => self.on_entries_lost(shared),
        }
        Ok(())
    }

    fn on_leader_heard(&mut self, node: NodeNumber, note: LeaderNote, commit: u64, shared: &mut Shared) {
        self.followed = Some(Followed { node, heard_at: shared.peers.version(), silent_ticks: 0 });
        self.note_served(shared);
        self.offset = note.offset;
        self.stored_by_all = note.stored_by_all;
        // A leader that sleeps sends no snapshot, and does not say when it gives one up.
        if note.may_sleep {
            self.abandon_snapshot(shared);
        }
        // A heartbeat can overtake entries, or be overtaken. And it must stay awake to notice that it has lost the
        // leader, if the change that shows it has been looked at already.
        let is_idle = commit == self.raft.last_index() && self.deferred.is_empty() && self.receiving.is_none();
        if note.may_sleep && is_idle && self.applicants.is_empty() && shared.peers.is_up(node) {
            self.sleep();
        } else {
            self.wake(shared);
        }
    }

    fn on_wake(
        &mut self,
        (node, from): (NodeNumber, MemberId),
        term: u64,
        leader: Option<MemberId>,
        cut_off: Option<NodeNumber>,
        shared: &mut Shared,
    ) {
        if self.leadership.is_some() {
            if let Some(cut_off) = cut_off.filter(|_| self.handover_request.is_none()) {
                self.handover_request = Some(HandoverRequest::for_cut(node, cut_off));
            }
            return self.on_member_searching(node, from, shared);
        }
        // That node has a member, or claims a group that has lost its majority.
        self.applicants.retain(|applicant| applicant.node != node);
        // No leader sends this.
        if self.followed.is_some_and(|followed| followed.node == node) && term >= self.raft.term() {
            self.forget_leader();
        }
        if leader == Some(self.id()) && self.raft.leader() != Some(from) {
            self.send(node, self.wake_message(None), shared);
        }
        self.on_other_searching(shared);
    }

    /// Only what continues the present leader's log is put off, so that a change of leader is never missed.
    fn must_defer(&self, append: &RaftMessage, shared: &Shared) -> bool {
        let is_from_leader = self.raft.role() == Role::Follower && self.raft.leader() == Some(append.from);
        let is_busy = shared.is_store_behind || !self.deferred.is_empty();
        is_busy && is_from_leader && append.term == self.raft.term() && !append.entries.is_empty()
    }

    fn defer(&mut self, append: RaftMessage, shared: &mut Shared) {
        self.wake(shared);
        if self.deferred.len() < DEFERRED_MAX && shared.deferred_bytes < DEFERRED_BYTES_MAX {
            shared.deferred_bytes += bytes_of(&append);
            self.deferred.push_back(append);
        }
    }

    fn step_next_deferred(&mut self, shared: &mut Shared) {
        let append = self.deferred.pop_front().expect("the caller has looked");
        shared.deferred_bytes -= bytes_of(&append);
        // Otherwise it would bring back a leader that has been forgotten.
        if self.followed.is_some()
            && let Err(violation) = self.step(append, shared)
        {
            tracing::warn!(queue = self.queue.0, error = &*violation.0, "a queue's leader broke the protocol");
        }
    }

    pub(super) fn step_deferred(&mut self, shared: &mut Shared) {
        while !self.deferred.is_empty() && !shared.is_store_behind {
            self.step_next_deferred(shared);
        }
        if !self.deferred.is_empty() {
            self.await_store(shared);
        }
    }

    /// The store may be behind only because it holds entries that cannot be committed until other nodes' stores, which
    /// are behind for the same reason, take them. So one append goes in with each tick.
    pub(super) fn tick_deferred(&mut self, shared: &mut Shared) {
        if !self.deferred.is_empty() && self.outstanding.is_empty() {
            self.step_next_deferred(shared);
        }
    }

    pub(super) fn drop_deferred(&mut self, shared: &mut Shared) {
        shared.deferred_bytes -= self.deferred.drain(..).map(|append| bytes_of(&append)).sum::<usize>();
    }

    pub(super) fn await_store(&mut self, shared: &mut Shared) {
        if self.awaits_store_since.is_none() {
            self.awaits_store_since = Some(shared.now);
            shared.awaiting_store.push(self.queue);
        }
    }

    pub fn on_store_caught_up(&mut self) {
        self.awaits_store_since = None;
    }

    /// Notes where to answer a member that has joined since this one's roster, or has left it.
    fn note_stranger(&mut self, node: NodeNumber, id: MemberId) {
        self.strangers.retain(|(known, _)| *known != node);
        self.strangers.push((node, id));
    }
}
