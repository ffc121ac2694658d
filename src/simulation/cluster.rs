//! The course of one run of a cluster. It is that of `scenario.rs`, with the faults that only a cluster can have.
//!
//! Faults pile up until the next *recovery*, when all are mended and the cluster must come back by itself. They excuse
//! nothing that is asked for after it. A third of the runs have no faults, so nothing is excused there.

use std::time::Duration;

use super::agreement;
use super::client::Client;
use super::faults::{Fault, Nodes};
use super::group_threads::GroupThread;
use super::node::Node;
use super::operator::Purpose;
use super::scenario::{EVENTS, Event, Outcome, Step};
use super::world::{Clients, World};
use crate::cluster::LinkKind;
use crate::shard::inspect;

/// The scheduler may keep a thread waiting for this long, which must cost no lease.
const UNFAIRNESS_MAX: Duration = Duration::from_millis(200);
/// The longest that a client may hear nothing. A redeclare waits for the definitions' release until the lease has run out,
/// which takes 3 s, and for 10 s more. A proxy then looks for its queue's leader for 30 s. Its clock may be 5 % slow.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(46);

#[derive(Clone, Copy, Debug)]
enum ClusterEvent {
    Common(Event),
    /// Everything runs fairly until some packets have arrived.
    ShortWait,
    Parameter,
    /// The policy that mirrors classic queues is set or removed.
    Mirrors,
    /// A replicated queue is to have another member, one less, or another leader.
    ChangeGroup,

    /// One direction between two nodes, or both.
    Cut,
    /// One or two nodes from all the others.
    Partition,
    BlockDials,
    StallLink,
    ResetLink,
    SlowNetwork,
    NetworkHeals,
    Pause,
    Resume,
    StallDisk,
    EndProcess,
    CutAllPower,
    StartNode,
    /// Everything runs fairly for long enough that a timeout may pass.
    LongWait,
    /// The faults stay until every client has its answers.
    Endure,
    ChangeMembers,
    LoseMinority,
    Recovery,
}

const FAULTS: &[(ClusterEvent, usize)] = &[
    (ClusterEvent::LongWait, 6),
    (ClusterEvent::Cut, 3),
    (ClusterEvent::Partition, 3),
    (ClusterEvent::BlockDials, 1),
    (ClusterEvent::StallLink, 4),
    (ClusterEvent::ResetLink, 6),
    (ClusterEvent::SlowNetwork, 1),
    (ClusterEvent::NetworkHeals, 4),
    (ClusterEvent::Pause, 2),
    (ClusterEvent::Resume, 4),
    (ClusterEvent::StallDisk, 1),
    (ClusterEvent::EndProcess, 3),
    (ClusterEvent::CutAllPower, 1),
    (ClusterEvent::StartNode, 8),
    (ClusterEvent::Endure, 1),
    (ClusterEvent::ChangeMembers, 3),
    (ClusterEvent::LoseMinority, 1),
    (ClusterEvent::Recovery, 2),
];

pub fn run(seed: u64) -> Outcome {
    let size = [3, 3, 5, 3, 1, 3, 3, 5, 3][(seed % 9) as usize];
    let mut world = if seed % 11 == 7 { upgrade(seed, size) } else { World::cluster(seed, size) };
    let rng = &mut world.context.rng;
    let (has_faults, steps) = (!rng.one_in(3), rng.pick(&[200, 500, 500, 1200]));
    let is_disk_fault = |event| matches!(event, Event::DiskFault | Event::DiskFull);
    let common = rng.skew(EVENTS).into_iter().filter(|(event, _)| has_faults || !is_disk_fault(*event));
    let mut events: Vec<_> = common.map(|(event, weight)| (ClusterEvent::Common(event), weight)).collect();
    events.extend([(ClusterEvent::ShortWait, rng.pick(&[10, 60])), (ClusterEvent::Parameter, rng.pick(&[0, 5, 20]))]);
    events.extend([(ClusterEvent::Mirrors, rng.pick(&[0, 2, 6])), (ClusterEvent::ChangeGroup, rng.pick(&[0, 4, 12]))]);
    events.extend(rng.skew(FAULTS).into_iter().filter(|_| has_faults));
    world.context.ledger.contests_queues =
        !events.iter().any(|(event, weight)| matches!(event, ClusterEvent::ChangeMembers) && *weight > 0);
    let mut weights = world.draw_weights();
    weights.extend([(Step::Process, 6), (Step::Network, world.context.rng.pick(&[4, 20]))]);
    weights.extend(
        [GroupThread::Log, GroupThread::State].map(|it| (Step::Group(it), world.context.rng.pick(&[2, 8, 20]))),
    );

    if has_faults && world.context.rng.one_in(8) {
        world.found_with_faults(&weights);
    }
    world.form_with(|world, node| {
        if world.context.rng.one_in(2) {
            world.change_mirrors(node, Purpose::MustSucceed);
        }
    });
    world.add_streams(seed);
    world.draw_delay();
    world.run_cluster_with_faults(&events, &weights, steps);
    world.finish_cluster();
    // These take long, and depend little on what came before.
    if world.context.rng.one_in(50) {
        world.delete_everything();
    }
    if world.context.rng.one_in(8) {
        world.stop_nodes(Nodes::ALL);
    }
    world.outcome()
}

