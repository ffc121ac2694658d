//! What clients send on their channels: random actions, each recorded so that its outcome can be checked.

use std::time::Duration;

use super::action::Action;
use super::channel::{Channel, Consumer, Request, Source};
use super::content::body;
use super::context::Context;
use super::history::{ChannelRecord, Publish};
use super::ledger;
use super::topology::{self, DELAYED, FANOUT, SINK, UNTRACKED_EXCHANGES, UNTRACKED_QUEUES};
use crate::amqp::frame::{self, ContentHeader, FRAME_MAX_MIN};
use crate::amqp::method::*;
use crate::amqp::{Properties, TableBuilder, Value};
use crate::queue::Disposition;
use crate::seeded::rng::Rng;

const REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";

/// Clients mostly agree on how a name is declared, or few declarations would get through.
fn rng_for(name: &[u8], context: &mut Context) -> Rng {
    let declaration_seed =
        if context.rng.one_in(10) { context.rng.in_range(..) } else { context.topology.declaration_seed };
    Rng::new(name.iter().fold(declaration_seed as u64, |seed, byte| seed.rotate_left(8) ^ u64::from(*byte)))
}

impl Channel {
    pub fn open_plain(node: usize, number: u16, out: &mut Vec<u8>, context: &mut Context) -> Self {
        let (mut channel, opened_at) = (Self::default(), context.history.tick());
        (channel.number, channel.channel_id) = (number, context.history.channels.len());
        context.history.channels.push(ChannelRecord { node, opened_at, ..ChannelRecord::default() });
        channel.request(ChannelOpen::default(), ChannelOpenOk::ID, out, context);
        channel
    }

    pub fn open(node: usize, number: u16, out: &mut Vec<u8>, context: &mut Context) -> Self {
        let mut channel = Self::open_plain(node, number, out, context);
        match context.rng.in_range(..8) {
            0 => {}
            1 | 2 => {
                channel.request(TxSelect {}, TxSelectOk::ID, out, context);
                channel.uncommitted = Some(Vec::new());
            }
            _ => channel.select_confirms(out, context),
        }
        (0..context.rng.in_range(..3)).for_each(|_| channel.qos(out, context));
        channel
    }

    pub fn request(&mut self, method: impl Encode, reply: MethodId, out: &mut Vec<u8>, context: &mut Context) {
        self.send_request(Request::Plain, method, reply, out, context);
    }

    fn send_request(
        &mut self,
        request: Request,
        method: impl Encode,
        reply: MethodId,
        out: &mut Vec<u8>,
        context: &mut Context,
    ) {
        method.write(out, self.number);
        self.awaited.push_back((reply, context.history.tick(), request));
    }

    pub fn act(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        if self.is_closing {
            return;
        }
        let tracked = context.topology.pick_queue(&mut context.rng);
        let (name, is_lossy) =
            (context.topology.queues[tracked].name.clone(), context.topology.queues[tracked].is_lossy);
        let (queue, source) =
            (name.as_bytes(), Source { tracked: Some(tracked), no_ack: is_lossy && context.rng.one_in(2) });
        match context.rng.weighted(&context.workload) {
            Action::Publish => self.publish_tracked(tracked, out, context),
            Action::Burst => (0..context.rng.in_range(..24)).for_each(|_| self.publish_tracked(tracked, out, context)),
            Action::Batch => {
                let most = if context.topology.has_long_batches { 150 } else { 6 };
                (0..context.rng.in_range(..most)).for_each(|_| self.publish_tracked(tracked, out, context));
                self.commit(out, context);
            }
            Action::SettleAll => {
                let verdict = context.rng.pick(&[Disposition::Ack, Disposition::Returned, Disposition::Discard]);
                if let Some((&tag, _)) = self.unacked.iter().rfind(|(_, unacked)| unacked.verdict.is_none()) {
                    self.settle(tag, true, verdict, out, context);
                }
            }
            Action::Consume if context.rng.one_in(20) => (0..8).for_each(|_| self.consume(queue, source, out, context)),
            Action::Consume => self.consume(queue, source, out, context),
            Action::Cancel => self.cancel(out, context),
            Action::Get => (0..context.rng.pick(&[1, 1, 2, 8])).for_each(|_| self.get(queue, source, out, context)),
            Action::Acknowledge => self.settle_some(Disposition::Ack, out, context),
            Action::Reject => {
                let verdict = context.rng.pick(&[Disposition::Discard, Disposition::Returned, Disposition::Failed]);
                self.settle_some(verdict, out, context);
            }
            Action::Recover => {
                self.requeue_unacked(|unacked| unacked.verdict.is_some(), context);
                self.request(BasicRecover { requeue: true }, BasicRecoverOk::ID, out, context);
            }
            Action::Commit if self.uncommitted.is_none() => self.select_confirms(out, context),
            Action::Commit => self.commit(out, context),
            Action::Forward if self.unacked.is_empty() => self.get(queue, source, out, context),
            Action::Forward => {
                self.publish_tracked(tracked, out, context);
                self.settle_some(Disposition::Ack, out, context);
                self.commit(out, context);
            }
            Action::RollBack if self.uncommitted.is_some() => {
                self.uncommitted = Some(Vec::new());
                self.unacked.values_mut().for_each(|unacked| unacked.verdict = None);
                self.request(TxRollback {}, TxRollbackOk::ID, out, context);
            }
            Action::Qos => self.qos(out, context),
            Action::Purge if is_lossy => {
                self.request(QueuePurge { queue, ..Default::default() }, QueuePurgeOk::ID, out, context)
            }
            Action::Count | Action::Purge | Action::RollBack => {
                self.request(
                    QueueDeclare { queue, passive: true, ..Default::default() },
                    QueueDeclareOk::ID,
                    out,
                    context,
                );
            }
            Action::Close => {
                self.begin_close(context);
                self.request(ChannelClose { code: 200, ..Default::default() }, ChannelCloseOk::ID, out, context);
            }
            Action::DeclareContested => self.declare_contested(out, context),
            action => {
                self.may_be_closed = true;
                self.act_untracked(action, out, context);
            }
        }
    }

