//! Ranks that are alive but do not come: deadlines, whom they name, and the warning before them.

use std::thread::sleep;
use std::time::Instant;

use comm_api::ErrorKind::{PeerLost, Timeout};
use comm_api::Result;
use comm_api::prelude::*;
use comm_tests::harness::path::Path;
use comm_tests::harness::process::state_of;
use rustix::process::{Signal, getpid, kill_process, pidfd_send_signal};

use crate::marks::eventually;
use crate::props::{assert_further_calls_fail, subscribe};
use crate::scenario::{DEADLINE, Rank, Scenario, Stage, expect};

const FAILS: fn(&Stage) = Stage::all_pass_and_the_job_fails;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("one_of_3_never_calls", 3, one_never_calls).judged(FAILS),
    Scenario::new("one_of_5_never_calls", 5, one_never_calls).judged(FAILS),
    Scenario::new("the_absent_are_named_with_their_calls", 5, absent_in_calls).judged(FAILS),
    Scenario::new("a_group_s_absent_rank_is_named_in_the_world", 3, absent_from_group)
        .judged(FAILS),
    Scenario::new("a_silent_sender_is_named", 3, silent_sender).judged(FAILS),
    Scenario::new("a_call_behind_a_started_one_names_the_absent", 2, behind_started).judged(FAILS),
    Scenario::new("one_is_stopped", 3, one_is_stopped).on(Path::PROCESSES).judged(FAILS),
    Scenario::new("one_is_stopped_in_mid_transfer", 3, transfer_until_timeout)
        .on(Path::PROCESSES)
        .judged(stop_in_mid_transfer),
    Scenario::new("time_spent_suspended_does_not_count", 2, outlast_suspension)
        .on(&[Path::Local, Path::MpiAlone])
        .judged(suspend),
    Scenario::new("both_send_first", 2, both_send_first).judged(|stage| {
        stage.job().run().assert_failure().assert_prints("timed out").assert_prints("send_recv");
    }),
    Scenario::new("both_send_at_once_with_send_recv", 2, both_send_recv),
    Scenario::new("the_variable_sets_the_deadline", 2, wait_for_ever)
        .judged(|stage| {
            let outcome = stage.job().env("COMM_TIMEOUT", "5").run();
            outcome.assert_failure().assert_prints("timed out after 5 s");
        })
        .on(&[Path::Threads, Path::Local]),
    Scenario::new("a_stall_warns_on_stderr", 3, stall_until_warned).judged(|stage| {
        let (stdout, stderr) = watch_stall(stage);
        assert!(stderr.contains(&format!("comm: warning: {WARNING}")), "{stderr}");
        assert_eq!(stdout, "");
    }),
    Scenario::new("a_stall_warns_through_tracing", 3, stall_until_warned)
        .prepared(subscribe)
        .judged(|stage| {
            let (stdout, stderr) = watch_stall(stage);
            assert!(stdout.contains(&format!("WARN comm: {WARNING}")), "{stdout}");
            assert!(!stderr.contains("has waited"), "{stderr}");
        }),
];

fn one_never_calls(rank: &Rank) -> Result<()> {
    rank.meet("start");
    if rank.rank() == 1 {
        return rank.conclude(Ok(()));
    }
    let (comm, start) = (rank.labeled("grad").with_timeout(DEADLINE), Instant::now());
    let call = format!("all_reduce \"grad\" timed out after 2 s on rank {}", rank.rank());
    let outcome = comm.all_reduce(&mut [1.0f32; 100], ReduceOp::Sum);
    let error = expect(outcome, Timeout, &[1], &[&call, "rank 1 has not arrived"]);
    assert!(start.elapsed() >= DEADLINE);
    assert_further_calls_fail(rank, &error);
    rank.conclude(Err(error))
}

/// Rank 3 waits for rank 4, which is busy. In a logarithmic round, the others also wait on each other.
fn absent_in_calls(rank: &Rank) -> Result<()> {
    let side = rank.duplicate()?;
    let receive = (rank.rank() == 3).then(|| side.labeled("batch").start_recv([0u8], 4));
    rank.meet("start");
    let mut outcome = Ok(());
    if rank.rank() < 3 {
        let words = ["rank 3 has not arrived (it is in recv \"batch\" from rank 4)", "rank 4 has"];
        outcome = Err(expect(rank.with_timeout(DEADLINE).barrier(), Timeout, &[3, 4], &words));
    }
    rank.meet("timed out");
    if rank.rank() == 4 {
        side.send(&[7u8], 3)?;
    }
    // Other communicators outlive one's timeout.
    assert!(receive.map(Work::wait).transpose()?.is_none_or(|received| received == [7]));
    rank.conclude(outcome)
}

fn absent_from_group(rank: &Rank) -> Result<()> {
    let group = rank.split((rank.rank() != 1).then_some(0), 0)?;
    let Some(group) = group.as_ref().filter(|group| group.rank() == 0) else {
        return rank.conclude(Ok(()));
    };
    let words = ["rank 1 has not arrived", "rank 1 of this group is rank 2 of the world"];
    rank.conclude(Err(expect(group.with_timeout(DEADLINE).barrier(), Timeout, &[1], &words)))
}

fn silent_sender(rank: &Rank) -> Result<()> {
    if rank.rank() != 0 {
        return rank.conclude(Ok(()));
    }
    let outcome = rank.with_timeout(DEADLINE).recv(&mut [0u8; 8], 2);
    let error = expect(outcome, Timeout, &[2], &["recv from rank 2 timed out"]);
    assert!(!error.to_string().contains("send_recv"), "{error}");
    rank.conclude(Err(error))
}

