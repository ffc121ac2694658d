//! What a queue keeps about its messages, and what the store writes of that.

use super::Message;
use crate::time::Time;

/// Why a message left its queue without being acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeathReason {
    Rejected,
    Expired,
    Overflowed,
    DeliveryLimit,
}

impl DeathReason {
    /// The reason, as `x-death` gives it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::Overflowed => "maxlen",
            Self::DeliveryLimit => "delivery_limit",
        }
    }
}

/// One message in one queue. A message that reaches several queues has an entry in each, and they share its bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// `None` while only the store has it.
    pub message: Option<Message>,
    /// The size of the message's body, which is known while the message is not in memory too.
    pub body_len: u32,
    /// Its sequence number, which is its place in the queue. Numbers rise, and are never used again.
    pub seq: u64,
    pub enqueued: Time,
    /// When its `expiration` or its queue's time to live runs out, or [`Time::NEVER`].
    pub expires: Time,
    /// It may not be delivered before this. Only a delay or a retry makes it later than [`Time::EARLIEST`].
    pub due: Time,
    /// How often a consumer gave it back.
    pub returns: u32,
    /// Its priority level in this queue.
    pub level: u8,
    pub redelivered: bool,
    /// It is persistent and its queue is durable, so it outlives the process.
    pub durable: bool,
    /// The store knows of it, and must be told when it is removed. Every durable entry is tracked, and so is any other
    /// whose message has been evicted, or that came from a page.
    pub is_tracked: bool,
    /// Set when a consumer has rejected it for good. It then stays stored only until its dead letter is safe.
    pub death: Option<DeathReason>,
}

impl Entry {
    /// What an entry takes in memory without its message, at the most: 64 bytes in its queue, 96 in the store if it is
    /// tracked, and 40 for its deadline.
    pub const BYTES: usize = 200;

    /// A message that several queues share counts in each of them.
    #[inline]
    pub fn memory_bytes(&self) -> usize {
        Self::BYTES + self.message.as_ref().map_or(0, Message::memory_bytes)
    }

    /// About what it takes once its message is in memory.
    pub fn loaded_bytes(&self) -> usize {
        2 * Self::BYTES + self.body_len as usize
    }

    /// The message, for code that knows it to be in memory.
    #[inline]
    pub fn loaded_message(&self) -> &Message {
        self.message.as_ref().expect("the message is in memory")
    }
}

/// Entries that are on disk and not in memory: either ready ones of one priority level, or delayed ones.
///
/// A page is named by its queue and its `first_seq`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    /// The number of its first entry. In a page of ready entries no other has a lower one.
    pub first_seq: u64,
    /// That of its first entry.
    pub level: u8,
    /// Exactly how many messages loading it gives.
    pub count: u32,
    /// The sum of their bodies' sizes.
    pub body_bytes: u64,
    /// No message in it was enqueued earlier.
    pub enqueued: Time,
    /// No message in it expires earlier.
    pub expires: Time,
    /// For a page of delayed entries, the earliest time at which one of them is due or expires.
    pub due: Option<Time>,
    /// The number of its last entry or, if they are delayed, the time at which the last one's wait ends. It is not stored,
    /// so a page from the disk has [`Page::UNKNOWN_END`] until somebody has looked at it.
    pub end: u64,
}

impl Page {
    pub const UNKNOWN_END: u64 = u64::MAX;
}
