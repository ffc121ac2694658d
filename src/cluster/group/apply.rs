//! The way of a committed entry: it is decoded, its rows are stored, and its changes go to every reactor.
//!
//! A commit with durable rows reaches the reactors only after they are stored. Recovery drops the messages of a queue
//! that has no row, so otherwise a crash could lose confirmed messages.

use std::mem;

use super::{Asked, CatalogGroup, ITEMS_PER_POLL, Output};
use crate::catalog::{LogCommit, Members};
use crate::cluster::{Links, PeerState, Standing, raft};
use crate::store::{Batch, IdentityChange, Op, Position};
use crate::time::Time;

/// A leader keeps up to this much of the log for a follower that is up.
const LAG_BYTES_MAX: u64 = 64 << 20;

impl<W> CatalogGroup<W> {
    pub(super) fn apply_committed(&mut self, links: &mut Links) {
        for (index, entry) in std::iter::from_fn(|| self.raft.take_committed()).take(ITEMS_PER_POLL) {
            self.replica.push_committed(index, entry.term, entry.data);
        }
        self.needs_poll |= self.raft.has_committed();
        for count in 0..=ITEMS_PER_POLL {
            let Some(mut commit) = self.replica.next_commit() else { break };
            let at = Position { index: commit.index, term: commit.term };
            self.writes.add_commit(at, mem::take(&mut commit.writes), commit.is_durable || commit.members.is_some());
            self.unstored.push_back(commit);
            self.needs_poll |= count == ITEMS_PER_POLL;
        }
        let stored = self.writes.stored_index();
        let may_go =
            |it: &mut LogCommit| it.index <= stored || !(it.is_durable || it.is_snapshot || it.members.is_some());
        for count in 0..=ITEMS_PER_POLL {
            let Some(commit) = self.unstored.pop_front_if(may_go) else { break };
            self.send_to_reactors(commit, links);
            self.needs_poll |= count == ITEMS_PER_POLL;
        }
    }

    fn send_to_reactors(&mut self, commit: LogCommit, links: &mut Links) {
        let LogCommit { index, term, job, defines_new, is_snapshot, changes, members, .. } = commit;
        self.begun = Position { index, term };
        self.unapplied.push_back(self.begun);
        let asked = match job {
            Some(job) if job.process == self.status.process => Some(Asked { serial: self.jobs.serial(job.number) }),
            Some(_) => None,
            None => (self.leadership.is_some() && !is_snapshot).then_some(Asked { serial: None }),
        };
        self.outputs.push_back(Output::Commit(index, changes, asked));
        if is_snapshot {
            self.jobs.on_snapshot();
        }
        if let Some(job) = job.filter(|job| job.process == self.status.process) {
            self.jobs.decide(job.number, index, Ok(defines_new));
        }
        let of_raft = members.as_ref().map(|it| raft::Members { voters: it.voters(), learners: it.learners() });
        if let Err(error) = self.raft.on_applied(index, of_raft.as_ref()) {
            return self.exit(format!("the cluster's log cannot be applied at entry {index}: {error}"), links);
        }
        self.follow_role();
        if let Some(members) = members {
            self.set_members(members, links);
        }
    }

    /// Who waits for a commit that has just been put out.
    pub fn waiter(&self, asked: Asked) -> Option<&W> {
        self.jobs.waiter(asked.serial?)
    }

    fn set_members(&mut self, members: Members, links: &mut Links) {
        // A node that was removed gets no more entries, and learns of it when it dials again. Its links would not all
        // fail the check of their Hellos, since it had no number yet if it opened them while it joined.
        for removed in self.members.nodes.iter().filter(|node| members.node(node.number).is_none()) {
            links.close_all(&removed.name);
        }
        if members.removed_count() != self.members.removed_count() {
            self.last_removal = self.begun.index;
        }
        self.members = members;
        self.identity.number = self.own_node().map(|node| node.number).or(self.identity.number);
        self.peers.set_rows(&self.members, false, self.status.read_lease_clock());
        let registered = self.own_node().filter(|node| {
            node.is_alive && node.process == Some(self.status.process) && node.member == Some(self.raft.id())
        });
        let incarnation = registered.map(|node| node.incarnation);
        if self.incarnation != incarnation {
            if self.incarnation.is_some() {
                self.drop_lease();
                self.jobs.on_incarnation_ended();
            }
            self.incarnation = incarnation;
        }
        let removed = self.members.cluster.iter().flat_map(|cluster| &cluster.removed);
        if self.identity.number.is_some_and(|number| removed.clone().any(|it| *it == number)) {
            self.give_up_identity(IdentityChange::Removed, links);
        }
    }

    /// Every reactor has applied the oldest commit that some had yet to.
    pub fn on_applied(&mut self) {
        self.applied = self.unapplied.pop_front().expect("a reactor applies only what it was sent");
        self.status.set_applied(self.applied.index);
        self.needs_poll = true;
    }

    /// Gives `log` what the next batch is to write and read. Call it only while no batch is being written, so that the
    /// next to come back is that one.
    pub fn add_to_batch(&mut self, now: Time, mut log: impl FnMut(Op)) {
        if self.may_write() && self.writes.has_transaction(&self.raft, now) {
            let needed_after = self.leadership.as_ref().and_then(|_| self.log_needed_after());
            let transaction = self.writes.take(&mut self.raft, needed_after, now);
            log(Op::Replicate(Box::new(transaction)));
            self.needs_poll |= self.raft.has_messages();
        }
        self.sender.reads.drain(..).for_each(|read| log(Op::ReadSnapshot(read)));
    }

    /// A follower that is up and only a little behind should not need a snapshot, which would fail its open jobs.
    fn log_needed_after(&self) -> Option<u64> {
        let is_kept =
            |index: &u64| *index >= self.raft.log_start().index && self.raft.bytes_after(*index) <= LAG_BYTES_MAX;
        let followers = self.peers.iter().filter(|peer| peer.state() == PeerState::Up);
        let matched = followers.filter_map(|peer| self.raft.matched(peer.member()?));
        matched.filter(is_kept).chain(self.sender.lowest_index()).min()
    }

    pub fn on_batch_done(&mut self, batch: &mut Batch, now: Time, links: &mut Links) {
        for (id, part) in batch.snapshot_parts.drain(..) {
            self.sender.on_read(id, part, &mut self.raft, links);
            self.needs_poll = true;
        }
        if !self.writes.is_awaited() {
            return;
        }
        self.needs_poll = true;
        if let Some(transaction) = batch.unreplicated.pop() {
            self.writes.on_failed(transaction, now);
            self.raft.on_write_failed();
            return self.follow_role();
        }
        let written = self.writes.on_stored();
        // After a failure Raft waits for this call, also if the transaction had nothing of its own.
        self.stored_raft_write = written.raft_write.unwrap_or(self.stored_raft_write);
        self.raft.on_stored(self.stored_raft_write);
        self.follow_role();
        self.on_snapshot_steps_stored(written.incoming_steps, links);
        match written.identity {
            Some(IdentityChange::Joined(identity)) => {
                (self.identity.standing, self.identity.number) = (Standing::Member, Some(identity.number));
            }
            Some(change) => self.on_identity_given_up(&change),
            None => {}
        }
    }
}
