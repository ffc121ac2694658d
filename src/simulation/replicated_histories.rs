//! Fixed scenarios for replicated queues, as `histories.rs` has for the rest of a cluster.

use super::channel::Source;
use super::faults::{Fault, Nodes};
use super::group_threads::GroupThread;
use super::operator::Purpose;
use super::script::run;
use super::topology::{self, SINK};
use super::world::World;
use crate::amqp::method::{TxCommit, TxCommitOk, TxSelect, TxSelectOk};
use crate::catalog::DefinitionCommand;
use crate::cluster::LinkKind;
use crate::message::MEMORY_FACTOR;

fn mirror_all(world: &mut World, node: usize) {
    world.define(node, vec![topology::mirror_all()], Purpose::MustSucceed);
}

/// Three blank nodes, whose sink will be mirrored sooner or later.
fn blank_nodes(seed: u64) -> World {
    let mut world = World::plain_cluster(seed, 3);
    world.context.topology.queues[SINK].place.may_be_replicated = true;
    world
}

/// Three nodes, each with a member of the sink. The first leads it.
fn mirrored_sink(seed: u64) -> World {
    let mut world = blank_nodes(seed);
    world.form_with(mirror_all);
    world
}

/// Publishes to the sink, and waits for the confirm.
fn confirm(world: &mut World, node: usize) {
    let session = world.open(node);
    let id = world.send_tracked(session, SINK, 8);
    assert_eq!(world.answer(session), Ok(()));
    assert!(world.context.history.publishes[id].confirmed_at.is_some());
}

/// The others never hear of the message, and go on without it.
#[test]
fn a_leader_that_is_cut_off_confirms_nothing() {
    run(|seed| {
        let mut world = mirrored_sink(seed);
        confirm(&mut world, 0);
        let session = world.open(0);
        world.isolate(0);
        let id = world.send_tracked(session, SINK, 8);
        world.pass(100);
        assert_eq!(world.context.history.publishes[id].confirmed_at, None);
        world.cut_power(0);
        confirm(&mut world, 1);
        world.finish_cluster();
    });
}

#[test]
fn votes_and_confirmed_messages_outlast_a_power_cut_on_all_nodes() {
    run(|seed| {
        let mut world = mirrored_sink(seed);
        confirm(&mut world, 1);
        (0..3).for_each(|node| world.cut_power(node));
        world.finish_cluster();
    });
}

/// The sink has just got its policy, and its home's group store takes nothing yet. A client of the home and one of another
/// node have each published to it.
fn sink_being_copied(seed: u64) -> (World, [usize; 2]) {
    let mut world = blank_nodes(seed);
    world.form();
    let session = world.open(0);
    (0..80).for_each(|_| _ = world.send_tracked(session, SINK, 600));
    assert_eq!(world.answer(session), Ok(()));
    let sessions = [session, world.open(1)];
    world.context.history.begin_fault(Fault::Unsteady);
    world.nodes[0].is_state_thread_stalled = true;
    mirror_all(&mut world, 0);
    world.pass(500);
    let ids = sessions.map(|session| world.send_tracked(session, SINK, 8));
    (world, ids)
}

#[test]
fn publishers_wait_for_a_first_copy_as_long_as_that_gets_further() {
    run(|seed| {
        let (mut world, ids) = sink_being_copied(seed);
        let confirmed = |world: &World| ids.map(|id| world.context.history.publishes[id].confirmed_at.is_some());
        for _ in 0..20 {
            world.pass(2000);
            world.nodes[0].is_state_thread_stalled = false;
            world.nodes[0].step_group_thread(GroupThread::State, world.context.now);
            world.nodes[0].is_state_thread_stalled = true;
        }
        assert_eq!(confirmed(&world), [false; 2]);
        world.nodes[0].is_state_thread_stalled = false;
        world.pass(3000);
        assert_eq!(confirmed(&world), [true; 2]);
        world.finish_cluster();
    });
}

#[test]
fn publishers_are_answered_when_a_first_copy_is_stuck() {
    run(|seed| {
        let (mut world, ids) = sink_being_copied(seed);
        world.pass(38_000);
        assert!(!world.clients.iter().any(|client| client.is_waiting()));
        assert!(ids.iter().all(|id| world.context.history.publishes[*id].confirmed_at.is_none()));
        world.nodes[0].is_state_thread_stalled = false;
        world.finish_cluster();
    });
}

/// No other node has any of it, so it has no leader until the operator deletes it.
#[test]
fn a_queue_can_be_declared_anew_after_its_home_was_removed_during_its_first_copy() {
    run(|seed| {
        let (mut world, _) = sink_being_copied(seed);
        world.remove(0, 1, true);
        world.wait("the node is never removed", |world| world.view(1).nodes.len() == 2);
        world.recover();
        confirm(&mut world, 1);
        world.finish_cluster();
    });
}

