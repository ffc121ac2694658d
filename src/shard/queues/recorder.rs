//! Writes down what a leader's queue does as decisions, and cuts them into batches for its group.
//!
//! A queue knows its publishers by their channels, and its consumers by their recipients. Both mean something only on
//! this reactor. So gateways tell the recorder which sender and which holder each stands for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::num::NonZeroU64;
use std::time::Duration;

use bytes::Bytes;

use crate::cluster::View;
use crate::cluster::queue_groups::QueueGroups;
use crate::context::{Outboxes, PauseReason, PausedPublishers};
use crate::ids::{ChannelId, ConnectionId, ConsumerKey, NodeNumber, QueueConsumerKey, QueueId, QueueKey};
use crate::message::Entry;
use crate::queue::remote::frames::ENQUEUE_RESULTS;
use crate::queue::{Answer, DeliveryNumber, EnqueueResult, Origin, PublishNumbers, Recipient, ReplyTo};
use crate::store::Returned;
use crate::store::groups::{ClockOffset, Decision, Encoder, Flags, Holder, Paging, Refusal, Sender, SenderAnswers};
use crate::time::Time;

/// A queue's senders are paused while more than this is uncommitted.
const UNCOMMITTED_MAX: usize = if cfg!(test) { 8 << 10 } else { 4 << 20 };
/// The limit while all the reactor's queues together have too much. A queue without a majority must not stop the others.
const CROWDED_UNCOMMITTED_MAX: usize = UNCOMMITTED_MAX / 64;
/// A consumer that is still detached after this is closed.
const DETACHED_MAX: Duration = Duration::from_secs(60);
/// A review looks at all detached consumers, so those whose times end this close together share one.
const REVIEW_INTERVAL_MIN: Duration = Duration::from_millis(250);
const DELETION_RETRY: Duration = Duration::from_millis(500);

/// Names one leader's queue among all that a reactor has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leadership(NonZeroU64);

/// All that has been decided so far is committed once `committed` has reached `batch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub batch: u64,
    pub committed: u64,
}

/// Whether the view shows that an incarnation is over. A view may be too old to know of it at all.
pub fn has_ended(node: NodeNumber, incarnation: u64, view: &View) -> bool {
    match view.node(node) {
        Some(row) => row.incarnation > incarnation || (row.incarnation == incarnation && !row.is_alive),
        None => view.cluster.as_ref().is_some_and(|cluster| node < cluster.next_number),
    }
}

/// What a reactor's recorders share.
#[derive(Default)]
pub struct Recorders {
    count: usize,
    /// Batches and leaderships are numbered by one count, so that no number of an earlier term fits a later one.
    last_number: u64,
    uncommitted_bytes: usize,
    /// The queues whose senders wait for the group store.
    pub waiting_for_store: BTreeSet<QueueKey>,
}

impl Recorders {
    pub fn has_any(&self) -> bool {
        self.count > 0
    }

    fn next_number(&mut self) -> NonZeroU64 {
        self.last_number += 1;
        NonZeroU64::new(self.last_number).expect("it has just been raised")
    }

    #[cfg(test)]
    pub fn check_at_rest(&self) {
        assert!(self.uncommitted_bytes == 0 && self.waiting_for_store.is_empty(), "a decision is not committed");
    }
}

/// What a sender has had answered.
#[derive(Default)]
struct Answers {
    handled: u64,
    received_below: u64,
    refusals: VecDeque<Refusal>,
    /// The open batch is to end with these numbers.
    has_changed: bool,
}

#[derive(Clone, Copy)]
struct Lending {
    to: Recipient,
    holder: Holder,
    first_seq: u64,
    first_number: DeliveryNumber,
    count: u32,
}

struct OpenBatch {
    number: u64,
    is_awaited: bool,
    /// How much of it has been counted as uncommitted.
    bytes: usize,
}

