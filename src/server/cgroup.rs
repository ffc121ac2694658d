//! What Linux's control groups do to this process that the `sysinfo` crate does not read.

use std::fs;
use std::path::Path;
use std::time::Duration;

/// The lowest `memory.high` of this process's group and the groups above it, in bytes. Systemd calls it `MemoryHigh`.
///
/// Above it the kernel slows a process almost to a halt, so publishers must be blocked before that.
pub fn memory_high() -> Option<u64> {
    lowest_memory_high(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

fn lowest_memory_high(mount: &Path, membership: &str) -> Option<u64> {
    let own_group = membership.lines().find_map(|line| line.strip_prefix("0::/"))?;
    // A group without a limit has the word "max".
    let limit = |group| fs::read_to_string(mount.join(group).join("memory.high")).ok()?.trim().parse().ok();
    Path::new(own_group).ancestors().filter_map(limit).min()
}

/// For how long this process's group and the groups above it have been stopped, because they had used up a CPU quota.
pub fn throttled_time() -> Duration {
    total_throttled(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").unwrap_or_default())
}

fn total_throttled(mount: &Path, membership: &str) -> Duration {
    let version_1 = membership.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        controllers.split(',').any(|it| it == "cpu").then(|| (mount.join("cpu"), group, "throttled_time ", 1))
    });
    let version_2 = membership.lines().find_map(|line| line.strip_prefix("0::/"));
    let version_2 = version_2.map(|group| (mount.to_path_buf(), group, "throttled_usec ", 1000));
    let Some((root, own_group, key, unit_nanos)) = version_1.or(version_2) else { return Duration::ZERO };
    let count = |group| {
        let counts = fs::read_to_string(root.join(group).join("cpu.stat")).ok()?;
        counts.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).map(Duration::from_nanos)
    };
    Path::new(own_group).ancestors().filter_map(count).sum::<Duration>() * unit_nanos
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lowest(membership: &str, limits: &[(&str, &str)]) -> Option<u64> {
        let mount = tempfile::tempdir().unwrap();
        for (group, limit) in limits {
            fs::create_dir_all(mount.path().join(group)).unwrap();
            fs::write(mount.path().join(group).join("memory.high"), format!("{limit}\n")).unwrap();
        }
        lowest_memory_high(mount.path(), membership)
    }

    #[test]
    fn the_lowest_limit_on_the_way_to_the_root_counts() {
        let own = "1:cpu:/other\n0::/slice/service\n";
        assert_eq!(lowest(own, &[("slice", "900"), ("slice/service", "500"), ("other", "1")]), Some(500));
        assert_eq!(lowest(own, &[("slice", "900"), ("slice/service", "max")]), Some(900));
        assert_eq!(lowest(own, &[("slice", "max"), ("slice/service", "max")]), None);
    }

    #[test]
    fn a_container_has_its_own_group_at_the_root() {
        assert_eq!(lowest("0::/\n", &[("", "700")]), Some(700));
        assert_eq!(lowest("0::/path/on/the/host\n", &[("", "700")]), Some(700));
    }

    #[test]
    fn throttling_is_added_up_to_the_root_in_either_version() {
        let mount = tempfile::tempdir().unwrap();
        for (group, counts) in [
            ("slice", "usage_usec 9\nnr_throttled 4\nthrottled_usec 2000\n"),
            ("slice/service", "usage_usec 9\nnr_throttled 1\nthrottled_usec 1000\n"),
            ("cpu", "nr_throttled 2\nthrottled_time 7000000\n"),
        ] {
            fs::create_dir_all(mount.path().join(group)).unwrap();
            fs::write(mount.path().join(group).join("cpu.stat"), counts).unwrap();
        }
        let memberships = ["0::/slice/service\n", "3:cpuset:/slice\n2:cpu,cpuacct:/on/the/host\n0::/slice\n", ""];
        assert_eq!(memberships.map(|it| total_throttled(mount.path(), it).as_millis()), [3, 7, 0]);
    }

    #[test]
    fn version_1_has_no_such_limit() {
        assert_eq!(lowest("4:memory:/service\n", &[("service", "700")]), None);
    }
}
