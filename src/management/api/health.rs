//! Health checks: 200, or 503 with a reason.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::request::ApiRequest;
use super::{cluster, nodes};
use crate::amqp::text;
use crate::cluster::ClusterStatus;
use crate::management::auth::role::Role;
use crate::management::http::error::{Error, Reply, Result};
use crate::management::node::{self, Member};
use crate::management::peers::question::Question;
use crate::system::Descriptors;

/// A failed check must be answered before a probe gives up, even if it then cannot say who holds the memory.
const MEMORY_REPORT_TIMEOUT: Duration = Duration::from_millis(500);

pub fn check_result(failure: Option<String>, mut details: Value) -> Reply {
    details["status"] = if failure.is_some() { "failed" } else { "ok" }.into();
    let Some(reason) = failure else { return Ok(Json(details).into_response()) };
    details["reason"] = reason.into();
    Ok((StatusCode::SERVICE_UNAVAILABLE, Json(details)).into_response())
}

fn number(request: &ApiRequest, part: &str) -> Result<u16> {
    let given = request.part(part);
    text(&given).parse().map_err(|_| Error::bad(format!("the {part} must be a number below 65536, got '{given}'")))
}

/// Without plugins, most of RabbitMQ's checks only ask whether the reactors answer.
pub async fn responsive(request: ApiRequest) -> Reply {
    check_result((!request.node.reactors.are_responsive().await).then(|| "a reactor does not answer".into()), json!({}))
}

pub async fn named_node(request: ApiRequest) -> Reply {
    if let Some((peers, name)) = nodes::peer_in_path(&request)? {
        // A node needs all its reactors for this answer.
        let failure = peers.ask::<cluster::Load>(&name, &Question::Load).await.err();
        return check_result(failure.map(|failure| failure.into_error(&name).reason), json!({}));
    }
    responsive(request).await
}

fn why_not_ready(status: &ClusterStatus) -> &'static str {
    match status.view() {
        view if view.is_stopping => "the node is stopping",
        view if view.is_drained() => "the node has been drained",
        view if !view.has_started => "the node is starting, and has not joined its cluster and caught up",
        _ if !status.has_lease() => "the node is not in touch with a majority of its cluster",
        _ => "the node is rejoining its cluster",
    }
}

pub async fn ready(request: ApiRequest) -> Reply {
    if let Some(peers) = request.node.peers.as_ref().filter(|peers| !peers.status.is_ready()) {
        return check_result(Some(why_not_ready(&peers.status).into()), json!({}));
    }
    responsive(request).await
}

/// The definitions are loaded before anything listens, so all that is left to check is that there is a vhost.
pub async fn has_definitions(request: ApiRequest) -> Reply {
    check_result(request.node.catalog().vhost_keys.is_empty().then(|| "there are no vhosts".into()), json!({}))
}

/// What is low on this node, with who holds the memory.
async fn explain_own_alarms(request: &ApiRequest, alarms: &[&str]) -> String {
    let reason = format!("low on {}", alarms.join(" and "));
    if alarms.contains(&"memory")
        && let Ok(Ok(report)) = tokio::time::timeout(MEMORY_REPORT_TIMEOUT, request.node.memory()).await
    {
        // The queues and connections may be in any vhost, so their names are not for every user.
        let summary = if request.is(Role::Monitoring) { report.to_string() } else { report.accounts.to_string() };
        return format!("{reason}; {summary}");
    }
    reason
}

async fn check_alarms(request: &ApiRequest, nodes: Vec<Member>) -> Reply {
    let (mut reasons, mut details) = (Vec::new(), Vec::new());
    for Member { name, alarms, .. } in nodes.into_iter().filter(|node| !node.alarms.is_empty()) {
        details.extend(alarms.iter().map(|resource| json!({"node": name, "resource": resource})));
        if *name == *request.node.name {
            reasons.insert(0, explain_own_alarms(request, &alarms).await);
        } else {
            reasons.push(format!("{name} is low on {}", alarms.join(" and ")));
        }
    }
    if reasons.is_empty() {
        return check_result(None, json!({}));
    }
    check_result(Some(reasons.join("; ")), json!({"alarms": details}))
}

pub async fn alarms(request: ApiRequest) -> Reply {
    check_alarms(&request, request.node.members()).await
}

pub async fn local_alarms(request: ApiRequest) -> Reply {
    let own = request.node.members().into_iter().filter(|node| *node.name == *request.node.name).collect();
    check_alarms(&request, own).await
}

/// The only limit on connections is the one on open files.
pub async fn descriptors(_: ApiRequest) -> Reply {
    let (open, limit) = node::descriptors();
    let limit = Descriptors { limit }.for_clients();
    check_result((open >= limit).then(|| "clients are refused for lack of descriptors".into()), json!({"limit": limit}))
}

pub async fn port(request: ApiRequest) -> Reply {
    let (port, ports) =
        (number(&request, "port")?, request.node.listeners().iter().map(|(_, it)| it.port()).collect::<Vec<_>>());
    if ports.contains(&port) {
        return check_result(None, json!({"port": port}));
    }
    check_result(Some(format!("nothing listens on port {port}")), json!({"missing": port, "ports": ports}))
}

pub async fn protocols(request: ApiRequest) -> Reply {
    let (wanted, served) = (
        request.part("protocols").to_string().to_lowercase(),
        request.node.listeners().iter().map(|(it, _)| *it).collect::<Vec<_>>(),
    );
    let wanted = wanted.split(',').map(|protocol| match protocol {
        "amqp091" | "amqp0-9-1" | "amqp0.9.1" => "amqp",
        "amqps" => "amqp/ssl",
        "prometheus" => "http/prometheus",
        other => other,
    });
    let missing: Vec<_> = wanted.filter(|protocol| !served.contains(protocol)).collect();
    if missing.is_empty() {
        return check_result(None, json!({"protocols": served}));
    }
    check_result(
        Some(format!("nothing listens for {}", missing.join(", "))),
        json!({"missing": missing, "protocols": served}),
    )
}

pub async fn certificate(request: ApiRequest) -> Reply {
    let days = match &*request.part("unit") {
        b"days" => 1,
        b"weeks" => 7,
        b"months" => 30,
        b"years" => 365,
        _ => return Err(Error::bad("the unit must be days, weeks, months or years")),
    };
    let horizon = request.node.clock.now() + Duration::from_hours(24 * days * u64::from(number(&request, "count")?));
    let expiry = request
        .node
        .certificate_expiry
        .as_ref()
        .filter(|expiry| expiry.load(Relaxed) <= request.node.wall_clock.at(horizon).unix_seconds());
    check_result(expiry.map(|_| "the certificate expires within that time".into()), json!({}))
}