/// How far the queue's deletion has got. The queue is closed in all of these.
enum Deletion {
    /// The flag is in the open batch, or else in the one with this number.
    Closing(Option<u64>, Option<(ReplyTo, Answer)>),
    Submitted,
    RetryAt(Time),
}

pub struct Recorder {
    pub leadership: Leadership,
    offset: ClockOffset,
    has_ended: bool,

    encoder: Encoder,
    /// The last Lend and the last Remove, which may still grow. A message that goes straight to a consumer would
    /// otherwise need one of its own, since its Append comes between.
    lending: Option<Lending>,
    removing: Option<(u64, u32)>,
    changed_senders: Vec<Sender>,
    /// The group has been told of it.
    open: Option<OpenBatch>,
    /// The batches that the group has taken, each with its size, until they are committed.
    taken: VecDeque<(u64, usize)>,
    committed: u64,
    uncommitted_bytes: usize,
    paused: PausedPublishers,

    /// It goes to the group after the news of the decisions before it, for which it must wait.
    paging: Vec<Paging>,
    pages_being_dropped: usize,

    senders: BTreeMap<Sender, Answers>,
    gateways: BTreeMap<ConnectionId, Sender>,
    holders: BTreeMap<(ChannelId, ConsumerKey), Holder>,
    /// Each with when it is closed.
    detached: BTreeMap<Holder, (QueueConsumerKey, Time)>,
    /// When to look for senders and detached consumers that have ended.
    pub next_review: Time,
    /// When to tell the catalog that the first snapshot is safe, if that does not know yet.
    pub next_copy_report: Time,

    /// As they were last decided.
    active: Option<QueueConsumerKey>,
    flags: Flags,
    deletion: Option<Box<Deletion>>,
    /// An earlier leader has closed the queue. That one's deletion may take effect at any time, so it stays closed.
    is_closed_for_good: bool,
}

/// Decisions.
impl Recorder {
    pub fn new(offset: ClockOffset, senders: Vec<SenderAnswers>, flags: Flags, all: &mut Recorders) -> Self {
        let answers = |SenderAnswers { sender, handled, received_below, refusals }| {
            (sender, Answers { handled, received_below, refusals: refusals.into(), has_changed: false })
        };
        let number = all.next_number();
        all.count += 1;
        Self {
            leadership: Leadership(number),
            offset,
            has_ended: false,
            encoder: Encoder::default(),
            lending: None,
            removing: None,
            changed_senders: Vec::new(),
            open: None,
            taken: VecDeque::new(),
            committed: number.get(),
            uncommitted_bytes: 0,
            paused: PausedPublishers::new(PauseReason::Backlog),
            paging: Vec::new(),
            pages_being_dropped: 0,
            senders: senders.into_iter().map(answers).collect(),
            gateways: BTreeMap::new(),
            holders: BTreeMap::new(),
            detached: BTreeMap::new(),
            next_review: Time::NEVER,
            next_copy_report: Time::NEVER,
            active: None,
            flags,
            deletion: None,
            is_closed_for_good: flags.is_closed,
        }
    }

    /// Drops what is not committed. What the queue does while it is being freed is not written down.
    pub fn end(&mut self, all: &mut Recorders, outboxes: &mut Outboxes) {
        all.count -= 1;
        all.uncommitted_bytes -= mem::take(&mut self.uncommitted_bytes);
        (self.has_ended, self.encoder, self.pages_being_dropped) = (true, Encoder::default(), 0);
        self.paused.resume(usize::MAX, outboxes);
    }

    pub fn shrink(&mut self) {
        self.taken.shrink_to_fit();
        self.paging.shrink_to_fit();
        self.senders.values_mut().for_each(|answers| answers.refusals.shrink_to_fit());
    }

    #[inline]
    pub fn append(&mut self, entry: &Entry) {
        self.encoder.append(entry, entry.loaded_message(), self.offset);
    }

