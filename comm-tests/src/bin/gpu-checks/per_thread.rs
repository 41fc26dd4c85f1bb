//! Buffers on the per-thread default stream, as candle's are: in a context that tracks no events.

use std::sync::Arc;
use std::sync::mpsc::channel;

use comm_api::compose::{CopyRange, copy_ranges};
use comm_api::prelude::*;
use comm_api::{Collective, ViewMut};
use comm_tests::harness::eventually;
use cudarc::driver::{CudaSlice, DevicePtrMut};

use crate::failures::hold;
use crate::{Check, LEN, Rank, Result, values};

pub const CHECKS: &[Check] = &[
    ("per-thread-blocking", blocking),
    ("per-thread-given", given),
    ("per-thread-started", started),
    ("per-thread-abandoned", abandoned),
    ("per-thread-messages", messages),
    ("per-thread-independent", independent),
];

/// Has a thread of the library's make the call, which `wait` would otherwise do itself.
fn finished<B: Send, S>(work: Work<B, S>) -> Work<B, S> {
    eventually("a started call", || work.is_done().then_some(()));
    work
}

/// Also on a side stream, with which cudarc begins to track the context's buffers.
fn blocking(rank: &Rank) -> Result {
    let context = rank.context()?;
    let own = context.per_thread_stream();
    let check = |comm: &AnyCommunicator| {
        let (mut data, input) = (rank.slowly_filled(&own)?, rank.slowly_filled(&own)?);
        let mut all = own.alloc_zeros::<i32>(LEN * rank.size)?;
        comm.all_reduce(&mut data, ReduceOp::Sum)?;
        assert_eq!(own.clone_dtoh(&data)?, rank.sums(LEN));
        comm.all_gather_base(&mut all, &input)?;
        drop(input);
        assert_eq!(own.clone_dtoh(&all)?, rank.gathered(LEN));

        let (whole, _) = comm.all_gather_cat(&rank.slowly_filled(&own)?, 0)?;
        assert_eq!(own.clone_dtoh(&whole.as_cuda_view::<i32>()?)?, rank.gathered(LEN));
        let copy = comm_api::jittor::all_reduce(comm, &rank.slowly_filled(&own)?, ReduceOp::Sum)?;
        assert_eq!(copy.to_vec::<i32>()?, rank.sums(LEN));
        Result::Ok(())
    };
    check(&rank.comm)?;
    check(&rank.comm.on_stream(rank.context()?.new_stream()?.into()))?;
    check(&rank.comm.on_stream(context.new_stream()?.into()))
}

/// One handle means each thread's own stream.
fn given(rank: &Rank) -> Result {
    let own = rank.context()?.per_thread_stream();
    let (comm, (before, after)) = (rank.comm.on_stream(own.clone().into()), rank.neighbours());
    let view = |data: &mut CudaSlice<i32>| {
        let pointer = data.device_ptr_mut(&own).0 as *mut u8;
        // SAFETY: each slice outlives its view, and is next used in this stream's order.
        unsafe { ViewMut::from_raw_parts(pointer, DType::I32, &[LEN], rank.device()) }
    };
    let check = || {
        let mut data = rank.slowly_filled(&own)?;
        comm.all_reduce(&mut view(&mut data)?, ReduceOp::Sum)?;
        assert_eq!(own.clone_dtoh(&data)?, rank.sums(LEN));

        let mut data = rank.slowly_filled(&own)?;
        finished(comm.start_all_reduce(view(&mut data)?, ReduceOp::Sum)).wait()?;
        assert_eq!(own.clone_dtoh(&data)?, rank.sums(LEN));

        let mut input = rank.slowly_filled(&own)?;
        comm.send_recv(&mut view(&mut data)?, before, &view(&mut input)?, after)?;
        assert_eq!(own.clone_dtoh(&data)?, values(before, LEN));
        Result::Ok(())
    };
    check()?;
    std::thread::scope(|scope| scope.spawn(|| check().unwrap()).join().unwrap());
    Ok(())
}

/// The result is in order with the stream of whichever thread waits for it.
fn started(rank: &Rank) -> Result {
    let (comm, own) = (&rank.comm, rank.context()?.per_thread_stream());
    let start = || Result::Ok(comm.start_all_reduce(rank.slowly_filled(&own)?, ReduceOp::Sum));
    let check = |work: Work<CudaSlice<i32>>| {
        assert_eq!(own.clone_dtoh(&work.wait().unwrap()).unwrap(), rank.sums(LEN));
    };
    check(start()?);
    check(finished(start()?));
    let work = start()?;
    std::thread::scope(|scope| scope.spawn(|| check(work)).join().unwrap());

    // Its buffers are not known when it starts.
    check(finished(comm.start_coalesce(rank.slowly_filled(&own)?, |data| {
        vec![Collective::all_reduce(data, ReduceOp::Sum)]
    })));

    let mut data = rank.slowly_filled(&own)?;
    comm.scope(|scope| {
        drop(finished(scope.start_all_reduce(&mut data, ReduceOp::Sum)));
        Ok(())
    })?;
    assert_eq!(own.clone_dtoh(&data)?, rank.sums(LEN));
    Ok(())
}

/// Nothing waits for the call. One buffer is freed by the thread that made it, and one by the library's.
fn abandoned(rank: &Rank) -> Result {
    let own = rank.context()?.per_thread_stream();
    let out = || own.alloc_zeros::<i32>(LEN * rank.size);
    let input = Arc::new(rank.slowly_filled(&own)?);
    drop(rank.comm.start_all_gather_base(out()?, input.clone()));
    eventually("the call's end", || (Arc::strong_count(&input) == 1).then_some(()));
    drop(input);
    let (input, mut all) = (rank.slowly_filled(&own)?, out()?);
    rank.comm.all_gather_base(&mut all, &input)?;
    assert_eq!(own.clone_dtoh(&all)?, rank.gathered(LEN));
    Ok(())
}

fn messages(rank: &Rank) -> Result {
    let (comm, own) = (&rank.comm, rank.context()?.per_thread_stream());
    for (before, after) in [rank.neighbours(), (rank.index, rank.index)] {
        let (mut out, input) = (rank.slowly_filled(&own)?, rank.slowly_filled(&own)?);
        comm.send_recv(&mut out, before, &input, after)?;
        drop(input);
        assert_eq!(own.clone_dtoh(&out)?, values(before, LEN));

        let receive = comm.start_recv(own.alloc_zeros::<i32>(LEN)?, before);
        drop(finished(comm.start_send(rank.slowly_filled(&own)?, after)).wait()?);
        assert_eq!(own.clone_dtoh(&finished(receive).wait()?)?, values(before, LEN));
    }
    Ok(())
}

/// Another thread's stream is stopped, with a copy of the library's behind it.
fn independent(rank: &Rank) -> Result {
    let own = rank.context()?.per_thread_stream();
    let check = || {
        let mut data = own.clone_htod(&rank.values())?;
        rank.comm.all_reduce(&mut data, ReduceOp::Sum)?;
        assert_eq!(own.clone_dtoh(&data)?, rank.sums(LEN));
        Result::Ok(())
    };
    // A first call connects and allocates, which may wait for the whole GPU.
    check()?;
    let (keys, key) = channel();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let keys = keys;
            let [mut to, from] = [0; 2].map(|_| own.alloc_zeros::<i32>(1).unwrap());
            let key = hold(&own).unwrap();
            copy_ranges(None, &mut to, &from, &[CopyRange { to: 0, from: 0, count: 1 }]).unwrap();
            keys.send(key).unwrap();
            own.synchronize().unwrap();
        });
        let _key = key.recv()?;
        check()
    })
}
