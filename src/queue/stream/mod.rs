//! A stream: a queue from which reading removes nothing. Each consumer has a [place](StreamPlace) of its own.
//!
//! The group store has all its messages, so the stream itself keeps only a few numbers, and two kinds of cache. The *tail*
//! is the latest messages, which the consumers that keep up share. A consumer that is behind the tail *reads ahead*.
//!
//! - [`deliver`]: the consumers' turns, and reading ahead.
//! - [`requests`]: commands that have answers, the consumers' coming and going, and deletion.
//! - [`retention`]: what leaves the stream, and what leaves memory.
//! - [`names`]: the offsets that are stored for named consumers.

mod deliver;
mod names;
mod place;
mod requests;
mod retention;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use self::deliver::{Consumer, Consumers};
use self::names::Names;
pub use self::names::{NameDeletion, StoredOffset};
pub use self::place::StreamPlace;
use self::requests::Requests;
use self::retention::Retention;
use super::command::{EnqueueResult, Publish, QueueCommand, Settlement};
use super::deduplication;
use super::depth::{Depth, QueueMemory};
use super::effects::QueueEffects;
use super::totals::MessageTotals;
use crate::amqp::Name;
use crate::catalog::{self, Settings};
use crate::ids::QueueConsumerKey;
use crate::message::{Entry, Fingerprint, Rewriter, StreamAnswer, StreamMessage};
use crate::time::Time;

/// What the API and the metrics show of a stream.
#[derive(Clone, Debug)]
pub struct StreamFigures {
    pub first_offset: u64,
    /// That of the next message to come. The stream is empty if it is the first.
    pub next_offset: u64,
    pub names: Vec<StoredOffset>,
}

/// Who gets the store's next answer.
#[derive(Clone, Copy, Debug)]
enum Asker {
    Consumer(QueueConsumerKey),
    Seek,
    Retention,
}

/// Messages in the order of their offsets, with the memory that they take.
#[derive(Debug, Default)]
struct Cache {
    messages: VecDeque<StreamMessage>,
    bytes: usize,
}

impl Cache {
    fn bytes_of(message: &StreamMessage) -> usize {
        size_of::<StreamMessage>() + message.message.memory_bytes()
    }

    fn push(&mut self, message: StreamMessage) {
        self.bytes += Self::bytes_of(&message);
        self.messages.push_back(message);
    }

    fn drop_first(&mut self) {
        self.bytes -= self.messages.pop_front().map_or(0, |message| Self::bytes_of(&message));
    }
}

pub struct StreamQueue {
    definition: Arc<catalog::Queue>,
    settings: Settings,
    is_replicated: bool,
    /// The store has been told that this queue is a stream.
    is_announced: bool,
    /// The offsets that it has. Consumers get only those below `safe_end`, so that no offset ever names two messages.
    offsets: Range<u64>,
    safe_end: u64,
    body_bytes: u64,

    /// It is empty, or ends with the last message and has no gap.
    tail: Cache,
    rewriter: Rewriter,
    consumers: Consumers,
    names: Names,
    asked: VecDeque<Asker>,
    /// The disk has failed, and is not asked again before this.
    next_read: Time,
    retention: Retention,
    requests: Requests,
    last_delivery: Time,
    /// The broker is stopping.
    is_stopped: bool,
}

impl std::fmt::Debug for StreamQueue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "StreamQueue({}, {:?})", self.definition, self.offsets)
    }
}

impl StreamQueue {
    pub(super) fn new(definition: Arc<catalog::Queue>) -> Self {
        Self {
            settings: Settings { kind: definition.kind, ..Settings::default() },
            definition,
            is_replicated: false,
            is_announced: false,
            offsets: 0..0,
            safe_end: 0,
            body_bytes: 0,
            tail: Cache::default(),
            rewriter: Rewriter::default(),
            consumers: Consumers::default(),
            names: Names::default(),
            asked: VecDeque::new(),
            next_read: Time::EARLIEST,
            retention: Retention::default(),
            requests: Requests::default(),
            last_delivery: Time::EARLIEST,
            is_stopped: false,
        }
    }

