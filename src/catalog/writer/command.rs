//! What can be asked of the writer, and what it answers.

use std::sync::Arc;

use crate::amqp::{Exception, Name, ReplyCode};
use crate::catalog::{Definition, Exchange, Owner, User, Vhost};
use crate::collections::ChunkedVec;
use crate::ids::{MemberId, NodeNumber, ProcessId, QueueId};

#[derive(Clone, Debug)]
pub enum DefinitionCommand {
    /// Adds a definition, or replaces the one of that name. An exchange or a queue is never replaced: the command is
    /// refused unless it agrees with the one that exists.
    Put(Definition),
    /// Removes the definition of that name, if there is one, and all that depends on it. A queue must also have the
    /// same id, so that a late delete does not hit a new queue of the same name. Likewise, a parameter that has a grant
    /// must be the same in all, so that a shovel which has finished does not delete one that was put in its place.
    Delete(Definition),
    /// Deletes an exchange, and is refused if the exchange is the source of a binding.
    DeleteUnused(Arc<Exchange>),
    /// Deletes the exclusive queues of a connection that has ended.
    DeleteExclusiveQueues(Owner),
    /// The second try at that, after the disk has refused the first. It leaves the durable auto-delete exchanges that
    /// would have gone with the queues, and so needs no write.
    DeleteExclusiveQueuesWithoutDisk(Owner),
    /// Refuses the job unless a definition is still as it was read. Two administrators who each change one field of a
    /// user could otherwise undo each other's change.
    Expect(Box<Expected>),
    ExpectNoUsers,
    /// The rest are for a cluster only. This one makes a row for a node that is yet to join.
    AddNode(Box<NewNode>),
    /// Takes the named node out of service until it restarts.
    DrainNode(Arc<str>),
    /// Begins a node's removal. Without `force`, that waits until the node says that its durable queues are empty,
    /// and that it has no member of a replicated queue.
    RemoveNode {
        name: Arc<str>,
        force: bool,
    },
    /// Removes a node without waiting for it, and is refused if it has a durable queue that is not replicated. Whoever
    /// asks has seen that the replicated ones can do without it.
    RemoveDownNode(Arc<str>),
    ChangeMembers(MemberChange),
    /// Says that the group of a queue which began unreplicated has its messages, so its home's old copy no longer counts.
    EndFirstCopy(QueueId),
    /// Takes the node that asks into service, under a new incarnation.
    Register(Box<Registration>),
    /// Ends the incarnation of the node that asks.
    Leave,
}

/// A name, and the definition that it had, if any.
#[derive(Clone, Debug)]
pub enum Expected {
    User(Name, Option<Arc<User>>),
    Vhost(Name, Option<Arc<Vhost>>),
}

#[derive(Clone, Debug)]
pub struct NewNode {
    pub name: Arc<str>,
    pub address: Arc<str>,
}

/// An operator's change of one queue's members.
#[derive(Clone, Copy, Debug)]
pub struct MemberChange {
    pub queue: QueueId,
    pub node: NodeNumber,
    pub action: MemberAction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberAction {
    /// These two are for quorum queues, and change the number of members that the queue wants.
    Add,
    Remove,
    /// Asks the queue's leader to hand over to the node.
    Lead,
}

/// What a process says of itself. [`Node`](crate::catalog::Node) explains the fields.
#[derive(Clone, Debug)]
pub struct Registration {
    pub member: MemberId,
    pub address: Arc<str>,
    pub process: ProcessId,
    pub epoch: u64,
    pub reactors: u16,
    pub definitions_limit: u64,
    pub version: u16,
}

/// Commands that take effect together or not at all.
#[derive(Debug)]
pub struct Job<W> {
    pub commands: ChunkedVec<DefinitionCommand>,
    /// The reactor of the connection that asks, where new queues go by default. HTTP requests have none.
    pub declarer: Option<u16>,
    /// Says who gets the outcome. The writer only hands it back.
    pub waiter: W,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// A rule for definitions forbids it, or the disk has refused it. The reply code says more.
    Rule,
    /// A change of the cluster's nodes does not fit those that it has.
    Conflict,
    /// What the job expected has changed. Whoever asked may read it again, and try again.
    Expectation,
    /// The node that asked has been given up for dead since.
    IncarnationEnded,
    /// No answer came from a leader. A job that had been sent may still take effect.
    NoMajority { may_take_effect: bool },
}

/// Why a job failed.
#[derive(Clone, Debug)]
pub struct Refusal {
    /// The position in the job of the command that was refused. It is `None` if the job failed as a whole.
    pub command: Option<usize>,
    pub error: Exception,
    pub kind: RefusalKind,
}

impl Refusal {
    pub fn no_majority(may_take_effect: bool) -> Self {
        let effect = if may_take_effect { "may still take effect" } else { "was not made" };
        let reason = format!("no majority of the cluster's nodes can be reached; the change {effect}");
        Self::new(RefusalKind::NoMajority { may_take_effect }, ReplyCode::InternalError.because(reason))
    }

    pub fn may_take_effect(&self) -> bool {
        self.kind == RefusalKind::NoMajority { may_take_effect: true }
    }

    pub fn incarnation_ended() -> Self {
        let reason = "the cluster had given this node up, having lost contact with it; the change was not made";
        Self::new(RefusalKind::IncarnationEnded, ReplyCode::InternalError.because(reason))
    }

    pub(in crate::catalog) fn new(kind: RefusalKind, error: Exception) -> Self {
        Self { command: None, error, kind }
    }
}

impl From<Exception> for Refusal {
    fn from(error: Exception) -> Self {
        Self::new(RefusalKind::Rule, error)
    }
}

/// On success, whether anything new was defined.
pub type Outcome = Result<bool, Refusal>;
