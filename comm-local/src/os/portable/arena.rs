//! The memory of a world of threads. It imitates Linux's sparse file: a range is known by its
//! offset, and is allocated when a rank first maps it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use comm_core::base::lock;
use comm_core::{Error, Result};

use super::pages::Pages;
use crate::header::{UNUSED_FROM_AT, check_size, header_len};
use crate::mapping::Mapping;
use crate::region::Geometry;

pub struct Arena {
    pub size: usize,
    /// Identifies this process in the ranks' records. It is never 0.
    pub token: u64,
    pub header: Mapping,
    /// The ranges that have been mapped, by offset. A range stays here while no rank maps it, since
    /// a message may be waiting in it.
    ranges: Mutex<BTreeMap<u64, Arc<Mapping>>>,
}

fn zeroed(len: usize) -> Result<Mapping> {
    match Pages::zeroed(len) {
        Some(pages) => Ok(Mapping::new(pages)),
        None => Err(Error::backend(format!("cannot allocate {len} bytes for the ranks to share"))),
    }
}

impl Arena {
    /// Makes the memory for `size` ranks.
    pub fn create(size: usize) -> Result<Self> {
        check_size(size)?;
        let header = zeroed(header_len(size))?;
        let used = header_len(size) as u64 + Geometry::of(size).span();
        header.u64(UNUSED_FROM_AT).store(used, Relaxed);
        Ok(Self { size, token: 1, header, ranges: Mutex::default() })
    }

    /// Returns the range at `offset`, which starts as zeros. All ranks must give the same `len` for
    /// it.
    pub fn map(&self, offset: u64, len: usize) -> Result<Arc<Mapping>> {
        let mut ranges = lock(&self.ranges);
        if let Some(mapping) = ranges.get(&offset) {
            return Ok(mapping.clone());
        }
        let mapping = Arc::new(zeroed(len)?);
        ranges.insert(offset, mapping.clone());
        Ok(mapping)
    }

    /// Reserves a range for a new group of `size` ranks, and returns its offset. Offsets cost no
    /// memory, so none is used twice.
    pub fn reserve(&self, _local_rank: usize, size: usize) -> Result<u64> {
        // Relaxed ordering is enough, since all that matters is that no two groups get the same
        // range.
        Ok(self.header.u64(UNUSED_FROM_AT).fetch_add(Geometry::of(size).span(), Relaxed))
    }

    /// Frees the range of a group that every rank has left.
    pub fn recycle(&self, offset: u64, geometry: Geometry, _local_rank: usize) {
        let group = offset..offset.saturating_add(geometry.span());
        lock(&self.ranges).extract_if(group, |_, _| true).for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mapping::{GRANULE, Memory};

    #[test]
    fn a_range_keeps_its_bytes_until_its_own_group_is_recycled() {
        let arena = Arena::create(3).unwrap();
        let groups = [(); 3].map(|()| arena.reserve(0, 2).unwrap());
        let channels = groups.map(|offset| offset + Geometry::of(2).channels_at() as u64);
        for offset in groups.into_iter().chain(channels) {
            arena.map(offset, GRANULE).unwrap().set_u64(8, offset);
        }

        arena.recycle(groups[1], Geometry::of(2), 0);
        assert_eq!(lock(&arena.ranges).len(), 4);
        for offset in [groups[0], channels[0], groups[2], channels[2]] {
            assert_eq!(arena.map(offset, GRANULE).unwrap().get_u64(8), offset);
        }
    }

    #[test]
    fn memory_that_cannot_be_had_is_an_error() {
        let error = Arena::create(1).unwrap().map(0, usize::MAX / 4).err().unwrap();
        assert!(error.to_string().starts_with("cannot allocate"), "{error}");
    }
}
