//! Tells a reactor that was throttled from one that lost its core in another way. Both look the same from inside, but the
//! kernel counts the time for which it has throttled a control group.

use std::collections::VecDeque;
use std::time::Duration;

use super::Stall;
use crate::time::Time;

/// The count is read after a stall, and otherwise this often, so that throttling long ago is not blamed for the next.
const READ_INTERVAL: Duration = Duration::from_secs(5);
const READINGS_KEPT: usize = 8;

/// Reads for how long the process has been throttled in all.
pub type ReadThrottled = Box<dyn Fn() -> Duration + Send>;

pub struct Throttling {
    read: ReadThrottled,
    /// Oldest first. There is always one.
    readings: VecDeque<(Time, Duration)>,
}

impl Throttling {
    pub fn new(read: ReadThrottled, now: Time) -> Self {
        Self { readings: [(now, read())].into(), read }
    }

    pub fn update(&mut self, now: Time, has_stalled: bool) {
        if has_stalled || self.readings.back().is_some_and(|(time, _)| now - *time >= READ_INTERVAL) {
            if self.readings.len() == READINGS_KEPT {
                self.readings.pop_front();
            }
            self.readings.push_back((now, (self.read)()));
        }
    }

    /// The stall must have ended before the last update.
    pub fn explains(&self, stall: &Stall) -> bool {
        let before = self.readings.iter().rfind(|(time, _)| *time <= stall.began).or(self.readings.front());
        let throttled = before.zip(self.readings.back()).map(|(before, after)| after.1.saturating_sub(before.1));
        throttled.is_some_and(|throttled| throttled >= stall.length / 2)
    }
}
