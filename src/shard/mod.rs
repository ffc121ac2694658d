//! A *shard* is all that one reactor owns: some of the connections, some of the queues, and a copy of the catalog.
//!
//! It does no I/O. Bytes, commands and the time go in, and the same come out. In each *turn* of its loop, the reactor
//! calls [`Shard::begin_turn`], hands over input, commands and finished batches, calls [`Shard::run_background`], and
//! then takes the outboxes, the next batch and the output of the connections that ask to be flushed.

mod audit;
mod background;
mod calls;
mod catalog_applier;
mod connections;
mod definitions;
mod dispatch;
mod group_links;
mod groups;
#[cfg(test)]
pub mod inspect;
mod journal;
mod links;
mod migration;
mod peers;
mod queues;
pub mod report;
#[cfg(test)]
mod run_tests;
#[cfg(any(test, fuzzing))]
pub mod samples;
mod shutdown;
#[cfg(test)]
mod tests;
mod tracing;

use std::collections::VecDeque;
use std::sync::Arc;

pub use self::calls::Callback;
use self::calls::Calls;
use self::catalog_applier::CatalogApplier;
use self::connections::Connections;
pub use self::definitions::Observer;
use self::definitions::{DefinitionsService, ReplicatedDefinitions};
pub use self::dispatch::ExternalCommand;
pub use self::migration::MigratingConnection;
use self::migration::Migration;
use self::peers::counts::Counts;
#[cfg(any(test, fuzzing))]
pub use self::peers::counts::fuzz as fuzz_count_frame;
use self::peers::sessions::Sessions;
use self::queues::Queues;
pub use self::queues::{QueueAccess, QueueInstance};
use self::shutdown::Shutdown;
use crate::amqp::Exception;
use crate::catalog::{Change, DefinitionCommand, DefinitionsWriter, NodeSettings, Outcome};
use crate::cluster::ClusterStatus;
use crate::cluster::group::{self, CatalogGroup};
use crate::context::events::EventSink;
use crate::context::meters::Meters;
use crate::context::{ClusterContext, Command, PendingDefinition, ShardContext, Stopwatch, TURN_BUDGET, TokenChecker};
use crate::ids::{ConnectionId, QueueAddress, QueueKey};
use crate::logging::Actor;
use crate::message::{GATHERED_BYTES_MAX, IdMemory, Message, PublishOptions, pool};
use crate::protocol::amqp091::{Connection, OutputBuffer};
use crate::protocol::{LocalLink, SocketAction, SocketInfo};
use crate::store::{Batch, PagerAnswer, RecoveredQueue};
use crate::time::{Time, WallOffset};

pub struct Shard {
    context: ShardContext,
    connections: Connections,
    queues: Queues,
    catalog_applier: CatalogApplier,
    /// Only the first reactor has one of these two: the first on a single node, and the second in a cluster.
    definitions: Option<DefinitionsService>,
    replicated_definitions: Option<Box<ReplicatedDefinitions>>,
    calls: Calls,
    counts: Counts,
    /// Only a cluster has them.
    sessions: Option<Box<Sessions>>,
    migration: Migration,
    shutdown: Shutdown,
    /// The background task that is the first to have its turn.
    first_task: usize,
}

impl Shard {
    /// `secret` is random, and keeps clients from guessing generated names.
    pub fn new(reactor: u16, reactors: u16, secret: [u8; 32], now: Time) -> Self {
        Self {
            context: ShardContext::new(reactor, reactors, secret, now),
            connections: Connections::new(reactors),
            queues: Queues::default(),
            catalog_applier: CatalogApplier::new(reactors),
            definitions: None,
            replicated_definitions: None,
            calls: Calls::default(),
            counts: Counts::default(),
            sessions: None,
            migration: Migration::default(),
            shutdown: Shutdown::default(),
            first_task: 0,
        }
    }

    /// Makes this the reactor that writes definitions. It is the first.
    pub fn serve_definitions(&mut self, writer: DefinitionsWriter<PendingDefinition>, observer: Observer) {
        self.definitions = Some(DefinitionsService::new(writer, observer, self.context.outboxes.reactors()));
    }

