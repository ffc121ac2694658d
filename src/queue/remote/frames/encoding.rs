//! The bytes of a session's frames. A frame's messages come last, and [`crate::queue::remote::transfer`] has their form.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{
    Adjustment, Attach, CLOSE_MAX, Ending, GRANT_MAX, GatewayFrame, GatewayNotice, Open, Opened, ProxyFrame,
    ProxyNotice, ResultRange, ResultRanges, SessionAnswer, SessionCommand, SessionEvent, SessionRequest, VhostName,
};
use crate::amqp::{Put, Reader, ReplyCode, text};
use crate::cluster::Violation;
use crate::ids::{NodeNumber, QueueId};
use crate::message::{Expiration, IdCheck, PublishOptions, RUN_MAX, Run};
use crate::queue::command::{Answer, CREDIT, ConsumerOptions, Delivery, Disposition, EnqueueResult, Settlement};
use crate::queue::properties_max::{PropertiesMax, TooLarge};
use crate::queue::stream::StreamPlace;
use crate::queue::stream_options::StreamOptions;
use crate::time::MILLIS_MAX;

/// No count can overflow from a number up to this.
const NUMBER_MAX: u64 = 1 << 62;

const OPEN: u8 = 48;
const END: u8 = 49;
const PUBLISH: u8 = 50;
const SETTLE: u8 = 51;
const CLOSE: u8 = 52;
const ADJUST: u8 = 53;
const REQUEST: u8 = 54;
const FENCE: u8 = 55;
const REPLY: u8 = 56;
const PROXY_NOTICE: u8 = 57;
const OPENED: u8 = 64;
const ENDED: u8 = 65;
const RESULTS: u8 = 66;
const DELIVER: u8 = 67;
const ANSWER: u8 = 68;
const EVENT: u8 = 69;
const PROGRESS: u8 = 70;
const GATEWAY_NOTICE: u8 = 71;

/// Each value's code is its place in the list.
const ID_CHECKS: [IdCheck; 3] = [IdCheck::Strict, IdCheck::Lenient, IdCheck::Skip];
const DISPOSITIONS: [Disposition; 4] =
    [Disposition::Ack, Disposition::Discard, Disposition::Returned, Disposition::Failed];
pub const ENQUEUE_RESULTS: [EnqueueResult; 5] = [
    EnqueueResult::Accepted,
    EnqueueResult::NoTarget,
    EnqueueResult::QueueFull,
    EnqueueResult::StoreFailed,
    EnqueueResult::Unavailable,
];
const ENDINGS: [Ending; 2] = [Ending::Deleted, Ending::Away];
const GATEWAY_NOTICES: [GatewayNotice; 3] = [GatewayNotice::Pause, GatewayNotice::Resume, GatewayNotice::Replicating];
/// What a queue, or the deletion that it asks for, can refuse with. Any other code travels as the last.
const REFUSAL_CODES: [ReplyCode; 5] = [
    ReplyCode::AccessRefused,
    ReplyCode::NotFound,
    ReplyCode::ResourceLocked,
    ReplyCode::PreconditionFailed,
    ReplyCode::InternalError,
];

