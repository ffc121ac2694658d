//! Faults that the simulation found, each told in a few steps.

use std::time::Duration;

use super::channel::{Channel, Source};
use super::client::Scene;
use super::history::Publish;
use super::plan::SINK;
use super::world::World;
use crate::amqp::Properties;
use crate::amqp::method::{BasicConsume, BasicPublish, QueueBind, QueueBindOk};
use crate::broker::{Alarms, Mail};
use crate::queue::Verdict;

fn publish(channel: &mut Channel, out: &mut Vec<u8>, scene: &mut Scene) {
    let publish = Publish { copies: [(SINK, Vec::new())].into(), ..Publish::default() };
    let method = BasicPublish { routing_key: b"sink", ..Default::default() };
    channel.publish(method, Properties::default(), publish, out, scene);
}

/// Otherwise a later `multiple` ack overtakes it, and the message is lost.
#[test]
fn a_nack_that_was_parked_passes_a_blocked_publish() {
    let mut world = World::new(0);
    world.start();
    world.connect(0);
    let (client, scene) = (&mut world.clients[0], &mut world.scene);
    let mut channel = Channel::open_plain(1, &mut client.unsent, scene);
    let consume = BasicConsume { queue: b"sink", ..Default::default() };
    channel.subscribe(consume, Source { kept: Some(SINK), no_ack: false }, &mut client.unsent, scene);
    publish(&mut channel, &mut client.unsent, scene);
    client.channels.insert(1, channel);
    world.run_for(Duration::ZERO, false);
    world.tell_all(|| Mail::Alarms(Alarms { memory: true, disk: false }));
    world.run_for(Duration::ZERO, false);

    let (client, scene) = (&mut world.clients[0], &mut world.scene);
    let (channel, out) = (client.channels.get_mut(&1).unwrap(), &mut client.unsent);
    // The channel waits for the disk, so the frames behind this are parked.
    channel.ask(
        QueueBind { queue: b"sink", exchange: b"amq.direct", ..Default::default() },
        QueueBindOk::ID,
        out,
        scene,
    );
    publish(channel, out, scene);
    channel.settle(1, false, Verdict::Returned, out, scene);
    world.run_for(Duration::ZERO, false);
    let takes = world.scene.history.takes.iter().map(|take| (take.publish, take.is_redelivered));
    assert_eq!(takes.collect::<Vec<_>>(), [(0, false), (0, true)]);
}

#[test]
fn a_stop_ends_when_its_last_client_never_answers() {
    let mut world = World::new(0);
    world.start();
    world.connect(0);
    world.run_for(Duration::from_secs(20), false);
    world.clients[0].is_stalled = true;
    world.stop();
    assert!(world.reactors.iter().all(|reactor| reactor.sockets.is_empty()));
}