    #[inline]
    pub fn lend(&mut self, to: Recipient, seq: u64, number: DeliveryNumber) {
        if let Some(last) = &mut self.lending
            && (last.first_seq + u64::from(last.count), last.to) == (seq, to)
            && last.first_number.saturating_add(last.count.into()) == number
            && last.count < u32::MAX
        {
            return last.count += 1;
        }
        self.finish_lending();
        // Its gateway may have closed the consumer of a get that was waiting. The entry then comes back at once.
        let holder = self.holder_of(to);
        self.lending = holder.map(|holder| Lending { to, holder, first_seq: seq, first_number: number, count: 1 });
    }

    /// For a decision that needs no order among lendings and removals.
    pub fn push(&mut self, decision: &Decision<'_>) {
        self.encoder.push(decision);
    }

    fn finish_lending(&mut self) {
        if let Some(Lending { holder, first_seq, first_number, count, .. }) = self.lending.take() {
            self.encoder.push(&Decision::Lend { holder, first_seq, first_number, count });
        }
    }

    pub fn returned(&mut self, entry: &Entry) {
        self.finish_lending();
        let state = Returned { due: self.offset.to_queue(entry.due), ..Returned::of(entry) };
        self.encoder.push(&Decision::Return { seq: entry.seq, state });
    }

    /// Nothing is decided about an entry after this, so it may be written late.
    #[inline]
    pub fn remove(&mut self, seq: u64) {
        match &mut self.removing {
            Some((first, count)) if *first + u64::from(*count) == seq && *count < u32::MAX => *count += 1,
            _ => {
                self.finish_removing();
                self.removing = Some((seq, 1));
            }
        }
    }

    fn finish_removing(&mut self) {
        if let Some((first_seq, count)) = self.removing.take().filter(|_| !self.has_ended) {
            self.encoder.push(&Decision::Remove { first_seq, count });
        }
    }

    /// Notes the result of some publishes of one sender, whose earlier ones have all had theirs.
    pub fn answer(&mut self, origin: Origin, result: EnqueueResult) {
        let (channel, numbers) = match origin {
            Origin::Channel(channel, Some(numbers)) => (channel, numbers),
            Origin::RemoteRepublish(channel, number) => (channel, PublishNumbers::from(number)),
            _ => unreachable!("only gateways publish to a leader, and they ask for results"),
        };
        // Only a deleted queue answers a gateway that has gone.
        let Some(&sender) = self.gateways.get(&channel.connection()) else { return debug_assert!(self.has_ended) };
        let answers = self.senders.entry(sender).or_default();
        debug_assert!(answers.handled < numbers.first().get(), "a sender's publishes are answered in order, and once");
        answers.handled = numbers.last().get();
        if !mem::replace(&mut answers.has_changed, true) {
            self.changed_senders.push(sender);
        }
        if result == EnqueueResult::Accepted {
            return;
        }
        let result = ENQUEUE_RESULTS.iter().position(|it| *it == result).expect("the list has every result") as u8;
        for first in numbers.iter().map(NonZeroU64::get) {
            let refusal = Refusal { first, count: 1, result };
            self.encoder.push(&Decision::Refuse { sender, refusal });
            match answers.refusals.back_mut() {
                Some(last)
                    if (last.first + u64::from(last.count), last.result) == (first, result)
                        && last.count < u32::MAX =>
                {
                    last.count += 1;
                }
                _ => answers.refusals.push_back(refusal),
            }
        }
    }

    /// `active` comes with its recipient, if it is attached.
    #[inline]
    pub fn note_consumers(&mut self, has_had_consumer: bool, active: Option<(QueueConsumerKey, Option<Recipient>)>) {
        if has_had_consumer != self.flags.has_had_consumer {
            self.set_flags(Flags { has_had_consumer, ..self.flags });
        }
        let (key, recipient) = active.unzip();
        if mem::replace(&mut self.active, key) != key {
            let holder = recipient.flatten().and_then(|recipient| self.holder_of(recipient));
            self.encoder.push(&Decision::Active(holder));
        }
    }

