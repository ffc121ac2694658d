//! Accepting connections, and dealing them to the reactors in turn.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};

use super::tls::Acceptor;
use crate::system::Descriptors;
use crate::time::Time;

/// As many waiting clients as the system allows. One that finds no room tries again only a second later.
const BACKLOG: i32 = 65_535;
/// How long accepting rests after a failure, such as running out of descriptors.
const REST: Duration = Duration::from_millis(100);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

pub struct Accepted {
    pub stream: TcpStream,
    pub remote: SocketAddr,
    pub tls: Option<Arc<Acceptor>>,
    pub crowded_by: Option<u64>,
}

pub struct Listener {
    pub(super) socket: TcpListener,
    /// When to try to accept: at once if connections may be waiting, later after a failure, and otherwise never.
    pub(super) next_try: Time,
    next_complaint: Time,
    tls: Option<Arc<Acceptor>>,
}

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = TcpListener::bind(address)?;
        // SAFETY: it takes no pointer, and the descriptor is open.
        if unsafe { libc::listen(socket.as_raw_fd(), BACKLOG) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { socket, next_try: Time(0), next_complaint: Time(0), tls: None })
    }

    pub fn secured_by(self, tls: Option<Arc<Acceptor>>) -> Self {
        Self { tls, ..self }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub(super) fn accept(&mut self, now: Time) -> Option<Accepted> {
        if self.next_try > now {
            return None;
        }
        match self.socket.accept() {
            Ok((stream, remote)) => return self.admit(stream, remote, now),
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.next_try = Time::NEVER,
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::Interrupted) => {}
            Err(error) => {
                self.complain(&error.to_string(), now);
                self.next_try = now + REST;
            }
        }
        None
    }

    fn admit(&mut self, stream: TcpStream, remote: SocketAddr, now: Time) -> Option<Accepted> {
        let descriptors = Descriptors::current();
        let crowded_by = (!descriptors.has_room_for(&stream)).then_some(descriptors.limit);
        if let Some(limit) = crowded_by {
            self.complain(&format!("the limit on open files ({limit}) is nearly reached"), now);
        }
        descriptors.can_answer(&stream).then(|| Accepted { stream, remote, tls: self.tls.clone(), crowded_by })
    }

    fn complain(&mut self, cause: &str, now: Time) {
        if self.next_complaint <= now {
            self.next_complaint = now + COMPLAINT_INTERVAL;
            tracing::warn!(cause, "cannot accept connections for now");
        }
    }
}
