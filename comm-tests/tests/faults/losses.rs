//! Ranks that are killed, fail, leave early or abort.

use std::thread::{self, sleep};
use std::time::Duration;

use comm_api::ErrorKind::{Backend, InvalidArgument, PeerLost};
use comm_api::prelude::*;
use comm_api::{Config, Result};
use comm_tests::harness::path::Path;
use comm_tests::harness::process::shared_files;
use rustix::process::Signal;

use crate::marks::eventually;
use crate::props::{SETTLE, assert_further_calls_fail, assert_gone, bad_send, fail_in_a_barrier};
use crate::scenario::{Rank, Scenario, Stage, expect};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("one_is_killed_in_mid_collective", 3, |rank| {
        let mut data = vec![1i32; 1 << 20];
        transfer_until_lost(rank, || rank.all_reduce(&mut data, ReduceOp::Max))
    })
    .on(Path::PROCESSES)
    .judged(|stage| kill_in_mid_transfer(stage, 1)),
    Scenario::new("rank_0_is_killed_in_mid_message", 2, |rank| {
        let (sent, mut received, peer) = (vec![1u8; 8 << 20], vec![0u8; 8 << 20], 1 - rank.rank());
        transfer_until_lost(rank, || rank.send_recv(&mut received, peer, &sent, peer))
    })
    .on(Path::PROCESSES)
    .judged(|stage| kill_in_mid_transfer(stage, 0)),
    Scenario::new("one_is_killed_while_others_join", 3, |_| panic!("the ranks have joined"))
        .on(&[Path::Local])
        .prepared(|marks, rank| {
            if rank == 2 {
                marks.wait("over");
                std::process::exit(0);
            }
            Config::new()
        })
        .judged(kill_while_joining),
    Scenario::new("one_panics", 3, |rank| fail_in_a_barrier(rank, |_| panic!("out of cheese")))
        .panicking()
        .judged(|stage| _ = stage.job().run().assert_failure().assert_prints("out of cheese")),
    Scenario::new("one_returns_an_error", 3, |rank| fail_in_a_barrier(rank, bad_send))
        .judged(|stage| _ = stage.job().run().assert_failure().assert_prints("dst 9 is out of")),
    Scenario::new("one_exits_with_a_status", 3, |rank| {
        fail_in_a_barrier(rank, |_| {
            println!("exiting with 7");
            std::process::exit(7)
        })
    })
    .on(Path::PROCESSES)
    .judged(|stage| {
        let outcome = stage.job().run();
        outcome.assert_failure().assert_prints("exiting with 7");
        assert!(
            stage.path.is_mpi() || outcome.stderr.contains("1 exited with status 7"),
            "{outcome}"
        );
    }),
    Scenario::new("one_exits_0_before_a_collective", 5, |rank| {
        leave_early(rank, |comm| comm.all_reduce(&mut [1u8; 9], ReduceOp::Sum))
    })
    .judged(judge_early_leaver),
    Scenario::new("one_exits_0_before_its_send", 3, |rank| {
        leave_early(rank, |comm| comm.recv(&mut [1u8; 9], 1))
    })
    .judged(judge_early_leaver),
    Scenario::new("one_exits_0_before_its_receive", 3, |rank| {
        leave_early(rank, |comm| comm.send(&vec![0u8; 64 << 20], 1))
    })
    .judged(judge_early_leaver),
    Scenario::new("one_drops_a_group_that_is_needed", 3, drop_a_needed_group),
    Scenario::new("abort_from_another_thread", 3, abort_from_another_thread)
        .judged(Stage::all_pass_and_the_job_fails),
    Scenario::new("an_aborted_call_reports_its_own_abort", 2, abort_many_times)
        .on(&[Path::Threads, Path::Local]),
    Scenario::new("launch_returns_the_first_failure", 1, |_| launch_and_fail())
        .on(&[Path::Threads]),
    Scenario::new("settings_are_compared", 3, |_| panic!("the ranks have joined"))
        .on(Path::PROCESSES)
        .prepared(|_, rank| Config::new().reproducible(rank == 1))
        .judged(|stage| {
            let words = "disagree on `reproducible`: ranks 0, 2 have false, rank 1 has true";
            stage.job().run().assert_failure().assert_prints(words);
        }),
];

fn transfer_until_lost(rank: &Rank, mut call: impl FnMut() -> Result<()>) -> Result<()> {
    call()?;
    rank.meet("running");
    let error = std::iter::repeat_with(call).find_map(Result::err).unwrap();
    assert_further_calls_fail(rank, &error);
    rank.marks.write(format!("heard.{}", rank.rank()), format!("{error:?}"));
    Err(error)
}

