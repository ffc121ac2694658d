//! The two threads of a node's group store. What they do is in [`crate::store::groups`], which has no threads or timers.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use super::os::{ReactorHandle, STORAGE_NICENESS};
use crate::clock::Clock;
use crate::stalls::{Cause, Stall, StallSink, WAIT_MIN};
use crate::store::groups::{GroupStore, TICK, Worker};
use crate::system;

/// The threads end by themselves once every reactor has dropped its client.
pub fn spawn_group_store(
    GroupStore { log, state, .. }: GroupStore,
    cores: &[usize],
    reactors: &Arc<[Arc<ReactorHandle>]>,
    clock: Clock,
    stalls: StallSink,
) -> io::Result<[JoinHandle<()>; 2]> {
    // Every confirm waits for the log thread, and none for the state thread.
    Ok([
        spawn("group-log", log, STORAGE_NICENESS, cores, reactors, clock, stalls)?,
        spawn("group-state", state, 0, cores, reactors, clock, StallSink::default())?,
    ])
}

fn spawn(
    name: &str,
    worker: impl Worker + Send + 'static,
    niceness: i32,
    cores: &[usize],
    reactors: &Arc<[Arc<ReactorHandle>]>,
    clock: Clock,
    stalls: StallSink,
) -> io::Result<JoinHandle<()>> {
    let (cores, reactors) = (cores.to_vec(), reactors.clone());
    thread::Builder::new().name(name.into()).spawn(move || {
        // If pinning fails the thread still works, but it may take processor time from a reactor.
        let _ = system::pin(&cores);
        system::use_short_slices(niceness);
        serve(worker, &|reactor| reactors[reactor].wake_if_sleeping(), clock, &stalls);
    })
}

fn serve(mut worker: impl Worker, wake: &dyn Fn(usize), clock: Clock, stalls: &StallSink) {
    worker.waker().register();
    let (mut next_tick, mut should_nap) = (None, false);
    while !worker.is_abandoned() {
        let began = clock.now();
        let has_worked = worker.step(wake);
        let now = clock.now();
        if has_worked && now - began >= WAIT_MIN {
            stalls.report(Stall::new(began, now, Cause::SlowSync { reactor: None }));
        }
        next_tick = worker.needs_tick().then(|| next_tick.unwrap_or(now + TICK));
        if next_tick.take_if(|due| *due <= now).is_some() {
            worker.tick(wake);
        } else if has_worked {
            should_nap = true;
        } else if std::mem::take(&mut should_nap) {
            worker.waker().nap();
        } else if let Some(due) = next_tick {
            thread::park_timeout(due - now);
        } else {
            thread::park();
        }
    }
    worker.close();
}
