//! The seam between the store and the operating system, so that tests can cut the power.

use std::ffi::CString;
use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::ops::Range;
#[cfg(any(target_os = "linux", target_os = "macos"))]
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

/// A change to a directory's entries is safe only after [`FileSystem::sync_dir`].
pub trait FileSystem: Send + Sync {
    /// Makes a directory and its missing parents, safely.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// The names in a directory, in no order.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    fn open(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Makes an empty file, in place of any other of that name.
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Locks a file until the result is dropped. Fails with [`ErrorKind::WouldBlock`] if it is locked already.
    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Gives a file's contents a second name, which outlives the first.
    fn link(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn free_bytes(&self, path: &Path) -> io::Result<u64>;
}

/// A change to a file is safe only after [`File::sync`].
pub trait File: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// When the file was made, in nanoseconds, if the file system knows. No copy keeps it, and no program can set it.
    fn birth_time(&self) -> io::Result<Option<u64>>;
    /// Fills all of `bytes`, or fails.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Grows the file to `size` with zeros that have real blocks behind them.
    fn allocate(&self, size: u64) -> io::Result<()>;
    /// Gives the blocks of a range back to the file system, after which the range reads as zeros. It does nothing to a
    /// file that has a second name, since that is somebody's copy. Some file systems fail with
    /// [`ErrorKind::Unsupported`].
    fn punch_hole(&self, range: Range<u64>) -> io::Result<()>;
    /// Gives back the blocks of a file that has no name any more, `step_bytes` at a time. Closing it would free them all
    /// at once, and where the file system then tells the device to discard them, every sync waits for that.
    fn free_gradually(&self, step_bytes: u64);
    /// Hints that a sync is coming, so that the disk can start on it.
    fn start_sync(&self) {}
    fn sync(&self) -> io::Result<()>;
}

pub(super) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

pub(super) fn lacks_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Removes a file that may be gone already.
pub(super) fn remove_if_exists(fs: &dyn FileSystem, path: &Path) -> io::Result<()> {
    fs.remove(path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// The same, but returns the file for [`File::free_gradually`], if it could be opened.
pub(super) fn unlink(fs: &dyn FileSystem, path: &Path) -> io::Result<Option<Box<dyn File>>> {
    let file = fs.open(path).ok();
    remove_if_exists(fs, path).map(|()| file)
}

/// Reads up to `limit` bytes into `bytes`: fewer if the file ends first.
pub(super) fn read_at_most(file: &dyn File, offset: u64, limit: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
    bytes.resize(file.size()?.saturating_sub(offset).min(limit) as usize, 0);
    file.read(offset, bytes)
}

/// The real file system.
#[derive(Clone, Copy, Debug)]
pub struct Disk;

impl Disk {
    /// The space that an unprivileged process can still use on the file system of `path`.
    pub fn free_bytes(path: &Path) -> io::Result<u64> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        let mut stats = MaybeUninit::<libc::statvfs>::uninit();
        // SAFETY: both pointers are valid for the call, which fills `stats` when it succeeds.
        let stats = unsafe {
            if libc::statvfs(path.as_ptr(), stats.as_mut_ptr()) != 0 {
                return Err(io::Error::last_os_error());
            }
            stats.assume_init()
        };
        Ok((u128::from(stats.f_bavail) * u128::from(stats.f_frsize)).try_into().unwrap_or(u64::MAX))
    }
}

/// Files hold messages and password hashes, so only their owner reads them.
pub(super) fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

/// Holds a file's lock until it is dropped.
pub(super) struct FileLock(fs::File);

impl FileLock {
    pub(super) fn take(file: fs::File) -> io::Result<Self> {
        file.try_lock()?;
        Ok(Self(file))
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Closing is not enough. While another thread starts a child process, that has a copy of the descriptor.
        self.0.unlock().ok();
    }
}

impl FileSystem for Disk {
    fn create_dir(&self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        self.create_dir(parent)?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        self.sync_dir(parent)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        fs::File::open(dir)?.sync_all()
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(options().open(path)?))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(options().create(true).truncate(true).open(path)?))
    }

    fn lock(&self, path: &Path) -> io::Result<Box<dyn Send + Sync>> {
        Ok(Box::new(FileLock::take(options().create(true).open(path)?)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        match fs::hard_link(from, to) {
            // Some file systems have no links.
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                fs::copy(from, to)?;
                fs::File::open(to)?.sync_all()
            }
            outcome => outcome,
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        Self::free_bytes(path)
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn birth_time(&self) -> io::Result<Option<u64>> {
        let age = self.metadata()?.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        // Some file systems give zero for a time that they do not keep.
        Ok(age.map(|age| age.as_nanos() as u64).filter(|nanoseconds| *nanoseconds != 0))
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(bytes, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    #[cfg(target_os = "linux")]
    fn allocate(&self, size: u64) -> io::Result<()> {
        // SAFETY: the call takes no pointer, and the descriptor is open.
        match unsafe { libc::posix_fallocate(self.as_raw_fd(), 0, size as libc::off_t) } {
            0 => Ok(()),
            libc::EOPNOTSUPP | libc::EINVAL => self.set_len(size),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }

    /// Other systems have no common call for it, so zeros are written.
    #[cfg(not(target_os = "linux"))]
    fn allocate(&self, size: u64) -> io::Result<()> {
        let zeros = vec![0; 1 << 20];
        (self.metadata()?.len()..size)
            .step_by(zeros.len())
            .try_for_each(|offset| self.write_all_at(&zeros[..zeros.len().min((size - offset) as usize)], offset))
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        if self.metadata()?.nlink() > 1 {
            return Ok(());
        }
        punch_hole(self, range.start as libc::off_t, (range.end - range.start) as libc::off_t).map_err(|error| {
            let is_unsupported = [libc::ENOTSUP, libc::ENOSYS, libc::EINVAL].map(Some).contains(&error.raw_os_error());
            if is_unsupported { ErrorKind::Unsupported.into() } else { error }
        })
    }

    fn free_gradually(&self, step_bytes: u64) {
        // A file that still has a name is somebody's copy. After any error, closing the file frees the rest.
        if let Some(metadata) = self.metadata().ok().filter(|metadata| metadata.nlink() == 0) {
            let _ =
                (1..metadata.len().div_ceil(step_bytes)).rev().try_for_each(|steps| self.set_len(steps * step_bytes));
        }
    }

    fn start_sync(&self) {
        #[cfg(target_os = "linux")]
        // SAFETY: the call takes no pointer, and the descriptor is open. The sync that follows reports any error.
        unsafe {
            libc::sync_file_range(self.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE)
        };
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

#[cfg(target_os = "linux")]
fn punch_hole(file: &fs::File, offset: libc::off_t, len: libc::off_t) -> io::Result<()> {
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the call takes no pointer, and the descriptor is open.
    match unsafe { libc::fallocate(file.as_raw_fd(), mode, offset, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(target_os = "macos")]
fn punch_hole(file: &fs::File, fp_offset: libc::off_t, fp_length: libc::off_t) -> io::Result<()> {
    let hole = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset, fp_length };
    // SAFETY: the call only reads `hole`, and the descriptor is open.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &raw const hole) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn punch_hole(_: &fs::File, _: libc::off_t, _: libc::off_t) -> io::Result<()> {
    Err(io::Error::from_raw_os_error(libc::ENOTSUP))
}
