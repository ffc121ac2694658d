//! The metrics of queues: added up, or for each.

use std::time::Duration;

use super::text::Page;
use super::{streams, times};
use crate::amqp::text;
use crate::catalog::{Queue, QueueType};
use crate::context::meters::{MessageStats, Stat};
use crate::context::times::Recorded;
use crate::management::http::error::Result;
use crate::management::node::Node;
use crate::management::priority::Slices;
use crate::management::stats::latency::sum_of_seconds;
use crate::queue::{Depth, StreamFigures};

type Gauge = (&'static str, &'static str, fn(&Depth) -> f64);

const GAUGES: [Gauge; 10] = [
    ("rabbitmq_queue_messages", "Ready, unacknowledged and delayed messages", |it| it.all().count as f64),
    ("rabbitmq_queue_messages_ready", "Messages that wait for a consumer", |it| it.ready.count as f64),
    ("rabbitmq_queue_messages_unacked", "Messages that wait for an acknowledgement", |it| it.unacked.count as f64),
    ("rabbitmq_queue_messages_bytes", "The bodies of all messages", |it| it.all().body_bytes as f64),
    ("rabbitmq_queue_messages_ready_bytes", "The bodies of ready messages", |it| it.ready.body_bytes as f64),
    ("rabbitmq_queue_messages_unacked_bytes", "The bodies of unacknowledged ones", |it| it.unacked.body_bytes as f64),
    ("rabbitmq_queue_process_memory_bytes", "The memory that messages take", |it| it.memory.total() as f64),
    ("rabbitmq_queue_consumers", "Consumers", |it| it.consumers as f64),
    ("leveret_queue_messages_delayed", "Messages that wait for a retry", |it| it.delayed.count as f64),
    ("leveret_queue_oldest_message_age_seconds", "How long the oldest ready message has waited", |it| {
        it.oldest_age.unwrap_or_default().as_secs_f64()
    }),
];

const COUNTERS: [(&str, &str, Stat); 12] = [
    ("rabbitmq_queue_messages_published_total", "Messages that reached the queue", Stat::Published),
    ("rabbitmq_queue_messages_delivered_ack_total", "Deliveries to be acknowledged", Stat::Delivered),
    ("rabbitmq_queue_messages_delivered_total", "Deliveries without acknowledgement", Stat::DeliveredNoAck),
    ("rabbitmq_queue_get_ack_total", "Messages got, to be acknowledged", Stat::Got),
    ("rabbitmq_queue_get_total", "Messages got without acknowledgement", Stat::GotNoAck),
    ("rabbitmq_queue_get_empty_total", "Gets that found nothing", Stat::GotNothing),
    ("rabbitmq_queue_messages_redelivered_total", "Messages delivered again", Stat::Redelivered),
    ("rabbitmq_queue_messages_acked_total", "Messages acknowledged", Stat::Acknowledged),
    ("leveret_queue_messages_dead_lettered_total", "Messages that died and went on", Stat::DeadLettered),
    ("leveret_queue_messages_discarded_total", "Messages that died and went nowhere", Stat::Discarded),
    ("leveret_queue_messages_deduplicated_total", "Duplicates that were dropped", Stat::Deduplicated),
    ("leveret_queue_deduplication_overflows_total", "Messages whose ids found no room", Stat::IdWithoutRoom),
];

/// RabbitMQ has two names for this value. The second is the older.
const CAPACITY: [&str; 2] = ["rabbitmq_queue_consumer_capacity", "rabbitmq_queue_consumer_utilisation"];

const BEHIND: (&str, &str) = (
    "leveret_queue_behind_seconds",
    "How long the oldest message has waited for a consumer or for its acknowledgement",
);

/// The start of the names of a summary and of a histogram.
const TIMES: [(&str, &str); 2] = [
    ("leveret_queue_wait", "How long messages waited for a consumer"),
    ("leveret_queue_ack", "How long messages were held before their acknowledgement"),
];
const QUANTILES: [(&str, f64); 4] = [("0.5", 0.5), ("0.9", 0.9), ("0.99", 0.99), ("0.999", 0.999)];

struct Row {
    vhost: String,
    name: String,
    kind: QueueType,
    depth: Depth,
    stats: MessageStats,
    ids: u64,
    capacity: f64,
    behind: Duration,
    oldest_unacked_age: Duration,
    head_timestamp: Option<u64>,
    /// In the order of [`TIMES`].
    times: [Recorded; 2],
    stream: Option<Box<StreamFigures>>,
}

impl Row {
    fn labels(&self) -> [(&str, &str); 2] {
        [("vhost", &self.vhost), ("queue", &self.name)]
    }
}

/// A name as a label. Bytes that are not UTF-8 are spelt out, since two equal labels would spoil the whole page.
/// For the same reason, so is a name that only looks spelt out.
pub fn label(name: &[u8]) -> String {
    if str::from_utf8(name).is_ok_and(|name| !name.contains("\\x")) {
        text(name).into()
    } else {
        name.escape_ascii().to_string()
    }
}

