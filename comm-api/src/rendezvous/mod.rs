//! How ranks find each other before any backend exists, when they have neither MPI nor shared
//! memory: through a [`Store`]. Only start-up's few small records travel this way.
//!
//! | module | job |
//! |---|---|
//! | `claim` | the job, rank and size that a process reports |
//! | `all_gather` | the one operation that the ranks get from meeting |
//! | `rounds` | builds all-gathers out of reads and writes of keys |
//! | `keys` | calls any store under a deadline |
//! | `session` | names the keys |
//! | `failure` | the value that tells all ranks why their start has failed |
//! | `protocol`, `client`, `server` | torch's `TCPStore` protocol, and our two ends of it |
//! | `peer`, `table`, `budget` | the server's connections, its values, and its limit on memory |
//! | `tcp_store` | offers that client and server to users |
//! | `master` | uses that client and server for `init` |
//! | `address`, `resolver`, `connection`, `polling` | reach a server within a deadline |

mod address;
mod all_gather;
mod budget;
mod claim;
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

use comm_core::Result;
use comm_core::wait::Wait;

pub use address::Address;
pub(crate) use all_gather::{AllGather, Network};
pub(crate) use claim::{Claim, Host, Seat};
use keys::Keys;
pub(crate) use master::{at_server, at_store};
use rounds::Rounds;
use session::PREFIX;
pub use store::Store;
pub use tcp_store::Rendezvous;

/// Meets the other ranks of the world `name` through `store`. Also returns a random number that is
/// the same on all ranks, and tells this world from others with the same name.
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
