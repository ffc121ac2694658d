//! Copies the data directory of a running broker, as it was at one moment.
//!
//! The stores reach their files through a [`LiveDisk`], and know nothing of backups. While there is one, that keeps for
//! the `snapshot` whatever a store is about to overwrite or remove. The copy is thus what killing the broker at that
//! moment would have left, which has all that was confirmed.

mod live_disk;
mod snapshot;

use std::fs;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

pub use self::live_disk::LiveDisk;
use self::snapshot::{Listed, Snapshot};
use super::definitions::Definitions;
use super::fs::Disk;
use super::layout::{Layout, Sizes};

/// The file that makes a directory a data directory. It comes last, so that no broker starts on a part of a backup.
pub const LAST_FILE: &str = "format";

/// A backup that is being read. There is one at a time.
pub struct Backup {
    disk: LiveDisk,
    snapshot: Arc<Snapshot>,
    files: Vec<Listed>,
}

impl Backup {
    /// Fixes the moment. Writes to the directory wait while it is being listed. There is none if another is under way.
    pub fn begin(disk: &LiveDisk) -> io::Result<Option<Self>> {
        Ok(disk.begin_snapshot()?.map(|(snapshot, files)| Self { disk: disk.clone(), snapshot, files }))
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }

    /// Gives `take` each file: its path within the directory, its size and its contents.
    pub fn read(self, mut take: impl FnMut(&Path, u64, &mut dyn Read) -> io::Result<()>) -> io::Result<()> {
        let layout = Layout { fs: Arc::new(Disk), root: self.snapshot.dir.clone(), sizes: Sizes::STANDARD };
        let definitions = Definitions::path(&layout);
        for file in &self.files {
            let mut contents = self.snapshot.open(file)?;
            if definitions.file_name() == Some(file.name.as_os_str()) {
                io::copy(&mut contents, &mut fs::File::create(&definitions)?)?;
                forget_member(&layout)?;
                take(&file.name, fs::metadata(&definitions)?.len(), &mut fs::File::open(&definitions)?)?;
            } else {
                take(&file.name, file.size, &mut contents)?;
            }
            self.snapshot.release(file);
        }
        Ok(())
    }
}

/// The member goes on voting after the backup. Whoever starts on the copy must therefore join as a new one.
fn forget_member(layout: &Layout) -> io::Result<()> {
    let mut definitions = Definitions::existing(layout.clone());
    if definitions.stored_state()?.identity.is_some() {
        definitions.rejoin(false)?;
    }
    Ok(())
}

impl Drop for Backup {
    fn drop(&mut self) {
        self.disk.end_snapshot(&self.snapshot);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::seeded::rng::Rng;
    use crate::store::fs::FileSystem;

    /// Changes a file of `log/` in one of the ways that a store can.
    fn change(disk: &LiveDisk, log: &Path, rng: &mut Rng) {
        let mut path = || log.join(rng.in_range(..8).to_string());
        let (path, other) = (path(), path());
        let (offset, len) = (rng.in_range(..300_000) as u64, rng.in_range(..100_000));
        // Many of these fail, for a file that is not there.
        let _ = match rng.in_range(..8) {
            0 => disk.remove(&path),
            1 => disk.rename(&path, &other),
            2 => disk.create(&path).and_then(|file| file.write(0, &vec![1 + rng.in_range(..255) as u8; 3 * len])),
            3 => disk.open(&path).and_then(|file| file.truncate(offset)),
            4 => disk.open(&path).and_then(|file| file.punch_hole(offset..offset + 1 + len as u64)),
            5 => disk.open(&path).and_then(|file| disk.remove(&path).map(|()| file.free_gradually(4096))),
            _ => disk.open(&path).and_then(|file| file.write(offset, &vec![1 + rng.in_range(..255) as u8; len])),
        };
    }

    #[test]
    fn a_backup_has_the_files_as_they_were_however_they_change() {
        for seed in 0..20 {
            let (home, rng) = (tempfile::tempdir().unwrap(), &mut Rng::new(seed));
            let (disk, log) = (LiveDisk::new(home.path()), home.path().join("log"));
            disk.create_dir(&log).unwrap();
            (0..60).for_each(|_| change(&disk, &log, rng));
            let read = |name: String| (Path::new("log").join(&name), fs::read(log.join(&name)).unwrap());
            let expected: BTreeMap<_, _> = disk.list(&log).unwrap().into_iter().map(read).collect();

            let (backup, mut copied) = (Backup::begin(&disk).unwrap().unwrap(), BTreeMap::new());
            assert!(Backup::begin(&disk).unwrap().is_none());
            let take = |name: &Path, size, contents: &mut dyn Read| {
                let mut bytes = Vec::new();
                while contents.take(50_000).read_to_end(&mut bytes)? > 0 {
                    (0..4).for_each(|_| change(&disk, &log, rng));
                }
                assert_eq!(bytes.len() as u64, size);
                copied.insert(name.to_owned(), bytes);
                Ok(())
            };
            backup.read(take).unwrap();
            assert!(copied == expected, "seed {seed}");
            assert_eq!(disk.list(home.path()).unwrap(), ["log"]);
        }
    }
}
