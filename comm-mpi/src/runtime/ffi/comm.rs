//! The calls on a communicator.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use comm_core::Result;
use comm_core::base::limits::MAX_SEGMENT_BYTES;
use comm_core::wait::Wait;
use mpi::ffi;

use super::{OwnedRequest, Request, call};

/// An MPI communicator that is live for `'a`. Ours are never freed, since freeing one is collective.
#[derive(Clone, Copy)]
pub struct Comm<'a>(pub(super) ffi::MPI_Comm, PhantomData<&'a ()>);

// SAFETY: a handle is a plain number or pointer, and every use of one is under the lock.
unsafe impl Send for Comm<'_> {}
// SAFETY: as above.
unsafe impl Sync for Comm<'_> {}

/// The other end of a send or receive.
#[derive(Clone, Copy)]
pub struct Address {
    pub comm: Comm<'static>,
    pub rank: usize,
    pub tag: c_int,
}

impl<'a> Comm<'a> {
    pub fn of(communicator: &'a mpi::topology::SimpleCommunicator) -> Self {
        Self(mpi::raw::AsRaw::as_raw(communicator), PhantomData)
    }

    pub fn rank_and_size(self) -> Result<(usize, usize)> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Comm_rank", || unsafe { ffi::MPI_Comm_rank(self.0, &mut rank) })?;
        // SAFETY: as above.
        call("MPI_Comm_size", || unsafe { ffi::MPI_Comm_size(self.0, &mut size) })?;
        Ok((rank as usize, size as usize))
    }

    /// A private copy, whose errors are returned.
    pub fn duplicate(self, wait: &Wait<'_>) -> Result<Comm<'static>> {
        // Leaked, since MPI may write it at any time until the request is done.
        let copy: *mut ffi::MPI_Comm = Box::into_raw(Box::new(self.0));
        // SAFETY: the handle is live, and `copy` is never freed.
        let mut request = Request::start("MPI_Comm_idup", |raw| unsafe {
            ffi::MPI_Comm_idup(self.0, copy, raw)
        })?;
        wait.until(&mut request)?;
        // SAFETY: the request is done, so `copy` holds a live handle; the static is a constant.
        let (copy, handler) = unsafe { (*copy, ffi::RSMPI_ERRORS_RETURN) };
        // SAFETY: both handles are live.
        call("MPI_Comm_set_errhandler", || unsafe { ffi::MPI_Comm_set_errhandler(copy, handler) })?;
        Ok(Comm(copy, PhantomData))
    }
}

impl Comm<'static> {
    pub fn world() -> Self {
        // SAFETY: the static is a constant.
        Self(unsafe { ffi::RSMPI_COMM_WORLD }, PhantomData)
    }

    pub fn max_tag() -> Result<c_int> {
        let (mut value, mut found) = (null_mut::<c_int>(), 0);
        // SAFETY: the pointers are to locals, and for this key MPI stores a pointer to an int.
        call("MPI_Comm_get_attr", || unsafe {
            let key = ffi::MPI_TAG_UB as c_int;
            ffi::MPI_Comm_get_attr(Self::world().0, key, (&raw mut value).cast(), &mut found)
        })?;
        // SAFETY: the int is MPI's own, and lives until it is finalized.
        Ok(if found == 0 { 32767 } else { unsafe { *value } })
    }

    /// Receives and drops the unexpected messages with this tag or, with `None`, any. MPI would keep
    /// them for ever, search past them at every receive, and may complain of them when finalized.
    pub fn discard(self, tag: Option<c_int>) {
        // SAFETY: the static is a constant.
        let tag = tag.unwrap_or(unsafe { ffi::RSMPI_ANY_TAG });
        // The receive matches at once, and dropping the request waits for it.
        let receive = |from| OwnedRequest::new(vec![0; MAX_SEGMENT_BYTES]).recv(0, from).ok();
        while self.probe(tag).ok().flatten().and_then(receive).is_some() {}
    }

    pub fn barrier(self) -> Result<Request> {
        // SAFETY: the handle is live.
        Request::start("MPI_Ibarrier", |raw| unsafe { ffi::MPI_Ibarrier(self.0, raw) })
    }

    /// The source of an unexpected message with this tag.
    pub fn probe(self, tag: c_int) -> Result<Option<Address>> {
        let (mut found, mut status) = (0, MaybeUninit::<ffi::MPI_Status>::zeroed());
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Iprobe", || unsafe {
            ffi::MPI_Iprobe(ffi::RSMPI_ANY_SOURCE, tag, self.0, &mut found, status.as_mut_ptr())
        })?;
        // SAFETY: a status holds only integers.
        let rank = unsafe { status.assume_init() }.MPI_SOURCE as usize;
        Ok((found != 0).then_some(Address { comm: self, rank, tag }))
    }
}
