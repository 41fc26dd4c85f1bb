//! Whether NCCL can serve this job, and its world if so.

use std::sync::Once;

use comm_core::backend::Backend;
use comm_core::base::{Settings, env_switch};
use comm_core::process::warn;
use comm_core::wait::Wait;
use comm_engine::Sharing;
use comm_nccl::{HostChannel, Probe};

use super::bootstrap::Bootstrap;
use super::gathering::{Gathering, GpuOffer, NO_GPU};
use crate::rendezvous::AllGather;
use crate::{BackendKind, Config, Device, Error, Result};

/// A rank sends this in place of its GPU's UUID if it has a GPU, but no NCCL that runs on it.
const NO_NCCL: [u8; 16] = [0xff; 16];

/// The length of an `ncclUniqueId`.
const ID_BYTES: usize = 128;

/// Opens this rank's GPU, and finds out in one all-gather whether every rank has a GPU that NCCL
/// can use. Fails if ranks share a GPU, unless `config` allows that. If the job has GPUs but must
/// fall back from NCCL, one rank prints a warning.
pub(super) fn offer(
    ranks: &mut Gathering<'_>,
    config: &Config,
    wait: &Wait<'_>,
) -> Result<GpuOffer<Probe>> {
    let forced = config.forced_backend()?;
    let (own_identity, mut own) = probe_own_gpu(forced, config.device, ranks.local_rank, wait);
    // A rank's identity is its GPU's UUID, or else `NO_GPU` or `NO_NCCL`.
    let identities = ranks.bootstrap.all_gather(&own_identity)?;
    let (identities, _) = identities.as_chunks();

    let unable_rank = identities.iter().position(|identity| [NO_GPU, NO_NCCL].contains(identity));
    // Every rank has a working GPU. NCCL also needs them all to be different GPUs.
    if unable_rank.is_none() {
        if let Err(error) = comm_nccl::check_distinct(identities) {
            if config.allows_shared_gpus {
                let why = format!("{error}; a program with the `nccl` feature fails here");
                return Ok(GpuOffer { own: Err(why), do_all_have_one: false });
            }
            // More ranks than GPUs is a mistake in the launch. Falling back would hide it, and make
            // the job slow.
            return Err(error.with_note("or set COMM_BACKEND to mpi or local"));
        }
        // An older NCCL takes different MIG slices of one GPU for the same GPU. That is no mistake
        // in the launch, so the job may fall back.
        if let Some(objection) = comm_nccl::objection_to_slices(identities) {
            own = Err(objection);
        }
    }

    // If the job will fall back from NCCL and the user has not chosen a backend, one rank warns.
    if forced.is_none() && rank_that_warns(identities) == Some(ranks.rank) {
        if let Err(why) = &own {
            warn_of_fallback(why);
        } else if let Some(rank) = unable_rank {
            warn_of_fallback(&format!("rank {rank} has no GPU for it; `commctl doctor` says why"));
        }
    }
    let do_all_have_one = unable_rank.is_none() && own.is_ok();
    Ok(GpuOffer { own, do_all_have_one })
}

/// Opens this rank's GPU and tries NCCL on it. Returns the identity to send to the other ranks, and
/// either the probe or the reason why this rank cannot use NCCL.
fn probe_own_gpu(
    forced: Option<BackendKind>,
    device: Option<Device>,
    local_rank: usize,
    wait: &Wait<'_>,
) -> ([u8; 16], std::result::Result<Probe, String>) {
    // Opening a GPU takes seconds and uses GPU memory, so skip it if NCCL cannot be chosen.
    if let Some(other) = forced
        && other != BackendKind::Nccl
    {
        return (NO_GPU, Err(format!("it was not tried, as {other} was asked for")));
    }
    let ordinal = match device {
        None => None,
        Some(Device::Cuda(ordinal)) => Some(ordinal),
        Some(device) => return (NO_GPU, Err(format!("`Config::device` is {device}"))),
    };
    let gpu = match comm_nccl::open_gpu(ordinal, local_rank) {
        Ok(gpu) => gpu,
        Err(error) => return (NO_GPU, Err(error.to_string())),
    };
    match comm_nccl::probe(gpu, wait) {
        Ok(probe) => (probe.identity, Ok(probe)),
        Err(error) => (NO_NCCL, Err(error.to_string())),
    }
}

