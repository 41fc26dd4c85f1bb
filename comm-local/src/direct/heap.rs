//! The memory of `alloc`: pages of the shared file, which a rank takes a segment at a time.
//!
//! A rank maps each of its allocations by itself, and its peers map whole segments. Segments double, so a
//! peer needs few mappings.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use comm_core::SharedBytes;
use comm_core::base::lock;
use comm_core::process::Owner;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::exports::{Exported, Location};
use crate::arena::Arena;

const LEAST_SEGMENT: u64 = 16 << 20;

/// One rank's.
pub(crate) struct Heap {
    arena: Arc<Arena>,
    segments: Mutex<Vec<Segment>>,
}

/// Its length is a power of two, and its offset a multiple of that.
struct Segment {
    order: u8,
    /// The lengths of its free ranges, by offset in the file. No two touch.
    vacant: BTreeMap<u64, u64>,
}

impl Segment {
    fn take(&mut self, len: u64) -> Option<u64> {
        let (&offset, &room) = self.vacant.iter().find(|(_, room)| **room >= len)?;
        self.vacant.remove(&offset);
        self.vacant.extend((room > len).then_some((offset + len, room - len)));
        Some(offset)
    }

    fn give_back(&mut self, offset: u64, len: u64) {
        let len = len + self.vacant.remove(&(offset + len)).unwrap_or(0);
        match self.vacant.range_mut(..offset).next_back() {
            Some((before, room)) if before + *room == offset => *room += len,
            _ => _ = self.vacant.insert(offset, len),
        }
    }
}

impl Heap {
    pub fn new(arena: Arc<Arena>) -> Self {
        Self { arena, segments: Mutex::default() }
    }

    /// `len` zeros, unless a limit is in the way. The caller then has the ordinary heap.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<Box<dyn SharedBytes>> {
        let pages = len.checked_next_multiple_of(page_size())? as u64;
        // Peers map these pages in a call, where a shortage of addresses would end the communicator.
        if getrlimit(Resource::As).current.is_some() {
            return None;
        }
        // The file would give any amount, until the kernel killed the process.
        let machine = rustix::system::sysinfo();
        if pages / u64::from(machine.mem_unit.max(1)) >= machine.totalram as u64 {
            return None;
        }
        let (segment, location) = self.take(pages)?;
        let (heap, owner) = (self.clone(), Owner::current());
        let mut allocation = Allocation { heap, owner, segment, location, pages, bytes: None };
        // Now, so that a shortage is no `SIGBUS` later.
        fallocate(&self.arena.file, FallocateFlags::KEEP_SIZE, location.offset, pages).ok()?;
        let file = self.arena.file.as_fd();
        allocation.bytes = Some(Exported::map(file, self.arena.token, location, len).ok()?);
        Some(Box::new(allocation))
    }

    fn take(&self, len: u64) -> Option<(usize, Location)> {
        let mut segments = lock(&self.segments);
        let take = |(index, segment): (usize, &mut Segment)| {
            Some((index, Location { offset: segment.take(len)?, order: segment.order }))
        };
        segments.iter_mut().enumerate().find_map(take).or_else(|| {
            let held: u64 = segments.iter().map(|segment| 1 << segment.order).sum();
            let size = len.max(held).max(LEAST_SEGMENT).checked_next_power_of_two()?;
            let vacant = [(self.arena.reserve_aligned(size)?, size)].into();
            segments.push(Segment { order: size.ilog2() as u8, vacant });
            segments.iter_mut().enumerate().next_back().and_then(take)
        })
    }
}

struct Allocation {
    heap: Arc<Heap>,
    owner: Owner,
    segment: usize,
    location: Location,
    pages: u64,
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
        // In a forked child the pages are still the parent's.
        if !self.owner.is_current() {
            return std::mem::forget(self.bytes.take());
        }
        // A stopped peer may yet write to the offsets of detached pages, so those are never used again.
        let is_whole = self.bytes.take().is_none_or(|bytes| bytes.is_whole());
        if self.heap.arena.clear(self.location.offset, self.pages).is_ok() && is_whole {
            lock(&self.heap.segments)[self.segment].give_back(self.location.offset, self.pages);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::exports::{detach, find};
    use super::*;

    fn heap() -> Arc<Heap> {
        Arc::new(Heap::new(Arc::new(Arena::create(2).unwrap())))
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
        let segments = lock(&heap.segments);
        let rooms = segments.iter().flat_map(|segment| segment.vacant.values());
        assert_eq!(Vec::from_iter(rooms), [&LEAST_SEGMENT]);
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
