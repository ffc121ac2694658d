//! Runs in which publishers send the same message ids again and again to a queue with a de-duplication window, while
//! processes end, power fails and leaders change. The queue is the sink, so the checks of every run apply to it too,
//! unless it is a stream. That is read once, at the end.

use std::collections::BTreeMap;
use std::time::Duration;

use super::channel::{Channel, Source};
use super::client::State;
use super::faults::{Fault, Nodes, Tick};
use super::group_threads::GroupThread;
use super::history::{Delivery, Publish};
use super::operator::Purpose;
use super::scenario::{Event, Step};
use super::topology::{self, SINK};
use super::world::{Clients, World};
use crate::amqp::method::{BasicConsume, BasicPublish, BasicQos, BasicQosOk};
use crate::amqp::{Properties, TableBuilder, Value};
use crate::seeded::seeds;
use crate::shard::inspect;
use crate::store::Call;
use crate::time::Time;

const LONG_WINDOW: Duration = Duration::from_secs(3600);
const STEPS: &[(Step, usize)] = &[
    (Step::ClientWrites, 4),
    (Step::ClientReads, 4),
    (Step::Reactor, 10),
    (Step::Storage, 2),
    (Step::Pager, 1),
    (Step::Group(GroupThread::Log), 4),
    (Step::Group(GroupThread::State), 3),
];
const CLUSTER_STEPS: &[(Step, usize)] = &[(Step::Process, 2), (Step::Network, 8)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Classic,
    /// A classic queue that gets a group while it is in use.
    Converted,
    Quorum,
    Stream,
}

struct Run {
    world: World,
    kind: Kind,
    window: Duration,
    /// For each message id, its publishes, each with when it was sent.
    ids: Vec<Vec<(usize, Time)>>,
    /// The time that had come by each of these ticks.
    times: BTreeMap<Tick, Time>,
}

impl Run {
    fn new(mut world: World, kind: Kind, window: Duration) -> Self {
        let mut arguments = TableBuilder::default();
        arguments.put("x-deduplication-window", Value::Int(window.as_millis() as i64));
        if kind == Kind::Quorum {
            arguments.put("x-queue-type", "quorum").put("x-delivery-limit", Value::Int(-1));
        } else if kind == Kind::Stream {
            arguments.put("x-queue-type", "stream");
        }
        world.context.topology.keep_only_sink();
        let sink = &mut world.context.topology.queues[SINK];
        (sink.arguments, sink.is_quorum) = (arguments.view().to_owned(), kind == Kind::Quorum);
        sink.place.may_be_replicated = world.is_cluster && kind != Kind::Classic;
        if world.is_cluster {
            world.form()
        } else {
            world.start()
        }
        Self { world, kind, window, ids: Vec::new(), times: BTreeMap::new() }
    }

    /// The index of a client whose channel is open, unless no node takes clients.
    fn pick_client(&mut self) -> Option<usize> {
        let World { clients, context, .. } = &mut self.world;
        for client in clients.iter_mut().filter(|it| it.state == State::Open && it.channels.is_empty()) {
            client.disconnect(context);
        }
        clients.retain(|client| client.state != State::Gone);
        if clients.len() < context.rng.in_range(1..=3) {
            let node = self.world.pick_open_node()?;
            self.world.open(node);
        }
        let World { clients, context, .. } = &mut self.world;
        context.rng.any((0..clients.len()).filter(|it| clients[*it].channels.contains_key(&1)))
    }

