//! Definitions as JSON, in RabbitMQ's format.
//!
//! `read` and `write` convert one definition, for the API's routes and for files alike. `export` writes a whole file.
//! `import` turns a whole file into a [`Plan`], which the API or the server's start then submits as one change.

pub(super) mod export;
mod import;
pub(super) mod limits;
pub(super) mod read;
pub mod report;
pub(super) mod write;

pub(super) use self::import::Import;
use self::report::Report;
use crate::catalog::{Catalog, DefinitionCommand, MemoryLimit, Refusal};

/// The commands that add a definitions file to a catalog, the entry of the file that each comes from, and the report.
#[derive(Debug, Default)]
pub struct Plan {
    pub commands: Vec<DefinitionCommand>,
    pub entries: Entries,
    pub report: Report,
}

impl Plan {
    /// Puts commands that come from elsewhere before the file's. An error calls them `label`.
    pub fn prepend(&mut self, commands: Vec<DefinitionCommand>, label: &str) {
        self.entries.0.splice(..0, commands.iter().map(|_| label.into()));
        self.commands.splice(..0, commands);
    }
}

#[derive(Debug, Default)]
pub struct Entries(Vec<String>);

impl Entries {
    /// Says which entry the writer refused, and why.
    pub fn explain(&self, refusal: &Refusal) -> String {
        format!(
            "{}: {}",
            refusal.command.and_then(|at| self.0.get(at)).map_or("the file", |entry| entry),
            refusal.error.reason
        )
    }
}

/// Reads a whole definitions file. An error names the bad entries.
pub fn plan(json: &[u8], catalog: &Catalog, memory_limit: MemoryLimit) -> Result<Plan, String> {
    let plan = Import::plan(json, catalog, None, None, memory_limit).map_err(|error| error.reason)?;
    plan.report.check().map(|()| plan)
}
