//! What a federated exchange draws from one upstream. It declares the same things there as RabbitMQ would.
//!
//! The upstream's exchange gets the bindings of the one here, all leading to a *relay*: an exchange that passes on what
//! has hops left. The relay leads to a durable queue, where messages wait while the link is down. AMQP cannot list
//! bindings, so each connection binds a new relay, and then deletes the old one with whatever stale bindings it has.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use super::client::{Connection, Failure, Message};
use super::driver::{Driver, Editor, INTERNAL_PURPOSE, Next, RECEIVED_FROM, hops, prepend_hop};
use super::pump::{AckMode, Pump};
use super::settings::UpstreamSettings;
use super::status::{BindingKeys, Shared};
use crate::amqp::method::{ExchangeBind, ExchangeDeclare, ExchangeDelete, ExchangeUnbind, QueueBind, QueueDeclare};
use crate::amqp::{Name, OwnedTable, ReplyCode, Table, TableBuilder, Value};
use crate::catalog::Exchange;
use crate::protocol::BROKER_ID;
use crate::routing::ExchangeType;

/// Where a binding notes each broker that has passed it on, the latest first.
const BOUND_FROM: &str = "x-bound-from";
/// There are three, so that one is free even after a crash that has left two.
const RELAY_SUFFIXES: [&[u8]; 3] = [b" B", b" A", b" C"];
/// How often it makes sure that the upstream still has the exchange and the relay.
const CHECK_PERIOD: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct ExchangeLink {
    pub settings: UpstreamSettings,
    pub consumer_tag: Name,
    pub exchange: Arc<Exchange>,
    pub upstream_exchange: Name,
    pub cluster_name: String,
    /// The name that the cluster has been given, or else a random one that lasts as long as the upstream's parameter.
    pub downstream_name: String,
    pub queue: Name,
    /// The last connection was closed for the type of the relay.
    pub lacks_relay_type: AtomicBool,
}

impl PartialEq for ExchangeLink {
    fn eq(&self, other: &Self) -> bool {
        let is_same_exchange = self.exchange.check_same(&other.exchange).is_ok();
        is_same_exchange && (&self.settings, &self.queue) == (&other.settings, &other.queue)
    }
}

/// A vhost of some broker, as the hops of messages and bindings name it.
struct Site {
    cluster_name: Name,
    /// Only Leveret has one. All its single nodes have the same cluster name until one is set.
    broker_id: Option<Name>,
    vhost: Name,
}

impl Site {
    fn of(connection: &Connection, cluster_name: &[u8]) -> Self {
        let broker_id = connection.server_property(BROKER_ID).map(Name::from);
        Self { cluster_name: cluster_name.into(), broker_id, vhost: connection.vhost.clone() }
    }

    fn write<'a>(&self, hop: &'a mut TableBuilder) -> &'a mut TableBuilder {
        if let Some(id) = &self.broker_id {
            hop.put("broker-id", Value::Str(id));
        }
        hop.put("cluster-name", Value::Str(&self.cluster_name)).put("vhost", Value::Str(&self.vhost))
    }

    fn is_named_by(&self, hop: Table<'_>) -> bool {
        let has = |key, own: &Name| hop.get(key) == Some(Value::Str(own));
        has("vhost", &self.vhost)
            && match &self.broker_id {
                Some(id) if hop.get("broker-id").is_some() => has("broker-id", id),
                _ => has("cluster-name", &self.cluster_name),
            }
    }
}

/// The names that the relays of a link's queue may have.
pub fn relays(queue: &[u8]) -> [Vec<u8>; 3] {
    RELAY_SUFFIXES.map(|suffix| [queue, suffix].concat())
}

