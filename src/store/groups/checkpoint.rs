//! The file of checkpoints. A checkpoint has the members and blocks that have changed since the one before, and ends with
//! a record that says where in the log a replay begins. When most of the file is outdated, it is written anew.
//!
//! The file needs no marks. A start takes the last checkpoint that is whole, and finds out that a later one is lost from
//! the log that then lacks its beginning.

use std::collections::BTreeMap;
use std::io;

use super::block::Block;
use super::block_files::Place;
use super::decision::{Invalid, decode, read_number};
use super::files::{
    self, Name, open_record, put_log_entry, put_numbers, put_position, put_record, put_vote, read_log_entry,
    read_member, read_position, read_vote,
};
use super::group::{Group, Groups};
use super::log::LogPosition;
use super::request::Start;
use super::state::State;
use crate::amqp::{Put, Reader};
use crate::ids::QueueId;
use crate::message::TakenId;
use crate::store::fs::{File, remove_if_exists};
use crate::store::layout::Layout;
use crate::store::record::{checked, unchecked};

const MEMBER: u8 = 1;
pub(super) const BLOCK: u8 = 2;
const DROP_BLOCK: u8 = 3;
const DELETE: u8 = 4;
const FORGET: u8 = 5;
const END: u8 = 6;
const IDS: u8 = 20;
const DROP_IDS: u8 = 21;

/// The most ids that one record has.
const RECORD_IDS_MAX: usize = 4096;

/// The last record of a checkpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct End {
    pub number: u64,
    pub log: LogPosition,
    /// No file of blocks has had this number or a higher one.
    pub next_file: u32,
}

struct Writer<'a> {
    file: &'a dyn File,
    offset: u64,
    buffer: Vec<u8>,
    step_bytes: u64,
}

impl Writer<'_> {
    fn put(&mut self, kind: u8, fill: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        put_record(&mut self.buffer, 0, kind, fill);
        if kind == END || self.buffer.len() as u64 >= self.step_bytes {
            self.file.write(self.offset, &self.buffer)?;
            self.offset += self.buffer.len() as u64;
            self.buffer.clear();
        }
        Ok(())
    }

    fn put_about_block(&mut self, kind: u8, queue: QueueId, place: Place, block: Option<&Block>) -> io::Result<()> {
        self.put(kind, |out| {
            out.put_all([&queue.0.to_be_bytes(), &place.file.to_be_bytes(), &place.offset.to_be_bytes()]);
            block.into_iter().for_each(|block| block.encode(out));
        })
    }

    /// Writes the ids that are new, or all if the last checkpoint has another state's or none.
    fn put_ids(&mut self, queue: QueueId, state: &State, are_all_new: bool) -> io::Result<()> {
        let mut put = |ids: &[TakenId]| {
            self.put(IDS, |out| {
                out.put_u64(queue.0);
                ids.iter().for_each(|id| out.extend_from_slice(&id.0));
            })
        };
        if are_all_new {
            state.ids.parts().try_for_each(put)
        } else {
            state.unsaved_ids.chunks(RECORD_IDS_MAX).try_for_each(&mut put)
        }
    }

    /// Writes the members and blocks that have changed, or all.
    fn put_members(&mut self, groups: &Groups, is_whole: bool) -> io::Result<()> {
        for (&queue, group) in &groups.members {
            debug_assert!(group.state.loose.is_empty(), "a checkpoint has no loose entries");
            if is_whole || !group.is_saved {
                self.put(MEMBER, |out| {
                    put_numbers(out, [queue.0, group.member.0.get(), group.node_member.0.get()]);
                    put_vote(out, group.vote, group.offset);
                    put_position(out, group.applied, &group.members);
                    out.put_sized(|out| group.state.summary().for_each(|decision| decision.write(out)));
                    group.log.iter().for_each(|entry| put_log_entry(out, entry));
                })?;
            }
            let is_replaced = groups.removed.contains(&queue);
            if is_replaced && !is_whole {
                self.put(DROP_IDS, |out| out.put_u64(queue.0))?;
            }
            self.put_ids(queue, &group.state, is_whole || is_replaced)?;
            for block in group.state.blocks.iter().filter(|block| is_whole || !block.is_saved) {
                self.put_about_block(BLOCK, queue, block.place, Some(block))?;
            }
        }
        Ok(())
    }

    /// Returns the size of the file.
    fn finish(mut self, End { number, log, next_file }: End) -> io::Result<u64> {
        self.put(END, |out| put_numbers(out, [number, log.generation, log.offset, next_file.into()]))?;
        self.file.sync().map(|()| self.offset)
    }
}

