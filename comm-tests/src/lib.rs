//! The conformance suite, and what the workspace's multi-process tests share.
//!
//! - [`suite`] has the cases, which the `conformance` binary runs.
//! - `reference` describes a call as data, generates its inputs, and predicts its result.
//! - [`soak`] strings random calls together, for the seeded tests and the `soak` binary.
//! - [`harness`] starts jobs under launchers, with time limits.
//! - [`workload`] is an operation as the benchmarks time it.

pub mod harness;
mod reference;
pub mod soak;
pub mod suite;
pub mod workload;

/// Compiles and runs the README's code.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
