//! Calls on a stream that is capturing a CUDA graph. Captures are in the global mode, which forbids the most.

use std::sync::Arc;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{BackendKind, Collective, ErrorKind};
use comm_tests::harness::eventually;
use cudarc::driver::{CudaGraph, CudaSlice, CudaStream, sys};
use rustix::process::{Signal, getpid, kill_process};

use crate::failures::{SHORT, apart, expect, hold};
use crate::{Check, LEN, Rank, Result, values};

/// These need NCCL.
pub const CHECKS: &[Check] = &[
    ("graph-replays", replays),
    ("graph-of-a-pipeline-step", pipeline_step),
    ("graph-of-one-end-only", one_end_only),
    ("graph-of-bools", bools),
    ("graph-of-tracked-buffers", tracked_buffers),
    ("graph-beside-queued-work", beside_queued_work),
    ("graph-on-one-rank-only", on_one_rank_only),
    ("graph-outlives-its-communicator", outlives_its_communicator),
];

pub const REFUSALS: &[Check] = &[("graph-refusals", refusals)];

/// Two ranks play these, each in a job of its own.
pub const ENDINGS: &[Check] = &[
    ("graph-deadline", deadline),
    ("graph-peer-killed", peer_killed),
    ("exit-with-a-live-graph", exit_with_a_live_graph),
];

/// Fails if `body` has spoiled the capture.
pub fn capture(stream: &Arc<CudaStream>, body: impl FnOnce() -> Result) -> Result<CudaGraph> {
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let made = body();
    let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
    made?;
    Ok(graph?.ok_or("the capture gave no graph")?)
}

/// An ordinary stream and the per-thread one. cudarc's own calls can be captured only with tracking off.
pub fn untracked_streams(rank: &Rank) -> Result<[Arc<CudaStream>; 2]> {
    let context = rank.context()?;
    // SAFETY: each of this context's buffers is used on one stream.
    unsafe { context.disable_event_tracking() };
    Ok([context.new_stream()?, context.per_thread_stream()])
}

/// A graph of one all-reduce, which has been warmed up and not yet launched, with its buffer.
fn one_all_reduce(rank: &Rank, comm: &AnyCommunicator) -> Result<(CudaGraph, CudaSlice<i32>)> {
    let [stream, _] = untracked_streams(rank)?;
    let mut data = stream.clone_htod(&rank.values())?;
    comm.all_reduce(&mut data, ReduceOp::Sum)?;
    comm.synchronize()?;
    stream.memcpy_htod(&rank.values(), &mut data)?;
    Ok((capture(&stream, || Ok(comm.all_reduce(&mut data, ReduceOp::Sum)?))?, data))
}

fn times(values: Vec<i32>, factor: i32) -> Vec<i32> {
    values.into_iter().map(|value| value * factor).collect()
}

/// A copy, a blocking call on a side stream, a started call and a list, each on the last one's result.
fn replays(rank: &Rank) -> Result {
    let (comm, size) = (rank.comm.labeled("replayed"), rank.size as i32);
    let side = comm.on_stream(rank.context()?.new_stream()?.into());
    for stream in untracked_streams(rank)? {
        let zeros = |len| stream.alloc_zeros::<i32>(len);
        let (mut input, mut sum, mut all) = (zeros(LEN)?, zeros(LEN)?, zeros(LEN * rank.size)?);
        let mut step = |input: &CudaSlice<i32>| {
            stream.memcpy_dtod(input, &mut sum)?;
            side.all_reduce(&mut sum, ReduceOp::Sum)?;
            comm.scope(|scope| scope.start_all_gather_base(&mut all, input).wait().map(drop))?;
            Result::Ok(comm.coalesce([
                Collective::all_reduce(&mut sum, ReduceOp::Sum),
                Collective::broadcast(&mut all, 0),
            ])?)
        };
        step(&input)?;
        stream.memcpy_htod(&rank.values(), &mut input)?;
        let graph = capture(&stream, || step(&input))?;
        assert_eq!(stream.clone_dtoh(&sum)?, [0; LEN], "the capture has run");
        for factor in 1..4 {
            stream.memcpy_htod(&times(rank.values(), factor), &mut input)?;
            graph.launch()?;
            assert_eq!(stream.clone_dtoh(&all)?, times(rank.gathered(LEN), factor));
            comm.all_reduce(&mut sum, ReduceOp::Sum)?;
            assert_eq!(stream.clone_dtoh(&sum)?, times(rank.sums(LEN), factor * size * size));
        }
    }
    let metrics = comm.metrics();
    assert_eq!(metrics.get("replayed", "all_gather_base").map(|it| it.calls), Some(4));
    Ok(())
}

