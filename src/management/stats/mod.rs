//! The numbers that the API and the metrics show.
//!
//! Reactors only count. Here the `sampler` compares readings of their counters, `rates` keeps the last few differences,
//! and `history` keeps a day of totals. The other files give counters the names and units of the API.

pub mod churn;
pub mod counts;
pub mod gauges;
pub mod history;
pub mod latency;
pub mod rates;
pub mod sampler;
