//! Tensor parallel, as in Megatron: the first layer is split by columns and the second by rows, so each
//! pass needs one all-reduce.

use comm_api::parallel::{Axis, Mesh};
use comm_api::prelude::*;
use ndarray::s;

use crate::Result;
use crate::check::OneProcess;
use crate::inputs::{self, BATCH, Batch, HIDDEN};
use crate::matrix::gathered;
use crate::network::{Matrix, Network, Saved, d_loss, layer_gradients};

/// This rank's share of the hidden units. Every rank has all of `b2`.
pub fn shard(tp: &Axis, whole: Network) -> Network {
    let units = tp.share(HIDDEN);
    Network {
        w1: whole.w1.slice(s![.., units.clone()]).to_owned(),
        b1: whole.b1.slice(s![.., units.clone()]).to_owned(),
        w2: whole.w2.slice(s![units, ..]).to_owned(),
        b2: whole.b2,
    }
}

/// Undoes [`shard`], as for a checkpoint.
pub fn unshard(tp: &Axis, shard: Network) -> Result<Network> {
    Ok(Network {
        w1: gathered(tp.comm(), &shard.w1, 1)?,
        b1: gathered(tp.comm(), &shard.b1, 1)?,
        w2: gathered(tp.comm(), &shard.w2, 0)?,
        b2: shard.b2,
    })
}

pub fn forward(tp: &Axis, shard: &Network, input: Matrix) -> Result<(Matrix, Saved)> {
    let saved = shard.first_layer(input);
    let mut output = saved.hidden.dot(&shard.w2);
    tp.comm().all_reduce(&mut output, ReduceOp::Sum)?;
    Ok((output + &shard.b2, saved)) // the bias comes after the sum, so that it counts once
}

/// The gradients of the input, which all ranks share, and of this rank's shard.
pub fn backward(
    tp: &Axis,
    shard: &Network,
    saved: &Saved,
    d_output: &Matrix,
) -> Result<(Matrix, Network)> {
    let d_hidden = shard.d_hidden(saved, d_output);
    let d_input = tp.comm().start_all_reduce(d_hidden.dot(&shard.w1.t()), ReduceOp::Sum);
    // The weights' gradients need no other rank, so they are computed during the all-reduce.
    let (w1, b1) = layer_gradients(&saved.input, &d_hidden);
    let (w2, b2) = layer_gradients(&saved.hidden, d_output);
    Ok((d_input.wait()?, Network { w1, b1, w2, b2 }))
}

pub fn run(world: &AnyCommunicator) -> Result<()> {
    let mesh = Mesh::new(world, &[("tp", world.size())])?;
    let tp = mesh.axis("tp")?;
    let network = shard(tp, inputs::network(inputs::SHALLOW, 0));

    let batch = Batch::whole();
    let (output, saved) = forward(tp, &network, batch.input)?;
    let d_output = d_loss(&output, &batch.target, BATCH as f32);
    let (d_input, gradients) = backward(tp, &network, &saved, &d_output)?;

    let expected = OneProcess::shallow();
    expected.check_output(&output)?;
    expected.check_d_input(&d_input)?;
    expected.check_gradients(0, &unshard(tp, gradients)?)
}
