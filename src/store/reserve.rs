//! A file that holds disk space back, so that a full disk can still be emptied through the broker.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::error::Error;
use super::fs::{discard, is_full};
use super::layout::Layout;

pub struct Reserve {
    layout: Layout,
    path: PathBuf,
    spent: AtomicBool,
    /// Stores take turns to change the file.
    turn: Mutex<()>,
}

impl Reserve {
    pub fn new(layout: Layout) -> Self {
        let path = layout.root.join("reserve");
        let whole = layout.fs.open(&path).and_then(|file| file.size()).is_ok_and(|n| n >= layout.sizes.reserve_bytes);
        Self { layout, path, spent: AtomicBool::new(!whole), turn: Mutex::new(()) }
    }

    /// While it is spent, the space is for removals, and nothing new is stored.
    pub fn is_spent(&self) -> bool {
        self.spent.load(Ordering::Relaxed)
    }

    /// Gives up the space if `error` says that the disk is full.
    pub fn spend_on(&self, error: &io::Error) {
        if !is_full(error) {
            return;
        }
        let _turn = self.turn.lock();
        if !self.spent.swap(true, Ordering::Relaxed) {
            tracing::error!(
                "the disk of {:?} is full, so nothing new is stored: free some space, or consume or purge queues",
                self.layout.root
            );
        }
        // If this fails, the next write that finds no space tries again.
        let _ = discard(&*self.layout.fs, &self.path);
    }

    /// The same for the errors of the definitions. Returns whether the disk was full.
    pub fn spend_for(&self, error: &Error) -> bool {
        let Error::Io { cause, .. } = error else { return false };
        self.spend_on(cause);
        is_full(cause)
    }

    /// Takes the space back once there is more than enough.
    pub fn restore(&self) {
        if !self.is_spent() {
            return;
        }
        let _turn = self.turn.lock();
        let (fs, bytes) = (&self.layout.fs, self.layout.sizes.reserve_bytes);
        if self.is_spent() && self.free_bytes() >= bytes + bytes / 2 {
            match fs.create(&self.path).and_then(|file| file.allocate(bytes)) {
                Ok(()) => self.spent.store(false, Ordering::Relaxed),
                Err(_) => drop(discard(&**fs, &self.path)),
            }
        }
    }

    /// Whether moving `bytes` to free a file leaves room for removals meanwhile.
    pub fn allows_moving(&self, bytes: u64) -> bool {
        bytes == 0 || !self.is_spent() || self.free_bytes() >= bytes + self.layout.sizes.reserve_bytes / 4
    }

    /// When the system cannot tell, the writes themselves have to.
    fn free_bytes(&self) -> u64 {
        self.layout.fs.free_bytes(&self.layout.root).unwrap_or(u64::MAX)
    }
}
