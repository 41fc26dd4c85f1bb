//! A communicator's endpoint under its lock, and what happens each time that lock is released.

use std::fmt::Display;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::endpoint::{
    CallId, Clocks, Departed, Details, Endpoint, EndpointSettings, Finished, NewCall,
};
use super::on_gpu;
use super::transfer::Lent;
use crate::backend::{DeviceLink, Presence, Transport};
use crate::base::{Error, ErrorKind, Result, SpinLock, check_rank};
use crate::process::{Listener, called_back_by, panics, warn};
use crate::record::{Intent, Label, Options, Record, Subject, Tick, Volume};
use crate::unseen::{FailedCall, Stakes};
use crate::wait::{Pace, Wait, WaitContext, locate, peer_lost, sleep_until};

/// For this long after a rank has left in good order, a send to that rank still succeeds. A program
/// may end with a short message that nobody receives, and must not fail just because the receiver
/// exited first.
const UNREAD_GRACE: Duration = Duration::from_secs(1);

/// How long [`Messenger::settle`] waits for other threads.
const SETTLE_LIMIT: Duration = Duration::from_secs(2);

/// A thread that has waited this long is likely to go on waiting, and so to go on polling.
const LONG_WAIT: Duration = Duration::from_millis(20);

/// The name that an error gives as its call, when no single call is at fault.
pub(super) const ANY_STARTED: &str = "a started message";

/// The services that a mailbox needs from the communicator that owns it.
pub(crate) trait MessageContext: WaitContext + Send + Sync {
    fn mailbox(&self) -> &Mailbox;

    /// Ends the communicator with `error`, and returns the same error.
    fn end_with(&self, error: Error) -> Error;

    /// Whether a collective has been started, and has yet to run.
    fn has_pending_collectives(&self) -> bool;

    /// Records the end of a nonblocking call, and returns the time of the end.
    fn record_end(
        &self,
        record: Record,
        subject: &Subject<'_>,
        volume: Volume,
        error: Option<&Error>,
    ) -> Tick;

    /// Records that a nonblocking receive was cancelled, and returns the time of the cancellation.
    fn record_cancellation(&self, record: Record) -> Tick;

    /// Wraps a nonblocking call's `error`, to track whether the program ever sees the error.
    fn failed_call(&self, error: Error, stakes: Stakes) -> FailedCall;

    /// Adds this communicator to those that the rank's progress thread polls.
    fn join_progress_thread(self: Arc<Self>) -> Result<()>;

    fn wake_progress_thread(&self, urgency: Urgency);

    /// Identifies the doorbell, which wakes the threads that sleep until a message comes. All
    /// communicators of one rank share a doorbell, and so return the same number.
    fn doorbell(&self) -> usize;
}

/// How soon a nonblocking call needs the progress thread.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    /// Within one tick, which is the progress thread's sleep between two passes.
    Low,
    /// Within a short tick. The data does not fit in the link's buffers, so the peer cannot finish
    /// unless this rank polls.
    High,
    /// At once, since nothing else will poll.
    Immediate,
}

/// One communicator's endpoint, and the state that the threads which use the endpoint share.
pub(crate) struct Mailbox {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) locked: SpinLock<Locked>,
    pub(super) presence: Arc<dyn Presence>,
    pub(super) pace: Pace,
    pub(super) device: Option<Arc<dyn DeviceLink>>,
    /// What the peers have been told about a stalled nonblocking call, if there is such a call.
    pub(super) stall: Mutex<StallReport>,
    /// While this is above 0, a user's thread is probably polling, so the progress thread may poll
    /// less often. Each pass of the progress thread subtracts 1. The value is only a hint.
    pub(super) watched_passes: AtomicU8,
    /// How many threads are handing ended calls to their tasks.
    finishing: AtomicUsize,
}

pub(super) struct Locked {
    pub endpoint: Endpoint,
    /// Whether a user's thread has used the endpoint since the progress thread's last pass.
    pub is_attended: bool,
    /// Whether the progress thread has this communicator on its list.
    pub is_served: bool,
    /// A reference that keeps the mailbox's own communicator alive while it has started calls.
    /// Nonblocking calls must go on even if the program drops all its handles.
    pub keep_alive: Option<Arc<dyn MessageContext>>,
    /// How long each nonblocking call has been stalled.
    pub clocks: Clocks,
    /// When the nonblocking calls' deadlines were last reviewed.
    pub reviewed_at: Instant,
    /// How long after `reviewed_at` the next review is due.
    pub review_period: Duration,
}

#[derive(Default)]
pub(super) struct StallReport {
    /// The call that the peers have been told is stalled.
    pub call: Option<CallId>,
    /// Listens for signals, which ask what the rank is waiting for. It is set once the stall has
    /// lasted for `LISTEN_AFTER`.
    pub listener: Option<Listener>,
}

