//! A call comes after the work that was queued on its buffers, and before the work that follows.

use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Stream, Transfer, ViewMut};
use cudarc::driver::DevicePtrMut;

use crate::{Check, LEN, Rank, Result, values};

pub const CHECKS: &[Check] = &[
    ("slow-fill", slow_fill),
    ("untracked", untracked),
    ("raw-view", raw_view),
    ("dropped-input", dropped_input),
    ("dropped-stream", dropped_stream),
    ("messages-in-order", messages_in_order),
    ("tensor-views", tensor_views),
    ("metrics", metrics),
    ("two-communicators", two_communicators),
];

/// On the buffer's own stream, on another, and on the default; and then read on a third.
fn slow_fill(rank: &Rank) -> Result {
    let context = rank.context()?;
    let (side, reader) = (context.new_stream()?, context.new_stream()?);
    let on = |stream| rank.comm.on_stream(Stream::from(stream));
    for comm in [rank.comm.clone(), on(context.new_stream()?), on(context.default_stream())] {
        let mut data = rank.slowly_filled(&side)?;
        comm.all_reduce(&mut data, ReduceOp::Sum)?;
        assert_eq!(reader.clone_dtoh(&data)?, rank.sums(LEN));

        let mut data = rank.slowly_filled(&side)?;
        comm.broadcast(&mut data.slice_mut(10..20), 0)?;
        let mut expected = rank.values();
        expected[10..20].copy_from_slice(&values(0, 20)[10..]);
        assert_eq!(side.clone_dtoh(&data)?, expected);
    }
    Ok(())
}

/// cudarc keeps no events for a context with only its default stream.
fn untracked(rank: &Rank) -> Result {
    untracked_around(rank, |call| call())
}

pub fn untracked_around(
    rank: &Rank,
    around: impl Fn(&mut dyn FnMut() -> Result) -> Result,
) -> Result {
    let (own, other) = (rank.context()?.default_stream(), rank.context()?.new_stream()?);
    let (comm, mut data) = (rank.comm.on_stream(other.into()), rank.slowly_filled(&own)?);
    around(&mut || Ok(comm.all_reduce(&mut data, ReduceOp::Sum)?))?;
    assert_eq!(own.clone_dtoh(&data)?, rank.sums(LEN));
    Ok(())
}

fn raw_view(rank: &Rank) -> Result {
    let context = rank.context()?;
    for (stream, given) in [(context.default_stream(), false), (context.new_stream()?, true)] {
        let mut data = rank.slowly_filled(&stream)?;
        let pointer = data.device_ptr_mut(&stream).0 as *mut u8;
        // SAFETY: `data` and `stream` outlive these, and are next used in that stream's order.
        let (mut view, raw) = unsafe {
            let view =
                ViewMut::from_raw_parts(pointer, DType::I32, &[10, LEN / 10], rank.device())?;
            (view, Stream::from_raw(stream.cu_stream().cast(), rank.device())?)
        };
        let comm = if given { rank.comm.on_stream(raw) } else { rank.comm.clone() };
        let copy = comm_api::jittor::all_reduce(&comm, &view, ReduceOp::Sum)?;
        comm.all_reduce(&mut view, ReduceOp::Sum)?;
        assert_eq!(stream.clone_dtoh(&data)?, rank.sums(LEN));
        assert_eq!((copy.device(), copy.to_vec()?), (rank.device(), rank.sums(LEN)));
    }
    Ok(())
}

/// The freed memory is wanted again at once, for zeros.
fn dropped_input(rank: &Rank) -> Result {
    let context = rank.context()?;
    let (own, other) = (context.new_stream()?, context.new_stream()?);
    for own in [own, rank.context()?.default_stream()] {
        let (input, mut out) =
            (rank.slowly_filled(&own)?, other.alloc_zeros::<i32>(LEN * rank.size)?);
        rank.comm.all_gather_base(&mut out, &input)?;
        drop(input);
        let _reused = own.alloc_zeros::<i32>(LEN)?;
        assert_eq!(other.clone_dtoh(&out)?, rank.gathered(LEN));
    }
    let comm = rank.comm.on_stream(other.into());
    drop(comm.start_all_reduce(rank.tensor(LEN, rank.device())?, ReduceOp::Sum));
    let (all, _) = comm.all_gather_cat(&rank.tensor(LEN, rank.device())?, 0)?;
    assert_eq!(all.to_vec::<i32>()?, rank.gathered(LEN));
    Ok(comm.synchronize()?)
}

