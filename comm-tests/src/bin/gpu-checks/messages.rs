//! Messages between GPUs block their stream, yet hold up neither the host nor a call that they could deadlock.

use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{BackendKind, Transfer};
use comm_core::base::mix;

use crate::failures::hold;
use crate::{Check, LEN, Rank, Result, values};

pub const CHECKS: &[Check] = &[
    ("messages-around-collectives", around_collectives),
    ("exchange-with-a-late-peer", late_peer_after_a_split),
    ("exchange-meets-single-calls", meets_single_calls),
    ("exchanges-in-any-shape", in_any_shape),
    ("messages-behind-queued-work", behind_queued_work),
];

/// All on one stream. Each rank starts its send and its receive at other places among three collectives, one
/// of them started and one on another communicator.
fn around_collectives(rank: &Rank) -> Result {
    let (stream, (before, after)) = (rank.context()?.new_stream()?, rank.neighbours());
    let [comm, twin] =
        [rank.comm.clone(), rank.comm.duplicate()?].map(|it| it.on_stream(stream.clone().into()));
    for round in 0..16 {
        let len = if round % 5 == 0 { 300 * LEN } else { LEN + round };
        let (input, mut out) =
            (stream.clone_htod(&values(rank.index, len))?, stream.alloc_zeros::<i32>(len)?);
        let mut sums = [0; 3].map(|_| stream.clone_htod(&rank.values()).expect("room on the GPU"));
        let [send_at, receive_at] =
            [round + rank.index, round / 4 + 3 * rank.index].map(|at| at % 4);
        comm.scope(|scope| {
            let (mut out, mut sums) = (Some(&mut out), sums.iter_mut());
            for place in 0..4 {
                out.take_if(|_| place == receive_at).map(|out| scope.start_recv(out, before));
                (place == send_at).then(|| scope.start_send(&input, after));
                match (place, sums.next()) {
                    (0, Some(data)) => comm.all_reduce(data, ReduceOp::Sum)?,
                    (1, Some(data)) => drop(scope.start_all_reduce(data, ReduceOp::Sum)),
                    (_, Some(data)) => twin.all_reduce(data, ReduceOp::Sum)?,
                    (_, None) => {}
                }
            }
            Ok(())
        })?;
        assert!(stream.clone_dtoh(&out)? == values(before, len), "round {round}");
        for sum in &sums {
            assert_eq!(stream.clone_dtoh(sum)?, rank.sums(LEN), "round {round}");
        }
    }
    Ok(())
}

/// Rank 0 exchanges with ranks 1 and 2. Rank 2 comes only after a collective with rank 1, which has come
/// already, and has either only started its part or needs it done.
fn late_peer_after_a_split(rank: &Rank) -> Result {
    let (comm, own) = (&rank.comm, || rank.tensor(LEN, rank.device()));
    let pair = comm.split(matches!(rank.index, 1 | 2).then_some(0), 0)?;
    for is_blocking in [false, true] {
        let (mut out, mut data, input) = (own()?, own()?, own()?);
        let Some(pair) = &pair else {
            if rank.index == 0 {
                let sends = [1, 2].map(|peer| Transfer::send(&input, peer));
                let receives = [Transfer::recv(&mut out, 1), Transfer::recv(&mut data, 2)];
                comm.exchange(sends.into_iter().chain(receives))?;
                assert_eq!([out.to_vec::<i32>()?, data.to_vec()?], [1, 2].map(|r| values(r, LEN)));
            }
            continue;
        };
        comm.scope(|scope| {
            if rank.index == 2 {
                pair.broadcast(&mut data, 0)?;
                return comm.send_recv(&mut out, 0, &input, 0);
            } else if is_blocking {
                comm.send_recv(&mut out, 0, &input, 0)?;
            } else {
                scope.start_send_recv(&mut out, 0, &input, 0);
                // Time for it to match, and to take its place before the collective.
                std::thread::sleep(Duration::from_millis(50));
            }
            pair.broadcast(&mut data, 0)
        })?;
        assert_eq!([out.to_vec::<i32>()?, data.to_vec()?], [0, 1].map(|r| values(r, LEN)));
    }
    Ok(comm.barrier()?)
}

