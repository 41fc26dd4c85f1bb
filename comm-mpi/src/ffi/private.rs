//! The library's private communicator, with its count of unmatched messages, and an address on it.
//! The MPI calls that use them are in `comm` and `request`.

use std::ffi::c_int;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use super::Handle;

/// A communicator that only this library uses. It is never freed, since freeing one is collective.
#[derive(Clone, Copy)]
pub struct Private {
    pub(super) handle: Handle,
    /// The number of this rank's sends on the communicator, minus the number of its receives.
    /// Relaxed ordering is enough: the count changes under the lock of the world's router, and is
    /// read only after that world has closed.
    unmatched: &'static AtomicI64,
}

impl Private {
    /// Takes over `handle`, which must be a new communicator that is never freed.
    pub(super) fn new(handle: Handle) -> Self {
        Self { handle, unmatched: Box::leak(Box::default()) }
    }

    pub(super) fn add_unmatched(self, change: i64) {
        self.unmatched.fetch_add(change, Relaxed);
    }

    /// The number of this rank's sends, minus the number of its receives. Summed over all ranks,
    /// this gives the number of messages that have no receive yet.
    pub fn unmatched(self) -> i64 {
        self.unmatched.load(Relaxed)
    }
}

/// The other end of a send or receive.
#[derive(Clone, Copy)]
pub struct Address {
    pub comm: Private,
    pub rank: usize,
    pub tag: c_int,
}
