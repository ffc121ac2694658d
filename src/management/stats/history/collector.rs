//! Makes a [`Sample`] each second. It hears only of the queues that have changed, and remembers those that hold
//! messages, so idle ones cost no time and empty ones no memory.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Duration;

use foldhash::HashMap;

use super::sample::{Load, Percentiles, RATES, REACTOR_TIMES, Sample, Traffic};
use crate::catalog::Catalog;
use crate::context::times::{Bucket, STAGES, TimeCounts};
use crate::ids::{QueueKey, VhostKey};
use crate::management::peers::question::ExactName;
use crate::shard::report::{self, ReactorReading};
use crate::time::Time;

type Events = [u64; RATES.len()];

struct QueueState {
    vhost: VhostKey,
    depths: [u64; 3],
    behind_since: Time,
}

#[derive(Default)]
struct VhostState {
    depths: [u64; 3],
    /// Its queues that are behind, worst first.
    behind: BTreeSet<(Time, QueueKey)>,
    /// These two are since the last sample.
    events: Events,
    times: [TimeCounts; STAGES],
}

/// A reactor's figures since the start, as they were at the last sample.
#[derive(Default)]
struct ReactorState {
    busy: Duration,
    times: [TimeCounts; REACTOR_TIMES.len()],
}

#[derive(Default)]
pub struct Collector {
    /// When the last sample ended. The first readings only give the counts to start from.
    last_end: Option<Time>,
    queues: HashMap<QueueKey, QueueState>,
    vhosts: BTreeMap<VhostKey, VhostState>,
    /// What each reactor had counted for each vhost.
    events: HashMap<(VhostKey, u16), Events>,
    reactors: BTreeMap<u16, ReactorState>,
    /// Of the reactors that have been read for the next sample.
    loads: Vec<Load>,
    /// The version of the catalog when deleted objects were last looked for.
    catalog_version: u64,
}

impl Collector {
    pub fn record(&mut self, reactor: u16, sample: &report::Sample, catalog: &Catalog) {
        match *sample {
            report::Sample::Vhost(key, stats) if catalog.vhost(key).is_some() => {
                let events = RATES.map(|(_, events)| events.iter().map(|event| stats[*event]).sum::<u64>());
                let before = self.events.insert((key, reactor), events).unwrap_or_default();
                if before != events {
                    let sums = self.vhosts.entry(key).or_default().events.iter_mut();
                    sums.enumerate().for_each(|(index, sum)| *sum += events[index].saturating_sub(before[index]));
                }
            }
            report::Sample::Queue { key, ready, unacked, delayed, lag, .. } => {
                self.forget_queue(key);
                let (depths, behind_since) = ([ready, unacked, delayed], lag.since());
                // The queue that holds a delayed exchange's messages is not shown, and adds nothing to its vhost.
                let record = catalog.queues.get(key).filter(|record| record.delayed_exchange.is_none());
                if let Some(record) = record.filter(|_| depths != [0; 3] || behind_since != Time::NEVER) {
                    let vhost = self.vhosts.entry(record.vhost).or_default();
                    vhost.depths.iter_mut().zip(depths).for_each(|(sum, depth)| *sum += depth);
                    vhost.behind.extend((behind_since != Time::NEVER).then_some((behind_since, key)));
                    self.queues.insert(key, QueueState { vhost: record.vhost, depths, behind_since });
                }
            }
            _ => {}
        }
    }

    fn forget_queue(&mut self, key: QueueKey) {
        let Some(queue) = self.queues.remove(&key) else { return };
        let vhost = self.vhosts.get_mut(&queue.vhost).expect("it stays while it has queues here");
        vhost.depths.iter_mut().zip(queue.depths).for_each(|(sum, depth)| *sum -= depth);
        vhost.behind.remove(&(queue.behind_since, key));
    }

    /// Each reactor must be read once for each sample, in their order. `end` is that of the sample.
    pub fn record_reactor(&mut self, reactor: u16, reading: &mut ReactorReading, end: Time) {
        for ((vhost, stage, bucket), count) in reading.message_times.drain() {
            self.vhosts.entry(vhost).or_default().times[stage as usize].add(bucket, count);
        }
        let (state, length) = (self.reactors.entry(reactor).or_default(), end - self.last_end.unwrap_or_default());
        let busy = reading.busy.saturating_sub(mem::replace(&mut state.busy, reading.busy));
        let times = std::array::from_fn(|index| {
            let (before, histogram) = (&mut state.times[index], &reading.histograms[index]);
            if histogram.len() == before.count() {
                return Percentiles::default();
            }
            let recorded =
                histogram.iter_recorded().map(|it| (Bucket::of(it.value_iterated_to()), it.count_at_value()));
            let earlier = mem::replace(before, recorded.collect());
            Percentiles::of(&before.since(&earlier))
        });
        reading.histograms.iter_mut().for_each(|histogram| histogram.reset());
        self.loads.push(Load { busy: busy.div_duration_f32(length).min(1.0), times });
    }

    fn forget_deleted(&mut self, catalog: &Catalog) {
        if mem::replace(&mut self.catalog_version, catalog.version) != catalog.version {
            let deleted: Vec<_> =
                self.queues.keys().copied().filter(|key| catalog.queues.get(*key).is_none()).collect();
            deleted.into_iter().for_each(|key| self.forget_queue(key));
            self.events.retain(|(vhost, _), _| catalog.vhost(*vhost).is_some());
        }
        self.queues.shrink_to(2 * self.queues.len());
    }

    /// Returns the sample that ends at this time.
    pub fn finish(&mut self, end: Time, catalog: &Catalog) -> Option<Sample> {
        self.forget_deleted(catalog);
        let start = self.last_end.replace(end);
        let seconds = (end - start.unwrap_or_default()).as_secs_f32().max(f32::MIN_POSITIVE);
        let traffic = |vhost: &mut VhostState| {
            let worst = vhost.behind.first().filter(|(since, _)| *since < end);
            let worst = worst.and_then(|(since, key)| Some((&catalog.queues.get(*key)?.definition.name, end - *since)));
            Traffic {
                depths: vhost.depths.map(|depth| depth.try_into().unwrap_or(u32::MAX)),
                rates: mem::take(&mut vhost.events).map(|count| count as f32 / seconds),
                times: mem::take(&mut vhost.times).each_ref().map(Percentiles::of),
                worst_queue: worst.map(|(name, _)| ExactName(name.clone())),
                behind: worst.map_or(0.0, |(_, behind)| behind.as_secs_f32()),
            }
        };
        let vhosts = self.vhosts.iter_mut().map(|(key, vhost)| (*key, traffic(vhost)));
        let vhosts = vhosts.filter(|(_, traffic)| *traffic != Traffic::default()).collect();
        self.vhosts.retain(|_, vhost| vhost.depths != [0; 3] || !vhost.behind.is_empty());
        let reactors: Box<[_]> = mem::take(&mut self.loads).into();
        let load = reactors.iter().copied().fold(Load::default(), Load::join);
        Some(Sample { start: start?, end, load, reactors, vhosts, is_added_up: false })
    }
}
