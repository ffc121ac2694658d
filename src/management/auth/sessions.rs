//! The sessions of users who have logged in from a page, such as the console. They are kept in memory only.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::catalog::{Catalog, Change, Definition, User};
use crate::clock;
use crate::management::http::error::{Error, Result};
use crate::time::Time;

const SESSION_IDLE_MAX: Duration = Duration::from_secs(8 * 3600);
const SESSIONS_PER_USER: usize = 100;

struct Session {
    /// As of the login. The session ends when a stored user's password changes, or when a holder's token expires.
    user: Arc<User>,
    last_used: Time,
}

impl Session {
    /// A stored user and the holder of a token are never the same.
    fn is_of(&self, user: &User) -> bool {
        self.user.name == user.name && self.user.token.is_some() == user.token.is_some()
    }

    fn is_alive(&self, now: Time) -> bool {
        let is_valid = self.user.token.as_ref().is_none_or(|token| clock::wall_time().0 < token.expiry);
        is_valid && now - self.last_used < SESSION_IDLE_MAX
    }
}

/// The open sessions, by the secret id in their cookie.
#[derive(Default)]
pub struct Sessions(HashMap<String, Session>);

impl Sessions {
    /// Ends the sessions of a user who is deleted or gets another password. Undoing the change brings none back.
    pub fn follow(&mut self, change: &Change) {
        match change {
            Change::Put(Definition::User(user)) => {
                self.0.retain(|_, it| !it.is_of(user) || it.user.password == user.password)
            }
            Change::Delete(Definition::User(user)) => self.0.retain(|_, it| !it.is_of(user)),
            _ => {}
        }
    }

    /// Starts a session, and returns its id.
    pub fn open(&mut self, user: &Arc<User>, now: Time) -> Result<String> {
        self.0.retain(|_, session| session.is_alive(now));
        let own = || self.0.iter().filter(|(_, session)| session.is_of(user));
        if own().count() >= SESSIONS_PER_USER
            && let Some(stalest) = own().min_by_key(|(_, session)| session.last_used).map(|(id, _)| id.clone())
        {
            self.0.remove(&stalest);
        }
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(Error::internal)?;
        let id = URL_SAFE_NO_PAD.encode(secret);
        self.0.insert(id.clone(), Session { user: user.clone(), last_used: now });
        Ok(id)
    }

    /// The session's user, unless the session has ended. This counts as a use of it.
    pub fn resume(&mut self, id: &str, catalog: &Catalog, now: Time) -> Option<Arc<User>> {
        let session = self.0.get_mut(id).filter(|session| session.is_alive(now))?;
        session.last_used = now;
        if session.user.token.is_some() {
            Some(session.user.clone())
        } else {
            catalog.users.get(&session.user.name).cloned()
        }
    }

    pub fn close(&mut self, id: &str) {
        self.0.remove(id);
    }
}
