//! One store's write-ahead log: a series of files, numbered by generation.
//!
//! Records collect in a buffer, and are written to the *active* file. A full file is *sealed*. When nothing needs the
//! oldest sealed file any more, it *retires*, and is either removed or *recycled*: renamed to a later generation and
//! written over. A sync of blocks that exist already is much quicker than one that makes a file grow.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::{Arc, Weak};

use crate::store::fs::{File, remove_if_exists, unlink};
use crate::store::layout::{Layout, LogName};
use crate::store::record::{MARK_BYTES, Mark, Records};
use crate::store::zeros::write_ahead;

/// Retired files that wait to be used again. Two cover the swing of a steady flow.
const RECYCLED_MAX: usize = 2;

/// The file that is being written.
struct Active {
    name: LogName,
    file: Box<dyn File>,
    /// Everything before this offset is safe. The log's `records` belong here.
    synced: u64,
    /// Up to here the file has been written before, so a sync need not update its metadata.
    prewritten: u64,
    /// A write or sync failed, so nothing past `synced` can be trusted.
    failed: bool,
}

pub struct Log {
    /// This file ends at its next sync, however short it is.
    pub full_generation: Option<u32>,
    layout: Layout,
    /// That of the definitions. Every mark repeats it.
    identity: u64,
    /// A mark, and then every record since the last sync. After a failure they are written again from here.
    pub records: Records,
    active: Option<Active>,
    /// Full files with their sizes, oldest first.
    sealed: VecDeque<(LogName, u64)>,
    sealed_bytes: u64,
    last_sealed_bytes: u64,
    /// Files that wait to become active. They have their new names, under which their old records fail the checksum.
    recycled: VecDeque<LogName>,
    /// The last file that was removed. It has its blocks, and a descriptor, until the pager drops it.
    removed: Option<Weak<dyn File>>,
    /// How many files may be removed without waiting for the pager: one for each that was sealed since the last batch's
    /// upkeep. The pager takes one file for each batch at best, and a batch of large messages seals several.
    direct_removals: usize,
    /// The last name that was given out.
    newest: LogName,
    generation: u64,
    /// The oldest generation whose file was named or removed since the directory was synced.
    renamed: Option<u64>,
    /// The generation in the last Retire record. The next start does not expect the files up to it.
    retired: u64,
    /// The revision in the last Revision record, and the generation of the file that has the record.
    noted: (u64, u64),
    /// The size of what the last sync made safe.
    last_sync_bytes: u64,
}

impl Log {
    /// Creates no file until there is something to write.
    pub fn new(layout: Layout, identity: u64, epoch: u64, store: usize) -> Self {
        let mut records = Records::new(layout.sizes.step_bytes);
        records.set_mark(Mark::default());
        Self {
            full_generation: None,
            layout,
            identity,
            records,
            active: None,
            sealed: VecDeque::new(),
            sealed_bytes: 0,
            last_sealed_bytes: 0,
            recycled: VecDeque::new(),
            removed: None,
            direct_removals: 0,
            newest: LogName { epoch, store: store as u64, generation: 0, salt: 0, used: false },
            generation: 1,
            renamed: None,
            retired: 0,
            noted: (0, 0),
            last_sync_bytes: 0,
        }
    }

    /// A record that is added now lands in the file of this generation, or a later one.
    pub fn generation(&self) -> u32 {
        self.generation as u32
    }

    pub fn sealed_bytes(&self) -> u64 {
        self.sealed_bytes
    }

    pub fn unsynced_bytes(&self) -> u64 {
        self.records.size() - MARK_BYTES as u64
    }

    /// Lets the next start notice if the definitions have fallen behind the log.
    pub fn note_revision(&mut self, revision: u64) {
        if revision > 0 && self.noted != (revision, self.generation) {
            self.records.revision(revision);
            self.noted = (revision, self.generation);
        }
    }

    pub fn retired(&self) -> u32 {
        self.retired as u32
    }

    /// Once this is synced, the next start will not report the files up to `generation` as lost.
    pub fn retire(&mut self, generation: u32) {
        self.retired = generation.into();
        self.records.retire(self.retired);
    }

