//! Bodies that leave memory and come back, when nothing is wrong with the disk.

use super::*;

fn without_body(entry: Entry) -> Entry {
    Entry { message: None, ..entry }
}

#[test]
fn the_store_keeps_no_clone_of_an_evicted_or_a_read_body() {
    let mut rig = Rig::new();
    let [durable, transient] = [0, 1].map(message);
    rig.run([Op::Append { queue: A, entry: entry_of(0, durable.clone()) }]);
    let evicts = [(0, &durable), (1, &transient)].map(|(seq, it)| Op::Evict { queue: A, seq, message: it.clone() });
    let outcome = rig.run(evicts);
    assert_eq!(durable.clone_count() + transient.clone_count(), 2 + outcome.ops.len() + outcome.released.len());
    drop(outcome);
    let read = rig.run([1, 0].map(|seq| Op::Read { queue: A, seqs: vec![seq] })).read;
    assert_eq!(read, [[(1, Some(transient))], [(0, Some(durable))]]);
    assert!(read.iter().flatten().all(|(_, message)| message.as_ref().unwrap().clone_count() == 1));
}

#[test]
fn a_body_is_written_once() {
    let mut rig = Rig::new();
    rig.run(appends(A, 0..5).chain(evicts(A, 0..5)));
    let once = rig.disk.used_bytes(".seg");
    rig.assert_readable(A, 0..5);
    rig.run(evicts(A, 0..5));
    assert_eq!(rig.disk.used_bytes(".seg"), once);

    // Three have their bodies, and two do not.
    let entries = (0..5).map(|seq| if seq < 3 { entry(seq) } else { without_body(entry(seq)) }).collect();
    rig.run([Op::Spill { queue: A, entries }]);
    assert_eq!(rig.disk.used_bytes(".seg"), once + 5 * u64::from(crate::store::record::ENTRY_BYTES));
    let loaded = rig.run([Op::Load { queue: A, first_seq: 0, with_bodies: false }]).loaded.remove(0);
    assert!(loaded.entries.into_iter().eq((0..5).map(entry).map(without_body)));
    rig.assert_readable(A, 0..5);
}

#[test]
fn adjacent_bodies_are_read_in_one_call_and_removed_ones_are_left_out() {
    let mut rig = Rig::new();
    rig.run(evicts(A, 0..8).chain(removes(A, 3..4)));
    let before = rig.disk.reads();
    let read = rig.run([Op::Read { queue: A, seqs: vec![7, 3, 0, 4, 1] }]).read;
    assert_eq!(read, [[7, 0, 4, 1].map(|seq| (seq, Some(message(seq))))]);
    assert_eq!(rig.disk.reads() - before, 1);
}

#[test]
fn transient_entries_cost_no_record_and_no_sync() {
    let mut rig = Rig::new();
    let syncs = rig.disk.syncs();
    let entries = (100..200).map(|seq| Entry { durable: false, is_tracked: false, ..entry(seq) }).collect();
    rig.run(evicts(A, 0..100).chain([Op::Spill { queue: A, entries }]));
    assert!(rig.load(A, 100).iter().all(|entry| entry.is_tracked && !entry.durable));
    rig.assert_readable(A, 0..200);
    rig.run(removes(A, 0..200));
    rig.idle();
    assert_eq!((rig.disk.syncs(), rig.disk.paths(".log").len(), rig.disk.paths(".seg").len()), (syncs, 0, 0));
}

#[test]
fn a_fan_out_keeps_one_body_however_its_queues_let_go_of_it() {
    let message = Message::new(Envelope::default(), &[7; 1000]);
    let queues = || (1..=20).map(QueueId);
    let mut rig = Rig::new();
    rig.run(queues().map(|queue| Op::Append { queue, entry: entry_of(0, message.clone()) }));
    for queue in queues() {
        let spill = Op::Spill { queue, entries: vec![entry_of(0, message.clone())] };
        rig.run([if queue.0 % 2 == 1 { Op::Evict { queue, seq: 0, message: message.clone() } } else { spill }]);
        rig.idle();
    }
    assert!(rig.disk.used_bytes(".seg") < 2000);
    rig.run(queues().skip(2).map(|queue| Op::DropQueue { queue }));
    rig.idle();
    let mut rig = rig.crash();
    let in_b = rig.b.entries.pop().unwrap_or_else(|| rig.load(B, 0).remove(0));
    assert!([&rig.a.entries[0], &in_b].iter().all(|entry| entry.message.as_ref() == Some(&message)));
}

