//! Starts MPI, keeps the failure detector running, and ends it.
//!
//! Finalizing waits for every rank, and not finalizing makes MPICH kill the others and report success.
//! So an exit hook finalizes after a success and aborts the job after a failure, and nothing is done on
//! drop. If the program initialized MPI, it finalizes too, and the same shutdown runs as that begins.
//!
//! With no launcher, MPI is halted and never finalized. Nothing would report that, and nothing would end a
//! rank that waited in `MPI_Finalize` for a dead one.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::process::{Owner, at_exit, spawn_periodic, warn};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use super::pmi::supervisor;
use super::{detector, ffi};

/// How often the monitor thread runs the failure detector while this rank is busy elsewhere.
const MONITOR_PERIOD: Duration = Duration::from_millis(100);

/// Lets every rank stop polling before any finalizes. Over UCX's TCP, MPICH flushes each connection and then
/// answers no more, so a rank that was still polling would answer that flush and wait for ever on its own.
const FINALIZE_PAUSE: Duration = Duration::from_millis(50);

/// The process that has started MPI, or tried to. Its forked children must leave MPI alone.
static OWNER: OnceLock<Owner> = OnceLock::new();
static STARTED: Mutex<bool> = Mutex::new(false);

/// The name under which hooks wait for the program to finalize MPI.
pub const LIBRARY: &str = "MPI";

/// The deadline of `MPI_Init`, which can take seconds whatever the `timeout` for calls.
pub(super) fn start_limit(timeout: Duration) -> Duration {
    timeout.max(Duration::from_secs(30))
}

/// Starts MPI under its launcher, unless it is running.
pub(super) fn start(wait: &Wait<'_>) -> Result<()> {
    start_with(|| {
        let _timer = wait.timeout().map(start_limit).map(|limit| {
            let cause =
                format!("MPI_Init has not returned in {limit:?}: does every rank call `init`?");
            ffi::abort_after(limit, wait.explain(Error::new(ErrorKind::Timeout, cause)).to_string())
                .inspect_err(|error| warn(&format!("MPI_Init has no deadline: {error}")))
        });
        initialize()
    })
}

/// The part of the start that blocks.
pub(super) fn initialize() -> Result<ffi::Started> {
    ffi::start(finalizing)
}

/// As [`start`], where `run` sees to it that [`initialize`] is called.
pub(super) fn start_with(run: impl FnOnce() -> Result<ffi::Started>) -> Result<()> {
    OWNER.get_or_init(Owner::current).check()?;
    let mut started = lock(&STARTED);
    if *started {
        return Ok(());
    }
    let how = run()?;
    *started = true;
    if how.by_us {
        // Finalizing calls `finalizing` too, but by then our calls are refused.
        at_exit(|status| match (status, supervisor()) {
            (0, Some(_)) if !ffi::is_inside_mpi() => shut_down(),
            (_, Some(supervisor)) => supervisor.abort(),
            _ if ffi::is_inside_mpi() => {}
            (0, None) => {
                shut_down();
                ffi::finalize();
            }
            (_, None) => ffi::abort(status),
        });
    }
    if how.multithreaded
        && let Err(error) = spawn_periodic("mpi-monitor", MONITOR_PERIOD, detector::poll_all)
    {
        warn(&format!("other machines will hear from this rank only during its calls: {error}"));
    }
    Ok(())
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
    if let Some(supervisor) = supervisor() {
        return supervisor.finish();
    }
    detector::stop_all();
    if ffi::library().is_some_and(|library| library.family == ffi::Family::Mpich) {
        std::thread::sleep(FINALIZE_PAUSE);
    }
}
