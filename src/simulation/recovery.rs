//! What an operator does to a cluster as a whole: forms it, and mends it after faults.

use std::time::Duration;

use super::faults::{Fault, Nodes, Tick, since};
use super::node::Node;
use super::operator::Purpose;
use super::topology;
use super::world::{Clients, World};
use crate::catalog::Outcome;
use crate::cluster::{PeerState, Standing};
use crate::shard::inspect;

/// Far longer than any election, join or restart takes.
const RECOVERY_TIME_MAX: Duration = Duration::from_secs(40);
/// An opening that began during the faults can still time out at its proxy's next look, up to 100 ms after they have ended.
/// The proxy then stays away for 250 ms. Both are by its own clock.
const STEADY_TIME: Duration = Duration::from_millis(370);
/// A lease from before the faults that has less than this left can still lapse.
const RENEWAL_TIME: Duration = Duration::from_secs(1);

impl World {
    /// Starts all nodes, waits until they are ready, and spreads the topology over them.
    pub fn form(&mut self) {
        self.form_with(|_, _| ());
    }

    /// `prepare` is given a node to ask, once the vhost is there and before any queue is.
    pub fn form_with(&mut self, prepare: impl FnOnce(&mut Self, usize)) {
        self.mend();
        let node = self.pick_node();
        self.define(node, topology::first_definitions(), Purpose::MustSucceed);
        self.wait_for_operator();
        prepare(self, node);
        self.wait_for_operator();
        self.define_queues(|_| true);
    }

    /// Ends every fault, and waits until the cluster is whole again and has all of the topology.
    pub fn recover(&mut self) {
        self.context.trace(format_args!("the faults end"));
        self.mend();
        let faults = &self.context.history.faults;
        let queues = 0..self.context.topology.queues.len();
        let missing: Vec<_> = queues.filter(|queue| faults.is_missing(*queue, &since(Tick::MAX))).collect();
        self.define_queues(|queue| missing.contains(&queue));
        self.context.trace(format_args!("the cluster has recovered"));
    }

    /// A queue goes back to its home, if that is still there.
    fn define_queues(&mut self, is_wanted: impl Fn(usize) -> bool) {
        let mut jobs: Vec<(usize, Vec<_>)> = Vec::new();
        for queue in (0..self.context.topology.queues.len()).filter(|queue| is_wanted(*queue)) {
            let homes = self.context.topology.queues[queue].place.homes;
            let home = self.nodes.iter().position(|node| homes.contains(node.index) && !node.is_removed);
            let node = home.or_else(|| self.pick_open_node()).expect("a node is ready");
            let commands = self.context.topology.queue_definitions(queue);
            // Jobs are costly to simulate, so the many queues of a wide fan-out share them.
            match jobs.iter_mut().rfind(|(other, _)| *other == node && queue >= topology::VARIED_QUEUES_MAX) {
                Some((_, job)) => job.extend(commands),
                None => jobs.push((node, commands)),
            }
        }
        jobs.into_iter().for_each(|(node, commands)| self.define(node, commands, Purpose::MustSucceed));
        self.wait_for_operator();
        self.wait_for_groups();
        // A search that began during the faults would take its deadline along into the next ones.
        self.wait("a proxy finds no leader", |world| !world.shards().any(inspect::is_searching_for_leader));
        let node = self.pick_open_node().expect("a node is ready");
        self.note_homes(node);
        self.steady_at = self.context.now;
        self.nodes.iter_mut().for_each(|node| node.has_lost_lease = false);
        self.context.history.end_faults(|fault| !matches!(fault, Fault::Disk(_)));
    }

    /// Returns the outcome of the job that was answered last.
    pub fn wait_for_operator(&mut self) -> Option<Outcome> {
        self.wait("an operator's job was never answered", |world| !world.operator.is_waiting());
        self.operator.last_outcome.take()
    }

    /// Runs fairly until the condition holds.
    #[track_caller]
    pub fn wait(&mut self, failure: &str, is_done: impl FnMut(&Self) -> bool) {
        if !self.run_until(RECOVERY_TIME_MAX, Clients::Talk, is_done) {
            let views = self.nodes.iter().map(|node| node.describe(self.context.now));
            panic!("{failure}\n{}", views.collect::<Vec<_>>().join("\n"));
        }
    }

