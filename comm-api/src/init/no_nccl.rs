//! Stands in for `nccl.rs` in a program that is built without NCCL.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;

use super::absent::not_built;
use super::gathering::{Gathering, GpuOffer, NO_GPU};
use crate::rendezvous::AllGather;
use crate::{Config, Device, Result};

pub(super) enum Gpu {}

/// Tells the others that this rank has no GPU. Ranks that were built with NCCL expect this
/// all-gather.
pub(super) fn offer(
    ranks: &mut Gathering<'_>,
    config: &Config,
    _: &Wait<'_>,
) -> Result<GpuOffer<Gpu>> {
    ranks.bootstrap.all_gather(&NO_GPU)?;
    let own = if config.device == Some(Device::Cpu) {
        Err("this job runs on the CPU".to_owned())
    } else {
        not_built("`nccl`")
    };
    Ok(GpuOffer { own, do_all_have_one: false })
}

pub(super) fn connect(
    gpu: Gpu,
    _: Gathering<'_>,
    _: &Settings,
    _: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    match gpu {}
}
