//! One gateway. To its queue it is a connection: it sends the [`commands`] that its proxy was given, and gets the events that
//! channels would. It turns those [`events`] into frames in their order.
//!
//! It calls its queue directly, since a command from anybody else goes to a replicated queue's proxy. Each frame finds this
//! reactor's list of commands empty, so the gateway has had the events that the one before has caused.

mod commands;
mod events;
mod replicated;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::num::NonZeroU64;
use std::sync::Arc;

use slab::Slab;

pub use self::replicated::Replicated;
use super::closes::{Close, ClosedConsumer};
use super::link::GatewayLink;
use crate::collections::SlotMap;
use crate::context::{GlobalPrefetch, ReactorSet, ShardContext};
use crate::ids::{ChannelId, ConnectionId, ConnectionKey, ConsumerKey, LinkKey, QueueConsumerKey, QueueKey};
use crate::queue::remote::frames::{ConsumerNumber, Ending, GatewayFrame, ResultRanges};
use crate::queue::{Answer, DeliveryNumber, EnqueueResult, QueueCommand, Recipient, ReplyTo};
use crate::shard::queues::Queues;
use crate::store::groups::Sender;
use crate::time::Time;

/// Slots that wait for a queue to read its next message.
pub struct KeptGrant {
    pub gateway: ConnectionKey,
    pub review_at: Time,
    consumer: ConsumerKey,
    until: Time,
}

/// All that a gateway works with, beside its own state.
pub struct Context<'a> {
    pub shard: &'a mut ShardContext,
    pub queues: &'a mut Queues,
    /// A link that has closed is replaced by one that nobody else sees.
    pub link: &'a mut GatewayLink,
    pub unsent_max: usize,
    pub closes: &'a mut VecDeque<Close>,
    pub kept_grants: &'a mut VecDeque<KeptGrant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Open,
    /// It takes no more commands, and ends the session once it has sent the results and answers that it owes.
    Ending(Ending),
    /// The session is over. It stays until its queue has answered all requests, since an answer may bring a consumer that
    /// nobody else would close.
    Ended,
}

enum Mode {
    Plain,
    /// Its queue is about to be replicated, and it has said so.
    Draining,
    /// The proxy has begun to keep its commands, so the later ones are dropped here.
    Drained,
    Replicated(Box<Replicated>),
}

struct Consumer {
    number: ConsumerNumber,
    /// That of its channel.
    serial: u32,
    /// It has none until the queue has accepted it.
    key: Option<QueueConsumerKey>,
    /// How many requests name it that the queue has not answered.
    requests: u32,
    is_subscribed: bool,
    no_ack: bool,
    last_delivery: Option<DeliveryNumber>,
    /// It waits for the link to drain.
    is_held: bool,
    /// The queue takes these for its channel's global prefetch. They have room only for what the proxy has granted.
    slots: Option<Arc<GlobalPrefetch>>,
}

impl Consumer {
    /// Each consumer has a channel of its own, for a global prefetch of its own. They differ only in their serials, so
    /// no run of deliveries grows past another consumer's. Both may belong to one channel of the client's.
    fn channel(&self, gateway: ConnectionId) -> ChannelId {
        gateway.channel(1, self.serial)
    }

    fn into_closed(self, gateway: ConnectionId, last_seen: Option<DeliveryNumber>) -> ClosedConsumer {
        ClosedConsumer { key: self.key, last_seen, slots_of: self.slots.is_some().then(|| self.channel(gateway)) }
    }
}

/// What waits for the queue. Its *ticket*, which is its place in the list, is the serial of the channel that is answered.
enum Awaited {
    Answer { sequence: u64, consumer: Option<ConsumerKey> },
    Fence { sequence: u64, missing: u32 },
}

pub struct Gateway {
    /// Its key among the gateways, and what its queue knows it by.
    key: ConnectionKey,
    id: ConnectionId,
    pub link: LinkKey,
    session: u32,
    /// A session for direct replies has none.
    pub queue: Option<QueueKey>,
    /// It has none if this node has no row for the proxy's.
    pub sender: Option<Sender>,
    mode: Mode,
    state: State,
    next_sequence: NonZeroU64,
    /// The sequence number of the last fence that has been answered.
    handled: u64,
    /// The reactors that direct replies have gone to.
    used_reactors: ReactorSet,

