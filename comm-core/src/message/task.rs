//! A nonblocking send, receive or exchange, between the thread that finishes it and the one that
//! takes its result.
//!
//! The task owns the call's buffers. Until the task [is done](MessageTask::is_done), the buffers
//! are lent to the endpoint, and only the thread that finishes the call may touch them. Afterwards
//! they belong to the first thread that claims the result.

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

/// The parts of a call's result that one of its receives writes to.
#[derive(Default)]
pub(crate) struct Destination<'a> {
    /// The buffer that the receive fills.
    pub buffer: Option<&'a dyn Buffer>,
    /// Where to store the new tensor, for a receive that has no buffer and allocates a tensor.
    pub tensor: Option<&'a mut Tensor>,
    /// Where to store the sender's rank, for a receive from any rank.
    pub source: Option<&'a mut usize>,
}

/// What a task must know about its result `R`.
pub(crate) struct ResultForm<R> {
    /// Returns the destination of one receive, given its position among the call's transfers.
    pub destination: for<'a> fn(&'a mut R, usize) -> Destination<'a>,
    /// Whether received messages are put back for later receives if nobody takes the result.
    pub gives_back: bool,
    /// Whether the user gave the call buffers. If so, an error is returned with those buffers.
    pub has_buffers: bool,
}

pub(crate) struct MessageTask<R> {
    /// The call's buffers, or `None` once a thread has claimed them.
    result: UnsafeCell<Option<R>>,
    destination: for<'a> fn(&'a mut R, usize) -> Destination<'a>,
    pub(super) status: Status,
}

/// The part of a task that does not depend on its buffers.
pub(super) struct Status {
    /// The reference is weak, since a finished call must not keep its communicator alive. It is
    /// `None` if the call was refused at once, as in a forked child.
    communicator: Option<Weak<dyn MessageContext>>,
    /// The clock's count when the call ended, or 0 until then. The `Release` store in `end` pairs
    /// with the `Acquire` load in `finished_at()`, so a thread that sees the count sees the result.
    finished_at: AtomicU64,
    /// The call's index in the endpoint (`CallIndex::to_bits`), or 0 if the call never entered the
    /// endpoint. This field is written and read under the mailbox's lock.
    index: AtomicU32,
    /// Whether the result has been claimed. The flag is only set while `extras` is locked.
    is_claimed: AtomicBool,
    pub gives_back: bool,
    has_buffers: bool,
    extras: SpinLock<Option<Box<Extras>>>,
}

/// Fields that most tasks never need. They are boxed separately, so that a pending call takes
/// little memory.
#[derive(Default)]
struct Extras {
    /// The transfers, if they must be kept until the call ends. They borrow from the result.
    transfers: Option<LentList<'static>>,
    /// Makes the thread that takes the result wait, on its GPU stream, for the call's work.
    handoff: Handoff,
    waker: Option<Waker>,
    /// Whether the user has dropped the call, so that its received messages must be put back.
    is_disowned: bool,
    details: Option<Box<Details>>,
}

