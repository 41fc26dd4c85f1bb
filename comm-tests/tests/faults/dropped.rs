//! Started calls whose handles are dropped, and messages that nobody receives: nothing is lost in silence.

use std::future::Future;
use std::thread::sleep;
use std::time::Duration;

use comm_api::ErrorKind::{Backend, PeerLost};
use comm_api::prelude::*;
use comm_api::{AsyncCommunicator, Rendezvous, Result};
use comm_tests::harness::path::Path;

use crate::props::SETTLE;
use crate::scenario::{Rank, Scenario, Stage, expect};

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("a_loop_of_timeouts_gets_every_message", 2, receive_with_timeouts).judged(quiet),
    Scenario::new("a_dropped_collective_that_fails_fails_the_job", 2, |rank| disagree(rank, drop))
        .judged(|stage| fails_with(stage, "disagree on label")),
    Scenario::new("a_forgotten_collective_that_fails_fails_the_job", 2, |rank| {
        disagree(rank, std::mem::forget)
    })
    .judged(|stage| fails_with(stage, "disagree on label")),
    Scenario::new("a_dropped_send_that_fails_fails_the_job", 2, send_to_a_leaver)
        .judged(|stage| fails_with(stage, "send to rank 1")),
    Scenario::new("a_failure_outlasts_its_dropped_world", 1, fail_in_another_world)
        .on(&[Path::Local])
        .judged(|stage| fails_with(stage, "root 7")),
    Scenario::new("a_failure_that_the_program_knows_of_leaves_the_status", 3, recover),
    Scenario::new("a_polled_collective_that_is_dropped_warns_once", 2, time_collectives_out)
        .judged(|stage| {
            let outcome = stage.job().run();
            outcome.assert_success().assert_prints_all(&["all_reduce \"first\"", "result is lost"]);
            assert_eq!(outcome.stderr.matches("warning").count(), 1, "{outcome}");
        }),
    Scenario::new("unreceived_messages_get_one_warning", 3, leave_unreceived).judged(|stage| {
        let outcome = stage.job().run();
        let warning = "comm: warning: rank 0 never received 4 messages: 2 from rank 1 with tag 5, \
                       1 from rank 2 with tag 0, 1 from rank 2 with tag 9\n";
        // MPICH on UCX would add a line for each message that it still held when it was finalized.
        assert_eq!(outcome.assert_success().stdout.clone() + &outcome.stderr, warning);
    }),
];

fn quiet(stage: &Stage) {
    let outcome = stage.job().run();
    assert_eq!(outcome.assert_success().stderr, "");
}

fn fails_with(stage: &Stage, cause: &str) {
    let outcome = stage.job().run();
    outcome.assert_error(&["nothing waited for it", cause]);
    assert_eq!(outcome.code(), Some(1), "{outcome}");
}

fn within<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(limit, future).await.ok() })
}

/// Each message is sent only after two more of the worker's receives have timed out.
fn receive_with_timeouts(rank: &Rank) -> Result<()> {
    if rank.rank() == 0 {
        for number in 0..5u32 {
            rank.marks.wait(format!("timeout.{}", 2 * number + 2));
            rank.send(&number, 1)?;
        }
        rank.marks.set("sent");
        return rank.barrier();
    }
    let mut received = Vec::new();
    let mut timeouts = 0;
    while received.len() < 5 && timeouts < 500 {
        if let Some(tensor) = within(Duration::from_millis(10), rank.recv_tensor_async(0)) {
            received.push(tensor?.as_slice::<u32>()?[0]);
        } else {
            timeouts += 1;
            rank.marks.set(format!("timeout.{timeouts}"));
        }
    }
    assert_eq!(received, [0, 1, 2, 3, 4]);
    rank.barrier()
}

/// Rank 0 is told of the mismatch and goes on. Rank 1 never looks.
fn disagree(rank: &Rank, let_go: fn(Work<u8>)) -> Result<()> {
    let work = rank.labeled(["a", "b"][rank.rank()]).start_all_reduce(1u8, ReduceOp::Sum);
    if rank.rank() == 0 {
        work.wait().unwrap_err();
    } else {
        let_go(work);
    }
    rank.barrier()
}

fn send_to_a_leaver(rank: &Rank) -> Result<()> {
    if rank.rank() == 0 {
        drop(rank.start_send(vec![1u8; 4 << 20], 1));
    }
    rank.meet("started");
    Ok(())
}

fn fail_in_another_world(_: &Rank) -> Result<()> {
    let store = Rendezvous::listen("127.0.0.1:0")?;
    let world = comm_api::connect(store, 0, 1, comm_api::Config::new())?;
    drop(world.start_broadcast(0u8, 7));
    world.barrier()?;
    drop(world);
    sleep(SETTLE);
    Ok(())
}

/// Rank 2 aborts two groups. The others hear of it from one call, and drop what is pending on both.
fn recover(rank: &Rank) -> Result<()> {
    let first = rank.duplicate()?;
    let second = rank.duplicate()?;
    if rank.rank() == 2 {
        let pending = first.start_send(vec![0u8; 4 << 20], 0);
        first.abort("enough");
        second.abort("enough");
        expect(first.barrier(), Backend, &[2], &["enough"]);
        drop(pending);
        rank.marks.set("aborted");
    } else {
        rank.marks.wait("aborted");
        let pending = [first.start_barrier(), first.start_barrier(), second.start_barrier()];
        assert_eq!(first.barrier().unwrap_err().kind(), PeerLost);
        drop(pending);
    }
    rank.barrier()
}

/// A collective that was never polled is dropped on purpose, and gets no warning.
fn time_collectives_out(rank: &Rank) -> Result<()> {
    let labels = ["unpolled", "first", "second"];
    if rank.rank() == 1 {
        rank.marks.wait("dropped");
        for label in labels {
            rank.labeled(label).all_reduce(&mut 1u8, ReduceOp::Sum)?;
        }
        return Ok(());
    }
    drop(rank.labeled(labels[0]).start_all_reduce(1u8, ReduceOp::Sum));
    for label in &labels[1..] {
        let work = rank.labeled(label).start_all_reduce(1u8, ReduceOp::Sum);
        assert!(within(Duration::from_millis(5), work).is_none());
    }
    rank.marks.set("dropped");
    Ok(())
}

/// One message is in a group that is dropped, where its sender has another rank. One was given back.
fn leave_unreceived(rank: &Rank) -> Result<()> {
    let group = rank.split(Some(0), 2 - rank.rank())?.expect("a group");
    match rank.rank() {
        0 => {
            let work = rank.start_recv(0u8, 2);
            comm_api::wait_any([&work]);
        }
        1 => {
            rank.tagged(5).send(&[1u8; 100], 0)?;
            rank.tagged(5).send(&[2u8; 100], 0)?;
        }
        _ => {
            rank.send(&3u8, 0)?;
            group.tagged(9).send(&4u8, 2)?;
        }
    }
    rank.barrier()?;
    // A barrier can overtake a message.
    sleep(SETTLE);
    Ok(())
}
