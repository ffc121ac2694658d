//! The counters that rates are worked out from. They are collected all the time, so the queues, connections and
//! channels that have had no traffic are left out, and the caller supplies the memory.
//!
//! Each function adds one slice to `out`, which starts empty, and returns where the next slice starts.

use std::mem;
use std::time::Duration;

use hdrhistogram::Histogram;

use super::{Cursor, SLICE, queue_cost};
use crate::client::ConsumerCounts;
use crate::context::meters::{BacklogTime, Churn, MessageStats, histogram};
use crate::context::times::{TimesByVhost, times_by_vhost};
use crate::ids::{ChannelId, ConnectionId, ConsumerKey, ExchangeKey, QueueKey, VhostKey};
use crate::queue::{Depth, Lag};
use crate::shard::Shard;
use crate::time::Time;

/// The most samples that one call adds. A vector with this capacity spares the reactor an allocation.
pub const SAMPLES_MAX: usize = SLICE;
/// How many objects one call looks at. Passing over one costs far less than copying its counters.
const STRIDE: usize = 4 * SLICE;

#[derive(Clone, Copy, Debug)]
pub enum Sample {
    Reactor {
        churn: Churn,
        busy: Duration,
    },
    /// This reactor's part of the vhost's counts.
    Vhost(VhostKey, MessageStats),
    /// How many messages this reactor has put into the exchange, and out of it.
    Exchange(ExchangeKey, [u64; 2]),
    Queue {
        key: QueueKey,
        stats: MessageStats,
        ready: u64,
        unacked: u64,
        delayed: u64,
        backlog: BacklogTime,
        lag: Lag,
    },
    /// The bytes received and sent.
    Connection(ConnectionId, [u64; 2]),
    Channel(ChannelId, MessageStats),
    Consumer(ChannelId, ConsumerKey, ConsumerCounts),
}

/// Samples one slice of a list with `len` places.
fn sample_slice(from: usize, len: usize, out: &mut Vec<Sample>, at: impl Fn(usize) -> Option<Sample>) -> Option<usize> {
    for index in from..len {
        if index == from + STRIDE || out.len() >= SAMPLES_MAX {
            return Some(index);
        }
        out.extend(at(index));
    }
    None
}

/// What the history takes from a reactor each second, beside its samples. The same one is used again and again.
/// The caller must empty its histograms and times in between, which spares the reactor clearing 100 KiB.
pub struct ReactorReading {
    pub busy: Duration,
    /// Copies of the turns, the times from socket to socket, and the syncs.
    pub histograms: [Histogram<u64>; 3],
    /// Those since the last reading.
    pub message_times: TimesByVhost,
}

impl Default for ReactorReading {
    fn default() -> Self {
        Self { busy: Duration::ZERO, histograms: [2; 3].map(histogram), message_times: times_by_vhost() }
    }
}

/// The times of messages are those that the queues have handed in, so the queues are to be sampled first.
pub fn read_reactor(shard: &mut Shard, reading: &mut ReactorReading) {
    let meters = &mut shard.context.meters;
    reading.busy = meters.busy;
    for (copy, own) in reading.histograms.iter_mut().zip([&meters.turns, &meters.socket_to_socket, &meters.syncs]) {
        copy.add(own).expect("they have the same bounds");
    }
    mem::swap(&mut reading.message_times, &mut meters.times.latest);
}

/// The reactor's own counters, and those of the vhosts that have ever had traffic here.
pub fn sample_vhosts(shard: &Shard, from: usize, out: &mut Vec<Sample>) -> Option<usize> {
    let (meters, vhosts) = (&shard.context.meters, &shard.context.catalog.vhosts);
    if from == 0 {
        out.push(Sample::Reactor { churn: meters.churn, busy: meters.busy });
    }
    sample_slice(from, vhosts.index_limit(), out, |index| {
        let (key, _) = vhosts.at(index)?;
        Some(meters.of_vhost(key))
            .filter(|stats| *stats != MessageStats::default())
            .map(|stats| Sample::Vhost(key, stats))
    })
}