    /// Makes a new stream a leader's. Its gateways hold deliveries back until they are committed, so it need not.
    pub(super) fn replicate(&mut self) {
        self.is_replicated = true;
    }

    /// Fills a new stream with what the store has.
    pub fn restore(&mut self, offsets: Range<u64>, body_bytes: u64, mut stored_offsets: BTreeMap<Name, u64>) {
        // Damage may have taken the last messages, and left what was decided about them.
        let end = offsets.end.max(offsets.start);
        stored_offsets.values_mut().for_each(|offset| *offset = end.min(*offset));
        (self.offsets, self.safe_end, self.body_bytes) = (offsets.start..end, end, body_bytes);
        (self.names, self.is_announced) = (Names::new(stored_offsets), true);
    }

    pub(super) fn configure(&mut self, settings: Settings, now: Time) -> &Settings {
        if settings != self.settings {
            (self.settings, self.consumers.next_timeout_check) = (settings, now);
        }
        &self.settings
    }

    pub(super) fn set_definition(&mut self, definition: Arc<catalog::Queue>) {
        self.definition = definition;
    }

    /// Takes the whole run, unless it must check each id. Every message is stored, a transient one too.
    #[inline(never)]
    pub(super) fn publish(&mut self, publish: &mut Publish, now: Time, effects: &mut impl QueueEffects) {
        if self.is_deleting() {
            return self.requests.hold_publish(publish, effects);
        }
        // While the store fails, a duplicate's original may not be safe, so it is refused like any other.
        if !deduplication::applies(self.settings.deduplication_window.is_some(), publish.options)
            || effects.is_stream_store_failing()
        {
            self.append(publish, None, now, effects);
        } else if let Some((mut first, id)) = deduplication::check_first(publish, effects) {
            self.append(&mut first, id, now, effects);
        }
    }

    /// Appends a run, or refuses it. Only a run of one has an `id`.
    fn append(&mut self, publish: &mut Publish, id: Option<Fingerprint>, now: Time, effects: &mut impl QueueEffects) {
        let is_unwanted = publish.options.immediate && self.consumers.subscribed == 0;
        if is_unwanted || effects.is_stream_store_failing() {
            publish.messages.by_ref().for_each(drop);
            let result = if is_unwanted { EnqueueResult::NoTarget } else { EnqueueResult::StoreFailed };
            return effects.enqueued(publish.origin, result);
        }
        if !std::mem::replace(&mut self.is_announced, true) {
            effects.trim_stream(self.offsets.start);
        }
        if self.offsets.is_empty() {
            self.retention.oldest = now;
        }
        let keeps_tail = self.consumers.subscribed > 0 || !self.tail.messages.is_empty();
        for message in publish.messages.by_ref() {
            let offset = self.offsets.end;
            if keeps_tail {
                let message = message.with_envelope(self.rewriter.with_offset(message.envelope(), offset));
                self.tail.push(StreamMessage { offset, arrived: now, message });
            }
            let entry = Entry {
                body_len: message.body().len() as u32,
                message: Some(message),
                seq: offset,
                enqueued: now,
                expires: Time::NEVER,
                due: Time::EARLIEST,
                returns: 0,
                level: 0,
                redelivered: false,
                durable: true,
                is_tracked: true,
                death: None,
            };
            effects.append_to_stream(&entry);
            self.offsets.end += 1;
            self.body_bytes += u64::from(entry.body_len);
        }
        if let Some(id) = id {
            effects.take_id(id, true);
        }
        effects.enqueued_when_in_stream(publish.origin);
        if self.is_replicated {
            self.on_stored(self.offsets.end);
        }
    }

    /// The messages below this offset are safe.
    pub fn on_stored(&mut self, end: u64) {
        if end > self.safe_end {
            self.safe_end = end;
            self.consumers.wake_those_at_end();
        }
    }

