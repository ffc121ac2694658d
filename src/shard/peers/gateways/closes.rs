//! Closes a session's consumers, which may be very many, in slices.

use std::collections::VecDeque;

use crate::context::ShardContext;
use crate::ids::{ChannelId, LinkKey, QueueConsumerKey, QueueKey};
use crate::queue::{DeliveryNumber, QueueCommand, Settlement};
use crate::shard::queues::Queues;

/// How many consumers one slice announces or closes.
const AT_ONCE: usize = if cfg!(test) { 4 } else { 32 };

pub struct ClosedConsumer {
    /// It has none if the queue has not accepted it.
    pub key: Option<QueueConsumerKey>,
    pub last_seen: Option<DeliveryNumber>,
    /// The channel under which the queue finds its slots, if it has had a global prefetch.
    pub slots_of: Option<ChannelId>,
}

impl ClosedConsumer {
    pub fn free_slots(self, queues: &mut Queues) {
        self.slots_of.into_iter().for_each(|channel| queues.set_global_prefetch(channel, None));
    }
}

/// All are announced before any is closed. Otherwise the messages that the first gives back could go to the second.
pub struct Close {
    pub link: LinkKey,
    pub queue: QueueKey,
    unannounced: Box<dyn Iterator<Item = ClosedConsumer> + Send>,
    announced: VecDeque<ClosedConsumer>,
}

impl Close {
    pub fn new(
        link: LinkKey,
        queue: QueueKey,
        consumers: impl Iterator<Item = ClosedConsumer> + Send + 'static,
    ) -> Self {
        Self { link, queue, unannounced: Box::new(consumers.fuse()), announced: VecDeque::new() }
    }

    /// Returns whether it has finished.
    pub fn run_slice(&mut self, queues: &mut Queues, shard: &mut ShardContext) -> bool {
        for _ in 0..AT_ONCE {
            if let Some(consumer) = self.unannounced.next() {
                if let Some(key) = consumer.key {
                    queues.handle_from_gateway(self.queue, QueueCommand::Closing(key), shard);
                }
                self.announced.push_back(consumer);
            } else if let Some(consumer) = self.announced.pop_front() {
                if let Some(key) = consumer.key {
                    let close = Settlement::Close { last_seen: consumer.last_seen };
                    queues.handle_from_gateway(self.queue, QueueCommand::Settle(key, close), shard);
                }
                consumer.free_slots(queues);
            } else {
                break;
            }
            shard.budget.spend(1);
        }
        // None leaves this list before all have entered it.
        self.announced.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::ids::{ConnectionId, test_key};
    use crate::shard::Shard;
    use crate::time::Time;

    #[test]
    fn a_close_takes_its_consumers_a_slice_at_a_time_and_frees_the_slots_of_all() {
        let Shard { queues, context, .. } = &mut Shard::new(0, 1, [0; 32], Time(0));
        let channel = |serial: usize| ConnectionId { accepting_reactor: 0, key: test_key(0) }.channel(1, serial as u32);
        let (serials, taken) = (0..3 * AT_ONCE, Arc::new(AtomicUsize::new(0)));
        serials.clone().for_each(|serial| queues.set_global_prefetch(channel(serial), Some(Arc::default())));
        let counter = taken.clone();
        let consumers = serials.clone().map(move |serial| {
            counter.fetch_add(1, Relaxed);
            let key = serial.is_multiple_of(2).then(|| test_key(serial));
            ClosedConsumer { key, last_seen: None, slots_of: Some(channel(serial)) }
        });

        let mut close = Close::new(test_key(0), test_key(0), consumers);
        assert!(!close.run_slice(queues, context));
        assert_eq!(taken.load(Relaxed), AT_ONCE);
        while !close.run_slice(queues, context) {}
        assert!(serials.into_iter().all(|serial| queues.global_prefetch(channel(serial)).is_none()));
    }
}
