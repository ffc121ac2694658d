//! Histograms of how long messages waited for a consumer, an acknowledgement or a confirm.

use super::text::{Labels, Page};
use crate::context::times::{STAGES, TimeCounts};
use crate::management::stats::latency::sum_of_seconds;

/// In seconds.
const BOUNDS: [f64; 18] =
    [1e-5, 1e-4, 2.5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0];

/// In the order of `Stage`.
const TOTALS: [(&str, &str); STAGES] = [
    ("leveret_wait_seconds", "How long messages waited for a consumer, in all queues"),
    ("leveret_ack_seconds", "How long messages were held before their acknowledgement, in all queues"),
    ("leveret_confirm_seconds", "From reading a publish to its confirm or nack"),
];

pub fn write_histogram(labels: Labels<'_>, times: &TimeCounts, page: &mut Page) {
    let up_to = |bound: f64| {
        times.iter().take_while(|(bucket, _)| bucket.lowest() as f64 <= bound * 1e9).map(|(_, count)| count).sum()
    };
    page.histogram(labels, BOUNDS.into_iter().map(|bound| (bound, up_to(bound))), sum_of_seconds(times), times.count());
}

pub fn write_totals(times: &[TimeCounts; STAGES], page: &mut Page) {
    for ((name, help), times) in TOTALS.into_iter().zip(times) {
        write_histogram(&[], times, page.family(name, "histogram", help));
    }
}
