//! Page-locked host memory, which a GPU copies to and from at the bus's full speed.
//!
//! Blocks are reused and never freed, because a free waits for all work on the GPU, and so would
//! hang behind a collective that is stuck.

use cudarc::driver::result;

use super::Gpu;
use super::capture::relaxed;
use super::error::Doing;
use crate::base::{Result, lock};

const SMALLEST: usize = 64 << 10;

/// A block of at least the length asked for, aligned for any element.
#[derive(Debug)]
pub(crate) struct Pinned {
    gpu: &'static Gpu,
    bytes: &'static mut [u8],
}

impl Pinned {
    /// Takes a spare block of `gpu`, or allocates a new block. Lengths are rounded up to a power of
    /// two, so that blocks are likely to be reused.
    pub fn new(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let len = len.max(SMALLEST).next_power_of_two();
        let mut spares = lock(&gpu.pinned);
        if let Some(index) = spares.iter().position(|spare| spare.len() == len) {
            return Ok(Self { gpu, bytes: spares.swap_remove(index) });
        }
        drop(spares);
        gpu.bind()?;
        // SAFETY: the driver gives `len` bytes that nothing else uses or frees, and they are
        // initialised before they become a slice.
        let bytes = unsafe {
            let start = relaxed(|| result::malloc_host(len, 0));
            let start = start.doing("allocate pinned memory")?.cast::<u8>();
            start.write_bytes(0, len);
            std::slice::from_raw_parts_mut(start, len)
        };
        Ok(Self { gpu, bytes })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        self.bytes
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        lock(&self.gpu.pinned).push(std::mem::take(&mut self.bytes));
    }
}
