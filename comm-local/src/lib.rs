//! The shared-memory engine, which is the `local` backend and the other backends' path within a
//! machine. Internal: programs depend on `comm-api`.
//!
//! - `arena`: one sparse memory file for all of a job's ranks on a machine. `node` is a rank's
//!   handle on it, `join` hands it to other processes, and `survey` tells which ones it can reach.
//! - `region`: one group's share of that file, laid out as statuses, slots and channels.
//! - `remains`: frees the rest of the file, while a tensor keeps it open after its world has ended.
//! - `protocol`: who may touch which slot when, and how sleepers are woken. `model` runs the
//!   code that uses it under loom.
//! - `slots` and `collectives`: rounds over the slots, and each collective as a pipeline of rounds.
//!   `tree` ends a large group's rounds, and `quota` helps to decide how eagerly they are waited
//!   for.
//! - `direct`: the same collectives with no copy, on buffers that peers can reach.
//! - `channel` and `link`: a queue for each pair of ranks, and the frames of messages over them.
//! - `engine`: the [`Backend`] that ties these together, alone or for an `outer` group.
//!
//! `unsafe` is confined to `mapping`, `liveness`, `prefetch`, `join::credentials`, the borrows of
//! slots in `slots` and `channel`, and those of peers' buffers in `direct`.

#![deny(unsafe_code)]

mod arena;
#[allow(unsafe_code)]
mod channel;
mod collectives;
mod direct;
mod engine;
mod join;
mod link;
#[allow(unsafe_code)]
mod liveness;
#[allow(unsafe_code)]
mod mapping;
#[cfg(test)]
#[allow(unsafe_code)]
mod model;
mod node;
mod outer;
#[allow(unsafe_code)]
mod prefetch;
mod protocol;
mod quota;
mod region;
mod remains;
#[allow(unsafe_code)]
mod slots;
mod survey;
mod tree;

pub use engine::Engine;
pub use join::ExitNotice;
pub use node::{Node, NodeBell};
pub use outer::Outer;
pub use protocol::MessageBell;
pub use survey::Survey;

use comm_core::Result;
use comm_core::backend::Backend;
use comm_core::wait::Wait;

/// The backends of `size` ranks that will be threads of this process, in rank order.
pub fn threads(size: usize) -> Result<Vec<Box<dyn Backend>>> {
    let mut backends: Vec<Box<dyn Backend>> = Vec::new();
    for node in Node::for_threads(size)? {
        backends.push(Box::new(Engine::whole(node)?));
    }
    Ok(backends)
}

/// The backend of one of `size` processes on this machine. They find each other by `job`, which no
/// other job of this user may have at the same time.
pub fn join(job: &str, rank: usize, size: usize, wait: &Wait<'_>) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Engine::whole(Node::join(job, rank, size, &[], wait)?)?))
}
