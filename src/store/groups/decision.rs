//! The decisions of a replicated queue's leader, as values and as the bytes of Raft entries.
//!
//! A batch of decisions is one run of bytes, which is cut anywhere into *parts*. Each part is the data of one entry, and
//! begins with a byte that says whether more parts follow. `docs/storage-format.md` specifies the bytes.

use std::mem;
use std::num::{NonZeroU16, NonZeroU64};
use std::ops::Range;

use bytes::Bytes;

use crate::amqp::{Malformed, Name, Put, Reader};
use crate::ids::NodeNumber;
use crate::message::{DeathReason, Entry, Envelope, Fingerprint, Message, Millis, TakenId, TakenIds};
use crate::store::batch::Returned;
use crate::store::record::decode_envelope;
use crate::time::Time;

/// The most that a part has, with its first byte.
pub const PART_BYTES_MAX: usize = if cfg!(test) { 512 } else { 256 << 10 };
/// The fields of an entry, as [`put_entry`] writes them.
pub(super) const ENTRY_BYTES: usize = 42;
/// No count can overflow from a number up to this.
pub(super) const NUMBER_MAX: u64 = u64::MAX - (1 << 33);

const LAST_PART: u8 = 0;
const MORE_PARTS: u8 = 1;

const APPEND: u8 = 1;
const LEND: u8 = 2;
const RETURN: u8 = 3;
const REMOVE: u8 = 4;
const ANSWER: u8 = 5;
const REFUSE: u8 = 6;
const FORGET: u8 = 7;
const ACTIVE: u8 = 8;
const FLAGS: u8 = 9;
const NEXT_SEQ: u8 = 10;
const TRIM: u8 = 11;
const STORE_OFFSET: u8 = 12;
const TAKE_ID: u8 = 20;
const FORGET_IDS: u8 = 21;

/// Each one's code is its place in the list.
const DEATHS: [Option<DeathReason>; 5] = [
    None,
    Some(DeathReason::Rejected),
    Some(DeathReason::Expired),
    Some(DeathReason::Overflowed),
    Some(DeathReason::DeliveryLimit),
];

/// How many nanoseconds a queue clock is ahead of this node's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockOffset(pub i64);

impl ClockOffset {
    #[inline]
    pub fn to_local(self, time: Time) -> Time {
        shift(time, self.0.saturating_neg())
    }

    #[inline]
    pub fn to_queue(self, time: Time) -> Time {
        shift(time, self.0)
    }
}

/// The two ends of time mean "no delay" and "no deadline" on every clock, so they stay, and no other time becomes one.
#[inline]
fn shift(time: Time, nanos: i64) -> Time {
    match time {
        Time::EARLIEST | Time::NEVER => time,
        _ => Time(time.0.saturating_add_signed(nanos).clamp(1, u64::MAX - 1)),
    }
}

/// One proxy, for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sender {
    pub node: NodeNumber,
    pub incarnation: u64,
    pub number: u64,
}

/// A sender's consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Holder {
    pub sender: Sender,
    pub consumer: NonZeroU64,
}

/// Consecutive publishes of one sender that were not accepted, all for one reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub first: u64,
    pub count: u32,
    /// The code that a session's frames have for the reason. The store only keeps it.
    pub result: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub has_had_consumer: bool,
    /// The queue has asked for its deletion.
    pub is_closed: bool,
}

