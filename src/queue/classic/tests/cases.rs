//! Single cases: the memory and deadlines of deep queues, the size of a slice, and whose turn it is.

use std::task::Poll;
use std::time::Duration;

use super::disk::{Disk, disk_effects};
use super::{message, number_of, queue, recipient, run_of_one};
use crate::catalog::{DeadLetterTarget, Retry, Settings};
use crate::collections::Key;
use crate::ids::ChannelId;
use crate::message::{Entry, Expiration, Message, Page, PublishOptions, Run};
use crate::queue::classic::deliver::Fetched;
use crate::queue::classic::publish::new_entry;
use crate::queue::classic::ready::{InMemory, Ready, SpillRequest};
use crate::queue::*;
use crate::time::Time;

const SHARE: usize = 1 << 20;
const START: Time = Time(1 << 40);
const BUDGET: usize = 256;

#[derive(Default)]
struct Record {
    disk: Disk,
    delivered: Vec<(usize, u64)>,
    dead: Vec<u64>,
    returned: Vec<u64>,
    answers: Vec<Answer>,
    timed_out: Vec<usize>,
    refuses_dead_letters: bool,
    /// It has none outside a cluster.
    lease: Option<Lease>,
    deletions: usize,
    results: Vec<EnqueueResult>,
}

impl QueueEffects for Record {
    fn deliver(&mut self, to: Recipient, run: Delivery<Run>, _: Duration) {
        self.delivered.extend(run.message.map(|message| (to.consumer.index(), number_of(&message))));
    }

    fn take_prefetch_slot(&mut self, _: ChannelId, _: bool) -> PrefetchSlot {
        PrefetchSlot::NotNeeded
    }

    fn republish(&mut self, letter: DeadLetter, _: u64) -> RepublishStatus {
        if self.refuses_dead_letters {
            return RepublishStatus::MustRetry(letter);
        }
        assert!(letter.entry.message.as_ref().is_none_or(|message| number_of(message) == letter.entry.seq));
        paging::forget(&letter.entry, self);
        self.dead.push(letter.entry.seq);
        RepublishStatus::Finished
    }

    fn returned(&mut self, entry: &Entry) {
        self.returned.push(entry.seq);
    }

    disk_effects!();

    fn may_read(&mut self) -> bool {
        true
    }

    fn may_republish(&mut self) -> bool {
        true
    }

    fn read_ahead(&self) -> usize {
        SHARE / 4
    }

    fn answer(&mut self, _: ReplyTo, answer: Answer) {
        self.answers.push(answer);
    }

    fn answer_when_stored(&mut self, reply_to: ReplyTo, answer: Answer) {
        self.answer(reply_to, answer);
    }

    fn begin_delete(&mut self, _: Option<(ReplyTo, Answer)>) {
        assert!(self.lease.is_some(), "the queue has no reason to delete itself");
        self.deletions += 1;
    }

    fn lease(&self) -> Lease {
        self.lease.unwrap_or(Lease::NotNeeded)
    }

    fn enqueued(&mut self, _: Origin, result: EnqueueResult) {
        self.results.extend(self.lease.map(|_| result));
    }

    fn count_get(&mut self, _: Option<(&Delivery, Duration)>) {}
    fn count_ack(&mut self, _: Duration) {}
    fn enqueued_when_stored(&mut self, _: Origin) {}

    fn notify(&mut self, to: Recipient, event: ConsumerEvent) {
        self.timed_out.extend(matches!(event, ConsumerEvent::TimedOut(_)).then_some(to.consumer.index()));
    }
}

struct Rig {
    queue: ClassicQueue,
    out: Record,
    now: Time,
    published: u64,
    /// What the queue is made to go down to.
    share: usize,
    peak_memory: usize,
    is_disk_stalled: bool,
}

