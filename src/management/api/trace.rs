//! `POST /api/trace/V`: follows matching messages, and answers with a line of JSON for each step as it happens.
//!
//! The node that is asked collects the steps of all nodes in rounds, until the time is up or the client has gone.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::response::IntoResponse;
use bytes::Bytes;
use hyper::body::Frame;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::request::ApiRequest;
use super::{gather, repair};
use crate::context::tracer::{Permissions, Trace};
use crate::logging::audit;
use crate::management::auth::role::Role;
use crate::management::http::error::{Error, Reply, Result};
use crate::management::peers::full_name;
use crate::management::peers::question::Topic;
use crate::management::trace::journeys::Journeys;
use crate::management::trace::part::{self, Part};
use crate::management::trace::timeline::{self, TimedStep, Timeline};
use crate::message::Filter;
use crate::time::Time;

const SECONDS: u64 = 10;
const SECONDS_MAX: u64 = 3600;
const ROUND: Duration = Duration::from_millis(100);
/// The lines of one piece of the answer, and how many pieces may wait for a client that reads slowly.
const PIECE_LINES: usize = 256;
const PIECES_MAX: usize = 64;

/// It holds for each round, since a trace outlasts the checks of its request. A tag alone does not open a vhost to it.
fn check_access(request: &ApiRequest) -> Result<()> {
    let (node, user, catalog) = (&request.node, &request.user, request.node.catalog());
    if user.token.as_ref().is_some_and(|token| token.expiry <= node.wall_clock.at(node.clock.now()).0) {
        return Err(Error::refused("the token has expired"));
    }
    let stored = catalog.users.get(&user.name).filter(|_| request.is_by_stored_user(&user.name));
    Role::Management.check(stored.unwrap_or(user))?;
    if !request.vhost(&catalog)?.1.has_member(user) {
        let vhost = request.part("vhost");
        return Err(Error::refused(format!("access to vhost '{vhost}' refused for user '{}'", user.name)));
    }
    Ok(())
}

/// This node's part of a round. The reactors check the permissions for each step.
pub async fn own_part(request: &ApiRequest, id: u64, conditions: &[String], is_last: bool) -> Result<Part> {
    check_access(request)?;
    let (vhost, user, clock) = (request.vhost(&request.node.catalog())?.0, request.user.clone(), request.node.clock);
    let permissions: Permissions =
        Box::new(move |catalog, check| catalog.authorizer(vhost, &user.name, user.token.as_deref()).is_ok_and(check));
    let filter = Filter::parse(conditions).map_err(Error::bad)?;
    // A trace that begins again after its lease ran out must not reuse the numbers that channels still hold.
    let sightings = clock.now().0.into();
    let trace = Trace { id, vhost, filter, permissions, clock: Box::new(move || clock.now()), sightings };
    part::collect(&request.node, trace, is_last).await
}

struct Session {
    request: ApiRequest,
    id: u64,
    conditions: Vec<String>,
    pipe: mpsc::Sender<Bytes>,
    timeline: Timeline,
    journeys: Journeys,
    has_begun: bool,
    /// The nodes that have been reported as missing, and have not answered since.
    missing: BTreeSet<Arc<str>>,
    notices: Vec<Value>,
    /// How many steps have been left out, and how many of those the client has been told of.
    left_out: u64,
    told_left_out: u64,
}

impl Session {
    fn topic(&self, is_last: bool) -> Topic {
        Topic::Trace { id: self.id, conditions: self.conditions.clone(), is_last }
    }

    async fn collect(&mut self, is_last: bool) -> Result<()> {
        let node = self.request.node.clone();
        node.catch_up();
        let own = own_part(&self.request, self.id, &self.conditions, is_last).await?;
        self.note_gaps(&node.name, &own);
        self.timeline.add_own(&node.name, own);
        let asked = node.clock.now();
        let answers = gather::ask_all::<Part>(&self.request, self.topic(is_last)).await;
        for (peer, answer) in answers {
            let name = full_name(&peer).into();
            match answer {
                Ok(part) => {
                    self.note_gaps(&name, &part);
                    self.timeline.add_of_peer(&name, part, [asked, node.clock.now()]);
                }
                Err(failure) if self.missing.insert(name.clone()) => {
                    self.note_missing(&name, &failure.into_error(&peer).reason);
                }
                Err(_) => {}
            }
        }
        self.has_begun = true;
        Ok(())
    }

    fn note_gaps(&mut self, node: &Arc<str>, part: &Part) {
        self.left_out = self.left_out.saturating_add(part.left_out);
        if !self.missing.remove(node) && part.is_new && self.has_begun {
            self.note_missing(node, "the trace had stopped there for a while");
        }
    }

