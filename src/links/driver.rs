//! What the runner needs of each kind of link, and the helpers that the kinds share.

use std::mem;

use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use super::client::{Connection, Message};
use super::pump::Pump;
use crate::amqp::{Name, Properties, Table, TableBuilder, Value};

/// Where federation notes each broker that a message has left, the latest first.
pub const RECEIVED_FROM: &str = "x-received-from";
/// It keeps a queue or an exchange from being federated itself.
pub const INTERNAL_PURPOSE: &str = "x-internal-purpose";

pub enum Next {
    Wait,
    /// It must be steered again by then, even if nothing happens.
    WaitUntil(Instant),
    Finish,
}

/// A link's own part, for as long as one connection to its source lasts.
pub trait Driver: Send {
    /// Readies a delivery for the destination, and returns whether it is to go there.
    fn rewrite(&mut self, message: &mut Message) -> bool;

    /// It is called after each step of the pump, and whenever the link has been woken.
    fn steer(&mut self, source: &mut Connection, pump: &Pump) -> Next;
}

/// Buffers for changing the properties of messages.
#[derive(Default)]
pub struct Editor {
    pub headers: TableBuilder,
    pub encoded: Vec<u8>,
}

impl Editor {
    /// Gives the message the headers that have been built here.
    pub fn apply(&mut self, message: &mut Message, keeps_user_id: bool) {
        let old = message.decode();
        self.encoded.clear();
        Properties { headers: Some(self.headers.view()), user_id: old.user_id.filter(|_| keeps_user_id), ..old }
            .write(&mut self.encoded);
        mem::swap(&mut self.encoded, &mut message.properties);
    }
}

/// The tables in a field that is an array of them.
pub fn hops<'a>(table: Table<'a>, name: &str) -> impl Iterator<Item = Table<'a>> + Clone + use<'a> {
    table.get(name).and_then(Value::as_array).unwrap_or_default().iter().filter_map(Value::as_table)
}

/// Adds the field `name` of `old` to `out`, with `hop` at the front of its array.
pub fn prepend_hop(out: &mut TableBuilder, old: Table<'_>, name: &str, hop: Table<'_>) {
    out.put_array(name, std::iter::once(hop).chain(hops(old, name)).map(Value::Table));
}

/// A name for something that a link declares. One that is too long ends in its hash. It leaves room for a suffix.
pub fn short_name(name: &str) -> Name {
    if name.len() <= 250 {
        return name.into();
    }
    format!("{} {:016x}", &name[..name.floor_char_boundary(230)], xxh3_64(name.as_bytes())).as_str().into()
}
