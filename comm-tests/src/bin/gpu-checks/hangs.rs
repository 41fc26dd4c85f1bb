//! Checks that make a kernel, the driver or NCCL hang on the simulator. Two ranks play them.

use std::time::Duration;

use comm_api::ErrorKind;
use comm_api::prelude::*;
use comm_tests::harness::eventually;
use comm_tests::harness::simulator::{count, inject};

use crate::failures::{SHORT, apart, connected_group, expect, hold};
use crate::simulated::wish;
use crate::{Check, LEN, Rank, Result, values};

pub const CHECKS: &[Check] = &[
    ("first-example", first_example),
    ("told-by", told_by),
    ("peer-aborts", peer_aborts),
    ("stale-results", stale_results),
    ("spoiled-input", spoiled_input),
    ("blocked-driver", blocked_driver),
    ("blocked-launch", blocked_launch),
    ("late-launch", late_launch),
    ("full-queue", full_queue),
    ("stuck-split", stuck_split),
    ("early-exit", early_exit),
];

const SPOILED: &str = "holds no valid result";

/// The first example of `docs/gpus.md`, with a kernel that stalls. The wish is whether to read the result.
fn first_example(rank: &Rank) -> Result {
    let world = rank.comm.with_timeout(SHORT);
    let mut grads = Tensor::from_vec(vec![1.0f32; 1024], &[1024])?.to_device(world.device())?;
    rank.comm.barrier()?;
    inject("stall@1");
    world.all_reduce(&mut grads, ReduceOp::Avg)?;
    if wish()? == "read" {
        println!("read {}", grads.to_vec::<f32>()?[0]);
    }
    Ok(())
}

/// A kernel stalls, and the program goes on to succeed. The wish is the one call that gets the error.
fn told_by(rank: &Rank) -> Result {
    let (comm, mut data) = (rank.comm.duplicate()?, rank.tensor(LEN, rank.device())?);
    inject("stall@1");
    comm.with_timeout(SHORT / 10).all_reduce(&mut data, ReduceOp::Sum)?;
    rank.context()?.default_stream().synchronize()?;
    let finished = || {
        let work = comm.start_barrier();
        comm_api::wait_any([&work]);
        work
    };
    let dropped = finished();
    let is_told = match wish()?.as_str() {
        "barrier" => comm.barrier().is_err(),
        "recv" => comm.recv(&mut 0u8, 0).is_err(),
        "recv_tensor" => comm.recv_tensor(0).is_err(),
        "probe" => comm.probe(None).is_err(),
        "synchronize" => comm.synchronize().is_err(),
        "wait" => finished().wait().is_err(),
        "scope" => comm.scope(|scope| Ok(scope.start_barrier().is_done())).is_err(),
        "read" => data.to_vec::<i32>().is_err(),
        _ => dropped.is_done(),
    };
    assert!(is_told);
    Ok(())
}

/// Rank 0 aborts while rank 1's stream is busy, and has no failure of its own to exit with. The wish is
/// whether rank 1 reads the result.
fn peer_aborts(rank: &Rank) -> Result {
    let (stream, mut data) = (rank.context()?.new_stream()?, rank.tensor(LEN, rank.device())?);
    let comm = connected_group(rank)?.on_stream(stream.clone().into());
    let key = (rank.index == 1).then(|| hold(&stream)).transpose()?;
    comm.all_reduce(&mut data, ReduceOp::Sum)?;
    rank.comm.barrier()?;
    if rank.index == 0 {
        comm.abort("enough");
        eventually("the abort", || (count("ncclCommAbort") > 0).then_some(()));
    }
    rank.comm.barrier()?;
    drop(key);
    if rank.index == 1 && wish()? == "read" {
        println!("read {}", data.to_vec::<i32>()?[0]);
    }
    Ok(())
}

