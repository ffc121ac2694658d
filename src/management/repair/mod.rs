//! Peeks at, finds, moves and discards the messages of a queue that this node serves.
//!
//! All of it is driven from the control thread, a slice at a time, so a reactor only hands entries over.
//!
//! - `task` does a short stretch of a repair, and says where the next begins. Nothing is kept between two.
//! - `destination` says where a message is to go, and takes it there.
//! - `walk` reads a queue's messages in their order.
//! - `served` is the queue on its reactor, for as long as it has one leader.

mod destination;
mod served;
pub mod task;
mod walk;

pub use self::served::ServedQueue;
pub use self::walk::{Found, Walk};
