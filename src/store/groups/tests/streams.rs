//! Streams in the group store: their queries, power cuts, damage, and what their length costs.

use std::ops::Range;

use super::model::entry;
use super::*;
use crate::amqp::{Name, Properties, TableBuilder};
use crate::message::{Envelope, Message, StreamAnswer, StreamFilter, StreamQuery, offset_of};
use crate::seeded::rng::Rng;
use crate::seeded::seeds;
use crate::store::groups::{Decision, Encoder, LOCAL_MEMBER, RecoveredStream, StreamState};
use crate::store::{Call, FileSystem, format};
use crate::time::Time;

/// A message is made from its offset, so a test needs no copy of it. Three in a row arrive at one time.
fn arrival(offset: u64) -> Time {
    Time(1000 + offset / 3 * 10)
}

fn body(offset: u64) -> Vec<u8> {
    vec![offset as u8; if offset % 97 == 96 { 1500 } else { offset as usize % 23 }]
}

fn bytes_of(offsets: Range<u64>) -> u64 {
    offsets.map(|offset| body(offset).len() as u64).sum()
}

fn append(offset: u64, encoder: &mut Encoder) {
    let (mut headers, mut properties) = (TableBuilder::default(), Vec::new());
    headers.put("x-stream-filter-value", if offset.is_multiple_of(5) { "fifth" } else { "other" });
    Properties { headers: Some(headers.view()), ..Properties::default() }.write(&mut properties);
    let message = Message::new(Envelope { properties: &properties, ..Envelope::default() }, &body(offset));
    let entry = Entry { enqueued: arrival(offset), ..entry(offset, message.body().len()) };
    encoder.append(&entry, &message, ClockOffset(0));
}

/// What a stream's batches add up to.
#[derive(Clone, Debug, Default, PartialEq)]
struct Contents {
    state: StreamState,
    next: u64,
}

/// Streams without groups, as a reactor writes them.
struct Rig {
    node: Node,
    /// For each stream, the index of its last entry, and its contents after each batch since the last that was answered.
    streams: Vec<(u64, Vec<Contents>)>,
}

impl Rig {
    fn new(seed: u64, streams: usize) -> Self {
        let disk = new_disk(seed);
        format::create(&layout(&disk), format::SINGLE).unwrap();
        Self { node: Node::open(&disk, seed, false).unwrap().0, streams: vec![(0, vec![Contents::default()]); streams] }
    }

    fn contents(&self, queue: QueueId) -> Contents {
        self.streams[queue.0 as usize].1.last().unwrap().clone()
    }

    fn submit(&mut self, queue: QueueId, added: u64, trimmed: u64) {
        let (Contents { mut state, next }, mut encoder) = (self.contents(queue), Encoder::default());
        (next..next + added).for_each(|offset| append(offset, &mut encoder));
        state.first_offset = next.min(state.first_offset + trimmed);
        encoder.push(&Decision::Trim(state.first_offset));
        let (name, offset) = (Name::from(&[next as u8 % 3][..]), Some(next).filter(|next| next % 7 != 0));
        encoder.push(&Decision::StoreOffset(name.clone(), offset));
        state.stored_offsets.remove(&name);
        state.stored_offsets.extend(offset.map(|offset| (name, offset)));

        let (last, history) = &mut self.streams[queue.0 as usize];
        history.push(Contents { state, next: next + added });
        let entries: Vec<_> = encoder.finish().map(|data| LogEntry { term: 1, changes_members: false, data }).collect();
        let (start, first_index) = (start(Position::default(), Bytes::new(), None).filter(|_| *last == 0), *last + 1);
        *last += entries.len() as u64;
        let (vote, offset) = (Vote { term: 1, voted_for: None, commit: *last }, ClockOffset(0));
        let write = Write { member: LOCAL_MEMBER, number: *last, start, vote, offset, first_index, entries };
        self.node.ask(queue, Request::Write(write));
    }

    fn write(&mut self, queue: QueueId, added: u64, trimmed: u64) -> Result<(), Stop> {
        self.submit(queue, added, trimmed);
        let last = (queue, self.streams[queue.0 as usize].0);
        self.node.wait(|answer| matches!(*answer, Answer::Written { queue, number } if (queue, number) == last))?;
        self.streams[queue.0 as usize].1 = vec![self.contents(queue)];
        Ok(())
    }

