//! The stand-in for a queue on another node, as a state machine: commands and frames go in, and [effects](ProxyEffects)
//! come out.
//!
//! It knows nothing of links or time. Whoever runs it opens a session and then calls [`Proxy::forward`], or finds that
//! it cannot and calls [`Proxy::refuse`]. Either way, whoever waits for a command gets exactly one answer.

mod receiving;
mod resuming;

use std::mem;
use std::num::NonZeroU64;

use self::resuming::{Kept, KeptPublish};
use super::awaited::AwaitedResults;
use super::consumers::{Consumer, Status, consumer_key, consumer_number};
use super::frames::{
    Adjustment, CLOSE_MAX, ConsumerNumber, Ending, GRANT_MAX, ProxyNotice, SessionCommand, SessionRequest, VhostName,
};
use super::transfer::take_for_frame;
use crate::collections::{SeqMap, SlotMap};
use crate::ids::{ChannelId, FenceKey, QueueConsumerKey};
use crate::message::{IdCheck, Message, Run};
use crate::queue::command::{
    Answer, ConsumerEvent, Delivery, DeliveryNumber, EnqueueResult, GetAckMode, Origin, Publish, QueueCommand,
    Recipient, ReplyTo, Request, Settlement,
};
use crate::queue::properties_max::PropertiesMax;

#[derive(Debug)]
pub enum ProxyCommand {
    Queue(QueueCommand),
    /// It is finished once the home has handled all that came before.
    Fence(FenceKey),
    /// These two are for a proxy that stands in for the channels of one of a peer's reactors, and for no queue.
    Reply(ReplyTarget, Message, Origin),
    Probe(ReplyTarget, ReplyTo),
}

#[derive(Debug)]
pub struct ReplyTarget {
    pub vhost: VhostName,
    /// It is empty if it is the message's routing key.
    pub address: Box<[u8]>,
}

/// What a channel's global prefetch has for a consumer.
pub enum Slots {
    NoLimit,
    Granted(u32),
    Full,
}

pub trait ProxyEffects {
    fn send(&mut self, sequence: u64, command: SessionCommand);
    fn send_notice(&mut self, notice: ProxyNotice);
    fn enqueued(&mut self, origin: Origin, result: EnqueueResult);
    /// Counts a message that could not be sent, and whose publisher asked for no result.
    fn note_loss(&mut self, message: &Message);
    fn answer(&mut self, reply_to: ReplyTo, answer: Answer);
    /// Answers a request that the queue will not. `is_plain_delete` is set for a delete without conditions.
    fn answer_without_queue(&mut self, reply_to: ReplyTo, ending: Ending, is_plain_delete: bool);
    fn deliver(&mut self, to: Recipient, run: Delivery<Run>);
    fn notify(&mut self, to: Recipient, event: ConsumerEvent);
    /// One more of its accepted consumers has a subscription, or one fewer.
    fn count_subscriptions(&mut self, change: i32);
    fn finish_fence(&mut self, fence: FenceKey);
    /// A no-ack consumer is granted all that it wants while there is room, and takes none.
    fn take_slots(&mut self, channel: ChannelId, wanted: u32, no_ack: bool) -> Slots;
    fn free_slots(&mut self, channel: ChannelId, count: u32);
}

/// What a proxy remembers of a request that has no answer yet.
#[derive(Clone, Copy, Debug)]
enum Asked {
    Count,
    Purge,
    Get(Option<QueueConsumerKey>, PropertiesMax),
    Consume(QueueConsumerKey),
    Cancel(QueueConsumerKey),
    Delete { if_unused: bool, if_empty: bool },
    Probe,
}

#[derive(Debug)]
pub struct Proxy {
    next_sequence: NonZeroU64,
    results: AwaitedResults,
    /// By their sequence numbers, like the next.
    requests: SeqMap<(ReplyTo, Asked)>,
    fences: SeqMap<FenceKey>,
    consumers: SlotMap<QueueConsumerKey, Consumer>,
    /// How many consumers have announced their closes. A queue delivers nothing from an announcement until the close,
    /// so a node that stalled in between would stop it for everybody. Announcements therefore stay here, and the closes
    /// are gathered until none is left.
    closing_consumers: usize,
    closes: Vec<(ConsumerNumber, Option<DeliveryNumber>)>,
    /// Only that of a replicated queue has it.
    kept: Option<Box<Kept>>,
}

