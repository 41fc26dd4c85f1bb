//! What all the ranks of a job can do on their GPUs. The ranks must choose the same route for each
//! call, so a job has an ability only if every rank has that ability.

use std::sync::Once;

use comm_core::backend::{Backend, gather_records};
use comm_core::gpu::Gpu;
use comm_core::process::warn;
use comm_core::wait::Wait;
use comm_core::{Error, Result};

use crate::library::Nccl;
use crate::sys;

/// NCCL reduces fp8 only on GPUs of compute capability 9.0 or later.
const FP8_CAPABILITY: u32 = 90;

#[derive(Clone, Copy)]
pub struct Abilities {
    /// Whether NCCL has gather, scatter and all-to-all. All ranks must load the same version of
    /// NCCL, so the ranks do not compare this field.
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
        let reduces_fp8 = nccl.version >= sys::FP8_VERSION && gpu.capability()? >= FP8_CAPABILITY;
        let own = [reduces_fp8, kernels.is_ok(), gpu.has_reducing_switch()];
        let records = gather_records(host, &own.map(u8::from), wait)?;
        let (records, _) = records.as_chunks::<3>();
        let first_without_fp8 = records.iter().position(|&[fp8, _, _]| fp8 == 0);
        let first_without_kernels = records.iter().position(|&[_, kernels, _]| kernels == 0);
        let first_without_switch = records.iter().position(|&[_, _, switch]| switch == 0);

        // Only the lowest rank that lacks the kernels prints the warning.
        if let Err(cause) = kernels
            && first_without_kernels == Some(host.rank())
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
            reduces_fp8: first_without_fp8.is_none(),
            has_kernels: first_without_kernels.is_none(),
            has_reducing_switch: first_without_switch.is_none(),
        })
    }
}

fn check_kernels(gpu: &'static Gpu) -> Result<()> {
    gpu.kernels()?;
    if gpu.has_scratch_memory() { Ok(()) } else { Err(Error::backend("it has no memory pools")) }
}
