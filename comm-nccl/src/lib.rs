//! The NCCL backend. Internal: programs depend on `comm-api`.
//!
//! NCCL is loaded at run time, so this builds with no CUDA toolkit. From the bottom up:
//!
//! - `sys` declares NCCL's C interface. `library` loads it and turns its codes into errors, and
//!   `raw` makes each `op` on a communicator. `unsafe` is confined to `sys`, `library` and `raw`.
//! - `start` makes a communicator within a deadline, and `watched` wraps a communicator to give its
//!   work deadlines. The `watchdog` enforces the deadlines of the work in each `queue`, by its own
//!   `clock`, and `exit` ends the communicators when the process exits. A dropped communicator may
//!   be `retired` for a while before it is destroyed.
//! - `consent` holds an abort back until no rank could take its stale data for a result.
//! - `order` has every rank queue its work in one order.
//! - `patterns` says which of NCCL's calls make up each collective. `route` decides, from the
//!   ranks' `abilities`, where the library's own kernels do the arithmetic instead, and `queuer`
//!   queues both.
//! - `host_staging` carries host memory over NCCL, for groups whose host channel is the control
//!   link.
//! - `messages` queues the sends and receives that have matched, and `backend` ties it all to the
//!   core.
//! - `probe` finds out whether a rank can use NCCL at all, after a `search` for one that runs.
//! - `threads` makes a world of one process's threads.

#![deny(unsafe_code)]

mod abilities;
mod backend;
mod clock;
mod consent;
mod exit;
mod host_staging;
#[allow(unsafe_code)]
mod library;
mod messages;
mod op;
mod order;
mod patterns;
mod probe;
mod queue;
mod queuer;
#[allow(unsafe_code)]
mod raw;
mod retired;
mod route;
mod search;
mod start;
#[allow(unsafe_code)]
mod sys;
mod threads;
mod watchdog;
mod watched;

pub use backend::{HostChannel, connect};
pub use probe::{Probe, check_distinct, objection_to_slices, open_gpu, path, probe, version};
pub use threads::ThreadWorld;
