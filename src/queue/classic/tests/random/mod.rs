//! Random operations, with every feature mixed, against the model.

mod failover;
mod repair;

use std::task::Poll;

use super::model::{Consumer, Item, Model, State};
use super::{message, recipient, run_of_one};
use crate::catalog::{Overflow, QueueType, Retry, Settings};
use crate::message::{Entry, Expiration, IdCheck, PublishOptions};
use crate::queue::classic::deliver::Fetched;
use crate::queue::classic::ready::{Place, REREAD_INTERVAL};
use crate::queue::totals::MessageTotals;
use crate::queue::*;
use crate::seeded::rng::Rng;
use crate::seeded::seeds;
use crate::time::Time;

type Operation = fn(&mut Trial);

const OPERATIONS: &[(Operation, usize)] = &[
    (Trial::publish, 40),
    (Trial::settle, 20),
    (Trial::rest, 10),
    (Trial::pass_time, 10),
    (Trial::load, 10),
    (Trial::get, 6),
    (Trial::consume, 4),
    (Trial::give_credit, 8),
    (Trial::wake, 6),
    (Trial::set_prefetch, 1),
    (Trial::cancel, 1),
    (Trial::close, 3),
    (Trial::purge, 1),
    (Trial::reconfigure, 1),
    (Trial::change_disk, 2),
    (Trial::give_back, 10),
    (Trial::shrink, 1),
    (Trial::repair, 2),
    (Trial::fail_over, 5),
    (Trial::lose_links, 3),
];

struct Trial {
    queue: ClassicQueue,
    model: Model,
    rng: Rng,
    published: u64,
    /// The queue has said that it has no more work, though a page may be on its way.
    is_idle: bool,
}

/// Keeps what only a declaration can set.
fn random_settings(fixed: &Settings, rng: &mut Rng) -> Settings {
    // Only what waits for long is spilled.
    let scale = rng.pick(&[1, 40]);
    let (min, max) = (rng.millis(1..20) * scale, rng.millis(20..50) * scale);
    let (on_returned, on_failed) = rng.pick(&[(true, true), (true, false), (false, true)]);
    let retry = Retry { on_returned, on_failed, min, max, multiplier: rng.pick(&[None, Some(2.0)]) };
    Settings {
        message_ttl: rng.one_in(3).then(|| rng.millis(..200)),
        max_length: rng.one_in(4).then(|| rng.in_range(..30) as u64),
        max_bytes: rng.one_in(5).then(|| rng.in_range(..2000) as u64),
        overflow: rng.pick(&[Overflow::DropHead, Overflow::RejectPublish, Overflow::RejectPublishDlx]),
        consumer_timeout: rng.one_in(4).then(|| rng.millis(1..100)),
        delivery_limit: rng.one_in(3).then(|| rng.in_range(..3) as u32),
        retry: rng.one_in(3).then_some(retry),
        lazy: rng.one_in(4),
        ..fixed.clone()
    }
}

impl Trial {
    fn new(seed: u64, is_replicated: bool) -> Self {
        let mut rng = Rng::new(seed);
        let kind = rng.pick(&[QueueType::Classic, QueueType::Classic, QueueType::Quorum]);
        let fixed =
            Settings { kind, max_priority: rng.pick(&[0, 3]), single_active: rng.one_in(4), ..Settings::default() };
        let mut model = Model::default();
        (model.now, model.settings, model.global_prefetch) =
            (Time(1), random_settings(&fixed, &mut rng), rng.pick(&[0, 0, 1, 4]));
        model.read_ahead = rng.pick(&[0, 2000, 1 << 20]);
        model.is_replicated = is_replicated;
        let queue = failover::new_queue(&model);
        Self { queue, model, rng, published: 0, is_idle: true }
    }

    fn work(&mut self) {
        let mut budget = self.rng.pick(&[1, 1, 2, 5, 256]);
        self.is_idle = !self.queue.work(self.model.now, &mut budget, &mut self.model);
    }

    fn work_until(&mut self, is_done: fn(&Self) -> bool) {
        for _ in 0..10_000 {
            if is_done(self) {
                return;
            }
            self.work();
        }
        panic!("the queue never finishes");
    }

    fn consumer(&mut self) -> Option<usize> {
        self.rng.any((0..self.model.consumers.len()).filter(|index| !self.model.consumers[*index].is_closed))
    }

