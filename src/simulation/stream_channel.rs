//! A client's channel for streams: what it sends at random, and the checks on each frame that it receives.

use std::collections::{BTreeMap, VecDeque};

use super::content::{Content, body};
use super::context::Context;
use super::faults::Tick;
use super::stream_record::{Answer, COLOURS, Consumer, Delivery, Filter, Moment, NAMES, Publish, Start};
use crate::amqp::frame::{self, ContentHeader, FRAME_MAX_MIN, Frame, Kind};
use crate::amqp::method::*;
use crate::amqp::{Properties, ReplyCode, TableBuilder, Value, text};

/// No other channel of a client has this number.
pub const NUMBER: u16 = 7;
const CONSUMERS_MAX: usize = 3;

#[derive(Debug)]
enum Request {
    Plain,
    Count { stream: usize },
    Consume { consumer: usize },
    Cancel { consumer: usize },
}

#[derive(Debug)]
struct Incoming {
    consumer: usize,
    tag: u64,
    content: Content,
}

#[derive(Debug)]
pub struct StreamChannel {
    node: usize,
    opened: Tick,
    awaited: VecDeque<(MethodId, Tick, Request)>,
    published: u64,
    unconfirmed: BTreeMap<u64, usize>,
    /// Those that it has not cancelled, and the broker has not either.
    consumers: Vec<usize>,
    prefetches: BTreeMap<usize, usize>,
    /// By tag: the consumer, and the place among its deliveries.
    unacked: BTreeMap<u64, (usize, usize)>,
    incoming: Option<Incoming>,
}

fn moment(context: &mut Context) -> Moment {
    Moment { tick: context.history.tick(), time: context.now }
}

impl StreamChannel {
    pub fn open(node: usize, out: &mut Vec<u8>, context: &mut Context) -> Self {
        let (awaited, unconfirmed, consumers, prefetches, unacked) = Default::default();
        let (opened, published, incoming) = (context.history.tick(), 0, None);
        let mut it = Self { node, opened, awaited, published, unconfirmed, consumers, prefetches, unacked, incoming };
        it.request(Request::Plain, ChannelOpen::default(), ChannelOpenOk::ID, out, context);
        it.request(Request::Plain, ConfirmSelect { no_wait: false }, ConfirmSelectOk::ID, out, context);
        it
    }

    /// Reads each stream from its start, and from where each name has got to.
    pub fn open_to_read_all(node: usize, out: &mut Vec<u8>, context: &mut Context) -> Self {
        let mut channel = Self::open(node, out, context);
        for stream in 0..context.streams.all.len() {
            if !context.streams.all[stream].is_lost(&context.history.faults) {
                context.streams.all[stream].last_reader = Some(context.streams.consumers.len());
                channel.subscribe(stream, Start::First, (None, None), out, context);
                for (name, filter) in NAMES {
                    channel.subscribe(stream, Start::First, (Some(name), filter), out, context);
                }
            }
        }
        channel
    }

    fn request(
        &mut self,
        kind: Request,
        method: impl Encode,
        reply: MethodId,
        out: &mut Vec<u8>,
        context: &mut Context,
    ) {
        method.write(out, NUMBER);
        self.awaited.push_back((reply, context.history.tick(), kind));
    }

    pub fn act(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        let stream = context.rng.in_range(..context.streams.all.len());
        match context.rng.in_range(..20) {
            0..6 => self.publish(stream, out, context),
            6 => (0..context.rng.in_range(..20)).for_each(|_| self.publish(stream, out, context)),
            7..10 if self.consumers.len() < CONSUMERS_MAX => self.consume(stream, out, context),
            10 if !self.consumers.is_empty() => {
                let consumer = self.consumers.remove(context.rng.in_range(..self.consumers.len()));
                let tag = consumer.to_string();
                let method = BasicCancel { consumer_tag: tag.as_bytes(), no_wait: false };
                self.request(Request::Cancel { consumer }, method, BasicCancelOk::ID, out, context);
            }
            11 => {
                let name = context.streams.all[stream].name.clone();
                let method = QueueDeclare { queue: name.as_bytes(), passive: true, ..Default::default() };
                self.request(Request::Count { stream }, method, QueueDeclareOk::ID, out, context);
            }
            12..15 => self.ack_all(out, context),
            _ => self.settle_some(out, context),
        }
    }

