//! Changes the files of a group store as a fuzzer's bytes say, and gives them the checksums that no fuzzer could guess.

use std::io;

use crate::amqp::{Malformed, Reader};
use crate::store::groups::block::{CHUNK_BYTES, RECORD_BYTES};
use crate::store::groups::block_files::Place;
use crate::store::groups::checkpoint::BLOCK;
use crate::store::groups::chunks::{CHUNK_ENTRIES, Chunks};
use crate::store::groups::decision::{ENTRY_BYTES, Invalid};
use crate::store::groups::files::{self, Name, checksum, open_record};
use crate::store::layout::Layout;
use crate::store::record;

#[derive(Clone)]
pub struct Files(pub Vec<(Name, Vec<u8>)>);

impl Files {
    pub fn get_mut(&mut self, name: Name) -> Option<&mut Vec<u8>> {
        self.0.iter_mut().find(|(other, _)| *other == name).map(|(_, bytes)| bytes)
    }

    /// An edit is a byte that chooses the file and what to do, a place of 16 bits, and for most edits some bytes.
    pub fn edit(&mut self, edits: &[u8]) {
        let mut edits = Reader::new(edits);
        while self.edit_once(&mut edits).is_ok() {}
    }

    fn edit_once(&mut self, edits: &mut Reader<'_>) -> Result<(), Malformed> {
        let (choice, place, count) = (usize::from(edits.u8()?), usize::from(edits.u16()?), self.0.len());
        let file = &mut self.0[choice / 8 % count].1;
        let at = place % (file.len() + 1);
        match choice % 8 {
            7 => file.truncate(at),
            // A whole record goes in between two others.
            6 => {
                let (kind, fields, mut added) = (edits.u8()?, edits.short_str()?, Vec::new());
                record::put(&mut added, 0, kind, |out| out.extend_from_slice(fields));
                let before = place % (record::split(file).count() + 1);
                let at: usize = record::split(file).take(before).map(<[u8]>::len).sum();
                file.splice(at..at, added);
            }
            size => {
                let bytes = if size == 5 { edits.short_str()? } else { edits.bytes([1, 1, 2, 4, 8][size])? };
                let end = file.len().min(at + bytes.len());
                file.splice(at..end, bytes.iter().copied());
            }
        }
        Ok(())
    }

    /// The place and the number of records of each index that the checkpoints name.
    pub fn blocks(&self) -> Vec<(Place, usize)> {
        let read = |(kind, mut fields): (u8, Reader<'_>)| {
            fields.u64()?;
            let place = Some(Place::read(&mut fields)?).filter(|_| kind == BLOCK).ok_or(Invalid)?;
            Ok::<_, Invalid>((place, Chunks::decode(&mut fields)?.len as usize))
        };
        let checkpoints = self.0.iter().filter(|(name, _)| *name == Name::Checkpoint);
        checkpoints.flat_map(|(_, bytes)| record::split(bytes)).filter_map(|it| read(open_record(it)).ok()).collect()
    }

    pub fn seal(&mut self) {
        for (name, bytes) in &mut self.0 {
            match *name {
                Name::Checkpoint => seal_records(bytes, 0),
                Name::Log { salt, .. } => seal_records(bytes, salt as u32),
                _ => {}
            }
        }
        for (index, len) in self.blocks() {
            for number in 0..len.div_ceil(CHUNK_ENTRIES) {
                let place = Place { offset: index.offset + (number * CHUNK_BYTES) as u64, ..index };
                self.seal_chunk(place, (len - number * CHUNK_ENTRIES).min(CHUNK_ENTRIES));
            }
        }
    }

    fn bytes_at(&mut self, place: Place, len: usize) -> Option<&mut [u8]> {
        self.get_mut(Name::Blocks(place.file))?.get_mut(place.offset as usize..)?.get_mut(..len)
    }

    /// Does nothing if the chunk is not within its file.
    fn seal_chunk(&mut self, place: Place, records: usize) {
        let len = records * RECORD_BYTES;
        let Some(mut chunk) = self.bytes_at(place, len + 4).map(|bytes| bytes[..len].to_vec()) else { return };
        for record in chunk.chunks_mut(RECORD_BYTES) {
            let mut location = Reader::new(&record[ENTRY_BYTES + 2..]);
            if let (Ok(body), Ok(body_len)) = (Place::read(&mut location), location.u32())
                && let Some(body) = self.bytes_at(body, body_len as usize)
            {
                record[RECORD_BYTES - 4..].copy_from_slice(&checksum(0, body).to_be_bytes());
            }
        }
        chunk.extend(checksum(place.seed(), &chunk).to_be_bytes());
        self.bytes_at(place, len + 4).expect("it was there a moment ago").copy_from_slice(&chunk);
    }

    pub fn write(&self, layout: &Layout) -> io::Result<()> {
        layout.fs.create_dir(&files::dir(layout))?;
        self.0.iter().try_for_each(|(name, bytes)| layout.fs.create(&name.path(layout))?.write(0, bytes))
    }
}

fn seal_records(bytes: &mut [u8], seed: u32) {
    let mut at = 0;
    while let Some(len) = record::unchecked(&bytes[at..]).map(<[u8]>::len) {
        let sum = checksum(seed, &bytes[at + 4..at + len]);
        bytes[at..at + 4].copy_from_slice(&sum.to_be_bytes());
        at += len;
    }
}
