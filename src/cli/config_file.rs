//! Reads the config file and lays the environment over it. An error names the line or the variable that is at fault.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::environment::{self, Setting};
use crate::server::{Error, text_file};

/// Text that is pasted from a web page often has these characters, which look like TOML's own spaces and quotes.
const TYPOGRAPHIC_CHARACTERS: [char; 5] = ['\u{a0}', '‘', '’', '“', '”'];
/// The starts of two of serde's messages.
const UNKNOWN_KEY: &str = "unknown field `";
const MISSING_KEY: &str = "missing field `";

/// The file that the flag or the environment names, if any.
pub fn locate(flag: Option<PathBuf>) -> Result<Option<PathBuf>, Error> {
    Ok(flag.or(environment::variable("LEVERET_CONFIG")?.map(PathBuf::from)))
}

/// Says where an unknown key belongs, if it is known elsewhere. That happens when its table's heading is still commented out.
fn misplaced_key(message: &str) -> Option<String> {
    let (key, _) = message.strip_prefix(UNKNOWN_KEY)?.split_once('`')?;
    environment::keys().find_map(|known| match known.split_once('.') {
        None => (known == key).then(|| "; it belongs above the first table".into()),
        Some((table, name)) => (name == key).then(|| format!("; it belongs in the table [{table}]")),
    })
}

fn cause(error: &toml::de::Error) -> String {
    error.message().replacen(" field `", " key `", 1)
}

fn error_in_file(path: &Path, text: &str, error: &toml::de::Error) -> Error {
    // The line itself is not quoted, since it may hold a password.
    let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
    let line = before.split(|byte| *byte == b'\n').count();
    let is_pasted = text.lines().nth(line - 1).is_some_and(|line| line.contains(TYPOGRAPHIC_CHARACTERS));
    let hint = if is_pasted { "; the line has a no-break space or curly quotes" } else { "" };
    let place = misplaced_key(error.message()).unwrap_or_default();
    Error::new(format!("{}, line {line}: {}{place}{hint}", path.display(), cause(error)))
}

fn insert(table: &mut Table, setting: &Setting) {
    let (table, name) = match setting.key.split_once('.') {
        None => (table, setting.key),
        Some((outer, name)) => match table.entry(outer).or_insert(Table::new().into()) {
            Value::Table(inner) => (inner, name),
            // The file's own check refuses this.
            _ => return,
        },
    };
    table.insert(name.into(), setting.value.clone());
}

/// Names the variable for a key that a table lacks, when that table has other keys from the environment.
fn missing_key(error: &toml::de::Error, table: &Table, settings: &[Setting]) -> Option<Error> {
    let (name, _) = error.message().strip_prefix(MISSING_KEY)?.split_once('`')?;
    settings.iter().find_map(|setting| {
        let (outer, _) = setting.key.split_once('.').filter(|(outer, _)| table[*outer].get(name).is_none())?;
        let key = environment::keys().find(|key| key.split_once('.') == Some((outer, name)))?;
        let (given, missing) = (&setting.variable, environment::variable_of(key));
        Some(Error::new(format!("{given} also needs {missing}, or the key {name} in [{outer}]")))
    })
}

/// The settings of the file, if there is one, and of those of the environment's keys that are wanted.
pub fn read<T: DeserializeOwned>(path: Option<&Path>, is_wanted: impl Fn(&str) -> bool) -> Result<T, Error> {
    // Each source is checked by itself first. A key that it lacks may come from another.
    let is_fault = |error: &toml::de::Error| !error.message().starts_with(MISSING_KEY);
    let (mut table, mut lacking_in_file) = (Table::new(), None);
    if let Some(path) = path {
        let text = text_file::read(path)?;
        let explain = |error| error_in_file(path, &text, &error);
        match toml::from_str::<T>(&text) {
            Err(error) if is_fault(&error) => return Err(explain(error)),
            outcome => lacking_in_file = outcome.err().map(explain),
        }
        table = text.parse().map_err(explain)?;
    }
    let settings = environment::settings(is_wanted)?;
    for setting in &settings {
        let mut alone = Table::new();
        insert(&mut alone, setting);
        if let Some(error) = alone.try_into::<T>().err().filter(is_fault) {
            return Err(Error::new(format!("{}: {}", setting.variable, cause(&error))));
        }
        insert(&mut table, setting);
    }
    table.clone().try_into().map_err(|error| {
        let lacking = missing_key(&error, &table, &settings).or(lacking_in_file.filter(|_| !is_fault(&error)));
        lacking.unwrap_or_else(|| Error::in_file(path.unwrap_or(Path::new("the environment")), cause(&error)))
    })
}