    /// Ends every fault, and waits until each node that has not been removed is ready.
    pub fn mend(&mut self) {
        self.network.borrow_mut().heal();
        self.network.borrow_mut().delay_max = Duration::ZERO;
        for node in &mut self.nodes {
            node.resume(self.context.now);
            node.end_local_faults();
        }
        self.stop_nodes(self.nodes_that(|node| node.must_restart || node.is_stopping()).into_iter().collect());
        // Each round puts one more thing right, such as a drain that took effect only now.
        for _ in 0..10 {
            for node in self.nodes_that(|node| node.status().is_none() && !node.is_removed) {
                self.start_node(node);
            }
            self.wait("the cluster does not recover", |world| world.is_whole() || world.needs_operator());
            if !self.is_whole() {
                self.finish_change_of_members();
            } else if !self.context.history.faults.was_unsteady(&since(Tick::MAX))
                || !self.run_until(STEADY_TIME, Clients::Talk, |world| !world.is_whole())
            {
                self.wait_for_groups();
                return self.nodes.iter_mut().for_each(|node| (node.is_changing, node.is_copied) = (false, false));
            }
        }
        panic!("the cluster does not stay whole");
    }

    /// Whether all nodes are ready and agree, and no fault has an effect that is still to come.
    fn is_whole(&self) -> bool {
        let Some(leader) = self.leader().and_then(|leader| self.nodes[leader].status()) else { return false };
        let count = self.nodes.iter().filter(|node| !node.is_removed).count();
        let is_steady = |node: &Node| {
            let has_renewed = node.has_lease(self.context.now + RENEWAL_TIME);
            node.status().filter(|_| node.is_ready(self.context.now) && has_renewed).is_some_and(|status| {
                let view = status.view();
                (status.applied(), status.released()) == (leader.applied(), leader.applied())
                    && view.nodes.len() == count
                    && view.peers.iter().all(|peer| peer.state == PeerState::Up && peer.is_ready)
            })
        };
        self.nodes.iter().all(|node| node.is_removed || is_steady(node))
            && !self.operator.is_waiting()
            && self.network.borrow().is_sound()
    }

    /// Whether the cluster rightly waits for somebody to start a node, or to finish adding, draining or removing one.
    fn needs_operator(&self) -> bool {
        let mut nodes = self.nodes.iter().filter(|node| !node.is_removed);
        nodes.clone().any(|node| node.status().is_none())
            || !self.operator.is_waiting() && nodes.any(|node| self.unfinished_change(node).is_some())
    }

    /// A node that is ready, other than `node`, if that shows `node` as drained or without a row.
    fn unfinished_change(&self, node: &Node) -> Option<usize> {
        let is_ready = |other: &&Node| other.is_ready(self.context.now) && other.index != node.index;
        let is_drained = node.has_lease(self.context.now) && node.status()?.view().is_drained();
        let Some(witness) = self.nodes.iter().find(is_ready) else { return is_drained.then_some(node.index) };
        let view = witness.status()?.view();
        let row = view.nodes.iter().find(|row| row.name == node.name);
        row.is_none_or(|row| row.leaving.is_some() || is_drained).then_some(witness.index)
    }

    fn finish_change_of_members(&mut self) {
        let mut nodes = self.nodes.iter().filter(|node| !node.is_removed);
        let Some((node, witness)) = nodes.find_map(|node| Some((node.index, self.unfinished_change(node)?))) else {
            return;
        };
        let view = self.nodes[witness].status().expect("it has a lease").view();
        let is_leaving = self.context.history.faults.hit(Fault::DataLoss, Nodes::only(node), &since(Tick::MAX));
        match view.nodes.iter().find(|row| row.name == self.nodes[node].name) {
            Some(row) if row.leaving.is_none() => return self.stop_nodes(Nodes::only(node)),
            None if !is_leaving => self.add(node, witness),
            _ => return self.finish_removal(node, witness),
        }
        self.wait_for_operator();
    }

    fn finish_removal(&mut self, node: usize, asked: usize) {
        // It is refused while the voters that remain are not all known to be up.
        for _ in 0..20 {
            // The node itself is asked while no other is ready, and it exits when the removal is over.
            let Some(view) = self.nodes[asked].status().map(|status| status.view()) else {
                assert_eq!(asked, node, "a node has ended that was not removed");
                break;
            };
            if !view.nodes.iter().any(|row| row.name == self.nodes[node].name) {
                break;
            }
            self.remove(node, asked, true);
            self.wait_for_operator();
            self.run_for(STEADY_TIME, Clients::Talk);
        }
        self.nodes[node].is_removed = true;
        let is_member = |node: &Node| node.status().is_some_and(|it| it.view().identity.standing == Standing::Member);
        self.wait("a node that was removed goes on running", |world| !is_member(&world.nodes[node]));
        self.stop_nodes(Nodes::only(node));
    }
}