    fn publish(&mut self, stream: usize, out: &mut Vec<u8>, context: &mut Context) {
        let (sent, id, rng) = (moment(context), context.streams.publishes.len(), &mut context.rng);
        let size = rng.weighted(&[(8, 200), (60, 200), (600, 20), (5000, 2), (17_000, 1)]);
        let colour = (!rng.one_in(3)).then(|| rng.pick(&COLOURS));
        let (mut headers, mut properties) = (TableBuilder::default(), Vec::new());
        let headers = colour.map(|colour| headers.put("x-stream-filter-value", colour).view());
        // A stream stores a transient message too.
        Properties { headers, delivery_mode: Some(rng.pick(&[1, 2])), ..Default::default() }.write(&mut properties);
        let routing_key = context.streams.all[stream].name.as_bytes();
        BasicPublish { routing_key, ..Default::default() }.write(out, NUMBER);
        ContentHeader::basic(size, &properties).write(out, NUMBER);
        frame::write_body(out, NUMBER, &body(id, size), FRAME_MAX_MIN);
        let channel = self.opened;
        context.streams.publishes.push(Publish { stream, channel, size, colour, sent, confirmed: None, offset: None });
        self.published += 1;
        self.unconfirmed.insert(self.published, id);
    }

    fn consume(&mut self, stream: usize, out: &mut Vec<u8>, context: &mut Context) {
        let (rng, published) = (&mut context.rng, context.streams.publishes.len());
        let start = match rng.in_range(..8) {
            0..3 => Start::First,
            3 => Start::Last,
            4 => Start::Next,
            5 => Start::Offset(rng.in_range(..published + 2) as u64),
            6 => Start::Timestamp(context.now.0 / 1_000_000_000 - rng.in_range(..3) as u64),
            _ => Start::LastSecond,
        };
        let choice = match rng.in_range(..4) {
            0 => (None, None),
            1 => (None, Some(Filter { colours: &COLOURS[rng.in_range(1..3)..], takes_unfiltered: rng.one_in(2) })),
            _ => {
                let (name, filter) = rng.pick(&NAMES);
                (Some(name), filter)
            }
        };
        self.subscribe(stream, start, choice, out, context);
    }