impl Rig {
    fn new(settings: Settings) -> Self {
        let (now, out) = (START, Record::default());
        Self {
            queue: queue(settings, false, now),
            out,
            now,
            published: 0,
            share: SHARE,
            peak_memory: 0,
            is_disk_stalled: false,
        }
    }

    fn with_priorities() -> Self {
        Self::new(Settings { max_priority: 3, ..Settings::default() })
    }

    fn publish(&mut self, size: usize, priority: u8, millis: Option<u64>) {
        let options =
            PublishOptions { priority, expiration: millis.map(Expiration::from_millis), ..Default::default() };
        self.published += 1;
        self.queue.publish(&mut run_of_one(message(self.published, size), options), self.now, &mut self.out);
        self.rest();
    }

    fn rest(&mut self) {
        loop {
            self.peak_memory = self.peak_memory.max(self.queue.memory_bytes());
            let has_worked = self.queue.work(self.now, &mut { BUDGET }, &mut self.out)
                || self.queue.serve_request(self.now, &mut self.out)
                || (self.queue.memory_bytes() > self.share
                    && self.queue.give_back(self.share, self.now, &mut self.out) > 0);
            if !has_worked {
                let Some(answer) = self.out.disk.answers.pop_front_if(|_| !self.is_disk_stalled) else { return };
                self.queue.on_disk_answer(answer, self.now, &mut self.out);
            }
        }
    }

    fn hold_first_for_repair(&mut self) {
        let (position, entry) = self.queue.entries_from(MessageState::Ready, Position::default()).next().unwrap();
        let wanted = vec![Located::new(position, entry)];
        assert!(self.queue.begin_taking(MessageState::Ready, wanted, self.now));
    }

    fn pass_to_deadline(&mut self) {
        self.now = self.queue.next_deadline(self.now, true);
        self.queue.outgoing.on_deadline(self.now, false);
        self.rest();
    }

    fn get(&mut self) -> Option<u64> {
        loop {
            let got = self.queue.get(None, PropertiesMax::default(), self.now, &mut self.out);
            self.rest();
            match got {
                Poll::Ready(Fetched::Message(delivery, _)) => return Some(number_of(&delivery.message)),
                Poll::Ready(_) => return None,
                Poll::Pending => {}
            }
        }
    }
}

#[test]
fn memory_does_not_grow_with_depth() {
    let mut rig = Rig::with_priorities();
    (1..=20_000).for_each(|number| rig.publish(4000, (number % 4) as u8, None));
    assert!(rig.peak_memory < 2 * SHARE, "{} bytes while it filled", rig.peak_memory);

    let expected = (0..4).rev().flat_map(|level| (1..=20_000).filter(move |number| number % 4 == level));
    assert!(std::iter::from_fn(|| rig.get()).eq(expected));
    assert!(rig.peak_memory < 6 * SHARE, "{} bytes while it emptied", rig.peak_memory);
    assert_eq!((rig.queue.memory_bytes(), rig.out.disk.pages.len()), (0, 0));
    assert!(rig.out.disk.spilled <= 20_000, "some messages went to the disk twice");
}

#[test]
fn scattered_deadlines_do_not_pull_a_deep_queue_into_memory() {
    let mut rig = Rig::new(Settings::default());
    (1..=20_000).for_each(|number| rig.publish(4000, 0, (number % 100 == 0).then_some(10)));
    rig.pass_to_deadline();
    assert_eq!(rig.out.dead.len(), 200);
    assert!(rig.peak_memory < 12 * SHARE, "{} bytes", rig.peak_memory);
    assert!(std::iter::from_fn(|| rig.get()).eq((1..=20_000).filter(|number| number % 100 != 0)));
}

