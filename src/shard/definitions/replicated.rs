//! Definitions in a cluster: runs the [`CatalogGroup`], and passes on what comes of it.

use std::collections::VecDeque;

use super::{AppliedCounts, Observer, answer, attribute};
use crate::catalog::{DefinitionCommand, Job, Outcome, RefusalKind};
use crate::cluster::group::{CatalogGroup, Output};
use crate::context::events::Event;
use crate::context::{ClusterCommand, ClusterContext, Command, PendingDefinition, ShardContext};
use crate::queue::{Answer, QueueCommand};
use crate::shard::calls::Calls;

/// The steps of a turn's budget that one poll of the group costs, and each thing that comes of it.
const POLL_COST: usize = 32;
const OUTPUT_COST: usize = 8;

pub struct Waiter {
    /// Only the first try has one.
    asker: Option<PendingDefinition>,
    /// A deletion that is tried until it succeeds. It names its queues by what never comes again, so it is harmless late.
    deletion: Option<DefinitionCommand>,
}

pub type Group = CatalogGroup<Waiter>;

pub struct ReplicatedDefinitions {
    pub group: Group,
    observer: Observer,
    applied: AppliedCounts,
    /// The deletions that wait for a lease to be tried again.
    failed_deletions: VecDeque<DefinitionCommand>,
}

fn cluster(cluster: &mut Option<Box<ClusterContext>>) -> &mut ClusterContext {
    cluster.as_mut().expect("the shard has joined a cluster")
}

impl ReplicatedDefinitions {
    pub fn new(group: Group, observer: Observer, reactors: u16) -> Self {
        Self { group, observer, applied: AppliedCounts::new(reactors), failed_deletions: VecDeque::new() }
    }

    pub fn submit(&mut self, Job { commands, declarer, waiter }: Job<PendingDefinition>, shard: &mut ShardContext) {
        let is_cleanup = matches!(waiter, PendingDefinition::Connection(_));
        let is_deletion = is_cleanup || matches!(waiter, PendingDefinition::QueueDeletion { .. });
        let waiter = Waiter { asker: Some(waiter), deletion: commands.get(0).filter(|_| is_deletion).cloned() };
        let access = (!is_cleanup).then_some(cluster(&mut shard.cluster).rights_version);
        self.group.submit(Job { commands, declarer, waiter }, access);
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.group.is_idle() && self.failed_deletions.is_empty()
    }

    pub fn on_applied(&mut self, reactor: u16) {
        if self.applied.add(reactor) {
            self.group.on_applied();
        }
    }

    /// It polls at least once, so that heartbeats leave however much else there is to do.
    pub fn run(&mut self, calls: &mut Calls, shard: &mut ShardContext) {
        loop {
            let ClusterContext { links, rights_version, status, .. } = cluster(&mut shard.cluster);
            while !shard.budget.is_spent()
                && status.has_lease()
                && let Some(deletion) = self.failed_deletions.pop_front()
            {
                let commands = vec![deletion.clone()].into();
                let waiter = Waiter { asker: None, deletion: Some(deletion) };
                self.group.submit(Job { commands, declarer: None, waiter }, None);
                shard.budget.spend(OUTPUT_COST);
            }
            while !shard.budget.is_spent()
                && let Some(cost) = self.group.step(*rights_version, links)
            {
                shard.budget.spend(cost);
            }
            self.group.poll(shard.now, links);
            shard.budget.spend(POLL_COST);
            while let Some(output) = self.group.next_output() {
                shard.budget.spend(OUTPUT_COST);
                self.pass_on(output, calls, shard);
            }
            if shard.budget.is_spent() || self.group.next_due() > shard.now {
                return;
            }
        }
    }

    fn pass_on(&mut self, output: Output<Waiter>, calls: &mut Calls, shard: &mut ShardContext) {
        match output {
            Output::Commit(index, changes, origin) => {
                (self.observer)(changes.clone());
                let changes = if let Some(asked) = origin {
                    let waiter = self.group.waiter(asked).and_then(|waiter| waiter.asker.as_ref());
                    attribute(changes, waiter, calls, shard)
                } else {
                    shard.report(|| Event::Commit(changes.clone(), None));
                    changes
                };
                shard.outboxes.broadcast(|| Command::Cluster(ClusterCommand::Commit(index, changes.clone())));
            }
            Output::View(view) => shard.outboxes.broadcast(|| Command::Cluster(ClusterCommand::View(view.clone()))),
            Output::Answer(waiter, outcome) => self.answer(waiter, outcome, calls, shard),
        }
    }

    fn answer(
        &mut self,
        Waiter { asker, deletion }: Waiter,
        outcome: Outcome,
        calls: &mut Calls,
        shard: &mut ShardContext,
    ) {
        let failure = outcome.as_ref().err().map(|refusal| refusal.kind);
        let must_repeat = match (&deletion, failure) {
            // The end of the incarnation has deleted those queues.
            (Some(DefinitionCommand::DeleteExclusiveQueues(_)), Some(RefusalKind::IncarnationEnded)) => false,
            (Some(DefinitionCommand::DeleteExclusiveQueues(_)), Some(RefusalKind::NoMajority { .. })) => true,
            // A queue that went on serving could confirm messages, which a late deletion would then take with it.
            (Some(_), Some(RefusalKind::NoMajority { may_take_effect })) => may_take_effect || asker.is_none(),
            (Some(_), Some(RefusalKind::IncarnationEnded)) => asker.is_none(),
            _ => false,
        };
        self.failed_deletions.extend(deletion.filter(|_| must_repeat));
        match (asker, outcome) {
            (Some(PendingDefinition::QueueDeletion { queue, reply }), Err(refusal)) if must_repeat => {
                shard.outboxes.send_to_queue(queue, QueueCommand::DeleteInDoubt);
                if let Some((reply_to, _)) = reply {
                    shard
                        .outboxes
                        .send(queue.reactor, Command::ForwardAnswer(reply_to, Answer::Refused(refusal.error)));
                }
            }
            (Some(asker), outcome) => answer(asker, outcome, calls, &mut shard.outboxes),
            (None, _) => {}
        }
    }
}
