//! The log that all of a node's members share: its records, and how its files are written.
//!
//! Each file begins with a *head*, which names the file before it and says how much of that counts. So after a failed
//! write or sync the log just goes on in a new file, and whatever the old one has past its last sync is never read.

use std::io;
use std::sync::{Arc, Mutex};

use super::decision::{Invalid, NUMBER_MAX, read_number};
use super::files::{
    self, Name, open_record, put_log_entry, put_numbers, put_position, put_record, put_vote, read_log_entry,
    read_member, read_position, read_vote,
};
use super::request::{Request, Start, Write};
use crate::amqp::Put;
use crate::ids::QueueId;
use crate::store::fs::{File, remove_if_exists, unlink};
use crate::store::layout::Layout;
use crate::store::lock;
use crate::store::replication::Vote;
use crate::store::zeros::write_ahead;

const HEAD: u8 = 1;
const MARK: u8 = 2;
const WRITE: u8 = 3;
const DELETE: u8 = 4;
const FORGET: u8 = 5;
const INSTALLED: u8 = 6;

/// A place in the log. With an offset of zero there is no such file, and the log begins with the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogPosition {
    pub generation: u64,
    pub offset: u64,
}

#[derive(Debug)]
pub enum Record {
    Head {
        generation: u64,
        previous: LogPosition,
    },
    /// This many bytes of the file were safe when it was written.
    Mark {
        synced: u64,
    },
    Change(QueueId, Request),
    /// A snapshot was acknowledged that only the checkpoint of this number has.
    Installed {
        checkpoint: u64,
    },
}

/// Decodes an intact record.
pub fn decode(record: &[u8]) -> Result<Record, Invalid> {
    let (kind, mut fields) = open_record(record);
    let f = &mut fields;
    // Every record begins with a number. A mark's is its file's salt, by which it can be found after damage.
    let first = f.u64()?;
    Ok(match kind {
        HEAD if first <= NUMBER_MAX => {
            Record::Head { generation: first, previous: LogPosition { generation: f.u64()?, offset: f.u64()? } }
        }
        MARK => Record::Mark { synced: f.u64()? },
        WRITE => {
            let (member, (vote, offset), mut start) = (read_member(f)?, read_vote(f)?, None);
            if f.u8()? != 0 {
                let (node_member, (position, members)) = (read_member(f)?, read_position(f)?);
                start = Some(Box::new(Start { node_member, position, members, snapshot: None }));
            }
            let first_index = read_number(f)?;
            let entries = if f.rest().is_empty() { Vec::new() } else { vec![read_log_entry(f)?] };
            let write = Write { member, number: 0, start, vote, offset, first_index, entries };
            Record::Change(QueueId(first), Request::Write(write))
        }
        DELETE => Record::Change(QueueId(first), Request::Delete),
        FORGET => Record::Change(QueueId(first), Request::Forget),
        INSTALLED => Record::Installed { checkpoint: first },
        _ => return Err(Invalid),
    })
}

pub fn mark(salt: u64, synced: u64) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(32);
    put_record(&mut bytes, salt as u32, MARK, |out| put_numbers(out, [salt, synced]));
    bytes
}

/// Files that wait to be written over, by their new salts. A sync of blocks that exist already is much quicker than one
/// that makes a file grow. The state thread adds them, and the log thread takes them.
#[derive(Clone)]
pub struct SpareFiles {
    layout: Layout,
    salts: Arc<Mutex<(Vec<u64>, fastrand::Rng)>>,
}

impl SpareFiles {
    pub fn new(layout: Layout, seed: u64) -> Self {
        Self { layout, salts: Arc::new(Mutex::new((Vec::new(), fastrand::Rng::with_seed(seed)))) }
    }

    fn draw_salt(&self) -> u64 {
        lock(&self.salts).1.u64(..)
    }