    #[inline(never)]
    pub(super) fn handle(&mut self, command: QueueCommand, now: Time, effects: &mut impl QueueEffects) {
        let consumers = &mut self.consumers;
        match command {
            QueueCommand::Publish(_) => unreachable!("a publish has its own method"),
            QueueCommand::Settle(key, Settlement::Close { .. }) => self.close(key),
            QueueCommand::Settle(key, settlement) => {
                if let Some(Consumer { place, .. }) = consumers.all.get_mut(key) {
                    let before = place.unsettled.len();
                    place.settle(settlement, |delivered_at| effects.count_ack(now - delivered_at));
                    consumers.unsettled -= before - place.unsettled.len();
                    self.names.advance(place, effects);
                    consumers.update(key, |_| {});
                }
            }
            QueueCommand::Closing(key) => self.cancel(key),
            QueueCommand::Credit(key, bytes) => consumers.update(key, |it| it.credit += bytes as isize),
            QueueCommand::WithholdCredit(key, bytes) => consumers.update(key, |it| it.credit -= bytes as isize),
            QueueCommand::UseGlobalPrefetch(key) => consumers.update(key, |it| it.options.uses_global_prefetch = true),
            QueueCommand::Wake(key) => consumers.update(key, |it| it.waits_for_global_prefetch = false),
            QueueCommand::SetPrefetch(key, count) => consumers.update(key, |it| it.options.prefetch = count),
            QueueCommand::Request(reply_to, request) => self.take_request(reply_to, request, effects),
            QueueCommand::AbortDelete => self.abort_delete(now, effects),
            QueueCommand::DeleteInDoubt => self.doubt_delete(effects),
        }
    }

    #[inline(never)]
    pub(super) fn work(&mut self, now: Time, steps: &mut usize, effects: &mut impl QueueEffects) -> bool {
        while *steps > 0 {
            let is_small_step = self.drop_unneeded_tail()
                || self.ask_for_next_reader(now, effects)
                || self.ask_for_trim(now, effects)
                || self.check_next_timeout(now, effects);
            let Some(cost) = is_small_step.then_some(1).or_else(|| self.serve_next_consumer(now, effects)) else {
                return false;
            };
            *steps = steps.saturating_sub(cost);
        }
        true
    }

    pub(super) fn next_deadline(&self, may_read: bool) -> Time {
        let read = if self.consumers.has_readers() { Time::EARLIEST } else { self.next_trim() };
        let read = if may_read { read.max(self.next_read) } else { Time::NEVER };
        read.min(self.consumers.next_timeout_check)
    }

    pub(super) fn on_answer(&mut self, answer: StreamAnswer, now: Time, effects: &mut impl QueueEffects) {
        match self.asked.pop_front().expect("the store answers only what it was asked") {
            Asker::Consumer(key) => self.on_read(key, answer, now),
            Asker::Seek => self.requests.on_seek(&answer),
            Asker::Retention => self.on_trim(&answer, now, effects),
        }
    }

    #[inline]
    pub(super) fn memory_bytes(&self) -> usize {
        self.tail.bytes + self.consumers.ahead_bytes
    }

    pub(super) fn last_delivery(&self) -> Time {
        self.last_delivery
    }

    pub(super) fn stop(&mut self) -> bool {
        self.is_stopped = true;
        self.has_request() || self.is_deleting()
    }

    /// The offsets that can be read now.
    pub fn readable(&self) -> Range<u64> {
        self.offsets.start..self.safe_end
    }

    fn count(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }

    pub(super) fn depth(&self, now: Time) -> Depth {
        let oldest = Some(self.retention.oldest).filter(|time| *time != Time::EARLIEST && self.count() > 0);
        Depth {
            ready: MessageTotals { count: self.count(), body_bytes: self.body_bytes },
            consumers: self.consumers.subscribed.into(),
            memory: QueueMemory {
                ready: self.memory_bytes() as u64,
                unacked: (self.consumers.unsettled * size_of::<(u64, place::Unsettled)>()) as u64,
                ..QueueMemory::default()
            },
            oldest_age: oldest.map(|time| now - time),
            ..Depth::default()
        }
    }

    pub fn figures(&self) -> StreamFigures {
        let Range { start: first_offset, end: next_offset } = self.offsets;
        StreamFigures { first_offset, next_offset, names: self.names.list(&self.offsets) }
    }

    pub fn delete_name(&mut self, name: &[u8], effects: &mut impl QueueEffects) -> NameDeletion {
        self.names.delete(name, effects)
    }
}
