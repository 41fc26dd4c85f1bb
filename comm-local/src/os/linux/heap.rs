//! The memory of `alloc`: pages of the shared file, which a rank takes a segment at a time.
//!
//! A rank and its peers map whole segments. Each new segment is at least as large as all earlier
//! ones together, so any number of tensors need only a few mappings.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock};

use comm_core::SharedBytes;
use comm_core::base::lock;
use comm_core::process::Owner;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::arena::Arena;
use super::exports::{Exported, MappedSegment};
use super::pages::Pages;
use super::remains;
use super::vacancies::Vacancies;
use crate::location::Location;

const LEAST_SEGMENT: u64 = 16 << 20;

/// One rank's heap.
pub(crate) struct Heap {
    /// The segments need the arena's file, so this field comes first and is dropped first.
    segments: Mutex<Vec<Segment>>,
    /// The lock that tells peers not to free this heap's segments. It is taken with the first
    /// segment.
    alive: OnceLock<Option<Pages>>,
    arena: Arc<Arena>,
    local_rank: usize,
}

/// A piece of the shared file. Its length is a power of two, and its offset is a multiple of that.
struct Segment {
    mapped: Arc<MappedSegment>,
    vacancies: Vacancies,
}

impl Heap {
    pub fn new(arena: Arc<Arena>, local_rank: usize) -> Self {
        Self { segments: Mutex::default(), alive: OnceLock::new(), arena, local_rank }
    }

    /// Allocates `len` bytes of zeros. Returns `None` if some limit prevents it, and the caller
    /// then uses ordinary memory.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<Box<dyn SharedBytes>> {
        let padded_len = len.checked_next_multiple_of(page_size())? as u64;
        // Under a limit on address space, a peer could fail to map these pages during a call, which
        // would end the communicator.
        if getrlimit(Resource::As).current.is_some() {
            return None;
        }
        // The sparse file would grant any amount, and the kernel would later kill the process.
        let machine = rustix::system::sysinfo();
        let len_in_memory_units = padded_len / u64::from(machine.mem_unit.max(1));
        if len_in_memory_units >= machine.totalram as u64 {
            return None;
        }
        let (segment, at) = self.take(padded_len)?;
        let mapped = lock(&self.segments)[segment].mapped.clone();
        let offset = mapped.location.offset + at;
        // The pages are allocated now, so that a shortage is not a `SIGBUS` later.
        if fallocate(&self.arena.file, FallocateFlags::KEEP_SIZE, offset, padded_len).is_err() {
            lock(&self.segments)[segment].vacancies.give_back(at, padded_len);
            return None;
        }
        let bytes = Some(Exported::new(mapped, at as usize, len));
        let heap = self.clone();
        Some(Box::new(Allocation {
            heap,
            owner: Owner::current(),
            segment,
            at,
            offset,
            padded_len,
            bytes,
        }))
    }

    /// Finds room for `len` bytes, adding a segment if no existing segment has room. Returns the
    /// segment's index, and the offset within that segment.
    fn take(&self, len: u64) -> Option<(usize, u64)> {
        let mut segments = lock(&self.segments);
        for (index, segment) in segments.iter_mut().enumerate() {
            if let Some(at) = segment.vacancies.take(len) {
                return Some((index, at));
            }
        }
        let held: u64 = segments.iter().map(|segment| 1 << segment.mapped.location.order).sum();
        let size = len.max(held).max(LEAST_SEGMENT).checked_next_power_of_two()?;
        let index = segments.len();
        segments.push(self.new_segment(index, size)?);
        Some((index, segments[index].vacancies.take(len)?))
    }

    /// Reserves and maps a segment of `size` bytes, and lists it in this rank's record so that
    /// peers do not free it.
    fn new_segment(&self, index: usize, size: u64) -> Option<Segment> {
        let arena = &*self.arena;
        let offset = arena.reserve_aligned(size)?;
        let mapping = arena.map_apart(offset, usize::try_from(size).ok()?).ok()?;
        self.alive.get_or_init(|| remains::hold_heap(arena, self.local_rank));
        remains::list_segment(arena, self.local_rank, index, &(offset..offset + size));
        let location = Location { offset, order: size.ilog2() as u8 };
        let mapped = MappedSegment::new(mapping, arena.file.as_fd(), arena.token, location);
        Some(Segment { mapped: Arc::new(mapped), vacancies: Vacancies::new(size) })
    }
}

