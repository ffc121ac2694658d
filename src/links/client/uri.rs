//! AMQP URIs, as RabbitMQ reads them. No error quotes any part of one, since a mistyped URI may have its password anywhere.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use crate::amqp::Name;

/// Options of Erlang's TLS and of its client that change nothing here.
const IGNORED_OPTIONS: [&str; 6] =
    ["channel_max", "frame_max", "fail_if_no_peer_cert", "depth", "versions", "customize_hostname_check"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TlsOptions {
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// The name that the server's certificate must have, in place of the host.
    pub server_name: Option<String>,
    pub skips_verification: bool,
}

#[derive(Clone, Default, PartialEq)]
pub struct Uri {
    /// It is empty for this broker.
    pub host: String,
    pub port: u16,
    pub user: Option<Vec<u8>>,
    pub password: Option<Vec<u8>>,
    pub vhost: Option<Name>,
    pub tls: Option<TlsOptions>,
    pub(super) heartbeat: Option<u16>,
    pub(super) connect_timeout: Option<Duration>,
    /// It logs in by its certificate.
    pub(super) is_external: bool,
    /// Without the login and the options.
    shown: String,
}

fn decode(text: &str) -> Vec<u8> {
    percent_decode_str(text).collect()
}

fn split_host(address: &str) -> Result<(&str, Option<u16>), &'static str> {
    let (host, port) = match address.strip_prefix('[') {
        Some(rest) => rest.split_once(']').ok_or("its IPv6 address lacks the closing bracket")?,
        None => address.split_at(address.find(':').unwrap_or(address.len())),
    };
    if !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte)) {
        return Err("its host has a character that no host has");
    }
    if port.is_empty() {
        return Ok((host, None));
    }
    let port = port.strip_prefix(':').and_then(|port| port.parse().ok()).filter(|port| *port != 0);
    Ok((host, Some(port.ok_or("its port is not a number from 1 to 65535")?)))
}

impl Uri {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let (tls, default_port) = match scheme {
            "amqp" => (None, 5672),
            "amqps" => (Some(TlsOptions::default()), 5671),
            _ => return Err("it must begin with amqp:// or amqps://"),
        };
        let (authority, tail) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        // The start of such a password would be taken for the host, and its end would be shown as the vhost.
        if tail.contains('@') {
            return Err("it has an '@' after its host; percent-encode any '/', '?' and '@' in its parts");
        }
        let (path, query) = tail.split_once('?').unwrap_or((tail, ""));
        let (login, address) = authority.rsplit_once('@').map_or((None, authority), |(it, rest)| (Some(it), rest));
        let (host, port) = split_host(address)?;
        let vhost = path.strip_prefix('/').filter(|vhost| !vhost.is_empty());
        if vhost.is_some_and(|vhost| vhost.contains('/') || decode(vhost).len() > 255) {
            return Err("its vhost must have at most 255 bytes, with each '/' written as %2F");
        }
        if host.is_empty() && port.is_some() {
            return Err("it has a port and no host");
        }
        let mut login = login.into_iter().flat_map(|login| login.splitn(2, ':')).map(decode);
        let mut uri = Self {
            host: host.into(),
            port: port.unwrap_or(default_port),
            user: login.next(),
            password: login.next(),
            vhost: vhost.map(|vhost| decode(vhost).as_slice().into()),
            tls,
            shown: format!("{scheme}://{address}{path}"),
            ..Self::default()
        };
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            uri.set_option(name, &String::from_utf8_lossy(&decode(value)))?;
        }
        if uri.tls.as_ref().is_some_and(|tls| tls.key.is_some() && tls.certificate.is_none()) {
            return Err("its keyfile needs a certfile");
        }
        Ok(uri)
    }

    fn set_option(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        // As on RabbitMQ, a plain URI may have the options of TLS.
        let mut unused = TlsOptions::default();
        let tls = self.tls.as_mut().unwrap_or(&mut unused);
        match (name, value) {
            ("heartbeat", _) => self.heartbeat = Some(value.parse().or(Err("its heartbeat must be in seconds"))?),
            ("connection_timeout", _) => {
                let millis: u32 = value.parse().or(Err("its connection_timeout must be in milliseconds"))?;
                self.connect_timeout = Some(Duration::from_millis(millis.into()));
            }
            ("auth_mechanism", _) => match &*value.to_ascii_lowercase() {
                "external" => self.is_external = true,
                "plain" | "amqplain" => {}
                _ => return Err("its auth_mechanism must be plain, amqplain or external"),
            },
            ("cacertfile", _) => tls.ca = Some(value.into()),
            ("certfile", _) => tls.certificate = Some(value.into()),
            ("keyfile", _) => tls.key = Some(value.into()),
            ("server_name_indication", _) => tls.server_name = (value != "disable").then(|| value.into()),
            ("verify", "verify_peer" | "verify_none") => tls.skips_verification = value == "verify_none",
            ("verify", _) => return Err("its verify must be verify_peer or verify_none"),
            ("password", _) => return Err("a keyfile with a passphrase is not supported"),
            _ if IGNORED_OPTIONS.contains(&name) => {}
            _ => {
                return Err("it has an unknown option; there are heartbeat, connection_timeout, auth_mechanism, \
                            cacertfile, certfile, keyfile, verify and server_name_indication");
            }
        }
        Ok(())
    }

    /// `amqp://`, which is this broker.
    pub fn local() -> Self {
        Self { shown: "amqp://".into(), ..Self::default() }
    }

    pub fn with_login(&self, user: &str, password: &str) -> Self {
        Self { user: Some(user.into()), password: Some(password.into()), is_external: false, ..self.clone() }
    }

    pub fn is_local(&self) -> bool {
        self.host.is_empty()
    }

    /// The URI without its login and its options.
    pub fn shown(&self) -> &str {
        &self.shown
    }
}

