//! The `parallel` and `jittor` modules, on 3 ranks.

use std::time::Duration;

use comm_api::parallel::{GradientBuckets, Mesh, Parameter, ShardedParameters, SyncGather};
use comm_api::prelude::*;
use comm_api::{Device, Result, View, jittor};

pub fn check(comm: &impl Communicator) -> Result<()> {
    let (rank, own) = (comm.rank(), comm.rank() as f32);

    let parameters = [
        Parameter::new("embedding", DType::F32, &[100]).frozen(true),
        Parameter::new("weight", DType::F32, &[2]).device(Device::Cpu),
    ];
    let mut buckets = GradientBuckets::new(comm, &parameters, 1024)?;
    buckets.accumulate("weight", &[1000f32; 2])?;
    buckets.discard()?;
    buckets.accumulate("weight", &[9f32, 18.0])?;
    buckets.push("weight", &[3.0 * own, 0.0])?;
    buckets.finish()?;
    let mut mean = [0f32; 2];
    buckets.read("weight", &mut mean)?;
    assert_eq!(mean, [12.0, 18.0]);

    let gather =
        SyncGather::new(Some(&comm.to_any())).label("features").timeout(Duration::from_secs(100));
    let (all, sizes) = gather.forward(&vec![own; rank])?;
    assert_eq!((all.to_vec::<f32>()?, &sizes[..]), (vec![1.0, 2.0, 2.0], &[0, 1, 2][..]));
    assert_eq!(gather.backward(&all, &sizes)?.to_vec::<f32>()?, vec![3.0 * own; rank]);
    let columns = gather.dim(1).equal_sizes(true).sum_gradients(false);
    let (all, sizes) = columns.forward(&View::new(&[own, own + 10.0], &[2, 1])?)?;
    assert_eq!(all.to_vec::<f32>()?, [0.0, 1.0, 2.0, 10.0, 11.0, 12.0]);
    assert_eq!(columns.backward(&all, &sizes)?.to_vec::<f32>()?, [own, own + 10.0]);
    assert_eq!(SyncGather::new(None).forward(&[own])?.0.to_vec::<f32>()?, [own]);

    let mesh = Mesh::megatron(comm, 1, 3, 1)?;
    let stage = mesh.axis("pp")?;
    assert_eq!((stage.index(), stage.size(), stage.comm().rank()), (rank, 3, rank));
    assert_eq!((stage.is_first(), stage.is_last()), (rank == 0, rank == 2));
    assert_eq!(
        (stage.previous(), stage.next()),
        (rank.checked_sub(1), [Some(1), Some(2), None][rank])
    );
    assert_eq!(stage.share(8), [0..3, 3..6, 6..8][rank]);
    assert_eq!(
        Mesh::new(comm, &[("row", 3), ("column", 1)])?.axis("column")?.comm().world_ranks(),
        [rank]
    );
    // A run that is resumed under a later release must draw the same numbers.
    assert_eq!(mesh.seed(7, &["dp"])?, 13913598807241060771);
    let seeds = [2684484870190383781, 9023987384609499853, 13067644388025352176];
    assert_eq!(mesh.seed(7, &["pp"])?, seeds[rank]);

    let mut sharded = ShardedParameters::scatter(comm, &[1f32, 2.0, 3.0, 4.0], 0)?;
    assert_eq!(sharded.range(), [0..2, 2..3, 3..4][rank]);
    assert_eq!(sharded.shard().to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0][sharded.range()]);
    let sums = sharded.reduce_scatter(&[10f32, 20.0, 30.0, 40.0], ReduceOp::Sum)?;
    sharded.shard_mut().as_mut_slice::<f32>()?.copy_from_slice(sums.as_slice()?);
    assert_eq!(sharded.gather()?.to_vec::<f32>()?, [30.0, 60.0, 90.0, 120.0]);

    let input = [rank as i32, 2];
    assert_eq!(jittor::all_reduce(comm, &input, ReduceOp::Avg)?.to_vec::<f32>()?, [1.0, 2.0]);
    let sum = jittor::reduce(comm, &input, ReduceOp::Sum, 1)?;
    assert_eq!(sum.to_vec::<i32>()?, if rank == 1 { [3, 6] } else { [0, 0] });
    assert_eq!(jittor::broadcast(comm, &input, 2)?.to_vec::<i32>()?, [2, 2]);
    Ok(())
}
