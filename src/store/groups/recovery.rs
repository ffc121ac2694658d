//! Opens the group store: the last checkpoint, and then the log after it. No message in a block is read.
//!
//! Damage in the log or the checkpoints may have taken any member's votes and entries. [`find_damage`] looks for it before
//! the node meets its peers, so that the node gives up its member id first. Only then does [`open`] repair the files.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, mpsc};

use super::block::{BLOCK_ENTRIES_MAX, Block};
use super::block_files::BlockFiles;
use super::checkpoint::{self, Checkpoints, End, Whole, find_whole};
use super::files::{self, Name, is_damage, read_whole, save_tail};
use super::group::{Group, Groups, Health};
use super::link::{self, Client};
use super::log::{self, Log, LogPosition, Record, SpareFiles};
use super::log_scan::{LastFile, Scan, scan};
use super::log_worker::LogWorker;
use super::request::{RecoveredGroups, RecoveredStream, Request};
use super::state_worker::{Recovered, StateWorker};
use super::stream;
use super::stream_state::LOCAL_MEMBER;
use crate::ids::QueueId;
use crate::store::error::{At, Error};
use crate::store::fs::remove_if_exists;
use crate::store::layout::Layout;
use crate::store::paging::jobs::Gauges;
use crate::store::shared::Shared;

/// The bodies of the store's two threads.
pub struct GroupStore {
    pub log: LogWorker,
    pub state: StateWorker,
    pub gauges: Arc<Gauges>,
}

/// An empty file beside `groups/`. It tells a directory that has lost that from one that has never had it.
const MARKER: &str = "has-group-store";

fn was_created(layout: &Layout) -> io::Result<bool> {
    Ok(layout.fs.list(&layout.root)?.iter().any(|name| name == MARKER))
}

/// Sets `groups/` up, unless it has something. No member stores anything before this has returned.
pub fn create(layout: &Layout) -> Result<(), Error> {
    let dir = files::dir(layout);
    layout.fs.create_dir(&dir).at(&dir)?;
    if files::list(layout).at(&dir)?.iter().all(|name| *name == Name::NewCheckpoint) {
        Checkpoints::new(layout.clone(), End::default(), 0).rewrite(&mut Groups::default()).at(&dir)?;
    }
    // An earlier process may have died before it made the names safe.
    files::sync_dir(layout).at(&dir)?;
    let marker = layout.root.join(MARKER);
    if !was_created(layout).at(&marker)? {
        layout.fs.sync_dir(&layout.root).and_then(|()| layout.fs.create(&marker)?.sync()).at(&marker)?;
    }
    layout.fs.sync_dir(&layout.root).at(&marker)
}

/// Whether `groups/` has nothing at all.
pub fn is_absent(layout: &Layout) -> Result<bool, Error> {
    Ok(files::list(layout).at(&files::dir(layout))?.is_empty())
}

fn read_checkpoints(layout: &Layout) -> io::Result<Vec<u8>> {
    match read_whole(layout, &Name::Checkpoint.path(layout)) {
        Err(error) if is_damage(&error) => Ok(Vec::new()),
        outcome => outcome,
    }
}

/// Reads the log after a checkpoint, and gives `change` what it has.
fn replay(layout: &Layout, end: End, mut change: impl FnMut(QueueId, Request) -> io::Result<()>) -> io::Result<Scan> {
    let mut lacks_snapshot = false;
    let mut scan = scan(layout, end.log, |record| {
        match record {
            Record::Change(queue, request) => change(queue, request)?,
            Record::Installed { checkpoint } => lacks_snapshot |= checkpoint > end.number,
            Record::Head { .. } | Record::Mark { .. } => {}
        }
        Ok(())
    })?;
    scan.damage = scan.damage.or(lacks_snapshot.then(|| "a checkpoint with a snapshot is lost".into()));
    Ok(scan)
}

/// Says what is wrong with the files that all members share, if anything. It changes nothing.
pub fn find_damage(layout: &Layout) -> Result<Option<String>, Error> {
    let check = || match find_whole(&read_checkpoints(layout)?, false) {
        Some(whole) => Ok(replay(layout, whole.end, |_, _| Ok(()))?.damage),
        None if !was_created(layout)? => Ok(None),
        None => Ok(Some(format!("{:?} is missing or cannot be read", Name::Checkpoint.path(layout)))),
    };
    check().at(&files::dir(layout))
}

