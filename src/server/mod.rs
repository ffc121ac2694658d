//! A whole broker: its stored data, its threads and its listeners.

mod config;
mod monitor;

use std::collections::BTreeMap;
use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

pub use self::config::Config;
pub use self::monitor::Gauges;
use self::monitor::Monitor;
use crate::broker::{Answer, Asker, Broker, Mail, REACTORS_MAX, Waiter};
use crate::catalog::{
    self, Change, Command, Definition, Hashing, Job, Password, Pattern, Permission, Registry, User, Vhost,
};
use crate::management::{self, Control, Endpoint};
use crate::message::pool;
use crate::reactor::system::{self, Clock};
use crate::reactor::{Door, Listener, Order, Reactor, Setup, Storage};
use crate::store::{Directory, Disk};

/// Why a server could not start. Its text says what to do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    pub(crate) fn new(cause: impl fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

/// A running broker. Dropping it closes its connections, writes what is left and waits for its threads.
#[derive(Debug)]
pub struct Server {
    amqp: SocketAddr,
    http: Option<SocketAddr>,
    control: Option<Control>,
    doors: Arc<[Arc<Door>]>,
    threads: Vec<JoinHandle<()>>,
    stop_monitor: Option<mpsc::Sender<()>>,
}

/// The cores for all threads but the reactors: those that no reactor has, if there are any.
fn other_cores(config: &Config) -> Result<Vec<usize>, Error> {
    if config.cores.len() > REACTORS_MAX {
        return Err(Error(format!("{} cores were named, and the limit is {REACTORS_MAX}", config.cores.len())));
    }
    let allowed = system::allowed_cores();
    // An isolated core is not among the allowed ones, so only trying tells.
    let missing =
        thread::scope(|scope| scope.spawn(|| config.cores.iter().find(|core| system::pin(&[**core]).is_err())).join());
    if let Ok(Some(core)) = missing {
        return Err(Error(format!("core {core} does not exist or may not be used; this process has {allowed:?}")));
    }
    let spare: Vec<_> = allowed.iter().copied().filter(|core| !config.cores.contains(core)).collect();
    Ok(if spare.is_empty() { allowed } else { spare })
}

/// What a new data directory starts with.
fn first_definitions() -> Result<Vec<Command>, Error> {
    let salt = getrandom::u32().map_err(Error::new)?.to_be_bytes();
    let password = Password::new(Hashing::Sha256, salt, b"guest");
    let user = User { name: "guest".into(), password, tags: vec!["administrator".into()], ..User::default() };
    let vhost = Vhost { name: "/".into(), description: "Default virtual host".into(), ..Vhost::default() };
    let all = Pattern::new(".*").map_err(Error)?;
    let permission = Permission {
        vhost: vhost.name.clone(),
        user: user.name.clone(),
        configure: all.clone(),
        write: all.clone(),
        read: all,
    };
    let definitions =
        [Definition::Vhost(vhost.into()), Definition::User(user.into()), Definition::Permission(permission.into())];
    Ok(definitions.map(Command::Put).into())
}

