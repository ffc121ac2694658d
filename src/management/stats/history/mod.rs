//! What the broker did in each second of the last hour, and in each minute of the last day.
//!
//! - [`sample`] is the figures of one stretch of time, and how they add up.
//! - [`collector`] makes a sample each second, from what the reactors report.
//!
//! In a cluster each node adds the latest samples of the others to its own, so it keeps what a node did before that went
//! down.

pub mod collector;
pub mod sample;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use self::sample::Sample;
use crate::ids::VhostKey;
use crate::time::Time;

/// A minute more than an hour, since the oldest seconds give way to their whole minute.
const SECONDS_SPAN: Duration = Duration::from_mins(61);
const MINUTES_SPAN: Duration = Duration::from_hours(24);
/// How many entries of single vhosts the seconds keep, and the minutes. Each takes about 110 bytes.
const ENTRIES_MAX: [usize; 2] = [24_000, 12_000];
/// So many of the newest samples keep their vhosts apart, however many those are.
const ALWAYS_BY_VHOST: usize = 120;
/// So many of the newest seconds have the figures of each reactor.
const BY_REACTOR: usize = 600;
/// For how long peers can fetch a sample. After that it is final.
const OFFERED_FOR: Duration = Duration::from_secs(30);
/// By this time after its end, a sample has been recorded.
const RECORDED_WITHIN: Duration = Duration::from_millis(100);
/// If none of a peer's samples ends within one of this node's, one that is this much older stands in.
const STANDS_IN_FOR: Duration = Duration::from_secs(1);

/// Samples of one length, oldest first.
#[derive(Default)]
struct Series {
    samples: VecDeque<Sample>,
    /// How many at the front have had their vhosts added up.
    added_up: usize,
    /// How many entries of vhosts the others have.
    entries: usize,
}

impl Series {
    fn push(&mut self, sample: Sample, span: Duration, entries_max: usize) {
        while let Some(old) = self.samples.pop_front_if(|old| sample.end - old.end > span) {
            match self.added_up {
                0 => self.entries -= old.vhosts.len(),
                _ => self.added_up -= 1,
            }
        }
        self.entries += sample.vhosts.len();
        self.samples.push_back(sample);
        while self.entries > entries_max && self.samples.len() - self.added_up > ALWAYS_BY_VHOST {
            let oldest = &mut self.samples[self.added_up];
            self.entries -= oldest.vhosts.len();
            *oldest = oldest.narrowed(None);
            self.added_up += 1;
        }
    }

    /// The index of the first sample that ends after a time.
    fn first_after(&self, time: Time) -> usize {
        self.samples.partition_point(|sample| sample.end <= time)
    }
}

#[derive(Default)]
pub struct History {
    seconds: Series,
    minutes: Series,
    /// The latest seconds with only this node's own part.
    own: VecDeque<Sample>,
    /// For each peer, the end of the last second that has its part.
    merged_until: BTreeMap<Arc<str>, Time>,
}

impl History {
    /// `minute_of` numbers the minutes of the wall clock.
    pub fn record(&mut self, sample: Sample, minute_of: impl Fn(Time) -> u64) {
        let now = sample.end;
        while self.own.pop_front_if(|old| now - old.end > OFFERED_FOR).is_some() {}
        self.own.push_back(Sample { reactors: Box::default(), ..sample.clone() });
        self.seconds.push(sample, SECONDS_SPAN, ENTRIES_MAX[0]);
        if let Some(index) = self.seconds.samples.len().checked_sub(BY_REACTOR + 1) {
            self.seconds.samples[index].reactors = Box::default();
        }

        let from = self.seconds.first_after(self.minutes.samples.back().map_or(Time::EARLIEST, |last| last.end));
        let until = self.seconds.first_after(now.earlier_by(OFFERED_FOR)).max(from);
        let unused: Vec<_> = self.seconds.samples.range(from..until).collect();
        let minute = unused.chunk_by(|a, b| minute_of(a.end) == minute_of(b.end)).next();
        if let Some(minute) = minute.filter(|minute| minute.len() < unused.len()) {
            let minute = Sample::over_time(minute);
            self.minutes.push(minute, MINUTES_SPAN, ENTRIES_MAX[1]);
        }
    }

    /// This node's own part of the latest seconds, oldest first.
    pub fn own(&self) -> impl DoubleEndedIterator<Item = &Sample> {
        self.own.iter()
    }

    /// The end of the last second that peers who are asked now have their part of.
    pub fn complete_until(&self, now: Time) -> Time {
        let count = self.seconds.first_after(now.earlier_by(RECORDED_WITHIN));
        count.checked_sub(1).map_or(Time::EARLIEST, |last| self.seconds.samples[last].end)
    }

    /// How many seconds of a peer's samples to ask for.
    pub fn seconds_lacking(&self, peer: &str, now: Time) -> u64 {
        let merged_until = self.merged_until.get(peer).copied().unwrap_or_default();
        ((now - merged_until).min(OFFERED_FOR) + STANDS_IN_FOR).as_secs() + 1
    }

