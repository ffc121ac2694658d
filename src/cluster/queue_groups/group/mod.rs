//! One queue's group, as this node takes part in it.
//!
//! Messages, answers of the store and calls only note what has happened. [`Group::poll`] then looks at everything once,
//! in the order in which one thing leads to the next. A group that is awake also has a tick every 250 ms.
//!
//! Raft's own clock is never ticked. Its timeouts cannot tell a dead leader from a busy one, and the node's liveness can.
//!
//! - `receive` takes messages, and `writes` takes the log to the store.
//! - `election` is a member without a leader, or in doubt of one.
//! - `leading` is the leader, `handover` its end, and `members` its changes to the roster.
//! - `joining` is a node that has no member, or has lost it, and `lost_majority` a group in which too many have.
//! - `snapshot_sender` and `snapshot_receiver` bring a member up to date that the log cannot.

mod election;
mod handover;
mod joining;
mod leading;
mod lost_majority;
mod members;
mod receive;
mod snapshot_receiver;
mod snapshot_sender;
mod writes;

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use self::election::Search;
use self::handover::HandoverRequest;
use self::joining::{Applicant, Joining};
use self::leading::Leadership;
use self::lost_majority::Remedy;
use self::snapshot_receiver::Receiving;
pub use self::snapshot_sender::TRANSFERS_MAX;
use self::writes::{Install, Outstanding};
use super::message::{Envelope, LeaderNote, Message};
#[cfg(test)]
use super::observation::Observation;
use super::report::{GroupReport, Leader, MemberReport};
use super::roster::Roster;
use super::shared::{Output, Shared};
use super::stalls::Vacancy;
use crate::catalog::Replication;
use crate::cluster::raft::{Member, MessageKind, RaftMessage, Role, Stored};
use crate::ids::{MemberId, NodeNumber, QueueId, QueueKey};
use crate::store::groups::{ClockOffset, Request};
use crate::time::Time;

const TICK: Duration = Duration::from_millis(250);
/// Ticks fall on multiples of this, so that those of many groups share a turn and a frame.
const TICK_GRID: u64 = 50_000_000;
/// A member on a node that is up counts as lost after this many ticks of silence.
const SILENT_TICKS_MAX: u8 = 20;
/// What the log in memory needs for an entry, besides its data.
const ENTRY_OVERHEAD: usize = 96;

/// The leader that a follower has heard from.
#[derive(Clone, Copy)]
struct Followed {
    node: NodeNumber,
    /// The version of the peers at its last message.
    heard_at: u64,
    silent_ticks: u8,
}

pub struct Group {
    key: QueueKey,
    queue: QueueId,
    row: Replication,
    raft: Member,
    /// As of the applied index. While the node is joining, it is the last that its former member knew, if any.
    roster: Roster,
    offset: ClockOffset,
    /// The reactors that have the members on other nodes.
    reactors: Vec<(NodeNumber, u16)>,
    /// The last member on each node that sent a message, and was not in the roster.
    strangers: Vec<(NodeNumber, MemberId)>,

    /// It has none while it sleeps.
    next_tick: Option<Time>,
    /// The version of the peers at the last [`Group::review`].
    reviewed_at: u64,
    followed: Option<Followed>,
    search: Option<Search>,
    leadership: Option<Box<Leadership>>,
    handover_request: Option<HandoverRequest>,
    /// When this member last gave or took the lead in a handover.
    last_handover: Option<Time>,
    /// The member that this one last handed over to, until another member is seen to lead.
    handed_to: Option<MemberId>,

    joining: Option<Joining>,
    applicants: Vec<Applicant>,
    /// What is to be done about a lost majority, and for how many ticks that has been so.
    remedy: Option<(Remedy, u8)>,
    receiving: Option<Box<Receiving>>,

    /// Whether the store has been told of this member's id.
    is_in_store: bool,
    outstanding: VecDeque<Outstanding>,
    install: Option<Box<Install>>,
    /// The highest index that the store knows to be committed.
    commit_in_store: u64,
    stored_by_all: u64,
    /// Appends that wait for the store to catch up.
    deferred: VecDeque<RaftMessage>,
    /// Since when it has waited for that.
    awaits_store_since: Option<Time>,

    reported: Leader,
    /// The last term that was seen to have a leader, and how many have.
    led_term: u64,
    elections: u64,
    vacancy: Vacancy,
    /// The node has no part in the group any more.
    has_left: bool,
}

