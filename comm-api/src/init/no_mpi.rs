//! Stands in for `mpi.rs` in a program that is built without MPI.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};
use comm_local::Survey;

use super::absent::not_built;
use crate::Launcher;

pub(super) const LIBRARY: Option<&str> = None;

type Offer = std::result::Result<(Box<dyn Backend>, Survey), String>;

pub(super) fn offer(
    _: &Launcher,
    _: Option<BackendKind>,
    _: &Settings,
    _: &Wait<'_>,
) -> Result<Offer> {
    Ok(not_built("`mpi-dynamic` or `mpi`"))
}
