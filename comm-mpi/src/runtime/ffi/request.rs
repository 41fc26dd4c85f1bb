//! Non-blocking operations, and the memory that they hold.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use comm_core::base::lock;
use comm_core::wait::{Awaited, Pace, Progress, sleep_until};
use comm_core::{Error, Result};

use super::{Address, Comm, Handle, Status, Table, abort_with, call, halt, is_halted, table};

/// An operation in flight, or none. Dropping it leaves the operation running. Once MPI is halted, it
/// never ends.
#[derive(Default)]
pub struct Request {
    raw: Option<Handle>,
    /// For a receive, the [`Address::unmatched`] that it decremented, to restore if it is cancelled.
    unmatched: Option<&'static AtomicI64>,
    is_cancelling: bool,
}

impl Request {
    pub(super) fn start(
        name: &str,
        function: impl FnOnce(&Table, *mut Handle) -> c_int,
    ) -> Result<Self> {
        let mut raw = table().constants.request_null;
        match call(name, |mpi| function(mpi, &mut raw)) {
            Err(error) if !is_halted() => Err(error),
            _ => Ok(Self { raw: Some(raw), ..Self::default() }),
        }
    }

    /// # Safety
    ///
    /// `bytes` must stay in place and unchanged while the request is active.
    pub unsafe fn send(&mut self, bytes: &[u8], to: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send_as(false, bytes, to) }
    }

    /// A send that `is_synchronous` ends only once its receive has begun.
    ///
    /// # Safety
    ///
    /// As for `send`.
    unsafe fn send_as(&mut self, is_synchronous: bool, bytes: &[u8], to: Address) -> Result<()> {
        let send = if is_synchronous { Table::MPI_Issend } else { Table::MPI_Isend };
        let (data, len, rank) = (bytes.as_ptr().cast(), self.count(bytes)?, to.rank as c_int);
        // SAFETY: the handle is live, and the caller vouches for the memory.
        *self = Self::start("MPI_Isend", |mpi, raw| unsafe {
            send(mpi, data, len, mpi.constants.uint8, rank, to.tag, to.comm.0, raw)
        })?;
        to.unmatched.fetch_add(1, Relaxed);
        Ok(())
    }

    /// # Safety
    ///
    /// `room` must stay in place and untouched while the request is active.
    pub unsafe fn recv(&mut self, room: &mut [u8], from: Address) -> Result<()> {
        let (len, data, rank) = (self.count(room)?, room.as_mut_ptr().cast(), from.source());
        // SAFETY: the handle is live, and the caller vouches for the memory.
        *self = Self::start("MPI_Irecv", |mpi, raw| unsafe {
            mpi.MPI_Irecv(data, len, mpi.constants.uint8, rank, from.tag, from.comm.0, raw)
        })?;
        from.unmatched.fetch_sub(1, Relaxed);
        self.unmatched = Some(from.unmatched);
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
        let (mut done, mut cancelled, mut status) = (0, 0, MaybeUninit::<Status>::uninit());
        // SAFETY: the request is live, since it is forgotten below once MPI has freed it. The status is
        // read only once MPI has filled it in.
        let tested = call("MPI_Test", |mpi| unsafe {
            let ignore = mpi.constants.status_ignore as *mut Status;
            let status = if self.is_cancelling { status.as_mut_ptr() } else { ignore };
            match mpi.MPI_Test(raw, &mut done, status) {
                0 if done != 0 && self.is_cancelling => {
                    mpi.MPI_Test_cancelled(status, &mut cancelled)
                }
                code => code,
            }
        });
        if tested.is_err() && is_halted() {
            return Ok(false);
        }
        if let Some(unmatched) = self.unmatched.filter(|_| cancelled != 0) {
            unmatched.fetch_add(1, Relaxed);
        }
        if done != 0 || *raw == table().constants.request_null {
            self.raw = None;
        }
        tested.map(|()| self.raw.is_none())
    }

    /// Tries to end the operation early, and says whether MPI is done with its memory. Only an
    /// unmatched receive can be cancelled.
    pub fn cancel(&mut self) -> bool {
        if let (Some(raw), true) = (&mut self.raw, self.unmatched.is_some() && !self.is_cancelling)
        {
            self.is_cancelling = true;
            // SAFETY: the request is live.
            _ = call("MPI_Cancel", |mpi| unsafe { mpi.MPI_Cancel(raw) });
            let is_settled = || is_halted() || !matches!(self.test(), Ok(false));
            sleep_until(Some(Duration::from_millis(100)), is_settled);
        }
        self.has_ended()
    }

    /// Makes progress, and says whether MPI is done with the memory, with an error or without.
    fn has_ended(&mut self) -> bool {
        _ = self.test();
        !self.is_active()
    }
}

