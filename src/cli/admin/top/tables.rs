//! Lays a view out as rows of text.

use serde_json::Value;

use super::ROWS_MAX;
use crate::cli::admin::output::{cell, duration, field, items};
use crate::time::WallTime;

/// On a screen, a longer name loses its middle.
const NAME_MAX: usize = 32;

/// Its heading, the field that it shows, and how.
type Column = (&'static str, &'static str, fn(&Value) -> String);

/// Only a cluster has it.
const NODE: Column = ("node", "node", cell);

/// Each table's title, its list in the view, and its columns. A narrow screen cuts off the last ones.
const TABLES: [(&str, &str, &[Column]); 4] = [
    (
        "Reactors, since the last view",
        "reactors",
        &[
            NODE,
            ("reactor", "reactor", cell),
            ("busy", "busy", percent),
            ("socket p99", "socket_to_socket.p99", duration),
            ("socket max", "socket_to_socket.max", duration),
            ("turn max", "turn.max", duration),
            ("sync max", "sync.max", duration),
            ("connections", "connections", cell),
            ("queues", "queues", cell),
        ],
    ),
    (
        "Slowest queues",
        "queues",
        &[
            ("vhost", "vhost", cell),
            ("queue", "name", cell),
            ("behind", "latency.behind", duration),
            ("ready", "messages_ready", cell),
            ("unacked", "messages_unacknowledged", cell),
            ("consumers", "consumers", cell),
            ("in/s", "message_stats.publish_details.rate", rate),
            ("out/s", "message_stats.deliver_get_details.rate", rate),
            ("wait p99", "latency.wait.p99", duration),
            ("ack p99", "latency.ack.p99", duration),
        ],
    ),
    (
        "Slowest consumers",
        "consumers",
        &[
            ("queue", "queue.name", cell),
            ("consumer", "consumer_tag", cell),
            ("oldest unacked", "latency.oldest_unacked_age", duration),
            ("ack time", "latency.ack_time", duration),
            ("unacked", "messages_unacknowledged", cell),
            ("acks/s", "message_stats.ack_details.rate", rate),
            ("channel", "channel_details.name", cell),
        ],
    ),
    (
        "Recent stalls, the longest of five minutes",
        "stalls",
        &[
            ("began", "time", cell),
            NODE,
            ("length", "length", duration),
            ("cause", "cause", cell),
            ("reactor", "reactor", cell),
            ("detail", "detail", cell),
        ],
    ),
];

fn percent(share: &Value) -> String {
    share.as_f64().map_or_else(|| cell(share), |share| format!("{:.0}%", share * 100.0))
}

fn rate(rate: &Value) -> String {
    rate.as_f64().map_or_else(|| cell(rate), |rate| format!("{rate:.0}"))
}

fn shorten(name: String) -> String {
    let characters: Vec<_> = name.chars().collect();
    if characters.len() <= NAME_MAX {
        return name;
    }
    characters[..NAME_MAX / 2 - 1].iter().chain(&['…']).chain(&characters[characters.len() - NAME_MAX / 2..]).collect()
}

/// How many rows each table may have, so that all together have no more than `room`. Each has at least one.
fn rows_each(lengths: [usize; 4], room: usize) -> usize {
    let fits = |each: &usize| lengths.iter().map(|length| (*length).clamp(1, *each)).sum::<usize>() <= room;
    (1..=room.max(ROWS_MAX)).rfind(fits).unwrap_or(1)
}

/// The first row is the view's title. It is made to fit a screen of that `height`, if there is one.
pub fn lay_out(view: &Value, height: Option<usize>) -> Vec<Vec<String>> {
    let taken = WallTime(view["timestamp"].as_u64().unwrap_or(0).saturating_mul(1_000_000));
    let lengths = TABLES.map(|(_, list, _)| items(&view[list]).len());
    // Each table has an empty row, a title and a heading.
    let rows_max = height.map_or(usize::MAX, |height| rows_each(lengths, height.saturating_sub(1 + 3 * TABLES.len())));
    let mut rows = vec![vec![format!("Leveret at {taken}")]];
    for (title, list, columns) in TABLES {
        rows.extend([vec![], vec![title.into()]]);
        let mut objects: Vec<_> = items(&view[list]).iter().collect();
        if objects.is_empty() {
            rows.push(vec!["none".into()]);
            continue;
        }
        if list == "reactors" && objects.len() > rows_max {
            let busy = |reactor: &Value| reactor["busy"].as_f64().unwrap_or(0.0);
            objects.sort_by(|a, b| busy(b).total_cmp(&busy(a)));
        }
        let is_in_cluster = !objects[0]["node"].is_null();
        let columns = columns.iter().filter(|(heading, ..)| *heading != NODE.0 || is_in_cluster);
        rows.push(columns.clone().map(|(heading, ..)| (*heading).into()).collect());
        for object in objects.into_iter().take(rows_max) {
            let cells = columns.clone().map(|(_, path, show)| show(field(object, path).unwrap_or(&Value::Null)));
            let mut cells: Vec<_> = cells.collect();
            // The last cell pushes no other out of sight.
            let last = cells.pop();
            let cells = cells.into_iter().map(|cell| if height.is_some() { shorten(cell) } else { cell });
            rows.push(cells.chain(last).collect());
        }
    }
    rows
}
