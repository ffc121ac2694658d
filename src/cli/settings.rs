//! Builds a server's [`Config`]. The flags win over the environment, and that over the config file.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::client_settings::{ConsumerTimeout, DefaultQueueType, LoopbackUsers};
use super::cluster_settings::{ClusterSettings, NodeName, PeerTls, Peers};
use super::environment::variable;
use super::log::LogSettings;
use super::oauth_settings::OAuthSettings;
use super::values::{Address, Cores, SecretText, Size, SizeOrShare};
use super::{Flags, config_file};
use crate::catalog::NodeSettings;
use crate::reactor::certificate_user::UserFrom;
use crate::server::{Config, Error, FirstUser, TlsFiles, available_memory};

const DEFAULT_AMQP: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 5672);

/// Each key also has a row in [`environment`](super::environment).
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ConfigFile {
    amqp: Option<Address>,
    amqps: Option<Address>,
    http: Option<Address>,
    https: Option<Address>,
    metrics: Option<Address>,
    data_dir: Option<PathBuf>,
    definitions: Option<PathBuf>,
    cores: Cores,
    busy_poll: u64,
    memory_limit: Option<SizeOrShare>,
    disk_free_limit: Option<Size>,
    loopback_users: Option<LoopbackUsers>,
    heartbeat: Option<u16>,
    channel_max: Option<u16>,
    consumer_timeout: Option<ConsumerTimeout>,
    default_queue_type: Option<DefaultQueueType>,
    event_exchange: bool,
    node: Option<NodeName>,
    peers: Option<Peers>,
    peer_listen: Option<Address>,
    cluster_secret: Option<SecretText>,
    tls: Option<Tls>,
    peer_tls: Option<PeerTls>,
    oauth: Option<OAuthSettings>,
    default_user: DefaultUser,
    log: LogSettings,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [tls] table")]
struct Tls {
    certificate: PathBuf,
    key: PathBuf,
    client_ca: Option<PathBuf>,
    #[serde(default)]
    require_client_certificate: bool,
    user_from: Option<UserFrom>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [default_user] table")]
struct DefaultUser {
    name: Option<String>,
    password: Option<SecretText>,
    vhost: Option<String>,
}

/// The keys that tell an admin command where the broker is, and who may log in.
#[derive(Default, Deserialize)]
#[serde(default)]
struct KeysForCommands {
    amqp: Option<Address>,
    http: Option<Address>,
    metrics: Option<Address>,
    default_user: DefaultUser,
}

/// Where a broker with this process's settings listens.
pub struct OwnBroker {
    pub http: Option<SocketAddr>,
    pub metrics: Option<SocketAddr>,
}

impl ConfigFile {
    fn node_settings(&mut self) -> NodeSettings {
        let default = NodeSettings::default();
        NodeSettings {
            loopback_users: self.loopback_users.take().map_or(default.loopback_users, |users| users.0),
            heartbeat: self.heartbeat.unwrap_or(default.heartbeat),
            channel_max: self.channel_max.unwrap_or(default.channel_max),
            consumer_timeout: self.consumer_timeout.take().and_then(|timeout| timeout.0),
            default_queue_type: self.default_queue_type.take().map_or(default.default_queue_type, |kind| kind.0),
        }
    }
}

impl Tls {
    fn files(self, config_dir: &Path) -> Result<TlsFiles, Error> {
        if self.client_ca.is_none() && (self.require_client_certificate || self.user_from.is_some()) {
            return Err(Error::new("require_client_certificate and user_from need client_ca, in [tls]"));
        }
        Ok(TlsFiles {
            certificate: config_dir.join(self.certificate),
            key: config_dir.join(self.key),
            client_ca: self.client_ca.map(|path| config_dir.join(path)),
            requires_client_certificate: self.require_client_certificate,
            user_from: self.user_from.unwrap_or_default(),
        })
    }
}

impl DefaultUser {
    fn resolve(self) -> Result<Option<FirstUser>, Error> {
        let (Self { name, password, vhost }, guest) = (self, FirstUser::default());
        if name.is_none() && password.is_none() && vhost.is_none() {
            return Ok(None);
        }
        let name = name.unwrap_or(guest.name.clone());
        // Only guest is restricted to this machine, so no other user may get its well-known password by default.
        let password = password.map(|text| text.0).or((name == guest.name).then_some(guest.password));
        let password = password.filter(|password| !password.is_empty()).ok_or_else(|| {
            Error::new(format!("the default user '{name}' needs a password, in [default_user] or LEVERET_DEFAULT_PASS"))
        })?;
        let vhost = vhost.unwrap_or(guest.vhost);
        if [&name, &vhost].iter().any(|name| !(1..=255).contains(&name.len())) {
            return Err(Error::new("the default user's name and vhost must each have 1 to 255 bytes"));
        }
        Ok(Some(FirstUser { name, password, vhost }))
    }
}

/// The AMQP port plus 10000, or a free one where there is no such port.
fn default_http_address(amqp: SocketAddr) -> SocketAddr {
    let port = amqp.port().checked_add(10_000).filter(|_| amqp.port() != 0);
    SocketAddr::new(amqp.ip(), port.unwrap_or(0))
}

fn check_listeners(config: &Config) -> Result<(), Error> {
    if !config.serves_plain_amqp && config.amqps.is_none() {
        return Err(Error::new("amqp can be off only if amqps has an address"));
    }
    match (config.listeners().into_iter().find(|(service, _)| service.is_secure()), &config.tls) {
        (Some((service, _)), None) => {
            Err(Error::new(format!("{} needs a [tls] table with a certificate and a key", service.key())))
        }
        (None, Some(_)) => Err(Error::new("nothing would use [tls]; give amqps or https an address, above that table")),
        _ => Ok(()),
    }
}

/// Also returns the directory at which its relative paths start. That is the file's own, since its author does not know
/// a service's working directory.
fn read_config_file(path: Option<&Path>) -> Result<(ConfigFile, &Path), Error> {
    let file = config_file::read(path, |_| true)?;
    Ok((file, path.and_then(Path::parent).unwrap_or(Path::new(""))))
}

fn choose_data_dir(flag: Option<PathBuf>, file: &ConfigFile, config_dir: &Path) -> Result<PathBuf, Error> {
    let given = flag.or(file.data_dir.as_ref().map(|path| config_dir.join(path)));
    let chosen = given.or_else(|| Some(dirs::data_dir()?.join("leveret")));
    chosen.ok_or_else(|| Error::new("this user has no home; give --data-dir"))
}

/// The data directory that a broker would use with these two flags.
pub fn data_dir(flag: Option<PathBuf>, config: Option<&Path>) -> Result<PathBuf, Error> {
    let path = config_file::locate(config.map(PathBuf::from))?;
    let (file, config_dir) = read_config_file(path.as_deref())?;
    choose_data_dir(flag, &file, config_dir)
}

/// Only the keys that are wanted are read from the environment, since a command may lack the right to others' secrets.
fn read_for_commands(is_wanted: impl Fn(&str) -> bool) -> Result<KeysForCommands, Error> {
    config_file::read(config_file::locate(None)?.as_deref(), is_wanted)
}

pub fn own_broker() -> Result<OwnBroker, Error> {
    let keys = read_for_commands(|key| matches!(key, "amqp" | "http" | "metrics"))?;
    let amqp = keys.amqp.and_then(|address| address.0).unwrap_or(DEFAULT_AMQP.into());
    let http = keys.http.map_or(Some(default_http_address(amqp)), |address| address.0);
    Ok(OwnBroker { http, metrics: keys.metrics.and_then(|address| address.0) })
}

/// The user whom a broker with this process's settings would make first. A `password` takes the place of theirs.
pub fn first_user(password: Option<String>) -> Result<FirstUser, Error> {
    let user = read_for_commands(|key| key.starts_with("default_user."))?.default_user;
    Ok(DefaultUser { password: password.map(SecretText).or(user.password), ..user }.resolve()?.unwrap_or_default())
}

fn memory_limit(given: SizeOrShare) -> Result<u64, Error> {
    match given {
        SizeOrShare::Size(bytes) => Ok(bytes),
        SizeOrShare::Share(share) => Ok((available_memory().map_err(Error::new)? as f64 * share) as u64),
    }
}

pub fn configure(flags: Flags) -> Result<(Config, LogSettings), Error> {
    let path = config_file::locate(flags.config)?;
    let (mut file, config_dir) = read_config_file(path.as_deref())?;
    let mut config = Config::new(choose_data_dir(flags.data_dir, &file, config_dir)?);
    config.node_settings = file.node_settings().into();

    let amqp = flags.amqp.or(file.amqp).map_or(Some(DEFAULT_AMQP.into()), |address| address.0);
    (config.amqp, config.serves_plain_amqp) = (amqp.unwrap_or(DEFAULT_AMQP.into()), amqp.is_some());
    config.http = flags.http.or(file.http).map_or(Some(default_http_address(config.amqp)), |address| address.0);
    [config.amqps, config.https, config.metrics] = [file.amqps, file.https, file.metrics].map(|address| address?.0);
    config.tls = file.tls.map(|tls| tls.files(config_dir)).transpose()?;
    check_listeners(&config)?;
    config.oauth = file.oauth.map(|oauth| oauth.resolve(config_dir)).transpose()?;

    config.cores = flags.cores.unwrap_or(file.cores).0;
    config.busy_poll = Duration::from_micros(flags.busy_poll.unwrap_or(file.busy_poll));
    config.memory_limit = file.memory_limit.map(memory_limit).transpose()?;
    config.disk_free_limit = file.disk_free_limit.map_or(config.disk_free_limit, |size| size.0);
    config.definitions = file.definitions.map(|path| config_dir.join(path));
    config.event_exchange = file.event_exchange;
    config.first_user = file.default_user.resolve()?;
    let (node, peers) = (flags.node.or(file.node), flags.peers.or(file.peers));
    let cluster =
        ClusterSettings { node, peers, listen: file.peer_listen, secret: file.cluster_secret, tls: file.peer_tls };
    config.cluster = cluster.resolve(config_dir)?;
    config.places_remotely = variable("LEVERET_PLACEMENT")?.is_some_and(|placement| placement == "remote");
    Ok((config, file.log))
}
