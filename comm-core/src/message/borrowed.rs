//! Buffers that stay lent while no borrow says so. Any thread may move a message, at any time until it ends.

use std::ptr::NonNull;

use super::Lent;
use crate::base::{Error, Result};
use crate::buffer::Writable;

/// The only way to a transfer, for as long as it exists.
pub(super) struct Borrowed(NonNull<Lent<'static>>);

// SAFETY: another thread only reads and writes the buffer's bytes, and orders GPU work on them, which any
// thread may. The transfer is dropped by its owner.
unsafe impl Send for Borrowed {}

impl Borrowed {
    /// # Safety
    ///
    /// `transfer` is live, stays in place, and is not used, until the result has been dropped.
    pub unsafe fn new(transfer: *mut Lent<'_>) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(transfer) }.cast())
    }

    pub fn get(&self) -> &Lent<'_> {
        // SAFETY: the promise of `new`.
        unsafe { self.0.cast().as_ref() }
    }

    /// The memory of a receive.
    #[inline]
    pub fn writable(&mut self) -> Option<Writable<'_>> {
        // SAFETY: the promise of `new`.
        let Lent::Recv(output, _) = (unsafe { self.0.as_mut() }) else { return None };
        Some(output.memory.bytes())
    }
}

/// Buffers, together with the transfers that borrow them. Moving it moves neither.
pub(crate) struct Owned<B> {
    transfers: Vec<Lent<'static>>,
    /// A `Box` that has been given up, since moving one would assert that nothing borrows from it.
    buffers: NonNull<B>,
}

// SAFETY: the transfers borrow only from `buffers`, which go with them.
unsafe impl<B: Send> Send for Owned<B> {}

impl<B> Owned<B> {
    pub fn new(
        buffers: B,
        lend: impl for<'a> FnOnce(&'a mut B) -> Result<Vec<Lent<'a>>>,
    ) -> std::result::Result<Self, (Error, B)> {
        let mut owned =
            Self { transfers: Vec::new(), buffers: Box::leak(Box::new(buffers)).into() };
        // SAFETY: the buffers are live, and are not touched again until the transfers have been dropped.
        match lend(unsafe { owned.buffers.as_mut() }) {
            Ok(lent) => {
                owned.transfers =
                    // SAFETY: for that reason. No safe method hands them out for longer than a borrow of this.
                    unsafe { std::mem::transmute::<Vec<Lent<'_>>, Vec<Lent<'static>>>(lent) }
            }
            Err(error) => return Err((error, owned.into_inner())),
        }
        Ok(owned)
    }

    pub fn get(&self) -> &[Lent<'_>] {
        &self.transfers
    }

    /// They last until this is dropped or taken apart.
    pub fn transfers(&mut self) -> *mut [Lent<'static>] {
        std::ptr::slice_from_raw_parts_mut(self.transfers.as_mut_ptr(), self.transfers.len())
    }

    pub fn into_inner(self) -> B {
        let mut this = std::mem::ManuallyDrop::new(self);
        this.transfers = Vec::new();
        // SAFETY: it came from a `Box`, nothing borrows it now, and `drop` will not run.
        *unsafe { Box::from_raw(this.buffers.as_ptr()) }
    }
}

impl<B> Drop for Owned<B> {
    fn drop(&mut self) {
        self.transfers.clear();
        // SAFETY: it came from a `Box`, and nothing borrows it now.
        drop(unsafe { Box::from_raw(self.buffers.as_ptr()) });
    }
}
