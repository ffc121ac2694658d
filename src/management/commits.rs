//! Carries each committed change of definitions from the definitions writer to the control thread, which applies it to
//! its own copy of the catalog.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use tokio::sync::Notify;

use crate::catalog::Changes;
use crate::shard::Observer;

/// Commits wait for the next request or tick, since waking the control thread for each would slow every declare.
/// After this many it is woken all the same, or the memory that they hold would grow with their rate.
const COMMITS_PER_WAKE: usize = 256;

pub struct Commits {
    pub(super) waiting: mpsc::Receiver<Changes>,
    pub(super) backlog: Arc<Notify>,
    /// Makes every commit wake the control thread, for the sake of links.
    pub(super) is_urgent: Arc<AtomicBool>,
}

impl Commits {
    pub fn open() -> (Observer, Self) {
        let ((sender, waiting), backlog) = (mpsc::channel(), Arc::new(Notify::new()));
        let (wake, mut count) = (backlog.clone(), 0);
        let is_urgent = Arc::new(AtomicBool::new(false));
        let must_wake = is_urgent.clone();
        let observer = move |commit| {
            count = (count + 1) % COMMITS_PER_WAKE;
            // Nobody receives once the control thread has stopped.
            if sender.send(commit).is_ok() && (count == 0 || must_wake.load(Relaxed)) {
                wake.notify_one();
            }
        };
        (Box::new(observer), Self { waiting, backlog, is_urgent })
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_pile_of_commits_wakes_the_control_thread_and_a_few_do_not() {
        let (mut observer, commits) = Commits::open();
        let mut is_woken_by = |count| {
            (0..count).for_each(|_| observer(Changes::default()));
            block_on(poll_once(commits.backlog.notified())).is_some()
        };
        assert_eq!([255, 1, 255, 1].map(&mut is_woken_by), [false, true, false, true]);
        assert_eq!(commits.waiting.try_iter().count(), 512);
    }
}
