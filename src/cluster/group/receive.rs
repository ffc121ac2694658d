//! Hands the events and frames of control and catalog links to the parts of the group.

use bytes::Bytes;

use super::CatalogGroup;
use super::frames::GroupFrame;
use crate::catalog::{JobId, Join};
use crate::cluster::raft::{MessageKind, RaftMessage, StepError};
use crate::cluster::{CloseCause, Hello, LinkInfo, LinkKind, Links, RefuseReason, Side, Violation};
use crate::ids::{LinkKey, MemberId};
use crate::store::IdentityChange;
use crate::time::Time;

/// A follower takes no entries while this many bytes are committed and wait for it to apply them.
const UNAPPLIED_BYTES_MAX: u64 = 16 << 20;

impl<W> CatalogGroup<W> {
    pub fn on_link_opened(&mut self, key: LinkKey, link: &LinkInfo, now: Time, links: &mut Links) {
        if !self.is_taking_part() {
            return links.close(key, "this node is stopping");
        }
        self.needs_poll = true;
        let (hello, clock) = (links.peer(key).expect("an open link has a Hello"), self.status.read_lease_clock());
        let (process, predecessor) = (hello.process, self.peers.on_link_opened(key, link, hello, now, clock));
        if let Some((leadership, predecessor)) = self.leadership.as_mut().zip(predecessor) {
            leadership.intake.on_succeeded(predecessor);
        }
        let peer = self.peers.named(&link.name).expect("it has a link");
        match (link.side, link.kind) {
            (Side::Acceptor, _) => {}
            (Side::Opener, LinkKind::Control) => peer.ping(self.applied.index, self.health, clock, links),
            (Side::Opener, _) => {
                self.send_join(peer, links);
                // What was sent on the link before may have been lost.
                let Some(leadership) = &self.leadership else { return };
                GroupFrame::Released { index: self.status.released() }.send(key, links);
                for (&job, (index, outcome)) in leadership.intake.verdicts(process) {
                    let (term, index, outcome) = (leadership.term, *index, outcome.clone());
                    GroupFrame::Verdict { term, job, index, outcome }.send(key, links);
                }
            }
        }
    }

    pub fn on_link_closed(&mut self, key: LinkKey, link: &LinkInfo, cause: &CloseCause, now: Time, links: &mut Links) {
        self.needs_poll = true;
        if let Some(hello) = links.peer(key).filter(|_| link.kind == LinkKind::Catalog) {
            if let Some(member) = hello.identity.member {
                self.sender.fail(member, &mut self.raft);
                self.raft.on_unreachable(member);
            }
            if let Some(leadership) = self.leadership.as_mut().filter(|_| link.side == Side::Acceptor) {
                leadership.intake.on_link_closed(hello.process);
            }
            self.drop_snapshot(|it| it == key);
        }
        self.peers.on_link_closed(key, link, cause, (now, self.status.read_lease_clock()), links);
        match cause {
            CloseCause::Refused(refuse) if refuse.reason == RefuseReason::Removed => {
                self.give_up_identity(IdentityChange::Removed, links);
            }
            CloseCause::Refused(refuse) if refuse.reason == RefuseReason::Forgotten => {
                self.give_up_identity(IdentityChange::Forgot, links);
            }
            _ => {}
        }
    }

    pub fn on_link_drained(&mut self) {
        self.needs_poll = true;
    }

