//! A look at a queue's messages and consumers that changes nothing, for the HTTP API and for copying the queue.

use super::ClassicQueue;
use super::ready::Place;
use crate::catalog::QueueType;
use crate::ids::QueueConsumerKey;
use crate::message::{Entry, Message, Page};
use crate::queue::command::{DeliveryNumber, Recipient};
use crate::queue::lag::Lag;
use crate::queue::piece::{PIECE_ENTRIES, Piece};
use crate::queue::survey::{self, Entries, MessageState, Pages, Position};
use crate::time::Time;

/// The consumer at an index if there is one, some of its deliveries, and the index and the number that come after them.
type Deliveries<'a> = (Option<QueueConsumerKey>, Vec<(DeliveryNumber, &'a Entry)>, (usize, u64));

impl ClassicQueue {
    /// The entries in memory, from a position on.
    pub(in crate::queue) fn entries_from(&self, state: MessageState, from: Position) -> Entries<'_> {
        match state {
            MessageState::Ready if from.0 > u8::MAX.into() => Box::new(std::iter::empty()),
            MessageState::Ready => {
                Box::new(self.ready.entries_from(Place::at(from)).map(move |entry| (state.position_of(entry), entry)))
            }
            MessageState::Delayed => survey::delayed_from(&self.delayed, from),
            MessageState::Unacked => {
                let indexes = from.0..self.consumers.all.index_limit() as u64;
                let consumers = indexes.filter_map(|index| Some((index, self.consumers.all.at(index as usize)?.1)));
                Box::new(consumers.flat_map(move |(index, consumer)| {
                    let unacked = consumer.unacked.iter_from(if index == from.0 { from.1 } else { 0 });
                    unacked.map(move |(number, unacked)| (Position(index, number), &unacked.entry))
                }))
            }
        }
    }

    pub(in crate::queue) fn pages(&self, state: MessageState) -> Pages<'_> {
        match state {
            MessageState::Ready => Box::new(self.ready.pages()),
            MessageState::Delayed => Box::new(self.delayed.pages()),
            MessageState::Unacked => Box::new(std::iter::empty()),
        }
    }

    pub(in crate::queue) fn page_mut(&mut self, page: &Page) -> Option<&mut Page> {
        if page.due.is_some() { self.delayed.page_mut(page) } else { self.ready.page_mut(page) }
    }

    /// A quorum queue delivers a normal message after every two of high priority. For one, this is how many of each are
    /// ready, and how many of high priority it has just delivered.
    pub fn interleaving(&self) -> Option<(u64, u64, u8)> {
        let high = (self.settings.kind == QueueType::Quorum).then(|| self.ready.count_above_lowest_level())?;
        Some((high, self.ready_count() - high, self.high_priority_run))
    }

    /// Some unsettled deliveries of the consumer at an index, from a number on. `None` past the last index.
    pub(in crate::queue) fn deliveries_at(&self, index: usize, from: u64) -> Option<Deliveries<'_>> {
        if index >= self.consumers.all.index_limit() {
            return None;
        }
        let (key, consumer) = self.consumers.all.at(index).unzip();
        let unacked = consumer.into_iter().flat_map(|it| it.unacked.iter_from(from)).take(PIECE_ENTRIES);
        let deliveries: Vec<_> =
            unacked.map(|(number, it)| (DeliveryNumber::new(number).expect("they count from 1"), &it.entry)).collect();
        let next = deliveries.last().map_or((index + 1, 0), |(last, _)| (index, last.get() + 1));
        Some((key, deliveries, next))
    }

    pub(in crate::queue) fn ready_piece(&self, from: Place) -> Option<(Piece, Place)> {
        self.ready.piece_from(from)
    }

    /// The next ready message, if it is in memory.
    pub fn head(&self) -> Option<Message> {
        // Messages on disk may be ahead of the first in memory.
        let is_head = |entry: &&Entry| self.ready.count_in_pages() == 0 || self.ready.oldest() == Some(entry.enqueued);
        self.ready.entries_from(Place::FIRST).next().filter(is_head).and_then(|entry| entry.message.clone())
    }

    pub(in crate::queue) fn lag(&self, from: usize) -> Lag {
        let end = if self.unacked.count == 0 { 0 } else { self.consumers.all.index_limit() };
        let held_since = |index| Some(self.consumers.all.at(index)?.1.unacked.front()?.1.delivered_at);
        let lag = Lag::of_consumers(from..end, |index| [None, held_since(index)]);
        Lag { waiting_since: self.ready.oldest().unwrap_or(Time::NEVER), ..lag }
    }

    /// Who has the unacknowledged message at a position, and since when.
    pub fn delivery_at(&self, Position(index, number): Position) -> Option<(Option<Recipient>, Time)> {
        let (_, consumer) = self.consumers.all.at(index as usize)?;
        let (_, unacked) = consumer.unacked.iter_from(number).next().filter(|(found, _)| *found == number)?;
        Some((consumer.recipient, unacked.delivered_at))
    }

    /// The first consumer that gets messages. With a single active consumer, that is the one.
    pub fn active_consumer(&self) -> Option<Recipient> {
        self.consumers.subscriptions().find(|(_, is_active)| *is_active).map(|(recipient, _)| recipient)
    }
}
