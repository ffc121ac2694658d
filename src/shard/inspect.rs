//! What the simulation looks at inside a shard.

use super::Shard;
use crate::catalog::{Catalog, Definition, DefinitionCommand};
use crate::cluster::queue_groups::observation::Observation;
use crate::ids::QueueId;
use crate::time::Time;

/// Makes the present budget end after this many steps.
pub fn leave_budget(shard: &mut Shard, steps: usize) {
    shard.context.budget.renew(steps);
}

/// Hands the shard a command that does not wait behind those from any other reactor.
pub fn send_to_self(shard: &mut Shard, command: crate::context::Command) {
    shard.context.outboxes.local().push(command);
}

/// Whether some message is on its way from one queue to another.
pub fn is_republishing(shard: &Shard) -> bool {
    shard.queues.is_republishing()
}

pub fn catalog(shard: &Shard) -> &Catalog {
    &shard.context.catalog
}

/// Whether it has no job open, no grant of slots and no proxy's question, and its queues have nothing to do before this time but to give memory back.
pub fn is_idle_until(shard: &Shard, time: Time) -> bool {
    shard.queues.is_idle_until(time)
        && are_groups_asleep(shard)
        && shard
            .sessions
            .iter()
            .all(|sessions| !sessions.gateways.keeps_grants() && !sessions.gateways.holds_questions())
        && shard.replicated_definitions.iter().all(|definitions| definitions.is_idle())
}

/// How often its proxies have refused what had waited for a leader in vain.
pub fn searches_given_up(shard: &Shard) -> usize {
    shard.sessions.iter().map(|sessions| sessions.proxies.searches_given_up()).sum()
}

pub fn results_received(shard: &Shard) -> usize {
    shard.sessions.iter().map(|sessions| sessions.proxies.results_received()).sum()
}

pub fn is_searching_for_leader(shard: &Shard) -> bool {
    shard.sessions.iter().any(|sessions| sessions.proxies.is_searching())
}

pub fn has_detached_consumers(shard: &Shard) -> bool {
    shard.queues.has_detached_consumers()
}

/// What the message ids of the reactor's queues take.
pub fn id_bytes(shard: &Shard) -> u64 {
    let actors = (0..shard.queues.index_limit()).filter_map(|index| shard.queues.actors().at(index));
    actors.map(|(_, actor)| actor.info.id_totals().1).sum()
}

pub fn limit_id_memory(shard: &Shard, bytes: usize) {
    shard.queues.id_memory().set_limit(bytes);
}

pub fn take_observations(shard: &mut Shard) -> Vec<(QueueId, Observation)> {
    shard.context.cluster.as_mut().map_or(Vec::new(), |cluster| cluster.groups.take_observations())
}

/// Describes a replicated queue of this reactor's whose group lacks a leader here, or the members that it should have.
pub fn unfinished_group(shard: &Shard) -> Option<String> {
    let (context, groups) = (&shard.context, &shard.context.cluster.as_ref()?.groups);
    let queues = context.catalog.queues.iter().map(|(_, record)| &record.definition);
    queues.filter(|queue| queue.reactor() == context.reactor()).find_map(|queue| {
        let row = queue.replication().filter(|row| !groups.is_whole(queue.id(), row))?;
        Some(format!("{queue} {:?}, {row:?}, {:?}", queue.id(), groups.report(queue.id())))
    })
}

pub fn has_member(shard: &Shard, queue: QueueId) -> bool {
    shard.context.cluster.as_ref().is_some_and(|cluster| cluster.groups.report(queue).is_some())
}

fn are_groups_asleep(shard: &Shard) -> bool {
    shard.context.cluster.iter().all(|cluster| cluster.groups.are_all_asleep())
}

/// What the buffers of its links take.
pub fn link_bytes(shard: &Shard) -> usize {
    shard.context.cluster().links.memory_bytes()
}

pub fn deletion_of_vhosts(shard: &Shard) -> Vec<DefinitionCommand> {
    let vhosts = shard.context.catalog.vhosts.iter();
    vhosts.map(|(_, vhost)| DefinitionCommand::Delete(Definition::Vhost(vhost.definition.clone()))).collect()
}

/// What this reactor adds to the counts of open connections and channels.
pub fn gauges(shard: &Shard) -> [i64; 2] {
    let churn = &shard.context.meters.churn;
    [(churn.connections_opened, churn.connections_closed), (churn.channels_opened, churn.channels_closed)]
        .map(|(opened, closed)| opened.cast_signed() - closed.cast_signed())
}

/// Nothing more will happen, and the clients have acknowledged all that they got.
pub fn check_at_rest(shard: &Shard) {
    shard.queues.check_at_rest();
    if let Some(sessions) = &shard.sessions {
        sessions.proxies.check_at_rest();
        sessions.gateways.check_at_rest();
    }
    shard.context.cluster.iter().for_each(|cluster| cluster.groups.check_at_rest());
    assert_eq!(unfinished_group(shard), None);
    assert!(are_groups_asleep(shard), "a group does not go to sleep");
    assert_eq!(shard.counts.next_deadline(), Time::NEVER, "a count is still being asked for");
    let backpressure = &shard.context.backpressure;
    assert!(shard.migration.is_idle() && backpressure.blocked.is_empty() && backpressure.congested.is_empty());
    assert!(shard.definitions.iter().all(|definitions| definitions.is_idle()));
    assert!(shard.replicated_definitions.iter().all(|definitions| definitions.is_idle()));
}

pub fn check_has_no_clients(shard: &Shard) {
    assert_eq!(shard.connections.len(), 0, "a connection is left");
    assert!(!shard.connections.has_keys() && !shard.context.outboxes.knows_of_moves(), "a connection's name is left");
    shard.queues.check_has_no_clients();
    if let Some(sessions) = &shard.sessions {
        sessions.proxies.check_has_no_clients();
        sessions.gateways.check_has_no_clients();
    }
    let catalog = &shard.context.catalog;
    assert!(catalog.queues.iter().all(|(_, queue)| queue.definition.owner.is_none()), "an exclusive queue is left");
    let users = catalog.users.values().flat_map(|user| [&user.connections, &user.channels]);
    let mut counters = users.chain(catalog.vhosts.iter().map(|(_, vhost)| &vhost.definition.connections));
    assert!(counters.all(|counter| counter.take(Some(1)).is_ok()), "a place under a limit is still taken");
}

/// Every vhost was deleted long ago.
pub fn check_is_empty(shard: &Shard) {
    shard.queues.check_is_empty();
    if let Some(sessions) = &shard.sessions {
        sessions.proxies.check_is_empty();
        sessions.gateways.check_is_empty();
    }
    let context = &shard.context;
    context.cluster.iter().for_each(|cluster| cluster.groups.check_is_empty());
    assert!(context.catalog.queues.is_empty() && context.catalog.exchanges.is_empty());
    // A node of a cluster has its beats, and its links' keepalives.
    let own_timers = shard.queues.next_deadline().min(shard.connections.next_deadline());
    assert_eq!(if context.cluster.is_some() { own_timers } else { shard.next_deadline() }, Time::NEVER);
    assert_eq!(context.meters.churn.queues_created, context.meters.churn.queues_deleted);
}
