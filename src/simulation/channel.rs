//! A client's channel: the replies that it waits for, its unacknowledged deliveries, and the checks on each frame
//! that it receives.

use std::collections::{BTreeMap, VecDeque};

use super::content::{Content, body};
use super::context::Context;
use super::faults::{Fault, Nodes, Tick, since};
use super::history::Delivery;
use crate::amqp::frame::{Frame, Kind};
use crate::amqp::method::*;
use crate::amqp::{Properties, ReplyCode, Value, text};
use crate::queue::Disposition;

/// Where messages come from. `tracked` is the index of a tracked queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    pub tracked: Option<usize>,
    pub no_ack: bool,
}

#[derive(Debug)]
pub struct Consumer {
    pub source: Source,
    pub asked_at: Tick,
    pub prefetch: u16,
    pub is_cancelled: bool,
}

#[derive(Debug)]
pub struct Unacked {
    pub consumer: Option<usize>,
    pub delivery: Option<usize>,
    /// What the open transaction has decided.
    pub verdict: Option<Disposition>,
}

#[derive(Debug)]
pub enum Request {
    Plain,
    Get(Source),
    Cancel(usize),
    /// Of a contested name, with these settings.
    Declare {
        name: usize,
        variant: usize,
    },
    Commit {
        publishes: Vec<usize>,
        deliveries: Vec<usize>,
    },
}

#[derive(Debug)]
enum Arrival {
    Return,
    Delivery { tag: u64, consumer: Option<usize>, source: Source, asked_at: Tick, is_redelivered: bool },
}

#[derive(Debug, Default)]
pub struct Channel {
    pub number: u16,
    /// Its index in the history's channels. Unlike its number, this is never used again.
    pub channel_id: usize,
    /// The replies that it waits for, each with when it asked.
    pub awaited: VecDeque<(MethodId, Tick, Request)>,
    /// A consumer's tag is its index.
    pub consumers: Vec<Consumer>,
    pub unacked: BTreeMap<u64, Unacked>,
    pub prefetch: u16,
    /// The highest global prefetch since it has had consumers. As in the protocol, zero is no limit.
    pub global_prefetch: u16,
    /// In confirm mode, how many publishes there have been.
    pub published: Option<u64>,
    pub unconfirmed: BTreeMap<u64, usize>,
    /// In transaction mode, the publishes since the last commit.
    pub uncommitted: Option<Vec<usize>>,
    pub reply_consumer: Option<usize>,
    /// It has done something that the broker may close it for.
    pub may_be_closed: bool,
    pub is_closing: bool,
    is_failed: bool,
    last_tag: u64,
    incoming: Option<(Arrival, Content)>,
}

impl Channel {
    /// Records that its unacknowledged deliveries go back to their queues, as after a close or a recover.
    pub fn requeue_unacked(&mut self, keep: impl Fn(&Unacked) -> bool, context: &mut Context) {
        let at = context.history.tick();
        for delivery in
            self.unacked.extract_if(.., |_, unacked| !keep(unacked)).filter_map(|(_, unacked)| unacked.delivery)
        {
            context.history.deliveries[delivery].settled = Some((at, Disposition::Returned));
        }
    }

    pub fn begin_close(&mut self, context: &mut Context) {
        self.requeue_unacked(|_| false, context);
        self.is_closing = true;
    }

    /// The broker has answered a close that was sent `at` that tick.
    pub fn end(&self, at: Tick, context: &mut Context) {
        if !self.is_failed {
            assert!(self.awaited.is_empty(), "a close was answered before {:?}", self.awaited);
            let closed_at = Some(context.history.tick());
            let record = &mut context.history.channels[self.channel_id];
            (record.alive_at, record.closed_at) = (at, closed_at);
        }
    }

