//! Leveret, an AMQP 0-9-1 message broker.

#[doc(hidden)]
pub mod amqp;
pub mod broker;
pub mod catalog;
pub mod collections;
pub mod message;
pub mod queue;
pub mod routing;
pub mod store;
pub mod time;
