//! Queues, as state machines: commands and the time go in, and [effects](QueueEffects) come out.
//!
//! A queue knows nothing of channels, reactors or files. [`Queue`] is the one type that the shard drives, with a case
//! for each type of queue. A new type gets a module beside [`classic`], and a case there.
//!
//! Each command does a bounded amount of work. The shard calls [`Queue::work`] after each, again for as long as that
//! asks, and at [`Queue::next_deadline`].

mod classic;
mod command;
mod contents;
mod dead_letter;
mod dead_letter_list;
mod deduplication;
mod delay_queue;
mod delayed;
mod depth;
mod effects;
mod lag;
mod outgoing;
mod paging;
mod piece;
mod properties_max;
mod publish_numbers;
pub mod remote;
mod stream;
mod stream_options;
mod survey;
mod totals;

use std::sync::Arc;

pub use self::classic::{CannotSpill, ClassicQueue};
pub use self::command::{
    Answer, CREDIT, ConsumerEvent, ConsumerOptions, ConsumerState, Delivery, DeliveryNumber, Disposition,
    EnqueueResult, GetAckMode, Origin, Publish, QueueCommand, Recipient, ReplyTo, Request, Settlement,
};
pub use self::contents::Cursor;
pub use self::dead_letter::{Cause, DeadLetter, RepublishStatus};
use self::delay_queue::DelayQueue;
pub use self::depth::{Depth, QueueMemory};
pub use self::effects::{DiskAnswer, IdVerdict, Lease, Messages, PrefetchSlot, QueueEffects, Reader};
pub use self::lag::Lag;
use self::outgoing::Outgoing;
pub use self::paging::KEPT_BYTES_MIN;
pub use self::piece::Piece;
pub use self::properties_max::{PropertiesMax, TooLarge};
pub use self::publish_numbers::{PublishNumber, PublishNumbers};
pub use self::stream::{NameDeletion, StoredOffset, StreamFigures, StreamPlace, StreamQueue};
pub use self::stream_options::StreamOptions;
pub use self::survey::{Located, MessageState, Position, Survey};
use crate::catalog::{self, QueueRecord, QueueType, Settings};
use crate::message::{Entry, Page};
use crate::time::Time;

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly all are classic, and a box would cost each message a load")]
pub enum Queue {
    /// A classic queue, or a quorum queue with its one member.
    Classic(ClassicQueue),
    Delay(DelayQueue),
    Stream(Box<StreamQueue>),
}

impl Queue {
    pub fn new(record: &QueueRecord, now: Time) -> Self {
        match record.delayed_exchange {
            Some(exchange) => Self::Delay(DelayQueue::new(exchange, record.definition.is_stored())),
            None if record.definition.kind == QueueType::Stream => {
                Self::Stream(Box::new(StreamQueue::new(record.definition.clone())))
            }
            None => Self::Classic(ClassicQueue::new(record.definition.clone(), now)),
        }
    }

    /// Makes a new queue the leader's of a replicated one, which stores transient messages too.
    pub fn replicate(&mut self) {
        match self {
            Self::Classic(queue) => queue.replicate(),
            Self::Stream(stream) => stream.replicate(),
            Self::Delay(queue) => queue.stores_transient = true,
        }
    }

    /// Takes a later row of the same queue.
    pub fn set_definition(&mut self, definition: Arc<catalog::Queue>) {
        match self {
            Self::Classic(queue) => queue.set_definition(definition),
            Self::Stream(stream) => stream.set_definition(definition),
            Self::Delay(_) => {}
        }
    }

    /// Fills a new queue with what was stored. `entries` are in the order of their numbers.
    pub fn restore(&mut self, next_seq: u64, entries: Vec<Entry>, pages: Vec<Page>) {
        match self {
            Self::Classic(queue) => queue.restore(next_seq, entries, pages),
            // The reactor's own store has nothing of it.
            Self::Stream(_) => {}
            Self::Delay(queue) => queue.restore(next_seq, entries, pages),
        }
    }

    /// Whether clients and operators cannot see it.
    pub fn is_hidden(&self) -> bool {
        matches!(self, Self::Delay(_))
    }

    pub fn stream(&self) -> Option<&StreamQueue> {
        if let Self::Stream(stream) = self { Some(stream) } else { None }
    }

    pub fn stream_mut(&mut self) -> Option<&mut StreamQueue> {
        if let Self::Stream(stream) = self { Some(stream) } else { None }
    }

    /// The queue as clients and operators see it, unless it is hidden from them or is a stream.
    pub fn visible(&self) -> Option<&ClassicQueue> {
        match self {
            Self::Classic(queue) => Some(queue),
            Self::Delay(_) | Self::Stream(_) => None,
        }
    }

