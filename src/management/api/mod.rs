//! RabbitMQ's management API, under `/api/`.
//!
//! A request enters at `dispatch`, which finds its line in the table of `routes` and checks the login, the role and the
//! vhost. The route's handler then gets an `ApiRequest`. Handlers are in one file for each kind of object, and those
//! that answer with a list use `listing`. To add a route, write its handler and give it a line in `routes`.
//!
//! In a cluster, a handler that shows figures uses `gather` to get those of the other nodes, where `answer` gives them.

pub mod answer;
pub mod backup;
pub mod bindings;
pub mod channels;
pub mod cluster;
pub mod connections;
pub mod consumers;
pub mod definitions;
pub mod deprecated;
pub mod dispatch;
pub mod drops;
pub mod exchanges;
pub mod explain;
pub mod gather;
pub mod health;
pub mod history;
mod holders;
mod import_effects;
mod in_doubt;
pub mod limits;
pub mod links;
pub mod listing;
pub mod log_level;
pub mod memory;
pub mod messages;
pub mod nodes;
pub mod overview;
pub mod parameters;
pub mod peek;
pub mod permissions;
pub mod policies;
pub mod queues;
pub mod quorum_health;
pub mod repair;
pub mod replicas;
pub mod request;
mod routes;
pub mod stalls;
mod streams;
pub mod users;
pub mod vhosts;
