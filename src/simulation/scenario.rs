//! The course of one run. Clients work while faults are injected, and the broker may be restarted. `ending.rs` has what
//! comes after the faults.
//!
//! This has the run of a broker without peers, and the parts that a cluster's run in `cluster.rs` shares with it.

use std::hash::Hasher;
use std::time::Duration;

use super::client::State;
use super::faults::Fault;
use super::group_threads::GroupThread;
use super::operator::Purpose;
use super::topology;
use super::world::{Clients, World};
use crate::amqp::ReplyCode;
use crate::context::Alarms;
use crate::shard::ExternalCommand;
use crate::store::Call;

/// Who moves in an [`Event::Ordinary`].
#[derive(Clone, Copy)]
pub enum Step {
    ClientActs,
    ClientWrites,
    ClientReads,
    Reactor,
    Storage,
    Pager,
    /// A node's peer thread and main thread.
    Process,
    Group(GroupThread),
    Network,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// A client, a socket, a reactor or a storage thread takes a step.
    Ordinary,
    /// One reactor runs until it sleeps, while all else stands still.
    RunAlone,
    RunUntilIdle,
    TimeJump,
    /// A connection is asked to move to another reactor.
    Move,
    /// A client stops reading and writing, or starts again.
    Stall,
    Close,
    Disconnect,
    BadFrame,
    ForceClose,
    Alarm,
    MemoryBudget,
    Policy,
    DiskFault,
    DiskFull,
    DiskHeals,
}

pub const EVENTS: &[(Event, usize)] = &[
    (Event::Ordinary, 2000),
    (Event::RunAlone, 20),
    (Event::RunUntilIdle, 10),
    (Event::TimeJump, 20),
    (Event::Move, 50),
    (Event::Stall, 6),
    (Event::Close, 3),
    (Event::Disconnect, 3),
    (Event::BadFrame, 1),
    (Event::ForceClose, 3),
    (Event::Alarm, 6),
    (Event::MemoryBudget, 2),
    (Event::Policy, 3),
    (Event::DiskFault, 2),
    (Event::DiskFull, 1),
    (Event::DiskHeals, 4),
];

/// How much of each thing runs have done, which shows that they test something.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    pub confirmed: usize,
    pub delivered: usize,
    /// The deliveries from streams.
    pub streamed: usize,
    pub restarts: usize,
    /// The terms that had a leader.
    pub terms: usize,
    /// The same, of the replicated queues.
    pub queue_terms: usize,
    pub digest: u64,
}

pub fn run(seed: u64) -> Outcome {
    let mut world = World::new(seed);
    world.start();
    world.add_streams(seed);
    let restarts = world.context.rng.pick(&[0, 0, 1, 1, 2]);
    for _ in 0..restarts {
        world.run_with_faults(true);
        world.end_process_somehow();
        world.start();
    }
    world.run_with_faults(false);
    world.context.trace(format_args!("the faults end"));
    world.nodes[0].heal_disk();
    world.nodes[0].broadcast(|| ExternalCommand::SetAlarms(Alarms::default()));
    world.finish_work();
    world.delete_everything();
    world.stop();
    world.outcome()
}

impl World {
    pub fn outcome(&self) -> Outcome {
        let history = &self.context.history;
        Outcome {
            confirmed: history.publishes.iter().filter(|publish| publish.confirmed_at.is_some()).count(),
            delivered: history.deliveries.len(),
            streamed: self.context.streams.consumers.iter().map(|consumer| consumer.deliveries.len()).sum(),
            restarts: history.faults.count(|fault| matches!(fault, Fault::ProcessEnd(_))),
            terms: self.agreement.terms(),
            queue_terms: self.group_rules.terms(),
            digest: self.context.digest.finish(),
        }
    }

    /// A page that cannot be read is out of reach until the next start, so reads fail only if one will follow.
    pub fn run_with_faults(&mut self, reads_may_fail: bool) {
        let rng = &mut self.context.rng;
        let (events, steps) = (rng.skew(EVENTS), rng.pick(&[100, 400, 400, 1200]));
        let mut weights = self.draw_weights();
        if self.context.streams.are_in_use() {
            weights.extend(
                [GroupThread::Log, GroupThread::State].map(|it| (Step::Group(it), self.context.rng.pick(&[2, 8]))),
            );
        }
        for _ in 0..steps {
            match self.context.rng.weighted(&events) {
                Event::Ordinary => self.take_step(&weights),
                event => self.inject(event, 0, reads_may_fail),
            }
        }
    }