fn apply(group: &mut Group, files: &mut BlockFiles) -> io::Result<()> {
    match group.apply(files, |_| {}) {
        Err(error) if is_damage(&error) => {
            tracing::error!("the data of a replicated queue is damaged ({error}): check the disk");
            group.health = Health::Damaged;
            Ok(())
        }
        outcome => outcome,
    }
}

/// A stream without a group must have all its log applied before it goes on, whatever damage there is.
fn keep_readable(queue: QueueId, group: &mut Group, files: &mut BlockFiles) -> io::Result<()> {
    if std::mem::replace(&mut group.health, Health::KeepsReadable) == Health::Damaged {
        let lost = group.state.blocks.iter_mut().map(|block| block.drop_unreadable(files).map(u64::from));
        let lost = lost.sum::<io::Result<u64>>()?;
        tracing::error!("{lost} messages of stream {:x} are lost", queue.0);
        group.state.drop_empty_blocks();
        files.keep_damaged();
        group.apply(files, |_| {})?;
    }
    Ok(())
}

fn load(layout: &Layout, bytes: &[u8], end: End) -> io::Result<(Groups, BlockFiles, Scan)> {
    let (mut groups, mut files) = (checkpoint::load(bytes)?, BlockFiles::open(layout.clone(), end.next_file)?);
    groups.members.values_mut().try_for_each(|group| apply(group, &mut files))?;
    let scan = replay(layout, end, |queue, request| {
        groups.change(queue, request, None);
        groups.members.get_mut(&queue).map_or(Ok(()), |group| apply(group, &mut files))
    })?;
    for (queue, group) in &mut groups.members {
        let mut used = group.state.blocks.iter().flat_map(Block::files).filter(|(_, bytes)| *bytes > 0);
        if let Some((file, _)) = used.find(|(file, bytes)| files.sizes.get(file).is_none_or(|size| size < bytes)) {
            let path = Name::Blocks(file).path(layout);
            tracing::error!("{path:?}, with messages of replicated queue {:x}, is missing or cut short", queue.0);
            group.health = Health::Damaged;
        }
    }
    for (queue, group) in groups.members.iter_mut().filter(|(_, group)| group.member == LOCAL_MEMBER) {
        keep_readable(*queue, group, &mut files)?;
    }
    Ok((groups, files, scan))
}

/// Makes safe what has been read, since the members will act on it as if it were. Then removes what is left over.
fn resume(layout: &Layout, bytes: &[u8], whole: &Whole, scan: &Scan) -> io::Result<()> {
    save_tail(layout, &Name::Checkpoint.path(layout), whole.start as u64, &bytes[whole.start..whole.size])?;
    if let Some(LastFile { name, salt, tail }) = &scan.last {
        let path = name.path(layout);
        save_tail(layout, &path, scan.end.offset - tail.len() as u64, tail)?;
        // A full disk may have no room for the mark. The next file's head then says the same.
        let file = layout.fs.open(&path)?;
        drop(file.write(scan.end.offset, &log::mark(*salt, scan.end.offset)).and_then(|()| file.sync()));
    }
    for name in files::list(layout)? {
        match (name, scan.files.iter().find(|(read, ..)| *read == name)) {
            (Name::NewLog { .. }, Some(&(_, generation, salt))) => {
                layout.fs.rename(&name.path(layout), &Name::Log { generation, salt }.path(layout))?;
            }
            (Name::NewLog { .. } | Name::NewCheckpoint | Name::Scratch, None) => {
                remove_if_exists(&*layout.fs, &name.path(layout))?;
            }
            _ => {}
        }
    }
    files::sync_dir(layout)
}

/// Starts new files from all that can be read, and keeps the old ones in `damaged/`.
fn repair(layout: &Layout, bytes: &[u8]) -> io::Result<Recovered> {
    let (end, size) = find_whole(bytes, true).map_or((End::default(), 0), |whole| (whole.end, whole.size));
    let (mut groups, mut files, scan) = load(layout, &bytes[..size], end)?;
    let used: Vec<_> = groups.members.values().flat_map(|group| group.state.files()).collect();
    let old = files::list(layout)?;
    for name in &old {
        // The records that are lost may have referred to a file that looks unused.
        let is_kept = match name {
            Name::Blocks(file) => !used.contains(file),
            other => matches!(other, Name::Checkpoint | Name::Log { .. }),
        };
        if is_kept {
            layout.keep_damaged(&name.path(layout))?;
        }
    }
    for state in groups.members.values_mut().map(|group| &mut group.state) {
        for loose in std::mem::take(&mut state.loose).values().collect::<Vec<_>>().chunks(BLOCK_ENTRIES_MAX) {
            state.blocks.push(Block::write(loose, &mut files, &[], &mut None)?);
        }
        state.loose_bytes = 0;
    }
    files.finish_round()?;
    let log_end = LogPosition { generation: scan.next_generation, offset: 0 };
    let end = End { number: end.number + 1, log: log_end, next_file: files.next_number };
    let mut checkpoints = Checkpoints::new(layout.clone(), end, 0);
    checkpoints.rewrite(&mut groups)?;
    // They have second names now, so they must not be written over as spares.
    for name in old.into_iter().filter(|name| !matches!(name, Name::Checkpoint | Name::Blocks(_))) {
        remove_if_exists(&*layout.fs, &name.path(layout))?;
    }
    files::sync_dir(layout)?;
    Ok(Recovered { groups, files, checkpoints, log_end })
}

