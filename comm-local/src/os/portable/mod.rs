//! Memory that the threads of one process share, made of ordinary allocations. It needs nothing but
//! `std`.
//!
//! No other process can join, so the items that serve processes are empty or fail.

mod arena;
pub(crate) mod futex;
#[allow(unsafe_code)]
mod pages;

use std::io;
use std::ops::Range;

use comm_core::backend::Allocator;
use comm_core::base::nonce;
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use crate::location::Found;
use crate::node::Node;
use crate::os::{Expected, Whereabouts};
use crate::quota::Quota;
pub(crate) use arena::Arena;
pub(crate) use pages::Pages;

const NEEDS_LINUX: &str = "processes can share memory only on Linux";

/// Makes the memory of a job of one rank. A larger job is refused.
pub(crate) fn join(
    _job: &str,
    _rank: usize,
    size: usize,
    _: &[Expected],
    _: &Wait<'_>,
) -> Result<Node> {
    if size != 1 {
        return Err(Error::new(ErrorKind::Unsupported, NEEDS_LINUX));
    }
    Ok(Node::for_threads(1)?.remove(0))
}

/// Each rank counts as a machine of its own, so no two try to share memory.
pub(crate) fn whereabouts() -> Whereabouts {
    let machine = nonce();
    Whereabouts { machine, reach: machine, is_certain: true }
}

pub(crate) fn allowed_cpus() -> Vec<usize> {
    (0..std::thread::available_parallelism().map_or(1, usize::from)).collect()
}

pub(crate) fn own_quota() -> Option<Quota> {
    None
}

/// The alignment of [`Pages`].
pub(crate) const fn page_size() -> usize {
    4096
}

/// What a rank would hold if its peers were other processes. No rank has one.
pub(crate) enum Process {}

impl Process {
    pub fn has_peer_ended(&self, _local_rank: usize) -> bool {
        match *self {}
    }

    pub fn allocator(&self) -> Option<Allocator> {
        match *self {}
    }

    pub fn find(&self, _bytes: &[u8]) -> Option<Found> {
        match *self {}
    }

    pub fn detach(&self, _pages: Range<usize>) {
        match *self {}
    }
}

/// A stand-in for Linux's beacon, which shows other processes that this process is alive. Here no
/// other process can be waiting, so the beacon does nothing.
pub(crate) struct Beacon;

impl Beacon {
    pub fn light(_nonce: u64) -> io::Result<Self> {
        Ok(Self)
    }
}

/// A stand-in for Linux's notice that a rank has ended during start-up. Processes cannot join each
/// other on this system, so a notice can never be posted.
pub enum ExitNotice {}

impl ExitNotice {
    /// Fails with `Unsupported`.
    pub fn post(_job: &str, _size: usize, _rank: usize, _reason: &str) -> io::Result<Self> {
        Err(io::Error::new(io::ErrorKind::Unsupported, NEEDS_LINUX))
    }
}
