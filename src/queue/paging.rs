//! What every part of a queue needs in order to move entries to disk and back.
//!
//! To *evict* is to drop an entry's message from memory and keep the entry; to *read* is to get the message back. To
//! *spill* is to move whole entries to disk as a [`Page`]; to *load* is to get them back. `docs/memory.md` has the rules.

use std::time::Duration;

use super::effects::QueueEffects;
use crate::message::{Entry, Page};
use crate::time::Time;

/// What a queue may have in memory of its ready messages, and again of its delayed ones, however much is free. It
/// keeps each collection small enough to grow within a turn.
pub const MEMORY_MAX: usize = 16 << 20;
/// The entries in a page that is cut in the order of deadlines. One page of each such series stays in memory while its
/// deadlines pass, so they are smaller than other pages.
pub const SORTED_PAGE_ENTRIES: usize = if cfg!(test) { 4 } else { 256 };
/// What is due this soon is not worth a trip to the disk.
pub const SOON: Duration = Duration::from_millis(250);

/// What a page takes in memory, in its queue and in the store.
pub const PAGE_BYTES: usize = 450;
/// No queue is asked to hold less. Its first page takes about as much, so there would be nothing to gain.
pub const KEPT_BYTES_MIN: usize = 1024;

/// Moves entries to disk, and returns the page that they now are. `due` is for [`Page::due`].
pub fn spill(entries: Vec<Entry>, due: Option<Time>, effects: &mut impl QueueEffects) -> Page {
    let first = entries.first().expect("a page is never empty");
    let mut page = Page {
        first_seq: first.seq,
        level: first.level,
        count: entries.len() as u32,
        body_bytes: 0,
        enqueued: Time::NEVER,
        expires: Time::NEVER,
        due,
        end: 0,
    };
    for entry in &entries {
        page.body_bytes += u64::from(entry.body_len);
        page.enqueued = page.enqueued.min(entry.enqueued);
        page.expires = page.expires.min(entry.expires);
        page.end = page.end.max(if due.is_some() { entry.due.min(entry.expires).0 } else { entry.seq });
    }
    effects.spill(entries);
    page
}

/// Returns how many bytes that frees.
pub fn evict(entry: &mut Entry, effects: &mut impl QueueEffects) -> usize {
    let Some(message) = entry.message.take() else { return 0 };
    let bytes = message.memory_bytes();
    entry.is_tracked = true;
    effects.evict(entry.seq, message);
    bytes
}

/// An entry has left its queue for good.
#[inline]
pub fn forget(entry: &Entry, effects: &mut impl QueueEffects) {
    if entry.is_tracked {
        effects.remove(entry.seq);
    }
}
