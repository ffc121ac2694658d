//! A *block* is up to 65,536 entries of one queue on disk. It never changes there.
//!
//! Its *index* has a record of fixed size for each entry, in the order of their numbers, and is read in *chunks*. A record
//! says where the entry's message is, which is usually just before the index. Memory has only a bit for each entry, which
//! says whether it is still in the block, and the sums of the block's *slices*.
//!
//! A slice is what a new leader gets as one page: ready entries of one level, or delayed ones, that are close in the order
//! of their deadlines. Its entries may lie anywhere in the block. So neither many priorities nor scattered deadlines make
//! pages small, and a number still leads straight to its record.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use bytes::Bytes;

use super::block_files::{BlockFiles, Location, Place};
use super::chunks::{self, CHUNK_ENTRIES, Chunks};
use super::decision::{ClockOffset, ENTRY_BYTES, Invalid, put_entry, read_entry, require};
use super::files::{checksum, is_damage, put_numbers};
use crate::amqp::{Put, Reader};
use crate::message::{Entry, Page};
use crate::time::Time;

pub const BLOCK_ENTRIES_MAX: usize = if cfg!(test) { 256 } else { chunks::ENTRIES_MAX as usize };
/// As many as a queue spills in one page, and fewer where the pages must be in memory together.
const SLICE_ENTRIES_MAX: usize = if cfg!(test) { 16 } else { 1024 };
const SORTED_SLICE_ENTRIES_MAX: usize = SLICE_ENTRIES_MAX / 4;
pub const RECORD_BYTES: usize = ENTRY_BYTES + 22;
/// A chunk with its checksum.
pub const CHUNK_BYTES: usize = CHUNK_ENTRIES * RECORD_BYTES + 4;
/// No block's messages come near this size. Below it, the sums over all blocks cannot overflow.
const MESSAGE_BYTES_MAX: u128 = 1 << 44;
/// The due time of an entry that only waits to become a dead letter, which is as a queue restores it.
const DUE_AT_ONCE: Time = Time(1);

#[derive(Clone, Debug)]
pub enum Body {
    InMemory(Bytes),
    OnDisk(Location),
}

/// An entry with its encoded message, or the place of that.
#[derive(Clone, Debug)]
pub struct Stored {
    pub entry: Entry,
    pub body: Body,
}

impl Stored {
    /// Its message, as an Append has it.
    pub fn encoded<'a>(&'a self, files: &'a mut BlockFiles) -> io::Result<&'a [u8]> {
        match self.body {
            Body::InMemory(ref bytes) => Ok(bytes),
            Body::OnDisk(location) => files.message(location),
        }
    }

    pub fn memory_bytes(&self) -> usize {
        // A tree whose keys rise has its nodes half full.
        2 * size_of::<Self>() + if let Body::InMemory(bytes) = &self.body { bytes.len() } else { 0 }
    }
}

/// A record of a block's index.
#[derive(Clone, Debug)]
pub struct Indexed {
    pub entry: Entry,
    pub slice: u16,
    pub location: Location,
    slot: usize,
}

impl From<Indexed> for Stored {
    fn from(Indexed { entry, location, .. }: Indexed) -> Self {
        Self { entry, body: Body::OnDisk(location) }
    }
}

/// The count and the bytes are exact. The other fields are those of its first entries, which may have left.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub first_seq: u64,
    pub body_bytes: u64,
    pub enqueued: Time,
    expires: Time,
    /// [`Time::EARLIEST`] if its entries are ready.
    due: Time,
    pub count: u16,
    level: u8,
    /// The entry of `first_seq` has left the block but not the queue, so the number cannot name a page.
    pub has_first_moved: bool,
}

impl Slice {
    /// The sums are from a checkpoint and the entry from an index, so damage can make them disagree.
    pub fn subtract(&mut self, entry: &Entry) {
        self.count = self.count.saturating_sub(1);
        self.body_bytes = self.body_bytes.saturating_sub(entry.body_len.into());
    }

    pub fn page(&self, offset: ClockOffset) -> Page {
        let Self { first_seq, level, body_bytes, .. } = *self;
        let [enqueued, expires, due] = [self.enqueued, self.expires, self.due].map(|time| offset.to_local(time));
        let due = Some(due).filter(|due| *due != Time::EARLIEST);
        Page { first_seq, level, count: self.count.into(), body_bytes, enqueued, expires, due, end: Page::UNKNOWN_END }
    }
}

/// An entry with this node's times.
pub fn to_local(entry: &Entry, offset: ClockOffset) -> Entry {
    let [enqueued, expires, due] = [entry.enqueued, entry.expires, entry.due].map(|time| offset.to_local(time));
    Entry { enqueued, expires, due, ..entry.clone() }
}

