//! Stops MPI for good in a process that goes on, where no launcher would end the job.
//!
//! MPI moves data only during its calls. So once they have stopped at both ends of a transfer, its memory
//! is free. From then on a request never ends, and its wait finds the cause by asking for lost ranks.

use std::sync::OnceLock;

use comm_core::Error;
use comm_core::base::lock;

use super::{ACCESS, is_inside_mpi};

/// Set once MPI is halted, with the failed call's error if that was the cause.
static HALTED: OnceLock<Option<Error>> = OnceLock::new();
static HALTS_ON_ERROR: OnceLock<()> = OnceLock::new();

/// Refuses all calls from now on, and waits for the one that is running.
pub fn halt() {
    _ = HALTED.set(None);
    if !is_inside_mpi() {
        drop(lock(&ACCESS));
    }
}

#[inline]
pub fn is_halted() -> bool {
    HALTED.get().is_some()
}

/// From now on, a call that fails halts MPI. Most likely it has met a rank that has died.
pub fn halt_on_error() {
    _ = HALTS_ON_ERROR.set(());
}

/// The error that has halted MPI, if one has.
pub fn halting_error() -> Option<&'static Error> {
    HALTED.get()?.as_ref()
}

pub(super) fn note_error(error: &Error) {
    HALTS_ON_ERROR.get().inspect(|()| _ = HALTED.set(Some(error.clone())));
}

/// The error of a call that comes too late.
pub(super) fn refusal() -> Error {
    halting_error().cloned().unwrap_or_else(|| Error::backend("MPI has been halted"))
}
