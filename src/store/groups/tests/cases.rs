//! What the store costs, and what it does with a disk that fails or is full.

use super::model::holder;
use super::*;
use crate::store::groups::Encoder;
use crate::store::{Call, FileSystem};
use crate::time::Time;

/// A node whose queues commit each batch as they write it.
struct Rig {
    node: Node,
    queues: Vec<(Model, u64)>,
}

impl Rig {
    fn new(queues: u64) -> Self {
        let (mut node, _) = Node::open(&new_disk(1), 1, false).unwrap();
        for queue in 0..queues {
            let start = start(Position::default(), Bytes::new(), None);
            node.ask(QueueId(queue), Request::Write(Write { start, ..write(1, 0, Vote::default(), 1, Vec::new()) }));
        }
        node.rest();
        node.answers.clear();
        Self { node, queues: vec![Default::default(); queues as usize] }
    }

    fn submit(&mut self, queue: QueueId, decide: impl FnOnce(&mut Model, &mut Encoder)) {
        let ((model, last), mut encoder) = (&mut self.queues[queue.0 as usize], Encoder::default());
        decide(model, &mut encoder);
        let entries: Vec<_> = encoder.finish().map(|data| LogEntry { term: 1, changes_members: false, data }).collect();
        let first_index = *last + 1;
        *last += entries.len() as u64;
        let vote = Vote { term: 1, voted_for: None, commit: *last };
        self.node.ask(queue, Request::Write(write(1, *last, vote, first_index, entries)));
    }

    fn run(&mut self, queue: QueueId, decide: impl FnOnce(&mut Model, &mut Encoder)) {
        self.submit(queue, decide);
        self.node.wait(|answer| matches!(answer, Answer::Written { .. })).unwrap();
    }

    fn fill(&mut self, count: usize, len: usize, change: impl Fn(&mut Entry)) {
        for _ in 0..count / 5 {
            self.run(A, |model, out| (0..5).for_each(|_| model.append(len, &change, out)));
        }
    }

    fn check(&mut self, queue: QueueId) {
        let (model, last) = &self.queues[queue.0 as usize];
        self.node.check(queue, *last, model).unwrap();
    }

    fn cut_power(&mut self) -> RecoveredGroups {
        self.node.disk.cut_power();
        let (node, recovered) = Node::open(&self.node.disk, 2, false).unwrap();
        self.node = node;
        recovered
    }
}

#[test]
fn all_that_has_gathered_shares_a_sync_and_idle_queues_cost_no_writes() {
    let mut rig = Rig::new(QUEUES_MAX);
    let (disk, syncs) = (rig.node.disk.clone(), rig.node.disk.syncs());
    (0..5).for_each(|queue| rig.submit(QueueId(queue), |model, out| model.append(9, |_| {}, out)));
    rig.node.store.log.step(&|_| {});
    assert_eq!((disk.syncs() - syncs, std::iter::from_fn(|| rig.node.client.take_answer()).count()), (1, 5));

    let mut alone = Rig::new(1);
    let [beside_many, beside_none] = [&mut rig, &mut alone].map(|rig| {
        rig.fill(100, 100, |_| {});
        rig.node.rest();
        let before = rig.node.disk.written_bytes();
        rig.fill(100, 100, |_| {});
        rig.node.rest();
        rig.node.disk.written_bytes() - before
    });
    assert!(beside_many < beside_none * 5 / 4, "{beside_many} bytes against {beside_none}");
}

#[test]
fn a_deep_queue_has_few_pages_and_neither_a_start_nor_an_image_reads_them() {
    let scattered = |entry: &Entry| Time(20_000 + entry.seq * 7919 % 1000);
    let kinds: [&dyn Fn(&mut Entry); 4] =
        [&|_| {}, &|entry| entry.level = (entry.seq % 30) as u8, &|entry| entry.expires = scattered(entry), &|entry| {
            entry.due = scattered(entry)
        }];
    for change in kinds {
        let mut rig = Rig::new(1);
        rig.fill(1500, 10, change);
        rig.run(A, |model, out| (0..1500).step_by(9).for_each(|seq| model.remove(seq, out)));
        rig.node.rest();
        let (disk, last) = (rig.node.disk.clone(), rig.queues[0].1);
        rig.node.close();
        disk.fail(Call::Read, ".blocks", u32::MAX);
        rig.node = Node::open(&disk, 2, false).unwrap().0;
        let (_, image) = rig.node.image(A, last).unwrap();
        assert!(image.entries.is_empty() && image.pages.len() < 1500 / 2, "{} pages", image.pages.len());
        disk.clear_faults();
        rig.check(A);
    }
}

