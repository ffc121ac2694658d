//! AMQP's names and field tables as JSON, and back.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value as Json};

use super::error::{Error, Result};
use crate::amqp::{Name, OwnedTable, Table, Value, json, text};

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.serialize_str(&text(self))
    }
}

impl Serialize for OwnedTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        from_table(self.view()).serialize(serializer)
    }
}

/// Of a repeated key, the first counts, as it does everywhere in the broker.
pub fn from_table(table: Table<'_>) -> Map<String, Json> {
    let mut map = Map::new();
    for (key, value) in table.iter() {
        map.entry(text(key)).or_insert_with(|| from_value(value));
    }
    map
}

fn from_value(value: Value<'_>) -> Json {
    match value {
        Value::Void => Json::Null,
        Value::Bool(value) => value.into(),
        Value::Int(value) => value.into(),
        // JSON has no NaN or infinity, so those become null.
        Value::Float(value) => value.into(),
        Value::Decimal { scale, digits } => (f64::from(digits) / 10f64.powi(scale.into())).into(),
        Value::Timestamp(seconds) => seconds.into(),
        Value::Str(bytes) => text(bytes).into(),
        Value::Bytes(bytes) => BASE64.encode(bytes).into(),
        Value::Array(array) => array.iter().map(from_value).collect(),
        Value::Table(table) => from_table(table).into(),
    }
}

/// Its fields are in the order of their keys.
pub fn to_table(map: &Map<String, Json>) -> Result<OwnedTable> {
    json::to_table(map).map_err(Error::bad)
}

/// Checks that a name fits AMQP's short string.
pub fn short(what: &str, bytes: &[u8]) -> Result<Name> {
    if bytes.len() > 255 {
        return Err(Error::bad(format!("{what} has {} bytes, and the limit is 255", bytes.len())));
    }
    Ok(bytes.into())
}
