//! Everything in this crate that depends on the operating system.
//!
//! `linux` and `portable` have the same items. On Linux the ranks' memory is a file, which
//! processes can share. The portable side serves every other system, and Linux too when the build
//! has `--cfg comm_portable`. There the memory is ordinary, and only threads can share it.

#[cfg(all(target_os = "linux", not(comm_portable)))]
#[path = "linux/mod.rs"]
mod system;
#[cfg(any(not(target_os = "linux"), comm_portable))]
#[path = "portable/mod.rs"]
mod system;

pub use system::ExitNotice;
pub(crate) use system::{
    Arena, Beacon, Pages, Process, allowed_cpus, futex, join, own_quota, page_size, whereabouts,
};

/// Where a process runs, as two hashes that other processes can compare with their own.
pub(crate) struct Whereabouts {
    /// Equal for processes on one machine.
    pub machine: u64,
    /// Equal for processes that can share memory.
    pub reach: u64,
    /// False if processes elsewhere may have the same hashes.
    pub is_certain: bool,
}

/// What a survey has shown of a rank that is to join this machine's memory.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    /// Its rank in the world, by which errors name it.
    pub world_rank: usize,
    pub beacon: u64,
}
