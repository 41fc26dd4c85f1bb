//! The calls on a communicator.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use comm_core::base::limits::MAX_SEGMENT_BYTES;
use comm_core::{Error, Result};
use mpi::ffi;

use super::{Parcel, Request, call};

/// An MPI communicator that is never freed, since freeing one is collective.
#[derive(Clone, Copy)]
pub struct Comm(ffi::MPI_Comm);

// SAFETY: a handle is a plain number or pointer, and every use of one is under the lock.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

/// One end of a transfer: a rank of the communicator, and a tag.
#[derive(Clone, Copy)]
pub struct Address {
    pub rank: usize,
    pub tag: c_int,
}

impl Comm {
    pub fn world() -> Self {
        // SAFETY: the static is a constant.
        Self(unsafe { ffi::RSMPI_COMM_WORLD })
    }

    /// Valid while `communicator` is borrowed.
    pub fn of(communicator: &mpi::topology::SimpleCommunicator) -> Self {
        Self(mpi::raw::AsRaw::as_raw(communicator))
    }

    pub fn rank_and_size(self) -> Result<(usize, usize)> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Comm_rank", || unsafe { ffi::MPI_Comm_rank(self.0, &mut rank) })?;
        // SAFETY: as above.
        call("MPI_Comm_size", || unsafe { ffi::MPI_Comm_size(self.0, &mut size) })?;
        Ok((rank as usize, size as usize))
    }

    /// A private copy, whose errors are returned. `finish` must test the request until it is done.
    pub fn duplicate(self, finish: impl FnOnce(&mut Request) -> Result<()>) -> Result<Self> {
        // Leaked, since MPI may write it at any time until the request is done.
        let copy: *mut ffi::MPI_Comm = Box::into_raw(Box::new(self.0));
        // SAFETY: the handle is live, and `copy` is never freed.
        let mut request = Request::begin("MPI_Comm_idup", |raw| unsafe {
            ffi::MPI_Comm_idup(self.0, copy, raw)
        })?;
        finish(&mut request)?;
        if request.is_active() {
            return Err(Error::backend("MPI_Comm_idup has not finished"));
        }
        // SAFETY: the request is done, so `copy` holds a live handle; the static is a constant.
        let (copy, handler) = unsafe { (*copy, ffi::RSMPI_ERRORS_RETURN) };
        // SAFETY: both handles are live.
        call("MPI_Comm_set_errhandler", || unsafe { ffi::MPI_Comm_set_errhandler(copy, handler) })?;
        Ok(Self(copy))
    }

    /// The largest tag.
    pub fn last_tag() -> Result<c_int> {
        let (mut value, mut found) = (null_mut::<c_int>(), 0);
        // SAFETY: the pointers are to locals, and for this key MPI stores a pointer to an int.
        call("MPI_Comm_get_attr", || unsafe {
            let key = ffi::MPI_TAG_UB as c_int;
            ffi::MPI_Comm_get_attr(Self::world().0, key, (&raw mut value).cast(), &mut found)
        })?;
        // SAFETY: the int is MPI's own, and lives until it is finalized.
        Ok(if found == 0 { 32767 } else { unsafe { *value } })
    }

    /// Receives and forgets the waiting messages with this tag or, with `None`, any. MPI would keep
    /// them for ever, search past them at every receive, and may complain of them when finalized.
    pub fn discard(self, tag: Option<c_int>) {
        // SAFETY: the static is a constant.
        let tag = tag.unwrap_or(unsafe { ffi::RSMPI_ANY_TAG });
        while let Ok(Some(rank)) = self.probe(tag) {
            // The receive matches at once, and dropping the parcel sees it to its end.
            if Parcel::new(vec![0; MAX_SEGMENT_BYTES]).recv(self, 0, Address { rank, tag }).is_err()
            {
                break;
            }
        }
    }

    pub fn barrier(self) -> Result<Request> {
        // SAFETY: the handle is live.
        Request::begin("MPI_Ibarrier", |raw| unsafe { ffi::MPI_Ibarrier(self.0, raw) })
    }

    /// # Safety
    ///
    /// The bytes must stay in place and unchanged until the request is done.
    pub unsafe fn send(self, bytes: &[u8], to: Address) -> Result<Request> {
        let (data, len) = (bytes.as_ptr().cast(), count(bytes)?);
        // SAFETY: the handle is live, and the caller vouches for the memory.
        Request::begin("MPI_Isend", |raw| unsafe {
            ffi::MPI_Isend(data, len, ffi::RSMPI_UINT8_T, to.rank as c_int, to.tag, self.0, raw)
        })
    }

    /// # Safety
    ///
    /// `room` must stay in place and untouched until the request is done.
    pub unsafe fn recv(self, room: &mut [u8], from: Address) -> Result<Request> {
        let (len, data) = (count(room)?, room.as_mut_ptr().cast());
        // SAFETY: the handle is live, and the caller vouches for the memory.
        let mut request = Request::begin("MPI_Irecv", |raw| unsafe {
            ffi::MPI_Irecv(data, len, ffi::RSMPI_UINT8_T, from.rank as c_int, from.tag, self.0, raw)
        })?;
        request.receives = true;
        Ok(request)
    }

    /// The sender of a waiting message with this tag.
    pub fn probe(self, tag: c_int) -> Result<Option<usize>> {
        let (mut found, mut status) = (0, MaybeUninit::<ffi::MPI_Status>::zeroed());
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Iprobe", || unsafe {
            ffi::MPI_Iprobe(ffi::RSMPI_ANY_SOURCE, tag, self.0, &mut found, status.as_mut_ptr())
        })?;
        // SAFETY: a status holds only integers.
        Ok((found != 0).then(|| unsafe { status.assume_init() }.MPI_SOURCE as usize))
    }
}

fn count(bytes: &[u8]) -> Result<c_int> {
    c_int::try_from(bytes.len()).map_err(|_| Error::backend("a piece is too long for MPI"))
}
