//! Hands a queue's times to its reactor, and frees them once the queue is idle.

use std::mem;
use std::time::Duration;

use super::QueueActor;
use crate::context::ShardContext;
use crate::context::meters::Stat;
use crate::context::times::{Recorder, Stage};
use crate::shard::queues::services::Context;

/// A queue without traffic for this long frees its histograms.
const HISTOGRAMS_KEPT_FOR: Duration = Duration::from_secs(60);

impl QueueActor {
    /// Adds its new times to the reactor's. Returns how many buckets it looked at.
    pub fn collect_times(&mut self, shard: &mut ShardContext) -> usize {
        let vhost = shard.catalog.queues.get(self.info.key).map(|record| record.vhost);
        for (recorder, stage) in [(&mut self.info.waits, Stage::Consumer), (&mut self.info.acks, Stage::Ack)] {
            recorder.collect(shard.now, |bucket, count| shard.meters.times.add(vhost, stage, bucket, count));
        }
        self.info.waits.buckets() + self.info.acks.buckets()
    }

    /// Keeps its histograms for another while if it has had traffic, and otherwise frees them.
    pub(in crate::shard::queues) fn review_histograms(&mut self, cx: &mut Context<'_>) {
        let stats = [Stat::Delivered, Stat::DeliveredNoAck, Stat::Got, Stat::GotNoAck, Stat::Acknowledged];
        let recorded = Some(stats.map(|stat| self.info.stats[stat]).iter().sum());
        if mem::replace(&mut self.recorded_at_review, recorded) == recorded {
            (self.recorded_at_review, self.info.waits, self.info.acks) =
                (None, Recorder::default(), Recorder::default());
        } else {
            cx.services.histogram_reviews.push_back((cx.shard.now + HISTOGRAMS_KEPT_FOR, self.info.key));
        }
    }
}
