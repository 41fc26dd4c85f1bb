//! The ranges of this process's memory that other processes can map, by address.
//!
//! In a forked child these ranges are mapped again as private memory, so that the child's writes
//! reach no rank.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once};

use comm_core::base::lock;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;

use crate::location::{Found, Location};
use crate::mapping::{Mapping, Memory};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Ranges that do not overlap, by address.
type Ranges = BTreeMap<usize, Export>;

struct Exports {
    /// The tensors from `alloc`. A call looks its buffers up here.
    tensors: Ranges,
    /// The heap segments that hold those tensors. A forked child maps these again.
    segments: Ranges,
}

/// This process's exports. Pages that have been [detached](detach) are in neither list.
static EXPORTS: Mutex<Exports> =
    Mutex::new(Exports { tensors: Ranges::new(), segments: Ranges::new() });
/// False until the process exports something, so that until then calls need not take the lock.
/// Relaxed ordering is enough: a thread that has an exported buffer got it after the store.
static IS_USED: AtomicBool = AtomicBool::new(false);

/// One exported range. It starts at the beginning of a page, and shares its last page with no other
/// range.
#[derive(Clone, Copy)]
struct Export {
    len: usize,
    /// The token of the arena that the range belongs to.
    token: u64,
    /// The arena's file, which stays open for as long as the export lasts.
    file: RawFd,
    location: Location,
}

impl Export {
    /// The same range without its first `len` bytes.
    fn skipping(self, len: usize) -> Self {
        let location = Location { offset: self.location.offset + len as u64, ..self.location };
        Self { len: self.len - len, location, ..self }
    }
}

/// Removes `pages` from the range that contains them, keeping the pieces before and after the
/// pages.
fn cut_out(ranges: &mut Ranges, pages: &Range<usize>) {
    let Some((&base, &export)) = ranges.range(..=pages.start).next_back() else { return };
    ranges.insert(base, Export { len: pages.start - base, ..export });
    if pages.end < base + export.len {
        ranges.insert(pages.end, export.skipping(pages.end - base));
    }
}

/// Removes a range that is no longer in use. Detached pages may have split it into several entries.
fn remove(ranges: &mut Ranges, start: usize, len: usize) {
    ranges.extract_if(start..start + len, |_, _| true).for_each(drop);
}

/// A rank's own mapping of one of its segments.
pub(super) struct MappedSegment {
    mapping: Mapping,
    token: u64,
    file: RawFd,
    pub location: Location,
}

impl MappedSegment {
    /// Adds `mapping`, which maps `file` from `location`, to this process's exports. The caller
    /// must keep the file open while the segment lives.
    pub fn new(mapping: Mapping, file: BorrowedFd<'_>, token: u64, location: Location) -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the child's handler only makes system calls and unlocks a futex. `Owner::current`
        // keeps `dlclose` from unmapping the handlers.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let segment = Self { mapping, token, file: file.as_raw_fd(), location };
        lock(&EXPORTS).segments.insert(segment.mapping.address(), segment.export());
        IS_USED.store(true, Relaxed);
        segment
    }

    fn export(&self) -> Export {
        let Self { token, file, location, .. } = *self;
        Export { len: self.mapping.len(), token, file, location }
    }
}

impl Drop for MappedSegment {
    fn drop(&mut self) {
        remove(&mut lock(&EXPORTS).segments, self.mapping.address(), self.mapping.len());
    }
}

/// A tensor's bytes in a segment. They are listed among the exports until this is dropped.
pub(super) struct Exported {
    segment: Arc<MappedSegment>,
    at: usize,
    len: usize,
}

impl Exported {
    /// Exports `len` bytes at the offset `at` in `segment`. `at` must be the start of a page, and
    /// the caller must not use these pages for anything else.
    pub fn new(segment: Arc<MappedSegment>, at: usize, len: usize) -> Self {
        let export = Export { len, ..segment.export().skipping(at) };
        let exported = Self { segment, at, len };
        lock(&EXPORTS).tensors.insert(exported.address(), export);
        exported
    }

    fn address(&self) -> usize {
        self.segment.mapping.address() + self.at
    }

