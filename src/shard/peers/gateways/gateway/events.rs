//! The way back: a gateway turns its queue's events into frames, reports credit, and holds consumers while its link is full.

use std::mem;
use std::time::Duration;

use super::{Awaited, Consumer, Context, Gateway, KeptGrant};
use crate::amqp::ReplyCode;
use crate::context::{ChannelEvent, Command, ConnectionEvent, ShardContext};
use crate::ids::{ChannelId, ConsumerKey};
use crate::message::Run;
use crate::queue::remote::frames::{
    GatewayFrame, GatewayNotice, RANGES_KEPT, ResultRange, SessionAnswer, SessionEvent,
};
use crate::queue::remote::transfer;
use crate::queue::{Answer, ConsumerEvent, Delivery, EnqueueResult, PublishNumbers, QueueCommand, Settlement};
use crate::shard::peers::credit::OWED_MAX;
use crate::shard::peers::gateways::link::{Held, Sweep};

/// A consumer is held by taking this much credit from it, which is more than any has.
const HELD_CREDIT: usize = 1 << 30;

/// A grant is kept this long at most while its queue reads from disk, and is looked at this often meanwhile.
const GRANT_KEPT_MAX: Duration = Duration::from_secs(1);
const GRANT_REVIEW_INTERVAL: Duration = Duration::from_millis(1);

impl Gateway {
    #[inline]
    pub(super) fn unsent_bytes(&self, cx: &Context<'_>) -> usize {
        cx.shard.cluster().links.unsent_bytes(self.link)
    }

    /// The results that it has gathered go first, since a client takes a reply to follow the confirms that were due.
    #[inline]
    pub(super) fn send(&mut self, frame: GatewayFrame, cx: &mut Context<'_>) {
        match self.is_replicated() {
            _ if self.has_ended() => {}
            true => self.hold_frame(frame, cx),
            false => self.send_at_once(frame, cx.shard),
        }
    }

    #[inline]
    pub(super) fn send_at_once(&mut self, frame: GatewayFrame, shard: &mut ShardContext) {
        self.send_results(shard);
        shard.cluster_mut().send_to_proxy(self.link, self.session, frame);
    }

    #[inline]
    pub fn send_results(&mut self, shard: &mut ShardContext) {
        if !self.unsent_results.is_empty() {
            let results = GatewayFrame::Results(mem::take(&mut self.unsent_results));
            transfer::send(&mut shard.cluster_mut().links, self.link, self.session, results);
        }
    }

    #[inline]
    pub(super) fn owe(&mut self, weight: usize, cx: &mut Context<'_>) {
        self.handed += weight as u64;
        if !mem::replace(&mut self.is_owing, true) {
            cx.link.owing.push(self.key);
        }
        cx.link.owed += weight;
        if cx.link.owed >= OWED_MAX {
            cx.shard.cluster_mut().links.request_flush(self.link);
        }
    }

    /// Its link has taken it out of the list of those that owe credit.
    pub fn report_credit(&mut self, shard: &mut ShardContext) {
        self.is_owing = false;
        if self.pauses == 0 && self.credited < self.handed && !self.has_ended() {
            let progress = self.progress();
            self.send_at_once(progress, shard);
        }
    }

    fn progress(&mut self) -> GatewayFrame {
        if self.pauses == 0 {
            self.credited = self.handed;
        }
        GatewayFrame::Progress { handled: self.handled, credited: self.credited }
    }

    #[inline]
    pub fn on_event(&mut self, command: Command, cx: &mut Context<'_>) {
        match command {
            Command::Channel(_, ChannelEvent::Deliver(own, run)) => return self.deliver(own, run, cx),
            Command::Channel(_, ChannelEvent::Enqueued(numbers, result)) => self.on_enqueued(numbers, result, cx),
            Command::Channel(channel, ChannelEvent::Answer(answer)) => self.on_answer(channel, answer, cx),
            Command::Channel(channel, ChannelEvent::Fenced) => self.on_fenced(channel, cx),
            Command::Channel(_, ChannelEvent::Consumer(own, event)) => self.on_consumer_event(own, event, cx),
            Command::Channel(_, ChannelEvent::Woken) => self.on_woken(cx),
            // A client has made up a reply address.
            Command::Channel(_, event) => cx.shard.outboxes.undeliverable(event),
            Command::Connection(_, ConnectionEvent::Pause(_)) => {
                self.pauses += 1;
                if self.pauses == 1 && self.is_replicated() && !self.has_ended() {
                    self.send_at_once(GatewayFrame::Notice(GatewayNotice::Pause), cx.shard);
                }
            }
            Command::Connection(_, ConnectionEvent::Resume(_)) => {
                self.pauses -= 1;
                if self.pauses == 0 && !self.has_ended() {
                    let frame = if self.is_replicated() {
                        GatewayFrame::Notice(GatewayNotice::Resume)
                    } else {
                        self.progress()
                    };
                    self.send_at_once(frame, cx.shard);
                }
            }
            _ => unreachable!("nothing else is sent to a gateway"),
        }
        self.end_if_nothing_is_owed(cx);
    }

