//! One AMQP connection: the phase that it is in, and when it may read and write.
//!
//! Its children have the [`handshake`], the handling of [`input`], the [`heartbeat`]s and deadlines, its [`token`],
//! [`closing`], and what the [`log`] and the [`events`] say of it.

mod closing;
mod events;
mod handshake;
mod heartbeat;
mod input;
mod log;
mod token;

use std::mem;

use self::closing::Teardown;
use self::heartbeat::Liveness;
use super::channel::{AmqpChannel, ChannelContext};
use super::channels::Channels;
use super::info::ConnectionInfo;
use super::methods::{self, NO_METHOD};
use super::output_buffer::OutputBuffer;
use super::parked::ParkedFrames;
use super::writer::{ChannelWriter, FrameWriter, Withholding};
use crate::amqp::method::{BasicPublish, ConnectionBlocked, ConnectionUnblocked, Encode};
use crate::client::{Affinity, Channel, Client, Failure};
use crate::context::{Alarms, ChannelEvent, ConnectionEvent, PauseReason};
use crate::ids::{ChannelId, ConnectionId};
use crate::protocol::Context;
use crate::protocol::buffers::InputBuffer;
use crate::protocol::socket::{SocketAction, SocketInfo};
use crate::time::Time;

/// What giving one consumer its deferred credit costs, in steps. It stands for deliveries that another reactor sends.
const CREDIT_COST: usize = 64;

/// A connection only ever moves to a later phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// In the first four it waits for the protocol header, `start-ok`, `tune-ok` and `open`.
    Greeting,
    Starting,
    Tuning,
    Opening,
    /// Other nodes are being asked whether it is within the limits on connections. Its channels' frames are parked.
    Admitting,
    Running,
    /// The client has closed or gone. What it sent before is being finished.
    Draining,
    /// We have sent a close.
    Closing,
    /// We have answered the client's close. As on RabbitMQ, the socket stays open until the client closes it: another
    /// of the client's threads may have sent a close too, and would take the end of the stream for a failure.
    Closed,
    /// Nothing more is read, or written beyond what is in the buffer.
    Finished,
    TimedOut,
}

/// How many [`ConnectionEvent::Pause`]s of each reason have not been lifted.
#[derive(Default)]
struct Pauses {
    /// This counts the alarms of other nodes too.
    alarm: u32,
    peer_alarm: u32,
    backlog: u32,
}

/// What a connection's input waits for, after it has sent a token.
#[derive(Clone, Copy, Debug)]
enum TokenWait {
    /// The verdict on a login by this mechanism.
    Login(&'static str),
    Renewal,
    /// A new token has other rights. The channels are held to them one by one, from this number and consumer on.
    Review {
        channel: usize,
        consumer: usize,
    },
}

/// Whether a connection has left the reactor that accepted it.
#[derive(Default)]
struct Moves {
    has_moved: bool,
    /// Another reactor has been asked to take it.
    is_proposed: bool,
}

pub struct Connection {
    pub info: ConnectionInfo,
    phase: Phase,
    /// Present from `connection.open` until all that it held has been released.
    client: Option<Client>,
    channels: Channels,

    /// Input that is not a whole frame yet, or that the last turn had no time for.
    unread: InputBuffer,
    parked: ParkedFrames,
    /// It is in the list of connections to resume.
    is_resume_requested: bool,
    pauses: Pauses,
    token_wait: Option<Box<TokenWait>>,
    writer: FrameWriter,

    liveness: Liveness,
    teardown: Teardown,
    moves: Moves,
}

/// What a channel of this connection works with.
#[inline(always)]
fn channel_context<'a>(
    channel: u16,
    client: &'a mut Option<Client>,
    writer: &'a mut FrameWriter,
    cx: &'a mut Context<'_>,
) -> ChannelContext<'a> {
    let client = client.as_mut().expect("only a connection that has been opened has channels");
    ChannelContext { shard: cx.shard, client, output: ChannelWriter { channel, writer, services: cx.services } }
}

impl Connection {
    /// `token` is the reactor's name for the socket.
    pub fn new(id: ConnectionId, socket: SocketInfo, token: usize, cx: &mut Context<'_>) -> Self {
        let time_left = socket.handshake_time_left();
        let mut connection = Self {
            info: ConnectionInfo::new(socket, cx.shard.now),
            phase: Phase::Greeting,
            client: None,
            channels: Channels::default(),
            unread: InputBuffer::default(),
            parked: ParkedFrames::default(),
            is_resume_requested: false,
            pauses: Pauses::default(),
            token_wait: None,
            writer: FrameWriter::new(id, token, handshake::FRAME_MAX_BEFORE_LOGIN),
            liveness: Liveness::new(cx.shard.now, time_left),
            teardown: Teardown::default(),
            moves: Moves::default(),
        };
        connection.arm_timer(cx);
        connection.close_if_unwelcome(cx);
        connection
    }

