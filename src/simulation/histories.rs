//! Fixed scenarios for a cluster. Each is an order of events that a simpler design gets wrong, and that random runs
//! seldom reach or cannot judge. The seed still chooses the clocks, the reactors and the sizes of buffers.

use std::time::Duration;

use super::channel::Source;
use super::clock::Clock;
use super::faults::{Fault, Nodes};
use super::history::Publish;
use super::ledger;
use super::network::Wire;
use super::node::Node;
use super::operator::Purpose;
use super::scenario::Step;
use super::script::{Roles, run};
use super::topology::SINK;
use super::world::World;
use crate::amqp::method::{
    BasicConsume, BasicConsumeOk, BasicPublish, BasicQos, BasicQosOk, ChannelClose, ChannelCloseOk, QueueDeclare,
    QueueDeclareOk,
};
use crate::amqp::{Properties, TableBuilder};
use crate::catalog::{Definition, DefinitionCommand, User};
use crate::cluster::{LinkKind, PeerState, Standing};
use crate::context::Alarms;
use crate::shard::{ExternalCommand, inspect};

fn state_of(world: &World, witness: usize, node: usize) -> PeerState {
    world.view(witness).peer_named(&world.nodes[node].name).expect("it is a peer").state
}

/// The deletion can still take effect, and would take a confirmed message with it.
#[test]
fn a_home_that_crashed_with_a_delete_on_its_way_confirms_nothing_until_it_has_registered() {
    run(|seed| {
        let (mut world, Roles { leader, follower, victim: home }) = World::three_nodes(seed);
        world.declare(home, "q").unwrap();
        let deleter = world.open(home);
        world.cut(Nodes::only(home), Nodes::only(leader));
        world.send_delete_if_empty(deleter, "q");
        world.pass(10);
        world.kill(home);
        world.start_node(home);
        world.wait("the follower does not see the home", |world| state_of(world, follower, home) == PeerState::Up);
        world.pass(300);

        assert!(!world.publish(follower, "q"));
        assert!(!world.nodes[home].takes_clients());
        world.finish_cluster();
    });
}

/// If the queue opened again, a late `if-empty` deletion could take messages. If nothing were done, it would stay closed.
#[test]
fn a_delete_that_was_lost_with_its_link_is_repeated_in_the_same_term() {
    run(|seed| {
        let (mut world, Roles { leader, victim: home, .. }) = World::three_nodes(seed);
        world.declare(home, "q").unwrap();
        let (deleter, term) = (world.open(home), world.view(leader).term);
        world.isolate(home);
        world.send_delete_if_empty(deleter, "q");
        assert_eq!(world.answer(deleter), Err(541));
        assert!(world.has_queue(leader, "q") && !world.publish(home, "q"));

        world.heal_network();
        world.wait("the queue is never deleted", |world| !world.has_queue(home, "q"));
        assert_eq!(world.view(leader).term, term);
        world.finish_cluster();
    });
}

#[test]
fn the_majority_neither_deletes_nor_redeclares_the_durable_queue_of_a_node_that_is_cut_off() {
    run(|seed| {
        let (mut world, Roles { leader, follower, victim: home }) = World::three_nodes(seed);
        world.declare(home, "q").unwrap();
        world.isolate(home);
        world.wait("the home is never given up", |world| !world.row(leader, home).is_alive);
        assert!(world.publish(home, "q"));

        let deleter = world.open(follower);
        world.send_delete_if_empty(deleter, "q");
        assert_eq!((world.answer(deleter), world.declare(follower, "q")), (Err(404), Err(404)));
        world.recover();
        let consumer = world.open(follower);
        assert!(world.get(consumer, "q"));
        world.finish_cluster();
    });
}