    fn act_untracked(&mut self, action: Action, out: &mut Vec<u8>, context: &mut Context) {
        let (queue, exchange) =
            (context.rng.pick(&UNTRACKED_QUEUES).as_bytes(), context.rng.pick(&UNTRACKED_EXCHANGES).as_bytes());
        if matches!(action, Action::ConsumeUntracked | Action::BindUntracked) && !context.rng.one_in(4) {
            self.declare_exchange(exchange, out, context);
            self.declare_queue(queue, out, context);
        }
        let rng = &mut context.rng;
        let (source, rare) = (Source { tracked: None, no_ack: rng.one_in(3) }, rng.one_in(4));
        match (action, rng.in_range(..4)) {
            (Action::BadAcknowledge, _) => BasicAck { delivery_tag: u64::MAX, multiple: rare }.write(out, self.number),
            (Action::PublishUntracked, choice) => {
                let exchange = if choice == 0 { exchange } else { b"" };
                let (mandatory, immediate) = (rng.one_in(3), rng.one_in(10));
                let method = BasicPublish { ticket: 0, exchange, routing_key: queue, mandatory, immediate };
                let (mut headers, delay) = (TableBuilder::default(), Value::Int(rng.in_range(..9) as i64));
                let headers = rare.then(|| headers.put("x-delay", delay).view());
                self.publish(method, Properties { headers, ..Default::default() }, Publish::default(), out, context);
            }
            (Action::ConsumeUntracked, 0) => self.get(queue, source, out, context),
            (Action::ConsumeUntracked, _) => self.consume(queue, source, out, context),
            (Action::DeclareUntracked, 0) => self.declare_exchange(exchange, out, context),
            (Action::DeclareUntracked, _) => self.declare_queue(queue, out, context),
            (Action::BindUntracked, 0) => {
                let method = QueueUnbind { queue, exchange, routing_key: queue, ..Default::default() };
                self.request(method, QueueUnbindOk::ID, out, context);
            }
            (Action::BindUntracked, 1) if rare => {
                let (source, routing_key) = (rng.pick(&UNTRACKED_EXCHANGES).as_bytes(), queue);
                let method = ExchangeBind { destination: exchange, source, routing_key, ..Default::default() };
                self.request(method, ExchangeBindOk::ID, out, context);
            }
            (Action::BindUntracked, _) => {
                let exchange = if rare { FANOUT.as_bytes() } else { exchange };
                let method = QueueBind { queue, exchange, routing_key: queue, ..Default::default() };
                self.request(method, QueueBindOk::ID, out, context);
            }
            (Action::DeleteUntracked, 0) => {
                let method = ExchangeDelete { exchange, if_unused: rare, ..Default::default() };
                self.request(method, ExchangeDeleteOk::ID, out, context);
            }
            (Action::DeleteUntracked, 1) => QueuePurge { queue, ticket: 0, no_wait: true }.write(out, self.number),
            (Action::DeleteUntracked, _) => {
                let method = QueueDelete { queue, if_unused: rare, if_empty: rng.one_in(4), ..Default::default() };
                self.request(method, QueueDeleteOk::ID, out, context);
            }
            (Action::Request, _) => {
                if self.reply_consumer.is_none() {
                    self.reply_consumer = Some(self.consumers.len());
                    self.consume(REPLY_TO, Source { tracked: None, no_ack: true }, out, context);
                }
                let method = BasicPublish { routing_key: b"sink", ..Default::default() };
                let publish = Publish::to(SINK);
                self.publish(
                    method,
                    Properties { reply_to: Some(REPLY_TO), ..Default::default() },
                    publish,
                    out,
                    context,
                );
            }
            (_, choice) => {
                let address = &context.reply_address.clone();
                if choice == 0 && !address.is_empty() {
                    let method = QueueDeclare { queue: address, passive: true, ..Default::default() };
                    return self.request(method, QueueDeclareOk::ID, out, context);
                }
                let method = BasicPublish { routing_key: address, mandatory: rare, ..Default::default() };
                self.publish(method, Properties::default(), Publish::default(), out, context);
            }
        }
    }

