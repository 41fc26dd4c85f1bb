//! Averages gradients, and broadcasts a tensor whose shape only one rank knows.

use comm_api::prelude::*;

fn main() -> comm_api::Result<()> {
    let world = comm_api::init()?; // finds the launcher, picks the backend

    let mut grads = vec![world.rank() as f32; 1024];
    world.all_reduce(&mut grads, ReduceOp::Avg)?;
    assert_eq!(grads[0], (world.size() - 1) as f32 / 2.0);

    let logits = match world.rank() {
        0 => Some(Tensor::from_vec(vec![1.0f32; 8], &[4, 2])?),
        _ => None, // only rank 0 knows the shape and dtype
    };
    let logits = world.broadcast_tensor(logits, 0)?;
    assert_eq!((logits.shape(), logits.dtype()), (&[4, 2][..], DType::F32));

    println!("rank {} of {} on {}: mean {}", world.rank(), world.size(), world.backend(), grads[0]);
    Ok(())
}