    /// Adds a peer's latest samples, oldest first, to the seconds up to `until` that lack its part.
    pub fn add_peer(&mut self, peer: Arc<str>, samples: &[Sample], until: Time) {
        let merged_until = self.merged_until.entry(peer).or_default();
        let from = self.seconds.first_after((*merged_until).max(until.earlier_by(OFFERED_FOR)));
        let end = self.seconds.first_after(until).max(from);
        *merged_until = until.max(*merged_until);
        for second in self.seconds.samples.range_mut(from..end).filter(|second| !second.is_added_up) {
            let ended = || samples.iter().filter(|it| it.end <= second.end);
            let mut within: Vec<_> = ended().filter(|it| it.end > second.start).collect();
            if within.is_empty() {
                within.extend(ended().next_back().filter(|last| second.start - last.end < STANDS_IN_FOR));
            }
            if !within.is_empty() {
                let before = second.vhosts.len();
                second.add_node(&Sample::over_time(&within));
                self.seconds.entries += second.vhosts.len() - before;
            }
        }
    }

    /// The samples that `is_wanted` chooses, oldest first, each added up over some vhosts or over all. Minutes stand in
    /// where there are no seconds.
    pub fn select(&self, vhosts: Option<&BTreeSet<VhostKey>>, is_wanted: impl Fn(&Sample) -> bool) -> Vec<Sample> {
        let is_usable = |sample: &&Sample| vhosts.is_none() || !sample.is_added_up;
        let seconds = || self.seconds.samples.iter().filter(is_usable);
        let first = seconds().next().map_or(Time::NEVER, |first| first.start);
        let minutes = || self.minutes.samples.iter().filter(is_usable).filter(|minute| minute.start < first);
        let covered = minutes().next_back().map_or(Time::EARLIEST, |last| last.end);
        let all = minutes().chain(seconds().filter(|second| second.end > covered));
        all.filter(|sample| is_wanted(sample)).map(|sample| sample.narrowed(vhosts)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::sample::{Load, Traffic};
    use super::*;
    use crate::ids::test_key;

    const SECOND: u64 = 1_000_000_000;

    fn sample(second: u64, vhosts: usize, publishes: f32) -> Sample {
        let traffic = Traffic { depths: [1, 0, 0], rates: [publishes, 0.0, 0.0, 0.0, 0.0, 0.0], ..Traffic::default() };
        Sample {
            start: Time(second * SECOND),
            end: Time((second + 1) * SECOND),
            reactors: [Load::default(); 4].into(),
            vhosts: (0..vhosts).map(|index| (test_key(index), traffic.clone())).collect(),
            ..Sample::default()
        }
    }

    fn record(history: &mut History, sample: Sample) {
        history.record(sample, |time| time.0 / SECOND / 60);
    }

    #[test]
    fn a_day_is_kept_without_gaps_and_in_a_few_mebibytes() {
        let (mut history, end) = (History::default(), 25 * 3600);
        (0..end).for_each(|second| record(&mut history, sample(second, 10, 2.0)));

        let all = history.select(None, |_| true);
        assert!(all.windows(2).all(|pair| pair[0].end == pair[1].start));
        assert!((24 * 3600..24 * 3600 + 240).contains(&(Time(end * SECOND) - all[0].start).as_secs()));
        assert!(all.iter().rev().take(3600).all(|it| it.end - it.start == Duration::from_secs(1)));
        assert!(all.iter().all(|it| (it.total().depths[0], it.total().rates[0].round()) == (10, 20.0)));

        let one = history.select(Some(&[test_key(3)].into()), |_| true);
        assert!(one.windows(2).all(|pair| pair[0].end == pair[1].start) && one.len() > 3000);
        assert!(one.iter().all(|it| it.total().depths[0] == 1));

        let bytes = |it: &Sample| size_of::<Sample>() + size_of_val(&*it.reactors) + size_of_val(&*it.vhosts);
        let kept = history.seconds.samples.iter().chain(&history.minutes.samples);
        assert!(kept.map(bytes).sum::<usize>() < 6 << 20);
    }

    #[test]
    fn a_peers_part_is_added_once_however_often_it_is_fetched() {
        let mut history = History::default();
        (0..10).for_each(|second| record(&mut history, sample(second, 1, 2.0)));
        let later =
            |it: Sample| Sample { start: Time(it.start.0 + SECOND / 3), end: Time(it.end.0 + SECOND / 3), ..it };
        let of_peer: Vec<_> = (2..7).map(|second| later(sample(second, 2, 5.0))).collect();
        for until in [5, 5, 4, 10, 10] {
            history.add_peer("b".into(), &of_peer, Time(until * SECOND));
        }
        let rates: Vec<_> = history.select(None, |_| true).iter().map(|it| it.total().rates[0]).collect();
        assert_eq!(rates, [2.0, 2.0, 2.0, 12.0, 12.0, 12.0, 12.0, 12.0, 12.0, 2.0]);
        assert!(history.own().all(|it| it.total().rates[0] == 2.0));
    }
}
