//! The route that says what happened when, and from which the console draws its charts.

use std::collections::BTreeSet;

use super::listing::Listing;
use super::request::ApiRequest;
use crate::management::auth::role::Role;
use crate::management::http::error::{Error, Reply};
use crate::management::peer_history;
use crate::management::stats::history::sample::Sample;

/// A day, in seconds.
const STEP_MAX: u64 = 86_400;

pub async fn list(request: ApiRequest) -> Reply {
    let (node, is_monitoring) = (&request.node, request.is(Role::Monitoring));
    // A time in the future is from before the wall clock was set back, and would hide every sample.
    let since = request.query.integer::<u64>("since")?.filter(|since| *since <= node.timestamp(node.clock.now()));
    let (until, step) = (request.query.integer::<u64>("until")?, request.query.integer("step")?.unwrap_or(1));
    if !(1..=STEP_MAX).contains(&step) {
        return Err(Error::bad(format!("'step' must be from 1 to {STEP_MAX} seconds, got {step}")));
    }
    let complete_until = peer_history::fetch(node).await;
    let vhosts: Option<BTreeSet<_>> = (!is_monitoring || request.optional("vhost").is_some())
        .then(|| request.vhosts(&node.catalog()).into_iter().map(|(key, _)| key).collect());
    let mut samples = node.history().select(vhosts.as_ref(), |sample| {
        sample.end <= complete_until
            && since.is_none_or(|since| node.timestamp(sample.end) > since)
            && until.is_none_or(|until| node.timestamp(sample.start) < until)
    });
    if step > 1 {
        let (parts, step_of) = (Vec::from_iter(&samples), |it: &Sample| node.timestamp(it.end) / 1000 / step);
        samples = parts.chunk_by(|a, b| step_of(a) == step_of(b)).map(Sample::over_time).collect();
    }
    let vhost_name = |key| Some(node.catalog().vhost(key)?.definition.name.to_string());
    let listing = Listing::new(&request, samples, |sample| [sample.worst_queue_name()])?;
    listing
        .reply_in_slices(|sample, out| {
            sample.write_traffic(vhost_name, out.put("timestamp", node.timestamp(sample.end)));
            if is_monitoring {
                sample.write_reactors(out);
            }
        })
        .await
}
