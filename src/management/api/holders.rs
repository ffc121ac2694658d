//! Who holds the unacknowledged messages that a peek shows. In a cluster, only the consumer's node knows its names.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::request::ApiRequest;
use super::{connections, gather};
use crate::ids::{NodeNumber, QueueAddress};
use crate::management::http::error::{Error, Result};
use crate::management::node::Node;
use crate::management::peers::question::Topic;
use crate::management::stats::latency::micros;
use crate::queue::{Position, Recipient};
use crate::shard::report::{self, Holder, HolderReport};

/// It is `null` if the channel has closed, or is moving between reactors.
async fn describe(node: &Node, recipient: Recipient) -> Result<Value> {
    for reactor in node.reactors.each() {
        let found = node.reactors.visit(reactor, move |shard| report::describe_holder(shard, recipient)).await?;
        if let Some(HolderReport { connection, tag }) = found {
            return Ok(json!({
                "consumer_tag": tag,
                "channel": connections::channel_name(&connection, recipient.channel.number),
                "connection": connection.name,
                "user": connection.user,
                "node": &*node.name,
            }));
        }
    }
    Ok(Value::Null)
}

/// Describes the consumer that has a number in this node's proxy of a queue.
pub async fn own_part(request: &ApiRequest, id: u64, number: u64) -> Result<Value> {
    let node = &request.node;
    let (queue, _) = node.queue(id).ok_or_else(Error::queue_gone)?;
    match node.reactors.visit(queue.reactor, move |shard| report::behind_proxy(shard, queue.key, number)).await? {
        Some(recipient) => describe(node, recipient).await,
        None => Ok(Value::Null),
    }
}

async fn behind_proxy(request: &ApiRequest, queue: QueueAddress, node: NodeNumber, number: u64) -> Result<Value> {
    let id = request.node.definition(queue)?.id().0;
    if request.node.number() == Some(node) {
        return own_part(request, id, number).await;
    }
    // The message is shown even if its consumer's node does not answer.
    Ok(gather::from_server(request, node, Topic::Holder { id, number }).await.unwrap_or_default())
}

/// Adds `holder` and `held_for` to the messages at these positions.
pub async fn add(request: &ApiRequest, queue: QueueAddress, messages: &mut [(Position, Value)]) -> Result<()> {
    let positions: Vec<_> = messages.iter().map(|(position, _)| *position).collect();
    let holders = request.node.reactors.visit(queue.reactor, move |shard| {
        positions.into_iter().map(|position| report::holder(shard, queue.key, position)).collect::<Vec<_>>()
    });
    // A position begins with the index of its consumer.
    let mut described = BTreeMap::<u64, Value>::new();
    for ((Position(consumer, _), message), found) in messages.iter_mut().zip(holders.await?) {
        let (holder, held_for) = found.unzip();
        if let Some(holder) = holder.flatten().filter(|_| !described.contains_key(consumer)) {
            let description = match holder {
                Holder::Local(recipient) => describe(&request.node, recipient).await?,
                Holder::BehindProxy(node, number) => behind_proxy(request, queue, node, number).await?,
            };
            described.insert(*consumer, description);
        }
        message["holder"] = described.get(consumer).cloned().unwrap_or_default();
        message["held_for"] = held_for.map(micros).into();
    }
    Ok(())
}
