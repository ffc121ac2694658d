//! Tells the node's other parts, and its log, how the cluster stands.

use std::sync::Arc;
use std::time::Duration;

use super::{CatalogGroup, Notice, Output};
use crate::cluster::handshake::VERSION;
use crate::cluster::{PeerState, Standing, View};
use crate::time::Time;

/// A node that is not ready says why this often.
const EXPLAIN_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Report {
    view: Arc<View>,
    had_lease: bool,
    next_explanation: Option<Time>,
}

impl<W> CatalogGroup<W> {
    /// Publishes a new view if anything has changed. Round trips are only brought up to date with each beat.
    pub(super) fn publish_view(&mut self, is_beat: bool) {
        let leader =
            if self.leadership.is_some() { Some(&self.status.name) } else { self.leader_peer().map(|it| &it.name) };
        let (leader, stored_index) = (leader.cloned(), self.writes.stored_index().min(self.begun.index));
        let before = &self.report.view;
        let has_changed = self.peers.take_change()
            || (before.identity, &before.leader, before.term) != (self.identity, &leader, self.raft.term())
            || (before.incarnation, before.leases_gained) != (self.incarnation, self.leases_gained)
            || (before.has_started, before.is_stopping) != (self.has_started, self.is_stopping);
        if !has_changed && !is_beat && before.stored_index == stored_index {
            return;
        }
        let view = Arc::new(View {
            identity: self.identity,
            stored_index,
            cluster: self.members.cluster.clone(),
            nodes: self.members.nodes.clone(),
            peers: self.peers.views(),
            leader,
            term: self.raft.term(),
            incarnation: self.incarnation,
            queues_run: self.leases_gained > 0,
            leases_gained: self.leases_gained,
            has_started: self.has_started,
            is_stopping: self.is_stopping,
        });
        self.status.set_view(view.clone());
        if has_changed {
            log_changes(before, &view);
            self.outputs.push_back(Output::View(view.clone()));
            (self.notify)(Notice::ViewChanged);
        }
        self.report.view = view;
    }

    pub(super) fn log_readiness(&mut self, now: Time) {
        let has_lease = self.status.has_lease();
        match (std::mem::replace(&mut self.report.had_lease, has_lease), has_lease) {
            (true, false) if !self.is_stopping => {
                tracing::warn!(
                    "this node has lost the majority: it serves only its own queues, and changes no definition"
                );
            }
            (false, true) if self.leases_gained > 1 => tracing::info!("this node is part of a majority again"),
            _ => {}
        }
        if self.is_stopping || (has_lease && self.report.view.has_joined()) {
            return self.report.next_explanation = None;
        }
        let due = self.report.next_explanation.get_or_insert(now + EXPLAIN_INTERVAL / 5);
        if now < *due {
            return;
        }
        *due = now + EXPLAIN_INTERVAL;
        let missing: Vec<_> = self.peers.iter().filter(|it| it.state() != PeerState::Up).map(|it| &*it.name).collect();
        let reason = if self.identity.standing == Standing::Joining {
            &awaited_admission(self.status.newest_peer_version())
        } else if self.raft.leader().is_none() {
            "a majority"
        } else if !self.report.view.is_formed() {
            "all nodes to join"
        } else {
            "this node to catch up"
        };
        match missing.is_empty() {
            true => tracing::info!("waiting for {reason}"),
            false => tracing::info!(unreachable = missing.join(", "), "waiting for {reason}"),
        }
    }
}

/// A leader drops the Join of a node that is too old without a word. That node has no rows, so its only sign of the cause
/// is the version that its peers offer.
fn awaited_admission(newest_peer_version: u16) -> String {
    let awaited = "a majority to admit this node";
    if newest_peer_version <= VERSION {
        return awaited.into();
    }
    format!(
        "{awaited}, which may be too old: a peer has version {newest_peer_version} of the peer protocol, and this \
         release has only version {VERSION}; if all other nodes have been upgraded, start the newer release here too"
    )
}

fn log_changes(before: &View, view: &View) {
    if let Some(leader) = view.leader.as_ref().filter(|_| (&before.leader, before.term) != (&view.leader, view.term)) {
        tracing::info!(node = &**leader, term = view.term, "the definitions have a leader");
    }
    if before.incarnation.is_some() && view.incarnation.is_none() && !view.is_stopping {
        tracing::warn!("the other nodes had given this one up, and have deleted its exclusive queues");
    }
    for peer in &view.peers {
        let old = before.peer_named(&peer.name);
        // A peer that has never been met is only awaited.
        let (was, had_met) = (old.map(|it| it.state), old.is_some_and(|it| it.round_trip.is_some()));
        match peer.state {
            PeerState::Up if was != Some(PeerState::Up) && !had_met => {
                tracing::info!(node = &*peer.name, "a node is up")
            }
            PeerState::Down if had_met => tracing::warn!(node = &*peer.name, "a node is down"),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_waits_to_join_says_if_a_peer_has_a_newer_version() {
        assert_eq!(awaited_admission(VERSION), "a majority to admit this node");
        assert!(awaited_admission(VERSION + 1).contains(&format!("too old: a peer has version {}", VERSION + 1)));
    }
}
