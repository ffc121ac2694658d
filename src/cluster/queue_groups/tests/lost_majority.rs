//! Groups that have lost a majority of their members' ids.

use std::mem;

use super::super::roster::Roster;
use super::world::{RECOVERED, World, number};
use super::{QUEUES, led, millis};
use crate::ids::{MemberId, QueueId};
use crate::store::groups::Answer;

fn check_waits_for_operator(world: &mut World) {
    world.run(millis(40_000), false);
    assert!(world.nodes.iter().all(|node| node.leading.is_empty()));
    assert!(world.calls_for_operator >= QUEUES);
}

/// The first two nodes have confirmed messages that the third lacks. None runs.
fn with_third_behind() -> World {
    let mut world = led(3, 3, false);
    world.kill(2);
    world.time_to_confirm(&[0]);
    (0..2).for_each(|node| world.kill(node));
    world
}

#[test]
fn a_recovered_node_leads_alone() {
    let mut world = led(3, 3, false);
    (0..3).for_each(|node| world.kill(node));
    world.nodes[1].member = RECOVERED;
    world.start(1);
    assert!(world.time_to_confirm(&[1]) < millis(100));
    [0, 2].into_iter().for_each(|node| _ = world.wipe(node));
    world.check_at_rest();
}

#[test]
fn if_all_members_have_given_up_their_ids_the_longest_log_goes_on_once_all_are_there() {
    let mut world = led(3, 3, false);
    world.kill(2);
    world.time_to_confirm(&[0]);
    (0..3).for_each(|node| (world.nodes[node].member, _) = (MemberId(world.next_id()), world.kill(node)));
    (1..3).for_each(|node| world.start(node));
    world.run(millis(20_000), false);
    assert!(world.nodes.iter().all(|node| node.leading.is_empty()));
    world.start(0);
    world.time_to_confirm(&[0, 1]);
    world.check_at_rest();
}

#[test]
fn a_member_goes_on_when_the_other_of_two_is_wiped_and_no_longer_wanted() {
    let mut world = led(3, 2, false);
    world.kill(1);
    world.change_rows(|row| row.wanted = vec![number(0)]);
    world.wipe(1);
    world.time_to_confirm(&[0]);
    world.check_at_rest();
}

#[test]
fn a_queue_whose_only_copy_is_gone_never_starts_empty_and_goes_on_when_that_is_back() {
    let mut world = led(3, 1, false);
    let store = world.wipe(0);
    check_waits_for_operator(&mut world);
    world.restore(0, store);
    world.time_to_confirm(&[0]);
    world.check_at_rest();
}

#[test]
fn the_last_of_three_waits_until_the_data_of_both_others_is_back_and_yields_to_a_longer_log() {
    let mut world = with_third_behind();
    let [first, second] = [0, 1].map(|node| world.wipe(node));
    world.start(2);
    check_waits_for_operator(&mut world);
    world.restore(1, second);
    check_waits_for_operator(&mut world);
    world.restore(0, first);
    world.time_to_confirm(&[0, 1, 2]);
    world.check_at_rest();
}

/// A restart gives them their votes back, and the two would then elect a second leader.
#[test]
fn the_last_of_three_does_not_go_on_without_two_that_are_damaged() {
    let mut world = led(3, 3, false);
    for (node, id) in (1..3).flat_map(|node| (0..QUEUES as u64).map(move |id| (node, id))) {
        world.groups(node).on_store_answer(Answer::Damaged { queue: QueueId(id) });
    }
    check_waits_for_operator(&mut world);
}

#[test]
fn the_operator_chooses_the_copy_that_goes_on_by_removing_all_other_members() {
    for (size, is_copy) in [(3, false), (3, true), (5, false), (5, true)] {
        let mut world = led(5, size, false);
        (0..=size / 2).for_each(|node| _ = world.wipe(node));
        let chosen = size - 1;
        if is_copy {
            let store = mem::take(&mut world.nodes[chosen].store);
            world.restore(chosen, store);
        }
        check_waits_for_operator(&mut world);
        world.change_rows(|row| row.wanted = vec![number(chosen)]);
        world.time_to_confirm(&[chosen]);
        world.check_at_rest();
    }
}

