//! Runs a broker as a node of a cluster, from its first probe to its stop.
//!
//! A node takes the steps of a single [`Server`](super::Server) in another order, and waits for its peers between them:
//!
//! 1. It looks at its data directory. Unless that is a member's, it probes until it can found or join a cluster.
//! 2. It recovers its data, and starts its reactors and HTTP. The first reactor then joins and catches up by itself.
//! 3. It makes the first definitions, through the cluster's log.
//! 4. It opens its AMQP listeners, and keeps them open until it is drained.
//!
//! Each wait may last for ever. So all that this thread waits for comes through one channel, and so does the stop.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use super::clock_watcher::ClockWatcher;
use super::first_definitions::FirstDefinitions;
use super::listeners::{self, Listeners, ReservedPorts};
use super::resources::{Resources, random};
use super::startup::{self, ClusterStart, Recovered};
use super::threads::{Http, Threads};
use super::{Certificates, ClusterConfig, Config, Error, PeerCertificates, Service};
use crate::catalog::{Change, Changes, Outcome, RefusalKind};
use crate::cluster::founding::{Entry, Founding, Step};
use crate::cluster::group::Notice;
use crate::cluster::{ClusterStatus, Identity, Standing};
use crate::ids::ProcessId;
use crate::management::Commits;
use crate::reactor::Listener;
use crate::reactor::peers::{PeerHandle, PeerSetup, PeerThread, Report};
use crate::shard::{ExternalCommand, Observer};
use crate::store::Inspection;
use crate::store::backup::LiveDisk;
use crate::system;
use crate::time::Time;

/// How often the first definitions are planned before a refusal of them stops the node.
const PLANS_MAX: usize = 3;

enum Event {
    Stop,
    FromPeerThread(Report),
    FromGroup(Notice),
    Defined(Outcome),
}

/// Why an attempt to run has ended.
enum End {
    Stopped,
    /// The node has given up its member id, and must probe again.
    StartAgain(String),
    Failed(Error),
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Takes the address of each listener, once the node is ready.
type Announce<'a> = dyn FnMut(&[(Service, SocketAddr)]) + 'a;

pub struct ClusterNode<'a> {
    config: &'a Config,
    cluster: &'a ClusterConfig,
    resources: Resources,
    pub peer_certificates: Option<PeerCertificates>,
    sender: Sender<Event>,
    events: Receiver<Event>,
}

impl<'a> ClusterNode<'a> {
    pub fn new(config: &'a Config, cluster: &'a ClusterConfig) -> Result<Self, Error> {
        let (sender, events) = mpsc::channel();
        let peer_certificates = cluster.tls.as_ref().map(PeerCertificates::load).transpose()?;
        Ok(Self { config, cluster, resources: Resources::check(config)?, peer_certificates, sender, events })
    }

    pub fn certificates(&self) -> Option<&Certificates> {
        self.resources.certificates.as_ref()
    }

    /// A function that makes [`ClusterNode::run`] stop the node cleanly, and return.
    pub fn stopper(&self) -> impl Fn() + Send + use<> {
        let send = self.forward(|()| Event::Stop);
        move || send(())
    }

    fn forward<T>(&self, event: fn(T) -> Event) -> impl Fn(T) + Send + use<T> {
        let sender = self.sender.clone();
        move |value| drop(sender.send(event(value)))
    }

    /// Returns when the node has been stopped, or must not go on. All its threads have ended by then.
    pub fn run(self, announce: &mut Announce<'_>) -> Result<(), Error> {
        loop {
            let Err(end) = self.attempt(announce);
            match end {
                End::Stopped => return Ok(()),
                End::Failed(error) => return Err(error),
                End::StartAgain(cause) => tracing::warn!("this node looks for its cluster again: {cause}"),
            }
            // What the threads of that attempt have reported must not be taken for news of the next.
            if self.events.try_iter().any(|event| matches!(event, Event::Stop)) {
                return Ok(());
            }
        }
    }