/// All times are by the queue clock.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision<'a> {
    /// The entry has no `message`, since that is still encoded. A leader writes it with [`Encoder::append`], and its
    /// sequence numbers must rise.
    Append {
        entry: Entry,
        message: &'a [u8],
    },
    /// Entries with consecutive numbers are with a holder, under consecutive delivery numbers.
    Lend {
        holder: Holder,
        first_seq: u64,
        first_number: NonZeroU64,
        count: u32,
    },
    /// The entry is with no holder, is redelivered, and is in this state.
    Return {
        seq: u64,
        state: Returned,
    },
    Remove {
        first_seq: u64,
        count: u32,
    },
    /// The sender's publishes up to `handled` have been handled. It has the results of all below `received_below`, so
    /// those refusals can go. Neither number ever falls.
    Answer {
        sender: Sender,
        handled: u64,
        received_below: u64,
    },
    Refuse {
        sender: Sender,
        refusal: Refusal,
    },
    /// The sender's answers go. What its holders have needs a Return each.
    Forget(Sender),
    Active(Option<Holder>),
    Flags(Flags),
    /// No later Append has a lower number. A snapshot needs it, since it lacks the entries that are gone.
    NextSeq(u64),
    /// The queue is a stream, and its entries below this number are gone.
    Trim(u64),
    /// The next consumer of this name begins at this offset of the stream. Without one, the name is deleted.
    StoreOffset(Name, Option<u64>),
    /// The queue has taken a message with this id, and drops its duplicates.
    TakeId(TakenId),
    /// The ids that were taken up to this time no longer count.
    ForgetIds(Millis),
}

/// Bytes that no version of this format writes, as a decision or as a record of the group store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record or a decision is malformed")]
pub struct Invalid;

impl From<Malformed> for Invalid {
    fn from(_: Malformed) -> Self {
        Self
    }
}

pub(super) fn require(holds: bool) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid) }
}

pub(super) fn run(first: u64, count: u32) -> Range<u64> {
    first..first + u64::from(count)
}

#[inline]
fn death_code(death: Option<DeathReason>) -> u8 {
    DEATHS.iter().position(|known| *known == death).expect("the list has every reason") as u8
}

fn read_death(code: u8) -> Result<Option<DeathReason>, Invalid> {
    DEATHS.get(usize::from(code)).copied().ok_or(Invalid)
}

/// Reads a number that is counted on from, such as a sequence number, an index or an offset in a file.
pub(super) fn read_number(reader: &mut Reader<'_>) -> Result<u64, Invalid> {
    Some(reader.u64()?).filter(|number| *number <= NUMBER_MAX).ok_or(Invalid)
}

fn read_count(reader: &mut Reader<'_>) -> Result<u32, Invalid> {
    Some(reader.u32()?).filter(|count| *count > 0).ok_or(Invalid)
}

/// Writes an entry without its message, with its times moved from this node's clock to the queue's.
#[inline]
pub(super) fn put_entry(out: &mut Vec<u8>, entry: &Entry, offset: ClockOffset) {
    let [enqueued, expires, due] = [entry.enqueued, entry.expires, entry.due].map(|time| offset.to_queue(time).0);
    out.put_all([
        [entry.seq, enqueued, expires, due].map(u64::to_be_bytes).as_flattened(),
        [entry.returns, entry.body_len].map(u32::to_be_bytes).as_flattened(),
        &[entry.level, (death_code(entry.death) << 1) | u8::from(entry.redelivered)],
    ]);
}

/// The group store has every entry, so each counts as durable and tracked, that of a transient message too.
#[inline]
pub(super) fn read_entry(reader: &mut Reader<'_>) -> Result<Entry, Invalid> {
    let seq = read_number(reader)?;
    let (enqueued, expires, due) = (Time(reader.u64()?), Time(reader.u64()?), Time(reader.u64()?));
    let (returns, body_len, [level, flags]) = (reader.u32()?, reader.u32()?, reader.array()?);
    Ok(Entry {
        message: None,
        body_len,
        seq,
        enqueued,
        expires,
        due,
        returns,
        level,
        redelivered: flags & 1 != 0,
        durable: true,
        is_tracked: true,
        death: read_death(flags >> 1)?,
    })
}

pub(super) fn split_message(bytes: &[u8]) -> Result<(Envelope<'_>, &[u8]), Invalid> {
    let mut reader = Reader::new(bytes);
    let (envelope, body_len) = decode_envelope(&mut reader)?;
    require(reader.rest().len() == body_len as usize)?;
    Ok((envelope, reader.rest()))
}

/// Decodes the `message` of a [`Decision::Append`].
pub fn read_message(bytes: &[u8]) -> Result<Message, Invalid> {
    split_message(bytes).map(|(envelope, body)| Message::new(envelope, body))
}

