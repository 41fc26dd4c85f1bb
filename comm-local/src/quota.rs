//! The limit that a control group puts on its processes' CPU time, as a container's `--cpus` does.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use comm_core::wait::Pace;

/// For ranks that could use more than their quota allows. Spinning and yielding would both use it up.
pub(crate) const FRUGAL: Pace = Pace { spins: 0, patience: Duration::from_micros(20) };

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Quota {
    /// The same for all processes that share it, and never 0.
    pub group: u64,
    pub cpus: f64,
}

impl Quota {
    /// The tightest that this process is under.
    pub fn of_this_process() -> Option<Self> {
        Self::under(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
    }

    /// A container may see its own group at the `root`, under a path that does not exist there.
    fn under(root: &Path, memberships: &str) -> Option<Self> {
        let groups = memberships.lines().filter_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            let has_cpu =
                controllers.is_empty() || controllers.split(',').any(|name| name == "cpu");
            has_cpu
                .then(|| Path::new(path).ancestors().map(move |it| root.join(controllers).join(it)))
        });
        groups.flatten().filter_map(|it| Self::of(&it)).min_by(|a, b| a.cpus.total_cmp(&b.cpus))
    }

    /// With no limit, the second version of control groups says `max`, and the first -1.
    fn of(group: &Path) -> Option<Self> {
        let read = |name| fs::read_to_string(group.join(name)).ok();
        let text = read("cpu.max")
            .or_else(|| Some(read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?))?;
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        let cpus = numbers.next()?? as f64 / numbers.next()?? as f64;
        Some(Self { group: group.metadata().ok()?.ino() << 1 | 1, cpus })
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
