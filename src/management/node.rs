//! The state that the control thread's handlers and tasks share. "Node" is RabbitMQ's word for one running broker.
//!
//! The locks are there only because the HTTP library needs state that can be sent between threads. They are never
//! contended, since all runs on one thread. None may be held across an `await`, or the next task to want it would block
//! that thread for ever.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, mpsc};
use std::time::Duration;

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use tokio::sync::Notify;

use super::Setup;
use super::auth::sessions::Sessions;
use super::auth::{login, token};
use super::event_queue::EventSender;
use super::http::error::{Error, Reply, Result};
use super::http::input::Input;
use super::http::listener::Peer;
use super::peers::{Peers, full_name};
use super::reactors::Reactors;
use super::stats::gauges::Gauges;
use super::stats::history::History;
use super::stats::rates::Rates;
use crate::amqp::ReplyCode;
use crate::catalog::{
    Catalog, Changes, Definition, DefinitionCommand, Expected, MemoryLimit, NODE, Outcome, Parameter, Queue,
    QueueRecord, RefusalKind, User,
};
use crate::clock::{Clock, WallClock};
use crate::cluster::{PeerState, View};
use crate::context::meters::Logins;
use crate::ids::{NodeNumber, QueueAddress, QueueId};
use crate::links::Supervisor;
use crate::links::client::Dialler;
use crate::logging::Actor;
use crate::oauth::Verifier;
use crate::queue::{Answer, Request};
use crate::shard::report::MemoryReport;
use crate::stalls::StallLog;
use crate::store::backup::LiveDisk;
use crate::system::Descriptors;
use crate::time::Time;

/// How long an edit in a cluster waits for the one before it.
const EDIT_WAIT_MAX: Duration = Duration::from_secs(1);

/// A node of the broker, as far as this one knows it without asking.
pub struct Member {
    pub name: String,
    pub is_running: bool,
    /// The resources that have run low.
    pub alarms: Vec<&'static str>,
}

