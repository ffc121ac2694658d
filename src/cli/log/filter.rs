//! Decides which lines are written, by the level and by the limits on rates. It is asked before a line's fields are
//! worked out, so a line that is left out costs only this.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tracing::Metadata;

use crate::logging::level::{AUDIT_LINES_LEFT_OUT, Level};
use crate::logging::target;

pub const TICK: Duration = Duration::from_secs(1);
/// How many lines of one kind may come at once, and how many more with each tick.
const BURST: u32 = 100;
const LINES_PER_TICK: u32 = 10;

struct RateLimit {
    target: &'static str,
    /// How much of the burst has been used.
    used: AtomicU32,
    left_out: AtomicU64,
}

static RATE_LIMITS: [RateLimit; 3] = [
    RateLimit::new(target::CONNECTIONS),
    RateLimit::new(target::CONNECTION_ERRORS),
    RateLimit::new(target::CHANNEL_ERRORS),
];

impl RateLimit {
    const fn new(target: &'static str) -> Self {
        Self { target, used: AtomicU32::new(0), left_out: AtomicU64::new(0) }
    }

    fn admit(&self) -> bool {
        let has_room = self.used.fetch_update(Relaxed, Relaxed, |used| (used < BURST).then_some(used + 1)).is_ok();
        if !has_room {
            self.left_out.fetch_add(1, Relaxed);
        }
        has_room
    }
}

pub fn admits(line: &Metadata<'_>) -> bool {
    let level = Level::current().unwrap_or_default();
    let needed = match *line.level() {
        tracing::Level::ERROR => Level::Error,
        tracing::Level::WARN => Level::Warn,
        tracing::Level::INFO => Level::Info,
        _ => Level::Debug,
    };
    match line.target() {
        target::AUDIT_OF_LEVEL | target::MISSING_LINES => true,
        target::AUDIT | target::AUDIT_OF_CLIENTS if level < needed => {
            AUDIT_LINES_LEFT_OUT.fetch_add(1, Relaxed);
            false
        }
        _ if level < needed => false,
        _ if level == Level::Debug => true,
        target => RATE_LIMITS.iter().find(|limit| limit.target == target).is_none_or(RateLimit::admit),
    }
}

/// Lets more lines in, and logs how many have been left out.
pub fn tick() {
    for limit in &RATE_LIMITS {
        let _ = limit.used.fetch_update(Relaxed, Relaxed, |used| Some(used.saturating_sub(LINES_PER_TICK)));
        if let count @ 1.. = limit.left_out.swap(0, Relaxed) {
            let kind = limit.target.trim_start_matches("leveret::");
            tracing::warn!(target: target::MISSING_LINES, kind, count, "lines were left out, since so many came");
        }
    }
}

/// Whether a tick would do nothing. That changes only with a line that is let in, which wakes the log's thread.
pub fn is_at_rest() -> bool {
    RATE_LIMITS.iter().all(|limit| limit.used.load(Relaxed) == 0)
}