/// The frames of one direction.
pub trait SessionFrame: Sized {
    fn frame_type(&self) -> u8;
    /// Writes what lies between the session's number and the messages.
    fn write_fields(&self, out: &mut Vec<u8>);
    /// Reads the same. The frame has no messages yet.
    fn read_fields(frame_type: u8, reader: &mut Reader<'_>) -> Result<Self, Violation>;
    /// If it is of a type that has messages: those, and how many it may have.
    fn messages(&mut self) -> Option<(&mut Run, RangeInclusive<usize>)>;
}

#[cold]
fn out_of_range() -> Violation {
    "a field of a session's frame is out of range".into()
}

#[inline]
fn code_of<T: PartialEq>(values: &[T], value: T) -> u8 {
    values.iter().position(|it| *it == value).expect("the list has every value") as u8
}

#[inline]
fn read_code<T: Copy>(values: &[T], reader: &mut Reader<'_>) -> Result<T, Violation> {
    values.get(usize::from(reader.u8()?)).copied().ok_or_else(out_of_range)
}

#[inline]
fn pack<const N: usize>(flags: [bool; N]) -> u8 {
    flags.iter().rev().fold(0, |bits, flag| bits << 1 | u8::from(*flag))
}

#[inline]
fn read_flags<const N: usize>(reader: &mut Reader<'_>) -> Result<[bool; N], Violation> {
    let bits = reader.u8()?;
    if bits >> N == 0 { Ok(std::array::from_fn(|index| bits >> index & 1 == 1)) } else { Err(out_of_range()) }
}

#[inline]
fn at_most<T: PartialOrd>(value: T, max: T) -> Result<T, Violation> {
    if value <= max { Ok(value) } else { Err(out_of_range()) }
}

#[inline]
fn not_zero(value: u64) -> Result<NonZeroU64, Violation> {
    NonZeroU64::new(value).ok_or_else(out_of_range)
}

#[inline]
fn or_zero(number: Option<NonZeroU64>) -> u64 {
    number.map_or(0, NonZeroU64::get)
}

fn put_properties_max(PropertiesMax(max): PropertiesMax, out: &mut Vec<u8>) {
    out.put_u32(max.try_into().unwrap_or(u32::MAX));
}

fn put_options(options: &ConsumerOptions, out: &mut Vec<u8>) {
    out.put_u8(pack([options.no_ack, options.exclusive, options.uses_global_prefetch, options.stream.is_some()]));
    out.put_u16(options.prefetch);
    out.put_u64(options.priority.cast_unsigned());
    out.put_u64(options.timeout.map_or(0, |timeout| timeout.as_millis() as u64));
    out.put_u32((CREDIT - options.withheld_credit) as u32);
    put_properties_max(options.properties_max, out);
    options.stream.iter().for_each(|stream| stream.write(out));
}

fn read_options(reader: &mut Reader<'_>) -> Result<ConsumerOptions, Violation> {
    let [no_ack, exclusive, uses_global_prefetch, is_of_stream] = read_flags(reader)?;
    let (prefetch, priority) = (reader.u16()?, reader.u64()?.cast_signed());
    let timeout = NonZeroU64::new(at_most(reader.u64()?, MILLIS_MAX as u64)?);
    Ok(ConsumerOptions {
        no_ack,
        exclusive,
        prefetch,
        priority,
        timeout: timeout.map(|millis| Duration::from_millis(millis.get())),
        withheld_credit: CREDIT - at_most(reader.u32()? as usize, CREDIT)?,
        uses_global_prefetch,
        properties_max: PropertiesMax(reader.u32()? as usize),
        stream: is_of_stream.then(|| StreamOptions::read(reader).map(Box::new)).transpose()?,
    })
}

#[inline]
fn put_delivery(delivery: &Delivery<Run>, out: &mut Vec<u8>) {
    let (number, count) = (or_zero(delivery.number), delivery.count.map_or(0, NonZeroU32::get));
    let flags = pack([delivery.redelivered, delivery.has_prefetch_slot]);
    out.put_all([&number.to_be_bytes(), &count.to_be_bytes(), &[flags]]);
}

#[inline]
fn read_delivery(reader: &mut Reader<'_>) -> Result<Delivery<Run>, Violation> {
    let (number, count) = (NonZeroU64::new(reader.u64()?), NonZeroU32::new(reader.u32()?));
    let [redelivered, has_prefetch_slot] = read_flags(reader)?;
    Ok(Delivery { message: Run::default(), number, count, redelivered, has_prefetch_slot })
}

impl SessionFrame for ProxyFrame {
    #[inline]
    fn frame_type(&self) -> u8 {
        match self {
            Self::Open(_) => OPEN,
            Self::End => END,
            Self::Notice(_) => PROXY_NOTICE,
            Self::Command(_, SessionCommand::Publish { .. }) => PUBLISH,
            Self::Command(_, SessionCommand::Settle(..)) => SETTLE,
            Self::Command(_, SessionCommand::Close(_)) => CLOSE,
            Self::Command(_, SessionCommand::Adjust(..)) => ADJUST,
            Self::Command(_, SessionCommand::Request(_)) => REQUEST,
            Self::Command(_, SessionCommand::Fence) => FENCE,
            Self::Command(_, SessionCommand::Reply { .. }) => REPLY,
        }
    }

