//! One node's part of a trace.

use std::sync::Arc;

use axum::http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::context::tracer::{Step, TRACES_MAX, Trace};
use crate::management::http::error::{Error, Result};
use crate::management::node::Node;

/// What a node's reactors have noted since they were last asked.
#[derive(Default, Serialize, Deserialize)]
pub struct Part {
    pub steps: Vec<Step>,
    pub left_out: u64,
    /// The trace was not running here until now.
    pub is_new: bool,
    /// The node's own clock and its wall clock, in nanoseconds, as it answered.
    pub now: u64,
    pub wall: u64,
}

/// Begins the trace here if it is not running, and ends it if this `is_last`.
pub async fn collect(node: &Node, trace: Trace, is_last: bool) -> Result<Part> {
    let (id, trace, mut part) = (trace.id, Arc::new(trace), Part::default());
    for reactor in node.reactors.each() {
        let trace = trace.clone();
        let noted = node.reactors.visit_mut(reactor, move |shard| match is_last {
            true => Some(shard.end_trace(id)),
            false => shard.collect_trace(trace),
        });
        let Some(mut noted) = noted.await? else {
            end(node, id).await;
            let reason = format!("node '{}' runs {TRACES_MAX} traces already, which is the limit", node.name);
            return Err(Error::new(StatusCode::TOO_MANY_REQUESTS, reason));
        };
        part.steps.append(&mut noted.steps);
        part.left_out += noted.left_out;
        part.is_new |= noted.is_new;
    }
    let now = node.clock.now();
    Ok(Part { now: now.0, wall: node.wall_clock.at(now).0, ..part })
}

pub async fn end(node: &Node, id: u64) {
    for reactor in node.reactors.each() {
        // It fails only if the broker is stopping.
        let _ = node.reactors.visit_mut(reactor, move |shard| shard.end_trace(id)).await;
    }
}
