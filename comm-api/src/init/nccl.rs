//! Whether NCCL can serve this job, and its world if so.

use comm_core::Result;
use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;

use super::Line;
use crate::rendezvous::Channel;
use crate::{BackendKind, Device, Launcher};

#[cfg(feature = "nccl")]
use comm_nccl::Probe;
#[cfg(not(feature = "nccl"))]
use std::convert::Infallible as Probe;

/// This rank's GPU, or why it has none for NCCL.
pub(super) type Offer = std::result::Result<Probe, String>;

/// What a rank with no GPU gives as its GPU's identity.
const NONE: [u8; 16] = [0; 16];

/// Takes the same round, to compare GPUs, as a rank that was built with NCCL.
#[cfg(not(feature = "nccl"))]
pub(super) fn offer(
    line: &mut Line<'_>,
    _forced: Option<BackendKind>,
    _device: Option<Device>,
    _local_rank: usize,
) -> Result<Offer> {
    line.all_gather(&NONE).map(|_| Err(super::not_built("nccl")))
}

#[cfg(feature = "nccl")]
pub(super) fn offer(
    line: &mut Line<'_>,
    forced: Option<BackendKind>,
    device: Option<Device>,
    local_rank: usize,
) -> Result<Offer> {
    let probe = |device| comm_nccl::probe(device, local_rank).map_err(|error| error.to_string());
    let offer = match (forced.filter(|&kind| kind != BackendKind::Nccl), device) {
        // A probe opens a GPU, which takes seconds and some of its memory.
        (Some(other), _) => Err(format!("it was not tried, as {other} was asked for")),
        (None, None) => probe(None),
        (None, Some(Device::Cuda(ordinal))) => probe(Some(ordinal)),
        (None, Some(device)) => Err(format!("`Config::device` is {device}")),
    };
    let identities = line.all_gather(&offer.as_ref().map_or(NONE, |probe| probe.identity))?;
    let (identities, _) = identities.as_chunks();
    // More ranks than GPUs is a mistake in the launch, which a fallback would turn into a slow job.
    if !identities.contains(&NONE) {
        comm_nccl::check_distinct(identities)
            .map_err(|error| error.with_note("or set COMM_BACKEND to mpi or local"))?;
    }
    Ok(offer)
}

#[cfg(not(feature = "nccl"))]
pub(super) fn connect(
    probe: Probe,
    _: Line<'_>,
    _: &Launcher,
    _job: Option<String>,
    _: &Settings,
    _: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    match probe {}
}

/// `job` names the ranks' shared memory, if they are on one machine.
#[cfg(feature = "nccl")]
pub(super) fn connect(
    probe: Probe,
    mut line: Line<'_>,
    launcher: &Launcher,
    job: Option<String>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    let (rank, size) = (launcher.rank(), launcher.size());
    // Rank 0 takes part in the round even if it has failed, so that the others do not wait for it.
    let made = if rank == 0 { comm_nccl::unique_id() } else { Ok([0; 128]) };
    let ids = line.all_gather(made.as_ref().unwrap_or(&[0; 128]))?;
    made?;
    let id = ids.first_chunk().copied().filter(|id| *id != [0; 128]).ok_or_else(|| {
        crate::Error::backend("NCCL failed on rank 0, which has the cause").with_ranks([0])
    })?;
    let host = match line {
        Line::Host(host, _) => Some(host),
        Line::Network(_) => job.map(|job| comm_local::join(&job, rank, size, wait)).transpose()?,
    };
    comm_nccl::connect(&probe, id, rank, size, host, settings, wait)
}
