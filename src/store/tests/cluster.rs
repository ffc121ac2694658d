//! What a node of a cluster stores: each transaction under power cuts and faults, and inspection.

use std::num::{NonZeroU16, NonZeroU64, NonZeroU128};
use std::path::PathBuf;

use super::fixture::fixture_on_fake_disk;
use super::*;
use crate::amqp::Put;
use crate::ids::{ClusterId, MemberId, NodeNumber};
use crate::store::replication::Row;
use crate::store::{
    Call, IdentityChange, Incoming, Inspection, LogEntry, NodeIdentity, Position, Replicate, RowEdit, SnapshotPart,
    SnapshotRead, StoredState, Vote,
};

fn cluster_id(id: u128) -> ClusterId {
    ClusterId(NonZeroU128::new(id).unwrap())
}

fn member(id: u64) -> MemberId {
    MemberId(NonZeroU64::new(id).unwrap())
}

fn identity(member_id: Option<u64>) -> NodeIdentity {
    let number = NodeNumber(NonZeroU16::new(2).unwrap());
    NodeIdentity {
        cluster: cluster_id(7),
        former_cluster: None,
        name: "b".into(),
        number,
        member: member_id.map(member),
    }
}

fn at(index: u64, term: u64) -> Position {
    Position { index, term }
}

fn row(key: &str, value: &str) -> Row {
    (key.into(), value.into())
}

fn edit(key: &str, value: Option<&str>) -> RowEdit {
    (key.into(), value.map(Into::into))
}

fn log_entry(term: u64, data: &'static str) -> LogEntry {
    LogEntry { term, changes_members: data == "members", data: data.into() }
}

fn encoded(rows: &[Row]) -> Vec<u8> {
    let mut bytes = Vec::new();
    rows.iter().flat_map(|(key, value)| [key, value]).for_each(|field| bytes.put_long_str(field));
    bytes
}

fn stage(rows: &[Row]) -> Incoming {
    Incoming::Stage(encoded(rows).into())
}

fn inspect(disk: &FakeDisk) -> Result<Inspection, Error> {
    Inspection::with_sizes(Arc::new(disk.clone()), Path::new("/data"), Sizes::TINY)
}

fn stored(disk: &FakeDisk) -> (StoredState, Vec<Row>) {
    let inspection = inspect(disk).unwrap();
    (inspection.state.clone(), inspection.rows().unwrap())
}

fn start(disk: &FakeDisk) -> Result<(Store, Vec<RecoveredQueue>), Error> {
    Ok(inspect(disk)?.open("b")?.recover(1, &BTreeMap::from([(A, 0)]))?.remove(0))
}

fn run(store: &mut Store, ops: impl IntoIterator<Item = Op>) -> Batch {
    let mut batch = Batch { ops: ops.into_iter().collect(), ..Batch::default() };
    store.engine.run(&mut batch);
    batch
}

fn replicate(write: Replicate) -> Op {
    Op::Replicate(Box::new(write))
}

fn format_of(disk: &FakeDisk) -> u8 {
    contents(disk, Path::new("/data/format"))[23] - b'0'
}

fn files(disk: &FakeDisk) -> Vec<(PathBuf, Vec<u8>)> {
    disk.paths("").into_iter().map(|path| (path.clone(), contents(disk, &path))).collect()
}

/// The state of [`member_disk`].
fn member_state() -> StoredState {
    StoredState {
        identity: Some(identity(Some(11))),
        vote: Vote { term: 3, voted_for: Some(member(12)), commit: 3 },
        log_start: at(1, 1),
        log: vec![log_entry(2, ""), log_entry(2, "members"), log_entry(3, "open")],
        applied: at(2, 2),
        ..StoredState::default()
    }
}

fn member_rows() -> Vec<Row> {
    vec![row("first", "1"), row("second", "2")]
}

/// A founder with three messages, which has stopped cleanly.
fn member_disk() -> FakeDisk {
    let disk = FakeDisk::new(1);
    let directory = inspect(&disk).unwrap().open("b").unwrap();
    directory.found(identity(Some(11)), vec![row("first", "1")]).unwrap();
    let (mut store, _) = directory.recover(1, &BTreeMap::from([(A, 0)])).unwrap().remove(0);
    let write = Replicate {
        entries: Some((2, member_state().log)),
        edits: vec![vec![edit("second", Some("2"))]],
        raises_revision: true,
        applied: Some(at(2, 2)),
        vote: Some(member_state().vote),
        ..Replicate::default()
    };
    assert_eq!(run(&mut store, [replicate(write)].into_iter().chain(appends(A, 0..3))).definitions_fault, None);
    store.close();
    disk
}

