//! When checkpoints are made, what is written for them, and how space is given back.
//!
//! Each checkpoint follows a round of blocks. The round takes all loose entries, *merges* small blocks, which bounds the
//! memory for each entry, and *empties* files that are mostly unused, by copying the rest. A file is removed only once no
//! checkpoint that a start could find refers to it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::SeqCst;

use super::StateWorker;
use crate::ids::QueueId;
use crate::store::fs::is_full;
use crate::store::groups::block::{BLOCK_ENTRIES_MAX, Block, Stored};
use crate::store::groups::block_files::Place;
use crate::store::groups::group::Health;
use crate::store::groups::link::Installed;
use crate::store::groups::state::{Dropped, State};

/// A checkpoint is due when the log has gone this many files past the last.
const LOG_FILES_MAX: u64 = 4;
/// This many small blocks of like size are merged.
const MERGED_MIN: usize = 4;
/// A round reads about this many files' worth for merging and for emptying, so that no request waits long for it.
const ROUND_FILES_MAX: u64 = 8;

pub struct Upkeep {
    /// The queues whose snapshots wait for a checkpoint.
    pub installs: Vec<QueueId>,
    /// What the store took at the last survey, without its loose entries.
    pub memory_bytes: usize,
    /// How much of that was message ids.
    id_bytes: usize,
    /// The last attempt has failed, so the next waits for a tick.
    is_failing: bool,
    /// It has failed for lack of space.
    is_disk_full: bool,
    has_worked: bool,
    /// The last tick came after no work, and left nothing to do.
    is_at_rest: bool,
    /// The bytes that were needed in each file at the last tick.
    needed_before: BTreeMap<u32, u64>,
    /// The merges of the next round begin with this queue, so that each gets its turn.
    next_to_merge: QueueId,
}

impl Upkeep {
    pub fn new() -> Self {
        Self {
            installs: Vec::new(),
            memory_bytes: 0,
            id_bytes: 0,
            is_failing: false,
            is_disk_full: false,
            has_worked: false,
            is_at_rest: false,
            needed_before: BTreeMap::new(),
            next_to_merge: QueueId(0),
        }
    }

    pub fn needs_tick(&self) -> bool {
        !self.is_at_rest
    }
}

/// A member's state, or with a number that of an incoming snapshot.
type StateKey = (QueueId, Option<u64>);

/// What a round has written for one state. It takes effect once the round is safe.
struct Written {
    key: StateKey,
    replaced: Vec<Place>,
    blocks: Vec<Block>,
}

/// The small blocks of the first size class that has enough of them.
fn blocks_to_merge(state: &State) -> Vec<&Block> {
    let class = |block: &&Block| block.count.ilog(MERGED_MIN as u32);
    let mut small: Vec<_> = state.blocks.iter().filter(|block| block.is_small()).collect();
    small.sort_by_key(class);
    let alike = small.chunk_by(|one, other| class(one) == class(other)).find(|alike| alike.len() >= MERGED_MIN);
    let mut count = 0;
    let fitting = alike.into_iter().flatten().copied().take_while(|block| {
        count += block.count as usize;
        count <= BLOCK_ENTRIES_MAX
    });
    Some(fitting.collect::<Vec<_>>()).filter(|fitting| fitting.len() > 1).unwrap_or_default()
}

impl StateWorker {
    /// Makes a checkpoint if one is due, and returns whether it was.
    pub(super) fn after_work(&mut self) -> bool {
        (self.upkeep.has_worked, self.upkeep.is_at_rest) = (true, false);
        let is_due = !self.upkeep.is_failing && self.is_checkpoint_due() && !self.link.is_image_wanted.load(SeqCst);
        if is_due {
            let outcome = self.checkpoint(&[]).and_then(|()| self.remove_unused());
            self.note_outcome(outcome);
        }
        is_due
    }

    /// What may wait in memory for a disk that fails. The store is behind well before that.
    fn waiting_bytes_max(&self) -> usize {
        2 * self.link.loose_max() + self.shared.layout.sizes.file_bytes as usize
    }

    /// Whether the loose entries alone put the store behind, and no checkpoint can write them.
    pub(super) fn is_overfull(&self) -> bool {
        self.upkeep.is_failing && self.loose_bytes > self.waiting_bytes_max()
    }

