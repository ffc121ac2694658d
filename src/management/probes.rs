//! The routes for a supervisor or a load balancer. They need no login, so they say nothing but yes or no.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::response::IntoResponse;
use axum::routing::get;

use super::node::Node;

fn answer(is_well: bool) -> impl IntoResponse {
    let (status, text) = if is_well { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "failed\n") };
    (status, [(CACHE_CONTROL, "no-store")], text)
}

/// A restart helps a node whose reactor hangs. It does not help one that has an alarm or has lost its majority.
async fn live(State(node): State<Arc<Node>>) -> impl IntoResponse {
    answer(node.reactors.are_responsive().await)
}

/// A node with an alarm stays ready, since its consumers are what clears the alarm.
async fn ready(State(node): State<Arc<Node>>) -> impl IntoResponse {
    answer(node.peers.as_ref().is_none_or(|peers| peers.status.is_ready()) && node.reactors.are_responsive().await)
}

pub fn routes() -> Router<Arc<Node>> {
    Router::new().route("/health/live", get(live)).route("/health/ready", get(ready))
}
