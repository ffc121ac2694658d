//! Damaged files, and directories that must not be used.

use std::path::PathBuf;

use super::*;
use crate::message::Page;
use crate::store::layout::LogName;
use crate::store::record;

/// The last file with `part` in its name that has a message's body, and where.
fn find_body(disk: &FakeDisk, part: &str, seq: u64) -> (PathBuf, usize) {
    let find = |path: PathBuf| Some((memchr::memmem::find(&contents(disk, &path), body(seq).as_bytes())?, path));
    disk.paths(part).into_iter().rev().find_map(find).map(|(at, path)| (path, at)).unwrap()
}

fn overwrite(disk: &FakeDisk, path: &Path, at: usize, bytes: &[u8]) {
    disk.open(path).unwrap().write(at as u64, bytes).unwrap();
}

fn flip(disk: &FakeDisk, path: &Path, at: usize) {
    overwrite(disk, path, at, &[contents(disk, path)[at] ^ 0x10]);
}

fn refusal(disk: &FakeDisk) -> String {
    let outcome = open(disk).and_then(|directory| directory.recover(1, &BTreeMap::from([(A, 0)])));
    outcome.err().expect("a refusal").to_string()
}

#[test]
fn a_flipped_bit_anywhere_in_a_body_loses_only_that_body() {
    for (size, is_inherited) in [(30, false), (30, true), (700, false), (700, true)] {
        let message = |seq| Message::new(Envelope::default(), &[body(seq).as_bytes(), &vec![0; size]].concat());
        // The lengths of the envelope's parts and of the body come before the body, and before those a header.
        let before_body = if is_inherited { 14 } else { 23 };
        for at in (0..before_body + 2).chain([before_body + 25 + size]) {
            let mut rig = Rig::new();
            rig.run((0..3).map(|seq| Op::Append { queue: A, entry: entry_of(seq, message(seq)) }));
            if is_inherited {
                rig = rig.restart();
            } else {
                rig.run((0..3).map(|seq| Op::Evict { queue: A, seq, message: message(seq) }));
            }
            let (path, body_at) = find_body(&rig.disk, if is_inherited { ".log" } else { ".seg" }, 1);
            flip(&rig.disk, &path, body_at - before_body + at);
            let read = rig.run([Op::Read { queue: A, seqs: vec![0, 1, 2] }]).read;
            assert_eq!(read, [[(0, Some(message(0))), (1, None), (2, Some(message(2)))]], "byte {at}");
            assert_eq!(rig.disk.paths("damaged").len(), 1);
        }
    }
}

#[test]
fn a_damaged_file_that_is_kept_gets_no_holes() {
    let mut rig = Rig::new();
    rig.run(appends(A, 0..30).chain(evicts(A, 0..30)));
    let (path, at) = find_body(&rig.disk, ".seg", 4);
    flip(&rig.disk, &path, at);
    let damaged = contents(&rig.disk, &path);
    rig.run([Op::Read { queue: A, seqs: vec![4] }].into_iter().chain(removes(A, 1..30)));
    rig.idle();
    assert_eq!(contents(&rig.disk, &rig.disk.paths("damaged")[0]), damaged);
}

#[test]
fn a_flipped_bit_in_an_entry_of_a_page_costs_one_message() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..1);
    let disk = rig.stop();
    let path = &disk.paths(".seg")[0];
    flip(&disk, path, contents(&disk, path).len() - 2 * record::ENTRY_BYTES as usize + 20);
    let mut rig = Rig::start(disk);
    rig.idle();
    assert_eq!(rig.all_of_a(), [0, 1, 2, 3, 4, 5, 6, 7, 9]);
    assert_eq!(rig.disk.paths("damaged").len(), 1);
}

