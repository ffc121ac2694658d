//! Connections. A user without the monitoring tag sees only their own.

use std::sync::Arc;

use serde_json::Value;

use super::gather::{self, Row as _};
use super::request::ApiRequest;
use crate::amqp::{ReplyCode, text};
use crate::logging::audit;
use crate::management::auth::role::Role;
use crate::management::http::error::{Error, Reply, Result, done, ok};
use crate::management::http::fields::{CountAndRate, Fields};
use crate::management::peers::question::Topic;
use crate::management::stats::rates::Subject;
use crate::shard::ExternalCommand;
use crate::shard::report::{ConnectionReport, Detail, Listed};

pub struct Row {
    report: Arc<ConnectionReport>,
    node: Arc<str>,
    connected_at: u64,
    /// The bytes received, and the bytes sent.
    bytes: [CountAndRate; 2],
}

impl Row {
    fn new(request: &ApiRequest, report: Arc<ConnectionReport>) -> Self {
        Self {
            bytes: request.node.rates().with_rates(Subject::Connection(report.id), [report.bytes_in, report.bytes_out]),
            connected_at: request.node.timestamp(report.connected_at),
            node: request.node.name.clone(),
            report,
        }
    }
}

impl gather::Row for Row {
    fn order(&self) -> ([&[u8]; 3], u64) {
        ([&self.report.vhost, self.report.name.as_bytes(), &[]], 0)
    }

    fn names(&self) -> [&[u8]; 3] {
        // Few clients give their connection a name. The others are known by their library's.
        let client = given_name(&self.report).or_else(|| self.report.properties.view().get("product")?.as_str());
        [self.report.name.as_bytes(), &self.report.user, client.unwrap_or_default()]
    }

    fn write(&self, out: &mut Fields<'_>) {
        let (it, tls) = (&self.report, self.report.socket.tls.as_ref());
        write_owner(it, &self.node, out);
        write_peer(it, out.put("name", &it.name).put("state", it.state).put("type", "network"));
        out.put("host", it.socket.local.ip()).put("port", it.socket.local.port()).put("protocol", "AMQP 0-9-1");
        out.put("ssl", tls.is_some())
            .put("ssl_protocol", tls.map(|it| &it.protocol))
            .put("ssl_cipher", tls.map(|it| &it.cipher));
        out.put("auth_mechanism", it.mechanism).put("connected_at", self.connected_at);
        out.put("timeout", it.heartbeat).put("frame_max", it.frame_max).put("channel_max", it.channel_max);
        out.put("channels", it.channels).put("client_properties", &it.properties);
        if let Some(name) = given_name(it) {
            out.put("user_provided_name", text(name));
        }
        out.put_with_rate("recv_oct", self.bytes[0])
            .put_with_rate("send_oct", self.bytes[1])
            .put("send_pend", it.bytes_unsent);
        out.put("messages_local", it.local).put("messages_crossed", it.crossed).put("reactor_moves", it.moves);
    }
}

fn given_name(connection: &ConnectionReport) -> Option<&[u8]> {
    connection.properties.view().get("connection_name")?.as_str()
}

pub fn channel_name(connection: &ConnectionReport, number: u16) -> String {
    format!("{} ({number})", connection.name)
}

pub fn write_owner(it: &ConnectionReport, node: &str, out: &mut Fields<'_>) {
    out.put("vhost", &it.vhost).put("user", &it.user).put("node", node).put("reactor", it.reactor);
}

pub fn write_peer(it: &ConnectionReport, out: &mut Fields<'_>) {
    out.put("peer_host", it.socket.remote.ip()).put("peer_port", it.socket.remote.port());
}

/// Whether the connection has the vhost, the user and the name in the path, as far as the path has those parts.
pub fn matches_path(request: &ApiRequest, connection: &ConnectionReport) -> bool {
    let parts = [("vhost", &*connection.vhost), ("user", &connection.user), ("connection", connection.name.as_bytes())];
    parts.iter().all(|(part, name)| request.optional(part).is_none_or(|wanted| **wanted == **name))
}

