//! What the gateway to a leader's queue does beyond others.
//!
//! That queue runs ahead of its group's log, so the gateway *holds* each frame until the decisions that were made before
//! it are committed. It answers a repeated publish from the queue's record of its sender. Its consumers outlive it.

use std::collections::VecDeque;
use std::mem;
use std::num::NonZeroU64;

use super::{Context, Gateway, Mode, State};
use crate::cluster::Violation;
use crate::ids::ConsumerKey;
use crate::message::Run;
use crate::queue::remote::frames::{
    Attach, ConsumerNumber, Ending, GatewayFrame, GatewayNotice, ProxyNotice, RANGES_KEPT, ResultRange, SessionAnswer,
    SessionEvent,
};
use crate::queue::{EnqueueResult, QueueCommand, Recipient};
use crate::shard::queues::Queues;

/// An emptied list gives back its room beyond this.
const KEPT_CAPACITY: usize = 16;

pub struct Replicated {
    /// The sender's publishes up to this sequence number had been handled when the session began.
    answered: u64,
    /// Those of them that were not accepted, in rising order: the first, the count and the result.
    refusals: Vec<(u64, u32, EnqueueResult)>,
    /// Each with the batch that must be committed first. One without a batch waits for the queue's deletion.
    held: VecDeque<(Option<u64>, GatewayFrame)>,
    is_deleted: bool,
}

impl Replicated {
    pub fn new((answered, refusals): (u64, Vec<(u64, u32, EnqueueResult)>)) -> Self {
        Self { answered, refusals, held: VecDeque::new(), is_deleted: false }
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.held.capacity() * size_of::<(Option<u64>, GatewayFrame)>()
    }

    fn result_of(&self, sequence: u64) -> EnqueueResult {
        let next = self.refusals.partition_point(|(first, count, _)| first + u64::from(*count) <= sequence);
        self.refusals.get(next).filter(|(first, ..)| *first <= sequence).map_or(EnqueueResult::Accepted, |it| it.2)
    }
}

/// What may still be said of a deleted queue, whose last decisions will never be committed. The end of the session answers
/// the rest.
fn outlives_deletion(frame: &GatewayFrame) -> bool {
    match frame {
        GatewayFrame::Results(_) | GatewayFrame::Deliver(..) | GatewayFrame::Progress { .. } => false,
        GatewayFrame::Answer(_, answer) => !matches!(answer, SessionAnswer::Got { .. }),
        _ => true,
    }
}

impl Gateway {
    #[inline]
    pub fn is_replicated(&self) -> bool {
        matches!(self.mode, Mode::Replicated(_))
    }

    #[inline]
    fn replicated(&mut self) -> &mut Replicated {
        let Mode::Replicated(replicated) = &mut self.mode else { unreachable!("the caller has looked") };
        replicated
    }

    /// Sends a frame when all that the queue has decided so far is committed.
    pub(super) fn hold_frame(&mut self, frame: GatewayFrame, cx: &mut Context<'_>) {
        let mark = cx.queues.mark(self.queue_key(), cx.shard);
        let Replicated { held, is_deleted, .. } = self.replicated();
        let is_committed = held.is_empty() && mark.as_ref().is_some_and(|mark| mark.batch <= mark.committed);
        if !is_committed && !*is_deleted {
            held.push_back((mark.map(|mark| mark.batch), frame));
        } else if !*is_deleted || outlives_deletion(&frame) {
            self.send_at_once(frame, cx.shard);
        }
    }

    /// The results that wait for one batch share frames.
    #[inline]
    pub(super) fn hold_results(&mut self, range: ResultRange, cx: &mut Context<'_>) {
        let batch = cx.queues.mark(self.queue_key(), cx.shard).map(|mark| mark.batch);
        if let Some((_, GatewayFrame::Results(ranges))) = self.replicated().held.back_mut().filter(|it| it.0 == batch) {
            if ranges.last_mut().is_some_and(|last| last.try_extend(range)) {
                return;
            }
            if ranges.len() < RANGES_KEPT {
                return ranges.push(range);
            }
        }
        self.hold_frame(GatewayFrame::Results([range].into_iter().collect()), cx);
    }

    pub fn on_committed(&mut self, committed: u64, cx: &mut Context<'_>) {
        let (link, session) = (self.link, self.session);
        let Mode::Replicated(replicated) = &mut self.mode else { return };
        let held = &mut replicated.held;
        let before = held.len();
        while let Some((_, frame)) = held.pop_front_if(|(batch, _)| batch.is_some_and(|batch| batch <= committed)) {
            cx.shard.cluster_mut().send_to_proxy(link, session, frame);
        }
        cx.shard.budget.spend(before - held.len());
        // Steady traffic keeps its room, since more is decided before a commit comes.
        if held.is_empty() && before <= KEPT_CAPACITY {
            held.shrink_to(KEPT_CAPACITY);
        }
        self.end_if_nothing_is_owed(cx);
    }

