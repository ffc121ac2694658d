//! A member that has no leader, or doubts the one that it has.
//!
//! A follower ignores all campaigns until it has forgotten its leader. It does that when the leader's node is lost or
//! has restarted, when the leader says that it no longer leads, and after a long silence. So a leader is replaced only
//! when a majority has given it up, and a member that comes back disturbs nobody.

use std::time::Duration;

use super::{Group, SILENT_TICKS_MAX};
use crate::cluster::PeerState;
use crate::cluster::queue_groups::message::Message;
use crate::cluster::queue_groups::roster::Listed;
use crate::cluster::queue_groups::shared::{Condition, Shared};
use crate::cluster::raft::{RaftMessage, Role};
use crate::ids::NodeNumber;
use crate::time::Time;

/// Voters campaign this far apart, so that they seldom split the vote.
const STAGGER: Duration = Duration::from_millis(15);
/// A member that would rather not lead waits this much longer.
const RELUCTANCE: Duration = Duration::from_millis(150);
/// How long a member that has just started gives a leader to show itself.
pub const HEARTBEAT_WAIT: Duration = Duration::from_millis(300);
/// How long the others leave a new group to its first member.
const FIRST_MEMBER_WAIT: Duration = Duration::from_secs(2);
/// The wait after a first campaign. It doubles up to three times, since votes wait for disks of any speed.
const RETRY: Duration = Duration::from_millis(250);
/// A follower that is awake and hears nothing asks its leader this often.
const ASK_TICKS: u8 = 4;

/// The search for a leader.
#[derive(Clone, Copy)]
pub struct Search {
    /// When to campaign or to ask next. There is no such time while too few nodes are up for either to help.
    next: Option<Time>,
    attempts: u32,
    /// The term as last seen. When it rises, an election is under way.
    term: u64,
}

impl Group {
    /// Whether the node of the leader that it follows is taken to be gone.
    pub(super) fn is_leader_lost(&self, shared: &Shared) -> bool {
        let Some(followed) = self.followed else { return false };
        let Some(peer) = shared.peers.get(followed.node) else { return true };
        // A node that was paused or cut off suspects all others, and must not act on the first that it finds again.
        let has_settled = |it: Listed| it.id == self.id() || shared.peers.has_settled(it.node, shared.now);
        peer.restarted_at > followed.heard_at
            || followed.silent_ticks >= SILENT_TICKS_MAX
            || match peer.state {
                PeerState::Up => false,
                PeerState::Suspect => self.roster.has_majority(has_settled),
                PeerState::Down => true,
            }
    }

    pub(super) fn forget_leader(&mut self) {
        self.raft.forget_leader();
        self.followed = None;
    }

    pub(super) fn tick_follower(&mut self, shared: &mut Shared) {
        if let Some(followed) = &mut self.followed {
            followed.silent_ticks = followed.silent_ticks.saturating_add(1);
            if followed.silent_ticks.is_multiple_of(ASK_TICKS) {
                self.ask_leader(None, shared);
            }
        }
    }

    /// Somebody has reason to think that the leader no longer leads.
    pub fn doubt_leader(&mut self, shared: &mut Shared) {
        if self.followed.is_some() {
            self.vacancy.on_doubt(shared.now);
            self.wake(shared);
            self.ask_leader(None, shared);
        }
    }

    pub(super) fn wake_message(&self, cut_off: Option<NodeNumber>) -> Message {
        Message::Wake { from: self.id(), term: self.raft.term(), leader: self.raft.leader(), cut_off }
    }

    fn ask_leader(&self, cut_off: Option<NodeNumber>, shared: &mut Shared) {
        if let Some(followed) = self.followed.filter(|_| self.joining.is_none()) {
            self.send(followed.node, self.wake_message(cut_off), shared);
        }
    }

    pub(super) fn wake_others(&self, shared: &mut Shared) {
        self.other_nodes(shared).for_each(|node| self.send(node, self.wake_message(None), shared));
    }

    /// Also those that are in neither the row nor the roster. One that has no part in the group answers with Absent.
    pub(super) fn wake_all_nodes(&self, shared: &mut Shared) {
        shared.peers.nodes_up().into_iter().for_each(|node| self.send(node, self.wake_message(None), shared));
    }