impl ExchangeLink {
    pub async fn prepare_source(
        self: &Arc<Self>,
        source: &mut Connection,
        destination: &Connection,
        shared: &Arc<Shared>,
    ) -> Result<Box<dyn Driver>, Failure> {
        self.declare_queue(source).await?;
        if !source.has_exchange(&self.upstream_exchange).await? {
            let Exchange { flags, arguments, .. } = &*self.exchange;
            let declare = ExchangeDeclare {
                exchange: &self.upstream_exchange,
                kind: self.exchange.type_name().as_bytes(),
                durable: flags.durable,
                auto_delete: flags.auto_delete,
                arguments: arguments.view(),
                ..ExchangeDeclare::default()
            };
            source.call(declare).await?;
        }
        let relay = self.declare_relay(source).await?;

        let upstream = Site::of(source, source.server_property("cluster_name").unwrap_or(b"unknown"));
        let hops = [false, true].map(|redelivered| {
            let mut hop = TableBuilder::default();
            hop.put("uri", &*source.uri).put("exchange", Value::Str(&self.upstream_exchange));
            upstream.write(hop.put("redelivered", Value::Bool(redelivered))).view().to_owned()
        });
        let mut driver = ExchangeDriver {
            link: self.clone(),
            shared: shared.clone(),
            own: Site::of(destination, self.cluster_name.as_bytes()),
            upstream,
            hops,
            relay,
            bound: Arc::default(),
            next_check: Instant::now() + CHECK_PERIOD,
            editor: Editor::default(),
        };
        driver.send_bindings(source);
        // The reply to this shows that the new bindings are in place.
        source.set_prefetch(self.settings.prefetch).await?;
        for old in relays(&self.queue).iter().filter(|name| **name != driver.relay) {
            source.call(ExchangeDelete { exchange: old, ..ExchangeDelete::default() }).await?;
        }
        let no_ack = self.settings.ack_mode == AckMode::NoAck;
        source.consume(&self.queue, &self.consumer_tag, no_ack, Table::default()).await?;
        Ok(Box::new(driver))
    }

    async fn declare_queue(&self, source: &mut Connection) -> Result<(), Failure> {
        let mut arguments = TableBuilder::default();
        for (key, millis) in [("x-expires", self.settings.expires), ("x-message-ttl", self.settings.message_ttl)] {
            millis.inspect(|millis| _ = arguments.put(key, Value::Int(*millis)));
        }
        arguments.put(INTERNAL_PURPOSE, "federation").put("x-queue-type", self.settings.queue_type);
        let declare =
            QueueDeclare { queue: &self.queue, durable: true, arguments: arguments.view(), ..Default::default() };
        match source.call(declare).await {
            // Declaring it anew would lose the messages in it.
            Err(failure) if failure.is(ReplyCode::PreconditionFailed) && source.count(&self.queue).await.is_ok() => {
                let (uri, cause) = (&source.uri, failure.text);
                tracing::warn!(
                    uri,
                    cause,
                    "a federation link's queue keeps its old arguments until it is deleted there"
                );
                Ok(())
            }
            result => result.map(drop),
        }
    }

    async fn declare_relay(&self, source: &mut Connection) -> Result<Vec<u8>, Failure> {
        let mut relay = Vec::new();
        for name in relays(&self.queue) {
            relay = name;
            if !source.has_exchange(&relay).await? {
                break;
            }
        }
        let mut arguments = TableBuilder::default();
        arguments.put("x-max-hops", Value::Int(self.settings.max_hops)).put(INTERNAL_PURPOSE, "federation");
        arguments.put("x-downstream-name", &*self.downstream_name);
        arguments.put("x-downstream-vhost", Value::Str(&self.exchange.vhost));
        let declare = ExchangeDeclare {
            exchange: &relay,
            kind: ExchangeType::FederationUpstream.name().as_bytes(),
            durable: true,
            auto_delete: true,
            internal: true,
            arguments: arguments.view(),
            ..ExchangeDeclare::default()
        };
        // A RabbitMQ without the plugin lacks the type. The link counts hops too, so a fanout only sends more than is
        // needed. An older RabbitMQ says so by closing the connection, and then only the next try gets further.
        let outcome = if self.lacks_relay_type.swap(false, Relaxed) {
            None
        } else {
            let outcome = source.try_call(declare, ReplyCode::PreconditionFailed).await;
            outcome.inspect_err(|it| self.lacks_relay_type.store(it.is(ReplyCode::CommandInvalid), Relaxed))?
        };
        if outcome.is_none() {
            source.call(ExchangeDeclare { kind: b"fanout", ..declare }).await?;
        }
        source.call(QueueBind { queue: &self.queue, exchange: &relay, ..QueueBind::default() }).await?;
        Ok(relay)
    }
}

