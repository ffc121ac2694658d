//! What a node knows of its cluster, for all its threads to read. Only the first reactor changes it, once that runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;

use crate::catalog::{Cluster, Node, Role};
use crate::ids::{ClusterId, MemberId, NodeNumber, ProcessId};
use crate::time::Time;

/// Reads the time since boot, which also passes while the process is paused or the machine is suspended.
pub type LeaseClock = Box<dyn Fn() -> Time + Send + Sync>;

/// What a node's data directory makes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    /// It has no definitions, and belongs to no cluster.
    #[default]
    Blank,
    /// It has the data of a single node.
    Single,
    /// It belongs to a cluster, and has no member id.
    Orphan,
    Member,
    /// It has chosen a cluster and drawn a member id, and has stored neither.
    Joining,
}

/// Who a node is in its cluster, as it tells its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub standing: Standing,
    pub cluster: Option<ClusterId>,
    /// The id that the cluster had before it was recovered.
    pub former_cluster: Option<ClusterId>,
    /// A blank node learns it from its first snapshot.
    pub number: Option<NodeNumber>,
    pub member: Option<MemberId>,
    /// The data directory's. It is zero until that has been opened.
    pub epoch: u64,
}

impl Identity {
    /// Whether this is the node that `leveret cluster recover` was run on. That makes the member id the lower half of the
    /// new cluster id.
    pub fn has_recovered(&self) -> bool {
        let ids = self.cluster.zip(self.member).filter(|_| self.former_cluster.is_some());
        ids.is_some_and(|(cluster, member)| cluster.0.get() as u64 == member.0.get())
    }
}

/// One node's opinion of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerState {
    Up,
    Suspect,
    Down,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PeerView {
    pub name: Arc<str>,
    /// Where to dial it, in this order: as in `--peers`, in its row and in its last Hello.
    pub addresses: Vec<Arc<str>>,
    /// It has none while this node has no row for it.
    pub number: Option<NodeNumber>,
    pub state: PeerState,
    /// From its last Hello.
    pub process: Option<ProcessId>,
    pub reactors: Option<u16>,
    /// Whether a control link from that process is open.
    pub has_control_link: bool,
    /// These three are from its last ping, and false while it is down.
    pub is_ready: bool,
    pub has_memory_alarm: bool,
    pub has_disk_alarm: bool,
    /// These two change with each ping, so the copy that a reactor has is out of date.
    pub applied: u64,
    pub round_trip: Option<Duration>,
}

/// The state of the cluster at one moment.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub identity: Identity,
    /// The index that the rows on disk are at. It is no higher than that of `nodes`.
    pub stored_index: u64,
    /// The applied rows of the cluster and of its nodes, this one included, in the order of their names.
    pub cluster: Option<Arc<Cluster>>,
    pub nodes: Vec<Arc<Node>>,
    /// Every other node that has a row, is in `--peers` while there are no rows, or has a link open. Sorted by name.
    pub peers: Vec<PeerView>,
    pub leader: Option<Arc<str>>,
    pub term: u64,
    /// That of this process, while it is registered and has not been given up for dead.
    pub incarnation: Option<u64>,
    /// This process has registered and held a lease, so its queues run. It stays true.
    pub queues_run: bool,
    /// How often the lease has been gained in this process. Whatever waits for a lease looks again when this rises.
    pub leases_gained: u64,
    /// The server has made its first definitions, and opened its listeners.
    pub has_started: bool,
    pub is_stopping: bool,
}

impl View {
    pub fn node(&self, number: NodeNumber) -> Option<&Arc<Node>> {
        self.nodes.iter().find(|node| node.number == number)
    }

    pub fn own_node(&self) -> Option<&Arc<Node>> {
        self.node(self.identity.number?)
    }

    pub fn peer(&self, number: NodeNumber) -> Option<&PeerView> {
        self.peers.iter().find(|peer| peer.number == Some(number))
    }

    pub fn peer_named(&self, name: &str) -> Option<&PeerView> {
        self.peers.iter().find(|peer| *peer.name == *name)
    }

    pub fn is_formed(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.is_formed)
    }

    /// Whether an operator has taken this node out of service.
    pub fn is_drained(&self) -> bool {
        self.own_node().is_some_and(|node| node.is_drained || node.leaving.is_some())
    }

    /// Whether this node is a voter of a formed cluster, and in service.
    pub fn has_joined(&self) -> bool {
        let is_voter = self.own_node().is_some_and(|node| {
            node.member.is_some() && node.member == self.identity.member && node.role == Role::Voter
        });
        is_voter && self.is_formed() && self.incarnation.is_some() && self.queues_run
    }
}

pub struct ClusterStatus {
    /// This node's name, without `leveret@`.
    pub name: Arc<str>,
    /// Its entry of `--peers`.
    pub address: Arc<str>,
    pub process: ProcessId,
    pub reactors: u16,
    clock: LeaseClock,
    view: ArcSwap<View>,
    /// By the lease clock.
    lease_end: AtomicU64,
    applied: AtomicU64,
    released: AtomicU64,
    newest_peer_version: AtomicU16,
}

impl ClusterStatus {
    pub fn new(name: Arc<str>, address: Arc<str>, process: ProcessId, reactors: u16, clock: LeaseClock) -> Self {
        let (view, lease_end, applied, released, newest_peer_version) = Default::default();
        Self { name, address, process, reactors, clock, view, lease_end, applied, released, newest_peer_version }
    }

    /// The latest view. It takes no lock.
    pub fn view(&self) -> Arc<View> {
        self.view.load_full()
    }

    pub fn set_view(&self, view: Arc<View>) {
        self.view.store(view);
    }

    pub fn read_lease_clock(&self) -> Time {
        (self.clock)()
    }

    /// It reads the clock each time, since the process may have been paused in the middle of a turn. The clock comes
    /// first, or a lease that was extended in time could seem to have lapsed.
    pub fn has_lease(&self) -> bool {
        self.read_lease_clock().0 < self.lease_end.load(Ordering::Acquire)
    }

    pub(super) fn set_lease_end(&self, end: Time) {
        self.lease_end.store(end.0, Ordering::Release);
    }

    pub fn is_ready(&self) -> bool {
        let view = self.view.load();
        self.has_lease() && view.has_joined() && view.has_started && !view.is_drained() && !view.is_stopping
    }

    /// The index up to which all of this node's reactors have carried out the log.
    pub fn applied(&self) -> u64 {
        self.applied.load(Ordering::Acquire)
    }

    pub(super) fn set_applied(&self, index: u64) {
        self.applied.store(index, Ordering::Release);
    }

    /// The index up to which every node that holds a lease has applied the log.
    pub fn released(&self) -> u64 {
        self.released.load(Ordering::Acquire)
    }

    pub(super) fn set_released(&self, index: u64) {
        self.released.store(index, Ordering::Release);
    }

    /// The highest version of the peer protocol that a node which dialled this one has offered, or 0.
    pub fn newest_peer_version(&self) -> u16 {
        self.newest_peer_version.load(Ordering::Relaxed)
    }

    pub fn note_peer_version(&self, version: u16) {
        self.newest_peer_version.fetch_max(version, Ordering::Relaxed);
    }
}
