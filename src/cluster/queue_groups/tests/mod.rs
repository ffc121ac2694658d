//! Whole groups, over models of all that is around them. The times here are simulated.

mod lost_majority;
mod store;
mod world;

use std::time::Duration;

use self::world::{World, number};
use crate::catalog::LeaderRequest;
use crate::ids::{MemberId, QueueId};
use crate::seeded::rng::Rng;
use crate::seeded::seeds;
use crate::store::groups::Answer;

const QUEUES: usize = 6;

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The first node leads all queues, and they are asleep or busy.
fn led(nodes: usize, members: usize, is_busy: bool) -> World {
    let mut world = World::new(0, nodes, members, QUEUES);
    assert!(world.time_to_confirm(&[0]) < millis(100));
    if is_busy {
        world.run(millis(200), true)
    } else {
        world.check_at_rest()
    }
    assert_eq!(world.leaderships, QUEUES);
    world
}

fn each_size_and_load(test: impl Fn(World)) {
    [(3, false), (3, true), (5, false), (5, true)].into_iter().for_each(|(size, busy)| test(led(size, size, busy)));
}

fn others(world: &World) -> Vec<usize> {
    (1..world.nodes.len()).collect()
}

#[test]
fn a_killed_leader_is_replaced_at_once_and_its_return_causes_no_election() {
    each_size_and_load(|mut world| {
        world.kill(0);
        assert!(world.time_to_confirm(&others(&world)) < millis(100));
        assert!(world.nodes.iter().all(|node| node.leading.len() < QUEUES), "one node has got all the queues");
        world.run(millis(1000), true);
        world.start(0);
        world.run(millis(1000), true);
        world.check_at_rest();
        assert_eq!(world.leaderships, 2 * QUEUES);
    });
}

#[test]
fn a_leader_that_is_paused_or_cut_off_in_either_direction_is_replaced_within_two_seconds() {
    let faults: [fn(&mut World, usize); 3] = [
        |world, _| world.nodes[0].is_paused = true,
        |world, other| _ = world.cuts.insert((0, other)),
        |world, other| _ = world.cuts.insert((other, 0)),
    ];
    for fault in faults {
        each_size_and_load(|mut world| {
            others(&world).into_iter().for_each(|other| fault(&mut world, other));
            assert!(world.time_to_confirm(&others(&world)) < millis(1800));
            world.run(millis(1000), false);
            world.nodes[0].is_paused = false;
            world.heal();
            world.check_at_rest();
            assert_eq!(world.leaderships, 2 * QUEUES);
        });
    }
}

#[test]
fn a_leader_that_is_cut_off_from_one_node_hands_over_to_one_that_is_not() {
    each_size_and_load(|mut world| {
        world.cuts.insert((0, 1));
        let reached: Vec<_> = (2..world.nodes.len()).collect();
        assert!(world.time_to_confirm(&reached) < millis(1800));
        world.run(millis(8000), false);
        assert_eq!(world.leaderships, 2 * QUEUES);
    });
}

#[test]
fn a_follower_that_was_away_causes_no_election_and_gets_a_snapshot() {
    each_size_and_load(|mut world| {
        world.cuts.extend((0..world.nodes.len()).flat_map(|node| [(node, 1), (1, node)]));
        world.run(millis(6000), true);
        assert!(world.groups(0).retained_bytes <= 2048 * QUEUES);
        world.heal();
        world.run(millis(1000), true);
        world.check_at_rest();
        assert_eq!((world.leaderships, world.nodes[1].store.snapshots_installed >= QUEUES), (QUEUES, true));
    });
}

#[test]
fn sleeping_groups_send_nothing_also_while_a_node_is_down() {
    let mut world = led(3, 3, false);
    world.kill(2);
    world.time_to_confirm(&[0]);
    world.run(millis(2000), false);
    let before = world.messages;
    world.run(millis(20_000), false);
    assert_eq!(world.messages, before);
}