pub fn write_total(node: &Node, depth: &Depth, page: &mut Page) {
    GAUGES.iter().for_each(|(name, help, value)| page.gauge(name, help, value(depth)));
    // The history has this at hand, where finding it anew would mean looking at every consumer.
    page.gauge(BEHIND.0, BEHIND.1, node.history().own().next_back().map_or(0.0, |last| last.total().behind));
}

async fn measure(node: &Node, is_wanted: impl Fn(&Queue) -> bool) -> Result<Vec<Row>> {
    let mut places = node.own_queues();
    places.retain(|place| node.definition(*place).is_ok_and(|queue| is_wanted(&queue)));
    let mut rows = Vec::new();
    let measuring = node.reactors.queues(&places, |position, report| {
        rows.extend(node.catalog().queues.get(places[position].key).map(|record| Row {
            vhost: label(&record.definition.vhost),
            name: label(&record.definition.name),
            kind: record.definition.kind,
            depth: report.depth,
            stats: report.stats,
            ids: report.ids,
            capacity: node.rates().consumer_capacity(places[position].key, &report.depth),
            behind: report.lag.behind(report.time),
            oldest_unacked_age: report.lag.oldest_unacked_age(report.time).unwrap_or_default(),
            head_timestamp: report.head.and_then(|head| head.envelope().decode().timestamp),
            times: [report.waits, report.acks],
            stream: report.stream.map(Box::new),
        }));
    });
    measuring.await?;
    Ok(rows)
}

/// Writes one family after another for all queues, and lets other requests in meanwhile.
struct Writer<'a> {
    rows: &'a [Row],
    page: &'a mut Page,
    slices: Slices<'a>,
}

impl Writer<'_> {
    async fn family(&mut self, name: &str, kind: &str, help: &str, write: &(dyn Fn(&Row, &mut Page) + Sync)) {
        if !self.page.family(name, kind, help).is_muted() {
            for row in self.rows {
                write(row, self.page);
                self.slices.step().await;
            }
        }
    }

    async fn gauge(&mut self, name: &str, help: &str, value: &(dyn Fn(&Row) -> f64 + Sync)) {
        self.family(name, "gauge", help, &|row, page| page.sample(&row.labels(), value(row))).await;
    }
}

fn write_info(row: &Row, page: &mut Page) {
    let ([vhost, queue], kind) = (row.labels(), format!("rabbit_{}_queue", row.kind.name()));
    page.sample(&[vhost, queue, ("queue_type", &kind), ("membership", "leader")], 1);
}

/// The quantiles are recent, and the sum and the count are not, as is usual for a summary.
fn write_summary(row: &Row, Recorded { recent, total }: &Recorded, page: &mut Page) {
    if !total.is_empty() {
        let quantiles = QUANTILES.map(|(name, share)| (name, recent.at_quantile(share).highest() as f64 / 1e9));
        let quantiles: &[_] = if recent.is_empty() { &[] } else { &quantiles };
        page.summary(&row.labels(), quantiles, sum_of_seconds(total), total.count());
    }
}

pub async fn write_each(node: &Node, is_wanted: impl Fn(&Queue) -> bool, page: &mut Page) -> Result<()> {
    let rows = measure(node, is_wanted).await?;
    let mut out = Writer { rows: &rows, page, slices: node.reactors.priority.slices() };
    out.family("rabbitmq_queue_info", "gauge", "The type of the queue", &write_info).await;
    for (name, help, value) in GAUGES {
        out.gauge(name, help, &|row| value(&row.depth)).await;
    }
    out.gauge(BEHIND.0, BEHIND.1, &|row| row.behind.as_secs_f64()).await;
    let help = "How long the oldest unacknowledged message has been held";
    out.gauge("leveret_queue_oldest_unacked_age_seconds", help, &|row| row.oldest_unacked_age.as_secs_f64()).await;
    let help = "The message ids that are kept to find duplicates";
    out.gauge("leveret_queue_deduplication_ids", help, &|row| row.ids as f64).await;
    for name in CAPACITY {
        out.gauge(name, "The share of the last few seconds in which the consumers kept up", &|row| row.capacity).await;
    }
    let help = "The timestamp property of the next ready message";
    out.family("rabbitmq_queue_head_message_timestamp", "gauge", help, &|row, page| {
        row.head_timestamp.into_iter().for_each(|timestamp| page.sample(&row.labels(), timestamp));
    })
    .await;
    for (name, help, event) in COUNTERS {
        out.family(name, "counter", help, &|row, page| page.sample(&row.labels(), row.stats[event])).await;
    }
    for (index, (name, help)) in TIMES.into_iter().enumerate() {
        let summary = |row: &Row, page: &mut Page| write_summary(row, &row.times[index], page);
        out.family(&format!("{name}_seconds"), "summary", help, &summary).await;
        out.family(&format!("{name}_time_seconds"), "histogram", help, &|row, page| {
            if !row.times[index].total.is_empty() {
                times::write_histogram(&row.labels(), &row.times[index].total, page);
            }
        })
        .await;
    }
    let streams = rows.iter().filter_map(|row| Some((row.labels(), row.stream.as_deref()?)));
    streams::write_each(&streams.collect::<Vec<_>>(), label, page);
    Ok(())
}
