//! The nodes, the network and the clients of one run, and the passing of time.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use super::action::{ACTIONS, Action};
use super::agreement::{self, Agreement};
use super::client::{Client, State};
use super::clock::{Clock, START};
use super::context::Context;
use super::faults::{Fault, Nodes, Tick, since};
use super::group_rules::GroupRules;
use super::group_threads::GroupThread;
use super::network::{Network, SharedNetwork};
use super::node::Node;
use super::operator::{Operator, Purpose};
use super::pipe::{ADDRESS, Pipe, PipeStream};
use super::threads::TURN_LENGTH;
use super::topology::{self, DELAYED, Place, Topology};
use crate::catalog::{DefinitionCommand, Queue};
use crate::reactor::handle::ControlCommand;
use crate::reactor::io::Accepted;
use crate::seeded::rng::Rng;
use crate::seeded::seeds;
use crate::shard::{Shard, inspect};
use crate::store::FakeDisk;
use crate::time::Time;

/// More turns than any run has work for. The credit of 800 consumers, over a link with the smallest buffers, takes over 200,000.
const TURNS_MAX: usize = 1_000_000;

/// A proxy waits 30 s for a leader, by its own clock.
const OUTAGE_TIME: Duration = Duration::from_secs(28);

pub struct World {
    pub context: Context,
    pub nodes: Vec<Node>,
    pub network: SharedNetwork,
    pub clients: Vec<Client>,
    pub operator: Operator,
    pub agreement: Agreement,
    pub group_rules: GroupRules,
    /// When the cluster was last seen without a fault.
    pub steady_at: Time,
    /// The nodes are started with `--peers`, even if there is only one.
    pub is_cluster: bool,
    /// One turn in this many is stressed, as `io.rs` describes.
    stress: usize,
}

/// What the clients do while the world runs fairly.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clients {
    StandStill,
    /// They read, write, and answer what the protocol demands.
    Talk,
    /// They also acknowledge every message that they get.
    Acknowledge,
}