    /// `unapplied_bytes` are the log entries that wait for a block to be read. Being behind does not bound those, since a
    /// follower then still takes one append with each of its ticks.
    pub(super) fn must_stop_log(&self, unapplied_bytes: usize) -> bool {
        // A full disk stops the log by itself. Until then the log must take removals, which make room.
        (self.is_overfull() && !self.upkeep.is_disk_full) || unapplied_bytes > self.waiting_bytes_max()
    }

    fn is_checkpoint_due(&self) -> bool {
        self.loose_bytes > self.link.loose_max()
            || self.log_end.generation >= self.checkpoints.last.log.generation + LOG_FILES_MAX
            || !self.upkeep.installs.is_empty()
    }

    /// The work of a tick.
    pub(super) fn maintain(&mut self) {
        let is_quiet = !std::mem::take(&mut self.upkeep.has_worked);
        self.shared.reserve.restore();
        let outcome = self.free_space(is_quiet);
        self.upkeep.is_at_rest = is_quiet && matches!(outcome, Ok(false)) && !self.shared.reserve.is_released();
        if is_quiet {
            self.files.rest();
            self.scratch.rest();
        }
        self.note_outcome(outcome.map(drop));
    }

    pub(super) fn save_for_stop(&mut self) {
        // It spares the next start a replay, and lets it see if the log has been cut short. The log has it all anyway.
        if self.log_end != self.checkpoints.last.log {
            let outcome = self.checkpoint(&[]).and_then(|()| self.remove_unused());
            self.note_outcome(outcome);
        }
    }

    fn note_outcome(&mut self, outcome: io::Result<()>) {
        (self.upkeep.is_failing, self.upkeep.is_disk_full) = (outcome.is_err(), outcome.as_ref().is_err_and(is_full));
        if let Err(error) = outcome {
            self.faults.write_failed("a checkpoint of the replicated queues", &error);
        }
        let ids = self.groups.members.values().map(|group| group.state.ids.memory_bytes()).sum();
        self.shared.id_memory.update(&mut self.upkeep.id_bytes, ids);
        let members: usize = self.groups.members.values().map(|group| group.memory_bytes()).sum();
        self.upkeep.memory_bytes = members
            + self.files.memory_bytes()
            + self.leaderships.values().map(|it| it.memory_bytes()).sum::<usize>()
            + self.outgoing.values().map(|it| it.memory_bytes()).sum::<usize>()
            + self.incoming.values().map(|it| it.state.memory_bytes()).sum::<usize>();
    }

    /// Returns whether it made a checkpoint, after which there may be more to do.
    fn free_space(&mut self, is_quiet: bool) -> io::Result<bool> {
        let is_short = self.shared.reserve.is_released();
        if is_quiet || is_short {
            self.spares.shrink_to(1)?;
        }
        let (needed, pinned) = (self.needed_bytes(), self.pinned_files());
        let is_unused = |file: &u32| !needed.contains_key(file) && !pinned.contains(file);
        if self.files.sizes.keys().any(is_unused) {
            self.checkpoints.drop_consumed(&mut self.groups)?;
            self.remove_unused()?;
        }
        let emptied = self.files_to_empty(&needed, &pinned, is_quiet);
        let is_due = self.is_checkpoint_due()
            || !self.checkpoints.is_certain()
            || !emptied.is_empty()
            || self.files.sizes.keys().any(is_unused)
            || ((is_quiet || is_short) && self.log_end.generation > self.checkpoints.last.log.generation);
        self.upkeep.needed_before = needed;
        if is_due {
            self.checkpoint(&emptied)?;
        }
        if is_due || is_quiet {
            self.remove_unused()?;
        }
        Ok(is_due)
    }

    /// What the members' blocks need of each file.
    fn needed_bytes(&self) -> BTreeMap<u32, u64> {
        let mut needed = BTreeMap::new();
        let blocks = self.groups.members.values().flat_map(|group| &group.state.blocks);
        for (file, bytes) in blocks.flat_map(Block::files).filter(|(_, bytes)| *bytes > 0) {
            *needed.entry(file).or_default() += bytes;
        }
        needed
    }

