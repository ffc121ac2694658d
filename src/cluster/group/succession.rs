//! Gets a new leader sooner than Raft's timeouts would: when the old one is known to have gone, or should not go on.

use std::time::Duration;

use super::{BEAT, CatalogGroup};
use crate::catalog::Node;
use crate::cluster::PeerState;
use crate::ids::MemberId;
use crate::time::Time;

/// Voters campaign this far apart, so that they do not split the vote.
const STAGGER: Duration = Duration::from_millis(50);
/// A leader with a disk in trouble hands over no more often than this, since all disks may be alike.
const DISK_HANDOVER_INTERVAL: Duration = Duration::from_secs(60);
/// How long a leader stays after a handover has failed. It may be the only voter that reaches a majority, and each try
/// stops all changes.
const HANDOVER_RETRY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Succession {
    /// When to campaign next, and the term that has no leader.
    campaign: Option<(Time, u64)>,
    next_disk_handover: Time,
    /// The member that this node last handed over to, and when, until another node is seen to lead.
    handed_to: Option<(MemberId, Time)>,
    /// That of the leader at the last look, if it was another node.
    leader_state: Option<PeerState>,
}

impl Succession {
    pub fn next_due(&self) -> Time {
        self.campaign.map_or(Time::NEVER, |(at, _)| at)
    }
}

impl<W> CatalogGroup<W> {
    /// The rows of the other voters that are up.
    pub(super) fn voters_up(&self) -> impl Iterator<Item = (&Node, MemberId)> {
        self.peers.iter().filter(|peer| peer.state() == PeerState::Up).filter_map(|peer| {
            let member = peer.member().filter(|member| self.raft.members().voters.contains(member))?;
            Some((&**self.members.named(&peer.name)?, member))
        })
    }

    pub(super) fn has_majority_up(&self) -> bool {
        let voters = &self.raft.members().voters;
        self.voters_up().count() + usize::from(voters.contains(&self.raft.id())) > voters.len() / 2
    }

    pub(super) fn plan_campaign(&mut self, now: Time) {
        let is_earlier = |node: &Node| Some(node.number) < self.identity.number;
        let is_running = |node: &Node| self.peers.named(&node.name).is_some_and(|it| it.state() != PeerState::Down);
        let ahead = self.members.nodes.iter().filter(|node| is_earlier(node) && is_running(node)).count();
        self.succession.campaign = Some((now + STAGGER * ahead as u32, self.raft.term()));
    }

    pub(super) fn replace_lost_leader(&mut self, now: Time) {
        // A follower that has not forgotten its leader ignores the others' campaigns for a whole timeout.
        // It forgets only when the leader goes down. One that stays down and is still heard is cut off one way, or
        // has just come back.
        let leader_state = self.leader_peer().map(|peer| peer.state());
        self.succession.handed_to.take_if(|_| leader_state.is_some());
        let before = std::mem::replace(&mut self.succession.leader_state, leader_state);
        if leader_state == Some(PeerState::Down) && before.is_some_and(|before| before != PeerState::Down) {
            self.raft.forget_leader();
            self.plan_campaign(now);
        }
        let Some((at, term)) = self.succession.campaign else { return };
        // Once the term has risen, an election is under way. Another campaign would only disturb it.
        if self.raft.leader().is_some() || self.raft.term() != term {
            self.succession.campaign = None;
        } else if at <= now {
            self.raft.campaign();
            self.succession.campaign = Some((now + BEAT, term));
        }
    }

    pub(super) fn hand_over_if_unfit(&mut self, now: Time) {
        let is_too_soon = self.succession.handed_to.is_some_and(|(_, at)| now < at + HANDOVER_RETRY);
        if self.leadership.is_none() || self.raft.is_handing_over() || is_too_soon {
            return;
        }
        // Nothing is planned during a handover. One that was tried again and again with a node that cannot take over,
        // such as one whose disk has failed, would stop all changes. Such a node is up, and is not ready.
        let ready: Vec<_> = self.peers.iter().filter(|it| it.health().is_ready).map(|it| it.number).collect();
        let is_in_service = |node: &Node| {
            !node.is_drained && node.leaving.is_none() && node.is_alive && ready.contains(&Some(node.number))
        };
        if self.replica.must_hand_over() {
            // Another node that is leaving would hand the lead back.
            self.hand_over(now, |node| node.leaving.is_none());
        } else if self.own_node().is_some_and(|node| node.is_drained) {
            self.hand_over(now, is_in_service);
        } else if (self.alarms.has_disk_alarm || self.writes.is_slow(now)) && now >= self.succession.next_disk_handover
        {
            let with_alarm: Vec<_> =
                self.peers.iter().filter(|it| it.health().has_disk_alarm).map(|it| it.number).collect();
            if self.hand_over(now, |node| is_in_service(node) && !with_alarm.contains(&Some(node.number))) {
                self.succession.next_disk_handover = now + DISK_HANDOVER_INTERVAL;
            }
        }
    }

    /// Hands over to the best of the voters that are up and fit. Returns whether there is one.
    pub(super) fn hand_over(&mut self, now: Time, is_fit: impl Fn(&Node) -> bool) -> bool {
        let is_ready = |node: &Node| self.peers.named(&node.name).is_some_and(|peer| peer.health().is_ready);
        let candidates = self.voters_up().filter(|(node, _)| is_fit(node));
        let failed = self.succession.handed_to.map(|(member, _)| member);
        let best = candidates
            .max_by_key(|(node, member)| (is_ready(node), Some(*member) != failed, self.raft.matched(*member)));
        let Some((_, member)) = best else { return false };
        self.succession.handed_to = Some((member, now));
        self.raft.hand_over(member)
    }
}