    /// The lowest goes first. It differs from queue to queue, so that a lost node's queues are spread over the others.
    pub(super) fn precedence(&self, node: NodeNumber) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(&node.0.get().to_be_bytes(), self.queue.0)
    }

    /// The node of a new group's first member, until there has been an election.
    fn first_to_campaign(&self) -> Option<NodeNumber> {
        self.row.first_members.first().filter(|_| self.raft.term() == 0).map(|(node, _)| *node)
    }

    /// How long this member lets the others go first.
    fn campaign_delay(&self, shared: &Shared) -> Duration {
        let own = shared.own().node;
        match self.first_to_campaign() {
            Some(first) if first == own => return Duration::ZERO,
            Some(first) if shared.is_up(first) => return FIRST_MEMBER_WAIT,
            _ => {}
        }
        let is_ahead = |node| shared.peers.is_up(node) && self.precedence(node) < self.precedence(own);
        let is_reluctant = shared.condition != Condition::default() || !self.is_wanted(own);
        STAGGER * self.roster.voters().filter(|voter| is_ahead(voter.node)).count() as u32
            + RELUCTANCE * u32::from(is_reluctant)
    }

    pub(super) fn begin_search(&mut self, wait: Duration, shared: &Shared) {
        let delay = if self.joining.is_some() { Duration::ZERO } else { self.campaign_delay(shared) };
        self.search = Some(Search { next: Some(shared.now + wait + delay), attempts: 0, term: self.raft.term() });
        self.wake(shared);
    }

    /// Something has changed on this node, and perhaps among the peers.
    pub(super) fn resume_search(&mut self, have_peers_changed: bool, shared: &Shared) {
        let is_waiting_for_first = have_peers_changed && self.first_to_campaign().is_some();
        if self.search.is_some_and(|search| search.next.is_none()) || is_waiting_for_first {
            self.begin_search(Duration::ZERO, shared);
        }
    }

    /// Requests for votes leave only when all is stored. Another campaign meanwhile would void them.
    pub(super) fn next_search_step(&self) -> Time {
        let may_act = self.outstanding.is_empty() && self.install.is_none();
        self.search.and_then(|search| search.next).filter(|_| may_act).unwrap_or(Time::NEVER)
    }

    fn retry_delay(attempts: u32, shared: &mut Shared) -> Duration {
        let delay = RETRY * (1 << attempts.min(3));
        delay + delay * (shared.random() % 256) as u32 / 512
    }

    pub(super) fn seek_leader(&mut self, shared: &mut Shared) {
        if self.is_leader_lost(shared) {
            self.forget_leader();
        }
        if self.raft.leader().is_some() {
            return self.search = None;
        }
        if self.search.is_none() {
            // A member that has just voted leaves the candidate time to win.
            let has_voted = self.raft.term() > self.led_term && self.raft.vote().voted_for.is_some();
            self.begin_search(if has_voted { 2 * RETRY } else { Duration::ZERO }, shared);
        }
        let mut search = self.search.expect("it has begun");
        if self.raft.term() > search.term {
            search.term = self.raft.term();
            search.next = Some(shared.now + Self::retry_delay(search.attempts.max(1), shared));
            self.wake(shared);
        } else if self.next_search_step() <= shared.now && !self.raft.has_write() {
            let may_succeed = self.take_search_step(search.attempts, shared);
            search.next = may_succeed.then(|| shared.now + Self::retry_delay(search.attempts, shared));
            search.attempts = search.attempts.saturating_add(1);
        }
        self.search = Some(search);
        if search.next.is_none() && self.applicants.is_empty() && self.receiving.is_none() && self.remedy.is_none() {
            self.sleep();
        }
    }

    /// Returns whether another try could succeed without a change among the nodes.
    fn take_search_step(&mut self, attempts: u32, shared: &mut Shared) -> bool {
        if self.joining.is_some() {
            if self.is_claiming() {
                self.wake_all_nodes(shared);
            } else {
                self.ask_for_admission(shared);
            }
            return true;
        }
        let has_majority = self.roster.has_majority(|voter| shared.is_up(voter.node));
        let Condition { is_stopping, is_failing, .. } = shared.condition;
        let may_campaign = has_majority && self.roster.is_voter(self.id()) && !is_stopping && !is_failing;
        if may_campaign {
            self.raft.campaign();
        }
        if self.has_lost_majority(shared) {
            // Any node may have a member by now.
            self.wake_all_nodes(shared);
        } else if attempts > 0 || !may_campaign {
            self.wake_others(shared);
        }
        has_majority || attempts < 2 || self.needs_remedy(shared)
    }

    /// Campaigns without waiting for its turn, unless it is collecting real votes.
    fn hurry(&mut self, shared: &Shared) {
        let is_in_election = self.raft.role() == Role::Candidate && !self.raft.is_pre_candidate();
        if self.raft.leader().is_none() && !is_in_election && self.joining.is_none() {
            let attempts = self.search.map_or(0, |search| search.attempts);
            self.search = Some(Search { next: Some(shared.now), attempts, term: self.raft.term() });
            self.wake(shared);
        }
    }

    /// Another member has started, or has no leader either.
    pub(super) fn on_other_searching(&mut self, shared: &Shared) {
        // Its first request may have come before that member's node knew of the queue.
        let is_first = self.first_to_campaign() == Some(shared.own().node);
        if is_first || self.search.is_some_and(|search| search.next.is_none()) {
            let has_majority = self.roster.has_majority(|voter| shared.is_up(voter.node));
            if has_majority {
                self.hurry(shared);
            }
        }
    }

    /// Comes before Raft sees a request for a pre-vote.
    pub(super) fn before_pre_vote(&mut self, request: &RaftMessage, from: NodeNumber, shared: &mut Shared) {
        let is_from_leader = self.followed.is_some_and(|it| it.node == from) && request.term > self.raft.term();
        if is_from_leader || self.is_leader_lost(shared) {
            self.forget_leader();
        }
        if self.followed.is_some() {
            self.wake(shared);
            // That node and the leader's may be cut off from each other, while this one reaches both.
            if shared.peers.is_steady(from, shared.now) {
                self.ask_leader(Some(from), shared);
            }
            return;
        }
        if self.leadership.is_some() || self.joining.is_some() {
            return;
        }
        let last = self.raft.last_index();
        let own_log = (self.raft.term_at(last).expect("the log has its last entry"), last);
        let other_log = (request.log_term, request.index);
        if other_log < own_log || request.term <= self.raft.term() {
            // It cannot win, and this member can.
            return self.hurry(shared);
        }
        // Two that granted each other's pre-votes would both stand, and split the vote.
        let goes_first = other_log == own_log && self.precedence(shared.own().node) < self.precedence(from);
        if !(self.raft.is_pre_candidate() && goes_first) {
            self.raft.abandon_pre_vote();
            let (attempts, term) = (self.search.map_or(0, |search| search.attempts), self.raft.term());
            let next = self.search.and_then(|search| search.next).max(Some(shared.now + RETRY));
            self.search = Some(Search { next, attempts, term });
            self.wake(shared);
        }
    }
}