    /// Returns the publish's index in the history.
    fn publish(&mut self, client: usize, id: usize) -> usize {
        let World { clients, context, .. } = &mut self.world;
        let (client, index, message_id) = (&mut clients[client], context.history.publishes.len(), id.to_string());
        context.trace(format_args!("message {index} has the id {id}"));
        self.ids.resize(self.ids.len().max(id + 1), Vec::new());
        self.ids[id].push((index, context.now));
        // The large ones fill log files, so that ids outlast those.
        let size = context.rng.pick(&[8, 8, 300, 900]);
        client.channels.get_mut(&1).unwrap().publish_exactly(
            BasicPublish { routing_key: b"sink", mandatory: context.rng.one_in(4), ..Default::default() },
            Properties { message_id: Some(message_id.as_bytes()), ..Properties::default() },
            Publish { size, is_persistent: true, ..Publish::to(SINK) },
            &mut client.unsent,
            context,
        );
        index
    }

    fn publish_some(&mut self) {
        let Some(client) = self.pick_client() else { return };
        for _ in 0..self.world.context.rng.in_range(1..10) {
            let (rng, new) = (&mut self.world.context.rng, self.ids.len());
            let (recent, any) = (new.saturating_sub(rng.in_range(1..5)), rng.in_range(..=new));
            let id = rng.pick(&[new, new, recent, any]);
            self.publish(client, id);
        }
    }

    fn consume(&mut self) {
        let Some(client) = self.pick_client() else { return };
        let (client, context) = (&mut self.world.clients[client], &mut self.world.context);
        let (channel, mut arguments) = (client.channels.get_mut(&1).unwrap(), TableBuilder::default());
        if self.kind == Kind::Stream {
            let prefetch = BasicQos { prefetch_count: 100, ..Default::default() };
            channel.request(prefetch, BasicQosOk::ID, &mut client.unsent, context);
            arguments.put("x-stream-offset", "first");
        }
        let method = BasicConsume { queue: b"sink", arguments: arguments.view(), ..Default::default() };
        channel.subscribe(method, Source { tracked: Some(SINK), no_ack: false }, &mut client.unsent, context);
    }

    fn disturb_disk(&mut self, node: usize) {
        let world = &mut self.world;
        if world.context.rng.one_in(3) {
            let call = world.context.rng.pick(&[Call::Write, Call::Sync, Call::SyncDir]);
            let part = if self.kind == Kind::Stream { "groups" } else { "ids" };
            world.nodes[node].disk.fail(call, part, world.context.rng.pick(&[1, 3]));
            world.context.history.begin_fault(Fault::Disk(node));
        } else {
            let event = world.context.rng.pick(&[Event::DiskFault, Event::DiskFault, Event::DiskFull]);
            world.inject(event, node, false);
        }
    }

    fn disturb_cluster(&mut self) {
        let world = &mut self.world;
        let Some(node) = world.pick_open_node() else { return world.recover() };
        match world.context.rng.in_range(..12) {
            0 => world.kill(node),
            1 | 2 => world.cut_power_in_batch(node),
            3 => {
                world.nodes_that(|it| it.status().is_some()).into_iter().for_each(|it| world.cut_power_in_batch(it));
                world.recover();
            }
            4 => world.stop_nodes(Nodes::only(node)),
            5 => world.isolate(node),
            6 => world.change_group(node),
            7 | 8 if self.kind == Kind::Converted => {
                world.define(node, vec![topology::mirror_all()], Purpose::MayFail);
            }
            _ => world.recover(),
        }
    }

    fn note_time(&mut self) {
        self.times.insert(self.world.context.history.tick(), self.world.context.now);
    }

    fn run_with_faults(&mut self) {
        let is_cluster = self.world.is_cluster;
        let steps = [STEPS, if is_cluster { CLUSTER_STEPS } else { &[] }].concat();
        let (consumes, disk_fails) = (!self.world.context.rng.one_in(4), self.world.context.rng.one_in(3));
        for _ in 0..self.world.context.rng.in_range(30..90) {
            match self.world.context.rng.in_range(..20) {
                0..10 => self.publish_some(),
                10 if consumes && self.kind != Kind::Stream => self.consume(),
                11 if disk_fails => self.world.pick_open_node().into_iter().for_each(|node| self.disturb_disk(node)),
                12 => self.world.nodes.iter_mut().for_each(|node| node.heal_disk()),
                13..16 if is_cluster => self.disturb_cluster(),
                13 | 14 => {
                    self.world.end_process_somehow();
                    self.world.start();
                }
                _ => {
                    let time = self.world.context.rng.millis(..400);
                    self.world.run_for(time, Clients::Acknowledge);
                }
            }
            (0..self.world.context.rng.in_range(..40)).for_each(|_| self.world.take_step(&steps));
            self.note_time();
        }
    }

