//! Encodes records, and writes them to a file.

use std::io;

use super::*;
use crate::store::fs::File;

/// A body that is written straight from its message, since a copy would double the memory that it takes.
struct LargeBody {
    /// Where its record starts in the buffer. The length there leaves the body out.
    record: usize,
    /// Where in the buffer the body belongs.
    at: usize,
    message: Message,
}

/// Records on their way to a file. They get their checksums last, since those depend on the file.
pub struct Records {
    bytes: Vec<u8>,
    /// Where the last record starts, while it can still grow.
    last: Option<usize>,
    /// Bodies above this size are not copied.
    copied_max: usize,
    large: Vec<LargeBody>,
    large_bytes: u64,
    /// How much of `bytes` has been written, and how much that was in the file, with the large bodies.
    written: (usize, u64),
}

impl Records {
    pub fn new(copied_max: u64) -> Self {
        let copied_max = copied_max as usize;
        Self { bytes: Vec::new(), last: None, copied_max, large: Vec::new(), large_bytes: 0, written: (0, 0) }
    }

    /// How many bytes they take in a file.
    pub fn size(&self) -> u64 {
        self.bytes.len() as u64 + self.large_bytes
    }

    pub fn written_bytes(&self) -> u64 {
        self.written.1
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn reserve(&mut self, bytes: u64) {
        self.bytes.reserve_exact(bytes as usize);
    }

    pub fn shrink_to(&mut self, bytes: u64) {
        self.bytes.shrink_to(bytes as usize);
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.large.clear();
        (self.last, self.large_bytes, self.written) = (None, 0, (0, 0));
    }

    /// Makes the next [`Records::write`] start from the first record again.
    pub fn rewind(&mut self) {
        self.written = (0, 0);
    }

    /// The records as they are, without checksums. None of them may be a message.
    pub fn into_bytes(self) -> Vec<u8> {
        debug_assert!(self.large.is_empty());
        self.bytes
    }

    /// Adds what [`Records::into_bytes`] gave.
    pub fn extend(&mut self, records: &[u8]) {
        self.bytes.extend_from_slice(records);
        self.last = None;
    }

    /// Writes the records that have not been written yet. The first of all the records belongs at `start`.
    pub fn write(&mut self, file: &dyn File, start: u64, seed: u32) -> io::Result<()> {
        self.last = None;
        let seeded = crc32fast::Hasher::new_with_initial(seed);
        let (mut unwritten, mut offset) = (self.written.0, start + self.written.1);
        let mut large = self.large.iter().skip_while(|body| body.record < self.written.0).peekable();
        let mut at = unwritten;
        while let Some(record) = unchecked(&self.bytes[at..]) {
            let end = at + record.len();
            if let Some(LargeBody { at: split, message, .. }) = large.next_if(|body| body.record == at) {
                let mut head = self.bytes[at..*split].to_vec();
                set_length(&mut head, record.len() + message.body().len());
                let mut hasher = seeded.clone();
                [&head[4..], message.body(), &self.bytes[*split..end]].iter().for_each(|part| hasher.update(part));
                head[..4].copy_from_slice(&hasher.finalize().to_be_bytes());
                for part in [&self.bytes[unwritten..at], &head, message.body()] {
                    write_part(file, &mut offset, part)?;
                }
                unwritten = *split;
            } else {
                let sum = checksum(&seeded, record);
                self.bytes[at..at + 4].copy_from_slice(&sum);
            }
            at = end;
        }
        write_part(file, &mut offset, &self.bytes[unwritten..])?;
        self.written = (self.bytes.len(), offset - start);
        Ok(())
    }

    /// Takes out the records that add entries, keeps the others in order, and rewinds.
    pub fn drop_entries(&mut self) {
        let (mut from, mut to) = (0, 0);
        while let Some(size) = unchecked(&self.bytes[from..]).map(<[u8]>::len) {
            if !matches!(self.bytes[from + HEADER_BYTES], MESSAGE | ENTRY) {
                self.bytes.copy_within(from..from + size, to);
                to += size;
            }
            from += size;
        }
        self.bytes.truncate(to);
        self.large.clear();
        (self.last, self.large_bytes, self.written) = (None, 0, (0, 0));
    }

    fn put(&mut self, kind: u8, fill: impl FnOnce(&mut Vec<u8>)) {
        self.last = Some(self.bytes.len());
        self.bytes.put_u32(0);
        self.bytes.put_sized(|bytes| {
            bytes.put_u8(kind);
            fill(bytes);
        });
    }

    /// Makes `mark` the first record, in place of the mark that is there unless the buffer is empty.
    pub fn set_mark(&mut self, mark: Mark) {
        let (end, last) = (self.bytes.len(), self.last);
        self.put(MARK, |bytes| {
            [mark.salt, mark.synced, mark.synced_before, mark.identity]
                .into_iter()
                .for_each(|field| bytes.put_u64(field));
            bytes.put_u8(RECORD_VERSION);
        });
        self.bytes.copy_within(end.., 0);
        self.bytes.truncate(end.max(MARK_BYTES));
        self.last = last;
    }

    /// Adds a message record without entries.
    #[inline]
    pub fn message(&mut self, message: &Message) {
        let (record, envelope, body) = (self.bytes.len(), message.envelope(), message.body());
        let is_large = body.len() > self.copied_max;
        self.put(MESSAGE, |bytes| {
            bytes.put_short_str(envelope.exchange);
            bytes.put_short_str(envelope.routing_key);
            bytes.put_long_str(envelope.annotations);
            bytes.put_long_str(envelope.properties);
            bytes.put_u32(body.len() as u32);
            if !is_large {
                bytes.extend_from_slice(body);
            }
        });
        if is_large {
            self.large.push(LargeBody { record, at: self.bytes.len(), message: message.clone() });
            self.large_bytes += body.len() as u64;
        }
    }

    /// Adds an entry with its body, and returns how many bytes that took. It shares the record of `previous`, the
    /// message of the entry that was added just before, if that is the same one.
    #[inline]
    pub fn copy(&mut self, queue: QueueId, entry: &Entry, message: &Message, previous: Option<&Message>) -> u32 {
        let before = self.size();
        let is_same = previous.is_some_and(|previous| previous.is_same(message));
        let start =
            self.last.filter(|&last| is_same && self.bytes[last + HEADER_BYTES] == MESSAGE).unwrap_or_else(|| {
                let start = self.bytes.len();
                self.message(message);
                start
            });
        put_entry(&mut self.bytes, queue, entry);
        let size = self.bytes.len() - start;
        set_length(&mut self.bytes[start..], size);
        (self.size() - before) as u32
    }

    /// Says that the queue of the entry that [`Records::copy`] has just added took its message's id.
    pub fn note_id_taken(&mut self) {
        debug_assert!(self.last.is_some_and(|last| self.bytes[last + HEADER_BYTES] == MESSAGE));
        *self.bytes.last_mut().expect("an entry ends with its flags") |= ID_TAKEN;
    }

    /// Adds an entry whose body is elsewhere, and returns how many bytes that took.
    pub fn entry(&mut self, queue: QueueId, entry: &Entry, body: Location) -> u32 {
        let before = self.bytes.len();
        self.put(ENTRY, |bytes| {
            bytes.put_u32(entry.body_len);
            put_entry(bytes, queue, entry);
            bytes.extend_from_slice(
                [body.epoch, body.number, body.offset, body.len].map(u32::to_be_bytes).as_flattened(),
            );
            match body.kind {
                FileKind::Segment => bytes.put_u8(IN_SEGMENT),
                FileKind::QueueSegment => bytes.put_u8(IN_QUEUE_SEGMENT),
                FileKind::Log { store, checksum } => {
                    bytes.put_u8(IN_LOG);
                    bytes.put_u16(store);
                    bytes.put_u32(checksum);
                }
            }
        });
        (self.bytes.len() - before) as u32
    }

    pub fn returned(&mut self, queue: QueueId, seq: u64, Returned { returns, due, death }: Returned) {
        self.put(RETURN, |bytes| {
            bytes.put_u64(queue.0);
            bytes.put_u64(seq);
            bytes.put_u32(returns);
            bytes.put_u64(due.0);
            bytes.put_u8(flag_of(death));
        });
    }

    /// Removals in order share one record.
    #[inline]
    pub fn remove(&mut self, queue: QueueId, seq: u64) {
        if let Some(last) = self.last
            && let [REMOVE, fields @ ..] = &self.bytes[last + HEADER_BYTES..]
            && let fields = &mut Reader::new(fields)
            && let (Ok(last_queue), Ok(run)) = (fields.u64(), decode_run(fields))
            && (last_queue, run.range().end) == (queue.0, seq)
        {
            self.bytes.truncate(self.bytes.len() - 4);
            return self.bytes.put_u32(run.count + 1);
        }
        self.put(REMOVE, |bytes| {
            bytes.put_u64(queue.0);
            put_run(bytes, Run { first: seq, count: 1 });
        });
    }

    /// `replaces` are the rising numbers of the entries whose earlier records the page takes over from.
    pub fn page(&mut self, page: &StoredPage, replaces: impl IntoIterator<Item = u64>) {
        let Page { first_seq, level, count, body_bytes, enqueued, expires, due, .. } = page.summary;
        self.put(if page.is_format_1 { FORMAT_1_PAGE } else { PAGE }, |bytes| {
            put_place(bytes, page.place);
            bytes.put_u64(page.len.into());
            bytes.put_u64(first_seq);
            bytes.put_u32(count);
            bytes.put_u64(body_bytes);
            bytes.put_u64(enqueued.0);
            bytes.put_u64(expires.0);
            bytes.put_u8(level);
            bytes.put_u8((u8::from(page.redelivered) * REDELIVERED) | (u8::from(due.is_some()) * DELAYED));
            if !page.is_format_1 {
                bytes.put_u64(due.map_or(0, |due| due.0));
            }
            let mut seqs = replaces.into_iter().peekable();
            while let Some(first) = seqs.next() {
                let mut run = Run { first, count: 1 };
                while seqs.next_if_eq(&run.range().end).is_some() {
                    run.count += 1;
                }
                put_run(bytes, run);
            }
        });
    }

    pub fn open_page(&mut self, place: Place) {
        self.put(OPEN_PAGE, |bytes| put_place(bytes, place));
    }

    pub fn drop_page(&mut self, place: Place) {
        self.put(DROP_PAGE, |bytes| put_place(bytes, place));
    }

    pub fn drop_queue(&mut self, queue: QueueId) {
        self.put(DROP_QUEUE, |bytes| bytes.put_u64(queue.0));
    }

    /// The store's files up to this generation may vanish.
    pub fn retire(&mut self, generation: u64) {
        self.put(RETIRE, |bytes| bytes.put_u64(generation));
    }

    /// The definitions have been safe at this revision.
    pub fn revision(&mut self, revision: u64) {
        self.put(REVISION, |bytes| bytes.put_u64(revision));
    }
}

fn write_part(file: &dyn File, offset: &mut u64, part: &[u8]) -> io::Result<()> {
    if !part.is_empty() {
        file.write(*offset, part)?;
        *offset += part.len() as u64;
    }
    Ok(())
}

/// `size` is that of the whole record.
#[inline]
fn set_length(record: &mut [u8], size: usize) {
    record[4..HEADER_BYTES].copy_from_slice(&((size - HEADER_BYTES) as u32).to_be_bytes());
}

#[inline]
fn put_entry(bytes: &mut Vec<u8>, queue: QueueId, entry: &Entry) {
    let numbers = [queue.0, entry.seq, entry.enqueued.0, entry.expires.0, entry.due.0];
    bytes.extend_from_slice(numbers.map(u64::to_be_bytes).as_flattened());
    bytes.put_u32(entry.returns);
    let flags =
        (u8::from(entry.redelivered) * REDELIVERED) | (u8::from(entry.durable) * DURABLE) | flag_of(entry.death);
    bytes.extend_from_slice(&[entry.level, flags]);
}

fn put_run(bytes: &mut Vec<u8>, run: Run) {
    bytes.put_u64(run.first);
    bytes.put_u32(run.count);
}

fn put_place(bytes: &mut Vec<u8>, Place { queue, epoch, number, offset }: Place) {
    [queue.0, epoch.into(), number.into(), offset.into()].into_iter().for_each(|field| bytes.put_u64(field));
}
