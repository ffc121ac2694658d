//! Definitions for tests to start from.

use super::{Definition, DefinitionCommand, Hashing, Password, Permission, User, Vhost};

/// The vhost `/`, and a user `guest` who may do anything in it.
pub fn guest() -> Vec<DefinitionCommand> {
    let vhost = Vhost { name: "/".into(), ..Vhost::default() };
    let user =
        User { name: "guest".into(), password: Password::new(Hashing::Sha256, [0; 4], b"guest"), ..User::default() };
    let permission = Permission::for_everything(vhost.name.clone(), user.name.clone());
    [Definition::Vhost(vhost.into()), Definition::User(user.into()), Definition::Permission(permission.into())]
        .map(DefinitionCommand::Put)
        .into()
}

/// A user's policy in the vhost `/`, for queues and exchanges alike.
#[cfg(test)]
pub fn policy(name: &str, pattern: super::Pattern, definition: crate::amqp::Table<'_>) -> super::Policy {
    let (vhost, name, apply_to, definition) = ("/".into(), name.into(), super::ApplyTo::All, definition.to_owned());
    super::Policy { vhost, name, is_operator: false, pattern, apply_to, priority: 0, definition }
}