/// What the disk may have, beside the last checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Doubt {
    None,
    /// Some or all of a checkpoint that failed.
    Tail,
    /// Either of two files under the name. Both add up to the last checkpoint.
    Name,
}

pub struct Checkpoints {
    layout: Layout,
    pub last: End,
    size: u64,
    doubt: Doubt,
}

impl Checkpoints {
    pub fn new(layout: Layout, last: End, size: u64) -> Self {
        Self { layout, last, size, doubt: Doubt::None }
    }

    /// Whether the next start is sure to begin from the last checkpoint. Only then may what that does not need be removed.
    pub fn is_certain(&self) -> bool {
        self.doubt == Doubt::None
    }

    fn writer<'a>(&self, file: &'a dyn File, offset: u64) -> Writer<'a> {
        Writer { file, offset, buffer: Vec::new(), step_bytes: self.layout.sizes.step_bytes }
    }

    fn append(&mut self, end: End, fill: impl FnOnce(&mut Writer<'_>) -> io::Result<()>) -> io::Result<()> {
        let file = self.layout.fs.open(&Name::Checkpoint.path(&self.layout))?;
        if self.doubt == Doubt::Name {
            files::sync_dir(&self.layout)?;
            self.size = file.size()?;
        } else if self.doubt == Doubt::Tail {
            // Otherwise a power cut could leave the records of two attempts in one checkpoint.
            file.truncate(self.size)?;
            file.sync()?;
        }
        self.doubt = Doubt::Tail;
        let mut writer = self.writer(&*file, self.size);
        self.size =
            fill(&mut writer).and_then(|()| writer.finish(end)).inspect_err(|_| drop(file.truncate(self.size)))?;
        (self.last, self.doubt) = (end, Doubt::None);
        Ok(())
    }

    /// Saves all that has changed. No member may have loose entries.
    pub fn save(&mut self, groups: &mut Groups, log: LogPosition, next_file: u32) -> io::Result<()> {
        self.append(End { number: self.last.number + 1, log, next_file }, |writer| {
            for (queue, dropped) in groups.all_dropped() {
                writer.put_about_block(DROP_BLOCK, queue, dropped.place, None)?;
            }
            for queue in groups.removed.iter().filter(|queue| !groups.members.contains_key(queue)) {
                writer.put(if groups.deleted.contains(queue) { DELETE } else { FORGET }, |out| out.put_u64(queue.0))?;
            }
            writer.put_members(groups, false)
        })?;
        note_saved(groups);
        Ok(())
    }

    /// Takes only the consumed blocks out of the last checkpoint. That needs next to no space, so it frees a full disk.
    /// A replay then lacks their entries from the start, and the decisions that remove those are committed.
    pub fn drop_consumed(&mut self, groups: &mut Groups) -> io::Result<()> {
        if !groups.all_dropped().any(|(_, dropped)| dropped.is_consumed) {
            return Ok(());
        }
        self.append(self.last, |writer| {
            let mut consumed = groups.all_dropped().filter(|(_, dropped)| dropped.is_consumed);
            consumed.try_for_each(|(queue, dropped)| writer.put_about_block(DROP_BLOCK, queue, dropped.place, None))
        })?;
        groups.dropped.retain(|(_, dropped)| !dropped.is_consumed);
        groups.members.values_mut().for_each(|group| group.state.dropped.retain(|dropped| !dropped.is_consumed));
        Ok(())
    }

    /// Whether the file is mostly outdated, if the members take this much memory.
    pub fn is_wasteful(&self, memory_bytes: usize) -> bool {
        self.size > 2 * (memory_bytes as u64 + self.layout.sizes.step_bytes)
    }

    /// Writes a new file, with all of `groups` as the last checkpoint.
    pub fn rewrite(&mut self, groups: &mut Groups) -> io::Result<()> {
        let (layout, fs) = (&self.layout, &*self.layout.fs);
        let path = Name::NewCheckpoint.path(layout);
        let written = fs.create(&path).and_then(|file| {
            let mut writer = self.writer(&*file, 0);
            groups.deleted.iter().try_for_each(|queue| writer.put(DELETE, |out| out.put_u64(queue.0)))?;
            writer.put_members(groups, true)?;
            writer.finish(self.last)
        });
        let size = written.inspect_err(|_| drop(remove_if_exists(fs, &path)))?;
        self.doubt = Doubt::Name;
        fs.rename(&path, &Name::Checkpoint.path(layout))?;
        files::sync_dir(layout)?;
        (self.size, self.doubt) = (size, Doubt::None);
        note_saved(groups);
        Ok(())
    }
}

