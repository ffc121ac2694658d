//! The things that clients do on their channels.

use std::time::Duration;

use super::channel::{Channel, Consumer, Purpose, Source, body};
use super::client::Scene;
use super::history::{Life, Publish};
use super::plan::{self, DELAYED, FANOUT, SINK, WILD_EXCHANGES, WILD_QUEUES};
use crate::amqp::frame::{self, ContentHeader, FRAME_MAX_MIN};
use crate::amqp::method::*;
use crate::amqp::{Properties, TableBuilder, Value};
use crate::queue::Verdict;
use crate::seeded::dice::Dice;

const REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Habit {
    Publish,
    Burst,
    Consume,
    Cancel,
    Get,
    Acknowledge,
    Reject,
    Recover,
    Commit,
    Forward,
    RollBack,
    Qos,
    Count,
    Purge,
    Close,
    BadAcknowledge,
    PublishWild,
    TakeWild,
    DeclareWild,
    BindWild,
    DeleteWild,
    Request,
    Reply,
}

pub const HABITS: &[(Habit, usize)] = &[
    (Habit::Publish, 30),
    (Habit::Burst, 3),
    (Habit::Consume, 8),
    (Habit::Cancel, 3),
    (Habit::Get, 8),
    (Habit::Acknowledge, 20),
    (Habit::Reject, 10),
    (Habit::Recover, 2),
    (Habit::Commit, 8),
    (Habit::Forward, 12),
    (Habit::RollBack, 2),
    (Habit::Qos, 2),
    (Habit::Count, 6),
    (Habit::Purge, 2),
    (Habit::Close, 3),
    (Habit::BadAcknowledge, 1),
    (Habit::PublishWild, 10),
    (Habit::TakeWild, 6),
    (Habit::DeclareWild, 6),
    (Habit::BindWild, 3),
    (Habit::DeleteWild, 2),
    (Habit::Request, 2),
    (Habit::Reply, 2),
];

/// Clients mostly agree on how a name is declared, or few declarations would get through.
fn dice_for(name: &[u8], scene: &mut Scene) -> Dice {
    let fashion = if scene.dice.one_in(10) { scene.dice.roll(..) } else { scene.plan.fashion };
    Dice::new(name.iter().fold(fashion as u64, |seed, byte| seed.rotate_left(8) ^ u64::from(*byte)))
}

impl Channel {
    pub fn open_plain(number: u16, out: &mut Vec<u8>, scene: &mut Scene) -> Self {
        let mut channel = Self::default();
        (channel.number, channel.life) = (number, scene.history.lives.len());
        scene.history.lives.push(Life { start: scene.history.ends.len(), ..Life::default() });
        channel.ask(ChannelOpen::default(), ChannelOpenOk::ID, out, scene);
        channel
    }

    pub fn open(number: u16, out: &mut Vec<u8>, scene: &mut Scene) -> Self {
        let mut channel = Self::open_plain(number, out, scene);
        match scene.dice.roll(..8) {
            0 => {}
            1 | 2 => {
                channel.ask(TxSelect {}, TxSelectOk::ID, out, scene);
                channel.staged = Some(Vec::new());
            }
            _ => channel.select_confirms(out, scene),
        }
        (0..scene.dice.roll(..3)).for_each(|_| channel.qos(out, scene));
        channel
    }

    pub fn ask(&mut self, method: impl Encode, reply: MethodId, out: &mut Vec<u8>, scene: &mut Scene) {
        self.ask_for(Purpose::Plain, method, reply, out, scene);
    }

    fn ask_for(
        &mut self,
        purpose: Purpose,
        method: impl Encode,
        reply: MethodId,
        out: &mut Vec<u8>,
        scene: &mut Scene,
    ) {
        method.write(out, self.number);
        self.awaited.push_back((reply, scene.history.tick(), purpose));
    }

