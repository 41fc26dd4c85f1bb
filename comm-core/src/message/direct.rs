//! Messages that go from GPU to GPU, once they have matched on the host.
//!
//! The receiver proposes a place in the order of launches with its clear-to-send, and the sender answers
//! with the agreed one. Each end then hands its buffer to the backend's thread, since a launch may wait.

use std::sync::{Arc, Mutex};

use super::Lent;
use super::borrowed::Borrowed;
use super::endpoint::State;
use super::frame::{Control, Route};
use super::request::{Stage, writable};
use crate::backend::{DeviceLink, Enqueue, Place, Presence, Timestamp};
use crate::base::limits::MAX_SEGMENT_BYTES;
use crate::base::{Device, Error, Result, Settings, lock};
use crate::gpu::{CallBuffers, DeviceMemory, Gpu, Teller, WorkLog};
use crate::record::{Options, Subject};
use crate::wait::Wait;

/// One end's launch. It is locked while it runs.
pub(super) struct Job(Mutex<Progress>);

struct Progress {
    transfer: Option<Borrowed>,
    outcome: Option<Result<()>>,
}

impl Job {
    /// Takes the buffer back, after the launch if that has begun.
    pub fn cancel(&self) {
        lock(&self.0).transfer = None;
    }
}

impl State {
    /// Answers an offer with a proposal, if both ends can go direct.
    pub(super) fn propose(
        &mut self,
        id: usize,
        (peer, number): (usize, u64),
        route: Route,
        is_ready: bool,
    ) -> Result<bool> {
        let request = &self.requests[id];
        if request.sink.is_some() {
            return Ok(false);
        }
        let own =
            self.calls[request.call].direct(self.device.as_deref(), request.lent()?.on_device());
        let (Route::Direct { is_whole: theirs }, Some(own), Some(device)) =
            (route, own, &self.device)
        else {
            return Ok(false);
        };
        let is_whole = own && theirs;
        if !(own || is_ready) || !(is_whole || device.carries_host_memory()) {
            return Ok(false);
        }
        let place = device.propose(peer);
        let (timestamp, pair) = (place.timestamp(), self.pair(peer));
        pair.out.control.push_back(Control::ClearDirect { number, is_whole, timestamp });
        pair.into.proposed.insert(number, id);
        self.requests[id].stage = Stage::Proposed(place, is_whole);
        Ok(true)
    }

    pub(super) fn commit_send(
        &mut self,
        id: usize,
        (peer, number): (usize, u64),
        is_whole: bool,
        theirs: Timestamp,
    ) -> Result<()> {
        let place = self.device_link()?.propose(peer);
        let timestamp = place.timestamp().max(theirs);
        self.pair(peer).out.control.push_back(Control::Commit { number, timestamp });
        self.launch(id, place, is_whole, timestamp)
    }

    pub(super) fn commit_receive(&mut self, id: usize, timestamp: Timestamp) -> Result<()> {
        match std::mem::replace(&mut self.requests[id].stage, Stage::Moving) {
            Stage::Proposed(place, is_whole) => self.launch(id, place, is_whole, timestamp),
            _ => Err(Error::backend("a receive was given a place that it had not asked for")),
        }
    }

    fn device_link(&self) -> Result<Arc<dyn DeviceLink>> {
        self.device.clone().ok_or_else(|| Error::backend("a peer asked for a message from a GPU"))
    }

