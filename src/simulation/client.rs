//! A client's connection: its bytes, its handshake and its ends.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};

use super::channel::Channel;
use super::habits::Habit;
use super::history::{History, Tick};
use super::network::SharedWire;
use super::plan::Plan;
use crate::amqp::frame::{self, FRAME_MAX_MIN, Frame, Kind, PROTOCOL_HEADER};
use crate::amqp::method::*;
use crate::amqp::{ReplyCode, TableBuilder, Value, text};
use crate::seeded::dice::Dice;
use crate::time::Time;

/// What all the clients share.
pub struct Scene {
    pub dice: Dice,
    pub now: Time,
    pub plan: Plan,
    pub history: History,
    pub habits: Vec<(Habit, usize)>,
    /// The last address for a direct reply that anybody saw.
    pub reply_address: Vec<u8>,
    /// Of the kind, size and time of every frame that a client has read.
    pub digest: DefaultHasher,
    pub is_tracing: bool,
}

impl Scene {
    pub fn trace(&self, event: std::fmt::Arguments<'_>) {
        if self.is_tracing {
            println!("{:>10} {event}", self.now.0 / 1000 % 10_000_000_000);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Open,
    /// It has sent a close at this tick.
    Closing(Tick),
    /// It only waits for the broker to close the socket.
    Closed,
    Gone,
}

pub struct Client {
    pub state: State,
    pub channels: BTreeMap<u16, Channel>,
    pub unsent: Vec<u8>,
    /// It neither reads nor writes.
    pub is_stalled: bool,
    name: Tick,
    wire: SharedWire,
    input: Vec<u8>,
    has_misbehaved: bool,
    is_blocked: bool,
}

impl Client {
    /// It sends its whole handshake at once.
    pub fn new(wire: SharedWire, heartbeat: u16, scene: &mut Scene) -> Self {
        let (mut capabilities, mut properties) = (TableBuilder::default(), TableBuilder::default());
        capabilities.put("consumer_cancel_notify", Value::Bool(true)).put("connection.blocked", Value::Bool(true));
        let properties = properties.put("capabilities", Value::Table(capabilities.view())).view();
        let mut unsent = Vec::from(PROTOCOL_HEADER);
        ConnectionStartOk { properties, mechanism: b"PLAIN", response: LongStr(b"\0guest\0guest"), locale: b"" }
            .write(&mut unsent, 0);
        ConnectionTuneOk { channel_max: 8, frame_max: FRAME_MAX_MIN as u32, heartbeat }.write(&mut unsent, 0);
        ConnectionOpen { vhost: b"/", ..Default::default() }.write(&mut unsent, 0);
        Self {
            state: State::Open,
            channels: BTreeMap::new(),
            unsent,
            is_stalled: false,
            name: scene.history.tick(),
            wire,
            input: Vec::new(),
            has_misbehaved: false,
            is_blocked: false,
        }
    }

    /// Does one thing on one of its channels.
    pub fn act(&mut self, scene: &mut Scene) {
        if self.state != State::Open {
            return;
        }
        let (number, before) = (scene.dice.pick(&[1, 1, 1, 2, 2, 3]), self.unsent.len());
        match self.channels.get_mut(&number) {
            Some(channel) => channel.act(&mut self.unsent, scene),
            None => drop(self.channels.insert(number, Channel::open(number, &mut self.unsent, scene))),
        }
        if scene.dice.one_in(20) {
            frame::write_heartbeat(&mut self.unsent);
        }
        let mut sent = &self.unsent[before..];
        while scene.is_tracing
            && let Ok(Some(frame)) = Frame::parse(sent, usize::MAX)
        {
            self.trace("sends", frame, scene);
            sent = &sent[frame.wire_len()..];
        }
    }

    fn trace(&self, verb: &str, frame: Frame<'_>, scene: &Scene) {
        let what = match (frame.kind, Method::parse(frame.payload)) {
            (Kind::Method, Ok(method)) => format!("{method:?}"),
            _ => format!("{:?} {}", frame.kind, frame.payload[..frame.payload.len().min(32)].escape_ascii()),
        };
        let life = self.channels.get(&frame.channel).map(|channel| channel.life);
        scene.trace(format_args!("client {} channel {} {life:?} {verb} {what}", self.name, frame.channel));
    }

    pub fn close(&mut self, scene: &mut Scene) {
        if self.state == State::Open {
            scene.trace(format_args!("client {} closes", self.name));
            ConnectionClose { code: 200, ..Default::default() }.write(&mut self.unsent, 0);
            self.channels.values_mut().for_each(|channel| channel.give_up(scene));
            self.state = State::Closing(scene.history.tick());
        }
    }

    /// Sends a frame that is out of place, or no frame at all.
    pub fn misbehave(&mut self, scene: &mut Scene) {
        scene.trace(format_args!("client {} misbehaves", self.name));
        self.has_misbehaved = true;
        let kind = scene.dice.pick(&[Kind::Method, Kind::Header, Kind::Body]);
        Frame { kind, channel: scene.dice.roll(..3) as u16, payload: b"?" }.write(&mut self.unsent);
        if scene.dice.one_in(2) {
            self.unsent.extend_from_slice(b"nonsense");
        }
    }

    pub fn vanish(&mut self, scene: &Scene) {
        scene.trace(format_args!("client {} is gone", self.name));
        let wire = &mut *self.wire.borrow_mut();
        (wire.is_closed_by_client, wire.has_event, self.state) = (true, true, State::Gone);
        self.channels.clear();
    }

    /// Sends at most `limit` bytes. Returns whether there were any.
    pub fn write(&mut self, limit: usize) -> bool {
        let (wire, len) = (&mut *self.wire.borrow_mut(), limit.min(self.unsent.len()));
        if self.is_stalled || self.state == State::Gone || len == 0 {
            return false;
        }
        wire.to_broker.extend(self.unsent.drain(..len));
        wire.has_event = true;
        true
    }

    /// Reads at most `limit` bytes, and answers what needs it. Returns whether anything happened.
    pub fn read(&mut self, limit: usize, scene: &mut Scene) -> bool {
        if self.is_stalled || self.state == State::Gone {
            return false;
        }
        let (mut input, mut wire) = (std::mem::take(&mut self.input), self.wire.borrow_mut());
        let len = limit.min(wire.to_client.len());
        wire.has_event |= wire.to_client.len() == wire.capacity;
        input.extend(wire.to_client.drain(..len));
        let has_ended = wire.is_closed_by_broker && wire.to_client.is_empty();
        drop(wire);

        let mut rest = &input[..];
        while let Some(frame) = Frame::parse(rest, FRAME_MAX_MIN - frame::OVERHEAD).expect("the broker's frame is bad")
        {
            rest = &rest[frame.wire_len()..];
            scene.digest.write_u64(scene.now.0 ^ (frame.wire_len() as u64) << 8 ^ frame.kind as u64);
            if scene.is_tracing {
                self.trace("hears", frame, scene);
            }
            self.hear(frame, scene);
        }
        input.drain(..input.len() - rest.len());
        self.input = input;
        if has_ended {
            self.vanish(scene);
        }
        len > 0 || has_ended
    }

    fn hear(&mut self, frame: Frame<'_>, scene: &mut Scene) {
        if frame.kind == Kind::Heartbeat || self.state == State::Closed {
            return;
        }
        if frame.channel != 0 {
            let channel = self.channels.get_mut(&frame.channel).expect("a frame came on a channel that is not open");
            let mut unwanted = Vec::new();
            let out = if self.state == State::Open { &mut self.unsent } else { &mut unwanted };
            if !channel.hear(frame, out, scene) {
                self.channels.remove(&frame.channel);
            }
            return;
        }
        match (Method::parse(frame.payload).unwrap(), self.state) {
            (Method::ConnectionStart(_) | Method::ConnectionTune(_) | Method::ConnectionOpenOk(_), _) => {}
            (Method::ConnectionBlocked(_), _) if !self.is_blocked => self.is_blocked = true,
            (Method::ConnectionUnblocked(_), _) if self.is_blocked => self.is_blocked = false,
            (Method::ConnectionClose(close), _) => {
                let is_due = close.code == ReplyCode::ConnectionForced as u16
                    || close.code == ReplyCode::InternalError as u16 && scene.history.has_disk_trouble();
                assert!(is_due || self.has_misbehaved, "a connection was closed: {}", text(close.text));
                ConnectionCloseOk {}.write(&mut self.unsent, 0);
                self.channels.clear();
                self.state = State::Closed;
            }
            (Method::ConnectionCloseOk(_), State::Closing(at)) => {
                std::mem::take(&mut self.channels).into_values().for_each(|channel| channel.end(at, scene));
                self.state = State::Closed;
            }
            (other, _) => panic!("unexpected {other:?}"),
        }
    }

    /// With nothing left to happen, nothing may still be owed to it.
    pub fn check_at_rest(&self) {
        assert!(matches!(self.state, State::Open | State::Gone), "client {} is {:?}", self.name, self.state);
        assert!(self.state == State::Gone || !self.is_blocked, "client {} is still blocked", self.name);
        self.channels.values().for_each(Channel::check_at_rest);
    }
}
