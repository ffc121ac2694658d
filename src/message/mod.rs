//! A message's bytes. They are copied once, out of the read buffer, and then shared by every
//! queue, reactor and storage thread that needs them.

mod entry;
pub mod extra_keys;
mod filter;
mod options;
pub mod pool;
mod rewrite;
mod run;
mod stream;
mod taken_ids;

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, OnceLock};

use smallvec::SmallVec;
use triomphe::{Arc, UniqueArc};

pub use self::entry::{DeathReason, Entry, Page};
pub use self::filter::Filter;
pub use self::options::{Expiration, IdCheck, PublishOptions, PublishedProperties, delay_of};
pub use self::rewrite::{Death, Rewriter, last_death_queue, queues_died_in};
pub use self::run::{GATHERED_BYTES_MAX, RUN_MAX, Run};
pub use self::stream::{OFFSET_HEADER, StreamAnswer, StreamFilter, StreamMessage, StreamQuery, offset_of};
pub use self::taken_ids::{Fingerprint, IdMemory, Millis, TakenId, TakenIds};
use crate::amqp::{Properties, Put, Reader};

#[cfg(test)]
thread_local! {
    /// Lets a test cross every limit on memory with a few small messages.
    pub static MEMORY_FACTOR: std::cell::Cell<usize> = const { std::cell::Cell::new(1) };
}

/// Copying a smaller body costs less than keeping two buffers for it.
const SHARED_BODY_MIN: usize = if cfg!(test) { 64 } else { 16 << 10 };

/// All of a message but its body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope<'a> {
    /// At most 255 bytes.
    pub exchange: &'a [u8],
    /// At most 255 bytes.
    pub routing_key: &'a [u8],
    /// What the broker keeps about the message, and no consumer sees. It is empty, or [`Annotations`] as they are stored.
    pub annotations: &'a [u8],
    /// The property flags and properties, as on the wire.
    pub properties: &'a [u8],
}

impl<'a> Envelope<'a> {
    /// The decoded properties, which were checked when the message was published.
    pub fn decode(&self) -> Properties<'a> {
        Properties::parse_trusted(self.properties).unwrap_or_default()
    }

    pub fn read_annotations(&self) -> Annotations<'a> {
        let mut reader = Reader::new(self.annotations);
        Annotations {
            deaths: reader.u32().unwrap_or(0),
            bcc_keys: reader.long_str().unwrap_or_default(),
            has_new_key: reader.u8().is_ok_and(|flags| flags & 1 != 0),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Annotations<'a> {
    /// How many entries at the front of `x-death` are from after a client last published the message.
    pub deaths: u32,
    /// The keys of the `BCC` header, as short strings. Dead-lettering routes on them.
    pub bcc_keys: &'a [u8],
    /// A dead-letter routing key has replaced all its keys, so its `CC` header no longer routes it.
    pub has_new_key: bool,
}

impl Annotations<'_> {
    /// Encodes them in `buffer`.
    pub fn encode<'b>(&self, buffer: &'b mut Vec<u8>) -> &'b [u8] {
        buffer.clear();
        if self.deaths > 0 || !self.bcc_keys.is_empty() {
            buffer.put_u32(self.deaths);
            buffer.put_long_str(self.bcc_keys);
            buffer.extend(self.has_new_key.then_some(1));
        }
        buffer
    }
}

#[derive(Default)]
struct Content {
    /// The envelope's four parts, then the body.
    bytes: Vec<u8>,
    /// The message whose body this one shares, and the size of that body. `bytes` then ends with the envelope.
    body_owner: Option<Message>,
    shared_len: usize,
    /// Where each part of the envelope ends.
    ends: [u32; 4],
    /// The size class of `bytes`, unless that has grown beyond all classes.
    class: u8,
    /// The reactor whose pool this buffer goes back to.
    reactor: Option<u16>,
    /// Only storage threads use it, and only for a message that several queues have.
    disk_copies: OnceLock<Box<Mutex<SmallVec<[DiskCopy; 2]>>>>,
}

impl Content {
    #[cold]
    fn release_body(&mut self) {
        (self.body_owner, self.shared_len) = (None, 0);
    }
}

/// Where a store has written a message, so that it need not do so again for another queue.
#[derive(Clone, Copy, Debug)]
pub struct DiskCopy {
    pub store: u64,
    pub segment: u32,
    pub offset: u32,
}

/// A message whose body is still arriving.
pub struct PartialMessage {
    content: UniqueArc<Content>,
    missing: usize,
}

/// Makes room for `more` bytes in a new allocation. One that has grown instead may get a mapping of its own, which the
/// reactor would have to unmap when it frees the message. That takes 10 ms for the largest.
#[cold]
fn move_to_larger(bytes: &mut Vec<u8>, more: usize) {
    let mut larger = Vec::with_capacity(bytes.len() + more);
    larger.extend_from_slice(bytes);
    *bytes = larger;
}

impl PartialMessage {
    #[inline(always)]
    pub fn new(envelope: Envelope<'_>, body_size: usize) -> Self {
        Self::starting_with(envelope, &[], body_size)
    }