    fn fill(&mut self, count: u64) {
        (0..count / 50).for_each(|_| self.write(A, 50, 0).unwrap());
    }

    /// Each stream must be as after one of its batches, and no earlier one than the last that was answered.
    fn restart(&mut self, seed: u64) {
        self.node.disk.crash_after(u64::MAX);
        let (node, recovered) = Node::open(&self.node.disk, seed, false).unwrap();
        assert!(recovered.members.is_empty());
        self.node = node;
        for (index, (last, history)) in (0..).zip(&mut self.streams) {
            let (mut contents, mut bytes) = (Contents::default(), 0);
            *last = 0;
            if let Some(RecoveredStream { applied, image, .. }) =
                recovered.local_streams.iter().find(|stream| stream.queue == QueueId(index))
            {
                (contents.state, bytes) = image.stream.clone().unwrap();
                (contents.next, *last) = (image.next_seq, *applied);
            }
            assert!(history.contains(&contents), "{contents:?} is none of {history:?}");
            assert_eq!(bytes, bytes_of(contents.state.first_offset..contents.next));
            *history = vec![contents];
        }
    }

    fn ask(&mut self, queue: QueueId, query: impl Fn() -> StreamQuery) -> Result<StreamAnswer, Stop> {
        let (term, _) = self.node.image(queue, 0)?;
        match self.node.page(queue, term, || Paging::Stream(query()))? {
            Answer::Paged { answer: PagerAnswer::Stream { answer, .. }, .. } => Ok(answer),
            other => panic!("{other:?}"),
        }
    }

    /// Returns the offsets that it has found, having checked each message.
    fn read(&mut self, queue: QueueId, mut offsets: Range<u64>, filter: Option<&str>) -> Result<Vec<u64>, Stop> {
        let (filter, mut found) = (filter.map(|it| Arc::new(StreamFilter::new(vec![it.into()], false))), Vec::new());
        while !offsets.is_empty() {
            let query = || StreamQuery::Read { offsets: offsets.clone(), bytes: 4000, filter: filter.clone() };
            let StreamAnswer::Read { looked_at, messages } = self.ask(queue, query)? else {
                panic!("a read has failed")
            };
            assert!(looked_at.start == offsets.start && !looked_at.is_empty());
            for it in messages {
                let expected = (Some(it.offset), arrival(it.offset), &body(it.offset)[..]);
                assert_eq!((offset_of(&it.message), it.arrived, it.message.body()), expected);
                found.push(it.offset);
            }
            offsets.start = looked_at.end;
        }
        Ok(found)
    }

    fn check(&mut self, queue: QueueId, rng: &mut Rng) -> Result<(), Stop> {
        let Contents { state: StreamState { first_offset: first, .. }, next } = self.contents(queue);
        if first == next {
            return Ok(());
        }
        assert_eq!(self.read(queue, 0..next, None)?, Vec::from_iter(first..next));
        let from = rng.in_range(first as usize..next as usize) as u64;
        let fifths = Vec::from_iter((from..next).filter(|offset| offset.is_multiple_of(5)));
        assert_eq!(self.read(queue, from..next, Some("fifth"))?, fifths);

        let time = Time(rng.in_range(900..arrival(next).0 as usize + 50) as u64);
        let late = (first..next).find(|offset| arrival(*offset) >= time).unwrap_or(next);
        assert_eq!(self.ask(queue, || StreamQuery::Seek(time))?, StreamAnswer::Found(late));

        let excess = rng.in_range(0..3000) as u64;
        let small = (first..next).find(|offset| bytes_of(first..*offset) >= excess).unwrap_or(next - 1);
        let answer = self.ask(queue, || StreamQuery::Trim { offsets: first..next, before: time, bytes: excess })?;
        let StreamAnswer::Trim { first: kept, bytes, oldest } = answer else { panic!("{answer:?}") };
        assert_eq!(bytes, bytes_of(first..kept));
        match oldest {
            Some(oldest) => assert_eq!((kept, oldest), (late.max(small), arrival(kept))),
            None => assert!(first < kept && kept <= late.max(small)),
        }
        Ok(())
    }
}

