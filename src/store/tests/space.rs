//! Disk space comes back unaided, and a full disk can be emptied.

use super::*;

#[test]
fn a_flow_that_is_never_idle_keeps_the_log_small_past_an_old_message() {
    let mut rig = Rig::new();
    rig.run(appends(A, 0..1));
    for first in (0..5000).step_by(100) {
        rig.flow(B, first..first + 100);
        assert!(rig.disk.used_bytes(".log") < 12 * FILE_BYTES);
    }
    rig.idle();
    assert!(rig.disk.used_bytes(".log") < IDLE_LOG_BYTES);
    assert_eq!(rig.crash().all_of_a(), [0]);
}

#[test]
fn a_purge_or_a_delete_frees_the_segments() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..50);
    rig.backlog(B, 0..50);
    rig.run((0..50).map(|page| Op::DropPage { queue: A, first_seq: page * 10 }).chain([Op::DropQueue { queue: B }]));
    rig.idle();
    assert_eq!(rig.disk.used_bytes(".seg"), 0);
    assert!(rig.disk.used_bytes(".log") < IDLE_LOG_BYTES);
    let mut rig = rig.crash();
    assert_eq!((rig.all_of_a().len(), rig.b.pages.len(), rig.b.entries.len()), (0, 0, 0));
}

#[test]
fn one_unacknowledged_message_keeps_only_its_chunk_of_a_segment() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..3);
    let mut rig = rig.restart();
    assert_eq!(rig.all_of_a().len(), 30);
    rig.run(removes(A, 1..30));
    rig.idle();
    assert_eq!(rig.disk.used_bytes(".seg"), CHUNK_BYTES);
    let mut rig = rig.crash();
    assert_eq!(rig.all_of_a(), [0]);
    rig.run(removes(A, 0..1));
    rig.idle();
    assert_eq!(rig.disk.paths(".seg").len(), 0);
}

/// Publishes until the disk is full. Returns the first number that was not confirmed.
fn fill(rig: &mut Rig, from: u64) -> u64 {
    rig.disk.leave_free(1000);
    let refusal = |first| Some((first, rig.attempt(appends(A, first..first + 10)).batch.log_fault?));
    let (first, fault) = (from..).step_by(10).find_map(refusal).unwrap();
    assert!(fault.contains("free some"), "{fault}");
    first
}

#[test]
fn a_full_disk_refuses_what_is_new_and_resumes_by_itself() {
    let mut rig = Rig::new();
    let refused = fill(&mut rig, 0);
    let batch = rig.attempt(appends(B, 0..1).chain([define("new", Some(""))]));
    assert!(batch.log_fault.is_some() && batch.definitions_fault.is_some());
    assert_eq!(rig.disk.used_bytes("reserve"), 0);

    rig.disk.leave_free(1 << 20);
    rig.run(appends(A, 9000..9001).chain([define("new", Some(""))]));
    assert_eq!(rig.disk.used_bytes("reserve"), Sizes::TINY.reserve_bytes);
    assert_eq!(rig.crash().all_of_a(), (0..refused).chain([9000]).collect::<Vec<_>>());
}

#[test]
fn a_full_disk_can_be_emptied_through_the_store() {
    let mut rig = Rig::new();
    rig.run([define("b", Some(""))]);
    rig.backlog(B, 0..40);
    let refused = fill(&mut rig, 0);
    rig.run(removes(A, 1..refused + 10));
    assert_eq!(rig.load(B, 0).len(), 10);
    rig.run([Op::DropPage { queue: B, first_seq: 10 }]);
    rig.run([define("b", None), Op::DropQueue { queue: B }]);
    rig.idle();
    rig.run(appends(A, 9000..9001));
    assert_eq!(rig.crash().all_of_a(), [0, 9000]);
}

#[test]
fn a_start_on_a_full_disk_works_even_if_the_live_messages_outweigh_the_reserve() {
    let mut rig = Rig::new();
    (0..50).for_each(|n| drop(rig.run(appends(A, n * 10..n * 10 + 10))));
    rig.disk.leave_free(0);
    let mut rig = rig.crash();
    assert_eq!(rig.all_of_a().len(), 500);
    rig.run(removes(A, 0..250));

    let mut rig = rig.crash();
    assert_eq!(rig.all_of_a(), (250..500).collect::<Vec<_>>());
    rig.run(removes(A, 250..499));
    rig.idle();
    rig.run(appends(A, 9000..9001));
    assert_eq!(rig.crash().all_of_a(), [499, 9000]);
}

#[test]
fn a_huge_batch_is_spread_over_files_of_the_usual_size() {
    let mut rig = Rig::new();
    rig.run(appends(A, 0..1000));
    assert!(rig.disk.paths(".log").iter().all(|path| contents(&rig.disk, path).len() as u64 <= 3 * FILE_BYTES));
    assert_eq!(rig.crash().all_of_a(), (0..1000).collect::<Vec<_>>());
}

