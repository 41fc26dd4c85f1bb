//! The conversions between cudarc's types and ours.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DeviceSlice};

use super::tensor::{Memory, access_error, unshare};
use super::{Buffer, BufferMut, Input, Layout, Output, Source, Tensor};
use crate::base::{ElementType, Plain, Result};
use crate::gpu::{DeviceBuffer, Stream};

macro_rules! readable {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Plain> Buffer for $type {
            fn lend(&self) -> Result<Input<'_>> {
                let layout = Layout::new(ElementType::of::<T>(), DeviceSlice::len(self), None);
                Ok(Input { layout, memory: Source::Device(DeviceBuffer::to_read(self)?) })
            }

            fn stream_for_calls(&self) -> Option<Stream> {
                Some(Stream(DeviceSlice::stream(self).clone()))
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Plain> BufferMut for $type {
            fn lend_mut(&mut self) -> Result<Output<'_>> {
                let layout = Layout::new(ElementType::of::<T>(), DeviceSlice::len(self), None);
                Ok(Output::typed(layout, DeviceBuffer::to_write(self)?))
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);

impl Tensor {
    /// Returns a view of the elements for kernels to read. Fails unless they are `T`s on a GPU.
    ///
    /// Work on the view's own stream, and work that cudarc orders, sees what earlier calls have
    /// written. This method does not wait for those calls, but returns an error if one of them has
    /// already failed. If one of them fails later, its stream stays blocked until a call has
    /// returned the error, as for any cudarc buffer.
    pub fn as_cuda_view<T: Plain>(&self) -> Result<CudaView<'_, T>> {
        let mut view = None;
        if let Some(memory) = self.device_memory() {
            memory.expose()?;
            if self.dtype == ElementType::of::<T>() {
                view = memory.view();
            }
        }
        view.ok_or_else(|| access_error::<T>(self.dtype, self.device()))
    }

    /// As [`as_cuda_view`](Self::as_cuda_view), for kernels to write.
    pub fn as_cuda_view_mut<T: Plain>(&mut self) -> Result<CudaViewMut<'_, T>> {
        if let Some(memory) = self.device_memory() {
            memory.expose()?;
        }
        let dtype = self.dtype;
        let device = self.device();
        let view = match &mut self.memory {
            Memory::Device(memory) if dtype == ElementType::of::<T>() => {
                unshare(memory)?.view_mut()
            }
            _ => None,
        };
        view.ok_or_else(|| access_error::<T>(dtype, device))
    }
}

impl From<Arc<CudaStream>> for Stream {
    fn from(stream: Arc<CudaStream>) -> Self {
        Self(stream)
    }
}
