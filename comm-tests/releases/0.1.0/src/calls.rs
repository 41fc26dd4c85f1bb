//! Every method of `Communicator` and every kind of host buffer, on 3 ranks.

use std::sync::Arc;
use std::time::Duration;

use comm_api::ReduceOp::*;
use comm_api::prelude::*;
use comm_api::{Device, ErrorKind, Result, Transfer, View, ViewMut, bf16, f16};

pub fn check<C: Communicator>(comm: &C) -> Result<()> {
    assert_eq!((comm.size(), comm.world_ranks()), (3, &[0, 1, 2][..]));
    assert_eq!(comm.to_any().rank(), comm.rank());
    reductions(comm)?;
    copies(comm)?;
    messages(comm)?;
    uneven(comm)?;
    started(comm)?;
    buffers(comm)?;
    groups(comm)?;
    errors(comm)
}

/// This rank, the next and the one before.
fn ring(comm: &impl Communicator) -> (usize, usize, usize) {
    (comm.rank(), (comm.rank() + 1) % 3, (comm.rank() + 2) % 3)
}

fn reductions(comm: &impl Communicator) -> Result<()> {
    let rank = comm.rank();
    for (op, expected) in
        [(Sum, 27), (Prod, 588), (Min, 6), (Max, 14), (BitAnd, 6), (BitOr, 15), (BitXor, 15)]
    {
        let mut data = [6i32, 7, 14][rank];
        comm.all_reduce(&mut data, op)?;
        assert_eq!(data, expected, "{op}");
    }
    let mut mean = [0f64; 2];
    comm.all_reduce_into(&mut mean, &[3.0 * rank as f64, 6.0], Avg)?;
    assert_eq!(mean, [3.0, 6.0]);
    let mut data = [rank as u64 + 1];
    comm.reduce(&mut data, Sum, 1)?;
    assert_eq!(data, [[1, 6, 3][rank]]);
    let mut part = [0i64];
    comm.reduce_scatter_base(&mut part, &[1, 10, 100].map(|it| it * (rank as i64 + 1)), Sum)?;
    assert_eq!(part, [[6, 60, 600][rank]]);

    sum(comm, |it| f16::from_f32(it.into()))?;
    sum(comm, |it| bf16::from_f32(it.into()))?;
    sum(comm, f32::from)?;
    sum(comm, f64::from)?;
    sum(comm, |it| it as i8)?;
    sum(comm, i16::from)?;
    sum(comm, i32::from)?;
    sum(comm, i64::from)?;
    sum(comm, u8::from)?;
    sum(comm, u32::from)?;
    sum(comm, u64::from)?;
    let mut any = [rank == 1, false];
    comm.all_reduce(&mut any, Max)?;
    assert_eq!(any, [true, false]);
    comm.barrier()?;
    comm.synchronize()
}

fn sum<T: Element>(comm: &impl Communicator, of: impl Fn(u8) -> T) -> Result<()> {
    let mut data: Vec<T> = (0..40).map(|index| of(index + comm.rank() as u8)).collect();
    comm.all_reduce(&mut data, Sum)?;
    assert_eq!(data, (0..40).map(|index| of(3 * index + 3)).collect::<Vec<_>>());
    Ok(())
}

fn copies(comm: &impl Communicator) -> Result<()> {
    let (rank, own) = (comm.rank(), comm.rank() as i32 + 1);
    let (mut one, mut all) = ([own], [0; 3]);
    comm.all_gather_base(&mut all, &one)?;
    assert_eq!(all, [1, 2, 3]);
    all = [10 * own; 3];
    comm.all_gather_in_place(&mut all)?;
    assert_eq!(all, [10, 20, 30]);
    comm.gather(&mut all, &one, 2)?;
    assert_eq!(all, if rank == 2 { [1, 2, 3] } else { [10, 20, 30] });
    comm.scatter(&mut one, &all, 0)?;
    assert_eq!(one, [10 * own]);
    comm.broadcast(&mut one, 1)?;
    assert_eq!(one, [20]);
    comm.all_to_all(&mut all, &[1, 2, 3].map(|to| 10 * own + to))?;
    assert_eq!(all, [10 + own, 20 + own, 30 + own]);
    Ok(())
}

