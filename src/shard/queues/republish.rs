//! Publishes the messages that leave one queue for others: dead letters, and delayed messages that are due.
//!
//! The two queues may be on different reactors, and nothing orders two reactors' logs. So a stored message is removed
//! from its old queue's log only once it is safe in its new queues. A crash in between repeats it, and cannot lose it.
//!
//! In a cluster a target may be unavailable. The message then waits in its old queue and is tried again, whatever that
//! queue's strategy. So does one that has no target while the node has no lease, since it may have one by now.

use std::collections::VecDeque;
use std::mem;

use super::allowance::{Allowance, Charge, Destination};
use super::info::QueueInfo;
use super::recorder::Leadership;
use super::wait_list::WaitList;
use crate::catalog::{Routed, Routing, RoutingInput};
use crate::client::COLD_TARGET_COST;
use crate::collections::SlotMap;
use crate::context::ShardContext;
use crate::context::drops::DropCause;
use crate::context::meters::Stat;
use crate::context::tracer::Action;
use crate::ids::{ExchangeKey, QueueAddress, QueueKey, RepublishKey};
use crate::message::{Death, DeathReason, Entry, IdCheck, Message, PublishOptions, extra_keys, queues_died_in};
use crate::queue::{Cause, DeadLetter, EnqueueResult, Lease, Origin, RepublishStatus};
use crate::shard::journal::Journal;
use crate::store::Op;

/// Full queues that all dead-letter to each other multiply one message without a practical end. With this many
/// publishes waiting, a message that has died [`STORM_DEATHS`] times in a row is dropped rather than multiplied again.
const STORM_PUBLISHES: usize = 10_000;
const STORM_DEATHS: usize = 3;
/// What a dead letter takes for each of its targets, in commands and results.
const TARGET_BYTES: usize = 128;

/// The queue that a dead letter has left.
#[derive(Clone, Copy)]
pub struct Source {
    pub key: QueueKey,
    /// If the queue is replicated. Another leader may have used the entry's number for another message.
    pub leadership: Option<Leadership>,
}

/// A dead letter that is being routed.
struct Departure {
    source: Source,
    letter: DeadLetter,
    /// What is to be published. There is none without a dead-letter exchange, or if the entry came without its message.
    message: Option<Message>,
    /// Its queue dead-letters at least once.
    must_arrive: bool,
    /// How many more wait in its queue.
    behind: u64,
    /// The reactor's limit on what is under way.
    bytes_max: usize,
}

/// A routing that takes more than one slice, as with thousands of `CC` keys.
struct SlowRouting {
    departure: Departure,
    routing: Box<Routing>,
    targets: Vec<QueueAddress>,
    extra_keys: Vec<u8>,
}

/// How a dead letter has fared, for its queue.
pub struct Outcome {
    pub source: Source,
    /// The entry that a replicated queue is now to remove.
    pub removed: Option<u64>,
    pub status: RepublishStatus,
    pub is_retry: bool,
    /// What the queue counts it as, if it has not yet.
    pub stat: Option<Stat>,
}

/// A dead letter whose copies have not all been sent to its targets.
struct Unsent {
    key: RepublishKey,
    message: Message,
    options: PublishOptions,
    /// How many of the republisher's `unsent_targets` are its.
    targets: usize,
}

/// A dead letter that has been sent to its targets, and waits for their results.
struct Republish {
    source: Source,
    letter: DeadLetter,
    /// Its queue dead-letters at least once.
    must_arrive: bool,
    charge: Charge,
    missing_results: usize,
    /// What some target has said.
    was_gone: bool,
    was_full: bool,
    was_not_stored: bool,
    was_unavailable: bool,
}

#[derive(Default)]
pub struct Republisher {
    under_way: SlotMap<RepublishKey, Republish>,
    pub allowance: Allowance,
    /// How many dead letters have been sent.
    pub sent: u64,
    /// No other dead letter leaves meanwhile, or it could overtake this one.
    slow: Option<Box<SlowRouting>>,
    /// One of these can cause many more, so they wait here, where they hold up no client's frames.
    unsent: VecDeque<Unsent>,
    unsent_targets: VecDeque<QueueAddress>,
    /// The queues that wait for room in the allowance. The targets may be on a slower reactor, and a whole backlog
    /// would otherwise pile up in between.
    pub waiting: WaitList,
    /// The queues and the extra keys of the message being routed, kept for their memory.
    targets: Vec<QueueAddress>,
    extra_keys: Vec<u8>,
}

impl Republisher {
    pub fn is_idle(&self) -> bool {
        self.under_way.is_empty() && self.slow.is_none()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty() || self.slow.is_some()
    }

    #[inline]
    pub fn has_room(&self, bytes_max: usize) -> bool {
        self.allowance.has_room(bytes_max) && self.slow.is_none()
    }

