//! The records that logs and segments consist of, and how they are decoded. `docs/storage-format.md` specifies them.
//! [`Records`] encodes them.

mod buffer;

pub use self::buffer::Records;
use super::batch::Returned;
use super::layout::{Extent, FileId};
use crate::amqp::{Malformed, Put, Reader};
use crate::ids::QueueId;
use crate::message::{DeathReason, Entry, Envelope, Message, Page};
use crate::time::Time;

pub const RECORD_VERSION: u8 = 2;

/// The checksum and the length.
const HEADER_BYTES: usize = 8;
/// Where a record's fields start.
pub const FIELDS_OFFSET: usize = HEADER_BYTES + 1;
pub const MARK_BYTES: usize = FIELDS_OFFSET + 33;
/// A page record that lists no runs.
pub const PAGE_BYTES: u32 = 95;
/// An entry record whose body is in a segment.
pub const ENTRY_BYTES: u32 = 76;
/// What one entry adds to a message record.
const COPY_BYTES: u32 = 46;

const MARK: u8 = 1;
const MESSAGE: u8 = 2;
const RETURN: u8 = 3;
const REMOVE: u8 = 4;
const FORMAT_1_PAGE: u8 = 5;
const OPEN_PAGE: u8 = 6;
const DROP_PAGE: u8 = 7;
const DROP_QUEUE: u8 = 8;
const RETIRE: u8 = 9;
const REVISION: u8 = 10;
const ENTRY: u8 = 11;
const PAGE: u8 = 12;

const REDELIVERED: u8 = 1;
const DURABLE: u8 = 2;
const DELAYED: u8 = 16;
const ID_TAKEN: u8 = 32;
/// The other deaths need no flag, since they follow from the queue's state again.
const DEATHS: [(u8, DeathReason); 2] = [(4, DeathReason::Rejected), (8, DeathReason::DeliveryLimit)];
/// No page's bodies come near this size. Below it, sums of sizes cannot overflow.
const PAGE_BODY_BYTES_MAX: u64 = 1 << 44;

const IN_SEGMENT: u8 = 1;
const IN_QUEUE_SEGMENT: u8 = 2;
const IN_LOG: u8 = 3;

fn death_in(flags: u8) -> Option<DeathReason> {
    DEATHS.into_iter().find_map(|(flag, death)| (flags & flag != 0).then_some(death))
}

#[inline]
fn flag_of(death: Option<DeathReason>) -> u8 {
    DEATHS.into_iter().find_map(|(flag, known)| (death == Some(known)).then_some(flag)).unwrap_or(0)
}

/// Starts each log file and follows each sync. It says how much of the log was safe when it was written, which lets
/// recovery tell damage from a write that a crash interrupted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    pub salt: u64,
    /// How many bytes of this file were synced.
    pub synced: u64,
    /// How many bytes the file before it has.
    pub synced_before: u64,
    /// The identity of the definitions that this log belongs to.
    pub identity: u64,
}

/// Consecutive sequence numbers.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub first: u64,
    pub count: u32,
}

impl Run {
    pub fn range(self) -> std::ops::Range<u64> {
        self.first..self.first.saturating_add(self.count.into())
    }
}

/// Where a body is. There is one for every tracked entry, so it is a compact form of [`Extent`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location {
    pub kind: FileKind,
    pub epoch: u32,
    /// A segment's number, or a log file's generation.
    pub number: u32,
    pub offset: u32,
    pub len: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// The location covers a whole message record.
    Segment,
    /// The same, in a segment of format 1 that belongs to the entry's queue.
    QueueSegment,
    /// The location covers only the message's own fields, and brings their checksum. The record's checksum would
    /// also need its entries to be read, and a wide fan-out has thousands.
    Log { store: u16, checksum: u32 },
}

impl Location {
    /// `queue` is that of the entry.
    #[inline]
    pub fn extent(self, queue: QueueId) -> Extent {
        let Self { kind, epoch, number, offset, len } = self;
        let file = match kind {
            FileKind::Segment => FileId::Segment { epoch, number },
            FileKind::QueueSegment => FileId::QueueSegment { queue, epoch, number },
            FileKind::Log { store, .. } => FileId::Log { epoch, store, generation: number },
        };
        Extent { file, offset, len }
    }
}

/// Names a page in the log: its queue, its segment, and where it starts there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub queue: QueueId,
    pub epoch: u32,
    pub number: u32,
    pub offset: u32,
}

/// Where a page is, and what its durable entries add up to.
#[derive(Clone, Copy, Debug)]
pub struct StoredPage {
    pub place: Place,
    pub len: u32,
    pub summary: Page,
    /// Its entries count as redelivered, whatever their own flags say.
    pub redelivered: bool,
    /// It is in a segment of its queue alone, and consists of message records, which have the bodies too.
    pub is_format_1: bool,
}

