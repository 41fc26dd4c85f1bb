//! Device memory that is lent to a call, and how the call is ordered with its other users.

use std::sync::Arc;

use cudarc::driver::{DevicePtr, DevicePtrMut, SyncOnDrop, result, sys};

use super::context::Doing;
use super::{DeviceStream, Gpu};
use crate::base::Result;
use crate::gpu::Span;

#[derive(Clone)]
pub(crate) struct DeviceBuffer<'a> {
    gpu: &'static Gpu,
    pub(super) span: Span<'a>,
    /// The stream that orders the buffer's other uses, and its free. A raw view has none.
    home: Option<DeviceStream>,
    /// Where cudarc notes the buffer's last use of this kind, for other streams to wait for.
    last_use: Option<sys::CUevent>,
}

impl<'a> DeviceBuffer<'a> {
    /// # Safety
    ///
    /// These bytes are on `gpu`, and stay allocated for `'a` and until work queued on them is done.
    pub unsafe fn raw(gpu: &'static Gpu, address: u64, len: usize) -> Box<Self> {
        // SAFETY: the caller's promise.
        let span = unsafe { Span::new(address, len) };
        Box::new(Self { gpu, span, home: None, last_use: None })
    }

    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub fn span(&self) -> Span<'a> {
        self.span
    }

    pub fn to_read<T>(slice: &'a impl DevicePtr<T>) -> Result<Box<Self>> {
        let home = DeviceStream::new(slice.stream())?;
        Self::tracked(&home, slice.num_bytes(), slice.device_ptr(&home.inner))
    }

    pub fn to_write<T>(slice: &'a mut impl DevicePtrMut<T>) -> Result<Box<Self>> {
        let home = DeviceStream::new(slice.stream())?;
        Self::tracked(&home, slice.num_bytes(), slice.device_ptr_mut(&home.inner))
    }

    /// By now cudarc has made `home` wait for the uses that it tracks on other streams. Its guard
    /// would note this use at once, and on `home`; `release` does that when and where it is right.
    fn tracked(
        home: &DeviceStream,
        len: usize,
        buffer: (u64, SyncOnDrop<'_>),
    ) -> Result<Box<Self>> {
        let ((address, mut guard), context) = (buffer, home.inner.context());
        let last_use = match &mut guard {
            SyncOnDrop::Record(target) => target.take().map(|(event, _)| event.cu_event()),
            SyncOnDrop::Sync(_) => None,
        };
        context.check_err().doing("order a buffer's earlier uses")?;
        Ok(Box::new(Self {
            gpu: home.gpu,
            // SAFETY: the slice is borrowed for `'a`, and `release` makes its free wait for the call.
            span: unsafe { Span::new(address, len) },
            home: Some(home.clone()),
            last_use: last_use.filter(|_| context.is_managing_stream_synchronization()),
        }))
    }

    /// The stream that the buffer is used on. For a raw view that is the one `given`, if any.
    pub fn own_stream(&self, given: Option<&DeviceStream>) -> DeviceStream {
        self.home.as_ref().or(given).cloned().unwrap_or_else(|| self.gpu.default_stream())
    }

    /// Makes `stream` wait for the buffer's earlier uses.
    pub fn acquire(&self, stream: &DeviceStream, given: Option<&DeviceStream>) -> Result<()> {
        stream.follow(&self.own_stream(given))
    }

    /// Makes the buffer's later uses, and its free, wait for what is on `stream` now.
    pub fn release(&self, stream: &DeviceStream, given: Option<&DeviceStream>) -> Result<()> {
        let home = self.own_stream(given);
        let Some(event) = self.last_use else { return home.follow(stream) };
        // SAFETY: the event belongs to the slice, which is still borrowed. The wait keeps an earlier
        // reader on a third stream from being forgotten.
        unsafe {
            stream.wait_for(event)?;
            result::event::record(event, stream.inner.cu_stream()).doing("record an event")?;
        }
        // The event is enough, and leaves the buffer's own stream free to overlap with the call, as
        // long as cudarc waits for it, which it does while the buffer's `CudaContext` has a stream.
        let context = home.inner.context();
        let waits = [stream.inner.context(), &self.gpu.context].map(|c| Arc::ptr_eq(c, context));
        if waits.contains(&true) { Ok(()) } else { home.follow(stream) }
    }
}
