//! The way to the queue: a gateway checks its proxy's commands, and turns them into those that a channel would send.

use std::mem;
use std::num::NonZeroU64;
use std::sync::Arc;

use super::{Awaited, Consumer, Context, Gateway, Mode, State};
use crate::client::ReplyAddress;
use crate::cluster::Violation;
use crate::context::{ChannelEvent, Command, DirectReply, DirectReplyContent, Fence, GlobalPrefetch};
use crate::ids::{ConsumerKey, QueueConsumerKey};
use crate::message::{PublishOptions, Run};
use crate::queue::remote::frames::{Adjustment, ConsumerNumber, Ending, SessionCommand, SessionRequest};
use crate::queue::{GetAckMode, Origin, Publish, PublishNumbers, QueueCommand, ReplyTo, Request, Settlement};
use crate::shard::peers::gateways::link::Held;

impl Gateway {
    /// If not, the proxy answers for the command when it hears of the end, or sends it to the next leader.
    #[inline]
    pub(super) fn takes_commands(&mut self, cx: &mut Context<'_>) -> bool {
        match self.mode {
            Mode::Plain | Mode::Draining => {}
            Mode::Drained => return false,
            Mode::Replicated(_) if cx.queues.is_leading(self.queue_key()) => {}
            Mode::Replicated(_) => self.begin_ending(Ending::Away, cx),
        }
        self.state == State::Open
    }

    #[inline]
    pub fn on_command(
        &mut self,
        sequence: u64,
        command: SessionCommand,
        cx: &mut Context<'_>,
    ) -> Result<(), Violation> {
        // A proxy that resumes leaves out what is finished.
        let is_next =
            |first: &NonZeroU64| *first == self.next_sequence || (*first > self.next_sequence && self.is_replicated());
        let first = NonZeroU64::new(sequence).filter(is_next).ok_or("a command has the wrong sequence number")?;
        self.next_sequence = first.saturating_add(command.sequence_count());
        if !self.takes_commands(cx) {
            return Ok(());
        }
        match (command, self.queue) {
            (SessionCommand::Publish { mut messages, options, is_republish, .. }, _) if self.is_replicated() => {
                cx.shard.budget.spend(messages.len() / 2);
                let first = self.answer_repeats(first, &mut messages, cx);
                self.publish(messages, options, Some(first), is_republish, cx);
            }
            (SessionCommand::Publish { messages, options, wants_results, is_republish }, Some(_)) => {
                self.owe(messages.memory_bytes(), cx);
                cx.shard.budget.spend(messages.len() / 2);
                self.publish(messages, options, wants_results.then_some(first), is_republish, cx);
            }
            (SessionCommand::Settle(number, settlement), Some(_)) => {
                let (_, consumer, key) = self.accepted(number)?;
                match settlement {
                    Settlement::One(last, _) | Settlement::UpTo(last, _) if Some(last) <= consumer.last_delivery => {}
                    _ => return Err("a settlement names a delivery that was not made".into()),
                }
                self.tell_queue(QueueCommand::Settle(key, settlement), cx);
            }
            (SessionCommand::Close(closed), Some(_)) => self.close(closed, cx),
            (SessionCommand::Adjust(number, adjustment), Some(_)) => self.adjust(number, adjustment, cx)?,
            (SessionCommand::Request(_), Some(queue))
                if cx.queues.actors().get(queue).is_some_and(|actor| actor.queue.is_hidden()) =>
            {
                return Err("a delayed exchange takes no request".into());
            }
            (SessionCommand::Request(request), Some(_)) => self.request(sequence, request, cx)?,
            // The settlements before it may have much to do, and only what has been done can be committed.
            (SessionCommand::Fence, Some(queue))
                if self.is_replicated() && cx.queues.actors().get(queue).is_some_and(|it| !it.queue.is_hidden()) =>
            {
                let ticket = self.awaited.insert(Awaited::Fence { sequence, missing: 1 });
                self.ask(ticket as u32, Request::Sync, cx);
            }
            (SessionCommand::Fence, _) => {
                // The set never shrinks, so a session's fences are answered in their order.
                let channel = self.id.channel(0, self.awaited.vacant_key() as u32);
                let missing = cx.shard.outboxes.fence(self.used_reactors, Fence::Operation(channel));
                self.awaited.insert(Awaited::Fence { sequence, missing });
            }
            (SessionCommand::Reply { wants_result, address, vhost, message }, None) => {
                self.reply(first, wants_result, &address, &vhost, message, cx);
            }
            _ => return Err("a command does not fit its session".into()),
        }
        Ok(())
    }

