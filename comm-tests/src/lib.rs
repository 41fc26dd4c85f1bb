//! The conformance suite, and what the workspace's multi-process tests share.
//!
//! | folder | its job |
//! |---|---|
//! | [`suite`] | the conformance cases, which [`check_conformance`] and the `conformance` program run |
//! | `reference` | a sequential model: describes a call as data, makes its inputs and predicts its result |
//! | [`soak`] | random sequences of calls, for the seeded tests and the `soak` program |
//! | [`simulation`] | those sequences on a seeded network that delays packets and loses ranks |
//! | [`mesh_plan`] | seeded faults of GPU work on a mesh |
//! | [`harness`] | starts jobs under launchers, with time limits, for tests and benchmarks |
//! | `bin` | the programs that those jobs run |

pub mod harness;
pub mod mesh_plan;
mod reference;
pub mod simulation;
pub mod soak;
pub mod suite;

pub use reference::array::Array;
pub use reference::values::Values;
pub use suite::check_conformance;

/// Compiles and runs the README's code.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

/// Compiles the code of the page on transports.
#[cfg(doctest)]
#[doc = include_str!("../../docs/transports.md")]
struct Transports;
