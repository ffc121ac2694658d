//! A simulated client's connection: the handshake, the framing of its bytes, and the ways in which it can end.

use std::collections::BTreeMap;
use std::hash::Hasher;

use super::channel::Channel;
use super::context::Context;
use super::faults::{Fault, Nodes, Tick, since};
use super::pipe::SharedPipe;
use super::stream_channel::{self, StreamChannel};
use crate::amqp::frame::{self, FRAME_MAX_MIN, Frame, Kind, PROTOCOL_HEADER};
use crate::amqp::method::*;
use crate::amqp::{ReplyCode, TableBuilder, Value, text};
use crate::time::Time;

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
    pub node: usize,
    pub state: State,
    pub channels: BTreeMap<u16, Channel>,
    pub streams: Option<StreamChannel>,
    pub unsent: Vec<u8>,
    /// It neither reads nor writes.
    pub is_stalled: bool,
    /// When it last read a frame other than a heartbeat.
    pub answered_at: Time,
    /// When it connected, which tells it from all others.
    name: Tick,
    pipe: SharedPipe,
    input: Vec<u8>,
    has_sent_bad_frame: bool,
    is_blocked: bool,
}

impl Client {
    /// It sends its whole handshake at once.
    pub fn new(node: usize, pipe: SharedPipe, heartbeat: u16, context: &mut Context) -> Self {
        let (mut capabilities, mut properties) = (TableBuilder::default(), TableBuilder::default());
        capabilities.put("consumer_cancel_notify", Value::Bool(true)).put("connection.blocked", Value::Bool(true));
        let properties = properties.put("capabilities", Value::Table(capabilities.view())).view();
        let mut unsent = Vec::from(PROTOCOL_HEADER);
        ConnectionStartOk { properties, mechanism: b"PLAIN", response: LongStr(b"\0guest\0guest"), locale: b"" }
            .write(&mut unsent, 0);
        ConnectionTuneOk { channel_max: 8, frame_max: FRAME_MAX_MIN as u32, heartbeat }.write(&mut unsent, 0);
        ConnectionOpen { vhost: b"/", ..Default::default() }.write(&mut unsent, 0);
        Self {
            node,
            answered_at: context.now,
            state: State::Open,
            channels: BTreeMap::new(),
            streams: None,
            unsent,
            is_stalled: false,
            name: context.history.tick(),
            pipe,
            input: Vec::new(),
            has_sent_bad_frame: false,
            is_blocked: false,
        }
    }

    /// Does one thing on one of its channels.
    pub fn act(&mut self, context: &mut Context) {
        if self.state != State::Open {
            return;
        }
        let (number, before) = (context.rng.pick(&[1, 1, 1, 2, 2, 3]), self.unsent.len());
        let uses_streams = context.streams.are_in_use() && context.rng.one_in(2);
        match self.channels.get_mut(&number) {
            _ if uses_streams => {
                let open = || StreamChannel::open(self.node, &mut self.unsent, context);
                self.streams.get_or_insert_with(open).act(&mut self.unsent, context);
            }
            Some(channel) => channel.act(&mut self.unsent, context),
            None => drop(self.channels.insert(number, Channel::open(self.node, number, &mut self.unsent, context))),
        }
        if context.rng.one_in(20) {
            frame::write_heartbeat(&mut self.unsent);
        }
        let mut sent = &self.unsent[before..];
        while context.is_tracing
            && let Ok(Some(frame)) = Frame::parse(sent, usize::MAX)
        {
            self.trace("sends", frame, context);
            sent = &sent[frame.wire_len()..];
        }
    }

    fn trace(&self, verb: &str, frame: Frame<'_>, context: &Context) {
        let what = match (frame.kind, Method::parse(frame.payload)) {
            (Kind::Method, Ok(method)) => format!("{method:?}"),
            _ => format!("{:?} {}", frame.kind, frame.payload[..frame.payload.len().min(32)].escape_ascii()),
        };
        let channel_id = self.channels.get(&frame.channel).map(|channel| channel.channel_id);
        context.trace(format_args!("client {} channel {} {channel_id:?} {verb} {what}", self.name, frame.channel));
    }

    pub fn close(&mut self, context: &mut Context) {
        if self.state == State::Open {
            context.trace(format_args!("client {} closes", self.name));
            ConnectionClose { code: 200, ..Default::default() }.write(&mut self.unsent, 0);
            self.channels.values_mut().for_each(|channel| channel.begin_close(context));
            self.state = State::Closing(context.history.tick());
        }
    }

    /// Sends a frame that is out of place, or no frame at all.
    pub fn send_bad_frame(&mut self, context: &mut Context) {
        context.trace(format_args!("client {} misbehaves", self.name));
        self.has_sent_bad_frame = true;
        let kind = context.rng.pick(&[Kind::Method, Kind::Header, Kind::Body]);
        Frame { kind, channel: context.rng.in_range(..3) as u16, payload: b"?" }.write(&mut self.unsent);
        if context.rng.one_in(2) {
            self.unsent.extend_from_slice(b"nonsense");
        }
    }