    /// Returns whether the channel is still there.
    pub fn on_frame(&mut self, frame: Frame<'_>, out: &mut Vec<u8>, context: &mut Context) -> bool {
        if frame.kind != Kind::Method {
            self.on_content(frame, context);
            return true;
        }
        assert!(self.incoming.is_none(), "a method came inside a message");
        let method = Method::parse(frame.payload).unwrap();
        if self.is_failed {
            assert_eq!(method.id(), ChannelCloseOk::ID, "the broker spoke on a channel that it had closed");
            return false;
        }
        match method {
            Method::ChannelClose(close) => {
                self.on_close(close.code, &text(close.text), context);
                ChannelCloseOk {}.write(out, self.number);
                self.is_failed = true;
                return self.awaited.back().is_some_and(|(id, ..)| *id == ChannelCloseOk::ID);
            }
            Method::BasicAck(ack) => self.on_confirm(ack.delivery_tag, ack.multiple, true, context),
            Method::BasicNack(nack) => self.on_confirm(nack.delivery_tag, nack.multiple, false, context),
            Method::BasicReturn(_) => self.expect_content(Arrival::Return),
            Method::BasicDeliver(it) => {
                let index: usize = text(it.consumer_tag).parse().unwrap();
                let Consumer { source, asked_at, is_cancelled, .. } = self.consumers[index];
                assert!(!is_cancelled, "a cancelled consumer got a message");
                let (tag, consumer, is_redelivered) = (it.delivery_tag, Some(index), it.redelivered);
                self.expect_content(Arrival::Delivery { tag, consumer, source, asked_at, is_redelivered });
            }
            Method::BasicCancel(it) => {
                let consumer = &mut self.consumers[text(it.consumer_tag).parse::<usize>().unwrap()];
                let (history, during) = (&context.history, &since(consumer.asked_at));
                let may_be_away = |queue| history.may_be_away(self.channel_id, queue, during, &context.topology);
                assert!(consumer.source.tracked.is_none_or(may_be_away), "a tracked queue cancelled its consumer");
                consumer.is_cancelled = true;
            }
            reply => return self.on_reply(reply, context),
        }
        true
    }

    /// Checks that the broker had a reason to close the channel.
    fn on_close(&self, code: u16, reason: &str, context: &mut Context) {
        context.last_close = Some(code);
        let Context { history, topology, ledger, .. } = context;
        let Some((_, at, request)) = self.awaited.front() else {
            return assert!(self.may_be_closed, "a channel was closed: {reason}");
        };
        if let Request::Declare { name, variant } = request {
            ledger.on_channel_close(*name, *variant, reason);
        }
        let queue = topology.queues.iter().position(|queue| reason.contains(&format!("'{}'", queue.name)));
        match queue.filter(|_| code == ReplyCode::NotFound as u16) {
            Some(queue) => assert!(
                history.may_be_away(self.channel_id, queue, &since(*at), topology),
                "a tracked queue was away for no reason: {reason}"
            ),
            None => assert!(self.may_be_closed, "a channel was closed: {reason}"),
        }
    }

    fn on_reply(&mut self, reply: Method<'_>, context: &mut Context) -> bool {
        let (id, at, request) = self.awaited.pop_front().unwrap_or_else(|| panic!("nobody asked for {reply:?}"));
        assert!(reply.id() == id || (reply.id(), id) == (BasicGetEmpty::ID, BasicGetOk::ID), "{reply:?} is no {id:?}");
        context.history.channels[self.channel_id].alive_at = at;
        match (reply, request) {
            (Method::ChannelCloseOk(_), _) => {
                self.end(at, context);
                return false;
            }
            (Method::BasicGetOk(it), Request::Get(source)) => {
                let (tag, is_redelivered) = (it.delivery_tag, it.redelivered);
                self.expect_content(Arrival::Delivery { tag, consumer: None, source, asked_at: at, is_redelivered });
            }
            (_, Request::Cancel(index)) => self.consumers[index].is_cancelled = true,
            (_, Request::Declare { name, variant }) => {
                let node = Nodes::only(context.history.channels[self.channel_id].node);
                let had_lease = !context.history.faults.hit(Fault::NoLease, node, &since(at));
                context.ledger.on_declared(name, variant, had_lease);
            }
            (_, Request::Commit { publishes, deliveries }) => {
                publishes.into_iter().for_each(|id| accept(id, context));
                deliveries.into_iter().for_each(|delivery| context.history.deliveries[delivery].in_doubt = None);
            }
            _ => {}
        }
        true
    }