fn note_saved(groups: &mut Groups) {
    (groups.removed, groups.dropped) = Default::default();
    for group in groups.members.values_mut() {
        (group.is_saved, group.state.dropped) = (true, Vec::new());
        group.state.blocks.iter_mut().filter(|block| !block.is_saved).for_each(Block::note_saved);
        group.state.unsaved_ids = Vec::new();
        group.log.shrink_to_fit();
    }
}

/// The checkpoints of a file that are whole, with no bad record before them.
pub struct Whole {
    pub end: End,
    /// Where the last of them starts and ends.
    pub start: usize,
    pub size: usize,
}

fn decode_end(f: &mut Reader<'_>) -> Result<End, Invalid> {
    let (number, log) = (read_number(f)?, LogPosition { generation: read_number(f)?, offset: f.u64()? });
    Ok(End { number, log, next_file: f.u64()?.try_into().map_err(|_| Invalid)? })
}

/// With `skips_damage` it goes on after a bad record, by that record's length.
pub fn find_whole(bytes: &[u8], skips_damage: bool) -> Option<Whole> {
    let (mut at, mut whole) = (0, None::<Whole>);
    while let Some(record) = unchecked(&bytes[at..]) {
        at += record.len();
        match checked(record, 0).map(open_record) {
            Some((END, mut fields)) => {
                let start = whole.map_or(0, |whole| whole.size);
                whole = Some(Whole { end: decode_end(&mut fields).ok()?, start, size: at });
            }
            None if !skips_damage => break,
            _ => {}
        }
    }
    whole
}

/// What the intact records add up to. It fails on one that a later format wrote.
pub fn load(bytes: &[u8]) -> Result<Groups, Invalid> {
    let (mut groups, mut blocks) = (Groups::default(), BTreeMap::new());
    let mut ids = BTreeMap::<_, Vec<_>>::new();
    for record in crate::store::record::split(bytes).filter_map(|record| checked(record, 0)) {
        let (kind, mut fields) = open_record(record);
        let f = &mut fields;
        let queue = QueueId(f.u64()?);
        match kind {
            MEMBER => {
                groups.deleted.remove(&queue);
                groups.members.insert(queue, Box::new(decode_member(f)?));
            }
            BLOCK => {
                let place = Place::read(f)?;
                blocks.insert((queue, place), Block::decode(place, f)?);
            }
            DROP_BLOCK => drop(blocks.remove(&(queue, Place::read(f)?))),
            IDS => ids.entry(queue).or_default().push(f.rest()),
            DROP_IDS => drop(ids.remove(&queue)),
            DELETE => {
                ids.remove(&queue);
                groups.members.remove(&queue);
                groups.deleted.insert(queue);
            }
            FORGET => {
                ids.remove(&queue);
                groups.members.remove(&queue);
                groups.deleted.remove(&queue);
            }
            END => {}
            _ => return Err(Invalid),
        }
    }
    for ((queue, _), block) in blocks {
        groups.members.entry(queue).and_modify(|group| group.state.blocks.push(block));
    }
    for (queue, group) in &mut groups.members {
        group.state.drop_empty_blocks();
        // Only now is it known which are forgotten.
        ids.remove(queue).into_iter().flatten().flat_map(TakenId::all_in).for_each(|id| group.state.ids.insert(id));
    }
    Ok(groups)
}

fn decode_member(f: &mut Reader<'_>) -> Result<Group, Invalid> {
    let (member, node_member, (vote, offset)) = (read_member(f)?, read_member(f)?, read_vote(f)?);
    let ((position, members), mut state) = (read_position(f)?, State::default());
    for decision in decode(f.long_str()?) {
        state.apply_in_memory(&decision?);
    }
    let mut group = Group::new(member, Start { node_member, position, members, snapshot: None }, state);
    (group.vote, group.offset, group.is_saved) = (vote, offset, true);
    while !f.rest().is_empty() {
        group.log.push_back(read_log_entry(f)?);
    }
    Ok(group)
}
