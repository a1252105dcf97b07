//! The memory available under Linux cgroup limits. A container, a systemd unit or a Slurm job can set a limit on the
//! process's own cgroup or on any ancestor.

use std::fs;
use std::path::Path;

pub(crate) fn get_available_bytes() -> Option<u64> {
    compute_available_bytes(&fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
}

/// `groups` has a line `id:controllers:path` for each hierarchy.
fn compute_available_bytes(groups: &str, mount: &Path) -> Option<u64> {
    let read_hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        // The cgroup's usage counters include the reclaimable page cache, so read its anonymous memory instead.
        let (root, limit, used) = match controllers {
            "" => (mount.to_owned(), "memory.max", "anon "),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes", "total_rss "),
            _ => return None,
        };
        let read_group = |group: &Path| {
            let read = |file| fs::read_to_string(root.join(group).join(file)).ok();
            let limit: u64 = read(limit)?.trim().parse().ok()?;
            let used = read("memory.stat")?.lines().find_map(|line| line.strip_prefix(used)?.parse().ok())?;
            Some(limit.saturating_sub(used))
        };
        // In a container the path may be the host's, and the cgroup is then the root.
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(read_group).min()
    };
    groups.lines().filter_map(read_hierarchy).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn smallest_ancestor_limit_applies_in_cgroup_v1_and_v2() {
        let mount = tempfile::tempdir().unwrap();
        for (group, file, limit, statistics) in [
            ("job", "memory.max", "1000\n", "anon_thp 7\nanon 300\nfile 600\n"),
            ("job/step", "memory.max", "max\n", "anon 100\n"),
            ("memory", "memory.limit_in_bytes", "900\n", "rss 1\ntotal_rss 100\n"),
        ] {
            let group = mount.path().join(group);
            fs::create_dir_all(&group).unwrap();
            fs::write(group.join(file), limit).unwrap();
            fs::write(group.join("memory.stat"), statistics).unwrap();
        }
        assert_eq!(compute_available_bytes("0::/job/step\n", mount.path()), Some(700));
        assert_eq!(compute_available_bytes("5:cpu:/job\n4:memory:/docker/abc\n0::/\n", mount.path()), Some(800));
        assert_eq!(compute_available_bytes("0::/elsewhere\n", mount.path()), None);
    }
}
