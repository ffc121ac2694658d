//! Environment variables: the one that stands for each key of the config file, and secrets that are in files.

use std::env::{self, VarError};
use std::path::{self, Path};

use toml::Value;

use crate::server::{Error, text_file};

/// How a variable's text becomes the value that the config file would have.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    /// One of a few words, in either case.
    Word,
    Number,
    Switch,
    /// A relative one starts at the working directory, and not at the config file.
    Path,
    /// Items with commas between them, or an array as in the file.
    List,
    /// A list for which an empty variable is a value.
    ListOrEmpty,
    /// It may be in a file, and keeps the spaces around it.
    Secret,
}

/// Every key of the config file. A table's keys have its name and a dot before them.
const KEYS: &[(&str, Kind)] = &[
    ("amqp", Kind::Text),
    ("amqps", Kind::Text),
    ("http", Kind::Text),
    ("https", Kind::Text),
    ("metrics", Kind::Text),
    ("data_dir", Kind::Path),
    ("definitions", Kind::Path),
    ("cores", Kind::List),
    ("busy_poll", Kind::Number),
    ("memory_limit", Kind::Text),
    ("disk_free_limit", Kind::Text),
    ("loopback_users", Kind::ListOrEmpty),
    ("heartbeat", Kind::Number),
    ("channel_max", Kind::Number),
    ("consumer_timeout", Kind::Word),
    ("default_queue_type", Kind::Word),
    ("event_exchange", Kind::Switch),
    ("node", Kind::Text),
    ("peers", Kind::List),
    ("peer_listen", Kind::Text),
    ("cluster_secret", Kind::Secret),
    ("tls.certificate", Kind::Path),
    ("tls.key", Kind::Path),
    ("tls.client_ca", Kind::Path),
    ("tls.require_client_certificate", Kind::Switch),
    ("tls.user_from", Kind::Word),
    ("peer_tls.certificate", Kind::Path),
    ("peer_tls.key", Kind::Path),
    ("peer_tls.ca", Kind::Path),
    ("default_user.name", Kind::Secret),
    ("default_user.password", Kind::Secret),
    ("default_user.vhost", Kind::Text),
    ("log.level", Kind::Word),
    ("log.format", Kind::Word),
    ("oauth.issuer", Kind::Text),
    ("oauth.audience", Kind::Text),
    ("oauth.jwks_url", Kind::Text),
    ("oauth.ca", Kind::Path),
];

/// Other variables for a key, which count in this order when its own is not set.
const ALIASES: [(&str, [&str; 2]); 3] = [
    ("default_user.name", ["LEVERET_DEFAULT_USER", "RABBITMQ_DEFAULT_USER"]),
    ("default_user.password", ["LEVERET_DEFAULT_PASS", "RABBITMQ_DEFAULT_PASS"]),
    ("default_user.vhost", ["LEVERET_DEFAULT_VHOST", "RABBITMQ_DEFAULT_VHOST"]),
];

const PREFIX: &str = "LEVERET_";
const FILE_SUFFIX: &str = "_FILE";

/// The variables, without the prefix, that are no keys but that the admin commands or the tests read.
const OTHERS: [&str; 14] = [
    "CONFIG",
    "URL",
    "USER",
    "PASSWORD",
    "PASSWORD_FILE",
    "NEW_PASSWORD",
    "NEW_PASSWORD_FILE",
    "FROM_PASSWORD",
    "FROM_PASSWORD_FILE",
    "CA",
    "CERTIFICATE",
    "KEY",
    "BIN",
    "PLACEMENT",
];

/// A key's value, and the variable that it came from.
pub struct Setting {
    pub key: &'static str,
    pub variable: String,
    pub value: Value,
}

pub fn keys() -> impl Iterator<Item = &'static str> {
    KEYS.iter().map(|(key, _)| *key)
}

pub fn variable_of(key: &str) -> String {
    format!("{PREFIX}{}", key.replace('.', "_").to_uppercase())
}

/// The variables that can set a key. The first one that is set counts.
fn variables_of(key: &str) -> impl Iterator<Item = String> {
    let aliases = ALIASES.iter().filter(move |(of, _)| *of == key).flat_map(|(_, names)| names);
    [variable_of(key)].into_iter().chain(aliases.map(ToString::to_string))
}