    /// The weight that it has handed to the queue, and how much of that it has reported.
    handed: u64,
    credited: u64,
    /// It is in its link's list of those that owe credit.
    is_owing: bool,
    /// While the queue has paused it, as it would a connection, it reports no credit.
    pauses: u32,

    missing_results: usize,
    unsent_results: ResultRanges,
    awaited: Slab<Awaited>,
    consumers: SlotMap<ConsumerKey, Consumer>,
    by_number: BTreeMap<ConsumerNumber, ConsumerKey>,
    last_serial: u32,
    /// The consumer whose queue has been woken with a grant of slots.
    granted: Option<ConsumerKey>,
}

impl Gateway {
    pub fn new(
        (key, id): (ConnectionKey, ConnectionId),
        (link, session): (LinkKey, u32),
        queue: Option<QueueKey>,
        sender: Option<Sender>,
        first_sequence: NonZeroU64,
        replicated: Option<Replicated>,
    ) -> Self {
        Self {
            key,
            id,
            link,
            session,
            queue,
            sender,
            mode: replicated.map_or(Mode::Plain, |it| Mode::Replicated(Box::new(it))),
            state: State::Open,
            next_sequence: first_sequence,
            handled: 0,
            used_reactors: ReactorSet::default(),
            handed: 0,
            credited: 0,
            is_owing: false,
            pauses: 0,
            missing_results: 0,
            unsent_results: ResultRanges::new(),
            awaited: Slab::new(),
            consumers: SlotMap::default(),
            by_number: BTreeMap::new(),
            last_serial: 0,
            granted: None,
        }
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.state == State::Ended
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.has_ended() && self.awaited.is_empty() && (self.missing_results == 0 || !self.is_replicated())
    }

    pub fn number_of(&self, consumer: ConsumerKey) -> Option<ConsumerNumber> {
        Some(self.consumers.get(consumer)?.number)
    }

    pub fn memory_bytes(&self) -> usize {
        let held = if let Mode::Replicated(replicated) = &self.mode { replicated.memory_bytes() } else { 0 };
        held + size_of::<Self>() + self.consumers.index_limit() * (size_of::<Consumer>() + 32)
    }

    fn recipient(&self, consumer: ConsumerKey) -> Recipient {
        Recipient { channel: self.consumers.get(consumer).expect("the caller has found it").channel(self.id), consumer }
    }

    #[inline]
    fn queue_key(&self) -> QueueKey {
        self.queue.expect("only a queue's session gets here")
    }

    #[inline]
    fn tell_queue(&mut self, command: QueueCommand, cx: &mut Context<'_>) {
        if let Some(command) = cx.queues.handle_from_gateway(self.queue_key(), command, cx.shard) {
            self.on_not_taken(command, cx);
        }
    }

    /// The queue has gone, or its leader is handing over. Only two kinds of command have somebody waiting.
    #[cold]
    fn on_not_taken(&mut self, command: QueueCommand, cx: &mut Context<'_>) {
        let is_handing_over = self.is_replicated() && cx.shard.catalog.queues.get(self.queue_key()).is_some();
        match command {
            QueueCommand::Publish(publish) if is_handing_over => self.missing_results -= publish.messages.len(),
            QueueCommand::Publish(publish) => cx.shard.outboxes.enqueued(publish.origin, EnqueueResult::NoTarget),
            QueueCommand::Request(ReplyTo::Channel(ticket), _) if is_handing_over => {
                self.stop_awaiting(ticket.serial);
            }
            QueueCommand::Request(reply_to, _) => cx.shard.outboxes.answer(reply_to, Answer::Gone),
            _ => {}
        }
        if is_handing_over {
            self.begin_ending(Ending::Away, cx);
        }
    }

    /// Returns the request's ticket.
    fn await_answer(&mut self, sequence: u64, consumer: Option<ConsumerKey>) -> u32 {
        consumer.and_then(|own| self.consumers.get_mut(own)).into_iter().for_each(|it| it.requests += 1);
        self.awaited.insert(Awaited::Answer { sequence, consumer }) as u32
    }

