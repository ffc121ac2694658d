//! Recovers a group store from files that a fuzzer has edited, and then reads and changes all that it has.
//!
//! Bytes alone would hardly ever add up to a checkpoint, an index and a log that refer to each other. So they are edits
//! to the files of a small store, which can also replace those whole.

mod edits;
mod node;

use std::sync::LazyLock;

use bytes::Bytes;

use self::edits::Files;
use self::node::{Member, Node};
use super::files::{self, Name, read_whole};
use super::{
    Answer, ClockOffset, Decision, Encoder, Holder, LOCAL_MEMBER, Paging, Request, Sender, Start, create, find_damage,
};
use crate::ids::{MemberId, NodeNumber, QueueId};
use crate::message::{Entry, Envelope, Fingerprint, Message, Millis, StreamAnswer, StreamQuery, TakenId};
use crate::store::fake_disk::small_layout;
use crate::store::{PagerAnswer, Position, Returned, format, record};
use crate::time::Time;

const QUEUE: QueueId = QueueId(0);
const STREAM: QueueId = QueueId(1);
/// How many pages, or parts of a snapshot, are asked for. Edited sums can promise any number.
const REQUESTS_MAX: usize = 16;
/// The modes of [`recover_and_read`] other than sealed edits.
const BATCH: u8 = 6;
const UNSEALED: u8 = 7;

static SAMPLE: LazyLock<Files> = LazyLock::new(sample);

fn append(seq: u64, level: u8, due: Time, encoder: &mut Encoder) {
    let message = Message::new(Envelope { properties: &[0, 0], ..Envelope::default() }, b"body");
    let entry = Entry {
        message: None,
        body_len: message.body().len() as u32,
        seq,
        enqueued: Time(1000 + seq),
        expires: Time::NEVER,
        due,
        returns: 0,
        level,
        redelivered: false,
        durable: true,
        is_tracked: true,
        death: None,
    };
    encoder.append(&entry, &message, ClockOffset(0));
}

fn give_back(seq: u64) -> Decision<'static> {
    Decision::Return { seq, state: Returned { returns: 1, due: Time::EARLIEST, death: None } }
}

/// A queue and a stream after five runs. Each of the first four leaves blocks and a checkpoint, and the last only a log.
fn sample() -> Files {
    let (layout, one) = (small_layout(), std::num::NonZeroU64::MIN);
    create(&layout).expect("the disk has no faults");
    format::create(&layout, format::CLUSTER).expect("the disk has no faults");
    let sender = Sender { node: NodeNumber(std::num::NonZeroU16::MIN), incarnation: 1, number: 1 };
    let mut queue = Member { queue: QUEUE, id: MemberId(one), last_index: 0 };
    let mut stream = Member { queue: STREAM, id: LOCAL_MEMBER, last_index: 0 };
    // The first block has two chunks.
    for (run, seqs) in (0..).zip([0..66, 66..70, 70..74, 74..78, 78..80]) {
        let (mut node, _) = Node::open(&layout).expect("the files are sound");
        let start = |member: &Member| {
            let position = Position { index: member.last_index, term: 1 };
            let start = Start { node_member: member.id, position, members: Bytes::new(), snapshot: None };
            (run % 4 == 0).then(|| Box::new(start))
        };
        let mut batch = Encoder::default();
        seqs.for_each(|seq| append(seq, (seq % 2) as u8, Time(if seq % 8 == 7 { 5000 } else { 0 }), &mut batch));
        batch.lend(Holder { sender, consumer: one }, 10 + run, one.saturating_add(run));
        batch.push(&give_back(20 + run));
        batch.push(&Decision::Remove { first_seq: 30 + run, count: 1 });
        batch.push(&Decision::Answer { sender, handled: run, received_below: 0 });
        batch.push(&Decision::TakeId(TakenId::new(Fingerprint::of(&[run as u8]), Millis(9))));
        node.commit(start(&queue), &mut queue, &mut batch);

        (5 * run..5 * run + 5).for_each(|offset| append(offset, 0, Time::EARLIEST, &mut batch));
        batch.push(&Decision::Trim(run / 3));
        batch.push(&Decision::StoreOffset("name".into(), Some(run)));
        node.commit(start(&stream), &mut stream, &mut batch);
        if run < 4 {
            node.close();
        }
    }
    let names = files::list(&layout).expect("the disk has no faults");
    let read = |name: Name| {
        let mut bytes = read_whole(&layout, &name.path(&layout)).expect("the disk has no faults");
        if let Name::Log { .. } = name {
            // An edit to what lies behind the records would seldom matter.
            bytes.truncate(record::split(&bytes).map(<[u8]>::len).sum());
        }
        (name, bytes)
    };
    Files(names.into_iter().filter(|name| !matches!(name, Name::NewLog { .. })).map(read).collect())
}

