//! The tables that the command ends with.

use serde_json::{Value, json};

use super::row::Row;
use crate::cli::admin::import;
use crate::cli::admin::output::{self, print_table};
use crate::cli::print;
use crate::management::definitions::report::Report;
use crate::server::Error;

fn table(columns: &[&str], rows: &[Value]) -> Result<(), Error> {
    print_table(&output::rows(columns, rows))
}

pub fn print_counts(rows: &[&Row], as_json: bool) -> Result<(), Error> {
    let with_result = |row: &&Row| {
        let mut value = json!(row);
        value["short"] = row.is_short().into();
        value["result"] = match (&row.problem, row.is_short()) {
            (Some(problem), true) => format!("SHORT: {problem}"),
            (None, true) => "SHORT".into(),
            (Some(problem), false) => format!("passed over: {problem}"),
            (None, false) if row.is_stream() => "copied".into(),
            (None, false) => "ok".into(),
        }
        .into();
        value
    };
    let rows: Vec<_> = rows.iter().map(with_result).collect();
    if as_json {
        return print(&output::json(&json!({"queues": rows})));
    }
    table(&["vhost", "queue", "type", "found", "moved", "left", "result"], &rows)
}

pub fn dry_run(rows: &[&Row], findings: &Report, has_links: bool, as_json: bool) -> Result<(), Error> {
    let is_passed_over = |row: &Row| {
        findings.warnings.iter().any(|it| {
            let subject = &it.subject;
            (subject.section.as_deref(), subject.vhost.as_ref(), subject.name.as_ref())
                == (Some("queues"), Some(&row.vhost), Some(&row.queue))
                && it.message.starts_with("it is passed over")
        })
    };
    let describe = |row: &&Row| {
        let action = match row {
            _ if row.is_exclusive => "pass over: it is exclusive",
            _ if !row.queue.starts_with("sharding: ") && is_passed_over(row) => "leave there: it is not imported",
            _ if row.is_stream() => "copy, under new offsets and times",
            _ => "move",
        };
        json!({"vhost": row.vhost, "queue": row.queue, "type": row.kind, "messages": row.found, "action": action})
    };
    let rows: Vec<_> = rows.iter().map(describe).collect();
    if as_json {
        print(&output::json(&json!({"definitions": findings, "queues": rows})))?;
    } else {
        print(&import::describe_dry_run(findings))?;
        if has_links {
            print("Its shovels and federation links would start here once the messages have moved.")?;
        }
        table(&["vhost", "queue", "type", "messages", "action"], &rows)?;
    }
    match findings.error_count {
        0 => Ok(()),
        _ => Err(Error::new("the definitions would be refused")),
    }
}