struct Allocation {
    heap: Arc<Heap>,
    owner: Owner,
    segment: usize,
    /// The allocation's offset in that segment.
    at: u64,
    /// The allocation's offset in the file.
    offset: u64,
    /// The allocation's length in bytes, rounded up to whole pages.
    padded_len: u64,
    /// `None` only while the allocation is being dropped.
    bytes: Option<Exported>,
}

impl SharedBytes for Allocation {
    #[inline]
    fn get(&self) -> &[u8] {
        self.bytes.as_ref().map_or(&[], Exported::get)
    }

    #[inline]
    fn get_mut(&mut self) -> &mut [u8] {
        self.bytes.as_mut().map_or(&mut [], Exported::get_mut)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // In a forked child nothing is freed, since the file's pages and the heap are the parent's.
        if !self.owner.is_current() {
            std::mem::forget(self.bytes.take());
            // A leaked reference keeps the heap from ever being dropped.
            std::mem::forget(self.heap.clone());
            return;
        }
        // If pages were detached, a stopped peer may still write to their old place in the
        // file. That range is never used again.
        let was_detached = self.bytes.as_ref().is_some_and(|bytes| !bytes.is_whole());
        // Dropping the `Exported` removes the tensor from the exports. The range is then zeroed,
        // since `allocate` promises zeros.
        self.bytes = None;
        let arena = &self.heap.arena;
        let is_zeroed = arena.clear(self.offset, self.padded_len).is_ok()
            || arena.overwrite(self.offset, self.padded_len as usize).is_ok();
        if is_zeroed && !was_detached {
            lock(&self.heap.segments)[self.segment].vacancies.give_back(self.at, self.padded_len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::exports::{detach, find};
    use super::*;

    fn heap() -> Arc<Heap> {
        Arc::new(Heap::new(Arc::new(Arena::create(2).unwrap()), 0))
    }

    fn offset(heap: &Heap, bytes: &[u8]) -> Option<u64> {
        find(heap.arena.token, bytes).map(|found| found.location.offset)
    }

    #[test]
    fn freed_ranges_join_and_come_back_as_zeros() {
        let (heap, mut live, mut random) = (heap(), Vec::new(), 1u32);
        for step in 0..2000 {
            random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            if live.len() < 20 {
                let mut new = heap.allocate(1 + (random >> 16) as usize).unwrap();
                assert!(new.get().iter().all(|&byte| byte == 0));
                new.get_mut().fill(step as u8 | 1);
                live.push((step as u8 | 1, new));
            } else {
                let (fill, old) = live.swap_remove((random >> 16) as usize % 20);
                assert!(old.get().iter().all(|&byte| byte == fill));
            }
        }
        drop(live);
        assert_eq!(heap.take(LEAST_SEGMENT), Some((0, 0)));
        assert_eq!(lock(&heap.segments).len(), 1);
    }

    #[test]
    fn only_this_job_s_allocations_and_their_slices_are_found() {
        let [heap, other] = [(); 2].map(|()| heap());
        let bytes = heap.allocate(10_000).unwrap();
        let start = offset(&heap, bytes.get()).unwrap();
        assert_eq!(offset(&heap, &bytes.get()[77..9000]), Some(start + 77));
        assert_eq!((offset(&other, bytes.get()), offset(&heap, &[0; 100])), (None, None));
        assert!(heap.allocate(usize::MAX / 4).is_none() && heap.allocate(usize::MAX).is_none());
    }

    #[test]
    fn detached_pages_keep_their_bytes_and_are_out_of_a_peer_s_reach() {
        let (heap, page) = (heap(), page_size());
        let mut bytes = heap.allocate(4 * page).unwrap();
        bytes.get_mut().fill(7);
        let (start, address) = (offset(&heap, bytes.get()).unwrap(), bytes.get().as_ptr().addr());
        detach(address + page..address + 3 * page);
        rustix::io::pwrite(&heap.arena.file, &vec![9; 4 * page], start).unwrap();
        assert_eq!(bytes.get(), [9, 7, 7, 9].map(|byte| vec![byte; page]).concat());
        assert_eq!(offset(&heap, &bytes.get()[3 * page..]), Some(start + 3 * page as u64));
        assert_eq!(offset(&heap, bytes.get()), None);
        drop(bytes);
        assert!(offset(&heap, heap.allocate(page).unwrap().get()) > Some(start + 3 * page as u64));
    }
}
