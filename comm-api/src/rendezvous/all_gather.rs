//! What the rest of start-up uses of a rendezvous.

use std::net::IpAddr;

use comm_core::Result;

/// The one operation that start-up needs.
pub(crate) trait AllGather {
    /// Every rank's `part`, in rank order. All parts have one length, which is not 0.
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>>;

    /// This process's address on its connection to the other ranks. See
    /// [`Store::local_ip`](super::Store::local_ip).
    #[cfg_attr(not(any(has_nccl, has_ucx)), allow(dead_code))]
    fn local_ip(&self) -> Option<IpAddr> {
        None
    }
}

/// Ranks that have met at a store, and can run all-gathers through that store.
pub(crate) type Network<'a> = Box<dyn AllGather + 'a>;
