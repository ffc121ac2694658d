//! Drives one broker as [`crate::reactor::Reactor`] does, step for step, with queues in place of threads.
//!
//! It takes a turn only when the real one would wake, so work that is forgotten stays undone and is noticed.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};

use slab::Slab;

use super::network::{SharedWire, Socket};
use crate::broker::{Broker, ConnectionId, Emigrant, Fate, Mail, Peer};
use crate::message::pool;
use crate::seeded::dice::Dice;
use crate::store::{Batch, Store};
use crate::time::Time;

pub enum Order {
    Mail(Mail),
    Adopt(SharedWire),
    Immigrate(Socket, Emigrant),
}

/// The ways into one reactor.
pub struct Door {
    pub inbox: VecDeque<Order>,
    /// By sender.
    rings: Vec<VecDeque<Mail>>,
    capacity: usize,
    pub has_exited: bool,
}

impl Door {
    pub fn new(reactors: u16, capacity: usize) -> Self {
        let rings = (0..reactors).map(|_| VecDeque::new()).collect();
        Self { inbox: VecDeque::new(), rings, capacity, has_exited: false }
    }

    fn room_for(&self, sender: usize) -> usize {
        self.capacity - self.rings[sender].len()
    }
}

pub struct Reactor {
    pub broker: Broker,
    pub sockets: Slab<Socket>,
    index: usize,
    line: VecDeque<usize>,
    unflushed: Vec<ConnectionId>,
    store: Option<Store>,
    request: Option<Batch>,
    result: Option<Batch>,
    has_upkeep: bool,
}

impl Reactor {
    pub fn new(index: u16, broker: Broker, store: Store) -> Self {
        Self {
            broker,
            sockets: Slab::new(),
            index: index.into(),
            line: VecDeque::new(),
            unflushed: Vec::new(),
            store: Some(store),
            request: None,
            result: None,
            has_upkeep: true,
        }
    }

    /// One step of the storage thread. Returns whether it had anything to do.
    pub fn store_step(&mut self) -> bool {
        let Some(store) = self.store.as_mut().filter(|_| self.has_upkeep || self.request.is_some()) else {
            return false;
        };
        if let Some(mut batch) = self.request.take() {
            store.run(&mut batch);
            (self.result, self.has_upkeep) = (Some(batch), true);
        } else {
            self.has_upkeep = store.maintain();
        }
        true
    }

    pub fn is_awake(&mut self, doors: &[Door], now: Time) -> bool {
        // A reactor that exits wakes the others.
        let may_exit = self.may_exit(doors);
        let (own, broker) = (&doors[self.index], &mut self.broker);
        !own.has_exited
            && (!(self.line.is_empty() && self.unflushed.is_empty() && own.inbox.is_empty())
                || may_exit
                || broker.has_work()
                || broker.next_deadline() <= now
                || self.result.is_some()
                || own.rings.iter().any(|ring| !ring.is_empty())
                || (0..)
                    .zip(doors)
                    .any(|(peer, door)| !broker.outbox(peer).is_empty() && door.room_for(self.index) > 0)
                || self.sockets.iter().any(|(_, socket)| socket.wire.borrow().has_event))
    }

    /// Under `strain`, sources of work find the allowance nearly spent, and sockets give a few bytes at a time.
    pub fn turn(&mut self, doors: &mut [Door], now: Time, strain: bool, dice: &mut Dice) {
        pool::open(self.index as u16);
        self.broker.begin(now);
        let events = self.sockets.iter_mut().filter_map(|(token, socket)| Some((token, socket.id, socket.note()?)));
        for (token, id, has_opened) in events.collect::<Vec<_>>() {
            self.unflushed.extend(has_opened.then_some(id));
            self.line_up(token);
        }
        self.unflushed.drain(..).for_each(|id| self.broker.touch(id));
        self.renew(strain, dice);
        self.read_sockets(if strain { dice.roll(1..200) } else { usize::MAX });

        self.renew(strain, dice);
        let first = dice.roll(..doors.len());
        for peer in (first..doors.len()).chain(0..first) {
            while !self.broker.is_spent()
                && let Some(mail) = doors[self.index].rings[peer].pop_front()
            {
                self.broker.post_from(peer as u16, mail);
            }
        }
        self.flush(doors, strain, dice);

        self.result.take().into_iter().for_each(|batch| self.broker.finish_batch(batch));
        self.renew(strain, dice);
        self.take_orders(&mut doors[self.index]);
        self.broker.work();
        let batch = self.broker.take_batch();
        self.broker.send_buffers_home();
        self.flush(doors, strain, dice);
        if batch.is_some() {
            assert!(self.request.is_none(), "the storage thread got a second batch");
            self.request = batch;
        }
        while let Some(emigrant) = self.broker.next_emigrant() {
            let socket = self.sockets.remove(emigrant.token);
            doors[usize::from(emigrant.to)].inbox.push_back(Order::Immigrate(socket, emigrant));
        }

        if self.may_exit(doors) {
            doors[self.index].has_exited = true;
            self.store.take().into_iter().for_each(Store::close);
        }
    }

