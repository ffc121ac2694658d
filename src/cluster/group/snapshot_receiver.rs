//! Takes a snapshot from the leader: stages its rows on disk as they come, and has them replace all rows at the end.
//!
//! A node that joins begins with one, and stores its identity in the same transaction.

use std::collections::VecDeque;
use std::sync::Arc;

use super::CatalogGroup;
use super::frames::{GroupFrame, SnapshotState};
use crate::catalog::Snapshot;
use crate::cluster::{Links, Standing, Violation, raft};
use crate::ids::{LinkKey, MemberId};
use crate::store::{IdentityChange, Incoming, NodeIdentity, Position};

/// A sender stays a few parts ahead of those that are stored. One that is further ahead would fill the memory.
const UNSTORED_PARTS_MAX: usize = 64;

struct Receiving {
    link: LinkKey,
    sender: Arc<str>,
    leader: MemberId,
    term: u64,
    at: Position,
    rows: Snapshot,
    parts: u32,
}

#[derive(Default)]
pub struct SnapshotReceiver {
    receiving: Option<Receiving>,
    /// What to tell a sender once the step with that number is stored, oldest first.
    replies: VecDeque<(u64, Arc<str>, GroupFrame)>,
}

impl<W> CatalogGroup<W> {
    pub(super) fn on_snapshot_begin(
        &mut self,
        link: LinkKey,
        sender: &Arc<str>,
        leader: MemberId,
        term: u64,
        at: Position,
    ) {
        self.drop_snapshot(|_| true);
        self.writes.add_incoming(Incoming::Clear);
        let (sender, rows) = (sender.clone(), Snapshot::default());
        self.receiver.receiving = Some(Receiving { link, sender, leader, term, at, rows, parts: 0 });
    }

    /// Drops the snapshot that is arriving, if it came on such a link.
    pub(super) fn drop_snapshot(&mut self, is_lost: impl Fn(LinkKey) -> bool) {
        if let Some(receiving) = self.receiver.receiving.take_if(|it| is_lost(it.link)) {
            self.replica.discard(receiving.rows);
        }
    }

    pub(super) fn on_snapshot_part(&mut self, link: LinkKey, bytes: &[u8]) -> Result<(), Violation> {
        let Some(receiving) = self.receiver.receiving.as_mut().filter(|it| it.link == link) else { return Ok(()) };
        if self.receiver.replies.len() >= UNSTORED_PARTS_MAX {
            return Err("a snapshot comes faster than it is stored".into());
        }
        let step = self.writes.add_incoming(Incoming::Stage(receiving.rows.add_part(bytes)?));
        receiving.parts += 1;
        let (index, parts, state) = (receiving.at.index, receiving.parts, SnapshotState::GoingOn);
        self.receiver.replies.push_back((
            step,
            receiving.sender.clone(),
            GroupFrame::SnapshotTaken { index, parts, state },
        ));
        Ok(())
    }

    pub(super) fn on_snapshot_end(&mut self, link: LinkKey, links: &mut Links) -> Result<(), Violation> {
        let Some(Receiving { sender, leader, term, at, rows, parts, .. }) =
            self.receiver.receiving.take_if(|it| it.link == link)
        else {
            return Ok(());
        };
        if let Some(queue) = self.queues_to_keep.iter().find(|queue| !rows.has_queue(queue)) {
            let reason = format!(
                "this node has messages in {queue}, which the recovered cluster does not have. Recover the cluster from \
                 this node, or give those messages up with `leveret cluster recover --rejoin --force`"
            );
            self.exit(reason, links);
            return Ok(());
        }
        let members = rows.members()?;
        let own = members.named(&self.status.name).ok_or("a snapshot lacks this node")?;
        // Only a blank node has no number.
        let (number, has_lost_data) = (own.number, self.identity.number.is_none() && own.incarnation > 0);
        let members = raft::Members { voters: members.voters(), learners: members.learners() };
        let (step, state) = if self.raft.restore(leader, term, at, members)? {
            if self.identity.standing == Standing::Joining {
                if has_lost_data {
                    tracing::warn!("this node has lost its data directory, so its durable queues come back empty");
                }
                self.writes.change_identity(IdentityChange::Joined(NodeIdentity {
                    cluster: self.identity.cluster.expect("it has chosen a cluster"),
                    former_cluster: self.identity.former_cluster,
                    name: self.status.name.clone(),
                    number,
                    member: Some(self.raft.id()),
                }));
            }
            self.queues_to_keep.clear();
            self.replica.install(rows, at.index, at.term);
            (Incoming::Install(at), SnapshotState::Done)
        } else {
            self.replica.discard(rows);
            (Incoming::Clear, SnapshotState::Failed)
        };
        let reply = GroupFrame::SnapshotTaken { index: at.index, parts, state };
        self.receiver.replies.push_back((self.writes.add_incoming(step), sender, reply));
        Ok(())
    }

    pub(super) fn on_snapshot_steps_stored(&mut self, steps: u64, links: &mut Links) {
        while let Some((_, sender, reply)) = self.receiver.replies.pop_front_if(|(step, ..)| *step <= steps) {
            if let Some(peer) = self.peers.named(&sender) {
                peer.send(&reply, links);
            }
        }
    }
}
