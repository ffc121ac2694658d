//! What random runs seldom bring about: races between reactors that need one ring to lag far behind the others, and
//! work that takes many slices.

use std::mem;
use std::sync::mpsc;
use std::time::Duration;

use super::report::{Sample, sample_queues};
use super::{ExternalCommand, Shard, samples};
use crate::amqp::frame::{Frame, Kind, PROTOCOL_HEADER};
use crate::amqp::method::*;
use crate::amqp::{Exception, Properties, TableBuilder, Value};
use crate::catalog::{Definition, DefinitionCommand, Pattern, TopicPermission};
use crate::client::login::Login;
use crate::context::{ChannelEvent, Command, DirectReply, DirectReplyContent, MigrationStep, TURN_BUDGET};
use crate::ids::{ConnectionId, test_key};
use crate::message::{Envelope, Message};
use crate::protocol::{SocketInfo, TlsInfo};
use crate::queue::Answer;
use crate::time::Time;

/// Three shards with a disk that never fails. Each queue is on the reactor after its declarer's.
struct Shards([Shard; 3]);

fn receive(shard: &mut Shard, from: u16, command: Command) {
    shard.renew_budget();
    shard.receive_commands(from, [command].into_iter());
}

impl Shards {
    fn new() -> Self {
        let mut shards = Self([0, 1, 2].map(|reactor| Shard::new(reactor, 3, [0; 32], Time(1))));
        samples::serve_guest(&mut shards.0[0], 3);
        shards.run(None);
        shards
    }

    /// Runs until nothing more happens, without the ring from the first reactor of `stalled` to the second.
    fn run(&mut self, stalled: Option<(u16, u16)>) {
        for _ in 0..100 {
            for from in 0..3 {
                let shard = &mut self.0[usize::from(from)];
                shard.run_background();
                shard.renew_budget();
                shard.take_batch().into_iter().for_each(|batch| shard.finish_batch(batch));
                for to in (0..3).filter(|to| stalled != Some((from, *to))) {
                    self.pass_commands(from, to);
                }
            }
        }
    }

    fn pass_commands(&mut self, from: u16, to: u16) {
        let commands = mem::take(self.0[usize::from(from)].outbox(to));
        commands.into_iter().for_each(|command| receive(&mut self.0[usize::from(to)], from, command));
    }

    /// Publishes as the HTTP API does. Also returns whether the answer came without a further turn.
    fn publish(&mut self, envelope: Envelope<'_>) -> (bool, Result<bool, Exception>) {
        let (login, message) =
            (Login { user: "guest".into(), vhost: test_key(0), token: None }, Message::new(envelope, b"m"));
        let (sender, answer) = mpsc::channel();
        let reply = Box::new(move |result| sender.send(result).unwrap());
        self.0[2].receive_external(ExternalCommand::Publish { login, message, reply });
        let at_once = answer.try_recv();
        self.run(None);
        (at_once.is_ok(), at_once.or_else(|_| answer.try_recv()).unwrap())
    }

    /// Opens a connection with channel 1.
    fn connect(&mut self, reactor: usize) -> ConnectionId {
        let (id, mut bytes) = (self.0[reactor].accept(samples::local_socket(), 0), Vec::from(PROTOCOL_HEADER));
        samples::write_login(ConnectionTuneOk::default(), &mut bytes);
        ChannelOpen::default().write(&mut bytes, 1);
        self.0[reactor].receive(id, &bytes);
        assert_eq!(self.take_methods(id).last(), Some(&ChannelOpenOk::ID));
        id
    }

    fn send(&mut self, id: ConnectionId, method: impl Encode) {
        let mut bytes = Vec::new();
        method.write(&mut bytes, 1);
        self.0[usize::from(id.accepting_reactor)].receive(id, &bytes);
    }

    /// The methods that have been written for a client since the last call.
    fn take_methods(&mut self, id: ConnectionId) -> Vec<MethodId> {
        let mut methods = Vec::new();
        self.0[usize::from(id.accepting_reactor)].flush(id, |output| {
            let mut bytes = output.contiguous().unwrap();
            while let Some(frame) = Frame::parse(bytes, usize::MAX).unwrap() {
                methods.extend((frame.kind == Kind::Method).then(|| peek_id(frame.payload)));
                bytes = &bytes[frame.wire_len()..];
            }
            output.advance(output.len());
        });
        methods
    }
}

