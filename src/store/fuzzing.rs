//! Recovers from a log made of a fuzzer's bytes.

use super::directory::Directory;
use super::fake_disk::small_layout;
use super::layout::LogName;
use crate::ids::QueueId;

/// With `seal`, each record is a length of one byte and a body, and gets a checksum, which no fuzzer could guess.
pub fn replay_any(mut bytes: &[u8], seal: bool) {
    let name = LogName { epoch: 1, store: 0, generation: 1, salt: 0, used: true };
    let mut log = Vec::new();
    while seal && let Some(body) = bytes.split_off_first().and_then(|len| bytes.split_off(..usize::from(*len))) {
        let record = [&(body.len() as u32).to_be_bytes(), body].concat();
        let mut checksum = crc32fast::Hasher::new_with_initial(name.seed());
        checksum.update(&record);
        log.extend(checksum.finalize().to_be_bytes().into_iter().chain(record));
    }
    log.extend_from_slice(bytes);
    let layout = small_layout();
    let open = || Directory::open_with(layout.fs.clone(), &layout.root, layout.sizes).expect("the disk has no faults");
    drop(open());
    layout.fs.create(&layout.log(name)).and_then(|file| file.write(0, &log)).expect("the disk has no faults");
    drop(open().recover(1, &[(QueueId(0), 0), (QueueId(1), 0)].into()));
}