#[test]
fn many_queues_that_grow_together_have_their_blocks_merged() {
    let mut rig = Rig::new(20);
    for queue in (0..20).cycle().take(20 * 64) {
        rig.run(QueueId(queue), |model, out| model.append(10, |_| {}, out));
    }
    for queue in (0..20).map(QueueId) {
        let pages = rig.node.image(queue, 64).unwrap().1.pages.len();
        assert!(pages <= 12, "{pages} pages");
        rig.check(queue);
    }
}

#[test]
fn an_image_that_is_on_its_way_waits_for_no_copying_of_blocks() {
    let mut rig = Rig::new(1);
    rig.fill(600, 100, |_| {});
    rig.node.rest();
    rig.run(A, |model, out| (0..600).filter(|seq| seq % 4 != 0).for_each(|seq| model.remove(seq, out)));
    while rig.node.step() {}
    let (disk, index) = (rig.node.disk.clone(), rig.queues[0].1);
    let before = disk.used_bytes(".blocks");
    rig.node.ask(A, Request::Lead { term: u64::MAX, index });
    (0..3).for_each(|_| rig.node.store.state.tick(&|_| {}));
    assert_eq!(disk.used_bytes(".blocks"), before);
    rig.node.rest();
    assert!(disk.used_bytes(".blocks") < before / 2);
    rig.check(A);
}

#[test]
fn one_old_message_keeps_little_and_a_deleted_member_only_its_mark() {
    let mut rig = Rig::new(1);
    rig.fill(600, 100, |_| {});
    rig.run(A, |model, out| {
        model.lend(300, holder(0), out);
        (0..600).filter(|seq| *seq != 300).for_each(|seq| model.remove(seq, out));
    });
    rig.node.rest();
    assert!(
        rig.node.disk.used_bytes(".blocks") < FILE_BYTES / 4 && rig.node.disk.used_bytes("groups") < 5 * FILE_BYTES
    );
    rig.cut_power();
    rig.check(A);

    rig.node.ask(A, Request::Delete);
    rig.node.rest();
    let recovered = rig.cut_power();
    assert!(recovered.members.is_empty() && recovered.deleted == [A] && rig.node.disk.paths(".blocks").is_empty());
    rig.node.ask(A, Request::Forget);
    rig.node.rest();
    assert!(rig.cut_power().deleted.is_empty());
}

#[test]
fn after_a_failed_sync_nothing_is_answered_until_a_new_file_has_it_all() {
    let mut rig = Rig::new(1);
    let before = rig.node.disk.paths(".log");
    rig.node.disk.fail(Call::Sync, ".log", 2);
    for _ in 0..60 {
        rig.submit(A, |model, out| model.append(100, |_| {}, out));
        rig.node.step();
    }
    rig.node.tick();
    rig.node.step();
    assert!(matches!(rig.node.answers[..], [Answer::Failing]) && rig.node.client.is_behind());
    rig.node.rest();
    let written = rig.node.answers.extract_if(.., |answer| matches!(answer, Answer::Written { .. })).count();
    assert!(written == 60 && matches!(rig.node.answers[..], [Answer::Failing, Answer::Working, Answer::CaughtUp]));
    assert!(rig.node.disk.paths(".log").iter().any(|path| !before.contains(path)));
    rig.cut_power();
    rig.check(A);
}

#[test]
fn while_no_block_can_be_written_the_store_fails_rather_than_fill_memory() {
    let mut rig = Rig::new(1);
    rig.node.disk.fail(Call::Write, ".blocks", u32::MAX);
    for _ in 0..200 {
        rig.submit(A, |model, out| model.append(100, |_| {}, out));
        rig.node.step();
        rig.node.tick();
    }
    let written = rig.node.answers.extract_if(.., |answer| matches!(answer, Answer::Written { .. })).count() as u64;
    assert!(written < 5 * FILE_BYTES / 100 && matches!(rig.node.answers[..], [Answer::Failing]), "{written}");

    rig.node.ask(QueueId(1), Request::BeginSnapshot { snapshot: 1 });
    let mut encoder = Encoder::default();
    Model::default().append(10, |_| {}, &mut encoder);
    rig.node.ask(QueueId(1), Request::AddSnapshotPart { snapshot: 1, part: encoder.finish().next().unwrap() });
    rig.node.wait(|answer| matches!(answer, Answer::SnapshotFailed { .. })).unwrap();

    rig.node.disk.clear_faults();
    rig.node.wait(|answer| matches!(answer, Answer::Working)).unwrap();
    rig.node.rest();
    rig.cut_power();
    rig.check(A);
}

