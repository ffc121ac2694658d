//! The allocator of the unit tests. It counts for each thread, so tests that run side by side do not disturb each other.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::collections::memory::allocation_bytes;

thread_local! {
    /// What this thread has allocated and not freed, and how often it has called the allocator.
    pub static HELD_BYTES: Cell<isize> = const { Cell::new(0) };
    pub static CALLS: Cell<usize> = const { Cell::new(0) };
    /// The largest block that it has allocated or freed.
    pub static LARGEST_BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

fn count(layout: Layout, sign: isize) {
    HELD_BYTES.set(HELD_BYTES.get() + sign * allocation_bytes(layout.size()).cast_signed());
    CALLS.set(CALLS.get() + 1);
    LARGEST_BYTES.set(LARGEST_BYTES.get().max(layout.size()));
}

// SAFETY: the system's allocator does all the work, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout, 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(layout, -1);
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;
