//! A queue's consumers, and whose turn it is.
//!
//! A consumer owns the messages that it has not settled, until it settles them or closes. So it outlives its
//! *subscription*, which is the part that gets deliveries and that a cancel ends. The messages that a channel takes
//! with `basic.get` belong to a consumer that never had a subscription.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use crate::collections::{ChunkedSeqMap, SlotMap};
use crate::ids::QueueConsumerKey;
use crate::message::Entry;
use crate::queue::command::{CREDIT, ConsumerEvent, ConsumerOptions, Recipient};
use crate::queue::effects::{PrefetchSlot, QueueEffects};
use crate::queue::paging;
use crate::time::Time;

/// How many consumers and deliveries one step of evicting looks at.
const EVICT_STEP: usize = if cfg!(test) { 4 } else { 256 };
/// How many consumers are looked at to tell whether one waits for a message.
const WAITING_SEARCH_MAX: usize = 256;

/// Lower sorts first, and is preferred: the highest priority, and then the earliest to subscribe.
type Rank = (Reverse<i64>, u64);

#[derive(Debug)]
pub struct Unacked {
    pub entry: Entry,
    pub delivered_at: Time,
}

#[derive(Debug)]
pub struct Subscription {
    pub recipient: Recipient,
    pub options: ConsumerOptions,
    /// It may go below zero, since a message of any size is sent while some credit is left.
    pub credit: isize,
    pub waits_for_global_prefetch: bool,
    /// It is in the rotation of its priority, or needs none because it is a candidate for single active consumer.
    is_in_rotation: bool,
    rank: Rank,
}

#[derive(Debug)]
pub struct Consumer {
    pub subscription: Option<Subscription>,
    /// Who hears that it has timed out.
    pub recipient: Option<Recipient>,
    pub timeout: Option<Duration>,
    /// By the numbers of their deliveries.
    pub unacked: ChunkedSeqMap<Unacked>,
    pub deliveries: u64,
    /// The messages of the deliveries up to this number have been evicted.
    evicted_up_to: u64,
    pub is_closing: bool,
}

/// The consumer that takes the next message.
#[derive(Clone, Copy)]
pub struct Chosen {
    pub key: QueueConsumerKey,
    pub has_prefetch_slot: bool,
    /// It would be chosen again for each further message, for as long as it can take one.
    pub is_alone: bool,
}

impl Consumer {
    /// Takes back the deliveries after this number, and has the next one follow it.
    pub fn go_back_to(&mut self, last: u64) -> Vec<Entry> {
        (self.deliveries, self.evicted_up_to) = (last, self.evicted_up_to.min(last));
        let later: Vec<_> = self.unacked.iter_from(last.saturating_add(1)).map(|(number, _)| number).collect();
        later.into_iter().rev().filter_map(|number| self.unacked.remove(number)).map(|it| it.entry).collect()
    }

    pub fn can_take(&self) -> bool {
        self.subscription.as_ref().is_some_and(|it| {
            let ConsumerOptions { no_ack, prefetch, .. } = it.options;
            it.credit > 0
                && !it.waits_for_global_prefetch
                && (no_ack || prefetch == 0 || self.unacked.len() < prefetch.into())
        })
    }

    /// Chooses this consumer, if it can take a message now.
    #[inline(always)]
    fn choose(&mut self, key: QueueConsumerKey, is_alone: bool, effects: &mut impl QueueEffects) -> Option<Chosen> {
        let subscription = self.subscription.as_mut().filter(|it| it.credit > 0)?;
        let ConsumerOptions { no_ack, prefetch, uses_global_prefetch, .. } = subscription.options;
        if !no_ack && prefetch != 0 && self.unacked.len() >= prefetch.into() {
            return None;
        }
        if !uses_global_prefetch {
            return Some(Chosen { key, has_prefetch_slot: false, is_alone });
        }
        subscription.take_prefetch_slot(effects).map(|slot| Chosen {
            key,
            has_prefetch_slot: slot == PrefetchSlot::Taken,
            is_alone: false,
        })
    }
}

impl Subscription {
    #[inline(never)]
    fn take_prefetch_slot(&mut self, effects: &mut impl QueueEffects) -> Option<PrefetchSlot> {
        // Room that appears goes to the channel's waiting consumers in turn, so this one must not take it unasked.
        if self.waits_for_global_prefetch {
            return None;
        }
        let slot = effects.take_prefetch_slot(self.recipient.channel, self.options.no_ack);
        if slot != PrefetchSlot::Full {
            return Some(slot);
        }
        self.waits_for_global_prefetch = true;
        effects.notify(self.recipient, ConsumerEvent::WaitsForGlobalPrefetch);
        None
    }
}

