//! The ends of a connection: closed by either side, timed out, or hung up. Each leads to the same *teardown*, which
//! releases all that the connection held.

use std::mem;
use std::time::Duration;

use super::{Connection, Phase, channel_context};
use crate::amqp::method::{ConnectionClose, ConnectionCloseOk, MethodId};
use crate::amqp::{Exception, ReplyCode, Scope};
use crate::client::Channel;
use crate::protocol::Context;
use crate::protocol::amqp091::channel::ChannelContext;
use crate::protocol::amqp091::methods::NO_METHOD;

/// How long a client has to answer a close, and then to close its socket.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// The same while the broker is stopping.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Step {
    #[default]
    NotBegun,
    /// Some channels have yet to tell their queues that their consumers will close. Until then, none closes any.
    Announcing,
    /// Some channels have long work, or have yet to get the answers that they wait for. An answer may bring a message
    /// to give back.
    AwaitingChannels,
    /// This many reactors have yet to say that they have let go.
    AwaitingRelease(u32),
    Done,
}

#[derive(Default)]
pub struct Teardown {
    step: Step,
    /// How many of the client's closes wait for their answers.
    unanswered_closes: u8,
}

fn is_drained(cx: &Context<'_>) -> bool {
    cx.shard.cluster.as_ref().is_some_and(|cluster| cluster.view.is_drained())
}

