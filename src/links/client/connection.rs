//! One connection's frames in both directions, and its heartbeats.
//!
//! Whatever is sent waits in a buffer until [`Connection::flush`], so all that one pass of a link makes is one write.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::message::Message;
use crate::amqp::frame::{self, ContentHeader, FRAME_MAX, Frame, Kind, PROTOCOL_HEADER};
use crate::amqp::method::{BasicPublish, ChannelCloseOk, ConnectionCloseOk, Encode};
use crate::amqp::{Method, Name, OwnedTable, Properties, text};

pub(super) const CHANNEL: u16 = 1;
/// An idle connection has an input buffer of the first size, and a busy one of the second.
const INPUT_MIN: usize = 4 << 10;
const INPUT_MAX: usize = 2 * FRAME_MAX;
/// RabbitMQ takes no larger message, whatever its settings.
const BODY_MAX: u64 = 512 << 20;
const SPARE_MAX: usize = 2048;
const SPARE_BYTES_MAX: usize = 16 << 10;
/// How often a connection without heartbeats looks for buffers to give up.
const IDLE_TICK: Duration = Duration::from_secs(30);
/// There are two ticks in each heartbeat interval, and the broker may miss one heartbeat.
const SILENT_TICKS_MAX: u8 = 4;
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a connection or its channel has ended, or could not begin.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Failure {
    /// The reply code, if the broker closed it.
    pub code: Option<u16>,
    pub text: String,
}

impl Failure {
    pub fn new(cause: impl ToString) -> Self {
        Self { code: None, text: cause.to_string() }
    }

    /// Says where it happened.
    pub fn at(self, place: &str) -> Self {
        Self { text: format!("{place}: {}", self.text), ..self }
    }

    fn unreadable(cause: impl ToString) -> Self {
        Self::new(format!("its answer is not AMQP 0-9-1: {}", cause.to_string()))
    }
}

pub(super) trait Transport: AsyncRead + AsyncWrite + Unpin + Send + Sync {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + Sync> Transport for T {}

pub enum Event {
    /// For a consumer or a get.
    Delivery(Message),
    Return(Message),
    Confirm {
        number: u64,
        multiple: bool,
        is_ack: bool,
    },
    /// The payload of a method that answers a call.
    Reply(Vec<u8>),
    /// One of the connection's public fields has changed.
    Changed,
}

/// A message whose frames have not all come.
struct Partial {
    message: Message,
    is_return: bool,
    /// It is known from the content header on.
    body_size: Option<usize>,
}

/// Puts frames together into events.
#[derive(Default)]
struct Assembler {
    partial: Option<Partial>,
    spare: Vec<Message>,
}

impl Assembler {
    fn begin(&mut self, tag: u64, redelivered: bool, exchange: &[u8], routing_key: &[u8], is_return: bool) {
        let mut message = Message { tag, redelivered, ..self.spare.pop().unwrap_or_default() };
        exchange.clone_into(&mut message.exchange);
        routing_key.clone_into(&mut message.routing_key);
        message.body.clear();
        self.partial = Some(Partial { message, is_return, body_size: None });
    }

