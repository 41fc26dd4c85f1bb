//! Sends and receives, blocking and nonblocking. Each call is checked and recorded here, and the
//! rest happens in [`crate::message`]. Messages do not wait in the queue of collectives.

use std::sync::Arc;

use super::handle::Handle;
use crate::base::{DType, Error, Result};
use crate::buffer::{Input, Output, Tensor};
use crate::message::{
    BlockingCall, Lent, LentList, MessageContext, MessageTask, Messenger, Outcome, ResultForm,
    Starting, volume,
};
use crate::process::ProcessArc;
use crate::record::{Intent, Operation, Subject, Tick};
use crate::state::Shared;

/// A message that is ready to be received, as [`probe`](crate::Communicator::probe) found it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MessageInfo {
    /// The rank that sent the message.
    pub src: usize,
    /// The type of the message's elements.
    pub dtype: DType,
    /// The message's shape. It has one dimension if the sender's buffer had no shape.
    pub shape: Vec<usize>,
}

impl Handle {
    /// The intent of a send or receive, which has this clone's tag.
    #[inline]
    pub(super) fn message_intent(
        &self,
        operation: Operation,
        src: Option<usize>,
        dst: Option<usize>,
    ) -> Intent {
        Intent { operation, src, dst, tag: self.options.tag, ..Intent::default() }
    }

    // The next three functions build their `Lent` values directly in the array that `transfer`
    // reads. Building a value elsewhere and moving it would read memory that has only just been
    // written, which stalls the CPU.

    #[inline(always)]
    pub(super) fn send(&self, input: Result<Input<'_>>, dst: usize) -> Result<()> {
        let intent = self.message_intent(Operation::Send, None, Some(dst));
        let outcome = &mut Outcome::default();
        match input {
            Ok(input) => self.transfer(&intent, Ok(&mut [Lent::Send(input, dst)]), outcome),
            Err(error) => self.transfer(&intent, Err(error), outcome),
        }
    }

    /// Returns the sender.
    #[inline(always)]
    pub(super) fn recv(&self, out: Result<Output<'_>>, src: Option<usize>) -> Result<usize> {
        let intent = self.message_intent(Operation::Recv, src, None);
        let outcome = &mut Outcome::default();
        match out {
            Ok(out) => self.transfer(&intent, Ok(&mut [Lent::Recv(out, src)]), outcome)?,
            Err(error) => self.transfer(&intent, Err(error), outcome)?,
        }
        outcome.source.ok_or_else(no_message)
    }

    #[inline(always)]
    pub(super) fn send_recv(
        &self,
        out: Result<Output<'_>>,
        src: usize,
        input: Result<Input<'_>>,
        dst: usize,
    ) -> Result<()> {
        let intent = self.message_intent(Operation::SendRecv, Some(src), Some(dst));
        let outcome = &mut Outcome::default();
        match (out, input) {
            (Ok(out), Ok(input)) => {
                let transfers = &mut [Lent::Send(input, dst), Lent::Recv(out, Some(src))];
                self.transfer(&intent, Ok(transfers), outcome)
            }
            (Err(error), _) | (_, Err(error)) => self.transfer(&intent, Err(error), outcome),
        }
    }

    pub(super) fn exchange(&self, transfers: Result<Vec<Lent<'_>>>) -> Result<()> {
        let intent = self.message_intent(Operation::Exchange, None, None);
        let outcome = &mut Outcome::default();
        match transfers {
            Ok(mut transfers) => self.transfer(&intent, Ok(&mut transfers), outcome),
            Err(error) => self.transfer(&intent, Err(error), outcome),
        }
    }

    /// Returns the tensor and its sender.
    pub(super) fn recv_tensor(&self, src: Option<usize>) -> Result<(Tensor, usize)> {
        let intent = self.message_intent(Operation::RecvTensor, src, None);
        let outcome = &mut Outcome::default();
        self.transfer(&intent, Ok(&mut [Lent::RecvTensor(src)]), outcome)?;
        outcome.take_tensor().zip(outcome.source).ok_or_else(no_message)
    }

