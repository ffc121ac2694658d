//! All that the clients saw of the kept queues, and the promises that it must bear out.
//!
//! A client cannot tell at the time whether the broker has closed its channel. So the history is judged at the end,
//! and what a channel held or settled counts only if the broker answered a later request on it.

use std::collections::{BTreeMap, BTreeSet};

use super::plan::Plan;
use crate::queue::Verdict;
use crate::time::Time;

/// Counts the clients' doings.
pub type Tick = u64;

/// One channel, from its opening to its end.
#[derive(Debug, Default)]
pub struct Life {
    pub start: usize,
    /// When the last request that was answered had been sent.
    pub alive_at: Tick,
    /// When the broker said that it had let go of everything.
    pub closed_at: Option<Tick>,
    /// The kept queues that it has asked for messages, and when it first did.
    pub asked: BTreeMap<usize, Tick>,
}

#[derive(Debug, Default)]
pub struct Publish {
    pub life: usize,
    pub at: Tick,
    pub size: usize,
    pub priority: u8,
    pub is_persistent: bool,
    /// A delayed message may not come before this.
    pub due: Option<Time>,
    /// It is in a transaction whose commit has not been sent.
    pub is_withheld: bool,
    pub is_confirmed: bool,
    /// Whether it must come back to its publisher, if that is known.
    pub must_return: Option<bool>,
    /// For each kept queue that it is routed to, the deliveries of that copy, there or as a dead letter.
    pub copies: BTreeMap<usize, Vec<usize>>,
}

#[derive(Debug, Default)]
pub struct Take {
    pub publish: usize,
    pub life: usize,
    pub queue: usize,
    pub at: Tick,
    pub is_redelivered: bool,
    /// The client had already given it back, by a close or a recover that was on its way.
    pub is_void: bool,
    pub settled: Option<(Tick, Verdict)>,
    /// The publishes of the commit that settled it, while that has no answer.
    pub in_doubt: Option<Vec<usize>>,
}

#[derive(Default)]
pub struct History {
    pub lives: Vec<Life>,
    pub publishes: Vec<Publish>,
    pub takes: Vec<Take>,
    /// For each start of the broker but the last: whether its end may have repeated messages.
    pub ends: Vec<bool>,
    /// The starts during which the disk was made to fail or to run low.
    troubled: BTreeSet<usize>,
    tick: Tick,
}

impl History {
    pub fn tick(&mut self) -> Tick {
        self.tick += 1;
        self.tick
    }

    pub fn note_disk_trouble(&mut self) {
        self.troubled.insert(self.ends.len());
    }

    /// Since the last start.
    pub fn has_disk_trouble(&self) -> bool {
        self.troubled.contains(&self.ends.len())
    }

    pub fn judge(&self, plan: &Plan) {
        for (id, publish) in self.publishes.iter().enumerate() {
            for (&queue, takes) in &publish.copies {
                if publish.is_confirmed && self.must_survive(publish, queue, plan) {
                    let is_gone_rightly = takes.iter().any(|take| self.accounts_for_it(&self.takes[*take], plan));
                    assert!(is_gone_rightly, "message {id} was confirmed into queue {queue}, and lost: {publish:?}");
                }
                for (position, later) in takes.iter().map(|take| &self.takes[*take]).enumerate() {
                    let may_be_stored = publish.is_persistent || plan.queues.iter().any(|it| it.is_quorum);
                    let has_outlived = self.lives[later.life].start > self.lives[publish.life].start;
                    assert!(may_be_stored || !has_outlived, "transient message {id} outlived a restart");
                    takes[..position].iter().for_each(|earlier| self.judge_pair(&self.takes[*earlier], later, queue));
                }
            }
        }
        self.judge_order(plan);
    }

    fn must_survive(&self, publish: &Publish, queue: usize, plan: &Plan) -> bool {
        let is_stored = publish.is_persistent && plan.queues[queue].is_durable;
        plan.queues[queue].is_safe && (is_stored || self.lives[publish.life].start == self.ends.len())
    }

    /// An acknowledgement in an unanswered commit may take effect only if the commit's publishes did.
    fn accounts_for_it(&self, take: &Take, plan: &Plan) -> bool {
        let has_arrived = |publish: &Publish| {
            publish.copies.iter().all(|(queue, takes)| !takes.is_empty() || !self.must_survive(publish, *queue, plan))
        };
        matches!(take.settled, Some((_, Verdict::Ack)))
            && take.in_doubt.iter().flatten().all(|id| has_arrived(&self.publishes[*id]))
    }

    fn was_alive(&self, life: usize, at: Tick) -> bool {
        self.lives[life].alive_at >= at
    }

    /// Two deliveries of the copy that was routed to `queue`.
    fn judge_pair(&self, earlier: &Take, later: &Take, queue: usize) {
        let publish = &self.publishes[later.publish];
        let [born, first, second] = [publish.life, earlier.life, later.life].map(|life| self.lives[life].start);
        // A crash or a failed write can repeat the step from one queue to the next. A crash can undo a settlement.
        let may_repeat = self.ends[born..second].contains(&true) || self.troubled.range(born..=second).count() > 0;
        let has_moved = publish.due.is_some() || earlier.queue != queue || later.queue != queue;
        if later.is_void || !self.was_alive(later.life, later.at) || has_moved && may_repeat {
            return;
        }
        let is_same_queue = earlier.queue == later.queue;
        assert!(later.is_redelivered || !is_same_queue, "not marked as redelivered: {later:?} after {earlier:?}");
        if earlier.is_void || self.ends[first..second].contains(&true) {
            return;
        }
        match earlier.settled.filter(|(at, _)| *at < later.at) {
            None => assert!(!self.was_alive(earlier.life, later.at), "two owners: {earlier:?} and {later:?}"),
            Some((at, verdict)) => {
                let is_final = verdict == Verdict::Ack || verdict == Verdict::Discard && is_same_queue;
                assert!(!(is_final && self.was_alive(earlier.life, at)), "{later:?} came after {earlier:?}");
            }
        }
    }

    /// What one channel published to a queue with one priority, another first gets in that order.
    fn judge_order(&self, plan: &Plan) {
        let mut latest = BTreeMap::new();
        for (index, take) in self.takes.iter().enumerate() {
            let publish = &self.publishes[take.publish];
            let is_first = publish.copies.get(&take.queue).is_some_and(|takes| takes.first() == Some(&index));
            if !is_first || publish.due.is_some() || take.is_redelivered && plan.queues[take.queue].retries {
                continue;
            }
            let before = latest.entry((take.life, take.queue, publish.life, publish.priority)).or_insert(0);
            assert!(
                *before <= take.publish || self.may_have_come_back(take, publish),
                "message {before} overtook {take:?}"
            );
            *before = take.publish.max(*before);
        }
    }

    /// Whether the message may have been on its way to another channel when that one ended.
    fn may_have_come_back(&self, take: &Take, publish: &Publish) -> bool {
        self.lives.iter().enumerate().any(|(index, other)| {
            index != take.life
                && other.start == self.lives[take.life].start
                && other.asked.get(&take.queue).is_some_and(|at| *at < take.at)
                && other.closed_at.is_none_or(|at| at > publish.at)
                && (take.is_redelivered || !self.was_alive(index, take.at))
        })
    }
}
