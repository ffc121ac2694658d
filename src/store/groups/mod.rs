//! The group store: the logs and the states of all of a node's replicated queues and streams. `docs/replication.md` defines the terms,
//! and `docs/storage-format.md` specifies the files.
//!
//! Each reactor has a [`Client`], through which it sends [`Request`]s and gets [`Answer`]s. The store itself is two
//! [`Worker`]s, each for a thread of its own:
//!
//! - `log_worker` appends every member's votes and entries to one `log`, with one sync for all that has gathered.
//! - `state_worker` applies the committed entries of each `group` to its `state`. It moves what stays long into `block`s,
//!   and then makes a `checkpoint`, after which the log before it can go. It also serves each `leadership`, and sends and
//!   receives each `snapshot`. It answers the queries of each `stream`.
//!
//! Nothing here starts a thread or acts on a clock, so a simulation can step both in any order.

mod block;
mod block_files;
mod checkpoint;
mod chunks;
mod decision;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod group;
mod leadership;
mod lent;
mod link;
mod log;
mod log_scan;
mod log_worker;
mod recovery;
mod request;
mod scratch;
mod snapshot;
mod state;
mod state_worker;
mod stream;
mod stream_state;
#[cfg(test)]
mod tests;

#[cfg(any(test, fuzzing))]
pub use self::decision::fuzz;
pub use self::decision::{ClockOffset, Decision, Encoder, Flags, Holder, PART_BYTES_MAX, Refusal, Sender};
pub use self::link::{Client, TICK, Worker};
pub use self::recovery::GroupStore;
pub(super) use self::recovery::{create, find_damage, is_absent, open, repair_if_damaged};
pub use self::request::{
    Answer, Image, Paging, RecoveredGroups, RecoveredMember, RecoveredStream, Request, SenderAnswers, SnapshotEnd,
    Start, Write,
};
pub use self::stream_state::{LOCAL_MEMBER, StreamState};