    /// The files that snapshots refer to.
    fn pinned_files(&self) -> BTreeSet<u32> {
        let outgoing = self.outgoing.values().flat_map(|outgoing| outgoing.files.iter().copied());
        outgoing.chain(self.incoming.values().flat_map(|incoming| incoming.state.files())).collect()
    }

    /// The files that are mostly unused. One that is still being consumed is likely to go by itself, so it is left alone
    /// unless most of all files is unused.
    fn files_to_empty(&self, needed: &BTreeMap<u32, u64>, pinned: &BTreeSet<u32>, is_quiet: bool) -> Vec<u32> {
        let sizes = self.shared.layout.sizes;
        let (all, all_needed): (u64, u64) = (self.files.sizes.values().sum(), needed.values().sum());
        let is_urgent = all > 2 * all_needed + ROUND_FILES_MAX * sizes.file_bytes;
        let is_worth_it = |(file, bytes): &(&u32, &u64)| {
            let size = self.files.sizes.get(file).copied().unwrap_or(0);
            let has_settled = is_quiet || self.upkeep.needed_before.get(file) == Some(bytes);
            size > 2 * **bytes + u64::from(sizes.chunk_bytes)
                && (has_settled || is_urgent)
                && !pinned.contains(file)
                && !self.files.damaged.contains(file)
        };
        let mut sparse: Vec<_> = needed.iter().filter(is_worth_it).collect();
        sparse.sort_by_key(|(_, bytes)| **bytes);
        let mut moved = 0;
        let chosen = sparse.into_iter().take_while(|(_, bytes)| {
            let has_room = moved < ROUND_FILES_MAX * sizes.file_bytes;
            // Even a few bytes make the indexes of their blocks be written again.
            moved += (**bytes).max(sizes.file_bytes / 4);
            has_room && self.shared.reserve.allows_moving(**bytes + self.loose_bytes as u64)
        });
        chosen.map(|(file, _)| *file).collect()
    }

    fn remove_unused(&mut self) -> io::Result<()> {
        if !self.checkpoints.is_certain() {
            return Ok(());
        }
        let spares = if self.shared.reserve.is_released() { 1 } else { LOG_FILES_MAX as usize + 1 };
        self.spares.retire(self.checkpoints.last.log.generation, spares)?;
        let mut kept = self.pinned_files();
        kept.extend(self.groups.members.values().flat_map(|group| group.state.files()));
        kept.extend(self.groups.dropped.iter().flat_map(|(_, dropped)| &dropped.files));
        let unused: Vec<_> = self.files.sizes.keys().copied().filter(|file| !kept.contains(file)).collect();
        unused.into_iter().try_for_each(|file| self.files.remove(file))
    }

    fn checkpoint(&mut self, emptied: &[u32]) -> io::Result<()> {
        // A round that cannot fit would only take the last space from the log while it tries.
        if !self.shared.reserve.allows_moving(self.loose_bytes as u64) {
            return Err(ErrorKind::StorageFull.into());
        }
        emptied.iter().for_each(|file| self.files.seal(*file));
        let mut errors = Vec::new();
        let round = self.write_round(emptied, &mut errors).and_then(|all| self.files.finish_round().map(|()| all));
        round.inspect_err(|_| self.files.abandon_round())?.into_iter().for_each(|written| self.take_effect(written));
        self.loose_bytes = 0;
        self.checkpoints.save(&mut self.groups, self.log_end, self.files.next_number)?;
        if !self.upkeep.installs.is_empty() {
            let queues = std::mem::take(&mut self.upkeep.installs);
            // The log thread may have ended, if the node is stopping.
            let _ = self.to_log.send(Installed { queues, checkpoint: self.checkpoints.last.number });
            self.link.log_waker.wake(true);
        }
        let is_wasteful = self.checkpoints.is_wasteful(self.groups.members.values().map(|it| it.memory_bytes()).sum());
        let rewritten = if is_wasteful && !self.shared.reserve.is_released() {
            self.checkpoints.rewrite(&mut self.groups)
        } else {
            Ok(())
        };
        errors.into_iter().for_each(|(queue, error)| self.on_read_error(queue, &error));
        rewritten
    }

