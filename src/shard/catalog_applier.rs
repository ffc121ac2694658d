//! Keeps this reactor's catalog, queues and connections in step with the stream of changes from the first reactor.
//!
//! Reactors apply a change at different moments. So it also holds back the commands of a reactor that is ahead, until
//! this one has caught up: they may name a queue that does not exist here yet.

use std::collections::VecDeque;

use super::audit;
use super::connections::{ConnectionCursor, Connections};
use super::queues::Queues;
use crate::catalog::{Change, Changes, Definition};
use crate::context::{Command, SessionsCommand, ShardContext};
use crate::logging::Actor;
use crate::protocol::amqp091::Connection;

/// What giving one queue its settings costs in steps.
const CONFIGURE_COST: usize = 96;

pub struct CatalogApplier {
    /// The changes of each job that have yet to be applied, oldest first. In a cluster each has its index in the log.
    jobs: VecDeque<(Changes, Option<u64>)>,
    /// Where the walk stands that shows each queue new policies, if one is under way.
    queue_review: Option<usize>,
    /// Where the walk stands that tells each queue of a stop, if one is under way.
    queue_to_stop: Option<usize>,
    /// Where the walk stands that closes connections which are no longer welcome, if one is under way.
    connection_review: Option<ConnectionCursor>,
    /// By sender: the commands from the first that needs a later version of the catalog.
    held: Vec<VecDeque<Command>>,
}

#[inline]
fn must_wait(command: &Command, version: u64) -> bool {
    matches!(command, Command::CatalogVersion(needed) if *needed > version)
}

impl CatalogApplier {
    pub fn new(reactors: u16) -> Self {
        let held = (0..reactors).map(|_| VecDeque::new()).collect();
        Self { jobs: VecDeque::new(), queue_review: None, queue_to_stop: None, connection_review: None, held }
    }

    pub fn push(&mut self, changes: Changes, index: Option<u64>) {
        self.jobs.push_back((changes, index));
    }

    /// Stops the queues, and then closes the connections.
    pub fn begin_stop(&mut self) {
        self.queue_to_stop = Some(0);
        self.review_connections();
    }

    pub fn is_stopping_queues(&self) -> bool {
        self.queue_to_stop.is_some()
    }

    pub fn review_connections(&mut self) {
        self.connection_review = Some(ConnectionCursor::default());
    }

    pub fn review_queues(&mut self) {
        self.queue_review = Some(0);
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        // A stop's review of the connections outlasts its walk of the queues.
        !self.jobs.is_empty() || self.connection_review.is_some() || self.queue_review.is_some()
    }

    /// Returns a command from another reactor, unless it must wait for the catalog.
    #[inline]
    pub fn admit(&mut self, from: u16, command: Command, version: u64) -> Option<Command> {
        let held = &mut self.held[usize::from(from)];
        if held.is_empty() && !must_wait(&command, version) {
            return Some(command);
        }
        held.push_back(command);
        None
    }

    /// Applies changes until there are none or the budget is spent. The first reactor hears of a job only when all
    /// that follows from it has been done here, so that a policy holds once its request has been answered.
    pub fn run(&mut self, connections: &mut Connections, queues: &mut Queues, shard: &mut ShardContext) {
        while self.has_work() && !shard.budget.is_spent() {
            if let Some(index) = self.queue_to_stop {
                self.queue_to_stop = Some(index + 1).filter(|next| *next < queues.index_limit());
                queues.stop_at(index);
                shard.budget.spend(1);
            } else if let Some(change) = self.jobs.front_mut().and_then(|(changes, _)| changes.next()) {
                if let Some((cluster, index)) = shard.cluster.as_mut().zip(self.jobs[0].1) {
                    cluster.begun_index = index;
                }
                let author = self.jobs[0].0.author.as_deref().filter(|_| shard.reactor() == 0);
                apply(&change, author, queues, shard);
                self.plan_reviews(&change);
            } else if let Some(cursor) = self.connection_review {
                self.connection_review = review_connection(cursor, connections, shard);
            } else if let Some(index) = self.queue_review {
                self.queue_review = Some(index + 1).filter(|next| *next < queues.index_limit());
                let cost = if queues.configure_at(index, shard) { CONFIGURE_COST } else { 1 };
                shard.budget.spend(cost);
            } else {
                let (_, index) = self.jobs.pop_front().expect("there is no other work");
                if let Some((cluster, index)) = shard.cluster.as_mut().zip(index) {
                    (cluster.begun_index, cluster.applied_index) = (index, index);
                }
                shard.outboxes.send_to_first_reactor(Command::Applied(shard.reactor()));
            }
        }
        for held in &mut self.held {
            while let Some(command) = held.pop_front_if(|command| !must_wait(command, shard.catalog.version)) {
                shard.outboxes.local().push(command);
            }
        }
    }

