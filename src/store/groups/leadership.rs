//! What the store does for a leader's queue: its image, and its paging.
//!
//! A page is only a list of entries, since the state has every message. One from the image is a slice of a block, less
//! what is lent. The queue does not know those entries until it loads the page, so no decision touches them before that.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use super::block::{Block, Indexed, Stored, to_local, to_paged};
use super::block_files::{BlockFiles, Place};
use super::decision::{ClockOffset, ENTRY_BYTES, put_entry, read_entry, read_message, run};
use super::files::is_damage;
use super::group::{Group, Health};
use super::request::{Answer, Image, Paging};
use super::scratch::{Scratch, Slot};
use super::state::State;
use super::stream;
use crate::amqp::Reader;
use crate::ids::QueueId;
use crate::message::{Entry, Message, StreamAnswer};
use crate::store::batch::{Loaded, PagerAnswer};

enum List {
    Slice(Place, u16),
    Spilled(Slot),
    /// One that the disk has refused.
    InMemory(Vec<u8>),
}

/// The files that paging uses.
pub struct Disk<'a> {
    pub files: &'a mut BlockFiles,
    pub scratch: &'a mut Scratch,
}

pub struct Leadership {
    pub reactor: usize,
    pub term: u64,
    /// The index that the image waits for, until it has been given.
    image_after: Option<u64>,
    /// That of the image. The slices' entries must get the same times as their pages did.
    offset: ClockOffset,
    pub requests: VecDeque<(u64, Paging)>,
    pages: BTreeMap<u64, List>,
}

impl Leadership {
    pub fn new(reactor: usize, term: u64, index: u64) -> Self {
        let (requests, pages) = Default::default();
        Self { reactor, term, image_after: Some(index), offset: ClockOffset::default(), requests, pages }
    }

    pub fn is_waiting(&self) -> bool {
        self.image_after.is_some() || !self.requests.is_empty()
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + 2 * size_of::<(u64, List)>() * self.pages.len()
    }

    pub fn end(self, scratch: &mut Scratch) {
        self.pages.into_values().for_each(|list| free(list, scratch));
    }

    /// Carries out what has waited long enough. After an error, the request that failed is either answered or still first.
    pub fn serve(
        &mut self,
        queue: QueueId,
        group: &Group,
        disk: &mut Disk<'_>,
        mut answer: impl FnMut(Answer),
    ) -> io::Result<()> {
        let term = self.term;
        if let Some(after) = self.image_after {
            if after > group.applied.index {
                return Ok(());
            }
            self.offset = group.offset;
            answer(Answer::Image { queue, term, image: Box::new(self.image(&group.state, disk.files)?) });
            self.image_after = None;
        }
        while let Some((after, paging)) = self.requests.pop_front_if(|(after, _)| *after <= group.applied.index) {
            let error = match self.carry_out(queue, &paging, group, disk) {
                Ok(outcome) => {
                    outcome.into_iter().for_each(&mut answer);
                    continue;
                }
                Err(error) => error,
            };
            // The reactor reads only so much at a time, so a queue must not keep its share while the disk fails.
            match paging {
                Paging::Read(_) if !is_damage(&error) => {
                    answer(Answer::Paged { queue, term, answer: PagerAnswer::ReadFailed { queue } });
                }
                Paging::Load { first_seq, .. } if !is_damage(&error) => {
                    answer(Answer::Paged { queue, term, answer: PagerAnswer::LoadFailed { queue, first_seq } });
                }
                Paging::Look { .. } => {
                    answer(Answer::Paged { queue, term, answer: PagerAnswer::Looked { queue, entries: None } });
                }
                Paging::Stream(_) if !is_damage(&error) => {
                    let failed = PagerAnswer::Stream { queue, answer: StreamAnswer::Failed };
                    answer(Answer::Paged { queue, term, answer: failed });
                }
                _ => self.requests.push_front((after, paging)),
            }
            return Err(error);
        }
        Ok(())
    }

