//! `leveret backup`, which unpacks a running broker's archive into a directory.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use bytesize::ByteSize;
use serde_json::Value;

use super::arguments::Backup;
use super::output::{self, cell, items, print_table};
use super::progress::Progress;
use crate::cli::print;
use crate::management::BACKUP_MANIFEST;
use crate::server::Error;
use crate::store::backup::LAST_FILE;

/// A piece of this size that has only zeros becomes a hole.
const PIECE_BYTES: u64 = 64 << 10;
/// The page cache is not left to gather more. Writing all of that at once would stall a broker on the same disk.
const UNSYNCED_BYTES_MAX: u64 = 8 << 20;
const LISTED_QUEUES_MAX: usize = 20;

struct Unpacking<'a> {
    dir: &'a Path,
    progress: Progress,
    manifest: Value,
    bytes: u64,
    /// The names in `dir` that it has made.
    made: BTreeSet<PathBuf>,
}

fn cut_short(error: io::Error) -> Error {
    Error::new(format!("the broker's answer was cut short ({error}); its log may say why"))
}

fn sync_dir(dir: &Path) -> Result<(), Error> {
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(|error| Error::in_file(dir, error))
}

/// It holds password hashes, so only its owner reads it.
fn create_dir(dir: &Path) -> Result<(), Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(|error| Error::in_file(dir, error))
}

impl Unpacking<'_> {
    fn unpack(&mut self, archive: impl Read) -> Result<(), Error> {
        let mut archive = tar::Archive::new(BufReader::with_capacity(4 * PIECE_BYTES as usize, archive));
        for entry in archive.entries().map_err(cut_short)? {
            let entry = entry.map_err(cut_short)?;
            let (name, size) = (entry.path().map_err(cut_short)?.into_owned(), entry.size());
            let is_plain = name.components().all(|part| matches!(part, Component::Normal(_)));
            let Some(first) = name.iter().next().filter(|_| is_plain && entry.header().entry_type().is_file()) else {
                return Err(Error::new(format!("the archive has {name:?}, which no data directory has")));
            };
            let is_last = name == Path::new(LAST_FILE);
            if is_last {
                self.made.iter().filter(|path| path.is_dir()).try_for_each(|dir| sync_dir(dir))?;
                sync_dir(self.dir)?;
            }
            self.made.insert(self.dir.join(first));
            let path = self.dir.join(&name);
            create_dir(path.parent().unwrap_or(self.dir))?;
            self.write_file(&path, size, entry)?;
            if name == Path::new(BACKUP_MANIFEST) {
                let text = fs::read(&path).map_err(|error| Error::in_file(&path, error))?;
                self.manifest = serde_json::from_slice(&text).map_err(|error| Error::in_file(&path, error))?;
            } else if is_last {
                return sync_dir(self.dir);
            }
        }
        Err(cut_short(io::ErrorKind::UnexpectedEof.into()))
    }

    fn write_file(&mut self, path: &Path, size: u64, mut contents: impl Read) -> Result<(), Error> {
        let failed = |error| Error::in_file(path, error);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).map_err(failed)?;
        let (zeros, mut piece) = (vec![0; PIECE_BYTES as usize], Vec::new());
        for offset in (0..size).step_by(PIECE_BYTES as usize) {
            if self.progress.is_cancelled() {
                return Err(Error::new("cancelled"));
            }
            piece.resize(PIECE_BYTES.min(size - offset) as usize, 0);
            contents.read_exact(&mut piece).map_err(cut_short)?;
            if !zeros.starts_with(&piece) {
                file.write_all_at(&piece, offset).map_err(failed)?;
            }
            if offset > 0 && offset % UNSYNCED_BYTES_MAX == 0 {
                file.sync_data().map_err(failed)?;
            }
            self.bytes += piece.len() as u64;
            let total = self.manifest["bytes"].as_u64().unwrap_or_default();
            self.progress.show(|| format!("copied {} of {}", ByteSize(self.bytes), ByteSize(total)));
        }
        file.set_len(size).and_then(|()| file.sync_all()).map_err(failed)
    }
}

fn describe(manifest: &Value, dir: &Path) -> Result<(), Error> {
    let size = ByteSize(manifest["bytes"].as_u64().unwrap_or_default());
    let mut lines = vec![format!("backed up {} to {} ({size})", cell(&manifest["node"]), dir.display())];
    let lacking = items(&manifest["incomplete_queues"]);
    if manifest["in_cluster"] == true {
        lines.push("It is a copy of this node alone, and joins its cluster as a new member.".into());
        lines.push(match manifest["has_all_definitions"] == true {
            true => "It has all definitions.".into(),
            false => "The node is not in touch with a majority, so its definitions may be out of date.".into(),
        });
        lines.push(match lacking.len() {
            0 => "It has the messages of all durable queues.".into(),
            count => format!("It has the messages of the durable queues, except for these {count}:"),
        });
    }
    let mut table: Vec<_> = lines.into_iter().map(|line| vec![line]).collect();
    for queue in lacking.iter().take(LISTED_QUEUES_MAX) {
        let reason = match queue["reason"].as_str() {
            Some("other_node") => "none: it is on another node",
            Some("no_member") => "none: it has no member on this node",
            Some("no_leader") => "perhaps not all: it has no leader",
            _ => "not all: its member on this node is behind",
        };
        table.push(vec![String::new(), cell(&queue["vhost"]), cell(&queue["name"]), reason.into()]);
    }
    table.extend((lacking.len() > LISTED_QUEUES_MAX).then(|| vec![format!("{BACKUP_MANIFEST} lists them all.")]));
    print_table(&table)
}

pub fn backup(command: &Backup) -> Result<(), Error> {
    let dir = &command.dir;
    let existed = match fs::read_dir(dir) {
        Ok(mut names) => match names.any(|name| name.is_ok_and(|name| name.file_name() != "lost+found")) {
            true => return Err(Error::in_file(dir, "it is not empty, and a backup overwrites nothing")),
            false => true,
        },
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        Err(error) => return Err(Error::in_file(dir, error)),
    };
    let archive = command.target().connect()?.download("backup")?;
    create_dir(dir)?;
    let mut unpacking =
        Unpacking { dir, progress: Progress::start()?, manifest: Value::Null, bytes: 0, made: BTreeSet::new() };
    if let Err(error) = unpacking.unpack(archive) {
        // A part must not be taken for a backup.
        for path in &unpacking.made {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        }
        if !existed {
            let _ = fs::remove_dir(dir);
        }
        return Err(error);
    }
    unpacking.progress.clear();
    if !existed {
        sync_dir(&dir.join(".."))?;
    }
    let manifest = &unpacking.manifest;
    if command.json { print(&output::json(manifest)) } else { describe(manifest, dir) }?;
    // What other nodes hold is for their own backups, but this node's share must be whole.
    let is_elsewhere = |queue: &Value| queue["reason"] == "other_node" || queue["reason"] == "no_member";
    if manifest["has_all_definitions"] == false || !items(&manifest["incomplete_queues"]).iter().all(is_elsewhere) {
        return Err(Error::in_file(
            dir,
            "it is kept, but may lack some of what was confirmed, since the node is behind",
        ));
    }
    Ok(())
}
