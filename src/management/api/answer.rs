//! Answers the questions of the other nodes, with the functions that give this node's part to its own requests.

use std::sync::Arc;

use axum::http::HeaderMap;
use bytes::Bytes;
use serde::Serialize;

use super::gather::PeerRow;
use super::request::ApiRequest;
use super::{
    channels, cluster, connections, consumers, drops, exchanges, holders, links, nodes, overview, peek, queues, repair,
    stalls, streams, vhosts,
};
use crate::management::groups;
use crate::management::http::error::{Error, Result};
use crate::management::http::input::Input;
use crate::management::node::Node;
use crate::management::peer_history;
use crate::management::peers::question::{Caller, Question, Topic};

fn json(value: impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(&value).map_err(Error::internal)
}

pub async fn answer(node: Arc<Node>, question: Question) -> Result<Vec<u8>> {
    node.catch_up();
    match question {
        Question::Node { with_memory } => json(nodes::describe(&node, with_memory).await?),
        Question::Load => json(cluster::own_load(&node).await?),
        Question::Groups { ids } => json(groups::own_opinions(&node, &ids).await?),
        Question::History { seconds } => json(peer_history::own_part(&node, seconds)),
        Question::Part(topic, caller) => part(&restore(node, &topic, caller)?, topic).await,
    }
}

/// The request as the asking node had it.
fn restore(node: Arc<Node>, topic: &Topic, Caller { user, parts, query }: Caller) -> Result<ApiRequest> {
    let user = node.catalog().users.get(&user.0).cloned().ok_or_else(|| Error::refused("the user has been deleted"))?;
    let parts = parts.into_iter().map(|(name, part)| (name.into(), part.0)).collect();
    let request = ApiRequest {
        node,
        user,
        parts,
        query: Input(query),
        headers: HeaderMap::new(),
        body: Bytes::new(),
        from: None,
    };
    let needed = match topic {
        Topic::Connection | Topic::CloseConnection { .. } => Some("connection"),
        Topic::CloseConnectionsOfUser { .. } => Some("user"),
        Topic::Repair { .. } if request.optional("vhost").is_none() => Some("vhost"),
        Topic::Repair { .. } => Some("queue"),
        Topic::Channel => Some("channel"),
        _ => None,
    };
    match needed.filter(|part| request.optional(part).is_none()) {
        Some(part) => Err(Error::bad(format!("the question names no {part}"))),
        None => Ok(request),
    }
}

async fn part(request: &ApiRequest, topic: Topic) -> Result<Vec<u8>> {
    match topic {
        Topic::Overview => json(overview::own_part(request).await?),
        Topic::Vhosts => json(vhosts::own_part(request).await?),
        Topic::Reactors => json(nodes::own_reactors(request).await?),
        Topic::Stalls => json(PeerRow::list(request, &stalls::own_rows(request)?)?),
        Topic::Exchanges => json(exchanges::own_part(request).await?),
        Topic::Queues { ids, is_single } => json(queues::own_part(request, &ids, is_single).await?),
        Topic::Peek { id } => json(peek::own_part(request, id).await?),
        Topic::Holder { id, number } => json(holders::own_part(request, id, number).await?),
        Topic::Repair { repair, input } => json(repair::own_part(request, repair, input).await?),
        Topic::StreamOffsets { id } => json(streams::own_offsets(request, streams::own(request, id)?).await?),
        Topic::DeleteStreamOffset { id, name } => {
            json(streams::delete_own_offset(request, streams::own(request, id)?, name.0).await?)
        }
        Topic::Drops => json(PeerRow::list(request, &drops::own_rows(request).await?)?),
        Topic::Connections => json(PeerRow::list(request, &connections::own_rows(request).await?)?),
        Topic::Connection => json(connections::describe_own(request).await?),
        Topic::CloseConnection { reason } => json(connections::close_own(request, &reason).await?),
        Topic::CloseConnectionsOfUser { reason } => json(connections::close_all_own(request, &reason).await?),
        Topic::Links(list) => json(links::own_part(request, list)?),
        Topic::RestartLink => json(links::restart_own(request)?),
        Topic::Channels => json(PeerRow::list(request, &channels::own_rows(request).await?)?),
        Topic::Channel => json(channels::describe_own(request).await?),
        Topic::Consumers { queue } => json(consumers::own_part(request, queue).await?),
        Topic::ActiveConsumers { ids } => json(consumers::active_elsewhere(request, &ids).await?),
    }
}
