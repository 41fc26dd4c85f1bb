//! The calls on a communicator.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::AtomicI64;

use comm_core::Result;
use comm_core::wait::Wait;

use super::{Handle, OwnedRequest, Request, Status, call, table};

/// An MPI communicator that is live for `'a`. Ours are never freed, since freeing one is collective.
#[derive(Clone, Copy)]
pub struct Comm<'a>(pub(super) Handle, PhantomData<&'a ()>);

/// The other end of a send or receive.
#[derive(Clone, Copy)]
pub struct Address {
    pub comm: Comm<'static>,
    pub rank: usize,
    pub tag: c_int,
    /// A send adds 1 to it, and a receive takes 1 away unless it is cancelled. It is read only after a
    /// lock has ordered those.
    pub unmatched: &'static AtomicI64,
}

impl Address {
    /// The `rank` of a receive from any.
    pub const ANY: usize = usize::MAX;

    pub(super) fn source(&self) -> c_int {
        if self.rank == Self::ANY { table().constants.any_source } else { self.rank as c_int }
    }
}

impl<'a> Comm<'a> {
    #[cfg(feature = "mpi")]
    pub fn of(communicator: &'a mpi::topology::SimpleCommunicator) -> Self {
        Self(Handle::of(mpi::raw::AsRaw::as_raw(communicator)), PhantomData)
    }

    pub fn rank_and_size(self) -> Result<(usize, usize)> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Comm_rank", |mpi| unsafe { mpi.MPI_Comm_rank(self.0, &mut rank) })?;
        // SAFETY: as above.
        call("MPI_Comm_size", |mpi| unsafe { mpi.MPI_Comm_size(self.0, &mut size) })?;
        Ok((rank as usize, size as usize))
    }

    /// A private copy, whose errors are returned.
    pub fn duplicate(self, wait: &Wait<'_>) -> Result<Comm<'static>> {
        // Leaked, since MPI may write it at any time until the request is done.
        let copy: *mut Handle = Box::into_raw(Box::new(self.0));
        // SAFETY: the handle is live, and `copy` is never freed.
        let mut request = Request::start("MPI_Comm_idup", |mpi, raw| unsafe {
            mpi.MPI_Comm_idup(self.0, copy, raw)
        })?;
        wait.until(&mut request)?;
        // SAFETY: the request is done, so `copy` holds a live handle.
        let (copy, handler) = (unsafe { *copy }, table().constants.errors_return);
        // SAFETY: both handles are live.
        call("MPI_Comm_set_errhandler", |mpi| unsafe {
            mpi.MPI_Comm_set_errhandler(copy, handler)
        })?;
        Ok(Comm(copy, PhantomData))
    }
}

impl Comm<'static> {
    pub fn world() -> Self {
        Self(table().constants.comm_world, PhantomData)
    }

    pub fn max_tag() -> Result<c_int> {
        let (mut value, mut found) = (null_mut::<c_int>(), 0);
        // SAFETY: the pointers are to locals, and for this key MPI stores a pointer to an int.
        call("MPI_Comm_get_attr", |mpi| unsafe {
            let key = mpi.constants.tag_ub;
            mpi.MPI_Comm_get_attr(Self::world().0, key, (&raw mut value).cast(), &mut found)
        })?;
        // SAFETY: the int is MPI's own, and lives until it is finalized.
        Ok(if found == 0 { 32767 } else { unsafe { *value } })
    }

    /// Receives and drops the unexpected messages with this tag or, with `None`, any. MPI would keep
    /// them for ever, search past them at every receive, and may complain of them when finalized.
    pub fn discard(self, tag: Option<c_int>, unmatched: &'static AtomicI64) {
        let tag = tag.unwrap_or(table().constants.any_tag);
        while let Ok(Some((_, request))) = self.receive_unexpected(tag, unmatched) {
            request.abandon();
        }
    }

    /// Starts to receive an unexpected message with this tag, if there is one, and gives its source.
    pub fn receive_unexpected(
        self,
        tag: c_int,
        unmatched: &'static AtomicI64,
    ) -> Result<Option<(usize, OwnedRequest)>> {
        let (mut found, mut len, mut status) = (0, 0, Status::default());
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Iprobe", |mpi| unsafe {
            mpi.MPI_Iprobe(mpi.constants.any_source, tag, self.0, &mut found, &mut status)
        })?;
        if found == 0 {
            return Ok(None);
        }
        // SAFETY: the probe has filled in the status.
        call("MPI_Get_count", |mpi| unsafe {
            mpi.MPI_Get_count(&status, mpi.constants.uint8, &mut len)
        })?;
        let rank = status.0[table().constants.source_index] as usize;
        let mut request = OwnedRequest::new(vec![0; len.max(0) as usize]);
        request.recv(0, Address { comm: self, rank, tag, unmatched })?;
        Ok(Some((rank, request)))
    }
}