/// Rank 0's aborted kernels feed rank 1's, of every kind, and those end as if all were well.
fn stale_results(rank: &Rank) -> Result {
    apart(rank, |comm, earlier| {
        let (stream, own) = (rank.context()?.new_stream()?, || rank.tensor(LEN, rank.device()));
        let (comm, input) = (comm.on_stream(stream.clone().into()), own()?);
        let [mut sum, mut copy, mut received, mut given] = [own()?, own()?, own()?, own()?];
        let mut all = rank.tensor(2 * LEN, rank.device())?;
        let key = (rank.index == 1).then(|| hold(&stream)).transpose()?;
        comm.all_reduce_into(&mut sum, &input, ReduceOp::Sum)?;
        comm.all_gather_base(&mut all, &input)?;
        comm.broadcast(&mut copy, 0)?;
        comm.broadcast(&mut given, 1)?;
        comm.send_recv(&mut received, 1 - rank.index, &input, 1 - rank.index)?;
        rank.comm.barrier()?;
        if rank.index == 0 {
            comm.abort("enough");
            eventually("the abort", || (count("ncclCommAbort") > 0).then_some(()));
        }
        rank.comm.barrier()?;
        drop(key);
        stream.synchronize()?;
        let (kind, written, kept) = match rank.index {
            0 => (ErrorKind::Backend, given, copy),
            _ => (ErrorKind::PeerLost, copy, given),
        };
        for mut tensor in [sum, all, received, written] {
            assert!(expect(tensor.to_vec::<i32>(), kind, SPOILED).to_string().contains("enough"));
            expect(tensor.to_device(comm_api::Device::Cpu), kind, SPOILED);
            expect(tensor.as_cuda_view::<i32>(), kind, SPOILED);
            expect(tensor.clone().as_cuda_view_mut::<i32>(), kind, SPOILED);
            expect(tensor.as_cuda_view_mut::<i32>(), kind, SPOILED);
        }
        assert_eq!([input.to_vec::<i32>()?, kept.to_vec()?], [rank.values(), rank.values()]);
        assert_eq!(earlier.to_vec::<i32>()?, rank.sums(LEN));
        expect(comm.synchronize(), kind, "enough");
        Ok(())
    })
}

/// What is made from a result that then fails has failed too, and no other communicator takes it.
fn spoiled_input(rank: &Rank) -> Result {
    let [first, second, third, fourth] = [(); 4].map(|()| connected_group(rank));
    let (first, second, third, fourth) = (first?, second?, third?, fourth?);
    let [mut data, mut next] = [(); 2].map(|()| rank.tensor(LEN, rank.device()).expect("room"));
    inject("stall@1");
    first.with_timeout(None).all_reduce(&mut data, ReduceOp::Sum)?;
    second.all_reduce_into(&mut next, &data, ReduceOp::Sum)?;
    let mut copy = data.clone();
    copy.as_cuda_view_mut::<i32>()?;
    rank.comm.barrier()?;
    first.abort("enough");
    assert!(second.synchronize().is_err_and(|error| error.to_string().contains("enough")));
    let spoiled = |outcome: comm_api::Result<()>| {
        let error = outcome.expect_err("a failed result was used").to_string();
        assert!(error.contains(SPOILED), "{error}");
    };
    [&data, &next, &copy].into_iter().for_each(|it| spoiled(it.to_vec::<i32>().map(drop)));
    spoiled(third.all_reduce(&mut data, ReduceOp::Sum));
    spoiled(fourth.all_reduce(&mut data, ReduceOp::BitOr));
    Ok(rank.comm.barrier()?)
}

/// The first communicator's abort waits in the driver for the second's kernel, and blocks every query.
fn blocked_driver(rank: &Rank) -> Result {
    let (first, second) = (connected_group(rank)?, connected_group(rank)?);
    let mut data = rank.tensor(LEN, rank.device())?;
    inject("stall");
    second.with_timeout(3 * SHORT).all_reduce(&mut data, ReduceOp::Sum)?;
    rank.comm.barrier()?;
    first.abort("enough");
    expect(second.synchronize(), ErrorKind::Timeout, "did not finish on the GPU within 3 s");
    assert!(count("blocked-calls") > 0);
    Ok(rank.comm.barrier()?)
}