    /// Makes spares of the log files before a generation, up to `kept` in all, and removes the others.
    pub fn retire(&self, before: u64, kept: usize) -> io::Result<()> {
        let (layout, mut added) = (&self.layout, Vec::new());
        let had = lock(&self.salts).0.len();
        for name in files::list(layout)? {
            if !matches!(name, Name::Log { generation, .. } if generation < before) {
                continue;
            }
            let path = name.path(layout);
            if had + added.len() < kept && layout.fs.open(&path)?.size()? < 2 * layout.sizes.file_bytes {
                let salt = self.draw_salt();
                layout.fs.rename(&path, &Name::NewLog { salt }.path(layout))?;
                added.push(salt);
            } else {
                remove(layout, name)?;
            }
        }
        if !added.is_empty() {
            // Under its old name, a file's new records would fail their checksums.
            files::sync_dir(layout)?;
            lock(&self.salts).0.extend(added);
        }
        Ok(())
    }

    pub fn shrink_to(&self, kept: usize) -> io::Result<()> {
        let surplus = {
            let salts = &mut lock(&self.salts).0;
            salts.split_off(kept.min(salts.len()))
        };
        surplus.into_iter().try_for_each(|salt| remove(&self.layout, Name::NewLog { salt }))
    }
}

/// Removes a file that nothing needs, and frees its blocks in steps, so that no sync of the log waits for all of them.
pub fn remove(layout: &Layout, name: Name) -> io::Result<()> {
    if let Some(file) = unlink(&*layout.fs, &name.path(layout))? {
        // A power cut must not bring the file back shortened.
        files::sync_dir(layout)?;
        file.free_gradually(layout.sizes.step_bytes);
    }
    Ok(())
}

struct Active {
    file: Box<dyn File>,
    generation: u64,
    salt: u64,
    /// Where the last sync ended, where the mark after it ends, and how far the file has been written since.
    synced: u64,
    marked: u64,
    written: u64,
    /// Up to here the file has been written before, so a sync need not update its metadata.
    prewritten: u64,
}

pub struct Log {
    layout: Layout,
    spares: SpareFiles,
    active: Option<Active>,
    /// The end of what is safe.
    pub position: LogPosition,
    next_generation: u64,
    buffer: Vec<u8>,
    last_sync_bytes: u64,
}

impl Log {
    /// Creates no file until there is something to write.
    pub fn new(layout: Layout, spares: SpareFiles, position: LogPosition, next_generation: u64) -> Self {
        Self { layout, spares, active: None, position, next_generation, buffer: Vec::new(), last_sync_bytes: 0 }
    }

    /// Makes the changes safe, and the number of a checkpoint that has installed snapshots. After an error none
    /// of it counts, and it must be given again.
    pub fn append<'a>(
        &mut self,
        changes: impl Iterator<Item = (QueueId, &'a Request)>,
        installed: Option<u64>,
    ) -> io::Result<()> {
        let write_all = || {
            self.activate()?;
            // It comes first, since a torn tail must not keep writes that build on a snapshot and lose this.
            if let Some(checkpoint) = installed {
                self.put(INSTALLED, |out| out.put_u64(checkpoint))?;
            }
            for (queue, request) in changes {
                match request {
                    Request::Write(write) => self.put_write(queue, write)?,
                    Request::Delete => self.put(DELETE, |out| out.put_u64(queue.0))?,
                    Request::Forget => self.put(FORGET, |out| out.put_u64(queue.0))?,
                    _ => unreachable!("no other request is logged"),
                }
            }
            self.write_buffer()?;
            self.sync()
        };
        write_all().inspect_err(|_| self.abandon())
    }

    /// Each entry has a record of its own, so that no record is much larger than a part of a batch.
    fn put_write(&mut self, queue: QueueId, write: &Write) -> io::Result<()> {
        for number in 0..write.entries.len().max(1) {
            let (index, entry) = (write.first_index + number as u64, write.entries.get(number));
            // If the later records are torn off, the log may keep old entries in their place, which are not committed.
            let commit = if entry.is_some() { write.vote.commit.min(index) } else { write.vote.commit };
            let start = write.start.as_ref().filter(|_| number == 0);
            self.put(WRITE, |out| {
                put_numbers(out, [queue.0, write.member.0.get()]);
                put_vote(out, Vote { commit, ..write.vote }, write.offset);
                out.put_u8(start.is_some().into());
                if let Some(start) = start {
                    out.put_u64(start.node_member.0.get());
                    put_position(out, start.position, &start.members);
                }
                out.put_u64(index);
                entry.into_iter().for_each(|entry| put_log_entry(out, entry));
            })?;
        }
        Ok(())
    }