#[test]
fn a_node_that_is_cut_off_nacks_a_publish_to_a_queue_that_the_majority_has_declared() {
    run(|seed| {
        let (mut world, Roles { follower, victim, .. }) = World::three_nodes(seed);
        world.isolate(victim);
        world.declare(follower, "q").unwrap();
        assert!(!world.has_queue(victim, "q") && !world.publish(victim, "q"));
        world.finish_cluster();
    });
}

#[test]
fn a_change_that_a_deleted_user_asked_for_on_a_node_that_was_cut_off_fails() {
    run(|seed| {
        let (mut world, Roles { leader, victim, .. }) = World::three_nodes(seed);
        world.isolate(victim);
        let guest = Definition::User(User { name: "guest".into(), ..User::default() }.into());
        world.define(leader, vec![DefinitionCommand::Delete(guest)], Purpose::MustSucceed);
        world.wait_for_operator();
        let session = world.open(victim);
        world.send_declare(session, "q");
        world.pass(10);

        world.heal_network();
        assert!(world.answer(session).is_err());
        world.mend();
        assert!(!world.has_queue(leader, "q"));
    });
}

/// The next start checks that the queue has its row. Without one, it would drop what the queue had confirmed.
#[test]
fn a_queue_that_has_reached_a_reactor_survives_a_power_cut() {
    run(|seed| {
        let (mut world, Roles { leader, victim, .. }) = World::three_nodes(seed);
        let steps = [(Step::ClientWrites, 5), (Step::Reactor, 20), (Step::Network, 10), (Step::Storage, 1)];
        for name in (0..3).map(ledger::contested_name) {
            let session = world.open(leader);
            world.send_declare(session, &name);
            let has_arrived = (0..100_000).any(|_| {
                world.take_step(&steps);
                world.has_queue(victim, &name)
            });
            assert!(has_arrived);
            world.cut_power(victim);
            world.recover();
        }
        world.finish_cluster();
    });
}

/// The wiretap fails the run if either goes to the new process, whose job numbers and lease clock have begun anew.
#[test]
fn a_node_that_reboots_gets_no_verdict_or_grant_that_was_due_to_its_last_process() {
    run(|seed| {
        let (mut world, Roles { leader, follower, victim }) = World::three_nodes(seed);
        let no_change = || vec![DefinitionCommand::Delete(ledger::parameter(0))];
        for _ in 0..5 {
            world.define(victim, no_change(), Purpose::MustSucceed);
        }
        world.wait_for_operator();
        // The leader hears the requests, and cannot finish the read that their answers wait for.
        world.cut_one_way(Nodes::only(leader), Nodes::only(follower) | Nodes::only(victim));
        world.define(victim, no_change(), Purpose::MayFail);
        world.pass(300);
        world.cut_power(victim);
        world.heal_network();
        world.cut_one_way(Nodes::only(leader), Nodes::only(follower));
        world.start_node(victim);
        world.wait("the node does not come back", |world| world.nodes[victim].has_started());
        world.finish_cluster();
    });
}

/// After each of its turns, the world checks that a node with a lease has all that was released.
#[test]
fn a_grant_that_is_read_after_a_pause_gives_no_lease() {
    run(|seed| {
        let (mut world, Roles { leader, follower, victim }) = World::three_nodes(seed);
        world.cut_one_way(Nodes::only(leader), Nodes::only(victim));
        world.pass(600);
        world.on_links(LinkKind::Catalog, [leader, victim], |wire| wire.stall(0));
        world.declare(follower, "q").unwrap();
        world.heal_network();
        world.on_links(LinkKind::Catalog, [leader, victim], |wire| wire.stall(0));
        world.pass(300);
        assert!(!world.has_queue(victim, "q") && !world.nodes[victim].has_lease(world.context.now));
        world.finish_cluster();
    });
}

