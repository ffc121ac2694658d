//! The definitions as plain values, the checks of a declaration, and when a redeclare counts as the same.
//!
//! A definition never changes once it is in the catalog. To change a user or a policy is to put a new value in its place.

use std::fmt;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::QueueType;
use super::queue_arguments;
use super::{Cluster, LimitCounter, Node, Permission, Policy, Replication, TopicPermission, User};
use crate::amqp::{Exception, Name, OwnedTable, ReplyCode, Table, Value, text};
use crate::ids::{NodeNumber, QueueId};
use crate::routing::ExchangeType;

pub const DELAYED_TYPE: &str = "x-delayed-message";
pub const EVENT_EXCHANGE: &str = "amq.rabbitmq.event";
pub const TRACE_EXCHANGE: &str = "amq.rabbitmq.trace";
/// RabbitMQ has it in the default vhost alone.
const LOG_EXCHANGE: &str = "amq.rabbitmq.log";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vhost {
    pub name: Name,
    /// Tells it from an earlier vhost of that name. Only a cluster's leader gives one.
    pub id: Option<u64>,
    pub description: String,
    pub tags: Vec<String>,
    pub default_queue_type: Option<QueueType>,
    pub is_protected_from_deletion: bool,
    /// Its firehose is on.
    pub is_tracing: bool,
    /// A negative limit sets none. It is kept, since tools read back what they wrote.
    pub max_connections: Option<i64>,
    pub max_queues: Option<i64>,
    pub connections: LimitCounter,
}

impl Vhost {
    /// Names an object in an error, as in `queue 'jobs' in vhost '/'`.
    pub fn object(&self, noun: &str, name: &[u8]) -> String {
        object(noun, name, &self.name)
    }

    pub fn missing(&self, noun: &str, name: &[u8]) -> Exception {
        ReplyCode::NotFound.because(format!("no {}", self.object(noun, name)))
    }
}

fn object(noun: &str, name: &[u8], vhost: &Name) -> String {
    format!("{noun} '{}' in vhost '{vhost}'", text(name))
}

fn inequivalent(object: &dyn fmt::Display, name: &str, received: &str, current: &str) -> Exception {
    let reason = format!("inequivalent arg '{name}' for {object}: received {received} but current is {current}");
    ReplyCode::PreconditionFailed.because(reason)
}

fn check_equal<T: PartialEq + fmt::Display>(
    object: &dyn fmt::Display,
    name: &str,
    received: T,
    current: T,
) -> Result<(), Exception> {
    if received == current {
        Ok(())
    } else {
        Err(inequivalent(object, name, &format!("'{received}'"), &format!("'{current}'")))
    }
}

/// A value that tools keep in the broker, such as `cluster_name`, or the settings of a shovel or an upstream.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// A global parameter has an empty vhost and component, as its stored key does. No vhost has the empty name.
    pub vhost: Name,
    pub component: Name,
    pub name: Name,
    pub json: String,
    /// A link runs only if its parameter has one. Those that the first release stored have none.
    pub grant: Option<LinkGrant>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LinkGrant {
    /// Whose rights the link has on this broker. The `definitions` file and an administrator's token give it the empty
    /// name, which stands for the broker itself.
    pub creator: Name,
    /// It is random. It makes the names of the link's queues unique, so it stays when the parameter is replaced. A shovel
    /// from a queue makes none, and gets a new id, which tells it from an equal one that has just finished.
    pub id: u64,
}

impl Parameter {
    pub fn global(name: Name, json: String) -> Self {
        Self { vhost: Name::default(), component: Name::default(), name, json, grant: None }
    }

