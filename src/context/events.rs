//! What a shard reports for the event exchange, while that is on. The control thread makes messages of it.

use std::sync::Arc;

use super::{PendingDefinition, ShardContext};
use crate::amqp::{Name, OwnedTable, TableBuilder};
use crate::catalog::Changes;
use crate::ids::{CallKey, ConnectionId};
use crate::queue::{Answer, ReplyTo};

/// It must not block.
pub type EventSink = Arc<dyn Fn(Event) + Send + Sync>;

/// Where a change of definitions came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Asker {
    Connection(ConnectionId),
    Call(CallKey),
    /// A user has asked a queue to delete itself. They may be on another node, which has had an [`Event::Deleting`].
    Deleter,
    /// It follows from a rule, such as a queue's expiry.
    Broker,
}

pub enum Event {
    /// With its routing key and its headers.
    Ready(&'static str, OwnedTable),
    /// Says which user is behind an asker from now on, if any.
    Identified(Asker, Option<Name>),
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

impl PendingDefinition {
    pub fn asker(&self) -> Asker {
        match self {
            Self::QueueDeletion { reply: Some((_, Answer::Removed(_))), .. } => Asker::Deleter,
            Self::Channel(channel)
            | Self::Pipeline(channel)
            | Self::QueueDeletion { reply: Some((ReplyTo::Channel(channel), _)), .. } => {
                Asker::Connection(channel.connection())
            }
            Self::Connection(connection) => Asker::Connection(*connection),
            Self::Call(key) => Asker::Call(*key),
            Self::QueueDeletion { .. } | Self::Nobody => Asker::Broker,
        }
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
