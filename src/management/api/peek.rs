//! Paging through messages without changing anything.

use std::ops::Range;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::messages::PayloadFormat;
use super::request::ApiRequest;
use super::{exchanges, gather, holders, queues, streams};
use crate::catalog::{DELAYED_TYPE, QueueType, Right};
use crate::ids::QueueAddress;
use crate::management::groups;
use crate::management::http::error::{Error, Reply, Result, ok};
use crate::management::http::fields::Fields;
use crate::management::node::Node;
use crate::management::peers::question::Topic;
use crate::management::repair::{ServedQueue, Walk};
use crate::management::stats::latency::micros;
use crate::message::Entry;
use crate::queue::{ClassicQueue, MessageState, Position};

const COUNT: usize = 20;
const COUNT_MAX: usize = 100;
pub const TRUNCATE: usize = 50_000;
/// A page ends early once its messages have this much.
const BYTES_MAX: usize = 64 << 20;

/// Which of its messages are wanted. An exchange has only delayed ones.
fn state(request: &ApiRequest) -> Result<MessageState> {
    if request.optional("exchange").is_some() {
        return Ok(MessageState::Delayed);
    }
    match request.query.text("state")? {
        None | Some("ready") => Ok(MessageState::Ready),
        Some("unacked") => Ok(MessageState::Unacked),
        Some("delayed") => Ok(MessageState::Delayed),
        Some(other) => Err(Error::bad(format!("'state' must be ready, unacked or delayed, got '{other}'"))),
    }
}

/// A message in a queue, as the API shows it.
pub fn describe(node: &Node, state: MessageState, entry: &Entry, format: &PayloadFormat) -> Value {
    let name = match state {
        MessageState::Ready => "ready",
        MessageState::Delayed => "delayed",
        MessageState::Unacked => "unacked",
    };
    Fields::all(|out| {
        out.put("state", name)
            .put("redelivered", entry.redelivered)
            .put("age", micros(node.clock.now() - entry.enqueued));
        out.put("due", (state == MessageState::Delayed).then(|| node.timestamp(entry.due)));
        format.write(entry.loaded_message(), out);
    })
}

/// Some messages, by their indexes in the order of their positions. Each comes with its position.
async fn rows(
    queue: &ServedQueue<'_>,
    state: MessageState,
    indexes: Range<u64>,
    format: &PayloadFormat,
) -> Result<Vec<(Position, Value)>> {
    let mut walk = Walk::new(queue, state, Position::default(), indexes.start, u64::MAX);
    let (count, mut rows, mut bytes) = ((indexes.end - indexes.start) as usize, Vec::new(), 0);
    while rows.len() < count && bytes < BYTES_MAX && walk.position().is_some() {
        for found in walk.next_slice(count - rows.len()).await? {
            bytes += found.entry.loaded_message().memory_bytes();
            rows.push((found.located.position, describe(queue.node, state, &found.entry, format)));
        }
    }
    Ok(rows)
}

/// The same in the order of delivery, for a queue that gives every third turn to normal priority.
async fn interleaved_rows(
    queue: &ServedQueue<'_>,
    (high, normal, high_run): (u64, u64, u8),
    indexes: Range<u64>,
    format: &PayloadFormat,
) -> Result<Vec<(Position, Value)>> {
    let (start, end) = (indexes.start.min(high + normal), indexes.end.min(high + normal));
    let normal_before = |row: u64| ((row + u64::from(high_run.min(2))) / 3).clamp(row.saturating_sub(high), normal);
    let of_high = start - normal_before(start)..end - normal_before(end);
    let of_normal = high + normal_before(start)..high + normal_before(end);
    let mut of_high = rows(queue, MessageState::Ready, of_high, format).await?.into_iter();
    let mut of_normal = rows(queue, MessageState::Ready, of_normal, format).await?.into_iter();
    let next = |row| if normal_before(row + 1) > normal_before(row) { of_normal.next() } else { of_high.next() };
    Ok((start..end).map_while(next).collect())
}

async fn page(request: &ApiRequest, queue: QueueAddress) -> Result<Value> {
    let state = state(request)?;
    let (offset, count) =
        (request.query.integer("offset")?.unwrap_or(0u64), request.query.integer("count")?.unwrap_or(COUNT));
    if count > COUNT_MAX {
        return Err(Error::bad(format!("'count' must be at most {COUNT_MAX}, got {count}")));
    }
    let (format, indexes) = (PayloadFormat::read(&request.query, TRUNCATE)?, offset..offset + count as u64);
    if request.node.definition(queue)?.kind == QueueType::Stream {
        if !matches!(state, MessageState::Ready) {
            return Err(Error::bad("a stream's messages have no other 'state' than ready"));
        }
        return streams::peek(request, queue, (offset, count), &format, BYTES_MAX).await;
    }
    let (address, queue) = (queue, ServedQueue::open(&request.node, queue).await?);
    let interleaving = queue.visit(|it| it.queue().visible().and_then(ClassicQueue::interleaving)).await?;
    let mut items = match interleaving.filter(|(high, ..)| state == MessageState::Ready && *high > 0) {
        Some(interleaving) => interleaved_rows(&queue, interleaving, indexes, &format).await?,
        None => rows(&queue, state, indexes, &format).await?,
    };
    if state == MessageState::Unacked {
        holders::add(request, address, &mut items).await?;
    }
    let items: Vec<_> = items.into_iter().map(|(_, item)| item).collect();
    // `skipped` stays for the clients that subtract it from `total`.
    Ok(json!({"total": queue.count(state), "skipped": 0, "offset": offset, "items": items}))
}

pub async fn own_part(request: &ApiRequest, id: u64) -> Result<Value> {
    page(request, request.node.own_queue(id).ok_or_else(Error::queue_gone)?.0).await
}

async fn reply(request: &ApiRequest, address: QueueAddress) -> Reply {
    let queue = request.node.definition(address)?;
    match groups::wait_for_server(&request.node, &queue).await? {
        None => ok(page(request, address).await?),
        Some(server) => {
            ok(gather::from_server::<Box<RawValue>>(request, server, Topic::Peek { id: queue.id().0 }).await?)
        }
    }
}

pub async fn queue(request: ApiRequest) -> Reply {
    state(&request)?;
    reply(&request, queues::find_readable(&request)?).await
}

pub async fn exchange(request: ApiRequest) -> Reply {
    request.check(|topology| topology.authorizer.exchange(Right::Read, &request.exchange("exchange")))?;
    let delay_queue = exchanges::find(&request, &request.node.catalog())?.1.delay_queue;
    let delay_queue =
        delay_queue.ok_or_else(|| Error::bad(format!("only an {DELAYED_TYPE} exchange holds messages")))?;
    reply(&request, delay_queue).await
}