    fn add(&mut self, frame: Frame<'_>) -> Result<Option<Event>, Failure> {
        match (&mut self.partial, frame.kind) {
            (Some(Partial { message, body_size: body_size @ None, .. }), Kind::Header) => {
                let header = ContentHeader::parse(frame.payload).map_err(Failure::unreadable)?;
                Properties::parse_trusted(header.properties).map_err(Failure::unreadable)?;
                if header.body_size > BODY_MAX {
                    return Err(Failure::new(format!("it sent a message of over {BODY_MAX} bytes")));
                }
                header.properties.clone_into(&mut message.properties);
                message.body.reserve_exact(*body_size.insert(header.body_size as usize));
            }
            (Some(Partial { message, body_size: Some(size), .. }), Kind::Body)
                if message.body.len() + frame.payload.len() <= *size =>
            {
                message.body.extend_from_slice(frame.payload);
            }
            _ => return Err(Failure::unreadable("a frame of content is out of place")),
        }
        let whole = self.partial.take_if(|it| it.body_size == Some(it.message.body.len()));
        Ok(whole.map(|it| if it.is_return { Event::Return(it.message) } else { Event::Delivery(it.message) }))
    }
}

pub struct Connection {
    /// Its URI, without the login.
    pub uri: String,
    pub vhost: Name,
    /// What the broker says about itself.
    pub server: OwnedTable,
    /// Why the broker takes no publishes for now.
    pub blocked: Option<String>,
    /// How many cancels and gets have yet to be answered.
    pub unanswered: u32,
    /// The last get found nothing.
    pub is_queue_empty: bool,
    /// The tag of its consumer.
    pub(super) consumer: Option<Name>,
    pub(super) is_channel_open: bool,
    /// The broker has closed it.
    pub(super) is_closed: bool,
    pub(super) frame_max: usize,

    stream: Box<dyn Transport>,
    /// The bytes from `parsed` to `filled` have yet to be handled.
    input: Vec<u8>,
    parsed: usize,
    filled: usize,
    assembler: Assembler,
    /// What came while a call waited for its reply.
    early: VecDeque<Event>,
    output: Vec<u8>,
    written: usize,
    /// TLS may hold bytes back.
    is_flushed: bool,

    heartbeat: Option<Duration>,
    tick: Pin<Box<Sleep>>,
    /// How many ticks have passed since a read found nothing. A link that is full does not read, and counts none.
    silent_ticks: Option<u8>,
    has_recycled: bool,
}

impl Connection {
    pub(super) fn new(stream: Box<dyn Transport>, uri: &str, vhost: Name) -> Self {
        Self {
            uri: uri.into(),
            vhost,
            server: OwnedTable::default(),
            blocked: None,
            unanswered: 0,
            is_queue_empty: false,
            consumer: None,
            is_channel_open: false,
            is_closed: false,
            frame_max: FRAME_MAX,
            stream,
            input: vec![0; INPUT_MIN],
            parsed: 0,
            filled: 0,
            assembler: Assembler::default(),
            early: VecDeque::new(),
            output: PROTOCOL_HEADER.to_vec(),
            written: 0,
            is_flushed: true,
            heartbeat: None,
            tick: Box::pin(sleep(IDLE_TICK)),
            silent_ticks: None,
            has_recycled: false,
        }
    }

    pub(super) fn set_heartbeat(&mut self, seconds: u16) {
        self.heartbeat = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        self.start_tick();
    }

    fn start_tick(&mut self) {
        self.tick.as_mut().reset(Instant::now() + self.heartbeat.map_or(IDLE_TICK, |interval| interval / 2));
    }

    /// Sends a method on the channel, without waiting for anything.
    pub fn send(&mut self, method: impl Encode) {
        self.send_on(CHANNEL, method);
    }

    pub(super) fn send_on(&mut self, channel: u16, method: impl Encode) {
        method.write(&mut self.output, channel);
    }

    pub fn publish(&mut self, message: &Message, mandatory: bool) {
        let Message { exchange, routing_key, properties, body, .. } = message;
        self.send(BasicPublish { exchange, routing_key, mandatory, ..BasicPublish::default() });
        ContentHeader::basic(body.len(), properties).write(&mut self.output, CHANNEL);
        frame::write_body(&mut self.output, CHANNEL, body, self.frame_max);
    }

    /// Takes back the buffers of a message that this connection gave.
    pub fn recycle(&mut self, message: Message) {
        self.has_recycled = true;
        if self.assembler.spare.len() < SPARE_MAX && message.memory_bytes() <= SPARE_BYTES_MAX {
            self.assembler.spare.push(message);
        }
    }

    pub fn unsent_bytes(&self) -> usize {
        self.output.len() - self.written + usize::from(!self.is_flushed)
    }

