//! The CUDA stream that a user gives to `on_stream`.

use std::ffi::c_void;

use super::{DeviceStream, Gpu, RawStream};
use crate::base::{Device, Error, Result};

/// A CUDA stream, for [`on_stream`](crate::Communicator::on_stream).
///
/// With the `cuda` feature, cudarc's `Arc<CudaStream>` converts into a `Stream`. The stream must
/// belong to its device's primary context. If you give the per-thread default stream, each call
/// uses the stream of the thread that makes the call.
#[derive(Clone, Debug)]
pub struct Stream(pub(crate) RawStream);

impl Stream {
    /// Borrows another framework's `CUstream` or `cudaStream_t`. Null is the default stream.
    ///
    /// Fails if `device` is not a GPU of this machine, or without the `cuda` feature.
    ///
    /// # Safety
    ///
    /// `stream` must be a stream of `device`'s primary context. It must outlive the result, its
    /// clones, the work that calls queue on it, and the tensors that those calls return.
    pub unsafe fn from_raw(stream: *mut c_void, device: Device) -> Result<Self> {
        let Device::Cuda(ordinal) = device else {
            return Err(Error::invalid(format!(
                "stream {stream:p} must be on a GPU, not {device}"
            )));
        };
        // SAFETY: the caller's promise.
        Gpu::get(ordinal).map(|gpu| Self(unsafe { gpu.wrap_stream(stream) }))
    }

    /// Returns the stream in the form that calls use. Fails if a call cannot be queued on it now.
    pub(crate) fn checked(&self) -> Result<DeviceStream> {
        DeviceStream::new(&self.0)
    }

    /// If this is the per-thread default stream, returns the ordinary stream that stands in for it.
    pub(super) fn proxy(&self) -> Option<DeviceStream> {
        DeviceStream::proxy_of(&self.0)
    }

    /// Returns a handle that means the same stream on every thread. The handle of the per-thread
    /// default stream means a different stream on each thread, so that handle is replaced with this
    /// thread's proxy.
    pub(crate) fn for_any_thread(&self) -> Self {
        match self.proxy() {
            Some(proxy) => Self(proxy.to_raw()),
            None => self.clone(),
        }
    }
}
