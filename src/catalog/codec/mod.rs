//! Encodes definitions as the keys and values that the store keeps. `docs/storage-format.md` describes them.
//!
//! Keys sort so that each definition comes after those that it needs, and a catalog can be loaded in the order of its
//! keys. A value is a field table, so that a later release can add fields. Those that only a cluster needs are left out
//! where they are not set, so a single node's rows have none of them.

mod find;
mod node;
mod replication;

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;

pub use self::find::find;
pub use self::node::{node_key, read_number};
use super::QueueType;
use super::definition::Placement;
use super::{
    ApplyTo, Binding, Change, Definition, Exchange, Flags, Hashing, LinkGrant, Owner, Parameter, Password, Pattern,
    Permission, Policy, Queue, Replication, TopicPermission, User, Vhost,
};
use crate::amqp::{Name, Put, Reader, Table, TableBuilder, Value, text};
use crate::ids::{NodeNumber, QueueId};

pub const VHOST: u8 = 1;
pub const USER: u8 = 2;
const PERMISSION: u8 = 3;
const TOPIC_PERMISSION: u8 = 4;
const PARAMETER: u8 = 5;
const POLICY: u8 = 6;
const OPERATOR_POLICY: u8 = 7;
const EXCHANGE: u8 = 8;
const QUEUE: u8 = 9;
const QUEUE_BINDING: u8 = 10;
const EXCHANGE_BINDING: u8 = 11;
pub const NODE: u8 = 12;
pub const CLUSTER: u8 = 13;

fn hashing_name(hashing: Hashing) -> &'static str {
    match hashing {
        Hashing::Sha256 => "sha256",
        Hashing::Sha512 => "sha512",
        Hashing::Md5 => "md5",
    }
}

pub fn key(definition: &Definition) -> Vec<u8> {
    let key = |kind: u8, names: &[&[u8]]| {
        let mut key = vec![kind];
        names.iter().for_each(|name| key.put_short_str(name));
        key
    };
    match definition {
        Definition::Vhost(it) => key(VHOST, &[&it.name]),
        Definition::User(it) => key(USER, &[&it.name]),
        Definition::Permission(it) => key(PERMISSION, &[&it.vhost, &it.user]),
        Definition::TopicPermission(it) => key(TOPIC_PERMISSION, &[&it.vhost, &it.user, &it.exchange]),
        Definition::Parameter(it) => key(PARAMETER, &[&it.vhost, &it.component, &it.name]),
        Definition::Policy(it) => key(if it.is_operator { OPERATOR_POLICY } else { POLICY }, &[&it.vhost, &it.name]),
        Definition::Exchange(it) => key(EXCHANGE, &[&it.vhost, &it.name]),
        Definition::Queue(it) => key(QUEUE, &[&it.vhost, &it.name]),
        Definition::Binding(it) => {
            let kind = if it.to_exchange { EXCHANGE_BINDING } else { QUEUE_BINDING };
            let mut key = key(kind, &[&it.vhost, &it.source, &it.destination, &it.key]);
            key.extend_from_slice(it.arguments.view().bytes());
            key
        }
        Definition::Node(it) => node_key(&it.name),
        Definition::Cluster(_) => vec![CLUSTER],
    }
}

