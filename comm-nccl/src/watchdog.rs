//! The one thread that looks after the work queued on every communicator, and the hook that ends
//! them all at exit.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use comm_core::backend::Monitor;
use comm_core::base::lock;
use comm_core::process::{at_exit, spawn_periodic};
use comm_core::wait::{ExitReason, sleep_until};
use comm_core::{Error, Result};

use crate::watched::{GRACE, Watched};

const ROUND: Duration = Duration::from_millis(50);

static WATCHED: Mutex<Vec<Weak<Watched>>> = Mutex::new(Vec::new());

fn comms() -> Vec<Arc<Watched>> {
    let mut comms = lock(&WATCHED);
    comms.retain(|comm| comm.strong_count() > 0);
    comms.iter().filter_map(Weak::upgrade).collect()
}

pub fn watch(comm: &Arc<Watched>) -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    lock(&WATCHED).push(Arc::downgrade(comm));
    STARTED.get_or_init(start).clone()
}

fn start() -> Result<()> {
    at_exit(end_all);
    spawn_periodic("nccl-watchdog", ROUND, || {
        comms().iter().for_each(|comm| comm.inspect());
        true
    })
}

/// Covers the communicators that were dropped with work still queued, too. A destroy may wait for a
/// peer that goes on working, so the wait for it is bounded.
fn end_all(status: i32) {
    let comms = comms();
    for comm in &comms {
        match status {
            0 => comm.finish(),
            _ => _ = comm.abort_with(Error::backend(ExitReason::FAILED)),
        }
    }
    sleep_until(Some(GRACE), || comms.iter().all(|comm| comm.has_ended()));
}