    pub fn visible_mut(&mut self) -> Option<&mut ClassicQueue> {
        match self {
            Self::Classic(queue) => Some(queue),
            Self::Delay(_) | Self::Stream(_) => None,
        }
    }

    /// Takes the settings that its arguments and the policies now give. Returns them, unless its type has none.
    pub fn configure(&mut self, resolve: impl FnOnce() -> Arc<Settings>, now: Time) -> Option<&Settings> {
        match self {
            Self::Classic(queue) => Some(queue.configure(resolve(), now)),
            Self::Stream(stream) => Some(stream.configure(Arc::unwrap_or_clone(resolve()), now)),
            Self::Delay(_) => None,
        }
    }

    /// Takes messages off a run, and at least one. It stops early if they have made work that the next must not pass, such
    /// as dropping the head. The shard then calls [`Queue::work`] before it comes back with the rest.
    #[inline(always)]
    pub fn publish(&mut self, publish: &mut Publish, now: Time, effects: &mut impl QueueEffects) {
        match self {
            Self::Classic(queue) => queue.publish(publish, now, effects),
            Self::Stream(stream) => stream.publish(publish, now, effects),
            Self::Delay(queue) => queue.publish(publish, now, effects),
        }
    }

    /// Takes any command but a publish.
    #[inline(always)]
    pub fn handle(&mut self, command: QueueCommand, now: Time, effects: &mut impl QueueEffects) {
        match self {
            Self::Classic(queue) => queue.handle(command, now, effects),
            Self::Stream(stream) => stream.handle(command, now, effects),
            Self::Delay(_) => unreachable!("only routing knows the address of a delay queue"),
        }
    }

    /// What [`Queue::memory_bytes`] is, if it is plain that there is no work and no deadline. That is so when each
    /// message finds a consumer waiting.
    #[inline]
    pub fn memory_if_idle(&self) -> Option<usize> {
        match self {
            Self::Classic(queue) => queue.memory_if_idle(),
            Self::Delay(_) | Self::Stream(_) => None,
        }
    }

