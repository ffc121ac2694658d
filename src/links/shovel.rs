//! A shovel: from a queue or an exchange, to a queue, an exchange, or wherever each message was first published.

use std::mem;
use std::sync::Arc;
use std::time::SystemTime;

use super::client::{Connection, Failure, Message};
use super::driver::{Driver, Editor, INTERNAL_PURPOSE, Next, prepend_hop};
use super::pump::{AckMode, Pump, Unroutable};
use super::settings::{DeleteAfter, ShovelSettings, Source};
use crate::amqp::method::{QueueBind, QueueDeclare};
use crate::amqp::{Name, OwnedTable, Properties, ReplyCode, Table, TableBuilder, Value};

const SHOVELLED: &str = "x-shovelled";
const SHOVELLED_TIMESTAMP: &str = "x-shovelled-timestamp";
/// The queue of an exchange source would otherwise fill its broker, if this one went away for good.
const BUFFER_EXPIRES_MILLIS: i64 = 7 * 24 * 3600 * 1000;

#[derive(Debug, PartialEq)]
pub struct Shovel {
    pub settings: ShovelSettings,
    pub vhost: Name,
    pub name: Name,
    pub cluster_name: String,
    /// The queue that it consumes from. For an exchange source it is the shovel's own, and outlasts its connections.
    pub queue: Name,
}

/// A user may be allowed to use something that they may not ask about. If it is missing, using it will fail.
fn unless_forbidden<T>(result: Result<T, Failure>) -> Result<(), Failure> {
    result.map(drop).or_else(|failure| if failure.is(ReplyCode::AccessRefused) { Ok(()) } else { Err(failure) })
}

fn durable<'a>(queue: &'a [u8], arguments: Table<'a>) -> QueueDeclare<'a> {
    QueueDeclare { queue, durable: true, arguments, ..QueueDeclare::default() }
}

impl Shovel {
    pub fn unroutable(&self) -> Unroutable {
        if self.settings.destination_queue.is_some() { Unroutable::Fail } else { Unroutable::Retry }
    }

    pub async fn prepare_destination(&self, destination: &mut Connection) -> Result<(), Failure> {
        let settings = &self.settings;
        match (&settings.destination_queue, &settings.destination_exchange) {
            (Some(queue), _) if settings.is_destination_predeclared => unless_forbidden(destination.count(queue).await),
            (Some(queue), _) => destination.ensure_queue(durable(queue, settings.destination_arguments.view())).await,
            (None, Some(exchange)) if !exchange.is_empty() => match destination.has_exchange(exchange).await {
                Ok(false) => Err(Failure::new(format!("no exchange '{exchange}' in vhost '{}'", destination.vhost))),
                found => unless_forbidden(found),
            },
            (None, _) => Ok(()),
        }
    }

    /// `forwarded` is what it has moved over earlier connections.
    pub async fn prepare_source(
        self: &Arc<Self>,
        source: &mut Connection,
        destination: &Connection,
        pump: &mut Pump,
        forwarded: u64,
    ) -> Result<Box<dyn Driver>, Failure> {
        let (settings, queue) = (&self.settings, &*self.queue);
        let given = settings.source_arguments.view();
        match &settings.source {
            Source::Queue(_) if settings.is_source_predeclared => {}
            Source::Queue(_) => source.ensure_queue(durable(queue, given)).await?,
            Source::Exchange { name, key } => {
                let mut arguments = TableBuilder::default();
                arguments.copy(given, |_| true).put(INTERNAL_PURPOSE, "shovel");
                if given.get("x-expires").is_none() && given.get("x-queue-type") != Some("stream".into()) {
                    arguments.put("x-expires", Value::Int(BUFFER_EXPIRES_MILLIS));
                }
                source.ensure_queue(durable(queue, arguments.view())).await?;
                source.call(QueueBind { queue, exchange: name, routing_key: key, ..QueueBind::default() }).await?;
            }
        }
        pump.allowance = match settings.delete_after {
            DeleteAfter::Never => u64::MAX,
            DeleteAfter::QueueLength => source.count(queue).await?.messages,
            DeleteAfter::Count(count) => count.saturating_sub(forwarded),
        };
        if pump.allowance > 0 {
            let no_ack = settings.ack_mode == AckMode::NoAck;
            if !no_ack {
                // What it takes beyond its count is marked as redelivered.
                let needed = u16::try_from(pump.allowance).ok();
                let limits = Some(settings.prefetch).filter(|prefetch| *prefetch > 0).into_iter().chain(needed);
                source.set_prefetch(limits.min().unwrap_or(0)).await?;
            }
            source.consume(queue, &settings.consumer_tag, no_ack, settings.consumer_arguments.view()).await?;
        }
        let hop = settings.adds_forward_headers.then(|| self.hop(source, destination));
        Ok(Box::new(ShovelDriver { shovel: self.clone(), hop, editor: Editor::default() }))
    }