/// The exchanges that have ever been published to here.
pub fn sample_exchanges(shard: &Shard, from: usize, out: &mut Vec<Sample>) -> Option<usize> {
    let exchanges = &shard.context.catalog.exchanges;
    sample_slice(from, exchanges.index_limit(), out, |index| {
        let (key, record) = exchanges.at(index).filter(|(_, record)| record.published_in > 0)?;
        Some(Sample::Exchange(key, [record.published_in, record.published_out]))
    })
}

/// The queues that have done anything since they were last sampled.
pub fn sample_queues(shard: &mut Shard, mut from: usize, out: &mut Vec<Sample>) -> Option<usize> {
    let mut spent = 0;
    while spent < SAMPLES_MAX {
        let index = shard.context.meters.changed_queues.next(from)?;
        shard.context.meters.changed_queues.remove(index);
        (from, spent) = (index + 1, spent + 1);
        let Some((key, record)) = shard.context.catalog.queues.at(index) else { continue };
        let is_elsewhere = record.definition.reactor() != shard.context.reactor();
        let (depth, stats, backlog, lag) = match shard.queues.get_mut(key) {
            Some(actor) => {
                actor.has_changed = false;
                spent += queue_cost(actor.collect_times(&mut shard.context), 0);
                (actor.queue.depth(shard.context.now), actor.info.stats, actor.backlog, actor.queue.lag(0))
            }
            // The queue that changed has been deleted, and one on another reactor has its index.
            None if is_elsewhere => continue,
            // This node no longer leads it.
            None => (Depth::default(), MessageStats::default(), BacklogTime::default(), Lag::NONE),
        };
        spent += queue_cost(0, lag.cost);
        let (ready, unacked, delayed) = (depth.ready.count, depth.unacked.count, depth.delayed.count);
        out.push(Sample::Queue { key, stats, ready, unacked, delayed, backlog, lag });
    }
    Some(from)
}

/// Has a slice of the queues hand in their times ahead of their next sample, so that a scrape is current.
pub fn collect_times(shard: &mut Shard, mut from: usize) -> Option<usize> {
    let mut spent = 0;
    while spent < SLICE {
        let index = shard.context.meters.changed_queues.next(from)?;
        let key = shard.queues.actors().at(index).map(|(key, _)| key);
        let actor = key.and_then(|key| shard.queues.get_mut(key));
        spent += 1 + queue_cost(actor.map_or(0, |actor| actor.collect_times(&mut shard.context)), 0);
        from = index + 1;
    }
    Some(from)
}

/// The open connections that have read or written anything since a time, with their channels and consumers.
pub fn sample_connections(shard: &Shard, since: Time, mut at: Cursor, out: &mut Vec<Sample>) -> Option<Cursor> {
    for _ in 0..STRIDE {
        // One step adds a connection, a channel and a consumer at most.
        if out.len() + 3 > SAMPLES_MAX {
            break;
        }
        let (connection, next) = shard.connections.step(at.connection)?;
        let Some(connection) = connection.filter(|it| it.open_client().is_some() && it.last_transfer() >= since) else {
            at = next.into();
            continue;
        };
        if (at.channel, at.consumer) == (0, 0) {
            out.push(Sample::Connection(connection.id(), connection.bytes_transferred()));
        }
        match connection.channels_from(at.channel).next() {
            Some(channel) => {
                let (id, consumers) = (channel.id(), &channel.consumers().all);
                let consumer = consumers.at(at.consumer).filter(|(_, it)| it.counts.delivered > 0);
                out.extend(consumer.map(|(key, it)| Sample::Consumer(id, key, it.counts)));
                (at.channel, at.consumer) = (id.number.into(), at.consumer + 1);
                if at.consumer >= consumers.index_limit() {
                    out.push(Sample::Channel(id, channel.stats));
                    (at.channel, at.consumer) = (at.channel + 1, 0);
                }
            }
            None => at = next.into(),
        }
    }
    Some(at)
}
