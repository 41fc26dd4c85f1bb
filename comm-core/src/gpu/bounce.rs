//! A message's passage between a GPU and a backend that moves host memory segment by segment.
//!
//! A copy costs microseconds however short, so it takes many segments at a time.

use std::ops::Range;

use super::{Gpu, Pinned, Span};
use crate::base::Result;

const BATCH: usize = 1 << 20;

/// A window on a message in device memory that no stream is using.
#[derive(Default)]
pub(crate) struct Bounce {
    block: Option<Pinned>,
    /// The bytes of the message that the block holds.
    held: Range<usize>,
}

impl Bounce {
    /// Moves the window to `at`, and returns how many bytes it has room for: at least `len`.
    fn restart(&mut self, gpu: &'static Gpu, total: usize, at: usize, len: usize) -> Result<usize> {
        let room = len.max(BATCH).min(total - at);
        if self.block().len() < room {
            self.block = Some(Pinned::new(gpu, room)?);
        }
        self.held = at..at;
        Ok(room)
    }

    fn block(&mut self) -> &mut [u8] {
        self.block.as_mut().map(Pinned::bytes).unwrap_or_default()
    }

    /// Reads `len` bytes from `at`, which never goes back.
    pub fn read(&mut self, gpu: &'static Gpu, from: Span, at: usize, len: usize) -> Result<&[u8]> {
        if at + len > self.held.end {
            let room = self.restart(gpu, from.len(), at, len)?;
            gpu.download(&mut self.block()[..room], from.slice(at..at + room))?;
            self.held.end += room;
        }
        let skip = at - self.held.start;
        Ok(&self.block()[skip..skip + len])
    }

    /// Room for the next `len` bytes.
    pub fn room(&mut self, gpu: &'static Gpu, to: Span, len: usize) -> Result<&mut [u8]> {
        if self.held.len() + len > self.block().len() {
            self.flush(gpu, to)?;
            self.restart(gpu, to.len(), self.held.end, len)?;
        }
        let skip = self.held.len();
        Ok(&mut self.block()[skip..skip + len])
    }

    /// Marks that room as filled.
    pub fn filled(&mut self, gpu: &'static Gpu, to: Span, len: usize) -> Result<()> {
        self.held.end += len;
        if self.held.end == to.len() {
            self.flush(gpu, to)?;
            self.block = None;
        }
        Ok(())
    }

    fn flush(&mut self, gpu: &'static Gpu, to: Span) -> Result<()> {
        let held = self.held.clone();
        self.held.start = held.end;
        gpu.upload(to.slice(held.clone()), &self.block()[..held.len()])
    }
}
