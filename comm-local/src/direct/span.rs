//! Another rank's bytes, as they are mapped in this process.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use comm_core::{Error, Result};

use crate::location::Location;
use crate::mapping::Mapping;
use crate::region::Region;

/// A range of addresses in this process. It borrows nothing, so only `unsafe` methods give its
/// bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub address: usize,
    pub len: usize,
}

impl Span {
    pub fn of(bytes: *const [u8]) -> Self {
        Self { address: bytes.cast::<u8>().expose_provenance(), len: bytes.len() }
    }

    /// The location that a thread gives for this span, which is simply its address.
    pub fn location(self) -> Location {
        Location { offset: self.address as u64, order: 0 }
    }

    /// Returns `len` bytes of the span, after the first `skip`. Returns `None` if they do not fit.
    pub fn part(self, skip: usize, len: usize) -> Option<Self> {
        if skip.checked_add(len)? > self.len {
            return None;
        }
        Some(Self { address: self.address + skip, len })
    }

    /// # Safety
    ///
    /// The span has been lent, and no rank writes `range` while the borrow lasts.
    #[inline]
    pub unsafe fn get<'a>(self, range: Range<usize>) -> &'a [u8] {
        // SAFETY: the caller promises that no rank writes the range, and `start` checks its bounds.
        unsafe { std::slice::from_raw_parts(self.start(&range), range.len()) }
    }

    /// # Safety
    ///
    /// The span has been lent to be written, and nothing else touches `range` while the borrow
    /// lasts.
    #[inline]
    pub unsafe fn get_mut<'a>(self, range: Range<usize>) -> &'a mut [u8] {
        // SAFETY: the caller promises that nothing else touches the range, and `start` checks its
        // bounds.
        unsafe { std::slice::from_raw_parts_mut(self.start(&range), range.len()) }
    }

    #[inline]
    fn start(self, range: &Range<usize>) -> *mut u8 {
        assert!(range.end <= self.len, "a range is outside its buffer");
        if range.is_empty() {
            std::ptr::dangling_mut()
        } else {
            with_exposed_provenance_mut(self.address + range.start)
        }
    }
}

/// For each peer, the segments of its heap that this rank has mapped, each with its offset in the
/// file.
#[derive(Default)]
pub(super) struct PeerSegments(Vec<Vec<(u64, Arc<Mapping>)>>);

impl PeerSegments {
    /// Returns the span of the `len` bytes that `rank` has offered at the location `at`. If the
    /// bytes are in a segment that is not mapped yet, this maps the segment, which then stays
    /// mapped until `self` is dropped.
    pub fn reach(
        &mut self,
        region: &Region,
        rank: usize,
        at: Location,
        len: usize,
    ) -> Result<Span> {
        if len == 0 || region.node.is_thread() {
            return Ok(Span { address: at.offset as usize, len });
        }
        self.0.resize_with(region.geometry.size, Vec::new);
        let size = 1usize.checked_shl(at.order.into()).ok_or_else(|| malformed(rank))?;
        // A segment starts at a multiple of its size, which is a power of two.
        let start = at.offset & !(size as u64 - 1);
        let known = &mut self.0[rank];
        let index = match known.iter().position(|(offset, _)| *offset == start) {
            Some(index) => index,
            None => {
                known.push((start, region.node.arena().map(start, size)?));
                known.len() - 1
            }
        };
        let (_, mapping) = &known[index];
        let segment = Span { address: mapping.address(), len: mapping.len() };
        segment.part((at.offset - start) as usize, len).ok_or_else(|| malformed(rank))
    }
}

#[cold]
pub(super) fn malformed(rank: usize) -> Error {
    Error::backend(format!("rank {rank} has offered a buffer that does not fit the call"))
}
