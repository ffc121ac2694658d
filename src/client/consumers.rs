//! A channel's consumers, and the deliveries that its client has yet to settle.
//!
//! Each consumer here is the channel's side of one that a queue has. As there, it outlives its subscription for as
//! long as it has something to settle, and a channel's gets belong to one that never had a subscription.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::credit::Credit;
use super::sender::Sender;
use crate::amqp::{Name, OwnedTable};
use crate::collections::{ChunkedSeqMap, SlotMap};
use crate::context::{Command, Fence, GlobalPrefetch, Outboxes, ReactorSet, ShardContext};
use crate::ids::{ConsumerKey, QueueAddress, QueueConsumerKey};
use crate::queue::{DeliveryNumber, Disposition, QueueCommand, Settlement};
use crate::time::Time;

/// How many deliveries one slice of a multiple settlement takes. Most take no command, so they cost less than a step.
const SETTLED_AT_ONCE: usize = if cfg!(test) { 3 } else { 1024 };
/// How many deliveries are counted against a new global limit between two looks at the budget.
const SLOTS_TAKEN_AT_ONCE: usize = if cfg!(test) { 1 } else { 16 };

/// What a client asked for in `basic.consume`.
pub struct Subscription {
    pub tag: Name,
    pub queue: Name,
    /// The name that the client gave, which its permission is for. That of a sharded exchange is not its queue's.
    pub asked_for: Name,
    pub no_ack: bool,
    pub exclusive: bool,
    pub prefetch: u16,
    pub arguments: OwnedTable,
}

/// What a consumer has done since it began.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConsumerCounts {
    pub delivered: u64,
    pub acknowledged: u64,
    /// How long it held the messages that it has acknowledged, added up. It may wrap.
    pub held_micros: u64,
    /// The mean of that for its last acknowledgement.
    pub last_held_micros: u64,
}

pub struct Consumer {
    pub queue: QueueAddress,
    /// Absent until the queue has answered.
    pub queue_key: Option<QueueConsumerKey>,
    pub subscription: Option<Subscription>,
    pub unsettled: usize,
    /// The last delivery that was written for the client.
    pub last_seen: Option<DeliveryNumber>,
    pub credit: Credit,
    pub counts: ConsumerCounts,
}

impl Consumer {
    /// Sends a command about this consumer to its queue, if that knows of it.
    #[inline(always)]
    pub fn send(
        &self,
        command: impl FnOnce(QueueConsumerKey) -> QueueCommand,
        sender: &mut Sender,
        outboxes: &mut Outboxes,
    ) {
        if let Some(key) = self.queue_key {
            sender.send_to_queue(self.queue, command(key), outboxes);
        }
    }

    fn close(&self, sender: &mut Sender, outboxes: &mut Outboxes) {
        self.send(|key| QueueCommand::Settle(key, Settlement::Close { last_seen: self.last_seen }), sender, outboxes);
    }
}

/// How a delivery stands with the channel's global prefetch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PrefetchUse {
    HasSlot,
    /// There was no limit. It takes a slot if one is set.
    NoSlot,
    /// It came by a get, which never counts.
    Exempt,
}

#[derive(Clone, Copy)]
pub struct Unacked {
    pub consumer: ConsumerKey,
    pub number: DeliveryNumber,
    pub delivered_at: Time,
    pub prefetch_use: PrefetchUse,
    /// What a transaction has decided, and not yet committed.
    pub disposition: Option<Disposition>,
}

/// The channel's side of its global prefetch. It exists from the first time that a limit is set.
#[derive(Default)]
struct GlobalLimit {
    slots: Arc<GlobalPrefetch>,
    /// The reactors that have been sent `slots`.
    shared_with: ReactorSet,
    /// The consumers that wait for room, longest first.
    waiting: VecDeque<ConsumerKey>,
    /// One of them has been woken, and may not have had its chance yet.
    is_waking: bool,
}

#[inline(always)]
fn release_slot(global: Option<&GlobalLimit>, unacked: &Unacked) {
    if let Some(global) = global.filter(|_| unacked.prefetch_use == PrefetchUse::HasSlot) {
        global.slots.release_slot();
    }
}

/// What is left of a `basic.qos` that must visit each consumer, or each delivery.
struct PrefetchChange {
    /// The indexes of the consumers that have yet to hear of it.
    consumers: Range<usize>,
    /// They hear of a new prefetch of their own. Otherwise they hear that there is now a global one.
    own_prefetch: Option<u16>,
    /// The tags of the deliveries that have yet to take a slot of the global prefetch.
    deliveries: Range<u64>,
}

