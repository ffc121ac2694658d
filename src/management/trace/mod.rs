//! The control thread's part in a trace. [`part`] collects the steps of this node's reactors. On the node that was asked,
//! [`timeline`] puts all nodes' steps in one order, and [`journeys`] finds the message that each belongs to.

pub mod journeys;
pub mod part;
pub mod timeline;