impl Mailbox {
    pub fn new(settings: EndpointSettings, transport: Transport) -> Self {
        Self {
            rank: settings.rank,
            size: settings.size,
            presence: transport.presence.clone(),
            pace: transport.presence.pace(),
            device: transport.device.clone(),
            stall: Mutex::default(),
            watched_passes: AtomicU8::new(0),
            finishing: AtomicUsize::new(0),
            locked: SpinLock::new(Locked {
                endpoint: Endpoint::new(settings, transport),
                is_attended: false,
                is_served: false,
                keep_alive: None,
                clocks: Clocks::default(),
                reviewed_at: Instant::now(),
                review_period: Duration::ZERO,
            }),
        }
    }

    /// Wakes this rank's threads that sleep for a message.
    pub fn ring(&self) {
        self.presence.ring();
    }

    /// Reads what peers have sent, so that their short sends do not block while this rank is in a
    /// collective.
    ///
    /// This does nothing if the endpoint has any calls. Reading could end a call and run its waker,
    /// and no waker may run inside a collective.
    pub fn drain_if_idle(&self) -> Result<()> {
        let Some(mut locked) = self.locked.try_lock() else { return Ok(()) };
        let endpoint = &mut locked.endpoint;
        if endpoint.is_idle()
            && endpoint.has_been_used()
            && let Err(error) = endpoint.drain(None)
        {
            endpoint.refuse_calls(&error);
            return Err(error);
        }
        Ok(())
    }

    /// Shuts the endpoint, so that the link stops using all memory. Does nothing if the endpoint
    /// has a call, or if another thread holds the lock.
    pub fn shut_if_idle(&self, error: &Error) {
        if let Some(mut locked) = self.locked.try_lock()
            && locked.endpoint.is_idle()
        {
            locked.endpoint.shut(error);
        }
    }

    /// Calls `visit` for each nonblocking call. The lock is held, so no call can end meanwhile.
    pub fn visit_started(&self, visit: impl FnMut(Record, &Intent, Option<&Label>)) {
        self.unless_held_up(|endpoint| endpoint.visit_started(visit));
    }

    /// Runs `action` on the endpoint, or skips it if the lock cannot be had within a short time.
    ///
    /// This is for exiting and for writing a trace. Either may happen on a thread that holds the
    /// lock already, and waiting without a limit would then deadlock.
    pub(super) fn unless_held_up(&self, action: impl FnOnce(&mut Endpoint)) {
        const PATIENCE: Duration = Duration::from_millis(200);
        let mut locked = None;
        sleep_until(Some(PATIENCE), || {
            locked = self.locked.try_lock();
            locked.is_some()
        });
        if let Some(mut locked) = locked {
            action(&mut locked.endpoint);
        }
    }

    /// Whether `peer` can only be this rank. `None` means any rank, which is this rank only in a
    /// communicator of size 1.
    #[inline(always)]
    pub(super) fn is_self(&self, peer: Option<usize>) -> bool {
        peer.map_or(self.size == 1, |peer| peer == self.rank)
    }
}

/// A mailbox together with its communicator. All work on messages goes through this type.
#[derive(Clone, Copy)]
pub(crate) struct Messenger<'a> {
    pub(super) communicator: &'a dyn MessageContext,
    pub(super) mailbox: &'a Mailbox,
}

impl<'a> Messenger<'a> {
    #[inline(always)]
    pub fn of(communicator: &'a dyn MessageContext) -> Self {
        Self { communicator, mailbox: communicator.mailbox() }
    }

    /// As [`with_locked`](Self::with_locked), for one of the user's threads. It also sets
    /// `is_attended`, which tells the progress thread that the program is making calls.
    #[inline(always)]
    pub(super) fn with_endpoint<T>(
        self,
        subject: &dyn Display,
        action: impl FnOnce(&mut Endpoint) -> Result<T>,
    ) -> Result<T> {
        self.with_locked(
            subject,
            #[inline(always)]
            |locked| {
                locked.is_attended = true;
                action(&mut locked.endpoint)
            },
        )
    }

    /// Runs `action` under the lock, and then hands the nonblocking calls that have ended to their
    /// tasks. If `action` fails, the communicator ends, and the error names `subject` as its call.
    #[inline(always)]
    pub(super) fn with_locked<T>(
        self,
        subject: &dyn Display,
        action: impl FnOnce(&mut Locked) -> Result<T>,
    ) -> Result<T> {
        let mut locked = self.mailbox.locked.lock();
        let value = match action(&mut locked) {
            Ok(value) => value,
            Err(error) => {
                // Before unlocking, keep other threads from using the state that `action` has left
                // half changed.
                locked.endpoint.refuse_calls(&error);
                drop(locked);
                return Err(self.shut(error, subject));
            }
        };
        let has_news = locked.endpoint.has_news();
        drop(locked);
        if has_news {
            self.finish_calls();
        }
        Ok(value)
    }

