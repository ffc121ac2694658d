//! How long messages wait for a consumer, for an acknowledgement and for a confirm.
//!
//! A queue counts its own times in a [`Recorder`]. Each second the control thread has the queues that were active add
//! theirs to the reactor's [`MessageTimes`], so a message is counted only once on its way.

use std::mem;
use std::ops::AddAssign;
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::ids::VhostKey;
use crate::time::Time;

/// A queue's recent times are those of the present period and of the one before.
const PERIOD: Duration = Duration::from_secs(15);
/// Times are counted in units of 2 to this power, in nanoseconds.
const UNIT_BITS: u32 = 6;
/// About 52 days.
const NANOS_MAX: u64 = (1 << 52) - 1;
const BUCKETS: usize = Bucket::of(NANOS_MAX).0 as usize + 1;
/// A queue that records this many times between two collections gets room for [`BUCKETS_OF_BUSY`] at once.
const BUSY_COUNT: u32 = 512;
const BUCKETS_OF_BUSY: usize = 256;

/// The times that share their five highest bits, and so differ by 6 % at most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Bucket(u16);

impl Bucket {
    #[inline]
    pub const fn of(nanos: u64) -> Self {
        let units = if nanos < NANOS_MAX { nanos } else { NANOS_MAX } >> UNIT_BITS;
        let shift = (units | 31).ilog2() - 4;
        Self((shift * 16) as u16 + (units >> shift) as u16)
    }

    fn start_of(index: usize) -> u64 {
        let shift = (index / 16).saturating_sub(1);
        ((index - shift * 16) as u64) << (shift as u32 + UNIT_BITS)
    }

    /// In nanoseconds. A bucket that a peer has sent may be any number.
    pub fn lowest(self) -> u64 {
        Self::start_of(usize::from(self.0).min(BUCKETS))
    }

    pub fn highest(self) -> u64 {
        Self::start_of(usize::from(self.0).min(BUCKETS) + 1) - 1
    }
}

/// How many times fell into each bucket, shortest first. It takes room only for the buckets in use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TimeCounts(Vec<(Bucket, u64)>);

impl TimeCounts {
    pub fn add(&mut self, bucket: Bucket, count: u64) {
        match self.0.binary_search_by_key(&bucket, |(bucket, _)| *bucket) {
            Ok(index) => self.0[index].1 += count,
            Err(index) if count > 0 => self.0.insert(index, (bucket, count)),
            Err(_) => {}
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Bucket, u64)> {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.iter().map(|(_, count)| count).sum()
    }

    /// The bucket that this share of the times is in or below. It is the lowest if there are none.
    pub fn at_quantile(&self, share: f64) -> Bucket {
        let (rank, mut seen) = ((share * self.count() as f64).ceil() as u64, 0);
        let reaches = |(_, count): &(Bucket, u64)| {
            seen += count;
            seen >= rank
        };
        self.iter().find(reaches).or(self.0.last().copied()).unwrap_or_default().0
    }

    /// What has been added to an earlier copy.
    pub fn since(&self, earlier: &Self) -> Self {
        let before = |bucket| earlier.0.binary_search_by_key(&bucket, |it| it.0).map_or(0, |at| earlier.0[at].1);
        self.iter().map(|(bucket, count)| (bucket, count.saturating_sub(before(bucket)))).collect()
    }
}

impl FromIterator<(Bucket, u64)> for TimeCounts {
    fn from_iter<T: IntoIterator<Item = (Bucket, u64)>>(counts: T) -> Self {
        let mut all = Self::default();
        for (bucket, count) in counts {
            match all.0.last() {
                Some((last, _)) if *last < bucket && count > 0 => all.0.push((bucket, count)),
                _ => all.add(bucket, count),
            }
        }
        all
    }
}

impl AddAssign<&Self> for TimeCounts {
    fn add_assign(&mut self, other: &Self) {
        other.iter().for_each(|(bucket, count)| self.add(bucket, count));
    }
}

fn period_at(time: Time) -> u32 {
    (time.0 / PERIOD.as_nanos() as u64) as u32
}

/// How far back a queue's recent times reach.
pub fn window_at(now: Time) -> Duration {
    PERIOD + Duration::from_nanos(now.0 % PERIOD.as_nanos() as u64)
}

/// One bucket of a [`Recorder`]. A time is `fresh` until it is collected, and only then counts in the others.
#[derive(Clone, Copy, Default)]
struct Counted {
    bucket: Bucket,
    fresh: u32,
    this_period: u32,
    last_period: u32,
    total: u64,
}

/// A copy of what a [`Recorder`] has.
#[derive(Debug, Default)]
pub struct Recorded {
    /// Those within [`window_at`].
    pub recent: TimeCounts,
    /// All since it was made.
    pub total: TimeCounts,
}

/// Records one of a queue's times. All of one turn's times tend to be equal, so they are counted before their bucket
/// is looked for.
pub struct Recorder {
    nanos: u64,
    repeats: u64,
    /// The period of the last collection.
    period: u32,
    /// How many times have gone into the buckets since then.
    fresh: u32,
    /// Shortest first.
    buckets: Vec<Counted>,
}

impl Default for Recorder {
    fn default() -> Self {
        // No time is equal to this, so the first takes the memory that a collection will need.
        Self { nanos: u64::MAX, repeats: 0, period: 0, fresh: 0, buckets: Vec::new() }
    }
}

impl Recorder {
    #[inline]
    pub fn record(&mut self, time: Duration, count: u64) {
        let nanos = time.as_nanos() as u64;
        if nanos != self.nanos {
            self.change_to(nanos);
        }
        self.repeats += count;
    }

