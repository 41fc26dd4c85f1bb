//! The shared-memory engine, which is the `local` backend and the other backends' path within a
//! machine. Internal: programs depend on `comm-api`.
//!
//! - `os`: the *arena*, which is the memory of all a job's ranks on one machine, and all else that
//!   depends on the operating system. `mapping` gives access to that memory, and `location` names a
//!   place in it.
//! - `header`: the start of the arena, with a record for each rank. `node` is a rank's handle on
//!   it.
//! - `survey`: finds out which ranks can share an arena.
//! - `region`: one group's share of the arena, laid out as statuses, slots and channels.
//!   `first_line` has the header with which a slot or a cell begins.
//! - `protocol`: who may touch which slot when, and how sleepers are woken. `model` runs the
//!   code that uses it under loom.
//! - `slots` and `collectives`: rounds over the slots, and each collective as a pipeline of rounds.
//!   `tree` ends a large group's rounds, and `quota` helps to decide how eagerly they are waited
//!   for.
//! - `direct`: the same collectives with no copy, on buffers that peers can reach.
//! - `channel` and `link`: a queue for each pair of ranks, and the frames of messages over them.
//! - `engine`: the [`Backend`] that ties these together, alone or for an `outer` group.
//!
//! `unsafe` is confined to `mapping`, `prefetch`, a few files of `os`, the borrows of slots in
//! `slots` and `channel`, and those of peers' buffers in `direct`.

#![deny(unsafe_code)]
#![cfg_attr(
    any(not(target_os = "linux"), comm_portable),
    allow(dead_code, reason = "some of the layout serves only processes")
)]

#[allow(unsafe_code)]
mod channel;
mod collectives;
mod direct;
mod engine;
mod first_line;
mod header;
mod link;
mod location;
#[allow(unsafe_code)]
mod mapping;
#[cfg(test)]
#[allow(unsafe_code)]
mod model;
mod node;
mod os;
mod outer;
#[allow(unsafe_code)]
mod prefetch;
mod protocol;
mod quota;
mod region;
#[allow(unsafe_code)]
mod slots;
mod survey;
mod tree;

pub use engine::Engine;
pub use node::{Node, NodeBell};
pub use os::ExitNotice;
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

/// The backend of one of `size` processes on this machine. The processes find each other by the
/// name `job`, which no other running job of this user may have.
pub fn join(job: &str, rank: usize, size: usize, wait: &Wait<'_>) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Engine::whole(os::join(job, rank, size, &[], wait)?)?))
}
