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

/// For this long after a rank has left in good order, a send to it still succeeds. A program may
/// end with a short message that nobody receives, and must not fail because one rank was faster.
const UNREAD_GRACE: Duration = Duration::from_secs(1);

/// How long [`Messenger::settle`] waits for other threads.
const SETTLE_LIMIT: Duration = Duration::from_secs(2);

/// A thread that has waited this long is likely to go on waiting, and so to go on polling.
const LONG_WAIT: Duration = Duration::from_millis(20);

/// What errors name when no one call is at fault.
pub(super) const ANY_STARTED: &str = "a started message";

/// The communicator that owns a mailbox, as its messages see it.
pub(crate) trait MessageContext: WaitContext + Send + Sync {
    fn mailbox(&self) -> &Mailbox;

    /// Ends the communicator with `error`, and returns that.
    fn end_with(&self, error: Error) -> Error;

    /// Whether a collective has been started, and has yet to run.
    fn has_pending_collectives(&self) -> bool;

    /// Records the end of a started call, and returns its moment.
    fn record_end(
        &self,
        record: Record,
        subject: &Subject<'_>,
        volume: Volume,
        error: Option<&Error>,
    ) -> Tick;

    /// Records that a started receive was cancelled, and returns its moment.
    fn record_cancellation(&self, record: Record) -> Tick;

    /// Keeps track of whether the program comes to know of a started call's `error`.
    fn failed_call(&self, error: Error, stakes: Stakes) -> FailedCall;

    /// Has the rank's progress thread serve this communicator.
    fn join_progress_thread(self: Arc<Self>) -> Result<()>;

    fn wake_progress_thread(&self, urgency: Urgency);

    /// A number that is the same for all of one rank's communicators, which share a doorbell.
    fn doorbell(&self) -> usize;
}

/// How soon a started call needs the progress thread.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Urgency {
    /// Within one of the thread's ticks.
    Low,
    /// Within a short tick. The data is more than a link holds, so the peer needs this rank's
    /// polls.
    High,
    /// At once, since nothing else will poll.
    Immediate,
}

pub(crate) struct Mailbox {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) locked: SpinLock<Locked>,
    pub(super) presence: Arc<dyn Presence>,
    pub(super) pace: Pace,
    pub(super) device: Option<Arc<dyn DeviceLink>>,
    /// What has been said about the started call that has stalled, if one has.
    pub(super) stall: Mutex<StallReport>,
    /// While this is above 0, a user's thread is probably polling, so the progress thread may poll
    /// less often. It counts down in each of that thread's passes, and is only a hint.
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
    /// The mailbox's own communicator, while it has started calls. Those go on even if the program
    /// drops all its handles.
    pub keep_alive: Option<Arc<dyn MessageContext>>,
    pub clocks: Clocks,
    /// When the started calls' deadlines were last reviewed.
    pub reviewed_at: Instant,
    /// How long after `reviewed_at` the next review is due.
    pub review_period: Duration,
}

#[derive(Default)]
pub(super) struct StallReport {
    /// The call that the peers have been told of.
    pub call: Option<CallId>,
    /// Set once the stall has lasted long enough to answer signals.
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

    /// Takes in what peers have sent, so that their short sends do not wait for a rank that is in
    /// a collective. It does nothing if there are calls, since no waker may run in a collective.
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

    /// Makes the link let go of all memory, unless a call or another thread is using it.
    pub fn shut_if_idle(&self, error: &Error) {
        if let Some(mut locked) = self.locked.try_lock()
            && locked.endpoint.is_idle()
        {
            locked.endpoint.shut(error);
        }
    }

    /// Shows `visit` each started call. None of them can end meanwhile.
    pub fn visit_started(&self, visit: impl FnMut(Record, &Intent, Option<&Label>)) {
        self.unless_held_up(|endpoint| endpoint.visit_started(visit));
    }

    /// Runs `action`, unless the lock stays taken. It is for an exit or a trace, which may come
    /// from inside a call and would then never get the lock.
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

    /// Whether `peer`, where `None` is any rank, can only be this rank.
    #[inline(always)]
    pub(super) fn is_self(&self, peer: Option<usize>) -> bool {
        peer.map_or(self.size == 1, |peer| peer == self.rank)
    }
}

