//! Streams and events: the order of work on a GPU, and waiting for it with a deadline.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaEvent, CudaStream, result, sys};

use super::capture::{Capture, relaxed};
use super::error::Doing;
use super::per_thread::{is_in_started_call, is_per_thread, stand_in};
use super::{Gpu, Pinned};
use crate::base::{Device, Error, Result, lock};
use crate::gpu::{Untold, uncapturable};
use crate::wait::{Awaited, Pace, Progress, Wait};

pub(crate) type RawStream = Arc<CudaStream>;

/// A stream that any thread can queue a call on.
#[derive(Clone, Debug)]
pub struct DeviceStream {
    pub(super) gpu: &'static Gpu,
    pub(super) inner: Arc<CudaStream>,
    pub(super) capture: Capture,
    /// True if this stream stands in for some thread's default stream (see `per_thread`).
    pub(super) is_proxy: bool,
}

impl DeviceStream {
    /// Wraps a cudarc stream for use in a call, and notes whether it is capturing a graph. The
    /// per-thread default stream is replaced with a stand-in (see `per_thread`). Fails unless the
    /// stream is in its GPU's primary context.
    pub(crate) fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let gpu = Gpu::get(stream.context().ordinal())?;
        if stream.context().cu_ctx() != gpu.context.cu_ctx() {
            let device = gpu.device();
            let cause = format!("a buffer or stream is not in the primary context of {device}");
            return Err(Error::invalid(cause).with_note("use `CudaContext::new`"));
        }
        if is_per_thread(stream) {
            stand_in(gpu, stream)
        } else {
            gpu.stream(stream.clone()).refreshed()
        }
    }

    /// Asks the driver again whether this stream is capturing a graph.
    pub(crate) fn refreshed(self) -> Result<Self> {
        let stream = Self { capture: Capture::of(&self.inner)?, ..self };
        if stream.is_capturing() && is_in_started_call() {
            let what = "a call that was not seen to be on a capturing stream when it was started";
            return Err(uncapturable(what)
                .with_note("wait for started calls first, and give `start_coalesce` its stream"));
        }
        Ok(stream)
    }

    /// Whether what is queued here goes into a CUDA graph. If so, this stream's events can be
    /// neither queried nor timed.
    pub fn is_capturing(&self) -> bool {
        self.capture == Capture::Active
    }

    /// Fails if this stream is affected by a graph capture. The error says that `what` cannot be
    /// captured.
    pub(crate) fn refuse_capture(&self, what: &str) -> Result<()> {
        match self.capture {
            Capture::None => Ok(()),
            Capture::Active => Err(uncapturable(what)),
            Capture::Blocked => Err(Error::invalid(format!(
                "{what} needs the default stream, which cannot be used while a stream that it waits \
                 for is capturing a CUDA graph"
            ))),
        }
    }

    pub(crate) fn to_raw(&self) -> RawStream {
        self.inner.clone()
    }

    /// Returns the stream that should own a tensor allocated on this stream. That is normally this
    /// stream. For a proxy of a per-thread stream it is the default stream, because any thread may
    /// use a tensor, and only the default stream is ordered with every thread's stream.
    pub(crate) fn for_tensors(&self) -> Self {
        if self.is_proxy { self.gpu.default_stream() } else { self.clone() }
    }

    /// Keeps this stream alive until the work queued so far is done. When a context's last stream
    /// is dropped, cudarc stops ordering the uses of that context's buffers. It could then free a
    /// buffer while a copy is still using it.
    pub(crate) fn keep_until_idle(&self) -> Result<()> {
        self.keep(None)
    }

    /// As `keep_until_idle`, and also keeps a `block` that the work uses. If this fails, the block
    /// is leaked, because the work may still be using it.
    pub(super) fn keep(&self, block: Option<Pinned>) -> Result<()> {
        let block = ManuallyDrop::new(block);
        let mut copying = lock(&self.gpu.copying);
        // Release what was kept for copies that have ended. One stream's copies end in order, so
        // the search stops at the first copy that is still running. If the query fails, the copy
        // counts as running, because it may still be using its memory.
        copying.retain(|_, copies| {
            while copies.front().is_some_and(|copy| copy.end.has_passed().unwrap_or(false)) {
                copies.pop_front();
            }
            !copies.is_empty()
        });
        let end = self.mark()?;
        let copy =
            QueuedCopy { end, _stream: self.clone(), _block: ManuallyDrop::into_inner(block) };
        copying.entry(self.raw().addr()).or_default().push_back(copy);
        Ok(())
    }

    /// The GPU that this stream belongs to.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// The `CUstream`.
    pub fn raw(&self) -> *mut c_void {
        self.inner.cu_stream().cast()
    }

    /// An event that passes when the work queued so far is done.
    pub fn mark(&self) -> Result<Event> {
        self.record(Timing::Untimed)
    }

    /// Records an event at the end of the work queued so far. A spare event is reused if the GPU
    /// has one.
    fn record(&self, timing: Timing) -> Result<Event> {
        let flags = match timing {
            Timing::Timed => sys::CUevent_flags::CU_EVENT_DEFAULT,
            Timing::Untimed => sys::CUevent_flags::CU_EVENT_DISABLE_TIMING,
        };
        let spare = lock(self.gpu.spare_events(timing)).pop();
        let event = match spare {
            Some(event) => event,
            None => self.gpu.context.new_event(Some(flags)).doing("make an event")?,
        };
        self.gpu.bind()?;
        // SAFETY: the event and the stream are live, and both belong to the context that `bind` has
        // just made current.
        unsafe { result::event::record(event.cu_event(), self.inner.cu_stream()) }
            .doing("record an event")?;
        Ok(Event { gpu: self.gpu, raw: event.cu_event(), owner: Some(event), timing })
    }

    /// Makes the work queued from now on wait for what is on `other` now.
    pub(crate) fn follow(&self, other: &Self) -> Result<()> {
        if self.raw() == other.raw() {
            return Ok(());
        }
        let event = other.mark()?;
        // SAFETY: the event is live. Recording it again later does not change this wait.
        unsafe { self.wait_for(event.raw) }
    }

    /// Makes the work queued from now on wait for `event`.
    ///
    /// # Safety
    ///
    /// `event` is live.
    pub(super) unsafe fn wait_for(&self, event: sys::CUevent) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        self.gpu.bind()?;
        // SAFETY: the stream is live, and so is the event, by the caller's promise.
        unsafe { result::stream::wait_event(self.inner.cu_stream(), event, flags) }
            .doing("order two streams")
    }

    /// Waits on the host for the work queued so far.
    pub fn drain(&self, wait: &Wait<'_>) -> Result<()> {
        self.mark()?.wait(wait)
    }
}

