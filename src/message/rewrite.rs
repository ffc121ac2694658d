//! The few cases in which the broker changes a message's properties. All others pass through byte for byte.

use super::entry::DeathReason;
use super::options::delay_of;
use super::{Annotations, Envelope, Message, PartialMessage, extra_keys};
use crate::amqp::{Exception, Properties, ReplyCode, Table, TableBuilder, Value};
use crate::time::WallTime;

const BODY_MAX: u64 = 128 << 20;

/// Owns buffers that are used again, so that rewriting allocates nothing.
#[derive(Default)]
pub struct Rewriter {
    headers: TableBuilder,
    death: TableBuilder,
    properties: Vec<u8>,
    annotations: Vec<u8>,
}

/// One death of a message, and where its dead letter goes.
#[derive(Clone, Copy)]
pub struct Death<'a> {
    pub queue: &'a [u8],
    pub reason: DeathReason,
    pub time: WallTime,
    pub exchange: &'a [u8],
    /// In place of the message's own keys.
    pub routing_key: Option<&'a [u8]>,
}

#[cold]
fn too_large(body_size: u64) -> Exception {
    ReplyCode::PreconditionFailed.because(format!("message size {body_size} is larger than max size {BODY_MAX}"))
}

impl Rewriter {
    /// Starts a message that a client publishes, and sets `keys` to its [extra keys](extra_keys).
    ///
    /// `headers` are needed only if they have such keys. The `BCC` header is taken out, since no consumer may see it.
    /// `reply_to`, if given, replaces that property.
    #[inline(always)]
    pub fn start_message(
        &mut self,
        envelope: Envelope<'_>,
        headers: Option<Table<'_>>,
        reply_to: Option<&[u8]>,
        body_size: u64,
        keys: &mut Vec<u8>,
    ) -> Result<PartialMessage, Exception> {
        if body_size > BODY_MAX {
            return Err(too_large(body_size));
        }
        keys.clear();
        let has_bcc = if let Some(headers) = headers { extra_keys::read(headers, keys)? } else { false };
        let envelope = if has_bcc || reply_to.is_some() { self.readdress(envelope, reply_to, keys) } else { envelope };
        Ok(PartialMessage::new(envelope, body_size as usize))
    }

