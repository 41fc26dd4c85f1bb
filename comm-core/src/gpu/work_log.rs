//! Which queued work has finished or failed, and which of it a tensor's bytes come from.
//!
//! An aborted kernel ends like any other, so a stream cannot tell a result from stale data. So a
//! backend numbers the work that it queues, a tensor keeps the numbers of the work that writes it,
//! and a read of the tensor first checks that none of that work has failed.
//!
//! Other buffers are read with no such check. Work that writes one of them is *exposed*, and so is
//! work whose tensor has been lent to the program's kernels. If exposed work fails, the backend
//! leaves its stream blocked until the program has been given an error (see [`Untold`]).

use std::error::Error as _;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst, fence};
use std::sync::{Arc, Mutex, OnceLock};

use super::Untold;
use crate::base::{Device, Error, ErrorKind, Result, lock};

/// One communicator's queued work, which finishes in the order of its numbers.
///
/// A call and a failing backend must not miss each other. A call first changes `exposed`, `calls`
/// or `blocking_calls`, and then checks `failure`. A backend first sets `failure`, and then reads
/// those counters. With `SeqCst`, either the call sees the failure or the backend sees the changed
/// counter.
pub struct WorkLog {
    device: Device,
    /// The number of the latest work that has been queued. The first has the number 1.
    issued: AtomicU64,
    /// The number of the latest work that is exposed.
    exposed: AtomicU64,
    /// How many calls are [`Queuing`] work.
    calls: AtomicUsize,
    /// How many of those calls the program is blocked in.
    blocking_calls: AtomicUsize,
    /// True once the program has been given an error that reports `failure`.
    is_seen: AtomicBool,
    /// The number of the latest work that has its result. `fail` holds this lock while it sets
    /// `failure`, and the number never grows after that.
    finished: Mutex<u64>,
    failure: OnceLock<Error>,
    /// The backend's function that brings `finished` and `failure` up to date.
    update: AssertUnwindSafe<Box<dyn Fn() + Send + Sync>>,
    /// The function that writes this rank's flight recorder to a file.
    tracer: OnceLock<AssertUnwindSafe<Box<dyn Fn() + Send + Sync>>>,
}

