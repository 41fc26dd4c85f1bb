//! Calls on GPU buffers: which stream they use, and whether they are queued there or staged.
//!
//! Ranks may keep one call's buffers in different kinds of memory. The route that a rank takes is part
//! of its fingerprint, so they find that out in the agreement round, and then all of them stage.

use super::Session;
use super::point_to_point::advise;
use crate::buffer::{Operands, Readable, Rows, Writable};
use crate::call::mix;
use crate::cuda::{DeviceBuffers, DeviceStream, Lent, Span, Timer, is_one_window, stage};
use crate::signature::Signature;
use crate::{
    BufferMut, Call, Device, Error, Fingerprint, Incoming, Outgoing, Result, Verdict, description,
    lock,
};

/// How a rank runs a collective, if not whole and on host memory.
#[derive(Clone, Copy)]
enum Route {
    Queued = 1,
    InWindows,
}

impl Route {
    fn mark<'a>(self, call: &Call<'a>) -> Call<'a> {
        let Fingerprint { call: digest, shape } = call.fingerprint;
        Call { fingerprint: Fingerprint { call: mix(digest, self as u64), shape }, ..*call }
    }
}

/// The most that a copy between two GPUs holds in host memory.
const PIECE_BYTES: usize = 4 << 20;

fn lents<'a>(buffers: [Option<Readable<'a>>; 2]) -> Vec<&'a Lent<'a>> {
    buffers.into_iter().flatten().filter_map(Readable::device).collect()
}