    /// Makes a blocking call with these transfers, and records it. `transfers` is an error if a
    /// buffer could not be lent. The call then fails, but is still recorded.
    pub(super) fn transfer(
        &self,
        intent: &Intent,
        transfers: Result<&mut [Lent<'_>]>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let shared = &*self.shared;
        let subject = Subject(intent, self.options.label.as_ref());
        let wait = shared.wait(&subject, &self.options);
        if let Err(error) = self.check_usable() {
            return Err(shared.seen(wait.explain(error)));
        }
        let mut guard = self.guard(&subject);
        let span = self.enter_span(&subject);
        let start = Tick::now();
        let mut result = shared.check_intent(intent, &self.options);
        let transfers = match transfers {
            Ok(transfers) => transfers,
            Err(error) => {
                result = result.and(Err(error));
                &mut []
            }
        };

        let mut call =
            BlockingCall::new(Messenger::of(shared), intent, &self.options, transfers, &wait);
        if result.is_ok() {
            result = call.send(start);
        }
        // Recording begins only after the sends are posted, so that it does not delay them.
        let record = shared.begin_record(&subject, None, start);
        guard.number = Some(record.number);
        let mut volume = volume(call.transfers());
        if result.is_ok() {
            result = call.finish(outcome);
        }
        drop(call);
        if volume.elements.is_none() {
            // A receive with no buffer knows its volume only once it has matched.
            volume = outcome.volume;
        }

        match result {
            Ok(()) => _ = shared.record_success(record, &subject, volume, None),
            Err(error) => {
                let error = wait.explain(error);
                shared.record_failure(record, &subject, volume, &error);
                result = Err(shared.seen(error));
            }
        }
        drop(span);
        guard.disarm();
        result
    }

    pub(super) fn probe(&self, src: Option<usize>) -> Result<Option<MessageInfo>> {
        let shared = &*self.shared;
        let intent = self.message_intent(Operation::Probe, src, None);
        let probe = || {
            self.check_usable()?;
            shared.check_intent(&intent, &self.options)?;
            Messenger::of(shared).probe(&intent, &self.options)
        };
        let subject = Subject(&intent, self.options.label.as_ref());
        let found = probe().map_err(|error| shared.seen(error.in_call(&subject, shared.rank)))?;
        let Some((src, layout)) = found else { return Ok(None) };
        Ok(Some(MessageInfo { src, dtype: layout.dtype.dtype(), shape: layout.dims().to_vec() }))
    }

    /// Starts the transfers that `lend` makes of the buffers in `result`.
    ///
    /// # Safety
    ///
    /// The task ends, and its result is taken, within `'a`.
    #[inline]
    pub(super) unsafe fn start_transfers<'a, R: Send + 'a>(
        &self,
        intent: &Intent,
        result: R,
        form: ResultForm<R>,
        lend: impl for<'b> FnOnce(&'b mut R) -> Result<LentList<'b>>,
    ) -> ProcessArc<MessageTask<R>> {
        let shared = &*self.shared;
        let options = &self.options;
        let subject = Subject(intent, options.label.as_ref());
        if let Err(error) = self.check_usable() {
            let error = error.in_call(&subject, shared.rank);
            let failed = shared.failed_call(error, Starting::stakes_of_refusal(intent));
            return ProcessArc::new(MessageTask::refused(result, form, failed));
        }
        let record = shared.begin_record(&subject, None, Tick::now());
        let starting = Starting { messenger: Messenger::of(shared), intent, options, record };
        let communicator = Arc::<Shared>::downgrade(&self.shared.arc);
        // SAFETY: the caller's promise.
        let task = unsafe {
            starting.start(communicator, result, form, |result| {
                let transfers = lend(result)?;
                shared.check_intent(intent, options)?;
                Ok(transfers)
            })
        };
        ProcessArc { arc: task, owner: self.shared.owner }
    }

    /// Waits for this rank's nonblocking messages. It then takes a turn in the queue of
    /// collectives, and so waits for the earlier collectives too.
    pub(super) fn synchronize(&self) -> Result<()> {
        let shared = &*self.shared;
        let intent = Operation::Synchronize.intent();
        let subject = Subject(&intent, self.options.label.as_ref());
        let wait = shared.wait(&subject, &self.options);
        self.check_usable().map_err(|error| shared.seen(wait.explain(error)))?;
        Messenger::of(shared).synchronize(&wait).map_err(|error| shared.seen(error))?;
        self.call(intent, |session| session.synchronize())
    }
}

#[cold]
pub(super) fn no_message() -> Error {
    Error::backend("a receive has ended with no message")
}