impl WorkLog {
    /// `update` asks the GPU and the peers, and calls `finish` or `fail` with what it learns.
    pub fn new(device: Device, update: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self {
            device,
            issued: AtomicU64::new(0),
            exposed: AtomicU64::new(0),
            calls: AtomicUsize::new(0),
            blocking_calls: AtomicUsize::new(0),
            is_seen: AtomicBool::new(false),
            finished: Mutex::new(0),
            failure: OnceLock::new(),
            update: AssertUnwindSafe(Box::new(update)),
            tracer: OnceLock::new(),
        })
    }

    /// The GPU that runs the work.
    pub(super) fn device(&self) -> Device {
        self.device
    }

    /// Sets the function that [`write_trace`](Self::write_trace) calls. Only the first is kept.
    pub(crate) fn set_tracer(&self, tracer: impl Fn() + Send + Sync + 'static) {
        _ = self.tracer.set(AssertUnwindSafe(Box::new(tracer)));
    }

    /// Writes the rank's flight recorder, for a backend that ends the process with no exit hooks.
    pub fn write_trace(&self) {
        if let Some(tracer) = self.tracer.get() {
            (tracer.0)();
        }
    }

    /// Registers a call that is about to queue work, until the returned guard is dropped. The call
    /// must do this before it checks its buffers for failed work, so that the backend knows of
    /// every call that has passed that check.
    ///
    /// Fails if other work on this GPU has failed and the program does not know that yet, because
    /// the new work could pass stale data on.
    pub(crate) fn begin(&self, teller: Teller) -> Result<Queuing<'_>> {
        self.calls.fetch_add(1, SeqCst);
        if teller == Teller::ThisCall {
            self.blocking_calls.fetch_add(1, SeqCst);
        }
        let queuing = Queuing { log: self, teller };
        // If this communicator has failed itself, the backend will return a more precise error.
        if self.failure.get().is_none() {
            Untold::check(self.device)?;
        }
        Ok(queuing)
    }

    /// Returns true if some call is between `begin` and its end. Such a call may have checked its
    /// buffers for failed work already, and be about to queue work on them.
    pub fn has_call_under_way(&self) -> bool {
        self.calls.load(SeqCst) > 0
    }

    /// Returns true if the program is blocked in a call that is queuing work. That call will return
    /// the log's failure, if there is one, straight to the program.
    pub(super) fn has_blocking_call(&self) -> bool {
        self.blocking_calls.load(SeqCst) > 0
    }

    /// Notes that the work with this number is exposed: its output can be read with no check for
    /// a failure. The caller must check for a failure afterwards.
    pub fn expose(&self, number: u64) {
        self.exposed.fetch_max(number, SeqCst);
        // Pairs with the fence in `fail`.
        fence(SeqCst);
    }

    /// Whether any exposed work is still unfinished.
    pub(super) fn is_exposed(&self) -> bool {
        self.exposed.load(SeqCst) > *lock(&self.finished)
    }

    /// Returns a new number, for work that is about to be queued.
    pub fn issue(&self) -> u64 {
        self.issued.fetch_add(1, SeqCst) + 1
    }

    /// The latest number that [`issue`](Self::issue) has returned, or 0.
    pub(crate) fn issued(&self) -> u64 {
        self.issued.load(SeqCst)
    }

    /// Notes that the work up to `number` has its results. Fails instead if the log has failed.
    pub fn finish(&self, number: u64) -> Result<()> {
        let mut finished = lock(&self.finished);
        self.check()?;
        *finished = number.max(*finished);
        Ok(())
    }

    /// Notes that all unfinished work has failed. The backend must call this before it aborts that
    /// work. Returns true if this is the first failure.
    pub fn fail(&self, error: &Error) -> bool {
        let _finished = lock(&self.finished);
        let is_first = self.failure.set(error.clone()).is_ok();
        // Pairs with the fences in `expose` and `Queuing`.
        fence(SeqCst);
        is_first
    }

    /// Fails with the log's first failure, if there has been one.
    pub fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    /// Called when `error` is returned to the program. If the error is of a kind that ends a
    /// communicator, this records that the program knows of the log's failure.
    #[cold]
    pub(crate) fn note_seen(&self, error: &Error) {
        if matches!(error.kind(), ErrorKind::Backend | ErrorKind::Timeout | ErrorKind::PeerLost) {
            self.mark_seen();
        }
    }

    /// Notes that the program knows of the failure, and lets new work be queued on this GPU.
    fn mark_seen(&self) {
        self.set_seen();
        // Taking and dropping the lock is not a no-op: dropping an `Untold` guard removes the
        // failures that the program has seen from the list.
        drop(Untold::lock());
    }

    /// The part of `mark_seen` for a caller that already holds [`Untold`], the lock on the list of
    /// unreported failures.
    pub(super) fn set_seen(&self) {
        self.is_seen.store(true, SeqCst);
    }

    /// Whether the program knows of the failure.
    pub(crate) fn is_seen(&self) -> bool {
        self.is_seen.load(SeqCst)
    }

    /// The failure, for a call on another communicator to return.
    pub(super) fn attributed_failure(self: &Arc<Self>) -> Option<Error> {
        self.failure_as("earlier work on the GPU has failed")
    }

    /// The failure, if there is one, with `what` in front of its text. The error's source leads
    /// back to this log, so that the log can be marked as seen when the program gets the error.
    fn failure_as(self: &Arc<Self>, what: &str) -> Option<Error> {
        let failure = self.failure.get()?;
        let error = Error::new(failure.kind(), format!("{what}: {failure}"))
            .with_hops(failure.hops())
            .with_ranks(failure.ranks().iter().copied());
        Some(error.with_source(FailedWork { log: self.clone(), failure: failure.clone() }))
    }

    /// Returns true if the work with this number has finished, and false if it is still queued.
    /// Returns an error if that work has failed.
    fn has_finished(self: &Arc<Self>, number: u64) -> Result<bool> {
        let finished = lock(&self.finished);
        if number <= *finished {
            return Ok(true);
        }
        match self.failure_as("a tensor holds no valid result") {
            Some(error) => Err(error),
            None => Ok(false),
        }
    }
}

/// Which call gives the program the error, if the call that is queuing work fails.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Teller {
    /// The same call, in which the program is blocked.
    ThisCall,
    /// A later call, such as the `wait` for a nonblocking (`start_*`) call.
    LaterCall,
}

/// A call that is queuing work.
pub(crate) struct Queuing<'a> {
    log: &'a WorkLog,
    teller: Teller,
}

impl Queuing<'_> {
    /// Ends the call, and returns the log's failure if there is one. The backend may have unblocked
    /// a stream because it relied on this call to give the program that error.
    pub fn end(self) -> Result<()> {
        let log = self.log;
        drop(self);
        // Pairs with the fence in `WorkLog::fail`.
        fence(SeqCst);
        log.check()
    }
}

