//! Keeps bools on a GPU at 0 or 1. cudarc copies them into a `Vec<bool>` in safe code, and what NCCL writes
//! can be any byte: with checks off, or when it is aborted.
//!
//! A kernel does that. Where the kernels cannot be used, the bytes pass through a host function instead. The
//! caller waits for neither.

use std::ffi::c_void;

use cudarc::driver::sys::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};
use cudarc::driver::{DriverError, result};

use super::context::Doing;
use super::{DeviceStream, Pinned};
use crate::base::{DType, ReduceOp, Result};
use crate::gpu::{KernelCall, Span};
use crate::kernel::Reduction;

const PIECE_BYTES: usize = 256 << 10;

/// The host function that sets each byte of `piece` to 0 or 1.
///
/// # Safety
///
/// `piece` is `PIECE_BYTES` that nothing else is using.
unsafe extern "C" fn normalise(piece: *mut c_void) {
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts_mut(piece.cast::<u8>(), PIECE_BYTES) };
    for byte in bytes {
        *byte = u8::from(*byte != 0);
    }
}

impl DeviceStream {
    /// Queues work that sets each byte that is not 0 to 1. If that fails, it tries to set them all to 0.
    pub(super) fn normalise_bools(&self, bools: Span<'_>) -> Result<()> {
        let queued = match self.gpu.kernels() {
            Ok(kernels) => {
                // A fold of one operand only loads it and stores it.
                let reduction = Reduction::new(DType::Bool, ReduceOp::BitOr, 1)?;
                kernels.launch(KernelCall::fold_packed(reduction, bools, bools), self)
            }
            Err(_) => self.normalise_on_the_host(bools),
        };
        if queued.is_err() {
            let stream = self.inner.cu_stream();
            // SAFETY: the span outlasts the work that is queued on it.
            _ = unsafe { result::memset_d8_async(bools.address(), 0, bools.len(), stream) };
        }
        queued
    }

    fn normalise_on_the_host(&self, bools: Span<'_>) -> Result<()> {
        self.gpu.bind()?;
        let mut block = Pinned::new(self.gpu, PIECE_BYTES)?;
        let piece = block.bytes().as_mut_ptr();
        let stream = self.inner.cu_stream();
        let queue_pieces = || -> std::result::Result<(), DriverError> {
            for start in (0..bools.len()).step_by(PIECE_BYTES) {
                let part = bools.slice(start..bools.len().min(start + PIECE_BYTES));
                // SAFETY: the span outlasts the work that is queued on it, and the block is kept below
                // until then. Only this stream uses it meanwhile, a step at a time.
                unsafe {
                    cuMemcpyDtoHAsync_v2(piece.cast(), part.address(), part.len(), stream)
                        .result()?;
                    result::stream::launch_host_function(stream, normalise, piece.cast())?;
                    cuMemcpyHtoDAsync_v2(part.address(), piece.cast(), part.len(), stream)
                        .result()?;
                }
            }
            Ok(())
        };
        let queued = queue_pieces();
        self.keep(Some(block))?;
        queued.doing("set bools to 0 or 1")
    }
}