    pub fn offset(&self) -> ClockOffset {
        self.offset
    }

    fn set_flags(&mut self, flags: Flags) {
        self.flags = flags;
        self.encoder.push(&Decision::Flags(flags));
    }

    pub fn page(&mut self, paging: Paging) {
        if !self.has_ended {
            self.pages_being_dropped += usize::from(matches!(paging, Paging::DropPage { .. }));
            self.paging.push(paging);
        }
    }

    pub fn pages_being_dropped(&self) -> usize {
        self.pages_being_dropped
    }

    pub fn on_page_dropped(&mut self, mut seqs: Vec<u64>) {
        self.pages_being_dropped -= 1;
        seqs.sort_unstable();
        seqs.into_iter().for_each(|seq| self.remove(seq));
    }
}

/// Batches.
impl Recorder {
    /// Tells the group of new decisions and paging. It must follow each call of the queue.
    #[inline]
    pub fn announce(&mut self, queue: QueueId, all: &mut Recorders, groups: &mut QueueGroups) {
        let has_runs = self.lending.is_some() || self.removing.is_some();
        if self.open.is_none() && (has_runs || !self.encoder.is_empty() || !self.changed_senders.is_empty()) {
            self.open = Some(OpenBatch { number: all.next_number().get(), is_awaited: false, bytes: 0 });
            groups.on_decisions(queue, false);
        }
        if let Some(open) = &mut self.open {
            let added = self.encoder.len() - mem::replace(&mut open.bytes, self.encoder.len());
            self.uncommitted_bytes += added;
            all.uncommitted_bytes += added;
        }
        if let Some(Deletion::Closing(batch @ None, _)) = self.deletion.as_deref_mut() {
            *batch = self.open.as_ref().map(|open| open.number);
            self.mark(queue, groups);
        }
        if !self.paging.is_empty() {
            self.mark(queue, groups);
            self.paging.drain(..).for_each(|paging| groups.page(queue, paging));
        }
    }

    /// Somebody is going to wait for it.
    #[inline]
    pub fn mark(&mut self, queue: QueueId, groups: &mut QueueGroups) -> Mark {
        let batch = match &mut self.open {
            Some(open) => {
                if !mem::replace(&mut open.is_awaited, true) {
                    groups.on_decisions(queue, true);
                }
                open.number
            }
            None => self.taken.back().map_or(self.committed, |(number, _)| *number),
        };
        Mark { batch, committed: self.committed }
    }

    pub fn open_batch(&self) -> Option<u64> {
        self.open.as_ref().map(|open| open.number)
    }

    pub fn take_batch(&mut self) -> Option<(u64, Vec<Bytes>)> {
        let OpenBatch { number, bytes, .. } = self.open.take()?;
        self.finish_lending();
        self.finish_removing();
        for sender in self.changed_senders.drain(..) {
            let Answers { handled, received_below, has_changed, .. } =
                self.senders.get_mut(&sender).expect("a sender that is forgotten leaves this list");
            *has_changed = false;
            self.encoder.push(&Decision::Answer { sender, handled: *handled, received_below: *received_below });
        }
        self.taken.push_back((number, bytes));
        Some((number, self.encoder.finish().collect()))
    }

    pub fn on_committed(&mut self, number: u64, all: &mut Recorders) {
        self.committed = self.committed.max(number);
        while let Some((_, bytes)) = self.taken.pop_front_if(|(taken, _)| *taken <= number) {
            self.uncommitted_bytes -= bytes;
            all.uncommitted_bytes -= bytes;
        }
    }

    /// Whether its senders must wait for a commit. `budget` is the memory budget of the reactor's queues.
    #[inline]
    pub fn is_full(&self, all: &Recorders, budget: usize) -> bool {
        self.uncommitted_bytes
            > if all.uncommitted_bytes > budget / 4 { CROWDED_UNCOMMITTED_MAX } else { UNCOMMITTED_MAX }
    }

