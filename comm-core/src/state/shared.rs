//! What all clones of a communicator share, and how a communicator ends.

use std::fmt::Display;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::mailbox::Mailbox;
use super::member::Registered;
use super::queue::{Queue, Ticket, Turn};
use super::worker::Worker;
use super::{Failure, Member, State, Witness};
use crate::backend::{Allocator, Backend, Monitor};
use crate::base::limits::MAX_LABEL_BYTES;
use crate::base::{Device, Error, Result, Settings, lock};
use crate::buffer::Placement;
use crate::gpu::IS_BUILT;
use crate::process::{Callback, Caller, ProcessArc, called_back_by, calling_back, try_warn};
use crate::record::{Group, Intent, Options, Totals};
use crate::wait::{ExitReason, Wait, WaitContext, locate, sleep_until};

/// How long an exit waits for another thread's last steps.
const OTHER_THREAD: Duration = Duration::from_secs(2);

pub(crate) struct Shared {
    pub rank: usize,
    pub group: Arc<Group>,
    pub device: Device,
    pub settings: Settings,
    pub member: Arc<Member>,
    pub allocator: Option<Allocator>,
    monitor: Arc<dyn Monitor>,
    pub witness: Arc<Witness>,
    pub queue: Queue<State>,
    pub mailbox: Mailbox,
    pub worker: Mutex<Worker>,
    /// The index of its metrics in the member's recorder.
    pub totals: usize,
    /// The number that `next_serial` gives next.
    pub serials: AtomicU64,
    failure: OnceLock<Error>,
    /// Set once the peers have been told of `failure`.
    announced: OnceLock<()>,
}

impl Shared {
    pub fn new(
        mut backend: Box<dyn Backend>,
        group: Group,
        member: Arc<Member>,
        settings: Settings,
    ) -> Result<ProcessArc<Self>> {
        let mailbox = Mailbox::new((backend.rank(), backend.size()), backend.transport()?);
        let totals = member.recorder.lock().open_totals();
        let group = Arc::new(group);
        let witness = member.unseen.witness(group.clone(), backend.work_log().cloned());
        if let Some(log) = backend.work_log() {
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
            device: Some(backend.device()).filter(|&d| d != Device::Cpu).unwrap_or(settings.device),
            settings,
            totals,
            serials: AtomicU64::new(0),
            member,
            allocator: backend.allocator(),
            monitor: backend.monitor(),
            witness,
            mailbox,
            worker: Mutex::default(),
            queue: Queue::new(State::new(backend)),
            failure: OnceLock::new(),
            announced: OnceLock::new(),
        });
        shared.member.register(Arc::<Self>::downgrade(&shared.arc));
        Ok(shared)
    }

    pub fn size(&self) -> usize {
        self.group.world_ranks.len()
    }

    /// Checks what a call has besides its buffers.
    #[inline(always)]
    pub fn check_intent(&self, intent: &Intent, options: &Options) -> Result<()> {
        if let Some(len) = options.label.as_ref().map(|label| label.text.len())
            && len > MAX_LABEL_BYTES
        {
            return Err(Error::invalid(format!("a label has {len} bytes, over {MAX_LABEL_BYTES}")));
        }
        intent.root.map_or(Ok(()), |root| self.check_rank("root", root))?;
        intent.src.map_or(Ok(()), |src| self.check_rank("src", src))?;
        intent.dst.map_or(Ok(()), |dst| self.check_rank("dst", dst))
    }

    #[inline]
    pub fn check_rank(&self, role: &str, rank: usize) -> Result<()> {
        if rank < self.size() { Ok(()) } else { Err(self.out_of_range(role, rank)) }
    }

    #[cold]
    fn out_of_range(&self, role: &str, rank: usize) -> Error {
        let last = self.size() - 1;
        Error::invalid(format!("{role} {rank} is out of range: the ranks are 0 to {last}"))
    }

    /// Where a tensor goes that comes from a peer's GPU.
    #[inline]
    pub fn placement_of_gpu_data(&self, options: &Options) -> Placement {
        match (&options.stream, self.device) {
            _ if !IS_BUILT => Placement::Host,
            (Some(stream), _) => Placement::Stream(stream.clone()),
            (None, Device::Cuda(ordinal)) => Placement::Ordinal(ordinal),
            (None, Device::Cpu) => Placement::LocalRank(self.member.local_rank),
        }
    }

    pub(super) fn locate(&self, error: Error) -> Error {
        locate(error, &self.group.world_ranks)
    }

    pub fn with_totals<T>(&self, look: impl FnOnce(&mut Totals) -> T) -> T {
        look(self.member.recorder.lock().totals(self.totals))
    }

    /// The terms on which a call with these options waits.
    #[inline]
    pub fn wait<'a>(&'a self, subject: &'a dyn Display, options: &Options) -> Wait<'a> {
        Wait::within(self, subject, self.rank, options.timeout, options.warn_after)
    }

    /// Waits for a call's turn. A started call has a `ticket`, and needs no deadline for this, since
    /// each earlier call has its own.
    #[inline]
    pub fn enter(&self, ticket: Option<Ticket>, wait: &Wait<'_>) -> Result<Turn<'_, State>> {
        let turn_wait = || {
            if let Some(ticket) = ticket {
                return self.check_not_held_up(ticket).map(|()| (ticket, wait.with_no_deadline()));
            }
            // Under the lock, so that no call is started between the check and the ticket.
            let worker = lock(&self.worker);
            self.check_not_held_up(worker.after_last).map(|()| (self.queue.ticket(), *wait))
        };
        let turn = self.queue.enter(ticket, wait.timeout(), turn_wait)?;
        self.check_usable().map(|()| turn)
    }

    /// Fails if this thread is in the user's code, and the calls before `next` may need it to return.
    fn check_not_held_up(&self, next: Ticket) -> Result<()> {
        let Some(caller) = called_back_by().filter(|caller| caller.communicator == self.address())
        else {
            return Ok(());
        };
        if !caller.callback.is_in_call() && self.queue.has_reached(next) {
            return Ok(());
        }
        Err(held_up_by(caller.callback))
    }

    /// Fails if this thread is in the middle of a call that the started call with `ticket` comes after.
    pub fn check_can_wait_for(&self, ticket: Ticket) -> Result<()> {
        match called_back_by() {
            Some(Caller { communicator, callback })
                if communicator == self.address()
                    && callback.is_in_call()
                    && !self.queue.has_reached(ticket.following()) =>
            {
                Err(held_up_by(callback))
            }
            _ => Ok(()),
        }
    }

    pub fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Runs the user's subscriber in the middle of a call.
    pub fn logging<T>(&self, log: impl FnOnce() -> T) -> T {
        self.calling_back(Callback::Subscriber, log)
    }

    /// Runs `action`, which runs the user's code.
    pub fn calling_back<T>(&self, callback: Callback, action: impl FnOnce() -> T) -> T {
        calling_back(Caller { communicator: self.address(), callback }, action)
    }

    /// Makes every call from now on fail, here and on the peers that need this rank.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        // Before any call can return it: `end` wakes those that wait for their turn.
        self.member.note_failure(&error);
        self.end(&error, &ExitReason::of(&error));
        error
    }

    /// The program is given `error`, so the failure need not change its exit status.
    #[cold]
    pub fn note_seen(&self, error: &Error) {
        // A forked child has no status to keep, and must take none of its parent's locks.
        if self.member.is_in_this_process() {
            self.witness.note_seen(error);
        }
    }

    /// A started send or collective has failed. That fails the job, unless the program comes to know of it.
    #[cold]
    pub fn note_unseen(&self, error: &Error) -> Arc<Failure> {
        self.member.unseen.add(self.witness.clone(), error.clone())
    }

    /// As `fail`, for a call that a panic has left half made.
    #[cold]
    pub fn fail_by_panic(&self, subject: &dyn Display) -> Error {
        self.fail(Error::backend("a panic interrupted it").in_call(subject, self.rank))
    }

    fn end(&self, error: &Error, exit_reason: &ExitReason) {
        if self.failure.set(error.clone()).is_ok() {
            self.monitor.fail(exit_reason);
            _ = self.announced.set(());
            self.queue.wake();
            self.mailbox.presence.ring();
        }
    }
}

