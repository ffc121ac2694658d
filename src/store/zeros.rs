//! Writes zeros ahead of a log's records, for a store's log and the group store's. A sync of blocks that exist already
//! is much quicker than one that makes a file grow.

use std::io;

use super::fs::File;
use super::layout::Sizes;

/// What is written in one call. The kernel caches a file in pieces of the size that it was first written in. With
/// pieces of 4 KiB large batches take twice the CPU, and with much larger ones small syncs slow down.
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// The file has been written up to `prewritten`, and its records end at `used`. Returns whether it got more zeros,
/// which the caller then syncs.
pub fn write_ahead(
    file: &dyn File,
    prewritten: &mut u64,
    used: u64,
    last_sync_bytes: u64,
    sizes: Sizes,
) -> io::Result<bool> {
    // Large batches lose more to the second write of every byte than they gain at their syncs.
    if last_sync_bytes > sizes.step_bytes / 8 || *prewritten >= sizes.file_bytes.min(used + sizes.step_bytes / 2) {
        return Ok(false);
    }
    let end = *prewritten + sizes.step_bytes;
    while *prewritten < end {
        let count = (end - *prewritten).min(ZEROS.len() as u64);
        file.write(*prewritten, &ZEROS[..count as usize])?;
        *prewritten += count;
    }
    Ok(true)
}
