//! Starts MPI, and ends it.
//!
//! `MPI_Finalize` waits for every rank, so a rank that has failed must not call it. But if a rank
//! exits without it, MPICH kills the others and reports success. So an exit hook finalizes after a
//! success, and aborts the job after a failure. Nothing is done on drop.
//!
//! If the program has initialized MPI, the program finalizes it too. Our shutdown then runs when
//! its `MPI_Finalize` begins.

use std::sync::mpsc::Sender;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::process::{Owner, at_exit, warn};
use comm_core::wait::Wait;
use comm_core::{Error, ErrorKind, Result};

use crate::{ffi, worlds};

/// `MPI_Init` can take seconds, so it gets at least this long even if the timeout is shorter.
const LEAST_START_LIMIT: Duration = Duration::from_secs(30);

/// A pause that lets every rank stop polling before any rank finalizes, to avoid a hang in MPICH
/// over UCX's TCP. There, `MPI_Finalize` sends each peer a flush request, waits for the answers,
/// and then stops answering. A rank that was still polling would answer early, so its peer could
/// finish first and never answer that rank's own request.
const FINALIZE_PAUSE: Duration = Duration::from_millis(50);

/// The exit status of a Rust program that has panicked.
const PANIC_STATUS: i32 = 101;

/// The process that has started MPI, or tried to. Its forked children must leave MPI alone.
static OWNER: OnceLock<Owner> = OnceLock::new();
static STARTED: Mutex<bool> = Mutex::new(false);

/// The name under which an exit hook says that it needs MPI. Such hooks run before MPI is
/// finalized, even if the program finalizes MPI long before it exits.
pub const LIBRARY: &str = "MPI";

/// Starts MPI, unless this function has already done so. `MPI_Init` cannot be interrupted, so a
/// timer aborts the process if `MPI_Init` outlasts the timeout. If this library is the one to
/// initialize MPI, it also registers the exit hook that ends MPI.
pub fn start(wait: &Wait<'_>) -> Result<()> {
    OWNER.get_or_init(Owner::current).check()?;
    let mut started = lock(&STARTED);
    if *started {
        return Ok(());
    }
    let timer = start_init_timer(wait);
    let starter = ffi::start(on_finalize)?;
    drop(timer);
    *started = true;
    if starter == ffi::Starter::Library {
        at_exit(on_exit);
    }
    Ok(())
}

/// Starts a timer that aborts the process if `MPI_Init` outlasts the call's timeout. Dropping the
/// result stops the timer. Returns `None` if the call has no timeout, or if the timer cannot start.
fn start_init_timer(wait: &Wait<'_>) -> Option<Sender<()>> {
    let limit = wait.timeout()?.max(LEAST_START_LIMIT);
    let cause = format!("MPI_Init has not returned in {limit:?}: does every rank call `init`?");
    let error = wait.explain(Error::new(ErrorKind::Timeout, cause));
    match ffi::abort_after(limit, error.to_string()) {
        Ok(timer) => Some(timer),
        Err(error) => {
            warn(&format!("MPI_Init has no deadline: {error}"));
            None
        }
    }
}

/// The exit hook of a process in which this library has initialized MPI. It finalizes MPI if the
/// exit `status` is 0, and otherwise aborts the job.
fn on_exit(status: i32) {
    // If MPI itself has called `exit`, this thread is still inside MPI and must not call it.
    if ffi::is_inside_mpi() {
        return;
    }
    if status == 0 {
        shut_down();
        // `MPI_Finalize` calls our `on_finalize` hook, which finds nothing left to shut down.
        ffi::finalize();
    } else {
        ffi::abort(status);
    }
}

/// Runs when `MPI_Finalize` begins, whoever has called it.
fn on_finalize() {
    // A forked child inherits this hook, but must leave MPI alone.
    let has_started_mpi = OWNER.get().is_some_and(|owner| owner.is_current());
    if !has_started_mpi {
        return;
    }
    // The `mpi` crate calls `MPI_Finalize` even while a panic unwinds. That would wait for the other
    // ranks, which may be waiting for this one in a call. So the job is aborted instead.
    if std::thread::panicking() {
        ffi::abort(PANIC_STATUS);
    }
    shut_down();
    ffi::close();
}

/// Runs the exit hooks that need MPI, and then stops the worlds, which waits until every other rank
/// is shutting down too.
fn shut_down() {
    comm_core::process::finalize(LIBRARY, 0);
    worlds::stop_all();
    if ffi::library().is_some_and(|library| library.family == ffi::Family::Mpich) {
        std::thread::sleep(FINALIZE_PAUSE);
    }
}