#[cold]
fn held_up_by(callback: Callback) -> Error {
    let who = callback.name();
    let cause = format!("{who} is waiting for a call, on the thread that must run an earlier one");
    Error::backend(cause).with_note("wait from another thread, or use a `start_*` call")
}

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
        self.drain()
    }

    fn warn(&self, message: &str) {
        let warned = self.logging(|| try_warn(message));
        self.member.write_trace("stall", None);
        warned.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }

    fn write_trace(&self, reason: &str) {
        self.member.write_trace(reason, None);
    }
}

impl Monitor for Shared {
    fn report(&self, activity: Option<&str>) {
        self.monitor.report(activity);
    }

    /// Waits for the calls that were started, and those queued on a GPU. Each has its own deadline.
    fn finish(&self) {
        self.settle();
        let after_last = lock(&self.worker).after_last;
        let wait = Wait::within(self, &"exit", self.rank, None, self.settings.warn_after);
        // A subscriber or a waker may itself have called `exit`.
        _ = self.check_not_held_up(after_last).and_then(|()| self.queue.reach(after_last, &wait));
        // The worker counts a failure that nothing waits for only after that call's turn has ended.
        // It is waited for as long as it does that, but not while it is stuck in a waker.
        let thread = lock(&self.worker).dismiss();
        let (has_ended, mut counted) = (|| thread.iter().all(|thread| thread.is_finished()), None);
        while !sleep_until(Some(OTHER_THREAD), has_ended) {
            let count = self.member.unobserved.count();
            if counted.replace(count) == Some(count) {
                break;
            }
        }
        self.monitor.finish();
    }

    fn fail(&self, exit_reason: &ExitReason) {
        let left = Error::backend("this rank has left the job");
        // MPI must have no receive posted when it is finalized. After a failure it is aborted instead.
        if let Some(mut locked) =
            exit_reason.is_orderly.then(|| self.mailbox.locked.try_lock()).flatten()
            && locked.endpoint.is_idle()
        {
            locked.endpoint.shut(&left);
        }
        self.end(&left, exit_reason);
        // Another thread may have ended the communicator, and still be telling the peers why.
        sleep_until(Some(OTHER_THREAD), || self.announced.get().is_some());
    }
}

impl Registered for Shared {
    fn note_unreceived(&self) {
        self.count_unreceived();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.count_unreceived();
        self.member.recorder.lock().close_totals(self.totals);
    }
}