#[test]
fn a_message_expires_on_time_at_any_place_and_level() {
    let mut rig = Rig::with_priorities();
    let millis = |number: u64| if number.is_multiple_of(97) { 200 + number * 7 % 1009 } else { 60_000 };
    (1..=2000).for_each(|number| rig.publish(2000, (number % 4) as u8, Some(millis(number))));
    assert!(!rig.out.disk.pages.is_empty());

    let mut expected: Vec<_> = (97..=2000).step_by(97).collect();
    expected.sort_by_key(|number| millis(*number));
    for number in expected {
        rig.pass_to_deadline();
        assert_eq!((rig.now - START, rig.out.dead.split_off(0)), (Duration::from_millis(millis(number)), vec![number]));
    }
}

#[test]
fn a_mass_expiry_goes_in_slices() {
    let mut rig = Rig::new(Settings::default());
    (0..2000).for_each(|_| rig.publish(8, 0, Some(5)));
    assert!(rig.queue.work(rig.queue.next_deadline(rig.now, true), &mut { BUDGET }, &mut rig.out));
    assert_eq!(rig.out.dead.len(), BUDGET);
}

#[test]
fn a_get_takes_nothing_for_a_channel_that_has_closed() {
    let mut rig = Rig::new(Settings::default());
    rig.publish(8, 0, None);
    let getter = rig.queue.consumers.add(Some(recipient(0)));
    rig.queue.settle(getter, Settlement::Close { last_seen: None }, rig.now, &mut rig.out);
    rig.rest();
    assert!(matches!(
        rig.queue.get(Some(getter), PropertiesMax::default(), rig.now, &mut rig.out),
        Poll::Ready(Fetched::Nothing)
    ));
    assert_eq!(rig.get(), Some(1));
}

#[test]
fn a_rejected_message_is_stored_as_dead_until_its_dead_letter_is_safe() {
    let dead_letter = Some(DeadLetterTarget { exchange: "dead".into(), routing_key: None, at_least_once: false });
    let (now, out) = (Time(0), &mut Record::default());
    let mut queue = queue(Settings { dead_letter, ..Settings::default() }, true, now);
    let consumer = queue.subscribe(recipient(0), ConsumerOptions::default()).unwrap();
    queue.publish(
        &mut run_of_one(message(1, 8), PublishOptions { persistent: true, ..PublishOptions::default() }),
        now,
        out,
    );
    queue.settle(consumer, Settlement::One(DeliveryNumber::MIN, Disposition::Discard), now, out);
    assert_eq!((&out.returned, &out.dead), (&vec![1], &vec![1]));
}

#[test]
fn a_spill_does_not_put_off_a_message_that_is_due() {
    let (mut rig, mut ready) = (Rig::new(Settings::default()), Ready::default());
    for number in 1..=3000 {
        let terms = rig.queue.entry_terms(PublishOptions::default(), Time(0));
        let entry = new_entry(message(number, 4000), terms, &mut rig.queue.next_seq, Time(0));
        ready.insert(Entry { expires: if number >= 2999 { Time(5) } else { Time::NEVER }, ..entry }, true);
    }
    ready.note_expiring_load(Time(9));
    let request = SpillRequest { excess: SHARE, keep: None, is_scattered: true, is_consumed: false, is_total: false };
    while ready.spill(request, Time(9), &mut rig.out) > 0 {}
    assert!(
        ready.next_to_expire(true).is_some_and(|next| next.in_memory == InMemory::Nothing && next.expires == Time(5))
    );
}

fn dead_lettering() -> Settings {
    let dead_letter = Some(DeadLetterTarget { exchange: "dead".into(), routing_key: None, at_least_once: true });
    Settings { dead_letter, ..Settings::default() }
}

fn scattered_millis(number: u64) -> u64 {
    1000 + number * 7919 % 100_003
}

#[test]
fn scattered_expiry_is_punctual_and_moves_each_entry_once() {
    let mut rig = Rig::new(dead_lettering());
    (1..=20_000).for_each(|number| rig.publish(100, 0, Some(scattered_millis(number))));
    while rig.queue.ready_count() > 0 {
        rig.pass_to_deadline();
        for number in rig.out.dead.drain(..) {
            assert_eq!(rig.now - START, Duration::from_millis(scattered_millis(number)));
        }
    }
    assert!(rig.peak_memory < 2 * SHARE, "{} bytes", rig.peak_memory);
    assert!(rig.out.disk.loaded <= 20_000, "{} entries were loaded", rig.out.disk.loaded);
}

