//! The calls on a communicator.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr::null_mut;

use comm_core::Result;
use comm_core::wait::Wait;

use super::{Address, Handle, Private, Request, Status, abandon, call, table};

/// An MPI communicator that is live for `'a`.
#[derive(Clone, Copy)]
pub struct Comm<'a>(Handle, PhantomData<&'a ()>);

impl<'a> Comm<'a> {
    #[cfg(feature = "mpi")]
    pub fn of(communicator: &'a mpi::topology::SimpleCommunicator) -> Self {
        Self(Handle::of(mpi::raw::AsRaw::as_raw(communicator)), PhantomData)
    }

    pub fn rank_and_size(self) -> Result<(usize, usize)> {
        let mut rank = 0;
        let mut size = 0;
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Comm_rank", |mpi| unsafe { mpi.MPI_Comm_rank(self.0, &mut rank) })?;
        // SAFETY: the handle is live, and the pointer is to a local.
        call("MPI_Comm_size", |mpi| unsafe { mpi.MPI_Comm_size(self.0, &mut size) })?;
        Ok((rank as usize, size as usize))
    }

    /// Makes a private copy of the communicator, on which MPI returns errors instead of aborting.
    pub fn duplicate(self, wait: &Wait<'_>) -> Result<Private> {
        // The handle is leaked, because MPI may write it at any time until the request is done,
        // even after a timeout.
        let copy: *mut Handle = Box::into_raw(Box::new(self.0));
        // SAFETY: the handle is live, and `copy` is never freed.
        let mut request = Request::start("MPI_Comm_idup", |mpi, raw| unsafe {
            mpi.MPI_Comm_idup(self.0, copy, raw)
        })?;
        wait.until(&mut request)?;
        // SAFETY: the request is done, so `copy` holds a live handle.
        let copy = unsafe { *copy };
        let handler = table().constants.errors_return;
        // SAFETY: both handles are live.
        call("MPI_Comm_set_errhandler", |mpi| unsafe {
            mpi.MPI_Comm_set_errhandler(copy, handler)
        })?;
        Ok(Private::new(copy))
    }
}

impl Comm<'static> {
    pub fn world() -> Self {
        Self(table().constants.comm_world, PhantomData)
    }

    /// The highest tag that this MPI allows.
    pub fn max_tag() -> Result<c_int> {
        /// The standard promises tags up to this.
        const GUARANTEED: c_int = 32767;

        let mut value = null_mut::<c_int>();
        let mut found = 0;
        // SAFETY: the pointers are to locals, and for this key MPI stores a pointer to an int.
        call("MPI_Comm_get_attr", |mpi| unsafe {
            let key = mpi.constants.tag_ub;
            mpi.MPI_Comm_get_attr(Self::world().0, key, (&raw mut value).cast(), &mut found)
        })?;
        // This MPI does not report its limit.
        if found == 0 {
            return Ok(GUARANTEED);
        }
        // SAFETY: the int is MPI's own, and lives until MPI is finalized.
        Ok(unsafe { *value })
    }
}

impl Private {
    /// Returns the sender and the length of a message with this `tag` that has no receive yet. If
    /// `tag` is `None`, any tag matches.
    pub fn probe(self, tag: Option<c_int>) -> Result<Option<(usize, usize)>> {
        let mut is_found = 0;
        let mut status = Status::default();
        // SAFETY: the handle is live, and the pointers are to locals.
        call("MPI_Iprobe", |mpi| unsafe {
            let tag = tag.unwrap_or(mpi.constants.any_tag);
            mpi.MPI_Iprobe(mpi.constants.any_source, tag, self.handle, &mut is_found, &mut status)
        })?;
        if is_found == 0 {
            return Ok(None);
        }
        let mut len = 0;
        // SAFETY: the probe has filled in the status.
        call("MPI_Get_count", |mpi| unsafe {
            mpi.MPI_Get_count(&status, mpi.constants.uint8, &mut len)
        })?;
        // The place of `MPI_SOURCE` in a status depends on the ABI.
        let Status(fields) = status;
        let sender = fields[table().constants.source_index];
        Ok(Some((sender as usize, len.max(0) as usize)))
    }

    /// Starts a receive for each message that has arrived and has no receive, in order to discard
    /// the message. The receives are abandoned, and `advance_abandoned` finishes them.
    pub fn discard_unexpected(self) {
        // This runs at shutdown, where an error cannot be reported. So any error just ends the
        // loop.
        while let Ok(Some((rank, len))) = self.probe(None) {
            let mut buffer = vec![0; len];
            let from = Address { comm: self, rank, tag: table().constants.any_tag };
            // SAFETY: the buffer's bytes are on the heap, and `abandon` keeps them until the
            // request has ended.
            let Ok(request) = (unsafe { Request::recv(&mut buffer, from) }) else { return };
            abandon(vec![request], vec![buffer]);
        }
    }
}
