//! Data directories of each format, which every later build must open. They are never regenerated.

use std::collections::BTreeSet;

use super::*;
use crate::store::definitions::copy::{self, Contents};
use crate::store::layout::{Layout, LogName};
use crate::store::recovery::scan::Scan;
use crate::store::{Disk, Vote, format};

fn copy_tree(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for name in Disk.list(from).unwrap() {
        let (from, to) = (from.join(&name), to.join(&name));
        if from.is_dir() { copy_tree(&from, &to) } else { _ = std::fs::copy(from, to).unwrap() }
    }
}

fn kinds_of_record(logs: &Path) -> BTreeSet<u8> {
    let mut kinds = BTreeSet::new();
    for name in Disk.list(logs).unwrap() {
        let bytes = std::fs::read(logs.join(&name)).unwrap();
        kinds.extend(Scan::new(&bytes, LogName::parse(&name).unwrap()).records(&bytes).map(|(_, record)| record[8]));
    }
    kinds
}

/// The message that the fixture fans out, with every field in use.
fn elaborate(seq: u64) -> Entry {
    let envelope = Envelope {
        exchange: b"x",
        routing_key: b"k",
        annotations: b"\0\0\0\x01\0\0\0\x02\x01h",
        properties: b"\x10\x00\x02",
    };
    let message = Message::new(envelope, b"fanned out");
    Entry {
        expires: Time(900),
        due: Time(800),
        returns: 1,
        level: 7,
        redelivered: true,
        death: Some(DeathReason::DeliveryLimit),
        ..entry_of(seq, message)
    }
}

#[test]
fn a_directory_of_format_1_opens() {
    let scratch = tempfile::tempdir().unwrap();
    copy_tree(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/store-format-1"), scratch.path());
    assert_eq!(kinds_of_record(&scratch.path().join("log")), (1..=10).collect());
    let directory = Directory::open(Arc::new(Disk), scratch.path()).unwrap();
    assert_eq!(directory.definitions().unwrap(), [("a".into(), "first".into()), ("b".into(), "second".into())]);
    assert_eq!(directory.epoch(), 3);

    let reactor_of = BTreeMap::from([(A, 0), (B, 0), (QueueId(3), 0), (QueueId(4), 0)]);
    let (mut store, mut queues) = directory.recover(1, &reactor_of).unwrap().remove(0);
    queues.iter_mut().for_each(|queue| fill_in_bodies(&mut store, queue.id, &mut queue.entries));
    let [a, b, elsewhere, dropped] = queues.try_into().unwrap();
    let returned =
        Entry { returns: 2, due: Time(500), redelivered: true, death: Some(DeathReason::Rejected), ..entry(8) };
    assert_eq!(a.entries, [returned, entry(9), elaborate(40)]);
    assert_eq!(
        (b.entries, elsewhere.entries, dropped.entries),
        (vec![Entry { seq: 0, ..elaborate(40) }], vec![entry(1)], vec![])
    );

    let pages: Vec<_> = a.pages.iter().map(|page| (page.first_seq, page.count, page.body_bytes)).collect();
    assert_eq!(pages, [(20, 10, 260), (30, 10, 260)]);
    store.engine.run(&mut Batch { ops: [20, 30].map(|first_seq| load(A, first_seq)).into(), ..Batch::default() });
    let mut loaded = Vec::new();
    run_until_idle(std::slice::from_mut(&mut store), &mut |answer| {
        if let PagerAnswer::Loaded(page) = answer {
            loaded.extend(page.entries);
        }
    });
    assert!(loaded.into_iter().eq((20..40).map(entry)));
    assert_eq!(std::fs::read(scratch.path().join("format")).unwrap(), b"leveret storage format 2\n");
    assert!(!scratch.path().join("damaged").exists());
}

pub(super) fn fixture_on_fake_disk(name: &str, seed: u64) -> FakeDisk {
    let (disk, fixture) = (FakeDisk::new(seed), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name));
    for dir in ["", "log", "segments"] {
        let (from, to) = (fixture.join(dir), Path::new("/data").join(dir));
        disk.create_dir(&to).unwrap();
        // Git keeps no empty directory.
        let names = if from.exists() { Disk.list(&from).unwrap() } else { Vec::new() };
        for name in names.iter().filter(|name| from.join(name).is_file()) {
            let file = disk.create(&to.join(name)).unwrap();
            file.write(0, &std::fs::read(from.join(name)).unwrap()).and_then(|()| file.sync()).unwrap();
        }
        disk.sync_dir(&to).unwrap();
    }
    disk
}

/// Starts two stores with the fixtures' four queues.
fn recover_fixture(disk: &FakeDisk) -> Result<Vec<(Store, Vec<RecoveredQueue>)>, Error> {
    open(disk)?.recover(2, &BTreeMap::from([(A, 0), (B, 1), (QueueId(3), 0), (QueueId(4), 1)]))
}

/// Every entry of every queue, with its body. A crash marks them as redelivered, so all are marked here.
fn everything(disk: &FakeDisk) -> BTreeMap<(QueueId, u64), Entry> {
    let mut all = BTreeMap::new();
    for (mut store, queues) in recover_fixture(disk).unwrap() {
        for RecoveredQueue { id, mut entries, pages, .. } in queues {
            fill_in_bodies(&mut store, id, &mut entries);
            entries.extend(pages.iter().flat_map(|page| peek(&mut store, id, page.first_seq)));
            for entry in entries {
                assert!(entry.message.is_some());
                assert!(all.insert((id, entry.seq), Entry { redelivered: true, ..entry }).is_none());
            }
        }
    }
    all
}

