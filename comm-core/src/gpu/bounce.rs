//! Moves a message between a GPU and a backend that carries host memory, through a pinned buffer.
//!
//! Even a short copy to or from a GPU takes microseconds, so one copy serves many of the backend's
//! frames.

use std::ops::Range;

use super::{Gpu, Pinned, Span};
use crate::base::Result;

/// How many bytes one copy moves, unless a frame is longer or the message ends first.
const BATCH: usize = 1 << 20;

/// A window on a message in device memory that no stream is using.
#[derive(Default)]
pub(crate) struct Bounce {
    block: Option<Pinned>,
    /// The bytes of the message that the block holds.
    held: Range<usize>,
}

impl Bounce {
    /// Empties the window, and moves it to offset `at` of a message of `total` bytes. Returns how
    /// many bytes the window has room for, which is at least `len`.
    fn restart(&mut self, gpu: &'static Gpu, total: usize, at: usize, len: usize) -> Result<usize> {
        let capacity = len.max(BATCH).min(total - at);
        if self.block().len() < capacity {
            self.block = Some(Pinned::new(gpu, capacity)?);
        }
        self.held = at..at;
        Ok(capacity)
    }

    /// The pinned buffer, or an empty slice if none is allocated.
    fn block(&mut self) -> &mut [u8] {
        self.block.as_mut().map(Pinned::bytes).unwrap_or_default()
    }

    /// Returns `len` bytes of `from`, starting at `at`. If the window does not hold them, downloads
    /// a new batch first. `at` must never decrease from one call to the next.
    pub fn read(&mut self, gpu: &'static Gpu, from: Span, at: usize, len: usize) -> Result<&[u8]> {
        if at + len > self.held.end {
            let capacity = self.restart(gpu, from.len(), at, len)?;
            gpu.download(&mut self.block()[..capacity], from.slice(at..at + capacity))?;
            self.held.end += capacity;
        }
        let skip = at - self.held.start;
        Ok(&self.block()[skip..skip + len])
    }

    /// Returns host memory into which to receive the next `len` bytes of `to`. If the window is too
    /// full, its bytes are uploaded first. Call `filled` after writing to the returned memory.
    pub fn room(&mut self, gpu: &'static Gpu, to: Span, len: usize) -> Result<&mut [u8]> {
        if self.held.len() + len > self.block().len() {
            self.flush(gpu, to)?;
            self.restart(gpu, to.len(), self.held.end, len)?;
        }
        let skip = self.held.len();
        Ok(&mut self.block()[skip..skip + len])
    }

    /// Notes that the memory last returned by [`room`](Self::room) has been filled. If the message
    /// is now complete, uploads the bytes that are still in the window.
    pub fn filled(&mut self, gpu: &'static Gpu, to: Span, len: usize) -> Result<()> {
        self.held.end += len;
        if self.held.end == to.len() {
            self.flush(gpu, to)?;
            self.block = None;
        }
        Ok(())
    }

    /// Uploads the bytes in the window to their place in `to`, and empties the window.
    fn flush(&mut self, gpu: &'static Gpu, to: Span) -> Result<()> {
        let held = self.held.clone();
        self.held.start = held.end;
        gpu.upload(to.slice(held.clone()), &self.block()[..held.len()])
    }
}
