//! A file system in memory, whose power can be cut and whose calls can fail, all from one seed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::fs::{File, FileSystem};
use super::layout::{Layout, Sizes};

/// A write reaches the disk in pieces of this size, each whole or not at all. Real sectors are larger.
const SECTOR: usize = 64;

/// The calls that can be made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Read,
    /// Writes a part, then fails.
    Write,
    /// Loses some of what it should have saved, which stays readable until the power goes.
    Sync,
    SyncDir,
    /// Creating, opening, renaming, linking or removing a file.
    Name,
}

enum Edit {
    Write(usize, Vec<u8>),
    Resize(usize),
}

#[derive(Default)]
struct Inode {
    cached: Vec<u8>,
    saved: Vec<u8>,
    unsynced: Vec<Edit>,
    /// The numbers of the sectors of `cached` that take no space.
    holes: BTreeSet<usize>,
}

impl Inode {
    fn edit(&mut self, edit: Edit) {
        apply(&mut self.cached, &edit);
        let filled = match &edit {
            Edit::Write(offset, bytes) => offset / SECTOR..(offset + bytes.len()).div_ceil(SECTOR),
            Edit::Resize(size) => size / SECTOR..usize::MAX,
        };
        self.holes.extract_if(filled, |_| true).for_each(drop);
        self.unsynced.push(edit);
    }

    /// Saves a random part of what was not synced.
    fn tear(&mut self, rng: &mut fastrand::Rng) {
        let odds = [0, 50, 90, 100][rng.usize(..4)];
        for edit in std::mem::take(&mut self.unsynced) {
            let Edit::Write(mut offset, bytes) = edit else {
                if rng.u8(..100) < odds {
                    apply(&mut self.saved, &edit);
                }
                continue;
            };
            let mut rest = bytes.as_slice();
            // The database's header, like anybody's, relies on a real sector being written whole.
            let sector = if offset == 0 && rest.starts_with(b"redb") { 512 } else { SECTOR };
            while let Some(piece) =
                rest.split_off(..rest.len().min(sector - offset % sector)).filter(|it| !it.is_empty())
            {
                if rng.u8(..100) < odds {
                    write(&mut self.saved, offset, piece);
                }
                offset += piece.len();
            }
        }
    }
}

fn resize(bytes: &mut Vec<u8>, size: usize) {
    bytes.truncate(size);
    // Far quicker than `Vec::resize` in a debug build.
    bytes.extend_from_slice(&vec![0; size - bytes.len()]);
}

fn write(bytes: &mut Vec<u8>, offset: usize, new: &[u8]) {
    resize(bytes, bytes.len().max(offset + new.len()));
    bytes[offset..][..new.len()].copy_from_slice(new);
}

fn apply(bytes: &mut Vec<u8>, edit: &Edit) {
    match edit {
        Edit::Write(offset, new) => write(bytes, *offset, new),
        Edit::Resize(size) => resize(bytes, *size),
    }
}

/// A change to a directory, which reaches the disk whole or not at all.
struct Naming {
    dir: PathBuf,
    removed: Option<PathBuf>,
    added: Option<(PathBuf, u64)>,
}

impl Naming {
    fn apply(&self, names: &mut BTreeMap<PathBuf, u64>) {
        self.removed.iter().for_each(|path| _ = names.remove(path));
        names.extend(self.added.clone());
    }
}

struct Fault {
    call: Call,
    part: String,
    /// How many such calls succeed first, and how many then fail.
    spared: u32,
    left: u32,
}

struct State {
    rng: fastrand::Rng,
    inodes: BTreeMap<u64, Inode>,
    next_inode: u64,
    dirs: BTreeSet<PathBuf>,
    names: BTreeMap<PathBuf, u64>,
    saved_names: BTreeMap<PathBuf, u64>,
    unsynced_names: Vec<Naming>,
    locks: BTreeSet<PathBuf>,
    /// Counts the processes that have used the disk. The handles of an earlier one are dead.
    life: u64,
    /// How many more calls the process gets to make.
    calls_left: Option<u64>,
    crashed: bool,
    capacity: u64,
    faults: Vec<Fault>,
    ignored: Option<(Call, String)>,
    /// Each open file holds a clone.
    descriptors: Arc<()>,
    descriptors_max: usize,
    syncs: u64,
    written: u64,
    reads: u64,
    has_holes: bool,
}

fn mentions(path: &Path, part: &str) -> bool {
    path.to_string_lossy().contains(part)
}

