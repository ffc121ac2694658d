//! What a cluster's run does to its replicated queues: it changes their members, damages their files, and checks that
//! a majority goes on.

use std::time::Duration;

use super::context::Context;
use super::faults::{Fault, Nodes, Tick, since};
use super::operator::Purpose;
use super::topology;
use super::world::{Clients, World};
use crate::catalog::{Definition, DefinitionCommand, MemberAction, MemberChange};
use crate::ids::{NodeNumber, QueueId};
use crate::shard::inspect;
use crate::store::{Call, FileSystem};

/// How long the loss of a minority may keep a queue from answering. That may take two elections, of which the catalog
/// group's comes first.
const FAILOVER_TIME_MAX: Duration = Duration::from_secs(8);

impl World {
    /// Waits until each group has a leader, and exactly the members that its queue wants.
    pub fn wait_for_groups(&mut self) {
        let are_whole = |world: &Self| world.shards().all(|shard| inspect::unfinished_group(shard).is_none());
        while !self.run_until(Duration::from_secs(40), Clients::Talk, are_whole) {
            if self.delete_queues_without_majority() {
                continue;
            }
            let groups = self.nodes.iter().map(|node| node.shards().find_map(inspect::unfinished_group));
            panic!("a group does not become whole: {:#?}", groups.collect::<Vec<_>>());
        }
    }

    /// A removal by force can take a group's majority, or a first copy. So can a copy of a directory, and the group then
    /// goes on by itself only if no two nodes still have a member. The operator deletes such a queue, as the manual says.
    /// Returns whether there was any.
    fn delete_queues_without_majority(&mut self) -> bool {
        let Some(asked) = self.pick_open_node() else { return false };
        let catalog = inspect::catalog(self.nodes[asked].reactors[0].shard());
        let copied = self.nodes.iter().position(|node| node.is_copied).and_then(|node| self.number_of(node));
        let is_lost = |node: NodeNumber, queue: QueueId| {
            let members = self.nodes.iter().filter(|it| it.shards().any(|shard| inspect::has_member(shard, queue)));
            catalog.members.node(node).is_none() || (Some(node) == copied && members.count() > 1)
        };
        let (Context { topology, history, streams, .. }, mut commands) = (&mut self.context, Vec::new());
        let mut has_lost_delayed = false;
        for (_, record) in catalog.queues.iter() {
            let (queue, Some(row)) = (&record.definition, record.replication()) else { continue };
            let voters = if row.began_unreplicated {
                &Vec::from_iter(queue.home())[..]
            } else {
                self.group_rules.voters(queue.id())
            };
            let lost = voters.iter().filter(|node| is_lost(**node, queue.id())).count();
            if voters.is_empty() || lost * 2 < voters.len() {
                continue;
            }
            if let Some(exchange) = record.delayed_exchange.and_then(|key| catalog.exchange(key)) {
                has_lost_delayed |= &exchange.definition.name[..] == topology::DELAYED.as_bytes();
                commands.push(DefinitionCommand::Delete(Definition::Exchange(exchange.definition.clone())));
                continue;
            }
            if let Some(index) = topology.queues.iter().position(|it| it.name.as_bytes() == &queue.name[..]) {
                topology.queues[index].place.group = None;
                history.begin_fault(Fault::Missing(index));
            }
            streams.all.iter_mut().for_each(|stream| stream.is_deleted |= stream.name.as_bytes() == &queue.name[..]);
            commands.push(DefinitionCommand::Delete(Definition::Queue(queue.clone())));
        }
        if commands.is_empty() {
            return false;
        }
        // Clients count on the exchange, so it comes back in the same job. Missing queues bring their own bindings.
        if has_lost_delayed {
            commands.push(topology::delayed_exchange());
            let bound = topology.delayed.iter().filter(|it| !history.faults.is_missing(**it, &since(Tick::MAX)));
            commands.extend(bound.map(|index| topology.binding(topology::DELAYED, *index)));
        }
        self.define(asked, commands, Purpose::MustSucceed);
        self.wait_for_operator();
        true
    }

    /// Sets or removes the policy that mirrors classic queues.
    pub fn change_mirrors(&mut self, node: usize, purpose: Purpose) {
        let names: Vec<_> = self.nodes.iter().map(|node| node.name.clone()).collect();
        let change = topology::mirror_change(&mut self.context.topology, &names, &mut self.context.rng);
        self.context.trace(format_args!("{change:?}"));
        self.define(node, vec![change], purpose);
    }