    fn may_exit(&mut self, doors: &[Door]) -> bool {
        self.broker.has_stopped()
            && (0..).zip(doors).all(|(peer, door)| door.has_exited || self.broker.outbox(peer).is_empty())
    }

    fn renew(&mut self, strain: bool, dice: &mut Dice) {
        self.broker.renew();
        if strain {
            self.broker.leave_allowance(dice.roll(1..24));
        }
    }

    fn line_up(&mut self, token: usize) {
        if let Some(socket) = self.sockets.get_mut(token).filter(|socket| socket.is_readable && !socket.is_in_line) {
            socket.is_in_line = true;
            self.line.push_back(token);
        }
    }

    fn read_sockets(&mut self, limit: usize) {
        for _ in 0..self.line.len() {
            let Some(token) = self.line.pop_front() else { break };
            let Some(socket) = self.sockets.get_mut(token) else { continue };
            socket.is_in_line = false;
            match self.broker.fate(socket.id) {
                Fate::Read | Fate::Finish => match socket.read(limit) {
                    Some(bytes) => {
                        self.broker.receive(socket.id, &bytes);
                        self.line_up(token);
                    }
                    None => self.close(token),
                },
                Fate::Blocked if socket.is_closed_by_peer => self.close(token),
                Fate::Wait | Fate::Blocked => {}
                Fate::Cut => self.close(token),
            }
            if self.broker.is_spent() {
                break;
            }
        }
    }

    fn flush(&mut self, doors: &mut [Door], strain: bool, dice: &mut Dice) {
        for (peer, door) in (0..).zip(doors) {
            let outbox = self.broker.outbox(peer);
            let count = door.room_for(self.index).min(outbox.len());
            door.rings[self.index].extend(outbox.drain(..count));
        }
        for _ in 0..if strain { dice.roll(..3) } else { 128 } {
            let Some((id, token)) = self.broker.next_touched() else { break };
            let Some((token, socket)) =
                token.and_then(|token| Some((token, self.sockets.get_mut(token).filter(|it| it.id == id)?)))
            else {
                self.broker.transmit(id, |output| output.advance(output.len()));
                continue;
            };
            let mut result = Some(false);
            let fate = self.broker.transmit(id, |output| result = socket.write(output));
            let Some(has_more) = result.filter(|_| fate != Fate::Cut) else {
                self.close(token);
                continue;
            };
            if fate == Fate::Finish {
                socket.finish();
            }
            self.unflushed.extend(has_more.then_some(id));
            if fate != Fate::Wait && (fate != Fate::Blocked || socket.is_closed_by_peer) {
                self.line_up(token);
            }
        }
    }

    fn close(&mut self, token: usize) {
        let id = self.sockets.remove(token).id;
        self.broker.spend_on_socket();
        self.broker.hang_up(id);
    }

    fn take_orders(&mut self, door: &mut Door) {
        while !self.broker.is_spent()
            && let Some(order) = door.inbox.pop_front()
        {
            let token = self.sockets.vacant_key();
            let mut socket = match order {
                Order::Mail(mail) => {
                    self.broker.post(mail);
                    continue;
                }
                Order::Adopt(wire) => {
                    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 5672));
                    Socket::new(
                        wire,
                        self.broker
                            .accept(Peer { remote: address, local: address, tls: None, crowded_by: None }, token),
                    )
                }
                Order::Immigrate(socket, emigrant) => {
                    self.broker.immigrate(emigrant, token);
                    socket
                }
            };
            // Registering a socket reports its state.
            (socket.is_in_line, socket.wire.borrow_mut().has_event) = (false, true);
            self.sockets.insert(socket);
        }
    }
}