fn orphan_state() -> StoredState {
    StoredState { identity: Some(identity(None)), vote: Vote::default(), ..member_state() }
}

/// Each kind of transaction of a running member, with what it makes of [`member_disk`].
fn transactions() -> Vec<(Replicate, (StoredState, Vec<Row>))> {
    let vote = Vote { term: 5, voted_for: None, commit: 4 };
    let everything = Replicate {
        entries: Some((4, vec![log_entry(4, "replaced"), log_entry(5, "added")])),
        edits: vec![vec![edit("first", None), edit("third", Some("early"))], vec![edit("third", Some("3"))]],
        raises_revision: true,
        applied: Some(at(4, 4)),
        log_start: Some(at(3, 2)),
        vote: Some(vote),
        ..Replicate::default()
    };
    let log = vec![log_entry(4, "replaced"), log_entry(5, "added")];
    let after_everything = StoredState { vote, log, log_start: at(3, 2), applied: at(4, 4), ..member_state() };

    let shortening = Replicate { entries: Some((3, vec![log_entry(3, "last")])), ..Replicate::default() };
    let shortened = StoredState { log: vec![log_entry(2, ""), log_entry(3, "last")], ..member_state() };

    let snapshot = Replicate {
        identity: Some(IdentityChange::Joined(identity(Some(13)))),
        // The next snapshot may begin at once.
        incoming: vec![
            stage(&[row("z", "last part")]),
            Incoming::Install(at(9, 6)),
            Incoming::Clear,
            stage(&[row("next", "")]),
        ],
        entries: Some((10, vec![log_entry(6, "next")])),
        ..Replicate::default()
    };
    let installed = StoredState {
        identity: Some(identity(Some(13))),
        vote: Vote { term: 6, voted_for: None, commit: 9 },
        log_start: at(9, 6),
        log: vec![log_entry(6, "next")],
        applied: at(9, 6),
        ..StoredState::default()
    };
    let change = |identity, vote| Replicate { identity: Some(identity), vote, ..Replicate::default() };
    vec![
        (everything, (after_everything, vec![row("second", "2"), row("third", "3")])),
        (shortening, (shortened, member_rows())),
        (snapshot, (installed, vec![row("a", "first part"), row("z", "last part")])),
        (change(IdentityChange::Forgot, Some(vote)), (orphan_state(), member_rows())),
        (change(IdentityChange::Removed, None), (StoredState { is_removed: true, ..member_state() }, member_rows())),
    ]
}

/// A running member that has staged the first part of a snapshot, after one that was given up.
fn receiving(disk: &FakeDisk) -> Store {
    let (mut store, _) = start(disk).unwrap();
    let incoming = vec![stage(&[row("given", "up")]), Incoming::Clear, stage(&[row("a", "first part")])];
    assert_eq!(run(&mut store, [replicate(Replicate { incoming, ..Replicate::default() })]).definitions_fault, None);
    store
}

/// Cuts the power at each call of `work` in turn. It must leave `before` or `after`, and `after` if it returned true.
#[track_caller]
fn assert_atomic<T>(
    origin: &FakeDisk,
    prepare: impl Fn(&FakeDisk) -> T,
    work: impl Fn(T) -> bool,
    after: &(StoredState, Vec<Row>),
) {
    let before = stored(origin);
    assert_ne!(&before, after);
    for calls in 0.. {
        let disk = origin.copy(true);
        let prepared = prepare(&disk);
        disk.crash_after(calls);
        let has_succeeded = work(prepared);
        disk.cut_power();
        let found = stored(&disk);
        assert!(found == *after || !has_succeeded && found == before, "after {calls} calls: {found:?}");
        assert!(found.0.identity.is_none() || format_of(&disk) == 3, "after {calls} calls");
        if has_succeeded {
            return assert!(calls > 2);
        }
    }
}

#[test]
fn a_power_cut_leaves_each_transaction_whole_or_absent() {
    let origin = member_disk();
    assert_eq!(stored(&origin), (member_state(), member_rows()));
    for (write, after) in transactions() {
        let work = |mut store: Store| run(&mut store, [replicate(write.clone())]).unreplicated.is_empty();
        assert_atomic(&origin, receiving, work, &after);
    }
}

