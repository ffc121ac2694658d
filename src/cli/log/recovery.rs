//! `leveret cluster recover` runs while its node is stopped, and has no log. So it leaves a note in the data directory,
//! of which the next start makes an audit line.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::logging::{Actor, Via, audit};
use crate::server::Error;

/// It has one note on each line.
const FILE: &str = "recoveries";

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recovery {
    OnlyMember,
    Rejoin { force: bool },
}

#[derive(Serialize, Deserialize)]
struct Note {
    recovery: Recovery,
    node: String,
    /// A user of the machine, and not of the broker.
    user: String,
    unix_time: u64,
}

pub fn leave_note(data_dir: &Path, recovery: Recovery, node: &str) -> Result<(), Error> {
    let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok());
    let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let note = Note { recovery, node: node.into(), user: user.unwrap_or_default(), unix_time };
    let (path, line) = (data_dir.join(FILE), serde_json::to_string(&note).map_err(Error::new)? + "\n");
    let file = OpenOptions::new().append(true).create(true).open(&path);
    let written = file.and_then(|mut file| file.write_all(line.as_bytes()).and_then(|()| file.sync_all()));
    written.map_err(|error| Error::in_file(&path, format!("the recovery is done, but will not be logged: {error}")))
}

pub(super) fn log_notes(data_dir: &Path) {
    let path = data_dir.join(FILE);
    let Ok(text) = fs::read_to_string(&path) else { return };
    for line in text.lines() {
        let Ok(Note { recovery, node, user, unix_time }) = serde_json::from_str(line) else {
            tracing::warn!(note = line, "`leveret cluster recover` has been run, and its note is damaged");
            continue;
        };
        let actor = Actor { user: user.as_str().into(), ..Actor::without_user(Via::Command) };
        match recovery {
            Recovery::OnlyMember => audit!(actor, "cluster.recovered", node = node, unix_time = unix_time),
            Recovery::Rejoin { force } => {
                audit!(actor, "node.reset", node = node, force = force, unix_time = unix_time)
            }
        }
    }
    if let Err(error) = fs::remove_file(&path) {
        tracing::warn!("cannot remove {path:?}, so the next start will log it again: {error}");
    }
}