#[test]
fn a_queue_that_was_spilled_by_deadlines_is_consumed_in_order_and_hardly_written_again() {
    let mut rig = Rig::new(Settings::default());
    (1..=10_000).for_each(|number| rig.publish(100, 0, Some(scattered_millis(number))));
    assert!(std::iter::from_fn(|| rig.get()).eq(1..=10_000));
    assert!(rig.out.disk.spilled < 15_000, "{} entries were spilled", rig.out.disk.spilled);
}

#[test]
fn unacked_messages_and_retries_keep_no_bodies() {
    let wait = Duration::from_secs(600);
    let retry = Retry { on_returned: true, on_failed: true, min: wait, max: wait, multiplier: None };
    let mut rig = Rig::new(Settings { retry: Some(retry), ..Settings::default() });
    let consumer = rig.queue.subscribe(recipient(0), ConsumerOptions::default()).unwrap();
    rig.queue.handle(QueueCommand::Credit(consumer, 1 << 40), rig.now, &mut rig.out);
    (0..1000).for_each(|_| rig.publish(50_000, 0, None));
    rig.queue.settle(consumer, Settlement::UpTo(DeliveryNumber::MAX, Disposition::Returned), rig.now, &mut rig.out);
    rig.rest();
    assert_eq!((rig.out.delivered.split_off(0).len(), rig.queue.delayed.totals().count), (1000, 1000));

    while rig.now < START + wait {
        assert!(rig.out.delivered.is_empty());
        rig.pass_to_deadline();
    }
    assert!(rig.out.delivered.iter().map(|(_, number)| *number).eq(1..=1000));
    assert!(rig.peak_memory < 3 * SHARE, "{} bytes", rig.peak_memory);
}

#[test]
fn dead_letters_that_cannot_arrive_wait_on_disk_and_then_all_do() {
    let mut rig = Rig::new(Settings { max_length: Some(0), ..dead_lettering() });
    rig.out.refuses_dead_letters = true;
    (0..10_000).for_each(|_| rig.publish(1000, 0, None));
    rig.out.refuses_dead_letters = false;
    rig.pass_to_deadline();
    assert!(rig.out.dead.iter().copied().eq(1..=10_000));
    assert!(rig.peak_memory < 2 * SHARE, "{} bytes", rig.peak_memory);
    assert_eq!((rig.out.disk.pages.len(), rig.out.disk.tracked.len()), (0, 0));
}

#[test]
fn a_queue_with_hardly_any_memory_merges_its_pages() {
    let mut rig = Rig::new(Settings::default());
    rig.share = 0;
    (0..2000).for_each(|_| rig.publish(8, 0, None));
    assert!(rig.out.disk.pages.len() < 2000 / 7, "{} pages", rig.out.disk.pages.len());
    assert!(rig.out.disk.spilled < 4 * 2000, "{} entries were spilled", rig.out.disk.spilled);
    rig.share = SHARE;
    assert!(std::iter::from_fn(|| rig.get()).eq(1..=2000));
}

#[test]
fn a_get_from_the_disk_is_served_although_a_purge_waits_behind_it() {
    let mut rig = Rig::new(Settings::default());
    rig.share = 0;
    (0..100).for_each(|_| rig.publish(8, 0, None));
    rig.share = SHARE;
    for request in [Request::Get(GetAckMode::NoAck, PropertiesMax::default()), Request::Purge] {
        rig.queue.handle(QueueCommand::Request(ReplyTo::Channel(recipient(0).channel), request), rig.now, &mut rig.out);
    }
    rig.rest();
    assert!(matches!(rig.out.answers[..], [Answer::Got { remaining: 99, .. }, Answer::Removed(99)]));
}