/// Users may work on their own connections. For another user's they need `role`.
pub fn check_access(request: &ApiRequest, connection: &ConnectionReport, role: Role) -> Result<()> {
    if connection.user == request.user.name { Ok(()) } else { role.check(&request.user) }
}

pub fn is_visible(request: &ApiRequest, connection: &ConnectionReport) -> bool {
    connection.user == request.user.name || request.is(Role::Monitoring)
}

async fn in_path(request: &ApiRequest) -> Result<Vec<Arc<ConnectionReport>>> {
    let pick = |listed| match listed {
        Listed::Connection(connection) if matches_path(request, &connection) => Some(connection),
        _ => None,
    };
    request.node.reactors.list_clients(Detail::Connections, pick).await
}

async fn find(request: &ApiRequest, role: Role) -> Result<Arc<ConnectionReport>> {
    let connection = in_path(request).await?.pop();
    let connection =
        connection.ok_or_else(|| Error::missing(format!("connection '{}'", request.part("connection"))))?;
    check_access(request, &connection, role).map(|()| connection)
}

pub async fn own_rows(request: &ApiRequest) -> Result<Vec<Row>> {
    let mut connections = in_path(request).await?;
    connections.sort_by(|a, b| (&a.vhost, &a.name).cmp(&(&b.vhost, &b.name)));
    connections.dedup_by_key(|connection| connection.id);
    Ok(connections.into_iter().filter(|it| is_visible(request, it)).map(|it| Row::new(request, it)).collect())
}

pub async fn list(request: ApiRequest) -> Reply {
    gather::list(&request, own_rows(&request).await?, Topic::Connections).await
}

pub async fn describe_own(request: &ApiRequest) -> Result<Value> {
    let row = Row::new(request, find(request, Role::Monitoring).await?);
    Ok(Fields::only(&request.columns(), |out| row.write(out)))
}

/// The connection in the path, on whichever node it is.
pub async fn describe(request: &ApiRequest) -> Result<Value> {
    gather::or_from_peer(request, describe_own(request).await, Topic::Connection).await
}

pub async fn show(request: ApiRequest) -> Reply {
    ok(describe(&request).await?)
}

fn reason(request: &ApiRequest) -> String {
    let given = request.headers.get("x-reason").map(|it| text(it.as_bytes()).into());
    given.unwrap_or_else(|| "closed through the management API".into())
}

fn send_close(request: &ApiRequest, connection: &ConnectionReport, reason: &str) {
    let close = ExternalCommand::CloseConnection(connection.id, ReplyCode::ConnectionForced.because(reason));
    request.node.reactors.send_to_shard(connection.reactor, close);
}

pub async fn close_own(request: &ApiRequest, reason: &str) -> Result<()> {
    find(request, Role::Administrator).await.map(|connection| send_close(request, &connection, reason))
}

pub async fn close(request: ApiRequest) -> Reply {
    let reason = reason(&request);
    let own = close_own(&request, &reason).await;
    gather::or_from_peer(&request, own, Topic::CloseConnection { reason: reason.clone() }).await?;
    audit!(request.actor(), "connection.close_requested", connection = request.logged("connection"), reason = reason);
    done()
}

pub async fn close_all_own(request: &ApiRequest, reason: &str) -> Result<()> {
    if request.part("user") != request.user.name {
        Role::Administrator.check(&request.user)?;
    }
    in_path(request).await?.iter().for_each(|connection| send_close(request, connection, reason));
    Ok(())
}

pub async fn close_all(request: ApiRequest) -> Reply {
    let reason = reason(&request);
    close_all_own(&request, &reason).await?;
    audit!(request.actor(), "connection.close_requested", target_user = request.logged("user"), reason = &*reason);
    gather::tell_peers(&request, Topic::CloseConnectionsOfUser { reason }).await.and_then(|()| done())
}
