//! The settings of a node's own configuration that count beside the definitions. They are neither stored nor
//! replicated, and hold for as long as the node runs.

use std::time::Duration;

use super::QueueType;
use crate::amqp::Name;

#[derive(Clone, Debug)]
pub struct NodeSettings {
    /// The users who may log in from this machine only.
    pub loopback_users: Vec<Name>,
    /// The heartbeat timeout that clients are offered, in seconds. Zero offers none.
    pub heartbeat: u16,
    /// How many channels a connection may have open. Zero sets no limit.
    pub channel_max: u16,
    /// For a queue that has none from an argument or a policy.
    pub consumer_timeout: Option<Duration>,
    /// For a vhost that has none of its own.
    pub default_queue_type: QueueType,
}

impl Default for NodeSettings {
    fn default() -> Self {
        Self {
            // The well-known default user is safe only because it cannot log in from elsewhere.
            loopback_users: vec!["guest".into()],
            heartbeat: 60,
            channel_max: 2047,
            consumer_timeout: None,
            default_queue_type: QueueType::Classic,
        }
    }
}

impl NodeSettings {
    pub fn is_loopback_only(&self, user: &Name) -> bool {
        self.loopback_users.contains(user)
    }
}
