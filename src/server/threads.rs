//! Starts a broker's threads, and stops them in the right order.
//!
//! There are a reactor and a storage thread for each core, the control thread for HTTP, and two *watchers* that poll the
//! machine: the [`monitor`] of memory and disk space, and the [`ClockWatcher`]. A listener for AMQP over TLS has threads
//! for its handshakes.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use super::certificates::Certificates;
use super::clock_watcher::ClockWatcher;
use super::listeners::Listeners;
use super::monitor::{self, Monitor};
use super::resources::Resources;
use super::start_and_stop::StopLine;
use super::startup::ShardParts;
use super::{Config, Error, cgroup, random, tls};
use crate::catalog::{Change, DefinitionCommand, Outcome};
use crate::clock::{Clock, WallClock};
use crate::cluster::ClusterStatus;
use crate::logging::{Actor, Via};
use crate::management::{self, Commits, ControlThread, Endpoint, Events, Gauges};
use crate::message::pool;
use crate::reactor::peers::PeerHandle;
use crate::reactor::{self, ControlCommand, HandshakeThread, Reactor, ReactorHandle, Setup, Storage};
use crate::shard::{ExternalCommand, Shard};
use crate::stalls::StallLog;
use crate::store::backup::LiveDisk;
use crate::store::groups::GroupStore;
use crate::store::{self, Store};
use crate::system;

/// Dropping this closes the connections, writes what is left and waits for all threads.
#[derive(Debug)]
pub struct Threads {
    pub reactor_handles: Arc<[Arc<ReactorHandle>]>,
    clock: Clock,
    wall_clock: WallClock,
    other_cores: Vec<usize>,
    store_gauges: Vec<Arc<store::Gauges>>,
    stalls: Arc<StallLog>,
    /// The control thread takes them when it starts.
    events: Option<Events>,
    control: Option<ControlThread>,
    handshake_threads: Vec<HandshakeThread>,
    /// The reactors, the watchers and the threads of the group store.
    joinable: Vec<JoinHandle<()>>,
    /// Each watcher runs until its sender here is dropped.
    stop_watchers: Vec<mpsc::Sender<()>>,
    /// It has one once the start has been logged.
    pub stop_line: Option<StopLine>,
}

/// What the control thread serves, and what it shows that the other threads do not know.
pub struct Http {
    pub endpoints: Vec<Endpoint>,
    pub amqp_listeners: Vec<(&'static str, SocketAddr)>,
    /// The definitions that the reactors started with, and every commit since.
    pub stored: Arc<Vec<Change>>,
    pub commits: Commits,
    pub gauges: Arc<Gauges>,
    pub disk: LiveDisk,
    pub cluster: Option<(Arc<ClusterStatus>, PeerHandle)>,
}

impl Threads {
    /// Starts the reactors with their storage threads, and the clock's watcher.
    pub fn spawn(
        config: &Config,
        resources: &Resources,
        reactors: Vec<(Store, ShardParts)>,
        clock_watcher: ClockWatcher,
    ) -> Result<Self, Error> {
        let (clock, wall_offset) = (clock_watcher.clock, clock_watcher.wall_clock.offset());
        let (other_cores, places_remotely) = (&resources.other_cores, config.places_remotely);
        let memory_budget = monitor::full_budget(resources.memory_limit, reactors.len());
        let (reactor_handles, all_endpoints) = reactor::connect(resources.reactors).map_err(Error::new)?;
        let store_gauges = reactors.iter().map(|(store, _)| store.engine.gauges()).collect();
        let (events, instance_id) = (config.event_exchange.then(Events::open), random());
        let stalls = Arc::new(StallLog::new(reactors.len(), Box::new(cgroup::throttled_time), clock.now()));
        let mut reactor_threads = Vec::new();
        for (index, ((store, parts), endpoints)) in (0..).zip(reactors.into_iter().zip(all_endpoints)) {
            let (core, handle) =
                (config.cores.get(usize::from(index)).copied(), reactor_handles[usize::from(index)].clone());
            let shares_core = core.map_or(other_cores.len() == 1, |core| other_cores.contains(&core));
            let storage = Storage::spawn(store, index, other_cores.clone(), shares_core, handle).map_err(Error::new)?;
            let (handles, busy_poll) = (reactor_handles.clone(), config.busy_poll);
            let setup =
                Setup { index, handles, endpoints, storage, clock, busy_poll, shares_core, stalls: stalls.sink() };
            let sink = events.as_ref().map(|events| events.sender.sink());
            let node_settings = config.node_settings.clone();
            reactor_threads.push((format!("reactor-{index}"), move || {
                // The thread is pinned before it allocates, so that the system gives it memory near its core.
                let pinned = core.map_or(Ok(()), |core| system::pin(&[core]));
                pool::open(index);
                let shard = parts.build(clock.now(), |shard| {
                    shard.set_node_settings(node_settings);
                    shard.set_wall_offset(wall_offset);
                    shard.set_identity(instance_id, sink);
                    crate::clock::stopwatch().into_iter().for_each(|stopwatch| shard.set_stopwatch(stopwatch));
                    if !places_remotely {
                        shard.move_connections_automatically();
                    }
                    // The monitor starts later, and recovered queues expire and load messages before that.
                    shard.receive_external(ExternalCommand::SetMemoryBudget(memory_budget));
                });
                pinned
                    .and_then(|()| Reactor::new(shard, setup).run())
                    .expect("a reactor cannot go on without its poll");
            }));
        }
        let mut threads = Self {
            reactor_handles: reactor_handles.clone(),
            clock,
            wall_clock: clock_watcher.wall_clock.clone(),
            other_cores: other_cores.clone(),
            store_gauges,
            stalls,
            events,
            control: None,
            handshake_threads: Vec::new(),
            joinable: Vec::new(),
            stop_watchers: Vec::new(),
            stop_line: None,
        };
        for (name, run) in reactor_threads {
            threads.joinable.push(thread::Builder::new().name(name).spawn(run).map_err(Error::new)?);
        }
        threads.spawn_watcher("clock", move |stop| clock_watcher.run(&reactor_handles, stop))?;
        Ok(threads)
    }