#[test]
fn the_copies_of_a_huge_message_share_one_record() {
    let mut rig = Rig::new();
    let entry = entry_of(0, Message::new(Envelope::default(), &[3; 5 * FILE_BYTES as usize]));
    rig.run([A, B].map(|queue| Op::Append { queue, entry: entry.clone() }));
    assert!(rig.disk.paths(".log").len() == 1 && rig.disk.used_bytes(".log") < 6 * FILE_BYTES);
    assert!(rig.store.engine.gauges().memory_bytes() < FILE_BYTES as usize, "it was copied into the log's buffer");
    let rig = rig.crash();
    assert!(rig.a.entries[0].message == entry.message && rig.b.entries[0].message == entry.message);
}

#[test]
fn an_idle_store_that_could_not_leave_the_old_logs_asks_to_try_again_until_it_has() {
    let mut rig = Rig::new();
    (0..50).for_each(|n| drop(rig.run(appends(A, n * 10..n * 10 + 10))));
    let inherited = rig.disk.paths(".log");
    rig.disk.leave_free(0);
    let mut rig = rig.crash();
    rig.idle();
    assert!(rig.store.engine.is_stalled());
    rig.disk.leave_free(u64::MAX);
    rig.idle();
    assert!(!rig.store.engine.is_stalled());
    rig.run(removes(A, 0..500));
    rig.idle();
    assert!(rig.disk.paths(".log").iter().all(|path| !inherited.contains(path)));
}

#[test]
fn definitions_that_come_and_go_do_not_grow_their_file() {
    let mut rig = Rig::new();
    let mut size_after = |rounds: Range<u32>| {
        for key in rounds.map(|round| format!("{round:01000}")) {
            rig.run([define(&key, Some(&key))]);
            rig.run([define(&key, None)]);
        }
        contents(&rig.disk, Path::new("/data/definitions.redb")).len()
    };
    assert_eq!(size_after(0..20), size_after(20..300));
}

/// Otherwise it is written twice at each move, and the log never stops looking wasteful.
#[test]
fn an_entry_that_came_back_from_a_page_is_moved_once() {
    let mut rig = Rig::new();
    let large = entry_of(0, Message::new(Envelope::default(), &[0; 1000]));
    rig.run([Op::Append { queue: A, entry: large.clone() }, Op::Spill { queue: A, entries: vec![large.clone()] }]);
    rig.commit_pages();
    rig.load(A, 0);
    rig.flow(B, 0..100);
    rig.idle();
    assert_eq!(rig.store.engine.moving, [(A, 0, crate::store::record::ENTRY_BYTES)]);
    assert_eq!(rig.crash().a.entries[0].message, large.message);
}

#[test]
fn no_batch_waits_for_the_syncs_of_many_segments() {
    let mut rig = Rig::new();
    for (seq, queue) in (0..20).flat_map(|seq| (1..50).map(move |id| (seq, QueueId(id)))) {
        let before = rig.disk.syncs();
        rig.run(appends(queue, seq..seq + 1).chain([spill(queue, seq..seq + 1)]));
        assert!(rig.disk.syncs() - before < 16);
    }
    assert_eq!(rig.crash().all_of_a(), (0..20).collect::<Vec<_>>());
}

#[test]
fn a_start_needs_no_space_at_all() {
    let mut rig = Rig::new();
    let refused = fill(&mut rig, 0);
    let disk = rig.stop();
    disk.leave_free(0);
    assert_eq!(Rig::start(disk).all_of_a(), (0..refused).collect::<Vec<_>>());
}

#[test]
fn a_few_old_messages_pin_little_even_under_load() {
    let mut rig = Rig::new();
    for first in (0..5000).step_by(100) {
        rig.run(appends(A, first..first + 100).chain(evicts(A, first..first + 100)));
        rig.run(removes(A, first + 1..first + 100));
        assert!(rig.disk.used_bytes(".seg") < 12 * FILE_BYTES + first / 100 * 2 * CHUNK_BYTES);
    }
    rig.idle();
    assert!(rig.disk.used_bytes(".seg") <= 50 * 2 * CHUNK_BYTES);
    assert_eq!(rig.crash().all_of_a(), (0..5000).step_by(100).collect::<Vec<_>>());
}

#[test]
fn a_file_system_without_holes_gets_whole_files_back() {
    let mut rig = Rig::new();
    rig.disk.refuse_holes();
    rig.run(appends(A, 0..200).chain(evicts(A, 0..200)));
    rig.run(removes(A, 1..199));
    rig.idle();
    assert!(rig.disk.paths(".seg").len() == 2 && !rig.store.engine.is_stalled());
    rig.run(removes(A, 0..200));
    rig.idle();
    assert_eq!(rig.disk.paths(".seg").len(), 0);
}

#[test]
fn a_purge_of_an_inherited_backlog_frees_it_and_keeps_what_another_queue_shares() {
    for is_counted in [false, true] {
        let mut rig = Rig::new();
        for first in (0..300).step_by(10) {
            let entries: Vec<_> = (first..first + 10).map(entry).collect();
            let queues = if first == 100 { &[A, B][..] } else { &[B] };
            rig.run(entries.iter().flat_map(|it| queues.iter().map(|&queue| Op::Append { queue, entry: it.clone() })));
            rig.run(queues.iter().map(|&queue| Op::Spill { queue, entries: entries.clone() }));
        }
        let mut rig = rig.restart();
        if is_counted {
            rig.idle();
        }
        rig.run((0..30).map(|page| Op::DropPage { queue: B, first_seq: page * 10 }));
        rig.idle();
        assert!(rig.disk.used_bytes(".seg") < 2 * FILE_BYTES);
        assert_eq!(rig.crash().all_of_a(), (100..110).collect::<Vec<_>>());
    }
}