    #[inline]
    fn on_enqueued(&mut self, numbers: PublishNumbers, result: EnqueueResult, cx: &mut Context<'_>) {
        self.missing_results -= numbers.count();
        if self.has_ended() {
            return;
        }
        if self.unsent_results.is_empty() && !self.is_replicated() {
            cx.link.with_results.push(self.key);
            cx.shard.cluster_mut().links.request_flush(self.link);
        }
        let (first, count) = (numbers.first().get(), numbers.count() as u16);
        if numbers.last().get() - first + 1 == u64::from(count) {
            self.add_results(ResultRange { first, count, result }, cx);
        } else {
            numbers.iter().for_each(|it| self.add_results(ResultRange { first: it.get(), count: 1, result }, cx));
        }
    }

    #[inline]
    fn add_results(&mut self, range: ResultRange, cx: &mut Context<'_>) {
        if self.is_replicated() {
            return self.hold_results(range, cx);
        }
        if self.unsent_results.last_mut().is_some_and(|last| last.try_extend(range)) {
            return;
        }
        if self.unsent_results.len() == RANGES_KEPT {
            self.send_results(cx.shard);
        }
        self.unsent_results.push(range);
    }

    #[inline]
    fn deliver(&mut self, own: ConsumerKey, mut run: Delivery<Run>, cx: &mut Context<'_>) {
        // A stale key means that the consumer has closed. The queue then requeues what was on its way.
        let Some(consumer) = self.consumers.get_mut(own) else { return };
        consumer.last_delivery = run.number.map(|first| first.saturating_add(run.message.len() as u64 - 1));
        let number = consumer.number;
        while !run.message.is_empty() {
            let message = transfer::take_for_frame(&mut run.message);
            let count = message.len();
            cx.shard.budget.spend(count / 2 + message.memory_bytes().min(64 << 10) / 512);
            let frame = GatewayFrame::Deliver(number, Delivery { message, ..run });
            if self.is_replicated() {
                self.send(frame, cx);
            } else {
                transfer::send(&mut cx.shard.cluster_mut().links, self.link, self.session, frame);
            }
            run.number = run.number.map(|first| first.saturating_add(count as u64));
        }
        let unsent = self.unsent_bytes(cx);
        if unsent > cx.unsent_max || cx.link.is_draining() {
            self.hold(own, cx);
            // Thousands of consumers could otherwise each add one more delivery.
            if unsent > 2 * cx.unsent_max && cx.link.sweep == Sweep::NotNeeded {
                cx.link.sweep = Sweep::From { session: 0, consumer: 0 };
            }
        }
    }

    /// Stops the deliveries to a consumer until the link has drained.
    #[cold]
    fn hold(&mut self, own: ConsumerKey, cx: &mut Context<'_>) {
        let consumer = self.consumers.get_mut(own).expect("the caller has found it");
        if let Some(key) = consumer.key.filter(|_| consumer.is_subscribed && !consumer.is_held) {
            consumer.is_held = true;
            cx.link.held.push_back((self.key, Held::Consumer(own)));
            self.tell_queue(QueueCommand::WithholdCredit(key, HELD_CREDIT), cx);
        }
    }

    /// Holds the consumer at an index, if there is one. Returns whether there may be others behind it.
    pub fn hold_at(&mut self, index: usize, cx: &mut Context<'_>) -> bool {
        if let Some((own, _)) = self.consumers.at(index) {
            self.hold(own, cx);
        }
        index + 1 < self.consumers.index_limit()
    }

    pub fn release(&mut self, held: Held, cx: &mut Context<'_>) {
        match held {
            Held::Consumer(own) => {
                let Some(consumer) = self.consumers.get_mut(own) else { return };
                consumer.is_held = false;
                let key = consumer.key.expect("only an accepted consumer is held");
                self.tell_queue(QueueCommand::Credit(key, HELD_CREDIT), cx);
            }
            Held::Get(ticket, _) if self.has_ended() => self.on_answer(self.id.channel(0, ticket), Answer::Empty, cx),
            Held::Get(ticket, request) => self.ask(ticket, request, cx),
        }
    }

