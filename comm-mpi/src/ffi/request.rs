//! Non-blocking operations, and the memory that they hold.

use std::ffi::c_int;
use std::sync::Mutex;
use std::time::Duration;

use comm_core::base::lock;
use comm_core::wait::{Awaited, Pace, Progress};
use comm_core::{Error, Result};

use super::{Address, Handle, Private, Status, Table, call, table};

const MPI_SUCCESS: c_int = 0;

/// An operation in flight, or one that has ended. Dropping it leaves the operation running.
pub struct Request {
    /// MPI's handle, or `None` once the operation has ended and MPI has freed the handle.
    raw: Option<Handle>,
    /// The communicator, if this is a receive.
    receiver: Option<Private>,
    /// True once `MPI_Cancel` has been called. `test` must then ask whether the cancel succeeded.
    is_cancelling: bool,
}

/// The length of `bytes` as an MPI count. Fails if it does not fit in an `int`.
fn count(bytes: &[u8]) -> Result<c_int> {
    c_int::try_from(bytes.len()).map_err(|_| Error::backend("a segment is too long for MPI"))
}

impl Request {
    /// Starts a non-blocking operation. `function` calls the MPI function `name`, and is given the
    /// place where MPI must write the request's handle.
    pub(super) fn start(
        name: &str,
        function: impl FnOnce(&Table, *mut Handle) -> c_int,
    ) -> Result<Self> {
        let mut raw = table().constants.request_null;
        call(name, |mpi| function(mpi, &mut raw))?;
        Ok(Self { raw: Some(raw), receiver: None, is_cancelling: false })
    }

    /// Starts an `MPI_Isend` of `bytes`.
    ///
    /// # Safety
    ///
    /// `bytes` must stay in place and unchanged until the request has ended.
    pub unsafe fn send(bytes: &[u8], to: Address) -> Result<Self> {
        let Address { comm, rank, tag } = to;
        let len = count(bytes)?;
        let data = bytes.as_ptr().cast();
        // SAFETY: a private communicator is never freed, and the caller keeps `bytes` in place and
        // unchanged until the request has ended.
        let request = Self::start("MPI_Isend", |mpi, raw| unsafe {
            mpi.MPI_Isend(data, len, mpi.constants.uint8, rank as c_int, tag, comm.handle, raw)
        })?;
        comm.add_unmatched(1);
        Ok(request)
    }

    /// Starts an `MPI_Irecv` into `buffer`.
    ///
    /// # Safety
    ///
    /// `buffer` must stay in place and untouched until the request has ended.
    pub unsafe fn recv(buffer: &mut [u8], from: Address) -> Result<Self> {
        let Address { comm, rank, tag } = from;
        let len = count(buffer)?;
        let data = buffer.as_mut_ptr().cast();
        // SAFETY: a private communicator is never freed, and the caller keeps `buffer` in place and
        // untouched until the request has ended.
        let request = Self::start("MPI_Irecv", |mpi, raw| unsafe {
            mpi.MPI_Irecv(data, len, mpi.constants.uint8, rank as c_int, tag, comm.handle, raw)
        })?;
        comm.add_unmatched(-1);
        Ok(Self { receiver: Some(comm), ..request })
    }

    /// Calls `MPI_Test`, and returns true if the operation has ended. After a
    /// [`cancel`](Self::cancel), it also asks MPI whether the receive was really cancelled, to keep
    /// the communicator's count of unmatched messages right.
    pub fn test(&mut self) -> Result<bool> {
        let Some(raw) = &mut self.raw else { return Ok(true) };
        let mut is_done = 0;
        let mut is_cancelled = 0;
        let mut status = Status::default();
        // SAFETY: `raw` is a live request, because `self.raw` is cleared below as soon as MPI has
        // freed the request. The other pointers are to locals.
        let tested = call("MPI_Test", |mpi| unsafe {
            if !self.is_cancelling {
                return mpi.MPI_Test(raw, &mut is_done, mpi.constants.status_ignore as *mut Status);
            }
            let code = mpi.MPI_Test(raw, &mut is_done, &mut status);
            if code != MPI_SUCCESS || is_done == 0 {
                return code;
            }
            mpi.MPI_Test_cancelled(&status, &mut is_cancelled)
        });
        // A cancelled receive has matched no send, so this undoes the subtraction in `recv`.
        if is_cancelled != 0
            && let Some(comm) = self.receiver
        {
            comm.add_unmatched(1);
        }
        // MPI may free a request even when it reports an error. So the handle is cleared first, and
        // the error is returned afterwards.
        if is_done != 0 || *raw == table().constants.request_null {
            self.raw = None;
        }
        tested?;
        Ok(self.raw.is_none())
    }

