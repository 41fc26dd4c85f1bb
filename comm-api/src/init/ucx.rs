//! Whether UCX can serve this job, and its world if so.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};

use super::gathering::Gathering;
use crate::rendezvous::AllGather;

pub(super) type Ucx = &'static comm_ucx::Library;

/// Loads the UCX library, or says why it cannot be loaded.
pub(super) fn load() -> std::result::Result<Ucx, String> {
    comm_ucx::load()
}

/// Used in place of `load` when another backend will serve the job. Loads nothing, and always
/// returns an error that says so.
pub(super) fn leave_unloaded() -> std::result::Result<Ucx, String> {
    Err("it is loaded only if no other backend can serve, or COMM_BACKEND is ucx".into())
}

/// Connects the ranks through UCX, which they have chosen as their backend.
pub(super) fn connect(
    library: Ucx,
    mut ranks: Gathering<'_>,
    settings: &Settings,
    wait: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    let identity = ranks.identity(BackendKind::Ucx);
    let preference = ranks.interface_preference();
    let all_gather = &mut |record: &[u8]| ranks.bootstrap.all_gather(record);
    comm_ucx::connect(library, identity, &preference, all_gather, settings, wait)
}
