//! What all clones of a communicator share, and how a communicator ends.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::member::{Member, Registered};
use super::queue::{Queue, Ticket, Turn};
use super::turn::TurnState;
use super::worker::Worker;
use crate::backend::{Allocator, Backend, Monitor};
use crate::base::limits::MAX_LABEL_BYTES;
use crate::base::{Device, Error, Result, Settings, check_rank, lock};
use crate::buffer::Placement;
use crate::gpu::IS_BUILT;
use crate::message::{EndpointSettings, Mailbox, Messenger};
use crate::process::{Callback, Caller, ProcessArc, called_back_by, calling_back, try_warn};
use crate::record::{Group, Intent, Options, Totals};
use crate::unseen::Witness;
use crate::wait::{ExitReason, Wait, WaitContext, sleep_until};

/// How long an exiting thread waits for another thread to finish its last steps.
const OTHER_THREAD_LIMIT: Duration = Duration::from_secs(2);

/// The state of one communicator on one rank, which all clones of the communicator share.
pub(crate) struct Shared {
    pub rank: usize,
    pub group: Arc<Group>,
    pub device: Device,
    pub settings: Settings,
    pub member: Arc<Member>,
    pub allocator: Option<Allocator>,
    monitor: Arc<dyn Monitor>,
    /// Tracks which of this communicator's errors the program has seen.
    pub witness: Arc<Witness>,
    pub queue: Queue<TurnState>,
    pub mailbox: Mailbox,
    pub worker: Mutex<Worker>,
    /// The index of this communicator's metrics in the member's recorder.
    pub totals: usize,
    /// The number that `next_serial` gives next.
    pub serials: AtomicU64,
    /// The error that ended the communicator, once it has ended.
    failure: OnceLock<Error>,
    /// Set once the peers have been told of `failure`.
    announced: OnceLock<()>,
}

impl Shared {
    /// Makes the state of a new communicator, and registers it with the rank's `member`.
    pub fn new(
        mut backend: Box<dyn Backend>,
        group: Group,
        member: Arc<Member>,
        settings: Settings,
    ) -> Result<ProcessArc<Self>> {
        // A backend that works on a GPU decides the device. Otherwise the user's setting does.
        let device = match backend.device() {
            Device::Cpu => settings.device,
            gpu => gpu,
        };
        let endpoint_settings = EndpointSettings {
            rank: backend.rank(),
            size: backend.size(),
            chunk_limit: settings.chunk_limit,
            placement: default_placement(device, member.local_rank),
        };
        let mailbox = Mailbox::new(endpoint_settings, backend.transport()?);
        let totals = member.recorder.lock().open_totals();
        let group = Arc::new(group);
        let witness = member.unseen.witness(group.clone(), backend.work_log().cloned());
        if let Some(log) = backend.work_log() {
            // A GPU backend may have to end the process without running the exit hooks. Give it a
            // way to write this rank's trace first, marked as a failed exit.
            let member = Arc::downgrade(&member);
            log.set_tracer(move || {
                if let Some(member) = member.upgrade() {
                    member.write_trace("exit", Some(false));
                }
            });
        }
        let shared = ProcessArc::new(Self {
            rank: backend.rank(),
            group,
            device,
            settings,
            totals,
            serials: AtomicU64::new(0),
            member,
            allocator: backend.allocator(),
            monitor: backend.monitor(),
            witness,
            mailbox,
            worker: Mutex::default(),
            queue: Queue::new(TurnState::new(backend)),
            failure: OnceLock::new(),
            announced: OnceLock::new(),
        });
        shared.member.register(Arc::<Self>::downgrade(&shared.arc));
        Ok(shared)
    }

    pub fn size(&self) -> usize {
        self.group.world_ranks.len()
    }

    /// Checks a call's arguments other than its buffers: the label's length and the ranks.
    #[inline(always)]
    pub fn check_intent(&self, intent: &Intent, options: &Options) -> Result<()> {
        if let Some(label) = &options.label
            && label.text.len() > MAX_LABEL_BYTES
        {
            let len = label.text.len();
            return Err(Error::invalid(format!("a label has {len} bytes, over {MAX_LABEL_BYTES}")));
        }
        if let Some(root) = intent.root {
            self.check_rank("root", root)?;
        }
        if let Some(src) = intent.src {
            self.check_rank("src", src)?;
        }
        if let Some(dst) = intent.dst {
            self.check_rank("dst", dst)?;
        }
        Ok(())
    }

    #[inline]
    pub fn check_rank(&self, role: &str, rank: usize) -> Result<()> {
        check_rank(role, rank, self.size())
    }

    /// Where to allocate a tensor that comes from a peer's GPU.
    #[inline]
    pub fn placement_of_gpu_data(&self, options: &Options) -> Placement {
        match &options.stream {
            // `IS_BUILT` is true if this build of the library supports GPUs.
            Some(stream) if IS_BUILT => Placement::Stream(stream.clone()),
            _ => default_placement(self.device, self.member.local_rank),
        }
    }