#[test]
fn a_node_that_can_dial_and_cannot_be_dialled_stays_down_and_dies() {
    run(|seed| {
        let (mut world, Roles { leader, follower, victim }) = World::three_nodes(seed);
        for node in [leader, follower] {
            world.block_dials(node, Nodes::only(victim));
            world.on_links(LinkKind::Control, [node, victim], |wire: &mut Wire| wire.reset(0));
        }
        world.wait("the node is never down", |world| state_of(world, leader, victim) == PeerState::Down);
        world.wait("the node is never given up", |world| {
            assert_eq!(state_of(world, leader, victim), PeerState::Down);
            !world.row(leader, victim).is_alive
        });
        world.finish_cluster();
    });
}

#[test]
fn a_node_that_was_paused_for_six_seconds_comes_back_and_blames_nobody() {
    run(|seed| {
        let (mut world, Roles { leader, follower, victim }) = World::three_nodes(seed);
        let (incarnation, term) = (world.row(leader, victim).incarnation, world.view(leader).term);
        world.pause(victim);
        world.pass(6000);
        assert_eq!(state_of(&world, leader, victim), PeerState::Down);

        world.nodes[victim].resume(world.context.now);
        world.wait("the node does not come back", |world| {
            state_of(world, leader, victim) == PeerState::Up && world.nodes[victim].is_ready(world.context.now)
        });
        assert_ne!(state_of(&world, victim, follower), PeerState::Down);
        assert_eq!((world.row(leader, victim).incarnation, world.view(leader).term), (incarnation, term));
        world.finish_cluster();
    });
}

#[test]
fn one_cluster_forms_if_the_founder_is_wiped_while_the_others_join() {
    run(|seed| {
        let mut world = World::plain_cluster(seed, 3);
        (0..3).for_each(|node| world.start_node(node));
        // The founder cannot store an admission, so the others get no snapshot.
        while world.nodes[0].reactors.is_empty() {
            world.stall_disk(0);
            world.pass(50);
        }
        let is_joining = |world: &World, node| world.view(node).identity.standing == Standing::Joining;
        world.wait("nobody joins", |world| is_joining(world, 1) && is_joining(world, 2));
        let lost = world.view(1).identity.cluster;
        world.wipe(0);

        world.form();
        assert_ne!(world.view(1).identity.cluster, lost);
        world.finish_cluster();
    });
}

#[test]
fn nobody_founds_if_all_listed_nodes_are_wiped_and_added_ones_live() {
    run(|seed| {
        let mut world = World::plain_cluster(seed, 1);
        world.form();
        for _ in 0..2 {
            world.add_machine();
            world.recover();
        }
        let cluster = world.view(1).identity.cluster;
        world.wipe(0);
        world.start_node_with(0, Nodes::only(0));
        world.wait("the node does not join", |world| world.nodes[0].has_started());
        assert_eq!(world.view(0).identity.cluster, cluster);
        world.finish_cluster();
    });
}

#[test]
fn a_node_that_ran_on_an_empty_directory_joins_as_an_orphan_from_its_old_one() {
    run(|seed| {
        let (mut world, Roles { leader, victim, .. }) = World::three_nodes(seed);
        world.declare(victim, "q").unwrap();
        assert!(world.publish(victim, "q"));
        let first_member = world.row(leader, victim).member;
        world.kill(victim);
        let old_disk = world.nodes[victim].disk.clone();
        world.wipe(victim);
        world.recover();
        let second_member = world.row(leader, victim).member;

        world.kill(victim);
        world.nodes[victim].replace_disk(old_disk);
        world.recover();
        assert!(![first_member, second_member].contains(&world.row(leader, victim).member));
        let consumer = world.open(leader);
        assert!(world.get(consumer, "q"));
        world.finish_cluster();
    });
}

