//! The rules of started calls, which the overlap in `parallel` rests on.

use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{ErrorKind, Result};

use crate::{Check, Rank, assert_fails};

pub const CHECKS: &[Check] = &[
    ("started/order", 1, started_and_blocking_calls_share_one_order),
    ("started/background", 2, calls_progress_with_nobody_waiting),
    ("started/abandoned", 2, dropped_and_forgotten_calls_still_run),
    ("started/errors", 2, errors_come_from_the_handle_with_the_buffers),
    ("started/abort", 2, an_abort_ends_every_pending_call),
];

fn started_and_blocking_calls_share_one_order(rank: &Rank) -> Result<()> {
    let mut pending = Vec::new();
    for call in 0..24u64 {
        // Any two calls out of order would have different labels.
        let comm = rank.comm.labeled(&call.to_string());
        let mut data = rank.tensor([100 * call + rank.index as u64], &[])?;
        if (call as usize + rank.index).is_multiple_of(4) {
            comm.all_reduce(&mut data, ReduceOp::Min)?;
            rank.assert_holds(&data, &[100 * call], &[]);
        } else {
            pending.push((call, comm.start_all_reduce(data, ReduceOp::Min)));
        }
    }
    for (call, work) in pending.into_iter().rev() {
        rank.assert_holds(&work.wait()?, &[100 * call], &[]);
    }
    Ok(())
}

fn calls_progress_with_nobody_waiting(rank: &Rank) -> Result<()> {
    // Too long for any backend to move in one step.
    let count = 5 << 20;
    let mut data = vec![0u8; count];
    data[count - 1 - rank.index] = 1;
    let data = Tensor::from_vec(data, &[count])?.to_device(rank.device)?;

    // Rank 0 starts first and alone, so its call must return before it can be done.
    if rank.index != 0 {
        rank.world.barrier()?;
    }
    let work = rank.comm.start_all_reduce(data, ReduceOp::Sum);
    if rank.index == 0 {
        assert!(!work.is_done());
        rank.world.barrier()?;
    }
    let is_done = comm_core::wait::sleep_until(Some(Duration::from_secs(100)), || work.is_done());
    assert!(is_done, "the call does not progress by itself");
    let tail = work.wait()?.into_vec::<u8>()?.split_off(count - 1 - rank.size);
    assert_eq!(tail, [vec![0], vec![1; rank.size]].concat());
    Ok(())
}

fn dropped_and_forgotten_calls_still_run(rank: &Rank) -> Result<()> {
    let (comm, last) = (&rank.comm, rank.size - 1);
    let own = || rank.tensor([rank.index as u32 + 1], &[]);
    if rank.index == 0 {
        drop(comm.start_all_reduce(own()?, ReduceOp::Min));
        std::mem::forget(comm.start_broadcast(own()?, 0));
        drop(comm.start_recv(own()?, last));
        comm.start_recv(own()?, last).detach();
        std::mem::forget(comm.start_recv_tensor(last));
        rank.world.barrier()?;
        // The dropped receive takes nothing, and the other two take the first two messages.
        rank.assert_holds(&comm.recv_tensor(last)?, &[9u32], &[]);
        return Ok(());
    }
    rank.world.barrier()?;
    rank.assert_holds(&comm.start_all_reduce(own()?, ReduceOp::Min).wait()?, &[1u32], &[]);
    rank.assert_holds(&comm.start_broadcast(own()?, 0).wait()?, &[1u32], &[]);
    for message in (7..10u32).filter(|_| rank.is_last()) {
        drop(comm.start_send(rank.tensor([message], &[])?, 0));
    }
    Ok(())
}

fn errors_come_from_the_handle_with_the_buffers(rank: &Rank) -> Result<()> {
    let comm = &rank.comm;
    let values: Vec<_> = (0..2 + i32::from(rank.is_last())).collect();
    let data = || rank.tensor(values.clone(), &[values.len()]);
    let uneven = comm.start_all_reduce(data()?, ReduceOp::Sum);
    let no_root = comm.start_broadcast(data()?, rank.size);
    let no_room = comm.start_all_gather_base([7u8], [8u8]);
    let no_peer = comm.start_recv_tensor(rank.size);
    let good = comm.start_all_reduce(1u64, ReduceOp::Sum);
    assert_eq!(good.wait()?, rank.size as u64);

    for (work, kind) in [(uneven, ErrorKind::Mismatch), (no_root, ErrorKind::InvalidArgument)] {
        let (error, buffer) = work.wait_or_recover().expect_err("a failure");
        assert_eq!(error.kind(), kind, "{error}");
        rank.assert_holds(&buffer.expect("the buffer"), &values, &[values.len()]);
    }
    assert_eq!(no_room.wait_or_recover().expect_err("a failure").1, Some(([7], [8])));
    let (error, buffer) = no_peer.wait_or_recover().expect_err("a failure");
    assert!(error.kind() == ErrorKind::InvalidArgument && buffer.is_none(), "{error}");
    Ok(())
}

fn an_abort_ends_every_pending_call(rank: &Rank) -> Result<()> {
    if rank.index != 0 {
        return Ok(());
    }
    let comm = rank.comm.with_timeout(None);
    let (running, queued) = (comm.start_barrier(), comm.start_broadcast(vec![1u8, 2], 1));
    let (send, recv) = (comm.start_send(vec![3u8; 2 << 20], 1), comm.start_recv([4u8], 1));
    comm.abort("enough");
    assert_fails(running.wait(), ErrorKind::Backend, "enough");
    assert_eq!(queued.wait_or_recover().expect_err("a failure").1, Some(vec![1, 2]));
    assert!(send.wait_or_recover().expect_err("a failure").1 == Some(vec![3; 2 << 20]));
    assert_eq!(recv.wait_or_recover().expect_err("a failure").1, Some([4]));
    assert_fails(comm.start_barrier().wait(), ErrorKind::Backend, "enough");
    Ok(())
}
