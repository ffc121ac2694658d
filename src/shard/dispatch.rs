//! Hands each command to the part of the shard that it is for.

use std::sync::Arc;

use super::calls::Callback;
use super::peers::sessions;
use super::{Shard, group_links};
use crate::amqp::Exception;
use crate::catalog::{DefinitionCommand, Outcome, Token};
use crate::client::login::Login;
use crate::cluster::View;
use crate::collections::ChunkedVec;
use crate::context::{Alarms, ClusterCommand, Command, ConnectionEvent, TURN_BUDGET};
use crate::ids::{ConnectionId, QueueConsumerKey, QueueKey};
use crate::message::{Message, pool};
use crate::queue::{Answer, QueueCommand, Request, Settlement};

const FOR_FIRST_REACTOR: &str = "it is sent to the first reactor";

/// What a thread that is no reactor can ask of one. A callback runs on the reactor, so it only passes its value on.
pub enum ExternalCommand {
    /// For the first reactor. New queues are placed as if a connection on `declarer` had declared them.
    Define {
        commands: ChunkedVec<DefinitionCommand>,
        declarer: Option<u16>,
        reply: Callback<Outcome>,
    },
    /// For the queue's reactor, like the next.
    Request {
        queue: QueueKey,
        request: Request,
        reply: Callback<Answer>,
    },
    Settle {
        queue: QueueKey,
        consumer: QueueConsumerKey,
        settlement: Settlement,
    },
    /// The message has its properties as a client would send them. The reply says whether it was routed.
    Publish {
        login: Login,
        message: Message,
        reply: Callback<Result<bool, Exception>>,
    },
    CloseConnection(ConnectionId, Exception),
    /// For the reactor whose connection has asked.
    TokenChecked(ConnectionId, Result<Arc<Token>, String>),
    SetAlarms(Alarms),
    /// How many bytes this reactor's queues may hold in messages that could go to disk.
    SetMemoryBudget(usize),
    /// Looks at the shard's state. It must be as brief as any other work there.
    Visit(Box<dyn FnOnce(&mut Shard) + Send>),
    /// For the first reactor: the node has made its first definitions, and serves clients.
    ClusterStarted,
    Stop,
}

/// Handles this reactor's commands, and those that they cause, for as long as the budget lasts.
#[inline]
pub fn drain_commands(shard: &mut Shard) {
    if shard.context.outboxes.local_len() > 0 {
        drain(shard);
    }
}

#[inline(never)]
fn drain(shard: &mut Shard) {
    while !shard.context.budget.is_spent()
        && let Some(command) = shard.context.outboxes.local().pop()
    {
        shard.context.budget.spend(1);
        match command {
            Command::Queue(queue, command) => {
                if let Some(command) = shard.queues.handle(queue, command, &mut shard.context) {
                    sessions::on_absent_queue(shard, queue, command);
                }
            }
            Command::Channel(channel, event) => {
                if let Some(event) = shard.connections.on_channel_event(channel, event, &mut shard.context) {
                    sessions::on_absent_connection(shard, channel.connection(), Command::Channel(channel, event));
                }
            }
            other => handle_rare(shard, other),
        }
    }
}

