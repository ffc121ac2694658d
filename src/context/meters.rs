//! A reactor's counters and histograms, which are cheap enough to be always on. The HTTP API and the metrics add them up.

use std::collections::VecDeque;
use std::ops::{AddAssign, Index};
use std::time::Duration;

use hdrhistogram::Histogram;

use super::times::MessageTimes;
use crate::collections::Key;
use crate::ids::{QueueKey, VhostKey};
use crate::time::Time;

/// The upper bounds of RabbitMQ's histogram of message sizes.
pub const SIZE_BOUNDS: [usize; 8] = [100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 50_000_000, 100_000_000];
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

    pub fn remove(&mut self, index: usize) {
        self.0[index / 64] &= !(1 << (index % 64));
    }

    /// The lowest index that is not below `from`.
    pub fn next(&self, from: usize) -> Option<usize> {
        let mut mask = u64::MAX << (from % 64);
        for (word, bits) in self.0.iter().enumerate().skip(from / 64) {
            if *bits & mask != 0 {
                return Some(word * 64 + (*bits & mask).trailing_zeros() as usize);
            }
            mask = u64::MAX;
        }
        None
    }
}

/// How many messages have died, by their `DeathReason`. Each is counted by whether its queue had no dead-letter exchange,
/// an ordinary one, or one that it must arrive at.
pub type Deaths = [[u64; 3]; 4];

#[derive(Clone, Copy, Debug, Default)]
pub struct Logins {
    pub succeeded: u64,
    pub failed: u64,
}

impl Logins {
    pub fn count(&mut self, has_succeeded: bool) {
        *if has_succeeded { &mut self.succeeded } else { &mut self.failed } += 1;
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
    pub times: MessageTimes,
    pub deaths: Deaths,
    pub logins: Logins,
    /// The queues that have done anything since they were last sampled for their rates.
    pub changed_queues: QueueSet,

    /// The reactor fills in the rest.
    pub turns: Histogram<u64>,
    /// From the arrival of input to having written what came of it.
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
            times: MessageTimes::default(),
            deaths: Deaths::default(),
            logins: Logins::default(),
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
