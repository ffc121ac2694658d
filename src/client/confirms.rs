//! The publishes whose results a channel is waiting for: in confirm mode and in a commit all of them, and otherwise
//! those that may have to be returned.
//!
//! Most are *simple*: they went to one queue, and are never returned. Such a publish takes one bit here, and a whole
//! run of them is finished at once.

use super::publish_times::PublishTimes;
use crate::amqp::ReplyCode;
use crate::collections::SeqMap;
use crate::message::{Message, Run};
use crate::queue::{EnqueueResult, PublishNumber, PublishNumbers};
use crate::time::Time;

/// The list of unsent confirms gives back its room beyond this.
const UNSENT_KEPT: usize = 256;

/// What became of a message in all its queues together. A later case outweighs an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EnqueueOutcome {
    NoTarget,
    Accepted,
    /// Other queues may have kept it, as with the next two.
    Unavailable,
    StoreFailed,
    QueueFull,
}

impl From<EnqueueResult> for EnqueueOutcome {
    #[inline]
    fn from(result: EnqueueResult) -> Self {
        match result {
            EnqueueResult::NoTarget => Self::NoTarget,
            EnqueueResult::Accepted => Self::Accepted,
            EnqueueResult::Unavailable => Self::Unavailable,
            EnqueueResult::StoreFailed => Self::StoreFailed,
            EnqueueResult::QueueFull => Self::QueueFull,
        }
    }
}

/// Adds up the results of one publish, as its queues give them.
#[derive(Clone, Copy, Debug)]
pub struct EnqueueResults {
    missing: u32,
    outcome: EnqueueOutcome,
}

impl EnqueueResults {
    #[inline]
    pub fn expect(count: usize) -> Self {
        Self { missing: count as u32, outcome: EnqueueOutcome::NoTarget }
    }

    /// Returns the outcome, if this was the last result.
    #[inline]
    pub fn add(&mut self, result: EnqueueResult) -> Option<EnqueueOutcome> {
        self.missing -= 1;
        self.outcome = self.outcome.max(result.into());
        (self.missing == 0).then_some(self.outcome)
    }
}

/// What goes back to the publisher if no queue takes it, and why.
pub type Returnable = (Message, ReplyCode);

struct Details {
    results: EnqueueResults,
    returnable: Option<Returnable>,
}

#[derive(Default)]
pub struct Confirms {
    /// How many publishes have had a number.
    numbered: u64,
    /// In confirm mode, how many had one before it began. The client counts from there.
    numbered_before_select: Option<u64>,
    /// All that are waiting, by their block.
    pending: SeqMap<PublishNumbers>,
    pending_count: usize,
    times: PublishTimes,
    /// Those of them that are not simple, by their number.
    details: SeqMap<Details>,
    /// The confirms that go out at the end of the turn.
    unsent: Vec<PublishNumbers>,
}

impl Confirms {
    pub fn select(&mut self) {
        self.numbered_before_select.get_or_insert(self.numbered);
    }

    #[inline]
    pub fn is_selected(&self) -> bool {
        self.numbered_before_select.is_some()
    }

    #[inline]
    pub fn pending(&self) -> usize {
        self.pending_count
    }

    #[inline]
    fn next_number(&self) -> PublishNumber {
        PublishNumber::MIN.saturating_add(self.numbered)
    }

    /// How many numbers the next call of [`Confirms::take_numbers`] can give.
    #[inline]
    pub fn numbers_max(&self) -> usize {
        PublishNumbers::room_from(self.next_number())
    }

    #[inline]
    pub fn take_numbers(&mut self, count: usize) -> PublishNumbers {
        let numbers = PublishNumbers::consecutive(self.next_number(), count);
        self.numbered += count as u64;
        numbers
    }

    /// Waits for `results` results for each of the newest publishes. `returnable` has their messages, if they
    /// may have to be returned.
    #[inline(always)]
    pub fn expect(
        &mut self,
        numbers: PublishNumbers,
        results: usize,
        returnable: Option<(&Run, ReplyCode)>,
        now: Time,
    ) {
        self.pending_count += numbers.count();
        self.times.add(numbers, now);
        match self.pending.back_mut().and_then(|last| Some((last.union(numbers)?, last))) {
            Some((union, last)) => *last = union,
            None => self.pending.push(numbers.block(), numbers),
        }
        if results > 1 || returnable.is_some() {
            self.add_details(numbers, results, returnable);
        }
    }

