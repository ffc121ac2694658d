//! Chooses messages by what they contain, as `--match` does.

use memchr::memmem::Finder;

use super::rewrite::addresses;
use super::{Envelope, Message};
use crate::amqp::{Properties, Value};

const CONDITIONS_MAX: usize = 32;
const CONDITION_BYTES_MAX: usize = 4096;

type ReadText = for<'a> fn(&Properties<'a>) -> Option<&'a [u8]>;
type ReadNumber = fn(&Properties<'_>) -> Option<u64>;

const TEXTS: [(&str, ReadText); 10] = [
    ("message_id", |it| it.message_id),
    ("correlation_id", |it| it.correlation_id),
    ("type", |it| it.kind),
    ("app_id", |it| it.app_id),
    ("user_id", |it| it.user_id),
    ("reply_to", |it| it.reply_to),
    ("content_type", |it| it.content_type),
    ("content_encoding", |it| it.content_encoding),
    ("expiration", |it| it.expiration),
    ("cluster_id", |it| it.cluster_id),
];
const NUMBERS: [(&str, ReadNumber); 3] = [
    ("priority", |it| it.priority.map(u64::from)),
    ("delivery_mode", |it| it.delivery_mode.map(u64::from)),
    ("timestamp", |it| it.timestamp),
];

enum Condition {
    Exchange(String),
    RoutingKey(String),
    Text(ReadText, String),
    Number(ReadNumber, u64),
    Header(String, String),
    Body(Box<Finder<'static>>),
}

/// Conditions that must all hold. Without any, every message matches.
pub struct Filter(Vec<Condition>);

fn parse(condition: &str) -> Result<Condition, String> {
    if condition.len() > CONDITION_BYTES_MAX {
        return Err(format!("a match has {} bytes, and the limit is {CONDITION_BYTES_MAX}", condition.len()));
    }
    let (field, value) =
        condition.split_once('=').ok_or_else(|| format!("the match '{condition}' must be FIELD=VALUE"))?;
    if let Some((_, read)) = TEXTS.iter().find(|(name, _)| *name == field) {
        return Ok(Condition::Text(*read, value.into()));
    }
    if let Some((_, read)) = NUMBERS.iter().find(|(name, _)| *name == field) {
        let number = value.parse().map_err(|_| format!("'{field}' is a whole number, and '{value}' is none"))?;
        return Ok(Condition::Number(*read, number));
    }
    match (field, field.strip_prefix("header.")) {
        ("exchange", _) => Ok(Condition::Exchange(if value == "amq.default" { "" } else { value }.into())),
        ("routing_key", _) => Ok(Condition::RoutingKey(value.into())),
        // It would match every message, and is what a script makes of a variable that is not set.
        ("body", _) if value.is_empty() => Err("the match 'body=' needs some text".into()),
        ("body", _) => Ok(Condition::Body(Box::new(Finder::new(value).into_owned()))),
        (_, Some(name)) => Ok(Condition::Header(name.into(), value.into())),
        _ => {
            let properties: Vec<_> = TEXTS.iter().map(|it| it.0).chain(NUMBERS.iter().map(|it| it.0)).collect();
            let fields = format!("body, header.NAME, routing_key, exchange, {}", properties.join(", "));
            Err(format!("a message has no field '{field}' to match; it has {fields}"))
        }
    }
}

/// A command line has only text, so that stands for a value of any type that can be written so.
fn is_written_as(value: Value<'_>, text: &str) -> bool {
    match value {
        Value::Str(bytes) | Value::Bytes(bytes) => bytes == text.as_bytes(),
        Value::Bool(value) => text.parse() == Ok(value),
        Value::Int(value) => text.parse() == Ok(value),
        Value::Timestamp(value) => text.parse() == Ok(value),
        Value::Float(value) => text.parse() == Ok(value) || text.parse::<f32>().is_ok_and(|it| f64::from(it) == value),
        Value::Decimal { scale, digits } => text.parse() == Ok(f64::from(digits) / 10f64.powi(scale.into())),
        Value::Array(values) => values.iter().any(|value| is_written_as(value, text)),
        Value::Void | Value::Table(_) => false,
    }
}

impl Filter {
    /// Each condition is `FIELD=VALUE`. The error is for the user.
    pub fn parse(conditions: &[String]) -> Result<Self, String> {
        if conditions.len() > CONDITIONS_MAX {
            return Err(format!("there are {} matches, and the limit is {CONDITIONS_MAX}", conditions.len()));
        }
        conditions.iter().map(|condition| parse(condition)).collect::<Result<_, _>>().map(Self)
    }

    pub fn matches(&self, message: &Message) -> bool {
        let envelope = message.envelope();
        let properties = envelope.decode();
        self.0.iter().all(|condition| condition.holds(envelope, &properties, message.body()))
    }

    /// For a trace: a dead letter also matches by an exchange and a key that it had before. Only the first `body_max`
    /// bytes of the body count.
    pub fn matches_on_its_way(&self, message: &Message, body_max: usize) -> bool {
        let (envelope, body) = (message.envelope(), message.body());
        let (properties, body) = (envelope.decode(), &body[..body.len().min(body_max)]);
        let all_hold = |of_address: bool, envelope: Envelope<'_>| {
            let is_of_address = |it: &Condition| matches!(it, Condition::Exchange(_) | Condition::RoutingKey(_));
            self.0.iter().filter(|it| is_of_address(it) == of_address).all(|it| it.holds(envelope, &properties, body))
        };
        addresses(envelope)
            .any(|(exchange, routing_key)| all_hold(true, Envelope { exchange, routing_key, ..envelope }))
            && all_hold(false, envelope)
    }
}

impl Condition {
    fn holds(&self, envelope: Envelope<'_>, properties: &Properties<'_>, body: &[u8]) -> bool {
        match self {
            Condition::Exchange(name) => envelope.exchange == name.as_bytes(),
            Condition::RoutingKey(key) => envelope.routing_key == key.as_bytes(),
            Condition::Text(read, text) => read(properties) == Some(text.as_bytes()),
            Condition::Number(read, number) => read(properties) == Some(*number),
            Condition::Header(name, text) => {
                properties.headers.and_then(|headers| headers.get(name)).is_some_and(|value| is_written_as(value, text))
            }
            Condition::Body(finder) => finder.find(body).is_some(),
        }
    }
}
