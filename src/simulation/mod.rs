//! Runs whole brokers on one thread, over simulated clocks, networks and disks, with every choice drawn from one seed.
//!
//! The event loops, the rings, the shards, the stores and all that makes a cluster are the real ones. `docs/testing.md`
//! says how to run and replay seeds. From the top down:
//!
//! - `scenario` is the course of one run of a broker without peers, and `cluster` that of a cluster. The latter has its
//!   steps in `membership`, `replication` and `recovery`. `ending` has the last checks of both.
//! - `regressions` has short, fixed scenarios for a broker without peers, and `histories` and `replicated_histories` for
//!   a cluster, in the steps of `script`.
//! - `deduplication` has runs of its own, for a queue that drops duplicates.
//! - `world` holds the nodes, the network and the clients, and moves time forward.
//! - `node` is one machine, with its `clock` and its `pools`. `threads`, `group_threads` and `process` stand in for its
//!   threads, and `io`, `peer_thread`, `pipe` and `network` for the operating system under them.
//! - `client`, `channel`, `content`, `workload` and `action` are the AMQP clients, which check each frame as it arrives.
//!   `operator` changes definitions.
//! - `history` records what the clients saw of the queues in `topology`, and checks it at the end. `faults` says what
//!   is excused.
//! - `stream_channel`, `stream_record` and `streams` are the clients, the record and the checks of streams.
//! - `ledger`, `agreement` and `wiretap` check a cluster's definitions, leaders, leases and votes, and `group_rules`
//!   the votes and logs of its replicated queues.

mod action;
mod agreement;
mod channel;
mod client;
mod clock;
mod cluster;
mod content;
mod context;
mod deduplication;
mod ending;
mod faults;
mod group_rules;
mod group_threads;
mod histories;
mod history;
mod io;
mod ledger;
mod membership;
mod network;
mod node;
mod operator;
mod peer_thread;
mod pipe;
mod pools;
mod process;
mod recovery;
mod regressions;
mod replicated_histories;
mod replication;
mod scenario;
mod script;
mod stream_channel;
mod stream_record;
mod streams;
mod threads;
mod topology;
mod wiretap;
mod workload;
mod world;

use std::ops::Range;

use self::scenario::Outcome;
use crate::seeded::seeds;

/// Runs seeds, and checks that they did something.
fn run_seeds(quick: Range<u64>, run: fn(u64) -> Outcome) {
    let mut sum = Outcome::default();
    seeds::run_all(quick, run, |outcome| {
        sum.confirmed += outcome.confirmed;
        sum.delivered += outcome.delivered;
        sum.streamed += outcome.streamed;
        sum.restarts += outcome.restarts;
        sum.terms += outcome.terms;
        sum.queue_terms += outcome.queue_terms;
    });
    let Outcome { confirmed, delivered, streamed, restarts, terms, queue_terms, .. } = sum;
    println!(
        "{confirmed} messages confirmed, {delivered} delivered, {restarts} restarts, {terms} terms, {queue_terms} of queues"
    );
    println!("{streamed} messages delivered from streams");
    assert!(seeds::is_tracing() || confirmed.min(delivered).min(restarts) > 0);
    // The rules for replicated queues see only what the groups report, and would pass if that were nothing.
    assert!(!seeds::are_usual() || streamed > 0 && (terms > 0) == (queue_terms > 0));
}

#[test]
fn the_broker_keeps_its_promises() {
    run_seeds(0..24, scenario::run);
}

#[test]
fn a_cluster_keeps_its_promises() {
    run_seeds(0..18, cluster::run);
}

#[test]
fn a_seed_replays_exactly() {
    seeds::run_all(0..3, |seed| assert_eq!(seeds::run(seed, scenario::run), Some(scenario::run(seed))), drop);
}

#[test]
fn a_clusters_seed_replays_exactly() {
    seeds::run_all(0..3, |seed| assert_eq!(seeds::run(seed, cluster::run), Some(cluster::run(seed))), drop);
}