fn put_sender(out: &mut Vec<u8>, sender: Sender) {
    out.put_all([&sender.node.0.get().to_be_bytes(), &sender.incarnation.to_be_bytes(), &sender.number.to_be_bytes()]);
}

fn read_sender(reader: &mut Reader<'_>) -> Result<Sender, Invalid> {
    let node = NodeNumber(NonZeroU16::new(reader.u16()?).ok_or(Invalid)?);
    Ok(Sender { node, incarnation: reader.u64()?, number: reader.u64()? })
}

fn put_holder(out: &mut Vec<u8>, holder: Holder) {
    put_sender(out, holder.sender);
    out.put_u64(holder.consumer.get());
}

fn read_holder(reader: &mut Reader<'_>) -> Result<Holder, Invalid> {
    Ok(Holder { sender: read_sender(reader)?, consumer: NonZeroU64::new(reader.u64()?).ok_or(Invalid)? })
}

impl<'a> Decision<'a> {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Append { ref entry, message } => {
                out.put_u8(APPEND);
                put_entry(out, entry, ClockOffset(0));
                out.put_long_str(message);
            }
            Self::Lend { holder, first_seq, first_number, count } => {
                out.put_u8(LEND);
                put_holder(out, holder);
                out.put_all([&first_seq.to_be_bytes(), &first_number.get().to_be_bytes(), &count.to_be_bytes()]);
            }
            Self::Return { seq, state: Returned { returns, due, death } } => {
                out.put_all([&[RETURN], &seq.to_be_bytes(), &returns.to_be_bytes(), &due.0.to_be_bytes()]);
                out.put_u8(death_code(death));
            }
            Self::Remove { first_seq, count } => {
                out.put_all([&[REMOVE], &first_seq.to_be_bytes(), &count.to_be_bytes()]);
            }
            Self::Answer { sender, handled, received_below } => {
                out.put_u8(ANSWER);
                put_sender(out, sender);
                out.put_all([&handled.to_be_bytes(), &received_below.to_be_bytes()]);
            }
            Self::Refuse { sender, refusal: Refusal { first, count, result } } => {
                out.put_u8(REFUSE);
                put_sender(out, sender);
                out.put_all([&first.to_be_bytes(), &count.to_be_bytes(), &[result]]);
            }
            Self::Forget(sender) => {
                out.put_u8(FORGET);
                put_sender(out, sender);
            }
            Self::Active(holder) => {
                out.put_all([&[ACTIVE, u8::from(holder.is_some())]]);
                holder.into_iter().for_each(|holder| put_holder(out, holder));
            }
            Self::Flags(Flags { has_had_consumer, is_closed }) => {
                out.put_all([&[FLAGS, u8::from(has_had_consumer) | (u8::from(is_closed) << 1)]]);
            }
            Self::NextSeq(seq) => out.put_all([&[NEXT_SEQ], &seq.to_be_bytes()]),
            Self::Trim(first) => out.put_all([&[TRIM], &first.to_be_bytes()]),
            Self::StoreOffset(ref name, offset) => {
                out.put_u8(STORE_OFFSET);
                out.put_short_str(name);
                out.put_u64(offset.unwrap_or(u64::MAX));
            }
            Self::TakeId(id) => out.put_all([&[TAKE_ID], &id.0]),
            Self::ForgetIds(up_to) => out.put_all([&[FORGET_IDS], &up_to.0.to_be_bytes()]),
        }
    }

    #[inline]
    fn read(reader: &mut Reader<'a>) -> Result<Self, Invalid> {
        Ok(match reader.u8()? {
            APPEND => {
                let (entry, message) = (read_entry(reader)?, reader.long_str()?);
                require(split_message(message)?.1.len() == entry.body_len as usize)?;
                Self::Append { entry, message }
            }
            LEND => Self::Lend {
                holder: read_holder(reader)?,
                first_seq: read_number(reader)?,
                first_number: NonZeroU64::new(read_number(reader)?).ok_or(Invalid)?,
                count: read_count(reader)?,
            },
            RETURN => Self::Return {
                seq: read_number(reader)?,
                state: Returned { returns: reader.u32()?, due: Time(reader.u64()?), death: read_death(reader.u8()?)? },
            },
            REMOVE => Self::Remove { first_seq: read_number(reader)?, count: read_count(reader)? },
            ANSWER => {
                Self::Answer { sender: read_sender(reader)?, handled: reader.u64()?, received_below: reader.u64()? }
            }
            REFUSE => Self::Refuse {
                sender: read_sender(reader)?,
                refusal: Refusal { first: read_number(reader)?, count: read_count(reader)?, result: reader.u8()? },
            },
            FORGET => Self::Forget(read_sender(reader)?),
            ACTIVE => match reader.u8()? {
                0 => Self::Active(None),
                1 => Self::Active(Some(read_holder(reader)?)),
                _ => return Err(Invalid),
            },
            FLAGS => match reader.u8()? {
                bits @ 0..4 => Self::Flags(Flags { has_had_consumer: bits & 1 != 0, is_closed: bits & 2 != 0 }),
                _ => return Err(Invalid),
            },
            NEXT_SEQ => Self::NextSeq(read_number(reader)?),
            TRIM => Self::Trim(read_number(reader)?),
            STORE_OFFSET => {
                Self::StoreOffset(reader.short_str()?.into(), Some(reader.u64()?).filter(|offset| *offset != u64::MAX))
            }
            TAKE_ID => Self::TakeId(TakenId(reader.array()?)),
            FORGET_IDS => Self::ForgetIds(Millis(reader.u64()?)),
            _ => return Err(Invalid),
        })
    }
}

