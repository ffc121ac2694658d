//! Turns a queue's effects into commands, operations for the store, and counts. For the leader of a replicated queue,
//! decisions and the group store's paging take the place of those operations.

use std::time::Duration;

use super::disk_reads::ReadBy;
use super::info::QueueInfo;
use super::recorder::Recorder;
use super::services::{Context, QueueServices};
use crate::amqp::Name;
use crate::context::drops::DropCause;
use crate::context::meters::Stat;
use crate::context::{ChannelEvent, ShardContext};
use crate::ids::ChannelId;
use crate::message::{Entry, Fingerprint, Message, Page, Run, StreamQuery};
use crate::queue::{
    Answer, ConsumerEvent, DeadLetter, Delivery, DeliveryNumber, EnqueueResult, IdVerdict, Lease, Origin, PrefetchSlot,
    QueueEffects, Reader, Recipient, ReplyTo, RepublishStatus,
};
use crate::shard::journal::Waiter;
use crate::store::groups::{Decision, Paging};
use crate::store::{Op, Returned};
use crate::time::WallOffset;

/// Without `MAY_LEAD` the queue is known not to be replicated, and its messages pay nothing for that question.
pub struct Effects<'a, const MAY_LEAD: bool> {
    info: &'a mut QueueInfo,
    shard: &'a mut ShardContext,
    services: &'a mut QueueServices,
}

impl<'a, const MAY_LEAD: bool> Effects<'a, MAY_LEAD> {
    #[inline(always)]
    pub fn new(info: &'a mut QueueInfo, cx: &'a mut Context<'_>) -> Self {
        Self { info, shard: cx.shard, services: cx.services }
    }

    #[inline(always)]
    fn recorder(&mut self) -> Option<&mut Recorder> {
        if MAY_LEAD { self.info.recorder.as_deref_mut() } else { None }
    }

    #[inline(always)]
    fn count_deliveries(&mut self, stat: Stat, count: u64, redelivered: bool, waited: Duration) {
        self.info.stats.add(stat, count);
        self.info.stats.add(Stat::Redelivered, if redelivered { count } else { 0 });
        self.info.waits.record(waited, count);
    }

    fn decide_for_stream(&mut self, decision: &Decision<'_>) {
        match &mut self.info.local_log {
            Some(log) => log.push(decision, &mut self.services.local_streams),
            None => self.info.recorder.as_mut().expect("a stream is local or led").push(decision),
        }
    }

    /// The store drops a deleted queue as a whole, and needs to hear nothing more of it.
    #[inline]
    fn log(&mut self, op: Op) {
        if !self.info.is_deleted {
            self.services.journal.log(op);
        }
    }
}

