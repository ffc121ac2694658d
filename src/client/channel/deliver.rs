//! Messages on their way to the client, and the credit that lets their queues send more.

use std::num::NonZeroU32;

use super::Channel;
use crate::amqp::{Exception, ReplyCode};
use crate::client::Context;
use crate::client::consumers::{PrefetchUse, Unacked};
use crate::client::output::{Content, Output};
use crate::context::meters::Stat;
use crate::context::{ChannelEvent, DirectReply, DirectReplyContent, Outboxes};
use crate::ids::ConsumerKey;
use crate::message::{Envelope, Message, Rewriter, Run};
use crate::queue::{Answer, Delivery, EnqueueResult, PropertiesMax, QueueCommand, ReplyTo, TooLarge};

/// Direct replies are dropped while the requester leaves this much unread, since they have no queue to wait in.
const UNREAD_REPLIES_MAX: usize = 64 << 20;
/// A larger body is not copied for writing, so it costs no more.
const COPIED_MAX: usize = 16 << 10;

/// `count` is the value for `x-delivery-count`, if that header is to be set.
#[inline(always)]
fn content<'a>(message: &'a Message, count: Option<NonZeroU32>, rewriter: &'a mut Rewriter) -> Content<'a> {
    let mut envelope = message.envelope();
    if let Some(count) = count {
        envelope.properties = rewriter.with_header(envelope, "x-delivery-count", count.get().into());
    }
    Content { envelope, message }
}

#[cold]
fn with_delivery_count(messages: &Run, count: Option<NonZeroU32>, rewriter: &mut Rewriter) -> Run {
    let mut counted = Run::default();
    messages.iter().for_each(|message| counted.push(message.with_envelope(content(message, count, rewriter).envelope)));
    counted
}

/// What writing a message costs, in steps.
#[inline]
fn write_cost(message: &Message) -> usize {
    message.body().len().min(COPIED_MAX) / 512
}

fn too_large(TooLarge(len): TooLarge, PropertiesMax(max): PropertiesMax, outcome: &str) -> Exception {
    ReplyCode::PreconditionFailed.because(format!(
        "a message's properties take {len} bytes, and this connection's frame_max leaves room for {max}; {outcome}"
    ))
}

impl Channel {
    #[inline(never)]
    pub(super) fn deliver(&mut self, key: ConsumerKey, run: Delivery<Run>, cx: &mut Context<'_, impl Output>) {
        // A stale key means that the consumer has closed. The queue then requeues what was on its way.
        let Some(consumer) = self.consumers.all.get_mut(key) else { return };
        let Delivery { message: mut messages, number: first_number, count, redelivered, has_prefetch_slot } = run;
        let consumer_tag = consumer.subscription.as_ref().map_or(&[][..], |subscription| &subscription.tag);
        let (first_tag, len) = (self.consumers.last_delivery_tag + 1, messages.len() as u64);
        let memory_bytes = messages.memory_bytes();
        if count.is_some() {
            messages = with_delivery_count(&messages, count, &mut cx.shard.rewriter);
        }
        cx.output.deliver(consumer_tag, first_tag, redelivered, &messages);
        self.consumers.last_delivery_tag += len;
        cx.shard.budget.spend(len as usize + memory_bytes.min(len as usize * COPIED_MAX) / 512);
        cx.client.affinity.count(consumer.queue.reactor, cx.shard.reactor(), len);

        // Credit goes back only as the client reads. One that stops reading then holds up nobody.
        let is_credit_due = consumer.credit.spend(memory_bytes);
        consumer.counts.delivered += len;
        if let Some(first) = first_number {
            let delivered_at = cx.shard.now;
            consumer.last_seen = Some(first.saturating_add(len - 1));
            consumer.unsettled += len as usize;
            for index in 0..len {
                let (number, prefetch_use) =
                    (first.saturating_add(index), self.consumers.prefetch_use(has_prefetch_slot));
                let unacked = Unacked { consumer: key, number, delivered_at, prefetch_use, disposition: None };
                self.consumers.unacked.push(first_tag + index, unacked);
            }
        }
        if is_credit_due {
            self.return_credit(key, cx);
        }
        self.count(if first_number.is_some() { Stat::Delivered } else { Stat::DeliveredNoAck }, len, cx);
        if redelivered {
            self.count(Stat::Redelivered, len, cx);
        }
    }

    #[inline(never)]
    pub(super) fn return_credit(&mut self, key: ConsumerKey, cx: &mut Context<'_, impl Output>) {
        if cx.output.defer_credit(key) {
            self.consumers.all.get_mut(key).expect("it has just had a delivery").credit.defer();
        } else {
            self.grant_credit(key, &mut cx.shard.outboxes);
        }
    }

