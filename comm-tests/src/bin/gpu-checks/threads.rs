//! One process that drives all its GPUs, through `launch_with`. Run these on one rank.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use comm_api::prelude::*;
use comm_api::{BackendKind, Config, Device, ErrorKind};
use comm_tests::harness::simulator::inject;

use crate::failures::{SHORT, connect, expect};
use crate::{Check, LEN, Rank, Result, memory, messages, streams};

pub const CHECKS: &[Check] = &[("threads", usual_checks), ("threads-refusals", refusals)];

pub const SIMULATED: &[Check] =
    &[("threads-unseen-failure", unseen_failure), ("threads-told-apart", told_apart)];

fn on_nccl() -> Config {
    Config::new().backend(BackendKind::Nccl)
}

fn rank_of(comm: AnyCommunicator) -> Rank {
    assert_eq!((comm.backend(), comm.device()), (BackendKind::Nccl, Device::Cuda(comm.rank())));
    Rank { index: comm.rank(), size: comm.size(), ordinal: comm.rank(), comm }
}

/// Twice, since a process may launch again. A capture in the global mode would forbid the other threads' own
/// calls to CUDA, so graphs are left out.
fn usual_checks(_: &Rank) -> Result {
    let gpus = comm_core::gpu::device_count()?;
    for checks in [[streams::CHECKS, memory::CHECKS].concat(), messages::CHECKS.to_vec()] {
        let checks = crate::in_running_order(checks, gpus);
        comm_api::launch_with(on_nccl(), gpus, |comm| {
            let rank = rank_of(comm);
            for (name, check) in &checks {
                check(&rank).unwrap_or_else(|error| panic!("{name} failed on a thread: {error}"));
            }
            comm_api::Result::Ok(())
        })?;
    }
    println!("{gpus} threads had a GPU each");
    Ok(())
}

fn refusals(_: &Rank) -> Result {
    let gpus = comm_core::gpu::device_count()?;
    let launch = |config, ranks| comm_api::launch_with(config, ranks, |comm| comm.barrier());
    expect(launch(on_nccl(), gpus + 1), ErrorKind::Unsupported, "a GPU for each");
    expect(
        launch(on_nccl().device(Device::Cuda(0)), 1),
        ErrorKind::InvalidArgument,
        "`Config::device`",
    );
    Ok(())
}

/// Every thread returns success with failed work queued. That is the launch's error, and the process goes on.
fn unseen_failure(_: &Rank) -> Result {
    inject("stall@1");
    let all_reduce = |comm: AnyCommunicator| {
        let rank = rank_of(comm.with_timeout(SHORT));
        let mut data = rank.tensor(LEN, rank.device()).expect("room on the GPU");
        rank.comm.all_reduce(&mut data, ReduceOp::Sum)?;
        comm_api::Result::Ok((data, rank.sums(LEN)))
    };
    let error = comm_api::launch_with(on_nccl(), 2, all_reduce).expect_err("the failure was lost");
    assert!(error.to_string().contains("did not finish on the GPU"), "{error}");
    for (data, sums) in comm_api::launch_with(on_nccl(), 2, all_reduce)? {
        assert_eq!(data.to_vec::<i32>()?, sums);
    }
    Ok(())
}

/// Work on cudarc buffers fails, and only rank 0 is told. Rank 1's stream must stay blocked until it is too.
fn told_apart(_: &Rank) -> Result {
    let in_step = Barrier::new(2);
    let has_gone_on = AtomicBool::new(false);
    let play = |rank: Rank| -> Result {
        connect(&rank.comm, rank.device())?;
        let stream = rank.context()?.new_stream()?;
        let mut data = stream.clone_htod(&rank.values())?;
        if in_step.wait().is_leader() {
            inject("stall@1");
        }
        rank.comm.with_timeout(SHORT).all_reduce(&mut data, ReduceOp::Sum)?;
        if rank.index == 0 {
            rank.comm.synchronize().expect_err("the work has failed");
            in_step.wait();
            return Ok(());
        }
        std::thread::scope(|scope| {
            scope.spawn(|| {
                stream.synchronize().expect("the stream goes on");
                has_gone_on.store(true, SeqCst);
            });
            in_step.wait();
            std::thread::sleep(SHORT);
            assert!(!has_gone_on.load(SeqCst), "rank 1 could read before it had the error");
            rank.comm.synchronize().expect_err("the work has failed");
        });
        Ok(())
    };
    comm_api::launch_with(on_nccl(), 2, |comm| {
        play(rank_of(comm)).expect("the check runs");
        comm_api::Result::Ok(())
    })?;
    Ok(())
}