fn new_member(queue: QueueId, id: MemberId, stored: Stored) -> Option<Member> {
    // The seed is for timeouts, which only ticks would use.
    let mut member = Member::new(queue.0, id, stored, 0).ok()?;
    member.skip_commit_broadcasts();
    Some(member)
}

/// The fault run checks by these lines that no member votes twice in a term.
fn log_vote(message: &RaftMessage) {
    let candidate = match message.kind {
        MessageKind::Vote => message.from.0,
        MessageKind::VoteResponse if !message.reject => message.to.0,
        _ => return,
    };
    tracing::debug!(
        queue = message.group,
        term = message.term,
        member = message.from.0,
        candidate,
        "a member has voted"
    );
}

impl Group {
    /// It has no member yet. One of the `begin` functions follows.
    pub fn new(key: QueueKey, queue: QueueId, row: Replication, shared: &mut Shared) -> Self {
        Self {
            key,
            queue,
            row,
            raft: new_member(queue, shared.draw_member_id(), Stored::default()).expect("an empty log breaks no rule"),
            roster: Roster::default(),
            offset: ClockOffset::default(),
            reactors: Vec::new(),
            strangers: Vec::new(),
            next_tick: None,
            reviewed_at: shared.peers.version(),
            followed: None,
            search: None,
            leadership: None,
            handover_request: None,
            last_handover: None,
            handed_to: None,
            joining: None,
            applicants: Vec::new(),
            remedy: None,
            receiving: None,
            is_in_store: false,
            outstanding: VecDeque::new(),
            install: None,
            commit_in_store: 0,
            stored_by_all: 0,
            deferred: VecDeque::new(),
            awaits_store_since: None,
            reported: Leader::NoMember,
            led_term: 0,
            elections: 0,
            vacancy: Vacancy::default(),
            has_left: false,
        }
    }

    fn id(&self) -> MemberId {
        self.raft.id()
    }

    fn is_wanted(&self, node: NodeNumber) -> bool {
        self.row.wants(node)
    }

    pub fn has_left(&self) -> bool {
        self.has_left
    }

    /// Whether the node has, or is storing, a state of the queue.
    pub fn has_data(&self) -> bool {
        self.joining.as_ref().is_none_or(|joining| joining.former.is_some()) || self.install.is_some()
    }

    pub fn set_row(&mut self, row: Replication, shared: &Shared) {
        if let Some(request) = row.leader_request.as_ref().filter(|_| row.leader_request != self.row.leader_request) {
            self.handover_request = Some(HandoverRequest::to(request.node));
        }
        self.row = row;
        self.resume_search(false, shared);
        self.wake(shared);
    }

    fn wake(&mut self, shared: &Shared) {
        self.next_tick.get_or_insert(Time((shared.now + TICK).0 / TICK_GRID * TICK_GRID));
    }

    fn sleep(&mut self) {
        self.next_tick = None;
        self.outstanding.shrink_to_fit();
        self.deferred.shrink_to_fit();
    }

    /// When it needs a poll, if nothing else happens.
    pub fn next_due(&self) -> Time {
        self.next_tick.unwrap_or(Time::NEVER).min(self.next_search_step())
    }

    /// Looks at what has changed among the nodes, or in this one's condition. Returns whether it needs a poll.
    pub fn review(&mut self, shared: &mut Shared) -> bool {
        let since = mem::replace(&mut self.reviewed_at, shared.peers.version());
        let has_changed = |node| shared.peers.has_changed(node, since);
        if self.leadership.is_some() {
            if self.roster.iter().any(|member| has_changed(member.node)) {
                self.wake(shared);
                self.heartbeat();
            }
            return true;
        }
        match self.followed {
            Some(followed) if has_changed(followed.node) => self.wake(shared),
            Some(_) => {}
            None => self.resume_search(shared.peers.has_any_changed(since), shared),
        }
        self.next_tick.is_some()
    }

    pub fn poll(&mut self, shared: &mut Shared) {
        if self.next_tick.is_some_and(|at| at <= shared.now) {
            self.next_tick = None;
            self.wake(shared);
            self.tick(shared);
        }
        self.leave_if_unwanted(shared);
        if self.has_left {
            return;
        }
        if self.install.is_none() {
            self.step_deferred(shared);
            self.apply_committed(shared);
            self.seek_leader(shared);
            self.follow_role(shared);
            self.lead(shared);
            self.write_changes(shared);
            self.send_raft_messages(shared);
        }
        self.report_leader(shared);
        self.ask_for_batch(shared);
    }

