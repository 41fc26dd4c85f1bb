//! The one protocol by which ranks learn who is waiting, who has left, and whom to blame.
//!
//! Nothing here waits or takes a lock. It reads packets, changes its state, and queues other packets.
//!
//! - `packet` has what ranks send each other.
//! - `router` is a rank's whole state. It delivers each packet to a `group`, or to the `fates` of the
//!   world's ranks. `ending` is how the rank itself leaves.
//! - A group has a `roster`, a `channel` of data for each peer, and a place among the `slots`.
//! - `roll_call` finds the ranks that are late for a collective, and `blame` those that are lost.
//! - `view` is the router as one group's calls use it.
//!
//! Terms that the whole crate uses:
//!
//! - A *carrier* is the transport or the fabric.
//! - A *segment* is a piece of a long transfer, which a fabric moves straight between the users'
//!   buffers. All other data is copied into packets.
//! - A rank's *neighbours* are the O(log n) ranks to which it passes all news (see `roster`).
//! - A rank's *contacts* are the peers to which it has sent anything.
//! - A rank counts as *killed* if it has gone without announcing its exit (see `fates`).

mod blame;
mod channel;
mod ending;
mod fates;
mod group;
mod packet;
mod roll_call;
mod roster;
mod router;
mod slots;
mod stage;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod view;

pub use channel::Frame;
pub use packet::Traffic;
pub use roll_call::SILENCE;
pub use roster::Roster;
pub use router::{Router, WORLD};
pub use view::{GroupView, Lane};

/// A rank that a call cannot do without, and why it is gone.
pub type Loss = (usize, comm_core::wait::ExitReason);
