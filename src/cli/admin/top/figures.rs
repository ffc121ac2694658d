//! Asks the API for what one view shows. A view is the JSON object that `--json` prints.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

use super::ROWS_MAX;
use crate::cli::admin::api::{Api, path};
use crate::cli::admin::output::items;
use crate::server::Error;

/// The reactors' times are the difference between two readings. The first view does not wait long for its second.
const FIRST_INTERVAL: Duration = Duration::from_millis(500);
/// A view has the longest stalls of this span. If it had the latest, a few short ones would soon hide the one that matters.
const STALLS_SPAN: Duration = Duration::from_mins(5);
const MEASURES: [&str; 3] = ["turn", "socket_to_socket", "sync"];
const REACTORS: &str = "reactors?columns=node,reactor,core,busy,connections,queues,turn,socket_to_socket,sync";
const QUEUES: &str = "sort=latency.behind&columns=vhost,name,node,messages_ready,messages_unacknowledged,consumers,message_stats,latency";
const CONSUMERS: &str = "sort=latency.oldest_unacked_age\
    &columns=consumer_tag,queue,channel_details,prefetch_count,messages_unacknowledged,message_stats,latency";

pub struct Figures {
    api: Api,
    vhost: Option<String>,
    interval: Duration,
    /// The last reading of the reactors, and when the next is due.
    reactors: Value,
    due: Instant,
}

impl Figures {
    pub fn start(api: Api, vhost: Option<String>, interval: Duration) -> Result<Self, Error> {
        let reactors = api.get(REACTORS)?;
        Ok(Self { api, vhost, interval, reactors, due: Instant::now() + interval.min(FIRST_INTERVAL) })
    }

    /// Waits until it is due.
    pub fn next_view(&mut self) -> Result<Value, Error> {
        thread::sleep(self.due.saturating_duration_since(Instant::now()));
        self.due = Instant::now() + self.interval;
        let reading = self.api.get(REACTORS)?;
        let before = std::mem::replace(&mut self.reactors, reading);
        let reactors: Vec<_> = items(&self.reactors).iter().map(|it| since(it, items(&before))).collect();
        let slowest = |kind, query| {
            let route = path(kind, self.vhost.as_deref().as_slice());
            self.first_page(&format!("{route}?{query}"))
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let since = now.saturating_sub(STALLS_SPAN).as_millis();
        Ok(json!({
            "timestamp": now.as_millis() as u64,
            "reactors": reactors,
            "queues": slowest("queues", QUEUES)?,
            "consumers": slowest("consumers", CONSUMERS)?,
            "stalls": self.first_page(&format!("stalls?since={since}&sort=length"))?,
        }))
    }

    /// The rows with the highest values of the field that `route` sorts by.
    fn first_page(&self, route: &str) -> Result<Value, Error> {
        let page = self.api.get(&format!("{route}&sort_reverse=true&page=1&page_size={ROWS_MAX}"))?;
        Ok(page["items"].clone())
    }
}

/// The reactor, with times that cover only what it has done since an earlier reading of all.
fn since(reactor: &Value, earlier: &[Value]) -> Value {
    let is_same = |other: &&Value| ["node", "reactor"].iter().all(|field| other[field] == reactor[field]);
    let (before, mut recent) = (earlier.iter().find(is_same).unwrap_or(&Value::Null), reactor.clone());
    if let Some(fields) = recent.as_object_mut() {
        fields.extend(MEASURES.map(|name| (name.to_string(), summary_between(&before[name], &reactor[name]))));
    }
    recent
}

/// A distribution's counts, by their upper bounds in nanoseconds.
fn buckets(distribution: &Value) -> BTreeMap<u64, u64> {
    let bucket = |it: &Value| Some(((it[0].as_f64()? * 1e3).round() as u64, it[1].as_u64()?));
    items(&distribution["buckets"]).iter().filter_map(bucket).collect()
}

fn summary_between(before: &Value, after: &Value) -> Value {
    // Fewer than before means that the node has restarted.
    let before = if before["count"].as_u64() <= after["count"].as_u64() { buckets(before) } else { BTreeMap::new() };
    let mut counts = buckets(after);
    counts.iter_mut().for_each(|(bound, count)| *count = count.saturating_sub(*before.get(bound).unwrap_or(&0)));
    let total: u64 = counts.values().sum();
    let percentile = |percent: u64| {
        let (wanted, mut seen) = ((total * percent).div_ceil(100), 0);
        let found = counts.iter().find(|(_, count)| {
            seen += **count;
            seen >= wanted
        });
        found.map(|(bound, _)| *bound as f64 / 1e3)
    };
    if total == 0 {
        return Value::Null;
    }
    json!({"count": total, "p50": percentile(50), "p99": percentile(99), "max": percentile(100)})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_has_only_what_came_between_two_readings() {
        let before = json!({"count": 11, "buckets": [[2.047, 10], [300_000.0, 1]]});
        let after = json!({"count": 211, "buckets": [[2.047, 160], [8.191, 49], [40.0, 1], [300_000.0, 1]]});
        assert_eq!(summary_between(&before, &after), json!({"count": 200, "p50": 2.047, "p99": 8.191, "max": 40.0}));
        assert_eq!(summary_between(&after, &after), Value::Null);
        assert_eq!(summary_between(&after, &before)["count"], 11);
    }
}