    /// Its key among a catalog's parameters.
    pub fn key(&self) -> (Name, Name, Name) {
        (self.vhost.clone(), self.component.clone(), self.name.clone())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub durable: bool,
    pub auto_delete: bool,
    /// Clients may not publish to it. Only an exchange has this flag.
    pub internal: bool,
}

#[derive(Clone, Debug)]
pub struct Exchange {
    pub vhost: Name,
    pub name: Name,
    /// How it routes. For a delayed exchange, that is its `x-delayed-type`.
    pub kind: ExchangeType,
    pub flags: Flags,
    pub arguments: OwnedTable,
    /// Where a delayed exchange's messages wait. It has the exchange's name, and is created, stored and deleted as a
    /// part of it. Other code reaches it through [`Definition::queue`] and [`Definition::place_queue`].
    delay_queue: Option<Arc<Queue>>,
}

impl Exchange {
    /// Checks a declaration.
    pub fn new(vhost: &Name, name: &[u8], kind: &[u8], flags: Flags, arguments: Table<'_>) -> Result<Self, Exception> {
        let refuse = |cause: String| {
            ReplyCode::PreconditionFailed
                .because(format!("invalid argument for {}: {cause}", object("exchange", name, vhost)))
        };
        let is_delayed = kind == DELAYED_TYPE.as_bytes();
        let kind = if is_delayed {
            let inner = arguments.get("x-delayed-type").and_then(Value::as_str).and_then(ExchangeType::parse);
            inner.ok_or_else(|| refuse("'x-delayed-type' must be an existing exchange type".into()))?
        } else {
            let unknown = || ReplyCode::PreconditionFailed.because(format!("unknown exchange type '{}'", text(kind)));
            ExchangeType::parse(kind).ok_or_else(unknown)?
        };
        kind.check_arguments(arguments).map_err(refuse)?;
        if let Some(value) = arguments.get("alternate-exchange").filter(|value| value.as_str().is_none()) {
            return Err(refuse(format!("'alternate-exchange' must be a string, got {value}")));
        }
        let (vhost, name) = (vhost.clone(), Name::from(name));
        let delay_queue = is_delayed.then(|| {
            let flags = Flags { durable: flags.durable, ..Flags::default() };
            Arc::new(Queue::unchecked(vhost.clone(), name.clone(), QueueType::Classic, flags, Table::default()))
        });
        Ok(Self { vhost, name, kind, flags, arguments: arguments.to_owned(), delay_queue })
    }

    pub(super) fn delay_queue(&self) -> Option<&Arc<Queue>> {
        self.delay_queue.as_ref()
    }

    pub fn type_name(&self) -> &'static str {
        if self.delay_queue.is_some() { DELAYED_TYPE } else { self.kind.name() }
    }

    /// The exchanges that a vhost starts with.
    pub fn built_in(vhost: &Name) -> impl DoubleEndedIterator<Item = Self> {
        let exchanges = [
            ("", ExchangeType::Direct),
            ("amq.direct", ExchangeType::Direct),
            ("amq.fanout", ExchangeType::Fanout),
            ("amq.headers", ExchangeType::Headers),
            ("amq.match", ExchangeType::Headers),
            (LOG_EXCHANGE, ExchangeType::Topic),
            (TRACE_EXCHANGE, ExchangeType::Topic),
            ("amq.topic", ExchangeType::Topic),
        ];
        exchanges.into_iter().filter(|(name, _)| *name != LOG_EXCHANGE || **vhost == *b"/").map(|(name, kind)| Self {
            vhost: vhost.clone(),
            name: name.into(),
            kind,
            flags: Flags { durable: true, auto_delete: false, internal: name.starts_with("amq.rabbitmq.") },
            arguments: OwnedTable::default(),
            delay_queue: None,
        })
    }

    /// The exchange that `event_exchange` adds to the default vhost.
    pub fn for_events() -> Self {
        let (flags, arguments) = (Flags { durable: true, auto_delete: false, internal: true }, OwnedTable::default());
        let (vhost, name) = ("/".into(), EVENT_EXCHANGE.into());
        Self { vhost, name, kind: ExchangeType::Topic, flags, arguments, delay_queue: None }
    }

    /// Checks that this redeclare agrees with the exchange that exists. Like RabbitMQ, it ignores most arguments.
    pub fn check_same(&self, current: &Self) -> Result<(), Exception> {
        check_equal(self, "type", self.type_name(), current.type_name())?;
        check_equal(self, "x-delayed-type", self.kind.name(), current.kind.name())?;
        check_equal(self, "durable", self.flags.durable, current.flags.durable)?;
        check_equal(self, "auto_delete", self.flags.auto_delete, current.flags.auto_delete)?;
        check_equal(self, "internal", self.flags.internal, current.flags.internal)?;
        let [received, current] = [self, current].map(|exchange| exchange.arguments.view().get("alternate-exchange"));
        if received == current {
            return Ok(());
        }
        Err(inequivalent(
            self,
            "alternate-exchange",
            &queue_arguments::describe(received),
            &queue_arguments::describe(current),
        ))
    }
}

