//! How a definition from a file differs from the one of its name that exists.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::catalog::{Catalog, Definition};
use crate::management::definitions::write;
use crate::management::http::fields::Fields;

/// The values of these are not shown. A shovel's parameter has passwords in its value.
const SECRET_FIELDS: [&str; 2] = ["password_hash", "value"];
/// It repeats a vhost's other fields.
const REPEATED_FIELD: &str = "metadata";

/// Describes the settings that differ. There are none if nothing has that name yet.
pub fn changes(catalog: &Catalog, new: &Definition) -> Option<String> {
    match new {
        Definition::Vhost(new) => compare(&*catalog.vhost_named(&new.name)?.definition, new, |it, out| {
            write::vhost(it, &catalog.node_settings, out);
        }),
        Definition::User(new) => compare(&**catalog.users.get(&new.name)?, new, write::user),
        Definition::Permission(new) => {
            compare(&**catalog.vhost_named(&new.vhost)?.permissions.get(&new.user)?, new, write::permission)
        }
        Definition::TopicPermission(new) => {
            let current = catalog.vhost_named(&new.vhost)?.topic_permissions.get(&new.user)?.get(&new.exchange)?;
            compare(&**current, new, write::topic_permission)
        }
        Definition::Parameter(new) => compare(&**catalog.parameters.get(&new.key())?, new, write::parameter),
        Definition::Policy(new) => {
            let current = catalog.vhost_named(&new.vhost)?.policies.get(&(new.is_operator, new.name.clone()))?;
            compare(&**current, new, write::policy)
        }
        Definition::Exchange(new) => {
            compare(&*catalog.exchange_named(&new.vhost, &new.name)?.definition, new, write::exchange)
        }
        Definition::Queue(new) => compare(&*catalog.queue_named(&new.vhost, &new.name)?.definition, new, |it, out| {
            write::queue(it, out.put("exclusive", it.owner.is_some()));
        }),
        Definition::Binding(_) | Definition::Node(_) | Definition::Cluster(_) => None,
    }
}

/// Compares two things by the fields that `write` gives them.
pub fn compare<T>(current: &T, new: &T, write: impl Fn(&T, &mut Fields<'_>)) -> Option<String> {
    let [current, new] = [current, new].map(|it| Fields::all(|out| write(it, out)));
    let mut changes = Vec::new();
    for (field, current, new) in unequal_fields(&current, &new).filter(|(field, ..)| *field != REPEATED_FIELD) {
        if SECRET_FIELDS.contains(&field) {
            changes.push(format!("'{field}' differs"));
        } else if current.is_object() && new.is_object() {
            changes.extend(unequal_fields(current, new).map(describe));
        } else {
            changes.push(describe((field, current, new)));
        }
    }
    (!changes.is_empty()).then(|| changes.join(", "))
}

fn unequal_fields<'a>(current: &'a Value, new: &'a Value) -> impl Iterator<Item = (&'a str, &'a Value, &'a Value)> {
    let keys: BTreeSet<_> = [current, new].into_iter().filter_map(Value::as_object).flat_map(|it| it.keys()).collect();
    keys.into_iter().map(|key| (key.as_str(), &current[key], &new[key])).filter(|(_, current, new)| current != new)
}

fn describe((field, current, new): (&str, &Value, &Value)) -> String {
    let [current, new] = [current, new].map(|it| if it.is_null() { "not set".into() } else { it.to_string() });
    format!("'{field}' is {new} in the file and {current} before it")
}
