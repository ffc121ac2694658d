//! The audit lines of changes of definitions.
//!
//! They are made from the changes that take effect, and not from the requests. So no way of asking can miss them, and
//! they include all that follows from a request. A commit has an author only on the node that was asked, and the first
//! reactor logs each of its changes as it applies it.
//!
//! The deletion of a queue that a client asks for is the exception. The queue's home submits it, and does not know who
//! has asked. So whoever asks logs it, when the answer comes.

use super::calls::Calls;
use crate::amqp::{Table, Value, text};
use crate::catalog::{Change, Definition, Leaving, Members, Node, Policy, Queue, User, Vhost};
use crate::context::{PendingDefinition, ShardContext};
use crate::ids::NodeNumber;
use crate::logging::{Actor, Via, audit};
use crate::queue::Answer;

/// What working out a line costs, in steps.
const LINE_COST: usize = 128;

/// Who is behind a job of this node, unless it can have nothing to log. That is so for all that clients declare.
pub fn author(waiter: Option<&PendingDefinition>, calls: &Calls, shard: &ShardContext) -> Option<Actor> {
    let broker = || Actor::without_user(Via::Broker);
    match waiter {
        None => Some(broker()),
        Some(PendingDefinition::Call(key)) => Some(calls.actor(*key).cloned().unwrap_or_else(broker)),
        Some(PendingDefinition::QueueDeletion { reply: Some((_, Answer::Removed(_))), .. }) => None,
        Some(PendingDefinition::QueueDeletion { queue, .. }) => {
            let record = shard.catalog.queues.get(queue.key).filter(|record| record.definition.is_stored())?;
            let expires = shard.catalog.vhost(record.vhost)?.settings(&record.definition).expires;
            let cause = match (record.definition.flags.auto_delete, expires.is_some()) {
                (true, false) => Some("auto-delete"),
                (false, true) => Some("expiry"),
                (true, true) => Some("auto-delete or expiry"),
                // A new leader finishes what was asked of the one before.
                (false, false) => None,
            };
            Some(Actor { cause, ..broker() })
        }
        Some(_) => None,
    }
}

/// Logs a change that has just been applied. `previous` is what it has replaced or removed.
pub fn log_change(actor: &Actor, change: &Change, previous: Option<&Definition>, shard: &mut ShardContext) {
    let is_put = matches!(change, Change::Put(_));
    let is_repeat = is_put && previous.is_some_and(|previous| is_same(previous, change.definition()));
    if (!is_put && previous.is_none()) || (is_repeat && actor.is_loading()) {
        return;
    }
    let either = |put, delete| if is_put { put } else { delete };
    match (change.definition(), previous) {
        (Definition::User(user), _) if !is_put => audit!(actor, "user.deleted", target_user = user.name.to_string()),
        (Definition::User(user), Some(Definition::User(old))) => log_user(actor, user, Some(old)),
        (Definition::User(user), _) => log_user(actor, user, None),
        (Definition::Vhost(vhost), _) if !is_put => audit!(actor, "vhost.deleted", vhost = vhost.name.to_string()),
        (Definition::Vhost(vhost), Some(Definition::Vhost(old))) => log_vhost(actor, vhost, Some(old)),
        (Definition::Vhost(vhost), _) => log_vhost(actor, vhost, None),
        (Definition::Permission(it), _) => audit!(
            actor,
            either("permission.set", "permission.deleted"),
            vhost = it.vhost.to_string(),
            target_user = it.user.to_string(),
            configure = it.configure.source(),
            write = it.write.source(),
            read = it.read.source(),
        ),
        (Definition::TopicPermission(it), _) => audit!(
            actor,
            either("topic_permission.set", "topic_permission.deleted"),
            vhost = it.vhost.to_string(),
            target_user = it.user.to_string(),
            exchange = it.exchange.to_string(),
            write = it.write.source(),
            read = it.read.source(),
        ),
        // The value is left out, since it may hold a password anywhere.
        (Definition::Parameter(it), _) => audit!(
            actor,
            either("parameter.set", "parameter.deleted"),
            vhost = (!it.vhost.is_empty()).then(|| it.vhost.to_string()),
            component = (!it.component.is_empty()).then(|| it.component.to_string()),
            parameter = it.name.to_string(),
        ),
        (Definition::Policy(it), _) if it.is_operator => {
            log_policy(actor, either("operator_policy.set", "operator_policy.deleted"), it);
        }
        (Definition::Policy(it), _) => log_policy(actor, either("policy.set", "policy.deleted"), it),
        (Definition::Queue(it), _) if !is_put && it.is_stored() => {
            audit!(actor, "queue.deleted", vhost = it.vhost.to_string(), queue = it.name.to_string());
        }
        (Definition::Queue(queue), Some(Definition::Queue(old))) if is_put => {
            log_members(actor, queue, old, &shard.catalog.members);
        }
        (definition @ Definition::Exchange(it), _)
            if !is_put && it.flags.durable && definition.is_declared_by_clients() =>
        {
            audit!(actor, "exchange.deleted", vhost = it.vhost.to_string(), exchange = it.name.to_string());
        }
        (Definition::Node(node), _) if !is_put => audit!(actor, "node.removed", node = &*node.name),
        (Definition::Node(node), Some(Definition::Node(old))) => log_node(actor, node, old),
        (Definition::Node(node), _) => audit!(actor, "node.added", node = &*node.name, address = &*node.address),
        (Definition::Queue(_) | Definition::Exchange(_) | Definition::Binding(_) | Definition::Cluster(_), _) => return,
    }
    shard.budget.spend(LINE_COST);
}

