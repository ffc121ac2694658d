//! A client's channel: what it waits for, what it holds, and the checks on each frame that it hears.

use std::collections::{BTreeMap, VecDeque};

use super::client::Scene;
use super::history::{Take, Tick};
use crate::amqp::frame::{ContentHeader, Frame, Kind};
use crate::amqp::method::*;
use crate::amqp::{Properties, Value, text};
use crate::queue::Verdict;

/// Where messages come from. `kept` is the index of a kept queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    pub kept: Option<usize>,
    pub no_ack: bool,
}

#[derive(Debug)]
pub struct Consumer {
    pub source: Source,
    pub prefetch: u16,
    pub is_cancelled: bool,
}

#[derive(Debug)]
pub struct Held {
    pub consumer: Option<usize>,
    pub take: Option<usize>,
    /// What the open transaction has decided.
    pub verdict: Option<Verdict>,
}

#[derive(Debug)]
pub enum Purpose {
    Plain,
    Get(Source),
    Cancel(usize),
    Commit { publishes: Vec<usize>, takes: Vec<usize> },
}

#[derive(Debug)]
enum Arrival {
    Return,
    Delivery { tag: u64, consumer: Option<usize>, source: Source, is_redelivered: bool },
}

#[derive(Debug)]
struct Incoming {
    arrival: Arrival,
    header: Vec<u8>,
    body: Vec<u8>,
}

#[derive(Debug, Default)]
pub struct Channel {
    pub number: u16,
    pub life: usize,
    /// The replies that it waits for, each with when it asked.
    pub awaited: VecDeque<(MethodId, Tick, Purpose)>,
    /// A consumer's tag is its index.
    pub consumers: Vec<Consumer>,
    pub held: BTreeMap<u64, Held>,
    pub prefetch: u16,
    /// The most that its shared prefetch has allowed since it has had consumers. Zero is no limit.
    pub window: u16,
    /// In confirm mode, how many publishes there have been.
    pub published: Option<u64>,
    pub unconfirmed: BTreeMap<u64, usize>,
    /// In transaction mode, the publishes since the last commit.
    pub staged: Option<Vec<usize>>,
    pub reply_consumer: Option<usize>,
    /// It has done something that the broker may close it for.
    pub is_at_risk: bool,
    pub is_closing: bool,
    is_failed: bool,
    last_tag: u64,
    incoming: Option<Incoming>,
}

/// A message's body: its number, and then bytes that follow from that.
pub fn body(id: usize, size: usize) -> Vec<u8> {
    let mut body = format!("{id:08}").into_bytes();
    body.extend((8..size).map(|position| (id + position) as u8));
    body
}

impl Channel {
    /// Notes that all it holds goes back, as after a close or a recover.
    pub fn give_back(&mut self, keep: impl Fn(&Held) -> bool, scene: &mut Scene) {
        let at = scene.history.tick();
        for take in self.held.extract_if(.., |_, held| !keep(held)).filter_map(|(_, held)| held.take) {
            scene.history.takes[take].settled = Some((at, Verdict::Returned));
        }
    }

    pub fn give_up(&mut self, scene: &mut Scene) {
        self.give_back(|_| false, scene);
        self.is_closing = true;
    }

    /// The broker has answered a close that was sent `at` that tick.
    pub fn end(&self, at: Tick, scene: &mut Scene) {
        if !self.is_failed {
            assert!(self.awaited.is_empty(), "a close was answered before {:?}", self.awaited);
            let closed_at = Some(scene.history.tick());
            let life = &mut scene.history.lives[self.life];
            (life.alive_at, life.closed_at) = (at, closed_at);
        }
    }

