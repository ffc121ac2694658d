//! Time as a plain value, so that the core can run under a fake clock.

use std::fmt;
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

/// Nanoseconds since 1970 by the wall clock, which can be set. It is for showing, and never for a deadline.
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

impl fmt::Display for WallTime {
    /// In UTC and to the millisecond, as in `2026-03-01T14:03:07.120Z`.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut days, seconds, mut year) = (self.unix_seconds() / 86_400, self.unix_seconds() % 86_400, 1970u64);
        let leap_day = |year: u64| u64::from(year.is_multiple_of(if year.is_multiple_of(100) { 400 } else { 4 }));
        while days >= 365 + leap_day(year) {
            (days, year) = (days - 365 - leap_day(year), year + 1);
        }
        let (lengths, mut month) = ([31, 28 + leap_day(year), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31], 0);
        while days >= lengths[month] {
            (days, month) = (days - lengths[month], month + 1);
        }
        write!(formatter, "{year}-{:02}-{:02}T", month + 1, days + 1)?;
        let millis = self.unix_millis() % 1000;
        write!(formatter, "{:02}:{:02}:{:02}.{millis:03}Z", seconds / 3600, seconds / 60 % 60, seconds % 60)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wall_time_is_shown_in_utc() {
        let shown =
            [0, 951_868_799_999, 1_798_761_599_007, 4_107_542_400_000].map(|it| WallTime(it * 1_000_000).to_string());
        let expected = [
            "1970-01-01T00:00:00.000Z",
            "2000-02-29T23:59:59.999Z",
            "2026-12-31T23:59:59.007Z",
            "2100-03-01T00:00:00.000Z",
        ];
        assert_eq!(shown, expected);
    }
}