/// The first node has run without peers, and brings its data.
fn upgrade(seed: u64, size: usize) -> World {
    let mut world = World::new(seed);
    world.start();
    world.add_streams(seed);
    world.run_with_faults(true);
    world.end_process_somehow();
    world.grow(size);
    world
}

impl World {
    /// Ends the faults, and checks all that must hold in the end.
    pub fn finish_cluster(&mut self) {
        self.recover();
        self.finish_work();
        agreement::check_catalogs(&self.nodes, &self.context);
    }

    fn draw_delay(&mut self) {
        self.network.borrow_mut().delay_max = Duration::from_micros(self.context.rng.pick(&[0, 0, 300, 20_000]));
    }

    /// Nodes start in any order, and meet faults before they have formed a cluster.
    fn found_with_faults(&mut self, weights: &[(Step, usize)]) {
        use ClusterEvent::*;
        for _ in 0..self.context.rng.in_range(4..16) {
            let events =
                [StartNode, StartNode, StartNode, StartNode, LongWait, Cut, NetworkHeals, EndProcess, ResetLink];
            let event = self.context.rng.pick(&events);
            self.inject_in_cluster(event);
            let time = self.context.rng.millis(..600);
            self.run_for(time, Clients::Talk);
            // The first three steps are those of clients, which come only when the cluster has formed.
            (0..self.context.rng.in_range(..100)).for_each(|_| self.take_step(&weights[3..]));
        }
    }

    fn run_cluster_with_faults(&mut self, events: &[(ClusterEvent, usize)], weights: &[(Step, usize)], steps: usize) {
        let mut unfair_time = Duration::ZERO;
        for _ in 0..steps {
            match self.context.rng.weighted(events) {
                ClusterEvent::Common(Event::Ordinary) => (0..2).for_each(|_| self.take_step(weights)),
                // A longer jump would be a pause of every node.
                ClusterEvent::Common(Event::TimeJump) => {
                    let most = self.context.rng.weighted(&[(10, 30), (100, 8)]);
                    let time = self.context.rng.millis(..most);
                    if unfair_time + time > UNFAIRNESS_MAX {
                        self.run_for(std::mem::take(&mut unfair_time), Clients::StandStill);
                    }
                    (self.context.now, unfair_time) = (self.context.now + time, unfair_time + time);
                }
                event => self.inject_in_cluster(event),
            }
        }
    }

    /// Faults hit the leader more often than the others.
    pub fn pick_victim(&mut self) -> usize {
        let node = self.pick_node();
        self.leader().filter(|_| self.context.rng.one_in(3)).unwrap_or(node)
    }

    /// Of the nodes that think that they lead, the one with the highest term.
    pub fn leader(&self) -> Option<usize> {
        let views = self.nodes.iter().filter_map(|node| Some((node, node.status()?.view())));
        let leaders = views.filter(|(node, view)| view.leader.as_ref() == Some(&node.name));
        leaders.max_by_key(|(_, view)| view.term).map(|(node, _)| node.index)
    }

