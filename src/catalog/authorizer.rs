//! Says which permission each operation needs, and refuses it in RabbitMQ's words. AMQP and HTTP both check here.

use super::{Binding, Catalog, Exchange, Queue, Right, VhostRecord};
use crate::amqp::{Exception, Name, ReplyCode, Value, text};
use crate::ids::VhostKey;
use crate::routing::ExchangeType;

/// One user in one vhost. No user has the empty name, which stands for the broker itself and has every right.
#[derive(Clone, Copy)]
pub struct Authorizer<'a> {
    pub catalog: &'a Catalog,
    pub vhost: &'a VhostRecord,
    pub user: &'a Name,
}

impl Catalog {
    pub fn authorizer<'a>(&'a self, vhost: VhostKey, user: &'a Name) -> Result<Authorizer<'a>, Exception> {
        let vhost = self.vhost(vhost).ok_or_else(|| ReplyCode::ConnectionForced.because("the vhost was deleted"))?;
        Ok(Authorizer { catalog: self, vhost, user })
    }
}

/// Permissions know the default exchange under this name.
fn resource(exchange: &[u8]) -> &[u8] {
    if exchange.is_empty() { b"amq.default" } else { exchange }
}

impl Authorizer<'_> {
    fn check(self, right: Right, noun: &str, name: &[u8]) -> Result<(), Exception> {
        let permission = self.vhost.permissions.get(self.user);
        if permission.map_or(self.user.is_empty(), |permission| permission.grants(right, name)) {
            return Ok(());
        }
        let object = self.vhost.definition.object(noun, name);
        Err(ReplyCode::AccessRefused.because(format!("{right} access to {object} refused for user '{}'", self.user)))
    }

    /// Whether the user has any permission in the vhost.
    pub fn vhost_access(self) -> Result<(), Exception> {
        if self.vhost.permissions.contains_key(self.user) {
            return Ok(());
        }
        let (vhost, user) = (&self.vhost.definition.name, self.user);
        Err(ReplyCode::AccessRefused.because(format!("access to vhost '{vhost}' refused for user '{user}'")))
    }

    pub fn queue(self, right: Right, name: &[u8]) -> Result<(), Exception> {
        self.check(right, "queue", name)
    }

    pub fn exchange(self, right: Right, name: &[u8]) -> Result<(), Exception> {
        self.check(right, "exchange", resource(name))
    }

    /// A passive declare needs any one right.
    pub fn declare_passively(self, noun: &str, name: &[u8]) -> Result<(), Exception> {
        let check = |right| self.check(right, noun, name);
        check(Right::Configure).or_else(|refusal| check(Right::Read).or_else(|_| check(Right::Write)).or(Err(refusal)))
    }

    pub fn declare_exchange(self, exchange: &Exchange) -> Result<(), Exception> {
        self.exchange(Right::Configure, &exchange.name)?;
        if let Some(Value::Str(alternate)) = exchange.arguments.view().get("alternate-exchange") {
            self.exchange(Right::Read, &exchange.name)?;
            self.exchange(Right::Write, alternate)?;
        }
        Ok(())
    }

    pub fn declare_queue(self, queue: &Queue) -> Result<(), Exception> {
        self.queue(Right::Configure, &queue.name)?;
        if let Some(Value::Str(exchange)) = queue.arguments.view().get("x-dead-letter-exchange") {
            self.queue(Right::Read, &queue.name)?;
            self.exchange(Right::Write, exchange)?;
        }
        Ok(())
    }

    /// For binding and unbinding.
    pub fn bind(self, binding: &Binding) -> Result<(), Exception> {
        if binding.source.is_empty() || (binding.to_exchange && binding.destination.is_empty()) {
            return Err(ReplyCode::AccessRefused.because("operation not permitted on the default exchange"));
        }
        self.check(Right::Write, if binding.to_exchange { "exchange" } else { "queue" }, &binding.destination)?;
        self.exchange(Right::Read, &binding.source)?;
        self.topic(Right::Read, &binding.source, &binding.key)
    }

    /// Whether [`Authorizer::topic`] can refuse any key on this exchange.
    pub fn limits_topics(self, exchange: &[u8]) -> bool {
        self.vhost.topic_permissions.get(self.user).is_some_and(|by_exchange| by_exchange.contains_key(exchange))
    }

    /// Without a topic permission for the exchange, every key is allowed.
    pub fn topic(self, right: Right, exchange: &[u8], key: &[u8]) -> Result<(), Exception> {
        let Some(permission) = self.vhost.topic_permissions.get(self.user).and_then(|all| all.get(exchange)) else {
            return Ok(());
        };
        let record = self.vhost.exchanges.get(exchange).and_then(|key| self.catalog.exchange(*key));
        let pattern = if right == Right::Write { &permission.write } else { &permission.read };
        if record.is_none_or(|record| record.definition.kind != ExchangeType::Topic) || pattern.permits(key) {
            return Ok(());
        }
        let (key, object, user) = (text(key), self.vhost.definition.object("exchange", exchange), self.user);
        Err(ReplyCode::AccessRefused
            .because(format!("{right} access to topic '{key}' in {object} refused for user '{user}'")))
    }
}
