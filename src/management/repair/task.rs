//! One stretch of a find, move, discard or redrive.
//!
//! The client asks for each stretch with the *cursor* that the last one gave. So a repair shows its progress, ends when
//! its client stops asking, has its permissions checked all along, and follows a queue to its next leader.
//!
//! A message leaves its queue only once it is safe in the new one. A crash in between repeats it, and cannot lose it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::http::StatusCode;
use tokio::time::Instant;

use super::destination::{self, Destination, Transfer};
use super::served::ServedQueue;
use super::walk::{Found, Walk};
use crate::amqp::{Name, text};
use crate::management::http::error::{Error, Result};
use crate::message::{Filter, Message, Rewriter, last_death_queue};
use crate::queue::{MessageState, Position};

/// No slice begins after this.
const STRETCH: Duration = Duration::from_millis(250);
/// In the order in which they are searched. Only a find gets to the last, since those are with their consumers.
const STATES: [MessageState; 3] = [MessageState::Ready, MessageState::Delayed, MessageState::Unacked];

pub enum Action<'a> {
    /// It is shown each match, and returns whether this stretch has room for another.
    Find(&'a mut (dyn FnMut(MessageState, &Found) -> bool + Send)),
    /// Like a publish, it takes no message with another's `user_id` if it has an `only_user`.
    Move {
        destination: Name,
        only_user: Option<Name>,
    },
    Discard,
    Redrive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    queue: u64,
    /// The queue's next sequence number when the repair began.
    end: u64,
    /// An index into [`STATES`].
    state: usize,
    position: Position,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queue, end, state, position: Position(major, minor) } = self;
        write!(f, "{queue:x}-{end:x}-{state:x}-{major:x}-{minor:x}")
    }
}

impl Cursor {
    pub fn parse(text: &str) -> Result<Self> {
        let numbers: Option<Vec<_>> = text.split('-').map(|part| u64::from_str_radix(part, 16).ok()).collect();
        match numbers.as_deref() {
            Some(&[queue, end, state @ 0..=2, major, minor]) => {
                Ok(Self { queue, end, state: state as usize, position: Position(major, minor) })
            }
            _ => Err(Error::bad("'cursor' must be the 'next' of an earlier answer")),
        }
    }
}

#[derive(Debug, Default)]
pub struct Progress {
    /// How many messages of the states that it searches were in the queue when the stretch began.
    pub total: u64,
    pub examined: u64,
    /// How many were found, moved or discarded.
    pub count: u64,
    /// The matches that a redrive has left, since they name no queue that they died in, or one that is gone.
    pub not_dead: u64,
    pub queue_gone: u64,
    pub next: Option<Cursor>,
    /// Why it cannot go on.
    pub stopped: Option<String>,
}

struct Task<'a, 'b> {
    queue: &'a ServedQueue<'a>,
    action: Action<'b>,
    filter: &'a Filter,
    deadline: Instant,
    destinations: BTreeMap<Name, Option<Destination>>,
    progress: Progress,
}

/// How a slice has ended.
enum SliceEnd {
    Whole,
    /// The stretch is over, and the next begins here. With an error, there is to be no next.
    Before(Position, Option<Error>),
}

pub async fn run(
    queue: &ServedQueue<'_>,
    action: Action<'_>,
    filter: &Filter,
    from: Option<Cursor>,
) -> Result<Progress> {
    let id = queue.definition.id().0;
    let cursor = from.unwrap_or(Cursor { queue: id, end: queue.next_seq, state: 0, position: Position::default() });
    if cursor.queue != id {
        return Err(Error::bad(format!(
            "the cursor is not one of {}, which may have been declared anew",
            queue.definition
        )));
    }
    let states = match (&action, queue.is_stream()) {
        (Action::Find(_), false) => &STATES[..],
        (Action::Find(_), true) => &STATES[..1],
        (_, false) => &STATES[..2],
        (_, true) => {
            return Err(Error::bad(format!("{} is a stream, from which no message can be taken", queue.definition)));
        }
    };
    let total = states.iter().map(|state| queue.count(*state)).sum();
    let progress = Progress { total, next: Some(cursor), ..Progress::default() };
    let (deadline, destinations) = (Instant::now() + STRETCH, BTreeMap::new());
    let mut task = Task { queue, action, filter, deadline, destinations, progress };
    match task.search(states).await {
        Ok(()) => {}
        Err(error) if task.progress.next == Some(cursor) && task.progress.count == 0 => return Err(error),
        // The counts must reach the client. Its next request finds the new leader, or fails.
        Err(error) if error.status == StatusCode::SERVICE_UNAVAILABLE => {}
        Err(error) => task.progress.stopped = Some(error.reason),
    }
    Ok(task.progress)
}

impl Task<'_, '_> {
    async fn search(&mut self, states: &[MessageState]) -> Result<()> {
        while let Some(cursor) = self.progress.next {
            let Some(&state) = states.get(cursor.state) else { break };
            let mut walk = Walk::new(self.queue, state, cursor.position, 0, cursor.end);
            while walk.position().is_some() {
                let slice = walk.next_slice(usize::MAX).await?;
                if let SliceEnd::Before(position, error) = self.work_on(state, &slice).await? {
                    self.progress.examined += slice.iter().filter(|it| it.located.position < position).count() as u64;
                    self.progress.next = Some(Cursor { position, ..cursor });
                    self.progress.stopped = error.map(|error| error.reason);
                    return Ok(());
                }
                self.progress.examined += slice.len() as u64;
                let next_state = Cursor { state: cursor.state + 1, position: Position::default(), ..cursor };
                let next = walk.position().map_or(next_state, |position| Cursor { position, ..cursor });
                self.progress.next = (next.state < states.len()).then_some(next);
                if Instant::now() >= self.deadline {
                    return Ok(());
                }
            }
        }
        self.progress.next = None;
        Ok(())
    }

