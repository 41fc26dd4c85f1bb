//! A communicator's endpoint under its lock: any thread that waits for a message moves them all.

use std::fmt::Display;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Shared;
use crate::backend::{DeviceLink, Presence, Transport};
use crate::base::{Error, ErrorKind, Result, SpinLock};
use crate::message::{Call, CallId, Departed, Endpoint, Lent};
use crate::process::Listener;
use crate::process::{called_back_by, panics};
use crate::record::{Intent, Options, Tick};
use crate::wait::{ExitReason, Pace, WaitContext, peer_lost, sleep_until};

/// A program may end with a short message that nobody receives, and must not fail by which rank was faster.
const UNREAD_GRACE: Duration = Duration::from_secs(1);

const SETTLE_LIMIT: Duration = Duration::from_secs(2);

pub(crate) struct Mailbox {
    pub(super) locked: SpinLock<Locked>,
    pub presence: Arc<dyn Presence>,
    pub(super) pace: Pace,
    device: Option<Arc<dyn DeviceLink>>,
    /// The started call that the peers have been told is stalled.
    pub(super) reported: Mutex<Option<CallId>>,
    /// Set while a started call has stalled for long enough to answer signals.
    pub(super) listener: Mutex<Option<Listener>>,
    /// For how many more of the progress thread's looks an idle thread is taken to be polling. Only a hint.
    pub(super) watched: AtomicU8,
    /// How many threads are handing calls that have ended to their tasks.
    finishing: AtomicUsize,
}

pub(super) struct Locked {
    pub endpoint: Endpoint,
    /// Whether one of the user's threads has polled since the progress thread last looked.
    pub is_attended: bool,
    /// Whether the progress thread knows of it.
    pub is_served: bool,
    /// When its started calls were last surveyed, and how long after that the next survey is due.
    pub surveyed: (Instant, Duration),
}

impl Mailbox {
    pub fn new(place: (usize, usize), transport: Transport) -> Self {
        let (presence, device) = (transport.presence.clone(), transport.device.clone());
        let (endpoint, surveyed) =
            (Endpoint::new(place, transport), (Instant::now(), Duration::ZERO));
        let locked =
            SpinLock::new(Locked { endpoint, is_attended: false, is_served: false, surveyed });
        let (reported, watched, finishing) = Default::default();
        let listener = Mutex::default();
        Self {
            locked,
            pace: presence.pace(),
            presence,
            device,
            reported,
            listener,
            watched,
            finishing,
        }
    }
}

impl Shared {
    /// Runs `action` for one of the user's threads, and then finishes the started calls that have ended. An
    /// error ends the communicator, and is said to be `subject`'s.
    #[inline(always)]
    pub fn with_endpoint<T>(
        &self,
        subject: &dyn Display,
        action: impl FnOnce(&mut Endpoint) -> Result<T>,
    ) -> Result<T> {
        self.with_locked(subject, |locked| {
            locked.is_attended = true;
            action(&mut locked.endpoint)
        })
    }

    #[inline(always)]
    pub(super) fn with_locked<T>(
        &self,
        subject: &dyn Display,
        action: impl FnOnce(&mut Locked) -> Result<T>,
    ) -> Result<T> {
        let mut locked = self.mailbox.locked.lock();
        let (outcome, has_news) = (action(&mut locked), locked.endpoint.has_news());
        // Before another thread can go on from what the error has left half done.
        outcome.as_ref().err().inspect(|error| locked.endpoint.refuse_calls(error));
        drop(locked);
        let outcome = outcome.map_err(|error| self.shut(error, subject));
        if has_news {
            self.finish_calls();
        }
        outcome
    }

