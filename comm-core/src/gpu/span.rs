//! Ranges of device memory.

use std::marker::PhantomData;
use std::ops::Range;

/// Bytes on a GPU that stay allocated until the work queued on them during `'a` is done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span<'a> {
    address: u64,
    len: usize,
    memory: PhantomData<&'a ()>,
}

impl Span<'_> {
    /// # Safety
    ///
    /// The bytes must be on a GPU, and stay allocated until the work queued on them is done.
    #[cfg(feature = "cuda")]
    pub(super) unsafe fn new(address: u64, len: usize) -> Self {
        Self { address, len, memory: PhantomData }
    }

    /// The device pointer.
    pub fn address(self) -> u64 {
        self.address
    }

    /// The number of bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the span has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The bytes in `range`. Panics if `range` is out of bounds, as slicing does.
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} of {}", self.len);
        Self { address: self.address + range.start as u64, len: range.len(), ..self }
    }
}

/// A collective's device memory: as [`Buffers`](crate::backend::Buffers), but for the GPU to use.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceSpans<'a> {
    /// What this rank gives, or `None` for a call in place.
    pub input: Option<Span<'a>>,
    /// What this rank gets.
    pub output: Span<'a>,
}

impl<'a> DeviceSpans<'a> {
    /// The input or, in place, the output.
    pub fn source(self) -> Span<'a> {
        self.input.unwrap_or(self.output)
    }
}

/// `count` rows of `len` bytes in a buffer. The first begins at the offset `start`, and each of the
/// others begins `pitch` bytes after the one before it.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub start: usize,
    pub pitch: usize,
    pub len: usize,
    pub count: usize,
}

impl Rows {
    pub fn row(self, index: usize) -> Range<usize> {
        let start = self.start + index * self.pitch;
        start..start + self.len
    }
}
