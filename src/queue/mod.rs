//! One queue's state machine.

mod entry;

pub use entry::{Entry, Page, QueueId};
