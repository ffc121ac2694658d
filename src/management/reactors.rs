//! How the control thread asks the reactors for what only they know, and has them make changes.
//!
//! A question is usually a closure that the reactor runs on its own state, which is called a visit. A long list is
//! fetched a slice at a time, with one slice in flight, so that the reactor serves its clients between any two.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::http::error::{Error, Result};
use super::priority::Priority;
use crate::amqp::ReplyCode;
use crate::catalog::{DefinitionCommand, Outcome};
use crate::client::login::Login;
use crate::cluster::queue_groups::GroupReport;
use crate::context::drops::DropGroup;
use crate::context::times::{STAGES, TimeCounts};
use crate::ids::{ExchangeKey, QueueAddress, QueueId, VhostKey};
use crate::logging::Actor;
use crate::message::{Message, StreamMessage};
use crate::queue::{Answer, Lag, Request};
use crate::reactor::ReactorHandle;
use crate::shard::report::{self, Detail, Listed, MemoryReport, QueueReport, ReactorReport, Slice, Totals};
use crate::shard::{Callback, ExternalCommand, Shard};

/// A reactor that takes longer over an empty question counts as hung.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Reactors {
    handles: Arc<[Arc<ReactorHandle>]>,
    pub priority: Priority,
}

fn stopping(_: oneshot::error::RecvError) -> Error {
    Error::unavailable("the broker is stopping")
}

impl Reactors {
    pub fn new(reactor_handles: Arc<[Arc<ReactorHandle>]>) -> Self {
        Self { handles: reactor_handles, priority: Priority::default() }
    }

    pub fn each(&self) -> std::ops::Range<u16> {
        0..self.handles.len() as u16
    }

    pub fn send_to_shard(&self, reactor: u16, command: ExternalCommand) {
        self.handles[usize::from(reactor)].send_to_shard(command);
    }

