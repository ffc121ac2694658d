//! The route that lists the messages that lately were unroutable or were discarded. RabbitMQ has no such route.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::gather;
use super::request::ApiRequest;
use crate::amqp::{Name, Table, text};
use crate::catalog::{Right, VhostRecord};
use crate::context::drops::{DropGroup, IDS_KEPT};
use crate::ids::VhostKey;
use crate::management::auth::role::Role;
use crate::management::http::error::{Reply, Result};
use crate::management::http::fields::Fields;
use crate::management::http::json::from_table;
use crate::management::peers::question::Topic;

pub struct Row {
    group: DropGroup,
    vhost: Name,
    /// Of the first drop and of the latest.
    timestamps: [u64; 2],
    /// Only a cluster names it.
    node: Option<Arc<str>>,
}

impl gather::Row for Row {
    fn order(&self) -> ([&[u8]; 3], u64) {
        ([&[]; 3], u64::MAX - self.timestamps[1])
    }

    fn names(&self) -> [&[u8]; 3] {
        [&self.group.exchange, &self.group.routing_key, self.group.cause.queue.as_deref().unwrap_or_default()]
    }

    fn write(&self, out: &mut Fields<'_>) {
        let (it, [first, latest]) = (&self.group, self.timestamps);
        out.put("timestamp", latest).put("first_timestamp", first).put("count", it.count).put("vhost", &self.vhost);
        out.put("reason", it.cause.reason).put("returned", it.cause.is_returned).put("queue", &it.cause.queue);
        out.put("exchange", text(&it.exchange)).put("routing_key", text(&it.routing_key));
        let ids: Vec<_> = it.message_ids.iter().filter(|id| !id.is_empty()).map(|id| text(id)).collect();
        out.put("message_id", ids.first()).put("message_ids", &ids).put("sender", text(&it.sender));
        out.with("headers", || Table::parse(&it.headers).ok().filter(|_| it.has_headers).map(from_table));
        if let Some(node) = &self.node {
            out.put("node", &**node);
        }
    }
}

/// Joins what two reactors have of one group.
fn merge(group: &mut DropGroup, mut other: DropGroup) {
    if other.last > group.last {
        std::mem::swap(group, &mut other);
    }
    (group.count, group.first) = (group.count + other.count, group.first.min(other.first));
    let known = group.message_ids.iter().position(Vec::is_empty).unwrap_or(IDS_KEPT);
    group.message_ids[known..].swap_with_slice(&mut other.message_ids[..IDS_KEPT - known]);
}

async fn own_groups(request: &ApiRequest) -> Result<Vec<(VhostKey, DropGroup)>> {
    let only = request.optional("vhost").map(|_| request.vhost(&request.node.catalog()).map(|it| it.0)).transpose()?;
    let mut groups = BTreeMap::new();
    let add = |(vhost, group): (VhostKey, DropGroup)| {
        let key = (vhost, group.cause.clone(), group.exchange.clone(), group.routing_key.clone());
        match groups.entry(key) {
            Entry::Vacant(entry) => _ = entry.insert(group),
            Entry::Occupied(entry) => merge(entry.into_mut(), group),
        }
    };
    request.node.reactors.drops(only, add).await?;
    Ok(groups.into_iter().map(|((vhost, ..), group)| (vhost, group)).collect())
}

/// The latest first.
pub async fn own_rows(request: &ApiRequest) -> Result<Vec<Row>> {
    let (node, groups) = (&request.node, own_groups(request).await?);
    let catalog = node.catalog();
    let vhosts: BTreeMap<_, _> = request.vhosts(&catalog).into_iter().collect();
    let may_read = |it: &DropGroup, vhost: &VhostRecord| {
        let authorizer = request.authorizer(&catalog, vhost);
        let by_exchange = authorizer
            .exchange(Right::Read, &it.exchange)
            .and_then(|()| authorizer.topic(Right::Read, &it.exchange, &it.routing_key));
        let by_queue = |queue| authorizer.queue(Right::Read, queue).is_ok();
        by_exchange.is_ok() || it.cause.queue.as_deref().is_some_and(by_queue)
    };
    let row = |(vhost, mut group): (VhostKey, DropGroup)| {
        let vhost = vhosts.get(&vhost)?;
        let may_read = may_read(&group, vhost);
        // They are a part of the message, which no tag lets a user read.
        group.has_headers &= may_read;
        let (vhost, timestamps) =
            (vhost.definition.name.clone(), [group.first, group.last].map(|it| node.timestamp(it)));
        let row = Row { group, vhost, timestamps, node: node.peers.is_some().then(|| node.name.clone()) };
        (may_read || request.is(Role::Monitoring)).then_some(row)
    };
    let mut rows: Vec<_> = groups.into_iter().filter_map(row).collect();
    rows.sort_by_key(|row| Reverse(row.group.last));
    Ok(rows)
}

pub async fn list(request: ApiRequest) -> Reply {
    gather::list(&request, own_rows(&request).await?, Topic::Drops).await
}
