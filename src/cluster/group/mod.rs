//! The catalog group: the Raft group of all nodes, whose log holds the definitions. It runs on the first reactor.
//!
//! Frames, finished writes and jobs go in, and only mark the group as needing a [`CatalogGroup::poll`]. That looks at
//! everything once, in the order in which one thing leads to the next. Work that grows with the size of a job is done
//! apart from it, by [`CatalogGroup::step`], so that no import delays a heartbeat.
//!
//! - `origin` and `jobs` take a job to the leader, and answer it. `leader` and `intake` are the other side.
//! - `apply` and `writes` take a committed entry to the disk and the reactors.
//! - `lease` says when a change may be acknowledged. `peers` and `liveness` say who is up.
//! - `snapshot_sender` and `snapshot_receiver` bring a member up to date that the log cannot.
//! - `succession` replaces a leader, and `departure` ends a node's part.

mod apply;
mod departure;
mod frames;
mod intake;
mod jobs;
mod leader;
mod lease;
mod liveness;
mod origin;
mod peers;
mod receive;
mod report;
mod snapshot_receiver;
mod snapshot_sender;
mod succession;
mod writes;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use self::departure::Phase;
#[cfg(any(test, fuzzing))]
pub use self::frames::fuzz_frame;
use self::frames::{GroupFrame, Health};
use self::jobs::Jobs;
use self::leader::Leadership;
use self::lease::Lease;
use self::origin::Route;
use self::peers::{Peer, Peers};
use self::report::Report;
use self::snapshot_receiver::SnapshotReceiver;
use self::snapshot_sender::SnapshotSender;
use self::succession::Succession;
use self::writes::Writes;
use super::raft::{self, Member, MessageKind};
use super::{ClusterStatus, Identity, LinkKind, Links, Standing, View};
use crate::catalog::{Changes, LogCommit, Members, Node, Outcome, Queue, Replica};
use crate::store::{Position, StoredState};
use crate::time::Time;

/// The period of pings and of asking for leases, and Raft's tick.
const BEAT: Duration = Duration::from_millis(250);
/// A beat that is this late shows that the process was paused.
const PAUSE: Duration = Duration::from_secs(1);
/// The catalog group's number among Raft groups.
const GROUP: u64 = 0;
/// How many entries, commits, jobs or answers one poll handles, of each kind.
const ITEMS_PER_POLL: usize = if cfg!(test) { 3 } else { 32 };
/// Entries are not sent on a link that has this much unsent. Raft sends them again.
const UNSENT_BYTES_MAX: usize = 4 << 20;

/// What the group tells the server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    ViewChanged,
    /// The node must stop, and begin again by probing. The text says why.
    StartAgain(String),
    /// The node must stop, and say this.
    Fatal(String),
}

pub struct Setup {
    /// Its view has the node's identity, with a member id. The standing is that of a member, or of one that joins.
    pub status: Arc<ClusterStatus>,
    /// The entries of `--peers`.
    pub peers: Vec<super::Peer>,
    /// It is the default for a node that joins, whatever its directory holds.
    pub stored: StoredState,
    pub replica: Replica,
    /// A first snapshot that lacks one of these is refused. They are the durable queues with messages of a node that
    /// joins a recovered cluster.
    pub queues_to_keep: Vec<Arc<Queue>>,
    pub seed: u64,
    pub definitions_limit: u64,
    /// It runs on a reactor, so it only passes the notice on.
    pub notify: Box<dyn Fn(Notice) + Send>,
}

/// Says that a commit was asked for on this node, or is this node's own as the leader.
#[derive(Clone, Copy)]
pub struct Asked {
    /// For [`CatalogGroup::waiter`], if anybody waits.
    serial: Option<u64>,
}

/// What the shard is to pass on, in this order.
pub enum Output<W> {
    /// For every reactor. Call [`CatalogGroup::on_applied`] when all have applied it.
    Commit(u64, Changes, Option<Asked>),
    /// For every reactor.
    View(Arc<View>),
    Answer(W, Outcome),
}

/// `W` says who waits for a job.
pub struct CatalogGroup<W> {
    status: Arc<ClusterStatus>,
    identity: Identity,
    notify: Box<dyn Fn(Notice) + Send>,
    outputs: VecDeque<Output<W>>,
    needs_poll: bool,
    /// When it needs one in any case.
    next_poll: Time,
    next_beat: Time,
    /// By the lease clock.
    last_beat: Time,

