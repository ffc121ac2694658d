//! Reports on queues: their counts, times and active consumers.

use super::{SLICE, Slice, queue_cost};
use crate::context::meters::MessageStats;
use crate::context::times::Recorded;
use crate::ids::{NodeNumber, QueueKey};
use crate::message::{Message, StreamMessage};
use crate::queue::{ClassicQueue, Depth, Lag, NameDeletion, Recipient, StreamFigures};
use crate::shard::Shard;
use crate::shard::calls::Callback;
use crate::store::groups::Sender;
use crate::time::Time;

pub struct QueueReport {
    pub time: Time,
    pub depth: Depth,
    pub stats: MessageStats,
    /// How many message ids it keeps for de-duplication.
    pub ids: u64,
    pub waits: Recorded,
    pub acks: Recorded,
    pub lag: Lag,
    /// The next ready message, if it is in memory.
    pub head: Option<Message>,
    pub stream: Option<StreamFigures>,
}

/// Reports on some of this reactor's queues. Each has a number of the caller's, which its report carries.
pub fn queues(shard: &Shard, queues: &[(usize, QueueKey)], from: usize) -> Slice<(usize, QueueReport), usize> {
    let (mut items, mut spent) = (Vec::with_capacity(SLICE.min(queues.len())), 0);
    for (position, (number, key)) in queues.iter().enumerate().skip(from) {
        if spent >= SLICE {
            return Slice { items, next: Some(position) };
        }
        spent += 1;
        if let Some(actor) = shard.queues.actors().get(*key) {
            let (now, lag) = (shard.context.now, actor.queue.lag(0));
            let (waits, acks) = (actor.info.waits.snapshot(now), actor.info.acks.snapshot(now));
            spent += queue_cost(actor.info.waits.buckets() + actor.info.acks.buckets(), lag.cost);
            let (depth, head) =
                (actor.queue.depth(shard.context.now), actor.queue.visible().and_then(ClassicQueue::head));
            let (ids, _) = actor.info.id_totals();
            let stream = actor.queue.stream().map(|stream| stream.figures());
            spent += stream.as_ref().map_or(0, |figures| figures.names.len());
            items.push((
                *number,
                QueueReport { time: now, depth, stats: actor.info.stats, ids, waits, acks, lag, head, stream },
            ));
        }
    }
    Slice { items, next: None }
}

/// The rest of a [`Lag`] that does not cover all consumers yet.
pub fn lag(shard: &Shard, queue: QueueKey, from: usize) -> Lag {
    shard.queues.actors().get(queue).map_or(Lag::NONE, |actor| actor.queue.lag(from))
}

fn visible(shard: &Shard, queue: QueueKey) -> Option<&ClassicQueue> {
    shard.queues.actors().get(queue)?.queue.visible()
}

/// A queue's single active consumer.
pub fn active_consumer(shard: &Shard, queue: QueueKey) -> Option<Recipient> {
    visible(shard, queue)?.active_consumer()
}

/// Whether a federated queue should draw on its upstreams. There is no answer if it is not served here.
pub fn wants_messages(shard: &Shard, queue: QueueKey) -> Option<bool> {
    Some(visible(shard, queue)?.wants_messages())
}

/// There are none if the stream does not run on this reactor.
pub fn stream(shard: &Shard, queue: QueueKey) -> Option<StreamFigures> {
    Some(shard.queues.actors().get(queue)?.queue.stream()?.figures())
}

/// Reads up to `count` messages of a stream from an offset on, or from the first that is left. The reply has none if the
/// stream does not run here, or the disk fails.
pub fn peek_stream(
    shard: &mut Shard,
    queue: QueueKey,
    offset: u64,
    count: usize,
    reply: Callback<Option<Vec<StreamMessage>>>,
) {
    shard.queues.peek_stream(queue, offset, count, reply, &mut shard.context);
}

pub fn delete_stream_offset(shard: &mut Shard, queue: QueueKey, name: &[u8]) -> Option<NameDeletion> {
    shard.queues.delete_stream_offset(queue, name, &mut shard.context)
}

/// A queue's single active consumer, if that comes through a proxy: its node, and its number in the proxy there.
pub fn remote_active_consumer(shard: &Shard, queue: QueueKey) -> Option<(NodeNumber, u64)> {
    let (Sender { node, .. }, number) = shard.sessions.as_ref()?.gateways.holder(active_consumer(shard, queue)?)?;
    Some((node, number.get()))
}
