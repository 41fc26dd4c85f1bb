//! Zeroed memory from the global allocator.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;

/// The memory starts at a multiple of this.
const ALIGNMENT: usize = 4096;

/// Memory that can be read and written until this is dropped.
pub(crate) struct Pages {
    allocation: NonNull<u8>,
    layout: Layout,
    /// The aligned part of the allocation.
    memory: NonNull<[u8]>,
}

// SAFETY: the memory belongs to no thread, and this type never reads or writes it.
unsafe impl Send for Pages {}
// SAFETY: this type never reads or writes the memory.
unsafe impl Sync for Pages {}

impl Pages {
    /// Allocates `len` zeros, or returns `None` if there is not enough memory.
    pub(super) fn zeroed(len: usize) -> Option<Self> {
        // The start is aligned by hand. Asked for a large alignment, the allocator would write the
        // zeros itself, and so make the system supply every page at once.
        let layout = Layout::array::<u8>(len.checked_add(ALIGNMENT)?).ok()?;
        // SAFETY: the layout is not empty.
        let allocation = NonNull::new(unsafe { alloc_zeroed(layout) })?;
        let address = allocation.addr().get();
        let skip = address.next_multiple_of(ALIGNMENT) - address;
        // SAFETY: `skip` is less than the padding that was added to `len`.
        let start = unsafe { allocation.add(skip) };
        Some(Self { allocation, layout, memory: NonNull::slice_from_raw_parts(start, len) })
    }

    /// The memory, which starts on a page.
    #[inline]
    pub fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is what `zeroed` allocated, and every borrow of it has ended.
        unsafe { dealloc(self.allocation.as_ptr(), self.layout) };
    }
}
