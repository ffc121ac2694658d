//! The event exchange: publishes what the reactors report, and an event for each change of definitions.
//!
//! In a cluster each node publishes the events of its own clients, and those of the changes that were asked of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::Semaphore;

use super::event_queue::Events;
use super::node::Node;
use crate::amqp::{Name, OwnedTable, Properties, TableBuilder, Value};
use crate::catalog::{
    Catalog, Change, Changes, Definition, DefinitionCommand, EVENT_EXCHANGE, Exchange, Flags, RoutingInput, User, Vhost,
};
use crate::client::login::Login;
use crate::context::events::{Asker, Event};
use crate::ids::QueueId;
use crate::message::{Envelope, Message};
use crate::shard::ExternalCommand;

/// How many may be on their way to their queues.
const PUBLISHING_MAX: usize = 256;
/// What RabbitMQ gives as the user of a change that no user has asked for.
const NO_USER: &str = "rmq-internal";

/// What it takes to tell a new definition from a changed one. The catalog may be ahead of the events.
#[derive(Default)]
pub struct Known {
    vhosts: BTreeMap<Name, Arc<Vhost>>,
    users: BTreeMap<Name, Arc<User>>,
    queues: BTreeSet<QueueId>,
}

impl Known {
    pub fn new(catalog: &Catalog) -> Self {
        Self {
            vhosts: catalog.vhosts.iter().map(|(_, it)| (it.definition.name.clone(), it.definition.clone())).collect(),
            users: catalog.users.clone(),
            queues: catalog.queues.iter().map(|(_, it)| it.definition.id()).collect(),
        }
    }

