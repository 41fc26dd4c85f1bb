//! How ranks on several machines meet before any backend exists, when there is no MPI: through
//! torchrun's [`Store`], or at a [`Hub`] that rank 0 runs and each [`Guest`] visits.
//!
//! Only start-up's few small records travel this way. Every length is known to the reader
//! beforehand, so nothing is ever allocated on the word of the network.

mod address;
mod guest;
mod hub;
mod link;
mod patience;
mod protocol;
mod store;
#[cfg(test)]
mod tests;

use comm_core::Result;

pub(crate) use address::Address;
use guest::Guest;
use hub::Hub;
pub(crate) use patience::Patience;
pub(crate) use store::Store;

/// A way for all the ranks of a job to swap records.
pub(crate) trait Channel {
    /// Every rank's `part`, in rank order. All parts have one length, which is not 0.
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>>;
}

/// A rank's place in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Seat {
    pub job: u64,
    pub rank: usize,
    pub size: usize,
}

/// Opens the rendezvous on rank 0, and joins it on the others.
pub(crate) fn meet(address: &Address, seat: Seat, patience: Patience) -> Result<Box<dyn Channel>> {
    Ok(match seat.rank {
        0 => Box::new(Hub::open(address, seat, patience)?),
        _ => Box::new(Guest::join(address, seat, patience)?),
    })
}
