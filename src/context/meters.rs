//! A reactor's counters and histograms, which are cheap enough to be always on. The HTTP API and the metrics add them up.

use std::collections::VecDeque;
use std::mem;
use std::ops::{AddAssign, Index};
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::collections::Key;
use crate::ids::{QueueKey, VhostKey};
use crate::time::Time;

/// The upper bounds of RabbitMQ's histogram of message sizes.
pub const SIZE_BOUNDS: [usize; 8] = [100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 50_000_000, 100_000_000];
/// How many histograms a reactor lends to its queues. Beyond that, a queue goes on with its list.
const LENT_MAX: usize = 8192;
/// A queue borrows a histogram once it has recorded this many times.
const LISTED_MAX: u64 = 512;
pub const LONG_TURNS_KEPT: usize = 64;

/// Something that happens to a message, and is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stat {
    Published,
    /// Published on a channel in confirm mode.
    PublishedToConfirm,
    Confirmed,
    /// Counted once for each queue reached.
    Routed,
    ReturnedUnroutable,
    DroppedUnroutable,
    Delivered,
    DeliveredNoAck,
    Got,
    GotNoAck,
    GotNothing,
    Redelivered,
    Acknowledged,
    DeadLettered,
    /// Its queue had taken its id within the de-duplication window, and dropped it.
    Deduplicated,
    /// There was no memory to record its id, so it was refused, or taken without that.
    IdWithoutRoom,
    /// It died, and no queue took it as a dead letter.
    Discarded,
}

/// How often each [`Stat`] has happened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MessageStats([u64; Stat::Discarded as usize + 1]);

impl MessageStats {
    #[inline]
    pub fn add(&mut self, stat: Stat, count: u64) {
        self.0[stat as usize] += count;
    }
}

impl Index<Stat> for MessageStats {
    type Output = u64;

    fn index(&self, stat: Stat) -> &u64 {
        &self.0[stat as usize]
    }
}

impl AddAssign for MessageStats {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own += other);
    }
}

/// A histogram of nanoseconds, up to about a day.
pub fn histogram(significant_digits: u8) -> Histogram<u64> {
    Histogram::new_with_bounds(64, 1 << 46, significant_digits).expect("the bounds are valid")
}

/// The histograms that queues borrow while they have traffic.
#[derive(Default)]
pub struct HistogramPool {
    #[expect(clippy::vec_box, reason = "they are lent boxed, and lending must not allocate")]
    free: Vec<Box<Histogram<u64>>>,
    lent: usize,
}

/// A time with only its five highest bits, which is as exact as a queue's histogram.
#[derive(Clone, Copy, PartialEq, Eq)]
struct RoundedTime {
    bits: u8,
    shift: u8,
}

impl RoundedTime {
    fn new(nanos: u64) -> Self {
        let shift = (nanos | 31).ilog2() - 4;
        Self { bits: (nanos >> shift) as u8, shift: shift as u8 }
    }

    fn nanos(self) -> u64 {
        u64::from(self.bits) << self.shift
    }
}

/// Records one of a queue's times. All of one turn's times tend to be equal, so they are counted before they go
/// into the histogram.
///
/// The first times go into a short list instead. A histogram takes 5 KB, and one that is allocated among the messages
/// of a backlog also keeps the memory around it from going back to the system.
#[derive(Default)]
pub struct Recorder {
    nanos: u64,
    repeats: u64,
    /// Each time with its count, shortest first.
    listed: Vec<(RoundedTime, u32)>,
    histogram: Option<Box<Histogram<u64>>>,
}

impl Recorder {
    #[inline]
    pub fn record(&mut self, time: Duration, count: u64, histograms: &mut HistogramPool) {
        let nanos = time.as_nanos() as u64;
        if nanos != self.nanos {
            self.flush(histograms);
            self.nanos = nanos;
        }
        self.repeats += count;
    }

    fn flush(&mut self, histograms: &mut HistogramPool) {
        match (mem::take(&mut self.repeats), &mut self.histogram) {
            (0, _) => {}
            (repeats, Some(histogram)) => histogram.saturating_record_n(self.nanos, repeats),
            (repeats, None) => self.list(repeats, histograms),
        }
    }

