//! `leveret-bench` as its users run it: through its relay, through a relay that misbehaves, and against the broker.

#[path = "../common/command.rs"]
mod command;
mod loads;
mod outages;
mod plots;
mod proxy;
mod refusals;
mod relay;
mod run;
mod server;
mod tls;