struct ExchangeDriver {
    link: Arc<ExchangeLink>,
    shared: Arc<Shared>,
    own: Site,
    upstream: Site,
    /// The entry of `x-received-from` for a first delivery, and for a redelivery.
    hops: [OwnedTable; 2],
    relay: Vec<u8>,
    /// Those that the upstream has been sent.
    bound: Arc<BindingKeys>,
    next_check: Instant,
    editor: Editor,
}

impl ExchangeDriver {
    /// A binding's arguments for the upstream. There are none if it has come from there, or has made all its hops.
    fn passed_on(&self, arguments: Table<'_>) -> Option<TableBuilder> {
        let (max, earlier) = (self.link.settings.max_hops, hops(arguments, BOUND_FROM));
        let before = earlier.clone().next().map(|hop| hop.get("hops").and_then(Value::as_int).unwrap_or(0));
        let left = before.map_or(max, |before| max.min(before.saturating_sub(1)));
        if left <= 0 || earlier.clone().any(|hop| self.upstream.is_named_by(hop)) {
            return None;
        }
        let (mut hop, mut out) = (TableBuilder::default(), TableBuilder::default());
        let Exchange { vhost, name, .. } = &*self.link.exchange;
        let origin = [vhost, &b":"[..], name, &self.relay[self.link.queue.len()..]].concat();
        self.own.write(&mut hop).put("exchange", Value::Str(&origin)).put_short("hops", left as i16);
        prepend_hop(out.copy(arguments, |key| key != BOUND_FROM.as_bytes()), arguments, BOUND_FROM, hop.view());
        Some(out)
    }

    /// Returns whether it has sent anything.
    fn send(&self, upstream: &mut Connection, (key, arguments): &(Name, OwnedTable), is_bound: bool) -> bool {
        let Some(arguments) = self.passed_on(arguments.view()) else { return false };
        let (source, destination, routing_key) = (&*self.link.upstream_exchange, &*self.relay, &**key);
        let (ticket, no_wait, arguments) = (0, true, arguments.view());
        if is_bound {
            upstream.send(ExchangeBind { ticket, destination, source, routing_key, no_wait, arguments });
        } else {
            upstream.send(ExchangeUnbind { ticket, destination, source, routing_key, no_wait, arguments });
        }
        true
    }

    /// New bindings go first, so that one which replaces another leaves no gap.
    fn send_bindings(&mut self, source: &mut Connection) {
        let wanted = self.shared.bindings();
        if !Arc::ptr_eq(&wanted, &self.bound) {
            wanted.difference(&self.bound).for_each(|binding| _ = self.send(source, binding, true));
            self.bound.difference(&wanted).for_each(|binding| _ = self.send(source, binding, false));
            self.bound = wanted;
        }
    }
}

impl Driver for ExchangeDriver {
    fn rewrite(&mut self, message: &mut Message) -> bool {
        let old = message.headers();
        if hops(old, RECEIVED_FROM).count() as i64 >= self.link.settings.max_hops
            || hops(old, RECEIVED_FROM).any(|hop| self.own.is_named_by(hop))
        {
            return false;
        }
        let headers = self.editor.headers.clear().copy(old, |name| name != RECEIVED_FROM.as_bytes());
        prepend_hop(headers, old, RECEIVED_FROM, self.hops[usize::from(message.redelivered)].view());
        self.editor.apply(message, self.link.settings.trusts_user_id);
        self.link.exchange.name[..].clone_into(&mut message.exchange);
        true
    }

    fn steer(&mut self, source: &mut Connection, _: &Pump) -> Next {
        self.send_bindings(source);
        let now = Instant::now();
        if now >= self.next_check {
            // Binding again changes nothing, and fails if either exchange has gone. The link then starts afresh.
            _ = self.bound.iter().any(|binding| self.send(source, binding, true));
            self.next_check = now + CHECK_PERIOD;
        }
        Next::WaitUntil(self.next_check)
    }
}
