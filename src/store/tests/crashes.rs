//! Runs real stores on a fake disk, and crashes them at seeded points: while they define, append, evict, spill,
//! read, retire, free, stop and recover. The two halves of a store take their steps in a random order.
//!
//! `LEVERET_CRASH_POINTS=100000 cargo test --profile simulation --lib crashes` makes a long run of it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

use super::model::{Queue, Verdict, is_safe, random_message, require};
use super::run_until_idle;
use crate::ids::QueueId;
use crate::store::{Batch, Call, Directory, FakeDisk, Loaded, Op, PagerAnswer, Sizes, Store};

const CRASHES_PER_SEED: u64 = 20;

/// A queue exists while its id is a key of the definitions.
type Definitions = BTreeMap<Vec<u8>, Vec<u8>>;

fn key(id: QueueId) -> Vec<u8> {
    id.0.to_be_bytes().into()
}

struct World {
    rng: Rng,
    disk: FakeDisk,
    /// Whether calls fail and the disk fills up, besides.
    faulty: bool,
    queues: BTreeMap<QueueId, Queue>,
    reactor_of: BTreeMap<QueueId, usize>,
    stores: Vec<Store>,
    definitions: Definitions,
    /// What the definitions would be if a commit that failed had taken effect.
    doubtful: Vec<Definitions>,
    epoch: u64,
    next_id: u64,
    unclean: Option<bool>,
}

