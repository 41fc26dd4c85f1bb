//! Ranks, and the buffers of one rank, may mix host and GPU memory.

use comm_api::prelude::*;
use comm_api::{Device, ErrorKind};

use crate::{Check, Rank, Result, values};

pub const CHECKS: &[Check] = &[
    ("host-only", host_only),
    ("mixed-collectives", mixed_collectives),
    ("mixed-messages", mixed_messages),
    ("negotiated-devices", negotiated_devices),
    ("exchange-meets-single-calls", exchange_meets_single_calls),
];

/// Less and more than a window of staging, and a bounce buffer.
const LENS: [usize; 3] = [0, 67, (1 << 20) + 3];

fn device(rank: &Rank, on_gpu: bool) -> Device {
    if on_gpu { rank.device() } else { Device::Cpu }
}

/// It needs no GPU, so it also runs where `init` has found none.
fn host_only(rank: &Rank) -> Result {
    let mut data = values(rank.index, 67);
    rank.comm.all_reduce(&mut data, ReduceOp::Sum)?;
    assert_eq!(data, rank.sums(67));
    Ok(())
}

fn mixed_collectives(rank: &Rank) -> Result {
    let (comm, here) = (&rank.comm, device(rank, rank.index.is_multiple_of(2)));
    for len in LENS {
        let mut data = rank.tensor(len, here)?;
        comm.all_reduce(&mut data, ReduceOp::Sum)?;
        assert!(data.to_vec::<i32>()? == rank.sums(len));

        let (len, other) = (len.div_ceil(rank.size), device(rank, here == Device::Cpu));
        let mut all = rank.tensor(len * rank.size, other)?;
        comm.all_gather_base(&mut all, &rank.tensor(len, here)?)?;
        assert!(all.to_vec::<i32>()? == rank.gathered(len));

        let mut part = rank.tensor(len, here)?;
        comm.scatter(&mut part, &all, rank.size - 1)?;
        assert!(part.to_vec::<i32>()? == values(rank.index, len));
    }
    // A real difference is still found behind the difference in memory.
    let mut data = rank.tensor(4 + rank.index, here)?;
    let outcome = comm.all_reduce(&mut data, ReduceOp::Sum).map_err(|error| error.kind());
    assert_eq!(outcome, if rank.size == 1 { Ok(()) } else { Err(ErrorKind::Mismatch) });
    assert_eq!(data.to_vec::<i32>()?, values(rank.index, 4 + rank.index));
    Ok(())
}

fn mixed_messages(rank: &Rank) -> Result {
    let (before, after) = rank.neighbours();
    for len in LENS {
        for (from_gpu, to_gpu) in [(true, true), (true, false), (false, true)] {
            let input = rank.tensor(len, device(rank, from_gpu))?;
            let mut out = rank.tensor(len, device(rank, to_gpu))?;
            rank.comm.send_recv(&mut out, before, &input, after)?;
            assert!(out.to_vec::<i32>()? == values(before, len));
        }
    }
    Ok(())
}

/// A tensor arrives in the sender's kind of memory, also after a receive that did not match.
fn negotiated_devices(rank: &Rank) -> Result {
    let (comm, (before, after)) = (&rank.comm, rank.neighbours());
    for place in [rank.device(), Device::Cpu] {
        let given = (rank.index == 0).then(|| rank.tensor(5, place)).transpose()?;
        let tensor = comm.broadcast_tensor(given, 0)?;
        assert_eq!((tensor.device(), tensor.to_vec()?), (place, values(0, 5)));

        for wrong in [rank.device(), Device::Cpu] {
            let (mut short, input) = (rank.tensor(4, wrong)?, rank.tensor(5, place)?);
            let error = comm.send_recv(&mut short, before, &input, after).unwrap_err();
            assert_eq!(
                (error.kind(), short.to_vec()?),
                (ErrorKind::Mismatch, values(rank.index, 4))
            );
            let tensor = comm.recv_tensor(before)?;
            assert_eq!((tensor.device(), tensor.to_vec()?), (place, values(before, 5)));
        }
    }
    Ok(())
}

/// One rank's `send_recv` pairs with its peer's `recv` and `send`, in either order.
fn exchange_meets_single_calls(rank: &Rank) -> Result {
    if rank.index > 1 {
        return Ok(());
    }
    for receives_first in [true, false] {
        let (mut out, input) = (rank.tensor(9, rank.device())?, rank.tensor(9, rank.device())?);
        if rank.index == 0 {
            rank.comm.send_recv(&mut out, 1, &input, 1)?;
        } else if receives_first {
            rank.comm.recv(&mut out, 0)?;
            rank.comm.synchronize()?;
            rank.comm.send(&input, 0)?;
        } else {
            rank.comm.send(&input, 0)?;
            rank.comm.recv(&mut out, 0)?;
        }
        assert_eq!(out.to_vec::<i32>()?, values(1 - rank.index, 9));
    }
    Ok(())
}
