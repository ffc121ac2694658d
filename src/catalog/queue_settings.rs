//! A queue's settings, as they follow from its arguments, its policy and its operator policy.
//!
//! A queue works from its [`Settings`] alone. They are resolved when it is created, and again whenever a policy changes.

use std::time::Duration;

use crate::amqp::{Name, Table, Value};
use crate::time::MILLIS_MAX;

const QUORUM_DELIVERY_LIMIT: i64 = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QueueType {
    #[default]
    Classic,
    Quorum,
    Stream,
}

impl QueueType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Quorum => "quorum",
            Self::Stream => "stream",
        }
    }

    /// What an error calls a queue of this type.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Classic => "classic queue",
            Self::Quorum => "quorum queue",
            Self::Stream => "stream",
        }
    }

    /// Whether its type alone gives it members, which an operator can add and remove. A classic queue's follow a policy.
    pub fn has_members(self) -> bool {
        self != Self::Classic
    }

    /// The type that `x-queue-type` asks for, if it names one.
    pub fn from_arguments(arguments: Table<'_>) -> Option<Self> {
        Self::named(arguments.get("x-queue-type")?.as_str()?)
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        [Self::Classic, Self::Quorum, Self::Stream].into_iter().find(|kind| kind.name().as_bytes() == name)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    #[default]
    DropHead,
    RejectPublish,
    RejectPublishDlx,
}

/// How a new queue's node and reactor are chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Locator {
    #[default]
    ClientLocal,
    Balanced,
    Random,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetterTarget {
    pub exchange: Name,
    pub routing_key: Option<Name>,
    /// A dead letter that no queue takes is kept and tried again.
    pub at_least_once: bool,
}

/// How long a message that a consumer gave back waits before it is ready again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retry {
    pub on_returned: bool,
    pub on_failed: bool,
    pub min: Duration,
    pub max: Duration,
    /// Without one, the delay grows by `min` each time.
    pub multiplier: Option<f64>,
}

impl Retry {
    pub fn delay(&self, returns: u32) -> Duration {
        let returns = f64::from(returns);
        let factor = self.multiplier.map_or(returns, |multiplier| multiplier.powf(returns - 1.0));
        Duration::try_from_secs_f64(self.min.as_secs_f64() * factor).map_or(self.max, |delay| delay.min(self.max))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub kind: QueueType,
    pub message_ttl: Option<Duration>,
    pub expires: Option<Duration>,
    pub max_length: Option<u64>,
    /// A stream keeps this many bytes of bodies, and drops its oldest messages beyond that.
    pub max_bytes: Option<u64>,
    /// How long a stream keeps a message.
    pub max_age: Option<Duration>,
    /// How many members a new quorum queue or stream asks for.
    pub initial_members: Option<u64>,
    pub overflow: Overflow,
    pub dead_letter: Option<DeadLetterTarget>,
    pub max_priority: u8,
    pub single_active: bool,
    pub consumer_timeout: Option<Duration>,
    pub delivery_limit: Option<u32>,
    pub retry: Option<Retry>,
    /// It is never zero.
    pub deduplication_window: Option<Duration>,
    pub lazy: bool,
    /// It is `None` if neither an argument nor a policy names one.
    pub locator: Option<Locator>,
}

/// Where settings come from. Policies have the names of the arguments, without the `x-`.
#[derive(Clone, Copy, Debug, Default)]
pub struct SettingSources<'a> {
    pub arguments: Table<'a>,
    pub policy: Table<'a>,
    pub operator_policy: Table<'a>,
}

impl<'a> SettingSources<'a> {
    fn values(self, argument: &str) -> impl Iterator<Item = Value<'a>> {
        let key = &argument[2..];
        [self.arguments.get(argument), self.operator_policy.get(key), self.policy.get(key)].into_iter().flatten()
    }

    /// Of several limits, the lowest holds. A negative one sets no limit.
    fn lowest(self, argument: &str) -> Option<u64> {
        self.values(argument).filter_map(|value| u64::try_from(value.as_int()?).ok()).min()
    }

    fn millis(self, argument: &str) -> Option<Duration> {
        self.lowest(argument).map(Duration::from_millis)
    }

    /// Of several strings, the argument's holds, and then the operator policy's.
    fn string(self, argument: &str) -> Option<&'a [u8]> {
        self.values(argument).find_map(Value::as_str)
    }

    /// On a stream, RabbitMQ lets a policy overrule the argument, so that retention can be raised as well as lowered.
    /// An operator policy only lowers it.
    fn of_stream<T: Ord>(self, argument: &str, read: impl Fn(Value<'a>) -> Option<T>) -> Option<T> {
        let key = &argument[2..];
        let asked = self.policy.get(key).and_then(&read).or_else(|| self.arguments.get(argument).and_then(&read));
        asked.into_iter().chain(self.operator_policy.get(key).and_then(&read)).min()
    }

    fn retry(self) -> Option<Retry> {
        let min = self.millis("x-delayed-retry-min").filter(|min| !min.is_zero())?;
        let (on_returned, on_failed) = match self.string("x-delayed-retry-type") {
            Some(b"disabled") => return None,
            Some(b"returned") => (true, false),
            Some(b"failed") => (false, true),
            _ => (true, true),
        };
        let max = self.millis("x-delayed-retry-max").unwrap_or(Duration::from_millis(MILLIS_MAX as u64));
        let multiplier = self.values("x-delayed-retry-multiplier").find_map(number);
        Some(Retry { on_returned, on_failed, min, max, multiplier })
    }
}