/// The blocking call's wait for its turn begins before the started call's own wait does.
fn behind_started(rank: &Rank) -> Result<()> {
    if rank.rank() == 1 {
        sleep(DEADLINE / 2);
        rank.barrier()?;
        return rank.conclude(Ok(()));
    }
    let comm = rank.with_timeout(DEADLINE * 2);
    let (first, second) = (comm.start_barrier(), comm.start_barrier());
    let error = expect(comm.barrier(), Timeout, &[1], &["rank 1 has not arrived"]);
    first.wait()?;
    expect(second.wait(), Timeout, &[1], &["rank 1 has not arrived"]);
    rank.conclude(Err(error))
}

fn one_is_stopped(rank: &Rank) -> Result<()> {
    if rank.rank() == 2 {
        kill_process(getpid(), Signal::STOP).unwrap();
        return rank.conclude(Ok(()));
    }
    let stopped = rank.marks.pid(2);
    eventually(|| state_of(stopped).filter(|&state| state == 'T')).expect("rank 2 stops");
    let outcome = rank.with_timeout(DEADLINE).barrier();
    rank.marks.set(format!("returned.{}", rank.rank()));
    rank.marks.wait(format!("returned.{}", 1 - rank.rank()));
    kill_process(stopped, Signal::CONT).unwrap();
    rank.conclude(Err(expect(outcome, Timeout, &[2], &["rank 2 has not arrived"])))
}

fn transfer_until_timeout(rank: &Rank) -> Result<()> {
    let mut data = vec![1i32; 1 << 20];
    rank.all_reduce(&mut data, ReduceOp::Max)?;
    rank.meet("running");
    let comm = rank.with_timeout(DEADLINE);
    loop {
        comm.all_reduce(&mut data, ReduceOp::Max)?;
    }
}

fn stop_in_mid_transfer(stage: &Stage) {
    let running = stage.job().spawn();
    stage.await_meeting(&running, "running");
    sleep(DEADLINE / 10);
    let stopped = stage.handle(1);
    stage.signal(1, Signal::STOP);
    let named = |line: &str| line.contains("timed out") && line.contains("rank 1 has not arrived");
    let said = eventually(|| running.stderr().lines().any(named).then_some(()));
    // An MPI launcher may have ended it by now.
    _ = pidfd_send_signal(stopped, Signal::CONT);
    let outcome = running.wait();
    assert!(said.is_some(), "{outcome}");
    outcome.assert_failure();
}

fn outlast_suspension(rank: &Rank) -> Result<()> {
    rank.meet("start");
    if rank.rank() == 1 {
        rank.marks.wait("resumed");
    }
    rank.with_timeout(DEADLINE * 3).barrier()
}

/// As a scheduler, or Ctrl-Z, does: the whole job stops for longer than its deadline.
fn suspend(stage: &Stage) {
    let running = stage.job().spawn();
    stage.await_meeting(&running, "start");
    sleep(DEADLINE / 10);
    (0..2).for_each(|rank| stage.signal(rank, Signal::STOP));
    sleep(DEADLINE * 3);
    (0..2).for_each(|rank| stage.signal(rank, Signal::CONT));
    sleep(DEADLINE / 10);
    stage.marks.set("resumed");
    running.wait().assert_success();
}

const LARGE: usize = 64 << 20;

fn both_send_first(rank: &Rank) -> Result<()> {
    let (data, peer) = (vec![0u8; LARGE], 1 - rank.rank());
    rank.meet("start");
    let error = rank.with_timeout(DEADLINE).send(&data, peer).unwrap_err();
    // A rank that began much later hears of its peer's timeout before it reaches its own.
    assert!(matches!(error.kind(), Timeout | PeerLost) && error.ranks() == [peer], "{error}");
    Err(error)
}

fn both_send_recv(rank: &Rank) -> Result<()> {
    let of = |rank: usize| {
        (0..251).map(|at| (at + rank) as u8).collect::<Vec<_>>().repeat(LARGE / 251 + 1)
    };
    let (sent, peer) = (of(rank.rank()), 1 - rank.rank());
    let mut received = vec![0u8; sent.len()];
    rank.send_recv(&mut received, peer, &sent, peer)?;
    assert!(received == of(peer));
    Ok(())
}

fn wait_for_ever(rank: &Rank) -> Result<()> {
    rank.recv(&mut [0u8], 1 - rank.rank())
}

const WARNING: &str = "barrier \"step\" has waited 1.5 s on rank 0: rank 2 has not arrived";

fn stall_until_warned(rank: &Rank) -> Result<()> {
    rank.meet("start");
    match rank.rank() {
        // Rank 0 comes second, so that only rank 2 is missing by the time it warns.
        0 => sleep(DEADLINE / 4),
        1 => {}
        _ => _ = rank.marks.wait("warned"),
    }
    rank.labeled("step").barrier()
}

/// Lets the late rank come once the warning is out. Returns the job's output and errors.
fn watch_stall(stage: &Stage) -> (String, String) {
    let outcome = stage.run_past_warning("1.5", WARNING);
    let both = outcome.stdout.clone() + &outcome.stderr;
    assert_eq!(both.matches(WARNING).count(), 1, "{outcome}");
    (outcome.stdout, outcome.stderr)
}