    #[inline]
    pub fn get(&self) -> &[u8] {
        // SAFETY: peers write only bytes that a call has borrowed exclusively, and only during that
        // call.
        unsafe { self.segment.mapping.bytes(self.at, self.len) }
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut [u8] {
        // SAFETY: peers touch these bytes only during a call that has borrowed them. A peer that
        // still reads after the call has failed discards what it has read.
        unsafe { self.segment.mapping.bytes_mut(self.at, self.len) }
    }

    /// Whether none of the tensor's pages has been [detached](detach).
    pub fn is_whole(&self) -> bool {
        lock(&EXPORTS).tensors.get(&self.address()).is_some_and(|export| export.len == self.len)
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        remove(&mut lock(&EXPORTS).tensors, self.address(), self.len);
        let start = with_exposed_provenance_mut(self.address());
        // The `madvise` frees any private copies that `detach` has made. The call must go through
        // libc, because MPI and UCX hook libc's `madvise` to drop a network card's registration of
        // the pages. A stale registration would be wrong for the next tensor at this address, which
        // will have different pages.
        // SAFETY: the pages are this tensor's alone, and every borrow of them has ended.
        unsafe { libc::madvise(start, self.len, libc::MADV_DONTNEED) };
    }
}

/// Finds `bytes` in the file of the arena with this `token`. Returns `None` if they are not all in
/// one tensor from `alloc`.
#[inline]
pub(super) fn find(token: u64, bytes: &[u8]) -> Option<Found> {
    if !IS_USED.load(Relaxed) || bytes.is_empty() {
        return None;
    }
    let start = bytes.as_ptr().addr();
    let end = start + bytes.len();
    let (&base, &export) = lock(&EXPORTS).tensors.range(..=start).next_back()?;
    let tensor_end = base + export.len;
    if export.token != token || end > tensor_end {
        return None;
    }
    // The rest of a tensor's last page holds nothing, so that page counts as the tensor's own.
    let page = page_size();
    let own_end = if end == tensor_end { end.next_multiple_of(page) } else { end - end % page };
    Some(Found {
        location: export.skipping(start - base).location,
        own_pages: start.next_multiple_of(page)..own_end,
    })
}

/// Replaces `pages` with a private copy, so that a peer which is stopped in the middle of a call
/// can no longer write to them. `pages` must come from [`Found::own_pages`], for a buffer that the
/// caller has borrowed exclusively. If the copy fails, the process aborts.
pub(super) fn detach(pages: Range<usize>) {
    let mut exports = lock(&EXPORTS);
    if let Err(cause) = make_private(&pages) {
        let text = format!("comm: cannot take a buffer back from a stopped rank: {cause}\n");
        _ = io::stderr().write_all(text.as_bytes());
        std::process::abort();
    }
    cut_out(&mut exports.tensors, &pages);
    cut_out(&mut exports.segments, &pages);
}

/// Copies `pages` into new private memory, and then remaps the copy over the original address.
fn make_private(pages: &Range<usize>) -> io::Result<()> {
    let at = with_exposed_provenance_mut::<u8>(pages.start);
    let len = pages.len();
    // SAFETY: the kernel picks the copy's address. The move replaces only pages that nothing else
    // in this process is using, and it leaves the same bytes there.
    let moved = unsafe {
        let copy = mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE)?;
        at.copy_to_nonoverlapping(copy.cast(), len);
        // This must go through libc, so that MPI's and UCX's hooks see that the pages change.
        libc::mremap(copy, len, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, at)
    };
    if moved == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
}

thread_local! {
    /// The lock on [`EXPORTS`]. A thread holds it across its `fork`, so that the child sees
    /// consistent lists.
    static HELD: Cell<Option<MutexGuard<'static, Exports>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    _ = HELD.try_with(|held| held.set(Some(lock(&EXPORTS))));
}

/// Unlocks [`EXPORTS`] after a fork.
extern "C" fn in_parent() {
    _ = HELD.try_with(Cell::take);
}

/// Maps every segment again as private memory. If that fails, the segment is made read-only.
extern "C" fn in_child() {
    let Ok(Some(mut exports)) = HELD.try_with(Cell::take) else { return };
    for (&base, export) in exports.segments.iter().filter(|(_, export)| export.len > 0) {
        let at = base as *mut _;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the new mapping replaces a mapping of the same part of the same file, so the
        // contents stay the same. The file is open for as long as the export lasts.
        unsafe {
            let file = BorrowedFd::borrow_raw(export.file);
            if mm::mmap(at, export.len, READ_WRITE, flags, file, export.location.offset).is_err() {
                _ = mm::mprotect(at, export.len, mm::MprotectFlags::READ);
            }
        }
    }
    // The child exports nothing. The lists are leaked, since a fork handler must not free memory.
    std::mem::forget(std::mem::take(&mut exports.tensors));
    std::mem::forget(std::mem::take(&mut exports.segments));
}
