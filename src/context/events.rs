//! What a shard reports for the event exchange, while that is on. The control thread makes messages of it.

use super::{PendingDefinition, ShardContext};
use crate::amqp::{Name, OwnedTable, TableBuilder};
use crate::catalog::Changes;
use crate::ids::{CallKey, ConnectionId, QueueKey};
use crate::queue::{Answer, ReplyTo};

/// It must not block.
pub type EventSink = Box<dyn Fn(Event) + Send>;

/// Where a change of definitions came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Asker {
    Connection(ConnectionId),
    Call(CallKey),
    /// A request over HTTP to delete this queue.
    Deletion(QueueKey),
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
}

impl PendingDefinition {
    pub fn asker(&self) -> Asker {
        match self {
            Self::Channel(channel)
            | Self::Pipeline(channel)
            | Self::QueueDeletion { reply: Some((ReplyTo::Channel(channel), _)), .. } => {
                Asker::Connection(channel.connection())
            }
            Self::Connection(connection) => Asker::Connection(*connection),
            Self::Call(key) => Asker::Call(*key),
            Self::QueueDeletion { queue, reply: Some((ReplyTo::Call(_), Answer::Removed(_))) } => {
                Asker::Deletion(queue.key)
            }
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
        self.report(|| {
            let mut headers = TableBuilder::default();
            write(&mut headers);
            Event::Ready(key, headers.view().to_owned())
        });
    }
}
