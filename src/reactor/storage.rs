//! A reactor's storage thread. It has one batch at a time, and does its own upkeep between batches.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rtrb::{Consumer, Producer, RingBuffer};

use super::rings::Door;
use super::system;
use crate::store::{Batch, Store};

pub struct Storage {
    requests: Producer<Batch>,
    /// Each with how long it took, if anybody waited for its sync.
    results: Consumer<(Batch, Option<Duration>)>,
    thread: JoinHandle<()>,
    pub is_busy: bool,
}

impl Storage {
    pub fn spawn(store: Store, name: String, cores: Vec<usize>, door: Arc<Door>) -> io::Result<Self> {
        let ((requests, inbound), (outbound, results)) = (RingBuffer::new(1), RingBuffer::new(1));
        let thread = thread::Builder::new().name(name).spawn(move || {
            // It works on any core, only with less room for the reactors.
            let _ = system::pin(&cores);
            serve(store, inbound, outbound, &door);
        })?;
        Ok(Self { requests, results, thread, is_busy: false })
    }

    /// The thread has no other batch, so there is room.
    pub fn submit(&mut self, batch: Batch) {
        self.is_busy = self.requests.push(batch).is_ok();
        self.thread.thread().unpark();
    }

    #[inline]
    pub fn has_result(&self) -> bool {
        self.is_busy && !self.results.is_empty()
    }

    #[inline]
    pub fn take_result(&mut self) -> Option<(Batch, Option<Duration>)> {
        self.results.pop().ok().inspect(|_| self.is_busy = false)
    }

    pub fn close(self) {
        drop(self.requests);
        self.thread.thread().unpark();
        if let Err(panic) = self.thread.join() {
            std::panic::resume_unwind(panic);
        }
    }
}

fn serve(
    mut store: Store,
    mut requests: Consumer<Batch>,
    mut results: Producer<(Batch, Option<Duration>)>,
    door: &Door,
) {
    loop {
        if let Ok(mut batch) = requests.pop() {
            let started = Instant::now();
            store.run(&mut batch);
            let took = batch.sync.then(|| started.elapsed());
            if results.push((batch, took)).is_ok() {
                door.ring();
            }
        } else if requests.is_abandoned() {
            return store.close();
        } else if !store.maintain() {
            thread::park();
        }
    }
}
