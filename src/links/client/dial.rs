//! From a URI to an open connection: over TCP, over TLS, or to this broker through a pair of sockets.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::connection::{Connection, Failure, Transport};
use super::tls::{self, TlsLoader};
use super::uri::Uri;
use crate::amqp::frame::{FRAME_MAX, FRAME_MAX_MIN};
use crate::amqp::method::*;
use crate::amqp::{Name, ReplyCode, TableBuilder, Value, text};
use crate::protocol::LocalLink;
use crate::reactor::{ControlCommand, ReactorHandle};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// In seconds.
const HEARTBEAT: u16 = 10;
/// On macOS a pair of sockets has only 8 KiB.
const LOCAL_BUFFER: usize = 256 << 10;
const CAPABILITIES: [&str; 5] = [
    "publisher_confirms",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "authentication_failure_close",
];

/// What a connection needs beside its URI.
#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    /// The broker shows it as the connection's name.
    pub label: String,
    /// For a URI that names none.
    pub vhost: Name,
    /// Whose rights a connection to this broker has, unless its URI has a password.
    pub local_user: Name,
}

pub struct Dialler {
    load_tls: TlsLoader,
    /// There are none outside a broker.
    pub(in crate::links) reactors: Arc<[Arc<ReactorHandle>]>,
    local_connections: AtomicUsize,
}

impl Dialler {
    pub fn new(load_tls: TlsLoader, reactors: Arc<[Arc<ReactorHandle>]>) -> Self {
        Self { load_tls, reactors, local_connections: AtomicUsize::new(0) }
    }

    /// Tries each URI once. It starts anywhere, so that links spread over the nodes of a cluster.
    pub async fn connect_any(&self, uris: &[Uri], login: &Login) -> Result<Connection, Failure> {
        let (first, mut causes) = (getrandom::u32().unwrap_or_default() as usize, Vec::new());
        for offset in 0..uris.len() {
            match self.connect(&uris[(first % uris.len() + offset) % uris.len()], login).await {
                Ok(connection) => return Ok(connection),
                Err(failure) => causes.push(failure.text),
            }
        }
        // In one order, so that the same trouble reads the same, and is logged once.
        causes.sort_unstable();
        Err(Failure::new(causes.join("; ")))
    }

    pub async fn connect(&self, uri: &Uri, login: &Login) -> Result<Connection, Failure> {
        let limit = uri.connect_timeout.unwrap_or(CONNECT_TIMEOUT);
        let connecting = async {
            let stream = if uri.is_local() { self.dial_local(login)? } else { self.dial(uri).await? };
            let vhost = uri.vhost.clone().unwrap_or_else(|| login.vhost.clone());
            let mut connection = Connection::new(stream, uri.shown(), vhost);
            handshake(&mut connection, uri, login).await.map(|()| connection)
        };
        let too_slow = |_| Err(Failure::new(format!("no connection within {} ms", limit.as_millis())));
        timeout(limit, connecting).await.unwrap_or_else(too_slow).map_err(|failure| failure.at(uri.shown()))
    }

    async fn dial(&self, uri: &Uri) -> Result<Box<dyn Transport>, Failure> {
        let stream = TcpStream::connect((uri.host.as_str(), uri.port)).await.map_err(Failure::new)?;
        stream.set_nodelay(true).map_err(Failure::new)?;
        let Some(options) = uri.tls.clone() else { return Ok(Box::new(stream)) };
        let name = options.server_name.clone().unwrap_or_else(|| uri.host.clone());
        let (name, load) = (ServerName::try_from(name).map_err(Failure::new)?, self.load_tls);
        let config = spawn_blocking(move || tls::config(&options, load)).await.map_err(Failure::new)?;
        let stream = TlsConnector::from(config.map_err(Failure::new)?).connect(name, stream).await;
        Ok(Box::new(stream.map_err(|error| Failure::new(error).at("TLS"))?))
    }

    /// A reactor serves the other socket like any client's. So limits, alarms and permissions hold for a link too.
    fn dial_local(&self, login: &Login) -> Result<Box<dyn Transport>, Failure> {
        let number = self.local_connections.fetch_add(1, Relaxed);
        let reactor = number.checked_rem(self.reactors.len()).ok_or_else(|| Failure::new("it has no host"))?;
        let (own, theirs) = UnixStream::pair().map_err(Failure::new)?;
        for socket in [&own, &theirs] {
            socket.set_nonblocking(true).map_err(Failure::new)?;
            // The default is only slower.
            let _ = SockRef::from(socket).set_send_buffer_size(LOCAL_BUFFER);
        }
        let theirs = mio::net::TcpStream::from_std(OwnedFd::from(theirs).into());
        // Connections are found by name in the whole cluster.
        let name = format!("link {:016x}", getrandom::u64().map_err(Failure::new)?);
        let link = LocalLink { name, user: login.local_user.clone() };
        self.reactors[reactor].send(ControlCommand::AcceptLink(theirs, link));
        Ok(Box::new(tokio::net::UnixStream::from_std(own).map_err(Failure::new)?))
    }
}

async fn handshake(connection: &mut Connection, uri: &Uri, login: &Login) -> Result<(), Failure> {
    let start = connection.reply().await?;
    connection.server = ConnectionStart::parse(&start).map_err(Failure::new)?.properties.to_owned();

    let (mut capabilities, mut properties) = (TableBuilder::default(), TableBuilder::default());
    for capability in CAPABILITIES {
        capabilities.put(capability, Value::Bool(true));
    }
    properties.put("capabilities", Value::Table(capabilities.view())).put("connection_name", &*login.label);
    properties.put("product", "Leveret").put("version", env!("CARGO_PKG_VERSION"));
    let [user, password] = [&uri.user, &uri.password].map(|part| part.as_deref().unwrap_or(b"guest"));
    let is_external = if uri.is_local() { uri.password.is_none() } else { uri.is_external };
    let (mechanism, response): (&[u8], _) =
        if is_external { (b"EXTERNAL", Vec::new()) } else { (b"PLAIN", [&[], user, password].join(&0)) };
    let (properties, response) = (properties.view(), LongStr(&response));
    connection.send_on(0, ConnectionStartOk { properties, mechanism, response, locale: b"en_US" });
    let tune =
        connection.reply().await.map_err(|failure| match (failure.is(ReplyCode::AccessRefused), is_external) {
            (false, _) => failure,
            (true, true) if uri.is_local() => failure.at(&format!("its creator '{}' cannot log in", login.local_user)),
            (true, true) => failure.at("the login by certificate was refused"),
            (true, false) => failure.at(&format!("the password of user '{}' was refused", text(user))),
        })?;

    let tune = ConnectionTune::parse(&tune).map_err(Failure::new)?;
    let offered = if tune.frame_max == 0 { FRAME_MAX } else { tune.frame_max as usize };
    connection.frame_max = offered.clamp(FRAME_MAX_MIN, FRAME_MAX);
    let heartbeat = if uri.is_local() { 0 } else { uri.heartbeat.unwrap_or(HEARTBEAT) };
    connection.send_on(0, ConnectionTuneOk { channel_max: 1, frame_max: connection.frame_max as u32, heartbeat });
    connection.set_heartbeat(heartbeat);
    let vhost = connection.vhost.clone();
    connection.send_on(0, ConnectionOpen { vhost: &vhost, ..ConnectionOpen::default() });
    connection.reply().await.map(drop)
}
