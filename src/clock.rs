//! The real clocks: the broker's own, which measures every deadline, and the wall clock, which people are shown.
//!
//! The broker's clock equals the wall clock when a data directory is first used. After that it only counts the time
//! that passes, and each run continues it from the reading that the run before has stored. So a stored deadline keeps
//! its meaning when somebody sets the wall clock, and nothing has to be rewritten.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use crate::system;
use crate::time::{ClockReading, Time, WallOffset, WallTime};

/// The clocks are read one after another, so a smaller difference between them is not taken for a jump.
const TOLERANCE: Duration = Duration::from_millis(20);
const SUSPENDS_KEPT: usize = 1024;

/// The broker's clock. It follows the system's monotonic clock, which stands still while the machine is suspended.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    started: Instant,
    time_at_start: Time,
}

impl Clock {
    /// Continues from the last reading of an earlier run, if there was one.
    pub fn resume(last: Option<ClockReading>) -> Self {
        let mut clock = Self { started: Instant::now(), time_at_start: Time(0) };
        let now = clock.read();
        clock.time_at_start = Time(resumed_time(last, now).0.saturating_sub(now.time.0));
        clock
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.time_at_start + self.started.elapsed()
    }

    /// Reads all the clocks at one moment.
    pub fn read(&self) -> ClockReading {
        let boot = system::boot_id();
        loop {
            let time = self.now();
            let wall = wall_time();
            let since_boot = system::time_since_boot();
            // If this thread lost its core between the reads, the pause would look like a jump of the wall clock.
            if self.now() - time < TOLERANCE / 4 {
                return ClockReading { time, wall, boot, since_boot };
            }
        }
    }
}

pub fn wall_time() -> WallTime {
    WallTime(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64)
}

/// A stopwatch for the budgets of turns, which read it every few microseconds.
///
/// There is none where it would only slow the work down: if each reading is a system call, or if every step is slow, as
/// in a debug build or under Valgrind. Budgets then count only steps.
pub fn stopwatch() -> Option<fn() -> Time> {
    const READING_MAX: Duration = Duration::from_nanos(150);
    static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
    // The quickest of many tries counts, since the thread may lose its core in any of them.
    let is_quick = (0..100).any(|_| Instant::now().elapsed() <= READING_MAX);
    (is_quick && !cfg!(debug_assertions)).then_some(|| Time::EARLIEST + STARTED.elapsed())
}

/// The broker's time at the start of a run. It is never earlier than the last reading.
fn resumed_time(last: Option<ClockReading>, now: ClockReading) -> Time {
    let Some(last) = last else { return Time(now.wall.0) };
    // Nobody can set the time since boot. It is right even if the broker was killed before it noticed a step.
    let is_same_boot = now.boot.is_some() && now.boot == last.boot;
    let by_boot_clock = now.since_boot.checked_sub(last.since_boot).filter(|_| is_same_boot);
    last.time + by_boot_clock.unwrap_or(Duration::from_nanos(now.wall.0.saturating_sub(last.wall.0)))
}

/// Turns the broker's times into the wall clock's. It takes a lock, so reactors are sent a [`WallOffset`] instead.
#[derive(Clone, Debug)]
pub struct WallClock(Arc<Mutex<Jumps>>);

#[derive(Debug)]
struct Jumps {
    /// The reading after the latest jump, or the first one.
    baseline: ClockReading,
    checked_at: Time,
    /// When each suspend began and how long it lasted, oldest first.
    suspends: VecDeque<(Time, Duration)>,
}

/// A move of the wall clock that the broker's clock did not make.
#[derive(Debug, PartialEq)]
pub struct Jump {
    /// How far the wall clock was set forward. It is negative if the clock was set back.
    pub step_seconds: f64,
    pub suspended_seconds: f64,
}

impl WallClock {
    pub fn new(first: ClockReading) -> Self {
        Self(Arc::new(Mutex::new(Jumps { baseline: first, checked_at: first.time, suspends: VecDeque::new() })))
    }

    fn jumps(&self) -> MutexGuard<'_, Jumps> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes in a new reading, and returns the jump that it shows, if any.
    pub fn follow(&self, now: ClockReading) -> Option<Jump> {
        let mut jumps = self.jumps();
        let (before, checked_at) = (jumps.baseline, std::mem::replace(&mut jumps.checked_at, now.time));
        let elapsed = now.since_boot.saturating_sub(before.since_boot);
        let suspended = elapsed.saturating_sub(now.time - before.time);
        let step_nanos = i128::from(now.wall.0) - i128::from(before.wall.0) - elapsed.as_nanos().cast_signed();
        if suspended >= TOLERANCE {
            if jumps.suspends.len() == SUSPENDS_KEPT {
                jumps.suspends.pop_front();
            }
            jumps.suspends.push_back((checked_at, suspended));
        } else if step_nanos.unsigned_abs() < TOLERANCE.as_nanos() {
            return None;
        }
        jumps.baseline = now;
        let seconds = |nanos: i128| (nanos / 1_000_000) as f64 / 1e3;
        Some(Jump { step_seconds: seconds(step_nanos), suspended_seconds: seconds(suspended.as_nanos().cast_signed()) })
    }

