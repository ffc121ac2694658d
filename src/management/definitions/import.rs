//! Turns a definitions file into commands. It only adds: a queue or an exchange that exists stays as it is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use super::Plan;
use super::file::File;
use super::read::{self, Limited};
use super::write::{OPERATOR_POLICY, VHOST_LIMITS};
use crate::amqp::Name;
use crate::catalog::{Binding, Catalog, Command, Definition, Parameter, Vhost};
use crate::management::error::{Error, Result};
use crate::management::input::{Input, required};

/// Every vhost has its own.
pub fn is_built_in(exchange: &[u8]) -> bool {
    exchange.is_empty() || exchange.starts_with(b"amq.")
}

/// A shard's name has its node's in it. The policy makes new ones, and the old would take messages that nobody consumes.
pub fn is_shard(queue: &[u8]) -> bool {
    queue.starts_with(b"sharding: ")
}

pub struct Import<'a> {
    catalog: &'a Catalog,
    /// The vhost that everything goes into, whatever the entries say.
    target: Option<&'a Name>,
    /// Those that the file has changed so far.
    vhosts: BTreeMap<Name, Arc<Vhost>>,
    /// Those whose queue limit the file sets. It takes effect last, since a vhost may have more queues than its limit.
    limited: BTreeSet<Name>,
}

