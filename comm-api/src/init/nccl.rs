//! Whether NCCL can serve this job, and its world if so.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_nccl::Probe;

use super::Bootstrap;
use super::meeting::NO_GPU;
use crate::rendezvous::AllGather;
use crate::{BackendKind, Device, Error, Result};

/// This rank's GPU, or why it has none for NCCL.
pub(super) fn offer(
    bootstrap: &mut Bootstrap<'_>,
    forced: Option<BackendKind>,
    device: Option<Device>,
    local_rank: usize,
) -> Result<std::result::Result<Probe, String>> {
    let probe = |device| comm_nccl::probe(device, local_rank).map_err(|error| error.to_string());
    let offer = match (forced.filter(|&kind| kind != BackendKind::Nccl), device) {
        // A probe opens a GPU, which takes seconds and some of its memory.
        (Some(other), _) => Err(format!("it was not tried, as {other} was asked for")),
        (None, None) => probe(None),
        (None, Some(Device::Cuda(ordinal))) => probe(Some(ordinal)),
        (None, Some(device)) => Err(format!("`Config::device` is {device}")),
    };
    let identities =
        bootstrap.all_gather(&offer.as_ref().map_or(NO_GPU, |probe| probe.identity))?;
    let (identities, _) = identities.as_chunks();
    // More ranks than GPUs is a mistake in the launch, which a fallback would turn into a slow job.
    if !identities.contains(&NO_GPU) {
        comm_nccl::check_distinct(identities)
            .map_err(|error| error.with_note("or set COMM_BACKEND to mpi or local"))?;
    }
    Ok(offer)
}

/// `memory` names the ranks' shared memory, if they are on one machine.
pub(super) fn connect(
    probe: Probe,
    mut bootstrap: Bootstrap<'_>,
    (rank, size): (usize, usize),
    memory: Option<String>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    // Rank 0 takes part in the round even if it has failed, so that the others do not wait for it.
    let made = if rank == 0 { comm_nccl::unique_id() } else { Ok([0; 128]) };
    let ids = bootstrap.all_gather(made.as_ref().unwrap_or(&[0; 128]))?;
    made?;
    let id = ids.first_chunk().copied().filter(|id| *id != [0; 128]).ok_or_else(|| {
        Error::backend("NCCL failed on rank 0, which has the cause").with_ranks([0])
    })?;
    let connect = |met: comm_nccl::Bootstrap<'_>| {
        comm_nccl::connect(&probe, id, (rank, size), met, settings, wait)
    };
    match (bootstrap, memory) {
        (Bootstrap::Backend(host, _), _) => connect(comm_nccl::Bootstrap::Host(host)),
        (_, Some(name)) => {
            connect(comm_nccl::Bootstrap::Host(comm_local::join(&name, rank, size, wait)?))
        }
        (mut network, None) => {
            connect(comm_nccl::Bootstrap::AllGather(&mut |record| network.all_gather(record)))
        }
    }
}