    pub(super) fn on_replicated_queue_deleted(&mut self, cx: &mut Context<'_>) {
        let replicated = self.replicated();
        replicated.is_deleted = true;
        for (_, frame) in mem::take(&mut replicated.held).into_iter().filter(|(_, frame)| outlives_deletion(frame)) {
            cx.shard.cluster_mut().send_to_proxy(self.link, self.session, frame);
        }
    }

    /// Answers the messages of a run that the queue has had before, and takes them off. Returns the next one's number.
    #[inline]
    pub(super) fn answer_repeats(
        &mut self,
        mut next: NonZeroU64,
        messages: &mut Run,
        cx: &mut Context<'_>,
    ) -> NonZeroU64 {
        while next.get() <= self.replicated().answered && messages.next().is_some() {
            let result = self.replicated().result_of(next.get());
            self.hold_results(ResultRange { first: next.get(), count: 1, result }, cx);
            next = next.saturating_add(1);
        }
        next
    }

    pub fn on_notice(&mut self, notice: ProxyNotice, cx: &mut Context<'_>) -> Result<(), Violation> {
        let takes_commands = self.takes_commands(cx);
        match (notice, &self.mode) {
            (ProxyNotice::Keeping, Mode::Draining) => self.mode = Mode::Drained,
            // It is about results that this gateway has sent before its queue was replicated.
            (ProxyNotice::Received(_), Mode::Drained) => {}
            (ProxyNotice::Keeping, _) | (_, Mode::Plain | Mode::Draining | Mode::Drained) => {
                return Err("a notice does not fit its session".into());
            }
            _ if !takes_commands => {}
            (ProxyNotice::Attach(attach), _) => self.attach(*attach, cx)?,
            (ProxyNotice::AllAttached, _) => cx.queues.close_detached(self.queue_key(), self.id, cx.shard),
            (ProxyNotice::Received(below), _) => cx.queues.forget_refusals(self.queue_key(), self.id, below),
        }
        Ok(())
    }

    fn attach(&mut self, attach: Attach, cx: &mut Context<'_>) -> Result<(), Violation> {
        if cx.queues.actors().get(self.queue_key()).is_some_and(|actor| actor.queue.is_hidden()) {
            return Err("a delayed exchange has no consumers".into());
        }
        let Attach { consumer: number, seen, options, debt, place } = attach;
        let wants_subscription = options.is_some();
        let own = self.add_consumer(number, wants_subscription, options.as_ref().is_some_and(|it| it.no_ack))?;
        if options.as_ref().is_some_and(|options| options.uses_global_prefetch) {
            self.slots(own, cx).set_free_slots(0);
        }
        let (queue, recipient) = (self.queue_key(), self.recipient(own));
        let (key, is_subscribed) = cx.queues.attach(queue, (recipient, number), options, place, seen, cx.shard);
        let consumer = self.consumers.get_mut(own).expect("it has just been added");
        (consumer.key, consumer.is_subscribed, consumer.last_delivery) =
            (Some(key), is_subscribed, NonZeroU64::new(seen));
        if debt > 0 {
            self.tell_queue(QueueCommand::WithholdCredit(key, debt as usize), cx);
        }
        // Another has become the exclusive consumer meanwhile. Its client gets a cancel.
        if wants_subscription && !is_subscribed {
            self.send(GatewayFrame::Event(number, SessionEvent::QueueDeleted), cx);
        }
        Ok(())
    }

    pub(super) fn bind_holder(&self, own: ConsumerKey, number: ConsumerNumber, cx: &mut Context<'_>) {
        if self.is_replicated() {
            cx.queues.bind_holder(self.queue_key(), self.recipient(own), number);
        }
    }

    pub(super) fn unbind_holder(&self, holder: Recipient, cx: &mut Context<'_>) {
        if self.is_replicated() {
            cx.queues.unbind_holder(self.queue_key(), holder);
        }
    }

    /// The session is over, and its proxy may come back for its consumers. They all go in one step, or the queue would
    /// deliver to the rest meanwhile.
    pub(super) fn detach_consumers(&mut self, cx: &mut Context<'_>) {
        self.replicated().held.clear();
        for own in Vec::from_iter(self.by_number.values().copied()) {
            self.detach_consumer(own, cx);
        }
    }

