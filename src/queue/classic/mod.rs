//! The classic queue. A quorum queue with one member is the same, with some other [`Settings`].
//!
//! Each of its messages is in one of three places: *ready* for a consumer, *unacked* with one, or *delayed* until a
//! retry. This file has the state and takes commands. Its children have the rules:
//!
//! - [`publish`] and [`deliver`]: the way in and the way out.
//! - [`settle`]: acknowledgements and requeues.
//! - [`requests`]: commands that have answers, and deletion.
//! - [`background`]: expiry, length limits and all else that is done in slices.
//! - [`memory`]: what leaves memory, and what comes back from the disk.
//! - [`repair`]: messages that an operator takes out.
//! - [`replicated`]: consumers that outlive a change of leader.

mod background;
mod consumers;
mod deliver;
mod memory;
mod peek;
mod publish;
mod ready;
mod repair;
mod replicated;
mod requests;
mod settings;
mod settle;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use self::consumers::Consumers;
pub use self::ready::Place;
use self::ready::Ready;
pub use self::repair::CannotSpill;
use self::repair::Taking;
use self::replicated::Replicated;
use self::requests::Requests;
use self::settings::MessageSettings;
use super::command::{ConsumerState, QueueCommand, Settlement};
use super::dead_letter::{Cause, DeadLetter};
use super::dead_letter_list::LetterList;
use super::delayed::Delayed;
use super::depth::Depth;
use super::effects::QueueEffects;
use super::outgoing::Outgoing;
use super::totals::MessageTotals;
use crate::catalog::{self, QueueType, Settings};
use crate::collections::SlotMap;
use crate::ids::QueueConsumerKey;
use crate::message::{DeathReason, Entry, Page};
use crate::time::Time;

/// What the queue knows about the order of its messages' deadlines, so that it indexes them only if it must.
#[derive(Debug)]
struct Expiry {
    /// Some message has had a deadline or a delay. Until then, the time is not looked at.
    is_in_use: bool,
    /// No message in the queue, wherever it is, expires later than this.
    latest: Time,
    /// Some message may expire before an older one. Otherwise all expire at the head.
    is_scattered: bool,
}

/// What a purge has taken out.
#[derive(Debug)]
struct Purged {
    ready: Ready,
    delayed: Delayed,
    retries: LetterList,
}

#[derive(Debug)]
pub struct ClassicQueue {
    definition: Arc<catalog::Queue>,
    /// Queues that are set up alike share them.
    settings: Arc<Settings>,
    message_settings: MessageSettings,
    /// Its persistent messages outlive the process.
    is_durable: bool,
    /// So do its transient ones, if it is durable.
    stores_transient: bool,
    /// Only the leader of a replicated queue has it.
    replicated: Option<Box<Replicated>>,
    next_seq: u64,

    ready: Ready,
    unacked: MessageTotals,
    /// What the unacked messages take that are in memory, without their entries.
    unacked_bytes: usize,
    delayed: Delayed,
    /// Its retries count against the limits that refuse a publish.
    outgoing: Outgoing,
    /// What purges have taken out, and have yet to free.
    purged: Vec<Purged>,
    expiry: Expiry,
    /// How many high-priority messages a quorum queue has delivered in a row.
    high_priority_run: u8,

    consumers: Consumers,
    /// The settlements that cover many messages, and those that came behind them.
    settlements: VecDeque<(QueueConsumerKey, Settlement)>,
    /// How many consumers have said that they are about to close. Nothing is delivered until they have.
    closing_consumers: u32,
    /// No delivery times out before this.
    next_timeout_check: Time,
    /// The index of the consumer with which the check goes on, if one is under way.
    next_to_check: Option<u32>,
    /// `x-expires` counts from here.
    last_used: Time,
    last_delivery: Time,

    requests: Requests,
    taking: Option<Box<Taking>>,
    /// The broker is stopping.
    is_stopped: bool,
}

