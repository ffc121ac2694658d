//! A queue on another node of a cluster.
//!
//! A channel sends such a queue the commands that it sends any other. They reach its [`Proxy`], which turns them into
//! the [frames] of a *session* with a *gateway* on the queue's *home*, and turns the gateway's frames into what a local
//! queue would have sent. `shard/peers` runs both ends. `docs/peer-protocol.md` has the rules.
//!
//! A replicated queue is reached in the same way, on its leader's node too. `docs/replication.md` has what that adds.

mod awaited;
mod consumers;
pub mod frames;
#[cfg(any(test, fuzzing))]
mod fuzzing;
mod loopback;
mod proxy;
#[cfg(test)]
mod steady_state;
#[cfg(test)]
mod tests;
pub mod transfer;

pub use self::consumers::consumer_number;
#[cfg(any(test, fuzzing))]
pub use self::fuzzing::fuzz;
pub use self::loopback::Loopback;
pub use self::proxy::{Proxy, ProxyCommand, ProxyEffects, ReplyTarget, Slots};