#[derive(Default)]
pub struct Consumers {
    pub all: SlotMap<ConsumerKey, Consumer>,
    /// By delivery tag.
    pub unacked: ChunkedSeqMap<Unacked>,
    pub last_delivery_tag: u64,
    /// For each new consumer. As in the protocol, zero sets no limit.
    pub prefetch: u16,
    /// The subscriptions that their queues have accepted.
    by_tag: BTreeMap<Name, ConsumerKey>,
    global: Option<Box<GlobalLimit>>,
    prefetch_change: Option<Box<PrefetchChange>>,
}

impl Consumers {
    pub fn subscribed(&self) -> usize {
        self.by_tag.len()
    }

    /// About what the consumers and the notes of unsettled deliveries take.
    pub fn memory_bytes(&self) -> usize {
        self.all.index_limit() * size_of::<Consumer>() + self.unacked.len() * size_of::<(u64, Unacked)>()
    }

    pub fn with_tag(&self, tag: &[u8]) -> Option<ConsumerKey> {
        self.by_tag.get(tag).copied()
    }

    /// Adds a consumer that its queue is about to be asked for.
    pub fn add(&mut self, queue: QueueAddress, subscription: Option<Subscription>, credit: Credit) -> ConsumerKey {
        let counts = ConsumerCounts::default();
        self.all.insert(Consumer {
            queue,
            queue_key: None,
            subscription,
            unsettled: 0,
            last_seen: None,
            credit,
            counts,
        })
    }

    /// The queue has accepted a consumer. Returns its tag, if it has a subscription.
    pub fn on_accepted(&mut self, key: ConsumerKey, queue_key: QueueConsumerKey) -> Option<Name> {
        let consumer = self.all.get_mut(key).expect("an open channel keeps a consumer that it has asked for");
        consumer.queue_key = Some(queue_key);
        let tag = consumer.subscription.as_ref()?.tag.clone();
        self.by_tag.insert(tag.clone(), key);
        Some(tag)
    }

    /// The request for a consumer has come to nothing. One that its queue had accepted before stays.
    pub fn remove_if_not_accepted(&mut self, key: ConsumerKey) {
        if self.all.get(key).is_some_and(|consumer| consumer.queue_key.is_none()) {
            self.all.remove(key);
        }
    }

    /// Ends a subscription, if it has not ended already, and returns its tag.
    pub fn unsubscribe(&mut self, key: ConsumerKey, sender: &mut Sender, outboxes: &mut Outboxes) -> Option<Name> {
        let tag = self.all.get_mut(key)?.subscription.take()?.tag;
        self.by_tag.remove(&tag);
        // Swept only now and then, or cancelling them all would take quadratic time.
        if let Some(global) = self.global.as_mut().filter(|global| global.waiting.len() > 2 * self.by_tag.len()) {
            global.waiting.retain(|key| self.all.get(*key).is_some_and(|consumer| consumer.subscription.is_some()));
        }
        if self.all.get(key).is_some_and(|consumer| consumer.unsettled == 0) {
            self.close(key, sender, outboxes);
        }
        Some(tag)
    }

    #[inline(never)]
    fn close(&mut self, key: ConsumerKey, sender: &mut Sender, outboxes: &mut Outboxes) {
        self.all.remove(key).expect("the caller has just looked at it").close(sender, outboxes);
    }

    /// Sends a settlement of `count` deliveries that have been taken out of `unacked`. `held_nanos` is the sum of
    /// their ages.
    #[inline(always)]
    pub fn settle(
        &mut self,
        key: ConsumerKey,
        settlement: Settlement,
        count: usize,
        held_nanos: u64,
        sender: &mut Sender,
        outboxes: &mut Outboxes,
    ) {
        let consumer = self.all.get_mut(key).expect("a consumer lasts while it has unsettled deliveries");
        consumer.unsettled -= count;
        if let Settlement::One(_, Disposition::Ack) | Settlement::UpTo(_, Disposition::Ack) = settlement {
            let (counts, micros) = (&mut consumer.counts, held_nanos / 1000);
            counts.acknowledged += count as u64;
            counts.held_micros = counts.held_micros.wrapping_add(micros);
            counts.last_held_micros = micros / count as u64;
        }
        consumer.send(|key| QueueCommand::Settle(key, settlement), sender, outboxes);
        if consumer.unsettled == 0 && consumer.subscription.is_none() {
            self.close(key, sender, outboxes);
        }
    }