impl ProxyCommand {
    /// The weight and the origin of its messages, if it has any.
    #[inline]
    pub fn published(&self) -> Option<(usize, Origin)> {
        match self {
            Self::Queue(QueueCommand::Publish(publish)) => Some((publish.messages.memory_bytes(), publish.origin)),
            Self::Reply(_, message, origin) => Some((message.memory_bytes(), *origin)),
            _ => None,
        }
    }

    /// Whether it is a reason to open a session. The others are about what an earlier one began.
    pub fn needs_queue(&self) -> bool {
        match self {
            Self::Queue(QueueCommand::Request(_, request)) => !matches!(request, Request::Cancel(_)),
            Self::Queue(QueueCommand::Publish(_)) | Self::Reply(..) | Self::Probe(..) => true,
            Self::Queue(_) | Self::Fence(_) => false,
        }
    }
}

#[inline]
fn wants_results(origin: Origin) -> bool {
    !matches!(origin, Origin::Channel(_, None))
}

fn result_of(ending: Ending) -> EnqueueResult {
    if ending == Ending::Deleted { EnqueueResult::NoTarget } else { EnqueueResult::Unavailable }
}

/// Gives the channel back the slots that the queue will not use.
fn free_slots(consumer: &mut Consumer, count: u32, effects: &mut impl ProxyEffects) {
    if let Some(recipient) = consumer.recipient.filter(|_| count > 0) {
        consumer.granted_slots -= count;
        effects.free_slots(recipient.channel, count);
        effects.notify(recipient, ConsumerEvent::SlotsFreed);
    }
}

/// Returns whether it had a subscription.
fn unsubscribe(consumer: &mut Consumer, effects: &mut impl ProxyEffects) -> bool {
    consumer.options.take().inspect(|_| effects.count_subscriptions(-1)).is_some()
}

fn cancel(consumer: &mut Consumer, effects: &mut impl ProxyEffects) {
    if let Some(recipient) = consumer.recipient.filter(|_| unsubscribe(consumer, effects)) {
        effects.notify(recipient, ConsumerEvent::QueueDeleted);
    }
}

/// The way to the home.
impl Proxy {
    pub fn new(first_sequence: NonZeroU64) -> Self {
        let (results, requests, fences, consumers, closing_consumers, closes, kept) = Default::default();
        Self { next_sequence: first_sequence, results, requests, fences, consumers, closing_consumers, closes, kept }
    }

    pub fn next_sequence(&self) -> NonZeroU64 {
        self.next_sequence
    }

    /// Whether it has no consumer, keeps nothing, and nobody waits for it.
    pub fn is_idle(&self) -> bool {
        self.consumers.is_empty() && !self.is_awaited() && self.kept.as_ref().is_none_or(|it| !it.has_settlements())
    }

    pub fn is_awaited(&self) -> bool {
        !(self.results.is_empty() && self.requests.is_empty() && self.fences.is_empty() && self.closes.is_empty())
    }

    pub fn memory_bytes(&self) -> usize {
        let kept = self.kept.as_ref().map_or(0, |kept| kept.memory_bytes());
        kept + self.results.memory_bytes() + self.consumers.index_limit() * size_of::<Consumer>()
    }

    pub fn recipient_of(&self, number: ConsumerNumber) -> Option<Recipient> {
        self.consumers.get(consumer_key(number)?)?.recipient
    }

    /// The channel whose next fence must follow this command to the home.
    #[inline]
    pub fn channel_to_fence(&self, command: &ProxyCommand) -> Option<ChannelId> {
        match command {
            ProxyCommand::Queue(QueueCommand::Publish(Publish { origin: Origin::Channel(channel, _), .. }))
            | ProxyCommand::Reply(_, _, Origin::Channel(channel, _)) => Some(*channel),
            ProxyCommand::Queue(
                QueueCommand::Settle(key, _) | QueueCommand::UseGlobalPrefetch(key) | QueueCommand::SetPrefetch(key, _),
            ) => Some(self.consumers.get(*key)?.recipient?.channel),
            _ => None,
        }
    }

