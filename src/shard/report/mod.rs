//! Plain copies of a shard's state, for the thread that serves the HTTP API, and for the monitor.
//!
//! They call these functions on the reactor, in an [`ExternalCommand::Visit`](super::ExternalCommand::Visit).
//! So each does a bounded amount of work: long lists come in slices, and all arithmetic is left to the caller.

mod accounts;
mod connections;
mod groups;
mod holders;
mod memory;
mod queues;
mod samples;
mod totals;

use std::time::Duration;

use hdrhistogram::Histogram;

pub use self::accounts::{Account, Accounts, MemoryReport};
pub use self::connections::{ChannelReport, ConnectionReport, ConsumerReport, Detail, Listed, connections};
pub use self::groups::groups;
pub use self::holders::{Holder, HolderReport, behind_proxy, describe_holder, holder, unacked_ages};
pub use self::memory::{MemoryCursor, memory};
pub use self::queues::{
    QueueReport, active_consumer, delete_stream_offset, lag, peek_stream, queues, remote_active_consumer, stream,
    wants_messages,
};
pub use self::samples::{
    ReactorReading, SAMPLES_MAX, Sample, collect_times, read_reactor, sample_connections, sample_exchanges,
    sample_queues, sample_vhosts,
};
pub use self::totals::{Totals, held_messages, total_connections, total_messages, total_queues};
use super::Shard;
use super::connections::ConnectionCursor;
use crate::context::drops::DropGroup;
use crate::context::meters::{Churn, Deaths, Logins, LongTurn, MessageStats, SIZE_BOUNDS};
use crate::context::times::{STAGES, TimeCounts};
use crate::ids::{ExchangeKey, VhostKey};

/// How many objects one slice looks at.
const SLICE: usize = 128;

/// What it costs to go through the buckets of a queue's times and through its consumers, in objects looked at.
fn queue_cost(buckets: usize, consumers: usize) -> usize {
    buckets / 16 + consumers / 8
}

/// A part of a list, and where the next part starts.
pub struct Slice<T, C> {
    pub items: Vec<T>,
    pub next: Option<C>,
}

/// How far a walk through a reactor's connections, their channels and their consumers has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cursor {
    connection: ConnectionCursor,
    /// The lowest number of a channel that has not been finished, and the index of a consumer of that.
    channel: usize,
    consumer: usize,
}

impl From<ConnectionCursor> for Cursor {
    fn from(connection: ConnectionCursor) -> Self {
        Self { connection, channel: 0, consumer: 0 }
    }
}

/// The slice that starts at `from` of a list with `len` places, some of which may be empty.
fn slice<T>(from: usize, len: usize, at: impl FnMut(usize) -> Option<T>) -> Slice<T, usize> {
    let end = len.min(from + SLICE);
    Slice { items: (from..end).filter_map(at).collect(), next: (end < len).then_some(end) }
}

pub struct ReactorReport {
    pub connections: usize,
    pub queues: usize,
    pub churn: Churn,
    pub deaths: Deaths,
    pub logins: Logins,
    pub deleted_vhosts: MessageStats,
    pub sizes: [u64; SIZE_BOUNDS.len() + 1],
    pub size_sum: u64,
    /// What the whole node's message ids take, and may take.
    pub id_memory: (usize, usize),
    pub busy: Duration,
    pub turns: Histogram<u64>,
    pub socket_to_socket: Histogram<u64>,
    pub syncs: Histogram<u64>,
    pub long_turns: Vec<LongTurn>,
}

pub fn reactor(shard: &Shard) -> ReactorReport {
    let meters = &shard.context.meters;
    ReactorReport {
        connections: shard.connections.len(),
        queues: shard.queues.actors().len(),
        churn: meters.churn,
        deaths: meters.deaths,
        logins: meters.logins,
        deleted_vhosts: meters.deleted_vhosts,
        sizes: meters.sizes,
        size_sum: meters.size_sum,
        id_memory: (shard.queues.id_memory().used(), shard.queues.id_memory().limit()),
        busy: meters.busy,
        turns: meters.turns.clone(),
        socket_to_socket: meters.socket_to_socket.clone(),
        syncs: meters.syncs.clone(),
        long_turns: meters.long_turns.iter().copied().collect(),
    }
}

/// The drops of one vhost, or of all. A slice has whole vhosts.
pub fn drops(
    shard: &Shard,
    only: Option<VhostKey>,
    from: Option<VhostKey>,
) -> Slice<(VhostKey, DropGroup), Option<VhostKey>> {
    let mut items = Vec::new();
    let vhosts = shard.context.drops.vhosts_from(only.or(from));
    for (vhost, groups) in vhosts.take_while(|(vhost, _)| only.is_none_or(|only| only == *vhost)) {
        if items.len() >= SLICE {
            return Slice { items, next: Some(Some(vhost)) };
        }
        items.extend(groups.iter().map(|group| (vhost, group.clone())));
    }
    Slice { items, next: None }
}

/// The times of all messages since the start, as far as they have been [collected](collect_times).
pub fn message_times(shard: &Shard) -> [TimeCounts; STAGES] {
    shard.context.meters.times.totals()
}

/// How many messages this reactor has put into and out of some exchanges, each with its position in `keys`.
pub fn exchanges(shard: &Shard, keys: &[ExchangeKey], from: usize) -> Slice<(usize, [u64; 2]), usize> {
    slice(from, keys.len(), |position| {
        let record = shard.context.catalog.exchange(keys[position])?;
        Some((position, [record.published_in, record.published_out]))
    })
}
