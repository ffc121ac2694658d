//! The AMQP 0-9-1 wire format. Everything that is decoded borrows from the bytes it came in.

mod exception;
pub mod frame;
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
pub use table::{Array, NESTING_MAX, OwnedTable, Table, TableBuilder, Value};
pub use wire::{Malformed, Put, Reader};