    #[inline]
    fn write_fields(&self, out: &mut Vec<u8>) {
        match self {
            &Self::Open(Open { queue, catalog_index, incarnation, first_sequence, resumes, lost_leader }) => {
                let fields = [queue.map_or(0, |id| id.0), catalog_index, incarnation, first_sequence.get()];
                fields.into_iter().for_each(|field| out.put_u64(field));
                out.put_u8(resumes.into());
                out.put_u16(lost_leader.map_or(0, |node| node.0.get()));
            }
            Self::End => {}
            Self::Notice(notice) => notice.write(out),
            Self::Command(sequence, command) => {
                out.put_u64(*sequence);
                command.write(out);
            }
        }
    }

    #[inline]
    fn read_fields(frame_type: u8, reader: &mut Reader<'_>) -> Result<Self, Violation> {
        Ok(match frame_type {
            OPEN => Self::Open(Open {
                queue: Some(QueueId(reader.u64()?)).filter(|id| id.0 != 0),
                catalog_index: reader.u64()?,
                incarnation: reader.u64()?,
                first_sequence: not_zero(at_most(reader.u64()?, NUMBER_MAX)?)?,
                resumes: read_flags::<1>(reader)?[0],
                lost_leader: NonZeroU16::new(reader.u16()?).map(NodeNumber),
            }),
            PROXY_NOTICE => Self::Notice(ProxyNotice::read(reader)?),
            END => Self::End,
            _ => Self::Command(at_most(reader.u64()?, NUMBER_MAX)?, SessionCommand::read(frame_type, reader)?),
        })
    }

    #[inline]
    fn messages(&mut self) -> Option<(&mut Run, RangeInclusive<usize>)> {
        match self {
            Self::Command(_, SessionCommand::Publish { messages, .. }) => Some((messages, 1..=RUN_MAX)),
            Self::Command(_, SessionCommand::Reply { message, .. }) => Some((message, 0..=1)),
            _ => None,
        }
    }
}

impl ProxyNotice {
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Attach(attach) => {
                let Attach { consumer, seen, options, debt, place } = &**attach;
                out.put_all([&[0], &consumer.get().to_be_bytes(), &seen.to_be_bytes(), &debt.to_be_bytes()]);
                out.put_u8(pack([options.is_some(), place.is_some()]));
                options.iter().for_each(|options| put_options(options, out));
                place.iter().for_each(|place| place.write(out));
            }
            Self::AllAttached => out.put_u8(1),
            Self::Received(below) => out.put_all([&[2], &below.to_be_bytes()]),
            Self::Keeping => out.put_u8(3),
        }
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self, Violation> {
        Ok(match reader.u8()? {
            0 => {
                let (consumer, seen) = (not_zero(reader.u64()?)?, at_most(reader.u64()?, NUMBER_MAX)?);
                let (debt, [is_subscribed, has_place]) = (reader.u32()?, read_flags(reader)?);
                let options = is_subscribed.then(|| read_options(reader)).transpose()?;
                let place = has_place.then(|| StreamPlace::read(reader, seen).map(Box::new)).transpose()?;
                Self::Attach(Box::new(Attach { consumer, seen, options, debt, place }))
            }
            1 => Self::AllAttached,
            2 => Self::Received(reader.u64()?),
            3 => Self::Keeping,
            _ => return Err(out_of_range()),
        })
    }
}

