//! How ranks find each other before any backend exists, when they have neither MPI nor shared
//! memory: through a [`Store`]. Only start-up's few small records travel this way.
//!
//! - `rounds` builds all-gathers on the `keys` of any store, and tells all ranks of a `failure`.
//!   `session` has the names of those keys.
//! - `client` speaks the `protocol` of torch's `TCPStore`, and so does our `server`. The server has
//!   a `peer` for each connection, and a `table` of values that stays within a `budget`.
//! - `tcp_store` offers that client and server to users, and `master` uses them for `init`.
//! - `address`, `resolver`, `connection` and `polling` reach a server within a deadline.

mod address;
mod budget;
mod client;
mod connection;
mod failure;
mod keys;
mod master;
mod peer;
mod polling;
mod protocol;
mod resolver;
mod rounds;
mod server;
mod session;
mod store;
mod table;
mod tcp_store;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use comm_core::Result;
use comm_core::wait::Wait;

pub use address::Address;
use keys::Keys;
pub(crate) use master::{at_server, at_store};
use rounds::Rounds;
pub use store::Store;
pub use tcp_store::Rendezvous;

/// How the keys of rounds begin. The number is their version.
const PREFIX: &str = "comm-api/2";

/// The one operation that start-up needs.
pub(crate) trait AllGather {
    /// Every rank's `part`, in rank order. All parts have one length, which is not 0.
    fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>>;

    /// This process's address on its connection to the other ranks. See [`Store::local_ip`].
    #[cfg_attr(not(any(has_nccl, has_ucx)), allow(dead_code))]
    fn local_ip(&self) -> Option<IpAddr> {
        None
    }
}

/// The place in a job that a process claims.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub job: u64,
    pub rank: usize,
    pub size: usize,
    pub host: Host,
}

impl Claim {
    fn seat(self) -> Seat {
        Seat { rank: self.rank, size: self.size }
    }
}

/// A rank, and the size of its world.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub rank: usize,
    pub size: usize,
}
/// Which rank runs the server, in a job that needs one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    Rank(usize),
    /// Some other rank than this one. The launcher does not say which.
    Other,
}

pub(crate) type Network<'a> = Box<dyn AllGather + 'a>;

/// Meets the other ranks of the world `name`. Also returns a number that no other world has.
pub(crate) fn through<'a>(
    store: impl Store + 'static,
    name: &str,
    seat: Seat,
    wait: Wait<'a>,
) -> Result<(Network<'a>, u64)> {
    let keys = Keys::new(store, None, wait)?;
    let (rounds, number) = Rounds::in_any_store(keys, &format!("{PREFIX}/world/{name}"), seat)?;
    Ok((Box::new(rounds), number))
}
