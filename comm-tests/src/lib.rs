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

/// The manual's pages, whose Rust is compiled and run as doctests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;

    #[doc = include_str!("../../docs/connect.md")]
    struct Connect;

    #[doc = include_str!("../../docs/messages.md")]
    struct Messages;

    #[doc = include_str!("../../docs/semantics.md")]
    struct Semantics;

    #[doc = include_str!("../../docs/shared-buffers.md")]
    struct SharedBuffers;

    #[doc = include_str!("../../docs/training.md")]
    struct Training;

    #[doc = include_str!("../../docs/transports.md")]
    struct Transports;

    #[doc = include_str!("../../docs/tutorial.md")]
    struct Tutorial;
}