impl State {
    /// Fails a call if the process has died, or if a fault was ordered for it.
    fn admit(&mut self, call: Call, path: &Path) -> io::Result<()> {
        if let Some(left) = self.calls_left.as_mut().filter(|_| call != Call::Read) {
            self.crashed |= *left == 0;
            *left = left.saturating_sub(1);
        }
        if self.crashed {
            return Err(io::Error::other("the process has died"));
        }
        match self.faults.iter_mut().find(|it| it.call == call && it.left > 0 && mentions(path, &it.part)) {
            Some(fault) if fault.spared > 0 => fault.spared -= 1,
            Some(fault) => {
                fault.left -= 1;
                return Err(io::Error::from_raw_os_error(libc::EIO));
            }
            None => {}
        }
        Ok(())
    }

    fn descriptor(&self) -> io::Result<Arc<()>> {
        if Arc::strong_count(&self.descriptors) > self.descriptors_max {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        Ok(Arc::clone(&self.descriptors))
    }

    fn ignores(&self, call: Call, path: &Path) -> bool {
        self.ignored.as_ref().is_some_and(|(kind, part)| *kind == call && mentions(path, part))
    }

    fn used(&self, part: &str) -> u64 {
        let inodes: BTreeSet<_> =
            self.names.iter().filter(|(path, _)| mentions(path, part)).map(|(_, id)| id).collect();
        inodes.into_iter().map(|id| &self.inodes[id]).map(|it| (it.cached.len() - it.holes.len() * SECTOR) as u64).sum()
    }

    fn free(&self) -> u64 {
        if self.capacity == u64::MAX { u64::MAX } else { self.capacity.saturating_sub(self.used("")) }
    }

    fn find(&self, path: &Path) -> io::Result<u64> {
        self.names.get(path).copied().ok_or(ErrorKind::NotFound.into())
    }

    fn inode(&mut self, id: u64) -> &mut Inode {
        self.inodes.entry(id).or_default()
    }

    fn name(&mut self, removed: Option<&Path>, added: Option<(&Path, u64)>) {
        let dir = removed.or(added.map(|(path, _)| path)).and_then(Path::parent).unwrap_or(Path::new("")).into();
        let naming = Naming { dir, removed: removed.map(Into::into), added: added.map(|(path, id)| (path.into(), id)) };
        naming.apply(&mut self.names);
        self.unsynced_names.push(naming);
    }
}

/// An empty disk for a fuzzer, with sizes at which a few messages cross every threshold.
pub fn small_layout() -> Layout {
    let sizes = Sizes { file_bytes: 2048, step_bytes: 512, chunk_bytes: 128, reserve_bytes: 0 };
    Layout { fs: Arc::new(FakeDisk::new(0)), root: "/data".into(), sizes }
}

/// Clones share one disk.
#[derive(Clone)]
pub struct FakeDisk(Arc<Mutex<State>>);

impl FakeDisk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            rng: fastrand::Rng::with_seed(seed),
            inodes: BTreeMap::new(),
            next_inode: 0,
            dirs: BTreeSet::new(),
            names: BTreeMap::new(),
            saved_names: BTreeMap::new(),
            unsynced_names: Vec::new(),
            locks: BTreeSet::new(),
            life: 0,
            calls_left: None,
            crashed: false,
            capacity: u64::MAX,
            faults: Vec::new(),
            ignored: None,
            descriptors: Arc::default(),
            descriptors_max: usize::MAX,
            syncs: 0,
            written: 0,
            reads: 0,
            has_holes: true,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn handle(&self, state: &State, path: &Path, inode: u64) -> io::Result<Box<dyn File>> {
        let _descriptor = state.descriptor()?;
        Ok(Box::new(Handle { disk: self.clone(), life: state.life, path: path.into(), inode, _descriptor }))
    }

    fn naming(&self, path: &Path) -> io::Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        state.admit(Call::Name, path).map(|()| state)
    }
}

/// What tests do to the disk, and ask of it. The fuzzers need none of this.
#[cfg(test)]
impl FakeDisk {
    /// Lets this many more calls through, reads aside. Every call after them fails and changes nothing.
    pub fn crash_after(&self, calls: u64) {
        self.state().calls_left = Some(calls);
    }

    pub fn has_crashed(&self) -> bool {
        self.state().crashed
    }

    /// Ends the process, as `kill -9` does: its handles and locks die, and what it wrote stays in the cache.
    /// Its stores must not be used again, only dropped.
    pub fn kill(&self) {
        let mut state = self.state();
        state.life += 1;
        (state.calls_left, state.crashed) = (None, false);
        state.locks.clear();
    }

