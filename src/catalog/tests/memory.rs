//! The estimate of memory against an allocator that counts, and the limit that rests on it.

use super::*;
use crate::counting_allocator::HELD_BYTES;

/// Puts what `define` makes of each number, in a writer and in one more copy. The estimate must be within 15 % of what
/// they take, and nearly all of that must be freed with the vhost.
fn check_estimate(shape: &str, count: usize, define: impl Fn(usize) -> Vec<Definition>) {
    let mut rig = Rig::new();
    let estimate = |rig: &Rig| rig.catalog.broker_memory_bytes(2) - 2048 * rig.catalog.queues.len();
    let held = |rig: &mut Rig| {
        rig.work();
        (rig.disk, rig.changes) = Default::default();
        HELD_BYTES.get()
    };
    let before = (estimate(&rig), held(&mut rig));
    rig.put((0..count).flat_map(define)).unwrap();
    let (estimated, taken) = (estimate(&rig) - before.0, (held(&mut rig) - before.1).cast_unsigned());
    println!("{shape}: estimated {} bytes each, and {} were taken", estimated / count, taken / count);
    assert!(estimated.abs_diff(taken) < taken * 15 / 100, "{shape}: estimated {estimated} bytes, not {taken}");

    rig.run(vec![DefinitionCommand::Delete(Definition::Vhost(vhost().into()))]).unwrap();
    let left = held(&mut rig) - before.1;
    assert!(left < taken.cast_signed() / 8, "{shape}: {left} of {taken} bytes are still held");
    assert!(rig.catalog.memory_bytes() < 500, "{shape}: only the user is left");
}

#[test]
fn the_estimate_is_near_what_definitions_take_and_they_give_it_back() {
    let none = Table::default();
    let with_queue = |n: usize, source: &str, key: &str, arguments: Table<'_>| {
        let name = format!("queue-{}", n % 50);
        vec![queue(&name, DURABLE), keyed_binding(source, &name, false, key, arguments)]
    };
    check_estimate("queues", 3000, |n| vec![queue(&format!("queue-{n}"), DURABLE)]);
    check_estimate("exchanges", 3000, |n| vec![exchange(&format!("exchange-{n}"), "topic", none)]);
    check_estimate("direct", 3000, |n| with_queue(n, "amq.direct", &format!("key-{n}"), none));
    check_estimate("topic, common start", 3000, |n| with_queue(n, "amq.topic", &format!("shop.orders.eu.k{n}"), none));
    check_estimate("topic, common end", 3000, |n| with_queue(n, "amq.topic", &format!("k{n}.*.orders.#"), none));
    check_estimate("topic, long", 200, |n| with_queue(n, "amq.topic", &format!("{n}{}", ".a".repeat(120)), none));
    check_estimate("headers", 3000, |n| {
        with_queue(n, "amq.headers", "", TableBuilder::default().put("app", "shop").put("id", &*n.to_string()).view())
    });
    for kind in ["fanout", "x-consistent-hash"] {
        check_estimate(kind, 3000, |n| {
            let name = format!("queue-{n}");
            vec![exchange("x", kind, none), queue(&name, DURABLE), keyed_binding("x", &name, false, "1", none)]
        });
    }
    check_estimate("small topic exchanges", 1000, |n| {
        let name = format!("exchange-{n}");
        [vec![exchange(&name, "topic", none)], with_queue(n, &name, "orders.*", none)].concat()
    });
}

#[test]
fn beyond_the_limit_nothing_is_added_but_all_else_works() {
    let mut rig = Rig::new();
    let limit = MemoryLimit { bytes: rig.catalog.broker_memory_bytes(3) + 100_000, copies: 3 };
    rig.writer.memory_limit = Some(limit);
    let nth = |n| keyed_binding("amq.topic", "q", false, &format!("key.{n}"), Table::default());
    rig.put([queue("q", DURABLE)]).unwrap();

    let (version, mut dry_run) = (rig.catalog.version, DryRun::new(&rig.catalog, limit));
    let first_refused = (0..1000).position(|n| dry_run.put(nth(n)).is_err());
    assert!(dry_run.is_over_memory_limit());
    let refusal = rig.put((0..1000).map(nth)).unwrap_err();
    assert_eq!((refusal.command, refusal.error.code), (first_refused, ReplyCode::PreconditionFailed));
    assert!(refusal.error.reason.contains(&limit.bytes.to_string()), "{}", refusal.error);
    assert_eq!(rig.catalog.version, version);
    rig.put((0..100).map(nth)).unwrap();

    // A writer that starts above its limit has all that was stored.
    let stored: Vec<_> = rig.disk.clone().into_iter().collect();
    rig.writer = DefinitionsWriter::new(&load(&stored, 1).unwrap(), 2, 1, false);
    rig.writer.memory_limit = Some(MemoryLimit { bytes: 1, ..limit });
    for new in [nth(100), queue("r", Flags::default()), exchange("x", "direct", Table::default())] {
        assert_eq!(rig.put([new]).unwrap_err().error.code, ReplyCode::PreconditionFailed);
    }
    assert!(!rig.put([nth(99), queue("q", DURABLE)]).unwrap());
    assert!(rig.put([Definition::Vhost(Vhost { name: "new".into(), ..vhost() }.into())]).unwrap());
    rig.run(vec![DefinitionCommand::Delete(rig.existing("q"))]).unwrap();
    assert!(rig.catalog.queue_named(b"/", b"q").is_none());
}
