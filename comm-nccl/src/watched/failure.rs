//! How a communicator's work is found to have failed, and how that failure spreads.
//!
//! An aborted kernel stops waiting, but still passes stale data to its peers and to the work queued
//! behind it. So a failure first spreads to the communicators with later work, and the abort waits
//! for the ranks' [`consent`]. As a result, work has a valid result if this rank sees it end before
//! the work's communicator has failed on this rank.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use comm_core::base::lock;
use comm_core::gpu::Untold;
use comm_core::process::warn;
use comm_core::wait::{ExitReason, SHARED_DEADLINE, peer_lost, retain_fewest_hops};
use comm_core::{Error, ErrorKind, Result};

use super::{QUERY_LIMIT, Watched};
use crate::consent::{self, PENDING};
use crate::{clock, watchdog};

impl Watched {
    /// Asks the driver and NCCL how the work stands. The watchdog's polling thread calls this in
    /// each round.
    pub fn poll(&self) {
        self.abort_if_fails(|| {
            self.retire()?;
            self.raw.check_background()
        });
    }

    /// Checks the deadline and the peers, with no call that could block in the driver. The
    /// watchdog's other thread calls this in each round.
    pub fn inspect(&self) {
        // The work may have ended in time without the polling thread having noticed yet. So the
        // deadline is checked against a time `QUERY_LIMIT` in the past.
        let time = clock::now().saturating_sub(QUERY_LIMIT);
        self.abort_if_fails(|| {
            self.queue.check_deadline(time)?;
            self.check_peers()
        });
        // The list of facts is empty until some rank asks its peers to agree to an abort.
        if !self.is_answering.load(SeqCst) && !self.host.facts().is_empty() {
            self.answer();
        }
    }

    /// Runs `check` if there may be work on the GPU, and aborts that work if `check` fails. The
    /// watchdog has no caller to return the error to, so this also prints a warning.
    fn abort_if_fails(&self, check: impl FnOnce() -> Result<()>) {
        if !self.may_have_work() || self.check_usable().is_err() {
            return;
        }
        let Err(error) = check() else { return };
        let is_first_failure = self.abort(&error, &ExitReason::of(&error));
        if is_first_failure {
            let device = self.gpu.device();
            warn(&format!("aborting NCCL on {device}, so results are invalid: {error}"));
        }
    }

    /// Fails if a peer has been killed, or has aborted its work.
    pub(super) fn check_peers(&self) -> Result<()> {
        let mut lost = self.host.aborted();
        if self.is_about_to_time_out() {
            lost.retain(|(_, exit_reason)| !exit_reason.timed_out);
        }
        if let Some(rank) = self.host.killed() {
            lost.push((rank, ExitReason::new(ExitReason::KILLED)));
        }
        self.check_losses(lost)
    }

    /// Whether this rank's own deadline is near. A rank whose deadline is near ignores its peers'
    /// timeouts, so that ranks which time out together all report a timeout rather than a lost
    /// peer.
    fn is_about_to_time_out(&self) -> bool {
        self.check_usable().is_ok()
            && self.queue.deadline().is_some_and(|at| at <= clock::now() + SHARED_DEADLINE)
    }

    /// Fails with `PeerLost` if any ranks are `lost`.
    pub(super) fn check_losses(&self, mut lost: Vec<(usize, ExitReason)>) -> Result<()> {
        retain_fewest_hops(&mut lost);
        if lost.is_empty() {
            return Ok(());
        }
        // If this rank has failed too, its failure may be why the peers left, so its own error
        // takes priority.
        self.check_usable()?;
        let error = peer_lost(lost);
        Err(match self.queue.subject() {
            Some(work) => error.with_note(format!("{work} has no valid result")),
            None if self.may_have_work() => {
                error.with_note("a CUDA graph's replay has no valid result")
            }
            None => error,
        })
    }

    /// Fails this communicator because a peer wants to abort its work. The peer needs this rank's
    /// agreement, even if this rank has no work.
    fn answer(&self) {
        let mut lost = self.host.aborted();
        let has_a_peer_timed_out = lost.iter().any(|(_, exit_reason)| exit_reason.timed_out);
        if has_a_peer_timed_out && self.is_about_to_time_out() {
            return;
        }
        lost.retain(|(rank, _)| *rank != self.group.rank);
        let error = match self.check_losses(lost) {
            Err(error) => error,
            Ok(()) => Error::new(ErrorKind::PeerLost, "a peer's work on the GPU has failed"),
        };
        // `abort_if_fails` fails the communicator and prints a warning, but only if there may be
        // work on the GPU. `abort_with` fails the communicator silently in the other case.
        self.abort_if_fails(|| Err(error.clone()));
        self.abort_with(error);
        // The thread that failed the communicator, which may be another thread, sets `is_answering`
        // if it finds work to abort. Locking `PENDING` waits until that thread is done. If the flag
        // is still clear, there was no work, and this rank agrees to the abort at once.
        let _pending = lock(&PENDING);
        let was_answering = self.is_answering.swap(true, SeqCst);
        if !was_answering {
            consent::give_for_all_waves(self);
        }
    }