    pub fn send_next(&mut self, shard: &mut ShardContext) -> bool {
        let Some(Unsent { key, message, options, targets }) = self.unsent.front_mut() else { return false };
        let target = self.unsent_targets.pop_front().expect("they have been counted");
        let origin = Origin::Republish { reactor: shard.reactor(), key: *key, target: target.key };
        shard.budget.spend(if *targets > 64 { COLD_TARGET_COST } else { 1 });
        shard.outboxes.publish(target, message.clone().into(), *options, origin);
        *targets -= 1;
        self.unsent.pop_front_if(|unsent| unsent.targets == 0);
        true
    }

    pub fn republish(
        &mut self,
        letter: DeadLetter,
        behind: u64,
        bytes_max: usize,
        source: &mut QueueInfo,
        journal: &mut Journal,
        shard: &mut ShardContext,
    ) -> RepublishStatus {
        let (message, exchange) = Self::rewrite(&letter, source, shard).unzip();
        let must_arrive = source.dead_letter_target.as_ref().is_some_and(|target| target.at_least_once);
        if let (Cause::Died(reason), false) = (letter.cause, letter.is_retry) {
            let strategy = usize::from(source.dead_letter_target.is_some()) + usize::from(must_arrive);
            shard.meters.deaths[reason as usize][strategy] += 1;
        }
        let from = Source { key: source.key, leadership: source.leadership() };
        let departure = Departure { source: from, letter, message, must_arrive, behind, bytes_max };
        self.targets.clear();
        if let Some((message, exchange)) = departure.message.as_ref().zip(exchange.flatten()) {
            extra_keys::of_queued(message.envelope(), &mut self.extra_keys);
            let (input, targets) = (routing_input(message, &self.extra_keys), &mut self.targets);
            // Only a stop or a deletion sends one while another is slow.
            let routed = shard.budget.run_slice(|work, end| {
                shard.catalog.start_routing(
                    exchange,
                    input,
                    targets,
                    work,
                    if self.slow.is_some() { usize::MAX } else { end },
                )
            });
            if let Routed::Unfinished(routing) = routed {
                let (targets, extra_keys) = (mem::take(targets), mem::take(&mut self.extra_keys));
                self.slow = Some(Box::new(SlowRouting { departure, routing, targets, extra_keys }));
                return RepublishStatus::UnderWay;
            }
        }
        let Outcome { status, stat, .. } = self.depart(departure, journal, shard);
        stat.into_iter().for_each(|stat| source.stats.add(stat, 1));
        status
    }

    /// Does a slice of the slow routing, if there is one. Returns its outcome when it has finished.
    pub fn continue_routing(&mut self, journal: &mut Journal, shard: &mut ShardContext) -> Option<Outcome> {
        let SlowRouting { departure, routing, mut targets, extra_keys } = *self.slow.take()?;
        let input = routing_input(departure.message.as_ref().expect("only a message is routed"), &extra_keys);
        let routed =
            shard.budget.run_slice(|work, end| shard.catalog.resume_routing(routing, input, &mut targets, work, end));
        if let Routed::Unfinished(routing) = routed {
            self.slow = Some(Box::new(SlowRouting { departure, routing, targets, extra_keys }));
            return None;
        }
        targets.retain(|target| shard.catalog.queues.get(target.key).is_some());
        self.targets = targets;
        Some(self.depart(departure, journal, shard))
    }

    /// Sends a dead letter to `targets`, or decides what else becomes of it.
    fn depart(&mut self, departure: Departure, journal: &mut Journal, shard: &mut ShardContext) -> Outcome {
        let Departure { source, letter, message, must_arrive, behind, bytes_max } = departure;
        let is_unroutable = self.targets.is_empty();
        if let (Cause::Died(_), Some(message)) = (letter.cause, &message) {
            self.remove_cycles(message, behind, shard);
        }
        if !letter.reached.is_empty() {
            self.targets.retain(|target| letter.reached.binary_search(&target.key).is_err());
        }

        let has_source = || shard.catalog.queues.get(source.key).is_some();
        let must_wait = || must_arrive || (message.is_some() && shard.lease() == Lease::Lapsed);
        let must_retry = is_unroutable && letter.reached.is_empty() && must_wait() && has_source();
        let is_lost = self.targets.is_empty() && letter.reached.is_empty() && !must_retry;
        if shard.tracer.is_on() && (is_lost || !self.targets.is_empty()) {
            trace_departure(&letter, source.key, &self.targets, shard);
        }
        let (is_retry, mut removed) = (letter.is_retry, None);
        let status = if let Some(message) = message.filter(|_| !self.targets.is_empty()) {
            let destination = self.destination(shard);
            self.send(message, letter, source, must_arrive, destination, bytes_max);
            RepublishStatus::UnderWay
        } else if must_retry {
            RepublishStatus::MustRetry(letter)
        } else {
            if is_lost {
                let reason = if let Cause::Died(reason) = letter.cause { reason.name() } else { "unroutable" };
                note_loss(&letter, source.key, reason, shard);
            }
            removed = remove_from_source(&letter, source, journal, shard);
            RepublishStatus::Finished
        };
        let stat = (!is_retry).then_some(if is_lost { Stat::Discarded } else { Stat::DeadLettered });
        Outcome { source, removed, status, is_retry, stat }
    }