    /// Makes this shard a part of a cluster's node. `index` is the one that the stored definitions are at. It comes
    /// before [`Shard::restore`].
    pub fn join_cluster(&mut self, status: Arc<ClusterStatus>, index: u64) {
        self.queues.set_view(&status.view(), &status.view());
        self.sessions = Some(Box::default());
        self.context.outboxes.join_cluster();
        self.context.cluster = Some(Box::new(ClusterContext::new(status, index)));
    }

    /// Makes this the reactor that runs the catalog group. It is the first, and has joined the cluster. A stored log that
    /// cannot be used is reported as a fatal notice.
    pub fn serve_cluster(&mut self, setup: group::Setup, observer: Observer) {
        let group = CatalogGroup::new(setup, self.context.now);
        let definitions = ReplicatedDefinitions::new(group, observer, self.context.outboxes.reactors());
        self.replicated_definitions = Some(Box::new(definitions));
    }

    /// Lets connections move to the reactors that have their queues.
    pub fn move_connections_automatically(&mut self) {
        self.migration.is_automatic = self.context.outboxes.reactors() > 1;
    }

    /// Makes each budget end when its time is up. Without this only its steps count.
    pub fn set_stopwatch(&mut self, stopwatch: Stopwatch) {
        self.context.budget.set_stopwatch(stopwatch);
    }

    #[inline]
    pub fn read_stopwatch(&self) -> Time {
        self.context.budget.read_stopwatch()
    }

    /// `instance_id` is random, and the same for all shards. `events` turns the event exchange on.
    pub fn set_identity(&mut self, instance_id: u64, events: Option<EventSink>) {
        (self.context.instance_id, self.context.events) = (instance_id, events);
    }

    /// It comes before [`Shard::restore`].
    pub fn set_node_settings(&mut self, settings: Arc<NodeSettings>) {
        self.context.catalog.node_settings = settings;
    }

    /// Like [`ExternalCommand::Define`], and names the actor in the audit lines and the events.
    pub fn define_as(&mut self, actor: Actor, commands: Vec<DefinitionCommand>, reply: Callback<Outcome>) {
        let command = self.calls.define(Some(actor), commands.into(), None, reply);
        self.context.outboxes.local().push(command);
    }

    pub fn share_id_memory(&mut self, memory: Arc<IdMemory>) {
        self.queues.share_id_memory(memory);
    }

    /// Says how to show a time to a client.
    pub fn set_wall_offset(&mut self, offset: WallOffset) {
        self.context.wall_offset = offset;
        if self.context.token_checker.is_some() {
            // Tokens end by the wall clock.
            self.catalog_applier.review_connections();
        }
    }

    /// Lets clients log in with tokens, if there is a checker.
    pub fn set_token_checker(&mut self, checker: Option<TokenChecker>) {
        self.context.token_checker = checker;
    }

    /// Takes in what was stored. Nothing expires before the first turn, when all of it is in place, so a dead letter
    /// finds its exchange.
    pub fn restore(&mut self, definitions: &[Change], queues: Vec<RecoveredQueue>) {
        definitions.iter().for_each(|change| catalog_applier::apply(change, None, &mut self.queues, &mut self.context));
        self.queues.restore(queues, &mut self.context);
    }

    #[inline]
    pub fn begin_turn(&mut self, now: Time) {
        self.context.now = now;
        if let Some(cluster) = &mut self.context.cluster {
            cluster.groups.set_time(now);
        }
        self.migration.measure_load(now, self.context.meters.busy);
        self.renew_budget();
    }

    /// Starts a new budget, for another kind of work.
    #[inline]
    pub fn renew_budget(&mut self) {
        self.context.budget.renew(TURN_BUDGET);
    }

    #[inline]
    pub fn is_budget_spent(&self) -> bool {
        self.context.budget.is_spent()
    }

    /// Counts the system calls that open or close a socket against the budget.
    pub fn spend_on_socket(&mut self) {
        self.context.budget.spend(TURN_BUDGET / 4);
    }

    pub fn meters(&mut self) -> &mut Meters {
        &mut self.context.meters
    }

