//! What any part of the broker needs in order to log: the audit trail, the level, and the targets that sort lines.
//!
//! Lines go through [`tracing`]. The `leveret` command filters and writes them in `cli/log`, and a program that embeds
//! the broker does that in its own way.

mod actor;
pub mod level;

use std::sync::atomic::AtomicU64;

pub use self::actor::{Actor, Via};

/// The targets of the lines that the log treats differently from the rest.
pub mod target {
    pub const AUDIT: &str = "leveret::audit";
    /// The audit lines of AMQP clients. They wait apart, so that a client which purges in a loop displaces no others.
    pub const AUDIT_OF_CLIENTS: &str = "leveret::audit::clients";
    /// A change of the level. It is written at any level, like the next.
    pub const AUDIT_OF_LEVEL: &str = "leveret::audit::level";
    /// Says how many lines are missing.
    pub const MISSING_LINES: &str = "leveret::missing_lines";
    /// These three are each limited in rate.
    pub const CONNECTIONS: &str = "leveret::connections";
    pub const CONNECTION_ERRORS: &str = "leveret::connection_errors";
    pub const CHANNEL_ERRORS: &str = "leveret::channel_errors";
}

/// How many lines the process has dropped because the log was not read fast enough.
pub static DROPPED_AUDIT_LINES: AtomicU64 = AtomicU64::new(0);
pub static DROPPED_OTHER_LINES: AtomicU64 = AtomicU64::new(0);

/// Logs that an [`Actor`] has done something, as in `audit!(actor, "queue.purged", queue = name.to_string())`.
///
/// Give names as strings and never with `%` or `?`. The first is not quoted in the text format, so a name could pass
/// for further fields, and the second puts quotes into the JSON value. No field may hold a secret.
macro_rules! audit {
    (target: $target:expr, $actor:expr, $event:expr $(, $field:ident = $value:expr)* $(,)?) => {{
        let (actor, event): (&$crate::logging::Actor, &str) = (&$actor, $event);
        tracing::info!(
            target: $target,
            audit = event,
            user = (!actor.user.is_empty()).then(|| actor.user.to_string()),
            by_token = actor.has_token.then_some(true),
            via = actor.via.name(),
            from = actor.from.map(|address| address.to_canonical().to_string()),
            cause = actor.cause,
            $($field = $value,)*
            "{}",
            event.replace(['.', '_'], " ")
        )
    }};
    ($actor:expr, $event:expr $(, $field:ident = $value:expr)* $(,)?) => {
        $crate::logging::audit!(target: $crate::logging::target::AUDIT, $actor, $event $(, $field = $value)*)
    };
}
pub(crate) use audit;
