//! Short, fixed scenarios for bugs that random runs found, or that they cannot detect.

use std::sync::mpsc;
use std::time::Duration;

use super::channel::{Channel, Source};
use super::context::Context;
use super::history::Publish;
use super::topology::{FANOUT, SINK};
use super::world::{Clients, World};
use crate::amqp::method::{
    BasicConsume, BasicPublish, QueueBind, QueueBindOk, QueueDeclare, QueueDeclareOk, TxCommit, TxCommitOk, TxSelect,
    TxSelectOk,
};
use crate::amqp::{Properties, Table, TableBuilder};
use crate::catalog::{Definition, DefinitionCommand, DefinitionsWriter, Flags, Job, Queue, Vhost, samples};
use crate::client::login::Login;
use crate::context::{Alarms, Command};
use crate::ids::test_key;
use crate::message::{Envelope, Message};
use crate::queue::{Disposition, QueueCommand};
use crate::shard::{ExternalCommand, Shard, inspect};
use crate::time::Time;

fn publish(channel: &mut Channel, out: &mut Vec<u8>, context: &mut Context) {
    let publish = Publish::to(SINK);
    let method = BasicPublish { routing_key: b"sink", ..Default::default() };
    channel.publish(method, Properties::default(), publish, out, context);
}

/// Otherwise a later `multiple` ack overtakes it, and the message is lost.
#[test]
fn a_nack_that_was_parked_passes_a_blocked_publish() {
    let mut world = World::new(0);
    world.start();
    world.connect(0, 0);
    let (client, context) = (&mut world.clients[0], &mut world.context);
    let mut channel = Channel::open_plain(0, 1, &mut client.unsent, context);
    let consume = BasicConsume { queue: b"sink", ..Default::default() };
    channel.subscribe(consume, Source { tracked: Some(SINK), no_ack: false }, &mut client.unsent, context);
    publish(&mut channel, &mut client.unsent, context);
    client.channels.insert(1, channel);
    world.run_for(Duration::ZERO, Clients::Talk);
    world.nodes[0].broadcast(|| ExternalCommand::SetAlarms(Alarms { memory: true, disk: false }));
    world.run_for(Duration::ZERO, Clients::Talk);

    let (client, context) = (&mut world.clients[0], &mut world.context);
    let (channel, out) = (client.channels.get_mut(&1).unwrap(), &mut client.unsent);
    // The channel waits for the disk, so the frames behind this are parked.
    channel.request(
        QueueBind { queue: b"sink", exchange: b"amq.direct", ..Default::default() },
        QueueBindOk::ID,
        out,
        context,
    );
    publish(channel, out, context);
    channel.settle(1, false, Disposition::Returned, out, context);
    world.run_for(Duration::ZERO, Clients::Talk);
    let deliveries =
        world.context.history.deliveries.iter().map(|delivery| (delivery.publish, delivery.is_redelivered));
    assert_eq!(deliveries.collect::<Vec<_>>(), [(0, false), (0, true)]);
}

/// Each reactor runs for as long as it can while the others stand still. A publisher that did not wait for them would
/// leave over a thousand commands in an outbox.
#[test]
fn a_fan_out_does_not_run_ahead_of_another_reactor() {
    let mut longest = 0;
    for seed in 0..6 {
        let mut world = World::new(seed);
        world.context.topology.widen_fanout(60, &mut world.context.rng);
        world.start();
        world.connect(0, 0);
        let (client, context, is_commit) = (&mut world.clients[0], &mut world.context, seed % 2 == 0);
        let (mut channel, out) = (Channel::open_plain(0, 1, &mut client.unsent, context), &mut client.unsent);
        if is_commit {
            channel.request(TxSelect {}, TxSelectOk::ID, out, context);
        }
        for _ in 0..40 {
            let method = BasicPublish { exchange: FANOUT.as_bytes(), ..Default::default() };
            channel.publish(method, Properties::default(), Publish::default(), out, context);
        }
        if is_commit {
            channel.request(TxCommit {}, TxCommitOk::ID, out, context);
        }
        client.channels.insert(1, channel);
        let count = world.nodes[0].reactors.len();
        for index in (0..count).cycle().take(40) {
            world.clients[0].read(usize::MAX, &mut world.context);
            world.clients[0].write(usize::MAX);
            world.run_alone(0, index);
            for peer in 0..count as u16 {
                let outbox = world.nodes[0].reactors[index].event_loop.shard.outbox(peer).iter();
                let publishes = outbox.filter(|it| matches!(it, Command::Queue(_, QueueCommand::Publish { .. })));
                longest = longest.max(publishes.count());
            }
        }
    }
    assert!((16..32).contains(&longest), "{longest} publishes waited in one outbox");
}

