//! Puts the steps of all reactors and nodes in one order, by the clock of the node that was asked.
//!
//! Reactors are asked one after the other, so a step may be collected before its cause. It is therefore held back until
//! a round of questions has begun after it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::part::Part;
use crate::context::tracer::{Action, Step};
use crate::time::Time;

/// By how much another node's times may be off, without a step coming before its message's publish.
const CLOCK_ERROR: Duration = Duration::from_millis(20);

pub struct TimedStep {
    pub time: Time,
    pub node: Arc<str>,
    pub step: Step,
}

impl TimedStep {
    /// Its place in the timeline. No step from here on has an earlier time than this.
    pub fn order(&self) -> Time {
        if matches!(self.step.action, Action::Published(_)) { self.time.earlier_by(CLOCK_ERROR) } else { self.time }
    }
}

#[derive(Default)]
pub struct Timeline {
    held: Vec<TimedStep>,
    /// What is added to each peer's times.
    offsets: BTreeMap<Arc<str>, i128>,
    /// How far this node's wall clock is ahead of its own.
    own_lead: i128,
}

/// The place up to which the timeline is complete, after a round of questions that began at this time.
pub fn complete_until(round_began: Time) -> Time {
    round_began.earlier_by(CLOCK_ERROR)
}

fn wall_lead(part: &Part) -> i128 {
    i128::from(part.wall) - i128::from(part.now)
}

impl Timeline {
    pub fn add_own(&mut self, node: &Arc<str>, part: Part) {
        self.own_lead = wall_lead(&part);
        self.add(node, part, 0);
    }

    /// The wall clocks are taken to agree, as far as the peer has then answered between the question and the answer.
    pub fn add_of_peer(&mut self, node: &Arc<str>, part: Part, [asked, answered]: [Time; 2]) {
        let known = self.offsets.get(node).copied().filter(|_| !part.is_new);
        let [least, most] = [asked, answered].map(|time| i128::from(time.0) - i128::from(part.now));
        let offset = known.unwrap_or(wall_lead(&part) - self.own_lead).clamp(least, most);
        self.offsets.insert(node.clone(), offset);
        self.add(node, part, offset);
    }

    fn add(&mut self, node: &Arc<str>, part: Part, offset: i128) {
        self.held.extend(part.steps.into_iter().map(|step| {
            let time = Time((i128::from(step.nanos) + offset).try_into().unwrap_or_default());
            TimedStep { time, node: node.clone(), step }
        }));
    }

    /// The steps whose causes are all known, after a round of questions that began at this time.
    pub fn take(&mut self, round_began: Time) -> Vec<TimedStep> {
        self.held.sort_by_key(TimedStep::order);
        let end = self.held.partition_point(|it| it.order() <= complete_until(round_began));
        self.held.drain(..end).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: u64 = 1_000_000;

    fn part(now: u64, wall: u64, step_at: u64) -> Part {
        let step = Step { nanos: step_at * MILLI, sighting: 0, subject: None, action: Action::Acked };
        Part { steps: vec![step], now: now * MILLI, wall: wall * MILLI, ..Part::default() }
    }

    #[test]
    fn a_wall_clock_counts_only_as_far_as_the_round_trip_allows() {
        let (mut timeline, round_trip) = (Timeline::default(), [Time(1000 * MILLI), Time(1004 * MILLI)]);
        timeline.add_own(&"own".into(), part(1000, 9000, 990));
        timeline.add_of_peer(&"right".into(), part(500, 9001, 400), round_trip);
        timeline.add_of_peer(&"an hour ahead".into(), part(500, 3_609_001, 400), round_trip);
        let mut take = |time| Vec::from_iter(timeline.take(time).iter().map(|it| it.time.0 / MILLI));
        assert_eq!(take(round_trip[0]), [901, 904]);
        assert_eq!(take(Time::NEVER), [990]);
    }
}
