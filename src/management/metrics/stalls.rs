//! The counters of stalls, by cause.

use super::text::Page;
use crate::management::node::Node;

pub fn write(node: &Node, page: &mut Page) {
    let totals = node.stalls.totals(node.clock.now());
    page.family("leveret_stalls_total", "counter", "Times that clients had to wait for the broker");
    totals.clone().for_each(|(cause, total)| page.sample(&[("cause", cause)], total.count));
    page.family("leveret_stall_seconds_total", "counter", "The length of all stalls together");
    totals.for_each(|(cause, total)| page.sample(&[("cause", cause)], total.length.as_secs_f64()));
}
