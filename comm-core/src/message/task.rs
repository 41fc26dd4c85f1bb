//! A started send, receive or exchange, between the thread that finishes it and the one that takes
//! its result.
//!
//! The task owns the call's buffers. Until it [is done](MessageTask::is_done) they are lent to the
//! endpoint, and only the thread that finishes the call may touch them. After that they belong to
//! whoever first claims the result.

use std::cell::UnsafeCell;
use std::panic::RefUnwindSafe;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};
use std::task::Waker;

use super::drive::{Drive, Wakeup};
use super::endpoint::{CallId, CallIndex, Details, Endpoint, Finish, Outcome, Receipt};
use super::mailbox::{ANY_STARTED, MessageContext, Messenger, Urgency};
use super::transfer::LentList;
use crate::base::{Error, ErrorKind, Result, SpinLock};
use crate::buffer::{Buffer, Tensor};
use crate::gpu::Handoff;
use crate::record::{Subject, Tick};
use crate::unseen::{Ended, FailedCall, Stakes, already_taken};
use crate::wait::{sleep_until, wake};

/// Where in a call's result one of its receives puts what it gets.
#[derive(Default)]
pub(crate) struct Destination<'a> {
    /// The buffer that the receive fills.
    pub buffer: Option<&'a dyn Buffer>,
    /// The place for the tensor that it allocates, if it has no buffer.
    pub tensor: Option<&'a mut Tensor>,
    /// The place for the sender's rank, if it receives from any.
    pub source: Option<&'a mut usize>,
}

/// What a task must know about its result `R`.
pub(crate) struct ResultForm<R> {
    /// Finds the destination of the receive at a position among the call's transfers.
    pub destination: for<'a> fn(&'a mut R, usize) -> Destination<'a>,
    /// Whether the receives give their messages back if nobody takes the result.
    pub gives_back: bool,
    /// Whether the user gave the call buffers, which then come back with an error.
    pub has_buffers: bool,
}

pub(crate) struct MessageTask<R> {
    /// `None` once it has been claimed.
    result: UnsafeCell<Option<R>>,
    destination: for<'a> fn(&'a mut R, usize) -> Destination<'a>,
    pub(super) status: Status,
}

/// The part of a task that does not depend on its buffers.
pub(super) struct Status {
    /// It is weak, since a finished call must not keep its communicator alive. It is `None` if the
    /// call was made in a forked child.
    communicator: Option<Weak<dyn MessageContext>>,
    /// The clock's count at the call's end, or 0 before that. Its `Release` store pairs with the
    /// `Acquire` load in `finished_at`, and hands over the result.
    finished_at: AtomicU64,
    /// The bits of the call's index in the endpoint, or 0 if it never had one. It is written and
    /// read under the mailbox's lock.
    index: AtomicU32,
    /// Whether the result has been claimed. It is only set under the lock of `extras`.
    is_claimed: AtomicBool,
    pub gives_back: bool,
    has_buffers: bool,
    extras: SpinLock<Option<Box<Extras>>>,
}

/// What most tasks never need. It is apart, so that a pending call takes little memory.
#[derive(Default)]
struct Extras {
    /// The transfers, if they must be kept until the call ends. They borrow from the result.
    transfers: Option<LentList<'static>>,
    handoff: Handoff,
    waker: Option<Waker>,
    /// Whether nobody will take the result, so that its messages are to be given back.
    is_disowned: bool,
    details: Option<Box<Details>>,
}

// SAFETY: one thread at a time has the result, as the module's comment says. `transfers` borrow
// only from the result, and are dropped by the thread that has it.
unsafe impl<R: Send> Send for MessageTask<R> {}
// SAFETY: as for `Send`.
unsafe impl<R: Send> Sync for MessageTask<R> {}

// A panic in the middle of a call ends its communicator, and so leaves nothing half done.
impl<R> RefUnwindSafe for MessageTask<R> {}

impl Status {
    /// The call's communicator, unless that has been dropped.
    pub fn communicator(&self) -> Option<Arc<dyn MessageContext>> {
        self.communicator.as_ref()?.upgrade()
    }

    /// Notes where in the endpoint the call is.
    #[inline]
    pub fn set_index(&self, index: CallIndex) {
        self.index.store(index.to_bits(), Relaxed);
    }

