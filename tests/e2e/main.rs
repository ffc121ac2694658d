//! The `leveret` binary as its users meet it. Each test runs a broker process of its own and talks to it with lapin.

mod alarms;
mod broker;
mod client;
mod command_line;
mod deep_queues;
mod patience;
mod patterns;
mod restart_definitions;
mod restart_messages;