    fn image(&mut self, state: &State, files: &mut BlockFiles) -> io::Result<Image> {
        let offset = self.offset;
        if let Some(image) = stream::image(state, offset) {
            return Ok(image);
        }
        let mut slices: Vec<_> = state.blocks.iter().map(|block| block.slices.clone()).collect();
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for (first_seq, lent) in state.lent.runs() {
            let seqs = run(first_seq, lent.count);
            let mut entries: Vec<_> = state.loose.range(seqs.clone()).map(|(_, it)| it.entry.clone()).collect();
            if let missing @ 1.. = lent.count as usize - entries.len() {
                for (block, found) in state.find_in_blocks(seqs, missing, files)? {
                    let slice = &mut slices[block][usize::from(found.slice)];
                    slice.subtract(&found.entry);
                    slice.has_first_moved |= slice.first_seq == found.entry.seq;
                    entries.push(found.entry);
                }
            }
            for entry in entries {
                let number = lent.first_number.saturating_add(entry.seq - first_seq);
                holders.entry(lent.holder).or_default().push((number, to_local(&entry, offset)));
            }
        }
        holders.values_mut().for_each(|held| held.sort_unstable_by_key(|(number, _)| *number));

        let mut pages = Vec::new();
        for (block, slices) in state.blocks.iter().zip(slices) {
            for (number, mut slice) in (0..=u16::MAX).zip(slices).filter(|(_, slice)| slice.count > 0) {
                if slice.has_first_moved {
                    let lent = usize::from(block.slices[usize::from(number)].count - slice.count);
                    let first = block.slice_entries(number, lent + 1, files)?;
                    // Only damage leaves a slice with fewer entries than it counts.
                    let Some(first) = first.iter().find(|it| !state.lent.contains(it.entry.seq)) else { continue };
                    slice.first_seq = first.entry.seq;
                }
                pages.push((slice.page(offset), List::Slice(block.place, number)));
            }
        }
        pages.sort_unstable_by_key(|(page, _)| page.first_seq);
        // A damaged checkpoint can bring an entry back twice. The second page then waits for the next leadership.
        pages.dedup_by_key(|(page, _)| page.first_seq);
        let summaries = pages.iter().map(|(page, _)| *page).collect();
        self.pages = pages.into_iter().map(|(page, list)| (page.first_seq, list)).collect();
        let ready = state.loose.values().filter(|stored| !state.lent.contains(stored.entry.seq));
        Ok(Image {
            offset,
            next_seq: state.next_seq,
            entries: ready.map(|stored| to_local(&stored.entry, offset)).collect(),
            pages: summaries,
            holders: holders.into_iter().collect(),
            senders: state.senders(),
            active: state.active,
            flags: state.flags,
            stream: None,
            ids: state.ids.clone(),
        })
    }

    fn carry_out(
        &mut self,
        queue: QueueId,
        paging: &Paging,
        group: &Group,
        disk: &mut Disk<'_>,
    ) -> io::Result<Option<Answer>> {
        let term = self.term;
        let answer = match *paging {
            Paging::Read(ref seqs) => {
                let mut bodies = Vec::with_capacity(seqs.len());
                for &seq in seqs {
                    bodies.push((seq, message_of(group.state.get(seq, disk.files)?, group, disk.files)?));
                }
                Answer::Paged { queue, term, answer: PagerAnswer::Read { queue, bodies } }
            }
            Paging::Stream(ref query) => {
                let answer = stream::answer(query, group, self.offset, disk.files)?;
                Answer::Paged { queue, term, answer: PagerAnswer::Stream { queue, answer } }
            }
            Paging::Spill(ref entries) => {
                let first_seq = entries.first().expect("a page is never empty").seq;
                let is_written = self.spill(first_seq, entries, disk.scratch);
                return Ok((!is_written).then_some(Answer::SpillFailed { queue, term }));
            }
            Paging::Load { first_seq, with_bodies } => {
                let Some(listed) = self.entries_of(first_seq, group, disk)? else { return Ok(None) };
                let mut entries = Vec::with_capacity(listed.len());
                for (mut entry, stored) in listed {
                    if with_bodies {
                        let stored = if stored.is_some() { stored } else { group.state.get(entry.seq, disk.files)? };
                        // If it is lost, the queue reads it once more, and then removes it by a decision.
                        entry.message = message_of(stored, group, disk.files)?;
                    }
                    entries.push(entry);
                }
                self.pages.remove(&first_seq).into_iter().for_each(|list| free(list, disk.scratch));
                Answer::Paged { queue, term, answer: PagerAnswer::Loaded(Loaded { queue, first_seq, entries }) }
            }
            Paging::Look { first_seq, ref wanted } => {
                let listed = self.entries_of(first_seq, group, disk)?;
                let entries = listed.map(|listed| look(listed, wanted.as_deref(), group, disk.files)).transpose()?;
                Answer::Paged { queue, term, answer: PagerAnswer::Looked { queue, entries } }
            }
            Paging::DropPage { first_seq } => {
                let Some(listed) = self.entries_of(first_seq, group, disk)? else { return Ok(None) };
                self.pages.remove(&first_seq).into_iter().for_each(|list| free(list, disk.scratch));
                Answer::PageDropped { queue, term, seqs: listed.into_iter().map(|(entry, _)| entry.seq).collect() }
            }
        };
        Ok(Some(answer))
    }

