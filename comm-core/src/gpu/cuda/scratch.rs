//! Device memory that lives only for some work on one stream.

use cudarc::driver::result;

use super::capture::relaxed;
use super::{DeviceStream, Gpu};
use crate::base::Result;
use crate::gpu::Span;

/// Scratch memory for the work that is queued on one stream between its making and its drop. The
/// allocation and the free are both queued on that stream, so the host does not normally wait for
/// them.
pub struct DeviceScratch<'a> {
    stream: &'a DeviceStream,
    address: u64,
    len: usize,
}

impl Gpu {
    /// Whether this GPU can provide a [`DeviceScratch`], which needs a memory pool. Without a pool,
    /// a free would wait for all of the GPU's work.
    pub fn has_scratch_memory(&self) -> bool {
        self.context.has_async_alloc()
    }
}

impl<'a> DeviceScratch<'a> {
    /// `len` bytes of any content. The GPU must [have scratch memory](Gpu::has_scratch_memory), and
    /// `stream` must not be capturing.
    pub fn new(stream: &'a DeviceStream, len: usize) -> Result<Self> {
        stream.gpu.bind()?;
        let address = super::memory::allocate_or_wait(len, stream, stream)?;
        Ok(Self { stream, address, len })
    }

    /// All the bytes.
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the free is queued on the stream, after any work on these bytes.
        unsafe { Span::new(self.address, self.len) }
    }
}

impl Drop for DeviceScratch<'_> {
    fn drop(&mut self) {
        // Errors are ignored, because a GPU that fails here will run no more work anyway.
        _ = self.stream.gpu.bind();
        // SAFETY: the allocation is this value's own, and only this stream has used it.
        _ = relaxed(|| unsafe { result::free_async(self.address, self.stream.inner.cu_stream()) });
    }
}