    fn tick(&mut self, shared: &mut Shared) {
        self.handover_request.take_if(HandoverRequest::expires_at_tick);
        self.tick_receiving(shared);
        self.tick_applicants();
        self.tick_remedy(shared);
        if self.install.is_some() {
            return;
        }
        self.tick_deferred(shared);
        if self.leadership.is_some() {
            self.tick_leader(shared);
        } else {
            self.tick_follower(shared);
        }
    }

    /// Brings all else into line with Raft's role. Every call that can change that is followed by this.
    fn follow_role(&mut self, shared: &mut Shared) {
        let led_term = (self.raft.role() == Role::Leader).then(|| self.raft.term());
        if self.leadership.as_ref().map(|leadership| leadership.term) != led_term {
            let has_led = self.end_leadership(shared);
            if led_term.is_some() {
                self.begin_leadership(shared);
                #[cfg(test)]
                self.observe_lead(shared);
            } else if has_led && self.raft.leader().is_none() {
                // Its followers may be asleep, and nothing else would tell them.
                self.wake_others(shared);
            }
        }
        if self.raft.leader().is_none() || led_term.is_some() {
            self.followed = None;
        } else {
            self.handed_to = None;
        }
        if self.raft.leader().is_some() && self.raft.term() > self.led_term {
            (self.led_term, self.elections) = (self.raft.term(), self.elections + 1);
        }
    }

    fn send(&self, node: NodeNumber, message: Message, shared: &mut Shared) {
        if node != shared.own().node {
            #[cfg(test)]
            shared.observe(self.queue, || Observation::Sent(node, message.clone()));
            shared.outbox.push(Envelope { queue: self.queue, node, reactor: self.reactor_on(node), message });
        }
    }

    fn reactor_on(&self, node: NodeNumber) -> Option<u16> {
        self.reactors.iter().find(|(known, _)| *known == node).map(|(_, reactor)| *reactor)
    }

    /// The nodes that may have a member. The roster alone may be out of date.
    fn other_nodes(&self, shared: &Shared) -> impl Iterator<Item = NodeNumber> + use<> {
        let listed = self.roster.iter().map(|member| member.node);
        let mut nodes: Vec<_> = listed.chain(self.row.wanted.iter().copied()).collect();
        nodes.retain(|node| *node != shared.own().node);
        nodes.sort_unstable();
        nodes.dedup();
        nodes.into_iter()
    }

    fn node_of(&self, id: MemberId) -> Option<NodeNumber> {
        let stranger = || self.strangers.iter().find(|(_, stranger)| *stranger == id).map(|(node, _)| *node);
        self.roster.get(id).map(|member| member.node).or_else(stranger)
    }

    fn send_raft_messages(&mut self, shared: &mut Shared) {
        if !self.raft.has_messages() {
            return;
        }
        let may_sleep = self.next_tick.is_none();
        for message in self.raft.take_messages() {
            let Some(node) = self.node_of(message.to) else { continue };
            log_vote(&message);
            let note = matches!(message.kind, MessageKind::Append | MessageKind::Heartbeat).then_some(LeaderNote {
                offset: self.offset,
                stored_by_all: self.stored_by_all,
                may_sleep: may_sleep && message.kind == MessageKind::Heartbeat && self.has_all(message.to),
            });
            self.send(node, Message::Raft(message, note), shared);
        }
    }

    /// An append to that member was dropped before it left this node.
    pub fn on_unreachable(&mut self, member: MemberId) {
        self.raft.on_unreachable(member);
    }

    pub fn leader(&self) -> Leader {
        self.reported
    }

    fn report_leader(&mut self, shared: &mut Shared) {
        let leader = match self.followed {
            Some(Followed { node, .. }) if !self.is_leader_lost(shared) => {
                Leader::At { node, reactor: self.reactor_on(node) }
            }
            _ if self.is_serving() => Leader::Here,
            _ if self.joining.is_some() => Leader::NoMember,
            _ => Leader::Unknown,
        };
        self.set_reported(leader, shared);
        if leader == Leader::Here {
            self.note_served(shared);
        }
        match leader {
            Leader::Unknown => self.vacancy.on_doubt(shared.now),
            Leader::Here | Leader::At { .. } if self.next_tick.is_some() => {}
            _ => self.vacancy.on_sleep(),
        }
    }