    raft: Member,
    leadership: Option<Leadership>,
    succession: Succession,
    peers: Peers,
    sender: SnapshotSender,
    receiver: SnapshotReceiver,
    queues_to_keep: Vec<Arc<Queue>>,
    heard_from_member_at: Time,

    replica: Replica,
    writes: Writes,
    stored_raft_write: u64,
    /// Commits that are decoded, and wait for the disk or behind one that does.
    unstored: VecDeque<LogCommit>,
    /// The last commit that has gone to the reactors, and the rows of nodes as of that.
    begun: Position,
    members: Members,
    /// No node was removed after this index. It is zero if none ever was.
    last_removal: u64,
    /// Commits that some reactor has yet to apply, and the last that all have.
    unapplied: VecDeque<Position>,
    applied: Position,

    jobs: Jobs<W>,
    /// Where the open jobs were last sent.
    route: Option<Route>,
    /// What the leader was last told: the applied index and the first open job.
    reported: Option<(Route, u64, u64)>,
    definitions_limit: u64,
    incarnation: Option<u64>,
    lease: Lease,
    /// By the lease clock.
    lease_end: Time,
    leases_gained: u64,
    /// The term and the incarnation of the last request for a lease.
    asked_for_lease: Option<(u64, u64)>,

    alarms: Health,
    /// What the last ping said.
    health: Health,
    has_started: bool,
    is_stopping: bool,
    phase: Phase,
    report: Report,
}

impl<W> CatalogGroup<W> {
    pub fn new(setup: Setup, now: Time) -> Self {
        let Setup { status, peers, stored, replica, queues_to_keep, seed, definitions_limit, notify } = setup;
        let (identity, members, applied) = (status.view().identity, replica.members().clone(), stored.applied);
        let is_joining = identity.standing == Standing::Joining;
        let raft_members = match is_joining {
            true => raft::Members::default(),
            false => raft::Members { voters: members.voters(), learners: members.learners() },
        };
        let StoredState { vote, log_start, log: entries, .. } = stored;
        let stored = raft::Stored { vote, log_start, entries, applied: applied.index, members: raft_members };
        let id = identity.member.expect("the node has a member id");
        let (raft, phase) = match Member::new(GROUP, id, stored, seed) {
            Ok(raft) => (raft, Phase::Serving),
            Err(error) => {
                notify(Notice::Fatal(format!("the stored log of the cluster cannot be used: {error}")));
                (
                    Member::new(GROUP, id, raft::Stored::default(), seed).expect("an empty log breaks no rule"),
                    Phase::Gone,
                )
            }
        };
        let (mut peers, clock) = (Peers::new(status.name.clone(), peers), status.read_lease_clock());
        peers.set_rows(&members, is_joining, clock);
        status.set_applied(applied.index);
        let mut group = Self {
            status,
            identity,
            notify,
            outputs: VecDeque::new(),
            needs_poll: true,
            next_poll: now,
            next_beat: now,
            last_beat: clock,
            raft,
            leadership: None,
            succession: Succession::default(),
            peers,
            sender: SnapshotSender::default(),
            receiver: SnapshotReceiver::default(),
            queues_to_keep,
            heard_from_member_at: now,
            replica,
            writes: Writes::new(applied.index),
            stored_raft_write: 0,
            unstored: VecDeque::new(),
            begun: applied,
            last_removal: if members.removed_count() > 0 { applied.index } else { 0 },
            members,
            unapplied: VecDeque::new(),
            applied,
            jobs: Jobs::default(),
            route: None,
            reported: None,
            definitions_limit,
            incarnation: None,
            lease: Lease::default(),
            lease_end: Time::EARLIEST,
            leases_gained: 0,
            asked_for_lease: None,
            alarms: Health::default(),
            health: Health::default(),
            has_started: false,
            is_stopping: false,
            phase,
            report: Report::default(),
        };
        // A campaign begins with a pre-vote, which disturbs no leader that the others follow.
        group.plan_campaign(now);
        group
    }

    pub fn set_alarms(&mut self, has_memory_alarm: bool, has_disk_alarm: bool) {
        self.alarms = Health { is_ready: false, has_memory_alarm, has_disk_alarm };
        self.needs_poll = true;
    }

    /// The server has made its first definitions, and serves clients.
    pub fn on_started(&mut self) {
        (self.has_started, self.needs_poll) = (true, true);
    }