    /// Notes a change, and returns the routing keys of its events.
    fn follow(&mut self, change: &Change) -> Vec<&'static str> {
        let is_put = matches!(change, Change::Put(_));
        let either = |put, delete| vec![if is_put { put } else { delete }];
        let changed = |all: &[(bool, &'static str)]| all.iter().filter(|it| it.0).map(|it| it.1).collect();
        if let Some(queue) = change.definition().queue() {
            // A queue is also put when its members change.
            if !is_put {
                self.queues.remove(&queue.id());
            } else if !self.queues.insert(queue.id()) {
                return Vec::new();
            }
        }
        match change.definition() {
            Definition::Vhost(new) if is_put => match self.vhosts.insert(new.name.clone(), new.clone()) {
                None => vec!["vhost.created"],
                Some(old) => changed(&[
                    (
                        (old.max_connections, old.max_queues) != (new.max_connections, new.max_queues),
                        "vhost.limits.set",
                    ),
                    (old.tags != new.tags, "vhost.tags.set"),
                ]),
            },
            Definition::Vhost(it) => self.vhosts.remove(&it.name).map(|_| "vhost.deleted").into_iter().collect(),
            Definition::User(new) if is_put => match self.users.insert(new.name.clone(), new.clone()) {
                None => changed(&[(true, "user.created"), (!new.tags.is_empty(), "user.tags.set")]),
                Some(old) => changed(&[
                    (old.password != new.password && !new.password.salted_hash.is_empty(), "user.password.changed"),
                    (old.password != new.password && new.password.salted_hash.is_empty(), "user.password.cleared"),
                    (old.tags != new.tags, "user.tags.set"),
                ]),
            },
            Definition::User(it) => self.users.remove(&it.name).map(|_| "user.deleted").into_iter().collect(),
            Definition::Permission(_) => either("permission.created", "permission.deleted"),
            Definition::TopicPermission(_) => either("topic.permission.created", "topic.permission.deleted"),
            Definition::Parameter(_) => either("parameter.set", "parameter.cleared"),
            Definition::Policy(_) => either("policy.set", "policy.cleared"),
            Definition::Exchange(_) => either("exchange.created", "exchange.deleted"),
            Definition::Queue(_) => either("queue.created", "queue.deleted"),
            Definition::Binding(_) => either("binding.created", "binding.deleted"),
            Definition::Node(_) | Definition::Cluster(_) => Vec::new(),
        }
    }
}

/// No header has a password, a hash of one, or a parameter's value.
fn write_headers(definition: &Definition, out: &mut TableBuilder) {
    let mut names = |fields: &[(&str, &Name)]| fields.iter().for_each(|(key, name)| _ = out.put(key, Value::Str(name)));
    let put_flags = |out: &mut TableBuilder, flags: Flags, arguments: &OwnedTable| {
        out.put("durable", Value::Bool(flags.durable)).put("auto_delete", Value::Bool(flags.auto_delete));
        out.put("arguments", Value::Table(arguments.view()));
    };
    match definition {
        Definition::Vhost(it) => {
            names(&[("name", &it.name)]);
            out.put("description", &*it.description).put_array("tags", it.tags.iter().map(|tag| Value::from(&**tag)));
        }
        Definition::User(it) => {
            names(&[("name", &it.name)]);
            out.put_array("tags", it.tags.iter().map(|tag| Value::from(&**tag)));
        }
        Definition::Permission(it) => {
            names(&[("vhost", &it.vhost), ("user", &it.user)]);
            out.put("configure", it.configure.source()).put("write", it.write.source()).put("read", it.read.source());
        }
        Definition::TopicPermission(it) => {
            names(&[("vhost", &it.vhost), ("user", &it.user), ("exchange", &it.exchange)]);
            out.put("write", it.write.source()).put("read", it.read.source());
        }
        Definition::Parameter(it) => names(&[("vhost", &it.vhost), ("component", &it.component), ("name", &it.name)]),
        Definition::Policy(it) => {
            names(&[("vhost", &it.vhost), ("name", &it.name)]);
            out.put("pattern", it.pattern.source()).put("apply-to", it.apply_to.name());
            out.put("priority", Value::Int(it.priority)).put("definition", Value::Table(it.definition.view()));
        }
        Definition::Exchange(it) => {
            names(&[("vhost", &it.vhost), ("name", &it.name)]);
            out.put("type", it.type_name()).put("internal", Value::Bool(it.flags.internal));
            put_flags(out, it.flags, &it.arguments);
        }
        Definition::Queue(it) => {
            names(&[("vhost", &it.vhost), ("name", &it.name)]);
            out.put("type", it.kind.name()).put("exclusive", Value::Bool(it.owner.is_some()));
            put_flags(out, it.flags, &it.arguments);
        }
        Definition::Binding(it) => {
            names(&[("vhost", &it.vhost), ("source_name", &it.source), ("destination_name", &it.destination)]);
            out.put("source_kind", "exchange")
                .put("destination_kind", if it.to_exchange { "exchange" } else { "queue" });
            out.put("routing_key", Value::Str(&it.key)).put("arguments", Value::Table(it.arguments.view()));
        }
        Definition::Node(_) | Definition::Cluster(_) => {}
    }
}

/// The users of this node who wait for the deletion of a queue, by its vhost and name.
#[derive(Default)]
struct Deleters(BTreeMap<(Name, Name), Vec<Name>>);

impl Deleters {
    fn follow(&mut self, queue: (Name, Name), user: Name, is_waiting: bool) {
        let mut users = self.0.remove(&queue).unwrap_or_default();
        if is_waiting {
            users.push(user);
        } else if let Some(index) = users.iter().position(|it| *it == user) {
            users.remove(index);
        }
        if !users.is_empty() {
            self.0.insert(queue, users);
        }
    }

