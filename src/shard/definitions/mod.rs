//! The first reactor's service of changing definitions, on a single node or in a cluster.
//!
//! It has the changes stored, sends them to every reactor, and answers only when all have applied them. So once a client
//! has its `declare-ok`, any connection can use the queue.

mod replicated;
mod single;

pub use self::replicated::{Group, ReplicatedDefinitions};
pub use self::single::DefinitionsService;
use super::audit;
use super::calls::Calls;
use crate::catalog::{Changes, Outcome};
use crate::context::events::{Asker, Event};
use crate::context::{ChannelEvent, Command, ConnectionEvent, Outboxes, PendingDefinition, ShardContext};
use crate::queue::{Answer, QueueCommand, ReplyTo};

/// Hears of every change before anybody is answered. It runs on a reactor, so it only passes the changes on.
pub type Observer = Box<dyn FnMut(Changes) + Send>;

/// For each reactor, how many lists of changes it has applied that some other reactor has not.
struct AppliedCounts(Vec<usize>);

impl AppliedCounts {
    fn new(reactors: u16) -> Self {
        Self(vec![0; reactors.into()])
    }

    /// Returns whether all have now applied the oldest list.
    fn add(&mut self, reactor: u16) -> bool {
        self.0[usize::from(reactor)] += 1;
        let have_all = !self.0.contains(&0);
        if have_all {
            self.0.iter_mut().for_each(|count| *count -= 1);
        }
        have_all
    }
}

/// For a job of this node: reports its changes to the event exchange, and gives them their author for the audit lines.
fn attribute(changes: Changes, waiter: Option<&PendingDefinition>, calls: &Calls, shard: &ShardContext) -> Changes {
    shard.report(|| Event::Commit(changes.clone(), Some(waiter.map_or(Asker::Broker, |it| asker(it, calls)))));
    changes.with_author(audit::author(waiter, calls, shard))
}

fn asker(waiter: &PendingDefinition, calls: &Calls) -> Asker {
    match waiter {
        PendingDefinition::QueueDeletion { reply: Some((_, Answer::Removed(_))), .. } => Asker::Deleter,
        PendingDefinition::Channel(channel)
        | PendingDefinition::Pipeline(channel)
        | PendingDefinition::QueueDeletion { reply: Some((ReplyTo::Channel(channel), _)), .. } => {
            Asker::Connection(channel.connection())
        }
        PendingDefinition::Connection(connection) => Asker::Connection(*connection),
        PendingDefinition::Call(key) => calls.actor(*key).map_or(Asker::Broker, |it| Asker::User(it.user.clone())),
        PendingDefinition::QueueDeletion { .. } | PendingDefinition::Nobody => Asker::Broker,
    }
}

fn answer(waiter: PendingDefinition, outcome: Outcome, calls: &mut Calls, outboxes: &mut Outboxes) {
    match waiter {
        PendingDefinition::Channel(channel) => {
            outboxes.send_to_channel(channel, ChannelEvent::Defined(Box::new(outcome)))
        }
        PendingDefinition::Pipeline(channel) => {
            outboxes.send_to_channel(channel, ChannelEvent::PipelinedDefined(Box::new(outcome)));
        }
        PendingDefinition::Connection(connection) => outboxes.send_to_connection(connection, ConnectionEvent::Released),
        PendingDefinition::Call(key) => calls.on_defined(key, outcome),
        PendingDefinition::Nobody => {}
        PendingDefinition::QueueDeletion { queue, reply } => {
            if outcome.is_err() {
                outboxes.send_to_queue(queue, QueueCommand::AbortDelete);
            }
            if let Some((reply_to, answer)) = reply {
                let answer = outcome.map_or_else(|refusal| Answer::Refused(refusal.error), |_| answer);
                outboxes.send(queue.reactor, Command::ForwardAnswer(reply_to, answer));
            }
        }
    }
}
