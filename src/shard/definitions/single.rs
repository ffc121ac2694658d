//! Definitions on a single node: runs the [`DefinitionsWriter`], and has the durable changes stored.

use std::collections::VecDeque;
use std::mem;

use super::{AppliedCounts, Observer, answer, attribute};
use crate::catalog::{DefinitionsWriter, Job, Outcome};
use crate::context::{Command, PendingDefinition, ShardContext};
use crate::shard::calls::Calls;
use crate::shard::journal::Journal;
use crate::store::Op;

pub struct DefinitionsService {
    writer: DefinitionsWriter<PendingDefinition>,
    observer: Observer,
    /// The jobs whose changes some reactor has yet to apply, oldest first.
    unapplied: VecDeque<(PendingDefinition, Outcome)>,
    applied: AppliedCounts,
    /// Whether the journal's open batch has any of the writer's records, and whether the batch being written has.
    is_in_open_batch: bool,
    is_in_written_batch: bool,
}

impl DefinitionsService {
    pub fn new(writer: DefinitionsWriter<PendingDefinition>, observer: Observer, reactors: u16) -> Self {
        let (unapplied, applied) = (VecDeque::new(), AppliedCounts::new(reactors));
        Self { writer, observer, unapplied, applied, is_in_open_batch: false, is_in_written_batch: false }
    }

    pub fn set_short_of_disk(&mut self, is_short: bool) {
        self.writer.is_short_of_disk = is_short;
    }

    pub fn submit(
        &mut self,
        job: Job<PendingDefinition>,
        calls: &Calls,
        journal: &mut Journal,
        shard: &mut ShardContext,
    ) {
        self.writer.submit(job);
        self.run(calls, journal, shard);
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.writer.has_work()
    }

    #[cfg(test)]
    pub fn is_idle(&self) -> bool {
        self.writer.is_idle() && self.unapplied.is_empty()
    }

    pub fn run(&mut self, calls: &Calls, journal: &mut Journal, shard: &mut ShardContext) {
        while self.writer.has_work() && !shard.budget.is_spent() {
            shard.budget.spend(self.writer.step());
        }
        for writes in self.writer.take_writes() {
            self.is_in_open_batch = true;
            journal.log(Op::Define(writes));
        }
        while let Some(commit) = self.writer.next_commit() {
            (self.observer)(commit.changes.clone());
            let changes = attribute(commit.changes, Some(&commit.waiter), calls, shard);
            shard.outboxes.broadcast(|| Command::Changes(changes.clone()));
            self.unapplied.push_back((commit.waiter, commit.outcome));
        }
    }

    pub fn on_batch_taken(&mut self) {
        self.is_in_written_batch = mem::take(&mut self.is_in_open_batch);
    }

    pub fn on_batch_done(
        &mut self,
        fault: Option<&str>,
        calls: &Calls,
        journal: &mut Journal,
        shard: &mut ShardContext,
    ) {
        if mem::take(&mut self.is_in_written_batch) {
            self.writer.on_written(fault);
            self.run(calls, journal, shard);
        }
    }

    pub fn on_applied(&mut self, reactor: u16, calls: &mut Calls, shard: &mut ShardContext) {
        if self.applied.add(reactor) {
            let (waiter, outcome) = self.unapplied.pop_front().expect("a reactor applies only what it was sent");
            answer(waiter, outcome, calls, &mut shard.outboxes);
        }
    }
}