impl Server {
    /// Opens the data directory and starts to serve. When it returns, clients can connect.
    pub fn start(config: &Config) -> Result<Self, Error> {
        let (other_cores, reactors) = (other_cores(config)?, config.cores.len().max(1) as u16);
        let unavailable = |error| Error(format!("cannot listen on {}: {error}", config.amqp));
        // Tried first, since it is the likeliest mistake. It is not kept, so that nobody connects before all is ready.
        Listener::bind(config.amqp).map_err(unavailable)?;
        let bind_http =
            |address| TcpListener::bind(address).map_err(|error| Error(format!("cannot listen on {address}: {error}")));
        config.http.map(bind_http).transpose()?;

        let directory = Directory::open(Arc::new(Disk), &config.data_dir).map_err(Error::new)?;
        let stored = Arc::new(catalog::load(&directory.definitions().map_err(Error::new)?, reactors).map_err(Error)?);
        let queues =
            stored.iter().filter_map(|(Change::Put(definition) | Change::Delete(definition))| definition.queue());
        let homes: BTreeMap<_, _> = queues.map(|queue| (queue.id, usize::from(queue.reactor))).collect();
        let mut registry = Some(Registry::new(&stored, directory.epoch(), reactors, config.places_remotely));
        let stores = directory.recover(reactors.into(), &homes).map_err(Error::new)?;

        let (doors, wirings) = Reactor::wire(reactors).map_err(Error::new)?;
        let mut server = Self {
            amqp: config.amqp,
            http: None,
            control: None,
            doors: doors.clone(),
            threads: Vec::new(),
            stop_monitor: None,
        };
        let (clock, mut launches) = (Clock::start(), Vec::new());
        let (observer, commits) = mpsc::channel();
        for (index, ((store, queues), wiring)) in (0..).zip(stores.into_iter().zip(wirings)) {
            let (core, door) = (config.cores.get(usize::from(index)).copied(), doors[usize::from(index)].clone());
            let storage =
                Storage::spawn(store, format!("storage-{index}"), other_cores.clone(), door).map_err(Error::new)?;
            let shares_core = core.map_or(other_cores.len() == 1, |core| other_cores.contains(&core));
            let setup =
                Setup { index, doors: doors.clone(), wiring, storage, clock, busy_poll: config.busy_poll, shares_core };
            let mut secret = [0; 32];
            getrandom::fill(&mut secret).map_err(Error::new)?;
            let (stored, registry, places_remotely) = (stored.clone(), registry.take(), config.places_remotely);
            let observer = observer.clone();
            launches.push((format!("reactor-{index}"), move || {
                // Pinned first, so that its memory is near its core.
                let pinned = core.map_or(Ok(()), |core| system::pin(&[core]));
                pool::open(index);
                let mut broker = Broker::new(index, reactors, secret, clock.now());
                if let Some(registry) = registry {
                    broker.keep_registry(registry, Box::new(move |commit| drop(observer.send(commit))));
                }
                if !places_remotely {
                    broker.move_connections_automatically();
                }
                broker.restore(&stored, queues);
                drop(stored);
                pinned
                    .and_then(|()| Reactor::new(broker, setup).run())
                    .expect("a reactor cannot go on without its poll");
            }));
        }
        for (name, launch) in launches {
            server.threads.push(thread::Builder::new().name(name).spawn(launch).map_err(Error::new)?);
        }

        // Every reactor answers this, so it also waits until all have started.
        server.define(if stored.is_empty() { first_definitions()? } else { Vec::new() })?;
        let (mut monitor, (stop_monitor, stop)) = (Monitor::new(config, doors).map_err(Error::new)?, mpsc::channel());
        monitor.check();
        server.stop_monitor = Some(stop_monitor);
        let (gauges, own_cores) = (monitor.gauges.clone(), other_cores.clone());
        let watch = move || {
            let _ = system::pin(&other_cores);
            monitor.run(&stop);
        };
        server.threads.push(thread::Builder::new().name("monitor".into()).spawn(watch).map_err(Error::new)?);

        let listener = Listener::bind(config.amqp).map_err(unavailable)?;
        server.amqp = listener.address().map_err(unavailable)?;
        if let Some(listener) = config.http.map(bind_http).transpose()? {
            server.http = Some(listener.local_addr().map_err(Error::new)?);
            let setup = management::Setup {
                doors: server.doors.clone(),
                clock,
                stored,
                commits,
                gauges,
                reactor_cores: config.cores.clone(),
                own_cores,
                endpoints: vec![Endpoint { listener, is_metrics_only: false, tls: None }],
                amqp_listeners: vec![("amqp", server.amqp)],
            };
            server.control = Some(Control::spawn(setup).map_err(Error::new)?);
        }
        server.doors[0].send(Order::Listen(listener));
        Ok(server)
    }

    fn define(&self, commands: Vec<Command>) -> Result<(), Error> {
        let (sender, receiver) = mpsc::channel();
        let asker = Asker::Callback(Box::new(move |answer| drop(sender.send(answer))));
        let job = Job { commands, declarer: None, waiter: Waiter { asker, answer: None, doomed: None } };
        self.doors[0].post(Mail::Define(Box::new(job)));
        match receiver.recv().map_err(Error::new)? {
            Answer::Defined(outcome) => outcome.map(drop).map_err(|refusal| Error::new(refusal.error.reason)),
            _ => Ok(()),
        }
    }

    /// Where it serves AMQP.
    pub fn amqp_address(&self) -> SocketAddr {
        self.amqp
    }

    /// Where it serves HTTP.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http
    }

    /// The same as dropping it.
    pub fn stop(self) {}
}

impl Drop for Server {
    fn drop(&mut self) {
        self.control = None;
        self.stop_monitor = None;
        self.doors.iter().for_each(|door| door.post(Mail::Stop));
        // A thread that panicked has already said why.
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
