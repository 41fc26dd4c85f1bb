//! Where a call allocates a tensor.

use super::Tensor;
use crate::base::{DType, ElementType, Result};
use crate::gpu::{DeviceMemory, DeviceStream, Gpu, Stream, ordinal_for};

/// Where to allocate a tensor. CUDA is not loaded, and the GPU is not checked, until a tensor is
/// allocated.
#[derive(Clone)]
pub(crate) enum Placement {
    Host,
    /// On this stream's GPU. The tensor is used and freed in the order of that stream.
    Stream(Stream),
    /// On the GPU with this ordinal.
    Ordinal(usize),
    /// On the GPU for this local rank or, if the machine has none, in host memory.
    LocalRank(usize),
}

impl Placement {
    pub fn on(stream: &DeviceStream) -> Self {
        Self::Stream(Stream(stream.for_tensors().to_raw()))
    }

    /// Allocates a tensor whose elements are valid but otherwise unspecified. The caller has
    /// checked that the size of `shape` does not overflow.
    pub fn allocate(&self, dtype: ElementType, shape: &[usize]) -> Result<Tensor> {
        let Some(stream) = self.stream()? else { return Tensor::zeroed(dtype, shape) };
        let memory = DeviceMemory::new(&stream, shape.iter().product::<usize>() * dtype.size())?;
        if dtype == DType::Bool {
            stream.gpu().clear(memory.span())?;
        }
        Ok(Tensor::on_device(dtype, shape, memory))
    }

    /// As `allocate`, for a tensor whose first use is on the placement's own stream. Such a tensor
    /// can reuse the memory of an earlier tensor whose free is still queued on that stream.
    pub fn allocate_in_order(&self, dtype: ElementType, shape: &[usize]) -> Result<Tensor> {
        // Bools on a GPU must be cleared immediately to be valid, so they cannot reuse memory whose
        // free is still queued.
        let stream = match self.stream()? {
            Some(stream) if dtype != DType::Bool => stream,
            _ => return self.allocate(dtype, shape),
        };
        let len = shape.iter().product::<usize>() * dtype.size();
        Ok(Tensor::on_device(dtype, shape, DeviceMemory::in_order(&stream, len)?))
    }

    /// The stream on which to allocate, or `None` for host memory.
    pub fn stream(&self) -> Result<Option<DeviceStream>> {
        let ordinal = match self {
            Self::Host => return Ok(None),
            Self::Stream(stream) => return Ok(Some(stream.checked()?)),
            Self::Ordinal(ordinal) => *ordinal,
            Self::LocalRank(rank) => match ordinal_for(*rank) {
                Ok(ordinal) => ordinal,
                Err(_) => return Ok(None),
            },
        };
        Ok(Some(Gpu::get(ordinal)?.default_stream()))
    }
}