    pub fn act(&mut self, out: &mut Vec<u8>, scene: &mut Scene) {
        if self.is_closing {
            return;
        }
        let kept = scene.dice.roll(..scene.plan.queues.len());
        let (name, is_lossy) = (scene.plan.queues[kept].name.clone(), scene.plan.queues[kept].is_lossy);
        let (queue, source) = (name.as_bytes(), Source { kept: Some(kept), no_ack: is_lossy && scene.dice.one_in(2) });
        match scene.dice.weighted(&scene.habits) {
            Habit::Publish => self.publish_kept(kept, out, scene),
            Habit::Burst => (0..scene.dice.roll(..24)).for_each(|_| self.publish_kept(kept, out, scene)),
            Habit::Consume => self.consume(queue, source, out, scene),
            Habit::Cancel => self.cancel(out, scene),
            Habit::Get => (0..scene.dice.pick(&[1, 1, 2, 8])).for_each(|_| self.get(queue, source, out, scene)),
            Habit::Acknowledge => self.settle_some(Verdict::Ack, out, scene),
            Habit::Reject => {
                let verdict = scene.dice.pick(&[Verdict::Discard, Verdict::Returned, Verdict::Failed]);
                self.settle_some(verdict, out, scene);
            }
            Habit::Recover => {
                self.give_back(|held| held.verdict.is_some(), scene);
                self.ask(BasicRecover { requeue: true }, BasicRecoverOk::ID, out, scene);
            }
            Habit::Commit if self.staged.is_none() => self.select_confirms(out, scene),
            Habit::Commit => self.commit(out, scene),
            Habit::Forward if self.held.is_empty() => self.get(queue, source, out, scene),
            Habit::Forward => {
                self.publish_kept(kept, out, scene);
                self.settle_some(Verdict::Ack, out, scene);
                self.commit(out, scene);
            }
            Habit::RollBack if self.staged.is_some() => {
                self.staged = Some(Vec::new());
                self.held.values_mut().for_each(|held| held.verdict = None);
                self.ask(TxRollback {}, TxRollbackOk::ID, out, scene);
            }
            Habit::Qos => self.qos(out, scene),
            Habit::Purge if is_lossy => {
                self.ask(QueuePurge { queue, ..Default::default() }, QueuePurgeOk::ID, out, scene)
            }
            Habit::Count | Habit::Purge | Habit::RollBack => {
                self.ask(QueueDeclare { queue, passive: true, ..Default::default() }, QueueDeclareOk::ID, out, scene);
            }
            Habit::Close => {
                self.give_up(scene);
                self.ask(ChannelClose { code: 200, ..Default::default() }, ChannelCloseOk::ID, out, scene);
            }
            habit => {
                self.is_at_risk = true;
                self.act_wild(habit, out, scene);
            }
        }
    }