    pub fn with_totals<T>(&self, look: impl FnOnce(&mut Totals) -> T) -> T {
        look(self.member.recorder.lock().totals(self.totals))
    }

    /// A `Wait` with the timeout and the warning time of `options`.
    #[inline]
    pub fn wait<'a>(&'a self, subject: &'a dyn Display, options: &Options) -> Wait<'a> {
        Wait::within(self, subject, self.rank, options.timeout, options.warn_after)
    }

    /// Waits until the communicator's earlier calls have ended, and returns sole access to the
    /// backend. Fails if the communicator has ended, or if the wait would deadlock.
    ///
    /// A nonblocking call took its `ticket` when it was started. Such a call waits with no
    /// deadline, since each earlier call has a deadline of its own.
    #[inline]
    pub fn enter(&self, ticket: Option<Ticket>, wait: &Wait<'_>) -> Result<Turn<'_, TurnState>> {
        let get_in_line = || {
            if let Some(ticket) = ticket {
                self.check_no_deadlock(ticket)?;
                return Ok((ticket, wait.with_no_deadline()));
            }
            // Holding the worker's lock keeps other threads from starting a call between the check
            // and the taking of the ticket.
            let mut worker = lock(&self.worker);
            self.check_no_deadlock(worker.after_last)?;
            // This call waits behind the nonblocking calls, so the worker must be awake to run
            // them.
            worker.hurry();
            Ok((self.queue.ticket(), *wait))
        };
        let turn = self.queue.enter(ticket, wait.timeout(), get_in_line)?;
        self.check_usable()?;
        Ok(turn)
    }

    /// If this communicator has called the user's code on this thread, such as a waker or a
    /// subscriber, returns which kind of code is running.
    fn running_callback(&self) -> Option<Callback> {
        let caller = called_back_by()?;
        (caller.communicator == self.address()).then_some(caller.callback)
    }

    /// Fails if this thread could deadlock by waiting for the queue to reach the ticket `next`.
    ///
    /// That can happen only while the thread runs the user's code for this communicator:
    ///
    /// - A callback in the middle of a call would wait for the very call that it has interrupted.
    /// - A waker runs between calls. It is at risk only if earlier calls have yet to run, because
    ///   this thread may be the one that must run them.
    fn check_no_deadlock(&self, next: Ticket) -> Result<()> {
        match self.running_callback() {
            Some(callback) if callback.is_in_call() || !self.queue.has_reached(next) => {
                Err(deadlock_in(callback))
            }
            _ => Ok(()),
        }
    }

    /// Fails if waiting for the nonblocking call with `ticket` would deadlock: this thread is in a
    /// callback in the middle of a call, and the nonblocking call has not finished its turn.
    pub fn check_can_wait_for(&self, ticket: Ticket) -> Result<()> {
        match self.running_callback() {
            Some(callback)
                if callback.is_in_call() && !self.queue.has_reached(ticket.following()) =>
            {
                Err(deadlock_in(callback))
            }
            _ => Ok(()),
        }
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Runs `log`, which may call the user's `tracing` subscriber in the middle of a call.
    pub fn logging<T>(&self, log: impl FnOnce() -> T) -> T {
        self.calling_back(Callback::Subscriber, log)
    }

    /// Runs `action`, which calls the user's code. The thread is marked meanwhile, so that a call
    /// from that code which would deadlock fails instead.
    pub fn calling_back<T>(&self, callback: Callback, action: impl FnOnce() -> T) -> T {
        calling_back(Caller { communicator: self.address(), callback }, action)
    }

    /// Ends the communicator: every later call fails, on this rank and on the peers that need it.
    /// Returns `error`.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        // Tell the member first. `end` wakes the waiting calls, and the program may exit as soon as
        // one of them returns the error.
        self.member.note_failure(&error);
        self.end(&error, &ExitReason::of(&error));
        error
    }

    /// Notes that the program has been given `error`, so the failure need not change its exit
    /// status.
    #[cold]
    pub fn note_seen(&self, error: &Error) {
        // A forked child's errors do not affect the job, and it must take none of its parent's
        // locks.
        if self.member.is_in_this_process() {
            self.witness.note_seen(error);
        }
    }

    /// As [`note_seen`](Self::note_seen), and returns the error.
    #[cold]
    pub fn seen(&self, error: Error) -> Error {
        self.note_seen(&error);
        error
    }

    /// Waits for the collectives that have been started, as the rank leaves.
    fn finish_collectives(&self) {
        let mut worker = lock(&self.worker);
        worker.hurry();
        let after_last = worker.after_last;
        drop(worker);
        // Skip the wait if `exit` was called from a subscriber or a waker, where it would deadlock.
        if self.check_no_deadlock(after_last).is_ok() {
            let wait = Wait::within(self, &"exit", self.rank, None, self.settings.warn_after);
            // An error can be ignored here. It has ended the calls, and each call reports it.
            _ = self.queue.reach(after_last, &wait);
        }
        self.stop_worker();
    }

    /// Tells the worker thread to end, and waits for it.
    ///
    /// At exit, the rank warns of the failed calls whose results the program never looked at. The
    /// worker counts such a failure only after the call has left the queue, so an empty queue does
    /// not show that the count is complete.
    fn stop_worker(&self) {
        let Some(thread) = lock(&self.worker).dismiss() else { return };
        // Keep waiting while the count of failures grows. Give up once it stops growing, since the
        // worker may be stuck in the user's waker.
        let mut last_count = None;
        while !sleep_until(Some(OTHER_THREAD_LIMIT), || thread.is_finished()) {
            let count = Some(self.member.unseen.unobserved.count());
            if count == last_count {
                break;
            }
            last_count = count;
        }
    }

    /// Stores the communicator's failure, tells the peers, and wakes the waiting threads. Only the
    /// first call of this function has any effect.
    fn end(&self, error: &Error, exit_reason: &ExitReason) {
        if self.failure.set(error.clone()).is_ok() {
            self.monitor.fail(exit_reason);
            _ = self.announced.set(());
            self.queue.wake();
            self.mailbox.ring();
        }
    }
}

/// Where to allocate a tensor that comes from a peer's GPU, in a call that was given no stream.
fn default_placement(device: Device, local_rank: usize) -> Placement {
    match device {
        // This build of the library has no GPU support.
        _ if !IS_BUILT => Placement::Host,
        Device::Cuda(ordinal) => Placement::Ordinal(ordinal),
        Device::Cpu => Placement::LocalRank(local_rank),
    }
}

/// The error for a wait that would deadlock, because it is made from inside `callback`.
#[cold]
fn deadlock_in(callback: Callback) -> Error {
    let who = callback.name();
    let cause = format!("{who} is waiting for a call, on the thread that must run an earlier one");
    Error::backend(cause).with_note("wait from another thread, or use a `start_*` call")
}

/// The error for a call on a communicator that `failure` has ended.
#[cold]
fn unusable(failure: &Error) -> Error {
    let cause = format!("the communicator can no longer be used: {failure}");
    let error = Error::new(failure.kind(), cause).with_hops(failure.hops());
    error.with_ranks(failure.ranks().iter().copied()).with_source(failure.clone())
}

impl WaitContext for Shared {
    #[inline]
    fn check_usable(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(unusable(failure)))
    }

