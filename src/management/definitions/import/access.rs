//! The entries for vhosts, users and permissions.

use serde_json::{Value, json};

use super::file::pairs_to_object;
use super::{Import, Outcome, limits};
use crate::amqp::Name;
use crate::catalog::{Definition, Hashing, User};
use crate::management::definitions::read;
use crate::management::definitions::report::FindingKind::{Differs, Invalid, Password, Skipped};
use crate::management::http::error::Result;
use crate::management::http::input::{Input, required};
use crate::management::http::json::short;

pub fn vhost(import: &mut Import<'_>, entry: Input) -> Result<Outcome> {
    let name = entry.required_name("name")?;
    let outcome = put_vhost(import, name.clone(), entry);
    if import.dry_run.catalog().vhost_named(&name).is_none() {
        import.assume_vhost(name)?;
    }
    outcome
}

fn put_vhost(import: &mut Import<'_>, name: Name, mut entry: Input) -> Result<Outcome> {
    // RabbitMQ lets `metadata` win over the fields beside it, and reads the default queue type from there alone.
    let mut settings = entry.object("metadata")?.unwrap_or_default();
    for key in ["description", "tags", "protected_from_deletion"] {
        settings = settings.or(key, entry.get(key).cloned());
    }
    let vhost = read::vhost(name, &settings, import.dry_run.catalog())?;

    let in_force = vhost.default_queue_type.unwrap_or(import.before.node_settings.default_queue_type).name();
    if entry.get("default_queue_type").is_some_and(|it| !["", "undefined", in_force].iter().any(|same| it == same)) {
        import.report(Skipped, "'default_queue_type' is passed over, as on RabbitMQ: it counts inside 'metadata' only");
    }
    if entry.is_set("tracing")? {
        import.report(Differs, "tracing is not supported, so nothing is published to amq.rabbitmq.trace");
    }
    import.put(Definition::Vhost(vhost.clone().into()))?;
    pairs_to_object(&mut entry, "limits");
    limits::read_entry(import, &vhost, &entry)?;
    Ok(Outcome::Loaded)
}

pub fn user(import: &mut Import<'_>, entry: Input) -> Result<Outcome> {
    let name = entry.required_name("name")?;
    let outcome = put_user(import, name.clone(), entry);
    // The permissions of a refused user are still checked, and are not refused for the want of that user.
    if !import.dry_run.catalog().users.contains_key(&name) {
        import.dry_run.put_unchecked(Definition::User(User { name, ..User::default() }.into()));
    }
    outcome
}

fn put_user(import: &mut Import<'_>, name: Name, mut entry: Input) -> Result<Outcome> {
    // Before there were tags, RabbitMQ had this flag, and it still reads it.
    if let Some(is_administrator) = entry.flag("administrator")? {
        entry = entry.or("tags", if is_administrator { json!(["administrator"]) } else { json!([]) });
    }
    pairs_to_object(&mut entry, "limits");
    let has_hash = entry.text("password_hash")?.is_some_and(|hash| !hash.is_empty());
    if let Err(error) = read::hashing(&entry) {
        entry.0.remove("hashing_algorithm");
        if has_hash {
            entry.0.remove("password_hash");
            import.report(Password, format!("its hash is passed over, so set a new password: {}", error.reason));
        }
    }
    let mut user = read::user(name.clone(), &entry, import.dry_run.catalog())?;

    // Hashing the same password with a new salt would make every import of the file look like a change.
    let current = import.dry_run.catalog().users.get(&name).map(|current| &current.password);
    if let Some((current, password)) = current.zip(entry.text("password")?.filter(|it| !it.is_empty()))
        && current.hashing == user.password.hashing
        && current.accepts(password.as_bytes())
    {
        user.password = current.clone();
    }
    if has_hash && entry.get("password_hash").is_some() {
        if Hashing::of_salted_hash(&user.password.salted_hash) != Some(user.password.hashing) {
            import.report(Password, "no password matches its hash, which has the wrong length for its algorithm");
        } else if user.password.hashing == Hashing::Md5 {
            import.report(Password, "its password hash is MD5, which is weak; setting the password again replaces it");
        }
    }
    import.put(Definition::User(user.into()))?;

    let by_vhost = entry.object("permissions")?.unwrap_or_default();
    for vhost in by_vhost.0.keys() {
        let granted = short("a vhost's name", vhost.as_bytes()).and_then(|vhost_name| {
            let permission = read::permission(vhost_name, name.clone(), &required(vhost, by_vhost.object(vhost)?)?)?;
            import.put(Definition::Permission(permission.into()))
        });
        if let Err(error) = granted {
            import.report(Invalid, format!("its permissions in vhost {}: {}", Value::from(&**vhost), error.reason));
        }
    }
    Ok(Outcome::Loaded)
}

pub fn permission(import: &mut Import<'_>, entry: Input) -> Result<Outcome> {
    let permission = read::permission(import.target_vhost(&entry)?.name.clone(), entry.required_name("user")?, &entry)?;
    import.put(Definition::Permission(permission.into()))
}

pub fn topic_permission(import: &mut Import<'_>, entry: Input) -> Result<Outcome> {
    let permission =
        read::topic_permission(import.target_vhost(&entry)?.name.clone(), entry.required_name("user")?, &entry)?;
    import.put(Definition::TopicPermission(permission.into()))
}
