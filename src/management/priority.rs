//! Lets scrapes and health checks go ahead of long listings, with which they share the control thread.
//!
//! Long work is done in slices. Between two, the thread turns to whatever has arrived, and work that is not urgent
//! waits while some that is urgent is under way.

use std::time::{Duration, Instant};

use tokio::sync::{Mutex, watch};

/// How long work goes on before it lets other work in.
const SLICE: Duration = Duration::from_micros(500);
/// All work that is not urgent shares one slice this often, so that a stream of scrapes cannot stop it.
const WAIT_MAX: Duration = Duration::from_millis(10);

tokio::task_local! {
    /// It is set while a task does urgent work.
    static URGENT: ();
}

#[derive(Default)]
pub struct Priority {
    /// Each piece of urgent work holds a receiver.
    urgent: watch::Sender<()>,
    /// Other work waits in line for this. If each piece had a timer of its own, many would fill the thread together.
    next_slice: Mutex<()>,
}

impl Priority {
    pub async fn urgently<T>(&self, work: impl Future<Output = T>) -> T {
        let _under_way = self.urgent.subscribe();
        URGENT.scope((), work).await
    }

    /// Waits for the urgent work of others, unless the caller's own is urgent.
    async fn give_way(&self) {
        if !self.urgent.is_closed() && URGENT.try_with(|()| ()).is_err() {
            let _first_in_line = self.next_slice.lock().await;
            let _ = tokio::time::timeout(WAIT_MAX, self.urgent.closed()).await;
        }
    }

    pub fn slices(&self) -> Slices<'_> {
        Slices { priority: self, began: Instant::now() }
    }
}

/// Cuts a long loop into slices.
pub struct Slices<'a> {
    priority: &'a Priority,
    began: Instant,
}

impl Slices<'_> {
    /// To be called for each step of the loop.
    pub async fn step(&mut self) {
        if self.began.elapsed() >= SLICE {
            tokio::task::yield_now().await;
            self.priority.give_way().await;
            self.began = Instant::now();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn listings_take_turns_for_the_slices_that_urgent_work_leaves() {
        let (priority, began) = (Priority::default(), Instant::now());
        let _under_way = priority.urgent.subscribe();
        tokio::join!(priority.give_way(), priority.give_way(), priority.give_way());
        assert!(began.elapsed() >= 3 * WAIT_MAX);
    }
}