    /// Declares a name that other clients declare at about the same time, with the same settings or with others.
    fn declare_contested(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        let (name, variant) = (context.ledger.pick_contested(&mut context.rng), context.rng.in_range(..2));
        let (request, text) = (Request::Declare { name, variant }, ledger::contested_name(name));
        self.may_be_closed = true;
        if context.ledger.is_queue(name) {
            let mut arguments = TableBuilder::default();
            let arguments = arguments.put(ledger::VARIED_ARGUMENT, Value::Int(variant as i64)).view();
            let method = QueueDeclare { queue: text.as_bytes(), durable: true, arguments, ..Default::default() };
            self.send_request(request, method, QueueDeclareOk::ID, out, context);
        } else {
            let (exchange, kind) = (text.as_bytes(), ledger::EXCHANGE_TYPES[variant].as_bytes());
            let method = ExchangeDeclare { exchange, kind, durable: true, ..Default::default() };
            self.send_request(request, method, ExchangeDeclareOk::ID, out, context);
        }
    }

    fn declare_queue(&mut self, queue: &[u8], out: &mut Vec<u8>, context: &mut Context) {
        let rng = &mut rng_for(queue, context);
        let is_quorum = rng.one_in(4);
        let mut arguments = topology::queue_arguments(is_quorum, rng);
        if rng.one_in(2) {
            arguments.put("x-dead-letter-exchange", rng.pick(&["", UNTRACKED_EXCHANGES[0]]));
            arguments.put("x-dead-letter-routing-key", rng.pick(&UNTRACKED_QUEUES));
        }
        if is_quorum && rng.one_in(2) {
            arguments.put("x-dead-letter-strategy", "at-least-once");
        }
        if rng.one_in(5) {
            arguments.put("x-expires", Value::Int(rng.in_range(1..100) as i64));
        }
        let [durable, exclusive, auto_delete] = [2, 6, 4].map(|odds| !is_quorum && rng.one_in(odds));
        let (durable, arguments) = (durable || is_quorum, arguments.view());
        let method = QueueDeclare { queue, durable, exclusive, auto_delete, arguments, ..Default::default() };
        self.request(method, QueueDeclareOk::ID, out, context);
    }

    fn declare_exchange(&mut self, exchange: &[u8], out: &mut Vec<u8>, context: &mut Context) {
        let (rng, mut arguments) = (&mut rng_for(exchange, context), TableBuilder::default());
        let kinds = ["direct", "fanout", "topic", "headers", "x-random", "x-modulus-hash", "x-delayed-message"];
        let (kind, durable, auto_delete) = (rng.pick(&kinds).as_bytes(), rng.one_in(2), rng.one_in(4));
        let alternate = rng.pick(&UNTRACKED_EXCHANGES);
        let arguments = arguments.put("x-delayed-type", "fanout").put("alternate-exchange", alternate).view();
        let method = ExchangeDeclare { exchange, kind, durable, auto_delete, arguments, ..Default::default() };
        self.request(method, ExchangeDeclareOk::ID, out, context);
    }

    pub fn select_confirms(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        self.published.get_or_insert(0);
        self.request(ConfirmSelect { no_wait: false }, ConfirmSelectOk::ID, out, context);
    }

    fn qos(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        let (prefetch_count, global) = (context.rng.pick(&[0, 1, 1, 2, 5]), context.rng.one_in(2));
        match global {
            false => (self.prefetch, self.global_prefetch) = (prefetch_count, 0),
            true if self.consumers.is_empty() || prefetch_count == 0 => self.global_prefetch = prefetch_count,
            true if self.global_prefetch != 0 => self.global_prefetch = self.global_prefetch.max(prefetch_count),
            true => {}
        }
        self.request(BasicQos { prefetch_size: 0, prefetch_count, global }, BasicQosOk::ID, out, context);
    }

