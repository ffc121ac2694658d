//! From bytes to frames, and each frame to its channel, now or once the channel can take it.

use std::mem;

use super::{Connection, Phase};
use crate::amqp::frame::{self, ChannelFrames, Frame, Kind, PROTOCOL_HEADER};
use crate::amqp::method::{self, *};
use crate::amqp::{Exception, ReplyCode};
use crate::client::Channel;
use crate::protocol::Context;
use crate::protocol::amqp091::channel::{AmqpChannel, is_publish_or_ack, method_of, method_of_content};
use crate::protocol::amqp091::methods::{NO_METHOD, malformed, operation_id};
use crate::protocol::amqp091::parked::{self, is_settlement};
use crate::protocol::buffers::BufferPool;

impl Connection {
    /// Handles frames, the oldest first, and takes them off `bytes`. Returns whether there may be more.
    ///
    /// It stops as soon as one has caused a command for this reactor. The shard handles that first, so that each frame
    /// sees the effects of those before it.
    #[inline]
    pub fn read(&mut self, bytes: &mut &[u8], cx: &mut Context<'_>) -> bool {
        while cx.shard.outboxes.local_len() == 0 && !cx.shard.budget.is_spent() {
            if self.phase >= Phase::Finished {
                *bytes = &[];
                return false;
            }
            if self.writer.is_client_behind() {
                return false;
            }
            cx.shard.budget.spend(1);
            if let Some(number) = self.parked.next_ready() {
                self.read_parked(number, cx);
            } else if !self.unread.is_empty() {
                if !self.read_kept(bytes, cx) {
                    return false;
                }
            } else if let Some(len) = self.read_frame(bytes, cx) {
                *bytes = &bytes[len..];
            } else {
                return false;
            }
        }
        true
    }

    /// Keeps the bytes that [`Connection::read`] did not get to.
    pub fn keep(&mut self, bytes: &[u8], cx: &mut Context<'_>) {
        if self.phase >= Phase::Finished {
            return;
        }
        if !bytes.is_empty() {
            // A pooled buffer may be large, and a stranger must not hold one for the price of a byte.
            let pool = if self.phase < Phase::Running { &mut BufferPool::default() } else { &mut cx.services.buffers };
            self.unread.tail(pool).extend_from_slice(bytes);
        }
        let has_frames = self.parked.next_ready().is_some() || (!self.unread.is_empty() && self.missing_bytes() == 0);
        if has_frames && !self.writer.is_client_behind() {
            self.request_resume(cx);
        }
        self.continue_closing(cx);
    }

    /// Keeps bytes for a connection that is between two reactors. The next one reads them.
    pub fn keep_while_moving(&mut self, bytes: &[u8]) {
        self.unread.tail(&mut BufferPool::default()).extend_from_slice(bytes);
    }

    /// How many more bytes it takes to know what to do with those that were kept.
    fn missing_bytes(&self) -> usize {
        let bytes = self.unread.bytes();
        if self.phase == Phase::Greeting {
            return PROTOCOL_HEADER.len().saturating_sub(bytes.len());
        }
        if Frame::parse(bytes, self.writer.frame_max).is_err() { 0 } else { frame::missing(bytes) }
    }

    /// Completes the first frame that was kept from `bytes`, and handles it. False if it is not complete yet.
    fn read_kept(&mut self, bytes: &mut &[u8], cx: &mut Context<'_>) -> bool {
        while let missing @ 1.. = self.missing_bytes() {
            if bytes.is_empty() {
                return false;
            }
            let (taken, rest) = bytes.split_at(missing.min(bytes.len()));
            self.unread.tail(&mut cx.services.buffers).extend_from_slice(taken);
            *bytes = rest;
        }
        let mut unread = mem::take(&mut self.unread);
        let len = self.read_frame(unread.bytes(), cx).expect("no byte of it is missing");
        unread.consume(len, &mut cx.services.buffers);
        self.unread = unread;
        true
    }

