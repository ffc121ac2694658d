//! `/metrics/detailed`, which has the series of single objects, but only of the families and vhosts that are asked for.
//!
//! As on RabbitMQ its names have `detailed_` after their prefix, so that both pages can be scraped and nothing counts
//! twice.

use std::collections::BTreeSet;

use super::process;
use super::queues::{self, label};
use super::text::Page;
use crate::amqp::Name;
use crate::catalog::{Pattern, Queue};
use crate::context::meters::Stat;
use crate::management::http::error::{Error, Result};
use crate::management::node::Node;
use crate::shard::report::{ChannelReport, ConnectionReport, Detail, Listed};

/// Where a family's figures come from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Node,
    Queues,
    Exchanges,
    Connections,
    Channels,
    Definitions,
}

/// Each family, with the names of its metrics after `rabbitmq_`, or after `leveret_` in the one that starts so.
const FAMILIES: [(&str, Source, &str); 19] = [
    (
        "connection_churn_metrics",
        Source::Node,
        "connections_opened_total connections_closed_total channels_opened_total channels_closed_total \
         queues_declared_total queues_created_total queues_deleted_total",
    ),
    ("node_coarse_metrics", Source::Node, "process_open_fds process_resident_memory_bytes disk_space_available_bytes"),
    (
        "node_metrics",
        Source::Node,
        "process_max_fds resident_memory_limit_bytes disk_space_available_limit_bytes erlang_uptime_seconds",
    ),
    (
        "auth_attempt_metrics",
        Source::Node,
        "auth_attempts_total auth_attempts_succeeded_total auth_attempts_failed_total",
    ),
    ("queue_coarse_metrics", Source::Queues, "queue_info queue_messages_ready queue_messages_unacked queue_messages"),
    ("queue_consumer_count", Source::Queues, "queue_info queue_consumers"),
    (
        "queue_metrics",
        Source::Queues,
        "queue_info queue_consumers queue_consumer_capacity queue_consumer_utilisation queue_process_memory_bytes \
         queue_messages_bytes queue_messages_ready_bytes queue_messages_unacked_bytes queue_head_message_timestamp",
    ),
    (
        "queue_delivery_metrics",
        Source::Queues,
        "queue_get_ack_total queue_get_total queue_messages_delivered_ack_total queue_messages_delivered_total \
         queue_messages_redelivered_total queue_messages_acked_total queue_get_empty_total",
    ),
    ("channel_queue_exchange_metrics", Source::Queues, "queue_messages_published_total"),
    (
        "leveret_queue_metrics",
        Source::Queues,
        "queue_behind_seconds queue_oldest_message_age_seconds queue_oldest_unacked_age_seconds queue_wait_seconds \
         queue_ack_seconds queue_wait_time_seconds queue_ack_time_seconds queue_messages_delayed \
         queue_messages_dead_lettered_total queue_messages_discarded_total",
    ),
    ("exchange_metrics", Source::Exchanges, "exchange_messages_published_total"),
    (
        "connection_coarse_metrics",
        Source::Connections,
        "connection_incoming_bytes_total connection_outgoing_bytes_total",
    ),
    ("connection_metrics", Source::Connections, "connection_channels"),
    (
        "channel_metrics",
        Source::Channels,
        "channel_consumers channel_messages_unacked channel_messages_unconfirmed channel_messages_uncommitted \
         channel_acks_uncommitted consumer_prefetch channel_prefetch",
    ),
    (
        "channel_exchange_metrics",
        Source::Channels,
        "channel_messages_published_total channel_messages_confirmed_total channel_messages_unroutable_returned_total \
         channel_messages_unroutable_dropped_total",
    ),
    (
        "channel_queue_metrics",
        Source::Channels,
        "channel_get_ack_total channel_get_total channel_messages_delivered_ack_total channel_messages_delivered_total \
         channel_messages_redelivered_total channel_messages_acked_total channel_get_empty_total",
    ),
    ("vhost_status", Source::Definitions, "cluster_vhost_status"),
    ("exchange_names", Source::Definitions, "cluster_exchange_name"),
    ("exchange_bindings", Source::Definitions, "cluster_exchange_bindings"),
];

type Figure<T> = (&'static str, &'static str, fn(&T) -> u64);

