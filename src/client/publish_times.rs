//! When a channel's unconfirmed publishes were made. All of one turn share an entry.

use std::collections::VecDeque;

use crate::queue::{PublishNumber, PublishNumbers};
use crate::time::Time;

/// The list gives back its room beyond this.
const ENTRIES_KEPT: usize = 64;

/// The publishes from `first` up to the next entry's.
struct Turn {
    first: PublishNumber,
    time: Time,
    unfinished: usize,
}

#[derive(Default)]
pub struct PublishTimes(VecDeque<Turn>);

impl PublishTimes {
    /// Their numbers must be above all earlier ones.
    #[inline]
    pub fn add(&mut self, numbers: PublishNumbers, now: Time) {
        match self.0.back_mut() {
            Some(last) if last.time == now => last.unfinished += numbers.count(),
            _ => self.0.push_back(Turn { first: numbers.first(), time: now, unfinished: numbers.count() }),
        }
    }

    /// Shows `on_finished` each time at which some of these were made, and how many. `waiting` is how many others are left.
    pub fn finish(&mut self, numbers: PublishNumbers, waiting: usize, mut on_finished: impl FnMut(Time, usize)) {
        let mut rest = Some(numbers);
        while let Some(numbers) = rest {
            // Most finish in their order.
            let next = match self.0.get(1) {
                Some(second) if second.first <= numbers.first() => {
                    self.0.partition_point(|turn| turn.first <= numbers.first())
                }
                _ => 1,
            };
            let (own, later) = self.0.get(next).map_or((Some(numbers), None), |turn| numbers.split_at(turn.first));
            let (turn, count) = (&mut self.0[next - 1], own.map_or(0, |own| own.count()));
            turn.unfinished -= count;
            on_finished(turn.time, count);
            rest = later;
        }
        while self.0.pop_front_if(|turn| turn.unfinished == 0).is_some() {}
        // One publish that waits long must not keep an entry for each that has overtaken it.
        if self.0.len() > 2 * waiting + ENTRIES_KEPT {
            self.0.retain(|turn| turn.unfinished > 0);
        }
        if self.0.is_empty() {
            self.0.shrink_to(ENTRIES_KEPT);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(first: u64, count: usize) -> PublishNumbers {
        PublishNumbers::consecutive(PublishNumber::new(first).unwrap(), count)
    }

    #[test]
    fn publishes_keep_their_times_in_whatever_order_they_finish() {
        let (mut times, mut seen) = (PublishTimes::default(), Vec::new());
        [(1, 2, 10), (3, 3, 20), (6, 1, 20), (7, 1, 30), (8, 1, 30)].into_iter().for_each(|(first, count, time)| {
            times.add(numbers(first, count), Time(time));
        });
        for (first, count, waiting) in [(5, 3, 5), (1, 4, 1), (8, 1, 0)] {
            times.finish(numbers(first, count), waiting, |time, count| seen.push((time.0, count)));
        }
        assert_eq!(seen, [(20, 2), (30, 1), (10, 2), (20, 2), (30, 1)]);
        assert!(times.0.is_empty());
    }

    #[test]
    fn one_that_waits_long_does_not_make_the_list_grow() {
        let mut times = PublishTimes::default();
        times.add(numbers(1, 1), Time(1));
        for number in 2..1000 {
            times.add(numbers(number, 1), Time(number));
            times.finish(numbers(number, 1), 1, |time, _| assert_eq!(time.0, number));
        }
        assert!(times.0.len() <= 2 + ENTRIES_KEPT);
    }
}