impl World {
    /// A world with one broker that has no peers.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let (topology, workload, stress) = (Topology::new(&mut rng), rng.skew(ACTIONS), rng.pick(&[2, 5, 1000]));
        let (history, ledger, reply_address, last_close, digest) = Default::default();
        let (now, fastest_clock, is_tracing) = (START, Clock::exact(), seeds::is_tracing());
        let context = Context {
            rng,
            now,
            fastest_clock,
            topology,
            history,
            ledger,
            streams: Default::default(),
            workload,
            reply_address,
            last_close,
            digest,
            is_tracing,
        };
        let (nodes, mut network) = (vec![Node::new(0, FakeDisk::new(seed), Clock::exact())], Network::new(seed));
        network.wiretap.is_tracing = is_tracing;
        let (network, (clients, operator, agreement, group_rules)) =
            (Rc::new(RefCell::new(network)), Default::default());
        Self {
            context,
            nodes,
            network,
            clients,
            operator,
            agreement,
            group_rules,
            steady_at: now,
            is_cluster: false,
            stress,
        }
    }

    /// A world with `size` blank nodes, none of which runs yet.
    pub fn cluster(seed: u64, size: usize) -> Self {
        let mut world = Self::new(seed);
        world.nodes.clear();
        world.grow(size);
        world
    }

    /// Adds blank nodes until there are `size`. From now on all start with `--peers`.
    pub fn grow(&mut self, size: usize) {
        (self.is_cluster, self.context.fastest_clock) = (true, Clock::fastest());
        self.context.streams.is_clock_exact = false;
        let weight = self.context.rng.pick(&[0, 2, 8]);
        self.context.workload.push((Action::DeclareContested, weight));
        // Some delays outlast a failover.
        self.context.topology.delay_max = self.context.rng.pick(&[40, 3000]);
        (self.nodes.len()..size).for_each(|_| _ = self.add_machine());
    }

    /// Returns the new node's index.
    pub fn add_machine(&mut self) -> usize {
        let (disk, clock) = (self.blank_disk(), Clock::skewed(&mut self.context.rng));
        self.nodes.push(Node::new(self.nodes.len(), disk, clock));
        if self.nodes.len() > 1 {
            self.context.topology.expect_groups();
        }
        self.nodes.len() - 1
    }

    pub fn blank_disk(&mut self) -> FakeDisk {
        FakeDisk::new(self.context.rng.u64())
    }

    pub fn pick_node(&mut self) -> usize {
        if self.is_cluster { self.context.rng.in_range(..self.nodes.len()) } else { 0 }
    }

    /// Any node that clients can connect to.
    pub fn pick_open_node(&mut self) -> Option<usize> {
        let (first, count) = (self.pick_node(), self.nodes.len());
        (0..count).map(|step| (first + step) % count).find(|node| self.nodes[*node].takes_clients())
    }

    pub fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.nodes.iter().flat_map(Node::shards)
    }

    /// Starts the broker that has no peers, and defines what it lacks of the topology.
    pub fn start(&mut self) {
        let is_first_start = self.context.topology.delayed_place.homes == Nodes::default();
        self.nodes[0].start_alone(&mut self.context);
        if is_first_start {
            self.define(0, topology::first_definitions(), Purpose::MustSucceed);
        }
        for queue in 0..self.context.topology.queues.len() {
            if is_first_start || !self.context.topology.queues[queue].is_durable {
                self.define(0, self.context.topology.queue_definitions(queue), Purpose::MustSucceed);
            }
        }
        // The store's maintenance and what was recovered get no head start on the clients.
        while self.operator.is_waiting() {
            assert!(self.step_brokers(), "the definitions were never made");
        }
        self.note_homes(0);
        self.context.history.end_faults(|_| true);
    }

    /// Looks up where the tracked queues are, in the catalog of `node`.
    pub fn note_homes(&mut self, node: usize) {
        let catalog = inspect::catalog(self.nodes[node].reactors[0].shard());
        let now = self.context.history.tick();
        let note = |place: &mut Place, queue: &Queue| {
            if let Some(row) = queue.replication() {
                assert!(place.may_be_replicated, "{queue} is replicated for no reason");
                place.group = place.group.or((!row.began_unreplicated).then_some((queue.id(), now)));
            }
            // Only a replicated queue outlives its home.
            let Some(home) = queue.home() else { return place.homes = Nodes::only(0) };
            let name = catalog.members.node(home).map(|row| &row.name);
            let home = self.nodes.iter().position(|node| Some(&node.name) == name);
            place.homes = place.homes | home.into_iter().collect();
        };
        let Topology { queues, delayed_place, .. } = &mut self.context.topology;
        for tracked in queues {
            let queue = catalog.queue_named(b"/", tracked.name.as_bytes()).expect("a tracked queue is lost");
            note(&mut tracked.place, &queue.definition);
        }
        let delay_queue = catalog.exchange_named(b"/", DELAYED.as_bytes()).and_then(|it| it.delay_queue);
        let delay_queue = delay_queue.and_then(|it| catalog.queues.get(it.key)).expect("the delayed exchange is lost");
        note(delayed_place, &delay_queue.definition);
    }

    /// Starts a process on a node of the cluster. Its `--peers` are all that have not been removed, and itself.
    pub fn start_node(&mut self, node: usize) {
        let listed = self.nodes.iter().filter(|it| !it.is_removed || it.index == node).map(|it| it.index).collect();
        self.start_node_with(node, listed);
    }

    pub fn start_node_with(&mut self, node: usize, listed: Nodes) {
        self.note_no_lease(node);
        self.nodes[node].start_in_cluster(listed, &self.network, &mut self.context);
    }

    /// Drops all that a process had in memory. `may_repeat` says that the way it ended allows messages to come twice.
    pub fn end_process(&mut self, node: usize, has_power: bool, may_repeat: bool) {
        self.operator.take_answers(&mut self.context);
        self.operator.on_process_end(node);
        self.nodes[node].end_process(has_power, self.context.now);
        self.network.borrow_mut().on_process_end(node, has_power);
        self.note_departure(node);
        for mut client in self.clients.extract_if(.., |client| client.node == node) {
            client.is_stalled = false;
            client.read(usize::MAX, &mut self.context);
        }
        let history = &mut self.context.history;
        history.record_fault(Fault::ProcessEnd(node));
        if may_repeat {
            history.record_fault(Fault::Crash(node));
        }
        history.end_faults(|fault| fault == Fault::Disk(node));
    }

    /// Records that a node is going away, and its transient queues with it.
    pub fn note_departure(&mut self, node: usize) {
        let Context { history, topology, .. } = &mut self.context;
        if self.is_cluster {
            history.begin_fault(Fault::Apart(Nodes::only(node), Nodes::ALL));
            history.begin_fault(Fault::Departure(node));
        }
        for (queue, _) in
            topology.queues.iter().enumerate().filter(|(_, it)| !it.is_durable && it.place.homes.contains(node))
        {
            history.begin_fault(Fault::Missing(queue));
        }
    }

    fn note_no_lease(&mut self, node: usize) {
        self.nodes[node].has_lost_lease = true;
        self.context.history.begin_fault(Fault::NoLease(node));
        self.context.history.begin_fault(Fault::Apart(Nodes::only(node), Nodes::ALL));
    }

    /// A node's clients may be refused from the moment that its lease lapses, and that must have a reason.
    fn watch_lease(&mut self, node: usize) {
        if self.is_cluster && !self.nodes[node].has_lost_lease && !self.nodes[node].has_lease(self.context.now) {
            self.context.trace(format_args!("node {node} has lost its lease"));
            let has_reason = self.context.history.faults.was_unsteady(&since(Tick::MAX));
            assert!(has_reason, "node {node} lost its lease for no reason");
            self.note_no_lease(node);
        }
    }

    pub fn define(&mut self, node: usize, commands: Vec<DefinitionCommand>, purpose: Purpose) {
        self.operator.define(&self.nodes[node], commands, purpose, &mut self.context);
    }

    pub fn connect(&mut self, node: usize, heartbeat: u16) {
        let pipe = Pipe::shared(self.context.rng.pick(&[100, 2000, 1 << 20]), None);
        let handles = &self.nodes[node].handles;
        let accepted =
            Accepted { stream: PipeStream(pipe.clone()), remote: ADDRESS, tls: None, reached_file_limit: None };
        handles[self.context.rng.in_range(..handles.len())].send(ControlCommand::Accept(accepted));
        self.clients.retain(|client| client.state != State::Gone);
        self.clients.push(Client::new(node, pipe, heartbeat, &mut self.context));
    }

    /// Gives a reactor a turn, if it would be awake.
    pub fn turn(&mut self, node: usize, reactor: usize) -> bool {
        let Node { reactors, clock, pause: None, .. } = &mut self.nodes[node] else {
            // The others act on the end of its lease while it stands still.
            self.watch_lease(node);
            return false;
        };
        let had_exited = reactors[reactor].has_exited();
        let Some(events) = reactors[reactor].poll(self.context.now, clock) else {
            return reactors[reactor].has_exited() != had_exited;
        };
        self.context.now = self.context.now + TURN_LENGTH;
        self.watch_lease(node);
        let Node { reactors, clock, .. } = &mut self.nodes[node];
        reactors[reactor].turn(events, self.context.now, clock, self.stress, &mut self.context.rng);
        for (queue, observation) in inspect::take_observations(&mut reactors[reactor].event_loop.shard) {
            self.group_rules.check(node, queue, observation, &mut self.context);
        }
        self.watch_lease(node);
        if reactor == 0 {
            self.operator.take_answers(&mut self.context);
            self.agreement.check(&self.nodes, node, &self.context);
        }
        agreement::check_ledger(&self.nodes, &mut self.context);
        true
    }

    /// Runs one reactor while all else stands still. It must come to sleep, whatever it waits for.
    pub fn run_alone(&mut self, node: usize, reactor: usize) {
        assert!((0..TURNS_MAX).any(|_| !self.turn(node, reactor)), "reactor {reactor} of node {node} spins");
    }

    /// Runs a node's peer thread and its main thread, and ends the process if that exits.
    pub fn step_process(&mut self, node: usize) -> bool {
        let has_moved = self.nodes[node].step_process(&mut self.context);
        if self.nodes[node].is_stopping() {
            self.note_departure(node);
        }
        if !self.nodes[node].has_exited() || self.nodes[node].pause.is_some() {
            return has_moved;
        }
        self.context.trace(format_args!("node {node} exits"));
        self.nodes[node].close_group_store();
        let may_repeat = self.may_stop_repeat(node);
        self.end_process(node, true, may_repeat);
        true
    }

    /// Whether the clean stop that a node has just made allows messages to come twice.
    pub fn may_stop_repeat(&self, node: usize) -> bool {
        self.context.history.faults.hit(Fault::Disk, Nodes::only(node), &since(Tick::MAX))
            || self.nodes[node].shards().any(inspect::is_republishing)
    }

    pub fn step_network(&mut self) -> bool {
        self.network.borrow_mut().step(self.context.now)
    }

    fn step_brokers(&mut self) -> bool {
        let mut has_moved = false;
        for node in 0..self.nodes.len() {
            for reactor in 0..self.nodes[node].reactors.len() {
                has_moved |= self.turn(node, reactor);
                has_moved |= self.nodes[node].step_storage(reactor) | self.nodes[node].step_pager(reactor);
            }
            for thread in [GroupThread::Log, GroupThread::State] {
                has_moved |= self.nodes[node].step_group_thread(thread, self.context.now);
            }
            has_moved |= self.is_cluster && self.step_process(node);
        }
        has_moved | (self.is_cluster && self.step_network())
    }

    fn step_clients(&mut self, clients: Clients) -> bool {
        let mut has_moved = false;
        for client in self.clients.iter_mut().filter(|_| clients != Clients::StandStill) {
            has_moved |= client.read(usize::MAX, &mut self.context);
            for channel in client.channels.values_mut().filter(|it| clients == Clients::Acknowledge && !it.is_closing) {
                channel.ack_all(&mut client.unsent, &mut self.context);
            }
            if let Some(channel) =
                client.streams.as_mut().filter(|_| clients == Clients::Acknowledge && client.state == State::Open)
            {
                channel.ack_all(&mut client.unsent, &mut self.context);
            }
            has_moved |= client.write(usize::MAX);
            // A single broker is left to time such a socket out. In a cluster that would be many beats to simulate.
            if self.is_cluster && client.state == State::Closed && !client.is_stalled {
                client.disconnect(&self.context);
                has_moved = true;
            }
        }
        has_moved
    }

    /// Lets everything run fairly until nothing more would happen within `time`.
    pub fn run_for(&mut self, time: Duration, clients: Clients) {
        self.run_until(time, clients, |_| false);
    }

    /// Like [`World::run_for`], but asks `is_done` whenever time is about to pass. Returns whether it said yes.
    pub fn run_until(&mut self, time: Duration, clients: Clients, mut is_done: impl FnMut(&Self) -> bool) -> bool {
        let until = self.context.now + time;
        for _ in 0..TURNS_MAX {
            if self.step_brokers() | self.step_clients(clients) {
                continue;
            }
            if is_done(self) {
                return true;
            }
            let next = self.nodes.iter().map(Node::wakes_at).fold(self.network.borrow().next_arrival(), Ord::min);
            if next > until {
                // A cluster's waits add up, as when a scenario outlasts a lease in short steps.
                if self.is_cluster {
                    self.context.now = self.context.now.max(until);
                }
                return false;
            }
            self.context.now = self.context.now.max(next);
            self.watch_for_outage();
        }
        panic!("the brokers never come to rest");
    }

    fn watch_for_outage(&mut self) {
        if !self.is_cluster || !self.context.history.faults.was_unsteady(&since(Tick::MAX)) {
            self.steady_at = self.context.now;
        } else if self.context.now - self.steady_at > OUTAGE_TIME {
            self.context.history.begin_fault(Fault::Outage);
        }
    }
}
