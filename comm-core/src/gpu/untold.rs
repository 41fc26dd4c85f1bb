//! The failures of queued work that are *untold*: no call has yet returned them to the program.
//!
//! One fault fails several communicators, since later work may read what earlier work wrote. The
//! program is told once: an error from any communicator on a GPU counts for all communicators that
//! have failed on that GPU so far. Until the program is told, no new work is queued on that GPU,
//! because new work could pass stale data on.
//!
//! The failures on each GPU are reported separately, because the threads of one process may be
//! different ranks.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use super::WorkLog;
use crate::base::{Device, Error, Result, lock};

/// The logs whose failures no call has yet returned to the program, oldest first.
static LOGS: Mutex<Vec<Arc<WorkLog>>> = Mutex::new(Vec::new());

/// While this flag is false, `LOGS` is empty and a call need not lock it.
///
/// A backend that fails sets the flag, and then looks for calls under way. A call counts itself as
/// under way, and then reads the flag. So either the backend sees the call, or the call sees the
/// flag.
static MAY_HAVE_LOGS: AtomicBool = AtomicBool::new(false);

/// The locked list of failures that no call has yet returned to the program. If several failures on
/// one GPU are added through one guard, a single error reports them all.
pub struct Untold(MutexGuard<'static, Vec<Arc<WorkLog>>>);

impl Untold {
    /// Locks the list. No thread holds the lock during a call to the driver, so the wait is short.
    pub fn lock() -> Self {
        Self(lock(&LOGS))
    }

    /// Adds a log that has failed with work queued.
    pub fn add(&mut self, log: &Arc<WorkLog>) {
        self.0.push(log.clone());
        MAY_HAVE_LOGS.store(true, SeqCst);
    }

    /// The first failure on any GPU.
    pub fn first(&self) -> Option<Error> {
        self.0.first()?.attributed_failure()
    }

    /// Marks the failures on `device` as reported, and returns the first. The caller must give that
    /// error to the program.
    pub fn tell(device: Device) -> Option<Error> {
        let untold = Self::lock();
        let log = untold.on(device).next()?;
        log.set_seen();
        log.attributed_failure()
    }

    /// Returns a failure, on any GPU, for which streams must stay blocked until the program has
    /// been given the error.
    pub fn blocking_streams(&self) -> Option<Error> {
        self.0.iter().find_map(|log| self.blocking_streams_of(log.device()))
    }

    /// The first failure on `device`, if the failed work must keep its streams blocked. The streams
    /// must stay blocked if the work [is exposed](Self::is_exposed), unless the program is blocked
    /// in a call that is sure to return the error.
    fn blocking_streams_of(&self, device: Device) -> Option<Error> {
        let is_being_told = self.on(device).any(|log| log.has_blocking_call());
        if is_being_told || !self.is_exposed(device) {
            return None;
        }
        self.first_on(device)
    }

    fn on(&self, device: Device) -> impl Iterator<Item = &Arc<WorkLog>> {
        self.0.iter().filter(move |log| log.device() == device)
    }

    fn first_on(&self, device: Device) -> Option<Error> {
        self.on(device).next()?.attributed_failure()
    }

    /// Whether failed work on `device` writes a buffer that is read with no check for a failure.
    pub(super) fn is_exposed(&self, device: Device) -> bool {
        self.on(device).any(|log| log.is_exposed())
    }

    /// Fails if `device` has a failure that no call has yet returned to the program.
    pub(super) fn check(device: Device) -> Result<()> {
        if !MAY_HAVE_LOGS.load(SeqCst) {
            return Ok(());
        }
        match Self::lock().first_on(device) {
            Some(failure) => Err(failure),
            None => Ok(()),
        }
    }

    /// Fails if an unreported failure keeps streams of `device` blocked. They stay so until the
    /// program has the error, so a caller that waited for such a stream could wait for ever.
    pub(super) fn fail_if_streams_are_blocked(device: Device) -> Result<()> {
        if !MAY_HAVE_LOGS.load(SeqCst) {
            return Ok(());
        }
        match Self::lock().blocking_streams_of(device) {
            Some(failure) => Err(failure),
            None => Ok(()),
        }
    }
}

impl Drop for Untold {
    /// Forgets all failures on each GPU where the program has seen at least one failure.
    fn drop(&mut self) {
        let seen = self.0.iter().filter(|log| log.is_seen());
        let devices: Vec<Device> = seen.map(|log| log.device()).collect();
        for log in self.0.extract_if(.., |log| devices.contains(&log.device())) {
            log.set_seen();
        }
        if self.0.is_empty() {
            MAY_HAVE_LOGS.store(false, SeqCst);
        }
    }
}
