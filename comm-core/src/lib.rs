//! The layer that every backend shares. Internal: programs depend on `comm-api`.
//!
//! A call flows down this list, and a module imports only from those below it.
//!
//! | module | its job |
//! |---|---|
//! | [`communicator`] | the user's trait; gives each call its turn, on this thread or in the background |
//! | `session` | one call in its turn: checks the arguments, and picks the route for its memory |
//! | `state` | what a communicator's clones share, and what a rank's communicators share |
//! | `message` | sends and receives, from a checked call down to the frames on a backend's link |
//! | `unseen` | what becomes of a started call's error if the program never takes it |
//! | `record` | the flight recorder, its trace file, and metrics |
//! | [`schedule`] | collectives between machines, as sends and receives over a backend's wire |
//! | [`backend`] | what a backend implements, and the calls that it is given |
//! | `buffer` | what a user can pass, and how a call borrows it |
//! | [`gpu`] | the device layer: CUDA, or its absence |
//! | [`kernel`] | the CPU's reductions |
//! | [`wait`] | back-off, deadlines, and the errors that name late and lost ranks |
//! | [`process`] | the process's identity, threads, warnings and exit |
//! | [`base`] | errors, dtypes, settings and other plain values |
//!
//! The items at this level are the ones that `comm-api` gives to users. Each module says where it
//! allows `unsafe`.

#![deny(unsafe_code)]

pub mod backend;
pub mod base;
mod buffer;
pub mod communicator;
pub mod gpu;
pub mod kernel;
mod message;
pub mod process;
mod record;
pub mod schedule;
mod session;
mod state;
mod unseen;
pub mod wait;

pub use base::{BackendKind, DType, Device, Element, Error, ErrorKind, Plain, ReduceOp, Result};
pub use buffer::{Buffer, BufferInfo, BufferMut, SharedBytes, Tensor, View, ViewMut};
pub use communicator::{
    AnyCommunicator, Communicator, MessageInfo, Scope, Work, test_all, test_any, test_some,
    wait_all, wait_any, wait_some,
};
pub use gpu::Stream;
pub use message::Transfer;
pub use record::{Metric, Metrics};
pub use session::Collective;
