//! Collective communication for machine learning and HPC: one [`Communicator`] trait that runs on
//! NCCL where there are GPUs, falls back to MPI or UCX, and needs neither on one machine.
//!
//! ```
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! [`init`] joins the job that a launcher started, [`connect`] makes a world with no launcher, and
//! [`launch`] runs ranks as threads. [`connect_over`] runs on a [`transport`] of your own.
//! [`parallel`] has the building blocks for training, [`compose`] has what they are built from, and
//! [`jittor`] has Jittor's forms of the reductions.
//!
//! On macOS and Windows, [`init`] gives a world of one, and [`launch`] and [`connect_over`] work as
//! on Linux. Every feature but `mpi` builds there.

// `init` asks `launcher` what started this process, meets the other ranks (at a `rendezvous`, if
// there is no better way), and votes for a backend. `typed` has the communicators of one backend
// each.

#![forbid(unsafe_code)]

mod asynchronous;
pub mod compose;
mod config;
mod connect;
mod init;
pub mod jittor;
mod launch;
mod launcher;
#[cfg(feature = "serde")]
mod objects;
mod os;
pub mod parallel;
mod reduce_with;
mod rendezvous;
pub mod transport;
mod typed;
mod unwinding;

pub use asynchronous::AsyncCommunicator;
pub use comm_core::{
    AnyCommunicator, BackendKind, Buffer, BufferMut, Collective, Communicator, DType, Device,
    Element, Error, ErrorKind, MessageInfo, Metric, Metrics, Plain, ReduceOp, Result, Scope,
    Stream, Tensor, Transfer, View, ViewMut, Work, test_all, test_any, test_some, wait_all,
    wait_any, wait_some,
};
pub use config::Config;
pub use connect::{connect, connect_over};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use init::{Selection, init, init_with, selection};
pub use launch::{launch, launch_with};
#[doc(hidden)]
pub use launcher::{Launcher, Machines, command_fingerprint};
pub use num_complex::Complex;
#[cfg(feature = "serde")]
pub use objects::{ObjectCommunicator, Objects};
pub use reduce_with::ReduceWith;
#[doc(hidden)]
pub use rendezvous::Address;
pub use rendezvous::{Rendezvous, Store};
pub use typed::LocalCommunicator;
#[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
pub use typed::MpiCommunicator;
#[cfg(feature = "nccl")]
pub use typed::NcclCommunicator;
#[cfg(feature = "ucx")]
pub use typed::UcxCommunicator;

/// What most programs need: `use comm_api::prelude::*`.
///
/// `mpi::traits` also has a `Communicator`, a `Buffer` and a `BufferMut`. A program that imports
/// both with `*` says which it means, and keeps the methods of both. For `Communicator`:
///
/// ```text
/// use comm_api::Communicator;
/// use comm_api::prelude::*;
/// use mpi::traits::Communicator as _;
/// use mpi::traits::*;
/// ```
pub mod prelude {
    // These traits are imported without their names, so that they cannot clash with another glob
    // import.
    #[cfg(feature = "serde")]
    pub use crate::Objects as _;
    pub use crate::ReduceWith as _;
    pub use crate::{
        AnyCommunicator, Buffer, BufferMut, Communicator, DType, Element, ReduceOp, Tensor, Work,
    };
}
