//! A communicator with deadlines: the waits on it, the work queued on it, and its two endings.
//!
//! NCCL has no timeout, and a peer that dies on the same machine raises no error. So nothing here
//! blocks in NCCL or in the driver: it polls, and at a deadline it aborts. Aborting and destroying can
//! themselves hang, so each runs on a thread of its own. The exception is a blocking communicator (see
//! `sys::Config`), which waits in its start, a split and a first launch, and cannot be aborted meanwhile.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use comm_core::backend::Monitor;
use comm_core::base::{RankList, lock};
use comm_core::gpu::{DeviceStream, Event, Gpu};
use comm_core::process::{spawn, warn};
use comm_core::wait::{
    Awaited, ExitReason, MissingRank, Pace, Progress, Wait, peer_lost, sleep_until,
};
use comm_core::{Error, ErrorKind, Result};

use crate::raw::{Op, Raw};
use crate::{order, watchdog};

/// How long an abort, or the endings at exit, are waited for.
pub const GRACE: Duration = Duration::from_secs(2);

/// How long a communicator that is closing may take to flush, before it is aborted instead.
const FLUSH_LIMIT: Duration = Duration::from_secs(600);

pub struct Watched {
    pub gpu: &'static Gpu,
    this: Weak<Self>,
    /// Locked for one call at a time. Whoever takes it out ends it.
    raw: Mutex<Option<Raw>>,
    queued: Mutex<VecDeque<Queued>>,
    failure: OnceLock<Error>,
    host: Arc<dyn Monitor>,
    is_world: bool,
    /// Set before a launch looks at `failure`, and cleared once its work is in `queued`. An abort sets
    /// `failure` and then looks here, so with a fence on each side one of them sees the other.
    launching: AtomicBool,
    /// These two publish nothing else, and are read too seldom for a weaker ordering to matter.
    closing: AtomicBool,
    ended: AtomicBool,
    /// Set once a CUDA graph has captured a call. From then on a replay may be running unseen, and NCCL's
    /// finalize, destroy and abort return only when that graph has been destroyed.
    is_captured: AtomicBool,
}

/// A call that has returned, and that the GPU has yet to finish.
struct Queued {
    done: Event,
    /// When it was queued or, if later, when the call before it was seen to finish.
    since: Instant,
    timeout: Option<Duration>,
    subject: String,
    /// cudarc stops ordering a context's buffers when its last stream is dropped.
    _stream: DeviceStream,
}

impl Watched {
    pub fn new(
        gpu: &'static Gpu,
        raw: Raw,
        host: Arc<dyn Monitor>,
        is_world: bool,
    ) -> Result<Arc<Self>> {
        let (queued, failure, launching, closing, ended, is_captured) = Default::default();
        let raw = Mutex::new(Some(raw));
        let comm = Arc::new_cyclic(|this| Self {
            gpu,
            this: this.clone(),
            raw,
            queued,
            failure,
            host,
            is_world,
            launching,
            closing,
            ended,
            is_captured,
        });
        watchdog::watch(&comm).map_err(|error| comm.abort_with(error))?;
        Ok(comm)
    }

