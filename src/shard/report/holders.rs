//! Who holds unacknowledged messages, and since when.

use std::sync::Arc;
use std::time::Duration;

use super::Slice;
use super::connections::{ConnectionReport, report_connection};
use crate::amqp::Name;
use crate::client::Channel;
use crate::ids::{ChannelId, ConsumerKey, NodeNumber, QueueKey};
use crate::protocol::amqp091::Connection;
use crate::queue::{Position, Recipient};
use crate::shard::Shard;

/// How many of a channel's deliveries one slice looks at.
const DELIVERIES_AT_ONCE: usize = 2048;

/// A consumer, as far as its queue's reactor can name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Local(Recipient),
    /// By its node, and its number in the proxy there. The node may be this one.
    BehindProxy(NodeNumber, u64),
}

pub struct HolderReport {
    pub connection: Arc<ConnectionReport>,
    /// There is none for a get, or once the consumer has been cancelled.
    pub tag: Option<Name>,
}

fn find_channel(shard: &Shard, id: ChannelId) -> Option<(&Connection, &Channel)> {
    let connection = shard.connections.get(id.connection())?;
    let channel = connection.channels_from(id.number.into()).next().filter(|channel| channel.id() == id)?;
    Some((connection, channel))
}

/// Who has the unacknowledged message at a position, and for how long. Nobody is named while a new leader waits for the
/// consumer's node to report.
pub fn holder(shard: &Shard, queue: QueueKey, position: Position) -> Option<(Option<Holder>, Duration)> {
    let (recipient, delivered_at) = shard.queues.actors().get(queue)?.queue.visible()?.delivery_at(position)?;
    let name = |recipient| match shard.sessions.as_ref().and_then(|sessions| sessions.gateways.holder(recipient)) {
        Some((sender, number)) => Holder::BehindProxy(sender.node, number.get()),
        None => Holder::Local(recipient),
    };
    Some((recipient.map(name), shard.context.now - delivered_at))
}

/// The consumer that has this number in a queue's proxy on this reactor.
pub fn behind_proxy(shard: &Shard, queue: QueueKey, number: u64) -> Option<Recipient> {
    shard.sessions.as_ref()?.proxies.recipient_of(queue, number.try_into().ok()?)
}

/// There is no report unless the consumer's channel is on this reactor.
pub fn describe_holder(shard: &Shard, recipient: Recipient) -> Option<HolderReport> {
    let (connection, channel) = find_channel(shard, recipient.channel)?;
    let subscription = channel.consumers().all.get(recipient.consumer).and_then(|it| it.subscription.as_ref());
    let tag = subscription.map(|it| it.tag.clone());
    Some(HolderReport { connection: report_connection(connection, &shard.context)?, tag })
}

/// The consumers and ages of a slice of a channel's unacknowledged deliveries, oldest first, from a tag on. Of those that
/// follow each other and have one consumer, only the first is given.
pub fn unacked_ages(shard: &Shard, channel: ChannelId, from: u64) -> Slice<(ConsumerKey, Duration), u64> {
    let mut items = Vec::<(ConsumerKey, Duration)>::new();
    let deliveries =
        find_channel(shard, channel).into_iter().flat_map(|(_, it)| it.consumers().unacked.iter_from(from));
    for (count, (tag, unacked)) in deliveries.enumerate() {
        if count == DELIVERIES_AT_ONCE {
            return Slice { items, next: Some(tag) };
        }
        if items.last().is_none_or(|(last, _)| *last != unacked.consumer) {
            items.push((unacked.consumer, shard.context.now - unacked.delivered_at));
        }
    }
    Slice { items, next: None }
}