    fn stop_awaiting(&mut self, ticket: u32) {
        if let Awaited::Answer { consumer: Some(own), .. } = self.awaited.remove(ticket as usize) {
            self.consumers.get_mut(own).into_iter().for_each(|it| it.requests -= 1);
        }
    }

    /// Takes a consumer out. Its queue is yet to be told.
    fn remove_consumer(&mut self, own: ConsumerKey, last_seen: Option<DeliveryNumber>) -> ClosedConsumer {
        let consumer = self.consumers.remove(own).expect("the caller has found it");
        self.by_number.remove(&consumer.number);
        consumer.into_closed(self.id, last_seen)
    }

    /// A proxy may close a consumer twice, if it had a get on its way.
    fn close(&mut self, closed: Vec<(ConsumerNumber, Option<DeliveryNumber>)>, cx: &mut Context<'_>) {
        cx.shard.budget.spend(closed.len());
        let (mut consumers, mut holders) = (Vec::new(), Vec::new());
        for (number, last_seen) in closed {
            let Some(&own) = self.by_number.get(&number) else { continue };
            holders.extend(self.is_replicated().then(|| self.recipient(own)));
            consumers.push(self.remove_consumer(own, last_seen));
        }
        self.run_close(consumers.into_iter(), cx);
        holders.into_iter().for_each(|holder| self.unbind_holder(holder, cx));
    }

    fn run_close(&self, consumers: impl Iterator<Item = ClosedConsumer> + Send + 'static, cx: &mut Context<'_>) {
        let Some(queue) = self.queue else { return };
        let mut close = Close::new(self.link, queue, consumers);
        // A leader's queue may end before a later slice, and the next one has other consumers under the same keys.
        while !close.run_slice(cx.queues, cx.shard) {
            if !self.is_replicated() {
                cx.link.closes += 1;
                return cx.closes.push_back(close);
            }
        }
    }
}

/// The end of the session.
impl Gateway {
    /// The queue has gone, or the node is stopping.
    pub fn begin_ending(&mut self, ending: Ending, cx: &mut Context<'_>) {
        if ending == Ending::Deleted && self.is_replicated() && !self.has_ended() {
            self.on_replicated_queue_deleted(cx);
            self.state = State::Open;
        }
        if self.state == State::Open {
            self.state = State::Ending(ending);
            self.end_if_nothing_is_owed(cx);
        }
    }

    #[inline]
    fn end_if_nothing_is_owed(&mut self, cx: &mut Context<'_>) {
        if let State::Ending(ending) = self.state
            && self.missing_results == 0
            && self.awaited.is_empty()
            && !matches!(&self.mode, Mode::Replicated(replicated) if replicated.is_holding())
        {
            self.send_at_once(GatewayFrame::Ended(ending), cx.shard);
            self.end(cx);
        }
    }

    /// The session is over. Whatever was delivered may have reached its client, so it counts against a delivery limit.
    pub fn end(&mut self, cx: &mut Context<'_>) {
        if mem::replace(&mut self.state, State::Ended) != State::Ended {
            cx.link.sessions.remove(&self.session);
            self.unsent_results.clear();
            if self.is_replicated() {
                return self.detach_consumers(cx);
            }
            // There may be very many, so the close takes each out only as it comes to it.
            let (id, mut consumers) = (self.id, mem::take(&mut self.consumers));
            let closed = mem::take(&mut self.by_number).into_values().map(move |own| {
                let consumer = consumers.remove(own).expect("a number goes with its consumer");
                let last_seen = consumer.last_delivery;
                consumer.into_closed(id, last_seen)
            });
            self.run_close(closed, cx);
        }
    }

    #[cfg(test)]
    pub fn check_at_rest(&self) {
        assert_eq!(self.state, State::Open, "a gateway outlives its session");
        assert_eq!((self.missing_results, self.awaited.len(), self.pauses), (0, 0, 0), "a gateway waits for its queue");
        assert!(!matches!(&self.mode, Mode::Replicated(it) if it.is_holding()), "a gateway waits for a commit");
        assert!(self.unsent_results.is_empty() && self.consumers.iter().all(|(_, consumer)| !consumer.is_held));
    }

    #[cfg(test)]
    pub fn has_consumers(&self) -> bool {
        !self.consumers.is_empty()
    }
}