    /// The user who waits for this commit, if any does.
    fn take(&mut self, mut changes: Changes) -> Option<Name> {
        if self.0.is_empty() {
            return None;
        }
        changes.find_map(|change| match &change {
            Change::Delete(Definition::Queue(it)) => self.0.remove(&(it.vhost.clone(), it.name.clone()))?.pop(),
            _ => None,
        })
    }
}

pub async fn publish_events(node: Arc<Node>, Events { sender, mut receiver }: Events, mut known: Known) {
    let (room, mut users) = (Arc::new(Semaphore::new(PUBLISHING_MAX)), BTreeMap::new());
    let mut deleters = Deleters::default();
    while let Some(event) = receiver.recv().await {
        match event {
            Event::Ready(key, headers) => {
                publish(&node, &room, key, |out| _ = out.copy(headers.view(), |_| true)).await
            }
            Event::Identified(connection, Some(user)) => drop(users.insert(connection, user)),
            Event::Identified(connection, None) => drop(users.remove(&connection)),
            Event::Deleting { vhost, queue, user, is_waiting } => deleters.follow((vhost, queue), user, is_waiting),
            Event::Commit(changes, asker) => {
                let user = match &asker {
                    Some(Asker::Connection(connection)) => users.get(connection).cloned(),
                    Some(Asker::User(user)) => Some(user.clone()),
                    Some(Asker::Broker) => None,
                    Some(Asker::Deleter) | None => deleters.take(changes.clone()),
                };
                let is_own = user.is_some() || asker.is_some_and(|it| it != Asker::Deleter);
                let user = user.filter(|user: &Name| !user.is_empty()).unwrap_or_else(|| NO_USER.into());
                for change in changes {
                    for key in known.follow(&change).into_iter().filter(|_| is_own) {
                        if matches!(change.definition(), Definition::Vhost(it) if key == "vhost.created" && *it.name == *b"/")
                        {
                            let exchange = Definition::Exchange(Arc::new(Exchange::for_events()));
                            // The vhost may have gone again.
                            let _ = node.define(vec![DefinitionCommand::Put(exchange)]).await;
                        }
                        let write = |out: &mut TableBuilder| {
                            write_headers(change.definition(), out.put("user_who_performed_action", Value::Str(&user)));
                        };
                        publish(&node, &room, key, write).await;
                    }
                    tokio::task::coop::consume_budget().await;
                }
            }
        }
        if receiver.is_empty()
            && let count @ 1.. = sender.dropped.swap(0, Relaxed)
        {
            tracing::warn!(count, "events were dropped, since they came faster than they could be published");
        }
    }
}

/// The vhost of the exchange, if any queue would get an event with this key.
fn vhost_if_wanted(node: &Node, key: &str) -> Option<Login> {
    node.catch_up();
    let (mut catalog, mut queues) = (node.catalog_for_routing(), Vec::new());
    let vhost = *catalog.vhost_keys.get(&b"/"[..])?;
    let exchange = *catalog.vhost(vhost)?.exchanges.get(EVENT_EXCHANGE.as_bytes())?;
    // A binding to another exchange may look at headers, which this does not have.
    let mut exchanges = 0;
    let input = RoutingInput { key: key.as_bytes(), extra_keys: &[], properties: &[0, 0] };
    catalog.route_through(exchange, input, &mut queues, |_| exchanges += 1);
    (!queues.is_empty() || exchanges > 1).then(|| Login { user: Name::default(), vhost, token: None })
}

async fn publish(node: &Node, room: &Arc<Semaphore>, key: &str, write: impl FnOnce(&mut TableBuilder)) {
    let Some(login) = vhost_if_wanted(node, key) else { return };
    let permit = room.clone().acquire_owned().await;
    let (millis, mut headers, mut properties) = (node.timestamp(node.clock.now()), TableBuilder::default(), Vec::new());
    write(headers.put("timestamp_in_ms", Value::Int(millis.cast_signed())).put("node", &*node.name));
    let (headers, timestamp) = (Some(headers.view()), Some(millis / 1000));
    Properties { headers, timestamp, delivery_mode: Some(2), ..Properties::default() }.write(&mut properties);
    if properties.len() <= Properties::LEN_MAX {
        let (exchange, routing_key) = (EVENT_EXCHANGE.as_bytes(), key.as_bytes());
        let message = Message::new(Envelope { exchange, routing_key, annotations: &[], properties: &properties }, &[]);
        // A full queue or an alarm may refuse it, and nobody is there to be told.
        let reply = Box::new(move |_| drop(permit));
        node.reactors.send_to_shard(0, ExternalCommand::Publish { login, message, reply });
    }
}
