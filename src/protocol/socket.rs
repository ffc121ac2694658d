//! What the reactor tells a connection about its socket, and what the connection wants done with it.

use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::time::Duration;

use crate::amqp::Name;

/// How long a client has from being accepted to an open connection, for the handshakes of TLS and AMQP together.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct SocketInfo {
    pub remote: SocketAddr,
    pub local: SocketAddr,
    pub tls: Option<Box<TlsInfo>>,
    /// The limit on open files, if that is so near that this client is let in only to be told.
    pub reached_file_limit: Option<NonZeroU64>,
}

impl SocketInfo {
    pub fn handshake_time_left(&self) -> Duration {
        self.tls.as_ref().map_or(HANDSHAKE_TIMEOUT, |tls| HANDSHAKE_TIMEOUT.saturating_sub(tls.handshake_time))
    }
}

#[derive(Clone, Debug, Default)]
pub struct TlsInfo {
    pub protocol: String,
    pub cipher: String,
    /// The spellings of the user that a verified client certificate names. The first that exists logs in.
    pub user_names: Vec<Name>,
    pub handshake_time: Duration,
}

/// A connection from one of this broker's own shovels or federation links, which has no addresses.
#[derive(Debug)]
pub struct LocalLink {
    pub name: String,
    /// It may log in as this user without a password.
    pub user: Name,
}

/// What the reactor should do with a connection's socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketAction {
    Read,
    /// Do not read until the connection next asks to be flushed.
    Wait,
    /// The same, but this may last, so a hang-up behind the unread input counts at once.
    Blocked,
    /// All has been written: close the sending side, and read until the client closes too.
    Finish,
    Close,
}