    /// Asks MPI to cancel a receive, which succeeds only if no message has matched the receive yet.
    /// Does nothing for any other operation. The request must still be tested until it ends.
    pub fn cancel(&mut self) {
        if self.receiver.is_some()
            && let Some(raw) = &mut self.raw
        {
            // An error from `MPI_Cancel` is ignored, because the caller must test the request until
            // it ends in any case.
            self.is_cancelling = true;
            // SAFETY: the request is live.
            _ = call("MPI_Cancel", |mpi| unsafe { mpi.MPI_Cancel(raw) });
        }
    }

    /// Makes progress, and returns true if MPI no longer uses the memory. Unlike `test`, it ignores
    /// errors.
    pub fn has_ended(&mut self) -> bool {
        _ = self.test();
        self.raw.is_none()
    }
}

/// This lets a [`Wait`](comm_core::wait::Wait) wait for one of MPI's own collectives.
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

/// A sum over a communicator's ranks, by MPI's own all-reduce.
pub struct Sum {
    request: Request,
    /// The input and the output. They are leaked, because a collective cannot be cancelled, and MPI
    /// may go on using them after the `Sum` is dropped.
    values: *mut SumValues,
}

struct SumValues {
    input: [i64; 2],
    output: [i64; 2],
}

impl Sum {
    /// Starts to sum the pair `own` over all ranks of `comm`, element by element.
    pub fn start(comm: Private, own: [i64; 2]) -> Result<Self> {
        let values = Box::into_raw(Box::new(SumValues { input: own, output: [0; 2] }));
        // SAFETY: the handle is live, and both arrays are in `values`, which is never freed.
        let request = Request::start("MPI_Iallreduce", |mpi, raw| unsafe {
            let input = &raw const (*values).input;
            let output = (&raw mut (*values).output).cast();
            let dtype = mpi.constants.int64;
            mpi.MPI_Iallreduce(input.cast(), output, 2, dtype, mpi.constants.sum, comm.handle, raw)
        })?;
        Ok(Self { request, values })
    }

    /// Makes progress, and gives the sum once it is known.
    pub fn test(&mut self) -> Result<Option<[i64; 2]>> {
        if !self.request.test()? {
            return Ok(None);
        }
        // SAFETY: the request has ended, so MPI no longer writes the output.
        Ok(Some(unsafe { (*self.values).output }))
    }
}

/// Requests that nothing waits for any more, and the buffers that they use.
struct Abandoned {
    requests: Vec<Request>,
    buffers: Vec<Vec<u8>>,
}

static ABANDONED: Mutex<Abandoned> =
    Mutex::new(Abandoned { requests: Vec::new(), buffers: Vec::new() });

/// Takes over `requests` that nobody will wait for, and keeps `buffers` alive until those requests
/// have ended.
pub fn abandon(requests: Vec<Request>, buffers: Vec<Vec<u8>>) {
    let mut abandoned = lock(&ABANDONED);
    abandoned.requests.extend(requests);
    abandoned.buffers.extend(buffers);
}

/// Makes progress on the abandoned requests. Once all have ended, it frees their buffers.
pub fn advance_abandoned() {
    let mut abandoned = lock(&ABANDONED);
    abandoned.requests.retain_mut(|request| !request.has_ended());
    if abandoned.requests.is_empty() {
        abandoned.buffers.clear();
    }
}

/// How many abandoned requests have not been seen to end.
pub fn abandoned_count() -> usize {
    lock(&ABANDONED).requests.len()
}