type Entry = Result<Option<Definition>>;
/// Its key, whether it can be part of one vhost, and what reads its entries.
type Section<'a> = (&'static str, bool, fn(&mut Import<'a>, &Input) -> Entry);

/// How an error refers to an entry, as in `queues[3] "jobs"`.
fn label(section: &str, index: usize, entry: &Value) -> String {
    match ["name", "user", "source"].iter().find_map(|key| entry.get(key)?.as_str()) {
        Some(name) => format!("{section}[{index}] {:?}", &name[..name.floor_char_boundary(255)]),
        None => format!("{section}[{index}]"),
    }
}

impl<'a> Import<'a> {
    /// In an order in which each entry finds what it needs.
    const SECTIONS: [Section<'a>; 10] = [
        ("users", false, Self::user),
        ("vhosts", false, Self::vhost),
        ("permissions", false, Self::permission),
        ("topic_permissions", false, Self::topic_permission),
        ("global_parameters", false, Self::global_parameter),
        ("parameters", true, Self::parameter),
        ("policies", true, Self::policy),
        ("queues", true, Self::queue),
        ("exchanges", true, Self::exchange),
        ("bindings", true, Self::binding),
    ];

    pub fn plan(json: &[u8], catalog: &'a Catalog, target: Option<&'a Name>) -> Result<Plan> {
        let (file, mut plan) = (File::parse(json)?, Plan::default());
        if !Self::SECTIONS.iter().any(|(section, ..)| file.has(section)) {
            return Err(Error::bad("this is not a definitions file: it has no list such as 'vhosts' or 'queues'"));
        }
        let mut import = Self { catalog, target, vhosts: BTreeMap::new(), limited: BTreeSet::new() };
        for (section, is_of_vhost, read) in Self::SECTIONS {
            let entries = file.entries(section)?;
            if let Some(vhost) = target.filter(|_| !is_of_vhost && !entries.is_empty()) {
                tracing::warn!(?vhost, section, "an import into one vhost passes over a section of the whole broker");
                continue;
            }
            for (index, entry) in entries.into_iter().enumerate() {
                let entry = serde_json::from_str(entry.get())
                    .map_err(|error| Error::bad(format!("{section}[{index}]: {error}")))?;
                let label = label(section, index, &entry);
                let definition = match entry {
                    Value::Object(entry) => read(&mut import, &Input(entry)),
                    _ => Err(Error::bad("expected an object")),
                };
                if let Some(definition) =
                    definition.map_err(|error| Error::bad(format!("{label}: {}", error.reason)))?
                {
                    plan.commands.push(Command::Put(definition));
                    plan.entries.0.push(label);
                }
            }
        }
        for vhost in import.vhosts.into_values().filter(|vhost| import.limited.contains(&vhost.name)) {
            plan.entries.0.push(format!("the limits of vhost {:?}", vhost.name));
            plan.commands.push(Command::Put(Definition::Vhost(vhost)));
        }
        Ok(plan)
    }

    fn home(&self, entry: &Input) -> Result<&Arc<Vhost>> {
        let name = self.target.cloned().or(entry.name("vhost")?).unwrap_or_else(|| "/".into());
        let current = || self.catalog.vhost_named(&name).map(|vhost| &vhost.definition);
        self.vhosts.get(&name).or_else(current).ok_or_else(|| Error::missing(format!("vhost '{name}'")))
    }

    fn home_name(&self, entry: &Input) -> Result<Name> {
        self.home(entry).map(|vhost| vhost.name.clone())
    }

    fn keep_vhost(&mut self, mut vhost: Vhost, limits: &Input) -> Entry {
        vhost.set_limits(limits)?;
        self.vhosts.insert(vhost.name.clone(), vhost.clone().into());
        if limits.get("max-queues").is_some() {
            self.limited.insert(vhost.name.clone());
        }
        if self.limited.contains(&vhost.name) {
            vhost.max_queues = None;
        }
        Ok(Some(Definition::Vhost(vhost.into())))
    }

    fn user(&mut self, entry: &Input) -> Entry {
        Ok(Some(Definition::User(read::user(entry.required_name("name")?, entry, self.catalog)?.into())))
    }

    fn vhost(&mut self, entry: &Input) -> Entry {
        let vhost = read::vhost(entry.required_name("name")?, entry, self.catalog)?;
        self.keep_vhost(vhost, &entry.object("limits")?.unwrap_or_default())
    }

    fn permission(&mut self, entry: &Input) -> Entry {
        let permission = read::permission(self.home_name(entry)?, entry.required_name("user")?, entry)?;
        Ok(Some(Definition::Permission(permission.into())))
    }

    fn topic_permission(&mut self, entry: &Input) -> Entry {
        let permission = read::topic_permission(self.home_name(entry)?, entry.required_name("user")?, entry)?;
        Ok(Some(Definition::TopicPermission(permission.into())))
    }

    fn global_parameter(&mut self, entry: &Input) -> Entry {
        let (name, json) = (entry.required_name("name")?, required("value", entry.0.get("value"))?.to_string());
        Ok(Some(Definition::Parameter(
            Parameter { vhost: Name::default(), component: Name::default(), name, json }.into(),
        )))
    }

    fn parameter(&mut self, entry: &Input) -> Entry {
        let (vhost, name) = (self.home_name(entry)?, entry.required_name("name")?);
        let value = || required("value", entry.object("value")?);
        match entry.required_text("component")? {
            OPERATOR_POLICY => Ok(Some(Definition::Policy(read::policy(vhost, name, true, &value()?)?.into()))),
            VHOST_LIMITS => self.keep_vhost(Vhost::clone(self.home(entry)?), &value()?),
            _ => {
                let (component, json) =
                    (entry.required_name("component")?, required("value", entry.get("value"))?.to_string());
                tracing::warn!(?vhost, ?component, ?name, "an imported parameter has no effect here");
                Ok(Some(Definition::Parameter(Parameter { vhost, component, name, json }.into())))
            }
        }
    }

    fn policy(&mut self, entry: &Input) -> Entry {
        let policy = read::policy(self.home_name(entry)?, entry.required_name("name")?, false, entry)?;
        Ok(Some(Definition::Policy(policy.into())))
    }

    fn queue(&mut self, entry: &Input) -> Entry {
        let (vhost, name) = (self.home(entry)?, entry.required_name("name")?);
        if is_shard(&name) || self.catalog.queue_named(&vhost.name, &name).is_some() {
            return Ok(None);
        }
        Ok(Some(Definition::Queue(read::queue(vhost, name, entry)?.into())))
    }

    fn exchange(&mut self, entry: &Input) -> Entry {
        let (vhost, name) = (self.home_name(entry)?, entry.required_name("name")?);
        if is_built_in(&name) || self.catalog.exchange_named(&vhost, &name).is_some() {
            return Ok(None);
        }
        Ok(Some(Definition::Exchange(read::exchange(&vhost, &name, entry)?.into())))
    }

    fn binding(&mut self, entry: &Input) -> Entry {
        let to_exchange = match entry.required_text("destination_type")? {
            "queue" => false,
            "exchange" => true,
            other => return Err(Error::bad(format!("'destination_type' must be queue or exchange, got '{other}'"))),
        };
        let (source, destination) = (entry.required_name("source")?, entry.required_name("destination")?);
        let is_implicit = source.is_empty() && entry.name("routing_key")?.as_ref() == Some(&destination);
        if !to_exchange && (is_implicit || is_shard(&destination)) {
            return Ok(None);
        }
        if source.is_empty() || destination.is_empty() {
            return Err(Error::bad("the default exchange cannot be bound"));
        }
        let (vhost, key, arguments) = (self.home_name(entry)?, Name::default(), Default::default());
        let ends = Binding { vhost, source, to_exchange, destination, key, arguments };
        Ok(Some(Definition::Binding(read::binding(ends, entry, self.catalog)?)))
    }
}
