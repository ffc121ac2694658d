//! All that the parts of the broker send each other, on one reactor or across two.
//!
//! The commands from one reactor to another arrive in the order in which they were sent. There is no order between
//! different senders or different receivers; where one is needed, a [`Fence`] makes it.

use std::sync::Arc;

use super::cluster::ClusterCommand;
use super::global_prefetch::GlobalPrefetch;
use crate::amqp::Exception;
use crate::catalog::{Changes, Job, Outcome, Token};
use crate::ids::{
    CallKey, ChannelId, ConnectionId, ConsumerKey, NodeNumber, QueueAddress, QueueKey, RepublishKey, VhostKey,
};
use crate::message::{Message, Run, pool};
use crate::queue::{Answer, ConsumerEvent, Delivery, EnqueueResult, Origin, PublishNumbers, QueueCommand, ReplyTo};

pub enum Command {
    Queue(QueueKey, QueueCommand),
    Channel(ChannelId, ChannelEvent),
    Connection(ConnectionId, ConnectionEvent),
    Fence(Fence),
    /// Lets the receiver's queues use a channel's global prefetch. Without one, the channel has closed.
    GlobalPrefetch(ChannelId, Option<Arc<GlobalPrefetch>>),

    /// What one of its target queues did with a dead letter.
    Republished {
        key: RepublishKey,
        target: QueueKey,
        result: EnqueueResult,
    },
    /// What one of its target queues did with a message that another thread published.
    CallEnqueued(CallKey, EnqueueResult),
    CallAnswered(CallKey, Answer),
    /// To the reactor of a queue that asked to be deleted: the answer to the request that led to that. Sent straight
    /// from the first reactor, it could overtake the queue's last deliveries.
    ForwardAnswer(ReplyTo, Answer),

    /// Asks the first reactor to change definitions.
    Define(Box<Job<PendingDefinition>>),
    /// From the first reactor: the changes of one job, for the receiver's copy of the catalog.
    Changes(Changes),
    /// To the first reactor: this reactor has applied one more list of changes.
    Applied(u16),
    /// The sender's later commands may name things from this version of the catalog, and must wait for it.
    CatalogVersion(u64),
    Cluster(ClusterCommand),
    Sessions(SessionsCommand),

    Migration(ConnectionId, MigrationStep),
    /// A message buffer that was freed on another reactor goes back to the pool that it came from.
    FreeBuffer(pool::FreeBuffer),
    Stop,
    /// The sender has finished this round of stopping.
    Stopped(usize),
}

/// For the part of a reactor that has its proxies and gateways, which only a cluster has.
pub enum SessionsCommand {
    /// A direct reply for another node. The address is empty if it is the message's routing key.
    Reply { vhost: VhostKey, address: Box<[u8]>, content: DirectReplyContent },
    /// From the same reactor: a queue has been deleted or has moved, and has sent its last events.
    QueueLeft(QueueKey),
    /// From the same reactor: a queue has become replicated. If it is here, it is to be copied into its group.
    BeginReplication(QueueKey),
    /// From any reactor: one of its proxies keeps dead letters, and has found no leader for a while.
    DeadLettersStalled,
    /// From the first reactor of a node that is being removed.
    CheckIfEmpty,
    /// The answer: how many dead letters have left the sender's queues. It has none if a durable one holds a message.
    Checked { republished: Option<u64> },
}

impl From<SessionsCommand> for Command {
    fn from(command: SessionsCommand) -> Self {
        Self::Sessions(command)
    }
}

/// Asks a reactor to answer at once. Since commands keep their order, the answer proves that the reactor has handled
/// all that the asker sent it before, and that all which it sent to the asker in return has arrived. What the
/// reactor has passed on to another node is fenced there first.
#[derive(Clone, Copy, Debug)]
pub enum Fence {
    /// Answered with [`ChannelEvent::Fenced`].
    Operation(ChannelId),
    /// Follows a [`QueueCommand::Wake`], and is answered with [`ChannelEvent::Woken`].
    Wake(ChannelId),
    /// Answered with [`ConnectionEvent::Released`].
    Close(ConnectionId),
}

pub enum ChannelEvent {
    Deliver(ConsumerKey, Delivery<Run>),
    Enqueued(PublishNumbers, EnqueueResult),
    Consumer(ConsumerKey, ConsumerEvent),
    Answer(Answer),
    /// The outcome of the change of definitions that the channel is waiting for.
    Defined(Box<Outcome>),
    /// The outcome of the oldest of the changes that it has sent without waiting.
    PipelinedDefined(Box<Outcome>),
    DirectReply(DirectReply),
    Fenced,
    /// The consumer that it woke has had its chance of a message.
    Woken,
}

pub enum ConnectionEvent {
    /// Holds until the matching `Resume`. Several reactors may pause one connection.
    Pause(PauseReason),
    Resume(PauseReason),
    /// An operator closes the connection.
    Close(Exception),
    /// What has become of one of the [claims](super::Claim) that it made when it opened.
    Admission(Result<(), Exception>),
    /// The verdict on the token that it has sent to be checked. An error is the cause.
    TokenChecked(Result<Arc<Token>, String>),
    /// One of the things that a closing connection waits for has been done.
    Released,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseReason {
    /// Memory or disk space is low. This may last, so the client is told, and its acknowledgements still get through.
    Alarm,
    /// The same on another node that it publishes to. Connections that do not publish there go on.
    PeerAlarm { node: NodeNumber, memory: bool, disk: bool },
    /// The disk or another reactor is behind. This passes by itself, so the connection is simply not read, and its
    /// long work waits.
    Backlog,
}

/// Goes to the channel that a direct reply-to address names.
pub struct DirectReply {
    pub secret: u64,
    pub vhost: VhostKey,
    pub content: DirectReplyContent,
}

pub enum DirectReplyContent {
    Message(Message, Origin),
    /// Another channel declares the address, to find out whether it is in use.
    Probe(ChannelId),
}

/// Who waits for a change of definitions.
pub enum PendingDefinition {
    Channel(ChannelId),
    /// A channel that goes on with further no-wait definitions meanwhile.
    Pipeline(ChannelId),
    /// A closing connection, whose exclusive queues are being deleted.
    Connection(ConnectionId),
    /// A call that the first reactor took.
    Call(CallKey),
    /// The one who asked sees in the catalog whether it has worked.
    Nobody,
    /// A queue that asked to be deleted, and must go on serving if that fails. `reply` is sent if it succeeds.
    QueueDeletion {
        queue: QueueAddress,
        reply: Option<(ReplyTo, Answer)>,
    },
}

/// A step in moving a connection to another reactor. `shard/migration.rs` explains them.
#[derive(Clone, Copy, Debug)]
pub enum MigrationStep {
    Propose {
        from: u16,
    },
    Accept {
        by: u16,
    },
    /// The move is off. Either side can say so, before the connection is detached.
    Cancel,
    NewAddress {
        from: u16,
        to: u16,
    },
    NewAddressNoted,
    /// A connection that has moved has ended.
    Forget,
}