    /// Returns the command's sequence number.
    #[inline]
    fn send(&mut self, command: SessionCommand, effects: &mut impl ProxyEffects) -> u64 {
        let sequence = self.next_sequence.get();
        self.next_sequence = self.next_sequence.saturating_add(command.sequence_count());
        if self.kept.as_mut().is_none_or(|kept| kept.note(sequence, &command)) {
            effects.send(sequence, command);
        }
        sequence
    }

    /// Sends a command in the session, which is open unless the queue is replicated.
    #[inline]
    pub fn forward(&mut self, command: ProxyCommand, effects: &mut impl ProxyEffects) {
        match command {
            ProxyCommand::Queue(QueueCommand::Publish(publish)) => self.publish(publish, effects),
            ProxyCommand::Queue(QueueCommand::Settle(key, settlement)) => self.settle(key, settlement, effects),
            other => self.forward_rare(other, effects),
        }
    }

    fn forward_rare(&mut self, command: ProxyCommand, effects: &mut impl ProxyEffects) {
        match command {
            ProxyCommand::Queue(command) => self.forward_to_queue(command, effects),
            ProxyCommand::Fence(fence) => {
                self.send_closes(effects);
                let sequence = self.send(SessionCommand::Fence, effects);
                self.fences.push(sequence, fence);
            }
            ProxyCommand::Reply(ReplyTarget { vhost, address }, message, origin) => {
                let (wants_result, message) = (wants_results(origin), message.into());
                let sequence = self.send(SessionCommand::Reply { wants_result, address, vhost, message }, effects);
                if wants_result {
                    self.results.push(sequence, 1, origin);
                }
            }
            ProxyCommand::Probe(ReplyTarget { vhost, address }, reply_to) => {
                let probe = SessionCommand::Reply { wants_result: false, address, vhost, message: Run::default() };
                let sequence = self.send(probe, effects);
                self.requests.push(sequence, (reply_to, Asked::Probe));
            }
        }
    }

    fn forward_to_queue(&mut self, command: QueueCommand, effects: &mut impl ProxyEffects) {
        let bytes = |bytes: usize| u32::try_from(bytes).expect("a window and a message are smaller");
        let (key, adjustment) = match command {
            QueueCommand::Publish(_) | QueueCommand::Settle(..) => unreachable!("these are not rare"),
            QueueCommand::Credit(key, credit) => (key, Adjustment::Credit(bytes(credit))),
            QueueCommand::WithholdCredit(key, credit) => (key, Adjustment::WithholdCredit(bytes(credit))),
            QueueCommand::SetPrefetch(key, count) => (key, Adjustment::Prefetch(count)),
            QueueCommand::UseGlobalPrefetch(key) => (key, Adjustment::GlobalPrefetch { is_on: true }),
            QueueCommand::Wake(key) => return self.grant_slots(key, effects),
            QueueCommand::Request(reply_to, request) => return self.request(reply_to, request, effects),
            QueueCommand::Closing(key) => {
                let was_closing = self.accepted(key).is_none_or(|it| mem::replace(&mut it.is_closing, true));
                return self.closing_consumers += usize::from(!was_closing);
            }
            // The deletion was that of a queue that was away, which has held nothing for it.
            QueueCommand::AbortDelete | QueueCommand::DeleteInDoubt => return,
        };
        if let Some(consumer) = self.accepted(key) {
            consumer.adjust(adjustment);
            self.send(SessionCommand::Adjust(consumer_number(key), adjustment), effects);
        }
    }

    /// A consumer that the home has. A channel may also name one that is lost, or that it has closed.
    #[inline]
    fn accepted(&mut self, key: QueueConsumerKey) -> Option<&mut Consumer> {
        self.consumers.get_mut(key).filter(|consumer| consumer.status == Status::Accepted)
    }

    #[inline]
    fn publish(&mut self, Publish { mut messages, mut options, mut origin }: Publish, effects: &mut impl ProxyEffects) {
        let (is_confirmed, is_republish) = (wants_results(origin), origin.is_republish());
        let wants_results = is_confirmed || self.kept.is_some();
        if wants_results && !is_confirmed && options.id_check == IdCheck::Strict {
            options.id_check = IdCheck::Lenient;
        }
        while !messages.is_empty() {
            let run = take_for_frame(&mut messages);
            let count = run.len();
            if let Some(kept) = &mut self.kept {
                let (first, messages) = (self.next_sequence.get(), run.clone());
                kept.add_publish(KeptPublish { first, messages, options, is_republish, is_confirmed });
            }
            let first =
                self.send(SessionCommand::Publish { messages: run, options, wants_results, is_republish }, effects);
            if wants_results {
                let origin = if messages.is_empty() { origin } else { origin.take_first(count) };
                self.results.push(first, count as u64, origin);
            }
        }
    }