/// Decodes a batch, whose parts have been joined without their first bytes. It ends after an error.
pub fn decode(batch: &[u8]) -> impl Iterator<Item = Result<Decision<'_>, Invalid>> {
    let mut reader = Reader::new(batch);
    std::iter::from_fn(move || {
        (!reader.rest().is_empty()).then(|| Decision::read(&mut reader).inspect_err(|_| reader = Reader::new(&[])))
    })
}

/// A part's share of its batch, and whether it is the last.
pub fn read_part(part: &[u8]) -> Result<(&[u8], bool), Invalid> {
    match part {
        [first @ (LAST_PART | MORE_PARTS), rest @ ..] => Ok((rest, *first == LAST_PART)),
        _ => Err(Invalid),
    }
}

/// Checks that what decodes as decisions is exactly what encoding them gives.
#[cfg(any(test, fuzzing))]
pub fn fuzz(batch: &[u8]) {
    let mut again = Vec::new();
    for decision in decode(batch).map_while(Result::ok) {
        if let Decision::Append { message, .. } = decision {
            read_message(message).expect("an Append has a whole message");
        }
        decision.write(&mut again);
    }
    assert!(batch.starts_with(&again));
    assert_eq!(again.len() == batch.len(), decode(batch).all(|decision| decision.is_ok()));
}

/// The last decision, if it is a Lend that the next may still join. Its count is the last four bytes that were written.
#[derive(Clone, Copy, Debug)]
struct OpenLend {
    holder: Holder,
    next_seq: u64,
    next_number: u64,
    count: u32,
}

/// Collects one batch at a time. Between two batches it holds no memory.
#[derive(Debug, Default)]
pub struct Encoder {
    full: Vec<Bytes>,
    /// The part that is being filled. It is empty, or has its first byte and more.
    part: Vec<u8>,
    open: Option<OpenLend>,
    /// The size of the last batch, up to that of a part. The next is likely to be as large.
    expected: usize,
}

