//! Checks each way in which CUDA tensors reach the library, with a GPU for each rank:
//! `commctl run -n 3 -- cuda_check`. It launches none of candle's kernels, so the simulator can run it too.
//! With `--train` it goes on to take a few training steps, which do need them.

mod training;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::VarMap;
use comm_candle::ReduceOp::Sum;
use comm_candle::comm_api::Communicator;
use comm_candle::{Checkpoints, Comm, DataParallel, ShardedAdamW};

/// Rank `rank`'s matrix has two rows for each of `ranks`, and two columns.
fn values(rank: usize, ranks: usize) -> Vec<f32> {
    (0..4 * ranks).map(|at| (100 * rank + at) as f32).collect()
}

fn sum(of: std::ops::Range<usize>, ranks: usize) -> Vec<f32> {
    (0..4 * ranks).map(|at| of.clone().map(|rank| values(rank, ranks)[at]).sum()).collect()
}

#[track_caller]
fn check(comm: &Comm, found: &Tensor, expected: &[f32]) -> Result<()> {
    assert!(found.device().same_device(comm.device()));
    assert_eq!(found.to_device(&Device::Cpu)?.flatten_all()?.to_vec1::<f32>()?, expected);
    comm.synchronize()
}

fn main() -> Result<()> {
    let mut comm = comm_candle::init()?;
    if comm.device().is_cpu() {
        comm = Comm::with_device(comm.raw(), &Device::new_cuda(0)?);
    }
    let (comm, rank, ranks) = (&comm, comm.rank(), comm.size());
    let matrix = || Tensor::from_vec(values(rank, ranks), (2 * ranks, 2), comm.device());
    let (own, total) = (matrix()?, sum(0..ranks, ranks));
    let all: Vec<_> = (0..ranks).flat_map(|rank| values(rank, ranks)).collect();

    check(comm, &comm.all_reduce(&own, Sum)?, &total)?;
    check(comm, &comm.all_reduce(&own.get(1)?, Sum)?, &total[2..4])?;
    check(comm, &comm.all_reduce(&own.narrow(0, 1, 0)?, Sum)?, &[])?;
    check(comm, &comm.reduce_from(Var::from_tensor(&own)?.as_tensor())?, &total)?;
    check(comm, &comm.start_all_reduce(&own, Sum)?.wait()?, &total)?;
    check(comm, &comm.all_reduce_coalesced(&[own.clone(), own.get(0)?], Sum)?[1], &total[..2])?;
    check(comm, &comm.scan(&own, Sum)?, &sum(0..rank + 1, ranks))?;
    check(comm, &comm.all_gather(&own, 0)?, &all)?;
    check(comm, &comm.all_gather_stack(&own)?, &all)?;
    check(comm, &comm.reduce_scatter(&own, 0, Sum)?, &total[4 * rank..][..4])?;
    check(comm, &comm.broadcast(Some(&own), 0)?, &values(0, ranks))?;
    check(comm, &comm.scatter(Some(&own), 0, 0)?, &values(0, ranks)[4 * rank..][..4])?;

    let written = matrix()?;
    comm.all_reduce_in_place(&written.narrow(0, 1, 2 * ranks - 1)?, Sum)?;
    check(comm, &written, &[&values(rank, ranks)[..2], &total[2..]].concat())?;

    let (previous, next) = ((rank + ranks - 1) % ranks, (rank + 1) % ranks);
    check(comm, &comm.send_recv(previous, &own, next)?, &values(previous, ranks))?;
    let pending = comm.start_recv(previous);
    comm.send(&matrix()?, next)?;
    check(comm, &pending.wait()?, &values(previous, ranks))?;
    let pending = comm.start_send(&matrix()?, next)?;
    check(comm, &comm.recv(previous)?, &values(previous, ranks))?;
    pending.wait()?;

    let (variables, weight) = (VarMap::new(), Var::from_tensor(&own)?);
    variables.data().lock().unwrap().insert("weight".into(), weight.clone());
    let mut parallel = DataParallel::new(comm, &variables)?;
    check(comm, &weight, &values(0, ranks))?;
    for _ in 0..2 {
        let mut grads = GradStore::default();
        grads.insert(&weight, matrix()?);
        parallel.average(&mut grads)?;
        let mean = grads.get(&weight).unwrap().to_device(&Device::Cpu)?;
        let sums = (mean * ranks as f64)?.round()?.to_dtype(DType::F32)?;
        check(comm, &sums.to_device(comm.device())?, &total)?;
    }

    // A step needs candle's kernels, but moving the gradients and the state does not.
    let mut sharded = ShardedAdamW::new(comm, &variables, Default::default())?;
    let mut grads = GradStore::default();
    grads.insert(&weight, matrix()?);
    sharded.accumulate(&grads)?;
    sharded.discard();
    let scratch = tempfile::tempdir()?;
    let mut folder = scratch.path().to_string_lossy().into_owned().into_bytes();
    comm.raw().broadcast_vec(&mut folder, 0)?;
    let mut checkpoints = Checkpoints::new(String::from_utf8(folder)?);
    checkpoints.save(&sharded, &())?;
    comm.all_reduce_in_place(&weight, Sum)?;
    checkpoints.load::<()>(&mut sharded)?;
    check(comm, &weight, &values(0, ranks))?;
    if std::env::args().any(|argument| argument == "--train") {
        training::check(comm)?;
    }
    println!("CUDA tensors pass on rank {rank} of {}", comm.raw().backend());
    Ok(())
}