    #[inline]
    fn settle(&mut self, key: QueueConsumerKey, settlement: Settlement, effects: &mut impl ProxyEffects) {
        let in_session = |number| self.consumers.get(key)?.in_session(number);
        let settlement = match settlement {
            Settlement::One(number, disposition) => in_session(number).map(|it| Settlement::One(it, disposition)),
            Settlement::UpTo(number, disposition) => in_session(number).map(|it| Settlement::UpTo(it, disposition)),
            Settlement::Close { last_seen } => return self.close(key, last_seen, effects),
        };
        // There is none for a delivery of an earlier session, which the home has requeued.
        if let Some(settlement) = settlement {
            if let Some(place) = self.consumers.get_mut(key).and_then(|consumer| consumer.place.as_mut()) {
                place.settle(settlement, |_| {});
            }
            self.send(SessionCommand::Settle(consumer_number(key), settlement), effects);
            if self.kept.as_ref().is_some_and(|kept| kept.is_fence_due()) {
                self.fence_settlements(effects);
            }
        }
    }

    fn close(&mut self, key: QueueConsumerKey, last_seen: Option<DeliveryNumber>, effects: &mut impl ProxyEffects) {
        let Some(mut consumer) = self.consumers.remove(key).filter(|it| it.status == Status::Accepted) else { return };
        unsubscribe(&mut consumer, effects);
        let granted = consumer.granted_slots;
        free_slots(&mut consumer, granted, effects);
        self.closing_consumers -= usize::from(consumer.is_closing);
        if let Some((kept, place)) = self.kept.as_mut().zip(consumer.place.take()) {
            kept.closed_places.insert(consumer_number(key), (consumer.delivered(), place));
        }
        self.closes.push((consumer_number(key), last_seen.and_then(|number| consumer.in_session(number))));
        if self.closing_consumers == 0 || self.closes.len() == CLOSE_MAX {
            self.send_closes(effects);
        }
    }

    fn send_closes(&mut self, effects: &mut impl ProxyEffects) {
        if !self.closes.is_empty() {
            let closes = mem::take(&mut self.closes);
            self.send(SessionCommand::Close(closes), effects);
        }
    }

    fn request(&mut self, reply_to: ReplyTo, request: Request, effects: &mut impl ProxyEffects) {
        let (request, asked) = match request {
            Request::Count => (SessionRequest::Count, Asked::Count),
            Request::Purge => (SessionRequest::Purge, Asked::Purge),
            Request::Get(mode, properties_max) => {
                let key = match mode {
                    GetAckMode::NoAck => None,
                    GetAckMode::NewConsumer(recipient) => {
                        Some(self.consumers.insert(Consumer::new(recipient, None, false)))
                    }
                    GetAckMode::Consumer(key) if self.consumers.get(key).is_some() => Some(key),
                    GetAckMode::Consumer(_) => return effects.answer(reply_to, Answer::Empty),
                };
                (SessionRequest::Get(key.map(consumer_number), properties_max), Asked::Get(key, properties_max))
            }
            Request::Consume(recipient, options) => {
                let consumer = Consumer::new(Some(recipient), Some((*options).clone()), options.no_ack);
                let key = self.consumers.insert(consumer);
                (SessionRequest::Consume(consumer_number(key), options), Asked::Consume(key))
            }
            Request::Cancel(key) if self.accepted(key).is_none() => return effects.answer(reply_to, Answer::Done),
            Request::Cancel(key) => (SessionRequest::Cancel(consumer_number(key)), Asked::Cancel(key)),
            Request::Delete { if_unused, if_empty } => {
                (SessionRequest::Delete { if_unused, if_empty }, Asked::Delete { if_unused, if_empty })
            }
            Request::Sync => unreachable!("only a gateway asks that"),
        };
        let sequence = self.send(SessionCommand::Request(request), effects);
        self.requests.push(sequence, (reply_to, asked));
    }

