//! Checks of failures that need nothing of the simulator's, and so hold on real GPUs. Two ranks play them.

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{Device, Error, ErrorKind};
use cudarc::driver::{CudaStream, result};
use rustix::process::{Signal, getpid, kill_process};

use crate::{Check, LEN, Rank, Result, values};

pub const CHECKS: &[Check] = &[
    ("late-peer", late_peer),
    ("both-send", both_send),
    ("busy-peer-deadline", busy_peer_deadline),
    ("busy-peer-abort", busy_peer_abort),
    ("busy-peer-killed", busy_peer_killed),
    ("busy-peer-is-told", busy_peer_is_told),
    ("exit-with-a-send-queued", exit_with_a_send_queued),
];

pub const SHORT: Duration = Duration::from_secs(1);

/// The longest that a stream is held. Many calls wait for all of a GPU's work, and one of those could
/// otherwise keep a check from ever letting go.
const LONGEST_HOLD: Duration = Duration::from_secs(10);

/// Stops `stream` here until the result is dropped. If that takes too long, the process fails.
pub fn hold(stream: &CudaStream) -> Result<Sender<()>> {
    extern "C" fn wait(gate: *mut c_void) {
        // SAFETY: this is the box that was leaked below, and the function runs once.
        let gate = unsafe { Box::from_raw(gate.cast::<Receiver<()>>()) };
        if gate.recv_timeout(LONGEST_HOLD) == Err(RecvTimeoutError::Timeout) {
            eprintln!("a stream has been held for too long: a call is waiting for it");
            // An exit handler would call CUDA, which a host function may not.
            comm_core::process::exit_at_once(1);
        }
    }
    let (key, gate) = channel();
    let gate = Box::into_raw(Box::<Receiver<()>>::new(gate)).cast();
    // SAFETY: the stream is live, and the function does not use CUDA.
    unsafe { result::stream::launch_host_function(stream.cu_stream(), wait, gate) }?;
    Ok(key)
}

/// Makes NCCL's connections for short calls of each kind, and for messages between neighbours. A first use
/// may wait for all the GPU's work, so it must come before a stream is held.
pub fn connect(comm: &AnyCommunicator, device: Device) -> Result {
    let before = (comm.rank() + comm.size() - 1) % comm.size();
    let after = (comm.rank() + 1) % comm.size();
    let input = Tensor::from_vec(vec![0i32], &[1])?.to_device(device)?;
    let mut data = input.clone();
    comm.all_reduce(&mut data, ReduceOp::Max)?;
    comm.broadcast(&mut data, 0)?;
    comm.all_gather_cat(&input, 0)?;
    comm.send_recv(&mut data, before, &input, after)?;
    comm.send_recv(&mut data, after, &input, before)?;
    Ok(comm.synchronize()?)
}

/// A duplicate of the world, [connected](connect).
pub fn connected_group(rank: &Rank) -> Result<AnyCommunicator> {
    let group = rank.comm.duplicate()?;
    connect(&group, rank.device())?;
    Ok(group)
}

#[track_caller]
pub fn expect<T>(outcome: comm_api::Result<T>, kind: ErrorKind, words: &str) -> Error {
    comm_tests::harness::expect_error(outcome, kind, &[words])
}

/// Stays until the peer has made its checks too, since a launcher ends a job when one rank ends badly.
pub fn apart(rank: &Rank, play: impl FnOnce(&AnyCommunicator, &mut Tensor) -> Result) -> Result {
    let (comm, mut data) = (connected_group(rank)?, rank.tensor(LEN, rank.device())?);
    comm.all_reduce(&mut data, ReduceOp::Sum)?;
    comm.synchronize()?;
    play(&comm, &mut data)?;
    Ok(rank.comm.barrier()?)
}

fn late_peer(rank: &Rank) -> Result {
    apart(rank, |comm, data| {
        if rank.index == 0 {
            let outcome = comm.with_timeout(SHORT).all_reduce(data, ReduceOp::Sum);
            assert_eq!(expect(outcome, ErrorKind::Timeout, "rank 1 has not arrived").ranks(), [1]);
            assert_eq!(data.to_vec::<i32>()?, rank.sums(LEN));
        }
        Ok(())
    })
}

