//! What the log says of a connection. A connection that has opened gets one line then, and one when its end is decided.

use super::{Connection, Phase};
use crate::amqp::{Exception, Name, text};
use crate::logging::target::{CHANNEL_ERRORS, CONNECTION_ERRORS, CONNECTIONS};

/// Logs a line that says which connection it is about. Its fields are worked out only if it is within its rate.
macro_rules! log {
    ($level:ident, $target:expr, $connection:expr, $($rest:tt)*) => {
        tracing::$level!(
            target: $target,
            connection = &*$connection.info.name,
            connection_name = $connection.info.own_name().map(|name| text(name).into_owned()),
            user = $connection.info.login.as_ref().map(|(user, _)| user.to_string()),
            by_token = $connection.info.token.is_some().then_some(true),
            from = $connection.info.socket.remote.ip().to_string(),
            vhost = $connection.client.as_ref().map(|client| client.vhost_name().to_string()),
            $($rest)*
        )
    };
}

impl Connection {
    /// Whether it has opened, and nothing has ended it yet.
    fn is_logged_as_open(&self) -> bool {
        self.client.is_some() && self.phase <= Phase::Running
    }

    pub(super) fn log_opened(&self) {
        log!(info, CONNECTIONS, self, "connection opened");
    }

    pub(super) fn log_refused_login(&self, cause: &str) {
        log!(warn, CONNECTION_ERRORS, self, cause, "login refused");
    }

    pub(super) fn log_closed_by_client(&self, reason: &[u8]) {
        if self.is_logged_as_open() {
            log!(info, CONNECTIONS, self, reason = &*text(reason), "closed by the client");
        }
    }

    pub(super) fn log_hang_up(&self) {
        if self.is_logged_as_open() {
            log!(
                info,
                CONNECTIONS,
                self,
                reason = "the socket ended without a close",
                "connection closed unexpectedly"
            );
        }
    }

    /// The broker closes all its connections, since it stops or is drained.
    pub(super) fn log_shutdown(&self, error: &Exception) {
        if self.is_logged_as_open() {
            log!(info, CONNECTIONS, self, error = error.to_string(), "closing a connection");
        }
    }

    pub(super) fn log_error(&self, error: &Exception) {
        log!(warn, CONNECTION_ERRORS, self, error = error.to_string(), "closing a connection");
    }

    pub(super) fn log_missed_heartbeats(&self) {
        log!(warn, CONNECTION_ERRORS, self, heartbeat = self.info.heartbeat, "closing a connection: missed heartbeats");
    }

    pub(super) fn log_channel_error(&self, channel: u16, error: &Exception) {
        let queue = || self.channels.get(channel)?.inner.failed_queue().map(Name::to_string);
        log!(warn, CHANNEL_ERRORS, self, channel, queue = queue(), error = error.to_string(), "closing a channel");
    }
}