/// A failed sync may or may not have saved the commit, and the kernel then takes its pages for clean.
#[test]
fn a_transaction_that_failed_comes_back_and_is_written_whole_again() {
    let origin = member_disk();
    for (write, after) in transactions() {
        let mut has_reached_the_file = false;
        for call in [Call::Write, Call::Sync] {
            for spared in 0.. {
                let disk = origin.copy(true);
                let mut store = receiving(&disk);
                disk.fail_after(spared, call, "definitions", 1);
                let batch = run(&mut store, [replicate(write.clone()), replicate(Replicate::default())]);
                if batch.unreplicated.first() != Some(&write) {
                    break;
                }
                assert!(batch.definitions_fault.unwrap().contains("cannot write the definitions"));
                assert_eq!(batch.unreplicated, [write.clone(), Replicate::default()]);
                has_reached_the_file |= stored(&disk.copy(true)) == after;
                assert_eq!(run(&mut store, appends(A, 3..4)).log_fault, None, "nothing waits to be undone");

                assert_eq!(run(&mut store, batch.unreplicated.into_iter().map(replicate)).definitions_fault, None);
                disk.cut_power();
                assert_eq!(stored(&disk), after, "{call:?} after {spared}");
            }
        }
        assert!(has_reached_the_file, "no failure of {write:?} came late enough");
    }
}

#[test]
fn a_full_disk_refuses_messages_and_not_the_log() {
    let disk = member_disk();
    let (mut store, _) = start(&disk).unwrap();
    disk.leave_free(0);
    assert!(run(&mut store, appends(A, 3..100)).log_fault.is_some());
    assert!(disk.paths("reserve").is_empty());
    let write = Replicate { edits: vec![vec![edit("third", Some("3"))]], ..Replicate::default() };
    assert_eq!(run(&mut store, [replicate(write)]).definitions_fault, None);
    disk.cut_power();
    assert_eq!(stored(&disk).1.last(), Some(&row("third", "3")));
}

#[test]
fn only_durable_rows_and_snapshots_raise_the_revision() {
    let (mut store, _) = start(&member_disk()).unwrap();
    let mut revision_after = |write| {
        run(&mut store, [replicate(write)]);
        store.engine.revision()
    };
    let edits = vec![vec![edit("transient", Some(""))]];
    let before = revision_after(Replicate::default());
    assert_eq!(revision_after(Replicate { edits: edits.clone(), ..Replicate::default() }), before);
    assert_eq!(revision_after(Replicate { edits, raises_revision: true, ..Replicate::default() }), before + 1);
    let incoming = vec![Incoming::Install(at(9, 6))];
    assert_eq!(revision_after(Replicate { incoming, ..Replicate::default() }), before + 2);
}

#[test]
fn a_start_drops_staged_rows() {
    let disk = member_disk();
    receiving(&disk).close();
    let (mut store, _) = start(&disk).unwrap();
    let incoming = vec![stage(&[row("new", "")]), Incoming::Install(at(9, 6))];
    run(&mut store, [replicate(Replicate { incoming, ..Replicate::default() })]);
    store.close();
    assert_eq!(stored(&disk).1, [row("new", "")]);
}

#[test]
fn founding_keeps_a_single_nodes_data_through_any_power_cut() {
    for origin in [FakeDisk::new(1), fixture_on_fake_disk("store-format-1", 1)] {
        let state = StoredState {
            identity: Some(identity(Some(11))),
            vote: Vote { term: 1, voted_for: None, commit: 1 },
            log_start: at(1, 1),
            applied: at(1, 1),
            ..StoredState::default()
        };
        let rows = [stored(&origin).1, vec![row("node", "b")]].concat();
        let found = |inspection: Inspection| {
            inspection.open("b").and_then(|it| it.found(identity(Some(11)), vec![row("node", "b")])).is_ok()
        };
        assert_atomic(&origin, |disk| inspect(disk).unwrap(), found, &(state, rows));
    }
}

