//! Protocols: between the bytes of a socket and the operations of [`crate::client`].
//!
//! AMQP 0-9-1 is the only one. Another gets a module beside [`amqp091`], with a connection type that has the same
//! methods, and an implementation of [`crate::client::Output`]. `docs/architecture.md` has the steps. The other files
//! here are for all protocols.

pub mod amqp091;
mod buffers;
mod services;
mod socket;

pub use self::services::ConnectionServices;
pub use self::socket::{HANDSHAKE_TIMEOUT, LocalLink, SocketAction, SocketInfo, TlsInfo};
use crate::context::ShardContext;

/// The server property that is the same on all nodes of one broker, and on no other.
pub const BROKER_ID: &str = "broker_id";

/// All that a connection works with, beside its own state.
pub struct Context<'a> {
    pub shard: &'a mut ShardContext,
    pub services: &'a mut ConnectionServices,
}
