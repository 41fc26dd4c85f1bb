//! Messages that go from GPU to GPU, once they have matched on the host.
//!
//! Such a transfer blocks its stream, so its two ends must launch it at the same place in their
//! order of launches. The receiver proposes a place with its clear-to-send, and the sender answers
//! with the agreed one. Each end then hands its buffer to the backend's thread, since a launch may
//! wait.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::borrowed::Borrowed;
use super::call::DirectAccess;
use super::frame::{Control, Route};
use super::ledger::Ledger;
use super::request::{LaunchState, Proposal, RequestId, Stage};
use super::unexpected::{MessageId, Unexpected};
use crate::backend::{DeviceLink, Enqueue, Timestamp};
use crate::base::limits::MAX_SEGMENT_BYTES;
use crate::base::{Device, Error, Result, Settings, lock};
use crate::gpu::{CallBuffers, DeviceBuffer, DeviceMemory, Gpu, Teller, WorkLog};
use crate::record::{Intent, Options, Subject};
use crate::wait::Wait;

impl Ledger {
    /// How a request can use the link between GPUs.
    #[inline]
    pub(super) fn direct_access(&self, id: RequestId) -> DirectAccess {
        let link = self.device.as_deref().filter(|_| self.terms_of(id).may_go_direct);
        DirectAccess::of(link, self.requests[id].cursor.on_device())
    }

    /// Answers an offer with a proposal, and returns true, if both ends can go from GPU to GPU.
    pub(super) fn propose_launch(&mut self, id: RequestId, message: MessageId) -> Result<bool> {
        let Unexpected { source, number, route, .. } = self.unexpected[message];
        let Route::Direct { is_whole: is_sender_whole } = route else { return Ok(false) };
        let access = self.direct_access(id);
        let can_launch = match access {
            DirectAccess::Whole => true,
            DirectAccess::ThroughScratch => self.is_ready(id)?,
            DirectAccess::Unavailable => false,
        };
        if !can_launch || self.requests[id].cursor.discards() {
            return Ok(false);
        }
        let link = self.device_link()?;
        let is_whole = access == DirectAccess::Whole && is_sender_whole;
        if !is_whole && !link.carries_host_memory() {
            return Ok(false);
        }
        let place = link.propose(source);
        let timestamp = place.timestamp();
        let pair = self.pair(source);
        pair.outbound.control.push_back(Control::ClearDirect { number, is_whole, timestamp });
        pair.inbound.proposed.insert(number, id);
        self.requests[id].stage = Stage::Proposed(Box::new(Proposal { place, is_whole }));
        Ok(true)
    }

    /// Launches a send at the later of its own place and the one that its receiver has `proposed`.
    /// Returns that place.
    pub(super) fn launch_send(
        &mut self,
        id: RequestId,
        peer: usize,
        is_whole: bool,
        proposed: Timestamp,
    ) -> Result<Timestamp> {
        let place = self.device_link()?.propose(peer);
        let agreed = place.timestamp().max(proposed);
        self.launch(id, Proposal { place, is_whole }, agreed)?;
        Ok(agreed)
    }

    /// Launches a receive at the place that its sender has `agreed` to.
    pub(super) fn launch_receive(&mut self, id: RequestId, agreed: Timestamp) -> Result<()> {
        match std::mem::replace(&mut self.requests[id].stage, Stage::Moving) {
            Stage::Proposed(proposal) => self.launch(id, *proposal, agreed),
            _ => Err(Error::backend("a receive was given a place that it had not asked for")),
        }
    }

    fn device_link(&self) -> Result<Arc<dyn DeviceLink>> {
        self.device.clone().ok_or_else(|| Error::backend("a peer asked for a message from a GPU"))
    }

