//! The work that the control thread does between requests. A task that samples ends when the reactors stop.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::http::error::Result;
use super::node::Node;
use super::peer_history;
use super::stats::history::collector::Collector;
use super::stats::sampler::Sampler;
use crate::catalog::{Definition, DefinitionCommand};
use crate::ids::QueueAddress;
use crate::shard::Shard;
use crate::shard::report::{self, ReactorReading, SAMPLES_MAX, Sample};
use crate::time::Time;

/// Rates are renewed at every other tick of this.
const HISTORY_PERIOD: Duration = Duration::from_secs(1);
const PEERS_PERIOD: Duration = Duration::from_secs(3);

/// What the reactors' samples go into.
#[derive(Default)]
struct Sums {
    history: Collector,
    rates: Sampler,
}

/// After a late tick it waits a whole period, since a rate over a very short interval would be noise.
fn ticks(period: Duration) -> Interval {
    let mut ticks = tokio::time::interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// Applies changes of definitions when many have piled up, so that they do not hold memory until the next request.
pub async fn follow_commits(node: Arc<Node>) {
    loop {
        node.commits_piled_up().await;
        node.catch_up();
    }
}

/// Starts and stops links, and deletes the shovels that have finished.
pub async fn supervise_links(node: Arc<Node>) {
    let wake = node.links().wake.clone();
    loop {
        let began = Instant::now();
        let finished = node.update_links();
        // With very many links or bindings, a stream of changes must leave the thread time for requests.
        let (pause, tick) = (began.elapsed() * 2, node.links().tick());
        if !finished.is_empty() {
            let deletions = finished.into_iter().map(|it| DefinitionCommand::Delete(Definition::Parameter(it)));
            if !matches!(node.define(deletions.collect()).await, Ok(Ok(_))) {
                tokio::time::sleep(HISTORY_PERIOD).await;
            }
            continue;
        }
        tokio::time::sleep(pause).await;
        match tick {
            Some(tick) => _ = tokio::time::timeout(tick, wake.notified()).await,
            None => wake.notified().await,
        }
    }
}

/// Keeps the history and the rates current whether or not anybody asks. It also keeps the catalog current.
pub async fn sample(node: Arc<Node>) -> Result<()> {
    let (node, sums, mut ticks) = (&*node, &mut Sums::default(), ticks(HISTORY_PERIOD));
    let mut reading = ReactorReading::default();
    for is_round_of_rates in [true, false].into_iter().cycle() {
        ticks.tick().await;
        let now = node.clock.now();
        let active_since = is_round_of_rates.then(|| sums.rates.begin_round(now));
        for reactor in node.reactors.each() {
            collect(node, sums, reactor, |shard, from, out| report::sample_vhosts(shard, from, out)).await?;
            collect(node, sums, reactor, report::sample_queues).await?;
            let read = move |shard: &mut Shard| {
                report::read_reactor(shard, &mut reading);
                reading
            };
            reading = node.reactors.visit_mut(reactor, read).await?;
            sums.history.record_reactor(reactor, &mut reading, now);
        }
        if let Some(sample) = sums.history.finish(now, &node.catalog()) {
            node.history().record(sample, |time| node.timestamp(time) / 60_000);
        }
        if let Some(active_since) = active_since {
            finish_round_of_rates(node, sums, active_since).await?;
        }
    }
    Ok(())
}

/// Samples what only rates are made of.
async fn finish_round_of_rates(node: &Node, sums: &mut Sums, active_since: Time) -> Result<()> {
    let has_traffic = sums.rates.take_has_traffic();
    for reactor in node.reactors.each() {
        if has_traffic {
            collect(node, sums, reactor, |shard, from, out| report::sample_exchanges(shard, from, out)).await?;
        }
        collect(node, sums, reactor, move |shard, from, out| {
            report::sample_connections(shard, active_since, from, out)
        })
        .await?;
    }
    if let Some(interval) = sums.rates.end_round(&node.catalog()) {
        node.rates().push(interval);
    }
    Ok(())
}

/// Adds the other nodes' parts to the history, so that it still has them when one goes down.
pub async fn fetch_history_of_peers(node: Arc<Node>) {
    let mut ticks = ticks(PEERS_PERIOD);
    loop {
        ticks.tick().await;
        peer_history::fetch(&node).await;
    }
}

/// Records one kind of sample from one reactor. `step` takes one slice, and returns the cursor of the next.
async fn collect<C: Default + Send + 'static>(
    node: &Node,
    sums: &mut Sums,
    reactor: u16,
    step: impl Fn(&mut Shard, C, &mut Vec<Sample>) -> Option<C> + Copy + Send + 'static,
) -> Result<()> {
    let (mut next, mut samples) = (Some(C::default()), Vec::with_capacity(SAMPLES_MAX));
    while let Some(from) = next {
        let visit = move |shard: &mut Shard| (step(shard, from, &mut samples), samples);
        (next, samples) = node.reactors.visit_mut(reactor, visit).await?;
        for sample in &mut samples {
            if let Sample::Queue { key, lag, .. } = sample {
                node.reactors.complete_lag(QueueAddress { key: *key, reactor }, lag).await?;
            }
        }
        // A sample may be of a queue that was declared a moment ago, and would be dropped if the catalog lacked it.
        node.catch_up();
        let catalog = node.catalog();
        for sample in samples.drain(..) {
            sums.history.record(reactor, &sample, &catalog);
            sums.rates.record(reactor, sample, &catalog);
        }
    }
    Ok(())
}