#[test]
fn the_time_of_a_tls_handshake_counts_against_the_limit_for_opening() {
    let mut shard = Shard::new(1, 3, [0; 32], Time(1));
    let tls = Some(Box::new(TlsInfo { handshake_time: Duration::from_secs(7), ..TlsInfo::default() }));
    shard.accept(SocketInfo { tls, ..samples::local_socket() }, 0);
    assert_eq!(shard.connections.next_deadline(), Time(1) + Duration::from_secs(3));
}

#[test]
fn a_cancel_that_deletes_its_queue_is_answered_behind_the_last_deliveries() {
    let mut shards = Shards::new();
    let id = shards.connect(1);
    shards.send(id, QueueDeclare { queue: b"q", auto_delete: true, ..Default::default() });
    shards.send(id, BasicConsume { queue: b"q", consumer_tag: b"c", no_ack: true, ..Default::default() });
    shards.run(None);
    assert_eq!(shards.take_methods(id), [QueueDeclareOk::ID, BasicConsumeOk::ID]);

    let message = Message::new(Envelope { routing_key: b"q", properties: &[0, 0], ..Envelope::default() }, b"m");
    let login = Login { user: "guest".into(), vhost: test_key(0), token: None };
    shards.0[2].receive_external(ExternalCommand::Publish { login, message, reply: Box::new(drop) });
    shards.send(id, BasicCancel { consumer_tag: b"c", no_wait: false });
    shards.run(Some((2, 1)));
    shards.run(None);
    assert_eq!(shards.take_methods(id), [BasicDeliver::ID, BasicCancelOk::ID]);
}

#[test]
fn a_deleted_queue_leaves_no_sample_for_one_that_takes_its_index_on_another_reactor() {
    let mut shards = Shards::new();
    let (first, second) = (shards.connect(0), shards.connect(1));
    for (id, is_deleted) in [(first, true), (second, false)] {
        shards.send(id, QueueDeclare { queue: b"q", ..Default::default() });
        shards.run(None);
        assert!(shards.publish(Envelope { routing_key: b"q", properties: &[0, 0], ..Envelope::default() }).1.unwrap());
        if is_deleted {
            shards.send(id, QueueDelete { queue: b"q", ..Default::default() });
            shards.run(None);
        }
    }
    let mut samples = Vec::new();
    shards.0.iter_mut().for_each(|shard| assert_eq!(sample_queues(shard, 0, &mut samples), None));
    assert!(matches!(samples[..], [Sample::Queue { ready: 1, .. }]));
}

#[test]
fn a_direct_reply_that_was_held_for_a_move_is_answered_when_the_move_is_called_off() {
    // The connection had moved to reactor 0, and ends there while it asks to move back.
    let (mut shard, key) = (Shard::new(1, 3, [0; 32], Time(1)), test_key(0));
    let (ended, asker) = (ConnectionId { accepting_reactor: 1, key }, ConnectionId { accepting_reactor: 2, key });
    let probe = DirectReply { secret: 1, vhost: test_key(0), content: DirectReplyContent::Probe(asker.channel(1, 1)) };
    receive(&mut shard, 0, Command::Migration(ended, MigrationStep::Propose { from: 0 }));
    receive(&mut shard, 2, Command::Channel(ended.channel(1, 1), ChannelEvent::DirectReply(probe)));
    receive(&mut shard, 0, Command::Migration(ended, MigrationStep::Cancel));
    assert!(matches!(shard.outbox(2).pop_front(), Some(Command::Channel(_, ChannelEvent::Answer(Answer::Empty)))));
}

#[test]
fn input_that_is_being_read_when_a_move_begins_goes_with_the_connection() {
    let mut shards = Shards::new();
    let id = shards.connect(1);
    shards.0[1].move_connection(id, 2);
    let proposal = shards.0[1].outbox(2).pop_back().unwrap();
    receive(&mut shards.0[2], 1, proposal);
    // The answer comes when the budget is spent, and so is handled only when the next input has been read.
    let acceptance = shards.0[2].outbox(1).pop_back().unwrap();
    super::inspect::send_to_self(&mut shards.0[1], acceptance);
    shards.send(id, BasicQos::default());
    shards.run(None);

    let migrating = shards.0[1].next_migrating().unwrap();
    shards.0[2].attach(migrating, 0);
    shards.run(None);
    shards.0.swap(1, 2);
    assert_eq!(shards.take_methods(id), [BasicQosOk::ID]);
}

