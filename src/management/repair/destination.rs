//! Puts moved messages into their new queues. They pass no exchange, so no other queue gets a copy.

use std::sync::Arc;

use super::served::callback;
use crate::amqp::{Name, ReplyCode};
use crate::catalog::{Overflow, Queue};
use crate::ids::QueueAddress;
use crate::management::http::error::{Error, Result};
use crate::management::node::Node;
use crate::message::{Message, PublishOptions};

/// How many messages a reactor is given in one turn.
const MESSAGES_PER_VISIT: usize = 128;

#[derive(Clone)]
pub struct Destination {
    address: QueueAddress,
    pub definition: Arc<Queue>,
    /// It makes a dead letter of each message that it refuses, so nothing more is sent before its answer.
    pub copies_refusals: bool,
}

/// A message for its new queue.
pub struct Transfer {
    pub destination: Destination,
    pub message: Message,
    /// Its old queue stored it, as a quorum queue does with a transient one. So must the new.
    pub was_stored: bool,
}

impl Destination {
    pub fn find(node: &Node, vhost: &Name, name: &[u8]) -> Option<Self> {
        let catalog = node.catalog();
        let vhost = catalog.vhost_named(vhost)?;
        let address = *vhost.queues.get(name)?;
        let definition = catalog.queues.get(address.key)?.definition.clone();
        let copies_refusals = vhost.settings(&definition).overflow == Overflow::RejectPublishDlx;
        Some(Self { address, definition, copies_refusals })
    }
}

/// Sends messages in their order. Each result comes when its message is safe, or says why it was not accepted.
pub async fn send(node: &Node, transfers: &[Transfer]) -> Vec<Result<()>> {
    let mut replies = Vec::with_capacity(transfers.len());
    let by_reactor = transfers.chunk_by(|a, b| a.destination.address.reactor == b.destination.address.reactor);
    for chunk in by_reactor.flat_map(|transfers| transfers.chunks(MESSAGES_PER_VISIT)) {
        let prepare = |transfer: &Transfer| {
            let (mut options, (reply, result)) = (PublishOptions::of_queued(transfer.message.envelope()), callback());
            options.persistent |= transfer.was_stored;
            replies.push(result);
            (transfer.destination.address, transfer.message.clone(), options, reply)
        };
        let publishes: Vec<_> = chunk.iter().map(prepare).collect();
        // If the broker is stopping, each reply says so.
        let visit = node.reactors.visit_mut(chunk[0].destination.address.reactor, move |shard| {
            for (queue, message, options, reply) in publishes {
                shard.enqueue(queue, message, options, reply);
            }
        });
        let _ = visit.await;
    }
    let mut results = Vec::with_capacity(replies.len());
    for (Transfer { destination: Destination { definition: queue, .. }, .. }, reply) in transfers.iter().zip(replies) {
        results.push(match reply.await {
            Ok(Ok(true)) => Ok(()),
            Ok(Ok(false)) => Err(Error::bad(format!("{queue} has been deleted"))),
            Ok(Err(refusal)) if refusal.code == ReplyCode::InternalError => Err(Error::bad(format!(
                "{queue} is unavailable, and may have got some of the messages that stay here all the same"
            ))),
            Ok(Err(refusal)) => Err(Error::bad(format!("{queue} takes no more: {}", refusal.reason))),
            Err(_) => Err(Error::unavailable("the broker is stopping")),
        });
    }
    results
}
