//! A communicator with deadlines.
//!
//! NCCL has no timeout, and a peer that dies on the same machine raises no error. So a wait polls,
//! and at a deadline the communicator is aborted, which also ends a launch that has blocked.
//!
//! This file queues work and waits for it. `failure` finds out that the work has failed, and
//! spreads that failure. `ending` aborts or destroys the communicator.

mod ending;
mod failure;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use comm_core::backend::Monitor;
use comm_core::base::RankList;
use comm_core::gpu::{DeviceStream, Event, Gpu, WorkLog, device_count};
use comm_core::process::warn;
use comm_core::wait::{Awaited, MissingRank, Pace, Progress, Wait, sleep_until};
use comm_core::{Error, Result};

use crate::library::ResultCode;
use crate::op::{Launch, Op};
use crate::order::Order;
use crate::queue::{End, Queue};
use crate::raw::Raw;
use crate::{clock, sys, watchdog};

/// After this long, a call says why it is still waiting for an abort.
const SLOW_ABORT: Duration = Duration::from_secs(10);

/// How long the driver gets to answer a query before it is taken to be blocked.
const QUERY_LIMIT: Duration = Duration::from_millis(500);

const HIDDEN_PEER_ADVICE: &str = "this rank sees one GPU, and NCCL must be able to open its peers' too: \
    with `srun --gpus-per-task`, add `--gpu-bind=none`";

/// What a communicator knows of its group.
#[derive(Clone, Copy)]
pub struct Group {
    /// Identifies the group. All the group's ranks have the same id, and no other group has that
    /// id.
    pub id: u64,
    pub rank: usize,
    pub size: usize,
    pub is_world: bool,
    /// See `Config::gpu_grace`.
    pub grace: Option<Duration>,
}

/// A communicator, with the work that it has queued. No other memory depends on the ordering of its
/// atomics.
pub struct Watched {
    pub gpu: &'static Gpu,
    pub log: Arc<WorkLog>,
    pub order: Arc<Order>,
    pub group: Group,
    /// The host channel's monitor, through which the ranks tell each other of failures.
    pub host: Arc<dyn Monitor>,
    /// How many messages have an agreed place in the order but have not been queued yet. A peer's
    /// kernel may already be waiting for such a message.
    pub owed_messages: AtomicUsize,
    this: Weak<Self>,
    raw: Arc<Raw>,
    queue: Queue,
    /// Set once the communicator has been dropped, or the rank is leaving.
    closing: AtomicBool,
    /// Set once a CUDA graph has captured a call. From then on a replay may be running unseen, and
    /// NCCL's destroy and abort return only when that graph has been destroyed.
    is_captured: AtomicBool,
    /// Set once this rank has begun to exchange [`consent`](crate::consent) to an abort with its
    /// peers.
    is_answering: AtomicBool,
}

impl Watched {
    pub fn new(
        gpu: &'static Gpu,
        raw: Raw,
        host: Arc<dyn Monitor>,
        order: Arc<Order>,
        group: Group,
    ) -> Result<Arc<Self>> {
        let comm = Arc::new_cyclic(|this: &Weak<Self>| {
            let updated = this.clone();
            let update = move || {
                if let Some(comm) = updated.upgrade() {
                    comm.update();
                }
            };
            Self {
                gpu,
                log: WorkLog::new(gpu.device(), update),
                order,
                group,
                host,
                owed_messages: AtomicUsize::new(0),
                this: this.clone(),
                raw: Arc::new(raw),
                queue: Queue::default(),
                closing: AtomicBool::new(false),
                is_captured: AtomicBool::new(false),
                is_answering: AtomicBool::new(false),
            }
        });
        watchdog::watch(&comm).map_err(|error| comm.abort_with(error))?;
        Ok(comm)
    }

    pub fn check_usable(&self) -> Result<()> {
        self.log.check()
    }

    /// Waits until `done` returns true, retiring finished work and watching the peers meanwhile. A
    /// timeout's error names the `suspects`, if there are any.
    pub fn until(
        &self,
        wait: &Wait<'_>,
        suspects: &[usize],
        done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        wait.until(&mut Polled { comm: self, suspects, done })
    }

