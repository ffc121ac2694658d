//! The leader brings the roster into line with the wanted nodes, one member id at a time.
//!
//! It takes each step by looking at the roster, so a new leader finishes what an old one began.

use bytes::Bytes;

use super::{Group, SILENT_TICKS_MAX};
use crate::cluster::queue_groups::message::Message;
use crate::cluster::queue_groups::roster::{Listed, Roster};
use crate::cluster::queue_groups::shared::Shared;
use crate::ids::{MemberId, NodeNumber};

#[derive(Default)]
pub struct Changes {
    /// The index of an empty entry that was proposed after the last change had been applied. Whoever stores it stores
    /// with it that the change is committed. Until a majority has, a restart could bring back the earlier roster, which
    /// may need the vote of a member that was removed.
    barrier: Option<u64>,
    /// Members that are not in the roster, and may not know it. There is at most one for each node.
    to_dismiss: Vec<(NodeNumber, MemberId)>,
}

impl Group {
    pub(super) fn on_roster_changed(&mut self, shared: &Shared) {
        let roster = &self.roster;
        self.applicants.retain(|applicant| applicant.id.is_none_or(|id| roster.get(id).is_none()));
        self.update_contacts();
        if let Some(leadership) = &mut self.leadership {
            leadership.changes.barrier = None;
        }
        self.wake(shared);
    }

    /// That member has no leader, or doubts this one.
    pub(super) fn on_member_searching(&mut self, node: NodeNumber, id: MemberId, shared: &Shared) {
        if self.roster.get(id).is_none() {
            self.dismiss(node, id);
        }
        self.wake(shared);
        self.heartbeat();
    }

    pub(super) fn dismiss(&mut self, node: NodeNumber, id: MemberId) {
        let to_dismiss = &mut self.leadership().changes.to_dismiss;
        to_dismiss.retain(|(known, _)| *known != node);
        to_dismiss.push((node, id));
    }

    pub(super) fn change_members(&mut self, shared: &mut Shared) {
        let leadership = self.leadership.as_ref().expect("this member leads");
        if leadership.service.is_ending() || self.raft.check_proposal(true).is_err() {
            return;
        }
        if !leadership.changes.to_dismiss.is_empty() {
            let Some(barrier) = leadership.changes.barrier else {
                let index = self.raft.propose(Bytes::new(), false).expect("that was checked");
                return self.leadership().changes.barrier = Some(index);
            };
            if self.raft.commit() < barrier {
                return;
            }
            for (node, id) in std::mem::take(&mut self.leadership().changes.to_dismiss) {
                if self.roster.get(id).is_none() {
                    self.send(node, Message::Removed { id, index: self.raft.applied() }, shared);
                }
            }
        }
        let Some(roster) = self.next_roster(shared) else { return };
        let removed = self.roster.iter().find(|member| roster.get(member.id).is_none());
        if let Some(removed) = removed {
            self.dismiss(removed.node, removed.id);
        }
        self.raft.propose(roster.encode(), true).expect("that was checked");
    }

    fn next_roster(&self, shared: &Shared) -> Option<Roster> {
        let (roster, leadership) = (&self.roster, self.leadership.as_ref()?);
        // While the row says so, a home that has lost its disk would start a second group from an empty copy.
        if self.row.began_unreplicated {
            return None;
        }
        let applicants = || {
            let learners =
                self.applicants.iter().filter_map(|it| Some(Listed { id: it.id?, node: it.node, is_voter: false }));
            learners.filter(|learner| self.is_wanted(learner.node) && roster.get(learner.id).is_none())
        };
        for learner in roster.iter().filter(|member| !member.is_voter) {
            // A node stores nothing before its first snapshot, so it comes back from a restart with another id.
            let is_silent = self.contact(learner.id).is_some_and(|it| it.silent_ticks >= 2 * SILENT_TICKS_MAX);
            let is_abandoned = applicants().any(|applicant| applicant.node == learner.node)
                || (is_silent && leadership.transfers.iter().all(|transfer| transfer.to != learner.id));
            if is_abandoned || !self.is_wanted(learner.node) {
                return Some(roster.without(learner.id));
            }
            let has_caught_up = self.raft.matched(learner.id) >= Some(leadership.commit_at_last_tick.max(1));
            if has_caught_up && self.is_online(learner, shared) {
                return Some(match roster.voters().find(|voter| voter.node == learner.node) {
                    Some(replaced) => roster.without(replaced.id),
                    None => roster.with(Listed { is_voter: true, ..learner }),
                });
            }
        }
        if let Some(applicant) = applicants().next() {
            return Some(roster.with(applicant));
        }
        // A member goes only when those that replace it have come, so that the queue is never on fewer nodes than wanted.
        let is_complete = || self.row.wanted.iter().all(|node| roster.voters().any(|voter| voter.node == *node));
        let unwanted = roster.voters().filter(|voter| !self.is_wanted(voter.node) && voter.id != self.id());
        let removable = unwanted.filter(|voter| is_complete() || shared.peers.is_removed(voter.node));
        removable.map(|voter| roster.without(voter.id)).find(|rest| rest.has_majority(|it| self.is_online(it, shared)))
    }
}