    /// Keeps `transfers` until the call ends, and `handoff` until its result is taken.
    ///
    /// # Safety
    ///
    /// `transfers` borrow only from this task's result, and the task is not done.
    pub unsafe fn keep(&self, transfers: LentList<'_>, handoff: Handoff) {
        // SAFETY: `end` drops them before the result can be claimed.
        let transfers =
            unsafe { std::mem::transmute::<LentList<'_>, LentList<'static>>(transfers) };
        let extras = Extras { transfers: Some(transfers), handoff, ..Extras::default() };
        *self.extras.lock() = Some(Box::new(extras));
    }
}

impl<R> MessageTask<R> {
    #[inline]
    pub(super) fn new(
        result: R,
        form: ResultForm<R>,
        communicator: Option<Weak<dyn MessageContext>>,
    ) -> Self {
        let status = Status {
            communicator,
            finished_at: AtomicU64::new(0),
            index: AtomicU32::new(0),
            is_claimed: AtomicBool::new(false),
            gives_back: form.gives_back,
            has_buffers: form.has_buffers,
            extras: SpinLock::new(None),
        };
        Self { result: UnsafeCell::new(Some(result)), destination: form.destination, status }
    }

    /// A task whose call has failed before it could begin.
    #[cold]
    pub fn refused(result: R, form: ResultForm<R>, failed: FailedCall) -> Self {
        let task = Self::new(result, form, None);
        let details = Box::new(Details { failed: Some(failed), ..Details::default() });
        task.end(Outcome { details: Some(details), ..Outcome::default() }, Tick::now());
        task
    }