    /// Adds a member to some queue, removes one, or moves its leader, as the API's routes do.
    pub fn change_group(&mut self, asked: usize) {
        let catalog = inspect::catalog(self.nodes[asked].reactors[0].shard());
        let (rng, topology) = (&mut self.context.rng, &mut self.context.topology);
        let queues = catalog.queues.iter().map(|(_, record)| &record.definition);
        let queues = queues.filter(|queue| queue.replication().is_some() || queue.kind.has_members());
        let Some((queue, node)) = rng.any(queues).zip(rng.any(&catalog.members.nodes)) else { return };
        let action = match rng.in_range(..4) {
            0 if queue.kind.has_members() => MemberAction::Add,
            1 if queue.kind.has_members() && topology.may_shrink => MemberAction::Remove,
            _ => MemberAction::Lead,
        };
        for tracked in topology.queues.iter_mut().filter(|it| it.name.as_bytes() == &queue.name[..]) {
            tracked.place.may_be_replicated |= action == MemberAction::Add;
        }
        let change = MemberChange { queue: queue.id(), node: node.number, action };
        self.context.trace(format_args!("{change:?}"));
        self.define(asked, vec![DefinitionCommand::ChangeMembers(change)], Purpose::MayFail);
    }

    fn number_of(&self, node: usize) -> Option<NodeNumber> {
        let name = &self.nodes[node].name;
        self.shards().find_map(|shard| Some(inspect::catalog(shard).members.named(name)?.number))
    }

    /// Whether a node may lose its data, and leave that of a majority in every group. Damage can stay hidden for long,
    /// so after some has been done no other node may.
    pub fn may_lose_data(&self, node: usize) -> bool {
        !self.has_other_damage(node) && self.number_of(node).is_some_and(|it| self.group_rules.can_all_do_without(it))
    }

    pub fn has_other_damage(&self, node: usize) -> bool {
        self.context.history.faults.count(|fault| matches!(fault, Fault::Damage(other) if other != node)) > 0
    }

    /// Flips a bit in a file of the group store. Only blocks are read while a node runs, so for other files it is killed.
    pub fn flip_bit(&mut self, node: usize) {
        let part = self.context.rng.pick(&[".blocks", ".blocks", ".log", "checkpoint"]);
        if part != ".blocks" && self.nodes[node].status().is_some() {
            self.kill(node);
        }
        self.nodes[node].heal_disk();
        let (disk, context) = (&self.nodes[node].disk, &mut self.context);
        let paths = disk.paths(part).into_iter().filter(|path| path.starts_with("/data/groups"));
        let Some(path) = context.rng.any(paths) else { return };
        let file = disk.open(&path).unwrap();
        let mut bytes = vec![0; file.size().unwrap() as usize];
        file.read(0, &mut bytes).unwrap();
        // Zeros are mostly room that is not in use.
        let Some(at) = context.rng.any((0..bytes.len()).filter(|at| bytes[*at] != 0)) else { return };
        context.trace(format_args!("byte {at} of {} is damaged on node {node}", path.display()));
        file.write(at as u64, &[bytes[at] ^ 1 << context.rng.in_range(..8)]).unwrap();
        file.sync().unwrap();
        context.history.record_fault(Fault::Damage(node));
    }

    /// Takes a minority out of a whole cluster. Each queue that has a majority of its members on the other nodes must
    /// then answer a publish soon.
    pub fn lose_minority(&mut self) {
        self.recover();
        let mut rest = self.nodes_that(|node| !node.is_removed);
        let lost: Vec<_> =
            (0..(rest.len() - 1) / 2).map(|_| rest.remove(self.context.rng.in_range(..rest.len()))).collect();
        // A member with hidden damage gives up its id when it next reads that block.
        let is_damaged = |node: &&usize| self.context.history.faults.hit(Fault::Damage, Nodes::only(**node), &since(0));
        let unfit = lost.iter().chain(rest.iter().filter(is_damaged));
        let numbers: Vec<_> = unfit.filter_map(|node| self.number_of(*node)).collect();
        let survivor = self.context.rng.pick(&rest);
        let session = self.open(survivor);
        for &node in &lost {
            let how = self.context.rng.in_range(..5);
            self.context.trace(format_args!("node {node} is lost, in way {how}"));
            match how {
                0 => self.kill(node),
                1 => self.cut_power(node),
                2 => self.pause(node),
                3 => self.isolate(node),
                _ => {
                    self.context.history.begin_fault(Fault::Disk(node));
                    self.nodes[node].disk.fail(Call::Sync, "groups", u32::MAX);
                }
            }
        }
        let (topology, lost) = (&self.context.topology, lost.into_iter().collect::<Nodes>());
        // Dead letters that cannot leave would hold up their queue's publishers.
        let has_majority = |queue: usize| match topology.queues[queue].place.group {
            Some((id, _)) => self.group_rules.can_do_without(id, &numbers),
            None => !topology.queues[queue].place.hosts().meets(lost),
        };
        let queues = (0..topology.queues.len()).filter(|queue| topology.queues[*queue].place.group.is_some());
        let queues: Vec<_> = queues.filter(|queue| topology.chain(*queue).all(has_majority)).collect();
        queues.into_iter().for_each(|queue| _ = self.send_tracked(session, queue, 8));
        let is_answered = |world: &Self| world.channel(session).is_none_or(|channel| !channel.is_waiting());
        assert!(self.run_until(FAILOVER_TIME_MAX, Clients::Acknowledge, is_answered), "a majority makes no progress");
    }
}