    fn add_details(&mut self, numbers: PublishNumbers, results: usize, returnable: Option<(&Run, ReplyCode)>) {
        let mut returnables =
            returnable.into_iter().flat_map(|(run, code)| run.iter().map(move |it| (it.clone(), code)));
        for number in numbers.iter() {
            let details = Details { results: EnqueueResults::expect(results), returnable: returnables.next() };
            self.details.push(number.get(), details);
        }
    }

    /// Whether every waiting publish is simple, and was made in confirm mode.
    #[inline]
    pub fn are_all_simple(&self) -> bool {
        // Before confirm mode, only a publish that may be returned has a number, and that is not simple.
        self.details.is_empty() && self.is_selected()
    }

    /// Returns what became of the publish, if this was its last result. It waits until [`Confirms::finish`].
    #[inline]
    pub fn add_result(
        &mut self,
        number: PublishNumber,
        result: EnqueueResult,
    ) -> Option<(EnqueueOutcome, Option<Returnable>)> {
        let Some(details) = self.details.get_mut(number.get()) else { return Some((result.into(), None)) };
        let outcome = details.results.add(result)?;
        self.details.remove(number.get()).map(|details| (outcome, details.returnable))
    }

    /// Ends the wait of publishes. From now on a confirm with `multiple` may cover them, so a nack or a return must
    /// have been written before. `on_finished` is shown when they were made, with how many were made then.
    #[inline]
    pub fn finish(&mut self, numbers: PublishNumbers, on_finished: impl FnMut(Time, usize)) {
        let block = self.pending.get_mut(numbers.block()).expect("each queue gives one result for a publish");
        match block.without(numbers) {
            Some(rest) => *block = rest,
            None => drop(self.pending.remove(numbers.block())),
        }
        self.pending_count -= numbers.count();
        self.times.finish(numbers, self.pending_count, on_finished);
    }

    #[inline]
    pub fn waits_for_earlier(&self, numbers: PublishNumbers) -> bool {
        self.pending.front().is_some_and(|(_, oldest)| oldest.first() < numbers.last())
    }

    /// The client's tag for a publish, if that was made in confirm mode.
    #[inline]
    pub fn tag(&self, number: PublishNumber) -> Option<u64> {
        number.get().checked_sub(self.numbered_before_select?).filter(|tag| *tag > 0)
    }

    /// Adds confirms of publishes that have tags. Returns whether they are the first unsent ones.
    #[inline]
    pub fn add_unsent(&mut self, numbers: PublishNumbers) -> bool {
        let is_first = self.unsent.is_empty();
        match self.unsent.last_mut().and_then(|last| Some((last.union(numbers)?, last))) {
            Some((union, last)) => *last = union,
            None => self.unsent.push(numbers),
        }
        is_first
    }

    /// Gives `confirm` the tag and the `multiple` flag of each frame that the unsent confirms take.
    ///
    /// That flag covers all earlier publishes. So one frame serves all below the oldest that still waits, and each
    /// that has overtaken that one goes alone, since it may yet be nacked.
    #[inline]
    pub fn take_unsent(&mut self, mut confirm: impl FnMut(u64, bool)) {
        let Some(untagged) = self.numbered_before_select.filter(|_| !self.unsent.is_empty()) else { return };
        let oldest = self.pending.front().map_or(PublishNumber::MAX, |(_, numbers)| numbers.first());
        let covered = self.unsent.iter().filter_map(|numbers| numbers.split_at(oldest).0);
        let (count, last) = covered.fold((0, 0), |(count, last), it| (count + it.count(), it.last().get().max(last)));
        if count > 0 {
            confirm(last - untagged, count > 1);
        }
        let ahead = self.unsent.drain(..).filter_map(|numbers| numbers.split_at(oldest).1);
        ahead.flat_map(PublishNumbers::iter).for_each(|number| confirm(number.get() - untagged, false));
        self.unsent.shrink_to(UNSENT_KEPT);
    }
}
