//! Consensus. This is the only module that names the `raft` crate, and it knows nothing of what a log's entries mean.
//!
//! A [`Member`] is one participant of one group. Its owner gives it ticks, messages and proposals. After each of those
//! the owner takes from it the messages to send, the write to store, the entries to apply and the finished reads.
//!
//! The crate panics when it is misused or a peer breaks the protocol, and a panic aborts the broker. So a `Member` checks
//! the "Rules that the crate needs" of `docs/peer-protocol.md` itself, and holds back each message until what it
//! promises has been stored.

#[cfg(any(test, fuzzing))]
pub mod arbitrary;
#[cfg(target_os = "linux")]
mod convert;
#[cfg(target_os = "linux")]
mod log;
#[cfg(target_os = "linux")]
mod member;
#[cfg(not(target_os = "linux"))]
#[path = "unsupported.rs"]
mod member;
mod message;
#[cfg(all(test, target_os = "linux"))]
mod tests;

pub use self::member::Member;
pub use self::message::{COUNTER_MAX, MessageKind, RaftMessage, read_flag, read_member};
pub use super::frame::Violation;
use crate::ids::MemberId;
use crate::store::{LogEntry, Position, Vote};

fn require(holds: bool, otherwise: &'static str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// Why a message was not taken. The member is as it was before.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Violation(#[from] Violation),
    /// This member's id must not be used again.
    #[error("the leader counts on entries that this member once stored and no longer has")]
    Forgotten,
}

/// Who is in a group. Only a member that has yet to get its first snapshot knows of no voters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    pub voters: Vec<MemberId>,
    pub learners: Vec<MemberId>,
}

impl Members {
    fn all(&self) -> impl Iterator<Item = MemberId> {
        self.voters.iter().chain(&self.learners).copied()
    }

    fn check(&self) -> Result<(), Violation> {
        require(!self.voters.is_empty(), "a group has no voter")?;
        let is_unique = |id| self.all().filter(|&other| other == id).count() == 1;
        require(self.all().all(is_unique), "a group has a member twice")
    }
}

/// What a member starts from. The default is that of one which is joining, and has stored nothing.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub vote: Vote,
    /// The entry before the first of `entries`.
    pub log_start: Position,
    pub entries: Vec<LogEntry>,
    pub applied: u64,
    /// As of `applied`.
    pub members: Members,
}

/// What to store in one transaction. Writes must be stored in their order.
#[derive(Clone, Debug)]
pub struct Write {
    pub number: u64,
    pub vote: Vote,
    /// A snapshot to install before the entries are written. It empties the log.
    pub snapshot: Option<Position>,
    /// The entries replace any that are stored from this index on.
    pub first_index: u64,
    pub entries: Vec<LogEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Follower,
    /// It asks for votes or for pre-votes.
    Candidate,
    Leader,
}

/// Why a proposal cannot be made now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotProposed {
    #[error("this member does not lead")]
    NotLeader,
    #[error("this member is handing over to another leader")]
    HandingOver,
    #[error("an earlier change of members may not have been applied")]
    MembersChanging,
}

/// Proof that this member still led after the read of this number was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    pub number: u64,
    /// What was committed when the read was started.
    pub index: u64,
}
