//! Sends a snapshot to a member that needs entries which the leader no longer has in memory.
//!
//! The store reads a part only when the receiver's store has taken an earlier one. So a transfer holds little memory,
//! and goes at the pace of the slower disk. The links send its parts only when no entries are waiting.

use bytes::Bytes;

use super::Group;
use crate::cluster::queue_groups::message::{Message, SnapshotOutcome, SnapshotPart};
use crate::cluster::queue_groups::roster::Roster;
use crate::cluster::queue_groups::shared::Shared;
use crate::ids::{MemberId, NodeNumber};
use crate::store::groups::{Request, SnapshotEnd};

/// How many snapshots a reactor sends at a time.
pub const TRANSFERS_MAX: usize = if cfg!(test) { 2 } else { 12 };
/// How many parts of each are on their way.
const PARTS_IN_FLIGHT: usize = 3;
/// Either side gives up after this many ticks without progress.
pub const IDLE_TICKS_MAX: u8 = 120;

pub struct Transfer {
    pub to: MemberId,
    node: NodeNumber,
    snapshot: u64,
    /// The version of the peers at its beginning.
    began_at: u64,
    /// An older snapshot might not list the receiver.
    lowest_index: u64,
    parts_sent: u64,
    has_sent_all: bool,
    has_lost_part: bool,
    idle_ticks: u8,
}

impl Group {
    pub(super) fn send_snapshots(&mut self, shared: &mut Shared) {
        let needed = self.raft.snapshots_needed();
        if needed.is_empty() && self.leadership().transfers.is_empty() {
            return;
        }
        let is_over = |transfer: &Transfer, shared: &Shared| {
            needed.iter().all(|(id, _)| *id != transfer.to) || shared.peers.was_cut(transfer.node, transfer.began_at)
        };
        self.end_transfers(is_over, shared);
        for (to, lowest_index) in self.raft.snapshots_needed() {
            let member = self.roster.get(to).expect("Raft has the roster's members");
            if !self.is_online(member, shared) || self.leadership().transfers.iter().any(|it| it.to == to) {
                continue;
            }
            if shared.transfers >= TRANSFERS_MAX {
                if !std::mem::replace(&mut self.leadership().is_awaiting_transfer, true) {
                    shared.awaiting_transfer.push_back(self.queue);
                }
                return;
            }
            shared.transfers += 1;
            let (node, snapshot, began_at) = (member.node, shared.next_number(), shared.peers.version());
            shared.store(self.queue, Request::OpenSnapshot { snapshot });
            (0..PARTS_IN_FLIGHT).for_each(|_| self.ask_for_part(snapshot, lowest_index, shared));
            let transfer = Transfer {
                to,
                node,
                snapshot,
                began_at,
                lowest_index,
                parts_sent: 0,
                has_sent_all: false,
                has_lost_part: false,
                idle_ticks: 0,
            };
            self.leadership().transfers.push(transfer);
        }
    }

    pub fn on_room_for_transfer(&mut self) {
        self.leadership.iter_mut().for_each(|leadership| leadership.is_awaiting_transfer = false);
    }

    /// The snapshot ends well inside the log in memory, which may lose its start before the receiver is done.
    fn ask_for_part(&self, snapshot: u64, lowest_index: u64, shared: &mut Shared) {
        let ends_from = self.raft.log_start().index.midpoint(self.raft.applied()).max(lowest_index);
        shared.store(self.queue, Request::NextSnapshotPart { snapshot, ends_from });
    }

    /// Raft finds again that those members need snapshots, if they do, when they next answer.
    pub(super) fn end_transfers(&mut self, is_over: impl Fn(&Transfer, &Shared) -> bool, shared: &mut Shared) {
        let ended: Vec<_> = self.leadership().transfers.extract_if(.., |transfer| is_over(transfer, shared)).collect();
        for transfer in ended {
            shared.transfers -= 1;
            shared.store(self.queue, Request::CloseSnapshot { snapshot: transfer.snapshot });
            self.raft.on_snapshot_failed(transfer.to);
        }
    }

    pub(super) fn tick_transfers(&mut self, shared: &mut Shared) {
        self.leadership().transfers.iter_mut().for_each(|transfer| transfer.idle_ticks += 1);
        self.end_transfers(|transfer, _| transfer.has_lost_part || transfer.idle_ticks >= IDLE_TICKS_MAX, shared);
    }

    fn transfer(&mut self, snapshot: u64) -> Option<&mut Transfer> {
        self.leadership.as_mut()?.transfers.iter_mut().find(|transfer| transfer.snapshot == snapshot)
    }

    pub fn on_part_read(&mut self, snapshot: u64, bytes: Bytes, end: Option<SnapshotEnd>, shared: &mut Shared) {
        let Some(transfer) = self.transfer(snapshot) else { return };
        let (to, node, number) = (transfer.to, transfer.node, transfer.parts_sent);
        (transfer.parts_sent, transfer.has_sent_all, transfer.idle_ticks) = (number + 1, end.is_some(), 0);
        let end = end.map(|end| (end.position, Roster::decode(&end.members).expect("it was checked as it came")));
        let part = SnapshotPart { to, term: self.raft.term(), snapshot, number, offset: self.offset, bytes, end };
        self.send(node, Message::SnapshotPart(Box::new(part)), shared);
    }

    /// The transfer ends at the next tick. If it began anew at once, it might find no link again and again.
    pub fn on_part_dropped(&mut self, snapshot: u64) {
        self.transfer(snapshot).into_iter().for_each(|transfer| transfer.has_lost_part = true);
    }

    /// Returns whether that snapshot was being sent.
    pub(super) fn fail_transfer(&mut self, snapshot: u64, shared: &mut Shared) -> bool {
        let is_known = self.transfer(snapshot).is_some();
        if is_known {
            self.end_transfers(|transfer, _| transfer.snapshot == snapshot, shared);
        }
        is_known
    }

    pub(super) fn on_snapshot_reply(
        &mut self,
        node: NodeNumber,
        snapshot: u64,
        outcome: SnapshotOutcome,
        shared: &mut Shared,
    ) {
        let Some(transfer) = self.transfer(snapshot).filter(|transfer| transfer.node == node) else { return };
        transfer.idle_ticks = 0;
        let (to, lowest_index, has_sent_all) = (transfer.to, transfer.lowest_index, transfer.has_sent_all);
        match outcome {
            SnapshotOutcome::PartTaken if has_sent_all => {}
            SnapshotOutcome::PartTaken => self.ask_for_part(snapshot, lowest_index, shared),
            SnapshotOutcome::Done(index) => {
                self.raft.on_snapshot_sent(to, index);
                self.end_transfers(|transfer, _| transfer.snapshot == snapshot, shared);
                // Raft sends that member nothing until it has answered one.
                self.heartbeat();
            }
            SnapshotOutcome::Failed => self.end_transfers(|transfer, _| transfer.snapshot == snapshot, shared),
        }
    }
}
