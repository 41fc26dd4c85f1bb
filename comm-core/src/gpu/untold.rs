//! The failures of queued work that the program has not been told of.
//!
//! One fault fails several communicators, since later work may read what earlier work wrote. The program
//! is told once: an error from any of them counts for all that have failed by then. Until then no new work
//! is queued on any communicator, as it could pass stale data on.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use super::WorkLog;
use crate::base::{Error, Result, lock};

static LOGS: Mutex<Vec<Arc<WorkLog>>> = Mutex::new(Vec::new());

/// Spares a call the lock. A failure sets this and then looks for calls under way, and a call counts
/// itself and then looks here, so one of the two sees the other.
static MAY_HAVE_LOGS: AtomicBool = AtomicBool::new(false);

/// The lock on those failures. All that are added under one lock are told together.
pub struct Untold(MutexGuard<'static, Vec<Arc<WorkLog>>>);

impl Untold {
    /// Waits for the lock, which is never held during a call to the driver.
    pub fn lock() -> Self {
        Self(lock(&LOGS))
    }

    /// Adds a log that has failed with work queued.
    pub fn add(&mut self, log: &Arc<WorkLog>) {
        self.0.push(log.clone());
        MAY_HAVE_LOGS.store(true, SeqCst);
    }

    /// The first failure.
    pub fn first(&self) -> Option<Error> {
        self.0.first()?.attributed_failure()
    }

    /// The first failure, if the failed work must keep its streams blocked. It must while it writes a buffer
    /// that cannot refuse a read, unless a blocking call is sure to return the error first.
    pub fn blocking_streams(&self) -> Option<Error> {
        let is_being_told = self.0.iter().any(|log| log.has_blocking_call());
        self.first().filter(|_| self.is_exposed() && !is_being_told)
    }

    pub(super) fn is_exposed(&self) -> bool {
        self.0.iter().any(|log| log.is_exposed())
    }

    /// Fails if there is such a failure.
    pub(super) fn check() -> Result<()> {
        if !MAY_HAVE_LOGS.load(SeqCst) {
            return Ok(());
        }
        Self::lock().first().map_or(Ok(()), Err)
    }

    /// For a wait on a stream: fails if it may last until the program has been told.
    pub(super) fn check_streams() -> Result<()> {
        if !MAY_HAVE_LOGS.load(SeqCst) {
            return Ok(());
        }
        Self::lock().blocking_streams().map_or(Ok(()), Err)
    }
}

impl Drop for Untold {
    fn drop(&mut self) {
        if self.0.iter().any(|log| log.is_seen()) {
            for log in self.0.drain(..) {
                log.set_seen();
            }
            MAY_HAVE_LOGS.store(false, SeqCst);
        }
    }
}