impl fmt::Display for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&object("exchange", &self.name, &self.vhost))
    }
}

/// The connection that an exclusive queue belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner(pub u128);

impl Owner {
    /// The low bits name the connection on its node. In a cluster the node's number is above them.
    const CONNECTION_BITS: u32 = 80;

    /// The same connection, as the whole cluster knows it.
    pub fn on_node(self, node: NodeNumber) -> Self {
        Self(u128::from(node.0.get()) << Self::CONNECTION_BITS | self.0 & ((1 << Self::CONNECTION_BITS) - 1))
    }

    /// It has none on a single node.
    pub fn node(self) -> Option<NodeNumber> {
        u16::try_from(self.0 >> Self::CONNECTION_BITS).ok().and_then(NonZeroU16::new).map(NodeNumber)
    }
}

/// What the writer gives a queue when it accepts the declaration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Placement {
    pub id: QueueId,
    /// It has none on a single node.
    pub home: Option<NodeNumber>,
    /// These two are in no row, since they differ between nodes.
    pub is_at_home: bool,
    pub reactor: u16,
}

impl Placement {
    pub fn on_single_node(id: QueueId, reactor: u16) -> Self {
        Self { id, home: None, is_at_home: true, reactor }
    }

    /// For a definition on its way into or out of bytes, which no catalog gets. Only the id and the home count.
    pub fn in_transit(id: QueueId, home: Option<NodeNumber>) -> Self {
        Self { id, home, is_at_home: false, reactor: 0 }
    }
}

#[derive(Debug)]
pub struct Queue {
    pub vhost: Name,
    pub name: Name,
    pub kind: QueueType,
    pub flags: Flags,
    pub owner: Option<Owner>,
    pub arguments: OwnedTable,
    /// It is `None` in a declaration, and set in every queue that is in a catalog.
    pub(super) placement: Option<Placement>,
    replication: Option<Arc<Replication>>,
    /// Kept current by the queue's reactor, so that any reactor can choose the least used shard.
    consumers: AtomicU32,
}

impl Queue {
    /// Checks a declaration on a node whose queues are classic by default.
    pub fn new(
        vhost: &Vhost,
        name: Name,
        flags: Flags,
        owner: Option<Owner>,
        arguments: Table<'_>,
    ) -> Result<Self, Exception> {
        Self::with_default_type(QueueType::Classic, vhost, name, flags, owner, arguments)
    }

    /// Checks a declaration. The node's default type counts if neither the arguments nor the vhost have one.
    pub fn with_default_type(
        of_node: QueueType,
        vhost: &Vhost,
        name: Name,
        flags: Flags,
        owner: Option<Owner>,
        arguments: Table<'_>,
    ) -> Result<Self, Exception> {
        let unfit_for_members = match (flags, owner) {
            (_, Some(_)) => Some("exclusive-owner"),
            (Flags { auto_delete: true, .. }, _) => Some("auto-delete"),
            (Flags { durable: false, .. }, _) => Some("non-durable"),
            _ => name.starts_with(b"amq.gen-").then_some("server-named"),
        };
        let by_default = unfit_for_members.is_none().then(|| vhost.default_queue_type.unwrap_or(of_node));
        let kind = QueueType::from_arguments(arguments).or(by_default).unwrap_or_default();
        let queue = Self { owner, ..Self::unchecked(vhost.name.clone(), name, kind, flags, arguments) };
        let refuse = |reason| Err(ReplyCode::PreconditionFailed.because(reason));
        if let Some(property) = unfit_for_members.filter(|_| kind.has_members()) {
            return refuse(format!("invalid property '{property}' for {queue}: a {} cannot have it", kind.noun()));
        }
        match queue_arguments::check_arguments(kind, arguments) {
            Ok(()) => Ok(queue),
            Err(bad) => refuse(format!("invalid arg '{}' for {queue}: {}", bad.name, bad.cause)),
        }
    }

