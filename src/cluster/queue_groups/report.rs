//! What a member tells the rest of its node about its group.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::ids::NodeNumber;

/// Who leads a queue, as far as one reactor knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leader {
    /// This reactor has no member that could tell.
    NoMember,
    Unknown,
    /// This reactor runs the leader's queue.
    Here,
    At {
        node: NodeNumber,
        reactor: Option<u16>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupReport {
    pub leader: Option<NodeNumber>,
    pub term: u64,
    /// The index of the last entry that it knows to be committed.
    pub commit: u64,
    /// How many leaders this member has seen elected since its node started.
    pub elections: u64,
    /// A moving average of the time from proposing a batch to its commit. Only a leader that has had one knows.
    pub commit_time: Option<Duration>,
    pub members: Vec<MemberReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberReport {
    pub node: NodeNumber,
    pub is_voter: bool,
    pub is_online: bool,
    /// How many committed entries it has yet to store. Only the leader knows.
    pub lag: Option<u64>,
}