    /// Makes the message that is to be published, and finds its exchange if that exists.
    fn rewrite(
        letter: &DeadLetter,
        source: &QueueInfo,
        shard: &mut ShardContext,
    ) -> Option<(Message, Option<ExchangeKey>)> {
        let original = letter.entry.message.as_ref()?;
        shard.budget.spend(8 + original.body().len().min(16 << 10) / 512 + original.properties_len() / 8);
        match letter.cause {
            Cause::Due(exchange) => Some((shard.rewriter.after_delay(original), Some(exchange))),
            Cause::Died(reason) => {
                let (target, queue) = (source.dead_letter_target.as_ref()?, &source.definition);
                let death = Death {
                    queue: &queue.name,
                    reason,
                    time: shard.wall_offset.apply(shard.now),
                    exchange: &target.exchange,
                    routing_key: target.routing_key.as_deref(),
                };
                let exchange =
                    shard.catalog.vhost_named(&queue.vhost).and_then(|it| it.exchanges.get(&target.exchange));
                Some((shard.rewriter.dead_letter(original, death), exchange.copied()))
            }
        }
    }

    /// Takes out the targets in which the message has died before with no client's doing, since it would go round for ever.
    fn remove_cycles(&mut self, message: &Message, behind: u64, shard: &ShardContext) {
        let died_in = queues_died_in(message.envelope());
        self.targets.retain(|target| {
            let name = &shard.catalog.queues.get(target.key).expect("it has just been routed to").definition.name;
            !died_in.clone().any(|queue| *queue == **name)
        });
        if self.targets.len() > 1
            && self.unsent_targets.len() + behind as usize > STORM_PUBLISHES
            && died_in.count() >= STORM_DEATHS
        {
            self.targets.clear();
        }
    }

    fn destination(&self, shard: &ShardContext) -> Destination {
        let mut destination = Destination::default();
        if shard.cluster.is_some() {
            for target in &self.targets {
                let queue = &shard.catalog.queues.get(target.key).expect("it has just been routed to").definition;
                match queue.home() {
                    _ if queue.replication().is_some() => destination.add_replicated(queue.id()),
                    Some(home) if !queue.is_at_home() => destination.add_home(home),
                    _ => {}
                }
            }
        }
        destination
    }

    fn send(
        &mut self,
        message: Message,
        letter: DeadLetter,
        source: Source,
        must_arrive: bool,
        destination: Destination,
        bytes_max: usize,
    ) {
        // The properties passed this check when they were first published.
        let mut options = PublishOptions::of_queued(message.envelope());
        // A quorum queue stores a transient message too, and so must the next queue.
        options.persistent |= letter.entry.durable;
        // A delayed message is its publisher's, and reaches its queues for the first time, unless it is a dead letter.
        if matches!(letter.cause, Cause::Due(_)) && message.envelope().read_annotations().deaths == 0 {
            options.id_check = IdCheck::Lenient;
        }
        let memory_bytes = letter.memory_bytes() + message.memory_bytes() + self.targets.len() * TARGET_BYTES;
        let charge = self.allowance.charge(source.key, destination, memory_bytes, bytes_max);
        self.sent += 1;
        let key = self.under_way.insert(Republish {
            source,
            letter,
            must_arrive,
            charge,
            missing_results: self.targets.len(),
            was_gone: false,
            was_full: false,
            was_not_stored: false,
            was_unavailable: false,
        });
        self.unsent_targets.extend(&self.targets);
        self.unsent.push_back(Unsent { key, message, options, targets: self.targets.len() });
    }