#[derive(Debug, Default)]
pub struct Consumers {
    pub all: SlotMap<QueueConsumerKey, Consumer>,
    subscribed: u32,
    exclusive: Option<QueueConsumerKey>,
    /// The single active or the exclusive consumer, while it is detached. Nobody else gets a message meanwhile.
    pub reserved: Option<QueueConsumerKey>,
    /// For each priority, highest first, the consumers that may be able to take a message, in the order of their turns.
    /// One that cannot drops out, so that a thousand busy consumers do not slow the search for the one that is free.
    rotations: Vec<(Reverse<i64>, VecDeque<QueueConsumerKey>)>,
    /// Cancelled consumers stay in their rotations for a while. This many have been cancelled since the last sweep.
    cancelled: u32,
    /// With a single active consumer, all the subscribed ones, best first.
    candidates: BTreeSet<(Rank, QueueConsumerKey)>,
    /// The candidate that got the last message.
    active: Option<QueueConsumerKey>,
    subscriptions_made: u64,
    /// The index of the consumer with which evicting goes on.
    next_to_evict: usize,
}

impl Consumers {
    /// How many have a subscription. This is the count that clients see.
    #[inline]
    pub fn subscribed(&self) -> u32 {
        self.subscribed
    }

    pub fn has_exclusive(&self) -> bool {
        self.exclusive.is_some()
    }

    /// The consumer that alone may be given messages, or is still working on some as that.
    #[inline]
    pub fn active_key(&self) -> Option<QueueConsumerKey> {
        self.reserved.or(self.exclusive).or_else(|| {
            let &(_, best) = self.candidates.first()?;
            if self.is_outranked_one_busy(best) { self.active } else { Some(best) }
        })
    }

    /// Adds a consumer without a subscription.
    pub fn add(&mut self, recipient: Option<Recipient>) -> QueueConsumerKey {
        let unacked = ChunkedSeqMap::default();
        self.all.insert(Consumer {
            subscription: None,
            recipient,
            timeout: None,
            unacked,
            deliveries: 0,
            evicted_up_to: 0,
            is_closing: false,
        })
    }

    /// Gives a subscription to a consumer that has a recipient. One that `was_active` before it was detached goes ahead
    /// of the others of its priority.
    pub fn subscribe(
        &mut self,
        key: QueueConsumerKey,
        options: ConsumerOptions,
        single_active: bool,
        was_active: bool,
    ) {
        self.subscribed += 1;
        self.subscriptions_made += 1;
        self.exclusive = options.exclusive.then_some(key);
        if was_active {
            self.active = Some(key);
        }
        let rank = (Reverse(options.priority), if was_active { 0 } else { self.subscriptions_made });
        let consumer = self.all.get_mut(key).expect("the caller has found it");
        let recipient = consumer.recipient.expect("the caller has given it one");
        consumer.timeout = options.timeout;
        consumer.subscription = Some(Subscription {
            recipient,
            credit: (CREDIT - options.withheld_credit) as isize,
            options,
            waits_for_global_prefetch: false,
            is_in_rotation: single_active,
            rank,
        });
        if single_active {
            self.candidates.insert((rank, key));
        }
        self.reconsider(key);
    }

    /// Ends a consumer's subscription. Returns whether it had one.
    pub fn cancel(&mut self, key: QueueConsumerKey) -> bool {
        let Some(subscription) = self.all.get_mut(key).and_then(|consumer| consumer.subscription.take()) else {
            return false;
        };
        self.candidates.remove(&(subscription.rank, key));
        self.subscribed -= 1;
        self.exclusive = None;
        self.cancelled += 1;
        // A sweep for each cancel would make cancelling them all take quadratic time.
        if self.cancelled > self.subscribed {
            self.cancelled = 0;
            self.rotations.retain_mut(|(_, rotation)| {
                rotation.retain(|key| self.all.get(*key).is_some_and(|consumer| consumer.subscription.is_some()));
                !rotation.is_empty()
            });
        }
        true
    }

    /// Changes a subscription in a way that may let it take messages again. It may have been cancelled meanwhile.
    #[inline]
    pub fn update(&mut self, key: QueueConsumerKey, change: impl FnOnce(&mut Subscription)) {
        let Some(subscription) = self.all.get_mut(key).and_then(|consumer| consumer.subscription.as_mut()) else {
            return;
        };
        change(subscription);
        if !subscription.is_in_rotation {
            subscription.is_in_rotation = true;
            let priority = subscription.rank.0;
            match self.rotations.binary_search_by_key(&priority, |(priority, _)| *priority) {
                Ok(position) => self.rotations[position].1.push_back(key),
                Err(position) => {
                    // Nearly every queue has consumers of only one priority.
                    self.rotations.reserve_exact(1);
                    self.rotations.insert(position, (priority, [key].into()));
                }
            }
        }
    }

    /// Puts a consumer back in its rotation, after something that may let it take messages again.
    #[inline]
    pub fn reconsider(&mut self, key: QueueConsumerKey) {
        self.update(key, |_| {});
    }