    /// To its peers each attempt is a new process, since it numbers its jobs and its links from the start.
    fn attempt(&self, announce: &mut Announce<'_>) -> Result<Infallible, End> {
        let Self { config, cluster, resources, .. } = self;
        let first_definitions = FirstDefinitions::read(config, resources.definitions_limit)?;
        let (name, address) = (cluster.own.name.clone(), cluster.own.address.clone());
        let process = ProcessId(startup::draw_id(&mut random));
        let lease_clock = Box::new(|| Time::EARLIEST + system::time_since_boot());
        let status = Arc::new(ClusterStatus::new(name, address, process, resources.reactors, lease_clock));

        let disk = LiveDisk::new(&config.data_dir);
        let inspection = Inspection::new(Arc::new(disk.clone()), &config.data_dir).map_err(Error::new)?;
        let identity = startup::inspect(&inspection, &status)?;
        // It is declared before the other threads, so that it ends after them.
        let peer_thread = self.spawn_peer_thread(&status)?;
        let peer_handle = peer_thread.handle();
        let entry = match identity.standing {
            Standing::Member => Entry::Resume,
            _ => self.probe(&status, identity, &peer_handle)?,
        };

        let directory = startup::open(inspection, &status, &cluster.peers, entry, &mut random)?;
        disk.remove_leftovers();
        let clock_watcher = ClockWatcher::start(directory.clock_record())?;
        let (observer, commits) = Commits::open();
        let (observer, commits_since_start) = copy_commits(observer);
        let notify = Box::new(self.forward(Event::FromGroup));
        let start = ClusterStart { status: status.clone(), peers: cluster.peers.clone(), notify };
        let Recovered { stored, reactors, group_store, found } =
            startup::recover(directory, &resources.settings(config), Some(start), observer, &mut random)?;
        let mut threads = Threads::spawn(config, resources, reactors, clock_watcher)?;
        threads.stop_line = Some(found.log_start());
        threads.spawn_group_store(group_store)?;
        peer_handle.serve_reactors(threads.reactor_handles.clone());
        let gauges = threads.spawn_monitor(config)?;

        let (amqp, others): (Vec<_>, Vec<_>) =
            config.listeners().into_iter().partition(|(service, _)| service.is_amqp());
        let (amqp, others) = (ReservedPorts::new(&amqp)?, Listeners::bind(&others, self.certificates())?);
        let addresses = [&amqp.addresses[..], &others.addresses].concat();
        let (endpoints, amqp_listeners) = (others.http, listeners::amqp_protocols(&addresses));
        let http = Http {
            endpoints,
            amqp_listeners,
            stored: stored.clone(),
            commits,
            gauges,
            disk,
            cluster: Some((status.clone(), peer_handle)),
        };
        threads.serve_http(config, resources, http)?;

        let mut running = Running { node: self, status, threads, unlisted: Vec::new() };
        running.make_first_definitions(first_definitions, stored, commits_since_start)?;
        running.serve(amqp, || announce(&addresses))
    }

    fn spawn_peer_thread(&self, status: &Arc<ClusterStatus>) -> Result<PeerThread, Error> {
        let ClusterConfig { listen, peers, secret, .. } = self.cluster;
        let listener = Listener::bind(*listen)
            .map_err(|error| Error::new(format!("cannot listen for peers on {listen}: {error}")))?;
        let setup = PeerSetup {
            listener,
            status: status.clone(),
            listed: peers.iter().map(|peer| peer.name.clone()).collect(),
            secret: secret.clone(),
            tls: self.peer_certificates.as_ref().map(|it| it.configs.clone()),
            cores: self.resources.other_cores.clone(),
            report: Box::new(self.forward(Event::FromPeerThread)),
        };
        PeerThread::spawn(setup).map_err(Error::new)
    }

    fn probe(&self, status: &ClusterStatus, identity: Identity, peer_handle: &PeerHandle) -> Result<Entry, End> {
        let now = || status.read_lease_clock();
        let mut founding = Founding::new(&status.name, identity, &self.cluster.peers, now());
        loop {
            match founding.poll(now()) {
                Step::Probe(peers) => peers.into_iter().for_each(|peer| peer_handle.probe(peer.name, peer.address)),
                Step::Enter(entry) => return Ok(entry),
                Step::Exit(cause) => return Err(Error::new(cause).into()),
            }
            // All that has come is taken in before the next decision, in case a member's dial is among it.
            let first = self.events.recv_timeout(founding.next_deadline() - now()).ok();
            for event in first.into_iter().chain(self.events.try_iter()) {
                match event {
                    Event::Stop => return Err(End::Stopped),
                    Event::FromPeerThread(Report::Probed(name, answer)) => founding.on_probe(&name, answer, now()),
                    Event::FromPeerThread(Report::MemberDialled(hello)) => founding.on_member_dialled(&hello, now()),
                    Event::FromGroup(_) | Event::Defined(_) => unreachable!("no reactor runs yet"),
                }
            }
        }
    }
}