    /// Ends the communicator with `error`, and with it every message.
    #[cold]
    pub(super) fn shut(&self, error: Error, subject: &dyn Display) -> Error {
        // Those kinds would promise that the communicator still works.
        let is_final = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost);
        let error = if is_final { error } else { error.with_kind(ErrorKind::Backend) };
        let error = self.fail(error.in_call(subject, self.rank));
        self.mailbox
            .locked
            .lock()
            .endpoint
            .shut(&self.check_usable().err().unwrap_or(error.clone()));
        self.finish_calls();
        error
    }

    /// With the lock free, since it runs wakers.
    fn finish_calls(&self) {
        let next = || self.mailbox.locked.lock().endpoint.take_finished();
        // Counted first, so that whoever finds a call gone from the endpoint finds this thread here.
        self.mailbox.finishing.fetch_add(1, SeqCst);
        while let Some((finish, outcome)) = next() {
            panics(|| finish(outcome));
        }
        self.mailbox.finishing.fetch_sub(1, SeqCst);
        self.mailbox.presence.ring();
    }

    /// Waits until the calls that have ended are recorded and done, unless a waker is holding that up.
    pub(super) fn settle(&self) {
        _ = self.with_locked(&"a message", |_| Ok(()));
        if called_back_by().is_none() {
            sleep_until(Some(SETTLE_LIMIT), || self.mailbox.finishing.load(SeqCst) == 0);
        }
    }

    /// Checks a call's ranks, and the streams of its buffers.
    pub fn prepare(
        &self,
        call: (&Intent, &Options),
        transfers: &[Lent],
        is_blocking: bool,
    ) -> Result<Call> {
        for transfer in transfers {
            let role = if transfer.is_send() { "dst" } else { "src" };
            transfer.peer().map_or(Ok(()), |peer| self.check_rank(role, peer))?;
        }
        // With no place in the order for collectives, only the order of the user's calls keeps the ends in step.
        let is_in_call_order = || is_blocking && self.queue.is_empty();
        let may_go_direct = self
            .mailbox
            .device
            .as_ref()
            .is_some_and(|it| it.orders_collectives() || is_in_call_order());
        Call::new(call, transfers, self.placement_of_gpu_data(call.1), may_go_direct)
    }

    pub(super) fn device_link(&self) -> Option<&dyn DeviceLink> {
        self.mailbox.device.as_deref()
    }

    /// Fails if `peer` is known to have left. A short send waits for nothing, so nothing else would tell.
    #[inline]
    pub fn check_receiver(&self, endpoint: &mut Endpoint, peer: usize, now: Tick) -> Result<()> {
        if peer == self.rank || !endpoint.is_due_for_check(peer, now.period()) {
            return Ok(());
        }
        let is_due =
            |it: &ExitReason| !it.is_orderly || it.at.elapsed().is_ok_and(|ago| ago > UNREAD_GRACE);
        let departure = self.mailbox.presence.departure(peer).filter(is_due);
        departure.map_or(Ok(()), |reason| Err(self.locate(peer_lost(vec![(peer, reason)]))))
    }

    /// Those of `peers` that have left, after reading what they sent.
    pub(super) fn departed(&self, peers: &[usize], stalled: Duration) -> Result<Departed> {
        let reason = |&peer: &usize| Some((peer, self.mailbox.presence.lost(peer, stalled)?));
        let departed: Departed = peers.iter().filter_map(reason).collect();
        if !departed.is_empty() {
            self.with_locked(&"a message", |locked| locked.endpoint.read_last_frames(&departed))?;
        }
        Ok(departed)
    }

    /// Takes in what peers have sent, so that a short send does not wait for a rank that is in a collective.
    /// It finishes no started call, since a waker must not run in the middle of a collective.
    pub(super) fn drain(&self) -> Result<()> {
        let Some(mut locked) = self.mailbox.locked.try_lock() else { return Ok(()) };
        let endpoint = &mut locked.endpoint;
        if endpoint.is_idle() && endpoint.has_been_used() {
            endpoint.drain(None).map(drop).inspect_err(|error| endpoint.refuse_calls(error))
        } else {
            Ok(())
        }
    }
}
