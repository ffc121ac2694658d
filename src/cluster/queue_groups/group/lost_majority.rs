//! A group that has lost a majority of its voters' ids, and so can never elect a leader again.
//!
//! One member then starts it anew as its only voter. It does that by itself only if no node can have a confirmed message
//! that it lacks. A node that says that it has nothing proves no such thing, since it may run on the wrong directory.
//!
//! Two nodes must never both go on. Who may depends on the queue's row, and each node learns of a new row in its own time.
//! So this rule does not use the row: a former member goes on only after it has *claimed* the group for [`ACTING_TICKS`],
//! with every other node an applicant all along. A node that claims speaks as a member does, and so is nobody's applicant.
//! Of two that claim at once, at least one hears of the other and starts over, unless their messages take 8 s there and
//! back while both count as up. If a claim is lost, the applicant has still expired by the time of acting.

use super::{Group, Joining};
use crate::cluster::queue_groups::message::Former;
use crate::cluster::queue_groups::roster::{Listed, Roster};
use crate::cluster::queue_groups::shared::{Output, Shared};
use crate::ids::NodeNumber;
use crate::store::Vote;
use crate::store::groups::Request;

/// A member waits this many ticks before it acts. That outlasts an applicant, so each has asked again meanwhile.
const ACTING_TICKS: u8 = super::joining::APPLICANT_TICKS + 2;
/// It calls for the operator after this many, by when another member would have acted.
const REPORTING_TICKS: u8 = 80;
/// How far the new voter raises the term, so that it is past any that the lost members reached.
const TERM_LEAP: u64 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
    /// The change of members at this index may give the group a majority again.
    CommitChange(u64),
    BecomeOnlyVoter,
    /// Another node is to go on, and does so only when no node has a member.
    GiveUpId,
    AwaitOperator,
}

impl Group {
    pub(super) fn has_no_member(&self, node: NodeNumber, shared: &Shared) -> bool {
        shared.peers.is_removed(node) || self.applicants.iter().any(|applicant| applicant.node == node)
    }

    /// It is for a node that has a member.
    pub(super) fn has_lost_majority(&self, shared: &Shared) -> bool {
        let is_elsewhere = |node| node != shared.own().node && !self.has_no_member(node, shared);
        !self.roster.has_majority(|voter| voter.id == self.id() || is_elsewhere(voter.node))
    }

    fn remedy(&self, shared: &Shared) -> Option<Remedy> {
        let (own, is_member) = (shared.own().node, self.joining.is_none());
        // A node that is down may have a member that knows better.
        let are_all_here = self.other_nodes(shared).all(|node| shared.is_up(node) || shared.peers.is_removed(node));
        if self.raft.leader().is_some() || !are_all_here || (is_member && !self.has_lost_majority(shared)) {
            return None;
        }
        if is_member && self.roster.is_voter(self.id()) && self.roster.voters().count() == 2 {
            // Two voters commit nothing and elect nobody without each other. So this one has all that was committed, and
            // no leader would have replaced any of its log up to the next change of members.
            let mut pending = self.raft.applied() + 1..=self.raft.last_index();
            let change = pending.find(|index| self.raft.entry(*index).changes_members);
            return Some(change.map_or(Remedy::BecomeOnlyVoter, Remedy::CommitChange));
        }
        // Nobody else is admitted before the first copy is over.
        let is_last = self.row.began_unreplicated || shared.peers.nodes().all(|node| self.has_no_member(node, shared));
        // The operator has chosen the copy that goes on.
        if let [chosen] = self.row.wanted[..] {
            if chosen == own && is_last && self.has_data() {
                return Some(Remedy::BecomeOnlyVoter);
            } else if chosen != own && is_member {
                return Some(Remedy::GiveUpId);
            } else if self.applicants.iter().any(|it| it.node == chosen && it.former.is_some()) {
                // That node goes on whoever has the best copy, and two must never do so.
                return is_last.then_some(Remedy::AwaitOperator);
            }
        }
        match (is_last && self.are_all_copies_here()).then(|| self.has_best_copy(own)) {
            Some(true) => Some(Remedy::BecomeOnlyVoter),
            Some(false) if is_member => Some(Remedy::GiveUpId),
            _ => (is_member || is_last).then_some(Remedy::AwaitOperator),
        }
    }

