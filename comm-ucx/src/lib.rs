//! The UCX backend, for jobs that span machines with no MPI launcher. Internal: programs depend on
//! `comm-api`.
//!
//! UCX only moves bytes for `comm-engine`. The ranks meet, and learn of failures, on the control
//! link. Each world has a worker of its own, so a process may have several, and connect again after
//! a loss.
//!
//! From the bottom up:
//!
//! - `sys` declares UCX's functions and types, and `headers` checks that against its header.
//! - `search` finds a library, and `library` loads it. `signals` and `hooks` keep it from changing
//!   the program.
//! - `settings` says how a worker is configured, and `worker` makes every call on one.
//! - `connections` dials the peers, `tags` tells messages apart, and `fabric` is a worker as the
//!   engine uses it. Its `watcher` wakes the threads that sleep on it.

#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod connections;
#[allow(unsafe_code)]
mod fabric;
#[cfg(test)]
mod headers;
#[allow(unsafe_code)]
mod hooks;
#[allow(unsafe_code)]
mod library;
mod search;
mod settings;
#[allow(unsafe_code)]
mod signals;
#[allow(unsafe_code)]
mod sys;
mod tags;
mod watcher;
#[allow(unsafe_code)]
mod worker;

use comm_control::{AllGather, Preference};
use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{Error, Result};
use comm_engine::{Forming, Identity, Sharing};

use fabric::UcxFabric;
pub use library::Library;
pub use search::{load, loaded};
use tags::Tags;
use worker::Worker;

/// A worker address longer than this is treated as malformed. A real address has a few hundred
/// bytes for each device.
const MAX_ADDRESS_BYTES: usize = 1 << 16;

/// Connects the ranks of a job through UCX.
///
/// The ranks first form the control link, for which they find each other with `all_gather`. Each
/// rank then makes a UCX worker, and the ranks exchange the workers' addresses over the control
/// link. From then on data moves on UCX, or through shared memory within a machine.
pub fn connect(
    library: &'static Library,
    identity: Identity,
    preference: &Preference,
    all_gather: AllGather<'_>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    let (mut forming, interface) =
        comm_control::connect(identity, preference, all_gather, settings, wait)?;
    let worker_settings = settings::WorkerSettings::new(library.version, &interface);
    let worker = Worker::new(library, &worker_settings).map_err(|error| {
        error.with_note(format!("this is {library}, on the interface {}", interface.name))
    });
    // If a step fails on this rank, `tell_peers` keeps the other ranks from waiting for it.
    let worker = forming.tell_peers(worker)?;
    let own_address = forming.tell_peers(worker.address())?;
    let addresses = swap_addresses(&mut forming, own_address, wait)?;
    let tags = Tags::new(forming.draw_nonce(wait)?);
    forming.add_fabric(Box::new(UcxFabric::new(worker, identity.rank, tags, addresses)))?;
    let (backend, _) = forming.into_backend(Sharing::ByMachine, wait)?;
    Ok(backend)
}

/// Gathers the address of every rank's worker. An all-gather needs records of equal length, but
/// addresses differ in length. So a first round gathers the lengths, and a second gathers the
/// addresses, padded to the longest. UCX ignores the padding.
fn swap_addresses(
    forming: &mut Forming,
    mut own: Vec<u8>,
    wait: &Wait<'_>,
) -> Result<Vec<Vec<u8>>> {
    let lengths = forming.all_gather(&(own.len() as u32).to_le_bytes(), wait)?;
    let (lengths, _) = lengths.as_chunks::<4>();
    let mut longest = 0;
    for &len in lengths {
        longest = usize::max(longest, u32::from_le_bytes(len) as usize);
    }
    if !(1..=MAX_ADDRESS_BYTES).contains(&longest) {
        return Err(Error::backend("a rank's UCX address is malformed"));
    }
    own.resize(longest, 0);
    let all = forming.all_gather(&own, wait)?;
    Ok(all.chunks(longest).map(|address| address.to_vec()).collect())
}
