//! A record of the faults of a run, each with how long it may have had effects.
//!
//! A check that a fault can excuse asks here whether that fault touched the nodes concerned at the time concerned. So a
//! nack for a queue on one node is still an error while another node is cut off.

use std::ops::{BitOr, RangeInclusive};

/// A logical clock that orders what the clients do and see, and the faults.
pub type Tick = u64;
pub type Period = RangeInclusive<Tick>;

/// With [`Tick::MAX`] it meets only the faults that have not ended.
pub fn since(tick: Tick) -> Period {
    tick..=Tick::MAX
}

/// A set of nodes, by their index in the world.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Nodes(u8);

impl Nodes {
    pub const ALL: Self = Self(u8::MAX);

    pub fn only(node: usize) -> Self {
        Self(1 << node)
    }

    pub fn contains(self, node: usize) -> bool {
        self.0 & 1 << node != 0
    }

    pub fn others(self) -> Self {
        Self(!self.0)
    }

    pub fn meets(self, other: Self) -> bool {
        self.and(other).0 != 0
    }

    /// Its node, if it has exactly one.
    pub fn single(self) -> Option<usize> {
        self.0.is_power_of_two().then(|| self.0.trailing_zeros() as usize)
    }

    fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// Whether two different nodes can be picked, one from each set.
    fn pairs_with(self, other: Self) -> bool {
        self.0 != 0 && other.0 != 0 && (self | other).single().is_none()
    }
}

impl BitOr for Nodes {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl FromIterator<usize> for Nodes {
    fn from_iter<T: IntoIterator<Item = usize>>(nodes: T) -> Self {
        nodes.into_iter().map(Self::only).fold(Self::default(), BitOr::bitor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A node's process ended, and took with it what was only in memory.
    ProcessEnd(usize),
    /// It ended in a way that can undo a settlement, or repeat the step from one queue to the next.
    Crash(usize),
    /// A node's disk failed or ran low. That lasts until its process ends.
    Disk(usize),
    /// A node's messages were wiped, or it is being removed.
    DataLoss(usize),
    /// The queues of each node in one set may be away for each node in the other.
    Apart(Nodes, Nodes),
    /// A node was seen without a lease.
    NoLease(usize),
    /// A node's process is ending or has ended, or the node is being removed.
    Departure(usize),
    /// A bit was flipped in a node's group store.
    Damage(usize),
    /// Faults have lasted for so long that a replicated queue may have had no leader for longer than its users wait.
    Outage,
    /// Some replicated queue has a new leader. That needs no fault, and only lets a message be overtaken or forwarded twice.
    NewLeader,
    /// A tracked queue may have been deleted, with its home's process or with its home.
    Missing(usize),
    /// Something that may cost a lease or a leader, and excuses nothing else by itself.
    Unsteady,
}

#[derive(Default)]
pub struct Faults(Vec<(Fault, Period)>);

impl Faults {
    pub fn record(&mut self, fault: Fault, at: Tick) {
        self.0.push((fault, at..=at));
    }

    /// Records a fault that lasts until [`Faults::end`].
    pub fn begin(&mut self, fault: Fault, at: Tick) {
        if !self.any(&since(Tick::MAX), |it| it == fault) {
            self.0.push((fault, since(at)));
        }
    }

    pub fn end(&mut self, at: Tick, ends: impl Fn(Fault) -> bool) {
        for (_, period) in self.0.iter_mut().filter(|(fault, period)| *period.end() == Tick::MAX && ends(*fault)) {
            *period = *period.start()..=at;
        }
    }

    pub fn count(&self, matches: impl Fn(Fault) -> bool) -> usize {
        self.0.iter().filter(|(fault, _)| matches(*fault)).count()
    }

    pub fn any(&self, during: &Period, matches: impl Fn(Fault) -> bool) -> bool {
        self.0.iter().any(|(fault, it)| it.start() <= during.end() && during.start() <= it.end() && matches(*fault))
    }

    /// Whether one of these nodes had the fault that `kind` makes of its index.
    pub fn hit(&self, kind: fn(usize) -> Fault, nodes: Nodes, during: &Period) -> bool {
        self.any(during, |fault| match fault {
            Fault::ProcessEnd(node)
            | Fault::Crash(node)
            | Fault::Disk(node)
            | Fault::DataLoss(node)
            | Fault::Departure(node)
            | Fault::Damage(node)
            | Fault::NoLease(node) => nodes.contains(node) && fault == kind(node),
            Fault::Apart(..) | Fault::Missing(_) | Fault::Unsteady | Fault::Outage | Fault::NewLeader => false,
        })
    }

    /// Whether a session between a node of one set and another node of the other may have been lost or refused.
    pub fn separated(&self, first: Nodes, second: Nodes, during: &Period) -> bool {
        self.any(during, |fault| {
            let Fault::Apart(left, right) = fault else { return false };
            first.and(left).pairs_with(second.and(right)) || first.and(right).pairs_with(second.and(left))
        })
    }

    /// Whether these nodes may have lost their standing with a replicated queue. No fault of another node does that.
    pub fn cut_off(&self, nodes: Nodes, during: &Period) -> bool {
        self.hit(Fault::NoLease, nodes, during)
            || self.hit(Fault::Departure, nodes, during)
            || self.any(during, |fault| fault == Fault::Outage)
    }

    pub fn had_new_leader(&self, during: &Period) -> bool {
        self.any(during, |fault| fault == Fault::NewLeader)
    }

    pub fn is_missing(&self, queue: usize, during: &Period) -> bool {
        self.any(during, |fault| fault == Fault::Missing(queue))
    }

    /// Whether the catalog group had any reason to lose a leader or a lease.
    pub fn was_unsteady(&self, during: &Period) -> bool {
        self.any(during, |fault| matches!(fault, Fault::Apart(..) | Fault::Disk(_) | Fault::Unsteady))
    }
}
