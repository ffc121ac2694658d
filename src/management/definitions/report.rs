//! What an import did or would do, as plain data for the API, the command line and the log.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::amqp::Name;
use crate::logging::{Actor, audit};

/// Findings past this many in one list are only counted, so that a huge bad file cannot use up the memory.
const LISTED_MAX: usize = 100_000;
/// The log drops lines that come faster than it can write them.
const LOGGED_MAX: usize = 1000;
const ERRORS_IN_A_REFUSAL: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// A mistake, for which the whole file is refused.
    Invalid,
    /// The entry, or a part of it, is passed over.
    Skipped,
    /// It exists with other settings, which stay.
    Kept,
    /// It exists with other settings, which the file's replace.
    Replaced,
    /// It is loaded, and behaves differently than on RabbitMQ.
    Differs,
    /// The user's password hash is weak, or no password can match it.
    Password,
}

/// What a finding is about.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Subject {
    /// The file's list, such as `queues`. The whole file has none.
    pub section: Option<String>,
    /// The position in that list, from 0.
    pub index: Option<usize>,
    pub vhost: Option<String>,
    /// For a permission this is the user, and for a binding the source.
    pub name: Option<String>,
    /// Only a binding has one.
    pub destination: Option<String>,
}

/// As in `queues[3] "jobs" in vhost "/"`.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.section.as_deref().unwrap_or("the file"))?;
        self.index.iter().try_for_each(|index| write!(f, "[{index}]"))?;
        self.name.iter().try_for_each(|name| write!(f, " {name:?}"))?;
        self.destination.iter().try_for_each(|name| write!(f, " to {name:?}"))?;
        self.vhost.iter().try_for_each(|name| write!(f, " in vhost {name:?}"))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    #[serde(flatten)]
    pub subject: Subject,
    pub message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.subject, self.message)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// For each section, how many of its entries are in force after the import.
    pub loaded: BTreeMap<String, usize>,
    pub error_count: usize,
    pub errors: Vec<Finding>,
    pub warning_count: usize,
    pub warnings: Vec<Finding>,
}

impl Report {
    pub(super) fn add(&mut self, kind: FindingKind, subject: &Subject, message: impl fmt::Display) {
        let (list, count) = match kind {
            FindingKind::Invalid => (&mut self.errors, &mut self.error_count),
            _ => (&mut self.warnings, &mut self.warning_count),
        };
        *count += 1;
        if list.len() < LISTED_MAX {
            list.push(Finding { kind, subject: subject.clone(), message: message.to_string() });
        }
    }

    /// Fails with the first errors in one line, if there are any.
    pub fn check(&self) -> Result<(), String> {
        let mut errors: Vec<_> = self.errors.iter().take(ERRORS_IN_A_REFUSAL).map(Finding::to_string).collect();
        if self.error_count > errors.len() {
            errors.push(format!("and {} more, which a dry run lists", self.error_count - errors.len()));
        }
        if errors.is_empty() { Ok(()) } else { Err(errors.join("; ")) }
    }

    pub fn log_warnings(&self) {
        self.warnings.iter().take(LOGGED_MAX).for_each(|warning| tracing::warn!("import: {warning}"));
        if self.warning_count > LOGGED_MAX {
            tracing::warn!("import: {} more warnings, which a dry run lists", self.warning_count - LOGGED_MAX);
        }
    }

    /// Logs an import that has taken effect.
    pub fn log(&self, actor: &Actor, vhost: Option<&Name>, file: Option<&Path>) {
        self.log_warnings();
        let entries: usize = self.loaded.values().sum();
        audit!(
            actor,
            "definitions.imported",
            vhost = vhost.map(Name::to_string),
            file = file.map(|path| path.display().to_string()),
            entries = entries,
            warnings = self.warning_count,
        );
    }
}
