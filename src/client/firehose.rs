//! RabbitMQ's firehose: while a vhost has its `tracing` flag, `amq.rabbitmq.trace` gets a copy of each message that a
//! client publishes or receives there.

use super::login::Login;
use crate::amqp::{Properties, Table, TableBuilder, Value};
use crate::catalog::{NODE, RoutingInput, TRACE_EXCHANGE};
use crate::context::ShardContext;
use crate::context::drops::DropCause;
use crate::context::tracer::Actor;
use crate::ids::{ExchangeKey, QueueAddress};
use crate::message::{Envelope, IdCheck, Message, PublishOptions, extra_keys};

/// What making a copy costs, in steps.
const COPY_COST: usize = 16;

/// Who publishes or receives a message.
#[derive(Clone, Copy)]
pub struct Party<'a> {
    pub login: &'a Login,
    pub connection: &'a str,
    pub channel: u16,
}

impl<'a> Party<'a> {
    pub fn over_http(login: &'a Login) -> Self {
        Self { login, connection: "HTTP", channel: 0 }
    }

    pub fn to_actor(self) -> Actor {
        Actor { user: self.login.user.to_string(), connection: self.connection.into(), channel: self.channel }
    }
}

/// A message for the firehose's queues. Its sender wants no results.
pub struct FirehoseCopy {
    pub message: Message,
    pub queues: Vec<QueueAddress>,
}

impl FirehoseCopy {
    pub const OPTIONS: PublishOptions =
        PublishOptions { expiration: None, priority: 0, persistent: false, immediate: false, id_check: IdCheck::Skip };

    pub fn of_publish(
        message: &Message,
        queues: &[QueueAddress],
        party: Party<'_>,
        shard: &mut ShardContext,
    ) -> Option<Self> {
        let exchange = find_exchange(message, party, shard)?;
        let records = queues.iter().filter_map(|queue| shard.catalog.queues.get(queue.key));
        let names = records.filter(|it| it.delayed_exchange.is_none()).map(|it| Value::Str(&it.definition.name));
        let mut own = TableBuilder::default();
        own.put_array("routed_queues", names);
        Self::new(message, exchange, [b"publish.", message.envelope().exchange], own.view(), party, shard)
    }

    pub fn of_delivery(
        message: &Message,
        (queue, redelivered): (&[u8], bool),
        party: Party<'_>,
        shard: &mut ShardContext,
    ) -> Option<Self> {
        let exchange = find_exchange(message, party, shard)?;
        let mut own = TableBuilder::default();
        own.put_int("redelivered", redelivered.into());
        let copy = Self::new(message, exchange, [b"deliver.", queue], own.view(), party, shard)?;
        // A publisher is held back in these cases, and a consumer must not be.
        let is_congested = copy.queues.iter().any(|queue| shard.outboxes.is_congested(queue.reactor));
        if is_congested || shard.backpressure.alarms.any() {
            shard.note_drop(party.login.vhost, DropCause::in_queue("refused", None), copy.message.envelope(), None);
            return None;
        }
        Some(copy)
    }

    /// `own` has the headers that only this kind of copy has.
    fn new(
        original: &Message,
        exchange: ExchangeKey,
        key: [&[u8]; 2],
        own: Table<'_>,
        party: Party<'_>,
        shard: &mut ShardContext,
    ) -> Option<Self> {
        let (envelope, mut key) = (original.envelope(), key.concat());
        key.truncate(255);
        let mut common = TableBuilder::default();
        put_origin(envelope, party, shard, &mut common)?;
        // The copy's headers must fit in a frame, and be nested no deeper than any others.
        let whole = envelope.decode();
        let bare = Properties { headers: None, ..whole };
        let properties =
            [(whole, own), (bare, own), (bare, Table::default())].into_iter().find_map(|(shown, own)| {
                let (mut headers, mut encoded) = (TableBuilder::default(), Vec::new());
                headers.copy(common.view(), |_| true).copy(own, |_| true);
                headers.put("properties", Value::Table(describe(shown).view()));
                Properties { headers: Some(headers.view()), ..Properties::default() }.write(&mut encoded);
                (encoded.len() <= Properties::LEN_MAX && Properties::parse(&encoded).is_ok()).then_some(encoded)
            })?;

        let (mut queues, mut work) = (Vec::new(), COPY_COST + properties.len() / 64);
        let input = RoutingInput { key: &key, extra_keys: &[], properties: &properties };
        let _finished = shard.catalog.start_routing(exchange, input, &mut queues, &mut work, usize::MAX);
        shard.budget.spend(work + queues.len());
        let exchange = TRACE_EXCHANGE.as_bytes();
        let envelope = Envelope { exchange, routing_key: &key, annotations: &[], properties: &properties };
        (!queues.is_empty()).then(|| Self { message: original.with_envelope(envelope), queues })
    }
}

/// The vhost's firehose, if it is on and wants this message. Copies of its own messages would never end.
fn find_exchange(message: &Message, party: Party<'_>, shard: &ShardContext) -> Option<ExchangeKey> {
    let vhost = shard.catalog.vhost(party.login.vhost).filter(|vhost| vhost.definition.is_tracing)?;
    let key = *vhost.exchanges.get(TRACE_EXCHANGE.as_bytes())?;
    let is_bound = !shard.catalog.exchange(key)?.outgoing.is_empty();
    (is_bound && message.envelope().exchange != TRACE_EXCHANGE.as_bytes()).then_some(key)
}

fn put_origin(envelope: Envelope<'_>, party: Party<'_>, shard: &ShardContext, out: &mut TableBuilder) -> Option<()> {
    let mut extra_keys = Vec::new();
    extra_keys::of_queued(envelope, &mut extra_keys);
    // Thousands of keys would leave no room for the rest.
    let keys = RoutingInput { key: envelope.routing_key, extra_keys: &extra_keys, properties: &[] }.keys().take(256);
    let node = shard.cluster.as_ref().map_or(NODE.into(), |cluster| format!("leveret@{}", cluster.status.name));
    out.put("exchange_name", Value::Str(envelope.exchange)).put_array("routing_keys", keys.map(Value::Str));
    out.put("node", &*node).put("vhost", Value::Str(&shard.catalog.vhost(party.login.vhost)?.definition.name));
    out.put("connection", party.connection).put_int("channel", party.channel.into());
    out.put("user", Value::Str(&party.login.user));
    Some(())
}

/// Properties as a table, under RabbitMQ's names.
fn describe(mut it: Properties<'_>) -> TableBuilder {
    let mut table = TableBuilder::default();
    let values = it.texts_mut().map(|(name, text)| (name, text.map(Value::Str)));
    for (name, value) in values.into_iter().chain([("headers", it.headers.map(Value::Table))]) {
        value.map(|value| table.put(name, value));
    }
    let numbers = [
        ("delivery_mode", it.delivery_mode.map(i64::from)),
        ("priority", it.priority.map(i64::from)),
        ("timestamp", it.timestamp.map(u64::cast_signed)),
    ];
    for (name, number) in numbers {
        number.map(|number| table.put_int(name, number));
    }
    table
}
