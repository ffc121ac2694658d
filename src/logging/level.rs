//! The level of the process's log, which can change while it runs.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use serde::Deserialize;

use super::{Actor, audit, target};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Off,
    Error,
    #[serde(alias = "warning")]
    Warn,
    #[default]
    Info,
    Debug,
}

/// A position in [`Level::ALL`], once the level has been set.
static CURRENT: AtomicU8 = AtomicU8::new(u8::MAX);
/// How many audit lines the level has kept out of the log since it last changed.
pub static AUDIT_LINES_LEFT_OUT: AtomicU64 = AtomicU64::new(0);

impl Level {
    const ALL: [Self; 5] = [Self::Off, Self::Error, Self::Warn, Self::Info, Self::Debug];

    /// There is none in a program that embeds the broker, since that filters the lines itself.
    pub fn current() -> Option<Self> {
        Self::ALL.get(usize::from(CURRENT.load(Relaxed))).copied()
    }

    pub fn set(self) {
        CURRENT.store(self as u8, Relaxed);
    }

    /// Sets it, and logs who has done so.
    pub fn change(self, actor: &Actor) {
        let previous = Self::current().map(Self::name);
        self.set();
        audit!(
            target: target::AUDIT_OF_LEVEL,
            actor,
            "log_level.changed",
            new_level = self.name(),
            old_level = previous,
            audit_lines_left_out = AUDIT_LINES_LEFT_OUT.swap(0, Relaxed),
        );
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Error => "error",
            Self::Warn => "warn",
            Self::Info => "info",
            Self::Debug => "debug",
        }
    }
}