#[test]
fn what_a_fresh_page_lost_neither_keeps_the_log_nor_comes_back() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..1);
    let (path, at) = find_body(&rig.disk, ".seg", 4);
    flip(&rig.disk, &path, at);
    let loaded = seqs(&rig.load(A, 0));
    assert_eq!(loaded, [0, 1, 2, 3, 5, 6, 7, 8, 9]);
    rig.run(loaded.into_iter().map(|seq| Op::Remove { queue: A, seq }));
    rig.flow(B, 0..300);
    rig.idle();
    assert!(rig.disk.used_bytes(".log") < IDLE_LOG_BYTES);
    assert_eq!(rig.crash().all_of_a().len(), 0);
}

#[test]
fn a_lost_log_file_or_end_is_noticed_and_the_segments_are_kept() {
    let harms: [fn(&FakeDisk, &[PathBuf]); 4] = [
        |disk, logs| disk.remove(&logs[0]).unwrap(),
        |disk, logs| disk.remove(&logs[logs.len() - 1]).unwrap(),
        |disk, logs| logs.iter().for_each(|log| disk.remove(log).unwrap()),
        |disk, logs| disk.open(&logs[logs.len() - 1]).unwrap().truncate(record::MARK_BYTES as u64).unwrap(),
    ];
    for (index, harm) in harms.into_iter().enumerate() {
        let mut rig = Rig::new();
        rig.backlog(A, 0..1);
        rig.commit_pages();
        rig.run(appends(B, 0..30));
        rig.backlog(B, 3..4);
        let disk = rig.stop();
        harm(&disk, &disk.paths(".log"));
        let segments: Vec<_> = disk.paths(".seg").iter().map(|path| contents(&disk, path)).collect();
        let rig = Rig::start(disk).restart();
        let left: Vec<_> = rig.disk.paths(".seg").iter().map(|path| contents(&rig.disk, path)).collect();
        assert!(segments.iter().all(|segment| left.contains(segment)), "harm {index}");
        assert_ne!(rig.disk.paths("damaged").len(), 0, "harm {index}");
    }
}

#[test]
fn a_lost_oldest_log_file_is_noticed_after_a_kill() {
    let mut rig = Rig::new();
    rig.flow(B, 0..100);
    rig.backlog(A, 0..1);
    rig.commit_pages();
    rig.run(appends(B, 100..130));
    rig.run(appends(B, 130..131));
    rig.disk.kill();
    rig.disk.remove(&rig.disk.paths(".log")[0]).unwrap();
    assert_eq!(Rig::start(rig.disk).disk.paths("damaged").len(), 1);
}

#[test]
fn damage_to_the_last_commit_of_definitions_is_refused_after_a_kill() {
    // The second is the bit of redb's header that says which of two commits counts.
    let harms: [fn(&FakeDisk, &Path, usize); 2] =
        [flip, |disk, path, _| overwrite(disk, path, 9, &[contents(disk, path)[9] ^ 1])];
    for (harm, pages) in harms.into_iter().zip([0, 1]) {
        let mut rig = Rig::new();
        rig.run([define("a", Some(&body(0)))]);
        rig.backlog(A, 0..pages);
        rig.disk.kill();
        let (path, at) = find_body(&rig.disk, "redb", 0);
        harm(&rig.disk, &path, at);
        let paths = rig.disk.paths("");
        assert!((0..2).all(|_| refusal(&rig.disk).contains("restore the data directory")));
        assert_eq!(rig.disk.paths(""), paths);
    }
}

#[test]
fn a_tail_that_is_cut_or_padded_anywhere_is_no_damage() {
    for (cut, padding) in (0..200).step_by(13).zip([0, 300].into_iter().cycle()) {
        let mut rig = Rig::new();
        rig.run(appends(A, 0..2));
        let synced = rig.disk.used_bytes(".log");
        rig.run(appends(A, 2..5));
        rig.disk.kill();
        let file = rig.disk.open(&rig.disk.paths(".log")[0]).unwrap();
        file.truncate(synced + cut).and_then(|()| file.allocate(synced + cut + padding)).unwrap();
        let mut rig = Rig::start(rig.disk);
        let whole = cut / u64::from(record::single_copy_bytes(&message(2)));
        assert_eq!(rig.all_of_a(), (0..2 + whole).collect::<Vec<_>>());
        assert_eq!(rig.disk.paths("damaged").len(), 0);
    }
}

