//! Host memory for a backend's partial results.

/// Memory that is kept from call to call, aligned for any dtype.
#[derive(Default)]
pub struct Scratch(Vec<u64>);

impl Scratch {
    /// Returns the first `len` bytes. They keep their earlier content, unless the memory must grow.
    pub fn take(&mut self, len: usize) -> &mut [u8] {
        const WORD_BYTES: usize = size_of::<u64>();
        if self.0.len() * WORD_BYTES < len {
            self.0 = vec![0; len.div_ceil(WORD_BYTES)];
        }
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }
}
