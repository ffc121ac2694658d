//! Histograms of nanoseconds as the API shows them, in microseconds.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::context::times::{Bucket, TimeCounts};

pub const QUANTILES: [f64; 5] = [0.5, 0.9, 0.99, 0.999, 1.0];

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub count: u64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
    /// Each upper bound, with the count between it and the bound before.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    buckets: Vec<(f64, u64)>,
}

pub fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

impl Summary {
    /// `nanos` are the times at the [`QUANTILES`].
    pub fn new(count: u64, nanos: [u64; QUANTILES.len()]) -> Self {
        let [p50, p90, p99, p999, max] = nanos.map(|nanos| nanos as f64 / 1e3);
        Self { count, p50, p90, p99, p999, max, buckets: Vec::new() }
    }

    pub fn of_counts(counts: &TimeCounts, with_buckets: bool) -> Option<Self> {
        let buckets =
            counts.iter().filter(|_| with_buckets).map(|(bucket, count)| (bucket.highest() as f64 / 1e3, count));
        let summary = Self::new(counts.count(), QUANTILES.map(|share| counts.at_quantile(share).highest()));
        (!counts.is_empty()).then(|| Self { buckets: buckets.collect(), ..summary })
    }
}

pub fn summary(histogram: &Histogram<u64>) -> Option<Summary> {
    (!histogram.is_empty()).then(|| Summary::new(histogram.len(), QUANTILES.map(|at| histogram.value_at_quantile(at))))
}

/// A summary with its buckets.
pub fn distribution(histogram: &Histogram<u64>) -> Option<Summary> {
    let buckets = histogram.iter_recorded().map(|it| (it.value_iterated_to() as f64 / 1e3, it.count_at_value()));
    summary(histogram).map(|summary| Summary { buckets: buckets.collect(), ..summary })
}

/// The sum of all that it has recorded.
pub fn total_seconds(histogram: &Histogram<u64>) -> f64 {
    histogram.mean() * histogram.len() as f64 / 1e9
}

/// The same for counts. Each time is taken to be in the middle of its bucket.
pub fn sum_of_seconds(counts: &TimeCounts) -> f64 {
    let sum =
        |sum, (bucket, count): (Bucket, u64)| sum + bucket.lowest().midpoint(bucket.highest()) as f64 * count as f64;
    counts.iter().fold(0.0, sum) / 1e9
}