/// A shift round the ring, and then a single send from each rank to the one before it.
fn pipeline_step(rank: &Rank) -> Result {
    let (before, after) = rank.neighbours();
    let len = 100 * LEN;
    for stream in untracked_streams(rank)? {
        let mut input = stream.alloc_zeros::<i32>(len)?;
        let mut shifted = stream.alloc_zeros::<i32>(len)?;
        let mut returned = stream.alloc_zeros::<i32>(len)?;
        let mut step = |input: &CudaSlice<i32>| {
            rank.comm.send_recv(&mut shifted, before, input, after)?;
            if rank.index + 1 < rank.size {
                rank.comm.recv(&mut returned, after)?;
            }
            if rank.index > 0 {
                rank.comm.send(&shifted, before)?;
            }
            Result::Ok(())
        };
        step(&input)?;
        stream.memcpy_htod(&values(rank.index, len), &mut input)?;
        let graph = capture(&stream, || step(&input))?;
        assert!(stream.clone_dtoh(&shifted)? == vec![0; len], "the capture has run");
        for factor in 1..4 {
            let own = times(values(rank.index, len), factor);
            stream.memcpy_htod(&own, &mut input)?;
            graph.launch()?;
            assert!(stream.clone_dtoh(&shifted)? == times(values(before, len), factor));
            if rank.index + 1 < rank.size {
                assert!(stream.clone_dtoh(&returned)? == own);
            }
        }
    }
    Ok(())
}

/// A receive is refused if only one end of its message is captured, and the message waits for the next.
fn one_end_only(rank: &Rank) -> Result {
    let [stream, _] = untracked_streams(rank)?;
    let comm = &rank.comm;
    let mut data = stream.clone_htod(&rank.values())?;
    if rank.index == 0 {
        comm.send(&data, 1)?;
        capture(&stream, || Ok(comm.send(&data, 1)?))?.launch()?;
    } else if rank.index == 1 {
        capture(&stream, || {
            expect(comm.recv(&mut data, 0), ErrorKind::Mismatch, "the send of rank 0 is not");
            Ok(())
        })?;
        comm.recv(&mut data, 0)?;
        assert_eq!(stream.clone_dtoh(&data)?, values(0, LEN));
        stream.memcpy_htod(&rank.values(), &mut data)?;
        expect(comm.recv(&mut data, 0), ErrorKind::Mismatch, "this receive is not captured");
        capture(&stream, || Ok(comm.recv(&mut data, 0).map(drop)?))?.launch()?;
        assert_eq!(stream.clone_dtoh(&data)?, values(0, LEN));
    }
    stream.synchronize()?;
    Ok(comm.barrier()?)
}

fn bools(rank: &Rank) -> Result {
    let [stream, _] = untracked_streams(rank)?;
    let own = [false, rank.index == 0, true];
    let mut data = stream.clone_htod(&own)?;
    rank.comm.all_reduce(&mut data, ReduceOp::Max)?;
    stream.memcpy_htod(&own, &mut data)?;
    capture(&stream, || Ok(rank.comm.all_reduce(&mut data, ReduceOp::Max)?))?.launch()?;
    assert_eq!(stream.clone_dtoh(&data)?, [false, true, true]);
    Ok(())
}