impl StoredPage {
    pub fn extent(&self) -> Extent {
        let Place { queue, epoch, number, offset } = self.place;
        let kind = if self.is_format_1 { FileKind::QueueSegment } else { FileKind::Segment };
        Location { kind, epoch, number, offset, len: self.len }.extent(queue)
    }
}

/// Decoded entries have no `message`.
pub enum Record<'a> {
    Mark(Mark),
    /// `fields` are those of the message itself, up to the end of its body.
    Message {
        fields: &'a [u8],
        copies: Copies<'a>,
    },
    Entry {
        queue: QueueId,
        entry: Entry,
        body: Location,
    },
    Return {
        queue: QueueId,
        seq: u64,
        state: Returned,
    },
    Remove {
        queue: QueueId,
        run: Run,
    },
    Page {
        page: StoredPage,
        replaces: Vec<Run>,
    },
    OpenPage(Place),
    DropPage(Place),
    DropQueue(QueueId),
    Retire {
        generation: u64,
    },
    Revision(u64),
}

/// A message's entries, in one queue or several.
pub struct Copies<'a> {
    body_len: u32,
    rest: Reader<'a>,
}

impl<'a> Copies<'a> {
    /// The queues that took the message's id along with it, and when.
    pub fn with_id_taken(&self) -> impl Iterator<Item = (QueueId, Time)> + use<'a> {
        let copies = self.rest.rest().chunks_exact(COPY_BYTES as usize);
        let flagged = copies.filter(|copy| copy.last().is_some_and(|flags| flags & ID_TAKEN != 0));
        flagged.filter_map(|copy| decode_entry(&mut Reader::new(copy), 0).ok()).map(|(queue, it)| (queue, it.enqueued))
    }
}

impl Iterator for Copies<'_> {
    type Item = (QueueId, Entry);

    fn next(&mut self) -> Option<Self::Item> {
        decode_entry(&mut self.rest, self.body_len).ok()
    }
}

/// The size of a message record without entries.
pub fn message_bytes(message: &Message) -> u32 {
    let Envelope { exchange, routing_key, annotations, properties } = message.envelope();
    23 + [exchange, routing_key, annotations, properties, message.body()]
        .iter()
        .map(|part| part.len() as u32)
        .sum::<u32>()
}

/// The size of a message record with one entry.
pub fn single_copy_bytes(message: &Message) -> u32 {
    message_bytes(message) + COPY_BYTES
}

/// The whole record at the start of `bytes`, going by its length alone.
pub fn unchecked(bytes: &[u8]) -> Option<&[u8]> {
    let length = u32::from_be_bytes(*bytes.get(4..)?.first_chunk()?) as usize;
    bytes.get(..HEADER_BYTES + length).filter(|_| length > 0)
}

/// The whole record at the start of `bytes`, if it is intact.
pub fn checked(bytes: &[u8], seed: u32) -> Option<&[u8]> {
    unchecked(bytes).filter(|record| record[..4] == checksum(&crc32fast::Hasher::new_with_initial(seed), record))
}

/// Splits bytes into records by their lengths, and checks nothing else.
pub fn split(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..unchecked(bytes)?.len()))
}

fn checksum(seeded: &crc32fast::Hasher, record: &[u8]) -> [u8; 4] {
    let mut hasher = seeded.clone();
    hasher.update(&record[4..]);
    hasher.finalize().to_be_bytes()
}

/// Adds a whole record to `out`, for a file that has kinds of its own.
pub fn put(out: &mut Vec<u8>, seed: u32, kind: u8, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_u32(0);
    out.put_sized(|out| {
        out.put_u8(kind);
        fill(out);
    });
    let sum = checksum(&crc32fast::Hasher::new_with_initial(seed), &out[start..]);
    out[start..start + 4].copy_from_slice(&sum);
}

/// Decodes an intact record if it is a mark.
pub fn as_mark(record: &[u8]) -> Option<Mark> {
    match (record[HEADER_BYTES] == MARK).then(|| decode(record))?? {
        Record::Mark(mark) => Some(mark),
        _ => None,
    }
}

/// Decodes an intact record. `None` means that a later format wrote it.
pub fn decode(record: &[u8]) -> Option<Record<'_>> {
    decode_fields(record[HEADER_BYTES], Reader::new(&record[FIELDS_OFFSET..])).ok().flatten()
}

