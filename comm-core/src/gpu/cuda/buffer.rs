//! Device memory that is lent to a call, and how the call is ordered with its other users.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop, result, sys};

use super::capture::Capture;
use super::error::Doing;
use super::{DeviceStream, Gpu};
use crate::base::{DType, ElementType, Result};
use crate::gpu::{Dependencies, Span};

#[derive(Clone)]
pub(crate) struct DeviceBuffer<'a> {
    gpu: &'static Gpu,
    pub(super) span: Span<'a>,
    /// The stream that orders the buffer's other uses, and its free. `None` for a raw view, which
    /// has no stream.
    home: Option<DeviceStream>,
    /// `None` if cudarc does not track the buffer's uses with events.
    last_use: Option<LastUse>,
    /// Whether cudarc has made `home` wait for `last_use`, as it does for a writer.
    follows_last_use: bool,
    /// True if the buffer is lent for writing, and safe code can later read its bytes as bools.
    gets_bools: bool,
    pub(super) dependencies: Option<&'a Dependencies>,
}

/// How cudarc tracks the last use of a buffer.
#[derive(Clone, Copy)]
struct LastUse {
    /// The event of the last read if the buffer is lent for reading, and otherwise of the last
    /// write. cudarc makes other streams wait for this event.
    event: sys::CUevent,
    /// The buffer's context. This pointer is only compared.
    context: *const CudaContext,
}

/// The streams that are involved when one of cudarc's buffers is lent to a call.
struct Streams {
    home: DeviceStream,
    /// The buffer's context, if the context tracks the buffer's uses with events and no graph
    /// capture prevents a call from using those events.
    tracker: Option<*const CudaContext>,
    /// A throwaway stream, made only if `home` is affected by a graph capture. When a buffer is
    /// borrowed, cudarc makes a stream wait for the buffer's events. Such a wait on `home` would
    /// invalidate the capture, so cudarc is given this stream instead.
    spare: Option<DeviceStream>,
}

impl Streams {
    fn of(stream: &Arc<CudaStream>) -> Result<Self> {
        let home = DeviceStream::new(stream)?;
        let context = stream.context();
        if !context.is_managing_stream_synchronization() {
            Ok(Self { home, tracker: None, spare: None })
        } else if home.capture == Capture::None {
            Ok(Self { home, tracker: Some(Arc::as_ptr(context)), spare: None })
        } else {
            Ok(Self { spare: Some(home.gpu.new_stream()?), home, tracker: None })
        }
    }

    /// The stream that cudarc is to make wait for the buffer's earlier uses.
    fn waiter(&self) -> &CudaStream {
        &self.spare.as_ref().unwrap_or(&self.home).inner
    }
}

impl<'a> DeviceBuffer<'a> {
    /// Lends a raw view: memory that another framework owns, and that has no stream of its own.
    ///
    /// # Safety
    ///
    /// These bytes are on `gpu`, and stay allocated for `'a` and until work queued on them is done.
    pub unsafe fn raw(gpu: &'static Gpu, address: u64, len: usize) -> Box<Self> {
        // SAFETY: the caller's promise.
        let span = unsafe { Span::new(address, len) };
        Box::new(Self {
            gpu,
            span,
            home: None,
            last_use: None,
            follows_last_use: false,
            gets_bools: false,
            dependencies: None,
        })
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub fn span(&self) -> Span<'a> {
        self.span
    }

    /// Lends one of cudarc's buffers to a call, for reading.
    pub fn to_read<T>(slice: &'a impl DevicePtr<T>) -> Result<Box<Self>> {
        let streams = Streams::of(slice.stream())?;
        Self::tracked(&streams, slice.num_bytes(), slice.device_ptr(streams.waiter()))
    }

    /// Lends one of cudarc's buffers to a call, for writing.
    pub fn to_write<T>(slice: &'a mut impl DevicePtrMut<T>) -> Result<Box<Self>> {
        let streams = Streams::of(slice.stream())?;
        let mut buffer =
            Self::tracked(&streams, slice.num_bytes(), slice.device_ptr_mut(streams.waiter()))?;
        buffer.follows_last_use = true;
        Ok(buffer)
    }

