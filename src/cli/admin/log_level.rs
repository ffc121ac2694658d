//! The command that shows or changes the level of a running broker's log.

use serde_json::json;

use super::arguments::LogLevel;
use super::output;
use crate::cli::print;
use crate::server::Error;

const ROUTE: &str = "log-level";

pub fn log_level(command: &LogLevel) -> Result<(), Error> {
    let api = command.target().connect()?;
    if let Some(level) = &command.level {
        api.put(ROUTE, &json!({"level": level}))?;
    }
    match (command.json, &command.level) {
        (true, _) => print(&output::json(&api.get(ROUTE)?)),
        (false, None) => print(&output::cell(&api.get(ROUTE)?["level"])),
        (false, Some(_)) => Ok(()),
    }
}