#[test]
fn a_copy_that_starts_beside_its_original_does_not_displace_it() {
    run(|seed| {
        let (mut world, Roles { leader, victim, .. }) = World::three_nodes(seed);
        let (before, copy) = (world.row(leader, victim), world.add_machine());
        (world.nodes[copy].name, world.nodes[copy].disk) = (before.name.clone(), world.nodes[victim].disk.copy(false));
        world.start_node_with(copy, [0, 1, 2, copy].into_iter().filter(|node| *node != victim).collect());
        world.pass(3000);
        assert_ne!(world.view(copy).identity.member, before.member);
        assert_eq!(world.row(leader, victim), before);
        assert!(world.nodes[victim].is_ready(world.context.now));
    });
}

/// With the old id, the copy and the stale node would be a majority that lacks the queue.
#[test]
fn a_copy_that_meets_only_a_stale_peer_casts_no_vote() {
    run(|seed| {
        let (mut world, Roles { leader, follower: stale, victim }) = World::three_nodes(seed);
        let (copy, term) = (world.nodes[victim].disk.copy(false), world.view(leader).term);
        world.kill(stale);
        world.declare(leader, "q").unwrap();
        world.kill(leader);
        world.kill(victim);
        world.nodes[victim].replace_disk(copy);
        [stale, victim].into_iter().for_each(|node| world.start_node(node));
        world.pass(5000);
        assert_eq!((world.leader(), world.view(stale).term), (None, term));

        world.recover();
        assert!(world.has_queue(stale, "q"));
        world.finish_cluster();
    });
}

/// The jobs take several entries each. Those that the leader planned must be proposed in order once it leads on.
#[test]
fn a_handover_that_fails_leaves_the_log_and_the_writer_in_step() {
    run(|seed| {
        // The leader chooses one of the two, and that one must not hear of it.
        for offset in [1, 2] {
            let (mut world, Roles { leader, .. }) = World::three_nodes(seed);
            world.cut_one_way(Nodes::only(leader), Nodes::only((leader + offset) % 3));
            for step in 0..16 {
                world.operator.change_parameter(&world.nodes[leader], &mut world.context);
                if step == 2 {
                    world.nodes[leader].broadcast(|| ExternalCommand::SetAlarms(Alarms { memory: false, disk: true }));
                }
                world.pass(if step < 2 { 0 } else { 200 });
            }
            world.finish_cluster();
        }
    });
}

/// Otherwise a client that closed and came back could find its messages not yet enqueued or requeued.
#[test]
fn a_close_is_not_answered_before_the_home_has_handled_what_came_before() {
    run(|seed| {
        let (mut world, Roles { follower, victim: home, .. }) = World::three_nodes(seed);
        world.declare(home, "q").unwrap();
        assert!(world.publish(home, "q"));
        let session = world.open(follower);
        assert!(world.get(session, "q"));
        world.on_links(LinkKind::Data, [follower, home], |wire| wire.stall(0));
        world.send(session, |channel, out, context| {
            channel.begin_close(context);
            channel.request(ChannelClose { code: 200, ..Default::default() }, ChannelCloseOk::ID, out, context);
        });
        world.pass(500);
        assert!(world.channel(session).is_some(), "the close was answered");

        world.heal_network();
        assert_eq!(world.answer(session), Ok(()));
        let consumer = world.open(home);
        assert!(world.get(consumer, "q"));
        world.finish_cluster();
    });
}

/// Each consumer has credit for several messages, and all of that would wait in the link's output.
#[test]
fn many_consumers_behind_a_stalled_link_hold_little_memory() {
    run(|seed| {
        const CONSUMERS: usize = 800;
        let (mut world, Roles { follower, victim: home, .. }) = World::three_nodes(seed);
        world.nodes[home].broadcast(|| ExternalCommand::SetMemoryBudget(256 << 10));
        world.declare(home, "q").unwrap();
        let consumer = world.open(follower);
        for _ in 0..CONSUMERS {
            world.send_consume(consumer, "q");
        }
        world.answer(consumer).unwrap();
        world.on_links(LinkKind::Data, [follower, home], |wire| wire.stall(1));
        let publisher = world.open(home);
        (0..CONSUMERS).for_each(|_| _ = world.send_publish(publisher, "q", 10_000));
        world.answer(publisher).unwrap();
        let bytes: usize = world.nodes[home].shards().map(inspect::link_bytes).sum();
        // The link stops its consumers at 512 KiB, a few in each turn, and its buffer doubles when it grows.
        assert!(bytes < 2 << 20, "the home's links hold {bytes} bytes");

        world.heal_network();
        world.wait("the deliveries do not go on", |world| world.channel(consumer).unwrap().unacked.len() == CONSUMERS);
    });
}

