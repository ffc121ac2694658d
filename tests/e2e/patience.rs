//! Waiting for what must happen. The limit only turns a hang into a failure, so it is generous.

use std::fmt::Debug;
use std::panic::Location;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn in_time<T>(future: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = Location::caller();
    async move { tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("timed out at {caller}")) }
}

#[track_caller]
pub fn succeeds<T, E: Debug>(future: impl Future<Output = Result<T, E>>) -> impl Future<Output = T> {
    let (caller, outcome) = (Location::caller(), in_time(future));
    async move { outcome.await.unwrap_or_else(|error| panic!("failed at {caller}: {error:?}")) }
}

/// Polls until the probe finds something.
pub async fn eventually<T>(wanted: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {wanted}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