    fn act_wild(&mut self, habit: Habit, out: &mut Vec<u8>, scene: &mut Scene) {
        let (queue, exchange) = (scene.dice.pick(&WILD_QUEUES).as_bytes(), scene.dice.pick(&WILD_EXCHANGES).as_bytes());
        if matches!(habit, Habit::TakeWild | Habit::BindWild) && !scene.dice.one_in(4) {
            self.declare_exchange(exchange, out, scene);
            self.declare_queue(queue, out, scene);
        }
        let dice = &mut scene.dice;
        let (source, rare) = (Source { kept: None, no_ack: dice.one_in(3) }, dice.one_in(4));
        match (habit, dice.roll(..4)) {
            (Habit::BadAcknowledge, _) => BasicAck { delivery_tag: u64::MAX, multiple: rare }.write(out, self.number),
            (Habit::PublishWild, choice) => {
                let exchange = if choice == 0 { exchange } else { b"" };
                let (mandatory, immediate) = (dice.one_in(3), dice.one_in(10));
                let method = BasicPublish { ticket: 0, exchange, routing_key: queue, mandatory, immediate };
                let (mut headers, delay) = (TableBuilder::default(), Value::Int(dice.roll(..9) as i64));
                let headers = rare.then(|| headers.put("x-delay", delay).view());
                self.publish(method, Properties { headers, ..Default::default() }, Publish::default(), out, scene);
            }
            (Habit::TakeWild, 0) => self.get(queue, source, out, scene),
            (Habit::TakeWild, _) => self.consume(queue, source, out, scene),
            (Habit::DeclareWild, 0) => self.declare_exchange(exchange, out, scene),
            (Habit::DeclareWild, _) => self.declare_queue(queue, out, scene),
            (Habit::BindWild, 0) => {
                let method = QueueUnbind { queue, exchange, routing_key: queue, ..Default::default() };
                self.ask(method, QueueUnbindOk::ID, out, scene);
            }
            (Habit::BindWild, 1) if rare => {
                let (source, routing_key) = (dice.pick(&WILD_EXCHANGES).as_bytes(), queue);
                let method = ExchangeBind { destination: exchange, source, routing_key, ..Default::default() };
                self.ask(method, ExchangeBindOk::ID, out, scene);
            }
            (Habit::BindWild, _) => {
                let exchange = if rare { FANOUT.as_bytes() } else { exchange };
                let method = QueueBind { queue, exchange, routing_key: queue, ..Default::default() };
                self.ask(method, QueueBindOk::ID, out, scene);
            }
            (Habit::DeleteWild, 0) => {
                let method = ExchangeDelete { exchange, if_unused: rare, ..Default::default() };
                self.ask(method, ExchangeDeleteOk::ID, out, scene);
            }
            (Habit::DeleteWild, 1) => QueuePurge { queue, ticket: 0, no_wait: true }.write(out, self.number),
            (Habit::DeleteWild, _) => {
                let method = QueueDelete { queue, if_unused: rare, if_empty: dice.one_in(4), ..Default::default() };
                self.ask(method, QueueDeleteOk::ID, out, scene);
            }
            (Habit::Request, _) => {
                if self.reply_consumer.is_none() {
                    self.reply_consumer = Some(self.consumers.len());
                    self.consume(REPLY_TO, Source { kept: None, no_ack: true }, out, scene);
                }
                let method = BasicPublish { routing_key: b"sink", ..Default::default() };
                let publish = Publish { copies: [(SINK, Vec::new())].into(), ..Publish::default() };
                self.publish(
                    method,
                    Properties { reply_to: Some(REPLY_TO), ..Default::default() },
                    publish,
                    out,
                    scene,
                );
            }
            (_, choice) => {
                let address = &scene.reply_address.clone();
                if choice == 0 && !address.is_empty() {
                    let method = QueueDeclare { queue: address, passive: true, ..Default::default() };
                    return self.ask(method, QueueDeclareOk::ID, out, scene);
                }
                let method = BasicPublish { routing_key: address, mandatory: rare, ..Default::default() };
                self.publish(method, Properties::default(), Publish::default(), out, scene);
            }
        }
    }

    fn declare_queue(&mut self, queue: &[u8], out: &mut Vec<u8>, scene: &mut Scene) {
        let dice = &mut dice_for(queue, scene);
        let is_quorum = dice.one_in(4);
        let mut arguments = plan::queue_arguments(is_quorum, dice);
        if dice.one_in(2) {
            arguments.put("x-dead-letter-exchange", dice.pick(&["", WILD_EXCHANGES[0]]));
            arguments.put("x-dead-letter-routing-key", dice.pick(&WILD_QUEUES));
        }
        if is_quorum && dice.one_in(2) {
            arguments.put("x-dead-letter-strategy", "at-least-once");
        }
        if dice.one_in(5) {
            arguments.put("x-expires", Value::Int(dice.roll(1..100) as i64));
        }
        let [durable, exclusive, auto_delete] = [2, 6, 4].map(|odds| !is_quorum && dice.one_in(odds));
        let (durable, arguments) = (durable || is_quorum, arguments.view());
        let method = QueueDeclare { queue, durable, exclusive, auto_delete, arguments, ..Default::default() };
        self.ask(method, QueueDeclareOk::ID, out, scene);
    }

    fn declare_exchange(&mut self, exchange: &[u8], out: &mut Vec<u8>, scene: &mut Scene) {
        let (dice, mut arguments) = (&mut dice_for(exchange, scene), TableBuilder::default());
        let kinds = ["direct", "fanout", "topic", "headers", "x-random", "x-modulus-hash", "x-delayed-message"];
        let (kind, durable, auto_delete) = (dice.pick(&kinds).as_bytes(), dice.one_in(2), dice.one_in(4));
        let alternate = dice.pick(&WILD_EXCHANGES);
        let arguments = arguments.put("x-delayed-type", "fanout").put("alternate-exchange", alternate).view();
        let method = ExchangeDeclare { exchange, kind, durable, auto_delete, arguments, ..Default::default() };
        self.ask(method, ExchangeDeclareOk::ID, out, scene);
    }

    fn select_confirms(&mut self, out: &mut Vec<u8>, scene: &mut Scene) {
        self.published.get_or_insert(0);
        self.ask(ConfirmSelect { no_wait: false }, ConfirmSelectOk::ID, out, scene);
    }

