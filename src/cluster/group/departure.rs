//! How a node ends its part in the group: in a clean stop, or because it must not go on.

use std::time::Duration;

use super::frames::GroupFrame;
use super::peers::Peer;
use super::{CatalogGroup, Notice};
use crate::catalog::DefinitionCommand;
use crate::cluster::handshake::VERSION;
use crate::cluster::{LinkKind, Links, PeerState, Standing};
use crate::store::IdentityChange;
use crate::time::Time;

/// Each step of a clean stop waits this long at most.
const STEP_MAX: Duration = Duration::from_secs(2);
/// A node that is joining probes again when it has heard from no member for this long.
const JOIN_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Serving,
    /// It has given up its lease, and waits for its Leave to be committed. The others then need not wait for it.
    Leaving {
        until: Time,
    },
    HandingOver {
        until: Time,
    },
    /// It waits for its Goodbyes to be written.
    SayingGoodbye {
        until: Time,
    },
    /// It stores that it has no member id, or has been removed.
    GivingUpIdentity,
    Gone,
}

impl<W> CatalogGroup<W> {
    pub(super) fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    /// Whether it still sends and takes frames.
    pub(super) fn is_taking_part(&self) -> bool {
        matches!(self.phase, Phase::Serving | Phase::Leaving { .. } | Phase::HandingOver { .. })
    }

    pub(super) fn may_write(&self) -> bool {
        self.is_taking_part() || self.phase == Phase::GivingUpIdentity
    }

    /// The broker has begun to stop. Its clients' jobs still run.
    pub fn begin_stop(&mut self) {
        (self.is_stopping, self.needs_poll) = (true, true);
    }

    /// The clients and the sessions have gone.
    pub fn leave(&mut self, now: Time) {
        self.drop_lease();
        self.needs_poll = true;
        if !self.is_serving() {
            return self.phase = Phase::Gone;
        }
        if let Some(incarnation) = self.incarnation {
            self.jobs.open_own(DefinitionCommand::Leave, incarnation);
        }
        self.phase = Phase::Leaving { until: now + STEP_MAX };
    }

    pub fn has_left(&self) -> bool {
        self.phase == Phase::Gone
    }

    pub(super) fn continue_leaving(&mut self, now: Time, links: &mut Links) {
        if let Phase::Leaving { until } = self.phase
            && (self.incarnation.is_none() || !self.jobs.has_own() || !self.has_majority_up() || now >= until)
        {
            let is_handing_over = self.leadership.is_some() && self.has_majority_up() && self.hand_over(now, |_| true);
            self.phase = Phase::HandingOver { until: if is_handing_over { now + STEP_MAX } else { now } };
            self.needs_poll = true;
        }
        if let Phase::HandingOver { until } = self.phase
            && (self.leader_peer().is_some() || !self.has_majority_up() || now >= until)
        {
            self.send_raft_messages(links);
            self.peers.iter().for_each(|peer| _ = peer.send(&GroupFrame::Goodbye, links));
            self.phase = Phase::SayingGoodbye { until: now + STEP_MAX };
        }
        if let Phase::SayingGoodbye { until } = self.phase {
            let mut control_links = self.peers.iter().filter_map(|peer| peer.link(LinkKind::Control, links));
            if control_links.all(|link| links.unsent_bytes(link) == 0) || now >= until {
                self.phase = Phase::Gone;
            }
        }
    }

    /// No event says that a link has written its output, so a node that waits for that looks again soon.
    pub(super) fn next_departure_step(&self, now: Time) -> Time {
        match self.phase {
            Phase::SayingGoodbye { .. } => now + Duration::from_millis(1),
            _ => Time::NEVER,
        }
    }

