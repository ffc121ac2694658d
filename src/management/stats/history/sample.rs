//! The figures of one stretch of time, kept small, and how those of several vhosts, nodes or stretches add up.
//!
//! Percentiles do not add up. Where several are joined, each is the highest of its parts, so a bad second stays visible in
//! its minute.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::context::meters::Stat;
use crate::context::times::{Bucket, STAGES, TimeCounts};
use crate::ids::VhostKey;
use crate::management::http::fields::Fields;
use crate::management::peers::question::ExactName;
use crate::management::stats::latency::{QUANTILES, Summary, micros};
use crate::time::Time;

pub const RATES: [(&str, &[Stat]); 6] = [
    ("publish", &[Stat::Published]),
    ("confirm", &[Stat::Confirmed]),
    ("deliver_get", &[Stat::Delivered, Stat::DeliveredNoAck, Stat::Got, Stat::GotNoAck]),
    ("ack", &[Stat::Acknowledged]),
    ("redeliver", &[Stat::Redelivered]),
    ("unroutable", &[Stat::DroppedUnroutable, Stat::ReturnedUnroutable]),
];
const DEPTHS: [&str; 3] = ["messages_ready", "messages_unacknowledged", "messages_delayed"];
/// In the order of `Stage`.
const MESSAGE_TIMES: [&str; STAGES] = ["wait", "ack", "confirm"];
pub const REACTOR_TIMES: [&str; 3] = ["turn", "socket_to_socket", "sync"];

fn join_each<T: Copy>(own: &mut [T], other: &[T], join: impl Fn(T, T) -> T) {
    own.iter_mut().zip(other).for_each(|(own, other)| *own = join(*own, *other));
}

fn rounded(value: f32, steps_per_unit: f64) -> f64 {
    (f64::from(value) * steps_per_unit).round() / steps_per_unit
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Percentiles {
    count: u32,
    buckets: [Bucket; QUANTILES.len()],
}

impl Percentiles {
    pub fn of(counts: &TimeCounts) -> Self {
        Self {
            count: counts.count().try_into().unwrap_or(u32::MAX),
            buckets: QUANTILES.map(|it| counts.at_quantile(it)),
        }
    }

    fn join(mut self, other: Self) -> Self {
        join_each(&mut self.buckets, &other.buckets, Ord::max);
        Self { count: self.count.saturating_add(other.count), ..self }
    }

    fn summary(self) -> Option<Summary> {
        (self.count > 0).then(|| Summary::new(self.count.into(), self.buckets.map(Bucket::highest)))
    }
}

/// What a reactor did, or the worst of several.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Load {
    pub busy: f32,
    pub times: [Percentiles; REACTOR_TIMES.len()],
}

impl Load {
    pub fn join(mut self, other: Self) -> Self {
        join_each(&mut self.times, &other.times, Percentiles::join);
        Self { busy: self.busy.max(other.busy), ..self }
    }

    fn write(&self, out: &mut Fields<'_>) {
        out.put("busy", rounded(self.busy, 1e4));
        REACTOR_TIMES.iter().zip(self.times).for_each(|(name, times)| _ = out.with(name, || times.summary()));
    }
}

/// What the messages of a vhost did, or those of several.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub depths: [u32; DEPTHS.len()],
    /// Per second.
    pub rates: [f32; RATES.len()],
    pub times: [Percentiles; STAGES],
    /// The queue that was furthest behind, and by how many seconds.
    pub worst_queue: Option<ExactName>,
    pub behind: f32,
}

impl Traffic {
    /// `share` is what the other's rates count for.
    fn join(&mut self, other: &Self, share: f32, join_depths: fn(u32, u32) -> u32) {
        join_each(&mut self.depths, &other.depths, join_depths);
        join_each(&mut self.rates, &other.rates, |own, other| own + other * share);
        join_each(&mut self.times, &other.times, Percentiles::join);
        if other.behind > self.behind {
            (self.worst_queue, self.behind) = (other.worst_queue.clone(), other.behind);
        }
    }

    /// Adds what happened elsewhere at the same time.
    fn add(&mut self, other: &Self) {
        self.join(other, 1.0, u32::saturating_add);
    }
}