impl SessionCommand {
    #[inline]
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            &Self::Publish { options, wants_results, is_republish, .. } => {
                let flags = pack([wants_results, options.persistent, options.immediate, is_republish])
                    | code_of(&ID_CHECKS, options.id_check) << 4;
                let millis = options.expiration.map_or(u64::MAX, |it| it.duration().as_millis() as u64);
                out.put_all([&[flags, options.priority], &millis.to_be_bytes()]);
            }
            &Self::Settle(consumer, settlement) => {
                let (number, is_up_to, disposition) = match settlement {
                    Settlement::One(number, disposition) => (number, false, disposition),
                    Settlement::UpTo(number, disposition) => (number, true, disposition),
                    Settlement::Close { .. } => unreachable!("a close has its own frame"),
                };
                let terms = [u8::from(is_up_to), code_of(&DISPOSITIONS, disposition)];
                out.put_all([&consumer.get().to_be_bytes(), &number.get().to_be_bytes(), &terms]);
            }
            Self::Close(consumers) => {
                out.put_u16(consumers.len() as u16);
                for (consumer, last_seen) in consumers {
                    out.put_u64(consumer.get());
                    out.put_u64(or_zero(*last_seen));
                }
            }
            &Self::Adjust(consumer, adjustment) => {
                let (kind, value) = match adjustment {
                    Adjustment::Credit(bytes) => (0, bytes),
                    Adjustment::Prefetch(count) => (1, count.into()),
                    Adjustment::GlobalPrefetch { is_on } => (2, is_on.into()),
                    Adjustment::Grant(slots) => (3, slots),
                    Adjustment::WithholdCredit(bytes) => (4, bytes),
                };
                out.put_all([&consumer.get().to_be_bytes(), &[kind], &value.to_be_bytes()]);
            }
            Self::Request(request) => request.write(out),
            Self::Fence => {}
            Self::Reply { wants_result, address, vhost, .. } => {
                out.put_u8(u8::from(*wants_result));
                out.put_short_str(address);
                out.put_short_str(vhost);
            }
        }
    }

    #[inline]
    fn read(frame_type: u8, reader: &mut Reader<'_>) -> Result<Self, Violation> {
        Ok(match frame_type {
            PUBLISH => {
                let ([wants_results, persistent, immediate, is_republish, is_lenient, skips], priority) =
                    (read_flags(reader)?, reader.u8()?);
                let id_check = ID_CHECKS[at_most(usize::from(pack([is_lenient, skips])), ID_CHECKS.len() - 1)?];
                let expiration = match reader.u64()? {
                    u64::MAX => None,
                    millis => Some(Expiration::from_millis(at_most(millis, MILLIS_MAX as u64)?)),
                };
                let options = PublishOptions { expiration, priority, persistent, immediate, id_check };
                Self::Publish { messages: Run::default(), options, wants_results, is_republish }
            }
            SETTLE => {
                let (consumer, number) = (not_zero(reader.u64()?)?, not_zero(reader.u64()?)?);
                let ([is_up_to], disposition) = (read_flags(reader)?, read_code(&DISPOSITIONS, reader)?);
                let settlement = if is_up_to { Settlement::UpTo } else { Settlement::One };
                Self::Settle(consumer, settlement(number, disposition))
            }
            CLOSE => {
                let count = at_most(usize::from(reader.u16()?), CLOSE_MAX)?;
                let read = |_| Ok((not_zero(reader.u64()?)?, NonZeroU64::new(reader.u64()?)));
                Self::Close((0..count).map(read).collect::<Result<_, Violation>>()?)
            }
            ADJUST => {
                let consumer = not_zero(reader.u64()?)?;
                let adjustment = match (reader.u8()?, reader.u32()?) {
                    (0, bytes) => Adjustment::Credit(bytes),
                    (1, count @ ..=0xffff) => Adjustment::Prefetch(count as u16),
                    (2, flag @ ..=1) => Adjustment::GlobalPrefetch { is_on: flag == 1 },
                    (3, slots @ 1..=GRANT_MAX) => Adjustment::Grant(slots),
                    (4, bytes) => Adjustment::WithholdCredit(bytes),
                    _ => return Err(out_of_range()),
                };
                Self::Adjust(consumer, adjustment)
            }
            REQUEST => Self::Request(SessionRequest::read(reader)?),
            FENCE => Self::Fence,
            REPLY => {
                let ([wants_result], address, vhost) = (read_flags(reader)?, reader.short_str()?, reader.short_str()?);
                let (address, vhost) = (address.into(), VhostName::from_slice(vhost));
                Self::Reply { wants_result, address, vhost, message: Run::default() }
            }
            _ => return Err("a gateway's frame came from a proxy".into()),
        })
    }
}

