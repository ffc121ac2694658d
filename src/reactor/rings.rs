//! The ways into a reactor from other threads: a ring from each other reactor, and an inbox for rare orders.

use std::io;
use std::sync::{Arc, mpsc};

use mio::{Poll, Waker};
use rtrb::{Consumer, Producer, RingBuffer};

use super::WAKER;
use super::bell::{self, Bell};
use super::listener::{Accepted, Listener};
use super::socket::Socket;
use crate::broker::{Broker, Emigrant, Mail};

/// The mail that all of a reactor's inbound rings hold together.
const CAPACITY: usize = 8192;

pub enum Order {
    Mail(Mail),
    /// For the first reactor, which deals connections to all.
    Listen(Listener),
    Adopt(Accepted),
    Immigrate(Box<(Socket, Emigrant)>),
}

/// A reactor, as other threads reach it.
#[derive(Debug)]
pub struct Door {
    pub(super) bell: Bell,
    waker: Waker,
    inbox: mpsc::Sender<Order>,
}

impl Door {
    /// A reactor that has stopped drops the order.
    pub fn send(&self, order: Order) {
        if self.inbox.send(order).is_ok() {
            self.wake();
        }
    }

    pub fn post(&self, mail: Mail) {
        self.send(Order::Mail(mail));
    }

    #[inline]
    pub(super) fn ring(&self) {
        if self.bell.ring() {
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        // It can only fail if the reactor's poll is gone.
        let _ = self.waker.wake();
    }
}

/// Both rings between this reactor and another.
pub struct Rings {
    peer: u16,
    door: Arc<Door>,
    outbound: Producer<Mail>,
    inbound: Consumer<Mail>,
}

/// What one reactor needs in order to talk to the others.
pub struct Wiring {
    pub(super) poll: Poll,
    pub(super) inbox: mpsc::Receiver<Order>,
    pub(super) rings: Vec<Rings>,
}

/// Every reactor's, by its index.
type Doors = Arc<[Arc<Door>]>;

pub fn wire(reactors: u16) -> io::Result<(Doors, Vec<Wiring>)> {
    let (mut doors, mut wirings) = (Vec::<Arc<Door>>::new(), Vec::<Wiring>::new());
    let capacity = (CAPACITY / usize::from(reactors).saturating_sub(1).max(1)).max(512);
    for own in 0..reactors {
        let (poll, (sender, inbox), mut rings) = (Poll::new()?, mpsc::channel(), Vec::new());
        let door = Arc::new(Door { bell: Bell::default(), waker: Waker::new(poll.registry(), WAKER)?, inbox: sender });
        for (peer, (peer_door, peer_wiring)) in (0..).zip(doors.iter().zip(&mut wirings)) {
            let ((to_peer, from_own), (to_own, from_peer)) = (RingBuffer::new(capacity), RingBuffer::new(capacity));
            rings.push(Rings { peer, door: peer_door.clone(), outbound: to_peer, inbound: from_peer });
            peer_wiring.rings.push(Rings { peer: own, door: door.clone(), outbound: to_own, inbound: from_own });
        }
        doors.push(door);
        wirings.push(Wiring { poll, inbox, rings });
    }
    Ok((doors.into(), wirings))
}

impl Rings {
    /// Takes in mail for as long as the broker's allowance lasts.
    #[inline]
    pub fn receive(&mut self, broker: &mut Broker) {
        if self.inbound.is_empty() {
            return;
        }
        let mut taken = 0;
        while !broker.is_spent()
            && let Ok(mail) = self.inbound.pop()
        {
            broker.post_from(self.peer, mail);
            taken += 1;
        }
        if bell::may_have_been_full(taken, || self.inbound.slots(), self.inbound.buffer().capacity()) {
            self.door.ring();
        }
    }

    /// Moves what fits from the outbox to the ring.
    #[inline]
    pub fn send(&mut self, broker: &mut Broker) {
        let outbox = broker.outbox(self.peer);
        if outbox.is_empty() {
            return;
        }
        // Freed buffers can wait for the other reactor to wake for something else.
        let is_urgent = outbox.iter().any(|mail| !matches!(mail, Mail::Buffer(_)));
        let count = self.outbound.slots().min(outbox.len());
        if let Ok(chunk) = self.outbound.write_chunk_uninit(count) {
            chunk.fill_from_iter(outbox.drain(..count));
        }
        if is_urgent || self.outbound.slots() < self.outbound.buffer().capacity() / 2 {
            self.door.ring();
        }
    }

    #[inline]
    pub fn has_work(&self, broker: &mut Broker) -> bool {
        !self.inbound.is_empty() || (!broker.outbox(self.peer).is_empty() && !self.outbound.is_full())
    }

    /// Whether mail is still waiting to go to a reactor that is running.
    pub fn is_owing(&self, broker: &mut Broker) -> bool {
        !broker.outbox(self.peer).is_empty() && !self.outbound.is_abandoned()
    }
}