    async fn work_on(&mut self, state: MessageState, slice: &[Found]) -> Result<SliceEnd> {
        let matches: Vec<_> = slice.iter().filter(|found| self.filter.matches(found.entry.loaded_message())).collect();
        match &mut self.action {
            _ if matches.is_empty() => Ok(SliceEnd::Whole),
            Action::Find(show) => {
                for found in matches {
                    self.progress.count += 1;
                    if !show(state, found) {
                        return Ok(SliceEnd::Before(found.located.position.next(), None));
                    }
                }
                Ok(SliceEnd::Whole)
            }
            Action::Discard => {
                let taken = self.queue.take(state, &Vec::from_iter(matches.iter().map(|it| it.located))).await?;
                let count = taken.len() as u64;
                self.queue.settle(taken).await?;
                self.progress.count += count;
                Ok(SliceEnd::Whole)
            }
            Action::Move { .. } | Action::Redrive => self.transfer(state, &matches).await,
        }
    }

    fn destination(&mut self, name: &[u8]) -> Option<Destination> {
        let find = || Destination::find(self.queue.node, &self.queue.definition.vhost, name);
        self.destinations.entry(name.into()).or_insert_with(find).clone()
    }

    async fn transfer(&mut self, state: MessageState, matches: &[&Found]) -> Result<SliceEnd> {
        let (mut wanted, mut transfers, mut left) = (Vec::new(), Vec::new(), Vec::new());
        let (mut rewriter, chosen) = (Rewriter::default(), self.chosen_destination()?);
        let mut forbidden = SliceEnd::Whole;
        for Found { located, entry } in matches {
            let message = entry.loaded_message();
            if let Err(error) = self.check_user_id(message) {
                forbidden = SliceEnd::Before(located.position, Some(error));
                break;
            }
            let died_in = last_death_queue(message.envelope());
            let (destination, message) = if let Some(destination) = &chosen {
                (destination.clone(), rewriter.moved(message))
            } else if let Some(destination) = died_in.and_then(|name| self.destination(name)) {
                (destination, rewriter.redriven(message))
            } else {
                left.push((located.position, died_in.is_some()));
                continue;
            };
            wanted.push(*located);
            transfers.push(Transfer { destination, message, was_stored: entry.durable });
        }
        let mut end = SliceEnd::Whole;
        if !wanted.is_empty() {
            let taken = self.queue.take(state, &wanted).await?;
            let still_there = wanted.into_iter().zip(transfers).filter(|(it, _)| taken.binary_search(&it.seq).is_ok());
            let (wanted, transfers): (Vec<_>, Vec<_>) = still_there.unzip();
            let (mut arrived, mut rest) = (Vec::new(), wanted.iter().peekable());
            for transfers in transfers.split_inclusive(|transfer| transfer.destination.copies_refusals) {
                for (result, located) in destination::send(self.queue.node, transfers).await.into_iter().zip(&mut rest)
                {
                    match (result, &end) {
                        (Ok(()), _) => arrived.push(located.seq),
                        (Err(error), SliceEnd::Whole) => end = SliceEnd::Before(located.position, Some(error)),
                        (Err(_), SliceEnd::Before(..)) => {}
                    }
                }
                if let (SliceEnd::Whole, Some(next)) = (&end, rest.peek().filter(|_| Instant::now() >= self.deadline)) {
                    end = SliceEnd::Before(next.position, None);
                }
                if matches!(end, SliceEnd::Before(..)) {
                    break;
                }
            }
            let count = arrived.len() as u64;
            self.queue.settle(arrived).await?;
            self.progress.count += count;
        }
        for (position, is_dead) in left {
            if !matches!(end, SliceEnd::Before(next, _) if position >= next) {
                *if is_dead { &mut self.progress.queue_gone } else { &mut self.progress.not_dead } += 1;
            }
        }
        Ok(if matches!(end, SliceEnd::Whole) { forbidden } else { end })
    }

    /// A redrive needs no such check, since a message goes only where it has been.
    fn check_user_id(&self, message: &Message) -> Result<()> {
        let Action::Move { only_user: Some(user), .. } = &self.action else { return Ok(()) };
        match message.envelope().decode().user_id.filter(|claimed| **claimed != **user) {
            Some(claimed) => Err(Error::bad(format!(
                "a message has the user_id '{}', and user '{user}' is no administrator or impersonator",
                text(claimed)
            ))),
            None => Ok(()),
        }
    }

    /// A move's destination. It fails if no message may be sent now.
    fn chosen_destination(&mut self) -> Result<Option<Destination>> {
        // Memory is no reason, since what is moved can go to disk as it could before.
        if self.queue.node.gauges.disk_alarm.load(Relaxed) {
            return Err(Error::bad("publishing is blocked: low on disk"));
        }
        let Action::Move { destination: name, .. } = &self.action else { return Ok(None) };
        let name = name.clone();
        self.destination(&name).map(Some).ok_or_else(|| Error::bad(format!("no queue '{name}' to move to")))
    }
}
