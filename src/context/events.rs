//! What a shard reports for the event exchange, while that is on. The control thread makes messages of it.

use std::sync::Arc;

use super::ShardContext;
use crate::amqp::{Name, OwnedTable, TableBuilder};
use crate::catalog::Changes;
use crate::ids::ConnectionId;

/// It must not block.
pub type EventSink = Arc<dyn Fn(Event) + Send + Sync>;

/// Where a change of definitions came from.
#[derive(Debug, PartialEq, Eq)]
pub enum Asker {
    /// It may be on another reactor, which has named its user in an [`Event::Identified`].
    Connection(ConnectionId),
    /// Over HTTP, or in an import. The name is empty if the broker has done that by itself.
    User(Name),
    /// A user has asked a queue to delete itself. They may be on another node, which has had an [`Event::Deleting`].
    Deleter,
    /// It follows from a rule, such as a queue's expiry.
    Broker,
}

pub enum Event {
    /// With its routing key and its headers.
    Ready(&'static str, OwnedTable),
    /// A connection has opened as this user, or has closed.
    Identified(ConnectionId, Option<Name>),
    /// It has no asker if another node of the cluster reports it.
    Commit(Changes, Option<Asker>),
    /// A user of this node begins, or ceases, to wait for the deletion of a queue.
    Deleting { vhost: Name, queue: Name, user: Name, is_waiting: bool },
}

impl Event {
    /// `write` gives it its headers.
    pub fn ready(key: &'static str, write: impl FnOnce(&mut TableBuilder)) -> Self {
        let mut headers = TableBuilder::default();
        write(&mut headers);
        Self::Ready(key, headers.view().to_owned())
    }
}

impl ShardContext {
    #[inline]
    pub fn report(&self, event: impl FnOnce() -> Event) {
        if let Some(sink) = &self.events {
            sink(event());
        }
    }

    /// Reports an event with this routing key. `write` gives it its headers.
    #[inline]
    pub fn announce(&self, key: &'static str, write: impl FnOnce(&mut TableBuilder)) {
        self.report(|| Event::ready(key, write));
    }
}