#[test]
fn a_body_is_written_again_if_its_copy_has_been_freed_or_will_never_be_synced() {
    for is_freed in [false, true] {
        let message = message(0);
        let mut rig = Rig::new();
        rig.run([Op::Append { queue: A, entry: entry_of(0, message.clone()) }]);
        rig.run(is_freed.then(|| Op::Append { queue: B, entry: entry_of(0, message.clone()) }));
        rig.run([Op::Evict { queue: B, seq: 0, message: message.clone() }]);
        rig.run(removes(B, 0..u64::from(is_freed)));
        rig.idle();
        rig.run([Op::Evict { queue: A, seq: 0, message }]);
        rig.flow(B, 10..300);
        rig.idle();
        let has_body = |log: Vec<u8>| memchr::memmem::find(&log, body(0).as_bytes()).is_some();
        assert!(!rig.disk.paths(".log").iter().any(|path| has_body(contents(&rig.disk, path))));
        assert_eq!(rig.crash().all_of_a(), [0]);
    }
}

#[test]
fn the_log_is_synced_without_the_pager_and_says_when_that_is_behind() {
    let mut rig = Rig::new();
    let gauges = rig.store.engine.gauges();
    for (seqs, is_behind) in [(0..5, false), (5..50, true)] {
        let mut batch = Batch { ops: appends(A, seqs.clone()).chain(evicts(A, seqs)).collect(), ..Batch::default() };
        rig.store.engine.run(&mut batch);
        assert_eq!((batch.log_fault, rig.store.engine.is_pager_behind()), (None, is_behind));
    }
    assert!(rig.disk.paths(".seg").is_empty() && gauges.unwritten_bytes() > 50 * 26);
    assert!(rig.store.pager.step(&mut drop));
    assert_eq!((gauges.unwritten_bytes(), rig.store.engine.is_pager_behind()), (0, false));
    assert_eq!(rig.crash().all_of_a(), (0..50).collect::<Vec<_>>());
}

#[test]
fn a_page_that_is_dropped_while_it_is_loaded_is_answered_and_gone() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..1);
    assert_eq!(rig.run([load(A, 0), Op::DropPage { queue: A, first_seq: 0 }]).loaded[0].entries.len(), 10);
    rig.idle();
    assert_eq!(rig.disk.paths(".seg").len(), 0);
    assert_eq!(rig.crash().all_of_a().len(), 0);
}

#[test]
fn a_tracked_entry_takes_about_100_bytes_which_come_back() {
    const COUNT: u64 = 30_000;
    let disk = FakeDisk::new(1);
    let directory =
        Directory::open_with(Arc::new(disk), Path::new("/data"), Sizes { reserve_bytes: 0, ..Sizes::STANDARD });
    let mut stores = [directory.unwrap().recover(1, &BTreeMap::new()).unwrap().remove(0).0];
    let mut memory_after = |ops: Vec<Op>| {
        stores[0].engine.run(&mut Batch { ops, ..Batch::default() });
        run_until_idle(&mut stores, &mut drop);
        stores[0].engine.gauges().memory_bytes() as u64
    };
    let buffers = 3 * Sizes::STANDARD.step_bytes;
    let held = memory_after(appends(A, 0..COUNT).chain(evicts(A, 0..COUNT)).collect());
    assert!((80 * COUNT..100 * COUNT + buffers).contains(&held), "{held}");
    assert!(memory_after(removes(A, 0..COUNT).collect()) < buffers);
}
