//! Sends and receives, blocking and started: each is checked and recorded, and takes no turn.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Handle;
use super::claim::Reread;
use super::task::{Ending, Task};
use crate::base::{DType, Error, Result};
use crate::buffer::{Input, Output, Tensor};
use crate::message::{Call, Finish, HeadStart, Header, Lent, Outcome, Owned, handoff, volume};
use crate::process::{ProcessArc, panics, warn};
use crate::record::{Intent, Operation, Subject, Tick, Volume};
use crate::state::Urgency;
use crate::wait::WaitContext;

/// A started call that moves more than this needs polling until its end, on every link.
const LONG_BYTES: usize = 128 << 10;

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

/// What a call has received, besides what is in its buffers.
pub(super) struct Received {
    /// The sender of its last message, or `usize::MAX` if none has matched.
    pub source: usize,
    tensor: Option<Tensor>,
}

impl Received {
    /// The tensor, or an empty one if none has come.
    pub fn tensor(self) -> Tensor {
        self.tensor.unwrap_or_else(Tensor::empty)
    }

    pub fn with_source(self) -> (Tensor, usize) {
        let source = self.source;
        (self.tensor(), source)
    }
}

impl Outcome {
    pub(super) fn into_received(self) -> Received {
        Received {
            source: self.source.unwrap_or(usize::MAX),
            tensor: self.tensor.map(Owned::into_inner),
        }
    }

    /// The volume of a call whose own buffers have this one.
    #[inline]
    fn volume(&self, own: Volume) -> Volume {
        self.tensor.as_ref().map_or(own, |tensor| volume(tensor.get()))
    }
}

impl Handle {
    /// The intent of a send or receive, which has this clone's tag.
    #[inline]
    pub(super) fn message(
        &self,
        operation: Operation,
        src: Option<usize>,
        dst: Option<usize>,
    ) -> Intent {
        Intent { operation, src, dst, tag: self.options.tag, ..Intent::default() }
    }

    /// Moves the `transfers` of a blocking call, and returns the sender of the last message.
    #[inline(always)]
    pub(super) fn transfer(
        &self,
        intent: &Intent,
        transfers: Result<&mut [Lent<'_>]>,
    ) -> Result<usize> {
        let mut outcome = Outcome::default();
        self.transfer_erased(intent, transfers, &mut outcome)
            .inspect_err(|error| self.shared.note_seen(error))?;
        Ok(outcome.source.unwrap_or(usize::MAX))
    }

    /// Each of these builds its transfers in place. A copy of one is read before its stores have landed, which
    /// stalls the CPU.
    #[inline(always)]
    pub(super) fn send(&self, input: Result<Input<'_>>, dst: usize) -> Result<()> {
        let intent = &self.message(Operation::Send, None, Some(dst));
        match input {
            Ok(input) => self.transfer(intent, Ok(&mut [Lent::Send(input, dst)])).map(drop),
            Err(error) => self.transfer(intent, Err(error)).map(drop),
        }
    }

    #[inline(always)]
    pub(super) fn recv(&self, out: Result<Output<'_>>, src: Option<usize>) -> Result<usize> {
        let intent = &self.message(Operation::Recv, src, None);
        match out {
            Ok(out) => self.transfer(intent, Ok(&mut [Lent::Recv(out, src)])),
            Err(error) => self.transfer(intent, Err(error)),
        }
    }

    #[inline(always)]
    pub(super) fn send_recv(
        &self,
        out: Result<Output<'_>>,
        src: usize,
        input: Result<Input<'_>>,
        dst: usize,
    ) -> Result<usize> {
        let intent = &self.message(Operation::SendRecv, Some(src), Some(dst));
        match (out, input) {
            (Ok(out), Ok(input)) => {
                self.transfer(intent, Ok(&mut [Lent::Send(input, dst), Lent::Recv(out, Some(src))]))
            }
            (Err(error), _) | (_, Err(error)) => self.transfer(intent, Err(error)),
        }
    }

    pub(super) fn receive_tensor(&self, src: Option<usize>) -> Result<Received> {
        let intent = self.message(Operation::RecvTensor, src, None);
        Ok(self.receive_with_no_buffer(&intent, Lent::RecvTensor(src))?.into_received())
    }

    pub(super) fn receive_with_no_buffer(&self, intent: &Intent, receive: Lent) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        self.transfer_erased(intent, Ok(&mut [receive]), &mut outcome)
            .inspect_err(|error| self.shared.note_seen(error))?;
        Ok(outcome)
    }