    /// It makes room ahead of need, so that a busy queue's messages allocate nothing.
    #[inline(never)]
    fn change_to(&mut self, nanos: u64) {
        self.flush();
        self.nanos = nanos;
        let room = if self.fresh < BUSY_COUNT { 1 } else { BUCKETS_OF_BUSY };
        if self.buckets.capacity() < room {
            self.buckets.reserve_exact(room - self.buckets.len());
        }
    }

    #[inline]
    fn flush(&mut self) {
        let (bucket, repeats) = (Bucket::of(self.nanos), mem::take(&mut self.repeats).try_into().unwrap_or(u32::MAX));
        self.fresh = self.fresh.saturating_add(repeats);
        match self.buckets.binary_search_by_key(&bucket, |it| it.bucket) {
            Ok(index) => self.buckets[index].fresh = self.buckets[index].fresh.saturating_add(repeats),
            Err(index) if repeats > 0 => {
                self.buckets.insert(index, Counted { bucket, fresh: repeats, ..Counted::default() });
            }
            Err(_) => {}
        }
    }

    #[inline]
    pub fn holds_memory(&self) -> bool {
        self.buckets.capacity() > 0
    }

    /// How many buckets a collection or a copy looks at.
    pub fn buckets(&self) -> usize {
        self.buckets.len()
    }

    /// A bucket's counts for the period of `now`, and for the one before.
    fn periods(&self, counted: &Counted, now: Time) -> (u32, u32) {
        match period_at(now).saturating_sub(self.period) {
            0 => (counted.this_period, counted.last_period),
            1 => (0, counted.this_period),
            _ => (0, 0),
        }
    }

    /// Gives `take` the times that were recorded since the last call. They count as having been recorded now.
    pub fn collect(&mut self, now: Time, mut take: impl FnMut(Bucket, u64)) {
        self.flush();
        for index in 0..self.buckets.len() {
            let old @ Counted { bucket, fresh, total, .. } = self.buckets[index];
            let (this_period, last_period) = self.periods(&old, now);
            let (this_period, total) = (this_period.saturating_add(fresh), total + u64::from(fresh));
            self.buckets[index] = Counted { bucket, fresh: 0, this_period, last_period, total };
            if fresh > 0 {
                take(bucket, fresh.into());
            }
        }
        (self.period, self.fresh) = (period_at(now), 0);
    }

