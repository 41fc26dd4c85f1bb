//! Where a call allocates a tensor.

#[cfg(feature = "cuda")]
use crate::base::Device;
use crate::base::{DType, Result};
use crate::buffer::Tensor;
use crate::communicator::Handle;
#[cfg(feature = "cuda")]
use crate::gpu::Stream;
#[cfg(feature = "cuda")]
use crate::gpu::{DeviceMemory, DeviceStream, Gpu, ordinal_for};

/// Nothing is loaded or checked until a tensor is allocated.
#[derive(Clone)]
pub(crate) enum Place {
    Host,
    /// On this stream's GPU, to be used and freed in its order.
    #[cfg(feature = "cuda")]
    Stream(Stream),
    /// On the GPU with this ordinal.
    #[cfg(feature = "cuda")]
    Ordinal(usize),
    /// On the GPU for this local rank or, if the machine has none, in host memory.
    #[cfg(feature = "cuda")]
    LocalRank(usize),
}

impl Place {
    /// Where this rank puts a tensor that comes from a peer's GPU.
    #[inline]
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn from_gpu(handle: &Handle) -> Self {
        #[cfg(not(feature = "cuda"))]
        return Self::Host;
        #[cfg(feature = "cuda")]
        match (&handle.stream, handle.shared.device) {
            (Some(stream), _) => Self::Stream(stream.clone()),
            (None, Device::Cuda(ordinal)) => Self::Ordinal(ordinal),
            (None, Device::Cpu) => Self::LocalRank(handle.shared.member.local_rank),
        }
    }

    /// A tensor of any content, whose size has been checked.
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Some(stream) = self.stream()? {
            let memory =
                DeviceMemory::new(&stream, shape.iter().product::<usize>() * dtype.size())?;
            return Ok(Tensor::on_device(dtype, shape, memory));
        }
        Tensor::zeros(dtype, shape)
    }

    #[cfg(feature = "cuda")]
    pub fn stream(&self) -> Result<Option<DeviceStream>> {
        let ordinal = match self {
            Self::Host => None,
            Self::Stream(stream) => return DeviceStream::new(&stream.0).map(Some),
            Self::Ordinal(ordinal) => Some(*ordinal),
            Self::LocalRank(rank) => ordinal_for(*rank).ok(),
        };
        ordinal.map(|ordinal| Gpu::get(ordinal).map(DeviceStream::default_of)).transpose()
    }
}