    /// Marks all the communicator's work as failed, and tells the peers. The kernels are stopped
    /// later, once the peers agree. Returns the communicator's first failure, which may be older
    /// than `error`.
    pub fn abort_with(&self, error: Error) -> Error {
        self.abort(&error, &ExitReason::of(&error));
        match self.check_usable() {
            Err(first_failure) => first_failure,
            Ok(()) => error,
        }
    }

    /// As `abort_with`, but the peers are given `exit_reason`. Returns true if this is the
    /// communicator's first failure. Otherwise it does nothing.
    ///
    /// If there may be work on the GPU, this also fails the communicators with work queued behind
    /// it, and adds them all to `PENDING` to wait until the ranks agree to abort.
    pub(super) fn abort(&self, error: &Error, exit_reason: &ExitReason) -> bool {
        let mut pending = lock(&PENDING);
        // This is the list of failures that no call has returned to the program yet.
        let mut unreported = Untold::lock();
        let is_first_failure = self.log.fail(error);
        if !is_first_failure {
            return false;
        }
        let this = match self.this.upgrade() {
            Some(this) if self.may_have_work() => this,
            _ => {
                // No kernel is running, so the abort needs no peer to agree. But a peer's kernel
                // may be waiting for a message that this rank will now never queue. In that case
                // `aborts_work` tells the peer that its work has failed.
                drop(unreported);
                let aborts_work = self.owed_messages.load(SeqCst) > 0;
                self.leave(&ExitReason { aborts_work, ..exit_reason.clone() });
                self.abort_in_background();
                return true;
            }
        };
        unreported.add(&self.log);
        let later = this.clone().fail_later_work(error, &mut unreported);
        drop(unreported);

        self.leave(&ExitReason { aborts_work: true, ..exit_reason.clone() });
        let reason = ExitReason { aborts_work: true, ..ExitReason::of(&follow_on(error)) };
        for comm in &later {
            comm.leave(&reason);
        }
        for comm in std::iter::once(this).chain(later) {
            comm.is_answering.store(true, SeqCst);
            pending.add(comm);
        }
        pending.advance();
        true
    }

    /// Fails every communicator whose work may read the output of this communicator's work,
    /// directly or through other communicators. Returns the communicators that it has failed.
    fn fail_later_work(self: Arc<Self>, cause: &Error, unreported: &mut Untold) -> Vec<Arc<Self>> {
        let comms = watchdog::comms();
        let error = follow_on(cause);
        let mut failed = Vec::new();
        let mut sources = vec![self];
        while let Some(source) = sources.pop() {
            for comm in &comms {
                if !comm.may_follow(&source) {
                    continue;
                }
                let is_first_failure = comm.log.fail(&error);
                if is_first_failure {
                    unreported.add(&comm.log);
                    sources.push(comm.clone());
                    failed.push(comm.clone());
                }
            }
        }
        failed
    }

    /// Returns true if this communicator may have work on a stream behind `other`'s work. We cannot
    /// see when a CUDA graph is replayed, so captured work of either communicator is assumed to be
    /// anywhere on any stream.
    fn may_follow(&self, other: &Self) -> bool {
        // A call counts as under way until its work is in the queue. So checking for a call under
        // way first, and the queue last, cannot miss a call.
        self.log.has_call_under_way()
            || (self.is_captured.load(SeqCst) && !self.has_ended())
            || (other.is_captured.load(SeqCst) && !self.is_idle())
            || self.queue.may_follow(&other.queue)
    }

    /// Tells the peers that this rank takes no further part.
    fn leave(&self, exit_reason: &ExitReason) {
        if self.group.is_world {
            self.order.end_world();
        }
        self.host.fail(exit_reason);
    }
}

/// The error for a communicator whose work is queued behind work that has failed with `cause`. The
/// error lists no ranks, since the ranks in `cause` belong to another group.
fn follow_on(cause: &Error) -> Error {
    let words =
        format!("its work was queued behind another communicator's, which has failed: {cause}");
    Error::new(cause.kind(), words).with_hops(cause.hops()).with_source(cause.clone())
}