#[test]
fn a_get_passes_expired_pages_while_a_full_disk_keeps_retries_in_memory() {
    let mut rig = Rig::new(dead_lettering());
    (1..=2000).for_each(|number| rig.publish(10_000, 0, (number < 2000).then_some(10)));
    (rig.out.refuses_dead_letters, rig.out.disk.is_full, rig.share) = (true, true, usize::MAX);
    rig.pass_to_deadline();
    assert!(rig.queue.ready_count() > 1, "the whole backlog has moved into memory");
    let get = Request::Get(GetAckMode::NoAck, PropertiesMax::default());
    rig.queue.handle(QueueCommand::Request(ReplyTo::Channel(recipient(0).channel), get), rig.now, &mut rig.out);
    rig.rest();
    assert!(matches!(&rig.out.answers[..], [Answer::Got { delivery, .. }] if number_of(&delivery.message) == 2000));
}

#[test]
fn the_timeouts_of_many_consumers_are_checked_in_slices() {
    let (mut rig, limit) = (Rig::new(Settings::default()), Duration::from_secs(1));
    let options = ConsumerOptions { timeout: Some(limit), ..ConsumerOptions::default() };
    (0..1000).for_each(|index| _ = rig.queue.subscribe(recipient(index), options.clone()));
    (0..999).for_each(|_| rig.publish(8, 0, None));
    rig.now = START + limit / 2;
    rig.publish(8, 0, None);

    rig.now = START + limit;
    assert!(rig.queue.work(rig.now, &mut { BUDGET }, &mut rig.out) && rig.queue.memory_if_idle().is_none());
    assert_eq!(rig.out.timed_out.len(), BUDGET);
    rig.rest();
    assert!(rig.out.timed_out.iter().copied().eq(0..999));
    assert_eq!(rig.queue.next_deadline(rig.now, true), START + limit / 2 + limit);
}

#[test]
fn equal_consumers_take_turns() {
    let mut rig = Rig::new(Settings::default());
    (0..3).for_each(|index| _ = rig.queue.subscribe(recipient(index), ConsumerOptions::default()));
    (0..6).for_each(|_| rig.publish(8, 0, None));
    assert_eq!(rig.out.delivered, [(0, 1), (1, 2), (2, 3), (0, 4), (1, 5), (2, 6)]);
}

#[test]
fn very_many_busy_consumers_are_not_all_asked_for_room_and_draw_one_message_at_most() {
    for (count, wants_messages) in [(10, false), (1000, true)] {
        let mut rig = Rig::new(Settings::default());
        let options = ConsumerOptions { prefetch: 1, ..ConsumerOptions::default() };
        (0..count).for_each(|index| _ = rig.queue.subscribe(recipient(index), options.clone()));
        assert!(rig.queue.wants_messages());
        (0..count).for_each(|_| rig.publish(8, 0, None));
        assert_eq!(rig.queue.wants_messages(), wants_messages);
        rig.publish(8, 0, None);
        assert!(rig.get().is_some() && !rig.queue.wants_messages());
    }
}

#[test]
fn memory_stays_bounded_while_a_merge_waits_for_the_disk() {
    for (size, share) in [(8, 2000), (100_000, 500_000)] {
        let mut rig = Rig { share, is_disk_stalled: true, ..Rig::new(Settings::default()) };
        (0..2000).for_each(|_| rig.publish(size, 0, None));
        assert!(rig.queue.ready.is_merging() && rig.queue.ready.is_loading());
        assert!(rig.peak_memory < 2 * share, "it took {} bytes", rig.peak_memory);
        (rig.is_disk_stalled, rig.share) = (false, SHARE);
        assert!(std::iter::from_fn(|| rig.get()).eq(1..=2000));
    }
}

