//! Says which permission each operation needs, and refuses it in RabbitMQ's words. AMQP and HTTP both check here.

use super::{Binding, Catalog, Exchange, Queue, Right, Token, VhostRecord};
use crate::amqp::{Exception, Name, ReplyCode, Value, text};
use crate::ids::VhostKey;
use crate::routing::ExchangeType;

/// One user in one vhost. No user has the empty name, which stands for the broker itself and has every right.
#[derive(Clone, Copy)]
pub struct Authorizer<'a> {
    pub catalog: &'a Catalog,
    pub vhost: &'a VhostRecord,
    pub user: &'a Name,
    /// If there is one, it alone gives the rights.
    pub token: Option<&'a Token>,
}

impl Catalog {
    pub fn authorizer<'a>(
        &'a self,
        vhost: VhostKey,
        user: &'a Name,
        token: Option<&'a Token>,
    ) -> Result<Authorizer<'a>, Exception> {
        let vhost = self.vhost(vhost).ok_or_else(|| ReplyCode::ConnectionForced.because("the vhost was deleted"))?;
        Ok(Authorizer { catalog: self, vhost, user, token })
    }
}

/// Permissions know the default exchange under this name.
fn resource(exchange: &[u8]) -> &[u8] {
    if exchange.is_empty() { b"amq.default" } else { exchange }
}

impl Authorizer<'_> {
    /// The broker itself has every tag.
    pub fn has_tag(self, tag: &str) -> bool {
        match self.token {
            Some(token) => token.has_tag(tag),
            None => self.user.is_empty() || self.catalog.users.get(self.user).is_some_and(|user| user.has_tag(tag)),
        }
    }

    fn check(self, right: Right, noun: &str, name: &[u8]) -> Result<(), Exception> {
        let is_granted = match self.token {
            Some(token) => token.grants(right, &self.vhost.definition.name, name),
            None => self.vhost.permissions.get(self.user).map_or(self.user.is_empty(), |it| it.grants(right, name)),
        };
        if is_granted {
            return Ok(());
        }
        let object = self.vhost.definition.object(noun, name);
        Err(ReplyCode::AccessRefused.because(format!("{right} access to {object} refused for user '{}'", self.user)))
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
        match self.token {
            Some(_) => self.is_topic_exchange(exchange),
            None => self.vhost.topic_permissions.get(self.user).is_some_and(|all| all.contains_key(exchange)),
        }
    }

    fn is_topic_exchange(self, name: &[u8]) -> bool {
        let record = self.vhost.exchanges.get(name).and_then(|key| self.catalog.exchange(*key));
        record.is_some_and(|record| record.definition.kind == ExchangeType::Topic)
    }

    fn grants_topic(self, right: Right, exchange: &[u8], key: &[u8]) -> bool {
        if let Some(token) = self.token {
            return token.grants_topic(right, &self.vhost.definition.name, exchange, key);
        }
        let permission = self.vhost.topic_permissions.get(self.user).and_then(|all| all.get(exchange));
        permission.is_none_or(|it| if right == Right::Write { it.write.permits(key) } else { it.read.permits(key) })
    }

    /// Without a topic permission for the exchange, a stored user may use every key. A token needs a scope for each.
    pub fn topic(self, right: Right, exchange: &[u8], key: &[u8]) -> Result<(), Exception> {
        if !self.is_topic_exchange(exchange) || self.grants_topic(right, exchange, key) {
            return Ok(());
        }
        let (key, object, user) = (text(key), self.vhost.definition.object("exchange", exchange), self.user);
        Err(ReplyCode::AccessRefused
            .because(format!("{right} access to topic '{key}' in {object} refused for user '{user}'")))
    }
}
