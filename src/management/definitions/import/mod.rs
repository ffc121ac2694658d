//! Turns a definitions file into commands, and into a report of all that is wrong with it or worth a warning.
//!
//! The aim is that a file which RabbitMQ loads has the same result here. Each entry is tried on a copy of the catalog,
//! so one pass finds every mistake, and an entry sees what the entries before it have defined.

mod access;
mod differences;
mod existing;
mod file;
mod limits;
mod links;
mod numbers;
mod parameters;
mod topology;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;

use serde_json::Value;
use serde_json::value::RawValue;

use self::file::File;
use self::limits::PendingLimits;
use super::Plan;
use super::report::FindingKind::{self, Invalid, Replaced, Skipped};
use super::report::Subject;
use crate::amqp::Name;
use crate::catalog::{Catalog, Definition, DefinitionCommand, DryRun, MemoryLimit, Vhost};
use crate::management::http::error::{Error, Result};
use crate::management::http::input::Input;
use crate::management::product::PRODUCT;

/// Every vhost has its own built-in exchanges, so a file neither defines nor exports them.
pub fn is_built_in(exchange: &[u8]) -> bool {
    exchange.is_empty() || exchange.starts_with(b"amq.")
}

/// Whether it is one of a sharded exchange's queues. Those are neither exported nor imported: the name of one includes
/// its node's, the policy makes new ones, and the old ones would take messages that nobody consumes.
pub fn is_shard(queue: &[u8]) -> bool {
    queue.starts_with(b"sharding: ")
}

/// What became of an entry that has no mistake.
#[derive(PartialEq)]
enum Outcome {
    Loaded,
    NotLoaded,
}

/// One of the file's lists.
struct Section {
    key: &'static str,
    /// Whether an import into one vhost reads it.
    is_of_vhost: bool,
    /// The fields that its entries may have, with spaces between them.
    fields: &'static str,
    read: fn(&mut Import<'_>, Input) -> Result<Outcome>,
}

/// In an order in which each entry finds what it needs.
const SECTIONS: [Section; 10] = [
    Section {
        key: "vhosts",
        is_of_vhost: false,
        fields: "name description tags metadata default_queue_type protected_from_deletion limits tracing",
        read: access::vhost,
    },
    Section {
        key: "users",
        is_of_vhost: false,
        fields: "name password password_hash hashing_algorithm tags administrator limits permissions",
        read: access::user,
    },
    Section {
        key: "permissions",
        is_of_vhost: false,
        fields: "vhost user configure write read",
        read: access::permission,
    },
    Section {
        key: "topic_permissions",
        is_of_vhost: false,
        fields: "vhost user exchange write read",
        read: access::topic_permission,
    },
    Section { key: "global_parameters", is_of_vhost: false, fields: "name value", read: parameters::global },
    Section { key: "parameters", is_of_vhost: true, fields: "vhost component name value", read: parameters::of_vhost },
    Section {
        key: "policies",
        is_of_vhost: true,
        fields: "vhost name pattern apply-to priority definition",
        read: parameters::policy,
    },
    Section {
        key: "queues",
        is_of_vhost: true,
        fields: "vhost name type durable auto_delete exclusive arguments",
        read: topology::queue,
    },
    Section {
        key: "exchanges",
        is_of_vhost: true,
        fields: "vhost name type durable auto_delete internal arguments",
        read: topology::exchange,
    },
    Section {
        key: "bindings",
        is_of_vhost: true,
        fields: "vhost source destination destination_type routing_key arguments properties_key",
        read: topology::binding,
    },
];

/// How much memory one byte of JSON can take once it is parsed into a tree.
const PARSED_BYTES_PER_BYTE: usize = 32;

/// A vhost, and a name in it.
type QualifiedName = (Name, Name);

pub struct Import<'a> {
    /// The catalog as it is before the import.
    before: &'a Catalog,
    dry_run: DryRun<'a>,
    /// The most bytes of text that one entry may have.
    entry_len_max: usize,
    /// The vhost that everything goes into, whatever the entries say.
    target: Option<&'a Name>,
    /// The creator of its links, which is the empty name for the holder of a token. The `definitions` file has none.
    importer: Option<&'a Name>,
    /// Leveret exported the file. It is then a backup, from which server-named queues must come back too.
    is_own_export: bool,
    plan: Plan,
    /// The entry that is being read.
    subject: Subject,
    limits: PendingLimits,
    skipped_queues: BTreeSet<QualifiedName>,
    skipped_exchanges: BTreeSet<QualifiedName>,
    /// The position of each queue that the file names.
    queues: BTreeMap<QualifiedName, Option<usize>>,
    /// The file's policies and operator policies.
    policies: BTreeSet<QualifiedName>,
}

