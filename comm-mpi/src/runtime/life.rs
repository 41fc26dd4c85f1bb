//! Starts MPI, keeps answering the peers meanwhile, and ends it.
//!
//! Finalizing waits for every rank, and not finalizing makes MPICH kill the others and report success.
//! So an exit hook finalizes after a success and aborts the job after a failure, and nothing is done on
//! drop. If the program initialized MPI, it finalizes too, and the same wind-down runs as that begins.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use comm_core::base::lock;
use comm_core::process::{at_exit, warn};
use comm_core::wait::{Awaited, Pace, Progress, Wait, sleep_until};
use comm_core::{Error, ErrorKind, Result};

use super::ffi::{self, Comm, Request, Started};
use super::peers::Seat;
use super::roll_call::Roster;

/// How often the watchdog answers peers' questions while this rank is busy elsewhere.
const WATCH_EVERY: Duration = Duration::from_millis(100);

static STARTED: Mutex<Option<Started>> = Mutex::new(None);
static ROSTERS: Mutex<Vec<Arc<Roster>>> = Mutex::new(Vec::new());

/// The name under which hooks wait for the program to finalize MPI.
pub const LIBRARY: &str = "MPI";

pub(super) fn start(wait: &Wait<'_>) -> Result<()> {
    let mut started = lock(&STARTED);
    if started.is_some() {
        return Ok(());
    }
    let how = *started.insert(guarded(wait, || ffi::start(finalizing))?);
    if how.by_us {
        at_exit(|status| match status {
            0 => {
                wind_down();
                ffi::finalize();
            }
            _ => ffi::abort(status),
        });
    }
    if how.multithreaded {
        let watch = || loop {
            std::thread::sleep(WATCH_EVERY);
            if !serve_all() {
                break;
            }
        };
        // Without it, a rank that is busy elsewhere is only named less precisely in errors.
        _ = std::thread::Builder::new().name("comm-watchdog".to_owned()).spawn(watch);
    }
    Ok(())
}

/// Runs `blocking`, which nothing can interrupt, and ends the process if it passes the deadline.
fn guarded<T>(wait: &Wait<'_>, blocking: impl FnOnce() -> T) -> T {
    let (running, ended) = channel::<()>();
    // MPI's own start-up can take seconds, whatever the deadline for calls.
    if let Some(limit) = wait.timeout().map(|timeout| timeout.max(Duration::from_secs(30))) {
        let cause = format!("MPI_Init has not returned in {limit:?}: does every rank call `init`?");
        let error = wait.explain(Error::new(ErrorKind::Timeout, cause));
        _ = std::thread::Builder::new().spawn(move || {
            if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                warn(&error.to_string());
                std::process::abort();
            }
        });
    }
    let value = blocking();
    drop(running);
    value
}

/// Makes a private copy of `parent`, enters the group of its `size` ranks, and has their questions
/// answered from now on. Were one answered before the group is entered, this rank would seem to have left.
pub(super) fn enroll(parent: Comm, size: usize, wait: &Wait<'_>) -> Result<Seat> {
    let roster = Arc::new(Roster::new(parent.duplicate(|request| wait.until(request))?)?);
    let seat = Seat::take(roster.clone(), size)?;
    lock(&ROSTERS).push(roster);
    Ok(seat)
}

impl Awaited for Request {
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::of(self.test()?, false))
    }

    fn pace(&self) -> Pace {
        Pace { spins: 0, patience: Duration::from_millis(10) }
    }

    fn stall(&self) -> String {
        "not every rank of the MPI communicator has joined".to_owned()
    }
}

/// Answers what has been asked. Returns false once MPI can no longer be used.
pub(super) fn serve_all() -> bool {
    let rosters = lock(&ROSTERS).clone();
    rosters.iter().all(|roster| roster.serve().is_ok())
}

fn finalizing() {
    // The `mpi` crate finalizes as a panic unwinds, and would wait there for ranks that wait for this one.
    if std::thread::panicking() {
        ffi::abort(101);
    }
    wind_down();
    ffi::close();
}

/// Waits for every rank to end too, asleep, and telling any that need this one that it has exited.
fn wind_down() {
    comm_core::process::finalize(LIBRARY, 0);
    let rosters = lock(&ROSTERS).clone();
    let mut barriers: Vec<Request> =
        rosters.iter().flat_map(|roster| roster.comm.barrier()).collect();
    sleep_until(None, || {
        barriers.retain_mut(|barrier| matches!(barrier.test(), Ok(false)));
        barriers.is_empty() || !serve_all()
    });
    serve_all();
    lock(&ROSTERS).clear();
    rosters.iter().for_each(|roster| roster.sweep());
}
