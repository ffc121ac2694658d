//! `leveret import`, which loads a definitions file or, as a dry run, only reports on it.

use std::io::{self, Read};
use std::path::Path;

use ureq::http::Method;

use super::api::path;
use super::arguments::Import;
use super::output;
use crate::cli::print;
use crate::cli::terminal::escape_controls;
use crate::management::definitions::report::{Finding, Report};
use crate::server::{Error, text_file};

pub fn import(import: &Import) -> Result<(), Error> {
    // First, since the password may be the first line of standard input.
    let api = import.target().connect()?;
    let definitions = read(import.file.as_deref())?;
    let vhost = import.vhost.as_deref();
    let route = match import.dry_run {
        true => path("definitions-dry-run", vhost.as_slice()),
        false => path("definitions", vhost.as_slice()) + "?report=true",
    };
    let answer = api.send(Method::POST, &route, &definitions)?;
    // RabbitMQ and Leveret 0.1 import the file, and answer with no report.
    let report: Option<Report> = serde::Deserialize::deserialize(&answer).map_err(Error::new)?;
    let report = report.unwrap_or_default();
    if import.json {
        print(&output::json(&answer))?;
    } else if import.dry_run {
        print(&describe_dry_run(&report))?;
    } else {
        print_warnings(&report);
    }
    match report.error_count {
        0 => Ok(()),
        count => Err(Error::new(format!("the file would be refused for {}", counted(count, "error")))),
    }
}

fn read(file: Option<&Path>) -> Result<String, Error> {
    if let Some(file) = file {
        return text_file::read(file);
    }
    let (name, mut bytes) = (Path::new("standard input"), Vec::new());
    io::stdin().read_to_end(&mut bytes).map_err(|error| Error::in_file(name, error))?;
    text_file::decode(name, bytes)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `count` may be more than the report lists.
fn lines(prefix: &str, findings: &[Finding], count: usize) -> String {
    let unlisted = (count > findings.len()).then(|| format!("and {} more", count - findings.len()));
    findings
        .iter()
        .map(Finding::to_string)
        .chain(unlisted)
        .map(|line| format!("{prefix}: {}\n", escape_controls(&line)))
        .collect()
}

pub fn print_warnings(report: &Report) {
    eprint!("{}", lines("leveret: warning", &report.warnings, report.warning_count));
}

pub fn describe_dry_run(report: &Report) -> String {
    let findings =
        lines("warning", &report.warnings, report.warning_count) + &lines("error", &report.errors, report.error_count);
    if report.error_count > 0 {
        return findings;
    }
    let loaded: Vec<_> = report.loaded.iter().map(|(section, count)| format!("{section}: {count}")).collect();
    let loaded = if loaded.is_empty() { "nothing new".into() } else { escape_controls(&loaded.join(", ")) };
    format!("{findings}The file would load, with {} ({loaded}).\n", counted(report.warning_count, "warning"))
}