    fn inject_in_cluster(&mut self, event: ClusterEvent) {
        let (node, other) = (self.pick_victim(), self.pick_node());
        let (one, another, target) = (Nodes::only(node), Nodes::only(other), &mut self.nodes[node]);
        let (is_running, has_started) = (target.status().is_some(), target.has_started());
        if !matches!(event, ClusterEvent::Common(_)) {
            self.context.trace(format_args!("{event:?} with nodes {node} and {other}"));
        }
        match event {
            ClusterEvent::Common(Event::Policy)
            | ClusterEvent::Parameter
            | ClusterEvent::Mirrors
            | ClusterEvent::ChangeGroup
                if !has_started => {}
            ClusterEvent::Common(_) if target.reactors.is_empty() => {}
            ClusterEvent::Common(event) => {
                let reads_may_fail = matches!(event, Event::DiskFault) && self.context.rng.one_in(3);
                target.must_restart |= reads_may_fail;
                self.inject(event, node, reads_may_fail);
            }
            ClusterEvent::ShortWait => {
                let time = self.network.borrow().delay_max.min(UNFAIRNESS_MAX) * self.context.rng.in_range(..4) as u32;
                self.run_for(time, Clients::Talk);
            }
            ClusterEvent::Parameter => self.operator.change_parameter(target, &mut self.context),
            ClusterEvent::Mirrors => self.change_mirrors(node, Purpose::MayFail),
            ClusterEvent::ChangeGroup => self.change_group(node),
            ClusterEvent::LoseMinority => self.lose_minority(),
            ClusterEvent::Cut | ClusterEvent::Partition => {
                let side = if self.context.rng.one_in(3) { one | another } else { one };
                let (left, right) = if let ClusterEvent::Cut = event { (one, another) } else { (side, side.others()) };
                match self.context.rng.in_range(..4) {
                    0 => self.cut_one_way(left, right),
                    1 => self.cut_one_way(right, left),
                    _ => self.cut(left, right),
                }
            }
            ClusterEvent::BlockDials => self.block_dials(node, another),
            ClusterEvent::StallLink | ClusterEvent::ResetLink => {
                self.break_link(matches!(event, ClusterEvent::ResetLink))
            }
            ClusterEvent::SlowNetwork => {
                self.context.history.begin_fault(Fault::Apart(Nodes::ALL, Nodes::ALL));
                self.network.borrow_mut().delay_max = self.context.rng.millis(100..2500);
            }
            ClusterEvent::NetworkHeals => {
                self.network.borrow_mut().heal();
                self.draw_delay();
            }
            ClusterEvent::Pause if is_running => self.pause(node),
            ClusterEvent::Resume => self.nodes.iter_mut().for_each(|node| node.resume(self.context.now)),
            ClusterEvent::StallDisk => self.stall_disk(node),
            ClusterEvent::EndProcess if is_running => {
                match self.context.rng.in_range(..5) {
                    0 | 1 => return self.begin_stop(node),
                    2 => self.kill(node),
                    3 => self.cut_power_in_batch(node),
                    _ => self.cut_power(node),
                }
                if self.context.rng.one_in(3) {
                    self.start_node(node);
                }
            }
            ClusterEvent::CutAllPower => {
                for node in self.nodes_that(|node| node.status().is_some()) {
                    self.cut_power_in_batch(node);
                }
                if self.context.rng.one_in(2) {
                    self.recover();
                }
            }
            ClusterEvent::StartNode => {
                let stopped = self.nodes_that(|node| node.status().is_none() && !node.is_removed);
                self.context.rng.any(stopped).into_iter().for_each(|node| self.start_node(node));
            }
            ClusterEvent::LongWait => {
                let most = self.context.rng.weighted(&[(600, 4), (2500, 3), (6000, 2), (13_000, 1)]);
                let time = self.context.rng.millis(most / 2..most);
                self.run_for(time, Clients::Talk);
            }
            ClusterEvent::Endure => self.endure(),
            ClusterEvent::ChangeMembers => self.change_members(),
            ClusterEvent::Recovery => {
                self.recover();
                self.draw_delay();
            }
            ClusterEvent::Pause | ClusterEvent::EndProcess => {}
        }
    }

    pub fn nodes_that(&self, matches: impl Fn(&Node) -> bool) -> Vec<usize> {
        self.nodes.iter().filter(|node| matches(node)).map(|node| node.index).collect()
    }

    pub fn cut_one_way(&mut self, from: Nodes, to: Nodes) {
        self.context.history.begin_fault(Fault::Apart(from, to));
        self.network.borrow_mut().cut(from, to);
    }

    pub fn cut(&mut self, left: Nodes, right: Nodes) {
        self.cut_one_way(left, right);
        self.network.borrow_mut().cut(right, left);
    }

