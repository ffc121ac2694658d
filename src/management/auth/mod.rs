//! Who sent a request (`login`, `sessions`, `token`), and which routes they may use (`role`).
//!
//! Permissions on queues and exchanges are not checked here. They are the same as over AMQP, and are in the catalog.

pub mod login;
pub mod role;
pub mod sessions;
pub mod token;