/// The first byte says what the others are: [edits](Files::edit), after which the files mostly get the right checksums, or
/// a leader's batch of decisions. It also says whether the members keep what they can read, as only voters do.
/// Returns how many messages could be read.
pub fn recover_and_read(bytes: &[u8]) -> usize {
    let (mode, rest) = bytes.split_first().unwrap_or((&0, &[]));
    let (mut files, keeps_readable) = (SAMPLE.clone(), mode & 8 != 0);
    match mode % 8 {
        BATCH => return use_store(&files, keeps_readable, Some(rest)),
        UNSEALED => files.edit(rest),
        _ => {
            files.edit(rest);
            files.seal();
        }
    }
    use_store(&files, keeps_readable, None)
}

/// Each member first commits the `decisions`.
fn use_store(files: &Files, keeps_readable: bool, decisions: Option<&[u8]>) -> usize {
    let layout = small_layout();
    files.write(&layout).expect("the disk has no faults");
    find_damage(&layout).expect("the disk has no faults");
    let Ok((mut node, members)) = Node::open(&layout) else { return 0 };
    let mut messages = 0;
    for mut member in members {
        if keeps_readable {
            node.ask(member.queue, Request::KeepReadable);
        }
        let mut batch = Encoder::default();
        if let Some(decisions) = decisions {
            batch.push_encoded(decisions);
            node.commit(None, &mut member, &mut batch);
        }
        messages += read_as_leader(&mut node, member.queue);
        copy_by_snapshot(&mut node, member.queue);
        batch.push(&give_back(65));
        batch.push(&if member.queue == STREAM {
            Decision::Trim(3)
        } else {
            Decision::Remove { first_seq: 0, count: 60 }
        });
        node.commit(None, &mut member, &mut batch);
    }
    node.tick();
    node.close();
    drop(Node::open(&layout));
    messages
}

/// Returns how many messages it got.
fn read_as_leader(node: &mut Node, queue: QueueId) -> usize {
    let image = node.ask(queue, Request::Lead { term: 1, index: 0 }).into_iter().find_map(|answer| match answer {
        Answer::Image { image, .. } => Some(image),
        _ => None,
    });
    let Some(image) = image else { return 0 };
    let mut requests = Vec::new();
    if let Some((stream, _)) = &image.stream {
        let offsets = stream.first_offset.min(image.next_seq)..image.next_seq;
        let queries = [
            StreamQuery::Seek(Time(1007)),
            StreamQuery::Trim { offsets: offsets.clone(), before: Time(1003), bytes: 40 },
            StreamQuery::Read { offsets, bytes: 1 << 30, filter: None },
        ];
        requests.extend(queries.map(Paging::Stream));
    } else {
        let lent = image.holders.iter().flat_map(|(_, held)| held).map(|(_, entry)| entry);
        requests.push(Paging::Read(image.entries.iter().chain(lent).map(|entry| entry.seq).collect()));
    }
    for first_seq in image.pages.iter().take(REQUESTS_MAX).map(|page| page.first_seq) {
        requests.extend([Paging::Look { first_seq, wanted: None }, Paging::Load { first_seq, with_bodies: true }]);
    }
    let count = |answer| match answer {
        Answer::Paged { answer: PagerAnswer::Read { bodies, .. }, .. } => {
            bodies.iter().filter(|it| it.1.is_some()).count()
        }
        Answer::Paged { answer: PagerAnswer::Loaded(page), .. } => {
            page.entries.iter().filter(|it| it.message.is_some()).count()
        }
        Answer::Paged { answer: PagerAnswer::Stream { answer: StreamAnswer::Read { messages, .. }, .. }, .. } => {
            messages.len()
        }
        _ => 0,
    };
    requests
        .into_iter()
        .flat_map(|paging| node.ask(queue, Request::Page { term: 1, after: 0, paging }))
        .map(count)
        .sum()
}

