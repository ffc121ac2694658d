//! A group's leader: it has the queue run, proposes that queue's batches, and puts the group to sleep.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use bytes::Bytes;

use super::members::Changes;
use super::snapshot_sender::Transfer;
use super::{Group, SILENT_TICKS_MAX};
use crate::cluster::queue_groups::report::Leader;
use crate::cluster::queue_groups::roster::Listed;
use crate::cluster::queue_groups::shared::{Output, Shared};
use crate::ids::{MemberId, NodeNumber};
use crate::stalls::WAIT_MIN;
use crate::store::groups::{Image, Paging, Request};
use crate::time::Time;

/// While this many batches are uncommitted, decisions gather into a larger one.
const BATCHES_IN_FLIGHT: usize = 4;
/// With more leaders than this waiting for commits, each has one batch at most. The disks and the links are then busy
/// anyway, and a batch costs every member as much as several messages.
const OVERLAPPING_LEADERS_MAX: usize = 4;
/// A leader steps down after this many ticks without a majority.
const TICKS_WITHOUT_MAJORITY: u8 = 3;
/// A leader sleeps after this many ticks with nothing to do.
const QUIET_TICKS: u8 = 2;
/// How long a leader serves if it is elected again because its successor found no majority. It may be the only member
/// that reaches one, and each try stops the queue for two elections.
const HANDOVER_RETRY_AFTER_ELECTION: Duration = Duration::from_secs(10);

/// What has become of the leader's queue. A *lead* is the number under which the store pages for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    /// It waits until an entry of its term is applied. The state then has all that any leader has committed.
    Elected,
    /// It waits for the image.
    Starting {
        lead: u64,
    },
    Serving {
        lead: u64,
    },
    /// It takes one more batch, and ends when that is committed.
    Finishing {
        lead: u64,
        has_last_batch: bool,
        ticks: u8,
    },
    /// The queue has ended, and Raft hands over.
    HandingOver {
        to: MemberId,
        ticks: u8,
    },
}

impl Service {
    pub fn is_ending(self) -> bool {
        matches!(self, Self::Finishing { .. } | Self::HandingOver { .. })
    }
}

/// The decisions that the queue has made, and that have not been taken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Decisions {
    None,
    /// They ride on the next batch, or go at the next tick.
    Unawaited,
    Awaited,
}

struct InFlight {
    number: u64,
    last_index: u64,
    since: Time,
}

/// What a leader knows of another member, besides how much of the log it has.
pub struct Contact {
    pub id: MemberId,
    /// The version of the peers at its last answer.
    heard_at: Option<u64>,
    /// It counts only while the member's node is up.
    pub silent_ticks: u8,
}

pub struct Leadership {
    pub term: u64,
    pub service: Service,
    pub decisions: Decisions,
    in_flight: VecDeque<InFlight>,
    /// Requests that must follow the decisions which have not been taken.
    held_paging: Vec<Paging>,
    pub commit_time: Option<Duration>,
    /// The node whose answer has made a majority since the last poll. There is none if this node's own write has.
    pub committed_by: Option<NodeNumber>,

    pub contacts: Vec<Contact>,
    /// A member that has this much has caught up.
    pub commit_at_last_tick: u64,
    ticks_without_majority: u8,
    quiet_ticks: u8,
    needs_heartbeat: bool,
    /// The member that did not take over when it was last asked to, and when another may be asked.
    pub failed_handover: Option<(MemberId, Time)>,
    pub changes: Changes,
    pub transfers: Vec<Transfer>,
    pub is_awaiting_transfer: bool,
}

impl Leadership {
    fn lead(&self) -> Option<u64> {
        match self.service {
            Service::Starting { lead } | Service::Serving { lead } | Service::Finishing { lead, .. } => Some(lead),
            Service::Elected | Service::HandingOver { .. } => None,
        }
    }

    fn is_serving(&self) -> bool {
        matches!(self.service, Service::Serving { .. } | Service::Finishing { .. })
    }

    pub fn has_batches_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }
}

impl Group {
    pub(super) fn leadership(&mut self) -> &mut Leadership {
        self.leadership.as_mut().expect("this member leads")
    }

    pub(super) fn is_serving(&self) -> bool {
        self.leadership.as_ref().is_some_and(|leadership| leadership.is_serving())
    }

