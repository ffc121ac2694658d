//! What the store does for a stream. Its state is a queue's, in which an entry's number is its offset, nothing is lent,
//! and entries leave only from the front.

use std::io;
use std::ops::Range;

use super::block::Stored;
use super::block_files::BlockFiles;
use super::decision::{ClockOffset, split_message};
use super::files::is_damage;
use super::group::{Group, Health};
use super::request::Image;
use super::state::State;
use crate::message::{Message, Rewriter, StreamAnswer, StreamFilter, StreamMessage, StreamQuery};
use crate::time::Time;

/// How many records of the indexes are read at a time.
const ENTRIES_AT_ONCE: u64 = if cfg!(test) { 8 } else { 256 };
/// One query looks at no more than this, so that the other queues do not wait long for the state thread.
const ENTRIES_MAX: u64 = 64 * ENTRIES_AT_ONCE;
const READ_BYTES_MAX: usize = 2 << 20;
/// A filter looks at only this many times the bytes that are wanted. A reactor limits the sum of those, and so bounds the
/// work that it has asked for, however many of its consumers match nothing.
const READ_PER_WANTED: usize = 4;

/// There is none if the state is not known to be a stream's. It reads nothing, and has neither entries nor pages.
pub fn image(state: &State, offset: ClockOffset) -> Option<Image> {
    let stream = state.stream.as_deref()?.clone();
    let in_blocks = state.blocks.iter().flat_map(|block| &block.slices).map(|slice| slice.body_bytes);
    let body_bytes = in_blocks.chain(state.loose.values().map(|stored| stored.entry.body_len.into())).sum();
    let (next_seq, senders, flags) = (state.next_seq, state.senders(), state.flags);
    let ids = state.ids.clone();
    Some(Image { offset, next_seq, senders, flags, ids, stream: Some((stream, body_bytes)), ..Image::default() })
}

/// The times of the query and of the answer are by this node's clock.
pub fn answer(
    query: &StreamQuery,
    group: &Group,
    clock: ClockOffset,
    files: &mut BlockFiles,
) -> io::Result<StreamAnswer> {
    match *query {
        StreamQuery::Read { ref offsets, bytes, ref filter } => {
            read(group, offsets.clone(), bytes, filter.as_deref(), clock, files)
        }
        StreamQuery::Seek(time) => seek(&group.state, clock.to_queue(time), files).map(StreamAnswer::Found),
        StreamQuery::Trim { ref offsets, before, bytes } => {
            trim(&group.state, offsets.clone(), before, bytes, clock, files)
        }
    }
}

fn first_offset(state: &State) -> u64 {
    state.stream.as_ref().map_or(0, |stream| stream.first_offset)
}

/// The entries of a short range, in order. Merges and snapshots leave blocks whose ranges overlap.
fn entries(state: &State, offsets: Range<u64>, files: &mut BlockFiles) -> io::Result<Vec<Stored>> {
    let mut entries: Vec<_> = state.loose.range(offsets.clone()).map(|(_, stored)| stored.clone()).collect();
    if let missing @ 1.. = (offsets.end - offsets.start) as usize - entries.len() {
        entries.extend(state.find_in_blocks(offsets, missing, files)?.into_iter().map(|(_, found)| found.into()));
        entries.sort_by_key(|stored| stored.entry.seq);
        // A damaged checkpoint can bring an entry back twice.
        entries.dedup_by_key(|stored| stored.entry.seq);
    }
    Ok(entries)
}

/// As much of a range as one query looks at.
fn limited(state: &State, offsets: &Range<u64>) -> Range<u64> {
    let start = offsets.start.max(first_offset(state)).min(offsets.end);
    start..offsets.end.min(start + ENTRIES_MAX)
}

fn in_steps(offsets: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = offsets.end;
    offsets.step_by(ENTRIES_AT_ONCE as usize).map(move |start| start..end.min(start + ENTRIES_AT_ONCE))
}

fn read(
    group: &Group,
    offsets: Range<u64>,
    wanted_bytes: usize,
    filter: Option<&StreamFilter>,
    clock: ClockOffset,
    files: &mut BlockFiles,
) -> io::Result<StreamAnswer> {
    let (range, mut rewriter) = (limited(&group.state, &offsets), Rewriter::default());
    let (mut messages, mut taken_bytes, mut read_bytes, mut lost) = (Vec::new(), 0, 0, 0);
    let (mut end, read_max) = (range.end, wanted_bytes.saturating_mul(READ_PER_WANTED).min(READ_BYTES_MAX));
    'all: for step in in_steps(range) {
        for stored in entries(&group.state, step, files)? {
            let offset = stored.entry.seq;
            match stored.encoded(files).and_then(|encoded| Ok((encoded.len(), split_message(encoded)?))) {
                Ok((len, (envelope, body))) => {
                    read_bytes += len;
                    if filter.is_none_or(|filter| filter.takes(envelope)) {
                        let message = Message::new(rewriter.with_offset(envelope, offset), body);
                        taken_bytes += message.memory_bytes();
                        messages.push(StreamMessage {
                            offset,
                            arrived: clock.to_local(stored.entry.enqueued),
                            message,
                        });
                    }
                }
                Err(error) if is_damage(&error) && group.health == Health::KeepsReadable => lost += 1,
                Err(error) => return Err(error),
            }
            if taken_bytes >= wanted_bytes || read_bytes >= read_max {
                end = offset + 1;
                break 'all;
            }
        }
    }
    if lost > 0 {
        tracing::error!("{lost} messages of a stream, below offset {end}, are damaged and passed over: check the disk");
        files.keep_damaged();
    }
    Ok(StreamAnswer::Read { looked_at: offsets.start..end, messages })
}

/// Times rise with offsets. The slices in memory narrow the search to about one of them, and the index does the rest.
fn seek(state: &State, time: Time, files: &mut BlockFiles) -> io::Result<u64> {
    let (mut low, mut high) = (first_offset(state), state.next_seq);
    for slice in state.blocks.iter().flat_map(|block| &block.slices) {
        if slice.enqueued < time {
            low = low.max(slice.first_seq);
        } else {
            high = high.min(slice.first_seq);
        }
    }
    while low < high {
        let middle = low + (high - low) / 2;
        // An entry that damage has taken counts as late, so that the consumer misses no other.
        if state.get(middle, files)?.is_some_and(|stored| stored.entry.enqueued < time) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    Ok(low)
}

fn trim(
    state: &State,
    offsets: Range<u64>,
    before: Time,
    excess: u64,
    clock: ClockOffset,
    files: &mut BlockFiles,
) -> io::Result<StreamAnswer> {
    let (range, mut bytes) = (limited(state, &offsets), 0);
    for step in in_steps(range.clone()) {
        for Stored { entry, .. } in entries(state, step, files)? {
            let arrived = clock.to_local(entry.enqueued);
            if arrived >= before && (bytes >= excess || entry.seq + 1 == offsets.end) {
                return Ok(StreamAnswer::Trim { first: entry.seq, bytes, oldest: Some(arrived) });
            }
            bytes += u64::from(entry.body_len);
        }
    }
    Ok(StreamAnswer::Trim { first: range.end, bytes, oldest: None })
}
