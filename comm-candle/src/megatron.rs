//! The ways into and out of a tensor-parallel region, outside which all ranks compute the same
//! values.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use comm_api::ReduceOp;

use crate::Comm;
use crate::storage::Output;

/// The gradients of these calls assume that every rank computes the same loss. Those of the plain
/// collectives are for the sum of all ranks' losses.
impl Comm {
    /// Returns `input`, which is the same on all ranks, for each rank to use in its own way. This
    /// is Megatron's *f*. Its gradient is the sum of all ranks' gradients. Outside a graph it does
    /// nothing.
    #[doc(alias = "copy_to_tensor_model_parallel_region")]
    pub fn copy_to(&self, input: &Tensor) -> Result<Tensor> {
        self.identity("copy_to", input, |comm, gradient| comm.all_reduce(gradient, ReduceOp::Sum))
    }

    /// The sum of the ranks' `input`: Megatron's *g*. Its gradient passes through unchanged.
    #[doc(alias = "reduce_from_tensor_model_parallel_region")]
    pub fn reduce_from(&self, input: &Tensor) -> Result<Tensor> {
        let sum = self.reduced(input, ReduceOp::Sum)?;
        sum.with_gradient("reduce_from", input, |gradient| Ok(gradient.clone()))
    }

    /// The ranks' `input`, concatenated along `dim`. Its gradient is this rank's slice.
    #[doc(alias = "gather_from_tensor_model_parallel_region")]
    pub fn gather_from(&self, input: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let (all, dim, sizes) = self.concatenated(input, dim)?;
        let start = sizes[..self.rank()].iter().sum();
        let length = sizes[self.rank()];
        all.with_gradient("gather_from", input, move |gradient| gradient.narrow(dim, start, length))
    }

    /// Returns `input` unchanged, but with the collective `backward` applied to its gradient. If
    /// `input` is in a graph, the result is a copy, because a node of candle's graph owns its
    /// storage.
    pub(crate) fn identity(
        &self,
        call: &'static str,
        input: &Tensor,
        backward: impl Fn(&Comm, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !input.track_op() || self.size() == 1 {
            return Ok(input.clone());
        }
        Output::copy_of(&self.on(input.device()), input)?
            .with_collective_gradient(self, call, input, backward)
    }
}
