//! The HTTP API, the Prometheus metrics and the web console.
//!
//! All of it runs on one thread, the control thread, and no reactor ever waits for that thread. It keeps its own copy
//! of the catalog, so it answers questions about definitions by itself. For counts and messages it asks the reactors.
//!
//! Each of these uses only those below it:
//!
//! - `api`, `metrics`, `probes` and `console` answer requests, `tasks` does the work between requests, and `events`
//!   feeds the event exchange.
//! - `repair` reads and moves the messages of a queue, and `peer_history` completes the history in a cluster.
//! - `node` is the state that they share.
//! - `definitions` reads and writes definitions as JSON, `stats` turns counters into rates, and `auth` identifies users.
//! - `reactors` sends questions to the reactors, and `commits` brings changes of definitions back. `peers` sends
//!   questions to the other nodes of a cluster.
//! - `http` accepts connections, and has the errors and the JSON helpers. `priority` puts urgent requests first.

mod api;
mod auth;
mod commits;
mod console;
pub mod definitions;
mod event_queue;
mod events;
mod groups;
mod http;
mod metrics;
mod node;
mod peer_history;
mod peers;
mod priority;
mod probes;
pub mod product;
mod reactors;
mod repair;
mod stats;
mod tasks;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::thread::{self, JoinHandle};

use axum::routing::any;
use tokio::sync::oneshot;

pub use self::api::backup::MANIFEST as BACKUP_MANIFEST;
pub use self::commits::Commits;
pub use self::event_queue::Events;
pub use self::http::listener::Endpoint;
use self::node::Node;
pub use self::stats::gauges::Gauges;
use crate::catalog::{Change, MemoryLimit, NodeSettings};
use crate::clock::{Clock, WallClock};
use crate::cluster::ClusterStatus;
use crate::links::client::TlsLoader;
use crate::reactor::ReactorHandle;
use crate::reactor::peers::PeerHandle;
use crate::stalls::StallLog;
use crate::store::backup::LiveDisk;
use crate::system;

pub struct Setup {
    pub reactor_handles: Arc<[Arc<ReactorHandle>]>,
    pub clock: Clock,
    pub wall_clock: WallClock,
    pub node_settings: Arc<NodeSettings>,
    /// The definitions that the reactors started with, and every commit since.
    pub stored: Arc<Vec<Change>>,
    pub commits: Commits,
    pub gauges: Arc<Gauges>,
    pub stalls: Arc<StallLog>,
    pub disk: LiveDisk,
    pub definitions_limit: MemoryLimit,
    /// The core of each reactor, if they are pinned.
    pub reactor_cores: Vec<usize>,
    /// The cores that the control thread may use.
    pub own_cores: Vec<usize>,
    /// When the TLS certificate that is in use expires, in seconds since 1970.
    pub certificate_expiry: Option<Arc<AtomicU64>>,
    pub endpoints: Vec<Endpoint>,
    /// The other listeners, each with RabbitMQ's name for its protocol: `amqp` or `amqp/ssl`.
    pub amqp_listeners: Vec<(&'static str, SocketAddr)>,
    /// Absent on a broker without peers.
    pub cluster: Option<(Arc<ClusterStatus>, PeerHandle)>,
    /// Absent while the event exchange is off.
    pub events: Option<Events>,
    /// For the connections of shovels and federation.
    pub load_tls: TlsLoader,
}

/// The control thread. Dropping this stops it and closes its connections.
#[derive(Debug)]
pub struct ControlThread(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

fn router(node: &Arc<Node>, is_metrics_only: bool) -> axum::Router {
    let metrics = metrics::routes(is_metrics_only).merge(probes::routes());
    if is_metrics_only {
        return metrics.with_state(node.clone());
    }
    metrics.route("/api/{*route}", any(api::dispatch::dispatch)).with_state(node.clone()).merge(console::routes())
}

impl ControlThread {
    pub fn spawn(mut setup: Setup) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
        let mut listeners = std::mem::take(&mut setup.amqp_listeners);
        let mut http_listeners = Vec::new();
        for endpoint in std::mem::take(&mut setup.endpoints) {
            let _context = runtime.enter();
            let listener = http::listener::Listener::new(endpoint)?;
            listeners.push((listener.protocol(), listener.address));
            http_listeners.push(listener);
        }
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("control".into()).spawn(move || {
            let _ = system::pin(&setup.own_cores);
            let events = setup.events.take();
            let node = Arc::new(Node::new(setup, listeners, events.as_ref().map(|it| it.sender.clone())));
            if let Some(events) = events {
                let known = events::Known::new(&node.catalog());
                runtime.spawn(events::publish_events(node.clone(), events, known));
            }
            runtime.spawn(tasks::supervise_links(node.clone()));
            for listener in http_listeners {
                let router = router(&node, listener.is_metrics_only);
                runtime.spawn(listener.serve(router));
            }
            if let Some(peers) = node.peers.clone() {
                runtime.spawn(tasks::fetch_history_of_peers(node.clone()));
                let node = node.clone();
                runtime.spawn(peers::serve(peers, move |question| api::answer::answer(node.clone(), question)));
            }
            runtime.spawn(tasks::follow_commits(node.clone()));
            runtime.spawn(tasks::sample(node));
            let _ = runtime.block_on(stopped);
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // A thread that panicked has already said why.
            let _ = thread.join();
        }
    }
}
