//! Sends and receives, blocking and started. Each is checked and recorded here, and the rest
//! happens in [`crate::message`]. They take no turn among the collectives.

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
    /// Its sender.
    pub src: usize,
    /// The type of its elements.
    pub dtype: DType,
    /// Its shape, which has one dimension if the sender's buffer had none.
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

    // The next three functions build their transfers in the place where they are used. Copying one
    // would read it before its stores have landed, which stalls the CPU.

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

    /// Makes a blocking call, which is recorded even if its buffers could not be lent.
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
        // The call is recorded only now, while its messages are on their way.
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

    /// Waits for this rank's started messages, and then in turn for its collectives.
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
