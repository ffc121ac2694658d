//! A reactor's part in `leveret trace`: it notes what happens to the messages that match, until the control thread
//! collects that.
//!
//! Messages carry no mark, since that would have to cross nodes and the disk. So a publishing channel, a queue and a
//! consuming channel each test every message by themselves. A match is a *sighting*. Whoever has made it keeps a
//! [`Followed`] for its later steps, such as a confirm, and the control thread joins one message's sightings.

mod sighting;
mod step;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub use self::sighting::{DIRECT_REPLY, Site};
pub use self::step::{Action, Actor, Place, PlaceKind, Receipt, Step, Subject};
use crate::catalog::{Authorizer, Catalog};
use crate::ids::{QueueId, VhostKey};
use crate::message::Filter;
use crate::time::Time;

pub const TRACES_MAX: usize = 8;
/// A trace ends if nobody has collected its steps for this long, as when the node that asked for it has died.
const LEASE: Duration = Duration::from_secs(10);
/// How many steps of one trace wait to be collected. One with many targets counts for several.
const STEPS_MAX: usize = 4000;
/// How many sightings of one trace may wait for a later step, on all reactors together.
const FOLLOWED_MAX: usize = 50_000;

/// Gives the permissions of a trace's user in its vhost, as they now are, to a check.
pub type Permissions = Box<dyn Fn(&Catalog, &dyn Fn(Authorizer<'_>) -> bool) -> bool + Send + Sync>;

/// What one trace asks for. A node's reactors share it.
pub struct Trace {
    pub id: u64,
    pub vhost: VhostKey,
    pub filter: Filter,
    pub permissions: Permissions,
    /// The time of a turn is too coarse, and may be earlier than a cause on another reactor.
    pub clock: Box<dyn Fn() -> Time + Send + Sync>,
    /// The number of the next sighting.
    pub sightings: AtomicU64,
}

/// A message's sighting in each trace that it matches.
#[derive(Clone)]
pub struct Followed(Vec<(Arc<Trace>, u64)>);

/// What a reactor has noted since it was last asked.
#[derive(Default)]
pub struct Noted {
    pub steps: Vec<Step>,
    pub left_out: u64,
    /// The trace has only now begun here, or has begun again after its lease ran out.
    pub is_new: bool,
}

struct Running {
    trace: Arc<Trace>,
    until: Time,
    noted: Noted,
    room: usize,
}

impl Running {
    fn note(&mut self, sighting: u64, subject: Option<Box<Subject>>, action: Action) {
        self.room = self.room.saturating_sub(1 + subject.as_ref().map_or(0, |it| it.targets.len() / 8));
        self.noted.steps.push(Step { nanos: (self.trace.clock)().0, sighting, subject, action });
    }
}

/// What a queued message waits for. Each kind has rising numbers of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    /// A batch of the journal.
    Journal,
    /// A write of the group store.
    Write(QueueId),
    /// A leader's batch of decisions: until it is proposed, which gives it a write, and until it is committed.
    Proposal(QueueId),
    Commit(QueueId),
}

#[derive(Default)]
pub struct Tracer {
    is_on: bool,
    /// How many vhosts have their `tracing` flag set.
    firehoses: usize,
    running: Vec<Running>,
    awaited: BTreeMap<(Awaited, u64), Vec<Followed>>,
    /// How many batches the journal has handed over.
    pub batches: u64,
}

impl Tracer {
    /// Whether there is any trace or any firehose. It is all that a message's path tests.
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    fn update(&mut self) {
        self.is_on = self.firehoses > 0 || !self.running.is_empty();
    }

    pub fn on_vhost_changed(&mut self, had_firehose: bool, has_firehose: bool) {
        self.firehoses = self.firehoses + usize::from(has_firehose) - usize::from(had_firehose);
        self.update();
    }

    /// Begins a trace or renews its lease, and takes its steps. There are none if too many others are running.
    pub fn collect(&mut self, trace: Arc<Trace>, now: Time) -> Option<Noted> {
        self.end_where(|it| it.until < now);
        if let Some(running) = self.running.iter_mut().find(|it| it.trace.id == trace.id) {
            (running.until, running.room) = (now + LEASE, STEPS_MAX);
            return Some(mem::take(&mut running.noted));
        }
        if self.running.len() == TRACES_MAX {
            return None;
        }
        self.running.push(Running { trace, until: now + LEASE, noted: Noted::default(), room: STEPS_MAX });
        self.update();
        Some(Noted { is_new: true, ..Noted::default() })
    }

    /// Returns its last steps.
    pub fn end(&mut self, id: u64) -> Noted {
        let noted = self.running.iter_mut().find(|it| it.trace.id == id).map(|it| mem::take(&mut it.noted));
        self.end_where(|it| it.trace.id == id);
        noted.unwrap_or(Noted { is_new: true, ..Noted::default() })
    }

    fn end_where(&mut self, is_over: impl Fn(&Running) -> bool) {
        self.running.retain(|it| !is_over(it));
        if self.running.is_empty() {
            self.awaited.clear();
        }
        self.update();
    }

    /// Whether any trace is running in a vhost.
    pub fn has_trace(&mut self, vhost: VhostKey, now: Time) -> bool {
        self.end_where(|it| it.until < now);
        self.running.iter().any(|it| it.trace.vhost == vhost)
    }

    /// Notes a later step of a sighting.
    pub fn note(&mut self, followed: &Followed, action: &Action) {
        for (trace, sighting) in &followed.0 {
            match self.running.iter_mut().find(|it| it.trace.id == trace.id) {
                Some(running) if running.room == 0 => running.noted.left_out += 1,
                Some(running) => running.note(*sighting, None, action.clone()),
                None => {}
            }
        }
    }

    pub fn wait_for(&mut self, what: Awaited, number: u64, followed: Followed) {
        self.awaited.entry((what, number)).or_default().push(followed);
    }

    fn take_up_to(&mut self, what: Awaited, number: u64) -> Vec<Followed> {
        self.awaited.extract_if((what, 0)..=(what, number), |_, _| true).flat_map(|(_, all)| all).collect()
    }

    /// Notes a step for all that have waited for this number or a lower one.
    #[cold]
    pub fn on_done(&mut self, what: Awaited, number: u64, action: &Action) {
        self.take_up_to(what, number).iter().for_each(|followed| self.note(followed, action));
    }

    /// A leader's open batch goes into the group store's write with this number.
    #[cold]
    pub fn on_proposed(&mut self, queue: QueueId, write: u64) {
        for followed in self.take_up_to(Awaited::Proposal(queue), u64::MAX) {
            self.wait_for(Awaited::Write(queue), write, followed);
        }
    }

    /// What a leader has not committed by its end may be lost, so a commit in a later term says nothing about it.
    pub fn on_leadership_ended(&mut self, queue: QueueId) {
        for what in [Awaited::Proposal(queue), Awaited::Commit(queue)] {
            self.take_up_to(what, u64::MAX);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::test_key;

    #[test]
    fn a_commit_in_a_later_term_replicates_nothing_of_an_earlier_one() {
        let trace = Arc::new(Trace {
            id: 1,
            vhost: test_key(0),
            filter: Filter::parse(&[]).unwrap(),
            permissions: Box::new(|_, _| true),
            clock: Box::new(|| Time::EARLIEST),
            sightings: 0.into(),
        });
        let (mut tracer, queue) = (Tracer::default(), QueueId(1));
        tracer.collect(trace.clone(), Time::EARLIEST);
        tracer.wait_for(Awaited::Commit(queue), 5, Followed(vec![(trace.clone(), 0)]));
        tracer.on_leadership_ended(queue);
        tracer.wait_for(Awaited::Commit(queue), 7, Followed(vec![(trace, 1)]));
        tracer.on_done(Awaited::Commit(queue), 7, &Action::Replicated);
        assert_eq!(Vec::from_iter(tracer.end(1).steps.iter().map(|step| step.sighting)), [1]);
    }
}