    #[cold]
    fn list(&mut self, repeats: u64, histograms: &mut HistogramPool) {
        let (time, repeats) = (RoundedTime::new(self.nanos), repeats.try_into().unwrap_or(u32::MAX));
        match self.listed.binary_search_by_key(&time.nanos(), |(time, _)| time.nanos()) {
            Ok(index) => self.listed[index].1 = self.listed[index].1.saturating_add(repeats),
            Err(index) => self.listed.insert(index, (time, repeats)),
        }
        let count = || self.listed.iter().map(|(_, count)| u64::from(*count)).sum::<u64>();
        if histograms.lent < LENT_MAX && count() >= LISTED_MAX {
            histograms.lent += 1;
            let mut lent = histograms.free.pop().unwrap_or_else(|| Box::new(histogram(1)));
            self.add_listed_to(&mut lent);
            (self.listed, self.histogram) = (Vec::new(), Some(lent));
        }
    }

    fn add_listed_to(&self, histogram: &mut Histogram<u64>) {
        self.listed.iter().for_each(|(time, count)| histogram.saturating_record_n(time.nanos(), (*count).into()));
    }

    /// Whether it has anything that [`Recorder::reset`] would free.
    #[inline]
    pub fn holds_memory(&self) -> bool {
        self.histogram.is_some() || !self.listed.is_empty()
    }

    /// Forgets all, and gives the histogram back.
    pub fn reset(&mut self, histograms: &mut HistogramPool) {
        (self.repeats, self.listed) = (0, Vec::new());
        if let Some(mut histogram) = self.histogram.take() {
            histograms.lent -= 1;
            if histograms.free.len() < 64 {
                histogram.reset();
                histograms.free.push(histogram);
            }
        }
    }

    /// Everything since the queue was last idle, if there has been anything.
    pub fn snapshot(&self) -> Option<Histogram<u64>> {
        let fresh = || (self.repeats > 0 || !self.listed.is_empty()).then(|| histogram(1));
        let mut snapshot = self.histogram.as_deref().cloned().or_else(fresh)?;
        self.add_listed_to(&mut snapshot);
        if self.repeats > 0 {
            snapshot.saturating_record_n(self.nanos, self.repeats);
        }
        Some(snapshot)
    }
}

/// For how long, in all, a queue has had ready messages. For the rest of the time its consumers were keeping up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BacklogTime {
    /// Of the backlogs that have ended.
    nanos: u64,
    /// When the present backlog began, or [`Time::NEVER`] if there is none.
    since: Time,
}

impl Default for BacklogTime {
    fn default() -> Self {
        Self { nanos: 0, since: Time::NEVER }
    }
}

impl BacklogTime {
    #[inline]
    pub fn update(&mut self, has_backlog: bool, now: Time) {
        if has_backlog == (self.since == Time::NEVER) {
            *self = Self { nanos: self.nanos_at(now), since: if has_backlog { now } else { Time::NEVER } };
        }
    }

    /// The total at a later time, if the queue stays as it is until then.
    pub fn nanos_at(self, time: Time) -> u64 {
        self.nanos + time.0.saturating_sub(self.since.0)
    }
}

/// A set of queues, as one bit for the index of each one's key. It stays small even if nothing ever empties it.
#[derive(Default)]
pub struct QueueSet(Vec<u64>);

impl QueueSet {
    pub fn insert(&mut self, queue: QueueKey) {
        let (word, bit) = (queue.index() / 64, queue.index() % 64);
        if self.0.len() <= word {
            self.0.resize(word + 1, 0);
        }
        self.0[word] |= 1 << bit;
    }

    /// Removes and returns the lowest index that is not below `from`.
    pub fn take_next(&mut self, from: usize) -> Option<usize> {
        let mut mask = u64::MAX << (from % 64);
        for (word, bits) in self.0.iter_mut().enumerate().skip(from / 64) {
            if *bits & mask != 0 {
                let bit = (*bits & mask).trailing_zeros();
                *bits &= !(1 << bit);
                return Some(word * 64 + bit as usize);
            }
            mask = u64::MAX;
        }
        None
    }
}