    pub fn draw_weights(&mut self) -> Vec<(Step, usize)> {
        let (rng, nodes) = (&mut self.context.rng, self.nodes.len().min(3));
        vec![
            (Step::ClientActs, 6),
            (Step::ClientWrites, 6),
            (Step::ClientReads, 6),
            (Step::Reactor, rng.pick(&[3, 8, 20]) * nodes),
            (Step::Storage, rng.pick(&[1, 3, 10]) * nodes),
            (Step::Pager, rng.pick(&[1, 3, 10])),
        ]
    }

    /// Offers a step to each reactor of each node, beginning with these, until one takes it.
    fn step_any(&mut self, node: usize, reactor: usize, step: impl Fn(&mut Self, usize, usize) -> bool) {
        let nodes = self.nodes.len();
        _ = (0..nodes).map(|offset| (node + offset) % nodes).any(|node| {
            let count = self.nodes[node].reactors.len();
            (0..count).any(|offset| step(self, node, (reactor + offset) % count))
        });
    }

    pub fn take_step(&mut self, weights: &[(Step, usize)]) {
        let (node, clients_max) = (self.pick_node(), if self.nodes.len() > 1 { 6 } else { 4 });
        let (context, count) = (&mut self.context, self.nodes[node].reactors.len().max(1));
        let (reactor, client) = (context.rng.in_range(..count), context.rng.in_range(..clients_max));
        let limit = if context.rng.one_in(4) { context.rng.in_range(1..100) } else { usize::MAX };
        match (context.rng.weighted(weights), self.clients.get_mut(client).filter(|it| it.state != State::Gone)) {
            (Step::ClientActs, Some(client)) => (0..context.rng.in_range(1..4)).for_each(|_| client.act(context)),
            (Step::ClientWrites, Some(client)) => _ = client.write(limit),
            (Step::ClientReads, Some(client)) => _ = client.read(limit, context),
            (Step::ClientActs, None) => {
                let heartbeat = context.rng.pick(&[0, 0, 0, 1]);
                self.pick_open_node().into_iter().for_each(|node| self.connect(node, heartbeat));
            }
            (Step::Storage, _) => self.step_any(node, reactor, |it, node, index| it.nodes[node].step_storage(index)),
            (Step::Pager, _) => self.step_any(node, reactor, |it, node, index| it.nodes[node].step_pager(index)),
            (Step::Process, _) => _ = (node..self.nodes.len()).chain(0..node).any(|node| self.step_process(node)),
            (Step::Group(thread), _) => {
                let now = context.now;
                _ = (node..self.nodes.len()).chain(0..node).any(|it| self.nodes[it].step_group_thread(thread, now));
            }
            (Step::Network, _) => _ = self.step_network(),
            _ => self.step_any(node, reactor, Self::turn),
        }
    }