    /// Makes a `DeviceBuffer` from the address and the guard that cudarc has returned.
    ///
    /// When the guard is dropped, it would record an event to mark the end of this use. That would
    /// be too early, since the call is not queued yet, and on the wrong stream. So this function
    /// takes the event out of the guard, and `release` records the event later.
    fn tracked(streams: &Streams, len: usize, buffer: (u64, SyncOnDrop<'_>)) -> Result<Box<Self>> {
        let (address, mut guard) = buffer;
        let mut last_use = None;
        if let SyncOnDrop::Record(target) = &mut guard
            && let Some((event, _stream)) = target.take()
            && let Some(context) = streams.tracker
        {
            last_use = Some(LastUse { event: event.cu_event(), context });
        }
        streams.waiter().context().check_err().doing("order a buffer's earlier uses")?;
        Ok(Box::new(Self {
            gpu: streams.home.gpu,
            // SAFETY: the slice is borrowed for `'a`, and `release` makes its free wait for the
            // call.
            span: unsafe { Span::new(address, len) },
            home: Some(streams.home.clone()),
            last_use,
            follows_last_use: false,
            gets_bools: false,
            dependencies: None,
        }))
    }

    /// The stream that the buffer is used on. A raw view has no stream of its own, so it uses the
    /// `given` stream, or else the default stream.
    pub fn own_stream(&self, given: Option<&DeviceStream>) -> DeviceStream {
        self.home.as_ref().or(given).cloned().unwrap_or_else(|| self.gpu.default_stream())
    }

    /// The queued work that the buffer's bytes come from, or `None` if the buffer is not a tensor.
    pub fn dependencies(&self) -> Option<&'a Dependencies> {
        self.dependencies
    }

    /// Whether the buffer has a stream of its own. Only raw views do not.
    pub fn has_stream(&self) -> bool {
        self.home.is_some()
    }

    /// The buffer's own stream, if it can be ordered with `stream`. CUDA allows no event between a
    /// stream that is capturing a graph and one that is not.
    fn ordered_with(
        &self,
        stream: &DeviceStream,
        given: Option<&DeviceStream>,
    ) -> Option<DeviceStream> {
        let home = self.own_stream(given);
        if home.is_capturing() == stream.is_capturing() { Some(home) } else { None }
    }

    /// Notes the dtype with which safe code will read this output.
    pub fn set_dtype(&mut self, dtype: ElementType) {
        self.gets_bools = dtype == DType::Bool && !self.span.is_empty();
    }

    pub fn gets_bools(&self) -> bool {
        self.gets_bools
    }

    /// Makes the elements valid after a backend has written arbitrary bytes to them on `stream`.
    /// Does nothing unless the elements are bools.
    pub fn make_valid(&self, stream: &DeviceStream) -> Result<()> {
        if self.gets_bools { stream.normalise_bools(self.span) } else { Ok(()) }
    }

    /// Makes `stream` wait for the buffer's earlier uses.
    pub fn acquire(&self, stream: &DeviceStream, given: Option<&DeviceStream>) -> Result<()> {
        let Some(home) = self.ordered_with(stream, given) else { return Ok(()) };
        stream.follow(&home)
    }

    /// Makes the buffer's later uses, and its free, wait for what is on `stream` now.
    pub fn release(&self, stream: &DeviceStream, given: Option<&DeviceStream>) -> Result<()> {
        let Some(home) = self.ordered_with(stream, given) else { return Ok(()) };
        let Some(LastUse { event, context }) = self.last_use else { return home.follow(stream) };
        // SAFETY: the event belongs to the slice, which is still borrowed.
        //
        // Recording the event again replaces the earlier use that it marks, which may be a read on
        // a third stream. So `stream` first waits for the event, and the new record covers both
        // uses.
        unsafe {
            if !self.follows_last_use {
                stream.wait_for(event)?;
            }
            result::event::record(event, stream.inner.cu_stream()).doing("record an event")?;
        }
        // cudarc makes the buffer's next use wait for the event, but only while the buffer's
        // `CudaContext` has a live stream. It certainly has one if it is the context of `stream`,
        // or the library's own context. In those cases the event is enough, and the buffer's own
        // stream can overlap with the call. Otherwise the buffer's own stream must wait for the
        // call.
        let is_event_enough = Arc::as_ptr(stream.inner.context()) == context
            || Arc::as_ptr(&self.gpu.context) == context;
        if is_event_enough { Ok(()) } else { home.follow(stream) }
    }
}