    pub fn disconnect(&mut self, context: &Context) {
        context.trace(format_args!("client {} is gone", self.name));
        let pipe = &mut *self.pipe.borrow_mut();
        (pipe.has_input_ended, pipe.is_broken, self.state) = (true, true, State::Gone);
        pipe.notify();
        self.channels.clear();
    }

    /// Sends at most `limit` bytes. Returns whether there were any.
    pub fn write(&mut self, limit: usize) -> bool {
        let (pipe, len) = (&mut *self.pipe.borrow_mut(), limit.min(self.unsent.len()));
        if self.is_stalled || self.state == State::Gone || len == 0 {
            return false;
        }
        pipe.input.extend(self.unsent.drain(..len));
        pipe.notify();
        true
    }

    /// Reads at most `limit` bytes, and answers what needs it. Returns whether anything happened.
    pub fn read(&mut self, limit: usize, context: &mut Context) -> bool {
        if self.is_stalled || self.state == State::Gone {
            return false;
        }
        let (mut input, mut pipe) = (std::mem::take(&mut self.input), self.pipe.borrow_mut());
        let len = limit.min(pipe.output.len());
        if pipe.output.len() == pipe.capacity {
            pipe.notify();
        }
        input.extend(pipe.output.drain(..len));
        let has_ended = pipe.has_output_ended && pipe.output.is_empty();
        drop(pipe);

        let mut rest = &input[..];
        while let Some(frame) = Frame::parse(rest, FRAME_MAX_MIN - frame::OVERHEAD).expect("the broker's frame is bad")
        {
            rest = &rest[frame.wire_len()..];
            context.digest.write_u64(context.now.0 ^ (frame.wire_len() as u64) << 8 ^ frame.kind as u64);
            if context.is_tracing {
                self.trace("receives", frame, context);
            }
            self.on_frame(frame, context);
        }
        input.drain(..input.len() - rest.len());
        self.input = input;
        if has_ended {
            self.disconnect(context);
        }
        len > 0 || has_ended
    }

    fn on_frame(&mut self, frame: Frame<'_>, context: &mut Context) {
        if frame.kind == Kind::Heartbeat || self.state == State::Closed {
            return;
        }
        self.answered_at = context.now;
        // A client that has sent its close answers nothing more on its channels.
        let out = if self.state == State::Open { &mut self.unsent } else { &mut Vec::new() };
        if frame.channel == stream_channel::NUMBER {
            let channel = self.streams.as_mut().expect("a frame came on a channel that is not open");
            if !channel.on_frame(frame, out, context) {
                self.streams = None;
            }
            return;
        }
        if frame.channel != 0 {
            let channel = self.channels.get_mut(&frame.channel).expect("a frame came on a channel that is not open");
            if !channel.on_frame(frame, out, context) {
                self.channels.remove(&frame.channel);
            }
            return;
        }
        match (Method::parse(frame.payload).unwrap(), self.state) {
            (Method::ConnectionStart(_) | Method::ConnectionTune(_) | Method::ConnectionOpenOk(_), _) => {}
            (Method::ConnectionBlocked(_), _) if !self.is_blocked => self.is_blocked = true,
            (Method::ConnectionUnblocked(_), _) if self.is_blocked => self.is_blocked = false,
            (Method::ConnectionClose(close), _) => {
                context.last_close = Some(close.code);
                let is_due = close.code == ReplyCode::ConnectionForced as u16
                    || close.code == ReplyCode::InternalError as u16 && self.may_fail(context);
                assert!(is_due || self.has_sent_bad_frame, "a connection was closed: {}", text(close.text));
                ConnectionCloseOk {}.write(&mut self.unsent, 0);
                self.channels.clear();
                self.state = State::Closed;
            }
            (Method::ConnectionCloseOk(_), State::Closing(at)) => {
                std::mem::take(&mut self.channels).into_values().for_each(|channel| channel.end(at, context));
                self.state = State::Closed;
            }
            (other, _) => panic!("unexpected {other:?}"),
        }
    }

    /// Whether a fault allows an internal error. That is so for any disk, since a queue may be on any node, and for a
    /// change of definitions that this node made without a lease, or lost track of when it installed a snapshot.
    fn may_fail(&self, context: &Context) -> bool {
        let faults = &context.history.faults;
        let asked_at = self.channels.values().filter_map(|channel| Some(channel.awaited.front()?.1)).min();
        faults.hit(Fault::Disk, Nodes::ALL, &since(self.name))
            || asked_at.is_some_and(|at| faults.was_unsteady(&since(at)))
    }

    pub fn is_waiting(&self) -> bool {
        match self.state {
            State::Open => {
                self.is_blocked
                    || self.channels.values().any(Channel::is_waiting)
                    || self.streams.as_ref().is_some_and(StreamChannel::is_waiting)
            }
            State::Closing(_) | State::Closed => true,
            State::Gone => false,
        }
    }

    pub fn check_is_not_waiting(&self) {
        let Self { name, node, state, is_blocked, .. } = self;
        let waiting = self.channels.values().filter(|channel| channel.is_waiting());
        assert!(
            !self.is_waiting(),
            "client {name} of node {node} still waits: {state:?}, blocked: {is_blocked}, {:?}, {:?}",
            waiting.collect::<Vec<_>>(),
            self.streams
        );
    }
}
