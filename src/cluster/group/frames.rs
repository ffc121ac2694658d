//! The frames of the catalog group, as values.

use bytes::Bytes;

use crate::amqp::{Put, Reader};
use crate::catalog::{Outcome, put_outcome, read_outcome};
use crate::cluster::raft::RaftMessage;
use crate::cluster::{LinkKind, Links, Violation};
use crate::ids::LinkKey;
use crate::store::Position;
use crate::time::Time;

const PING: u8 = 16;
const GOODBYE: u8 = 17;
const ASK_LEASE: u8 = 19;
const GRANT: u8 = 20;
const SUBMIT: u8 = 32;
const VERDICT: u8 = 33;
const APPLIED: u8 = 34;
const RELEASED: u8 = 35;
const SNAPSHOT_BEGIN: u8 = 36;
const SNAPSHOT_PART: u8 = 37;
const SNAPSHOT_END: u8 = 38;
const SNAPSHOT_TAKEN: u8 = 39;

/// What a node says of itself in each ping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub is_ready: bool,
    pub has_memory_alarm: bool,
    pub has_disk_alarm: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Ping {
    /// By the sender's lease clock.
    pub time: Time,
    /// The latest time that it had from the receiver, and for how many nanoseconds it has had that.
    pub echo: Option<(Time, u64)>,
    pub applied: u64,
    pub health: Health,
}

/// A request for a lease, which its grant repeats.
#[derive(Clone, Copy, Debug)]
pub struct Ask {
    pub incarnation: u64,
    /// By the asker's lease clock.
    pub time: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotState {
    GoingOn = 0,
    Done = 1,
    Failed = 2,
}

#[derive(Debug)]
pub enum GroupFrame {
    Ping(Ping),
    Goodbye,
    Raft(RaftMessage),
    AskLease(Ask),
    Grant { ask: Ask, index: u64 },
    Submit { term: u64, job: u64, is_last: bool, part: Bytes },
    Verdict { term: u64, job: u64, index: u64, outcome: Outcome },
    Applied { index: u64, first_open_job: u64 },
    Released { index: u64 },
    SnapshotBegin { term: u64, at: Position },
    SnapshotPart(Bytes),
    SnapshotEnd,
    SnapshotTaken { index: u64, parts: u32, state: SnapshotState },
}

impl GroupFrame {
    pub fn link_kind(&self) -> LinkKind {
        match self {
            Self::Raft(message) if message.kind.is_replication() => LinkKind::Catalog,
            _ if self.frame_type() < SUBMIT => LinkKind::Control,
            _ => LinkKind::Catalog,
        }
    }

    pub fn send(&self, link: LinkKey, links: &mut Links) {
        links.send(link, self.frame_type(), |out| self.put_fields(out));
    }

    fn frame_type(&self) -> u8 {
        match self {
            Self::Ping(_) => PING,
            Self::Goodbye => GOODBYE,
            Self::Raft(_) => RaftMessage::FRAME,
            Self::AskLease(_) => ASK_LEASE,
            Self::Grant { .. } => GRANT,
            Self::Submit { .. } => SUBMIT,
            Self::Verdict { .. } => VERDICT,
            Self::Applied { .. } => APPLIED,
            Self::Released { .. } => RELEASED,
            Self::SnapshotBegin { .. } => SNAPSHOT_BEGIN,
            Self::SnapshotPart(_) => SNAPSHOT_PART,
            Self::SnapshotEnd => SNAPSHOT_END,
            Self::SnapshotTaken { .. } => SNAPSHOT_TAKEN,
        }
    }

    fn put_fields(&self, out: &mut Vec<u8>) {
        let mut put = |fields: &[u64]| fields.iter().for_each(|field| out.put_u64(*field));
        match self {
            Self::Ping(Ping { time, echo, applied, health }) => {
                let (echo, delay) = echo.unwrap_or_default();
                put(&[time.0, echo.0, delay, *applied]);
                let Health { is_ready, has_memory_alarm, has_disk_alarm } = *health;
                out.put_u8(u8::from(is_ready) | u8::from(has_memory_alarm) << 1 | u8::from(has_disk_alarm) << 2);
            }
            Self::Goodbye | Self::SnapshotEnd => {}
            Self::Raft(message) => message.encode(out),
            Self::AskLease(ask) => put(&[ask.incarnation, ask.time.0]),
            Self::Grant { ask, index } => put(&[ask.incarnation, ask.time.0, *index]),
            Self::Submit { term, job, is_last, part } => {
                put(&[*term, *job]);
                out.put_u8(u8::from(*is_last));
                out.extend_from_slice(part);
            }
            Self::Verdict { term, job, index, outcome } => {
                put(&[*term, *job, *index]);
                put_outcome(outcome, out);
            }
            Self::Applied { index, first_open_job } => put(&[*index, *first_open_job]),
            Self::Released { index } => put(&[*index]),
            Self::SnapshotBegin { term, at } => put(&[*term, at.index, at.term]),
            Self::SnapshotPart(bytes) => out.extend_from_slice(bytes),
            Self::SnapshotTaken { index, parts, state } => {
                put(&[*index]);
                out.put_u32(*parts);
                out.put_u8(*state as u8);
            }
        }
    }