/// cudarc's events for these were recorded before the capture, so no captured work may wait for them.
fn tracked_buffers(rank: &Rank) -> Result {
    let context = rank.context()?;
    for stream in [context.new_stream()?, context.per_thread_stream()] {
        let (comm, mut slice) =
            (rank.comm.on_stream(stream.clone().into()), stream.clone_htod(&rank.values())?);
        let mut tensor = rank.tensor(LEN, rank.device())?;
        comm.all_reduce(&mut tensor, ReduceOp::Min)?;
        comm.synchronize()?;
        let graph = capture(&stream, || {
            rank.comm.all_reduce(&mut slice, ReduceOp::Sum)?;
            Ok(comm.all_reduce(&mut tensor, ReduceOp::Sum)?)
        })?;
        graph.launch()?;
        assert_eq!(stream.clone_dtoh(&slice)?, rank.sums(LEN));
        assert_eq!(tensor.to_vec::<i32>()?, times(values(0, LEN), rank.size as i32));
    }
    Ok(())
}

/// While one stream captures, the library watches work that is queued on another, and stages a call there.
fn beside_queued_work(rank: &Rank) -> Result {
    let ([stream, _], [other, _]) = (untracked_streams(rank)?, untracked_streams(rank)?);
    let twin = rank.comm.duplicate()?;
    let (mut data, mut queued) = (stream.clone_htod(&rank.values())?, other.clone_htod(&[1i32])?);
    twin.all_reduce(&mut queued, ReduceOp::Max)?;
    twin.synchronize()?;
    let key = hold(&other)?;
    twin.all_reduce(&mut queued, ReduceOp::Sum)?;
    let graph = capture(&stream, || {
        std::thread::sleep(Duration::from_millis(120));
        drop((twin.metrics(), key));
        twin.synchronize()?;
        twin.all_reduce(&mut queued, ReduceOp::BitOr)?;
        Ok(rank.comm.all_reduce(&mut data, ReduceOp::Sum)?)
    })?;
    graph.launch()?;
    assert_eq!(stream.clone_dtoh(&data)?, rank.sums(LEN));
    assert_eq!(other.clone_dtoh(&queued)?, [rank.size as i32]);
    Ok(())
}

fn on_one_rank_only(rank: &Rank) -> Result {
    let [stream, _] = untracked_streams(rank)?;
    let mut data = stream.clone_htod(&rank.values())?;
    let mut calls = || {
        let words = "ranks disagree on graph capture: rank 0 has it on";
        expect(rank.comm.all_reduce(&mut data, ReduceOp::Sum), ErrorKind::Mismatch, words);
        let list = [Collective::all_reduce(&mut data, ReduceOp::Sum)];
        expect(rank.comm.coalesce(list), ErrorKind::Mismatch, words);
        Ok(())
    };
    if rank.index == 0 { capture(&stream, calls).map(drop) } else { calls() }?;
    rank.comm.all_reduce(&mut data, ReduceOp::Sum)?;
    assert_eq!(stream.clone_dtoh(&data)?, rank.sums(LEN));
    Ok(())
}

fn outlives_its_communicator(rank: &Rank) -> Result {
    let (graph, data) = one_all_reduce(rank, &rank.comm.duplicate()?)?;
    std::thread::sleep(Duration::from_millis(120));
    graph.launch()?;
    assert_eq!(data.stream().clone_dtoh(&data)?, rank.sums(LEN));
    Ok(())
}

