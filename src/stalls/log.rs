//! Gathers the stalls that a node's threads report.
//!
//! One event is often seen from several sides: a paused process also has a late sync and late commits, and one lost node
//! makes elections on every reactor. So a stall is *pending* for a moment, in which other reports can replace it. Only then
//! is it counted and logged.

use std::cmp::Reverse;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use super::kept::Kept;
use super::throttling::{ReadThrottled, Throttling};
use super::{Cause, Stall, StallSink};
use crate::time::Time;

/// For each reactor. That is several times what it and its store can report between two checks of the monitor.
const REPORTS_MAX: usize = 256;
const PENDING_TIME: Duration = Duration::from_millis(100);
/// A stall this long is logged. Within the interval, another of the same cause is only if it is twice as long.
const LOGGED_MIN: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const RESOURCES: [&str; 2] = ["memory", "disk"];

/// The stalls of one cause since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Total {
    pub count: u64,
    pub length: Duration,
}

/// The last line about one cause.
#[derive(Clone, Copy, Default)]
struct Logged {
    quiet_until: Time,
    length: Duration,
    /// The long stalls since then that have no line.
    skipped: u64,
}

struct State {
    reports: mpsc::Receiver<Stall>,
    throttling: Throttling,
    /// When the alarm for each of [`RESOURCES`] began, if it is on.
    alarms: [Option<Time>; 2],
    pending: Vec<Stall>,
    kept: Kept,
    totals: [Total; Cause::NAMES.len()],
    logged: [Logged; Cause::NAMES.len()],
}

/// It takes a lock and may read files, so it is not for reactors.
pub struct StallLog {
    sink: StallSink,
    state: Mutex<State>,
}

impl fmt::Debug for StallLog {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("StallLog").finish_non_exhaustive()
    }
}

impl StallLog {
    pub fn new(reactors: usize, read_throttled: ReadThrottled, now: Time) -> Self {
        let (sender, reports) = mpsc::sync_channel(REPORTS_MAX * (reactors + 1));
        let state = State {
            reports,
            throttling: Throttling::new(read_throttled, now),
            alarms: [None; 2],
            pending: Vec::new(),
            kept: Kept::default(),
            totals: Default::default(),
            logged: Default::default(),
        };
        Self { sink: StallSink(Some(sender)), state: Mutex::new(state) }
    }

    pub fn sink(&self) -> StallSink {
        self.sink.clone()
    }

    fn current(&self, now: Time) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.take_reports(now);
        state.settle(now);
        state
    }

    /// The monitor calls it with each reading.
    pub fn update(&self, now: Time, has_memory_alarm: bool, has_disk_alarm: bool) {
        let mut state = self.current(now);
        for (index, is_on) in [has_memory_alarm, has_disk_alarm].into_iter().enumerate() {
            if is_on {
                state.alarms[index].get_or_insert(now);
            } else if let Some(began) = state.alarms[index].take() {
                state.pending.push(Stall::new(began, now, Cause::Alarm { resource: RESOURCES[index] }));
            }
        }
    }

    /// Each with whether it still goes on. The one that ended last comes first.
    pub fn list(&self, now: Time) -> Vec<(Stall, bool)> {
        let state = self.current(now);
        let alarms = state.alarms.iter().zip(RESOURCES);
        let ongoing =
            alarms.filter_map(|(began, resource)| Some(Stall::new((*began)?, now, Cause::Alarm { resource })));
        let over = state.kept.iter().chain(&state.pending).map(|stall| (stall.clone(), false));
        let mut stalls: Vec<_> = ongoing.map(|stall| (stall, true)).chain(over).collect();
        stalls.sort_by_key(|(stall, _)| Reverse(stall.ended()));
        stalls
    }

    /// By the name of the cause.
    pub fn totals(&self, now: Time) -> impl Iterator<Item = (&'static str, Total)> + Clone + use<> {
        Cause::NAMES.into_iter().zip(self.current(now).totals)
    }
}

