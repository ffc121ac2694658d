//! Turns ids, entries, members and messages into the crate's types, and back.

use std::num::NonZeroU64;

use raft::eraftpb::{ConfState, Entry, EntryType, Message, MessageType, Snapshot};

use super::{Members, MessageKind, RaftMessage};
use crate::ids::MemberId;
use crate::store::{LogEntry, Position};

pub(super) fn member_id(id: u64) -> Option<MemberId> {
    NonZeroU64::new(id).map(MemberId)
}

/// The crate parses the data of a change of members as protobuf. So that stays empty, and our bytes go in the context.
pub(super) fn to_crate_entry(index: u64, entry: LogEntry) -> Entry {
    let plain = Entry { index, term: entry.term, ..Entry::default() };
    if entry.changes_members {
        Entry { entry_type: EntryType::EntryConfChange, context: entry.data, ..plain }
    } else {
        Entry { data: entry.data, ..plain }
    }
}

pub(super) fn from_crate_entry(entry: &Entry) -> LogEntry {
    let changes_members = entry.entry_type != EntryType::EntryNormal;
    let data = if changes_members { &entry.context } else { &entry.data };
    LogEntry { term: entry.term, changes_members, data: data.clone() }
}

pub(super) fn to_crate_members(members: &Members) -> ConfState {
    ConfState {
        voters: members.voters.iter().map(|id| id.0.get()).collect(),
        learners: members.learners.iter().map(|id| id.0.get()).collect(),
        ..ConfState::default()
    }
}

pub(super) fn to_crate_snapshot(at: Position, members: &Members) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (at.index, at.term);
    metadata.set_conf_state(to_crate_members(members));
    snapshot
}

fn to_crate_kind(kind: MessageKind) -> MessageType {
    match kind {
        MessageKind::Append => MessageType::MsgAppend,
        MessageKind::AppendResponse => MessageType::MsgAppendResponse,
        MessageKind::Heartbeat => MessageType::MsgHeartbeat,
        MessageKind::HeartbeatResponse => MessageType::MsgHeartbeatResponse,
        MessageKind::PreVote => MessageType::MsgRequestPreVote,
        MessageKind::PreVoteResponse => MessageType::MsgRequestPreVoteResponse,
        MessageKind::Vote => MessageType::MsgRequestVote,
        MessageKind::VoteResponse => MessageType::MsgRequestVoteResponse,
        MessageKind::TimeoutNow => MessageType::MsgTimeoutNow,
    }
}

pub(super) fn to_crate_message(message: RaftMessage) -> Message {
    let entries = (message.index + 1..).zip(message.entries).map(|(index, entry)| to_crate_entry(index, entry));
    Message {
        msg_type: to_crate_kind(message.kind),
        from: message.from.0.get(),
        to: message.to.0.get(),
        term: message.term,
        log_term: message.log_term,
        index: message.index,
        commit: message.commit,
        commit_term: message.commit_term,
        reject: message.reject,
        reject_hint: message.reject_hint,
        context: message.context,
        entries: entries.collect(),
        ..Message::default()
    }
}

pub(super) fn from_crate_message(group: u64, message: Message) -> RaftMessage {
    let kind = MessageKind::ALL.into_iter().find(|&kind| to_crate_kind(kind) == message.msg_type);
    RaftMessage {
        group,
        from: member_id(message.from).expect("the crate names the sender"),
        to: member_id(message.to).expect("the crate names the receiver"),
        kind: kind.expect("a follower is given nothing that it would forward"),
        term: message.term,
        log_term: message.log_term,
        index: message.index,
        commit: message.commit,
        commit_term: message.commit_term,
        reject: message.reject,
        reject_hint: message.reject_hint,
        entries: message.entries.iter().map(from_crate_entry).collect(),
        context: message.context,
    }
}
