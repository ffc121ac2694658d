//! From an exchange to queues, through other exchanges and alternates.

use super::{Catalog, ExchangeRecord, VhostRecord};
use crate::amqp::{Exception, Name, Properties, Reader, ReplyCode, Value};
use crate::collections::Key;

/// A queue and its reactor, or an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    pub key: Key,
    pub reactor: u16,
}

impl Destination {
    const EXCHANGE: u16 = u16::MAX;

    pub(super) fn exchange(key: Key) -> Self {
        Self { key, reactor: Self::EXCHANGE }
    }
}

/// What routing looks at.
#[derive(Clone, Copy, Debug, Default)]
pub struct Address<'a> {
    pub key: &'a [u8],
    /// The keys of the `CC` and `BCC` headers, as short strings.
    pub more_keys: &'a [u8],
    pub properties: &'a [u8],
}

impl<'a> Address<'a> {
    pub fn keys(self) -> impl Iterator<Item = &'a [u8]> {
        let mut reader = Reader::new(self.more_keys);
        std::iter::once(self.key).chain(std::iter::from_fn(move || reader.short_str().ok()))
    }
}

/// The milliseconds that a message's `x-delay` header asks for.
pub fn delay_of(properties: &[u8]) -> Option<u64> {
    let millis = match Properties::parse(properties).ok()?.headers?.get("x-delay")? {
        Value::Int(millis) => millis,
        Value::Float(millis) => millis as i64,
        Value::Str(digits) => str::from_utf8(digits).ok()?.parse().ok()?,
        _ => return None,
    };
    (millis > 0).then_some(millis.cast_unsigned())
}

impl Catalog {
    /// The exchange of that name, if clients may publish to it.
    pub fn publishable(&self, vhost: &VhostRecord, name: &[u8]) -> Result<Key, Exception> {
        let key = *vhost.exchanges.get(name).ok_or_else(|| vhost.definition.missing("exchange", name))?;
        match self.exchange(key).map(|record| &record.definition).filter(|exchange| exchange.flags.internal) {
            Some(exchange) => Err(ReplyCode::AccessRefused.because(format!("cannot publish to internal {exchange}"))),
            None => Ok(key),
        }
    }

    /// Fills `queues` with the queues that a message reaches, each once. Returns whether every message with the same
    /// keys reaches the same ones, for as long as the catalog stays as it is.
    #[inline]
    pub fn route(&mut self, exchange: Key, address: Address<'_>, queues: &mut Vec<Destination>) -> bool {
        queues.clear();
        let Some(record) = self.exchanges.get_mut(exchange) else { return false };
        if address.more_keys.is_empty() && record.is_plain() {
            record.router.route(address.key, address.properties, queues);
            let is_by_key = record.router.is_by_key();
            if !queues.is_empty() || self.alternate(exchange).is_none() {
                return is_by_key;
            }
        }
        self.route_through(exchange, address, queues, |_| {})
    }

    /// Like [`Catalog::route`] with `queues` empty, and tells `visit` of each exchange on the way.
    pub fn route_through(
        &mut self,
        exchange: Key,
        address: Address<'_>,
        queues: &mut Vec<Destination>,
        mut visit: impl FnMut(Key),
    ) -> bool {
        self.journey += 1;
        let (mut pending, mut is_by_key) = (std::mem::take(&mut self.pending), true);
        pending.push(exchange);
        while let Some(key) = pending.pop() {
            let Some(record) = self.exchanges.get_mut(key).filter(|record| record.journey != self.journey) else {
                continue;
            };
            record.journey = self.journey;
            visit(key);
            is_by_key &= record.router.is_by_key() && record.holding.is_none();
            if let Some(holding) = record.holding.filter(|_| delay_of(address.properties).is_some()) {
                queues.push(holding);
                continue;
            }
            let start = queues.len();
            if record.definition.name.is_empty() {
                let names = self.vhosts.get(record.vhost).map(|vhost| &vhost.queues);
                queues.extend(address.keys().filter_map(|name| names?.get(name)));
            } else {
                let keys = if record.definition.kind.reads_every_key() { usize::MAX } else { 1 };
                address.keys().take(keys).for_each(|key| record.router.route(key, address.properties, queues));
            }
            if queues.len() == start {
                pending.extend(self.alternate(key));
            }
            let exchanges = queues.extract_if(start.., |next| next.reactor == Destination::EXCHANGE);
            pending.extend(exchanges.map(|next| next.key));
        }
        self.pending = pending;
        queues.sort_unstable();
        queues.dedup();
        is_by_key
    }

    /// The exchange that gets what this one cannot route. An argument wins over a policy.
    pub fn alternate(&mut self, exchange: Key) -> Option<Key> {
        let record = self.exchanges.get_mut(exchange)?;
        let vhost = self.vhosts.get(record.vhost)?;
        if record.alternate.0 != self.policy_version {
            let definition = &record.definition;
            let by_policy = || vhost.policy(&definition.name, None, false)?.definition.view().get("alternate-exchange");
            let value = definition.arguments.view().get("alternate-exchange").or_else(by_policy);
            let name = value.and_then(Value::as_str).filter(|_| !definition.name.is_empty());
            record.alternate = (self.policy_version, name.map(Name::from));
        }
        vhost.exchanges.get(record.alternate.1.as_ref()?).copied()
    }
}

impl ExchangeRecord {
    /// Its router's answer is the whole answer.
    #[inline]
    fn is_plain(&self) -> bool {
        self.exchange_bindings == 0 && self.holding.is_none() && !self.definition.name.is_empty()
    }
}