/// Of equal logs, that on the highest node would otherwise go on too.
#[test]
fn the_best_copy_yields_to_the_one_that_the_operator_has_chosen() {
    let mut world = led(3, 3, false);
    world.run(millis(1000), false);
    (0..3).for_each(|node| (world.nodes[node].member, _) = (MemberId(world.next_id()), world.kill(node)));
    world.change_rows(|row| row.wanted = vec![number(0)]);
    (0..3).for_each(|node| world.start(node));
    world.time_to_confirm(&[0]);
    world.check_at_rest();
    assert_eq!(world.only_voters, QUEUES);
}

/// By its row the third node goes on, for the best copy or as an earlier choice. By theirs the first does. The fourth has no
/// part in the queues, and speaks only when it is asked.
#[test]
fn only_one_copy_goes_on_while_the_nodes_have_different_rows() {
    for stale_wanted in [vec![0, 1, 2], vec![2]] {
        for chosen_after in [0, 100, 1000, 2500, 3900] {
            let mut world = led(4, 3, false);
            (0..3).for_each(|node| (world.nodes[node].member, _) = (MemberId(world.next_id()), world.kill(node)));
            world.change_rows(|row| row.wanted = stale_wanted.iter().copied().map(number).collect());
            world.nodes[2].stale_row = Some(world.rows[0].clone());
            (0..3).for_each(|node| world.start(node));
            world.run(millis(chosen_after), false);
            world.change_rows(|row| row.wanted = vec![number(0)]);
            world.run(millis(10_000), false);
            assert!(world.only_voters <= QUEUES, "two copies have gone on");

            world.nodes[2].stale_row = None;
            world.change_rows(|_| {});
            world.time_to_confirm(&[0]);
            world.check_at_rest();
            assert_eq!(world.only_voters, QUEUES);
        }
    }
}

/// The loss comes at each step from the learner's snapshot to its promotion.
#[test]
fn a_group_that_grows_from_two_to_three_outlives_the_loss_of_either_voter() {
    for lost in 0..2 {
        for steps in 0.. {
            let mut world = World::new(steps, 3, 2, 1);
            world.run(millis(100), true);
            world.change_rows(|row| row.wanted = (0..3).map(number).collect());
            while world.nodes[2].store.snapshots_installed == 0 {
                world.run(millis(5), true);
            }
            world.run(millis(5 * steps), true);
            let roster = Roster::decode(&world.nodes[2].store.disk[&QueueId(0)].members).unwrap();
            world.wipe(lost);
            world.time_to_confirm(&[0, 1, 2]);
            world.check_at_rest();
            if roster.voters().count() == 3 {
                break;
            }
        }
    }
}

/// The third member is away at first, so the second still has its whole log when it takes over.
#[test]
fn a_new_member_gets_its_snapshot_from_a_later_leader_than_the_one_that_admitted_it() {
    for steps in 0..24 {
        let mut world = World::new(steps, 4, 3, 1);
        world.kill(2);
        world.time_to_confirm(&[0, 1]);
        world.change_rows(|row| row.wanted = (0..4).map(number).collect());
        (0..steps).for_each(|_| world.step());
        world.kill(0);
        world.start(2);
        world.time_to_confirm(&[1, 2, 3]);
        world.start(0);
        world.check_at_rest();
    }
}

/// The one that stays loses its id at each step of the other's removal, and the other is then wanted again.
#[test]
fn a_member_that_has_been_removed_does_not_keep_the_only_voters_copy_from_going_on() {
    for steps in 0..8 {
        let mut world = World::new(steps, 3, 2, 1);
        world.run(millis(100), true);
        world.change_rows(|row| row.wanted = vec![number(0)]);
        (0..steps).for_each(|_| world.step());
        world.kill(0);
        world.change_rows(|row| row.wanted = (0..3).map(number).collect());
        world.nodes[0].member = MemberId(world.next_id());
        world.start(0);
        world.time_to_confirm(&[0, 1, 2]);
        world.check_at_rest();
    }
}
