//! The events of logins and connections, with RabbitMQ's headers.

use super::Connection;
use crate::amqp::{TableBuilder, Value};
use crate::client::Client;
use crate::context::events::Event;
use crate::protocol::Context;

impl Connection {
    fn write_socket(&self, out: &mut TableBuilder) {
        let socket = &self.info.socket;
        out.put("peer_host", &*socket.remote.ip().to_string())
            .put("peer_port", Value::Int(socket.remote.port().into()));
        out.put("host", &*socket.local.ip().to_string()).put("port", Value::Int(socket.local.port().into()));
        out.put("protocol", "AMQP 0-9-1").put("ssl", Value::Bool(socket.tls.is_some()));
    }

    pub(super) fn announce_login(&self, key: &'static str, user: &[u8], mechanism: &str, cx: &Context<'_>) {
        cx.shard.announce(key, |out| {
            out.put("name", Value::Str(user)).put("connection_name", &*self.info.name).put("auth_mechanism", mechanism);
            self.write_socket(out);
        });
    }

    pub(super) fn announce_connection(&self, client: &Client, is_open: bool, cx: &Context<'_>) {
        cx.shard.report(|| Event::Identified(client.id, is_open.then(|| client.login.user.clone())));
        cx.shard.announce(if is_open { "connection.created" } else { "connection.closed" }, |out| {
            client.write_identity(out).put("name", &*self.info.name);
            self.write_socket(out.put("client_properties", Value::Table(self.info.properties.view())));
        });
    }
}
