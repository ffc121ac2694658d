//! Starting and stopping consumers, their prefetch, and gets.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Channel, Progress, WaitingFor};
use crate::amqp::{Exception, Name, ReplyCode, Table, text};
use crate::catalog::QueueType;
use crate::client::Context;
use crate::client::consumers::Subscription;
use crate::client::credit::Credit;
use crate::client::direct_reply::{self, ReplyConsumer};
use crate::client::operation::{ConsumeRequest, Operation, OperationRequest, Reply};
use crate::client::output::Output;
use crate::context::meters::Stat;
use crate::ids::{ConsumerKey, QueueAddress};
use crate::queue::{
    Answer, CREDIT, ConsumerEvent, ConsumerOptions, GetAckMode, QueueCommand, Recipient, Request, Settlement,
    StreamOptions,
};
use crate::time::MILLIS_MAX;

const CONSUMERS_MAX: usize = 100_000;

/// An integer argument of a consumer.
fn argument(
    arguments: Table<'_>,
    name: &str,
    range: RangeInclusive<i64>,
    queue: &impl Display,
) -> Result<Option<i64>, Exception> {
    let Some(value) = arguments.get(name) else { return Ok(None) };
    value.as_int().filter(|number| range.contains(number)).map(Some).ok_or_else(|| {
        let (min, max) = range.into_inner();
        let reason = format!(
            "invalid arg '{name}' for consumer of {queue}: expected an integer from {min} to {max}, got {value}"
        );
        ReplyCode::PreconditionFailed.because(reason)
    })
}

impl Channel {
    pub(super) fn set_prefetch(
        &mut self,
        request: &OperationRequest,
        count: u16,
        global: bool,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if global {
            self.consumers.set_global_limit(count);
        } else {
            self.consumers.set_prefetch(count, cx.client.options.live_prefetch);
        }
        self.continue_prefetch_change(request, cx)
    }

    pub(super) fn continue_prefetch_change(
        &mut self,
        request: &OperationRequest,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if !self.consumers.continue_prefetch_change(&mut self.sender, cx.shard) {
            return Ok(Some(WaitingFor::Slice));
        }
        if self.consumers.global_limit() != 0 && !self.sender.unfenced().is_empty() {
            // Queues on other reactors must know of the limit before the client can rely on it.
            return Ok(Some(WaitingFor::FenceAfter(self.sender.fence(&mut cx.shard.outboxes))));
        }
        self.reply(request, Reply::Done, cx)
    }

    fn new_consumer_tag(&self, asked: &Name, cx: &mut Context<'_, impl Output>) -> Result<Name, Exception> {
        if self.consumers.with_tag(asked).is_some() || self.reply_consumer.as_ref().is_some_and(|it| it.tag == *asked) {
            return Err(ReplyCode::NotAllowed.because(format!("attempt to reuse consumer tag '{}'", text(asked))));
        }
        if self.consumers.subscribed() >= CONSUMERS_MAX {
            return Err(
                ReplyCode::NotAllowed.because(format!("reached the limit of {CONSUMERS_MAX} consumers on a channel"))
            );
        }
        Ok(if asked.is_empty() { cx.shard.secrets.name("amq.ctag") } else { asked.clone() })
    }

    pub(super) fn consume(
        &mut self,
        request: &OperationRequest,
        consume: &ConsumeRequest,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        let (tag, &ConsumeRequest { no_ack, exclusive, .. }) = (self.new_consumer_tag(&consume.tag, cx)?, consume);
        if *consume.queue == *direct_reply::QUEUE {
            return self.consume_replies(request, tag, no_ack, cx);
        }
        let (queue, definition) = cx.topology()?.queue_to_read(&consume.queue)?;
        let (arguments, prefetch) = (consume.arguments.view(), self.consumers.prefetch);
        let priority = argument(arguments, "x-priority", i64::MIN..=i64::MAX, definition)?;
        // As on RabbitMQ, a timeout that is no integer is accepted and has no effect.
        let timeout = match arguments.get("x-consumer-timeout").and_then(|value| value.as_int()) {
            Some(_) => argument(arguments, "x-consumer-timeout", 1..=MILLIS_MAX, definition)?,
            None => None,
        };
        let stream = match definition.kind {
            QueueType::Stream => Some(Box::new(StreamOptions::parse(arguments, definition)?)),
            _ => StreamOptions::check_absent(arguments, definition).map(|()| None)?,
        };
        let subscription = Subscription {
            tag,
            queue: definition.name.clone(),
            asked_for: consume.queue.clone(),
            no_ack,
            exclusive,
            prefetch,
            arguments: consume.arguments.clone(),
        };
        cx.client.consumers_started += 1;
        let mut credit = Credit::new(cx.client.consumers_started);
        let withheld = if cx.output.must_withhold_credit() { credit.withhold() } else { 0 };
        let options = ConsumerOptions {
            withheld_credit: CREDIT - credit.window() + withheld,
            no_ack,
            exclusive,
            prefetch,
            priority: priority.unwrap_or(0),
            timeout: timeout.map(|millis| Duration::from_millis(millis as u64)),
            uses_global_prefetch: self.consumers.share_global_prefetch(
                queue.reactor,
                &self.sender,
                &mut cx.shard.outboxes,
            ),
            properties_max: cx.client.options.properties_max,
            stream,
        };
        let consumer = self.consumers.add(queue, Some(subscription), credit);
        self.ask(queue, Request::Consume(Recipient { channel: self.id(), consumer }, Box::new(options)), cx);
        Ok(Some(WaitingFor::Consumer { queue, consumer: Some(consumer) }))
    }