const OF_A_CONNECTION: [Figure<ConnectionReport>; 3] = [
    ("incoming_bytes_total", "Bytes received", |it| it.bytes_in),
    ("outgoing_bytes_total", "Bytes sent", |it| it.bytes_out),
    ("channels", "Open channels", |it| it.channels as u64),
];

const OF_A_CHANNEL: [Figure<ChannelReport>; 18] = [
    ("channel_consumers", "Consumers", |it| it.consumers as u64),
    ("channel_messages_unacked", "Deliveries that wait for an acknowledgement", |it| it.unacked as u64),
    ("channel_messages_unconfirmed", "Publishes that wait for a confirm", |it| it.unconfirmed.unwrap_or(0) as u64),
    ("channel_messages_uncommitted", "Publishes that wait for a commit", |it| {
        it.uncommitted.map_or(0, |it| it.0 as u64)
    }),
    ("channel_acks_uncommitted", "Settlements that wait for a commit", |it| it.uncommitted.map_or(0, |it| it.1 as u64)),
    ("consumer_prefetch", "The prefetch of each new consumer", |it| it.prefetch.into()),
    ("channel_prefetch", "The prefetch of all consumers together", |it| it.global_prefetch.into()),
    ("channel_messages_published_total", "Messages published", |it| it.stats[Stat::Published]),
    ("channel_messages_confirmed_total", "Messages confirmed", |it| it.stats[Stat::Confirmed]),
    ("channel_messages_unroutable_returned_total", "Messages returned", |it| it.stats[Stat::ReturnedUnroutable]),
    ("channel_messages_unroutable_dropped_total", "Messages dropped", |it| it.stats[Stat::DroppedUnroutable]),
    ("channel_get_ack_total", "Messages got, to be acknowledged", |it| it.stats[Stat::Got]),
    ("channel_get_total", "Messages got without acknowledgement", |it| it.stats[Stat::GotNoAck]),
    ("channel_messages_delivered_ack_total", "Deliveries to be acknowledged", |it| it.stats[Stat::Delivered]),
    ("channel_messages_delivered_total", "Deliveries without acknowledgement", |it| it.stats[Stat::DeliveredNoAck]),
    ("channel_messages_redelivered_total", "Messages delivered again", |it| it.stats[Stat::Redelivered]),
    ("channel_messages_acked_total", "Messages acknowledged", |it| it.stats[Stat::Acknowledged]),
    ("channel_get_empty_total", "Gets that found nothing", |it| it.stats[Stat::GotNothing]),
];

/// What a request asks for.
#[derive(Default)]
pub struct Selection {
    sources: BTreeSet<Source>,
    names: BTreeSet<String>,
    /// Without any, all are wanted.
    vhosts: BTreeSet<Name>,
    queue: Option<Pattern>,
}

impl Selection {
    /// As on RabbitMQ, an unknown family or vhost adds nothing. A scrape that names one of Erlang's still works.
    pub fn parse(query: Vec<(String, String)>) -> Result<Self> {
        let mut selection = Self::default();
        for (key, value) in query {
            match &*key {
                "family" => {
                    let prefix = if value.starts_with("leveret_") { "leveret_" } else { "rabbitmq_" };
                    for (_, source, names) in FAMILIES.iter().filter(|(family, ..)| *family == value) {
                        selection.sources.insert(*source);
                        selection.names.extend(names.split(' ').map(|name| format!("{prefix}{name}")));
                    }
                }
                "vhost" => _ = selection.vhosts.insert(value.as_bytes().into()),
                "queue" if selection.queue.is_some() => return Err(Error::bad("'queue' may be given only once")),
                "queue" if !value.is_empty() => selection.queue = Some(Pattern::new(&value).map_err(Error::bad)?),
                _ => {}
            }
        }
        Ok(selection)
    }

    fn has_vhost(&self, vhost: &Name) -> bool {
        self.vhosts.is_empty() || self.vhosts.contains(vhost)
    }

    fn has_queue(&self, queue: &Queue) -> bool {
        self.has_vhost(&queue.vhost) && self.queue.as_ref().is_none_or(|pattern| pattern.matches(&queue.name))
    }
}