    pub fn is_lead(&self, lead: u64) -> bool {
        self.leadership.as_ref().is_some_and(|leadership| leadership.lead() == Some(lead))
    }

    pub fn is_committing(&self) -> bool {
        self.leadership.as_ref().is_some_and(|leadership| leadership.has_batches_in_flight())
    }

    pub(super) fn has_open_batches(&self) -> bool {
        self.leadership.as_ref().is_some_and(|it| it.decisions != Decisions::None || it.has_batches_in_flight())
    }

    pub(super) fn begin_leadership(&mut self, shared: &Shared) {
        let (queue, term, member) = (self.queue.0, self.raft.term(), self.id().0);
        tracing::debug!(queue, term, member, "a member has won its queue's election");
        self.leadership = Some(Box::new(Leadership {
            term: self.raft.term(),
            service: Service::Elected,
            decisions: Decisions::None,
            in_flight: VecDeque::new(),
            held_paging: Vec::new(),
            commit_time: None,
            committed_by: None,
            contacts: Vec::new(),
            commit_at_last_tick: self.raft.commit(),
            ticks_without_majority: 0,
            quiet_ticks: 0,
            needs_heartbeat: false,
            failed_handover: self.handed_to.take().map(|to| (to, shared.now + HANDOVER_RETRY_AFTER_ELECTION)),
            changes: Changes::default(),
            transfers: Vec::new(),
            is_awaiting_transfer: false,
        }));
        self.search = None;
        self.update_contacts();
        self.wake(shared);
    }

    fn ask_for_image(&mut self, shared: &mut Shared) {
        let is_current = self.raft.term_at(self.raft.applied()) == Some(self.raft.term());
        if self.leadership().service == Service::Elected && is_current {
            // A member that leads again in the same term may have batches of its last queue that are not committed yet.
            let (lead, index) = (shared.next_number(), self.raft.last_index());
            shared.store(self.queue, Request::Lead { term: lead, index });
            self.leadership().service = Service::Starting { lead };
        }
    }

    pub fn on_image(&mut self, lead: u64, image: Box<Image>, shared: &mut Shared) {
        if let Some(leadership) = self.leadership.as_mut().filter(|it| it.service == Service::Starting { lead }) {
            leadership.service = Service::Serving { lead };
            shared.outputs.push_back(Output::StartLeading(self.key, image));
            self.set_reported(Leader::Here, shared);
            #[cfg(test)]
            self.observe_lead(shared);
        }
    }

    /// Ends the leader's queue, if it has one. What that has decided and is not committed may or may not take effect.
    pub(super) fn end_service(&mut self, shared: &mut Shared) {
        let (key, queue, leadership) = (self.key, self.queue, self.leadership());
        (leadership.decisions, leadership.in_flight, leadership.held_paging) = (Decisions::None, [].into(), Vec::new());
        if leadership.lead().is_some() {
            shared.store(queue, Request::StopLeading);
        }
        if leadership.is_serving() {
            shared.outputs.push_back(Output::StopLeading(key));
            self.set_reported(Leader::Unknown, shared);
        }
        self.leadership().service = Service::Elected;
    }

    /// Returns whether it led.
    pub(super) fn end_leadership(&mut self, shared: &mut Shared) -> bool {
        if self.leadership.is_some() {
            self.end_service(shared);
            self.end_transfers(|_, _| true, shared);
            self.wake(shared);
        }
        self.leadership.take().is_some()
    }

    pub(super) fn update_contacts(&mut self) {
        let own = self.id();
        let Some(Leadership { contacts, .. }) = self.leadership.as_deref_mut() else { return };
        contacts.retain(|contact| self.roster.get(contact.id).is_some());
        for Listed { id, .. } in self.roster.iter().filter(|member| member.id != own) {
            if contacts.iter().all(|contact| contact.id != id) {
                contacts.push(Contact { id, heard_at: None, silent_ticks: 0 });
            }
        }
    }

    pub(super) fn contact(&self, id: MemberId) -> Option<&Contact> {
        self.leadership.as_ref()?.contacts.iter().find(|contact| contact.id == id)
    }