#[test]
fn a_flipped_bit_in_the_log_costs_one_message_and_the_file_is_kept() {
    for victim in [0, 24, 49] {
        let mut rig = Rig::new();
        (0..5).for_each(|n| drop(rig.run(appends(A, n * 10..n * 10 + 10))));
        rig.disk.kill();
        let (path, at) = find_body(&rig.disk, ".log", victim);
        flip(&rig.disk, &path, at);
        let damaged = contents(&rig.disk, &path);
        let mut rig = Rig::start(rig.disk).restart();
        assert_eq!(rig.all_of_a(), (0..50).filter(|seq| *seq != victim).collect::<Vec<_>>());
        rig.flow(B, 0..200);
        assert_eq!(contents(&rig.disk, &rig.disk.paths("damaged")[0]), damaged);
    }
}

#[test]
fn a_flipped_bit_anywhere_in_the_log_costs_at_most_its_batch() {
    for at in (0..500).step_by(7) {
        let mut rig = Rig::new();
        (0..3).for_each(|n| drop(rig.run(appends(A, n * 2..n * 2 + 2))));
        let disk = rig.stop();
        flip(&disk, &disk.paths(".log")[0], at);
        let mut rig = Rig::start(disk);
        assert!(rig.all_of_a().len() >= 4 && rig.disk.paths("damaged").len() == 1, "byte {at}");
    }
}

#[test]
fn a_log_file_that_is_all_noise_or_has_lost_its_end_is_kept() {
    for (file, from, survivors) in [(0, 0, 10), (0, 1100, 20), (1, 0, 30)] {
        let mut rig = Rig::new();
        rig.run(appends(A, 0..20));
        rig.run(appends(A, 20..30));
        rig.run(appends(A, 30..40));
        let disk = rig.stop();
        let path = &disk.paths(".log")[file];
        overwrite(&disk, path, from, &vec![0xa5; contents(&disk, path).len() - from]);
        let mut rig = Rig::start(disk);
        assert_eq!((rig.all_of_a().len(), rig.disk.paths("damaged").len()), (survivors, 1));
    }
}

#[test]
fn a_flipped_bit_in_a_page_costs_one_message_and_the_segment_is_kept() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..1);
    let mut rig = rig.restart();
    let (path, at) = find_body(&rig.disk, ".seg", 4);
    flip(&rig.disk, &path, at);
    assert_eq!(rig.all_of_a(), [0, 1, 2, 3, 5, 6, 7, 8, 9]);
    rig.run(removes(A, 0..10));
    rig.idle();
    assert_eq!((rig.disk.paths("segments").len(), rig.disk.paths("damaged").len()), (0, 1));
}

#[test]
fn a_segment_is_kept_when_the_record_that_named_it_is_damaged() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..1);
    let mut rig = rig.restart();
    rig.idle();
    let disk = rig.stop();
    flip(&disk, &disk.paths(".log")[0], record::MARK_BYTES + 20);
    let page = contents(&disk, &disk.paths(".seg")[0]);
    let rig = Rig::start(disk);
    assert_eq!(contents(&rig.disk, &rig.disk.paths(".seg")[0]), page);
    assert_eq!(rig.disk.paths("damaged").len(), 2);
}

#[test]
fn the_definitions_of_another_directory_are_refused() {
    [0, 3].into_iter().for_each(assert_other_definitions_are_refused);
}

fn assert_other_definitions_are_refused(restarts: u32) {
    let mut rig = Rig::new();
    rig.backlog(A, 0..1);
    let mut other = Rig::new();
    // Later definitions make the logs look as if they no longer had to be replayed.
    for _ in 0..restarts {
        other.flow(A, 0..10);
        other = other.restart();
    }
    let (disk, other) = (rig.stop(), other.stop());
    let path = Path::new("/data/definitions.redb");
    disk.create(path).unwrap().write(0, &contents(&other, path)).unwrap();
    let error = open(&disk).unwrap().recover(1, &BTreeMap::new()).err().unwrap();
    assert!(error.to_string().contains("another data directory"), "{error}");
    assert_eq!(disk.paths(".seg").len(), 1);
}