    #[inline(always)]
    fn starting_with(envelope: Envelope<'_>, start: &[u8], body_size: usize) -> Self {
        let Envelope { exchange, routing_key, annotations, properties } = envelope;
        let (a, b) = (exchange.len(), exchange.len() + routing_key.len());
        let (c, d) = (b + annotations.len(), b + annotations.len() + properties.len());
        let mut content = pool::take(d + body_size);
        if content.bytes.capacity() < d + start.len() {
            move_to_larger(&mut content.bytes, d + body_size);
        }
        content.ends = [a as u32, b as u32, c as u32, d as u32];
        content.bytes.put_all([exchange, routing_key, annotations, properties, start]);
        Self { content, missing: body_size - start.len() }
    }

    /// How many bytes of the body have yet to come.
    #[inline]
    pub fn missing(&self) -> usize {
        self.missing
    }

    /// Adds at most [`PartialMessage::missing`] bytes to the body.
    #[inline(always)]
    pub fn append(&mut self, chunk: &[u8]) {
        let bytes = &mut self.content.bytes;
        if bytes.capacity() - bytes.len() < chunk.len() {
            // Only a body too large for the pool gets here, and only once that much of it has come. The system gives
            // memory to the rest as it is written.
            move_to_larger(bytes, self.missing);
        }
        bytes.extend_from_slice(chunk);
        self.missing -= chunk.len();
    }

    #[inline]
    pub fn finish(self) -> Message {
        Message(ManuallyDrop::new(self.content.shareable()))
    }
}

/// A whole message. Clones share its bytes, and the last one returns them to the pool.
#[derive(Clone)]
pub struct Message(ManuallyDrop<Arc<Content>>);

impl Message {
    #[inline(always)]
    pub fn new(envelope: Envelope<'_>, body: &[u8]) -> Self {
        PartialMessage::starting_with(envelope, body, body.len()).finish()
    }

    /// The same body under another envelope. A large body is shared, and not copied.
    pub fn with_envelope(&self, envelope: Envelope<'_>) -> Self {
        if self.body().len() < SHARED_BODY_MIN {
            return Self::new(envelope, self.body());
        }
        let mut partial = PartialMessage::new(envelope, 0);
        partial.content.shared_len = self.body().len();
        partial.content.body_owner = Some(self.0.body_owner.as_ref().unwrap_or(self).clone());
        partial.finish()
    }

    #[inline(always)]
    pub fn envelope(&self) -> Envelope<'_> {
        let [a, b, c, d] = self.0.ends;
        let (rest, properties) = self.0.bytes[..d as usize].split_at(c as usize);
        let (rest, annotations) = rest.split_at(b as usize);
        let (exchange, routing_key) = rest.split_at(a as usize);
        Envelope { exchange, routing_key, annotations, properties }
    }

    #[inline]
    pub fn body(&self) -> &[u8] {
        let owner = &self.0.body_owner.as_ref().unwrap_or(self).0;
        &owner.bytes[owner.ends[3] as usize..]
    }

    #[inline]
    pub fn properties_len(&self) -> usize {
        (self.0.ends[3] - self.0.ends[2]) as usize
    }

    /// About how much memory the message takes, bookkeeping included.
    #[inline]
    pub fn memory_bytes(&self) -> usize {
        let memory_bytes = self.0.bytes.len() + self.0.shared_len + 128;
        #[cfg(test)]
        let memory_bytes = memory_bytes * MEMORY_FACTOR.get();
        memory_bytes
    }

    /// Whether the two share their bytes, as the copies of one publish in several queues do.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// How many share these bytes, this one included. Other threads can change that at any time.
    pub fn clone_count(&self) -> usize {
        Arc::count(&self.0)
    }

    /// It takes a lock, so it is not for a reactor.
    pub fn disk_copy(&self, store: u64) -> Option<DiskCopy> {
        self.0.disk_copies.get()?.lock().ok()?.iter().find(|copy| copy.store == store).copied()
    }

    /// Replaces what the same store has noted before. It takes a lock, so it is not for a reactor.
    pub fn set_disk_copy(&self, new: DiskCopy) {
        if let Ok(mut copies) = self.0.disk_copies.get_or_init(Box::default).lock() {
            copies.retain(|copy| copy.store != new.store);
            copies.push(new);
        }
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `drop` runs once, and nothing reads the field after it.
        let shared = unsafe { ManuallyDrop::take(&mut self.0) };
        if let Ok(content) = Arc::try_unique(shared) {
            free(content);
        }
    }
}

#[inline(never)]
fn free(mut content: UniqueArc<Content>) {
    if content.shared_len > 0 {
        content.release_body();
    }
    pool::put(pool::FreeBuffer(content));
}

impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        self.envelope() == other.envelope() && self.body() == other.body()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, body) = (self.envelope().routing_key, self.body());
        write!(f, "Message({}: {})", key.escape_ascii(), body[..body.len().min(32)].escape_ascii())
    }
}