    fn transfer_erased(
        &self,
        intent: &Intent,
        transfers: Result<&mut [Lent<'_>]>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let (shared, subject) = (&*self.shared, Subject(intent, self.options.label.as_ref()));
        let wait = shared.wait(&subject, &self.options);
        self.check_usable().map_err(|error| wait.explain(error))?;
        let mut guard = self.guard(&subject);
        let (span, start) = (self.enter_span(&subject), Tick::now());
        let (transfers, checked) = match transfers {
            Ok(transfers) => (transfers, shared.check_intent(intent, &self.options)),
            Err(error) => {
                (Default::default(), shared.check_intent(intent, &self.options).and(Err(error)))
            }
        };
        let header = Header::new(intent, self.options.label.as_ref());
        let head_start = &mut HeadStart::default();
        let sent = match checked {
            Ok(()) => shared.send_at_once(header, transfers, (start, &wait), head_start),
            Err(error) => Err(error),
        };
        let (record, mut moved) = (self.begin(intent, None, start), volume(transfers));
        guard.number = Some(record.0);
        let ended = match sent {
            Ok(()) => shared.transfer(
                ((intent, &self.options), header),
                (transfers, head_start),
                (start, &wait),
                outcome,
            ),
            Err(error) => Err(error),
        };
        if outcome.labels_differ || outcome.tensor.is_some() {
            self.note_labels(outcome, &subject);
            moved = outcome.volume(moved);
        }
        let ended =
            self.end(record, intent, (moved, None), ended.map_err(|error| wait.explain(error)));
        drop(span);
        guard.disarm();
        ended
    }

    fn note_labels(&self, outcome: &Outcome, subject: &Subject<'_>) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if outcome.labels_differ && !HAS_WARNED.swap(true, Relaxed) {
            let rank = self.shared.rank;
            warn(&format!(
                "{subject} on rank {rank} took a message that was sent with another label; labels do not \
                 select messages, so use `tagged` for that"
            ));
        }
    }

    pub(super) fn probe(&self, src: Option<usize>) -> Result<Option<MessageInfo>> {
        let intent = self.message(Operation::Probe, src, None);
        let (shared, subject) = (&*self.shared, Subject(&intent, self.options.label.as_ref()));
        let (wait, header) = (shared.wait(&subject, &self.options), Header::new(&intent, None));
        let checked =
            self.check_usable().and_then(|()| shared.check_intent(&intent, &self.options));
        let found = checked
            .and_then(|()| shared.probe(header, src, &wait))
            .map_err(|error| wait.explain(error))
            .inspect_err(|error| shared.note_seen(error))?;
        Ok(found.map(|(src, layout)| MessageInfo {
            src,
            dtype: layout.dtype.dtype(),
            shape: layout.dims().to_vec(),
        }))
    }