    fn publish(&mut self) {
        let Self { queue, model, rng, .. } = self;
        let (priority, persistent, immediate) = (rng.pick(&[0, 0, 2, 7]), rng.one_in(2), rng.one_in(20));
        let (size, life) = (rng.in_range(8..120), rng.one_in(3).then(|| rng.millis(..200) * rng.pick(&[1, 1, 10])));
        let expiration = life.map(|life| Expiration::from_millis(life.as_millis() as u64));
        let options = PublishOptions { priority, persistent, immediate, expiration, id_check: IdCheck::Strict };
        let is_quorum = model.settings.kind == QueueType::Quorum;
        let item = Item {
            state: State::Ready,
            size: size as u64,
            level: if is_quorum { u8::from(priority > 4) } else { priority.min(model.settings.max_priority) },
            enqueued: model.now,
            expires: life
                .into_iter()
                .chain(model.settings.message_ttl)
                .min()
                .map_or(Time::NEVER, |life| model.now + life),
            returns: 0,
            has_come_back: false,
            is_durable: persistent || is_quorum || model.is_replicated,
        };
        let expected = match model.settings.overflow != Overflow::DropHead && model.is_over_limit(&[item.size]) {
            true => (EnqueueResult::QueueFull, false),
            _ if immediate && (model.takers().is_empty() || !model.ready().is_empty()) => {
                (EnqueueResult::NoTarget, false)
            }
            _ => (EnqueueResult::Accepted, item.is_durable),
        };
        self.published += 1;
        model.items.insert(self.published, item);
        model.arriving = Some(self.published);
        queue.publish(&mut run_of_one(message(self.published, size), options), model.now, model);
        let result = model.result.take().expect("every publish has a result");
        model.arriving = None;
        // Requeues that are under way do not count yet.
        assert!(result == expected || !self.is_idle, "{result:?} should be {expected:?}");
        if result.0 != EnqueueResult::Accepted {
            let is_dead = result.0 == EnqueueResult::QueueFull && model.settings.overflow == Overflow::RejectPublishDlx;
            assert_eq!(model.items.remove(&self.published).is_none(), is_dead);
        }
    }

    fn send(&mut self, command: QueueCommand) {
        self.queue.handle(command, self.model.now, &mut self.model);
    }

    fn settle(&mut self) {
        let Some(index) = self.consumer() else { return };
        let held = self.model.unacked_by(index);
        let Some(&(last, ..)) = self.rng.any(&held) else { return };
        let disposition = self.rng.pick(&[
            Disposition::Ack,
            Disposition::Ack,
            Disposition::Discard,
            Disposition::Returned,
            Disposition::Failed,
        ]);
        let multiple = self.rng.one_in(3);
        for (_, seq, _) in held.into_iter().filter(|(number, ..)| *number == last || multiple && *number < last) {
            self.model.settle(seq, Some(disposition));
        }
        let last = DeliveryNumber::new(last).unwrap();
        let settlement =
            if multiple { Settlement::UpTo(last, disposition) } else { Settlement::One(last, disposition) };
        self.queue.settle(self.model.consumers[index].key, settlement, self.model.now, &mut self.model);
    }

    fn close(&mut self) {
        let Some(index) = self.consumer() else { return };
        let held = self.model.unacked_by(index);
        let seen = self.rng.any(&held).map_or(0, |(number, ..)| *number);
        held.into_iter()
            .for_each(|(number, seq, _)| self.model.settle(seq, (number <= seen).then_some(Disposition::Failed)));
        let consumer = &mut self.model.consumers[index];
        (consumer.options, consumer.is_closed) = (None, true);
        self.queue.settle(
            consumer.key,
            Settlement::Close { last_seen: DeliveryNumber::new(seen) },
            self.model.now,
            &mut self.model,
        );
    }

    fn consume(&mut self) {
        let rng = &mut self.rng;
        let options = ConsumerOptions {
            no_ack: rng.one_in(6),
            exclusive: rng.one_in(10),
            prefetch: rng.pick(&[0, 1, 1, 3]),
            priority: rng.pick(&[0, 0, 1, -1]),
            timeout: rng.one_in(5).then(|| rng.millis(1..100)),
            uses_global_prefetch: self.model.global_prefetch != 0,
            withheld_credit: 0,
            ..ConsumerOptions::default()
        };
        let others = || self.model.consumers.iter().filter_map(|consumer| consumer.options.as_ref());
        let is_barred = others().any(|other| other.exclusive || options.exclusive)
            || options.exclusive && self.model.settings.single_active;
        let key = self.queue.subscribe(recipient(self.model.consumers.len()), options.clone());
        assert_eq!(key.is_none(), is_barred);
        self.model.consumers.extend(key.map(|key| Consumer::new(key, Some(options))));
    }

