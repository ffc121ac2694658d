//! Leveret, an AMQP 0-9-1 message broker.

#[doc(hidden)]
pub mod amqp;
pub mod broker;
pub mod catalog;
#[doc(hidden)]
pub mod cli;
pub mod collections;
pub mod management;
pub mod message;
pub mod queue;
pub mod reactor;
pub mod routing;
mod server;
pub mod store;
pub mod time;

pub use server::{Config, Error, Server};
