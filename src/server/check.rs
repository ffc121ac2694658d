//! Finds what would stop a start, without starting: it opens no port and no data directory, so a broker may be running.

use std::net::SocketAddr;

use super::first_definitions::FirstDefinitions;
use super::resources::Resources;
use super::{Config, Error, PeerCertificates};

fn overlap(one: SocketAddr, other: SocketAddr) -> bool {
    let is_on_every_address = one.ip().is_unspecified() || other.ip().is_unspecified();
    let shares_address = one.ip() == other.ip() || (is_on_every_address && one.is_ipv4() == other.is_ipv4());
    one.port() != 0 && one.port() == other.port() && shares_address
}

fn check_ports(config: &Config) -> Result<(), Error> {
    let listeners = config.listeners().into_iter().map(|(service, address)| (service.key(), address));
    let all: Vec<_> = listeners.chain(config.cluster.as_ref().map(|cluster| ("peers", cluster.listen))).collect();
    for (position, (key, address)) in all.iter().enumerate() {
        if let Some((earlier, _)) = all[..position].iter().find(|(_, other)| overlap(*address, *other)) {
            return Err(Error::new(format!("cannot listen for {key} on {address}: {earlier} has that port")));
        }
    }
    Ok(())
}

pub fn check(config: &Config) -> Result<(), Error> {
    let resources = Resources::read(config)?;
    check_ports(config)?;
    config.cluster.as_ref().and_then(|cluster| cluster.tls.as_ref()).map(PeerCertificates::load).transpose()?;
    if config.data_dir.metadata().is_ok_and(|it| !it.is_dir()) {
        return Err(Error::in_file(&config.data_dir, "it is not a directory"));
    }
    let definitions = FirstDefinitions::read(config, resources.definitions_limit)?;
    let has_data = config.data_dir.read_dir().is_ok_and(|mut entries| entries.next().is_some());
    match definitions.plan([].iter()) {
        Ok((_, explanation)) => explanation.log_warnings(),
        Err(error) if has_data => return Err(Error::new(format!("{error} (checked as for an empty data directory)"))),
        Err(error) => return Err(error),
    }
    Ok(())
}
