//! What a server is started with.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::{ClusterConfig, FirstUser, Service, TlsFiles};
use crate::catalog::NodeSettings;
use crate::oauth::OAuthConfig;
use crate::system;

/// The settings of a [`Server`](crate::Server). Start from [`Config::new`], and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Where to serve AMQP. Port 0 takes a free one.
    pub amqp: SocketAddr,
    /// Where to serve the HTTP API, the metrics and the console, if anywhere. Port 0 takes a free one.
    pub http: Option<SocketAddr>,
    /// Where definitions and messages are stored. It is created if need be.
    pub data_dir: PathBuf,
    /// One reactor is pinned to each. With none, there is one reactor, unpinned.
    pub cores: Vec<usize>,
    /// How long a reactor spins for more work before it sleeps.
    pub busy_poll: Duration,
    /// Publishers are blocked while the process takes more bytes than this. By default, 60 % of what it may have.
    pub memory_limit: Option<u64>,
    /// Publishers are blocked while fewer bytes than this are free for the data directory.
    pub disk_free_limit: u64,
    /// A file of definitions, as RabbitMQ exports them, that is imported at each start.
    pub definitions: Option<PathBuf>,
    pub(crate) node_settings: Arc<NodeSettings>,
    /// Publishes what happens in the broker to `amq.rabbitmq.event`.
    pub(crate) event_exchange: bool,
    /// If false, `amqp` is not used, and AMQP is served over TLS alone.
    pub(crate) serves_plain_amqp: bool,
    pub(crate) amqps: Option<SocketAddr>,
    pub(crate) https: Option<SocketAddr>,
    pub(crate) metrics: Option<SocketAddr>,
    pub(crate) tls: Option<TlsFiles>,
    /// Lets clients log in with tokens.
    pub(crate) oauth: Option<OAuthConfig>,
    /// The user that a new data directory gets in place of guest.
    pub(crate) first_user: Option<FirstUser>,
    /// Makes it a node of a cluster. Only the `leveret` command runs one.
    pub(crate) cluster: Option<ClusterConfig>,
    /// For tests. Puts each queue on another reactor than the connection that declares it, and never moves a
    /// connection, so that every message passes between reactors.
    pub(crate) places_remotely: bool,
    /// Makes the allocator return its free memory to the system, without holding up other threads. Only the binary
    /// knows its allocator, so an embedded server has no such function.
    pub(crate) release_freed_memory: Option<fn()>,
}

impl Config {
    /// One unpinned reactor, on a free port of the loopback address.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            amqp: (Ipv4Addr::LOCALHOST, 0).into(),
            http: None,
            data_dir: data_dir.into(),
            cores: Vec::new(),
            busy_poll: Duration::ZERO,
            memory_limit: None,
            disk_free_limit: 50_000_000,
            definitions: None,
            node_settings: Arc::default(),
            event_exchange: false,
            serves_plain_amqp: true,
            amqps: None,
            https: None,
            metrics: None,
            tls: None,
            oauth: None,
            first_user: None,
            cluster: None,
            places_remotely: false,
            release_freed_memory: None,
        }
    }

    /// The cores for all threads but the reactors. They are those without a reactor, or all if each has one.
    pub(crate) fn other_cores(&self) -> Vec<usize> {
        let allowed = system::allowed_cores();
        let without_reactor: Vec<_> = allowed.iter().copied().filter(|core| !self.cores.contains(core)).collect();
        if without_reactor.is_empty() { allowed } else { without_reactor }
    }

    /// The services that are on, with their addresses. An AMQP listener comes first.
    pub(crate) fn listeners(&self) -> Vec<(Service, SocketAddr)> {
        let all = [
            (Service::Amqp, self.serves_plain_amqp.then_some(self.amqp)),
            (Service::Amqps, self.amqps),
            (Service::Http, self.http),
            (Service::Https, self.https),
            (Service::Metrics, self.metrics),
        ];
        all.into_iter().filter_map(|(service, address)| Some((service, address?))).collect()
    }
}
