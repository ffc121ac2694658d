//! What the seeded tests share.

pub mod dice;
pub mod seeds;
