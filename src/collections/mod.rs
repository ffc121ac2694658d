//! The containers that the broker's state lives in.

mod ledger;
mod slots;

pub use ledger::Ledger;
pub use slots::{Annex, Key, Slots};
