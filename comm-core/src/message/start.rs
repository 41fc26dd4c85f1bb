//! Starts a send, a receive or an exchange, and returns its task.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::endpoint::{Details, Endpoint, Finish, Finished, NewCall, Outcome, Started};
use super::mailbox::{ANY_STARTED, MessageContext, Messenger, Urgency};
use super::task::{MessageTask, ResultForm, Status};
use super::transfer::{Lent, LentList, handoff, volume};
use crate::base::{Error, Result};
use crate::record::{Intent, Operation, Options, Record, Subject, Tick, Volume};
use crate::unseen::Stakes;

/// A nonblocking call that moves more bytes than this needs polling until it ends, whatever the
/// link.
const LONG_BYTES: usize = 128 << 10;

/// A call that is about to be started. Its beginning has been recorded.
pub(crate) struct Starting<'a> {
    pub messenger: Messenger<'a>,
    pub intent: &'a Intent,
    pub options: &'a Options,
    pub record: Record,
}

/// How far a call has got when it has been posted.
enum Posted {
    Ended,
    /// `was_served` is true if the progress thread had the communicator on its list already.
    Pending {
        was_served: bool,
    },
}

impl Starting<'_> {
    /// Whether the job should fail if a call with this intent fails before it begins, and the
    /// program never sees the error. A plain receive only warns, since no peer misses any data.
    pub fn stakes_of_refusal(intent: &Intent) -> Stakes {
        match intent.operation {
            Operation::Recv | Operation::RecvTensor => Stakes::OnlyWarns,
            _ => Stakes::FailsTheJob,
        }
    }

    /// Starts a call, and returns its task. The task owns `result`, which holds the buffers, and
    /// `lend` makes the transfers from those buffers. `communicator` must be the communicator of
    /// `self.messenger`.
    ///
    /// # Safety
    ///
    /// The task ends, and its result is claimed, within `'scope`.
    #[inline]
    pub unsafe fn start<'scope, R: Send + 'scope>(
        &self,
        communicator: Weak<dyn MessageContext>,
        result: R,
        form: ResultForm<R>,
        lend: impl for<'b> FnOnce(&'b mut R) -> Result<LentList<'b>>,
    ) -> Arc<MessageTask<R>> {
        let task = Arc::new(MessageTask::new(result, form, Some(communicator)));
        let erased: Arc<dyn Finish + 'scope> = task.clone();
        // SAFETY: the endpoint's reference to the task may outlive `'scope` by a moment. But the
        // caller promises that the result is claimed by then, so the task holds no `R`.
        let erased =
            unsafe { std::mem::transmute::<Arc<dyn Finish + 'scope>, Arc<dyn Finish>>(erased) };
        let started = Started { task: erased, record: self.record };
        // SAFETY: the call has not been posted, so no other thread knows of the task.
        match lend(unsafe { task.result_mut() }) {
            // SAFETY: the transfers borrow from the result of `task`. `started` refers to that same
            // task, and the status is that task's too.
            Ok(ref mut transfers) => unsafe { self.post(started, &task.status, transfers) },
            Err(error) => self.refuse(started, error),
        }
        task
    }

    /// Checks the call and posts its transfers. If the call is invalid or ends at once, this also
    /// finishes its task.
    ///
    /// # Safety
    ///
    /// `transfers` borrow only from the result of `started`'s task, whose status is `status`.
    unsafe fn post(&self, started: Started, status: &Status, transfers: &mut LentList<'_>) {
        let mut call = NewCall::new(self.intent, self.options, transfers.as_mut_slice());
        call.started = Some(started);
        call.keeps_receipts = status.gives_back;
        let prepared = self.messenger.prepare(&mut call, transfers.as_mut_slice());
        let volume = volume(transfers.as_mut_slice());
        if prepared.is_ok() {
            // SAFETY: the caller's promise.
            unsafe { self.post_prepared(&mut call, status, transfers, volume) };
        }
        // The endpoint takes `call.started` when the call enters it. So if the field is still set,
        // the arguments were wrong or the call has ended at once.
        let Some(started) = call.started else { return };
        // The transfers borrow the buffers, so they must go before the task is finished.
        drop(transfers.take());
        match prepared {
            Ok(()) => self.end(started, Outcome { volume, ..Outcome::default() }),
            Err(error) => self.refuse(started, error),
        }
    }

    /// Posts the transfers under the mailbox's lock. If the call is then still pending, makes sure
    /// that the progress thread will move it.
    ///
    /// # Safety
    ///
    /// `transfers` borrow only from the result of `call`'s task, whose status is `status`.
    #[inline(always)]
    unsafe fn post_prepared(
        &self,
        call: &mut NewCall<'_>,
        status: &Status,
        transfers: &mut LentList<'_>,
        volume: Volume,
    ) {
        let messenger = self.messenger;
        let subject = Subject(self.intent, self.options.label.as_ref());
        let posted = messenger.with_locked(&subject, |locked| {
            locked.is_attended = true;
            let endpoint = &mut locked.endpoint;
            let list = transfers.as_mut_slice();
            // SAFETY: the task keeps the buffers until the endpoint has finished the call. If the
            // transfers own any memory, `status.keep` below keeps the transfers too.
            let posted = unsafe { post_all(messenger, endpoint, call, list, self.record.start) };
            if let Err(error) = &posted {
                endpoint.fail_posting(call, error);
            }
            let Some(id) = call.id else { return Ok(Posted::Ended) };
            status.set_index(id.index);
            if list.len() > 1 {
                endpoint.set_volume(id, volume);
            }
            if transfers.must_be_kept() {
                let handoff = handoff(self.options, transfers.as_mut_slice());
                // SAFETY: the caller's promise. The call cannot end before it is sealed.
                unsafe { status.keep(transfers.take(), handoff) };
            }
            endpoint.seal(id);
            // An error is returned only now, since the call must be sealed in order to end.
            posted?;
            if endpoint.has_ended(id) {
                return Ok(Posted::Ended);
            }
            if locked.keep_alive.is_none() {
                locked.keep_alive = status.communicator();
            }
            let was_served = std::mem::replace(&mut locked.is_served, true);
            Ok(Posted::Pending { was_served })
        });
        // After an error there is nothing left to do, since the task has been given the error.
        let Ok(Posted::Pending { was_served }) = posted else { return };
        if !was_served
            && let Some(communicator) = status.communicator()
            && let Err(error) = communicator.join_progress_thread()
        {
            messenger.shut(error, &ANY_STARTED);
        }
        // Assume that no user thread is polling for the new call.
        messenger.mailbox.watched_passes.store(0, Relaxed);
        let urgency = if volume.bytes > LONG_BYTES { Urgency::High } else { Urgency::Low };
        messenger.communicator.wake_progress_thread(urgency);
    }

    /// Ends a call whose arguments are wrong.
    #[cold]
    fn refuse(&self, started: Started, error: Error) {
        let has_failed_send = Self::stakes_of_refusal(self.intent) == Stakes::FailsTheJob;
        let details = Details { error: Some(error), has_failed_send, ..Details::default() };
        self.end(started, Outcome { details: Some(Box::new(details)), ..Outcome::default() });
    }

    /// Finishes the task of a call that never entered the endpoint.
    fn end(&self, started: Started, outcome: Outcome) {
        let label = self.options.label.clone();
        self.messenger.hand_over(Finished { started, intent: *self.intent, label, outcome });
    }
}

/// Posts the call's sends, and then its receives.
///
/// # Safety
///
/// As for [`Endpoint::post_sends`].
#[inline(always)]
unsafe fn post_all(
    messenger: Messenger<'_>,
    endpoint: &mut Endpoint,
    call: &mut NewCall<'_>,
    transfers: &mut [Lent<'_>],
    now: Tick,
) -> Result<()> {
    if call.has_sends {
        messenger.check_receivers(endpoint, transfers, now)?;
        // SAFETY: the caller's promise.
        unsafe { endpoint.post_sends(call, transfers) }?;
    }
    // SAFETY: the caller's promise.
    unsafe { endpoint.post_receives(call, transfers, None) }
}