    /// For a queue that the broker makes itself or has stored, which must not fail the checks of a declaration.
    pub(super) fn unchecked(vhost: Name, name: Name, kind: QueueType, flags: Flags, arguments: Table<'_>) -> Self {
        let (arguments, consumers) = (arguments.to_owned(), AtomicU32::new(0));
        Self { vhost, name, kind, flags, owner: None, arguments, placement: None, replication: None, consumers }
    }

    pub fn id(&self) -> QueueId {
        self.placement.expect("a queue in the catalog has been placed").id
    }

    /// The reactor that has the queue, or its proxy if it is not local.
    pub fn reactor(&self) -> u16 {
        self.placement.expect("a queue in the catalog has been placed").reactor
    }

    /// The node of a cluster that has its messages, or on which a replicated queue began. It has none on a single node.
    pub fn home(&self) -> Option<NodeNumber> {
        self.placement.expect("a queue in the catalog has been placed").home
    }

    /// Whether this node is its home, as a single node is of all its queues.
    pub fn is_at_home(&self) -> bool {
        self.placement.expect("a queue in the catalog has been placed").is_at_home
    }

    /// Whether commands go straight to it. Otherwise they go to a proxy, as they do everywhere for a replicated queue.
    pub fn is_local(&self) -> bool {
        self.is_at_home() && self.replication.is_none()
    }

    /// Once a queue is replicated, it stays so.
    pub fn replication(&self) -> Option<&Replication> {
        self.replication.as_deref()
    }

    /// Whether it can have members on other nodes. A stream that began without a group cannot be given one.
    pub fn may_be_replicated(&self) -> bool {
        self.kind != QueueType::Stream || self.replication.is_some()
    }

    /// The node that was last meant to lead it. An election may have chosen another since.
    pub fn intended_leader(&self) -> Option<NodeNumber> {
        self.replication().and_then(|it| it.leader_request).map(|request| request.node).or(self.home())
    }

    /// Whether it is replicated, and ran on this node before it was. That copy counts until its group has the messages.
    pub fn is_first_copy_here(&self) -> bool {
        self.replication().is_some_and(|it| it.began_unreplicated) && self.is_at_home()
    }

    pub fn consumer_count(&self) -> u32 {
        self.consumers.load(Relaxed)
    }

    pub fn set_consumer_count(&self, count: u32) {
        self.consumers.store(count, Relaxed);
    }

    /// Whether it outlives the process. An exclusive queue cannot, since its connection does not.
    pub fn is_stored(&self) -> bool {
        self.flags.durable && self.owner.is_none()
    }

    pub fn check_owner(&self, user: Option<Owner>) -> Result<(), Exception> {
        if self.owner.is_none() || self.owner == user { Ok(()) } else { Err(self.locked()) }
    }

    fn locked(&self) -> Exception {
        ReplyCode::ResourceLocked.because(format!(
            "cannot obtain exclusive access to locked {self}. It was declared on another connection, or its exclusive \
             flag differs from this one"
        ))
    }