#[test]
fn a_stop_ends_when_its_last_client_never_answers() {
    let mut world = World::new(0);
    world.start();
    world.connect(0, 0);
    world.run_for(Duration::from_secs(20), Clients::Talk);
    world.clients[0].is_stalled = true;
    world.stop();
    assert!(world.nodes[0].reactors.iter().all(|reactor| reactor.event_loop.connections().next().is_none()));
}

/// Random runs cannot tell this loss from a publish that came before its queue.
#[test]
fn a_publish_that_overtakes_its_queues_declare_waits_for_it() {
    let queue = Queue::new(
        &Vhost { name: "/".into(), ..Vhost::default() },
        "q".into(),
        Flags::default(),
        None,
        Table::default(),
    );
    let commands = [samples::guest(), vec![DefinitionCommand::Put(Definition::Queue(queue.unwrap().into()))]].concat();
    let mut writer = DefinitionsWriter::new(&[], 1, 3, true);
    writer.submit(Job { commands: commands.into(), declarer: Some(1), waiter: () });
    while writer.has_work() {
        writer.step();
    }
    writer.take_writes();
    writer.on_written(None);
    let changes = writer.next_commit().unwrap().changes;

    let [mut sender, mut receiver] = [1, 2].map(|index| Shard::new(index, 3, [0; 32], Time(1)));
    let turn = |shard: &mut Shard, from: u16, commands: Vec<Command>| {
        shard.receive_commands(from, commands.into_iter());
        while shard.has_work() {
            shard.run_background();
        }
        shard.renew_budget();
        Vec::from(std::mem::take(shard.outbox(from)))
    };
    turn(&mut sender, 2, vec![Command::Changes(changes.clone())]);
    let (answer, answers) = mpsc::channel();
    let message = Message::new(Envelope { routing_key: b"q", properties: &[0, 0], ..Envelope::default() }, b"m");
    let login = Login { user: "guest".into(), vhost: test_key(0), token: None };
    let reply = Box::new(move |routed| answer.send(routed).unwrap());
    sender.receive_external(ExternalCommand::Publish { login, message, reply });
    let publish = turn(&mut sender, 2, Vec::new());

    let mut results = turn(&mut receiver, 1, publish);
    inspect::send_to_self(&mut receiver, Command::Changes(changes));
    results.extend(turn(&mut receiver, 1, Vec::new()));
    turn(&mut sender, 2, results);
    assert!(matches!(answers.try_recv(), Ok(Ok(true))));
}

/// A full disk keeps the group store behind in the same way.
#[test]
fn a_stop_ends_although_a_streams_publisher_waits_for_the_store() {
    let mut world = World::new(0);
    world.start();
    let (session, mut arguments) = (world.open(0), TableBuilder::default());
    let arguments = arguments.put("x-queue-type", "stream").view();
    let declare = QueueDeclare { queue: b"s0", durable: true, arguments, ..Default::default() };
    world.send(session, |channel, out, context| channel.request(declare, QueueDeclareOk::ID, out, context));
    assert_eq!(world.answer(session), Ok(()));
    world.nodes[0].is_state_thread_stalled = true;
    (0..500).for_each(|_| _ = world.send_publish(session, "s0", 600));
    world.pass(10);
    assert!(world.channel(session).is_some_and(Channel::is_waiting));
    world.stop();
}