impl ClassicQueue {
    pub(super) fn new(definition: Arc<catalog::Queue>, now: Time) -> Self {
        let settings = Settings { kind: definition.kind, ..Settings::default() };
        Self {
            message_settings: MessageSettings::of(&settings),
            settings: Arc::new(settings),
            is_durable: definition.is_stored(),
            stores_transient: definition.kind == QueueType::Quorum,
            replicated: None,
            definition,
            next_seq: 1,
            ready: Ready::default(),
            unacked: MessageTotals::default(),
            delayed: Delayed::default(),
            unacked_bytes: 0,
            outgoing: Outgoing::default(),
            last_delivery: Time::EARLIEST,
            purged: Vec::new(),
            expiry: Expiry { is_in_use: false, latest: Time::NEVER, is_scattered: false },
            high_priority_run: 0,
            consumers: Consumers::default(),
            settlements: VecDeque::new(),
            closing_consumers: 0,
            next_timeout_check: Time::NEVER,
            next_to_check: None,
            last_used: now,
            requests: Requests::default(),
            taking: None,
            is_stopped: false,
        }
    }

    pub(super) fn restore(&mut self, next_seq: u64, entries: Vec<Entry>, pages: Vec<Page>) {
        self.next_seq = self.next_seq.max(next_seq);
        self.expiry.is_in_use = pages.iter().any(|page| page.expires != Time::NEVER || page.due.is_some())
            || entries.iter().any(|entry| entry.expires != Time::NEVER);
        // Nothing says in which order the entries of a page expire.
        (self.expiry.latest, self.expiry.is_scattered) = (Time::NEVER, self.expiry.is_in_use);
        for page in pages {
            match page.due {
                Some(_) => self.delayed.insert_page(page),
                // No two pages of an image have one name, and looking for a twin in every level would slow a failover.
                None if self.replicated.is_some() => self.ready.insert_page(page),
                None => self.ready.restore_page(page),
            }
        }
        for entry in entries {
            if entry.death.is_some() {
                // Its dead letter may not have arrived. It dies again once all definitions are in place. It needs a
                // time to be due, or a page of such entries would count as ready ones.
                self.delay(Entry { due: Time(1), ..entry });
            } else if entry.due > Time::EARLIEST {
                self.delay(entry);
            } else {
                self.ready.push(entry, self.expiry.is_scattered);
            }
        }
    }

    pub(super) fn configure(&mut self, settings: Arc<Settings>, now: Time) -> &Settings {
        if settings != self.settings {
            if settings.expires != self.settings.expires {
                self.last_used = now;
            }
            self.next_timeout_check = now;
        }
        (self.message_settings, self.settings) = (MessageSettings::of(&settings), settings);
        self.stores_transient = self.settings.kind == QueueType::Quorum || self.replicated.is_some();
        &self.settings
    }

    /// Its share of what its settings take.
    pub fn settings_bytes(&self) -> usize {
        size_of::<Settings>() / Arc::strong_count(&self.settings)
    }

    pub(super) fn set_definition(&mut self, definition: Arc<catalog::Queue>) {
        self.definition = definition;
    }

    #[inline(always)]
    pub(super) fn handle(&mut self, command: QueueCommand, now: Time, effects: &mut impl QueueEffects) {
        match command {
            QueueCommand::Publish(_) => unreachable!("a publish has its own method"),
            QueueCommand::Settle(consumer, settlement) => self.settle(consumer, settlement, now, effects),
            QueueCommand::Closing(consumer) => self.expect_close(consumer, now),
            QueueCommand::Credit(consumer, bytes) => self.consumers.update(consumer, |it| it.credit += bytes as isize),
            QueueCommand::WithholdCredit(consumer, bytes) => {
                self.consumers.update(consumer, |it| it.credit -= bytes as isize);
            }
            QueueCommand::UseGlobalPrefetch(consumer) => {
                self.consumers.update(consumer, |it| it.options.uses_global_prefetch = true);
            }
            QueueCommand::Wake(consumer) => self.consumers.update(consumer, |it| it.waits_for_global_prefetch = false),
            QueueCommand::SetPrefetch(consumer, count) => {
                self.consumers.update(consumer, |it| it.options.prefetch = count)
            }
            QueueCommand::Request(reply_to, request) => self.take_request(reply_to, request, now, effects),
            QueueCommand::AbortDelete => self.abort_delete(now, effects),
            QueueCommand::DeleteInDoubt => self.doubt_delete(now, effects),
        }
    }

    /// Ends a consumer's subscription. It keeps what it has not settled.
    fn cancel(&mut self, consumer: QueueConsumerKey, now: Time) {
        if self.consumers.cancel(consumer) {
            self.last_used = now;
            self.definition.set_consumer_count(self.consumers.subscribed());
        }
    }

    fn expect_close(&mut self, key: QueueConsumerKey, now: Time) {
        self.cancel(key, now);
        if let Some(consumer) = self.consumers.all.get_mut(key) {
            self.closing_consumers += u32::from(!mem::replace(&mut consumer.is_closing, true));
        }
    }

