//! Calls to the disk that fail.

use super::*;
use crate::store::Call;

#[test]
fn a_failed_write_or_sync_confirms_nothing_and_the_log_goes_on() {
    for (call, times) in [(Call::Write, 1), (Call::Write, 5), (Call::Sync, 1), (Call::Sync, 2)] {
        let mut rig = Rig::new();
        rig.run(appends(A, 0..3));
        rig.disk.fail(call, ".log", times);
        let fault = rig.attempt(appends(A, 3..9).chain(removes(A, 0..1))).batch.log_fault.unwrap();
        assert!(fault.contains("cannot write the log") && fault.contains("check the disk"), "{fault}");
        rig.disk.clear_faults();
        rig.run(appends(A, 9..10));
        let mut rig = rig.crash();
        assert_eq!(rig.all_of_a(), [1, 2, 9]);
        assert_eq!(rig.disk.paths("damaged").len(), 0);
    }
}

#[test]
fn while_a_write_fails_its_page_can_be_loaded_and_other_spills_come_back() {
    let mut rig = Rig::new();
    rig.run(appends(A, 0..20));
    rig.disk.fail(Call::Write, ".seg", u32::MAX);
    rig.run([spill(A, 0..10)]);
    let outcome = rig.attempt([spill(A, 10..20), load(A, 10)]);
    assert!(outcome.spill_fault.is_some() && outcome.log_fault.is_none() && outcome.loaded.is_empty());
    assert_eq!((outcome.unspilled.len(), &outcome.unspilled[0].entries), (1, &(10..20).map(entry).collect()));
    assert_eq!(rig.load(A, 0), (0..10).map(entry).collect::<Vec<_>>());
    rig.run(removes(A, 0..18));
    rig.idle();
    assert_eq!((rig.disk.paths(".seg").len(), rig.store.engine.is_stalled()), (0, false));
    assert_eq!(rig.crash().all_of_a(), [18, 19]);
}

#[test]
fn evicted_bodies_that_the_disk_refuses_stay_readable_and_are_written_later() {
    for is_full in [false, true] {
        let mut rig = Rig::new();
        rig.run(appends(A, 0..20));
        if is_full {
            rig.disk.leave_free(0)
        } else {
            rig.disk.fail(Call::Write, ".seg", u32::MAX)
        }
        rig.attempt(evicts(A, 0..10));
        assert!(rig.attempt(evicts(A, 10..20).chain(evicts(B, 0..5))).spill_fault.is_some());
        assert!(rig.store.engine.is_stalled() && !rig.store.engine.is_pager_behind());
        rig.assert_readable(A, 0..20);
        rig.assert_readable(B, 0..5);

        rig.disk.clear_faults();
        rig.disk.leave_free(u64::MAX);
        let mut released = 0;
        run_until_idle(std::slice::from_mut(&mut rig.store), &mut |answer| {
            if let PagerAnswer::Released(messages) = answer {
                released += messages.iter().filter(|message| message.clone_count() == 1).count();
            }
        });
        assert_eq!((released, rig.store.engine.is_stalled()), (25, false));
        rig.assert_readable(B, 0..5);
        rig.flow(B, 10..300);
        rig.idle();
        assert_eq!(rig.crash().all_of_a(), (0..20).collect::<Vec<_>>());
    }
}

#[test]
fn pages_and_bodies_whose_sync_failed_are_written_again() {
    for seed in 0..8 {
        let mut rig = Rig::start(FakeDisk::new(seed));
        rig.disk.fail(Call::Sync, ".seg", 2);
        rig.backlog(A, 0..1);
        rig.run(appends(A, 10..20).chain(evicts(A, 10..20)));
        rig.store.engine.segments.request_sync();
        (0..3).for_each(|_| rig.idle());
        assert!(!rig.store.engine.is_stalled());
        rig.flow(B, 0..300);
        rig.idle();
        assert!(rig.disk.used_bytes(".log") < IDLE_LOG_BYTES);
        assert_eq!(rig.crash().all_of_a(), (0..20).collect::<Vec<_>>());
    }
}

#[test]
fn a_body_is_not_freed_before_its_removal_is_safe() {
    for seed in 0..16 {
        let mut rig = Rig::start(FakeDisk::new(seed));
        rig.run(appends(A, 0..60).chain(evicts(A, 0..60)));
        rig.flow(B, 0..100);
        rig.idle();
        rig.commit_pages();
        let before = rig.disk.used_bytes(".seg");
        rig.store.engine.run(&mut Batch { ops: removes(A, 1..60).collect(), ..Batch::default() });
        while rig.disk.used_bytes(".seg") == before {
            assert!(rig.store.engine.maintain() | rig.store.pager.step(&mut drop));
        }
        assert_eq!(rig.crash().all_of_a(), [0]);
    }
}

#[test]
fn what_a_start_found_only_in_the_cache_survives_a_power_cut() {
    for seed in 0..16 {
        let mut rig = Rig::start(FakeDisk::new(seed));
        rig.run(appends(A, 0..1));
        // The process dies after the failed sync, before it has cut the file back.
        rig.disk.fail(Call::Sync, ".log", 1);
        rig.disk.crash_after(2);
        assert!(rig.attempt(appends(A, 1..10)).log_fault.is_some());
        rig.disk.kill();
        let mut rig = Rig::start(rig.disk);
        assert_eq!(rig.all_of_a().len(), 10);
        assert_eq!(rig.crash().all_of_a().len(), 10);
    }
}

