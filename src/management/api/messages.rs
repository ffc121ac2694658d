//! The routes that publish a message and get messages, and the JSON form of a message, which peeking shares.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::json;

use super::queues;
use super::request::ApiRequest;
use crate::amqp::{Properties, text};
use crate::client::login::Login;
use crate::context::tracer::Action;
use crate::ids::QueueAddress;
use crate::logging::audit;
use crate::management::http::error::{Error, Reply, Result, ok};
use crate::management::http::fields::Fields;
use crate::management::http::input::{Input, required};
use crate::management::http::json::{from_table, short};
use crate::message::{Envelope, Message, RUN_MAX};
use crate::queue::{Answer, GetAckMode, Request};
use crate::queue::{Delivery, DeliveryNumber, Disposition, PropertiesMax, Settlement};
use crate::shard::ExternalCommand;

/// A get takes no more messages once it has this much.
const GET_BYTES_MAX: usize = 64 << 20;

/// Encodes properties as a client would send them. Unknown ones are dropped, as on RabbitMQ.
pub fn read_properties(input: &Input) -> Result<Vec<u8>> {
    let headers = input.table("headers")?;
    let mut properties = Properties {
        headers: input.get("headers").map(|_| headers.view()),
        delivery_mode: input.integer("delivery_mode")?,
        priority: input.integer("priority")?,
        timestamp: input.integer("timestamp")?,
        ..Properties::default()
    };
    for (name, property) in properties.texts_mut() {
        *property = input.text(name)?.map(str::as_bytes);
        short(&format!("'{name}'"), property.unwrap_or_default())?;
    }
    encode(properties)
}

pub fn encode(properties: Properties<'_>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    properties.write(&mut bytes);
    let (len, limit) = (bytes.len(), Properties::LEN_MAX);
    if len > limit {
        return Err(Error::bad(format!("the properties take {len} bytes, and a frame holds {limit}")));
    }
    Ok(bytes)
}

fn write_properties(mut properties: Properties<'_>, out: &mut Fields<'_>) {
    let Properties { headers, delivery_mode, priority, timestamp, .. } = properties;
    let numbers = [
        ("delivery_mode", delivery_mode.map(u64::from)),
        ("priority", priority.map(u64::from)),
        ("timestamp", timestamp),
    ];
    let numbers = numbers.map(|(name, number)| (name, number.map(|number| json!(number))));
    let texts = properties.texts_mut().map(|(name, bytes)| (name, bytes.map(|bytes| json!(text(bytes)))));
    for (name, value) in numbers.into_iter().chain(texts).chain([("headers", headers.map(|it| from_table(it).into()))])
    {
        value.map(|value| out.put(name, value));
    }
}

/// How a payload is shown.
pub struct PayloadFormat {
    truncate: usize,
    is_base64: bool,
}

impl PayloadFormat {
    pub fn read(input: &Input, truncate: usize) -> Result<Self> {
        let is_base64 = match input.text("encoding")? {
            None | Some("auto") => false,
            Some("base64") => true,
            Some(other) => return Err(Error::bad(format!("'encoding' must be auto or base64, got '{other}'"))),
        };
        Ok(Self { truncate: input.integer("truncate")?.unwrap_or(truncate), is_base64 })
    }

    /// What a message takes in an answer.
    pub fn size(&self, message: &Message) -> usize {
        message.memory_bytes() - message.body().len().saturating_sub(self.truncate)
    }

    pub fn write(&self, message: &Message, out: &mut Fields<'_>) {
        let (envelope, body) = (message.envelope(), message.body());
        out.put("exchange", text(envelope.exchange)).put("routing_key", text(envelope.routing_key));
        out.put("payload_bytes", body.len()).nest("properties", |out| write_properties(envelope.decode(), out));
        let shown = &body[..body.len().min(self.truncate)];
        let readable = str::from_utf8(shown).ok().or_else(|| {
            // Text stays text if the cut went through a character.
            let error =
                str::from_utf8(shown).err().filter(|it| it.error_len().is_none() && shown.len() < body.len())?;
            str::from_utf8(&shown[..error.valid_up_to()]).ok()
        });
        match readable.filter(|_| !self.is_base64) {
            Some(payload) => out.put("payload", payload).put("payload_encoding", "string"),
            None => out.put("payload", BASE64.encode(shown)).put("payload_encoding", "base64"),
        };
    }
}

pub async fn publish(request: ApiRequest) -> Reply {
    let input = request.input()?;
    let (exchange, key, payload) =
        (request.exchange("exchange"), input.required_name("routing_key")?, input.required_text("payload")?);
    let body = match input.text("payload_encoding")? {
        None | Some("string") => payload.into(),
        Some("base64") => {
            let unwrapped: String = payload.split_ascii_whitespace().collect();
            BASE64.decode(unwrapped).map_err(|error| Error::bad(format!("'payload' is not base64: {error}")))?
        }
        Some(other) => return Err(Error::bad(format!("'payload_encoding' must be string or base64, got '{other}'"))),
    };
    let properties = read_properties(&input.object("properties")?.unwrap_or_default())?;
    let envelope = Envelope { exchange: &exchange, routing_key: &key, annotations: &[], properties: &properties };
    let vhost = request.vhost(&request.node.catalog())?.0;
    let login = Login { user: request.user.name.clone(), vhost, token: request.user.token.clone() };
    let routed = request.node.reactors.publish(login, Message::new(envelope, &body)).await?;
    ok(json!({"routed": routed}))
}

