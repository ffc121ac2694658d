//! What the members of a queue's group say to each other, and its encoding. One frame carries many groups' messages.

use std::num::{NonZeroU16, NonZeroU64};

use bytes::Bytes;

use super::roster::Roster;
use crate::amqp::{Put, Reader};
use crate::cluster::Violation;
use crate::cluster::raft::{COUNTER_MAX, MessageKind, RaftMessage, read_flag, read_member};
use crate::ids::{MemberId, NodeNumber, QueueId};
use crate::store::Position;
use crate::store::groups::ClockOffset;
use crate::time::Time;

/// The type of the frame. Its fields are the sender's clock, and then messages to its end.
pub const FRAME: u8 = 96;
/// Bounds the work that one frame causes.
pub const MESSAGES_MAX: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// An append and a heartbeat have a note, and no other kind does.
    Raft(RaftMessage, Option<LeaderNote>),
    /// From a member that does not lead, or a former one that is about to start its group anew. A leader answers with a heartbeat.
    Wake {
        from: MemberId,
        term: u64,
        /// Whom the sender takes for the leader.
        leader: Option<MemberId>,
        /// A node that reaches the sender, and has lost that leader.
        cut_off: Option<NodeNumber>,
    },
    /// The sender's node has no member, and would like one with this id.
    Admit {
        id: MemberId,
        former: Option<Former>,
    },
    /// The sender's node has no member, and is not wanted. It says so to one that is looking for a leader.
    Absent,
    /// The leader's roster lacks this member, as of this index.
    Removed {
        id: MemberId,
        index: u64,
    },
    SnapshotPart(Box<SnapshotPart>),
    SnapshotReply {
        snapshot: u64,
        outcome: SnapshotOutcome,
    },
}

/// What a leader tells a follower besides Raft's own fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaderNote {
    pub offset: ClockOffset,
    /// Every member has the log up to this index, so the next leader will not need it either.
    pub stored_by_all: u64,
    /// The follower may sleep, if its log ends at the message's commit index.
    pub may_sleep: bool,
}