    pub fn id(&self) -> ConnectionId {
        self.writer.connection
    }

    /// Its client, and its state in RabbitMQ's words, while it is open.
    pub fn open_client(&self) -> Option<(&Client, &'static str)> {
        let state = match self.pauses {
            Pauses { alarm: 1.., .. } => "blocked",
            Pauses { backlog: 1.., .. } => "flow",
            _ => "running",
        };
        self.client.as_ref().filter(|_| self.phase == Phase::Running).map(|client| (client, state))
    }

    /// Its channels in the order of their numbers, from `number` on.
    pub fn channels_from(&self, number: usize) -> impl Iterator<Item = &Channel> {
        self.channels.iter_from(number)
    }

    pub fn channel_count(&self) -> usize {
        self.channels.len()
    }

    pub fn frame_max(&self) -> usize {
        self.writer.frame_max
    }

    pub fn unsent_bytes(&self) -> usize {
        self.writer.buffer.len()
    }

    /// The input that has not been handled, and the output that has not been sent.
    pub fn buffered_bytes(&self) -> usize {
        self.unread.bytes().len() + self.parked.memory_bytes() + self.unsent_bytes()
    }

    /// How many bytes it has received and sent.
    pub fn bytes_transferred(&self) -> [u64; 2] {
        [self.liveness.bytes_in, self.liveness.bytes_out]
    }

    /// When the socket last gave or took any bytes.
    pub fn last_transfer(&self) -> Time {
        self.liveness.last_read.max(self.liveness.last_write)
    }

