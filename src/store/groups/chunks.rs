//! What memory has of a block's index: for each *chunk* of it, the first number and which entries are live.

use super::decision::{Invalid, read_number, require};
use super::files::put_numbers;
use crate::amqp::{Put, Reader};

/// One bit of [`Chunk::live`] each. It is a part of the format.
pub const CHUNK_ENTRIES: usize = 64;
/// The most entries that the format allows in a block.
pub const ENTRIES_MAX: u32 = 1 << 16;
/// Set in the stored count of entries if they are [`Form::Consecutive`].
const CONSECUTIVE: u32 = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub first_seq: u64,
    pub live: u64,
}

#[derive(Clone, Debug)]
enum Form {
    /// The numbers have no gap, and only the first `gone` entries have left. A stream's blocks are so, and its length then
    /// costs next to no memory.
    Consecutive {
        first_seq: u64,
        gone: u32,
    },
    Listed(Box<[Chunk]>),
}

#[derive(Clone, Debug)]
pub struct Chunks {
    /// How many records the index has.
    pub len: u32,
    pub last_seq: u64,
    form: Form,
}

/// The bits of a chunk that stand for the slots below `end`.
fn bits_below(end: u32, chunk: usize) -> u64 {
    let count = (end as usize).saturating_sub(chunk * CHUNK_ENTRIES).min(CHUNK_ENTRIES);
    u64::MAX.unbounded_shr((CHUNK_ENTRIES - count) as u32)
}

impl Chunks {
    /// For entries that are all live. There is at least one, and their numbers rise.
    pub fn new(seqs: &[u64]) -> Self {
        let (len, last_seq) = (seqs.len() as u32, seqs[seqs.len() - 1]);
        let form = if seqs.is_sorted_by(|one, next| one + 1 == *next) {
            Form::Consecutive { first_seq: seqs[0], gone: 0 }
        } else {
            let chunk = |(number, seq): (usize, &u64)| Chunk { first_seq: *seq, live: bits_below(len, number) };
            Form::Listed(seqs.iter().step_by(CHUNK_ENTRIES).enumerate().map(chunk).collect())
        };
        Self { len, last_seq, form }
    }

    pub fn count(&self) -> usize {
        (self.len as usize).div_ceil(CHUNK_ENTRIES)
    }

    #[inline]
    pub fn first_seq(&self) -> u64 {
        match &self.form {
            Form::Consecutive { first_seq, .. } => *first_seq,
            Form::Listed(chunks) => chunks[0].first_seq,
        }
    }

    #[inline]
    pub fn get(&self, number: usize) -> Chunk {
        match self.form {
            Form::Consecutive { first_seq, gone } => Chunk {
                first_seq: first_seq + (number * CHUNK_ENTRIES) as u64,
                live: bits_below(self.len, number) & !bits_below(gone, number),
            },
            Form::Listed(ref chunks) => chunks[number],
        }
    }

    /// No earlier chunk has this sequence number or a higher one.
    pub fn number_for(&self, seq: u64) -> usize {
        match &self.form {
            Form::Consecutive { first_seq, .. } => {
                seq.saturating_sub(*first_seq).min(self.len.into()) as usize / CHUNK_ENTRIES
            }
            Form::Listed(chunks) => chunks.partition_point(|chunk| chunk.first_seq <= seq).saturating_sub(1),
        }
    }

    pub fn live_count(&self) -> u32 {
        match &self.form {
            Form::Consecutive { gone, .. } => self.len - gone,
            Form::Listed(chunks) => chunks.iter().map(|chunk| chunk.live.count_ones()).sum(),
        }
    }

    #[inline]
    pub fn take_out(&mut self, slot: usize) {
        match &mut self.form {
            Form::Consecutive { gone, .. } if *gone as usize == slot => *gone += 1,
            _ => *self.live_mut(slot / CHUNK_ENTRIES) &= !(1 << (slot % CHUNK_ENTRIES)),
        }
    }

    pub fn live_mut(&mut self, number: usize) -> &mut u64 {
        if let Form::Consecutive { .. } = self.form {
            self.form = Form::Listed((0..self.count()).map(|number| self.get(number)).collect());
        }
        let Form::Listed(chunks) = &mut self.form else { unreachable!("they have just been listed") };
        &mut chunks[number].live
    }

    pub fn memory_bytes(&self) -> usize {
        if let Form::Listed(chunks) = &self.form { size_of_val(&**chunks) } else { 0 }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32(self.len | if let Form::Consecutive { .. } = self.form { CONSECUTIVE } else { 0 });
        out.put_u64(self.last_seq);
        match &self.form {
            Form::Consecutive { gone, .. } => out.put_u32(*gone),
            Form::Listed(chunks) => chunks.iter().for_each(|chunk| put_numbers(out, [chunk.first_seq, chunk.live])),
        }
    }

    pub fn decode(f: &mut Reader<'_>) -> Result<Self, Invalid> {
        let (flagged, last_seq) = (f.u32()?, read_number(f)?);
        let len = Some(flagged & !CONSECUTIVE).filter(|len| (1..=ENTRIES_MAX).contains(len)).ok_or(Invalid)?;
        let form = if flagged & CONSECUTIVE == 0 {
            let chunk = |number| {
                let chunk = Chunk { first_seq: read_number(f)?, live: f.u64()? };
                require(chunk.live & !bits_below(len, number) == 0).map(|()| chunk)
            };
            Form::Listed((0..(len as usize).div_ceil(CHUNK_ENTRIES)).map(chunk).collect::<Result<_, Invalid>>()?)
        } else {
            let first_seq = last_seq.checked_sub(u64::from(len) - 1).ok_or(Invalid)?;
            Form::Consecutive { first_seq, gone: Some(f.u32()?).filter(|gone| *gone <= len).ok_or(Invalid)? }
        };
        Ok(Self { len, last_seq, form })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn live_slots(chunks: &Chunks) -> Vec<usize> {
        let is_live = |slot: &usize| chunks.get(slot / CHUNK_ENTRIES).live >> (slot % CHUNK_ENTRIES) & 1 == 1;
        (0..chunks.count() * CHUNK_ENTRIES).filter(is_live).collect()
    }

    #[test]
    fn consecutive_entries_take_no_memory_until_one_leaves_out_of_turn() {
        let mut chunks = Chunks::new(&Vec::from_iter(1000..1200));
        (0..70).for_each(|slot| chunks.take_out(slot));
        let mut expected = Vec::from_iter(70..200);
        for memory_bytes in [0, 4 * size_of::<Chunk>()] {
            let mut bytes = Vec::new();
            chunks.encode(&mut bytes);
            chunks = Chunks::decode(&mut Reader::new(&bytes)).unwrap();
            assert_eq!((live_slots(&chunks), chunks.live_count() as usize), (expected.clone(), expected.len()));
            assert_eq!((chunks.memory_bytes(), chunks.get(2).first_seq), (memory_bytes, 1128));
            assert_eq!([0, 1063, 1064, 1199].map(|seq| chunks.number_for(seq)), [0, 0, 1, 3]);
            chunks.take_out(expected.remove(60));
        }
    }
}