    fn on_confirm(&mut self, tag: u64, multiple: bool, is_ack: bool, context: &mut Context) {
        assert!(self.unconfirmed.contains_key(&tag), "publish {tag} was confirmed twice, or never made");
        for (_, id) in self.unconfirmed.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true) {
            let publish = &context.history.publishes[id];
            let may_be_full =
                publish.must_return.is_none() || publish.copies.keys().any(|it| context.topology.queues[*it].refuses);
            assert!(
                is_ack || may_be_full || context.history.excuses_nack(publish, &context.topology),
                "message {id} was refused for no reason"
            );
            if is_ack {
                accept(id, context);
            }
        }
    }

    fn expect_content(&mut self, arrival: Arrival) {
        if let Arrival::Delivery { tag, .. } = arrival {
            self.last_tag += 1;
            assert_eq!(tag, self.last_tag, "delivery tags count up");
        }
        self.incoming = Some((arrival, Content::default()));
    }

    fn on_content(&mut self, frame: Frame<'_>, context: &mut Context) {
        assert!(self.incoming.is_some(), "content came without a method");
        let Some((arrival, content)) = self.incoming.take_if(|(_, content)| content.add(frame)) else { return };

        let (id, properties) = (content.id(), content.properties());
        let publish = &context.history.publishes[id];
        assert!(content.body == body(id, publish.size), "message {id} was garbled");
        assert!(!publish.is_uncommitted, "message {id} left a transaction that was not committed");
        let Arrival::Delivery { tag, consumer, source, asked_at, is_redelivered } = arrival else {
            let may_return = publish.must_return != Some(false) || context.history.may_be_unroutable(publish);
            assert!(may_return, "message {id} was returned");
            assert!(!publish.was_returned, "message {id} was returned twice");
            context.history.publishes[id].was_returned = true;
            return;
        };
        properties.reply_to.inspect(|address| context.reply_address = address.to_vec());

        let is_already_requeued = self.is_closing || self.awaited.iter().any(|(id, ..)| *id == BasicRecoverOk::ID);
        let delivery = source.tracked.map(|queue| {
            let at = context.history.tick();
            let settled = source.no_ack.then_some((at, Disposition::Ack));
            let delivery = Delivery {
                publish: id,
                channel_id: self.channel_id,
                queue,
                asked_at,
                at,
                is_redelivered,
                is_already_requeued,
                settled,
                in_doubt: None,
            };
            record(delivery, &properties, context)
        });
        if !source.no_ack && !is_already_requeued {
            self.unacked.insert(tag, Unacked { consumer, delivery, verdict: None });
            consumer.inspect(|index| self.check_prefetch(*index, context));
        }
    }

    fn check_prefetch(&self, index: usize, context: &Context) {
        // A replicated queue's consumer outlives its node's incarnation, and a session that is lost while the queue gets its
        // group. What it held then has been requeued, and no longer counts.
        let (Consumer { source, asked_at, .. }, Context { history, topology, .. }) = (&self.consumers[index], context);
        let (node, during) = (Nodes::only(history.channels[self.channel_id].node), &since(*asked_at));
        let may_hold_more = match source.tracked {
            Some(queue) => {
                topology.queues[queue].place.may_be_replicated
                    && history.may_be_away(self.channel_id, queue, during, topology)
            }
            None => history.faults.cut_off(node, during) || history.faults.separated(node, Nodes::ALL, during),
        };
        let (prefetch, global_prefetch) =
            (usize::from(self.consumers[index].prefetch), usize::from(self.global_prefetch));
        let consumers = self.unacked.values().filter_map(|unacked| unacked.consumer);
        let held = consumers.clone().filter(|it| *it == index).count();
        assert!(prefetch == 0 || held <= prefetch || may_hold_more, "prefetch exceeded");
        assert!(global_prefetch == 0 || consumers.count() <= global_prefetch, "the channel's prefetch was exceeded");
    }

    pub fn is_waiting(&self) -> bool {
        !self.awaited.is_empty() || !self.unconfirmed.is_empty()
    }
}

/// The broker has taken responsibility for a message.
fn accept(id: usize, context: &mut Context) {
    let at = context.history.tick();
    let publish = &mut context.history.publishes[id];
    assert!(
        publish.was_returned || publish.must_return != Some(true),
        "message {id} was confirmed before it was returned"
    );
    publish.confirmed_at = Some(at);
}

fn record(delivery: Delivery, properties: &Properties<'_>, context: &mut Context) -> usize {
    let died_in = properties.headers.and_then(|headers| headers.get("x-first-death-queue")).and_then(Value::as_str);
    let first =
        context.topology.queues.iter().position(|it| Some(it.name.as_bytes()) == died_in).unwrap_or(delivery.queue);
    let (index, publish) = (context.history.deliveries.len(), &mut context.history.publishes[delivery.publish]);
    assert!(publish.due.is_none_or(|due| due <= context.now), "{delivery:?} came before its delay was over");
    publish.copies.get_mut(&first).unwrap_or_else(|| panic!("{delivery:?} was misrouted")).push(index);
    context.history.deliveries.push(delivery);
    index
}