/// The context's only stream goes while a copy is queued on it.
fn dropped_stream(rank: &Rank) -> Result {
    let context = rank.context()?;
    let (own, side) = (context.default_stream(), context.new_stream()?);
    let (input, mut out) = (rank.slowly_filled(&own)?, own.alloc_zeros::<i32>(LEN)?);
    rank.comm.on_stream(side.into()).send_recv(&mut out, rank.index, &input, rank.index)?;
    drop(input);
    assert_eq!(own.clone_dtoh(&out)?, rank.values());
    Ok(())
}

fn messages_in_order(rank: &Rank) -> Result {
    let (context, (before, after)) = (rank.context()?, rank.neighbours());
    let (first, second) = (context.new_stream()?, context.new_stream()?);
    let (input, mut whole) = (rank.slowly_filled(&first)?, rank.slowly_filled(&second)?);
    let mut start = rank.slowly_filled(&first)?;
    rank.comm.exchange([
        Transfer::send(&input, after),
        Transfer::send(&input.slice(..7), after),
        Transfer::recv(&mut whole, before),
        Transfer::recv(&mut start.slice_mut(..7), before),
    ])?;
    drop(input);
    assert_eq!(second.clone_dtoh(&whole)?, values(before, LEN));
    assert_eq!(first.clone_dtoh(&start.slice(..7))?, values(before, 7));
    Ok(())
}

/// A kernel's view of a tensor is ordered with calls, and a clone keeps its own values.
fn tensor_views(rank: &Rank) -> Result {
    let stream = rank.context()?.new_stream()?;
    let zeros = Tensor::zeros(DType::I32, &[LEN])?.to_device(rank.device())?;
    let mut tensor = zeros.clone();
    stream.memcpy_dtod(&rank.slowly_filled(&stream)?, &mut tensor.as_cuda_view_mut()?)?;
    rank.comm.all_reduce(&mut tensor, ReduceOp::Sum)?;
    assert_eq!(stream.clone_dtoh(&tensor.as_cuda_view::<i32>()?)?, rank.sums(LEN));
    assert_eq!(zeros.to_vec::<i32>()?, [0; LEN]);

    let on_gpu = tensor.as_slice::<i32>().unwrap_err().to_string();
    assert!(on_gpu.contains("is on cuda:") && on_gpu.contains("to_device"), "{on_gpu}");
    assert!(tensor.as_cuda_view::<f32>().is_err() && tensor.to_vec::<f32>().is_err());
    Ok(())
}

fn metrics(rank: &Rank) -> Result {
    let (comm, mut data) = (rank.comm.labeled("timed"), rank.tensor(LEN, rank.device())?);
    (0..3).try_for_each(|_| comm.all_reduce(&mut data, ReduceOp::Max))?;
    data.to_vec::<i32>()?;
    let metrics = comm.metrics();
    let metric = metrics.get("timed", "all_reduce").ok_or("no metric")?;
    assert_eq!((metric.calls, metric.timed_calls, metric.bytes), (3, 3, 12 * LEN as u64));
    assert!(metric.time > Duration::ZERO);
    Ok(())
}

/// Workers race the caller to one stream, and neighbouring ranks start their calls in opposite orders.
fn two_communicators(rank: &Rank) -> Result {
    let (pair, (before, after)) =
        ([rank.comm.duplicate()?, rank.comm.duplicate()?], rank.neighbours());
    let own = || rank.tensor(LEN, rank.device());
    for _ in 0..20 {
        let start = |turn: usize| {
            Result::Ok(pair[(rank.index + turn) % 2].start_all_reduce(own()?, ReduceOp::Sum))
        };
        let (mut out, input, works) = (own()?, own()?, [start(0)?, start(1)?]);
        rank.comm.send_recv(&mut out, before, &input, after)?;
        for work in works {
            assert_eq!(work.wait()?.to_vec::<i32>()?, rank.sums(LEN));
        }
        assert_eq!(out.to_vec::<i32>()?, values(before, LEN));
    }
    Ok(())
}
