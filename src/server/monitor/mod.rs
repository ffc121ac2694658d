//! The thread that watches memory and disk space.
//!
//! It gives each reactor a [`budget`] of memory for messages, and lowers that as the process nears its limit. When
//! memory or disk space runs low all the same it raises an *alarm*, on which the reactors block publishers, and it
//! clears the alarm when there is enough again. Its readings go into [`Gauges`], which the HTTP API and the metrics show.
//! With each reading it also has the [`StallLog`] take in what has been reported.
//!
//! It never waits for a reactor, because a reactor that is slow to answer may be the very one that is filling memory.

mod alarm_log;
mod budget;
mod process_memory;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use self::alarm_log::{AlarmLog, Reading};
use self::budget::Budget;
pub use self::budget::full_budget;
use self::process_memory::ProcessMemory;
pub use self::process_memory::{available_memory, memory_limit};
use super::Config;
use crate::clock::Clock;
use crate::context::Alarms;
use crate::context::events::{Event, EventSink};
use crate::management::Gauges;
use crate::reactor::ReactorHandle;
use crate::shard::ExternalCommand;
use crate::stalls::StallLog;
use crate::store::{self, Disk};

const INTERVAL: Duration = Duration::from_millis(250);
/// The interval above half of the memory limit. Publishers can add a hundred MiB in the usual one.
const INTERVAL_NEAR_LIMIT: Duration = Duration::from_millis(50);

pub struct Monitor {
    pub gauges: Arc<Gauges>,
    data_dir: PathBuf,
    reactor_handles: Arc<[Arc<ReactorHandle>]>,
    memory: ProcessMemory,
    budget: Budget,
    alarms: Alarms,
    log: AlarmLog,
    events: Option<EventSink>,
    stalls: Arc<StallLog>,
    clock: Clock,
}

impl Monitor {
    pub fn new(
        config: &Config,
        reactor_handles: Arc<[Arc<ReactorHandle>]>,
        stores: Vec<Arc<store::Gauges>>,
        events: Option<EventSink>,
        stalls: Arc<StallLog>,
        clock: Clock,
    ) -> Result<Self, sysinfo::Error> {
        let memory = ProcessMemory::new(config, reactor_handles.clone())?;
        let (memory_limit, disk_free_limit) = (memory.limit, config.disk_free_limit);
        let gauges = Arc::new(Gauges { memory_limit, disk_free_limit, stores, ..Gauges::default() });
        Ok(Self {
            data_dir: config.data_dir.clone(),
            memory,
            budget: Budget::new(memory_limit, reactor_handles.len()),
            alarms: Alarms::default(),
            log: AlarmLog::new(gauges.clone(), reactor_handles.clone()),
            events,
            gauges,
            reactor_handles,
            stalls,
            clock,
        })
    }

    /// Runs until the sender of `stop` is dropped.
    pub fn run(mut self, stop: &mpsc::Receiver<()>) {
        while stop.recv_timeout(self.interval()) == Err(mpsc::RecvTimeoutError::Timeout) {
            self.check();
        }
    }

    fn interval(&self) -> Duration {
        if self.gauges.memory_used.load(Relaxed) > self.memory.limit / 2 { INTERVAL_NEAR_LIMIT } else { INTERVAL }
    }

    pub fn check(&mut self) {
        let Gauges { memory_limit, disk_free_limit, .. } = *self.gauges;
        let memory_used = self.memory.release_and_measure();
        let disk_free = Disk::free_bytes(&self.data_dir).unwrap_or(0);
        let alarms = Alarms { memory: memory_used > memory_limit, disk: disk_free < disk_free_limit };
        self.gauges.memory_used.store(memory_used, Relaxed);
        self.gauges.disk_free.store(disk_free, Relaxed);
        self.gauges.memory_alarm.store(alarms.memory, Relaxed);
        self.gauges.disk_alarm.store(alarms.disk, Relaxed);
        if alarms != self.alarms {
            self.announce("memory", self.alarms.memory, alarms.memory);
            self.announce("disk", self.alarms.disk, alarms.disk);
            self.alarms = alarms;
            self.broadcast(|| ExternalCommand::SetAlarms(alarms));
        }
        if let Some(bytes) = self.budget.update(memory_used) {
            self.broadcast(|| ExternalCommand::SetMemoryBudget(bytes));
            self.memory.limit_pools(bytes / 4);
        }
        self.log.update(Reading { alarms, memory_used, disk_free });
        self.stalls.update(self.clock.now(), alarms.memory, alarms.disk);
    }

    fn announce(&self, source: &str, was_on: bool, is_on: bool) {
        if let Some(sink) = self.events.as_ref().filter(|_| was_on != is_on) {
            sink(Event::ready(if is_on { "alarm.set" } else { "alarm.cleared" }, |out| _ = out.put("source", source)));
        }
    }

    fn broadcast(&self, command: impl Fn() -> ExternalCommand) {
        self.reactor_handles.iter().for_each(|reactor| reactor.send_to_shard(command()));
    }
}