/// A member that may no longer vote, and whose data its node still has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Former {
    pub id: MemberId,
    /// The last entry of its log.
    pub end: Position,
    pub is_damaged: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SnapshotPart {
    pub to: MemberId,
    pub term: u64,
    /// The sender's number for the snapshot.
    pub snapshot: u64,
    /// Parts are counted from 0.
    pub number: u64,
    pub offset: ClockOffset,
    pub bytes: Bytes,
    pub end: Option<(Position, Roster)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotOutcome {
    PartTaken,
    /// The receiver has all up to this index.
    Done(u64),
    Failed,
}

/// A message with the other end of its way: the receiver of one that is to be sent, or the sender of one that has come.
#[derive(Clone, Debug)]
pub struct Envelope {
    pub queue: QueueId,
    pub node: NodeNumber,
    /// The one that has the member there. It is unknown until that has sent something.
    pub reactor: Option<u16>,
    pub message: Message,
}

impl Message {
    /// The bytes of entries or of a snapshot that it holds.
    pub fn payload_len(&self) -> usize {
        match self {
            Self::Raft(message, _) => message.entries.iter().map(|entry| entry.data.len()).sum(),
            Self::SnapshotPart(part) => part.bytes.len(),
            _ => 0,
        }
    }

    /// Turns an offset from the sender's clock into one from the receiver's. The reading `sent` is taken to be as new
    /// as `now`. It is really older, so the receiver's queue clock is never ahead, and no deadline is shortened.
    pub fn translate_offset(&mut self, sent: Time, now: Time) {
        let offset = match self {
            Self::Raft(_, Some(note)) => &mut note.offset,
            Self::SnapshotPart(part) => &mut part.offset,
            _ => return,
        };
        offset.0 = offset.0.wrapping_add(sent.0.wrapping_sub(now.0).cast_signed());
    }

    pub fn encode(&self, queue: QueueId, out: &mut Vec<u8>) {
        let mut begin = |kind| {
            out.put_u8(kind);
            out.put_u64(queue.0);
        };
        match self {
            Self::Raft(message, note) => {
                // Raft's fields begin with the group.
                out.put_u8(1);
                message.encode(out);
                if let Some(note) = note {
                    put_all(out, [note.offset.0.cast_unsigned(), note.stored_by_all]);
                    out.put_u8(note.may_sleep.into());
                }
            }
            Self::Wake { from, term, leader, cut_off } => {
                begin(2);
                put_all(out, [from.0.get(), *term, leader.map_or(0, |id| id.0.get())]);
                out.put_u16(cut_off.map_or(0, |node| node.0.get()));
            }
            Self::Admit { id, former } => {
                begin(3);
                put_all(out, [id.0.get(), former.map_or(0, |former| former.id.0.get())]);
                if let Some(former) = former {
                    put_all(out, [former.end.index, former.end.term]);
                    out.put_u8(former.is_damaged.into());
                }
            }
            Self::Absent => begin(7),
            Self::Removed { id, index } => {
                begin(4);
                put_all(out, [id.0.get(), *index]);
            }
            Self::SnapshotPart(part) => {
                begin(5);
                put_all(out, [part.to.0.get(), part.term, part.snapshot, part.number, part.offset.0.cast_unsigned()]);
                out.put_long_str(&part.bytes);
                out.put_u8(part.end.is_some().into());
                if let Some((position, roster)) = &part.end {
                    put_all(out, [position.index, position.term]);
                    out.put_long_str(&roster.encode());
                }
            }
            Self::SnapshotReply { snapshot, outcome } => {
                begin(6);
                out.put_u64(*snapshot);
                match outcome {
                    SnapshotOutcome::PartTaken => out.put_u8(0),
                    SnapshotOutcome::Done(index) => {
                        out.put_u8(1);
                        out.put_u64(*index);
                    }
                    SnapshotOutcome::Failed => out.put_u8(2),
                }
            }
        }
    }

    pub fn decode(reader: &mut Reader<'_>) -> Result<(QueueId, Self), Violation> {
        let kind = reader.u8()?;
        if kind == 1 {
            return read_raft(reader);
        }
        let queue = QueueId(reader.u64()?);
        let message = match kind {
            2 => Self::Wake {
                from: read_member(reader)?,
                term: read_counter(reader)?,
                leader: NonZeroU64::new(reader.u64()?).map(MemberId),
                cut_off: NonZeroU16::new(reader.u16()?).map(NodeNumber),
            },
            3 => Self::Admit { id: read_member(reader)?, former: read_former(reader)? },
            4 => Self::Removed { id: read_member(reader)?, index: read_counter(reader)? },
            5 => Self::SnapshotPart(Box::new(read_snapshot_part(reader)?)),
            6 => Self::SnapshotReply {
                snapshot: reader.u64()?,
                outcome: match reader.u8()? {
                    0 => SnapshotOutcome::PartTaken,
                    1 => SnapshotOutcome::Done(read_counter(reader)?),
                    2 => SnapshotOutcome::Failed,
                    _ => return Err("a snapshot has an unknown outcome".into()),
                },
            },
            7 => Self::Absent,
            _ => return Err("a group's message has an unknown kind".into()),
        };
        Ok((queue, message))
    }
}

fn put_all<const N: usize>(out: &mut Vec<u8>, fields: [u64; N]) {
    fields.into_iter().for_each(|field| out.put_u64(field));
}

fn read_raft(reader: &mut Reader<'_>) -> Result<(QueueId, Message), Violation> {
    let message = RaftMessage::read(reader)?;
    for entry in message.entries.iter().filter(|entry| entry.changes_members) {
        Roster::decode(&entry.data)?;
    }
    let note = match message.kind {
        MessageKind::Append | MessageKind::Heartbeat => Some(LeaderNote {
            offset: ClockOffset(reader.u64()?.cast_signed()),
            stored_by_all: read_counter(reader)?,
            may_sleep: read_flag(reader)?,
        }),
        _ => None,
    };
    Ok((QueueId(message.group), Message::Raft(message, note)))
}

fn read_former(reader: &mut Reader<'_>) -> Result<Option<Former>, Violation> {
    let Some(id) = NonZeroU64::new(reader.u64()?).map(MemberId) else { return Ok(None) };
    Ok(Some(Former { id, end: read_position(reader)?, is_damaged: read_flag(reader)? }))
}

fn read_snapshot_part(reader: &mut Reader<'_>) -> Result<SnapshotPart, Violation> {
    let mut part = SnapshotPart {
        to: read_member(reader)?,
        term: read_counter(reader)?,
        snapshot: reader.u64()?,
        number: read_counter(reader)?,
        offset: ClockOffset(reader.u64()?.cast_signed()),
        bytes: Bytes::copy_from_slice(reader.long_str()?),
        end: None,
    };
    if read_flag(reader)? {
        let position = read_position(reader)?;
        if position.index == 0 || !(1..=part.term).contains(&position.term) {
            return Err("a snapshot's term or index is out of range".into());
        }
        part.end = Some((position, Roster::decode(reader.long_str()?)?));
    }
    Ok(part)
}

fn read_counter(reader: &mut Reader<'_>) -> Result<u64, Violation> {
    Some(reader.u64()?).filter(|counter| *counter <= COUNTER_MAX).ok_or("a term or an index is out of range".into())
}

fn read_position(reader: &mut Reader<'_>) -> Result<Position, Violation> {
    Ok(Position { index: read_counter(reader)?, term: read_counter(reader)? })
}

/// Whatever decodes is encoded as the same bytes.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let mut reader = Reader::new(bytes);
    if let Ok((queue, message)) = Message::decode(&mut reader) {
        let mut encoded = Vec::new();
        message.encode(queue, &mut encoded);
        assert_eq!(encoded, bytes[..bytes.len() - reader.rest().len()]);
    }
}