    pub fn parse(frame_type: u8, fields: &[u8]) -> Result<Self, Violation> {
        let mut reader = Reader::new(fields);
        let read_ask = |reader: &mut Reader<'_>| -> Result<Ask, Violation> {
            Ok(Ask { incarnation: reader.u64()?, time: Time(reader.u64()?) })
        };
        let frame = match frame_type {
            RaftMessage::FRAME => return Ok(Self::Raft(RaftMessage::decode(fields)?)),
            SNAPSHOT_PART => return Ok(Self::SnapshotPart(Bytes::copy_from_slice(fields))),
            SUBMIT => {
                let (term, job, is_last @ (0 | 1)) = (reader.u64()?, reader.u64()?, reader.u8()?) else {
                    return Err("a Submit has an unknown flag".into());
                };
                return Ok(Self::Submit {
                    term,
                    job,
                    is_last: is_last == 1,
                    part: Bytes::copy_from_slice(reader.rest()),
                });
            }
            PING => {
                let (time, echo, delay, applied) = (reader.u64()?, reader.u64()?, reader.u64()?, reader.u64()?);
                let flags @ 0..8 = reader.u8()? else { return Err("a Ping has an unknown flag".into()) };
                let health = Health {
                    is_ready: flags & 1 != 0,
                    has_memory_alarm: flags & 2 != 0,
                    has_disk_alarm: flags & 4 != 0,
                };
                Self::Ping(Ping { time: Time(time), echo: (echo != 0).then_some((Time(echo), delay)), applied, health })
            }
            GOODBYE => Self::Goodbye,
            ASK_LEASE => Self::AskLease(read_ask(&mut reader)?),
            GRANT => Self::Grant { ask: read_ask(&mut reader)?, index: reader.u64()? },
            VERDICT => Self::Verdict {
                term: reader.u64()?,
                job: reader.u64()?,
                index: reader.u64()?,
                outcome: read_outcome(&mut reader).ok_or("a Verdict has no outcome")?,
            },
            APPLIED => Self::Applied { index: reader.u64()?, first_open_job: reader.u64()? },
            RELEASED => Self::Released { index: reader.u64()? },
            SNAPSHOT_BEGIN => {
                Self::SnapshotBegin { term: reader.u64()?, at: Position { index: reader.u64()?, term: reader.u64()? } }
            }
            SNAPSHOT_END => Self::SnapshotEnd,
            SNAPSHOT_TAKEN => Self::SnapshotTaken {
                index: reader.u64()?,
                parts: reader.u32()?,
                state: match reader.u8()? {
                    0 => SnapshotState::GoingOn,
                    1 => SnapshotState::Done,
                    2 => SnapshotState::Failed,
                    _ => return Err("a snapshot has an unknown state".into()),
                },
            },
            _ => return Err("a frame has an unknown type".into()),
        };
        reader.finish()?;
        Ok(frame)
    }
}

/// Whatever parses must be written back as a frame that parses to the same.
#[cfg(any(test, fuzzing))]
pub fn fuzz_frame(frame_type: u8, fields: &[u8]) {
    let Ok(frame) = GroupFrame::parse(frame_type, fields) else { return };
    let mut written = Vec::new();
    frame.put_fields(&mut written);
    let again = GroupFrame::parse(frame.frame_type(), &written).expect("it was written here");
    assert_eq!(format!("{frame:?}"), format!("{again:?}"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_of_any_length_parse_or_are_refused() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (frame_type, len) in (PING..=SNAPSHOT_TAKEN).flat_map(|it| (0..80).map(move |len| (it, len))) {
            for highest in [0, 1, 255] {
                fuzz_frame(frame_type, &(0..len).map(|_| rng.u8(..=highest)).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn a_ping_has_the_specified_bytes() {
        let health = Health { is_ready: true, has_memory_alarm: false, has_disk_alarm: true };
        let mut fields = Vec::new();
        GroupFrame::Ping(Ping { time: Time(1), echo: Some((Time(2), 3)), applied: 4, health }).put_fields(&mut fields);
        assert_eq!(fields, [&[1u64, 2, 3, 4].map(u64::to_be_bytes).concat()[..], &[5]].concat());
    }
}