/// Both ranks queue an all-reduce, but rank 1's stream is stopped before it, so rank 0's kernel waits.
/// Rank 0 plays `first`. Then rank 1's stream goes on, and it must get no result: an aborted kernel stops
/// waiting but goes on, so its peer's may finish on data that never came.
fn with_a_busy_peer(
    rank: &Rank,
    timeouts: [Option<Duration>; 2],
    first: impl FnOnce(&AnyCommunicator, &Tensor) -> Result,
) -> Result {
    apart(rank, |comm, _| {
        let (stream, mut data) = (rank.context()?.new_stream()?, rank.tensor(LEN, rank.device())?);
        let key = (rank.index == 1).then(|| hold(&stream)).transpose()?;
        let queuing = comm.with_timeout(timeouts[rank.index]).on_stream(stream.into());
        queuing.all_reduce(&mut data, ReduceOp::Max)?;
        rank.comm.barrier()?;
        if rank.index == 0 {
            first(comm, &data)?;
        }
        rank.comm.barrier()?;
        if key.map(drop).is_some() {
            expect(data.to_vec::<i32>(), ErrorKind::PeerLost, "holds no valid result");
            expect(comm.synchronize(), ErrorKind::PeerLost, "");
        }
        Ok(())
    })
}

fn busy_peer_deadline(rank: &Rank) -> Result {
    let overdue = |comm: &AnyCommunicator, data: &Tensor| {
        expect(comm.synchronize(), ErrorKind::Timeout, "did not finish on the GPU within 1 s");
        expect(data.to_vec::<i32>(), ErrorKind::Timeout, "holds no valid result");
        Ok(())
    };
    with_a_busy_peer(rank, [Some(SHORT), Some(60 * SHORT)], overdue)
}

fn abort_and_wait(comm: &AnyCommunicator, data: &Tensor) -> Result {
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| comm.synchronize());
        comm.abort("enough");
        expect(waiter.join().unwrap(), ErrorKind::Backend, "enough");
    });
    expect(data.to_vec::<i32>(), ErrorKind::Backend, "holds no valid result");
    Ok(())
}

fn busy_peer_abort(rank: &Rank) -> Result {
    with_a_busy_peer(rank, [None, Some(60 * SHORT)], abort_and_wait)
}

/// Rank 1 has no deadline of its own to fall back on.
fn busy_peer_is_told(rank: &Rank) -> Result {
    with_a_busy_peer(rank, [None, None], abort_and_wait)
}

fn busy_peer_killed(rank: &Rank) -> Result {
    let (stream, mut data) = (rank.context()?.new_stream()?, rank.tensor(LEN, rank.device())?);
    let comm = rank.comm.with_timeout(None).on_stream(stream.clone().into());
    comm.all_reduce(&mut data, ReduceOp::Sum)?;
    comm.synchronize()?;
    let _key = (rank.index == 1).then(|| hold(&stream)).transpose()?;
    comm.all_reduce(&mut data, ReduceOp::Sum)?;
    comm.barrier()?;
    if rank.index == 1 {
        kill_process(getpid(), Signal::KILL)?;
    }
    expect(comm.synchronize(), ErrorKind::PeerLost, "");
    Ok(())
}

fn both_send(rank: &Rank) -> Result {
    apart(rank, |comm, data| {
        rank.comm.barrier()?;
        let outcome = comm.with_timeout(3 * SHORT).send(data, 1 - rank.index);
        expect(outcome, ErrorKind::Timeout, "send_recv");
        Ok(())
    })
}

/// The sender's stream gets to the send only after `main` has returned and its group is dropped.
fn exit_with_a_send_queued(rank: &Rank) -> Result {
    connect(&rank.comm, rank.device())?;
    let groups = [rank.comm.clone(), connected_group(rank)?];
    if rank.index == 1 {
        let received = groups.each_ref().map(|group| group.recv_tensor(0));
        return received.into_iter().try_for_each(|tensor| {
            assert_eq!(tensor?.to_vec::<i32>()?, values(0, LEN));
            Ok(())
        });
    }
    let stream = rank.context()?.new_stream()?;
    let (data, key) = (stream.clone_htod(&rank.values())?, hold(&stream)?);
    groups.iter().try_for_each(|group| group.send(&data, 1))?;
    std::thread::spawn(move || {
        std::thread::sleep(SHORT / 2);
        drop(key);
    });
    Ok(())
}
