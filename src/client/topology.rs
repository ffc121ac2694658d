//! The checks of declaring, binding, purging and deleting, for a channel or for the HTTP API.
//!
//! Each function looks at a copy of the catalog, changes nothing, and says what the caller must do next. The
//! definitions writer checks a change once more, since another client may get there first.

use std::sync::Arc;

use crate::amqp::{Exception, Name, OwnedTable, ReplyCode, text};
use crate::catalog::{Authorizer, Binding, Definition, DefinitionCommand, Exchange, Flags, Owner, Queue, Right};
use crate::ids::QueueAddress;

use super::direct_reply;

#[derive(Debug)]
pub struct ExchangeRequest {
    pub name: Name,
    pub kind: Name,
    pub flags: Flags,
    pub arguments: OwnedTable,
}

#[derive(Debug)]
pub struct QueueRequest {
    pub name: Name,
    pub flags: Flags,
    pub exclusive: bool,
    pub arguments: OwnedTable,
}

#[derive(Debug)]
pub struct BindRequest {
    pub source: Name,
    pub destination: Name,
    pub to_exchange: bool,
    pub key: Name,
    /// Sorted by key.
    pub arguments: OwnedTable,
}

pub enum DeclaredQueue {
    /// It exists, with the same settings.
    Existing(QueueAddress),
    New(Definition),
}

/// One user's view of one vhost.
#[derive(Clone, Copy)]
pub struct Topology<'a> {
    pub authorizer: Authorizer<'a>,
    /// The connection that asks, if one does. Only that may use its exclusive queues.
    pub owner: Option<Owner>,
    /// Whether the name of a sharded exchange stands for its queues. Otherwise it is the name of no queue.
    pub resolves_shards: bool,
}

/// Only the broker makes names that start with this.
const RESERVED_PREFIX: &[u8] = b"amq.";

pub fn check_not_reserved(noun: &str, name: &[u8]) -> Result<(), Exception> {
    if !name.starts_with(RESERVED_PREFIX) {
        return Ok(());
    }
    Err(ReplyCode::AccessRefused.because(format!("{noun} name '{}' contains reserved prefix 'amq.*'", text(name))))
}

fn check_not_default(exchange: &[u8]) -> Result<(), Exception> {
    if exchange.is_empty() {
        return Err(ReplyCode::AccessRefused.because("operation not permitted on the default exchange"));
    }
    Ok(())
}

impl<'a> Topology<'a> {
    pub fn missing(self, noun: &str, name: &[u8]) -> Exception {
        self.authorizer.vhost.definition.missing(noun, name)
    }

