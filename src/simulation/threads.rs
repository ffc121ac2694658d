//! Stands in for the three threads of one reactor, so that the simulation decides when each of them runs.
//!
//! A reactor that the event loop has put to sleep gets a turn only after an event, a wake-up or its deadline. Nothing
//! here looks at whether it has work. So if a wake-up is lost, the work stays undone and a later check fails.

use std::time::Duration;

use super::clock::Clock;
use super::io::SimulatedIo;
use super::pools;
use crate::message::pool;
use crate::reactor::event_loop::{EventLoop, Sleep};
use crate::reactor::io::Event;
use crate::reactor::storage::{PagerWorker, StorageWorker};
use crate::seeded::rng::Rng;
use crate::shard::Shard;
use crate::store::Store;
use crate::time::Time;

pub const TURN_LENGTH: Duration = Duration::from_micros(2);

#[derive(Clone, Copy)]
enum State {
    /// It has taken a turn, and has not yet decided whether to sleep. Other threads see no need to wake it.
    Running,
    /// It waits for an event, or until this time of the world's.
    Polling(Time),
    Exited,
}

pub struct Threads {
    pub event_loop: EventLoop<SimulatedIo>,
    node: usize,
    index: u16,
    state: State,
    /// They are gone once the reactor has exited.
    storage: Option<(StorageWorker<SimulatedIo>, PagerWorker<SimulatedIo>)>,
    needs_maintenance: bool,
    /// Only the storage thread gives the pager work.
    may_pager_work: bool,
}

impl Threads {
    pub fn new(
        node: usize,
        index: u16,
        event_loop: EventLoop<SimulatedIo>,
        storage: StorageWorker<SimulatedIo>,
        pager: PagerWorker<SimulatedIo>,
    ) -> Self {
        let (state, storage) = (State::Running, Some((storage, pager)));
        Self { event_loop, node, index, state, storage, needs_maintenance: true, may_pager_work: true }
    }

    pub fn shard(&self) -> &Shard {
        &self.event_loop.shard
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.state, State::Exited)
    }

    /// When a sleeping reactor wakes by itself.
    pub fn wakes_at(&self) -> Time {
        if let State::Polling(deadline) = self.state { deadline } else { Time::NEVER }
    }

    /// Runs one step of the storage thread. Returns whether it had anything to do.
    pub fn step_storage(&mut self) -> bool {
        let is_woken = std::mem::take(&mut self.event_loop.io.is_storage_woken);
        let Some((storage, _)) = self.storage.as_mut().filter(|_| is_woken || self.needs_maintenance) else {
            return false;
        };
        pools::enter(self.node);
        self.may_pager_work = true;
        if storage.run_batch().is_some() {
            self.retry_storage();
        } else {
            self.needs_maintenance = storage.engine.maintain();
        }
        true
    }

    /// Does what the storage thread does once a second while something fails.
    pub fn retry_storage(&mut self) {
        pools::enter(self.node);
        self.storage.iter_mut().for_each(|(storage, _)| storage.engine.retry());
        self.needs_maintenance = true;
    }

    /// Runs one step of the pager thread. Returns whether it had anything to do.
    pub fn step_pager(&mut self) -> bool {
        if !self.may_pager_work {
            return false;
        }
        pools::enter(self.node);
        self.may_pager_work = self.storage.as_mut().is_some_and(|(_, pager)| pager.step());
        self.needs_maintenance |= self.may_pager_work;
        self.may_pager_work
    }

    /// The events for the reactor's next turn, if it would be awake now.
    pub fn poll(&mut self, now: Time, clock: &Clock) -> Option<Vec<Event>> {
        if let State::Running = self.state {
            self.exit_or_sleep(now, clock);
        }
        let State::Polling(deadline) = self.state else { return None };
        let events = self.event_loop.io.poll.take_events();
        (!events.is_empty() || deadline <= now).then_some(events)
    }

    /// Runs the reactor for one turn, which is stressed once in `stress` times. `now` has moved on by its length.
    pub fn turn(&mut self, events: Vec<Event>, now: Time, clock: &Clock, stress: usize, rng: &mut Rng) {
        self.enter();
        let began = clock.advance(now);
        self.event_loop.io.now = began;
        self.event_loop.io.stress = rng.one_in(stress).then(|| Rng::new(rng.in_range(..) as u64));
        self.event_loop.turn(events.into_iter(), began, began);
        self.state = State::Running;
        // Other threads get to run both before and after the decision to sleep, since work can be missed either way.
        if rng.one_in(2) {
            self.exit_or_sleep(now, clock);
        }
    }

    /// All reactors of a node share this thread, and with it one pool of buffers.
    fn enter(&self) {
        pools::enter(self.node);
        pool::open(self.index);
    }

    /// Works the deadline out anew, after the broker's clock has stood still.
    pub fn on_resume(&mut self) {
        if let State::Polling(_) = self.state {
            self.state = State::Running;
        }
    }

    fn exit_or_sleep(&mut self, now: Time, clock: &Clock) {
        self.enter();
        clock.advance(now);
        self.state = if self.event_loop.is_finished() {
            self.event_loop.finish();
            let (storage, pager) = self.storage.take().expect("a reactor exits once");
            Store { engine: storage.engine, pager: pager.pager }.close();
            State::Exited
        } else {
            State::Polling(match self.event_loop.prepare_to_sleep() {
                Sleep::No => Time::EARLIEST,
                Sleep::Until(deadline) => clock.when(deadline),
            })
        };
    }
}
