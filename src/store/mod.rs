//! Keeps messages and definitions on disk. `docs/storage-format.md` specifies the files and defines the terms.
//!
//! The server opens a [`Directory`] and recovers it, which gives each reactor a [`Store`]. A store has two halves, each
//! for a thread of its own. The [`Engine`] carries out the reactor's [`Batch`]es and syncs the log. The [`Pager`]
//! writes and reads what has left memory, so that no confirm waits for that, and gives the reactor its
//! [`PagerAnswer`]s.
//!
//! - `engine` knows where every entry and body is, and does the upkeep between batches.
//! - `wal` is the write-ahead log. It alone says which messages exist after a restart.
//! - `paging` holds the bodies and pages that have left memory. They count only while the log refers to them.
//! - `definitions` holds vhosts, users, exchanges, queues and bindings, and in a cluster the node's vote and log too.
//! - `groups` is a store of its own, for the replicated queues and streams of all reactors.
//! - `id_files` holds the message ids that queues still need when the log has let go of them.
//! - `inspection` looks at a directory for a node that has yet to decide whether it may run.
//! - `backup` copies a directory that is in use.
//! - `recovery` reads what earlier runs left.
//!
//! Everything here blocks, and runs on the thread that calls it. Nothing here starts a thread or acts on a clock, so a
//! simulation can step both halves in any order.

pub mod backup;
mod batch;
mod clock_record;
mod definitions;
mod directory;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
mod fake_disk;
mod faults;
mod format;
mod fs;
#[cfg(any(test, fuzzing))]
mod fuzzing;
pub mod groups;
mod id_files;
mod inspection;
mod layout;
mod paging;
mod record;
mod recovery;
mod replication;
mod reserve;
mod shared;
#[cfg(test)]
mod tests;
mod wal;
mod zeros;

pub use batch::{Batch, Loaded, Op, PagerAnswer, Returned};
pub use clock_record::ClockRecord;
pub use directory::Directory;
pub use engine::{Engine, Store};
#[cfg(test)]
pub use error::Error;
#[cfg(test)]
pub use fake_disk::{Call, FakeDisk};
pub use fs::Disk;
#[cfg(any(test, fuzzing))]
pub use fuzzing::replay_any;
pub use inspection::Inspection;
pub use paging::jobs::Gauges;
pub use paging::pager::Pager;
pub use recovery::RecoveredQueue;
pub use replication::{
    IdentityChange, Incoming, LogEntry, NodeIdentity, Position, Replicate, RowEdit, SnapshotPart, SnapshotRead,
    StoredState, Vote,
};
#[cfg(test)]
pub use {fs::FileSystem, layout::Sizes};

/// The keys are the broker's own numbers, so a fixed seed is safe. It lets a simulation replay exactly.
type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
type HashSet<T> = std::collections::HashSet<T, foldhash::fast::FixedState>;

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