#[test]
fn what_was_answered_outlasts_power_cuts_and_every_query_is_exact() {
    let run = |seed| {
        let (mut rig, mut rng) = (Rig::new(seed, 3), Rng::new(seed));
        for _ in 0..8 {
            rig.node.disk.crash_after(rng.in_range(0..250) as u64);
            let _ = (0..40).try_for_each(|_| {
                let (queue, added) = (QueueId(rng.in_range(0..3) as u64), rng.pick(&[0, 1, 2, 7, 30]));
                match rng.in_range(0..10) {
                    0 => rig.submit(queue, added, 0),
                    1 => _ = rig.node.tick(),
                    2 => rig.node.disk.fail(rng.pick(&[Call::Write, Call::Sync, Call::SyncDir]), "groups", 1),
                    3 => return rig.write(queue, added, 0).and_then(|()| rig.check(queue, &mut rng)),
                    _ => return rig.write(queue, added, rng.pick(&[0, 0, 0, 1, 25])),
                }
                Ok(())
            });
            rig.node.disk.clear_faults();
            if rng.one_in(3) {
                rig.node.disk.kill()
            } else {
                rig.node.disk.cut_power()
            }
            rig.restart(rng.u64());
            (0..3).for_each(|queue| rig.check(QueueId(queue), &mut rng).unwrap());
        }
    };
    seeds::run_all(0..12, run, drop);
}

#[test]
fn a_long_stream_costs_a_start_no_read_and_a_seek_a_few_and_its_space_comes_back() {
    let mut rig = Rig::new(1, 1);
    assert_eq!(format::read(&layout(&rig.node.disk)).unwrap(), Some(format::SINGLE));
    rig.fill(5000);
    assert_eq!(format::read(&layout(&rig.node.disk)).unwrap(), Some(format::CLUSTER));
    rig.node.rest();
    rig.node.disk.cut_power();
    rig.node.disk.fail(Call::Read, ".blocks", u32::MAX);
    rig.restart(2);
    rig.node.disk.clear_faults();
    for offset in [0, 1500, 3333, 4998] {
        let reads = rig.node.disk.reads();
        assert_eq!(rig.ask(A, || StreamQuery::Seek(arrival(offset))), Ok(StreamAnswer::Found(offset)));
        assert!(rig.node.disk.reads() - reads <= 3);
    }
    let before = rig.node.disk.used_bytes(".blocks");
    rig.write(A, 0, 4500).unwrap();
    rig.node.rest();
    assert!(rig.node.disk.used_bytes(".blocks") < before / 5);
    rig.check(A, &mut Rng::new(1)).unwrap();
}

#[test]
fn many_streams_share_a_sync() {
    let mut rig = Rig::new(1, 12);
    (0..12).for_each(|queue| rig.write(QueueId(queue), 0, 0).unwrap());
    let syncs = rig.node.disk.syncs();
    (0..12).for_each(|queue| rig.submit(QueueId(queue), 1, 0));
    rig.node.store.log.step(&|_| {});
    rig.node.store.log.step(&|_| {});
    assert_eq!(std::iter::from_fn(|| rig.node.client.take_answer()).count(), 12);
    assert!(rig.node.disk.syncs() - syncs < 6);
}

#[test]
fn damage_takes_only_the_messages_that_it_hits_and_no_offset_is_used_again() {
    for seed in 0..8 {
        let (mut rig, mut rng) = (Rig::new(seed, 1), Rng::new(seed));
        rig.fill(600);
        rig.node.rest();
        rig.node.disk.cut_power();
        let path = rng.any(rig.node.disk.paths(".blocks")).unwrap();
        if seed % 2 == 0 {
            rig.node.disk.remove(&path).unwrap();
        } else {
            let file = rig.node.disk.open(&path).unwrap();
            file.write(rng.in_range(0..file.size().unwrap() as usize - 8) as u64, b"damaged!").unwrap();
        }
        let (node, recovered) = Node::open(&rig.node.disk, 2, false).unwrap();
        rig.node = node;
        assert_eq!(recovered.local_streams[0].image.next_seq, 600);
        rig.write(A, 10, 0).unwrap();
        let found = rig.read(A, 0..610, None).unwrap();
        assert!(found.is_sorted_by(|a, b| a < b) && found.len() >= 500 && found.ends_with(&[608, 609]), "{found:?}");
        rig.write(A, 0, 605).unwrap();
        assert_eq!(rig.read(A, 0..610, None).unwrap(), [605, 606, 607, 608, 609]);
    }
}

