//! A node that is being removed asks for the removal to go on once its durable queues and delayed exchanges are empty.
//!
//! By then its queues take only each other's dead letters. The first reactor has every reactor look at its own, again and
//! again. They look at different moments, and a dead letter could pass from one that has yet to look to one that has.
//! So the node counts as empty only when two checks in a row find it so, and no dead letter has left a queue in between.

use std::time::Duration;

use crate::catalog::{DefinitionCommand, Leaving};
use crate::cluster::View;
use crate::context::{SessionsCommand, ShardContext};
use crate::shard::calls::Calls;
use crate::shard::queues::{Queues, SLICE};
use crate::time::Time;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a request for the removal has to take effect, before the checks begin again.
const REPEAT_INTERVAL: Duration = Duration::from_secs(2);

/// A check of all reactors.
struct Check {
    missing: u16,
    /// How many dead letters have ever left the queues of those that have answered. There is no count if any has a message.
    republished: Option<u64>,
}

#[derive(Default)]
pub struct Removal {
    /// The index of the next queue that this reactor looks at, while it does.
    next_queue: Option<usize>,
    /// The rest is the first reactor's.
    next_check: Option<Time>,
    check: Option<Check>,
    last_republished: Option<u64>,
}

fn is_waiting(view: &View) -> bool {
    view.queues_run && view.own_node().is_some_and(|node| node.leaving == Some(Leaving::Waiting))
}

impl Removal {
    pub fn on_view(&mut self, view: &View, now: Time) {
        if !is_waiting(view) {
            (self.next_check, self.last_republished) = (None, None);
        } else if self.check.is_none() {
            self.next_check.get_or_insert(now);
        }
    }

    pub fn next_due(&self) -> Time {
        if self.next_queue.is_some() { Time::EARLIEST } else { self.next_check.unwrap_or(Time::NEVER) }
    }

    pub fn begin_check(&mut self) {
        self.next_queue = Some(0);
    }

    pub fn step(&mut self, queues: &Queues, shard: &mut ShardContext) {
        if self.next_check.take_if(|time| *time <= shard.now).is_some() && !shard.is_stopping {
            self.check = Some(Check { missing: shard.outboxes.reactors(), republished: Some(0) });
            shard.outboxes.broadcast(|| SessionsCommand::CheckIfEmpty.into());
        }
        let Some(first) = self.next_queue else { return };
        shard.budget.spend(SLICE);
        let mut actors = (first..first + SLICE).filter_map(|index| Some(queues.actors().at(index)?.1));
        let is_empty = !queues.is_republishing()
            && shard.cluster().groups.member_count() == 0
            && actors.all(|actor| !actor.info.definition.is_stored() || actor.queue.is_empty(shard.now));
        self.next_queue = Some(first + SLICE).filter(|next| is_empty && *next < queues.index_limit());
        if self.next_queue.is_none() {
            let republished = is_empty.then(|| queues.republished());
            shard.outboxes.send_to_first_reactor(SessionsCommand::Checked { republished }.into());
        }
    }

    pub fn on_checked(&mut self, republished: Option<u64>, calls: &mut Calls, shard: &mut ShardContext) {
        let check = self.check.as_mut().expect("a reactor answers only when it is asked");
        check.republished = check.republished.zip(republished).map(|(sum, count)| sum + count);
        check.missing -= 1;
        let Some(Check { republished, .. }) = self.check.take_if(|check| check.missing == 0) else { return };
        let cluster = shard.cluster.as_ref().expect("only a cluster has nodes");
        if !is_waiting(&cluster.view) {
            return;
        }
        let is_empty = republished.is_some() && republished == self.last_republished;
        self.last_republished = republished;
        self.next_check = Some(shard.now + if is_empty { REPEAT_INTERVAL } else { CHECK_INTERVAL });
        if is_empty && cluster.status.has_lease() && !shard.is_stopping {
            let remove = DefinitionCommand::RemoveNode { name: cluster.status.name.clone(), force: true };
            // The node's row shows whether it has worked.
            shard.outboxes.local().push(calls.define(None, vec![remove].into(), None, Box::new(drop)));
        }
    }
}