#[test]
fn a_queue_that_waits_for_its_deletion_holds_few_publishes() {
    run(|seed| {
        let (mut world, Roles { victim: home, .. }) = World::three_nodes(seed);
        world.declare(home, "q").unwrap();
        let (deleter, publisher) = (world.open(home), world.open(home));
        world.isolate(home);
        world.send_delete_if_empty(deleter, "q");
        world.pass(10);
        (0..100).for_each(|_| _ = world.send_publish(publisher, "q", 600));
        world.pass(10);
        let held = world.channel(publisher).unwrap().unconfirmed.len();
        assert!((1..16).contains(&held), "it holds {held}");
        assert!(world.context.history.publishes.iter().all(|publish| publish.confirmed_at.is_none()));
        world.finish_cluster();
    });
}

#[test]
fn a_stalled_snapshot_holds_little_of_the_log_back() {
    run(|seed| {
        let (mut world, Roles { leader, victim, .. }) = World::three_nodes(seed);
        world.wipe(victim);
        world.start_node(victim);
        world.stall_disk(victim);
        for _ in 0..80 {
            world.operator.change_parameter(&world.nodes[leader], &mut world.context);
            world.wait_for_operator();
        }
        assert_eq!(world.view(victim).identity.standing, Standing::Joining);
        let log = Node::new(leader, world.nodes[leader].disk.copy(true), Clock::exact()).inspect().state.log;
        let bytes: usize = log.iter().map(|entry| entry.data.len()).sum();
        assert!(bytes < 16 << 10, "the log has {bytes} bytes");
        world.finish_cluster();
    });
}

/// A message that nobody can take goes back to disk. If the home gave its slot back before the message had been read
/// again, the two nodes would pass that slot to and fro for ever.
#[test]
fn a_remote_queue_delivers_from_disk_under_a_global_prefetch() {
    run(|seed| {
        const MESSAGES: usize = 30;
        let (mut world, Roles { follower, victim: home, .. }) = World::three_nodes(seed);
        world.nodes[home].broadcast(|| ExternalCommand::SetMemoryBudget(2 << 10));
        let (publisher, consumer, mut arguments) = (world.open(home), world.open(follower), TableBuilder::default());
        let arguments = arguments.put("x-queue-mode", "lazy").view();
        let declare = QueueDeclare { queue: b"q", durable: true, arguments, ..Default::default() };
        world.send(publisher, |channel, out, context| channel.request(declare, QueueDeclareOk::ID, out, context));
        (0..MESSAGES).for_each(|_| _ = world.send_publish(publisher, "q", 5000));
        world.answer(publisher).unwrap();
        world.send(consumer, |channel, out, context| {
            channel.global_prefetch = 1;
            channel.request(
                BasicQos { prefetch_size: 0, prefetch_count: 1, global: true },
                BasicQosOk::ID,
                out,
                context,
            );
        });
        world.send_consume(consumer, "q");
        for _ in 0..MESSAGES {
            world.wait("a message is never delivered", |world| !world.channel(consumer).unwrap().unacked.is_empty());
            world.send(consumer, |channel, out, context| channel.ack_all(out, context));
        }
        world.finish_cluster();
    });
}

