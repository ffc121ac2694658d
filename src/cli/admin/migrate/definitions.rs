//! The old broker's definitions, on their way here.
//!
//! Two kinds are held back until the messages have moved. Shovels and upstreams would compete with the command, and
//! with their originals. The entry for the command's own login here may change its password or take its tag.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use ureq::http::Method;

use super::access::{Side, USER_PREFIX};
use crate::catalog::DELAYED_TYPE;
use crate::cli::admin::api::path;
use crate::cli::admin::import;
use crate::cli::admin::output::items;
use crate::links::settings::{self, is_of_links};
use crate::management::definitions::report::Report;
use crate::management::product::PRODUCT;
use crate::server::Error;

pub struct Definitions {
    file: Map<String, Value>,
    server_named: Map<String, Value>,
    /// The entries that have been imported, each as its section and its text.
    imported: BTreeSet<(String, String)>,
}

fn is_link(section: &str, entry: &Value) -> bool {
    section == "parameters" && entry["component"].as_str().is_some_and(|it| is_of_links(it.as_bytes()))
}

fn text<'a>(entry: &'a Value, key: &str) -> &'a str {
    entry[key].as_str().unwrap_or_default()
}

/// A queue without a type of its own is a classic one, also if its vhost has since got another default.
fn name_classic_queues(file: &mut Map<String, Value>) {
    let vhosts = file.get("vhosts").map_or(&[][..], items).iter();
    let vhosts = vhosts.filter(|it| matches!(text(&it["metadata"], "default_queue_type"), "quorum" | "stream"));
    let vhosts: BTreeSet<_> = vhosts.map(|it| text(it, "name").to_owned()).collect();
    for queue in file.get_mut("queues").and_then(Value::as_array_mut).into_iter().flatten() {
        if vhosts.contains(text(queue, "vhost"))
            && let Some(arguments) = queue.get_mut("arguments").and_then(Value::as_object_mut)
        {
            arguments.entry("x-queue-type").or_insert("classic".into());
        }
    }
}

