//! Reads the parameters `shovel`, `federation-upstream` and `federation-upstream-set`, with RabbitMQ's keys.
//!
//! No error quotes a value, since a URI with its password may have been put under the wrong key.

use std::time::Duration;

use serde_json::{Map, Value as Json};

use super::client::{Uri, without_password};
use super::pump::AckMode;
use crate::amqp::{Name, OwnedTable, Properties, json};
use crate::catalog::Parameter;

pub const SHOVEL: &str = "shovel";
pub const UPSTREAM: &str = "federation-upstream";
pub const UPSTREAM_SET: &str = "federation-upstream-set";

const PREFETCH: u16 = 1000;
const RECONNECT_DELAY: Duration = Duration::from_secs(5);
const URIS_MAX: usize = 32;
const SECONDS_MAX: u32 = 1 << 28;

type Result<T> = std::result::Result<T, String>;

/// An object whose keys are taken out as they are read, so that those which are left are the unknown ones.
struct Keys(Map<String, Json>);

impl Keys {
    fn new(value: &Json) -> Result<Self> {
        match value {
            Json::Object(map) => Ok(Self(map.clone())),
            // Erlang cannot tell an empty object from an empty list.
            Json::Array(list) if list.is_empty() => Ok(Self(Map::new())),
            _ => Err("expected an object".into()),
        }
    }

    fn take<T>(&mut self, key: &str, expected: &str, read: impl FnOnce(&Json) -> Option<T>) -> Result<Option<T>> {
        let value = self.0.remove(key).filter(|value| !value.is_null());
        value.map(|value| read(&value).ok_or_else(|| format!("'{key}' must be {expected}"))).transpose()
    }

    /// The new key wins if both are there.
    fn rename(&mut self, old: &str, prefix: &str) {
        if let Some(value) = self.0.remove(old) {
            self.0.entry(format!("{prefix}{old}")).or_insert(value);
        }
    }

    fn name(&mut self, key: &str) -> Result<Option<Name>> {
        self.take(key, "a string of at most 255 bytes", |it| it.as_str().filter(|it| it.len() <= 255).map(Name::from))
    }

    fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.take(key, "true or false", Json::as_bool)?.unwrap_or(false))
    }

    fn integer<T: TryFrom<u64>>(&mut self, key: &str, max: u64) -> Result<Option<T>> {
        let read = |it: &Json| whole(it).filter(|it| *it <= max)?.try_into().ok();
        self.take(key, &format!("a whole number from 0 to {max}"), read)
    }

    fn seconds(&mut self, key: &str) -> Result<Option<Duration>> {
        let read = |it: &Json| it.as_f64().filter(|it| (0.0..=SECONDS_MAX.into()).contains(it));
        Ok(self.take(key, &format!("seconds from 0 to {SECONDS_MAX}"), read)?.map(Duration::from_secs_f64))
    }

    fn choice(&mut self, key: &str, choices: &[&'static str]) -> Result<Option<&'static str>> {
        self.take(key, &format!("one of {}", choices.join(", ")), |it| choices.iter().copied().find(|own| it == own))
    }

    fn table(&mut self, key: &str) -> Result<OwnedTable> {
        let read = |it: &Json| json::to_table(&Self::new(it).ok()?.0).ok();
        Ok(self.take(key, "an object whose keys have at most 255 bytes", read)?.unwrap_or_default())
    }

    fn uris(&mut self, key: &str) -> Result<Vec<Uri>> {
        let read = |value: &Json| {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let list = Some(list).filter(|list| (1..=URIS_MAX).contains(&list.len()))?;
            list.iter().map(|it| it.as_str().map(Uri::parse)).collect::<Option<Vec<_>>>()
        };
        let uris = self.take(key, &format!("a URI, or a list of 1 to {URIS_MAX}"), read)?;
        let uris = uris.ok_or_else(|| format!("'{key}' is missing"))?.into_iter();
        uris.map(|uri| uri.map_err(|cause| format!("'{key}' is not a valid URI: {cause}"))).collect()
    }

    fn ack_mode(&mut self) -> Result<AckMode> {
        Ok(match self.choice("ack-mode", &["on-confirm", "on-publish", "no-ack"])? {
            Some("on-publish") => AckMode::OnPublish,
            Some("no-ack") => AckMode::NoAck,
            _ => AckMode::OnConfirm,
        })
    }

    fn finish(self) -> Result<()> {
        let Some(key) = self.0.keys().next() else { return Ok(()) };
        let is_plain = key.len() <= 64 && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        Err(if is_plain { format!("the key '{key}' is unknown") } else { "a key is unknown".into() })
    }
}

/// Some tools write every number as a float.
fn whole(value: &Json) -> Option<u64> {
    value.as_u64().or_else(|| value.as_f64().filter(|it| it.fract() == 0.0 && *it >= 0.0).map(|it| it as u64))
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Queue(Name),
    Exchange { name: Name, key: Name },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeleteAfter {
    Never,
    QueueLength,
    Count(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ShovelSettings {
    pub source_uris: Vec<Uri>,
    pub source: Source,
    pub source_arguments: OwnedTable,
    pub is_source_predeclared: bool,
    pub consumer_arguments: OwnedTable,
    pub consumer_tag: Name,
    pub prefetch: u16,
    pub delete_after: DeleteAfter,
    pub delete_after_duration: Option<Duration>,

    pub destination_uris: Vec<Uri>,
    pub destination_queue: Option<Name>,
    pub destination_arguments: OwnedTable,
    pub is_destination_predeclared: bool,
    pub destination_exchange: Option<Name>,
    pub destination_key: Option<Name>,
    pub adds_forward_headers: bool,
    pub adds_timestamp: bool,
    /// Those that replace a message's own, as on the wire.
    pub properties: Option<Vec<u8>>,

    pub ack_mode: AckMode,
    /// Without one, it stays down after a failure.
    pub reconnect_delay: Option<Duration>,
}

impl ShovelSettings {
    pub fn read(value: &Json) -> Result<Self> {
        let mut keys = Keys::new(value)?;
        ["prefetch-count", "delete-after"].into_iter().for_each(|key| keys.rename(key, "src-"));
        for key in ["add-forward-headers", "add-timestamp-header", "publish-properties"] {
            keys.rename(key, "dest-");
        }
        for key in ["src-protocol", "dest-protocol"] {
            keys.choice(key, &["amqp091", "local"]).map_err(|cause| format!("{cause}; AMQP 1.0 is not supported"))?;
        }
        let (source_uris, destination_uris) = (keys.uris("src-uri")?, keys.uris("dest-uri")?);
        let source = match (keys.name("src-queue")?, keys.name("src-exchange")?, keys.name("src-exchange-key")?) {
            (Some(queue), None, _) if !queue.is_empty() => Source::Queue(queue),
            (None, Some(name), key) => Source::Exchange { name, key: key.unwrap_or_default() },
            _ => return Err("it needs either 'src-queue' or 'src-exchange'".into()),
        };
        let delete_after = keys.take("src-delete-after", "never, queue-length or a count", |it| match it.as_str() {
            Some("never") => Some(DeleteAfter::Never),
            Some("queue-length") => Some(DeleteAfter::QueueLength),
            _ => whole(it).map(DeleteAfter::Count),
        })?;
        let properties = keys.take("dest-publish-properties", "an object", |it| Keys::new(it).ok())?;
        let properties = properties.filter(|it| !it.0.is_empty()).map(read_properties).transpose();
        let settings = Self {
            source_uris,
            source,
            source_arguments: keys.table("src-queue-args")?,
            is_source_predeclared: keys.flag("src-predeclared")?,
            consumer_arguments: keys.table("src-consumer-args")?,
            consumer_tag: keys.name("src-consumer-name")?.unwrap_or_default(),
            prefetch: keys.integer("src-prefetch-count", u16::MAX.into())?.unwrap_or(PREFETCH),
            delete_after: delete_after.unwrap_or(DeleteAfter::Never),
            delete_after_duration: keys.seconds("src-delete-after-duration")?,
            destination_uris,
            destination_queue: keys.name("dest-queue")?,
            destination_arguments: keys.table("dest-queue-args")?,
            is_destination_predeclared: keys.flag("dest-predeclared")?,
            destination_exchange: keys.name("dest-exchange")?,
            destination_key: keys.name("dest-exchange-key")?,
            adds_forward_headers: keys.flag("dest-add-forward-headers")?,
            adds_timestamp: keys.flag("dest-add-timestamp-header")?,
            properties: properties.map_err(|cause| format!("in 'dest-publish-properties', {cause}"))?,
            ack_mode: keys.ack_mode()?,
            reconnect_delay: Some(keys.seconds("reconnect-delay")?.unwrap_or(RECONNECT_DELAY))
                .filter(|it| !it.is_zero()),
        };
        keys.finish()?;
        if settings.destination_queue.is_some() && settings.destination_exchange.is_some() {
            return Err("it cannot have both 'dest-queue' and 'dest-exchange'".into());
        }
        if settings.destination_queue.as_ref().is_some_and(|queue| queue.is_empty()) {
            return Err("'dest-queue' must not be empty".into());
        }
        if settings.ack_mode == AckMode::NoAck && matches!(settings.delete_after, DeleteAfter::Count(_)) {
            return Err(
                "with the 'ack-mode' no-ack it cannot stop after a count, since it would lose what follows".into()
            );
        }
        Ok(settings)
    }
}

fn read_properties(mut keys: Keys) -> Result<Vec<u8>> {
    let mut properties = Properties {
        delivery_mode: keys.integer("delivery_mode", 2)?,
        priority: keys.integer("priority", u8::MAX.into())?,
        timestamp: keys.integer("timestamp", u64::MAX)?,
        ..Properties::default()
    };
    let texts = properties.texts_mut().into_iter().map(|(name, _)| keys.name(name)).collect::<Result<Vec<_>>>()?;
    for ((_, property), text) in properties.texts_mut().into_iter().zip(&texts) {
        *property = text.as_deref();
    }
    let mut encoded = Vec::new();
    properties.write(&mut encoded);
    keys.finish().map(|()| encoded)
}

#[derive(Clone, Debug, PartialEq)]
pub struct UpstreamSettings {
    pub uris: Vec<Uri>,
    /// The names there, if they are not the same as here.
    pub exchange: Option<Name>,
    pub queue: Option<Name>,
    pub consumer_tag: Option<Name>,
    pub prefetch: u16,
    pub reconnect_delay: Duration,
    pub ack_mode: AckMode,
    pub trusts_user_id: bool,
    pub max_hops: i64,
    /// These four are about the queue in which a federated exchange's messages wait at the upstream.
    pub expires: Option<i64>,
    pub message_ttl: Option<i64>,
    pub queue_type: &'static str,
    pub keeps_queue: bool,
}

impl UpstreamSettings {
    pub fn read(value: &Json) -> Result<Self> {
        let mut keys = Keys::new(value)?;
        Self::read_with(keys.uris("uri")?, keys)
    }

    fn read_with(uris: Vec<Uri>, mut keys: Keys) -> Result<Self> {
        // Bindings are always sent without waiting, and on the link's one channel.
        keys.flag("bind-nowait")?;
        keys.choice("channel-use-mode", &["multiple", "single"])?;
        // RabbitMQ 3 takes it, for mirroring that policies have long since replaced.
        keys.name("ha-policy")?;
        let settings = Self {
            uris,
            exchange: keys.name("exchange")?.filter(|name| !name.is_empty()),
            queue: keys.name("queue")?.filter(|name| !name.is_empty()),
            consumer_tag: keys.name("consumer-tag")?.filter(|tag| !tag.is_empty()),
            prefetch: keys.integer("prefetch-count", u16::MAX.into())?.unwrap_or(PREFETCH),
            reconnect_delay: keys.seconds("reconnect-delay")?.unwrap_or(RECONNECT_DELAY),
            ack_mode: keys.ack_mode()?,
            trusts_user_id: keys.flag("trust-user-id")?,
            max_hops: keys.integer("max-hops", i16::MAX as u64)?.unwrap_or(1).max(1),
            // No queue can expire at once, so a zero sets none.
            expires: keys.integer("expires", i64::MAX as u64)?.filter(|millis| *millis > 0),
            message_ttl: keys.integer("message-ttl", i64::MAX as u64)?,
            queue_type: keys.choice("queue-type", &["classic", "quorum"])?.unwrap_or("classic"),
            keeps_queue: keys.choice("resource-cleanup-mode", &["default", "never"])? == Some("never"),
        };
        keys.finish().map(|()| settings)
    }
}

/// One member of an upstream set: the name of an upstream, and keys that win over that one's own.
pub struct SetMember {
    pub upstream: Name,
    pub keys: Map<String, Json>,
}

pub fn read_set(value: &Json) -> Result<Vec<SetMember>> {
    let read = |member| {
        let mut keys = Keys::new(member)?;
        let upstream = keys.name("upstream")?.ok_or("each member needs an 'upstream'")?;
        UpstreamSettings::read_with(Vec::new(), Keys(keys.0.clone())).map(|_| SetMember { upstream, keys: keys.0 })
    };
    value.as_array().ok_or("expected a list of objects")?.iter().map(read).collect()
}

pub fn is_of_links(component: &[u8]) -> bool {
    [SHOVEL, UPSTREAM, UPSTREAM_SET].iter().any(|own| own.as_bytes() == component)
}

pub fn is_shovel_from_queue(parameter: &Parameter) -> bool {
    let read = || ShovelSettings::read(&serde_json::from_str(&parameter.json).ok()?).ok();
    *parameter.component == *SHOVEL.as_bytes() && read().is_some_and(|it| matches!(it.source, Source::Queue(_)))
}

/// Checks a parameter of one of the three components. Returns the vhosts of this broker that it would enter without a password.
pub fn check(component: &[u8], vhost: &Name, value: &Json) -> Result<Vec<Name>> {
    let (uris, default) = if component == SHOVEL.as_bytes() {
        ShovelSettings::read(value).map(|it| ([it.source_uris, it.destination_uris].concat(), "/".into()))?
    } else if component == UPSTREAM.as_bytes() {
        ([UpstreamSettings::read(value)?.uris, vec![Uri::local()]].concat(), vhost.clone())
    } else {
        return read_set(value).map(|_| Vec::new());
    };
    let local = uris.into_iter().filter(|uri| uri.is_local() && uri.password.is_none());
    Ok(local.map(|uri| uri.vhost.unwrap_or_else(|| Name::clone(&default))).collect())
}

/// Puts stars for the passwords in a parameter's value. It may be one that was stored unchecked.
pub fn hide_passwords(value: &mut Json, is_uri: bool) {
    match value {
        Json::String(text) if is_uri || (text.contains("://") && text.contains('@')) => *text = without_password(text),
        Json::Array(values) => values.iter_mut().for_each(|value| hide_passwords(value, is_uri)),
        Json::Object(map) => map.iter_mut().for_each(|(key, value)| hide_passwords(value, key.ends_with("uri"))),
        _ => {}
    }
}