    /// This node's member or its former one, as the others would hear of it.
    fn own_copy(&self) -> Option<Former> {
        match &self.joining {
            Some(joining) => joining.former,
            None => Some(Former { id: self.id(), end: self.last_position(), is_damaged: false }),
        }
    }

    /// Whether the data of every voter is at hand. A damaged copy counts only for a group's only voter: it may lack
    /// what another has, and a restart would give it its vote back.
    fn are_all_copies_here(&self) -> bool {
        // A member that no leader has dismissed after its removal may still have the most recent log.
        let may_go_on =
            |own: &Former| self.roster.get(own.id).is_some() || (!own.is_damaged && self.roster.voters().count() > 0);
        let Some(own) = self.own_copy().filter(may_go_on) else { return false };
        let formers = self.applicants.iter().filter_map(|applicant| applicant.former);
        let sound = formers.chain([own]).filter(|copy| !copy.is_damaged);
        let is_here = |voter: Listed| sound.clone().any(|copy| copy.id == voter.id);
        let is_whole = |roster: Roster| roster.voters().all(|it| it.id == own.id) || roster.voters().all(is_here);
        self.pending_rosters().chain([self.roster.clone()]).all(is_whole)
    }

    /// Of equal logs, that of a member wins, and then that on the highest node.
    fn has_best_copy(&self, own: NodeNumber) -> bool {
        let rank = |copy: Former, is_member: bool, node: NodeNumber| (copy.end.term, copy.end.index, is_member, node);
        let own_rank = self.own_copy().map(|copy| rank(copy, self.joining.is_none(), own));
        self.applicants.iter().all(|it| it.former.map(|copy| rank(copy, false, it.node)) < own_rank)
    }

    pub(super) fn needs_remedy(&self, shared: &Shared) -> bool {
        self.remedy(shared).is_some()
    }

    pub(super) fn is_claiming(&self) -> bool {
        matches!(self.remedy, Some((Remedy::BecomeOnlyVoter, _)))
    }

    pub(super) fn tick_remedy(&mut self, shared: &mut Shared) {
        let may_act = self.raft.leader().is_none() && self.install.is_none() && !shared.condition.is_failing;
        let before = self.remedy.take();
        let Some(remedy) = may_act.then(|| self.remedy(shared)).flatten() else { return };
        let ticks = before.filter(|(last, _)| *last == remedy).map_or(0, |(_, ticks)| ticks.saturating_add(1));
        self.remedy = Some((remedy, ticks));
        match (remedy, ticks) {
            (Remedy::CommitChange(index), _) => self.raft.commit_to(index),
            (Remedy::BecomeOnlyVoter, 0) => self.wake_all_nodes(shared),
            (Remedy::BecomeOnlyVoter, ACTING_TICKS) => self.become_only_voter(shared),
            (Remedy::GiveUpId, ACTING_TICKS) => self.give_up_id(false, shared),
            (Remedy::AwaitOperator, REPORTING_TICKS) => {
                let end = self.own_copy().map(|copy| copy.end);
                shared.outputs.push_back(Output::MajorityLost(self.key, end));
            }
            _ => {}
        }
    }

    /// All of its log counts as committed, since any of it may have been confirmed.
    pub(super) fn become_only_voter(&mut self, shared: &mut Shared) {
        let Former { end, is_damaged, .. } = self.own_copy().expect("only a node that has data goes on");
        shared.outputs.push_back(Output::BecameOnlyVoter(self.key));
        self.abandon_snapshot(shared);
        self.write_changes(shared);
        let term = self.joining.as_ref().map_or(0, |Joining { term, .. }| *term).max(self.raft.term());
        let id = shared.draw_member_id();
        let vote = Vote { term: term + TERM_LEAP, voted_for: None, commit: end.index };
        let roster = Roster::of_voters(&[(shared.own().node, id)]);
        self.begin_install((id, vote), (end, roster), None, None, shared);
        if is_damaged {
            shared.store(self.queue, Request::KeepReadable);
        }
    }
}