pub struct Node {
    /// As the API shows it.
    pub name: Arc<str>,
    /// Absent on a broker without peers.
    pub peers: Option<Arc<Peers>>,
    pub reactors: Reactors,
    pub reactor_cores: Vec<usize>,
    pub gauges: Arc<Gauges>,
    pub stalls: Arc<StallLog>,
    pub disk: LiveDisk,
    pub definitions_limit: MemoryLimit,
    pub certificate_expiry: Option<Arc<AtomicU64>>,
    pub clock: Clock,
    pub wall_clock: WallClock,
    pub started: Time,
    /// Absent while the event exchange is off.
    pub events: Option<EventSender>,
    verifier: Option<Verifier>,
    links: Mutex<Supervisor>,
    are_commits_urgent: Arc<AtomicBool>,
    listeners: Vec<(&'static str, SocketAddr)>,
    editing: tokio::sync::Mutex<()>,
    catalog: RwLock<Catalog>,
    commits: Mutex<mpsc::Receiver<Changes>>,
    commit_backlog: Arc<Notify>,
    rates: Mutex<Rates>,
    sessions: Mutex<Sessions>,
    history: Mutex<History>,
    logins: Mutex<Logins>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn low_resources(has_memory_alarm: bool, has_disk_alarm: bool) -> Vec<&'static str> {
    [("memory", has_memory_alarm), ("disk", has_disk_alarm)]
        .into_iter()
        .filter_map(|(name, is_on)| is_on.then_some(name))
        .collect()
}

fn may_be_here(queue: &Queue) -> bool {
    queue.is_local() || queue.replication().is_some()
}

/// The user or the vhost that a command replaces or deletes, as it is in `catalog`.
fn expectation(command: &DefinitionCommand, catalog: &Catalog) -> Option<DefinitionCommand> {
    let (DefinitionCommand::Put(definition) | DefinitionCommand::Delete(definition)) = command else { return None };
    let expected = match definition {
        Definition::User(user) => Expected::User(user.name.clone(), catalog.users.get(&user.name).cloned()),
        Definition::Vhost(vhost) => {
            Expected::Vhost(vhost.name.clone(), catalog.vhost_named(&vhost.name).map(|it| it.definition.clone()))
        }
        _ => return None,
    };
    Some(DefinitionCommand::Expect(Box::new(expected)))
}

impl Node {
    pub fn new(setup: Setup, listeners: Vec<(&'static str, SocketAddr)>, events: Option<EventSender>) -> Self {
        let mut catalog = Catalog::new(setup.node_settings);
        setup.stored.iter().for_each(|change| drop(catalog.apply(change)));
        let dialler = Dialler::new(setup.load_tls, setup.reactor_handles.clone());
        // That is an eighth of the memory limit.
        let link_bytes = setup.definitions_limit.bytes / 4;
        let status = setup.cluster.as_ref().map(|(status, _)| status.clone());
        let sink = events.as_ref().map(EventSender::sink);
        Self {
            events,
            verifier: setup.verifier,
            links: Mutex::new(Supervisor::new(dialler, status, sink, setup.own_cores, link_bytes)),
            are_commits_urgent: setup.commits.is_urgent,
            name: setup.cluster.as_ref().map_or(NODE.into(), |(status, _)| full_name(&status.name).into()),
            peers: setup.cluster.map(|(status, thread)| Arc::new(Peers::new(status, thread))),
            reactors: Reactors::new(setup.reactor_handles),
            reactor_cores: setup.reactor_cores,
            gauges: setup.gauges,
            stalls: setup.stalls,
            disk: setup.disk,
            definitions_limit: setup.definitions_limit,
            listeners,
            certificate_expiry: setup.certificate_expiry,
            clock: setup.clock,
            wall_clock: setup.wall_clock,
            started: setup.clock.now(),
            editing: tokio::sync::Mutex::default(),
            catalog: RwLock::new(catalog),
            commits: Mutex::new(setup.commits.waiting),
            commit_backlog: setup.commits.backlog,
            rates: Mutex::default(),
            sessions: Mutex::default(),
            history: Mutex::default(),
            logins: Mutex::default(),
        }
    }

    /// A time as the API shows it, in milliseconds since 1970.
    pub fn timestamp(&self, time: Time) -> u64 {
        self.wall_clock.at(time).unix_millis()
    }

    pub fn catalog(&self) -> RwLockReadGuard<'_, Catalog> {
        self.catalog.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Routing needs to write, since it keeps caches in the catalog. Use this for nothing else.
    pub fn catalog_for_routing(&self) -> RwLockWriteGuard<'_, Catalog> {
        self.catalog.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn rates(&self) -> MutexGuard<'_, Rates> {
        lock(&self.rates)
    }

    pub fn sessions(&self) -> MutexGuard<'_, Sessions> {
        lock(&self.sessions)
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        lock(&self.history)
    }

