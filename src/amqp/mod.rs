//! The AMQP 0-9-1 wire format: frames, methods, message properties and field tables.
//!
//! This module only encodes and decodes, and keeps no state of a connection. The broker, the benchmark's client and the
//! tests all use it. A decoded value borrows from the bytes that it came in, so decoding allocates nothing.

mod exception;
pub mod frame;
pub(crate) mod json;
pub mod method;
mod name;
mod properties;
mod table;
#[cfg(test)]
mod tests;
mod wire;

pub use exception::{Exception, ReplyCode, Scope};
pub use method::{Method, MethodId};
pub use name::{Name, text};
pub use properties::Properties;
pub use table::{Array, OwnedTable, Table, TableBuilder, Value};
pub use wire::{Malformed, NESTING_MAX, Put, Reader};
