//! Tests of the whole store, and the rig that they share.

mod crashes;
mod model;
