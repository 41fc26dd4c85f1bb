//! Another rank's bytes, as they are mapped in this process.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use comm_core::{Error, Result};

use super::exports::Location;
use crate::mapping::Mapping;
use crate::region::Region;

#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub address: usize,
    pub len: usize,
}

impl Span {
    pub fn of(bytes: *const [u8]) -> Self {
        Self { address: bytes.cast::<u8>().expose_provenance(), len: bytes.len() }
    }

    /// How a thread tells another where it is.
    pub fn location(self) -> Location {
        Location { offset: self.address as u64, order: 0 }
    }

    /// `None` if it does not fit.
    pub fn part(self, skip: usize, len: usize) -> Option<Self> {
        (skip.checked_add(len)? <= self.len).then(|| Self { address: self.address + skip, len })
    }

    /// # Safety
    ///
    /// The span has been lent, and no rank writes `range` while the borrow lasts.
    #[inline]
    pub unsafe fn get<'a>(self, range: Range<usize>) -> &'a [u8] {
        // SAFETY: the caller's promise, and `start` has checked the bounds.
        unsafe { std::slice::from_raw_parts(self.start(&range), range.len()) }
    }

    /// # Safety
    ///
    /// The span has been lent to be written, and nothing else touches `range` while the borrow lasts.
    #[inline]
    pub unsafe fn get_mut<'a>(self, range: Range<usize>) -> &'a mut [u8] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start(&range), range.len()) }
    }

    #[inline]
    fn start(self, range: &Range<usize>) -> *mut u8 {
        assert!(range.end <= self.len, "a range is outside its buffer");
        match range.is_empty() {
            true => std::ptr::dangling_mut(),
            false => with_exposed_provenance_mut(self.address + range.start),
        }
    }
}

/// The peers' heap segments that have been mapped: by rank, each with its offset.
#[derive(Default)]
pub(super) struct Segments(Vec<Vec<(u64, Arc<Mapping>)>>);

impl Segments {
    /// Finds the `len` bytes that `rank` has said are `at` some place. They stay mapped while this lives.
    pub fn reach(
        &mut self,
        region: &Region,
        rank: usize,
        at: Location,
        len: usize,
    ) -> Result<Span> {
        if len == 0 || region.node.heap.is_none() {
            return Ok(Span { address: at.offset as usize, len });
        }
        self.0.resize_with(region.geometry.size, Vec::new);
        let size = 1usize.checked_shl(at.order.into()).ok_or_else(|| malformed(rank))?;
        let (start, known) = (at.offset & !(size as u64 - 1), &mut self.0[rank]);
        let index = match known.iter().position(|(offset, _)| *offset == start) {
            Some(index) => index,
            None => {
                known.push((start, region.node.arena().map(start, size)?));
                known.len() - 1
            }
        };
        let segment = Span { address: known[index].1.address(), len: known[index].1.len() };
        segment.part((at.offset - start) as usize, len).ok_or_else(|| malformed(rank))
    }
}

#[cold]
pub(super) fn malformed(rank: usize) -> Error {
    Error::backend(format!("rank {rank} has offered a buffer that does not fit the call"))
}