    fn subscribe(
        &mut self,
        stream: usize,
        start: Start,
        (name, filter): (Option<&'static str>, Option<Filter>),
        out: &mut Vec<u8>,
        context: &mut Context,
    ) {
        let (prefetch_count, consumer) = (context.rng.pick(&[1, 3, 100, 100]), context.streams.consumers.len());
        self.request(Request::Plain, BasicQos { prefetch_count, ..Default::default() }, BasicQosOk::ID, out, context);
        let mut arguments = TableBuilder::default();
        let offset = match start {
            Start::First => "first".into(),
            Start::Last => "last".into(),
            Start::Next => "next".into(),
            Start::Offset(offset) => Value::Int(offset as i64),
            Start::Timestamp(seconds) => Value::Timestamp(seconds),
            Start::LastSecond => "1s".into(),
        };
        arguments.put("x-stream-offset", offset);
        if let Some(name) = name {
            arguments.put("x-stream-consumer-name", name);
        }
        if let Some(Filter { colours, takes_unfiltered }) = filter {
            arguments.put_array("x-stream-filter", colours.iter().map(|colour| Value::from(*colour)));
            arguments.put("x-stream-match-unfiltered", Value::Bool(takes_unfiltered));
        }
        let (asked, node, channel) = (moment(context), self.node, self.opened);
        context.streams.consumers.push(Consumer {
            stream,
            node,
            channel,
            start,
            filter,
            name,
            asked,
            accepted: None,
            deliveries: Vec::new(),
            is_cancelled: false,
            has_had_all: false,
        });
        self.consumers.push(consumer);
        self.prefetches.insert(consumer, prefetch_count.into());
        let (queue, tag) = (context.streams.all[stream].name.clone(), consumer.to_string());
        let (queue, consumer_tag, arguments) = (queue.as_bytes(), tag.as_bytes(), arguments.view());
        let method = BasicConsume { queue, consumer_tag, arguments, ..Default::default() };
        self.request(Request::Consume { consumer }, method, BasicConsumeOk::ID, out, context);
    }

    fn settle_some(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        let Some(delivery_tag) = context.rng.any(self.unacked.keys().copied()) else { return };
        let (multiple, is_nack) = (context.rng.one_in(2), context.rng.one_in(4));
        let requeue = is_nack && context.rng.one_in(3);
        match is_nack {
            true => BasicNack { delivery_tag, multiple, requeue }.write(out, NUMBER),
            false => BasicAck { delivery_tag, multiple }.write(out, NUMBER),
        }
        self.note_settled(delivery_tag, multiple, !requeue, context);
    }

    pub fn ack_all(&mut self, out: &mut Vec<u8>, context: &mut Context) {
        if let Some(&delivery_tag) = self.unacked.keys().next_back() {
            BasicAck { delivery_tag, multiple: true }.write(out, NUMBER);
            self.note_settled(delivery_tag, true, true, context);
        }
    }

    fn note_settled(&mut self, tag: u64, multiple: bool, passes: bool, context: &mut Context) {
        let passed = passes.then(|| context.history.tick());
        for (_, (consumer, place)) in self.unacked.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true) {
            context.streams.consumers[consumer].deliveries[place].passed = passed;
        }
    }

    /// Returns whether the channel is still there.
    pub fn on_frame(&mut self, frame: Frame<'_>, out: &mut Vec<u8>, context: &mut Context) -> bool {
        if frame.kind != Kind::Method {
            self.on_content(frame, context);
            return true;
        }
        assert!(self.incoming.is_none(), "a method came inside a message");
        match Method::parse(frame.payload).unwrap() {
            Method::ChannelClose(close) => {
                let (asked, reason) = (self.awaited.front().map(|(_, asked, _)| *asked), text(close.text));
                let mut named = context.streams.all.iter().filter(|it| reason.contains(&format!("'{}'", it.name)));
                let is_due =
                    asked.is_some_and(|at| named.any(|it| it.may_be_away(self.node, at, &context.history.faults)));
                assert!(is_due && close.code == ReplyCode::NotFound as u16, "a stream's channel was closed: {reason}");
                ChannelCloseOk {}.write(out, NUMBER);
                return false;
            }
            Method::BasicAck(it) => self.on_confirm(it.delivery_tag, it.multiple, true, context),
            Method::BasicNack(it) => self.on_confirm(it.delivery_tag, it.multiple, false, context),
            Method::BasicDeliver(it) => {
                let (consumer, tag) = (text(it.consumer_tag).parse().unwrap(), it.delivery_tag);
                self.incoming = Some(Incoming { consumer, tag, content: Content::default() });
            }
            Method::BasicCancel(it) => {
                let index = text(it.consumer_tag).parse::<usize>().unwrap();
                let (consumer, faults) = (&mut context.streams.consumers[index], &context.history.faults);
                let is_due = context.streams.all[consumer.stream].may_be_away(self.node, consumer.asked.tick, faults);
                assert!(is_due, "a stream cancelled {consumer:?}");
                consumer.is_cancelled = true;
                self.consumers.retain(|other| *other != index);
            }
            reply => self.on_reply(reply, context),
        }
        true
    }

