//! What /proc says of a job's processes.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// A process's state letter, such as `T` for stopped, or `None` once it has ended.
pub fn state_of(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|state| !matches!(state, 'Z' | 'X'))
}

/// The files that a process has mapped as shared memory. Other jobs may be using /dev/shm too, so a
/// listing of that would not show whose its files are.
pub fn shared_files(pid: Pid) -> Vec<String> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let shared = maps.lines().filter(|line| line.contains(" rw-s "));
    shared.filter_map(|line| Some(line[line.find('/')?..].to_owned())).collect()
}

/// A process's descriptors, as paths under /proc, each with what it refers to.
pub fn descriptors_of(pid: Pid) -> Vec<(PathBuf, String)> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let described = entries.filter_map(|entry| {
        Some((entry.path(), fs::read_link(entry.path()).ok()?.display().to_string()))
    });
    described.collect()
}

/// Whether a mapped file or a descriptor's target is the library's shared memory.
pub fn is_shared_memory(name: &str) -> bool {
    name.starts_with("/memfd:comm")
}

/// Handles to the processes below `root`. Unlike an id, a handle never comes to mean another.
pub(crate) fn descendants(root: Pid) -> Vec<OwnedFd> {
    let parent_of = |pid: Pid| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        Pid::from_raw(parent.trim().parse().ok()?)
    };
    let processes: Vec<(Pid, Pid)> = (fs::read_dir("/proc").into_iter().flatten())
        .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?))
        .filter_map(|pid| Some((pid, parent_of(pid)?)))
        .collect();
    let (mut handles, mut parents) = (Vec::new(), vec![root]);
    while let Some(next) = parents.pop() {
        for &(pid, _) in processes.iter().filter(|(_, parent)| *parent == next) {
            handles.extend(pidfd_open(pid, PidfdFlags::empty()));
            parents.push(pid);
        }
    }
    handles
}
