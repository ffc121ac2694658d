//! The settings that make a broker a node of a cluster: reads each, and checks that they fit together.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::Deserialize;

use super::values::{Address, SecretText};
use crate::catalog::NODES_MAX;
use crate::cluster::handshake::{SECRET_LEN_MIN, Secret};
use crate::cluster::peer::{self, Peer};
use crate::server::tls::PeerTlsFiles;
use crate::server::{ClusterConfig, Error};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct NodeName(pub String);

impl FromStr for NodeName {
    type Err = String;

    /// The API shows a name behind `leveret@`, so one that was copied from there is taken too.
    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.strip_prefix("leveret@").unwrap_or(text);
        peer::check_name(name).map(|()| Self(name.into()))
    }
}

impl TryFrom<toml::Value> for NodeName {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        value.as_str().ok_or_else(|| format!("expected a node's name in quotes, not {value}"))?.parse()
    }
}

/// The nodes of a cluster, sorted by name. They are written as in `a=HOST:PORT,b=HOST:PORT`. The config file also takes
/// an array of such entries.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Peers(Vec<Peer>);

impl Peers {
    fn new(entries: impl Iterator<Item = Result<Peer, String>>) -> Result<Self, String> {
        let mut peers = entries.collect::<Result<Vec<_>, _>>()?;
        if !(1..=NODES_MAX).contains(&peers.len()) {
            return Err(format!("a cluster has 1 to {NODES_MAX} nodes, and {} are listed", peers.len()));
        }
        peers.sort_by(|a, b| a.name.cmp(&b.name));
        for (position, peer) in peers.iter().enumerate() {
            for earlier in &peers[..position] {
                if earlier.name == peer.name {
                    return Err(format!("node {} is listed twice", peer.name));
                } else if earlier.address == peer.address {
                    return Err(format!("nodes {} and {} have the same address", earlier.name, peer.name));
                }
            }
        }
        Ok(Self(peers))
    }
}

impl FromStr for Peers {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        Self::new(list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(str::parse))
    }
}

impl TryFrom<toml::Value> for Peers {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = |value: &toml::Value| {
            let expected = || format!("expected peers as in [\"a=10.0.0.1:25672\", \"b=10.0.0.2:25672\"], not {value}");
            value.as_str().map(String::from).ok_or_else(expected)
        };
        match &value {
            toml::Value::Array(entries) => Self::new(entries.iter().map(|entry| text(entry)?.parse())),
            // A table `[peers]` takes in the settings below it. It is not quoted, since one could be the secret.
            toml::Value::Table(_) => Err("peers is a list, as in peers = [\"a=10.0.0.1:25672\"], not a table".into()),
            list => text(list)?.parse(),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [peer_tls] table")]
pub struct PeerTls {
    certificate: PathBuf,
    key: PathBuf,
    ca: PathBuf,
}

/// Each from its flag, or else from the environment or the config file.
pub struct ClusterSettings {
    pub node: Option<NodeName>,
    pub peers: Option<Peers>,
    pub listen: Option<Address>,
    pub secret: Option<SecretText>,
    pub tls: Option<PeerTls>,
}

impl ClusterSettings {
    /// There is no cluster without peers.
    pub fn resolve(self, config_dir: &Path) -> Result<Option<ClusterConfig>, Error> {
        let Some(Peers(peers)) = self.peers else {
            let given = [
                ("--node", self.node.is_some()),
                ("peer_listen", self.listen.is_some()),
                ("[peer_tls]", self.tls.is_some()),
            ];
            let Some((setting, _)) = given.into_iter().find(|(_, is_given)| *is_given) else { return Ok(None) };
            return Err(Error::new(format!(
                "{setting} is for a node of a cluster, and needs --peers or the key peers"
            )));
        };
        if !cfg!(target_os = "linux") {
            return Err(Error::new("a cluster needs Linux; without --peers, this runs as a single broker"));
        }
        let names = peers.iter().map(|peer| &*peer.name).collect::<Vec<_>>().join(", ");
        let NodeName(name) = self.node.ok_or_else(|| {
            Error::new(format!("--peers needs --node or the key node, to say which of {names} this one is"))
        })?;
        let own = peers.iter().find(|peer| *peer.name == *name).cloned().ok_or_else(|| {
            Error::new(format!("--peers lists {names}, and must also have an entry for this node, {name}"))
        })?;
        let secret = read_secret(self.secret)?;
        let own_address =
            || own.address.parse().map_err(|cause| Error::new(format!("node {name} in --peers: {cause}")));
        let Address(listen) = self.listen.map_or_else(own_address, Ok)?;
        let listen = listen.filter(|address| address.port() != 0);
        let listen = listen.ok_or_else(|| Error::new("peer_listen needs a fixed port, and cannot be off"))?;
        let tls = self.tls.map(|tls| {
            let [certificate, key, ca] = [tls.certificate, tls.key, tls.ca].map(|path| config_dir.join(path));
            PeerTlsFiles { certificate, key, ca }
        });
        Ok(Some(ClusterConfig { own, peers, listen, secret, tls }))
    }
}

/// Space around the secret does not count. It comes from files and templates, often on one node only, and nobody could
/// see why the secrets differ.
fn read_secret(given: Option<SecretText>) -> Result<Secret, Error> {
    const ADVICE: &str = "`openssl rand -hex 32` makes one, and all nodes need the same";
    const SOURCES: &str = "LEVERET_CLUSTER_SECRET or the key cluster_secret";
    let SecretText(secret) =
        given.ok_or_else(|| Error::new(format!("a cluster needs a secret, in {SOURCES}; {ADVICE}")))?;
    Secret::new(secret.trim().as_bytes())
        .ok_or_else(|| Error::new(format!("{SOURCES} must have at least {SECRET_LEN_MIN} bytes; {ADVICE}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(toml: &str) -> Result<Peers, String> {
        toml.parse::<toml::Value>().unwrap().try_into::<Peers>().map_err(|error| error.to_string())
    }

    #[test]
    fn peers_are_a_list_or_an_array_in_any_order() {
        let expected = Peers(vec![Peer::new("a", "h:1").unwrap(), Peer::new("b", "h:2").unwrap()]);
        for given in ["'a=h:1,b=h:2'", "'b = h:2,  a = h:1,'", "'''\na=h:1,\nb=h:2\n'''", "['b=h:2', 'a=h:1']"] {
            assert_eq!(read(given).as_ref(), Ok(&expected), "{given}");
        }
    }

    #[test]
    fn a_list_that_cannot_be_a_cluster_is_refused() {
        let ten = (0..10).map(|n| format!("n{n}=h:1{n},")).collect::<String>();
        let mistakes = [
            ("''", "0 are listed"),
            (&format!("'{ten}'"), "10 are listed"),
            ("'a=h:1,b=h:2,a=h:3'", "a is listed twice"),
            ("'a=h:1,b=h:2,c=h:1'", "a and c have the same address"),
            ("[1]", "expected peers as in"),
            ("{a = 'h:1'}", "not a table"),
        ];
        for (given, cause) in mistakes {
            assert!(read(given).is_err_and(|error| error.contains(cause)), "{given}");
        }
    }
}
