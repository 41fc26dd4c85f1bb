//! A blocking send, receive or exchange.
//!
//! A call has two steps, so that the caller can record the call while its messages are on their
//! way. [`send`](BlockingCall::send) posts the sends. [`finish`](BlockingCall::finish) posts the
//! receives, and waits for the transfers that have not ended at once.

use std::time::Duration;

use super::endpoint::{CallId, DirectAccess, Endpoint, NewCall, Outcome};
use super::mailbox::Messenger;
use super::transfer::{Lent, handoff};
use crate::base::{Error, Result};
use crate::record::{Intent, Options, Tick};
use crate::wait::{Awaited, ExitReason, MissingRank, Pace, Progress, Wait};

/// A blocking call in progress. Dropping this value takes the call out of the endpoint, which holds
/// pointers to the buffers. So the value must never be leaked with `mem::forget`.
pub(crate) struct BlockingCall<'a, 'buffers> {
    messenger: Messenger<'a>,
    wait: &'a Wait<'a>,
    transfers: &'a mut [Lent<'buffers>],
    /// `call.id` is `Some` for as long as the call is in the endpoint.
    call: NewCall<'a>,
    /// Whether the endpoint has been told that all of the call's transfers are posted.
    is_sealed: bool,
}

impl<'a, 'buffers> BlockingCall<'a, 'buffers> {
    #[inline(always)]
    pub fn new(
        messenger: Messenger<'a>,
        intent: &'a Intent,
        options: &'a Options,
        transfers: &'a mut [Lent<'buffers>],
        wait: &'a Wait<'a>,
    ) -> Self {
        let call = NewCall::new(intent, options, transfers);
        Self { messenger, wait, transfers, call, is_sealed: false }
    }

    /// Runs the whole call: `send` and then `finish`.
    pub fn run(mut self) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        self.send(Tick::now())?;
        self.finish(&mut outcome)?;
        Ok(outcome)
    }

    pub fn transfers(&self) -> &[Lent<'buffers>] {
        self.transfers
    }

    /// Checks the call, and posts its sends.
    #[inline(always)]
    pub fn send(&mut self, now: Tick) -> Result<()> {
        let messenger = self.messenger;
        messenger.prepare(&mut self.call, self.transfers)?;
        if self.call.ready.is_some() {
            self.wait_for_staged_sends()?;
        }
        if self.transfers.iter().any(|transfer| messenger.mailbox.is_self(transfer.peer())) {
            let locked = messenger.mailbox.locked.lock();
            locked.endpoint.check_transfers_with_self(self.call.header, self.transfers)?;
        }
        if !self.call.has_sends {
            return Ok(());
        }
        messenger.with_endpoint(
            self.wait.subject(),
            #[inline(always)]
            |endpoint| {
                messenger.check_receivers(endpoint, self.transfers, now)?;
                // SAFETY: this value borrows the transfers, and its drop ends the call.
                unsafe { endpoint.post_sends(&mut self.call, self.transfers) }
            },
        )
    }

    /// If a send is staged (the host copies its buffer out of a GPU), waits until no stream is
    /// using the call's buffers. A short send can then be eager, and need not wait for its receive.
    #[inline(never)]
    fn wait_for_staged_sends(&mut self) -> Result<()> {
        let mailbox = self.messenger.mailbox;
        let link = mailbox.device.as_deref().filter(|_| self.call.may_go_direct);
        let is_staged_send = |transfer: &Lent<'_>| {
            transfer.is_send()
                && transfer.peer() != Some(mailbox.rank)
                && transfer.on_device().is_some()
                && DirectAccess::of(link, transfer.on_device()) != DirectAccess::Whole
        };
        if !self.transfers.iter().any(is_staged_send) {
            return Ok(());
        }
        let Some(ready) = self.call.ready.take() else { return Ok(()) };
        if let Err(error) = ready.wait(self.wait) {
            return Err(self.messenger.shut(error, self.wait.subject()));
        }
        Ok(())
    }

    /// Posts the receives, and waits until the call has ended.
    #[inline(always)]
    pub fn finish(&mut self, outcome: &mut Outcome) -> Result<()> {
        if !self.call.has_receives && self.call.id.is_none() {
            // The call has only sends, and `send` has completed them all.
            return Ok(());
        }
        let spins = self.messenger.mailbox.pace.spins;
        self.messenger.with_endpoint(
            self.wait.subject(),
            #[inline(always)]
            |endpoint| {
                // SAFETY: this value borrows the transfers, and its drop ends the call.
                unsafe { endpoint.post_receives(&mut self.call, self.transfers, Some(spins)) }?;
                self.seal(endpoint);
                Ok(())
            },
        )?;
        let Some(id) = self.call.id else {
            // Every transfer has ended at once, so the call never entered the endpoint.
            outcome.source = self.call.source;
            return Ok(());
        };
        self.wait_for_end(id, outcome)
    }

    /// Tells the endpoint, once only, that no more transfers will be posted. The call cannot end
    /// before that.
    #[inline(always)]
    fn seal(&mut self, endpoint: &mut Endpoint) {
        if let Some(id) = self.call.id
            && !self.is_sealed
        {
            self.is_sealed = true;
            endpoint.seal(id);
        }
    }

    /// Polls until the call has ended, and stores its result in `outcome`. If the wait itself
    /// fails, for example with a timeout, this ends the communicator.
    #[inline(never)]
    fn wait_for_end(&mut self, id: CallId, outcome: &mut Outcome) -> Result<()> {
        let messenger = self.messenger;
        let mut waiting = BlockingWait {
            messenger,
            wait: self.wait,
            id,
            pending: &mut self.call.id,
            outcome,
            mark: None,
            has_any_moved: false,
            // About a microsecond for each transfer, and zero for fewer than 64 transfers.
            scan_after: Duration::from_micros(self.transfers.len() as u64 / 64 * 64),
        };
        let mut ended = self.wait.until(&mut waiting);
        if let Err(error) = ended {
            ended = Err(messenger.shut(error, self.wait.subject()));
        } else if let Some(details) = &mut outcome.details {
            messenger.warn_if_labels_differ(details, self.wait.subject());
            ended = details.error.take().map_or(Ok(()), Err);
        }
        // Even after an error, this thread's GPU stream must wait for the call's work.
        let handed_off = handoff(self.call.options, self.transfers).end();
        ended.and(handed_off)
    }

    /// Takes the call out of the endpoint after an error or a panic.
    #[cold]
    fn take_back(&mut self, id: CallId) {
        let messenger = self.messenger;
        let mut locked = messenger.mailbox.locked.lock();
        self.seal(&mut locked.endpoint);
        if !locked.endpoint.has_ended(id) {
            drop(locked);
            // An ordinary error has ended the call already, so only a panic leads here. Ending the
            // communicator makes the endpoint stop using the buffers.
            messenger.shut(Error::backend("a panic interrupted it"), self.wait.subject());
            locked = messenger.mailbox.locked.lock();
        }
        locked.endpoint.take(id);
    }
}

