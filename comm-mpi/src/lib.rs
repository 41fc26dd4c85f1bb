//! The MPI backend: shared memory within a machine, and MPI between machines. Internal: programs
//! depend on `comm-api`.
//!
//! MPI only moves bytes, with non-blocking sends and receives on one private communicator, in the
//! order that `comm_core::schedule` gives. Its own reductions return wrong answers (saturated `u8`
//! sums, signed `unsigned long` minima, NaN by order), its blocking collectives can have no deadline,
//! and its non-blocking ones are slow.

#![deny(unsafe_code)]

#[cfg(feature = "mpi")]
mod runtime;

#[cfg(feature = "mpi")]
pub use {
    mpi,
    runtime::{LIBRARY, library_version, rank_and_size, world, wrap},
};