#[test]
fn a_minority_confirms_nothing_and_steps_down() {
    let mut world = led(3, 3, false);
    let before = world.confirmed.clone();
    (1..3).for_each(|node| world.kill(node));
    world.run(millis(2000), true);
    assert!(world.confirmed == before && world.nodes[0].leading.is_empty());
    world.run(millis(10_000), false);
    world.start(1);
    assert!(world.time_to_confirm(&[0, 1]) < millis(500));
}

#[test]
fn a_leader_with_a_stuck_disk_slows_nobody_and_hands_over() {
    let mut world = led(3, 3, true);
    world.nodes[0].is_disk_stuck = true;
    assert!(world.time_to_confirm(&[0]) < millis(50));
    assert!(world.time_to_confirm(&[1, 2]) < millis(10_000));
    world.nodes[0].is_disk_stuck = false;
    world.check_at_rest();
}

#[test]
fn a_leader_whose_store_stays_behind_hands_over() {
    let mut world = led(3, 3, false);
    world.groups(0).set_store_behind(true);
    world.publish_on(0);
    assert!(world.time_to_confirm(&[1, 2]) < millis(3000));
}

#[test]
fn a_leader_hands_over_when_it_is_unfit_or_asked_to() {
    let reasons: [fn(&mut World); 5] = [
        |world| world.groups(0).set_alarms(false, true),
        |world| world.groups(0).set_alarms(true, false),
        |world| world.groups(0).on_store_answer(Answer::Failing),
        |world| world.change_rows(|row| row.wanted.retain(|node| *node != number(0))),
        |world| world.change_rows(|row| row.leader_request = Some(LeaderRequest { node: number(2), serial: 1 })),
    ];
    for reason in reasons {
        each_size_and_load(|mut world| {
            reason(&mut world);
            assert!(world.time_to_confirm(&others(&world)) < millis(100));
            world.groups(0).on_store_answer(Answer::Working);
            world.check_at_rest();
            assert_eq!(world.leaderships, 2 * QUEUES);
        });
    }
}

#[test]
fn a_clean_stop_confirms_all_that_was_decided_and_hands_over() {
    each_size_and_load(|mut world| {
        world.publish_on(0);
        let last = world.next_id().get() - 1;
        world.groups(0).begin_stop();
        world.run(millis(50), false);
        assert!(world.groups(0).has_stopped() && world.nodes[0].leading.is_empty());
        assert!(world.confirmed.values().any(|numbers| numbers.contains(&last)));
        world.kill(0);
        assert!(world.time_to_confirm(&others(&world)) < millis(50));
    });
}

/// The leader hands over to a member that it has only just promoted, so the order of their steps matters.
#[test]
fn a_group_moves_to_other_nodes_entirely() {
    let move_group = |seed: u64| {
        let mut world = led(5, 2, true);
        (world.rng, world.delay) = (Rng::new(seed), [None, Some(2)][seed as usize % 2]);
        world.change_rows(|row| row.wanted = (2..5).map(number).collect());
        world.run(millis(3000), true);
        assert!(world.has_wanted_members());
        world.check_at_rest();
        assert_eq!(world.groups(0).member_count() + world.groups(1).member_count(), 0);
    };
    seeds::run_all(0..6, move_group, drop);
}

#[test]
fn a_node_that_is_wiped_copied_or_damaged_joins_as_a_new_member_also_of_two() {
    let faults: [fn(&mut World); 3] = [
        |world| _ = world.wipe(0),
        |world| {
            world.nodes[0].member = MemberId(world.next_id());
            world.start(0);
        },
        |world| {
            (0..QUEUES as u64).for_each(|id| world.groups(0).on_store_answer(Answer::Damaged { queue: QueueId(id) }))
        },
    ];
    for (fault, size) in faults.into_iter().flat_map(|fault| [(fault, 2), (fault, 3)]) {
        let mut world = led(3, size, true);
        fault(&mut world);
        world.time_to_confirm(&[1, 2]);
        world.check_at_rest();
        assert!(world.nodes[0].store.snapshots_installed >= QUEUES);
    }
}

