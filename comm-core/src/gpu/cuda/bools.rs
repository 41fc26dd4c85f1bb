//! Keeps bools on a GPU at 0 or 1. Safe code can have cudarc copy them into a `Vec<bool>`, where
//! any other value is undefined behaviour. But NCCL can write any byte if checks are off, or if its
//! work is aborted.
//!
//! Normally a kernel sets the bytes to 0 or 1. Where the library's kernels cannot be used, the
//! bytes pass through a host function that is queued on the stream. In neither case does the caller
//! wait.

use std::ffi::c_void;

use cudarc::driver::sys::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};
use cudarc::driver::{DriverError, result};

use super::error::Doing;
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
    /// Queues work that replaces each nonzero byte of `bools` with 1. If that work cannot be
    /// queued, this tries to zero all the bytes, so that they are at least valid bools.
    pub(super) fn normalise_bools(&self, bools: Span<'_>) -> Result<()> {
        let queued = match self.gpu.kernels() {
            Ok(kernels) => {
                // A fold of a single operand just loads and stores each element, and loading a bool
                // turns it into 0 or 1.
                let reduction = Reduction::new(DType::Bool, ReduceOp::BitOr, 1)?;
                kernels.launch(KernelCall::fold_packed(reduction, bools, bools), self)
            }
            Err(_) => self.normalise_on_the_host(bools),
        };
        if queued.is_err() {
            // If zeroing fails too, the caller still gets the first error.
            let stream = self.inner.cu_stream();
            // SAFETY: the span outlasts the work that is queued on it.
            _ = unsafe { result::memset_d8_async(bools.address(), 0, bools.len(), stream) };
        }
        queued
    }

    /// The fallback of `normalise_bools`. For each piece of `bools`, this queues a copy to pinned
    /// host memory, the host function `normalise`, and a copy back.
    fn normalise_on_the_host(&self, bools: Span<'_>) -> Result<()> {
        self.gpu.bind()?;
        let mut block = Pinned::new(self.gpu, PIECE_BYTES)?;
        let piece = block.bytes().as_mut_ptr();
        let stream = self.inner.cu_stream();
        let queue_pieces = || -> std::result::Result<(), DriverError> {
            for start in (0..bools.len()).step_by(PIECE_BYTES) {
                let part = bools.slice(start..bools.len().min(start + PIECE_BYTES));
                // SAFETY: the span outlasts the work that is queued on it, and `self.keep` below
                // holds `block` until that work is done. Meanwhile only this stream uses `block`,
                // and a stream runs one step at a time.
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
