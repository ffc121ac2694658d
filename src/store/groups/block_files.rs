//! The files that hold blocks: appending to them, and reading them with their checksums.
//!
//! They are written in *rounds*. Nothing refers to what a round has written until its sync has returned, so a round that
//! fails is simply forgotten.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};

use super::decision::{Invalid, read_number};
use super::files::{self, Name, checksum, is_damage};
use super::log;
use crate::amqp::Reader;
use crate::store::fs::{File, remove_if_exists};
use crate::store::layout::Layout;

const OPEN_FILES_MAX: usize = 16;
const CACHED_CHUNKS: usize = if cfg!(test) { 4 } else { 256 };

/// Where something starts. No place is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: u32,
    pub offset: u64,
}

impl Place {
    pub fn read(fields: &mut Reader<'_>) -> Result<Self, Invalid> {
        Ok(Self { file: fields.u32()?, offset: read_number(fields)? })
    }

    /// What the checksum of a chunk here starts from, so that a chunk in the wrong place fails it.
    pub fn seed(self) -> u32 {
        crc32fast::hash([self.file.into(), self.offset].map(u64::to_be_bytes).as_flattened())
    }
}

/// Where an encoded message is.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    pub place: Place,
    pub len: u32,
    pub checksum: u32,
}

struct Active {
    number: u32,
    file: Box<dyn File>,
    synced: u64,
    written: u64,
}

#[derive(Default)]
struct Cached {
    place: Option<Place>,
    bytes: Vec<u8>,
}

pub struct BlockFiles {
    pub layout: Layout,
    /// How much of each file is safe.
    pub sizes: BTreeMap<u32, u64>,
    /// The files in which something could not be read.
    pub damaged: BTreeSet<u32>,
    pub next_number: u32,
    active: Option<Active>,
    buffer: Vec<u8>,
    /// The one that was used last comes first.
    open: Vec<(u32, Box<dyn File>)>,
    chunks: Vec<Cached>,
    /// The messages that were read last, and those behind them if they are being read in order.
    window: Cached,
}

