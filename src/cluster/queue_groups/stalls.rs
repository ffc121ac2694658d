//! Reports slow commits and elections as stalls.
//!
//! One slow or lost node holds up thousands of queues at once. So of those that wait at the same time, only the first is
//! reported, and any that has waited noticeably longer.

use std::sync::Arc;
use std::time::Duration;

use crate::cluster::View;
use crate::ids::{NodeNumber, QueueId};
use crate::stalls::{Cause, Stall, StallSink};
use crate::time::Time;

/// The last stall of one kind that was reported.
#[derive(Default)]
struct Reported {
    ended: Time,
    length: Duration,
}

impl Reported {
    fn admits(&mut self, began: Time, ended: Time) -> bool {
        let length = ended - began;
        let is_news = began >= self.ended || length > self.length + self.length / 8;
        if is_news {
            *self = Self { ended, length };
        }
        is_news
    }
}

#[derive(Default)]
pub struct Stalls {
    pub sink: StallSink,
    commit: Reported,
    election: Reported,
    node_names: Vec<(NodeNumber, Arc<str>)>,
    /// The last term in which the definitions had a leader, and since when they have had none.
    led_term: Option<u64>,
    leaderless_since: Option<Time>,
}

impl Stalls {
    pub fn set_view(&mut self, view: &View, now: Time) {
        self.node_names = view.peers.iter().filter_map(|peer| Some((peer.number?, peer.name.clone()))).collect();
        if view.leader.is_none() {
            self.leaderless_since.get_or_insert(now);
            return;
        }
        let is_successor = self.led_term.replace(view.term).is_some_and(|term| term < view.term);
        if let Some(began) = self.leaderless_since.take().filter(|_| is_successor) {
            self.sink.report(Stall::new(began, now, Cause::Election { is_of_queue: false }));
        }
    }

    #[cold]
    pub fn on_slow_commit(&mut self, queue: QueueId, follower: NodeNumber, began: Time, now: Time) {
        if let Some((_, node)) = self.node_names.iter().find(|(number, _)| *number == follower)
            && self.commit.admits(began, now)
        {
            let cause = Cause::SlowFollower { node: node.clone() };
            self.sink.report(Stall { queue: Some(queue), ..Stall::new(began, now, cause) });
        }
    }

    pub fn on_election(&mut self, queue: QueueId, began: Time, now: Time) {
        if self.election.admits(began, now) {
            let cause = Cause::Election { is_of_queue: true };
            self.sink.report(Stall { queue: Some(queue), ..Stall::new(began, now, cause) });
        }
    }
}

/// Measures for how long one queue goes without a leader.
#[derive(Default)]
pub struct Vacancy {
    /// The last term in which the queue was served.
    term: Option<u64>,
    /// When that leader was last known to serve. There is no such time while the group sleeps, since nobody waits then.
    since: Option<Time>,
}

impl Vacancy {
    /// The leader of `term` serves the queue `now`. If it is a new one, returns since when the queue had none.
    #[inline]
    pub fn on_served(&mut self, term: u64, now: Time) -> Option<Time> {
        let is_successor = self.term.replace(term).is_some_and(|last| last < term);
        self.since.replace(now).filter(|_| is_successor)
    }

    /// The member has no leader, or a client has missed it.
    pub fn on_doubt(&mut self, now: Time) {
        self.since.get_or_insert(now);
    }

    pub fn on_sleep(&mut self) {
        self.since = None;
    }
}