    fn on_reply(&mut self, reply: Method<'_>, context: &mut Context) {
        let (id, asked, request) = self.awaited.pop_front().unwrap_or_else(|| panic!("nobody asked for {reply:?}"));
        assert_eq!(reply.id(), id);
        let (now, streams) = (moment(context), &mut context.streams);
        let stream = match (request, reply) {
            (Request::Count { stream }, Method::QueueDeclareOk(it)) => {
                streams.all[stream].counts.push((asked, now.tick, it.messages.into()));
                stream
            }
            (Request::Consume { consumer }, _) => {
                streams.consumers[consumer].accepted = Some(now);
                streams.consumers[consumer].stream
            }
            (Request::Cancel { consumer }, _) => return streams.consumers[consumer].is_cancelled = true,
            _ => return,
        };
        let answer = Answer { asked, answered: now.tick, is_stored: false };
        streams.all[stream].answers.entry(self.opened).or_default().push(answer);
    }

    fn on_confirm(&mut self, tag: u64, multiple: bool, is_ack: bool, context: &mut Context) {
        assert!(self.unconfirmed.contains_key(&tag), "publish {tag} to a stream was confirmed twice, or never made");
        let now = moment(context);
        for (_, id) in self.unconfirmed.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true) {
            let publish = &mut context.streams.publishes[id];
            let (stream, asked) = (&mut context.streams.all[publish.stream], publish.sent.tick);
            if is_ack {
                publish.confirmed = Some(now);
                let answer = Answer { asked, answered: now.tick, is_stored: true };
                stream.answers.entry(self.opened).or_default().push(answer);
            } else {
                assert!(stream.may_be_away(self.node, asked, &context.history.faults), "a stream refused {publish:?}");
            }
        }
    }

    fn on_content(&mut self, frame: Frame<'_>, context: &mut Context) {
        assert!(self.incoming.is_some(), "content came without a method");
        let Some(Incoming { consumer: index, tag, content }) = self.incoming.take_if(|it| it.content.add(frame)) else {
            return;
        };
        let headers = content.properties().headers.unwrap();
        let offset = headers.get("x-stream-offset").and_then(Value::as_int).expect("it has an offset") as u64;
        let (id, streams) = (content.id(), &mut context.streams);
        let (publish, consumer) = (&mut streams.publishes[id], &mut streams.consumers[index]);
        assert!(content.body == body(id, publish.size), "{publish:?} was garbled");
        assert_eq!(headers.get("x-stream-filter-value"), publish.colour.map(Value::from));
        assert_eq!(publish.stream, consumer.stream, "{publish:?} was misrouted");
        assert!(consumer.accepted.is_some() && !consumer.is_cancelled, "a message came for {consumer:?}");
        assert!(consumer.filter.is_none_or(|it| it.takes(publish.colour)), "{publish:?} came for {consumer:?}");

        let stream = &mut streams.all[consumer.stream];
        if !stream.is_lost(&context.history.faults) {
            assert_eq!(*stream.log.entry(offset).or_insert(id), id, "offset {offset} of {} has changed", stream.name);
            assert!(publish.offset.replace(offset).is_none_or(|it| it == offset), "{publish:?} had another offset");
            let is_in_order = consumer.deliveries.last().is_none_or(|last| last.offset < offset);
            assert!(is_in_order, "offset {offset} is out of order for {consumer:?}");
        }
        if let Some((age, confirmed)) = stream.max_age.zip(publish.confirmed).filter(|_| streams.is_clock_exact) {
            // Arrival is kept in whole milliseconds.
            let is_young = consumer.asked.time - confirmed.time <= age + std::time::Duration::from_millis(1);
            assert!(is_young, "{publish:?} is too old for {consumer:?}");
        }
        self.unacked.insert(tag, (index, consumer.deliveries.len()));
        consumer.deliveries.push(Delivery { offset, passed: None });
        let held = self.unacked.values().filter(|(holder, _)| *holder == index).count();
        assert!(held <= self.prefetches[&index], "the prefetch of {consumer:?} was exceeded");
    }

    pub fn is_waiting(&self) -> bool {
        !self.awaited.is_empty() || !self.unconfirmed.is_empty()
    }

    pub fn note_rest(&self, context: &mut Context) {
        self.consumers.iter().for_each(|consumer| context.streams.consumers[*consumer].has_had_all = true);
    }
}
