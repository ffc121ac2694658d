//! Compares each reading of the reactors' counters with the one before, to find the changes that rates are made of.
//! One reading of all reactors is a round. The control thread's `tasks` fetch the samples, and this only does the sums.
//!
//! A round costs in proportion to the traffic: an idle queue is not looked at, and one that has never had a message
//! takes no memory here.

use std::mem;

use foldhash::HashMap;

use super::churn::CHURN;
use super::counts;
use super::counts::DEPTHS;
use super::rates::{Interval, Subject};
use crate::catalog::Catalog;
use crate::context::meters::BacklogTime;
use crate::ids::{QueueKey, VhostKey};
use crate::shard::report::Sample;
use crate::time::Time;

/// Nothing tells the sampler that a connection or a channel has closed. So one round in this many is a full round, which
/// samples the idle ones too, and those that do not show up are forgotten.
const FULL_ROUND_EVERY: u64 = 30;

/// Counters as they were last sampled, without the zeros at the end.
type Counts = Box<[u64]>;

fn trim(counts: &[u64]) -> &[u64] {
    &counts[..counts.iter().rposition(|count| *count > 0).map_or(0, |last| last + 1)]
}

/// The part of a queue's counts that also makes up its vhost's.
fn depths(counts: &[u64]) -> &[u64] {
    &counts[..counts.len().min(DEPTHS.len())]
}

#[derive(Default)]
struct QueueReading {
    counts: Counts,
    backlog: BacklogTime,
}

#[derive(Default)]
pub struct Sampler {
    round: u64,
    /// What the present round has found so far.
    interval: Interval,
    queues: HashMap<QueueKey, (VhostKey, QueueReading)>,
    /// The subjects of which every reactor counts its own part, by reactor.
    parts: HashMap<(Subject, u16), Counts>,
    /// Connections, channels and consumers, each with the round that last saw it.
    clients: HashMap<Subject, (Counts, u64)>,
    /// Whether a vhost has had traffic in this round. If none has, no exchange has.
    has_traffic: bool,
    /// The version of the catalog when deleted objects were last looked for.
    catalog_version: u64,
}

impl Sampler {
    pub fn record(&mut self, reactor: u16, sample: Sample, catalog: &Catalog) {
        match sample {
            Sample::Reactor { churn, busy } => {
                self.record_part(Subject::Churn, reactor, &CHURN.map(|(.., count)| count(&churn)));
                self.record_part(Subject::Reactor(reactor), reactor, &[busy.as_nanos() as u64]);
            }
            Sample::Vhost(key, stats) if catalog.vhost(key).is_some() => {
                let counts = counts::counts(Default::default(), &stats);
                self.has_traffic |= self.record_part(Subject::Vhost(key), reactor, &counts);
            }
            Sample::Exchange(key, counts) if catalog.exchange(key).is_some() => {
                self.record_part(Subject::Exchange(key), reactor, &counts);
            }
            // It was deleted while the sample was on its way.
            Sample::Vhost(..) | Sample::Exchange(..) => {}
            Sample::Queue { key, stats, ready, unacked, delayed, backlog, .. } => {
                // The queue that holds a delayed exchange's messages is not shown, and adds nothing to its vhost.
                if let Some(record) = catalog.queues.get(key).filter(|record| record.delayed_exchange.is_none()) {
                    let counts = counts::counts([ready + unacked + delayed, ready, unacked], &stats);
                    self.record_queue(key, record.vhost, QueueReading { counts: trim(&counts).into(), backlog });
                }
            }
            Sample::Connection(id, bytes) => self.record_client(Subject::Connection(id), &bytes),
            Sample::Channel(id, stats) => {
                let counts = counts::counts(Default::default(), &stats);
                self.record_client(Subject::Channel(id.connection(), id.serial), &counts);
            }
            Sample::Consumer(channel, key, it) => {
                let subject = Subject::Consumer(channel.connection(), channel.serial, key);
                self.record_client(subject, &[it.delivered, it.acknowledged, it.held_micros]);
            }
        }
    }

    /// Returns whether the counts have changed.
    fn record_part(&mut self, subject: Subject, reactor: u16, counts: &[u64]) -> bool {
        let before = self.parts.insert((subject, reactor), trim(counts).into()).unwrap_or_default();
        self.interval.add(subject, &before, counts)
    }

    fn record_client(&mut self, subject: Subject, counts: &[u64]) {
        if !trim(counts).is_empty() {
            let (before, _) = self.clients.insert(subject, (trim(counts).into(), self.round)).unwrap_or_default();
            self.interval.add(subject, &before, counts);
        }
    }