    /// Returns whether the disk took the page.
    fn spill(&mut self, first_seq: u64, entries: &[Entry], scratch: &mut Scratch) -> bool {
        let mut bytes = Vec::with_capacity(entries.len() * ENTRY_BYTES);
        entries.iter().for_each(|entry| put_entry(&mut bytes, entry, ClockOffset(0)));
        let list = scratch.put(&bytes).map_or(List::InMemory(bytes), List::Spilled);
        let is_written = matches!(list, List::Spilled(_));
        self.pages.insert(first_seq, list).into_iter().for_each(|old| free(old, scratch));
        is_written
    }

    /// A page's entries, each with what the state has of it if that is at hand.
    fn entries_of(&self, first_seq: u64, group: &Group, disk: &mut Disk<'_>) -> io::Result<Option<Listed>> {
        let read;
        let bytes = match self.pages.get(&first_seq) {
            None => return Ok(None),
            Some(&List::Slice(place, number)) => {
                // Only damage makes a block go while one of its slices is a page.
                let block = group.state.block(place);
                let found = block.map_or(Ok(Vec::new()), |it| it.slice_entries(number, usize::MAX, disk.files))?;
                let ready = found.into_iter().filter(|found| !group.state.lent.contains(found.entry.seq));
                return Ok(Some(
                    ready.map(|found| (to_paged(&found.entry, self.offset), Some(found.into()))).collect(),
                ));
            }
            Some(List::InMemory(bytes)) => bytes,
            Some(List::Spilled(slot)) => {
                read = match disk.scratch.read(slot) {
                    // The state still has the entries, and the next leadership gets them.
                    Err(error) if is_damage(&error) && group.health == Health::KeepsReadable => Vec::new(),
                    other => other?,
                };
                &read
            }
        };
        let entries = bytes.chunks(ENTRY_BYTES).map(|bytes| Ok((read_entry(&mut Reader::new(bytes))?, None)));
        entries.collect::<io::Result<_>>().map(Some)
    }

    /// Spills the pages that are slices of a block, which is about to be replaced. `all` are its live entries.
    pub fn leave_block(&mut self, block: &Block, all: &[Indexed], state: &State, scratch: &mut Scratch) {
        let mut lists = BTreeMap::new();
        for (first_seq, list) in &self.pages {
            if let List::Slice(place, number) = *list
                && place == block.place
            {
                lists.insert(number, (*first_seq, Vec::new()));
            }
        }
        for found in all.iter().filter(|found| !state.lent.contains(found.entry.seq)) {
            lists.entry(found.slice).and_modify(|(_, entries)| entries.push(to_paged(&found.entry, self.offset)));
        }
        for (first_seq, entries) in lists.into_values() {
            self.spill(first_seq, &entries, scratch);
        }
    }
}

type Listed = Vec<(Entry, Option<Stored>)>;

fn look(listed: Listed, wanted: Option<&[u64]>, group: &Group, files: &mut BlockFiles) -> io::Result<Vec<Entry>> {
    let Some(wanted) = wanted else { return Ok(listed.into_iter().map(|(entry, _)| entry).collect()) };
    let read = |(entry, stored): (Entry, Option<Stored>)| {
        let stored = if stored.is_some() { stored } else { group.state.get(entry.seq, files)? };
        Ok(Entry { message: message_of(stored, group, files)?, ..entry })
    };
    listed.into_iter().filter(|(entry, _)| wanted.binary_search(&entry.seq).is_ok()).map(read).collect()
}

fn free(list: List, scratch: &mut Scratch) {
    if let List::Spilled(slot) = list {
        scratch.free(slot);
    }
}

/// `None` makes the leader remove the message from all members, so damage gives it only where no other member has it.
fn message_of(stored: Option<Stored>, group: &Group, files: &mut BlockFiles) -> io::Result<Option<Message>> {
    let Some(stored) = stored else { return Ok(None) };
    match stored.encoded(files).and_then(|bytes| Ok(read_message(bytes)?)) {
        Err(error) if is_damage(&error) && group.health == Health::KeepsReadable => {
            tracing::error!("a message of a replicated queue is lost, since no other member has it: {error}");
            files.keep_damaged();
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