impl Connection {
    /// Closes a channel or the whole connection, as the error's code says.
    #[cold]
    pub(super) fn fail_channel(&mut self, number: u16, error: &Exception, cause: MethodId, cx: &mut Context<'_>) {
        if error.code.scope() == Scope::Connection || self.channels.get(number).is_none() {
            self.fail(error, cause, cx);
        } else if self.with_channel(number, cx, |channel, cx| channel.fail(error, cause, cx)) == Some(true) {
            self.log_channel_error(number, error);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, error: &Exception, (class, method): MethodId, cx: &mut Context<'_>) {
        if self.phase >= Phase::Closing {
            return;
        }
        if self.phase == Phase::Greeting {
            return self.enter(Phase::Finished, cx);
        }
        if cx.shard.is_stopping || is_drained(cx) {
            self.log_shutdown(error);
        } else if error.code != ReplyCode::AccessRefused || self.client.is_some() {
            // A refused login has been logged with its cause.
            self.log_error(error);
        }
        self.flush_confirms(cx);
        self.send(
            0,
            ConnectionClose { code: error.code as u16, text: error.reply_text().as_bytes(), class, method },
            cx,
        );
        self.enter(Phase::Closing, cx);
    }

    /// Closes it if the broker is stopping or drained, or if its client has lost what it needs.
    pub fn close_if_unwelcome(&mut self, cx: &mut Context<'_>) {
        let reason = if cx.shard.is_stopping {
            Some("broker forced connection closure with reason 'shutdown'".into())
        } else if is_drained(cx) {
            Some("Node was put into maintenance mode".into())
        } else {
            self.open_client().and_then(|(client, _)| client.revoked(cx.shard))
        };
        if let Some(reason) = reason {
            self.fail(&ReplyCode::ConnectionForced.because(reason), NO_METHOD, cx);
            self.set_close_deadline(cx);
        }
    }

    /// The client's close is answered once all that it sent before has been done, or at once if we have closed too.
    pub(super) fn on_close(&mut self, cx: &mut Context<'_>) {
        self.teardown.unanswered_closes = self.teardown.unanswered_closes.saturating_add(1);
        self.phase = self.phase.max(Phase::Draining);
        if self.phase > Phase::Draining {
            self.answer_closes(cx);
        }
    }

    fn answer_closes(&mut self, cx: &mut Context<'_>) {
        for _ in 0..mem::take(&mut self.teardown.unanswered_closes) {
            self.send(0, ConnectionCloseOk {}, cx);
        }
        self.enter(if cx.shard.is_stopping { Phase::Finished } else { Phase::Closed }, cx);
    }

    /// Enters `Closing` or a later phase, in which no channel's frames count.
    pub(super) fn enter(&mut self, phase: Phase, cx: &mut Context<'_>) {
        debug_assert!(phase >= Phase::Closing);
        self.phase = self.phase.max(phase);
        self.parked = Default::default();
        self.set_close_deadline(cx);
        self.request_flush(cx);
        self.continue_closing(cx);
    }

    fn set_close_deadline(&mut self, cx: &mut Context<'_>) {
        let timeout = if cx.shard.is_stopping { STOP_TIMEOUT } else { CLOSE_TIMEOUT };
        self.liveness.deadline = self.liveness.deadline.min(cx.shard.now + timeout);
        self.arm_timer(cx);
    }

    /// The socket is gone. What the client sent before is still carried out, unless an alarm is holding it up.
    pub fn on_hang_up(&mut self, cx: &mut Context<'_>) {
        self.log_hang_up();
        (self.writer.token, self.unread) = (None, Default::default());
        if self.is_blocked() {
            self.parked = Default::default();
        }
        self.phase = self.phase.max(Phase::Draining);
        self.request_flush(cx);
        self.continue_closing(cx);
    }

    pub(super) fn on_released(&mut self, cx: &mut Context<'_>) {
        let Step::AwaitingRelease(count) = &mut self.teardown.step else { unreachable!("it has asked for no release") };
        *count -= 1;
        self.continue_closing(cx);
    }

    /// Takes the next step of the teardown, if the connection is closing and can.
    #[inline]
    pub(super) fn continue_closing(&mut self, cx: &mut Context<'_>) {
        if self.phase > Phase::Running {
            self.tear_down(cx);
        }
    }

    fn tear_down(&mut self, cx: &mut Context<'_>) {
        let is_waiting = |this: &Self| this.channels.iter().any(Channel::is_waiting);
        cx.shard.budget.spend(self.channels.len() / 8);
        let slice = cx.shard.budget.begin_slice();
        if self.teardown.step == Step::NotBegun
            && !(self.phase == Phase::Draining
                && (is_waiting(self) || !self.parked.is_empty() || self.has_open_claims()))
        {
            self.flush_confirms(cx);
            self.for_each_channel(cx, |channel, cx| channel.abandon(slice, cx));
            self.teardown.step = Step::Announcing;
        }
        if self.teardown.step == Step::Announcing && !self.channels.iter().any(Channel::is_announcing_close) {
            self.for_each_channel(cx, |channel, cx| channel.close_consumers(slice, cx));
            self.teardown.step = Step::AwaitingChannels;
        }
        if self.teardown.step == Step::AwaitingChannels && !is_waiting(self) {
            let channels = mem::take(&mut self.channels);
            let awaited = self.client.as_ref().map_or(0, |client| client.release(channels.iter(), cx.shard));
            self.teardown.step = Step::AwaitingRelease(awaited);
        }
        if self.teardown.step == Step::AwaitingRelease(0) {
            self.teardown.step = Step::Done;
            if let Some(client) = self.client.take() {
                self.announce_connection(&client, false, cx);
                cx.shard.meters.churn.connections_closed += 1;
            }
            if self.phase == Phase::Draining {
                self.answer_closes(cx);
            }
        }
    }

    fn for_each_channel(&mut self, cx: &mut Context<'_>, action: impl Fn(&mut Channel, &mut ChannelContext<'_>)) {
        for channel in self.channels.iter_mut() {
            cx.shard.budget.spend(1);
            let number = channel.id().number;
            action(channel, &mut channel_context(number, &mut self.client, &mut self.writer, cx));
        }
    }

    /// It has no socket and holds nothing, so the shard can call [`Connection::end`].
    #[inline]
    pub fn is_over(&self) -> bool {
        self.writer.token.is_none() && self.teardown.step == Step::Done
    }

    pub fn end(mut self, cx: &mut Context<'_>) {
        self.disarm_timer(cx);
        cx.shard.backpressure.forget(self.id());
    }
}