    fn note_missing(&mut self, node: &str, reason: &str) {
        self.notices.push(json!({"step": "node_missing", "node": node, "reason": reason}));
    }

    fn to_piece(&self, lines: impl IntoIterator<Item = (Time, Value)>) -> Bytes {
        let write = |(time, mut line): (Time, Value)| {
            line["timestamp"] = self.request.node.timestamp(time).into();
            format!("{line}\n")
        };
        lines.into_iter().map(write).collect::<String>().into()
    }

    /// It never waits for the client, or the trace would lapse on the reactors.
    async fn send_steps(&mut self, round_began: Time) {
        let mut steps = self.timeline.take(round_began).into_iter().peekable();
        loop {
            self.journeys.follow(steps.by_ref().take(PIECE_LINES));
            let next = steps.peek().map(TimedStep::order);
            let lines = self.journeys.take_lines(next.unwrap_or(timeline::complete_until(round_began)));
            let count = lines.len() as u64;
            // The last place is kept for the notices.
            if count > 0 && (self.pipe.capacity() <= 1 || self.pipe.try_send(self.to_piece(lines)).is_err()) {
                self.left_out = self.left_out.saturating_add(count);
            }
            if next.is_none() {
                break;
            }
            tokio::task::yield_now().await;
        }
        self.left_out = self.left_out.saturating_add(std::mem::take(&mut self.journeys.left_out));
    }

    fn take_notices(&mut self) -> Bytes {
        if let count @ 1.. = self.left_out - std::mem::replace(&mut self.told_left_out, self.left_out) {
            self.notices.push(json!({"step": "left_out", "count": count}));
        }
        let (notices, now) = (std::mem::take(&mut self.notices), self.request.node.clock.now());
        self.to_piece(notices.into_iter().map(|notice| (now, notice)))
    }

    async fn follow(&mut self, until: Time) -> Result<()> {
        let clock = self.request.node.clock;
        loop {
            let has_gone = timeout(ROUND.min(until - clock.now()), self.pipe.closed()).await.is_ok();
            let began = clock.now();
            let is_last = has_gone || began >= until;
            self.collect(is_last).await?;
            self.send_steps(if is_last { Time::NEVER } else { began }).await;
            if is_last {
                return Ok(());
            }
            if (!self.notices.is_empty() || self.left_out > self.told_left_out) && self.pipe.capacity() > 0 {
                let notices = self.take_notices();
                let _ = self.pipe.try_send(notices);
            }
        }
    }

    async fn run(mut self, until: Time) {
        let error = self.follow(until).await.err().map(|error| error.reason);
        if error.is_some() {
            // On the other nodes its lease runs out.
            part::end(&self.request.node, self.id).await;
        }
        let ended =
            json!({"step": "ended", "messages": self.journeys.count, "left_out": self.left_out, "error": error});
        let pieces = [self.take_notices(), self.to_piece([(self.request.node.clock.now(), ended)])];
        let _ = self.pipe.send(pieces.concat().into()).await;
    }
}

struct Lines(mpsc::Receiver<Bytes>);

impl HttpBody for Lines {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(context).map(|piece| Some(Ok(Frame::data(piece?))))
    }
}

/// The answer begins once the trace is running on every node that can be reached.
pub async fn follow(request: ApiRequest) -> Reply {
    check_access(&request)?;
    let input = request.input()?;
    // A misspelt `match` would otherwise follow every message.
    if let Some(field) = input.0.keys().find(|field| !["match", "seconds"].contains(&field.as_str())) {
        let field = &field[..field.floor_char_boundary(60)];
        return Err(Error::bad(format!("there is no field '{field}'; there are match, seconds")));
    }
    let (conditions, seconds) = (repair::conditions(&input)?, input.integer("seconds")?.unwrap_or(SECONDS));
    if !(1..=SECONDS_MAX).contains(&seconds) {
        return Err(Error::bad(format!("'seconds' must be from 1 to {SECONDS_MAX}, got {seconds}")));
    }
    let (pipe, lines) = mpsc::channel(PIECES_MAX);
    let mut session = Session {
        request,
        id: getrandom::u64().map_err(Error::internal)?,
        conditions,
        pipe,
        timeline: Timeline::default(),
        journeys: Journeys::default(),
        has_begun: false,
        missing: BTreeSet::new(),
        notices: Vec::new(),
        left_out: 0,
        told_left_out: 0,
    };
    session.collect(false).await?;
    // The matches are left out, since they quote messages.
    audit!(session.request.actor(), "trace.started", vhost = session.request.logged("vhost"), seconds = seconds);
    let until = session.request.node.clock.now() + Duration::from_secs(seconds);
    tokio::spawn(session.run(until));
    // The second header keeps nginx from holding the lines back.
    let headers = [("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")];
    Ok((headers, Body::new(Lines(lines))).into_response())
}
