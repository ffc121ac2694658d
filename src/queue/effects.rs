//! What a queue does to the world around it. The shard turns each call into a command or a record for the store, and
//! the queue's tests check each against a model.

use std::time::Duration;

use super::command::{Answer, ConsumerEvent, Delivery, DeliveryNumber, EnqueueResult, Origin, Recipient, ReplyTo};
use super::dead_letter::{DeadLetter, RepublishStatus};
use crate::amqp::Name;
use crate::ids::ChannelId;
use crate::message::{Entry, Fingerprint, Message, Page, Run, StreamAnswer, StreamQuery};
use crate::time::WallOffset;

/// What a channel's global prefetch says to one more delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PrefetchSlot {
    /// The delivery may go, and does not count.
    NotNeeded,
    Taken,
    Full,
}

/// Whether the node may take its definitions for current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lease {
    /// It is in no cluster.
    NotNeeded,
    Held,
    Lapsed,
}

/// What a queue's de-duplication window says to a message id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdVerdict {
    New,
    Duplicate,
    /// It is new, and there is no memory to record it.
    NoRoom,
}

/// The part of a queue that has asked the disk for messages. Each has one such request at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    Ready,
    UnsentDeadLetters,
    DeadLetterRetries,
    /// The shard, which is copying the queue. The queue never gets that answer.
    Copy,
}

/// Messages by the sequence numbers of their entries. `None` is one that the disk has lost.
pub type Messages = Vec<(u64, Option<Message>)>;

/// What comes of [`QueueEffects::load`] and [`QueueEffects::read`]. After a failure the queue can ask again.
#[derive(Debug)]
pub enum DiskAnswer {
    /// The page with this first number. One that could not be written comes back in the same way, even unasked.
    Page(u64, Vec<Entry>),
    LoadFailed(u64),
    Messages(Reader, Messages),
    ReadFailed(Reader),
    /// What comes of [`QueueEffects::ask_stream`].
    Stream(StreamAnswer),
}

pub trait QueueEffects {
    /// Tells a publisher what became of its messages.
    fn enqueued(&mut self, origin: Origin, result: EnqueueResult);
    /// Tells a publisher that its messages were accepted, once they have been stored.
    fn enqueued_when_stored(&mut self, origin: Origin);
    /// The queue is full, and makes no dead letter of the message that it refuses.
    fn turned_away(&mut self, _message: &Message, _origin: Origin) {}
    /// Looks up an id, and counts a verdict other than [`IdVerdict::New`]. Only a queue that has a window asks.
    fn check_id(&mut self, _id: Fingerprint) -> IdVerdict {
        IdVerdict::New
    }
    /// Records the id of a message that the queue has taken. If that `is_stored`, this comes right after its append.
    fn take_id(&mut self, _id: Fingerprint, _is_stored: bool) {}
    /// Tells a publisher that its duplicate was accepted, once the original is safe.
    fn duplicate(&mut self, origin: Origin) {
        self.enqueued_when_stored(origin);
    }
    fn answer(&mut self, reply_to: ReplyTo, answer: Answer);
    /// Answers once all that the queue has told the store so far is safe.
    fn answer_when_stored(&mut self, reply_to: ReplyTo, answer: Answer);

    /// `waited` is how long the messages were in the queue.
    fn deliver(&mut self, to: Recipient, run: Delivery<Run>, waited: Duration);
    fn notify(&mut self, to: Recipient, event: ConsumerEvent);
    /// Asks for room in a channel's global prefetch. A no-ack consumer needs room, but takes none.
    fn take_prefetch_slot(&mut self, channel: ChannelId, no_ack: bool) -> PrefetchSlot;

    /// Notes what a get found, with how long that had waited.
    fn count_get(&mut self, got: Option<(&Delivery, Duration)>);
    /// Notes an acknowledgement, and how long after its delivery it came.
    fn count_ack(&mut self, held: Duration);

    /// Whether another dead letter may leave now. If not, the queue gets to work again when one may.
    fn may_republish(&mut self) -> bool;
    /// Sends a dead letter on its way, with `behind` more waiting to follow. A tracked entry stays stored until its dead
    /// letter is safe, and the receiver of this call then removes it. One without its message goes nowhere.
    fn republish(&mut self, letter: DeadLetter, behind: u64) -> RepublishStatus;
    /// Asks for the queue to be deleted. `reply` is sent once that has been done on every reactor.
    fn begin_delete(&mut self, reply: Option<(ReplyTo, Answer)>);
    fn lease(&self) -> Lease;

    /// Stores a new durable entry.
    fn append(&mut self, entry: &Entry);
    /// An entry stays with a consumer until that settles it. Only a replicated queue stores that.
    fn lent(&mut self, _to: Option<Recipient>, _seq: u64, _number: DeliveryNumber) {}
    /// Stores the state of a durable entry that a consumer gave back.
    fn returned(&mut self, entry: &Entry);
    /// A tracked entry is gone for good.
    fn remove(&mut self, seq: u64);

    /// False for a while after the disk has refused a page.
    fn may_spill(&self) -> bool;
    /// Moves entries out of memory, as the page named by the first one's number.
    fn spill(&mut self, entries: Vec<Entry>);
    /// Moves an entry's message out of memory.
    fn evict(&mut self, seq: u64, message: Message);
    /// Whether the queue may load or read now. If not, it gets to work again when it may.
    fn may_read(&mut self) -> bool;
    /// How many bytes the queue may bring into memory ahead of their use.
    fn read_ahead(&self) -> usize;
    fn load(&mut self, page: &Page, with_messages: bool);
    /// Asks for the messages of entries, which will take about `bytes`.
    fn read(&mut self, reader: Reader, seqs: Vec<u64>, bytes: usize);
    /// All the entries of a page on disk are gone for good.
    fn drop_page(&mut self, first_seq: u64);
    /// How many dropped pages have entries that are not removed yet. The queue gets to work again when that falls.
    fn pages_being_dropped(&self) -> usize {
        0
    }

    /// Only a stream uses this and the rest. The entry's number is its offset.
    fn append_to_stream(&mut self, _entry: &Entry) {}
    /// Tells a publisher that its messages were accepted, once all that the stream has stored so far is safe.
    fn enqueued_when_in_stream(&mut self, origin: Origin) {
        self.enqueued_when_stored(origin);
    }
    /// Removes the messages below an offset.
    fn trim_stream(&mut self, _first_offset: u64) {}
    /// Stores where a name's next consumer begins, or deletes the name.
    fn store_offset(&mut self, _name: &Name, _offset: Option<u64>) {}
    fn ask_stream(&mut self, _query: StreamQuery) {}
    /// Whether a message would wait for a disk that cannot be written. A replicated stream changes its leader instead.
    fn is_stream_store_failing(&self) -> bool {
        false
    }
    fn wall_offset(&self) -> WallOffset {
        WallOffset::default()
    }
}
