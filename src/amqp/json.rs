//! Field tables from JSON objects, as the HTTP API and the parameters of links give them.

use serde_json::{Map, Value as Json};

use super::{OwnedTable, Put, Table, Value};

/// Its fields are in the order of their keys.
pub fn to_table(map: &Map<String, Json>) -> Result<OwnedTable, String> {
    let mut bytes = Vec::new();
    write_fields(map, &mut bytes)?;
    Ok(Table::parse(&bytes).map_err(|error| error.to_string())?.sorted())
}

fn write_fields(map: &Map<String, Json>, out: &mut Vec<u8>) -> Result<(), String> {
    map.iter().try_for_each(|(key, value)| {
        if key.len() > 255 {
            return Err(format!("a key has {} bytes, and the limit is 255", key.len()));
        }
        out.put_short_str(key.as_bytes());
        write_value(value, out)
    })
}

fn write_value(value: &Json, out: &mut Vec<u8>) -> Result<(), String> {
    let mut inner = Vec::new();
    let tag = match value {
        Json::Array(values) => values.iter().try_for_each(|value| write_value(value, &mut inner)).map(|()| b'A')?,
        Json::Object(map) => write_fields(map, &mut inner).map(|()| b'F')?,
        scalar => {
            let value = (scalar.as_str().map(Value::from))
                .or(scalar.as_bool().map(Value::Bool))
                .or(scalar.as_i64().map(Value::Int))
                .or(scalar.as_f64().map(Value::Float));
            value.unwrap_or(Value::Void).write(out);
            return Ok(());
        }
    };
    out.push(tag);
    out.put_long_str(&inner);
    Ok(())
}
