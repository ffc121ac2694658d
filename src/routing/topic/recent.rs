//! Whole keys that were routed lately, with their destinations. Most publishers use the same keys again and again.
//!
//! The automaton takes two lookups for each word, in tables that outgrow the core's cache. This takes one for a key.

use std::hash::BuildHasher;

use foldhash::HashMap;

use super::span::Span;

#[derive(Debug)]
pub struct Recent<D> {
    /// By the hash of a key, its text and its destinations. Of two keys that collide, the later one stays.
    entries: HashMap<u64, (Span, Span)>,
    texts: Vec<u8>,
    targets: Vec<D>,
    /// The most bytes that the entries may take. It starts afresh when they would take more.
    allowance: usize,
}

impl<D: Copy> Recent<D> {
    const ENTRY_BYTES: usize = size_of::<(u64, (Span, Span))>();

    pub fn new(allowance: usize) -> Self {
        Self { entries: HashMap::default(), texts: Vec::new(), targets: Vec::new(), allowance }
    }

    pub fn bytes(&self) -> usize {
        self.entries.len() * Self::ENTRY_BYTES + self.texts.len() + size_of_val(self.targets.as_slice())
    }

    /// Appends a key's destinations. `find` does that for a key that is not known.
    #[inline]
    pub fn route(&mut self, key: &[u8], out: &mut Vec<D>, find: impl FnOnce(&mut Vec<D>)) {
        let hash = self.entries.hasher().hash_one(key);
        if let Some((_, targets)) = self.entries.get(&hash).filter(|(text, _)| self.texts[text.range()] == *key) {
            return out.extend_from_slice(&self.targets[targets.range()]);
        }
        let start = out.len();
        find(out);
        self.remember(hash, key, &out[start..]);
    }

    fn remember(&mut self, hash: u64, key: &[u8], targets: &[D]) {
        let bytes = Self::ENTRY_BYTES + key.len() + size_of_val(targets);
        if self.bytes() + bytes > self.allowance {
            self.entries.clear();
            self.texts.clear();
            self.targets.clear();
        }
        if bytes <= self.allowance {
            self.entries.insert(hash, (Span::append(&mut self.texts, key), Span::append(&mut self.targets, targets)));
        }
    }
}