    pub(super) fn on_response(&mut self, from: MemberId, shared: &Shared) {
        let mut contacts = self.leadership.iter_mut().flat_map(|leadership| &mut leadership.contacts);
        if let Some(contact) = contacts.find(|contact| contact.id == from) {
            (contact.heard_at, contact.silent_ticks) = (Some(shared.peers.version()), 0);
        }
    }

    /// A follower knows only whether the member's node is up, and has said that it has no member.
    pub(super) fn is_online(&self, member: Listed, shared: &Shared) -> bool {
        let Some(contact) = self.contact(member.id) else {
            return shared.is_up(member.node) && !self.has_no_member(member.node, shared);
        };
        let was_heard = contact.heard_at.is_some_and(|version| !shared.peers.was_cut(member.node, version));
        shared.is_up(member.node) && was_heard && contact.silent_ticks < SILENT_TICKS_MAX
    }

    /// Whether that member has stored this leader's whole log.
    pub(super) fn has_all(&self, id: MemberId) -> bool {
        self.raft.matched(id) == Some(self.raft.last_index())
    }

    /// Sends one with the next poll.
    pub(super) fn heartbeat(&mut self) {
        self.leadership().needs_heartbeat = true;
    }

    pub fn on_decisions(&mut self, is_awaited: bool, shared: &Shared) {
        if let Some(leadership) = self.leadership.as_mut().filter(|leadership| leadership.is_serving()) {
            let decisions = if is_awaited { Decisions::Awaited } else { Decisions::Unawaited };
            (leadership.decisions, leadership.quiet_ticks) = (leadership.decisions.max(decisions), 0);
            self.wake(shared);
        }
    }

    pub fn page(&mut self, paging: Paging, shared: &mut Shared) {
        let Some(leadership) = self.leadership.as_mut().filter(|leadership| leadership.is_serving()) else { return };
        leadership.held_paging.push(paging);
        if leadership.decisions == Decisions::None {
            self.release_paging(shared);
        } else {
            leadership.decisions = Decisions::Awaited;
        }
    }

    fn release_paging(&mut self, shared: &mut Shared) {
        let (queue, after, leadership) = (self.queue, self.raft.last_index(), self.leadership());
        let term = leadership.lead().expect("the queue runs");
        leadership.held_paging.drain(..).for_each(|paging| shared.store(queue, Request::Page { term, after, paging }));
    }

    /// It is the last step of a poll, so that nothing comes between it and [`Group::propose`].
    pub(super) fn ask_for_batch(&mut self, shared: &mut Shared) {
        let Some(leadership) = &self.leadership else { return };
        let is_due = match leadership.service {
            Service::Serving { .. } if shared.condition.is_stopping => leadership.decisions != Decisions::None,
            Service::Serving { .. } => leadership.decisions == Decisions::Awaited,
            Service::Finishing { has_last_batch, .. } => !has_last_batch,
            Service::Elected | Service::Starting { .. } | Service::HandingOver { .. } => false,
        };
        let batches_max = if shared.committing_leaders > OVERLAPPING_LEADERS_MAX { 1 } else { BATCHES_IN_FLIGHT };
        if !is_due || leadership.in_flight.len() >= batches_max {
            return;
        }
        if shared.is_store_behind && matches!(leadership.service, Service::Serving { .. }) {
            return self.await_store(shared);
        }
        shared.outputs.push_back(Output::TakeBatch(self.key, self.queue));
    }

    pub fn propose(&mut self, batch: Option<(u64, Vec<Bytes>)>, shared: &mut Shared) {
        if let Some((number, parts)) = batch {
            for part in parts {
                self.raft.propose(part, false).expect("a batch is taken only while it can be proposed");
            }
            let in_flight = InFlight { number, last_index: self.raft.last_index(), since: shared.now };
            self.leadership().in_flight.push_back(in_flight);
        }
        let leadership = self.leadership();
        leadership.decisions = Decisions::None;
        if let Service::Finishing { has_last_batch, .. } = &mut leadership.service {
            *has_last_batch = true;
        }
        self.write_changes(shared);
        self.send_raft_messages(shared);
        self.release_paging(shared);
    }