fn kill_in_mid_transfer(stage: &Stage, victim: usize) {
    let running = stage.job().spawn();
    stage.await_meeting(&running, "running");
    sleep(SETTLE);
    stage.signal(victim, Signal::KILL);
    let outcome = running.wait();
    outcome.assert_failure();
    for rank in (0..stage.ranks()).filter(|&rank| rank != victim) {
        assert_gone(&stage.marks, rank);
        // An MPI launcher may end the survivors before they can speak.
        if !stage.path.is_mpi() {
            let heard = stage.marks.read(format!("heard.{rank}")).unwrap_or_default();
            let words = format!("lost rank {victim} (its process was killed");
            assert!(heard.starts_with("PeerLost") && heard.contains(&words), "{outcome}");
        }
    }
}

/// Rank 2 never comes, so rank 1 has the shared memory but cannot start.
fn kill_while_joining(stage: &Stage) {
    let running = stage.job().spawn();
    let joining = stage.marks.pid(1);
    eventually(|| shared_files(joining).pop()).expect("rank 1 maps the shared memory");
    stage.signal(0, Signal::KILL);
    assert_gone(&stage.marks, 1);
    stage.marks.set("over");
    running.wait().assert_failure().assert_prints("init on rank 1: lost rank 0");
}

fn leave_early(rank: &Rank, needs_rank_1: fn(&AnyCommunicator) -> Result<()>) -> Result<()> {
    rank.barrier()?;
    if rank.rank() == 1 {
        sleep(SETTLE);
        return Ok(());
    }
    let error = needs_rank_1(&rank.with_timeout(None)).unwrap_err();
    // It may be told by way of a rank that heard first.
    assert_eq!(error.kind(), PeerLost, "{error}");
    assert_further_calls_fail(rank, &error);
    Err(error)
}

fn judge_early_leaver(stage: &Stage) {
    let outcome = stage.job().run();
    outcome.assert_failure().assert_prints("lost rank 1 (it has exited)");
}

fn drop_a_needed_group(rank: &Rank) -> Result<()> {
    let group = rank.duplicate()?.with_timeout(None);
    if rank.rank() == 2 {
        drop(group);
    } else {
        let error = group.barrier().unwrap_err();
        assert_eq!(error.kind(), PeerLost, "{error}");
        assert!(error.to_string().contains("it has dropped this communicator"), "{error}");
    }
    let mut sum = [rank.rank() as u32];
    rank.all_reduce(&mut sum, ReduceOp::Sum)?;
    assert_eq!(sum, [3]);
    Ok(())
}

/// Ranks 0 and 1 wait for each other for ever, and rank 2 comes only after the abort.
fn abort_from_another_thread(rank: &Rank) -> Result<()> {
    let (comm, words) = (rank.with_timeout(None), ["rank 0 aborted: loss is NaN"]);
    let error = match rank.rank() {
        0 => thread::scope(|scope| {
            let started = comm.start_recv([0u8], 1);
            scope.spawn(|| {
                sleep(SETTLE);
                comm.abort("loss is NaN");
                rank.marks.set("aborted");
            });
            let error = expect(comm.barrier(), Backend, &[0], &words);
            expect(started.wait(), Backend, &[0], &words);
            error
        }),
        1 => expect(comm.recv(&mut [0u8], 0), PeerLost, &[0], &words),
        _ => {
            rank.marks.wait("aborted");
            expect(comm.recv_tensor(0), PeerLost, &[0], &words)
        }
    };
    assert_further_calls_fail(rank, &error);
    rank.conclude(Err(error))
}

/// The peer hears of the abort and leaves in turn, which the aborted call must not take for the cause.
fn abort_many_times(rank: &Rank) -> Result<()> {
    for _ in 0..200 {
        let comm = rank.duplicate()?.with_timeout(None);
        if rank.rank() == 1 {
            expect(comm.recv(&mut [0u8], 0), PeerLost, &[0], &["aborted"]);
            continue;
        }
        let waiting = comm.start_recv([0u8], 1);
        sleep(Duration::from_millis(2));
        comm.abort("enough");
        expect(waiting.wait(), Backend, &[0], &["aborted"]);
    }
    Ok(())
}

fn launch_and_fail() -> Result<()> {
    for round in 0..100 {
        let outcome = comm_api::launch(4, |world| {
            // This group goes before its rank has ended, so the others may well end first.
            let group = world.duplicate()?;
            if group.rank() == round % 4 {
                return bad_send(&group);
            }
            let started = (round % 8 < 4).then(|| group.start_barrier());
            let outcome = group.barrier();
            std::mem::forget(started);
            if round % 3 == 0 {
                outcome.clone().unwrap();
            }
            outcome
        });
        expect(outcome, InvalidArgument, &[], &[&format!("on rank {}", round % 4)]);
    }
    let panicking = || {
        comm_api::launch(3, |comm| match comm.rank() {
            2 => std::panic::panic_any("the cause"),
            _ => comm.barrier(),
        })
    };
    let payload = std::panic::catch_unwind(panicking).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"the cause"));
    Ok(())
}
