//! Chooses the stalls that stay on the list, so that a flood of small ones cannot push out the one that matters.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Cause, Stall};
use crate::time::Time;

const KEPT_MAX: usize = 512;
/// This many of the latest stay, however short they are.
const LATEST_KEPT: usize = 128;
const AGE_MAX: Duration = Duration::from_hours(24);

/// In the order in which they were added.
#[derive(Default)]
pub struct Kept(VecDeque<Stall>);

impl Kept {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Stall> {
        self.0.iter()
    }

    pub fn push(&mut self, stall: Stall) {
        if self.0.len() == KEPT_MAX {
            self.drop_least_telling();
        }
        self.0.push_back(stall);
    }

    /// That is the shortest of the commonest cause.
    fn drop_least_telling(&mut self) {
        let older = self.0.iter().take(KEPT_MAX - LATEST_KEPT);
        let mut counts = [0; Cause::NAMES.len()];
        older.clone().for_each(|stall| counts[stall.cause.index()] += 1);
        let least = older.enumerate().min_by_key(|(_, stall)| (KEPT_MAX - counts[stall.cause.index()], stall.length));
        if let Some((position, _)) = least {
            self.0.remove(position);
        }
    }

    pub fn forget_old(&mut self, now: Time) {
        while self.0.pop_front_if(|stall| now - stall.ended() > AGE_MAX).is_some() {}
    }
}