    /// Returns whether the channel is still there.
    pub fn hear(&mut self, frame: Frame<'_>, out: &mut Vec<u8>, scene: &mut Scene) -> bool {
        if frame.kind != Kind::Method {
            self.on_content(frame, scene);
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
                assert!(self.is_at_risk, "a channel was closed: {}", text(close.text));
                ChannelCloseOk {}.write(out, self.number);
                self.is_failed = true;
                return self.awaited.back().is_some_and(|(id, ..)| *id == ChannelCloseOk::ID);
            }
            Method::BasicAck(ack) => self.on_confirm(ack.delivery_tag, ack.multiple, true, scene),
            Method::BasicNack(nack) => self.on_confirm(nack.delivery_tag, nack.multiple, false, scene),
            Method::BasicReturn(_) => self.expect_content(Arrival::Return),
            Method::BasicDeliver(it) => {
                let index: usize = text(it.consumer_tag).parse().unwrap();
                let Consumer { source, is_cancelled, .. } = self.consumers[index];
                assert!(!is_cancelled, "a cancelled consumer got a message");
                let (tag, consumer, is_redelivered) = (it.delivery_tag, Some(index), it.redelivered);
                self.expect_content(Arrival::Delivery { tag, consumer, source, is_redelivered });
            }
            Method::BasicCancel(it) => {
                let consumer = &mut self.consumers[text(it.consumer_tag).parse::<usize>().unwrap()];
                assert!(consumer.source.kept.is_none(), "a kept queue cancelled its consumer");
                consumer.is_cancelled = true;
            }
            reply => return self.on_reply(reply, scene),
        }
        true
    }

    fn on_reply(&mut self, reply: Method<'_>, scene: &mut Scene) -> bool {
        let (id, at, purpose) = self.awaited.pop_front().unwrap_or_else(|| panic!("nobody asked for {reply:?}"));
        assert!(reply.id() == id || (reply.id(), id) == (BasicGetEmpty::ID, BasicGetOk::ID), "{reply:?} is no {id:?}");
        scene.history.lives[self.life].alive_at = at;
        match (reply, purpose) {
            (Method::ChannelCloseOk(_), _) => {
                self.end(at, scene);
                return false;
            }
            (Method::BasicGetOk(it), Purpose::Get(source)) => {
                let (tag, is_redelivered) = (it.delivery_tag, it.redelivered);
                self.expect_content(Arrival::Delivery { tag, consumer: None, source, is_redelivered });
            }
            (_, Purpose::Cancel(index)) => self.consumers[index].is_cancelled = true,
            (_, Purpose::Commit { publishes, takes }) => {
                publishes.into_iter().for_each(|id| accept(id, scene));
                takes.into_iter().for_each(|take| scene.history.takes[take].in_doubt = None);
            }
            _ => {}
        }
        true
    }

    fn on_confirm(&mut self, tag: u64, multiple: bool, is_ack: bool, scene: &mut Scene) {
        assert!(self.unconfirmed.contains_key(&tag), "publish {tag} was confirmed twice, or never made");
        for (_, id) in self.unconfirmed.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true) {
            let publish = &scene.history.publishes[id];
            let may_be_full =
                publish.must_return.is_none() || publish.copies.keys().any(|it| scene.plan.queues[*it].refuses);
            assert!(
                is_ack || may_be_full || scene.history.has_disk_trouble(),
                "message {id} was refused for no reason"
            );
            if is_ack {
                accept(id, scene);
            }
        }
    }

    fn expect_content(&mut self, arrival: Arrival) {
        if let Arrival::Delivery { tag, .. } = arrival {
            self.last_tag += 1;
            assert_eq!(tag, self.last_tag, "delivery tags count up");
        }
        self.incoming = Some(Incoming { arrival, header: Vec::new(), body: Vec::new() });
    }

    fn on_content(&mut self, frame: Frame<'_>, scene: &mut Scene) {
        let Incoming { header, body: bytes, .. } = self.incoming.as_mut().expect("content came without a method");
        assert_eq!(header.is_empty(), frame.kind == Kind::Header);
        if header.is_empty() { header } else { bytes }.extend_from_slice(frame.payload);
        let is_whole = |it: &mut Incoming| ContentHeader::parse(&it.header).unwrap().body_size <= it.body.len() as u64;
        let Some(Incoming { arrival, header, body: bytes }) = self.incoming.take_if(is_whole) else { return };

        let properties = Properties::parse(ContentHeader::parse(&header).unwrap().properties).unwrap();
        let id: usize = text(&bytes[..8]).parse().unwrap();
        let publish = &mut scene.history.publishes[id];
        assert!(bytes == body(id, publish.size), "message {id} was garbled");
        assert!(!publish.is_withheld, "message {id} left a transaction that was not committed");
        let Arrival::Delivery { tag, consumer, source, is_redelivered } = arrival else {
            assert_ne!(publish.must_return, Some(false), "message {id} was returned");
            publish.must_return = None;
            return;
        };
        properties.reply_to.inspect(|address| scene.reply_address = address.to_vec());

        let is_void = self.is_closing || self.awaited.iter().any(|(id, ..)| *id == BasicRecoverOk::ID);
        let take = source.kept.map(|queue| {
            let at = scene.history.tick();
            let settled = source.no_ack.then_some((at, Verdict::Ack));
            let take =
                Take { publish: id, life: self.life, queue, at, is_redelivered, is_void, settled, in_doubt: None };
            record(take, &properties, scene)
        });
        if !source.no_ack && !is_void {
            self.held.insert(tag, Held { consumer, take, verdict: None });
            consumer.inspect(|index| self.check_prefetch(*index));
        }
    }

    fn check_prefetch(&self, index: usize) {
        let (prefetch, window) = (usize::from(self.consumers[index].prefetch), usize::from(self.window));
        let holders = self.held.values().filter_map(|held| held.consumer);
        assert!(prefetch == 0 || holders.clone().filter(|it| *it == index).count() <= prefetch, "prefetch exceeded");
        assert!(window == 0 || holders.count() <= window, "the channel's prefetch was exceeded");
    }

    pub fn check_at_rest(&self) {
        assert!(self.awaited.is_empty() && self.unconfirmed.is_empty(), "still waiting: {self:?}");
    }
}

/// The broker has taken responsibility for a message.
fn accept(id: usize, scene: &mut Scene) {
    let publish = &mut scene.history.publishes[id];
    assert_ne!(publish.must_return, Some(true), "message {id} was confirmed before it was returned");
    publish.is_confirmed = true;
}

fn record(take: Take, properties: &Properties<'_>, scene: &mut Scene) -> usize {
    let died_in = properties.headers.and_then(|headers| headers.get("x-first-death-queue")).and_then(Value::as_str);
    let first = scene.plan.queues.iter().position(|it| Some(it.name.as_bytes()) == died_in).unwrap_or(take.queue);
    let (index, publish) = (scene.history.takes.len(), &mut scene.history.publishes[take.publish]);
    assert!(publish.due.is_none_or(|due| due <= scene.now), "{take:?} came before its delay was over");
    publish.copies.get_mut(&first).unwrap_or_else(|| panic!("{take:?} was misrouted")).push(index);
    scene.history.takes.push(take);
    index
}
