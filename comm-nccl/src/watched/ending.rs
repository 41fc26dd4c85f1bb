//! A communicator's two endings: an abort after a failure, and otherwise a destroy.
//!
//! Either can hang, so each runs on a thread of its own.

use std::sync::atomic::Ordering::SeqCst;

use comm_core::backend::Monitor;
use comm_core::process::spawn;
use comm_core::wait::{ExitReason, sleep_until};
use comm_core::{Error, ErrorKind, Result};

use super::{QUERY_LIMIT, Watched};
use crate::retired;

impl Watched {
    /// Starts to abort the communicator, and returns without waiting. If the communicator has
    /// kernels running, call this only once the ranks have agreed to abort (see `consent`).
    pub fn abort_in_background(&self) {
        self.in_background(|comm| comm.gpu.beside_captures(|| comm.abort_now()));
        // The thread above first calls the driver to relax its capture mode, so that the abort
        // invalidates no graph capture. But the driver may be blocked until the abort happens. So a
        // second thread aborts directly if the first thread has not begun in time.
        self.in_background(|comm| {
            if !sleep_until(Some(QUERY_LIMIT), || comm.raw.is_ending()) {
                // The abort must be tried even if the GPU cannot be bound to this thread.
                _ = comm.gpu.bind();
                comm.abort_now();
            }
        });
    }

    fn abort_now(&self) {
        self.raw.abort();
        if self.has_ended() {
            let every_call = u64::MAX;
            self.queue.remove(every_call);
        }
    }

    /// Starts a thread that lets the queued work finish and then frees the communicator. Returns
    /// without waiting for the thread.
    pub fn close(&self) {
        let was_closing = self.closing.swap(true, SeqCst);
        // A communicator that has failed is aborted instead.
        if was_closing || self.check_usable().is_err() {
            return;
        }
        self.in_background(|comm| {
            if comm.wait_until_idle().is_err() {
                return;
            }
            // A destroy on NCCL's own thread could invalidate a graph capture, so the destroy is
            // put off. The exception is a communicator with a call that a graph has captured. This
            // thread then destroys it at once, and so keeps `comm` alive during the destroy, which
            // lets the watchdog go on watching while the graph is replayed.
            if comm.raw.destroys_on_its_own_thread() && !comm.is_captured.load(SeqCst) {
                retired::add(comm.gpu, comm.raw.clone());
            } else {
                comm.gpu.beside_captures(|| comm.raw.destroy());
            }
        });
    }

    /// Waits until the queued work has finished or failed.
    fn wait_until_idle(&self) -> Result<()> {
        sleep_until(None, || {
            self.poll();
            self.is_idle() || self.check_usable().is_err()
        });
        self.check_usable()
    }

    /// Runs `end` on a thread of its own.
    fn in_background(&self, end: impl FnOnce(&Self) + Send + 'static) {
        let Some(comm) = self.this.upgrade() else { return };
        // If no thread can be started, the communicator lasts until the process ends.
        _ = spawn("nccl-end", move || end(&comm));
    }

    /// Whether NCCL has freed the communicator.
    pub fn has_ended(&self) -> bool {
        self.raw.is_gone()
    }
}

impl Monitor for Watched {
    fn report(&self, activity: Option<&str>) {
        self.host.report(activity);
    }

    fn finish(&self) {
        self.close();
        // A failure is already recorded in the communicator's log.
        _ = self.wait_until_idle();
        self.host.finish();
    }

    fn fail(&self, exit_reason: &ExitReason) {
        if exit_reason.is_orderly && self.closing.load(SeqCst) {
            // Nothing is wrong, so the queued work may still finish.
            self.host.fail(exit_reason);
            return;
        }
        let has_lost_a_peer = exit_reason.hops > 0;
        let kind = if exit_reason.timed_out {
            ErrorKind::Timeout
        } else if has_lost_a_peer {
            ErrorKind::PeerLost
        } else {
            ErrorKind::Backend
        };
        self.abort(&Error::new(kind, &exit_reason.reason), exit_reason);
    }
}
