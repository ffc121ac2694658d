//! Finds the user who sent a request. Scripts use basic authentication or a token, and pages use a session cookie.
//!
//! A browser attaches what it remembers to the requests of any site, so this also keeps other sites from acting as the
//! user.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, AsHeaderName, COOKIE, HOST, ORIGIN, SET_COOKIE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::IntoResponse;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::role::Role;
use super::sessions::Sessions;
use super::token::is_token;
use crate::catalog::{Catalog, User, claimed_name};
use crate::logging::target::CONNECTION_ERRORS;
use crate::management::http::error::{Error, Reply, Result};
use crate::management::http::listener::Peer;
use crate::time::Time;

/// Marks a request from one of our pages. A browser lets another site send it only after a CORS consent, and we give none.
const PAGE_HEADER: &str = "x-requested-with";

fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

pub fn is_from_page(headers: &HeaderMap) -> bool {
    headers.contains_key(PAGE_HEADER)
}

/// A browser sends the basic credentials that it remembers with any site's requests, but also names that site.
pub fn check_same_site(headers: &HeaderMap) -> Result<()> {
    let is_own = match (header(headers, "sec-fetch-site"), header(headers, ORIGIN)) {
        (Some(site), _) => matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, host)| Some(host) == header(headers, HOST)),
        (None, None) => true,
    };
    is_own.then_some(()).ok_or_else(|| {
        Error::new(StatusCode::FORBIDDEN, "another site may not change anything; a proxy must pass Host on")
    })
}

/// Browsers share cookies between the ports of a host, so each broker's has its own name.
fn cookie_name(peer: Peer) -> String {
    format!("leveret_{}", peer.port)
}

fn session_id(headers: &HeaderMap, peer: Peer) -> Option<&str> {
    let name = cookie_name(peer);
    let mut cookies =
        headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok()).flat_map(|line| line.split(';'));
    cookies.find_map(|cookie| cookie.trim().strip_prefix(&name)?.strip_prefix('='))
}

/// Any site can point its own name at 127.0.0.1, and its pages then come from loopback and count as our own.
fn is_browser_under_foreign_name(headers: &HeaderMap) -> bool {
    let is_local = |host: &str| {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|it| it.to_canonical().is_loopback())
    };
    let authority = header(headers, HOST).and_then(|host| host.parse::<Authority>().ok());
    (headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site"))
        && !authority.is_some_and(|it| is_local(it.host()))
}

fn admit(catalog: &Catalog, user: Arc<User>, headers: &HeaderMap, remote: SocketAddr) -> Result<Arc<User>> {
    let is_loopback_only = user.token.is_none() && catalog.node_settings.is_loopback_only(&user.name);
    if is_loopback_only && !remote.ip().to_canonical().is_loopback() {
        return Err(Error::refused(format!("user '{}' can only log in from localhost", user.name)));
    }
    if is_loopback_only && is_browser_under_foreign_name(headers) {
        let reason = format!("in a browser, user '{}' can only log in at localhost or a loopback address", user.name);
        return Err(Error::refused(reason));
    }
    Role::Management.check(&user).map(|()| user)
}

pub fn by_password(
    catalog: &Catalog,
    name: &[u8],
    password: &[u8],
    headers: &HeaderMap,
    remote: SocketAddr,
) -> Result<Arc<User>> {
    let user = catalog.users.get(name).filter(|user| user.password.accepts(password)).cloned();
    if user.is_none() {
        let (user, from) = (String::from_utf8_lossy(claimed_name(name)), remote.ip().to_canonical());
        tracing::warn!(target: CONNECTION_ERRORS, user = &*user, %from, "refused an HTTP login");
    }
    admit(catalog, user.ok_or_else(|| Error::refused("wrong user name or password"))?, headers, remote)
}

/// Whether the request is to be identified by its session, and not by basic authentication.
pub fn uses_session(headers: &HeaderMap, peer: Peer) -> bool {
    is_from_page(headers) && session_id(headers, peer).is_some()
}

/// Finds the user who sent a request, and refuses one who may not use the API at all.
pub fn identify(
    catalog: &Catalog,
    sessions: &mut Sessions,
    now: Time,
    headers: &HeaderMap,
    peer: Peer,
) -> Result<Arc<User>> {
    if let Some(id) = session_id(headers, peer).filter(|_| is_from_page(headers)) {
        let user = sessions.resume(id, catalog, now);
        return admit(catalog, user.ok_or_else(|| Error::refused("the session has ended"))?, headers, peer.remote);
    }
    let (name, password) = basic_credentials(headers).ok_or_else(|| Error::refused("not logged in"))?;
    by_password(catalog, &name, &password, headers, peer.remote)
}

/// What follows the scheme in the `Authorization` header, if it has that scheme.
fn authorization<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (given, rest) = header(headers, AUTHORIZATION)?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then_some(rest.trim())
}

fn basic_credentials(headers: &HeaderMap) -> Option<(Vec<u8>, Vec<u8>)> {
    let pair = STANDARD.decode(authorization(headers, "basic")?).ok()?;
    let colon = memchr::memchr(b':', &pair)?;
    Some((pair[..colon].into(), pair[colon + 1..].into()))
}

/// The JWT by which a request is to be identified, if any.
pub fn jwt(catalog: &Catalog, headers: &HeaderMap, peer: Peer) -> Option<Vec<u8>> {
    if uses_session(headers, peer) {
        return None;
    }
    let password = || basic_credentials(headers).filter(|(name, it)| is_token(catalog, name, it)).map(|(_, it)| it);
    authorization(headers, "bearer").map(Vec::from).or_else(password)
}

/// Without a path, the cookie is for the directory of the login route, wherever a proxy has put that.
fn cookie(peer: Peer, value: &str, lifetime: &str) -> [(HeaderName, String); 1] {
    let secure = if peer.is_encrypted { "; Secure" } else { "" };
    [(SET_COOKIE, format!("{}={value}; HttpOnly; SameSite=Strict{secure}{lifetime}", cookie_name(peer)))]
}

pub fn describe(user: &User) -> serde_json::Value {
    serde_json::json!({"name": user.name, "tags": user.tags, "is_internal_user": user.token.is_none()})
}

pub fn open_session(user: &Arc<User>, sessions: &mut Sessions, now: Time, peer: Peer) -> Reply {
    let id = sessions.open(user, now)?;
    Ok((cookie(peer, &id, ""), axum::Json(describe(user))).into_response())
}

pub fn log_out(sessions: &mut Sessions, headers: &HeaderMap, peer: Peer) -> Reply {
    if let Some(id) = session_id(headers, peer) {
        sessions.close(id);
    }
    Ok((StatusCode::NO_CONTENT, cookie(peer, "", "; Max-Age=0")).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guest_is_admitted_from_loopback_only_however_that_is_spelt() {
        let guest = Arc::new(User { name: "guest".into(), tags: vec!["management".into()], ..User::default() });
        let admits = |remote: &str| {
            admit(&Catalog::default(), guest.clone(), &HeaderMap::new(), remote.parse().unwrap()).is_ok()
        };
        assert_eq!(["127.0.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1"].map(admits), [true; 3]);
        assert_eq!(["192.0.2.1:1", "[::ffff:192.0.2.1]:1"].map(admits), [false; 2]);
    }
}