    /// Sends the command that `compose` makes, and waits for its reply.
    async fn call<T: Send + 'static>(
        &self,
        reactor: u16,
        compose: impl FnOnce(Callback<T>) -> ExternalCommand,
    ) -> Result<T> {
        let (sender, reply) = oneshot::channel();
        self.send_to_shard(reactor, compose(Box::new(move |value| drop(sender.send(value)))));
        reply.await.map_err(stopping)
    }

    pub async fn ask(&self, queue: QueueAddress, request: Request) -> Result<Answer> {
        self.call(queue.reactor, |reply| ExternalCommand::Request { queue: queue.key, request, reply }).await
    }

    /// Without an actor, the broker itself is behind it.
    pub async fn define(&self, actor: Option<Actor>, commands: Vec<DefinitionCommand>) -> Result<Outcome> {
        let compose = |reply| match actor {
            Some(actor) => ExternalCommand::Visit(Box::new(move |shard| shard.define_as(actor, commands, reply))),
            None => ExternalCommand::Define { commands: commands.into(), declarer: None, reply },
        };
        self.call(0, compose).await
    }

    /// Returns whether the message was routed.
    pub async fn publish(&self, login: Login, message: Message) -> Result<bool> {
        self.call(0, |reply| ExternalCommand::Publish { login, message, reply }).await?.map_err(|error| {
            // A publish has this code only for a queue on another node that cannot be reached.
            if error.code == ReplyCode::InternalError { Error::unavailable(error.reason) } else { error.into() }
        })
    }

    /// Up to `count` messages of a stream. There is no list if the stream is not there, or its disk has failed.
    pub async fn peek_stream(
        &self,
        queue: QueueAddress,
        offset: u64,
        count: usize,
    ) -> Result<Option<Vec<StreamMessage>>> {
        let read = |reply| {
            ExternalCommand::Visit(Box::new(move |shard| report::peek_stream(shard, queue.key, offset, count, reply)))
        };
        self.call(queue.reactor, read).await
    }

    pub async fn visit<T: Send + 'static>(
        &self,
        reactor: u16,
        look: impl FnOnce(&Shard) -> T + Send + 'static,
    ) -> Result<T> {
        self.visit_mut(reactor, |shard| look(shard)).await
    }

    pub async fn visit_mut<T: Send + 'static>(
        &self,
        reactor: u16,
        look: impl FnOnce(&mut Shard) -> T + Send + 'static,
    ) -> Result<T> {
        self.call(reactor, |reply| ExternalCommand::Visit(Box::new(move |shard| reply(look(shard))))).await
    }

    pub async fn are_responsive(&self) -> bool {
        matches!(
            tokio::time::timeout(RESPONSE_TIMEOUT, self.priority.urgently(self.visit_all(|_| ()))).await,
            Ok(Ok(_))
        )
    }

    pub async fn visit_all<T: Send + 'static>(&self, look: fn(&Shard) -> T) -> Result<Vec<T>> {
        let mut seen = Vec::new();
        for reactor in self.each() {
            seen.push(self.visit(reactor, look).await?);
        }
        Ok(seen)
    }

    async fn walk<T: Send + 'static, C: Default + Send + 'static>(
        &self,
        reactor: u16,
        step: impl Fn(&Shard, C) -> Slice<T, C> + Clone + Send + 'static,
        mut take: impl FnMut(T),
    ) -> Result<()> {
        let (mut next, mut slices) = (Some(C::default()), self.priority.slices());
        while let Some(cursor) = next {
            slices.step().await;
            let step = step.clone();
            let slice = self.visit(reactor, move |shard| step(shard, cursor)).await?;
            slice.items.into_iter().for_each(&mut take);
            next = slice.next;
        }
        Ok(())
    }

    pub async fn reports(&self) -> Result<Vec<ReactorReport>> {
        self.visit_all(report::reactor).await
    }

    pub async fn memory(&self) -> Result<MemoryReport> {
        let mut sum = MemoryReport::default();
        for reactor in self.each() {
            self.walk(reactor, report::memory, |part| sum += part).await?;
        }
        Ok(sum)
    }

    /// By vhost.
    pub async fn totals(&self) -> Result<BTreeMap<VhostKey, Totals>> {
        let mut totals = BTreeMap::<VhostKey, Totals>::new();
        let mut add = |(vhost, part)| *totals.entry(vhost).or_default() += part;
        for reactor in self.each() {
            self.walk(reactor, report::total_messages, &mut add).await?;
            self.walk(reactor, report::total_queues, &mut add).await?;
            self.walk(reactor, report::total_connections, &mut add).await?;
        }
        Ok(totals)
    }

    /// How many messages are in this node's queues and delayed exchanges, and in those that are durable and not replicated.
    pub async fn held_messages(&self) -> Result<[u64; 2]> {
        let (mut all, mut durable) = (0, 0);
        for reactor in self.each() {
            let add = |(count, is_durable)| {
                all += count;
                durable += if is_durable { count } else { 0 };
            };
            self.walk(reactor, report::held_messages, add).await?;
        }
        Ok([all, durable])
    }

    /// Gives `take` the report of each queue that still exists, with its position in `queues`.
    pub async fn queues(&self, queues: &[QueueAddress], mut take: impl FnMut(usize, QueueReport)) -> Result<()> {
        for reactor in self.each() {
            let own = queues.iter().enumerate().filter(|(_, queue)| queue.reactor == reactor);
            let own: Arc<[_]> = own.map(|(position, queue)| (position, queue.key)).collect();
            if !own.is_empty() {
                let step = move |shard: &Shard, from| report::queues(shard, &own, from);
                let mut unfinished = Vec::new();
                let take_finished = |(position, report): (usize, QueueReport)| match report.lag.rest {
                    Some(_) => unfinished.push((position, report)),
                    None => take(position, report),
                };
                self.walk(reactor, step, take_finished).await?;
                for (position, mut report) in unfinished {
                    self.complete_lag(queues[position], &mut report.lag).await?;
                    take(position, report);
                }
            }
        }
        Ok(())
    }

    /// Makes a lag cover all of its queue's consumers.
    pub async fn complete_lag(&self, queue: QueueAddress, lag: &mut Lag) -> Result<()> {
        while let Some(from) = lag.rest {
            *lag = lag.followed_by(self.visit(queue.reactor, move |shard| report::lag(shard, queue.key, from)).await?);
        }
        Ok(())
    }

    /// The times of all messages since the start.
    pub async fn message_times(&self) -> Result<[TimeCounts; STAGES]> {
        let mut all = <[TimeCounts; STAGES]>::default();
        for reactor in self.each() {
            let mut next = Some(0);
            while let Some(from) = next {
                next = self.visit_mut(reactor, move |shard| report::collect_times(shard, from)).await?;
            }
            let own = self.visit(reactor, report::message_times).await?;
            all.iter_mut().zip(&own).for_each(|(all, own)| *all += own);
        }
        Ok(all)
    }

    /// Gives `take` what [`report::groups`] finds for these queues. Each has a number of the caller's, and its reactor.
    pub async fn groups(
        &self,
        queues: &[(usize, QueueId, u16)],
        mut take: impl FnMut((usize, GroupReport, bool)),
    ) -> Result<()> {
        for reactor in self.each() {
            let own: Arc<[_]> = queues.iter().filter(|it| it.2 == reactor).map(|it| (it.0, it.1)).collect();
            if !own.is_empty() {
                self.walk(reactor, move |shard, from| report::groups(shard, &own, from), &mut take).await?;
            }
        }
        Ok(())
    }

    /// Gives `take` each reactor's drops, in one vhost or in all.
    pub async fn drops(&self, only: Option<VhostKey>, mut take: impl FnMut((VhostKey, DropGroup))) -> Result<()> {
        for reactor in self.each() {
            self.walk(reactor, move |shard, from| report::drops(shard, only, from), &mut take).await?;
        }
        Ok(())
    }

    /// How many messages have gone into and out of each exchange.
    pub async fn exchanges(&self, keys: Arc<[ExchangeKey]>) -> Result<Vec<[u64; 2]>> {
        let mut counts = vec![[0; 2]; keys.len()];
        for reactor in self.each() {
            let keys = keys.clone();
            let add = |(position, [into, out]): (usize, [u64; 2])| {
                counts[position] = [counts[position][0] + into, counts[position][1] + out];
            };
            self.walk(reactor, move |shard, from| report::exchanges(shard, &keys, from), add).await?;
        }
        Ok(counts)
    }

    /// The connections, channels or consumers that `pick` keeps. One that is moving between reactors may be missed.
    pub async fn list_clients<T>(&self, detail: Detail, pick: impl Fn(Listed) -> Option<T>) -> Result<Vec<T>> {
        let mut kept = Vec::new();
        for reactor in self.each() {
            let step = move |shard: &Shard, from| report::connections(shard, detail, from);
            self.walk(reactor, step, |listed| kept.extend(pick(listed))).await?;
        }
        Ok(kept)
    }
}