    /// One that a request names stays until that has been answered, since the queue may yet lend it a message.
    pub(super) fn detach_consumer(&mut self, own: ConsumerKey, cx: &mut Context<'_>) {
        cx.shard.budget.spend(2);
        if self.consumers.get(own).is_none_or(|consumer| consumer.requests > 0) {
            return;
        }
        let holder = self.recipient(own);
        let closed = self.remove_consumer(own, None);
        if let Some(key) = closed.key {
            cx.queues.detach(self.queue_key(), key, cx.shard);
        }
        closed.free_slots(cx.queues);
        self.unbind_holder(holder, cx);
    }

    /// It is about to be removed.
    pub fn leave_queue(&self, queues: &mut Queues) {
        if self.is_replicated() {
            queues.close_sender(self.queue_key(), self.id);
        }
    }

    /// Ends the session at once, and says so. What was held is never sent: the proxy asks the next leader for it.
    pub fn end_now(&mut self, cx: &mut Context<'_>) {
        if !self.has_ended() {
            cx.shard.cluster_mut().send_to_proxy(self.link, self.session, GatewayFrame::Ended(Ending::Away));
            self.end(cx);
        }
    }

    /// The queue that it knew is gone, and will answer nothing more.
    pub fn on_deposed(&mut self, cx: &mut Context<'_>) {
        if self.is_replicated() {
            self.consumers.iter_mut().for_each(|(_, consumer)| (consumer.key, consumer.requests) = (None, 0));
            self.awaited.clear();
            self.missing_results = 0;
            self.end_now(cx);
            self.detach_consumers(cx);
        }
    }
}

/// An unreplicated queue's gateway, when the queue is to be replicated.
impl Gateway {
    /// The proxy has not kept what is on its way, so all of that is carried out and answered first.
    pub fn begin_draining(&mut self, cx: &mut Context<'_>) {
        if matches!(self.mode, Mode::Plain) && self.state == State::Open {
            self.mode = Mode::Draining;
            self.send(GatewayFrame::Notice(GatewayNotice::Replicating), cx);
        }
    }

    pub fn is_drained(&self) -> bool {
        let owes_nothing = self.missing_results == 0 && self.awaited.is_empty();
        matches!(self.mode, Mode::Drained) && self.state == State::Open && owes_nothing
    }

    /// Its consumers stay in the queue, as holders.
    pub fn end_drained(&mut self, cx: &mut Context<'_>) {
        self.consumers.iter_mut().for_each(|(_, consumer)| consumer.key = None);
        self.send(GatewayFrame::Ended(Ending::Away), cx);
        self.end(cx);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::context::{ChannelEvent, Command};
    use crate::ids::{ConnectionId, test_key};
    use crate::queue::Answer;
    use crate::shard::Shard;
    use crate::shard::peers::gateways::link::GatewayLink;
    use crate::time::Time;

    #[test]
    fn after_its_session_each_consumer_goes_with_its_last_answer_and_costs_the_others_nothing() {
        const CONSUMERS: u64 = 1000;
        let Shard { queues, context: shard, .. } = &mut Shard::new(0, 1, [0; 32], Time(0));
        let (link, closes, kept_grants) = (&mut GatewayLink::default(), &mut VecDeque::new(), &mut VecDeque::new());
        let cx = &mut Context { shard, queues, link, unsent_max: 0, closes, kept_grants };
        let id = ConnectionId { accepting_reactor: 0, key: test_key(0) };
        let replicated = Some(Replicated::new((0, Vec::new())));
        let mut gateway =
            Gateway::new((id.key, id), (test_key(0), 0), Some(test_key(0)), None, NonZeroU64::MIN, replicated);
        let add = |number| {
            let own = gateway.add_consumer(NonZeroU64::new(number).unwrap(), false, false).unwrap();
            gateway.consumers.get_mut(own).unwrap().key = Some(test_key(number as usize));
            (own, [0, 1].map(|_| gateway.await_answer(number, Some(own))))
        };
        let asking = Vec::from_iter((1..=CONSUMERS).map(add));
        let idle = gateway.add_consumer(NonZeroU64::MAX, true, false).unwrap();

        gateway.end(cx);
        assert_eq!(gateway.number_of(idle), None);
        let spent = cx.shard.budget.spent();
        for (own, tickets) in asking {
            for ticket in tickets {
                assert!(gateway.number_of(own).is_some() && !gateway.is_over());
                gateway.on_event(Command::Channel(id.channel(0, ticket), ChannelEvent::Answer(Answer::Empty)), cx);
            }
            assert_eq!(gateway.number_of(own), None);
        }
        assert!(gateway.is_over());
        assert!(cx.shard.budget.spent() - spent < 10 * CONSUMERS as usize);
    }
}