/// How often things have come and gone on this reactor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Churn {
    pub connections_opened: u64,
    pub connections_closed: u64,
    pub channels_opened: u64,
    pub channels_closed: u64,
    pub queues_declared: u64,
    pub queues_created: u64,
    pub queues_deleted: u64,
}

/// A turn that ran long.
#[derive(Clone, Copy, Debug)]
pub struct LongTurn {
    pub time: Time,
    pub length: Duration,
    /// How much of it the reactor spent computing. It was descheduled for the rest.
    pub cpu: Duration,
    /// What took the most of it.
    pub activity: &'static str,
}

pub struct Meters {
    /// By the index of the vhost's key.
    vhosts: Vec<MessageStats>,
    /// Of the vhosts that have been deleted.
    pub deleted_vhosts: MessageStats,
    pub churn: Churn,
    /// How many published bodies fell under each of [`SIZE_BOUNDS`] and no lower one, and how many under none.
    pub sizes: [u64; SIZE_BOUNDS.len() + 1],
    pub size_sum: u64,
    pub histograms: HistogramPool,
    /// The queues that have done anything since they were last sampled for their rates.
    pub changed_queues: QueueSet,

    /// The reactor fills in the rest.
    pub turns: Histogram<u64>,
    /// From waking with input to having written what came of it.
    pub socket_to_socket: Histogram<u64>,
    pub syncs: Histogram<u64>,
    pub busy: Duration,
    /// Oldest first.
    pub long_turns: VecDeque<LongTurn>,
}

impl Default for Meters {
    fn default() -> Self {
        Self {
            vhosts: Vec::new(),
            deleted_vhosts: MessageStats::default(),
            churn: Churn::default(),
            sizes: Default::default(),
            size_sum: 0,
            histograms: HistogramPool::default(),
            changed_queues: QueueSet::default(),
            turns: histogram(2),
            socket_to_socket: histogram(2),
            syncs: histogram(2),
            busy: Duration::ZERO,
            long_turns: VecDeque::with_capacity(LONG_TURNS_KEPT),
        }
    }
}

impl Meters {
    /// Makes room for the counts of the vhosts whose keys have an index below `index_limit`.
    pub fn on_vhost_added(&mut self, index_limit: usize) {
        self.vhosts.resize(index_limit, MessageStats::default());
    }

    /// The broker's totals must not fall, and the next vhost with that index must start from zero.
    pub fn on_vhost_deleted(&mut self, vhost: VhostKey) {
        self.deleted_vhosts += std::mem::take(&mut self.vhosts[vhost.index()]);
    }

    pub fn of_vhost(&self, vhost: VhostKey) -> MessageStats {
        self.vhosts[vhost.index()]
    }

    #[inline]
    pub fn count(&mut self, vhost: VhostKey, stat: Stat, count: u64) {
        self.vhosts[vhost.index()].add(stat, count);
    }

    #[inline]
    pub fn count_size(&mut self, size: usize) {
        self.sizes[SIZE_BOUNDS.iter().position(|bound| size <= *bound).unwrap_or(SIZE_BOUNDS.len())] += 1;
        self.size_sum += size as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recorder_shows_the_same_before_and_after_it_borrows_a_histogram() {
        let (mut recorder, mut pool, mut expected) = (Recorder::default(), HistogramPool::default(), histogram(1));
        let mut rng = fastrand::Rng::with_seed(1);
        for count in 1..2 * LISTED_MAX {
            let nanos = rng.u64(..1 << 44) >> rng.u8(..44);
            recorder.record(Duration::from_nanos(nanos), 1, &mut pool);
            expected.record(nanos).unwrap();
            assert!(count >= LISTED_MAX || pool.lent == 0);
            assert!(count % 50 > 0 || recorder.snapshot().unwrap() == expected);
        }
        assert_eq!(pool.lent, 1);
        recorder.reset(&mut pool);
        assert!(pool.lent == 0 && !recorder.holds_memory() && recorder.snapshot().is_none());
    }
}
