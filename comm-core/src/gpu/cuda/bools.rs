//! Keeps bools on a GPU at 0 or 1. cudarc copies them into a `Vec<bool>` in safe code, and what NCCL writes
//! can be any byte: with checks off, or when it is aborted.
//!
//! The library has no kernels, so the bytes pass through a host function. The host does not wait for it.

use std::ffi::c_void;

use cudarc::driver::sys::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};
use cudarc::driver::{DriverError, result};

use super::context::Doing;
use super::{DeviceStream, Pinned};
use crate::base::Result;
use crate::gpu::Span;

const PIECE_BYTES: usize = 256 << 10;

/// # Safety
///
/// `piece` is `PIECE_BYTES` that nothing else is using.
unsafe extern "C" fn normalise(piece: *mut c_void) {
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts_mut(piece.cast::<u8>(), PIECE_BYTES) };
    bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
}

impl DeviceStream {
    /// Queues what sets each byte that is not 0 to 1 or, failing that, all of them to 0.
    pub(super) fn normalise_bools(&self, bools: Span<'_>) -> Result<()> {
        let stream = self.inner.cu_stream();
        let block = self.gpu.bind().and_then(|()| Pinned::new(self.gpu, PIECE_BYTES));
        let queued = block.and_then(|mut block| {
            let piece = block.bytes().as_mut_ptr();
            let pass = |at: usize| {
                let part = bools.slice(at..bools.len().min(at + PIECE_BYTES));
                // SAFETY: the span outlasts the work that is queued on it, and the block is kept below
                // until then. Only this stream uses it meanwhile, a step at a time.
                unsafe {
                    cuMemcpyDtoHAsync_v2(piece.cast(), part.address(), part.len(), stream)
                        .result()?;
                    result::stream::launch_host_function(stream, normalise, piece.cast())?;
                    cuMemcpyHtoDAsync_v2(part.address(), piece.cast(), part.len(), stream)
                        .result()?;
                }
                Ok::<_, DriverError>(())
            };
            let passed = (0..bools.len()).step_by(PIECE_BYTES).try_for_each(pass);
            self.keep(Some(block)).and(passed.doing("set bools to 0 or 1"))
        });
        queued.inspect_err(|_| {
            // SAFETY: the span outlasts the work that is queued on it.
            _ = unsafe { result::memset_d8_async(bools.address(), 0, bools.len(), stream) };
        })
    }
}
