//! How ranks on several machines find each other before any backend exists, when there is no MPI:
//! through torchrun's [`Store`], or at a [`Server`] on rank 0, of which each other rank is a [`Client`].
//!
//! Only start-up's few small records travel this way. The reader knows every length beforehand, so
//! no allocation depends on what the network sends.

mod address;
mod client;
mod connection;
mod polling;
mod protocol;
mod resolver;
mod server;
mod store;
#[cfg(test)]
mod tests;

use comm_core::Result;
use comm_core::wait::Wait;

pub(crate) use address::Address;
use client::Client;
use server::Server;
use store::Store;

/// The one operation that start-up needs.
pub(crate) trait AllGather {
    /// Every rank's `part`, in rank order. All parts have one length, which is not 0.
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>>;
}

/// What a process says that it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub job: u64,
    pub rank: usize,
    pub size: usize,
}

pub(crate) type Network<'a> = Box<dyn AllGather + 'a>;

/// Starts the server on rank 0, and connects to it on the others.
pub(crate) fn at_server<'a>(at: &Address, claim: Claim, wait: Wait<'a>) -> Result<Network<'a>> {
    Ok(match claim.rank {
        0 => Box::new(Server::open(at, claim, wait)?),
        _ => Box::new(Client::join(at, claim, wait)?),
    })
}

/// Connects to torchrun's store.
pub(crate) fn at_store<'a>(at: &Address, claim: Claim, wait: Wait<'a>) -> Result<Network<'a>> {
    Ok(Box::new(Store::join(at, claim, wait)?))
}