    /// Runs `action` on a channel, if there is one of that number.
    #[inline(always)]
    fn with_channel<T>(
        &mut self,
        number: u16,
        cx: &mut Context<'_>,
        action: impl FnOnce(&mut AmqpChannel, &mut ChannelContext<'_>) -> T,
    ) -> Option<T> {
        let channel = self.channels.get_mut(number)?;
        Some(action(channel, &mut channel_context(number, &mut self.client, &mut self.writer, cx)))
    }

    fn send(&mut self, channel: u16, method: impl Encode, cx: &mut Context<'_>) {
        self.writer.send(channel, method, cx.services);
    }

    #[inline(always)]
    pub fn on_channel_event(&mut self, id: ChannelId, event: ChannelEvent, cx: &mut Context<'_>) {
        let Some(channel) = self.channels.get_mut(id.number).filter(|channel| channel.inner.id().serial == id.serial)
        else {
            return cx.shard.outboxes.undeliverable(event);
        };
        let was_waiting = channel.inner.is_in_operation();
        let result =
            channel.inner.on_event(event, &mut channel_context(id.number, &mut self.client, &mut self.writer, cx));
        if let Err(Failure { error, operation }) = result {
            self.fail_channel(id.number, &error, operation.map_or(NO_METHOD, methods::method_id), cx);
        }
        if was_waiting {
            self.resume_channel(id.number, cx);
        }
    }

    /// Gives a slice to the channel that has waited longest for one, and credit to one consumer.
    pub fn continue_work(&mut self, cx: &mut Context<'_>) {
        self.writer.is_slice_requested = false;
        self.grant_due_credit(cx);
        self.continue_withholding(cx);
        self.continue_review(cx);
        if self.pauses.backlog == 0
            && let Some(number) = self.writer.to_continue.pop_front()
        {
            let result = self.with_channel(number, cx, |channel, cx| channel.inner.continue_work(cx));
            if let Some(Err(Failure { error, operation })) = result {
                self.fail_channel(number, &error, operation.map_or(BasicPublish::ID, methods::method_id), cx);
            }
            self.resume_channel(number, cx);
            // A teardown also waits for a channel to finish announcing, which does not end that channel's waiting.
            self.continue_closing(cx);
        }
        self.request_slice_if_needed(cx);
    }

    fn request_slice_if_needed(&mut self, cx: &mut Context<'_>) {
        if self.writer.is_credit_due()
            || matches!(self.writer.withholding, Withholding::From { .. })
            || (self.pauses.backlog == 0 && !self.writer.to_continue.is_empty())
        {
            self.writer.request_slice(cx.services);
        }
    }

    /// Withholds the credit of some more consumers of one channel, if the client has fallen far behind.
    fn continue_withholding(&mut self, cx: &mut Context<'_>) {
        let Withholding::From { channel, consumer } = self.writer.withholding else { return };
        let Some(number) = self.channels.iter_from(channel).next().map(|channel| channel.id().number) else {
            self.writer.withholding = Withholding::Finished;
            return;
        };
        cx.shard.budget.spend(1);
        let from = if usize::from(number) == channel { consumer } else { 0 };
        let next = self.with_channel(number, cx, |channel, cx| channel.inner.withhold_all_credit(from, cx));
        self.writer.withholding = match next.flatten() {
            Some(consumer) => Withholding::From { channel: number.into(), consumer },
            None => Withholding::From { channel: usize::from(number) + 1, consumer: 0 },
        };
    }

    /// Consumers get their credit one at a time, and only while the output is short. If thousands got it at once,
    /// their deliveries would all have to wait in the buffer.
    #[inline(never)]
    fn grant_due_credit(&mut self, cx: &mut Context<'_>) {
        let Some((number, consumer)) = self.writer.take_due_credit() else { return };
        cx.shard.budget.spend(CREDIT_COST);
        if let Some(channel) = self.channels.get_mut(number) {
            channel.inner.grant_credit(consumer, &mut cx.shard.outboxes);
        }
        self.request_slice_if_needed(cx);
    }

    fn set_backlog_pauses(&mut self, count: u32) {
        self.pauses.backlog = count;
        self.client.iter_mut().for_each(|client| client.is_paused = count > 0);
    }

    /// Goes on with what was held up by a channel, if that has stopped waiting.
    #[inline(never)]
    fn resume_channel(&mut self, number: u16, cx: &mut Context<'_>) {
        let Some(channel) = self.channels.get(number).filter(|channel| !channel.inner.is_waiting()) else { return };
        if channel.inner.is_closed() {
            self.client.iter().for_each(|it| it.announce_channel("channel.closed", channel.inner.id(), cx.shard));
            self.channels.remove(number);
            cx.shard.meters.churn.channels_closed += 1;
        }
        if self.token_wait.is_some() {
            // A review may have waited for it.
            self.writer.request_slice(cx.services);
        }
        if self.parked.has_channel(number) {
            self.parked.mark_ready(number);
            self.request_resume(cx);
        }
        self.continue_closing(cx);
    }

    pub fn on_event(&mut self, event: ConnectionEvent, cx: &mut Context<'_>) {
        match event {
            ConnectionEvent::Pause(PauseReason::Backlog) => self.set_backlog_pauses(self.pauses.backlog + 1),
            ConnectionEvent::Resume(PauseReason::Backlog) => {
                self.set_backlog_pauses(self.pauses.backlog - 1);
                self.request_slice_if_needed(cx);
                self.read_again(cx);
            }
            ConnectionEvent::Pause(PauseReason::Alarm) => self.block(cx.shard.backpressure.alarms.reason(), cx),
            ConnectionEvent::Pause(PauseReason::PeerAlarm { node, memory, disk }) => {
                let name = cx.shard.cluster().view.node(node).map_or("", |node| &node.name);
                let reason = format!("{} on node leveret@{name}", Alarms { memory, disk }.reason());
                self.pauses.peer_alarm += 1;
                self.block(&reason, cx);
            }
            ConnectionEvent::Resume(PauseReason::PeerAlarm { .. }) => {
                self.pauses.peer_alarm -= 1;
                self.unblock(cx);
            }
            ConnectionEvent::Resume(PauseReason::Alarm) => self.unblock(cx),
            ConnectionEvent::Close(reason) => self.fail(&reason, NO_METHOD, cx),
            ConnectionEvent::Admission(verdict) => self.on_admission(verdict, cx),
            ConnectionEvent::TokenChecked(verdict) => self.on_token_checked(verdict, cx),
            ConnectionEvent::Released => self.on_released(cx),
        }
    }

    fn is_blocked(&self) -> bool {
        self.pauses.alarm > 0
    }

    fn is_told_of_alarms(&self) -> bool {
        self.writer.capabilities.blocked && self.phase <= Phase::Draining
    }

    fn block(&mut self, reason: &str, cx: &mut Context<'_>) {
        if !self.is_blocked() && self.is_told_of_alarms() {
            self.send(0, ConnectionBlocked { reason: reason.as_bytes() }, cx);
        }
        self.pauses.alarm += 1;
        self.arm_timer(cx);
        self.writer.request_flush(cx.services);
        if self.writer.token.is_none() {
            self.on_hang_up(cx);
        }
    }

    fn unblock(&mut self, cx: &mut Context<'_>) {
        self.pauses.alarm -= 1;
        if !self.is_blocked() && self.is_told_of_alarms() {
            self.send(0, ConnectionUnblocked {}, cx);
        }
        self.parked.mark_all_ready();
        self.request_resume(cx);
    }

    /// Asks for a turn to get on with input that it has kept.
    fn request_resume(&mut self, cx: &mut Context<'_>) {
        if !mem::replace(&mut self.is_resume_requested, true) {
            cx.services.to_resume.push_back(self.id());
        }
    }

    /// That turn has come. The shard next calls [`Connection::read`].
    pub fn resume(&mut self, cx: &mut Context<'_>) {
        self.is_resume_requested = false;
        self.read_again(cx);
    }

    /// Has the reactor ask again whether to read. The time in which it did not is not held against the client.
    fn read_again(&mut self, cx: &mut Context<'_>) {
        self.liveness.last_read = cx.shard.now;
        self.request_flush(cx);
    }

    pub fn request_flush(&mut self, cx: &mut Context<'_>) {
        self.writer.request_flush(cx.services);
    }

    #[inline]
    pub fn socket_action(&self) -> SocketAction {
        match self.phase {
            Phase::TimedOut => SocketAction::Close,
            Phase::Finished if self.writer.buffer.is_empty() => SocketAction::Finish,
            Phase::Finished => SocketAction::Read,
            _ if self.is_blocked() && self.parked.is_full() => SocketAction::Blocked,
            _ if self.is_resume_requested || self.parked.is_full() || self.must_hold_input() => SocketAction::Wait,
            Phase::Running if self.pauses.backlog > 0 => SocketAction::Wait,
            _ => SocketAction::Read,
        }
    }

    #[inline]
    fn must_hold_input(&self) -> bool {
        self.writer.is_client_behind() || self.token_wait.is_some()
    }

    fn flush_confirms(&mut self, cx: &mut Context<'_>) {
        while let Some(number) = self.writer.unsent_confirms.pop() {
            self.with_channel(number, cx, |channel, cx| channel.inner.flush_confirms(&mut cx.output));
        }
    }

    /// Lets `write` send what it can of the output, and says what should then become of the socket.
    #[inline]
    pub fn flush(&mut self, write: impl FnOnce(&mut OutputBuffer), cx: &mut Context<'_>) -> SocketAction {
        // What is written from here on needs no further flush.
        self.writer.is_flush_requested = true;
        self.flush_confirms(cx);
        let (before, was_behind) = (self.writer.buffer.len(), self.writer.is_client_behind());
        write(&mut self.writer.buffer);
        self.writer.on_flushed(cx.services);
        if let written @ 1.. = before - self.writer.buffer.len() {
            self.liveness.on_write(written, cx.shard.now);
            if was_behind {
                // Its heartbeats are not being read, but it shows that it is alive by taking its replies.
                self.liveness.last_read = cx.shard.now;
            }
        }
        if was_behind && !self.writer.is_client_behind() {
            self.request_resume(cx);
        }
        if self.writer.is_credit_due() {
            self.grant_due_credit(cx);
        }
        self.socket_action()
    }

    #[inline]
    pub fn affinity(&mut self) -> Option<&mut Affinity> {
        self.client.as_mut().map(|client| &mut client.affinity)
    }

    pub fn has_moved(&self) -> bool {
        self.moves.has_moved
    }

    /// Returns whether another reactor may be asked to take it.
    pub fn propose_move(&mut self) -> bool {
        self.phase == Phase::Running && !mem::replace(&mut self.moves.is_proposed, true)
    }

    pub fn cancel_move(&mut self) {
        self.moves.is_proposed = false;
    }

    /// Lets go of this reactor and returns the socket's token, unless something ties it here for now.
    pub fn detach(&mut self, cx: &mut Context<'_>) -> Option<usize> {
        self.cancel_move();
        let is_tied =
            self.phase != Phase::Running || self.is_blocked() || self.channels.iter().any(Channel::is_routing);
        let token = self.writer.token.filter(|_| !is_tied && self.token_wait.is_none())?;
        self.disarm_timer(cx);
        self.affinity()?.note_move(cx.shard.now);
        self.moves.has_moved = true;
        Some(token)
    }

    /// Joins its new reactor, which knows the socket by `token`.
    pub fn attach(&mut self, token: usize, cx: &mut Context<'_>) {
        (self.writer.token, self.writer.is_flush_requested, self.is_resume_requested) = (Some(token), false, false);
        self.writer.is_slice_requested = false;
        self.request_slice_if_needed(cx);
        self.request_resume(cx);
        self.read_again(cx);
        self.arm_timer(cx);
        self.close_if_unwelcome(cx);
    }
}

/// The allocator would round a byte more up by 128 and by 256. What only some clients need belongs in a box.
#[test]
fn an_idle_connection_and_its_channel_stay_small() {
    let (connection, channel) = (size_of::<Connection>(), size_of::<AmqpChannel>());
    assert!(connection <= 896 && channel <= 1024, "{connection} and {channel} bytes");
}
