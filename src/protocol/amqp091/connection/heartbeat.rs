//! A connection's one timer. It sends heartbeats, and ends a connection whose client is silent or too slow.

use std::time::Duration;

use super::{Connection, Phase};
use crate::amqp::frame;
use crate::protocol::Context;
use crate::protocol::socket::SocketAction;
use crate::time::Time;

/// A blocked client that has died is noticed only by writing to it.
const BLOCKED_PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// RabbitMQ allows a silence of between two and three heartbeats.
const SILENT_HEARTBEATS_MAX: u32 = 3;

pub struct Liveness {
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub last_read: Time,
    pub last_write: Time,
    /// When the handshake or the close has taken too long.
    pub deadline: Time,
    armed: Time,
}

impl Liveness {
    pub fn new(now: Time, timeout: Duration) -> Self {
        Self { bytes_in: 0, bytes_out: 0, last_read: now, last_write: now, deadline: now + timeout, armed: Time::NEVER }
    }

    #[inline]
    pub fn on_write(&mut self, bytes: usize, now: Time) {
        self.bytes_out += bytes as u64;
        self.last_write = now;
    }
}

impl Connection {
    /// Any bytes show that the client is alive.
    #[inline]
    pub fn count_input(&mut self, bytes: usize, now: Time) {
        self.liveness.bytes_in += bytes as u64;
        self.liveness.last_read = now;
    }

    fn heartbeat(&self) -> Option<Duration> {
        (self.info.heartbeat > 0).then(|| Duration::from_secs(self.info.heartbeat.into()))
    }

    /// When we must write something, if nothing else is written first.
    fn write_deadline(&self) -> Time {
        let probe = self.is_blocked().then_some(BLOCKED_PROBE_INTERVAL);
        let interval = self.heartbeat().map(|heartbeat| heartbeat / 2).into_iter().chain(probe).min();
        let interval = interval.filter(|_| matches!(self.phase, Phase::Running | Phase::Draining));
        interval.map_or(Time::NEVER, |interval| self.liveness.last_write + interval)
    }

    /// When the client will have been silent for too long.
    fn read_deadline(&self) -> Time {
        let heartbeat = self.heartbeat().filter(|_| self.phase == Phase::Running);
        heartbeat.map_or(Time::NEVER, |heartbeat| self.liveness.last_read + SILENT_HEARTBEATS_MAX * heartbeat)
    }

    pub(super) fn arm_timer(&mut self, cx: &mut Context<'_>) {
        let deadline = self.liveness.deadline.min(self.write_deadline()).min(self.read_deadline());
        cx.services.timers.arm(self.id(), &mut self.liveness.armed, deadline);
    }

    pub(super) fn disarm_timer(&mut self, cx: &mut Context<'_>) {
        cx.services.timers.disarm(self.id(), &mut self.liveness.armed);
    }

    pub fn on_timer(&mut self, cx: &mut Context<'_>) {
        let now = cx.shard.now;
        self.liveness.armed = Time::NEVER;
        // While we choose not to read, silence says nothing about the client, unless it is the one that is not reading.
        if self.socket_action() != SocketAction::Read && !self.writer.is_client_behind() {
            self.liveness.last_read = now;
        }
        if self.read_deadline() <= now {
            self.log_missed_heartbeats();
        }
        if self.liveness.deadline.min(self.read_deadline()) <= now {
            self.liveness.deadline = Time::NEVER;
            return self.enter(Phase::TimedOut, cx);
        }
        if self.write_deadline() <= now {
            self.liveness.last_write = now;
            if self.writer.buffer.is_empty() {
                frame::write_heartbeat(self.writer.tail(cx.services));
            }
        }
        self.arm_timer(cx);
    }
}
