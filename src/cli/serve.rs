//! Runs a broker as a process. This adds what the library's [`Server`] leaves to its caller: the log, signals, the
//! addresses on standard output, and notices to systemd.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::thread;

use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::{Flags, VERSION, environment, print, settings};
use crate::logging::{Actor, Via, audit};
use crate::server::{self, Certificates, ClusterNode, Error, PeerCertificates, Server, Service};
use crate::system;

/// Tells the operator and systemd that the broker is ready.
fn announce(addresses: &[(Service, SocketAddr)]) {
    let mut text = String::new();
    for (service, address) in addresses {
        text += &match (service, service.key()) {
            (Service::Amqp | Service::Amqps, scheme) => {
                format!("Leveret {VERSION} is listening on {scheme}://{address}\n")
            }
            (Service::Http | Service::Https, scheme) => format!("Management is on {scheme}://{address}\n"),
            (Service::Metrics, _) => format!("Metrics are on http://{address}/metrics\n"),
        };
    }
    // A closed standard output must not stop the broker.
    let _ = io::stdout().write_all(text.as_bytes());
    notify_systemd(NotifyState::Ready);
}

/// Does nothing unless systemd has asked to be told.
fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

fn warn_of_unknown_variables() {
    for variable in environment::unknown_variables() {
        tracing::warn!(variable, "this environment variable is no setting, and has no effect");
    }
}

pub fn check(flags: Flags) -> Result<(), Error> {
    let (config, log) = settings::configure(flags)?;
    let _flush_at_exit = log.start(config.other_cores()).map_err(Error::new)?;
    warn_of_unknown_variables();
    server::check(&config)?;
    print("The settings are good.")
}

pub fn serve(flags: Flags, release_freed_memory: fn()) -> Result<(), Error> {
    let report = std::panic::take_hook();
    // A panic on any thread ends the process. A broker that had lost one thread would leave its clients hanging, but
    // one that has ended can be started again.
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let (mut config, log) = settings::configure(flags)?;
    config.release_freed_memory = Some(release_freed_memory);
    let mut flush_at_exit = log.start(config.other_cores()).map_err(Error::new)?;
    flush_at_exit.use_data_dir(&config.data_dir);
    warn_of_unknown_variables();
    system::raise_descriptor_limit();
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).map_err(Error::new)?;
    let Some(cluster) = &config.cluster else {
        let server = Server::start(&config)?;
        announce(server.addresses());
        wait_for_stop(&mut signals, server.certificates(), None);
        server.stop();
        return Ok(());
    };
    // A node may wait for its peers for ever, and may end by itself. So signals need a thread of their own.
    let node = ClusterNode::new(&config, cluster)?;
    let (certificates, of_peers, stop) = (node.certificates().cloned(), node.peer_certificates.clone(), node.stopper());
    let watch_signals = move || {
        wait_for_stop(&mut signals, certificates.as_ref(), of_peers.as_ref());
        stop();
    };
    thread::Builder::new().name("signals".into()).spawn(watch_signals).map_err(Error::new)?;
    node.run(&mut announce)
}

/// Handles signals until one asks the broker to stop.
fn wait_for_stop(signals: &mut Signals, certificates: Option<&Certificates>, of_peers: Option<&PeerCertificates>) {
    while signals.forever().next() == Some(SIGHUP) {
        match certificates.map(Certificates::reload) {
            Some(Ok(())) => tracing::info!("the certificates were reloaded"),
            None if of_peers.is_some() => {}
            None => tracing::info!("there is nothing to reload: TLS is not in use, and settings take a restart"),
            Some(Err(error)) => tracing::error!(%error, "the certificates were not reloaded, and nothing has changed"),
        }
        match of_peers.map(PeerCertificates::reload) {
            Some(Ok(())) => tracing::info!("the certificates for peers were reloaded"),
            Some(Err(error)) => tracing::error!(%error, "the certificates for peers were not reloaded"),
            None => {}
        }
    }
    audit!(Actor { cause: Some("signal"), ..Actor::without_user(Via::Broker) }, "broker.stopping");
    notify_systemd(NotifyState::Stopping);
}
