//! `leveret find`, `move`, `discard` and `redrive`. The broker does a stretch for each request, and says where to go on.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::api::{Target, path};
use super::arguments::{Discard, Find, Move, Redrive};
use super::output::{self, cell, items, write_out};
use super::progress::Progress;
use crate::cli::print;
use crate::cli::terminal::escape_controls;
use crate::server::Error;

/// How long a queue may be unavailable, as while it gets a new leader.
const UNAVAILABLE_MAX: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// The most messages that the API shows at once.
const COUNT_MAX: u64 = 1000;

struct Repair<'a> {
    target: Target<'a>,
    vhost: &'a str,
    queue: &'a str,
    route: &'static str,
    /// What it has done to a message.
    verb: &'static str,
    body: Value,
}

/// The sums over all stretches.
#[derive(Default)]
struct Totals {
    examined: u64,
    count: u64,
    not_dead: u64,
    queue_gone: u64,
    /// As of the last.
    unacked: u64,
}

fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

impl Repair<'_> {
    /// Asks for stretch after stretch. `take` sees each answer, may change the next request, and says whether to go on.
    fn run(
        &mut self,
        totals: &mut Totals,
        mut take: impl FnMut(&Value, &mut Value) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let (api, route) = (self.target.connect()?, path("queues", &[self.vhost, self.queue, self.route]));
        let (mut progress, mut last_answer, mut total) = (Progress::start()?, Instant::now(), None);
        while !progress.is_cancelled() {
            let answer = match api.post_if_available(&route, &self.body)? {
                Ok(answer) => answer,
                Err(error) if last_answer.elapsed() > UNAVAILABLE_MAX => return Err(error),
                Err(_) => {
                    thread::sleep(RETRY_DELAY);
                    continue;
                }
            };
            let number = |name: &str| answer[name].as_u64().unwrap_or_default();
            totals.examined += number("examined");
            totals.count += number("count");
            totals.not_dead += number("not_dead");
            totals.queue_gone += number("queue_gone");
            totals.unacked = number("unacked");
            if !items(&answer["messages"]).is_empty() {
                progress.clear();
            }
            let is_wanted = take(&answer, &mut self.body)?;
            if let Some(reason) = answer["stopped"].as_str() {
                return Err(Error::new(reason));
            }
            if answer["next"].is_null() || !is_wanted {
                return Ok(());
            }
            let total = *total.get_or_insert(number("total"));
            progress.show(|| format!("looked at {} of {total}, {} {}", totals.examined, self.verb, totals.count));
            (self.body["cursor"], last_answer) = (answer["next"].clone(), Instant::now());
        }
        Err(Error::new("cancelled"))
    }

    /// For those that change the queue. What was done is reported even if the rest has failed.
    fn change(mut self, as_json: bool) -> Result<(), Error> {
        let mut totals = Totals::default();
        let outcome = self.run(&mut totals, |_, _| Ok(true));
        let Totals { examined, count, not_dead, queue_gone, unacked } = totals;
        if as_json {
            let stopped = outcome.as_ref().err().map(ToString::to_string);
            let mut report = json!({"examined": examined, "count": count, "unacked": unacked, "stopped": stopped});
            if self.route == "redrive" {
                (report["not_dead"], report["queue_gone"]) = (not_dead.into(), queue_gone.into());
            }
            print(&output::json(&report))?;
        } else if outcome.is_ok() || examined + count > 0 {
            let left = [
                (not_dead, "that died in no queue"),
                (queue_gone, "whose queue no longer exists"),
                (unacked, "that consumers hold"),
            ];
            let left = left.iter().filter(|(count, _)| *count > 0);
            let left: String = left.map(|(count, which)| format!("\nleft {} {which}", messages(*count))).collect();
            print(&format!("{} {}{left}", self.verb, messages(count)))?;
        }
        outcome.map_err(|error| match examined + count {
            0 => error,
            _ => Error::new(format!("{error}; the rest is still in '{}'", self.queue)),
        })
    }
}

/// A heading, a line for each property and header, and the body.
fn describe(message: &Value, number: u64) -> String {
    let notes = [Some(cell(&message["state"])), (message["redelivered"] == true).then(|| "redelivered".into())];
    let notes: Vec<_> = notes.into_iter().flatten().collect();
    let mut lines = vec![format!("message {number} ({}, {} bytes)", notes.join(", "), message["payload_bytes"])];
    let fields = |object: &Value, prefix: &str| -> Vec<_> {
        let fields = object.as_object().into_iter().flatten();
        let shown = fields.filter(|(name, _)| !prefix.is_empty() || *name != "headers");
        shown.map(|(name, value)| format!("  {prefix}{name}: {}", cell(value))).collect()
    };
    let envelope = ["offset", "exchange", "routing_key"].into_iter().filter(|name| !message[name].is_null());
    lines.extend(envelope.map(|name| format!("  {name}: {}", cell(&message[name]))));
    lines.extend(fields(&message["properties"], ""));
    lines.extend(fields(&message["properties"]["headers"], "header."));
    let label = if message["payload_encoding"] == "base64" { "body in Base64" } else { "body" };
    let mut body = message["payload"].as_str().unwrap_or_default().lines();
    lines.push(format!("  {label}: {}", body.next().unwrap_or_default()));
    lines.extend(body.map(|line| format!("    {line}")));
    lines.iter().map(|line| escape_controls(line) + "\n").collect::<String>() + "\n"
}

/// Prints each message as it is found, so that it never holds many.
pub fn find(find: &Find) -> Result<(), Error> {
    let limit = find.limit.map_or(u64::MAX, |limit| limit.get());
    let body = json!({"match": find.matches, "count": limit.min(COUNT_MAX), "truncate": i64::MAX});
    let mut repair =
        Repair { target: find.target(), vhost: &find.vhost, queue: &find.queue, route: "find", verb: "found", body };
    let (mut totals, mut shown) = (Totals::default(), 0);
    let outcome = repair.run(&mut totals, |answer, body| {
        let mut text = String::new();
        for message in items(&answer["messages"]) {
            shown += 1;
            text += &match find.json {
                true => format!("{}\n{}", if shown == 1 { "[" } else { "," }, output::json(message).trim_end()),
                false => describe(message, shown),
            };
        }
        body["count"] = (limit - shown).min(COUNT_MAX).into();
        Ok(write_out(&text)? && shown < limit)
    });
    match (find.json, shown) {
        (true, 1..) => print("\n]")?,
        _ if outcome.is_err() => {}
        (true, 0) => print("[]")?,
        (false, _) => print(&format!("found {} among {}", messages(shown), totals.examined))?,
    }
    outcome
}

pub fn move_to(command: &Move) -> Result<(), Error> {
    let Move { vhost, queue, destination, matches, json, .. } = command;
    let body = json!({"match": matches, "destination": destination});
    Repair { target: command.target(), vhost, queue, route: "move", verb: "moved", body }.change(*json)
}

pub fn discard(command: &Discard) -> Result<(), Error> {
    let Discard { vhost, queue, matches, json, .. } = command;
    if matches.is_empty() {
        return Err(Error::new("discard needs --match; `leveret purge` removes all messages"));
    }
    let body = json!({"match": matches});
    Repair { target: command.target(), vhost, queue, route: "discard", verb: "discarded", body }.change(*json)
}

pub fn redrive(command: &Redrive) -> Result<(), Error> {
    let Redrive { vhost, queue, matches, json, .. } = command;
    let body = json!({"match": matches});
    Repair { target: command.target(), vhost, queue, route: "redrive", verb: "sent back", body }.change(*json)
}
