//! The user and the vhost that a new data directory starts with.

use std::collections::BTreeMap;
use std::fmt;

use super::{Error, text_file};
use crate::catalog::{Change, Definition, Hashing, Password, Permission, User, Vhost};

#[derive(Clone)]
pub struct FirstUser {
    pub name: String,
    pub password: String,
    pub vhost: String,
}

impl Default for FirstUser {
    fn default() -> Self {
        Self { name: "guest".into(), password: "guest".into(), vhost: "/".into() }
    }
}

impl fmt::Debug for FirstUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FirstUser").field("name", &self.name).field("vhost", &self.vhost).finish_non_exhaustive()
    }
}

impl FirstUser {
    /// They count, since they may be meant. More often they come from a file, and nobody can see why the login fails.
    fn warn_of_stray_characters(&self) {
        for (part, text) in [("name", &self.name), ("password", &self.password)] {
            if text.trim() != text || text.contains(char::is_control) || text_file::is_in_quotes(text) {
                tracing::warn!(
                    "the default user's {part} has spaces or quotes around it, or a line break, and they are part of it"
                );
            }
        }
    }

    /// The definitions that make this user an administrator with every permission on its vhost. There are none if
    /// the `existing` changes have left a user.
    pub fn definitions<'a>(&self, existing: impl Iterator<Item = &'a Change>) -> Result<Vec<Definition>, Error> {
        let (mut passwords, mut has_vhost) = (BTreeMap::new(), false);
        for change in existing {
            let is_put = matches!(change, Change::Put(_));
            match change.definition() {
                Definition::User(user) if is_put => drop(passwords.insert(&*user.name, &user.password)),
                Definition::User(user) => drop(passwords.remove(&*user.name)),
                Definition::Vhost(vhost) if *vhost.name == *self.vhost.as_bytes() => has_vhost = is_put,
                _ => {}
            }
        }
        if !passwords.is_empty() {
            let has_user = passwords.get(self.name.as_bytes()).is_some_and(|it| it.accepts(self.password.as_bytes()));
            if !has_user && self.password != Self::default().password {
                tracing::warn!(user = self.name, "the default user has no effect, since the data directory has users");
            }
            return Ok(Vec::new());
        }

        self.warn_of_stray_characters();
        let salt = getrandom::u32().map_err(Error::new)?.to_be_bytes();
        let password = Password::new(Hashing::Sha256, salt, self.password.as_bytes());
        let tags = vec!["administrator".into()];
        let user = User { name: self.name.as_str().into(), password, tags, ..User::default() };
        let description = "Default virtual host".into();
        let vhost = Vhost { name: self.vhost.as_str().into(), description, ..Vhost::default() };
        let permission = Permission::for_everything(vhost.name.clone(), user.name.clone());
        let vhost = (!has_vhost).then(|| Definition::Vhost(vhost.into()));
        let rest = [Definition::User(user.into()), Definition::Permission(permission.into())];
        Ok(vhost.into_iter().chain(rest).collect())
    }
}