/// Whether `wait` only seems to be the fault of a disk or of another node, since this one did not run for most of it.
fn is_explained_by(wait: &Stall, other: &Stall) -> bool {
    matches!(wait.cause, Cause::SlowSync { .. } | Cause::SlowFollower { .. } | Cause::Election { .. })
        && matches!(other.cause, Cause::Descheduled { .. } | Cause::Throttled { .. })
        && wait.overlap(other) > wait.length * 3 / 4
}

/// Whether the two are the same event, as different queues have seen it.
fn is_same_event(one: &Stall, other: &Stall) -> bool {
    matches!(one.cause, Cause::SlowFollower { .. } | Cause::Election { .. })
        && one.cause == other.cause
        && one.overlap(other) > one.length.min(other.length) / 2
}

impl State {
    fn take_reports(&mut self, now: Time) {
        let reports: Vec<_> = self.reports.try_iter().collect();
        self.throttling.update(now, reports.iter().any(|stall| matches!(stall.cause, Cause::Descheduled { .. })));
        for mut stall in reports {
            if let Cause::Descheduled { reactor } = stall.cause
                && self.throttling.explains(&stall)
            {
                stall.cause = Cause::Throttled { reactor };
            }
            self.add(stall);
        }
    }

    fn add(&mut self, stall: Stall) {
        let replaces = |one: &Stall, other: &Stall| {
            is_explained_by(other, one) || (is_same_event(one, other) && one.length >= other.length)
        };
        let settled = self.kept.iter().rev().take_while(|other| other.ended() > stall.began);
        if !settled.chain(&self.pending).any(|other| replaces(other, &stall)) {
            self.pending.retain(|other| !replaces(&stall, other));
            self.pending.push(stall);
        }
    }

    fn settle(&mut self, now: Time) {
        let mut settled: Vec<_> = self.pending.extract_if(.., |stall| now - stall.ended() >= PENDING_TIME).collect();
        settled.sort_by_key(Stall::ended);
        for stall in settled {
            let total = &mut self.totals[stall.cause.index()];
            (total.count, total.length) = (total.count + 1, total.length + stall.length);
            if let Some(skipped) = self.logged[stall.cause.index()].admit(stall.length, now) {
                let (cause, detail, reactor) = (stall.cause.name(), stall.cause.detail(), stall.cause.reactor());
                let not_logged = (skipped > 0).then_some(skipped);
                tracing::warn!(cause, length = ?stall.length, detail, reactor, not_logged, "a long stall");
            }
            self.kept.push(stall);
        }
        self.kept.forget_old(now);
    }
}

