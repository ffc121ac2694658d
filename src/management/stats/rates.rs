//! How much each counter changed in the last few seconds. The [sampler](super::sampler) writes this, and requests only
//! read it, so a rate does not depend on who asked for it before.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use crate::context::meters::BacklogTime;
use crate::ids::ConnectionId;
use crate::ids::{ConsumerKey, ExchangeKey, QueueKey, VhostKey};
use crate::management::http::fields::CountAndRate;
use crate::queue::Depth;
use crate::time::Time;

/// How many of the sampler's intervals a rate covers.
const INTERVALS: usize = 2;

/// What a set of counters belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Churn,
    Reactor(u16),
    Vhost(VhostKey),
    Exchange(ExchangeKey),
    Queue(QueueKey),
    Connection(ConnectionId),
    /// A channel goes by its serial, since its number can be used again.
    Channel(ConnectionId, u32),
    Consumer(ConnectionId, u32, ConsumerKey),
}

/// What changed between two rounds of sampling. An object that did not change takes no room.
#[derive(Default)]
pub struct Interval {
    pub start: Time,
    pub end: Time,
    changes: HashMap<Subject, Vec<i64>>,
    /// A queue has a backlog while it has ready messages. For each queue whose backlog began or ended, this is its
    /// total time with a backlog before the interval, and after it.
    pub backlogs: HashMap<QueueKey, [BacklogTime; 2]>,
}

impl Interval {
    pub fn new(start: Time, end: Time) -> Self {
        Self { start, end, ..Self::default() }
    }

    /// Adds the differences between two readings of a subject's counters, and returns whether there were any. A reading
    /// may leave out zeros at its end.
    pub fn add(&mut self, subject: Subject, before: &[u64], after: &[u64]) -> bool {
        let at = |counts: &[u64], index: usize| counts.get(index).copied().unwrap_or(0).cast_signed();
        let change = |index| at(after, index).wrapping_sub(at(before, index));
        let Some(last) = (0..before.len().max(after.len())).rfind(|index| change(*index) != 0) else { return false };
        let changes = self.changes.entry(subject).or_default();
        changes.resize(changes.len().max(last + 1), 0);
        changes.iter_mut().enumerate().for_each(|(index, sum)| *sum += change(index));
        true
    }
}

/// The last intervals, oldest first.
#[derive(Default)]
pub struct Rates(VecDeque<Interval>);

impl Rates {
    pub fn push(&mut self, interval: Interval) {
        if self.0.len() == INTERVALS {
            self.0.pop_front();
        }
        self.0.push_back(interval);
    }

    /// The start and the end of the time that rates cover. `None` until an interval has passed.
    fn window(&self) -> Option<(Time, Time)> {
        Some((self.0.front()?.start, self.0.back()?.end)).filter(|(start, end)| start < end)
    }

    /// Puts the rate beside each of a subject's present counts.
    pub fn with_rates<const N: usize>(&self, subject: Subject, counts: [u64; N]) -> [CountAndRate; N] {
        let mut results = counts.map(|count| CountAndRate { count, rate: 0.0 });
        let Some((start, end)) = self.window() else { return results };
        for changes in self.0.iter().filter_map(|interval| interval.changes.get(&subject)) {
            results.iter_mut().zip(changes).for_each(|(it, change)| it.rate += *change as f64);
        }
        results.map(|it| CountAndRate { rate: (it.rate / (end - start).as_secs_f64() * 100.0).round() / 100.0, ..it })
    }

    /// The share of the last few seconds in which a new message would have gone straight to one of a queue's consumers.
    pub fn consumer_capacity(&self, queue: QueueKey, now: &Depth) -> f64 {
        if now.consumers == 0 { 0.0 } else { self.share_without_backlog(queue, now.ready.count > 0) }
    }

    /// `has_backlog` is the queue's state now, which is the answer for a queue whose state has not changed.
    fn share_without_backlog(&self, queue: QueueKey, has_backlog: bool) -> f64 {
        let backlogs = || self.0.iter().filter_map(|interval| interval.backlogs.get(&queue));
        let (Some([before, _]), Some([_, after]), Some((start, end))) =
            (backlogs().next(), backlogs().next_back(), self.window())
        else {
            return if has_backlog { 0.0 } else { 1.0 };
        };
        let backlog = Duration::from_nanos(after.nanos_at(end).saturating_sub(before.nanos_at(start)));
        ((1.0 - backlog.div_duration_f64(end - start).min(1.0)) * 1000.0).round() / 1000.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(number: u64) -> Time {
        Time(number * 1_000_000_000)
    }

    #[test]
    fn a_rate_covers_the_last_two_intervals() {
        let mut rates = Rates::default();
        assert_eq!(rates.with_rates(Subject::Churn, [7])[0].rate, 0.0);
        let readings: [&[u64]; 6] = [&[], &[1000], &[3000], &[3000], &[3000], &[2000]];
        let seen = (0..).zip(readings.windows(2)).map(|(number, pair)| {
            let mut interval = Interval::new(second(2 * number), second(2 * number + 2));
            interval.add(Subject::Churn, pair[0], pair[1]);
            rates.push(interval);
            rates.with_rates(Subject::Churn, [0])[0].rate
        });
        assert_eq!(seen.collect::<Vec<_>>(), [500.0, 750.0, 500.0, 0.0, -250.0]);
    }

    #[test]
    fn a_backlog_counts_for_the_part_of_the_window_that_it_lasted() {
        let (mut rates, queue, mut backlog) = (Rates::default(), crate::ids::test_key(0), BacklogTime::default());
        backlog.update(true, second(1));
        let before = backlog;
        backlog.update(false, second(103));
        rates.push(Interval::new(second(100), second(102)));
        assert_eq!(rates.share_without_backlog(queue, true), 0.0);

        let mut interval = Interval::new(second(102), second(104));
        interval.backlogs.insert(queue, [before, backlog]);
        rates.push(interval);
        assert_eq!(rates.share_without_backlog(queue, false), 0.25);
        rates.push(Interval::new(second(104), second(106)));
        assert_eq!(rates.share_without_backlog(queue, false), 0.75);
        rates.push(Interval::new(second(106), second(108)));
        assert_eq!(rates.share_without_backlog(queue, false), 1.0);
    }
}
