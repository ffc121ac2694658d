//! The end of every run. Once the faults are over, the queues are drained, the history is checked, and everything is
//! deleted to see that nothing is left behind.

use std::time::Duration;

use super::channel::{Channel, Source};
use super::client::State;
use super::operator::Purpose;
use super::stream_channel::StreamChannel;
use super::world::{Clients, World};
use crate::amqp::method::BasicConsume;
use crate::shard::inspect;

/// Longer than any delay, expiry or timeout of a run.
const LONGEST_WAIT: Duration = Duration::from_secs(25);
/// A leader keeps a detached consumer for 60 s, by a clock that may be slow.
const DETACHED_TIME_MAX: Duration = Duration::from_secs(63);

impl World {
    /// Once the faults are over and the clients acknowledge all that they get, every request must be answered, and
    /// every message accounted for.
    pub fn finish_work(&mut self) {
        self.clients.iter_mut().for_each(|client| client.is_stalled = false);
        self.come_to_rest(Clients::Acknowledge);
        self.note_streams_at_rest();
        self.close_clients();
        self.drain();
        self.context.history.check(&self.context.topology);
        self.context.streams.check(&self.context.history.faults, self.context.now);
    }

    /// A cluster's beats take time to simulate, so it runs only for as long as anything else is still to come.
    pub fn come_to_rest(&mut self, clients: Clients) {
        // A proxy that has given up a get or a consume does not know of the consumer that it may have made.
        if self.shards().any(|shard| inspect::searches_given_up(shard) > 0) {
            self.run_until(DETACHED_TIME_MAX, clients, |world| !world.shards().any(inspect::has_detached_consumers));
        }
        self.run_until(LONGEST_WAIT, clients, |world| {
            world.is_cluster
                && !world.operator.is_waiting()
                && !world.clients.iter().any(|client| client.is_waiting())
                && world.nodes.iter().all(|node| node.is_idle_for(LONGEST_WAIT, world.context.now))
        });
        self.check_at_rest();
    }

    fn check_at_rest(&mut self) {
        assert!(!self.operator.is_waiting(), "an operator's job was never answered");
        self.clients.iter().for_each(|client| client.check_is_not_waiting());
        self.shards().for_each(inspect::check_at_rest);
    }

    fn close_clients(&mut self) {
        self.clients.iter_mut().for_each(|client| client.close(&mut self.context));
        self.come_to_rest(Clients::Talk);
        assert!(self.clients.iter().all(|client| client.state == State::Gone));
        self.shards().for_each(inspect::check_has_no_clients);
    }

    /// One last client takes all that the tracked queues have.
    fn drain(&mut self) {
        let node = self.pick_open_node().expect("the faults are over");
        self.connect(node, 0);
        let (client, context) = (self.clients.last_mut().unwrap(), &mut self.context);
        let mut channel = Channel::open_plain(node, 1, &mut client.unsent, context);
        for tracked in 0..context.topology.queues.len() {
            let name = context.topology.queues[tracked].name.clone();
            let method = BasicConsume { queue: name.as_bytes(), ..Default::default() };
            channel.subscribe(method, Source { tracked: Some(tracked), no_ack: false }, &mut client.unsent, context);
        }
        client.channels.insert(1, channel);
        if context.streams.are_in_use() {
            client.streams = Some(StreamChannel::open_to_read_all(node, &mut client.unsent, context));
        }
        self.come_to_rest(Clients::Acknowledge);
        self.note_streams_at_rest();
        self.close_clients();
    }

    /// Deletes the vhost, after which the broker must hold nothing.
    pub fn delete_everything(&mut self) {
        let node = self.pick_open_node().expect("the faults are over");
        let deletion = inspect::deletion_of_vhosts(self.nodes[node].reactors[0].shard());
        self.define(node, deletion, Purpose::MustSucceed);
        // In a cluster a session ends after a minute without use, and its link a minute later.
        self.run_for(Duration::from_secs(if self.is_cluster { 130 } else { 200 }), Clients::Talk);
        self.check_at_rest();
        self.shards().for_each(inspect::check_is_empty);
        for node in &self.nodes {
            let gauges = node.shards().map(inspect::gauges);
            assert_eq!(gauges.fold([0; 2], |sum, it| [sum[0] + it[0], sum[1] + it[1]]), [0; 2]);
            // A repair keeps files in `damaged/` for the operator.
            let blocks = node.disk.paths(".blocks").into_iter().filter(|path| path.starts_with("/data/groups"));
            let bytes: u64 = blocks.map(|path| node.disk.used_bytes(&path.to_string_lossy())).sum();
            assert!(bytes == 0 || node.is_removed, "a block outlives its queue");
        }
    }
}