fn messages(comm: &impl Communicator) -> Result<()> {
    let (rank, next, before) = ring(comm);
    let (mut left, mut right) = ([9u64], [9u64]);
    comm.send_recv(&mut left, before, &[rank as u64], next)?;
    assert_eq!(left, [before as u64]);
    let own = [rank as u64 + 10];
    comm.exchange([Transfer::recv(&mut right, next), Transfer::send(&own, before)])?;
    assert_eq!(right, [next as u64 + 10]);
    if rank == 0 {
        comm.send(&own, 2)?;
        comm.send(&View::new(&[1u8, 2, 3, 4, 5, 6], &[2, 3])?, 2)?;
    } else if rank == 2 {
        comm.recv(&mut left, 0)?;
        let tensor = comm.recv_tensor(0)?;
        assert_eq!((left, tensor.shape()), ([10], &[2, 3][..]));
        assert_eq!(tensor.to_vec::<u8>()?, [1, 2, 3, 4, 5, 6]);
    }
    Ok(())
}

fn uneven(comm: &impl Communicator) -> Result<()> {
    let rank = comm.rank();
    let tensor = (rank == 1).then(|| Tensor::from_vec(vec![4i16, 5], &[1, 2])).transpose()?;
    let tensor = comm.broadcast_tensor(tensor, 1)?;
    assert_eq!((tensor.shape(), tensor.to_vec::<i16>()?), (&[1, 2][..], vec![4, 5]));
    let mut list = vec![rank as u32; rank];
    comm.broadcast_vec(&mut list, 2)?;
    assert_eq!(list, [2, 2]);
    let (all, sizes) = comm.all_gather_cat(&vec![rank as u32; rank], 0)?;
    assert_eq!((all.to_vec::<u32>()?, &sizes[..]), (vec![1, 2, 2], &[0, 1, 2][..]));
    let own = comm.reduce_scatter_split(&[1u32, 2, 3], 0, &sizes, Sum)?;
    assert_eq!(own.to_vec::<u32>()?, [&[][..], &[3], &[6, 9]][rank]);
    let (got, from) = comm.all_to_all_split(&[1, 2, 3].map(|it| it + 10 * rank as u32), &sizes)?;
    assert_eq!(got.to_vec::<u32>()?, [&[][..], &[1, 11, 21], &[2, 3, 12, 13, 22, 23]][rank]);
    assert_eq!(from, [rank; 3]);
    Ok(())
}

fn started(comm: &impl Communicator) -> Result<()> {
    let (rank, own) = (comm.rank(), comm.rank() as i32 + 1);
    let barrier = comm.start_barrier();
    let sum = comm.start_all_reduce(vec![own], Sum);
    let copy = comm.start_broadcast([own], 2);
    let tensor = comm.start_broadcast_tensor(Some(Tensor::from_vec(vec![own], &[1])?), 1);
    let gathered = comm.start_all_gather_base(vec![0; 3], Arc::new([own]));
    let part = comm.start_reduce_scatter_base(Box::new([0]), [own, 10 * own, 100 * own], Sum);
    assert_eq!(*part.wait()?.0, [[6, 60, 600][rank]]);
    while !barrier.is_done() {
        std::thread::sleep(Duration::from_millis(1));
    }
    barrier.wait()?;
    assert_eq!((sum.wait()?, copy.wait_or_recover().map_err(|it| it.0)?), (vec![6], [3]));
    assert_eq!((tensor.wait()?.to_vec::<i32>()?, gathered.wait()?.0), (vec![2], vec![1, 2, 3]));
    if rank == 0 {
        let sends = [comm.start_send([7u8], 1), comm.start_send([8u8], 1)];
        assert_eq!(sends.map(|send| send.wait().unwrap()), [[7], [8]]);
    } else if rank == 1 {
        let (first, second) = (comm.start_recv([0u8], 0), comm.start_recv_tensor(0));
        assert_eq!((first.wait()?, second.wait()?.to_vec::<u8>()?), ([7], vec![8]));
    }
    let (error, back) = comm.start_send(vec![5u8], 9).wait_or_recover().unwrap_err();
    assert_eq!((error.kind(), back), (ErrorKind::InvalidArgument, Some(vec![5])));
    Ok(())
}