/// Each is refused by name. The graph still gets the copy that follows them, and the communicator still works.
fn refusals(rank: &Rank) -> Result {
    let (before, after) = rank.neighbours();
    for (stream, is_per_thread) in untracked_streams(rank)?.into_iter().zip([false, true]) {
        let comm = rank.comm.on_stream(stream.clone().into());
        let (input, mut data) = (stream.clone_htod(&rank.values())?, stream.alloc_zeros(LEN)?);
        let mut tensor = rank.tensor(LEN, rank.device())?;
        let graph = capture(&stream, || {
            let refused = |outcome, what| {
                let error = expect(outcome, ErrorKind::InvalidArgument, "a CUDA graph");
                assert!(error.to_string().contains(what), "{error}");
            };
            refused(comm.send_recv(&mut data, before, &[0; LEN], after), "from GPU to GPU");
            refused(comm.send_recv(&mut data, rank.index, &input, rank.index), "from GPU to GPU");
            refused(
                comm.scope(|scope| scope.start_send(&input, after).wait().map(drop)),
                "a message that is started",
            );
            refused(comm.all_gather_cat(&input, 0).map(drop), "the allocation of a tensor");
            refused(
                comm_api::jittor::all_reduce(&comm, &tensor, ReduceOp::Sum).map(drop),
                "a copy",
            );
            if comm.backend() == BackendKind::Nccl {
                refused(comm.all_reduce(&mut data, ReduceOp::BitOr), "NCCL does not compute");
                refused(comm.all_reduce_into(&mut data, &[0; LEN], ReduceOp::Sum), "host memory");
                refused(comm.scan(&mut data, ReduceOp::Sum), "a scan");
                let mut host = [0u8];
                let list =
                    [Collective::broadcast(&mut data, 0), Collective::broadcast(&mut host, 0)];
                refused(comm.coalesce(list), "entry 1");
            } else {
                refused(comm.all_reduce(&mut data, ReduceOp::Sum), "does not reach with NCCL");
            }
            if is_per_thread {
                refused(rank.comm.all_reduce(&mut tensor, ReduceOp::Sum), "the default stream");
                refused(tensor.to_vec::<i32>().map(drop), "the default stream");
            }
            let unseen = rank.comm.scope(|scope| {
                scope
                    .start_coalesce(&mut data, |it| vec![Collective::broadcast(it, 0)])
                    .wait()
                    .map(drop)
            });
            refused(unseen, if is_per_thread { "the default stream" } else { "start_coalesce" });
            // Host memory has no stream, so this runs at once.
            let mut count = 1;
            comm.all_reduce(&mut count, ReduceOp::Sum)?;
            assert_eq!(rank.size, count);
            Ok(stream.memcpy_dtod(&input, &mut data)?)
        })?;
        graph.launch()?;
        comm.all_reduce(&mut data, ReduceOp::Sum)?;
        assert_eq!(stream.clone_dtoh(&data)?, rank.sums(LEN));
    }
    Ok(())
}

/// Only rank 0 replays. A call that is queued behind the replay gives it a deadline.
fn deadline(rank: &Rank) -> Result {
    apart(rank, |comm, _| {
        let (graph, mut data) = one_all_reduce(rank, comm)?;
        let stream = data.stream().clone();
        let key = (rank.index == 1).then(|| hold(&stream)).transpose()?;
        if rank.index == 0 {
            graph.launch()?;
        }
        comm.with_timeout(SHORT * (1 + 9 * rank.index as u32))
            .all_reduce(&mut data, ReduceOp::Sum)?;
        let kind = if rank.index == 0 { ErrorKind::Timeout } else { ErrorKind::PeerLost };
        expect(comm.synchronize(), kind, "did not finish on the GPU");
        drop(key);
        stream.synchronize()?;
        Ok(())
    })
}

/// Rank 0's replay would wait for ever.
fn peer_killed(rank: &Rank) -> Result {
    let (graph, data) = one_all_reduce(rank, &rank.comm)?;
    rank.comm.barrier()?;
    if rank.index == 1 {
        kill_process(getpid(), Signal::KILL)?;
    }
    graph.launch()?;
    // The library does not see a replay, so this has nothing to wait for until the news has come.
    let error = eventually("the news", || rank.comm.synchronize().err());
    expect::<()>(Err(error), ErrorKind::PeerLost, "rank 1");
    data.stream().synchronize()?;
    Ok(())
}

/// NCCL's finalize, destroy and abort all wait until the graph is destroyed.
fn exit_with_a_live_graph(rank: &Rank) -> Result {
    let (graph, data) = one_all_reduce(rank, &rank.comm)?;
    graph.launch()?;
    assert_eq!(data.stream().clone_dtoh(&data)?, rank.sums(LEN));
    std::mem::forget((graph, data));
    Ok(())
}
