//! The audit lines of a start and of the stop that follows it.

use crate::catalog::{Change, Definition, QueueType};
use crate::logging::{Actor, Via, audit};
use crate::store::RecoveredQueue;

/// What a start has found in the data directory.
#[derive(Debug, Default)]
pub struct Found {
    /// There is none in a new directory.
    was_last_stop_clean: Option<bool>,
    vhosts: u64,
    users: u64,
    /// All durable queues, of which the next two are a part.
    queues: u64,
    streams: u64,
    replicated_queues: u64,
    /// In this node's queues and delayed exchanges that are neither streams nor replicated.
    messages: u64,
}

impl Found {
    pub fn new<'a>(
        was_last_stop_clean: Option<bool>,
        stored: &[Change],
        recovered: impl Iterator<Item = &'a RecoveredQueue>,
    ) -> Self {
        let mut found = Self { was_last_stop_clean, ..Self::default() };
        for change in stored {
            match change.definition() {
                Definition::Vhost(_) => found.vhosts += 1,
                Definition::User(_) => found.users += 1,
                Definition::Queue(queue) if queue.is_stored() => {
                    found.queues += 1;
                    found.streams += u64::from(queue.kind == QueueType::Stream);
                    found.replicated_queues += u64::from(queue.replication().is_some());
                }
                _ => {}
            }
        }
        for queue in recovered {
            found.messages += queue.entries.len() as u64;
            found.messages += queue.pages.iter().map(|page| u64::from(page.count)).sum::<u64>();
        }
        found
    }

    pub fn log_start(&self) -> StopLine {
        let last_stop = self.was_last_stop_clean.map_or("none", |is_clean| if is_clean { "clean" } else { "unclean" });
        audit!(
            Actor::without_user(Via::Start),
            "broker.started",
            version = env!("CARGO_PKG_VERSION"),
            last_stop = last_stop,
            vhosts = self.vhosts,
            users = self.users,
            queues = self.queues,
            streams = self.streams,
            replicated_queues = self.replicated_queues,
            messages = self.messages,
        );
        StopLine
    }
}

/// Logs the stop when it is dropped.
#[derive(Debug)]
pub struct StopLine;

impl Drop for StopLine {
    fn drop(&mut self) {
        audit!(Actor::without_user(Via::Broker), "broker.stopped");
    }
}