    fn consume_replies(
        &mut self,
        request: &OperationRequest,
        tag: Name,
        no_ack: bool,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if !no_ack {
            return Err(ReplyCode::PreconditionFailed.because("reply consumer cannot acknowledge"));
        }
        if self.reply_consumer.is_some() {
            return Err(ReplyCode::PreconditionFailed.because("reply consumer already set"));
        }
        let (secret, node) = (cx.shard.secrets.number() as u64, cx.shard.node_number());
        self.reply_consumer = Some(Box::new(ReplyConsumer::new(tag.clone(), self.id(), secret, node)));
        self.reply(request, Reply::ConsumerTag(&tag), cx)
    }

    pub(super) fn get(&mut self, name: &[u8], no_ack: bool, cx: &mut Context<'_, impl Output>) -> Progress {
        let (queue, _) = cx.topology()?.queue_to_read(name)?;
        let last = self.last_getter.and_then(|key| self.consumers.all.get(key)).filter(|last| last.queue == queue);
        let (mode, consumer) = match last.and_then(|last| last.queue_key) {
            _ if no_ack => (GetAckMode::NoAck, None),
            Some(key) => (GetAckMode::Consumer(key), self.last_getter),
            None => {
                let consumer = *self.last_getter.insert(self.consumers.add(queue, None, Credit::new(1)));
                (GetAckMode::NewConsumer(Some(Recipient { channel: self.id(), consumer })), Some(consumer))
            }
        };
        self.ask(queue, Request::Get(mode, cx.client.options.properties_max), cx);
        Ok(Some(WaitingFor::Consumer { queue, consumer }))
    }

    /// Takes a queue's answer to a consume or a get.
    pub(super) fn on_consumer_answer(
        &mut self,
        request: &OperationRequest,
        queue: QueueAddress,
        consumer: Option<ConsumerKey>,
        answer: Answer,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        let accepted = match answer {
            Answer::Consuming(key) => Some(key),
            Answer::Got { consumer, .. } => consumer,
            _ => None,
        };
        if !self.is_open() {
            // The channel closed its consumers while the queue was still making this one.
            let is_in_release = consumer.zip(self.release.as_ref()).is_some_and(|(key, it)| it.will_close(key));
            if let Some(key) = accepted.filter(|_| !is_in_release) {
                let close = QueueCommand::Settle(key, Settlement::Close { last_seen: None });
                self.sender.send_to_queue(queue, close, &mut cx.shard.outboxes);
            }
            return Ok(None);
        }
        let tag = consumer.zip(accepted).and_then(|(key, queue_key)| self.consumers.on_accepted(key, queue_key));
        consumer.into_iter().for_each(|key| self.consumers.remove_if_not_accepted(key));
        match (answer, tag) {
            (Answer::Consuming(_), Some(tag)) => {
                consumer.into_iter().for_each(|key| self.announce_consumer("consumer.created", key, cx));
                // One that started without credit gets no delivery that would make it ask for some.
                if let Some(key) =
                    consumer.filter(|key| self.consumers.all.get(*key).is_some_and(|it| it.credit.is_due()))
                {
                    self.return_credit(key, cx);
                }
                self.reply(request, Reply::ConsumerTag(&tag), cx)
            }
            (Answer::Got { delivery, remaining, .. }, None) => {
                self.deliver_fetched((queue.key, consumer), &delivery, remaining, cx);
                Ok(None)
            }
            (Answer::Empty, None) => {
                self.count(Stat::GotNothing, 1, cx);
                self.reply(request, Reply::Done, cx)
            }
            (Answer::TooLarge(too_large), None) => Err(self.on_too_large(too_large, cx)),
            (Answer::Refused(error), None) => Err(error),
            (Answer::Gone, None) => self.run(request, cx),
            (answer, _) => unreachable!("{answer:?} is no answer to {request:?}"),
        }
    }

    /// Withholds the credit of the consumers from an index on, for one slice. Returns the index to go on with, if any.
    pub fn withhold_all_credit(&mut self, from: usize, cx: &mut Context<'_, impl Output>) -> Option<usize> {
        let slice = cx.shard.budget.begin_slice();
        for index in from..self.consumers.all.index_limit() {
            if !cx.shard.budget.is_within(slice) {
                return Some(index);
            }
            cx.shard.budget.spend(2);
            if let Some((key, _)) = self.consumers.all.at(index) {
                self.withhold_credit(key, cx);
            }
        }
        None
    }

