//! What a channel tells traces and the firehose. None of it runs while both are off.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use super::Channel;
use crate::amqp::text;
use crate::client::firehose::{FirehoseCopy, Party};
use crate::client::output::Output;
use crate::client::{Client, Context, direct_reply};
use crate::context::tracer::{Action, DIRECT_REPLY, Followed, Receipt, Site};
use crate::ids::{ConsumerKey, QueueAddress, QueueKey};
use crate::message::{Message, Run};
use crate::queue::{Disposition, Origin, PublishNumbers};

/// The traced messages that the channel has more to tell about. They move with it to another reactor.
#[derive(Default)]
pub struct FollowedMessages {
    /// By their numbers.
    publishes: BTreeMap<u64, Followed>,
    /// By their tags.
    deliveries: BTreeMap<u64, Followed>,
}

/// How a message reaches the client.
pub enum Via {
    Consumer(ConsumerKey),
    Get(QueueKey),
    DirectReply,
}

impl Channel {
    fn party<'a>(&self, client: &'a Client) -> Party<'a> {
        Party { login: &client.login, connection: &client.options.connection_name, channel: self.id().number }
    }

    /// A run is about to take its numbers, and go along the publisher's last route.
    #[cold]
    pub(super) fn trace_run(&mut self, run: &Run, cx: &mut Context<'_, impl Output>) {
        let vhost = cx.client.login.vhost;
        let has_firehose = cx.shard.catalog.vhost(vhost).is_some_and(|it| it.definition.is_tracing);
        if !has_firehose && !cx.shard.tracer.has_trace(vhost, cx.shard.now) {
            return;
        }
        let route = self.publisher.last_route();
        let (queues, is_returned) = (route.queues.clone(), route.mandatory || route.options.immediate);
        for (number, message) in (self.confirms.next_number().get()..).zip(run.iter()) {
            let is_reply = direct_reply::is_reply(message);
            let Some(followed) = self.trace_publish(message, &queues, is_reply, cx) else { continue };
            if queues.is_empty() && !is_reply {
                let dropped = Action::Dropped { reason: "unroutable".into() };
                cx.shard.tracer.note(&followed, if is_returned { &Action::Returned } else { &dropped });
            }
            if self.confirms.is_selected() {
                self.followed.get_or_insert_default().publishes.insert(number, followed);
            }
        }
    }

    #[cold]
    pub(super) fn trace_publish(
        &mut self,
        message: &Message,
        targets: &[QueueAddress],
        is_reply: bool,
        cx: &mut Context<'_, impl Output>,
    ) -> Option<Followed> {
        let (party, site) = (self.party(cx.client), Site::Exchange { targets, is_reply });
        let followed = cx.shard.trace(party.login.vhost, message, site, || Action::Published(party.to_actor()));
        if let Some(copy) = FirehoseCopy::of_publish(message, targets, party, cx.shard) {
            self.send_copy(&copy, cx);
        }
        followed
    }

    fn send_copy(&mut self, copy: &FirehoseCopy, cx: &mut Context<'_, impl Output>) {
        let (origin, shard) = (Origin::Channel(self.id(), None), &mut *cx.shard);
        for queue in &copy.queues {
            self.sender.note_use(queue.reactor, &shard.outboxes);
            shard.outboxes.publish(*queue, copy.message.clone().into(), FirehoseCopy::OPTIONS, origin);
            if shard.outboxes.is_congested(queue.reactor) {
                shard.backpressure.congested.pause(cx.client.id, &mut shard.outboxes);
            }
        }
    }

    /// Tells what has become of publishes. A return is followed by a confirm, and any other action is the last.
    #[cold]
    pub(super) fn trace_results(&mut self, numbers: PublishNumbers, action: Action, cx: &mut Context<'_, impl Output>) {
        let Some(FollowedMessages { publishes, .. }) = self.followed.as_deref_mut() else { return };
        for number in numbers.iter().map(u64::from) {
            publishes.get(&number).into_iter().for_each(|followed| cx.shard.tracer.note(followed, &action));
            if !matches!(action, Action::Returned) {
                publishes.remove(&number);
            }
        }
        self.forget_if_done(cx);
    }

    /// The client has just been given these messages, with the latest tags.
    #[cold]
    pub(super) fn trace_deliveries(
        &mut self,
        messages: &Run,
        via: Via,
        (redelivered, no_ack): (bool, bool),
        cx: &mut Context<'_, impl Output>,
    ) {
        let (queue, tag) = match via {
            Via::Consumer(key) => {
                let Some(consumer) = self.consumers.all.get(key) else { return };
                (Some(consumer.queue.key), consumer.subscription.as_ref().map(|it| it.tag.clone()))
            }
            Via::Get(queue) => (Some(queue), None),
            Via::DirectReply => (None, self.reply_consumer.as_ref().map(|it| it.tag.clone())),
        };
        let record = queue.map(|key| cx.shard.catalog.queues.get(key));
        // The queue may have been deleted since.
        let Some(name) = record.map_or(Some(DIRECT_REPLY.into()), |it| Some(it?.definition.name.clone())) else {
            return;
        };
        let site = queue.map_or(Site::DirectReply, |key| Site::Queue(key, &[]));
        let first_tag = self.consumers.last_delivery_tag + 1 - messages.len() as u64;
        for (delivery_tag, message) in (first_tag..).zip(messages.iter()) {
            let party = self.party(cx.client);
            let action = || {
                let consumer_tag = tag.as_deref().map(|tag| text(tag).into());
                let receipt = Receipt { actor: party.to_actor(), consumer_tag, redelivered, no_ack };
                if matches!(via, Via::Get(_)) { Action::Got(receipt) } else { Action::Delivered(receipt) }
            };
            if let Some(followed) = cx.shard.trace(party.login.vhost, message, site, action).filter(|_| !no_ack) {
                self.followed.get_or_insert_default().deliveries.insert(delivery_tag, followed);
            }
            if let Some(copy) = FirehoseCopy::of_delivery(message, (&name, redelivered), party, cx.shard) {
                self.send_copy(&copy, cx);
            }
        }
    }

    #[cold]
    pub(super) fn trace_settled(
        &mut self,
        tags: impl RangeBounds<u64>,
        disposition: Disposition,
        cx: &mut Context<'_, impl Output>,
    ) {
        self.end_deliveries(tags, &disposition.into(), cx);
    }

    /// The channel closes, after what is left of a multiple settlement.
    #[cold]
    pub(super) fn trace_close(&mut self, settlement: Option<(u64, Disposition)>, cx: &mut Context<'_, impl Output>) {
        settlement.into_iter().for_each(|(last, disposition)| self.trace_settled(..=last, disposition, cx));
        self.end_deliveries(.., &Action::Requeued { reason: "channel_closed".into() }, cx);
        self.followed = None;
    }

    fn end_deliveries(&mut self, tags: impl RangeBounds<u64>, action: &Action, cx: &mut Context<'_, impl Output>) {
        let Some(FollowedMessages { deliveries, .. }) = self.followed.as_deref_mut() else { return };
        for (_, followed) in deliveries.extract_if(tags, |_, _| true) {
            cx.shard.budget.spend(1);
            cx.shard.tracer.note(&followed, action);
        }
        self.forget_if_done(cx);
    }

    fn forget_if_done(&mut self, cx: &mut Context<'_, impl Output>) {
        let has_trace = cx.shard.tracer.has_trace(cx.client.login.vhost, cx.shard.now);
        self.followed.take_if(|it| !has_trace || (it.publishes.is_empty() && it.deliveries.is_empty()));
    }
}