    fn readdress<'a>(&'a mut self, envelope: Envelope<'a>, reply_to: Option<&[u8]>, keys: &'a [u8]) -> Envelope<'a> {
        let properties = envelope.decode();
        let headers = properties.headers.unwrap_or_default();
        let kept = self.headers.clear().copy(headers, |name| name != b"BCC").view();
        self.properties.clear();
        Properties {
            headers: properties.headers.map(|_| kept),
            reply_to: reply_to.or(properties.reply_to),
            ..properties
        }
        .write(&mut self.properties);
        let bcc_len = extra_keys::in_header(headers, "BCC").map(|key| key.len() + 1).sum();
        let annotations =
            Annotations { bcc_keys: &keys[..bcc_len], ..Annotations::default() }.encode(&mut self.annotations);
        Envelope { annotations, properties: &self.properties, ..envelope }
    }

    /// A message's properties with one integer header set.
    pub fn with_header(&mut self, envelope: Envelope<'_>, name: &str, value: i64) -> &[u8] {
        let properties = envelope.decode();
        let others = properties.headers.unwrap_or_default();
        self.headers.clear().copy(others, |other| other != name.as_bytes()).put(name, Value::Int(value));
        self.properties.clear();
        Properties { headers: Some(self.headers.view()), ..properties }.write(&mut self.properties);
        &self.properties
    }

    /// A message's properties without any headers.
    pub fn without_headers(&mut self, envelope: Envelope<'_>) -> &[u8] {
        self.properties.clear();
        Properties { headers: None, ..envelope.decode() }.write(&mut self.properties);
        &self.properties
    }

    /// A delayed message as it leaves its exchange: its delay is negated, so that it is not delayed again.
    pub fn after_delay(&mut self, message: &Message) -> Message {
        let envelope = message.envelope();
        let delay = delay_of(envelope.properties).unwrap_or(0).cast_signed();
        message.with_envelope(Envelope { properties: self.with_header(envelope, "x-delay", -delay), ..envelope })
    }

    /// A message that an operator moves. That counts as a client's publish, so its deaths so far make no cycle.
    pub fn moved(&mut self, message: &Message) -> Message {
        let envelope = message.envelope();
        if envelope.read_annotations().deaths == 0 {
            return message.clone();
        }
        let annotations = Annotations { deaths: 0, ..envelope.read_annotations() }.encode(&mut self.annotations);
        message.with_envelope(Envelope { annotations, ..envelope })
    }

    /// A dead letter on its way back, with the exchange and the routing key that it had when it died, and with no
    /// delivery count. It keeps its history.
    pub fn redriven(&mut self, message: &Message) -> Message {
        let envelope = message.envelope();
        let properties = envelope.decode();
        let headers = properties.headers.unwrap_or_default();
        let death = deaths(headers).next().unwrap_or_default();
        // A client can put anything in that header.
        let name = |value: Option<_>| value.and_then(Value::as_str).filter(|name| name.len() <= 255);
        let first_key = death.get("routing-keys").and_then(Value::as_array).and_then(|keys| keys.iter().next());
        self.headers.clear().copy(headers, |name| name != b"x-delivery-count");
        self.properties.clear();
        Properties { headers: Some(self.headers.view()), ..properties }.write(&mut self.properties);
        let annotations = Annotations { bcc_keys: envelope.read_annotations().bcc_keys, ..Annotations::default() };
        message.with_envelope(Envelope {
            exchange: name(death.get("exchange")).unwrap_or(envelope.exchange),
            routing_key: name(first_key).unwrap_or(envelope.routing_key),
            annotations: annotations.encode(&mut self.annotations),
            properties: &self.properties,
        })
    }

    /// A message as a dead letter, with this death added to its `x-death` history.
    pub fn dead_letter(&mut self, message: &Message, death: Death<'_>) -> Message {
        let envelope = message.envelope();
        let properties = envelope.decode();
        let headers = properties.headers.unwrap_or_default();
        let (queue, exchange) = (Value::Str(death.queue), Value::Str(envelope.exchange));
        let reason = Value::from(death.reason.name());

        // The history has one entry for each queue and reason, with a count.
        let is_this = |entry: &Table<'_>| entry.get("queue") == Some(queue) && entry.get("reason") == Some(reason);
        self.death.clear();
        if let Some(earlier) = deaths(headers).find(is_this) {
            let count = earlier.get("count").and_then(Value::as_int).unwrap_or(0);
            self.death.put("count", Value::Int(count.saturating_add(1))).copy(earlier, |name| name != b"count");
        } else {
            let keys = std::iter::once(envelope.routing_key).chain(extra_keys::cc_keys(envelope));
            (self.death.put("count", Value::Int(1)).put("reason", reason).put("queue", queue))
                .put("time", Value::Timestamp(death.time.unix_seconds()))
                .put("exchange", exchange)
                .put_array("routing-keys", keys.map(Value::Str));
            if let Some(expiration) = properties.expiration {
                self.death.put("original-expiration", Value::Str(expiration));
            }
        }

        let history = std::iter::once(self.death.view()).chain(deaths(headers).filter(|entry| !is_this(entry)));
        self.headers.clear().copy(headers, |name| name != b"x-death" && !name.starts_with(b"x-last-death-"));
        self.headers.put_array("x-death", history.map(Value::Table));
        if headers.get("x-first-death-reason").is_none() {
            (self.headers.put("x-first-death-exchange", exchange).put("x-first-death-queue", queue))
                .put("x-first-death-reason", reason);
        }
        self.headers
            .put("x-last-death-exchange", exchange)
            .put("x-last-death-queue", queue)
            .put("x-last-death-reason", reason);
        // With its expiration, it would die again in the next queue.
        self.properties.clear();
        Properties { headers: Some(self.headers.view()), expiration: None, ..properties }.write(&mut self.properties);

        let before = envelope.read_annotations();
        let is_repeat = deaths(headers).take(before.deaths as usize).any(|entry| is_this(&entry));
        let (routing_key, bcc_keys) =
            death.routing_key.map_or((envelope.routing_key, before.bcc_keys), |key| (key, &[]));
        let annotations = Annotations {
            deaths: before.deaths.saturating_add(u32::from(!is_repeat)),
            bcc_keys,
            has_new_key: before.has_new_key || death.routing_key.is_some(),
        }
        .encode(&mut self.annotations);
        message.with_envelope(Envelope {
            exchange: death.exchange,
            routing_key,
            annotations,
            properties: &self.properties,
        })
    }
}

/// The entries of `x-death`, latest first.
fn deaths(headers: Table<'_>) -> impl Iterator<Item = Table<'_>> + Clone {
    headers.get("x-death").and_then(Value::as_array).unwrap_or_default().iter().filter_map(Value::as_table)
}

/// A message's exchange and routing key, and those that it has died with since a client last published it.
pub(super) fn addresses(envelope: Envelope<'_>) -> impl Iterator<Item = (&[u8], &[u8])> {
    let count = envelope.read_annotations().deaths as usize;
    let headers = if count > 0 { envelope.decode().headers } else { None };
    let earlier = deaths(headers.unwrap_or_default()).take(count).filter_map(|death| {
        Some((death.get("exchange")?.as_str()?, death.get("routing-keys")?.as_array()?.iter().next()?.as_str()?))
    });
    std::iter::once((envelope.exchange, envelope.routing_key)).chain(earlier)
}

/// The queue that a dead letter has died in last.
pub fn last_death_queue(envelope: Envelope<'_>) -> Option<&[u8]> {
    deaths(envelope.decode().headers?).next()?.get("queue")?.as_str()
}

/// The queues that a dead letter has died in since a client last published or rejected it. Going back to one of them
/// would be a cycle that no client has a part in, and that would never end.
pub fn queues_died_in(envelope: Envelope<'_>) -> impl Iterator<Item = &[u8]> + Clone {
    let headers = envelope.decode().headers.unwrap_or_default();
    let recent = deaths(headers).take(envelope.read_annotations().deaths as usize);
    let automatic = recent.take_while(|entry| entry.get("reason") != Some(DeathReason::Rejected.name().into()));
    automatic.filter_map(|entry| entry.get("queue")?.as_str())
}