    /// Hands the records to the operating system, so that they outlive the process but not the power.
    /// A failure loses the unsynced records that add entries. The other records wait for the next attempt.
    pub fn write(&mut self) -> io::Result<()> {
        if self.unsynced_bytes() == 0 {
            return Ok(());
        }
        self.activate().and_then(|()| self.write_records()).inspect_err(|_| self.fail())
    }

    /// Makes the records safe. It fails as [`Log::write`] does.
    pub fn sync(&mut self) -> io::Result<()> {
        if self.unsynced_bytes() == 0 {
            return Ok(());
        }
        self.write()?;
        self.sync_file()?;
        if let Some(active) = &mut self.active {
            active.synced += self.records.written_bytes();
            // The new name tells recovery to expect records in the file. It reads them under either name, so the
            // rename needs no sync, and if it fails the next sync tries again.
            let used = LogName { used: true, ..active.name };
            if active.name != used
                && self.layout.fs.rename(&self.layout.log(active.name), &self.layout.log(used)).is_ok()
            {
                active.name = used;
                self.renamed = Some(self.renamed.map_or(used.generation, |oldest| oldest.min(used.generation)));
            }
        }
        self.last_sync_bytes = self.records.written_bytes();
        self.records.clear();
        self.records.shrink_to(self.layout.sizes.file_bytes / 2);
        self.records.set_mark(Mark::default());
        // The next mark goes out at once, so that damage to this batch is not taken for a torn tail.
        // If it fails, it goes with the next batch, which reports the cause.
        let _ = self.write_records();
        let is_full = self.active.as_ref().is_some_and(|active| active.synced >= self.layout.sizes.file_bytes);
        if is_full || (self.active.is_some() && self.full_generation == Some(self.generation())) {
            self.seal();
        }
        Ok(())
    }

    /// Makes the last mark safe as well. Returns the last file that has records, and how far they go.
    pub fn close(&mut self) -> io::Result<Option<(LogName, u64)>> {
        self.sync()?;
        self.sync_file()?;
        let active = self.active.as_ref().map(|active| (active.name, active.synced));
        Ok(active.filter(|(_, bytes)| *bytes > 0).or(self.sealed.back().copied()))
    }

    fn sync_file(&mut self) -> io::Result<()> {
        self.active.as_ref().map_or(Ok(()), |active| active.file.sync()).inspect_err(|_| self.fail())
    }

    fn write_records(&mut self) -> io::Result<()> {
        let active = self.active.as_mut().expect("a file was activated");
        if self.records.written_bytes() == 0 {
            let (salt, synced) = (active.name.salt, active.synced);
            self.records.set_mark(Mark {
                salt,
                synced,
                synced_before: self.last_sealed_bytes,
                identity: self.identity,
            });
        }
        self.records.write(&*active.file, active.synced, active.name.seed())?;
        active.prewritten = active.prewritten.max(active.synced + self.records.written_bytes());
        Ok(())
    }

    /// Forgets the messages of a failed write or sync, and goes back to the last sync.
    fn fail(&mut self) {
        self.records.drop_entries();
        if let Some(active) = &mut self.active {
            active.failed = true;
            // The unsynced bytes may be in the kernel's cache and not on the disk. If they stayed, the next process
            // would recover messages that a power cut can still take. `activate` repeats this until it works.
            let _ = active.file.truncate(active.synced);
        }
    }

    /// Gets a file ready for writing.
    fn activate(&mut self) -> io::Result<()> {
        if let Some(active) = self.active.as_mut().filter(|active| active.failed) {
            active.file.truncate(active.synced)?;
            active.file.sync()?;
            (active.prewritten, active.failed) = (active.synced, false);
            // The disk may be full. A recycled file has its blocks already, so the log goes on there.
            if active.synced > 0 && !self.recycled.is_empty() {
                self.seal();
            }
        }
        if self.active.is_some() {
            return Ok(());
        }
        if self.recycled.is_empty() {
            let name = self.next_name();
            self.layout.fs.create(&self.layout.log(name))?;
            self.add_recycled(name);
        }
        let name = self.recycled[0];
        self.sync_names(name.generation)?;
        let file = self.layout.fs.open(&self.layout.log(name))?;
        self.active = Some(Active { name, prewritten: file.size()?, file, synced: 0, failed: false });
        self.recycled.pop_front();
        Ok(())
    }

