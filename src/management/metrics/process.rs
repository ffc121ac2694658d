//! The metrics of the process as a whole, and of its reactors.

use std::sync::atomic::Ordering::Relaxed;

use hdrhistogram::Histogram;

use super::text::Page;
use crate::catalog::QueueRecord;
use crate::context::meters::Stat;
use crate::context::meters::Stat::*;
use crate::context::meters::{Logins, MessageStats, SIZE_BOUNDS};
use crate::logging::{DROPPED_AUDIT_LINES, DROPPED_OTHER_LINES};
use crate::management::node::{Node, descriptors};
use crate::management::product::{NO_ERLANG, RABBITMQ_VERSION, VERSION};
use crate::management::stats::churn::{CHURN, churn};
use crate::management::stats::latency::total_seconds;
use crate::message::DeathReason;
use crate::shard::report::{Accounts, ReactorReport, Totals};
use crate::system::Descriptors;

const PROTOCOL: (&str, &str) = ("protocol", "amqp091");

/// In microseconds.
const TIME_BOUNDS: [u64; 14] = [5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 100_000, 1_000_000];

const MESSAGES: [(&str, &str, &[Stat]); 14] = [
    ("received", "Messages published", &[Published]),
    ("received_confirm", "Messages published in confirm mode", &[PublishedToConfirm]),
    ("confirmed", "Messages confirmed to publishers", &[Confirmed]),
    ("routed", "Messages routed, once for each queue reached", &[Routed]),
    ("unroutable_dropped", "Unroutable messages that were dropped", &[DroppedUnroutable]),
    ("unroutable_returned", "Unroutable messages that were returned", &[ReturnedUnroutable]),
    ("delivered", "Messages delivered or got", &[Delivered, DeliveredNoAck, Got, GotNoAck]),
    ("delivered_consume_manual_ack", "Messages delivered, to be acknowledged", &[Delivered]),
    ("delivered_consume_auto_ack", "Messages delivered without acknowledgement", &[DeliveredNoAck]),
    ("delivered_get_manual_ack", "Messages got, to be acknowledged", &[Got]),
    ("delivered_get_auto_ack", "Messages got without acknowledgement", &[GotNoAck]),
    ("get_empty", "Gets that found nothing", &[GotNothing]),
    ("redelivered", "Messages delivered again", &[Redelivered]),
    ("acknowledged", "Messages acknowledged", &[Acknowledged]),
];

/// RabbitMQ's dashboards join every series to these.
pub fn write_identity(node: &Node, endpoint: &str, page: &mut Page) {
    let cluster = node.catalog().cluster_name();
    page.family("rabbitmq_identity_info", "gauge", "The node and its cluster name")
        .sample(&[("rabbitmq_node", &node.name), ("rabbitmq_cluster", &cluster), ("rabbitmq_endpoint", endpoint)], 1);
    page.family("rabbitmq_build_info", "gauge", "The version of Leveret, and of the RabbitMQ that it matches").sample(
        &[("rabbitmq_version", RABBITMQ_VERSION), ("erlang_version", NO_ERLANG), ("leveret_version", VERSION)],
        1,
    );
}

pub fn write_resources(node: &Node, page: &mut Page) {
    let uptime = node.clock.now() - node.started;
    page.gauge("rabbitmq_erlang_uptime_seconds", "Time since the start", uptime.as_secs_f64());
    let (gauges, (open, allowed)) = (&node.gauges, descriptors());
    let is_crowded = open >= Descriptors { limit: allowed }.for_clients();
    let all = [
        ("process_resident_memory_bytes", "Memory in use", gauges.memory_used.load(Relaxed)),
        ("resident_memory_limit_bytes", "Publishers are blocked above this", gauges.memory_limit),
        ("disk_space_available_bytes", "Free space for the data directory", gauges.disk_free.load(Relaxed)),
        ("disk_space_available_limit_bytes", "Publishers are blocked below this", gauges.disk_free_limit),
        ("process_open_fds", "Open files and sockets", open),
        ("process_max_fds", "The limit on open files and sockets", allowed),
        ("alarms_memory_used_watermark", "1 while memory is low", gauges.memory_alarm.load(Relaxed).into()),
        ("alarms_free_disk_space_watermark", "1 while disk space is low", gauges.disk_alarm.load(Relaxed).into()),
        ("alarms_file_descriptor_limit", "1 while clients are refused for lack of descriptors", is_crowded.into()),
    ];
    all.into_iter().for_each(|(name, help, value)| page.gauge(&format!("rabbitmq_{name}"), help, value));
    page.family("leveret_log_lines_dropped_total", "counter", "Lines that were dropped, since the log was not read");
    page.sample(&[("kind", "audit")], DROPPED_AUDIT_LINES.load(Relaxed));
    page.sample(&[("kind", "other")], DROPPED_OTHER_LINES.load(Relaxed));
}

pub fn write_memory(accounts: &Accounts, page: &mut Page) {
    page.family("leveret_memory_bytes", "gauge", "Memory in use, by what holds it");
    accounts.iter().for_each(|(account, bytes)| page.sample(&[("account", account.name())], bytes));
}

pub fn write_objects(node: &Node, led_queues: usize, totals: &Totals, page: &mut Page) {
    page.gauge("rabbitmq_connections", "Open connections", totals.connections);
    page.gauge("rabbitmq_channels", "Open channels", totals.channels);
    page.gauge("rabbitmq_consumers", "Consumers", totals.depth.consumers);
    let is_local = |record: &QueueRecord| record.delayed_exchange.is_none() && record.definition.is_local();
    let local_queues = node.catalog().queues.iter().filter(|(_, record)| is_local(record)).count();
    page.gauge("rabbitmq_queues", "Queues", local_queues + led_queues);
    page.family("rabbitmq_global_publishers", "gauge", "Open channels that have published")
        .sample(&[PROTOCOL], totals.publishers);
    page.family("rabbitmq_global_consumers", "gauge", "Consumers").sample(&[PROTOCOL], totals.depth.consumers);
}