    fn cancel(&mut self) {
        let Some(consumer) = self.consumer().map(|index| &mut self.model.consumers[index]) else { return };
        consumer.options = None;
        self.queue.cancel(consumer.key, self.model.now);
    }

    fn give_credit(&mut self) {
        let Some(consumer) = self.consumer().map(|index| &mut self.model.consumers[index]) else { return };
        let command = QueueCommand::Credit(consumer.key, (CREDIT as isize - consumer.credit) as usize);
        consumer.credit = CREDIT as isize;
        self.send(command);
    }

    fn wake(&mut self) {
        let Some(consumer) = self.consumer().map(|index| &mut self.model.consumers[index]) else { return };
        consumer.waits_for_global_prefetch = false;
        let command = QueueCommand::Wake(consumer.key);
        self.send(command);
    }

    fn set_prefetch(&mut self) {
        let Some(consumer) = self.consumer().map(|index| &mut self.model.consumers[index]) else { return };
        let prefetch = self.rng.pick(&[0, 1, 5]);
        consumer.options.iter_mut().for_each(|options| options.prefetch = prefetch);
        let command = QueueCommand::SetPrefetch(consumer.key, prefetch);
        self.send(command);
    }

    fn get(&mut self) {
        self.work_until(|trial| trial.is_idle);
        let index = self.model.consumers.len();
        let settler = self.rng.one_in(2).then(|| self.queue.consumers.add(Some(recipient(index))));
        self.model.consumers.extend(settler.map(|key| Consumer::new(key, None)));
        match self.queue.get(settler, PropertiesMax::default(), self.model.now, &mut self.model) {
            Poll::Ready(Fetched::Message(delivery, _)) => self.model.hand_over(settler.map(|_| index), &delivery),
            Poll::Ready(Fetched::TooLarge(_)) => panic!("the get has no limit on properties"),
            Poll::Ready(Fetched::Nothing) => assert!(self.model.ready().is_empty()),
            Poll::Pending => {
                assert!(!self.model.disk.answers.is_empty() || self.model.must_wait_to_read, "a get waits for nothing");
            }
        }
    }

    fn purge(&mut self) {
        self.work_until(|trial| trial.queue.is_consistent());
        let Poll::Ready(count) = self.queue.purge() else { return assert!(!self.model.disk.answers.is_empty()) };
        let purged = self.model.items.extract_if(.., |_, item| !matches!(item.state, State::Unacked { .. }));
        assert_eq!(purged.count() as u64, count);
    }

    fn reconfigure(&mut self) {
        self.work_until(|trial| trial.queue.is_consistent());
        self.model.settings = random_settings(&self.model.settings, &mut self.rng);
        self.queue.configure(self.model.settings.clone().into(), self.model.now);
    }

    fn pass_time(&mut self) {
        self.work_until(|trial| trial.queue.is_consistent());
        let later = self.model.now + if self.rng.one_in(30) { self.rng.millis(..2000) } else { self.rng.millis(..20) };
        let deadline = self.queue.next_deadline(self.model.now, true).max(self.model.now);
        self.model.now = if self.rng.one_in(2) { later.min(deadline) } else { later };
        self.load_due_retries();
    }

    /// To the model a retry is ready once it is due, so the queue gets to load its page before more happens.
    fn load_due_retries(&mut self) {
        self.model.must_wait_to_read &= !self.queue.delayed.waits_for_page(self.model.now);
        while self.queue.delayed.waits_for_page(self.model.now) {
            self.work();
            self.load();
        }
    }

    fn change_disk(&mut self) {
        (self.model.disk.is_full, self.model.must_wait_to_read) = (self.rng.one_in(2), self.rng.one_in(3));
        // The group store refuses no page.
        self.model.disk.is_full &= !self.model.is_replicated;
    }

    fn give_back(&mut self) {
        for _ in 0..self.rng.pick(&[1, 1, 3, 20]) {
            self.queue.give_back(self.rng.pick(&[0, 0, 5000]), self.model.now, &mut self.model);
        }
        self.load_due_retries();
    }

