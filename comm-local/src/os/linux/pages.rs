//! A piece of the shared file that is mapped into this process.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};

/// Memory that can be read and written until this is dropped.
pub(crate) struct Pages(NonNull<[u8]>);

// SAFETY: the memory belongs to no thread, and this type never reads or writes it.
unsafe impl Send for Pages {}
// SAFETY: this type never reads or writes the memory.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps `len` bytes of `file` from `offset`. The file must be sealed against shrinking, or a
    /// peer could turn a read into a `SIGBUS`.
    pub(super) fn map(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let base =
            unsafe { mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, offset) }?;
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self(NonNull::slice_from_raw_parts(base, len)))
    }

    /// Leaves the mapping out of forked children, which never drop it.
    pub(super) fn hidden_from_children(self) -> io::Result<Self> {
        // SAFETY: the range is this mapping, and the advice changes nothing in this process.
        unsafe { madvise(self.0.as_ptr().cast(), self.0.len(), Advice::LinuxDontFork) }?;
        Ok(self)
    }

    /// The memory, which starts on a page.
    #[inline]
    pub fn memory(&self) -> NonNull<[u8]> {
        self.0
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // The call must go through libc, because MPI libraries hook libc's `munmap` to drop a
        // network card's registration of these pages.
        // SAFETY: this is the range that `map` mapped, and every borrow of it has ended.
        _ = unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}