    /// Settles a slice of the deliveries up to `last`, and returns how many that was. Deliveries that follow each
    /// other and went to one consumer take one command.
    pub fn settle_up_to(
        &mut self,
        mut last: u64,
        disposition: Disposition,
        sender: &mut Sender,
        shard: &mut ShardContext,
    ) -> usize {
        let before = self.unacked.len();
        if before > SETTLED_AT_ONCE {
            // A bound on the tags is one on their count too, and costs nothing for each.
            let (first, _) = self.unacked.front().expect("they have been counted");
            last = last.min(first + SETTLED_AT_ONCE as u64 - 1);
        }
        while let Some((_, &Unacked { consumer, mut number, .. })) =
            self.unacked.front().filter(|(tag, _)| *tag <= last)
        {
            let (mut count, mut times, global) = (0, 0u64, self.global.as_deref());
            self.unacked.drop_while(|tag, unacked| {
                let is_covered = tag <= last && unacked.consumer == consumer;
                if is_covered {
                    (count, number) = (count + 1, unacked.number);
                    times = times.wrapping_add(unacked.delivered_at.0);
                    release_slot(global, unacked);
                }
                is_covered
            });
            // The time of a reactor that the connection has just moved to may be a little earlier.
            let held = shard.now.0.wrapping_mul(count as u64).wrapping_sub(times).cast_signed();
            let held_nanos = held.max(0).cast_unsigned();
            self.settle(
                consumer,
                Settlement::UpTo(number, disposition),
                count,
                held_nanos,
                sender,
                &mut shard.outboxes,
            );
        }
        let count = before - self.unacked.len();
        shard.budget.spend(count.div_ceil(4));
        count
    }

    #[inline]
    pub fn has_unacked_up_to(&self, last: u64) -> bool {
        self.unacked.front().is_some_and(|(tag, _)| tag <= last)
    }

    /// Closes a consumer of a channel that is closing, which requeues what it has not settled.
    pub fn close_with_channel(&mut self, key: ConsumerKey, sender: &mut Sender, outboxes: &mut Outboxes) {
        // There are never more tags than consumers, so this frees them all, and no search is needed.
        self.by_tag.pop_first();
        self.close(key, sender, outboxes);
    }

    /// Tells the reactors that know the global prefetch to forget it.
    pub fn end_global_prefetch(&self, sender: &Sender, outboxes: &mut Outboxes) {
        for reactor in self.global.iter().flat_map(|global| global.shared_with.iter()) {
            outboxes.send(reactor, Command::GlobalPrefetch(sender.channel, None));
        }
    }

    /// As in the protocol, zero is no limit.
    #[inline]
    pub fn global_limit(&self) -> u32 {
        self.global.as_ref().map_or(0, |global| global.slots.limit())
    }

    /// Sets the prefetch of later consumers, and also of the present ones if it `is_live`. As on RabbitMQ, that lifts a
    /// global limit. [`Consumers::continue_prefetch_change`] must follow.
    pub fn set_prefetch(&mut self, count: u16, is_live: bool) {
        self.prefetch = count;
        self.set_global_limit(0);
        if is_live {
            let consumers = 0..self.all.index_limit();
            self.prefetch_change =
                Some(Box::new(PrefetchChange { consumers, own_prefetch: Some(count), deliveries: 0..0 }));
        }
    }

    /// [`Consumers::continue_prefetch_change`] must follow. The limit holds only once that has finished.
    pub fn set_global_limit(&mut self, limit: u16) {
        if limit != 0 && self.global_limit() == 0 {
            // All hear of it each time, since a proxy turns it off for a consumer when it finds the limit lifted.
            let consumers = 0..self.all.index_limit();
            // Later deliveries take their slots as they come.
            let deliveries = 0..self.last_delivery_tag + 1;
            self.prefetch_change = Some(Box::new(PrefetchChange { consumers, own_prefetch: None, deliveries }));
            self.global.get_or_insert_default();
        }
        self.global.iter().for_each(|global| global.slots.set_limit(limit.into()));
    }

