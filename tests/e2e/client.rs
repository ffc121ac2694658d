//! A lapin connection with one confirming channel, and short verbs for what the tests do with it.

use futures_lite::StreamExt;
use lapin::message::Delivery;
use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, Consumer, ErrorKind, ExchangeKind};

use crate::patience::{eventually, in_time, succeeds};

pub type Fields<'a> = &'a [(&'a str, AMQPValue)];

pub fn table(fields: Fields) -> FieldTable {
    let mut table = FieldTable::default();
    for (key, value) in fields {
        table.insert((*key).into(), value.clone());
    }
    table
}

pub fn string(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub fn number(value: i64) -> AMQPValue {
    AMQPValue::LongLongInt(value)
}

pub fn persistent() -> BasicProperties {
    BasicProperties::default().with_delivery_mode(2)
}

pub fn text(delivery: &Delivery) -> String {
    String::from_utf8(delivery.data.clone()).unwrap()
}

pub fn header(delivery: &Delivery, name: &str) -> Option<AMQPValue> {
    delivery.properties.headers().as_ref()?.inner().get(name).cloned()
}

pub fn reply_code(error: &lapin::Error) -> u16 {
    match error.kind() {
        ErrorKind::ProtocolError(error) => error.get_id(),
        other => panic!("not an error from the broker: {other:?}"),
    }
}

pub async fn next(consumer: &mut Consumer) -> Delivery {
    in_time(consumer.next()).await.expect("the consumer was cancelled").unwrap()
}

pub async fn ack(delivery: &Delivery) {
    succeeds(delivery.ack(BasicAckOptions::default())).await;
}

pub async fn reject(delivery: &Delivery, requeue: bool) {
    succeeds(delivery.reject(BasicRejectOptions { requeue })).await;
}

pub struct Client {
    pub connection: Connection,
    pub channel: Channel,
}

impl Client {
    pub async fn connect(address: &str) -> Self {
        let uri = format!("amqp://guest:guest@{address}/%2f");
        let connection = succeeds(Connection::connect(&uri, ConnectionProperties::default())).await;
        let channel = succeeds(connection.create_channel()).await;
        succeeds(channel.confirm_select(ConfirmSelectOptions::default())).await;
        Self { connection, channel }
    }

    pub async fn close(self) {
        succeeds(self.connection.close(200, "done".into())).await;
    }

    pub async fn declare(&self, queue: &str, options: QueueDeclareOptions, arguments: Fields<'_>) -> String {
        succeeds(self.channel.queue_declare(queue.into(), options, table(arguments))).await.name().to_string()
    }

    pub async fn durable_queue(&self, queue: &str, arguments: Fields<'_>) {
        self.declare(queue, QueueDeclareOptions::durable(), arguments).await;
    }

    /// Declares `queue` with its dead letters going straight to `target`.
    pub async fn dead_lettering_queue(&self, queue: &str, target: &str, arguments: Fields<'_>) {
        let route = [("x-dead-letter-exchange", string("")), ("x-dead-letter-routing-key", string(target))];
        self.durable_queue(queue, &[&route, arguments].concat()).await;
    }

    pub async fn temporary_queue(&self) -> String {
        self.declare("", QueueDeclareOptions::exclusive(), &[]).await
    }

    pub async fn exchange(&self, name: &str, kind: &str, durable: bool, arguments: Fields<'_>) {
        let (kind, options) = (ExchangeKind::Custom(kind.into()), ExchangeDeclareOptions { durable, ..<_>::default() });
        succeeds(self.channel.exchange_declare(name.into(), kind, options, table(arguments))).await;
    }

    pub async fn bind(&self, queue: &str, exchange: &str, key: &str, arguments: Fields<'_>) {
        succeeds(self.channel.queue_bind(queue.into(), exchange.into(), key.into(), <_>::default(), table(arguments)))
            .await;
    }

    pub async fn purge(&self, queue: &str) -> u32 {
        succeeds(self.channel.queue_purge(queue.into(), <_>::default())).await
    }

    pub async fn delete(&self, queue: &str) -> u32 {
        succeeds(self.channel.queue_delete(queue.into(), <_>::default())).await
    }

    pub async fn depth(&self, queue: &str) -> u32 {
        let passive = QueueDeclareOptions::default().passive();
        succeeds(self.channel.queue_declare(queue.into(), passive, <_>::default())).await.message_count()
    }

    pub async fn has_queue(&self, queue: &str) -> bool {
        let channel = succeeds(self.connection.create_channel()).await;
        let passive = QueueDeclareOptions::default().passive();
        found(in_time(channel.queue_declare(queue.into(), passive, <_>::default())).await)
    }

    pub async fn has_exchange(&self, name: &str) -> bool {
        let channel = succeeds(self.connection.create_channel()).await;
        let passive = ExchangeDeclareOptions { passive: true, ..<_>::default() };
        found(in_time(channel.exchange_declare(name.into(), ExchangeKind::Direct, passive, <_>::default())).await)
    }

    /// Publishes the messages without waiting in between, then waits until the broker has confirmed them all.
    pub async fn publish_all(
        &self,
        exchange: &str,
        key: &str,
        messages: impl IntoIterator<Item = (String, BasicProperties)>,
    ) {
        let mut confirms = Vec::new();
        for (body, properties) in messages {
            let (exchange, key) = (exchange.into(), key.into());
            let publish = self.channel.basic_publish(exchange, key, <_>::default(), body.as_bytes(), properties);
            confirms.push(succeeds(publish).await);
        }
        for confirm in confirms {
            assert!(succeeds(confirm).await.is_ack());
        }
    }

    pub async fn publish(&self, exchange: &str, key: &str, body: &str, properties: BasicProperties) {
        self.publish_all(exchange, key, [(body.to_owned(), properties)]).await;
    }

    /// Publishes persistent messages through the default exchange.
    pub async fn put(&self, queue: &str, bodies: &[&str]) {
        self.publish_all("", queue, bodies.iter().map(|body| (body.to_string(), persistent()))).await;
    }

    pub async fn consume(&self, queue: &str, prefetch: u16) -> Consumer {
        succeeds(self.channel.basic_qos(prefetch, <_>::default())).await;
        succeeds(self.channel.basic_consume(queue.into(), ShortString::default(), <_>::default(), <_>::default())).await
    }

    pub async fn get(&self, queue: &str) -> Option<Delivery> {
        succeeds(self.channel.basic_get(queue.into(), <_>::default())).await.map(|message| message.delivery)
    }

    /// Gets a message that arrives in its own time, and leaves it unacked.
    pub async fn take(&self, queue: &str) -> Delivery {
        eventually(&format!("a message in {queue}"), async || self.get(queue).await).await
    }

    /// Empties the queue and returns the bodies.
    pub async fn drain(&self, queue: &str) -> Vec<String> {
        let mut bodies = Vec::new();
        while let Some(delivery) = self.get(queue).await {
            ack(&delivery).await;
            bodies.push(text(&delivery));
        }
        bodies
    }
}

fn found<T>(passive_declare: lapin::Result<T>) -> bool {
    passive_declare.inspect_err(|error| assert_eq!(reply_code(error), 404)).is_ok()
}