    /// It comes before the monitor, which counts its memory.
    pub fn spawn_group_store(&mut self, store: GroupStore) -> Result<(), Error> {
        self.store_gauges.push(store.gauges.clone());
        let threads =
            reactor::spawn_group_store(store, &self.other_cores, &self.reactor_handles, self.clock, self.stalls.sink());
        self.joinable.extend(threads.map_err(Error::new)?);
        Ok(())
    }

    pub fn spawn_monitor(&mut self, config: &Config) -> Result<Arc<Gauges>, Error> {
        let events = self.events.as_ref().map(|events| events.sender.sink());
        let mut monitor = Monitor::new(
            config,
            self.reactor_handles.clone(),
            self.store_gauges.clone(),
            events,
            self.stalls.clone(),
            self.clock,
        )
        .map_err(Error::new)?;
        monitor.check();
        let gauges = monitor.gauges.clone();
        self.spawn_watcher("monitor", move |stop| monitor.run(stop))?;
        Ok(gauges)
    }

    /// Runs `watch` on a thread of its own. Its receiver is disconnected when the server stops.
    fn spawn_watcher(
        &mut self,
        name: &str,
        watch: impl FnOnce(&mpsc::Receiver<()>) + Send + 'static,
    ) -> Result<(), Error> {
        let ((sender, stop), cores) = (mpsc::channel(), self.other_cores.clone());
        self.stop_watchers.push(sender);
        let run = move || {
            let _ = system::pin(&cores);
            watch(&stop);
        };
        self.joinable.push(thread::Builder::new().name(name.into()).spawn(run).map_err(Error::new)?);
        Ok(())
    }

    pub fn serve_http(&mut self, config: &Config, resources: &Resources, http: Http) -> Result<(), Error> {
        let Http { endpoints, amqp_listeners, stored, commits, gauges, disk, cluster } = http;
        let setup = management::Setup {
            reactor_handles: self.reactor_handles.clone(),
            clock: self.clock,
            wall_clock: self.wall_clock.clone(),
            node_settings: config.node_settings.clone(),
            stored,
            commits,
            gauges,
            stalls: self.stalls.clone(),
            disk,
            definitions_limit: resources.definitions_limit,
            reactor_cores: config.cores.clone(),
            own_cores: self.other_cores.clone(),
            certificate_expiry: resources.certificates.as_ref().map(|certificates| certificates.expiry.clone()),
            endpoints,
            amqp_listeners,
            cluster,
            events: self.events.take(),
            load_tls: tls::link_config,
        };
        self.control = Some(ControlThread::spawn(setup).map_err(Error::new)?);
        Ok(())
    }

    /// Takes the AMQP listeners out of `listeners`, and accepts clients on them.
    pub fn serve_amqp(&mut self, listeners: &mut Listeners, resources: &Resources) -> Result<(), Error> {
        if let Some((listener, Certificates { acceptor, .. })) =
            listeners.amqps.take().zip(resources.certificates.as_ref())
        {
            // A broker with more reactors has more clients, but threads beyond the cores would gain nothing.
            for index in 0..self.reactor_handles.len().min(self.other_cores.len()) {
                let (reactors, cores) = (self.reactor_handles.clone(), self.other_cores.clone());
                let thread = HandshakeThread::spawn(index, &listener, acceptor.clone(), reactors, self.clock, cores);
                self.handshake_threads.push(thread.map_err(Error::new)?);
            }
        }
        if let Some(listener) = listeners.amqp.take() {
            self.reactor_handles[0].send(ControlCommand::Listen(listener));
        }
        Ok(())
    }

    /// Accepts no more AMQP clients.
    pub fn close_amqp_listeners(&mut self) {
        self.handshake_threads.clear();
        self.reactor_handles[0].send(ControlCommand::CloseListeners);
    }

    /// Makes the first definitions. `reply` is called on a reactor when the change is stored and applied, or refused.
    pub fn define(&self, commands: Vec<DefinitionCommand>, reply: impl FnOnce(Outcome) + Send + 'static) {
        let define = |shard: &mut Shard| shard.define_as(Actor::without_user(Via::Start), commands, Box::new(reply));
        self.reactor_handles[0].send_to_shard(ExternalCommand::Visit(Box::new(define)));
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.control = None;
        self.handshake_threads.clear();
        self.stop_watchers.clear();
        self.reactor_handles.iter().for_each(|handle| handle.send_to_shard(ExternalCommand::Stop));
        // A thread that panicked has already said why.
        self.joinable.drain(..).for_each(|thread| drop(thread.join()));
    }
}