    /// Whether counts and order are final, with no settlement under way or announced.
    #[inline]
    fn is_consistent(&self) -> bool {
        self.settlements.is_empty() && self.closing_consumers == 0
    }

    /// Its consumers, unless it is in the middle of a request, a settlement, a repair or its deletion.
    pub fn consumers_if_quiet(&self) -> Option<SlotMap<QueueConsumerKey, ConsumerState>> {
        let describe = |consumer: &consumers::Consumer| {
            let subscription = consumer.subscription.as_ref().map(|it| (it.options.clone(), it.credit));
            Some(ConsumerState { recipient: consumer.recipient, subscription, deliveries: consumer.deliveries })
        };
        let is_quiet = self.is_consistent() && self.requests.is_empty() && !self.requests.is_deleting();
        (is_quiet && self.taking.is_none()).then(|| self.consumers.all.filter_map(describe))
    }

    /// Keeps an entry back until it is due.
    fn delay(&mut self, entry: Entry) {
        self.expiry.is_in_use = true;
        self.delayed.insert(entry);
    }

    /// Puts an entry back among the ready ones, in its old place.
    fn reinsert(&mut self, entry: Entry) {
        self.ready.insert(entry, self.expiry.is_scattered);
    }

    fn dead_letter(&mut self, entry: Entry, reason: DeathReason, now: Time, effects: &mut impl QueueEffects) {
        let needs_message = self.settings.dead_letter.is_some();
        self.outgoing.send(DeadLetter::new(entry, Cause::Died(reason)), needs_message, now, effects);
    }

    pub(super) fn outgoing(&mut self) -> &mut Outgoing {
        &mut self.outgoing
    }

    pub(super) fn dead_letters(&self) -> &Outgoing {
        &self.outgoing
    }

    pub(super) fn delayed(&self) -> &Delayed {
        &self.delayed
    }

    pub(super) fn next_seq(&self) -> u64 {
        self.next_seq
    }

    pub(super) fn is_deleting(&self) -> bool {
        self.requests.is_deleting()
    }

    /// From now on nothing is delivered, so that what one consumer gives back does not go to another that is about to
    /// close, and the queue does not delete itself for the lack of consumers.
    pub(super) fn stop(&mut self) -> bool {
        self.is_stopped = true;
        !self.requests.is_empty() || self.requests.is_deleting()
    }

    #[inline]
    pub fn ready_count(&self) -> u64 {
        self.ready.totals().count
    }

    /// Whether it is empty, and a consumer waits.
    pub fn wants_messages(&self) -> bool {
        self.ready.is_empty() && self.consumers.has_waiting_client()
    }

    pub(super) fn depth(&self, now: Time) -> Depth {
        Depth {
            ready: self.ready.totals(),
            unacked: self.unacked,
            delayed: self.delayed.totals(),
            consumers: self.consumers.subscribed().into(),
            memory: self.memory(),
            oldest_age: self.ready.oldest().map(|enqueued| now - enqueued),
        }
    }

    /// Nothing more will happen, and the clients have acknowledged all that they got.
    #[cfg(test)]
    pub fn check_at_rest(&self) {
        let name = &self.definition;
        assert!(self.ready.is_empty() || self.consumers.subscribed() == 0, "{name} keeps messages from a consumer");
        assert!(!self.has_detached(), "{name} has a detached consumer");
        assert_eq!(self.unacked, MessageTotals::default(), "{name} waits for acknowledgements");
        assert!(self.is_consistent() && self.purged.is_empty() && self.requests.is_empty(), "{name} has work left");
        assert_eq!((self.unacked_bytes, self.outgoing.unsent_count()), (0, 0), "{name} has messages that are nowhere");
        let entries = self.ready.entries_from(ready::Place::FIRST);
        assert_eq!(self.ready.memory_bytes(), entries.map(Entry::memory_bytes).sum::<usize>());
        let entries = self.delayed.iter_from((Time::EARLIEST, 0));
        assert_eq!(self.delayed.memory_bytes(), entries.map(|(_, entry)| entry.memory_bytes()).sum::<usize>());
    }

    #[cfg(test)]
    pub fn check_has_no_clients(&self) {
        assert!(self.consumers.all.is_empty(), "{} has consumers", self.definition);
        assert!(self.definition.owner.is_none(), "{} has outlived its owner", self.definition);
    }
}
