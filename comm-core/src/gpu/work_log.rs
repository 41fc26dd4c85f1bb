//! Which queued work has finished or failed, and which of it a tensor's bytes come from.
//!
//! An aborted kernel ends like any other, so a stream cannot tell a result from stale data. A backend numbers
//! the work that it queues, a tensor keeps the numbers, and a read looks them up.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use crate::base::{Error, ErrorKind, Result, lock};

/// One communicator's queued work, which finishes in the order of its numbers.
pub struct WorkLog {
    /// The two atomics publish nothing else.
    issued: AtomicU64,
    is_seen: AtomicBool,
    /// Locked while `failure` is set, and never advanced afterwards.
    finished: Mutex<u64>,
    failure: OnceLock<Error>,
    update: AssertUnwindSafe<Box<dyn Fn() + Send + Sync>>,
}

impl WorkLog {
    /// `update` asks the GPU and the peers, and calls `finish` or `fail` with what it learns.
    pub fn new(update: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        let (issued, is_seen, finished, failure) = Default::default();
        Arc::new(Self {
            issued,
            is_seen,
            finished,
            failure,
            update: AssertUnwindSafe(Box::new(update)),
        })
    }

    /// Numbers work that is about to be queued.
    pub fn issue(&self) -> u64 {
        self.issued.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn issued(&self) -> u64 {
        self.issued.load(SeqCst)
    }

    /// The work up to `number` has its results, unless a failure has come first.
    pub fn finish(&self, number: u64) -> Result<()> {
        let mut finished = lock(&self.finished);
        self.check().map(|()| *finished = number.max(*finished))
    }

    /// All other work has none. It must be called before that is aborted. Says whether it is the first failure.
    pub fn fail(&self, error: &Error) -> bool {
        let _finished = lock(&self.finished);
        self.failure.set(error.clone()).is_ok()
    }

    /// The first failure, if there has been one.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The program is given `error`, or has caused it. If that is final, it knows of the failure.
    #[cold]
    pub(crate) fn note_seen(&self, error: &Error) {
        if matches!(error.kind(), ErrorKind::Backend | ErrorKind::Timeout | ErrorKind::PeerLost) {
            self.is_seen.store(true, SeqCst);
        }
    }

    /// The failure, unless the program knows of it.
    pub fn unseen(&self) -> Option<&Error> {
        self.failure.get().filter(|_| !self.is_seen.load(SeqCst))
    }

    /// Whether the work has its result by now. It is an error if it never will.
    fn has_finished(&self, number: u64) -> Result<bool> {
        let finished = lock(&self.finished);
        let Some(failure) = self.failure.get().filter(|_| number > *finished) else {
            return Ok(number <= *finished);
        };
        let cause = format!("a tensor holds no valid result: {failure}");
        let error = Error::new(failure.kind(), cause).with_hops(failure.hops());
        Err(error.with_ranks(failure.ranks().iter().copied()).with_source(failure.clone()))
    }
}

/// The number of a call in a CUDA graph, which may run again at any time and so never finishes.
pub(crate) const CAPTURED: u64 = u64::MAX;

/// For each communicator, the latest work that some bytes come from and that is not known to have finished.
#[derive(Default)]
pub(crate) struct Dependencies(Mutex<Vec<(Arc<WorkLog>, u64)>>);

impl Dependencies {
    pub fn add(&self, log: &Arc<WorkLog>, number: u64) {
        let mut all = lock(&self.0);
        match all.iter_mut().find(|(known, _)| Arc::ptr_eq(known, log)) {
            Some((_, latest)) => *latest = number.max(*latest),
            None => all.push((log.clone(), number)),
        }
    }

    /// These bytes are made from `other`'s.
    pub fn inherit(&self, other: &Self) {
        if !std::ptr::eq(self, other) {
            other.list().iter().for_each(|(log, number)| self.add(log, *number));
        }
    }

    /// Fails if any of the work is known to have failed.
    pub fn check(&self) -> Result<()> {
        let mut outcome = Ok(());
        lock(&self.0).retain(|(log, number)| {
            let finished = log.has_finished(*number).inspect_err(|error| log.note_seen(error));
            !finished.map_err(|error| outcome = Err(error)).unwrap_or(false)
        });
        outcome
    }

    /// As `check`, with the latest news. Once the streams have run the work, a success is final.
    pub fn verify(&self) -> Result<()> {
        self.check()?;
        self.list().iter().for_each(|(log, _)| (log.update.0)());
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
        let (log, [early, late, copy]) = (WorkLog::new(|| ()), <[Dependencies; 3]>::default());
        early.add(&log, log.issue());
        late.add(&log, log.issue());
        copy.inherit(&late);
        log.finish(1).unwrap();
        late.verify().unwrap();

        assert!(log.fail(&Error::backend("enough")) && !log.fail(&Error::backend("more")));
        log.finish(2).unwrap_err();
        early.verify().unwrap();
        assert!(log.unseen().is_some());
        for spoiled in [&late, &copy, &late] {
            let error = spoiled.verify().unwrap_err();
            assert_eq!(error.to_string(), "a tensor holds no valid result: enough");
        }
        assert!(log.unseen().is_none());
    }
}