    /// A founder that is wiped while the others join must strand nobody in a cluster that has gone.
    pub(super) fn give_up_joining_if_alone(&mut self, now: Time, links: &mut Links) {
        let is_member = |peer: &Peer| peer.process.as_ref().is_some_and(|it| it.standing == Standing::Member);
        if self.peers.iter().any(|peer| peer.state() == PeerState::Up && is_member(peer)) {
            self.heard_from_member_at = now;
        }
        // Once it has taken a snapshot, its identity is on its way to the disk.
        let has_promised = self.identity.standing != Standing::Joining || self.raft.last_index() > 0;
        if !has_promised && now >= self.heard_from_member_at + JOIN_PATIENCE {
            self.halt(Phase::Gone, links);
            (self.notify)(Notice::StartAgain("no member of the cluster that it was joining answers".into()));
        }
    }

    /// The leader would refuse to register this node, but the node would still vote. It could even lead, and then plan
    /// changes of rows that it does not understand.
    pub(super) fn exit_if_too_old(&mut self, links: &mut Links) {
        if let Some(needed) = self.members.cluster.as_ref().map(|it| it.version).filter(|needed| *needed > VERSION) {
            let reason = format!(
                "the cluster has been upgraded to version {needed} of the peer protocol, and this release has only \
                 version {VERSION}; start the newer release on this node"
            );
            self.exit(reason, links);
        }
    }

    fn halt(&mut self, phase: Phase, links: &mut Links) {
        self.drop_lease();
        self.raft.step_down();
        self.follow_role();
        self.peers.iter().for_each(|peer| links.close_all(&peer.name));
        (self.phase, self.needs_poll) = (phase, true);
    }

    /// Ends this node's part for good, since going on would lose or corrupt something.
    pub(super) fn exit(&mut self, reason: String, links: &mut Links) {
        if self.is_taking_part() {
            self.halt(Phase::Gone, links);
            (self.notify)(Notice::Fatal(reason));
        }
    }

    pub(super) fn give_up_identity(&mut self, change: IdentityChange, links: &mut Links) {
        if !self.is_taking_part() {
            return;
        }
        // A node that has stored no member id has none to give up.
        if self.identity.standing == Standing::Joining {
            self.halt(Phase::Gone, links);
            return self.on_identity_given_up(&change);
        }
        self.halt(Phase::GivingUpIdentity, links);
        self.writes.change_identity(change);
    }

    pub(super) fn on_identity_given_up(&mut self, change: &IdentityChange) {
        self.phase = Phase::Gone;
        (self.notify)(match change {
            IdentityChange::Removed => Notice::Fatal("this node has been removed from its cluster".into()),
            _ => Notice::StartAgain(
                "its data directory is an old copy, or was replaced meanwhile, so it must join as a new member".into(),
            ),
        });
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::catalog::{Replica, founding_rows, load_in_cluster};
    use crate::cluster::group::Setup;
    use crate::cluster::hello::samples;
    use crate::store::{Position, StoredState, Vote};

    /// Why the only node of a cluster of that version exits as it starts, if it does.
    fn exit_reason(version: u16) -> Option<String> {
        let status = samples::status("a", 1);
        let (name, member) = (status.name.clone(), status.view().identity.member.unwrap());
        let rows = founding_rows(&[(name.clone(), status.address.clone())], &name, member, false, version);
        let replica = Replica::new(&load_in_cluster(&rows, 2, &name).unwrap(), name, 2, 0, false);
        let (first, vote) = (Position { index: 1, term: 1 }, Vote { term: 1, voted_for: None, commit: 1 });
        let stored = StoredState { vote, log_start: first, applied: first, ..StoredState::default() };
        let (sender, notices) = mpsc::channel();
        let notify = Box::new(move |notice| sender.send(notice).unwrap());
        let (peers, queues_to_keep) = Default::default();
        let setup = Setup { status, peers, stored, replica, queues_to_keep, seed: 0, definitions_limit: 0, notify };
        CatalogGroup::<()>::new(setup, Time(0)).poll(Time(0), &mut Links::default());
        notices.try_iter().find_map(|notice| if let Notice::Fatal(reason) = notice { Some(reason) } else { None })
    }

    #[test]
    fn a_node_that_is_older_than_its_cluster_exits_and_says_why() {
        assert_eq!(exit_reason(VERSION), None);
        assert!(exit_reason(VERSION + 1).unwrap().contains("start the newer release"));
    }
}
