//! The messages that simulated clients send, and how they put them together again from frames.

use crate::amqp::frame::{ContentHeader, Frame, Kind};
use crate::amqp::{Properties, text};

/// A message's body: its number, and then bytes that follow from that.
pub fn body(id: usize, size: usize) -> Vec<u8> {
    let mut body = format!("{id:08}").into_bytes();
    body.extend((8..size).map(|position| (id + position) as u8));
    body
}

/// The header and body frames of one message, as far as they have come.
#[derive(Debug, Default)]
pub struct Content {
    header: Vec<u8>,
    pub body: Vec<u8>,
}

impl Content {
    /// Returns whether the message is now whole.
    pub fn add(&mut self, frame: Frame<'_>) -> bool {
        assert_eq!(self.header.is_empty(), frame.kind == Kind::Header, "a message has one header, which comes first");
        if self.header.is_empty() { &mut self.header } else { &mut self.body }.extend_from_slice(frame.payload);
        ContentHeader::parse(&self.header).unwrap().body_size <= self.body.len() as u64
    }

    pub fn properties(&self) -> Properties<'_> {
        Properties::parse(ContentHeader::parse(&self.header).unwrap().properties).unwrap()
    }

    /// The number that [`body`] was given.
    pub fn id(&self) -> usize {
        text(&self.body[..8]).parse().unwrap()
    }
}
