//! The conformance suite, and what the workspace's multi-process tests share.
//!
//! - [`suite`] has the cases, which the `conformance` binary runs.
//! - `operation` is a call as data. `driver` makes it and `reference` predicts it, for inputs that
//!   `values` generates as `array`s.
//! - [`program`] strings random operations together, for the property tests and the `soak` binary.
//! - `simulator`, with the `nccl` feature, gives a job GPUs that are not there.
//! - [`job`] starts a program under a launcher, with a time limit, on any [`path`]. [`process`]
//!   looks at its ranks from outside.
//! - [`workload`] is an operation as the benchmarks time it.

mod array;
mod checks;
mod driver;
pub mod job;
mod launcher;
mod operation;
pub mod path;
mod place;
pub mod process;
pub mod program;
mod reference;
#[cfg(feature = "nccl")]
pub mod simulator;
pub mod suite;
mod values;
pub mod workload;

pub use checks::{expect_error, is_full, within};
pub use place::{Place, own_gpu};

/// Compiles and runs the README's code.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