    /// Ends the process, and drops, reorders or tears whatever was not synced.
    pub fn cut_power(&self) {
        self.kill();
        let state = &mut *self.state();
        for naming in std::mem::take(&mut state.unsynced_names) {
            if state.rng.bool() {
                // A file has one name, even if an earlier change of it was lost.
                if let (Some(_), Some((_, id))) = (&naming.removed, &naming.added) {
                    state.saved_names.retain(|path, other| other != id || path.parent() != Some(&naming.dir));
                }
                naming.apply(&mut state.saved_names);
            }
        }
        state.names = state.saved_names.clone();
        let named: BTreeSet<_> = state.names.values().collect();
        state.inodes.retain(|id, _| named.contains(id));
        for inode in state.inodes.values_mut() {
            inode.tear(&mut state.rng);
            inode.cached.clone_from(&inode.saved);
            inode.holes.retain(|hole| inode.saved.get(hole * SECTOR..(hole + 1) * SECTOR) == Some(&[0; SECTOR]));
        }
    }

    /// Another disk with a copy of each file as it can be read now, all of it safe. The copies have other birth times,
    /// unless `is_image` asks for an image of the whole disk.
    pub fn copy(&self, is_image: bool) -> Self {
        let mut old = self.state();
        let copy = Self::new(old.rng.u64(..));
        let shift = if is_image { 0 } else { old.next_inode };
        let mut new = copy.state();
        new.next_inode = old.next_inode + shift;
        new.dirs = old.dirs.clone();
        for (path, id) in &old.names {
            let bytes = old.inodes[id].cached.clone();
            new.inodes.insert(id + shift, Inode { saved: bytes.clone(), cached: bytes, ..Inode::default() });
            new.names.insert(path.clone(), id + shift);
        }
        new.saved_names = new.names.clone();
        drop(new);
        copy
    }

    /// Makes the next `times` such calls fail, on paths that contain `part`.
    pub fn fail(&self, call: Call, part: &str, times: u32) {
        self.fail_after(0, call, part, times);
    }

    /// The same, once `spared` such calls have succeeded.
    pub fn fail_after(&self, spared: u32, call: Call, part: &str, times: u32) {
        self.state().faults.push(Fault { call, part: part.into(), spared, left: times });
    }

    pub fn clear_faults(&self) {
        self.state().faults.clear();
    }

    /// Makes syncs of paths that contain `part` succeed and do nothing, as if the code lacked them.
    pub fn ignore(&self, call: Call, part: &str) {
        self.state().ignored = Some((call, part.into()));
    }

    /// Sizes the disk so that this much is free. `u64::MAX` lifts the limit.
    pub fn leave_free(&self, bytes: u64) {
        let mut state = self.state();
        state.capacity = state.used("").saturating_add(bytes);
    }

    /// Lets no more than this many files and directories be open at once.
    pub fn limit_descriptors(&self, count: usize) {
        self.state().descriptors_max = count;
    }

    /// Makes it a file system that cannot punch holes.
    pub fn refuse_holes(&self) {
        self.state().has_holes = false;
    }

    /// The space taken by the files whose paths contain `part`.
    pub fn used_bytes(&self, part: &str) -> u64 {
        self.state().used(part)
    }

    /// The paths that contain `part`, sorted.
    pub fn paths(&self, part: &str) -> Vec<PathBuf> {
        self.state().names.keys().filter(|path| mentions(path, part)).cloned().collect()
    }

    /// How often files were synced.
    pub fn syncs(&self) -> u64 {
        self.state().syncs
    }

    pub fn reads(&self) -> u64 {
        self.state().reads
    }

    pub fn written_bytes(&self) -> u64 {
        self.state().written
    }
}