    /// What it was given of its two ends, under the keys of its parameter.
    pub fn ends(&self) -> impl Iterator<Item = (&'static str, &Name)> {
        let settings = &self.settings;
        let (queue, exchange, key) = match &settings.source {
            Source::Queue(queue) => (Some(queue), None, None),
            Source::Exchange { name, key } => (None, Some(name), Some(key)),
        };
        let ends = [
            ("src-queue", queue),
            ("src-exchange", exchange),
            ("src-exchange-key", key),
            ("dest-queue", settings.destination_queue.as_ref()),
            ("dest-exchange", settings.destination_exchange.as_ref()),
            ("dest-exchange-key", settings.destination_key.as_ref()),
        ];
        ends.into_iter().filter_map(|(key, name)| Some((key, name?)))
    }

    fn hop(&self, source: &Connection, destination: &Connection) -> OwnedTable {
        let mut hop = TableBuilder::default();
        hop.put("shovelled-by", &*self.cluster_name).put("shovel-type", "dynamic");
        hop.put("shovel-name", Value::Str(&self.name)).put("shovel-vhost", Value::Str(&self.vhost));
        hop.put("src-uri", &*source.uri).put("dest-uri", &*destination.uri);
        for (key, name) in self.ends() {
            hop.put(key, Value::Str(name));
        }
        hop.view().to_owned()
    }
}

struct ShovelDriver {
    shovel: Arc<Shovel>,
    hop: Option<OwnedTable>,
    editor: Editor,
}

impl Driver for ShovelDriver {
    fn rewrite(&mut self, message: &mut Message) -> bool {
        let settings = &self.shovel.settings;
        let (exchange, key) = match &settings.destination_queue {
            Some(queue) => (Some(&b""[..]), Some(&**queue)),
            None => (settings.destination_exchange.as_deref(), settings.destination_key.as_deref()),
        };
        exchange.inspect(|name| (*name).clone_into(&mut message.exchange));
        key.inspect(|key| (*key).clone_into(&mut message.routing_key));

        if let Some(Ok(given)) = settings.properties.as_deref().map(Properties::parse_trusted) {
            self.editor.encoded.clear();
            given.or(message.decode()).write(&mut self.editor.encoded);
            mem::swap(&mut self.editor.encoded, &mut message.properties);
        }
        if self.hop.is_some() || settings.adds_timestamp {
            let (old, headers) = (message.headers(), self.editor.headers.clear());
            let is_replaced = |name: &[u8]| {
                (self.hop.is_some() && name == SHOVELLED.as_bytes())
                    || (settings.adds_timestamp && name == SHOVELLED_TIMESTAMP.as_bytes())
            };
            headers.copy(old, |name| !is_replaced(name));
            if let Some(hop) = &self.hop {
                prepend_hop(headers, old, SHOVELLED, hop.view());
            }
            if settings.adds_timestamp {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                headers.put(SHOVELLED_TIMESTAMP, Value::Int(now.as_secs().cast_signed()));
            }
            self.editor.apply(message, true);
        }
        true
    }

    fn steer(&mut self, source: &mut Connection, pump: &Pump) -> Next {
        if pump.allowance > 0 {
            return Next::Wait;
        }
        source.cancel();
        if pump.held() == 0 && source.is_quiet() { Next::Finish } else { Next::Wait }
    }
}
