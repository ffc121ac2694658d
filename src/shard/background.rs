//! The work that no input asks for, or that an earlier turn left unfinished.
//!
//! Each kind is a [`Task`] that says when it is next due. That one answer decides both whether it runs and how long
//! the reactor may sleep, so the two cannot disagree. A new kind of work needs only a row in [`TASKS`].

use std::mem;
use std::time::Duration;

use super::peers::sessions;
use super::queues::SLICE;
use super::{Shard, dispatch, groups, links};
use crate::context::TURN_BUDGET;
use crate::protocol::amqp091::Connection;
use crate::time::Time;

/// Once the tasks have taken this long, those that are left wait for the next turn, and go first in that.
const TASKS_TIME: Duration = Duration::from_micros(100);

struct Task {
    /// For the report of a long turn.
    name: &'static str,
    /// The steps that it may take in one turn, with the commands that it causes.
    budget: usize,
    due: fn(&Shard) -> Time,
    run: fn(&mut Shard),
}

#[inline]
fn now_if(has_work: bool) -> Time {
    if has_work { Time::EARLIEST } else { Time::NEVER }
}

const TASKS: [Task; 17] = [
    Task {
        name: "passing messages",
        budget: TURN_BUDGET,
        due: |shard| now_if(shard.context.outboxes.has_local_work()),
        run: pass_messages,
    },
    Task { name: "reading links", budget: TURN_BUDGET, due: links::next_due, run: links::run },
    Task { name: "replicating queues", budget: TURN_BUDGET / 2, due: groups::next_due, run: groups::run },
    Task {
        name: "tending remote queues",
        budget: TURN_BUDGET / 4,
        due: sessions::next_due,
        run: |shard| run_slices(shard, sessions::step),
    },
    Task {
        name: "passing messages of replicated queues",
        budget: TURN_BUDGET,
        due: |shard| now_if(sessions::has_loopback_frames(shard)),
        run: |shard| run_slices(shard, sessions::pass_loopback_frame),
    },
    Task {
        name: "finishing disk writes",
        budget: TURN_BUDGET / 3,
        due: |shard| now_if(shard.queues.has_store_results()),
        run: |shard| run_slices(shard, |shard| shard.queues.take_store_results(&mut shard.context)),
    },
    Task {
        name: "running timers",
        budget: TURN_BUDGET / 8,
        due: |shard| {
            shard.connections.next_deadline().min(shard.queues.next_deadline()).min(shard.counts.next_deadline())
        },
        run: run_timers,
    },
    Task {
        name: "replicating definitions",
        budget: TURN_BUDGET / 4,
        due: |shard| shard.replicated_definitions.as_ref().map_or(Time::NEVER, |it| it.group.next_due()),
        run: |shard| {
            shard.replicated_definitions.iter_mut().for_each(|it| it.run(&mut shard.calls, &mut shard.context))
        },
    },
    Task {
        name: "changing definitions",
        budget: TURN_BUDGET / 4,
        due: |shard| {
            now_if(shard.catalog_applier.has_work() || shard.definitions.as_ref().is_some_and(|it| it.has_work()))
        },
        run: change_definitions,
    },
    Task {
        name: "working through a queue",
        budget: TURN_BUDGET / 4,
        due: |shard| now_if(shard.queues.has_unfinished()),
        run: |shard| run_slices(shard, |shard| shard.queues.run_unfinished(&mut shard.context)),
    },
    Task {
        name: "moving messages to disk",
        budget: TURN_BUDGET / 4,
        due: |shard| shard.queues.next_reclaim(),
        run: |shard| shard.queues.reclaim(&mut shard.context),
    },
    Task {
        name: "waking queues",
        budget: TURN_BUDGET / 8,
        due: |shard| now_if(shard.queues.may_wake()),
        run: |shard| shard.queues.wake(&mut shard.context),
    },
    Task {
        name: "passing dead letters on",
        budget: TURN_BUDGET / 2,
        due: |shard| now_if(shard.queues.has_internal_publishes()),
        run: |shard| run_slices(shard, |shard| shard.queues.send_internal_publish(&mut shard.context)),
    },
    Task {
        name: "finishing clients' work",
        budget: TURN_BUDGET / 2,
        due: |shard| now_if(shard.connections.has_any_to_continue()),
        run: |shard| run_slices(shard, |shard| shard.connections.continue_next(&mut shard.context)),
    },
    Task {
        name: "publishing for the HTTP API",
        budget: TURN_BUDGET / 8,
        due: |shard| now_if(shard.calls.can_continue(&shard.context)),
        run: |shard| run_slices(shard, |shard| shard.calls.continue_next(&mut shard.context)),
    },
    Task {
        name: "reading frames",
        budget: TURN_BUDGET,
        due: |shard| {
            now_if(
                shard.connections.count_to_resume() > 0
                    || shard.context.backpressure.can_resume(&shard.context.outboxes),
            )
        },
        run: resume_connections,
    },
    Task {
        name: "stopping",
        budget: TURN_BUDGET,
        due: |shard| now_if(shard.context.is_stopping && shard.shutdown.is_round_over(shard)),
        run: |shard| shard.shutdown.announce_round(&mut shard.context.outboxes),
    },
];

