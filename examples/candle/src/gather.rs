//! comm-api's synchronized gather as a differentiable candle op, for f32 tensors on the CPU.

use std::sync::OnceLock;

use candle_core::{CpuStorage, CustomOp1, Error, Layout, Result, Shape, Tensor};
use comm_api::View;
use comm_api::parallel::SyncGather;

/// Concatenates every rank's `input`. Gradients flow back through it to all ranks.
pub fn all_gather(gather: &SyncGather, input: &Tensor) -> Result<Tensor> {
    input.contiguous()?.apply_op1(Gather { gather: gather.clone(), sizes: OnceLock::new() })
}

/// One node of the graph.
struct Gather {
    gather: SyncGather,
    /// Left by the forward pass for the backward pass.
    sizes: OnceLock<Vec<usize>>,
}

impl CustomOp1 for Gather {
    fn name(&self) -> &'static str {
        "sync-gather"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (start, end) =
            layout.contiguous_offsets().ok_or(Error::RequiresContiguous { op: self.name() })?;
        let input = View::new(&storage.as_slice::<f32>()?[start..end], layout.dims());
        let (all, sizes) =
            input.and_then(|input| self.gather.forward(&input)).map_err(Error::wrap)?;
        self.sizes.get_or_init(|| sizes);
        let shape = Shape::from_dims(all.shape());
        Ok((CpuStorage::F32(all.into_vec().map_err(Error::wrap)?), shape))
    }

    fn bwd(&self, input: &Tensor, _output: &Tensor, d_output: &Tensor) -> Result<Option<Tensor>> {
        let sizes = self.sizes.get().ok_or_else(|| Error::msg("backward came before forward"))?;
        let values = d_output.flatten_all()?.to_vec1::<f32>()?;
        let own = View::new(&values, d_output.dims())
            .and_then(|gradient| self.gather.backward(&gradient, sizes)?.into_vec::<f32>())
            .map_err(Error::wrap)?;
        Tensor::from_vec(own, input.shape(), input.device()).map(Some)
    }
}