#[test]
fn a_queue_that_a_stop_has_not_reached_yet_does_not_delete_itself_when_its_consumer_closes() {
    let mut shards = Shards::new();
    let id = shards.connect(1);
    for number in 0..TURN_BUDGET {
        shards.send(id, QueueDeclare { queue: number.to_string().as_bytes(), no_wait: true, ..Default::default() });
    }
    shards.send(id, QueueDeclare { queue: b"last", auto_delete: true, ..Default::default() });
    shards.send(id, BasicConsume { queue: b"last", ..Default::default() });
    (0..10).for_each(|_| shards.run(None));
    assert_eq!(shards.take_methods(id), [QueueDeclareOk::ID, BasicConsumeOk::ID]);

    shards.0[1].receive_external(ExternalCommand::Stop);
    shards.0[1].run_background();
    shards.0[1].hang_up(id);
    shards.pass_commands(1, 2);
    shards.0[2].run_background();
    assert!(shards.0[2].catalog_applier.is_stopping_queues(), "all queues were stopped in one turn");
    shards.run(None);
    assert!(shards.0.iter().all(|shard| shard.has_stopped() && shard.context.catalog.queues.len() == TURN_BUDGET + 1));
}

#[test]
fn a_global_prefetch_reaches_many_consumers_in_slices_and_counts_their_deliveries() {
    const CONSUMERS: usize = 100;
    let mut shards = Shards::new();
    let id = shards.connect(1);
    shards.send(id, QueueDeclare { queue: b"q", ..Default::default() });
    (0..CONSUMERS).for_each(|_| shards.send(id, BasicConsume { queue: b"q", ..Default::default() }));
    (0..5).for_each(|_| shards.run(None));
    // Consumers get no credit while the client leaves their replies unread.
    assert_eq!(shards.take_methods(id).len(), 1 + CONSUMERS);
    shards.run(None);
    let count_deliveries = |shards: &mut Shards, publishes: usize| {
        for _ in 0..publishes {
            shards.publish(Envelope { routing_key: b"q", properties: &[0, 0], ..Envelope::default() }).1.unwrap();
        }
        shards.take_methods(id).iter().filter(|method| **method == BasicDeliver::ID).count()
    };
    assert_eq!(count_deliveries(&mut shards, 3), 3);

    shards.send(id, BasicQos { prefetch_size: 0, prefetch_count: 5, global: true });
    assert!((1..CONSUMERS / 4).contains(&shards.0[1].outbox(2).len()));
    shards.run(None);
    assert_eq!(shards.take_methods(id), [BasicQosOk::ID]);
    assert_eq!(count_deliveries(&mut shards, CONSUMERS), 2);
}

#[test]
fn every_cc_key_is_checked_against_a_topic_permission_although_that_takes_slices() {
    let mut shards = Shards::new();
    let (vhost, user, exchange, write) = ("/".into(), "guest".into(), "amq.topic".into(), Pattern::new("^a").unwrap());
    let permission = TopicPermission { vhost, user, exchange, read: write.clone(), write };
    let commands = vec![DefinitionCommand::Put(Definition::TopicPermission(permission.into()))].into();
    shards.0[0].receive_external(ExternalCommand::Define { commands, declarer: None, reply: Box::new(drop) });
    shards.run(None);

    for forbidden in 0..=20 {
        let (mut headers, mut properties) = (TableBuilder::default(), Vec::new());
        headers.put_array("CC", (0..20).map(|index| Value::from(if index == forbidden { "b" } else { "a" })));
        Properties { headers: Some(headers.view()), ..Properties::default() }.write(&mut properties);
        let envelope =
            Envelope { exchange: b"amq.topic", routing_key: b"a", annotations: &[], properties: &properties };
        let (is_at_once, result) = shards.publish(envelope);
        assert_eq!(result.is_ok(), forbidden == 20);
        assert!(!is_at_once || forbidden < 10, "all keys were checked in one slice");
    }
}