    pub(super) fn lead(&mut self, shared: &mut Shared) {
        if self.leadership.is_none() {
            return;
        }
        self.report_commits(shared);
        self.hand_over(shared);
        if self.leadership.is_none() {
            return;
        }
        self.ask_for_image(shared);
        self.change_members(shared);
        // A learner takes no entries before its first snapshot, and Raft sends one only if the log lacks its start.
        // This is not done when the learner is admitted, since the leader may change before the snapshot is sent.
        if self.roster.iter().any(|member| !member.is_voter) {
            self.raft.compact(1);
        }
        self.send_snapshots(shared);
        let matched = self.roster.iter().filter_map(|member| self.raft.matched(member.id));
        self.stored_by_all = matched.min().expect("a leader is in its roster");
        if self.next_tick.is_none() && !self.is_quiet(shared) {
            self.wake(shared);
        }
        if mem::take(&mut self.leadership().needs_heartbeat) {
            self.raft.heartbeat();
        }
    }

    /// A majority has synced these. The leader's own disk need not be among them.
    fn report_commits(&mut self, shared: &mut Shared) {
        let (key, queue, commit, leadership) = (self.key, self.queue, self.raft.commit(), self.leadership());
        let (mut last, follower) = (None, leadership.committed_by.take());
        while let Some(batch) = leadership.in_flight.pop_front_if(|batch| batch.last_index <= commit) {
            let took = shared.now - batch.since;
            leadership.commit_time = Some(leadership.commit_time.map_or(took, |mean| (mean * 7 + took) / 8));
            if let Some(follower) = follower.filter(|_| took >= WAIT_MIN) {
                shared.stalls.on_slow_commit(queue, follower, batch.since, shared.now);
            }
            last = Some(batch.number);
        }
        shared.outputs.extend(last.map(|number| Output::Committed(key, number)));
    }

    /// Whether nothing would happen if the group slept.
    fn is_quiet(&self, shared: &Shared) -> bool {
        let leadership = self.leadership.as_ref().expect("this member leads");
        let is_current = |it: Listed| !shared.is_up(it.node) || (self.is_online(it, shared) && self.has_all(it.id));
        matches!(leadership.service, Service::Serving { .. })
            && !self.has_open_batches()
            && self.raft.applied() == self.raft.last_index()
            && self.roster.iter().all(is_current)
            && self.roster.has_majority(|voter| shared.is_up(voter.node))
            && leadership.transfers.is_empty()
            && leadership.failed_handover.is_none()
            && self.applicants.is_empty()
            && self.handover_request.is_none()
    }

    pub(super) fn tick_leader(&mut self, shared: &mut Shared) {
        self.tick_transfers(shared);
        self.tick_handover(shared);
        let (commit, is_quiet) = (self.raft.commit(), self.is_quiet(shared));
        let leadership = self.leadership.as_mut().expect("this member leads");
        for contact in &mut leadership.contacts {
            let is_up = self.roster.get(contact.id).is_some_and(|member| shared.is_up(member.node));
            contact.silent_ticks = if is_up { contact.silent_ticks.saturating_add(1) } else { 0 };
        }
        if leadership.decisions == Decisions::Unawaited {
            leadership.decisions = Decisions::Awaited;
        }
        leadership.quiet_ticks = if is_quiet { leadership.quiet_ticks.saturating_add(1) } else { 0 };
        (leadership.commit_at_last_tick, leadership.needs_heartbeat) = (commit, true);
        if leadership.quiet_ticks >= QUIET_TICKS {
            (leadership.quiet_ticks, leadership.in_flight, leadership.held_paging) = (0, [].into(), Vec::new());
            return self.sleep();
        }
        let answers = |voter: Listed| {
            let is_silent = self.contact(voter.id).is_some_and(|contact| contact.silent_ticks >= SILENT_TICKS_MAX);
            shared.is_up(voter.node) && !is_silent
        };
        let has_majority = self.roster.has_majority(answers);
        let leadership = self.leadership();
        leadership.ticks_without_majority = if has_majority { 0 } else { leadership.ticks_without_majority + 1 };
        if leadership.ticks_without_majority >= TICKS_WITHOUT_MAJORITY {
            self.step_down(shared);
        }
    }

    pub(super) fn step_down(&mut self, shared: &mut Shared) {
        self.raft.step_down();
        self.follow_role(shared);
    }
}
