//! What start-up asks of Linux.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Whether separate processes can be the ranks of one world, through `init` or `connect`.
pub(crate) const JOINS_PROCESSES: bool = true;

/// Reads `/proc/PROCESS/FILE`, where `process` is a number or `self`.
pub(crate) fn read_about(process: &str, file: &str) -> Option<Vec<u8>> {
    fs::read(format!("/proc/{process}/{file}")).ok()
}

/// A number that identifies the network namespace of `process`, which is a number or `self`.
pub(crate) fn network_namespace(process: &str) -> Option<u64> {
    // Each namespace has its own inode for `net/unix`. Unlike `ns/net`, any user may look at it.
    Some(fs::metadata(format!("/proc/{process}/net/unix")).ok()?.ino())
}

/// Gives this process a mark called `name`, which other processes can see until it ends or calls
/// `exec`. Only the first call counts. The mark is an empty memory file.
pub(crate) fn set_mark(name: &str) {
    static MARK: OnceLock<Option<OwnedFd>> = OnceLock::new();
    // A mark only improves an error in a child process, so a failure to make one is ignored.
    MARK.get_or_init(|| memfd_create(name, MemfdFlags::CLOEXEC).ok());
}

/// The names of the memory files that the process `pid` has open, among them its mark.
pub(crate) fn marks_of(pid: u32) -> Vec<String> {
    let Ok(entries) = fs::read_dir(format!("/proc/{pid}/fd")) else { return Vec::new() };
    let mut names = Vec::new();
    for entry in entries.flatten() {
        if let Ok(target) = fs::read_link(entry.path())
            && let Some(name) = target.to_string_lossy().strip_prefix("/memfd:")
        {
            names.push(name.to_owned());
        }
    }
    names
}

/// Raises the soft limit on open files, often 1024, to the hard limit if a socket for each of
/// `clients` would use over half of the soft limit.
pub(crate) fn allow_descriptors(clients: usize) {
    let limit = getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current / 2 < clients as u64) {
        // If the limit cannot be raised, `accept` may later run out of descriptors. That error
        // tells the user what to do.
        _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}