    fn exchange(self, name: &[u8]) -> Option<&'a Arc<Exchange>> {
        let key = self.authorizer.vhost.exchanges.get(name)?;
        self.authorizer.catalog.exchange(*key).map(|record| &record.definition)
    }

    /// A passive declare.
    pub fn check_exchange(self, name: &[u8]) -> Result<(), Exception> {
        check_not_default(name)?;
        self.authorizer.declare_passively("exchange", name)?;
        self.exchange(name).map(drop).ok_or_else(|| self.missing("exchange", name))
    }

    /// Returns the definition to add, unless the exchange exists with the same settings.
    pub fn declare_exchange(self, request: &ExchangeRequest) -> Result<Option<Definition>, Exception> {
        let ExchangeRequest { name, kind, flags, arguments } = request;
        check_not_default(name)?;
        let exchange = Exchange::new(&self.authorizer.vhost.definition.name, name, kind, *flags, arguments.view())?;
        self.authorizer.declare_exchange(&exchange)?;
        match self.exchange(name) {
            Some(current) => exchange.check_same(current).map(|()| None),
            None => check_not_reserved("exchange", name).map(|()| Some(Definition::Exchange(Arc::new(exchange)))),
        }
    }

    /// Returns the command that deletes the exchange, if there is one of that name.
    pub fn delete_exchange(self, name: &[u8], if_unused: bool) -> Result<Option<DefinitionCommand>, Exception> {
        check_not_default(name)?;
        if name.starts_with(RESERVED_PREFIX) {
            let exchange = self.authorizer.vhost.definition.object("exchange", name);
            return Err(ReplyCode::AccessRefused.because(format!("deletion of system {exchange} not allowed")));
        }
        self.authorizer.exchange(Right::Configure, name)?;
        Ok(self.exchange(name).cloned().map(|exchange| match if_unused {
            true => DefinitionCommand::DeleteUnused(exchange),
            false => DefinitionCommand::Delete(Definition::Exchange(exchange)),
        }))
    }

    fn with_definition(self, queue: QueueAddress) -> (QueueAddress, &'a Arc<Queue>) {
        (
            queue,
            &self.authorizer.catalog.queues.get(queue.key).expect("a vhost names only queues that exist").definition,
        )
    }

    /// The queue of that name, if there is one. It is an error if it is exclusive to another connection.
    fn queue(self, name: &[u8]) -> Result<Option<(QueueAddress, &'a Arc<Queue>)>, Exception> {
        let Some(queue) = self.authorizer.vhost.queues.get(name) else { return Ok(None) };
        let (queue, definition) = self.with_definition(*queue);
        definition.check_owner(self.owner).map(|()| Some((queue, definition)))
    }

    /// The name of a sharded exchange stands for the one of its queues that has the fewest consumers.
    fn least_used_shard(self, name: &[u8]) -> Option<(QueueAddress, &'a Arc<Queue>)> {
        let shards = self.authorizer.catalog.own_shards(self.authorizer.vhost, name).filter(|_| self.resolves_shards);
        shards.map(|shard| self.with_definition(shard)).min_by_key(|(_, queue)| queue.consumer_count())
    }

    fn queue_or_shard(self, name: &[u8]) -> Result<(QueueAddress, &'a Arc<Queue>), Exception> {
        self.queue(name)?.or_else(|| self.least_used_shard(name)).ok_or_else(|| self.missing("queue", name))
    }

    /// A queue to change, which the name of a sharded exchange is not.
    fn changeable_queue(self, name: &[u8]) -> Result<Option<QueueAddress>, Exception> {
        let queue = self.queue(name)?.map(|(queue, _)| queue);
        if queue.is_none() && self.least_used_shard(name).is_some() {
            let reason =
                format!("'{}' stands for the shards of an exchange, and cannot be changed as a queue", text(name));
            return Err(ReplyCode::PreconditionFailed.because(reason));
        }
        Ok(queue)
    }

    /// A passive declare.
    pub fn check_queue(self, name: &[u8]) -> Result<QueueAddress, Exception> {
        self.authorizer.declare_passively("queue", name)?;
        self.queue_or_shard(name).map(|(queue, _)| queue)
    }

    /// `name` takes the place of the request's. If a client chose it, it has passed [`check_not_reserved`].
    pub fn declare_queue(self, name: &Name, request: &QueueRequest) -> Result<DeclaredQueue, Exception> {
        let (vhost, owner) = (&self.authorizer.vhost.definition, self.owner.filter(|_| request.exclusive));
        let (kind, arguments) = (self.authorizer.vhost.node_settings.default_queue_type, request.arguments.view());
        let queue = Queue::with_default_type(kind, vhost, name.clone(), request.flags, owner, arguments)?;
        self.authorizer.declare_queue(&queue)?;
        if let Some((address, current)) = self.queue(name)? {
            return queue.check_same(current).map(|()| DeclaredQueue::Existing(address));
        }
        Ok(match self.least_used_shard(name) {
            Some((shard, _)) => DeclaredQueue::Existing(shard),
            None => DeclaredQueue::New(Definition::Queue(Arc::new(queue))),
        })
    }

    /// The queue to ask for its deletion, if there is one of that name.
    pub fn queue_to_delete(self, name: &[u8]) -> Result<Option<QueueAddress>, Exception> {
        // A connection deletes its reply address like any reply queue, and has no permission for that name.
        if self.owner.is_none() || !name.starts_with(direct_reply::QUEUE) {
            self.authorizer.queue(Right::Configure, name)?;
        }
        self.changeable_queue(name)
    }

    pub fn queue_to_purge(self, name: &[u8]) -> Result<QueueAddress, Exception> {
        self.authorizer.queue(Right::Read, name)?;
        self.changeable_queue(name)?.ok_or_else(|| self.missing("queue", name))
    }

    /// A restored message may claim any exchange and any user, so only an administrator may send one.
    pub fn queue_to_restore(self, name: &[u8]) -> Result<QueueAddress, Exception> {
        let user = self.authorizer.user;
        if !self.authorizer.has_tag("administrator") {
            let reason = format!("user '{user}' lacks the 'administrator' tag, which restoring messages needs");
            return Err(ReplyCode::AccessRefused.because(reason));
        }
        self.changeable_queue(name)?.ok_or_else(|| self.missing("queue", name))
    }

    /// The queue that a consumer or a get takes from.
    pub fn queue_to_read(self, name: &[u8]) -> Result<(QueueAddress, &'a Arc<Queue>), Exception> {
        self.authorizer.queue(Right::Read, name)?;
        self.queue_or_shard(name)
    }

    /// The binding to add or to delete.
    pub fn binding(self, request: &BindRequest) -> Result<Arc<Binding>, Exception> {
        let binding = Binding {
            vhost: self.authorizer.vhost.definition.name.clone(),
            source: request.source.clone(),
            to_exchange: request.to_exchange,
            destination: request.destination.clone(),
            key: request.key.clone(),
            arguments: request.arguments.clone(),
        };
        self.check_binding(&binding).map(|()| Arc::new(binding))
    }

    /// Checks that the user may add or delete the binding.
    pub fn check_binding(self, binding: &Binding) -> Result<(), Exception> {
        self.authorizer.bind(binding)?;
        if !binding.to_exchange {
            self.changeable_queue(&binding.destination)?;
        }
        Ok(())
    }
}
