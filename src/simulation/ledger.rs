//! The definitions whose outcome a cluster's run keeps track of, and the checks of a catalog against them.
//!
//! Clients on all nodes declare *contested* names, each in one of two variants, and nobody deletes those. An operator
//! puts numbered parameters, and deletes some. No name is used twice, so each answer settles for good what every
//! catalog must have.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::amqp::Value;
use crate::catalog::{Catalog, Change, Changes, Definition, Parameter};
use crate::seeded::rng::Rng;
use crate::shard::Observer;

/// A contested queue's variant is the value of this argument, and a contested exchange's is its place in the types.
pub const VARIED_ARGUMENT: &str = "x-max-length";
pub const EXCHANGE_TYPES: [&str; 2] = ["direct", "fanout"];

#[derive(Default)]
struct Contested {
    is_queue: bool,
    /// The variant that got an `-ok`.
    winner: Option<usize>,
    /// A node that held a lease gave that `-ok`, so it holds on all that have one.
    is_released: bool,
    /// The variant that was refused as inequivalent.
    loser: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Its last job has no answer, or failed and may still take effect.
    Unknown,
    Present,
    Absent,
}

#[derive(Default)]
pub struct Ledger {
    /// Removing a node deletes its queues, so a run that may do so contests only exchanges.
    pub contests_queues: bool,
    pub parameters: Vec<Presence>,
    /// An answer has come since the catalogs were last checked.
    pub has_news: bool,
    contested: Vec<Contested>,
}

pub fn contested_name(index: usize) -> String {
    format!("c{index}")
}

pub fn is_contested(name: &[u8]) -> bool {
    name.starts_with(b"c")
}

/// Some are longer than an entry of the log is in tests.
pub fn parameter(index: usize) -> Definition {
    let (name, json) = (format!("n{index}").as_str().into(), format!("\"{}\"", "x".repeat(index % 3 * 400)));
    Definition::Parameter(Arc::new(Parameter::global(name, json)))
}

impl Ledger {
    /// Mostly the latest name, so that declares meet.
    pub fn pick_contested(&mut self, rng: &mut Rng) -> usize {
        if self.contested.is_empty() || rng.one_in(4) {
            self.contested.push(Contested { is_queue: self.contests_queues && rng.one_in(2), ..Contested::default() });
        }
        self.contested.len() - 1
    }

    pub fn is_queue(&self, name: usize) -> bool {
        self.contested[name].is_queue
    }

    pub fn on_declared(&mut self, name: usize, variant: usize, had_lease: bool) {
        let contested = &mut self.contested[name];
        assert_eq!(*contested.winner.get_or_insert(variant), variant, "conflicting declares of c{name} both won");
        contested.is_released |= had_lease;
        self.has_news = true;
    }

    /// A channel was closed while this declare was its oldest request.
    pub fn on_channel_close(&mut self, name: usize, variant: usize, reason: &str) {
        if reason.contains("inequivalent") && reason.contains(&format!("'{}'", contested_name(name))) {
            let loser = self.contested[name].loser.get_or_insert(variant);
            assert_eq!(*loser, variant, "conflicting declares of c{name} both lost");
        }
    }

    fn variant_in(&self, catalog: &Catalog, name: usize) -> Option<usize> {
        let text = contested_name(name);
        if self.is_queue(name) {
            let arguments = catalog.queue_named(b"/", text.as_bytes())?.definition.arguments.view();
            arguments.get(VARIED_ARGUMENT).and_then(Value::as_int).map(|variant| variant as usize)
        } else {
            let kind = catalog.exchange_named(b"/", text.as_bytes())?.definition.type_name();
            EXCHANGE_TYPES.iter().position(|it| *it == kind)
        }
    }

    /// Checks a catalog of a node that holds a lease.
    pub fn check_current(&self, catalog: &Catalog, node: usize) {
        for (name, contested) in self.contested.iter().enumerate().filter(|(_, it)| it.is_released) {
            assert_eq!(self.variant_in(catalog, name), contested.winner, "c{name} does not hold on node {node}");
        }
        for (index, presence) in self.parameters.iter().enumerate().filter(|(_, it)| **it != Presence::Unknown) {
            let key = ("".into(), "".into(), format!("n{index}").as_str().into());
            let is_present = catalog.parameters.contains_key(&key);
            assert_eq!(
                is_present,
                *presence == Presence::Present,
                "the change of n{index} does not hold on node {node}"
            );
        }
    }

    /// Checks a catalog that has all of the log.
    pub fn check_final(&self, catalog: &Catalog, node: usize) {
        self.check_current(catalog, node);
        for (name, contested) in self.contested.iter().enumerate() {
            let variant = self.variant_in(catalog, name);
            assert!(contested.winner.is_none() || variant == contested.winner, "c{name} was declared, and lost");
            let was_refused_rightly = |loser| variant.is_some_and(|it| it != loser);
            assert!(contested.loser.is_none_or(was_refused_rightly), "c{name} was refused for no reason");
        }
    }
}

/// Hears the commits of one process, and checks that no job is carried out twice.
pub fn observer() -> Observer {
    let mut put = BTreeSet::new();
    Box::new(move |changes: Changes| {
        for change in changes {
            if let Change::Put(Definition::Parameter(parameter)) = change {
                assert!(put.insert(parameter.name.clone()), "the job for {} was carried out twice", parameter.name);
            }
        }
    })
}
