//! Consumers. Whoever may see a vhost sees all of its consumers.
//!
//! In a cluster, the node of a consumer's channel lists it. Only its queue's home or leader knows whether it is the single
//! active consumer, so that is asked afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::connections;
use super::gather::{self, Extent, Gathered, PeerRow, Row as _, Servers};
use super::listing::{Listing, may_be_on_page};
use super::request::ApiRequest;
use crate::amqp::Value;
use crate::catalog::{Queue, Settings};
use crate::ids::{ChannelId, QueueAddress, QueueId};
use crate::management::http::error::{Error, Reply, Result};
use crate::management::http::fields::{CountAndRate, Fields};
use crate::management::node::Node;
use crate::management::peers::question::{ExactName, Topic};
use crate::management::stats::latency::micros;
use crate::management::stats::rates::Subject;
use crate::queue::Recipient;
use crate::shard::report::{self, ConsumerReport, Detail, Listed};

/// Names a consumer to its queue's home: by the number of the consumer's node, and its own number in the proxy there.
type RemoteId = (u16, u64);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Activity {
    Up,
    SingleActive,
    Waiting,
    /// It is one of the last two, and the queue's home has not said which.
    Unknown {
        queue: u64,
        id: RemoteId,
    },
}

/// What is needed of a consumer whichever columns were asked for.
#[derive(Serialize, Deserialize)]
pub struct Standing {
    tag: ExactName,
    is_exclusive: bool,
    activity: Activity,
}

struct Details {
    report: ConsumerReport,
    node: Arc<str>,
    /// In milliseconds.
    timeout: Option<i64>,
    /// Its deliveries, its acknowledgements, and the microseconds that those took.
    counts: [CountAndRate; 3],
}

impl Details {
    /// The mean over the last few seconds or, if it has acknowledged nothing in those, the time of its last.
    fn ack_time(&self) -> Option<f64> {
        match self.counts {
            [_, acks, held] if acks.rate > 0.0 => Some((held.rate / acks.rate).round()),
            [_, acks, _] => (acks.count > 0).then_some(self.report.counts.last_held_micros as f64),
        }
    }
}

impl gather::Row for Details {
    fn order(&self) -> ([&[u8]; 3], u64) {
        ([&self.report.connection.vhost, &self.report.queue_name, &self.report.tag], 0)
    }

    fn names(&self) -> [&[u8]; 3] {
        [&self.report.tag, &self.report.queue_name, &self.report.queue_name]
    }

    fn write(&self, out: &mut Fields<'_>) {
        let (it, connection) = (&self.report, &self.report.connection);
        out.put("consumer_tag", &it.tag);
        out.put("ack_required", !it.no_ack).put("exclusive", it.exclusive).put("prefetch_count", it.prefetch);
        // Typed clients need a number, so no timeout is shown as 0.
        out.put("arguments", &it.arguments).put("consumer_timeout", self.timeout.unwrap_or(0));
        out.put("messages_unacknowledged", it.unacked).nest("message_stats", |out| {
            out.put_with_rate("deliver_get", self.counts[0]).put_with_rate("ack", self.counts[1]);
        });
        out.nest("latency", |out| {
            out.put("ack_time", self.ack_time()).put("oldest_unacked_age", it.oldest_unacked_age.map(micros));
        });
        out.nest("queue", |out| _ = out.put("name", &it.queue_name).put("vhost", &connection.vhost));
        out.nest("channel_details", |out| {
            out.with("name", || connections::channel_name(connection, it.channel.number))
                .put("number", it.channel.number);
            connections::write_owner(connection, &self.node, out.put("connection_name", &connection.name));
            connections::write_peer(connection, out);
        });
    }
}

pub struct Row(Gathered<Details>, Standing);

impl Row {
    fn write(&self, out: &mut Fields<'_>) {
        let (is_active, status) = match self.1.activity {
            Activity::Up => (true, "up"),
            Activity::SingleActive => (true, "single_active"),
            Activity::Waiting | Activity::Unknown { .. } => (false, "waiting"),
        };
        self.0.write(out.put("active", is_active).put("activity_status", status));
    }
}

pub fn write_details(rows: &[Row], out: &mut Fields<'_>) {
    out.with("consumer_details", || rows.iter().map(|it| Fields::all(|out| it.write(out))).collect::<Vec<Json>>());
}