    fn publish_tracked(&mut self, tracked: usize, out: &mut Vec<u8>, context: &mut Context) {
        let Context { rng, topology, .. } = context;
        let (mut headers, mut publish) = (TableBuilder::default(), Publish::default());
        let (name, other) = (topology.queues[tracked].name.clone(), rng.in_range(..topology.queues.len()));
        let (exchange, key, queues) = match rng.in_range(..16) {
            0 => ("", "nowhere", Vec::new()),
            1 | 2 => (FANOUT, "", topology.fanout.clone()),
            3 | 4 => {
                let most = rng.pick(&[40, topology.delay_max]);
                let delay = rng.in_range(1..most) as u64;
                headers.put("x-delay", Value::Int(delay as i64));
                publish.due = Some(context.now + context.fastest_clock.shortest_wait(Duration::from_millis(delay)));
                (DELAYED, "", topology.delayed.clone())
            }
            5 => {
                // With keys that match nothing before it, the routing takes several slices.
                let keys = std::iter::repeat_n("nowhere", rng.pick(&[0, 0, 9])).chain([&*topology.queues[other].name]);
                headers.put_array(rng.pick(&["CC", "BCC"]), keys.map(Value::from));
                ("", &*name, vec![tracked, other])
            }
            _ => ("", &*name, vec![tracked]),
        };
        let (mandatory, millis) = (rng.one_in(3), rng.in_range(..40).to_string());
        let properties = Properties {
            headers: Some(headers.view()).filter(|headers| !headers.is_empty()),
            expiration: (!queues.contains(&SINK) && rng.one_in(5)).then_some(millis.as_bytes()),
            ..Default::default()
        };
        // Untracked queues may be bound to the fanout.
        publish.must_return = (exchange != FANOUT).then_some(mandatory && queues.is_empty());
        self.may_be_closed |= self.uncommitted.is_some();
        publish.copies = queues.into_iter().map(|queue| (queue, Vec::new())).collect();
        let (exchange, routing_key) = (exchange.as_bytes(), key.as_bytes());
        let method = BasicPublish { exchange, routing_key, mandatory, ..Default::default() };
        self.publish(method, properties, publish, out, context);
    }

    pub fn publish(
        &mut self,
        method: BasicPublish<'_>,
        properties: Properties<'_>,
        publish: Publish,
        out: &mut Vec<u8>,
        context: &mut Context,
    ) {
        let rng = &mut context.rng;
        let size = rng.weighted(&[(8, 200), (60, 200), (600, 10), (5000, 2), (17_000, 1)]);
        let (priority, is_persistent) = (rng.pick(&[0, 0, 3, 9]), !rng.one_in(4));
        self.publish_exactly(method, properties, Publish { size, priority, is_persistent, ..publish }, out, context);
    }

    /// Takes the message's size, priority and persistence from `publish`.
    pub fn publish_exactly(
        &mut self,
        method: BasicPublish<'_>,
        properties: Properties<'_>,
        publish: Publish,
        out: &mut Vec<u8>,
        context: &mut Context,
    ) {
        let (id, at) = (context.history.publishes.len(), context.history.tick());
        let Publish { size, priority, is_persistent, .. } = publish;
        let (channel_id, is_uncommitted) = (self.channel_id, self.uncommitted.is_some());
        context.history.publishes.push(Publish { channel_id, at, is_uncommitted, ..publish });
        self.uncommitted.iter_mut().for_each(|uncommitted| uncommitted.push(id));
        if let Some(count) = &mut self.published {
            *count += 1;
            self.unconfirmed.insert(*count, id);
        }
        let mut bytes = Vec::new();
        Properties { priority: Some(priority), delivery_mode: Some(1 + u8::from(is_persistent)), ..properties }
            .write(&mut bytes);
        method.write(out, self.number);
        ContentHeader::basic(size, &bytes).write(out, self.number);
        frame::write_body(out, self.number, &body(id, size), FRAME_MAX_MIN);
    }

    fn record_request(&self, source: Source, context: &mut Context) {
        let at = context.history.tick();
        source
            .tracked
            .inspect(|queue| _ = context.history.channels[self.channel_id].requested.entry(*queue).or_insert(at));
    }