/// A table of the definition's fields, and then the client's own table of arguments. The second is not inside the
/// first, since it may already be nested as deep as any table may be.
pub fn value(definition: &Definition) -> Vec<u8> {
    let mut fields = TableBuilder::default();
    // The queue of a declaration has none.
    let placement = definition.queue().and_then(|queue| queue.placement);
    let queue_id = placement.map_or(Value::Void, |it| Value::Int(it.id.0.cast_signed()));
    let mut table = Table::default();
    match definition {
        Definition::Vhost(it) => fields
            .put("description", &*it.description)
            .put_array("tags", it.tags.iter().map(|tag| Value::from(&**tag)))
            .put("x-queue-type", it.default_queue_type.map_or(Value::Void, |kind| kind.name().into()))
            .put("protected", Value::Bool(it.is_protected_from_deletion))
            .put("max-connections", it.max_connections.map_or(Value::Void, Value::Int))
            .put("max-queues", it.max_queues.map_or(Value::Void, Value::Int)),
        Definition::User(it) => fields
            .put("hashing", hashing_name(it.password.hashing))
            .put("hash", Value::Str(&it.password.salted_hash))
            .put_array("tags", it.tags.iter().map(|tag| Value::from(&**tag)))
            .put("max-connections", it.max_connections.map_or(Value::Void, Value::Int))
            .put("max-channels", it.max_channels.map_or(Value::Void, Value::Int)),
        Definition::Permission(it) => {
            fields.put("configure", it.configure.source()).put("write", it.write.source()).put("read", it.read.source())
        }
        Definition::TopicPermission(it) => fields.put("write", it.write.source()).put("read", it.read.source()),
        Definition::Parameter(it) => {
            if let Some(LinkGrant { creator, id }) = &it.grant {
                fields.put("creator", Value::Str(creator)).put("link", Value::Int(id.cast_signed()));
            }
            fields.put("json", &*it.json)
        }
        Definition::Policy(it) => {
            table = it.definition.view();
            fields
                .put("pattern", it.pattern.source())
                .put("apply-to", it.apply_to.name())
                .put("priority", Value::Int(it.priority))
        }
        Definition::Exchange(it) => {
            table = it.arguments.view();
            fields
                .put("type", it.type_name())
                .put("auto-delete", Value::Bool(it.flags.auto_delete))
                .put("internal", Value::Bool(it.flags.internal))
                .put("id", queue_id)
        }
        Definition::Queue(it) => {
            table = it.arguments.view();
            fields
                .put("x-queue-type", it.kind.name())
                .put("auto-delete", Value::Bool(it.flags.auto_delete))
                .put("id", queue_id)
        }
        Definition::Binding(_) => return Vec::new(),
        Definition::Node(it) => node::put_node(it, &mut fields),
        Definition::Cluster(it) => node::put_cluster(it, &mut fields),
    };
    let (id, flags, owner) = match definition {
        Definition::Vhost(it) => (it.id, None, None),
        Definition::User(it) => (it.id, None, None),
        Definition::Exchange(it) => (None, Some(it.flags), None),
        Definition::Queue(it) => (None, Some(it.flags), it.owner.map(|owner| owner.0.to_be_bytes())),
        _ => (None, None, None),
    };
    let for_cluster = [
        ("id", id.map(|id| Value::Int(id.cast_signed()))),
        ("transient", flags.filter(|flags| !flags.durable).map(|_| Value::Bool(true))),
        ("home", placement.and_then(|it| it.home).map(|home| Value::Int(home.0.get().into()))),
        ("owner", owner.as_ref().map(|owner| Value::Bytes(owner))),
    ];
    for (field, value) in for_cluster {
        if let Some(value) = value {
            fields.put(field, value);
        }
    }
    if matches!(definition, Definition::Vhost(it) if it.is_tracing) {
        fields.put("tracing", Value::Bool(true));
    }
    if let Some(replication) = definition.queue().and_then(|queue| queue.replication()) {
        replication::put(replication, &mut fields);
    }
    let mut value = Vec::new();
    value.put_long_str(fields.view().bytes());
    value.extend_from_slice(table.bytes());
    value
}

/// Decodes a single node's stored definitions, and gives their queues to the reactors in turn. An error quotes the key
/// that cannot be read.
pub fn load(stored: &[(Vec<u8>, Vec<u8>)], reactors: u16) -> Result<Vec<Change>, String> {
    let mut in_turn = (0..reactors).cycle();
    load_with(stored, |id, _| Placement::on_single_node(id, in_turn.next().expect("there is at least one reactor")))
}