    fn qos(&mut self, out: &mut Vec<u8>, scene: &mut Scene) {
        let (prefetch_count, global) = (scene.dice.pick(&[0, 1, 1, 2, 5]), scene.dice.one_in(2));
        match global {
            false => (self.prefetch, self.window) = (prefetch_count, 0),
            true if self.consumers.is_empty() || prefetch_count == 0 => self.window = prefetch_count,
            true if self.window != 0 => self.window = self.window.max(prefetch_count),
            true => {}
        }
        self.ask(BasicQos { prefetch_size: 0, prefetch_count, global }, BasicQosOk::ID, out, scene);
    }

    fn publish_kept(&mut self, kept: usize, out: &mut Vec<u8>, scene: &mut Scene) {
        let Scene { dice, plan, .. } = scene;
        let (mut headers, mut publish) = (TableBuilder::default(), Publish::default());
        let (name, other) = (plan.queues[kept].name.clone(), dice.roll(..plan.queues.len()));
        let (exchange, key, queues) = match dice.roll(..16) {
            0 => ("", "nowhere", Vec::new()),
            1 | 2 => (FANOUT, "", plan.fanout.clone()),
            3 | 4 => {
                let delay = dice.roll(1..40) as u64;
                headers.put("x-delay", Value::Int(delay as i64));
                publish.due = Some(scene.now + Duration::from_millis(delay));
                (DELAYED, "", plan.delayed.clone())
            }
            5 => {
                headers.put_array(dice.pick(&["CC", "BCC"]), [Value::from(&*plan.queues[other].name)]);
                ("", &*name, vec![kept, other])
            }
            _ => ("", &*name, vec![kept]),
        };
        let (mandatory, millis) = (dice.one_in(3), dice.roll(..40).to_string());
        let properties = Properties {
            headers: Some(headers.view()).filter(|headers| !headers.is_empty()),
            expiration: (!queues.contains(&SINK) && dice.one_in(5)).then_some(millis.as_bytes()),
            ..Default::default()
        };
        // Wild queues may be bound to the fanout.
        publish.must_return = (exchange != FANOUT).then_some(mandatory && queues.is_empty());
        self.is_at_risk |= self.staged.is_some();
        publish.copies = queues.into_iter().map(|queue| (queue, Vec::new())).collect();
        let (exchange, routing_key) = (exchange.as_bytes(), key.as_bytes());
        let method = BasicPublish { exchange, routing_key, mandatory, ..Default::default() };
        self.publish(method, properties, publish, out, scene);
    }