    /// Returns how many confirmed publishes were dropped.
    fn finish(mut self) -> usize {
        if self.world.is_cluster {
            self.world.recover()
        } else {
            self.world.nodes[0].heal_disk()
        }
        self.world.come_to_rest(Clients::Acknowledge);
        self.note_time();
        let mut after_window = Vec::new();
        if self.window < LONG_WINDOW {
            // Ids that a start has found are swept soon, and a new leader's clock may be a little behind.
            let until = self.world.context.now + self.window * 3;
            self.world.run_for(self.window * 3, Clients::Acknowledge);
            self.world.context.now = self.world.context.now.max(until);
            assert!(self.world.shards().all(|shard| inspect::id_bytes(shard) == 0), "ids outlast their window");
            let client = self.pick_client().expect("the faults are over");
            after_window.extend((0..self.ids.len().min(3)).map(|id| self.publish(client, id)));
        } else if let Some(client) = self.pick_client() {
            (0..self.ids.len()).for_each(|id| _ = self.publish(client, id));
        }
        self.world.come_to_rest(Clients::Acknowledge);
        // The history would take a duplicate for a message that was lost.
        let publishes = self.world.context.history.publishes.iter_mut();
        let confirms: Vec<_> = publishes.map(|publish| publish.confirmed_at.take()).collect();
        if self.kind == Kind::Stream {
            self.consume();
            self.world.come_to_rest(Clients::Acknowledge)
        } else if self.world.is_cluster {
            self.world.finish_cluster()
        } else {
            self.world.finish_work()
        }
        self.note_time();

        for index in after_window.into_iter().filter(|index| confirms[*index].is_some()) {
            assert!(self.deliveries(index).next().is_some(), "message {index} was dropped after the window");
        }
        self.ids.iter().enumerate().map(|(id, publishes)| self.check(id, publishes, &confirms)).sum()
    }

    fn deliveries(&self, publish: usize) -> impl DoubleEndedIterator<Item = &Delivery> {
        let history = &self.world.context.history;
        history.publishes[publish].copies[&SINK].iter().map(|delivery| &history.deliveries[*delivery])
    }

    /// Checks the publishes of one id, and returns how many were confirmed and dropped.
    fn check(&self, id: usize, publishes: &[(usize, Time)], confirms: &[Option<Tick>]) -> usize {
        let history = &self.world.context.history;
        let (taken, dropped): (Vec<_>, Vec<_>) =
            publishes.iter().copied().partition(|(index, _)| self.deliveries(*index).next().is_some());
        let dropped: Vec<_> = dropped.iter().filter_map(|(index, _)| Some((*index, confirms[*index]?))).collect();
        for (index, confirmed_at) in &dropped {
            let has_original = taken.iter().any(|(original, _)| history.publishes[*original].at < *confirmed_at);
            assert!(has_original, "message {index} was confirmed, and none with the id {id} was delivered");
        }
        for (position, &(later, _)) in taken.iter().enumerate() {
            let taken_by = |index| {
                let delivered_at = self.deliveries(index).next().expect("it was taken").at;
                let tick = confirms[index].map_or(delivered_at, |at: Tick| at.min(delivered_at));
                *self.times.range(tick..).next().expect("the end has been noted").1
            };
            for &(earlier, sent) in &taken[..position] {
                // A node's clock may be 4.5 % fast.
                if (taken_by(earlier).max(taken_by(later)) - sent) * 21 / 20 >= self.window {
                    continue;
                }
                let was_safe = confirms[earlier].is_some_and(|at| at < history.publishes[later].at);
                let is_excused = self.kind != Kind::Stream
                    && (self.may_be_unstored(earlier, later) || self.may_be_unstored(later, earlier));
                assert!(is_excused && !was_safe, "the id {id} was taken twice, in messages {earlier} and {later}");
            }
        }
        dropped.len()
    }

