//! The limit that a control group puts on its processes' CPU time, as a container's `--cpus` does.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::quota::Quota;

/// The tightest quota that applies to this process, if there is any.
pub(crate) fn own_quota() -> Option<Quota> {
    Quota::under(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

impl Quota {
    /// Finds the tightest quota of the groups in `memberships`, which is the text of
    /// `/proc/self/cgroup`, and of their ancestors. `root` is where control groups are mounted.
    fn under(root: &Path, memberships: &str) -> Option<Self> {
        let mut quotas = Vec::new();
        for line in memberships.lines() {
            // A line is `ID:CONTROLLERS:/PATH`. Version 2 of control groups lists no controllers.
            let Some((_, rest)) = line.split_once(':') else { continue };
            let Some((controllers, path)) = rest.split_once(":/") else { continue };
            if controllers.is_empty() || controllers.split(',').any(|name| name == "cpu") {
                // In a container the path may not exist, and the container's own group is then the
                // root.
                for group in Path::new(path).ancestors() {
                    if let Some(quota) = Self::of(&root.join(controllers).join(group)) {
                        quotas.push(quota);
                    }
                }
            }
        }
        quotas.into_iter().min_by(|a, b| a.cpus.total_cmp(&b.cpus))
    }

    /// Reads the quota of the control group in the folder `group`. Returns `None` if it has no
    /// limit.
    fn of(group: &Path) -> Option<Self> {
        let read = |name| fs::read_to_string(group.join(name)).ok();
        let text = match read("cpu.max") {
            Some(text) => text,
            None => format!("{} {}", read("cpu.cfs_quota_us")?, read("cpu.cfs_period_us")?),
        };
        // With no limit the first word is `max` or -1, and neither parses.
        let mut words = text.split_whitespace();
        let allowed: u64 = words.next()?.parse().ok()?;
        let period: u64 = words.next()?.parse().ok()?;
        // The folder's inode identifies the group. The low bit is set, since 0 means no quota.
        let inode = group.metadata().ok()?.ino();
        Some(Self { group: (inode << 1) | 1, cpus: allowed as f64 / period as f64 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_of_either_version_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/cpu.max", "250000 100000\n"),
            ("pod/a/cpu.max", "max 100000\n"),
            ("pod/b/cpu.max", "50000 100000\n"),
            ("odd/cpu.max", "\n"),
            ("cpu,cpuacct/cpu.cfs_quota_us", "300000\n"),
            ("cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
            ("cpu/cpu.cfs_quota_us", "-1\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let quota = |memberships| Quota::under(root.path(), memberships);
        let [pod, a, b] = ["0::/pod", "0::/pod/a", "0::/pod/b"].map(|it| quota(it).unwrap());
        assert_eq!((a, pod.cpus, b.cpus), (pod, 2.5, 0.5));
        assert_ne!(a.group, b.group);
        assert_eq!(quota("5:memory:/pod\n4:cpu,cpuacct:/docker/1f").unwrap().cpus, 3.0);
        for unlimited in ["0::/", "0::/odd", "4:cpu:/", "5:memory:/pod", "", "?"] {
            assert_eq!(quota(unlimited), None, "{unlimited}");
        }
    }
}