/// For one of MPI's own collectives.
impl Awaited for Request {
    fn poll(&mut self) -> Result<Progress> {
        match self.test()? {
            false if is_halted() => Err(halt::refusal()),
            is_done => Ok(Progress::of(is_done, false)),
        }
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
    /// The input and the output. Leaked, since a collective cannot be cancelled.
    values: *mut [[i64; 2]; 2],
}

impl Sum {
    pub fn start(comm: Comm<'static>, own: [i64; 2]) -> Result<Self> {
        let values = Box::into_raw(Box::new([own, [0; 2]]));
        let input = values.cast::<[i64; 2]>();
        // SAFETY: the handle is live, and both arrays are in `values`, which is never freed.
        let request = Request::start("MPI_Iallreduce", |mpi, raw| unsafe {
            let (output, dtype) = (input.add(1).cast(), mpi.constants.int64);
            mpi.MPI_Iallreduce(input.cast(), output, 2, dtype, mpi.constants.sum, comm.0, raw)
        })?;
        Ok(Self { request, values })
    }

    /// Makes progress, and gives the sum once it is known.
    pub fn test(&mut self) -> Result<Option<[i64; 2]>> {
        // SAFETY: MPI is done with the memory.
        Ok(self.request.test()?.then(|| unsafe { (*self.values)[1] }))
    }
}

/// Requests that nothing waits for any more, with their buffers.
static ABANDONED: Mutex<Vec<(Request, Vec<u8>)>> = Mutex::new(Vec::new());

/// Frees the abandoned requests that have ended, and says how many have not.
pub fn test_abandoned() -> usize {
    let mut abandoned = lock(&ABANDONED);
    abandoned.retain_mut(|(request, _)| !request.has_ended());
    abandoned.len()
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
        // SAFETY: while the request is active, `bytes` hides the buffer and `drop` keeps it.
        unsafe { self.request.send(&self.bytes[part], to) }
    }

    /// As `send`, but it ends only once its receive has begun.
    pub fn send_synchronously(&mut self, part: Range<usize>, to: Address) -> Result<()> {
        // SAFETY: as for `send`.
        unsafe { self.request.send_as(true, &self.bytes[part], to) }
    }

    /// Receives a message of any length that fits from `at` on.
    pub fn recv(&mut self, at: usize, from: Address) -> Result<()> {
        // SAFETY: as for `send`.
        unsafe { self.request.recv(&mut self.bytes[at..], from) }
    }

    pub fn test(&mut self) -> Result<bool> {
        self.request.test()
    }

    pub fn cancel(&mut self) {
        self.request.cancel();
    }

    /// Lets a receive that has matched run to its end, without waiting for it.
    pub fn abandon(mut self) {
        self.request.unmatched = None;
    }
}

impl Drop for OwnedRequest {
    fn drop(&mut self) {
        if !self.request.cancel() {
            lock(&ABANDONED)
                .push((std::mem::take(&mut self.request), std::mem::take(&mut self.bytes)));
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

/// Gets back the memory of `requests`, each of which comes with its peer, or else ends the job with
/// `error`. For those that cannot be cancelled, `halt_with` says whether their peers have halted MPI.
pub fn release<'a>(
    requests: impl Iterator<Item = (usize, &'a mut BorrowedRequest)>,
    error: &Error,
    halt_with: impl FnOnce(&[usize]) -> bool,
) {
    let (mut peers, mut held) = (Vec::new(), Vec::new());
    for (peer, BorrowedRequest(request)) in requests {
        // A cancel may take long, and after one has failed they are all in vain.
        if request.is_active() && !(held.is_empty() && request.cancel()) {
            peers.push(peer);
            held.push(request);
        }
    }
    let is_free = held.is_empty() || halt_with(&peers) && is_halted();
    if !is_free {
        abort_with(error);
    }
    held.into_iter().for_each(|request| request.raw = None);
}
