//! Rates, worked out from the counts that were seen the last times that somebody looked. Nothing is sampled for them.

use std::ops::AddAssign;
use std::time::Duration;

use foldhash::HashMap;

use super::fields::Fields;
use crate::broker::ConnectionId;
use crate::broker::meters::{Event, Traffic};
use crate::broker::report::Depth;
use crate::collections::Key;
use crate::time::Time;

/// A rate covers at least this long, once there is a look that old.
const WINDOW: Duration = Duration::from_secs(2);
/// Two looks closer than this say nothing.
const WINDOW_MIN: Duration = Duration::from_millis(100);
const KEPT_FOR: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default)]
pub struct Rated {
    pub count: u64,
    /// Per second.
    pub rate: f64,
}

impl AddAssign for Rated {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.rate += other.rate;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Churn,
    Reactor(usize),
    Vhost(Key),
    Exchange(Key),
    Queue(Key),
    Connection(ConnectionId),
    /// By its serial.
    Channel(ConnectionId, u32),
}

#[derive(Clone)]
struct Look {
    time: Time,
    /// Without the zeros at the end, so that an idle object takes no room.
    counts: Box<[u64]>,
}

#[derive(Default)]
pub struct Rates(HashMap<Subject, [Look; 2]>);

impl Rates {
    pub fn observe<const N: usize>(&mut self, subject: Subject, now: Time, counts: [u64; N]) -> [Rated; N] {
        let len = counts.iter().rposition(|count| *count > 0).map_or(0, |last| last + 1);
        let look = || Look { time: now, counts: counts[..len].into() };
        let [older, newer] = self.0.entry(subject).or_insert_with(|| [look(), look()]);
        if now - newer.time >= WINDOW {
            *older = std::mem::replace(newer, look());
        }
        let window = now - older.time;
        std::array::from_fn(|index| {
            let change = counts[index] as f64 - older.counts.get(index).copied().unwrap_or(0) as f64;
            let rate = if window < WINDOW_MIN { 0.0 } else { change / window.as_secs_f64() };
            Rated { count: counts[index], rate: (rate * 100.0).round() / 100.0 }
        })
    }

    pub fn forget_old(&mut self, now: Time) {
        self.0.retain(|_, [_, newer]| now - newer.time < KEPT_FOR);
        self.0.shrink_to_fit();
    }
}

const DEPTHS: [&str; 3] = ["messages", "messages_ready", "messages_unacknowledged"];
/// The members of `message_stats`.
const STATS: [(&str, &[Event]); 14] = [
    ("publish", &[Event::Published]),
    ("deliver_get", &[Event::Delivered, Event::DeliveredNoAck, Event::Got, Event::GotNoAck]),
    ("deliver", &[Event::Delivered]),
    ("deliver_no_ack", &[Event::DeliveredNoAck]),
    ("ack", &[Event::Acknowledged]),
    ("confirm", &[Event::Confirmed]),
    ("get", &[Event::Got]),
    ("get_no_ack", &[Event::GotNoAck]),
    ("get_empty", &[Event::GotNothing]),
    ("redeliver", &[Event::Redelivered]),
    ("return_unroutable", &[Event::ReturnedUnroutable]),
    ("drop_unroutable", &[Event::DroppedUnroutable]),
    ("dead_letter", &[Event::DeadLettered]),
    ("discard", &[Event::Discarded]),
];

/// The depths and the message counts of a queue, a channel or a vhost, with their rates.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    depths: [Rated; DEPTHS.len()],
    stats: [Rated; STATS.len()],
}

impl Activity {
    pub fn observe(rates: &mut Rates, subject: Subject, now: Time, depth: &Depth, traffic: &Traffic) -> Self {
        let depths = [depth.all().count, depth.ready.count, depth.unacked.count];
        let count = |index: usize| match index.checked_sub(DEPTHS.len()) {
            None => depths[index],
            Some(stat) => STATS[stat].1.iter().map(|event| traffic[*event]).sum(),
        };
        let all = rates.observe::<{ DEPTHS.len() + STATS.len() }>(subject, now, std::array::from_fn(count));
        Self {
            depths: std::array::from_fn(|index| all[index]),
            stats: std::array::from_fn(|index| all[DEPTHS.len() + index]),
        }
    }

    pub fn write_depths(&self, out: &mut Fields<'_>) {
        DEPTHS.iter().zip(self.depths).for_each(|(name, depth)| _ = out.rated(name, depth));
    }

    pub fn write_stats(&self, out: &mut Fields<'_>) {
        out.nest("message_stats", |out| {
            STATS.iter().zip(self.stats).for_each(|((name, _), it)| _ = out.rated(name, it))
        });
    }
}

impl AddAssign for Activity {
    fn add_assign(&mut self, other: Self) {
        let (own, other) = (self.depths.iter_mut().chain(&mut self.stats), other.depths.into_iter().chain(other.stats));
        own.zip(other).for_each(|(own, other)| *own += other);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate(rates: &mut Rates, millis: u64, count: u64) -> f64 {
        rates.observe(Subject::Churn, Time(millis * 1_000_000), [count])[0].rate
    }

    #[test]
    fn a_rate_covers_the_time_since_an_earlier_look_however_often_one_looks() {
        let rates = &mut Rates::default();
        assert_eq!([rate(rates, 0, 0), rate(rates, 1, 50)], [0.0, 0.0]);
        assert_eq!(rate(rates, 30_000, 300), 10.0);
        assert_eq!(rate(rates, 32_000, 500), 100.0);
        assert_eq!(rate(rates, 32_500, 500), 80.0);
        assert_eq!(rate(rates, 34_000, 400), -50.0);
    }

    #[test]
    fn what_nobody_looks_at_is_forgotten() {
        let rates = &mut Rates::default();
        rate(rates, 0, 1);
        rates.forget_old(Time(0) + KEPT_FOR);
        assert!(rates.0.is_empty());
    }
}
