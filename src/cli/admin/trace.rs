//! `leveret trace`. The broker sends a line of JSON for each step, and this prints them as they come.

use std::io::{BufRead, BufReader};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::api::path;
use super::arguments::Trace;
use super::output::{cell, duration, items, time_of_day, write_out};
use super::progress::Progress;
use crate::cli::terminal::escape_controls;
use crate::server::Error;

/// How soon it notices Ctrl-C.
const CANCEL_CHECK: Duration = Duration::from_millis(100);

/// The step in words, without its name.
fn details(step: &Value) -> String {
    let text = |field: &str| cell(&step[field]);
    let when = |is_so: bool, words: &str| if is_so { words.into() } else { String::new() };
    let time = |field: &str| when(!step[field].is_null(), &format!(", {field} {}", duration(&step[field])));
    let place = match &step["delayed_exchange"] {
        Value::Null => text("queue"),
        exchange => format!("delayed exchange {}", cell(exchange)),
    };
    let client = match step["channel"].as_u64() {
        Some(0) => format!("{} over HTTP", text("user")),
        _ => format!("{} on {} ({})", text("user"), text("connection"), text("channel")),
    };
    let delayed = items(&step["delayed_exchanges"]).iter().map(|name| format!("delayed exchange {}", cell(name)));
    let targets = items(&step["queues"]).iter().map(cell).chain(delayed).collect::<Vec<_>>().join(", ");
    let notes = when(step["redelivered"] == true, ", redelivered") + &when(step["no_ack"] == true, ", needs no ack");
    match step["step"].as_str().unwrap_or_default() {
        "published" => {
            let (exchange, key, bytes) = (text("exchange"), text("routing_key"), text("payload_bytes"));
            format!("by {client} to exchange {exchange} with key {key}, {bytes} bytes")
        }
        "routed" if targets.is_empty() => "nowhere".into(),
        "routed" => format!("to {targets}{}", time("waited")),
        "returned" | "confirmed" | "nacked" => "to the publisher".into(),
        "queued" | "stored" => format!("in {place} on {}", text("node")),
        "replicated" => format!("to a majority of the members of {place}"),
        "refused" => format!("by {place}: {}", text("reason")),
        "delivered" => {
            format!("from {place} to consumer {} of {client}{notes}{}", text("consumer_tag"), time("waited"))
        }
        "got" => format!("from {place} by {client}{notes}{}", time("waited")),
        "requeued" => format!("in {place}: {}{}", text("reason"), time("held")),
        "dead_lettered" if targets.is_empty() => format!("from {place}: {}", text("reason")),
        "dead_lettered" => format!("from {place} to {targets}: {}", text("reason")),
        "dropped" if step["queue"].is_null() => text("reason"),
        "dropped" => format!("from {place}: {}", text("reason")),
        _ => format!("in {place}{}{}", time("held"), time("waited")),
    }
}

fn describe(step: &Value) -> String {
    let name = cell(&step["step"]);
    let words = match &*name {
        "left_out" => {
            format!("{} steps were left out, since they came too fast; try a narrower --match", step["count"])
        }
        "node_missing" => format!("steps on {} are left out: {}", cell(&step["node"]), cell(&step["reason"])),
        "ended" => {
            let left_out = Some(&step["left_out"]).filter(|count| **count != 0);
            let left_out = left_out.map(|count| format!(", and left out {count} steps")).unwrap_or_default();
            return format!(
                "traced {} message{}{left_out}",
                step["messages"],
                if step["messages"] == 1 { "" } else { "s" }
            );
        }
        _ => {
            let id = step["message_id"].as_str().map(|id| format!(" {id}")).unwrap_or_default();
            let (message, name) = (format!("#{}{id}", step["message"]), name.replace('_', "-"));
            let (elapsed, gap) = (duration(&step["elapsed"]), format!("+{}", duration(&step["since_previous"])));
            format!("{message:<12} {elapsed:>9} {gap:>10}  {name:<13} {}", details(step))
        }
    };
    let millis = step["timestamp"].as_u64().unwrap_or_default();
    format!("{}.{:03}  {words}", time_of_day(millis), millis % 1000)
}

pub fn trace(trace: &Trace) -> Result<(), Error> {
    let body = json!({"match": trace.matches, "seconds": trace.seconds});
    let answer = trace.target().connect()?.follow(&path("trace", &[&trace.vhost]), &body)?;
    let (progress, (sender, lines)) = (Progress::start()?, mpsc::sync_channel(256));
    thread::spawn(move || BufReader::new(answer).lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));

    let heading = format!("tracing for {} s; times of day are in UTC\n", trace.seconds);
    let (mut is_read, mut separator, mut outcome) = (write_out(if trace.json { "[\n" } else { &heading })?, "", None);
    while is_read && outcome.is_none() && !progress.is_cancelled() {
        let step = match lines.recv_timeout(CANCEL_CHECK) {
            Err(RecvTimeoutError::Timeout) => continue,
            line => line.ok().and_then(|line| serde_json::from_str::<Value>(&line).ok()),
        };
        let Some(step) = step else {
            outcome = Some(Err(Error::new("the broker ended the trace before its time")));
            break;
        };
        if step["step"] == "ended" {
            outcome = Some(step["error"].as_str().map_or(Ok(()), |error| Err(Error::new(error))));
        }
        if !trace.json {
            is_read = write_out(&(escape_controls(&describe(&step)) + "\n"))?;
        } else if outcome.is_none() {
            is_read = write_out(&format!("{separator}{}\n", escape_controls(&step.to_string())))?;
            separator = ",";
        }
    }
    if trace.json && is_read {
        write_out("]\n")?;
    }
    outcome.unwrap_or(Ok(()))
}
