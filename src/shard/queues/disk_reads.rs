//! What queues have asked to have back from the disk, from the request until each has its turn to take the answer.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::wait_list::WaitList;
use crate::ids::{QueueId, QueueKey};
use crate::message::{Entry, Message, StreamAnswer, StreamMessage};
use crate::queue::{DiskAnswer, Messages, Reader};
use crate::shard::calls::Callback;
use crate::store::{Loaded, PagerAnswer};
use crate::time::Time;

/// A queue hears this much later that the disk has failed it, since it then asks again at once.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// What each request counts beside its bytes, which bounds how many there are.
const REQUEST_BYTES: usize = 1024;

pub enum ReadBy {
    Queue(QueueKey, Reader),
    /// Another thread. It gets nothing if the disk fails.
    Call(Callback<Messages>),
    /// The same for a stream.
    StreamPeek(Callback<Option<Vec<StreamMessage>>>),
    /// Another thread, which looks at a page.
    Look(Callback<Option<Vec<Entry>>>),
}

struct Read {
    queue: QueueId,
    by: ReadBy,
    seqs: Vec<u64>,
    bytes: usize,
}

#[derive(Default)]
pub struct DiskReads {
    /// The queues that have had something on disk. The store knows a queue only by its id.
    keys: BTreeMap<QueueId, QueueKey>,
    /// The requests, each with about the memory that its answer will take. Reads are answered in order.
    loads: BTreeMap<(QueueId, u64), usize>,
    reads: VecDeque<Read>,
    /// The same for the group store, which keeps the order only within a queue.
    group_reads: BTreeMap<QueueId, VecDeque<Read>>,
    answers: VecDeque<(QueueId, QueueKey, DiskAnswer, usize)>,
    /// The sum over the last four.
    bytes: usize,
    /// Each with when its queue is told.
    failures: VecDeque<(Time, QueueKey, DiskAnswer)>,
    /// Messages that the store has written, and that are dropped here so that their buffers return to the pool.
    released: Vec<Vec<Message>>,
    pub waiting: WaitList,
}

impl DiskReads {
    pub fn register(&mut self, id: QueueId, key: QueueKey) {
        self.keys.insert(id, key);
    }

    pub fn key_of(&self, id: QueueId) -> Option<QueueKey> {
        self.keys.get(&id).copied()
    }

    /// Forgets a deleted queue. Returns whether it has had something on disk.
    pub fn unregister(&mut self, id: QueueId) -> bool {
        self.bytes -=
            self.loads.extract_if((id, 0)..=(id, u64::MAX), |_, _| true).map(|(_, bytes)| bytes).sum::<usize>();
        self.keys.remove(&id).is_some()
    }

    /// Drops all that a queue has asked for, so that none of it reaches the next queue under its key. The group store
    /// answers none of it any more, and the reactor's own store has answered.
    pub fn forget(&mut self, id: QueueId, key: QueueKey) {
        self.unregister(id);
        for Read { by, bytes, .. } in self.group_reads.remove(&id).into_iter().flatten() {
            self.bytes -= bytes;
            match by {
                ReadBy::Call(reply) => reply(Vec::new()),
                ReadBy::Look(reply) => reply(None),
                ReadBy::StreamPeek(reply) => reply(None),
                ReadBy::Queue(..) => {}
            }
        }
        self.answers.retain(|(queue, .., bytes)| {
            self.bytes -= if *queue == id { *bytes } else { 0 };
            *queue != id
        });
        self.failures.retain(|(_, queue, _)| *queue != key);
    }

    /// Whether a queue has asked the reactor's own store for something that it has not been given yet.
    pub fn is_awaited_by(&self, id: QueueId, key: QueueKey) -> bool {
        self.loads.range((id, 0)..=(id, u64::MAX)).next().is_some()
            || self.reads.iter().any(|read| read.queue == id && matches!(read.by, ReadBy::Queue(..)))
            || self.answers.iter().any(|(queue, ..)| *queue == id)
            || self.failures.iter().any(|(_, queue, _)| *queue == key)
    }