/// Long enough that NCCL's send waits for its receive.
const LONG: usize = 100 * LEN;

/// Rank 0 makes one call, and rank 1 answers it with two, in either order.
fn meets_single_calls(rank: &Rank) -> Result {
    let comm = &rank.comm;
    for sends_first in [false, true] {
        let input = rank.tensor(LONG, rank.device())?;
        let mut out = input.clone();
        match rank.index {
            0 => comm.send_recv(&mut out, 1, &input, 1)?,
            1 if sends_first => {
                comm.send(&input, 0)?;
                comm.recv(&mut out, 0)?;
            }
            1 => {
                comm.recv(&mut out, 0)?;
                comm.send(&input, 0)?;
            }
            _ => continue,
        }
        assert!(out.to_vec::<i32>()? == values(1 - rank.index, LONG));
    }
    Ok(comm.barrier()?)
}

/// All ranks draw the same list of messages. Each cuts its own ends into calls at places of its own, starts
/// them all, and makes a collective meanwhile. So some calls can be groups, and others cannot.
fn in_any_shape(rank: &Rank) -> Result {
    let stream = rank.context()?.new_stream()?;
    for round in 0..40 {
        // On a new communicator, no earlier round has put the calls off seeking groups.
        let comm = if round % 4 == 0 { rank.comm.duplicate()? } else { rank.comm.clone() };
        let comm = comm.on_stream(stream.clone().into());
        let draw = |what: u64, index: usize| mix(mix(round, what), index as u64) as usize;
        let mut ends = Vec::new();
        for message in 0..2 + draw(0, 0) % (3 * rank.size) {
            let sender = draw(1, message) % rank.size;
            let receiver = draw(2, message) % rank.size;
            let data = values(message, if draw(3, message) % 2 == 0 { LONG } else { LEN });
            if sender == rank.index {
                ends.push((stream.clone_htod(&data)?, receiver, None));
            }
            if receiver == rank.index {
                ends.push((stream.alloc_zeros(data.len())?, sender, Some(data)));
            }
        }
        let mut sum = stream.clone_htod(&rank.values())?;
        let call_len = if round % 2 == 0 { usize::MAX } else { 1 + draw(4, rank.index) % 4 };
        comm.scope(|scope| {
            for call in ends.chunks_mut(call_len) {
                let mut receives = Vec::new();
                let mut sends = Vec::new();
                for (buffer, peer, expected) in call {
                    match expected {
                        Some(_) => receives.push((buffer, *peer)),
                        None => sends.push((&*buffer, *peer)),
                    }
                }
                scope.start_exchange(receives, sends);
            }
            comm.all_reduce(&mut sum, ReduceOp::Sum)
        })?;
        assert_eq!(stream.clone_dtoh(&sum)?, rank.sums(LEN), "round {round}");
        for (buffer, _, expected) in ends {
            if let Some(expected) = expected {
                assert!(stream.clone_dtoh(&buffer)? == expected, "round {round}");
            }
        }
    }
    Ok(())
}

/// The stream is stopped before the input has been filled. Starting returns on every backend, and on NCCL
/// so do the waits and a blocking call.
fn behind_queued_work(rank: &Rank) -> Result {
    let (stream, (before, after)) = (rank.context()?.new_stream()?, rank.neighbours());
    let (comm, source) =
        (rank.comm.on_stream(stream.clone().into()), stream.clone_htod(&rank.values())?);
    let [mut input, mut started, mut blocking] =
        [0; 3].map(|_| stream.alloc_zeros::<i32>(LEN).expect("room on the GPU"));
    // NCCL's first message between two ranks connects them, which may wait for the whole GPU.
    comm.send_recv(&mut blocking, before, &input, after)?;
    comm.synchronize()?;
    let mut key = Some(hold(&stream)?);
    stream.memcpy_dtod(&source, &mut input)?;
    comm.scope(|scope| {
        scope.start_recv(&mut started, before);
        scope.start_send(&input, after);
        key.take_if(|_| comm.backend() != BackendKind::Nccl);
        comm.tagged(1).send_recv(&mut blocking, before, &input, after)
    })?;
    drop(key);
    for out in [started, blocking] {
        assert_eq!(stream.clone_dtoh(&out)?, values(before, LEN));
    }
    Ok(())
}
