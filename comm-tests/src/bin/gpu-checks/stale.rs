//! Failed work beside buffers that cannot refuse a read, and beside peers that cannot answer. Two ranks play
//! these on the simulator.

use comm_api::ErrorKind;
use comm_api::compose::{CopyRange, copy_ranges};
use comm_api::prelude::*;
use comm_tests::harness::eventually;
use comm_tests::harness::simulator::{count, inject};
use rustix::process::{Signal, getpid, kill_process};

use crate::failures::{SHORT, connected_group, expect};
use crate::simulated::wish;
use crate::{Check, LEN, Rank, Result};

pub const CHECKS: &[Check] = &[
    ("reads-by-itself", reads_by_itself),
    ("told-elsewhere", told_elsewhere),
    ("earlier-work-survives", earlier_work_survives),
    ("silent-peer", silent_peer),
];

/// A kernel stalls, and the program reads with cudarc. The wish is the way from the kernel to that read.
fn reads_by_itself(rank: &Rank) -> Result {
    let comm = connected_group(rank)?.with_timeout(SHORT);
    let other = connected_group(rank)?;
    let stream = rank.context()?.default_stream();
    let mut slice = stream.clone_htod(&rank.values())?;
    let mut tensor = rank.tensor(LEN, rank.device())?;
    let way = wish()?;
    rank.comm.barrier()?;
    inject("stall@1");
    match way.as_str() {
        "slice" => comm.all_reduce(&mut slice, ReduceOp::Sum)?,
        "message" => comm.send_recv(&mut slice, 1 - rank.index, &tensor, 1 - rank.index)?,
        _ => comm.all_reduce(&mut tensor, ReduceOp::Sum)?,
    }
    match way.as_str() {
        "view" => stream.memcpy_dtod(&tensor.as_cuda_view::<i32>()?, &mut slice)?,
        "copy" => {
            copy_ranges(None, &mut slice, &tensor, &[CopyRange { to: 0, from: 0, count: LEN }])?
        }
        "group" => other.all_reduce_into(&mut slice, &tensor, ReduceOp::Sum)?,
        _ => {}
    }
    println!("read {}", stream.clone_dtoh(&slice)?[0]);
    Ok(())
}

/// Work on a cudarc buffer fails, and the program's next call, which is the wish, has nothing to do with that
/// communicator. It gives the error, and only then does the stream go on.
fn told_elsewhere(rank: &Rank) -> Result {
    let comm = connected_group(rank)?.with_timeout(SHORT);
    let other = connected_group(rank)?;
    let stream = rank.context()?.default_stream();
    let mut slice = stream.clone_htod(&rank.values())?;
    let mut tensor = rank.tensor(LEN, rank.device())?;
    rank.comm.barrier()?;
    inject("stall@1");
    comm.all_reduce(&mut slice, ReduceOp::Sum)?;
    std::thread::sleep(3 * SHORT);
    assert_eq!(count("ncclCommAbort"), 0);
    rank.comm.barrier()?;
    let outcome = match wish()?.as_str() {
        "queued" => other.all_reduce(&mut tensor, ReduceOp::Sum),
        "staged" => other.all_reduce(&mut tensor, ReduceOp::BitOr),
        _ => tensor.to_vec::<i32>().map(drop),
    };
    let error = outcome.expect_err("the call hid the failure").to_string();
    assert!(error.contains("earlier work on the GPU has failed"), "{error}");
    stream.synchronize()?;
    Ok(rank.comm.barrier()?)
}

/// A failure does not spread to work that was queued before it, nor to a group that has none.
fn earlier_work_survives(rank: &Rank) -> Result {
    let (earlier, failing, idle) =
        (connected_group(rank)?, connected_group(rank)?, connected_group(rank)?);
    let stream = rank.context()?.new_stream()?;
    let mut slow = rank.slowly_filled(&stream)?;
    let mut lost = rank.tensor(LEN, rank.device())?;
    earlier.all_reduce(&mut slow, ReduceOp::Sum)?;
    failing.on_stream(stream.clone().into()).all_reduce(&mut lost, ReduceOp::Sum)?;
    rank.comm.barrier()?;
    failing.abort("enough");
    earlier.synchronize()?;
    assert_eq!(stream.clone_dtoh(&slow)?, rank.sums(LEN));
    eventually("the abort", || (count("communicators") == 3).then_some(()));
    let mut fresh = rank.tensor(LEN, rank.device())?;
    idle.all_reduce(&mut fresh, ReduceOp::Sum)?;
    assert_eq!(fresh.to_vec::<i32>()?, rank.sums(LEN));
    Ok(())
}

/// Rank 1 is stopped with its work queued, so rank 0 must never abort its own.
fn silent_peer(rank: &Rank) -> Result {
    let comm = connected_group(rank)?;
    let mut data = rank.tensor(LEN, rank.device())?;
    inject("stall@1");
    let timeout = (rank.index == 0).then_some(2 * SHORT);
    comm.with_timeout(timeout).all_reduce(&mut data, ReduceOp::Sum)?;
    if rank.index == 1 {
        kill_process(getpid(), Signal::STOP)?;
        // Open MPI continues a stopped rank just before it ends the job.
        kill_process(getpid(), Signal::KILL)?;
    }
    expect(comm.synchronize(), ErrorKind::Timeout, "did not finish on the GPU");
    rank.context()?.default_stream().synchronize()?;
    println!("the kernel was aborted");
    Ok(())
}