    /// The memory that the answers will take which no queue has yet.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn expect_page(&mut self, id: QueueId, first_seq: u64, bytes: usize) {
        self.bytes += REQUEST_BYTES + bytes;
        self.bytes -= self.loads.insert((id, first_seq), REQUEST_BYTES + bytes).unwrap_or(0);
    }

    pub fn expect_messages(&mut self, queue: QueueId, by: ReadBy, seqs: &[u64], bytes: usize, is_replicated: bool) {
        self.bytes += REQUEST_BYTES + bytes;
        let reads = if is_replicated { self.group_reads.entry(queue).or_default() } else { &mut self.reads };
        reads.push_back(Read { queue, by, seqs: seqs.to_vec(), bytes: REQUEST_BYTES + bytes });
    }

    /// A spill that was refused comes back in the same way, whether its page was asked for or not.
    pub fn on_loaded(&mut self, Loaded { queue, first_seq, entries }: Loaded) {
        let bytes = self.loads.remove(&(queue, first_seq)).unwrap_or(0);
        if let Some(key) = self.keys.get(&queue) {
            self.answers.push_back((queue, *key, DiskAnswer::Page(first_seq, entries), bytes));
        }
    }

    /// `is_replicated` says that it comes from the group store.
    pub fn on_answer(&mut self, answer: PagerAnswer, is_replicated: bool, now: Time) {
        match answer {
            PagerAnswer::Loaded(loaded) => self.on_loaded(loaded),
            PagerAnswer::LoadFailed { queue, first_seq } => {
                self.bytes -= self.loads.remove(&(queue, first_seq)).unwrap_or(0);
                let failure = |key: &QueueKey| (now + RETRY_DELAY, *key, DiskAnswer::LoadFailed(first_seq));
                self.failures.extend(self.keys.get(&queue).map(failure));
            }
            PagerAnswer::Read { queue, bodies } => self.on_read(queue, Some(bodies), is_replicated, now),
            PagerAnswer::ReadFailed { queue } => self.on_read(queue, None, is_replicated, now),
            PagerAnswer::Looked { queue, entries } => {
                let Read { by: ReadBy::Look(reply), bytes, .. } = self.next_read(queue, is_replicated) else {
                    unreachable!("the store answers reads in order")
                };
                self.bytes -= bytes;
                reply(entries);
            }
            PagerAnswer::Stream { queue, answer } => self.on_stream_answer(queue, answer),
            PagerAnswer::Released(messages) => self.released.push(messages),
        }
    }

    fn on_stream_answer(&mut self, queue: QueueId, answer: StreamAnswer) {
        let read = self.group_reads.get_mut(&queue).and_then(VecDeque::pop_front);
        let Read { by, bytes, .. } = read.expect("the store answers only what it was asked");
        match (by, answer) {
            (ReadBy::Queue(key, _), answer) => {
                return self.answers.push_back((queue, key, DiskAnswer::Stream(answer), bytes));
            }
            (ReadBy::StreamPeek(reply), StreamAnswer::Read { messages, .. }) => reply(Some(messages)),
            (ReadBy::StreamPeek(reply), _) => reply(None),
            (ReadBy::Call(_) | ReadBy::Look(_), _) => unreachable!("a stream's messages are not read by their numbers"),
        }
        self.bytes -= bytes;
    }

    fn next_read(&mut self, queue: QueueId, is_replicated: bool) -> Read {
        let reads = if is_replicated { self.group_reads.get_mut(&queue) } else { Some(&mut self.reads) };
        let read = reads.and_then(VecDeque::pop_front).expect("the store answers only what it was asked");
        assert_eq!(read.queue, queue, "the store answers reads in order");
        read
    }

    fn on_read(&mut self, queue: QueueId, messages: Option<Messages>, is_replicated: bool, now: Time) {
        let Read { by, seqs, bytes, .. } = self.next_read(queue, is_replicated);
        // The store leaves out an entry that it does not know, which a damaged log can cause. That counts as lost.
        let messages = messages.map(|messages| {
            let mut found = messages.into_iter().peekable();
            seqs.into_iter().map(|seq| found.next_if(|(other, _)| *other == seq).unwrap_or((seq, None))).collect()
        });
        match (by, messages) {
            (ReadBy::Queue(key, reader), Some(messages)) => {
                return self.answers.push_back((queue, key, DiskAnswer::Messages(reader, messages), bytes));
            }
            (ReadBy::Queue(key, reader), None) => {
                self.failures.push_back((now + RETRY_DELAY, key, DiskAnswer::ReadFailed(reader)));
            }
            (ReadBy::Call(reply), messages) => reply(messages.unwrap_or_default()),
            (ReadBy::Look(_) | ReadBy::StreamPeek(_), _) => unreachable!("it has an answer of its own"),
        }
        self.bytes -= bytes;
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.answers.is_empty() || !self.released.is_empty()
    }

    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    /// Nothing has been asked that has not been answered and taken.
    pub fn is_still(&self) -> bool {
        self.bytes == 0 && self.answers.is_empty()
    }

    pub fn next_answer(&mut self) -> Option<(QueueKey, DiskAnswer)> {
        let (queue, key, answer, bytes) = self.answers.pop_front()?;
        // The queue may have asked for a refused page while that waited here. The store does not answer that.
        if let DiskAnswer::Page(first_seq, _) = answer {
            self.bytes -= self.loads.remove(&(queue, first_seq)).unwrap_or(0);
        }
        self.bytes -= bytes;
        Some((key, answer))
    }

    /// Drops up to `count` of the messages that the store has written.
    pub fn drop_released(&mut self, mut count: usize) {
        while let Some(messages) = self.released.last_mut().filter(|_| count > 0) {
            let dropped = count.min(messages.len());
            messages.truncate(messages.len() - dropped);
            count -= dropped;
            self.released.pop_if(|messages| messages.is_empty());
        }
    }

    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.failures.front().map_or(Time::NEVER, |(time, ..)| *time)
    }

    pub fn next_failure(&mut self, now: Time) -> Option<(QueueKey, DiskAnswer)> {
        self.failures.pop_front_if(|(time, ..)| *time <= now).map(|(_, key, answer)| (key, answer))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.group_reads.is_empty() && self.is_still() && self.waiting.is_empty()
    }
}