impl SessionRequest {
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Count => out.put_u8(0),
            Self::Purge => out.put_u8(1),
            Self::Get(consumer, properties_max) => {
                out.put_u8(2);
                out.put_u64(or_zero(*consumer));
                put_properties_max(*properties_max, out);
            }
            Self::Consume(consumer, options) => {
                out.put_u8(3);
                out.put_u64(consumer.get());
                put_options(options, out);
            }
            Self::Cancel(consumer) => out.put_all([&[4], &consumer.get().to_be_bytes()]),
            Self::Delete { if_unused, if_empty } => out.put_all([&[5, pack([*if_unused, *if_empty])]]),
        }
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self, Violation> {
        Ok(match reader.u8()? {
            0 => Self::Count,
            1 => Self::Purge,
            2 => Self::Get(NonZeroU64::new(reader.u64()?), PropertiesMax(reader.u32()? as usize)),
            3 => Self::Consume(not_zero(reader.u64()?)?, Box::new(read_options(reader)?)),
            4 => Self::Cancel(not_zero(reader.u64()?)?),
            5 => read_flags(reader).map(|[if_unused, if_empty]| Self::Delete { if_unused, if_empty })?,
            _ => return Err(out_of_range()),
        })
    }
}

impl SessionFrame for GatewayFrame {
    #[inline]
    fn frame_type(&self) -> u8 {
        match self {
            Self::Opened(_) => OPENED,
            Self::Ended(_) => ENDED,
            Self::Results(_) => RESULTS,
            Self::Deliver(..) => DELIVER,
            Self::Answer(..) => ANSWER,
            Self::Event(..) => EVENT,
            Self::Progress { .. } => PROGRESS,
            Self::Notice(_) => GATEWAY_NOTICE,
        }
    }

    #[inline]
    fn write_fields(&self, out: &mut Vec<u8>) {
        match self {
            &Self::Opened(opened) => {
                let (outcome, place) = match opened {
                    Opened::Open => (0, 0),
                    Opened::OnReactor(reactor) => (1, reactor),
                    Opened::Refused(ending) => (2 + code_of(&ENDINGS, ending), 0),
                    Opened::Leader(node) => (4, node.0.get()),
                    Opened::Replicated => (5, 0),
                    Opened::Copying => (6, 0),
                };
                out.put_all([&[outcome], &place.to_be_bytes()]);
            }
            &Self::Notice(notice) => out.put_u8(code_of(&GATEWAY_NOTICES, notice)),
            &Self::Ended(ending) => out.put_u8(code_of(&ENDINGS, ending)),
            Self::Results(ranges) => {
                out.put_u16(ranges.len() as u16);
                for &ResultRange { first, count, result } in ranges {
                    out.put_all([&first.to_be_bytes(), &count.to_be_bytes(), &[code_of(&ENQUEUE_RESULTS, result)]]);
                }
            }
            Self::Deliver(consumer, delivery) => {
                out.put_u64(consumer.get());
                put_delivery(delivery, out);
            }
            Self::Answer(sequence, answer) => {
                out.put_u64(*sequence);
                answer.write(out);
            }
            &Self::Event(consumer, event) => {
                let (kind, value): (u8, u64) = match event {
                    SessionEvent::QueueDeleted => (0, 0),
                    SessionEvent::TimedOut(limit) => (1, limit.as_millis() as u64),
                    SessionEvent::TooLarge(TooLarge(bytes)) => (2, bytes as u64),
                    SessionEvent::WantsSlots(count) => (3, count.into()),
                    SessionEvent::UnusedSlots(count) => (4, count.into()),
                    SessionEvent::StartsAt(offset) => (5, offset),
                };
                out.put_all([&consumer.get().to_be_bytes(), &[kind], &value.to_be_bytes()]);
            }
            Self::Progress { handled, credited } => out.put_all([&handled.to_be_bytes(), &credited.to_be_bytes()]),
        }
    }

