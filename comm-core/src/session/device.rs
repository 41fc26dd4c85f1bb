//! Calls on GPU buffers: which stream they use, and whether they are queued there or staged.
//!
//! Ranks may keep one call's buffers in different kinds of memory. The route that a rank takes is part
//! of its fingerprint, so they find that out in the agreement round, and then all of them stage.

use std::sync::Arc;

use super::{Session, description};
use crate::backend::{
    Backend, Buffers, Call, Fingerprint, Operands, Verdict, is_one_window, stage,
};
use crate::base::{Error, Result, mix};
use crate::buffer::Readable;
use crate::gpu::{
    CAPTURED, CallBuffers, DeviceBuffer, DeviceSpans, DeviceStream, Span, Teller, Timer, WorkLog,
    is_in_started_call, uncapturable,
};
use crate::record::Signature;
use crate::wait::Wait;

/// How a rank runs a collective, if not whole and on host memory.
#[derive(Clone, Copy)]
enum Route {
    Queued = 1,
    InWindows,
    /// Marks a call that is `Queued`, or a list of them, once more.
    Captured,
}

impl Route {
    fn mark<'a>(self, call: &Call<'a>) -> Call<'a> {
        let Fingerprint { call: digest, shape } = call.fingerprint;
        Call { fingerprint: Fingerprint { call: mix(digest, self as u64), shape }, ..*call }
    }
}

