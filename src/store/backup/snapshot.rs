//! The files of a data directory as they were at one moment, while the stores go on changing them.
//!
//! A file that loses its name first gets another. A *chunk* of a file that is about to change is first copied to the
//! *undo* file. Both are kept only until that file has been read. If either fails, so does the backup, and never a store.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::LAST_FILE;
use crate::store::fs::options;
use crate::store::lock;

/// What is copied, in this order. Those that change most come first, so that little has to be kept for them.
const CONTENTS: [&str; 7] = ["definitions.redb", "log", "groups", "ids", "segments", "has-group-store", LAST_FILE];
/// A start removes it.
const LEFT_OUT: &str = "scratch";
const CHUNK_BYTES: u64 = 64 << 10;

/// A file's device and inode, which stay the same when it is renamed.
type FileId = (u64, u64);

fn id_of(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

pub struct Listed {
    /// Within the data directory.
    pub name: PathBuf,
    pub size: u64,
    id: FileId,
}

/// A file that has yet to be read.
struct Unread {
    path: PathBuf,
    size: u64,
    /// Its path is a second name, which the snapshot has made.
    is_linked: bool,
    /// By their offsets in the file, where its changed chunks are in the undo file.
    chunks: BTreeMap<u64, u64>,
}

#[derive(Default)]
struct State {
    unread: BTreeMap<FileId, Unread>,
    undo_bytes: u64,
    fault: Option<String>,
}

impl State {
    fn check(&self) -> io::Result<()> {
        let explain = |fault| io::Error::other(format!("what has changed meanwhile could not be kept: {fault}"));
        self.fault.as_ref().map(explain).map_or(Ok(()), Err)
    }
}

pub struct Snapshot {
    pub dir: PathBuf,
    undo: File,
    state: Mutex<State>,
}

fn list(root: &Path, name: PathBuf, files: &mut Vec<Listed>) -> io::Result<()> {
    let metadata = match fs::metadata(root.join(&name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        metadata => metadata?,
    };
    if metadata.is_dir() {
        for entry in fs::read_dir(root.join(&name))? {
            let entry = entry?;
            // The stores make no directory here, and `lost+found` cannot be read.
            if entry.file_name() != LEFT_OUT && !entry.file_type()?.is_dir() {
                list(root, name.join(entry.file_name()), files)?;
            }
        }
    } else if metadata.is_file() {
        files.push(Listed { name, size: metadata.len(), id: id_of(&metadata) });
    }
    Ok(())
}

impl Snapshot {
    /// Nothing may change in `root` meanwhile. `dir` is for what it keeps.
    pub fn take(root: &Path, dir: PathBuf) -> io::Result<(Self, Vec<Listed>)> {
        let mut files = Vec::new();
        CONTENTS.into_iter().try_for_each(|name| list(root, name.into(), &mut files))?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let undo = options().create(true).truncate(true).open(dir.join("undo"))?;
        let unread = files.iter().map(|Listed { name, size, id }| {
            (*id, Unread { path: root.join(name), size: *size, is_linked: false, chunks: BTreeMap::new() })
        });
        let state = Mutex::new(State { unread: unread.collect(), ..State::default() });
        Ok((Self { dir, undo, state }, files))
    }

    /// Runs `keep` if the file has yet to be read. It also gets the size of the undo file.
    fn keep(&self, file: io::Result<Metadata>, keep: impl FnOnce(FileId, &mut Unread, &mut u64) -> io::Result<()>) {
        let State { unread, undo_bytes, fault } = &mut *lock(&self.state);
        let outcome = match file.map(|metadata| id_of(&metadata)) {
            _ if fault.is_some() => return,
            Ok(id) => unread.get_mut(&id).map_or(Ok(()), |file| keep(id, file, undo_bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        };
        *fault = outcome.err().map(|error| error.to_string());
    }

    /// The file at this path, if there is one, is about to lose that name.
    pub fn keep_file(&self, path: &Path) {
        self.keep(fs::metadata(path), |(device, inode), file, _| {
            if !file.is_linked {
                let link = self.dir.join(format!("{device:x}-{inode:x}"));
                fs::hard_link(path, &link)?;
                (file.path, file.is_linked) = (link, true);
            }
            Ok(())
        });
    }

    /// The file at this path, if there is one, is about to be emptied.
    pub fn keep_contents(&self, path: &Path) {
        self.keep(fs::metadata(path), |_, file, undo_bytes| {
            self.copy_chunks(&File::open(path)?, 0..u64::MAX, file, undo_bytes)
        });
    }

    /// These bytes are about to change.
    pub fn keep_range(&self, source: &File, range: Range<u64>) {
        self.keep(source.metadata(), |_, file, undo_bytes| self.copy_chunks(source, range, file, undo_bytes));
    }

    fn copy_chunks(&self, source: &File, range: Range<u64>, file: &mut Unread, undo_bytes: &mut u64) -> io::Result<()> {
        let (end, mut bytes) = (range.end.min(file.size), Vec::new());
        let starts = (range.start / CHUNK_BYTES * CHUNK_BYTES..end).step_by(CHUNK_BYTES as usize);
        for start in starts.filter(|_| range.start < end) {
            if file.chunks.contains_key(&start) {
                continue;
            }
            bytes.resize(CHUNK_BYTES.min(file.size - start) as usize, 0);
            source.read_exact_at(&mut bytes, start)?;
            self.undo.write_all_at(&bytes, *undo_bytes)?;
            file.chunks.insert(start, *undo_bytes);
            *undo_bytes += bytes.len() as u64;
        }
        Ok(())
    }

    pub fn open<'a>(&'a self, listed: &'a Listed) -> io::Result<impl Read + 'a> {
        // With the lock, the name cannot go between here and the opening.
        let state = lock(&self.state);
        state.check()?;
        let unread = state.unread.get(&listed.id);
        let unread = unread.ok_or_else(|| io::Error::other(format!("{:?} has a second name", listed.name)))?;
        Ok(Contents { snapshot: self, listed, file: File::open(&unread.path)?, offset: 0 })
    }

    /// The file has been read.
    pub fn release(&self, listed: &Listed) {
        let unread = lock(&self.state).unread.remove(&listed.id);
        // What is left goes with the directory.
        let _ = unread.filter(|file| file.is_linked).map(|file| fs::remove_file(file.path));
    }

    pub fn release_all(&self) {
        lock(&self.state).unread.clear();
    }
}

struct Contents<'a> {
    snapshot: &'a Snapshot,
    listed: &'a Listed,
    file: File,
    offset: u64,
}

impl Read for Contents<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let within = self.offset % CHUNK_BYTES;
        let len = (CHUNK_BYTES - within).min(self.listed.size - self.offset).min(bytes.len() as u64);
        let bytes = &mut bytes[..len as usize];
        // No store waits for this read. One that has spoilt it has kept the chunk before, which shows below.
        let read = self.file.read_exact_at(bytes, self.offset);
        let state = lock(&self.snapshot.state);
        state.check()?;
        let kept = state.unread[&self.listed.id].chunks.get(&(self.offset - within)).copied();
        drop(state);
        kept.map_or(read, |offset| self.snapshot.undo.read_exact_at(bytes, offset + within))?;
        self.offset += len;
        Ok(bytes.len())
    }
}
