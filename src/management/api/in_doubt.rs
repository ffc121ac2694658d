//! Logs a request that may have changed something, although it has got no answer that says so.
//!
//! That happens when a cluster loses its majority or a queue's node, and when the broker stops. The change then has no
//! audit line of its own, or has one that names no user.

use axum::http::StatusCode;

use super::request::ApiRequest;
use super::routes::Route;
use crate::logging::{Actor, audit};
use crate::management::http::error::Reply;

/// The ends of the routes that are no GET, and that leave no audit line when they succeed either.
const NOT_AUDITED: [&str; 3] = ["/publish", "/explain", "/find"];

struct Described {
    actor: Actor,
    request: String,
    vhost: Option<String>,
    queue: Option<String>,
}

/// It has nothing to watch if the request changes nothing, or has been answered.
pub struct PendingChange(Option<Described>);

impl PendingChange {
    pub fn new(route: &Route, request: &ApiRequest) -> Self {
        let is_change = route.method != "GET" && !NOT_AUDITED.iter().any(|end| route.path.ends_with(end));
        Self(is_change.then(|| {
            let fill = |segment: &str| segment.strip_prefix(':').and_then(|part| request.logged(part));
            let segments: Vec<_> = route.path.split('/').map(|it| fill(it).unwrap_or_else(|| it.into())).collect();
            let (vhost, queue) = (request.logged("vhost"), request.logged("queue"));
            Described {
                actor: request.actor(),
                request: format!("{} {}", route.method, segments.join(" ")),
                vhost,
                queue,
            }
        }))
    }

    pub async fn watch(mut self, handler: impl Future<Output = Reply>) -> Reply {
        let reply = handler.await;
        match &reply {
            Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => self.log(&error.reason),
            _ => self.0 = None,
        }
        reply
    }

    fn log(&mut self, error: &str) {
        if let Some(Described { actor, request, vhost, queue }) = self.0.take() {
            audit!(actor, "request.in_doubt", vhost = vhost, queue = queue, request = request, error = error);
        }
    }
}

impl Drop for PendingChange {
    fn drop(&mut self) {
        self.log("the broker is stopping");
    }
}