    /// An unreplicated queue delivers a message before it is safe, and keeps one that it could not store.
    fn may_be_unstored(&self, publish: usize, other: usize) -> bool {
        let (history, place) = (&self.world.context.history, &self.world.context.topology.queues[SINK].place);
        let sent_at = history.publishes[publish].at;
        let until = self.deliveries(other).next().expect("it was taken").at;
        // One that came again after a crash had been stored.
        let last_seen = self.deliveries(publish).next_back().expect("it was taken").asked_at.max(sent_at);
        let homes = place.only_copies(sent_at);
        history.faults.hit(Fault::Disk, homes, &(sent_at..=until))
            || (last_seen <= until && history.faults.hit(Fault::Crash, homes, &(last_seen..=until)))
    }
}

fn run(mut world: World, kind: Kind) -> usize {
    let window = world.context.rng.pick(&[LONG_WINDOW, LONG_WINDOW, Duration::from_millis(1500)]);
    let mut run = Run::new(world, kind, window);
    run.run_with_faults();
    run.finish()
}

fn run_seeds(quick: std::ops::Range<u64>, run: fn(u64) -> usize) {
    let mut dropped = 0;
    seeds::run_all(quick, run, |count| dropped += count);
    println!("{dropped} duplicates were confirmed and dropped");
    assert!(seeds::is_tracing() || dropped > 0);
}

#[test]
fn a_broker_takes_each_id_once() {
    run_seeds(0..9, |seed| run(World::new(seed), [Kind::Classic, Kind::Quorum, Kind::Stream][seed as usize % 3]));
}

#[test]
fn a_cluster_takes_each_id_once() {
    run_seeds(0..3, |seed| {
        let kinds = [Kind::Quorum, Kind::Converted, Kind::Stream, Kind::Classic, Kind::Converted];
        run(World::plain_cluster(seed, 3), kinds[seed as usize % kinds.len()])
    });
}

#[test]
fn without_room_a_new_id_is_nacked_unless_nobody_would_hear_that() {
    for (world, kind) in [(World::new(0), Kind::Classic), (World::plain_cluster(0, 3), Kind::Quorum)] {
        let mut run = Run::new(world, kind, LONG_WINDOW);
        let publish = |run: &mut Run, client, id| {
            let index = run.publish(client, id);
            run.world.context.history.publishes[index].must_return = None;
            run.world.come_to_rest(Clients::Talk);
            run.world.context.history.publishes[index].confirmed_at.take().is_some()
        };
        let limit = |run: &Run, bytes| run.world.shards().for_each(|shard| inspect::limit_id_memory(shard, bytes));
        run.world.open(0);
        run.world.connect(0, 0);
        let (client, context) = (&mut run.world.clients[1], &mut run.world.context);
        client.channels.insert(1, Channel::open_plain(0, 1, &mut client.unsent, context));

        assert!(publish(&mut run, 0, 0));
        limit(&run, 1);
        assert_eq!([publish(&mut run, 0, 0), publish(&mut run, 0, 1)], [true, false]);
        [0, 2].into_iter().for_each(|id| _ = publish(&mut run, 1, id));
        limit(&run, usize::MAX);
        assert!(publish(&mut run, 0, 1));
        run.world.finish_work();
        let taken: Vec<_> = (0..6).filter(|index| run.deliveries(*index).next().is_some()).collect();
        assert_eq!(taken, [0, 4, 5]);
    }
}
