//! From a request to its handler: the route, the login, the role and the vhost are checked here, before the body is read
//! and again after it.
//!
//! Paths are matched here and not by axum, since a name may be empty or not be UTF-8.

use std::borrow::Cow;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{Query, Request, State};
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Method, StatusCode, request};
use axum::response::Response;
use bytes::Bytes;
use percent_encoding::percent_decode_str;

use super::in_doubt::PendingChange;
use super::request::ApiRequest;
use super::routes::{ROUTES, Route};
use crate::amqp::Name;
use crate::management::auth::login;
use crate::management::auth::role::Role;
use crate::management::http::connections::ConnectionActivity;
use crate::management::http::error::{Error, Reply, Result, finish};
use crate::management::http::input::Input;
use crate::management::http::json::short;
use crate::management::http::listener::Peer;
use crate::management::node::Node;

const LOGIN_MAX: usize = 16 << 10;
const BODY_MAX: usize = 16 << 20;
const DEFINITIONS_MAX: usize = 128 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const REFUSED_BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a change is tried while others keep changing what it has read.
const TRIES_MAX: u64 = 20;

type Parts = Vec<(Cow<'static, str>, Name)>;

fn match_path(route: &Route, path: &str) -> Option<Parts> {
    let (mut segments, mut parts) = (path.split('/'), Vec::new());
    for expected in route.path.split('/') {
        let segment = segments.next()?;
        match expected.strip_prefix(':') {
            Some(name) => parts.push((name.into(), Name::from(&*percent_decode_str(segment).collect::<Vec<_>>()))),
            None if expected == segment => {}
            None => return None,
        }
    }
    segments.next().is_none().then_some(parts)
}

fn find_route(node: &Node, method: &Method, path: &str) -> Result<(&'static Route, Parts)> {
    let method = if method == Method::HEAD { "GET" } else { method.as_str() };
    let is_hidden =
        |route: &Route| route.path == "queues/detailed" && node.catalog().vhost_named(b"detailed").is_some();
    let mut matching = ROUTES
        .iter()
        .filter(|route| !is_hidden(route))
        .filter_map(|route| Some((route, match_path(route, path)?)))
        .peekable();
    matching.peek().ok_or_else(|| Error::missing("such route"))?;
    let not_allowed = || Error::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"));
    matching.find(|(route, _)| route.method == method).ok_or_else(not_allowed)
}

/// Monitoring users get into every vhost, but the handlers that change or read messages also ask for a permission.
fn check_vhost(request: &ApiRequest, route: &Route) -> Result<()> {
    let Some(name) = request.optional("vhost") else { return Ok(()) };
    let catalog = request.node.catalog();
    let is_member = catalog.vhost_named(name).is_some_and(|vhost| vhost.permissions.contains_key(&request.user.name));
    let outsider = if route.role == Role::Policymaker { Role::Administrator } else { Role::Monitoring };
    if !is_member && !request.is(outsider) {
        return Err(Error::refused(format!("access to vhost '{name}' refused for user '{}'", request.user.name)));
    }
    request.vhost(&catalog).map(drop)
}

/// Passes the body to `take` piece by piece, to its end.
async fn receive(body: &mut Body, limit: usize, timeout: Duration, mut take: impl FnMut(&[u8])) -> Result<()> {
    let receiving = async {
        let mut len = 0;
        while let Some(frame) = poll_fn(|context| Pin::new(&mut *body).poll_frame(context)).await {
            let piece = frame.map_err(Error::bad)?.into_data().unwrap_or_default();
            len += piece.len();
            if len > limit {
                return Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body has over {limit} bytes")));
            }
            take(&piece);
        }
        Ok(())
    };
    let too_slow = |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive");
    tokio::time::timeout(timeout, receiving).await.map_err(too_slow)?
}

async fn read(body: &mut Body, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    receive(body, limit, BODY_TIMEOUT, |piece| bytes.extend_from_slice(piece)).await.map(|()| bytes)
}

async fn answer(
    node: Arc<Node>,
    peer: Peer,
    activity: &ConnectionActivity,
    head: request::Parts,
    body: &mut Body,
) -> Reply {
    let path = head.uri.path().strip_prefix("/api/").unwrap_or_default();
    let path = path.strip_suffix('/').unwrap_or(path);
    if !head.method.is_safe() {
        login::check_same_site(&head.headers)?;
    }
    node.catch_up();
    match (&head.method, path) {
        (&Method::POST, "login") => {
            let input = Input::parse(&read(body, LOGIN_MAX).await?)?;
            let reply =
                login::log_in(&node.catalog(), &mut node.sessions(), node.clock.now(), &input, &head.headers, peer);
            node.logins().count(reply.is_ok());
            return reply;
        }
        (&Method::POST, "logout") => return login::log_out(&mut node.sessions(), &head.headers, peer),
        _ => {}
    }
    let user = node.log_in(&head.headers, peer)?;
    let _busy = activity.mark_busy();
    let (route, parts) = find_route(&node, &head.method, path)?;
    route.role.check(&user)?;
    // A binding's properties key is longer than its routing key.
    parts.iter().filter(|(name, _)| *name != "key").try_for_each(|(_, part)| short("a name", part).map(drop))?;
    let Query(query) = Query::try_from_uri(&head.uri).map_err(Error::bad)?;
    let mut request = ApiRequest {
        node: node.clone(),
        user,
        parts,
        query: Input(query),
        headers: head.headers,
        body: Bytes::new(),
        from: Some(peer.remote.ip()),
    };
    check_vhost(&request, route)?;
    // Definitions take several times the memory of their text, so a file that is larger than their limit cannot fit.
    let definitions_max = DEFINITIONS_MAX.min(node.definitions_limit.bytes);
    let body_max = if route.path.starts_with("definitions") { definitions_max } else { BODY_MAX };
    request.body = read(body, body_max).await?.into();

    if route.path.starts_with("health") || route.path.starts_with("aliveness") {
        return node.reactors.priority.urgently(handle(route, request, peer)).await;
    }
    // A task of its own runs to the end even if the client goes, so nothing is left half done.
    let pending = PendingChange::new(route, &request);
    tokio::spawn(pending.watch(handle(route, request, peer))).await.map_err(Error::internal)?
}

async fn handle(route: &Route, mut request: ApiRequest, peer: Peer) -> Reply {
    let node = request.node.clone();
    let is_edit = route.role == Role::Administrator && route.method != "GET";
    let _edit_lock = if is_edit { node.lock_for_editing().await } else { None };
    let mut tries = 1;
    loop {
        // The user may have lost their rights while the body came, or by the edit before this one.
        node.catch_up();
        request.user = node.identify(&request.headers, peer)?;
        route.role.check(&request.user)?;
        check_vhost(&request, route)?;
        if !is_edit || node.peers.is_none() || tries == TRIES_MAX {
            return (route.handler)(request).await;
        }
        match (route.handler)(request.clone()).await {
            Err(error) if error.is_stale_read => tries += 1,
            reply => return reply,
        }
        // Without a random pause, the node that is nearest to the leader would win every time.
        tokio::time::sleep(Duration::from_millis(getrandom::u64().unwrap_or_default() % (5 * tries))).await;
    }
}

pub async fn dispatch(
    State(node): State<Arc<Node>>,
    Extension(peer): Extension<Peer>,
    Extension(activity): Extension<Arc<ConnectionActivity>>,
    request: Request,
) -> Response {
    let (is_from_page, (head, mut body)) = (login::is_from_page(request.headers()), request.into_parts());
    let mut response = finish(answer(node, peer, &activity, head, &mut body).await, is_from_page);
    // After a refusal the body is still to come. Cutting it off would cost the client the answer, or its next request.
    if receive(&mut body, DEFINITIONS_MAX, REFUSED_BODY_TIMEOUT, |_| {}).await.is_err() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