    /// Writes what the socket takes, and keeps the heartbeats going. Returns whether any output has left.
    pub fn flush(&mut self, cx: &mut Context<'_>) -> Result<bool, Failure> {
        while self.tick.as_mut().poll(cx).is_ready() {
            self.on_tick()?;
        }
        let before = self.unsent_bytes();
        while self.written < self.output.len()
            && let Poll::Ready(result) = Pin::new(&mut self.stream).poll_write(cx, &self.output[self.written..])
        {
            self.written += match result.map_err(Failure::new)? {
                0 => return Err(Failure::new("the connection was closed")),
                len => len,
            };
            self.is_flushed = false;
        }
        if !self.is_flushed {
            self.is_flushed = Pin::new(&mut self.stream).poll_flush(cx).map_err(Failure::new)?.is_ready();
        }
        // Moving the rest to the front costs no more than writing the part before it did.
        if self.written >= self.output.len() - self.written {
            self.output.drain(..mem::take(&mut self.written));
        }
        Ok(self.unsent_bytes() < before)
    }

    #[cold]
    fn on_tick(&mut self) -> Result<(), Failure> {
        self.start_tick();
        if !mem::take(&mut self.has_recycled) {
            self.assembler.spare = Vec::new();
        }
        if self.output.is_empty() {
            self.output.shrink_to(INPUT_MIN);
            self.heartbeat.iter().for_each(|_| frame::write_heartbeat(&mut self.output));
        }
        if self.parsed == self.filled && self.input.len() > INPUT_MIN {
            (self.input, self.parsed, self.filled) = (vec![0; INPUT_MIN], 0, 0);
        }
        self.silent_ticks = self.silent_ticks.map(|ticks| ticks.saturating_add(1));
        match self.heartbeat.filter(|_| self.silent_ticks > Some(SILENT_TICKS_MAX)) {
            Some(interval) => Err(Failure::new(format!("it has sent no heartbeat for {} s", 2 * interval.as_secs()))),
            None => Ok(()),
        }
    }

    /// Its owner has stopped reading, so that the broker's heartbeats go unseen.
    pub fn excuse_silence(&mut self) {
        self.silent_ticks = None;
    }

    pub fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Failure>> {
        self.early.pop_front().map_or_else(|| self.poll_new_event(cx), |event| Poll::Ready(Ok(event)))
    }

    fn poll_new_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Failure>> {
        loop {
            let input = mem::take(&mut self.input);
            let event = self.parse(&input);
            self.input = input;
            match event? {
                Some(event) => return Poll::Ready(Ok(event)),
                None => ready!(self.poll_read(cx))?,
            }
        }
    }

    /// Handles whole frames until one makes an event.
    fn parse(&mut self, input: &[u8]) -> Result<Option<Event>, Failure> {
        while let Some(frame) =
            Frame::parse(&input[self.parsed..self.filled], FRAME_MAX).map_err(Failure::unreadable)?
        {
            self.parsed += frame.wire_len();
            let event = match frame.kind {
                Kind::Heartbeat => None,
                Kind::Header | Kind::Body => self.assembler.add(frame)?,
                Kind::Method => self.on_method(frame.payload)?,
            };
            if event.is_some() {
                return Ok(event);
            }
        }
        Ok(None)
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let was_full = self.filled == self.input.len();
        self.input.copy_within(self.parsed..self.filled, 0);
        self.filled -= mem::take(&mut self.parsed);
        if was_full {
            self.input.resize((self.input.len() * 4).min(INPUT_MAX), 0);
        }
        let mut buffer = ReadBuf::new(&mut self.input[self.filled..]);
        if Pin::new(&mut self.stream).poll_read(cx, &mut buffer).map_err(Failure::new)?.is_pending() {
            self.silent_ticks.get_or_insert(0);
            return Poll::Pending;
        }
        let len = buffer.filled().len();
        (self.filled, self.silent_ticks) = (self.filled + len, None);
        Poll::Ready(if len == 0 { Err(Failure::new("the connection was closed")) } else { Ok(()) })
    }

