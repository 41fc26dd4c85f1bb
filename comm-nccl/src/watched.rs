//! A communicator with deadlines: the waits on it, the work queued on it, and its two endings.
//!
//! NCCL has no timeout, and a peer that dies on the same machine raises no error. So a wait polls, and at a
//! deadline the communicator is aborted, which also ends a launch that has blocked. Aborting and destroying
//! can themselves hang, so each runs on a thread of its own.
//!
//! An aborted kernel stops waiting, but goes on to feed its peers and the work behind it. So a failure first
//! spreads to the communicators with later work, and the abort waits for the ranks' [`consent`]. Work that
//! is seen to end before its communicator has failed on this rank therefore has its result.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use comm_core::backend::Monitor;
use comm_core::base::{RankList, lock};
use comm_core::gpu::{DeviceStream, Event, Gpu, Untold, WorkLog, device_count};
use comm_core::process::{spawn, warn};
use comm_core::wait::{
    Awaited, ExitReason, MissingRank, Pace, Progress, SHARED_DEADLINE, Wait, peer_lost, sleep_until,
};
use comm_core::{Error, ErrorKind, Result};

use crate::consent::{self, PENDING};
use crate::library::ResultCode;
use crate::order::Order;
use crate::queue::{End, Queue};
use crate::raw::{Op, Raw};
use crate::{retired, sys, watchdog};

/// After this long, a call says why it is still waiting for an abort.
const SLOW_ABORT: Duration = Duration::from_secs(10);

/// How long after a deadline the watchdog stops waiting for the driver to say whether the work has ended.
const QUERY_LIMIT: Duration = Duration::from_millis(500);

const PEER_FAILED: &str = "a peer's work on the GPU has failed";

const HIDDEN_PEER_ADVICE: &str = "this rank sees one GPU, and NCCL must be able to open its peers' too: \
    with `srun --gpus-per-task`, add `--gpu-bind=none`";

/// What a communicator knows of its group.
#[derive(Clone, Copy)]
pub struct Group {
    /// The same on all its ranks, and on no other group.
    pub id: u64,
    pub rank: usize,
    pub size: usize,
    pub is_world: bool,
    /// See `Config::gpu_grace`.
    pub grace: Option<Duration>,
}