/// `place` is given the id of each queue, and its home if the row names one.
pub(super) fn load_with(
    stored: &[(Vec<u8>, Vec<u8>)],
    mut place: impl FnMut(QueueId, Option<NodeNumber>) -> Placement,
) -> Result<Vec<Change>, String> {
    // Definitions that refer to an earlier one share the bytes of its name.
    let mut names = HashSet::<Name>::default();
    let mut share = |name: &[u8]| {
        names.get(name).cloned().unwrap_or_else(|| {
            let name = Name::from(name);
            names.insert(name.clone());
            name
        })
    };
    let read = |(key, value): &(Vec<u8>, Vec<u8>)| {
        let definition = decode(key, value, &mut share, |id, home| Some(place(id, home)));
        definition.filter(is_placed).map(Change::Put).ok_or_else(|| unreadable(key))
    };
    stored.iter().map(read).collect()
}

/// Whether its queue has an id, if it has a queue. That of a row must, and that of a declaration does not.
pub(super) fn is_placed(definition: &Definition) -> bool {
    definition.queue().is_none_or(|queue| queue.placement.is_some())
}

/// One field of a row, without decoding the rest.
pub(super) fn field<'a>(value: &'a [u8], name: &str) -> Option<Value<'a>> {
    fields(value)?.get(name)
}

fn fields(value: &[u8]) -> Option<Table<'_>> {
    Table::parse(Reader::new(value).long_str().ok()?).ok()
}

/// What a row says of its queue's members, if the queue is replicated.
pub(super) fn replication(value: &[u8]) -> Option<Replication> {
    replication::read(fields(value)?)
}

/// The id of a row's vhost, user or queue.
pub(super) fn id(value: &[u8]) -> Option<u64> {
    field(value, "id")?.as_int().map(i64::cast_unsigned)
}

/// The keys of the two rows that may have a queue: its own, and that of a delayed exchange.
pub(super) fn keys_of_queue(queue: &Queue) -> [Vec<u8>; 2] {
    [QUEUE, EXCHANGE].map(|kind| {
        let mut key = vec![kind];
        key.put_short_str(&queue.vhost);
        key.put_short_str(&queue.name);
        key
    })
}

/// What decoding a row costs in the steps of a turn's budget, beyond applying it.
pub(super) fn decoding_cost(key: &[u8], value: &[u8]) -> usize {
    const PATTERN_COST: usize = 2048;
    let has_patterns = matches!(key.first(), Some(&(PERMISSION | TOPIC_PERMISSION | POLICY | OPERATOR_POLICY)));
    (key.len() + value.len()) / 16 + if has_patterns { PATTERN_COST } else { 0 }
}

pub(super) fn unreadable(key: &[u8]) -> String {
    format!("the stored definition \"{}\" cannot be read", key.escape_ascii())
}

/// The queues whose messages this node stores, each with its reactor.
pub fn stored_queues(stored: &[Change]) -> BTreeMap<QueueId, usize> {
    let queues = stored.iter().filter_map(|change| change.definition().queue());
    let is_here = |queue: &Queue| queue.is_local() || queue.is_first_copy_here();
    queues.filter(|it| is_here(it) && it.is_stored()).map(|it| (it.id(), it.reactor().into())).collect()
}

