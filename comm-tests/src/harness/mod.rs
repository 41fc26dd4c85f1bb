//! Starts jobs for tests and benchmarks, and looks at them from outside.
//!
//! [`job`] starts a program under a launcher, with a time limit, on any [`path`]. [`process`] reads
//! `/proc` about its ranks. `simulator`, with the `nccl` feature, gives a job simulated GPUs.

mod checks;
pub mod job;
mod launcher;
pub mod path;
mod place;
pub mod process;
#[cfg(feature = "nccl")]
pub mod simulator;

pub use checks::{expect_error, is_full, within};
pub use place::{Place, own_gpu};