    fn put(&mut self, kind: u8, fill: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        let salt = self.active.as_ref().expect("a file was activated").salt;
        put_record(&mut self.buffer, salt as u32, kind, fill);
        if self.buffer.len() as u64 >= self.layout.sizes.step_bytes { self.write_buffer() } else { Ok(()) }
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        let active = self.active.as_mut().expect("a file was activated");
        if !self.buffer.is_empty() {
            active.file.write(active.written, &self.buffer)?;
            active.written += self.buffer.len() as u64;
            active.prewritten = active.prewritten.max(active.written);
            self.buffer.clear();
        }
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        let (layout, active) = (&self.layout, self.active.as_mut().expect("a file was activated"));
        let Active { generation, salt, written, .. } = *active;
        active.file.sync()?;
        if active.synced == 0 {
            // Recovery reads the file under either name, so this needs no sync.
            layout.fs.rename(&Name::NewLog { salt }.path(layout), &Name::Log { generation, salt }.path(layout))?;
        }
        self.last_sync_bytes = written - active.synced;
        (active.synced, active.marked) = (written, written);
        self.position = LogPosition { generation, offset: written };
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.active.as_ref().is_some_and(|active| active.synced >= self.layout.sizes.file_bytes)
    }

    fn activate(&mut self) -> io::Result<()> {
        if self.active.is_some() && !self.is_full() {
            return Ok(());
        }
        self.active = None;
        let (layout, spare) = (&self.layout, lock(&self.spares.salts).0.pop());
        let salt = spare.unwrap_or_else(|| self.spares.draw_salt());
        let path = Name::NewLog { salt }.path(layout);
        let opened = match spare {
            Some(_) => layout.fs.open(&path),
            None => layout.fs.create(&path).and_then(|file| files::sync_dir(layout).map(|()| file)),
        };
        let (prewritten, file) = opened
            .and_then(|file| Ok((file.size()?, file)))
            .inspect_err(|_| drop(remove_if_exists(&*layout.fs, &path)))?;
        let (generation, previous) = (self.next_generation, self.position);
        self.next_generation += 1;
        self.active = Some(Active { file, generation, salt, synced: 0, marked: 0, written: 0, prewritten });
        self.put(HEAD, |out| put_numbers(out, [generation, previous.generation, previous.offset]))
    }

    /// Gives up a file after a failure. Errors here lose nothing but space.
    fn abandon(&mut self) {
        self.buffer.clear();
        match self.active.take() {
            Some(Active { synced: 0, salt, .. }) => {
                drop(remove_if_exists(&*self.layout.fs, &Name::NewLog { salt }.path(&self.layout)));
            }
            Some(Active { file, marked, .. }) => drop(file.truncate(marked)),
            None => {}
        }
    }

    /// Follows each [`Log::append`], once its answers are on their way. It writes a mark, so that damage to those records
    /// is not taken for a torn tail. After a failure here, the next append takes a new file.
    pub fn finish_append(&mut self, has_space: bool) {
        let active = self.active.as_mut().expect("an append has just succeeded");
        self.buffer.extend_from_slice(&mark(active.salt, active.synced));
        if self.write_buffer().is_err() {
            return self.abandon();
        }
        self.active.iter_mut().for_each(|active| active.marked = active.written);
        if has_space && self.prewrite().is_err() {
            self.abandon();
        }
    }

    /// Writes zeros ahead of the records, so that the next syncs do not have to make the file grow.
    fn prewrite(&mut self) -> io::Result<()> {
        let (sizes, active) = (self.layout.sizes, self.active.as_mut().expect("a file was activated"));
        let has_written =
            write_ahead(&*active.file, &mut active.prewritten, active.written, self.last_sync_bytes, sizes)?;
        if has_written { active.file.sync() } else { Ok(()) }
    }

    /// For when nothing comes: makes the last mark safe, and leaves a full file so that it can be retired.
    pub fn rest(&mut self) {
        if self.is_full() {
            if self.append(std::iter::empty(), None).is_ok() {
                self.finish_append(false);
            }
        } else if self.active.as_ref().is_some_and(|active| active.file.sync().is_err()) {
            self.abandon();
        }
        self.buffer = Vec::new();
    }
}
