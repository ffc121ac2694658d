//! Runs change nothing that a client can tell. The same frames go to two shards, to one all at once and to the other
//! one by one, and each channel must get the same from both.

use std::collections::BTreeMap;

use super::{Shard, samples};
use crate::amqp::frame::{self, ContentHeader, FRAME_MAX_MIN, Frame, Kind, PROTOCOL_HEADER};
use crate::amqp::method::*;
use crate::amqp::{Properties, TableBuilder, Value};
use crate::context::meters::MessageStats;
use crate::ids::ConnectionId;
use crate::message::MEMORY_FACTOR;
use crate::seeded::rng::Rng;
use crate::seeded::seeds;
use crate::time::Time;

const PUBLISHER: u16 = 1;
const QUEUES: [&[u8]; 3] = [b"a", b"b", b"c"];

/// What a client has been told.
#[derive(Debug, Default, PartialEq)]
struct Seen {
    /// All frames but confirms, by channel.
    frames: BTreeMap<u16, Vec<Vec<u8>>>,
    /// Whether each publish was confirmed or nacked, by its tag.
    confirms: BTreeMap<u64, bool>,
    /// The last delivery tag of each channel.
    delivered: BTreeMap<u16, u64>,
}

struct Broker {
    shard: Shard,
    connection: ConnectionId,
    seen: Seen,
}

impl Broker {
    fn new() -> Self {
        let mut shard = Shard::new(0, 1, [0; 32], Time(1));
        samples::serve_guest(&mut shard, 1);
        let connection = shard.accept(samples::local_socket(), 0);
        let mut broker = Self { shard, connection, seen: Seen::default() };
        broker.send(&[]);
        broker.send(PROTOCOL_HEADER);
        broker
    }

    fn send(&mut self, bytes: &[u8]) {
        self.shard.receive(self.connection, bytes);
        let mut output = Vec::new();
        while self.shard.has_work() {
            self.shard.run_background();
            self.shard.take_batch().into_iter().for_each(|batch| self.shard.finish_batch(batch));
            while let Some((id, _)) = self.shard.next_to_flush() {
                self.shard.flush(id, |buffer| {
                    output.extend_from_slice(buffer.contiguous().unwrap());
                    buffer.advance(buffer.len());
                });
            }
        }
        self.shard.renew_budget();
        split(&output).for_each(|(frame, bytes)| self.seen.note(frame, bytes));
    }

    fn stats(&self) -> (MessageStats, Vec<MessageStats>, u64) {
        let (meters, queues) = (&self.shard.context.meters, self.shard.queues.actors());
        let (vhost, _) = self.shard.context.catalog.vhosts.iter().next().unwrap();
        let of_queues = (0..queues.index_limit()).filter_map(|index| Some(queues.at(index)?.1.info.stats));
        (meters.of_vhost(vhost), of_queues.collect(), meters.size_sum)
    }
}

impl Seen {
    fn note(&mut self, frame: Frame<'_>, bytes: &[u8]) {
        match (frame.kind == Kind::Method).then(|| Method::parse(frame.payload).unwrap()) {
            Some(Method::BasicAck(BasicAck { delivery_tag: last, multiple })) => {
                assert_eq!(self.confirms.insert(last, true), None);
                (1..last).filter(|_| multiple).for_each(|tag| _ = self.confirms.entry(tag).or_insert(true));
                return;
            }
            Some(Method::BasicNack(nack)) => return assert_eq!(self.confirms.insert(nack.delivery_tag, false), None),
            Some(Method::BasicDeliver(deliver)) => _ = self.delivered.insert(frame.channel, deliver.delivery_tag),
            Some(Method::ChannelClose(_) | Method::ConnectionClose(_)) => panic!("{}", bytes.escape_ascii()),
            _ => {}
        }
        self.frames.entry(frame.channel).or_default().push(bytes.to_vec());
    }
}

fn split(mut bytes: &[u8]) -> impl Iterator<Item = (Frame<'_>, &[u8])> {
    std::iter::from_fn(move || {
        let frame = Frame::parse(bytes, usize::MAX).unwrap()?;
        Some((frame, bytes.split_off(..frame.wire_len()).unwrap()))
    })
}

fn open(out: &mut Vec<u8>) {
    samples::write_login(ConnectionTuneOk { frame_max: FRAME_MAX_MIN as u32, ..Default::default() }, out);
    ChannelOpen::default().write(out, PUBLISHER);
}

/// Opens the connection, and declares queues and consumers at random. Returns the channels that must acknowledge.
fn set_up(rng: &mut Rng, out: &mut Vec<u8>) -> Vec<u16> {
    open(out);
    let (mut channel, mut acknowledging) = (PUBLISHER, Vec::new());
    for queue in QUEUES {
        let mut arguments = TableBuilder::default();
        if rng.one_in(2) {
            arguments.put("x-max-length", Value::Int(rng.in_range(..6) as i64));
            arguments.put("x-overflow", rng.pick(&["drop-head", "reject-publish"]));
        }
        if rng.one_in(3) {
            arguments.put("x-max-priority", Value::Int(3));
        }
        QueueDeclare { queue, durable: true, arguments: arguments.view(), ..Default::default() }.write(out, PUBLISHER);
        QueueBind { queue, exchange: b"amq.fanout", ..Default::default() }.write(out, PUBLISHER);
    }
    ConfirmSelect::default().write(out, PUBLISHER);
    for queue in QUEUES {
        for _ in 0..rng.pick(&[0, 1, 1, 1, 2, 3]) {
            channel += 1;
            let no_ack = rng.one_in(3);
            acknowledging.extend((!no_ack).then_some(channel));
            ChannelOpen::default().write(out, channel);
            BasicQos { prefetch_count: rng.pick(&[0, 1, 3, 7]), ..Default::default() }.write(out, channel);
            BasicConsume { queue, consumer_tag: b"tag", no_ack, ..Default::default() }.write(out, channel);
        }
    }
    acknowledging
}

