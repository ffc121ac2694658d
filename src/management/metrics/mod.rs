//! Prometheus metrics: under RabbitMQ's names where it has them, and otherwise under `leveret_`.
//!
//! In a cluster each node has only its own figures, so that a sum over the nodes counts nothing twice.

mod cluster;
mod groups;
mod links;
mod process;
mod queues;
mod stalls;
mod streams;
mod text;

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};

use self::text::Page;
use super::auth::login;
use super::auth::role::Role;
use super::http::error::{Reply, finish};
use super::http::listener::Peer;
use super::node::Node;
use crate::shard::report::Totals;

async fn scrape(node: &Node, is_per_object: bool) -> Reply {
    node.catch_up();
    let (reports, mut totals) = (node.reactors.reports().await?, Totals::default());
    node.reactors.totals().await?.into_values().for_each(|vhost| totals += vhost);
    reports.iter().for_each(|report| totals.stats += report.deleted_vhosts);
    let memory = node.memory().await?;
    let members = if node.peers.is_some() { groups::rows(node).await? } else { Vec::new() };

    let mut page = Page::default();
    process::write_identity(node, if is_per_object { "per-object" } else { "aggregated" }, &mut page);
    process::write_resources(node, &mut page);
    process::write_memory(&memory.accounts, &mut page);
    process::write_objects(node, groups::led_queues(&members), &totals, &reports, &mut page);
    process::write_messages(&totals.stats, &reports, &mut page);
    process::write_reactors(&reports, &mut page);
    stalls::write(node, &mut page);
    if let Some(peers) = &node.peers {
        cluster::write(&peers.status, &mut page);
        groups::write_total(&members, &mut page);
        if is_per_object {
            groups::write_each(&members, &peers.status.view(), &mut page);
        }
    }
    let link_reports = node.links().reports();
    links::write_total(&link_reports, &mut page);
    if is_per_object {
        links::write_each(&link_reports, &mut page);
        queues::write_each(node, &mut page).await?;
    } else {
        queues::write_total(&totals.depth, &mut page);
    }
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.text).into_response())
}

async fn aggregated(State(node): State<Arc<Node>>) -> Reply {
    scrape(&node, false).await
}

async fn per_object(State(node): State<Arc<Node>>) -> Reply {
    scrape(&node, true).await
}

async fn guarded_per_object(
    State(node): State<Arc<Node>>,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
) -> Response {
    let reply = async {
        node.catch_up();
        Role::Monitoring.check(&*node.identify(&headers, peer).await?)?;
        scrape(&node, true).await
    };
    finish(reply.await, login::is_from_page(&headers))
}

/// Beside the API, the page that names queues needs a login. A listener of their own asks for none.
pub fn routes(is_own_listener: bool) -> Router<Arc<Node>> {
    let per_object = if is_own_listener { get(per_object) } else { get(guarded_per_object) };
    Router::new().route("/metrics", get(aggregated)).route("/metrics/per-object", per_object)
}