    #[inline]
    pub fn next_due(&self) -> Time {
        if self.needs_poll { Time::EARLIEST } else { self.next_poll }
    }

    pub fn next_output(&mut self) -> Option<Output<W>> {
        self.outputs.pop_front()
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.unstored.is_empty() && self.unapplied.is_empty() && !self.replica.has_work()
    }

    fn own_node(&self) -> Option<&Arc<Node>> {
        self.members.named(&self.status.name)
    }

    /// The leader, if it is known and is another node.
    fn leader_peer(&self) -> Option<&Peer> {
        self.peers.with_member(self.raft.leader()?)
    }

    fn can_encode(&self) -> bool {
        self.jobs.can_encode() && self.incarnation.is_some() && self.status.has_lease()
    }

    /// Does a small piece of encoding, planning or decoding, if there is any, and returns its cost in steps of a turn's
    /// budget. `access` is the present version of the users and permissions.
    pub fn step(&mut self, access: u64, links: &mut Links) -> Option<usize> {
        if !self.is_taking_part() {
            return None;
        }
        let mut cost = None;
        if let Some(incarnation) = self.incarnation.filter(|_| self.can_encode()) {
            cost = Some(self.jobs.encode_some(incarnation, access));
        }
        if self.replica.has_work() {
            match self.replica.step() {
                Ok(more) => *cost.get_or_insert(0) += more,
                Err(reason) => self.exit(reason, links),
            }
        }
        self.needs_poll |= cost.is_some();
        cost
    }

    pub fn poll(&mut self, now: Time, links: &mut Links) {
        self.needs_poll = false;
        let is_beat = now >= self.next_beat;
        if is_beat {
            self.next_beat = now + BEAT;
        }
        self.next_poll = self.next_beat;
        if self.is_taking_part() && is_beat {
            self.beat(now, links);
        }
        if self.is_taking_part() {
            self.replace_lost_leader(now);
            self.follow_role();
            self.apply_committed(links);
            self.exit_if_too_old(links);
        }
        if self.is_taking_part() {
            self.ask_for_lease(is_beat, links);
            if is_beat {
                self.lead_on_beat(self.last_beat);
            }
            self.lead(links);
            self.extend_lease();
            self.report_to_leader(links);
            self.sender.poll(&mut self.raft, &self.peers, &mut self.writes, now, links);
        }
        self.continue_leaving(now, links);
        self.publish_view(is_beat);
        self.answer_jobs();
        if self.is_taking_part() {
            self.send_raft_messages(links);
            self.ping(is_beat, links);
            self.next_poll = self.next_poll.min(self.peers.dial(now, links)).min(self.succession.next_due());
            self.needs_poll |= self.replica.has_work() || self.can_encode() || self.raft.has_committed();
        }
        self.next_poll = self.next_poll.min(self.next_departure_step(now));
    }

    fn beat(&mut self, now: Time, links: &mut Links) {
        let clock = self.status.read_lease_clock();
        let was_paused = clock - std::mem::replace(&mut self.last_beat, clock) > BEAT + PAUSE;
        self.peers.on_beat(clock, was_paused, links);
        self.raft.tick();
        self.follow_role();
        self.peers.iter().for_each(|peer| self.send_join(peer, links));
        self.register();
        self.hand_over_if_unfit(now);
        self.log_readiness(now);
        self.give_up_joining_if_alone(now, links);
    }

    fn ping(&mut self, is_beat: bool, links: &mut Links) {
        let health = Health { is_ready: self.status.is_ready(), ..self.alarms };
        if std::mem::replace(&mut self.health, health) != health || is_beat {
            let clock = self.status.read_lease_clock();
            self.peers.iter().for_each(|peer| peer.ping(self.applied.index, health, clock, links));
        }
    }

    fn send_raft_messages(&mut self, links: &mut Links) {
        for message in self.raft.take_messages() {
            let (to, is_append, frame) = (message.to, message.kind == MessageKind::Append, GroupFrame::Raft(message));
            // With heartbeats and votes alone, a member would keep a leader in office that can commit nothing.
            let peer = self.peers.with_member(to).filter(|peer| peer.link(LinkKind::Catalog, links).is_some());
            let link = peer.and_then(|peer| peer.link(frame.link_kind(), links));
            match link.filter(|link| !is_append || links.unsent_bytes(*link) < UNSENT_BYTES_MAX) {
                Some(link) => frame.send(link, links),
                None => self.raft.on_unreachable(to),
            }
        }
    }
}
