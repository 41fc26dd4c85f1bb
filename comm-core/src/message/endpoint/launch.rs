//! Queues matched messages on a GPU. This code runs on the backend's thread, when the messages'
//! place in the order of launches comes up.

use std::ops::Range;
use std::sync::Arc;

use super::borrowed::{Borrowed, no_buffer};
use crate::backend::{DeviceTransfer, Enqueue};
use crate::base::limits::MAX_SEGMENT_BYTES;
use crate::base::{Device, Error, Result, Settings};
use crate::gpu::{CAPTURED, CallBuffers, DeviceMemory, Gpu, Teller, WorkLog};
use crate::record::{Intent, Options, Subject};
use crate::wait::Wait;

/// What the backend's thread needs to queue this rank's end of some messages.
pub(super) struct LaunchPlan {
    pub rank: usize,
    pub device: Device,
    pub log: Arc<WorkLog>,
    /// Whether both ranks use their buffers directly, with no scratch memory. If not, the launch
    /// has only one message.
    pub is_whole: bool,
    /// Whether the call's stream was capturing a graph when the call was made.
    pub is_captured: bool,
    pub intent: Intent,
    pub options: Options,
}

impl LaunchPlan {
    /// Queues the transfer of each buffer with its peer.
    pub fn run(&self, mut buffers: Vec<(usize, Borrowed)>, enqueue: Enqueue<'_>) -> Result<()> {
        let subject = Subject(&self.intent, self.options.label.as_ref());
        // Stall warnings are turned off. A warning would run the user's subscriber on this thread,
        // while another thread may hold the endpoint's lock and wait for this launch.
        let settings =
            Settings { timeout: self.options.timeout, warn_after: None, ..Settings::default() };
        let wait = Wait::new(&subject, self.rank, &settings);
        let is_here = |buffer: &Borrowed| {
            buffer.on_device().is_some_and(|buffer| buffer.gpu().device() == self.device)
        };
        // The receives come first, because a call runs on the stream of its first output.
        buffers.sort_by_key(|(_, buffer)| buffer.is_input());
        match &mut buffers[..] {
            // `Endpoint::shut` has taken the buffers back.
            [] => Err(Error::backend("the call has ended")),
            [(peer, buffer)] if !is_here(buffer) => {
                self.move_through_scratch(*peer, buffer, enqueue, &wait)
            }
            _ => self.queue_in_place(&buffers, enqueue, &wait),
        }
    }

    /// Queues the transfers of buffers that are on the link's GPU.
    fn queue_in_place(
        &self,
        buffers: &[(usize, Borrowed)],
        enqueue: Enqueue<'_>,
        wait: &Wait<'_>,
    ) -> Result<()> {
        let mut transfers = Vec::with_capacity(buffers.len());
        for (peer, buffer) in buffers {
            let span = buffer.on_device().ok_or_else(no_buffer)?.span();
            transfers.push(DeviceTransfer { peer: *peer, is_send: buffer.is_input(), span });
        }
        let all = buffers.iter().filter_map(|(_, buffer)| buffer.on_device());
        let on_gpu = CallBuffers::new(self.options.stream.as_ref(), all)?;
        if !self.is_captured {
            on_gpu.refuse_capture("a message that was started before the capture")?;
        }
        let stream = on_gpu.stream()?;
        let queuing = self.log.begin(Teller::LaterCall)?;
        on_gpu.acquire(&stream)?;
        let queued = if self.is_whole {
            enqueue(&transfers, &stream, wait)
        } else {
            // The peer goes through scratch memory in pieces, so this rank must use the same
            // pieces.
            let whole = transfers[0];
            pieces(whole.span.len()).try_for_each(|piece| {
                enqueue(&[DeviceTransfer { span: whole.span.slice(piece), ..whole }], &stream, wait)
            })
        };
        // Even after an error, the outputs must be marked as written, and all buffers released. The
        // mark is the work's number in the log, by which a later read checks for a failure.
        let number = if self.is_captured { CAPTURED } else { self.log.issued() };
        let outputs = buffers.iter().filter(|(_, buffer)| !buffer.is_input());
        for output in outputs.filter_map(|(_, buffer)| buffer.on_device()) {
            match output.dependencies() {
                Some(dependencies) => dependencies.add(&self.log, number),
                // This buffer can be read with no such check, so the log must be told.
                None => self.log.expose(number),
            }
        }
        let released = on_gpu.release_received(&stream);
        let ended = queuing.end();
        queued.and(released).and(ended)
    }

    /// Moves a buffer that is not on the link's GPU, one piece at a time, through host memory and
    /// scratch memory on that GPU. Returns only when all the pieces have moved.
    fn move_through_scratch(
        &self,
        peer: usize,
        buffer: &mut Borrowed,
        enqueue: Enqueue<'_>,
        wait: &Wait<'_>,
    ) -> Result<()> {
        let Device::Cuda(ordinal) = self.device else {
            return Err(Error::backend("there is no GPU"));
        };
        let gpu = Gpu::get(ordinal)?;
        let stream = gpu.new_stream()?;
        let is_send = buffer.is_input();
        let longest = pieces(buffer.len()).next().map_or(0, |piece| piece.len());
        let mut on_host = vec![0; longest];
        let scratch = DeviceMemory::new(&stream, longest)?;
        for piece in pieces(buffer.len()) {
            let span = scratch.span().slice(0..piece.len());
            let bytes = &mut on_host[..piece.len()];
            if is_send {
                buffer.readable()?.read(piece.start, bytes)?;
                gpu.upload(span, bytes)?;
            }
            enqueue(&[DeviceTransfer { peer, is_send, span }], &stream, wait)?;
            stream.drain(wait)?;
            // With an empty list, `enqueue` queues nothing and only reports a failure of earlier
            // work. The piece must not be used if its transfer has failed.
            enqueue(&[], &stream, wait)?;
            if !is_send {
                gpu.download(bytes, span)?;
                buffer.writable()?.write(piece.start, bytes)?;
            }
        }
        Ok(())
    }
}

/// The byte ranges in which both ranks move a message of `total` bytes, if either rank needs
/// scratch memory.
fn pieces(total: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total)
        .step_by(MAX_SEGMENT_BYTES)
        .map(move |start| start..total.min(start + MAX_SEGMENT_BYTES))
}
