//! Tables for people, and JSON for scripts.

use std::io::{self, ErrorKind, Write};

use serde_json::Value;
use tabwriter::TabWriter;

use crate::cli::print;
use crate::cli::terminal::escape_controls;
use crate::server::Error;

pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// A dotted path reaches inside.
pub fn field<'a>(object: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.').try_fold(object, |value, name| value.get(name))
}

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) if text.is_empty() => "\"\"".into(),
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => format!("{:.2}", number.as_f64().unwrap_or_default()),
        Value::Array(values) if values.is_empty() => "-".into(),
        Value::Array(values) => values.iter().map(cell).collect::<Vec<_>>().join(", "),
        value => value.to_string(),
    }
}

/// Microseconds, in a unit that suits them.
pub fn duration(micros: &Value) -> String {
    match micros.as_f64() {
        None => cell(micros),
        Some(micros) if micros < 1e3 => format!("{micros:.0} µs"),
        Some(micros) if micros < 1e6 => format!("{:.1} ms", micros / 1e3),
        Some(micros) if micros < 600e6 => format!("{:.2} s", micros / 1e6),
        Some(micros) => format!("{:.1} min", micros / 60e6),
    }
}

/// A timestamp as `14:03:07`, in UTC.
pub fn time_of_day(millis: u64) -> String {
    let seconds = millis / 1000;
    format!("{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// A heading, and a row for each object.
pub fn rows<'a>(columns: &[&str], objects: impl IntoIterator<Item = &'a Value>) -> Vec<Vec<String>> {
    let row = |object| columns.iter().map(|column| cell(field(object, column).unwrap_or(&Value::Null))).collect();
    [columns.iter().map(ToString::to_string).collect()].into_iter().chain(objects.into_iter().map(row)).collect()
}

/// Aligns the columns of neighbouring rows. An empty row starts a new table.
pub fn format_table(rows: &[Vec<String>]) -> Result<String, Error> {
    let mut table = TabWriter::new(Vec::new());
    for row in rows {
        let cells: Vec<_> = row.iter().map(|cell| escape_controls(cell)).collect();
        writeln!(table, "{}", cells.join("\t")).map_err(Error::new)?;
    }
    Ok(String::from_utf8_lossy(&table.into_inner().map_err(Error::new)?).into_owned())
}

pub fn print_table(rows: &[Vec<String>]) -> Result<(), Error> {
    print(&format_table(rows)?)
}

/// Returns whether anybody still reads it.
pub fn write_out(text: &str) -> Result<bool, Error> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Error::new(format!("cannot write: {error}"))),
        outcome => Ok(outcome.is_ok()),
    }
}

pub fn json(value: &Value) -> String {
    format!("{value:#}").lines().map(|line| escape_controls(line) + "\n").collect()
}