    /// Errors of reading the members' files do not fail the round. They are left in `errors`.
    fn write_round(&mut self, emptied: &[u32], errors: &mut Vec<(QueueId, io::Error)>) -> io::Result<Vec<Written>> {
        let Self { groups, incoming, files, leaderships, scratch, upkeep, shared, link, .. } = self;
        let sizes = shared.layout.sizes;
        let mut merge_bytes = if shared.reserve.is_released() { 0 } else { ROUND_FILES_MAX * sizes.file_bytes };
        let members = groups.members.range(upkeep.next_to_merge..).chain(groups.members.range(..upkeep.next_to_merge));
        let members = members.map(|(queue, group)| ((*queue, None), &group.state, group.health != Health::Damaged));
        let incoming = incoming.iter().map(|(&(queue, snapshot), it)| ((queue, Some(snapshot)), &it.state, true));
        let mut round = Vec::new();
        for (key @ (queue, snapshot), state, may_read) in incoming.chain(members) {
            let uses_emptied = |block: &&Block| block.files().any(|(file, bytes)| bytes > 0 && emptied.contains(&file));
            let mut old: Vec<_> = state.blocks.iter().filter(uses_emptied).collect();
            if old.is_empty() && merge_bytes > 0 && state.blocks.len() >= MERGED_MIN {
                old = blocks_to_merge(state);
                let copied = old.iter().flat_map(|it| it.files()).map(|(_, it)| it.min(sizes.chunk_bytes.into()));
                merge_bytes = merge_bytes.saturating_sub(copied.sum());
                upkeep.next_to_merge = queue;
            }

            let (mut written, mut error) = (Written { key, replaced: Vec::new(), blocks: Vec::new() }, None);
            let mut entries: Vec<Stored> = Vec::new();
            let left = old.iter().filter(|block| block.is_mostly_index()).map(|block| block.place.file);
            let left: Vec<_> = left.chain(emptied.iter().copied()).collect();
            // The blocks that are passed over wait for a later round.
            let mut old = old.into_iter().take_while(|_| may_read && !link.is_image_wanted.load(SeqCst)).peekable();
            while let Some(block) = old.next() {
                match block.all(files) {
                    Ok(all) => {
                        if let Some(leadership) = leaderships.get_mut(&queue).filter(|_| snapshot.is_none()) {
                            leadership.leave_block(block, &all, state, scratch);
                        }
                        entries.extend(all.into_iter().map(Stored::from));
                        written.replaced.push(block.place);
                    }
                    Err(cause) => error = Some(cause),
                }
                let has_room = old.peek().is_some_and(|next| entries.len() + next.count as usize <= BLOCK_ENTRIES_MAX);
                if !has_room && !entries.is_empty() {
                    entries.sort_by_key(|stored| stored.entry.seq);
                    written.blocks.push(Block::write(&entries.iter().collect::<Vec<_>>(), files, &left, &mut error)?);
                    entries.clear();
                }
            }
            for loose in state.loose.values().collect::<Vec<_>>().chunks(BLOCK_ENTRIES_MAX) {
                written.blocks.push(Block::write(loose, files, emptied, &mut error)?);
            }
            // Damage in a snapshot's blocks is found again when it has become a member's, and is read.
            errors.extend(error.filter(|_| snapshot.is_none()).map(|error| (queue, error)));
            round.extend((!written.blocks.is_empty()).then_some(written));
        }
        Ok(round)
    }

    fn take_effect(&mut self, Written { key: (queue, snapshot), replaced, blocks }: Written) {
        let state = match snapshot {
            None => self.groups.members.get_mut(&queue).map(|group| &mut group.state),
            Some(snapshot) => self.incoming.get_mut(&(queue, snapshot)).map(|incoming| &mut incoming.state),
        };
        let state = state.expect("nothing happens to a state during a round");
        let old = state.blocks.extract_if(.., |block| replaced.contains(&block.place));
        state.dropped.extend(old.map(|block| Dropped::of(&block, false)));
        state.blocks.reserve_exact(blocks.len());
        state.blocks.extend(blocks);
        (state.loose, state.loose_bytes) = (BTreeMap::new(), 0);
    }
}