impl BlockFiles {
    pub fn open(layout: Layout, next_number: u32) -> io::Result<Self> {
        let mut sizes = BTreeMap::new();
        for name in files::list(&layout)? {
            if let Name::Blocks(number) = name {
                sizes.insert(number, layout.fs.open(&name.path(&layout))?.size()?);
            }
        }
        Ok(Self {
            layout,
            next_number: sizes
                .last_key_value()
                .map_or(next_number, |(last, _)| next_number.max(last.saturating_add(1))),
            sizes,
            damaged: BTreeSet::new(),
            active: None,
            buffer: Vec::new(),
            open: Vec::new(),
            chunks: Vec::new(),
            window: Cached::default(),
        })
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<Place> {
        let place = self.next_place()?;
        if bytes.len() as u64 >= self.layout.sizes.step_bytes {
            self.write_buffer()?;
            let active = self.active.as_mut().expect("it has a place");
            active.file.write(active.written, bytes)?;
            active.written += bytes.len() as u64;
        } else {
            self.buffer.extend_from_slice(bytes);
            if self.buffer.len() as u64 >= self.layout.sizes.step_bytes {
                self.write_buffer()?;
            }
        }
        Ok(place)
    }

    /// Appends a chunk of a block's index, and its checksum.
    pub fn append_chunk(&mut self, chunk: &[u8]) -> io::Result<Place> {
        let place = self.append(chunk)?;
        self.append(&checksum(place.seed(), chunk).to_be_bytes()).map(|_| place)
    }

    fn next_place(&mut self) -> io::Result<Place> {
        if self.active.is_none() {
            let number = self.next_number;
            self.next_number =
                number.checked_add(1).ok_or_else(|| io::Error::other("no number is left for a file of blocks"))?;
            let file = self.layout.fs.create(&Name::Blocks(number).path(&self.layout))?;
            self.sizes.insert(number, 0);
            self.active = Some(Active { number, file, synced: 0, written: 0 });
        }
        let active = self.active.as_ref().expect("there is one by now");
        Ok(Place { file: active.number, offset: active.written + self.buffer.len() as u64 })
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        if let Some(active) = self.active.as_mut().filter(|_| !self.buffer.is_empty()) {
            active.file.write(active.written, &self.buffer)?;
            active.written += self.buffer.len() as u64;
            self.buffer.clear();
        }
        Ok(())
    }

    /// Makes the round safe. After an error here or in an append, [`BlockFiles::abandon_round`] must follow.
    pub fn finish_round(&mut self) -> io::Result<()> {
        self.write_buffer()?;
        let Some(active) = self.active.as_mut().filter(|active| active.written > active.synced) else { return Ok(()) };
        active.file.sync()?;
        if active.synced == 0 {
            files::sync_dir(&self.layout)?;
        }
        active.synced = active.written;
        self.sizes.insert(active.number, active.synced);
        self.active.take_if(|active| active.synced >= self.layout.sizes.file_bytes);
        Ok(())
    }

    /// Errors here lose nothing but space.
    pub fn abandon_round(&mut self) {
        self.buffer.clear();
        let Some(Active { number, file, synced, .. }) = self.active.take() else { return };
        if synced > 0 {
            drop(file.truncate(synced));
        } else if remove_if_exists(&*self.layout.fs, &Name::Blocks(number).path(&self.layout)).is_ok() {
            self.sizes.remove(&number);
        }
    }

    /// Between rounds: appends nothing more to a file.
    pub fn seal(&mut self, number: u32) {
        self.active.take_if(|active| active.number == number);
    }

    pub fn remove(&mut self, number: u32) -> io::Result<()> {
        self.seal(number);
        self.open.retain(|(open, _)| *open != number);
        log::remove(&self.layout, Name::Blocks(number))?;
        self.sizes.remove(&number);
        self.damaged.remove(&number);
        Ok(())
    }

    /// Keeps the files that have damage, for whoever wants to look into them. Errors change nothing for the queues.
    pub fn keep_damaged(&self) {
        for number in &self.damaged {
            drop(self.layout.keep_damaged(&Name::Blocks(*number).path(&self.layout)));
        }
    }

    fn read(&mut self, place: Place, len: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
        match self.open.iter().position(|(number, _)| *number == place.file) {
            Some(found) => self.open[..=found].rotate_right(1),
            None => {
                self.open.truncate(OPEN_FILES_MAX - 1);
                let file = self.layout.fs.open(&Name::Blocks(place.file).path(&self.layout))?;
                self.open.insert(0, (place.file, file));
            }
        }
        let (file, end) = (&self.open[0].1, place.offset + len as u64);
        // The length comes from the disk too, so no memory is taken for more than the file has.
        if self.sizes.get(&place.file).is_none_or(|size| end > *size) && end > file.size()? {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        bytes.resize(len, 0);
        file.read(place.offset, bytes)
    }

    /// Names the file in an error, and notes whether it is damaged.
    pub fn describe(&mut self, place: Place, error: io::Error) -> io::Error {
        if !is_damage(&error) {
            return error;
        }
        self.damaged.insert(place.file);
        let path = Name::Blocks(place.file).path(&self.layout);
        io::Error::new(error.kind(), format!("{path:?} cannot be read at byte {}: {error}", place.offset))
    }

    /// Reads `len` bytes that [`BlockFiles::append_chunk`] wrote.
    pub fn chunk(&mut self, place: Place, len: usize) -> io::Result<&[u8]> {
        self.chunks.resize_with(CACHED_CHUNKS, Cached::default);
        let slot = ((place.offset ^ (u64::from(place.file) << 40)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as usize;
        let slot = slot % CACHED_CHUNKS;
        if self.chunks[slot].place != Some(place) || self.chunks[slot].bytes.len() != len + 4 {
            let Cached { mut bytes, .. } = std::mem::take(&mut self.chunks[slot]);
            self.read(place, len + 4, &mut bytes)
                .and_then(|()| verify(bytes[len..] == checksum(place.seed(), &bytes[..len]).to_be_bytes()))
                .map_err(|error| self.describe(place, error))?;
            self.chunks[slot] = Cached { place: Some(place), bytes };
        }
        Ok(&self.chunks[slot].bytes[..len])
    }

    pub fn message(&mut self, Location { place, len, checksum: expected }: Location) -> io::Result<&[u8]> {
        let window = self.window.place.filter(|start| start.file == place.file);
        let within = window.and_then(|start| place.offset.checked_sub(start.offset)).map(|start| start as usize);
        let (len, had) = (len as usize, self.window.bytes.len());
        let start = match within {
            Some(start) if start + len <= had => start,
            _ => {
                let left = self.sizes.get(&place.file).map_or(0, |size| size.saturating_sub(place.offset));
                let is_in_order = within.is_some_and(|start| start <= had);
                let ahead = if is_in_order { left.min(self.layout.sizes.step_bytes / 8) as usize } else { 0 };
                let Cached { mut bytes, .. } = std::mem::take(&mut self.window);
                bytes.truncate(len.max(ahead));
                bytes.shrink_to(len.max(self.layout.sizes.step_bytes as usize));
                self.read(place, len.max(ahead), &mut bytes).map_err(|error| self.describe(place, error))?;
                self.window = Cached { place: Some(place), bytes };
                0
            }
        };
        verify(checksum(0, &self.window.bytes[start..][..len]) == expected).map_err(|error| {
            self.window.place = None;
            self.describe(place, error)
        })?;
        Ok(&self.window.bytes[start..][..len])
    }

    /// Gives up the caches and the descriptors.
    pub fn rest(&mut self) {
        (self.buffer, self.open, self.chunks, self.window) = Default::default();
    }

    pub fn memory_bytes(&self) -> usize {
        let cached: usize = self.chunks.iter().chain([&self.window]).map(|cached| cached.bytes.capacity()).sum();
        cached + self.buffer.capacity() + 32 * self.sizes.len()
    }
}

pub fn verify(matches: bool) -> io::Result<()> {
    if matches { Ok(()) } else { Err(io::Error::new(ErrorKind::InvalidData, "the checksum is wrong")) }
}
