//! A TCP connection in memory, whose readiness comes in edges, as from `epoll`.

use std::cell::RefCell;
use std::io::IoSlice;
use std::rc::Rc;

use crate::broker::{ConnectionId, Output};

#[derive(Default)]
pub struct Wire {
    pub to_broker: Vec<u8>,
    pub to_client: Vec<u8>,
    /// How much the broker can write that the client has not read.
    pub capacity: usize,
    pub has_event: bool,
    pub is_closed_by_client: bool,
    pub is_closed_by_broker: bool,
}

pub type SharedWire = Rc<RefCell<Wire>>;

/// The broker's end.
pub struct Socket {
    pub wire: SharedWire,
    pub id: ConnectionId,
    pub is_readable: bool,
    pub is_closed_by_peer: bool,
    pub is_in_line: bool,
    is_writable: bool,
}

impl Socket {
    pub fn new(wire: SharedWire, id: ConnectionId) -> Self {
        Self { wire, id, is_readable: false, is_closed_by_peer: false, is_in_line: false, is_writable: true }
    }

    /// Takes its event, if it has one, and says whether output that had to wait can go now.
    pub fn note(&mut self) -> Option<bool> {
        let wire = &mut *self.wire.borrow_mut();
        std::mem::take(&mut wire.has_event).then_some(())?;
        self.is_closed_by_peer = wire.is_closed_by_client;
        self.is_readable |= !wire.to_broker.is_empty() || wire.is_closed_by_client;
        let has_opened = !self.is_writable && (wire.to_client.len() < wire.capacity || wire.is_closed_by_client);
        self.is_writable |= has_opened;
        Some(has_opened)
    }

    /// `None` at the end of the stream.
    pub fn read(&mut self, limit: usize) -> Option<Vec<u8>> {
        let wire = &mut *self.wire.borrow_mut();
        let bytes: Vec<_> = wire.to_broker.drain(..limit.min(wire.to_broker.len())).collect();
        self.is_readable = bytes.len() == limit || self.is_closed_by_peer;
        (!bytes.is_empty() || !wire.is_closed_by_client).then_some(bytes)
    }

    /// Says whether more could be written at once. `None` if the client has gone.
    pub fn write(&mut self, output: &mut Output) -> Option<bool> {
        if output.is_empty() || !self.is_writable {
            return Some(false);
        }
        let wire = &mut *self.wire.borrow_mut();
        (!wire.is_closed_by_client).then_some(())?;
        let before = wire.to_client.len();
        self.is_writable = before < wire.capacity;
        if self.is_writable {
            let mut slices = [IoSlice::new(&[]); 4];
            let count = output.gather(&mut slices, wire.capacity - before);
            slices[..count].iter().for_each(|slice| wire.to_client.extend_from_slice(slice));
            output.advance(wire.to_client.len() - before);
        }
        Some(self.is_writable && !output.is_empty())
    }

    pub fn finish(&mut self) {
        self.wire.borrow_mut().is_closed_by_broker = true;
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.finish();
    }
}