    /// Takes one target's result. Returns an outcome if the source queue must hear of it.
    pub fn on_result(
        &mut self,
        key: RepublishKey,
        target: QueueKey,
        result: EnqueueResult,
        journal: &mut Journal,
        shard: &mut ShardContext,
    ) -> Option<Outcome> {
        let republish = self.under_way.get_mut(key).expect("it waits for each target's result");
        if !republish.add_result(target, result, shard.cluster.is_some()) {
            return None;
        }
        let mut republish = self.under_way.remove(key)?;
        self.allowance.refund(republish.charge);
        let (source, is_retry) = (republish.source, republish.letter.is_retry);
        if republish.must_retry() {
            republish.letter.reached.sort_unstable();
            return Some(Outcome {
                source,
                removed: None,
                status: RepublishStatus::MustRetry(republish.letter),
                is_retry,
                stat: None,
            });
        }
        if republish.was_full {
            note_loss(&republish.letter, source.key, "refused", shard);
        }
        let removed = remove_from_source(&republish.letter, source, journal, shard);
        let outcome = Outcome { source, removed, status: RepublishStatus::Finished, is_retry, stat: None };
        (is_retry || removed.is_some()).then_some(outcome)
    }

    /// The entries of a queue's dead letters that are on their way.
    pub fn entries_of(&self, queue: QueueKey) -> impl Iterator<Item = Entry> {
        let routed = self.slow.iter().map(|slow| (slow.departure.source, &slow.departure.letter));
        // An empty map keeps the room of its busiest time, which is not worth walking.
        let sent = (!self.is_idle())
            .then(|| self.under_way.iter())
            .into_iter()
            .flatten()
            .map(|(_, it)| (it.source, &it.letter));
        routed.chain(sent).filter(move |(source, _)| source.key == queue).map(|(_, letter)| letter.to_entry())
    }
}

impl Republish {
    /// Returns whether this was the last result.
    fn add_result(&mut self, target: QueueKey, result: EnqueueResult, is_in_cluster: bool) -> bool {
        self.missing_results -= 1;
        self.was_gone |= result == EnqueueResult::NoTarget;
        self.was_full |= result == EnqueueResult::QueueFull;
        self.was_not_stored |= result == EnqueueResult::StoreFailed;
        self.was_unavailable |= result == EnqueueResult::Unavailable;
        // The list takes an allocation, so it is kept only while there may be a retry.
        let may_retry = self.must_retry()
            || (self.missing_results > 0 && (self.letter.entry.durable || self.must_arrive || is_in_cluster));
        if result == EnqueueResult::Accepted && may_retry {
            self.letter.reached.push(target);
        }
        self.missing_results == 0
    }

    /// A confirmed message is never lost to a fault of the disk, whatever its queue's strategy.
    fn must_retry(&self) -> bool {
        let has_failed = self.was_gone || self.was_full || self.was_not_stored;
        self.was_unavailable || (self.was_not_stored && self.letter.entry.durable) || (has_failed && self.must_arrive)
    }
}

fn routing_input<'a>(message: &'a Message, extra_keys: &'a [u8]) -> RoutingInput<'a> {
    let envelope = message.envelope();
    RoutingInput { key: envelope.routing_key, extra_keys, properties: envelope.properties }
}

/// Takes the entry out of its old queue's log. If that queue has been deleted, its whole log has gone. A replicated
/// queue must do it by a decision, so for that the entry's number is returned.
fn remove_from_source(letter: &DeadLetter, source: Source, journal: &mut Journal, shard: &ShardContext) -> Option<u64> {
    let record = shard.catalog.queues.get(source.key).filter(|_| letter.entry.is_tracked)?;
    if source.leadership.is_none() {
        journal.log(Op::Remove { queue: record.definition.id(), seq: letter.entry.seq });
    }
    source.leadership.map(|_| letter.entry.seq)
}

/// Counts and lists a message that has gone nowhere, unless its queue has been deleted.
fn note_loss(letter: &DeadLetter, source: QueueKey, reason: &'static str, shard: &mut ShardContext) {
    let Some(record) = shard.catalog.queues.get(source) else { return };
    let envelope = letter.entry.message.as_ref().map(Message::envelope).unwrap_or_default();
    let queue = matches!(letter.cause, Cause::Died(_)).then(|| record.definition.name.clone());
    shard.meters.count(record.vhost, Stat::Discarded, 1);
    shard.note_drop(record.vhost, DropCause::in_queue(reason, queue), envelope, None);
}

/// Tells the traces that a message leaves its queue for `targets`, or for nowhere.
#[cold]
fn trace_departure(letter: &DeadLetter, source: QueueKey, targets: &[QueueAddress], shard: &mut ShardContext) {
    let Some(message) = &letter.entry.message else { return };
    let action = || match letter.cause {
        Cause::Due(_) => Action::Routed,
        Cause::Died(reason) if targets.is_empty() => Action::Dropped { reason: reason.name().into() },
        Cause::Died(reason) => Action::DeadLettered { reason: reason.name().into() },
    };
    if letter.cause == Cause::Died(DeathReason::Expired) && !letter.is_retry {
        shard.trace_in_queue(source, message, &[], || Action::Expired);
    }
    shard.trace_in_queue(source, message, targets, action);
}