    pub fn consume(&mut self, queue: &[u8], source: Source, out: &mut Vec<u8>, context: &mut Context) {
        let mut arguments = TableBuilder::default();
        arguments.put("x-priority", Value::Int(context.rng.pick(&[0, 0, 1])));
        if self.may_be_closed && context.rng.one_in(5) {
            arguments.put("x-consumer-timeout", Value::Int(context.rng.in_range(1..50) as i64));
        }
        let exclusive = source.tracked.is_none() && context.rng.one_in(8);
        let method = BasicConsume { queue, exclusive, arguments: arguments.view(), ..Default::default() };
        self.subscribe(method, source, out, context);
    }

    pub fn subscribe(&mut self, method: BasicConsume<'_>, source: Source, out: &mut Vec<u8>, context: &mut Context) {
        let tag = self.consumers.len().to_string();
        self.record_request(source, context);
        self.consumers.push(Consumer {
            source,
            asked_at: context.history.tick(),
            prefetch: self.prefetch,
            is_cancelled: false,
        });
        let method = BasicConsume { consumer_tag: tag.as_bytes(), no_ack: source.no_ack, ..method };
        self.request(method, BasicConsumeOk::ID, out, context);
    }

    fn cancel(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        let Some(index) = context.rng.any(0..self.consumers.len()) else { return };
        self.reply_consumer.take_if(|it| *it == index);
        let tag = index.to_string();
        let method = BasicCancel { consumer_tag: tag.as_bytes(), no_wait: false };
        self.send_request(Request::Cancel(index), method, BasicCancelOk::ID, out, context);
    }

    pub fn get(&mut self, queue: &[u8], source: Source, out: &mut Vec<u8>, context: &mut Context) {
        self.record_request(source, context);
        let method = BasicGet { ticket: 0, queue, no_ack: source.no_ack };
        self.send_request(Request::Get(source), method, BasicGetOk::ID, out, context);
    }

    fn settle_some(&mut self, verdict: Disposition, out: &mut Vec<u8>, context: &mut Context) {
        let open = self.unacked.iter().filter(|(_, unacked)| unacked.verdict.is_none()).map(|(tag, _)| *tag);
        if let Some(tag) = context.rng.any(open) {
            self.settle(tag, verdict != Disposition::Failed && context.rng.one_in(2), verdict, out, context);
        }
    }

    pub fn settle(&mut self, tag: u64, multiple: bool, verdict: Disposition, out: &mut Vec<u8>, context: &mut Context) {
        let tags = if multiple { 0 } else { tag }..=tag;
        let mut deliveries = self.unacked.range(tags.clone()).filter_map(|(_, unacked)| unacked.delivery);
        let is_from_sink = deliveries.any(|delivery| context.history.deliveries[delivery].queue == SINK);
        let verdict = if verdict == Disposition::Discard && is_from_sink { Disposition::Returned } else { verdict };
        let (delivery_tag, requeue) = (tag, verdict != Disposition::Discard);
        match verdict {
            Disposition::Ack => BasicAck { delivery_tag, multiple }.write(out, self.number),
            Disposition::Failed => BasicReject { delivery_tag, requeue }.write(out, self.number),
            _ => BasicNack { delivery_tag, multiple, requeue }.write(out, self.number),
        }
        self.unacked.range_mut(tags).for_each(|(_, unacked)| _ = unacked.verdict.get_or_insert(verdict));
        if self.uncommitted.is_none() {
            self.record_settlements(None, context);
        }
    }

    fn record_settlements(&mut self, commit: Option<&Vec<usize>>, context: &mut Context) -> Vec<usize> {
        let at = context.history.tick();
        let decided = self.unacked.extract_if(.., |_, unacked| unacked.verdict.is_some());
        let record = |(index, verdict): (usize, Disposition)| {
            let delivery = &mut context.history.deliveries[index];
            (delivery.settled, delivery.in_doubt) = (Some((at, verdict)), commit.cloned());
            index
        };
        decided.filter_map(|(_, unacked)| unacked.delivery.zip(unacked.verdict)).map(record).collect()
    }

    fn commit(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        let Some(publishes) = self.uncommitted.as_mut().map(std::mem::take) else { return };
        publishes.iter().for_each(|id| context.history.publishes[*id].is_uncommitted = false);
        let deliveries = self.record_settlements(Some(&publishes), context);
        self.send_request(Request::Commit { publishes, deliveries }, TxCommit {}, TxCommitOk::ID, out, context);
    }

    /// Acknowledges all that it holds, as a good consumer does in the end.
    pub fn ack_all(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        if let Some((&tag, _)) = self.unacked.iter().rfind(|(_, unacked)| unacked.verdict.is_none()) {
            self.settle(tag, true, Disposition::Ack, out, context);
        }
        if !self.unacked.is_empty() {
            self.commit(out, context);
        }
    }
}
