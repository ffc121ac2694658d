//! What a link's task shares with the control thread, and with the reactor of a federated queue.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use tokio::sync::Notify;

use crate::amqp::{Name, OwnedTable};

/// The keys and arguments with which anything is bound to an exchange.
pub type BindingKeys = BTreeSet<(Name, OwnedTable)>;

/// Each text is the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Running,
    /// It is connected, and its destination does not take some or all of its messages.
    Blocked(String),
    Failed(String),
    /// It is not meant to run.
    Paused(String),
}

impl State {
    /// RabbitMQ's word for it, where that has one.
    pub fn name(&self, is_shovel: bool) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Blocked(_) => "blocked",
            Self::Failed(_) if is_shovel => "terminated",
            Self::Failed(_) => "error",
            Self::Paused(_) => "paused",
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Starting | Self::Running => None,
            Self::Blocked(reason) | Self::Failed(reason) | Self::Paused(reason) => Some(reason),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Status {
    pub state: State,
    pub since: SystemTime,
    /// Those of its URIs that it last reached.
    pub source_uri: Option<String>,
    pub destination_uri: Option<String>,
    /// The messages that the destination has taken, and those that the link holds.
    pub forwarded: u64,
    pub held: usize,
    /// How many it has yet to forward before it deletes itself.
    pub remaining: Option<u64>,
}

impl Status {
    pub fn new(state: State) -> Self {
        let since = SystemTime::now();
        Self { state, since, source_uri: None, destination_uri: None, forwarded: 0, held: 0, remaining: None }
    }
}

pub struct Shared {
    status: Mutex<Status>,
    bindings: Mutex<Arc<BindingKeys>>,
    /// Its federated queue is served by this node, and that queue's consumers have run out of messages.
    pub is_queue_here: AtomicBool,
    pub is_wanted: AtomicBool,
    /// It is a shovel that has moved all that it was meant to.
    pub is_finished: AtomicBool,
    /// Wakes the link when its bindings or `is_wanted` have changed.
    pub changed: Notify,
}

impl Shared {
    pub fn new(state: State) -> Self {
        let (bindings, is_queue_here, is_wanted, is_finished, changed) = Default::default();
        Self { status: Mutex::new(Status::new(state)), bindings, is_queue_here, is_wanted, is_finished, changed }
    }

    pub fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn bindings(&self) -> Arc<BindingKeys> {
        self.bindings.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set_bindings(&self, bindings: Arc<BindingKeys>) {
        *self.bindings.lock().unwrap_or_else(PoisonError::into_inner) = bindings;
        self.changed.notify_one();
    }

    /// Takes what the queue's reactor has found: nothing if the queue is not there, or whether it wants messages.
    pub fn set_demand(&self, demand: Option<bool>) {
        self.is_queue_here.store(demand.is_some(), Relaxed);
        let is_wanted = demand == Some(true);
        if self.is_wanted.swap(is_wanted, Relaxed) != is_wanted {
            self.changed.notify_one();
        }
    }
}
