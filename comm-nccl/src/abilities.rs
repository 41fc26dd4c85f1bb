//! What all the ranks of a job can do on their GPUs. They must choose the same route for each call, so a job
//! has an ability only if every rank has.

use std::sync::Once;

use comm_core::backend::{Backend, gather_records};
use comm_core::gpu::Gpu;
use comm_core::process::warn;
use comm_core::wait::Wait;
use comm_core::{Error, Result};

use crate::library::Nccl;
use crate::sys;

#[derive(Clone, Copy)]
pub struct Abilities {
    /// Whether NCCL has gather, scatter and all-to-all. Ranks need the same NCCL, so this is not compared.
    pub has_newer_calls: bool,
    /// Whether NCCL reduces fp8.
    pub reduces_fp8: bool,
    /// Whether the library's own kernels work, and have scratch memory to work in.
    pub has_kernels: bool,
    /// Whether an NVSwitch can reduce the GPUs' data.
    pub has_reducing_switch: bool,
}

impl Abilities {
    /// Loads this rank's kernels, and compares the ranks' abilities in one round on `host`.
    pub fn agree(
        nccl: &Nccl,
        gpu: &'static Gpu,
        host: &mut dyn Backend,
        wait: &Wait<'_>,
    ) -> Result<Self> {
        let kernels = check_kernels(gpu);
        let reduces_fp8 = nccl.version >= sys::FP8_VERSION && gpu.capability()? >= 90;
        let own = [reduces_fp8, kernels.is_ok(), gpu.has_reducing_switch()];
        let records = gather_records(host, &own.map(u8::from), wait)?;
        let (records, _) = records.as_chunks::<3>();
        let first_without = |ability: usize| records.iter().position(|record| record[ability] == 0);
        let [no_fp8, no_kernels, no_switch] = [0, 1, 2].map(first_without);

        if let Err(cause) = kernels
            && no_kernels == Some(host.rank())
        {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                warn(&format!(
                    "reductions that NCCL lacks will be staged through the CPU, since the library's \
                     kernels cannot be used on {} of rank {}: {cause}",
                    gpu.device(),
                    host.rank()
                ));
            });
        }
        Ok(Self {
            has_newer_calls: nccl.newer.is_some(),
            reduces_fp8: no_fp8.is_none(),
            has_kernels: no_kernels.is_none(),
            has_reducing_switch: no_switch.is_none(),
        })
    }
}

fn check_kernels(gpu: &'static Gpu) -> Result<()> {
    gpu.kernels()?;
    if gpu.has_scratch_memory() { Ok(()) } else { Err(Error::backend("it has no memory pools")) }
}
