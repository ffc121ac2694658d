//! Opens a data directory: locks it, checks its format, sets it up if it is new, and begins an epoch.
//!
//! The server reads the definitions from it, decides which reactor gets each queue, and then turns it into stores.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use super::clock_record::ClockRecord;
use super::definitions::{Definitions, copy};
use super::engine::Store;
use super::error::{At, Error, FULL};
use super::format;
use super::fs::FileSystem;
use super::groups::{self, Client, GroupStore, RecoveredGroups};
use super::layout::{Layout, Sizes};
use super::recovery::{RecoveredQueue, recover};
use super::replication::{IdentityChange, NodeIdentity, Position, Replicate, Row, StoredState, Vote};
use super::reserve::Reserve;
use super::shared::Shared;
use crate::ids::QueueId;
use crate::message::IdMemory;

/// A data directory that this process has to itself, until its last store is gone.
pub struct Directory(Arc<Shared>);

impl Directory {
    /// Creates the directory if need be, locks it, and begins a new epoch. This is for a broker that is in no
    /// cluster: a node begins with an [`Inspection`](super::Inspection).
    pub fn open(fs: Arc<dyn FileSystem>, path: &Path) -> Result<Self, Error> {
        Self::open_with(fs, path, Sizes::STANDARD)
    }

    pub fn open_with(fs: Arc<dyn FileSystem>, path: &Path, sizes: Sizes) -> Result<Self, Error> {
        let layout = Layout { fs, root: path.into(), sizes };
        let lock = lock(&layout)?;
        if format::read(&layout)? == Some(format::CLUSTER)
            && let Some(identity) = copy::contents(&layout)?.state.identity
        {
            return Err(Error::InCluster { path: path.into(), name: identity.name });
        }
        Self::begin(layout, lock, format::SINGLE)
    }

    /// Sets the directory up with the format `version` if it is new, and begins an epoch.
    pub(super) fn begin(layout: Layout, lock: Box<dyn Send + Sync>, version: u64) -> Result<Self, Error> {
        let path = &layout.root.clone();
        let is_new = format::read(&layout)?.is_none();
        // A copy of the directory may lack the empty ones.
        for dir in [layout.logs(), layout.segments()] {
            layout.fs.create_dir(&dir).at(&dir)?;
        }
        let mut definitions = if is_new {
            check_empty(&layout)?;
            Definitions::create(layout.clone())?
        } else {
            Definitions::existing(layout.clone())
        };
        let reserve = Reserve::new(layout.clone());
        let epochs = reserve.retry_if_full(|| definitions.begin_epoch())?;
        if is_new {
            format::create(&layout, version).at(path)?;
        } else {
            // The last process may have died between writing the format file and making it safe.
            layout.fs.sync_dir(path).at(path)?;
            // This comes before any cluster id is stored, or an older release could serve a member's directory on its
            // own. A single broker's upgrade waits until its logs have been read.
            if version == format::CLUSTER {
                reserve.retry_if_full(|| format::upgrade(&layout, version))?;
            }
        }
        reserve.restore();
        if reserve.is_released() {
            tracing::error!("in {path:?}: {FULL}");
        }
        Ok(Self(Arc::new(Shared::new(layout, epochs, reserve, definitions, lock))))
    }

    /// Rises with each open, and starts at 1.
    pub fn epoch(&self) -> u64 {
        self.0.epochs.current
    }

    /// Says nothing of a new directory.
    pub fn was_last_stop_clean(&self) -> Option<bool> {
        let last = self.epoch() - 1;
        (last > 0).then_some(self.0.epochs.unclean != last)
    }

    /// Keys and values, sorted by key.
    pub fn definitions(&self) -> Result<Vec<Row>, Error> {
        self.0.with_definitions(Definitions::all)
    }

    pub fn stored_state(&self) -> Result<StoredState, Error> {
        self.0.with_definitions(Definitions::stored_state)
    }

