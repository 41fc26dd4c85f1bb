//! The ranges of this process's memory that other processes can map, by address.
//!
//! A forked child gets a private view of them, so that its writes reach no rank.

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

use crate::mapping::{Mapping, Memory};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Ranges that do not overlap, by address.
type Ranges = BTreeMap<usize, Export>;

struct Exports {
    /// The tensors, for a call to find.
    tensors: Ranges,
    /// The segments that they lie in, for a forked child to map anew.
    segments: Ranges,
}

/// Neither list has the pages that have been detached.
static EXPORTS: Mutex<Exports> =
    Mutex::new(Exports { tensors: Ranges::new(), segments: Ranges::new() });
/// Spares the lock to a process that has never exported anything. Whoever has a buffer has seen it set.
static IS_USED: AtomicBool = AtomicBool::new(false);

/// A place in the shared file, within a segment of `1 << order` bytes that starts at a multiple of that.
#[derive(Clone, Copy, Default)]
pub(super) struct Location {
    pub offset: u64,
    pub order: u8,
}

/// It starts on a page, and no other has any of its last page.
#[derive(Clone, Copy)]
struct Export {
    len: usize,
    /// The arena's token and file, which is open for as long as the export lasts.
    token: u64,
    file: RawFd,
    location: Location,
}

impl Export {
    fn skipping(self, len: usize) -> Self {
        let location = Location { offset: self.location.offset + len as u64, ..self.location };
        Self { len: self.len - len, location, ..self }
    }
}

/// Takes `pages` out of the range that has them.
fn cut_out(ranges: &mut Ranges, pages: &Range<usize>) {
    let Some((&base, &export)) = ranges.range(..=pages.start).next_back() else { return };
    ranges.insert(base, Export { len: pages.start - base, ..export });
    if pages.end < base + export.len {
        ranges.insert(pages.end, export.skipping(pages.end - base));
    }
}

/// Takes out the pieces of a range that is no longer in use.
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
    /// `mapping` has `file` from `location`. The caller keeps the file open.
    pub fn new(mapping: Mapping, file: BorrowedFd<'_>, token: u64, location: Location) -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the child's handler only makes system calls and unlocks a futex. `Owner` keeps it loaded.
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

/// A tensor's bytes, which are listed.
pub(super) struct Exported {
    segment: Arc<MappedSegment>,
    at: usize,
    len: usize,
}

impl Exported {
    /// `at` is the start of a page. The caller gives the pages to nothing else.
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
        // SAFETY: peers write only bytes that a call has borrowed exclusively, and only during that call.
        unsafe { self.segment.mapping.bytes(self.at, self.len) }
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. A peer that reads after a call has failed discards what it has read.
        unsafe { self.segment.mapping.bytes_mut(self.at, self.len) }
    }

    /// Whether no page of it has been [detached](detach).
    pub fn is_whole(&self) -> bool {
        lock(&EXPORTS).tensors.get(&self.address()).is_some_and(|export| export.len == self.len)
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        remove(&mut lock(&EXPORTS).tensors, self.address(), self.len);
        let start = with_exposed_provenance_mut(self.address());
        // This frees any detached pages. It must be libc's, which MPI and UCX hook to drop a network card's
        // registration: the next tensor at this address has other pages.
        // SAFETY: the pages are this tensor's alone, and every borrow of them has ended.
        unsafe { libc::madvise(start, self.len, libc::MADV_DONTNEED) };
    }
}

/// Where some bytes are in the shared file.
pub(super) struct Found {
    pub location: Location,
    /// The pages that hold no other bytes of the program's, by address.
    pub own_pages: Range<usize>,
}

/// `None` unless `bytes` are in the file of the arena with this `token`.
#[inline]
pub(super) fn find(token: u64, bytes: &[u8]) -> Option<Found> {
    if !IS_USED.load(Relaxed) || bytes.is_empty() {
        return None;
    }
    let (start, page) = (bytes.as_ptr().addr(), page_size());
    let (&base, &export) = lock(&EXPORTS).tensors.range(..=start).next_back()?;
    let (end, last) = (start + bytes.len(), base + export.len);
    (export.token == token && end <= last).then(|| Found {
        location: export.skipping(start - base).location,
        own_pages: start.next_multiple_of(page)..if end == last {
            end.next_multiple_of(page)
        } else {
            end / page * page
        },
    })
}

/// Replaces some `own_pages`, which the caller has borrowed exclusively, with a private copy.
pub(super) fn detach(pages: Range<usize>) {
    let mut exports = lock(&EXPORTS);
    let (at, len) = (with_exposed_provenance_mut::<u8>(pages.start), pages.len());
    // SAFETY: the kernel picks the copy's address, and the move replaces only pages that nothing else in
    // this process is using, with the same bytes.
    let moved = unsafe {
        let copy = mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE);
        copy.map_err(io::Error::from).and_then(|copy| {
            at.copy_to_nonoverlapping(copy.cast(), len);
            // Through libc, for the reason that `Mapping` unmaps through it.
            match libc::mremap(copy, len, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, at) {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                _ => Ok(()),
            }
        })
    };
    if let Err(cause) = moved {
        let text = format!("comm: cannot take a buffer back from a stopped rank: {cause}\n");
        _ = io::stderr().write_all(text.as_bytes());
        std::process::abort();
    }
    cut_out(&mut exports.tensors, &pages);
    cut_out(&mut exports.segments, &pages);
}

thread_local! {
    /// The lock, which a thread holds across its `fork`.
    static HELD: Cell<Option<MutexGuard<'static, Exports>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    _ = HELD.try_with(|held| held.set(Some(lock(&EXPORTS))));
}

extern "C" fn in_parent() {
    _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut exports)) = HELD.try_with(Cell::take) else { return };
    for (&base, export) in exports.segments.iter().filter(|(_, export)| export.len > 0) {
        let (at, flags) =
            (base as *mut _, MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE);
        // SAFETY: the range is a mapping of this very part of the file, which is open.
        unsafe {
            let file = BorrowedFd::borrow_raw(export.file);
            if mm::mmap(at, export.len, READ_WRITE, flags, file, export.location.offset).is_err() {
                _ = mm::mprotect(at, export.len, mm::MprotectFlags::READ);
            }
        }
    }
    std::mem::forget(std::mem::take(&mut exports.tensors));
    std::mem::forget(std::mem::take(&mut exports.segments));
}