#[test]
fn a_stream_starts_though_its_log_trims_a_block_that_is_lost() {
    let mut rig = Rig::new(1, 1);
    rig.fill(600);
    rig.node.rest();
    rig.write(A, 1, 10).unwrap();
    rig.node.disk.cut_power();
    rig.node.disk.paths(".blocks").iter().for_each(|path| rig.node.disk.remove(path).unwrap());
    let (node, recovered) = Node::open(&rig.node.disk, 2, false).unwrap();
    rig.node = node;
    let image = &recovered.local_streams[0].image;
    assert_eq!((image.stream.as_ref().unwrap().0.first_offset, image.next_seq), (10, 601));
    assert_eq!(rig.read(A, 0..601, None).unwrap(), [600]);
}

#[test]
fn a_small_read_looks_at_little_even_if_its_filter_takes_nothing() {
    let mut rig = Rig::new(1, 1);
    rig.fill(200);
    let filter = Some(Arc::new(StreamFilter::new(vec!["absent".into()], false)));
    let answer = rig.ask(A, || StreamQuery::Read { offsets: 0..200, bytes: 100, filter: filter.clone() });
    let Ok(StreamAnswer::Read { looked_at, messages }) = answer else { panic!("{answer:?}") };
    assert!(messages.is_empty() && (1..20).contains(&looked_at.end), "{looked_at:?}");
    assert!(rig.read(A, 0..200, Some("absent")).unwrap().is_empty());
}

#[test]
fn a_read_that_fails_is_answered_and_can_be_asked_again() {
    let mut rig = Rig::new(1, 1);
    rig.fill(200);
    rig.node.rest();
    rig.node.disk.fail(Call::Read, ".blocks", 1);
    assert_eq!(rig.ask(A, || StreamQuery::Read { offsets: 0..9, bytes: 99, filter: None }), Ok(StreamAnswer::Failed));
    rig.check(A, &mut Rng::new(1)).unwrap();
}

#[test]
fn a_snapshot_has_the_messages_the_first_offset_and_the_names() {
    let (mut rig, copy) = (Rig::new(1, 2), QueueId(1));
    rig.fill(500);
    rig.write(A, 3, 130).unwrap();
    rig.node.ask(A, Request::OpenSnapshot { snapshot: 1 });
    rig.node.ask(copy, Request::BeginSnapshot { snapshot: 2 });
    // The source goes on meanwhile.
    rig.write(A, 4, 60).unwrap();
    let position = loop {
        rig.node.ask(A, Request::NextSnapshotPart { snapshot: 1, ends_from: 0 });
        let answer = rig.node.wait(|answer| matches!(answer, Answer::SnapshotPart { .. }));
        let Ok(Answer::SnapshotPart { part, end, .. }) = answer else { panic!("{answer:?}") };
        rig.node.ask(copy, Request::AddSnapshotPart { snapshot: 2, part });
        rig.node.wait(|answer| matches!(answer, Answer::SnapshotPartTaken { .. })).unwrap();
        if let Some(end) = end {
            break end.position;
        }
    };
    let install =
        write(1, 1, Vote { term: 1, voted_for: None, commit: position.index }, position.index + 1, Vec::new());
    let start = start(position, Bytes::new(), Some(2));
    rig.node.ask(copy, Request::Write(Write { start, offset: ClockOffset(0), ..install }));
    rig.node.wait(|answer| matches!(*answer, Answer::Written { queue, .. } if queue == copy)).unwrap();
    let (contents, (_, image)) = (rig.contents(A), rig.node.image(copy, 0).unwrap());
    assert_eq!((image.stream, image.next_seq), (Some((contents.state.clone(), bytes_of(190..507))), 507));
    rig.streams[1].1 = vec![contents];
    (0..20).for_each(|seed| rig.check(copy, &mut Rng::new(seed)).unwrap());
}
