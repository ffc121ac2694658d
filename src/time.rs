//! Time as a plain value, so that the core can run under a fake clock.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Ten years, the longest time that RabbitMQ accepts in an argument or a property.
pub const MILLIS_MAX: i64 = 315_360_000_000;

/// Nanoseconds on the broker's own clock, which never jumps. All deadlines are of this type, stored ones included.
/// It is not the date: convert it to a [`WallTime`] to show it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub u64);

impl Time {
    pub const EARLIEST: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    /// Saturates at [`Time::EARLIEST`].
    pub fn earlier_by(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    /// Saturates at [`Time::NEVER`].
    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Saturates at zero.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// Nanoseconds since 1970 by the wall clock, which can be set. It is for showing, and for times that others
/// have set, as in a token. The broker's own deadlines never use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WallTime(pub u64);

impl WallTime {
    pub fn unix_seconds(self) -> u64 {
        self.0 / 1_000_000_000
    }

    pub fn unix_millis(self) -> u64 {
        self.0 / 1_000_000
    }
}

/// How many nanoseconds the wall clock is ahead of the broker's.
#[derive(Clone, Copy, Debug, Default)]
pub struct WallOffset(i64);

impl WallOffset {
    pub fn apply(self, time: Time) -> WallTime {
        WallTime(time.0.saturating_add_signed(self.0))
    }

    pub fn to_time(self, wall: WallTime) -> Time {
        Time(wall.0.saturating_add_signed(self.0.saturating_neg()))
    }
}

/// What each clock said at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockReading {
    pub time: Time,
    pub wall: WallTime,
    /// Differs after each boot of the machine. Not every system has it.
    pub boot: Option<u64>,
    /// Includes the time that the machine was suspended.
    pub since_boot: Duration,
}

impl ClockReading {
    pub fn offset(self) -> WallOffset {
        WallOffset(self.wall.0.wrapping_sub(self.time.0).cast_signed())
    }
}
