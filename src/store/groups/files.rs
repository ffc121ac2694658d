//! The names of the files in `groups/`, and the framing that its log and its checkpoints share.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::decision::{ClockOffset, Invalid, NUMBER_MAX, read_number};
use crate::amqp::{Put, Reader};
use crate::ids::MemberId;
use crate::store::fs::read_at_most;
use crate::store::layout::Layout;
use crate::store::record::FIELDS_OFFSET;
pub use crate::store::record::put as put_record;
use crate::store::replication::{LogEntry, Position, Vote};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Name {
    Checkpoint,
    /// A checkpoint file that is being written whole.
    NewCheckpoint,
    /// The salt is random, so that neither a file's earlier contents nor a message's body can pass for its records.
    Log {
        generation: u64,
        salt: u64,
    },
    /// A log file before its first sync. Unlike one that has been renamed, it may show no record and not be damaged.
    NewLog {
        salt: u64,
    },
    Blocks(u32),
    Scratch,
}

impl Name {
    fn parse(text: &str) -> Option<Self> {
        let number = |digits| u64::from_str_radix(digits, 16).ok();
        let name = match text.split_once('.') {
            Some((stem, "log")) => {
                let (generation, salt) = stem.split_once('-')?;
                Self::Log { generation: number(generation).filter(|it| *it <= NUMBER_MAX)?, salt: number(salt)? }
            }
            Some((stem, "log.new")) => Self::NewLog { salt: number(stem)? },
            Some((stem, "blocks")) => Self::Blocks(number(stem)?.try_into().ok()?),
            _ => [Self::Checkpoint, Self::NewCheckpoint, Self::Scratch].into_iter().find(|it| it.text() == text)?,
        };
        (name.text() == text).then_some(name)
    }

    fn text(self) -> String {
        match self {
            Self::Checkpoint => "checkpoint".into(),
            Self::NewCheckpoint => "checkpoint.new".into(),
            Self::Log { generation, salt } => format!("{generation:08x}-{salt:016x}.log"),
            Self::NewLog { salt } => format!("{salt:016x}.log.new"),
            Self::Blocks(number) => format!("{number:08x}.blocks"),
            Self::Scratch => "scratch".into(),
        }
    }

    pub fn path(self, layout: &Layout) -> PathBuf {
        dir(layout).join(self.text())
    }
}

pub fn dir(layout: &Layout) -> PathBuf {
    layout.root.join("groups")
}

/// In the order of their names. A directory that is missing has none.
pub fn list(layout: &Layout) -> io::Result<Vec<Name>> {
    let mut names = match layout.fs.list(&dir(layout)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        names => names?,
    };
    names.sort_unstable();
    Ok(names.iter().filter_map(|name| Name::parse(name)).collect())
}

pub fn sync_dir(layout: &Layout) -> io::Result<()> {
    layout.fs.sync_dir(&dir(layout))
}

pub fn read_whole(layout: &Layout, path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    read_at_most(&*layout.fs.open(path)?, 0, u64::MAX, &mut bytes).map(|()| bytes)
}

/// Makes a file end with `tail`, which was read from it at `offset`, and makes that safe.
///
/// What an earlier process wrote may be in the kernel's cache only. If its sync failed, the kernel has even forgotten that
/// the disk lacks it, so a sync alone would not do.
pub fn save_tail(layout: &Layout, path: &Path, offset: u64, tail: &[u8]) -> io::Result<()> {
    let file = layout.fs.open(path)?;
    file.truncate(offset + tail.len() as u64)?;
    file.write(offset, tail)?;
    file.sync()
}

/// Whether an error says that data is gone, and not only that it cannot be read for now.
pub fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::NotFound | ErrorKind::UnexpectedEof)
}

impl From<Invalid> for io::Error {
    fn from(invalid: Invalid) -> Self {
        Self::new(ErrorKind::InvalidData, invalid)
    }
}

pub fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize()
}

/// The kind and the fields of an intact record.
pub fn open_record(record: &[u8]) -> (u8, Reader<'_>) {
    (record[FIELDS_OFFSET - 1], Reader::new(&record[FIELDS_OFFSET..]))
}

pub fn put_numbers<const N: usize>(out: &mut Vec<u8>, numbers: [u64; N]) {
    out.extend_from_slice(numbers.map(u64::to_be_bytes).as_flattened());
}

pub fn read_member(fields: &mut Reader<'_>) -> Result<MemberId, Invalid> {
    fields.u64()?.try_into().map(MemberId).map_err(|_| Invalid)
}

pub fn put_vote(out: &mut Vec<u8>, vote: Vote, offset: ClockOffset) {
    put_numbers(out, [vote.term, vote.voted_for.map_or(0, |id| id.0.get()), vote.commit, offset.0.cast_unsigned()]);
}

pub fn read_vote(fields: &mut Reader<'_>) -> Result<(Vote, ClockOffset), Invalid> {
    let (term, voted_for, commit) = (fields.u64()?, fields.u64()?.try_into().ok().map(MemberId), fields.u64()?);
    Ok((Vote { term, voted_for, commit }, ClockOffset(fields.u64()?.cast_signed())))
}

/// A place in a group's log, with the members as of there.
pub fn put_position(out: &mut Vec<u8>, position: Position, members: &[u8]) {
    put_numbers(out, [position.index, position.term]);
    out.put_long_str(members);
}

pub fn read_position(fields: &mut Reader<'_>) -> Result<(Position, Bytes), Invalid> {
    Ok((Position { index: read_number(fields)?, term: fields.u64()? }, Bytes::copy_from_slice(fields.long_str()?)))
}

pub fn put_log_entry(out: &mut Vec<u8>, entry: &LogEntry) {
    out.put_u64(entry.term);
    out.put_u8(entry.changes_members.into());
    out.put_long_str(&entry.data);
}

pub fn read_log_entry(fields: &mut Reader<'_>) -> Result<LogEntry, Invalid> {
    let (term, changes_members) = (fields.u64()?, fields.u8()? != 0);
    Ok(LogEntry { term, changes_members, data: Bytes::copy_from_slice(fields.long_str()?) })
}