    fn world_ranks(&self) -> &[usize] {
        &self.group.world_ranks
    }

    fn begin_stall(&self, id: usize, call: &dyn Display) {
        self.member.report(|stalls| stalls.begin(id, call));
    }

    fn end_stall(&self, id: usize, has_failed: bool) {
        self.member.report(|stalls| stalls.end(id, has_failed));
    }

    fn while_stalled(&self) -> Result<()> {
        self.mailbox.drain_if_idle()
    }

    fn warn(&self, message: &str) {
        // If the subscriber panics, write the trace before the panic goes on.
        let warned = self.logging(|| try_warn(message));
        self.member.write_trace("stall", None);
        if let Err(panic) = warned {
            std::panic::resume_unwind(panic);
        }
    }

    fn write_trace(&self, reason: &str) {
        self.member.write_trace(reason, None);
    }

    #[cold]
    fn fail_by_panic(&self, subject: &dyn Display) -> Error {
        self.fail(Error::backend("a panic interrupted it").in_call(subject, self.rank))
    }
}

impl Monitor for Shared {
    fn report(&self, activity: Option<&str>) {
        self.monitor.report(activity);
    }

    /// Waits for the nonblocking calls, and for the calls that are queued on a GPU. This wait has
    /// no deadline, since each call has its own.
    fn finish(&self) {
        Messenger::of(self).settle();
        self.finish_collectives();
        self.monitor.finish();
    }

    /// Ends the communicator because this rank is leaving the job, with success or not. Waits
    /// briefly until the peers have been told.
    fn fail(&self, exit_reason: &ExitReason) {
        let left = Error::backend("this rank has left the job");
        // MPI must have no receive posted when it is finalized, so make the link release
        // everything. After a failure MPI is aborted instead, and this is not needed.
        if exit_reason.is_orderly {
            self.mailbox.shut_if_idle(&left);
        }
        self.end(&left, exit_reason);
        // Another thread may have ended the communicator, and still be telling the peers why.
        sleep_until(Some(OTHER_THREAD_LIMIT), || self.announced.get().is_some());
    }
}

impl Registered for Shared {
    fn count_unreceived(&self) {
        // After a failure, unreceived messages are to be expected, and need no warning.
        if self.check_usable().is_ok() {
            self.mailbox.count_unreceived(&self.member.unreceived, &self.group.world_ranks);
        }
    }

    fn recall_started_messages(&self) {
        self.mailbox.visit_started(|record, intent, label| {
            self.member.recorder.lock().recall(record, &self.group, intent, label);
        });
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.count_unreceived();
        self.member.recorder.lock().close_totals(self.totals);
    }
}