    /// Starts the transfers that `lend` makes of `buffers`. The call's result is what `result` makes of both.
    /// With `reread`, its receives can give their messages back.
    ///
    /// # Safety
    ///
    /// The task ends, and its result is taken, within `'a`.
    pub(super) unsafe fn start_transfers<'a, B: Send + 'a, R: Send + 'a>(
        &self,
        intent: Intent,
        buffers: B,
        lend: impl for<'b> FnOnce(&'b mut B) -> Result<Vec<Lent<'b>>>,
        result: fn(B, Received) -> R,
        reread: Option<Reread<R>>,
    ) -> ProcessArc<Task<R>> {
        let (task, subject) =
            (Task::new(self, intent, reread), Subject(&intent, self.options.label.as_ref()));
        let (shared, rank) = (&self.shared, self.shared.rank);
        // A receive of a tensor was given no buffer to hand back.
        let recover = move |it: R| Some(it).filter(|_| intent.operation != Operation::RecvTensor);
        let refuse = |error: Error, buffers| {
            let buffers = recover(result(buffers, Outcome::default().into_received()));
            let ending = Ending::new(Err((error.in_call(&subject, rank), buffers)));
            let only_receives = matches!(intent.operation, Operation::Recv | Operation::RecvTensor);
            task.finish(if only_receives { ending } else { ending.failing_the_job(self) });
        };
        if let Err(error) = self.check_usable() {
            refuse(error, buffers);
            return task;
        }
        let record = self.begin(&intent, None, Tick::now());
        let prepared = Owned::new(buffers, lend).and_then(|owned| {
            match self.set_off(&intent, owned.get(), record.1) {
                Ok(call) => Ok((owned, call)),
                Err(error) => Err((error, owned.into_inner())),
            }
        });
        let (mut owned, mut call) = match prepared {
            Ok((owned, Some(call))) => (owned, call),
            Ok((owned, None)) => {
                self.end_started(record, &intent, volume(owned.get()), (None, false));
                let buffers = result(owned.into_inner(), Outcome::default().into_received());
                task.finish(Ending::new(Ok(buffers)));
                return task;
            }
            Err((error, buffers)) => {
                let error = error.in_call(&subject, rank);
                _ = self.end(record, &intent, Default::default(), Err(error.clone()));
                refuse(error, buffers);
                return task;
            }
        };
        call.keeps_receipts = reread.is_some();
        let (handle, finished, moved) = (self.clone(), task.arc.clone(), volume(owned.get()));
        task.set_handoff(handoff(&self.options, owned.get()));
        let transfers = owned.transfers();
        let finish: Box<dyn FnOnce(Outcome) + Send + 'a> = Box::new(move |mut outcome| {
            let subject = Subject(&intent, handle.options.label.as_ref());
            let error = outcome.error.take().map(|error| error.in_call(&subject, rank));
            let (is_withdrawn, moved) = (outcome.is_withdrawn, outcome.volume(moved));
            handle.note_labels(&outcome, &subject);
            handle.end_started(record, &intent, moved, (error.as_ref(), outcome.is_cancelled));
            let has_failed_send = outcome.has_failed_send;
            let receipts = std::mem::take(&mut outcome.receipts);
            let buffers = result(owned.into_inner(), outcome.into_received());
            let outcome = match error {
                None => Ok(buffers),
                Some(error) if is_withdrawn => Err((error, Some(buffers))),
                Some(error) => Err((error, recover(buffers))),
            };
            let ending = Ending { outcome, failure: None, is_withdrawn, receipts };
            finished.finish(if has_failed_send { ending.failing_the_job(&handle) } else { ending });
        });
        // SAFETY: the caller's promise. The closure holds nothing that lasts only for `'a` once the task has ended.
        let finish =
            unsafe { std::mem::transmute::<Box<dyn FnOnce(Outcome) + Send + 'a>, Finish>(finish) };
        // An error has ended the call, which hands it to the task.
        _ = shared.with_endpoint(&subject, |endpoint| {
            // SAFETY: `finish` has the transfers, and nothing has used them since they were checked.
            let reachable = shared.check_receivers(endpoint, unsafe { &*transfers }, record.1);
            reachable.as_ref().err().inspect(|error| endpoint.refuse_calls(error));
            // SAFETY: they are on the heap, and `finish` keeps them until it is run, after the call is given out.
            let (id, posted) = unsafe { endpoint.post(call, transfers, Some(finish)) };
            task.set_call(id);
            posted
        });
        if !task.is_done() {
            _ = shared.arc.serve(if moved.bytes > LONG_BYTES {
                Urgency::High
            } else {
                Urgency::Low
            });
        }
        task
    }

    /// Checks a started call, and sends its message if that is short. Returns the call unless that has ended it.
    fn set_off(&self, intent: &Intent, transfers: &[Lent<'_>], now: Tick) -> Result<Option<Call>> {
        let (shared, subject) = (&*self.shared, Subject(intent, self.options.label.as_ref()));
        shared.check_intent(intent, &self.options)?;
        let (header, mut start) =
            (Header::new(intent, self.options.label.as_ref()), HeadStart::default());
        shared.send_at_once(
            header,
            transfers,
            (now, &shared.wait(&subject, &self.options)),
            &mut start,
        )?;
        let call = (!start.ends(transfers))
            .then(|| shared.prepare((intent, &self.options), transfers, false));
        Ok(call.transpose()?.map(|mut call| {
            call.head_start = start;
            call
        }))
    }

    /// The end of a started call's record, on whichever thread has finished it.
    fn end_started(
        &self,
        record: (u64, Tick),
        intent: &Intent,
        volume: Volume,
        ended: (Option<&Error>, bool),
    ) {
        let subject = Subject(intent, self.options.label.as_ref());
        let (error, is_cancelled) = ended;
        if is_cancelled {
            return self.shared.member.recorder.lock().cancel(record.0, Tick::now());
        }
        let end = || self.end(record, intent, (volume, None), error.cloned().map_or(Ok(()), Err));
        // A subscriber's panic must not keep the call from ending.
        if panics(|| drop(end())) {
            self.shared.fail_by_panic(&subject);
        }
    }

    /// Waits for this rank's started messages, and then in turn for its collectives.
    pub(super) fn synchronize(&self) -> Result<()> {
        let intent = Operation::Synchronize.intent();
        let subject = Subject(&intent, self.options.label.as_ref());
        let wait = self.shared.wait(&subject, &self.options);
        let usable = self.check_usable().map_err(|error| wait.explain(error));
        usable
            .and_then(|()| self.shared.synchronize_messages(&wait))
            .inspect_err(|error| self.shared.note_seen(error))?;
        self.call(intent, |s| s.synchronize())
    }

    #[inline]
    pub(super) fn check_usable(&self) -> Result<()> {
        self.shared.owner.check().and_then(|()| self.shared.check_usable())
    }
}