    /// `first` is the first message's sequence number, if results are wanted.
    #[inline]
    fn publish(
        &mut self,
        mut messages: Run,
        options: PublishOptions,
        first: Option<NonZeroU64>,
        is_republish: bool,
        cx: &mut Context<'_>,
    ) {
        let channel = self.id.channel(0, 0);
        let Some(mut next) = first else {
            let origin = Origin::Channel(channel, None);
            return self.tell_queue(QueueCommand::Publish(Publish { messages, options, origin }), cx);
        };
        self.missing_results += messages.len();
        while let left @ 1.. = messages.len() {
            let count = if is_republish { 1 } else { left.min(PublishNumbers::room_from(next)) };
            let origin = match is_republish {
                true => Origin::RemoteRepublish(channel, next),
                false => Origin::Channel(channel, Some(PublishNumbers::consecutive(next, count))),
            };
            let mut run = Run::default();
            if count == left {
                mem::swap(&mut run, &mut messages);
            } else {
                messages.by_ref().take(count).for_each(|message| run.push(message));
            }
            self.tell_queue(QueueCommand::Publish(Publish { messages: run, options, origin }), cx);
            next = next.saturating_add(count as u64);
        }
    }

    /// Without a message, it is a probe.
    fn reply(
        &mut self,
        sequence: NonZeroU64,
        wants_result: bool,
        address: &[u8],
        vhost: &[u8],
        mut message: Run,
        cx: &mut Context<'_>,
    ) {
        self.owe(message.memory_bytes(), cx);
        let message = message.next();
        let routing_key = message.as_ref().map(|message| message.envelope().routing_key);
        let decoded = ReplyAddress::decode(routing_key.filter(|_| address.is_empty()).unwrap_or(address));
        let content = match message {
            Some(message) => {
                self.missing_results += usize::from(wants_result);
                let origin = Origin::Channel(self.id.channel(0, 0), wants_result.then(|| sequence.into()));
                DirectReplyContent::Message(message, origin)
            }
            None => {
                let ticket = self.await_answer(sequence.get(), None);
                DirectReplyContent::Probe(self.id.channel(0, ticket))
            }
        };
        let shard = &mut *cx.shard;
        match decoded.filter(|address| address.is_here(shard)).zip(shard.catalog.vhost_keys.get(vhost)) {
            Some((ReplyAddress { channel, secret, .. }, &vhost)) => {
                self.used_reactors.insert(shard.outboxes.reactor_of(channel.connection()));
                let reply = DirectReply { secret, vhost, content };
                shard.outboxes.send_to_channel(channel, ChannelEvent::DirectReply(reply));
            }
            None => shard.outboxes.refuse_reply(content),
        }
    }

    #[inline]
    fn accepted(
        &mut self,
        number: ConsumerNumber,
    ) -> Result<(ConsumerKey, &mut Consumer, QueueConsumerKey), Violation> {
        let found = self.by_number.get(&number).and_then(|own| {
            let consumer = self.consumers.get_mut(*own).expect("a number goes with its consumer");
            let key = consumer.key?;
            Some((*own, consumer, key))
        });
        found.ok_or_else(|| "a command names no accepted consumer".into())
    }

