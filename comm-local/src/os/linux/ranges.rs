//! Hands out ranges of the shared file to new groups, and takes them back for reuse.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use comm_core::Result;
use comm_core::base::lock;

use super::arena::{Arena, failed};
use crate::header::{FREED_AT, UNUSED_FROM_AT, record_at};
use crate::mapping::Memory;
use crate::region::Geometry;

// A range that has been given back starts with two words: the offset of the next such range, and
// the size of the group that used it.
const NEXT_AT: usize = 0;
const SIZE_AT: usize = 8;

impl Arena {
    /// Reserves a range of zeros for a new group of `size` ranks, and returns its offset. A range
    /// that was given back by a group of the same size is reused if there is one. `local_rank` must
    /// be the group's first member, since the range is later given back to that rank.
    pub fn reserve(&self, local_rank: usize, size: usize) -> Result<u64> {
        let mut spare = lock(&self.spare);
        // Move the ranges that have been given back to this rank into `spare`. The swap pairs with
        // the push in `recycle`. Taking the whole list at once leaves no room for an ABA race.
        let mut offset = self.freed(local_rank).swap(0, Acquire);
        while offset != 0 {
            let range = self.peek(offset)?;
            // Both words are set back to 0, so that the whole range is zeros again.
            let next = range.u64(NEXT_AT).swap(0, Relaxed);
            let group_size = range.u64(SIZE_AT).swap(0, Relaxed);
            spare.entry(group_size as usize).or_default().push(offset);
            offset = next;
        }
        if let Some(offset) = spare.get_mut(&size).and_then(Vec::pop) {
            return Ok(offset);
        }
        // Relaxed ordering is enough, since all that matters is that no two ranks get the same
        // range.
        Ok(self.header.u64(UNUSED_FROM_AT).fetch_add(Geometry::of(size).span(), Relaxed))
    }

    /// Zeroes a range that every rank has left, and gives it back to `local_rank`, which reserved
    /// it. A range that cannot be zeroed is never used again.
    pub fn recycle(&self, offset: u64, geometry: Geometry, local_rank: usize) {
        let is_zeroed = self.clear(offset, geometry.span()).is_ok()
            || self.overwrite_group(offset, geometry).is_ok();
        if !is_zeroed {
            return;
        }
        let Ok(range) = self.peek(offset) else { return };
        range.set_u64(SIZE_AT, geometry.size as u64);
        // Push the range on the rank's list. This pairs with the swap in `reserve`.
        _ = self.freed(local_rank).fetch_update(Release, Relaxed, |next| {
            range.set_u64(NEXT_AT, next);
            Some(offset)
        });
    }

    /// Zeroes a group's range on a kernel that cannot punch holes in the file, such as gVisor. The
    /// pages stay allocated for the next group.
    fn overwrite_group(&self, offset: u64, geometry: Geometry) -> Result<()> {
        // Map only the part of the range before the channels, whose length is `channels_at()`. That
        // part has the marks from which `used_parts` learns which channels were opened.
        let memory = self.map_apart(offset, geometry.channels_at())?;
        for (at, len) in geometry.used_parts(&memory) {
            self.overwrite(offset + at, len).map_err(|error| failed("zero", error))?;
        }
        Ok(())
    }

    /// The head of the list of ranges that have been given back to `local_rank`. Each range holds
    /// the offset of the next.
    fn freed(&self, local_rank: usize) -> &AtomicU64 {
        self.header.u64(record_at(local_rank) + FREED_AT)
    }
}
