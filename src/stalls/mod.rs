//! A *stall* is a stretch of time in which clients had to wait for the broker.
//!
//! Whichever thread notices one reports it to a [`StallSink`], which neither blocks nor allocates. The [`StallLog`] at the
//! other end is run by the monitor and the control thread. It counts stalls, logs the long ones and keeps them for the API.

mod kept;
mod log;
mod throttling;

use std::sync::{Arc, mpsc};
use std::time::Duration;

pub use self::log::StallLog;
use crate::ids::QueueId;
use crate::time::Time;

/// A reactor has stalled if it takes this long for one turn, or wakes this much too late.
pub const REACTOR_MIN: Duration = Duration::from_millis(5);
/// A sync or a commit has stalled if it takes this long. A healthy one can take several milliseconds.
pub const WAIT_MIN: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    Computing {
        reactor: u16,
        activity: &'static str,
    },
    /// The reactor had no core, or its process or machine was paused.
    Descheduled {
        reactor: u16,
    },
    /// The same, because its control group had used up its quota. Only the [`StallLog`] can tell.
    Throttled {
        reactor: u16,
    },
    /// Of that reactor's store, or else of the group store.
    SlowSync {
        reactor: Option<u16>,
    },
    /// A commit waited for the member on that node.
    SlowFollower {
        node: Arc<str>,
    },
    /// Of a replicated queue's leader, or else of the leader of the definitions.
    Election {
        is_of_queue: bool,
    },
    /// Publishers were blocked for lack of that resource.
    Alarm {
        resource: &'static str,
    },
}

impl Cause {
    pub const NAMES: [&str; 7] =
        ["computing", "descheduled", "throttled", "slow_sync", "slow_follower", "election", "alarm"];

    /// Its place in [`Self::NAMES`].
    fn index(&self) -> usize {
        match self {
            Self::Computing { .. } => 0,
            Self::Descheduled { .. } => 1,
            Self::Throttled { .. } => 2,
            Self::SlowSync { .. } => 3,
            Self::SlowFollower { .. } => 4,
            Self::Election { .. } => 5,
            Self::Alarm { .. } => 6,
        }
    }

    pub fn name(&self) -> &'static str {
        Self::NAMES[self.index()]
    }

    pub fn reactor(&self) -> Option<u16> {
        match *self {
            Self::Computing { reactor, .. } | Self::Descheduled { reactor } | Self::Throttled { reactor } => {
                Some(reactor)
            }
            Self::SlowSync { reactor } => reactor,
            Self::SlowFollower { .. } | Self::Election { .. } | Self::Alarm { .. } => None,
        }
    }

    /// What was being done or waited for, in words.
    pub fn detail(&self) -> String {
        match self {
            Self::Computing { activity, .. } => (*activity).into(),
            Self::Descheduled { .. } => "paused, or waiting for a core".into(),
            Self::Throttled { .. } => "the cgroup's CPU quota was used up".into(),
            Self::SlowSync { reactor: Some(_) } => "the store of classic queues and definitions".into(),
            Self::SlowSync { reactor: None } => "the store of replicated queues and streams".into(),
            Self::SlowFollower { node } => format!("a commit waited for node {node}"),
            Self::Election { is_of_queue: true } => "a replicated queue had no leader".into(),
            Self::Election { is_of_queue: false } => "the definitions had no leader".into(),
            Self::Alarm { resource } => format!("publishers were blocked: low on {resource}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stall {
    pub began: Time,
    pub length: Duration,
    pub cause: Cause,
    /// A replicated queue that waited. Others may have waited with it.
    pub queue: Option<QueueId>,
}

impl Stall {
    pub fn new(began: Time, ended: Time, cause: Cause) -> Self {
        Self { began, length: ended - began, cause, queue: None }
    }

    pub fn ended(&self) -> Time {
        self.began + self.length
    }

    /// For how long both went on.
    fn overlap(&self, other: &Self) -> Duration {
        self.ended().min(other.ended()) - self.began.max(other.began)
    }
}

/// Where a thread reports its stalls. The default one, which the simulation has, forgets them.
#[derive(Clone, Debug, Default)]
pub struct StallSink(Option<mpsc::SyncSender<Stall>>);

impl StallSink {
    #[cold]
    pub fn report(&self, stall: Stall) {
        if let Some(sender) = &self.0 {
            // If the log is so far behind that there is no room, the stall is lost.
            let _ = sender.try_send(stall);
        }
    }
}
