//! Tries definitions on a private copy of the catalog, by the writer's own rules, before any of them is submitted.
//!
//! An import uses it to find all the mistakes in a file in one pass, where the writer would stop at the first.

use std::sync::Arc;

use super::command::DefinitionCommand;
use super::planner::{Planner, Task};
use super::queue_allocator::{QueueAllocator, ReactorChoice};
use super::working_copy::WorkingCopy;
use crate::amqp::Exception;
use crate::catalog::{Binding, Catalog, Change, Definition, MemoryLimit};

pub struct DryRun<'a> {
    current: &'a Catalog,
    /// It has only the new bindings. There may be millions of old ones, and no check depends on them.
    copy: WorkingCopy,
    memory_limit: MemoryLimit,
    /// What the old bindings take.
    left_out_bytes: usize,
    is_over_memory_limit: bool,
}

impl<'a> DryRun<'a> {
    pub fn new(current: &'a Catalog, memory_limit: MemoryLimit) -> Self {
        let mut copy = WorkingCopy::new(&[], QueueAllocator::new(0, 1, false));
        copy.catalog.node_settings = current.node_settings.clone();
        let mut dry_run = Self { current, copy, memory_limit, left_out_bytes: 0, is_over_memory_limit: false };
        let mut copy = |definition| dry_run.put_unchecked(definition);
        current.users.values().cloned().map(Definition::User).for_each(&mut copy);
        for (_, vhost) in current.vhosts.iter() {
            copy(Definition::Vhost(vhost.definition.clone()));
            let for_topics = vhost.topic_permissions.values().flat_map(|by_exchange| by_exchange.values());
            let exchanges = vhost.exchanges.values().filter_map(|key| current.exchange(*key));
            let queues = vhost.queues.values().filter_map(|queue| current.queues.get(queue.key));
            (vhost.permissions.values().cloned().map(Definition::Permission))
                .chain(for_topics.cloned().map(Definition::TopicPermission))
                .chain(vhost.policies.values().cloned().map(Definition::Policy))
                .chain(exchanges.map(|it| Definition::Exchange(it.definition.clone())))
                .chain(queues.map(|it| Definition::Queue(it.definition.clone())))
                .for_each(&mut copy);
        }
        current.parameters.values().cloned().map(Definition::Parameter).for_each(copy);
        // A policy's shards depend on the nodes.
        current.members.nodes.iter().for_each(|node| dry_run.put_unchecked(Definition::Node(node.clone())));
        let [all, copied] = [current, &dry_run.copy.catalog].map(|it| it.broker_memory_bytes(memory_limit.copies));
        dry_run.left_out_bytes = all - copied;
        dry_run
    }

    /// Whether a definition was refused for lack of memory. The caller must then stop, since it was kept all the same.
    pub fn is_over_memory_limit(&self) -> bool {
        self.is_over_memory_limit
    }

    pub fn has_binding(&self, binding: &Arc<Binding>) -> bool {
        self.current.has_binding(binding) || self.copy.catalog.has_binding(binding)
    }

    /// The catalog with all that has been put so far.
    pub fn catalog(&self) -> &Catalog {
        &self.copy.catalog
    }

    /// Adds a definition and all that follows from it, or says why the writer would refuse it.
    pub fn put(&mut self, definition: Definition) -> Result<(), Exception> {
        let mut tasks = vec![Task::Run(DefinitionCommand::Put(definition))];
        while let Some(task) = tasks.pop() {
            let planner = Planner::new(&mut self.copy, &mut tasks);
            let Some(change) = planner.step(task).map_err(|refusal| refusal.error)? else { continue };
            if matches!(&change, Change::Put(Definition::Binding(binding)) if self.current.has_binding(binding)) {
                continue;
            }
            self.copy.catalog.apply(&change);
            if let Change::Put(added) = &change {
                let used_bytes = self.left_out_bytes + self.copy.catalog.broker_memory_bytes(self.memory_limit.copies);
                self.memory_limit.check(added, used_bytes).inspect_err(|_| self.is_over_memory_limit = true)?;
            }
        }
        Ok(())
    }

    /// Adds a definition that is known to be good, or that stands in for one that was refused.
    pub fn put_unchecked(&mut self, mut definition: Definition) {
        if definition.queue().is_some_and(|queue| queue.placement.is_none()) {
            definition.place_queue(self.copy.allocator.place(ReactorChoice::Fixed(0), None));
        }
        self.copy.catalog.apply(&Change::Put(definition));
    }
}