    /// Gives a consumer's queue credit for all that it has delivered. The consumer may have closed meanwhile.
    pub fn grant_credit(&mut self, key: ConsumerKey, outboxes: &mut Outboxes) {
        let Some(consumer) = self.consumers.all.get_mut(key) else { return };
        let bytes = consumer.credit.take();
        if let Some(key) = consumer.queue_key {
            // No reply depends on this, so it needs no fence.
            outboxes.send_to_queue(consumer.queue, QueueCommand::Credit(key, bytes));
        }
    }

    /// Answers a get.
    pub(super) fn deliver_fetched(
        &mut self,
        consumer: Option<ConsumerKey>,
        delivery: &Delivery,
        remaining: u32,
        cx: &mut Context<'_, impl Output>,
    ) {
        self.flush_confirms(&mut cx.output);
        self.consumers.last_delivery_tag += 1;
        let tag = self.consumers.last_delivery_tag;
        cx.output.deliver_fetched(
            tag,
            delivery.redelivered,
            remaining,
            content(&delivery.message, delivery.count, &mut cx.shard.rewriter),
        );
        cx.shard.budget.spend(write_cost(&delivery.message));
        if let Some((key, number)) = consumer.zip(delivery.number) {
            let consumer = self.consumers.all.get_mut(key).expect("its queue has just accepted it");
            (consumer.last_seen, consumer.unsettled) = (Some(number), consumer.unsettled + 1);
            let (delivered_at, prefetch_use) = (cx.shard.now, PrefetchUse::Exempt);
            let unacked = Unacked { consumer: key, number, delivered_at, prefetch_use, disposition: None };
            self.consumers.unacked.push(tag, unacked);
        }
        self.count(if delivery.number.is_some() { Stat::Got } else { Stat::GotNoAck }, 1, cx);
        self.count(Stat::Redelivered, delivery.redelivered.into(), cx);
    }

    /// A queue has kept back a message that the client cannot receive. Returns the error that closes the channel.
    ///
    /// What the channel holds goes back as if the client had never seen it. Otherwise a client that connects again
    /// and again would use up the delivery limit of the messages that are ahead of the large one.
    #[cold]
    pub(super) fn on_too_large(&mut self, len: TooLarge, cx: &Context<'_, impl Output>) -> Exception {
        self.consumers.all.iter_mut().for_each(|(_, consumer)| consumer.last_seen = None);
        too_large(len, cx.client.options.properties_max, "the message stays in its queue")
    }

    pub(super) fn return_message(&mut self, message: &Message, code: ReplyCode, cx: &mut Context<'_, impl Output>) {
        // Confirms of earlier messages go first: some clients take a return to be about the next confirm.
        self.flush_confirms(&mut cx.output);
        if !self.is_open() {
            return;
        }
        let mut envelope = message.envelope();
        // The publisher must hear of it somehow, or it would take the confirm to mean that the message was routed.
        if cx.client.options.properties_max.check(message, None).is_err() {
            envelope = Envelope { properties: cx.shard.rewriter.without_headers(envelope), ..envelope };
        }
        cx.output.return_message(code, Content { envelope, message });
        cx.shard.budget.spend(write_cost(message));
    }

    pub(super) fn on_direct_reply(
        &mut self,
        reply: DirectReply,
        cx: &mut Context<'_, impl Output>,
    ) -> Result<(), Exception> {
        let vhost = cx.client.login.vhost;
        let Some(consumer) =
            self.reply_consumer.as_ref().filter(|it| it.secret == reply.secret && reply.vhost == vhost)
        else {
            cx.shard.outboxes.undeliverable(ChannelEvent::DirectReply(reply));
            return Ok(());
        };
        let (message, origin) = match reply.content {
            DirectReplyContent::Message(message, origin) => (message, origin),
            DirectReplyContent::Probe(asker) => {
                cx.shard.outboxes.answer(ReplyTo::Channel(asker), Answer::Counts { messages: 0, consumers: 1 });
                return Ok(());
            }
        };
        let (envelope, properties_max) = (message.envelope(), cx.client.options.properties_max);
        let fit = properties_max.check(&message, None);
        if fit.is_err() || cx.output.unsent_bytes() > UNREAD_REPLIES_MAX {
            let reason = if fit.is_err() { "rejected" } else { "maxlen" };
            cx.shard.meters.note_drop(cx.shard.now, vhost, reason, envelope);
            cx.shard.outboxes.enqueued(origin, EnqueueResult::QueueFull);
            return fit.map(drop).map_err(|len| too_large(len, properties_max, "the reply was refused"));
        }
        cx.shard.outboxes.enqueued(origin, EnqueueResult::Accepted);
        self.consumers.last_delivery_tag += 1;
        cx.shard.budget.spend(write_cost(&message));
        cx.output.deliver(&consumer.tag, self.consumers.last_delivery_tag, false, &message.into());
        self.count(Stat::DeliveredNoAck, 1, cx);
        Ok(())
    }
}
