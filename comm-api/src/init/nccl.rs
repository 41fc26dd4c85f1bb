//! Whether NCCL can serve this job, and its world if so.

use std::sync::Once;

use comm_core::backend::Backend;
use comm_core::base::{Settings, env_switch};
use comm_core::process::warn;
use comm_core::wait::Wait;
use comm_engine::Sharing;
use comm_nccl::{HostChannel, Probe};

use super::Bootstrap;
use super::gathering::{Gathering, GpuOffer, NO_GPU};
use crate::rendezvous::AllGather;
use crate::{BackendKind, Config, Device, Error, Result};

/// What a rank gives as its identity if it has a GPU, but no NCCL that runs on it.
const NO_NCCL: [u8; 16] = [0xff; 16];

/// The length of an `ncclUniqueId`.
const ID_BYTES: usize = 128;

/// Opens this rank's GPU, and finds out in one round whether the others have theirs.
pub(super) fn offer(
    ranks: &mut Gathering<'_>,
    config: &Config,
    wait: &Wait<'_>,
) -> Result<GpuOffer<Probe>> {
    let Gathering { bootstrap, rank, local_rank, .. } = ranks;
    let forced = config.forced_backend()?;
    let open = |device| comm_nccl::open_gpu(device, *local_rank).map_err(|error| error.to_string());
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
                let why = format!("{error}; a program with the `nccl` feature fails here");
                return Ok(GpuOffer { own: Err(why), do_all_have_one: false });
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
    if let Some(why) = why.filter(|_| forced.is_none() && speaker == Some(*rank)) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            warn(&format!(
                "NCCL cannot be used, so GPU buffers will be staged through the CPU: {why}"
            ));
        });
    }
    Ok(GpuOffer { do_all_have_one: unable.is_none() && offer.is_ok(), own: offer })
}

pub(super) fn connect(
    probe: Probe,
    mut ranks: Gathering<'_>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    // Each rank takes part in the round even if it has failed, so that the others do not wait for it.
    let made = if ranks.rank == 0 { probe.unique_id() } else { Ok([0; ID_BYTES]) };
    let allows_host_channel = env_switch("COMM_NCCL_HOST_CHANNEL");
    let mut record = made.clone().unwrap_or([0; ID_BYTES]).to_vec();
    record.push(allows_host_channel.clone().unwrap_or(true).into());
    let records = ranks.bootstrap.all_gather(&record)?;
    made.and(allows_host_channel)?;

    let id = records.first_chunk().copied().filter(|id| *id != [0; ID_BYTES]).ok_or_else(|| {
        Error::backend("NCCL failed on rank 0, which has the cause").with_ranks([0])
    })?;
    let is_link_forced = records.chunks(record.len()).any(|record| record[ID_BYTES] == 0);
    let host = if is_link_forced {
        control_link(ranks, Sharing::Nothing, settings, wait)?
    } else if let Bootstrap::Backend(backend, _) = ranks.bootstrap {
        HostChannel { backend, is_control_link: false }
    } else if ranks.survey.why_not_one_memory().is_none() {
        HostChannel { backend: Box::new(ranks.survey.join(wait)?), is_control_link: false }
    } else {
        control_link(ranks, Sharing::ByMachine, settings, wait)?
    };
    comm_nccl::connect(&probe, id, host, settings, wait)
}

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
