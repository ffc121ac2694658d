//! Reads the messages of one state in their order, at any depth, and changes nothing.
//!
//! It keeps a *window*: the positions of the next few thousand messages, from one survey. Their messages are read a slice
//! at a time. One that is in its place for the whole walk is found once, however it moves between memory and the disk.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::oneshot::Receiver;

use super::served::{Patience, ServedQueue, callback};
use crate::management::http::error::Result;
use crate::message::{Entry, Page, StreamMessage};
use crate::queue::{Located, MessageState, Position, Survey};
use crate::shard::QueueAccess;
use crate::time::Time;

const SLICE_MESSAGES: usize = 512;
/// A slice has at least one message, however large that is.
const SLICE_BYTES: u64 = 1 << 20;

pub struct Found {
    pub located: Located,
    /// It has its message.
    pub entry: Entry,
}

pub struct Walk<'a> {
    queue: &'a ServedQueue<'a>,
    state: MessageState,
    /// Messages from this sequence number on are left out. Otherwise a publisher could keep it going for ever.
    end: u64,
    window: VecDeque<Located>,
    /// Where the next survey begins. There is none after the last.
    after_window: Option<Position>,
    to_skip: u64,
}

type Look = Receiver<Option<Vec<Entry>>>;

fn look_at(queue: &mut QueueAccess<'_>, pages: &[Page], wanted: Option<&Arc<[u64]>>) -> Vec<Look> {
    let look = |page| {
        let (reply, look) = callback();
        queue.look(page, wanted.cloned(), reply);
        look
    };
    pages.iter().map(look).collect()
}

impl<'a> Walk<'a> {
    /// It begins at the message that is `skip` after `from`.
    pub fn new(queue: &'a ServedQueue<'a>, state: MessageState, from: Position, skip: u64, end: u64) -> Self {
        Self { queue, state, end, window: VecDeque::new(), after_window: Some(from), to_skip: skip }
    }

    /// Where another walk would go on. There is none at the end.
    pub fn position(&self) -> Option<Position> {
        self.window.front().map(|located| located.position).or(self.after_window)
    }

    /// Up to `count` of the next messages. There may be none although the walk is not over.
    pub async fn next_slice(&mut self, count: usize) -> Result<Vec<Found>> {
        let patience = Patience::new();
        loop {
            let found = if self.queue.is_stream() {
                self.read_stream(count.min(SLICE_MESSAGES)).await?
            } else if !self.window.is_empty() || self.survey().await? {
                self.read(count.min(SLICE_MESSAGES)).await?
            } else {
                None
            };
            if let Some(found) = found {
                return Ok(found);
            }
            // A page cannot be looked at while the queue is loading it. Its entries are in memory a moment later.
            if !patience.wait().await {
                return Err(self.queue.unreadable());
            }
        }
    }

    /// A stream needs no window. Its messages count as ready ones, whose sequence numbers are their offsets.
    async fn read_stream(&mut self, count: usize) -> Result<Option<Vec<Found>>> {
        let Some(Position(_, offset)) = self.after_window else { return Ok(Some(Vec::new())) };
        let stored = self.queue.depth.ready;
        let fitting = SLICE_BYTES / (stored.body_bytes / stored.count.max(1)).max(1);
        let count = (count as u64).min(fitting.max(1));
        let Some(messages) = self.queue.read_stream(offset, count as usize).await? else { return Ok(None) };
        let next = messages.last().map_or(offset.saturating_add(count), |last| last.offset + 1);
        self.after_window = (next < self.end).then_some(Position(0, next));
        let found = |StreamMessage { offset, arrived, message }| {
            let entry = Entry {
                body_len: message.body().len() as u32,
                message: Some(message),
                seq: offset,
                enqueued: arrived,
                expires: Time::NEVER,
                due: Time::EARLIEST,
                returns: 0,
                level: 0,
                redelivered: false,
                durable: true,
                is_tracked: true,
                death: None,
            };
            Found { located: Located::new(Position(0, offset), &entry), entry }
        };
        Ok(Some(messages.into_iter().filter(|it| it.offset < self.end).map(found).collect()))
    }

