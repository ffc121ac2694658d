//! The last messages that went nowhere.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::amqp::text;
use crate::broker::Broker;
use crate::management::call::Call;
use crate::management::error::Reply;
use crate::management::latency::timestamp;
use crate::management::listing::Listing;

pub async fn list(call: Call) -> Reply {
    let drops = call.node.reactors.visit_all(Broker::report_drops).await?;
    let catalog = call.node.catalog();
    let vhosts: BTreeMap<_, _> = call.vhosts(&catalog).into_iter().collect();
    let mut rows: Vec<_> = drops.iter().flatten().rev().filter_map(|it| Some((it, *vhosts.get(&it.vhost)?))).collect();
    rows.sort_by_key(|(dropped, _)| Reverse(dropped.time));
    let listing =
        Listing::new(&call, rows, |(it, _)| [&it.exchange, &it.routing_key, it.queue.as_deref().unwrap_or_default()])?;
    listing.reply(|(it, vhost), out| {
        out.put("timestamp", timestamp(it.time)).put("vhost", &vhost.definition.name).put("reason", it.reason);
        out.put("exchange", text(&it.exchange)).put("routing_key", text(&it.routing_key));
        out.put("queue", &it.queue).put("sender", text(&it.sender));
    })
}
