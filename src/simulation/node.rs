//! One machine: its disk, its clocks, and the broker's process while that runs.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::clock::Clock;
use super::context::Context;
use super::faults::Nodes;
use super::group_threads::{GroupThread, GroupThreads};
use super::io::{SimulatedIo, read_stopwatch};
use super::network::{HOSTS_MAX, SharedNetwork};
use super::pipe::Poll;
use super::process::{self, Process, Task};
use super::threads::Threads;
use super::{ledger, pools};
use crate::amqp::Name;
use crate::catalog::{Change, Definition};
use crate::cluster::ClusterStatus;
use crate::context::Alarms;
use crate::message::pool;
use crate::reactor::event_loop::EventLoop;
use crate::reactor::handle::ReactorHandle;
use crate::reactor::{rings, storage};
use crate::seeded::rng::Rng;
use crate::server::Error;
use crate::server::startup::{self, ClusterStart, Recovered, Settings};
use crate::shard::{ExternalCommand, Shard, inspect};
use crate::store::{Directory, FakeDisk, Inspection, Sizes};
use crate::time::Time;

const DATA: &str = "/data";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Off,
    /// Its listeners for clients are not open yet.
    Starting,
    Serving,
    Stopping,
}

#[derive(Clone, Copy)]
pub struct Pause {
    since: Time,
    /// The whole machine is suspended, so the broker's clock stands still too.
    is_suspend: bool,
}

pub struct Node {
    pub index: usize,
    pub name: Arc<str>,
    pub disk: FakeDisk,
    pub clock: Clock,
    /// There are none while no process runs, or while it probes.
    pub reactors: Vec<Threads>,
    pub handles: Vec<Arc<ReactorHandle<SimulatedIo>>>,
    /// Only a node of a cluster has it.
    process: Option<Process>,
    group_threads: Option<GroupThreads>,
    phase: Phase,
    pub pause: Option<Pause>,
    /// Its storage threads do not run.
    pub is_disk_stalled: bool,
    /// Only its group store's state thread does not.
    pub is_state_thread_stalled: bool,
    /// A read may have failed, and only a new process reads that page again.
    pub must_restart: bool,
    /// That it has no lease, or has had none, is among the faults that last.
    pub has_lost_lease: bool,
    /// It was wiped, copied, added, drained or asked to leave since the last recovery.
    pub is_changing: bool,
    /// That change was a copy of its directory.
    pub is_copied: bool,
    pub may_be_removed: bool,
    pub is_removed: bool,
    /// A scenario expects it to refuse to run.
    pub may_fail: bool,
    /// Why its last process would not go on.
    pub failure: Option<String>,
    /// The contested names that its last process had on any reactor. They are durable, so their rows must be stored.
    applied_names: BTreeSet<Name>,
}