/// Picks the one rank that warns if the job falls back from NCCL. That is the first rank whose NCCL
/// is at fault, since it knows the cause, or else the first rank with a GPU. A job with no GPUs
/// gets no warning.
fn rank_that_warns(identities: &[[u8; 16]]) -> Option<usize> {
    let first_without_nccl = identities.iter().position(|identity| *identity == NO_NCCL);
    let first_with_gpu = identities.iter().position(|identity| *identity != NO_GPU);
    first_without_nccl.or(first_with_gpu)
}

/// Warns, once in the life of the process, that GPUs are present but NCCL is not used.
fn warn_of_fallback(why: &str) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        warn(&format!("NCCL cannot be used, so GPU buffers will be staged through the CPU: {why}"));
    });
}

/// Connects the ranks through NCCL, which they have chosen as their backend.
///
/// NCCL needs a host channel, which is a second backend that carries data in host memory. If the
/// ranks met through MPI or shared memory, that backend is the host channel. Otherwise the host
/// channel is new shared memory if all ranks are on one machine, and the TCP control link if not.
pub(super) fn connect(
    probe: Probe,
    mut ranks: Gathering<'_>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    let terms = exchange_terms(&probe, &mut ranks)?;
    let host = if terms.is_control_link_forced {
        control_link(ranks, Sharing::Nothing, settings, wait)?
    } else if let Bootstrap::Backend(backend, _) = ranks.bootstrap {
        HostChannel { backend, is_control_link: false }
    } else if ranks.survey.why_not_one_memory().is_none() {
        HostChannel { backend: Box::new(ranks.survey.join(wait)?), is_control_link: false }
    } else {
        control_link(ranks, Sharing::ByMachine, settings, wait)?
    };
    comm_nccl::connect(&probe, terms.unique_id, host, settings, wait)
}

/// What all ranks must agree on before they start NCCL.
struct Terms {
    /// The `ncclUniqueId` that rank 0 has made.
    unique_id: [u8; ID_BYTES],
    /// True if some rank has turned `COMM_NCCL_HOST_CHANNEL` off. The control link is then the host
    /// channel, in place of MPI or shared memory.
    is_control_link_forced: bool,
}

/// Shares NCCL's unique id and the choice of host channel, in one all-gather. A rank's record is an
/// id, which is all zeros except on rank 0, and then one byte for its `COMM_NCCL_HOST_CHANNEL`.
fn exchange_terms(probe: &Probe, ranks: &mut Gathering<'_>) -> Result<Terms> {
    const NO_ID: [u8; ID_BYTES] = [0; ID_BYTES];
    const FORCES_CONTROL_LINK: u8 = 0;
    const ALLOWS_HOST_CHANNEL: u8 = 1;
    let own_id = if ranks.rank == 0 { probe.unique_id() } else { Ok(NO_ID) };
    let allows_host_channel = env_switch("COMM_NCCL_HOST_CHANNEL");

    // A rank returns its own errors only after the all-gather. Returning earlier would leave the
    // other ranks waiting in the all-gather.
    let mut record = own_id.clone().unwrap_or(NO_ID).to_vec();
    let forces_control_link = matches!(allows_host_channel, Ok(false));
    record.push(if forces_control_link { FORCES_CONTROL_LINK } else { ALLOWS_HOST_CHANNEL });
    let records = ranks.bootstrap.all_gather(&record)?;
    own_id?;
    allows_host_channel?;

    // Rank 0's record comes first. It has `NO_ID` if rank 0 could not make an id.
    let unique_id = records.first_chunk().copied().unwrap_or(NO_ID);
    if unique_id == NO_ID {
        return Err(Error::backend("NCCL failed on rank 0, which has the cause").with_ranks([0]));
    }
    let is_control_link_forced =
        records.chunks(record.len()).any(|record| record[ID_BYTES] == FORCES_CONTROL_LINK);
    Ok(Terms { unique_id, is_control_link_forced })
}

/// Connects the ranks over TCP (the control link), as the backend that carries host memory for
/// NCCL. `sharing` says whether ranks on one machine also use shared memory.
fn control_link(
    mut ranks: Gathering<'_>,
    sharing: Sharing,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<HostChannel> {
    let identity = ranks.identity(BackendKind::Nccl);
    let preference = ranks.interface_preference();
    let all_gather = &mut |record: &[u8]| ranks.bootstrap.all_gather(record);
    let (forming, _) = comm_control::connect(identity, &preference, all_gather, settings, wait)?;
    let (backend, _) = forming.into_backend(sharing, wait)?;
    Ok(HostChannel { backend, is_control_link: true })
}
