//! The work that the control thread does between requests. A task that samples ends when the reactors stop.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::http::error::Result;
use super::node::Node;
use super::peers::question::{ExactName, Question};
use super::stats::history::{Reading, Source, VhostSample};
use super::stats::sampler::Sampler;
use crate::catalog::{Definition, DefinitionCommand};
use crate::ids::VhostKey;
use crate::shard::Shard;
use crate::shard::report::{self, SAMPLES_MAX, Sample};

const RATES_PERIOD: Duration = Duration::from_secs(2);
const HISTORY_PERIOD: Duration = Duration::from_secs(1);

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

/// Adds a sample to the history each second, while somebody is looking at it. It also keeps the catalog current.
pub async fn sample_history(node: Arc<Node>) -> Result<()> {
    let mut ticks = ticks(HISTORY_PERIOD);
    loop {
        ticks.tick().await;
        node.catch_up();
        let time = node.clock.now();
        if node.history().trim(time) {
            let (reactors, totals) = (node.reactors.reports().await?, node.reactors.totals().await?);
            let mut counters = read_peers(&node).await;
            counters.insert(Source::Own, totals.iter().map(|(key, it)| (*key, VhostSample::read(it))).collect());
            node.history().record(Reading { time, counters, reactors });
        }
    }
}

/// The counters of the peers that answer.
async fn read_peers(node: &Node) -> BTreeMap<Source, BTreeMap<VhostKey, VhostSample>> {
    let Some(peers) = &node.peers else { return BTreeMap::new() };
    let answers = peers.ask_all::<Vec<(ExactName, VhostSample)>>(&Question::Counters).await;
    let (view, catalog) = (peers.status.view(), node.catalog());
    let by_key = |(name, sample): (ExactName, VhostSample)| Some((*catalog.vhost_keys.get(&name.0)?, sample));
    let readings = answers.into_iter().filter_map(|(peer, counters)| {
        let source = Source::Peer(view.peer_named(&peer)?.process?);
        Some((source, counters.ok()?.into_iter().filter_map(by_key).collect()))
    });
    readings.collect()
}

/// Keeps the rates current whether or not anybody asks, so that the first request already finds them right.
pub async fn sample_rates(node: Arc<Node>) -> Result<()> {
    let (node, sampler, mut ticks) = (&*node, &mut Sampler::default(), ticks(RATES_PERIOD));
    loop {
        ticks.tick().await;
        let active_since = sampler.begin_round(node.clock.now());
        for reactor in node.reactors.each() {
            collect(node, sampler, reactor, |shard, from, out| report::sample_vhosts(shard, from, out)).await?;
            if sampler.take_has_traffic() {
                collect(node, sampler, reactor, |shard, from, out| report::sample_exchanges(shard, from, out)).await?;
            }
            collect(node, sampler, reactor, report::sample_queues).await?;
            collect(node, sampler, reactor, move |shard, from, out| {
                report::sample_connections(shard, active_since, from, out)
            })
            .await?;
        }
        if let Some(interval) = sampler.end_round(&node.catalog()) {
            node.rates().push(interval);
        }
    }
}

/// Records one kind of sample from one reactor. `step` takes one slice, and returns the cursor of the next.
async fn collect<C: Default + Send + 'static>(
    node: &Node,
    sampler: &mut Sampler,
    reactor: u16,
    step: impl Fn(&mut Shard, C, &mut Vec<Sample>) -> Option<C> + Copy + Send + 'static,
) -> Result<()> {
    let (mut next, mut samples) = (Some(C::default()), Vec::with_capacity(SAMPLES_MAX));
    while let Some(from) = next {
        let visit = move |shard: &mut Shard| (step(shard, from, &mut samples), samples);
        (next, samples) = node.reactors.visit_mut(reactor, visit).await?;
        // A sample may be of a queue that was declared a moment ago, and would be dropped if the catalog lacked it.
        node.catch_up();
        let catalog = node.catalog();
        samples.drain(..).for_each(|sample| sampler.record(reactor, sample, &catalog));
    }
    Ok(())
}
