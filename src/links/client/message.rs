//! A message on its way through a link. Its buffers are used again for later ones.

use crate::amqp::{Properties, Table};

#[derive(Debug, Default)]
pub struct Message {
    /// Its delivery tag at the source.
    pub tag: u64,
    pub redelivered: bool,
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    /// As on the wire.
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

impl Message {
    /// The connection has checked that they can be decoded.
    pub fn decode(&self) -> Properties<'_> {
        Properties::parse_trusted(&self.properties).unwrap_or_default()
    }

    pub fn headers(&self) -> Table<'_> {
        self.decode().headers.unwrap_or_default()
    }

    /// About what it takes in memory.
    pub fn memory_bytes(&self) -> usize {
        self.body.capacity() + self.properties.capacity() + 2 * size_of::<Self>()
    }
}
