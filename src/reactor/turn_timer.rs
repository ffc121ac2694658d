//! Times a reactor's turns and wake-ups, and reports those that run long or come late.
//!
//! For a long turn it also estimates the processor time used, which tells slow code from a thread that lost its core.
//! That time is the kernel's count for the thread. It leaves out what a hypervisor reports as stolen, but on most kernels
//! it includes the interrupts that came meanwhile, and over loopback the receiving of what the turn has sent.
//!
//! A reactor that is paused in its sleep cannot tell since when its input has waited: TCP has only the time of the newest
//! bytes. What it can tell is that it has slept past its timeout. So while there is traffic, it keeps its timeout short.
//! That costs nothing as long as input comes first.

use std::time::Duration;

use crate::context::meters::{LONG_TURNS_KEPT, LongTurn, Meters};
use crate::stalls::{Cause, REACTOR_MIN, Stall, StallSink};
use crate::system;
use crate::time::Time;

const LONG: Duration = Duration::from_micros(250);
/// Reading the CPU clock is a system call, so it is read this rarely, and never before a turn's output has left. The
/// polling since the last reading counts towards a long turn, so a longer interval would overstate that.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(250);
/// The timeout right after traffic. It is no shorter than the kernel's tick, so it needs no hardware timer of its own.
const BUSY_TIMEOUT: Duration = Duration::from_millis(10);
/// The timeout grows with the time since the last traffic. After this long the reactor is idle.
const IDLE_AFTER: Duration = Duration::from_millis(100);

pub struct TurnTimer {
    reactor: u16,
    stalls: StallSink,
    sampled_at: Time,
    cpu: Duration,
    /// The time since the sample that is known to have been spent computing.
    accounted: Duration,
    /// When a stall began, until the input that came during it has been collected. Otherwise it is [`Time::NEVER`].
    stalled_since: Time,
}

impl TurnTimer {
    pub fn new(reactor: u16, stalls: StallSink, now: Time) -> Self {
        let (cpu, accounted) = (system::cpu_time(), Duration::ZERO);
        Self { reactor, stalls, sampled_at: now, cpu, accounted, stalled_since: Time::NEVER }
    }

    /// When the reactor should look at the clock again, if it has been `quiet` for so long. One that `watches_when_idle`
    /// sees the pauses of a broker that has no traffic.
    #[inline]
    pub fn next_look(&self, now: Time, quiet: Duration, watches_when_idle: bool) -> Time {
        if self.stalled_since != Time::NEVER {
            // What a poll finds without waiting has come during the stall.
            now
        } else if quiet < IDLE_AFTER || watches_when_idle {
            now + quiet.clamp(BUSY_TIMEOUT, IDLE_AFTER)
        } else {
            Time::NEVER
        }
    }

    /// The reactor has done nothing that takes time since `due`, or was to wake then. Returns whether `now` is too late.
    #[inline]
    pub fn check_lateness(&mut self, due: Time, now: Time) -> bool {
        let is_late = now >= due + REACTOR_MIN;
        if is_late {
            self.report(due, now, Cause::Descheduled { reactor: self.reactor });
        }
        is_late
    }

    /// A poll that was to end at `due` has ended `now`.
    #[inline]
    pub fn on_polled(&mut self, due: Time, now: Time, has_events: bool) {
        // A poll that a pause has interrupted reports nothing, whatever has come.
        if !self.check_lateness(due, now) && !has_events {
            self.stalled_since = Time::NEVER;
        }
    }

    /// Since when the input may have been waiting that the last poll, which ended `now`, has found.
    #[inline]
    pub fn take_arrival(&mut self, now: Time) -> Time {
        std::mem::replace(&mut self.stalled_since, Time::NEVER).min(now)
    }

    pub fn record_spin(&mut self, time: Duration) {
        if time < REACTOR_MIN {
            self.accounted += time;
        }
    }

    #[inline]
    pub fn turn(&mut self, began: Time, ended: Time, activity: &'static str, meters: &mut Meters) {
        let length = ended - began;
        meters.turns.saturating_record(length.as_nanos() as u64);
        meters.busy += length;
        if length < LONG && ended - self.sampled_at < SAMPLE_INTERVAL {
            self.accounted += length;
            return;
        }
        let (before, accounted) = (self.cpu, self.accounted);
        (self.sampled_at, self.cpu, self.accounted) = (ended, system::cpu_time(), Duration::ZERO);
        if length < LONG {
            return;
        }
        let cpu = self.cpu.saturating_sub(before + accounted).min(length);
        if meters.long_turns.len() == LONG_TURNS_KEPT {
            meters.long_turns.pop_front();
        }
        meters.long_turns.push_back(LongTurn { time: began, length, cpu, activity });
        if length >= REACTOR_MIN {
            let reactor = self.reactor;
            let cause =
                if cpu > length / 2 { Cause::Computing { reactor, activity } } else { Cause::Descheduled { reactor } };
            self.report(began, ended, cause);
        }
    }

    #[cold]
    fn report(&mut self, began: Time, ended: Time, cause: Cause) {
        self.stalled_since = self.stalled_since.min(began);
        self.stalls.report(Stall::new(began, ended, cause));
    }
}
