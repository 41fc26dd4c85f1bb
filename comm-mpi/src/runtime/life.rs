//! Starts MPI, keeps the failure detector running, and ends it.
//!
//! Finalizing waits for every rank, and not finalizing makes MPICH kill the others and report success.
//! So an exit hook finalizes after a success and aborts the job after a failure, and nothing is done on
//! drop. If the program initialized MPI, it finalizes too, and the same shutdown runs as that begins.

use std::sync::Mutex;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::process::{at_exit, spawn, spawn_periodic, warn};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use super::detector::{self, Membership};
use super::ffi::{self, Comm};

/// How often the monitor thread replies to queries while this rank is busy elsewhere.
const MONITOR_PERIOD: Duration = Duration::from_millis(100);

static STARTED: Mutex<bool> = Mutex::new(false);

/// The name under which hooks wait for the program to finalize MPI.
pub const LIBRARY: &str = "MPI";

pub(super) fn start(wait: &Wait<'_>) -> Result<()> {
    let mut started = lock(&STARTED);
    if *started {
        return Ok(());
    }
    let how = guarded(wait, || ffi::start(finalizing))?;
    *started = true;
    if how.by_us {
        // Finalizing calls `finalizing` too, but by then our calls are refused.
        at_exit(|status| match status {
            0 => {
                shut_down();
                ffi::finalize();
            }
            _ => ffi::abort(status),
        });
    }
    if how.multithreaded {
        // Without it, a rank that is busy elsewhere is only named less precisely in errors.
        _ = spawn_periodic("mpi-monitor", MONITOR_PERIOD, detector::poll_all);
    }
    Ok(())
}

/// Runs `blocking`, which nothing can interrupt, and ends the process if it passes the deadline.
fn guarded<T>(wait: &Wait<'_>, blocking: impl FnOnce() -> T) -> T {
    let (_running, ended) = channel::<()>();
    // MPI's own start-up can take seconds, whatever the deadline for calls.
    if let Some(limit) = wait.timeout().map(|timeout| timeout.max(Duration::from_secs(30))) {
        let cause = format!("MPI_Init has not returned in {limit:?}: does every rank call `init`?");
        let error = wait.explain(Error::new(ErrorKind::Timeout, cause));
        _ = spawn("mpi-init", move || {
            if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                warn(&error.to_string());
                std::process::abort();
            }
        });
    }
    blocking()
}

/// Makes a private copy of `parent`, and enters the group of all its `size` ranks.
pub(super) fn enroll(parent: Comm, size: usize, wait: &Wait<'_>) -> Result<Membership> {
    detector::start(parent.duplicate(wait)?, size)
}

fn finalizing() {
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
    detector::stop_all();
}
