//! What a federated queue draws from one upstream. It consumes there only while its own consumers have run out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

use super::client::{Connection, Failure, Message};
use super::driver::{Driver, Editor, Next, RECEIVED_FROM, hops};
use super::pump::{AckMode, Pump};
use super::settings::UpstreamSettings;
use super::status::Shared;
use crate::amqp::method::QueueDeclare;
use crate::amqp::{Name, Table, TableBuilder, Value};
use crate::catalog::Queue;
use crate::ids::QueueAddress;
use crate::reactor::ReactorHandle;
use crate::shard::{ExternalCommand, report};

const ORIGINAL_EXCHANGE: &str = "x-original-exchange";
const ORIGINAL_KEY: &str = "x-original-routing-key";
/// The supervisor asks all federated queues for their demand, but too seldom to keep a busy consumer fed. So a link
/// asks too: after each batch, and this often for a while after the last.
const ASK_PERIOD: Duration = Duration::from_millis(2);
const ASK_FOR: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct QueueLink {
    pub settings: UpstreamSettings,
    pub consumer_tag: Name,
    pub queue: Arc<Queue>,
    pub address: QueueAddress,
    pub upstream_queue: Name,
}

impl PartialEq for QueueLink {
    fn eq(&self, other: &Self) -> bool {
        (&self.settings, self.address) == (&other.settings, other.address)
    }
}

impl QueueLink {
    pub async fn prepare_source(
        self: &Arc<Self>,
        source: &mut Connection,
        shared: &Arc<Shared>,
        reactor: Arc<ReactorHandle>,
    ) -> Result<Box<dyn Driver>, Failure> {
        let Queue { flags, arguments, .. } = &*self.queue;
        let (queue, durable, auto_delete) = (&*self.upstream_queue, flags.durable, flags.auto_delete);
        let declare = QueueDeclare { queue, durable, auto_delete, arguments: arguments.view(), ..Default::default() };
        source.ensure_queue(declare).await?;
        source.set_prefetch(self.settings.prefetch).await?;
        Ok(Box::new(QueueDriver {
            link: self.clone(),
            shared: shared.clone(),
            reactor,
            uri: source.uri.clone(),
            is_asking: Arc::default(),
            forwarded: 0,
            next_ask: None,
            last_batch: Instant::now(),
            hop: TableBuilder::default(),
            editor: Editor::default(),
        }))
    }
}

struct QueueDriver {
    link: Arc<QueueLink>,
    shared: Arc<Shared>,
    reactor: Arc<ReactorHandle>,
    uri: String,
    is_asking: Arc<AtomicBool>,
    /// The pump's count when it was last steered.
    forwarded: u64,
    next_ask: Option<Instant>,
    last_batch: Instant,
    hop: TableBuilder,
    editor: Editor,
}

impl QueueDriver {
    fn ask_for_demand(&self) {
        if self.is_asking.swap(true, Relaxed) {
            return;
        }
        let (shared, is_asking, key) = (self.shared.clone(), self.is_asking.clone(), self.link.address.key);
        self.reactor.send_to_shard(ExternalCommand::Visit(Box::new(move |shard| {
            shared.set_demand(report::wants_messages(shard, key));
            is_asking.store(false, Relaxed);
        })));
    }
}

impl Driver for QueueDriver {
    fn rewrite(&mut self, message: &mut Message) -> bool {
        let (old, queue) = (message.headers(), Value::Str(&self.link.upstream_queue));
        let (earlier, uri) = (hops(old, RECEIVED_FROM), Value::from(&*self.uri));
        // A message may follow consumers back and forth without end, so each upstream has one entry, with a count.
        let is_this = |hop: &Table<'_>| hop.get("uri") == Some(uri) && hop.get("queue") == Some(queue);
        let visits = earlier.clone().find(is_this).and_then(|hop| hop.get("visit-count")?.as_int()).unwrap_or(0);
        self.hop.clear().put("uri", uri).put("queue", queue).put("redelivered", Value::Bool(message.redelivered));
        self.hop.put("visit-count", Value::Int(visits.saturating_add(1)));

        let (is_first, headers) = (earlier.clone().next().is_none(), self.editor.headers.clear());
        let is_among = |name: &[u8], names: [&str; 2]| names.iter().any(|it| it.as_bytes() == name);
        let is_replaced = |name: &[u8]| {
            is_among(name, [RECEIVED_FROM, "CC"]) || (is_first && is_among(name, [ORIGINAL_EXCHANGE, ORIGINAL_KEY]))
        };
        headers.copy(old, |name| !is_replaced(name));
        if is_first {
            headers.put(ORIGINAL_EXCHANGE, Value::Str(&message.exchange));
            headers.put(ORIGINAL_KEY, Value::Str(&message.routing_key));
        }
        // The default exchange would take its keys for the names of more queues.
        if let Some(keys) = old.get("CC") {
            headers.put("x-original-cc", keys);
        }
        let all = std::iter::once(self.hop.view()).chain(earlier.filter(|hop| !is_this(hop)));
        headers.put_array(RECEIVED_FROM, all.map(Value::Table));
        self.editor.apply(message, self.link.settings.trusts_user_id);
        message.exchange.clear();
        self.link.queue.name[..].clone_into(&mut message.routing_key);
        true
    }

    fn steer(&mut self, source: &mut Connection, pump: &Pump) -> Next {
        let now = Instant::now();
        if pump.forwarded != self.forwarded {
            (self.forwarded, self.last_batch, self.next_ask) = (pump.forwarded, now, Some(now));
        }
        if self.next_ask.is_some_and(|due| due <= now) {
            self.ask_for_demand();
            self.next_ask = (now < self.last_batch + ASK_FOR).then(|| now + ASK_PERIOD);
        }
        if !self.shared.is_wanted.load(Relaxed) || pump.refusal.is_some() {
            source.cancel();
        } else if !source.is_consuming() {
            // The upstream's own consumers come first, and a link there does not count this one as a consumer.
            let mut arguments = TableBuilder::default();
            arguments.put("x-priority", Value::Int(-1));
            let QueueLink { settings, consumer_tag, upstream_queue, .. } = &*self.link;
            source.begin_consuming(upstream_queue, consumer_tag, settings.ack_mode == AckMode::NoAck, arguments.view());
        }
        self.next_ask.map_or(Next::Wait, Next::WaitUntil)
    }
}
