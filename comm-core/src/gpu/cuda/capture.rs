//! Graph capture: whether a stream is in one, and how to stay clear of it. A call that CUDA forbids
//! during a capture does not just fail: the capture is lost too.

use cudarc::driver::{CudaStream, DriverError, sys};

use super::error::Doing;
use crate::base::{Error, Result};

/// Whether a stream was capturing a graph when it was given to a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Capture {
    None,
    Active,
    /// The stream is the default stream, and cannot be used now because a stream that it would wait
    /// for is capturing.
    Blocked,
}

impl Capture {
    pub fn of(stream: &CudaStream) -> Result<Self> {
        use sys::CUstreamCaptureStatus as Status;
        let status = stream.capture_status();
        if status == Err(DriverError(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)) {
            return Ok(Self::Blocked);
        }
        match status.doing("look at a stream")? {
            Status::CU_STREAM_CAPTURE_STATUS_NONE => Ok(Self::None),
            Status::CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(Self::Active),
            _ => Err(Error::invalid(
                "an earlier error has invalidated a stream's CUDA graph capture",
            )),
        }
    }
}

/// Runs `call` with this thread in CUDA's relaxed capture mode. In the default mode, a query, a
/// synchronize, an allocation or a free is forbidden while any thread is capturing a graph. `call`
/// must not use a stream that is capturing.
pub(super) fn relaxed<T>(call: impl FnOnce() -> T) -> T {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    let mut swap_modes = || {
        // SAFETY: the driver is loaded, and `mode` holds a valid mode. The driver swaps it with the
        // thread's current mode, which is valid too.
        _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    };
    swap_modes();
    let value = call();
    swap_modes();
    value
}
