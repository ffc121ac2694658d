//! The steps that the fixed scenarios are written in. All the checks of a random run stay in force.

use std::sync::Arc;
use std::time::Duration;

use super::channel::{Channel, Source};
use super::client::Client;
use super::context::Context;
use super::faults::{Fault, Nodes};
use super::history::Publish;
use super::network::Wire;
use super::topology::SINK;
use super::world::{Clients, World};
use crate::amqp::Properties;
use crate::amqp::method::{BasicConsume, BasicPublish, QueueDeclare, QueueDeclareOk, QueueDelete, QueueDeleteOk};
use crate::catalog;
use crate::cluster::{LinkKind, View};
use crate::seeded::seeds;
use crate::shard::inspect;

/// Runs a scenario with one seed, or with those that the environment asks for.
pub fn run(scenario: fn(u64)) {
    seeds::run_all(0..1, scenario, drop);
}

/// A client with one channel, by that channel's index in the history.
#[derive(Clone, Copy)]
pub struct Session(usize);

/// The nodes of a cluster of three.
#[derive(Clone, Copy)]
pub struct Roles {
    pub leader: usize,
    pub follower: usize,
    /// The other follower.
    pub victim: usize,
}

impl World {
    /// Blank nodes, whose only tracked queue will be the sink on the first.
    pub fn plain_cluster(seed: u64, size: usize) -> Self {
        let mut world = Self::cluster(seed, size);
        world.context.topology.keep_only_sink();
        world.context.topology.queues[SINK].place.homes = Nodes::only(0);
        world
    }

    pub fn three_nodes(seed: u64) -> (Self, Roles) {
        let mut world = Self::plain_cluster(seed, 3);
        world.form();
        let leader = world.leader().expect("a cluster has formed");
        (world, Roles { leader, follower: (leader + 1) % 3, victim: (leader + 2) % 3 })
    }

    pub fn pass(&mut self, millis: u64) {
        self.run_for(Duration::from_millis(millis), Clients::Talk);
    }

    pub fn view(&self, node: usize) -> Arc<View> {
        self.nodes[node].status().expect("the node runs").view()
    }

    /// The row of `node`, as `witness` has it.
    pub fn row(&self, witness: usize, node: usize) -> Arc<catalog::Node> {
        let name = &self.nodes[node].name;
        self.view(witness).nodes.iter().find(|row| row.name == *name).expect("the node has a row").clone()
    }

    /// Whether every reactor of a running node has the queue.
    pub fn has_queue(&self, node: usize, name: &str) -> bool {
        assert!(!self.nodes[node].reactors.is_empty(), "node {node} has no catalog to look in");
        self.nodes[node].shards().all(|shard| inspect::catalog(shard).queue_named(b"/", name.as_bytes()).is_some())
    }

    pub fn isolate(&mut self, node: usize) {
        self.cut(Nodes::only(node), Nodes::only(node).others());
    }

    pub fn heal_network(&mut self) {
        self.network.borrow_mut().heal();
    }

    /// Does something to each open link of a kind that `opener` has dialled to `acceptor`.
    pub fn on_links(&mut self, kind: LinkKind, [opener, acceptor]: [usize; 2], act: impl Fn(&mut Wire)) {
        self.context.history.begin_fault(Fault::Apart(Nodes::only(opener), Nodes::only(acceptor)));
        let network = &mut *self.network.borrow_mut();
        let wires = network.wires().iter_mut().filter(|it| it.kind() == Some(kind) && it.nodes() == [opener, acceptor]);
        assert!(wires.map(act).count() > 0, "there is no such link");
    }

    /// Connects, and opens a channel with confirms.
    pub fn open(&mut self, node: usize) -> Session {
        self.open_with(node, Channel::select_confirms)
    }

    /// `select` chooses the channel's mode.
    pub fn open_with(&mut self, node: usize, select: impl FnOnce(&mut Channel, &mut Vec<u8>, &mut Context)) -> Session {
        self.connect(node, 0);
        let (client, context) = (self.clients.last_mut().unwrap(), &mut self.context);
        let mut channel = Channel::open_plain(node, 1, &mut client.unsent, context);
        select(&mut channel, &mut client.unsent, context);
        channel.may_be_closed = true;
        let session = Session(channel.channel_id);
        client.channels.insert(1, channel);
        // The broker may close another client's channel meanwhile.
        assert!(self.answer(session).is_ok() || self.channel(session).is_some(), "a new channel was closed");
        session
    }

