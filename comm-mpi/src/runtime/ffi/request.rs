//! Non-blocking operations, and the memory that they hold.

use std::ffi::c_int;
use std::ops::Range;
use std::time::Duration;

use comm_core::wait::{Awaited, Pace, Progress, sleep_until};
use comm_core::{Error, Result};
use mpi::ffi;

use super::{Address, abort_with, call};

/// An operation in flight, or none. Dropping it leaves the operation running.
#[derive(Default)]
pub struct Request {
    raw: Option<ffi::MPI_Request>,
    is_receive: bool,
}

// SAFETY: as for `Comm`.
unsafe impl Send for Request {}

impl Request {
    pub(super) fn start(
        name: &str,
        function: impl FnOnce(*mut ffi::MPI_Request) -> c_int,
    ) -> Result<Self> {
        // SAFETY: the static is a constant.
        let mut raw = unsafe { ffi::RSMPI_REQUEST_NULL };
        call(name, || function(&mut raw))?;
        Ok(Self { raw: Some(raw), is_receive: false })
    }

    /// # Safety
    ///
    /// `bytes` must stay in place and unchanged while the request is active.
    pub unsafe fn send(&mut self, bytes: &[u8], to: Address) -> Result<()> {
        let (data, len, rank) = (bytes.as_ptr().cast(), self.count(bytes)?, to.rank as c_int);
        // SAFETY: the handle is live, and the caller vouches for the memory.
        *self = Self::start("MPI_Isend", |raw| unsafe {
            ffi::MPI_Isend(data, len, ffi::RSMPI_UINT8_T, rank, to.tag, to.comm.0, raw)
        })?;
        Ok(())
    }

    /// # Safety
    ///
    /// `room` must stay in place and untouched while the request is active.
    pub unsafe fn recv(&mut self, room: &mut [u8], from: Address) -> Result<()> {
        let (len, data, rank) = (self.count(room)?, room.as_mut_ptr().cast(), from.rank as c_int);
        // SAFETY: the handle is live, and the caller vouches for the memory.
        *self = Self::start("MPI_Irecv", |raw| unsafe {
            ffi::MPI_Irecv(data, len, ffi::RSMPI_UINT8_T, rank, from.tag, from.comm.0, raw)
        })?;
        self.is_receive = true;
        Ok(())
    }

    fn count(&self, bytes: &[u8]) -> Result<c_int> {
        assert!(!self.is_active(), "the request is in use");
        c_int::try_from(bytes.len()).map_err(|_| Error::backend("a segment is too long for MPI"))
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

    /// Tries to end the operation early, and says whether MPI is done with its memory. Only an
    /// unmatched receive can be cancelled.
    pub fn cancel(&mut self) -> bool {
        if let (Some(raw), true) = (&mut self.raw, std::mem::take(&mut self.is_receive)) {
            // SAFETY: the request is live.
            _ = call("MPI_Cancel", || unsafe { ffi::MPI_Cancel(raw) });
            sleep_until(Some(Duration::from_millis(100)), || !matches!(self.test(), Ok(false)));
        }
        _ = self.test();
        !self.is_active()
    }
}

/// For one of MPI's own collectives.
impl Awaited for Request {
    fn poll(&mut self) -> Result<Progress> {
        Ok(Progress::of(self.test()?, false))
    }

    fn pace(&self) -> Pace {
        Pace { spins: 0, patience: Duration::from_millis(10) }
    }

    fn stall(&self) -> String {
        "not every rank of the MPI communicator has joined".to_owned()
    }
}

/// A request that owns its buffer, and so can be abandoned if the peer never comes.
#[derive(Default)]
pub struct OwnedRequest {
    bytes: Vec<u8>,
    request: Request,
}

impl OwnedRequest {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, request: Request::default() }
    }

    /// The buffer, which is empty while MPI has it.
    pub fn bytes(&mut self) -> &mut [u8] {
        if self.request.is_active() { &mut [] } else { &mut self.bytes }
    }

    pub fn send(&mut self, part: Range<usize>, to: Address) -> Result<()> {
        // SAFETY: while the request is active, `bytes` hides the buffer and `drop` leaks it.
        unsafe { self.request.send(&self.bytes[part], to) }
    }

    /// Receives a message of any length that fits from `at` on.
    pub fn recv(&mut self, at: usize, from: Address) -> Result<()> {
        // SAFETY: as for `send`.
        unsafe { self.request.recv(&mut self.bytes[at..], from) }
    }

    pub fn test(&mut self) -> Result<bool> {
        self.request.test()
    }
}

impl Drop for OwnedRequest {
    fn drop(&mut self) {
        if !self.request.cancel() {
            std::mem::take(&mut self.bytes).leak();
        }
    }
}

/// A request on borrowed memory. It cannot outlive the borrow, even in a panic: dropping it while MPI
/// has the memory aborts the job.
#[derive(Default)]
pub struct BorrowedRequest(pub Request);

impl Drop for BorrowedRequest {
    fn drop(&mut self) {
        if !self.0.cancel() {
            abort_with(&"a call ended in the middle of a transfer");
        }
    }
}