    fn adjust(
        &mut self,
        number: ConsumerNumber,
        adjustment: Adjustment,
        cx: &mut Context<'_>,
    ) -> Result<(), Violation> {
        let (own, _, key) = self.accepted(number)?;
        if matches!(adjustment, Adjustment::GlobalPrefetch { .. } | Adjustment::Grant(_)) {
            self.return_slots(own, cx);
        }
        let command = match adjustment {
            Adjustment::Credit(bytes) => QueueCommand::Credit(key, bytes as usize),
            Adjustment::WithholdCredit(bytes) => QueueCommand::WithholdCredit(key, bytes as usize),
            Adjustment::Prefetch(count) => QueueCommand::SetPrefetch(key, count),
            Adjustment::GlobalPrefetch { is_on: true } => {
                self.slots(own, cx).set_free_slots(0);
                QueueCommand::UseGlobalPrefetch(key)
            }
            Adjustment::GlobalPrefetch { is_on: false } => {
                self.slots(own, cx).set_limit(0);
                QueueCommand::Wake(key)
            }
            Adjustment::Grant(count) => {
                self.slots(own, cx).set_free_slots(count);
                self.granted = Some(own);
                self.tell_queue(QueueCommand::Wake(key), cx);
                cx.shard.outboxes.local().push(Command::Fence(Fence::Wake(self.id.channel(0, 0))));
                return Ok(());
            }
        };
        self.tell_queue(command, cx);
        Ok(())
    }

    /// A consumer's slots, which its queue is told of when they are made.
    pub(super) fn slots(&mut self, own: ConsumerKey, cx: &mut Context<'_>) -> &GlobalPrefetch {
        let channel = self.recipient(own).channel;
        self.consumers.get_mut(own).expect("the caller has found it").slots.get_or_insert_with(|| {
            let slots = Arc::<GlobalPrefetch>::default();
            cx.queues.set_global_prefetch(channel, Some(slots.clone()));
            slots
        })
    }

    pub(super) fn add_consumer(
        &mut self,
        number: ConsumerNumber,
        is_subscribed: bool,
        no_ack: bool,
    ) -> Result<ConsumerKey, Violation> {
        if self.by_number.contains_key(&number) {
            return Err("a consumer's number is in use".into());
        }
        self.last_serial = self.last_serial.wrapping_add(1);
        let serial = self.last_serial;
        let consumer = Consumer {
            number,
            serial,
            key: None,
            requests: 0,
            is_subscribed,
            no_ack,
            last_delivery: None,
            is_held: false,
            slots: None,
        };
        let own = self.consumers.insert(consumer);
        self.by_number.insert(number, own);
        Ok(own)
    }

    fn request(&mut self, sequence: u64, request: SessionRequest, cx: &mut Context<'_>) -> Result<(), Violation> {
        let (request, consumer) = match request {
            SessionRequest::Count => (Request::Count, None),
            SessionRequest::Purge => (Request::Purge, None),
            SessionRequest::Delete { if_unused, if_empty } => (Request::Delete { if_unused, if_empty }, None),
            SessionRequest::Cancel(number) => (Request::Cancel(self.accepted(number)?.2), None),
            SessionRequest::Get(None, max) => (Request::Get(GetAckMode::NoAck, max), None),
            SessionRequest::Get(Some(number), max) if self.by_number.contains_key(&number) => {
                let (own, _, key) = self.accepted(number)?;
                (Request::Get(GetAckMode::Consumer(key), max), Some(own))
            }
            SessionRequest::Get(Some(number), max) => {
                let own = self.add_consumer(number, false, false)?;
                self.bind_holder(own, number, cx);
                (Request::Get(GetAckMode::NewConsumer(Some(self.recipient(own))), max), Some(own))
            }
            SessionRequest::Consume(number, options) => {
                let own = self.add_consumer(number, true, options.no_ack)?;
                self.bind_holder(own, number, cx);
                if options.uses_global_prefetch {
                    self.slots(own, cx).set_free_slots(0);
                }
                (Request::Consume(self.recipient(own), options), Some(own))
            }
        };
        let ticket = self.await_answer(sequence, consumer);
        if matches!(request, Request::Get(..)) && (self.unsent_bytes(cx) > cx.unsent_max || cx.link.is_draining()) {
            cx.link.held.push_back((self.key, Held::Get(ticket, request)));
        } else {
            self.ask(ticket, request, cx);
        }
        Ok(())
    }

    pub(super) fn ask(&mut self, ticket: u32, request: Request, cx: &mut Context<'_>) {
        self.tell_queue(QueueCommand::Request(ReplyTo::Channel(self.id.channel(0, ticket)), request), cx);
    }
}
