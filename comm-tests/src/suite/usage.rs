//! Short programs for the rules that one call on tensors cannot show.

use std::thread;
use std::time::Duration;

use comm_api::ErrorKind::{InvalidArgument, Mismatch};
use comm_api::prelude::*;
use comm_api::{Result, Transfer, View, ViewMut};

use super::case::Ranks::{AtLeast, Groups};
use super::cases::Cases;
use super::context::Context;
use crate::reference::array::Array;
use crate::reference::values::Values;

pub(super) fn add(cases: &mut Cases) {
    cases.add_program("usage/host_buffers", AtLeast(1), host_buffers);
    cases.add_program("usage/alloc", AtLeast(1), alloc);
    cases.add_program("usage/unshaped_meets_shaped", AtLeast(1), unshaped_meets_shaped);
    cases.add_program("usage/root_only_buffers", AtLeast(1), root_only_buffers);
    cases.add_program("usage/same_bits_each_time", AtLeast(1), same_bits_each_time);
    cases.add_program("usage/barrier_waits", AtLeast(2), barrier_waits);
    cases.add_program("usage/call_order", AtLeast(1), call_order);
    cases.add_program("usage/message_order", Groups(2), message_order);
    cases.add_program("usage/exchange_order", AtLeast(1), exchange_order);
    cases.add_program("usage/receive_mismatches", Groups(2), receive_mismatches);
    cases.add_program("usage/no_such_peer", AtLeast(1), no_such_peer);
    cases.add_program("usage/impossible_shapes", AtLeast(1), impossible_shapes);
}

/// The second time, it most likely gets the memory that the first has filled.
fn alloc(cx: &mut Context) -> Result<()> {
    const LEN: usize = 5000;
    let (comm, rank, ranks) = cx.parts();
    for _ in 0..2 {
        let mut data = comm.alloc(DType::I32, &[LEN])?;
        cx.expect_eq(data.device(), comm.device());
        cx.expect(&data, &[0i32; LEN])?;
        let own = Tensor::from_vec(vec![rank as i32 + 1; LEN], &[LEN])?.to_device(comm.device())?;
        comm.all_reduce_into(&mut data, &own, ReduceOp::Max)?;
        cx.expect(&data, &[ranks as i32; LEN])?;
    }
    Ok(())
}

/// Every backend takes host memory, so these stay there whatever the device under test.
fn host_buffers(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (rank, last) = (rank as u32, ranks as u32 - 1);
    let (mut scalar, mut array, mut vec) = (rank, [rank, 9], vec![7, rank, rank + 1, 7]);
    comm.all_reduce(&mut scalar, ReduceOp::Max)?;
    comm.all_reduce(&mut array, ReduceOp::Max)?;
    comm.all_reduce(&mut vec[1..3], ReduceOp::Max)?;
    cx.expect_eq((scalar, array, &vec[..]), (last, [last, 9], &[7, last, last + 1, 7]));

    let input = [rank, 1, 2, 3];
    let mut out = ViewMut::new(&mut vec, &[2, 2])?;
    comm.all_reduce_into(&mut out, &View::new(&input, &[2, 2])?, ReduceOp::Max)?;
    cx.expect_eq(vec, vec![last, 1, 2, 3]);

    // A slice of bytes can start and end anywhere, and its neighbours must survive.
    let mut bytes = [0xa5u8; 200];
    bytes[3..196].fill(1);
    comm.all_reduce(&mut bytes[3..196], ReduceOp::Sum)?;
    cx.expect_eq(bytes.to_vec(), [&[0xa5; 3][..], &[ranks as u8; 193], &[0xa5; 4]].concat());
    Ok(())
}

/// A buffer with no shape matches any shape of the same count, on another rank too.
fn unshaped_meets_shaped(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let values = [1, 2, 3, 4, 5, 6];
    let sums = values.map(|value| value * ranks as i32);
    if rank == 0 {
        let mut plain = values;
        comm.all_reduce(&mut plain, ReduceOp::Sum)?;
        cx.expect_eq(plain, sums);
        return Ok(());
    }
    let mut shaped = cx.shaped(&values, &[2, 3])?;
    comm.all_reduce(&mut shaped, ReduceOp::Sum)?;
    cx.expect_array(&shaped, Array::of(&sums).reshaped(&[2, 3]))
}

/// Other ranks may pass anything for the buffer that only the root uses.
fn root_only_buffers(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let root = ranks - 1;
    let (dtype, length) = if rank == root { (DType::U32, ranks) } else { (DType::F64, 0) };
    let mut whole = cx.blank(dtype, &[length])?;
    comm.gather(&mut whole, &cx.shaped(&[rank as u32 + 5], &[])?, root)?;
    let mut part = cx.blank(DType::U32, &[])?;
    comm.scatter(&mut part, &whole, root)?;
    cx.expect_array(&part, Array::of(&[rank as u32 + 5]).reshaped(&[]))?;

    let offered = cx.tensor(&vec![rank as i64; rank + 1])?;
    cx.expect(&comm.broadcast_tensor(Some(offered), root)?, &vec![root as i64; ranks])
}

/// The order of a float sum does not depend on which rank arrives first.
fn same_bits_each_time(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    for length in [9, 3000] {
        let input = Values::Cancelling.generate(DType::F32, &[length], ranks, rank as u64);
        let mut first = input.to_tensor(cx.device)?;
        comm.all_reduce(&mut first, ReduceOp::Sum)?;
        for late in [0, ranks / 2, ranks - 1] {
            let mut again = input.to_tensor(cx.device)?;
            if rank == late {
                thread::sleep(Duration::from_millis(2));
            }
            comm.all_reduce(&mut again, ReduceOp::Sum)?;
            cx.expect_array(&again, Array::from_tensor(&first)?)?;
        }
    }
    Ok(())
}