/// A first call needs a connection, for which the launch waits. The wish is what ends that.
fn blocked_launch(rank: &Rank) -> Result {
    apart(rank, |comm, _| {
        let comm = comm.duplicate()?;
        let (mut data, connections) = (rank.tensor(64 * LEN, rank.device())?, count("connections"));
        rank.comm.barrier()?;
        inject("connect-hangs");
        if wish()? == "deadline" {
            let outcome = comm.with_timeout(SHORT).all_reduce(&mut data, ReduceOp::Sum);
            expect(outcome, ErrorKind::Timeout, "");
            return Ok(());
        }
        let work = comm.with_timeout(None).start_all_reduce(data, ReduceOp::Sum);
        eventually("the launch", || (count("connections") > connections).then_some(()));
        rank.comm.barrier()?;
        if rank.index == 0 {
            comm.abort("enough");
        }
        assert!(work.wait().is_err_and(|error| error.to_string().contains("enough")));
        Ok(())
    })
}

/// NCCL queues a kernel long after the call's deadline. The simulator objects if its buffer is gone by then.
fn late_launch(rank: &Rank) -> Result {
    let (comm, mut data) = (rank.comm.duplicate()?, rank.tensor(LEN, rank.device())?);
    inject("slow-connect");
    rank.comm.barrier()?;
    let outcome = comm.with_timeout(SHORT).all_reduce(&mut data, ReduceOp::Sum);
    drop(data);
    expect(outcome, ErrorKind::Timeout, "");
    eventually("the abort's end", || (count("communicators") == 1).then_some(()));
    Ok(rank.comm.barrier()?)
}

/// More work than a stream can take follows a stalled kernel. The wish is whether that is `calls`.
fn full_queue(rank: &Rank) -> Result {
    let stream = rank.context()?.new_stream()?;
    let comm = rank.comm.duplicate()?.on_stream(stream.clone().into());
    let (mut data, are_calls) = (rank.tensor(LEN, rank.device())?, wish()? == "calls");
    let mut other = stream.alloc_zeros::<i32>(LEN)?;
    rank.comm.barrier()?;
    inject("stall@1");
    comm.with_timeout(SHORT).all_reduce(&mut data, ReduceOp::Max)?;
    let outcome = if are_calls {
        (0..2000).try_for_each(|_| comm.all_reduce(&mut data, ReduceOp::Max))
    } else {
        (0..2000).try_for_each(|_| stream.memset_zeros(&mut other))?;
        comm.synchronize()
    };
    let error = outcome.expect_err("the stall went unnoticed").to_string();
    assert!(error.contains("did not finish on the GPU within 1 s"), "{error}");
    assert_eq!(count("full-queues") == 0, are_calls);
    Ok(rank.comm.barrier()?)
}

/// NCCL's part of making a group never ends. The wish is how the group is made.
fn stuck_split(rank: &Rank) -> Result {
    apart(rank, |comm, _| {
        rank.comm.barrier()?;
        inject("init-hangs");
        let comm = comm.with_timeout(SHORT);
        let outcome = if wish()? == "split" { comm.duplicate() } else { comm.group(&[1, 0]) };
        expect(outcome, ErrorKind::Timeout, "");
        Ok(())
    })
}

/// Rank 1 exits while rank 0 goes on for longer than an abort is waited for. Its destroy waits for rank 0's.
fn early_exit(rank: &Rank) -> Result {
    let mut data = rank.tensor(LEN, rank.device())?;
    rank.comm.broadcast(&mut data, 1)?;
    if rank.index == 0 {
        std::thread::sleep(Duration::from_millis(2500));
        assert_eq!(data.to_vec::<i32>()?, values(1, LEN));
    }
    Ok(())
}
