//! Storage: the log, queue segments, definitions and recovery.

mod batch;

pub use batch::{Batch, Loaded, Op};
