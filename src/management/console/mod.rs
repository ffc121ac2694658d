//! The web console's files, which are part of the binary.

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::{self, HeaderMap, HeaderName};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use xxhash_rust::xxh3::xxh3_64;

macro_rules! embed {
    ($($name:literal,)*) => { &[$(($name, include_str!($name)),)*] };
}

/// Each file's name under `console/`, and its text.
const FILES: &[(&str, &str)] = embed![
    "actions/bindings.js",
    "actions/declare.js",
    "actions/destroy.js",
    "actions/fallback.js",
    "actions/get.js",
    "actions/import.js",
    "actions/permissions.js",
    "actions/policies.js",
    "actions/publish.js",
    "actions/repair.js",
    "actions/users.js",
    "icon.svg",
    "index.html",
    "main.js",
    "map/graph.js",
    "map/layout.js",
    "map/names.js",
    "map/picture.js",
    "map/probe.js",
    "map/topology.js",
    "routes.js",
    "common/api.js",
    "common/chart.js",
    "common/columns.js",
    "common/dom.js",
    "common/edit.js",
    "common/fields.js",
    "common/form.js",
    "common/format.js",
    "common/json.js",
    "common/links.js",
    "common/list.js",
    "common/message.js",
    "common/page.js",
    "common/parts.js",
    "common/peek.js",
    "common/percentiles.js",
    "common/session.js",
    "common/table.js",
    "common/timeline.js",
    "common/types.js",
    "shell.js",
    "styles/base.css",
    "styles/chart.css",
    "styles/map.css",
    "styles/parts.css",
    "views/channels.js",
    "views/connections.js",
    "views/consumers.js",
    "views/definitions.js",
    "views/exchanges.js",
    "views/latency.js",
    "views/limits.js",
    "views/links.js",
    "views/map.js",
    "views/node-parts.js",
    "views/nodes.js",
    "views/overview.js",
    "views/policies.js",
    "views/queue-members.js",
    "views/queue.js",
    "views/queues.js",
    "views/stalls.js",
    "views/stream.js",
    "views/users.js",
    "views/vhosts.js",
    "views/waits.js",
];

/// Only these files run, they reach only this server, no script can write markup, and no other page can frame them.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 6] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::X_FRAME_OPTIONS, "DENY"),
    (header::REFERRER_POLICY, "same-origin"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    // Browsers ask each time, so that they never mix the files of two versions.
    (header::CACHE_CONTROL, "no-cache"),
];

/// The page at `/`, and what it loads under `/console/`. None of it needs a login.
pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(name, text)| {
        let path = if name == "index.html" { "/".into() } else { format!("/console/{name}") };
        router.route(&path, get(move |request: HeaderMap| async move { respond(name, text, &request) }))
    })
}

fn respond(name: &str, text: &'static str, request: &HeaderMap) -> Response {
    let etag = format!("\"{:016x}\"", xxh3_64(text.as_bytes()));
    let is_cached = request.get(header::IF_NONE_MATCH).is_some_and(|cached| *cached == *etag);
    let etag = [(header::ETAG, etag)];
    if is_cached {
        return (StatusCode::NOT_MODIFIED, HEADERS, etag).into_response();
    }
    (HEADERS, etag, [(header::CONTENT_TYPE, content_type(name))], text).into_response()
}

fn content_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use super::FILES;

    fn files_under(path: PathBuf) -> Vec<PathBuf> {
        match path.read_dir() {
            Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
            Err(_) => vec![path],
        }
    }

    #[test]
    fn every_file_of_the_console_is_embedded() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/management/console");
        let mut missing = files_under(root.clone());
        missing.retain(|path| !path.ends_with("mod.rs") && FILES.iter().all(|(name, _)| root.join(name) != *path));
        assert_eq!(missing, Vec::<PathBuf>::new());
    }
}