impl<'a> Import<'a> {
    /// Only a file that is no JSON object is an error. The other mistakes are in the plan's report.
    ///
    /// A plan takes less memory than the definitions in it will, so reading stops at the first entry beyond their limit.
    pub fn plan(
        json: &[u8],
        before: &'a Catalog,
        target: Option<&'a Name>,
        importer: Option<&'a Name>,
        memory_limit: MemoryLimit,
    ) -> Result<Plan> {
        let file = File::parse(json)?;
        let mut import = Self {
            before,
            dry_run: DryRun::new(before, memory_limit),
            entry_len_max: memory_limit.bytes / PARSED_BYTES_PER_BYTE,
            target,
            importer,
            is_own_export: file.is_export_of(PRODUCT),
            plan: Plan::default(),
            subject: Subject::default(),
            limits: PendingLimits::default(),
            skipped_queues: BTreeSet::new(),
            skipped_exchanges: BTreeSet::new(),
            queues: BTreeMap::new(),
            policies: BTreeSet::new(),
        };
        if !SECTIONS.iter().any(|section| file.has(section.key)) {
            import.report(Skipped, "it has no list such as 'vhosts' or 'queues', so there is nothing to import");
        }
        for key in file.lists_of_objects().filter(|key| SECTIONS.iter().all(|section| section.key != *key)) {
            import.report(Skipped, format!("the list '{}' is unknown, and is passed over", shortened(key)));
        }
        SECTIONS.iter().for_each(|section| import.read_section(section, &file));
        limits::put_pending(&mut import)?;
        differences::report_queues(&mut import);
        Ok(import.plan)
    }

    fn read_section(&mut self, section: &Section, file: &File<'_>) {
        self.subject = Subject { section: Some(section.key.into()), ..Subject::default() };
        let is_passed_over = self.target.is_some() && !section.is_of_vhost;
        let (mut count, mut loaded) = (0, 0);
        let is_list = file.for_each_entry(section.key, |entry| {
            if !is_passed_over && !self.dry_run.is_over_memory_limit() {
                self.subject = Subject { section: Some(section.key.into()), index: Some(count), ..Subject::default() };
                let errors = self.plan.report.error_count;
                match self.read_entry(section, entry) {
                    Ok(outcome) => {
                        loaded += usize::from(outcome == Outcome::Loaded && self.plan.report.error_count == errors)
                    }
                    Err(error) => self.report(Invalid, error.reason),
                }
            }
            count += 1;
        });
        if is_list.is_err() {
            self.report(Invalid, "expected a list");
        } else if is_passed_over && count > 0 {
            self.report(Skipped, "an import into one vhost passes over this list of the whole broker");
        }
        if loaded > 0 {
            self.plan.report.loaded.insert(section.key.into(), loaded);
        }
    }

    fn read_entry(&mut self, section: &Section, entry: &RawValue) -> Result<Outcome> {
        if entry.get().len() > self.entry_len_max {
            let most = self.entry_len_max;
            return Err(Error::bad(format!(
                "it has over {most} bytes, which is too much for the broker's memory_limit"
            )));
        }
        let Value::Object(entry) = file::parse_entry(entry)? else {
            return self.skip("it is not an object, and is passed over");
        };
        let text = |key: &str| entry.get(key)?.as_str().map(shortened);
        self.subject.name = ["name", "user", "source"].into_iter().find_map(text);
        self.subject.destination = text("destination");
        let is_known = |field: &str| section.fields.split(' ').any(|known| known == field);
        let unknown: Vec<_> = entry.keys().filter(|field| !is_known(field)).map(|field| shortened(field)).collect();
        let outcome = (section.read)(self, Input(entry));
        if !unknown.is_empty() {
            self.report(Skipped, format!("unknown fields are passed over, as on RabbitMQ: {}", unknown.join(", ")));
        }
        outcome
    }

    fn report(&mut self, kind: FindingKind, message: impl Display) {
        self.plan.report.add(kind, &self.subject, message);
    }

    fn skip(&mut self, message: impl Display) -> Result<Outcome> {
        self.report(Skipped, message);
        Ok(Outcome::NotLoaded)
    }

    /// The vhost that an entry goes into.
    fn target_vhost(&mut self, entry: &Input) -> Result<Arc<Vhost>> {
        let name = self.target.cloned().map_or_else(|| entry.name("vhost"), |name| Ok(Some(name)))?;
        let name = name.unwrap_or_else(|| "/".into());
        self.subject.vhost = Some(name.to_string());
        if let Some(vhost) = self.dry_run.catalog().vhost_named(&name) {
            return Ok(vhost.definition.clone());
        }
        self.report(Invalid, format!("no vhost '{name}' exists, and the file does not define it"));
        self.assume_vhost(name)
    }

    /// Goes on as if a missing or refused vhost were there, to find the mistakes of the entries in it.
    fn assume_vhost(&mut self, name: Name) -> Result<Arc<Vhost>> {
        let vhost = Arc::new(Vhost { name, ..Vhost::default() });
        self.dry_run.put(Definition::Vhost(vhost.clone()))?;
        Ok(vhost)
    }

    /// Adds a definition to the plan, and warns if it replaces one with other settings.
    fn put(&mut self, definition: Definition) -> Result<Outcome> {
        let changes = existing::changes(self.dry_run.catalog(), &definition);
        self.put_quietly(definition)?;
        changes.inspect(|changes| self.report(Replaced, format!("its settings are replaced: {changes}")));
        Ok(Outcome::Loaded)
    }

    fn put_quietly(&mut self, definition: Definition) -> Result<()> {
        self.dry_run.put(definition.clone())?;
        self.plan.commands.push(DefinitionCommand::Put(definition));
        self.plan.entries.0.push(self.subject.to_string());
        Ok(())
    }
}

/// Cuts text to 255 bytes. No valid name is longer, and a report need not repeat more of an invalid one.
fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(255)].into()
}
