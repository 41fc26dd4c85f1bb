//! What a job costs while it idles, and what it leaves behind when it is killed.

use std::fs;

use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;
use comm_tests::harness::process::{is_shared_memory, shared_files};
use rustix::process::{Pid, Signal, kill_process, pidfd_send_signal};

use crate::props::{assert_gone, assert_idle};
use crate::scenario::{Rank, Scenario, Stage};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("idle_ranks_use_under_1_percent_of_a_core", 3, idle).on(Path::PROCESSES),
    Scenario::new("kill_9_leaves_no_file", 3, hold_shared_memory)
        .on(Path::PROCESSES)
        .judged(kill_everything),
];

/// Rank 0 idles in a receive, and rank 1 in a collective behind a started one.
fn idle(rank: &Rank) -> Result<()> {
    let comm = rank.with_timeout(None);
    let measure = || assert_idle(rank, || rank.marks.set(format!("measured.{}", rank.rank())));
    if rank.rank() == 2 {
        (0..2).for_each(|peer| _ = rank.marks.wait(format!("measured.{peer}")));
        return comm.send(&[1u8], 0).and_then(|()| (0..2).try_for_each(|_| comm.barrier()));
    }
    std::thread::scope(|scope| {
        let measuring = scope.spawn(measure);
        if rank.rank() == 0 {
            comm.recv(&mut [0u8], 2)?;
        }
        let started = comm.start_barrier();
        comm.barrier()?;
        measuring.join().unwrap();
        started.wait()
    })
}

fn hold_shared_memory(rank: &Rank) -> Result<()> {
    let (group, size) = (rank.duplicate()?, rank.size());
    let (mut data, sent) = (vec![0u8; 1 << 20], vec![1u8; 1 << 20]);
    group.send_recv(&mut data, (rank.rank() + size - 1) % size, &sent, (rank.rank() + 1) % size)?;
    group.all_reduce(&mut data, ReduceOp::Sum)?;
    rank.meet("running");
    rank.with_timeout(None).recv(&mut data, (rank.rank() + 1) % size)
}

/// On the local backend even the launcher is killed. An MPI's own files are its launcher's to remove.
fn kill_everything(stage: &Stage) {
    let running = stage.job().spawn();
    stage.await_meeting(&running, "running");
    let ranks: Vec<Pid> = (0..stage.ranks()).map(|rank| stage.marks.pid(rank)).collect();
    let files: Vec<String> = ranks.iter().copied().flat_map(shared_files).collect();
    let has_ours = files.iter().any(|file| is_shared_memory(file));
    assert_eq!(has_ours, stage.path != Path::MpiAlone, "{files:?}");

    let handles: Vec<_> = (0..stage.ranks()).map(|rank| stage.handle(rank)).collect();
    if stage.path == Path::Local {
        kill_process(Pid::from_raw(running.id() as i32).unwrap(), Signal::KILL).unwrap();
    }
    // Killing one may already have ended the next.
    handles.into_iter().for_each(|rank| _ = pidfd_send_signal(rank, Signal::KILL));
    running.wait().assert_failure();
    (0..stage.ranks()).for_each(|rank| assert_gone(&stage.marks, rank));
    let left: Vec<_> = files.iter().filter(|file| fs::exists(file).unwrap()).collect();
    assert!(left.is_empty(), "{left:?}");
}