/// Rank 0 enters late, and no rank may leave before that. Clocks need not agree: each rank
/// measures from before rank 0 could have begun to wait.
fn barrier_waits(cx: &mut Context) -> Result<()> {
    const DELAY: Duration = Duration::from_millis(30);
    let start = std::time::Instant::now();
    cx.expect_usable()?;
    if cx.comm.rank() == 0 {
        thread::sleep(DELAY);
    }
    cx.comm.barrier()?;
    cx.expect_eq(start.elapsed().min(DELAY), DELAY);
    Ok(())
}

/// Started and blocking calls run in call order, whatever the order of the waits.
fn call_order(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let mut works = Vec::new();
    for index in 0..8 {
        let mut data = cx.tensor(&vec![(rank + index) as u64; index])?;
        // Ranks differ in which calls they start.
        if (index + rank) % 3 == 0 {
            comm.all_reduce(&mut data, ReduceOp::Max)?;
            cx.expect(&data, &vec![(ranks - 1 + index) as u64; index])?;
        } else {
            works.push((index, comm.start_all_reduce(data, ReduceOp::Max)));
        }
    }
    comm.synchronize()?;
    for (index, work) in works.into_iter().rev() {
        cx.expect(&work.wait()?, &vec![(ranks - 1 + index) as u64; index])?;
    }
    Ok(())
}

/// Long and short messages between a pair arrive in the order sent.
fn message_order(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    for (seed, length) in (0..).zip([3, 5000, 0, 1, 300, 0, 2]) {
        let message = Values::Bits.generate(DType::I16, &[length], 2, seed);
        match rank {
            0 => comm.send(&message.to_tensor(cx.device)?, 1)?,
            _ => cx.expect_array(&comm.recv_tensor(0)?, message)?,
        }
    }
    Ok(())
}

/// Several transfers with one peer pair up in the order listed.
fn exchange_order(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let messages = |rank: usize| {
        [(DType::U8, 7), (DType::F64, 900), (DType::U8, 7), (DType::Bool, 0)]
            .into_iter()
            .zip(0..)
            .map(move |((dtype, length), at)| {
                Values::Bits.generate(dtype, &[length], ranks, 4 * rank as u64 + at)
            })
    };
    let sent = messages(rank).map(|m| m.to_tensor(cx.device)).collect::<Result<Vec<_>>>()?;
    let mut outs =
        sent.iter().map(|m| cx.blank(m.dtype(), m.shape())).collect::<Result<Vec<_>>>()?;
    let receives = outs.iter_mut().map(|out| Transfer::recv(out, previous));
    comm.exchange(receives.chain(sent.iter().map(|message| Transfer::send(message, next))))?;
    comm.exchange([])?;
    outs.iter().zip(messages(previous)).try_for_each(|(out, message)| cx.expect_array(out, message))
}

/// A message of the right size in bytes is still refused for its dtype or shape, and waits.
fn receive_mismatches(cx: &mut Context) -> Result<()> {
    let (comm, rank, _) = cx.parts();
    let message = Values::Bits.generate(DType::I32, &[20, 30], 2, 0);
    if rank == 0 {
        return comm.send(&message.to_tensor(cx.device)?, 1);
    }
    let mut out = cx.blank(DType::F32, &[20, 30])?;
    cx.expect_error(comm.recv(&mut out, 0), Mismatch, &["i32", "f32"]);
    cx.expect_blank(&out)?;
    let transposed = comm.start_recv(cx.blank(DType::I32, &[30, 20])?, 0);
    cx.expect_error(transposed.wait(), Mismatch, &["[20, 30]", "[30, 20]"]);

    let mut out = cx.blank(DType::I32, &[20, 30])?;
    comm.recv(&mut out, 0)?;
    cx.expect_array(&out, message)
}

/// A transfer with a rank that does not exist is refused, with the others of its call.
fn no_such_peer(cx: &mut Context) -> Result<()> {
    let (comm, rank, ranks) = cx.parts();
    let (input, mut out) = (cx.tensor(&[1u8])?, cx.blank(DType::U8, &[1])?);
    for peer in [ranks, usize::MAX] {
        for result in [
            comm.send(&input, peer),
            comm.recv(&mut out, peer),
            comm.recv_tensor(peer).map(drop),
            comm.send_recv(&mut out, rank, &input, peer),
            comm.send_recv(&mut out, peer, &input, rank),
            comm.exchange([Transfer::send(&input, rank), Transfer::recv(&mut out, peer)]),
            comm.start_send(input.clone(), peer).wait().map(drop),
        ] {
            cx.expect_error(result, InvalidArgument, &[peer.to_string()]);
        }
    }
    cx.expect_blank(&out)?;
    // Nothing was sent by the refused calls.
    comm.send_recv(&mut out, rank, &cx.tensor(&[2u8])?, rank)?;
    cx.expect(&out, &[2u8])
}

fn impossible_shapes(cx: &mut Context) -> Result<()> {
    for shape in [&[usize::MAX, 2][..], &[1 << 61], &[1 << 40, 1 << 40, 0]] {
        cx.expect_error(Tensor::zeros(DType::F32, shape), InvalidArgument, &["overflows"]);
        cx.expect_error(Tensor::from_vec(vec![0f32; 0], shape), InvalidArgument, &["overflows"]);
        cx.expect_error(View::new(&[0f32; 0], shape), InvalidArgument, &["overflows"]);
    }
    cx.expect_error(Tensor::from_vec(vec![0u8; 5], &[2, 3]), InvalidArgument, &["[2, 3]", "5"]);
    Ok(())
}
