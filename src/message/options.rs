//! What routing and queues need to know of a message's properties, read once so that they need not parse them.

use std::num::NonZeroU64;
use std::time::Duration;

use super::{Envelope, extra_keys};
use crate::amqp::{Exception, Malformed, Properties, ReplyCode, Table, Value, text};
use crate::time::MILLIS_MAX;

/// The properties of a message that is being published, with those that the broker acts on. One walk finds those, and
/// checks all.
#[derive(Clone, Copy)]
pub struct PublishedProperties<'a> {
    pub encoded: &'a [u8],
    /// The headers, if `CC` or `BCC` is among them.
    pub headers_with_keys: Option<Table<'a>>,
    pub reply_to: Option<&'a [u8]>,
    pub user_id: Option<&'a [u8]>,
    expiration: Option<&'a [u8]>,
    priority: u8,
    persistent: bool,
}

impl<'a> PublishedProperties<'a> {
    #[inline(always)]
    pub fn parse(encoded: &'a [u8]) -> Result<Self, Malformed> {
        let mut has_keys = false;
        let all = Properties::parse_with(encoded, |name| has_keys |= extra_keys::is_header(name))?;
        Ok(Self::new(encoded, all, has_keys))
    }

    #[inline(always)]
    fn new(encoded: &'a [u8], all: Properties<'a>, has_keys: bool) -> Self {
        Self {
            encoded,
            headers_with_keys: all.headers.filter(|_| has_keys),
            reply_to: all.reply_to,
            user_id: all.user_id,
            expiration: all.expiration,
            priority: all.priority.unwrap_or(0),
            persistent: all.is_persistent(),
        }
    }

    #[inline(always)]
    pub fn options(&self, immediate: bool) -> Result<PublishOptions, Exception> {
        let expiration = match self.expiration {
            Some(property) => Some(Expiration::parse(property)?),
            None => None,
        };
        let Self { priority, persistent, .. } = *self;
        Ok(PublishOptions { expiration, priority, persistent, immediate, id_check: IdCheck::Strict })
    }
}

/// How a message is to be enqueued.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct PublishOptions {
    pub expiration: Option<Expiration>,
    pub priority: u8,
    pub persistent: bool,
    /// Only to be taken if a consumer can have it now. It is a flag of the publish, and no property.
    pub immediate: bool,
    pub id_check: IdCheck,
}

/// It runs for each message, and a derived one is not always inlined.
impl PartialEq for PublishOptions {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let Self { expiration, priority, persistent, immediate, id_check } = *self;
        expiration == other.expiration
            && priority == other.priority
            && persistent == other.persistent
            && immediate == other.immediate
            && id_check == other.id_check
    }
}

/// What a queue that has a de-duplication window does with a message's id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IdCheck {
    /// A duplicate is dropped. If there is no room to record a new id, the message is refused.
    #[default]
    Strict,
    /// The same, but nobody would hear of a refusal. Without room the message is taken, and its id is not recorded.
    Lenient,
    /// The id is neither checked nor recorded, as for a dead letter or a message that an operator moves.
    Skip,
}

/// A message's own time to live. It holds the milliseconds plus one, so that an `Option` of it takes no more room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expiration(NonZeroU64);

impl Expiration {
    pub fn from_millis(millis: u64) -> Self {
        Self(NonZeroU64::MIN.saturating_add(millis))
    }

    #[inline]
    pub fn duration(self) -> Duration {
        Duration::from_millis(self.0.get() - 1)
    }

    fn parse(property: &[u8]) -> Result<Self, Exception> {
        let millis = str::from_utf8(property).ok().and_then(|digits| digits.parse().ok());
        millis.filter(|millis| *millis <= MILLIS_MAX as u64).map(Self::from_millis).ok_or_else(|| {
            let expected = format!("expected milliseconds from 0 to {MILLIS_MAX}");
            ReplyCode::PreconditionFailed.because(format!("invalid expiration '{}': {expected}", text(property)))
        })
    }
}

impl PublishOptions {
    /// For a message that has been in a queue, and whose properties were checked when it was published. It passes
    /// de-duplication by.
    pub fn of_queued(envelope: Envelope<'_>) -> Self {
        let options = PublishedProperties::new(envelope.properties, envelope.decode(), false).options(false);
        Self { id_check: IdCheck::Skip, ..options.unwrap_or_default() }
    }
}

/// The milliseconds that a message's `x-delay` header asks for, if it asks for any.
pub fn delay_of(properties: &[u8]) -> Option<u64> {
    let millis = match Properties::parse_trusted(properties).ok()?.headers?.get("x-delay")? {
        Value::Int(millis) => millis,
        Value::Float(millis) => millis as i64,
        Value::Str(digits) => str::from_utf8(digits).ok()?.parse().ok()?,
        _ => return None,
    };
    (millis > 0).then_some(millis.cast_unsigned())
}