    pub fn links(&self) -> MutexGuard<'_, Supervisor> {
        lock(&self.links)
    }

    /// See [`Supervisor::update`].
    pub fn update_links(&self) -> Vec<Arc<Parameter>> {
        self.catch_up();
        let mut links = self.links();
        let finished = links.update(&self.catalog());
        self.are_commits_urgent.store(links.is_in_use(), Relaxed);
        finished
    }

    /// The logins over HTTP.
    pub fn logins(&self) -> MutexGuard<'_, Logins> {
        lock(&self.logins)
    }

    /// The user who sent a request.
    pub async fn identify(&self, headers: &HeaderMap, peer: Peer) -> Result<Arc<User>> {
        if let Some(verifier) = &self.verifier {
            let jwt = login::jwt(&self.catalog(), headers, peer);
            if let Some(jwt) = jwt {
                return token::admit(verifier, &jwt, peer.remote).await;
            }
        }
        login::identify(&self.catalog(), &mut self.sessions(), self.clock.now(), headers, peer)
    }

    /// The same, to be called once for each request. One that has credentials counts as a login.
    pub async fn log_in(&self, headers: &HeaderMap, peer: Peer) -> Result<Arc<User>> {
        let user = self.identify(headers, peer).await;
        if headers.contains_key(AUTHORIZATION) && !login::uses_session(headers, peer) {
            self.logins().count(user.is_ok());
        }
        user
    }

    /// Opens a session. As everywhere, the password may be a token, and the name then does not count.
    pub async fn open_session(&self, input: &Input, headers: &HeaderMap, peer: Peer) -> Reply {
        let (name, password) =
            (input.required_text("username")?.as_bytes(), input.required_text("password")?.as_bytes());
        let verifier = self.verifier.as_ref().filter(|_| token::is_token(&self.catalog(), name, password));
        let user = match verifier {
            Some(verifier) => token::admit(verifier, password, peer.remote).await?,
            None => login::by_password(&self.catalog(), name, password, headers, peer.remote)?,
        };
        login::open_session(&user, &mut self.sessions(), self.clock.now(), peer)
    }

    /// Applies the commits that wait. They are sent before anybody is answered, so the catalog is then current.
    pub fn catch_up(&self) {
        let mut catalog = self.catalog.write().unwrap_or_else(PoisonError::into_inner);
        for commit in lock(&self.commits).try_iter() {
            for change in commit {
                catalog.apply(&change);
                self.sessions().follow(&change);
                self.links().follow(&change);
            }
        }
    }

    /// Waits until so many commits have piled up that they should be applied without waiting for a request.
    pub async fn commits_piled_up(&self) {
        self.commit_backlog.notified().await;
    }

    /// An administrator's change holds this from reading a definition until its replacement is in force. Without it,
    /// one of two changes to the same user or vhost would undo the other.
    ///
    /// In a cluster [`Node::define`] sees to that, and the lock only spares retries. It is given up soon, or without a
    /// majority each change would wait for all before it to fail.
    pub async fn lock_for_editing(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        if self.peers.is_none() {
            return Some(self.editing.lock().await);
        }
        tokio::time::timeout(EDIT_WAIT_MAX, self.editing.lock()).await.ok()
    }

    /// Runs commands that take effect together or not at all. The outcome has a refusal only if a rule forbids them.
    ///
    /// In a cluster they fail as a stale read if another node has changed a user or a vhost that they change. So the
    /// caller must not wait for anything between reading the catalog and calling this.
    pub async fn define(&self, commands: Vec<DefinitionCommand>) -> Result<Outcome> {
        self.define_as(None, commands).await
    }

    /// The same, with the actor whom the audit lines and the events are to name.
    pub async fn define_as(&self, actor: Option<Actor>, mut commands: Vec<DefinitionCommand>) -> Result<Outcome> {
        let given = commands.len();
        if self.peers.is_some() {
            let catalog = self.catalog();
            let expectations: Vec<_> = commands.iter().filter_map(|command| expectation(command, &catalog)).collect();
            commands.splice(..0, expectations);
        }
        let added = commands.len() - given;
        let outcome = self.reactors.define(actor, commands).await;
        self.catch_up();
        let mut refusal = match outcome? {
            Ok(is_new) => return Ok(Ok(is_new)),
            Err(refusal) => refusal,
        };
        match refusal.kind {
            RefusalKind::Rule => {
                refusal.command = refusal.command.and_then(|position| position.checked_sub(added));
                Ok(Err(refusal))
            }
            RefusalKind::Conflict => Err(Error::new(StatusCode::CONFLICT, refusal.error.reason)),
            RefusalKind::Expectation => Err(Error::stale_read(refusal.error.reason)),
            RefusalKind::IncarnationEnded | RefusalKind::NoMajority { .. } => {
                Err(Error::unavailable(refusal.error.reason))
            }
        }
    }

    /// A refusal is an error.
    pub async fn ask_queue(&self, queue: QueueAddress, request: Request) -> Result<Answer> {
        match self.reactors.ask(queue, request).await? {
            Answer::Gone => Err(Error::queue_gone()),
            Answer::Refused(refusal) => {
                // In a cluster, these say that the queue exists and is away, and that there is no majority.
                let is_passing = matches!(refusal.code, ReplyCode::NotFound | ReplyCode::InternalError);
                Err(if is_passing && self.peers.is_some() {
                    Error::unavailable(refusal.reason)
                } else {
                    refusal.into()
                })
            }
            answer => Ok(answer),
        }
    }

    pub fn definition(&self, queue: QueueAddress) -> Result<Arc<Queue>> {
        let definition = self.catalog().queues.get(queue.key).map(|record| record.definition.clone());
        definition.ok_or_else(Error::queue_gone)
    }

    /// A queue of a cluster, by its id.
    pub fn queue(&self, id: u64) -> Option<(QueueAddress, Arc<Queue>)> {
        let catalog = self.catalog();
        let (key, record) = catalog.queue_with_id(QueueId(id))?;
        Some((QueueAddress { key, reactor: record.definition.reactor() }, record.definition.clone()))
    }

    /// The same, if this node is its home or may be its leader. Only the reactor can tell the second.
    pub fn own_queue(&self, id: u64) -> Option<(QueueAddress, Arc<Queue>)> {
        self.queue(id).filter(|(_, queue)| may_be_here(queue))
    }

    /// All such queues.
    pub fn own_queues(&self) -> Vec<QueueAddress> {
        let catalog = self.catalog();
        let all = catalog.vhosts.iter().flat_map(|(_, vhost)| vhost.queues.values().copied());
        all.filter(|queue| catalog.queues.get(queue.key).is_some_and(|it| may_be_here(&it.definition))).collect()
    }

    /// The queues that `keep` chooses, among which may be those of delayed exchanges.
    pub fn queues_where(&self, keep: impl Fn(&QueueRecord) -> bool) -> Vec<Arc<Queue>> {
        self.catalog().queues.iter().filter(|(_, it)| keep(it)).map(|(_, it)| it.definition.clone()).collect()
    }

    /// It has none without peers.
    pub fn view(&self) -> Option<Arc<View>> {
        self.peers.as_ref().map(|peers| peers.status.view())
    }

    /// It has none without peers, and until it has joined them.
    pub fn number(&self) -> Option<NodeNumber> {
        self.view()?.own_node().map(|node| node.number)
    }

    /// The name of a queue's home, as the API shows it. It is empty if that node has been removed, with the queue.
    pub fn home_of(&self, queue: &Queue, catalog: &Catalog) -> Arc<str> {
        let Some(home) = queue.home().filter(|_| !queue.is_local()) else { return self.name.clone() };
        catalog.members.node(home).map(|node| full_name(&node.name).into()).unwrap_or_default()
    }

    /// All nodes, this one included, in the order of their names.
    pub fn members(&self) -> Vec<Member> {
        let own = || Member { name: self.name.to_string(), is_running: true, alarms: self.alarms() };
        let Some(peers) = &self.peers else { return vec![own()] };
        let view = peers.status.view();
        let member = |name: Arc<str>| {
            let peer = view.peer_named(&name).filter(|peer| peer.state != PeerState::Down);
            let alarms = peer.map(|peer| low_resources(peer.has_memory_alarm, peer.has_disk_alarm));
            Member { name: full_name(&name), is_running: peer.is_some(), alarms: alarms.unwrap_or_default() }
        };
        peers
            .node_names()
            .into_iter()
            .map(|name| if name == peers.status.name { own() } else { member(name) })
            .collect()
    }

    /// Each with RabbitMQ's name for its protocol. A node of a cluster listens for AMQP only while it is in service.
    pub fn listeners(&self) -> Vec<(&'static str, SocketAddr)> {
        let serves_amqp = self.view().is_none_or(|view| view.has_started && !view.is_drained());
        self.listeners.iter().filter(|(protocol, _)| serves_amqp || !protocol.starts_with("amqp")).copied().collect()
    }

    /// Who holds the memory.
    pub async fn memory(&self) -> Result<MemoryReport> {
        let of_reactors = self.reactors.memory().await?;
        Ok(self.gauges.complete(of_reactors, self.gauges.memory_used.load(Relaxed)))
    }

    /// The resources that have run low.
    pub fn alarms(&self) -> Vec<&'static str> {
        low_resources(self.gauges.memory_alarm.load(Relaxed), self.gauges.disk_alarm.load(Relaxed))
    }
}

/// How many files the process has open, and may have.
pub fn descriptors() -> (u64, u64) {
    // Linux gives the count as the directory's size, which spares listing every connection.
    let count = std::fs::metadata("/proc/self/fd").map(|it| it.len()).ok().filter(|count| *count > 0);
    let count = count.unwrap_or_else(|| std::fs::read_dir("/dev/fd").map_or(0, |files| files.count() as u64));
    (count, Descriptors::current().limit)
}
