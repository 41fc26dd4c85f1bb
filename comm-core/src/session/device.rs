//! Calls on GPU buffers: which stream they use, and whether they are queued there or staged.
//!
//! Ranks may keep one call's buffers in different kinds of memory. The route that a rank takes is
//! part of its fingerprint, so the agreement round shows if the ranks chose different routes. All
//! ranks then stage the call through host memory.

use std::sync::Arc;

use super::{Session, description};
use crate::backend::{Backend, Call, DeviceCall, DeviceSupport, Mark, Operands, Stager, Verdict};
use crate::base::{Error, Result};
use crate::buffer::Readable;
use crate::gpu::{
    CAPTURED, CallBuffers, DeviceBuffer, DeviceSpans, DeviceStream, Span, Teller, Timer, WorkLog,
    is_in_started_call, uncapturable,
};
use crate::record::Signature;
use crate::wait::Wait;

/// Returns `call` with `mark` added to its fingerprint.
fn marked<'a>(call: &Call<'a>, mark: Mark) -> Call<'a> {
    Call { fingerprint: call.fingerprint.marked(mark), ..*call }
}

/// The buffer's device memory, or `None` if the buffer is in host memory.
///
/// An empty host buffer counts as empty device memory. In a gather or a scatter, ranks other than
/// the root pass one in place of the root's buffer, and must still be able to queue the call.
fn span(buffer: Readable<'_>) -> Option<Span<'_>> {
    match buffer {
        Readable::Device(buffer) => Some(buffer.span()),
        Readable::Host([]) => Some(Span::default()),
        Readable::Host(_) => None,
    }
}

/// The call's device memory, or `None` if either buffer is in host memory.
fn spans<'a>(operands: &'a Operands<'_>) -> Option<DeviceSpans<'a>> {
    let input = match operands.input {
        Some(input) => Some(span(input)?),
        None => None,
    };
    Some(DeviceSpans { input, output: span(operands.output.readable())? })
}

/// Records that the call's output is written by queued GPU work, so that a later read of the output
/// fails if that work has failed. `number` identifies the work in `log`.
fn note_written(operands: &Operands<'_>, log: &Arc<WorkLog>, number: u64) {
    let Some(output) = operands.output.readable().device() else { return };
    let Some(dependencies) = output.dependencies() else {
        // Only a tensor tracks the work that writes it. This output is not a tensor, so tell the
        // log that the result will be read with no check that the work has succeeded.
        log.expose(number);
        return;
    };
    dependencies.add(log, number);
    let input = operands.input.and_then(Readable::device);
    // The output is also invalid if the work that writes the input fails.
    if let Some(sources) = input.and_then(DeviceBuffer::dependencies) {
        dependencies.inherit(sources);
    }
}

impl Session<'_> {
    /// Collects a call's GPU buffers, with the stream that was given to `on_stream`.
    pub(super) fn on_gpu<'a: 'b, 'b>(
        &self,
        buffers: impl IntoIterator<Item = &'b DeviceBuffer<'a>>,
    ) -> Result<CallBuffers<'a>> {
        CallBuffers::new(self.options.stream.as_ref(), buffers)
    }

    /// Whether the backend works on the GPU of `stream`.
    fn is_reachable(&self, stream: &DeviceStream) -> bool {
        self.state.backend.device() == stream.gpu().device()
    }

    /// Runs `action`, which queues the backend's work on `stream`. The work will run after the
    /// earlier uses of the buffers in `on_gpu`, and before their later uses. If this call is one of
    /// those that the metrics sample, the work is also timed.
    fn queue<T>(
        &mut self,
        on_gpu: &CallBuffers<'_>,
        stream: &DeviceStream,
        action: impl FnOnce(&mut dyn Backend, &Wait<'_>) -> Result<T>,
    ) -> Result<T> {
        on_gpu.acquire(stream)?;
        if !self.is_captured && self.timer.is_none() && self.is_due_to_be_timed() {
            self.timer = Some(Timer::start(stream)?);
        }
        let outcome = self.with_backend(action);
        // Even a failed action may have queued work, so stop the timer and release the buffers
        // before returning any error.
        let stopped = match &mut self.timer {
            Some(timer) => timer.stop(stream),
            None => Ok(()),
        };
        let released = on_gpu.release_received(stream);
        let value = outcome?;
        released.and(stopped)?;
        Ok(value)
    }

    fn is_due_to_be_timed(&self) -> bool {
        let label = self.options.label.as_ref();
        self.shared.with_totals(|totals| totals.is_due(label, self.intent.operation))
    }

    /// One round of a collective that has a buffer on a GPU.
    pub(super) fn collective_on_device(
        &mut self,
        call: &Call<'_>,
        operands: &mut Operands<'_>,
    ) -> Result<Verdict> {
        match self.try_to_queue(DeviceCall::from(*call), operands)? {
            Some(verdict) => Ok(verdict),
            None => self.stage(call, operands),
        }
    }

    /// Agrees on one collective and queues it, or returns `None` if the backend cannot queue it.
    pub(super) fn try_to_queue(
        &mut self,
        mut queued: DeviceCall<'_>,
        operands: &Operands<'_>,
    ) -> Result<Option<Verdict>> {
        if !self.can_queue(&queued, operands)? {
            return Ok(None);
        }
        queued.call = marked(&queued.call, Mark::Queued);
        self.queue_collectives(&[(queued, operands)]).map(Some)
    }

    /// Whether the backend can queue a collective that has a buffer on a GPU.
    ///
    /// If the stream is capturing a CUDA graph, this also sets `self.is_captured`. A captured call
    /// cannot fall back to staging, so this then returns an error instead of false.
    pub(super) fn can_queue(
        &mut self,
        call: &DeviceCall<'_>,
        operands: &Operands<'_>,
    ) -> Result<bool> {
        let stream = self.on_gpu(operands.on_device())?.stream()?;
        let is_reachable = self.is_reachable(&stream);
        let support = self.state.backend.device_support(call);
        let is_all_on_gpu = spans(operands).is_some();
        if !stream.is_capturing() {
            return Ok(is_reachable && support != DeviceSupport::None && is_all_on_gpu);
        }
        self.is_captured = true;
        let writes_bools = operands.on_device().any(DeviceBuffer::gets_bools);
        let obstacle = if !is_reachable {
            "a call on a GPU that this communicator does not reach with NCCL"
        } else if call.scan.is_some() {
            "a scan"
        } else if support != DeviceSupport::Full {
            "a reduction that NCCL does not compute, or not reproducibly,"
        } else if !is_all_on_gpu {
            "a call with a buffer in host memory"
        } else if writes_bools && stream.gpu().kernels().is_err() {
            "a call that writes bools, on a GPU where the library's kernels do not work,"
        } else {
            return Ok(true);
        };
        Err(uncapturable(obstacle))
    }

    /// Queues collectives that share one fingerprint, after one agreement round. It also notes in
    /// each output which queued work writes it, so that a later read can tell if that work has
    /// failed.
    pub(super) fn queue_collectives(
        &mut self,
        calls: &[(DeviceCall<'_>, &Operands<'_>)],
    ) -> Result<Verdict> {
        let on_gpu = self.on_gpu(calls.iter().flat_map(|(_, operands)| operands.on_device()))?;
        let stream = on_gpu.stream()?;
        let mut for_backend = Vec::with_capacity(calls.len());
        for &(mut queued, operands) in calls {
            if stream.is_capturing() {
                queued.call = marked(&queued.call, Mark::Captured);
            }
            let Some(spans) = spans(operands) else {
                return Err(Error::backend("a queued call has a buffer on the host"));
            };
            for_backend.push((queued, spans));
        }
        let Some(log) = self.state.backend.work_log().cloned() else {
            return Err(Error::backend("a backend that queues work keeps no log"));
        };

        // Register this call with the log of GPU work, before `queue` checks the buffers for failed
        // work. `teller` says which call would return an error to the program: this call if it
        // blocks, or a later `wait` if it is nonblocking.
        let teller = if is_in_started_call() { Teller::LaterCall } else { Teller::ThisCall };
        let queuing = log.begin(teller)?;
        let issued_before = log.issued();
        let outcome = self.queue(&on_gpu, &stream, |backend, wait| {
            backend.collective_on_device(&for_backend, &stream, wait)
        });

        // The backend takes a new number from the log for each piece of work that it queues. If it
        // has queued any, the outputs now depend on that work, even if `outcome` is an error. If it
        // has queued none, as when the ranks disagree, the outputs keep their old, valid contents.
        if log.issued() != issued_before {
            let number = if stream.is_capturing() { CAPTURED } else { log.issued() };
            for (queued, operands) in calls {
                if queued.call.pattern.writes(self.rank) {
                    note_written(operands, &log, number);
                }
            }
        }
        let ended = queuing.end();
        let verdict = outcome?;
        ended?;
        Ok(verdict)
    }

    /// Runs a collective through host memory, once the streams have finished with its buffers.
    fn stage(&mut self, call: &Call<'_>, operands: &mut Operands<'_>) -> Result<Verdict> {
        let on_gpu = self.on_gpu(operands.on_device())?;
        on_gpu.wait_until_idle(self.wait)?;
        let gpu = on_gpu.buffers.first().map(|buffer| buffer.gpu());
        let stager = Stager { rank: self.rank, size: self.size, gpu };
        drop(on_gpu);
        // A call in several windows works only if every rank uses the same windows. Marking the
        // fingerprint makes the agreement round detect a rank that does not stage the call.
        let is_one_window = stager.is_one_window(call, operands);
        let call = if is_one_window { *call } else { marked(call, Mark::InWindows) };
        self.with_backend(|backend, wait| {
            stager.run(&call, operands, &mut |window, buffers| {
                backend.collective(window, buffers, wait)
            })
        })
    }

    /// Called after a round whose fingerprints differed. If the ranks made the same call and only
    /// chose different routes, they all run it through host memory. Otherwise this is a `Mismatch`.
    #[cold]
    pub(super) fn reconcile(
        &mut self,
        signature: &Signature<'_>,
        call: &Call<'_>,
        operands: &mut Operands<'_>,
    ) -> Result<()> {
        let records = self.check_alike(signature)?;
        match self.stage(call, operands)? {
            Verdict::Done => Ok(()),
            Verdict::Differ => Err(description::mismatch(&records)),
        }
    }

    /// Called after a round whose fingerprints differed. Fails with `Mismatch` unless the ranks
    /// describe their calls alike, and otherwise returns those descriptions.
    #[cold]
    pub(super) fn check_alike(&mut self, signature: &Signature<'_>) -> Result<Vec<u8>> {
        let records = self.descriptions(signature, None)?;
        // The round queued no work, so its time on the GPU means nothing.
        self.timer = None;
        if description::are_alike(&records) {
            Ok(records)
        } else {
            Err(description::mismatch(&records))
        }
    }
}