    /// Ends the communicator with `error`, and fails every pending send and receive. Returns the
    /// error, with `subject` named as its call.
    #[cold]
    pub(super) fn shut(self, error: Error, subject: &dyn Display) -> Error {
        let error = match error.kind() {
            ErrorKind::Timeout | ErrorKind::PeerLost => error,
            // Other kinds, such as `Mismatch`, would tell the user that the communicator still
            // works.
            _ => error.with_kind(ErrorKind::Backend),
        };
        let error = self.communicator.end_with(error.in_call(subject, self.mailbox.rank));
        // The other pending calls get the error "the communicator can no longer be used".
        let for_other_calls = self.communicator.check_usable().err().unwrap_or(error.clone());
        self.mailbox.locked.lock().endpoint.shut(&for_other_calls);
        self.finish_calls();
        error
    }

    /// Hands the nonblocking calls that have ended to their tasks, and wakes any thread that waits.
    fn finish_calls(self) {
        // Raise the count before taking any call. Then a thread in `settle` that finds a call gone
        // from the endpoint also sees the count, and waits for the hand-over.
        self.mailbox.finishing.fetch_add(1, SeqCst);
        // Take the calls one at a time. Handing over a call runs its waker, and the waker may wait
        // for the next call, which it must still be able to find in the endpoint.
        let keep_alive = loop {
            let mut locked = self.mailbox.locked.lock();
            let Some(finished) = locked.endpoint.take_finished() else {
                let has_none_left = locked.endpoint.started_count() == 0;
                break locked.keep_alive.take_if(|_| has_none_left);
            };
            drop(locked);
            // A panic in the user's code is caught, so that the other calls are still handed over.
            panics(|| self.hand_over(finished));
        };
        self.mailbox.finishing.fetch_sub(1, SeqCst);
        self.mailbox.ring();
        // This may drop the communicator, so it comes last and with the lock free.
        drop(keep_alive);
    }

    /// Records the end of a nonblocking call, and gives its outcome to its task.
    #[inline]
    pub(super) fn hand_over(self, finished: Finished) {
        let Finished { started, intent, label, mut outcome } = finished;
        let subject = Subject(&intent, label.as_ref());
        let ended_at = match &mut outcome.details {
            None => self.communicator.record_end(started.record, &subject, outcome.volume, None),
            Some(details) => self.record_details(started.record, &subject, outcome.volume, details),
        };
        started.task.finish(outcome, ended_at);
    }

    /// Records the end of a nonblocking call that may have failed or been cancelled, and returns
    /// the time. Any `details.error` is moved into `details.failed`, as a [`FailedCall`].
    fn record_details(
        self,
        record: Record,
        subject: &Subject<'_>,
        volume: Volume,
        details: &mut Details,
    ) -> Tick {
        self.warn_if_labels_differ(details, subject);
        let error = details.error.take().map(|error| error.in_call(subject, self.mailbox.rank));
        let ended_at = if details.is_cancelled {
            self.communicator.record_cancellation(record)
        } else {
            self.communicator.record_end(record, subject, volume, error.as_ref())
        };
        let stakes = if details.has_failed_send { Stakes::FailsTheJob } else { Stakes::OnlyWarns };
        details.failed = error.map(|error| self.communicator.failed_call(error, stakes));
        ended_at
    }

