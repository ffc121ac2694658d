//! Measures the resident size of the process, and returns to the system what the broker no longer needs.
//!
//! The two belong together: memory that has been freed stays resident until it is *released*, and would raise an alarm,
//! or hold one up, that nobody is the cause of.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::message::pool;
use crate::reactor::ReactorHandle;
use crate::server::{Config, cgroup};
use crate::shard::{ExternalCommand, Shard};

/// Memory that is needed again after its release costs page faults, so it is not released at every check.
const RELEASE_INTERVAL: Duration = Duration::from_secs(1);
/// The interval above three quarters of the limit.
const RELEASE_INTERVAL_NEAR_LIMIT: Duration = Duration::from_millis(250);
/// A pool gives up the buffers that it has not needed for this long.
const POOL_PERIOD: Duration = Duration::from_secs(1);

pub struct ProcessMemory {
    pub limit: u64,
    /// The last reading.
    used: u64,
    system: System,
    release_freed_memory: Option<fn()>,
    last_release: Instant,
    reactor_handles: Arc<[Arc<ReactorHandle>]>,
    last_pool_review: Instant,
    /// What the reactors' pools no longer need, for this thread to free.
    unused_buffers: mpsc::Receiver<Box<dyn Send>>,
    unused_buffers_sender: mpsc::Sender<Box<dyn Send>>,
}

fn own_process(system: &mut System) -> Option<&sysinfo::Process> {
    let (pid, memory) =
        (Pid::from_u32(std::process::id()), ProcessRefreshKind::nothing().without_tasks().with_memory());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
    system.process(pid)
}

/// What the process may have: the memory of its machine, or the limit of its cgroup if that is lower.
pub fn available_memory() -> Result<u64, sysinfo::Error> {
    let mut system = System::new()?;
    system.refresh_memory();
    let memory_max = own_process(&mut system).and_then(sysinfo::Process::cgroup_limits);
    let limits = [memory_max.map(|limits| limits.total_memory), cgroup::memory_high()];
    Ok(limits.into_iter().flatten().fold(system.total_memory(), u64::min))
}

/// The configured limit, or else the default.
pub fn memory_limit(config: &Config) -> Result<u64, sysinfo::Error> {
    config.memory_limit.map_or_else(|| Ok(available_memory()? / 10 * 6), Ok)
}

impl ProcessMemory {
    pub fn new(config: &Config, reactor_handles: Arc<[Arc<ReactorHandle>]>) -> Result<Self, sysinfo::Error> {
        let system = System::new()?;
        let (unused_buffers_sender, unused_buffers) = mpsc::channel();
        Ok(Self {
            limit: memory_limit(config)?,
            used: 0,
            system,
            release_freed_memory: config.release_freed_memory,
            last_release: Instant::now(),
            reactor_handles,
            last_pool_review: Instant::now(),
            unused_buffers,
            unused_buffers_sender,
        })
    }

    /// Releases freed memory if it is time to, and returns the resident size.
    pub fn release_and_measure(&mut self) -> u64 {
        self.unused_buffers.try_iter().for_each(drop);
        let was_over_limit = self.is_over_limit();
        self.measure();
        // An embedded server releases memory only over the limit, and until then would gain nothing from smaller pools.
        let can_release = self.release_freed_memory.is_some() || self.is_over_limit();
        if can_release && self.last_pool_review.elapsed() >= POOL_PERIOD {
            self.last_pool_review = Instant::now();
            self.free_from_reactors(|shard| (pool::take_unused(), shard.take_unused_connection_buffers()));
        }
        let interval = match self.used > self.limit / 4 * 3 {
            true if self.is_over_limit() && !was_over_limit => Duration::ZERO,
            true => RELEASE_INTERVAL_NEAR_LIMIT,
            false => RELEASE_INTERVAL,
        };
        if self.last_release.elapsed() >= interval {
            self.last_release = Instant::now();
            match self.release_freed_memory {
                Some(release) => release(),
                None if self.is_over_limit() => trim_system_allocator(),
                None => {}
            }
            self.measure();
        }
        self.used
    }

    /// Sets how many bytes each reactor's pool of message buffers may hold.
    pub fn limit_pools(&self, bytes: usize) {
        self.free_from_reactors(move |_| pool::set_limit(bytes));
    }

    fn is_over_limit(&self) -> bool {
        self.used > self.limit
    }

    fn measure(&mut self) {
        let used = own_process(&mut self.system).map(sysinfo::Process::memory);
        // Reading the size takes a descriptor. If none is free the last reading stands, so that an alarm does not clear
        // by mistake.
        self.used = used.filter(|used| *used > 0).unwrap_or(self.used);
    }

    /// Runs `take` on each reactor, and frees what it returns at a later check. A pool may hold a hundred thousand
    /// buffers, which is too many to free in one of its reactor's turns.
    fn free_from_reactors<T: Send + 'static>(&self, take: impl Fn(&mut Shard) -> T + Copy + Send + 'static) {
        for reactor in self.reactor_handles.iter() {
            let sender = self.unused_buffers_sender.clone();
            let visit = move |shard: &mut Shard| drop(sender.send(Box::new(take(shard))));
            reactor.send_to_shard(ExternalCommand::Visit(Box::new(visit)));
        }
    }
}

/// An embedded server most likely has glibc's allocator, which keeps what was freed. Trimming stalls every thread that
/// allocates, so it is done only over the limit.
fn trim_system_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and does its own locking.
    unsafe {
        libc::malloc_trim(0);
    }
}
