//! The changes of one job, on their way from the writer to every copy of the catalog.
//!
//! A job can have a million changes, and each may hold the last reference to a deleted definition. If they were one
//! shared vector, the last reactor to finish would free them all in one turn. So they are a list of small shared chunks,
//! and each reader lets go of a chunk as soon as it has passed it.

use std::sync::{Arc, OnceLock};

use super::definition::Change;
use crate::logging::Actor;

const CHUNK_LEN: usize = if cfg!(test) { 4 } else { 64 };

#[derive(Debug)]
struct Chunk {
    /// There is at least one.
    changes: Vec<Change>,
    /// It is set before any reader gets the list, if at all.
    next: OnceLock<Arc<Chunk>>,
}

/// A list that is dropped unread is freed in a loop, since a recursion could overflow the stack.
impl Drop for Chunk {
    fn drop(&mut self) {
        while let Some(mut next) = self.next.take().and_then(Arc::into_inner) {
            self.next = std::mem::take(&mut next.next);
        }
    }
}

/// The changes that one reader has yet to apply. A clone is another reader, and is cheap at any length.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    chunk: Option<Arc<Chunk>>,
    position: usize,
    /// Who has made them, if this node is to log them.
    pub author: Option<Arc<Actor>>,
}

impl Changes {
    pub fn with_author(self, author: Option<Actor>) -> Self {
        Self { author: author.map(Arc::new), ..self }
    }
}

impl Iterator for Changes {
    type Item = Change;

    fn next(&mut self) -> Option<Change> {
        let chunk = self.chunk.as_ref()?;
        let change = chunk.changes[self.position].clone();
        self.position += 1;
        if self.position == chunk.changes.len() {
            (self.chunk, self.position) = (chunk.next.get().cloned(), 0);
        }
        Some(change)
    }
}

#[derive(Debug, Default)]
pub(super) struct ChangesBuilder {
    first: Option<Arc<Chunk>>,
    last: Option<Arc<Chunk>>,
    /// The changes after those of the last chunk.
    open: Vec<Change>,
}

impl ChangesBuilder {
    pub fn push(&mut self, change: Change) {
        if self.open.len() == CHUNK_LEN {
            self.close_chunk();
        }
        self.open.push(change);
    }

    pub fn finish(mut self) -> Changes {
        if !self.open.is_empty() {
            self.close_chunk();
        }
        Changes { chunk: self.first, position: 0, author: None }
    }

    fn close_chunk(&mut self) {
        let chunk = Arc::new(Chunk { changes: std::mem::take(&mut self.open), next: OnceLock::new() });
        match self.last.replace(chunk.clone()) {
            Some(previous) => previous.next.set(chunk).expect("it was the last"),
            None => self.first = Some(chunk),
        }
    }
}