#[test]
fn rejoining_and_recovering_are_atomic_and_keep_the_messages_unmarked() {
    let origin = member_disk();
    let recovered = StoredState {
        identity: Some(NodeIdentity {
            cluster: cluster_id(8),
            former_cluster: Some(cluster_id(7)),
            ..identity(Some(14))
        }),
        vote: Vote { term: 65_539, voted_for: None, commit: 5 },
        log_start: at(5, 65_539),
        applied: at(5, 65_539),
        ..StoredState::default()
    };
    let recover = |it: Inspection| it.recover(cluster_id(8), member(14), vec![edit("first", None)]).is_ok();
    let cases: [(&dyn Fn(Inspection) -> bool, _); 3] = [
        (&|it| it.rejoin(false).is_ok(), (orphan_state(), member_rows())),
        (&|it| it.rejoin(true).is_ok(), (StoredState { may_discard: true, ..orphan_state() }, member_rows())),
        (&recover, (recovered, vec![row("second", "2")])),
    ];
    for (work, after) in cases {
        assert_atomic(&origin, |disk| inspect(disk).unwrap(), work, &after);
        let disk = origin.copy(true);
        assert!(work(inspect(&disk).unwrap()));
        let (mut store, queues) = start(&disk).unwrap();
        assert_eq!(seqs(&queues[0].entries), [0, 1, 2]);
        assert!(queues[0].entries.iter().all(|entry| !entry.redelivered));

        let joined = Some(IdentityChange::Joined(identity(Some(15))));
        run(&mut store, [replicate(Replicate { identity: joined, ..Replicate::default() })]);
        store.close();
        assert!(!stored(&disk).0.may_discard);
    }
    assert_eq!(member_state().unapplied().map(|(index, _)| index).collect::<Vec<_>>(), [3, 4]);
}

#[test]
fn inspecting_changes_nothing_even_after_a_crash() {
    let crashed = member_disk();
    let _store = receiving(&crashed);
    crashed.cut_power();
    for disk in [FakeDisk::new(1), fixture_on_fake_disk("store-format-1", 1), member_disk(), crashed] {
        let before = (files(&disk), disk.written_bytes(), disk.syncs());
        let inspection = inspect(&disk).unwrap();
        assert_eq!(inspection.has_rows, !inspection.rows().unwrap().is_empty());
        assert!(matches!(inspect(&disk), Err(Error::Locked(_))));
        drop(inspection);
        assert!((files(&disk), disk.written_bytes(), disk.syncs()) == before);
    }
}

#[test]
fn a_node_that_has_run_and_stored_no_row_is_still_blank() {
    let disk = FakeDisk::new(1);
    start(&disk).unwrap().0.close();
    assert_eq!(format_of(&disk), 3);
    let _store = receiving(&disk);
    disk.cut_power();
    let inspection = inspect(&disk).unwrap();
    assert!(!inspection.has_rows && inspection.state == StoredState::default());
    assert!(inspection.rejoin(false).unwrap_err().to_string().contains("belongs to no cluster"));
    assert_eq!(open(&disk).unwrap().epoch(), 3, "a single broker may have it");
}

#[test]
fn a_single_broker_keeps_format_2() {
    assert_eq!(format_of(&Rig::new().restart().stop()), 2);
}

#[test]
fn a_directory_is_refused_unchanged_to_all_but_its_own_node() {
    let disk = member_disk();
    let before = files(&disk);
    assert!(open(&disk).err().unwrap().to_string().contains("start with --node b and --peers"));
    assert!(inspect(&disk).unwrap().open("c").err().unwrap().to_string().contains("belongs to node b"));
    assert!(files(&disk) == before);

    let (mut store, _) = start(&disk).unwrap();
    run(&mut store, [replicate(Replicate { identity: Some(IdentityChange::Removed), ..Replicate::default() })]);
    store.close();
    let before = files(&disk);
    assert!(matches!(start(&disk), Err(Error::Removed { .. })));
    assert!(matches!(inspect(&disk).unwrap().rejoin(true), Err(Error::Removed { .. })));
    assert!(matches!(inspect(&disk).unwrap().recover(cluster_id(8), member(14), vec![]), Err(Error::Removed { .. })));
    assert!(files(&disk) == before);
}

#[test]
fn a_member_that_has_lost_a_file_is_never_taken_for_blank() {
    for name in ["format", "definitions.redb"] {
        for keeps_name in [false, true] {
            let (disk, path) = (member_disk(), Path::new("/data").join(name));
            if keeps_name {
                drop(disk.create(&path).unwrap())
            } else {
                disk.remove(&path).unwrap()
            }
            assert!(matches!(inspect(&disk), Err(Error::Damaged { .. })), "{name}");
        }
    }
}

#[test]
fn a_copy_has_forgotten_its_member_id() {
    let original = member_disk();
    assert!(!inspect(&original).unwrap().is_copy);
    let disk = original.copy(false);
    assert!(inspect(&disk).unwrap().is_copy);
    assert_eq!(stored(&disk), (orphan_state(), member_rows()));

    let directory = inspect(&disk).unwrap().open("b").unwrap();
    assert_eq!(directory.stored_state().unwrap(), orphan_state());
    drop(directory);
    assert!(!inspect(&disk).unwrap().is_copy);

    let disk = original.copy(false);
    inspect(&disk).unwrap().recover(cluster_id(8), member(14), vec![]).unwrap();
    assert_eq!(stored(&disk).0.identity.unwrap().member, Some(member(14)));
}

