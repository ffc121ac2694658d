//! How far a queue's consumers are behind.

use std::ops::Range;
use std::time::Duration;

use super::Queue;
use crate::time::Time;

/// How many consumers one call of [`Queue::lag`] looks at.
const CONSUMERS_AT_ONCE: usize = 512;

/// Each time is [`Time::NEVER`] if there is no such message.
#[derive(Clone, Copy, Debug)]
pub struct Lag {
    /// When the oldest message arrived that is still to be delivered. In a stream, that is to a present consumer.
    pub waiting_since: Time,
    /// When the oldest unacknowledged message was delivered.
    pub held_since: Time,
    /// How many consumers were looked at.
    pub cost: usize,
    /// The index of the first consumer that it does not cover yet.
    pub rest: Option<usize>,
}

impl Lag {
    pub const NONE: Self = Self { waiting_since: Time::NEVER, held_since: Time::NEVER, cost: 0, rest: None };

    /// The lag of a slice of the consumers, whose indexes are in `unseen`. `times` gives one's two times.
    pub(super) fn of_consumers(unseen: Range<usize>, times: impl Fn(usize) -> [Option<Time>; 2]) -> Self {
        let slice = unseen.start..unseen.end.min(unseen.start + CONSUMERS_AT_ONCE);
        let mut lag = Self { cost: slice.len(), rest: Some(slice.end).filter(|end| *end < unseen.end), ..Self::NONE };
        for [waiting_since, held_since] in slice.map(times) {
            lag.waiting_since = lag.waiting_since.min(waiting_since.unwrap_or(Time::NEVER));
            lag.held_since = lag.held_since.min(held_since.unwrap_or(Time::NEVER));
        }
        lag
    }

    /// Adds the slice that began at `rest`.
    pub fn followed_by(self, next: Self) -> Self {
        let (waiting_since, held_since) =
            (self.waiting_since.min(next.waiting_since), self.held_since.min(next.held_since));
        Self { waiting_since, held_since, ..next }
    }

    pub fn since(self) -> Time {
        self.waiting_since.min(self.held_since)
    }

    pub fn behind(self, now: Time) -> Duration {
        now - self.since()
    }

    pub fn oldest_unacked_age(self, now: Time) -> Option<Duration> {
        (self.held_since != Time::NEVER).then(|| now - self.held_since)
    }
}

impl Queue {
    /// It covers a slice of the consumers, from the index `from` on.
    pub fn lag(&self, from: usize) -> Lag {
        match self {
            Self::Classic(queue) => queue.lag(from),
            Self::Stream(stream) => stream.lag(from),
            Self::Delay(_) => Lag::NONE,
        }
    }
}