/// Both followers' disks stand still, so the leader takes each new session and commits nothing.
#[test]
fn sessions_that_answer_nothing_do_not_prolong_a_publishers_wait() {
    run(|seed| {
        let mut world = mirrored_sink(seed);
        confirm(&mut world, 1);
        let session = world.open(1);
        (1..3).for_each(|node| world.stall_disk(node));
        let id = world.send_tracked(session, SINK, 8);
        for _ in 0..5 {
            world.pass(8000);
            world.on_links(LinkKind::Data, [1, 0], |wire| wire.reset(0));
        }
        world.pass(100);
        assert!(!world.clients.iter().any(|client| client.is_waiting()));
        assert_eq!(world.context.history.publishes[id].confirmed_at, None);
        world.finish_cluster();
    });
}

#[test]
fn a_stop_does_not_wait_for_a_leader_anew_for_each_window_of_a_commit() {
    run(|seed| {
        // At the largest factor these messages would be more than a transaction may hold.
        MEMORY_FACTOR.set(MEMORY_FACTOR.get().min(256));
        let mut world = mirrored_sink(seed);
        let name = world.context.topology.queues[SINK].name.clone();
        let session =
            world.open_with(1, |channel, out, context| channel.request(TxSelect {}, TxSelectOk::ID, out, context));
        for _ in 0..600 {
            world.send_publish(session, &name, 1000);
        }
        world.pass(1000);
        [0, 2].into_iter().for_each(|node| world.cut_power(node));
        world.send(session, |channel, out, context| channel.request(TxCommit {}, TxCommitOk::ID, out, context));
        world.pass(100);
        assert!(world.clients.iter().any(|client| client.is_waiting()));
        world.stop_nodes(Nodes::only(1));
    });
}

#[test]
fn a_delivery_is_marked_after_a_clean_stop_during_a_first_copy() {
    run(|seed| {
        let mut world = blank_nodes(seed);
        world.form();
        confirm(&mut world, 0);
        let (session, source) = (world.open(0), Source { tracked: Some(SINK), no_ack: false });
        world.send(session, |channel, out, context| channel.get(b"sink", source, out, context));
        assert_eq!(world.answer(session), Ok(()));
        world.nodes[0].is_state_thread_stalled = true;
        mirror_all(&mut world, 0);
        world.pass(500);
        world.stop_nodes(Nodes::only(0));
        world.nodes[0].is_state_thread_stalled = false;
        world.finish_cluster();
        let marks = world.context.history.deliveries.iter().map(|delivery| delivery.is_redelivered);
        assert_eq!(Vec::from_iter(marks), [false, true]);
    });
}

/// The first node reaches the next two, which do not reach each other. So neither of them can take over any group.
#[test]
fn a_drained_node_goes_on_leading_while_no_other_reaches_a_majority() {
    run(|seed| {
        let mut world = World::plain_cluster(seed, 5);
        world.context.topology.queues[SINK].place.may_be_replicated = true;
        world.form_with(mirror_all);
        world.context.history.begin_fault(Fault::Unsteady);
        (3..5).for_each(|node| world.isolate(node));
        world.cut(Nodes::only(1), Nodes::only(2));
        world.pass(15_000);
        world.define(0, vec![DefinitionCommand::DrainNode(world.nodes[0].name.clone())], Purpose::MustSucceed);
        world.pass(5000);
        assert!(world.row(1, 0).is_drained);
        confirm(&mut world, 1);
        assert_eq!(world.declare(1, "new"), Ok(()));
        // It tries at most every 10 s, and each try takes two terms.
        let term = world.view(0).term;
        world.pass(30_000);
        assert!(world.view(0).term <= term + 8, "the definitions have one election after another");
        world.heal_network();
        world.wait("the drained node still leads", |world| world.leader().is_some_and(|leader| leader != 0));
        world.finish_cluster();
    });
}

/// The new leader must delete the queue, since the old one may have. It cannot, for the definitions have no leader.
#[test]
fn a_deletion_that_a_new_leader_cannot_finish_does_not_hold_up_its_stop() {
    run(|seed| {
        // Either of the other two may be elected.
        for stopping in 0..2 {
            let mut world = blank_nodes(seed);
            world.form_with(mirror_all);
            let home = world.leader().expect("a cluster has formed");
            let others = [1, 2].map(|offset| (home + offset) % 3);
            let (deleter, consumers) = (world.open(home), others.map(|node| world.open(node)));
            world.send_declare(deleter, "w");
            assert_eq!(world.answer(deleter), Ok(()));
            world.wait_for_groups();
            for [from, to] in [[home, others[0]], [home, others[1]], others, [others[1], others[0]]] {
                world.on_links(LinkKind::Catalog, [from, to], |wire| wire.stall(0));
            }
            world.send_delete_if_empty(deleter, "w");
            world.pass(100);
            world.kill(home);
            consumers.into_iter().for_each(|session| world.send_consume(session, "w"));
            world.pass(1000);
            assert!(world.clients.iter().any(|client| client.is_waiting()));
            world.stop_nodes(Nodes::only(others[stopping]));
        }
    });
}