    /// Queues `launches` as one piece of work, which the watchdog then looks after. The caller must
    /// hold its turn in the launch order. If a launch fails, the communicator is aborted.
    pub fn queue(
        &self,
        launches: &[Launch<'_>],
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<()> {
        if launches.iter().all(Launch::is_empty) {
            return self.check_usable();
        }
        if self.queue.is_full() {
            self.until(wait, &[], || Ok(!self.queue.is_full()))?;
        }
        if stream.is_capturing() {
            self.is_captured.store(true, SeqCst);
        }
        // This thread adds the work to the queue, and then `launch_all` checks for a failure. An
        // aborting thread sets the failure, and then checks the queue. So either the launch sees
        // the failure, or the abort sees the work.
        let number = self.queue.push(&self.log, wait);
        match self.launch_all(launches, stream, wait) {
            Ok(end) => self.queue.launched(number, end),
            Err(error) => return Err(self.abort_with(wait.explain(error))),
        }
        self.check_usable()
    }

    /// Makes each launch in order. Returns the point on the stream that follows the launches, or
    /// `None` if a graph has captured them.
    fn launch_all(
        &self,
        launches: &[Launch<'_>],
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<Option<End>> {
        for launch in launches {
            self.check_usable()?;
            match launch {
                Launch::Group(ops) if ops.is_empty() => {}
                Launch::Group(ops) => self.launch_group(ops, stream, wait)?,
                Launch::Kernel(call) => self.gpu.kernels()?.launch(*call, stream)?,
                Launch::Copy { to, from } => stream.copy(*to, *from)?,
            }
        }
        if stream.is_capturing() { Ok(None) } else { End::of(stream).map(Some) }
    }

    /// Launches `ops` as one NCCL group. This may wait for a peer, since NCCL connects two ranks on
    /// first use. Once this function has returned, even with an error, NCCL queues nothing more for
    /// `ops`.
    fn launch_group(&self, ops: &[Op<'_>], stream: &DeviceStream, wait: &Wait<'_>) -> Result<()> {
        self.gpu.bind()?;
        let is_queued = self.raw.launch(ops, stream).map_err(advise)?;
        if is_queued {
            return Ok(());
        }
        // The communicator is non-blocking, so a thread of NCCL's is making the launch.
        let Err(error) = self.until(wait, &[], || self.raw.is_ready().map_err(advise)) else {
            return Ok(());
        };
        // The wait has failed, but NCCL's thread may still queue work on the caller's buffers. So
        // abort, and do not return until the abort has finished.
        let error = self.abort_with(wait.explain(error));
        let has_ended = sleep_until(Some(SLOW_ABORT), || self.has_ended());
        if !has_ended {
            warn(&format!("waiting for NCCL's abort, as it may still use the buffers: {error}"));
            sleep_until(None, || self.has_ended());
        }
        Err(error)
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    fn may_have_work(&self) -> bool {
        !self.is_idle() || self.is_captured.load(SeqCst)
    }

    /// Takes the calls that have ended with a valid result off the queue, and returns true if there
    /// were any. Fails if the oldest call is still running and overdue, or if the communicator has
    /// failed.
    fn retire(&self) -> Result<bool> {
        self.check_usable()?;
        let asked = clock::now();
        let Some(number) = self.queue.last_ended()? else {
            self.queue.check_deadline(asked)?;
            return Ok(false);
        };
        // The work may have ended only because a peer has aborted its side.
        self.check_losses(self.host.aborted())?;
        self.log.finish(number)?;
        self.queue.remove(number);
        Ok(true)
    }

    /// Fails if any work has ended without a valid result. This also covers work that has ended but
    /// is still in the queue, because earlier work on another stream is still running.
    pub fn verify(&self) -> Result<()> {
        self.retire()?;
        if self.may_have_work() {
            self.check_losses(self.host.aborted())?;
        }
        self.check_usable()
    }

    /// Brings the log up to date before a tensor is read. An error is recorded in the log, where
    /// the reader finds it.
    fn update(&self) {
        if let Err(error) = self.verify() {
            self.abort_with(error);
        }
    }
}

/// Adds advice to an error that probably comes from device cgroups. With those, NCCL's first
/// connection fails because it cannot open a peer's GPU that is hidden from this rank.
fn advise(error: Error) -> Error {
    match (ResultCode::of(&error), device_count()) {
        (Some(sys::UNHANDLED_CUDA_ERROR), Ok(1)) => error.with_note(HIDDEN_PEER_ADVICE),
        _ => error,
    }
}

/// A wait for a condition, which looks after the communicator's work meanwhile.
struct Polled<'a, F> {
    comm: &'a Watched,
    suspects: &'a [usize],
    done: F,
}

impl<F: FnMut() -> Result<bool>> Polled<'_, F> {
    fn retire_and_test(&mut self) -> Result<Progress> {
        let has_moved = self.comm.retire()?;
        let is_done = (self.done)()?;
        Ok(Progress::of(is_done, has_moved))
    }
}

impl<F: FnMut() -> Result<bool>> Awaited for Polled<'_, F> {
    fn poll(&mut self) -> Result<Progress> {
        let outcome = self.retire_and_test();
        // An abort also empties the queue, which `done` could mistake for success. So check for a
        // failure before returning the outcome.
        self.comm.check_usable()?;
        outcome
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
        match (self.suspects, self.comm.queue.subject()) {
            ([], Some(first)) => format!("{first} has not finished on the GPU"),
            ([], None) => "an earlier call has not been queued on the GPU".to_owned(),
            (ranks, _) => {
                format!("one of {} has not arrived, and NCCL does not tell which", RankList(ranks))
            }
        }
    }
}
