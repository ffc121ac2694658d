//! The real file system, for a data directory that may be backed up while it is in use.

use std::fmt;
use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use super::snapshot::{Listed, Snapshot};
use crate::store::fs::{Disk, File, FileSystem, options};

/// Where a backup keeps what the stores have removed or overwritten.
const KEPT_DIR: &str = "backup.tmp";

struct Shared {
    root: PathBuf,
    /// Each change of a file holds this for reading, so a snapshot begins between two of them.
    snapshot: RwLock<Option<Arc<Snapshot>>>,
}

/// Its clones are the same disk.
#[derive(Clone)]
pub struct LiveDisk(Arc<Shared>);

impl fmt::Debug for LiveDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.root.fmt(f)
    }
}

impl LiveDisk {
    pub fn new(root: &Path) -> Self {
        Self(Arc::new(Shared { root: root.into(), snapshot: RwLock::default() }))
    }

    /// Removes what a backup has left that was cut short by the end of its process. The directory must be locked.
    pub fn remove_leftovers(&self) {
        let dir = self.0.root.join(KEPT_DIR);
        match fs::remove_dir_all(&dir) {
            Err(error) if error.kind() != ErrorKind::NotFound => tracing::warn!("cannot remove {dir:?}: {error}"),
            _ => {}
        }
    }

    pub(super) fn begin_snapshot(&self) -> io::Result<Option<(Arc<Snapshot>, Vec<Listed>)>> {
        let mut current = self.0.snapshot.write().unwrap_or_else(PoisonError::into_inner);
        if current.is_some() {
            return Ok(None);
        }
        let (snapshot, files) = Snapshot::take(&self.0.root, self.0.root.join(KEPT_DIR))?;
        Ok(Some((current.insert(Arc::new(snapshot)).clone(), files)))
    }

    pub(super) fn end_snapshot(&self, snapshot: &Snapshot) {
        // Freeing the space may take a while, and no write waits for that.
        snapshot.release_all();
        self.remove_leftovers();
        *self.0.snapshot.write().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn change<T>(&self, keep: impl FnOnce(&Snapshot), change: impl FnOnce() -> T) -> T {
        let snapshot = self.0.snapshot.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(snapshot) = &*snapshot {
            keep(snapshot);
        }
        change()
    }

    fn file(&self, file: fs::File) -> Box<dyn File> {
        Box::new(LiveFile { file, disk: self.clone() })
    }
}

impl FileSystem for LiveDisk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        Disk.create_dir(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        Disk.list(dir)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        Disk.sync_dir(dir)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(self.file(options().open(path)?))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let create = || options().create(true).truncate(true).open(path);
        Ok(self.file(self.change(|snapshot| snapshot.keep_contents(path), create)?))
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        Disk.lock(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change(|snapshot| [from, to].into_iter().for_each(|it| snapshot.keep_file(it)), || Disk.rename(from, to))
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change(|_| {}, || Disk.link(from, to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.change(|snapshot| snapshot.keep_file(path), || Disk.remove(path))
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        Disk::free_bytes(path)
    }
}

struct LiveFile {
    file: fs::File,
    disk: LiveDisk,
}

impl LiveFile {
    fn change(&self, range: Range<u64>, change: impl FnOnce(&fs::File) -> io::Result<()>) -> io::Result<()> {
        self.disk.change(|snapshot| snapshot.keep_range(&self.file, range), || change(&self.file))
    }
}

impl File for LiveFile {
    fn size(&self) -> io::Result<u64> {
        File::size(&self.file)
    }

    fn birth_time(&self) -> io::Result<Option<u64>> {
        self.file.birth_time()
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        File::read(&self.file, offset, bytes)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.change(offset..offset + bytes.len() as u64, |file| File::write(file, offset, bytes))
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.change(size..u64::MAX, |file| file.truncate(size))
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        self.change(0..0, |file| file.allocate(size))
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        self.change(range.clone(), |file| file.punch_hole(range))
    }

    /// A file that a backup needs has a second name, and is left alone for that.
    fn free_gradually(&self, step_bytes: u64) {
        self.file.free_gradually(step_bytes);
    }

    fn start_sync(&self) {
        self.file.start_sync();
    }

    fn sync(&self) -> io::Result<()> {
        File::sync(&self.file)
    }
}