    /// Hands a request's buffer to the backend's thread, which queues the transfer in its turn.
    fn launch(&mut self, id: RequestId, proposal: Proposal, agreed: Timestamp) -> Result<()> {
        let link = self.device_link()?;
        let launch = LaunchPlan {
            rank: self.rank,
            device: link.device(),
            log: link.work_log(),
            is_whole: proposal.is_whole,
            intent: self.call_of(id).intent(),
            options: self.terms_of(id).options.clone(),
        };
        let request = &mut self.requests[id];
        let buffer = Some(request.cursor.buffer_mut()?.take());
        let state = Arc::new(Mutex::new(LaunchState { buffer, result: None }));
        request.stage = Stage::Launching(state.clone());
        self.deferred.push(id);
        let presence = self.presence.clone();
        let run = move |enqueue: Enqueue<'_>| {
            let mut state = lock(&state);
            let result = match state.buffer.take() {
                Some(buffer) => launch.run(buffer, enqueue),
                None => Err(Error::backend("the call has ended")),
            };
            state.result = Some(result);
            drop(state);
            presence.ring();
        };
        proposal.place.commit(agreed, Box::new(run))
    }

    /// Whether a request's launch has been made, and the peer is sure to hear of its place.
    pub(super) fn has_launched(&mut self, id: RequestId, peer: usize) -> Result<bool> {
        if !self.pair(peer).has_delivered_controls() {
            return Ok(false);
        }
        let Stage::Launching(state) = &self.requests[id].stage else { return Ok(false) };
        let Ok(mut state) = state.try_lock() else { return Ok(false) };
        Ok(state.result.take().transpose()?.is_some())
    }
}

/// What the backend's thread needs to queue one end of a message.
struct LaunchPlan {
    rank: usize,
    device: Device,
    log: Arc<WorkLog>,
    is_whole: bool,
    intent: Intent,
    options: Options,
}

impl LaunchPlan {
    fn run(&self, mut buffer: Borrowed, enqueue: Enqueue<'_>) -> Result<()> {
        let subject = Subject(&self.intent, self.options.label.as_ref());
        // A warning would run the user's subscriber, while the endpoint may wait for this thread.
        let settings =
            Settings { timeout: self.options.timeout, warn_after: None, ..Settings::default() };
        let wait = Wait::new(&subject, self.rank, &settings);
        match buffer.on_device() {
            Some(on_gpu) if on_gpu.gpu().device() == self.device => {
                self.queue_in_place(on_gpu, buffer.is_input(), enqueue, &wait)
            }
            _ => self.move_through_scratch(&mut buffer, enqueue, &wait),
        }
    }

    /// The pieces in which both ends move a message of `total` bytes.
    fn pieces(&self, total: usize) -> impl Iterator<Item = Range<usize>> {
        let step = if self.is_whole { total.max(1) } else { MAX_SEGMENT_BYTES };
        (0..total).step_by(step).map(move |start| start..total.min(start + step))
    }

    /// Queues the transfer of a buffer that is on the link's GPU.
    fn queue_in_place(
        &self,
        buffer: &DeviceBuffer<'_>,
        is_send: bool,
        enqueue: Enqueue<'_>,
        wait: &Wait<'_>,
    ) -> Result<()> {
        let on_gpu = CallBuffers::new(self.options.stream.as_ref(), [buffer])?;
        on_gpu.refuse_capture("a message that was started before the capture")?;
        let stream = on_gpu.stream()?;
        let queuing = self.log.begin(Teller::LaterCall)?;
        on_gpu.acquire(&stream)?;
        let queued = self
            .pieces(buffer.span().len())
            .try_for_each(|piece| enqueue(is_send, buffer.span().slice(piece), &stream, wait));
        // Even after an error, the buffer must be marked as written and then released.
        if !is_send {
            match buffer.dependencies() {
                Some(dependencies) => dependencies.add(&self.log, self.log.issued()),
                None => self.log.expose(self.log.issued()),
            }
        }
        let released = on_gpu.release_received(&stream);
        let ended = queuing.end();
        queued.and(released).and(ended)
    }

    /// Moves a buffer that is anywhere else, a piece at a time. It returns when all have moved.
    fn move_through_scratch(
        &self,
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
        let longest = self.pieces(buffer.len()).next().map_or(0, |piece| piece.len());
        let mut on_host = vec![0; longest];
        let scratch = DeviceMemory::new(&stream, longest)?;
        for piece in self.pieces(buffer.len()) {
            let span = scratch.span().slice(0..piece.len());
            let bytes = &mut on_host[..piece.len()];
            if is_send {
                buffer.readable()?.read(piece.start, bytes)?;
                gpu.upload(span, bytes)?;
            }
            enqueue(is_send, span, &stream, wait)?;
            stream.drain(wait)?;
            // An empty span only checks that the transfer has not failed.
            enqueue(is_send, span.slice(0..0), &stream, wait)?;
            if !is_send {
                gpu.download(bytes, span)?;
                buffer.writable()?.write(piece.start, bytes)?;
            }
        }
        Ok(())
    }
}
