//! The frames of a session, as values. [`encoding`] has their bytes.

mod encoding;

use std::num::NonZeroU64;
use std::time::Duration;

use smallvec::SmallVec;

pub use self::encoding::{ENQUEUE_RESULTS, SessionFrame};
use crate::ids::{NodeNumber, QueueId};
use crate::message::{PublishOptions, Run};
use crate::queue::command::{Answer, ConsumerOptions, Delivery, DeliveryNumber, EnqueueResult, Settlement};
use crate::queue::properties_max::{PropertiesMax, TooLarge};
use crate::queue::stream::StreamPlace;

/// The most consumers that one Close names.
pub const CLOSE_MAX: usize = if cfg!(test) { 8 } else { 32_768 };
/// The most slots of a global prefetch that one grant has.
pub const GRANT_MAX: u32 = 64;
/// A gateway puts no more ranges in one frame, so that neither side allocates for them.
pub const RANGES_KEPT: usize = 4;

/// What both ends of a session know a consumer by. The proxy chooses it.
pub type ConsumerNumber = NonZeroU64;
pub type VhostName = SmallVec<[u8; 16]>;
pub type ResultRanges = SmallVec<[ResultRange; RANGES_KEPT]>;

#[derive(Debug)]
pub enum ProxyFrame {
    Open(Open),
    End,
    /// With its sequence number. A publish has that of its first message.
    Command(u64, SessionCommand),
    Notice(ProxyNotice),
}

/// What the proxy of a replicated queue says besides its commands.
#[derive(Debug)]
pub enum ProxyNotice {
    Attach(Box<Attach>),
    /// It has no other consumers.
    AllAttached,
    /// It has the results of all its publishes below this sequence number.
    Received(u64),
    /// The answer to [`GatewayNotice::Replicating`]. It will send its later commands again in its next session.
    Keeping,
}

/// A consumer from an earlier session.
#[derive(Debug)]
pub struct Attach {
    pub consumer: ConsumerNumber,
    /// How many numbered deliveries have reached the proxy.
    pub seen: u64,
    /// It has none without a subscription.
    pub options: Option<ConsumerOptions>,
    /// How far its credit is below zero.
    pub debt: u32,
    /// Only the consumer of a stream has one.
    pub place: Option<Box<StreamPlace>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GatewayNotice {
    /// The leader's queue would pause a local publisher, so results give no credit until the next.
    Pause,
    Resume,
    /// The session's queue is about to be replicated.
    Replicating,
}

#[derive(Clone, Copy, Debug)]
pub struct Open {
    /// A session for direct replies has none.
    pub queue: Option<QueueId>,
    /// The proxy's catalog has nothing from a later commit.
    pub catalog_index: u64,
    pub incarnation: u64,
    pub first_sequence: NonZeroU64,
    /// The proxy knows that the queue is replicated.
    pub resumes: bool,
    /// The leader that it has lost. A member that would name this one waits for another first.
    pub lost_leader: Option<NodeNumber>,
}

#[derive(Debug)]
pub enum SessionCommand {
    Publish {
        messages: Run,
        options: PublishOptions,
        wants_results: bool,
        is_republish: bool,
    },
    /// It is never a close.
    Settle(ConsumerNumber, Settlement),
    /// Each with the last delivery that reached its client.
    Close(Vec<(ConsumerNumber, Option<DeliveryNumber>)>),
    Adjust(ConsumerNumber, Adjustment),
    Request(SessionRequest),
    Fence,
    /// An empty address stands for the message's routing key. Without a message, it is a probe.
    Reply {
        wants_result: bool,
        address: Box<[u8]>,
        vhost: VhostName,
        message: Run,
    },
}

impl SessionCommand {
    /// How many sequence numbers it takes.
    #[inline]
    pub fn sequence_count(&self) -> u64 {
        if let Self::Publish { messages, .. } = self { messages.len() as u64 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Adjustment {
    Credit(u32),
    Prefetch(u16),
    GlobalPrefetch { is_on: bool },
    Grant(u32),
    WithholdCredit(u32),
}

#[derive(Debug)]
pub enum SessionRequest {
    Count,
    Purge,
    /// One that needs no acknowledgement has no consumer. A number that is not in use makes one.
    Get(Option<ConsumerNumber>, PropertiesMax),
    Consume(ConsumerNumber, Box<ConsumerOptions>),
    Cancel(ConsumerNumber),
    Delete {
        if_unused: bool,
        if_empty: bool,
    },
}

#[derive(Debug)]
pub enum GatewayFrame {
    Opened(Opened),
    Ended(Ending),
    Results(ResultRanges),
    Deliver(ConsumerNumber, Delivery<Run>),
    /// With the request's sequence number.
    Answer(u64, SessionAnswer),
    Event(ConsumerNumber, SessionEvent),
    /// The last fence that has been handled, and the weight of all the session's publishes that have been credited.
    Progress {
        handled: u64,
        credited: u64,
    },
    Notice(GatewayNotice),
}

#[derive(Clone, Copy, Debug)]
pub enum Opened {
    Open,
    OnReactor(u16),
    Refused(Ending),
    /// That node leads the queue, as far as this one knows.
    Leader(NodeNumber),
    /// The queue is replicated, and the proxy did not know.
    Replicated,
    /// The queue is being copied into its group, and that is getting on.
    Copying,
}

/// Why a queue cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Deleted,
    /// For a replicated queue, this means that the gateway's node does not lead it.
    Away,
}

/// One result for the messages that have consecutive sequence numbers.
#[derive(Clone, Copy, Debug)]
pub struct ResultRange {
    pub first: u64,
    pub count: u16,
    pub result: EnqueueResult,
}

impl ResultRange {
    /// Adds a range, if that follows it and has the same result.
    #[inline]
    pub fn try_extend(&mut self, next: Self) -> bool {
        let follows = (self.first + u64::from(self.count), self.result) == (next.first, next.result);
        self.count.checked_add(next.count).filter(|_| follows).map(|count| self.count = count).is_some()
    }
}

#[derive(Debug)]
pub enum SessionAnswer {
    /// Any but the two that name a consumer by its key.
    Plain(Answer),
    Consuming,
    Got {
        remaining: u32,
        delivery: Delivery<Run>,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum SessionEvent {
    QueueDeleted,
    TimedOut(Duration),
    TooLarge(TooLarge),
    WantsSlots(u32),
    UnusedSlots(u32),
    StartsAt(u64),
}