/// A mailbox together with its communicator. All work on messages goes through one.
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

    /// As [`with_locked`](Self::with_locked), for one of the user's threads.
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

    /// Runs `action` under the lock, and then hands the started calls that have ended to their
    /// tasks. An error ends the communicator, and is said to be `subject`'s.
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
                // No other thread may go on from what the error has left half done.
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

    /// Ends the communicator with `error`, and with it every message.
    #[cold]
    pub(super) fn shut(self, error: Error, subject: &dyn Display) -> Error {
        let error = match error.kind() {
            ErrorKind::Timeout | ErrorKind::PeerLost => error,
            // The other kinds would promise that the communicator still works.
            _ => error.with_kind(ErrorKind::Backend),
        };
        let error = self.communicator.end_with(error.in_call(subject, self.mailbox.rank));
        let for_other_calls = self.communicator.check_usable().err().unwrap_or(error.clone());
        self.mailbox.locked.lock().endpoint.shut(&for_other_calls);
        self.finish_calls();
        error
    }

    /// Hands the started calls that have ended to their tasks, and wakes any thread that waits.
    fn finish_calls(self) {
        // This comes first, so that a thread which finds a call gone from the endpoint sees the
        // count in `settle`.
        self.mailbox.finishing.fetch_add(1, SeqCst);
        // They are taken one at a time, since a waker may wait for the next.
        let keep_alive = loop {
            let mut locked = self.mailbox.locked.lock();
            let Some(finished) = locked.endpoint.take_finished() else {
                let has_none_left = locked.endpoint.started_count() == 0;
                break locked.keep_alive.take_if(|_| has_none_left);
            };
            drop(locked);
            panics(|| self.hand_over(finished));
        };
        self.mailbox.finishing.fetch_sub(1, SeqCst);
        self.mailbox.ring();
        drop(keep_alive);
    }

    /// Records the end of a started call, and gives its outcome to its task.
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

    /// Records the end of a started call that may have failed. Its error becomes a [`FailedCall`].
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
        // Inside a waker or a subscriber, this very thread may be one of those that are finishing.
        if called_back_by().is_none() {
            sleep_until(Some(SETTLE_LIMIT), || self.mailbox.finishing.load(SeqCst) == 0);
        }
    }

    /// Checks a call's ranks, and the streams of its buffers on a GPU.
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
            // If collectives have no place in the link's order, only the order of the user's own
            // calls keeps the launches of the two ends in step.
            call.may_go_direct = link.orders_collectives()
                || call.started.is_none() && !self.communicator.has_pending_collectives();
        }
        if is_any_on_gpu {
            on_gpu::prepare(self.mailbox.rank, self.mailbox.device.as_deref(), call, transfers)?;
        }
        Ok(())
    }

    /// Fails if one of the receivers is known to have left. A short send waits for nothing, so
    /// nothing else would notice.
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

    #[cold]
    fn check_receiver(self, peer: usize) -> Result<()> {
        let Some(reason) = self.mailbox.presence.departure(peer) else { return Ok(()) };
        let is_past_grace = reason.at.elapsed().is_ok_and(|ago| ago > UNREAD_GRACE);
        if reason.is_orderly && !is_past_grace {
            return Ok(());
        }
        Err(self.lost(Departed::from([(peer, reason)])))
    }

    /// The error of a call that needs these ranks.
    pub(super) fn lost(self, departed: Departed) -> Error {
        locate(peer_lost(departed.into_iter().collect()), self.communicator.world_ranks())
    }

    /// Finds those of `peers` that have left, and reads all that they had sent.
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

    /// Sleeps for at most `limit`, until a frame may have come. It does not sleep if `look`, which
    /// it calls once it is ready to be woken, returns true.
    pub(super) fn sleep(self, stalled: Duration, limit: Duration, look: &mut dyn FnMut() -> bool) {
        let presence = &self.mailbox.presence;
        let has_ballots =
            self.mailbox.device.is_some() && self.mailbox.locked.lock().endpoint.has_ballots();
        if presence.wakes() && !has_ballots {
            return presence.sleep_unless(limit, look);
        }
        if stalled >= LONG_WAIT {
            // The progress thread makes two passes for each of its sleeps.
            self.mailbox.watched_passes.store(2, Relaxed);
        }
        presence.sleep_unless(limit.min(Wait::back_off(stalled)), look);
    }

    /// Moves what can be moved, for a thread that is looking at a started call. Returns true if
    /// anything moved. An error goes to the calls that it ends.
    #[inline]
    pub(super) fn poll(self) -> bool {
        let polled = self.with_endpoint(&ANY_STARTED, |endpoint| {
            self.communicator.check_usable()?;
            endpoint.poll()
        });
        polled.unwrap_or(false)
    }

    /// The terms on which a call with these options waits.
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
