//! An *operation* is anything that a client asks of its channel and that may have a reply. Publishing and settling
//! have none, so they are plain calls.
//!
//! An operation owns its arguments, so that the channel can keep it while it waits, and run it again if it must.

use super::topology::{BindRequest, ExchangeRequest, QueueRequest};
use crate::amqp::{Exception, Name, OwnedTable};

/// The protocol's own name for an operation. The channel only hands it back, with the reply or the error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperationId(pub u32);

#[derive(Debug)]
pub struct OperationRequest {
    pub id: OperationId,
    pub operation: Operation,
    /// The client wants no reply, only an error.
    pub no_wait: bool,
}

#[derive(Debug)]
pub enum Operation {
    DeclareExchange(ExchangeRequest),
    /// A passive declare, like `CheckQueue`.
    CheckExchange(Name),
    DeleteExchange {
        name: Name,
        if_unused: bool,
    },
    /// With an empty name, the broker makes one up.
    DeclareQueue(QueueRequest),
    CheckQueue(Name),
    DeleteQueue {
        name: Name,
        if_unused: bool,
        if_empty: bool,
    },
    Purge(Name),
    Bind(BindRequest),
    Unbind(BindRequest),

    SetPrefetch {
        count: u16,
        global: bool,
    },
    Consume(ConsumeRequest),
    Cancel(Name),
    /// The broker cancels a consumer that has lost its permission, and tells the client behind the last delivery.
    Revoke(Name),
    Get {
        queue: Name,
        no_ack: bool,
    },
    /// Requeues all that the channel has not settled.
    Recover,

    SelectConfirms,
    SelectTransactions,
    Commit,
    Rollback,
    /// Does nothing, but is answered in its turn.
    Noop,
    Close,
}

impl Operation {
    /// The queue that it names, if any.
    pub fn queue(&self) -> Option<&Name> {
        match self {
            Self::DeclareQueue(QueueRequest { name, .. })
            | Self::CheckQueue(name)
            | Self::DeleteQueue { name, .. }
            | Self::Purge(name)
            | Self::Consume(ConsumeRequest { queue: name, .. })
            | Self::Get { queue: name, .. } => Some(name),
            Self::Bind(binding) | Self::Unbind(binding) if !binding.to_exchange => Some(&binding.destination),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct ConsumeRequest {
    pub queue: Name,
    /// If it is empty, the broker makes one up.
    pub tag: Name,
    pub no_ack: bool,
    pub exclusive: bool,
    pub arguments: OwnedTable,
}

#[derive(Clone, Copy, Debug)]
pub enum Reply<'a> {
    /// For all that has nothing more to say, a get that found no message included.
    Done,
    Queue {
        name: &'a [u8],
        messages: u64,
        consumers: u32,
    },
    /// How many messages a purge or a deletion removed.
    Removed(u64),
    ConsumerTag(&'a [u8]),
}

/// An error that closes the channel or the connection, and the operation that caused it, if one did.
#[derive(Debug)]
pub struct Failure {
    pub error: Exception,
    pub operation: Option<OperationId>,
}