/// The tags of the consumers that have a queue to themselves, out of that queue's `rows`.
pub fn write_sole_tags(rows: &[Row], out: &mut Fields<'_>) {
    let tag = |is_wanted: fn(&&Standing) -> bool| rows.iter().map(|row| &row.1).find(is_wanted).map(|it| &it.tag.0);
    out.put("exclusive_consumer_tag", tag(|it| it.is_exclusive));
    out.put("single_active_consumer_tag", tag(|it| it.activity == Activity::SingleActive));
}

/// How the activity of one queue's consumers is found.
#[derive(Clone, Copy)]
enum Rule {
    AllUp,
    Only(Option<Recipient>),
    /// The queue with this id is reached through a proxy.
    AskHome(u64),
}

fn definition(request: &ApiRequest, queue: QueueAddress) -> Option<(Arc<Queue>, Settings)> {
    let catalog = request.node.catalog();
    let record = catalog.queues.get(queue.key)?;
    Some((record.definition.clone(), catalog.vhost(record.vhost)?.settings(&record.definition)))
}

fn activity(rule: Rule, it: &ConsumerReport) -> Activity {
    match rule {
        Rule::AllUp => Activity::Up,
        Rule::Only(active) if active == Some(Recipient { channel: it.channel, consumer: it.key }) => {
            Activity::SingleActive
        }
        Rule::Only(_) => Activity::Waiting,
        Rule::AskHome(queue) => it
            .remote_id
            .map_or(Activity::Waiting, |(node, number)| Activity::Unknown { queue, id: (node.0.get(), number) }),
    }
}

/// Finds the oldest deliveries that the reports lack. Each channel's deliveries are gone through at most once.
async fn find_oldest_unacked(node: &Node, reports: &mut [ConsumerReport]) -> Result<()> {
    for of_channel in reports.chunk_by_mut(|a, b| a.channel == b.channel) {
        let (channel, reactor) = (of_channel[0].channel, of_channel[0].connection.reactor);
        let lacking = of_channel.iter_mut().filter(|it| it.unacked > 0 && it.oldest_unacked_age.is_none());
        let (mut lacking, mut next) = (BTreeMap::from_iter(lacking.map(|it| (it.key, it))), Some(0));
        while let Some(from) = next.filter(|_| !lacking.is_empty()) {
            let slice = node.reactors.visit(reactor, move |shard| report::unacked_ages(shard, channel, from)).await?;
            for (key, age) in slice.items {
                lacking.remove(&key).into_iter().for_each(|report| report.oldest_unacked_age = Some(age));
            }
            next = slice.next;
        }
    }
    Ok(())
}

async fn own_rows(request: &ApiRequest, keep: impl Fn(&ConsumerReport) -> bool) -> Result<Vec<Row>> {
    let node = &request.node;
    let pick = |listed| match listed {
        Listed::Consumer(consumer) if keep(&consumer) => Some(consumer),
        _ => None,
    };
    let mut reports = node.reactors.list_clients(Detail::Consumers, pick).await?;
    find_oldest_unacked(node, &mut reports).await?;
    let mut queues = BTreeMap::new();
    for queue in reports.iter().map(|report| report.queue).collect::<BTreeSet<_>>() {
        let found = definition(request, queue);
        let rule = match found.as_ref().filter(|(_, settings)| settings.single_active) {
            None => Rule::AllUp,
            Some((definition, _)) if !definition.is_local() => Rule::AskHome(definition.id().0),
            Some(_) => Rule::Only(
                node.reactors.visit(queue.reactor, move |shard| report::active_consumer(shard, queue.key)).await?,
            ),
        };
        queues.insert(queue, (rule, found.and_then(|(_, settings)| settings.consumer_timeout)));
    }
    let mut rows = Vec::with_capacity(reports.len());
    for report in reports {
        let (rule, timeout) = queues[&report.queue];
        let activity = activity(rule, &report);
        let standing = Standing { tag: ExactName(report.tag.clone()), is_exclusive: report.exclusive, activity };
        let own_timeout = report.arguments.view().get("x-consumer-timeout").and_then(Value::as_int);
        let timeout = own_timeout.or(timeout.map(|timeout| timeout.as_millis() as i64));
        let (subject, it) =
            (Subject::Consumer(report.channel.connection(), report.channel.serial, report.key), report.counts);
        let counts = node.rates().with_rates(subject, [it.delivered, it.acknowledged, it.held_micros]);
        rows.push(Row(Gathered::Own(Details { report, node: node.name.clone(), timeout, counts }), standing));
    }
    Ok(rows)
}

