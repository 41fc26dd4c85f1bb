//! The MPI backend: shared memory within a machine, and MPI between machines. Internal: programs
//! depend on `comm-api`.
//!
//! MPI only moves bytes, with non-blocking sends and receives on one private communicator, in the
//! order that `comm_core::schedule` gives. Its own reductions return wrong answers (saturated `u8`
//! sums, signed `unsigned long` minima, NaN by order), its blocking collectives can have no deadline,
//! and its non-blocking ones are slow.
//!
//! The feature `mpi` links a library. Without it, [`load`] finds one at run time. Either way the calls go
//! through one table of functions.

#![deny(unsafe_code)]

mod runtime;

pub use runtime::{
    Family, LIBRARY, Library, Startable, Wanted, library, load, rank_and_size, world,
};
#[cfg(feature = "mpi")]
pub use {mpi, runtime::wrap};
