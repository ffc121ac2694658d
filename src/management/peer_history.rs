//! Passes the latest samples of the history between the nodes of a cluster.
//!
//! Their clocks differ, so a sample goes with its age and not with its time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::node::Node;
use super::peers::question::{ExactName, Question};
use super::stats::history::sample::{Load, Sample, Traffic};
use crate::time::Time;

/// One node's own part of a sample.
#[derive(Serialize, Deserialize)]
pub struct SharedSample {
    /// How many microseconds ago it began, and ended.
    ages: [u64; 2],
    load: Load,
    vhosts: Vec<(ExactName, Traffic)>,
}

/// This node's part of the samples that ended in the last so many seconds.
pub fn own_part(node: &Node, seconds: u64) -> Vec<SharedSample> {
    let (now, catalog, history) = (node.clock.now(), node.catalog(), node.history());
    let named = |(key, traffic): &(_, Traffic)| {
        Some((ExactName(catalog.vhost(*key)?.definition.name.clone()), traffic.clone()))
    };
    let share = |sample: &Sample| SharedSample {
        ages: [sample.start, sample.end].map(|time| (now - time).as_micros() as u64),
        load: sample.load,
        vhosts: sample.vhosts.iter().filter_map(named).collect(),
    };
    history.own().filter(|sample| (now - sample.end).as_secs() < seconds).map(share).collect()
}

/// Adds the parts of the peers that answer to the history. Returns the time up to which that is then complete.
pub async fn fetch(node: &Node) -> Time {
    let Some(peers) = &node.peers else { return Time::NEVER };
    let asked = node.clock.now();
    let until = node.history().complete_until(asked);
    let others = peers.node_names().into_iter().filter(|name| *name != peers.status.name);
    let question = |peer: std::sync::Arc<str>| {
        let seconds = node.history().seconds_lacking(&peer, asked);
        (peer, Question::History { seconds })
    };
    let answers = peers.ask_each::<Vec<SharedSample>>(others.map(question).collect()).await;
    let (catalog, mut history) = (node.catalog(), node.history());
    let by_key = |(name, traffic): (ExactName, Traffic)| Some((*catalog.vhost_keys.get(&name.0)?, traffic));
    let restore = |SharedSample { ages, load, vhosts }| {
        let [start, end] = ages.map(|age| asked.earlier_by(Duration::from_micros(age)));
        Sample { start, end, load, vhosts: vhosts.into_iter().filter_map(by_key).collect(), ..Sample::default() }
    };
    for (peer, samples) in answers {
        if let Ok(samples) = samples {
            history.add_peer(peer, &Vec::from_iter(samples.into_iter().map(restore)), until);
        }
    }
    until
}
