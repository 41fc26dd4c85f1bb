//! Where a call allocates a tensor.

use super::Tensor;
use crate::base::{DType, ElementType, Result};
use crate::gpu::{DeviceMemory, DeviceStream, Gpu, Stream, ordinal_for};

/// Nothing is loaded or checked until a tensor is allocated.
#[derive(Clone)]
pub(crate) enum Placement {
    Host,
    /// On this stream's GPU, to be used and freed in its order.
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

    /// A tensor of any valid elements, whose size has been checked.
    pub fn allocate(&self, dtype: ElementType, shape: &[usize]) -> Result<Tensor> {
        let Some(stream) = self.stream()? else { return Tensor::zeroed(dtype, shape) };
        let memory = DeviceMemory::new(&stream, shape.iter().product::<usize>() * dtype.size())?;
        if dtype == DType::Bool {
            stream.gpu().clear(memory.span())?;
        }
        Ok(Tensor::on_device(dtype, shape, memory))
    }

    /// As `allocate`, for a tensor that is first used as a call's buffer, and so in the order of its stream.
    /// It can have the memory of one whose free is still queued there.
    pub fn allocate_in_order(&self, dtype: ElementType, shape: &[usize]) -> Result<Tensor> {
        let Some(stream) = self.stream()?.filter(|_| dtype != DType::Bool) else {
            return self.allocate(dtype, shape);
        };
        let len = shape.iter().product::<usize>() * dtype.size();
        Ok(Tensor::on_device(dtype, shape, DeviceMemory::in_order(&stream, len)?))
    }

    pub fn stream(&self) -> Result<Option<DeviceStream>> {
        let ordinal = match self {
            Self::Host => None,
            Self::Stream(stream) => return stream.checked().map(Some),
            Self::Ordinal(ordinal) => Some(*ordinal),
            Self::LocalRank(rank) => ordinal_for(*rank).ok(),
        };
        ordinal.map(|ordinal| Gpu::get(ordinal).map(Gpu::default_stream)).transpose()
    }
}
