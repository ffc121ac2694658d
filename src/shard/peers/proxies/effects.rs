//! Turns a proxy's effects into frames and commands.

use super::services::Context;
use crate::amqp::ReplyCode;
use crate::catalog::{Definition, DefinitionCommand};
use crate::context::drops::DropCause;
use crate::context::meters::Stat;
use crate::context::tracer::Action;
use crate::context::{ChannelEvent, PendingDefinition};
use crate::ids::{ChannelId, FenceKey, LinkKey, NodeNumber, QueueAddress, QueueKey};
use crate::message::{Message, Run};
use crate::queue::remote::frames::{Ending, ProxyFrame, ProxyNotice, SessionCommand};
use crate::queue::remote::{ProxyEffects, Slots};
use crate::queue::{Answer, ConsumerEvent, Delivery, EnqueueResult, Origin, PrefetchSlot, Recipient, ReplyTo};

/// What a proxy stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Queue(QueueKey),
    /// The channels that one reactor of a peer has accepted, for their direct replies.
    Replies(NodeNumber, u16),
}

pub struct ProxyInfo {
    pub target: Target,
    /// For a replicated queue, it is the node that leads or was last asked.
    pub home: NodeNumber,
    pub subscriptions: u32,
    /// The link and the number of its session, from when it begins to open one.
    pub session: Option<(LinkKey, u32)>,
    /// Who must hear that the queue is gone, once it has left this reactor's catalog. A channel that hears so runs its
    /// operation again, and would spin while its catalog still had the queue.
    pub awaiting_catalog: Vec<ReplyTo>,
}

pub struct Effects<'a, 'b> {
    pub info: &'a mut ProxyInfo,
    pub cx: &'a mut Context<'b>,
}

impl ProxyEffects for Effects<'_, '_> {
    #[inline]
    fn send(&mut self, sequence: u64, command: SessionCommand) {
        let (link, session) = self.info.session.expect("a proxy sends only in a session");
        self.cx.shard.cluster_mut().send_to_gateway(link, session, ProxyFrame::Command(sequence, command));
    }

    fn send_notice(&mut self, notice: ProxyNotice) {
        let (link, session) = self.info.session.expect("a proxy sends only in a session");
        self.cx.shard.cluster_mut().send_to_gateway(link, session, ProxyFrame::Notice(notice));
    }

    #[inline]
    fn enqueued(&mut self, origin: Origin, result: EnqueueResult) {
        self.cx.shard.outboxes.enqueued(origin, result);
    }

    fn note_loss(&mut self, message: &Message) {
        let (Target::Queue(key), shard) = (self.info.target, &mut *self.cx.shard) else { return };
        let Some(record) = shard.catalog.queues.get(key) else { return };
        shard.meters.count(record.vhost, Stat::Discarded, 1);
        let queue = record.delayed_exchange.is_none().then(|| record.definition.name.clone());
        shard.note_drop(record.vhost, DropCause::in_queue("unavailable", queue), message.envelope(), None);
        shard.trace_in_queue(key, message, &[], || Action::Dropped { reason: "unavailable".into() });
    }

    fn answer(&mut self, reply_to: ReplyTo, answer: Answer) {
        self.cx.shard.outboxes.answer(reply_to, answer);
    }

    fn answer_without_queue(&mut self, reply_to: ReplyTo, ending: Ending, is_plain_delete: bool) {
        let (Target::Queue(key), shard) = (self.info.target, &mut *self.cx.shard) else {
            unreachable!("only a queue gets requests")
        };
        let Some(record) = shard.catalog.queues.get(key) else { return shard.outboxes.answer(reply_to, Answer::Gone) };
        let queue = &record.definition;
        if ending == Ending::Deleted {
            self.info.awaiting_catalog.push(reply_to);
        } else if queue.replication().is_some() {
            let reason = format!("{queue} has no leader; a majority of its members cannot be reached");
            shard.outboxes.answer(reply_to, Answer::Refused(ReplyCode::NotFound.because(reason)));
        } else if is_plain_delete && !queue.is_stored() {
            // A durable queue's home may be only cut off, and still be confirming publishes that this would lose.
            let (address, reply) =
                (QueueAddress { key, reactor: shard.reactor() }, Some((reply_to, Answer::Removed(0))));
            let deletion = DefinitionCommand::Delete(Definition::Queue(queue.clone()));
            shard.outboxes.define(deletion, PendingDefinition::QueueDeletion { queue: address, reply });
        } else {
            let home = shard.cluster().view.node(self.info.home).map_or("", |node| &node.name);
            let durable = if queue.is_stored() { "durable " } else { "" };
            let reason = format!("home node 'leveret@{home}' of {durable}{queue} is down or inaccessible");
            shard.outboxes.answer(reply_to, Answer::Refused(ReplyCode::NotFound.because(reason)));
        }
    }

    #[inline]
    fn deliver(&mut self, to: Recipient, run: Delivery<Run>) {
        self.cx.shard.outboxes.deliver(to, run);
    }

    fn notify(&mut self, to: Recipient, event: ConsumerEvent) {
        self.cx.shard.outboxes.send_to_channel(to.channel, ChannelEvent::Consumer(to.consumer, event));
    }

    /// A consumer of a sharded exchange gets the shard at its node that has the fewest.
    fn count_subscriptions(&mut self, change: i32) {
        self.info.subscriptions = self.info.subscriptions.checked_add_signed(change).expect("each ends once");
        if let Target::Queue(key) = self.info.target
            && let Some(record) = self.cx.shard.catalog.queues.get(key).filter(|it| it.definition.is_at_home())
        {
            record.definition.set_consumer_count(self.info.subscriptions);
        }
    }

    fn finish_fence(&mut self, fence: FenceKey) {
        self.cx.services.fences.finish_part(fence, &mut self.cx.shard.outboxes);
    }

    fn take_slots(&mut self, channel: ChannelId, wanted: u32, no_ack: bool) -> Slots {
        // The channel has never had a limit, or has closed. Then it has closed its consumers too.
        let Some(slots) = self.cx.queues.global_prefetch(channel) else { return Slots::NoLimit };
        // The others are left for the channel's other consumers, since these are gone for a round trip.
        let share = wanted.min(slots.free_slots().div_ceil(2));
        match slots.take_slot(no_ack) {
            PrefetchSlot::Full => Slots::Full,
            PrefetchSlot::NotNeeded if slots.limit() == 0 || !no_ack => Slots::NoLimit,
            PrefetchSlot::NotNeeded => Slots::Granted(wanted),
            PrefetchSlot::Taken => Slots::Granted(
                1 + (1..share).take_while(|_| slots.take_slot(false) == PrefetchSlot::Taken).count() as u32,
            ),
        }
    }

    fn free_slots(&mut self, channel: ChannelId, count: u32) {
        if let Some(slots) = self.cx.queues.global_prefetch(channel) {
            (0..count).for_each(|_| slots.release_slot());
        }
    }
}
