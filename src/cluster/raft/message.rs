//! What the members of a group send each other, and its frame.

use std::num::NonZeroU64;

use bytes::Bytes;

use super::{Violation, require};
use crate::amqp::{Put, Reader};
use crate::ids::MemberId;
use crate::store::LogEntry;

/// The bytes of an entry in a frame, besides its data.
pub(super) const ENTRY_HEADER_BYTES: u64 = 13;

/// No term or index comes near this. The crate adds to them without a check for overflow.
pub const COUNTER_MAX: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind {
    Append = 1,
    AppendResponse,
    Heartbeat,
    HeartbeatResponse,
    PreVote,
    PreVoteResponse,
    Vote,
    VoteResponse,
    TimeoutNow,
}

impl MessageKind {
    pub(super) const ALL: [Self; 9] = [
        Self::Append,
        Self::AppendResponse,
        Self::Heartbeat,
        Self::HeartbeatResponse,
        Self::PreVote,
        Self::PreVoteResponse,
        Self::Vote,
        Self::VoteResponse,
        Self::TimeoutNow,
    ];

    /// Whether it goes on the link for entries. The other kinds must not wait behind those.
    pub fn is_replication(self) -> bool {
        matches!(self, Self::Append | Self::AppendResponse)
    }
}

/// The fields are the crate's, and each kind uses only some of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RaftMessage {
    pub group: u64,
    pub from: MemberId,
    pub to: MemberId,
    pub kind: MessageKind,
    pub term: u64,
    pub log_term: u64,
    pub index: u64,
    pub commit: u64,
    pub commit_term: u64,
    pub reject: bool,
    pub reject_hint: u64,
    pub context: Bytes,
    /// They have the indexes that follow `index`.
    pub entries: Vec<LogEntry>,
}

impl RaftMessage {
    pub const FRAME: u8 = 18;

    /// Appends the frame's fields.
    pub fn encode(&self, out: &mut Vec<u8>) {
        for field in [self.group, self.from.0.get(), self.to.0.get()] {
            out.put_u64(field);
        }
        out.put_u8(self.kind as u8);
        for field in [self.term, self.log_term, self.index, self.commit, self.commit_term] {
            out.put_u64(field);
        }
        out.put_u8(self.reject.into());
        out.put_u64(self.reject_hint);
        out.put_short_str(&self.context);
        out.put_u16(self.entries.len().try_into().expect("an append's size bounds its entries"));
        for entry in &self.entries {
            out.put_u64(entry.term);
            out.put_u8(entry.changes_members.into());
            out.put_long_str(&entry.data);
        }
    }

    pub fn decode(fields: &[u8]) -> Result<Self, Violation> {
        let mut reader = Reader::new(fields);
        let message = Self::read(&mut reader)?;
        reader.finish()?;
        Ok(message)
    }

    pub fn read(reader: &mut Reader<'_>) -> Result<Self, Violation> {
        let mut message = Self {
            group: reader.u64()?,
            from: read_member(reader)?,
            to: read_member(reader)?,
            kind: read_kind(reader)?,
            term: reader.u64()?,
            log_term: reader.u64()?,
            index: reader.u64()?,
            commit: reader.u64()?,
            commit_term: reader.u64()?,
            reject: read_flag(reader)?,
            reject_hint: reader.u64()?,
            context: Bytes::copy_from_slice(reader.short_str()?),
            entries: Vec::new(),
        };
        for _ in 0..reader.u16()? {
            message.entries.push(LogEntry {
                term: reader.u64()?,
                changes_members: read_flag(reader)?,
                data: Bytes::copy_from_slice(reader.long_str()?),
            });
        }
        Ok(message)
    }

    /// Checks what must hold whatever the receiver's state.
    pub(super) fn check(&self) -> Result<(), Violation> {
        require(self.from != self.to, "a Raft message is from its own receiver")?;
        // The crate takes a message without a term for one of its own.
        require(self.term != 0, "a Raft message has no term")?;
        let counters = [self.term, self.log_term, self.index, self.commit, self.commit_term, self.reject_hint];
        require(counters.iter().all(|&counter| counter <= COUNTER_MAX), "a term or an index is out of range")?;
        if self.kind != MessageKind::Append {
            return require(self.entries.is_empty(), "a Raft message has entries, and is not an append");
        }
        // The crate gives an index past its log the term 0, so such an append would seem to match.
        require((self.index == 0) == (self.log_term == 0), "an append follows an entry that has no term")?;
        let terms = self.entries.iter().map(|entry| entry.term);
        let terms = [self.log_term.max(1)].into_iter().chain(terms).chain([self.term]);
        require(terms.is_sorted(), "the terms of an append's entries fall, or pass the leader's")
    }
}

pub fn read_member(reader: &mut Reader) -> Result<MemberId, Violation> {
    NonZeroU64::new(reader.u64()?).map(MemberId).ok_or("a member id is zero".into())
}

fn read_kind(reader: &mut Reader) -> Result<MessageKind, Violation> {
    let code = reader.u8()?;
    MessageKind::ALL.into_iter().find(|&kind| kind as u8 == code).ok_or("a Raft message has an unknown kind".into())
}

pub fn read_flag(reader: &mut Reader) -> Result<bool, Violation> {
    let flags = reader.u8()?;
    require(flags <= 1, "a member's message has an unknown flag")?;
    Ok(flags == 1)
}
