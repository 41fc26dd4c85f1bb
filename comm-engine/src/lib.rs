//! Runs the groups that span machines. Internal: programs depend on `comm-api`.
//!
//! The engine does no I/O of its own. It is given a [`Transport`], a [`Fabric`] or both:
//!
//! | job | data moves on | status moves on |
//! |---|---|---|
//! | under an MPI launcher | MPI, a fabric | MPI |
//! | no MPI launcher, no GPUs | UCX, a fabric | the control link, a transport |
//! | NCCL's host channel, with no MPI launcher | the control link | the control link |
//! | `connect_over` | the user's transport | the user's transport |
//!
//! Ranks on one machine use shared memory (`comm-local`) in the first three.
//!
//! From the bottom up:
//!
//! - `network` moves packets between the ranks of a world.
//! - `protocol` is what a rank knows of its groups and its peers: who is waiting, who has left, and whom
//!   to blame. It never waits, and takes no lock.
//! - `hub` puts that state behind a lock, and has the thread that answers while the program is busy.
//! - `backend` implements the core's traits on a hub. It is the only part that waits.
//! - `start` joins a world.

#![deny(unsafe_code)]

mod backend;
mod bell;
mod hub;
mod network;
mod protocol;
mod start;

pub use network::{Event, Fabric, MAX_PACKET_BYTES, RequestId, SegmentTag, Tag, Transport};
pub use start::{Carrier, Forming, Identity, Sharing, World};