#[test]
fn a_read_that_fails_can_be_asked_again() {
    for call in [Call::Read, Call::Name] {
        let mut rig = Rig::new();
        rig.run(appends(A, 0..3).chain(evicts(A, 0..3)));
        rig.disk.fail(call, ".seg", 1);
        let outcome = rig.run([Op::Read { queue: A, seqs: vec![2, 0] }]);
        assert_eq!((outcome.read.len(), outcome.unread), (0, vec![A]));
        rig.assert_readable(A, 0..3);
    }
}

#[test]
fn nothing_inherited_is_freed_while_a_page_cannot_be_counted() {
    let mut rig = Rig::new();
    rig.run(appends(A, 0..100).chain(evicts(A, 0..100)).chain([spill(A, 0..100)]));
    let disk = rig.stop();
    disk.fail(Call::Read, ".seg", u32::MAX);
    let mut rig = Rig::start(disk);
    rig.idle();
    assert!(rig.store.engine.is_stalled());
    rig.disk.clear_faults();
    rig.idle();
    assert!(!rig.store.engine.is_stalled());
    assert_eq!(rig.all_of_a(), (0..100).collect::<Vec<_>>());
}

#[test]
fn a_file_that_could_not_be_removed_is_removed_later() {
    let mut rig = Rig::new();
    rig.run(evicts(A, 0..3));
    // The file is opened first, and removed whether that works or not.
    rig.disk.fail(Call::Name, ".seg", 2);
    rig.run(removes(A, 0..3));
    rig.idle();
    assert!(rig.store.engine.is_stalled());
    rig.idle();
    assert_eq!(rig.disk.paths(".seg").len(), 0);
}

#[test]
fn a_page_that_cannot_be_read_can_still_be_loaded_or_dropped() {
    for (committed, call) in [(false, Call::Read), (true, Call::Read), (false, Call::Name), (true, Call::Name)] {
        let mut rig = Rig::new();
        rig.backlog(A, 0..2);
        let mut rig = if committed { rig.restart() } else { rig };
        rig.disk.fail(call, ".seg", 2);
        let batch = rig.run([0, 10].map(|first_seq| load(A, first_seq)));
        assert_eq!((batch.loaded.len(), batch.unloaded), (0, vec![(A, 0), (A, 10)]));
        rig.flow(B, 0..300);
        rig.idle();
        assert!(rig.disk.used_bytes(".log") < IDLE_LOG_BYTES);
        assert_eq!(rig.load(A, 0).len(), 10);
        rig.run([Op::DropPage { queue: A, first_seq: 10 }]);
        assert_eq!(rig.restart().all_of_a(), (0..10).collect::<Vec<_>>());
    }
}

#[test]
fn everything_resumes_once_descriptors_are_back() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..1);
    rig.disk.limit_descriptors(0);
    let fault = (0..10).find_map(|n| rig.attempt(appends(B, n * 10..n * 10 + 10)).batch.log_fault).unwrap();
    assert!(fault.contains("raise the limit on open files"), "{fault}");
    assert_eq!(rig.attempt([load(A, 0)]).unloaded, [(A, 0)]);
    rig.disk.limit_descriptors(usize::MAX);
    assert_eq!(rig.load(A, 0).len(), 10);
    rig.run(appends(A, 10..11));
    assert_eq!(rig.crash().all_of_a(), (0..11).collect::<Vec<_>>());
}

#[test]
fn the_unsynced_segment_gives_up_its_descriptor_when_there_is_no_other() {
    let mut rig = Rig::new();
    // One is the database's, and one the log's.
    rig.disk.limit_descriptors(3);
    rig.backlog(A, 0..1);
    assert_eq!(rig.run([load(A, 0)]).unloaded, [(A, 0)]);
    rig.idle();
    assert_eq!(rig.load(A, 0).len(), 10);
}

#[test]
fn nothing_is_confirmed_while_a_refused_delete_may_be_in_the_file() {
    for idle in [false, true] {
        let mut rig = Rig::new();
        rig.run([define("a", Some("1"))]);
        rig.disk.fail(Call::Sync, "redb", u32::MAX);
        assert!(rig.attempt([define("a", None)]).definitions_fault.is_some());
        assert!(rig.attempt(appends(A, 0..1)).batch.log_fault.unwrap().contains("cannot write the definitions"));
        rig.idle();
        assert!(rig.store.engine.is_stalled());
        rig.disk.clear_faults();
        if idle {
            rig.idle();
            assert!(!rig.store.engine.is_stalled());
        } else {
            rig.run(appends(A, 1..2));
        }
        rig.disk.kill();
        assert_eq!(open(&rig.disk).unwrap().definitions().unwrap(), [("a".into(), "1".into())]);
    }
}

#[test]
fn definitions_that_failed_do_not_take_effect() {
    for call in [Call::Write, Call::Sync] {
        let mut rig = Rig::new();
        rig.run([define("a", Some("1"))]);
        rig.disk.fail(call, "redb", 1);
        assert!(rig.attempt([define("a", None), define("b", Some("2"))]).definitions_fault.is_some());
        rig.run([define("c", Some("3"))]);
        let definitions = open(&rig.crash().stop()).unwrap().definitions().unwrap();
        assert_eq!(definitions, [("a".into(), "1".into()), ("c".into(), "3".into())]);
    }
}
