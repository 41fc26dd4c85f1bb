//! Whether NCCL can serve this job, and its world if so.

use std::sync::Once;

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::process::warn;
use comm_core::wait::Wait;
use comm_nccl::Probe;

use super::Bootstrap;
use super::meeting::NO_GPU;
use crate::rendezvous::AllGather;
use crate::{BackendKind, Config, Device, Error, Result};

/// What a rank gives as its identity if it has a GPU, but no NCCL that runs on it.
const NO_NCCL: [u8; 16] = [0xff; 16];

/// This rank's GPU, or why it has none for NCCL.
pub(super) fn offer(
    bootstrap: &mut Bootstrap<'_>,
    (forced, config): (Option<BackendKind>, &Config),
    (rank, local_rank): (usize, usize),
    wait: &Wait<'_>,
) -> Result<std::result::Result<Probe, String>> {
    let open = |device| comm_nccl::open_gpu(device, local_rank).map_err(|error| error.to_string());
    let gpu = match (forced.filter(|&kind| kind != BackendKind::Nccl), config.device) {
        // Opening a GPU takes seconds, and some of its memory.
        (Some(other), _) => Err(format!("it was not tried, as {other} was asked for")),
        (None, None) => open(None),
        (None, Some(Device::Cuda(ordinal))) => open(Some(ordinal)),
        (None, Some(device)) => Err(format!("`Config::device` is {device}")),
    };
    let probe = |gpu| comm_nccl::probe(gpu, wait).map_err(|error| error.to_string());
    let mut offer = gpu.clone().and_then(probe);
    let none = if gpu.is_ok() { NO_NCCL } else { NO_GPU };
    let identities = bootstrap.all_gather(&offer.as_ref().map_or(none, |probe| probe.identity))?;
    let (identities, _) = identities.as_chunks();
    let unable = identities.iter().position(|identity| [NO_GPU, NO_NCCL].contains(identity));
    if unable.is_none() {
        offer = match comm_nccl::check_distinct(identities) {
            Ok(()) => comm_nccl::objection_to_slices(identities).map_or(offer, Err),
            Err(error) if config.allows_shared_gpus => {
                return Ok(Err(format!("{error}; a program with the `nccl` feature fails here")));
            }
            // More ranks than GPUs is a mistake in the launch, which a fallback would turn into a slow job.
            Err(error) => return Err(error.with_note("or set COMM_BACKEND to mpi or local")),
        };
    }
    // One rank speaks for the job: the first that knows what is wrong with its NCCL, or else that has a GPU.
    let speaker = (identities.iter().position(|identity| *identity == NO_NCCL))
        .or_else(|| identities.iter().position(|identity| *identity != NO_GPU));
    let why = offer.as_ref().err().cloned();
    let why = why
        .or(unable.map(|rank| format!("rank {rank} has no GPU for it; `commctl doctor` says why")));
    if let Some(why) = why.filter(|_| forced.is_none() && speaker == Some(rank)) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            warn(&format!(
                "NCCL cannot be used, so GPU buffers will be staged through the CPU: {why}"
            ));
        });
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
    let made = if rank == 0 { probe.unique_id() } else { Ok([0; 128]) };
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
