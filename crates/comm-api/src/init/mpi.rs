//! Whether MPI can serve this job, and its world if so.

use comm_core::{Backend, BackendKind, Result, Settings, Wait};

use crate::Launcher;

/// MPI's world, or why there is none.
pub(super) type Offer = std::result::Result<Box<dyn Backend>, String>;

pub(super) fn offer(
    _: &Launcher,
    _: Option<BackendKind>,
    _: &Settings,
    _: &Wait<'_>,
) -> Result<Offer> {
    Ok(Err(super::not_built("mpi")))
}
