//! Messages that the broker publishes itself: dead letters, delayed messages that are due, and injected ones.
//!
//! Nothing orders two logs, so a stored message leaves its old queue's log only once it is safe in its new queues.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use super::core::{Core, Timer};
use super::mail::{Answer, Asker, Mail, Origin, Receipt};
use super::meters::Event;
use super::rewrite;
use crate::amqp::{Exception, Properties, ReplyCode};
use crate::catalog::{Address, Destination};
use crate::collections::{Key, Slots};
use crate::message::Message;
use crate::queue::{DeadLetter, Death, Entry};
use crate::store::Op;
use crate::time::Time;

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Why an entry leaves its queue for others.
#[derive(Clone, Copy)]
pub enum Cause {
    Died(Death),
    Due,
}

pub struct Departure {
    pub queue: Key,
    pub entry: Entry,
    pub cause: Cause,
}

enum Source {
    Queue { departure: Departure, must_arrive: bool },
    Outside(Asker),
}

struct Handoff {
    source: Source,
    receipts_due: usize,
    refused: bool,
    unstored: bool,
}

pub struct Handoffs {
    open: Slots<Handoff>,
    retries: VecDeque<(Time, Departure)>,
    armed: Time,
    targets: Vec<Destination>,
    more_keys: Vec<u8>,
}

impl Default for Handoffs {
    fn default() -> Self {
        Self {
            open: Slots::default(),
            retries: VecDeque::new(),
            armed: Time::NEVER,
            targets: Vec::new(),
            more_keys: Vec::new(),
        }
    }
}

impl Core {
    /// Sends an entry on. Returns whether it has anywhere to go.
    pub fn depart(&mut self, departure: Departure, dead_letter: Option<&DeadLetter>) -> bool {
        let Some(record) = self.catalog.queues.get(departure.queue) else { return false };
        let (vhost, name, holds_for) = (record.vhost, record.definition.name.clone(), record.holds_for);
        let original = &departure.entry.message;
        self.handoffs.targets.clear();
        let message = match (departure.cause, dead_letter) {
            (Cause::Due, _) => {
                let message = self.scratch.released(original);
                self.route_stored(holds_for, &message, true);
                Some(message)
            }
            (Cause::Died(death), Some(to)) => {
                let message = self.scratch.dead_letter(original, &name, death, to, self.now);
                let exchange = self.catalog.vhost(vhost).and_then(|vhost| vhost.exchanges.get(&to.exchange)).copied();
                self.route_stored(exchange, &message, to.routing_key.is_none());
                Some(message)
            }
            (Cause::Died(_), None) => None,
        };
        self.spent += message
            .as_ref()
            .map_or(0, |message| 8 + message.body().len() / 512 + message.envelope().properties.len() / 8);

        let must_arrive = dead_letter.is_some_and(|to| to.at_least_once);
        let is_unroutable = self.handoffs.targets.is_empty();
        if let (Cause::Died(_), Some(message)) = (departure.cause, &message) {
            let (headers, queues) = (message.envelope().decode().headers.unwrap_or_default(), &self.catalog.queues);
            let is_cycle = |target: &Destination| {
                queues.get(target.key).is_some_and(|it| rewrite::is_cycle(headers, &it.definition.name))
            };
            self.handoffs.targets.retain(|target| !is_cycle(target));
        }
        match message.filter(|_| !self.handoffs.targets.is_empty()) {
            Some(message) if departure.entry.durable || must_arrive => {
                self.hand_off(message, Some(Source::Queue { departure, must_arrive }))
            }
            Some(message) => self.hand_off(message, None),
            None if must_arrive && is_unroutable => self.retry(departure),
            None => {
                let (envelope, cause) = (original.envelope(), departure.cause);
                let reason = if let Cause::Died(death) = cause { death.name() } else { "unroutable" };
                let Properties { user_id, app_id, .. } = envelope.decode();
                self.meters.count(vhost, Event::Discarded, 1);
                let dropped = self.meters.note_drop(self.now, vhost, reason, envelope);
                dropped.queue = matches!(cause, Cause::Died(_)).then_some(name);
                dropped.sender.extend_from_slice(user_id.or(app_id).unwrap_or_default());
                self.forget(departure);
                return false;
            }
        }
        true
    }

    /// Publishes a message for the management API, and answers whether it was routed.
    pub fn inject(&mut self, vhost: Key, message: &Message, asker: Asker) {
        match self.route_injected(vhost, message) {
            Err(error) => self.post.answer(asker, Answer::Refused(error)),
            Ok(_) if self.handoffs.targets.is_empty() => {
                self.meters.count(vhost, Event::ReturnedUnroutable, 1);
                self.post.answer(asker, Answer::Routed(false));
            }
            Ok(message) => self.hand_off(message, Some(Source::Outside(asker))),
        }
    }