    fn record_queue(&mut self, key: QueueKey, vhost: VhostKey, after: QueueReading) {
        let before = self.queues.remove(&key).map(|(_, reading)| reading).unwrap_or_default();
        // A replicated queue counts from zero each time that this node begins to lead it.
        let has_fallen = |(at, count): (usize, &u64)| after.counts.get(at).unwrap_or(&0) < count;
        let is_anew = before.counts.iter().enumerate().skip(DEPTHS.len()).any(has_fallen);
        let counts_before = if is_anew { depths(&before.counts) } else { &before.counts };
        self.interval.add(Subject::Queue(key), counts_before, &after.counts);
        self.interval.add(Subject::Vhost(vhost), depths(&before.counts), depths(&after.counts));
        if before.backlog != after.backlog {
            self.interval.backlogs.entry(key).or_insert([before.backlog; 2])[1] = after.backlog;
        }
        if !after.counts.is_empty() || after.backlog != BacklogTime::default() {
            self.queues.insert(key, (vhost, after));
        }
    }

    fn forget_deleted(&mut self, catalog: &Catalog) {
        if mem::replace(&mut self.catalog_version, catalog.version) == catalog.version {
            return;
        }
        for (_, (vhost, queue)) in self.queues.extract_if(|key, _| catalog.queues.get(*key).is_none()) {
            self.interval.add(Subject::Vhost(vhost), depths(&queue.counts), &[]);
        }
        self.parts.retain(|(subject, _), _| match *subject {
            Subject::Vhost(key) => catalog.vhost(key).is_some(),
            Subject::Exchange(key) => catalog.exchange(key).is_some(),
            _ => true,
        });
    }

    /// Called after a full round. One of those can miss a connection that is moving between reactors, so it takes two.
    fn forget_closed(&mut self) {
        self.clients.retain(|_, (_, seen)| self.round - *seen <= FULL_ROUND_EVERY);
        self.clients.shrink_to_fit();
        self.queues.shrink_to_fit();
        self.parts.shrink_to_fit();
    }

    /// Whether a vhost has had traffic since this was last asked. If none has, the exchanges need not be sampled.
    pub fn take_has_traffic(&mut self) -> bool {
        mem::take(&mut self.has_traffic)
    }

    fn is_full_round(&self) -> bool {
        self.round.is_multiple_of(FULL_ROUND_EVERY)
    }

    /// Starts a round, to which all that has been recorded since the last belongs. A connection is to be sampled in it
    /// if it has been active since the time that this returns.
    pub fn begin_round(&mut self, now: Time) -> Time {
        // Looking back over two intervals finds a connection that the last round missed while it was moving.
        let active_since = if self.is_full_round() { Time(0) } else { self.interval.start };
        (self.interval.start, self.interval.end) = (self.interval.end, now);
        active_since
    }

    /// Returns what changed since the round before. The first round returns nothing, since the messages that it finds
    /// were recovered from disk, and counting them as new would show a rate that never was.
    pub fn end_round(&mut self, catalog: &Catalog) -> Option<Interval> {
        self.forget_deleted(catalog);
        if self.is_full_round() {
            self.forget_closed();
        }
        let empty = Interval::new(self.interval.start, self.interval.end);
        let interval = mem::replace(&mut self.interval, empty);
        self.round += 1;
        (self.round > 1).then_some(interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{ConnectionId, test_key};

    #[test]
    fn an_unused_queue_takes_no_room_and_a_deleted_one_is_forgotten() {
        let (mut sampler, key) = (Sampler::default(), test_key(0));
        sampler.record_queue(key, test_key(0), QueueReading::default());
        assert!(sampler.queues.is_empty());

        sampler.record_queue(key, test_key(0), QueueReading { counts: [5, 5].into(), ..QueueReading::default() });
        sampler.record_part(Subject::Exchange(test_key(0)), 0, &[5, 5]);
        assert_eq!((sampler.queues.len(), sampler.parts.len()), (1, 1));
        let mut catalog = Catalog::default();
        catalog.version += 1;
        sampler.forget_deleted(&catalog);
        assert_eq!((sampler.queues.len(), sampler.parts.len()), (0, 0));
    }

    #[test]
    fn a_connection_is_forgotten_once_two_full_rounds_have_missed_it() {
        let mut sampler = Sampler::default();
        sampler.record_client(Subject::Connection(ConnectionId { accepting_reactor: 0, key: test_key(0) }), &[8, 8]);
        for remembered in [1, 0] {
            sampler.round += FULL_ROUND_EVERY;
            sampler.forget_closed();
            assert_eq!(sampler.clients.len(), remembered);
        }
    }
}