    /// Each subscription, and whether it gets messages, rather than standing by for the single active consumer.
    pub fn subscriptions(&self) -> impl Iterator<Item = (Recipient, bool)> {
        let is_active = |key| self.candidates.first().is_none_or(|(_, best)| *best == key);
        self.all.iter().filter_map(move |(key, it)| Some((it.subscription.as_ref()?.recipient, is_active(key))))
    }

    /// Whether some consumer could take a message now, as far as the queue can tell by itself.
    pub fn has_taker(&mut self) -> bool {
        if let Some((_, best)) = self.candidates.first() {
            return self.reserved.is_none()
                && !self.is_outranked_one_busy(*best)
                && self.all.get(*best).is_some_and(Consumer::can_take);
        }
        for (_, rotation) in &mut self.rotations {
            while let Some(&key) = rotation.front() {
                if let Some(consumer) = self.all.get_mut(key) {
                    if consumer.can_take() {
                        return true;
                    }
                    consumer.subscription.iter_mut().for_each(|subscription| subscription.is_in_rotation = false);
                }
                rotation.pop_front();
            }
        }
        false
    }

    /// Whether a consumer has room for a message. One with a negative priority does not count, as another broker's
    /// federation link has. Otherwise two queues that draw on each other would pass messages back and forth.
    ///
    /// Among very many busy consumers it takes one to have room. The next message drops the busy ones from their rotations,
    /// so that error is made only once, whereas the opposite one could last for ever.
    pub fn has_waiting_client(&self) -> bool {
        let can_take = |key: &QueueConsumerKey| self.all.get(*key).is_some_and(Consumer::can_take);
        match self.candidates.first() {
            Some(((Reverse(priority), _), best)) => *priority >= 0 && can_take(best),
            None => {
                let clients = self.rotations.iter().take_while(|(priority, _)| priority.0 >= 0).flat_map(|(_, it)| it);
                clients.enumerate().any(|(looked_at, key)| looked_at == WAITING_SEARCH_MAX || can_take(key))
            }
        }
    }

    /// Evicts some unacked messages, going round the consumers. Returns how much it looked at, and the bytes freed.
    pub fn evict_unacked(&mut self, effects: &mut impl QueueEffects) -> (usize, usize) {
        let (mut looked_at, mut bytes) = (0, 0);
        for _ in 0..self.all.index_limit().min(EVICT_STEP) {
            self.next_to_evict %= self.all.index_limit();
            let key = self.all.at(self.next_to_evict).map(|(key, _)| key);
            if let Some(consumer) = key.and_then(|key| self.all.get_mut(key)) {
                for (number, unacked) in consumer.unacked.range_mut(consumer.evicted_up_to + 1, u64::MAX) {
                    bytes += paging::evict(&mut unacked.entry, effects);
                    (consumer.evicted_up_to, looked_at) = (number, looked_at + 1);
                    if looked_at >= EVICT_STEP {
                        return (looked_at, bytes);
                    }
                }
            }
            (self.next_to_evict, looked_at) = (self.next_to_evict + 1, looked_at + 1);
        }
        (looked_at, bytes)
    }

    /// Chooses the consumer that takes the next message. The caller must then deliver one to it.
    #[inline(always)]
    pub fn choose(&mut self, effects: &mut impl QueueEffects) -> Option<Chosen> {
        if !self.candidates.is_empty() {
            return self.choose_single_active(effects);
        }
        for (_, rotation) in &mut self.rotations {
            while let Some(&key) = rotation.front() {
                if let Some(consumer) = self.all.get_mut(key) {
                    if let Some(chosen) = consumer.choose(key, rotation.len() == 1, effects) {
                        if rotation.len() > 1 {
                            rotation.rotate_left(1);
                        }
                        return Some(chosen);
                    }
                    consumer.subscription.iter_mut().for_each(|subscription| subscription.is_in_rotation = false);
                }
                rotation.pop_front();
            }
        }
        None
    }

    #[inline(never)]
    fn choose_single_active(&mut self, effects: &mut impl QueueEffects) -> Option<Chosen> {
        let &(_, best) = self.candidates.first()?;
        if self.reserved.is_some() || self.is_outranked_one_busy(best) {
            return None;
        }
        self.active = Some(best);
        self.all.get_mut(best).expect("a candidate is subscribed").choose(best, true, effects)
    }

    /// A consumer that was outranked finishes its messages before the next one starts, or two would work at once.
    fn is_outranked_one_busy(&self, best: QueueConsumerKey) -> bool {
        let outranked = self.active.filter(|active| *active != best).and_then(|active| self.all.get(active));
        outranked.is_some_and(|consumer| consumer.subscription.is_some() && !consumer.unacked.is_empty())
    }
}
