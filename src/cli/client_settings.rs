//! The values of the settings that say what clients may do and what they get by default.

use std::time::Duration;

use serde::Deserialize;

use super::values::as_flag_text;
use crate::amqp::Name;
use crate::catalog::QueueType;
use crate::time::MILLIS_MAX;

/// An array of names, or one text with commas.
#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct LoopbackUsers(pub Vec<Name>);

impl TryFrom<toml::Value> for LoopbackUsers {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let names = match &value {
            toml::Value::String(list) => Some(list.split(',').map(str::trim).filter(|it| !it.is_empty()).collect()),
            toml::Value::Array(names) => names.iter().map(toml::Value::as_str).collect::<Option<Vec<_>>>(),
            _ => None,
        };
        let names = names.ok_or("expected users as in [\"guest\"], or [] to let all of them in from anywhere")?;
        // Such a name would match nobody, and so would open the broker to the user who was meant.
        let is_stray = |it: char| it.is_whitespace() || "\"'“”‘’[];".contains(it);
        if value.is_str() && names.iter().any(|name| name.contains(is_stray)) {
            return Err("expected names with commas between them, as in guest,admin; a name with a space, a quote, a \
                 semicolon or a bracket needs an array, as in [\"guest\", \"the admin\"]");
        }
        Ok(Self(names.into_iter().map(Name::from).collect()))
    }
}

/// A number of milliseconds, or `off`.
#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct ConsumerTimeout(pub Option<Duration>);

impl TryFrom<toml::Value> for ConsumerTimeout {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = as_flag_text(&value);
        match text.parse::<u64>() {
            // People write huge ones to mean never.
            Ok(millis @ 1..) => Ok(Self(Some(Duration::from_millis(millis.min(MILLIS_MAX as u64))))),
            _ if text == "off" => Ok(Self(None)),
            _ => Err(format!("expected a number of milliseconds above 0, as in 1800000, or \"off\", not {text}")),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct DefaultQueueType(pub QueueType);

impl TryFrom<toml::Value> for DefaultQueueType {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let text = as_flag_text(&value);
        let kind = QueueType::named(text.as_bytes());
        kind.map(Self).ok_or_else(|| format!("expected \"classic\", \"quorum\" or \"stream\", not {text}"))
    }
}
