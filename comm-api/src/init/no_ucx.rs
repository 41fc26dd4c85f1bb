//! Stands in for `ucx.rs` in a program that is built without UCX.

use comm_core::Result;
use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;

use super::absent::not_built;
use super::gathering::Gathering;

pub(super) enum Ucx {}

pub(super) fn load() -> std::result::Result<Ucx, String> {
    not_built("`ucx`")
}

pub(super) fn leave_unloaded() -> std::result::Result<Ucx, String> {
    load()
}

pub(super) fn connect(
    ucx: Ucx,
    _: Gathering<'_>,
    _: &Settings,
    _: &Wait<'_>,
) -> Result<Box<dyn Backend>> {
    match ucx {}
}