    pub fn on_frame(
        &mut self,
        key: LinkKey,
        frame_type: u8,
        fields: &[u8],
        now: Time,
        links: &mut Links,
    ) -> Result<(), Violation> {
        let frame = GroupFrame::parse(frame_type, fields)?;
        let Hello { name, process, identity, kind, .. } = links.peer(key).expect("an open link has a Hello");
        let (name, process, member) = (name.clone(), *process, identity.member.ok_or("it has no member id")?);
        if frame.link_kind() != *kind {
            return Err("a frame is on the wrong kind of link".into());
        }
        let (clock, is_taking_part) = (self.status.read_lease_clock(), self.is_taking_part());
        let Some(peer) = self.peers.named_mut(&name).filter(|_| is_taking_part) else { return Ok(()) };
        self.needs_poll = true;
        match frame {
            GroupFrame::Ping(ping) => {
                if peer.on_ping(ping, clock) {
                    peer.ping(self.applied.index, self.health, clock, links);
                }
            }
            GroupFrame::Goodbye => {
                peer.on_gone(clock, links);
                self.leadership.iter_mut().for_each(|leadership| leadership.on_goodbye(process));
            }
            GroupFrame::Raft(message) => self.on_raft_message(message, member, links)?,
            GroupFrame::AskLease(ask) => {
                if let Some(leadership) = &mut self.leadership {
                    leadership.on_ask(process, ask, !leadership.grants.has_lasting(process));
                }
            }
            GroupFrame::Grant { ask, .. } if ask.time > clock => return Err("a lease was never asked for".into()),
            GroupFrame::Grant { ask, index } => self.on_grant(ask, index, clock),
            GroupFrame::Submit { term: 0, part, .. } => self.on_join(&part, &name, member)?,
            GroupFrame::Submit { term, job: number, is_last, part } => {
                let origin = peer.number;
                if let Some((leadership, origin)) = self.leadership.as_mut().filter(|it| it.term == term).zip(origin)
                    && let Some(parts) = leadership.intake.on_part(process, number, part, is_last)?
                {
                    self.replica.submit(JobId { origin, process, number }, parts);
                }
            }
            // A job that has since gone to a later leader may take effect there, whatever an earlier one has said.
            GroupFrame::Verdict { term, job, index, outcome } => {
                if self.route.is_some_and(|route| route.term == term) {
                    self.jobs.decide(job, index, outcome);
                }
            }
            GroupFrame::Applied { index, first_open_job } => {
                if let Some(leadership) = &mut self.leadership {
                    leadership.grants.on_applied(process, index);
                    leadership.intake.on_first_open(process, first_open_job);
                }
            }
            GroupFrame::Released { index } => self.status.set_released(self.status.released().max(index)),
            GroupFrame::SnapshotBegin { term, at } => self.on_snapshot_begin(key, &name, member, term, at),
            GroupFrame::SnapshotPart(bytes) => self.on_snapshot_part(key, &bytes)?,
            GroupFrame::SnapshotEnd => self.on_snapshot_end(key, links)?,
            GroupFrame::SnapshotTaken { index, parts, state } => {
                self.sender.on_taken(member, index, parts, state, &mut self.raft, now);
            }
        }
        self.follow_role();
        Ok(())
    }

    fn on_raft_message(&mut self, message: RaftMessage, sender: MemberId, links: &mut Links) -> Result<(), Violation> {
        if message.from != sender {
            return Err("a Raft message is from another member than its link".into());
        }
        // The first parts of a large commit do not count, since only more entries let them be applied.
        let is_applying = self.replica.has_work() || !self.unstored.is_empty() || !self.unapplied.is_empty();
        let unapplied =
            self.raft.bytes_after(self.applied.index).saturating_sub(self.raft.bytes_after(self.raft.commit()));
        if message.kind == MessageKind::Append && is_applying && unapplied > UNAPPLIED_BYTES_MAX {
            return Ok(());
        }
        match self.raft.step(message) {
            Ok(()) => {}
            Err(StepError::Forgotten) => self.give_up_identity(IdentityChange::Forgot, links),
            Err(StepError::Violation(violation)) => return Err(violation),
        }
        Ok(())
    }

    fn on_join(&mut self, bytes: &Bytes, name: &str, member: MemberId) -> Result<(), Violation> {
        let join = Join::decode(bytes).filter(|join| *join.name == *name && join.member == member);
        self.replica.join(join.ok_or("a Join is not that of its link")?);
        Ok(())
    }
}
