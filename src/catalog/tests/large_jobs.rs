//! No single call of the writer, or of a reader of its changes, does work that grows with the job. What the allocator is
//! asked to do stands for the time, which a test cannot measure reliably.

use super::*;
use crate::counting_allocator::{CALLS, LARGEST_BYTES};

pub const COUNT: usize = 4000;

/// Makes one call, which must allocate and free little.
pub fn bounded<T>(what: &str, call: impl FnOnce() -> T) -> T {
    CALLS.set(0);
    LARGEST_BYTES.set(0);
    let result = call();
    let (calls, largest) = (CALLS.get(), LARGEST_BYTES.get());
    // The slab of queues and the lists of chunks do grow with the job, by a few bytes for each item.
    assert!(
        calls < 250 && largest <= 32 * COUNT,
        "{what} called the allocator {calls} times, for up to {largest} bytes"
    );
    result
}

fn run_in_small_steps(rig: &mut Rig, commands: Vec<DefinitionCommand>, fault: Option<&str>) -> Outcome {
    let Rig { writer, catalog, .. } = rig;
    let work = |writer: &mut DefinitionsWriter<_>| {
        while writer.has_work() {
            bounded("a step", || writer.step());
        }
    };
    writer.submit(Job { commands: commands.into(), declarer: None, waiter: "large" });
    work(writer);
    drop(bounded("taking the writes", || writer.take_writes()));
    bounded("the end of the write", || writer.on_written(fault));
    writer.take_writes();
    let mut commit = bounded("the commit", || writer.next_commit()).unwrap();
    work(writer);
    while bounded("a change", || commit.changes.next().map(|change| catalog.apply(&change)).is_some()) {}
    commit.outcome
}

#[test]
fn a_large_import_its_refusal_and_the_deletion_of_its_vhost_go_in_small_steps() {
    let import = || -> Vec<_> {
        let pair = |n| {
            let (name, source) = (format!("q{n}"), ["amq.direct", "amq.topic"][n % 2]);
            [queue(&name, DURABLE), keyed_binding(source, &name, false, &name, Table::default())]
        };
        (0..COUNT).flat_map(pair).map(DefinitionCommand::Put).collect()
    };
    let mut rig = Rig::new();
    run_in_small_steps(&mut rig, [import(), vec![bind("missing", "q0")]].concat(), None).unwrap_err();
    run_in_small_steps(&mut rig, import(), Some("no space")).unwrap_err();
    assert!(run_in_small_steps(&mut rig, import(), None).unwrap());
    assert_eq!(rig.catalog.queues.len(), COUNT);
    run_in_small_steps(&mut rig, vec![DefinitionCommand::Delete(Definition::Vhost(vhost().into()))], None).unwrap();
    assert!(rig.catalog.queues.is_empty() && rig.writer.is_idle());
}

#[test]
fn shards_are_created_moved_to_another_key_and_unbound_in_small_steps() {
    let (mut rig, none) = (Rig::new(), Table::default());
    let flags = Flags { auto_delete: true, ..DURABLE };
    rig.put([Definition::Exchange(Exchange::new(&"/".into(), b"x", b"direct", flags, none).unwrap().into())]).unwrap();
    for (count, key) in [(1024, "a"), (1024, "b"), (11, "b")] {
        let mut definition = TableBuilder::default();
        let definition = definition.put("shards-per-node", Value::Int(count)).put("routing-key", key).view();
        let pattern = Pattern::new("^x$").unwrap();
        // The first match builds the expression's caches.
        assert!(pattern.matches(b"x"));
        let policy = samples::policy("shard", pattern, definition);
        run_in_small_steps(&mut rig, vec![DefinitionCommand::Put(Definition::Policy(policy.into()))], None).unwrap();

        let bound = rig.catalog.exchange_named(b"/", b"x").unwrap().outgoing.sorted();
        let mut wanted: Vec<_> =
            (0..count).map(|n| (sharding::shard_name(b"x", sharding::SINGLE_NODE_LABEL, n), Name::from(key))).collect();
        wanted.sort();
        assert_eq!(bound.map(|it| (it.destination.clone(), it.key.clone())).collect::<Vec<_>>(), wanted);
        assert_eq!(rig.catalog.queues.len(), 1024);
    }
}
