//! What the fake disk cannot show: how real files are locked, named and freed.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::store::fs::{Disk, FileLock, unlink};

#[test]
fn a_real_file_gets_holes_unless_it_has_a_second_name() {
    let scratch = tempfile::tempdir().unwrap();
    let (path, second) = (scratch.path().join("file"), scratch.path().join("second"));
    let file = Disk.create(&path).unwrap();
    file.write(0, &[7; 1 << 20]).and_then(|()| file.sync()).unwrap();
    Disk.link(&path, &second).unwrap();
    file.punch_hole(0..768 << 10).unwrap();
    assert!(std::fs::read(&second).unwrap() == [7; 1 << 20]);

    Disk.remove(&second).unwrap();
    match file.punch_hole(0..768 << 10) {
        Err(error) => assert_eq!(error.kind(), std::io::ErrorKind::Unsupported),
        Ok(()) => assert!(std::fs::metadata(&path).unwrap().blocks() * 512 < 512 << 10),
    }
    assert!(std::fs::read(&path).unwrap()[768 << 10..] == [7; 256 << 10]);
}

#[test]
fn a_real_directory_is_created_and_locked() {
    let scratch = tempfile::tempdir().unwrap();
    let open = || Directory::open(Arc::new(Disk), &scratch.path().join("nested"));
    let first = open().unwrap();
    assert!(matches!(open(), Err(Error::Locked(_))));
    drop(first);
    assert_eq!(open().unwrap().epoch(), 2);
    assert!(Disk::free_bytes(scratch.path()).unwrap() > 0);

    let file = Directory::open(Arc::new(Disk), &scratch.path().join("nested/format")).err().unwrap();
    assert!(file.to_string().contains("must name a directory"), "{file}");
}

#[test]
fn a_real_file_keeps_its_birth_time_when_it_is_written_and_renamed() {
    let scratch = tempfile::tempdir().unwrap();
    let (path, renamed) = (scratch.path().join("file"), scratch.path().join("renamed"));
    let file = Disk.create(&path).unwrap();
    let birth = file.birth_time().unwrap();
    assert_eq!(birth.is_some(), std::fs::metadata(&path).unwrap().created().is_ok_and(|it| it > std::time::UNIX_EPOCH));
    file.write(0, b"changed").and_then(|()| Disk.rename(&path, &renamed)).unwrap();
    assert_eq!(Disk.open(&renamed).unwrap().birth_time().unwrap(), birth);
}

#[test]
fn a_real_file_is_freed_gradually_only_when_it_has_lost_its_last_name() {
    let dir = tempfile::tempdir().unwrap();
    let (first, second) = (dir.path().join("first"), dir.path().join("second"));
    Disk.create(&first).unwrap().write(0, &[1; 10_000]).unwrap();
    Disk.link(&first, &second).unwrap();
    for (path, size) in [(first, 10_000), (second, 4096)] {
        let file = unlink(&Disk, &path).unwrap().unwrap();
        file.free_gradually(4096);
        assert_eq!((path.exists(), file.size().unwrap()), (false, size));
    }
}

/// A child process has such a copy from its fork until its exec.
#[test]
fn a_lock_ends_although_a_copy_of_its_descriptor_is_still_open() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("lock");
    let file = std::fs::File::create(&path).unwrap();
    let (_copy, lock) = (file.try_clone().unwrap(), FileLock::take(file).unwrap());
    assert!(Disk.lock(&path).is_err());
    drop(lock);
    assert!(Disk.lock(&path).is_ok());
}