#[inline]
pub fn next_due(shard: &Shard) -> Time {
    // Indexing a constant lets the compiler inline each row.
    (0..TASKS.len()).fold(Time::NEVER, |due, index| due.min((TASKS[index].due)(shard)))
}

/// Runs each task that is due. Returns the name of the one that did the most, if that was much.
#[inline]
pub fn run(shard: &mut Shard) -> Option<&'static str> {
    if next_due(shard) <= shard.context.now { run_due(shard) } else { None }
}

fn run_due(shard: &mut Shard) -> Option<&'static str> {
    let (first, mut busiest) = (mem::take(&mut shard.first_task), (SLICE / 4, None));
    let mut ends_at = None;
    for (index, task) in TASKS.iter().enumerate().cycle().skip(first).take(TASKS.len()) {
        if (task.due)(shard) <= shard.context.now {
            let time = shard.context.budget.read_stopwatch();
            if time >= *ends_at.get_or_insert(time + TASKS_TIME) {
                shard.first_task = index;
                break;
            }
            shard.context.budget.renew(task.budget);
            let before = shard.context.budget.spent();
            (task.run)(shard);
            dispatch::drain_commands(shard);
            busiest = busiest.max((shard.context.budget.spent() - before, Some(task.name)));
        }
    }
    busiest.1
}

/// The earliest goes first, so that neither kind can keep the other waiting.
fn run_timers(Shard { connections, queues, counts, context, .. }: &mut Shard) {
    if counts.next_deadline() <= context.now {
        counts.run_timer(context);
    }
    while !context.budget.is_spent() && connections.next_deadline().min(queues.next_deadline()) <= context.now {
        context.budget.spend(8);
        if connections.next_deadline() <= queues.next_deadline() {
            connections.run_timer(context);
        } else {
            queues.run_timer(context);
        }
    }
}

fn change_definitions(shard: &mut Shard) {
    shard.catalog_applier.run(&mut shard.connections, &mut shard.queues, &mut shard.context);
    if let Some(definitions) = &mut shard.definitions {
        definitions.run(&shard.calls, shard.queues.journal_mut(), &mut shard.context);
    }
}

fn pass_messages(shard: &mut Shard) {
    dispatch::drain_commands(shard);
    shard.context.outboxes.shrink_local();
}

/// Calls `next` until it returns false. All that one call causes is handled before the next, so that few commands are
/// ever ahead of a client's frames.
fn run_slices(shard: &mut Shard, next: fn(&mut Shard) -> bool) {
    dispatch::drain_commands(shard);
    while !shard.is_budget_spent() && next(shard) {
        dispatch::drain_commands(shard);
    }
}

fn resume_connections(shard: &mut Shard) {
    shard.context.backpressure.resume(TURN_BUDGET / 8, &mut shard.context.outboxes);
    dispatch::drain_commands(shard);
    // A connection that asks again goes to the back, and waits for the next turn.
    for _ in 0..shard.connections.count_to_resume() {
        let id = shard.connections.next_to_resume().expect("they have been counted");
        shard.connections.with(id, &mut shard.context, Connection::resume);
        shard.read_frames(id, &[]);
        if shard.is_budget_spent() {
            break;
        }
    }
}