    #[inline]
    pub fn paused(&mut self) -> &mut PausedPublishers {
        &mut self.paused
    }

    #[cfg(test)]
    pub fn check_at_rest(&self) {
        assert!(self.open.is_none() && self.taken.is_empty() && self.paused.is_empty(), "a batch is not committed");
        assert!(self.detached.is_empty() && self.deletion.is_none() && self.pages_being_dropped == 0);
    }
}

/// Senders and holders.
impl Recorder {
    /// Returns how far the sender has been answered, and the refusals that it may not have heard of.
    pub fn open_sender(&mut self, gateway: ConnectionId, sender: Sender) -> (u64, Vec<(u64, u32, EnqueueResult)>) {
        self.gateways.insert(gateway, sender);
        let Some(answers) = self.senders.get(&sender) else { return (0, Vec::new()) };
        // A later version may have more reasons.
        let result = |code: u8| ENQUEUE_RESULTS.get(usize::from(code)).copied().unwrap_or(EnqueueResult::Unavailable);
        (answers.handled, answers.refusals.iter().map(|it| (it.first, it.count, result(it.result))).collect())
    }

    pub fn close_sender(&mut self, gateway: ConnectionId) {
        self.gateways.remove(&gateway);
        self.paused.forget(gateway);
        // A review passes over a sender that has a gateway.
        self.next_review = Time::EARLIEST;
    }

    /// The state hears of it with the sender's next answer.
    pub fn forget_refusals(&mut self, gateway: ConnectionId, below: u64) {
        if let Some(answers) = self.gateways.get(&gateway).and_then(|sender| self.senders.get_mut(sender)) {
            answers.received_below = answers.received_below.max(below);
            while answers.refusals.pop_front_if(|it| it.first + u64::from(it.count) <= below).is_some() {}
        }
    }

    fn holder_of(&self, recipient: Recipient) -> Option<Holder> {
        self.holders.get(&(recipient.channel, recipient.consumer)).copied()
    }

    pub fn bind_holder(&mut self, recipient: Recipient, consumer: NonZeroU64) -> Holder {
        let sender = *self.gateways.get(&recipient.channel.connection()).expect("its gateway has opened its sender");
        let holder = Holder { sender, consumer };
        self.holders.insert((recipient.channel, recipient.consumer), holder);
        holder
    }

    pub fn unbind_holder(&mut self, recipient: Recipient) -> Option<Holder> {
        self.holders.remove(&(recipient.channel, recipient.consumer))
    }

    /// Returns an earlier detached consumer of the same holder, which must be closed.
    pub fn add_detached(&mut self, holder: Holder, key: QueueConsumerKey, now: Time) -> Option<QueueConsumerKey> {
        self.next_review = self.next_review.min(now + DETACHED_MAX);
        self.detached.insert(holder, (key, now + DETACHED_MAX)).map(|(earlier, _)| earlier)
    }

    /// The state has this one as the active consumer already.
    pub fn restore_active(&mut self, key: QueueConsumerKey) {
        self.active = Some(key);
    }

    pub fn take_detached(&mut self, holder: Holder) -> Option<QueueConsumerKey> {
        self.detached.remove(&holder).map(|(key, _)| key)
    }

    pub fn take_detached_of(&mut self, gateway: ConnectionId) -> Vec<QueueConsumerKey> {
        let sender = *self.gateways.get(&gateway).expect("it has opened its sender");
        let holders = Holder { sender, consumer: NonZeroU64::MIN }..=Holder { sender, consumer: NonZeroU64::MAX };
        self.detached.extract_if(holders, |_, _| true).map(|(_, (key, _))| key).collect()
    }