    pub fn snapshot(&self, now: Time) -> Recorded {
        let with_fresh = |collected: &dyn Fn(&Counted) -> u64| -> TimeCounts {
            let counts = self.buckets.iter().map(|it| (it.bucket, collected(it) + u64::from(it.fresh)));
            counts.chain([(Bucket::of(self.nanos), self.repeats)]).collect()
        };
        let recent = |counted: &Counted| {
            let (this_period, last_period) = self.periods(counted, now);
            u64::from(this_period) + u64::from(last_period)
        };
        Recorded { recent: with_fresh(&recent), total: with_fresh(&|counted| counted.total) }
    }
}

/// What a message waits for. It is also the index of that time in an array of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Consumer,
    Ack,
    Confirm,
}

pub const STAGES: usize = Stage::Confirm as usize + 1;

pub type TimesByVhost = HashMap<(VhostKey, Stage, Bucket), u64>;

/// It has room for some busy vhosts, so that their messages allocate nothing.
pub fn times_by_vhost() -> TimesByVhost {
    HashMap::with_capacity_and_hasher(768, Default::default())
}

/// The times of all of a reactor's messages.
pub struct MessageTimes {
    /// Since the start, by stage and bucket.
    totals: Box<[[u64; BUCKETS]; STAGES]>,
    /// The control thread swaps this for an empty one each second.
    pub latest: TimesByVhost,
}

impl Default for MessageTimes {
    fn default() -> Self {
        Self { totals: Box::new([[0; BUCKETS]; STAGES]), latest: times_by_vhost() }
    }
}

impl MessageTimes {
    /// There is no vhost if the queue has been deleted.
    pub fn add(&mut self, vhost: Option<VhostKey>, stage: Stage, bucket: Bucket, count: u64) {
        self.totals[stage as usize][usize::from(bucket.0)] += count;
        if let Some(vhost) = vhost {
            *self.latest.entry((vhost, stage, bucket)).or_default() += count;
        }
    }

    pub fn totals(&self) -> [TimeCounts; STAGES] {
        let used = |counts: &[u64; BUCKETS]| {
            TimeCounts((0..).map(Bucket).zip(counts.iter().copied()).filter(|(_, count)| *count > 0).collect())
        };
        self.totals.each_ref().map(used)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(number: u64) -> Time {
        Time(number * 1_000_000_000)
    }

    #[test]
    fn a_bucket_holds_its_time_and_is_narrow() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let nanos = rng.u64(..=NANOS_MAX) >> rng.u8(..52);
            let bucket = Bucket::of(nanos);
            assert!((bucket.lowest()..=bucket.highest()).contains(&nanos));
            assert!(bucket.highest() - bucket.lowest() <= (nanos / 16).max(63));
        }
        assert_eq!(Bucket::of(u64::MAX).highest(), NANOS_MAX);
        assert!(Bucket(u16::MAX).highest() > NANOS_MAX);
    }

    #[test]
    fn good_times_in_the_past_do_not_hide_bad_ones_now() {
        let (mut recorder, mut collected) = (Recorder::default(), 0);
        for now in 0..84 {
            let (wait, count) = if now < 30 { (0, 2000) } else { (now - 29, 1) };
            recorder.record(Duration::from_secs(wait), count);
            recorder.collect(second(now), |_, count| collected += count);
        }
        let Recorded { recent, total } = recorder.snapshot(second(84));
        assert_eq!((total.count(), collected), (60_054, 60_054));
        assert_eq!(recent.count(), window_at(second(84)).as_secs());
        assert_eq!(recent.at_quantile(0.99), Bucket::of(second(54).0));
        assert_eq!(total.at_quantile(0.99), Bucket::of(0));
    }

    #[test]
    fn a_time_is_recent_at_once_and_for_one_to_two_periods() {
        let mut recorder = Recorder::default();
        recorder.record(Duration::from_millis(5), 3);
        assert_eq!(recorder.snapshot(second(100)).recent.count(), 3);
        recorder.collect(second(100), |_, _| {});
        assert_eq!([100, 119, 120, 999].map(|now| recorder.snapshot(second(now)).recent.count()), [3, 3, 0, 0]);
        assert_eq!(recorder.snapshot(second(999)).total.count(), 3);
    }
}
