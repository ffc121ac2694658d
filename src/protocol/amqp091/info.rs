//! What is known of a connection from its socket and its handshake.

use std::sync::Arc;

use crate::amqp::{Name, OwnedTable, Table, Value};
use crate::catalog::Token;
use crate::protocol::socket::SocketInfo;
use crate::time::Time;

#[derive(Clone)]
pub struct ConnectionInfo {
    pub socket: SocketInfo,
    /// As RabbitMQ names a connection, by its two addresses.
    pub name: Arc<str>,
    pub connected_at: Time,
    /// What the client says about itself.
    pub properties: OwnedTable,
    /// The user and the SASL mechanism, once the client has logged in.
    pub login: Option<(Name, &'static str)>,
    /// Its latest token, if it has logged in with one.
    pub token: Option<Arc<Token>>,
    /// The creator of the link that it belongs to, if it is [one of the broker's own](crate::protocol::LocalLink).
    pub link_user: Option<Name>,
    pub channel_max: u16,
    /// In seconds. As in the protocol, zero turns heartbeats off.
    pub heartbeat: u16,
}

impl ConnectionInfo {
    pub(super) fn new(mut socket: SocketInfo, now: Time) -> Self {
        // A dual-stack listener reports IPv4 clients as IPv6.
        socket.remote.set_ip(socket.remote.ip().to_canonical());
        socket.local.set_ip(socket.local.ip().to_canonical());
        Self {
            name: format!("{} -> {}", socket.remote, socket.local).into(),
            socket,
            connected_at: now,
            properties: OwnedTable::default(),
            login: None,
            token: None,
            link_user: None,
            channel_max: 0,
            heartbeat: 0,
        }
    }

    /// The name that the client has given its connection, cut to the length of other names.
    pub(super) fn own_name(&self) -> Option<&[u8]> {
        let name = self.properties.view().get("connection_name")?.as_str()?;
        Some(&name[..name.len().min(255)])
    }
}

/// The methods that a client's properties say it can take. The broker sends it none of the others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    pub cancel_notify: bool,
    pub blocked: bool,
    pub authentication_failure_close: bool,
}

impl Capabilities {
    pub fn of(properties: Table<'_>) -> Self {
        let table = properties.get("capabilities").and_then(Value::as_table).unwrap_or_default();
        let has = |name| table.get(name) == Some(Value::Bool(true));
        Self {
            cancel_notify: has("consumer_cancel_notify"),
            blocked: has("connection.blocked"),
            authentication_failure_close: has("authentication_failure_close"),
        }
    }
}