#[test]
fn many_small_backlogs_cost_no_more_than_one_large_one() {
    let cost = |queues: u64| {
        let mut rig = Rig::new();
        // The definitions, the log, the unsynced segment, and one for a moment.
        rig.disk.limit_descriptors(4);
        let (syncs, written) = (rig.disk.syncs(), rig.disk.written_bytes());
        for first in (0..1000).step_by(10) {
            let ops =
                |seq| appends(QueueId(seq % queues), seq..seq + 1).chain(evicts(QueueId(seq % queues), seq..seq + 1));
            rig.run((first..first + 10).flat_map(ops));
        }
        (rig.disk.paths("").len(), rig.disk.syncs() - syncs, rig.disk.written_bytes() - written)
    };
    assert_eq!(cost(1000), cost(1));
}

#[test]
fn draining_reads_and_hardly_writes() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..100);
    let mut rig = rig.restart();
    rig.idle();
    let (written, stored) = (rig.disk.written_bytes(), rig.disk.used_bytes(".seg"));
    for first in (0..1000).step_by(10) {
        rig.run([Op::Load { queue: A, first_seq: first, with_bodies: false }]);
        rig.assert_readable(A, first..first + 10);
        rig.run(removes(A, first..first + 10));
    }
    rig.idle();
    // Even with pages of only ten entries, and a sync for each batch.
    assert!(rig.disk.written_bytes() - written < stored / 3);
    assert_eq!(rig.disk.paths(".seg").len(), 0);
}

#[test]
fn under_load_a_dead_segment_waits_for_a_sync_that_comes_anyway() {
    let mut rig = Rig::new();
    rig.run(appends(A, 0..60).chain(evicts(A, 0..60)));
    rig.idle();
    let (segments, syncs) = (rig.disk.paths(".seg").len(), rig.disk.syncs());
    assert!(segments > 1);
    rig.store.engine.run(&mut Batch { ops: removes(A, 0..59).collect(), ..Batch::default() });
    rig.store.finish_jobs();
    assert_eq!((rig.disk.paths(".seg").len(), rig.disk.syncs()), (segments, syncs));
    rig.run(appends(B, 0..1));
    assert_eq!(rig.disk.paths(".seg").len(), 1);
    assert_eq!(rig.crash().all_of_a(), [59]);
}

#[test]
fn removed_log_files_wait_for_the_pager_one_at_a_time() {
    let mut rig = Rig::new();
    rig.run(appends(A, 0..1000));
    let files = rig.disk.paths(".log").len();
    assert!(files > 10);
    rig.store.engine.run(&mut Batch { ops: removes(A, 0..1000).collect(), ..Batch::default() });
    while rig.store.engine.maintain() {}
    assert_eq!(rig.disk.paths(".log").len(), files - 1);
    rig.idle();
    assert!(rig.disk.used_bytes(".log") < IDLE_LOG_BYTES);
    assert!(rig.crash().all_of_a().is_empty());
}

#[test]
fn large_messages_that_never_pause_keep_the_log_small() {
    // Each message fills a file that is too large to be recycled, so a batch seals four.
    let large = Message::new(Envelope::default(), &[7; 3 * FILE_BYTES as usize]);
    let copy = || Message::new(Envelope::default(), large.body());
    let mut rig = Rig::new();
    for first in (0..200u64).step_by(4) {
        let appends = (first..first + 4).map(|seq| Op::Append { queue: A, entry: entry_of(seq, copy()) });
        rig.run(removes(A, first.saturating_sub(4)..first).chain(appends));
        assert!(rig.disk.paths(".log").len() <= 16, "after message {first}");
    }
    let rig = rig.crash();
    assert_eq!(seqs(&rig.a.entries), [196, 197, 198, 199]);
    assert!(rig.a.entries.iter().all(|entry| entry.message.as_ref() == Some(&large)));
}

#[test]
fn a_power_cut_does_not_bring_back_a_log_file_that_was_shortened() {
    for seed in 0..32 {
        let mut rig = Rig::start(FakeDisk::new(seed));
        rig.run(appends(A, 0..200));
        rig.run(removes(A, 0..199));
        let handles: Vec<_> = rig.disk.paths(".log").iter().map(|path| rig.disk.open(path).unwrap()).collect();
        // This ends when one file has been removed, and the next waits for the pager.
        while rig.store.engine.maintain() {}
        rig.store.finish_jobs();
        assert!(handles.iter().any(|file| file.size().unwrap() == Sizes::TINY.step_bytes), "nothing was shortened");
        let mut rig = rig.crash();
        assert_eq!((rig.all_of_a(), rig.disk.paths("damaged").len()), (vec![199], 0), "seed {seed}");
    }
}
