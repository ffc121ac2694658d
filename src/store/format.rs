//! The file that says which format a data directory has, and the upgrade from an older one.
//!
//! Every format can read the files of those before it where they are. So an upgrade only raises the number, which keeps
//! older releases away from records that they do not know.

use std::io::{self, ErrorKind};
use std::path::PathBuf;

use super::error::{At, Error};
use super::fs::read_at_most;
use super::layout::Layout;

/// What a broker that is in no cluster writes, until it stores something in a stream.
pub const SINGLE: u64 = 2;
/// What a node of a cluster or a broker with streams writes, and the newest that this build reads. Its logs and segments
/// are those of [`SINGLE`].
pub const CLUSTER: u64 = 3;
const PREFIX: &str = "leveret storage format ";

fn path(layout: &Layout) -> PathBuf {
    layout.root.join("format")
}

fn text(version: u64) -> String {
    format!("{PREFIX}{version}\n")
}

/// Returns the directory's format, which this build can read, or `None` if the directory has not been set up.
pub fn read(layout: &Layout) -> Result<Option<u64>, Error> {
    let (path, mut bytes) = (path(layout), Vec::new());
    match layout.fs.open(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => read_at_most(&*file.at(&path)?, 0, 256, &mut bytes).at(&path)?,
    }
    let text = String::from_utf8_lossy(&bytes);
    match text.lines().next().and_then(|line| line.strip_prefix(PREFIX)?.parse::<u64>().ok()) {
        Some(version) if version > CLUSTER => Err(Error::FutureFormat(layout.root.clone())),
        Some(version @ 1..) => Ok(Some(version)),
        _ => Err(Error::Damaged { path, cause: "it names no format".into() }),
    }
}

/// The format file says that the directory is set up. So it appears by a rename, after all else is safe.
pub fn create(layout: &Layout, version: u64) -> io::Result<()> {
    let draft = layout.root.join("format.new");
    let file = layout.fs.create(&draft)?;
    file.write(0, text(version).as_bytes())?;
    file.sync()?;
    layout.fs.sync_dir(&layout.root)?;
    layout.fs.rename(&draft, &path(layout))?;
    layout.fs.sync_dir(&layout.root)
}

/// Makes it safe that the directory has at least that format. It must come before anything of that format is stored.
///
/// The file is written over in place. That changes one byte, so it cannot tear, and it needs no free space.
pub fn upgrade(layout: &Layout, version: u64) -> Result<(), Error> {
    let path = path(layout);
    let old = read(layout)?.filter(|old| *old < version);
    let file = layout.fs.open(&path).at(&path)?;
    if let Some(old) = old {
        file.write(0, text(version).as_bytes()).at(&path)?;
        tracing::info!("upgraded {:?} from storage format {old} to {version}", layout.root);
    }
    // This also serves a process that was killed between the write and the sync.
    file.sync().at(&path)
}
