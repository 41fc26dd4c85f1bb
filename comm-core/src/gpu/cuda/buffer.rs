//! Device memory that is lent to a call, and how the call is ordered with its other users.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop, result, sys};

use super::capture::Capture;
use super::context::Doing;
use super::{DeviceStream, Gpu};
use crate::base::{DType, ElementType, Result};
use crate::gpu::{Dependencies, Span};

#[derive(Clone)]
pub(crate) struct DeviceBuffer<'a> {
    gpu: &'static Gpu,
    pub(super) span: Span<'a>,
    /// The stream that orders the buffer's other uses, and its free. A raw view has none.
    home: Option<DeviceStream>,
    /// Where cudarc notes the buffer's last use of this kind, for other streams to wait for.
    /// It comes with the buffer's `CudaContext`.
    last_use: Option<(sys::CUevent, *const CudaContext)>,
    /// Whether cudarc has made `home` wait for that use, as it does for a writer.
    follows_last_use: bool,
    /// Whether it is lent for writing, and safe code can read it as bools.
    gets_bools: bool,
    pub(super) dependencies: Option<&'a Dependencies>,
}

/// What lending one of cudarc's buffers needs.
struct Streams {
    home: DeviceStream,
    /// The buffer's context, if that tracks its uses with events which a call can use.
    tracker: Option<*const CudaContext>,
    /// Takes the waits for those events instead of `home`, where they would spoil a capture.
    spare: Option<DeviceStream>,
}

impl Streams {
    fn of(stream: &Arc<CudaStream>) -> Result<Self> {
        let (home, context) = (DeviceStream::new(stream)?, stream.context());
        let tracks = context.is_managing_stream_synchronization();
        let spare = (tracks && home.capture != Capture::None).then(|| home.gpu.new_stream());
        let tracker = (tracks && spare.is_none()).then_some(Arc::as_ptr(context));
        Ok(Self { home, tracker, spare: spare.transpose()? })
    }

    fn waiter(&self) -> &CudaStream {
        &self.spare.as_ref().unwrap_or(&self.home).inner
    }
}

impl<'a> DeviceBuffer<'a> {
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

    pub fn to_read<T>(slice: &'a impl DevicePtr<T>) -> Result<Box<Self>> {
        let streams = Streams::of(slice.stream())?;
        Self::tracked(&streams, slice.num_bytes(), slice.device_ptr(streams.waiter()))
    }

    pub fn to_write<T>(slice: &'a mut impl DevicePtrMut<T>) -> Result<Box<Self>> {
        let streams = Streams::of(slice.stream())?;
        let mut buffer =
            Self::tracked(&streams, slice.num_bytes(), slice.device_ptr_mut(streams.waiter()))?;
        buffer.follows_last_use = true;
        Ok(buffer)
    }

    /// By now cudarc has made the waiter wait for the uses that it tracks on other streams. Its guard
    /// would note this use at once, and there; `release` does that when and where it is right.
    fn tracked(streams: &Streams, len: usize, buffer: (u64, SyncOnDrop<'_>)) -> Result<Box<Self>> {
        let (address, mut guard) = buffer;
        let last_use = match &mut guard {
            SyncOnDrop::Record(target) => target.take().map(|(event, _)| event.cu_event()),
            SyncOnDrop::Sync(_) => None,
        };
        streams.waiter().context().check_err().doing("order a buffer's earlier uses")?;
        Ok(Box::new(Self {
            gpu: streams.home.gpu,
            // SAFETY: the slice is borrowed for `'a`, and `release` makes its free wait for the call.
            span: unsafe { Span::new(address, len) },
            home: Some(streams.home.clone()),
            last_use: last_use.zip(streams.tracker),
            follows_last_use: false,
            gets_bools: false,
            dependencies: None,
        }))
    }

    /// The stream that the buffer is used on. For a raw view that is the one `given`, if any.
    pub fn own_stream(&self, given: Option<&DeviceStream>) -> DeviceStream {
        self.home.as_ref().or(given).cloned().unwrap_or_else(|| self.gpu.default_stream())
    }

    /// The queued work that its bytes come from. Only a tensor keeps that.
    pub fn dependencies(&self) -> Option<&'a Dependencies> {
        self.dependencies
    }

    /// Whether it has a stream, as all but raw views do.
    pub fn has_stream(&self) -> bool {
        self.home.is_some()
    }

    /// The buffer's own stream, unless `stream` is capturing and that is not. No event may join the two.
    fn ordered_with(
        &self,
        stream: &DeviceStream,
        given: Option<&DeviceStream>,
    ) -> Option<DeviceStream> {
        Some(self.own_stream(given)).filter(|home| home.is_capturing() == stream.is_capturing())
    }

    /// Says what safe code will read in this output.
    pub fn set_dtype(&mut self, dtype: ElementType) {
        self.gets_bools = dtype == DType::Bool && !self.span.is_empty();
    }

    pub fn gets_bools(&self) -> bool {
        self.gets_bools
    }

    /// Follows a backend's writes on `stream`, which may be of any bytes.
    pub fn make_valid(&self, stream: &DeviceStream) -> Result<()> {
        if self.gets_bools { stream.normalise_bools(self.span) } else { Ok(()) }
    }

    /// Makes `stream` wait for the buffer's earlier uses.
    pub fn acquire(&self, stream: &DeviceStream, given: Option<&DeviceStream>) -> Result<()> {
        self.ordered_with(stream, given).map_or(Ok(()), |home| stream.follow(&home))
    }

    /// Makes the buffer's later uses, and its free, wait for what is on `stream` now.
    pub fn release(&self, stream: &DeviceStream, given: Option<&DeviceStream>) -> Result<()> {
        let Some(home) = self.ordered_with(stream, given) else { return Ok(()) };
        let Some((event, context)) = self.last_use else { return home.follow(stream) };
        // SAFETY: the event belongs to the slice, which is still borrowed. The wait keeps an earlier
        // reader on a third stream from being forgotten.
        unsafe {
            if !self.follows_last_use {
                stream.wait_for(event)?;
            }
            result::event::record(event, stream.inner.cu_stream()).doing("record an event")?;
        }
        // The event is enough, and leaves the buffer's own stream free to overlap with the call, as
        // long as cudarc waits for it, which it does while the buffer's `CudaContext` has a stream.
        let waits = [stream.inner.context(), &self.gpu.context].map(|c| Arc::as_ptr(c) == context);
        if waits.contains(&true) { Ok(()) } else { home.follow(stream) }
    }
}