impl Drop for BlockingCall<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(id) = self.call.id {
            self.take_back(id);
        }
    }
}

/// The wait for a blocking call that is in the endpoint.
struct BlockingWait<'a> {
    messenger: Messenger<'a>,
    wait: &'a Wait<'a>,
    id: CallId,
    /// The `id` field of the call. When `poll` takes the ended call out of the endpoint, it clears
    /// this field and fills in `outcome`.
    pending: &'a mut Option<CallId>,
    outcome: &'a mut Outcome,
    /// The call's progress mark before the last sleep.
    mark: Option<u64>,
    /// Whether any call's messages have moved since the last sleep.
    has_any_moved: bool,
    /// `lost` and `rest` scan all of the call's requests, but only once a stall has lasted this
    /// long. If they scanned in every short stall, a long exchange would take quadratic time.
    scan_after: Duration,
}

impl BlockingWait<'_> {
    /// Runs `look` on the endpoint, under the mailbox's lock.
    fn look<T>(&self, look: impl FnOnce(&mut Endpoint) -> T) -> T {
        look(&mut self.messenger.mailbox.locked.lock().endpoint)
    }
}

impl Awaited for BlockingWait<'_> {
    #[inline(always)]
    fn poll(&mut self) -> Result<Progress> {
        let id = self.id;
        self.messenger.with_endpoint(self.wait.subject(), |endpoint| {
            if !endpoint.has_ended(id) {
                self.has_any_moved |= endpoint.poll()?;
            }
            if !endpoint.has_ended(id) {
                return Ok(Progress::of(false, endpoint.has_moved(id)));
            }
            if self.pending.take().is_some() {
                *self.outcome = endpoint.take(id);
            }
            Ok(Progress::Done)
        })
    }

    #[inline]
    fn pace(&self) -> Pace {
        self.messenger.mailbox.pace
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        if stalled < self.scan_after {
            return Vec::new();
        }
        let awaited = self.look(|endpoint| endpoint.awaited_by(self.id));
        // The error can be ignored here, since it makes the next poll fail too.
        let departed = self.messenger.find_departed(&awaited, stalled).unwrap_or_default();
        let lost = self.look(|endpoint| {
            endpoint.recycle(awaited);
            endpoint.lost_by(self.id, &departed)
        });
        lost.into_iter().collect()
    }

    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        if stalled >= self.scan_after {
            // The mark changes when a message that is ahead of this call moves. That counts as
            // progress, and so restarts the deadline.
            let mark = self.look(|endpoint| endpoint.progress_mark(self.id));
            let previous_mark = self.mark.replace(mark);
            if previous_mark.is_some_and(|previous| previous != mark) {
                return Ok(Progress::Moved);
            }
        }
        let mut polled = Ok(Progress::Blocked);
        // Poll once more just before sleeping, and skip the sleep if any call has moved.
        self.messenger.sleep(stalled, limit, &mut || {
            polled = self.poll();
            std::mem::take(&mut self.has_any_moved) || !matches!(polled, Ok(Progress::Blocked))
        });
        polled
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        let awaited = self.look(|endpoint| endpoint.awaited_by(self.id));
        self.messenger.mailbox.presence.missing(&awaited)
    }

    fn note(&self) -> Option<String> {
        self.look(|endpoint| endpoint.stalled_call(self.id))?.note
    }
}
