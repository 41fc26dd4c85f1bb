//! Stands in for `linux.rs` on other systems, where nothing is known about other processes.

/// Whether separate processes can be the ranks of one world, through `init` or `connect`.
pub(crate) const JOINS_PROCESSES: bool = false;

pub(crate) fn read_about(_process: &str, _file: &str) -> Option<Vec<u8>> {
    None
}

pub(crate) fn network_namespace(_process: &str) -> Option<u64> {
    None
}

pub(crate) fn set_mark(_name: &str) {}

pub(crate) fn marks_of(_pid: u32) -> Vec<String> {
    Vec::new()
}

pub(crate) fn allow_descriptors(_clients: usize) {}
