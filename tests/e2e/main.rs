//! The `leveret` binary as its users meet it. Each test runs a broker process of its own and talks to it with lapin.

mod alarms;
mod broker;
mod client;
#[path = "../common/command.rs"]
mod command;
mod command_line;
mod deep_queues;
#[cfg(target_os = "linux")]
mod freed_memory;
mod patience;
mod patterns;
mod restart_definitions;
mod restart_messages;