#[test]
fn a_member_that_has_lost_acknowledged_entries_is_rebuilt() {
    let mut world = led(3, 3, true);
    let old = world.nodes[2].store.disk.clone();
    world.run(millis(300), true);
    world.nodes[2].store.disk = old;
    world.start(2);
    world.check_at_rest();
    assert!(world.nodes[2].store.snapshots_installed >= QUEUES);
}

#[test]
fn no_queue_clock_is_ahead_of_the_first_leaders_or_far_behind() {
    let mut world = led(3, 3, true);
    world.kill(0);
    world.time_to_confirm(&[1, 2]);
    for node in &world.nodes[1..] {
        let error = node.store.memory[&QueueId(0)].offset.0 + node.skew.as_nanos() as i64;
        assert!((-20_000_000..=0).contains(&error), "{error}");
    }
}

fn run_faults(seed: u64) -> (usize, usize) {
    let size = if seed.is_multiple_of(2) { 3 } else { 5 };
    let mut world = World::new(seed, 5, size, 3);
    (world.loss, world.delay) =
        (world.rng.pick(&[None, Some(10), Some(100)]), world.rng.pick(&[None, Some(2), Some(8)]));
    let mut has_wiped = false;
    for _ in 0..30 {
        let (node, other) = (world.rng.in_range(0..5), world.rng.in_range(0..5));
        match world.rng.in_range(0..14) {
            0 => world.kill(node),
            1..=3 => world.start(node),
            4 => world.nodes[node].is_paused ^= true,
            5 => world.nodes[node].is_disk_stuck ^= true,
            6 => world.cuts.extend([(node, other)]),
            7 => world.cuts.clear(),
            8 => (0..5).for_each(|node| world.start(node)),
            9 | 10 => {
                let count = world.rng.in_range(3..=5);
                let mut wanted: Vec<_> = (0..count).map(|offset| number((node + offset) % 5)).collect();
                wanted.sort();
                world.change_rows(|row| row.wanted = wanted.clone());
            }
            11 => world.change_rows(|row| row.leader_request = Some(LeaderRequest { node: number(node), serial: 0 })),
            12 if !std::mem::replace(&mut has_wiped, true) => _ = world.wipe(node),
            _ => {
                let is_behind = world.rng.one_in(2);
                if let Some(groups) = &mut world.nodes[node].groups {
                    groups.set_store_behind(is_behind);
                    groups.on_store_answer(Answer::CaughtUp);
                }
            }
        }
        let (time, is_publishing) = (world.rng.pick(&[10, 40, 200, 700, 2500]), world.rng.one_in(2));
        world.run(millis(time), is_publishing);
    }
    for node in 0..5 {
        (world.nodes[node].is_paused, world.nodes[node].is_disk_stuck) = (false, false);
        if world.nodes[node].groups.is_none() {
            world.start(node);
        }
        world.groups(node).set_store_behind(false);
        world.groups(node).on_store_answer(Answer::CaughtUp);
    }
    world.loss = Some(1);
    world.heal();
    world.time_to_confirm(&[0, 1, 2, 3, 4]);
    world.check_at_rest();
    (world.leaderships, world.nodes.iter().map(|node| node.store.snapshots_installed).sum())
}

#[test]
fn nothing_confirmed_is_lost_through_any_faults_and_the_groups_come_to_rest() {
    let (mut leaderships, mut snapshots) = (0, 0);
    seeds::run_all(0..6, run_faults, |counts| {
        (leaderships, snapshots) = (leaderships + counts.0, snapshots + counts.1)
    });
    assert!(seeds::is_tracing() || leaderships.min(snapshots) > 0);
}

#[test]
fn a_snapshot_whose_first_part_finds_no_link_is_soon_sent_again() {
    let mut world = World::new(0, 4, 3, 1);
    world.run(millis(100), false);
    world.parts_to_drop = 1;
    world.change_rows(|row| row.wanted = (0..4).map(number).collect());
    world.run(millis(2000), false);
    assert_eq!(world.parts_to_drop, 0);
    assert!(world.has_wanted_members());
}