/// The home joins a consumer's deliveries into runs, which must not pass those for the channel's other consumers.
#[test]
fn a_channel_with_several_consumers_gets_a_remote_queues_messages_in_order() {
    run(|seed| {
        let (mut world, _) = World::three_nodes(seed);
        world.nodes[0].broadcast(|| ExternalCommand::SetMemoryBudget(64 << 20));
        let (publisher, consumer) = (world.open(0), world.open(1));
        let source = Source { tracked: Some(SINK), no_ack: false };
        (0..3)
            .for_each(|_| world.send(consumer, |channel, out, context| channel.consume(b"sink", source, out, context)));
        world.answer(consumer).unwrap();
        for _ in 0..60 {
            let method = BasicPublish { routing_key: b"sink", ..Default::default() };
            let publish = Publish { size: 8, ..Publish::to(SINK) };
            world.send(publisher, |channel, out, context| {
                channel.publish_exactly(method, Properties::default(), publish, out, context);
            });
        }
        world.finish_cluster();
    });
}

/// The links that it opened while it joined have no node number in their Hellos, so no check of those closes them.
#[test]
fn a_node_that_misses_its_removal_in_the_log_learns_of_it_from_a_refusal() {
    run(|seed| {
        let (mut world, Roles { leader, victim, .. }) = World::three_nodes(seed);
        world.on_links(LinkKind::Catalog, [leader, victim], |wire| wire.stall(0));
        world.remove(victim, leader, true);
        world.wait("the node is never removed", |world| world.view(leader).nodes.len() == 2);
        world.pass(1500);
        assert!(world.nodes[victim].is_removed);
    });
}

/// Its control link still carries heartbeats, on which the leader would go on granting leases and commit nothing.
#[test]
fn a_leader_whose_only_follower_cannot_acknowledge_entries_loses_its_lease() {
    run(|seed| {
        let (mut world, Roles { leader, follower, victim }) = World::three_nodes(seed);
        world.kill(victim);
        world.block_dials(follower, Nodes::only(leader));
        world.on_links(LinkKind::Catalog, [follower, leader], |wire| wire.reset(0));
        world.wait("the leader keeps its lease", |world| !world.nodes[leader].has_lease(world.context.now));
        world.finish_cluster();
    });
}

/// Each grant comes after the lease that it gives has ended.
#[test]
fn a_change_fails_in_time_on_a_network_that_is_too_slow_for_leases() {
    run(|seed| {
        let (mut world, Roles { follower, .. }) = World::three_nodes(seed);
        let session = world.open(follower);
        world.context.history.begin_fault(Fault::Apart(Nodes::ALL, Nodes::ALL));
        world.network.borrow_mut().delay_max = Duration::from_millis(1100);
        world.pass(6000);
        world.send_declare(session, "q");
        world.endure();
        world.finish_cluster();
    });
}

/// A snapshot would hide what became of its jobs, and so fail them.
#[test]
fn a_follower_that_is_a_little_behind_gets_entries_and_no_snapshot() {
    run(|seed| {
        let (mut world, Roles { leader, victim, .. }) = World::three_nodes(seed);
        world.stall_disk(victim);
        world.define(victim, vec![DefinitionCommand::Put(ledger::parameter(100))], Purpose::MustSucceed);
        for _ in 0..30 {
            world.operator.change_parameter(&world.nodes[leader], &mut world.context);
            world.pass(5);
        }
        world.nodes[victim].end_local_faults();
        world.wait_for_operator();
        world.define(victim, vec![DefinitionCommand::Delete(ledger::parameter(100))], Purpose::MustSucceed);
        world.wait_for_operator();
        world.finish_cluster();
    });
}

/// The follower gives the link up, and the leader never hears of that.
#[test]
fn a_catalog_link_that_has_ended_at_one_end_only_is_dialled_again() {
    run(|seed| {
        let (mut world, Roles { leader, follower, victim }) = World::three_nodes(seed);
        world.kill(victim);
        world.context.history.begin_fault(Fault::Unsteady);
        world.on_links(LinkKind::Catalog, [leader, follower], |wire| (0..2).for_each(|side| wire.stall(side)));
        world.pass(12_000);
        assert_eq!(world.declare(leader, "q"), Ok(()));
        world.finish_cluster();
    });
}

