//! Data, pipeline and tensor parallel at once, on a 2 x 2 x 2 mesh of 8 ranks.

use comm_api::parallel::{Axis, GradientBuckets, Mesh, Parameter};
use comm_api::prelude::*;

use crate::check::OneProcess;
use crate::inputs::{self, BATCH, Batch};
use crate::matrix::gathered;
use crate::network::{Matrix, Network, Saved};
use crate::pipeline::{MICRO_BATCHES, NETWORKS, Stage, one_f_one_b};
use crate::{Result, tensor_parallel};

const BUCKET_BYTES: usize = 32 * 1024;

/// A pipeline stage of tensor-parallel networks, whose gradients go to data-parallel buckets.
struct ShardedLayers<'a> {
    tp: &'a Axis,
    /// Each with its index in the model.
    shards: Vec<(usize, Network)>,
    buckets: GradientBuckets,
}

impl Stage for ShardedLayers<'_> {
    fn forward(&mut self, mut values: Matrix) -> Result<(Matrix, Vec<Saved>)> {
        let mut all_saved = Vec::new();
        for (_, shard) in &self.shards {
            let saved;
            (values, saved) = tensor_parallel::forward(self.tp, shard, values)?;
            all_saved.push(saved);
        }
        Ok((values, all_saved))
    }

    fn backward(
        &mut self,
        micro_batch: usize,
        saved: Vec<Saved>,
        mut d_values: Matrix,
    ) -> Result<Matrix> {
        for ((index, shard), saved) in self.shards.iter().zip(&saved).rev() {
            let gradients;
            (d_values, gradients) = tensor_parallel::backward(self.tp, shard, saved, &d_values)?;
            for (name, gradient) in gradients.named() {
                // Only the last micro-batch starts the averaging.
                if micro_batch + 1 < MICRO_BATCHES {
                    self.buckets.accumulate(&format!("{index}/{name}"), gradient)?;
                } else {
                    self.buckets.push(&format!("{index}/{name}"), gradient)?;
                }
            }
        }
        Ok(d_values)
    }
}

pub fn run(world: &AnyCommunicator) -> Result<()> {
    let mesh = Mesh::megatron(world, 2, 2, 2)?;
    let (dp, pp, tp) = (mesh.axis("dp")?, mesh.axis("pp")?, mesh.axis("tp")?);

    let (mut shards, mut parameters) = (Vec::new(), Vec::new());
    for index in pp.share(NETWORKS) {
        let shard = tensor_parallel::shard(tp, inputs::network(inputs::DEEP, index));
        for (name, values) in shard.named() {
            parameters.push(Parameter::new(format!("{index}/{name}"), DType::F32, values.shape()));
        }
        shards.push((index, shard));
    }
    let buckets = GradientBuckets::new(dp.comm(), &parameters, BUCKET_BYTES)?;
    let mut stage = ShardedLayers { tp, shards, buckets };

    let (output, d_input) = one_f_one_b(pp, &mut stage, &Batch::whole().rows(dp.share(BATCH)))?;
    stage.buckets.finish()?;

    let expected = OneProcess::deep();
    if pp.is_last() {
        expected.check_output(&gathered(dp.comm(), &output, 0)?)?;
    }
    if pp.is_first() {
        // A replica's loss is the mean over its own rows, and the model's is the mean of those.
        expected.check_d_input(&(gathered(dp.comm(), &d_input, 0)? / dp.size() as f32))?;
    }
    for (index, shard) in &stage.shards {
        let mut gradients = shard.zeros_like();
        for (name, gradient) in gradients.named_mut() {
            stage.buckets.read(&format!("{index}/{name}"), gradient)?;
        }
        expected.check_gradients(*index, &tensor_parallel::unshard(tp, gradients)?)?;
    }
    Ok(())
}