/// Takes out the server-named queues that outlast their consumers, with their bindings. An import passes over those
/// unless Leveret has exported them, so they get a file that says so.
fn split_off_server_named(file: &mut Map<String, Value>) -> Map<String, Value> {
    let mut take = |section: &str, is_taken: &dyn Fn(&Value) -> bool| -> Vec<_> {
        let entries = file.get_mut(section).and_then(Value::as_array_mut);
        entries.into_iter().flat_map(|entries| entries.extract_if(.., |entry| is_taken(entry))).collect()
    };
    let queues = take("queues", &|it| text(it, "name").starts_with("amq.gen-") && it["auto_delete"] != true);
    let names: BTreeSet<_> = queues.iter().map(|it| (text(it, "vhost"), text(it, "name"))).collect();
    let bindings = take("bindings", &|it| {
        it["destination_type"] == "queue" && names.contains(&(text(it, "vhost"), text(it, "destination")))
    });
    let entries = [("product_name", PRODUCT.into()), ("queues", queues.into()), ("bindings", bindings.into())];
    entries.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

impl Definitions {
    pub fn fetch(old: &Side) -> Result<Self, Error> {
        let Value::Object(mut file) = old.api.get("definitions")? else {
            return Err(Error::new(format!("{} did not answer with definitions", old.api.base)));
        };
        for (section, key) in [("users", "name"), ("permissions", "user")] {
            if let Some(entries) = file.get_mut(section).and_then(Value::as_array_mut) {
                entries.retain(|entry| !entry[key].as_str().is_some_and(|name| name.starts_with(USER_PREFIX)));
            }
        }
        name_classic_queues(&mut file);
        Ok(Self { server_named: split_off_server_named(&mut file), file, imported: BTreeSet::new() })
    }

    pub fn is_from_leveret(&self) -> bool {
        self.file.get("product_name").is_some_and(|name| name == PRODUCT)
    }

    fn entries(&self, section: &str) -> &[Value] {
        self.file.get(section).map_or(&[], items)
    }

    pub fn has_delayed_exchanges(&self) -> bool {
        self.entries("exchanges").iter().any(|entry| entry["type"] == DELAYED_TYPE)
    }

    pub fn has_links(&self) -> bool {
        self.entries("parameters").iter().any(|entry| is_link("parameters", entry))
    }

    /// One that the broker does not list comes from LDAP or the like, and is taken at its word.
    pub fn lets_read(&self, user: &[u8], vhost: &str) -> bool {
        let is_user = |name: &Value| name.as_str().is_some_and(|name| name.as_bytes() == user);
        let reads_all =
            |it: &Value| is_user(&it["user"]) && it["vhost"] == vhost && it["read"] == ".*" && it["configure"] == ".*";
        !self.entries("users").iter().any(|it| is_user(&it["name"]))
            || self.entries("permissions").iter().any(reads_all)
    }

    pub fn dry_run(&self, new: &Side) -> Result<Report, Error> {
        let answer =
            new.api.send(Method::POST, "definitions-dry-run", &Value::Object(self.file.clone()).to_string())?;
        serde_json::from_value(answer).map_err(Error::new)
    }

    /// Imports those entries that `is_chosen` picks, and that it has not imported before.
    fn import(&mut self, new: &Side, is_chosen: impl Fn(&str, &Value) -> bool) -> Result<(), Error> {
        self.import_file(self.file.clone(), new, &is_chosen)?;
        self.import_file(self.server_named.clone(), new, &is_chosen)
    }

    fn import_file(
        &mut self,
        mut file: Map<String, Value>,
        new: &Side,
        is_chosen: impl Fn(&str, &Value) -> bool,
    ) -> Result<(), Error> {
        let mut added = Vec::new();
        for (section, entries) in &mut file {
            entries.as_array_mut().into_iter().for_each(|entries| {
                entries.retain(|entry| {
                    let key = (section.clone(), entry.to_string());
                    let is_kept = is_chosen(section, entry) && !self.imported.contains(&key);
                    added.extend(is_kept.then_some(key));
                    is_kept
                });
            });
        }
        if !added.is_empty() {
            let answer = new.api.send(Method::POST, "definitions?report=true", &Value::Object(file).to_string());
            let answer = answer.map_err(|error| Error::new(format!("the definitions are refused: {error}")))?;
            let report: Option<Report> = serde_json::from_value(answer).map_err(Error::new)?;
            report.iter().for_each(import::print_warnings);
            self.imported.extend(added);
        }
        Ok(())
    }

    pub fn import_new(&mut self, new: &Side) -> Result<(), Error> {
        let own = new.api.stored_user()?;
        let is_own_login = |section: &str, entry: &Value| section == "users" && entry["name"].as_str() == own;
        self.import(new, |section, entry| !is_link(section, entry) && !is_own_login(section, entry))
    }

    pub fn import_held_back(&mut self, new: &Side) -> Result<(), Error> {
        self.admit_to_links(new)?;
        self.import(new, |_, _| true)
    }

    /// Links have the rights of the user who imports them, who may have none in the vhosts that the command has made.
    fn admit_to_links(&self, new: &Side) -> Result<(), Error> {
        let entered = self.entries("parameters").iter().filter(|it| is_link("parameters", it)).flat_map(|it| {
            let [component, vhost] = ["component", "vhost"].map(|key| it[key].as_str().unwrap_or_default());
            settings::check(component.as_bytes(), &vhost.into(), &it["value"]).unwrap_or_default()
        });
        // The links that a token imports have the broker's own rights.
        let Some(user) = new.api.stored_user()? else { return Ok(()) };
        for vhost in BTreeSet::from_iter(entered.map(|vhost| vhost.to_string())) {
            let route = path("permissions", &[&vhost, user]);
            if self.entries("vhosts").iter().any(|it| it["name"] == *vhost) && new.api.find(&route)?.is_none() {
                new.api.put(&route, &json!({"configure": ".*", "write": ".*", "read": ".*"}))?;
                eprintln!(
                    "leveret: user '{user}' is given every permission in vhost '{vhost}', for the sake of its links"
                );
            }
        }
        Ok(())
    }

    /// Imports what is new or has changed on the old broker. What has since been changed here stays.
    pub fn refresh(&mut self, old: &Side, new: &Side) -> Result<(), Error> {
        Self { file: self.file, server_named: self.server_named, .. } = Self::fetch(old)?;
        self.import_new(new)
    }
}
