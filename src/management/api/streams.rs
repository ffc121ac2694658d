//! What only a stream has: its offsets, those that it stores for named consumers, and a peek at any offset.
//!
//! All of it comes from the stream's reactor, which in a cluster is on its leader's node.

use std::sync::Arc;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::listing::Listing;
use super::messages::PayloadFormat;
use super::request::ApiRequest;
use super::{gather, queues};
use crate::amqp::Name;
use crate::catalog::{Queue, QueueType};
use crate::ids::QueueAddress;
use crate::logging::audit;
use crate::management::groups;
use crate::management::http::error::{Error, Reply, Result, done};
use crate::management::http::fields::Fields;
use crate::management::peers::question::{ExactName, Topic};
use crate::management::stats::latency::micros;
use crate::message::StreamMessage;
use crate::queue::{NameDeletion, Request, StoredOffset, StreamFigures};
use crate::shard::report;

/// A stored offset, as it travels between nodes.
#[derive(Serialize, Deserialize)]
pub struct OffsetRow {
    name: ExactName,
    next_offset: u64,
    lag: u64,
    consumers: u32,
}

/// The error for a stream that its reactor no longer runs.
fn away(queue: &Queue) -> Error {
    match queue.replication() {
        Some(_) => Error::unavailable(format!("{queue} is changing its leader")),
        None => Error::queue_gone(),
    }
}

/// The stream that another node asks about.
pub fn own(request: &ApiRequest, id: u64) -> Result<QueueAddress> {
    Ok(request.node.own_queue(id).ok_or_else(Error::queue_gone)?.0)
}

/// The stream in the path.
fn find(request: &ApiRequest) -> Result<(QueueAddress, Arc<Queue>)> {
    match queues::find(request)? {
        (_, queue) if queue.kind != QueueType::Stream => Err(Error::bad(format!("{queue} is no stream"))),
        found => Ok(found),
    }
}

async fn figures(request: &ApiRequest, address: QueueAddress, queue: &Queue) -> Result<StreamFigures> {
    let figures = request.node.reactors.visit(address.reactor, move |shard| report::stream(shard, address.key));
    figures.await?.ok_or_else(|| away(queue))
}

pub async fn own_offsets(request: &ApiRequest, address: QueueAddress) -> Result<Vec<OffsetRow>> {
    let queue = request.node.definition(address)?;
    let row = |StoredOffset { name, next_offset, lag, consumers }| OffsetRow {
        name: ExactName(name),
        next_offset,
        lag,
        consumers,
    };
    Ok(figures(request, address, &queue).await?.names.into_iter().map(row).collect())
}

pub async fn offsets(request: ApiRequest) -> Reply {
    let (address, queue) = find(&request)?;
    let id = queue.id().0;
    let mut rows = match groups::wait_for_server(&request.node, &queue).await? {
        None => own_offsets(&request, address).await?,
        Some(server) => gather::from_server(&request, server, Topic::StreamOffsets { id }).await?,
    };
    rows.sort_unstable_by(|one, other| one.name.cmp(&other.name));
    Listing::new(&request, rows, |row| [&row.name.0])?.reply(|row, out| {
        out.put("name", &row.name.0).put("next_offset", row.next_offset);
        out.put("lag", row.lag).put("consumers", row.consumers);
    })
}

pub async fn delete_own_offset(request: &ApiRequest, address: QueueAddress, name: Name) -> Result<()> {
    let (queue, reactors) = (request.node.definition(address)?, &request.node.reactors);
    let doomed = name.clone();
    let deleting =
        reactors.visit_mut(address.reactor, move |shard| report::delete_stream_offset(shard, address.key, &doomed));
    match deleting.await?.ok_or_else(|| away(&queue))? {
        NameDeletion::Deleted => Ok(()),
        NameDeletion::Unknown => Err(Error::missing(format!("offset is stored for '{name}' in {queue}"))),
        NameDeletion::InUse => Err(Error::new(StatusCode::CONFLICT, format!("a consumer of {queue} uses '{name}'"))),
    }
}

pub async fn delete_offset(request: ApiRequest) -> Reply {
    queues::find_readable(&request)?;
    let (address, queue) = find(&request)?;
    let (id, name) = (queue.id().0, request.part("name"));
    match groups::wait_for_server(&request.node, &queue).await? {
        None => delete_own_offset(&request, address, name).await?,
        Some(server) => {
            gather::from_server(&request, server, Topic::DeleteStreamOffset { id, name: ExactName(name) }).await?
        }
    }
    // A leader answers only when all that it decided before is committed.
    request.node.ask_queue(address, Request::Count).await?;
    let [vhost, queue, name] = ["vhost", "queue", "name"].map(|part| request.logged(part));
    audit!(request.actor(), "offset.deleted", vhost = vhost, queue = queue, offset_name = name);
    done()
}

/// A page of messages from an offset, or from the oldest if that has been dropped. It ends early at `bytes_max`.
pub async fn peek(
    request: &ApiRequest,
    address: QueueAddress,
    (offset, count): (u64, usize),
    format: &PayloadFormat,
    bytes_max: usize,
) -> Result<Value> {
    let (node, queue) = (&request.node, request.node.definition(address)?);
    let messages = node.reactors.peek_stream(address, offset, count).await?;
    let StreamFigures { first_offset, next_offset, .. } = figures(request, address, &queue).await?;
    let messages = messages.ok_or_else(|| Error::unavailable(format!("the messages of {queue} cannot be read")))?;
    let (now, mut bytes) = (node.clock.now(), 0);
    let fits = |it: &&StreamMessage| {
        let before = bytes;
        bytes += format.size(&it.message);
        before < bytes_max
    };
    let items = messages.iter().take_while(fits).map(|StreamMessage { offset, arrived, message }| {
        Fields::all(|out| {
            out.put("offset", offset).put("arrived", node.timestamp(*arrived)).put("age", micros(now - *arrived));
            format.write(message, out.put("redelivered", false));
        })
    });
    Ok(json!({
        "total": next_offset - first_offset,
        "skipped": 0,
        "offset": messages.first().map_or(offset.max(first_offset), |first| first.offset),
        "first_offset": first_offset,
        "next_offset": next_offset,
        "items": items.collect::<Vec<_>>(),
    }))
}