    /// Warns, once in each process, that a receive took a message with a different label.
    pub(super) fn warn_if_labels_differ(self, details: &Details, subject: &dyn Display) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if details.labels_differ && !HAS_WARNED.swap(true, Relaxed) {
            let rank = self.mailbox.rank;
            warn(&format!(
                "{subject} on rank {rank} took a message that was sent with another label; labels \
                 do not select messages, so use `tagged` for that"
            ));
        }
    }

    /// Waits until every call that has ended has been recorded and handed to its task.
    pub fn settle(self) {
        self.finish_calls();
        // Wait for other threads that are handing over calls. Skip the wait inside a waker or a
        // subscriber, where this thread may be in `finish_calls` and would wait for itself.
        if called_back_by().is_none() {
            sleep_until(Some(SETTLE_LIMIT), || self.mailbox.finishing.load(SeqCst) == 0);
        }
    }

    /// Checks the call's ranks, decides whether its messages may go from GPU to GPU, and prepares
    /// any of its buffers that are on a GPU.
    #[inline(always)]
    pub(super) fn prepare(self, call: &mut NewCall<'_>, transfers: &[Lent<'_>]) -> Result<()> {
        let mut is_any_on_gpu = false;
        for transfer in transfers {
            if let Some(peer) = transfer.peer() {
                let role = if transfer.is_send() { "dst" } else { "src" };
                check_rank(role, peer, self.mailbox.size)?;
            }
            is_any_on_gpu |= transfer.on_device().is_some();
        }
        if let Some(link) = &self.mailbox.device {
            // Both ranks must launch their GPU work in the same order. If the link does not order
            // collectives among messages, only the order of the user's own calls ensures that. The
            // call must then be blocking, with no `start_*` collective pending.
            call.may_go_direct = link.orders_collectives()
                || call.started.is_none() && !self.communicator.has_pending_collectives();
        }
        if is_any_on_gpu {
            on_gpu::prepare(self.mailbox.rank, self.mailbox.device.as_deref(), call, transfers)?;
        }
        Ok(())
    }

    /// Fails if the receiver of one of the sends is known to have left. A short send never waits,
    /// so without this check it would never notice.
    #[inline(always)]
    pub(super) fn check_receivers(
        self,
        endpoint: &mut Endpoint,
        transfers: &[Lent<'_>],
        now: Tick,
    ) -> Result<()> {
        for transfer in transfers {
            if let Lent::Send(_, dst) = *transfer
                && dst != self.mailbox.rank
                && endpoint.is_due_for_check(dst, now.period())
            {
                endpoint.check_usable()?;
                self.check_receiver(dst)?;
            }
        }
        Ok(())
    }

    /// Fails if `peer` has left, unless it left in good order within the last `UNREAD_GRACE`.
    #[cold]
    fn check_receiver(self, peer: usize) -> Result<()> {
        let Some(reason) = self.mailbox.presence.departure(peer) else { return Ok(()) };
        let is_past_grace = reason.at.elapsed().is_ok_and(|ago| ago > UNREAD_GRACE);
        if reason.is_orderly && !is_past_grace {
            return Ok(());
        }
        Err(self.lost(Departed::from([(peer, reason)])))
    }

    /// The error for a call that needs the `departed` ranks. That is `PeerLost`, unless the
    /// communicator has already ended on this rank, which may be why they have left.
    pub(super) fn lost(self, departed: Departed) -> Error {
        if let Err(own_failure) = self.communicator.check_usable() {
            return own_failure;
        }
        locate(peer_lost(departed.into_iter().collect()), self.communicator.world_ranks())
    }

    /// Returns the ranks among `peers` that have left, after reading every frame that they sent.
    pub(super) fn find_departed(self, peers: &[usize], stalled: Duration) -> Result<Departed> {
        let mut departed = Departed::new();
        for &peer in peers {
            if let Some(reason) = self.mailbox.presence.lost(peer, stalled) {
                departed.insert(peer, reason);
            }
        }
        if !departed.is_empty() {
            self.with_locked(&"a message", |locked| locked.endpoint.read_last_frames(&departed))?;
        }
        Ok(departed)
    }

    /// Sleeps for at most `limit`, or until a frame may have come.
    ///
    /// `look` is called once the thread is ready to be woken. If `look` returns true, the sleep is
    /// skipped.
    pub(super) fn sleep(self, stalled: Duration, limit: Duration, look: &mut dyn FnMut() -> bool) {
        let presence = &self.mailbox.presence;
        let has_ballots =
            self.mailbox.device.is_some() && self.mailbox.locked.lock().endpoint.has_ballots();
        if presence.wakes() && !has_ballots {
            return presence.sleep_unless(limit, look);
        }
        // Nothing will wake this thread: either the link cannot, or a vote on grouping GPU messages
        // may time out with no frame arriving. So it sleeps only briefly, and polls again.
        if stalled >= LONG_WAIT {
            // Tell the progress thread that this thread is polling. The count is 2 because the
            // progress thread makes two passes for each of its sleeps.
            self.mailbox.watched_passes.store(2, Relaxed);
        }
        presence.sleep_unless(limit.min(Wait::back_off(stalled)), look);
    }

    /// Polls the endpoint once, for a thread that is testing or waiting for a nonblocking call.
    /// Returns true if anything moved. An error is not returned: each pending call ends with it.
    #[inline]
    pub(super) fn poll(self) -> bool {
        let polled = self.with_endpoint(&ANY_STARTED, |endpoint| {
            self.communicator.check_usable()?;
            endpoint.poll()
        });
        polled.unwrap_or(false)
    }

    /// A `Wait` with the timeout and the warning time of `options`.
    pub(super) fn wait(self, subject: &'a dyn Display, options: &Options) -> Wait<'a> {
        Wait::within(
            self.communicator,
            subject,
            self.mailbox.rank,
            options.timeout,
            options.warn_after,
        )
    }
}