    /// Checks that this redeclare agrees with the queue that exists.
    pub fn check_same(&self, current: &Self) -> Result<(), Exception> {
        if self.owner != current.owner {
            return Err(self.locked());
        }
        if self.owner.is_none() {
            check_equal(self, "durable", self.flags.durable, current.flags.durable)?;
        }
        check_equal(self, "auto_delete", self.flags.auto_delete, current.flags.auto_delete)?;
        check_equal(self, "x-queue-type", self.kind.name(), current.kind.name())?;
        let difference = queue_arguments::first_difference(self.kind, self.arguments.view(), current.arguments.view());
        difference.map_or(Ok(()), |(name, received, current)| Err(inequivalent(self, name, &received, &current)))
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&object("queue", &self.name, &self.vhost))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Binding {
    pub vhost: Name,
    pub source: Name,
    pub to_exchange: bool,
    pub destination: Name,
    pub key: Name,
    /// Sorted by key, so that their order does not make two bindings of one.
    pub arguments: OwnedTable,
}

#[derive(Clone, Debug)]
pub enum Definition {
    Vhost(Arc<Vhost>),
    User(Arc<User>),
    Permission(Arc<Permission>),
    TopicPermission(Arc<TopicPermission>),
    Parameter(Arc<Parameter>),
    Policy(Arc<Policy>),
    Exchange(Arc<Exchange>),
    Queue(Arc<Queue>),
    Binding(Arc<Binding>),
    Node(Arc<Node>),
    Cluster(Arc<Cluster>),
}

impl Definition {
    /// The vhost that it is part of.
    pub(super) fn vhost(&self) -> Option<&Name> {
        match self {
            Self::Vhost(_) | Self::User(_) | Self::Node(_) | Self::Cluster(_) => None,
            Self::Parameter(parameter) => Some(&parameter.vhost).filter(|name| !name.is_empty()),
            Self::Permission(permission) => Some(&permission.vhost),
            Self::TopicPermission(permission) => Some(&permission.vhost),
            Self::Policy(policy) => Some(&policy.vhost),
            Self::Exchange(exchange) => Some(&exchange.vhost),
            Self::Queue(queue) => Some(&queue.vhost),
            Self::Binding(binding) => Some(&binding.vhost),
        }
    }

    /// Whether it is a queue, a binding or an exchange that is not built in. Only those are refused when memory or disk
    /// is short, so that an operator can still add the vhost, user or policy that it takes to put things right.
    pub fn is_declared_by_clients(&self) -> bool {
        match self {
            Self::Exchange(exchange) => !exchange.name.is_empty() && !exchange.name.starts_with(b"amq."),
            other => matches!(other, Self::Queue(_) | Self::Binding(_)),
        }
    }

    /// The queue that comes and goes with it: a queue itself, or a delayed exchange's delay queue.
    pub fn queue(&self) -> Option<&Arc<Queue>> {
        match self {
            Self::Queue(queue) => Some(queue),
            Self::Exchange(exchange) => exchange.delay_queue(),
            _ => None,
        }
    }

    /// Gives [`Definition::queue`] its id and its reactor. The definition must have one.
    pub(super) fn place_queue(&mut self, placement: Placement) {
        self.queue_mut().placement = Some(placement);
    }

    /// Says where the members of [`Definition::queue`] belong. The definition must have one.
    pub(super) fn set_replication(&mut self, replication: Option<Replication>) {
        self.queue_mut().replication = replication.map(Arc::new);
    }

    /// Its queue, which is first copied if a catalog or a command shares it.
    fn queue_mut(&mut self) -> &mut Queue {
        let queue = match self {
            Self::Queue(queue) => Some(queue),
            Self::Exchange(exchange) => Arc::make_mut(exchange).delay_queue.as_mut(),
            _ => None,
        };
        let queue = queue.expect("the definition has a queue");
        if Arc::get_mut(queue).is_none() {
            let (vhost, name, arguments) = (queue.vhost.clone(), queue.name.clone(), queue.arguments.clone());
            let (replication, consumers) = (queue.replication.clone(), AtomicU32::new(0));
            *queue = Arc::new(Queue { vhost, name, arguments, replication, consumers, ..**queue });
        }
        Arc::get_mut(queue).expect("nothing shares it")
    }
}

/// One item of the stream that every copy of the catalog applies. By the time a definition is deleted, earlier changes
/// have deleted all that depended on it.
///
/// A put of a queue or a delayed exchange that exists is a *move*, which only a cluster has. The queue gets another
/// home or other members, and keeps its id, its key and its reactor.
#[derive(Clone, Debug)]
pub enum Change {
    Put(Definition),
    Delete(Definition),
}

impl Change {
    pub fn definition(&self) -> &Definition {
        let (Self::Put(definition) | Self::Delete(definition)) = self;
        definition
    }

    /// The change that takes this one back. `previous` is the definition that it replaced or removed.
    pub(super) fn opposite(&self, previous: Option<Definition>) -> Option<Self> {
        match (self, previous) {
            (_, Some(previous)) => Some(Self::Put(previous)),
            (Self::Put(added), None) => Some(Self::Delete(added.clone())),
            (Self::Delete(_), None) => None,
        }
    }
}