    fn client_of(&self, session: Session) -> Option<usize> {
        let has_it = |client: &Client| client.channels.values().any(|channel| channel.channel_id == session.0);
        self.clients.iter().position(has_it)
    }

    /// It has none once that has been closed.
    pub fn channel(&self, session: Session) -> Option<&Channel> {
        self.clients[self.client_of(session)?].channels.get(&1)
    }

    pub fn send(&mut self, session: Session, write: impl FnOnce(&mut Channel, &mut Vec<u8>, &mut Context)) {
        let client = self.client_of(session).expect("the channel is open");
        let client = &mut self.clients[client];
        write(client.channels.get_mut(&1).unwrap(), &mut client.unsent, &mut self.context);
    }

    /// Waits until all that was sent has been answered. An error is the code that the broker closed with.
    pub fn answer(&mut self, session: Session) -> Result<(), u16> {
        self.context.last_close = None;
        self.wait("a client was never answered", |world| !world.channel(session).is_some_and(Channel::is_waiting));
        self.context.last_close.take().map_or(Ok(()), Err)
    }

    pub fn send_declare(&mut self, session: Session, name: &str) {
        let method = QueueDeclare { queue: name.as_bytes(), durable: true, ..Default::default() };
        self.send(session, |channel, out, context| channel.request(method, QueueDeclareOk::ID, out, context));
    }

    pub fn send_delete_if_empty(&mut self, session: Session, name: &str) {
        let method = QueueDelete { queue: name.as_bytes(), if_empty: true, ..Default::default() };
        self.send(session, |channel, out, context| channel.request(method, QueueDeleteOk::ID, out, context));
    }

    pub fn send_consume(&mut self, session: Session, queue: &str) {
        let method = BasicConsume { queue: queue.as_bytes(), ..Default::default() };
        self.send(session, |channel, out, context| channel.subscribe(method, Source::default(), out, context));
    }

    /// Sends a persistent message, and returns its index in the history.
    pub fn send_publish(&mut self, session: Session, queue: &str, size: usize) -> usize {
        let method = BasicPublish { routing_key: queue.as_bytes(), ..Default::default() };
        let publish = Publish { size, is_persistent: true, ..Publish::default() };
        self.send(session, |channel, out, context| {
            channel.publish_exactly(method, Properties::default(), publish, out, context);
        });
        self.context.history.publishes.len() - 1
    }

    /// Sends a persistent message to a tracked queue, so that the final check accounts for it.
    pub fn send_tracked(&mut self, session: Session, queue: usize, size: usize) -> usize {
        let name = self.context.topology.queues[queue].name.clone();
        let id = self.send_publish(session, &name, size);
        let publish = &mut self.context.history.publishes[id];
        (publish.copies, publish.must_return) = ([(queue, Vec::new())].into(), Some(false));
        id
    }

    /// Declares a durable queue, whose home is `node` if it is new.
    pub fn declare(&mut self, node: usize, name: &str) -> Result<(), u16> {
        let session = self.open(node);
        self.send_declare(session, name);
        self.answer(session)
    }

    /// Returns whether the message was confirmed.
    pub fn publish(&mut self, node: usize, queue: &str) -> bool {
        let session = self.open(node);
        let id = self.send_publish(session, queue, 8);
        assert_eq!(self.answer(session), Ok(()));
        self.context.history.publishes[id].confirmed_at.is_some()
    }

    /// Returns whether the queue had a message. The client keeps it unacknowledged.
    pub fn get(&mut self, session: Session, queue: &str) -> bool {
        self.send(session, |channel, out, context| channel.get(queue.as_bytes(), Source::default(), out, context));
        assert_eq!(self.answer(session), Ok(()));
        self.channel(session).is_some_and(|channel| !channel.unacked.is_empty())
    }
}
