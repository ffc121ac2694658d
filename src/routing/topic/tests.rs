//! Checks the trie and its caches against a matcher that backtracks.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::Topic;
use super::prefix_cache::PrefixCache;
use super::words::{PackedKey, PackedWord, Words, last_dot};
use crate::routing::Gathered;
use crate::seeded::seeds::fixed_cases;

/// The definition of a match, by backtracking.
fn naive(pattern: &[&str], key: &[&str]) -> bool {
    match (pattern, key) {
        ([], _) => key.is_empty(),
        (["#", rest @ ..], _) => (0..=key.len()).any(|skipped| naive(rest, &key[skipped..])),
        (_, []) => false,
        ([first, rest @ ..], [word, key @ ..]) => (*first == "*" || first == word) && naive(rest, key),
    }
}

fn split(key: &str) -> Vec<&str> {
    if key.is_empty() { Vec::new() } else { key.split('.').collect() }
}

fn expected(bindings: &[(String, u8)], key: &str) -> Vec<u8> {
    let matching = bindings.iter().filter(|(pattern, _)| naive(&split(pattern), &split(key)));
    matching.map(|&(_, queue)| queue).collect::<BTreeSet<_>>().into_iter().collect()
}

fn route(topic: &mut Topic<u8>, key: &str) -> Vec<u8> {
    let mut out = Vec::new();
    topic.route(key.as_bytes(), &mut out, &mut 0);
    out
}

fn dotted(words: &'static [&'static str]) -> impl Strategy<Value = String> {
    vec(select(words), 0..6).prop_map(|words| words.join("."))
}

/// The longest word that is packed, and two that are too long for that and begin like it.
const LONG: [&str; 3] = ["fifteen-letters", "fifteen-letters+", "fifteen-letters-and-some-more"];

fn binding() -> impl Strategy<Value = (String, u8)> {
    (dotted(&["a", "a", "b", "", "a*", LONG[0], LONG[1], LONG[2], "*", "*", "*", "#", "#", "#"]), 0..12u8)
}

fn key() -> impl Strategy<Value = String> {
    dotted(&["a", "a", "b", "b", "", "a*", "a\0", LONG[0], LONG[1], LONG[2], "unbound", "*", "#"])
}

proptest! {
    #![proptest_config(fixed_cases(64))]

    #[test]
    fn agrees_with_backtracking_as_bindings_come_and_go(
        rounds in vec((vec(binding(), 0..6), vec(any::<Index>(), 0..4), vec(key(), 0..30)), 1..8),
    ) {
        let (mut topic, mut bindings) = (Topic::new(), Vec::new());
        for (binds, unbinds, keys) in rounds {
            for (pattern, queue) in binds {
                topic.bind(pattern.as_bytes(), queue);
                bindings.push((pattern, queue));
            }
            for index in unbinds.iter().take(bindings.len()) {
                let (pattern, queue) = bindings.swap_remove(index.index(bindings.len()));
                topic.unbind(pattern.as_bytes(), queue);
            }
            for key in keys.iter().chain(&keys) {
                prop_assert_eq!(route(&mut topic, key), expected(&bindings, key), "key {:?}", key);
            }
        }
        for (pattern, queue) in bindings {
            topic.unbind(pattern.as_bytes(), queue);
        }
        prop_assert!(topic.is_empty());
        prop_assert_eq!(topic.trie.entry_count(), 0);
    }

    #[test]
    fn the_keys_of_one_message_gather_every_lasting_binding_while_others_come_and_go(
        lasting in vec(binding(), 1..20),
        keys in vec((key(), proptest::option::weighted(0.1, binding())), 1..200),
        bytes_max in 64..2000usize,
    ) {
        let (mut topic, mut passing) = (Topic::new(), None);
        for (pattern, queue) in &lasting {
            topic.bind(pattern.as_bytes(), *queue);
        }
        let (mut gathered, mut out, mut wanted) = (Gathered::default(), Vec::new(), BTreeSet::new());
        for (key, change) in keys {
            if let Some((pattern, queue)) = change {
                topic.bind(pattern.as_bytes(), queue + 100);
                if let Some((pattern, queue)) = passing.replace((pattern, queue)) {
                    topic.unbind(pattern.as_bytes(), queue + 100);
                }
                topic.start_caches(bytes_max);
            }
            topic.gather(key.as_bytes(), &mut gathered, &mut out, &mut 0);
            wanted.extend(expected(&lasting, &key));
            prop_assert_eq!(&out.iter().copied().filter(|queue| *queue < 100).collect::<BTreeSet<_>>(), &wanted);
        }
    }

    #[test]
    fn words_end_at_dots_and_not_at_bytes_that_resemble_one(
        bytes in vec(select(&b".-//\xae\xaf\0\xffaaaaaaaa"[..]), 1..60),
    ) {
        for key in (0..bytes.len()).map(|start| &bytes[start..]) {
            prop_assert!(Words::of(key).eq(key.split(|byte| *byte == b'.')), "key {:?}", key);
            prop_assert_eq!(last_dot(key), key.iter().rposition(|byte| *byte == b'.'));
        }
    }

    #[test]
    fn packed_words_are_equal_only_if_the_words_are_wherever_they_stand(
        words in vec(vec(select(&b"\0\0\0\0\0\x01/"[..]), 0..18), 2..20),
    ) {
        let (key, mut start) = (words.join(&b'.'), 0);
        for word in &words {
            let (packed, end) = PackedKey::new(&key).word_at(start);
            prop_assert_eq!(end, start + word.len());
            for (id, other) in (0..).zip(&words) {
                prop_assert_eq!(packed == PackedWord::of(other, id), word == other && word.len() <= 15);
            }
            start = end + 1;
        }
    }

    #[test]
    fn a_tiny_cache_keeps_to_its_limit_and_gives_the_same_answers(
        bindings in vec(binding(), 1..20),
        keys in vec(key(), 60),
        bytes_max in prop_oneof![128..600usize, 600..6000usize],
    ) {
        let mut topic = Topic::new();
        for (pattern, queue) in &bindings {
            topic.bind(pattern.as_bytes(), *queue);
        }
        topic.start_caches(bytes_max);
        let answers: Vec<_> = keys.iter().map(|key| (key, expected(&bindings, key))).collect();
        for (key, answer) in answers.iter().cycle().take(400) {
            prop_assert_eq!(&route(&mut topic, key), answer, "key {:?}", key);
            let dfa = topic.dfa.as_ref().unwrap();
            prop_assert!(dfa.prefixes.bytes() <= bytes_max / 16 && dfa.bytes() <= bytes_max);
        }
    }
}