    /// The memory that it could give back by moving messages to disk.
    #[inline]
    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Classic(queue) => queue.memory_bytes(),
            Self::Stream(stream) => stream.memory_bytes(),
            Self::Delay(queue) => queue.memory_bytes(),
        }
    }

    /// Whether messages wait in it, other than for their acknowledgement or a retry.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        match self {
            Self::Classic(queue) => queue.ready_count() > 0,
            Self::Stream(_) => false,
            Self::Delay(queue) => queue.delayed.totals().count > 0,
        }
    }

    /// Whether it has no message in any state, and may get none from a deletion that fails.
    pub fn is_empty(&self, now: Time) -> bool {
        let (outgoing, is_deleting) = match self {
            Self::Classic(queue) => (queue.dead_letters(), queue.is_deleting()),
            Self::Stream(stream) => return stream.depth(now).ready.count == 0 && !stream.is_deleting(),
            Self::Delay(queue) => (&queue.outgoing, false),
        };
        self.depth(now).all().count + outgoing.unsent_count() + outgoing.retry_totals().count == 0 && !is_deleting
    }

    /// When a message last left it for a consumer or an exchange.
    pub fn last_delivery(&self) -> Time {
        match self {
            Self::Classic(queue) => queue.last_delivery(),
            Self::Stream(stream) => stream.last_delivery(),
            Self::Delay(queue) => queue.last_delivery,
        }
    }

    /// Takes one step towards holding only `kept` bytes. Returns how many entries it worked on, or none if it cannot.
    pub fn give_back(&mut self, kept: usize, now: Time, effects: &mut impl QueueEffects) -> usize {
        match self {
            Self::Classic(queue) => queue.give_back(kept, now, effects),
            Self::Stream(stream) => stream.give_back(kept),
            Self::Delay(queue) => queue.give_back(now, effects),
        }
    }

    /// Gives back the room that its collections needed for an earlier backlog.
    pub fn shrink(&mut self) {
        if let Self::Stream(stream) = self {
            return stream.shrink();
        }
        self.outgoing().shrink();
        if let Self::Classic(queue) = self {
            queue.shrink();
        }
    }

    /// Does up to `steps` steps, each about one message's worth. Returns whether there may be more to do at once.
    #[inline]
    pub fn work(&mut self, now: Time, steps: &mut usize, effects: &mut impl QueueEffects) -> bool {
        match self {
            Self::Classic(queue) => queue.work(now, steps, effects),
            Self::Stream(stream) => stream.work(now, steps, effects),
            Self::Delay(queue) => queue.work(now, steps, effects),
        }
    }

    #[inline]
    pub fn has_request(&self) -> bool {
        match self {
            Self::Classic(queue) => queue.has_request(),
            Self::Stream(stream) => stream.has_request(),
            Self::Delay(_) => false,
        }
    }

    /// Takes the oldest waiting [`Request`] a step further, if it can. Returns whether it did.
    #[inline]
    pub fn serve_request(&mut self, now: Time, effects: &mut impl QueueEffects) -> bool {
        match self {
            Self::Classic(queue) => queue.serve_request(now, effects),
            Self::Stream(stream) => stream.serve_request(now, effects),
            Self::Delay(_) => false,
        }
    }

    /// When to call [`Queue::on_deadline`] and [`Queue::work`], if no command comes first. `may_read` is false while the
    /// queue waits to be allowed to.
    #[inline]
    pub fn next_deadline(&self, now: Time, may_read: bool) -> Time {
        match self {
            Self::Classic(queue) => queue.next_deadline(now, may_read),
            Self::Stream(stream) => stream.next_deadline(may_read),
            Self::Delay(queue) => queue.next_deadline(now, may_read),
        }
    }

    pub fn on_deadline(&mut self, now: Time, is_disk_full: bool, effects: &mut impl QueueEffects) {
        match self {
            Self::Classic(queue) => queue.delete_if_unused(now, effects),
            Self::Stream(_) => return,
            Self::Delay(_) => {}
        }
        self.outgoing().on_deadline(now, is_disk_full);
    }

    /// Takes the news of a dead letter that was under way.
    pub fn on_republished(&mut self, status: RepublishStatus, is_retry: bool, now: Time) {
        self.outgoing().on_status(status, is_retry, now);
    }

    fn outgoing(&mut self) -> &mut Outgoing {
        match self {
            Self::Classic(queue) => queue.outgoing(),
            Self::Stream(_) => unreachable!("a stream has no dead letters"),
            Self::Delay(queue) => &mut queue.outgoing,
        }
    }

    pub fn on_disk_answer(&mut self, answer: DiskAnswer, now: Time, effects: &mut impl QueueEffects) {
        match self {
            Self::Classic(queue) => queue.on_disk_answer(answer, now, effects),
            Self::Stream(stream) => {
                let DiskAnswer::Stream(answer) = answer else { unreachable!("a stream asks nothing else") };
                stream.on_answer(answer, now, effects);
            }
            Self::Delay(queue) => queue.on_disk_answer(answer, effects),
        }
    }

    /// The broker is stopping, and all consumers are about to close. Returns whether somebody waits for the queue, who
    /// must now be answered without the disk.
    pub fn stop(&mut self) -> bool {
        match self {
            Self::Classic(queue) => queue.stop(),
            Self::Stream(stream) => stream.stop(),
            Self::Delay(_) => false,
        }
    }

    /// The queue has left the catalog. It answers all who wait, and [`Queue::free_some`] then frees its messages.
    pub fn on_deleted(&mut self, effects: &mut impl QueueEffects) {
        match self {
            Self::Classic(queue) => queue.on_deleted(effects),
            Self::Stream(stream) => stream.on_deleted(effects),
            Self::Delay(_) => {}
        }
    }

    /// Whether a deleted queue needs [`Queue::send_last_dead_letters`] before it is freed.
    pub fn has_dead_letters_to_send(&self) -> bool {
        self.visible().is_some_and(ClassicQueue::has_dead_letters_to_send)
    }

    /// A deleted queue does this in place of [`Queue::work`], and still takes the disk's answers.
    pub fn send_last_dead_letters(&mut self, now: Time, steps: &mut usize, effects: &mut impl QueueEffects) -> bool {
        match self {
            Self::Classic(queue) => queue.send_last_dead_letters(now, steps, effects),
            Self::Delay(_) | Self::Stream(_) => false,
        }
    }

    /// Frees up to `steps` messages of a deleted queue. Returns whether any are left.
    pub fn free_some(&mut self, steps: &mut usize, effects: &mut impl QueueEffects) -> bool {
        match self {
            Self::Classic(queue) => queue.free_some(steps, effects),
            Self::Stream(stream) => stream.free_some(steps),
            Self::Delay(queue) => queue.free_some(steps, effects),
        }
    }

    pub fn depth(&self, now: Time) -> Depth {
        match self {
            Self::Classic(queue) => queue.depth(now),
            Self::Stream(stream) => stream.depth(now),
            Self::Delay(queue) => queue.depth(),
        }
    }
}