    pub fn block_dials(&mut self, from: usize, to: Nodes) {
        self.context.history.begin_fault(Fault::Apart(Nodes::only(from), to));
        self.network.borrow_mut().block_dials(from, to);
    }

    fn break_link(&mut self, is_reset: bool) {
        let (network, context) = (&mut *self.network.borrow_mut(), &mut self.context);
        let kinds = [LinkKind::Catalog, LinkKind::Data, LinkKind::Data, LinkKind::Replication];
        let kind = Some(context.rng.pick(&kinds)).filter(|_| !context.rng.one_in(4));
        let wires = network.wires().iter_mut().filter(|wire| kind.is_none() || wire.kind() == kind);
        let Some(wire) = context.rng.any(wires) else { return };
        let ([opener, acceptor], side) = (wire.nodes(), context.rng.in_range(..2));
        context.trace(format_args!("it is side {side} of the {:?} link from {opener} to {acceptor}", wire.kind()));
        // No session depends on a catalog link, or on a control link that can be dialled again at once.
        context.history.begin_fault(match wire.kind() {
            Some(LinkKind::Catalog) => Fault::Unsteady,
            Some(LinkKind::Control) if is_reset => Fault::Unsteady,
            _ => Fault::Apart(Nodes::only(opener), Nodes::only(acceptor)),
        });
        if is_reset { wire.reset(side) } else { wire.stall(side) }
    }

    pub fn pause(&mut self, node: usize) {
        self.context.history.begin_fault(Fault::Apart(Nodes::only(node), Nodes::ALL));
        self.nodes[node].pause(self.context.now, self.context.rng.one_in(3));
    }

    pub fn stall_disk(&mut self, node: usize) {
        self.context.history.begin_fault(Fault::Unsteady);
        self.nodes[node].is_disk_stalled = true;
    }

    pub fn begin_stop(&mut self, node: usize) {
        self.note_departure(node);
        self.nodes[node].stop();
    }

    /// A clean stop ends soon, whatever the clients and the other nodes do.
    pub fn stop_nodes(&mut self, nodes: Nodes) {
        let is_running = |node: &Node| nodes.contains(node.index) && node.status().is_some();
        self.nodes_that(is_running).into_iter().for_each(|node| self.begin_stop(node));
        let has_stopped = |world: &Self| !world.nodes.iter().any(is_running);
        assert!(self.run_until(Duration::from_secs(12), Clients::Talk, has_stopped), "a node does not stop");
    }

    /// Leaves the network and the nodes as they are, and checks that nobody waits for longer than is stated. Alarms and
    /// disks are put right, since a publisher rightly waits for those.
    pub fn endure(&mut self) {
        self.nodes.iter_mut().for_each(Node::end_local_faults);
        self.clients.iter_mut().for_each(|client| client.is_stalled = false);
        let (began, awake) = (self.context.now, self.nodes_that(|node| node.pause.is_none()));
        // A run's windows may hold less than one message. A fan-out or a commit then waits for each of its copies in turn,
        // which adds up on a slow network.
        let is_slow = self.network.borrow().delay_max >= Duration::from_millis(100);
        let steps = |node: &Node| {
            let results = node.shards().filter(|_| is_slow).map(inspect::results_received);
            node.shards().map(inspect::searches_given_up).chain(results).sum::<usize>()
        };
        let mut progress: Vec<_> = self.nodes.iter().map(|node| (steps(node), began)).collect();
        self.run_until(ANSWER_TIME_MAX * 3, Clients::Acknowledge, |world| {
            let now = world.context.now;
            // A client hears nothing when publishes without confirms are given up, and what was behind them waits anew.
            for (node, (count, at)) in world.nodes.iter().zip(&mut progress) {
                if std::mem::replace(count, steps(node)) < *count {
                    *at = now;
                }
            }
            let is_late = |client: &&Client| now - progress[client.node].1.max(client.answered_at) > ANSWER_TIME_MAX;
            let mut clients = world.clients.iter().filter(|client| awake.contains(&client.node));
            clients.clone().filter(is_late).for_each(Client::check_is_not_waiting);
            let has_job = world.operator.awaited().any(|node| awake.contains(&node));
            assert!(!has_job || now - began <= ANSWER_TIME_MAX, "an operator's job was not answered in time");
            !has_job && !clients.any(Client::is_waiting)
        });
    }
}