/// Also returns the next generation of the log. Without `may_repair`, damage is an error.
fn recover(layout: &Layout, may_repair: bool) -> io::Result<(Recovered, u64)> {
    let bytes = read_checkpoints(layout)?;
    if let Some(whole) = find_whole(&bytes, false) {
        let (groups, files, scan) = load(layout, &bytes[..whole.size], whole.end)?;
        if scan.damage.is_none() {
            resume(layout, &bytes, &whole, &scan)?;
            let checkpoints = Checkpoints::new(layout.clone(), whole.end, whole.size as u64);
            return Ok((Recovered { groups, files, checkpoints, log_end: scan.end }, scan.next_generation));
        }
    }
    if !may_repair {
        return Err(io::Error::other("it has been damaged since this start began; start again"));
    }
    let (dir, kept) = (files::dir(layout), layout.root.join("damaged"));
    tracing::error!("{dir:?} is damaged, so messages may be missing; the old files stay in {kept:?}: check the disk");
    repair(layout, &bytes).map(|recovered| {
        let next_generation = recovered.log_end.generation + 1;
        (recovered, next_generation)
    })
}

/// For a node that has just stored a new member id without starting.
pub fn repair_if_damaged(layout: &Layout) -> Result<(), Error> {
    create(layout)?;
    if find_damage(layout)?.is_some() { recover(layout, true).map(drop).at(&files::dir(layout)) } else { Ok(()) }
}

/// Gives each reactor its client and its members. `reactor_of` has the queues that exist. Any other is forgotten.
pub fn open(
    shared: Arc<Shared>,
    may_repair: bool,
    reactors: usize,
    reactor_of: &BTreeMap<QueueId, usize>,
    seed: u64,
) -> Result<(GroupStore, Vec<(Client, RecoveredGroups)>), Error> {
    let layout = &shared.layout;
    let (mut recovered, next_generation) =
        shared.reserve.retry_if_full(|| recover(layout, may_repair).at(&files::dir(layout)))?;
    let groups = &mut recovered.groups;
    let known = groups.members.keys().chain(&groups.deleted).copied();
    for queue in known.filter(|queue| !reactor_of.contains_key(queue)).collect::<Vec<_>>() {
        groups.change(queue, Request::Forget, None);
    }
    let mut found: Vec<_> = (0..reactors).map(|_| RecoveredGroups::default()).collect();
    for (&queue, group) in &groups.members {
        let found = &mut found[reactor_of[&queue]];
        match (group.member == LOCAL_MEMBER).then(|| stream::image(&group.state, group.offset)).flatten() {
            Some(image) => found.local_streams.push(RecoveredStream { queue, applied: group.applied.index, image }),
            None => found.members.push(group.recovered(queue)),
        }
    }
    groups.deleted.iter().for_each(|queue| found[reactor_of[queue]].deleted.push(*queue));

    let (link, clients, (log_inbox, state_inbox)) = link::connect(reactors, layout.sizes);
    let ((to_state, logged), (to_log, installed)) = (mpsc::channel(), mpsc::channel());
    let spares = SpareFiles::new(layout.clone(), seed);
    let log = Log::new(layout.clone(), spares.clone(), recovered.log_end, next_generation);
    let store = GroupStore {
        log: LogWorker::new(log, shared.clone(), link.clone(), (log_inbox, installed, to_state)),
        gauges: link.gauges.clone(),
        state: StateWorker::new(recovered, spares, shared.clone(), link, (state_inbox, logged, to_log)),
    };
    Ok((store, clients.into_iter().zip(found).collect()))
}
