//! Whether an imported shovel or upstream takes effect, and with whose rights.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Import;
use crate::amqp::Name;
use crate::catalog::{Definition, LinkGrant, Parameter, Permission};
use crate::management::definitions::read;
use crate::management::definitions::report::FindingKind::Differs;
use crate::management::http::error::Result;

/// `vhosts` are those that its links enter as their creator.
pub fn enable(import: &mut Import<'_>, parameter: Parameter, vhosts: &[Name]) -> Result<Parameter> {
    let before = import.before;
    let value = |it: &Parameter| serde_json::from_str::<Value>(&it.json).ok();
    let current = before.parameters.get(&parameter.key());
    let has_creator = |grant: &LinkGrant| grant.creator.is_empty() || before.users.contains_key(&grant.creator);
    if let Some(same) = current.filter(|it| value(it) == value(&parameter)) {
        match &same.grant {
            // Importing an export must not give a policymaker's link the rights of an administrator.
            Some(grant) if has_creator(grant) => return Ok(Parameter::clone(same)),
            // The file is imported at each start, so an upgrade alone would start the link.
            None if import.importer.is_none() => {
                import.report(
                    Differs,
                    "it was stored when it had no effect, and stays paused until a user puts or imports it",
                );
                return Ok(Parameter::clone(same));
            }
            _ => {}
        }
    }
    if let Some(user) = import.importer.filter(|user| !user.is_empty()) {
        BTreeSet::from_iter(vhosts).into_iter().try_for_each(|vhost| admit(import, user, vhost))?;
    }
    read::enabled_link(parameter, import.importer.cloned().unwrap_or_default(), before)
}

/// Whoever creates a vhost may do everything in it. An import leaves that out, unless a link depends on it.
fn admit(import: &mut Import<'_>, user: &Name, vhost: &Name) -> Result<()> {
    let catalog = import.dry_run.catalog();
    let record = catalog.vhost_named(vhost);
    if record.is_some_and(|it| it.permissions.contains_key(user)) {
        return Ok(());
    }
    let is_new = record.is_some() && import.before.vhost_named(vhost).is_none();
    if !is_new || !catalog.users.contains_key(user) {
        import.report(
            Differs,
            format!("it has the rights of user '{user}', and fails until they may connect to vhost '{vhost}'"),
        );
        return Ok(());
    }
    import.report(
        Differs,
        format!("it has the rights of user '{user}', who is given every permission in the new vhost '{vhost}'"),
    );
    import.put_quietly(Definition::Permission(Permission::for_everything(vhost.clone(), user.clone()).into()))
}
