//! Checks each exchange type against its plain definition, as bindings come and go.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{ExchangeType, Gathered, Matcher, Router, binding_matches};
use crate::amqp::{OwnedTable, Properties, Table, TableBuilder, Value};
use crate::seeded::seeds::fixed_cases;

const NO_PROPERTIES: &[u8] = &[0, 0];

type Fields = Vec<(&'static str, Value<'static>)>;

fn table(fields: &[(&str, Value<'_>)]) -> OwnedTable {
    let mut builder = TableBuilder::default();
    for &(name, value) in fields {
        builder.put(name, value);
    }
    builder.view().to_owned()
}

fn encode(properties: Properties<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    properties.write(&mut bytes);
    bytes
}

fn with_headers(headers: Table<'_>) -> Vec<u8> {
    encode(Properties { headers: Some(headers), ..Properties::default() })
}

fn bind(router: &mut Router<u32>, key: &str, queue: u32) {
    router.bind(key.as_bytes(), Table::default(), queue, format!("q{queue}").as_bytes());
}

fn unbind(router: &mut Router<u32>, key: &str, queue: u32) {
    router.unbind(key.as_bytes(), Table::default(), queue, format!("q{queue}").as_bytes());
}

fn router(kind: ExchangeType, bindings: &[(&str, u32)]) -> Router<u32> {
    let mut router = Router::new(kind, Table::default());
    bindings.iter().for_each(|&(key, queue)| bind(&mut router, key, queue));
    router
}

/// Routes into a list that is not empty, as a chain of exchanges does.
fn route(router: &mut Router<u32>, key: &str, properties: &[u8]) -> Vec<u32> {
    let mut out = vec![9, 1, 1];
    router.route(key.as_bytes(), properties, &mut out, &mut 0);
    assert_eq!(out[..3], [9, 1, 1]);
    out.split_off(3)
}

/// The queue that each of 3,000 keys goes to.
fn placement(router: &mut Router<u32>) -> Vec<u32> {
    let queues: Vec<_> = (0..3000).flat_map(|key| route(router, &format!("key-{key}"), NO_PROPERTIES)).collect();
    assert_eq!(queues.len(), 3000);
    queues
}

fn assert_shares(placement: &[u32], shares: &[usize]) {
    for (queue, share) in (0..).zip(shares) {
        let count = placement.iter().filter(|&&chosen| chosen == queue).count();
        assert!(count.abs_diff(*share) < 100, "queue {queue} has {count} keys instead of about {share}");
    }
}

#[test]
fn kinds_are_found_by_name() {
    assert_eq!(ExchangeType::ALL.map(|kind| ExchangeType::parse(kind.name().as_bytes())), ExchangeType::ALL.map(Some));
    assert_eq!(ExchangeType::parse(b"Direct"), None);
}

#[test]
fn a_destination_gets_one_copy_until_its_last_binding_goes() {
    let arguments = table(&[("x-note", Value::Int(1))]);
    for kind in ExchangeType::ALL {
        let mut router = router(kind, &[("5", 1)]);
        router.bind(b"5", arguments.view(), 1, b"q1");
        assert_eq!(route(&mut router, "5", NO_PROPERTIES), [1], "{kind:?}");
        unbind(&mut router, "5", 1);
        assert_eq!(route(&mut router, "5", NO_PROPERTIES), [1], "{kind:?}");
        router.unbind(b"5", arguments.view(), 1, b"q1");
        assert_eq!(route(&mut router, "5", NO_PROPERTIES), [0u32; 0], "{kind:?}");
    }
}

#[test]
fn direct_needs_the_exact_key_and_fanout_ignores_it() {
    let long = "k".repeat(255);
    let bindings = [("a", 2), ("a", 1), ("#", 3), (&long, 1)];
    let mut direct = router(ExchangeType::Direct, &bindings);
    assert_eq!(route(&mut direct, "a", NO_PROPERTIES), [1, 2]);
    assert_eq!(route(&mut direct, &long, NO_PROPERTIES), [1]);
    assert_eq!(route(&mut direct, "A", NO_PROPERTIES), [0u32; 0]);
    assert_eq!(route(&mut router(ExchangeType::Fanout, &bindings), "other", NO_PROPERTIES), [1, 2, 3]);
}

#[test]
fn many_queues_share_one_key() {
    for kind in [ExchangeType::Direct, ExchangeType::Fanout, ExchangeType::Topic, ExchangeType::Headers] {
        let mut router = router(kind, &[]);
        (0..20_000).rev().for_each(|queue| bind(&mut router, "key", queue));
        assert!(route(&mut router, "key", NO_PROPERTIES).into_iter().eq(0..20_000));
        (1..20_000).for_each(|queue| unbind(&mut router, "key", queue));
        assert_eq!(route(&mut router, "key", NO_PROPERTIES), [0]);
    }
}

#[test]
fn only_routes_that_follow_from_the_key_may_be_cached() {
    let by_key: Vec<_> =
        ExchangeType::ALL.into_iter().filter(|&kind| router(kind, &[]).depends_only_on_key()).collect();
    assert_eq!(
        by_key,
        [
            ExchangeType::Direct,
            ExchangeType::Fanout,
            ExchangeType::Topic,
            ExchangeType::ConsistentHash,
            ExchangeType::ModulusHash
        ]
    );
}

#[test]
fn one_binding_can_be_tried_alone() {
    let answers = ExchangeType::ALL.map(|kind| binding_matches(kind, b"a.*", Table::default(), b"a.b", NO_PROPERTIES));
    assert_eq!(answers, [Some(false), Some(true), Some(true), Some(true), None, None, None, None]);
}

#[test]
fn bad_arguments_are_refused_by_name() {
    for value in ["some".into(), Value::Int(1)] {
        let reason = ExchangeType::Headers.check_binding(b"", table(&[("x-match", value)]).view()).unwrap_err();
        assert!(reason.contains("'x-match'"), "{reason}");
    }
    for fields in [
        &[("hash-header", Value::Int(1))][..],
        &[("hash-property", "app_id".into())],
        &[("hash-header", "a".into()), ("hash-property", "message_id".into())],
    ] {
        let reason = ExchangeType::ConsistentHash.check_arguments(table(fields).view()).unwrap_err();
        assert!(reason.contains(fields[0].0), "{reason}");
    }
    let is_weight = |key: &str| ExchangeType::ConsistentHash.check_binding(key.as_bytes(), Table::default()).is_ok();
    assert_eq!(["1", "+2", "007", "18446744073709551615"].map(is_weight), [true; 4]);
    assert_eq!(["0", "-1", "", " 1", "1.5", "18446744073709551616"].map(is_weight), [false; 6]);
}

#[test]
fn header_values_match_by_meaning_at_any_depth() {
    let matches = |binding: &[u8], headers: &[u8]| {
        let properties = with_headers(Table::parse(headers).unwrap());
        binding_matches(ExchangeType::Headers, b"", Table::parse(binding).unwrap(), b"", &properties).unwrap()
    };
    assert!(matches(b"\x01nb\x07", b"\x01nI\0\0\0\x07"));
    assert!(matches(b"\x01nF\0\0\0\x04\x01ab\x07", b"\x01nF\0\0\0\x05\x01as\0\x07"));
    assert!(matches(b"\x01nA\0\0\0\x02b\x07", b"\x01nA\0\0\0\x03s\0\x07"));
    assert!(!matches(b"\x01nA\0\0\0\x02b\x07", b"\x01nA\0\0\0\x02b\x08"));
    assert!(!matches(b"\x01nb\x01", b"\x01nt\x01"));
}

/// The definition of a match on headers.
fn headers_match(mode: &str, conditions: &Fields, headers: Table<'_>) -> bool {
    let mut met = conditions
        .iter()
        .filter(|(name, _)| mode.ends_with("-with-x") || !name.starts_with("x-"))
        .map(|(name, wanted)| headers.get(name).is_some_and(|value| *wanted == Value::Void || value == *wanted));
    if mode.starts_with("any") { met.any(|met| met) } else { met.all(|met| met) }
}

fn fields(most: usize) -> impl Strategy<Value = Fields> {
    let values = vec![Value::Void, Value::Int(0), Value::Float(0.0), Value::Float(-0.0), "0".into()];
    vec((select(&["a", "b", "x-c"][..]), select(values)), 0..=most)
}

fn headers_binding() -> impl Strategy<Value = (&'static str, Fields, u32)> {
    (select(&["all", "any", "all-with-x", "any-with-x"][..]), fields(3), 0..10u32)
}

proptest! {
    #![proptest_config(fixed_cases(64))]

    #[test]
    fn headers_agree_with_their_definition_as_bindings_come_and_go(
        rounds in vec((vec(headers_binding(), 0..6), vec(any::<Index>(), 0..4), vec(fields(5), 8)), 1..8),
    ) {
        let arguments = |mode: &str, conditions: &Fields| table(&[conditions, &[("x-match", mode.into())][..]].concat());
        let (mut router, mut bindings) = (router(ExchangeType::Headers, &[]), Vec::new());
        for (binds, unbinds, messages) in rounds {
            for (mode, conditions, queue) in binds {
                router.bind(b"", arguments(mode, &conditions).view(), queue, b"");
                bindings.push((mode, conditions, queue));
            }
            for index in unbinds.iter().take(bindings.len()) {
                let (mode, conditions, queue) = bindings.swap_remove(index.index(bindings.len()));
                router.unbind(b"", arguments(mode, &conditions).view(), queue, b"");
            }
            for headers in messages.iter().map(|fields| table(fields)) {
                let matching = bindings.iter().filter(|(mode, wanted, _)| headers_match(mode, wanted, headers.view()));
                let expected: BTreeSet<_> = matching.map(|&(.., queue)| queue).collect();
                prop_assert_eq!(route(&mut router, "", &with_headers(headers.view())), Vec::from_iter(expected));
            }
        }
        for (mode, conditions, queue) in bindings {
            router.unbind(b"", arguments(mode, &conditions).view(), queue, b"");
        }
        prop_assert!(matches!(router.0, Matcher::Headers(None)));
    }
}

/// Binds a queue for each table of headers, in the given order, and returns the most work that any one of those tables
/// causes as a message. Each must reach its own queue alone.
fn worst_headers_work(router: &mut Router<u32>, tables: impl Iterator<Item = OwnedTable>) -> usize {
    let tables: Vec<_> = (0..).zip(tables).collect();
    tables.iter().for_each(|(queue, headers)| router.bind(b"", headers.view(), *queue, b""));
    let work_of = |(queue, headers): &(u32, OwnedTable)| {
        let (mut out, mut work) = (Vec::new(), 0);
        router.route(b"", &with_headers(headers.view()), &mut out, &mut work);
        assert_eq!(out, [*queue]);
        work
    };
    tables.iter().step_by(7).map(work_of).max().unwrap()
}

#[test]
fn headers_bindings_that_share_conditions_cost_about_as_much_as_one() {
    let shop = ("app", "shop".into());
    let by_id = |id| table(&[shop, ("id", Value::Int(id))]);
    let grid =
        |n: i64| table(&[shop, ("a", Value::Int(n % 20)), ("b", Value::Int(n / 20 % 25)), ("c", Value::Int(n / 500))]);
    let work = |tables: &mut dyn Iterator<Item = OwnedTable>| {
        worst_headers_work(&mut router(ExchangeType::Headers, &[]), tables)
    };
    assert!(work(&mut (0..10_000).map(by_id)) <= 3 * work(&mut (0..1).map(by_id)));
    assert!(work(&mut (0..10_000).map(grid)) <= 6 * work(&mut (0..1).map(grid)));
    assert!(work(&mut (0..10_000).map(|n| grid(n * 7919 % 10_000))) <= 6 * work(&mut (0..1).map(grid)));
}

#[test]
fn a_shared_condition_that_was_once_the_rarest_costs_no_more() {
    // These make each id more common than `app=shop` ever gets, so all of the bindings below start with the latter.
    let (mut router, ids) = (router(ExchangeType::Headers, &[]), 0..200);
    let other = |id| table(&[("id", Value::Int(id)), ("other", Value::Void)]);
    for (id, queue) in ids.clone().flat_map(|id| (1000..1201).map(move |queue| (id, queue))) {
        router.bind(b"", other(id).view(), queue, b"");
    }
    let by_id = |id| table(&[("app", "shop".into()), ("id", Value::Int(id))]);
    assert!(worst_headers_work(&mut router, ids.map(by_id)) < 20);
}

#[test]
fn any_bindings_that_share_a_condition_and_a_queue_cost_as_much_as_one() {
    let mut router = router(ExchangeType::Headers, &[]);
    for id in 0..10_000 {
        router.bind(
            b"",
            table(&[("x-match", "any".into()), ("app", "shop".into()), ("id", Value::Int(id))]).view(),
            1,
            b"",
        );
    }
    let (mut out, mut work) = (Vec::new(), 0);
    router.route(b"", &with_headers(table(&[("app", "shop".into())]).view()), &mut out, &mut work);
    assert!(out == [1] && work < 10, "{out:?} took {work} steps");
}

#[test]
fn many_keys_gather_the_same_destinations_once() {
    for (kind, pattern) in [(ExchangeType::Direct, "k.7"), (ExchangeType::Topic, "k.*")] {
        let mut router = router(kind, &[]);
        (0..1000).for_each(|queue| bind(&mut router, pattern, queue));
        (0..100).for_each(|number| bind(&mut router, &format!("k.{number}"), 1000 + number));
        let (mut gathered, mut out, mut work) = (Gathered::default(), Vec::new(), 0);
        for number in 0..4096 {
            router.gather(format!("k.{}", number % 100).as_bytes(), &mut gathered, &mut out, &mut work);
        }
        assert!(out.len() + work < 6000, "{kind:?} appended {} in {work} steps", out.len());
        assert!(BTreeSet::from_iter(out).into_iter().eq(0..1100));
    }
}

#[test]
fn load_balancers_spread_messages_evenly() {
    for kind in
        [ExchangeType::ConsistentHash, ExchangeType::ModulusHash, ExchangeType::Random, ExchangeType::LocalRandom]
    {
        assert_shares(&placement(&mut router(kind, &[("1", 0), ("1", 1), ("1", 2)])), &[1000; 3]);
    }
}

#[test]
fn a_fallback_is_chosen_only_while_there_is_no_other_destination() {
    let mut router = router(ExchangeType::LocalRandom, &[("", 0)]);
    router.bind_as_fallback(1, b"q1");
    router.bind_as_fallback(2, b"q2");
    assert_shares(&placement(&mut router), &[3000, 0, 0]);
    router.unbind(b"", Table::default(), 0, b"q0");
    assert_shares(&placement(&mut router), &[0, 1500, 1500]);
    router.unbind(b"", Table::default(), 1, b"q1");
    assert_shares(&placement(&mut router), &[0, 0, 3000]);
}

#[test]
fn consistent_hash_follows_the_greatest_weight_of_each_destination() {
    let bindings = [("1000000000000", 0), ("2000000000000", 1), ("3000000000000", 2), ("1000000000000", 2)];
    assert_shares(&placement(&mut router(ExchangeType::ConsistentHash, &bindings)), &[500, 1000, 1500]);
}

#[test]
fn consistent_hash_moves_keys_only_to_a_new_destination_and_back() {
    let mut router = router(ExchangeType::ConsistentHash, &[("1", 0), ("2", 1), ("2", 2)]);
    let before = placement(&mut router);
    bind(&mut router, "2", 3);
    let moved = before.iter().zip(placement(&mut router)).filter(|(old, new)| *old != new).map(|(_, new)| new);
    assert_eq!(moved.collect::<BTreeSet<_>>(), [3].into());
    unbind(&mut router, "2", 3);
    assert_eq!(placement(&mut router), before);
}

#[test]
fn hashes_depend_on_names_and_not_on_handles_or_order() {
    for kind in [ExchangeType::ConsistentHash, ExchangeType::ModulusHash] {
        let mut reversed = router(kind, &[]);
        for (weight, queue) in [("2", 2), ("1", 1), ("1", 0)] {
            reversed.bind(weight.as_bytes(), Table::default(), 2 - queue, format!("q{queue}").as_bytes());
        }
        let renumbered: Vec<_> = placement(&mut reversed).iter().map(|handle| 2 - handle).collect();
        assert_eq!(renumbered, placement(&mut router(kind, &[("1", 0), ("1", 1), ("2", 2)])));
    }
}

#[test]
fn consistent_hash_reads_the_header_or_property_that_it_is_told_to() {
    let properties = |source: &str, number: u64| {
        let (id, headers) = (number.to_be_bytes(), table(&[("shard", Value::Timestamp(number))]));
        encode(Properties {
            headers: (source == "shard").then_some(headers.view()),
            message_id: (source == "message_id").then_some(&id),
            correlation_id: (source == "correlation_id").then_some(&id),
            timestamp: (source == "timestamp").then_some(number),
            ..Properties::default()
        })
    };
    for source in ["shard", "message_id", "correlation_id", "timestamp"] {
        let argument = if source == "shard" { "hash-header" } else { "hash-property" };
        let mut router = Router::new(ExchangeType::ConsistentHash, table(&[(argument, source.into())]).view());
        (0..3).for_each(|queue| bind(&mut router, "1", queue));
        assert!(!router.depends_only_on_key());
        let spread: Vec<_> = (0..3000).flat_map(|n| route(&mut router, "key", &properties(source, n))).collect();
        assert_shares(&spread, &[1000; 3]);
        assert_eq!(BTreeSet::from_iter(placement(&mut router)).len(), 1, "without {source}, the key does not count");
    }
}
