//! The hook that ends every communicator when the process exits.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use comm_core::Error;
use comm_core::backend::Monitor;
use comm_core::gpu::Untold;
use comm_core::process::{at_exit, cut_exit_short, warn};
use comm_core::wait::{ExitReason, sleep_until};

use crate::{retired, watchdog};

/// How many threads are inside NCCL, starting a communicator. No other memory depends on the
/// ordering of this count.
pub static STARTS_UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// How long the exit waits for the communicators to be destroyed or aborted. There must be a limit,
/// since a destroy may wait for a peer that goes on working.
const GRACE: Duration = Duration::from_secs(2);

/// Registers the exit hook. Call this after NCCL has started: exit hooks run in reverse order of
/// registration, and our hook must run before NCCL's and CUDA's hooks.
pub fn hook() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| at_exit(end_all));
}

/// Ends every communicator, including those that were dropped with work still queued. If the exit
/// `status` is 0, the queued work may finish first. Otherwise the work is aborted.
fn end_all(status: i32) {
    let comms = watchdog::comms();
    for comm in &comms {
        if status == 0 {
            comm.finish();
        } else {
            comm.abort_with(Error::backend(ExitReason::FAILED));
        }
    }
    let have_ended = sleep_until(Some(GRACE), || {
        retired::destroy_all() && comms.iter().all(|comm| comm.has_ended())
    });
    // A program must not report success if its queued work has failed and no call has returned the
    // error.
    let unreported = Untold::lock().first();
    if status == 0
        && let Some(error) = unreported
    {
        warn(&format!("exiting with status 1, as no call has said that {error}"));
        cut_exit_short(1);
    } else if !have_ended || STARTS_UNDER_WAY.load(SeqCst) > 0 {
        // A thread is still inside NCCL. Skip the exit handlers of NCCL and CUDA, which would free
        // memory that the thread is using.
        cut_exit_short(status);
    }
}