impl fmt::Debug for Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

/// A URI with stars for its password. Nothing is left of one that cannot be read.
pub fn without_password(text: &str) -> String {
    let (Ok(uri), Some((scheme, rest))) = (Uri::parse(text), text.split_once("://")) else { return "****".into() };
    match rest.split_once(':').zip(rest.rsplit_once('@')).filter(|_| uri.password.is_some()) {
        Some(((user, _), (_, address))) => format!("{scheme}://{user}:****@{address}"),
        None => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_is_read() {
        let uri = Uri::parse("amqps://a%40b:p:w@[::1]:99/%2Fx?heartbeat=3&cacertfile=%2Fca.pem").unwrap();
        assert_eq!((&*uri.host, uri.port, uri.heartbeat), ("::1", 99, Some(3)));
        assert_eq!((uri.user.as_deref(), uri.password.as_deref()), (Some(&b"a@b"[..]), Some(&b"p:w"[..])));
        assert_eq!((uri.shown(), uri.vhost.clone()), ("amqps://[::1]:99/%2Fx", Some("/x".into())));
        assert_eq!(uri.tls.unwrap().ca, Some("/ca.pem".into()));
        assert!(["amqp://", "amqp:///v", "amqp://u:p@/v"].iter().all(|text| Uri::parse(text).unwrap().is_local()));
    }

    #[test]
    fn no_form_of_a_uri_shows_its_password() {
        for password in ["secret", "1/secret", "1?secret", "a@secret", "a:secret", "secret#", "secret/a/b"] {
            for text in [format!("amqp://u:{password}@h/v"), format!("amqp:/u:{password}@h"), format!("u:{password}")] {
                let shown = format!("{:?} {}", Uri::parse(&text), without_password(&text));
                assert!(!shown.contains("secret"), "{text}: {shown}");
            }
        }
        assert_eq!(without_password("amqp://u:p@h:1/v?heartbeat=1"), "amqp://u:****@h:1/v?heartbeat=1");
    }
}