#[inline(never)]
fn handle_rare(shard: &mut Shard, command: Command) {
    let Shard { context, connections, queues, catalog_applier, definitions, calls, migration, shutdown, .. } = shard;
    match command {
        Command::Queue(..) | Command::Channel(..) => unreachable!("these are not rare"),
        Command::FreeBuffer(buffer) => pool::put(buffer),
        Command::Connection(id, event) if connections.get(id).is_none() => {
            sessions::on_absent_connection(shard, id, Command::Connection(id, event));
        }
        Command::Connection(id, event) => {
            connections.with(id, context, |connection, cx| connection.on_event(event, cx));
        }
        Command::Fence(fence) => sessions::on_fence(shard, fence),
        Command::GlobalPrefetch(channel, slots) => queues.set_global_prefetch(channel, slots),

        Command::Republished { key, target, result } => queues.on_republished(key, target, result, context),
        Command::CallEnqueued(key, result) => calls.on_enqueued(key, result),
        Command::CallAnswered(key, answer) => calls.on_answer(key, answer),
        Command::ForwardAnswer(reply_to, answer) => context.outboxes.answer(reply_to, answer),

        Command::Define(job) => match &mut shard.replicated_definitions {
            Some(replicated) => replicated.submit(*job, context),
            None => definitions.as_mut().expect(FOR_FIRST_REACTOR).submit(*job, calls, queues.journal_mut(), context),
        },
        Command::Applied(reactor) => match &mut shard.replicated_definitions {
            Some(replicated) => replicated.on_applied(reactor),
            None => definitions.as_mut().expect(FOR_FIRST_REACTOR).on_applied(reactor, calls, context),
        },
        Command::Changes(changes) => {
            catalog_applier.push(changes, None);
            catalog_applier.run(connections, queues, context);
        }
        Command::Cluster(ClusterCommand::Commit(index, changes)) => {
            catalog_applier.push(changes, Some(index));
            catalog_applier.run(connections, queues, context);
        }
        Command::Cluster(ClusterCommand::Claim(claim)) => shard.counts.judge(*claim, context),
        Command::Cluster(ClusterCommand::View(view)) => on_view(shard, view),
        Command::Cluster(ClusterCommand::GroupMessage(envelope)) => group_links::on_passed_on(shard, *envelope),
        Command::Sessions(command) => sessions::on_command(shard, command),
        // It has been held back until the catalog had that version, which was all its purpose.
        Command::CatalogVersion(_) => {}

        Command::Migration(id, step) => migration.on_step(id, step, connections, context),
        Command::Stop if context.is_stopping => {}
        Command::Stop => {
            context.is_stopping = true;
            // Every queue must hear of the stop before it hears of a closed channel, or it would pass that channel's
            // messages on to consumers that are about to be closed too.
            context.outboxes.broadcast(|| Command::Stop);
            catalog_applier.begin_stop();
            queues.resume_stream_publishers(context);
            shard.replicated_definitions.iter_mut().for_each(|definitions| definitions.group.begin_stop());
        }
        Command::Stopped(round) => {
            if shutdown.on_announcement(round, context.outboxes.reactors()) {
                shard.replicated_definitions.iter_mut().for_each(|definitions| definitions.group.leave(context.now));
            }
        }
    }
}

fn on_view(shard: &mut Shard, view: Arc<View>) {
    let cluster = shard.context.cluster.as_mut().expect("only a cluster has views");
    let before = std::mem::replace(&mut cluster.view, view);
    let has_died = before.incarnation.is_some() && before.incarnation != cluster.view.incarnation;
    cluster.deaths += u64::from(has_died);
    if has_died || (cluster.view.is_drained() && !before.is_drained()) {
        shard.catalog_applier.review_connections();
    }
    cluster.links.on_view(&cluster.status.name, &before, &cluster.view);
    if shard.queues.set_view(&before, &cluster.view) {
        shard.catalog_applier.review_queues();
    }
    group_links::on_view(shard, &before);
    sessions::on_view(shard, &before);
}

pub fn handle_external(shard: &mut Shard, command: ExternalCommand) {
    let Shard { context, calls, .. } = shard;
    let command = match command {
        ExternalCommand::Define { commands, declarer, reply } => calls.define(None, commands, declarer, reply),
        ExternalCommand::Request { queue, request, reply } => calls.request(queue, request, reply, context.reactor()),
        ExternalCommand::Settle { queue, consumer, settlement } => {
            Command::Queue(queue, QueueCommand::Settle(consumer, settlement))
        }
        ExternalCommand::Publish { login, message, reply } => return calls.publish(&login, &message, reply, context),
        ExternalCommand::CloseConnection(id, reason) => Command::Connection(id, ConnectionEvent::Close(reason)),
        ExternalCommand::TokenChecked(id, verdict) => Command::Connection(id, ConnectionEvent::TokenChecked(verdict)),
        ExternalCommand::SetAlarms(alarms) => return set_alarms(shard, alarms),
        ExternalCommand::SetMemoryBudget(bytes) => {
            shard.group_store().into_iter().for_each(|client| client.set_memory_budget(bytes));
            shard.context.cluster.iter_mut().for_each(|cluster| cluster.groups.set_memory_budget(bytes));
            return shard.queues.set_memory_budget(bytes);
        }
        ExternalCommand::Visit(visit) => {
            visit(shard);
            // On a shared core the visitor runs at once and sends its next slice, which must not join this turn.
            return shard.context.budget.spend(TURN_BUDGET);
        }
        ExternalCommand::ClusterStarted => {
            return shard.replicated_definitions.as_mut().expect(FOR_FIRST_REACTOR).group.on_started();
        }
        ExternalCommand::Stop => Command::Stop,
    };
    shard.context.outboxes.local().push(command);
}

fn set_alarms(shard: &mut Shard, alarms: Alarms) {
    shard.context.backpressure.alarms = alarms;
    shard.context.cluster.iter_mut().for_each(|cluster| cluster.groups.set_alarms(alarms.memory, alarms.disk));
    shard.definitions.iter_mut().for_each(|definitions| definitions.set_short_of_disk(alarms.disk));
    shard.replicated_definitions.iter_mut().for_each(|it| it.group.set_alarms(alarms.memory, alarms.disk));
}
