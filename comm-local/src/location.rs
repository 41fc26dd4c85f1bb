//! Where bytes are, in terms that another rank can use to reach them.

use std::ops::Range;

/// A place in the shared file. It lies in a segment of `1 << order` bytes, whose offset is a
/// multiple of the segment's length.
#[derive(Clone, Copy, Default)]
pub(crate) struct Location {
    pub offset: u64,
    pub order: u8,
}

/// Where some bytes are in the shared file.
pub(crate) struct Found {
    pub location: Location,
    /// The addresses of the pages that hold only these bytes, and no other data of the program's.
    pub own_pages: Range<usize>,
}