impl Logged {
    /// If a stall of this length gets a line, returns how many long ones have got none since the last.
    fn admit(&mut self, length: Duration, now: Time) -> Option<u64> {
        if length < LOGGED_MIN {
            return None;
        }
        if now < self.quiet_until && length < 2 * self.length {
            self.skipped += 1;
            return None;
        }
        Some(std::mem::replace(self, Self { quiet_until: now + LOG_INTERVAL, length, skipped: 0 }).skipped)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    const DESCHEDULED: Cause = Cause::Descheduled { reactor: 0 };
    const SYNC: Cause = Cause::SlowSync { reactor: None };
    const ELECTION: Cause = Cause::Election { is_of_queue: true };

    fn at(millis: u64) -> Time {
        Time(millis * 1_000_000)
    }

    fn never_throttled() -> StallLog {
        StallLog::new(1, Box::new(|| Duration::ZERO), at(0))
    }

    fn report(log: &StallLog, began: u64, ended: u64, cause: Cause) {
        log.sink().report(Stall::new(at(began), at(ended), cause));
    }

    fn listed(log: &StallLog, now: u64) -> Vec<(&'static str, u128)> {
        log.list(at(now)).iter().map(|(stall, _)| (stall.cause.name(), stall.length.as_millis())).collect()
    }

    #[test]
    fn small_stalls_push_out_neither_a_big_one_nor_another_cause_but_a_day_does() {
        let log = never_throttled();
        report(&log, 0, 300, DESCHEDULED);
        report(&log, 400, 402, ELECTION);
        for began in (1000..200_000).step_by(100) {
            report(&log, began, began + 6, DESCHEDULED);
            log.update(at(began + 6), false, false);
        }
        let stalls = listed(&log, 300_000);
        assert_eq!(stalls.len(), 512);
        assert_eq!(stalls[510..], [("election", 2), ("descheduled", 300)]);
        assert_eq!(log.list(at(300_000))[0].0.began, at(199_900));
        assert_eq!(listed(&log, 25 * 3_600_000), []);
        let total = Total { count: 1991, length: Duration::from_millis(300 + 1990 * 6) };
        assert!(log.totals(at(25 * 3_600_000)).any(|it| it == ("descheduled", total)));
    }

    #[test]
    fn a_pause_is_not_blamed_on_the_disk_whichever_is_reported_first() {
        let log = never_throttled();
        report(&log, 0, 301, SYNC);
        assert_eq!(listed(&log, 302), [("slow_sync", 301)]);
        report(&log, 10, 300, DESCHEDULED);
        report(&log, 5, 305, Cause::SlowFollower { node: "b".into() });
        report(&log, 200, 900, SYNC);
        assert_eq!(listed(&log, 1000), [("slow_sync", 700), ("descheduled", 290)]);
        assert_eq!(log.totals(at(1000)).map(|(_, total)| total.count).sum::<u64>(), 2);
    }

    #[test]
    fn elections_at_one_time_are_one_stall() {
        let log = never_throttled();
        [(0, 900), (20, 950), (100, 940), (2000, 2010)].into_iter().for_each(|it| report(&log, it.0, it.1, ELECTION));
        assert_eq!(listed(&log, 3000), [("election", 10), ("election", 930)]);
    }

    #[test]
    fn a_stall_is_throttling_if_the_kernel_has_counted_as_much_meanwhile() {
        let throttled = Arc::new(AtomicU64::new(7000));
        let count = throttled.clone();
        let log = StallLog::new(1, Box::new(move || Duration::from_millis(count.load(Relaxed))), at(0));
        throttled.fetch_add(80, Relaxed);
        report(&log, 20, 100, DESCHEDULED);
        assert_eq!(listed(&log, 101), [("throttled", 80)]);
        // Another reactor reports the same one after the count has been read.
        report(&log, 20, 102, Cause::Descheduled { reactor: 1 });
        assert_eq!(listed(&log, 103)[0], ("throttled", 82));

        throttled.fetch_add(500, Relaxed);
        log.update(at(6000), false, false);
        report(&log, 7000, 7300, DESCHEDULED);
        assert_eq!(listed(&log, 7400)[0], ("descheduled", 300));
    }

    #[test]
    fn an_alarm_is_listed_while_it_lasts_and_counted_when_it_ends() {
        let log = never_throttled();
        log.update(at(1000), false, true);
        let alarm = |ended| Stall::new(at(1000), at(ended), Cause::Alarm { resource: "disk" });
        assert_eq!(log.list(at(1500)), [(alarm(1500), true)]);
        log.update(at(2000), false, false);
        assert_eq!(log.list(at(5000)), [(alarm(2000), false)]);
        assert!(log.totals(at(5000)).any(|(cause, total)| cause == "alarm" && total.count == 1));
    }

    #[test]
    fn the_log_is_limited_in_rate_but_a_much_longer_stall_gets_through() {
        let mut logged = Logged::default();
        let stalls = [(99, 0), (100, 1), (150, 2), (199, 3), (200, 4), (300, 10_003), (100, 10_004)];
        let lines = stalls.map(|(length, now)| logged.admit(Duration::from_millis(length), at(now)));
        assert_eq!(lines, [None, Some(0), None, None, Some(2), None, Some(1)]);
    }
}
