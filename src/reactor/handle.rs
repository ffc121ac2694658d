//! How any thread reaches a reactor: it can wake it, and send it a command.
//!
//! A command allocates and costs a system call, so commands are for rare things. Messages go through the rings.

use std::fmt;
use std::sync::mpsc;

use super::io::{Accepted, Io, Waker};
use super::link_sockets::{Arrival, Dialler};
use super::socket::Socket;
use super::wake_flag::WakeFlag;
use crate::protocol::LocalLink;
use crate::shard::{ExternalCommand, MigratingConnection};

pub enum ControlCommand<I: Io> {
    /// From a thread that is not a reactor, such as the management API's.
    ToShard(ExternalCommand),
    /// Sent to the first reactor, which accepts all plain connections and hands them to the reactors in rotation.
    Listen(I::Listener),
    /// Sent to the first reactor, when its node is drained.
    CloseListeners,
    /// Take over a new connection.
    Accept(Accepted<I::Stream>),
    /// The same for a connection from one of the broker's own shovels or federation links.
    AcceptLink(I::Stream, LocalLink),
    /// Take over a connection that is moving here from another reactor.
    Attach(Box<(Socket<I::Stream>, MigratingConnection)>),
    /// From the peer thread, before any link.
    UseDialler(Dialler<I::Waker>),
    /// Take over a link to another node, or learn that a dial has failed.
    Link(Box<Arrival<I::Stream>>),
}

/// The receiving end of a reactor's commands.
pub type Inbox<I> = mpsc::Receiver<ControlCommand<I>>;

pub struct ReactorHandle<I: Io> {
    pub(super) wake_flag: WakeFlag,
    waker: I::Waker,
    inbox: mpsc::Sender<ControlCommand<I>>,
}

impl<I: Io> ReactorHandle<I> {
    pub(super) fn new(waker: I::Waker) -> (Self, Inbox<I>) {
        let (sender, inbox) = mpsc::channel();
        (Self { wake_flag: WakeFlag::default(), waker, inbox: sender }, inbox)
    }

    /// A reactor that has stopped drops the command.
    pub fn send(&self, command: ControlCommand<I>) {
        if self.inbox.send(command).is_ok() {
            // A reactor looks at its inbox only after a wake-up, so it needs one even if it is not sleeping.
            self.wake();
        }
    }

    pub fn send_to_shard(&self, command: ExternalCommand) {
        self.send(ControlCommand::ToShard(command));
    }

    /// Call it after leaving work where the reactor looks before it sleeps: in a ring, or as a storage result.
    #[inline]
    pub fn wake_if_sleeping(&self) {
        if self.wake_flag.take_sleeping() {
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        self.waker.wake();
    }
}

impl<I: Io> fmt::Debug for ReactorHandle<I> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ReactorHandle").field("wake_flag", &self.wake_flag).finish_non_exhaustive()
    }
}