    pub fn check_usable(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub fn with_raw<T>(&self, call: impl FnOnce(&mut Raw) -> Result<T>) -> Result<T> {
        self.gpu.bind()?;
        let mut raw = lock(&self.raw);
        self.check_usable()?;
        call(raw.as_mut().ok_or_else(|| Error::backend("this rank has left the job"))?)
    }

    /// Waits until `done`, which is told whether NCCL is ready for another call. A timeout blames
    /// `suspects`, if there are any.
    pub fn until(
        &self,
        wait: &Wait<'_>,
        suspects: &[usize],
        done: impl FnMut(bool) -> Result<bool>,
    ) -> Result<()> {
        wait.until(&mut Polled { comm: self, suspects, done })
    }

    /// Queues `ops`, and returns an event that follows them. The first use of a path between two ranks
    /// waits for both.
    pub fn launch(
        &self,
        ops: &[Op<'_>],
        stream: &DeviceStream,
        wait: &Wait<'_>,
        suspects: &[usize],
    ) -> Result<Event> {
        let launched = self.with_raw(|raw| raw.launch(ops, stream));
        launched.and_then(|()| self.until(wait, suspects, Ok)).map_err(|error| {
            // Until it is aborted, NCCL's thread may yet queue work on the caller's buffers.
            let error = self.abort_with(wait.explain(error));
            sleep_until(Some(GRACE), || self.has_ended());
            error
        })?;
        stream.mark()
    }

    /// Queues `ops`, and leaves them to the watchdog.
    pub fn queue(&self, ops: &[Op<'_>], stream: &DeviceStream, wait: &Wait<'_>) -> Result<()> {
        if ops.is_empty() {
            return self.check_usable();
        }
        if stream.is_capturing() {
            self.is_captured.store(true, SeqCst);
            return self.launch(ops, stream, wait, &[]).map(drop);
        }
        self.launching.store(true, SeqCst);
        fence(SeqCst);
        let done = self.launch(ops, stream, wait, &[])?;
        let (timeout, subject) = (wait.timeout(), wait.subject().to_string());
        let work =
            Queued { done, since: Instant::now(), timeout, subject, _stream: stream.clone() };
        lock(&self.queued).push_back(work);
        self.launching.store(false, SeqCst);
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.queued).is_empty()
    }

    fn may_have_work(&self) -> bool {
        !self.is_idle() || self.is_captured.load(SeqCst)
    }

    /// Forgets the queued work that is done, and says whether there was any. Fails if the rest is
    /// overdue or can no longer finish.
    pub fn retire(&self) -> Result<bool> {
        let (mut queued, mut retired) = (lock(&self.queued), false);
        while let Some(Queued { done, since, timeout, subject, .. }) = queued.front_mut() {
            if retired {
                *since = Instant::now();
            }
            if done.has_passed()? {
                // A peer's abort can end this work with stale data. It is announced first, so check now.
                let aborted = self.host.aborted();
                if !aborted.is_empty() {
                    self.check_usable()?;
                    return Err(
                        peer_lost(aborted).with_note(format!("{subject} has no valid result"))
                    );
                }
                queued.pop_front();
                retired = true;
                continue;
            }
            if let Some(timeout) = timeout.filter(|&timeout| since.elapsed() >= timeout) {
                let seconds = timeout.as_secs_f64();
                let cause = format!("{subject} did not finish on the GPU within {seconds} s");
                return Err(Error::new(ErrorKind::Timeout, cause));
            }
            break;
        }
        let aborted = self.is_captured.load(SeqCst).then(|| self.host.aborted());
        if let Some(aborted) = aborted.filter(|aborted| !aborted.is_empty()) {
            self.check_usable()?;
            return Err(peer_lost(aborted).with_note("a CUDA graph's replay has no valid result"));
        }
        // An abort lets kernels end without their results, and the failure is set before it.
        self.check_usable().map(|()| retired)
    }

    /// The watchdog's round. No call is there to return an error to, so it warns as well.
    pub fn inspect(&self) {
        if !self.may_have_work() || self.failure.get().is_some() {
            return;
        }
        let healthy = self.retire().and_then(|_| {
            if !self.may_have_work() {
                return Ok(());
            }
            self.check_peers()?;
            let Ok(mut raw) = self.raw.try_lock() else { return Ok(()) };
            raw.as_mut().map_or(Ok(()), |raw| raw.is_ready().map(drop))
        });
        if let (Err(error), None) = (healthy, self.failure.get()) {
            let device = self.gpu.device();
            warn(&format!("aborting NCCL on {device}, so results are invalid: {error}"));
            self.abort_with(error);
        }
    }

    fn check_peers(&self) -> Result<()> {
        let Some(rank) = self.host.killed() else { return Ok(()) };
        Err(peer_lost(vec![(rank, ExitReason::new(ExitReason::KILLED))]))
    }

    /// Tells the peers, and stops all work. Returns the first failure.
    pub fn abort_with(&self, error: Error) -> Error {
        self.abort(&error, &ExitReason::of(&error));
        self.failure.get().cloned().unwrap_or(error)
    }

    fn abort(&self, error: &Error, exit_reason: &ExitReason) {
        if self.failure.set(error.clone()).is_ok() {
            fence(SeqCst);
            self.is_world.then(order::end_world);
            let aborts_work = self.launching.load(SeqCst) || self.may_have_work();
            let exit_reason = ExitReason { aborts_work, ..exit_reason.clone() };
            self.host.fail(&exit_reason);
            self.end_in_background(|_, raw| raw.abort());
        }
    }

    /// Lets the queued work finish, and then frees the communicator. It does not wait for that.
    pub fn close(&self) {
        if self.closing.swap(true, SeqCst) || self.failure.get().is_some() {
            return;
        }
        self.end_in_background(|comm, mut raw| {
            let mut status = raw.finalize().map(|()| false);
            sleep_until(Some(FLUSH_LIMIT), || {
                status =
                    status.clone().and_then(|_| comm.check_usable()).and_then(|()| raw.is_ready());
                !matches!(status, Ok(false))
            });
            if matches!(status, Ok(true)) { raw.destroy() } else { raw.abort() }
        });
    }

    /// Waits until the queued work has finished or failed.
    pub fn wait_until_idle(&self) {
        sleep_until(None, || {
            self.inspect();
            self.is_idle() || self.failure.get().is_some()
        });
    }

    /// Gives the communicator to `end` once the queued work has finished or failed, unless another
    /// thread has taken it by then.
    fn end_in_background(&self, end: fn(&Self, Raw)) {
        let Some(comm) = self.this.upgrade() else { return };
        // With no thread to be had, the communicator lasts until the process ends.
        _ = spawn("nccl-end", move || {
            comm.wait_until_idle();
            let Some(raw) = lock(&comm.raw).take() else { return };
            _ = comm.gpu.bind();
            end(&comm, raw);
            comm.ended.store(true, SeqCst);
        });
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(SeqCst)
    }
}

impl Monitor for Watched {
    fn report(&self, activity: Option<&str>) {
        self.host.report(activity);
    }

    fn finish(&self) {
        self.close();
        self.wait_until_idle();
        self.host.finish();
    }

    fn fail(&self, exit_reason: &ExitReason) {
        match self.closing.load(SeqCst) {
            true => self.host.fail(exit_reason),
            false => self.abort(&Error::backend(&exit_reason.reason), exit_reason),
        }
    }
}

struct Polled<'a, F> {
    comm: &'a Watched,
    suspects: &'a [usize],
    done: F,
}

impl<F: FnMut(bool) -> Result<bool>> Awaited for Polled<'_, F> {
    fn poll(&mut self) -> Result<Progress> {
        let moved = self.comm.retire()?;
        let done = (self.done)(self.comm.with_raw(Raw::is_ready)?)?;
        // As in `retire`: what has just ended may have been aborted.
        self.comm.check_usable().map(|()| Progress::of(done, moved))
    }

    fn pace(&self) -> Pace {
        Event::PACE
    }

    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        self.comm.check_peers()?;
        std::thread::sleep(Wait::back_off(stalled).min(limit));
        Ok(Progress::Blocked)
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        match *self.suspects {
            [rank] => vec![MissingRank { rank, doing: None }],
            _ => Vec::new(),
        }
    }

    fn stall(&self) -> String {
        match (self.suspects, lock(&self.comm.queued).front()) {
            (_, Some(first)) => format!("{} has not finished on the GPU", first.subject),
            ([], None) => "NCCL has not connected the ranks, or not queued the call".to_owned(),
            (ranks, None) => {
                format!("one of {} has not arrived, and NCCL does not tell which", RankList(ranks))
            }
        }
    }
}
