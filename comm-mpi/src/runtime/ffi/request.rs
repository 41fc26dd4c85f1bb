//! Operations in flight, and the memory that they hold.

use std::ffi::c_int;
use std::ops::Range;
use std::time::Duration;

use comm_core::wait::sleep_until;
use comm_core::{Error, Result};
use mpi::ffi;

use super::process::abort_with;
use super::{Address, Comm, call};

/// An operation in flight, or none. Dropping it leaves the operation running.
#[derive(Default)]
pub struct Request {
    raw: Option<ffi::MPI_Request>,
    pub(super) receives: bool,
}

// SAFETY: as for `Comm`.
unsafe impl Send for Request {}

impl Request {
    pub(super) fn begin(
        name: &str,
        function: impl FnOnce(*mut ffi::MPI_Request) -> c_int,
    ) -> Result<Self> {
        // SAFETY: the static is a constant.
        let mut raw = unsafe { ffi::RSMPI_REQUEST_NULL };
        call(name, || function(&mut raw))?;
        Ok(Self { raw: Some(raw), receives: false })
    }

    pub fn is_active(&self) -> bool {
        self.raw.is_some()
    }

    /// Makes progress, and says whether nothing is in flight any more.
    pub fn test(&mut self) -> Result<bool> {
        let Some(raw) = &mut self.raw else { return Ok(true) };
        let mut done = 0;
        // SAFETY: the request is live, since it is forgotten below once MPI has freed it.
        let tested =
            call("MPI_Test", || unsafe { ffi::MPI_Test(raw, &mut done, ffi::RSMPI_STATUS_IGNORE) });
        // SAFETY: the static is a constant.
        if done != 0 || *raw == unsafe { ffi::RSMPI_REQUEST_NULL } {
            self.raw = None;
        }
        tested.map(|()| self.raw.is_none())
    }

    /// Tries to end the operation early, and says whether MPI is done with its memory. A receive that
    /// nothing has matched can be cancelled; a send cannot.
    pub fn recall(&mut self) -> bool {
        if let (Some(raw), true) = (&mut self.raw, std::mem::take(&mut self.receives)) {
            // SAFETY: the request is live.
            _ = call("MPI_Cancel", || unsafe { ffi::MPI_Cancel(raw) });
            sleep_until(Some(Duration::from_millis(100)), || !matches!(self.test(), Ok(false)));
        }
        _ = self.test();
        !self.is_active()
    }
}

/// A buffer of the library's, which can be given up if its transfer never ends.
#[derive(Default)]
pub struct Parcel {
    bytes: Vec<u8>,
    request: Request,
}

impl Parcel {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, request: Request::default() }
    }

    /// The buffer, which is empty while a transfer has it.
    pub fn bytes(&mut self) -> &mut [u8] {
        if self.request.is_active() { &mut [] } else { &mut self.bytes }
    }

    pub fn send(&mut self, comm: Comm, part: Range<usize>, to: Address) -> Result<()> {
        assert!(!self.request.is_active(), "a parcel is in flight");
        // SAFETY: while the request is active, `bytes` hides the buffer and `drop` leaks it.
        self.request = unsafe { comm.send(&self.bytes[part], to) }?;
        Ok(())
    }

    /// Receives a message of any length that fits from `at` on.
    pub fn recv(&mut self, comm: Comm, at: usize, from: Address) -> Result<()> {
        assert!(!self.request.is_active(), "a parcel is in flight");
        // SAFETY: as for `send`.
        self.request = unsafe { comm.recv(&mut self.bytes[at..], from) }?;
        Ok(())
    }

    pub fn test(&mut self) -> Result<bool> {
        self.request.test()
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        if !self.request.recall() {
            std::mem::take(&mut self.bytes).leak();
        }
    }
}

/// A request on borrowed memory. It cannot outlive the borrow, since dropping it while MPI has the
/// memory aborts the job.
#[derive(Default)]
pub struct Loan(pub Request);

impl Loan {
    /// Gets the memory back after `error`, or aborts the job with it.
    pub fn recall_after(&mut self, error: &Error) {
        if !self.0.recall() {
            abort_with(error);
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.0.recall() {
            abort_with(&"a call ended in the middle of a transfer");
        }
    }
}