    /// The leader of this term has shown that it is there.
    fn note_served(&mut self, shared: &mut Shared) {
        if let Some(since) = self.vacancy.on_served(self.raft.term(), shared.now) {
            shared.stalls.on_election(self.queue, since, shared.now);
        }
    }

    fn set_reported(&mut self, leader: Leader, shared: &mut Shared) {
        if mem::replace(&mut self.reported, leader) != leader {
            shared.outputs.push_back(Output::LeaderChanged(self.key));
        }
    }

    /// A node that is still joining knows of no members.
    pub fn report(&self, shared: &Shared) -> Option<GroupReport> {
        if self.joining.is_some() {
            return None;
        }
        let mut members: Vec<MemberReport> = Vec::new();
        // Of two members on one node, the later is the one that runs.
        for member in self.roster.iter().rev() {
            if members.iter().all(|other| other.node != member.node) {
                let lag = self.raft.matched(member.id).map(|matched| self.raft.commit().saturating_sub(matched));
                let is_online = self.is_online(member, shared);
                members.push(MemberReport { node: member.node, is_voter: member.is_voter, is_online, lag });
            }
        }
        members.sort_unstable_by_key(|member| member.node);
        let leader = match self.reported {
            Leader::At { node, .. } => Some(node),
            _ => self.leadership.as_ref().map(|_| shared.own().node),
        };
        let commit_time = self.leadership.as_ref().and_then(|leadership| leadership.commit_time);
        Some(GroupReport {
            leader,
            term: self.raft.term(),
            commit: self.raft.commit(),
            elections: self.elections,
            commit_time,
            members,
        })
    }

    /// The memory of the entries that are kept only for other members.
    pub fn retained_bytes(&self) -> usize {
        let (start, applied) = (self.raft.log_start().index, self.raft.applied());
        let data = self.raft.bytes_after(start) - self.raft.bytes_after(applied);
        data as usize + (applied - start) as usize * ENTRY_OVERHEAD
    }

    /// Drops the oldest few of those. A member that lacks them will get a snapshot.
    pub fn drop_retained(&mut self) {
        let start = self.raft.log_start().index;
        self.raft.compact(start + (self.raft.applied() - start).div_ceil(8).min(writes::ENTRIES_PER_POLL));
    }

    /// Ends this node's part. `request` says what becomes of its data.
    pub fn leave(&mut self, request: Option<Request>, shared: &mut Shared) {
        self.end_leadership(shared);
        self.abandon_snapshot(shared);
        self.drop_deferred(shared);
        request.into_iter().for_each(|request| shared.store(self.queue, request));
        self.set_reported(Leader::NoMember, shared);
        self.has_left = true;
    }
}

/// For the simulation.
#[cfg(test)]
impl Group {
    fn observe_lead(&self, shared: &mut Shared) {
        shared.observe(self.queue, || Observation::Leads { member: self.id(), term: self.raft.term() });
    }

    fn observe_restored(&self, shared: &mut Shared) {
        let (member, vote, last_index) = (self.id(), self.raft.vote(), self.raft.last_index());
        shared.observe(self.queue, || Observation::Restored { member, vote, last_index });
    }

    fn observe_applied(&self, index: u64, entry: &crate::store::LogEntry, shared: &mut Shared) {
        shared.observe(self.queue, || {
            let roster = if entry.changes_members { Roster::decode(&entry.data).unwrap() } else { self.roster.clone() };
            Observation::Applied { index, entry: entry.clone(), voters: roster.voters().map(|it| it.node).collect() }
        });
    }

    pub fn is_whole(&self, row: &Replication) -> bool {
        self.roster.is_voter(self.id())
            && self.roster.iter().count() == row.wanted.len()
            && self.roster.iter().all(|member| member.is_voter && row.wants(member.node))
            && matches!(self.reported, Leader::Here | Leader::At { .. })
    }

    pub fn check_at_rest(&self) {
        assert!(self.outstanding.is_empty() && self.deferred.is_empty(), "a member has entries to store");
        assert!(self.receiving.is_none() && self.install.is_none(), "a member has half a snapshot");
        assert!(!self.has_open_batches(), "a leader has decisions that are not committed");
    }
}