impl Encoder {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.part.is_empty()
    }

    /// How many bytes the batch has so far.
    #[inline]
    pub fn len(&self) -> usize {
        self.full.len() * PART_BYTES_MAX + self.part.len()
    }

    /// Adds an Append. The entry's times are by this node's clock.
    #[inline]
    pub fn append(&mut self, entry: &Entry, message: &Message, offset: ClockOffset) {
        let (Envelope { exchange, routing_key, annotations, properties }, body) = (message.envelope(), message.body());
        debug_assert_eq!(entry.body_len as usize, body.len());
        let len = 14 + exchange.len() + routing_key.len() + annotations.len() + properties.len() + body.len();
        let out = self.begin();
        out.put_u8(APPEND);
        put_entry(out, entry, offset);
        out.put_u32(len as u32);
        out.put_short_str(exchange);
        out.put_short_str(routing_key);
        out.put_long_str(annotations);
        out.put_long_str(properties);
        out.put_u32(body.len() as u32);
        self.extend(body);
    }

    /// Adds a Lend, or makes the last one longer.
    #[inline]
    pub fn lend(&mut self, holder: Holder, seq: u64, number: NonZeroU64) {
        let mut count = 1;
        match self.open {
            Some(OpenLend { holder: last, next_seq, next_number, count: before })
                if (next_seq, next_number, last) == (seq, number.get(), holder) && before < u32::MAX =>
            {
                count += before;
                self.set_count(count);
            }
            _ => self.push(&Decision::Lend { holder, first_seq: seq, first_number: number, count }),
        }
        self.keep_open(OpenLend { holder, next_seq: seq + 1, next_number: number.get() + 1, count });
    }

    pub fn push(&mut self, decision: &Decision<'_>) {
        decision.write(self.begin());
        self.extend(&[]);
    }

    /// Adds ids from `from` on, until the batch has about `bytes`. Returns where the others go on.
    pub fn push_ids(&mut self, ids: &TakenIds, mut from: Fingerprint, bytes: usize) -> Option<Fingerprint> {
        while self.len() < bytes {
            let (part, next) = ids.part_from(from);
            part.iter().for_each(|id| self.push(&Decision::TakeId(*id)));
            from = next?;
        }
        Some(from)
    }

    /// Adds decisions that are encoded already.
    pub(super) fn push_encoded(&mut self, decisions: &[u8]) {
        self.begin();
        self.extend(decisions);
    }

    /// Ends the batch, and gives its parts. An empty batch has none.
    pub fn finish(&mut self) -> impl Iterator<Item = Bytes> + use<> {
        self.expected = self.len().min(PART_BYTES_MAX);
        self.open = None;
        let last = (!self.is_empty()).then(|| match mem::take(&mut self.part) {
            // Those who keep an entry count only its length, so it must not hold much more.
            part if part.capacity() > 2 * part.len() + 64 => Bytes::copy_from_slice(&part),
            part => Bytes::from(part),
        });
        mem::take(&mut self.full).into_iter().chain(last)
    }

    #[inline]
    fn begin(&mut self) -> &mut Vec<u8> {
        self.open = None;
        if self.part.is_empty() {
            self.part.reserve_exact(self.expected + self.expected / 8);
            self.part.push(LAST_PART);
        }
        &mut self.part
    }

    #[inline]
    fn set_count(&mut self, count: u32) {
        *self.part.last_chunk_mut().expect("the open decision is in this part") = count.to_be_bytes();
    }

    /// A count that was cut in two by the end of a part can no longer change.
    #[inline]
    fn keep_open(&mut self, open: OpenLend) {
        self.open = (self.part.len() > 4).then_some(open);
    }

    #[inline]
    fn extend(&mut self, bytes: &[u8]) {
        if self.part.len() + bytes.len() <= PART_BYTES_MAX {
            self.part.extend_from_slice(bytes);
        } else {
            self.extend_over_parts(bytes);
        }
    }

    #[cold]
    fn extend_over_parts(&mut self, bytes: &[u8]) {
        let excess = self.part.split_off(self.part.len().min(PART_BYTES_MAX));
        for mut rest in [&excess, bytes] {
            while !rest.is_empty() {
                if self.part.len() == PART_BYTES_MAX {
                    self.part[0] = MORE_PARTS;
                    self.full.push(mem::replace(&mut self.part, Vec::with_capacity(PART_BYTES_MAX)).into());
                    self.part.push(LAST_PART);
                }
                let (now, later) = rest.split_at(rest.len().min(PART_BYTES_MAX - self.part.len()));
                self.part.extend_from_slice(now);
                rest = later;
            }
        }
    }
}