    /// `node` must have reactors.
    pub fn inject(&mut self, event: Event, node: usize, reads_may_fail: bool) {
        let (context, target) = (&mut self.context, &mut self.nodes[node]);
        context.trace(format_args!("{event:?} on node {node}"));
        let count = target.reactors.len();
        let (reactor, client) = (context.rng.in_range(..count), context.rng.any(&mut self.clients));
        let connection = context.rng.any(target.reactors[reactor].event_loop.connections());
        match (event, client, connection) {
            (Event::RunAlone, ..) => self.run_alone(node, reactor),
            (Event::RunUntilIdle, ..) => self.run_for(Duration::ZERO, Clients::Talk),
            (Event::TimeJump, ..) => {
                let most = context.rng.weighted(&[(10, 30), (100, 8), (3000, 1), (12_000, 1)]);
                context.now = context.now + context.rng.millis(..most);
            }
            (Event::Move, _, Some(id)) => {
                let to = context.rng.in_range(..count) as u16;
                let visit = ExternalCommand::Visit(Box::new(move |shard| shard.move_connection(id, to)));
                target.handles[reactor].send_to_shard(visit);
            }
            (Event::Stall, Some(client), _) => client.is_stalled = !client.is_stalled,
            (Event::Close, Some(client), _) => client.close(context),
            (Event::Disconnect, Some(client), _) => client.disconnect(context),
            (Event::BadFrame, Some(client), _) => client.send_bad_frame(context),
            (Event::ForceClose, _, Some(id)) => {
                let reason = ReplyCode::ConnectionForced.because("an operator said so");
                target.handles[usize::from(id.accepting_reactor)]
                    .send_to_shard(ExternalCommand::CloseConnection(id, reason));
            }
            (Event::Alarm, ..) => {
                let alarms = Alarms { memory: context.rng.one_in(3), disk: context.rng.one_in(6) };
                target.broadcast(|| ExternalCommand::SetAlarms(alarms));
            }
            (Event::MemoryBudget, ..) => target.change_memory_budget(context),
            (Event::Policy, ..) => {
                let change = topology::policy_change(&mut context.rng);
                self.define(node, vec![change], Purpose::MayFail);
            }
            (Event::DiskFault, ..) => {
                let calls = [Call::Write, Call::Sync, Call::SyncDir, Call::Name, Call::Read];
                let call = context.rng.pick(&calls[..if reads_may_fail { 5 } else { 3 }]);
                let part = context.rng.pick(&["log", "log", "segments", "definitions"]);
                // A read that fails in the group store is damage, which `replication.rs` keeps to a minority.
                let has_groups = self.is_cluster || context.streams.are_in_use();
                let is_for_groups = has_groups && call != Call::Read && context.rng.one_in(3);
                let part = if is_for_groups { "groups" } else { part };
                target.disk.fail(call, part, context.rng.pick(&[1, 1, 3, 50]));
                context.history.begin_fault(Fault::Disk(node));
            }
            (Event::DiskFull, ..) => {
                target.disk.leave_free(context.rng.in_range(..4000) as u64);
                context.history.begin_fault(Fault::Disk(node));
            }
            (Event::DiskHeals, ..) => target.heal_disk(),
            _ => {}
        }
    }

    /// Ends the process by a clean stop, a kill or a power cut.
    pub fn end_process_somehow(&mut self) {
        let how = self.context.rng.in_range(..6);
        self.context.trace(format_args!("the end of a process, in way {how}"));
        match how {
            0 | 1 => {
                self.stop();
                self.nodes[0].disk.cut_power();
                self.end_process(0, false, self.may_stop_repeat(0));
            }
            2 => self.kill(0),
            3 => self.cut_power_in_batch(0),
            _ => self.cut_power(0),
        }
        self.context.now = self.context.now + self.context.rng.millis(..30);
    }

    pub fn kill(&mut self, node: usize) {
        self.nodes[node].disk.kill();
        self.end_process(node, true, true);
    }

    pub fn cut_power(&mut self, node: usize) {
        self.nodes[node].disk.cut_power();
        self.end_process(node, false, true);
    }

    pub fn cut_power_in_batch(&mut self, node: usize) {
        let target = &mut self.nodes[node];
        target.disk.crash_after(self.context.rng.in_range(..8) as u64);
        target.reactors.iter_mut().for_each(|reactor| _ = reactor.step_storage() | reactor.step_pager());
        for thread in [GroupThread::Log, GroupThread::State] {
            target.step_group_thread(thread, self.context.now);
        }
        self.cut_power(node);
    }

    /// A clean stop ends soon, whatever the clients do.
    pub fn stop(&mut self) {
        self.nodes[0].stop();
        for _ in 0..self.context.rng.in_range(..60) {
            self.take_step(&[
                (Step::ClientWrites, 1),
                (Step::ClientReads, 1),
                (Step::Reactor, 4),
                (Step::Storage, 1),
                (Step::Pager, 1),
            ]);
        }
        self.run_for(Duration::from_secs(2), Clients::Talk);
        assert!(self.nodes[0].reactors.iter().all(|reactor| reactor.has_exited()), "the broker does not stop");
    }
}
