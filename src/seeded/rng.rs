//! The random number generator of a seeded test. A test that used any other source of randomness would not replay.

use std::ops::RangeBounds;
use std::time::Duration;

pub struct Rng(fastrand::Rng);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn in_range(&mut self, range: impl RangeBounds<usize>) -> usize {
        self.0.usize(range)
    }

    pub fn u64(&mut self) -> u64 {
        self.0.u64(..)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.in_range(..odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.in_range(..choices.len())]
    }

    pub fn any<T>(&mut self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        let mut choices: Vec<_> = choices.into_iter().collect();
        (!choices.is_empty()).then(|| choices.swap_remove(self.in_range(..choices.len())))
    }

    pub fn weighted<T: Copy>(&mut self, choices: &[(T, usize)]) -> T {
        let mut left = self.in_range(..choices.iter().map(|(_, weight)| weight).sum::<usize>());
        for &(choice, weight) in choices {
            if left < weight {
                return choice;
            }
            left -= weight;
        }
        unreachable!("the number is below the sum")
    }

    /// Sets some weights to zero and raises others, since runs that differ in kind find more bugs than runs that each do
    /// a little of everything. The first choice keeps at least its weight, so the sum is never zero.
    pub fn skew<T: Copy>(&mut self, choices: &[(T, usize)]) -> Vec<(T, usize)> {
        let mut skewed: Vec<_> = choices.iter().map(|&(it, weight)| (it, weight * self.pick(&[0, 1, 1, 4]))).collect();
        skewed[0].1 = skewed[0].1.max(choices[0].1);
        skewed
    }

    pub fn millis(&mut self, range: impl RangeBounds<usize>) -> Duration {
        Duration::from_millis(self.in_range(range) as u64)
    }
}