    /// Forgets the senders that have ended, and returns the detached consumers that are to be closed.
    pub fn review(&mut self, view: &View, now: Time) -> Vec<QueueConsumerKey> {
        // A gateway outlives its sender's incarnation for a moment, and must find its answers meanwhile.
        let is_over = |sender: &Sender| {
            has_ended(sender.node, sender.incarnation, view) && !self.gateways.values().any(|open| open == sender)
        };
        for (sender, _) in self.senders.extract_if(.., |sender, _| is_over(sender)) {
            self.changed_senders.retain(|changed| *changed != sender);
            self.encoder.push(&Decision::Forget(sender));
        }
        let ended = self.detached.extract_if(.., |holder, (_, until)| *until <= now || is_over(&holder.sender));
        let ended = ended.map(|(_, (key, _))| key).collect();
        let next_end = self.detached.values().map(|(_, until)| *until).min().unwrap_or(Time::NEVER);
        self.next_review = next_end.max(now + REVIEW_INTERVAL_MIN);
        ended
    }
}

/// The deletion. It is submitted only once the flag that closes the queue is committed. Otherwise a later leader could
/// confirm messages that the deletion then takes with it.
impl Recorder {
    pub fn close(&mut self, reply: Option<(ReplyTo, Answer)>) {
        self.set_flags(Flags { is_closed: true, ..self.flags });
        self.deletion = Some(Box::new(Deletion::Closing(None, reply)));
    }

    /// The deletion has failed. Returns whether the queue may serve again.
    pub fn reopen(&mut self, now: Time) -> bool {
        // The failure may be that of an earlier leader on this reactor.
        let Some(deletion @ Deletion::Submitted) = self.deletion.as_deref_mut() else { return false };
        if self.is_closed_for_good {
            *deletion = Deletion::RetryAt(now + DELETION_RETRY);
            return false;
        }
        self.deletion = None;
        self.set_flags(Flags { is_closed: false, ..self.flags });
        true
    }

    pub fn will_retry_deletion(&self) -> bool {
        matches!(self.deletion.as_deref(), Some(Deletion::RetryAt(_)))
    }

    /// Whether the deletion is to be submitted now. [`Recorder::take_deletion_reply`] must then follow.
    pub fn is_deletion_due(&self, now: Time) -> bool {
        match self.deletion.as_deref() {
            Some(Deletion::Closing(Some(batch), _)) => *batch <= self.committed,
            Some(Deletion::RetryAt(time)) => *time <= now,
            _ => false,
        }
    }

    pub fn take_deletion_reply(&mut self) -> Option<(ReplyTo, Answer)> {
        match mem::replace(self.deletion.as_deref_mut()?, Deletion::Submitted) {
            Deletion::Closing(_, reply) => reply,
            Deletion::Submitted | Deletion::RetryAt(_) => None,
        }
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        let retry = if let Some(Deletion::RetryAt(time)) = self.deletion.as_deref() { *time } else { Time::NEVER };
        retry.min(self.next_review).min(self.next_copy_report)
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU16;

    use super::*;
    use crate::ids::test_key;

    #[test]
    fn consumers_that_were_detached_one_by_one_are_closed_in_few_reviews_and_none_early() {
        let mut recorder = Recorder::new(ClockOffset(0), Vec::new(), Flags::default(), &mut Recorders::default());
        let sender = Sender { node: NodeNumber(NonZeroU16::MIN), incarnation: 1, number: 0 };
        let detached_at = |index: usize| Time(0) + Duration::from_millis(index as u64);
        for index in 0..1000 {
            let holder = Holder { sender, consumer: NonZeroU64::MIN.saturating_add(index as u64) };
            recorder.add_detached(holder, test_key(index), detached_at(index));
        }
        let (mut reviews, mut closed) = (0, 0);
        while recorder.next_review != Time::NEVER {
            let now = recorder.next_review;
            (reviews, closed) = (reviews + 1, closed + recorder.review(&View::default(), now).len());
            assert_eq!(closed, (0..1000).filter(|index| detached_at(*index) + DETACHED_MAX <= now).count());
        }
        assert_eq!((reviews, closed), (5, 1000));
    }
}
