//! Tensors in the memory that a communicator moves fastest.

use super::Handle;
use crate::base::{DType, Device, ElementType, Result};
use crate::buffer::{Placement, Tensor, element_count};

/// A shorter tensor is not worth a page of its own, nor is a call on it faster for being shared.
const LEAST_SHARED_BYTES: usize = 256;

impl Handle {
    pub(super) fn alloc(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let (shared, dtype) = (self.shared.get()?, ElementType::named(dtype)?);
        let Device::Cuda(ordinal) = shared.device else {
            let least = LEAST_SHARED_BYTES.min(shared.settings.chunk_limit / shared.size()).max(1);
            let allocate = |len| shared.allocator.as_ref().filter(|_| len >= least)?(len);
            return Tensor::zeroed_in(dtype, shape, allocate);
        };
        element_count(dtype, shape)?;
        let tensor = Placement::Ordinal(ordinal).allocate(dtype, shape)?;
        tensor.device_memory().map_or(Ok(()), |memory| memory.gpu().clear(memory.span()))?;
        Ok(tensor)
    }
}