/// The buffer as a span. One that is not used on this rank is empty, and so is anywhere.
fn span(buffer: Readable<'_>) -> Option<Span<'_>> {
    buffer.device().map(|lent| lent.span).or((buffer.len() == 0).then(Span::default))
}

impl Session<'_> {
    /// The stream of a call on these buffers, of which there is at least one.
    pub(super) fn stream_of(&self, buffers: &[&Lent<'_>]) -> Result<DeviceStream> {
        let given = DeviceStream::given(self.handle)?;
        let first = if given.is_some() { "the stream" } else { "another" };
        let stream = given.unwrap_or_else(|| buffers[0].home(None));
        let device = stream.gpu().device();
        match buffers.iter().map(|lent| lent.gpu.device()).find(|&other| other != device) {
            Some(other) => {
                Err(Error::invalid(format!("a buffer is on {other}, but {first} is on {device}")))
            }
            None => Ok(stream),
        }
    }

    fn acquire(&self, buffers: &[&Lent<'_>], stream: &DeviceStream) -> Result<()> {
        let given = DeviceStream::given(self.handle)?;
        buffers.iter().try_for_each(|lent| lent.acquire(stream, given.as_ref()))
    }

    fn release(&self, buffers: &[&Lent<'_>], stream: &DeviceStream) -> Result<()> {
        let given = DeviceStream::given(self.handle)?;
        buffers.iter().try_for_each(|lent| lent.release(stream, given.as_ref()))
    }

    /// Waits until no stream is using the buffers, so that the host can copy them at any time.
    fn await_buffers(&self, buffers: &[&Lent<'_>]) -> Result<()> {
        let given = DeviceStream::given(self.handle)?;
        let Some(first) = buffers.first() else { return Ok(()) };
        let stream = given.clone().unwrap_or_else(|| first.home(None));
        self.acquire(buffers, &stream)?;
        stream.drain(self.wait)
    }

    fn is_reachable(&self, stream: &DeviceStream) -> bool {
        self.state.backend.device() == stream.gpu().device()
    }

    /// Runs `action`, which queues the backend's work on `stream`, in order with the buffers' other
    /// uses. Some may be queued even if it fails.
    fn queue<T>(
        &mut self,
        buffers: &[&Lent<'_>],
        stream: &DeviceStream,
        action: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.acquire(buffers, stream)?;
        let (label, operation) = (self.handle.label.as_ref(), self.intent.operation);
        if self.timer.is_none() && lock(&self.handle.shared.tally).is_due(label, operation) {
            self.timer = Some(Timer::start(stream)?);
        }
        let outcome = action(self);
        let stopped = self.timer.as_mut().map_or(Ok(()), |timer| timer.stop(stream));
        let released = self.release(buffers, stream).and(stopped);
        outcome.and_then(|value| released.map(|()| value))
    }

    /// One round of a collective that has a buffer on a GPU.
    pub(super) fn collective_on_device(
        &mut self,
        call: &Call<'_>,
        operands: &mut Operands<'_>,
    ) -> Result<Verdict> {
        let (input, output) = (operands.input, operands.output.readable());
        let buffers = lents([Some(output), input]);
        let stream = self.stream_of(&buffers)?;
        let spans = (input.map_or(Some(None), |input| span(input).map(Some)), span(output));
        let supported = self.is_reachable(&stream) && self.state.backend.supports(call);
        let (true, (Some(input), Some(output))) = (supported, spans) else {
            return self.stage(call, operands);
        };
        let (call, spans) = (Route::Queued.mark(call), DeviceBuffers { input, output });
        self.queue(&buffers, &stream, |session| {
            session
                .backend(|backend, wait| backend.collective_on_device(&call, spans, &stream, wait))
        })
    }

    fn stage(&mut self, call: &Call<'_>, operands: &mut Operands<'_>) -> Result<Verdict> {
        let buffers = lents([Some(operands.output.readable()), operands.input]);
        self.await_buffers(&buffers)?;
        let (rank, size, gpu) = (self.rank, self.size, buffers.first().map(|lent| lent.gpu));
        let whole = is_one_window(call, operands, rank, size);
        let call = if whole { *call } else { Route::InWindows.mark(call) };
        self.backend(|backend, wait| {
            let mut run = |call: &Call<'_>, buffers: crate::Buffers<'_>| {
                backend.collective(call, buffers, wait)
            };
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

    /// The stream of these messages, unless all are in host memory. With a backend on a GPU, one that
    /// takes whatever comes may not be.
    #[inline]
    pub(super) fn stream_of_messages(
        &self,
        sends: &[Outgoing<'_>],
        receives: &[Incoming<'_>],
    ) -> Result<Option<DeviceStream>> {
        let outputs = receives.iter().filter_map(|receive| receive.output.as_ref()?.on_device());
        let mut buffers = outputs.chain(sends.iter().filter_map(|send| send.input.on_device()));
        if let Some(first) = buffers.next() {
            return self
                .stream_of(&std::iter::once(first).chain(buffers).collect::<Vec<_>>())
                .map(Some);
        }
        match receives.iter().find(|receive| receive.output.is_none()) {
            Some(open) if self.state.backend.device() != Device::Cpu => open.place.stream(),
            _ => Ok(None),
        }
    }

    pub(super) fn exchange_on_device(
        &mut self,
        sends: &mut [Outgoing<'_>],
        receives: &mut [Incoming<'_>],
        stream: &DeviceStream,
    ) -> Result<()> {
        if sends.is_empty() && receives.is_empty() {
            return Ok(());
        }
        let outputs = receives.iter().filter_map(|receive| receive.output.as_ref()?.on_device());
        let mut owned: Vec<Lent<'_>> = outputs.cloned().collect();
        owned.extend(sends.iter().filter_map(|send| send.input.on_device()).cloned());
        let buffers: Vec<_> = owned.iter().collect();
        receives.iter_mut().for_each(|receive| receive.place = stream.place());
        if !self.is_reachable(stream) {
            self.await_buffers(&buffers)?;
            return self.exchange_on_host(sends, receives);
        }
        self.queue(&buffers, stream, |session| {
            session.backend(|backend, wait| {
                let moved = backend.exchange_on_device(sends, receives, stream, wait);
                moved.map_err(|error| advise(error, sends))
            })
        })?;
        // Tensors that were allocated on the way have work queued on them too.
        for held in receives.iter_mut().filter_map(|receive| receive.held.as_mut()) {
            self.release(held.tensor.lend_mut()?.on_device().as_slice(), stream)?;
        }
        Ok(())
    }

    /// As `copy_rows`, where either buffer is on a GPU.
    pub(super) fn copy_rows_on_device(
        &mut self,
        mut to: Writable<'_>,
        from: Readable<'_>,
        rows: &[(Rows, Rows)],
    ) -> Result<()> {
        let buffers = lents([Some(to.readable()), Some(from)]);
        if let [target, source] = buffers[..]
            && let Ok(stream) = self.stream_of(&buffers)
        {
            self.acquire(&buffers, &stream)?;
            let copy = |&(a, b)| stream.copy_rows((target.span, a), (source.span, b));
            rows.iter().try_for_each(copy).and(self.release(&buffers, &stream))?;
            self.state.copies.retain(|copy| !copy.has_passed().unwrap_or(false));
            self.state.copies.push(stream.mark()?);
            return Ok(());
        }
        self.await_buffers(&buffers)?;
        let mut piece = vec![0; from.len().min(PIECE_BYTES)];
        for (target, source) in rows {
            for index in 0..source.count {
                for skip in (0..source.len).step_by(PIECE_BYTES) {
                    let piece = &mut piece[..PIECE_BYTES.min(source.len - skip)];
                    from.read(source.row(index).start + skip, piece)?;
                    to.write(target.row(index).start + skip, piece)?;
                }
            }
        }
        Ok(())
    }
}