/// The same, as it is in a page.
pub fn to_paged(entry: &Entry, offset: ClockOffset) -> Entry {
    let entry = to_local(entry, offset);
    if entry.death.is_some() { Entry { due: DUE_AT_ONCE, ..entry } } else { entry }
}

/// The level of a ready entry, or none for a delayed one, and then its deadline.
fn sort_key(entry: &Entry) -> (Option<u8>, Time) {
    match if entry.death.is_some() { DUE_AT_ONCE } else { entry.due } {
        Time::EARLIEST => (Some(entry.level), entry.expires),
        due => (None, due.min(entry.expires).max(DUE_AT_ONCE)),
    }
}

/// Returns the slices, and the number of each entry's.
fn cut_slices(entries: &[&Stored]) -> (Vec<Slice>, Vec<u16>) {
    let mut order: Vec<_> = entries.iter().enumerate().map(|(slot, it)| (sort_key(&it.entry), slot)).collect();
    order.sort_unstable();
    let (mut slices, mut numbers) = (Vec::new(), vec![0; entries.len()]);
    for alike in order.chunk_by(|((one, _), _), ((other, _), _)| one == other) {
        let is_ready = alike[0].0.0.is_some();
        let is_in_order = is_ready && alike.is_sorted_by_key(|(_, slot)| slot);
        for members in alike.chunks(if is_in_order { SLICE_ENTRIES_MAX } else { SORTED_SLICE_ENTRIES_MAX }) {
            let first = &entries[members.iter().map(|(_, slot)| *slot).min().expect("a chunk is not empty")].entry;
            let mut slice = Slice {
                first_seq: first.seq,
                body_bytes: 0,
                enqueued: Time::NEVER,
                expires: Time::NEVER,
                due: if is_ready { Time::EARLIEST } else { members[0].0.1 },
                count: members.len() as u16,
                level: first.level,
                has_first_moved: false,
            };
            for &(_, slot) in members {
                let entry = &entries[slot].entry;
                slice.body_bytes += u64::from(entry.body_len);
                (slice.enqueued, slice.expires) =
                    (slice.enqueued.min(entry.enqueued), slice.expires.min(entry.expires));
                numbers[slot] = slices.len() as u16;
            }
            slices.push(slice);
        }
    }
    (slices, numbers)
}

#[derive(Clone, Debug)]
pub struct Block {
    /// That of its index, which names it.
    pub place: Place,
    /// How many of its entries are live.
    pub count: u32,
    chunks: Chunks,
    pub slices: Box<[Slice]>,
    /// The bytes of its live messages in each file. A file stays listed, with none, while a checkpoint may refer to it.
    pub uses: Vec<(u32, u64)>,
    /// The last checkpoint has it as it is.
    pub is_saved: bool,
    /// Since the last checkpoint, an entry has left it that is still in the queue.
    pub has_moved: bool,
}

impl Block {
    /// Adds a block to the round that `files` is in. The entries are in the order of their numbers.
    ///
    /// A message that is on disk stays where it is, unless its file is one that is `left`, or has little of this block. One that
    /// cannot be read stays too, and damage is left in `damage`.
    pub fn write(
        entries: &[&Stored],
        files: &mut BlockFiles,
        left: &[u32],
        damage: &mut Option<io::Error>,
    ) -> io::Result<Self> {
        let mut bytes_in = BTreeMap::<u32, u64>::new();
        for stored in entries {
            if let Body::OnDisk(Location { place, len, .. }) = stored.body {
                *bytes_in.entry(place.file).or_default() += u64::from(len);
            }
        }
        let little = u64::from(files.layout.sizes.chunk_bytes);
        let (mut locations, mut uses, mut copy) = (Vec::with_capacity(entries.len()), BTreeMap::new(), Vec::new());
        for stored in entries {
            let location = match stored.body {
                Body::InMemory(ref bytes) => {
                    Location { place: files.append(bytes)?, len: bytes.len() as u32, checksum: checksum(0, bytes) }
                }
                Body::OnDisk(old) if bytes_in[&old.place.file] >= little && !left.contains(&old.place.file) => old,
                Body::OnDisk(old) => match files.message(old).map(|bytes| bytes.clone_into(&mut copy)) {
                    Ok(()) => Location { place: files.append(&copy)?, ..old },
                    Err(error) => {
                        *damage = damage.take().or(Some(error).filter(is_damage));
                        old
                    }
                },
            };
            *uses.entry(location.place.file).or_default() += u64::from(location.len);
            locations.push(location);
        }

        let (slices, slice_numbers) = cut_slices(entries);
        let (mut start, mut bytes) = (None, Vec::new());
        for (number, in_chunk) in entries.chunks(CHUNK_ENTRIES).enumerate() {
            bytes.clear();
            for (slot, stored) in (number * CHUNK_ENTRIES..).zip(in_chunk) {
                let Location { place, len, checksum } = locations[slot];
                put_entry(&mut bytes, &stored.entry, ClockOffset(0));
                bytes.put_u16(slice_numbers[slot]);
                bytes.put_u32(place.file);
                bytes.put_u64(place.offset);
                bytes.put_u32(len);
                bytes.put_u32(checksum);
            }
            start.get_or_insert(files.append_chunk(&bytes)?);
        }
        Ok(Self {
            place: start.expect("a block is never empty"),
            count: entries.len() as u32,
            chunks: Chunks::new(&entries.iter().map(|stored| stored.entry.seq).collect::<Vec<_>>()),
            slices: slices.into(),
            uses: uses.into_iter().collect(),
            is_saved: false,
            has_moved: false,
        })
    }

