//! Who a client is, and whether it may use a vhost.
//!
//! Passwords are checked on the reactor. One salted hash costs less than handing the login to another thread.

use std::net::IpAddr;
use std::sync::Arc;

use crate::amqp::{Exception, Name, ReplyCode, text};
use crate::catalog::{Authorizer, Catalog, Token, claimed_name};
use crate::ids::VhostKey;

/// A user in a vhost. The broker itself has the empty name, which no client can log in with.
#[derive(Clone, Debug)]
pub struct Login {
    pub user: Name,
    pub vhost: VhostKey,
    /// With one, a stored user of the same name has no bearing on it.
    pub token: Option<Arc<Token>>,
}

impl Login {
    /// Checks permissions as they are now, since a change holds at once.
    pub fn authorizer<'a>(&'a self, catalog: &'a Catalog) -> Result<Authorizer<'a>, Exception> {
        catalog.authorizer(self.vhost, &self.user, self.token.as_deref())
    }

    /// Whether it is a stored user's, and not the broker's own or that of a token's holder.
    pub(super) fn is_of_stored_user(&self) -> bool {
        self.token.is_none() && !self.user.is_empty()
    }

    /// Takes a new token for the old, and returns it. An error is the cause.
    pub fn renew(&mut self, token: Arc<Token>, catalog: &Catalog) -> Result<Arc<Token>, String> {
        if *self.user != *token.user.as_bytes() {
            return Err("the token is another user's".into());
        }
        if !catalog.vhost(self.vhost).is_some_and(|vhost| token.opens(&vhost.definition.name)) {
            return Err("the token has no scope for the connection's vhost".into());
        }
        Ok(self.token.insert(token).clone())
    }

    /// Why its connections must close, if its vhost or its user has been deleted.
    pub(super) fn revoked(&self, catalog: &Catalog) -> Option<String> {
        if catalog.vhost(self.vhost).is_none() {
            Some("the connection's vhost was deleted".into())
        } else {
            (self.is_of_stored_user() && !catalog.users.contains_key(&self.user))
                .then(|| format!("user '{}' is deleted", self.user))
        }
    }
}

pub enum Credentials<'a> {
    Password {
        user: &'a [u8],
        password: &'a [u8],
    },
    /// The spellings of the user that a verified certificate names. The first that exists logs in.
    Certificate(&'a [Name]),
    /// One of this broker's own links, with its creator.
    Link(&'a Name),
}

/// Returns the user. An error is for the log alone, since it tells more than a stranger should hear.
pub fn authenticate(catalog: &Catalog, credentials: Credentials<'_>, from: IpAddr) -> Result<Name, String> {
    let (name, password) = match credentials {
        Credentials::Password { user, password } => (user, Some(password)),
        Credentials::Link(creator) if creator.is_empty() => return Ok(Name::default()),
        Credentials::Link(creator) => (&**creator, None),
        Credentials::Certificate(names) => {
            let name = names.iter().find(|name| catalog.users.contains_key(*name)).or(names.first());
            (&**name.ok_or("there is no client certificate")?, None)
        }
    };
    let user = catalog.users.get(name).filter(|user| password.is_none_or(|password| user.password.accepts(password)));
    let user = user.ok_or_else(|| format!("invalid credentials for user '{}'", text(claimed_name(name))))?;
    if catalog.node_settings.is_loopback_only(&user.name) && !from.is_loopback() {
        return Err(format!("user '{}' can connect only from this machine, by the setting loopback_users", user.name));
    }
    Ok(user.name.clone())
}

pub(super) fn open_vhost(
    catalog: &Catalog,
    user: &[u8],
    token: Option<Arc<Token>>,
    name: &[u8],
) -> Result<Login, Exception> {
    let found = catalog.vhost_keys.get(name).and_then(|key| Some((*key, catalog.vhost(*key)?)));
    let (key, vhost) = found.ok_or_else(|| ReplyCode::NotAllowed.because(format!("vhost {} not found", text(name))))?;
    let is_allowed = match &token {
        Some(token) => token.opens(name),
        None => user.is_empty() || catalog.users.get(user).is_some_and(|user| vhost.has_member(user)),
    };
    if !is_allowed {
        return Err(ReplyCode::NotAllowed.because(access_refused(name, user)));
    }
    Ok(Login { user: user.into(), vhost: key, token })
}

pub(super) fn access_refused(vhost: &[u8], user: &[u8]) -> String {
    format!("access to vhost '{}' refused for user '{}'", text(vhost), text(user))
}
