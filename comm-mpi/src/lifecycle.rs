//! Starts MPI, and ends it.
//!
//! Finalizing waits for every rank, and not finalizing makes MPICH kill the others and report success.
//! So an exit hook finalizes after a success and aborts the job after a failure, and nothing is done on
//! drop. If the program initialized MPI, it finalizes too, and the same shutdown runs as that begins.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::process::{Owner, at_exit, warn};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use crate::{ffi, worlds};

/// `MPI_Init` can take seconds, so it gets this long whatever the deadline for calls.
const LEAST_START_LIMIT: Duration = Duration::from_secs(30);

/// Lets every rank stop polling before any finalizes. Over UCX's TCP, MPICH flushes each connection and then
/// answers no more, so a rank that was still polling would answer that flush and wait for ever on its own.
const FINALIZE_PAUSE: Duration = Duration::from_millis(50);

/// The process that has started MPI, or tried to. Its forked children must leave MPI alone.
static OWNER: OnceLock<Owner> = OnceLock::new();
static STARTED: Mutex<bool> = Mutex::new(false);

/// The name under which hooks wait for the program to finalize MPI.
pub const LIBRARY: &str = "MPI";

/// Starts MPI under its launcher, unless it is running.
pub fn start(wait: &Wait<'_>) -> Result<()> {
    OWNER.get_or_init(Owner::current).check()?;
    let mut started = lock(&STARTED);
    if *started {
        return Ok(());
    }
    let timer = wait.timeout().map(|timeout| {
        let limit = timeout.max(LEAST_START_LIMIT);
        let cause = format!("MPI_Init has not returned in {limit:?}: does every rank call `init`?");
        ffi::abort_after(limit, wait.explain(Error::new(ErrorKind::Timeout, cause)).to_string())
    });
    if let Some(Err(error)) = &timer {
        warn(&format!("MPI_Init has no deadline: {error}"));
    }
    let starter = ffi::start(finalizing)?;
    drop(timer);
    *started = true;
    if starter == ffi::Starter::Library {
        at_exit(exiting);
    }
    Ok(())
}

fn exiting(status: i32) {
    // MPI itself has called `exit`.
    if ffi::is_inside_mpi() {
        return;
    }
    if status == 0 {
        shut_down();
        // This calls `finalizing` too, but by then there is nothing left to shut down.
        ffi::finalize();
    } else {
        ffi::abort(status);
    }
}

fn finalizing() {
    if !OWNER.get().is_some_and(|owner| owner.is_current()) {
        return;
    }
    // The `mpi` crate finalizes as a panic unwinds, and would wait there for ranks that wait for this one.
    if std::thread::panicking() {
        ffi::abort(101);
    }
    shut_down();
    ffi::close();
}

/// Finishes this rank's calls, and waits for every other rank to end too.
fn shut_down() {
    comm_core::process::finalize(LIBRARY, 0);
    worlds::stop_all();
    if ffi::library().is_some_and(|library| library.family == ffi::Family::Mpich) {
        std::thread::sleep(FINALIZE_PAUSE);
    }
}
