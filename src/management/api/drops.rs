//! The route that lists the last messages that were unroutable or were discarded. RabbitMQ has no such route.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::gather;
use super::request::ApiRequest;
use crate::amqp::{Name, text};
use crate::catalog::{Right, VhostRecord};
use crate::context::meters::Dropped;
use crate::management::auth::role::Role;
use crate::management::http::error::{Reply, Result};
use crate::management::http::fields::Fields;
use crate::management::peers::question::Topic;
use crate::shard::report;

pub struct Row {
    dropped: Dropped,
    vhost: Name,
    timestamp: u64,
    /// Only a cluster names it.
    node: Option<Arc<str>>,
}

impl gather::Row for Row {
    fn order(&self) -> ([&[u8]; 3], u64) {
        ([&[]; 3], u64::MAX - self.timestamp)
    }

    fn names(&self) -> [&[u8]; 3] {
        [&self.dropped.exchange, &self.dropped.routing_key, self.dropped.queue.as_deref().unwrap_or_default()]
    }

    fn write(&self, out: &mut Fields<'_>) {
        let it = &self.dropped;
        out.put("timestamp", self.timestamp).put("vhost", &self.vhost).put("reason", it.reason);
        out.put("exchange", text(&it.exchange)).put("routing_key", text(&it.routing_key));
        out.put("queue", &it.queue).put("sender", text(&it.sender));
        if let Some(node) = &self.node {
            out.put("node", &**node);
        }
    }
}

/// The latest first.
pub async fn own_rows(request: &ApiRequest) -> Result<Vec<Row>> {
    let node = &request.node;
    let drops = node.reactors.visit_all(report::drops).await?;
    let catalog = node.catalog();
    let vhosts: BTreeMap<_, _> = request.vhosts(&catalog).into_iter().collect();
    let may_read = |it: &Dropped, vhost: &VhostRecord| {
        let authorizer = request.authorizer(&catalog, vhost);
        let by_exchange = authorizer
            .exchange(Right::Read, &it.exchange)
            .and_then(|()| authorizer.topic(Right::Read, &it.exchange, &it.routing_key));
        by_exchange.is_ok() || it.queue.as_deref().is_some_and(|queue| authorizer.queue(Right::Read, queue).is_ok())
    };
    let row = |dropped: Dropped| {
        let vhost = vhosts.get(&dropped.vhost).filter(|it| request.is(Role::Monitoring) || may_read(&dropped, it))?;
        let (vhost, timestamp) = (vhost.definition.name.clone(), node.timestamp(dropped.time));
        Some(Row { dropped, vhost, timestamp, node: node.peers.is_some().then(|| node.name.clone()) })
    };
    let mut rows: Vec<_> = drops.into_iter().flatten().rev().filter_map(row).collect();
    rows.sort_by_key(|row| Reverse(row.dropped.time));
    Ok(rows)
}

pub async fn list(request: ApiRequest) -> Reply {
    gather::list(&request, own_rows(&request).await?, Topic::Drops).await
}
