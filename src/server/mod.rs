//! A whole broker, as the `leveret` command and embedding programs start it.
//!
//! [`Server::start`] checks its [`resources`], opens the data directory, recovers what that holds ([`startup`]), starts
//! the [`threads`] and makes the [`first_definitions`]. The listeners open last, so that no client meets a broker that
//! is half started. A [`ClusterNode`] takes the same steps, and waits for its peers between them.

mod certificates;
mod cgroup;
mod check;
mod clock_watcher;
mod cluster_config;
mod cluster_node;
mod config;
mod error;
mod first_definitions;
mod first_user;
mod listeners;
mod monitor;
mod private_key;
mod resources;
mod start_and_stop;
pub mod startup;
pub mod text_file;
mod threads;
pub mod tls;

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};

pub use self::certificates::{Certificates, PeerCertificates};
pub use self::check::check;
use self::clock_watcher::ClockWatcher;
pub use self::cluster_config::ClusterConfig;
pub use self::cluster_node::ClusterNode;
pub use self::config::Config;
pub use self::error::Error;
use self::first_definitions::FirstDefinitions;
pub use self::first_user::FirstUser;
pub use self::listeners::Service;
use self::listeners::{Listeners, ReservedPorts};
pub use self::monitor::available_memory;
use self::resources::Resources;
pub use self::resources::random;
use self::startup::Recovered;
use self::threads::{Http, Threads};
pub use self::tls::TlsFiles;
use crate::catalog::{Change, Definition, DefinitionCommand};
use crate::links::settings::is_of_links;
use crate::management::Commits;
use crate::store::Directory;
use crate::store::backup::LiveDisk;

/// A running broker. Dropping it closes its connections, writes what is left and waits for its threads.
#[derive(Debug)]
pub struct Server {
    /// The address of each listener. The first one serves AMQP.
    addresses: Vec<(Service, SocketAddr)>,
    certificates: Option<Certificates>,
    _threads: Threads,
}

impl Server {
    /// Opens the data directory and starts to serve. When it returns, clients can connect.
    ///
    /// # Errors
    ///
    /// If an address is taken, a core is missing, a file cannot be used, or another server has the data directory.
    pub fn start(config: &Config) -> Result<Self, Error> {
        let resources = Resources::check(config)?;
        let first_definitions = FirstDefinitions::read(config, resources.definitions_limit)?;

        let (observer, commits) = Commits::open();
        let disk = LiveDisk::new(&config.data_dir);
        let directory = Directory::open(Arc::new(disk.clone()), &config.data_dir).map_err(Error::new)?;
        disk.remove_leftovers();
        let clock_watcher = ClockWatcher::start(directory.clock_record())?;
        let Recovered { stored, reactors, group_store, found } =
            startup::recover(directory, &resources.settings(config), None, observer, &mut random)?;
        let mut threads = Threads::spawn(config, &resources, reactors, clock_watcher)?;
        threads.spawn_group_store(group_store)?;

        let (commands, explanation) = first_definitions.plan(stored.iter())?;
        // The control thread also looks after links. Without HTTP, no more can be defined than there are now.
        let new = commands.iter().filter_map(|it| if let DefinitionCommand::Put(it) = it { Some(it) } else { None });
        let is_link = |it: &Definition| matches!(it, Definition::Parameter(it) if is_of_links(&it.component));
        let has_links = stored.iter().map(Change::definition).chain(new).any(is_link);
        drop(first_definitions);
        // A start that would fail for a port that is taken is to change and to log nothing.
        drop(ReservedPorts::new(&config.listeners())?);
        threads.stop_line = Some(found.log_start());
        // A change of definitions is answered only once every reactor has applied it. So this also waits until all have
        // started, and must be done even if there is nothing to define.
        let (sender, outcome) = mpsc::channel();
        threads.define(commands, move |outcome| drop(sender.send(outcome)));
        outcome.recv().map_err(Error::new)?.map_err(|refusal| explanation.error(&refusal))?;
        explanation.log_success();
        drop(explanation);
        let gauges = threads.spawn_monitor(config)?;

        let mut listeners = Listeners::bind(&config.listeners(), resources.certificates.as_ref())?;
        let endpoints = std::mem::take(&mut listeners.http);
        if !endpoints.is_empty() || has_links || config.event_exchange {
            let amqp_listeners = listeners::amqp_protocols(&listeners.addresses);
            let http = Http { endpoints, amqp_listeners, stored, commits, gauges, disk, cluster: None };
            threads.serve_http(config, &resources, http)?;
        }
        threads.serve_amqp(&mut listeners, &resources)?;
        Ok(Self { addresses: listeners.addresses, certificates: resources.certificates, _threads: threads })
    }

    /// Where it serves AMQP.
    pub fn amqp_address(&self) -> SocketAddr {
        self.addresses[0].1
    }

    /// Where it serves HTTP, if [`Config::http`] asked for that.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.addresses.iter().find(|(service, _)| *service == Service::Http).map(|(_, address)| *address)
    }

    pub(crate) fn addresses(&self) -> &[(Service, SocketAddr)] {
        &self.addresses
    }

    pub(crate) fn certificates(&self) -> Option<&Certificates> {
        self.certificates.as_ref()
    }

    /// The same as dropping it.
    pub fn stop(self) {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog;
    use crate::store::Disk;

    #[test]
    fn http_is_served_only_when_asked_for() {
        let home = tempfile::tempdir().unwrap();
        let mut config = Config::new(home.path());
        assert_eq!(Server::start(&config).unwrap().http_address(), None);
        config.http = Some(config.amqp);
        let server = Server::start(&config).unwrap();
        let answer = ureq::get(format!("http://{}/api/overview", server.http_address().unwrap()))
            .config()
            .proxy(None)
            .build()
            .call();
        assert!(matches!(answer, Err(ureq::Error::StatusCode(401))), "{answer:?}");
    }

    #[test]
    fn a_bad_definitions_file_leaves_no_first_user_behind() {
        let home = tempfile::tempdir().unwrap();
        let (mut config, file) = (Config::new(home.path().join("data")), home.path().join("definitions.json"));
        let binding = r#"{"source": "lost", "destination": "q", "destination_type": "queue", "routing_key": ""}"#;
        std::fs::write(&file, format!(r#"{{"bindings": [{binding}]}}"#)).unwrap();
        config.definitions = Some(file);
        assert!(Server::start(&config).unwrap_err().to_string().contains("bindings[0]"));

        let directory = Directory::open(Arc::new(Disk), &config.data_dir).unwrap();
        assert!(catalog::load(&directory.definitions().unwrap(), 1).unwrap().is_empty());
    }
}
