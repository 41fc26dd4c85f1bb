//! Tells which processes are on one machine, and which of those can share memory.

use std::fs;

use comm_core::base::hash_bytes;

/// Hashes that ranks swap and compare.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// Equal for processes on one machine.
    pub machine: u64,
    /// Equal for those of them that can [`join`](crate::join) each other.
    pub reach: u64,
    /// Whether `/proc` could be read. If not, the hashes say nothing.
    pub is_known: bool,
}

impl Identity {
    /// That of this process.
    pub fn find() -> Self {
        // Containers may share a boot id but not a host name, and cloned machines the reverse.
        let [host, boot] =
            ["hostname", "random/boot_id"].map(|name| fs::read(format!("/proc/sys/kernel/{name}")));
        let is_known = boot.is_ok();
        let machine = hash_bytes(&[host.unwrap_or_default(), boot.unwrap_or_default()].concat());
        // Ranks meet at an abstract socket, which belongs to a network namespace and admits one user.
        let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let user = rustix::process::geteuid().as_raw();
        let reach = hash_bytes(format!("{machine} {} {user}", network.display()).as_bytes());
        Self { machine, reach, is_known }
    }
}
