//! Where a test program keeps its buffers.

use comm_api::{Communicator, Device};

/// A `--device` argument: `cpu`, `cuda:N`, or `cuda` for each rank's own GPU.
#[derive(Clone, Copy, Debug)]
pub struct Place(Option<Device>);

impl std::str::FromStr for Place {
    type Err = comm_api::Error;

    fn from_str(text: &str) -> comm_api::Result<Self> {
        (text != "cuda").then(|| text.parse()).transpose().map(Self)
    }
}

impl Place {
    /// The device that it means on this rank.
    pub fn on(self, comm: &impl Communicator) -> Device {
        self.0.unwrap_or_else(|| own_gpu(comm))
    }
}

/// The GPU on which this rank gets tensors that come from a peer's.
pub fn own_gpu(comm: &impl Communicator) -> Device {
    match comm.device() {
        #[cfg(feature = "nccl")]
        Device::Cpu => Device::Cuda(comm_core::gpu::ordinal_for(comm.local_rank()).unwrap_or(0)),
        #[cfg(not(feature = "nccl"))]
        Device::Cpu => Device::Cuda(comm.local_rank()),
        gpu => gpu,
    }
}
