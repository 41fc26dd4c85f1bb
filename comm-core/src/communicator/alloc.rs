//! Tensors in the memory that a communicator moves fastest.

use super::handle::Handle;
use crate::base::{DType, Device, ElementType, Result};
use crate::buffer::{Placement, Tensor, element_count};

/// The shortest tensor that is put in shared memory. A shorter tensor is not worth a page of its
/// own, and sharing it would not make calls faster.
const LEAST_SHARED_BYTES: usize = 256;

impl Handle {
    pub(super) fn alloc(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let shared = self.shared.get()?;
        let dtype = ElementType::named(dtype)?;
        let Device::Cuda(ordinal) = shared.device else {
            // Tests lower the chunk limit, and then share even the shortest tensors.
            let least = LEAST_SHARED_BYTES.min(shared.settings.chunk_limit / shared.size()).max(1);
            return Tensor::zeroed_in(dtype, shape, |len| match &shared.allocator {
                Some(allocate) if len >= least => allocate(len),
                _ => None,
            });
        };
        // Only the check matters: this fails if the shape is too large.
        element_count(dtype, shape)?;
        let tensor = Placement::Ordinal(ordinal).allocate(dtype, shape)?;
        if let Some(memory) = tensor.device_memory() {
            memory.gpu().clear(memory.span())?;
        }
        Ok(tensor)
    }
}