impl Node {
    pub fn new(index: usize, disk: FakeDisk, clock: Clock) -> Self {
        Self {
            index,
            name: process::name_of(index),
            disk,
            clock,
            reactors: Vec::new(),
            handles: Vec::new(),
            process: None,
            group_threads: None,
            phase: Phase::Off,
            pause: None,
            is_disk_stalled: false,
            is_state_thread_stalled: false,
            must_restart: false,
            has_lost_lease: false,
            is_changing: false,
            is_copied: false,
            may_be_removed: false,
            is_removed: false,
            may_fail: false,
            failure: None,
            applied_names: BTreeSet::new(),
        }
    }

    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.reactors.iter().map(Threads::shard)
    }

    /// A node of a cluster has one while its process runs.
    pub fn status(&self) -> Option<&Arc<ClusterStatus>> {
        self.process.as_ref().map(|process| &process.status)
    }

    /// What a thread of the node would find if it looked now, even if it is paused.
    pub fn has_lease(&self, now: Time) -> bool {
        self.clock.advance(now);
        self.status().is_some_and(|status| status.has_lease())
    }

    pub fn is_ready(&self, now: Time) -> bool {
        self.has_started() && self.has_lease(now) && self.status().is_some_and(|status| status.is_ready())
    }

    pub fn has_started(&self) -> bool {
        self.phase == Phase::Serving
    }

    pub fn is_stopping(&self) -> bool {
        self.phase == Phase::Stopping
    }

    pub fn has_exited(&self) -> bool {
        self.is_stopping() && self.reactors.iter().all(Threads::has_exited)
    }

    pub fn takes_clients(&self) -> bool {
        self.has_started() && self.status().is_none_or(|status| !status.view().is_drained())
    }

    /// Whether it has nothing to do within `time`, but for its beats and for giving memory back.
    pub fn is_idle_for(&self, time: Duration, now: Time) -> bool {
        let until = self.clock.advance(now) + time;
        self.status().is_none_or(|status| status.applied() == status.released())
            && self.shards().all(|shard| inspect::is_idle_until(shard, until))
    }

    pub fn describe(&self, now: Time) -> String {
        let Self { index, phase, is_removed, failure, .. } = self;
        let state = self.status().map(|it| (self.has_lease(now), it.applied(), it.released(), it.view()));
        format!(
            "node {index}: {phase:?}, removed: {is_removed}, {failure:?}; lease, applied, released, view: {state:?}"
        )
    }

    /// Starts a broker without peers as the server does, on any number of reactors.
    pub fn start_alone(&mut self, context: &mut Context) {
        self.heal_disk();
        let reactors = context.rng.in_range(1..=4) as u16;
        let directory = Directory::open_with(Arc::new(self.disk.clone()), Path::new(DATA), Sizes::TINY).unwrap();
        self.start_reactors(directory, reactors, None, context).unwrap();
        self.phase = Phase::Serving;
    }

    pub fn inspect(&self) -> Inspection {
        Inspection::with_sizes(Arc::new(self.disk.clone()), Path::new(DATA), Sizes::TINY).unwrap()
    }

    pub fn start_in_cluster(&mut self, listed: Nodes, network: &SharedNetwork, context: &mut Context) {
        assert_eq!(self.phase, Phase::Off);
        context.trace(format_args!("node {} starts", self.index));
        self.heal_disk();
        self.clock.advance(context.now);
        let (inspection, reactors) = (self.inspect(), context.rng.pick(&[1, 1, 1, 2, 2, 3]));
        let state = &inspection.state;
        if let Some(member) = state.identity.as_ref().and_then(|identity| identity.member) {
            network.borrow().wiretap.promises.check_stored(member.0.get(), state.vote, state.last().index);
        }
        let peer =
            |node| process::peer(if node == self.index { self.name.clone() } else { process::name_of(node) }, node);
        let peers = (0..HOSTS_MAX).filter(|node| listed.contains(*node)).map(peer).collect();
        match Process::new(self.index, reactors, peers, inspection, &self.clock, network, &mut context.rng) {
            Ok(process) => (self.process, self.phase, self.failure) = (Some(process), Phase::Starting, None),
            Err(error) => self.fail(error.to_string(), context),
        }
    }

    fn fail(&mut self, cause: String, context: &Context) {
        context.trace(format_args!("node {} fails: {cause}", self.index));
        self.is_removed |= self.may_be_removed && cause.contains("removed");
        assert!(self.is_removed || self.may_fail, "node {} does not go on: {cause}", self.index);
        self.failure = Some(cause);
    }

    fn start_reactors(
        &mut self,
        directory: Directory,
        count: u16,
        start: Option<ClusterStart>,
        context: &mut Context,
    ) -> Result<(), Error> {
        // The buffers of an earlier process may belong to reactors that this one does not have.
        pools::enter(self.index);
        pool::close();
        let (capacity, places_remotely) = (context.rng.pick(&[1, 3, 16, 8192]), context.rng.one_in(4));
        // In a cluster that setting sends each queue to the next node, and scenarios choose their queues' homes.
        let places_remotely = places_remotely && start.is_none();
        let mut secrets = Rng::new(start.as_ref().map_or(directory.epoch(), |start| start.status.process.0.get()));
        let settings = Settings { reactors: count, places_remotely, definitions_limit: None, ids_limit: usize::MAX };
        let Recovered { stored, reactors, group_store, .. } =
            startup::recover(directory, &settings, start, ledger::observer(), &mut || secrets.u64())?;
        self.check_rows_came_first(&stored);

        let polls: Vec<_> = (0..count).map(|_| Poll::default()).collect();
        let (handles, all_endpoints) = rings::connect(polls.iter().map(|poll| poll.waker.clone()).collect(), capacity);
        let now = self.clock.advance(context.now);
        for (index, (((store, parts), endpoints), poll)) in
            (0..).zip(reactors.into_iter().zip(all_endpoints).zip(polls))
        {
            let shard = parts.build(now, |shard| shard.set_stopwatch(read_stopwatch));
            let (client, worker, pager) = storage::connect(store, handles[usize::from(index)].clone());
            let event_loop =
                EventLoop::new(shard, SimulatedIo::new(poll, now), index, handles.clone(), endpoints, client);
            self.reactors.push(Threads::new(self.index, index, event_loop, worker, pager));
        }
        (self.handles, self.group_threads) = (handles.to_vec(), Some(GroupThreads::new(group_store)));
        self.process.iter_mut().for_each(|process| process.serve_reactors(handles.clone()));
        context.trace(format_args!("node {} runs on {count} reactors", self.index));
        self.change_memory_budget(context);
        Ok(())
    }

    /// A queue that a reactor has can confirm messages, and recovery drops those of a queue without a row.
    fn check_rows_came_first(&mut self, stored: &[Change]) {
        for change in stored {
            match change.definition() {
                Definition::Queue(queue) => _ = self.applied_names.remove(&queue.name),
                Definition::Exchange(exchange) => _ = self.applied_names.remove(&exchange.name),
                _ => {}
            }
        }
        assert!(self.applied_names.is_empty(), "{:?} reached a reactor before the disk", self.applied_names);
    }

    /// Runs the peer thread and the main thread. Returns whether either did anything.
    pub fn step_process(&mut self, context: &mut Context) -> bool {
        let Some(process) = self.process.as_mut().filter(|_| self.pause.is_none()) else { return false };
        let has_moved = process.step_peer_thread(context.now, &self.clock);
        if self.phase == Phase::Stopping {
            process.end_main_thread();
            return has_moved;
        }
        match process.step_main_thread(context.now, &self.clock, &mut context.rng) {
            Some(Task::Run(directory, start)) => {
                if let Err(error) = self.start_reactors(directory, start.status.reactors, Some(start), context) {
                    self.fail(error.to_string(), context);
                    self.stop();
                }
            }
            Some(Task::StartAgain(cause)) => {
                context.trace(format_args!("node {} must start again: {cause}", self.index));
                self.stop();
            }
            Some(Task::Fail(cause)) => {
                self.fail(cause, context);
                self.stop();
            }
            None if self.phase == Phase::Starting
                && process.status.view().has_joined()
                && self.has_lease(context.now) =>
            {
                context.trace(format_args!("node {} has started", self.index));
                self.handles[0].send_to_shard(ExternalCommand::ClusterStarted);
                self.phase = Phase::Serving;
            }
            None => return has_moved,
        }
        true
    }

    pub fn step_storage(&mut self, reactor: usize) -> bool {
        self.pause.is_none() && !self.is_disk_stalled && self.reactors[reactor].step_storage()
    }

    pub fn step_pager(&mut self, reactor: usize) -> bool {
        self.pause.is_none() && !self.is_disk_stalled && self.reactors[reactor].step_pager()
    }

    pub fn step_group_thread(&mut self, thread: GroupThread, now: Time) -> bool {
        let is_stalled = self.is_disk_stalled || (self.is_state_thread_stalled && matches!(thread, GroupThread::State));
        let may_run = self.pause.is_none() && !is_stalled;
        let Some(threads) = self.group_threads.as_mut().filter(|_| may_run) else { return false };
        pools::enter(self.index);
        threads.step(thread, &self.handles, now)
    }

    /// The last step of a clean stop.
    pub fn close_group_store(&mut self) {
        pools::enter(self.index);
        self.group_threads.take().into_iter().for_each(GroupThreads::close);
    }

    /// When one of its threads wakes by itself.
    pub fn wakes_at(&self) -> Time {
        let times = self.reactors.iter().map(Threads::wakes_at).chain(self.process.iter().map(Process::wakes_at));
        let ticks = self
            .group_threads
            .iter()
            .filter(|_| !self.is_disk_stalled && !self.is_state_thread_stalled)
            .map(GroupThreads::wakes_at);
        times.chain(ticks).min().filter(|_| self.pause.is_none()).unwrap_or(Time::NEVER)
    }

    pub fn broadcast(&self, command: impl Fn() -> ExternalCommand) {
        self.handles.iter().for_each(|handle| handle.send_to_shard(command()));
    }

    /// Begins a clean stop.
    pub fn stop(&mut self) {
        self.broadcast(|| ExternalCommand::Stop);
        self.phase = Phase::Stopping;
    }

    /// Drops all that the process had in memory.
    pub fn end_process(&mut self, has_power: bool, now: Time) {
        self.resume(now);
        let vhosts = self.reactors.iter().filter_map(|reactor| inspect::catalog(reactor.shard()).vhost_named(b"/"));
        let names = vhosts.flat_map(|vhost| vhost.queues.keys().chain(vhost.exchanges.keys()));
        self.applied_names.extend(names.filter(|name| ledger::is_contested(name)).cloned());
        pools::enter(self.index);
        self.reactors.clear();
        self.group_threads = None;
        self.handles.clear();
        (self.process, self.phase, self.is_disk_stalled, self.must_restart) = (None, Phase::Off, false, false);
        if !has_power {
            self.clock.boot(now);
        }
    }

    pub fn replace_disk(&mut self, disk: FakeDisk) -> FakeDisk {
        self.applied_names.clear();
        std::mem::replace(&mut self.disk, disk)
    }

    pub fn pause(&mut self, since: Time, is_suspend: bool) {
        self.pause.get_or_insert(Pause { since, is_suspend });
    }

    pub fn resume(&mut self, now: Time) {
        if let Some(Pause { since, is_suspend: true }) = self.pause.take() {
            self.clock.note_suspend(now - since);
            self.reactors.iter_mut().for_each(Threads::on_resume);
        }
    }

    /// Most budgets are so tight that messages of every kind go to disk.
    pub fn change_memory_budget(&mut self, context: &mut Context) {
        let bytes = context.rng.pick(&[2 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]);
        context.trace(format_args!("memory budget {bytes}"));
        self.broadcast(|| ExternalCommand::SetMemoryBudget(bytes));
    }

    pub fn heal_disk(&mut self) {
        self.disk.clear_faults();
        self.reactors.iter_mut().for_each(Threads::retry_storage);
        self.disk.leave_free(u64::MAX);
    }

    /// Puts its disk right, and clears its alarms.
    pub fn end_local_faults(&mut self) {
        self.is_disk_stalled = false;
        self.heal_disk();
        self.broadcast(|| ExternalCommand::SetAlarms(Alarms::default()));
    }
}