pub struct Watched {
    pub gpu: &'static Gpu,
    pub log: Arc<WorkLog>,
    pub order: Arc<Order>,
    pub group: Group,
    pub host: Arc<dyn Monitor>,
    /// How many messages have an agreed place and have not been queued. Their peers' kernels may be waiting.
    /// It publishes nothing else.
    pub owed_messages: AtomicUsize,
    this: Weak<Self>,
    raw: Arc<Raw>,
    queue: Queue,
    /// These publish nothing else, and are read too seldom for a weaker ordering to matter.
    closing: AtomicBool,
    /// Set once a CUDA graph has captured a call. From then on a replay may be running unseen, and NCCL's
    /// destroy and abort return only when that graph has been destroyed.
    is_captured: AtomicBool,
    /// Set once this rank has joined the peers in consenting to an abort, or has consented.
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
            Self {
                gpu,
                log: WorkLog::new(move || _ = updated.upgrade().inspect(|comm| comm.update())),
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

    /// Waits until `done`. A timeout blames `suspects`, if there are any.
    pub fn until(
        &self,
        wait: &Wait<'_>,
        suspects: &[usize],
        done: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        wait.until(&mut Polled { comm: self, suspects, done })
    }

    /// Queues `ops`, and leaves them to the watchdog. The caller has its place in the order of launches.
    pub fn queue(&self, ops: &[Op<'_>], stream: &DeviceStream, wait: &Wait<'_>) -> Result<()> {
        if ops.is_empty() {
            return self.check_usable();
        }
        if self.queue.is_full() {
            self.until(wait, &[], || Ok(!self.queue.is_full()))?;
        }
        if stream.is_capturing() {
            self.is_captured.store(true, SeqCst);
        }
        // An abort sets the failure and then looks at the queue, so one of the two sees the other.
        let number = self.queue.push(&self.log, wait);
        let end = self.check_usable().and_then(|()| self.launch(ops, stream, wait));
        self.queue.launched(number, end.map_err(|error| self.abort_with(wait.explain(error)))?);
        self.check_usable()
    }

    /// The first use of a path between two ranks waits for both. Even after an error, NCCL has queued all that
    /// it will by the time that this returns.
    fn launch(
        &self,
        ops: &[Op<'_>],
        stream: &DeviceStream,
        wait: &Wait<'_>,
    ) -> Result<Option<End>> {
        self.gpu.bind()?;
        if !self.raw.launch(ops, stream).map_err(advise)? {
            self.until(wait, &[], || self.raw.is_ready().map_err(advise)).map_err(|error| {
                let error = self.abort_with(wait.explain(error));
                if !sleep_until(Some(SLOW_ABORT), || self.has_ended()) {
                    warn(&format!(
                        "waiting for NCCL's abort, as it may still use the buffers: {error}"
                    ));
                    sleep_until(None, || self.has_ended());
                }
                error
            })?;
        }
        (!stream.is_capturing()).then(|| End::of(stream)).transpose()
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    fn may_have_work(&self) -> bool {
        !self.is_idle() || self.is_captured.load(SeqCst)
    }

    /// Forgets the queued work that has its result, and says whether there was any. Fails if the rest is
    /// overdue, or if the communicator has failed.
    fn retire(&self) -> Result<bool> {
        self.check_usable()?;
        let asked = watchdog::now();
        let Some(number) = self.queue.last_ended()? else {
            return self.queue.check_deadline(asked).map(|()| false);
        };
        self.lose(self.host.aborted())?;
        self.log.finish(number).map(|()| self.queue.remove(number)).map(|()| true)
    }

    /// Fails if a peer has been killed, or has aborted its work.
    fn check_peers(&self) -> Result<()> {
        let mut lost = self.host.aborted();
        if self.shares_deadline() {
            lost.retain(|(_, exit_reason)| !exit_reason.timed_out);
        }
        lost.extend(self.host.killed().map(|rank| (rank, ExitReason::new(ExitReason::KILLED))));
        self.lose(lost)
    }

    fn lose(&self, mut lost: Vec<(usize, ExitReason)>) -> Result<()> {
        // A rank that has only followed another is not to blame.
        let fewest_hops = lost.iter().map(|(_, reason)| reason.hops).min();
        lost.retain(|(_, reason)| Some(reason.hops) == fewest_hops);
        if lost.is_empty() {
            return Ok(());
        }
        // They may be this rank, or have followed it.
        self.check_usable()?;
        let work =
            self.queue.subject().or(self.may_have_work().then(|| "a CUDA graph's replay".into()));
        let note = work.map(|work| format!("{work} has no valid result"));
        Err(note.into_iter().fold(peer_lost(lost), Error::with_note))
    }

    /// Fails unless the work that has ended has its result, even if earlier work on another stream is left.
    pub fn verify(&self) -> Result<()> {
        self.retire()?;
        if self.may_have_work() {
            self.lose(self.host.aborted())?;
        }
        self.check_usable()
    }

    /// For a tensor that is being read, which gets the error.
    fn update(&self) {
        _ = self.verify().map_err(|error| self.abort_with(error));
    }

    /// The round of the thread that asks the driver and NCCL.
    pub fn poll(&self) {
        self.look_after(|| self.retire().and_then(|_| self.raw.check_background()));
    }

    /// The round of the thread that asks neither.
    pub fn inspect(&self) {
        let time = watchdog::now().saturating_sub(QUERY_LIMIT);
        self.look_after(|| self.queue.check_deadline(time).and_then(|()| self.check_peers()));
        if !self.is_answering.load(SeqCst) && !self.host.facts().is_empty() {
            self.answer();
        }
    }

    /// A peer wants to abort its work, and needs this rank's consent even if this one has none.
    fn answer(&self) {
        let mut lost = self.host.aborted();
        if self.shares_deadline() && lost.iter().any(|(_, exit_reason)| exit_reason.timed_out) {
            return;
        }
        lost.retain(|(rank, _)| *rank != self.group.rank);
        let error = self.lose(lost).err();
        let error = error.unwrap_or_else(|| Error::new(ErrorKind::PeerLost, PEER_FAILED));
        self.look_after(|| Err(error.clone()));
        self.abort_with(error);
        // Under the lock, since another thread may be the one that fails it, and may find work.
        let _pending = lock(&PENDING);
        if !self.is_answering.swap(true, SeqCst) {
            consent::give_for_good(self);
        }
    }

    /// As in a `Wait`: ranks that time out together all say so.
    fn shares_deadline(&self) -> bool {
        self.check_usable().is_ok()
            && self.queue.deadline().is_some_and(|at| at <= watchdog::now() + SHARED_DEADLINE)
    }

    /// Aborts if `check` fails. No call is there to return the error to, so it warns as well.
    fn look_after(&self, check: impl FnOnce() -> Result<()>) {
        if !self.may_have_work() || self.check_usable().is_err() {
            return;
        }
        if let Err(error) = check()
            && self.abort(&error, &ExitReason::of(&error))
        {
            let device = self.gpu.device();
            warn(&format!("aborting NCCL on {device}, so results are invalid: {error}"));
        }
    }

    /// Fails all work and tells the peers. The kernels are stopped once they consent. Returns the first failure.
    pub fn abort_with(&self, error: Error) -> Error {
        self.abort(&error, &ExitReason::of(&error));
        self.check_usable().err().unwrap_or(error)
    }

    /// Says whether this is the first failure.
    fn abort(&self, error: &Error, exit_reason: &ExitReason) -> bool {
        let mut pending = lock(&PENDING);
        let mut untold = Untold::lock();
        if !self.log.fail(error) {
            return false;
        }
        let Some(this) = self.this.upgrade().filter(|_| self.may_have_work()) else {
            drop(untold);
            let aborts_work = self.owed_messages.load(SeqCst) > 0;
            self.leave(&ExitReason { aborts_work, ..exit_reason.clone() });
            self.abort_in_background();
            return true;
        };
        untold.add(&self.log);
        let later = this.clone().fail_later_work(error, &mut untold);
        drop(untold);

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

    /// Fails the communicators whose work may read what this one's writes, and so on. Returns those.
    fn fail_later_work(self: Arc<Self>, cause: &Error, untold: &mut Untold) -> Vec<Arc<Self>> {
        let comms = watchdog::comms();
        let error = follow_on(cause);
        let mut failed = Vec::new();
        let mut sources = vec![self];
        while let Some(source) = sources.pop() {
            for comm in &comms {
                if comm.may_follow(&source) && comm.log.fail(&error) {
                    untold.add(&comm.log);
                    sources.push(comm.clone());
                    failed.push(comm.clone());
                }
            }
        }
        failed
    }

    /// Whether it may have work behind `other`'s. A graph's replay may be anywhere in that order.
    fn may_follow(&self, other: &Self) -> bool {
        // A call is under way until its work is in the queue, so this is asked first.
        self.log.has_call_under_way()
            || (self.is_captured.load(SeqCst) && !self.has_ended())
            || (other.is_captured.load(SeqCst) && !self.is_idle())
            || self.queue.may_follow(&other.queue)
    }

    fn leave(&self, exit_reason: &ExitReason) {
        if self.group.is_world {
            self.order.end_world();
        }
        self.host.fail(exit_reason);
    }

    /// Stops the kernels. If there are any, the ranks must have consented.
    pub fn abort_in_background(&self) {
        self.in_background(|comm| comm.gpu.beside_captures(|| comm.abort_now()));
        // Sparing the captures takes a call to the driver, which may be blocked until this very abort.
        self.in_background(|comm| {
            if !sleep_until(Some(QUERY_LIMIT), || comm.raw.is_ending()) {
                _ = comm.gpu.bind();
                comm.abort_now();
            }
        });
    }

    fn abort_now(&self) {
        self.raw.abort();
        if self.has_ended() {
            self.queue.remove(u64::MAX);
        }
    }

    /// Lets the queued work finish, and then frees the communicator. It does not wait for that.
    pub fn close(&self) {
        if self.closing.swap(true, SeqCst) || self.check_usable().is_err() {
            return;
        }
        self.in_background(|comm| {
            if comm.wait_until_idle().is_err() {
                return;
            }
            // A graph that is still replayed needs this rank to go on watching it.
            if comm.raw.destroys_on_its_own_thread() && !comm.is_captured.load(SeqCst) {
                return retired::add(comm.gpu, comm.raw.clone());
            }
            comm.gpu.beside_captures(|| comm.raw.destroy());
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

    fn in_background(&self, end: impl FnOnce(&Self) + Send + 'static) {
        let Some(comm) = self.this.upgrade() else { return };
        // With no thread to be had, the communicator lasts until the process ends.
        _ = spawn("nccl-end", move || end(&comm));
    }

    pub fn has_ended(&self) -> bool {
        self.raw.is_gone()
    }
}

/// The error of a communicator whose work is queued behind work that has failed with `cause`. It names no
/// ranks, since those are another group's.
fn follow_on(cause: &Error) -> Error {
    let words =
        format!("its work was queued behind another communicator's, which has failed: {cause}");
    Error::new(cause.kind(), words).with_hops(cause.hops()).with_source(cause.clone())
}

/// With device cgroups, NCCL's first connection fails to open a GPU that the rank cannot see.
fn advise(error: Error) -> Error {
    match (ResultCode::of(&error), device_count()) {
        (Some(sys::UNHANDLED_CUDA_ERROR), Ok(1)) => error.with_note(HIDDEN_PEER_ADVICE),
        _ => error,
    }
}

impl Monitor for Watched {
    fn report(&self, activity: Option<&str>) {
        self.host.report(activity);
    }

    fn finish(&self) {
        self.close();
        _ = self.wait_until_idle();
        self.host.finish();
    }

    fn fail(&self, exit_reason: &ExitReason) {
        let kind = match exit_reason {
            _ if self.closing.load(SeqCst) && exit_reason.is_orderly => {
                return self.host.fail(exit_reason);
            }
            ExitReason { timed_out: true, .. } => ErrorKind::Timeout,
            ExitReason { hops: 1.., .. } => ErrorKind::PeerLost,
            _ => ErrorKind::Backend,
        };
        self.abort(&Error::new(kind, &exit_reason.reason), exit_reason);
    }
}

struct Polled<'a, F> {
    comm: &'a Watched,
    suspects: &'a [usize],
    done: F,
}

impl<F: FnMut() -> Result<bool>> Awaited for Polled<'_, F> {
    fn poll(&mut self) -> Result<Progress> {
        let outcome = self.comm.retire().and_then(|moved| Ok(Progress::of((self.done)()?, moved)));
        // An abort empties the queue too, and its cause comes first.
        self.comm.check_usable().and(outcome)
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