    fn shrink(&mut self) {
        self.queue.shrink();
    }

    fn load(&mut self) {
        if let Some(answer) = self.model.disk.answers.pop_front() {
            self.queue.on_disk_answer(answer, self.model.now, &mut self.model);
        }
    }

    /// Lets the queue finish, and checks that it has left nothing undone.
    fn rest(&mut self) {
        (self.model.disk.is_full, self.model.must_wait_to_read) = (false, false);
        let is_done = |trial: &mut Self| {
            trial.load();
            trial.work();
            trial.is_idle && trial.model.disk.answers.is_empty()
        };
        assert!((0..10_000).any(|_| is_done(self)), "the queue never comes to rest");
        let Self { queue, model, .. } = self;
        let (ready, next) = (model.ready(), queue.next_deadline(model.now, true));
        assert!(next > model.now && !model.must_trim() && (ready.is_empty() || model.takers().is_empty()));
        for (seq, item) in &model.items {
            let is_on_disk = model.disk.is_in_page(*seq);
            let next_event = match item.state {
                State::Dying(_) => panic!("{item:?} never died"),
                State::Unacked { consumer, .. } if model.consumers[consumer].has_timed_out => Time::NEVER,
                State::Unacked { consumer, .. } => model.times_out_at(consumer),
                State::Delayed(at) if at > model.now => at,
                _ if is_on_disk => item.expires + REREAD_INTERVAL,
                _ => item.expires,
            };
            assert!(next <= next_event, "the queue sleeps until {next:?}, past {next_event:?} of {seq}: {item:?}");
        }

        let totals = |items: Vec<&Item>| MessageTotals {
            count: items.len() as u64,
            body_bytes: items.iter().map(|it| it.size).sum(),
        };
        let held = model.items.values().filter(|item| matches!(item.state, State::Unacked { .. }));
        let delayed = model.items.values().filter(|item| matches!(item.state, State::Delayed(at) if at > model.now));
        assert_eq!(queue.ready.totals(), totals(ready.iter().map(|(_, item)| *item).collect()));
        assert_eq!((queue.unacked, queue.delayed.totals()), (totals(held.collect()), totals(delayed.collect())));
        assert_eq!(queue.consumers.all.len(), model.consumers.iter().filter(|consumer| !consumer.is_closed).count());
        assert!(model.items.iter().filter(|(_, item)| item.is_durable).map(|(seq, _)| seq).eq(&model.disk.stored));
        let delayed = queue.delayed.iter_from((Time::EARLIEST, 0)).map(|(_, entry)| entry);
        let waiting: usize = queue.ready.entries_from(Place::FIRST).chain(delayed).map(Entry::memory_bytes).sum();
        let unacked = queue.consumers.all.iter().flat_map(|(_, consumer)| consumer.unacked.iter_from(0));
        let unacked: usize = unacked.map(|(_, unacked)| unacked.entry.memory_bytes() - Entry::BYTES).sum();
        assert_eq!(queue.memory_bytes(), waiting + unacked);
        assert!(
            model.disk.tracked.keys().all(|seq| model.items.contains_key(seq)),
            "the store tracks one that is gone"
        );
    }
}

/// Returns how many messages went to the disk.
fn run(seed: u64, is_replicated: bool) -> usize {
    let mut trial = Trial::new(seed, is_replicated);
    let operations = trial.rng.skew(OPERATIONS);
    for _ in 0..trial.rng.pick(&[40, 150, 400]) {
        trial.rng.weighted(&operations)(&mut trial);
        trial.work();
    }
    trial.rest();
    let Trial { mut queue, mut model, .. } = trial;
    assert!((0..10_000).any(|_| !queue.free_some(&mut 3, &mut model)));
    assert_eq!((queue.ready.memory_bytes(), queue.consumers.all.len(), model.disk.pages.len()), (0, 0, 0));
    model.disk.spilled
}

#[test]
fn a_queue_does_what_its_model_allows() {
    let mut spilled = 0;
    seeds::run_all(0..400, |seed| run(seed, false), |count| spilled += count);
    assert!(spilled > 0 || seeds::is_tracing());
}

#[test]
fn a_queue_made_from_the_state_goes_on_as_the_one_that_made_it() {
    let mut spilled = 0;
    seeds::run_all(0..300, |seed| run(seed, true), |count| spilled += count);
    assert!(spilled > 0 || seeds::is_tracing());
}