    /// Makes this node the only member of a new cluster. `rows` are added to those that it has, and all of them are then
    /// at index 1 of term 1.
    pub fn found(&self, identity: NodeIdentity, rows: Vec<Row>) -> Result<(), Error> {
        let first = Position { index: 1, term: 1 };
        self.replicate(&Replicate {
            identity: Some(IdentityChange::Joined(identity)),
            edits: vec![rows.into_iter().map(|(key, value)| (key, Some(value))).collect()],
            raises_revision: true,
            applied: Some(first),
            log_start: Some(first),
            vote: Some(Vote { term: first.term, voted_for: None, commit: first.index }),
            ..Replicate::default()
        })
    }

    pub(super) fn replicate(&self, write: &Replicate) -> Result<(), Error> {
        self.0.replicate(write)
    }

    pub(super) fn create_group_store(&self) -> Result<(), Error> {
        self.0.reserve.retry_if_full(|| groups::create(&self.0.layout))
    }

    /// A single broker has a group store for its streams. A node has made its own when it was opened.
    pub fn prepare_for_streams(&self) -> Result<(), Error> {
        let layout = &self.0.layout;
        if groups::is_absent(layout)? && format::read(layout)? == Some(format::CLUSTER) {
            tracing::error!("in {:?}: groups/ is missing, so any streams have lost their messages", layout.root);
        }
        self.create_group_store()
    }

    /// Opens a node's group store, and gives each reactor its client and its members. `reactor_of` has the queues that
    /// exist, each with the index of its reactor. What is stored for any other queue is dropped. `seed` is random.
    pub fn recover_groups(
        &self,
        reactors: usize,
        reactor_of: &BTreeMap<QueueId, usize>,
        seed: u64,
    ) -> Result<(GroupStore, Vec<(Client, RecoveredGroups)>), Error> {
        // A repair hides what was lost, so the node must have given up its member id for good before it.
        let may_repair = self.stored_state()?.identity.is_none_or(|identity| identity.member.is_none());
        groups::open(self.0.clone(), may_repair, reactors, reactor_of, seed)
    }

    pub fn id_memory(&self) -> Arc<IdMemory> {
        self.0.id_memory.clone()
    }

    pub fn clock_record(&self) -> ClockRecord {
        ClockRecord(self.0.clone())
    }

    /// Gives each reactor its store and its queues. `reactor_of` has the durable queues that exist, each with the
    /// index of its reactor. What is stored for any other queue is dropped.
    pub fn recover(
        self,
        reactors: usize,
        reactor_of: &BTreeMap<QueueId, usize>,
    ) -> Result<Vec<(Store, Vec<RecoveredQueue>)>, Error> {
        self.0.stores_started(reactors);
        recover(self.0, reactors, reactor_of)
    }
}

/// Creates the directory if need be, and keeps other processes out of it until the result is dropped.
pub(super) fn lock(layout: &Layout) -> Result<Box<dyn Send + Sync>, Error> {
    let path = &layout.root;
    layout.fs.create_dir(path).at(path)?;
    layout.fs.lock(&path.join("lock")).map_err(|cause| match cause.kind() {
        ErrorKind::WouldBlock => Error::Locked(path.into()),
        _ => Error::Io { path: path.into(), cause },
    })
}

/// Checks a directory that has no format file. An empty database there is left from a first start that was interrupted,
/// and may be replaced. Any other data means that the format file was lost, and must not be changed.
pub(super) fn check_empty(layout: &Layout) -> Result<(), Error> {
    let has_files = |dir: &Path| match layout.fs.list(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        names => names.at(dir).map(|names| !names.is_empty()),
    };
    if has_files(&layout.logs())?
        || has_files(&layout.segments())?
        || has_files(&layout.ids())?
        || copy::contents(layout).is_ok_and(|contents| contents.has_rows)
    {
        return Err(Error::Damaged { path: layout.root.join("format"), cause: "there is data without it".into() });
    }
    Ok(())
}