/// Makes an observer that also sends each commit to the receiver, until that is dropped.
fn copy_commits(mut observer: Observer) -> (Observer, Receiver<Changes>) {
    let (sender, copies) = mpsc::channel();
    let mut sender = Some(sender);
    let observe = move |changes: Changes| {
        sender.take_if(|sender| sender.send(changes.clone()).is_err());
        observer(changes);
    };
    (Box::new(observe), copies)
}

/// A node whose reactors run.
struct Running<'a> {
    node: &'a ClusterNode<'a>,
    status: Arc<ClusterStatus>,
    threads: Threads,
    /// The members that `--peers` lacks, as last logged.
    unlisted: Vec<Arc<str>>,
}

impl Running<'_> {
    /// Waits until something may have changed. Returns the outcome of the first definitions, if that is what came.
    fn wait(&mut self) -> Result<Option<Outcome>, End> {
        self.warn_of_unlisted_members();
        match self.node.events.recv().expect("the node has a sender itself") {
            Event::Stop => Err(End::Stopped),
            Event::FromGroup(Notice::StartAgain(cause)) => Err(End::StartAgain(cause)),
            Event::FromGroup(Notice::Fatal(cause)) => Err(Error::new(cause).into()),
            Event::Defined(outcome) => Ok(Some(outcome)),
            Event::FromGroup(Notice::ViewChanged) | Event::FromPeerThread(_) => Ok(None),
        }
    }

    fn warn_of_unlisted_members(&mut self) {
        let (view, listed) = (self.status.view(), &self.node.cluster.peers);
        let members = view.nodes.iter().filter(|node| node.member.is_some()).map(|node| node.name.clone());
        let unlisted: Vec<_> = members.filter(|name| listed.iter().all(|peer| peer.name != *name)).collect();
        if unlisted != self.unlisted && !unlisted.is_empty() {
            tracing::warn!(
                "--peers lacks {}; list every node, or nodes that have lost their data could found a second cluster",
                unlisted.join(", ")
            );
        }
        self.unlisted = unlisted;
    }

    /// Waits until this node has joined, and then submits the first user and the file until that succeeds.
    fn make_first_definitions(
        &mut self,
        definitions: FirstDefinitions<'_>,
        stored: Arc<Vec<Change>>,
        commits: Receiver<Changes>,
    ) -> Result<(), End> {
        let (mut later, mut refusals) = (Vec::new(), 0);
        loop {
            while !(self.status.view().has_joined() && self.status.has_lease()) {
                self.wait()?;
            }
            later.extend(commits.try_iter().flatten());
            let (commands, explanation) = definitions.plan(stored.iter().chain(&later))?;
            let outcome = if commands.is_empty() {
                Ok(false)
            } else {
                self.threads.define(commands, self.node.forward(Event::Defined));
                std::iter::repeat_with(|| self.wait()).find_map(Result::transpose).expect("it never ends")?
            };
            let Err(refusal) = outcome else {
                explanation.log_success();
                return Ok(());
            };
            // A client of another node may have made or deleted something since the plan. That is unlikely to happen
            // again and again, so a job that is always refused is at fault itself.
            refusals += usize::from(matches!(refusal.kind, RefusalKind::Rule | RefusalKind::Conflict));
            if refusals == PLANS_MAX {
                return Err(explanation.error(&refusal).into());
            }
        }
    }

    fn serve(&mut self, amqp: ReservedPorts, announce: impl FnOnce()) -> Result<Infallible, End> {
        // A node that starts while it is being removed is drained for good.
        if !self.status.view().is_drained() {
            self.threads.serve_amqp(&mut amqp.listen(self.node.certificates())?, &self.node.resources)?;
        }
        self.threads.reactor_handles[0].send_to_shard(ExternalCommand::ClusterStarted);
        while !(self.status.is_ready() || self.status.view().is_drained()) {
            self.wait()?;
        }
        if !self.status.view().is_drained() {
            tracing::info!("node {} is ready", self.status.name);
            announce();
        }
        // Its supervisor has been told that it runs, and should learn that it has to join anew.
        let Err(end) = self.serve_until_end();
        let End::StartAgain(cause) = end else { return Err(end) };
        Err(Error::new(format!("{cause}; start this node again, and it will join with its messages")).into())
    }

    fn serve_until_end(&mut self) -> Result<Infallible, End> {
        while !self.status.view().is_drained() {
            self.wait()?;
        }
        self.threads.close_amqp_listeners();
        tracing::info!("node {} is drained, and takes no more clients", self.status.name);
        loop {
            self.wait()?;
        }
    }
}