    fn on_method(&mut self, payload: &[u8]) -> Result<Option<Event>, Failure> {
        let closed = |code, reason| Err(Failure { code: Some(code), text: text(reason).into_owned() });
        let confirm = |number, multiple, is_ack| Ok(Some(Event::Confirm { number, multiple, is_ack }));
        match Method::parse(payload).map_err(Failure::unreadable)? {
            Method::BasicDeliver(it) => {
                self.assembler.begin(it.delivery_tag, it.redelivered, it.exchange, it.routing_key, false);
                return Ok(None);
            }
            Method::BasicGetOk(it) => {
                self.assembler.begin(it.delivery_tag, it.redelivered, it.exchange, it.routing_key, false);
                (self.unanswered, self.is_queue_empty) = (self.unanswered.saturating_sub(1), false);
                return Ok(None);
            }
            Method::BasicReturn(it) => {
                self.assembler.begin(0, false, it.exchange, it.routing_key, true);
                return Ok(None);
            }
            Method::BasicAck(it) => return confirm(it.delivery_tag, it.multiple, true),
            Method::BasicNack(it) => return confirm(it.delivery_tag, it.multiple, false),
            Method::BasicGetEmpty(_) => {
                (self.unanswered, self.is_queue_empty) = (self.unanswered.saturating_sub(1), true);
            }
            Method::BasicCancelOk(_) => self.unanswered = self.unanswered.saturating_sub(1),
            Method::BasicCancel(_) => {
                self.consumer = None;
                return Err(Failure::new("the consumer was cancelled, since its queue was deleted or is unavailable"));
            }
            Method::ConnectionBlocked(it) => self.blocked = Some(text(it.reason).into_owned()),
            Method::ConnectionUnblocked(_) => self.blocked = None,
            Method::ChannelClose(it) => {
                self.send(ChannelCloseOk {});
                self.is_channel_open = false;
                return closed(it.code, it.text);
            }
            Method::ConnectionClose(it) => {
                self.send_on(0, ConnectionCloseOk {});
                self.is_closed = true;
                return closed(it.code, it.text);
            }
            _ => return Ok(Some(Event::Reply(payload.to_vec()))),
        }
        Ok(Some(Event::Changed))
    }

    /// Whether every cancel and get has been answered, and all that came before those answers has been taken.
    pub fn is_quiet(&self) -> bool {
        self.unanswered == 0 && self.assembler.partial.is_none() && self.early.is_empty()
    }

    /// Forgets what an earlier channel left.
    pub(super) fn reset_channel(&mut self) {
        self.early.clear();
        (self.consumer, self.unanswered, self.is_queue_empty, self.assembler.partial) = (None, 0, false, None);
    }

    /// Waits for the next event, for a caller that has no pump.
    pub async fn next_event(&mut self) -> Result<Event, Failure> {
        poll_fn(|cx| {
            self.flush(cx)?;
            self.poll_event(cx)
        })
        .await
    }

    /// Waits for the reply to what has been sent. Other events are kept for later.
    pub(super) async fn reply(&mut self) -> Result<Vec<u8>, Failure> {
        let reply = poll_fn(|cx| {
            self.flush(cx)?;
            loop {
                match ready!(self.poll_new_event(cx))? {
                    Event::Reply(payload) => return Poll::Ready(Ok(payload)),
                    Event::Changed => {}
                    other => self.early.push_back(other),
                }
            }
        });
        let too_slow = |_| Failure::new(format!("it has not answered in {} s", REPLY_TIMEOUT.as_secs()));
        timeout(REPLY_TIMEOUT, reply).await.map_err(too_slow)?
    }
}

/// The answer to a broker's close is still in the buffer, and a broker that misses it logs a complaint.
impl Drop for Connection {
    fn drop(&mut self) {
        let mut cx = Context::from_waker(std::task::Waker::noop());
        if self.written < self.output.len() {
            let _ = Pin::new(&mut self.stream).poll_write(&mut cx, &self.output[self.written..]);
        }
    }
}
