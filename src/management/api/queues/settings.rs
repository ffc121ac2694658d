//! The policies that apply to a queue, and the settings that come of them and its arguments.

use std::cell::LazyCell;
use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::catalog::{Overflow, QueueType, Settings};
use crate::catalog::{Queue, VhostRecord};
use crate::management::http::fields::Fields;
use crate::management::http::json::from_table;

pub fn write_policies(vhost: &VhostRecord, queue: &Queue, out: &mut Fields<'_>) {
    let policies = LazyCell::new(|| vhost.queue_policies(queue));
    let settings = LazyCell::new(|| vhost.settings(queue));
    out.with("policy", || policies[0].map(|policy| &policy.name));
    out.with("operator_policy", || policies[1].map(|policy| &policy.name));
    out.with("effective_policy_definition", || {
        let mut merged = Map::new();
        for (key, value) in policies.iter().flatten().flat_map(|policy| from_table(policy.definition.view())) {
            let limit = merged.get(&key).filter(|_| key != "ha-params").and_then(Value::as_u64);
            let is_laxer = limit.is_some_and(|limit| value.as_u64().is_none_or(|imposed| imposed > limit));
            if !is_laxer {
                merged.insert(key, value);
            }
        }
        merged
    });
    out.with("dead_letter_exchange", || settings.dead_letter.as_ref().map(|it| it.exchange.clone()));
    out.with("dead_letter_exchange_missing", || {
        settings.dead_letter.as_ref().is_some_and(|it| !vhost.exchanges.contains_key(&it.exchange))
    });
    out.with("dead_letter_routing_key", || settings.dead_letter.as_ref().and_then(|it| it.routing_key.clone()));
    if queue.kind == QueueType::Quorum {
        out.with("delivery_limit", || settings.delivery_limit.map_or(json!("unlimited"), Value::from));
    }
}

/// Writes the settings that are set.
pub fn write_settings(settings: &Settings, out: &mut Fields<'_>) {
    let millis = |time: Duration| json!(time.as_millis() as u64);
    let (dead_letter, retry) = (settings.dead_letter.as_ref(), settings.retry);
    let overflow = match settings.overflow {
        Overflow::DropHead => "drop-head",
        Overflow::RejectPublish => "reject-publish",
        Overflow::RejectPublishDlx => "reject-publish-dlx",
    };
    let limit = settings.max_length.or(settings.max_bytes).filter(|_| settings.kind != QueueType::Stream);
    let retry_type = retry.map(|retry| match (retry.on_returned, retry.on_failed) {
        (true, true) => "all",
        (true, false) => "returned",
        (false, _) => "failed",
    });
    let all = [
        ("message-ttl", settings.message_ttl.map(millis)),
        ("expires", settings.expires.map(millis)),
        ("max-length", settings.max_length.map(Value::from)),
        ("max-length-bytes", settings.max_bytes.map(Value::from)),
        ("overflow", limit.map(|_| overflow.into())),
        ("max-age", settings.max_age.map(|age| format!("{}s", age.as_secs()).into())),
        ("dead-letter-exchange", dead_letter.map(|it| json!(it.exchange))),
        ("dead-letter-routing-key", dead_letter.and_then(|it| it.routing_key.as_ref()).map(|key| json!(key))),
        ("dead-letter-strategy", dead_letter.filter(|it| it.at_least_once).map(|_| "at-least-once".into())),
        ("max-priority", (settings.max_priority > 0).then(|| settings.max_priority.into())),
        ("single-active-consumer", settings.single_active.then_some(true.into())),
        ("consumer-timeout", settings.consumer_timeout.map(millis)),
        ("delivery-limit", settings.delivery_limit.map(Value::from)),
        ("delayed-retry-type", retry_type.map(Value::from)),
        ("delayed-retry-min", retry.map(|retry| millis(retry.min))),
        ("delayed-retry-max", retry.map(|retry| millis(retry.max))),
        ("delayed-retry-multiplier", retry.and_then(|retry| retry.multiplier).map(Value::from)),
        ("deduplication-window", settings.deduplication_window.map(millis)),
        ("queue-mode", settings.lazy.then(|| "lazy".into())),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, value?))).for_each(|(name, value)| _ = out.put(name, value));
}