#[test]
fn a_page_that_no_file_could_hold_is_not_believed() {
    for (offset, bytes, is_believed) in [(0, 100, true), (u64::MAX, 100, false), (100, u64::MAX, false)] {
        let place = record::Place { queue: A, epoch: 1, number: 1, offset: 0 };
        let (enqueued, expires) = (Time(0), Time(0));
        let summary = Page {
            first_seq: 0,
            level: 0,
            count: 1,
            body_bytes: 1,
            enqueued,
            expires,
            due: None,
            end: Page::UNKNOWN_END,
        };
        let mut records = record::Records::new(0);
        records.page(&record::StoredPage { place, len: 0, summary, redelivered: false, is_format_1: false }, []);
        let mut record = records.into_bytes();
        record[record::FIELDS_OFFSET + 24..][..16]
            .copy_from_slice([offset, bytes].map(u64::to_be_bytes).as_flattened());
        assert_eq!(record::decode(&record).is_some(), is_believed);
    }
}

#[test]
fn a_missing_segment_costs_only_its_own_messages() {
    let mut rig = Rig::new();
    rig.backlog(A, 0..6);
    let disk = rig.stop();
    disk.remove(&disk.paths(".seg")[0]).unwrap();
    assert_eq!(Rig::start(disk).all_of_a(), (20..60).collect::<Vec<_>>());
}

#[test]
fn a_second_process_is_refused_until_the_first_is_gone() {
    let rig = Rig::new();
    assert!(refusal(&rig.disk).contains("another process is using"));
    assert_eq!(open(&rig.stop()).unwrap().epoch(), 2);
}

#[test]
fn a_format_from_the_future_is_refused_untouched() {
    let disk = Rig::new().stop();
    overwrite(&disk, Path::new("/data/format"), 0, b"leveret storage format 4\n");
    let written = disk.written_bytes();
    assert!(refusal(&disk).contains("run the newer version"));
    assert_eq!(disk.written_bytes(), written);
}

#[test]
fn an_intact_record_of_an_unknown_kind_is_refused() {
    let mut rig = Rig::new();
    rig.run(appends(A, 0..1));
    let disk = rig.stop();
    let path = &disk.paths(".log")[0];
    let name = LogName::parse(path.file_name().unwrap().to_str().unwrap()).unwrap();
    let mut hasher = crc32fast::Hasher::new_with_initial(name.seed());
    let unknown = [0, 0, 0, 1, 200];
    hasher.update(&unknown);
    overwrite(&disk, path, contents(&disk, path).len(), &[&hasher.finalize().to_be_bytes()[..], &unknown].concat());
    assert!(refusal(&disk).contains("run the newer version"));
}

#[test]
fn messages_are_not_dropped_for_want_of_their_definitions() {
    let harms: [fn(&FakeDisk, &Path); 3] = [
        |disk, path| disk.remove(path).unwrap(),
        |disk, path| drop(disk.create(path)),
        |disk, path| overwrite(disk, path, 0, &[0xa5; 600]),
    ];
    for harm in harms {
        for file in ["/data/definitions.redb", "/data/format"] {
            let mut rig = Rig::new();
            rig.backlog(A, 0..1);
            let disk = rig.stop();
            harm(&disk, Path::new(file));
            let paths = disk.paths("");
            let refusal = refusal(&disk);
            assert!(refusal.contains(file) && refusal.contains("restore the data directory"), "{refusal}");
            assert_eq!(disk.paths(""), paths);
        }
    }
}

#[test]
fn a_flipped_bit_in_a_definition_is_refused() {
    let mut rig = Rig::new();
    rig.run([define("a", Some(&body(0)))]);
    let disk = rig.stop();
    let (path, at) = find_body(&disk, "redb", 0);
    flip(&disk, &path, at);
    assert!(refusal(&disk).contains("restore the data directory"));
}