    fn read_chunk<'a>(&self, number: usize, files: &'a mut BlockFiles) -> io::Result<&'a [[u8; RECORD_BYTES]]> {
        let place = Place { offset: self.place.offset + (number * CHUNK_BYTES) as u64, ..self.place };
        let records = (self.chunks.len as usize - number * CHUNK_ENTRIES).min(CHUNK_ENTRIES);
        Ok(files.chunk(place, records * RECORD_BYTES)?.as_chunks().0)
    }

    /// A record is invalid if it names a slice or a file that the block does not have.
    fn decode_record(&self, record: &[u8], slot: usize) -> Result<Indexed, Invalid> {
        let f = &mut Reader::new(record);
        let (entry, slice, place) = (read_entry(f)?, f.u16()?, Place::read(f)?);
        require(usize::from(slice) < self.slices.len() && self.use_of(place.file).is_some())?;
        Ok(Indexed { entry, slice, location: Location { place, len: f.u32()?, checksum: f.u32()? }, slot })
    }

    /// Where a file is in `uses`.
    fn use_of(&self, file: u32) -> Option<usize> {
        self.uses.binary_search_by_key(&file, |(file, _)| *file).ok()
    }

    #[inline]
    pub fn may_have(&self, seqs: &Range<u64>) -> bool {
        seqs.start <= self.chunks.last_seq && self.chunks.first_seq() < seqs.end
    }

    /// Up to `limit` of the live entries in a range, in order. With a slice's number, only those of that slice.
    pub fn find(
        &self,
        seqs: Range<u64>,
        slice: Option<u16>,
        limit: usize,
        files: &mut BlockFiles,
    ) -> io::Result<Vec<Indexed>> {
        let mut found = Vec::new();
        let chunks = (self.chunks.number_for(seqs.start)..self.chunks.count()).map(|it| (it, self.chunks.get(it)));
        let chunks = chunks.take_while(|(_, chunk)| chunk.first_seq < seqs.end);
        for (number, chunk) in chunks.filter(|(_, chunk)| chunk.live != 0) {
            if found.len() == limit {
                break;
            }
            let records = self.read_chunk(number, files)?;
            let start = records.partition_point(|record| seq_of(record) < seqs.start);
            for (bit, record) in records.iter().enumerate().skip(start) {
                if seq_of(record) >= seqs.end || found.len() == limit {
                    break;
                }
                let is_wanted = slice.is_none_or(|slice| record[ENTRY_BYTES..][..2] == slice.to_be_bytes());
                if is_wanted && chunk.live & (1 << bit) != 0 {
                    // The search above relies on the order of the records, and so do the callers.
                    let decoded = require(seq_of(record) >= seqs.start)
                        .and_then(|()| self.decode_record(record, number * CHUNK_ENTRIES + bit));
                    match decoded {
                        Ok(indexed) => found.push(indexed),
                        Err(invalid) => return Err(files.describe(self.place, invalid.into())),
                    }
                }
            }
        }
        Ok(found)
    }

    pub fn all(&self, files: &mut BlockFiles) -> io::Result<Vec<Indexed>> {
        self.find(0..u64::MAX, None, self.count as usize, files)
    }

    /// The first `limit` live entries of a slice.
    pub fn slice_entries(&self, number: u16, limit: usize, files: &mut BlockFiles) -> io::Result<Vec<Indexed>> {
        let Slice { first_seq, count, .. } = self.slices[usize::from(number)];
        self.find(first_seq..u64::MAX, Some(number), limit.min(count.into()), files)
    }

    /// Takes out a live entry. It `moves` if it stays in the queue.
    pub fn take_out(&mut self, found: &Indexed, moves: bool) {
        self.chunks.take_out(found.slot);
        let slice = &mut self.slices[usize::from(found.slice)];
        slice.subtract(&found.entry);
        slice.has_first_moved |= moves && slice.first_seq == found.entry.seq;
        let used = self.use_of(found.location.place.file).expect("its record was checked");
        self.uses[used].1 = self.uses[used].1.saturating_sub(found.location.len.into());
        self.count -= 1;
        (self.is_saved, self.has_moved) = (false, self.has_moved || moves);
    }

    /// Gives up the entries whose records are damaged, and returns how many. Their slices still count them.
    pub fn drop_unreadable(&mut self, files: &mut BlockFiles) -> io::Result<u32> {
        let before = self.count;
        for number in 0..self.chunks.count() {
            match self.check_chunk(number, files) {
                Err(error) if !is_damage(&error) => return Err(error),
                Err(_) => {
                    self.count -= std::mem::take(self.chunks.live_mut(number)).count_ones();
                    self.is_saved = false;
                }
                Ok(()) => {}
            }
        }
        Ok(before - self.count)
    }

    /// Fails if [`Block::find`] could fail on this chunk.
    fn check_chunk(&self, number: usize, files: &mut BlockFiles) -> io::Result<()> {
        let live = self.chunks.get(number).live;
        if live == 0 {
            return Ok(());
        }
        let records = self.read_chunk(number, files)?;
        require(records.is_sorted_by_key(seq_of))?;
        let mut records = records.iter().enumerate().filter(|(bit, _)| live & (1 << bit) != 0);
        Ok(records.try_for_each(|(bit, record)| self.decode_record(record, number * CHUNK_ENTRIES + bit).map(drop))?)
    }

    /// The files that it refers to, each with the bytes that it still needs there. A file may come twice.
    pub fn files(&self) -> impl Iterator<Item = (u32, u64)> {
        self.uses.iter().copied().chain([(self.place.file, u64::from(self.count) * RECORD_BYTES as u64)])
    }

    /// Whether its index is much of what it has in the index's file. If it is replaced, its messages there must go along.
    /// Otherwise that file would be emptied next, which replaces it again, and so on for ever.
    pub fn is_mostly_index(&self) -> bool {
        let beside = self.uses.iter().find(|(file, _)| *file == self.place.file).map_or(0, |(_, bytes)| *bytes);
        beside < 2 * u64::from(self.chunks.len) * RECORD_BYTES as u64
    }

    /// Whether it takes much memory for what it has, and would take less as a part of a larger block.
    pub fn is_small(&self) -> bool {
        (self.count as usize) < SLICE_ENTRIES_MAX.max(self.slices.len() * SORTED_SLICE_ENTRIES_MAX / 2)
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.chunks.memory_bytes() + size_of_val(&*self.slices) + size_of_val(&*self.uses)
    }

    pub fn note_saved(&mut self) {
        self.uses.retain(|(_, bytes)| *bytes > 0);
        (self.is_saved, self.has_moved) = (true, false);
    }

    /// Writes what memory has of it, for a checkpoint.
    pub fn encode(&self, out: &mut Vec<u8>) {
        self.chunks.encode(out);
        out.put_u16(self.slices.len() as u16);
        for slice in &self.slices {
            put_numbers(out, [slice.first_seq, slice.body_bytes, slice.enqueued.0, slice.expires.0, slice.due.0]);
            out.put_all([&slice.count.to_be_bytes(), &[slice.level, slice.has_first_moved.into()]]);
        }
        for (file, bytes) in self.uses.iter().filter(|(_, bytes)| *bytes > 0) {
            out.put_all([&file.to_be_bytes(), &bytes.to_be_bytes()]);
        }
    }

    pub fn decode(place: Place, f: &mut Reader<'_>) -> Result<Self, Invalid> {
        let chunks = Chunks::decode(f)?;
        let slices = (0..f.u16()?).map(|_| {
            Ok(Slice {
                first_seq: f.u64()?,
                body_bytes: f.u64()?,
                enqueued: Time(f.u64()?),
                expires: Time(f.u64()?),
                due: Time(f.u64()?),
                count: f.u16()?,
                level: f.u8()?,
                has_first_moved: f.u8()? != 0,
            })
        });
        let (slices, mut uses) = (slices.collect::<Result<Box<[_]>, Invalid>>()?, Vec::<(u32, u64)>::new());
        while !f.rest().is_empty() {
            uses.push((f.u32()?, f.u64()?));
        }
        let sizes = slices.iter().map(|slice| slice.body_bytes).chain(uses.iter().map(|(_, bytes)| *bytes));
        require(sizes.map(u128::from).sum::<u128>() <= 2 * MESSAGE_BYTES_MAX)?;
        require(uses.is_sorted_by(|(one, _), (next, _)| one < next))?;
        Ok(Self { place, count: chunks.live_count(), chunks, slices, uses, is_saved: true, has_moved: false })
    }
}

fn seq_of(record: &[u8; RECORD_BYTES]) -> u64 {
    u64::from_be_bytes(*record.first_chunk().expect("it is longer"))
}
