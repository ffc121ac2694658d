//! Prometheus metrics: under RabbitMQ's names where it has them, and otherwise under `leveret_`.
//!
//! In a cluster each node has only its own figures, so that a sum over the nodes counts nothing twice.

mod cluster;
mod detailed;
mod groups;
mod links;
mod process;
mod queues;
mod stalls;
mod streams;
mod text;
mod times;

use std::sync::Arc;

use axum::extract::{Query, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Uri};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get};
use axum::{Extension, Router};

use self::detailed::Selection;
use self::text::Page;
use super::auth::login;
use super::auth::role::Role;
use super::http::error::{Error, Reply, finish};
use super::http::listener::Peer;
use super::node::Node;
use crate::shard::report::Totals;

fn reply(page: Page) -> Reply {
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.text).into_response())
}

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
    process::write_objects(node, groups::led_queues(&members), &totals, &mut page);
    process::write_churn(&reports, &mut page);
    process::write_logins(node, &reports, &mut page);
    process::write_messages(&totals.stats, &reports, &mut page);
    process::write_deaths(&reports, &mut page);
    times::write_totals(&node.reactors.message_times().await?, &mut page);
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
        queues::write_each(node, |_| true, &mut page).await?;
    } else {
        queues::write_total(node, &totals.depth, &mut page);
    }
    reply(page)
}

async fn scrape_detailed(node: &Node, uri: &Uri) -> Reply {
    node.catch_up();
    let Query(query) = Query::try_from_uri(uri).map_err(Error::bad)?;
    let mut page = Page::default();
    detailed::write(node, &Selection::parse(query)?, &mut page).await?;
    reply(page)
}

#[derive(Clone, Copy)]
enum Extent {
    Totals,
    PerObject,
    Detailed,
}

fn route(extent: Extent, needs_login: bool) -> MethodRouter<Arc<Node>> {
    get(
        move |State(node): State<Arc<Node>>, Extension(peer): Extension<Peer>, uri: Uri, headers: HeaderMap| async move {
            let reply = async {
                if needs_login {
                    node.catch_up();
                    Role::Monitoring.check(&*node.log_in(&headers, peer)?)?;
                }
                match extent {
                    Extent::Totals => scrape(&node, false).await,
                    Extent::PerObject => scrape(&node, true).await,
                    Extent::Detailed => scrape_detailed(&node, &uri).await,
                }
            };
            finish(node.reactors.priority.urgently(reply).await, login::is_from_page(&headers))
        },
    )
}

/// Beside the API, the pages that name queues need a login. A listener of their own asks for none.
pub fn routes(is_own_listener: bool) -> Router<Arc<Node>> {
    Router::new()
        .route("/metrics", route(Extent::Totals, false))
        .route("/metrics/per-object", route(Extent::PerObject, !is_own_listener))
        .route("/metrics/detailed", route(Extent::Detailed, !is_own_listener))
}
