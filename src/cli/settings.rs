//! Builds a server's [`Config`] from the config file, the environment and the flags. The environment and the flags win
//! over the file.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::cluster_settings::{ClusterSettings, NodeName, PeerTls, Peers, SecretText};
use super::log::LogSettings;
use super::oauth_settings::OAuthSettings;
use super::values::{Address, Cores, Size};
use super::{Flags, variable};
use crate::reactor::certificate_user::UserFrom;
use crate::server::{Config, Error, FirstUser, TlsFiles, text_file};

const DEFAULT_AMQP: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 5672);
/// Text that is pasted from a web page often has these characters, which look like TOML's own spaces and quotes.
const TYPOGRAPHIC_CHARACTERS: [char; 5] = ['\u{a0}', '‘', '’', '“', '”'];
/// The start of serde's message for an unknown key.
const UNKNOWN_KEY: &str = "unknown field `";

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
    memory_limit: Option<Size>,
    disk_free_limit: Option<Size>,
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
    password: Option<String>,
    vhost: Option<String>,
}

impl ConfigFile {
    fn read(path: &Path) -> Result<Self, Error> {
        let text = text_file::read(path)?;
        toml::from_str(&text).map_err(|error| {
            // The line itself is not quoted, since it may hold a password.
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
            let line = before.split(|byte| *byte == b'\n').count();
            let cause = error.message().replacen(" field `", " key `", 1);
            let is_pasted = text.lines().nth(line - 1).is_some_and(|line| line.contains(TYPOGRAPHIC_CHARACTERS));
            let hint = if is_pasted { "; the line has a no-break space or curly quotes" } else { "" };
            let place = misplaced_key(error.message()).unwrap_or_default();
            Error::new(format!("{}, line {line}: {cause}{place}{hint}", path.display()))
        })
    }
}

/// Says where an unknown key belongs, if it is known elsewhere. That happens when its table's heading is still commented out.
fn misplaced_key(message: &str) -> Option<String> {
    let (key, _) = message.strip_prefix(UNKNOWN_KEY)?.split_once('`')?;
    // Trying the key on the parser avoids a second list of all keys.
    let is_known = |path: &str| {
        let error = toml::from_str::<ConfigFile>(&format!("{path}{key} = 0")).err();
        error.is_none_or(|error| !error.message().starts_with(UNKNOWN_KEY))
    };
    if key.is_empty() || !key.chars().all(|letter| letter.is_ascii_lowercase() || letter == '_') {
        None
    } else if is_known("") {
        Some("; it belongs above the first table".into())
    } else {
        let table = ["tls", "peer_tls", "oauth", "default_user", "log"]
            .into_iter()
            .find(|table| is_known(&format!("{table}.")))?;
        Some(format!("; it belongs in the table [{table}]"))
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
        let choose = |suffix, in_file: Option<String>| -> Result<_, Error> {
            let ours = variable(&format!("LEVERET_DEFAULT_{suffix}"))?;
            Ok(ours.or(variable(&format!("RABBITMQ_DEFAULT_{suffix}"))?).or(in_file))
        };
        let (name, password) = (choose("USER", self.name)?, choose("PASS", self.password)?);
        let (vhost, guest) = (choose("VHOST", self.vhost)?, FirstUser::default());
        if [&name, &password, &vhost].iter().all(|part| part.is_none()) {
            return Ok(None);
        }
        let name = name.unwrap_or(guest.name.clone());
        // Only guest is restricted to this machine, so no other user may get its well-known password by default.
        let password = password.or((name == guest.name).then_some(guest.password));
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
    let file = path.map(ConfigFile::read).transpose()?.unwrap_or_default();
    Ok((file, path.and_then(Path::parent).unwrap_or(Path::new(""))))
}

fn choose_data_dir(flag: Option<PathBuf>, file: &ConfigFile, config_dir: &Path) -> Result<PathBuf, Error> {
    let given = flag.or(file.data_dir.as_ref().map(|path| config_dir.join(path)));
    let chosen = given.or_else(|| Some(dirs::data_dir()?.join("leveret")));
    chosen.ok_or_else(|| Error::new("this user has no home; give --data-dir"))
}

/// The data directory that a broker would use with these two flags.
pub fn data_dir(flag: Option<PathBuf>, config: Option<&Path>) -> Result<PathBuf, Error> {
    let (file, config_dir) = read_config_file(config)?;
    choose_data_dir(flag, &file, config_dir)
}

pub fn configure(flags: Flags) -> Result<(Config, LogSettings), Error> {
    let (file, config_dir) = read_config_file(flags.config.as_deref())?;
    let mut config = Config::new(choose_data_dir(flags.data_dir, &file, config_dir)?);

    let amqp = flags.amqp.or(file.amqp).map_or(Some(DEFAULT_AMQP.into()), |address| address.0);
    (config.amqp, config.serves_plain_amqp) = (amqp.unwrap_or(DEFAULT_AMQP.into()), amqp.is_some());
    config.http = flags.http.or(file.http).map_or(Some(default_http_address(config.amqp)), |address| address.0);
    [config.amqps, config.https, config.metrics] = [file.amqps, file.https, file.metrics].map(|address| address?.0);
    config.tls = file.tls.map(|tls| tls.files(config_dir)).transpose()?;
    check_listeners(&config)?;
    config.oauth = file.oauth.map(|oauth| oauth.resolve(config_dir)).transpose()?;

    config.cores = flags.cores.unwrap_or(file.cores).0;
    config.busy_poll = Duration::from_micros(flags.busy_poll.unwrap_or(file.busy_poll));
    config.memory_limit = file.memory_limit.map(|size| size.0);
    config.disk_free_limit = file.disk_free_limit.map_or(config.disk_free_limit, |size| size.0);
    config.definitions = file.definitions.map(|path| config_dir.join(path));
    let switch = variable("LEVERET_EVENT_EXCHANGE")?.map(|text| text.parse::<bool>()).transpose();
    let switch = switch.map_err(|_| Error::new("LEVERET_EVENT_EXCHANGE must be true or false"))?;
    config.event_exchange = switch.unwrap_or(file.event_exchange);
    config.first_user = file.default_user.resolve()?;
    let (node, peers) = (flags.node.or(file.node), flags.peers.or(file.peers));
    let cluster =
        ClusterSettings { node, peers, listen: file.peer_listen, secret: file.cluster_secret, tls: file.peer_tls };
    config.cluster = cluster.resolve(config_dir)?;
    config.places_remotely = variable("LEVERET_PLACEMENT")?.is_some_and(|placement| placement == "remote");
    Ok((config, file.log))
}