impl World {
    fn new(seed: u64, faulty: bool) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            disk: FakeDisk::new(seed),
            faulty,
            queues: BTreeMap::new(),
            reactor_of: BTreeMap::new(),
            stores: Vec::new(),
            definitions: Definitions::new(),
            doubtful: Vec::new(),
            epoch: 0,
            next_id: 0,
            unclean: None,
        }
    }

    fn simulate(&mut self) -> Verdict {
        let mut crashes = 0;
        while crashes < CRASHES_PER_SEED {
            let calls = [60, 200, 1000][self.rng.usize(..3)];
            self.disk.crash_after(self.rng.u64(..calls));
            self.live()?;
            crashes += u64::from(self.disk.has_crashed());
            if self.rng.u8(..4) == 0 {
                self.disk.kill()
            } else {
                self.disk.cut_power()
            }
            self.stores.clear();
            self.disk.clear_faults();
        }
        self.disk.leave_free(u64::MAX);
        require!(self.start()?, "the last start failed");
        self.disk.crash_after(u64::MAX);
        self.drain()
    }

    /// One process, from its start to its crash or its stop.
    fn live(&mut self) -> Verdict {
        if !self.start()? {
            self.unclean = self.unclean.filter(|unclean| *unclean);
            return Ok(());
        }
        self.unclean = Some(true);
        while !self.disk.has_crashed() {
            if self.faulty && self.rng.u8(..12) == 0 {
                self.inject_fault();
            }
            match self.rng.u8(..100) {
                0 => return self.stop(),
                1..3 => self.define(),
                _ if self.queues.is_empty() => self.define(),
                3..20 => {
                    let index = self.rng.usize(..self.stores.len());
                    self.stores[index].engine.prepare();
                    self.stores[index].engine.retry();
                    (0..self.rng.u8(1..10)).all(|_| self.stores[index].engine.maintain());
                }
                20..45 => {
                    let index = self.rng.usize(..self.stores.len());
                    self.step_pager(index)?;
                }
                45 if !self.faulty && self.rng.u8(..4) == 0 => self.drain()?,
                _ => self.traffic()?,
            }
        }
        Ok(())
    }

    fn inject_fault(&mut self) {
        let call = [Call::Write, Call::Sync, Call::Sync, Call::SyncDir, Call::Name, Call::Read][self.rng.usize(..6)];
        let part = [".log", ".log", ".seg", ".seg", "redb", "/log", "segments"][self.rng.usize(..7)];
        match self.rng.u8(..6) {
            0 => self.disk.leave_free(self.rng.u64(..3000)),
            1 | 2 => self.disk.leave_free(u64::MAX),
            _ => self.disk.fail(call, part, self.rng.u32(1..4)),
        }
    }

    /// Returns whether the stores came up.
    fn start(&mut self) -> Result<bool, String> {
        let failed = |disk: &FakeDisk, error| match error {
            _ if disk.has_crashed() => Ok(false),
            error => Err(format!("cannot start: {error}")),
        };
        let opened = Directory::open_with(Arc::new(self.disk.clone()), Path::new("/data"), Sizes::TINY);
        let (found, directory) = match opened.and_then(|directory| Ok((directory.definitions()?, directory))) {
            Ok(opened) => opened,
            Err(error) => return failed(&self.disk, error),
        };
        require!(directory.epoch() > self.epoch, "epoch {} came again", directory.epoch());
        self.epoch = directory.epoch();
        let found: Definitions = found.into_iter().collect();
        require!(found == self.definitions || self.doubtful.contains(&found), "the definitions are {found:?}");
        self.doubtful.clear();
        self.definitions = found;
        self.queues.retain(|id, _| self.definitions.contains_key(&key(*id)));
        for key in self.definitions.keys() {
            self.queues.entry(QueueId(key.iter().fold(0, |id, byte| id << 8 | u64::from(*byte)))).or_default();
        }

        let reactors = self.rng.usize(1..4);
        self.reactor_of = self.queues.keys().map(|id| (*id, self.rng.usize(..reactors))).collect();
        let stores = match directory.recover(reactors, &self.reactor_of) {
            Ok(stores) if !self.disk.has_crashed() => stores,
            Ok(_) => return Ok(false),
            Err(error) => return failed(&self.disk, error),
        };
        // Looking into the pages takes calls too, and a crash among those would be no crash of the store.
        self.disk.crash_after(u64::MAX);
        let mut seen = BTreeMap::new();
        for (index, (mut store, recovered)) in stores.into_iter().enumerate() {
            for found in recovered {
                seen.insert(found.id, index);
                self.queues.entry(found.id).or_default().recovered(&mut store, found, self.unclean)?;
            }
            self.stores.push(store);
        }
        require!(seen == self.reactor_of, "the queues came up as {seen:?}");
        let calls = [30, 300, 1000][self.rng.usize(..3)];
        self.disk.crash_after(self.rng.u64(..calls));
        Ok(true)
    }

    fn stop(&mut self) -> Verdict {
        if self.rng.bool() {
            self.disk.crash_after(self.rng.u64(..30));
        }
        self.stores.drain(..).for_each(Store::close);
        self.unclean = (!self.faulty && !self.disk.has_crashed()).then_some(false);
        if self.unclean.is_some() {
            self.queues.values_mut().for_each(Queue::synced);
        }
        Ok(())
    }

    /// Declares a queue or two, and may delete one, in one batch.
    fn define(&mut self) {
        let deleted = self.queues.keys().next().copied().filter(|_| self.queues.len() > self.rng.usize(..4));
        let new: Vec<_> = (0..self.rng.u64(1..3)).map(|n| QueueId(self.next_id + n)).collect();
        self.next_id += 2;
        let new = &new[..if self.queues.len() > 3 { 0 } else { new.len() }];
        let mut batch = Batch::default();
        let mut changed = self.definitions.clone();
        for &id in new {
            let value = vec![self.rng.u8(..); self.rng.usize(..30)];
            changed.insert(key(id), value.clone());
            batch.ops.push(Op::Define(vec![(key(id), Some(value))]));
        }
        if let Some(id) = deleted {
            changed.remove(&key(id));
            batch.ops.push(Op::Define(vec![(key(id), None)]));
        }
        self.stores[0].engine.run(&mut batch);
        if batch.definitions_fault.is_some() {
            return self.doubtful.push(changed);
        }
        self.doubtful.clear();
        self.definitions = changed;
        for &id in new {
            self.queues.insert(id, Queue::default());
            self.reactor_of.insert(id, self.rng.usize(..self.stores.len()));
        }
        if let Some((queue, reactor)) = deleted.and_then(|id| self.reactor_of.remove_entry(&id)) {
            self.queues.remove(&queue);
            self.stores[reactor].engine.run(&mut Batch { ops: vec![Op::DropQueue { queue }], ..Batch::default() });
        }
    }

    fn traffic(&mut self) -> Verdict {
        let index = self.rng.usize(..self.stores.len());
        let mut batch = Batch { sync: self.rng.u8(..8) == 0, ..Batch::default() };
        let (rng, ops) = (&mut self.rng, &mut batch.ops);
        let publishing = rng.u8(..3) > 0;
        for _ in 0..rng.u8(1..12) {
            let (message, durable) = (random_message(rng), rng.u8(..6) > 0);
            let publish = publishing && rng.u8(..4) > 0;
            for (&id, queue) in self.queues.iter_mut().filter(|(id, _)| self.reactor_of[id] == index) {
                match rng.u8(..3) {
                    0 => {}
                    _ if publish => queue.publish(id, &message, durable, rng, ops),
                    _ => queue.act(id, rng, ops),
                }
            }
        }
        self.run(index, batch)
    }

    fn run(&mut self, index: usize, mut batch: Batch) -> Verdict {
        self.stores[index].engine.run(&mut batch);
        let crashed = self.disk.has_crashed();
        require!(self.faulty || crashed || batch.log_fault.is_none(), "{:?}", batch.log_fault);
        require!(self.faulty || crashed || batch.spill_fault.is_none(), "{:?}", batch.spill_fault);
        for loaded in std::mem::take(&mut batch.unspilled) {
            self.queues.entry(loaded.queue).or_default().loaded(loaded, true)?;
        }
        let queues = self.queues.iter_mut().filter(|(id, _)| self.reactor_of[id] == index);
        queues.for_each(|(_, queue)| queue.batch_done(is_safe(&batch)));
        Ok(())
    }

    /// Returns whether the pager had anything to do.
    fn step_pager(&mut self, index: usize) -> Result<bool, String> {
        let mut answers = Vec::new();
        let has_worked = self.stores[index].pager.step(&mut |answer| answers.push(answer));
        for answer in answers {
            let id = match answer {
                PagerAnswer::Read { queue, .. } | PagerAnswer::Loaded(Loaded { queue, .. }) => queue,
                PagerAnswer::ReadFailed { queue } | PagerAnswer::LoadFailed { queue, .. } => {
                    require!(self.faulty || self.disk.has_crashed(), "{answer:?}");
                    queue
                }
                PagerAnswer::Released(_) | PagerAnswer::Looked { .. } | PagerAnswer::Stream { .. } => continue,
            };
            match (self.queues.get_mut(&id), answer) {
                (Some(queue), PagerAnswer::Read { bodies, .. }) => queue.was_read(Some(bodies))?,
                (Some(queue), PagerAnswer::ReadFailed { .. }) => queue.was_read(None)?,
                (Some(queue), PagerAnswer::Loaded(loaded)) => queue.loaded(loaded, false)?,
                (Some(queue), PagerAnswer::LoadFailed { first_seq, .. }) => queue.load_failed(first_seq),
                (None, _) | (_, PagerAnswer::Released(_) | PagerAnswer::Looked { .. } | PagerAnswer::Stream { .. }) => {
                }
            }
        }
        Ok(has_worked)
    }

    /// Consumes everything, and checks that the disk space comes back.
    fn drain(&mut self) -> Verdict {
        for index in 0..self.stores.len() {
            let mut busy = true;
            while std::mem::take(&mut busy) && !self.disk.has_crashed() {
                let mut batch = Batch::default();
                for (&id, queue) in self.queues.iter_mut().filter(|(id, _)| self.reactor_of[id] == index) {
                    busy |= queue.drain(id, &mut batch.ops);
                }
                self.run(index, batch)?;
                while self.step_pager(index)? {}
            }
        }
        if !self.disk.has_crashed() {
            run_until_idle(&mut self.stores, &mut drop);
        }
        if self.disk.has_crashed() {
            return Ok(());
        }
        let (segments, logs) = (self.disk.paths(".seg"), self.disk.paths(".log"));
        require!(segments.is_empty() && logs.len() <= 3 * self.stores.len(), "{segments:?} and {logs:?} remain");
        require!(self.disk.paths("damaged").is_empty(), "a crash was taken for damage");
        Ok(())
    }
}

fn simulate(faulty: bool) {
    let points = std::env::var("LEVERET_CRASH_POINTS").map_or(200, |points| points.parse().expect("a number"));
    for seed in 0..u64::div_ceil(points, CRASHES_PER_SEED) {
        assert_eq!(World::new(seed, faulty).simulate(), Ok(()), "seed {seed}");
    }
}

#[test]
fn no_crash_breaks_a_promise() {
    simulate(false);
}

#[test]
fn no_crash_on_a_failing_disk_breaks_a_promise() {
    simulate(true);
}

#[test]
fn the_simulation_notices_each_kind_of_sync_that_is_left_out() {
    let syncs = [
        (Call::Sync, ".log"),
        (Call::Sync, ".seg"),
        (Call::Sync, "format"),
        (Call::SyncDir, "log"),
        (Call::SyncDir, "segments"),
    ];
    for (call, part) in syncs {
        let fails = |seed| {
            let mut world = World::new(seed, false);
            world.disk.ignore(call, part);
            world.simulate().is_err()
        };
        assert!((0..20).any(fails), "nothing went wrong without {call:?} on {part}");
    }
}