/// Each row comes with the name of its channel or connection, and that of its vhost. RabbitMQ calls the first `channel`
/// for both.
async fn write_clients<T>(
    node: &Node,
    prefix: &str,
    figures: &[Figure<T>],
    rows: &[(String, String, &T)],
    page: &mut Page,
) {
    let mut slices = node.reactors.priority.slices();
    for (name, help, value) in figures {
        page.family(&format!("{prefix}{name}"), if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        for (name, vhost, row) in rows {
            page.sample(&[("channel", name), ("vhost", vhost)], value(row));
            slices.step().await;
        }
    }
}

async fn write_connections(node: &Node, selection: &Selection, page: &mut Page) -> Result<()> {
    let pick = |listed| match listed {
        Listed::Connection(it) if selection.has_vhost(&it.vhost) => Some(it),
        _ => None,
    };
    let reports = node.reactors.list_clients(Detail::Connections, pick).await?;
    let rows: Vec<_> = reports.iter().map(|it| (it.name.clone(), label(&it.vhost), &**it)).collect();
    write_clients(node, "rabbitmq_connection_", &OF_A_CONNECTION, &rows, page).await;
    Ok(())
}

async fn write_channels(node: &Node, selection: &Selection, page: &mut Page) -> Result<()> {
    let pick = |listed| match listed {
        Listed::Channel(it) if selection.has_vhost(&it.connection.vhost) => Some(it),
        _ => None,
    };
    let reports = node.reactors.list_clients(Detail::Channels, pick).await?;
    let name = |it: &ChannelReport| format!("{} ({})", it.connection.name, it.id.number);
    let rows: Vec<_> = reports.iter().map(|it| (name(it), label(&it.connection.vhost), it)).collect();
    write_clients(node, "rabbitmq_", &OF_A_CHANNEL, &rows, page).await;
    Ok(())
}

async fn write_exchanges(node: &Node, selection: &Selection, page: &mut Page) -> Result<()> {
    let (keys, exchanges): (Vec<_>, Vec<_>) = {
        let catalog = node.catalog();
        let chosen = catalog.exchanges.iter().filter(|(_, it)| selection.has_vhost(&it.definition.vhost));
        chosen.map(|(key, it)| (key, it.definition.clone())).unzip()
    };
    let counts = node.reactors.exchanges(keys.into()).await?;
    page.family("rabbitmq_exchange_messages_published_total", "counter", "Messages published to the exchange");
    for (exchange, [count, _]) in exchanges.iter().zip(counts) {
        page.sample(&[("vhost", &label(&exchange.vhost)), ("exchange", &label(&exchange.name))], count);
    }
    Ok(())
}

/// These are the same on every node of a cluster. Like RabbitMQ, they leave out the default exchange.
fn write_definitions(node: &Node, selection: &Selection, page: &mut Page) {
    let catalog = node.catalog();
    page.family("rabbitmq_cluster_vhost_status", "gauge", "1 for each vhost");
    for vhost in catalog.vhost_keys.keys().filter(|vhost| selection.has_vhost(vhost)) {
        page.sample(&[("vhost", &label(vhost))], 1);
    }
    for (name, help, counts_bindings) in [
        ("rabbitmq_cluster_exchange_name", "1 for each exchange", false),
        ("rabbitmq_cluster_exchange_bindings", "The bindings whose source is the exchange", true),
    ] {
        if page.family(name, "gauge", help).is_muted() {
            continue;
        }
        for (_, record) in catalog.exchanges.iter() {
            let it = &record.definition;
            if selection.has_vhost(&it.vhost) && !it.name.is_empty() {
                let labels = [("vhost", &*label(&it.vhost)), ("exchange", &*label(&it.name)), ("type", it.kind.name())];
                page.sample(&labels, if counts_bindings { record.outgoing.iter().count() } else { 1 });
            }
        }
    }
}

pub async fn write(node: &Node, selection: &Selection, page: &mut Page) -> Result<()> {
    process::write_identity(node, "detailed", page);
    page.keep_only(selection.names.clone());
    for source in &selection.sources {
        match source {
            Source::Node => {
                let reports = node.reactors.reports().await?;
                process::write_resources(node, page);
                process::write_churn(&reports, page);
                process::write_logins(node, &reports, page);
            }
            Source::Queues => queues::write_each(node, |queue| selection.has_queue(queue), page).await?,
            Source::Exchanges => write_exchanges(node, selection, page).await?,
            Source::Connections => write_connections(node, selection, page).await?,
            Source::Channels => write_channels(node, selection, page).await?,
            Source::Definitions => write_definitions(node, selection, page),
        }
    }
    Ok(())
}
