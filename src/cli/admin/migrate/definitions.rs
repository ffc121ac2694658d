//! The old broker's definitions, on their way here.
//!
//! Two kinds are held back until the messages have moved. Shovels and upstreams would compete with the command, and
//! with their originals. The entry for the command's own login here may change its password or take its tag.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};
use ureq::http::Method;

use super::access::{Side, USER_PREFIX};
use crate::cli::admin::api::path;
use crate::cli::admin::import;
use crate::cli::admin::output::items;
use crate::links::settings::{self, is_of_links};
use crate::management::definitions::report::Report;
use crate::server::Error;

pub struct Definitions {
    file: Map<String, Value>,
    /// The entries that have been imported, each as its section and its text.
    imported: BTreeSet<(String, String)>,
}

fn is_link(section: &str, entry: &Value) -> bool {
    section == "parameters" && entry["component"].as_str().is_some_and(|it| is_of_links(it.as_bytes()))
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
        Ok(Self { file, imported: BTreeSet::new() })
    }

    fn entries(&self, section: &str) -> &[Value] {
        self.file.get(section).map_or(&[], items)
    }

    pub fn has_links(&self) -> bool {
        self.entries("parameters").iter().any(|entry| is_link("parameters", entry))
    }

    /// One that the broker does not list comes from LDAP or the like, and is taken at its word.
    pub fn lets_read(&self, user: &[u8], vhost: &str) -> bool {
        let is_user = |name: &Value| name.as_str().is_some_and(|name| name.as_bytes() == user);
        let reads_all = |it: &Value| is_user(&it["user"]) && it["vhost"] == vhost && it["read"] == ".*";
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
        let (mut file, mut added) = (self.file.clone(), Vec::new());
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
        let is_own_login = |section: &str, entry: &Value| section == "users" && entry["name"] == *new.api.user;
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
        let user = &new.api.user;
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
        self.file = Self::fetch(old)?.file;
        self.import_new(new)
    }
}
