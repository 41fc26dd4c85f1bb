//! The MPI backend: shared memory within a machine, and MPI between machines. Internal: programs
//! depend on `comm-api`.
//!
//! MPI only moves bytes, with non-blocking sends and receives on one private communicator. Its own
//! reductions return wrong answers (saturated `u8` sums, signed `unsigned long` minima, NaN by order),
//! its blocking collectives can have no deadline, and its non-blocking ones are slow.
//!
//! - `schedule`: each collective as steps over an abstract wire. It needs no MPI.
//! - `runtime`: starts MPI and ends it, carries the steps and the user's messages, and finds out who
//!   is missing. Its `ffi` makes every MPI call; `link` and `messages` lend it users' memory.

#![deny(unsafe_code)]

#[cfg(feature = "mpi")]
mod runtime;
#[cfg(any(feature = "mpi", test))]
mod schedule;

#[cfg(feature = "mpi")]
pub use {
    mpi,
    runtime::{LIBRARY, library_version, world, wrap},
};