    fn route_injected(&mut self, vhost: Key, message: &Message) -> Result<Message, Exception> {
        let envelope = message.envelope();
        let record = self.catalog.vhost(vhost).ok_or_else(|| ReplyCode::NotFound.because("the vhost was deleted"))?;
        let exchange = self.catalog.publishable(record, envelope.exchange)?;
        if self.alarms.any() {
            return Err(
                ReplyCode::PreconditionFailed.because(format!("publishing is blocked: {}", self.alarms.reason()))
            );
        }
        let (properties, size) = (envelope.decode(), message.body().len());
        rewrite::traits(&properties)?;
        let mut draft =
            self.scratch.draft(envelope, properties.headers, None, size as u64, &mut self.handoffs.more_keys)?;
        draft.append(message.body());
        let message = draft.finish();
        self.route_stored(Some(exchange), &message, true);
        self.count_publish(vhost, exchange, size, self.handoffs.targets.len());
        Ok(message)
    }

    #[inline]
    pub fn count_publish(&mut self, vhost: Key, exchange: Key, size: usize, queues: usize) {
        self.meters.count(vhost, Event::Published, 1);
        self.meters.count(vhost, Event::Routed, queues as u64);
        self.meters.count_size(size);
        if let Some(record) = self.catalog.exchanges.get_mut(exchange) {
            record.published_in += 1;
            record.published_out += queues as u64;
        }
    }

    fn route_stored(&mut self, exchange: Option<Key>, message: &Message, with_more_keys: bool) {
        let (envelope, Handoffs { targets, more_keys, .. }) = (message.envelope(), &mut self.handoffs);
        more_keys.clear();
        if with_more_keys {
            rewrite::more_keys(envelope, more_keys);
        }
        let address = Address { key: envelope.routing_key, more_keys, properties: envelope.properties };
        self.catalog.route(exchange.unwrap_or_default(), address, targets);
    }

    fn hand_off(&mut self, message: Message, source: Option<Source>) {
        let traits = rewrite::traits(&message.envelope().decode()).unwrap_or_default();
        let targets = mem::take(&mut self.handoffs.targets);
        let origin = source.map_or(Origin::Nobody, |source| {
            let handoff = Handoff { source, receipts_due: targets.len(), refused: false, unstored: false };
            Origin::Handoff(self.post.reactor, self.handoffs.open.insert(handoff))
        });
        for target in &targets {
            self.post
                .send(target.reactor, Mail::Publish { queue: target.key, message: message.clone(), traits, origin });
        }
        self.handoffs.targets = targets;
    }

    pub fn on_handoff_receipt(&mut self, key: Key, receipt: Receipt) {
        let Some(handoff) = self.handoffs.open.get_mut(key) else { return };
        handoff.receipts_due -= 1;
        handoff.refused |= matches!(receipt, Receipt::Refused | Receipt::Declined);
        handoff.unstored |= receipt == Receipt::Unstored;
        if handoff.receipts_due > 0 {
            return;
        }
        let Some(Handoff { source, refused, unstored, .. }) = self.handoffs.open.remove(key) else { return };
        match source {
            // The new queue has it in memory. The stored original comes back after a restart, so it cannot be lost.
            Source::Queue { .. } if unstored => {}
            Source::Queue { departure, must_arrive: true } if refused => self.retry(departure),
            Source::Queue { departure, .. } => self.forget(departure),
            Source::Outside(asker) if refused || unstored => {
                let cause = if refused { "a queue that it reaches is full" } else { "it could not be stored" };
                let error = ReplyCode::PreconditionFailed.because(format!("the message was refused: {cause}"));
                self.post.answer(asker, Answer::Refused(error));
            }
            Source::Outside(asker) => self.post.answer(asker, Answer::Routed(true)),
        }
    }

    fn forget(&mut self, departure: Departure) {
        if let Some(record) = self.catalog.queues.get(departure.queue).filter(|_| departure.entry.durable) {
            self.journal.log(Op::Remove { queue: record.definition.id, seq: departure.entry.seq });
        }
    }

    fn retry(&mut self, departure: Departure) {
        let time = self.now + RETRY_INTERVAL;
        self.handoffs.retries.push_back((time, departure));
        self.timers.arm(Timer::Handoffs, &mut self.handoffs.armed, time);
    }

    /// Takes the first departure whose next try is due, when [`Timer::Handoffs`] has gone off.
    pub fn next_retry(&mut self) -> Option<Departure> {
        let due = self.handoffs.retries.pop_front_if(|(time, _)| *time <= self.now);
        let next = self.handoffs.retries.front().map_or(Time::NEVER, |(time, _)| *time);
        self.handoffs.armed = Time::NEVER;
        self.timers.arm(Timer::Handoffs, &mut self.handoffs.armed, next);
        due.map(|(_, departure)| departure)
    }
}