    /// Stops the deliveries to a consumer until its connection has caught up, unless that has already.
    fn withhold_credit(&mut self, key: ConsumerKey, cx: &mut Context<'_, impl Output>) {
        let consumer = self.consumers.all.get_mut(key).expect("the caller has found it");
        let Some(queue_key) = consumer.queue_key.filter(|_| consumer.subscription.is_some()) else { return };
        // Only a consumer that is on the connection's list gets credit again without a delivery.
        if consumer.credit.is_deferred() || cx.output.defer_credit(key) {
            consumer.credit.defer();
            if let bytes @ 1.. = consumer.credit.withhold() {
                cx.shard.outboxes.send_to_queue(consumer.queue, QueueCommand::WithholdCredit(queue_key, bytes));
            }
        }
    }

    pub(super) fn cancel(
        &mut self,
        request: &OperationRequest,
        tag: &Name,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        self.reply_consumer.take_if(|consumer| consumer.tag == *tag);
        let consumer = self.consumers.with_tag(tag).and_then(|key| self.consumers.all.get(key));
        let Some((queue, key)) = consumer.and_then(|consumer| Some((consumer.queue, consumer.queue_key?))) else {
            return self.reply(request, Reply::ConsumerTag(tag), cx);
        };
        // The answer comes behind the deliveries that are on their way, and so does the reply.
        self.ask(queue, Request::Cancel(key), cx);
        Ok(Some(WaitingFor::Answer))
    }

    pub(super) fn on_cancel_done(
        &mut self,
        request: &OperationRequest,
        tag: &Name,
        cx: &mut Context<'_, impl Output>,
    ) -> Progress {
        if let Some(key) = self.consumers.with_tag(tag) {
            self.announce_consumer("consumer.deleted", key, cx);
            let ended = self.consumers.unsubscribe(key, &mut self.sender, &mut cx.shard.outboxes);
            self.cancelled.extend(ended.filter(|_| matches!(request.operation, Operation::Revoke(_))));
        }
        self.reply(request, Reply::ConsumerTag(tag), cx)
    }

    pub(super) fn on_consumer_event(
        &mut self,
        key: ConsumerKey,
        event: ConsumerEvent,
        cx: &mut Context<'_, impl Output>,
    ) -> Result<(), Exception> {
        match event {
            ConsumerEvent::WaitsForGlobalPrefetch => {
                self.consumers.on_waiting(key, &mut self.sender, &mut cx.shard.outboxes)
            }
            ConsumerEvent::StartsAt(_) => unreachable!("only a gateway is told that"),
            ConsumerEvent::SlotsFreed => self.consumers.wake_next(&mut self.sender, &mut cx.shard.outboxes),
            ConsumerEvent::QueueDeleted => {
                self.announce_consumer("consumer.deleted", key, cx);
                self.cancelled.extend(self.consumers.unsubscribe(key, &mut self.sender, &mut cx.shard.outboxes));
                // On RabbitMQ, a channel that deletes a queue gets the reply before its consumers' cancels, and Kombu
                // needs that.
                let running = self.running.as_ref().map(|(request, _)| &request.operation);
                if !matches!(running, Some(Operation::DeleteQueue { .. })) {
                    self.send_cancels(cx);
                }
            }
            ConsumerEvent::TooLarge(too_large) => {
                self.failed_queue = self.queue_of(key);
                return Err(self.on_too_large(too_large, cx));
            }
            // The client may have settled while the event was on its way.
            ConsumerEvent::TimedOut(_) if self.consumers.all.get(key).is_none_or(|it| it.unsettled == 0) => {}
            ConsumerEvent::TimedOut(limit) => {
                self.failed_queue = self.queue_of(key);
                let (channel, millis) = (self.id().number, limit.as_millis());
                let reason =
                    format!("delivery acknowledgement on channel {channel} timed out. Timeout value used: {millis} ms");
                return Err(ReplyCode::PreconditionFailed.because(reason));
            }
        }
        Ok(())
    }

    fn queue_of(&self, key: ConsumerKey) -> Option<Name> {
        Some(self.consumers.all.get(key)?.subscription.as_ref()?.queue.clone())
    }

    fn announce_consumer(&self, event: &'static str, key: ConsumerKey, cx: &Context<'_, impl Output>) {
        if let Some(subscription) = self.consumers.all.get(key).and_then(|it| it.subscription.as_ref()) {
            cx.client.announce_consumer(event, self.id(), subscription, cx.shard);
        }
    }

    /// Tells the client of the consumers that the broker has cancelled.
    pub(super) fn send_cancels(&mut self, cx: &mut Context<'_, impl Output>) {
        for tag in std::mem::take(&mut self.cancelled) {
            self.flush_confirms(&mut cx.output);
            cx.output.cancel(&tag);
        }
    }
}