    fn launch(
        &mut self,
        id: usize,
        place: Box<dyn Place>,
        is_whole: bool,
        at: Timestamp,
    ) -> Result<()> {
        let (link, rank) = (self.device_link()?, self.rank);
        let (device, log) = (link.device(), link.work_log());
        let (request, presence): (_, Arc<dyn Presence>) =
            (&mut self.requests[id], self.presence.clone());
        let (intent, options) =
            (self.calls[request.call].intent, self.calls[request.call].options.clone());
        let job = Arc::new(Job(Mutex::new(Progress {
            transfer: request.transfer.take(),
            outcome: None,
        })));
        request.stage = Stage::Launching(job.clone());
        self.deferred.push(id);
        let launch = move |enqueue: Enqueue<'_>| {
            let timeout = options.timeout;
            let subject = Subject(&intent, options.label.as_ref());
            // A subscriber must not run here: the endpoint may be waiting for this thread.
            let wait = Wait::new(
                &subject,
                rank,
                &Settings { timeout, warn_after: None, ..Settings::default() },
            );
            let mut progress = lock(&job.0);
            let launch =
                Launch { device, log: &log, is_whole, options: &options, enqueue, wait: &wait };
            progress.outcome = Some(launch.run(&mut progress.transfer.take()));
            drop(progress);
            presence.ring();
        };
        place.commit(at, Box::new(launch))
    }

    /// Ends a request whose launch has been made, once the peer is sure to hear of its place.
    pub(super) fn end_launch(&mut self, id: usize, peer: usize) -> Result<bool> {
        let out = &self.pair(peer).out;
        let (true, Stage::Launching(job)) =
            (out.control.is_empty() && !out.needs_flush, &self.requests[id].stage)
        else {
            return Ok(false);
        };
        let outcome = job.0.try_lock().ok().and_then(|mut progress| progress.outcome.take());
        Ok(outcome.transpose()?.inspect(|()| self.complete(id)).is_some())
    }
}

struct Launch<'a> {
    device: Device,
    log: &'a Arc<WorkLog>,
    is_whole: bool,
    options: &'a Options,
    enqueue: Enqueue<'a>,
    wait: &'a Wait<'a>,
}

impl Launch<'_> {
    /// Unless both ends are whole, the message goes in pieces.
    fn run(&self, transfer: &mut Option<Borrowed>) -> Result<()> {
        let lent = transfer.as_ref().ok_or_else(|| Error::backend("the call has ended"))?.get();
        let (is_send, total) = (lent.is_send(), lent.layout().map_or(0, |layout| layout.bytes()));
        let step = if self.is_whole { total.max(1) } else { MAX_SEGMENT_BYTES };
        let mut pieces = (0..total).step_by(step).map(|at| at..total.min(at + step));
        if let Some(buffer) = lent.on_device().filter(|buffer| buffer.gpu().device() == self.device)
        {
            let on_gpu = CallBuffers::new(self.options.stream.as_ref(), [buffer])?;
            on_gpu.refuse_capture("a message that was started before the capture")?;
            let stream = on_gpu.stream()?;
            let queuing = self.log.begin(Teller::LaterCall)?;
            on_gpu.acquire(&stream)?;
            let queued = pieces.try_for_each(|piece| {
                (self.enqueue)(is_send, buffer.span().slice(piece), &stream, self.wait)
            });
            match buffer.dependencies() {
                _ if is_send => {}
                Some(dependencies) => dependencies.add(self.log, self.log.issued()),
                None => self.log.expose(self.log.issued()),
            }
            return queued.and(on_gpu.release_received(&stream)).and(queuing.end());
        }
        let Device::Cuda(ordinal) = self.device else {
            return Err(Error::backend("there is no GPU"));
        };
        let gpu = Gpu::get(ordinal)?;
        let (stream, mut bytes) = (gpu.new_stream()?, vec![0; total.min(step)]);
        let scratch = DeviceMemory::new(&stream, bytes.len())?;
        for piece in pieces {
            let (span, bytes) = (scratch.span().slice(0..piece.len()), &mut bytes[..piece.len()]);
            if let Some(Lent::Send(input, _)) = transfer.as_ref().map(Borrowed::get) {
                input
                    .memory
                    .bytes()
                    .read(piece.start, bytes)
                    .and_then(|()| gpu.upload(span, bytes))?;
            }
            (self.enqueue)(is_send, span, &stream, self.wait)?;
            stream
                .drain(self.wait)
                .and_then(|()| (self.enqueue)(is_send, span.slice(0..0), &stream, self.wait))?;
            if !is_send {
                gpu.download(bytes, span)
                    .and_then(|()| writable(transfer)?.write(piece.start, bytes))?;
            }
        }
        Ok(())
    }
}