    fn plan_reviews(&mut self, change: &Change) {
        match change {
            Change::Delete(Definition::Vhost(_) | Definition::User(_)) => self.review_connections(),
            Change::Put(Definition::Policy(_)) | Change::Delete(Definition::Policy(_)) => self.review_queues(),
            _ => {}
        }
    }
}

/// Returns the next cursor, unless the walk is over.
fn review_connection(
    cursor: ConnectionCursor,
    connections: &mut Connections,
    shard: &mut ShardContext,
) -> Option<ConnectionCursor> {
    let (connection, next) = connections.step(cursor)?;
    shard.budget.spend(4);
    if let Some(id) = connection.map(Connection::id) {
        connections.with(id, shard, Connection::close_if_unwelcome);
    }
    Some(next)
}

/// Applies one change to the catalog, and creates or deletes the queue that comes or goes with it. With an
/// `author`, it also logs the change.
pub fn apply(change: &Change, author: Option<&Actor>, queues: &mut Queues, shard: &mut ShardContext) {
    shard.budget.spend(shard.catalog.cost_of(change.definition()));
    if let Change::Delete(Definition::Vhost(vhost)) = change
        && let Some(key) = shard.catalog.vhost_keys.get(&vhost.name)
    {
        shard.meters.on_vhost_deleted(*key);
        shard.drops.on_vhost_deleted(*key);
    }
    if let (Some(cluster), Definition::User(_) | Definition::Permission(_) | Definition::TopicPermission(_)) =
        (&mut shard.cluster, change.definition())
    {
        cluster.rights_version += 1;
    }
    let applied = shard.catalog.apply(change);
    if let Some(author) = author {
        audit::log_change(author, change, applied.previous.as_ref(), shard);
    }
    shard.outboxes.set_catalog_version(shard.catalog.version);
    if let Change::Put(Definition::Vhost(_)) = change {
        shard.meters.on_vhost_added(shard.catalog.vhosts.index_limit());
    }
    if let Definition::Vhost(vhost) = change.definition() {
        let had_firehose = matches!(&applied.previous, Some(Definition::Vhost(it)) if it.is_tracing);
        shard.tracer.on_vhost_changed(had_firehose, vhost.is_tracing && matches!(change, Change::Put(_)));
    }
    let Some(key) = applied.queue else { return };
    let queue = change.definition().queue().expect("the change has added, moved or removed it");
    let is_replicated = queue.replication().is_some();
    // A replicated queue has an actor only while it is led here, so the node where it began counts it.
    let churn = u64::from(is_replicated && queue.is_at_home() && queue.reactor() == shard.reactor());
    match (change, applied.previous.as_ref().and_then(Definition::queue)) {
        (Change::Delete(_), _) => {
            queues.delete(key, shard);
            shard.meters.churn.queues_deleted += churn;
            if is_replicated {
                shard.cluster_mut().groups.on_queue_deleted(queue.id());
            }
            return;
        }
        (Change::Put(_), None) => {
            queues.create(key, shard);
            shard.meters.churn.queues_created += churn;
        }
        (Change::Put(_), Some(previous)) if is_replicated => {
            if queue.reactor() == shard.reactor() {
                queue.set_consumer_count(previous.consumer_count());
            }
            if previous.replication().is_none() {
                shard.outboxes.local().push(SessionsCommand::BeginReplication(key).into());
            }
        }
        // It has moved to another node, without its messages.
        (Change::Put(_), Some(_)) => {
            queues.delete(key, shard);
            queues.create(key, shard);
        }
    }
    if is_replicated {
        queues.refresh_definition(key, shard);
        shard.cluster_mut().groups.on_row_changed(key);
    }
}