fn is_same(old: &Definition, new: &Definition) -> bool {
    match (old, new) {
        (Definition::User(old), Definition::User(new)) => old == new,
        (Definition::Vhost(old), Definition::Vhost(new)) => old == new,
        (Definition::Permission(old), Definition::Permission(new)) => old == new,
        (Definition::TopicPermission(old), Definition::TopicPermission(new)) => old == new,
        (Definition::Parameter(old), Definition::Parameter(new)) => old == new,
        (Definition::Policy(old), Definition::Policy(new)) => old == new,
        _ => false,
    }
}

/// The names of the parts that differ, with commas between them.
fn changed(parts: &[(&str, bool)]) -> String {
    parts.iter().filter(|(_, differs)| *differs).map(|(name, _)| *name).collect::<Vec<_>>().join(",")
}

fn log_user(actor: &Actor, user: &User, old: Option<&User>) {
    let changes = |old: &User| {
        changed(&[
            ("password", old.password != user.password),
            ("tags", old.tags != user.tags),
            ("limits", (old.max_connections, old.max_channels) != (user.max_connections, user.max_channels)),
        ])
    };
    audit!(
        actor,
        if old.is_some() { "user.changed" } else { "user.created" },
        target_user = user.name.to_string(),
        changed = old.map(changes),
        tags = user.tags.join(","),
        max_connections = user.max_connections,
        max_channels = user.max_channels,
    );
}

fn log_vhost(actor: &Actor, vhost: &Vhost, old: Option<&Vhost>) {
    let changes = |old: &Vhost| {
        changed(&[
            ("description", old.description != vhost.description),
            ("tags", old.tags != vhost.tags),
            ("default_queue_type", old.default_queue_type != vhost.default_queue_type),
            ("protection", old.is_protected_from_deletion != vhost.is_protected_from_deletion),
            ("limits", (old.max_connections, old.max_queues) != (vhost.max_connections, vhost.max_queues)),
        ])
    };
    audit!(
        actor,
        if old.is_some() { "vhost.changed" } else { "vhost.created" },
        vhost = vhost.name.to_string(),
        changed = old.map(changes),
        protected = vhost.is_protected_from_deletion,
        max_connections = vhost.max_connections,
        max_queues = vhost.max_queues,
    );
}

fn log_policy(actor: &Actor, event: &str, policy: &Policy) {
    audit!(
        actor,
        event,
        vhost = policy.vhost.to_string(),
        policy = policy.name.to_string(),
        pattern = policy.pattern.source(),
        apply_to = policy.apply_to.name(),
        priority = policy.priority,
        definition = describe(policy.definition.view()),
    );
}

/// As in `max-length: 10, overflow: 'drop-head'`.
fn describe(definition: Table<'_>) -> String {
    let key = |(key, value): (&[u8], Value<'_>)| match value {
        Value::Array(items) => {
            format!("{}: [{}]", text(key), items.iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
        }
        _ => format!("{}: {value}", text(key)),
    };
    definition.iter().map(key).collect::<Vec<_>>().join(", ")
}

fn log_members(actor: &Actor, queue: &Queue, old: &Queue, members: &Members) {
    let (Some(new), old) = (queue.replication(), old.replication()) else { return };
    let name = |node: &NodeNumber| members.node(*node).map(|node| &*node.name);
    if old.is_none_or(|old| old.wanted != new.wanted) {
        audit!(
            actor,
            "queue.members_changed",
            vhost = queue.vhost.to_string(),
            queue = queue.name.to_string(),
            members = new.wanted.iter().filter_map(name).collect::<Vec<_>>().join(","),
        );
    }
    if let Some(request) = new.leader_request.filter(|new| old.and_then(|old| old.leader_request) != Some(*new)) {
        audit!(
            actor,
            "queue.leader_requested",
            vhost = queue.vhost.to_string(),
            queue = queue.name.to_string(),
            node = name(&request.node),
        );
    }
}

/// A node's row also changes whenever the node starts or is given up for dead, which changes no membership.
fn log_node(actor: &Actor, node: &Node, old: &Node) {
    let name = &*node.name;
    if node.member.is_some() && node.member != old.member {
        audit!(actor, "node.joined", node = name, address = &*node.address);
    } else if node.address != old.address {
        audit!(actor, "node.address_changed", node = name, address = &*node.address);
    }
    if node.is_drained && !old.is_drained {
        audit!(actor, "node.drained", node = name);
    }
    // A node that has found itself empty ends the wait by itself.
    if node.leaving != old.leaving && actor.via != Via::Broker {
        audit!(actor, "node.removal_requested", node = name, without_waiting = node.leaving == Some(Leaving::Now));
    }
}