    /// Does a slice of what a new prefetch takes. Returns whether that was the last.
    pub fn continue_prefetch_change(&mut self, sender: &mut Sender, shard: &mut ShardContext) -> bool {
        if let Some(mut change) = self.prefetch_change.take() {
            let slice = shard.budget.begin_slice();
            while shard.budget.is_within(slice) {
                // The deliveries come first, so that a queue does not hear of a limit that still seems to have room.
                if !change.deliveries.is_empty() {
                    change.deliveries.start = self.take_slots(change.deliveries.clone());
                } else if let Some(index) = change.consumers.next() {
                    self.announce_prefetch(index, change.own_prefetch, sender, &mut shard.outboxes);
                } else {
                    break;
                }
                shard.budget.spend(2);
            }
            self.prefetch_change = Some(change).filter(|it| !it.deliveries.is_empty() || !it.consumers.is_empty());
        }
        if self.prefetch_change.is_none() {
            self.wake_next(sender, &mut shard.outboxes);
        }
        self.prefetch_change.is_none()
    }

    /// Counts the first few of these deliveries against the global limit. Returns the tag to go on from.
    fn take_slots(&mut self, tags: Range<u64>) -> u64 {
        let global = self.global.as_ref().expect("a limit has been set");
        for (count, (tag, unacked)) in self.unacked.range_mut(tags.start, tags.end - 1).enumerate() {
            if count == SLOTS_TAKEN_AT_ONCE {
                return tag;
            }
            if unacked.prefetch_use == PrefetchUse::NoSlot {
                unacked.prefetch_use = PrefetchUse::HasSlot;
                global.slots.force_slot();
            }
        }
        tags.end
    }

    /// Tells the queue of the consumer at an index, if there is one, of a [`PrefetchChange`].
    fn announce_prefetch(&mut self, index: usize, own: Option<u16>, sender: &mut Sender, outboxes: &mut Outboxes) {
        let Some(key) = self.all.at(index).map(|(key, _)| key) else { return };
        let consumer = self.all.get_mut(key).expect("it has just been found");
        if let Some(count) = own {
            if let Some(subscription) = &mut consumer.subscription {
                subscription.prefetch = count;
                consumer.send(|key| QueueCommand::SetPrefetch(key, count), sender, outboxes);
            }
        } else if let (queue, Some(key)) = (consumer.queue, consumer.queue_key) {
            self.share_global_prefetch(queue.reactor, sender, outboxes);
            sender.send_to_queue(queue, QueueCommand::UseGlobalPrefetch(key), outboxes);
        }
    }

    /// Lets a reactor's queues use the global prefetch. Returns whether the channel has one.
    pub fn share_global_prefetch(&mut self, reactor: u16, sender: &Sender, outboxes: &mut Outboxes) -> bool {
        let Some(global) = &mut self.global else { return false };
        if !global.shared_with.contains(reactor) {
            global.shared_with.insert(reactor);
            outboxes.send(reactor, Command::GlobalPrefetch(sender.channel, Some(global.slots.clone())));
        }
        true
    }

    /// How a delivery that has just come stands with the global prefetch.
    #[inline]
    pub fn prefetch_use(&self, has_slot: bool) -> PrefetchUse {
        match &self.global {
            Some(_) if has_slot => PrefetchUse::HasSlot,
            // It set out before its queue knew of the limit.
            Some(global) if global.slots.limit() != 0 => {
                global.slots.force_slot();
                PrefetchUse::HasSlot
            }
            _ => PrefetchUse::NoSlot,
        }
    }

    #[inline]
    pub fn release_slot(&self, unacked: &Unacked) {
        release_slot(self.global.as_deref(), unacked);
    }

    pub fn on_waiting(&mut self, key: ConsumerKey, sender: &mut Sender, outboxes: &mut Outboxes) {
        self.global.as_mut().expect("a queue has used it").waiting.push_back(key);
        self.wake_next(sender, outboxes);
    }

    pub fn on_woken(&mut self, sender: &mut Sender, outboxes: &mut Outboxes) {
        self.global.as_mut().expect("it has woken a consumer").is_waking = false;
        self.wake_next(sender, outboxes);
    }

    /// Wakes the consumer that has waited longest, if there is room. They are woken one at a time: all at once, the
    /// one whose queue is nearest would take every slot.
    #[inline]
    pub fn wake_next(&mut self, sender: &mut Sender, outboxes: &mut Outboxes) {
        let Some(global) = &mut self.global else { return };
        while !global.waiting.is_empty() && !global.is_waking && global.slots.has_room() {
            if let Some(consumer) = global.waiting.pop_front().and_then(|key| self.all.get(key)) {
                global.is_waking = true;
                consumer.send(QueueCommand::Wake, sender, outboxes);
                outboxes.send(consumer.queue.reactor, Command::Fence(Fence::Wake(sender.channel)));
            }
        }
    }
}
