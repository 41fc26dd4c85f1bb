//! Data parallel: each rank has the whole network and some of the batch, and buckets average the
//! gradients while the backward pass goes on.

use comm_api::parallel::{GradientBuckets, Mesh, Parameter};
use comm_api::prelude::*;

use crate::Result;
use crate::check::OneProcess;
use crate::inputs::{self, BATCH, Batch};
use crate::matrix::gathered;
use crate::network::{d_loss, layer_gradients};

/// Small, so that the second layer has a bucket of its own. Real models use some tens of MiB.
const BUCKET_BYTES: usize = 5 * 1024 + 512;

pub fn run(world: &AnyCommunicator) -> Result<()> {
    let mesh = Mesh::new(world, &[("dp", world.size())])?;
    let dp = mesh.axis("dp")?;

    // Rank 0 loads the weights, and the others get them from it.
    let mut network = inputs::network(inputs::SHALLOW, 0);
    if !dp.is_first() {
        network = network.zeros_like();
    }
    for (name, values) in network.named_mut() {
        dp.comm().labeled(name).broadcast(values, 0)?;
    }
    let parameters =
        network.named().map(|(name, values)| Parameter::new(name, DType::F32, values.shape()));
    let mut buckets =
        GradientBuckets::new(&dp.comm().labeled("gradients"), &parameters, BUCKET_BYTES)?;

    let batch = Batch::whole().rows(dp.share(BATCH));
    let (output, saved) = network.forward(batch.input);
    // Dividing by the mean number of rows keeps the average right when the shares are uneven.
    let d_output = d_loss(&output, &batch.target, BATCH as f32 / dp.size() as f32);

    let (w2, b2) = layer_gradients(&saved.hidden, &d_output);
    buckets.push("b2", &b2)?;
    buckets.push("w2", &w2)?; // fills a bucket, which is averaged during the next line
    let (w1, b1) = layer_gradients(&saved.input, &network.d_hidden(&saved, &d_output));
    buckets.push("b1", &b1)?;
    buckets.push("w1", &w1)?;
    buckets.finish()?;

    let mut gradients = network.zeros_like();
    for (name, gradient) in gradients.named_mut() {
        buckets.read(name, gradient)?;
    }
    if dp.is_first() {
        println!("{}", dp.comm().metrics());
    }

    let expected = OneProcess::shallow();
    expected.check_output(&gathered(dp.comm(), &output, 0)?)?;
    expected.check_gradients(0, &gradients)
}
