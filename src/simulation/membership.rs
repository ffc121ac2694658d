//! The changes of a cluster's members: a node is added, drained or removed, or its directory is wiped or copied.

use super::faults::{Fault, Tick};
use super::network::{HOSTS_MAX, address_of};
use super::operator::Purpose;
use super::world::World;
use crate::catalog::{DefinitionCommand, NewNode};

#[derive(Clone, Copy, Debug)]
enum Change {
    Wipe,
    FlipBit,
    Copy,
    Add,
    Drain,
    Remove { force: bool },
}

const CHANGES: &[Change] = &[
    Change::Wipe,
    Change::FlipBit,
    Change::FlipBit,
    Change::Copy,
    Change::Add,
    Change::Drain,
    Change::Remove { force: false },
    Change::Remove { force: true },
];

impl World {
    pub fn add(&mut self, node: usize, asked: usize) {
        let (name, address) = (self.nodes[node].name.clone(), address_of(node).to_string().into());
        self.context.history.begin_fault(Fault::Unsteady);
        self.define(asked, vec![DefinitionCommand::AddNode(Box::new(NewNode { name, address }))], Purpose::MayFail);
    }

    pub fn remove(&mut self, node: usize, asked: usize, force: bool) {
        let (history, queues) = (&mut self.context.history, &self.context.topology.queues);
        history.begin_fault(Fault::DataLoss(node));
        for queue in (0..queues.len()).filter(|queue| queues[*queue].place.only_copies(Tick::MAX).contains(node)) {
            history.begin_fault(Fault::Missing(queue));
        }
        self.note_departure(node);
        self.nodes[node].may_be_removed = true;
        let name = self.nodes[node].name.clone();
        self.define(asked, vec![DefinitionCommand::RemoveNode { name, force }], Purpose::MayFail);
    }

    /// Ends a node's process if it has one, and gives it an empty disk.
    pub fn wipe(&mut self, node: usize) {
        if self.nodes[node].status().is_some() {
            self.cut_power(node);
        }
        self.context.history.record_fault(Fault::DataLoss(node));
        let disk = self.blank_disk();
        self.nodes[node].replace_disk(disk);
    }

    /// Makes one change between two recoveries at most, since two lost members could be a lost majority.
    pub fn change_members(&mut self) {
        let (node, members) = (self.pick_victim(), self.nodes_that(|node| !node.is_removed).len());
        let Some(asked) = self.pick_open_node() else { return };
        if self.nodes[node].is_removed || self.nodes.iter().any(|node| node.is_changing) {
            return;
        }
        let may_remove = self.context.topology.may_shrink || members > 3;
        let change = self.context.rng.pick(CHANGES);
        self.context.trace(format_args!("{change:?}: node {node}, asking node {asked}"));
        self.nodes[node].is_changing = true;
        match change {
            Change::Wipe if members > 2 && self.may_lose_data(node) => self.wipe(node),
            Change::FlipBit if members > 2 && !self.context.topology.may_shrink && self.may_lose_data(node) => {
                self.flip_bit(node)
            }
            Change::Copy if members > 2 && !self.has_other_damage(node) => {
                if self.nodes[node].status().is_some() {
                    self.kill(node);
                }
                let disk = self.nodes[node].disk.copy(false);
                self.nodes[node].replace_disk(disk);
                self.nodes[node].is_copied = true;
            }
            Change::Add if self.nodes.len() < HOSTS_MAX => {
                let node = self.add_machine();
                self.add(node, asked);
                self.start_node(node);
            }
            Change::Drain => {
                self.context.history.begin_fault(Fault::Unsteady);
                let drain = DefinitionCommand::DrainNode(self.nodes[node].name.clone());
                self.define(asked, vec![drain], Purpose::MayFail);
            }
            Change::Remove { force } if node != asked && may_remove => self.remove(node, asked, force),
            _ => self.nodes[node].is_changing = false,
        }
    }
}