    /// Takes slots for a consumer whose queue waits for some, or has it join its channel's line.
    fn grant_slots(&mut self, key: QueueConsumerKey, effects: &mut impl ProxyEffects) {
        let Some(consumer) = self.accepted(key).filter(|consumer| consumer.wanted_slots > 0) else { return };
        let recipient = consumer.recipient.expect("only a subscription wants slots");
        let wanted = if consumer.no_ack { GRANT_MAX } else { consumer.wanted_slots.min(GRANT_MAX) };
        let adjustment = match effects.take_slots(recipient.channel, wanted, consumer.no_ack) {
            Slots::Full => return effects.notify(recipient, ConsumerEvent::WaitsForGlobalPrefetch),
            Slots::NoLimit => Adjustment::GlobalPrefetch { is_on: false },
            Slots::Granted(count) => {
                consumer.granted_slots += if consumer.no_ack { 0 } else { count };
                Adjustment::Grant(count)
            }
        };
        consumer.wanted_slots = 0;
        consumer.adjust(adjustment);
        self.send(SessionCommand::Adjust(consumer_number(key), adjustment), effects);
    }
}

/// Without a session.
impl Proxy {
    /// Answers all who wait for the session, and cancels its consumers. Nothing is sent again: the home keeps no record
    /// of what it took, so a second try could be a duplicate.
    pub fn end_session(&mut self, ending: Ending, effects: &mut impl ProxyEffects) {
        mem::take(&mut self.results).finish_below(u64::MAX, |origin| effects.enqueued(origin, result_of(ending)));
        if self.kept.is_some() {
            self.begin_keeping(false);
        }
        while let Some((_, (reply_to, asked))) = self.requests.pop_front() {
            match asked {
                // Its consumer is cancelled with all the others.
                Asked::Cancel(_) => effects.answer(reply_to, Answer::Done),
                _ => self.refuse_request(reply_to, asked, ending, effects),
            }
        }
        for (_, consumer) in self.consumers.iter_mut() {
            free_slots(consumer, consumer.granted_slots, effects);
            cancel(consumer, effects);
            consumer.lose();
        }
        (self.closing_consumers, self.closes) = (0, Vec::new());
        self.on_handled(u64::MAX, effects);
    }

    fn refuse_request(&mut self, reply_to: ReplyTo, asked: Asked, ending: Ending, effects: &mut impl ProxyEffects) {
        self.finish_request(asked, effects);
        match asked {
            Asked::Cancel(_) => effects.answer(reply_to, Answer::Done),
            Asked::Probe => effects.answer(reply_to, Answer::Empty),
            Asked::Delete { if_unused: false, if_empty: false } => effects.answer_without_queue(reply_to, ending, true),
            _ => effects.answer_without_queue(reply_to, ending, false),
        }
    }

    /// Answers a command without sending it. Only a publish may be refused while a session is open.
    pub fn refuse(&mut self, command: ProxyCommand, ending: Ending, effects: &mut impl ProxyEffects) {
        let (messages, origin) = match command {
            ProxyCommand::Queue(QueueCommand::Publish(publish)) => (publish.messages, publish.origin),
            ProxyCommand::Reply(_, message, origin) => (message.into(), origin),
            ProxyCommand::Queue(QueueCommand::Request(reply_to, Request::Cancel(_))) => {
                return effects.answer(reply_to, Answer::Done);
            }
            ProxyCommand::Queue(QueueCommand::Request(reply_to, request)) => {
                let is_plain_delete = matches!(request, Request::Delete { if_unused: false, if_empty: false });
                return effects.answer_without_queue(reply_to, ending, is_plain_delete);
            }
            ProxyCommand::Queue(QueueCommand::Settle(key, Settlement::Close { .. })) => {
                self.consumers.remove(key);
                return;
            }
            ProxyCommand::Queue(_) => return,
            ProxyCommand::Fence(fence) => return effects.finish_fence(fence),
            ProxyCommand::Probe(_, reply_to) => return effects.answer(reply_to, Answer::Empty),
        };
        if ending == Ending::Away && !wants_results(origin) {
            messages.iter().for_each(|message| effects.note_loss(message));
        }
        effects.enqueued(origin, result_of(ending));
    }
}