#[test]
fn a_member_that_has_never_had_a_group_store_keeps_its_id() {
    let disk = member_disk();
    disk.paths("group").iter().for_each(|path| disk.remove(path).unwrap());
    for _ in 0..2 {
        assert_eq!(stored(&disk), (member_state(), member_rows()));
        inspect(&disk).unwrap().open("b").unwrap().recover_groups(1, &BTreeMap::new(), 1).map(drop).unwrap();
    }
}

#[test]
fn a_member_that_has_lost_its_group_store_forgets_its_id_before_it_makes_another() {
    let lose = || {
        let disk = member_disk();
        disk.paths("groups").iter().for_each(|path| disk.remove(path).unwrap());
        disk.sync_dir(Path::new("/data/groups")).unwrap();
        assert!(inspect(&disk).unwrap().groups_damage.is_some());
        disk
    };
    for calls in 0.. {
        let disk = lose();
        disk.crash_after(calls);
        let opened = inspect(&disk).and_then(|it| it.open("b")?.recover_groups(1, &BTreeMap::new(), 1).map(drop));
        let is_last = opened.is_ok() && !disk.has_crashed();
        disk.cut_power();
        assert_eq!(stored(&disk), (orphan_state(), member_rows()));
        if is_last {
            break;
        }
    }

    let disk = lose();
    inspect(&disk).unwrap().recover(cluster_id(8), member(14), vec![]).unwrap();
    assert_eq!(stored(&disk).0.identity.unwrap().member, Some(member(14)));
}

fn read_part(store: &mut Store, read: SnapshotRead) -> Option<Result<SnapshotPart, String>> {
    run(store, [Op::ReadSnapshot(read)]).snapshot_parts.pop().map(|(_, part)| part)
}

/// A running member with a row that is larger than two parts. Also returns its rows.
fn with_large_row(disk: &FakeDisk) -> (Store, Vec<Row>) {
    let (mut store, _) = start(disk).unwrap();
    let large = "x".repeat(2 * SnapshotPart::BYTES_MAX);
    run(&mut store, [replicate(Replicate { edits: vec![vec![edit("large", Some(&large))]], ..Replicate::default() })]);
    (store, vec![row("first", "1"), row("large", &large), row("second", "2")])
}

#[test]
fn each_open_snapshot_keeps_the_rows_of_its_own_moment() {
    let (mut store, rows) = with_large_row(&member_disk());
    let mut parts = vec![read_part(&mut store, SnapshotRead::Open(1)).unwrap().unwrap()];
    read_part(&mut store, SnapshotRead::Open(2)).unwrap().unwrap();
    let edits = vec![vec![edit("large", None), edit("second", Some("changed"))]];
    run(&mut store, [replicate(Replicate { edits, applied: Some(at(3, 2)), ..Replicate::default() })]);

    let bytes = encoded(&[row("first", "1"), row("second", "changed")]);
    let later = read_part(&mut store, SnapshotRead::Open(3));
    assert_eq!(later, Some(Ok(SnapshotPart { applied: at(3, 2), bytes, is_last: true })));
    assert_eq!(read_part(&mut store, SnapshotRead::Close(2)), None);
    assert_eq!(read_part(&mut store, SnapshotRead::Next(2)), None);

    parts.extend(std::iter::from_fn(|| read_part(&mut store, SnapshotRead::Next(1))).map(Result::unwrap));
    assert_eq!(parts.iter().map(|part| part.is_last).collect::<Vec<_>>(), [false, false, true]);
    assert!(parts.iter().all(|part| part.applied == at(2, 2) && part.bytes.len() <= SnapshotPart::BYTES_MAX));
    assert!(parts.into_iter().flat_map(|part| part.bytes).eq(encoded(&rows)));
}

#[test]
fn a_failed_write_fails_the_open_snapshots() {
    let disk = member_disk();
    let (mut store, _) = with_large_row(&disk);
    read_part(&mut store, SnapshotRead::Open(1)).unwrap().unwrap();
    disk.fail(Call::Sync, "definitions", 1);
    assert_eq!(run(&mut store, [replicate(transactions().remove(0).0)]).unreplicated.len(), 1);
    assert!(read_part(&mut store, SnapshotRead::Next(1)).unwrap().is_err());
    assert_eq!(read_part(&mut store, SnapshotRead::Next(1)), None);
    assert!(read_part(&mut store, SnapshotRead::Open(2)).unwrap().is_ok());
}