#[test]
fn a_pattern_full_of_hashes_does_not_backtrack() {
    let mut topic = Topic::new();
    topic.bind(format!("{}b", "#.a.".repeat(63)).as_bytes(), 1);
    for _ in 0..10 {
        assert_eq!(route(&mut topic, &format!("{}a", "a.".repeat(127))), [0u8; 0]);
        assert_eq!(route(&mut topic, &format!("{}b", "a.".repeat(127))), [1]);
    }
}

#[test]
fn words_that_are_in_no_pattern_do_not_grow_the_automaton() {
    let mut topic = Topic::new();
    topic.bind(b"order.*.paid", 1);
    topic.bind(b"order.special.#", 2);
    let mut cache_after = |orders: std::ops::Range<u32>| {
        orders.for_each(|order| assert_eq!(route(&mut topic, &format!("order.{order}.paid")), [1]));
        topic.dfa.as_ref().unwrap().bytes()
    };
    assert_eq!(cache_after(0..20), cache_after(20..1000));
}

#[test]
fn the_prefix_cache_finds_the_part_of_the_keys_that_repeats() {
    let mut cache = PrefixCache::new(1000);
    // Returns the percentages of the keys that were found, and that were looked up in vain.
    let mut route = |key_of: fn(u32) -> String| {
        let (mut hits, mut misses) = (0, 0);
        for key in (0..100_000).map(key_of) {
            let Some(prefix) = cache.choose_prefix(key.as_bytes()) else { continue };
            if cache.get(prefix).is_some() {
                hits += 1;
            } else {
                misses += 1;
                cache.insert(prefix, ());
            }
        }
        (hits / 1000, misses / 1000)
    };
    assert!(matches!(route(|number| format!("order.{number}.paid")), (0, ..=2)));
    assert!(matches!(route(|number| format!("order.{}", number % 10)), (90.., 0)));
    // Some new keys among many that repeat fill it too, but do not make it give up.
    assert!(matches!(route(|number| format!("{}.paid", if number % 10 == 0 { number } else { 1 })), (89.., _)));
    assert!(matches!(route(|number| format!("order.{}.{number}", number % 10)), (99.., 0)));
}

#[test]
fn the_last_word_counts_when_the_rest_of_the_key_is_cached() {
    let bindings = [("order.*", 1), ("#.urgent", 2), ("*", 3), (".*", 4), ("", 5), ("order.", 6)];
    let (mut topic, bindings) = (Topic::new(), bindings.map(|(pattern, queue)| (pattern.to_owned(), queue)));
    bindings.iter().for_each(|(pattern, queue)| topic.bind(pattern.as_bytes(), *queue));
    (0..200).for_each(|order| assert_eq!(route(&mut topic, &format!("order.{order}")), [1]));
    assert_eq!(topic.dfa.as_mut().unwrap().prefixes.choose_prefix(b"order.1"), Some(&b"order"[..]));
    for key in ["order.urgent", "order.", "order", "", ".", ".urgent", "..", "order.1.urgent"].repeat(3) {
        assert_eq!(route(&mut topic, key), expected(&bindings, key), "key {key:?}");
    }
}