    fn seal(&mut self) {
        let Active { name, synced, .. } = self.active.take().expect("only an active file is sealed");
        debug_assert_eq!(name.generation, self.generation);
        self.sealed.push_back((name, synced));
        self.sealed_bytes += synced;
        self.last_sealed_bytes = synced;
        self.generation += 1;
        self.direct_removals += 1;
        self.records.rewind();
    }

    fn next_name(&self) -> LogName {
        LogName { generation: self.newest.generation + 1, salt: RandomState::new().hash_one(0), ..self.newest }
    }

    fn add_recycled(&mut self, name: LogName) {
        self.recycled.push_back(name);
        self.newest = name;
        self.renamed.get_or_insert(name.generation);
    }

    /// Syncs the directory, if a file of this generation or an older one was named or removed since the last time.
    fn sync_names(&mut self, up_to_generation: u64) -> io::Result<()> {
        if self.renamed.is_some_and(|oldest| oldest <= up_to_generation) {
            self.layout.fs.sync_dir(&self.layout.logs())?;
            self.renamed = None;
        }
        Ok(())
    }

    fn would_recycle_oldest(&self) -> bool {
        self.recycled.len() < RECYCLED_MAX
            && self.sealed.front().is_some_and(|(_, bytes)| *bytes < 2 * self.layout.sizes.file_bytes)
    }

    /// Removed files wait for the pager one at a time, since each takes a descriptor.
    fn pager_has_removed_file(&self) -> bool {
        self.removed.as_ref().is_some_and(|file| file.strong_count() > 0)
    }

    pub fn can_release_oldest(&self) -> bool {
        self.would_recycle_oldest() || !self.pager_has_removed_file() || self.direct_removals > 0
    }

    /// Ends a batch's upkeep. Otherwise all the files of a backlog could be removed directly when it is drained.
    pub fn forget_direct_removals(&mut self) {
        self.direct_removals = 0;
    }

    /// Recycles or removes the oldest sealed file. Whatever was live in it must be synced in a later file, and so must
    /// the record of [`Log::retire`].
    ///
    /// A removed file is returned open, unless the pager still has the last one. Closing it frees its blocks, which
    /// holds up the thread that syncs.
    pub fn release_oldest(&mut self) -> io::Result<Option<Arc<dyn File>>> {
        let &(name, bytes) = self.sealed.front().expect("every generation before the active one is sealed");
        debug_assert!(name.generation <= self.retired);
        // Files must vanish in order, or a message could outlive the record of its removal.
        self.sync_names(name.generation)?;
        let (path, mut removed) = (self.layout.log(name), None);
        if self.would_recycle_oldest() {
            let recycled = self.next_name();
            self.layout.fs.rename(&path, &self.layout.log(recycled))?;
            self.add_recycled(recycled);
        } else if self.pager_has_removed_file() {
            remove_if_exists(&*self.layout.fs, &path)?;
            self.direct_removals -= 1;
        } else {
            removed = unlink(&*self.layout.fs, &path)?.map(Arc::from);
            self.removed = removed.as_ref().map(Arc::downgrade);
        }
        self.renamed = Some(name.generation);
        self.sealed.pop_front();
        self.sealed_bytes -= bytes;
        Ok(removed)
    }

    /// Writes zeros ahead of the records, so that the next syncs do not have to make the file grow.
    pub fn prewrite(&mut self) -> io::Result<()> {
        let sizes = self.layout.sizes;
        let Some(active) = self.active.as_mut().filter(|active| !active.failed) else { return Ok(()) };
        let used = active.synced + self.records.written_bytes();
        let has_written = write_ahead(&*active.file, &mut active.prewritten, used, self.last_sync_bytes, sizes)?;
        if has_written { self.sync_file() } else { Ok(()) }
    }
}
