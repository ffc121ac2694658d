//! The part of a queue's [`Settings`] that every message needs.
//!
//! Queues share their whole settings behind a pointer. Each keeps this copy, so that a message need not follow that.

use std::time::Duration;

use crate::catalog::{Overflow, QueueType, Settings};

#[derive(Debug)]
pub struct MessageSettings {
    pub kind: QueueType,
    max_priority: u8,
    pub has_message_ttl: bool,
    pub has_expires: bool,
    pub has_deduplication_window: bool,
    /// Each of these two says that there is a length limit, and what happens at it.
    pub may_drop_head: bool,
    pub may_refuse: bool,
    pub consumer_timeout: Option<Duration>,
}

impl MessageSettings {
    pub fn of(settings: &Settings) -> Self {
        let has_limit = settings.max_length.is_some() || settings.max_bytes.is_some();
        Self {
            kind: settings.kind,
            max_priority: settings.max_priority,
            has_message_ttl: settings.message_ttl.is_some(),
            has_expires: settings.expires.is_some(),
            has_deduplication_window: settings.deduplication_window.is_some(),
            may_drop_head: has_limit && settings.overflow == Overflow::DropHead,
            may_refuse: has_limit && settings.overflow != Overflow::DropHead,
            consumer_timeout: settings.consumer_timeout,
        }
    }

    /// The level that a message of this priority waits at.
    #[inline]
    pub fn level(&self, priority: u8) -> u8 {
        match self.kind {
            QueueType::Classic => priority.min(self.max_priority),
            QueueType::Quorum => u8::from(priority > 4),
            QueueType::Stream => 0,
        }
    }
}