// SAFETY: only one thread at a time has access to the result, as the module's comment says.
// `transfers` borrow only from the result, and are dropped by the thread that has that access.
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
        // SAFETY: `MessageTask::end` drops the transfers before the result can be claimed, so they
        // never outlive the buffers that they borrow.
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

    /// Whether the call has ended with no error, and nobody has claimed its result yet.
    pub fn has_succeeded(&self) -> bool {
        self.is_done() && !self.is_spent() && !self.has_details(|details| details.failed.is_some())
    }

    /// Whether the call has ended with `Details` for which `such_that` returns true.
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

    /// The call's id, if the call is still in the endpoint.
    fn find_in(&self, endpoint: &Endpoint) -> Option<CallId> {
        let index = CallIndex::from_bits(self.status.index.load(Relaxed))?;
        endpoint.find_started(std::ptr::from_ref(self).addr(), index)
    }

    /// Polls the communicator once, and returns true if the call is done.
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

    /// Polls and sleeps until the call is done. Returns early if the call has left the endpoint,
    /// since another thread is then handing it over.
    fn drive(&self, messenger: Messenger<'_>) {
        let described = messenger.with_endpoint(&ANY_STARTED, |endpoint| {
            let Some(id) = self.find_in(endpoint) else { return Ok(None) };
            // A receive from this rank itself would wait for ever, so fail it now.
            endpoint.withdraw_if_from_self(id);
            Ok(endpoint.describe(id).map(|(intent, options)| (intent, options.label.clone())))
        });
        if let Ok(Some((intent, label))) = described {
            let is_done = || self.is_done();
            let drive =
                Drive { messengers: &[messenger], wakeup: Wakeup::ByDoorbell, is_done: &is_done };
            // An error can be ignored here, since it has become this call's result.
            _ = drive.run(&Subject(&intent, label.as_ref()), None);
        }
    }

    /// Waits until the task is done. The call has ended, but the thread that took the call out of
    /// the endpoint may not have handed it to this task yet.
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
            // The caller is about to stop polling, so the progress thread must take over now.
            let mailbox = communicator.mailbox();
            mailbox.watched_passes.store(0, Relaxed);
            mailbox.locked.lock().is_attended = false;
            communicator.wake_progress_thread(Urgency::Immediate);
        }
        false
    }

    /// Takes the result and the extras of a call that is done. Returns `None` if the call is not
    /// done, or if its result has been claimed before.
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

    /// Makes this thread's GPU stream wait for the call's work, and returns the call's error, if
    /// any. The error is marked as seen by the program.
    fn take_error(&self, extras: Extras) -> Option<Error> {
        let handed_off = extras.handoff.end();
        let Some(failed) = extras.details.and_then(|details| details.failed) else {
            // The call has succeeded, so only the handoff can have failed.
            let error = handed_off.err()?;
            return Some(match self.communicator() {
                Some(communicator) => {
                    communicator.failed_call(error, Stakes::OnlyWarns).into_seen()
                }
                None => error,
            });
        };
        let error = failed.into_seen();
        // If the sender left in good order, the communicator was kept working, in case the user
        // cancelled the receive. The user has taken the error instead, so end it now.
        if error.kind() == ErrorKind::PeerLost
            && let Some(communicator) = self.communicator()
        {
            communicator.end_with(error.clone());
        }
        Some(error)
    }

    /// Applies `change`, which cancels or withdraws receives, if the call is still in the endpoint.
    /// Returns the value that `change` returned.
    ///
    /// If the call has left the endpoint or `change` fails, this waits until the task is done, and
    /// returns `None`. It also returns `None` if the communicator has been dropped.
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
        // If the call failed because its peer left, the endpoint has kept the error for
        // `synchronize`. The user no longer wants the call, so drop that error.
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
        // `Endpoint::cancel` returns whether the call has ended. `None` means that the call had
        // left the endpoint already, and so has ended too.
        let has_ended = self.take_back(Endpoint::cancel).unwrap_or(true);
        if !has_ended {
            return None;
        }
        self.await_hand_over();
        if !self.has_details(|details| details.is_withdrawn) {
            // The call ended in some other way, for example by receiving its message.
            return None;
        }
        self.claim().map(|(result, _)| result)
    }

    /// Gives up a call whose result nobody will take. The messages that the call has matched are
    /// put back for later receives, and its other receives are withdrawn.
    pub fn disown(&self) {
        // Drop the waker first, so that ending the call does not run it. The executor that is
        // dropping the call may hold locks that the waker needs.
        let waker = self.status.extras.lock().as_mut().and_then(|extras| extras.waker.take());
        drop(waker);
        self.take_back(Endpoint::disown);
        let mut extras = self.status.extras.lock();
        if !self.is_done() {
            // The thread that finishes the call will see this flag, and put back the messages that
            // are still arriving.
            extras.get_or_insert_default().is_disowned = true;
            return;
        }
        drop(extras);
        if let Some((result, extras)) = self.claim() {
            // `extras` and `details` are allocated only when needed, so `None` means empty.
            let extras = extras.unwrap_or_default();
            self.give_back(result, &extras.handoff, *extras.details.unwrap_or_default());
        }
    }

    /// Disposes of the result of a disowned call that has ended: puts back its messages, and warns
    /// of its error unless the error is harmless.
    fn give_back(&self, mut result: R, handoff: &Handoff, mut details: Details) {
        self.put_back(&mut result, std::mem::take(&mut details.receipts));
        handoff.abandon();
        let Some(failed) = details.failed else { return };
        // A receive that was withdrawn or mismatched needs no warning. The program no longer wants
        // the message, and the communicator still works.
        let is_harmless = !details.has_failed_send
            && (details.is_withdrawn || failed.error().kind() == ErrorKind::Mismatch);
        if !is_harmless {
            failed.discard();
        }
    }

    /// Copies each message that the call has received out of `result`, and queues the copy for a
    /// later receive.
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
        // The copies are made with the lock free. If a copy fails, the communicator ends, since a
        // message would otherwise be lost silently.
        let messages: Result<Vec<_>> = receipts.into_iter().map(copy).collect();
        let messenger = Messenger::of(&*communicator);
        // An error can be ignored here, since the failed communicator reports it to later calls.
        _ = messenger.with_endpoint(&ANY_STARTED, |endpoint| endpoint.put_back(messages?));
        // A thread may be asleep in a receive that has now matched.
        messenger.mailbox.ring();
    }

    /// Stores the call's outcome, marks the task as done, and wakes its waker. If the call has been
    /// disowned, its messages are put back instead. The endpoint must have released the buffers.
    #[inline]
    fn end(&self, mut outcome: Outcome, ended_at: Tick) {
        let mut extras = self.status.extras.lock();
        if let Some(transfers) = extras.as_mut().and_then(|extras| extras.transfers.take()) {
            // Dropping the transfers may write to the buffers, which can take long. So it is done
            // with the lock free.
            drop(extras);
            drop(transfers);
            extras = self.status.extras.lock();
        }
        // SAFETY: the task is not done yet, so no thread can claim the result. Neither the endpoint
        // nor the transfers use the buffers any more.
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
            // SAFETY: the task is still not done, so no other thread can touch the result.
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
        // No thread will take the buffers, so any thread may be the one that frees them. All
        // threads' GPU streams must therefore wait for the call.
        extras.handoff.abandon();
        if let Some(failed) = extras.details.and_then(|details| details.failed) {
            failed.discard();
        }
    }
}