    /// Returns how many bytes it used, unless they do not hold a whole frame.
    fn read_frame(&mut self, bytes: &[u8], cx: &mut Context<'_>) -> Option<usize> {
        if self.phase == Phase::Greeting {
            self.on_protocol_header(bytes.get(..PROTOCOL_HEADER.len())?, cx);
            return Some(PROTOCOL_HEADER.len());
        }
        let frame = match Frame::parse(bytes, self.writer.frame_max) {
            Ok(frame) => frame?,
            Err(error) => {
                // There is no telling where the next frame starts, so the reply cannot be awaited.
                self.fail(&ReplyCode::FrameError.because(error), NO_METHOD, cx);
                self.enter(Phase::Finished, cx);
                return Some(bytes.len());
            }
        };
        if frame.channel == 0 || self.phase != Phase::Running || frame.kind == Kind::Heartbeat {
            if let Err(error) = self.on_connection_frame(frame, cx) {
                self.fail(&error, method_of(frame), cx);
            }
        } else if self.must_wait(frame, cx) || (!self.parked.is_empty() && self.must_follow_parked(frame)) {
            self.parked.park(frame, &mut cx.services.buffers);
        } else if is_publish_or_ack(frame)
            && self.parked.is_empty()
            && !self.is_under_alarm(cx)
            && self.channels.get(frame.channel).is_some_and(AmqpChannel::expects_method)
        {
            return Some(self.read_publishes_and_acks(frame.channel, bytes, cx));
        } else {
            self.on_channel_frame(frame, cx);
        }
        Some(frame.wire_len())
    }

    /// Returns how many bytes they took.
    #[inline(never)]
    fn read_publishes_and_acks(&mut self, number: u16, bytes: &[u8], cx: &mut Context<'_>) -> usize {
        let mut frames = ChannelFrames { rest: bytes, channel: number, frame_max: self.writer.frame_max };
        let result = self.with_channel(
            number,
            cx,
            #[inline(always)]
            |channel, cx| channel.read_publishes_and_acks(&mut frames, cx),
        );
        if let Some(Err((error, method))) = result {
            self.fail_channel(number, &error, method, cx);
        }
        bytes.len() - frames.rest.len()
    }

    /// A frame waits while its channel waits or has long work, and a publish while there is an alarm.
    #[inline]
    fn must_wait(&mut self, frame: Frame<'_>, cx: &mut Context<'_>) -> bool {
        let Some(channel) = self.channels.get(frame.channel) else { return false };
        if !channel.can_take(frame) {
            return true;
        }
        let is_blocked = self.is_under_alarm(cx) && channel.inner.is_open() && method_of(frame) == BasicPublish::ID;
        if is_blocked && cx.shard.backpressure.alarms.any() {
            cx.shard.backpressure.blocked.pause(self.id(), &mut cx.shard.outboxes);
        }
        is_blocked
    }

    /// Whether this node has an alarm, or one that the connection has published to.
    #[inline]
    fn is_under_alarm(&self, cx: &Context<'_>) -> bool {
        cx.shard.backpressure.alarms.any() || self.pauses.peer_alarm > 0
    }

    /// A frame stays behind its channel's parked ones. Only settlements pass blocked publishes, to clear the alarm.
    fn must_follow_parked(&self, frame: Frame<'_>) -> bool {
        self.parked.has_channel(frame.channel) && !(is_settlement(frame) && self.lets_settlements_pass(frame.channel))
    }

    /// In a transaction, a settlement that passed a commit would belong to the wrong one.
    fn lets_settlements_pass(&self, number: u16) -> bool {
        self.channels
            .get(number)
            .is_some_and(|channel| !channel.inner.is_waiting() && !channel.inner.is_transactional())
    }

    fn read_parked(&mut self, number: u16, cx: &mut Context<'_>) {
        let (mut frames, mut handled) = (self.parked.take(number), 0);
        if let Some(frame) = parked::first_frame(frames.bytes()).filter(|frame| !self.must_wait(*frame, cx)) {
            handled = frame.wire_len();
            // Any other operation may wait for long, and the connection's consumers must not wait with it.
            self.writer.is_starting_consumers = method_of(frame) == BasicConsume::ID;
            self.on_channel_frame(frame, cx);
        } else if !(self.lets_settlements_pass(number)
            && parked::put_settlements_first(&mut frames, &mut cx.services.buffers))
        {
            self.parked.pop_ready();
        }
        self.parked.put_back(number, frames, handled, &mut cx.services.buffers);
        self.writer.is_starting_consumers &= self.parked.is_starting_consumers(number);
        self.request_slice_if_needed(cx);
    }

