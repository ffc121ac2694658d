//! The depths and the message counts of a queue, a channel or a vhost, under the API's names and with their rates.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::rates::{Rates, Subject};
use crate::context::meters::{MessageStats, Stat};
use crate::management::http::fields::{CountAndRate, Fields};
use crate::queue::Depth;

pub const DEPTHS: [&str; 3] = ["messages", "messages_ready", "messages_unacknowledged"];
/// The members of `message_stats`. The rare ones come last, since zeros at the end take no memory in [`Rates`].
const STATS: [(&str, &[Stat]); 16] = [
    ("publish", &[Stat::Published]),
    ("deliver_get", &[Stat::Delivered, Stat::DeliveredNoAck, Stat::Got, Stat::GotNoAck]),
    ("deliver", &[Stat::Delivered]),
    ("deliver_no_ack", &[Stat::DeliveredNoAck]),
    ("ack", &[Stat::Acknowledged]),
    ("confirm", &[Stat::Confirmed]),
    ("get", &[Stat::Got]),
    ("get_no_ack", &[Stat::GotNoAck]),
    ("get_empty", &[Stat::GotNothing]),
    ("redeliver", &[Stat::Redelivered]),
    ("return_unroutable", &[Stat::ReturnedUnroutable]),
    ("drop_unroutable", &[Stat::DroppedUnroutable]),
    ("dead_letter", &[Stat::DeadLettered]),
    ("discard", &[Stat::Discarded]),
    ("deduplicate", &[Stat::Deduplicated]),
    ("deduplication_overflow", &[Stat::IdWithoutRoom]),
];
const COUNTS: usize = DEPTHS.len() + STATS.len();

/// The values of [`DEPTHS`], and then those of [`STATS`].
pub fn counts(depths: [u64; DEPTHS.len()], stats: &MessageStats) -> [u64; COUNTS] {
    std::array::from_fn(|index| match index.checked_sub(DEPTHS.len()) {
        None => depths[index],
        Some(stat) => STATS[stat].1.iter().map(|event| stats[*event]).sum(),
    })
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MessageCounts([CountAndRate; COUNTS]);

impl MessageCounts {
    pub fn new(rates: &Rates, subject: Subject, depth: &Depth, stats: &MessageStats) -> Self {
        Self(rates.with_rates(subject, counts([depth.all().count, depth.ready.count, depth.unacked.count], stats)))
    }

    pub fn write_depths(&self, out: &mut Fields<'_>) {
        DEPTHS.iter().zip(self.0).for_each(|(name, depth)| _ = out.put_with_rate(name, depth));
    }

    /// For a sum over queues. Its delayed messages are those that are neither ready nor unacknowledged.
    pub fn write_total_depths(&self, out: &mut Fields<'_>) {
        let [all, ready, unacked, ..] = self.0.map(|it| it.count);
        self.write_depths(out.put("messages_delayed", all.saturating_sub(ready).saturating_sub(unacked)));
    }

    pub fn write_stats(&self, out: &mut Fields<'_>) {
        out.nest("message_stats", |out| {
            STATS.iter().zip(&self.0[DEPTHS.len()..]).for_each(|((name, _), it)| _ = out.put_with_rate(name, *it))
        });
    }
}

impl AddAssign for MessageCounts {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own += other);
    }
}
