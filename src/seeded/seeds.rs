//! Which seeds a test runs, and how it names the one that failed.

use std::ops::Range;
use std::{env, thread};

use proptest::test_runner::{Config, RngSeed};

use crate::message::MEMORY_FACTOR;

const VARIABLE: &str = "LEVERET_SEEDS";

/// The seeds that the environment asks for: one, or a range such as `0..100000`.
fn requested() -> Option<Range<u64>> {
    let text = env::var(VARIABLE).ok()?;
    let number = |text: &str| text.parse::<u64>().expect("LEVERET_SEEDS is a number, or a range such as 0..1000");
    let seeds = text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(a, b)| number(a)..number(b));
    assert!(!seeds.is_empty(), "{VARIABLE}={text} has no seeds");
    Some(seeds)
}

/// Whether a test runs its own choice of seeds, and so knows what they must reach between them.
pub fn are_usual() -> bool {
    requested().is_none()
}

/// Whether to print each step. That is so when a single seed is asked for, which is done to study it.
pub fn is_tracing() -> bool {
    requested().is_some_and(|seeds| seeds.end - seeds.start == 1)
}

/// Runs one seed on a thread of its own, so that no buffer pool carries anything over. `None` if it panicked.
pub fn run<T: Send + 'static>(seed: u64, test: fn(u64) -> T) -> Option<T> {
    let thread = thread::Builder::new().name(format!("seed {seed}")).spawn(move || {
        // Messages count as larger than they are, so that a few of them reach the limits on memory.
        MEMORY_FACTOR.set([1, 64, 256, 2048][(seed % 4) as usize]);
        let log = is_tracing().then(|| tracing_subscriber::fmt().with_test_writer().without_time().finish());
        let _log = log.map(tracing::subscriber::set_default);
        test(seed)
    });
    thread.unwrap().join().ok()
}

/// Runs the `quick` seeds, unless others are asked for.
pub fn run_all<T: Send + 'static>(quick: Range<u64>, test: fn(u64) -> T, mut collect: impl FnMut(T)) {
    let failures = requested().unwrap_or(quick).filter(|seed| run(*seed, test).map(&mut collect).is_none());
    let failures: Vec<_> = failures.take(10).collect();
    assert!(failures.is_empty(), "seeds {failures:?} failed; replay one with {VARIABLE}={}", failures[0]);
}

/// Makes a property test try the same cases in every run.
pub fn fixed_cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