pub fn write_churn(reports: &[ReactorReport], page: &mut Page) {
    for ((_, name, _), count) in CHURN.iter().zip(churn(reports)) {
        page.counter(&format!("rabbitmq_{name}_total"), &format!("Total of {}", name.replace('_', " ")), count);
    }
}

pub fn write_logins(node: &Node, reports: &[ReactorReport], page: &mut Page) {
    let over_http = *node.logins();
    let mut counter = |name, help, count: fn(&Logins) -> u64| {
        page.family(name, "counter", help);
        page.sample(&[PROTOCOL], reports.iter().map(|report| count(&report.logins)).sum::<u64>());
        page.sample(&[("protocol", "http")], count(&over_http));
    };
    counter("rabbitmq_auth_attempts_total", "Logins that were tried", |it| it.succeeded + it.failed);
    counter("rabbitmq_auth_attempts_succeeded_total", "Logins that succeeded", |it| it.succeeded);
    counter("rabbitmq_auth_attempts_failed_total", "Logins that failed", |it| it.failed);
}

pub fn write_deaths(reports: &[ReactorReport], page: &mut Page) {
    let reasons = [DeathReason::Rejected, DeathReason::Expired, DeathReason::Overflowed, DeathReason::DeliveryLimit];
    let count = |reason: DeathReason, strategy: usize| -> u64 {
        reports.iter().map(|report| report.deaths[reason as usize][strategy]).sum()
    };
    for reason in reasons {
        let name = format!("rabbitmq_global_messages_dead_lettered_{}_total", reason.name());
        page.family(&name, "counter", "Messages that died for this reason");
        for (index, strategy) in ["disabled", "at_most_once", "at_least_once"].into_iter().enumerate() {
            page.sample(&[("dead_letter_strategy", strategy)], count(reason, index));
        }
    }
    page.family("leveret_messages_dead_lettered_total", "counter", "Messages that were sent to a dead-letter exchange");
    reasons.into_iter().for_each(|it| page.sample(&[("reason", it.name())], count(it, 1) + count(it, 2)));
}

pub fn write_messages(stats: &MessageStats, reports: &[ReactorReport], page: &mut Page) {
    for (name, help, events) in MESSAGES {
        let count: u64 = events.iter().map(|event| stats[*event]).sum();
        page.family(&format!("rabbitmq_global_messages_{name}_total"), "counter", help).sample(&[PROTOCOL], count);
        if name.starts_with("unroutable") {
            page.counter(&format!("rabbitmq_channel_messages_{name}_total"), help, count);
        }
    }
    page.counter("leveret_messages_discarded_total", "Messages that died, and that no queue took", stats[Discarded]);
    page.counter("leveret_messages_deduplicated_total", "Duplicates that were dropped", stats[Deduplicated]);
    page.counter("leveret_deduplication_overflows_total", "Messages whose ids found no room", stats[IdWithoutRoom]);
    // Every reactor reports the whole node's.
    let (used, limit) = reports.first().map_or((0, 0), |report| report.id_memory);
    page.gauge("leveret_deduplication_memory_bytes", "What message ids take, on followers too", used);
    page.gauge("leveret_deduplication_memory_limit_bytes", "No new message ids are recorded above this", limit);

    let up_to = |buckets| reports.iter().flat_map(|report| report.sizes.iter().take(buckets)).sum();
    let buckets = SIZE_BOUNDS.iter().zip(1..).map(|(bound, buckets)| (*bound as f64, up_to(buckets)));
    let sum = reports.iter().map(|report| report.size_sum as f64).sum();
    page.family("rabbitmq_message_size_bytes", "histogram", "The sizes of published bodies");
    page.histogram(&[PROTOCOL], buckets, sum, up_to(usize::MAX));
}

pub fn write_reactors(reports: &[ReactorReport], page: &mut Page) {
    let numbered: Vec<_> = reports.iter().enumerate().map(|(index, report)| (index.to_string(), report)).collect();
    let mut figure = |name, kind, help, value: fn(&ReactorReport) -> f64| {
        page.family(name, kind, help);
        numbered.iter().for_each(|(number, report)| page.sample(&[("reactor", number)], value(report)));
    };
    figure("leveret_reactor_busy_seconds_total", "counter", "Time not spent waiting", |it| it.busy.as_secs_f64());
    figure("leveret_reactor_connections", "gauge", "Connections on the reactor", |it| it.connections as f64);
    figure("leveret_reactor_queues", "gauge", "Queues on the reactor", |it| it.queues as f64);

    let mut times = |name, help, histogram: fn(&ReactorReport) -> &Histogram<u64>| {
        page.family(name, "histogram", help);
        for (number, report) in &numbered {
            let histogram = histogram(report);
            let buckets =
                TIME_BOUNDS.iter().map(|micros| (*micros as f64 / 1e6, histogram.count_between(0, micros * 1000)));
            page.histogram(&[("reactor", number)], buckets, total_seconds(histogram), histogram.len());
        }
    };
    times("leveret_reactor_turn_seconds", "One pass of the event loop", |it| &it.turns);
    times("leveret_reactor_socket_to_socket_seconds", "From the arrival of input to having written", |it| {
        &it.socket_to_socket
    });
    times("leveret_reactor_sync_seconds", "One write to disk", |it| &it.syncs);
}