fn variable_even_if_empty(name: &str) -> Result<Option<String>, Error> {
    match env::var(name) {
        Err(VarError::NotUnicode(_)) => Err(Error::new(format!("{name} is not UTF-8"))),
        // A file of variables that was saved on Windows leaves a carriage return after each value.
        value => Ok(value.ok().map(|text| text.trim_end_matches('\r').into())),
    }
}

/// Reads a variable. An empty one counts as unset, since that is what templates make of a missing value.
pub fn variable(name: &str) -> Result<Option<String>, Error> {
    Ok(variable_even_if_empty(name)?.filter(|value| !value.is_empty()))
}

/// Reads a variable, or the file that the variable with `_FILE` after its name points to.
pub fn secret(name: &str) -> Result<Option<String>, Error> {
    let file_variable = format!("{name}{FILE_SUFFIX}");
    match (variable(name)?, variable(&file_variable)?) {
        (Some(_), Some(_)) => Err(Error::new(format!("{name} and {file_variable} are both set; keep one"))),
        (secret, None) => Ok(secret),
        (None, Some(path)) => {
            let refuse = |cause| Error::new(format!("{file_variable}: {cause}"));
            let text = text_file::read(Path::new(&path)).map_err(refuse)?;
            // Editors and `echo` end a file with a line break.
            match text.trim_end_matches(['\r', '\n']) {
                "" => Err(refuse(Error::in_file(Path::new(&path), "it is empty"))),
                secret => Ok(Some(secret.into())),
            }
        }
    }
}

/// Text that does not fit its kind stays text, and the key's own check then says what it expects.
fn read_value(name: &str, kind: Kind) -> Result<Option<Value>, Error> {
    let text = match kind {
        Kind::Secret => return Ok(secret(name)?.map(Value::String)),
        Kind::ListOrEmpty => variable_even_if_empty(name)?,
        _ => variable(name)?.filter(|text| !text.trim().is_empty()),
    };
    let Some(text) = text.as_deref().map(str::trim) else { return Ok(None) };
    // Docker's --env-file passes quotes on. They would name another directory, vhost or issuer than was meant.
    if matches!(kind, Kind::Text | Kind::Path) && text_file::is_in_quotes(text) {
        return Err(Error::new(format!("{name}: the quotes around {text} would be part of the value; leave them out")));
    }
    let value = match kind {
        Kind::Text | Kind::Secret => None,
        Kind::Word => Some(text.to_lowercase().into()),
        Kind::Number => text.parse::<Value>().ok().filter(Value::is_integer),
        Kind::Switch => match &*text.to_lowercase() {
            "true" | "1" => Some(true.into()),
            "false" | "0" => Some(false.into()),
            _ => None,
        },
        Kind::Path => {
            let path = path::absolute(text).map_err(|error| Error::new(format!("{name}: {error}")))?;
            Some(Value::try_from(path).map_err(|error| Error::new(format!("{name}: {error}")))?)
        }
        Kind::List | Kind::ListOrEmpty => text.parse::<Value>().ok().filter(Value::is_array),
    };
    Ok(Some(value.unwrap_or_else(|| text.into())))
}

/// What the environment has for the keys that are wanted.
pub fn settings(is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Setting>, Error> {
    let mut settings = Vec::new();
    for &(key, kind) in KEYS.iter().filter(|(key, _)| is_wanted(key)) {
        for variable in variables_of(key) {
            if let Some(value) = read_value(&variable, kind)? {
                settings.push(Setting { key, variable, value });
                break;
            }
        }
    }
    Ok(settings)
}

fn is_known(name: &str) -> bool {
    let sets = |&(key, kind): &(&str, Kind)| {
        let bare = name.strip_suffix(FILE_SUFFIX).filter(|_| kind == Kind::Secret).unwrap_or(name);
        variables_of(key).any(|variable| variable == bare)
    };
    // Kubernetes gives every pod the addresses of a service named leveret, as in LEVERET_PORT_5672_TCP.
    let is_of_a_service = name.contains("_PORT") || name.contains("_SERVICE_");
    KEYS.iter().any(sets) || OTHERS.contains(&&name[PREFIX.len()..]) || is_of_a_service
}

/// The variables that look like Leveret's and mean nothing to it. They may be misspelt, or belong to another program.
pub fn unknown_variables() -> Vec<String> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| name.starts_with(PREFIX) && !is_known(name)).collect()
}