/// Sends the state to the same store, which takes it in and then drops it.
fn copy_by_snapshot(node: &mut Node, queue: QueueId) {
    node.ask(queue, Request::OpenSnapshot { snapshot: 1 });
    node.ask(queue, Request::BeginSnapshot { snapshot: 2 });
    for _ in 0..REQUESTS_MAX {
        for answer in node.ask(queue, Request::NextSnapshotPart { snapshot: 1, ends_from: 0 }) {
            if let Answer::SnapshotPart { part, .. } = answer {
                node.ask(queue, Request::AddSnapshotPart { snapshot: 2, part });
            }
        }
    }
    node.ask(queue, Request::CloseSnapshot { snapshot: 1 });
    node.ask(queue, Request::AbandonSnapshot { snapshot: 2 });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::groups::block::RECORD_BYTES;
    use crate::store::groups::block_files::Place;

    /// The queue has lost 5 of its 80, and the stream 1 of its 25.
    const MESSAGES: usize = 75 + 24;

    fn edited(name: Name, at: usize, bytes: &[u8]) -> Files {
        let mut files = SAMPLE.clone();
        files.get_mut(name).unwrap()[at..][..bytes.len()].copy_from_slice(bytes);
        files
    }

    fn sealed(mut files: Files) -> Files {
        files.seal();
        files
    }

    #[test]
    fn every_message_is_read_and_an_edit_gets_past_the_checksums() {
        assert_eq!(recover_and_read(&[]), MESSAGES);
        let (name, bytes) = SAMPLE.0.iter().find(|(name, _)| matches!(name, Name::Blocks(_))).unwrap();
        let files = edited(*name, memchr::memmem::find(bytes, b"body").unwrap(), b"B");
        assert_eq!((use_store(&files, true, None), use_store(&sealed(files), true, None)), (MESSAGES - 1, MESSAGES));
    }

    #[test]
    fn a_batch_reaches_the_blocks_of_both_members() {
        let mut bytes = vec![BATCH];
        Decision::Remove { first_seq: 2, count: 3 }.write(&mut bytes);
        assert_eq!(recover_and_read(&bytes), MESSAGES - 2 * 3);
    }

    #[test]
    fn a_malformed_message_is_passed_over_by_queue_and_stream_alike() {
        let (name, bytes) = SAMPLE.0.iter().find(|(name, _)| matches!(name, Name::Blocks(_))).unwrap();
        // The file's first message is the queue's, and its last the stream's.
        let bodies: Vec<_> = memchr::memmem::find_iter(bytes, b"\0\0\0\x04body").collect();
        for at in [bodies[0], bodies[bodies.len() - 1]] {
            assert_eq!(use_store(&sealed(edited(*name, at, &[0xff])), true, None), MESSAGES - 1);
        }
    }

    #[test]
    fn an_impossible_record_of_an_index_costs_at_most_its_chunk() {
        let (Place { file, offset }, _) = SAMPLE.blocks().into_iter().find(|(_, len)| *len == 65).unwrap();
        // The sequence number, the flags, the slice, and the body's file, offset and length. The chunk has 56 entries left.
        for (field, lost) in [(0, 56), (41, 56), (42, 56), (44, 56), (48, 1), (56, 1)] {
            let files = sealed(edited(Name::Blocks(file), offset as usize + RECORD_BYTES + field, &[0xff]));
            assert_eq!(use_store(&files, true, None), MESSAGES - lost, "field {field}");
        }
    }

    #[test]
    fn no_field_of_the_last_checkpoint_at_its_highest_or_lowest_causes_a_panic() {
        let len = SAMPLE.clone().get_mut(Name::Checkpoint).unwrap().len();
        for (at, value) in (len - 200..=len - 8).step_by(8).flat_map(|at| [(at, 0), (at, 0xff)]) {
            assert!(use_store(&sealed(edited(Name::Checkpoint, at, &[value; 8])), value == 0, None) <= 2 * MESSAGES);
        }
    }
}