/// Fetches messages, each with how many were left behind it. `mode` comes to name the consumer that holds them.
async fn fetch(
    request: &ApiRequest,
    queue: QueueAddress,
    count: usize,
    mode: &mut GetAckMode,
) -> Result<Vec<(Delivery, u32)>> {
    let (mut got, mut bytes) = (Vec::new(), 0);
    while got.len() < count && bytes < GET_BYTES_MAX {
        let (consumer, delivery, remaining) =
            match request.node.ask_queue(queue, Request::Get(*mode, PropertiesMax::default())).await {
                Ok(Answer::Got { consumer, delivery, remaining }) => (consumer, delivery, remaining),
                Err(error) if got.is_empty() => return Err(error),
                // What has left the queue must still be shown and settled.
                _ => break,
            };
        if let Some(consumer) = consumer {
            *mode = GetAckMode::Consumer(consumer);
        }
        bytes += delivery.message.memory_bytes();
        got.push((delivery, remaining));
    }
    Ok(got)
}

/// Tells the traces and the firehose, which hear of other gets from their channels.
fn trace_get(request: &ApiRequest, queue: QueueAddress, got: &[(Delivery, u32)], then: Option<&Action>) {
    let Ok(vhost) = request.vhost(&request.node.catalog()).map(|(key, _)| key) else { return };
    for slice in got.chunks(RUN_MAX) {
        let messages: Vec<_> = slice.iter().map(|(it, _)| (it.message.clone(), it.redelivered)).collect();
        let login = Login { user: request.user.name.clone(), vhost, token: request.user.token.clone() };
        let then = then.cloned();
        let visit =
            ExternalCommand::Visit(Box::new(move |shard| shard.trace_get(queue.key, &login, &messages, then.as_ref())));
        request.node.reactors.send_to_shard(queue.reactor, visit);
    }
}

pub async fn get(request: ApiRequest) -> Reply {
    let (queue, input) = (queues::find_readable(&request)?, request.input()?);
    let (count, format) = (required("count", input.integer("count")?)?, PayloadFormat::read(&input, usize::MAX)?);
    let (mut mode, disposition) = match input.required_text("ackmode")? {
        "ack_requeue_false" => (GetAckMode::NoAck, None),
        "ack_requeue_true" => (GetAckMode::NewConsumer(None), Some(Disposition::Returned)),
        "reject_requeue_true" => (GetAckMode::NewConsumer(None), Some(Disposition::Failed)),
        "reject_requeue_false" => (GetAckMode::NewConsumer(None), Some(Disposition::Discard)),
        // Closing the consumer puts them back as unseen, which neither counts against a delivery limit nor delays them.
        "put_back" => (GetAckMode::NewConsumer(None), None),
        other => {
            let modes = "{ack,reject}_requeue_{true,false} or put_back";
            return Err(Error::bad(format!("'ackmode' must be {modes}, got '{other}'")));
        }
    };
    let got = fetch(&request, queue, count, &mut mode).await?;
    let settled = || disposition.map_or(Action::Requeued { reason: "put_back".into() }, Action::from);
    trace_get(&request, queue, &got, matches!(mode, GetAckMode::Consumer(_)).then(settled).as_ref());
    if !got.is_empty() && matches!((mode, disposition), (GetAckMode::NoAck, _) | (_, Some(Disposition::Discard))) {
        let (vhost, queue) = (request.logged("vhost"), request.logged("queue"));
        audit!(request.actor(), "messages.taken", vhost = vhost, queue = queue, messages = got.len());
    }
    if let GetAckMode::Consumer(consumer) = mode {
        let all = disposition.map(|disposition| Settlement::UpTo(DeliveryNumber::MAX, disposition));
        for settlement in all.into_iter().chain([Settlement::Close { last_seen: None }]) {
            request
                .node
                .reactors
                .send_to_shard(queue.reactor, ExternalCommand::Settle { queue: queue.key, consumer, settlement });
        }
        // A later request may reach the queue by another way. This answer shows that it has settled by then.
        let _ = request.node.ask_queue(queue, Request::Count).await;
    }
    let describe = |(delivery, remaining): &(Delivery, u32)| {
        let mut message = Fields::all(|out| {
            format
                .write(&delivery.message, out.put("redelivered", delivery.redelivered).put("message_count", remaining));
        });
        if let Some(count) = delivery.count {
            message["properties"]["headers"]["x-delivery-count"] = count.get().into();
        }
        message
    };
    ok(got.iter().map(describe).collect::<Vec<_>>())
}
