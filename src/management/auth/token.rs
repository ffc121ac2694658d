//! Lets in the holder of an OAuth 2 token, who sends it as a bearer token or in place of a password.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::role::Role;
use crate::catalog::{Catalog, User, is_jwt};
use crate::logging::target::CONNECTION_ERRORS;
use crate::management::http::error::{Error, Result};
use crate::oauth::Verifier;

/// Whether a password is to be taken as a token. A stored user's own password may look like one.
pub fn is_token(catalog: &Catalog, name: &[u8], password: &[u8]) -> bool {
    is_jwt(password) && !catalog.users.get(name).is_some_and(|user| user.password.accepts(password))
}

/// Other requests are served while this waits.
pub async fn admit(verifier: &Verifier, jwt: &[u8], remote: SocketAddr) -> Result<Arc<User>> {
    let (reply, verdict) = oneshot::channel();
    verifier.verify(jwt, move |verdict| drop(reply.send(verdict)));
    let token = verdict.await.map_err(|_| Error::unavailable("the broker is stopping"))?.map_err(|cause| {
        tracing::warn!(target: CONNECTION_ERRORS, cause, from = %remote.ip().to_canonical(), "refused an HTTP login");
        Error::refused("the token was refused; the broker's log says why")
    })?;
    let user = Arc::new(User::holding(token));
    Role::Management.check(&user).map(|()| user)
}