/// Whether an event notes the time at which it passes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Timing {
    Untimed,
    Timed,
}

/// What is kept until a copy has ended.
#[derive(Debug)]
pub(super) struct QueuedCopy {
    end: Event,
    _stream: DeviceStream,
    _block: Option<Pinned>,
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    gpu: &'static Gpu,
    raw: sys::CUevent,
    /// Owns the event that `raw` refers to. `drop` takes the event out, and adds it to the GPU's
    /// spare events.
    owner: Option<CudaEvent>,
    timing: Timing,
}

// SAFETY: `raw` is the handle of `owner`, and any thread may use a CUDA event.
unsafe impl Send for Event {}
// SAFETY: several threads may use a CUDA event at the same time.
unsafe impl Sync for Event {}

impl Event {
    /// How to wait for a GPU. The GPU cannot wake a sleeping thread, and most waits are short, so a
    /// waiting thread polls for a while before it sleeps.
    pub const PACE: Pace = Pace { spins: 16, patience: Duration::from_micros(500) };

    pub(crate) fn wait(mut self, wait: &Wait<'_>) -> Result<()> {
        wait.until(&mut self)
    }

    pub(crate) fn device(&self) -> Device {
        self.gpu.device()
    }

    /// Whether the stream has reached this point. An error means that the GPU has failed.
    pub fn has_passed(&self) -> Result<bool> {
        self.gpu.bind()?;
        // SAFETY: `owner` keeps the event alive.
        match relaxed(|| unsafe { sys::cuEventQuery(self.raw) }) {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => code.result().doing("run the work on a stream").map(|()| true),
        }
    }
}

impl Awaited for Event {
    fn poll(&mut self) -> Result<Progress> {
        if self.has_passed()? {
            return Ok(Progress::Done);
        }
        Untold::fail_if_streams_are_blocked(self.device())?;
        Ok(Progress::Blocked)
    }

    fn pace(&self) -> Pace {
        Self::PACE
    }

    fn stall(&self) -> String {
        format!("earlier work on a stream of {} has not finished", self.gpu.device())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(event) = self.owner.take() {
            lock(self.gpu.spare_events(self.timing)).push(event);
        }
    }
}

/// Times work on a stream by the GPU's clock.
pub(crate) struct Timer {
    start: Event,
    end: Option<Event>,
}

impl Timer {
    pub fn start(stream: &DeviceStream) -> Result<Self> {
        Ok(Self { start: stream.record(Timing::Timed)?, end: None })
    }

    pub fn stop(&mut self, stream: &DeviceStream) -> Result<()> {
        self.end = Some(stream.record(Timing::Timed)?);
        Ok(())
    }

    /// The time from start to stop, or `None` while the work is still queued.
    pub fn read(&self) -> Result<Option<Duration>> {
        let end = self.end.as_ref().unwrap_or(&self.start);
        if !end.has_passed()? {
            return Ok(None);
        }
        // Look up `cuEventElapsedTime` directly. cudarc's wrapper may call `cuEventElapsedTime_v2`,
        // which drivers before CUDA 12.8 lack.
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        let driver = super::context::driver()?;
        // SAFETY: this is the declaration in `cuda.h`.
        let elapsed = unsafe { driver.get::<Elapsed>("cuEventElapsedTime") };
        let elapsed = elapsed.map_err(Error::backend)?;
        let mut millis = 0.0;
        // SAFETY: both events are live, and `millis` is a place for the result.
        let code = relaxed(|| unsafe { elapsed(&mut millis, self.start.raw, end.raw) });
        code.result().doing("time a call")?;
        // A negative time, which `Duration` cannot hold, counts as zero.
        Ok(Some(Duration::try_from_secs_f32(millis / 1e3).unwrap_or_default()))
    }
}