/// `share` turns bytes into a name, which may be one that exists already. `place` is called if the definition has a
/// queue with an id.
///
/// Patterns and exchanges are checked as new ones are. A check that is made stricter must be left out here, since one
/// definition that cannot be read keeps the broker from starting.
pub(super) fn decode(
    key: &[u8],
    value: &[u8],
    mut share: impl FnMut(&[u8]) -> Name,
    place: impl FnOnce(QueueId, Option<NodeNumber>) -> Option<Placement>,
) -> Option<Definition> {
    let (mut key, mut value) = (Reader::new(key), Reader::new(value));
    let kind = key.u8().ok()?;
    let mut name = || key.short_str().ok().map(&mut share);
    let fields = Table::parse(value.long_str().unwrap_or_default()).ok()?;
    let table = Table::parse(value.rest()).ok()?;

    let bytes = |field| fields.get(field)?.as_str();
    let string = |field| bytes(field).map(|bytes| text(bytes).into_owned());
    let pattern = |field| Pattern::new(&string(field)?).ok();
    let limit = |field| fields.get(field)?.as_int();
    let number = |field| limit(field).map(i64::cast_unsigned);
    let tag = |tag: Value<'_>| Some(text(tag.as_str()?).into_owned());
    let tags = || fields.get("tags")?.as_array()?.iter().map(tag).collect::<Option<_>>();
    let flag = |field| fields.get(field) == Some(Value::Bool(true));
    let flags = Flags { durable: !flag("transient"), auto_delete: flag("auto-delete"), internal: flag("internal") };

    let mut definition = match kind {
        VHOST => Definition::Vhost(Arc::new(Vhost {
            name: name()?,
            id: number("id"),
            description: string("description")?,
            tags: tags()?,
            default_queue_type: QueueType::from_arguments(fields),
            is_protected_from_deletion: flag("protected"),
            is_tracing: flag("tracing"),
            max_connections: limit("max-connections"),
            max_queues: limit("max-queues"),
            ..Vhost::default()
        })),
        USER => Definition::User(Arc::new(User {
            name: name()?,
            id: number("id"),
            password: Password {
                hashing: Hashing::ALL.into_iter().find(|it| bytes("hashing") == Some(hashing_name(*it).as_bytes()))?,
                salted_hash: bytes("hash")?.to_vec(),
            },
            tags: tags()?,
            max_connections: limit("max-connections"),
            max_channels: limit("max-channels"),
            ..User::default()
        })),
        PERMISSION => Definition::Permission(Arc::new(Permission {
            vhost: name()?,
            user: name()?,
            configure: pattern("configure")?,
            write: pattern("write")?,
            read: pattern("read")?,
        })),
        TOPIC_PERMISSION => {
            let (vhost, user, exchange) = (name()?, name()?, name()?);
            let pattern = |field| Pattern::for_topic(&string(field)?, &vhost, &user).ok();
            let (write, read) = (pattern("write")?, pattern("read")?);
            Definition::TopicPermission(Arc::new(TopicPermission { vhost, user, exchange, write, read }))
        }
        PARAMETER => Definition::Parameter(Arc::new(Parameter {
            vhost: name()?,
            component: name()?,
            name: name()?,
            json: string("json")?,
            grant: bytes("creator").zip(number("link")).map(|(creator, id)| LinkGrant { creator: creator.into(), id }),
        })),
        POLICY | OPERATOR_POLICY => Definition::Policy(Arc::new(Policy {
            vhost: name()?,
            name: name()?,
            is_operator: kind == OPERATOR_POLICY,
            pattern: pattern("pattern")?,
            apply_to: ApplyTo::parse(bytes("apply-to")?)?,
            priority: fields.get("priority")?.as_int()?,
            definition: table.to_owned(),
        })),
        EXCHANGE => {
            Definition::Exchange(Arc::new(Exchange::new(&name()?, &name()?, bytes("type")?, flags, table).ok()?))
        }
        QUEUE => {
            let mut queue = Queue::unchecked(name()?, name()?, QueueType::from_arguments(fields)?, flags, table);
            queue.owner = match fields.get("owner") {
                Some(Value::Bytes(owner)) => Some(Owner(u128::from_be_bytes(owner.try_into().ok()?))),
                Some(_) => return None,
                None => None,
            };
            Definition::Queue(Arc::new(queue))
        }
        QUEUE_BINDING | EXCHANGE_BINDING => Definition::Binding(Arc::new(Binding {
            vhost: name()?,
            source: name()?,
            to_exchange: kind == EXCHANGE_BINDING,
            destination: name()?,
            key: key.short_str().ok()?.into(),
            arguments: Table::parse(key.bytes(key.rest().len()).ok()?).ok()?.to_owned(),
        })),
        NODE => Definition::Node(Arc::new(node::read_node(&name()?, fields)?)),
        CLUSTER => Definition::Cluster(Arc::new(node::read_cluster(fields)?)),
        _ => return None,
    };
    // A definition has one key only, or two rows could stand for it.
    key.finish().ok()?;
    if let Some(id) = number("id").filter(|_| definition.queue().is_some()) {
        let home = fields.get("home").map_or(Some(None), |home| read_number(home).map(Some))?;
        definition.place_queue(place(QueueId(id), home)?);
        if fields.get(replication::WANTED).is_some() {
            definition.set_replication(Some(replication::read(fields)?));
        }
    }
    Some(definition)
}
