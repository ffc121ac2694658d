//! Tries every interleaving of the reactors' wake-ups. A lost one shows as a deadlock.
//!
//! The wake flag is the real one. The ring stands in for `rtrb`, which loom cannot see into, with the same orderings.

#[path = "../../src/reactor/wake_flag.rs"]
mod wake_flag;

use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::{Acquire, Release};
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;
use wake_flag::WakeFlag;

#[derive(Default)]
struct ReactorHandle {
    wake_flag: WakeFlag,
    /// Like an `eventfd`, it remembers a wake-up that came before the wait.
    is_woken: Mutex<bool>,
    waker: Condvar,
}

impl ReactorHandle {
    fn wake_if_sleeping(&self) {
        if self.wake_flag.take_sleeping() {
            *self.is_woken.lock().unwrap() = true;
            self.waker.notify_one();
        }
    }

    fn wait(&self, has_work: impl Fn() -> bool) {
        self.wake_flag.set_sleeping();
        if !has_work() {
            let mut is_woken = self.is_woken.lock().unwrap();
            while !std::mem::take(&mut *is_woken) {
                is_woken = self.waker.wait(is_woken).unwrap();
            }
        }
        self.wake_flag.set_awake();
    }
}

#[derive(Default)]
struct Ring {
    written: AtomicUsize,
    read: AtomicUsize,
    sender: ReactorHandle,
}

impl Ring {
    fn send_all(&self, count: usize, capacity: usize, receiver: &ReactorHandle) {
        // The first goes ahead of the rest, so that the ring can fill while it is being read.
        self.written.store(1, Release);
        receiver.wake_if_sleeping();
        while self.written.load(Acquire) < count {
            let written = count.min(self.read.load(Acquire) + capacity);
            self.written.store(written, Release);
            receiver.wake_if_sleeping();
            if written < count {
                self.sender.wait(|| written < self.read.load(Acquire) + capacity);
            }
        }
    }

    fn left(&self, read: usize) -> usize {
        self.written.load(Acquire) - read
    }

    fn receive(&self, read: &mut usize, budget: usize, capacity: usize) {
        let mut taken = 0;
        while taken < budget && self.left(*read) > 0 {
            (taken, *read) = (taken + 1, *read + 1);
            self.read.store(*read, Release);
        }
        if taken > 0 && wake_flag::may_have_been_full(taken, || self.left(*read), capacity) {
            self.sender.wake_if_sleeping();
        }
    }
}

/// Each of the senders has `count` commands for one receiver, which takes `budget` from a ring in a turn.
fn check(senders: usize, count: usize, capacity: usize, budget: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let handle = Arc::new(ReactorHandle::default());
        let mut rings: Vec<_> = (0..senders).map(|_| (Arc::new(Ring::default()), 0)).collect();
        let spawn = |(ring, _): &(Arc<Ring>, usize)| {
            let (ring, handle) = (ring.clone(), handle.clone());
            thread::spawn(move || ring.send_all(count, capacity, &handle))
        };
        let threads: Vec<_> = rings.iter().map(spawn).collect();
        while rings.iter().any(|(_, read)| *read < count) {
            handle.wait(|| rings.iter().any(|(ring, read)| ring.left(*read) > 0));
            rings.iter_mut().for_each(|(ring, read)| ring.receive(read, budget, capacity));
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(rings.iter().all(|(ring, read)| ring.left(*read) == 0));
    });
}

#[test]
fn a_command_wakes_its_receiver() {
    check(1, 1, 2, 2);
}

#[test]
fn two_senders_share_a_wake_flag() {
    check(2, 1, 2, 2);
}

#[test]
fn room_in_a_full_ring_wakes_its_sender() {
    check(1, 3, 1, 2);
}

#[test]
fn room_in_a_ring_that_is_only_partly_read_wakes_its_sender() {
    check(1, 3, 2, 1);
}