/// Publishes that mostly repeat the one before. Returns how many.
fn publish(rng: &mut Rng, out: &mut Vec<u8>) -> usize {
    let mut with_keys = TableBuilder::default();
    with_keys.put_array(rng.pick(&["CC", "BCC"]), [Value::Str(b"b")]);
    let (mut method, mut properties) = (BasicPublish::default(), Properties::default());
    let (count, odds) = (rng.in_range(1..40), rng.pick(&[1, 4, 20]));
    for _ in 0..count {
        if rng.one_in(odds) {
            method.exchange = rng.pick(&[&b""[..], b"", b"amq.fanout"]);
            method.routing_key = rng.pick(&[&b"a"[..], b"a", b"b", b"c", b"nowhere"]);
            (method.mandatory, method.immediate) = (rng.one_in(3), rng.one_in(12));
        }
        if rng.one_in(2 * odds) {
            properties = Properties {
                delivery_mode: rng.pick(&[None, Some(2)]),
                priority: rng.pick(&[None, None, Some(2)]),
                expiration: rng.pick(&[None, None, None, Some(&b"0"[..]), Some(b"1000")]),
                headers: rng.one_in(8).then(|| with_keys.view()),
                user_id: rng.one_in(4).then_some(b"guest"),
                ..Properties::default()
            };
        }
        let (mut encoded, id) = (Vec::new(), rng.in_range(..).to_string());
        let body = vec![rng.in_range(..256) as u8; rng.pick(&[0, 1, 16, 16, 16, 16, 16, 16, FRAME_MAX_MIN])];
        Properties { message_id: Some(id.as_bytes()), ..properties }.write(&mut encoded);
        method.write(out, PUBLISHER);
        ContentHeader::basic(body.len(), &encoded).write(out, PUBLISHER);
        frame::write_body(out, PUBLISHER, &body, FRAME_MAX_MIN);
    }
    count
}

fn compare(seed: u64) {
    // A consumer that has run out of credit gets it back at a moment that does depend on runs.
    MEMORY_FACTOR.set(1);
    let (mut rng, mut at_once, mut one_by_one) = (Rng::new(seed), Broker::new(), Broker::new());
    let mut bytes = Vec::new();
    let mut acknowledged: Vec<_> = set_up(&mut rng, &mut bytes).into_iter().map(|channel| (channel, 0)).collect();
    for broker in [&mut at_once, &mut one_by_one] {
        split(&bytes).for_each(|(_, frame)| broker.send(frame));
    }
    let mut published = 0;
    for _ in 0..12 {
        bytes.clear();
        match rng.any(&mut acknowledged).filter(|_| rng.one_in(2)) {
            Some((channel, last)) => {
                let first = *last + 1;
                *last = at_once.seen.delivered.get(channel).copied().unwrap_or(0);
                (first..=*last)
                    .for_each(|delivery_tag| BasicAck { delivery_tag, multiple: false }.write(&mut bytes, *channel));
            }
            None => published += publish(&mut rng, &mut bytes),
        }
        at_once.send(&bytes);
        split(&bytes).for_each(|(_, frame)| one_by_one.send(frame));
        // A return that a queue causes may be overtaken by one for a message that had no queue.
        for broker in [&mut at_once, &mut one_by_one] {
            broker.seen.frames.entry(PUBLISHER).or_default().sort();
        }
        assert!(at_once.seen == one_by_one.seen, "the clients saw different things");
        assert_eq!((at_once.seen.confirms.len(), at_once.stats()), (published, one_by_one.stats()));
    }
}

#[test]
fn runs_change_nothing_that_a_client_can_tell() {
    seeds::run_all(0..300, compare, drop);
}

#[test]
fn a_backlog_drains_while_its_publisher_sends_as_fast_as_it_can() {
    let publishes = |count| {
        let mut out = Vec::new();
        for _ in 0..count {
            BasicPublish { routing_key: b"a", ..Default::default() }.write(&mut out, PUBLISHER);
            ContentHeader::basic(0, &[0, 0]).write(&mut out, PUBLISHER);
        }
        out
    };
    let (mut broker, mut bytes) = (Broker::new(), Vec::new());
    open(&mut bytes);
    QueueDeclare { queue: b"a", durable: true, ..Default::default() }.write(&mut bytes, PUBLISHER);
    split(&bytes).for_each(|(_, frame)| broker.send(frame));
    broker.send(&publishes(150));
    bytes.clear();
    BasicConsume { queue: b"a", no_ack: true, ..Default::default() }.write(&mut bytes, PUBLISHER);
    for input in [bytes].into_iter().chain(vec![publishes(40); 5]) {
        broker.shard.renew_budget();
        broker.shard.receive(broker.connection, &input);
        broker.shard.run_background();
    }
    let (_, actor) = broker.shard.queues.actors().at(0).unwrap();
    assert!(!actor.queue.has_backlog());
}
