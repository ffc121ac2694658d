//! Leveret, an AMQP 0-9-1 message broker that stands in for RabbitMQ.
//!
//! Most people run the `leveret` command. This library runs the same broker inside a program, such as a test that wants
//! one of its own. [`Config::new`] takes a free port, so many can run at once.
//!
//! ```
//! use lapin::{Connection, ConnectionProperties};
//! use leveret::{Config, Server};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let data = tempfile::tempdir()?;
//! let server = Server::start(&Config::new(data.path()))?;
//!
//! let url = format!("amqp://guest:guest@{}", server.amqp_address());
//! let connection = Connection::connect(&url, ConnectionProperties::default()).await?;
//! assert!(connection.status().connected());
//!
//! server.stop();
//! # Ok(())
//! # }
//! ```
//!
//! A server installs no signal handlers and prints nothing. It logs through [`tracing`], if the program subscribes.

#[doc(hidden)]
pub mod amqp;
mod catalog;
#[doc(hidden)]
pub mod cli;
mod client;
mod clock;
mod cluster;
mod collections;
mod context;
#[cfg(test)]
mod counting_allocator;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod ids;
mod links;
mod logging;
mod management;
mod message;
mod oauth;
mod protocol;
mod queue;
mod reactor;
mod routing;
#[cfg(test)]
mod seeded;
mod server;
mod shard;
#[cfg(test)]
mod simulation;
mod stalls;
mod store;
#[doc(hidden)]
pub mod system;
mod time;

pub use server::{Config, Error, Server};