impl<const MAY_LEAD: bool> QueueEffects for Effects<'_, MAY_LEAD> {
    #[inline(always)]
    fn enqueued(&mut self, origin: Origin, result: EnqueueResult) {
        if result != EnqueueResult::Accepted {
            self.info.refusal = Some(result);
        }
        if let Some(recorder) = self.recorder() {
            recorder.answer(origin, result);
            return self.shard.outboxes.enqueued(origin, result);
        }
        match origin {
            Origin::Channel(_, None) => {}
            // These have no connection that could be paused.
            Origin::Republish { .. } | Origin::RemoteRepublish(..) | Origin::Call(_)
                if result == EnqueueResult::Accepted && self.services.is_disk_behind() =>
            {
                self.services.journal.wait(Waiter::PacedPublisher(origin));
            }
            _ => self.shard.outboxes.enqueued(origin, result),
        }
    }

    #[inline]
    fn enqueued_when_stored(&mut self, origin: Origin) {
        // A gateway holds back all that a leader says, until the decisions before it are committed.
        if self.recorder().is_some() {
            self.enqueued(origin, EnqueueResult::Accepted);
        } else if !matches!(origin, Origin::Channel(_, None)) {
            self.services.journal.wait(Waiter::Publisher(origin));
        }
    }

    fn turned_away(&mut self, message: &Message, origin: Origin) {
        // A dead letter's own queue lists it.
        if let Some(record) = self.shard.catalog.queues.get(self.info.key).filter(|_| !origin.is_republish()) {
            let cause = DropCause::in_queue("refused", Some(self.info.definition.name.clone()));
            self.shard.note_drop(record.vhost, cause, message.envelope(), None);
        }
    }

    fn check_id(&mut self, id: Fingerprint) -> IdVerdict {
        self.info.check_id(id, self.shard, &mut self.services.ids)
    }

    fn take_id(&mut self, id: Fingerprint, is_stored: bool) {
        self.info.take_id(id, is_stored, self.shard.now, self.services);
    }

    fn duplicate(&mut self, origin: Origin) {
        if self.info.local_log.is_some() {
            self.enqueued_when_in_stream(origin);
        } else if self.recorder().is_some()
            || !self.info.definition.is_stored()
            || matches!(origin, Origin::Channel(_, None))
        {
            self.enqueued(origin, EnqueueResult::Accepted);
        } else if self.services.ids.unstored.is_empty() {
            self.services.journal.wait(Waiter::Duplicate(origin));
        } else {
            // Its id may be one of those that are about to be taken back.
            self.enqueued(origin, EnqueueResult::StoreFailed);
        }
    }

    fn answer(&mut self, reply_to: ReplyTo, answer: Answer) {
        self.shard.outboxes.answer(reply_to, answer);
    }

    fn answer_when_stored(&mut self, reply_to: ReplyTo, answer: Answer) {
        match self.recorder() {
            Some(_) => self.answer(reply_to, answer),
            None => self.services.journal.wait(Waiter::Request(reply_to, answer)),
        }
    }

    #[inline(always)]
    fn deliver(&mut self, to: Recipient, run: Delivery<Run>, waited: Duration) {
        let stat = if run.number.is_some() { Stat::Delivered } else { Stat::DeliveredNoAck };
        self.count_deliveries(stat, run.message.len() as u64, run.redelivered, waited);
        self.shard.outboxes.deliver(to, run);
    }

    fn notify(&mut self, to: Recipient, event: ConsumerEvent) {
        self.shard.outboxes.send_to_channel(to.channel, ChannelEvent::Consumer(to.consumer, event));
    }

    fn take_prefetch_slot(&mut self, channel: ChannelId, no_ack: bool) -> PrefetchSlot {
        // Without one, the channel has closed, and must get no more.
        self.services.global_prefetches.get(&channel).map_or(PrefetchSlot::Full, |slots| slots.take_slot(no_ack))
    }

    fn count_get(&mut self, got: Option<(&Delivery, Duration)>) {
        match got {
            Some((delivery, waited)) => {
                let stat = if delivery.number.is_some() { Stat::Got } else { Stat::GotNoAck };
                self.count_deliveries(stat, 1, delivery.redelivered, waited);
            }
            None => self.info.stats.add(Stat::GotNothing, 1),
        }
    }

    #[inline]
    fn count_ack(&mut self, held: Duration) {
        self.info.stats.add(Stat::Acknowledged, 1);
        self.info.acks.record(held, 1);
    }

    fn may_republish(&mut self) -> bool {
        // A stop must not leave behind what could have gone.
        let has_room = self.services.has_room_to_republish();
        let (republisher, key) = (&mut self.services.republisher, self.info.key);
        self.shard.is_stopping
            || (!republisher.allowance.holds(key)
                && republisher.waiting.admit(has_room, key, &mut self.info.waits_to_republish))
    }

    fn republish(&mut self, letter: DeadLetter, behind: u64) -> RepublishStatus {
        // The next leader has all that a deposed one had yet to send.
        if self.info.is_deleted && self.shard.catalog.queues.get(self.info.key).is_some() {
            return RepublishStatus::Finished;
        }
        let tracked = letter.entry.is_tracked.then_some(letter.entry.seq);
        let bytes_max = self.services.memory.dead_letters_max();
        let status = self.services.republisher.republish(
            letter,
            behind,
            bytes_max,
            self.info,
            &mut self.services.journal,
            self.shard,
        );
        if let (RepublishStatus::Finished, Some(seq), Some(recorder)) = (&status, tracked, self.recorder()) {
            recorder.remove(seq);
        }
        status
    }

    fn begin_delete(&mut self, reply: Option<(ReplyTo, Answer)>) {
        match self.recorder() {
            Some(recorder) => recorder.close(reply),
            None => self.info.submit_deletion(reply, self.shard),
        }
    }

    fn lease(&self) -> Lease {
        self.shard.lease()
    }

    #[inline]
    fn append(&mut self, entry: &Entry) {
        if let Some(recorder) = self.recorder() {
            return recorder.append(entry);
        }
        let append = Op::Append { queue: self.info.id, entry: entry.clone() };
        self.services.journal.log_messages(append, entry.memory_bytes());
    }

    #[inline(always)]
    fn lent(&mut self, to: Option<Recipient>, seq: u64, number: DeliveryNumber) {
        if let Some((recorder, to)) = self.recorder().zip(to) {
            recorder.lend(to, seq, number);
        }
    }

    fn returned(&mut self, entry: &Entry) {
        if let Some(recorder) = self.recorder() {
            return recorder.returned(entry);
        }
        self.log(Op::Return { queue: self.info.id, seq: entry.seq, state: Returned::of(entry) });
    }

    #[inline]
    fn remove(&mut self, seq: u64) {
        if let Some(recorder) = self.recorder() {
            return recorder.remove(seq);
        }
        self.log(Op::Remove { queue: self.info.id, seq });
    }

    #[inline]
    fn may_spill(&self) -> bool {
        self.services.memory.may_spill(self.shard.now)
    }

    fn spill(&mut self, mut entries: Vec<Entry>) {
        self.services.disk_reads.register(self.info.id, self.info.key);
        self.shard.budget.spend(8 + entries.len() / 2);
        if let Some(recorder) = self.recorder() {
            entries.iter_mut().for_each(|entry| entry.message = None);
            return recorder.page(Paging::Spill(entries));
        }
        let bytes = entries.iter().map(Entry::memory_bytes).sum();
        self.services.memory.on_leaving(bytes);
        self.services.journal.log_messages(Op::Spill { queue: self.info.id, entries }, bytes);
    }

    fn evict(&mut self, seq: u64, message: Message) {
        self.services.disk_reads.register(self.info.id, self.info.key);
        self.shard.budget.spend(1);
        // A leader's message is in the state.
        if self.recorder().is_some() {
            return;
        }
        let bytes = message.memory_bytes();
        self.services.memory.on_leaving(bytes);
        self.services.journal.log_messages(Op::Evict { queue: self.info.id, seq, message }, bytes);
    }

    fn may_read(&mut self) -> bool {
        // Reading could otherwise keep a stop from ever ending.
        let has_room = self.services.has_room_to_read();
        !self.shard.is_stopping
            && self.services.disk_reads.waiting.admit(has_room, self.info.key, &mut self.info.waits_to_read)
    }

    fn read_ahead(&self) -> usize {
        self.services.memory.read_ahead()
    }

    fn load(&mut self, page: &Page, with_messages: bool) {
        let (queue, first_seq) = (self.info.id, page.first_seq);
        let messages = if with_messages { page.body_bytes as usize + page.count as usize * Entry::BYTES } else { 0 };
        self.services.disk_reads.register(queue, self.info.key);
        self.services.disk_reads.expect_page(queue, first_seq, page.count as usize * Entry::BYTES + messages);
        match self.recorder() {
            Some(recorder) => recorder.page(Paging::Load { first_seq, with_bodies: with_messages }),
            None => self.services.journal.log(Op::Load { queue, first_seq, with_bodies: with_messages }),
        }
    }

    fn read(&mut self, reader: Reader, seqs: Vec<u64>, bytes: usize) {
        self.shard.budget.spend(4 + seqs.len() / 8);
        self.services.read(self.info, ReadBy::Queue(self.info.key, reader), seqs, bytes);
    }

    fn drop_page(&mut self, first_seq: u64) {
        match self.recorder() {
            Some(recorder) => recorder.page(Paging::DropPage { first_seq }),
            None => self.log(Op::DropPage { queue: self.info.id, first_seq }),
        }
    }

    #[inline]
    fn pages_being_dropped(&self) -> usize {
        self.info.recorder.as_ref().filter(|_| MAY_LEAD).map_or(0, |recorder| recorder.pages_being_dropped())
    }

    #[inline]
    fn append_to_stream(&mut self, entry: &Entry) {
        match &mut self.info.local_log {
            Some(log) => log.append(entry, &mut self.services.local_streams),
            None => self.info.recorder.as_mut().expect("a stream is local or led").append(entry),
        }
    }

    fn enqueued_when_in_stream(&mut self, origin: Origin) {
        match &mut self.info.local_log {
            Some(log) => log.confirm(origin, &mut self.services.local_streams, self.shard),
            None => self.enqueued_when_stored(origin),
        }
    }

    fn trim_stream(&mut self, first_offset: u64) {
        self.decide_for_stream(&Decision::Trim(first_offset));
    }

    fn store_offset(&mut self, name: &Name, offset: Option<u64>) {
        match &mut self.info.local_log {
            Some(log) => log.store_offset(name, offset, &mut self.services.local_streams),
            None => self.decide_for_stream(&Decision::StoreOffset(name.clone(), offset)),
        }
    }

    fn ask_stream(&mut self, query: StreamQuery) {
        self.shard.budget.spend(4);
        self.services.ask_stream(self.info, ReadBy::Queue(self.info.key, Reader::Ready), query, self.shard);
    }

    fn is_stream_store_failing(&self) -> bool {
        self.info.local_log.is_some() && self.services.local_streams.is_failing
    }

    fn wall_offset(&self) -> WallOffset {
        self.shard.wall_offset
    }
}