    /// Converts the present and the future.
    pub fn offset(&self) -> WallOffset {
        self.jumps().baseline.offset()
    }

    /// Converts any time of this run. A step also moves the past, since it says that the wall clock was wrong until
    /// then. A suspend does not.
    pub fn at(&self, time: Time) -> WallTime {
        let jumps = self.jumps();
        let later = jumps.suspends.iter().rev().take_while(|(began, _)| time <= *began);
        let suspended: Duration = later.map(|(_, length)| *length).sum();
        WallTime(jumps.baseline.offset().apply(time).0.saturating_sub(suspended.as_nanos() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// All in seconds.
    fn reading(time: u64, wall: u64, boot: Option<u64>, since_boot: u64) -> ClockReading {
        let since_boot = Duration::from_secs(since_boot);
        ClockReading { time: Time(time * SECOND), wall: WallTime(wall * SECOND), boot, since_boot }
    }

    fn resumed(last: ClockReading, wall: u64, boot: Option<u64>, since_boot: u64) -> u64 {
        resumed_time(Some(last), reading(0, wall, boot, since_boot)).0 / SECOND
    }

    #[test]
    fn data_without_a_reading_is_on_the_wall_clock() {
        assert_eq!(resumed_time(None, reading(0, 9000, Some(1), 5)), Time(9000 * SECOND));
    }

    #[test]
    fn within_one_boot_the_wall_clock_does_not_count() {
        for wall in [0, 9030, 90_000] {
            assert_eq!(resumed(reading(1800, 9000, Some(1), 50), wall, Some(1), 80), 1830);
        }
    }

    #[test]
    fn across_a_boot_only_the_time_since_the_last_reading_counts() {
        assert_eq!(resumed(reading(1800, 9000, Some(1), 50), 9100, Some(2), 80), 1900);
        assert_eq!(resumed(reading(9000, 1800, Some(1), 50), 1900, Some(2), 80), 9100);
        assert_eq!(resumed(reading(1800, 9000, None, 50), 9100, None, 80), 1900);
        // A machine that was restored from a snapshot has the same boot, at an earlier time.
        assert_eq!(resumed(reading(1800, 9000, Some(1), 50), 9100, Some(1), 20), 1900);
    }

    #[test]
    fn a_boot_with_the_wall_clock_behind_does_not_turn_time_back() {
        assert_eq!(resumed(reading(1800, 9000, Some(1), 50), 10, Some(2), 10), 1800);
    }

    #[test]
    fn a_step_either_way_corrects_past_and_future_times() {
        for (wall, step_seconds) in [(16_210, 7200.0), (1810, -7200.0)] {
            let clock = WallClock::new(reading(100, 9000, None, 50));
            assert_eq!(clock.follow(reading(105, 9005, None, 55)), None);
            assert_eq!(clock.follow(reading(110, wall, None, 60)), Some(Jump { step_seconds, suspended_seconds: 0.0 }));
            assert_eq!(clock.follow(reading(111, wall + 1, None, 61)), None);
            assert_eq!([100, 200].map(|time| clock.at(Time(time * SECOND)).unix_seconds()), [wall - 10, wall + 90]);
        }
    }

    #[test]
    fn a_suspend_leaves_earlier_times_where_they_were() {
        let clock = WallClock::new(reading(100, 9000, None, 50));
        let jump = clock.follow(reading(101, 9501, None, 551));
        assert_eq!(jump, Some(Jump { step_seconds: 0.0, suspended_seconds: 500.0 }));
        clock.follow(reading(110, 9510, None, 560));
        clock.follow(reading(111, 9811, None, 861));
        let shown = [100, 105, 111, 200].map(|time| clock.at(Time(time * SECOND)).unix_seconds());
        assert_eq!(shown, [9000, 9505, 9811, 9900]);
        assert_eq!(clock.offset().apply(Time(111 * SECOND)).unix_seconds(), 9811);
    }

    #[test]
    fn small_steps_add_up() {
        let (first, step) = (reading(100, 9000, None, 50), TOLERANCE.as_nanos() as u64 / 2);
        let clock = WallClock::new(first);
        let jumps = [1, 2].map(|n| clock.follow(ClockReading { wall: WallTime(first.wall.0 + n * step), ..first }));
        assert!(matches!(jumps, [None, Some(_)]));
    }
}
