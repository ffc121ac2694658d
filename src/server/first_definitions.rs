//! What a broker defines at each start, before any client can connect: the first user, and the `definitions` file.
//!
//! The two are one atomic job. Otherwise a bad file would leave a first user behind, and the mended file would not
//! replace it.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Config, Error, FirstUser, text_file};
use crate::catalog::{
    Catalog, Change, Definition, DefinitionCommand, Exchange, MemoryLimit, NodeSettings, Refusal, Vhost,
};
use crate::logging::{Actor, Via};
use crate::management::definitions::report::Report;
use crate::management::definitions::{self, Entries, Plan};

pub struct FirstDefinitions<'a> {
    /// It is made only if there is no user yet.
    user: Option<FirstUser>,
    /// Its path and its text.
    file: Option<(&'a Path, String)>,
    memory_limit: MemoryLimit,
    has_event_exchange: bool,
    node_settings: Arc<NodeSettings>,
}

/// What is needed to tell the operator how a job ended. A job without a file needs nothing.
pub struct Explanation<'a>(Option<(&'a Path, Entries, Report)>);

fn read_file(path: &Path, memory_limit: MemoryLimit) -> Result<String, Error> {
    // Definitions take several times the memory of their text, so such a file is not even read.
    let most = memory_limit.bytes;
    if path.metadata().is_ok_and(|file| file.len() > most as u64) {
        let cause = format!("it is larger than the {most} bytes that definitions may take; raise memory_limit");
        return Err(Error::in_file(path, cause));
    }
    text_file::read(path)
}

/// A file that cannot be parsed counts as having users, and its import then reports the error.
fn has_users(json: &str) -> bool {
    #[derive(Deserialize)]
    struct Users {
        users: Option<Vec<IgnoredAny>>,
    }
    serde_json::from_str::<Users>(json).map_or(true, |file| file.users.is_some_and(|users| !users.is_empty()))
}

/// The event exchange and the default vhost, as far as they are missing. `new` are about to be added.
fn event_exchange<'c>(existing: impl Iterator<Item = &'c Change>, new: &[Definition]) -> Vec<Definition> {
    let exchange = Exchange::for_events();
    let is_vhost = |it: &Definition| matches!(it, Definition::Vhost(it) if it.name == exchange.vhost);
    let (mut has_vhost, mut has_exchange) = (false, false);
    for change in existing {
        let is_put = matches!(change, Change::Put(_));
        match change.definition() {
            Definition::Exchange(it) if (&it.vhost, &it.name) == (&exchange.vhost, &exchange.name) => {
                has_exchange = is_put
            }
            other if is_vhost(other) => has_vhost = is_put,
            _ => {}
        }
    }
    let vhost = Vhost { name: exchange.vhost.clone(), ..Vhost::default() };
    let vhost = (!has_vhost && !new.iter().any(is_vhost)).then(|| Definition::Vhost(vhost.into()));
    vhost.into_iter().chain((!has_exchange).then(|| Definition::Exchange(exchange.into()))).collect()
}

impl<'a> FirstDefinitions<'a> {
    pub fn read(config: &'a Config, memory_limit: MemoryLimit) -> Result<Self, Error> {
        let read = |path| read_file(path, memory_limit).map(|json| (path, json));
        let file = config.definitions.as_deref().map(read).transpose()?;
        let guest = || (!file.as_ref().is_some_and(|(_, json)| has_users(json))).then(FirstUser::default);
        Ok(Self {
            user: config.first_user.clone().or_else(guest),
            file,
            memory_limit,
            has_event_exchange: config.event_exchange,
            node_settings: config.node_settings.clone(),
        })
    }

    /// The job that adds the first user and the file to what the `existing` changes have made.
    pub fn plan<'c>(
        &self,
        existing: impl Iterator<Item = &'c Change> + Clone,
    ) -> Result<(Vec<DefinitionCommand>, Explanation<'a>), Error> {
        let mut user = self.user.as_ref().map_or(Ok(Vec::new()), |user| user.definitions(existing.clone()))?;
        // Another node of a cluster may be making its own first user at this moment, and only one of them may.
        let condition = (!user.is_empty()).then_some(DefinitionCommand::ExpectNoUsers);
        if self.has_event_exchange {
            user.extend(event_exchange(existing.clone(), &user));
        }
        let user_commands = condition.into_iter().chain(user.iter().cloned().map(DefinitionCommand::Put)).collect();
        let Some((path, json)) = &self.file else { return Ok((user_commands, Explanation(None))) };

        let mut catalog = Catalog::new(self.node_settings.clone());
        existing.for_each(|change| drop(catalog.apply(change)));
        for definition in &user {
            catalog.apply(&Change::Put(definition.clone()));
            // The writer will add these with the new vhost, and the file may bind to them.
            if let Definition::Vhost(vhost) = definition {
                let exchanges = Exchange::built_in(&vhost.name).map(|it| Definition::Exchange(it.into()));
                exchanges.for_each(|exchange| drop(catalog.apply(&Change::Put(exchange))));
            }
        }
        let plan = definitions::plan(json.as_bytes(), &catalog, self.memory_limit);
        let mut plan = plan.map_err(|cause| Error::in_file(path, cause))?;
        plan.prepend(user_commands, "the default user");
        let Plan { commands, entries, report } = plan;
        Ok((commands, Explanation(Some((*path, entries, report)))))
    }
}

impl Explanation<'_> {
    pub fn log_warnings(&self) {
        self.0.iter().for_each(|(_, _, report)| report.log_warnings());
    }

    pub fn log_success(&self) {
        self.0.iter().for_each(|(path, _, report)| report.log(&Actor::without_user(Via::Start), None, Some(path)));
    }

    pub fn error(&self, refusal: &Refusal) -> Error {
        match &self.0 {
            Some((path, entries, _)) => Error::in_file(path, entries.explain(refusal)),
            None => Error::new(&refusal.error.reason),
        }
    }
}