/// For each of this node's queues, its single active consumer if that comes through a proxy.
pub async fn active_elsewhere(request: &ApiRequest, ids: &[u64]) -> Result<Vec<Option<RemoteId>>> {
    let mut active = Vec::new();
    for id in ids {
        let found = match request.node.own_queue(*id) {
            Some((queue, _)) => {
                request
                    .node
                    .reactors
                    .visit(queue.reactor, move |it| report::remote_active_consumer(it, queue.key))
                    .await?
            }
            None => None,
        };
        active.push(found.map(|(node, number)| (node.0.get(), number)));
    }
    Ok(active)
}

/// Puts the rows in their order, and asks the homes for each activity that is unknown.
async fn complete(request: &ApiRequest, mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by(|a, b| a.0.order().cmp(&b.0.order()));
    let unknown = rows.iter().filter_map(|row| match row.1.activity {
        Activity::Unknown { queue, .. } => Some(queue),
        _ => None,
    });
    let queues = unknown.collect::<BTreeSet<_>>().into_iter().filter_map(|id| request.node.queue(id));
    let queues: Vec<_> = queues.map(|(_, queue)| queue).collect();
    let servers = Servers::find(request, &queues).await.unwrap_or_default();
    let own: Vec<_> = queues.iter().filter(|queue| servers.is_here(queue)).map(|queue| queue.id().0).collect();
    let mut active = servers.ask::<Option<RemoteId>>(request, |ids| Topic::ActiveConsumers { ids }).await;
    let of_own = active_elsewhere(request, &own).await.unwrap_or_default();
    active.extend(own.into_iter().zip(of_own));
    for Row(_, Standing { activity, .. }) in &mut rows {
        if matches!(*activity, Activity::Unknown { queue, id } if active.get(&queue) == Some(&Some(id))) {
            *activity = Activity::SingleActive;
        }
    }
    rows
}

/// This node's consumers of one queue, or else of all the vhosts that the request is about.
async fn selected(request: &ApiRequest, queue: Option<QueueAddress>) -> Result<Vec<Row>> {
    if let Some(queue) = queue {
        return own_rows(request, |consumer| consumer.queue == queue).await;
    }
    let vhosts: BTreeSet<_> =
        request.vhosts(&request.node.catalog()).iter().map(|(_, it)| it.definition.name.clone()).collect();
    own_rows(request, |consumer| vhosts.contains(&consumer.connection.vhost)).await
}

pub async fn own_part(request: &ApiRequest, id: Option<u64>) -> Result<Vec<(PeerRow, Standing)>> {
    let queue = id.map(|id| request.node.queue(id).ok_or_else(Error::queue_gone)).transpose()?;
    let mut rows = selected(request, queue.map(|(address, _)| address)).await?;
    rows.sort_by(|a, b| a.0.order().cmp(&b.0.order()));
    let extents = if id.is_some() {
        // The request's columns are those of the queue.
        vec![Extent::Whole; rows.len()]
    } else if matches!(request.sort_field(), Some("active" | "activity_status")) {
        // The order is not known until the homes have been asked.
        vec![Extent::Columns; rows.len()]
    } else {
        may_be_on_page(request, &rows, |row| row.0.names(), Row::write)?.into_iter().map(Extent::in_list).collect()
    };
    let describe = |(Row(details, standing), extent)| Ok((PeerRow::new(request, &details, extent)?, standing));
    rows.into_iter().zip(extents).map(describe).collect()
}

/// The consumers on all nodes: of one queue, or else of all the vhosts that the request is about.
pub async fn rows(request: &ApiRequest, queue: Option<(QueueAddress, QueueId)>) -> Result<Vec<Row>> {
    let mut rows = selected(request, queue.map(|(address, _)| address)).await?;
    let topic = Topic::Consumers { queue: queue.map(|(_, id)| id.0) };
    let parts = gather::from_peers::<Vec<(Box<PeerRow>, Standing)>>(request, topic).await;
    rows.extend(parts.into_iter().flatten().map(|(details, standing)| Row(Gathered::Peer(details), standing)));
    Ok(complete(request, rows).await)
}

/// The consumers of one of this node's channels.
pub async fn of_channel(request: &ApiRequest, channel: ChannelId) -> Result<Vec<Row>> {
    let rows = own_rows(request, |consumer| consumer.channel == channel).await?;
    Ok(complete(request, rows).await)
}

pub async fn list(request: ApiRequest) -> Reply {
    Listing::new(&request, rows(&request, None).await?, |row| row.0.names())?.reply_in_slices(Row::write).await
}