/// A process can end after it has stored the rows of its removal, and before it has marked its directory.
#[test]
fn definitions_that_lack_a_node_tell_it_that_it_has_been_removed() {
    run(|seed| {
        let (mut world, Roles { leader, victim, .. }) = World::three_nodes(seed);
        world.remove(victim, leader, true);
        world.finish_cluster();
        world.stop_nodes(Nodes::only(leader));
        let rows = world.nodes[leader].inspect().rows().unwrap();
        let error = crate::catalog::load_in_cluster(&rows, 1, &world.nodes[victim].name).err();
        assert_eq!(error, Some(format!("node 'n{victim}' has been removed from its cluster")));
    });
}

/// It has no row any more, and still admits clients on what it has applied.
#[test]
fn a_new_leader_outwaits_the_lease_of_a_node_that_has_not_heard_of_its_removal() {
    run(|seed| {
        let mut world = World::plain_cluster(seed, 5);
        world.form();
        let leader = world.leader().expect("a cluster has formed");
        let victim = (leader + 1) % 5;
        world.isolate(victim);
        world.remove(victim, leader, true);
        world.wait("the node is never removed", |world| world.view(leader).nodes.len() == 4);
        world.begin_stop(leader);
        world.pass(1000);
        assert!(world.nodes[victim].has_lease(world.context.now) && world.leader().is_some_and(|it| it != leader));
        world.finish_cluster();
    });
}

/// The stream is from before the cluster and has no group. Its disk has not yet said where the consumer starts.
#[test]
fn a_streams_home_that_stops_leaves_the_connections_of_other_nodes_open() {
    run(|seed| {
        let mut world = World::new(seed);
        world.context.topology.keep_only_sink();
        world.start();
        let (mut arguments, mut start) = (TableBuilder::default(), TableBuilder::default());
        arguments.put("x-queue-type", "stream");
        start.put("x-stream-offset", "1h");
        let declare = QueueDeclare { queue: b"s", durable: true, arguments: arguments.view(), ..Default::default() };
        let at_home = world.open(0);
        world.send(at_home, |channel, out, context| channel.request(declare, QueueDeclareOk::ID, out, context));
        assert_eq!(world.answer(at_home), Ok(()));
        world.kill(0);
        world.grow(3);
        world.form();
        assert!(world.publish(1, "s"));

        let elsewhere = world.open(1);
        world.stall_disk(0);
        let qos = BasicQos { prefetch_count: 1, ..Default::default() };
        let consume = BasicConsume { queue: b"s", arguments: start.view(), ..Default::default() };
        world.send(elsewhere, |channel, out, context| {
            channel.request(qos, BasicQosOk::ID, out, context);
            channel.request(consume, BasicConsumeOk::ID, out, context);
        });
        world.pass(100);
        world.begin_stop(0);
        assert_eq!(world.answer(elsewhere), Err(404));
    });
}

/// Both removals wait for a queue's consumers, and the only node that stays is away.
#[test]
fn two_nodes_that_are_leaving_do_not_pass_the_lead_back_and_forth() {
    run(|seed| {
        let (mut world, Roles { leader, follower, victim }) = World::three_nodes(seed);
        for (node, queue) in [(follower, "a"), (victim, "b")] {
            world.declare(node, queue).unwrap();
            assert!(world.publish(node, queue));
            world.remove(node, leader, false);
            world.wait_for_operator();
            assert!(world.row(leader, node).leaving.is_some());
        }
        world.stop_nodes(Nodes::only(leader));
        world.pass(5000);
        let term = world.view(follower).term;
        world.pass(20_000);
        assert!(world.leader().is_some());
        assert_eq!(world.view(follower).term, term);
    });
}