    fn on_connection_frame(&mut self, frame: Frame<'_>, cx: &mut Context<'_>) -> Result<(), Exception> {
        if self.phase > Phase::Running {
            match (frame.channel, method_of(frame)) {
                (0, ConnectionClose::ID) => self.on_close(cx),
                (0, ConnectionCloseOk::ID) if self.phase >= Phase::Closing => self.enter(Phase::Finished, cx),
                _ => {}
            }
            return Ok(());
        }
        let unexpected =
            |what: &str| ReplyCode::UnexpectedFrame.because(format!("{what} on channel {}", frame.channel));
        let method = match (frame.kind, frame.channel) {
            (Kind::Heartbeat, 0) => return Ok(()),
            (Kind::Heartbeat, _) => return Err(unexpected("heartbeat")),
            (Kind::Method, 0) => Method::parse(frame.payload).map_err(malformed)?,
            (_, 0) => return Err(unexpected("content")),
            // A client need not wait for `open-ok`.
            _ if self.phase == Phase::Admitting => {
                self.parked.park(frame, &mut cx.services.buffers);
                return Ok(());
            }
            _ => return Err(ReplyCode::ChannelError.because("a channel was used before the connection was open")),
        };
        match (self.phase, method) {
            (Phase::Starting, Method::ConnectionStartOk(start)) => self.on_start_ok(start, cx)?,
            (Phase::Tuning, Method::ConnectionTuneOk(tune)) => self.on_tune_ok(tune, cx)?,
            (Phase::Opening, Method::ConnectionOpen(open)) => self.on_open(open.vhost, cx)?,
            // A password is checked at login and does not expire, so there is nothing to renew.
            (Phase::Running, Method::ConnectionUpdateSecret(_)) => self.send(0, ConnectionUpdateSecretOk {}, cx),
            (_, Method::ConnectionClose(close)) => {
                self.log_closed_by_client(close.text);
                self.on_close(cx);
            }
            _ => {
                let name = method::name(method.id());
                return Err(ReplyCode::ChannelError.because(format!("unexpected {name} on channel 0")));
            }
        }
        Ok(())
    }

    fn on_channel_frame(&mut self, frame: Frame<'_>, cx: &mut Context<'_>) {
        let result = self.with_channel(frame.channel, cx, |channel, cx| channel.on_frame(frame, cx));
        if let Err(error) = result.unwrap_or_else(|| self.on_frame_without_channel(frame, cx)) {
            let method = if frame.kind == Kind::Method { method_of(frame) } else { method_of_content(&error) };
            self.fail_channel(frame.channel, &error, method, cx);
        }
    }

    #[cold]
    fn on_frame_without_channel(&mut self, frame: Frame<'_>, cx: &mut Context<'_>) -> Result<(), Exception> {
        let number = frame.channel;
        match method_of(frame) {
            ChannelOpen::ID => {
                ChannelOpen::parse(frame.payload).map_err(malformed)?;
                self.open_channel(number, cx)?;
            }
            // Both sides closed at once, and ours is already gone.
            ChannelCloseOk::ID => {}
            // Several threads of the client closed it at once.
            ChannelClose::ID => self.send(number, ChannelCloseOk {}, cx),
            _ => return Err(ReplyCode::ChannelError.because(format!("expected 'channel.open' on channel {number}"))),
        }
        Ok(())
    }

    fn open_channel(&mut self, number: u16, cx: &mut Context<'_>) -> Result<(), Exception> {
        // The client no longer counts a channel once it has answered our close, though the queues may still be letting go.
        let (limit, open) = (self.info.channel_max, || self.channels.iter().filter(|it| !it.is_closing()).count());
        if self.channels.len() >= limit.into() && open() >= limit.into() {
            let reason =
                format!("number of channels opened ({limit}) has reached the negotiated channel_max ({limit})");
            return Err(ReplyCode::NotAllowed.because(reason));
        }
        let id = self.id().channel(number, self.channels.next_serial());
        let client = self.client.as_ref().expect("a running connection has been opened");
        let channel = Channel::open(id, operation_id(ChannelOpen::ID), client, cx.shard)?;
        if !channel.is_waiting() {
            self.send(number, ChannelOpenOk::default(), cx);
        }
        self.channels.insert(channel);
        Ok(())
    }
}