fn decode_fields(kind: u8, mut fields: Reader<'_>) -> Result<Option<Record<'_>>, Malformed> {
    let f = &mut fields;
    let record = match kind {
        MARK => {
            let mark = Mark { salt: f.u64()?, synced: f.u64()?, synced_before: f.u64()?, identity: f.u64()? };
            return Ok((1..=RECORD_VERSION).contains(&f.u8()?).then_some(Record::Mark(mark)));
        }
        MESSAGE => {
            let all = f.rest();
            let (_, body_len) = decode_envelope(f)?;
            f.bytes(body_len as usize)?;
            Record::Message { fields: &all[..all.len() - f.rest().len()], copies: Copies { body_len, rest: *f } }
        }
        ENTRY => {
            let body_len = f.u32()?;
            let (queue, entry) = decode_entry(f, body_len)?;
            let (epoch, number, offset, len) = (f.u32()?, f.u32()?, f.u32()?, f.u32()?);
            let kind = match f.u8()? {
                IN_SEGMENT => FileKind::Segment,
                IN_QUEUE_SEGMENT => FileKind::QueueSegment,
                IN_LOG => FileKind::Log { store: f.u16()?, checksum: f.u32()? },
                _ => return Ok(None),
            };
            Record::Entry { queue, entry, body: Location { kind, epoch, number, offset, len } }
        }
        RETURN => {
            let (queue, seq) = (QueueId(f.u64()?), f.u64()?);
            Record::Return {
                queue,
                seq,
                state: Returned { returns: f.u32()?, due: Time(f.u64()?), death: death_in(f.u8()?) },
            }
        }
        REMOVE => Record::Remove { queue: QueueId(f.u64()?), run: decode_run(f)? },
        PAGE | FORMAT_1_PAGE => {
            let (place, len) = (decode_place(f)?, narrow(f)?);
            let (first_seq, count, body_bytes) = (f.u64()?, f.u32()?, f.u64()?);
            let (enqueued, expires, [level, flags]) = (Time(f.u64()?), Time(f.u64()?), f.array()?);
            let due = if kind == PAGE { Some(Time(f.u64()?)).filter(|_| flags & DELAYED != 0) } else { None };
            if body_bytes > PAGE_BODY_BYTES_MAX {
                return Ok(None);
            }
            let summary = Page { first_seq, level, count, body_bytes, enqueued, expires, due, end: Page::UNKNOWN_END };
            let (redelivered, is_format_1) = (flags & REDELIVERED != 0, kind == FORMAT_1_PAGE);
            let page = StoredPage { place, len, summary, redelivered, is_format_1 };
            Record::Page { page, replaces: std::iter::from_fn(|| decode_run(f).ok()).collect() }
        }
        OPEN_PAGE => Record::OpenPage(decode_place(f)?),
        DROP_PAGE => Record::DropPage(decode_place(f)?),
        DROP_QUEUE => Record::DropQueue(QueueId(f.u64()?)),
        RETIRE => Record::Retire { generation: f.u64()? },
        REVISION => Record::Revision(f.u64()?),
        _ => return Ok(None),
    };
    Ok(Some(record))
}

fn decode_run(fields: &mut Reader<'_>) -> Result<Run, Malformed> {
    Ok(Run { first: fields.u64()?, count: fields.u32()? })
}

fn decode_place(fields: &mut Reader<'_>) -> Result<Place, Malformed> {
    Ok(Place {
        queue: QueueId(fields.u64()?),
        epoch: narrow(fields)?,
        number: narrow(fields)?,
        offset: narrow(fields)?,
    })
}

/// Reads a field of 64 bits whose values need no more than 32. Which error it is makes no difference to [`decode`].
fn narrow(fields: &mut Reader<'_>) -> Result<u32, Malformed> {
    fields.u64()?.try_into().map_err(|_| Malformed::TrailingBytes)
}

/// Decodes the fields of a message up to its body, and returns the body's length too.
pub fn decode_envelope<'a>(fields: &mut Reader<'a>) -> Result<(Envelope<'a>, u32), Malformed> {
    let (exchange, routing_key) = (fields.short_str()?, fields.short_str()?);
    let envelope = Envelope { exchange, routing_key, annotations: fields.long_str()?, properties: fields.long_str()? };
    Ok((envelope, fields.u32()?))
}

fn decode_entry(fields: &mut Reader<'_>, body_len: u32) -> Result<(QueueId, Entry), Malformed> {
    let (queue, seq) = (QueueId(fields.u64()?), fields.u64()?);
    let (enqueued, expires, due) = (Time(fields.u64()?), Time(fields.u64()?), Time(fields.u64()?));
    let (returns, [level, flags]) = (fields.u32()?, fields.array()?);
    let entry = Entry {
        message: None,
        body_len,
        seq,
        enqueued,
        expires,
        due,
        returns,
        level,
        redelivered: flags & REDELIVERED != 0,
        durable: flags & DURABLE != 0,
        is_tracked: true,
        death: death_in(flags),
    };
    Ok((queue, entry))
}