#[derive(Clone, Default)]
pub struct Sample {
    pub start: Time,
    pub end: Time,
    /// The worst of the reactors of all nodes.
    pub load: Load,
    /// This node's. Only recent seconds have them.
    pub reactors: Box<[Load]>,
    /// Vhosts that are empty and idle are left out.
    pub vhosts: Box<[(VhostKey, Traffic)]>,
    /// `vhosts` has at most one entry, which is the sum of several, under the key of the worst queue's.
    pub is_added_up: bool,
}

impl Sample {
    pub fn total(&self) -> Traffic {
        let mut total = Traffic::default();
        self.vhosts.iter().for_each(|(_, traffic)| total.add(traffic));
        total
    }

    /// It must have been added up. The name is empty if no queue was behind.
    pub fn worst_queue_name(&self) -> &[u8] {
        self.vhosts.first().and_then(|(_, traffic)| traffic.worst_queue.as_ref()).map_or(&[], |name| &name.0)
    }

    /// Adds up some vhosts, or all.
    pub fn narrowed(&self, vhosts: Option<&BTreeSet<VhostKey>>) -> Self {
        let mut sum = None::<(VhostKey, Traffic)>;
        for (key, traffic) in self.vhosts.iter().filter(|(key, _)| vhosts.is_none_or(|it| it.contains(key))) {
            let (worst, sum) = sum.get_or_insert_with(|| (*key, Traffic::default()));
            if traffic.behind > sum.behind {
                *worst = *key;
            }
            sum.add(traffic);
        }
        Self { vhosts: sum.into_iter().collect(), reactors: self.reactors.clone(), is_added_up: true, ..*self }
    }

    /// Adds another node's part of the same time.
    pub fn add_node(&mut self, other: &Self) {
        let mut vhosts = BTreeMap::from_iter(std::mem::take(&mut self.vhosts));
        other.vhosts.iter().for_each(|(key, traffic)| vhosts.entry(*key).or_default().add(traffic));
        (self.vhosts, self.load) = (vhosts.into_iter().collect(), self.load.join(other.load));
    }

    /// Joins one or more samples that follow each other. Rates are their means, and all else the highest.
    pub fn over_time(parts: &[&Self]) -> Self {
        let length: f32 = parts.iter().map(|part| (part.end - part.start).as_secs_f32()).sum();
        let is_added_up = parts.iter().any(|part| part.is_added_up);
        // Sums go under one key, whichever vhost had the worst queue.
        let mut joined = BTreeMap::<Option<VhostKey>, (VhostKey, Traffic)>::new();
        for part in parts {
            let share = (part.end - part.start).as_secs_f32() / length.max(f32::MIN_POSITIVE);
            let sum = is_added_up.then(|| part.narrowed(None));
            for (key, traffic) in &sum.as_ref().unwrap_or(part).vhosts {
                let entry = joined.entry((!is_added_up).then_some(*key));
                let (worst, own) = entry.or_insert_with(|| (*key, Traffic::default()));
                if traffic.behind > own.behind {
                    *worst = *key;
                }
                own.join(traffic, share, Ord::max);
            }
        }
        Self {
            start: parts[0].start,
            end: parts[parts.len() - 1].end,
            load: parts.iter().fold(Load::default(), |load, part| load.join(part.load)),
            reactors: Box::default(),
            vhosts: joined.into_values().collect(),
            is_added_up,
        }
    }

    /// Writes what its messages did. It must have been added up.
    pub fn write_traffic(&self, vhost_name: impl Fn(VhostKey) -> Option<String>, out: &mut Fields<'_>) {
        let total = self.total();
        out.put("length", micros(self.end - self.start).round());
        DEPTHS.iter().zip(total.depths).for_each(|(name, depth)| _ = out.put(name, depth));
        out.nest("rates", |out| {
            RATES.iter().zip(total.rates).for_each(|((name, _), rate)| _ = out.put(name, rounded(rate, 10.0)));
        });
        MESSAGE_TIMES.iter().zip(total.times).for_each(|(name, times)| _ = out.with(name, || times.summary()));
        match total.worst_queue.zip(self.vhosts.first()) {
            Some((name, (vhost, _))) => out.nest("worst_queue", |out| {
                out.put("vhost", vhost_name(*vhost)).put("name", name.0);
                out.put("behind", (f64::from(total.behind) * 1e6).round());
            }),
            None => out.put("worst_queue", ()),
        };
    }

    pub fn write_reactors(&self, out: &mut Fields<'_>) {
        self.load.write(out);
        out.with("reactors", || Vec::from_iter(self.reactors.iter().map(|load| Fields::all(|out| load.write(out)))));
    }
}
