//! Accepting connections, and dealing them to the reactors in turn.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};

use crate::time::Time;

/// How long accepting rests after a failure, such as running out of descriptors.
const REST: Duration = Duration::from_millis(100);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

pub struct Accepted {
    pub stream: TcpStream,
    pub remote: SocketAddr,
}

pub struct Listener {
    pub(super) socket: TcpListener,
    /// When to try to accept: at once if connections may be waiting, later after a failure, and otherwise never.
    pub(super) next_try: Time,
    next_complaint: Time,
}

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        Ok(Self { socket: TcpListener::bind(address)?, next_try: Time(0), next_complaint: Time(0) })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub(super) fn accept(&mut self, now: Time) -> Option<Accepted> {
        if self.next_try > now {
            return None;
        }
        match self.socket.accept() {
            Ok((stream, remote)) => return Some(Accepted { stream, remote }),
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.next_try = Time::NEVER,
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::Interrupted) => {}
            Err(error) => {
                if self.next_complaint <= now {
                    self.next_complaint = now + COMPLAINT_INTERVAL;
                    tracing::warn!(%error, "cannot accept connections for now");
                }
                self.next_try = now + REST;
            }
        }
        None
    }
}
