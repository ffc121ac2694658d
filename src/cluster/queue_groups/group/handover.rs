//! A leader that should not go on gives the lead to another voter, after it has committed what its queue has decided.

use std::time::Duration;

use super::Group;
use super::leading::Service;
use crate::cluster::queue_groups::roster::Listed;
use crate::cluster::queue_groups::shared::{Condition, Output, Shared};
use crate::ids::{MemberId, NodeNumber};

/// How many ticks each of the two steps may take: the last commit, and the successor's campaign.
const STEP_TICKS: u8 = 4;
/// How many ticks a request waits for its successor to be fit.
const REQUEST_TICKS: u8 = 20;
const RETRY: Duration = Duration::from_secs(2);
/// Trouble that may follow the lead from node to node moves it no more often than this.
const LOAD_INTERVAL: Duration = Duration::from_secs(60);
const CUT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct HandoverRequest {
    to: NodeNumber,
    /// It holds only if the leader cannot reach this node, which `to` can.
    cut_off: Option<NodeNumber>,
    ticks: u8,
}

impl HandoverRequest {
    pub fn to(node: NodeNumber) -> Self {
        Self { to: node, cut_off: None, ticks: 0 }
    }

    /// Nodes notice a cut within a few ticks of each other.
    pub fn for_cut(to: NodeNumber, cut_off: NodeNumber) -> Self {
        Self { to, cut_off: Some(cut_off), ticks: REQUEST_TICKS - STEP_TICKS }
    }

    pub fn expires_at_tick(&mut self) -> bool {
        self.ticks += 1;
        self.ticks >= REQUEST_TICKS
    }
}

impl Group {
    /// The voter that should lead in this one's place, if there is a reason and one that can.
    fn successor(&self, shared: &Shared) -> Option<MemberId> {
        let leadership = self.leadership.as_ref()?;
        let Condition { is_stopping, is_drained, has_disk_alarm, has_memory_alarm, is_failing } = shared.condition;
        let has_waited = |interval| self.last_handover.is_none_or(|at| shared.now >= at + interval);
        let must_go = is_stopping || is_failing;
        let is_unwanted = !self.is_wanted(shared.own().node);
        let is_loaded = (has_memory_alarm || self.is_store_slow(shared.now)) && has_waited(LOAD_INTERVAL);
        let should_go = must_go || is_unwanted || is_drained || has_disk_alarm || is_loaded;
        let holds = |node| !shared.is_up(node) && has_waited(CUT_INTERVAL);
        let requested = self.handover_request.filter(|it| it.cut_off.is_none_or(holds)).map(|request| request.to);
        // A stop and an operator's request do not wait, since neither is repeated without end.
        let is_urgent = is_stopping || self.handover_request.is_some_and(|it| it.cut_off.is_none());
        let is_too_soon = !is_urgent && leadership.failed_handover.is_some_and(|(_, at)| shared.now < at);
        if (!should_go && requested.is_none()) || is_too_soon {
            return None;
        }
        let is_fit = |node| self.is_wanted(node) && shared.peers.get(node).is_some_and(|it| !it.has_alarm);
        let may_lead = |voter: &Listed| {
            let has_caught_up = self.raft.matched(voter.id) >= Some(leadership.commit_at_last_tick);
            // A node that is stopping or drained is not ready.
            let is_ready = shared.peers.get(voter.node).is_some_and(|peer| peer.is_ready);
            let is_suitable = must_go || (is_fit(voter.node) && (should_go || requested == Some(voter.node)));
            has_caught_up && is_ready && is_suitable && self.is_online(*voter, shared)
        };
        // The successor needs a majority as well, and this member's vote is no use to it unless it can be stored.
        let will_vote = |it: Listed| self.is_online(it, shared) && !(is_failing && it.id == self.id());
        let failed = leadership.failed_handover.map(|(id, _)| id);
        let order = |it: &Listed| {
            (Some(it.id) == failed, !is_fit(it.node), Some(it.node) != requested, self.precedence(it.node))
        };
        let best = self.roster.voters().filter(may_lead).min_by_key(order);
        best.filter(|_| self.roster.has_majority(will_vote)).map(|voter| voter.id)
    }

    pub(super) fn hand_over(&mut self, shared: &mut Shared) {
        let service = self.leadership().service;
        match service {
            Service::Elected | Service::Starting { .. } => self.begin_handover(shared),
            Service::Serving { lead } if self.successor(shared).is_some() => {
                self.leadership().service = Service::Finishing { lead, has_last_batch: false, ticks: 0 };
                shared.outputs.push_back(Output::Freeze(self.key));
                self.wake(shared);
            }
            Service::Finishing { has_last_batch, ticks, .. } => {
                if ticks >= STEP_TICKS || (has_last_batch && !self.leadership().has_batches_in_flight()) {
                    self.end_service(shared);
                    self.begin_handover(shared);
                }
            }
            Service::Serving { .. } | Service::HandingOver { .. } => {}
        }
        // Its store applies nothing, so its queue could neither start nor page.
        if shared.condition.is_failing && !self.leadership().service.is_ending() {
            self.step_down(shared);
        }
    }

    fn begin_handover(&mut self, shared: &mut Shared) {
        let Some(to) = self.successor(shared) else { return };
        self.end_service(shared);
        self.leadership().service = Service::HandingOver { to, ticks: 0 };
        (self.handover_request, self.last_handover, self.handed_to) = (None, Some(shared.now), Some(to));
        // A successor does not campaign while it has a change of members to apply, so it must know the commit index.
        self.raft.heartbeat();
        let has_begun = self.raft.hand_over(to);
        debug_assert!(has_begun, "a voter can be handed over to");
        self.wake(shared);
    }

    pub(super) fn tick_handover(&mut self, shared: &Shared) {
        let leadership = self.leadership();
        leadership.failed_handover.take_if(|(_, at)| shared.now >= *at + RETRY);
        match &mut leadership.service {
            Service::HandingOver { to, ticks: STEP_TICKS.. } => {
                leadership.failed_handover = Some((*to, shared.now + RETRY));
                leadership.service = Service::Elected;
                self.raft.cancel_hand_over();
            }
            Service::Finishing { ticks, .. } | Service::HandingOver { ticks, .. } => *ticks = ticks.saturating_add(1),
            Service::Elected | Service::Starting { .. } | Service::Serving { .. } => {}
        }
    }

    /// Whether a node that is stopping should wait for this group.
    pub fn holds_up_stop(&self) -> bool {
        self.has_open_batches() || self.leadership.as_ref().is_some_and(|it| it.service.is_ending())
    }
}