    #[inline]
    fn read_fields(frame_type: u8, reader: &mut Reader<'_>) -> Result<Self, Violation> {
        Ok(match frame_type {
            OPENED => Self::Opened(match (reader.u8()?, reader.u16()?) {
                (0, 0) => Opened::Open,
                (1, reactor) => Opened::OnReactor(reactor),
                (outcome @ 2..=3, 0) => Opened::Refused(ENDINGS[usize::from(outcome - 2)]),
                (4, node) => Opened::Leader(NodeNumber(NonZeroU16::new(node).ok_or_else(out_of_range)?)),
                (5, 0) => Opened::Replicated,
                (6, 0) => Opened::Copying,
                _ => return Err(out_of_range()),
            }),
            GATEWAY_NOTICE => Self::Notice(read_code(&GATEWAY_NOTICES, reader)?),
            ENDED => Self::Ended(read_code(&ENDINGS, reader)?),
            RESULTS => {
                let mut ranges = ResultRanges::new();
                for _ in 0..reader.u16()? {
                    let (first, count) = (at_most(reader.u64()?, NUMBER_MAX)?, reader.u16()?);
                    ranges.push(ResultRange { first, count, result: read_code(&ENQUEUE_RESULTS, reader)? });
                }
                Self::Results(ranges)
            }
            DELIVER => Self::Deliver(not_zero(reader.u64()?)?, read_delivery(reader)?),
            ANSWER => Self::Answer(reader.u64()?, SessionAnswer::read(reader)?),
            EVENT => {
                let consumer = not_zero(reader.u64()?)?;
                let event = match (reader.u8()?, reader.u64()?) {
                    (0, 0) => SessionEvent::QueueDeleted,
                    (1, millis) => SessionEvent::TimedOut(Duration::from_millis(millis)),
                    (2, bytes) => SessionEvent::TooLarge(TooLarge(bytes as usize)),
                    (3, count @ 1..=0xffff_ffff) => SessionEvent::WantsSlots(count as u32),
                    (4, count @ ..=0xffff_ffff) => SessionEvent::UnusedSlots(count as u32),
                    (5, offset) => SessionEvent::StartsAt(offset),
                    _ => return Err(out_of_range()),
                };
                Self::Event(consumer, event)
            }
            PROGRESS => Self::Progress { handled: reader.u64()?, credited: reader.u64()? },
            _ => return Err("a proxy's frame came from a gateway".into()),
        })
    }

    #[inline]
    fn messages(&mut self) -> Option<(&mut Run, RangeInclusive<usize>)> {
        match self {
            Self::Deliver(_, delivery) => Some((&mut delivery.message, 1..=RUN_MAX)),
            Self::Answer(_, SessionAnswer::Got { delivery, .. }) => Some((&mut delivery.message, 1..=1)),
            _ => None,
        }
    }
}

impl SessionAnswer {
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Plain(Answer::Gone) => out.put_u8(0),
            Self::Plain(Answer::Done) => out.put_u8(1),
            Self::Plain(Answer::Empty) => out.put_u8(2),
            Self::Consuming => out.put_u8(3),
            Self::Plain(Answer::Refused(error)) => {
                let code = if REFUSAL_CODES.contains(&error.code) { error.code } else { ReplyCode::InternalError };
                out.put_all([&[4], &(code as u16).to_be_bytes()]);
                out.put_long_str(error.reason.as_bytes());
            }
            Self::Plain(Answer::Counts { messages, consumers }) => {
                out.put_all([&[5], &messages.to_be_bytes(), &consumers.to_be_bytes()]);
            }
            Self::Plain(Answer::TooLarge(TooLarge(bytes))) => out.put_all([&[6], &(*bytes as u64).to_be_bytes()]),
            Self::Plain(Answer::Removed(count)) => out.put_all([&[7], &count.to_be_bytes()]),
            Self::Got { remaining, delivery } => {
                out.put_all([&[8], &remaining.to_be_bytes()]);
                put_delivery(delivery, out);
            }
            Self::Plain(Answer::Got { .. } | Answer::Consuming(_)) => unreachable!("no key crosses a link"),
        }
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self, Violation> {
        Ok(Self::Plain(match reader.u8()? {
            0 => Answer::Gone,
            1 => Answer::Done,
            2 => Answer::Empty,
            3 => return Ok(Self::Consuming),
            4 => {
                let number = reader.u16()?;
                let code = REFUSAL_CODES.into_iter().find(|code| *code as u16 == number).ok_or_else(out_of_range)?;
                Answer::Refused(code.because(text(reader.long_str()?)))
            }
            5 => Answer::Counts { messages: reader.u64()?, consumers: reader.u32()? },
            6 => Answer::TooLarge(TooLarge(reader.u64()? as usize)),
            7 => Answer::Removed(reader.u64()?),
            8 => return Ok(Self::Got { remaining: reader.u32()?, delivery: read_delivery(reader)? }),
            _ => return Err(out_of_range()),
        }))
    }
}
