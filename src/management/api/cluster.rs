//! The state of the cluster, and the routes that add, drain and remove its nodes. RabbitMQ has no such routes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::request::ApiRequest;
use crate::amqp::text;
use crate::catalog::{self, DefinitionCommand, NewNode, QueueRecord, Refusal, Role};
use crate::cluster::PeerState;
use crate::management::groups;
use crate::management::http::error::{Error, Reply, Result, done, ok};
use crate::management::node::Node;
use crate::management::peers::question::Question;
use crate::management::peers::{Peers, short_name, state_name};
use crate::management::stats::latency::micros;

#[derive(Serialize, Deserialize)]
pub struct Load {
    connections: u64,
    /// In the node's queues and delayed exchanges, and in those that are durable and not replicated.
    messages: u64,
    durable_messages: u64,
}

pub async fn own_load(node: &Node) -> Result<Load> {
    let connections = node.reactors.totals().await?.values().map(|totals| totals.connections).sum();
    let [messages, durable_messages] = node.reactors.held_messages().await?;
    Ok(Load { connections, messages, durable_messages })
}

fn peers(request: &ApiRequest) -> Result<&Arc<Peers>> {
    request.node.peers.as_ref().ok_or_else(|| Error::missing("cluster: the broker was started without --peers"))
}

pub async fn show(request: ApiRequest) -> Reply {
    let peers = peers(&request)?;
    let of_peers = peers.ask_all::<Load>(&Question::Load).await;
    let mut loads: BTreeMap<_, _> = of_peers.into_iter().filter_map(|(name, load)| Some((name, load.ok()?))).collect();
    let (status, own_load) = (&peers.status, own_load(&request.node).await?);
    loads.insert(status.name.clone(), own_load);
    let view = status.view();
    let nodes = peers.node_names().into_iter().map(|name| {
        let (row, peer, load) =
            (view.nodes.iter().find(|it| it.name == name), view.peer_named(&name), loads.get(&name));
        let (address, state, is_ready, applied) = match peer {
            Some(peer) => (peer.addresses.first(), peer.state, peer.is_ready, Some(peer.applied)),
            None if name == status.name => {
                (Some(&status.address), PeerState::Up, status.is_ready(), Some(status.applied()))
            }
            None => (None, PeerState::Down, false, None),
        };
        let role = match row.filter(|row| row.member.is_some()).map(|row| row.role) {
            Some(Role::Voter) => "voter",
            Some(Role::Learner) => "learner",
            None => "awaited",
        };
        json!({
            "name": *name,
            "address": row.map(|row| &row.address).or(address).map(|address| &**address),
            "role": role,
            "state": state_name(state),
            "alive": row.is_some_and(|row| row.is_alive),
            "ready": is_ready,
            "drained": row.is_some_and(|row| row.is_drained || row.leaving.is_some()),
            "leaving": row.is_some_and(|row| row.leaving.is_some()),
            "applied": applied,
            "version": row.map(|row| row.version),
            "round_trip": peer.filter(|it| it.state != PeerState::Down).and_then(|it| it.round_trip).map(micros),
            "connections": load.map(|load| load.connections),
            "messages": load.map(|load| load.messages),
        })
    });
    ok(json!({
        "id": view.identity.cluster.map(|id| format!("{:032x}", id.0)),
        "formed": view.is_formed(),
        "node": *status.name,
        "has_lease": status.has_lease(),
        "leader": view.leader.as_deref(),
        "term": view.term,
        "nodes": nodes.collect::<Vec<_>>(),
    }))
}

fn name_in_path(request: &ApiRequest) -> Arc<str> {
    short_name(&text(&request.part("node"))).into()
}

fn row_in_path(request: &ApiRequest) -> Result<Arc<catalog::Node>> {
    let (view, name) = (peers(request)?.status.view(), name_in_path(request));
    view.nodes.iter().find(|row| row.name == name).cloned().ok_or_else(|| Error::missing(format!("node '{name}'")))
}

fn conflict(reason: String) -> Error {
    Error::new(StatusCode::CONFLICT, reason)
}