pub(super) fn number(value: Value<'_>) -> Option<f64> {
    match value {
        Value::Int(value) => Some(value as f64),
        Value::Float(value) => Some(value),
        Value::Decimal { scale, digits } => Some(f64::from(digits) / 10f64.powi(scale.into())),
        _ => None,
    }
}

/// Reads a length of time such as `7D`: a number above zero, and one of the units `Y`, `M`, `D`, `h`, `m` and `s`.
pub fn parse_age(text: &[u8]) -> Option<Duration> {
    const DAY: u64 = 24 * 3600;
    let (unit, digits) = text.split_last()?;
    let seconds = match unit {
        b'Y' => 365 * DAY,
        b'M' => 30 * DAY,
        b'D' => DAY,
        b'h' => 3600,
        b'm' => 60,
        b's' => 1,
        _ => return None,
    };
    let count = digits.iter().try_fold(0u64, |count, digit| {
        digit.is_ascii_digit().then(|| count.saturating_mul(10).saturating_add((digit - b'0').into()))
    })?;
    // People write huge ones to mean never. A century does as well, and overflows no clock.
    (count > 0).then(|| Duration::from_secs(count.saturating_mul(seconds).min(100 * 365 * DAY)))
}

impl Settings {
    /// The sources have passed [`super::check_arguments`] and [`super::check_policy_key`].
    pub fn resolve(kind: QueueType, sources: SettingSources<'_>) -> Self {
        let quorum = kind == QueueType::Quorum;
        let limit_is_set = sources.values("x-delivery-limit").any(|value| value.as_int().is_some());
        let default_limit = (quorum && !limit_is_set).then_some(QUORUM_DELIVERY_LIMIT as u64);
        // On a quorum queue, RabbitMQ lets a policy overrule this one argument.
        let by_policy =
            SettingSources { arguments: Table::default(), ..sources }.string("x-overflow").filter(|_| quorum);
        let overflow = by_policy.or_else(|| sources.string("x-overflow"));
        let locator = sources.string("x-queue-leader-locator").or_else(|| sources.string("x-queue-master-locator"));
        let settings = Self {
            kind,
            message_ttl: sources.millis("x-message-ttl"),
            expires: sources.millis("x-expires"),
            max_length: sources.lowest("x-max-length"),
            max_bytes: sources.lowest("x-max-length-bytes"),
            max_age: None,
            initial_members: sources.lowest("x-quorum-initial-group-size"),
            overflow: match overflow {
                Some(b"reject-publish") => Overflow::RejectPublish,
                Some(b"reject-publish-dlx") => Overflow::RejectPublishDlx,
                _ => Overflow::DropHead,
            },
            dead_letter: sources.string("x-dead-letter-exchange").map(|exchange| DeadLetterTarget {
                exchange: exchange.into(),
                routing_key: sources.string("x-dead-letter-routing-key").map(Name::from),
                at_least_once: quorum && sources.string("x-dead-letter-strategy") == Some(b"at-least-once"),
            }),
            max_priority: sources.arguments.get("x-max-priority").and_then(Value::as_int).unwrap_or(0) as u8,
            single_active: sources.arguments.get("x-single-active-consumer") == Some(Value::Bool(true)),
            consumer_timeout: sources.millis("x-consumer-timeout"),
            delivery_limit: (sources.lowest("x-delivery-limit").or(default_limit))
                .map(|limit| limit.try_into().unwrap_or(u32::MAX)),
            retry: sources.retry(),
            deduplication_window: sources.millis("x-deduplication-window").filter(|window| !window.is_zero()),
            lazy: sources.string("x-queue-mode") == Some(b"lazy"),
            locator: locator.map(|name| match name {
                b"balanced" | b"min-masters" | b"least-leaders" => Locator::Balanced,
                b"random" => Locator::Random,
                _ => Locator::ClientLocal,
            }),
        };
        if kind == QueueType::Stream { settings.for_stream(sources) } else { settings }
    }

    /// The settings of queues do not reach a stream, which refuses such arguments and passes over such policies. Only
    /// the keys for retries can be in its policy, since RabbitMQ 4.2 does not know them.
    fn for_stream(self, sources: SettingSources<'_>) -> Self {
        let count = |value: Value<'_>| u64::try_from(value.as_int()?).ok();
        Self {
            max_bytes: sources.of_stream("x-max-length-bytes", count),
            max_age: sources.of_stream("x-max-age", |value| parse_age(value.as_str()?)),
            initial_members: sources.of_stream("x-initial-cluster-size", count),
            retry: None,
            ..self
        }
    }

    #[inline]
    pub fn is_exceeded(&self, count: u64, bytes: u64) -> bool {
        self.max_length.is_some_and(|max| count > max) || self.max_bytes.is_some_and(|max| bytes > max)
    }
}