fn buffers(comm: &impl Communicator) -> Result<()> {
    let input = [comm.rank() as f32, 1.0];
    let mut out = [0f32; 2];
    comm.all_reduce_into(&mut ViewMut::new(&mut out, &[1, 2])?, &View::new(&input, &[1, 2])?, Sum)?;
    assert_eq!(out, [3.0, 3.0]);
    // SAFETY: both arrays hold two f32s, and nothing else uses them while the views live.
    let (from, mut to) = unsafe {
        (
            View::from_raw_parts(input.as_ptr().cast(), DType::F32, &[2], Device::Cpu)?,
            ViewMut::from_raw_parts(out.as_mut_ptr().cast(), DType::F32, &[2], Device::Cpu)?,
        )
    };
    comm.all_reduce_into(&mut to, &from, Max)?;
    drop(to);
    assert_eq!(out, [2.0, 1.0]);
    let (to, from): (&mut dyn BufferMut, &dyn Buffer) = (&mut &mut out[..], &&input[..]);
    comm.all_reduce_into(to, from, Min)?;
    assert_eq!(out, [0.0, 1.0]);
    #[cfg(feature = "ndarray")]
    {
        let mut matrix = ndarray::array![[comm.rank() as i32, 1], [2, 3]];
        comm.all_reduce(&mut matrix.column_mut(0), Sum)?;
        let whole: &mut ndarray::ArrayRef2<i32> = &mut matrix;
        comm.all_reduce(whole, Sum)?;
        assert_eq!(matrix, ndarray::array![[9, 3], [18, 9]]);
    }
    Ok(())
}

fn groups(comm: &impl Communicator) -> Result<()> {
    let rank = comm.rank();
    let pair = comm.split((rank != 1).then_some(0), 9 - rank)?;
    assert_eq!(pair.as_ref().map(|pair| pair.rank()), [Some(1), None, Some(0)][rank]);
    if let Some(pair) = pair {
        assert_eq!(pair.world_ranks(), [2, 0]);
        pair.barrier()?;
    }
    let copy = comm.duplicate()?;
    assert_eq!((copy.backend(), copy.device()), (comm.backend(), comm.device()));
    for _ in 0..2 {
        copy.labeled("step").with_timeout(None).all_reduce(&mut [0f32; 5], Sum)?;
    }
    let metrics = copy.metrics();
    let metric = metrics.get("step", "all_reduce").unwrap();
    assert_eq!((&*metric.label, metric.operation), ("step", "all_reduce"));
    assert_eq!((metric.calls, metric.bytes, metric.timed_calls), (2, 40, 2));
    assert!(metric.time > Duration::ZERO && metrics.iter().any(|it| it == metric));
    assert!(metrics.to_string().contains("step"));
    copy.reset_metrics();
    assert_eq!(copy.metrics().get("step", "all_reduce"), None);
    Ok(())
}

fn errors(comm: &impl Communicator) -> Result<()> {
    let error = comm.broadcast(&mut [0u8], 3).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    let error = comm.all_reduce(&mut vec![0u8; 1 + comm.rank() / 2], Sum).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[2][..]));
    comm.with_timeout(Duration::from_secs(100)).barrier()
}