/// Returns whether the command made a new row.
async fn change(request: &ApiRequest, command: DefinitionCommand) -> Result<bool> {
    Ok(request.node.define_as(Some(request.actor()), vec![command]).await?.map_err(|refusal| refusal.error)?)
}

pub async fn add(request: ApiRequest) -> Reply {
    peers(&request)?;
    let (name, address): (_, Arc<str>) = (name_in_path(&request), request.input()?.required_text("address")?.into());
    let is_new = change(&request, DefinitionCommand::AddNode(Box::new(NewNode { name, address }))).await?;
    if is_new { Ok(StatusCode::CREATED.into_response()) } else { done() }
}

pub async fn drain(request: ApiRequest) -> Reply {
    change(&request, DefinitionCommand::DrainNode(row_in_path(&request)?.name.clone())).await?;
    Ok(StatusCode::ACCEPTED.into_response())
}

fn is_only_on(record: &QueueRecord, node: &catalog::Node) -> bool {
    record.definition.home() == Some(node.number) && record.replication().is_none()
}

/// Refuses the removal of a node that is down, if a replicated queue could not replace its member there.
async fn check_is_replaceable(request: &ApiRequest, node: &catalog::Node) -> Result<()> {
    let queues = request.node.queues_where(|record| record.replication().is_some());
    let groups = groups::find(&request.node, &queues).await?;
    let needs_node = |queue: &&Arc<catalog::Queue>| match &groups[&queue.id().0] {
        // Nobody can say where the members of such a queue are.
        group if group.report.is_none() && group.server.is_none() => true,
        group => group.voters().any(|it| it.node == node.number) && !group.has_majority_without(Some(node.number)),
    };
    queues.iter().find(needs_node).map_or(Ok(()), |queue| {
        Err(conflict(format!(
            "node '{}' is down, and {queue} has no majority without it. Removing it by force gives that queue up.",
            node.name
        )))
    })
}

/// Refuses the removal of a node that has, or may have, messages in a durable queue or delayed exchange.
async fn check_has_no_messages(request: &ApiRequest, node: &catalog::Node) -> Result<()> {
    if request.node.queues_where(|record| is_only_on(record, node) && record.definition.is_stored()).is_empty() {
        return Ok(());
    }
    let problem = match peers(request)?.ask::<Load>(&node.name, &Question::Load).await {
        Ok(Load { durable_messages: 0, .. }) => return Ok(()),
        Ok(load) => format!("has {} messages in durable queues", load.durable_messages),
        Err(_) => "has durable queues, and cannot be asked whether they are empty".into(),
    };
    Err(conflict(format!("node '{}' {problem}. Removing it by force deletes them.", node.name)))
}

pub async fn remove(request: ApiRequest) -> Reply {
    let (node, is_forced, status) = (row_in_path(&request)?, request.query.is_set("force")?, &peers(&request)?.status);
    if node.name == status.name {
        return Err(conflict(format!("node '{}' cannot remove itself: ask another node", node.name)));
    }
    if !is_forced && node.leaving.is_none() {
        // Without a majority no removal can succeed, so advice to use force would mislead.
        if !status.has_lease() {
            return Err(Error::unavailable(Refusal::no_majority(false).error.reason));
        }
        check_has_no_messages(&request, &node).await?;
    }
    // A node that is down cannot say that the groups have let its members go, so they are asked instead.
    let lasts =
        |it: &QueueRecord| is_only_on(it, &node) && (it.definition.is_stored() || it.delayed_exchange.is_some());
    let is_down = !groups::is_up(&status.view(), node.number);
    let command = if !is_forced && is_down && status.has_lease() && request.node.queues_where(lasts).is_empty() {
        check_is_replaceable(&request, &node).await?;
        DefinitionCommand::RemoveDownNode(node.name.clone())
    } else {
        DefinitionCommand::RemoveNode { name: node.name.clone(), force: is_forced }
    };
    change(&request, command).await?;
    Ok(StatusCode::ACCEPTED.into_response())
}
