//! The commands that change the broker, and export. They print nothing when they succeed.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use serde_json::{Map, Value, json};

use super::api::{Target, path};
use super::arguments::{AddPermission, AddPolicy, AddUser, AddVhost, Export, Purge, Remove, Restart};
use super::{output, password};
use crate::cli::print;
use crate::server::Error;

pub fn add_user(add: &AddUser) -> Result<(), Error> {
    let (api, route) = (add.target().connect()?, path("users", &[&add.name]));
    let existing = api.find(&route)?;
    let mut user = match (add.no_password, add.keep_password, &existing) {
        (true, true, _) => return Err(Error::new("give either --no-password or --keep-password")),
        (true, false, _) => json!({"password_hash": ""}),
        (false, true, None) => {
            return Err(Error::new(format!("there is no user '{}' with a password to keep", add.name)));
        }
        (false, true, Some(_)) => json!({}),
        (false, false, _) => json!({"password": password::to_set(&add.name)?}),
    };
    user["tags"] = match (&add.tags, existing) {
        (Some(tags), _) => tags.split(',').map(str::trim).filter(|tag| !tag.is_empty()).collect(),
        (None, Some(mut existing)) => existing["tags"].take(),
        (None, None) => json!([]),
    };
    api.put(&route, &user)
}

pub fn add_vhost(add: &AddVhost) -> Result<(), Error> {
    let vhost = json!({"description": add.description, "tracing": add.tracing});
    add.target().connect()?.put(&path("vhosts", &[&add.name]), &vhost)
}

pub fn add_permission(add: &AddPermission) -> Result<(), Error> {
    let permission = json!({"configure": add.configure, "write": add.write, "read": add.read});
    add.target().connect()?.put(&path("permissions", &[&add.vhost, &add.name]), &permission)
}

pub fn add_policy(add: &AddPolicy) -> Result<(), Error> {
    let definition: Map<String, Value> = serde_json::from_str(&add.definition).map_err(|error| {
        Error::new(format!("the definition must be a JSON object, as in '{{\"max-length\": 1000}}': {error}"))
    })?;
    let (kind, widest) = if add.operator { ("operator-policies", "queues") } else { ("policies", "all") };
    let apply_to = add.apply_to.as_deref().unwrap_or(widest);
    let policy =
        json!({"pattern": add.pattern, "definition": definition, "priority": add.priority, "apply-to": apply_to});
    let (api, route) = (add.target().connect()?, path(kind, &[&add.vhost, &add.name]));
    api.put(&route, &policy)?;
    let inert = api.get(&route)?["inert_keys"].take();
    if !output::items(&inert).is_empty() {
        eprintln!("leveret: the policy is set, but these of its keys have no effect: {inert}");
    }
    Ok(())
}

/// The definition can come from standard input, since other users of the machine can see arguments.
pub fn add_link(
    component: &str,
    target: Target<'_>,
    vhost: &str,
    name: &str,
    definition: Option<&str>,
) -> Result<(), Error> {
    // First, since the password may be the first line of standard input.
    let api = target.connect()?;
    let definition = definition.map_or_else(|| std::io::read_to_string(std::io::stdin()), |text| Ok(text.into()));
    let value: Value = serde_json::from_str(&definition.map_err(Error::new)?)
        .map_err(|error| Error::new(format!("the definition must be a JSON object: {error}")))?;
    api.put(&path("parameters", &[component, vhost, name]), &json!({"value": value}))
}

pub fn restart(restart: &Restart) -> Result<(), Error> {
    let Restart { vhost, name, .. } = restart;
    let route = match restart.kind.as_str() {
        "shovel" => path("shovels/vhost", &[vhost, name, "restart"]),
        // Its id is enough to find it on any node.
        "federation-link" => path("federation-links/vhost", &[vhost, name, "any", "restart"]),
        other => return Err(Error::new(format!("cannot restart a '{other}'; the kinds are shovel, federation-link"))),
    };
    restart.target().connect()?.delete(&route)
}

/// Each kind, with its route and whether it is in a vhost.
const REMOVABLE: [(&str, &str, bool); 10] = [
    ("user", "users", false),
    ("vhost", "vhosts", false),
    ("permission", "permissions", true),
    ("policy", "policies", true),
    ("operator-policy", "operator-policies", true),
    ("shovel", "parameters/shovel", true),
    ("upstream", "parameters/federation-upstream", true),
    ("queue", "queues", true),
    ("exchange", "exchanges", true),
    ("connection", "connections", false),
];

pub fn remove(remove: &Remove) -> Result<(), Error> {
    let (kind, route, is_in_vhost) = REMOVABLE.iter().find(|(kind, ..)| *kind == remove.kind).ok_or_else(|| {
        let kinds = REMOVABLE.map(|(kind, ..)| kind).join(", ");
        Error::new(format!("cannot remove a '{}'; the kinds are {kinds}", remove.kind))
    })?;
    let route = match (is_in_vhost, remove.vhost.as_deref()) {
        (true, vhost) => path(route, &[vhost.unwrap_or("/"), &remove.name]),
        (false, None) => path(route, &[&remove.name]),
        (false, Some(_)) => {
            return Err(Error::new(format!("a {kind} is removed by its name alone; leave out --vhost")));
        }
    };
    remove.target().connect()?.delete(&route)
}

pub fn purge(purge: &Purge) -> Result<(), Error> {
    purge.target().connect()?.delete(&path("queues", &[&purge.vhost, &purge.queue, "contents"]))
}

pub fn export(export: &Export) -> Result<(), Error> {
    let definitions = export.target().connect()?.get(&path("definitions", export.vhost.as_deref().as_slice()))?;
    let text = output::json(&definitions);
    let Some(file) = &export.file else { return print(&text) };
    // It has password hashes.
    let private = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(file);
    private.and_then(|mut private| private.write_all(text.as_bytes())).map_err(|error| Error::in_file(file, error))
}
