//! A world whose ranks are threads of this process, each on a GPU of its own.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::gpu::{Gpu, Untold, device_count};
use comm_core::wait::Wait;
use comm_core::{Device, Error, ErrorKind, Result};

use crate::backend::{HostChannel, connect};
use crate::probe::{Probe, check_distinct, objection_to_slices, probe};

/// What the threads need to join their world. Rank `r` gets `cuda:r`.
pub struct ThreadWorld {
    probes: Vec<Probe>,
    id: [u8; 128],
}

impl ThreadWorld {
    /// Opens a GPU for each of `ranks`. Fails with `Unsupported` if there are too few, or if NCCL
    /// does not run.
    pub fn prepare(ranks: usize, settings: &Settings) -> Result<Self> {
        let gpus = device_count()?;
        if ranks > gpus {
            let cause =
                format!("NCCL needs a GPU for each of {ranks} ranks, and this process sees {gpus}");
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        let mut probes = Vec::new();
        for rank in 0..ranks {
            probes.push(probe(Gpu::get(rank)?, &Wait::new(&"launch", rank, settings))?);
        }
        let identities: Vec<_> = probes.iter().map(|probe| probe.identity).collect();
        check_distinct(&identities)?;
        if let Some(objection) = objection_to_slices(&identities) {
            return Err(Error::new(ErrorKind::Unsupported, objection));
        }
        let first =
            probes.first().ok_or_else(|| Error::invalid("a world needs at least one rank"))?;
        Ok(Self { id: first.unique_id()?, probes })
    }

    /// Joins the world as the rank of `host`, and makes its GPU the calling thread's.
    pub fn join(&self, host: Box<dyn Backend>, settings: &Settings) -> Result<Box<dyn Backend>> {
        let rank = host.rank();
        let wait = Wait::new(&"launch", rank, settings);
        let probe = &self.probes[rank];
        probe.gpu.bind()?;
        let host = HostChannel { backend: host, is_control_link: false };
        connect(probe, self.id, host, settings, &wait).map_err(|error| wait.explain(error))
    }

    /// Takes a failure of `rank`'s queued work that no call has returned yet, if there is one. The
    /// caller must pass the error on to the program.
    pub fn take_untold_failure(&self, rank: usize) -> Option<Error> {
        Untold::tell(Device::Cuda(rank))
    }
}