/// The buffer as a span. An empty host buffer, such as the root's on another rank, counts as one.
fn span(buffer: Readable<'_>) -> Option<Span<'_>> {
    buffer.device().map(|buffer| buffer.span()).or((buffer.len() == 0).then(Span::default))
}

fn spans<'a>(operands: &'a Operands<'_>) -> Option<DeviceSpans<'a>> {
    let input = operands.input.map_or(Some(None), |input| span(input).map(Some))?;
    Some(DeviceSpans { input, output: span(operands.output.readable())? })
}

/// The work with this number in `log` writes the output.
fn note_written(operands: &Operands<'_>, log: &Arc<WorkLog>, number: u64) {
    let Some(output) = operands.output.readable().device() else { return };
    let Some(dependencies) = output.dependencies() else { return log.expose(number) };
    dependencies.add(log, number);
    let input = operands.input.and_then(Readable::device);
    if let Some(sources) = input.and_then(DeviceBuffer::dependencies) {
        dependencies.inherit(sources);
    }
}

impl Session<'_> {
    pub(super) fn on_gpu<'a: 'b, 'b>(
        &self,
        buffers: impl IntoIterator<Item = &'b DeviceBuffer<'a>>,
    ) -> Result<CallBuffers<'a>> {
        CallBuffers::new(self.options.stream.as_ref(), buffers)
    }

    fn is_reachable(&self, stream: &DeviceStream) -> bool {
        self.state.backend.device() == stream.gpu().device()
    }

    /// Runs `action`, which queues the backend's work on `stream`, in order with the buffers' other
    /// uses. Some may be queued even if it fails.
    fn queue<T>(
        &mut self,
        on_gpu: &CallBuffers<'_>,
        stream: &DeviceStream,
        action: impl FnOnce(&mut dyn Backend, &Wait<'_>) -> Result<T>,
    ) -> Result<T> {
        on_gpu.acquire(stream)?;
        let (label, operation) = (self.options.label.as_ref(), self.intent.operation);
        if !self.is_captured
            && self.timer.is_none()
            && self.shared.with_totals(|t| t.is_due(label, operation))
        {
            self.timer = Some(Timer::start(stream)?);
        }
        let outcome = self.backend(action);
        let stopped = self.timer.as_mut().map_or(Ok(()), |timer| timer.stop(stream));
        let released = on_gpu.release_received(stream).and(stopped);
        outcome.and_then(|value| released.map(|()| value))
    }

    /// One round of a collective that has a buffer on a GPU.
    pub(super) fn collective_on_device(
        &mut self,
        call: &Call<'_>,
        operands: &mut Operands<'_>,
    ) -> Result<Verdict> {
        match self.can_queue(call, operands)? {
            true => self.queue_collectives(&[(Route::Queued.mark(call), operands)]),
            false => self.stage(call, operands),
        }
    }

    /// Whether the backend can run a collective that has a buffer on a GPU where it is. It must, if the
    /// stream is capturing.
    pub(super) fn can_queue(&mut self, call: &Call<'_>, operands: &Operands<'_>) -> Result<bool> {
        let stream = self.on_gpu(operands.on_device())?.stream()?;
        let obstacle = if !self.is_reachable(&stream) {
            Some("a call on a GPU that this communicator does not reach with NCCL")
        } else if !self.state.backend.supports(call) {
            Some("a reduction that NCCL does not compute, or not reproducibly,")
        } else {
            spans(operands).is_none().then_some("a call with a buffer in host memory")
        };
        if !stream.is_capturing() {
            return Ok(obstacle.is_none());
        }
        self.is_captured = true;
        let bools = operands.on_device().any(DeviceBuffer::gets_bools);
        let obstacle = obstacle.or(bools.then_some("a call that writes bools"));
        obstacle.map_or(Ok(true), |what| Err(uncapturable(what)))
    }

    /// Queues collectives that have one fingerprint, after one agreement round.
    pub(super) fn queue_collectives<'c>(
        &mut self,
        calls: &[(Call<'c>, &Operands<'_>)],
    ) -> Result<Verdict> {
        let on_gpu = self.on_gpu(calls.iter().flat_map(|(_, operands)| operands.on_device()))?;
        let stream = on_gpu.stream()?;
        let mark = |call: &Call<'c>| {
            if stream.is_capturing() { Route::Captured.mark(call) } else { *call }
        };
        let queued = calls.iter().map(|(call, operands)| Some((mark(call), spans(operands)?)));
        let queued: Option<Vec<_>> = queued.collect();
        let queued =
            queued.ok_or_else(|| Error::backend("a queued call has a buffer on the host"))?;
        let log = self.state.backend.work_log().cloned();
        let log = log.ok_or_else(|| Error::backend("a backend that queues work keeps no log"))?;
        let teller = if is_in_started_call() { Teller::LaterCall } else { Teller::ThisCall };
        let queuing = log.begin(teller)?;
        let earlier = log.issued();
        let outcome = self.queue(&on_gpu, &stream, |backend, wait| {
            backend.collective_on_device(&queued, &stream, wait)
        });
        // A call that failed in its agreement has queued nothing, and its outputs stay valid.
        if log.issued() != earlier {
            let number = if stream.is_capturing() { CAPTURED } else { log.issued() };
            for (_, operands) in calls.iter().filter(|(call, _)| call.pattern.writes(self.rank)) {
                note_written(operands, &log, number);
            }
        }
        let ended = queuing.end();
        outcome.and_then(|verdict| ended.map(|()| verdict))
    }

    fn stage(&mut self, call: &Call<'_>, operands: &mut Operands<'_>) -> Result<Verdict> {
        let on_gpu = self.on_gpu(operands.on_device())?;
        on_gpu.wait_until_idle(self.wait)?;
        let (rank, size, gpu) =
            (self.rank, self.size, on_gpu.buffers.first().map(|buffer| buffer.gpu()));
        drop(on_gpu);
        let whole = is_one_window(call, operands, rank, size);
        let call = if whole { *call } else { Route::InWindows.mark(call) };
        self.backend(|backend, wait| {
            let mut run =
                |call: &Call<'_>, buffers: Buffers<'_>| backend.collective(call, buffers, wait);
            stage(&call, operands, (rank, size, gpu), &mut run)
        })
    }

    /// Follows a round whose fingerprints differed: with `Mismatch`, unless only the routes did.
    #[cold]
    pub(super) fn reconcile(
        &mut self,
        signature: &Signature<'_>,
        call: &Call<'_>,
        operands: &mut Operands<'_>,
    ) -> Result<()> {
        let records = self.descriptions(signature, None)?;
        self.timer = None;
        match description::are_alike(&records) && self.stage(call, operands)? == Verdict::Done {
            true => Ok(()),
            false => Err(description::mismatch(&records)),
        }
    }
}