    fn on_answer(&mut self, channel: ChannelId, answer: Answer, cx: &mut Context<'_>) {
        let Awaited::Answer { sequence, consumer: own } = self.awaited[channel.serial as usize] else {
            return self.on_fenced(channel, cx);
        };
        self.stop_awaiting(channel.serial);
        let (answer, accepted, number) = match answer {
            Answer::Consuming(key) => (SessionAnswer::Consuming, Some(key), None),
            Answer::Got { consumer, delivery, remaining } => {
                let Delivery { message, number, count, redelivered, has_prefetch_slot } = delivery;
                let delivery = Delivery { message: message.into(), number, count, redelivered, has_prefetch_slot };
                (SessionAnswer::Got { remaining, delivery }, consumer, number)
            }
            // This node is stopping. The client's own goes on, so its connection stays, as when a home is down.
            Answer::Refused(error) if error.code == ReplyCode::ConnectionForced => {
                let refusal = cx.shard.catalog.queues.get(self.queue_key()).map(|record| {
                    ReplyCode::NotFound.because(format!("home node of {} is stopping", record.definition))
                });
                (SessionAnswer::Plain(refusal.map_or(Answer::Gone, Answer::Refused)), None, None)
            }
            other => (SessionAnswer::Plain(other), None, None),
        };
        match (own.and_then(|own| Some((own, self.consumers.get_mut(own)?))), accepted) {
            (Some((_, consumer)), Some(key)) => (consumer.key, consumer.last_delivery) = (Some(key), number),
            (Some((own, Consumer { key: None, .. })), None) => {
                self.unbind_holder(self.recipient(own), cx);
                self.remove_consumer(own, None).free_slots(cx.queues);
            }
            // It was closed while the queue was still making it.
            (None, Some(key)) => self.tell_queue(QueueCommand::Settle(key, Settlement::Close { last_seen: None }), cx),
            (_, None) => {}
        }
        self.send(GatewayFrame::Answer(sequence, answer), cx);
        if let Some(own) = own.filter(|_| self.has_ended() && self.is_replicated()) {
            self.detach_consumer(own, cx);
        }
    }

    fn on_fenced(&mut self, channel: ChannelId, cx: &mut Context<'_>) {
        let Awaited::Fence { sequence, missing } = &mut self.awaited[channel.serial as usize] else {
            unreachable!("a request is not fenced")
        };
        *missing -= 1;
        if *missing == 0 {
            self.handled = *sequence;
            self.awaited.remove(channel.serial as usize);
            let progress = self.progress();
            self.send(progress, cx);
        }
    }

    fn on_consumer_event(&mut self, own: ConsumerKey, event: ConsumerEvent, cx: &mut Context<'_>) {
        // A stream says where a consumer starts before it accepts that.
        let is_told = |consumer: &&Consumer| consumer.key.is_some() || matches!(event, ConsumerEvent::StartsAt(_));
        let Some(&Consumer { number, .. }) = self.consumers.get(own).filter(is_told) else { return };
        let event = match event {
            ConsumerEvent::QueueDeleted => SessionEvent::QueueDeleted,
            ConsumerEvent::TimedOut(limit) => SessionEvent::TimedOut(limit),
            ConsumerEvent::TooLarge(len) => SessionEvent::TooLarge(len),
            ConsumerEvent::WaitsForGlobalPrefetch => {
                let queue = self.queue.and_then(|key| cx.queues.actors().get(key)?.queue.visible());
                SessionEvent::WantsSlots(queue.map_or(0, |it| it.ready_count()).clamp(1, u32::MAX.into()) as u32)
            }
            ConsumerEvent::StartsAt(offset) => SessionEvent::StartsAt(offset),
            ConsumerEvent::SlotsFreed => unreachable!("only a proxy frees slots"),
        };
        self.send(GatewayFrame::Event(number, event), cx);
    }

    /// The queue has had its chance to use a grant. The rest goes back at once, since slots that rested with an empty queue
    /// could starve a full one.
    fn on_woken(&mut self, cx: &mut Context<'_>) {
        if let Some(consumer) = self.granted.take() {
            let (gateway, review_at, until) = (self.key, cx.shard.now, cx.shard.now + GRANT_KEPT_MAX);
            self.review_grant(KeptGrant { gateway, review_at, consumer, until }, cx);
        }
    }

    /// A queue that is reading its next message keeps the slots. Without them it would have no taker for that message,
    /// drop it from memory again, and never deliver it.
    pub fn review_grant(&mut self, grant: KeptGrant, cx: &mut Context<'_>) {
        let Some(consumer) = self.consumers.get(grant.consumer) else { return };
        let has_slots = consumer.slots.as_ref().is_some_and(|slots| slots.free_slots() > 0);
        let queue = self.queue.and_then(|key| cx.queues.actors().get(key)?.queue.visible());
        let is_reading = queue.zip(consumer.key).is_some_and(|(queue, key)| queue.is_reading_for(key));
        if has_slots && is_reading && cx.shard.now < grant.until {
            cx.kept_grants.push_back(KeptGrant { review_at: cx.shard.now + GRANT_REVIEW_INTERVAL, ..grant });
        } else {
            self.return_slots(grant.consumer, cx);
        }
    }

    pub(super) fn return_slots(&mut self, own: ConsumerKey, cx: &mut Context<'_>) {
        let consumer = self.consumers.get(own).expect("the caller has found it");
        let Some(slots) = consumer.slots.as_ref().filter(|slots| slots.free_slots() > 0) else { return };
        let unused = slots.free_slots();
        slots.set_free_slots(0);
        if !consumer.no_ack {
            self.send(GatewayFrame::Event(consumer.number, SessionEvent::UnusedSlots(unused)), cx);
        }
    }
}