impl FileSystem for FakeDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.naming(path)?.dirs.extend(path.ancestors().map(Into::into));
        Ok(())
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let state = self.naming(dir)?;
        let paths = state.names.keys().chain(&state.dirs).filter(|path| path.parent() == Some(dir));
        Ok(paths.filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let state = &mut *self.state();
        state.admit(Call::SyncDir, dir)?;
        state.descriptor()?;
        if !state.ignores(Call::SyncDir, dir) {
            state.unsynced_names.extract_if(.., |it| it.dir == dir).for_each(|it| it.apply(&mut state.saved_names));
        }
        Ok(())
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let state = self.naming(path)?;
        self.handle(&state, path, state.find(path)?)
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let mut state = self.naming(path)?;
        state.descriptor()?;
        let id = state.find(path).unwrap_or_else(|_| {
            state.next_inode += 1;
            let id = state.next_inode;
            state.name(None, Some((path, id)));
            id
        });
        state.inode(id).edit(Edit::Resize(0));
        self.handle(&state, path, id)
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        let mut state = self.naming(path)?;
        if !state.locks.insert(path.into()) {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(Box::new(Lock { disk: self.clone(), life: state.life, path: path.into() }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.naming(from)?;
        state.find(from).map(|id| state.name(Some(from), Some((to, id))))
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.naming(to)?;
        if state.find(to).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        state.find(from).map(|id| state.name(None, Some((to, id))))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.naming(path)?;
        state.find(path).map(|_| state.name(Some(path), None))
    }

    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(self.state().free())
    }
}

struct Lock {
    disk: FakeDisk,
    life: u64,
    path: PathBuf,
}

impl Drop for Lock {
    fn drop(&mut self) {
        let mut state = self.disk.state();
        if state.life == self.life {
            state.locks.remove(&self.path);
        }
    }
}

struct Handle {
    disk: FakeDisk,
    life: u64,
    path: PathBuf,
    inode: u64,
    _descriptor: Arc<()>,
}

impl Handle {
    fn state(&self) -> io::Result<MutexGuard<'_, State>> {
        Some(self.disk.state()).filter(|state| state.life == self.life).ok_or(io::Error::other("the process has died"))
    }

    fn resize(&self, size: impl FnOnce(u64) -> u64) -> io::Result<()> {
        let mut state = self.state()?;
        state.admit(Call::Write, &self.path)?;
        let old = state.inode(self.inode).cached.len() as u64;
        let new = size(old);
        if new.saturating_sub(old) > state.free() {
            return Err(ErrorKind::StorageFull.into());
        }
        state.inode(self.inode).edit(Edit::Resize(new as usize));
        Ok(())
    }
}

impl File for Handle {
    fn size(&self) -> io::Result<u64> {
        Ok(self.state()?.inode(self.inode).cached.len() as u64)
    }

    fn birth_time(&self) -> io::Result<Option<u64>> {
        self.state().map(|_| Some(self.inode))
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut state = self.state()?;
        state.admit(Call::Read, &self.path)?;
        state.reads += 1;
        let rest = state.inode(self.inode).cached.get(offset as usize..).unwrap_or_default();
        bytes.copy_from_slice(rest.get(..bytes.len()).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut state = self.state()?;
        let mut outcome = state.admit(Call::Write, &self.path);
        let mut count = match outcome {
            Ok(()) => bytes.len(),
            Err(_) if state.crashed => return outcome,
            Err(_) => state.rng.usize(..=bytes.len()) / 512 * 512,
        };
        let room = state.free().saturating_add(state.inode(self.inode).cached.len() as u64).saturating_sub(offset);
        if count as u64 > room {
            (count, outcome) = (room as usize, Err(ErrorKind::StorageFull.into()));
        }
        if count > 0 {
            state.written += count as u64;
            state.inode(self.inode).edit(Edit::Write(offset as usize, bytes[..count].into()));
        }
        outcome
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.resize(|_| size)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        self.resize(|old| old.max(size))
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        let mut state = self.state()?;
        state.admit(Call::Write, &self.path)?;
        if !state.has_holes {
            return Err(ErrorKind::Unsupported.into());
        }
        if state.names.values().filter(|id| **id == self.inode).count() <= 1 {
            let inode = state.inode(self.inode);
            let (start, end) = (range.start as usize, inode.cached.len().min(range.end as usize));
            if start < end {
                inode.edit(Edit::Write(start, vec![0; end - start]));
                inode.holes.extend(start.div_ceil(SECTOR)..end / SECTOR);
            }
        }
        Ok(())
    }

    fn free_gradually(&self, step_bytes: u64) {
        let has_no_name = self.state().is_ok_and(|state| !state.names.values().any(|id| *id == self.inode));
        if has_no_name && let Ok(size) = self.size() {
            let _ = (1..size.div_ceil(step_bytes)).rev().try_for_each(|steps| self.truncate(steps * step_bytes));
        }
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.state()?;
        let outcome = state.admit(Call::Sync, &self.path);
        if state.crashed || state.ignores(Call::Sync, &self.path) {
            return outcome;
        }
        state.syncs += 1;
        let inode = state.inodes.entry(self.inode).or_default();
        if outcome.is_ok() {
            inode.unsynced.drain(..).for_each(|edit| apply(&mut inode.saved, &edit));
        } else {
            // As on Linux, the lost pages count as clean from now on. The file's size is still to be saved.
            inode.tear(&mut state.rng);
            inode.unsynced.push(Edit::Resize(inode.cached.len()));
        }
        outcome
    }
}