impl Drop for Queuing<'_> {
    fn drop(&mut self) {
        if self.teller == Teller::ThisCall {
            self.log.blocking_calls.fetch_sub(1, SeqCst);
        }
        self.log.calls.fetch_sub(1, SeqCst);
    }
}

/// The `source` of an error that reports a log's failure. It lets `note_seen` find the log,
/// whichever call ends up returning the error to the program.
pub(crate) struct FailedWork {
    log: Arc<WorkLog>,
    failure: Error,
}

impl FailedWork {
    /// Notes that the program is given `error`, and so knows of any failed work that caused it.
    pub fn note_seen(error: &Error) {
        let mut next = error.source();
        while let Some(source) = next {
            if let Some(failed_work) = source.downcast_ref::<Self>() {
                failed_work.log.mark_seen();
            }
            next = source.source();
        }
    }
}

impl fmt::Debug for FailedWork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.failure, f)
    }
}

impl fmt::Display for FailedWork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.failure, f)
    }
}

impl std::error::Error for FailedWork {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.failure.source()
    }
}

/// The work number given to a call that is captured in a CUDA graph. The graph may be replayed at
/// any time, so that work never counts as finished.
pub(crate) const CAPTURED: u64 = u64::MAX;

/// The queued work that a tensor's bytes come from, and that is not known to have finished. Each
/// entry is a communicator's log, and the number of the latest such work in that log.
#[derive(Default)]
pub(crate) struct Dependencies(Mutex<Vec<(Arc<WorkLog>, u64)>>);

impl Dependencies {
    /// Notes that the bytes depend on the work with this `number` in `log`.
    pub fn add(&self, log: &Arc<WorkLog>, number: u64) {
        let mut all = lock(&self.0);
        match all.iter_mut().find(|(known, _)| Arc::ptr_eq(known, log)) {
            Some((_, latest)) => *latest = number.max(*latest),
            None => all.push((log.clone(), number)),
        }
    }

    /// Adds `other`'s dependencies, because this tensor's bytes are computed from `other`'s tensor.
    pub fn inherit(&self, other: &Self) {
        for (log, number) in other.list() {
            self.add(&log, number);
        }
    }

    /// Marks all the work as exposed, because the bytes are about to reach memory that is read with
    /// no check for a failure. The caller must call `check` next.
    pub fn expose(&self) {
        for (log, number) in lock(&self.0).iter() {
            log.expose(*number);
        }
    }

    /// Fails if any of the work is already known to have failed, and forgets the work that has
    /// finished. Unlike `verify`, it does not ask the backends for news.
    pub fn check(&self) -> Result<()> {
        let mut failed = None;
        lock(&self.0).retain(|(log, number)| match log.has_finished(*number) {
            Ok(has_finished) => !has_finished,
            Err(error) => {
                failed = Some((log.device, error));
                true
            }
        });
        let Some((device, error)) = failed else { return Ok(()) };
        // The caller may be one of the library's threads, whose error reaches the program only
        // later. If exposed work has failed, its streams must stay blocked until the program really
        // has the error, so the failure must not be marked as seen yet. Otherwise it can be marked
        // now.
        let is_exposed = Untold::lock().is_exposed(device);
        if !is_exposed {
            FailedWork::note_seen(&error);
        }
        Err(error)
    }

    /// As `check`, but it also has each backend ask its GPU and its peers for news. If the streams
    /// have already run the work, a success means that the bytes are valid.
    pub fn verify(&self) -> Result<()> {
        self.check()?;
        for (log, _) in self.list() {
            (log.update.0)();
        }
        self.check()
    }

    fn list(&self) -> Vec<(Arc<WorkLog>, u64)> {
        lock(&self.0).clone()
    }
}

impl fmt::Debug for Dependencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.list().iter().map(|(_, number)| number)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_work_that_finished_before_the_failure_has_a_result() {
        let log = WorkLog::new(Device::Cuda(0), || ());
        let [early, late, copy] = <[Dependencies; 3]>::default();
        early.add(&log, log.issue());
        late.add(&log, log.issue());
        copy.inherit(&late);
        log.finish(1).unwrap();
        late.verify().unwrap();

        assert!(log.fail(&Error::backend("enough")) && !log.fail(&Error::backend("more")));
        log.finish(2).unwrap_err();
        early.verify().unwrap();
        assert!(!log.is_seen());
        for spoiled in [&late, &copy, &late] {
            let error = spoiled.verify().unwrap_err();
            assert_eq!(error.to_string(), "a tensor holds no valid result: enough");
        }
        assert!(log.is_seen());
    }
}