    pub fn publish(
        &mut self,
        method: BasicPublish<'_>,
        properties: Properties<'_>,
        publish: Publish,
        out: &mut Vec<u8>,
        scene: &mut Scene,
    ) {
        let (id, at, dice) = (scene.history.publishes.len(), scene.history.tick(), &mut scene.dice);
        let size = dice.weighted(&[(8, 200), (60, 200), (600, 10), (5000, 2), (17_000, 1)]);
        let (priority, is_persistent, is_withheld) = (dice.pick(&[0, 0, 3, 9]), !dice.one_in(4), self.staged.is_some());
        scene.history.publishes.push(Publish {
            life: self.life,
            at,
            size,
            priority,
            is_persistent,
            is_withheld,
            ..publish
        });
        self.staged.iter_mut().for_each(|staged| staged.push(id));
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

    fn note_interest(&self, source: Source, scene: &mut Scene) {
        let at = scene.history.tick();
        source.kept.inspect(|queue| _ = scene.history.lives[self.life].asked.entry(*queue).or_insert(at));
    }

    fn consume(&mut self, queue: &[u8], source: Source, out: &mut Vec<u8>, scene: &mut Scene) {
        let mut arguments = TableBuilder::default();
        arguments.put("x-priority", Value::Int(scene.dice.pick(&[0, 0, 1])));
        if self.is_at_risk && scene.dice.one_in(5) {
            arguments.put("x-consumer-timeout", Value::Int(scene.dice.roll(1..50) as i64));
        }
        let exclusive = source.kept.is_none() && scene.dice.one_in(8);
        let method = BasicConsume { queue, exclusive, arguments: arguments.view(), ..Default::default() };
        self.subscribe(method, source, out, scene);
    }

    pub fn subscribe(&mut self, method: BasicConsume<'_>, source: Source, out: &mut Vec<u8>, scene: &mut Scene) {
        let tag = self.consumers.len().to_string();
        self.note_interest(source, scene);
        self.consumers.push(Consumer { source, prefetch: self.prefetch, is_cancelled: false });
        let method = BasicConsume { consumer_tag: tag.as_bytes(), no_ack: source.no_ack, ..method };
        self.ask(method, BasicConsumeOk::ID, out, scene);
    }

    fn cancel(&mut self, out: &mut Vec<u8>, scene: &mut Scene) {
        let Some(index) = scene.dice.any(0..self.consumers.len()) else { return };
        self.reply_consumer.take_if(|it| *it == index);
        let tag = index.to_string();
        let method = BasicCancel { consumer_tag: tag.as_bytes(), no_wait: false };
        self.ask_for(Purpose::Cancel(index), method, BasicCancelOk::ID, out, scene);
    }

    fn get(&mut self, queue: &[u8], source: Source, out: &mut Vec<u8>, scene: &mut Scene) {
        self.note_interest(source, scene);
        let method = BasicGet { ticket: 0, queue, no_ack: source.no_ack };
        self.ask_for(Purpose::Get(source), method, BasicGetOk::ID, out, scene);
    }

    fn settle_some(&mut self, verdict: Verdict, out: &mut Vec<u8>, scene: &mut Scene) {
        let open = self.held.iter().filter(|(_, held)| held.verdict.is_none()).map(|(tag, _)| *tag);
        if let Some(tag) = scene.dice.any(open) {
            self.settle(tag, verdict != Verdict::Failed && scene.dice.one_in(2), verdict, out, scene);
        }
    }

    pub fn settle(&mut self, tag: u64, multiple: bool, verdict: Verdict, out: &mut Vec<u8>, scene: &mut Scene) {
        let tags = if multiple { 0 } else { tag }..=tag;
        let mut takes = self.held.range(tags.clone()).filter_map(|(_, held)| held.take);
        let is_last_stop = takes.any(|take| scene.history.takes[take].queue == SINK);
        let verdict = if verdict == Verdict::Discard && is_last_stop { Verdict::Returned } else { verdict };
        let (delivery_tag, requeue) = (tag, verdict != Verdict::Discard);
        match verdict {
            Verdict::Ack => BasicAck { delivery_tag, multiple }.write(out, self.number),
            Verdict::Failed => BasicReject { delivery_tag, requeue }.write(out, self.number),
            _ => BasicNack { delivery_tag, multiple, requeue }.write(out, self.number),
        }
        self.held.range_mut(tags).for_each(|(_, held)| _ = held.verdict.get_or_insert(verdict));
        if self.staged.is_none() {
            self.carry_out_verdicts(None, scene);
        }
    }

    fn carry_out_verdicts(&mut self, commit: Option<&Vec<usize>>, scene: &mut Scene) -> Vec<usize> {
        let at = scene.history.tick();
        let decided = self.held.extract_if(.., |_, held| held.verdict.is_some());
        let note = |(index, verdict): (usize, Verdict)| {
            let take = &mut scene.history.takes[index];
            (take.settled, take.in_doubt) = (Some((at, verdict)), commit.cloned());
            index
        };
        decided.filter_map(|(_, held)| held.take.zip(held.verdict)).map(note).collect()
    }

    fn commit(&mut self, out: &mut Vec<u8>, scene: &mut Scene) {
        let Some(publishes) = self.staged.as_mut().map(std::mem::take) else { return };
        publishes.iter().for_each(|id| scene.history.publishes[*id].is_withheld = false);
        let takes = self.carry_out_verdicts(Some(&publishes), scene);
        self.ask_for(Purpose::Commit { publishes, takes }, TxCommit {}, TxCommitOk::ID, out, scene);
    }

    /// Acknowledges all that it holds, as a good consumer does in the end.
    pub fn catch_up(&mut self, out: &mut Vec<u8>, scene: &mut Scene) {
        if let Some((&tag, _)) = self.held.iter().rfind(|(_, held)| held.verdict.is_none()) {
            self.settle(tag, true, Verdict::Ack, out, scene);
        }
        if !self.held.is_empty() {
            self.commit(out, scene);
        }
    }
}