#[test]
fn while_no_block_can_be_read_the_store_fails_rather_than_fill_memory() {
    for is_deleted in [false, true] {
        let mut rig = Rig::new(2);
        rig.fill(100, 100, |_| {});
        rig.node.rest();
        rig.node.disk.fail(Call::Read, ".blocks", u32::MAX);
        rig.run(A, |model, out| model.remove(0, out));
        // As a follower does, it goes on though the store is behind, and stops when that fails.
        let written = (0..500).position(|_| {
            rig.submit(A, |model, out| model.append(100, |_| {}, out));
            rig.node.step();
            rig.node.tick();
            rig.node.answers.iter().any(|answer| matches!(answer, Answer::Failing))
        });
        assert!(written.is_some_and(|written| written as u64 <= 5 * FILE_BYTES / 100), "{written:?}");
        // More is on its way than one sync takes.
        (0..FILE_BYTES / 100).for_each(|_| rig.submit(A, |model, out| model.append(100, |_| {}, out)));

        if is_deleted {
            rig.node.ask(A, Request::Forget)
        } else {
            rig.node.disk.clear_faults()
        }
        rig.node.wait(|answer| matches!(answer, Answer::Working)).unwrap();
        rig.node.rest();
        rig.node.answers.clear();
        assert!(!rig.node.client.is_behind());
        rig.run(QueueId(1), |model, out| model.append(100, |_| {}, out));
        rig.cut_power();
        rig.check(if is_deleted { QueueId(1) } else { A });
    }
}

#[test]
fn a_snapshot_is_given_up_only_once_a_new_one_would_be_shorter_than_its_spool() {
    for is_consumed in [false, true] {
        let mut rig = Rig::new(1);
        rig.node.ask(A, Request::OpenSnapshot { snapshot: 1 });
        for seq in 0..400 {
            rig.run(A, |model, out| model.append(100, |_| {}, out));
            if is_consumed {
                rig.run(A, |model, out| model.remove(seq, out));
                assert!(rig.node.disk.used_bytes("scratch") < 12 * FILE_BYTES);
            }
        }
        let failures = rig.node.answers.iter().filter(|answer| matches!(answer, Answer::SnapshotFailed { .. }));
        assert_eq!(failures.count(), usize::from(is_consumed));
        rig.check(A);
    }
}

#[test]
fn a_queue_that_has_filled_the_disk_can_be_consumed() {
    let mut rig = Rig::new(1);
    rig.fill(1000, 100, |_| {});
    rig.node.disk.leave_free(0);
    let (disk, full) = (rig.node.disk.clone(), rig.node.disk.used_bytes("groups"));
    for first in (0..1000).step_by(5) {
        rig.run(A, |model, out| (first..first + 5).for_each(|seq| model.lend(seq, holder(0), out)));
        rig.run(A, |model, out| (first..first + 5).for_each(|seq| model.remove(seq, out)));
        if first % 50 == 0 {
            rig.node.tick();
        }
    }
    rig.node.rest();
    assert!(disk.used_bytes("groups") < full / 10 && !disk.paths("reserve").is_empty());
    rig.cut_power();
    rig.check(A);
}

#[test]
fn a_lost_file_is_noticed() {
    for part in ["checkpoint", ".log", ".blocks"] {
        let mut rig = Rig::new(1);
        rig.fill(100, 100, |_| {});
        let disk = rig.node.disk.clone();
        rig.node.close();
        disk.paths(part).iter().for_each(|path| disk.remove(path).unwrap());
        let damage = find_damage(&layout(&disk)).unwrap();
        assert_eq!(damage.is_some(), part != ".blocks");
        let (_, recovered) = Node::open(&disk, 2, damage.is_some()).unwrap();
        let damaged: Vec<_> = recovered.members.iter().map(|member| member.is_damaged).collect();
        assert_eq!(damaged, if part == "checkpoint" { vec![] } else { vec![part == ".blocks"] });
        assert!(part != "checkpoint" || !disk.paths("damaged").is_empty());
    }
}

#[test]
fn an_only_voter_keeps_its_state_under_a_new_id() {
    [1, 1 << 50].into_iter().for_each(keep_state_under_a_new_id);
}

fn keep_state_under_a_new_id(entries_past_log: u64) {
    let mut rig = Rig::new(1);
    rig.fill(50, 100, |_| {});
    let position = Position { index: rig.queues[0].1 + entries_past_log, term: 7 };
    let start = start(position, "alone".into(), None);
    rig.node.ask(A, Request::Write(Write { start, ..write(2, 0, Vote { term: 7, ..Vote::default() }, 0, Vec::new()) }));
    rig.node.wait(|answer| matches!(answer, Answer::Written { .. })).unwrap();
    let found = rig.cut_power().members.remove(0);
    assert_eq!((found.member, found.applied, found.members), (member(2), position, "alone".into()));
    rig.check(A);
}