#[test]
fn an_unused_queue_expires_only_with_a_lease() {
    let second = Duration::from_secs(1);
    let Rig { mut queue, mut out, .. } = Rig::new(Settings { expires: Some(second), ..Settings::default() });
    out.lease = Some(Lease::Lapsed);
    queue.delete_if_unused(START + second, &mut out);
    let retry = queue.unused_at();
    assert!(out.deletions == 0 && retry > START + second && retry < Time::NEVER);
    out.lease = Some(Lease::Held);
    queue.delete_if_unused(retry, &mut out);
    assert_eq!((out.deletions, queue.unused_at()), (1, Time::NEVER));
}

#[test]
fn a_closed_queue_holds_few_publishes_and_none_once_its_deletion_is_in_doubt() {
    let Rig { mut queue, mut out, .. } = Rig::new(Settings::default());
    out.lease = Some(Lease::Held);
    let publish = |queue: &mut ClassicQueue, out: &mut Record| {
        queue.publish(&mut run_of_one(message(1, 1024), PublishOptions::default()), START, out);
    };
    let count = || QueueCommand::Request(ReplyTo::Channel(recipient(0).channel), Request::Count);
    queue.begin_delete(None, &mut out);
    (0..10).for_each(|_| publish(&mut queue, &mut out));
    queue.handle(count(), START, &mut out);
    assert_eq!((&out.results[..], out.answers.len()), (&[EnqueueResult::Unavailable; 6][..], 0));

    queue.handle(QueueCommand::DeleteInDoubt, START, &mut out);
    publish(&mut queue, &mut out);
    queue.handle(count(), START, &mut out);
    assert_eq!((&out.results[..], queue.ready_count()), (&[EnqueueResult::Unavailable; 11][..], 0));
    assert!(matches!(out.answers[..], [Answer::Refused(_), Answer::Refused(_)]));
}

#[test]
fn a_peer_that_settles_a_delivery_twice_changes_nothing_the_second_time() {
    let mut rig = Rig::new(Settings::default());
    rig.out.lease = Some(Lease::Held);
    rig.publish(16, 0, None);
    let consumer = rig.queue.consumers.add(None);
    assert!(rig.queue.get(Some(consumer), PropertiesMax::default(), START, &mut rig.out).is_ready());
    for disposition in [Disposition::Ack, Disposition::Returned] {
        let settlement = Settlement::One(DeliveryNumber::MIN, disposition);
        rig.queue.handle(QueueCommand::Settle(consumer, settlement), START, &mut rig.out);
    }
    assert_eq!((rig.get(), rig.queue.unacked.count), (None, 0));
}

#[test]
fn a_queue_gives_memory_back_while_a_repair_holds_a_message() {
    let mut rig = Rig::new(Settings::default());
    (0..20).for_each(|_| rig.publish(4000, 0, None));
    rig.queue.consumers.add(None);
    rig.hold_first_for_repair();
    assert!((0..100).any(|_| rig.queue.give_back(0, rig.now, &mut rig.out) == 0), "it never says that it is done");
    assert!(rig.queue.memory_bytes() < 2 * 4000, "{} bytes are left", rig.queue.memory_bytes());
    rig.queue.end_taking(&[], &mut rig.out);
    assert!(std::iter::from_fn(|| rig.get()).eq(1..=20));
}

#[test]
fn a_queue_is_not_empty_while_a_repair_holds_its_last_message() {
    let mut rig = Rig::new(Settings::default());
    rig.publish(8, 0, None);
    rig.hold_first_for_repair();
    let deletion = Request::Delete { if_unused: false, if_empty: true };
    rig.queue.handle(QueueCommand::Request(ReplyTo::Channel(recipient(0).channel), deletion), START, &mut rig.out);
    rig.rest();
    assert!(matches!(&rig.out.answers[..], [Answer::Refused(error)] if error.reason.ends_with("not empty")));
    rig.queue.end_taking(&[], &mut rig.out);
    assert_eq!(rig.get(), Some(1));
}