    /// Does a slice of each kind of work that no input asks for. Returns the name of the kind that did the most.
    #[inline]
    pub fn run_background(&mut self) -> Option<&'static str> {
        background::run(self)
    }

    /// Whether another turn is needed at once.
    #[inline]
    pub fn has_work(&self) -> bool {
        let has_output = self.connections.has_any_to_flush() || self.queues.journal().has_batch();
        has_output || self.next_deadline() <= self.context.now
    }

    /// When there will be background work, if nothing else happens.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        background::next_due(self)
    }

    /// After [`ExternalCommand::Stop`]: there is nothing more to do here, for this reactor or for another.
    #[inline]
    pub fn has_stopped(&self) -> bool {
        self.shutdown.has_finished(&self.queues, &self.context)
    }

    /// `token` is the reactor's name for the socket.
    pub fn accept(&mut self, socket: SocketInfo, token: usize) -> ConnectionId {
        self.connections.accept(socket, token, &mut self.context)
    }

    /// Like [`Shard::accept`], for one of the broker's own links.
    pub fn accept_link(&mut self, LocalLink { name, user }: LocalLink, token: usize) -> ConnectionId {
        let address = (std::net::Ipv4Addr::LOCALHOST, 0).into();
        let id =
            self.accept(SocketInfo { remote: address, local: address, tls: None, reached_file_limit: None }, token);
        self.connections
            .with(id, &mut self.context, |it, _| (it.info.name, it.info.link_user) = (name.into(), Some(user)));
        id
    }

    /// Takes bytes from a connection's socket, all of them.
    pub fn receive(&mut self, id: ConnectionId, bytes: &[u8]) {
        self.connections
            .with(id, &mut self.context, |connection, cx| connection.count_input(bytes.len(), cx.shard.now));
        self.read_frames(id, bytes);
        self.migration.consider_moving(id, &mut self.connections, &mut self.context);
    }

    /// Handles frames and the commands that they cause in turn, so that each frame sees the effects of those before.
    fn read_frames(&mut self, id: ConnectionId, mut bytes: &[u8]) {
        loop {
            dispatch::drain_commands(self);
            if self.is_budget_spent()
                || self
                    .connections
                    .with(id, &mut self.context, |it, cx| it.read(&mut bytes, cx))
                    .is_none_or(|more| !more)
            {
                break;
            }
        }
        let was_here =
            self.connections.with(id, &mut self.context, |connection, cx| connection.keep(bytes, cx)).is_some();
        // One of the commands may have begun to move the connection.
        if !was_here && !bytes.is_empty() {
            self.migration.keep_input(id, bytes);
        }
        dispatch::drain_commands(self);
    }

    /// The socket is gone.
    pub fn hang_up(&mut self, id: ConnectionId) {
        self.connections.with(id, &mut self.context, Connection::on_hang_up);
        dispatch::drain_commands(self);
    }

    #[inline]
    pub fn has_any_to_flush(&self) -> bool {
        self.connections.has_any_to_flush()
    }

    /// The next connection that has output or a new [`SocketAction`], with its token if it still has a socket.
    #[inline]
    pub fn next_to_flush(&mut self) -> Option<(ConnectionId, Option<usize>)> {
        self.connections.next_to_flush()
    }

    /// Has a connection come up in [`Shard::next_to_flush`].
    pub fn request_flush(&mut self, id: ConnectionId) {
        self.connections.with(id, &mut self.context, Connection::request_flush);
    }

    /// Lets `write` send what it can of a connection's output, and says what should then become of the socket.
    #[inline]
    pub fn flush(&mut self, id: ConnectionId, write: impl FnOnce(&mut OutputBuffer)) -> SocketAction {
        self.migration.consider_moving(id, &mut self.connections, &mut self.context);
        let action = self.connections.with(id, &mut self.context, |connection, cx| connection.flush(write, cx));
        action.unwrap_or_else(|| self.socket_action(id))
    }

    pub fn socket_action(&self, id: ConnectionId) -> SocketAction {
        let absent = || if self.migration.is_leaving(id) { SocketAction::Wait } else { SocketAction::Close };
        self.connections.get(id).map_or_else(absent, Connection::socket_action)
    }

    /// Takes commands from another reactor's ring, for as long as the budget lasts.
    #[inline]
    pub fn receive_commands(&mut self, from: u16, mut commands: impl Iterator<Item = Command>) {
        // No more is taken while earlier commands wait. The ring then fills, which is what slows its sender.
        dispatch::drain_commands(self);
        let mut gathered = 0;
        while !self.is_budget_spent()
            && let Some(command) = commands.next()
        {
            self.context.budget.spend(1);
            let command = match self.catalog_applier.admit(from, command, self.context.catalog.version) {
                None => continue,
                Some(Command::FreeBuffer(buffer)) => {
                    pool::put(buffer);
                    continue;
                }
                Some(command) => command,
            };
            match self.context.outboxes.local().push_into_run(command) {
                Ok(bytes) if gathered + bytes < GATHERED_BYTES_MAX => {
                    gathered += bytes;
                    continue;
                }
                Ok(_) => {}
                Err(command) => {
                    dispatch::drain_commands(self);
                    self.context.outboxes.local().push(command);
                }
            }
            dispatch::drain_commands(self);
            gathered = 0;
        }
        dispatch::drain_commands(self);
    }

    /// Takes a command from a thread that is no reactor.
    pub fn receive_external(&mut self, command: ExternalCommand) {
        dispatch::handle_external(self, command);
        dispatch::drain_commands(self);
    }

    /// For a visit. There is none if the queue is not on this reactor.
    pub fn access(&mut self, queue: QueueKey) -> Option<QueueAccess<'_>> {
        self.queues.access(queue, &mut self.calls, &mut self.context)
    }

    /// For a visit: publishes to one queue, without routing or checks. The reply says whether the queue exists.
    pub fn enqueue(
        &mut self,
        queue: QueueAddress,
        message: Message,
        options: PublishOptions,
        reply: Callback<Result<bool, Exception>>,
    ) {
        self.calls.enqueue(queue, message, options, reply, &mut self.context);
    }

    /// The commands that wait for room in another reactor's ring.
    pub fn outbox(&mut self, reactor: u16) -> &mut VecDeque<Command> {
        self.context.outboxes.remote(reactor)
    }

    /// Gives up the empty buffers that no connection has needed since the last call.
    pub fn take_unused_connection_buffers(&mut self) -> Vec<Vec<u8>> {
        self.connections.take_unused_buffers()
    }

    /// Gives back the memory that a burst has left in an outbox, if that is now empty.
    #[inline]
    pub fn shrink_outbox(&mut self, reactor: u16) {
        self.context.outboxes.shrink_remote(reactor);
    }

    /// Sends the message buffers that were freed here back to the reactors whose pools they came from.
    pub fn return_foreign_buffers(&mut self) {
        pool::drain_foreign(|reactor, buffer| self.context.outboxes.send(reactor, Command::FreeBuffer(buffer)));
    }

    /// The next batch for the storage thread, when that has none.
    pub fn take_batch(&mut self) -> Option<Batch> {
        // The group's transaction is made as late as this, so that it takes in all that has come during the last one.
        if let Some(definitions) = &mut self.replicated_definitions
            && !self.queues.journal().is_writing()
        {
            definitions.group.add_to_batch(self.context.now, |op| self.queues.journal_mut().log(op));
        }
        let batch = self.queues.take_batch(&mut self.context)?;
        self.definitions.iter_mut().for_each(DefinitionsService::on_batch_taken);
        Some(batch)
    }

    pub fn finish_batch(&mut self, mut batch: Batch) {
        if let Some((definitions, cluster)) = self.replicated_definitions.as_mut().zip(self.context.cluster.as_mut()) {
            definitions.group.on_batch_done(&mut batch, self.context.now, &mut cluster.links);
        }
        if let Some(definitions) = &mut self.definitions {
            definitions.on_batch_done(
                batch.definitions_fault.as_deref(),
                &self.calls,
                self.queues.journal_mut(),
                &mut self.context,
            );
        }
        self.queues.on_batch_done(batch, &mut self.context);
    }

    /// Takes what the store's pager has read or written. It is only noted here, and acted on as background work.
    pub fn on_store_answer(&mut self, answer: PagerAnswer) {
        self.queues.on_store_answer(answer, self.context.now);
    }

    /// Starts to move a connection. Nothing comes of it if the connection or the other reactor is busy.
    #[cfg(test)]
    pub fn move_connection(&mut self, id: ConnectionId, to: u16) {
        migration::propose(id, to, &mut self.connections, &mut self.context);
    }

    /// A connection that is ready to go to another reactor. The reactor sends these on at the end of each turn.
    #[inline]
    pub fn next_migrating(&mut self) -> Option<MigratingConnection> {
        self.migration.next_ready()
    }

    /// Takes in a connection from another reactor. `token` is this reactor's name for its socket.
    pub fn attach(&mut self, connection: MigratingConnection, token: usize) -> ConnectionId {
        self.migration.attach(connection, token, &mut self.connections, &mut self.context)
    }
}