/// The upgrade, and then a run that turns a page of format 1 into one of format 2, and frees what is dead.
fn upgrade(disk: &FakeDisk) {
    let Ok(recovered) = recover_fixture(disk) else { return };
    let mut stores: Vec<_> = recovered.into_iter().map(|(store, _)| store).collect();
    let mut ops = vec![Op::Load { queue: A, first_seq: 20, with_bodies: false }];
    while !ops.is_empty() {
        stores[0].engine.run(&mut Batch { ops: std::mem::take(&mut ops), ..Batch::default() });
        run_until_idle(&mut stores, &mut |answer| {
            if let PagerAnswer::Loaded(Loaded { queue, entries, .. }) = answer {
                ops.push(Op::Spill { queue, entries });
            }
        });
    }
    stores.into_iter().for_each(Store::close);
}

#[test]
fn a_power_cut_at_any_point_of_the_upgrade_loses_nothing() {
    let expected = everything(&fixture_on_fake_disk("store-format-1", 0));
    assert_eq!(expected.len(), 25);
    for calls in 0.. {
        let disk = fixture_on_fake_disk("store-format-1", calls);
        disk.crash_after(calls);
        upgrade(&disk);
        let has_crashed = disk.has_crashed();
        disk.cut_power();
        let is_upgraded = contents(&disk, Path::new("/data/format")) == b"leveret storage format 2\n";
        assert!(is_upgraded || disk.paths("/00000003-").is_empty(), "format 1 has new files after {calls} calls");
        assert_eq!(everything(&disk), expected, "after {calls} calls");
        assert_eq!(disk.paths("damaged").len(), 0, "after {calls} calls");
        if !has_crashed {
            return assert!(is_upgraded && calls > 50);
        }
    }
}

#[test]
fn the_upgrade_needs_no_free_space() {
    let disk = fixture_on_fake_disk("store-format-1", 0);
    disk.leave_free(0);
    assert!(recover_fixture(&disk).is_ok());
    upgrade(&disk);
    disk.cut_power();
    assert_eq!(everything(&disk), everything(&fixture_on_fake_disk("store-format-1", 0)));
}

/// What `store-format-2` has in queue `B` beyond what it took over from `store-format-1`.
fn added_in_format_2() -> [Vec<Entry>; 4] {
    let delayed = |seq| Entry { due: Time(1000 - seq), level: seq as u8 % 2, ..entry(seq) };
    let flagged = Message::new(Envelope { annotations: b"\0\0\0\x01\0\0\0\0\x01", ..Envelope::default() }, b"flagged");
    let in_log = vec![entry(100), entry_of(101, flagged)];
    [in_log, (110..113).map(entry).collect(), (120..125).map(entry).collect(), (130..134).rev().map(delayed).collect()]
}

/// It is `store-format-1` after an upgrade and two more runs, so it has bodies in every kind of file, and holes.
#[test]
fn a_directory_of_format_2_opens() {
    let logs = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/store-format-2/log");
    assert!(kinds_of_record(&logs).is_superset(&[2, 4, 5, 6, 11, 12].into()));
    let mut expected = everything(&fixture_on_fake_disk("store-format-1", 0));
    expected
        .extend(added_in_format_2().concat().into_iter().map(|it| ((B, it.seq), Entry { redelivered: true, ..it })));
    let disk = fixture_on_fake_disk("store-format-2", 0);
    assert_eq!(everything(&disk), expected);
    assert_eq!(disk.paths("damaged").len(), 0);

    let rig = Rig::start(fixture_on_fake_disk("store-format-2", 0));
    let pages: Vec<_> = rig.b.pages.iter().map(|page| (page.first_seq, page.count, page.due)).collect();
    assert_eq!(pages, [(133, 4, Some(Time(867)))]);
    assert_eq!(rig.b.entries[1..], added_in_format_2()[..3].concat());
}

/// The broker's own tests read its rows and messages. This one reads what a recovery would erase.
#[test]
fn a_directory_of_format_3_opens() {
    let disk = fixture_on_fake_disk("broker-format-3", 0);
    let layout = Layout { fs: Arc::new(disk), root: "/data".into(), sizes: Sizes::TINY };
    assert_eq!(format::read(&layout).unwrap(), Some(3));
    let Contents { state, has_rows, is_copy } = copy::contents(&layout).unwrap();
    assert!(has_rows && is_copy && !state.is_removed && !state.may_discard);
    let identity = state.identity.clone().unwrap();
    assert_eq!((&*identity.name, identity.number.0.get(), identity.former_cluster), ("a", 1, None));
    assert_eq!(identity.cluster.0.get(), 0x04c7_e957_7d59_89d5_1fcb_0159_4560_9f81);
    assert_eq!(state.vote, Vote { term: 2, voted_for: Some(identity.member.unwrap()), commit: 25 });
    let places = [state.log_start, state.applied, state.last()].map(|at| (at.index, at.term));
    assert_eq!(places, [(1, 1), (25, 2), (26, 2)]);
    // Each of the two other nodes became a learner, and then a voter.
    assert_eq!(state.log.iter().filter(|entry| entry.changes_members).count(), 4);
}
