//! Starts jobs for tests and benchmarks, and looks at them from outside.
//!
//! [`job`] starts a program under a launcher, with a time limit, on any [`path`]. [`machines`] makes
//! hosts of network namespaces. [`process`] reads
//! `/proc` about its ranks. [`trials`] declares tests that may be skipped.
//! [`workload`] is an operation as the benchmarks time it, and [`bench`](mod@bench) checks `commctl bench`.
//! `simulator`, with the `nccl` feature, gives a job simulated GPUs.

pub mod bench;
mod checks;
mod commctl;
pub mod conveniences;
pub mod job;
mod launcher;
pub mod machines;
mod outcome;
pub mod path;
mod place;
pub mod process;
mod running;
mod sample;
#[cfg(feature = "nccl")]
pub mod simulator;
pub mod trials;
pub mod workload;

pub use checks::{eventually, expect_error, within};
pub use commctl::commctl;
pub use place::{Place, own_gpu};
pub use sample::{is_full, shard, shard_argument};

/// Whether this build links MPI or can load it.
pub const HAS_MPI: bool = cfg!(any(feature = "mpi", feature = "mpi-dynamic"));
