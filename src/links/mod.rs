//! Shovels and federation: the broker as an AMQP client. A *link* is one shovel, or what one federated exchange or
//! queue draws from one upstream. It takes messages from a *source*, and publishes them to a *destination*.
//!
//! Each of these uses only those below it:
//!
//! - `supervisor` runs on the control thread. It starts and stops links as definitions and nodes change.
//! - `runner` is the task of one link on the links' thread: it connects, reconnects and stops. `events` announces that.
//! - `plan` finds the links that the catalog asks for.
//! - `shovel`, `exchange` and `queue` say what each kind of link declares, and what it changes in a message.
//! - `settings` reads parameters, and `status` is what a link shares with other threads.
//! - `pump` moves messages between two connections, and `client` is one connection. `leveret migrate` uses these too.

pub mod client;
mod driver;
mod events;
mod exchange;
mod plan;
pub mod pump;
mod queue;
mod runner;
pub mod settings;
mod shovel;
mod status;
mod supervisor;

pub use self::plan::{Kind, Plan, Work};
pub use self::status::State;
pub use self::supervisor::{Report, Supervisor};