    /// # Safety
    ///
    /// The call is not done, and nothing else is using its buffers.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn result_mut(&self) -> &mut R {
        // SAFETY: the caller's promise.
        let result = unsafe { &mut *self.result.get() };
        result.as_mut().expect("a result is claimed only when its call has ended")
    }

    /// The clock's count when the call ended, if it has.
    #[inline]
    pub fn finished_at(&self) -> Option<u64> {
        Some(self.status.finished_at.load(Acquire)).filter(|&count| count != 0)
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.finished_at().is_some()
    }

    /// Whether the call is done, and its result has been claimed.
    #[inline]
    pub fn is_spent(&self) -> bool {
        self.status.is_claimed.load(Relaxed) && self.is_done()
    }

    pub fn gives_back(&self) -> bool {
        self.status.gives_back
    }

    /// Whether it has a result that nobody has claimed, and that is no error.
    pub fn has_succeeded(&self) -> bool {
        self.is_done() && !self.is_spent() && !self.has_details(|details| details.failed.is_some())
    }

    fn has_details(&self, such_that: impl FnOnce(&Details) -> bool) -> bool {
        let extras = self.status.extras.lock();
        extras.as_ref().and_then(|extras| extras.details.as_deref()).is_some_and(such_that)
    }

    /// The call's communicator, unless that has been dropped.
    pub fn communicator(&self) -> Option<Arc<dyn MessageContext>> {
        self.status.communicator()
    }

    #[inline]
    fn communicator_if_pending(&self) -> Option<Arc<dyn MessageContext>> {
        if self.is_done() { None } else { self.communicator() }
    }

    /// The call's id, if the endpoint still has it.
    fn find_in(&self, endpoint: &Endpoint) -> Option<CallId> {
        let index = CallIndex::from_bits(self.status.index.load(Relaxed))?;
        endpoint.find_started(std::ptr::from_ref(self).addr(), index)
    }

    /// As `is_done`, after moving what can be moved.
    pub fn test(&self) -> bool {
        if let Some(communicator) = self.communicator_if_pending() {
            Messenger::of(&*communicator).poll();
        }
        self.is_done()
    }

    /// Moves the communicator's messages until this call is done.
    #[inline]
    pub fn wait(&self) {
        if let Some(communicator) = self.communicator_if_pending() {
            let messenger = Messenger::of(&*communicator);
            messenger.poll();
            if !self.is_done() {
                self.drive(messenger);
            }
        }
        self.await_hand_over();
    }

    fn drive(&self, messenger: Messenger<'_>) {
        let described = messenger.with_endpoint(&ANY_STARTED, |endpoint| {
            let Some(id) = self.find_in(endpoint) else { return Ok(None) };
            endpoint.withdraw_if_from_self(id);
            Ok(endpoint.describe(id).map(|(intent, options)| (intent, options.label.clone())))
        });
        if let Ok(Some((intent, label))) = described {
            let is_done = || self.is_done();
            let drive =
                Drive { messengers: &[messenger], wakeup: Wakeup::ByDoorbell, is_done: &is_done };
            // An error has ended this call, whose result has it.
            _ = drive.run(&Subject(&intent, label.as_ref()), None);
        }
    }

    /// Waits for the thread that has taken the ended call from the endpoint to hand it over.
    #[inline]
    fn await_hand_over(&self) {
        if !self.is_done() {
            std::thread::yield_now();
            sleep_until(None, || self.is_done());
        }
    }

    /// Has `waker` woken when the call ends. Returns true if it has ended already.
    pub fn wake_later(&self, waker: &Waker) -> bool {
        // Wakers are the user's code, so they are cloned and dropped with the lock free.
        let mut waker = Some(waker.clone());
        let mut extras = self.status.extras.lock();
        if self.is_done() {
            drop(extras);
            return true;
        }
        std::mem::swap(&mut extras.get_or_insert_default().waker, &mut waker);
        drop(extras);
        if let Some(communicator) = self.communicator() {
            let mailbox = communicator.mailbox();
            mailbox.watched_passes.store(0, Relaxed);
            mailbox.locked.lock().is_attended = false;
            communicator.wake_progress_thread(Urgency::Immediate);
        }
        false
    }

    /// Claims the result of a call that is done, with its extras. Returns `None` if it is not done,
    /// or has been claimed before.
    #[inline]
    fn claim(&self) -> Option<(R, Option<Box<Extras>>)> {
        let mut extras = self.status.extras.lock();
        if !self.is_done() || self.status.is_claimed.load(Relaxed) {
            return None;
        }
        self.status.is_claimed.store(true, Relaxed);
        // SAFETY: the call is done, and this thread is the first to claim its result.
        let result = unsafe { &mut *self.result.get() }.take()?;
        Some((result, extras.take()))
    }

    /// The result of a call that is done.
    #[inline]
    pub fn take(&self) -> Ended<R> {
        let Some((result, extras)) = self.claim() else { return Err((already_taken(), None)) };
        match extras.and_then(|extras| self.take_error(*extras)) {
            None => Ok(result),
            Some(error) => Err((error, Some(result).filter(|_| self.status.has_buffers))),
        }
    }

    /// Orders this thread after the call's work on a GPU, and returns the call's error.
    fn take_error(&self, extras: Extras) -> Option<Error> {
        let handed_off = extras.handoff.end();
        let Some(failed) = extras.details.and_then(|details| details.failed) else {
            let error = handed_off.err()?;
            return Some(match self.communicator() {
                Some(communicator) => {
                    communicator.failed_call(error, Stakes::OnlyWarns).into_seen()
                }
                None => error,
            });
        };
        let error = failed.into_seen();
        // A receive whose sender has left in good order ends the communicator only now.
        if error.kind() == ErrorKind::PeerLost
            && let Some(communicator) = self.communicator()
        {
            communicator.end_with(error.clone());
        }
        Some(error)
    }

    /// Runs `change` on the call while the endpoint has it, and returns what that does. If the call
    /// has left the endpoint, it waits until the call is done, and returns `None`.
    fn take_back<T>(&self, change: impl FnOnce(&mut Endpoint, CallId) -> Result<T>) -> Option<T> {
        let communicator = self.communicator()?;
        let messenger = Messenger::of(&*communicator);
        if !self.is_done() {
            let changed = messenger.with_endpoint(&ANY_STARTED, |endpoint| {
                self.find_in(endpoint).map(|id| change(endpoint, id)).transpose()
            });
            if let Ok(Some(value)) = changed {
                // A thread may be asleep in a receive that has now matched.
                messenger.mailbox.ring();
                return Some(value);
            }
            self.await_hand_over();
        }
        let extras = self.status.extras.lock();
        let orphan = extras.as_ref()?.details.as_ref()?.orphan?;
        drop(extras);
        messenger.mailbox.locked.lock().endpoint.forget_orphan(orphan);
        None
    }

    /// Ends the call's receives that have not matched.
    pub fn withdraw(&self) {
        self.take_back(|endpoint, id| {
            endpoint.withdraw(id);
            Ok(())
        });
    }

    /// Withdraws the call if it is a single receive that has not matched, and returns its buffer.
    pub fn cancel(&self) -> Option<R> {
        let goes_on = self.take_back(Endpoint::cancel) == Some(false);
        if goes_on {
            return None;
        }
        self.await_hand_over();
        if !self.has_details(|details| details.is_withdrawn) {
            return None;
        }
        self.claim().map(|(result, _)| result)
    }

    /// Nobody will take the result. Gives back the messages that the call has matched, and
    /// withdraws its other receives.
    pub fn disown(&self) {
        // The executor has lost interest, and may be holding locks that its waker needs.
        let waker = self.status.extras.lock().as_mut().and_then(|extras| extras.waker.take());
        drop(waker);
        self.take_back(Endpoint::disown);
        let mut extras = self.status.extras.lock();
        if !self.is_done() {
            // The thread that finishes the call will see this, and give back the rest.
            extras.get_or_insert_default().is_disowned = true;
            return;
        }
        drop(extras);
        if let Some((result, extras)) = self.claim() {
            let extras = extras.unwrap_or_default();
            self.give_back(result, &extras.handoff, *extras.details.unwrap_or_default());
        }
    }

    /// Disposes of the result of a disowned call that has ended.
    fn give_back(&self, mut result: R, handoff: &Handoff, mut details: Details) {
        self.put_back(&mut result, std::mem::take(&mut details.receipts));
        handoff.abandon();
        let Some(failed) = details.failed else { return };
        // The program has stopped waiting for the message, and the communicator still works.
        let is_harmless = !details.has_failed_send
            && (details.is_withdrawn || failed.error().kind() == ErrorKind::Mismatch);
        if !is_harmless {
            failed.discard();
        }
    }

    /// Copies each message that the call has received out of `result`, and back into its line.
    fn put_back(&self, result: &mut R, receipts: Vec<Receipt>) {
        let Some(communicator) = self.communicator() else { return };
        if receipts.is_empty() || communicator.check_usable().is_err() {
            return;
        }
        let copy = |receipt: Receipt| {
            let destination = (self.destination)(result, receipt.position);
            let filled = destination
                .tensor
                .as_deref()
                .map(|tensor| tensor as &dyn Buffer)
                .or(destination.buffer);
            let filled = filled.ok_or_else(|| Error::backend("a receive has lost its buffer"))?;
            receipt.with_data(&filled.lend()?)
        };
        // The copies are made with the lock free. If one fails, the communicator ends rather than
        // skip a message.
        let messages: Result<Vec<_>> = receipts.into_iter().map(copy).collect();
        let messenger = Messenger::of(&*communicator);
        _ = messenger.with_endpoint(&ANY_STARTED, |endpoint| endpoint.put_back(messages?));
        // A thread may be asleep in a receive that has now matched.
        messenger.mailbox.ring();
    }

    /// Makes the task done. The endpoint has let go of its buffers.
    #[inline]
    fn end(&self, mut outcome: Outcome, ended_at: Tick) {
        let mut extras = self.status.extras.lock();
        if let Some(transfers) = extras.as_mut().and_then(|extras| extras.transfers.take()) {
            // Dropping them may write to the buffers, which can take long.
            drop(extras);
            drop(transfers);
            extras = self.status.extras.lock();
        }
        // SAFETY: the task is not done yet, and both the endpoint and the transfers have let go.
        let destination = (self.destination)(unsafe { self.result_mut() }, 0);
        if let (Some(place), Some(source)) = (destination.source, outcome.source) {
            *place = source;
        }
        if let (Some(place), Some(tensor)) = (destination.tensor, outcome.take_tensor()) {
            *place = tensor;
        }

        if let Some(disowned) = extras.take_if(|extras| extras.is_disowned) {
            self.status.is_claimed.store(true, Relaxed);
            drop(extras);
            // SAFETY: as above.
            if let Some(result) = unsafe { &mut *self.result.get() }.take() {
                self.give_back(result, &disowned.handoff, *outcome.details.unwrap_or_default());
            }
            self.status.finished_at.store(ended_at.count().max(1), Release);
            return;
        }
        if outcome.details.is_some() {
            extras.get_or_insert_default().details = outcome.details;
        }
        self.status.finished_at.store(ended_at.count().max(1), Release);
        let waker = extras.as_mut().and_then(|extras| extras.waker.take());
        drop(extras);
        if let Some(waker) = waker {
            wake(waker, self.communicator().as_deref().map(|communicator| communicator as _));
        }
    }
}

impl<R: Send> Finish for MessageTask<R> {
    fn finish(&self, outcome: Outcome, ended_at: Tick) {
        self.end(outcome, ended_at);
    }
}

impl<R> Drop for MessageTask<R> {
    /// Warns of an error that nobody has taken.
    #[inline]
    fn drop(&mut self) {
        let Some(extras) = self.status.extras.get_mut().take() else { return };
        // No thread will take the buffers, so any may free them.
        extras.handoff.abandon();
        if let Some(failed) = extras.details.and_then(|details| details.failed) {
            failed.discard();
        }
    }
}
