//! Reports on connections, their channels and their consumers.

use std::sync::Arc;
use std::time::Duration;

use super::{Cursor, SLICE, Slice};
use crate::amqp::{Name, OwnedTable};
use crate::catalog::Owner;
use crate::client::{Channel, ConsumerCounts};
use crate::context::ShardContext;
use crate::context::meters::MessageStats;
use crate::ids::{ChannelId, ConnectionId, ConsumerKey, NodeNumber, QueueAddress};
use crate::protocol::SocketInfo;
use crate::protocol::amqp091::{Connection, ConnectionInfo};
use crate::queue::remote::consumer_number;
use crate::shard::Shard;
use crate::time::Time;

/// How many of a channel's deliveries are looked at for each consumer's oldest.
const OLDEST_SEARCHED: usize = 8;

pub struct ConnectionReport {
    pub id: ConnectionId,
    pub owner: Owner,
    pub reactor: u16,
    pub socket: SocketInfo,
    pub name: String,
    pub state: &'static str,
    pub connected_at: Time,
    pub properties: OwnedTable,
    pub mechanism: &'static str,
    pub user: Name,
    /// It has logged in with a token, so `user` is no stored user.
    pub has_token: bool,
    pub vhost: Name,
    pub frame_max: usize,
    pub channel_max: u16,
    pub heartbeat: u16,
    pub channels: usize,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub bytes_unsent: usize,
    /// Its messages that stayed on its reactor, those that crossed to or from another, and how often it has moved.
    pub local: u64,
    pub crossed: u64,
    pub moves: u32,
}

pub struct ChannelReport {
    pub id: ChannelId,
    pub connection: Arc<ConnectionReport>,
    pub is_open: bool,
    pub stats: MessageStats,
    pub consumers: usize,
    pub prefetch: u16,
    pub global_prefetch: u32,
    pub unacked: usize,
    /// In confirm mode.
    pub unconfirmed: Option<usize>,
    /// In transaction mode: publishes and settlements.
    pub uncommitted: Option<(usize, usize)>,
}

pub struct ConsumerReport {
    pub channel: ChannelId,
    pub key: ConsumerKey,
    pub connection: Arc<ConnectionReport>,
    pub queue: QueueAddress,
    /// What its queue's home knows it by, if it goes through a proxy: this node, and a number. Only a cluster has it.
    pub remote_id: Option<(NodeNumber, u64)>,
    pub queue_name: Name,
    pub tag: Name,
    pub no_ack: bool,
    pub exclusive: bool,
    pub prefetch: u16,
    pub arguments: OwnedTable,
    pub counts: ConsumerCounts,
    pub unacked: usize,
    /// It may be absent although there is one, if the channel has older ones of others. See [`unacked_ages`](super::unacked_ages).
    pub oldest_unacked_age: Option<Duration>,
}

/// What to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Connections,
    Channels,
    Consumers,
}

pub enum Listed {
    Connection(Arc<ConnectionReport>),
    Channel(ChannelReport),
    Consumer(ConsumerReport),
}

/// Only an open connection has a report.
pub(super) fn report_connection(connection: &Connection, shard: &ShardContext) -> Option<Arc<ConnectionReport>> {
    let (client, state) = connection.open_client()?;
    let ConnectionInfo { socket, name, connected_at, properties, login, channel_max, heartbeat, .. } =
        connection.info.clone();
    let ((user, mechanism), [bytes_in, bytes_out]) = (login?, connection.bytes_transferred());
    Some(Arc::new(ConnectionReport {
        id: client.id,
        owner: client.owner(),
        reactor: shard.reactor(),
        socket,
        name,
        state,
        connected_at,
        properties,
        mechanism,
        user,
        has_token: client.login.token.is_some(),
        vhost: shard.catalog.vhost(client.login.vhost)?.definition.name.clone(),
        frame_max: connection.frame_max(),
        channel_max,
        heartbeat,
        channels: connection.channel_count(),
        bytes_in,
        bytes_out,
        bytes_unsent: connection.unsent_bytes(),
        local: client.affinity.local,
        crossed: client.affinity.crossed,
        moves: client.affinity.moves,
    }))
}

fn report_channel(channel: &Channel, connection: &Arc<ConnectionReport>) -> ChannelReport {
    let consumers = channel.consumers();
    ChannelReport {
        id: channel.id(),
        connection: connection.clone(),
        is_open: channel.is_open(),
        stats: channel.stats,
        consumers: consumers.subscribed(),
        prefetch: consumers.prefetch,
        global_prefetch: consumers.global_limit(),
        unacked: consumers.unacked.len(),
        unconfirmed: channel.unconfirmed(),
        uncommitted: channel.uncommitted(),
    }
}

fn report_consumer(
    channel: &Channel,
    index: usize,
    connection: &Arc<ConnectionReport>,
    shard: &ShardContext,
) -> Option<ConsumerReport> {
    let (key, consumer) = channel.consumers().all.at(index)?;
    let subscription = consumer.subscription.as_ref()?;
    let mut oldest = channel.consumers().unacked.iter_from(0).take(OLDEST_SEARCHED);
    Some(ConsumerReport {
        channel: channel.id(),
        key,
        connection: connection.clone(),
        queue: consumer.queue,
        remote_id: shard.node_number().zip(consumer.queue_key.map(|key| consumer_number(key).get())),
        queue_name: subscription.queue.clone(),
        tag: subscription.tag.clone(),
        no_ack: subscription.no_ack,
        exclusive: subscription.exclusive,
        prefetch: subscription.prefetch,
        arguments: subscription.arguments.clone(),
        counts: consumer.counts,
        unacked: consumer.unsettled,
        oldest_unacked_age: oldest.find(|(_, it)| it.consumer == key).map(|(_, it)| shard.now - it.delivered_at),
    })
}

pub fn connections(shard: &Shard, detail: Detail, mut at: Cursor) -> Slice<Listed, Cursor> {
    let (mut items, mut spent) = (Vec::new(), 0);
    while let Some((connection, next)) = shard.connections.step(at.connection) {
        match connection.and_then(|it| Some((it, report_connection(it, &shard.context)?))) {
            None => {}
            Some((_, report)) if detail == Detail::Connections => items.push(Listed::Connection(report)),
            Some((connection, report)) => {
                while let Some(channel) = connection.channels_from(at.channel).next() {
                    items.extend(match detail {
                        Detail::Consumers => {
                            report_consumer(channel, at.consumer, &report, &shard.context).map(Listed::Consumer)
                        }
                        _ => Some(Listed::Channel(report_channel(channel, &report))),
                    });
                    let number = usize::from(channel.id().number);
                    let has_more =
                        detail == Detail::Consumers && at.consumer + 1 < channel.consumers().all.index_limit();
                    (at.channel, at.consumer) = if has_more { (number, at.consumer + 1) } else { (number + 1, 0) };
                    spent += 1;
                    if spent >= SLICE {
                        return Slice { items, next: Some(at) };
                    }
                }
            }
        }
        spent += 1 + usize::from(connection.is_some());
        at = next.into();
        if spent >= SLICE {
            return Slice { items, next: Some(at) };
        }
    }
    Slice { items, next: None }
}