    /// Fills the window, unless a page could not be looked at. Returns whether it did.
    async fn survey(&mut self) -> Result<bool> {
        let Some(from) = self.after_window else { return Ok(true) };
        let (state, skip) = (self.state, self.to_skip);
        let visit = self.queue.visit(move |queue| {
            let survey = queue.queue().survey(state, from, skip);
            (look_at(queue, &survey.pages, None), survey)
        });
        let (looks, Survey { skipped, from, until, in_memory: mut window, pages }) = visit.await?;
        let mut ends = Vec::new();
        for (page, look) in pages.into_iter().zip(looks) {
            let Ok(Some(entries)) = look.await else { return Ok(false) };
            let located = entries.iter().map(|entry| Located::new(state.position_of(entry), entry));
            window.extend(located.filter(|it| it.position >= from && until.is_none_or(|until| it.position < until)));
            ends.extend((page.end == Page::UNKNOWN_END).then(|| (page, state.end_of(&entries))));
        }
        if !ends.is_empty() {
            self.queue.visit(move |queue| ends.iter().for_each(|(page, end)| queue.set_page_end(page, *end))).await?;
        }
        window.retain(|located| located.seq < self.end);
        window.sort_unstable_by_key(|located| located.position);
        let passed = (window.len() as u64).min(skip - skipped);
        window.drain(..passed as usize);
        (self.window, self.to_skip) = (window.into(), skip - skipped - passed);
        self.after_window = match until {
            // The rest of this level is too new.
            Some(Position(level, seq)) if state == MessageState::Ready && seq >= self.end => {
                Some(Position(level.saturating_add(1), 0))
            }
            until => until,
        };
        Ok(true)
    }

    /// Takes messages off the window, unless something could not be read. Those that have left the state are left out.
    async fn read(&mut self, count: usize) -> Result<Option<Vec<Found>>> {
        let mut bytes = 0;
        let fits = |located: &Located| {
            let before = bytes;
            bytes += u64::from(located.body_len);
            before == 0 || bytes <= SLICE_BYTES
        };
        let wanted: Arc<[_]> = self.window.iter().copied().take(count).take_while(fits).collect();
        if wanted.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let mut seqs: Vec<_> = wanted.iter().map(|located| located.seq).collect();
        seqs.sort_unstable();
        let (state, asked, seqs) = (self.state, wanted.clone(), Arc::<[u64]>::from(seqs));
        let visit = self.queue.visit(move |queue| {
            let (entries, pages) = queue.queue().locate(state, &asked);
            let evicted: Vec<_> = entries.iter().filter(|entry| entry.message.is_none()).collect();
            let read = (!evicted.is_empty()).then(|| {
                let (reply, read) = callback();
                queue.read(&evicted, reply);
                read
            });
            (entries, read, look_at(queue, &pages, Some(&seqs)))
        });
        let (entries, read, looks) = visit.await?;
        let mut entries: BTreeMap<_, _> = entries.into_iter().map(|entry| (entry.seq, entry)).collect();
        if let Some(read) = read {
            let Some(messages) = read.await.ok().filter(|messages| !messages.is_empty()) else { return Ok(None) };
            for (seq, message) in messages {
                entries.entry(seq).and_modify(|entry| entry.message = message);
            }
        }
        for look in looks {
            let Ok(Some(in_page)) = look.await else { return Ok(None) };
            entries.extend(in_page.into_iter().map(|entry| (entry.seq, entry)));
        }
        self.window.drain(..wanted.len());
        // One without a message was lost to damage, and one that has died waits only to become a dead letter.
        let found = wanted.iter().filter_map(|located| {
            let entry = entries.remove(&located.seq).filter(|it| it.message.is_some() && it.death.is_none())?;
            Some(Found { located: *located, entry })
        });
        Ok(Some(found.collect()))
    }
}
