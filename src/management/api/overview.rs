//! What the broker says about itself to every user. The counts cover the vhosts that the user may see.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::gather;
use super::request::ApiRequest;
use super::vhosts::{self, Figures};
use crate::catalog::DELAYED_TYPE;
use crate::management::http::error::{Error, Reply, Result, done, ok};
use crate::management::http::fields::{CountAndRate, Fields};
use crate::management::node::{Member, Node};
use crate::management::peers::question::Topic;
use crate::management::product::{NO_ERLANG, PRODUCT, RABBITMQ_VERSION, VERSION};
use crate::management::stats::churn::{CHURN, churn};
use crate::management::stats::rates::Subject;
use crate::routing::ExchangeType;

type Churn = [CountAndRate; CHURN.len()];

pub async fn own_churn(node: &Node) -> Result<Churn> {
    let reports = node.reactors.reports().await?;
    Ok(node.rates().with_rates(Subject::Churn, churn(&reports)))
}

pub fn write_churn(churn: Churn, out: &mut Fields<'_>) {
    CHURN.iter().zip(churn).for_each(|((name, ..), it)| _ = out.put_with_rate(name, it));
}

pub fn exchange_types() -> Vec<Value> {
    let names = ExchangeType::ALL.map(ExchangeType::name).into_iter().chain([DELAYED_TYPE]);
    names.map(|name| json!({"name": name, "description": format!("The {name} exchange"), "enabled": true})).collect()
}

/// The HTTP listeners. RabbitMQ gives the port as a string here.
pub fn contexts(node: &Node) -> Vec<Value> {
    let http = node.listeners().into_iter().filter(|(protocol, _)| protocol.starts_with("http"));
    let contexts = http.map(|(protocol, address)| {
        let purpose = if protocol == "http/prometheus" { "Prometheus" } else { "Management" };
        json!({
            "node": *node.name,
            "description": format!("{PRODUCT} {purpose}"),
            "path": "/",
            "ip": address.ip(),
            "port": address.port().to_string(),
        })
    });
    contexts.collect()
}

/// What one node adds to the overview.
#[derive(Serialize, Deserialize)]
pub struct Part {
    figures: Figures,
    churn: Churn,
    listeners: Vec<Value>,
    contexts: Vec<Value>,
}

pub async fn own_part(request: &ApiRequest) -> Result<Part> {
    let (node, mut figures) = (&request.node, Figures::default());
    vhosts::own_rows(request).await?.iter().for_each(|row| figures += row.figures);
    let churn = own_churn(node).await?;
    let listeners = node.listeners().into_iter().map(|(protocol, address)| {
        let tls = ["amqp/ssl", "https"].contains(&protocol);
        json!({"node": *node.name, "protocol": protocol, "ip_address": address.ip(), "port": address.port(), "tls": tls})
    });
    Ok(Part { figures, churn, listeners: listeners.collect(), contexts: contexts(node) })
}

pub async fn show(request: ApiRequest) -> Reply {
    let node = &request.node;
    let Part { mut figures, mut churn, mut listeners, mut contexts } = own_part(&request).await?;
    for part in gather::from_peers::<Part>(&request, Topic::Overview).await {
        figures += part.figures;
        churn.iter_mut().zip(part.churn).for_each(|(sum, count)| *sum += count);
        listeners.extend(part.listeners);
        contexts.extend(part.contexts);
    }
    let (mut exchanges, mut queues) = (0, 0);
    for (_, vhost) in request.vhosts(&node.catalog()) {
        exchanges += vhost.exchanges.len();
        queues += vhost.queues.len();
    }
    request.show(|out| {
        out.put("product_name", PRODUCT).put("product_version", VERSION);
        out.put("rabbitmq_version", RABBITMQ_VERSION).put("management_version", RABBITMQ_VERSION);
        out.put("erlang_version", NO_ERLANG).put("erlang_full_version", NO_ERLANG);
        out.put("node", &*node.name).put("cluster_name", node.catalog().cluster_name()).put("alarms", node.alarms());
        out.put("rates_mode", "basic").put("disable_stats", false).put("statistics_db_event_queue", 0);
        out.put("exchange_types", exchange_types()).put("listeners", listeners);
        out.put("contexts", contexts).put("node_tags", json!({}));
        out.put("cluster_tags", node.catalog().global_parameter::<Map<_, _>>("cluster_tags").unwrap_or_default());
        out.put("default_queue_type", node.catalog().node_settings.default_queue_type.name());
        out.put("is_op_policy_updating_enabled", true);
        out.nest("object_totals", |out| {
            out.put("connections", figures.connections).put("channels", figures.channels);
            out.put("consumers", figures.consumers).put("queues", queues).put("exchanges", exchanges);
        });
        out.nest("churn_rates", |out| write_churn(churn, out));
        figures.counts.write_stats(out.nest("queue_totals", |out| figures.counts.write_total_depths(out)));
        if let Some(peers) = &node.peers {
            let describe = |it: Member| json!({"name": it.name, "running": it.is_running, "alarms": it.alarms});
            out.put("nodes", Vec::from_iter(node.members().into_iter().map(describe)));
            out.put("has_majority", peers.status.has_lease());
        }
    })
}

pub async fn version(_: ApiRequest) -> Reply {
    ok(RABBITMQ_VERSION)
}

pub async fn cluster_name(request: ApiRequest) -> Reply {
    ok(json!({"name": request.node.catalog().cluster_name()}))
}

/// Those of RabbitMQ's flags that name something that a client can use here.
const FEATURE_FLAGS: [(&str, &str); 9] = [
    ("quorum_queue", "Queues of type quorum"),
    ("stream_queue", "Queues of type stream"),
    ("stream_filtering", "Consumers of a stream can filter its messages"),
    ("implicit_default_bindings", "Every queue is bound to the default exchange by its name"),
    ("virtual_host_metadata", "Descriptions and tags for vhosts"),
    ("user_limits", "Limits on a user's connections and channels"),
    ("drop_unroutable_metric", "A count of unroutable messages that were dropped"),
    ("empty_basic_get_metric", "A count of gets that found nothing"),
    ("detailed_queues_endpoint", "The route /api/queues/detailed"),
];

pub async fn feature_flags(_: ApiRequest) -> Reply {
    ok(FEATURE_FLAGS.map(|(name, desc)| {
        json!({"name": name, "desc": desc, "doc_url": "", "state": "enabled", "stability": "required", "provided_by": "leveret"})
    }))
}

/// Every flag is always enabled, so this only checks the name.
pub async fn enable_feature_flag(request: ApiRequest) -> Reply {
    let wanted = request.part("name");
    if FEATURE_FLAGS.iter().any(|(name, _)| *name.as_bytes() == *wanted) {
        return done();
    }
    Err(Error::bad(format!("the feature flag '{wanted}' is not supported")))
}
